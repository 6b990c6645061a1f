"""Maps from fixed points to moving points, in mm: `warped(x) = moving(T(x))`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import as_tensor
from voxbook.geometry.separable import SeparableField, multiply_axes, multiply_axis

_CACHED_VOXELS = 2**17  # whose nine derivatives fit in a processor's cache


def compute_determinant(columns: Sequence[Tensor]) -> Tensor:
    """Of 2 × 2 or 3 × 3 matrices, given as columns `(dim, ...)`."""
    x, y, *z = columns
    if not z:
        return x[0] * y[1] - x[1] * y[0]
    first, second, third = ((x[i] * y[j] - x[j] * y[i]) * z[0][k] for i, j, k in ((1, 2, 0), (2, 0, 1), (0, 1, 2)))
    return first + second + third


class Transform(ABC):
    """A map of physical points. Calling it on points `(..., dim)` gives float64 points of the same shape."""

    @property
    @abstractmethod
    def dim(self) -> int: ...

    @abstractmethod
    def _map(self, points: Tensor) -> Tensor: ...

    @abstractmethod
    def inverse(self) -> "Transform":
        """The map from moving points to fixed points."""

    @abstractmethod
    def to_sitk(self) -> sitk.Transform:
        """The same map as a SimpleITK transform."""

    def __call__(self, points: Tensor | np.ndarray | Sequence[float] | Sequence[Sequence[float]]) -> Tensor:
        points = (points if isinstance(points, Tensor) else as_tensor(np.asarray(points))).double()
        if points.shape[-1] != self.dim:
            raise InputError(f"a {self.dim}D transform cannot map {points.shape[-1]}D points")
        return self._map(points)

    def _repr_html_(self) -> str:
        from voxbook.visualization.notebook import format_html

        return format_html(self)

    def then(self, *others: "Transform") -> "CompositeTransform":
        """The chain that takes a point through this transform first. From A to B, then from B to C, is from A to C."""
        return CompositeTransform([*reversed(others), self])

    def as_affine(self) -> "AffineTransform | None":
        """The same map as one matrix, if it has no deformation."""
        return None

    def has_folding(self) -> bool:
        """Whether a deformation in it has a non-positive Jacobian determinant, so that it has no true inverse."""
        return False

    def find_outside_points(self, points: Tensor) -> Tensor:
        """Which float64 points `(..., dim)` lie outside the domain of a deformation, which then does not move them."""
        return points.new_zeros(points.shape[:-1], dtype=torch.bool)

    def nearest_affine(self, grid: Grid) -> "AffineTransform":
        """The affine map that is nearest over a grid, by least squares."""
        points = grid.lattice(8).points().view(-1, grid.dim)
        source, target = points.numpy(), self(points).numpy(force=True)
        if not np.isfinite(target).all():
            raise InputError("the transform has values that are not finite")
        linear = np.linalg.lstsq(source - source.mean(0), target - target.mean(0), rcond=None)[0].T
        return AffineTransform.from_point_pair(source.mean(0), target.mean(0), linear)

    @torch.no_grad()
    def inverse_residual(self, fixed: Grid, moving: Grid | None = None) -> float:
        """The maximum `|T⁻¹(T(x)) - x|` in mm, over the points of a lattice in `fixed` that map inside `moving`."""
        points = fixed.lattice(24).points()
        mapped = self(points)
        residuals = (self.inverse()(mapped) - points).norm(dim=-1)
        return float(
            (residuals if moving is None else residuals * moving.holds(map_points(moving.to_index, mapped))).max()
        )

    def to_separable(self, grid: Grid) -> SeparableField | None:
        """T at every voxel centre as a separable field, if it has that form on this grid."""
        return None

    def to_field(self, grid: Grid) -> tuple[Tensor, Tensor] | None:
        """The matrix A and the field u `(dim, *grid.shape)` of `T(x) = A(x + u(x))`, if T stores u on this grid."""
        return None

    def map_slabs(self, grid: Grid, device: torch.device | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """For each of `grid.slabs()`, its voxel centres x and T(x), on `device` or else on that of a stored field."""
        stored, first = self.to_field(grid), 0
        for slab in grid.slabs():
            points = slab.points().to(device if device or stored is None else stored[1].device)
            if stored is None:
                yield points, self(points)
            else:
                yield (
                    points,
                    map_points(stored[0], points + stored[1][:, first : first + len(points)].movedim(0, -1).to(points)),
                )
            first += len(points)

    def displacement(self, grid: Grid, dtype: torch.dtype = torch.float64) -> Tensor:
        """`T(x) - x` at every voxel centre: `(*grid.shape, dim)` in mm, components `(x, y, z)`."""
        field = self.to_separable(grid)
        if field is None:
            return torch.cat([(mapped - points).to(dtype) for points, mapped in self.map_slabs(grid)])
        identity = SeparableField.from_grid(grid, field.coefficients.device)
        return field.add(-identity.coefficients, identity.bases).to_dense(dtype)

    def jacobian(self, grid: Grid) -> Tensor:
        """`det ∇T` at every voxel centre, by central differences: `(*grid.shape)` in float32.

        It is the factor by which a small volume grows from the fixed image to the moving one. At 0 space folds.
        """
        if self.dim != grid.dim:
            raise InputError(f"the transform is {self.dim}D but the grid is {grid.dim}D")
        field = self.to_separable(grid)
        if (stored := self.to_field(grid)) is not None:
            derivatives = list(torch.gradient(stored[1].float(), dim=list(range(grid.dim, 0, -1))))
            for derivative, edge in zip(derivatives, grid.to_world[:-1, :-1].T, strict=True):
                derivative += derivative.new_tensor(edge).view(-1, *[1] * grid.dim)
            return compute_determinant(derivatives) * (stored[0].det().float() / float(np.linalg.det(grid.to_world)))
        if field is None:
            points = torch.cat([mapped for _, mapped in self.map_slabs(grid)]).movedim(-1, 0)
            columns = [derivative.float() for derivative in torch.gradient(points, dim=list(range(grid.dim, 0, -1)))]
            return compute_determinant(columns) / float(np.linalg.det(grid.to_world))
        derivatives, slabs = [torch.gradient(basis, dim=0)[0] for basis in field.bases], []
        for rows in torch.arange(grid.shape[0]).split(max(1, _CACHED_VOXELS * grid.shape[0] // grid.voxels)):
            columns = []
            for axis in reversed(range(grid.dim)):
                first, *others = (derivatives[i] if i == axis else basis for i, basis in enumerate(field.bases))
                columns.append(multiply_axes(multiply_axis(field.coefficients, first[rows], -grid.dim).float(), others))
            slabs.append(compute_determinant(columns))
        return torch.cat(slabs) / float(np.linalg.det(grid.to_world))


@dataclass(frozen=True, eq=False)
class AffineTransform(Transform):
    """`T(x) = A x + t`, held as a homogeneous float64 matrix `(dim + 1, dim + 1)`."""

    matrix: Tensor

    def __post_init__(self) -> None:
        object.__setattr__(self, "matrix", torch.as_tensor(self.matrix, dtype=torch.float64))

    @classmethod
    def from_point_pair(cls, source: np.ndarray, target: np.ndarray, linear: np.ndarray) -> "AffineTransform":
        """The map with this linear part that takes the point `source` to `target`."""
        matrix = np.eye(len(linear) + 1)
        matrix[:-1] = np.column_stack([linear, target - linear @ source])
        return cls(torch.from_numpy(matrix))

    def __repr__(self) -> str:
        return f"AffineTransform({(self.matrix.numpy(force=True).round(4) + 0).tolist()})"

    @property
    def dim(self) -> int:
        return len(self.matrix) - 1

    def as_affine(self) -> "AffineTransform":
        return self

    def _map(self, points: Tensor) -> Tensor:
        return map_points(self.matrix, points)

    def inverse(self) -> "AffineTransform":
        inverse, singular = torch.linalg.inv_ex(self.matrix)
        if singular:
            raise InputError("the affine transform is singular and has no inverse")
        return AffineTransform(inverse)

    def to_separable(self, grid: Grid) -> SeparableField:
        return SeparableField.from_grid(grid, self.matrix.device).apply_matrix(self.matrix)

    def to_sitk(self) -> sitk.AffineTransform:
        matrix = self.matrix.numpy(force=True)
        return sitk.AffineTransform(matrix[:-1, :-1].ravel().tolist(), matrix[:-1, -1].tolist())


@dataclass(frozen=True, eq=False)
class CompositeTransform(Transform):
    """A chain in ITK's order, the last applied first: `[A, B]` is `A(B(x))`."""

    parts: Sequence[Transform]

    def __post_init__(self) -> None:
        if len({part.dim for part in self.parts}) != 1:
            raise InputError("a chain needs at least one transform, and cannot mix 2D and 3D ones")
        flat = [part.parts if isinstance(part, CompositeTransform) else [part] for part in self.parts]
        object.__setattr__(self, "parts", tuple(part for parts in flat for part in parts))

    @property
    def dim(self) -> int:
        return self.parts[0].dim

    def _map(self, points: Tensor) -> Tensor:
        for part in reversed(self.parts):
            points = part(points)
        return points

    def as_affine(self) -> AffineTransform | None:
        matrices = [part.matrix for part in self.parts if isinstance(part, AffineTransform)]
        return (
            AffineTransform(reduce(lambda left, right: left @ right.to(left), matrices))
            if len(matrices) == len(self.parts)
            else None
        )

    def has_folding(self) -> bool:
        return any(part.has_folding() for part in self.parts)

    def find_outside_points(self, points: Tensor) -> Tensor:
        is_outside = super().find_outside_points(points)
        for part in reversed(self.parts):
            is_outside, points = is_outside | part.find_outside_points(points), part(points)
        return is_outside

    def inverse(self) -> "CompositeTransform":
        return CompositeTransform([part.inverse() for part in reversed(self.parts)])

    def to_separable(self, grid: Grid) -> SeparableField | None:
        field = self.parts[-1].to_separable(grid)
        for part in reversed(self.parts[:-1]):
            if field is None or not isinstance(part, AffineTransform):
                return None
            field = field.apply_matrix(part.matrix)
        return field

    def to_field(self, grid: Grid) -> tuple[Tensor, Tensor] | None:
        *outer, inner = self.parts
        stored = inner.to_field(grid)
        if stored is None or not outer:
            return stored
        affine = CompositeTransform(outer).as_affine()
        return None if affine is None else (affine.matrix @ stored[0].to(affine.matrix), stored[1])

    def to_sitk(self) -> sitk.CompositeTransform:
        return sitk.CompositeTransform([part.to_sitk() for part in self.parts])
