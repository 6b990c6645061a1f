"""The two ways to sample a level: at every voxel, or on a subgrid."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from voxbook.geometry.filters import compute_spatial_gradient, crop_border, pad_replicate
from voxbook.geometry.grid import Grid
from voxbook.geometry.sampling import NO_FADE, Interpolator
from voxbook.geometry.separable import PointField, SeparableField, multiply_axes
from voxbook.registration.descriptors.self_similarity import estimate_typical_variance
from voxbook.registration.objectives.stencils import Stencils, WarpedVolume
from voxbook.registration.pyramid.fixed import SPLINE_DEGREE, FixedLevel
from voxbook.registration.pyramid.levels import Level
from voxbook.registration.transform_models.cells import Cells

_SCALE_SAMPLE_COUNT = 40_000  # lattice points from which the typical V is estimated


class Samples(NamedTuple):
    """An image's `values`, and their `gradient` `(dim, *values.shape)` per voxel along the level's `(x, y, z)`."""

    values: Tensor
    gradient: Tensor


class Sampler(Protocol):
    """Reads both images at some voxels of a level, and sums results at those voxels over cells."""

    @property
    def level(self) -> Level: ...

    @property
    def padding(self) -> int:
        """How many more voxels on each side the values have than the weights."""

    @property
    def fixed_samples(self) -> Samples: ...

    @property
    def weights(self) -> Tensor:
        """The fixed image's weight of each sample."""

    def read_moving(self, points: PointField) -> tuple[Samples, Tensor]:
        """The moving image at the level's transformed `points`, and each sample's overlap weight."""

    def crop(self, values: Tensor, margin: int) -> Tensor:
        """Remove `margin` voxels of padding, if the samples have any."""

    def splat(self, vectors: Tensor, cells: Cells) -> Tensor:
        """Distribute vectors of the shape of `Samples.gradient` linearly to the cells: `(dim, *cells)` in float64."""

    def pool(self, values: Tensor, cells: Cells) -> Tensor:
        """Sum `(..., *weights.shape)` values over each cell: `(..., *cells)` in float64."""

    def with_level(self, level: Level) -> Self:
        """The same voxels on an equal level whose images carry gradients."""


@dataclass(frozen=True, eq=False)
class DenseSampler:
    """Every voxel. The gradient is 0 on the outermost voxel of the padding.

    Attributes:
        weights_by_variance: Whether the level's `weighting` applies, and not only its mask.
    """

    level: Level
    padding: int
    weights_by_variance: bool = True

    @cached_property
    def fixed_samples(self) -> Samples:
        image, dim, excess = self.level.fixed.padded_image, self.level.grid.dim, self.level.fixed.margin - self.padding
        return self.differentiate(
            crop_border(image, dim, excess) if excess >= 0 else pad_replicate(image, dim, -excess)
        )

    @property
    def weights(self) -> Tensor:
        fixed = self.level.fixed
        return fixed.voxel_weights if self.weights_by_variance else self.crop(fixed.padded_mask, fixed.margin)

    def read_moving(self, points: PointField) -> tuple[Samples, Tensor]:
        warped, overlap = self.level.warp(points, self.padding)
        return self.differentiate(warped), self.crop(overlap, self.padding)

    def crop(self, values: Tensor, margin: int) -> Tensor:
        return crop_border(values, self.level.grid.dim, margin)

    def differentiate(self, padded: Tensor) -> Samples:
        dim = self.level.grid.dim
        return Samples(padded, torch.nn.functional.pad(compute_spatial_gradient(padded, dim), [1, 1] * dim))

    def splat(self, vectors: Tensor, cells: Cells) -> Tensor:
        vectors = vectors.sum(1) if vectors.ndim > 1 + self.level.grid.dim else vectors  # over channels
        return multiply_axes(vectors.double(), cells.get_linear_splat_matrices(self.padding))

    def pool(self, values: Tensor, cells: Cells) -> Tensor:
        return multiply_axes(values.double(), cells.build_sum_pooling_matrices(0))

    def with_level(self, level: Level) -> Self:
        return replace(self, level=level)


