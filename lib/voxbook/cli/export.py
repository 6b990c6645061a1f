"""Write a transform and its inverse for ANTs, FSL or FreeSurfer."""

import argparse
from pathlib import Path

import voxbook
from voxbook.base.atomic import refuse_to_overwrite
from voxbook.base.stderr import defer_stderr
from voxbook.cli.console import Progress, report_folding
from voxbook.cli.options import add_transform_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_transform_arguments(parser)
    parser.add_argument("--to", choices=("ants", "fsl", "lta"), type=str.lower, required=True, help="lta is FreeSurfer")
    for name in "fixed", "moving":
        parser.add_argument(f"--{name}", type=Path, required=True, metavar="FILE", help=f"the {name} image")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR")


def run(options: argparse.Namespace) -> int:
    progress = Progress()

    from voxbook.io.export import OUTPUT_NAMES
    from voxbook.io.grids import match_reference_dimension, pad_slice
    from voxbook.io.images import ImageReader
    from voxbook.io.transforms import list_transform_paths

    with defer_stderr():
        readers = ImageReader(options.fixed), ImageReader(options.moving)
        inputs = [*list_transform_paths(options.transform), *readers[0].paths, *readers[1].paths]
        refuse_to_overwrite([options.output / name for name in OUTPUT_NAMES[options.to]], inputs)
        fixed, moving = (reader.grid for reader in readers)
        transform = voxbook.load_transform(options.transform, matrix=options.matrix, fixed=fixed, moving=moving)
        fixed = match_reference_dimension(fixed, transform.dim)
        written = voxbook.export_transform(transform, options.to, fixed, moving, options.output)
    if transform.as_affine() is None:
        progress("an affine matrix cannot represent this transform's deformation, so use the warp files")
    print(*written, sep="\n")
    return report_folding(progress, transform, transform.inverse_residual(pad_slice(fixed), moving))
