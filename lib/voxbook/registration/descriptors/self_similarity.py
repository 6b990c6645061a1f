"""Self-similarity descriptors: the torch definition.

MIND is from Heinrich et al., Medical Image Analysis 2012; its self-similarity context (SSC) from Heinrich et al.,
MICCAI 2013. Both are a list of offset pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, product

import numpy as np
import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.filters import (
    Offset,
    compute_patch_mean,
    crop_border,
    design_three_tap_filter,
    get_sample_slices,
    get_shifted_view,
    pad_replicate,
)

# ε of a constant image, in units of its variance. It is far below any real ε, and far above float32's underflow.
MIN_EPSILON = 1e-13


def is_flat(epsilon: float) -> bool:
    """Whether `epsilon`, even after quantization, is that of a constant image."""
    return epsilon < 2 * MIN_EPSILON


def convert_distances(distances: Tensor, variance: Tensor, epsilon: Tensor | float) -> Tensor:
    return torch.exp((distances + epsilon) / -(variance + epsilon))


def cap_outliers(variances: Tensor, dim: int) -> Tensor:
    """Limit each image's V to ten times its 99th percentile, so that a few hot voxels cannot dominate the mean."""
    samples = variances[get_sample_slices(variances, dim)].flatten(-dim)
    count = samples.shape[-1]
    outlier_count = max(count // 100, min(5**dim, count // 8))  # one hot voxel affects 5 voxels along each axis
    cap = 10 * samples.kthvalue(count - outlier_count).values.view(*samples.shape[:-1], *[1] * dim)
    return torch.where((variances > cap) & (cap > 0), cap, variances)


def estimate_typical_variance(variances: Tensor) -> float:
    """A robust mean of samples of V from an image of unit variance, or 0 for a constant image.

    It caps the largest 1% (hot voxels, the edge of padding) and omits values under 1% of the mean, so that it hardly
    depends on how much air is in the field of view.
    """
    values = variances.detach().double().cpu().numpy()
    if not (values > MIN_EPSILON).any():
        return 0.0
    values = np.minimum(values, max(np.quantile(values, 0.99), 1e-6 * values.max()))
    return float(values[values >= 0.01 * values.mean()].mean())


@dataclass(frozen=True)
class SelfSimilarity:
    """`d_k(x) = exp(-(D_k + ε) / (V + ε))`, where `D_k` is the patch mean of `(I(x + a_k) - I(x + b_k))²`, V is the
    mean of the `D_k`, and `(a_k, b_k)` are the offset pairs.

    The published form clamps V and divides by the largest channel, and neither step is differentiable. This form is
    smooth, and gives a constant region the same descriptor as a region of pure noise.

    Attributes:
        pairs: Offset pairs in voxels, in array order `[z, y, x]`.
        patch: Standard deviation of the patch's weights, in voxels; 0 for no patch.
        relative_epsilon: ε as a fraction of the image's typical V.
        aspect: The voxel's sides `[z, y, x]` relative to its shortest, if it is not a cube. `register` sets this.
        constant_epsilon: ε in the image's own squared units instead, which makes results depend on those units.
    """

    pairs: tuple[tuple[Offset, Offset], ...]
    patch: float = 0.5
    relative_epsilon: float = 0.01
    aspect: tuple[float, ...] | None = None
    constant_epsilon: float | None = None

    @classmethod
    def named(cls, name: str, dim: int, dilation: int = 1) -> "SelfSimilarity":
        """`"mind"` compares the centre with each axis neighbour. `"ssc"` compares neighbours that lie √2 apart.

        That gives SSC 12 channels in 3D but only 4 in 2D, so 2D uses a 12-edge graph on the ring of 8 neighbours: the
        ring's 8 edges and those 4 diagonals.
        """
        ring = [offset for offset in product((-1, 0, 1), repeat=dim) if any(offset)]
        neighbours = [offset for offset in ring if np.abs(offset).sum() == 1]
        if name == "mind":
            pairs = [((0,) * dim, offset) for offset in neighbours]
        elif name == "ssc":
            pairs = [(a, b) for a, b in combinations(neighbours, 2) if np.dot(a, b) == 0]
            if dim == 2:
                pairs += [(a, b) for a, b in combinations(ring, 2) if np.abs(np.subtract(a, b)).sum() == 1]
        else:
            raise InputError(f"unknown descriptor {name!r}: choose 'ssc' or 'mind'")
        return cls(tuple((tuple(dilation * i for i in a), tuple(dilation * i for i in b)) for a, b in pairs))

    def for_spacing(self, spacing: np.ndarray) -> "SelfSimilarity":
        """The same descriptor for voxels of size `spacing`, given as `(x, y, z)`."""
        return replace(self, aspect=tuple((spacing[::-1] / spacing.min()).tolist()))

    @property
    def dim(self) -> int:
        return len(self.pairs[0][0])

    @cached_property
    def offsets(self) -> list[Offset]:
        """The stencil: every distinct offset of the pairs."""
        return sorted({offset for pair in self.pairs for offset in pair})

    @cached_property
    def pair_indices(self) -> np.ndarray:
        """`(channels, 2)` indices into `offsets`."""
        return np.array([[self.offsets.index(offset) for offset in pair] for pair in self.pairs])

    @cached_property
    def max_offset(self) -> int:
        return int(np.abs(self.pairs).max())

    @property
    def radius(self) -> int:
        """The number of passes of the three-tap filter that forms the patch."""
        return design_three_tap_filter(self.patch)[0]

    @property
    def side(self) -> float:
        """The outer weights of that filter."""
        return design_three_tap_filter(self.patch)[1]

    @property
    def margin(self) -> int:
        """The support radius of a descriptor, in voxels."""
        return self.max_offset + self.radius

    def compute_gain(self, difference: Offset) -> float:
        """The weight of a pair's squared difference: its length in voxels over its length in units of the shortest
        side.

        Without it, differences across thick slices would dominate those within a slice.
        """
        return float(np.linalg.norm(difference) / np.linalg.norm(np.multiply(difference, self.aspect or 1)))

    @cached_property
    def gains(self) -> list[float]:
        return [self.compute_gain(tuple(np.subtract(a, b))) for a, b in self.pairs]

    @cached_property
    def shared_maps(self) -> tuple[list[Offset], list[tuple[int, Offset]]]:
        """Pairs with the same difference are shifts of one distance map.

        Returns the distinct differences δ, and for each pair the index j and the shift s such that
        `D_k(x) = E_j(x + s)` with `E_j(x)` the patch mean of `(I(x + δ_j) - I(x))²`.
        """
        ordered = [(min(pair), tuple(np.subtract(max(pair), min(pair)).tolist())) for pair in self.pairs]
        differences = sorted({difference for _, difference in ordered})
        return differences, [(differences.index(difference), start) for start, difference in ordered]

    def __call__(self, image: Tensor, epsilon: Tensor | float | None = None) -> Tensor:
        """Describe images `(..., *shape)`: `(..., channels, *shape)`. By default ε is relative to each one's mean V."""
        return self.describe_padded(pad_replicate(image, self.dim, self.margin), epsilon)

    def compute_distances(self, padded: Tensor) -> Tensor:
        """The `D_k` of all but `margin` voxels on each side: `(..., channels, *shape)`."""
        (differences, channels), maps = self.shared_maps, []
        for difference in differences:
            shifted = padded.roll(
                [-step for step in difference], list(range(-self.dim, 0))
            )  # wrapped voxels are cropped
            squares = self.compute_gain(difference) * (shifted - padded).square()
            maps.append(compute_patch_mean(squares, self.dim, self.radius, self.side))
        views = [get_shifted_view(maps[index], shift, self.max_offset) for index, shift in channels]
        return torch.stack(views, -1 - self.dim)

    def compute_stencil_distances(self, values: Sequence[Tensor]) -> list[Tensor]:
        """The `D_k` without a patch, from the image's `values` at each of the `offsets`."""
        return [
            gain * (values[a] - values[b]).square() for (a, b), gain in zip(self.pair_indices, self.gains, strict=True)
        ]

    def compute_stencil_variance(self, values: Sequence[Tensor]) -> Tensor:
        """V without a patch."""
        first, *others = self.compute_stencil_distances(values)
        return sum(others, first) / len(self.pairs)

    def describe_padded(
        self, padded: Tensor, epsilon: Tensor | float | None = None, weight: Tensor | None = None
    ) -> Tensor:
        """The descriptors of all but `margin` voxels on each side. A relative ε refers to the mean V under `weight`."""
        distances, axes = self.compute_distances(padded), list(range(-self.dim, 0))
        variance = distances.mean(-1 - self.dim, keepdim=True)
        epsilon = self.constant_epsilon if epsilon is None else epsilon
        if epsilon is None:
            weight = torch.ones_like(variance) if weight is None else weight
            capped = cap_outliers(variance * (weight > 0), self.dim)
            mean = (weight * capped).sum(axes, keepdim=True) / weight.sum(axes, keepdim=True).clamp(min=1e-12)
            epsilon = self.compute_relative_epsilon(mean)
        return convert_distances(distances, variance, epsilon)

    def compute_relative_epsilon(self, mean_variance: Tensor) -> Tensor:
        """ε for images of this mean V. A constant image gets 1, since its descriptors do not depend on ε."""
        return torch.where(mean_variance > 0, self.relative_epsilon * mean_variance, 1.0)

    def estimate_image_variance(self, padded: Tensor, weight: Tensor) -> float:
        """`estimate_typical_variance` on a sparse lattice of the voxels that have `weight`, without the patch."""
        lattice = get_sample_slices(padded)
        values = [get_shifted_view(padded.detach(), offset, self.max_offset)[lattice] for offset in self.offsets]
        has_weight = crop_border(weight, self.dim, self.max_offset)[lattice] > 1e-3  # above rounding at the border
        return estimate_typical_variance(self.compute_stencil_variance(values)[has_weight])

    def compute_epsilon(self, typical_variance: float, unit: float = 1.0) -> float:
        """ε for an image that was divided by `unit` to give it a variance of 1."""
        if self.constant_epsilon is not None and typical_variance:
            return max(self.constant_epsilon / unit**2, 4 * MIN_EPSILON)  # above the threshold of `is_flat`
        return max(self.relative_epsilon * typical_variance, MIN_EPSILON)
