"""The local correlation with its exact gradient and a Hessian, for solving a dense field to a stationary point.

`local_correlation` interpolates linearly and uses central differences, which is fast but has no root to converge to.
Here both images are quadratic splines, so the cost has a continuous derivative, and autograd computes it.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from voxbook.geometry.fields import filter_axes
from voxbook.geometry.filters import crop_border
from voxbook.geometry.splines import evaluate_spline
from voxbook.registration.objectives.data_term import DataTerms
from voxbook.registration.objectives.local_correlation import compute_local_correlation, design_window
from voxbook.registration.pyramid.fixed import SPLINE_DEGREE
from voxbook.registration.pyramid.levels import Level, PairPyramid
from voxbook.registration.terms import HessianOperator, ValueAndGradient
from voxbook.registration.transform_models.protocol import TransformModel
from voxbook.registration.transform_models.smooth_field import SmoothFieldModel


@dataclass(frozen=True)
class ExactCorrelationTerm:
    """`-mean w ρ²`, times the model's `cost_scale`.

    Attributes:
        weight: w, which is 1 where both images had data at the start and otherwise 0. It is a constant, so it does not
            reward points for entering the moving image, and small changes of the inputs leave it unchanged.
    """

    level: Level
    model: SmoothFieldModel
    weight: Tensor

    @property
    def has_structure(self) -> bool:
        return bool(self.level.fixed.image.data.std() > 0) and bool(self.level.moving.data.std() > 0)

    def with_inputs(self, pyramid: PairPyramid, model: SmoothFieldModel) -> Self:
        return replace(self, level=pyramid.get_level(self.level.halvings), model=model)

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        is_recorded = torch.is_grad_enabled()
        warped, image_gradient = self._warp(parameters)
        with torch.enable_grad():
            warped = warped.clone().requires_grad_()
            cost = -self.model.cost_scale * (self.weight * self._correlate(warped)[0]).mean(dtype=torch.float64)
        (derivative,) = torch.autograd.grad(cost, warped, create_graph=is_recorded)
        return ValueAndGradient(cost.detach(), self.model.apply_jacobian_transpose(derivative * image_gradient))

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        """The Gauss-Newton matrix `2 B[w ρ² / var W] ∇W ∇Wᵀ`, where B is the mean over the window."""
        warped, image_gradient = self._warp(parameters)
        squared_correlation, variance = self._correlate(warped)
        factor = filter_axes(self.weight * squared_correlation / variance, design_window(self.level.grid))
        return self.model.build_data_hessian((2 * self.model.cost_scale * factor).sqrt() * image_gradient)

    def _correlate(self, warped: Tensor) -> tuple[Tensor, Tensor]:
        fixed = crop_border(self.level.fixed.padded_image, self.level.grid.dim, self.level.fixed.margin)
        return compute_local_correlation(fixed, warped, design_window(self.level.grid))

    def _warp(self, parameters: Tensor) -> tuple[Tensor, Tensor]:
        """The warped image, and its derivative `(dim, *shape)` by each voxel's displacement."""
        is_recorded, moving = torch.is_grad_enabled(), self.level.moving
        with torch.enable_grad():
            field = parameters.clone().requires_grad_()
            index = self.model.transform_points(field).apply_matrix(moving.grid.to_index).to_dense(moving.data.dtype)
            warped = evaluate_spline(moving.data[None], index, SPLINE_DEGREE)[0]
            (image_gradient,) = torch.autograd.grad(warped.sum(), field, create_graph=is_recorded)
        return warped if is_recorded else warped.detach(), image_gradient


@dataclass(frozen=True)
class ExactCorrelation:
    """The `Objective` of a `SmoothFieldModel`."""

    def build_data_terms(self, level: Level, model: TransformModel, start: Tensor) -> DataTerms:
        assert isinstance(model, SmoothFieldModel)
        overlap, mask = level.warp(model.transform_points(start), padding=0)[1], level.fixed.mask
        weight = ((overlap if mask is None else overlap * mask) > 0.5).to(overlap)
        return DataTerms([(1.0, ExactCorrelationTerm(level, model, weight))], model)
