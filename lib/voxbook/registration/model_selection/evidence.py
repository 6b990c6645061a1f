"""The measurements and thresholds with which `model="auto"` chooses between rigid, B-spline and diffeomorphic.

The B-spline is fitted with descriptors, and the dense field with the local correlation. A deformation always improves
the metric that it was fitted with, so each is also judged by the other one.
"""

from typing import NamedTuple

import numpy as np

from voxbook.geometry.filters import crop_border
from voxbook.registration.objectives.local_correlation import compute_local_moments
from voxbook.registration.objectives.similarity import DescribedPair
from voxbook.registration.quality_control.agreement import MIN_AGREEMENT, compute_quality_metrics

# Each threshold lies between the values of the tuning pairs and planted warps that it separates.
MIN_SIMILARITY = 0.25  # of a rigid fit that is no sharp optimum: 0.35 for EPI, and under 0.17 for ultrasound
MAX_EARLY_AGREEMENT = 0.5  # above this, a B-spline may still equal a dense field once its fine levels are solved
_SAME_CONTRAST = 0.7  # one sequence gives 0.85 or more once aligned, and T2 against FLAIR about 0.5
_RELATED_CONTRAST = 0.3  # different people or stains give 0.34 to 0.7, EPI against T1 0.25, unrelated images under 0.15
_MIN_LINEARITY = 0.42  # two MRI contrasts give 0.45 or more; PET, EPI or ultrasound against MRI give 0.35 or less
_EXPLAINED_AGREEMENT = 0.35  # a B-spline reaches 0.43 or more on planted warps, and up to 0.3 between people
_MIN_AGREEMENT_GAIN = 0.1  # a dense field gains 0.14 or more between people, and under 0.07 on planted warps
_MIN_RELATED_AGREEMENT_GAIN = 0.015  # in one contrast: 0.03 or more for a heart, and under 0.007 from fitting noise
_MIN_LINEARITY_RATIO = 1.08  # of B-spline to rigid: over 1.1 between people or sections, and up to 1.05 on rigid pairs
_MIN_RELATED_LINEARITY = 0.38  # two people give 0.39 or more, and PET or EPI that correlates with MRI 0.35 or less
_MIN_SPLINE_LINEARITY_GAIN = 0.01  # 0.03 or more for most hearts, and under 0.003 for rigid pairs
_MIN_DENSE_LINEARITY_GAIN = 0.35  # over 0.45 for a heart, and under 0.2 on most planted warps
_MAX_AGREEMENT_LOSS = 0.03  # about three times its variation between equally good alignments
_MIN_SIMILARITY_GAIN = 0.03  # of 1 - similarity: 0.04 for a planted half pixel, up to 0.025 within an MRI visit
_MAX_SLAB_OVERLAP = 0.5  # of the fixed image's weight; a thin slab barely constrains the scale across its slices
_MAX_SLAB_STRETCH = 1.1  # of the overlap; an affine fit enlarged that of a rigid slab of 12 slices by 1.19
_WINDOW = np.full(5, 1 / 5)
_EPSILON = 1e-4  # in units of the image's variance


class Evidence(NamedTuple):
    """Of one transform on a coarse level.

    Attributes:
        correlation: The weighted mean of the signed local correlation of the intensities.
        linearity: The weighted mean of its square, which is high wherever the intensities have a linear relation.
        similarity: The descriptors' correlation. It omits `Result`'s factor for the overlap, which stretching raises.
        agreement: As in `Result`.
        overlap_fraction: Of the fixed image's weight.
    """

    correlation: float
    linearity: float
    similarity: float
    agreement: float
    overlap_fraction: float


def compute_evidence(pair: DescribedPair) -> Evidence:
    level, dim = pair.level, pair.level.grid.dim
    covariance, *variances = compute_local_moments(level.fixed.padded_image, pair.warped, [_WINDOW] * dim)
    fixed_variance, warped_variance = (variance.clamp(min=0) + _EPSILON for variance in variances)
    correlations = crop_border(covariance / (fixed_variance * warped_variance).sqrt(), dim, level.fixed.margin)
    weight = level.fixed.voxel_weights * crop_border(pair.overlap, dim, level.fixed.margin)
    correlation, linearity = (float((weight * correlations**power).sum() / (weight.sum() + 1)) for power in (1, 2))
    return Evidence(
        correlation, linearity, pair.correlation, compute_quality_metrics(pair).agreement, pair.overlap_fraction
    )


