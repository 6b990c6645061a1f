"""The weight of each voxel of the fixed image, from the ratio of its local variance V to the noise floor."""

from collections.abc import Callable

from torch import Tensor

Weighting = Callable[[Tensor], Tensor]


def above_noise(ratio: Tensor) -> Tensor:
    """A smooth step from 0 at a ratio of 0.7 to 1 at 2. In nearly constant regions the descriptor is only noise."""
    t = (ratio / 1.3).sub_(0.7 / 1.3).clamp_(0, 1)
    return (6 * t).sub_(15).mul_(t).add_(10).mul_(t**3)  # has two continuous derivatives
