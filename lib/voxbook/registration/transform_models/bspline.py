"""A cubic B-spline deformation under a given affine transform."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import SeparableField, multiply_axes
from voxbook.geometry.transforms import CompositeTransform, Transform
from voxbook.registration.transform_models.bending import BendingEigenbasis, BendingEnergy
from voxbook.registration.transform_models.cells import Cells
from voxbook.registration.transform_models.linear import get_matrix

_CELLS_PER_MODE = 1.7  # about two per knot span, which resolves the spline's highest frequency
_VOXELS_PER_MODE = 3  # a coarse level keeps only the modes that it resolves
_BENDING_LENGTH = 4  # voxels, so that a stiffness of 1 suits a deformed pair on any level


class BSplineModel:
    """`T(x) = A(x + u(x))` with a given affine A and a cubic B-spline u. The parameters are u's modal amplitudes.

    B-splines are not closed under composition, so a step is added, which is composition to first order.
    """

    name, composes_initial = "bspline", True

    def __init__(self, grid: Grid, affine: Tensor, modes: BendingEigenbasis) -> None:
        self.grid, self.affine, self.modes = grid, affine, modes
        self.cells = Cells.build(_CELLS_PER_MODE * np.array(modes.shape), grid, affine.device)
        self._voxels, self._voxel_bases = SeparableField.from_grid(grid, affine.device), modes.evaluate_modes(grid)
        self._cell_bases = modes.evaluate_modes(self.cells.grid)
        self._transposed_cell_bases = [basis.T.contiguous() for basis in self._cell_bases]

    @classmethod
    def build(cls, modes: BendingEigenbasis, grid: Grid, initial: Transform, is_finest: bool) -> "BSplineModel":
        """With `modes` bound, this is a `ModelBuilder`."""
        kept = modes if is_finest else modes.truncate([max(4, length // _VOXELS_PER_MODE) for length in grid.shape])
        return cls(grid, get_matrix(initial), kept)

    @cached_property
    def regularizer(self) -> BendingEnergy:
        return BendingEnergy(self.modes, _BENDING_LENGTH * self.grid.voxel)

    def upsample_parameters(self, coarser: Tensor | None, initial: Transform) -> Tensor:
        """The modes that the coarser level lacked start at zero."""
        if coarser is None:
            return self.affine.new_zeros(self.grid.dim, *self.modes.shape)
        lengths = zip(self.modes.shape[::-1], coarser.shape[::-1], strict=False)
        return torch.nn.functional.pad(coarser, [width for new, old in lengths for width in (0, new - old)])

    def transform_points(self, parameters: Tensor) -> SeparableField:
        return self._voxels.add(parameters, self._voxel_bases).apply_matrix(self.affine)

    def update_parameters(self, parameters: Tensor, step: Tensor) -> Tensor:
        return parameters + step

    def to_transform(self, parameters: Tensor) -> CompositeTransform:
        return CompositeTransform(self.modes.split_affine(self.affine, parameters))

    def compute_min_jacobian(self, parameters: Tensor) -> float:
        return self.modes.to_spline(parameters).min_jacobian()

    def remove_folding(self, parameters: Tensor, min_jacobian: float) -> Tensor:
        return parameters

    def apply_jacobian(self, step: Tensor) -> Tensor:
        return multiply_axes(step, self._cell_bases)

    def apply_jacobian_transpose(self, cell_gradient: Tensor) -> Tensor:
        return multiply_axes(cell_gradient, self._transposed_cell_bases)

    def project_hessian_diagonal(self, cell_hessians: Tensor) -> Tensor:
        squares = [basis.square() for basis in self._transposed_cell_bases]
        return multiply_axes(cell_hessians.diagonal().movedim(-1, 0), squares)

    def with_grid(self, grid: Grid) -> "BSplineModel":
        return self if grid is self.grid else BSplineModel(grid, self.affine, self.modes)

    def with_initial(self, initial: Transform) -> "BSplineModel":
        return BSplineModel(self.grid, get_matrix(initial), self.modes)
