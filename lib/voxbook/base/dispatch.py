"""The one choice between an operation's torch definition and its fused kernel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor

_kernels_enabled = ContextVar("kernels_enabled", default=True)


def with_kernels[**P, R](
    supports: Callable[..., bool], **kernels: Callable[..., R]
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Give a torch function one equivalent kernel per device type, such as `cpu=kernel`.

    A kernel runs if `supports` accepts the arguments, all of their tensors are on its device, and none needs a
    derivative. Otherwise the definition runs, and autograd supplies the backward pass. An argument that contains
    tensors must list them in a `tensors` attribute.
    """

    def decorate(definition: Callable[P, R]) -> Callable[P, R]:
        @wraps(definition)
        def dispatch(*arguments: P.args, **keywords: P.kwargs) -> R:
            tensors = collect_tensors(*arguments, *keywords.values())
            device_type, *others = {tensor.device.type for tensor in tensors}
            is_available = _kernels_enabled.get() and not others and device_type in kernels
            if is_available and not is_differentiating(*tensors) and supports(*arguments, **keywords):
                return kernels[device_type](*arguments, **keywords)
            return definition(*arguments, **keywords)

        return dispatch

    return decorate


@contextmanager
def disable_kernels() -> Iterator[None]:
    """Run every operation by its torch definition, for comparison with the kernels."""
    token = _kernels_enabled.set(False)
    try:
        yield
    finally:
        _kernels_enabled.reset(token)


def collect_tensors(*values: Any) -> list[Tensor]:
    """Return the values that are tensors, and the `tensors` of the others."""
    return [t for value in values for t in ([value] if isinstance(value, Tensor) else getattr(value, "tensors", ()))]


def is_differentiating(*tensors: Tensor) -> bool:
    """Whether autograd, forward-mode differentiation or a `torch.func` transform is tracking one of the tensors."""
    return torch._C._are_functorch_transforms_active() or any(
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
        for tensor in tensors
    )
