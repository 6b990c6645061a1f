"""The dense field restricted to a fine cubic spline, in which it can be solved to a stationary point.

With a free displacement per voxel the solver had not converged after 1000 iterations, and the field became rough.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import multiply_axes
from voxbook.geometry.splines import build_cubic_basis
from voxbook.geometry.transforms import Transform
from voxbook.registration.terms import HessianOperator, ValueAndGradient
from voxbook.registration.transform_models.diffeomorphic import DIFFUSION_WEIGHT, VOLUME_WEIGHT, DiffeomorphicModel
from voxbook.registration.transform_models.elastic import ElasticEnergy

_SPAN_VOXELS = 4  # in the shortest voxel sides; 3 gains about half a Dice point on head slices
_INVERSE_CURVATURE = 4  # voxels²: about the inverse of the cost's mean second derivative
_BARRIER_WEIGHT = 8  # keeps the determinant above 0.1 between different people


def _build_orthonormal_basis(length: int, span_count: int) -> Tensor:
    """`(length, knots)`: the orthonormal matrix nearest to the cubic B-spline basis, whose columns stay local."""
    if span_count + 3 >= length:
        return torch.eye(length, dtype=torch.float64)
    basis = build_cubic_basis(torch.linspace(1, span_count + 1, length, dtype=torch.float64), span_count + 3)
    left, _, right = torch.linalg.svd(basis, full_matrices=False)
    return left @ right


class SmoothFieldModel(DiffeomorphicModel):
    """The parameters are still u, in float64. A step holds spline coefficients and is added.

    Added steps make the gradient that of the cost, so it has a root. Only the regularizer prevents folding, since
    smoothing a fold away would leave that root.

    Attributes:
        cost_scale: Gives the cost a curvature of about 1 per mm², as the solver's damping assumes.
    """

    def __init__(self, grid: Grid, initial: Transform, is_finest: bool = True) -> None:
        super().__init__(grid, initial)
        span_counts = np.ceil((grid.extent - grid.spacing) / (_SPAN_VOXELS * grid.spacing.min()))[::-1]
        self._bases = [
            _build_orthonormal_basis(length, int(count)).to(self.cells.device)
            for length, count in zip(grid.shape, span_counts, strict=True)
        ]
        self._transposed_bases = [basis.T.contiguous() for basis in self._bases]
        self.cost_scale = _INVERSE_CURVATURE * float(grid.spacing.min()) ** 2
        weights = (self.cost_scale * weight for weight in (DIFFUSION_WEIGHT, VOLUME_WEIGHT, _BARRIER_WEIGHT))
        self.regularizer = _RestrictedEnergy(ElasticEnergy(grid, *weights), self._bases)

    def upsample_parameters(self, coarser: Tensor | None, initial: Transform) -> Tensor:
        """The spline nearest to the previous stage's field, by least squares."""
        projections = [basis @ basis.T for basis in self._bases]
        return multiply_axes(super().upsample_parameters(coarser, initial).double(), projections)

    def update_parameters(self, parameters: Tensor, step: Tensor) -> Tensor:
        return parameters + self.apply_jacobian(step)

    def remove_folding(self, parameters: Tensor, min_jacobian: float) -> Tensor:
        return parameters

    def apply_jacobian(self, step: Tensor) -> Tensor:
        return multiply_axes(self.step_scale * step, self._bases)

    def apply_jacobian_transpose(self, cell_gradient: Tensor) -> Tensor:
        return self.step_scale * multiply_axes(cell_gradient, self._transposed_bases)

    def build_data_hessian(self, rows: Tensor) -> HessianOperator:
        """`Bᵀ r rᵀ B` for the spline basis B and one vector r per voxel, `(dim, *shape)`, computed in float32."""
        rows, axis = rows.float(), -1 - self.grid.dim
        bases, transposed = ([basis.float() for basis in one] for one in (self._bases, self._transposed_bases))

        def apply(step: Tensor) -> Tensor:
            projection = (rows * multiply_axes(step.float(), bases)).sum(axis, keepdim=True)
            return multiply_axes(rows * projection, transposed).double()

        return HessianOperator(apply, multiply_axes(rows.square(), [basis.square() for basis in transposed]).double())


@dataclass(frozen=True)
class _RestrictedEnergy:
    """An energy of the field, with its gradient and Hessian over the coefficients of the spline `bases`."""

    energy: ElasticEnergy
    bases: list[Tensor]

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        value = self.energy.evaluate(parameters)
        return ValueAndGradient(value.cost, multiply_axes(value.gradient, [basis.T for basis in self.bases]))

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        """A Laplacian, with the volume term as if each axis acted alone. Each axis's part is a Kronecker product."""
        weights = 2 * (self.energy.diffusion + self.energy.volume) / self.energy.grid.spacing[::-1] ** 2
        parts = []
        for axis, weight in enumerate(weights.tolist()):
            factors = list(self.bases)
            factors[axis] = weight**0.5 * factors[axis].diff(dim=0)
            parts.append([factor.T @ factor for factor in factors])
        ones = parameters.new_ones([basis.shape[1] for basis in self.bases])
        return HessianOperator(
            lambda step: reduce(torch.add, (multiply_axes(step, part) for part in parts)),
            reduce(torch.add, (multiply_axes(ones, [one.diag().diag() for one in part]) for part in parts)),
        )
