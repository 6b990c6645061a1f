"""TopoPreservingUNet3D. Tensors are `(N, C, D, H, W)`, where D is the slice axis."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from voxbook.base.errors import InputError
from voxbook.surfaces.layers import GroupNorm, PaddedConv3d, concatenate_channels

_FIRST_ATTENTION_STAGE = 2  # on finer stages, a 7³ gate would cost more than all their convolutions
_MAX_DEEP_HEADS = 3


@dataclass(frozen=True)
class Architecture:
    """Hyperparameters of the network. The defaults give the full network.

    Attributes:
        widths: Channels per stage, in multiples of 4. Each stage halves the resolution.
        depths: Residual blocks per encoder stage.
        hybrid: Whether to split each 3³ convolution into an in-plane and a cross-slice branch.
        refinement: Whether the last decoder stage is the edge-aware block instead of a standard stage.
    """

    widths: tuple[int, ...] = (32, 64, 128, 256, 320, 320)
    depths: tuple[int, ...] = (1, 2, 3, 4, 6, 6)
    hybrid: bool = True
    refinement: bool = True

    def __post_init__(self) -> None:
        if len(self.widths) != len(self.depths) or len(self.widths) < 2:
            raise InputError(f"widths and depths must have equal lengths of at least 2, got {self}")
        if any(width < 4 or width % 4 for width in self.widths) or min(self.depths) < 0:
            raise InputError(f"widths must be positive multiples of 4, and depths at least 0, got {self}")

    @property
    def stride(self) -> int:
        """The total downsampling factor, which must divide each side of an input."""
        return 2 ** (len(self.widths) - 1)


class HybridConv3d(nn.Module):
    """Half the output channels from a 1 × 3 × 3 kernel within the slice, and half from 3 × 1 × 1 across slices."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.within = PaddedConv3d(in_channels, out_channels // 2, (1, 3, 3))
        self.across = PaddedConv3d(in_channels, out_channels // 2, (3, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        return concatenate_channels(self.within(features), self.across(features))


def _build_convolution(in_channels: int, out_channels: int, hybrid: bool) -> nn.Module:
    return HybridConv3d(in_channels, out_channels) if hybrid else PaddedConv3d(in_channels, out_channels, (3, 3, 3))


def _build_unit(in_channels: int, out_channels: int, hybrid: bool) -> nn.Sequential:
    groups = max(count for count in (1, 2, 4, 8) if out_channels % (2 * count) == 0)
    convolution = _build_convolution(in_channels, out_channels, hybrid)
    return nn.Sequential(convolution, GroupNorm(groups, out_channels), nn.LeakyReLU(0.01, inplace=True))


class MultiScaleResBlock(nn.Module):
    """Res2Net with two channel groups, which are swapped on output: `(a, b) → (b + unit(a + b), a)`."""

    def __init__(self, width: int, hybrid: bool) -> None:
        super().__init__()
        self.unit = _build_unit(width // 2, width // 2, hybrid)

    def forward(self, features: Tensor) -> Tensor:
        first, second = map(concatenate_channels, features.chunk(2, 1))
        return concatenate_channels(second + self.unit(first + second), first)


class AttentionBlock(nn.Module):
    """Channel attention by squeeze and excitation, then spatial attention from the channel mean and maximum."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.channels = nn.Sequential(nn.Linear(width, width // 4), nn.LeakyReLU(0.01), nn.Linear(width // 4, width))
        self.voxels = PaddedConv3d(2, 1, (7, 7, 7), bias=True)

    def forward(self, features: Tensor) -> Tensor:
        features = features * self.channels(features.mean((2, 3, 4))).sigmoid()[..., None, None, None]
        summary = torch.cat([features.mean(1, keepdim=True), features.amax(1, keepdim=True)], 1)
        return features * self.voxels(summary).sigmoid()


class SurfaceRefinementBlock(nn.Module):
    """Concatenates the features with their edge response `|conv(x)|`, and applies two convolution units."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.edges = _build_convolution(in_channels, out_channels, hybrid=False)
        self.refine = nn.Sequential(
            _build_unit(in_channels + out_channels, out_channels, False), _build_unit(out_channels, out_channels, False)
        )

    def forward(self, features: Tensor) -> Tensor:
        return self.refine(concatenate_channels(features, self.edges(features).abs()))


class TopoPreservingUNet3D(nn.Module):
    """A U-Net that maps normalised scans `(N, 1, D, H, W)` to sheet logits of the same shape."""

    def __init__(self, architecture: Architecture | None = None) -> None:
        super().__init__()
        self.architecture = architecture = architecture or Architecture()
        widths, hybrid = architecture.widths, architecture.hybrid
        self.encoders, self.ups, self.decoders = nn.ModuleList(), nn.ModuleList(), nn.ModuleList()
        for stage, (in_width, width, depth) in enumerate(zip((1, *widths), widths, architecture.depths, strict=False)):
            down = [nn.Conv3d(in_width, in_width, 2, stride=2)] if stage else []
            blocks = [MultiScaleResBlock(width, hybrid) for _ in range(depth)]
            attention = [AttentionBlock(width)] if stage >= _FIRST_ATTENTION_STAGE else []
            unit = _build_unit(in_width, width, hybrid and stage > 0)
            self.encoders.append(nn.Sequential(*down, unit, *blocks, *attention))
        for stage in reversed(range(len(widths) - 1)):
            width = widths[stage]
            self.ups.append(nn.ConvTranspose3d(widths[stage + 1], width, 2, stride=2))
            self.decoders.append(
                SurfaceRefinementBlock(2 * width, width)
                if stage == 0 and architecture.refinement
                else nn.Sequential(_build_unit(2 * width, width, hybrid), MultiScaleResBlock(width, hybrid))
            )
        self.deep_heads = nn.ModuleList(nn.Conv3d(width, 1, 1) for width in widths[-2:0:-1][:_MAX_DEEP_HEADS])
        self.head = nn.Conv3d(widths[0], 1, 1)

    def forward(self, scans: Tensor, deep: bool = False) -> Tensor | list[Tensor]:
        """Return the logits or, with `deep`, a list of them and those of up to three coarse heads, finest first."""
        features, skips, coarse = scans, [], []
        for encoder in self.encoders:
            skips.append(features := encoder(features))
        skips.pop()
        for stage, (up, decoder) in enumerate(zip(self.ups, self.decoders, strict=True)):
            features = decoder(concatenate_channels(up(features), skips.pop()))
            if deep and stage < len(self.deep_heads):
                coarse.append(self.deep_heads[stage](features))
        return [self.head(features), *coarse[::-1]] if deep else self.head(features)
