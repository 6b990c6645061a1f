"""Whether an alignment is correct, estimated from the images alone."""

from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxbook.registration.objectives.similarity import DescribedPair

# Both lie between the planted failures and the successes of `evaluation.failures`, on seeds below 100.
MIN_AGREEMENT, MIN_SHARPNESS = 0.25, 0.06
_OUTLIER_QUANTILE = 0.15  # a lesion, a resection or an artefact may differ in a correct alignment
_MIN_SHARED_FRACTION = 0.3  # of the weight need be common to both images, as between a brain and a whole head
_SHIFT_VOXELS = 2  # the descriptor's support radius
_NULL_CORRELATION = 0.2  # about the correlation of unrelated blocks
_PRIOR_WEIGHT = 10.0  # virtual voxels that score 0, so that a tiny overlap cannot pass


class QualityMetrics(NamedTuple):
    """Statistics of the correlation r of the two images' descriptors within each block.

    One correlation over the whole image is not enough: any two heads with aligned scalps score well, even upside down.

    Attributes:
        agreement: The weighted 15th percentile of r over the blocks.
        sharpness: The weighted 70th percentile of the relative drop in r under a 2-voxel shift along the least
            sensitive axis. It lets images with little in common pass, so it is None if the agreement passes. It is
            None for a deformable transform too, which would fit any two images sharply.
    """

    agreement: float
    sharpness: float | None = None

    @property
    def is_uninformative(self) -> bool:
        """Whether a shift raises the correlation in most blocks, so that the alignment is not even a local optimum."""
        return self.sharpness is not None and self.sharpness < 0

    def passes(self, factor: float = 1.0) -> bool:
        return self.agreement >= factor * MIN_AGREEMENT or (self.sharpness or 0) >= factor * MIN_SHARPNESS


def compute_quality_metrics(pair: DescribedPair) -> QualityMetrics:
    weights = np.append(pair.moments[0].cpu(), _PRIOR_WEIGHT).clip(0)

    def compute_quantile(values: Tensor, quantile: float) -> float:
        return float(np.quantile(np.append(values.cpu(), 0), quantile, weights=weights, method="inverted_cdf"))

    aligned = pair.correlate_blocks()
    quality = QualityMetrics(compute_quantile(aligned, _OUTLIER_QUANTILE))
    if quality.passes() or pair.transform.as_affine() is None or not aligned.any():
        return quality
    shifts = product((-_SHIFT_VOXELS, _SHIFT_VOXELS), range(pair.level.grid.dim))
    shifted = torch.stack([pair.correlate_blocks(*shift) for shift in shifts]).amax(0)
    drop = (aligned - shifted) / (aligned.abs() + _NULL_CORRELATION)
    return QualityMetrics(quality.agreement, compute_quantile(drop, 1 - _MIN_SHARED_FRACTION))
