"""Time and memory of the command, the first run, the descriptor, scaling and gradients, each in a new process."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import voxbook
from cases import load_case_factories
from common import measure_warm_seconds, parse_peak_gigabytes, parse_subsets, record_result, time_call
from peers import PEER_PYTHON

_LARGE_SIZES = 3000, 6000  # pixels per side
# The elastix equivalent of the command: it writes the transform and the warped image, but no report.
ELASTIX_SCRIPT = """
import itk
fixed, moving = itk.imread("fixed.nii.gz", itk.F), itk.imread("moving.nii.gz", itk.F)
maps = itk.ParameterObject.New()
for stage in "rigid", "affine", "bspline":
    maps.AddParameterMap(maps.GetDefaultParameterMap(stage, 4, 16.0))
warped, transforms = itk.elastix_registration_method(fixed, moving, parameter_object=maps)
itk.imwrite(warped, "warped.nii.gz")
for stage in range(3):
    open(f"transform{stage}.txt", "w").write(str(dict(transforms.GetParameterMap(stage))))
"""
CONVEXADAM_SCRIPT = """
import time, torch
from convexAdam.convex_adam_utils import MINDSSC
image = torch.rand(1, 1, 180, 217, 181)
for _ in range(2):
    start_time = time.perf_counter()
    MINDSSC(image, 1, 2, device="cpu")
print(time.perf_counter() - start_time)
"""


def run_probe(task: str, scale: str = "1") -> None:
    """Subprocess entry point: print the warm time of `task` in seconds and the peak memory in GB."""
    pair = [voxbook.load_image(f"{name}{scale}.nii") for name in ("fixed", "moving")]

    def compute_gradients():
        leaves = (voxbook.Image(image.data.clone().requires_grad_(), image.grid) for image in pair)
        result = voxbook.register(*leaves)
        (result.displacement.square().mean() + result.warped.data.square().mean()).backward()

    def compute_descriptors():
        with torch.no_grad():
            voxbook.nn.mind(pair[0].data[None, None])

    call = {
        "solve": lambda: voxbook.register(*pair, "bspline") and None,
        "solve on one thread": lambda: torch.set_num_threads(1) or (voxbook.register(*pair, "bspline") and None),
        "gradients": compute_gradients,
        "describe": compute_descriptors,
    }[task]
    print(measure_warm_seconds(call, repeat_below=15), parse_peak_gigabytes(Path("/proc/self/status").read_text()))


def write_cases(directory: Path) -> None:
    cases = {
        "1": load_case_factories("benchmark")["T2-T1, bias and noise"](),
        "2D": load_case_factories("brainweb-slice")["slice, bias-free-form"](),
    }
    for name in "fixed", "moving":
        for scale, case in cases.items():
            voxbook.save_image(getattr(case, name), directory / f"{name}{scale}.nii")
        for size in _LARGE_SIZES:
            image = getattr(cases["2D"], name)
            finer = image.grid.window(0, (image.grid.size - 1) / size, size)
            voxbook.save_image(voxbook.resample(image, None, finer), directory / f"{name}{size}.nii")
        image, step = getattr(cases["1"], name), 10 ** (-1 / 3)
        voxbook.save_image(image, directory / f"{name}.nii.gz")
        finer = image.grid.window(0, step, (image.grid.size / step).round().astype(int))
        voxbook.save_image(voxbook.resample(image, np.eye(4), finer), directory / f"{name}10.nii")


def main():
    if sys.argv[1:2] == ["probe"]:
        return run_probe(*sys.argv[2:])
    parts = parse_subsets(__doc__, parts=["command", "descriptor", "scaling", "2D", "gradients"]).parts
    with tempfile.TemporaryDirectory() as directory:

        def run_command(*command, **environment):
            return subprocess.check_output(
                command, cwd=directory, stderr=subprocess.DEVNULL, env=os.environ | environment, text=True
            )

        def measure_task(case, task, scale="1"):
            seconds, memory = map(float, run_command(sys.executable, script, "probe", task, scale).split())
            record_seconds(case, "voxbook", seconds, GB=memory)

        def record_seconds(case, method, seconds, **columns):
            record_result("costs", {"case": case, "method": method, "seconds": seconds} | columns)

        def time_command(case, method, *command, **environment):
            record_seconds(case, method, time_call(run_command, *command, **environment)[1])

        script, program = Path(__file__).resolve(), (sys.executable, "-m", "voxbook")
        write_cases(Path(directory))
        if "command" in parts:
            command = *program, "register", "fixed.nii.gz", "moving.nii.gz", "-o", "out", "--model", "bspline"
            for case in "first command", "command":
                time_command(case, "voxbook", *command, NUMBA_CACHE_DIR=str(Path(directory, "cache")))
            time_command("command", "elastix", PEER_PYTHON, "-c", ELASTIX_SCRIPT)
            time_command("--help", "voxbook", *program, "--help")
        if "descriptor" in parts:
            measure_task("SSC-12", "describe")
            record_seconds("SSC-12", "ConvexAdam", float(run_command(PEER_PYTHON, "-c", CONVEXADAM_SCRIPT)))
        if "scaling" in parts:
            measure_task("1 mm head", "solve")
            measure_task("1 mm head, on one thread", "solve on one thread")
            measure_task("ten times the voxels", "solve", "10")
        if "2D" in parts:
            for size in _LARGE_SIZES:
                measure_task(f"{size} × {size} pixels", "solve", str(size))
            measure_task("2D", "solve", "2D")
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as competitor:
                try:
                    measure_task("2D, beside a busy process", "solve", "2D")
                finally:
                    competitor.kill()
        if "gradients" in parts:
            measure_task("2D, with gradients", "gradients", "2D")
            measure_task("1 mm head, with gradients", "gradients")


if __name__ == "__main__":
    main()
