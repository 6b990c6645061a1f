"""Displacement fields stored as images, in the conventions of ANTs, ITK and Slicer."""

from pathlib import Path

import numpy as np

from voxbook.base.errors import InputError
from voxbook.geometry.freeform import FreeFormTransform
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Metadata, as_tensor
from voxbook.geometry.transforms import Transform
from voxbook.io import nifti
from voxbook.io.image_file import RAS, ImageFile
from voxbook.io.images import open_image_file

SUFFIXES = (".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".nhdr")
_RAS_INTENT = 1006  # as ITK reads it; `VECTOR_INTENT` is LPS
_NOT_A_FIELD_MESSAGE = "it is not a displacement field as ANTs and ITK write them"


def read_field(path: Path) -> Transform:
    if path.suffix.lower() in (".nrrd", ".nhdr"):
        return _read_nrrd_field(path)
    file = open_image_file(path)
    intent = file.metadata.nifti_fields.get("intent_code")
    if intent not in (None, nifti.VECTOR_INTENT, _RAS_INTENT):
        raise InputError(f"{_NOT_A_FIELD_MESSAGE}, of shape (X, Y, Z, 1, 3) and intent 1007; FSL's warps are not read")
    if file.metadata.nifti_fields.get("intent_name") == b"NREG_TRANS":
        raise InputError(f"{_NOT_A_FIELD_MESSAGE}: NiftyReg's fields are not read")
    return _build_field(file, RAS if intent == _RAS_INTENT else np.eye(3))


def write_field(path: Path, vectors: np.ndarray, grid: Grid) -> None:
    """Write `(*grid.shape, dim)` in LPS mm as NIfTI of shape (X, Y, Z, 1, dim)."""
    is_planar = grid.dim == 2  # a 2D field has no position along z
    nifti.write_nifti(path, [vectors], 1, Grid(grid.shape, grid.to_world) if is_planar else grid, 1.0, Metadata())


def _read_nrrd_field(path: Path) -> Transform:
    """Its vectors are in the file's measurement frame. Slicer's `modeling` fields map moving points to fixed ones."""
    from voxbook.io.nrrd import get_signs_to_lps, get_unit_scale, open_nrrd, read_header  # slow to import

    header, file = read_header(path)[0], open_nrrd(path, is_field=True)
    dim = len(file.to_world) - 1
    scale = get_signs_to_lps(header)[:dim] * get_unit_scale(header, dim)
    field = _build_field(file, np.diag(scale) @ np.transpose(header.get("measurement frame", np.eye(dim))))
    kind = header.get("displacement field type", "resampling").strip().lower()
    if kind not in ("resampling", "modeling"):
        raise InputError(f"its displacement field type is {kind!r}, but resampling or modeling is needed")
    return field.inverse() if kind == "modeling" else field


def _build_field(file: ImageFile, vectors_to_lps: np.ndarray) -> FreeFormTransform:
    dim, spatial_shape = file.channel_count, (1, *file.shape)[-3:]
    if dim != (2 if spatial_shape[0] == 1 else 3) or file.volume_count > 1 or file.metadata.is_color:
        raise InputError(_NOT_A_FIELD_MESSAGE)
    axes = [*range(dim), -1]
    grid = Grid(spatial_shape[-dim:], file.to_world[np.ix_(axes, axes)])
    vectors = np.tensordot(vectors_to_lps[:dim, :dim], file.read().reshape(*grid.shape, dim), (1, -1))
    return FreeFormTransform(as_tensor(vectors), grid, degree=1)
