"""The operations of `dense_distance` through the numba kernels: buffers, tiling and the last pooling steps."""

import numpy as np
import torch
from torch import Tensor

from voxbook.base.jit import launch_kernel
from voxbook.geometry.separable import multiply_axis
from voxbook.registration.descriptors.fused import FusedDescriber, as_volume
from voxbook.registration.kernels import dense as kernels
from voxbook.registration.objectives.metric_adapter import MetricValueAndGradient
from voxbook.registration.objectives.robust_losses import Loss
from voxbook.registration.pyramid.fixed import FixedLevel
from voxbook.registration.transform_models.cells import Cells


class _Workspace:
    """What the kernels precompute of a fixed level, and their buffers."""

    def __init__(self, fixed: FixedLevel) -> None:
        volume = as_volume(fixed.padded_image)
        self.describer = FusedDescriber(fixed.descriptor, volume.shape)
        self.intensity_gradients = np.zeros((2, volume.size), np.float32)
        descriptors, inverse = self.describer(fixed.padded_image, fixed.epsilon)
        variance = torch.from_numpy(inverse).reciprocal().sub_(fixed.epsilon)
        weight = fixed.compute_weights(variance, fixed.typical_variance).mul_(fixed.padded_mask.flatten())
        self.template = kernels.Template(volume.ravel(), descriptors, inverse, weight.numpy())


def describe_pair(fixed: FixedLevel, warped: Tensor, overlap: Tensor, epsilon: float) -> tuple[Tensor, ...]:
    workspace = fixed.get_cached(_Workspace)
    arrays = workspace.template.descriptors, workspace.describer(warped, epsilon)[0], workspace.template.weight
    return *(torch.from_numpy(array).unflatten(-1, warped.shape) for array in arrays), overlap


def compare(
    fixed: FixedLevel, warped: Tensor, overlap: Tensor, epsilon: float, loss: Loss, forward_share: float, cells: Cells
) -> MetricValueAndGradient:
    workspace, volume, totals = fixed.get_cached(_Workspace), as_volume(warped), np.zeros(2)
    describer, template, derivatives = workspace.describer, workspace.template, workspace.intensity_gradients
    bands, robust = describer.build_tiles(fixed.margin), (np.float32(loss.width**2), loss.huber)
    for disjoint_bands in bands[::2].copy(), bands[1::2].copy():
        sums = np.zeros((len(disjoint_bands), 2))
        inputs = volume, describer.stencil, np.float32(epsilon), disjoint_bands, describer.scratch, template
        launch_kernel(
            kernels.compare, describer.workers, *inputs, as_volume(overlap).ravel(), *robust, derivatives, sums
        )
        totals += sums.sum(0)
    *splat_z, splat_y, splat_x = cells.get_linear_splat_matrices(fixed.margin)
    rows = np.zeros((fixed.grid.dim, len(volume), len(splat_y), volume.shape[2]), np.float32)
    factors = np.array([1 - forward_share, forward_share], np.float32)
    arguments = template.image, volume, derivatives, factors, splat_y.float().numpy(), rows
    launch_kernel(kernels.splat_gradients, describer.workers, *arguments)
    weight, cost = torch.from_numpy(totals)
    return MetricValueAndGradient(weight, cost, _pool_slices(rows, splat_z, splat_x))


def compute_hessians(fixed: FixedLevel, overlap: Tensor, cells: Cells) -> Tensor:
    workspace, volume = fixed.get_cached(_Workspace), as_volume(overlap)
    *pool_z, pool_y, pool_x = cells.build_sum_pooling_matrices(fixed.margin)
    rows = np.zeros((6, len(volume), len(pool_y), volume.shape[2]), np.float32)
    arguments = workspace.template, volume, fixed.margin, cells.voxels[-2], rows
    launch_kernel(kernels.pool_hessians, workspace.describer.workers, *arguments)
    return unpack_symmetric_blocks(_pool_slices(rows, pool_z, pool_x), fixed.grid.dim)


def unpack_symmetric_blocks(entries: Tensor, dim: int) -> Tensor:
    """`(dim, dim, ...)` from the entries xx, xy, xz, yy, yz, zz."""
    return entries[torch.tensor([[0, 1, 2], [1, 3, 4], [2, 4, 5]])[:dim, :dim]]


def _pool_slices(rows: np.ndarray, along_z: list[Tensor], along_x: Tensor) -> Tensor:
    """`(n, Z, cells along y, X)` to `(n, *cells)`. `along_z` is empty in 2D."""
    slices = multiply_axis(torch.from_numpy(rows), along_x.float(), -1).double()
    return multiply_axis(slices, along_z[0], -3) if along_z else slices[:, 0]
