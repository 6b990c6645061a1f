"""Context features of points, and a correlation that is invariant to contrast and ignores samples outside a scan."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.filters import smooth_image
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import Image
from voxbook.geometry.pyramid import Pyramid, count_halvings
from voxbook.geometry.sampling import sample_at
from voxbook.registration.descriptors.self_similarity import SelfSimilarity
from voxbook.supervoxels.context import sample_ball
from voxbook.supervoxels.tissue import Tissue

FEATURES = ("intensity", "mind")
_OFFSET_COUNTS = {"intensity": 300, "mind": 100}
_RADIUS, _BLUR_SIGMA = 2.0, 0.2  # in pitches; the blur tolerates offsets between matching centroids
_VOXELS_PER_PITCH = 4
_DAMPING = 0.02  # per pitch²; about a tenth of the Hessian of typical anatomy
_PSEUDO_COUNT_FRACTION = 0.15  # pseudo-count of uncorrelated samples, as a fraction, which penalises a small overlap

MaskedFeatures = tuple[Tensor, Tensor]  # the values, and a mask that is 1 inside the scan


class ContextFeatureSampler:
    """A scan's intensities or MIND descriptors, on a world-aligned isotropic grid with a spacing of `pitch / 4`."""

    def __init__(self, tissue: Tissue, pitch: float, features: str) -> None:
        size, source = pitch / _VOXELS_PER_PITCH, tissue.grid
        coarse = Pyramid(Image(torch.from_numpy(tissue.values), source))[count_halvings(source, size / 1.3)]
        corners = source.lattice(2).points().view(-1, 3).numpy()
        self._grid = Grid.of((np.ptp(corners, axis=0)[::-1] / size).astype(int) + 2, size, corners.min(0))
        index = map_points(coarse.grid.to_index, self._grid.points())
        index = index.clamp(min=0).minimum(torch.tensor(coarse.grid.size - 1))
        values = sample_at(coarse.data[None], index, 1)[0]
        if features == "mind":
            values = SelfSimilarity.named("mind", 3)(smooth_image(values, 3, 0.5))
        self._volume, self._source, self._features = values.view(-1, *self._grid.shape), source, features
        self._blurred: dict[float, Tensor] = {}

    def sample(self, points: np.ndarray, pitch: float, linear: np.ndarray) -> MaskedFeatures:
        """Return the values and mask `(points, offsets · channels)` at fixed offsets, transformed by `linear`."""
        offsets = sample_ball(np.random.default_rng(0), (_OFFSET_COUNTS[self._features],), _RADIUS * pitch) @ linear.T
        positions = torch.from_numpy(points[:, None] + offsets)
        if pitch not in self._blurred:
            self._blurred[pitch] = smooth_image(self._volume, 3, _BLUR_SIGMA * pitch / self._grid.voxel)
        blurred = self._blurred[pitch]
        values = sample_at(blurred, map_points(self._grid.to_index, positions), 1).movedim(0, -1)
        inside = self._source.holds(map_points(self._source.to_index, positions))[..., None].expand_as(values)
        return ((values - blurred.mean((1, 2, 3))) * inside).flatten(1), inside.flatten(1).float()


def compute_masked_ncc(first: MaskedFeatures, second: MaskedFeatures) -> np.ndarray:
    """Return Pearson's correlation for every pair of points, over the offsets that lie inside both scans."""
    (a, mask_a), (b, mask_b) = first, second
    count, sum_a, sum_b = mask_a @ mask_b.T + 1e-6, a @ mask_b.T, mask_a @ b.T
    variance_a = a.square() @ mask_b.T - sum_a.square() / count
    variance_b = mask_a @ b.square().T - sum_b.square() / count
    correlation = (a @ b.T - sum_a * sum_b / count) / ((variance_a * variance_b).clamp(min=0) + 1e-4).sqrt()
    return (correlation * (count / (count + _PSEUDO_COUNT_FRACTION * a.shape[1])) ** 0.25).numpy()


def refine_matches(
    reference: MaskedFeatures, sample_features: Callable[[np.ndarray], MaskedFeatures], points: np.ndarray, pitch: float
) -> np.ndarray:
    """Move `points` by two Gauss-Newton steps to maximise the correlation of their features with `reference`.

    Two partitions have different centroids, and at the body's surface the nearest centroid is biased inwards.
    """
    finite_difference_step = 0.1 * pitch
    for _ in range(2):
        samples = [reference, *(sample_features(points + step) for step in finite_difference_step * np.eye(4, 3, -1))]
        values, masks = map(torch.stack, zip(*samples, strict=True))
        mask = masks.prod(0)
        values = (values - (values * mask).sum(-1, keepdim=True) / (mask.sum(-1, keepdim=True) + 1e-6)) * mask
        target, current, *shifted = torch.nn.functional.normalize(values, dim=-1)
        derivatives = (torch.stack(shifted, 1) - current[:, None]) * (pitch / finite_difference_step)
        hessian = derivatives @ derivatives.mT + _DAMPING * torch.eye(3)
        step = torch.linalg.solve(hessian, derivatives @ (target - current)[..., None])[..., 0]
        points = points + pitch * step.clamp(-0.5, 0.5).numpy()
    return points
