"""Affine maps in the formats of FSL and FreeSurfer, which map moving points to fixed ones: the inverse of ours."""

import re

import numpy as np

from voxbook.base.errors import InputError
from voxbook.geometry.grid import Grid
from voxbook.io.image_file import RAS

CONVENTIONS = ("fsl", "ras")
_VOXEL_TO_VOXEL, _RAS_TO_RAS = 0, 1  # types of LTA


def build_fsl_matrix(grid: Grid) -> np.ndarray:
    """From LPS to FSL's coordinates: voxel indices times `pixdim`, with x reversed if the axes are right-handed.

    FSL ignores the unit of `pixdim`, and takes a file with neither a qform nor an sform as left-handed.
    """
    spacing, is_right_handed = grid.spacing, np.linalg.det(grid.to_world) > 0
    if grid.nifti:
        fields, spacing = grid.nifti.fields, np.abs(grid.nifti.fields["pixdim"][1:])
        has_form = bool(fields["qform_code"] or fields["sform_code"])
        is_right_handed = has_form and np.linalg.det(grid.nifti.nibabel_to_world) > 0
    scaled = np.diag([*spacing, 1])
    if is_right_handed:
        scaled[0] = -spacing[0], 0, 0, spacing[0] * (grid.size[0] - 1)
    return scaled @ grid.to_index


def get_tool_grid(grid: Grid, tool: str) -> Grid:
    """The same voxels where `"ants"` (ITK) or `"lta"` (FreeSurfer) places them, which can differ for NIfTI."""
    if grid.nifti is None or grid.dim != 3 or tool == "fsl":
        return grid
    to_world = grid.nifti.itk_to_world if tool == "ants" else grid.nifti.nibabel_to_world
    return grid if to_world is None or grid.matches(Grid(grid.shape, to_world)) else Grid(grid.shape, to_world)


def format_flirt(matrix: np.ndarray, fixed: Grid, moving: Grid) -> str:
    return _format_rows(build_fsl_matrix(fixed) @ np.linalg.inv(build_fsl_matrix(moving) @ matrix))


def format_lta(matrix: np.ndarray, fixed: Grid, moving: Grid) -> str:
    """The source is the moving image."""
    text = f"type      = {_RAS_TO_RAS} # LINEAR_RAS_TO_RAS\nnxforms   = 1\nmean      = 0.0 0.0 0.0\nsigma     = 1.0\n"
    text += "1 4 4\n" + _format_rows(RAS @ np.linalg.inv(matrix) @ RAS)
    for name, grid in ("src", moving), ("dst", fixed):
        to_ras = RAS @ grid.to_world
        vectors = *(to_ras[:3, :3] / grid.spacing).T, to_ras[:3] @ np.append(grid.size / 2, 1)
        text += f"{name} volume info\nvalid = 1  # volume info valid\nfilename = unknown\n"
        text += f"volume = {' '.join(map(str, grid.size))}\nvoxelsize = {_format_rows(grid.spacing[None])}"
        text += "".join(
            f"{axis}ras   = {_format_rows(vector[None])}" for axis, vector in zip("xyzc", vectors, strict=True)
        )
    return text


def parse_plain_matrix(text: str) -> np.ndarray | None:
    """The 4 × 4 matrix, if the text is just that. Some versions of FLIRT write hexadecimal numbers."""
    words = text.replace(",", " ").split()
    try:
        numbers = [float.fromhex(word) if "x" in word.lower() else float(word) for word in words]
    except ValueError:
        return None
    return np.reshape(numbers, (4, 4)) if len(numbers) == 16 else None


def convert_plain_matrix(
    matrix: np.ndarray, convention: str | None, fixed: Grid | None, moving: Grid | None
) -> np.ndarray:
    if convention not in CONVENTIONS:
        raise InputError(
            "a plain matrix does not state its convention: give --matrix fsl if FLIRT wrote it, "
            "or --matrix ras for greedy, NiftyReg or c3d (in Python, matrix=)"
        )
    if convention == "ras":
        return RAS @ matrix @ RAS
    if fixed is None or moving is None or {fixed.dim, moving.dim} != {3}:
        raise InputError("a FLIRT matrix needs both of its 3D images: convert it first, with voxbook export --to ants")
    return _invert_matrix(matrix @ build_fsl_matrix(moving)) @ build_fsl_matrix(fixed)


def parse_lta(text: str, fixed: Grid | None, moving: Grid | None) -> np.ndarray:
    text = re.sub(r"#.*", "", text)

    def parse_values(key: str, section: str = text) -> np.ndarray:
        return np.array(re.findall(rf"^\s*{key}\s*=(.*)", section, re.M)[0].split(), float)

    def parse_voxel_to_ras(name: str) -> np.ndarray:
        section = text.split(f"{name} volume info")[1]
        linear = np.column_stack([parse_values(f"{axis}ras", section) for axis in "xyz"]) * parse_values(
            "voxelsize", section
        )
        origin = parse_values("cras", section) - linear @ parse_values("volume", section) / 2
        return np.vstack([np.column_stack([linear, origin]), [0, 0, 0, 1]])

    try:
        (kind,), (count,) = parse_values("type"), parse_values("nxforms")
        matrix = np.array(re.split(r"^\s*1 4 4\s*$", text, flags=re.M)[1].split()[:16], float).reshape(4, 4)
        if kind == _VOXEL_TO_VOXEL:
            matrix = parse_voxel_to_ras("dst") @ matrix @ np.linalg.inv(parse_voxel_to_ras("src"))
    except (IndexError, ValueError):
        raise InputError("it is not an LTA file, or it is damaged") from None
    if kind not in (_VOXEL_TO_VOXEL, _RAS_TO_RAS) or count != 1:
        raise InputError("only one transform from RAS to RAS or from voxel to voxel is read: use lta_convert")
    to_fixed, to_moving = (
        np.eye(4) if grid is None or grid.dim != 3 else grid.to_world @ get_tool_grid(grid, "lta").to_index
        for grid in (fixed, moving)
    )
    return to_moving @ RAS @ _invert_matrix(matrix) @ RAS @ np.linalg.inv(to_fixed)


def _invert_matrix(matrix: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(matrix)
    except np.linalg.LinAlgError:
        raise InputError("its matrix is singular") from None


def _format_rows(matrix: np.ndarray) -> str:
    return "".join(" ".join(f"{value:.12f}" for value in row) + "\n" for row in matrix)
