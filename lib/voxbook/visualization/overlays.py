"""Two grey images `(rows, columns)` in [0, 1], combined so that misalignment shows across contrasts."""

import numpy as np

_EDGE_COLOUR = np.array([1.0, 0.55, 0.0])
_EXPANSION_COLOUR, _CONTRACTION_COLOUR = np.array([0.85, 0.15, 0.1]), np.array([0.1, 0.35, 0.9])


def join_rasters(rasters: list[np.ndarray]) -> np.ndarray:
    """Side by side, and centred vertically."""
    margins = [max(map(len, rasters)) - len(raster) for raster in rasters]
    widths = [((margin // 2, margin - margin // 2), (0, 0), (0, 0)) for margin in margins]
    return np.hstack([np.pad(raster, width[: raster.ndim]) for raster, width in zip(rasters, widths, strict=True)])


def draw_lines(raster: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """RGB: a dimmed image overlaid with `lines`, an opacity map."""
    return (0.6 * raster * (1 - lines))[..., None] + lines[..., None] * _EDGE_COLOUR


def draw_outlines(raster: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """RGB: an image, under a bright colour for each label that is not 0."""
    colours = 0.6 + 0.4 * np.cos(2.4 * labels[..., None] + [0, 2.1, 4.2])  # the golden angle keeps neighbours apart
    return np.where(labels[..., None] != 0, colours, 0.75 * raster[..., None])


def draw_volume_change(raster: np.ndarray, change: np.ndarray) -> np.ndarray:
    """RGB: a faint image, tinted red where `change` nears 1 and blue where it nears -1."""
    opacity, colour = (
        np.abs(change).clip(0, 1)[..., None],
        np.where(change[..., None] > 0, _EXPANSION_COLOUR, _CONTRACTION_COLOUR),
    )
    return (1 - opacity + opacity * colour) * (0.55 + 0.45 * raster[..., None])


def draw_edges(raster: np.ndarray, of: np.ndarray) -> np.ndarray:
    """RGB: `raster` with the strongest edges of `of` drawn on it, each thinned by non-maximum suppression."""
    from scipy import ndimage  # slow to import

    derivatives = np.stack([ndimage.gaussian_filter(of, 1.5, order=order) for order in ((1, 0), (0, 1))])
    magnitude = np.hypot(*derivatives)
    normals, pixels = derivatives / np.maximum(magnitude, 1e-12), np.indices(of.shape)
    neighbours = [ndimage.map_coordinates(magnitude, pixels + side * normals, order=1) for side in (1, -1)]
    is_edge = (magnitude >= np.maximum(*neighbours)) & (
        magnitude > max(0.12 * np.percentile(magnitude, 99), np.percentile(magnitude, 75), 1e-6)
    )
    return np.where(is_edge[..., None], _EDGE_COLOUR, raster[..., None])
