"""One peer on one pair, in a process and an environment of its own.

Usage: run_peer.py PEER DIRECTORY MODEL THREADS. Reads fixed.nii and moving.nii there, and writes field.npy: `T(x) - x`
in LPS mm. It also writes seconds.txt: the time from images to a transform and a warped image, without imports.
"""

import os
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import SimpleITK as sitk

peer, directory, model, threads = sys.argv[1:]
os.chdir(directory)
os.environ["ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"] = os.environ["OMP_NUM_THREADS"] = threads
seconds = []


@contextmanager
def record_seconds():
    start_time = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - start_time)


def read_field(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def run_elastix(grid_voxels=None, **overrides):
    """The default maps of each stage, with knots 16 mm apart, or `grid_voxels` times the smallest voxel side."""
    import itk

    fixed, moving = (itk.imread(f"{name}.nii", itk.F) for name in ("fixed", "moving"))
    maps = itk.ParameterObject.New()
    for stage in ["rigid"] if model == "rigid" else ["rigid", "affine", "bspline"]:
        settings = maps.GetDefaultParameterMap(stage, 4, grid_voxels * min(fixed.GetSpacing()) if grid_voxels else 16.0)
        for name, value in overrides.items():
            settings[name] = [value]
        maps.AddParameterMap(settings)
    method = itk.ElastixRegistrationMethod.New(fixed, moving, parameter_object=maps)
    with record_seconds():
        method.Update()
    field = itk.transformix_deformation_field(moving, method.GetTransformParameterObject(), output_directory=".")
    return itk.array_from_image(field)


def run_ants(**options):
    import ants

    fixed, moving = ants.image_read("fixed.nii"), ants.image_read("moving.nii")
    with record_seconds():
        result = ants.registration(fixed, moving, "SyN", outprefix="ants_", random_seed=1, **options)
    return read_field(ants.apply_transforms(fixed, moving, result["fwdtransforms"], compose="ants_"))


def run_greedy(use_ncc=False):
    """Its default metric needs equal intensities, so it is given NMI or NCC of radius 2, and three levels."""
    import picsl_greedy

    dim = sitk.ReadImage("fixed.nii").GetDimension()
    program = (picsl_greedy.Greedy3D if dim == 3 else picsl_greedy.Greedy2D)()
    metric = f"NCC {'x'.join('2' * dim)} -n 100x50x20" if use_ncc else "NMI -n 100x50x10"
    for name in (
        "fixed",
        "moving",
    ):  # greedy fails on an axis of under 4 voxels, so a thin stack's last slice is repeated
        image = sitk.ReadImage(f"{name}.nii")
        padding = [max(0, 16 - length) for length in image.GetSize()]
        sitk.WriteImage(sitk.ZeroFluxNeumannPad(image, [0] * dim, padding), f"padded_{name}.nii")
    pair = f"-threads {threads} -V 0 -i padded_fixed.nii padded_moving.nii -m {metric}"
    with record_seconds():
        program.execute(f"{pair} -a -ia-image-centers -o affine.mat")
        program.execute(f"{pair} -it affine.mat -o warp.nii")
    program.execute(f"-threads {threads} -V 0 -rf fixed.nii -r warp.nii affine.mat -rc whole.nii")
    return read_field("whole.nii")


def run_niftyreg(grid_spacing="12"):
    """reg_aladin, then reg_f3d. On planted warps a 12 mm grid is more accurate than its default of five voxels."""
    run_command = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
    pair = ["-ref", "fixed.nii", "-flo", "moving.nii", "-res", "result.nii", "-omp", threads, "-voff"]
    timeout = 20 + Path("fixed.nii").stat().st_size / 100_000  # reg_aladin never returns on some thin stacks
    with record_seconds():
        run_command(["reg_aladin", *pair, "-aff", "affine.txt"], timeout=timeout)
        run_command(["reg_f3d", *pair, "-aff", "affine.txt", "-sx", grid_spacing, "-cpp", "spline.nii"])
    run_command(["reg_transform", "-ref", "fixed.nii", "-disp", "spline.nii", "whole.nii"])
    import nibabel

    in_ras = np.squeeze(nibabel.load("whole.nii").get_fdata(dtype=np.float32))
    return np.moveaxis(in_ras.T, 0, -1) * [-1, -1, 1][: in_ras.shape[-1]]


def run_convexadam():
    """ConvexAdam has no affine stage and ignores headers, so it is given the affine map in affine.tfm, untimed."""
    import torch
    from convexAdam.convex_adam_MIND import convex_adam_pt

    fixed, affine = sitk.ReadImage("fixed.nii"), sitk.ReadTransform("affine.tfm")
    images = fixed, sitk.Resample(sitk.ReadImage("moving.nii"), fixed, affine)
    with record_seconds():
        in_voxels = convex_adam_pt(*(torch.from_numpy(sitk.GetArrayFromImage(image)) for image in images))
    to_mm = np.reshape(fixed.GetDirection(), (3, 3)) * fixed.GetSpacing()
    deformation = sitk.GetImageFromArray(in_voxels[..., ::-1] @ to_mm.T, isVector=True)
    deformation.CopyInformation(fixed)
    composite = sitk.CompositeTransform([affine, sitk.DisplacementFieldTransform(deformation)])
    geometry = fixed.GetSize(), fixed.GetOrigin(), fixed.GetSpacing(), fixed.GetDirection()
    return sitk.GetArrayFromImage(sitk.TransformToDisplacementField(composite, sitk.sitkVectorFloat64, *geometry))


PEERS = {
    "elastix": run_elastix,
    "elastix, fast": partial(run_elastix, Metric="AdvancedMattesMutualInformation"),
    "elastix, accurate": partial(run_elastix, MaximumNumberOfIterations="1000", NumberOfSpatialSamples="4096"),
    "elastix, 10 voxels": partial(run_elastix, grid_voxels=10),
    "ANTs": run_ants,
    "ANTs, CC": partial(run_ants, syn_metric="CC", syn_sampling=2, reg_iterations=(100, 70, 20)),
    "greedy, NCC": partial(run_greedy, use_ncc=True),
    "NiftyReg, default": partial(run_niftyreg, grid_spacing="-5"),
    "greedy": run_greedy,
    "NiftyReg": run_niftyreg,
    "ConvexAdam": run_convexadam,
}

np.save("field.npy", PEERS[peer]().astype(np.float32))
Path("seconds.txt").write_text(str(seconds[0]))
