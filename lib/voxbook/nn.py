"""Descriptors, warping and registration for training loops.

Images are `(N, C, y, x)` or `(N, C, z, y, x)`. A displacement is `(N, dim, *shape)` in mm, with components `(x, y, z)`,
and means `warped(x) = moving(x + displacement(x))`. A `spacing` is one number or `(x, y, z)` in mm, for the whole
batch. Masks are `(N, 1, *shape)`, or have 1 for N.
"""

from collections.abc import Sequence
from math import log
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import with_kernels
from voxbook.base.errors import InputError
from voxbook.geometry.filters import compute_patch_mean, pad_replicate
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image, as_float
from voxbook.geometry.sampling import normalize_indices
from voxbook.registration.api import register
from voxbook.registration.descriptors.custom import Describe
from voxbook.registration.descriptors.fused import compute_fused_descriptors
from voxbook.registration.descriptors.self_similarity import SelfSimilarity

Spacing = float | Sequence[float]

_MIN_FUSED_VOXELS = 30_000  # voxels per image; smaller ones are faster as one batch in torch


def mind(
    images: Tensor, spacing: Spacing = 1.0, mask: Tensor | None = None, descriptor: SelfSimilarity | str = "ssc"
) -> Tensor:
    """Self-similarity descriptors in (0, 1]: `(N, C · K, *shape)`, with K = 12 for `"ssc"` and `2 · dim` for `"mind"`.

    Each image and channel is described on its own, and neither its scale nor its sign matters. `mask` says where the
    typical contrast is measured, which sets ε. Half-precision images are described in float32.
    """
    return _describe(images, spacing, mask, descriptor)[0]


def _describe(
    images: Tensor, spacing: Spacing, mask: Tensor | None, descriptor: SelfSimilarity | str
) -> tuple[Tensor, Tensor | None]:
    """The descriptors, and where they depend on finite voxels only: `(N, C, *shape)`, or None for everywhere."""
    dim = _get_spatial_dim(images, "images")
    if isinstance(descriptor, str):
        descriptor = SelfSimilarity.named(descriptor, dim)
    if descriptor.dim != dim:
        raise InputError(f"the descriptor is {descriptor.dim}D but the images are {dim}D")
    return _describe_batch(images, mask, descriptor.for_spacing(_expand_spacing(spacing, dim)))


def _is_large_finite_float32(images: Tensor, mask: Tensor | None, _: SelfSimilarity) -> bool:
    is_large = images[0, 0].numel() >= _MIN_FUSED_VOXELS
    return mask is None and images.dtype == torch.float32 and is_large and bool(images.sum().isfinite())


def _describe_batch_on_cpu(images: Tensor, _: None, descriptor: SelfSimilarity) -> tuple[Tensor, Tensor | None]:
    parts = [compute_fused_descriptors(descriptor, image) for image in images.flatten(0, 1)]
    return (torch.cat(parts) if len(parts) > 1 else parts[0]).unflatten(0, (len(images), -1)), None


@with_kernels(_is_large_finite_float32, cpu=_describe_batch_on_cpu)
def _describe_batch(images: Tensor, mask: Tensor | None, descriptor: SelfSimilarity) -> tuple[Tensor, Tensor | None]:
    images, dim, margin = as_float(images), descriptor.dim, descriptor.margin
    is_finite = images.isfinite()  # no branch on it, which would synchronize a GPU and fail under vmap
    is_valid = compute_patch_mean(pad_replicate((~is_finite).float(), dim, margin), dim, margin, 1 / 3) == 0
    weight = is_valid.to(images) if mask is None else is_valid * _expand_mask(mask, images)
    padded = pad_replicate(torch.where(is_finite, images, 0), dim, margin)
    return descriptor.describe_padded(padded, weight=weight[:, :, None]).flatten(1, 2), is_valid


