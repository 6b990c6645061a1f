"""Attaching gradients to a solved registration, one stage after another."""

from collections.abc import Callable, Sequence

from torch import Tensor

from voxbook.geometry.transforms import Transform
from voxbook.registration.config import Settings
from voxbook.registration.differentiation.blocked import attach_zero_gradient, block_gradient
from voxbook.registration.optimizers.protocol import StopReason
from voxbook.registration.pyramid.levels import PairPyramid
from voxbook.registration.stages import Fit
from voxbook.registration.transform_models.protocol import TransformModel

_ADJOINT_TOL_FACTOR = 3  # the backward solve's tolerance is this much looser: by default 0.02% of the gradient


def differentiate_fits(
    fits: Sequence[Fit],
    pyramid: PairPyramid,
    stiffness: Tensor | float | None,
    settings: Settings,
    sources: list[Tensor],
) -> Transform:
    """The transform of converged `fits`, as a function of a `pyramid` and a `stiffness` that carry gradients."""
    voxel_size = max(pyramid.fixed.scan.grid.voxel, pyramid.moving.grid.voxel)
    accuracy = min(max(_ADJOINT_TOL_FACTOR * settings.tol / voxel_size, 1e-10), 1e-3)

    def differentiate(fit: Fit, model: TransformModel) -> Tensor:
        parameters = fit.solution.parameters
        weight: Tensor | float | None = fit.stiffness
        if isinstance(stiffness, Tensor) and fit is fits[-1] and fit.stiffness is not None:
            # Folding may have raised the stiffness by a constant factor.
            weight = stiffness.to(parameters).reshape(()) * (fit.stiffness / stiffness.item())
        objective = fit.data.with_inputs(pyramid, model).regularize(weight)
        hessian = fit.data.regularize(fit.stiffness).build_hessian(parameters)
        return attach_zero_gradient(settings.method.adjoint(objective, model, parameters, hessian, accuracy), sources)

    return _compose_fits(fits, differentiate)


def block_fits(fits: Sequence[Fit], stop_reason: StopReason, sources: list[Tensor]) -> Transform:
    """The transform of `fits` that did not converge, with a gradient of zero that warns once."""
    return _compose_fits(
        fits, lambda fit, _: block_gradient(fit.solution.parameters, sources, stop_reason if fit is fits[-1] else None)
    )


def _compose_fits(fits: Sequence[Fit], get_parameters: Callable[[Fit, TransformModel], Tensor]) -> Transform:
    transform = None
    for fit in fits:
        model = fit.data.model if transform is None else fit.data.model.with_initial(transform)
        transform = model.to_transform(get_parameters(fit, model))
    assert transform is not None
    return transform
