"""Choosing the stiffness, which is the regularizer's weight, from the data."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from voxbook.base.quantization import quantize_log_scale
from voxbook.registration.objectives.data_term import DataTerm, DataTerms
from voxbook.registration.optimizers.linear_solvers import MIN_DAMPING, build_damped_solver, dot
from voxbook.registration.terms import Term, WeightedSum, build_hessian

MIN_STIFFNESS, MAX_STIFFNESS = 2.0**-3, 2.0**20
INITIAL_STIFFNESS = 1.0  # each level starts low: under a high stiffness, a real deformation would be estimated as noise
_MAX_SOLVE_COUNT, _MAX_UPDATE_COUNT = 3, 6  # per level, and per solve

# By dimension. Disagreements between modalities are correlated along an outline or a surface, not independent per cell.
# Without this factor, which was fitted on planted deformations, the likelihood would attribute them to anatomy.
_NOISE_INFLATION = {2: 3.5, 3: 6.3}


ApproximateSolve = Callable[[float, Tensor], Tensor]
"""Maps a stiffness and initial parameters to parameters near that stiffness's solution."""

StiffnessRule = Callable[[DataTerms, Term, ApproximateSolve, Tensor], tuple[float, Tensor]]
"""Maps a level's data terms, regularizer, solver and initial parameters to a stiffness and a warm start."""


@dataclass(frozen=True)
class MaximumMarginalLikelihood:
    """The stiffness that maximizes the marginal likelihood of the data. `factor` scales the assumed noise variance."""

    factor: float = 1.0

    def __call__(self, data: DataTerms, bending: Term, solve: ApproximateSolve, start: Tensor) -> tuple[float, Tensor]:
        stiffness, parameters = INITIAL_STIFFNESS, start
        for _ in range(_MAX_SOLVE_COUNT):
            parameters = solve(stiffness, parameters)
            previous, stiffness = stiffness, _run_mackay_updates(data.main, bending, parameters, stiffness, self.factor)
            if stiffness >= previous / 2:  # under a much lower one, the solution leaves the range of the linearization
                break
        return stiffness, parameters


def _run_mackay_updates(data: DataTerm, bending: Term, parameters: Tensor, stiffness: float, factor: float) -> float:
    """The quantized λ that about maximizes the marginal likelihood, by MacKay's update on the linearized problem.

    Each cell's gradient is modelled as `B (u - u*)` plus noise of covariance `s² B`, where B is its Hessian. The true
    deformation u* is Gaussian, with the bending matrix R as its precision up to a scale. The likelihood is
    stationary at

        λ = s² γ / uᵀR u,    γ = Σ_modes mean_cells b / (b + λr),

    where γ is the effective number of parameters. For a rigid pair uᵀR u is only noise, and λ grows without bound.
    """
    dim, cell_gradient = data.model.grid.dim, data.compute_displacement_gradient(parameters)
    traces = data.cell_hessians.diagonal().sum(-1).flatten()
    curvatures = traces.quantile(torch.linspace(1 / 32, 31 / 32, 16).to(traces))[:, None] * len(traces) / dim
    diagonal = build_hessian(bending, parameters).diagonal
    energies, estimate = diagonal[diagonal > 0], parameters
    for _ in range(_MAX_UPDATE_COUNT):
        residual = cell_gradient + data.apply_hessian(estimate - parameters)
        noise_variance = factor * _NOISE_INFLATION[dim] * float(residual.square().sum() / traces.sum())
        effective_count = dim * float((curvatures / (curvatures + stiffness * energies)).mean(0).sum())
        bending_gradient = bending.evaluate(estimate).gradient
        optimum = noise_variance * effective_count / max(float(dot(estimate, bending_gradient)), 1e-300)
        updated_stiffness = quantize_log_scale(min(max(optimum, MIN_STIFFNESS), MAX_STIFFNESS))
        if updated_stiffness == stiffness:
            break
        stiffness = updated_stiffness
        hessian = WeightedSum([(1.0, data), (stiffness, bending)]).build_hessian(parameters)
        gradient = data.model.apply_jacobian_transpose(residual) + stiffness * bending_gradient
        estimate = estimate - build_damped_solver(hessian, MIN_DAMPING, 0.03)(gradient)
    return stiffness
