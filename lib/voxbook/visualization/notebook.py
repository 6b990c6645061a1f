"""How images, transforms and results appear in a notebook."""

from html import escape
from typing import TYPE_CHECKING

import numpy as np

from voxbook.base.extras import require_extra
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.image import Image
from voxbook.geometry.transforms import CompositeTransform, Transform
from voxbook.registration.result import Result
from voxbook.visualization.overlays import draw_lines, join_rasters
from voxbook.visualization.pages import encode_data_url
from voxbook.visualization.planes import GRID_LINE_COUNT, build_central_planes
from voxbook.visualization.report import PREVIEW_PIXELS, draw_comparison, draw_preview

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def format_html(value: Image | Transform | Result) -> str:
    """The repr, and a thumbnail of the central planes. A transform has one if it contains a deformation."""
    text, raster = f"<pre style='white-space: pre-wrap'>{escape(repr(value))}</pre>", _draw_thumbnail(value)
    return text if raster is None else f'{text}<img src="{encode_data_url(raster, "png")}" alt="The central planes">'


def plot_result(result: Result) -> "Figure":
    with require_extra("book"):
        from matplotlib import pyplot

    rows = draw_comparison(result.merge_channels())
    figure, axes = pyplot.subplots(len(rows), 3, figsize=(9, 3 * len(rows) + 0.5), squeeze=False, layout="constrained")
    for (plane, rasters), row in zip(rows.items(), axes, strict=True):
        for (state, raster), panel in zip(rasters.items(), row, strict=True):
            panel.imshow(raster, cmap="gray", vmin=0, vmax=1)
            panel.set_title(f"{plane}: {state.lower()}", fontsize="medium")
            panel.set_axis_off()
    figure.suptitle(f"Failed: {result.failure}" if result.failed else "The fixed image's edges on the moving image")
    return figure


def _draw_thumbnail(value: Image | Transform | Result) -> np.ndarray | None:
    if isinstance(value, Result):
        return draw_preview(value)
    if isinstance(value, Image):
        image = Image(value.data.abs(), value.grid) if value.data.is_complex() else value
        merged = image.merge_channels()
        return join_rasters([plane.sample(merged) for plane in build_central_planes(value.grid, PREVIEW_PIXELS)])
    spline = CompositeTransform([value]).parts[-1]
    if not isinstance(spline, FreeFormTransform):
        return None
    domain = spline.knots.window(1, 1, spline.knots.size - 2) if spline.degree == 3 else spline.knots
    spacing = domain.extent.max() / GRID_LINE_COUNT
    grids = [plane.draw_warp_grid(spline, spacing) for plane in build_central_planes(domain, PREVIEW_PIXELS)]
    return join_rasters([draw_lines(np.zeros_like(lines), lines) for lines in grids])
