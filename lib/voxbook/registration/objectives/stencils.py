"""A lattice of samples in a large volume, each of which is described from the voxels of its stencil alone.

A dense comparison warps every voxel, to average each difference over a patch. On a head that is millions of samples for
a few thousand parameters. Here there is no patch, about every second voxel along each axis is a sample, and samples
without weight are never read.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import collect_tensors, with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.grid import Grid
from voxbook.geometry.sampling import Interpolator, compute_row_coefficients, pack_row_basis
from voxbook.geometry.separable import SeparableField
from voxbook.geometry.spline_derivatives import evaluate_quadratic_derivatives
from voxbook.registration.descriptors.self_similarity import SelfSimilarity, convert_distances
from voxbook.registration.kernels import subgrid as kernels


class WarpedVolume(NamedTuple):
    """An image, its mask, and the `indices` into them of each voxel of a level's grid."""

    image: Interpolator
    mask: Interpolator | None
    indices: SeparableField

    @property
    def tensors(self) -> list[Tensor]:
        return collect_tensors(*self)


def _read_jets_on_cpu(stencils: "Stencils", volume: WarpedVolume) -> tuple[Tensor, Tensor]:
    count = len(stencils.indices)
    jets, overlap = np.empty((len(stencils.voxels), 4, count), np.float32), np.empty(count, np.float32)
    launch_kernel(kernels.read_jets, stencils.workers, stencils.pack_source(volume), stencils.positions, jets, overlap)
    return torch.from_numpy(jets), torch.from_numpy(overlap)


@dataclass(frozen=True, eq=False)
class Stencils:
    """The samples on a level's grid.

    Attributes:
        lattice: Per array axis, the voxel indices of the lattice.
        indices: Ascending flat indices into the lattice of the points that are samples.
    """

    descriptor: SelfSimilarity
    grid: Grid
    lattice: tuple[Tensor, ...]
    indices: Tensor

    @classmethod
    def build(cls, descriptor: SelfSimilarity, grid: Grid, max_count: int, device: torch.device) -> "Stencils":
        """A full lattice of at most `max_count` points, with about equal spacing in mm along each axis."""
        strides, shape = np.ones(grid.dim, int), np.array(grid.shape)
        while prod(-(-shape // strides)) > max_count:
            strides[(strides * grid.spacing[::-1]).round(3).argmin()] += 1  # a tie goes to z, which skips whole rows
        lattice = tuple(
            torch.arange((n - 1) % s // 2, n, s, device=device) for n, s in zip(shape, strides, strict=True)
        )
        return cls(descriptor, grid, lattice, torch.arange(prod(map(len, lattice)), device=device))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.lattice))

    @property
    def workers(self) -> int:
        return choose_thread_count(len(self.indices) * len(self.voxels))

    @cached_property
    def voxels(self) -> list[list[Tensor]]:
        """For each stencil point, the voxel indices of its lattice per array axis, clamped to the grid."""
        return [
            [(axis + step).clamp(0, n - 1) for axis, step, n in zip(self.lattice, offset, self.grid.shape, strict=True)]
            for offset in self.descriptor.offsets
        ]

    def describe(self, values: Tensor, epsilon: float) -> Tensor:
        """Descriptors `(channels, samples)` from values `(stencil points, samples)`."""
        distances = torch.stack(self.descriptor.compute_stencil_distances(values.unbind()))
        return convert_distances(distances, distances.mean(0), epsilon)

    def compute_variance(self, volume: WarpedVolume) -> tuple[Tensor, Tensor]:
        """V and the overlap weight on the full lattice, both flat."""
        values, overlaps = zip(*(volume.image(volume.indices.select(voxels)) for voxels in self.voxels), strict=True)
        return self.descriptor.compute_stencil_variance(values).flatten(), overlaps[0].flatten()

    @with_kernels(lambda _, volume: volume.image.data.dtype == torch.float32, cpu=_read_jets_on_cpu)
    def read_jets(self, volume: WarpedVolume) -> tuple[Tensor, Tensor]:
        """Each stencil point's value and gradient along the level's `(x, y, z)`, as `(stencil points, 4, samples)`,
        and each sample's overlap with the image and its mask.

        Gradients are transformed by the field's affine part alone, as the steps of every model are.
        """
        image, mask, index = volume
        to_level, parts, overlaps = index.linear.T.to(image.data), [], []
        for voxels in self.voxels:
            points = index.select(voxels).to_dense(image.data.dtype).movedim(-1, 0).flatten(1)[:, self.indices]
            jet, overlap = evaluate_quadratic_derivatives(image.data, points), image.compute_overlap(points.T)
            parts.append(torch.cat([jet[:1], to_level @ jet[1:]]))
            overlaps.append(overlap if mask is None else overlap * evaluate_quadratic_derivatives(mask.data, points)[0])
        return torch.stack(parts), torch.stack(overlaps).mean(0)

    def scatter_to_lattice(self, values: Tensor) -> Tensor:
        """Values `(..., samples)` as `(..., *shape)`, with zeros at the other lattice points."""
        lattice = values.new_zeros(*values.shape[:-1], prod(self.shape)).index_copy(-1, self.indices, values)
        return lattice.view(*values.shape[:-1], *self.shape)

    def pack_source(self, volume: WarpedVolume) -> kernels.Source:
        image, mask, index = volume
        bases = np.stack([pack_row_basis(index.bases[-1][voxels[-1]]) for voxels in self.voxels])
        weights = np.empty((0, 0, 0), np.float32) if mask is None else mask.padded
        to_level = index.linear.T.detach().float().contiguous().numpy()
        return kernels.Source(image.padded, weights, image.ramps, compute_row_coefficients(index), bases, to_level)

    @cached_property
    def positions(self) -> kernels.Positions:
        rows, columns = np.divmod(self.indices.numpy().astype(np.int32), np.int32(self.shape[-1]))
        first = np.searchsorted(rows, np.arange(prod(self.shape[:2]) + 1))
        lines = np.stack([(z[:, None] * self.grid.shape[1] + y).flatten() for z, y, _ in self.voxels])
        return kernels.Positions(rows, columns, first, lines)
