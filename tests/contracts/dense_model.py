"""A transform model from outside the package: a displacement per cell, with a regularizer that has no Hessian."""

import torch

from voxbook import CompositeTransform
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.separable import DenseField, multiply_axes
from voxbook.registration.terms import ValueAndGradient
from voxbook.registration.transform_models.cells import Cells


class DiffusionEnergy:
    """`½ Σ |u(i + 1) - u(i)|²` over the neighbours along every axis."""

    def evaluate(self, parameters):
        def compute_energy(values):
            return sum(values.diff(dim=axis).square().sum() for axis in range(1, values.ndim)) / 2

        gradient, cost = torch.func.grad_and_value(compute_energy)(parameters)
        return ValueAndGradient(cost, gradient)


class DenseModel:
    """`T(x) = initial(x + u(x))`, with u linear between the cells' centres. The constructor is its `ModelBuilder`."""

    name, composes_initial, regularizer = "dense", True, DiffusionEnergy()

    def __init__(self, grid, initial, is_finest=True):
        self.grid, self.initial, self.cells = grid, initial, Cells.build(14, grid, torch.device("cpu"))
        self.scale = self.cells.grid.voxels**0.5  # so that a step of norm 1 is 1 mm RMS

    def upsample_parameters(self, coarser, initial):
        if coarser is None:
            return torch.zeros(self.grid.dim, *self.cells.grid.shape, dtype=torch.float64)
        displacements = coarser * coarser[0].numel() ** 0.5
        mode = "bilinear" if self.grid.dim == 2 else "trilinear"
        return torch.nn.functional.interpolate(displacements[None], self.cells.grid.shape, mode=mode)[0] / self.scale

    def compute_field(self, parameters):
        matrices = [matrix.T for matrix in self.cells.get_linear_splat_matrices(0)]
        return FreeFormTransform(multiply_axes(self.scale * parameters, matrices), self.grid, degree=1)

    def transform_points(self, parameters):
        return DenseField(self.initial(self.grid.points() + self.compute_field(parameters).coefficients.movedim(0, -1)))

    def update_parameters(self, parameters, step):
        return parameters + step

    def to_transform(self, parameters):
        return CompositeTransform([self.initial, self.compute_field(parameters)])

    def compute_min_jacobian(self, parameters):
        return self.compute_field(parameters).min_jacobian()

    def remove_folding(self, parameters, min_jacobian):
        return parameters

    def apply_jacobian(self, step):
        return self.scale * step

    apply_jacobian_transpose = apply_jacobian

    def project_hessian_diagonal(self, cell_hessians):
        return self.scale**2 * cell_hessians.diagonal().movedim(-1, 0)

    def with_grid(self, grid):
        assert grid is self.grid, "its parameters belong to one level"
        return self

    def with_initial(self, initial):
        return DenseModel(self.grid, initial)
