"""Checking `register`'s gradients against central differences of the whole call."""

from typing import Any

import torch
from torch import Tensor

from voxbook.geometry.image import Image
from voxbook.registration.api import register


def evaluate_probe(images: list[Image], inputs: list[Tensor], **options: Any) -> Tensor:
    """A fixed random projection of the displacement field. `inputs` is `[fixed, moving]` voxels, then any stiffness."""
    fixed, moving = (Image(data, image.grid) for data, image in zip(inputs, images, strict=False))
    deltas = register(fixed, moving, stiffness=inputs[2] if len(inputs) > 2 else None, **options).displacement
    weights = torch.randn(deltas.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (weights * deltas.double()).mean()


def compute_probe_gradients(images: list[Image], inputs: list[Tensor], **options: Any) -> tuple[Tensor, ...]:
    """The probe's implicit gradient with respect to each input."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(evaluate_probe(images, leaves, **options), leaves)


def _collect_inputs(images: list[Image], stiffness: float | None) -> list[Tensor]:
    weights = [] if stiffness is None else [torch.tensor(stiffness, dtype=torch.float64)]
    return [image.data.double() for image in images] + weights


def compute_default_gradient_error(fixed: Image, moving: Image, model: str, stiffness: float | None = None) -> float:
    """`|g - g*| / |g*|` over all inputs, with g at the default settings and g* at `tol=1e-10`."""
    images = [fixed, moving]
    inputs = _collect_inputs(images, stiffness)
    gradients = (compute_probe_gradients(images, inputs, model=model, tol=tol) for tol in (None, 1e-10))
    default, exact = (torch.cat([part.flatten() for part in gradient]) for gradient in gradients)
    return float((default - exact).norm() / exact.norm())


def compute_central_differences(
    images: list[Image], inputs: list[Tensor], directions: int, step: float = 1e-6, **options: Any
) -> tuple[list[list[Tensor]], Tensor]:
    """Seeded random perturbations `d` of relative size `step`, and the probe's `(f(x + d) - f(x - d)) / 2`."""
    perturbations, differences = [], []
    for seed in range(directions):
        generator = torch.Generator().manual_seed(seed)
        deltas = [step * x.abs().mean() * torch.randn(x.shape, dtype=x.dtype, generator=generator) for x in inputs]
        forward, backward = (
            evaluate_probe(images, [x + sign * delta for x, delta in zip(inputs, deltas, strict=True)], **options)
            for sign in (1, -1)
        )
        perturbations.append(deltas)
        differences.append((forward - backward) / 2)
    return perturbations, torch.stack(differences)


def compute_directional_derivatives(gradient: tuple[Tensor, ...], perturbations: list[list[Tensor]]) -> Tensor:
    """The inner product of `gradient` with each perturbation."""
    return torch.tensor(
        [sum((part * x).sum() for part, x in zip(gradient, deltas, strict=True)) for deltas in perturbations]
    )


def compute_finite_difference_errors(
    fixed: Image, moving: Image, model: str, stiffness: float | None = None, directions: int = 3, **options: Any
) -> list[float]:
    """The implicit gradient's relative error along random directions, in float64 with `tol=1e-10`.

    Each direction perturbs every voxel of both images, and the stiffness if one is given.
    """
    images, options = [fixed, moving], {"model": model, "tol": 1e-10, **options}
    inputs = _collect_inputs(images, stiffness)
    perturbations, measured = compute_central_differences(images, inputs, directions, **options)
    predicted = compute_directional_derivatives(compute_probe_gradients(images, inputs, **options), perturbations)
    return (predicted / measured - 1).abs().tolist()
