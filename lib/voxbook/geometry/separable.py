"""Vector fields that are tensor products of one small basis per axis.

Affine maps and B-splines on a grid are both of this kind, so one warp serves every model and no dense field of
coordinates need be stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.filters import pad_replicate
from voxbook.geometry.grid import Grid, map_points


def multiply_axis(values: Tensor, matrix: Tensor, axis: int) -> Tensor:
    """Multiply one axis (counted from the end, so negative) by a `(new length, old length)` matrix."""
    if axis == -1:
        return values @ matrix.T
    before, after = values.shape[:axis], values.shape[axis + 1 :]
    return (matrix @ values.reshape(-1, values.shape[axis], prod(after))).view(*before, len(matrix), *after)


def multiply_axes(values: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each of the last axes by its own matrix."""
    for axis in range(-1, -len(matrices) - 1, -1):
        values = multiply_axis(values, matrices[axis].to(values.dtype), axis)
    return values


@dataclass(frozen=True)
class SeparableField:
    """`field[c, z, y, x] = Σ coefficients[c, k, j, i] · bases[0][z, k] · bases[1][y, j] · bases[2][x, i]`.

    The first two columns of each basis are 1 and the voxel index, so an affine map of the field is again such a field.
    """

    coefficients: Tensor
    bases: tuple[Tensor, ...]

    @classmethod
    def from_grid(cls, grid: Grid, device: torch.device) -> "SeparableField":
        """The voxel centres of a grid, in mm."""
        coefficients = torch.zeros(grid.dim, *[2] * grid.dim, dtype=torch.float64, device=device)
        for axis in range(grid.dim):
            coefficients[(axis, *(int(other == axis) for other in reversed(range(grid.dim))))] = 1
        indices = [torch.arange(length, dtype=torch.float64, device=device) for length in grid.shape]
        bases = tuple(torch.stack([torch.ones_like(index), index], 1) for index in indices)
        return cls(coefficients, bases).apply_matrix(grid.to_world)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(basis) for basis in self.bases)

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.coefficients,)

    @property
    def linear(self) -> Tensor:
        """The `(components, dim)` derivatives along the index axes `(x, y, z)` of the field's affine part."""
        dim = len(self.bases)
        corners = np.eye(dim, dtype=int)[::-1].tolist()
        return torch.stack([self.coefficients.movedim(0, -1)[tuple(corner)] for corner in corners], 1)

    def apply_matrix(self, matrix: Tensor | np.ndarray) -> "SeparableField":
        """The field after a homogeneous matrix is applied to each of its vectors."""
        matrix = torch.as_tensor(matrix).to(self.coefficients)
        flat = matrix[:-1, :-1] @ self.coefficients.flatten(1)
        flat[:, 0] += matrix[:-1, -1]
        return SeparableField(flat.view_as(self.coefficients), self.bases)

    def add(self, coefficients: Tensor, bases: Sequence[Tensor]) -> "SeparableField":
        """The sum of this field and another tensor product on the same grid."""
        own, other = self.coefficients.shape[1:], coefficients.shape[1:]
        total = self.coefficients.new_zeros(len(coefficients), *(a + b for a, b in zip(own, other, strict=True)))
        total[tuple(map(slice, self.coefficients.shape))] = self.coefficients
        total[tuple(slice(start, None) for start in (0, *own))] = coefficients
        return SeparableField(total, tuple(torch.cat(pair, 1) for pair in zip(self.bases, bases, strict=True)))

    def select(self, indices: Sequence[Tensor | slice]) -> "SeparableField":
        """The field on the lattice of these voxel `indices` per array axis."""
        return SeparableField(self.coefficients, tuple(b[index] for b, index in zip(self.bases, indices, strict=True)))

    def pad(self, margin: int) -> "SeparableField":
        """The field with its border values repeated `margin` times on every side."""
        device = self.coefficients.device
        return self.select([torch.arange(-margin, n + margin, device=device).clamp(0, n - 1) for n in self.shape])

    def to_dense(self, dtype: torch.dtype = torch.float64) -> Tensor:
        """Every vector: `(*shape, components)`."""
        return multiply_axes(self.coefficients.to(dtype), self.bases).movedim(0, -1)


@dataclass(frozen=True)
class DenseField:
    """Any vector field, as `(*shape, components)`. It has the methods of `SeparableField` that a warp needs."""

    vectors: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.vectors.shape[:-1])

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.vectors,)

    def apply_matrix(self, matrix: Tensor | np.ndarray) -> "DenseField":
        return DenseField(map_points(matrix, self.vectors))

    def pad(self, margin: int) -> "DenseField":
        return DenseField(pad_replicate(self.vectors.movedim(-1, 0), len(self.shape), margin).movedim(0, -1))

    def to_dense(self, dtype: torch.dtype = torch.float64) -> Tensor:
        return self.vectors.to(dtype)


PointField = SeparableField | DenseField
