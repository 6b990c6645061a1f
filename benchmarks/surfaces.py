"""The surface score, clean-up and prediction against their peers, on synthetic scrolls that nothing was tuned on."""

import runpy
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import numpy as np
import tifffile

from common import FIXTURES, parse_peak_gigabytes, record_result, time_call
from voxbook.book.sheet_experiments import train_network
from voxbook.evaluation.scrolls import generate_scroll
from voxbook.surfaces import PLANS, Predictor, TopoPreservingUNet3D, clean, score
from voxbook.surfaces.volumes import Normalisation

ORACLES = runpy.run_path(FIXTURES.parent / "tests" / "surface_oracles.py")
REFERENCES = runpy.run_path(FIXTURES.parent / "tests" / "reference_tools.py")
COMMAND_SCRIPT = "import voxbook.cli.main; assert not voxbook.cli.main.main(); print(open('/proc/self/status').read())"


def record_row(case, method, seconds, **columns):
    record_result("surfaces", {"case": case, "method": method, "seconds": seconds} | columns)


def measure_median_seconds(function, *arguments):
    results, seconds = zip(*(time_call(function, *arguments) for _ in range(3)), strict=True)
    return results[0], float(np.median(seconds))


def score_with_peers(mask, label):
    """The peers' metrics and their time in seconds, excluding the start-up of the reference environment."""
    masks = mask & (label != 2), label == 1
    counts, matching_seconds = REFERENCES["count_betti_matches"](ORACLES["split_into_tiles"](*masks))
    with ThreadPoolExecutor(2) as pool:
        (dice, voi), seconds = time_call(lambda: list(pool.map(lambda f: ORACLES[f](*masks), ("surface_dice", "voi"))))
    return (counts[:, 0].sum(0), dice, voi), matching_seconds + seconds


def benchmark_command(case, directory, *arguments):
    command = [sys.executable, "-c", COMMAND_SCRIPT, "surface", *arguments]
    status, seconds = measure_median_seconds(lambda: subprocess.check_output(command, cwd=directory, text=True))
    record_row(case, "voxbook, command", seconds, GB=parse_peak_gigabytes(status))


def benchmark_score_and_clean(predictor, side):
    scroll = generate_scroll(900, side)
    probabilities, seconds = time_call(predictor, scroll.scan)
    mask, label = probabilities > 0.5, scroll.label
    record_row(f"Predict {side}³, small network", "voxbook", seconds, score=score(mask, label).score)
    for method, function, volume in ("voxbook", clean, probabilities), ("SciPy", ORACLES["plain_recipe"], mask):
        cleaned, seconds = measure_median_seconds(function, volume)
        record_row(f"Clean {side}³", method, seconds, score=score(cleaned, label).score)
    ours, seconds = measure_median_seconds(score, mask, label)
    record_row(f"Score {side}³", "voxbook", seconds)
    (matched, dice, voi), seconds = score_with_peers(mask, label)
    np.testing.assert_allclose(
        [*matched, dice, 1 / (1 + 0.3 * voi)], [*ours.counts[0], ours.surface_dice, ours.voi_score]
    )
    record_row(f"Score {side}³", "betti_matching, surface-distance", seconds)
    with tempfile.TemporaryDirectory() as directory:
        tifffile.imwrite(Path(directory, "p.tif"), probabilities)
        for name, volume in {"mask.tif": mask.view(np.uint8), "label.tif": label}.items():
            tifffile.imwrite(Path(directory, name), volume, compression="lzw")
        benchmark_command(f"Score {side}³", directory, "score", "mask.tif", "label.tif")
        benchmark_command(f"Clean {side}³", directory, "clean", "p.tif", "-o", "clean.tif")


def run_monai(network, plan, scans, batch_sizes):
    """Probabilities and seconds for each scan and batch size, timed inside the reference environment."""
    jobs = [(Normalisation.from_volume(scan)(scan), plan.patch, size, 0.5) for scan in scans for size in batch_sizes]
    return REFERENCES["predict_with_monai"](asdict(plan.architecture), REFERENCES["export_weights"](network), jobs)


def benchmark_prediction(network):
    scrolls, batch_sizes = [generate_scroll(seed) for seed in range(901, 913)], (1, 2, 4, 8, 16)
    scans = [scroll.scan for scroll in scrolls]
    trials = run_monai(network, PLANS["small"], [scans[0][:64, :64]], (1, *batch_sizes))[1:]  # after a warm-up
    batch_size = batch_sizes[np.argmin([seconds for _, seconds in trials])]
    default, float32 = Predictor(network, 32), Predictor(network, 32, precision="float32")
    results = {
        "voxbook": [time_call(default, scan) for scan in scans],
        "voxbook, float32": [time_call(float32, scan) for scan in scans],
        "MONAI": run_monai(network, PLANS["small"], [scans[0], *scans], [batch_size])[1:],
    }
    for method, outputs in results.items():
        mean = np.mean([score(p > 0.5, scroll.label).score for (p, _), scroll in zip(outputs, scrolls, strict=True)])
        record_row("Predict twelve of 96³, small network", method, sum(seconds for _, seconds in outputs), score=mean)
    full, scan = TopoPreservingUNet3D().eval(), generate_scroll(913, 192).scan
    record_row("Predict 192³, full network", "voxbook", time_call(Predictor(full, 192), scan)[1])
    record_row("Predict 192³, full network", "MONAI", run_monai(full, PLANS["full"], [scan], [1])[0][1])


def main():
    network = train_network(PLANS["small"])[0]
    for side in 96, 320:
        benchmark_score_and_clean(Predictor(network, 32), side)
    benchmark_prediction(network)


if __name__ == "__main__":
    main()
