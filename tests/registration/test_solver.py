import numpy as np
import pytest
import torch

from voxbook import CompositeTransform, Grid
from voxbook.registration.optimizers.levenberg_marquardt import Solver
from voxbook.registration.optimizers.linear_solvers import solve_conjugate_gradients, solve_flexible_gmres
from voxbook.registration.optimizers.protocol import Problem, StopReason, minimize
from voxbook.registration.terms import HessianOperator, ValueAndGradient, WeightedSum
from voxbook.registration.transform_models import bending
from voxbook.registration.transform_models.bending import BendingEigenbasis, BendingEnergy
from voxbook.registration.transform_models.bspline import BSplineModel

CPU = torch.device("cpu")
GRIDS = [Grid.of((30, 40), (1.0, 1.5), (3, -8), [0, -1, 1, 0]), Grid.of((10, 14, 12), (2.0, 1.5, 3.0), (5, 6, 7))]


@pytest.mark.parametrize("grid", GRIDS)
def test_bending_energy_equals_the_integral_of_second_derivatives(grid, rng, monkeypatch):
    monkeypatch.setattr(bending, "_TIKHONOV_WEIGHT", 0)
    modes = BendingEigenbasis.build(grid, 10.0, CPU)
    amplitudes = torch.tensor(rng.normal(size=(grid.dim, *modes.shape)))
    fine = grid.window(-0.5 + 1 / 12, 1 / 6, grid.size * 6)
    spline = modes.to_spline(amplitudes)
    derivatives, total = [spline.evaluate_bases(fine, order) for order in range(3)], 0.0
    for first, second in np.ndindex(grid.dim, grid.dim):
        values = spline.coefficients
        for axis in range(grid.dim):
            values = torch.tensordot(values, derivatives[(axis == first) + (axis == second)][axis], ([1], [1]))
        total += values.square().sum(0).mean().item()
    assert BendingEnergy(modes, 2.0).evaluate(amplitudes).cost.item() == pytest.approx(2.0**4 * total / 2, rel=0.01)


@pytest.mark.parametrize("grid", GRIDS)
def test_split_affine_preserves_transform_and_energy(grid, rng):
    modes, affine = BendingEigenbasis.build(grid, 10.0, CPU), torch.eye(grid.dim + 1).double()
    affine[:-1] += torch.tensor(rng.normal(0, 0.1, (grid.dim, grid.dim + 1)))
    amplitudes = torch.tensor(rng.normal(0, 0.2, (grid.dim, *modes.shape)))
    expected, (linear, deformation) = (
        BSplineModel(grid, affine, modes).transform_points(amplitudes).to_dense(),
        modes.split_affine(affine, amplitudes),
    )
    torch.testing.assert_close(CompositeTransform([linear, deformation])(grid.points()), expected)
    assert deformation.displacement(grid).flatten(0, -2).mean(0).abs().max() < 0.05
    affine_part = amplitudes * (BendingEnergy(modes, 2.0).diagonal == 0)
    assert affine_part.count_nonzero() == grid.dim * (grid.dim + 1)
    assert BendingEnergy(modes, 2.0).evaluate(affine_part).cost.abs() < 1e-12


class PseudoHuberTerm:
    """A term from outside the package, whose Hessian is far too small."""

    def __init__(self, target):
        self.target = target

    def evaluate(self, parameters):
        residual = parameters - self.target
        return ValueAndGradient((1 + residual.square()).sqrt().sum(), residual / (1 + residual.square()).sqrt())

    def build_hessian(self, parameters):
        return HessianOperator(lambda step: 0.01 * step, torch.full_like(parameters, 0.01))


def test_solver_takes_any_term_and_rejects_steps_that_overshoot(rng):
    grid = GRIDS[0]
    modes = BendingEigenbasis.build(grid, 15.0, CPU)
    target = torch.tensor(rng.normal(0, 0.5, (2, *modes.shape)))
    objective = WeightedSum([(1.0, PseudoHuberTerm(target)), (0.1, BendingEnergy(modes, 2.0))])
    problem = Problem(objective, BSplineModel(grid, torch.eye(3).double(), modes), 1e-10)
    solution = minimize(Solver(), problem, torch.zeros_like(target), 200)
    assert solution.stop == StopReason.CONVERGED
    assert objective.evaluate(solution.parameters).gradient.abs().max() < 1e-9
    assert np.diff(solution.costs).max() < 1e-9
    assert (np.diff(solution.costs[:8]) == 0).any()


@pytest.mark.parametrize("accuracy", [0.1, 1e-9])
@pytest.mark.parametrize("scale", [0, 1])
def test_conjugate_gradients_do_not_depend_on_check_interval(rng, accuracy, scale):
    factor, target = torch.from_numpy(rng.normal(size=(20, 60))), scale * torch.from_numpy(rng.normal(size=20))
    matrix = factor @ factor.T
    first, second = (solve_conjugate_gradients(matrix.mv, matrix.diagonal(), target, accuracy, n) for n in (1, 7))
    assert first.equal(second) and (matrix @ first - target).norm() <= 2 * accuracy * target.norm()


@pytest.mark.parametrize("size", [1, 3, 80])
def test_gmres_solves_nonsymmetric_system_with_varying_preconditioner(rng, size):
    matrix, target = torch.from_numpy(rng.normal(size=(size, size))), torch.from_numpy(rng.normal(size=size))
    actual = solve_flexible_gmres(matrix.mv, lambda vector: vector * rng.uniform(0.5, 2), target, 1e-10)
    torch.testing.assert_close(actual, torch.linalg.solve(matrix, target))


def test_gmres_reports_singular_system_and_solves_zero_target():
    matrix, target = torch.diag(torch.tensor([1.0, 2.0, 0.0])).double(), torch.ones(3).double()
    assert solve_flexible_gmres(matrix.mv, torch.clone, target, 1e-6) is None
    assert not solve_flexible_gmres(matrix.mv, torch.clone, 0 * target, 1e-6).any()
