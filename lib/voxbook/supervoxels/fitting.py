"""Robust fitting of a transform to point correspondences with many outliers."""

import numpy as np
import torch
from scipy.spatial.distance import cdist

from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.splines import build_cubic_basis
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.registration.transform_models.bending import BendingEigenbasis, BendingEnergy

_SPAN_COUNT = 5  # across the scan: about 500 coefficients, which 2,000 matches determine
_BENDING_LENGTH = 0.5  # in pitches
_STRETCH_PRIOR = 0.01  # regularises the linear part towards the identity where the points have low variance


def fit_robust_transform(
    source: np.ndarray, target: np.ndarray, pitch: float, bspline_grid: Grid | None = None
) -> Transform:
    """Fit `T(source) ≈ target` to points `(n, 3)` whose inliers are accurate to about half a `pitch`.

    Starts from the modal translation, and runs iteratively reweighted least squares with the Geman-McClure loss at a
    decreasing scale. The result is affine or, with `bspline_grid`, a B-spline over that grid followed by an affine map.
    """
    shifts = target - source
    residuals = shifts - shifts[(cdist(shifts, shifts) < 1.5 * pitch).sum(1).argmax()]
    for scale in np.geomspace(2.5 * pitch, pitch, 8):
        weights = _compute_robust_weights(residuals, scale)
        source_mean, target_mean = weights @ source / weights.sum(), weights @ target / weights.sum()
        scatter = (source - source_mean).T * weights @ (source - source_mean)
        prior = (_STRETCH_PRIOR * np.trace(scatter) / 3 + pitch**2) * np.eye(3)
        linear = np.linalg.solve(scatter + prior, (source - source_mean).T * weights @ (target - target_mean) + prior).T
        residuals = target - target_mean - (source - source_mean) @ linear.T
    affine = AffineTransform.from_point_pair(source_mean, target_mean, linear)
    if bspline_grid is None:
        return affine
    return _fit_bspline(source, affine.inverse()(target).numpy() - source, pitch, bspline_grid).then(affine)


def _compute_robust_weights(residuals: np.ndarray, scale: float) -> np.ndarray:
    return (1 + np.square(residuals).sum(1) / scale**2) ** -2.0


def _fit_bspline(points: np.ndarray, displacements: np.ndarray, pitch: float, grid: Grid) -> Transform:
    modes = BendingEigenbasis.build(grid, float(grid.extent.max()) / _SPAN_COUNT, torch.device("cpu"))
    indices = map_points(modes.knots.to_index, torch.from_numpy(points)).T.flip(0)
    z, y, x = (
        (
            build_cubic_basis(index.clamp(1, len(basis.coefficients) - 2), len(basis.coefficients)) @ basis.coefficients
        ).numpy()
        for index, basis in zip(indices, modes.axes, strict=True)
    )
    design = np.einsum("nk,nj,ni->nkji", z, y, x).reshape(len(points), -1)
    cell_count = grid.voxels * grid.voxel**3 / pitch**3  # the number of matches that would fill the grid
    penalty = np.diag(cell_count * BendingEnergy(modes, _BENDING_LENGTH * pitch).diagonal.flatten().numpy() + 1e-3)
    residuals = displacements
    for scale in np.geomspace(1.5 * pitch, 0.8 * pitch, 4):
        weighted = design.T * _compute_robust_weights(residuals, scale)
        amplitudes = np.linalg.solve(weighted @ design + penalty, weighted @ displacements)
        residuals = displacements - design @ amplitudes
    return modes.to_spline(torch.from_numpy(amplitudes.T.reshape(3, *modes.shape).copy()))
