"""The descriptor distance of a large volume on a subgrid, without the descriptor's patch."""

from dataclasses import dataclass
from functools import cached_property
from math import pi

import torch
from torch import Tensor
from torch.autograd.functional import jvp

from voxbook.base.dispatch import collect_tensors, with_kernels
from voxbook.geometry.separable import PointField
from voxbook.registration.descriptors.self_similarity import is_flat
from voxbook.registration.objectives.data_term import DataTerm
from voxbook.registration.objectives.metric_adapter import Comparison, MetricValueAndGradient, compute_outer_products
from voxbook.registration.objectives.robust_losses import Loss, Robust
from voxbook.registration.objectives.samplers import Samples, SubgridSampler
from voxbook.registration.objectives.subgrid_launchers import SubgridLauncher
from voxbook.registration.transform_models.protocol import TransformModel

_MEAN_CURVATURE = 1.7  # gives a stiffness about the same effect as it has in a dense comparison
_FIXED_HESSIAN_FRACTION = 0.01  # of the fixed image's own Hessian is added, for regions that are not aligned yet


def _is_float32(distance: "SubgridDistance", points: PointField) -> bool:
    return distance.sampler.level.moving.data.dtype == torch.float32


@dataclass(frozen=True, eq=False)
class SubgridDistance(Comparison[SubgridSampler]):
    """`epsilons` are the fixed and the moving image's."""

    epsilons: tuple[float, float]
    loss: Loss

    @property
    def tensors(self) -> list[Tensor]:
        level = self.sampler.level
        return collect_tensors(level.fixed, level.moving.data, level.moving_mask)

    def describe(self, values: Tensor, is_fixed: bool) -> Tensor:
        return self.sampler.stencils.describe(values, self.epsilons[not is_fixed])

    def compute_cost(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        return self.loss.compute_total(warped - fixed, weight)

    @with_kernels(_is_float32, cpu=lambda self, points: self.launcher.compare(points, self.forward_share))
    def __call__(self, points: PointField) -> MetricValueAndGradient:
        return super().__call__(points)

    @with_kernels(_is_float32, cpu=lambda self, points: self.launcher.compute_hessians(points))
    def compute_hessians(self, points: PointField) -> Tensor:
        """`(2, 3, 3, *cells)`: the fixed image's own Hessian, and the part of it that the moving image shares.

        The second is the symmetric part of `w ω Σ_k ∇d_k[fixed] ∇d_k[moving]ᵀ`. Noise, and edges that only one image
        has, average out of it.
        """

        def differentiate(samples: Samples, is_fixed: bool) -> tuple[Tensor, Tensor]:
            values = samples.values.contiguous()
            parts = [jvp(lambda v: self.describe(v, is_fixed), values, one) for one in samples.gradient.contiguous()]
            return parts[0][0], torch.stack([part[1] for part in parts])

        moving, overlap = self.sampler.read_moving(points)
        fixed, fixed_gradient = differentiate(self.sampler.fixed_samples, is_fixed=True)
        warped, warped_gradient = differentiate(moving, is_fixed=False)
        own, cross = (compute_outer_products(fixed_gradient, other) for other in (fixed_gradient, warped_gradient))
        _, robust_weight = self.loss((warped - fixed).square().sum(0))
        both = torch.stack([own, (cross + cross.transpose(0, 1)) * (robust_weight / 2)])
        return self.sampler.pool(both * (self.sampler.weights * overlap), self.cells)

    def estimate_shared_hessians(self, points: PointField) -> Tensor:
        own, cross = self.compute_hessians(points)
        return make_positive_semidefinite(cross) + _FIXED_HESSIAN_FRACTION * own

    @cached_property
    def launcher(self) -> SubgridLauncher:
        return SubgridLauncher(self.sampler, self.cells, self.epsilons, self.loss)


def build_subgrid_term(
    sampler: SubgridSampler, model: TransformModel, start: Tensor, robust: Robust, octaves: int, forward_share: float
) -> DataTerm:
    points, channel_count = model.transform_points(start), len(sampler.stencils.descriptor.pairs)
    epsilons = sampler.level.fixed.compute_epsilon(sampler.typical_variance), sampler.estimate_moving_epsilon(points)

    def compute_residuals() -> Tensor:
        moving, overlap = sampler.read_moving(points)
        first, second = map(sampler.stencils.describe, (sampler.fixed_samples.values, moving.values), epsilons)
        return (second - first)[:, sampler.weights * overlap > 0.5]

    loss = robust.build_loss(channel_count, 1.0, octaves, compute_residuals)
    distance = SubgridDistance(sampler, model.cells, forward_share, epsilons, loss)
    hessians, metric = distance.estimate_shared_hessians(points), distance(points)
    return DataTerm.build(
        distance, model, start, metric, hessians, channel_count, is_flat(epsilons[1]), _MEAN_CURVATURE
    )


def make_positive_semidefinite(blocks: Tensor) -> Tensor:
    """Add to each symmetric `(3, 3, ...)` block the multiple of the identity that makes its eigenvalues at least 0.

    The minimum eigenvalue has a closed form (the cubic's trigonometric root), many times faster than a batched solver.
    """
    identity = torch.eye(3).to(blocks).view(3, 3, *[1] * (blocks.ndim - 2))
    mean = blocks.diagonal().mean(-1)
    centred = blocks - mean * identity
    deviation = (centred.square().sum((0, 1)) / 6).sqrt()
    x, y, z = centred / (deviation + 1e-300)
    half_determinant = (torch.linalg.cross(x, y, dim=0) * z).sum(0) / 2
    min_eigenvalue = mean + 2 * deviation * (half_determinant.clamp(-1, 1).acos() / 3 + 2 * pi / 3).cos()
    return blocks - min_eigenvalue.clamp(max=0) * identity
