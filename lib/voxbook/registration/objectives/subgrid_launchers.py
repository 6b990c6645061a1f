"""The operations of `subgrid_distance` through the numba kernels: buffers and the last pooling steps."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from voxbook.base.jit import launch_kernel
from voxbook.geometry.separable import PointField
from voxbook.registration.kernels import subgrid as kernels
from voxbook.registration.objectives.dense_launchers import unpack_symmetric_blocks
from voxbook.registration.objectives.metric_adapter import MetricValueAndGradient
from voxbook.registration.objectives.robust_losses import Loss
from voxbook.registration.objectives.samplers import SubgridSampler
from voxbook.registration.transform_models.cells import Cells


class SubgridLauncher:
    """Stencil points in the same row of the level form a group, which is pooled along z and y with one matrix each."""

    def __init__(self, sampler: SubgridSampler, cells: Cells, epsilons: tuple[float, float], loss: Loss) -> None:
        self._sampler, self._cells, self._stencils = sampler, cells, sampler.stencils
        descriptor, voxels = self._stencils.descriptor, self._stencils.voxels
        self._problem = kernels.Problem(
            sampler.fixed_jets.detach().numpy(),
            sampler.weights.detach().numpy(),
            descriptor.pair_indices,
            np.array(descriptor.gains, np.float32),
            np.array(epsilons, np.float32),
            np.float32(loss.width**2),
            loss.huber,
        )
        splat_z, splat_y, splat_x = (matrix.float() for matrix in cells.get_linear_splat_matrices(0))
        row_offsets = [offset[:2] for offset in descriptor.offsets]
        _, representatives, groups = np.unique(row_offsets, return_index=True, return_inverse=True, axis=0)
        weights = np.stack([splat_x.T[x] for *_, x in voxels])
        lower_cells = (weights != 0).argmax(2).clip(max=len(splat_x) - 2)
        self._splatting = groups, lower_cells, np.take_along_axis(weights, lower_cells[..., None] + 1, 2)[..., 0].copy()
        self._rows = splat_x.new_empty(len(representatives), prod(self._stencils.shape[:2]), len(splat_x), 3)
        self._matrices = [(splat_z[:, z], splat_y[:, y]) for z, y, _ in (voxels[index] for index in representatives)]

    def compare(self, points: PointField, forward_share: float) -> MetricValueAndGradient:
        factors, totals = (
            np.array([1 - forward_share, forward_share], np.float32),
            np.zeros((self._stencils.workers, 2)),
        )
        outputs = self._rows.zero_().numpy(), totals
        launch_kernel(kernels.splat_gradients, len(totals), *self._pack(points), factors, *self._splatting, *outputs)
        first, *others = (self._pool_rows(rows, *pair) for rows, pair in zip(self._rows, self._matrices, strict=True))
        weight, cost = torch.from_numpy(totals.sum(0))
        return MetricValueAndGradient(weight, cost, sum(others, first).double())

    def compute_hessians(self, points: PointField) -> Tensor:
        pool_z, pool_y, pool_x = (matrix.float() for matrix in self._sampler.build_pooling_matrices(self._cells))
        rows = np.zeros((prod(self._stencils.shape[:2]), len(pool_x), 12), np.float32)
        launch_kernel(
            kernels.pool_hessians, self._stencils.workers, *self._pack(points), pool_x.argmax(0).numpy(), rows
        )
        entries = self._pool_rows(torch.from_numpy(rows), pool_z, pool_y).double()
        return torch.stack([unpack_symmetric_blocks(half, 3) for half in entries.split(6)])

    def _pack(self, points: PointField) -> tuple[kernels.Source, kernels.Positions, kernels.Problem]:
        return (
            self._stencils.pack_source(self._sampler.get_moving_volume(points)),
            self._stencils.positions,
            self._problem,
        )

    def _pool_rows(self, rows: Tensor, along_z: Tensor, along_y: Tensor) -> Tensor:
        """`(rows, cells along x, n)` to `(n, *cells)`."""
        slices = along_y @ rows.view(*self._stencils.shape[:2], -1)
        return (along_z @ slices.flatten(1)).view(len(along_z), len(along_y), *rows.shape[1:]).movedim(-1, 0)
