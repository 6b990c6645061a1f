"""Uniform B-splines of degree 0 to 3: the torch definition of every interpolation."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid


def compute_spline_weights(position: Tensor, degree: int) -> tuple[Tensor, list[Tensor]]:
    """The first of the `degree + 1` knots that affect each position, and their weights by de Boor's recurrence."""
    shifted = position - (degree - 1) / 2
    first = shifted.detach().floor()
    fraction = shifted - first
    weights = [torch.ones_like(fraction)]
    for order in range(1, degree + 1):
        rising = [weight * (fraction + (order - 1 - knot)) / order for knot, weight in enumerate(weights)]
        falling = [weight - rise for weight, rise in zip(weights, rising, strict=True)]
        weights = [falling[0], *(a + b for a, b in zip(rising, falling[1:], strict=False)), rising[-1]]
    return first.long(), weights


def build_knot_grid(grid: Grid, knot_spacing: float) -> Grid:
    """A cubic spline's knots, about `knot_spacing` mm apart, whose domain is the field of view of `grid`."""
    span_counts = np.maximum(np.round(grid.extent / knot_spacing), 1).astype(int)
    step = grid.size / span_counts
    return grid.window(-0.5 - step, step, span_counts + 3)


def build_cubic_basis(position: Tensor, knots: int, derivative: int = 0) -> Tensor:
    """The `(positions, knots)` matrix of cubic B-splines centred on 0, 1, ..., or of a derivative of them.

    The derivative of a spline is the difference of neighbouring splines of one degree less.
    """
    first, weights = compute_spline_weights(position - derivative / 2, 3 - derivative)
    columns = torch.arange(knots - derivative, device=position.device)
    basis = torch.stack([weight[:, None] * (columns == first[:, None] + tap) for tap, weight in enumerate(weights)])
    identity = torch.eye(knots, dtype=position.dtype, device=position.device)
    return basis.sum(0) @ torch.diff(identity, n=derivative, dim=0)


def evaluate_spline(coefficients: Tensor, index: Tensor, degree: int) -> Tensor:
    """Evaluate `(channels, *shape)` coefficients at continuous indices `(..., dim)` in `(x, y, z)`: `(channels, ...)`.

    Border coefficients repeat outwards. Degree 0 is the nearest neighbour and degree 1 is linear interpolation; higher
    degrees smooth unless the coefficients were prefiltered.
    """
    flat, taps, stride = coefficients.flatten(1), [], 1
    for position, length in zip(
        index.reshape(-1, index.shape[-1]).T.contiguous(), coefficients.shape[:0:-1], strict=True
    ):
        first, weights = compute_spline_weights(position, degree)
        taps.append([((first + tap).clamp(0, length - 1) * stride, weight) for tap, weight in enumerate(weights)])
        stride *= length

    def sum_taps(axis: int, start: Tensor | int) -> Tensor:
        """One axis at a time, which needs far fewer products than one weight per corner."""
        parts = (
            (sum_taps(axis - 1, start + offset) if axis else flat.index_select(1, start + offset), weight)
            for offset, weight in taps[axis]
        )
        return reduce(lambda total, part: total.addcmul(*part), parts, torch.mul(*next(parts)))

    return sum_taps(len(taps) - 1, 0).view(len(flat), *index.shape[:-1])
