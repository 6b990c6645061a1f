"""The regularizer of a dense displacement field."""

from dataclasses import dataclass
from math import log

import numpy as np
import torch
from torch import Tensor

from voxbook.base.buffers import allocate_empty
from voxbook.base.dispatch import with_kernels
from voxbook.base.jit import choose_thread_count, launch_kernel
from voxbook.geometry.fields import (
    as_volumes,
    compute_edge_determinant,
    compute_edge_differences,
    get_edge_vectors,
    is_float32,
)
from voxbook.geometry.grid import Grid
from voxbook.registration.kernels import elastic as kernels
from voxbook.registration.terms import ValueAndGradient

_KNEE = 0.2  # below this determinant, φ continues as a parabola, so that a fold has a finite gradient
_BARRIER_START = 0.25  # of |∇u|²; from 0.5, with half the weight, head slices still folded


def _evaluate_on_cpu(energy: "ElasticEnergy", field: Tensor) -> ValueAndGradient:
    grid, gradient = energy.grid, allocate_empty(*field.shape)
    weights = np.array([*np.resize(energy.diffusion / grid.spacing**2, 3), energy.volume]) / grid.voxels**0.5
    constants = np.array([*weights, 1 / np.linalg.det(grid.to_world), _KNEE], np.float32)
    volumes, outputs = (as_volumes(one, grid.dim) for one in (field, gradient))
    totals = np.zeros(volumes.shape[1])
    thread_count = min(choose_thread_count(grid.voxels), len(totals))
    launch_kernel(
        kernels.compute_elastic_gradient, thread_count, volumes, get_edge_vectors(grid), constants, outputs, totals
    )
    return ValueAndGradient(torch.tensor(totals.sum() / grid.voxels**0.5), gradient)


def _penalize_volume_change(determinant: Tensor) -> Tensor:
    clamped = determinant.clamp(min=_KNEE)
    excess = determinant - clamped
    return clamped.log().square() + excess * (2 * log(_KNEE) / _KNEE + excess * (1 - log(_KNEE)) / _KNEE**2)


@dataclass(frozen=True)
class ElasticEnergy:
    """`mean(diffusion · |∇u|² + volume · φ(det(I + ∇u)))` with `φ(J) = ln² J`, by forward differences.

    A `barrier` adds `barrier · max(|∇u|² - 0.25, 0)³`. It is convex, and a field with `|∇u| < 1` cannot fold.
    """

    grid: Grid
    diffusion: float
    volume: float
    barrier: float = 0.0

    @with_kernels(lambda self, field: is_float32(field) and not self.barrier, cpu=_evaluate_on_cpu)
    def evaluate(self, parameters: Tensor) -> ValueAndGradient:
        is_recorded = torch.is_grad_enabled() and parameters.requires_grad
        with torch.enable_grad():
            field = parameters.clone().requires_grad_()
            differences = compute_edge_differences(field, is_forward=True)
            penalty = _penalize_volume_change(compute_edge_determinant(differences, self.grid))
            pairs = zip(differences, self.grid.spacing.tolist(), strict=True)
            squared_norm = torch.cat([(difference / spacing).square() for difference, spacing in pairs]).sum(0)
            density = self.diffusion * squared_norm + self.volume * penalty
            if self.barrier:
                density = density + self.barrier * torch.relu(squared_norm - _BARRIER_START) ** 3
            energy = density.sum(dtype=torch.float64)
            (gradient,) = torch.autograd.grad(energy / self.grid.voxels**0.5, field, create_graph=is_recorded)
        return ValueAndGradient(energy.detach() / self.grid.voxels, gradient)
