"""A registration as one HTML file that needs no network."""

from pathlib import Path

import numpy as np

from voxbook import __version__
from voxbook.base.atomic import AnyPath, write_text
from voxbook.io.images import ImageSource
from voxbook.registration.quality_control.agreement import MIN_AGREEMENT, MIN_SHARPNESS
from voxbook.registration.result import LevelRecord, Result
from voxbook.visualization.overlays import draw_edges, join_rasters
from voxbook.visualization.pages import encode_data_url, encode_image, render_template
from voxbook.visualization.planes import build_central_planes
from voxbook.visualization.viewer import Viewer

PREVIEW_PIXELS = 200


def save_report(
    result: Result,
    path: AnyPath,
    fixed_name: str = "the fixed image",
    moving_name: str = "The moving image",
    *,
    pair_id: str | None = None,
    fixed_labels: ImageSource | None = None,
    moving_labels: ImageSource | None = None,
) -> None:
    """Write the verdict, the quality metrics, a `Viewer`, three planes before and after, and each level's costs.

    The names only label the page. A `pair_id` replaces them, and adds a link to the cohort's page.
    """
    result = result.merge_channels()
    comparison = {
        plane: {state: encode_data_url(raster, "png", compress_level=1) for state, raster in rasters.items()}
        for plane, rasters in draw_comparison(result).items()
    }
    page = render_template(
        "report.html",
        result=result,
        scene=Viewer(result, fixed_labels=fixed_labels, moving_labels=moving_labels).scene,
        comparison=comparison,
        curves=[(level, _format_cost_curve(level)) for level in result.history if len(level.costs) > 1],
        min_agreement=MIN_AGREEMENT,
        min_sharpness=MIN_SHARPNESS,
        title=f"Registration of {pair_id}" if pair_id else f"{moving_name} registered to {fixed_name}",
        is_in_cohort=pair_id is not None,
        version=__version__,
    )
    write_text(path, page)


def save_preview(result: Result, path: Path) -> None:
    path.write_bytes(encode_image(draw_preview(result), "png"))


def draw_preview(result: Result) -> np.ndarray:
    """A small raster of the fixed image's edges on the registered one, with the planes side by side."""
    rows = draw_comparison(result.merge_channels(), PREVIEW_PIXELS)
    return join_rasters([rasters["After"] for rasters in rows.values()])


def draw_comparison(result: Result, pixels: int = 400) -> dict[str, dict[str, np.ndarray]]:
    """For each central plane: the fixed image, and its edges on the moving image before and after registration."""
    rows = {}
    for plane in build_central_planes(result.fixed.grid, pixels):
        fixed = plane.sample(result.fixed)
        before, after = (draw_edges(plane.sample(result.moving, one), of=fixed) for one in (None, result.transform))
        rows[plane.name] = {"Fixed": fixed, "Before": before, "After": after}
    return rows


def _format_cost_curve(level: LevelRecord) -> str:
    """A level's costs as the points of an SVG line, 100 wide and 50 high."""
    costs = np.array(level.costs)
    heights = 50 * (costs.max() - costs) / (np.ptp(costs) or 1)
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(np.linspace(0, 100, len(costs)), heights, strict=True))
