"""`evaluate_transform`: a transform's accuracy on labels and landmarks, and the plausibility of its Jacobian."""

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from scipy.spatial import KDTree

from voxbook.base.errors import InputError
from voxbook.base.paths import AnyPath
from voxbook.evaluation.metrics import compute_dice
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import Transform
from voxbook.io.images import ImageSource, as_image
from voxbook.io.points import Points, load_points
from voxbook.io.transforms import TransformSource, as_transform

_MAX_LABEL_COUNT = 5000  # above the finest atlases; an image with more values is a scan
_MIN_JACOBIAN = 0.01  # under the logarithm, so that a fold counts as a large finite compression

PointSource = Points | AnyPath | ArrayLike


@torch.no_grad()
def evaluate_transform(
    transform: TransformSource,
    *,
    fixed_labels: ImageSource | None = None,
    moving_labels: ImageSource | None = None,
    fixed_points: PointSource | None = None,
    moving_points: PointSource | None = None,
    like: ImageSource | None = None,
    frame: str | None = None,
) -> dict[str, Any]:
    """Score a transform from fixed to moving points. A metric whose inputs are not given is None.

    Args:
        fixed_labels, moving_labels: Label images, with 0 as the background. The moving labels are resampled on the
            fixed ones by nearest neighbour.
        fixed_points, moving_points: Corresponding landmarks in the same order: files, `Points`, or `(n, dim)` arrays
            in LPS mm.
        like: The image on whose grid the Jacobian is computed; by default `fixed_labels`.
        frame: As in `load_points`, for files that do not state one. In 2D the default is the image's own, `"lps"`.

    Returns:
        A dictionary. `dice` (0 to 1) and `hd95_mm` are means over the labels that both images have, and
        `metrics_per_label` has both for each label. HD95 is the larger of the two directed 95th percentiles of the
        distances between boundary voxels; it is None for a label that the transform maps out of view. `tre_mm` is the
        mean of `|T(fixed point) - moving point|`. `nonpositive_jacobian_fraction` counts all voxels.
        `sd_log_jacobian` is the standard deviation of `ln max(det ∇T, 0.01)` inside the fixed labels, if given.
    """
    for name, pair in {"labels": (fixed_labels, moving_labels), "points": (fixed_points, moving_points)}.items():
        if (pair[0] is None) != (pair[1] is None):
            raise InputError(f"the fixed {name} and the moving {name} must be given together")
    if fixed_labels is None and fixed_points is None and like is None:
        raise InputError("there is nothing to evaluate: give labels, points, or the fixed image as like")
    transform, labels = as_transform(transform), None
    names = "dice hd95_mm metrics_per_label tre_mm nonpositive_jacobian_fraction sd_log_jacobian"
    metrics: dict[str, Any] = dict.fromkeys(names.split())
    if fixed_labels is not None and moving_labels is not None:
        labels = _read_labels(fixed_labels, "fixed")
        metrics |= _compare_labels(labels, _read_labels(moving_labels, "moving"), transform)
    if fixed_points is not None and moving_points is not None:
        source, target = (_read_positions(points, transform.dim, frame) for points in (fixed_points, moving_points))
        if len(source) != len(target):
            raise InputError(f"there are {len(source)} fixed points but {len(target)} moving points")
        metrics["tre_mm"] = float(np.linalg.norm(transform(source).cpu().numpy() - target, axis=1).mean())
    if (reference := labels if like is None else as_image(like, "the reference image")) is not None:
        jacobian = transform.jacobian(reference.grid).cpu()
        inside = jacobian if labels is None else jacobian[resample(labels, None, reference.grid, "nearest").data != 0]
        if not inside.numel():
            raise InputError("the fixed labels lie outside the reference image")
        metrics["nonpositive_jacobian_fraction"] = int((jacobian <= 0).sum()) / jacobian.numel()
        metrics["sd_log_jacobian"] = float(inside.clamp(min=_MIN_JACOBIAN).double().log().std(correction=0))
    return metrics


def _read_labels(source: ImageSource, role: str) -> Image:
    image = as_image(source, f"the {role} labels", labels=True)
    data = image.data.detach().cpu()
    data = data.nan_to_num(0) if data.is_floating_point() else data
    if image.has_channels or data.is_complex() or (data.is_floating_point() and (data != data.round()).any()):
        raise InputError(f"the {role} labels must have one integer per voxel")
    return Image(data.long(), image.grid)


def _read_positions(source: PointSource, dim: int, frame: str | None) -> np.ndarray:
    points = source
    if isinstance(source, str | os.PathLike):
        points = load_points(source, frame, default_frame="lps" if dim == 2 else "")
    positions = np.asarray(points.positions if isinstance(points, Points) else points, float)
    if positions.ndim != 2 or positions.shape[1] < dim or not len(positions) or not np.isfinite(positions).all():
        raise InputError(f"points must be finite and have shape (n, {dim}), got shape {positions.shape}")
    return positions[:, :dim]


def _compare_labels(fixed: Image, moving: Image, transform: Transform) -> dict[str, Any]:
    shared = np.setdiff1d(np.intersect1d(fixed.data.unique(), moving.data.unique()), [0])
    if not 0 < len(shared) <= _MAX_LABEL_COUNT:
        raise InputError(f"the label images must share 1 to {_MAX_LABEL_COUNT} nonzero values, but share {len(shared)}")
    # Numbered 1 to n, so that one pass finds every label's bounding box.
    images = fixed.numpy(), resample(moving, transform, fixed.grid, "nearest").numpy()
    numbered = [np.where(np.isin(one, shared), np.searchsorted(shared, one) + 1, 0) for one in images]
    per_label = {}
    for index, boxes in enumerate(zip(*(ndimage.find_objects(one, len(shared)) for one in numbered), strict=True)):
        box = tuple(
            slice(min(s.start for s in axis), max(s.stop for s in axis))
            for axis in zip(*filter(None, boxes), strict=True)
        )
        first, second = (one[box] == index + 1 for one in numbered)
        per_label[int(shared[index])] = {
            "dice": compute_dice(first, second),
            "hd95_mm": _compute_hd95(first, second, fixed.grid),
        }
    distances = [one["hd95_mm"] for one in per_label.values() if one["hd95_mm"] is not None]
    return {
        "dice": float(np.mean([one["dice"] or 0 for one in per_label.values()])),
        "hd95_mm": float(np.mean(distances)) if distances else None,
        "metrics_per_label": per_label,
    }


def _compute_hd95(first: np.ndarray, second: np.ndarray, grid: Grid) -> float | None:
    if not second.any():
        return None
    a, b = (
        np.argwhere(mask & ~ndimage.binary_erosion(mask))[:, ::-1] @ grid.to_world[:-1, :-1].T
        for mask in (first, second)
    )
    return float(max(np.percentile(KDTree(target).query(source)[0], 95) for source, target in ((a, b), (b, a))))