@dataclass(frozen=True, eq=False)
class SubgridSampler:
    """The points of a lattice in a volume that have weight. Values are `(stencil points, samples)`.

    Attributes:
        typical_variance: Of the fixed image.
    """

    level: Level
    stencils: Stencils
    typical_variance: float
    padding: int = 0

    @classmethod
    def build(cls, level: Level, max_count: int) -> Self:
        """Start from a lattice of at most `max_count` points."""
        sparse, lattice = (cls(level, _build_lattice(level, count), 0.0) for count in (_SCALE_SAMPLE_COUNT, max_count))
        variance, _ = sparse.stencils.compute_variance(sparse._fixed_volume)
        lattice = replace(lattice, typical_variance=estimate_typical_variance(variance[sparse._read_mask() > 0]))
        weights = lattice._compute_weights(lattice.stencils.compute_variance(lattice._fixed_volume)[0])
        return replace(lattice, stencils=replace(lattice.stencils, indices=weights.nonzero()[:, 0]))

    @cached_property
    def fixed_jets(self) -> Tensor:
        return self.stencils.read_jets(self._fixed_volume)[0]

    @property
    def fixed_samples(self) -> Samples:
        return _split_jets(self.fixed_jets)

    @cached_property
    def weights(self) -> Tensor:
        return self._compute_weights(self.stencils.descriptor.compute_stencil_variance(self.fixed_jets[:, 0].unbind()))

    def get_moving_volume(self, points: PointField) -> WarpedVolume:
        index = points.apply_matrix(self.level.moving.grid.to_index)
        assert isinstance(index, SeparableField)
        return WarpedVolume(self.level.interpolator, self.level.mask_interpolator, index)

    def estimate_moving_epsilon(self, points: PointField) -> float:
        sparse = _build_lattice(self.level, _SCALE_SAMPLE_COUNT)
        variance, overlap = sparse.compute_variance(self.get_moving_volume(points))
        return self.level.compute_moving_epsilon(estimate_typical_variance(variance[overlap > 0]))

    def read_moving(self, points: PointField) -> tuple[Samples, Tensor]:
        jets, overlap = self.stencils.read_jets(self.get_moving_volume(points))
        return _split_jets(jets), overlap

    def crop(self, values: Tensor, margin: int) -> Tensor:
        return values

    def splat(self, vectors: Tensor, cells: Cells) -> Tensor:
        matrices, parts = cells.get_linear_splat_matrices(0), []
        for part, voxels in zip(vectors.unbind(1), self.stencils.voxels, strict=True):
            columns = [matrix[:, indices] for matrix, indices in zip(matrices, voxels, strict=True)]
            parts.append(multiply_axes(self.stencils.scatter_to_lattice(part), columns))
        return torch.stack(parts).double().sum(0)

    def pool(self, values: Tensor, cells: Cells) -> Tensor:
        return multiply_axes(self.stencils.scatter_to_lattice(values), self.build_pooling_matrices(cells)).double()

    def build_pooling_matrices(self, cells: Cells) -> list[Tensor]:
        pairs = zip(cells.build_sum_pooling_matrices(0), self.stencils.lattice, strict=True)
        return [matrix[:, indices] for matrix, indices in pairs]

    def with_level(self, level: Level) -> Self:
        return replace(self, level=level)

    @property
    def _fixed_volume(self) -> WarpedVolume:
        return self.level.fixed.get_cached(_build_fixed_volume)

    def _read_mask(self) -> Tensor:
        mask, stencils = self.level.fixed.mask, self.stencils
        if mask is None:
            return self.level.fixed.image.data.new_ones(len(stencils.indices))
        return mask[torch.meshgrid(*stencils.lattice, indexing="ij")].flatten()[stencils.indices]

    def _compute_weights(self, variance: Tensor) -> Tensor:
        return self._read_mask() * self.level.fixed.compute_weights(variance, self.typical_variance)


def is_subgrid_worthwhile(level: Level, points: PointField, max_count: int) -> bool:
    """Whether a `SubgridSampler` applies, and would omit more than half of the usable voxels."""
    return level.grid.dim == 3 and isinstance(points, SeparableField) and level.max_usable_voxel_count > 2 * max_count


def _build_lattice(level: Level, max_count: int) -> Stencils:
    return Stencils.build(level.fixed.descriptor, level.grid, max_count, level.device)


def _build_fixed_volume(fixed: FixedLevel) -> WarpedVolume:
    data = fixed.image.data
    identity = SeparableField.from_grid(Grid.of(data.shape), data.device)
    return WarpedVolume(Interpolator(data, SPLINE_DEGREE, np.tile(NO_FADE, (data.ndim, 1))), None, identity)


def _split_jets(jets: Tensor) -> Samples:
    values, gradient = jets.split([1, 3], 1)
    return Samples(values.squeeze(1), gradient.transpose(0, 1))
