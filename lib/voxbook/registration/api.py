"""`register`: read the inputs, build their pyramid, solve, attach gradients, and warp."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import prod

import torch
from torch import Tensor

from voxbook.base.errors import emit_warning
from voxbook.base.jit import reserve_threads
from voxbook.base.modes import disable_autocast_and_inference_mode
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.missing import estimate_background
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.io.images import ImageSource
from voxbook.io.transforms import TransformSource, as_transform
from voxbook.registration.config import Method, Settings, choose_max_voxel_count
from voxbook.registration.descriptors.custom import Describe
from voxbook.registration.descriptors.self_similarity import SelfSimilarity
from voxbook.registration.differentiation.blocked import block_gradient
from voxbook.registration.gradients import block_fits, differentiate_fits
from voxbook.registration.inputs import (
    check_options,
    find_gradient_sources,
    read_pair,
    resolve_descriptors,
    resolve_device,
)
from voxbook.registration.objectives.similarity import DescribedPair
from voxbook.registration.pipeline import solve_pair
from voxbook.registration.pyramid.fixed import FixedPyramid
from voxbook.registration.pyramid.levels import PairPyramid
from voxbook.registration.pyramid.preprocessing import Scan, exclude_zero_padding, find_usable_voxels
from voxbook.registration.quality_control.diagnosis import diagnose_failure
from voxbook.registration.result import LevelRecord, RegistrationFailedWarning, Result

_DEFAULT_TOL = 0.03  # voxels: well below the error that noise and the modalities' differences leave
_GRADIENT_TOL = 3e-4  # voxels: the gradient changes quickly with the solution, so it needs the root itself
_FLOAT32_TOL = 1e-4  # voxels: float32 residuals cannot locate the solution more precisely
_DEFAULT_METHOD = Method()


def register(
    fixed: ImageSource,
    moving: ImageSource,
    model: str = "auto",
    *,
    fixed_mask: ImageSource | None = None,
    moving_mask: ImageSource | None = None,
    initial: TransformSource | None = None,
    stiffness: Tensor | float | None = None,
    knot_spacing: float | None = None,
    descriptor: SelfSimilarity | Describe | str = "ssc",
    tol: float | None = None,
    fill: float | None = None,
    device: torch.device | str | None = None,
    progress: Callable[[LevelRecord], None] | None = None,
    method: Method = _DEFAULT_METHOD,
) -> Result:
    """Find the transform T for which `moving(T(x))` shows the same anatomy as `fixed(x)`, whatever their contrasts.

    A result that `failed` also gives a `RegistrationFailedWarning`. If an image, `stiffness` or a parameter of the
    descriptor requires gradients, the result carries them, to first order and in reverse mode. If the solve did not
    converge they are zero, and the backward pass gives an `InexactGradientWarning`.

    Args:
        fixed, moving: Two 2D or two 3D images, on any grids: paths, voxbook, SimpleITK or nibabel images, or bare
            arrays or tensors `[z, y, x]`, which have 1 mm spacing at the origin. NaN, infinite and masked voxels are
            missing. An image with channels is registered on `Image.merge_channels`, and warped with all of them.
        model: `"rigid"`; `"affine"`; `"bspline"`, which is affine and then a cubic B-spline; or `"diffeomorphic"`,
            which continues with a dense field if the images confirm one. Neither deformable model folds. `"auto"`
            chooses rigid, B-spline or diffeomorphic from the images. It means `"bspline"` if gradients are required,
            or if `stiffness`, `knot_spacing`, `descriptor`, `tol` or `method` is given.
        fixed_mask, moving_mask: Only voxels where a mask is non-zero count or, for a map of probabilities, where it
            is at least half its maximum. A bare array has its image's shape.
        initial: Start here instead of searching: a `Transform`, an ITK transform or file, or a homogeneous matrix.
            Its nearest affine map is used, or for a rigid model its nearest rigid one.
        stiffness: The bending energy's weight. About 1 suits a clearly deformed pair and 1000 is nearly affine. By
            default it is chosen from the data. It is raised if the spline would fold. For `"diffeomorphic"` it
            multiplies the field's regularizer instead, is 1 by default, and if given always selects a dense field.
        knot_spacing: The spline's, in mm. By default a sixteenth of the field of view, which suits two scans of one
            head. Half that follows a breathing lung or another person's brain more closely, and is slower.
        descriptor: `"ssc"`, `"mind"`, a `SelfSimilarity`, or any differentiable function or module that maps images
            `(N, 1, *shape)` of zero mean and unit variance to descriptors `(N, channels, *shape)`.
        tol: Stop when a step is shorter than this, in mm RMS; by default 0.03 voxels, or 0.0003 when gradients
            are required. Below 0.0001 voxels the solve runs in float64, which is many times slower. A dense
            field has a fixed schedule unless `tol` is given or gradients are required.
        fill: The value of `warped` where the moving image has no data. By default it is that image's background.
        device: The device of the computation and the result; by default the fixed image's device.
        progress: Called with each level's record as it finishes; `print` will do.
        method: A variant of the method, from `voxbook.variants`.

    Raises:
        InputError: If an input cannot be read or used.
    """
    check_options(model, fill, progress, method, stiffness=stiffness, knot_spacing=knot_spacing, tol=tol)
    images = read_pair(fixed, moving)
    device = resolve_device(images[0].data.device if device is None else device)
    originals = [replace(image, data=image.data.to(device)) for image in images]
    fixed, moving = (image.merge_channels() for image in originals)
    masks = find_usable_voxels(fixed, fixed_mask, "fixed"), find_usable_voxels(moving, moving_mask, "moving")
    given_masks = None if fixed_mask is None else masks[0], None if moving_mask is None else masks[1]
    with disable_autocast_and_inference_mode(device):
        self_similarity, custom = resolve_descriptors(descriptor, fixed.grid.dim)
        probe = custom and custom.run_probe(fixed.grid.dim, device)
        sources = find_gradient_sources(fixed.data, moving.data, stiffness, probe)
        voxel_size = max(fixed.grid.voxel, moving.grid.voxel)
        has_spline_options = any(one is not None for one in (stiffness, knot_spacing, tol)) or descriptor != "ssc"
        if model == "auto" and (sources or has_spline_options or method != _DEFAULT_METHOD):
            model = "bspline"
        needs_root = bool(sources) or tol is not None
        if not needs_root:  # the result would be discontinuous in every voxel that is 0
            masks = exclude_zero_padding((fixed, moving), masks)
        settings = Settings(
            model=model,
            tol=(_GRADIENT_TOL if sources else _DEFAULT_TOL) * voxel_size if tol is None else tol,
            needs_root=needs_root,
            stiffness=None if stiffness is None else torch.as_tensor(stiffness, dtype=torch.float64).item(),
            knot_spacing=knot_spacing,
            method=method,
            progress=progress,
        )
        dtype = method.voxel_dtype or (torch.float32 if settings.tol >= _FLOAT32_TOL * voxel_size else torch.float64)

        def build_pyramid() -> PairPyramid:
            first, second = (
                Scan.build(*pair, dtype, method.prepare) for pair in zip((fixed, moving), masks, strict=True)
            )
            fixed_pyramid = FixedPyramid(first, self_similarity, custom, method.weighting)
            return PairPyramid(
                fixed_pyramid, second, method.smoothing, choose_max_voxel_count(fixed.grid, knot_spacing)
            )

        is_fused = device.type == "cpu" and dtype == torch.float32 and custom is None and method == _DEFAULT_METHOD
        with torch.no_grad(), reserve_threads() if is_fused else nullcontext():
            attempt = solve_pair(build_pyramid(), settings, None if initial is None else as_transform(initial))
        transform, stops = attempt.transform, [fit.solution.stop for fit in attempt.final_fits]
        early_stop = next((stop for stop in reversed(stops) if not stop.is_success), None)
        if sources and early_stop is None:  # the same pyramid again, this time recorded by autograd
            transform = differentiate_fits(attempt.final_fits, build_pyramid(), stiffness, settings, sources)
        elif sources and early_stop is not None:
            transform = block_fits(attempt.final_fits, early_stop, sources)
        warped = _warp_moving(originals[1], transform, fixed.grid, fill)
        if sources and early_stop is not None:
            warped = replace(warped, data=block_gradient(warped.data, sources, early_stop))
        identity = AffineTransform(torch.eye(fixed.grid.dim + 1, device=device))
        before, after = DescribedPair(attempt.pair.level, identity).similarity, attempt.pair.similarity
    result = Result(
        model=model if model == "diffeomorphic" else attempt.model,
        selection_reason=attempt.selection_reason,
        stop_reason=stops[-1],
        similarity_before=before,
        similarity_after=after,
        agreement=attempt.quality.agreement,
        sharpness=attempt.quality.sharpness,
        min_jacobian=_compute_min_jacobian(attempt.transform),
        history=tuple(fit.record for fit in attempt.fits),
        transform=transform,
        warped=warped,
        fixed=originals[0],
        moving=originals[1],
        quality_map=Image(attempt.pair.correlate_locally(), attempt.quality_level.grid),
        diagnosis=diagnose_failure(attempt.pair, (fixed.grid, moving.grid), given_masks, model, initial is not None),
    )
    if result.failed:
        emit_warning(f"the registration failed: {result.failure}. {result.diagnosis}", RegistrationFailedWarning)
    return result


def _warp_moving(moving: Image, transform: Transform, grid: Grid, fill: float | None) -> Image:
    """Missing voxels get the fill value too, so the default result is finite."""
    fill_value = estimate_background(moving).nan_to_num(0) if fill is None else torch.tensor(float(fill))
    warped = resample(moving, transform, grid, fill=fill_value)
    if warped.data.detach().sum().isfinite():
        return warped
    return replace(warped, data=torch.where(warped.data.isfinite(), warped.data, fill_value.to(warped.data)))


def _compute_min_jacobian(transform: Transform) -> float:
    affine, *splines = CompositeTransform([transform]).parts
    assert isinstance(affine, AffineTransform)
    determinants = [spline.min_jacobian(6) for spline in splines if isinstance(spline, FreeFormTransform)]
    return float(affine.matrix.detach().det()) * prod(determinants)
