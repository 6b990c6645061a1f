"""Alternative implementations of the descriptor and of summation, for the chapter that compares them."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Literal

import numba
import numpy as np
import torch
from torch import Tensor

from voxbook.base.extras import require_extra
from voxbook.geometry.filters import get_shifted_view, pad_replicate
from voxbook.registration.descriptors.fused import compute_fused_descriptors
from voxbook.registration.descriptors.self_similarity import SelfSimilarity

with require_extra("book"):
    import pandas as pd


@dataclass(frozen=True)
class ClampedDescriptor:
    """`exp(-D / V)` with no ε, kept finite by a clamp: of V `"before"` the division, or of the result `"after"` it."""

    clamp: Literal["before", "after"]

    def __call__(self, images: Tensor) -> Tensor:
        """`(N, 1, *shape)` to `(N, channels, *shape)`."""
        ssc = SelfSimilarity.named("ssc", images.ndim - 2)
        distances = ssc.compute_distances(pad_replicate(images[:, 0], ssc.dim, ssc.margin))
        variance = distances.mean(1, keepdim=True)
        if self.clamp == "after":
            return torch.exp(-distances / variance).nan_to_num(1.0).clamp(1e-8, 1)
        return torch.exp(-distances / variance.clamp(min=(1e-3 * variance.mean()).clamp(min=1e-12)))


def measure_nonfinite(describe: Callable[[Tensor], Tensor], image: Tensor) -> tuple[int, int]:
    """The counts of non-finite entries in the descriptors of `image` and in their gradient."""
    leaf = image[None, None].clone().requires_grad_()
    descriptors = describe(leaf)
    (gradient,) = torch.autograd.grad(descriptors.square().sum(), leaf)
    return int((~descriptors.isfinite()).sum()), int((~gradient.isfinite()).sum())


def _measure_seconds(call: Callable[[], object]) -> float:
    """The wall time of one call, after a warm-up call."""
    call()
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


@numba.njit(cache=True)  # without fast-math, which would optimise the correction away
def _sum_kahan(values: np.ndarray) -> float:
    total = compensation = np.float32(0)
    for value in values:
        corrected = value - compensation
        new_total = total + corrected
        compensation, total = (new_total - total) - corrected, new_total
    return float(total)


@numba.njit(cache=True)
def _sum_sequentially(values: np.ndarray) -> float:
    total = np.float32(0)
    for value in values:
        total += value
    return float(total)


SUMMATION_METHODS: dict[str, Callable[[np.ndarray], float]] = {
    "one by one": _sum_sequentially,
    "pairwise": lambda values: float(np.sum(values)),
    "Kahan": _sum_kahan,
    "float64": lambda values: float(np.sum(values, dtype=np.float64)),
}


def compute_sum_errors(values: np.ndarray, lengths: list[int], seeds: list[int]) -> pd.DataFrame:
    """Each method's relative error against `math.fsum`, on float32 samples of `values` of each length."""
    rows = []
    for length, seed in product(lengths, seeds):
        sample = np.random.default_rng(seed).choice(values.astype(np.float32), length)
        exact = math.fsum(sample.tolist())
        for name, compute_sum in SUMMATION_METHODS.items():
            seconds = _measure_seconds(partial(compute_sum, sample))
            rows.append((name, f"{length:,} terms", seed, abs(compute_sum(sample) / exact - 1), seconds))
    return pd.DataFrame(rows, columns=["variant", "scenario", "seed", "error", "seconds"])


def _describe_by_convolution(descriptor: SelfSimilarity, padded: Tensor, epsilon: float, separable: bool) -> Tensor:
    """One squared difference per channel, and a grouped convolution for the patch."""
    dim, channels = descriptor.dim, len(descriptor.pairs)
    differences = [
        get_shifted_view(padded, a, descriptor.max_offset) - get_shifted_view(padded, b, descriptor.max_offset)
        for a, b in descriptor.pairs
    ]
    outer_weight = descriptor.side
    taps = torch.tensor(
        reduce(np.convolve, [np.array([outer_weight, 1 - 2 * outer_weight, outer_weight])] * descriptor.radius)
    ).to(padded)
    kernels = [taps.view([-1 if other == axis else 1 for other in range(dim)]) for axis in range(dim)]
    convolve = torch.nn.functional.conv2d if dim == 2 else torch.nn.functional.conv3d
    distances = torch.stack(differences)[None].square()
    for kernel in kernels if separable else [reduce(torch.mul, kernels)]:
        distances = convolve(distances, kernel.expand(channels, 1, *kernel.shape), groups=channels)
    return torch.exp(-(distances[0] + epsilon) / (distances[0].mean(0) + epsilon))


def _describe_in_tiles(descriptor: SelfSimilarity, padded: Tensor, epsilon: float, tile: int) -> Tensor:
    shape = [length - 2 * descriptor.margin for length in padded.shape]
    descriptors = padded.new_empty(len(descriptor.pairs), *shape)
    for corner in product(*(range(0, length, tile) for length in shape)):
        with_halo = padded[tuple(slice(start, start + tile + 2 * descriptor.margin) for start in corner)]
        target = (slice(None), *(slice(start, start + tile) for start in corner))
        descriptors[target] = _describe_by_convolution(descriptor, with_halo, epsilon, separable=True)
    return descriptors


def build_descriptor_kernels(descriptor: SelfSimilarity, epsilon: float) -> dict[str, Callable[[Tensor], Tensor]]:
    """Equivalent implementations of `descriptor`, each mapping `(*shape)` to `(channels, *shape)`."""

    def wrap_with_padding(function: Callable[..., Tensor], **options: object) -> Callable[[Tensor], Tensor]:
        return lambda image: function(
            descriptor, pad_replicate(image, image.ndim, descriptor.margin), epsilon, **options
        )

    return {
        "dense": wrap_with_padding(_describe_by_convolution, separable=False),
        "separable": wrap_with_padding(_describe_by_convolution, separable=True),
        "tiled, 32": wrap_with_padding(_describe_in_tiles, tile=32),
        "tiled, 128": wrap_with_padding(_describe_in_tiles, tile=128),
        "shared maps": lambda image: descriptor(image, epsilon),
        "fused": lambda image: compute_fused_descriptors(descriptor, image, epsilon),
    }


def time_kernels(descriptor: SelfSimilarity, image: Tensor, scenario: str, rounds: int) -> pd.DataFrame:
    """Each kernel's seconds in several rounds, and its largest difference from the definition in float64."""
    epsilon = 1e-3 * float(image.var())
    exact, rows = descriptor(image.double(), epsilon), []
    for name, kernel in build_descriptor_kernels(descriptor, epsilon).items():
        difference = float((kernel(image) - exact).abs().max())
        rows += [
            (name, scenario, index, _measure_seconds(partial(kernel, image)), difference) for index in range(rounds)
        ]
    return pd.DataFrame(rows, columns=["variant", "scenario", "seed", "seconds", "difference"])
