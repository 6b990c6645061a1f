"""Self-similarity descriptors through the numba kernels: float32, on the CPU."""

from math import prod

import numpy as np
import torch
from torch import Tensor

from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.filters import crop_border, pad_replicate
from voxbook.registration.descriptors.self_similarity import SelfSimilarity, cap_outliers
from voxbook.registration.kernels import dense as kernels

_TILE_EDGE = 12  # voxels along z and y: a tile's maps stay in the cache, and its margin costs less than itself


def as_volume(image: Tensor) -> np.ndarray:
    """`(Z, Y, X)`; a 2D image is one slice."""
    return image.detach().reshape(-1, *image.shape[-2:]).numpy()


class FusedDescriber:
    """Describes padded images of one shape `(Z, Y, X)`, and holds the tiling and the buffers for that."""

    def __init__(self, descriptor: SelfSimilarity, shape: tuple[int, ...]) -> None:
        differences, channels = descriptor.shared_maps
        self.stencil = kernels.Stencil(
            differences=np.array([[0, *difference][-3:] for difference in differences]),
            gains=np.array([descriptor.compute_gain(difference) for difference in differences], np.float32),
            maps=np.array([index for index, _ in channels]),
            shifts=np.array([[0, *shift][-3:] for _, shift in channels]),
            radius=descriptor.radius,
            side=np.float32(descriptor.side),
            margin=descriptor.margin,
            depth=descriptor.dim - 2,
        )
        self._shape = slices, _, width = shape
        self.workers = choose_thread_count(prod(shape))
        self._edge = max(_TILE_EDGE, 4 * descriptor.margin + 2)  # bands that run concurrently must not overlap
        rows = self._edge + 2 * descriptor.margin
        buffer = (min(slices, _TILE_EDGE + 2 * descriptor.margin) + 2 * descriptor.radius) * rows * width
        self.scratch = np.zeros(
            (self.workers, 4, len(differences), buffer + 2 * descriptor.radius * (width + 1)), np.float32
        )

    def __call__(self, image: Tensor, epsilon: float, channels: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """Descriptors, if `channels`, and `1 / (V + ε)`, flat. Within their margin of the border they are undefined."""
        descriptors = np.zeros((len(self.stencil.maps) * channels, image.numel()), np.float32)
        inverse = np.zeros(image.numel(), np.float32)
        tiles = self.build_tiles(self.stencil.margin).reshape(-1, 4)
        setup = as_volume(image), self.stencil, np.float32(epsilon), tiles, self.scratch
        launch_kernel(kernels.describe, self.workers, *setup, descriptors, inverse)
        return descriptors, inverse

    def build_tiles(self, border: int) -> np.ndarray:
        """`(bands, tiles per band, 4)` that cover all but a border."""

        def split_axis(length: int, skip: int, edge: int) -> list[tuple[int, int]]:
            return [(first, min(first + edge, length - skip)) for first in range(skip, length - skip, edge)]

        along_z = split_axis(self._shape[0], border * self.stencil.depth, _TILE_EDGE)
        return np.array([[(*z, *y) for z in along_z] for y in split_axis(self._shape[1], border, self._edge)])


def compute_fused_descriptors(descriptor: SelfSimilarity, image: Tensor, epsilon: float | None = None) -> Tensor:
    """`descriptor(image, epsilon)` for one float32 image."""
    padded = pad_replicate(image, descriptor.dim, descriptor.margin).contiguous()
    describer = FusedDescriber(descriptor, as_volume(padded).shape)

    def crop_flat(flat: np.ndarray) -> Tensor:
        return crop_border(torch.from_numpy(flat).view(-1, *padded.shape), descriptor.dim, descriptor.margin)

    epsilon = epsilon or descriptor.constant_epsilon
    if epsilon is None:
        variance = crop_flat(describer(padded, 0.0, channels=False)[1]).reciprocal_()
        mean_variance = cap_outliers(variance, descriptor.dim).mean()
        epsilon = float(descriptor.compute_relative_epsilon(mean_variance))
    return crop_flat(describer(padded, epsilon)[0])
