"""Isolating a computation from its caller's torch modes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def disable_autocast_and_inference_mode(device: torch.device) -> Iterator[None]:
    """Coordinates need full precision, and some metric gradients need autograd."""
    was_grad_enabled = torch.is_grad_enabled()
    with (
        torch.inference_mode(False),
        torch.set_grad_enabled(was_grad_enabled),
        torch.autocast(device.type, enabled=False),
    ):
        yield
