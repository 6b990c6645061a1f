"""Rigid and affine transforms."""

from itertools import combinations, product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import SeparableField
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.registration.transform_models.cells import Cells


class LinearModel:
    """Rigid or affine. The parameters are the homogeneous matrix, and a step composes: `T ← T ∘ exp(Σ stepᵢ Gᵢ)`.

    That is the inverse-compositional update, since `exp(-Σ stepᵢ Gᵢ)` is the motion that the fixed image would make.
    """

    composes_initial, regularizer = False, None

    def __init__(self, grid: Grid, is_rigid: bool, device: torch.device, like: "LinearModel | None" = None) -> None:
        cells_per_axis = 16  # a step is linear in x, so few cells resolve it
        self.grid, self.is_rigid, self.cells = grid, is_rigid, Cells.build(cells_per_axis, grid, device)
        self.name = "rigid" if is_rigid else "affine"
        centres = self.cells.grid.points().to(device)
        generators = _build_generators(grid, is_rigid).to(device) if like is None else like._generators
        jacobian = (centres[..., None, None, :] * generators[:, :-1, :-1]).sum(-1) + generators[:, :-1, -1]
        jacobian = jacobian.movedim((-2, -1), (0, 1))
        norms = jacobian.square().sum(1).flatten(1).mean(1).sqrt() if like is None else jacobian.new_ones(len(jacobian))
        self._generators: Tensor = generators / norms[:, None, None]
        self._jacobian = (jacobian.flatten(1) / norms[:, None]).view(jacobian.shape)
        self._voxels = SeparableField.from_grid(grid, device)

    @classmethod
    def build(cls, is_rigid: bool, grid: Grid, initial: Transform, is_finest: bool) -> "LinearModel":
        """With `is_rigid` bound, this is a `ModelBuilder`."""
        return cls(grid, is_rigid, get_matrix(initial).device)

    def with_grid(self, grid: Grid) -> "LinearModel":
        return self if grid is self.grid else LinearModel(grid, self.is_rigid, self._jacobian.device, like=self)

    def with_initial(self, initial: Transform) -> Self:
        return self

    def upsample_parameters(self, coarser: Tensor | None, initial: Transform) -> Tensor:
        return get_matrix(initial) if coarser is None else coarser

    def transform_points(self, parameters: Tensor) -> SeparableField:
        return self._voxels.apply_matrix(parameters)

    def to_transform(self, parameters: Tensor) -> AffineTransform:
        return AffineTransform(parameters)

    def compute_min_jacobian(self, parameters: Tensor) -> float:
        return float(parameters.det())

    def update_parameters(self, parameters: Tensor, step: Tensor) -> Tensor:
        return parameters @ torch.linalg.matrix_exp(torch.tensordot(step, self._generators, 1))

    def remove_folding(self, parameters: Tensor, min_jacobian: float) -> Tensor:
        return parameters

    def apply_jacobian(self, step: Tensor) -> Tensor:
        return torch.tensordot(step, self._jacobian, 1)

    def apply_jacobian_transpose(self, cell_gradient: Tensor) -> Tensor:
        return cell_gradient.flatten(-1 - self.grid.dim) @ self._jacobian.flatten(1).T

    def project_hessian_diagonal(self, cell_hessians: Tensor) -> Tensor:
        return (self._jacobian[:, :, None] * cell_hessians * self._jacobian[:, None]).flatten(1).sum(1)


def get_matrix(transform: Transform) -> Tensor:
    """The homogeneous matrix of a previous stage's transform, which must be linear."""
    affine = transform.as_affine()
    if affine is None:
        raise InputError("a rigid, affine or B-spline stage cannot follow a deformable one")
    return affine.matrix


def _build_generators(grid: Grid, is_rigid: bool) -> Tensor:
    """Infinitesimal rotations or linear maps along the grid's axes and about its centre, then translations."""
    axes, identity = grid.direction.T, np.eye(grid.dim)
    if is_rigid:
        linear = [np.outer(a, b) - np.outer(b, a) for a, b in combinations(axes, 2)]
    else:
        linear = [np.outer(a, b) for a, b in product(axes, repeat=2)]
    rows = [np.column_stack([matrix, -matrix @ grid.centre]) for matrix in linear]
    rows += [np.column_stack([0 * identity, axis]) for axis in axes]
    return torch.nn.functional.pad(torch.from_numpy(np.stack(rows)), (0, 0, 0, 1))
