"""Comparing ways to differentiate through the solver, and one use of the gradient. Needs the `book` extra."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voxbook.base.extras import require_extra
from voxbook.evaluation.gradients import (
    compute_central_differences,
    compute_directional_derivatives,
    compute_probe_gradients,
)
from voxbook.evaluation.planted import Case
from voxbook.evaluation.study import Cases
from voxbook.registration.api import register
from voxbook.registration.config import Method
from voxbook.registration.differentiation.implicit import Adjoint

with require_extra("book"):
    import pandas as pd


@contextmanager
def measure_saved_bytes() -> Iterator[dict[int, int]]:
    """Yield a map from address to size in bytes of each buffer that autograd saves within the block."""
    sizes: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        yield sizes


def compute_adjoint_errors(
    adjoints: Mapping[str, Adjoint], cases: Cases, model: str, directions: int = 3
) -> pd.DataFrame:
    """Each adjoint's relative error against central differences along random directions, its memory and its time."""
    options: dict[str, Any] = {"model": model, "tol": 1e-10}
    rows = []
    for (_, seed), case in cases.items():
        images = [case.fixed, case.moving]
        inputs = [image.data.double() for image in images]
        perturbations, measured = compute_central_differences(images, inputs, directions, **options)
        for name, adjoint in adjoints.items():
            start_time = time.process_time()
            with measure_saved_bytes() as sizes:
                gradients = compute_probe_gradients(images, inputs, method=Method(adjoint=adjoint), **options)
            error = float(
                (compute_directional_derivatives(gradients, perturbations) - measured).norm() / measured.norm()
            )
            rows.append((name, model, seed, error, sum(sizes.values()) / 1e6, time.process_time() - start_time))
    return pd.DataFrame(rows, columns=["variant", "scenario", "seed", "error", "megabytes", "seconds"])


def learn_stiffness(
    case: Case, initial_stiffness: float, steps: int, landmarks: int = 30, learning_rate: float = 0.8
) -> pd.DataFrame:
    """Minimize the mean squared error at `landmarks` random points, by Rprop on the log stiffness.

    Each row has the `stiffness`, the RMSE at the `landmarks`, and the held-out `error` over the whole head, in mm.
    """
    indices = np.random.default_rng(0).choice(np.flatnonzero(case.head), landmarks, replace=False)
    points = case.fixed.grid.points().flatten(0, -2)[indices]
    targets = points + torch.from_numpy(case.truth).flatten(0, -2)[indices]
    log_stiffness = torch.tensor(initial_stiffness, dtype=torch.float64).log().requires_grad_()
    optimiser, rows = torch.optim.Rprop([log_stiffness], lr=learning_rate), []
    for _ in range(steps):
        transform = register(case.fixed, case.moving, stiffness=log_stiffness.exp()).transform
        loss = (transform(points) - targets).square().sum(-1).mean()
        rows.append(
            (log_stiffness.exp().item(), loss.sqrt().item(), case.compute_displacement_error(transform.to_sitk()))
        )
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return pd.DataFrame(rows, columns=["stiffness", "landmarks", "error"])
