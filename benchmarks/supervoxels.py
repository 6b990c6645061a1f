"""SLIC against scikit-image's and SimpleITK's, and end-to-end matching of two large scans."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
import torch
from skimage.segmentation import find_boundaries, slic

import voxbook
from common import parse_peak_gigabytes, record_result, require_samples, time_call
from voxbook.evaluation.abdomen import create_planted_pair, load_abdomen
from voxbook.supervoxels import Tissue, partition

MATCH_SCRIPT = """
import sys, voxbook.cli.main
status = voxbook.cli.main.main("match fixed.nii.gz moving.nii.gz --labels labels.nii.gz -o out".split())
print(open("/proc/self/status").read())
sys.exit(status)
"""


def run_scikit_image(tissue):
    """scikit-image compares distances in units of `spacing` with a step in voxels, so `spacing` is normalized."""
    spacing = tissue.grid.spacing[::-1] / tissue.grid.voxel
    return slic(tissue.values, 2000, 0.2, spacing=spacing, mask=tissue.mask, channel_axis=None)


def run_simpleitk(tissue):
    side = (tissue.grid.voxels / 2000) ** (1 / 3)
    return sitk.GetArrayFromImage(sitk.SLIC(sitk.GetImageFromArray(100 * tissue.values), [round(side)] * 3, 20.0))


def run_voxbook(tissue):
    return partition(tissue).ids


def upsample_image(image, interpolation):
    size = np.array([512, 512, 100])
    step = image.grid.size / size
    return voxbook.resample(image, None, image.grid.window((step - 1) / 2, step, size), interpolation)


def main():
    sitk.ProcessObject.SetGlobalDefaultNumberOfThreads(torch.get_num_threads())
    scan, labels = load_abdomen(require_samples())
    masked = Tissue.of(scan)
    unmasked, edges = replace(masked, mask=np.ones_like(masked.mask)), find_boundaries(labels) & masked.mask
    run_voxbook(masked)
    for case, tissue, peer in (
        ("SLIC in a mask", masked, {"scikit-image": run_scikit_image}),
        ("SLIC with no mask", unmasked, {"SimpleITK": run_simpleitk}),
    ):
        for method, function in ({"voxbook": run_voxbook} | peer).items():
            ids, seconds = time_call(function, tissue)
            metrics = {"supervoxels": len(np.unique(ids[tissue.mask])), "recall": find_boundaries(ids)[edges].mean()}
            record_result("supervoxels", {"case": case, "method": method, "seconds": seconds} | metrics)

    pair, case = create_planted_pair(scan, labels, 400), "512 × 512 × 100"
    large = {name: upsample_image(getattr(pair, name), "linear") for name in ("fixed", "moving")}
    torch.manual_seed(0)
    large = {
        name: replace(image, data=(image.data + 15 * torch.randn_like(image.data)).short())
        for name, image in large.items()
    }
    large["labels"] = upsample_image(voxbook.Image(pair.moving_organ, pair.moving.grid), "nearest")
    with tempfile.TemporaryDirectory() as directory:
        for name, image in large.items():
            voxbook.save_image(image, Path(directory, f"{name}.nii.gz"))
        status, seconds = time_call(
            subprocess.check_output, [sys.executable, "-c", MATCH_SCRIPT], cwd=directory, text=True
        )
    memory = parse_peak_gigabytes(status)
    record_result("supervoxels", {"case": case, "method": "voxbook match, two scans", "seconds": seconds, "GB": memory})
    seconds = time_call(run_scikit_image, Tissue.of(large["fixed"]))[1]
    record_result("supervoxels", {"case": case, "method": "scikit-image's SLIC, one scan", "seconds": seconds})


if __name__ == "__main__":
    main()
