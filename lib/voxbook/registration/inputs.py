"""Reading and checking the arguments of `register`."""

import os
from math import inf
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from voxbook.base.dispatch import is_differentiating
from voxbook.base.errors import InputError
from voxbook.base.memory import check_memory
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.io.images import ImageReader, ImageSource, as_image
from voxbook.registration.config import DENSE_BYTES_PER_VOXEL, Method, choose_max_voxel_count
from voxbook.registration.descriptors.custom import CustomDescriptor, Describe
from voxbook.registration.descriptors.self_similarity import SelfSimilarity

MODELS = ("rigid", "affine", "bspline", "diffeomorphic", "auto")

_MAX_CHANNEL_AXIS_LENGTH = 4  # RGBA
_FIXED_BYTES_PER_VOXEL, _MOVING_BYTES_PER_VOXEL = 24, 18  # the peak of a default solve on a subgrid, as measured


def estimate_memory(fixed: Grid, moving: Grid, is_dense: bool = False) -> int:
    """The bytes that a registration without gradients allocates, with or without a dense field."""
    level_bytes = DENSE_BYTES_PER_VOXEL if is_dense or fixed.dim == 2 else 0  # a 2D level is described at every pixel
    finest_bytes = level_bytes * round(min(fixed.voxels, choose_max_voxel_count(fixed)))
    return finest_bytes + _FIXED_BYTES_PER_VOXEL * fixed.voxels + _MOVING_BYTES_PER_VOXEL * moving.voxels


def read_pair(fixed: ImageSource | ImageReader, moving: ImageSource | ImageReader) -> tuple[Image, Image]:
    """Both images, once their headers have shown that they can be registered within the memory limit."""
    sources = {"fixed": fixed, "moving": moving}
    opened = {role: _open_source(source, role) for role, source in sources.items()}
    grids = {role: one.grid for role, one in opened.items()}
    for role, other in ("fixed", "moving"), ("moving", "fixed"):
        if isinstance(sources[role], np.ndarray | Tensor):
            _check_bare_array(grids[role], grids[other], role)
    if grids["fixed"].dim != grids["moving"].dim:
        raise InputError(f"the fixed image is {grids['fixed'].dim}D but the moving image is {grids['moving'].dim}D")
    sizes = (" × ".join(map(str, grid.size)) for grid in grids.values())
    check_memory(
        estimate_memory(grids["fixed"], grids["moving"]), "registering images of {} and {} voxels".format(*sizes)
    )
    images = {role: one.read_image() if isinstance(one, ImageReader) else one for role, one in opened.items()}
    for role, image in images.items():
        if image.data.is_complex():
            raise InputError(f"the {role} image's voxels are complex: take their magnitude first")
    return images["fixed"], images["moving"]


def _open_source(source: ImageSource | ImageReader, role: str) -> Image | ImageReader:
    if isinstance(source, str | os.PathLike):
        return ImageReader(source)
    return source if isinstance(source, ImageReader) else as_image(source, f"the {role} image")


def _check_bare_array(grid: Grid, other: Grid, role: str) -> None:
    if grid.dim == 3 and min(grid.shape[0], grid.shape[-1]) <= _MAX_CHANNEL_AXIS_LENGTH:
        raise InputError(
            f"the {role} array's shape {grid.shape} may have a channel axis. For channels, put them last and pass "
            "voxbook.Image(array, voxbook.Grid.of(array.shape[:-1])); for a thin volume, use Grid.of(array.shape)"
        )
    if not np.allclose(other.spacing, 1, rtol=1e-3) or np.linalg.det(other.direction) < 0:
        spacing = " × ".join(f"{length:.3g}" for length in other.spacing)
        raise InputError(
            f"the {role} array has no spacing or direction, but the other image has ({spacing} mm): pass "
            "voxbook.Image(array, other.grid) or voxbook.Image(array, voxbook.Grid.of(array.shape, spacing))"
        )


def check_options(
    model: str, fill: object, progress: object, method: object, **positive: Tensor | float | None
) -> None:
    if fill is not None and not isinstance(fill, Real):
        raise InputError(f"fill must be a number, got {fill!r}")
    if progress is not None and not callable(progress):
        raise InputError(f"progress must be a function, such as print, got {progress!r}")
    if not isinstance(method, Method):
        raise InputError(f"method must be a voxbook.variants.Method, got {method!r}")
    if model not in MODELS:
        raise InputError(f"unknown model {model!r}: choose one of {', '.join(MODELS)}")
    for name, value in positive.items():
        number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
        if value is not None and not (isinstance(number, Real) and 0 < float(number) < inf):
            raise InputError(f"{name} must be one positive, finite number")


def resolve_device(name: torch.device | str) -> torch.device:
    """The device, if it exists and has float64, which coordinates need and Apple's MPS lacks."""
    try:
        return torch.empty(0, dtype=torch.float64, device=name).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(f"device {name!r} is not available with float64: {str(error).splitlines()[0]}") from None


def resolve_descriptors(
    given: SelfSimilarity | Describe | str, dim: int
) -> tuple[SelfSimilarity, CustomDescriptor | None]:
    """The descriptor that measures local variance, and the one that is compared if it is a custom one."""
    if isinstance(given, str):
        return SelfSimilarity.named(given, dim), None
    if isinstance(given, SelfSimilarity):
        if given.dim != dim:
            raise InputError(f"the descriptor is {given.dim}D but the images are {dim}D")
        return given, None
    if not callable(given):
        raise InputError("descriptor must be 'ssc', 'mind', a SelfSimilarity, or a function or module")
    return SelfSimilarity.named("ssc", dim), CustomDescriptor(given)


def find_gradient_sources(*inputs: object) -> list[Tensor]:
    """The inputs that autograd is recording."""
    tensors = [value for value in inputs if isinstance(value, Tensor)]
    with torch.no_grad():
        if is_differentiating(*tensors):
            raise InputError("register has gradients through backward() only, not forward mode or torch.func")
    return [tensor for tensor in tensors if tensor.requires_grad and torch.is_grad_enabled()]
