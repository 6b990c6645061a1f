"""Equivalents of torch operations that avoid slow or faulty paths in its CPU kernels."""

from math import gcd

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from voxbook.base.jit import kernel

_MAX_NARROW_CHANNELS = 16  # more channels fill a bfloat16 vector register, where torch is fast
_WORD_DTYPES = {4: torch.int32, 8: torch.int64, 16: torch.complex128}


def concatenate_channels(*parts: Tensor) -> Tensor:
    """`torch.cat(parts, 1)`. For a few channels-last channels, it copies columns of words instead of single voxels."""
    views = [part.movedim(1, -1) for part in parts]
    word_bytes = gcd(16, *(view.shape[-1] * view.itemsize for view in views))
    is_narrow = all(view.shape[-1] <= _MAX_NARROW_CHANNELS and view.stride(-1) == 1 and view.is_cpu for view in views)
    is_packable = word_bytes in _WORD_DTYPES and len({view.dtype for view in views}) == 1
    if torch.is_grad_enabled() or not (is_narrow and is_packable):
        return torch.cat(parts, 1) if parts[1:] else parts[0]
    columns = [column for view in views for column in view.view(_WORD_DTYPES[word_bytes]).unbind(-1)]
    words = columns[0].new_empty(*columns[0].shape, len(columns))
    for target, column in zip(words.unbind(-1), columns, strict=True):
        target.copy_(column)
    return words.view(parts[0].dtype).movedim(-1, 1)


class PaddedConv3d(nn.Conv3d):
    """A convolution with "same" padding.

    In bfloat16 on the CPU, torch 2.13 computes a wrong weight gradient if the input has fewer slices than the kernel.
    Explicit padding avoids that.
    """

    def __init__(self, in_channels: int, out_channels: int, size: tuple[int, int, int], bias: bool = False) -> None:
        super().__init__(in_channels, out_channels, size, padding=(size[0] // 2, size[1] // 2, size[2] // 2), bias=bias)

    def forward(self, features: Tensor) -> Tensor:
        if features.shape[2] >= self.kernel_size[0]:
            return super().forward(features)
        padding = [size // 2 for size in self.kernel_size[::-1] for _ in range(2)]
        return functional.conv3d(functional.pad(features, padding), self.weight, self.bias)


class GroupNorm(nn.GroupNorm):
    """`nn.GroupNorm`, vectorised over rows for a few channels-last channels, where torch vectorises over channels."""

    def forward(self, features: Tensor) -> Tensor:
        channels_last = features.movedim(1, -1)
        count, _, _, width, channels = channels_last.shape
        if channels > _MAX_NARROW_CHANNELS or not features.is_cpu or not channels_last.is_contiguous():
            return super().forward(features)
        if channels_last.dtype == torch.bfloat16 and not torch.is_grad_enabled():
            bits = channels_last.view(torch.uint16).view(count, -1, width * channels)
            out = torch.empty_like(bits)
            weight, bias = (tensor.detach().float().repeat(width).numpy() for tensor in (self.weight, self.bias))
            groups = np.arange(width * channels) % channels * self.num_groups // channels
            _normalise_groups(bits.numpy(), groups, weight, bias, self.eps, out.numpy())
            return out.view(torch.bfloat16).view(channels_last.shape).movedim(-1, 1)

        def compute_group_mean(values: Tensor) -> Tensor:
            groups = values.mean(1).view(count, width, self.num_groups, -1)
            return groups.mean((1, 3), keepdim=True).expand_as(groups).reshape(count, 1, -1)

        rows = channels_last.view(count, -1, width * channels).to(self.weight.dtype)
        rows = rows - compute_group_mean(rows)
        scale = self.weight.repeat(width) * (compute_group_mean(rows * rows) + self.eps).rsqrt()
        normalised = torch.addcmul(self.bias.repeat(width), rows, scale)
        return normalised.to(features.dtype).view(channels_last.shape).movedim(-1, 1)


@kernel
def _decode_bfloat16(bits: int) -> np.float32:
    """Decode a bfloat16, which is the upper half of a float32."""
    return np.uint32(np.uint32(bits) << np.uint32(16)).view(np.float32)


@kernel
def _encode_bfloat16(value: np.float32) -> np.uint32:
    return np.uint32(np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16)


@kernel
def _normalise_groups(
    samples: np.ndarray, groups: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float, out: np.ndarray
) -> None:
    """Apply group normalisation to bfloat16 bits `(N, rows, columns)`. `groups` holds each column's group index."""
    count, rows, columns = samples.shape
    scale, shift = np.empty(columns, np.float32), np.empty(columns, np.float32)
    for sample in range(count):
        sums, squares, moments = np.zeros(columns), np.zeros(columns), np.zeros((groups[-1] + 1, 2))
        for row in range(rows):
            for column in range(columns):
                value = np.float64(_decode_bfloat16(samples[sample, row, column]))
                sums[column] += value
                squares[column] += value * value
        for column in range(columns):
            moments[groups[column], 0] += sums[column] * len(moments) / (rows * columns)
            moments[groups[column], 1] += squares[column] * len(moments) / (rows * columns)
        for column in range(columns):
            mean, square = moments[groups[column]]
            scale[column] = weight[column] / np.sqrt(max(square - mean * mean, 0.0) + eps)
            shift[column] = bias[column] - mean * scale[column]
        for row in range(rows):
            for column in range(columns):
                result = _decode_bfloat16(samples[sample, row, column]) * scale[column] + shift[column]
                out[sample, row, column] = _encode_bfloat16(result)
