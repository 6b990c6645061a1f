"""Register a built-in synthetic T1/T2 pair, and write its report."""

import argparse
from pathlib import Path

import voxbook
from voxbook.base.atomic import lock_directory, stage_outputs
from voxbook.base.ownership import update_manifest
from voxbook.cli import register
from voxbook.cli.console import Progress
from voxbook.jobs.pair import TRANSFORM

_MANIFEST = ".voxbook-demo.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("voxbook-demo"), metavar="DIR", help="default: %(default)s"
    )


def run(options: argparse.Namespace) -> int:
    progress, directory = Progress(), options.output
    progress("generating a synthetic head, then rotating, translating and deforming its T1")

    import SimpleITK as sitk

    from voxbook.evaluation.fixtures import create_demo_case

    case, fixed, moving = create_demo_case(), directory / "phantom-t1.nii.gz", directory / "phantom-t2.nii.gz"
    with lock_directory(directory), stage_outputs(directory, directory) as scratch:
        voxbook.save_image(case.fixed, scratch / fixed.name)
        voxbook.save_image(case.moving, scratch / moving.name)
        update_manifest(directory / _MANIFEST, scratch, [fixed.name, moving.name])
    parser = argparse.ArgumentParser()
    register.add_arguments(parser)
    status = register.run(parser.parse_args([f"--output={directory}", "--", str(fixed), str(moving)]), progress)
    result = sitk.ReadTransform(directory / TRANSFORM)
    before, after = (case.compute_displacement_error(transform) for transform in (sitk.Transform(), result))
    progress(f"distance from the planted warp: {before:.1f} mm RMS before, {after:.2f} mm after")
    return status
