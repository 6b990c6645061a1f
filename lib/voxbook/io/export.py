"""A transform and its inverse in the files that ANTs, FSL and FreeSurfer read."""

from pathlib import Path

import numpy as np
import torch

from voxbook.base.atomic import AnyPath, lock_directory, stage_outputs
from voxbook.base.errors import InputError
from voxbook.base.ownership import update_manifest
from voxbook.geometry.freeform import FreeFormTransform, build_continuous_inverse
from voxbook.geometry.grid import Grid, map_points
from voxbook.geometry.image import Metadata
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.io import nifti
from voxbook.io.apply import Reference
from voxbook.io.grids import match_reference_dimension, pad_slice
from voxbook.io.images import as_grid
from voxbook.io.matrices import build_fsl_matrix, format_flirt, format_lta, get_tool_grid
from voxbook.io.transforms import TransformSource, as_transform, save_transform

_DIRECTIONS = "moving-to-fixed", "fixed-to-moving"
_MANIFEST = ".voxbook-export.json"
_FNIRT_FIELD = 2006  # the NIfTI intent of FSL's displacement fields

OUTPUT_NAMES = {
    "ants": ["0GenericAffine.mat", "0InverseAffine.mat", "1Warp.nii.gz", "1InverseWarp.nii.gz"],
    "fsl": [
        direction + suffix for direction in _DIRECTIONS for suffix in (".mat", "-affine-part.mat", "-fsl-warp.nii.gz")
    ],
    "lta": [
        direction + suffix for direction in _DIRECTIONS for suffix in (".lta", "-affine-part.lta", "-itk-warp.nii.gz")
    ],
}
"""Every file that an export may write."""


@torch.no_grad()
def export_transform(
    transform: TransformSource, to: str, fixed: Reference, moving: Reference, folder: AnyPath
) -> list[Path]:
    """Write a transform and its inverse for `"ants"`, `"fsl"` or `"lta"` (FreeSurfer), and list the files.

    An affine matrix cannot represent a deformation, so a deformable transform gives displacement fields too.
    """
    transform, grids = as_transform(transform), (as_grid(fixed, "the fixed image"), as_grid(moving, "the moving image"))
    grids = match_reference_dimension(grids[0], transform.dim), grids[1]
    if to not in OUTPUT_NAMES:
        raise InputError(f"cannot export to {to!r}: choose one of {', '.join(OUTPUT_NAMES)}")
    if {grid.dim for grid in grids} != {transform.dim}:
        raise InputError(f"the transform is {transform.dim}D but the images are {grids[0].dim}D and {grids[1].dim}D")
    if transform.dim == 2 and to != "ants":
        raise InputError("FSL and FreeSurfer have no 2D transforms: export to ants")
    tool_grids = get_tool_grid(grids[0], to), get_tool_grid(grids[1], to)
    if tool_grids[0] is not grids[0]:
        transform = AffineTransform(torch.from_numpy(grids[0].to_world @ tool_grids[0].to_index)).then(transform)
    if tool_grids[1] is not grids[1]:
        transform = transform.then(AffineTransform(torch.from_numpy(tool_grids[1].to_world @ grids[1].to_index)))
    linear, grids, directory = transform.as_affine(), tool_grids, Path(folder)
    affine = linear or transform.nearest_affine(pad_slice(grids[0]))
    with lock_directory(directory), stage_outputs(directory, directory) as scratch:
        if to == "ants":
            _write_ants_files(affine, None if linear else transform, pad_slice(grids[0]), scratch)
        else:
            directions = (
                (affine, transform, grids),
                (affine.inverse(), build_continuous_inverse(transform), grids[::-1]),
            )
            for name, (affine_part, full_transform, pair) in zip(_DIRECTIONS, directions, strict=True):
                _write_direction(to, affine_part, None if linear else full_transform, *pair, scratch / name)
        names = [name for name in OUTPUT_NAMES[to] if (scratch / name).exists()]
        for name in set(OUTPUT_NAMES[to]) - set(names):
            if (directory / name).exists():
                raise InputError(
                    f"{directory / name} would be mistaken for part of this export: choose another directory"
                )
        update_manifest(directory / _MANIFEST, scratch, names)
    return [directory / name for name in names]


def _write_ants_files(affine: AffineTransform, deformable: Transform | None, fixed: Grid, directory: Path) -> None:
    """ANTs' own factors, `T(x) = A(x + u(x))`. The inverse warp's grid is padded to hold every `x + u(x)`."""
    paths = [directory / name for name in OUTPUT_NAMES["ants"]]
    save_transform(affine, paths[0])
    save_transform(affine.inverse(), paths[1])
    if deformable is not None:
        deformation = deformable.then(affine.inverse())
        warp = FreeFormTransform.tabulate(deformation, fixed)
        save_transform(warp, paths[2])
        voxel_displacements = torch.tensordot(
            warp.coefficients.new_tensor(fixed.to_index[:-1, :-1]), warp.coefficients, 1
        )
        margin = voxel_displacements.abs().flatten(1).amax(1).ceil().int().cpu().numpy().clip(max=fixed.size // 2)
        save_transform(
            build_continuous_inverse(deformation), paths[3], like=fixed.window(-margin, 1, fixed.size + 2 * margin)
        )


def _write_direction(
    to: str, affine: AffineTransform, deformable: Transform | None, target: Grid, source: Grid, stem: Path
) -> None:
    format_matrix, suffix = (format_flirt, ".mat") if to == "fsl" else (format_lta, ".lta")
    name = f"{stem}{'' if deformable is None else '-affine-part'}{suffix}"
    Path(name).write_text(format_matrix(affine.matrix.numpy(force=True), target, source), encoding="ascii", newline="")
    if deformable is not None and to == "lta":
        save_transform(deformable, f"{stem}-itk-warp.nii.gz", like=target)
    elif deformable is not None:  # a relative field, between the two images' own FSL coordinates
        points = target.points()
        mapped = map_points(build_fsl_matrix(source), points + deformable.displacement(target).cpu())
        field = (mapped - map_points(build_fsl_matrix(target), points)).float().numpy()
        metadata = Metadata(nifti_fields={"intent_code": _FNIRT_FIELD})
        nifti.write_nifti(Path(f"{stem}-fsl-warp.nii.gz"), np.moveaxis(field, -1, 0), 3, target, 1.0, metadata)
