"""Zero gradients, for inputs without influence and for solves that did not converge."""

import torch
from torch import Tensor

from voxbook.base.errors import emit_warning
from voxbook.registration.differentiation.implicit import InexactGradientWarning


def attach_zero_gradient(value: Tensor, sources: list[Tensor]) -> Tensor:
    """The same value, whose gradient is zero instead of undefined for each source that it does not depend on."""
    zero = torch.stack([source.flatten()[:0].sum().to("cpu", torch.float64) for source in sources]).sum()
    return value + zero.to(value)


def block_gradient(value: Tensor, sources: list[Tensor], stop_reason: str | None) -> Tensor:
    """The value with a gradient of zero. Given a `stop_reason`, each backward pass through it warns."""
    blocked = attach_zero_gradient(value.detach(), sources)
    if stop_reason is not None:
        message = f"the registration did not converge ({stop_reason}), so its gradient is set to zero"
        blocked.register_hook(lambda _: emit_warning(message, InexactGradientWarning))
    return blocked
