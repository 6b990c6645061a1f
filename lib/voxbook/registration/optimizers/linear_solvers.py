"""Iterative linear solvers. Their scalars stay on the device; only the test for termination reads one."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor

from voxbook.registration.terms import HessianOperator

MIN_DAMPING = 1e-6  # keeps directions that no voxel constrains solvable; the data term's curvature is about 1
_MAX_DENSE_SIZE = 12  # an affine transform in 3D; a spline's matrix is cheaper to apply than to form
_MAX_CG_ITERATIONS = 50  # the outer iteration corrects an inexact step
_ACCELERATOR_CHECK_INTERVAL = 10  # iterations between tests for termination, each of which waits for the device
_MAX_GMRES_ITERATIONS = 300
_MAX_KRYLOV_ELEMENTS = 2**25  # per basis; GMRES restarts if its iterations would need more

LinearOperator = Callable[[Tensor], Tensor]


def dot(a: Tensor, b: Tensor) -> Tensor:
    return torch.dot(a.flatten(), b.flatten())


def build_damped_solver(
    hessian: HessianOperator, damping: float, accuracy: float = 0.1, dtype: torch.dtype | None = None
) -> LinearOperator:
    """`b ↦ (H + damping · I)⁻¹ b`: by Cholesky if H is small, else by conjugate gradients to a relative `accuracy`.

    By default the first uses float64. The second is approximate, so it uses float32, which is twice as fast.
    """
    is_small = hessian.diagonal.numel() <= _MAX_DENSE_SIZE
    dtype = dtype or (torch.float64 if is_small else torch.float32)
    diagonal = (hessian.diagonal + damping).to(dtype)

    def apply(steps: Tensor) -> Tensor:
        return hessian.apply(steps.double() if is_small else steps).to(dtype).add(steps, alpha=damping)

    if is_small:
        identity = torch.eye(diagonal.numel(), dtype=dtype, device=diagonal.device)
        factor = torch.linalg.cholesky(apply(identity.view(-1, *diagonal.shape)).flatten(1))
        return lambda vector: torch.cholesky_solve(vector.reshape(-1, 1).to(dtype), factor).view_as(vector).double()
    interval = 1 if diagonal.is_cpu else _ACCELERATOR_CHECK_INTERVAL

    def solve(vector: Tensor) -> Tensor:
        scale = vector.abs().max() + 1e-300  # keeps the squared norms within float32's range
        return (
            solve_conjugate_gradients(apply, diagonal, (vector / scale).to(dtype), accuracy, interval).double() * scale
        )

    return solve


def solve_conjugate_gradients(
    apply: LinearOperator, diagonal: Tensor, target: Tensor, accuracy: float, check_interval: int
) -> Tensor:
    """Solve `apply(x) = target` with a diagonal preconditioner. The result does not depend on `check_interval`."""
    solution, residual = torch.zeros_like(target), target.clone()
    direction = residual / diagonal
    squared_norm = dot(residual, direction)
    threshold = accuracy**2 * squared_norm
    for iteration in range(_MAX_CG_ITERATIONS):
        is_active, is_checked = squared_norm > threshold, iteration % check_interval == 0
        if is_checked and not is_active:
            break
        product = apply(direction)
        step_size = squared_norm / dot(direction, product)
        if not is_checked:  # iterations after convergence must change nothing
            direction, product, step_size = (torch.where(is_active, one, 0) for one in (direction, product, step_size))
        solution.addcmul_(direction, step_size)
        residual.addcmul_(product, step_size, value=-1)
        preconditioned = residual / diagonal
        previous, squared_norm = squared_norm, dot(residual, preconditioned)
        direction = preconditioned.addcmul_(direction, squared_norm / previous)
    return solution


def solve_flexible_gmres(
    apply: LinearOperator, precondition: LinearOperator, target: Tensor, accuracy: float
) -> Tensor | None:
    """Solve `apply(x) = target` for vectors, to a relative residual of `accuracy`. Returns None if that is not reached.

    This is FGMRES (Saad, SIAM J. Sci. Comput. 1993), whose preconditioner may itself be an iteration. The residual's
    norm is `|r₀| / |γ|`, where γ is the left null vector of the Hessenberg matrix with `γ₀ = 1`.
    """
    size = min(len(target), _MAX_GMRES_ITERATIONS, max(10, _MAX_KRYLOV_ELEMENTS // len(target)))
    solution, residual, tolerance = torch.zeros_like(target), target, accuracy * target.norm()
    basis, directions = target.new_empty(size + 1, len(target)), target.new_empty(size, len(target))
    for _ in range(min(5, ceil(_MAX_GMRES_ITERATIONS / size) + 1)):  # a further cycle corrects rounding error
        if (norm := residual.norm()) <= tolerance:
            break
        hessenberg, null_vector = target.new_zeros(size + 1, size), target.new_ones(size + 1)
        basis[0] = residual / norm
        for count in range(1, size + 1):
            directions[count - 1] = precondition(basis[count - 1])
            vector, column = apply(directions[count - 1]), hessenberg[:, count - 1]
            for _ in range(2):  # classical Gram-Schmidt needs a second pass to be stable
                projections = basis[:count] @ vector
                vector, column[:count] = vector - projections @ basis[:count], column[:count] + projections
            column[count] = vector.norm()
            basis[count], null_vector[count] = (
                vector / column[count],
                -null_vector[:count] @ column[:count] / column[count],
            )
            if not norm > tolerance * null_vector[: count + 1].norm():  # also true after a breakdown, which gives NaN
                break
        q, r = torch.linalg.qr(hessenberg[: count + 1, :count])
        solution = (
            solution + torch.linalg.solve_triangular(r, norm * q[0, :, None], upper=True)[:, 0] @ directions[:count]
        )
        residual = target - apply(solution)
    return solution if residual.norm() <= tolerance else None
