"""Transforms to and from files and SimpleITK's objects."""

import os
import re
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

from voxbook.base.atomic import AnyPath, stage_file
from voxbook.base.errors import InputError, prefix_errors
from voxbook.base.paths import check_suffix, require_file
from voxbook.geometry.freeform import FreeFormTransform, InverseFreeForm
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import as_tensor, get_sitk_grid
from voxbook.geometry.transforms import AffineTransform, CompositeTransform, Transform
from voxbook.io import fields, matrices
from voxbook.io.images import ImageReader
from voxbook.io.itk import access_file
from voxbook.io.nifti import is_nibabel_path

type TransformSource = AnyPath | Transform | sitk.Transform | np.ndarray | torch.Tensor

_WRITTEN_SUFFIXES = (".h5", ".tfm", ".txt", ".mat", ".nii", ".nii.gz")
_MAX_MATRIX_FILE_LENGTH = 2**16  # characters


def as_transform(source: TransformSource) -> Transform:
    """A file, a SimpleITK transform or a homogeneous matrix, as a `Transform`."""
    if isinstance(source, Transform):
        return source
    if isinstance(source, str | os.PathLike):
        return load_transform(source)
    if isinstance(source, sitk.Transform):
        return _convert_sitk_transform(source)
    if not isinstance(source, torch.Tensor | np.ndarray | list | tuple):
        raise InputError(f"expected a transform, its file or a matrix, not {type(source).__name__}")
    matrix = (source if isinstance(source, torch.Tensor) else as_tensor(np.asarray(source))).double()
    if matrix.shape not in ((3, 3), (4, 4)) or matrix[-1, :-1].any() or matrix[-1, -1] != 1:
        raise InputError("a transform given as a matrix must be 3×3 (2D) or 4×4 (3D), with a last row of 0, ..., 0, 1")
    return AffineTransform(matrix)


def load_transform(
    path: AnyPath, *, matrix: str | None = None, fixed: Grid | None = None, moving: Grid | None = None
) -> Transform:
    """Read an ITK or ANTs transform (`.h5`, `.tfm`, `.txt`, `.mat`), a displacement field, or a FreeSurfer `.lta`.

    Args:
        matrix: The convention of a plain 4 × 4 text matrix: `"fsl"`, or `"ras"` for greedy's, NiftyReg's and c3d's.
        fixed, moving: The grids of the two images, which an FSL matrix depends on.
    """
    path = require_file(path)
    with prefix_errors(f"cannot read {path}"):
        transform = _read_transform(path, matrix, fixed, moving)
        for part in CompositeTransform([transform]).parts:
            part = part.forward if isinstance(part, InverseFreeForm) else part
            assert isinstance(part, AffineTransform | FreeFormTransform)
            if not (part.matrix if isinstance(part, AffineTransform) else part.coefficients).isfinite().all():
                raise InputError("it holds numbers that are not finite")
    return transform


def save_transform(transform: Transform, path: AnyPath, like: Grid | None = None) -> None:
    """Write a transform atomically, as ITK and ANTs read it.

    `.h5`, `.tfm` and `.txt` hold any transform, and `.mat` a linear one. `.nii` and `.nii.gz` hold the whole transform
    as a displacement field on the grid `like`, which is usually the fixed image's.
    """
    check_suffix(path, _WRITTEN_SUFFIXES)
    with stage_file(path) as scratch, prefix_errors(f"cannot write {path}"):
        if is_nibabel_path(scratch):
            if like is not None:
                transform = FreeFormTransform.tabulate(transform, like)
            if not (isinstance(transform, FreeFormTransform) and transform.degree == 1):
                raise InputError("a displacement field needs a grid: give like=")
            return fields.write_field(
                scratch, transform.coefficients.movedim(0, -1).float().numpy(force=True), transform.knots
            )
        if scratch.suffix == ".mat":
            linear = transform.as_affine()
            if linear is None:
                raise InputError(
                    "a .mat file cannot represent a deformation: use .h5, or export the transform for ANTs"
                )
            transform = linear
        sitk_transform = transform.to_sitk()
        if scratch.suffix == ".h5":  # after a failed write HDF5 crashes the process at exit, so test for space first
            scratch.write_bytes(bytes(_bound_hdf5_size(sitk_transform)))
        with access_file(scratch, "the disk may be full") as (name, _):
            sitk.WriteTransform(sitk_transform, name)
            reloaded = sitk.ReadTransform(name)  # ITK ignores some failed writes
            if reloaded.GetNumberOfParameters() != sitk_transform.GetNumberOfParameters():
                raise RuntimeError


