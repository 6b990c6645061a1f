"""Data augmentation of a batch of cubic patches, on the batch's device."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from voxbook.surfaces.volumes import IGNORE

_KNOT_COUNT = 5  # per axis of the elastic field


@dataclass(frozen=True)
class Augmentation:
    """Random in-plane 90° rotations and flips, plus six augmentations that each apply with probability `chance`.

    Attributes:
        elastic: Standard deviation of a coarse random displacement field, in voxels.
        scaling, contrast: Factors are sampled uniformly from `1 ± value`.
        noise, brightness: Standard deviation of the noise and maximum intensity offset, in normalised intensity.
        cuboids: Maximum number of cuboids set to 0. Their sides are at most a sixth of the patch side.
    """

    chance: float = 0.3
    elastic: float = 2.0
    scaling: float = 0.1
    noise: float = 0.05
    contrast: float = 0.1
    brightness: float = 0.1
    cuboids: int = 3

    def __call__(self, scans: Tensor, labels: Tensor, seeds: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Augment `(N, 1, S, S, S)` tensors. Each sample depends only on its own seed, not on the rest of the batch."""
        rngs = [np.random.default_rng(seed) for seed in seeds]
        with torch.autocast(scans.device.type, enabled=False):  # a grid in bfloat16 would skip whole planes
            grid = self._sample_grid(rngs, scans.shape[-1], scans.device)
            scans = functional.grid_sample(scans.float(), grid, "bilinear", "border", align_corners=False)
            warped = functional.grid_sample(labels.float() - IGNORE, grid, "nearest", "zeros", align_corners=False)
        return self._augment_intensities(scans, rngs), (warped + IGNORE).to(labels.dtype)

    def _should_apply(self, rng: np.random.Generator) -> bool:
        return rng.random() < self.chance

    def _sample_grid(self, rngs: list[np.random.Generator], side: int, device: torch.device) -> Tensor:
        """Compose all spatial augmentations into one trilinear sampling grid, so that a patch is resampled once."""
        coordinates = np.linspace(-1, 1, _KNOT_COUNT) * (1 - 1 / side)
        identity, knots = np.stack(np.meshgrid(coordinates, coordinates, coordinates, indexing="ij")[::-1]), []
        for rng in rngs:
            rotated = identity[[1, 0, 2] if rng.random() < 0.5 else [0, 1, 2]] * rng.choice([-1, 1], (3, 1, 1, 1))
            scale = 1 + self.scaling * rng.uniform(-1, 1) * self._should_apply(rng)
            displacement = rng.normal(0, 2 * self.elastic / side, identity.shape) * self._should_apply(rng)
            knots.append(rotated * scale + displacement)
        coarse = torch.tensor(np.stack(knots), dtype=torch.float32, device=device)
        return functional.interpolate(coarse, (side,) * 3, mode="trilinear", align_corners=True).movedim(1, -1)

    def _augment_intensities(self, scans: Tensor, rngs: list[np.random.Generator]) -> Tensor:
        side, unit_noise = scans.shape[-1], torch.empty_like(scans)
        for sample, rng in zip(unit_noise, rngs, strict=True):
            sample.normal_(generator=torch.Generator(scans.device).manual_seed(int(rng.integers(2**62))))
        parameters = [(*rng.uniform(-1, 1, 2) * self._should_apply(rng), self._should_apply(rng)) for rng in rngs]
        gain, shift, has_noise = scans.new_tensor(np.array(parameters, float)).T.reshape(3, -1, 1, 1, 1, 1)
        scans = scans * (1 + self.contrast * gain) + self.brightness * shift + self.noise * has_noise * unit_noise
        for scan, rng in zip(scans, rngs, strict=True):
            for _ in range(rng.integers(1, self.cuboids + 1) if self.cuboids and self._should_apply(rng) else 0):
                corner, size = rng.integers(0, side, 3), rng.integers(1, max(1, side // 6) + 1, 3)
                scan[(0, *map(slice, corner, corner + size))] = 0
        return scans
