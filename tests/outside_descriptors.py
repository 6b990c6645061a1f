"""Descriptors that the package does not know, written against the documented interface alone."""

import torch


def edge_directions(images):
    """Products of a 2D image's derivatives, over their local strength."""
    along_y, along_x = torch.gradient(images, dim=(2, 3))
    products = torch.cat([along_x**2, along_y**2, 2**0.5 * along_x * along_y], 1)
    strength = products[:, :1] + products[:, 1:2]
    return products / (strength + 0.1 * strength.mean((2, 3), keepdim=True) + 1e-12)


def broken(images):
    """Omits the square, and so keeps an edge's sign, which differs between contrasts."""
    derivatives = torch.cat(torch.gradient(images, dim=(2, 3)), 1)
    return derivatives / (derivatives.square().sum(1, keepdim=True) + 1e-2).sqrt()
