"""Rules that compute a step from a gradient, the inverse Hessian and the last few steps."""

from collections import deque

from torch import Tensor

from voxbook.registration.optimizers.linear_solvers import LinearOperator, dot

_MIN_CURVATURE_RATIO = 0.02  # of observed to predicted curvature; a flatter pair would make the next step far too long
_MIN_GAIN, _MAX_GAIN = 0.4, 1.3  # a higher gain would overshoot the bending energy, whose Hessian is exact


class GaussNewton:
    """The Gauss-Newton step, times `gain`.

    The fixed image's Hessian includes its noise and the edges that the other modality lacks. It is therefore wrong by a
    factor that varies over the image, and these steps converge slowly.
    """

    def __init__(self, gain: float = 0.8) -> None:
        self._gain = gain

    def record_step(self, step: Tensor, gradient_change: Tensor, predicted_curvature: float) -> None:
        """`predicted_curvature` is `stepᵀ H step`."""

    def compute_step(self, gradient: Tensor, solve: LinearOperator, damping: float) -> Tensor:
        """`solve` applies `(H + damping · I)⁻¹`."""
        return -self._gain * solve(gradient)


class LBFGS(GaussNewton):
    """L-BFGS with `memory` pairs, whose initial inverse Hessian is the Gauss-Newton one."""

    def __init__(self, memory: int = 30) -> None:
        super().__init__()
        self._pairs: deque[tuple[Tensor, Tensor]] = deque(maxlen=memory)

    def record_step(self, step: Tensor, gradient_change: Tensor, predicted_curvature: float) -> None:
        observed = float(dot(step, gradient_change))
        if observed > _MIN_CURVATURE_RATIO * predicted_curvature:
            self._pairs.append((step, gradient_change))
            self._gain = min(max(predicted_curvature / observed, _MIN_GAIN), _MAX_GAIN)

    def compute_step(self, gradient: Tensor, solve: LinearOperator, damping: float) -> Tensor:
        """The two-loop recursion."""
        history = []
        for step, undamped_change in reversed(self._pairs):
            change = undamped_change.add(step, alpha=damping)
            curvature = dot(step, change)
            alpha = dot(step, gradient) / curvature
            gradient = gradient.addcmul(change, alpha, value=-1)
            history.append((step, change, curvature, alpha))
        direction = solve(gradient) * self._gain
        for step, change, curvature, alpha in reversed(history):
            direction.addcmul_(step, alpha.addcdiv(dot(change, direction), curvature, value=-1))
        return -direction
