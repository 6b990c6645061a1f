"""Small, local changes of volume between two rigidly aligned scans of one contrast, such as focal atrophy.

Such a change is too small to show in any mean over the image, and a field that is flexible everywhere would hide it in
fitted noise. Each knot of a fine B-spline is therefore tested first, and only the knots near a significant one move.

The displacements are under a voxel, so the residual is linear in them: `r = ∇W · u + noise`.
"""

from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.fields import filter_axes
from voxbook.geometry.filters import compute_spatial_gradient, crop_border
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.separable import multiply_axes
from voxbook.geometry.splines import build_knot_grid
from voxbook.geometry.transforms import Transform
from voxbook.registration.optimizers.linear_solvers import solve_conjugate_gradients
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.cells import Cells

_SPAN_COUNT, _MIN_SPAN_VOXELS = 24, 4  # across the longest side: 9 mm for a head
_CELLS_PER_SPAN = 3
_MIN_SCORE = 6.5  # standard deviations; the maximum over a head with noise alone is under 5
_MIN_DIVERGENCE = 0.01  # without noise, even interpolation errors are significant
_PRIOR_DEVIATION = 0.1  # of a free knot's coefficient, in knot spacings
_MIN_JACOBIAN = 0.5  # below this, the residual is no longer linear in the displacement
_MIN_MOTION = 0.3  # voxels of a coarse level; a heart gives over 0.8, and atrophy about 0.1
_MEDIAN_OF_HALF_NORMAL = 0.6745
_BINOMIAL = np.array([1, 4, 6, 4, 1]) / 6


class LocalChange(NamedTuple):
    """The deformation to apply before the rigid transform, and its highest score in standard deviations."""

    spline: FreeFormTransform
    score: float


def has_local_motion(level: Level, pose: Transform) -> bool:
    """Whether a small region moves far, as a heart does in a still chest. A stiff B-spline can miss that altogether."""
    change = _fit_significant_knots(level, pose)
    min_distance = _MIN_MOTION * level.grid.spacing.min()
    return change is not None and bool(change.spline.displacement(level.grid).norm(dim=-1).max() > min_distance)


def fit_local_change(level: Level, pose: Transform) -> LocalChange | None:
    """None if no knot is significant, or if the change is too large for the linearization."""
    change = _fit_significant_knots(level, pose)
    return change if change is not None and change.spline.min_jacobian() > _MIN_JACOBIAN else None


def _fit_significant_knots(level: Level, pose: Transform) -> LocalChange | None:
    """The most probable spline under a Gaussian prior on its free knots, or None if no knot is significant."""
    grid, dim = level.grid, level.grid.dim
    knots = build_knot_grid(grid, max(float(grid.extent.max()) / _SPAN_COUNT, _MIN_SPAN_VOXELS * grid.voxel))
    spline = FreeFormTransform(torch.zeros(dim, *knots.shape, device=level.device), knots)
    cells = Cells.build(_CELLS_PER_SPAN * (np.array(knots.shape) - 3), grid, level.device)
    scores, hessians = _linearize_residual(level, pose, cells, spline)
    bases, derivatives = spline.evaluate_bases(cells.grid), spline.evaluate_bases(cells.grid, derivative=1)
    assert bases is not None and derivatives is not None
    # The test function of a knot is the gradient of its basis function, which is a radial expansion.
    tests = [[(derivatives if a == dim - 1 - axis else bases)[a].T for a in range(dim)] for axis in range(dim)]
    statistic = torch.stack(list(map(multiply_axes, scores, tests))).sum(0)
    information = torch.stack(
        [
            multiply_axes(hessians[a, b], list(map(torch.mul, tests[a], tests[b])))
            for a, b in product(range(dim), repeat=2)
        ]
    ).sum(0)
    is_informative = information > 0.1 * information.mean()
    if not is_informative.any():
        return None
    standardized = torch.where(is_informative, statistic.abs() / information.sqrt(), 0)
    noise = float(standardized[is_informative].median()) / _MEDIAN_OF_HALF_NORMAL + 1e-6
    peak_laplacian = 2 * (2 / 3) ** (dim - 1) * float(np.sum(knots.spacing**-2.0))  # of a cubic basis function
    divergence = peak_laplacian * statistic.abs() / information
    is_significant = (standardized > _MIN_SCORE * noise) & (divergence > _MIN_DIVERGENCE)
    if not is_significant.any():
        return None
    support = filter_axes(is_significant.float(), [_BINOMIAL] * dim).mul(4).clamp(1e-6, 1)
    precision = noise**2 / (support * (_PRIOR_DEVIATION * knots.voxel) ** 2)
    transposed = [basis.T for basis in bases]

    def apply_hessian(coefficients: Tensor) -> Tensor:
        change = (hessians * multiply_axes(coefficients, bases)).sum(1)
        return multiply_axes(change, transposed) + precision * coefficients

    diagonal = multiply_axes(hessians.diagonal().movedim(-1, 0), [one.square() for one in transposed]) + precision
    along_axes = solve_conjugate_gradients(apply_hessian, diagonal, multiply_axes(scores, transposed), 1e-3, 10)
    coefficients = torch.tensordot(along_axes.new_tensor(grid.direction), along_axes, 1).double()
    return LocalChange(FreeFormTransform(coefficients, knots), float(standardized[is_significant].max()) / noise)


def _linearize_residual(
    level: Level, pose: Transform, cells: Cells, spline: FreeFormTransform
) -> tuple[Tensor, Tensor]:
    """Per cell, `Σ w r g` `(dim, *cells)` and `Σ w g gᵀ` `(dim, dim, *cells)`, per mm along the grid's axes.

    The residual is `r = F - (a W + b)`, where a and b vary slowly to absorb a bias field. g is the mean of both
    images' gradients.
    """
    dim, margin, bases = level.grid.dim, level.fixed.margin, spline.evaluate_bases(level.grid)
    assert bases is not None
    padded_warped, overlap = level.warp_by(pose)
    padded_fixed = level.fixed.padded_image
    fixed, warped, weight = (crop_border(one, dim, margin) for one in (padded_fixed, padded_warped, overlap))
    weight = weight if level.fixed.mask is None else weight * level.fixed.mask

    def compute_local_sum(values: Tensor) -> Tensor:
        return filter_axes(multiply_axes(values, [basis.T for basis in bases]), [_BINOMIAL] * dim)

    total = compute_local_sum(weight) + 1e-6
    f, w = (compute_local_sum(weight * one) / total for one in (fixed, warped))
    ff, ww = (compute_local_sum(weight * one * one) / total for one in (fixed, warped))
    gain = (((ff - f * f).clamp(min=0) + 1e-2) / ((ww - w * w).clamp(min=0) + 1e-2)).sqrt()
    voxel_gain, offset = (multiply_axes(one, bases) for one in (gain, f - gain * w))
    residual = fixed - offset.addcmul_(voxel_gain, warped)
    gradient = compute_spatial_gradient(crop_border(padded_fixed + padded_warped, dim, margin - 1), dim)
    gradient /= gradient.new_tensor(2 * level.grid.spacing).view(dim, *[1] * dim)
    pool = partial(multiply_axes, matrices=cells.build_sum_pooling_matrices(0))
    rows = [torch.stack([pool(weighted * other) for other in (residual, *gradient)]) for weighted in weight * gradient]
    scores, hessians = torch.stack(rows).split([1, dim], 1)
    return scores.squeeze(1), hessians
