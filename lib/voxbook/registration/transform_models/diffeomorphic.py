"""A dense displacement field under a given affine transform."""

from copy import copy
from typing import Self

import torch
from torch import Tensor

from voxbook.base.buffers import allocate_zeros
from voxbook.base.errors import InputError
from voxbook.geometry.fields import (
    compose_step,
    compute_min_determinants,
    warp_linear,
)
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.separable import DenseField
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.geometry.unfolding import remove_folding
from voxbook.registration.terms import Term
from voxbook.registration.transform_models.cells import Cells
from voxbook.registration.transform_models.elastic import ElasticEnergy

# Weights against the mean local correlation at a stiffness of 1, chosen on the tuning pairs of real anatomy.
DIFFUSION_WEIGHT, VOLUME_WEIGHT = 0.15, 0.03


class DiffeomorphicModel:
    """`T(x) = A(x + u(x))`, where u is linear between the voxels. The parameters are u, `(dim, *shape)` in mm.

    A step s is composed, `T ← T ∘ (x + s)`. Small smooth steps are invertible, and so are their compositions.

    Args:
        initial: An affine transform A, alone or after deformations, from which u starts.
        level_factor: Multiplies the diffusion term. Coarse levels need a higher one, as they have ambiguous structure.
    """

    name, composes_initial = "diffeomorphic", True

    def __init__(self, grid: Grid, initial: Transform, is_finest: bool = True, level_factor: float = 1.0) -> None:
        affine, self._deformations = _split_affine(initial)
        self.grid, self.affine, self.step_scale = grid, affine, grid.voxels**0.5
        self.cells = Cells(grid, (1,) * grid.dim, affine.matrix.device)
        self.regularizer: Term = ElasticEnergy(grid, level_factor * DIFFUSION_WEIGHT, VOLUME_WEIGHT)
        self._last_check: tuple[Tensor | None, float] = None, 0.0

    def upsample_parameters(self, coarser: Tensor | None, initial: Transform) -> Tensor:
        """Each level is a stage of its own, so the coarser field is in `initial`."""
        zeros = allocate_zeros((self.grid.dim, *self.grid.shape), torch.float32, self.cells.device)
        match self._deformations:
            case []:
                return zeros
            case [FreeFormTransform(degree=1) as field]:
                return warp_linear(field.coefficients.to(zeros), field.knots.to_index, self.grid, zeros)[0]
        return zeros.copy_(CompositeTransform(self._deformations).displacement(self.grid).movedim(-1, 0))

    def transform_points(self, parameters: Tensor) -> DenseField:
        points = self.grid.points().to(parameters.device) + parameters.movedim(0, -1)
        return DenseField(map_points(self.affine.matrix, points))

    def update_parameters(self, parameters: Tensor, step: Tensor) -> Tensor:
        return compose_step(parameters, step, self.step_scale, self.grid)

    def to_transform(self, parameters: Tensor) -> CompositeTransform:
        return CompositeTransform([self.affine, FreeFormTransform(parameters, self.grid, degree=1)])

    def compute_min_jacobian(self, parameters: Tensor) -> float:
        checked, minimum = self._last_check
        return minimum if checked is parameters else float(compute_min_determinants(parameters, self.grid).min())

    def remove_folding(self, parameters: Tensor, min_jacobian: float) -> Tensor:
        unfolded, minimum = remove_folding(parameters, self.grid, min_jacobian)
        self._last_check = unfolded, minimum
        return unfolded

    def apply_jacobian(self, step: Tensor) -> Tensor:
        return self.step_scale * step

    apply_jacobian_transpose = apply_jacobian

    def project_hessian_diagonal(self, cell_hessians: Tensor) -> Tensor:
        return self.step_scale**2 * cell_hessians.diagonal().movedim(-1, 0)

    def with_grid(self, grid: Grid) -> Self:
        if grid is not self.grid:
            raise InputError("a dense field belongs to one level, so its measures must have coarser=0")
        return self

    def with_initial(self, initial: Transform) -> Self:
        model = copy(self)
        model.affine = _split_affine(initial)[0]
        return model


def _split_affine(transform: Transform) -> tuple[AffineTransform, list[Transform]]:
    affine, *deformations = CompositeTransform([transform]).parts
    assert isinstance(affine, AffineTransform)
    return affine, deformations
