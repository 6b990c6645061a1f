"""Run voxbook or a peer on an image pair, and return a SimpleITK transform and the elapsed seconds."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch

import voxbook
from common import time_call
from voxbook.evaluation.oracle import OracleSettings, run_oracle
from voxbook.geometry.image import create_sitk_image

EXTERNAL_METHODS = ["elastix", "elastix, fast", "elastix, accurate", "ANTs", "greedy", "NiftyReg", "ConvexAdam"]
METHODS = ["nothing", "voxbook", "SimpleITK", *EXTERNAL_METHODS]
PEER_PYTHON = os.environ.get("VOXBOOK_PEERS", sys.executable)  # separate, because ANTsPy pins an older NumPy

# SimpleITK has no default pipeline. This is the oracle's, sampling few enough voxels to finish a head in a minute.
_SIMPLEITK_3D = OracleSettings(sampling=0.01, iterations=40)


def run_method(method: str, fixed, moving, model: str = "bspline", affine=None) -> tuple[sitk.Transform, float]:
    """`affine` initializes a method that has no affine stage."""
    threads = torch.get_num_threads()
    if method == "nothing":
        return sitk.Transform(fixed.grid.dim, sitk.sitkIdentity), 0.0
    if method.startswith("voxbook"):
        flexible = {"knot_spacing": fixed.grid.extent.max() / 32, "stiffness": 0.1} if "flexible" in method else {}
        result, seconds = time_call(voxbook.register, fixed, moving, model, **flexible)
        return result.transform.to_sitk(), seconds
    if method == "SimpleITK":
        options = {"settings": _SIMPLEITK_3D, "linear_sampling": 0.01} if fixed.grid.dim == 3 else {}
        return time_call(run_oracle, fixed, moving, threads=threads, **options)
    with tempfile.TemporaryDirectory() as directory:
        for name, image in {"fixed": fixed, "moving": moving}.items():
            sitk.WriteImage(sitk.Cast(image.to_sitk(), sitk.sitkFloat32), Path(directory, f"{name}.nii"))
        if affine is not None:
            sitk.WriteTransform(affine, Path(directory, "affine.tfm"))
        script = Path(__file__).with_name("run_peer.py")
        subprocess.run(
            [PEER_PYTHON, script, method, directory, model, str(threads)], check=True, stdout=subprocess.DEVNULL
        )
        field = np.load(Path(directory, "field.npy")).astype(np.float64)
        seconds = float(Path(directory, "seconds.txt").read_text())
    return sitk.DisplacementFieldTransform(create_sitk_image(field, fixed.grid)), seconds


def fit_true_affine(case) -> sitk.Transform:
    """The least-squares affine fit to a case's planted warp, within the head mask."""
    points = case.fixed.grid.points().numpy()[case.head][::97]
    homogeneous = np.column_stack([points, np.ones(len(points))])
    matrix = np.linalg.lstsq(homogeneous, points + case.truth[case.head][::97], rcond=None)[0].T
    return sitk.AffineTransform(matrix[:, :-1].ravel().tolist(), matrix[:, -1].tolist())
