"""Transforms given by a lattice of displacements, and their inverses."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import SimpleITK as sitk
import torch
from torch import Tensor

from voxbook.base.dispatch import with_kernels
from voxbook.base.errors import InputError, emit_warning
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.fields import as_volumes, compute_min_determinants
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import create_sitk_image
from voxbook.geometry.inversion_kernels import invert_linear
from voxbook.geometry.sampling import sample_at
from voxbook.geometry.sampling_kernels import invert_cubic
from voxbook.geometry.separable import SeparableField, multiply_axes
from voxbook.geometry.splines import build_cubic_basis
from voxbook.geometry.transforms import CompositeTransform, Transform, compute_determinant

_INVERSE_TOLERANCE = 1e-6  # of a knot spacing
_BORDER_TOLERANCE = 1e-9  # of a knot spacing, so that rounding does not push a point on the border outside


class FoldingWarning(UserWarning):
    """A transform that folds was inverted."""


@dataclass(frozen=True, eq=False)
class FreeFormTransform(Transform):
    """`T(x) = x + u(x)`, where u is a spline on a lattice and, as in ITK, zero outside the spline's domain.

    Attributes:
        coefficients: `(dim, *knots.shape)` displacements in mm, components `(x, y, z)` in the physical frame.
        knots: Where the coefficients lie.
        degree: 3 for a cubic B-spline, whose domain ends one knot inside the lattice; 1 for a displacement field,
            whose domain ends half a voxel outside it.
    """

    coefficients: Tensor
    knots: Grid
    degree: int = 3

    @classmethod
    def tabulate(cls, transform: Transform, grid: Grid) -> "FreeFormTransform":
        """Any transform as a displacement field, which is exact at the grid's voxels and linear between them."""
        if transform.dim != grid.dim:
            raise InputError(f"the transform is {transform.dim}D but the grid is {grid.dim}D")
        return cls(transform.displacement(grid).movedim(-1, 0).contiguous(), grid, degree=1)

    def __repr__(self) -> str:
        largest = float(self.coefficients.detach().abs().max())
        return f"FreeFormTransform(degree={self.degree}, knots={self.knots.shape}, coefficients up to {largest:.3g} mm)"

    @property
    def dim(self) -> int:
        return self.knots.dim

    @property
    def tensors(self) -> tuple[Tensor]:
        return (self.coefficients,)

    @property
    def inset(self) -> float:
        """The domain spans the indices `inset` to `size - 1 - inset`."""
        return 1.0 if self.degree == 3 else -0.5

    def contains(self, points: Tensor) -> Tensor:
        """Which points `(..., dim)` lie in the domain."""
        half = points.new_tensor((self.knots.size - 1) / 2)
        return ((map_points(self.knots.to_index, points) - half).abs() <= half - self.inset + _BORDER_TOLERANCE).all(-1)

    def map_extended(self, points: Tensor) -> Tensor:
        """`x + u(x)` with u extrapolated beyond the domain instead of zero."""
        index = map_points(self.knots.to_index, points)
        coefficients = self.coefficients if self.coefficients.requires_grad else self._float64_coefficients
        return points + sample_at(coefficients.to(points), index, self.degree).movedim(0, -1)

    @cached_property
    def _float64_coefficients(self) -> Tensor:
        """A dense field is large and is evaluated slab by slab, so it is converted only once."""
        return self.coefficients.double()

    def _map(self, points: Tensor) -> Tensor:
        return torch.where(self.contains(points)[..., None], self.map_extended(points), points)

    @cached_property
    def _has_folding(self) -> bool:
        return self.min_jacobian() <= 0

    def has_folding(self) -> bool:
        return self._has_folding

    def find_outside_points(self, points: Tensor) -> Tensor:
        return ~self.contains(points)

    def inverse(self) -> "InverseFreeForm":
        if self.has_folding():
            emit_warning("the transform folds, so its inverse is wrong near the folds", FoldingWarning)
        return InverseFreeForm(self)

    def evaluate_bases(self, grid: Grid, derivative: int = 0) -> list[Tensor] | None:
        """Per array axis, the cubic basis at a grid's voxels (or its derivative per mm), if the grid is aligned."""
        to_knots = self.knots.to_index @ grid.to_world
        steps = np.diag(to_knots)[:-1]
        if self.degree != 3 or np.abs(to_knots[:-1, :-1] - np.diag(steps)).max() > 1e-9:
            return None
        bases = []
        for axis in reversed(range(self.dim)):
            knots = int(self.knots.size[axis])
            position = torch.arange(grid.size[axis]).to(self.coefficients) * steps[axis] + to_knots[axis, -1]
            inside = (position - (knots - 1) / 2).abs() <= (knots - 1) / 2 - self.inset + _BORDER_TOLERANCE
            basis = build_cubic_basis(position, knots, derivative) / self.knots.spacing[axis] ** derivative
            bases.append(basis * inside[:, None])
        return bases

    def to_separable(self, grid: Grid) -> SeparableField | None:
        bases = self.evaluate_bases(grid)
        if bases is None:
            return None
        return SeparableField.from_grid(grid, self.coefficients.device).add(self.coefficients, bases)

    def to_field(self, grid: Grid) -> tuple[Tensor, Tensor] | None:
        is_stored = self.degree == 1 and self.knots.matches(grid)
        return (torch.eye(self.dim + 1, dtype=torch.float64), self.coefficients) if is_stored else None

    def min_jacobian(self, samples_per_span: int = 3) -> float:
        """The smallest `det ∇T` over a lattice that spans a cubic spline's domain, or at the corners of a field's
        cells."""
        if self.degree == 1:
            return float(compute_min_determinants(self.coefficients.detach().float(), self.knots).min())
        grid = self.knots.window(1, 1 / samples_per_span, (self.knots.size - 3) * samples_per_span + 1)
        values, derivatives = self.evaluate_bases(grid), self.evaluate_bases(grid, derivative=1)
        assert values is not None and derivatives is not None
        along_axes = torch.from_numpy(np.linalg.inv(self.knots.direction)).to(self.coefficients)
        coefficients = torch.tensordot(along_axes, self.coefficients.detach(), 1).float()
        columns = []
        for axis in range(self.dim):
            bases = [
                (derivatives if other == self.dim - 1 - axis else values)[other].float() for other in range(self.dim)
            ]
            columns.append(multiply_axes(coefficients, bases))
            columns[-1][axis] += 1
        return float(compute_determinant(columns).min())

    def to_sitk(self) -> sitk.Transform:
        components = self.coefficients.double().numpy(force=True)
        if self.degree == 3:
            return sitk.BSplineTransform([create_sitk_image(component, self.knots) for component in components], 3)
        return sitk.DisplacementFieldTransform(create_sitk_image(np.moveaxis(components, 0, -1), self.knots))


