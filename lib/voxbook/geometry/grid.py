"""The positions of voxels in physical space."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from voxbook.base.errors import InputError

_SLAB_VOXELS = 2**18


def map_points(matrix: Tensor | np.ndarray, points: Tensor) -> Tensor:
    """Apply a homogeneous `(dim + 1, dim + 1)` matrix to points `(..., dim)`."""
    matrix = torch.as_tensor(matrix).to(points)
    return points @ matrix[:-1, :-1].T + matrix[:-1, -1]


@dataclass(frozen=True, eq=False)
class NiftiGeometry:
    """The spatial part of a NIfTI header, which tools read in different ways. Matrices map voxel indices to LPS mm.

    Attributes:
        size: The file's spatial axis lengths `(x, y, z)`, including any of length 1.
        fields: The raw qform, sform, codes, `pixdim` and units, which an image on this grid is written with.
        nibabel_to_world: As nibabel, FSL and FreeSurfer place the voxels.
        itk_to_world: As ITK and ANTs place them, or None if they refuse the file.
    """

    size: tuple[int, ...]
    fields: Mapping[str, np.ndarray]
    nibabel_to_world: np.ndarray
    itk_to_world: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Grid:
    """A lattice of voxel centres in ITK's physical frame (LPS, millimetres).

    Attributes:
        shape: Voxels per array axis, `[z, y, x]`.
        to_world: Homogeneous matrix from a voxel index `(x, y, z)` to a point `(x, y, z)`.
        placement: For a 2D grid that was read as one slice of a volume, that volume's own `to_world`.
        nifti: For a grid that was read from a NIfTI header, that header's geometry.
    """

    shape: tuple[int, ...]
    to_world: np.ndarray
    placement: np.ndarray | None = None
    nifti: NiftiGeometry | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not np.isfinite(self.to_world).all() or np.linalg.matrix_rank(self.to_world[:-1, :-1]) < self.dim:
            raise InputError("the header's spacing, origin or direction is zero, not finite or singular")

    @classmethod
    def of(
        cls,
        shape: Sequence[int],
        spacing: ArrayLike = 1.0,
        origin: ArrayLike = 0.0,
        direction: ArrayLike | None = None,
    ) -> "Grid":
        """Build a grid from an array's shape `[z, y, x]` and ITK's spacing, origin and direction in `(x, y, z)`."""
        dim = len(shape)
        axes = np.eye(dim) if direction is None else np.reshape(direction, (dim, dim))
        to_world = np.eye(dim + 1)
        to_world[:-1, :-1] = axes * np.asarray(spacing)
        to_world[:-1, -1] = origin
        return cls(tuple(int(length) for length in shape), to_world)

    @property
    def dim(self) -> int:
        return len(self.shape)

    @property
    def voxels(self) -> int:
        return prod(self.shape)

    @property
    def size(self) -> np.ndarray:
        """Voxels along `(x, y, z)`."""
        return np.array(self.shape[::-1])

    @cached_property
    def spacing(self) -> np.ndarray:
        return np.linalg.norm(self.to_world[:-1, :-1], axis=0)

    @property
    def voxel(self) -> float:
        """The side, in mm, of a cube as large as one voxel."""
        return float(self.spacing.prod() ** (1 / self.dim))

    @property
    def origin(self) -> np.ndarray:
        return self.to_world[:-1, -1]

    @property
    def direction(self) -> np.ndarray:
        """Unit vectors of the x, y and z index axes, as columns."""
        return self.to_world[:-1, :-1] / self.spacing

    @property
    def extent(self) -> np.ndarray:
        """Length of the field of view along `(x, y, z)`, border to border, in mm."""
        return self.size * self.spacing

    @property
    def centre(self) -> np.ndarray:
        return self.to_world[:-1] @ np.append((self.size - 1) / 2, 1)

    @cached_property
    def to_index(self) -> np.ndarray:
        return np.linalg.inv(self.to_world)

    def points(self) -> Tensor:
        """Every voxel centre: `(*shape, dim)` in mm, float64."""
        axes = [torch.arange(length, dtype=torch.float64) for length in self.shape]
        return map_points(self.to_world, torch.stack(torch.meshgrid(*axes, indexing="ij")[::-1], -1))

    def holds(self, index: Tensor) -> Tensor:
        """Which continuous indices `(..., dim)` lie within the half-voxel border, by ITK's rule."""
        return ((index >= -0.5) & (index < index.new_tensor(self.size) - 0.5)).all(-1)

    def window(self, start: ArrayLike, step: ArrayLike, size: ArrayLike) -> "Grid":
        """The grid whose voxel i lies at this one's index `start + step * i`. All three are in `(x, y, z)`."""
        inner = Grid.of(np.broadcast_to(size, self.dim)[::-1].tolist(), step, start)
        return Grid(inner.shape, self.to_world @ inner.to_world)

    def lattice(self, count: int) -> "Grid":
        """`count` points along each axis, from the first voxel to the last."""
        return self.window(0, (self.size - 1) / (count - 1), count)

    def slabs(self) -> Iterator["Grid"]:
        """The grid in parts along its first array axis, each small enough that its coordinates take little memory."""
        thickness = max(1, _SLAB_VOXELS // prod(self.shape[1:]))
        for first in range(0, self.shape[0], thickness):
            size = [*self.size[:-1], min(thickness, self.shape[0] - first)]
            yield self.window([0] * (self.dim - 1) + [first], 1, size)

    def pooled(self, factors: ArrayLike) -> "Grid":
        """The centres of blocks of `factors` voxels `(x, y, z)`. The last block of an axis may overhang."""
        factors = np.asarray(factors)
        return self.window((factors - 1) / 2, factors, -(-self.size // factors))

    def matches(self, other: "Grid") -> bool:
        """Whether both have the same voxels, to the precision of a float32 header."""
        return self.shape == other.shape and np.allclose(
            self.to_index @ other.to_world, np.eye(self.dim + 1), atol=1e-4, rtol=0
        )

    def shares_voxels(self, other: "Grid") -> bool:
        """Like `matches`, but also true if the two files agree in their qform or their sform alone.

        A mask keeps only the form that its editor read, so it need not match the form that its image is placed by.
        """
        first, second = (
            [grid, Grid(grid.shape, grid.nifti.nibabel_to_world)] if grid.nifti and grid.dim == 3 else [grid]
            for grid in (self, other)
        )
        return any(one.matches(another) for one in first for another in second)

    def to_volume(self) -> "Grid":
        """A 2D grid as a volume of one slice, at its `placement` or else at z = 0."""
        to_world = np.eye(4)
        to_world[np.ix_([0, 1, 3], [0, 1, 3])] = self.to_world
        return Grid((1, *self.shape), to_world if self.placement is None else self.placement)
