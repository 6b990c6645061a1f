"""Resample IMAGE through one or more transforms onto the grid of a reference."""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.errors import InputError, emit_warning
from voxbook.base.stderr import defer_stderr
from voxbook.cli.console import Progress, report_folding
from voxbook.cli.options import add_fill_argument, add_matrix_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("image", type=Path, metavar="IMAGE", help="an image or a 4D series in the moving image's space")
    chain: dict[str, Any] = {"dest": "chain", "action": "append", "metavar": "TRANSFORM"}
    parser.add_argument(
        "-t",
        "--transform",
        type=lambda name: (Path(name), False),
        help="repeat it for a chain, starting with the one whose fixed image is REFERENCE",
        **chain,
    )
    parser.add_argument(
        "-i", type=lambda name: (Path(name), True), help="like -t, but that one transform's inverse", **chain
    )
    add_matrix_argument(parser)
    parser.add_argument("--like", type=Path, required=True, metavar="REFERENCE", help="the grid of the output")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--labels", action="store_true", help="keep the values and their type; implies nearest")
    parser.add_argument(
        "--inverse", action="store_true", help="invert the whole chain, to take IMAGE from fixed to moving space"
    )
    parser.add_argument(
        "--interpolation", choices=("nearest", "linear", "cubic"), type=str.lower, help="default: linear"
    )
    add_fill_argument(parser)


def run(options: argparse.Namespace) -> int:
    progress, output = Progress(), options.output
    if options.labels and options.interpolation not in (None, "nearest"):
        raise InputError(f"{options.interpolation} interpolation would blend labels: leave out --interpolation")
    if not options.chain:
        raise InputError("give at least one transform, with -t")

    from voxbook.io.diffusion import build_gradient_table, stage_with_table
    from voxbook.io.grids import pad_slice
    from voxbook.io.image_writers import check_image_name, write_volumes
    from voxbook.io.images import ImageReader
    from voxbook.io.transforms import list_transform_paths

    interpolation = "nearest" if options.labels else options.interpolation or "linear"
    with defer_stderr():
        source, reference = ImageReader(options.image, interpolation == "nearest"), ImageReader(options.like)
        volume_count, grid = source.file.volume_count, reference.grid
        inputs = [
            *source.paths,
            *reference.paths,
            *(p for path, _ in options.chain for p in list_transform_paths(path)),
        ]
        refuse_to_overwrite([output], inputs)
        check_image_name(output, volume_count)
        chain = _load_chain(options, grid, source.grid)
        table = build_gradient_table(options.image, volume_count, chain, source.grid, grid)
    staging = stage_with_table(output, table, volume_count, [options.image, options.like])
    with staging as (scratch, table_paths), progress.report_compilation():
        volumes = _resample_volumes(options, source, chain, grid, interpolation)
        write_volumes(scratch, volumes, volume_count, source.file.seconds)
    drops_position = output.suffix in (".png", ".tif", ".tiff")
    progress(
        f"resampled ({interpolation})" + "; this format does not keep the grid's position in space" * drops_position
    )
    print(output, *table_paths, sep="\n")
    if not (options.inverse or any(is_inverted for _, is_inverted in options.chain)):
        return 0
    grids = (original.to_volume() if original.dim < chain.dim else original for original in (grid, source.grid))
    return report_folding(progress, chain, chain.inverse_residual(*map(pad_slice, grids)))


def _resample_volumes(
    options: argparse.Namespace, source: Any, chain: Any, grid: Any, interpolation: str
) -> Iterator[Any]:
    import numpy as np

    from voxbook.geometry.labels import resembles_labels
    from voxbook.io.apply import resample_volumes

    volumes = source.read_volumes()
    with defer_stderr():
        first = next(volumes)
    if not options.labels and options.interpolation is None and resembles_labels(first):
        emit_warning(
            f"{options.image} looks like a label image, whose values linear interpolation blends: add --labels"
        )
    fill = 0 if options.labels and options.fill is None else options.fill
    is_integer_png = options.output.suffix == ".png" and first.numpy().dtype.kind in "biu"
    if is_integer_png and fill is not None:
        max_value = 1 if first.numpy().dtype == bool else min(np.iinfo(first.numpy().dtype).max, 2**16 - 1)
        if not (0 <= fill <= max_value and fill == int(fill)):
            raise InputError(f"--fill is {fill:g}, but this PNG holds only integers from 0 to {max_value}: use .tif")
    originals = itertools.chain([first], volumes)
    for volume in resample_volumes(originals, source.file.volume_count, chain, grid, interpolation, fill):
        if is_integer_png and volume.data.is_floating_point():
            rounded = volume.data.round().clamp(min(int(first.numpy().min()), 0))  # a cubic overshoots
            data = rounded.clamp(max=max(int(first.numpy().max()), fill or 0))
            volume = replace(volume, data=data.to(first.data.dtype))
        yield volume


def _load_chain(options: argparse.Namespace, reference: Any, source: Any) -> Any:
    """From the reference's points to the image's. The two grids apply only to a chain of one transform."""
    parts = []
    for path, is_inverted in reversed(options.chain):
        grids = (source, reference) if is_inverted != options.inverse else (reference, source)
        fixed, moving = grids if len(options.chain) == 1 else (None, None)
        part = voxbook.load_transform(path, matrix=options.matrix, fixed=fixed, moving=moving)
        parts.append(part.inverse() if is_inverted else part)
    chain = voxbook.CompositeTransform(parts)
    return chain.inverse() if options.inverse else chain