@dataclass(frozen=True, eq=False)
class InverseFreeForm(Transform):
    """The inverse of a free-form transform, solved at each point that it is asked for.

    Outside the domain it is the identity, as the forward transform is, unless `is_extended` continues it smoothly.
    """

    forward: FreeFormTransform
    is_extended: bool = False

    @property
    def dim(self) -> int:
        return self.forward.dim

    def inverse(self) -> FreeFormTransform:
        return self.forward

    def has_folding(self) -> bool:
        return self.forward.has_folding()

    def find_outside_points(self, points: Tensor) -> Tensor:
        return ~self.forward.contains(self(points))

    def _map(self, points: Tensor) -> Tensor:
        with torch.no_grad():
            solved = invert_points(self.forward, points.reshape(-1, self.dim)).view_as(points)
        if torch.is_grad_enabled() and (points.requires_grad or self.forward.coefficients.requires_grad):
            solved = solved - _compute_newton_step(self.forward, solved, self.forward.map_extended(solved) - points)
        if self.is_extended:
            return solved
        is_outside = ~self.forward.contains(solved) & ~self.forward.contains(points)
        return torch.where(is_outside[..., None], points, solved)

    def to_sitk(self) -> sitk.Transform:
        """ITK has no inverse B-spline, so this is a displacement field over the image of the forward domain."""
        knots, inset = self.forward.knots, self.forward.inset
        samples_per_span = 8 if self.forward.degree == 3 else 1  # keeps linear interpolation within about 0.02 mm
        overhang = float(self.forward.coefficients.detach().norm(dim=0).max()) / knots.spacing
        size = np.ceil((knots.size - 1 - 2 * inset + 2 * overhang) * samples_per_span).astype(int) + 1
        grid = knots.window(inset - overhang, 1 / samples_per_span, size)
        with torch.no_grad():
            return FreeFormTransform.tabulate(replace(self, is_extended=True), grid).to_sitk()


