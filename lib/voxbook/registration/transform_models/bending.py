"""The bending energy of a cubic B-spline, and the basis in which it is nearly diagonal."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import multiply_axes, multiply_axis
from voxbook.geometry.splines import build_cubic_basis, build_knot_grid
from voxbook.geometry.transforms import AffineTransform
from voxbook.registration.terms import HessianOperator, ValueAndGradient

_TIKHONOV_WEIGHT = 0.003  # τ: too weak to shrink a deformation that the images show, but it constrains empty corners
_LINEAR_MODE_RANGE = 12**0.5  # over a whole axis, of the linear function of zero mean and unit RMS


@dataclass(frozen=True)
class BendingEigenbasis1D:
    """The eigenfunctions of the bending energy among the cubic splines of one axis, by ascending eigenvalue.

    Each mode φ has unit RMS, and the first two are constant and linear. Lengths are in mm.

    Attributes:
        coefficients: `(knots, modes)` spline coefficients.
        derivative_products: `(modes, modes)` means of `φᵢ' φⱼ'`.
        eigenvalues: `(modes,)` means of `φᵢ''²`; those of `φᵢ'' φⱼ''` and `φᵢ φⱼ` vanish.
    """

    coefficients: Tensor
    derivative_products: Tensor
    eigenvalues: Tensor

    @classmethod
    def build(cls, spans: int, span_length: float, device: torch.device) -> "BendingEigenbasis1D":
        nodes, weights = np.polynomial.legendre.leggauss(4)  # exact for a product of two cubics
        positions = torch.from_numpy((1 + np.arange(spans)[:, None] + (nodes + 1) / 2).ravel())
        weights = np.tile(weights / (2 * spans), spans)
        bases = [build_cubic_basis(positions, spans + 3, order).numpy() / span_length**order for order in range(3)]
        mass, derivatives, stiffness_matrix = (basis.T * weights @ basis for basis in bases)
        energies, coefficients = scipy.linalg.eigh(stiffness_matrix, mass)
        energies[:2] = 0
        coefficients[:, :2] = np.column_stack(
            [np.ones(spans + 3), (np.arange(spans + 3) - 1 - spans / 2) * _LINEAR_MODE_RANGE / spans]
        )
        return cls(
            *(
                torch.from_numpy(array).to(device)
                for array in (coefficients, coefficients.T @ derivatives @ coefficients, energies)
            )
        )

    def truncate(self, count: int) -> "BendingEigenbasis1D":
        return BendingEigenbasis1D(
            self.coefficients[:, :count], self.derivative_products[:count, :count], self.eigenvalues[:count]
        )


@dataclass(frozen=True)
class BendingEigenbasis:
    """A B-spline's displacement as amplitudes `(dim, *shape)`, in mm, of products of one 1D mode per array axis.

    With every mode kept this is the plain B-spline in another basis. A coarse level keeps only the lowest.
    """

    knots: Grid
    axes: tuple[BendingEigenbasis1D, ...]

    @classmethod
    def build(cls, grid: Grid, knot_spacing: float, device: torch.device) -> "BendingEigenbasis":
        knots = build_knot_grid(grid, knot_spacing)
        axes = [
            BendingEigenbasis1D.build(int(count), length, device)
            for count, length in zip(knots.size - 3, knots.spacing, strict=True)
        ]
        return cls(knots, tuple(reversed(axes)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(basis.eigenvalues) for basis in self.axes)

    def truncate(self, counts: list[int]) -> "BendingEigenbasis":
        return replace(self, axes=tuple(basis.truncate(count) for basis, count in zip(self.axes, counts, strict=True)))

    def to_spline(self, amplitudes: Tensor) -> FreeFormTransform:
        return FreeFormTransform(multiply_axes(amplitudes, [basis.coefficients for basis in self.axes]), self.knots)

    def split_affine(self, affine: Tensor, amplitudes: Tensor) -> tuple[AffineTransform, FreeFormTransform]:
        """Rewrite `A(x + u(x))`, unchanged within the domain, so that u has no affine part."""
        dim = self.knots.dim
        derivatives: list[tuple[slice | int, ...]] = [
            (slice(None), *(int(other == axis) for other in reversed(range(dim)))) for axis in range(dim)
        ]
        constant: tuple[slice | int, ...] = (slice(None), *[0] * dim)
        deformation = amplitudes.clone()
        for mode in constant, *derivatives:
            deformation[mode] = 0
        per_mm = np.linalg.inv(self.knots.to_world[:-1, :-1] * (self.knots.size - 3)) * _LINEAR_MODE_RANGE
        gradient = torch.stack([amplitudes[mode] for mode in derivatives], 1) @ amplitudes.new_tensor(per_mm)
        shift = amplitudes[constant] - gradient @ amplitudes.new_tensor(self.knots.centre)
        linear = torch.eye(dim + 1).to(affine) + torch.nn.functional.pad(
            torch.column_stack([gradient, shift]), (0, 0, 0, 1)
        )
        return AffineTransform(affine @ linear), self.to_spline(
            torch.tensordot(linear[:-1, :-1].inverse(), deformation, 1)
        )

    def evaluate_modes(self, grid: Grid) -> list[Tensor]:
        """Per array axis, each mode at the voxels of a grid that is aligned with the knots."""
        to_knots, bases = self.knots.to_index @ grid.to_world, []
        for axis, basis in zip(reversed(range(grid.dim)), self.axes, strict=True):
            position = torch.arange(grid.size[axis]).to(basis.coefficients) * to_knots[axis, axis] + to_knots[axis, -1]
            bases.append(
                build_cubic_basis(position.clamp(1, len(basis.coefficients) - 2), len(basis.coefficients))
                @ basis.coefficients
            )
        return bases


class BendingEnergy:
    """`½ L⁴ mean Σᵢⱼ |∂²u / ∂xᵢ∂xⱼ|²` over the field of view, plus a Tikhonov term `½ τ mean |u - its affine part|²`.

    Against a data term of weight 1, a weight of 1 halves a sinusoid of wavelength 2πL, with `length` L in mm. Both
    parts are zero for every affine u.
    """

    def __init__(self, modes: BendingEigenbasis, length: float) -> None:
        self._scale, self._axes = length**4, dict(enumerate(modes.axes, -len(modes.axes)))
        self._unmixed = self._scale * self._compute_outer_sum([basis.eigenvalues for basis in modes.axes])
        self._is_nonlinear = (
            self._compute_outer_sum([torch.arange(count).to(self._unmixed) for count in modes.shape]) > 1
        )
        self._unmixed += _TIKHONOV_WEIGHT * self._is_nonlinear

    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        gradient = self._apply(parameters)
        return ValueAndGradient((parameters * gradient).sum() / 2, gradient)

    def build_hessian(self, parameters: Tensor) -> HessianOperator:
        return HessianOperator(self._apply, self.diagonal)

    @cached_property
    def diagonal(self) -> Tensor:
        """Twice the energy of each mode at an amplitude of 1 mm: `(*modes.shape)`."""
        derivatives = [basis.derivative_products.diagonal() for basis in self._axes.values()]
        mixed = self._compute_outer_sum(derivatives).square() - self._compute_outer_sum(
            [derivative.square() for derivative in derivatives]
        )
        return self._unmixed + self._scale * mixed * self._is_nonlinear

    def _apply(self, amplitudes: Tensor) -> Tensor:
        total, accumulated = self._unmixed.to(amplitudes) * amplitudes, None
        for axis, basis in self._axes.items():  # each pair of axes once, and twice in the energy
            products = basis.derivative_products.to(amplitudes)
            if accumulated is not None:
                total = total.add(multiply_axis(accumulated, products, axis), alpha=2 * self._scale)
            if axis != -1:
                differentiated = multiply_axis(amplitudes, products, axis)
                accumulated = differentiated if accumulated is None else accumulated + differentiated
        return total

    @staticmethod
    def _compute_outer_sum(vectors: list[Tensor]) -> Tensor:
        return torch.stack(torch.meshgrid(*vectors, indexing="ij")).sum(0)
