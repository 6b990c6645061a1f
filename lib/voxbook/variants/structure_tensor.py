"""The normalised structure tensor of a 2D image as a descriptor, and how its channels rotate with the image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.filters import compute_spatial_gradient, pad_replicate, smooth_image


@dataclass(frozen=True)
class StructureTensor:
    """Four channels from `S = G_σ * ∇I ∇Iᵀ`, whose eigenvalues are `λ₁ ≥ λ₂` and whose main axis lies at θ from x:

    `a cos 2θ`, `a sin 2θ`, the anisotropy `a = (λ₁ - λ₂) / (λ₁ + λ₂ + ε)`, and the gate `(λ₁ + λ₂) / (λ₁ + λ₂ + ε)`.

    Doubling the angle makes an edge and its negative alike. The factor a suppresses θ where it is undefined.

    Attributes:
        sigma: Of the averaging, in pixels.
        relative_epsilon: ε as a fraction of the image's mean `λ₁ + λ₂`.
        gate: The last channel's weight. It measures contrast, which the modalities share less than direction.
    """

    sigma: float = 0.7
    relative_epsilon: float = 0.03
    gate: float = 1.0

    def __call__(self, images: Tensor) -> Tensor:
        """`(N, 1, y, x)` to `(N, 4, y, x)`."""
        if images.ndim != 4:
            raise InputError("the structure-tensor descriptor is for 2D images")
        along_x, along_y = compute_spatial_gradient(pad_replicate(images, 2, 1), 2)
        products = torch.cat([along_x**2 - along_y**2, 2 * along_x * along_y, along_x**2 + along_y**2], 1)
        tensor = smooth_image(products, 2, self.sigma)
        mean = tensor[:, 2:].mean((2, 3), keepdim=True)
        tensor = tensor / (tensor[:, 2:] + torch.where(mean > 0, self.relative_epsilon * mean, 1))
        smoothing = 1e-3  # makes the square root differentiable at zero
        anisotropy = (tensor[:, :2].square().sum(1, keepdim=True) + smoothing).sqrt()
        return torch.cat([tensor[:, :2], anisotropy, self.gate * tensor[:, 2:]], 1)


@dataclass(frozen=True)
class CoRotation:
    """Rotates the two orientation channels of a warped `StructureTensor` field into the fixed image's axes.

    Where the map rotates by φ, an edge at θ in the moving image lies at `θ - φ` in the fixed one, so
    `cos 2θ + i sin 2θ` is multiplied by `exp(-2iφ)`. A `sign` of -1 reverses that, as a negative control.
    """

    sign: int = 1

    def __call__(self, descriptors: Tensor, jacobian: Tensor) -> Tensor:
        (xx, xy), (yx, yy) = jacobian
        handedness = torch.where(xx * yy < xy * yx, -1, 1)  # a file with one axis flipped mirrors every angle first
        angle = 2 * self.sign * torch.atan2(handedness * yx - xy, xx + handedness * yy)
        cosine, sine = descriptors[0], handedness * descriptors[1]
        rotated = cosine * angle.cos() + sine * angle.sin(), sine * angle.cos() - cosine * angle.sin()
        return torch.cat([torch.stack(rotated), descriptors[2:]])
