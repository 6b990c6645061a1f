"""Images of supervoxels, and the report of a match."""

import numpy as np
import torch

from voxbook import __version__
from voxbook.base.atomic import AnyPath, write_text
from voxbook.geometry.image import Image
from voxbook.geometry.resampling import resample
from voxbook.supervoxels import Match, Partition
from voxbook.supervoxels.api import MIN_SUPPORT
from voxbook.visualization.overlays import draw_lines, draw_outlines, draw_volume_change
from voxbook.visualization.pages import encode_data_url, render_template
from voxbook.visualization.planes import Plane, build_central_planes

_UNKNOWN_GREY = 0.15  # far darker than any matched tissue


def _sample_nearest(plane: Plane, image: Image) -> np.ndarray:
    return resample(image, None, plane.grid, "nearest").numpy()[0]


def _sample_intensities(plane: Plane, partition: Partition) -> np.ndarray:
    return resample(Image(torch.from_numpy(partition.tissue.values), partition.tissue.grid), None, plane.grid).numpy()[
        0
    ]


def draw_supervoxel_borders(plane: Plane, partition: Partition) -> np.ndarray:
    """RGB: the scan, with the supervoxels' borders."""
    ids = _sample_nearest(plane, partition.painted(np.arange(1, len(partition) + 1, dtype=np.int32)))
    return draw_lines(_sample_intensities(plane, partition), 0.8 * _find_borders(ids, (1,)))


def draw_supervoxel_colours(plane: Plane, partition: Partition, colours: np.ndarray) -> np.ndarray:
    """RGB: each supervoxel in its own of the colours `(supervoxels, 3)`."""
    return np.vstack([np.zeros(3), colours])[
        _sample_nearest(plane, partition.painted(np.arange(1, len(partition) + 1)))
    ]


def draw_signed_values(plane: Plane, partition: Partition, values: np.ndarray) -> np.ndarray:
    """RGB: a value in [-1, 1] per supervoxel, from blue to red."""
    return draw_supervoxel_colours(plane, partition, draw_volume_change(np.ones_like(values), values))


def compute_position_colours(partition: Partition) -> np.ndarray:
    """A colour per supervoxel that cycles with position, so that a match to the wrong location shows."""
    return 0.55 + 0.42 * np.sin(partition.centroids / partition.pitch * 0.9)


def save_match_report(match: Match, moving_labels: Image, path: AnyPath, fixed_name: str, moving_name: str) -> None:
    matching, propagated = match.matching, match.propagate(moving_labels)
    fixed, moving, inconsistency = matching.fixed, matching.moving, matching.inconsistency
    is_partitioned = fixed.painted(np.ones(len(fixed), np.uint8))
    colours, rows = compute_position_colours(moving), {}
    for fixed_plane, moving_plane in zip(
        *(build_central_planes(partition.tissue.grid) for partition in (fixed, moving)), strict=True
    ):
        labels = _sample_nearest(moving_plane, moving_labels), _sample_nearest(fixed_plane, propagated)
        relative_inconsistency = _sample_nearest(fixed_plane, fixed.painted(inconsistency / (2 * fixed.pitch)))
        is_matched = _sample_nearest(fixed_plane, is_partitioned)[..., None] != 0
        intensities = _sample_intensities(fixed_plane, fixed)
        rasters = {
            "Moving: labels": draw_outlines(
                _sample_intensities(moving_plane, moving), labels[0] * _find_borders(labels[0])
            ),
            "Fixed: carried labels": draw_outlines(intensities, labels[1] * _find_borders(labels[1])),
            "Fixed: supervoxels": draw_supervoxel_borders(fixed_plane, fixed),
            "Moving: coloured by position": draw_supervoxel_colours(moving_plane, moving, colours),
            "Fixed: coloured as matched": draw_supervoxel_colours(fixed_plane, fixed, colours[matching.forward]),
            "Fixed: inconsistency": np.where(
                is_matched, draw_volume_change(intensities, relative_inconsistency), _UNKNOWN_GREY
            ),
        }
        rows[fixed_plane.name] = {
            name: encode_data_url(raster, "png", compress_level=1) for name, raster in rasters.items()
        }
    page = render_template(
        "match.html",
        match=match,
        planes=rows,
        inconsistency=inconsistency,
        labels=_summarize_labels(propagated.numpy(), is_partitioned.numpy(), fixed.painted(inconsistency).numpy()),
        min_support=MIN_SUPPORT,
        fixed_name=fixed_name,
        moving_name=moving_name,
        version=__version__,
    )
    write_text(path, page)


def _summarize_labels(
    labels: np.ndarray, is_partitioned: np.ndarray, inconsistency: np.ndarray
) -> list[tuple[int, float, float | None]]:
    """Per label: its value, the fraction of it that lies in supervoxels, and their mean inconsistency in mm."""
    is_labelled = labels != 0
    values, indices = np.unique(labels[is_labelled], return_inverse=True)
    counts, covered, totals = (
        np.bincount(indices, one) for one in (None, is_partitioned[is_labelled], inconsistency[is_labelled])
    )
    return [
        (int(value), n / count, total / n if n else None)
        for value, count, n, total in zip(values, counts, covered, totals, strict=True)
    ]


def _find_borders(regions: np.ndarray, steps: tuple[int, ...] = (-2, 2)) -> np.ndarray:
    return np.any([regions != np.roll(regions, step, axis) for axis in (0, 1) for step in steps], axis=0)