def has_same_contrast(evidence: Evidence) -> bool:
    return evidence.correlation >= _SAME_CONTRAST


def find_reason_for_rigid(rigid: Evidence, spline: Evidence) -> str | None:
    """Why the B-spline's deformation is not supported, or None."""
    if spline.agreement < MIN_AGREEMENT and not _is_deformation_confirmed(rigid, spline):
        return f"the intensities do not confirm a B-spline, whose agreement is only {spline.agreement:.2f}"
    if rigid.agreement > max(spline.agreement + _MAX_AGREEMENT_LOSS, MIN_AGREEMENT):
        return f"a B-spline lowers the agreement from {rigid.agreement:.2f} to {spline.agreement:.2f}"
    is_aligned_slab = rigid.agreement >= MIN_AGREEMENT and rigid.overlap_fraction < _MAX_SLAB_OVERLAP
    if is_aligned_slab and spline.overlap_fraction > _MAX_SLAB_STRETCH * rigid.overlap_fraction:
        return "a rigid transform aligns the slab, and a B-spline would stretch it"
    if spline.similarity - rigid.similarity < _MIN_SIMILARITY_GAIN * (1 - rigid.similarity):
        return describe_similarities(rigid, spline)
    return None


def describe_similarities(rigid: Evidence, spline: Evidence) -> str:
    return f"the similarity is {rigid.similarity:.3f} if rigid, and {spline.similarity:.3f} with a B-spline"


def is_dense_trial_needed(rigid: Evidence, spline: Evidence) -> bool:
    """Across contrasts the local correlation is less accurate than the descriptors, unless a B-spline is too coarse."""
    if has_same_contrast(spline):
        return _compute_linearity_gain(rigid, spline) >= _MIN_SPLINE_LINEARITY_GAIN
    is_related = abs(spline.correlation) >= _RELATED_CONTRAST and spline.linearity >= _MIN_RELATED_LINEARITY
    if is_related and max(rigid.agreement, spline.agreement) < MIN_AGREEMENT:
        return True
    is_too_coarse = spline.agreement < _EXPLAINED_AGREEMENT and _is_deformation_confirmed(rigid, spline)
    return is_too_coarse and not find_reason_for_rigid(rigid, spline)


def find_reason_for_dense(spline: Evidence, dense: Evidence) -> str | None:
    """Why to prefer the dense field, or None."""
    is_agreement_higher = dense.agreement >= spline.agreement + _MIN_RELATED_AGREEMENT_GAIN
    if dense.similarity <= spline.similarity or not (is_agreement_higher or spline.agreement < MIN_AGREEMENT):
        return None
    if dense.agreement >= spline.agreement + _MIN_AGREEMENT_GAIN:
        return f"a dense field raises the agreement from {spline.agreement:.2f} to {dense.agreement:.2f}"
    is_gain_high = _compute_linearity_gain(spline, dense) >= _MIN_DENSE_LINEARITY_GAIN
    has_motion = is_gain_high or spline.agreement < MAX_EARLY_AGREEMENT
    if has_motion and (spline.correlation >= _RELATED_CONTRAST or spline.correlation <= -_SAME_CONTRAST):
        return (
            f"the intensities correlate locally ({spline.correlation:.2f}), and a dense field raises the similarity "
            f"from {spline.similarity:.3f} to {dense.similarity:.3f}"
        )
    return None


def _compute_linearity_gain(before: Evidence, after: Evidence) -> float:
    """As a fraction of what `before` left unexplained."""
    return (after.linearity - before.linearity) / max(1 - before.linearity, 1e-6)


def _is_deformation_confirmed(rigid: Evidence, spline: Evidence) -> bool:
    """Whether the intensities have a local relation, which the B-spline has strengthened."""
    has_relation = spline.correlation >= _RELATED_CONTRAST or spline.linearity >= _MIN_LINEARITY
    return has_relation and spline.linearity >= rigid.linearity * _MIN_LINEARITY_RATIO
