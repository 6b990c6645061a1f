"""The volumes that the viewer shows, each as one embedded image of its slices side by side."""

from math import ceil, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import Transform
from voxbook.io.images import ImageSource, as_image
from voxbook.registration.result import Result
from voxbook.visualization.pages import encode_data_url
from voxbook.visualization.planes import find_anatomical_axes, sample_windowed

MAX_PIXELS = {2: 1024, 3: 256}  # per axis; 256³ voxels fill the largest canvas that phones allow
_FIELD_PIXELS = {2: 256, 3: 64}  # per axis, for the smooth overlays
_MIN_JACOBIAN_RANGE = 1.1  # of the colour scale, so that a negligible deformation is not amplified
_MAX_JACOBIAN_RANGE = 4.0  # beyond this, the colours saturate

Layer = dict[str, Any]
"""An image's `url`, the volume's `size` `(x, y, z)`, its `columns` of slices, and the range `low` to `high`."""


def build_display_grid(grid: Grid, max_size: np.ndarray | int) -> Grid:
    """The same field of view with at most `max_size` voxels per axis, whose axes are nearest to L, P and S."""
    order, axes = find_anatomical_axes(grid)
    size = np.minimum(grid.size[order], max_size)
    spacing = grid.extent[order] / size
    return Grid.of(size[::-1].tolist(), spacing, grid.centre - axes @ ((size - 1) / 2 * spacing), axes)


@torch.no_grad()
def build_layers(
    result: Result, grid: Grid, fixed_labels: ImageSource | None, moving_labels: ImageSource | None
) -> dict[str, Layer]:
    """`result` must have one channel, and `grid` is from `build_display_grid`."""
    images = {"fixed": result.fixed, "before": result.moving, "after": result.warped}
    layers = {
        name: _encode_layer(
            sample_windowed(image, None, grid, result.moving if name == "after" else image), 0, 1, "jpeg"
        )
        for name, image in images.items()
    }
    coarse = build_display_grid(grid, _FIELD_PIXELS[grid.dim])
    if result.transform.as_affine() is None:
        layers |= _encode_deformation(result.transform, coarse)
    quality = resample(result.quality_map, None, coarse, fill=torch.nan).numpy()
    layers["quality"] = _encode_layer(np.nan_to_num(quality, nan=1), 0, 1)
    for name, source, transform in (
        ("fixedLabels", fixed_labels, None),
        ("movingLabels", moving_labels, result.transform),
    ):
        if source is not None:
            labels = resample(as_image(source, "the labels", labels=True), transform, grid, "nearest").numpy()
            layers[name] = _encode_layer(np.where(labels != 0, (labels.astype(np.int64) - 1) % 255 + 1, 0), 0, 255)
    return layers


def _encode_deformation(transform: Transform, grid: Grid) -> dict[str, Layer]:
    """The log-Jacobian, and the displacement beyond the nearest affine map, in mm along each axis of `grid`."""
    logarithms = transform.jacobian(grid).abs().clamp(min=1e-3).log().numpy(force=True)
    limit = float(np.clip(np.abs(logarithms).max(), *np.log([_MIN_JACOBIAN_RANGE, _MAX_JACOBIAN_RANGE])))
    measured = {"minimum": float(np.exp(logarithms.min())), "maximum": float(np.exp(logarithms.max()))}
    deformation: Tensor = transform.then(transform.nearest_affine(grid).inverse()).displacement(grid)
    components = np.moveaxis(deformation.numpy(force=True) @ grid.direction, -1, 0)
    return {"jacobian": _encode_layer(logarithms, -limit, limit) | measured} | {
        f"shift{axis}": _encode_layer(values, values.min(), values.max()) for axis, values in enumerate(components)
    }


def _encode_layer(values: np.ndarray, low: float, high: float, image_format: str = "png") -> Layer:
    volume = ((values - low) / ((high - low) or 1)).clip(0, 1).reshape(-1, *values.shape[-2:])
    depth, height, width = volume.shape
    columns = min(depth, ceil(sqrt(depth * height / width)))
    padded = np.pad(volume, ((0, -depth % columns), (0, 0), (0, 0)))
    mosaic = padded.reshape(-1, columns, height, width).swapaxes(1, 2).reshape(-1, columns * width)
    url = encode_data_url(mosaic, image_format, quality=90, compress_level=3)
    return {"url": url, "size": [width, height, depth], "columns": columns, "low": float(low), "high": float(high)}
