"""Accuracy metrics for masks and point sets."""

import numpy as np
import torch
from torch import Tensor


def compute_dice(first: np.ndarray, second: np.ndarray) -> float:
    """Dice coefficient `2 |A ∩ B| / (|A| + |B|)` of two boolean masks, in [0, 1]."""
    return float(2 * (first & second).sum() / (first.sum() + second.sum()))


def compute_rms_norm(vectors: Tensor | np.ndarray) -> float:
    """`sqrt(mean |v|²)` over `(..., dim)` vectors, such as the residuals between two point sets."""
    return float(torch.as_tensor(vectors).detach().square().sum(-1).mean().sqrt())
