"""Pairs of abdominal CT scans with a planted warp, from a real or a synthetic scan."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from voxbook.evaluation.clinical import perturb_header
from voxbook.evaluation.metrics import compute_dice
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import Image
from voxbook.io.images import load_image

LIVER = 5
_NOISE_SIGMA = 15.0  # HU, per scan
# Label, HU, centre and radii, in mm from the centre of the body, in LPS. Later entries overwrite earlier ones.
_ORGANS = (
    (0, -100, (0, 0, 0), (165, 115, 900)),
    (0, 45, (0, 3, 0), (148, 98, 900)),
    (0, -95, (0, -4, 0), (132, 78, 900)),
    (10, -850, (-70, 5, 175), (58, 66, 70)),
    (11, -850, (72, 8, 170), (54, 62, 70)),
    (LIVER, 70, (-55, -8, 75), (76, 66, 72)),
    (LIVER, 70, (15, -40, 95), (60, 30, 32)),
    (1, 50, (95, 32, 85), (28, 38, 45)),
    (6, 10, (55, -25, 55), (36, 30, 48)),
    (2, 30, (-68, 42, -20), (27, 25, 54)),
    (3, 30, (68, 42, 0), (27, 25, 54)),
    (7, 45, (14, 18, 0), (11, 11, 900)),
    (8, 25, (0, -35, -140), (42, 34, 34)),
    (9, 450, (-85, 35, -135), (14, 45, 55)),
    (9, 450, (85, 35, -135), (14, 45, 55)),
    (9, 350, (0, 56, 0), (21, 21, 900)),
)


@dataclass(frozen=True, eq=False)
class LabelledPair:
    """Two scans with an organ mask in each.

    Attributes:
        overlap: Mask of the fixed voxels that map into the moving field of view. Dice is measured within it.
        truth: The moving-space position of each fixed voxel, `(*shape, 3)` in mm, or None if unknown.
    """

    fixed: Image
    moving: Image
    fixed_organ: np.ndarray
    moving_organ: np.ndarray
    overlap: np.ndarray
    truth: np.ndarray | None = None

    def compute_dice_percent(self, mask: Image) -> float:
        """Dice in percent between `mask`, on the fixed grid, and `fixed_organ`."""
        return 100 * compute_dice((mask.numpy() > 0) & self.overlap, self.fixed_organ & self.overlap)


def load_abdomen(samples: Path | None) -> tuple[Image, np.ndarray]:
    """A CT and its labels: the sample scan, labelled by TotalSegmentator, or a synthetic one if that is missing."""
    if samples is not None and _has_scan(samples):
        return load_image(samples / "abdomen/ct.nii.gz"), load_image(samples / "abdomen/labels.nii.gz").numpy()
    rng, grid = np.random.default_rng(0), Grid.of((84, 66, 90), 4.0)
    points = grid.points().numpy() - grid.centre + 7 * _create_smooth_field(rng, grid, 22, 3)
    values, labels = np.full(grid.shape, -1000.0), np.zeros(grid.shape, np.uint8)
    bowel_field = _create_smooth_field(rng, grid, 9, 1)[..., 0]
    for organ_index, (label, hounsfield, centre, radii) in enumerate(_ORGANS):
        inside = np.linalg.norm((points - centre) / radii, axis=-1) < 1
        values[inside], labels[inside] = hounsfield, label
        if organ_index == 2:  # bowel, in the fat, with gas in its widest parts
            values[inside & (bowel_field > 0.4)], values[inside & (bowel_field > 1.9)] = 25, -900
    return Image(torch.from_numpy(ndimage.gaussian_filter(values, 0.5)).float(), grid), labels


def describe_provenance(samples: Path | None) -> str:
    """Markdown that states which scan `load_abdomen` returns."""
    if samples is not None and _has_scan(samples):
        return (
            "The pairs are **planted** in one real CT at 3 mm, from the test files of TotalSegmentator (Wasserthal et "
            "al.; Apache-2.0). Its organs are model-labelled, by that tool."
        )
    return "**This build had no abdominal CT, so its pairs are planted in a drawn abdomen.** Stored tables used the CT."


def _has_scan(samples: Path) -> bool:
    return (samples / "abdomen/ct.nii.gz").exists()


def create_planted_pair(scan: Image, labels: np.ndarray, seed: int, other_modality: bool = False) -> LabelledPair:
    """Simulate exhalation (10 to 25 mm at the top) and a deformation (3 mm RMS per axis) in the fixed scan.

    The moving header is rotated by up to 6° and shifted by 30 to 45 mm. For odd seeds, each moving organ is enhanced by
    up to 60 HU. One scan is cropped by 10% to 25% along z, and both get independent noise. With `other_modality`, the
    moving scan has bright fat, grey organs, and dark bone and air, approximating T1-weighted MRI.
    """
    rng, grid, values = np.random.default_rng(seed), scan.grid, scan.numpy().astype(np.float32)
    points = grid.points().numpy()
    height = (points[..., 2] - points[..., 2].min()) / np.ptp(points[..., 2])
    radial_weight = np.exp(-np.square((points - grid.centre)[..., :2] / (0.4 * grid.extent[:2])).sum(-1))
    source = points + 3 * _create_smooth_field(rng, grid, 30, 3)
    source[..., 2] -= rng.uniform(10, 25) * height**2 * radial_weight
    index = np.moveaxis(map_points(grid.to_index, torch.from_numpy(source)).numpy(), -1, 0)[::-1]
    warped, organ = (
        ndimage.map_coordinates(array, index, order=order, mode="nearest")
        for array, order in ((values, 1), (labels, 0))
    )
    enhancement = rng.uniform(0, 60, int(labels.max()) + 1) * (np.arange(labels.max() + 1) > 0) * (seed % 2)
    enhanced = values + ndimage.gaussian_filter(enhancement[labels.astype(int)], 0.7)
    if other_modality:
        enhanced = np.interp(enhanced, [-400, -100, 20, 120, 300], [0, 900, 300, 500, 100])
    crop_offsets = [int(rng.uniform(0.1, 0.25) * grid.shape[0]), 0][:: rng.choice([1, -1])]
    fixed, moving = (
        Image(
            torch.from_numpy(array + _NOISE_SIGMA * rng.standard_normal(grid.shape))[offset:].float(),
            grid.window((0, 0, offset), 1, grid.size - (0, 0, offset)),
        )
        for array, offset in zip((warped, enhanced), crop_offsets, strict=True)
    )
    moving, perturbation = perturb_header(moving, rng.standard_normal((2, 3)), rng.uniform(0, 6), rng.uniform(30, 45))
    truth = perturbation(source[crop_offsets[0] :])
    overlap = moving.grid.holds(map_points(moving.grid.to_index, truth)).numpy()
    return LabelledPair(
        fixed, moving, organ[crop_offsets[0] :] == LIVER, labels[crop_offsets[1] :] == LIVER, overlap, truth.numpy()
    )


def load_lung_pair(samples: Path) -> LabelledPair:
    """A real baseline and follow-up CT, each with a lung mask."""
    fixed, moving, fixed_mask, moving_mask = (
        load_image(samples / "lung" / f"{name}{kind}.mha")
        for kind in ("", "_mask")
        for name in ("baseline", "followup")
    )
    return LabelledPair(fixed, moving, fixed_mask.numpy() > 0, moving_mask.numpy() > 0, np.ones(fixed.grid.shape, bool))


def _create_smooth_field(rng: np.random.Generator, grid: Grid, scale: float, components: int) -> np.ndarray:
    """White noise filtered by a Gaussian of σ = `scale` mm: `(*shape, components)`, with unit variance."""
    coarse = rng.standard_normal((components, *np.ceil(grid.extent[::-1] / scale * 2).astype(int)))
    field = torch.from_numpy(ndimage.gaussian_filter(coarse, (0, 2, 2, 2), mode="wrap"))
    field = torch.nn.functional.interpolate(field[None], grid.shape, mode="trilinear")[0]
    return (field / field.std()).movedim(0, -1).numpy()
