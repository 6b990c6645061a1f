"""Descriptors from outside the package."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.base.errors import InputError

Describe = Callable[[Tensor], Tensor]
"""Maps images `(N, 1, *shape)` to descriptors `(N, channels, *shape)`."""


@dataclass(frozen=True)
class CustomDescriptor:
    """A user's function or module, applied to one image `(*shape)` at a time: `(channels, *shape)`."""

    function: Describe

    def __call__(self, image: Tensor) -> Tensor:
        batch = image[None, None]
        if isinstance(self.function, torch.nn.Module):
            batch = batch.to(next(self.function.parameters(), batch).dtype)
        descriptors = self.function(batch)
        if not isinstance(descriptors, Tensor) or descriptors.shape[:1] + descriptors.shape[2:] != (1, *image.shape):
            actual = tuple(descriptors.shape) if isinstance(descriptors, Tensor) else f"a {type(descriptors).__name__}"
            raise InputError(
                f"a descriptor must map (N, 1, *shape) to (N, channels, *shape), but for {tuple(batch.shape)} "
                f"it returned {actual}"
            )
        if not descriptors.detach().isfinite().all():
            raise InputError(
                "the descriptor returned NaN or infinity; does it divide by zero where an image is constant?"
            )
        return descriptors[0].to(image.dtype)

    def run_probe(self, dim: int, device: torch.device) -> Tensor:
        """Check the descriptor on a small random image. The output requires gradients if one of its parameters does."""
        image = torch.randn([32 if dim == 2 else 16] * dim, generator=torch.Generator().manual_seed(0)).to(device)
        descriptors = self(image)
        with torch.enable_grad():
            repeated = self(image.requires_grad_())
            if not repeated.requires_grad or torch.autograd.grad(repeated.sum(), image, allow_unused=True)[0] is None:
                raise InputError("the descriptor must be differentiable in its image")
        if not torch.allclose(descriptors, repeated, rtol=1e-3, atol=1e-4 * float(repeated.detach().abs().max())):
            raise InputError("the descriptor gave two results for one image; if it has dropout, call its eval()")
        return descriptors
