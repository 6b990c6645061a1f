"""Write a transform's Jacobian determinant: the factor by which each small volume grows from fixed to moving."""

import argparse
from pathlib import Path

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.errors import InputError
from voxbook.base.memory import check_memory
from voxbook.base.stderr import defer_stderr
from voxbook.cli.console import Progress
from voxbook.cli.options import add_transform_arguments

_SLICE_STEP = 0.1  # voxels, so that a border slice's neighbours stay within the deformation's domain
_BYTES_PER_VOXEL = 12  # the float32 map, its slabs and its logarithm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_transform_arguments(parser)
    parser.add_argument("--like", type=Path, required=True, metavar="FIXED", help="the grid of the output")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--log", action="store_true", help="write its natural logarithm")


def run(options: argparse.Namespace) -> int:
    progress = Progress()

    from voxbook.io.grids import match_reference_dimension, pad_slice
    from voxbook.io.images import ImageReader
    from voxbook.io.transforms import list_transform_paths

    with defer_stderr():
        grid = (reference := ImageReader(options.like)).grid
        refuse_to_overwrite([options.output], [*list_transform_paths(options.transform), *reference.paths])
        check_memory(_BYTES_PER_VOXEL * grid.voxels, "the Jacobian map")
        transform = voxbook.load_transform(options.transform, matrix=options.matrix)
        volume = match_reference_dimension(grid, transform.dim)
        values = transform.jacobian(pad_slice(volume, _SLICE_STEP))
        values = values[tuple(1 if length == 1 else slice(None) for length in volume.shape)]
        if options.log and values.min() <= 0:
            raise InputError("the transform folds or mirrors space, so there is no logarithm: leave out --log")
        voxbook.save_image(voxbook.Image(values.log() if options.log else values, grid), options.output)
    progress(f"the determinant ranges from {values.min():.3g} to {values.max():.3g}")
    print(options.output)
    return 0
