"""From a metric to its gradient with respect to displacement. Every metric shares this one chain rule.

With a cost C of the fixed image F and the warped image W, a displacement at one sample has the gradient

    β ∂C/∂W ∇W - (1 - β) ∂C/∂F ∇F.

β = 1 is the forward-compositional gradient and β = 0 the inverse-compositional one. The derivatives pass through the
descriptor to the image, because a shear rotates edges and so changes their descriptors. Differentiating the descriptor
fields spatially instead misses that, and lets parallel layers such as the scalp slide. No Jacobian is ever stored.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from voxbook.geometry.separable import PointField
from voxbook.registration.objectives.samplers import Sampler, Samples
from voxbook.registration.transform_models.cells import Cells


class MetricValueAndGradient(NamedTuple):
    """Float64 sums over the samples. `gradient` is `(dim, *cells)`, per voxel along the index axes `(x, y, z)`."""

    weight: Tensor
    cost: Tensor
    gradient: Tensor


def create_leaf(samples: Samples) -> Samples:
    """Copy the values, so that a cost can be differentiated by them alone. The copy keeps their autograd history."""
    with torch.enable_grad():
        return samples._replace(values=samples.values.clone().requires_grad_())


def apply_chain_rule(cost: Tensor, sources: Sequence[tuple[float, Samples]]) -> Tensor:
    """`Σ factor · ∂cost/∂values · gradient` over the `(factor, samples)` pairs. It is differentiable in grad mode."""
    leaves = [samples.values for _, samples in sources]
    derivatives = torch.autograd.grad(cost, leaves, retain_graph=True, create_graph=torch.is_grad_enabled())
    first, *others = (
        (factor * derivative) * samples.gradient
        for (factor, samples), derivative in zip(sources, derivatives, strict=True)
    )
    return sum(others, first)


@dataclass(frozen=True, eq=False)
class Comparison[S: Sampler](ABC):
    """A metric of two described images at a sampler's points, as a pure function of the transformed points.

    Attributes:
        forward_share: β.
    """

    sampler: S
    cells: Cells
    forward_share: float

    def describe(self, values: Tensor, is_fixed: bool) -> Tensor:
        """Map an image's sampled values to what the metric compares."""
        return values

    @abstractmethod
    def compute_cost(self, fixed: Tensor, warped: Tensor, weight: Tensor) -> Tensor:
        """The metric of two described images, summed over the samples with `weight`, in float64."""

    def estimate_shared_hessians(self, points: PointField) -> Tensor | None:
        """The summed Hessians `(dim, dim, *cells)` per voxel², or None if they do not depend on `points`."""
        return None

    def __call__(self, points: PointField) -> MetricValueAndGradient:
        return self.compare_samples(*self.sampler.read_moving(points))

    def compare_samples(self, moving: Samples, overlap: Tensor) -> MetricValueAndGradient:
        cost, moving, weight = self.trace_cost(moving, overlap)
        sources = [(self.forward_share, moving), (self.forward_share - 1, self.fixed_features[0])]
        gradient = self.sampler.splat(apply_chain_rule(cost, [source for source in sources if source[0]]), self.cells)
        return MetricValueAndGradient(weight.sum(dtype=torch.float64), cost.clone(), gradient)

    def trace_cost(self, moving: Samples, overlap: Tensor) -> tuple[Tensor, Samples, Tensor]:
        """Return the cost with its autograd graph, the moving samples that it depends on, and the weights."""
        moving, weight = create_leaf(moving), self.sampler.weights * overlap
        fixed = self.fixed_features[1]
        with torch.enable_grad():
            return self.compute_cost(fixed, self.describe(moving.values, is_fixed=False), weight), moving, weight

    @cached_property
    def fixed_features(self) -> tuple[Samples, Tensor]:
        """The fixed samples, and their description with its autograd graph."""
        samples = create_leaf(self.sampler.fixed_samples)
        with torch.enable_grad():
            return samples, self.describe(samples.values, is_fixed=True)


def compute_outer_products(first: Tensor, second: Tensor) -> Tensor:
    """`Σ_k a_k b_kᵀ` for gradients `(dim, channels, *shape)`: `(dim, dim, *shape)`."""
    return torch.stack([(row * second).sum(1) for row in first])