class MINDLoss(torch.nn.Module):
    """The mean squared difference of two batches' descriptors, within a mask: 0 when they show the same structure.

    Voxels near a NaN or an infinite one are left out. Warp the moving image first.
    With `reduction="none"` there is one value per pair.
    """

    def __init__(
        self,
        spacing: Spacing = 1.0,
        descriptor: SelfSimilarity | str = "ssc",
        reduction: Literal["mean", "none"] = "mean",
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "none"):
            raise InputError("reduction must be 'mean' or 'none'")
        self.spacing, self.descriptor, self.reduction = spacing, descriptor, reduction

    def forward(self, fixed: Tensor, warped: Tensor, mask: Tensor | None = None) -> Tensor:
        if fixed.shape != warped.shape:
            raise InputError(f"the images' shapes differ: {tuple(fixed.shape)} and {tuple(warped.shape)}")
        (first, first_valid), (second, second_valid) = (
            _describe(images, self.spacing, mask, self.descriptor) for images in (fixed, warped)
        )
        squares = (first - second).square().mean(1).flatten(1)
        weight = torch.ones_like(squares) if mask is None else _expand_mask(mask, fixed).flatten(1)
        for is_valid in first_valid, second_valid:
            weight = weight if is_valid is None else weight * is_valid.all(1).flatten(1)
        losses = (weight * squares).sum(1) / weight.sum(1).clamp(min=1e-12)
        return losses.mean() if self.reduction == "mean" else losses


def to_grid_sample(
    displacement: Tensor,
    spacing: Spacing = 1.0,
    moving_shape: Sequence[int] | None = None,
    align_corners: bool = False,
) -> Tensor:
    """The `grid` of `torch.nn.functional.grid_sample`: `(N, *shape, dim)`. Pass it the same `align_corners`.

    The moving images share the fixed ones' first voxel and spacing, and by default their shape.
    """
    dim = _get_spatial_dim(displacement, "a displacement")
    if displacement.shape[1] != dim:
        raise InputError(f"a {dim}D displacement has shape (N, {dim}, *shape), not {tuple(displacement.shape)}")
    displacements, shape = as_float(displacement).movedim(1, -1), displacement.shape[2:]
    voxels = torch.meshgrid(*(torch.arange(length).to(displacements) for length in shape), indexing="ij")
    index = torch.stack(voxels[::-1], -1) + displacements / displacements.new_tensor(_expand_spacing(spacing, dim))
    return normalize_indices(index, index.new_tensor(tuple(moving_shape or shape)[::-1]), align_corners)


