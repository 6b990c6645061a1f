"""The gradient table of a diffusion series, in FSL's `.bvec` and `.bval` files."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from voxbook.base.atomic import stage_outputs
from voxbook.base.errors import InputError, emit_warning, replace_errors
from voxbook.base.ownership import list_recorded_files, refuse_foreign_files, update_manifest
from voxbook.geometry.grid import Grid
from voxbook.geometry.transforms import Transform
from voxbook.io.matrices import build_fsl_matrix

_SUFFIXES = (".bvec", ".bvecs"), (".bval", ".bvals")


def build_gradient_table(
    image_path: Path, volume_count: int, transform: Transform, source: Grid, target: Grid
) -> dict[str, bytes]:
    """The sidecar files of the resampled series, by suffix. Empty unless `image_path` has a `.bvec` sidecar."""
    directions_path, values_path = (
        next(
            (
                path
                for stem in (image_path.name, _get_stem(image_path))
                for suffix in suffixes
                if (path := image_path.with_name(stem + suffix)).is_file()
            ),
            None,
        )
        for suffixes in _SUFFIXES
    )
    if directions_path is None or {source.dim, transform.dim, target.dim} != {3}:
        return {}
    if volume_count == 1 and len(directions_path.read_bytes().split()) != 3:  # it belongs to a series of the same stem
        return {}
    table = {
        directions_path.suffix: _rotate_directions(directions_path, volume_count, transform, source, target).encode()
    }
    return table | ({values_path.suffix: values_path.read_bytes()} if values_path else {})


@contextmanager
def stage_with_table(
    output: Path, table: dict[str, bytes], volume_count: int, input_images: Iterable[Path]
) -> Iterator[tuple[Path, list[Path]]]:
    """Like `stage_file`, but commit `table` with `output`. Yield the scratch path, and the table's final paths.

    A manifest identifies the table of an earlier run, which is the only one that is replaced or removed.
    """
    stem = _get_stem(output)
    if any(_get_stem(path) == stem and path.parent.resolve() == output.parent.resolve() for path in input_images):
        stem = output.name  # the shorter names belong to the input
    manifest = output.with_name(f".voxbook-{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:8]}.json")
    recorded, names = list_recorded_files(manifest), [stem + suffix for suffix in table]
    if table or volume_count > 1:  # any other table would be mistaken for the output's
        others = {stem + suffix for suffixes in _SUFFIXES for suffix in suffixes} - {*recorded, *names}
        refuse_foreign_files(output.with_name(name) for name in sorted(others))
    superseded = [*recorded, *[manifest.name] * manifest.is_file()]
    with stage_outputs(output, output.parent, superseded) as scratch:
        for name, content in zip(names, table.values(), strict=True):
            (scratch / name).write_bytes(content)
        if table:
            update_manifest(manifest, scratch, names)
        yield scratch / output.name, [output.with_name(name) for name in names]
    if table and stem == output.name:
        emit_warning(f"{output} has the same stem as an input, so its gradient table is named {' and '.join(names)}")


def _get_stem(image_path: Path) -> str:
    return re.sub(r"\.\w+(\.gz)?$", "", image_path.name, count=1, flags=re.I)


def _rotate_directions(path: Path, volume_count: int, transform: Transform, source: Grid, target: Grid) -> str:
    """The text of the `.bvec` file at `path` for the series once it is resampled from `source` onto `target`.

    Directions lie along the axes of FSL's voxel frame. They get the rotation of the transform's nearest affine map.
    """
    with replace_errors(f"cannot read {path}: it must hold 3 rows of numbers"):
        directions = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    directions = directions if directions.shape == (3, volume_count) else directions.T
    if directions.shape != (3, volume_count):
        raise InputError(f"{path} must hold 3 rows of {volume_count} numbers, one per volume")
    source_axes, linear, target_axes = (
        _extract_rotation(matrix[:3, :3])
        for matrix in (
            build_fsl_matrix(source),
            transform.nearest_affine(target).matrix.numpy(force=True),
            build_fsl_matrix(target),
        )
    )
    rotated = target_axes @ linear.T @ source_axes.T @ directions
    return "".join(" ".join(f"{value:.6f}" for value in row) + "\n" for row in rotated.round(6) + 0.0)


def _extract_rotation(linear: np.ndarray) -> np.ndarray:
    """The orthogonal factor of the polar decomposition."""
    left, _, right = np.linalg.svd(linear)
    return left @ right