def _bound_hdf5_size(transform: sitk.Transform) -> int:
    """8 bytes per parameter, and 32 kB per part for metadata that takes about 10 kB."""
    if isinstance(transform, sitk.CompositeTransform):
        return sum(_bound_hdf5_size(transform.GetNthTransform(i)) for i in range(transform.GetNumberOfTransforms()))
    return 8 * transform.GetNumberOfParameters() + 2**15


def _read_transform(path: Path, convention: str | None, fixed: Grid | None, moving: Grid | None) -> Transform:
    name = path.name.lower()
    if name.endswith(fields.SUFFIXES):
        return fields.read_field(path)
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_MATRIX_FILE_LENGTH)
    if name.endswith(".lta"):
        return AffineTransform(torch.from_numpy(matrices.parse_lta(text, fixed, moving)))
    if (plain := matrices.parse_plain_matrix(text)) is not None:
        if not np.allclose(plain[3], [0, 0, 0, 1], atol=1e-5):
            raise InputError("the last row of its matrix must be 0 0 0 1")
        return AffineTransform(torch.from_numpy(matrices.convert_plain_matrix(plain, convention, fixed, moving)))
    if "(Transform " in text:
        raise InputError(
            "it is elastix's own format: have elastix write ITK's, with (ITKTransformOutputFileNameExtension \"h5\")"
        )
    return _convert_sitk_transform(_read_with_itk(path))


def _read_with_itk(path: Path) -> sitk.Transform:
    with access_file(path, "it is not an ITK transform file, or it is damaged", lower_suffix=True) as (name, messages):
        try:
            transform = sitk.ReadTransform(name)
        except RuntimeError as error:
            if not (kind := re.search(r'create an instance of "([A-Za-z0-9]+)_', str(error))):
                raise
            advice = "convert it to a displacement field"
            if kind[1].startswith("Inverse"):
                advice = "invert it in Slicer, save that, and pass it with -i"
            elif kind[1] == "BSplineDeformableTransform":
                advice = f"it is ITK's old B-spline with a bulk transform, so {advice}"
            raise InputError(f"its {kind[1]} is not supported: {advice}") from None
        if any("more than one transform" in message for message in messages):  # ITK has kept only the first
            raise InputError(
                "it lists several transforms without a CompositeTransform, as ITK's old bulk form does, so their order "
                "is undefined: save each in a file of its own, and chain them with -t"
            )
    return transform


def _convert_sitk_transform(transform: sitk.Transform) -> Transform:
    dim, kind = transform.GetDimension(), transform.GetTransformEnum()
    if transform.IsLinear():
        origin, *ends = (np.array(transform.TransformPoint(point.tolist())) for point in np.eye(dim + 1, dim, -1))
        matrix = np.eye(dim + 1)
        matrix[:-1] = np.column_stack([*(end - origin for end in ends), origin])
        return AffineTransform(torch.from_numpy(matrix))
    if kind == sitk.sitkComposite:
        chain = sitk.CompositeTransform(transform)
        return CompositeTransform(
            [_convert_sitk_transform(chain.GetNthTransform(i)) for i in range(chain.GetNumberOfTransforms())]
        )
    if kind == sitk.sitkBSplineTransform and sitk.BSplineTransform(transform).GetOrder() == 3:
        spline = sitk.BSplineTransform(transform)
        images = spline.GetCoefficientImages()
        coefficients = np.stack([sitk.GetArrayFromImage(image) for image in images])
        return FreeFormTransform(torch.from_numpy(coefficients), get_sitk_grid(images[0]))
    if kind == sitk.sitkDisplacementField:
        warp = sitk.DisplacementFieldTransform(transform)
        field = warp.GetDisplacementField()
        return FreeFormTransform(
            torch.from_numpy(sitk.GetArrayFromImage(field)).movedim(-1, 0), get_sitk_grid(field), 1
        )
    raise InputError(f"ITK's {transform.GetName()} is not supported: use linear, cubic B-spline or field transforms")


def list_transform_paths(path: Path) -> list[Path]:
    """Every file that a transform is read from."""
    has_detached_data = path.suffix.lower() in (".mhd", ".nhdr", ".mha", ".nrrd")
    return ImageReader(path).paths if has_detached_data else [path]
