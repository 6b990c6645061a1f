"""Synthetic scroll CT. It imitates the difficulties of the task, and is no evidence about real scrolls.

A sheet winds about an axis outside the volume. All windings share one deformation and each has its own radial offset,
so they often touch. The sheet has two plies with crossed fibres, local delamination, and low-contrast patches. The gaps
contain debris. The label marks only the inner face. The outer ply is denser, so the scan identifies the inner face but
is not brightest there.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from voxbook.base.atomic import write_text
from voxbook.base.errors import InputError
from voxbook.base.tables import format_csv
from voxbook.io.tiff_stacks import save_stack
from voxbook.surfaces.components import label_components
from voxbook.surfaces.volumes import IGNORE

SCROLL_COUNT = 3
_LABEL_THICKNESS = 2.5  # voxels
_MIN_THICKNESS, _MAX_THICKNESS = 7.0, 11.0  # of the papyrus, in voxels
_MIN_COMPONENT_SIZE = 50  # voxels; smaller connected components, left by an ignored region, are ignored too
_MIN_SIDE, _MAX_SIDE = 32, 512


class Scroll(NamedTuple):
    """`label` marks the ignored regions as `IGNORE`; `sheets` is the ground truth everywhere."""

    scan: np.ndarray
    label: np.ndarray
    sheets: np.ndarray


def _generate_noise(rng: np.random.Generator, shape: tuple[int, ...], lengths: tuple[float, ...]) -> Tensor:
    """A smooth random field with standard deviation about 1 and per-axis correlation `lengths`, in elements."""
    coarse_shape = [int(size / length) + 5 for size, length in zip(shape, lengths, strict=True)]
    field = torch.from_numpy(rng.standard_normal(coarse_shape)).float()
    for size, length in zip(shape, lengths, strict=True):
        positions = torch.arange(size)[:, None] / length + 1.5 + rng.random()
        weights = torch.exp(-(((positions - torch.arange(len(field))) / 0.8) ** 2))
        weights = torch.where(weights > 1e-6, weights, 0)  # denormal numbers are slow
        field = torch.tensordot(field, functional.normalize(weights), ([0], [1]))
    return field


def _compute_unrolled_coordinates(
    rng: np.random.Generator, side: int, pitch: float, slice_spacing: float
) -> tuple[Tensor, ...]:
    """Each voxel's radial, tangential and axial coordinate in the unrolled scroll, each with minimum 0."""
    shape, offsets = (side,) * 3, torch.arange(side) - side / 2
    z, y, x = torch.meshgrid(offsets * slice_spacing, offsets, offsets, indexing="ij")
    azimuth, distance, tilt = rng.uniform(0, 2 * np.pi), side * rng.uniform(1.1, 2) + 30, rng.normal(0, 0.15)

    def sample_offset(length: float) -> Tensor:
        return _generate_noise(rng, shape, (2 * length / slice_spacing, length, length))

    y, x = (axis + (6 * sample_offset(56) + 1.2 * sample_offset(20)) for axis in (y, x))
    normal = distance + x * np.cos(azimuth) + y * np.sin(azimuth) + tilt * z
    lateral = y * np.cos(azimuth) - x * np.sin(azimuth)
    angle = torch.atan2(lateral, normal)
    positions = torch.hypot(normal, lateral) - pitch * angle / (2 * np.pi), angle * distance, z
    return tuple(coordinate - coordinate.min() for coordinate in positions)


