"""A small sine network fitted to one image's descriptors, as a continuous field (Sitzmann et al., NeurIPS 2020)."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.geometry.separable import PointField
from voxbook.variants.stored_fields import Reader

_HIDDEN_OMEGA = 30.0  # the paper's; it cancels in the initial weights, and only speeds up their learning


@dataclass(frozen=True)
class Siren:
    """Fits `f(x) = W sin(ω W ⋯ sin(ω₀ W x + b) ⋯ + b) + b` by Adam, with x in [-1, 1]. No weights are kept between
    pairs.

    Attributes:
        omega: ω₀, which sets the highest frequency that the network starts with.
        width, depth: Of the sine layers.
        steps, batch, rate: Adam's steps, the voxels drawn for each, and its first learning rate, which decays to 0.
    """

    omega: float = 30.0
    width: int = 128
    depth: int = 3
    steps: int = 200
    batch: int = 2048
    rate: float = 1e-3
    seed: int = 0

    def __call__(self, descriptors: Tensor) -> Reader:
        """Fit a field `(channels, *shape)`."""
        if descriptors.requires_grad:
            raise InputError("a SIREN's fit is not differentiable, so gradients cannot pass through it to the images")
        grid, generator = Grid.of(descriptors.shape[1:]), torch.Generator().manual_seed(self.seed)
        centre, half = descriptors.new_tensor(grid.centre), float(grid.size.max()) / 2
        layers: list[list[Tensor]] = []
        for inputs, outputs in pairwise([grid.dim, *[self.width] * self.depth, len(descriptors)]):
            bound = (6 / inputs) ** 0.5 / _HIDDEN_OMEGA if layers else 1 / inputs
            uniform = 2 * torch.rand(outputs, inputs + 1, generator=generator).to(descriptors) - 1
            layers.append([(bound * part).requires_grad_() for part in (uniform[:, :-1], uniform[:, -1])])

        def evaluate_network(index: Tensor) -> Tensor:
            values = (index - centre) / half
            for depth, (weight, bias) in enumerate(layers[:-1]):
                omega = _HIDDEN_OMEGA if depth else self.omega
                values = torch.nn.functional.linear(values, omega * weight, omega * bias).sin()
            return torch.nn.functional.linear(values, *layers[-1])

        points, targets = grid.points().to(descriptors).flatten(0, -2), descriptors.flatten(1).T
        parameters = [parameter for layer in layers for parameter in layer]
        optimizer = torch.optim.Adam(parameters, self.rate)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.steps)
        with torch.enable_grad():
            for _ in range(self.steps):
                indices = torch.randint(len(points), (self.batch,), generator=generator)
                optimizer.zero_grad()
                (evaluate_network(points[indices]) - targets[indices]).square().mean().backward()
                optimizer.step()
                schedule.step()
        for parameter in parameters:
            parameter.requires_grad_(False)

        def read(index: PointField) -> Tensor:
            return evaluate_network(index.to_dense(descriptors.dtype)).movedim(-1, 0)

        return read
