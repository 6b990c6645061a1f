"""Aligned pairs on which the local variance V is zero almost everywhere, or over a large region."""

import warnings
from typing import Any

import torch

from voxbook.base.extras import require_extra
from voxbook.evaluation.fixtures import SLICE
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.geometry.image import Image
from voxbook.registration.api import register
from voxbook.registration.differentiation.implicit import InexactGradientWarning
from voxbook.registration.result import RegistrationFailedWarning

with require_extra("book"):
    import pandas as pd

_MAX_DISPLACEMENT = 0.1  # pixels RMS: the battery's limit for an identity


def create_degenerate_pairs() -> dict[str, tuple[Image, Image]]:
    """A noise-free head with a constant block, a constant image with one outlier pixel, and a constant image."""
    t1, t2 = (image.data.clone() for image in create_head_phantom(SLICE, seed=216))
    t1[80:176, 88:168], t2[80:176, 88:168] = 0.74, 0.34
    constant, impulse = torch.full(SLICE.shape, 0.5), torch.zeros(SLICE.shape)
    impulse[120, 140] = 0.25
    pairs = {
        "even white matter": (t1, t2),
        "one odd pixel": (constant + impulse, constant - impulse),
        "constant slab": (constant, 2 * constant),
    }
    return {name: (Image(first, SLICE), Image(second, SLICE)) for name, (first, second) in pairs.items()}


def run_degenerate_pairs(**options: Any) -> pd.DataFrame:
    """Register each pair. Reports the RMS displacement in pixels and the count of non-finite values and gradients."""
    rows = []
    for name, pair in create_degenerate_pairs().items():
        leaves = [image.data.clone().requires_grad_() for image in pair]
        with warnings.catch_warnings(action="ignore", category=RegistrationFailedWarning):  # expected for flat images
            result = register(leaves[0], leaves[1], **options)
        with warnings.catch_warnings(action="ignore", category=InexactGradientWarning):
            gradients = torch.autograd.grad(result.displacement.sum() + result.warped.data.sum(), leaves)
        nonfinite_count = sum(int((~t.isfinite()).sum()) for t in (result.displacement, result.warped.data, *gradients))
        rms_displacement = compute_rms_norm(result.displacement)
        rows.append((name, str(result.stop_reason), rms_displacement, nonfinite_count))
    return pd.DataFrame(rows, columns=["image", "stop reason", "moved (px)", "not finite"])


def build_degenerate_criteria(runs: pd.DataFrame) -> list[Criterion]:
    return [
        Criterion("Values and gradients that are not finite, on degenerate images", runs["not finite"].sum(), 0),
        Criterion(
            "Largest displacement of a degenerate image (px)", runs["moved (px)"].max(skipna=False), _MAX_DISPLACEMENT
        ),
    ]