def _compute_newton_step(transform: FreeFormTransform, points: Tensor, residual: Tensor) -> Tensor:
    """`∇T⁻¹ residual`, with ∇T by forward differences and held constant."""
    step = 1e-6 * float(transform.knots.spacing.min())
    with torch.no_grad():
        shifted = points[..., None, :] + step * torch.eye(transform.dim).to(points)
        jacobian = (transform.map_extended(shifted) - transform.map_extended(points)[..., None, :]).mT / step
    return torch.linalg.solve_ex(jacobian, residual[..., None])[0][..., 0].nan_to_num(0, 0, 0)


def _invert_points_on_cpu(transform: FreeFormTransform, targets: Tensor) -> Tensor:
    """The kernel converges for nearly all points, and the definition solves the others."""
    knots, coefficients = transform.knots, transform.coefficients.detach()
    to_index, index = np.ascontiguousarray(knots.to_index[:-1, :-1]), map_points(knots.to_index, targets.detach())
    out, has_converged = torch.empty_like(index), torch.empty(len(index), dtype=torch.bool)
    arguments = index.numpy(), _INVERSE_TOLERANCE, out.numpy(), has_converged.numpy()
    thread_count = choose_thread_count(10 * len(index))
    if transform.degree == 1:
        launch_kernel(invert_linear, thread_count, as_volumes(coefficients, knots.dim), to_index, *arguments)
    else:
        in_indices = torch.tensordot(torch.from_numpy(to_index), coefficients.double(), 1)
        launch_kernel(invert_cubic, thread_count, as_volumes(in_indices, knots.dim), *arguments)
        out = index - out
    points = map_points(knots.to_world, out)
    if not has_converged.all():
        points[~has_converged] = _invert_points_iteratively(transform, targets[~has_converged])
    return points


def _invert_points_iteratively(transform: FreeFormTransform, targets: Tensor) -> Tensor:
    """Solve `T(x) = target` for `(n, dim)` points, by fixed-point iteration and then by Newton's method."""
    fixed_point_iterations, newton_iterations = 8, 40
    tolerance = _INVERSE_TOLERANCE * float(transform.knots.spacing.min())
    solution, active = targets.clone(), torch.arange(len(targets), device=targets.device)
    residual, step_size = transform.map_extended(solution) - targets, torch.ones_like(targets[:, :1])
    for iteration in range(fixed_point_iterations + newton_iterations):
        is_active = residual.norm(dim=-1) > tolerance
        active, residual, step_size = active[is_active], residual[is_active], step_size[is_active]
        if not len(active):
            break
        if iteration == fixed_point_iterations:
            step_size = torch.ones_like(step_size)
        points = solution[active]
        step = residual if iteration < fixed_point_iterations else _compute_newton_step(transform, points, residual)
        trial = points - step_size * step
        trial_residual = transform.map_extended(trial) - targets[active]
        is_better = (trial_residual.norm(dim=-1) < residual.norm(dim=-1))[:, None]
        solution[active], residual = (
            torch.where(is_better, trial, points),
            torch.where(is_better, trial_residual, residual),
        )
        step_size = torch.where(is_better, (2 * step_size).clamp(max=1), step_size / 2)
    return solution


invert_points = with_kernels(lambda transform, _: min(transform.knots.shape) > 1, cpu=_invert_points_on_cpu)(
    _invert_points_iteratively
)


def build_continuous_inverse(transform: Transform) -> Transform:
    """The inverse without the jump at the edge of a spline's domain, which a sampled field would spread inwards."""
    parts = CompositeTransform([transform]).inverse().parts
    return CompositeTransform([replace(p, is_extended=True) if isinstance(p, InverseFreeForm) else p for p in parts])
