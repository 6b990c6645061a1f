"""The five losses. Tensors are `(N, 1, D, H, W)`; each loss is computed per sample and averaged over the batch.

`p` is the sheet probability, `t` the target, and `valid` is 0 at ignored voxels. There `p` and `t` are 0, as in the
score, and means are over the valid voxels. Logits at ignored voxels therefore affect no loss and get no gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from voxbook.surfaces.volumes import IGNORE, SHEET

_AXES = 2, 3, 4
_EROSION_COUNT = 2  # enough for the mid-surface of a sheet 6 voxels thick
_MAX_DISTANCE = 5  # voxels; the distance map is clipped to this


def _sum_per_sample(values: Tensor) -> Tensor:
    return values.sum((1, *_AXES))


def _compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    return (_sum_per_sample(values * weights) / _sum_per_sample(weights).clamp(min=1)).mean()


def _get_neighbours(values: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return the previous and the next voxel along `axis`, replicating the border."""
    size = values.shape[axis]
    padded = torch.cat([values.narrow(axis, 0, 1), values, values.narrow(axis, size - 1, 1)], axis)
    return padded.narrow(axis, 0, size), padded.narrow(axis, 2, size)


def _dilate(values: Tensor) -> Tensor:
    """Return the maximum over each 3³ neighbourhood. `clamp` has a cheaper backward pass than pooling or `maximum`."""
    for axis in _AXES:
        before, after = _get_neighbours(values, axis)
        values = values.clamp(min=before).clamp(min=after)
    return values


def _compute_soft_skeleton(values: Tensor) -> Tensor:
    """Accumulate the opening residuals of successive erosions by a 3³ cube. A sheet's skeleton is its mid-surface."""
    skeleton = torch.zeros_like(values)
    for _ in range(_EROSION_COUNT):
        eroded = -_dilate(-values)
        skeleton = skeleton + (1 - skeleton) * (values - _dilate(eroded))
        values = eroded
    return skeleton + (1 - skeleton) * values  # the core of anything thicker


def dice_loss(p: Tensor, t: Tensor) -> Tensor:
    """`1 - (2 Σpt + 1) / (Σp + Σt + 1)`."""
    return 1 - ((2 * _sum_per_sample(p * t) + 1) / (_sum_per_sample(p + t) + 1)).mean()


def centreline_dice_loss(p: Tensor, t: Tensor) -> Tensor:
    """clDice (Shit and others, 2021): 1 minus the harmonic mean of each skeleton's fraction inside the other mask.

    It is computed at full resolution, since downsampling loses sheets or gaps that are one voxel wide.
    """
    precision, recall = (
        (_sum_per_sample(skeleton * mask) + 1) / (_sum_per_sample(skeleton) + 1)
        for skeleton, mask in ((_compute_soft_skeleton(p), t), (_compute_soft_skeleton(t), p))
    )
    return 1 - (2 * precision * recall / (precision + recall)).mean()


def surface_loss(p: Tensor, t: Tensor, valid: Tensor) -> Tensor:
    """The mean of `|p - t| d / 5`, where d is the chessboard distance to the other class, clipped to 5 voxels."""
    dilated, distance = torch.cat([t, valid - t], 1), torch.ones_like(t)
    for _ in range(_MAX_DISTANCE - 1):
        dilated = _dilate(dilated)
        distance += 1 - dilated[:, :1] * dilated[:, 1:]
    return _compute_weighted_mean((p - t).abs() * distance / _MAX_DISTANCE, valid)


def laplacian_loss(p: Tensor, t: Tensor, valid: Tensor) -> Tensor:
    """The mean of `|Δp - Δt|`, weighted by `exp |Δt|`. Δ is the mean of the six neighbours minus the voxel."""

    def compute_laplacian(values: Tensor) -> Tensor:
        return sum(neighbour for axis in _AXES for neighbour in _get_neighbours(values, axis)) / 6 - values

    return _compute_weighted_mean(compute_laplacian(p - t).abs(), compute_laplacian(t).abs().exp() * valid)


@dataclass(frozen=True)
class SheetLoss:
    """The weights of the five losses and, in `deep`, of the Dice losses of the coarse heads, finest first."""

    dice: float = 0.25
    bce: float = 0.10
    centreline: float = 0.30
    surface: float = 0.15
    laplacian: float = 0.20
    deep: tuple[float, ...] = (0.5, 0.25, 0.125)

    def __call__(self, outputs: Sequence[Tensor], label: Tensor) -> Tensor:
        """Compute the loss of `deep` outputs. A coarse cell is sheet if any voxel is, else ignored if any is."""
        logits, t, valid = outputs[0].float(), (label == SHEET).float(), (label != IGNORE).float()
        p = logits.sigmoid() * valid
        loss = self.dice * dice_loss(p, t)
        cross_entropy = functional.binary_cross_entropy_with_logits(logits, t, reduction="none")
        loss += self.bce * _compute_weighted_mean(cross_entropy, valid)
        if self.centreline:
            loss += self.centreline * centreline_dice_loss(p, t)
        if self.surface:
            loss += self.surface * surface_loss(p, t, valid)
        if self.laplacian:
            loss += self.laplacian * laplacian_loss(p, t, valid)
        for weight, coarse in zip(self.deep, outputs[1:], strict=False):
            factor = label.shape[-1] // coarse.shape[-1]
            coarse_target, ignored = (functional.max_pool3d(fine, factor) for fine in (t, 1 - valid))
            loss += weight * dice_loss(coarse.float().sigmoid() * coarse_target.clamp(min=1 - ignored), coarse_target)
        return loss