def warp(
    images: Tensor,
    displacement: Tensor,
    spacing: Spacing = 1.0,
    interpolation: Literal["linear", "nearest"] = "linear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    """`images(x + displacement(x))`: `(N, C, *displacement's shape)`. `"nearest"` keeps the dtype, for labels."""
    if interpolation not in ("linear", "nearest"):
        raise InputError("interpolation must be 'linear' or 'nearest'")
    if images.ndim != displacement.ndim or len(images) != len(displacement):
        raise InputError(f"images {tuple(images.shape)} do not match a displacement {tuple(displacement.shape)}")
    grid = to_grid_sample(displacement, spacing, images.shape[2:])
    if interpolation == "linear" or images.is_floating_point():
        values, mode = as_float(images), "nearest" if interpolation == "nearest" else "bilinear"
        warped = torch.nn.functional.grid_sample(values, grid.to(values), mode, padding, False)
        return warped if interpolation == "linear" else warped.to(images.dtype)
    # No floating-point type holds every integer, so the voxels' indices are sampled instead, with 0 for the outside.
    indices = torch.arange(1, images[0, 0].numel() + 1, dtype=torch.float64, device=images.device)
    indices = indices.view(1, 1, *images.shape[2:]).expand(len(images), 1, *images.shape[2:])
    index = torch.nn.functional.grid_sample(indices, grid.detach().to(indices), "nearest", padding, False).long()
    values = torch.cat([images.new_zeros(*images.shape[:2], 1), images.flatten(2)], 2)
    return torch.stack([channels[:, own[0]] for channels, own in zip(values, index, strict=True)])


class Registered(NamedTuple):
    """A batch's `displacement` `(N, dim, *shape)`, `warped` images `(N, 1, *shape)`, and `converged` flags `(N,)`."""

    displacement: Tensor
    warped: Tensor
    converged: Tensor


class Registration(torch.nn.Module):
    """`voxbook.register` as a layer. It solves the pairs of a batch one after another.

    Gradients reach the images, the descriptor's parameters and, with `learn_stiffness`, the `log_stiffness` parameter,
    which starts at `stiffness`. Other `options` go to `register`.
    """

    def __init__(
        self,
        model: str = "bspline",
        spacing: Spacing = 1.0,
        descriptor: SelfSimilarity | Describe | str = "ssc",
        stiffness: float | None = None,
        learn_stiffness: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model, self.spacing, self.descriptor = model, spacing, descriptor
        self.options: dict[str, Any] = {"fill": 0.0} | options  # zeros outside, as `warp` has
        self._stiffness, self.log_stiffness = stiffness, None
        if learn_stiffness:
            if stiffness is None or not stiffness > 0:
                raise InputError("to learn the stiffness, give a positive initial stiffness")
            self.log_stiffness = torch.nn.Parameter(torch.tensor(log(stiffness)))

    @property
    def stiffness(self) -> Tensor | float | None:
        return self._stiffness if self.log_stiffness is None else self.log_stiffness.exp()

    def forward(
        self, fixed: Tensor, moving: Tensor, fixed_mask: Tensor | None = None, moving_mask: Tensor | None = None
    ) -> Registered:
        """Register one-channel batches, whose shapes may differ."""
        spacing = _expand_spacing(self.spacing, _get_spatial_dim(fixed, "the fixed images"))
        if fixed.ndim != moving.ndim or not fixed.shape[:2] == moving.shape[:2] == (len(fixed), 1):
            raise InputError(f"both batches must be (N, 1, *shape), not {tuple(fixed.shape)} and {tuple(moving.shape)}")
        batches = (fixed, fixed_mask), (moving, moving_mask)
        masks = [[None] * len(images) if mask is None else _expand_mask(mask, images)[:, 0] for images, mask in batches]
        results = [
            register(
                Image(fixed[index, 0], Grid.of(fixed.shape[2:], spacing)),
                Image(moving[index, 0], Grid.of(moving.shape[2:], spacing)),
                model=self.model,
                fixed_mask=masks[0][index],
                moving_mask=masks[1][index],
                descriptor=self.descriptor,
                stiffness=self.stiffness,
                **self.options,
            )
            for index in range(len(fixed))
        ]
        return Registered(
            torch.stack([result.displacement.movedim(-1, 0) for result in results]),
            torch.stack([result.warped.data[None] for result in results]),
            torch.tensor([result.converged for result in results], device=fixed.device),
        )


def _get_spatial_dim(batch: Tensor, name: str) -> int:
    if batch.ndim not in (4, 5) or not batch.numel():
        raise InputError(f"{name} must have shape (N, C, y, x) or (N, C, z, y, x), not {tuple(batch.shape)}")
    return batch.ndim - 2


def _expand_spacing(spacing: Spacing, dim: int) -> np.ndarray:
    sizes = np.asarray(spacing, float)
    if sizes.shape not in ((), (dim,)) or not (np.isfinite(sizes) & (sizes > 0)).all():
        raise InputError(f"spacing must be one positive number, or {dim} of them")
    return sizes * np.ones(dim)


def _expand_mask(mask: Tensor, images: Tensor) -> Tensor:
    """Weights `(N, 1, *shape)`."""
    if mask.shape[1:] != (1, *images.shape[2:]) or len(mask) not in (1, len(images)):
        raise InputError(f"a mask of shape {tuple(mask.shape)} does not fit images of shape {tuple(images.shape)}")
    return as_float(mask).expand(len(images), *mask.shape[1:])
