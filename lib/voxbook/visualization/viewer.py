"""A slice viewer that needs neither a kernel nor a network."""

from html import escape
from typing import Any

import numpy as np

from voxbook.base.atomic import AnyPath, write_text
from voxbook.io.images import ImageSource
from voxbook.registration.result import Result
from voxbook.visualization.layers import MAX_PIXELS, build_display_grid, build_layers
from voxbook.visualization.pages import render_template


class Viewer:
    """Shows every slice of a registration in three planes, in a notebook or a static page.

    The images are embedded, which takes 2 to 5 MB for a head.

    Args:
        slices: The most axial slices to embed.
        pixels: The most voxels per axis to embed; by default 256, or 1024 in 2D.
        fixed_labels, moving_labels: Label images, whose outlines become an overlay.
    """

    def __init__(
        self,
        result: Result,
        slices: int | None = None,
        pixels: int | None = None,
        *,
        fixed_labels: ImageSource | None = None,
        moving_labels: ImageSource | None = None,
    ) -> None:
        result, dim = result.merge_channels(), result.fixed.grid.dim
        pixels = pixels or MAX_PIXELS[dim]
        grid = build_display_grid(result.fixed.grid, np.array([pixels, pixels, slices or pixels])[:dim])
        volume = grid if dim == 3 else grid.to_volume()
        self.scene: dict[str, Any] = {
            "extent": volume.extent.tolist(),
            "centre": (volume.centre @ volume.direction).tolist(),
            "isVolume": dim == 3,
            "layers": build_layers(result, grid, fixed_labels, moving_labels),
        }

    @property
    def html(self) -> str:
        return render_template("viewer.html", scene=self.scene)

    def save(self, path: AnyPath) -> None:
        """Write the viewer as one HTML file."""
        write_text(path, self.html)

    def _repr_html_(self) -> str:
        attributes = 'title="Slice viewer" sandbox="allow-scripts" style="width: 100%; height: 620px; border: 0"'
        return f'<iframe {attributes} srcdoc="{escape(self.html)}"></iframe>'
