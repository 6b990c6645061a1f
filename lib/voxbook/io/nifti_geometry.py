"""Where a NIfTI header places its voxels. Tools choose differently between its qform and its sform."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from voxbook.base.errors import emit_warning
from voxbook.geometry.grid import NiftiGeometry
from voxbook.io.image_file import RAS

_FIELDS = "qform_code sform_code quatern_b quatern_c quatern_d qoffset_x qoffset_y qoffset_z srow_x srow_y srow_z"
_MILLIMETRES_PER_CODE = {1: 1e3, 3: 1e-3}  # any other code is taken as mm
_SCANNER_CODE = 1
_ORTHOGONALITY_TOLERANCE = 1e-4  # ITK's
_NEGLIGIBLE_VOXELS = 0.1  # a smaller disagreement between tools is not worth a warning


@dataclass(frozen=True, eq=False)
class ResolvedGeometry(NiftiGeometry):
    """A header's geometry, with `to_world` as the matrix that voxbook chose."""

    to_world: np.ndarray


def get_unit_millimetres(header: Any) -> float:
    return _MILLIMETRES_PER_CODE.get(int(header["xyzt_units"]) & 7, 1.0)


def read_geometry(header: Any, raw_pixdim: np.ndarray, name: str) -> tuple[np.ndarray, NiftiGeometry]:
    """The matrix from voxel indices to LPS mm that voxbook uses, and the header's other readings.

    Transform files are ITK's, so ITK's frame is used wherever it describes the same voxels. Where ITK cannot represent
    the sform, the sform is used. Either case gives a warning that begins with `name`.

    Args:
        raw_pixdim: Before nibabel has replaced negative values, which mirror a file that has neither form.
    """
    size, pixdim = header.get_data_shape()[:3], np.abs(header["pixdim"][1:4]).astype(float)
    to_lps = np.diag([*[get_unit_millimetres(header)] * 3, 1]) @ RAS
    sform, qform = (
        to_lps @ matrix if code else None for matrix, code in (header.get_sform(True), header.get_qform(True))
    )
    unoriented = np.abs(to_lps) @ np.diag([*np.where(raw_pixdim[1:4] < 0, -pixdim, pixdim), 1])
    nibabel_to_world = next(matrix for matrix in (sform, qform, unoriented) if matrix is not None)
    to_world, itk_to_world = nibabel_to_world, nibabel_to_world

    def measure_distance(first: np.ndarray, second: np.ndarray) -> float:
        corners = np.array([(*corner, 1) for corner in product(*((0, n - 1) for n in (*size, 1, 1)[:3]))])
        return float(np.linalg.norm(corners @ (first - second).T, axis=1).max())

    if sform is not None:
        spacing = np.linalg.norm(sform[:3, :3], axis=0)
        direction, tolerance = sform[:3, :3] / np.where(spacing > 0, spacing, 1), _NEGLIGIBLE_VOXELS * spacing.min()
        is_orthogonal = np.allclose(direction.T @ direction, np.eye(3), rtol=0, atol=_ORTHOGONALITY_TOLERANCE)
        itk_to_world = qform
        if is_orthogonal and (qform is None or header["sform_code"] == _SCANNER_CODE):
            itk_to_world = sform @ np.diag([*pixdim * get_unit_millimetres(header) / spacing, 1])
        if itk_to_world is None:
            emit_warning(f"{name} has a sheared sform and no qform: the sform is used, but ITK and ANTs cannot open it")
        elif (distance := measure_distance(itk_to_world, sform)) > tolerance:
            # A qform that was derived from the sform differs only by lacking its shear or scale.
            is_derived = np.linalg.norm((itk_to_world - sform)[:3, 3]) <= tolerance and not (
                is_orthogonal and np.allclose(spacing, np.linalg.norm(itk_to_world[:3, :3], axis=0), rtol=1e-3)
            )
            if header["sform_code"] != _SCANNER_CODE and not is_derived:
                to_world = itk_to_world
                advice = "the qform is used, as ITK and ANTs use it"
            else:
                advice = (
                    "the sform is used, which ITK and ANTs cannot represent; for them, use voxbook export --to ants"
                )
            emit_warning(f"{name} has an sform up to {distance:.3g} mm from its qform or pixdim: {advice}")
    fields = {key: np.array(header[key]) for key in _FIELDS.split()}
    fields |= {"pixdim": np.array(header["pixdim"][:4]), "xyzt_units": np.array(int(header["xyzt_units"]) & 7)}
    if sform is None and qform is None:
        fields["pixdim"][1:] *= np.where(raw_pixdim[1:4] < 0, -1, 1)
    return to_world, ResolvedGeometry(size, fields, nibabel_to_world, itk_to_world, to_world)