def generate_scroll(seed: int, side: int = 96, slice_spacing: float = 1.0) -> Scroll:
    """A uint8 volume of `side`³ voxels. `seed % 3` selects the scroll, which sets the pitch, contrast and noise.

    `slice_spacing` is in units of the in-plane voxel size.
    """
    rng, scroll, shape = np.random.default_rng([seed, 0x5C2011]), seed % SCROLL_COUNT, (side,) * 3
    pitch = (18, 20, 23)[scroll] * rng.uniform(0.95, 1.05)
    radial, tangential, axial = _compute_unrolled_coordinates(rng, side, pitch, slice_spacing)
    radial += 2 * pitch
    winding_count, height, length = int(radial.max() / pitch) + 4, int(axial.max()) + 2, int(tangential.max()) + 2

    def sample_winding_noise(axial_length: float, tangential_length: float) -> Tensor:
        return _generate_noise(rng, (winding_count, height, length), (0.5, axial_length, tangential_length))

    thickness = (9 + 1.0 * sample_winding_noise(24, 24)).clamp(_MIN_THICKNESS, _MAX_THICKNESS)
    faces = pitch * torch.arange(winding_count)[:, None, None] + 0.3 * pitch * sample_winding_noise(56, 40).clamp(-2, 2)
    for winding in range(1, winding_count):
        faces[winding] = faces[winding].clamp(min=faces[winding - 1] + thickness[winding - 1])
    delamination = 3 * (sample_winding_noise(20, 20) - 0.7).clamp(0, 1)
    contrast = 1 + 0.1 * sample_winding_noise(32, 32)
    contrast *= 1 - 0.85 * (2.5 * (sample_winding_noise(7, 7) - 1.6)).clamp(0, 1)
    plies = contrast * (0.75 + 0.2 * sample_winding_noise(2, 24)), contrast * (1.2 + 0.2 * sample_winding_noise(24, 2))
    maps = torch.stack([faces, thickness, delamination, *plies])[None]

    density, sheets, winding_index = torch.zeros(shape), np.zeros(shape, bool), np.zeros(shape, np.uint8)
    for z in range(side):
        nearest_winding = (radial[z] / pitch).floor()
        neighbours = (nearest_winding + torch.arange(-2, 3)[:, None, None]) / (winding_count - 1)
        coordinates = torch.broadcast_tensors(tangential[z] / (length - 1), axial[z] / (height - 1), neighbours)
        grid = 2 * torch.stack(coordinates, -1)[None] - 1
        face, sheet_thickness, gap, inner, outer = functional.grid_sample(maps, grid, align_corners=True)[0]
        depth = radial[z] - face
        for brightness, middle in (inner, sheet_thickness / 4), (outer, 3 * sheet_thickness / 4 + gap):
            ply = brightness * (sheet_thickness / 4 + 0.5 - (depth - middle).abs()).clamp(0, 1)
            density[z] += ply.sum(0)
        sheets[z] = ((depth > 0) & (depth < _LABEL_THICKNESS)).any(0)
        winding_index[z] = nearest_winding + (depth > 0).sum(0)
    sheets |= winding_index > ndimage.minimum_filter(winding_index, 3)  # closes holes in steep sheets
    debris = (2 * (_generate_noise(rng, shape, (5 / slice_spacing, 4, 4)) - 2)).clamp(0, 1)
    density = density.clamp(max=1.8).clamp(min=debris) * (1 + 0.12 * _generate_noise(rng, shape, (48, 48, 48)))
    noise = (0.16, 0.2, 0.24)[scroll] * rng.standard_normal(shape, np.float32)
    blurred = ndimage.gaussian_filter(density.numpy() + 2 * noise, 0.7) + 0.3 * noise[::-1]
    scan = ((60, 75, 90)[scroll] + (100, 85, 70)[scroll] * blurred).round().clip(1, 255).astype(np.uint8)
    return Scroll(scan, _build_label(rng, sheets), sheets)


def _build_label(rng: np.random.Generator, sheets: np.ndarray) -> np.ndarray:
    field = _generate_noise(rng, sheets.shape, (len(sheets) / 1.5,) * 3).numpy()
    ignored = field > np.quantile(field[::4, ::4, ::4], rng.uniform(0.45, 0.85))
    components = label_components(sheets & ~ignored, 26)[0]
    ignored |= (np.bincount(components.ravel()) < _MIN_COMPONENT_SIZE)[components]
    return np.where(ignored, np.uint8(IGNORE), sheets)


def save_scrolls(directory: Path, train: int, test: int, side: int, seed: int = 0, slice_spacing: float = 1.0) -> None:
    """Write volumes in the competition's layout, plus `test_labels`. Each volume's id is its seed."""
    if not _MIN_SIDE <= side <= _MAX_SIDE:
        raise InputError(f"side must be from {_MIN_SIDE} to {_MAX_SIDE}, got {side}")
    if min(train, test, seed) < 0:
        raise InputError(f"train, test and seed must be at least 0, got {train}, {test} and {seed}")
    if directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} must be a new or empty directory, to keep synthetic volumes separate")
    for split, seeds in {"train": range(seed, seed + train), "test": range(seed + train, seed + train + test)}.items():
        for volume_id in seeds:
            scroll = generate_scroll(volume_id, side, slice_spacing)
            save_stack(scroll.scan, directory / f"{split}_images" / f"{volume_id}.tif")
            save_stack(scroll.label, directory / f"{split}_labels" / f"{volume_id}.tif")
        rows = [(volume_id, volume_id % SCROLL_COUNT) for volume_id in seeds]
        write_text(directory / f"{split}.csv", format_csv([("id", "scroll_id"), *rows]))
