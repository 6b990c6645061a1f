"""A procedural head in two MR contrasts. It is synthetic: shapes and intensities are plausible, not measured."""

import numpy as np
import torch
from scipy.special import expit

from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image

# Intensities in (T1, T2). No single curve maps one contrast to the other: skin and grey matter are isointense only in
# T1, and fat and grey matter only in T2.
_TISSUES = {
    "skin": (0.50, 0.28),
    "fat": (1.00, 0.50),
    "bone": (0.07, 0.06),
    "marrow": (0.55, 0.25),
    "fluid": (0.18, 1.00),
    "grey": (0.50, 0.52),
    "white": (0.74, 0.34),
}
_HALF_AXES = np.array([80.0, 100.0, 74.0])  # of the scalp, in mm along (x, y, z)
_CORTEX_THICKNESS = 3.0  # mm


def create_head_phantom(grid: Grid, seed: int = 0) -> tuple[Image, Image]:
    """An aligned, noise-free T1 and T2 with values in [0, 1], centred on a 2D or 3D grid.

    The head is 160 × 200 × 148 mm, with skin, fat, skull, a folded cortex, ventricles and deep nuclei. Each tissue is
    the inside of a signed distance, blended over one voxel for partial volume. `seed` varies the anatomy.
    """
    rng, voxel_size = np.random.default_rng(seed), float(grid.spacing.min())
    points = (grid.points().numpy() - grid.centre).astype(np.float32)
    half_axes = _HALF_AXES[: grid.dim].astype(np.float32)

    def sample_waves(positions: np.ndarray, wavelength: float, wave_count: int = 8) -> np.ndarray:
        """A sum of random plane waves, with unit variance. `wavelength` is in mm."""
        total = np.zeros(grid.shape, np.float32)
        for _ in range(wave_count):
            direction = rng.standard_normal(grid.dim)
            wave_vector = direction / np.linalg.norm(direction) * rng.uniform(0.8, 1.2) * 2 * np.pi / wavelength
            total += np.cos(positions @ wave_vector.astype(np.float32) + np.float32(rng.uniform(0, 2 * np.pi)))
        return total * np.float32((2 / wave_count) ** 0.5)

    def compute_gradient_norm(field: np.ndarray) -> np.ndarray:
        return np.sqrt(sum(np.square(part) for part in np.gradient(field, *grid.spacing[::-1]))) + np.float32(1e-6)

    jittered = points + 1.2 * np.stack([sample_waves(points, 45) for _ in range(grid.dim)], -1)
    mirrored = np.concatenate([np.abs(jittered[..., :1]), jittered[..., 1:]], -1)

    def compute_ellipsoid_depth(centre: tuple[float, ...], radii: tuple[float, ...]) -> np.ndarray:
        """Approximate signed distance in mm, positive inside, to a left-right pair of ellipsoids."""
        return (1 - np.linalg.norm((mirrored - centre[: grid.dim]) / radii[: grid.dim], axis=-1)) * min(radii)

    radius = np.linalg.norm(points / half_axes, axis=-1)
    taper = 3 * points[..., 1] * points[..., 0] ** 2 / half_axes[0] ** 3  # a narrower forehead
    scalp = (1 - radius) * half_axes.mean() + taper + 0.8 * sample_waves(points, 110) + 1
    skull = scalp - 6 - 0.8 * sample_waves(points, 60)
    cavity = skull - 6.5 - 0.7 * sample_waves(points, 60)
    envelope = cavity - 2.2 - 0.6 * sample_waves(points, 25)

    # Sulci are the zero set of a field that is nearly constant in depth, so they run inwards, to a varying depth.
    on_surface = jittered / np.maximum(radius, 0.3)[..., None]
    folds = sample_waves(on_surface, 30, wave_count=24) + 0.35 * sample_waves(points, 22)
    sulcus = np.hypot(
        folds / compute_gradient_norm(folds), np.maximum(envelope - 21 - 5 * sample_waves(on_surface, 50), 0)
    )
    fissure = np.hypot(jittered[..., 0], np.maximum(envelope - 42, 0))
    brain = -np.logaddexp(-envelope, 0.8 - np.minimum(sulcus, fissure))  # a soft minimum rounds the gyri

    nuclei = np.maximum(
        compute_ellipsoid_depth((12, 14, -4), (9, 14, 10)), compute_ellipsoid_depth((25, -10, -4), (6, 15, 10))
    )
    ventricles = np.maximum(
        compute_ellipsoid_depth((7, -16, 4), (5, 17, 9)), compute_ellipsoid_depth((20, 31, 3), (5, 12, 8))
    )
    layers = [
        ("skin", scalp),
        ("fat", scalp - 2),
        ("bone", skull),
        ("marrow", skull - 2.5 - 0.8 * sample_waves(points, 35)),
        ("bone", cavity + 2),
        ("fluid", cavity),
        ("grey", brain),
        ("white", brain - _CORTEX_THICKNESS),
        ("grey", nuclei),
        ("fluid", ventricles),
    ]
    contrasts = np.zeros((2, *grid.shape), np.float32)
    for tissue, depth in layers:
        fraction = expit(depth * (4 / voxel_size))
        for contrast, value in zip(contrasts, _TISSUES[tissue], strict=True):
            contrast += fraction * (value - contrast)
    t1, t2 = torch.from_numpy(contrasts)
    return Image(t1, grid), Image(t2, grid)
