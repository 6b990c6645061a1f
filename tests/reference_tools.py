"""Reference implementations that run in `.venv-references`, which `python run.py test` creates.

A function decorated with `run_in_reference_environment` runs in a subprocess of that environment's Python. Its
arguments and its result are pickled, and it imports its own libraries.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from functools import wraps
from importlib import util
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parent.parent
ENVIRONMENT = ROOT / ".venv-references"


class MissingReferenceError(Exception):
    """conftest.py reports it as a skip, or as a failure when the variable CI is set."""


def run_in_reference_environment(function):
    @wraps(function)
    def call(*arguments):
        if not (ENVIRONMENT / "installed.txt").exists():
            raise MissingReferenceError(f"{ENVIRONMENT.name} is not installed: run python run.py test")
        python = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin") / "python"
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "message.pickle")
            path.write_bytes(pickle.dumps((function.__name__, arguments)))
            subprocess.run([python, __file__, path], check=True, env=os.environ | {"PYTHONPATH": str(ROOT / "lib")})
            result = pickle.loads(path.read_bytes())
        if isinstance(result, ModuleNotFoundError):
            raise MissingReferenceError(str(result))
        return result

    return call


@run_in_reference_environment
def execute_code(code):
    exec(code, {})


@run_in_reference_environment
def count_betti_matches(pairs):
    """For `(predicted, true)` masks: the matched, predicted and true counts `(pairs, 3, 3)`, and the seconds taken."""
    package = util.find_spec("topolosses")  # importing the package itself would load torchvision and gudhi
    if package is None:
        raise ModuleNotFoundError("topolosses has no wheel for this platform")
    (path,) = Path(package.submodule_search_locations[0]).rglob("betti_matching.*.so")
    spec = util.spec_from_file_location("betti_matching", path)
    spec.loader.exec_module(matcher := util.module_from_spec(spec))
    start_time, results = time.perf_counter(), []
    for first in range(0, len(pairs), 2):  # the matcher runs one thread per pair
        predicted, true = ([(~pair[side]).astype(float) for pair in pairs[first : first + 2]] for side in range(2))
        results += matcher.compute_matching(predicted, true)
    counts = [np.array([[0] * 3, r.num_unmatched_input1, r.num_unmatched_input2]) + r.num_matched for r in results]
    return np.array(counts), time.perf_counter() - start_time


@run_in_reference_environment
def predict_with_monai(architecture, weights, jobs):
    """MONAI's sliding window over a sheet network, averaged over four flips.

    Each job is `(normalized scan, window side, batch size, overlap)`, and gives `(probabilities, seconds)`.
    """
    import torch
    from monai.inferers import sliding_window_inference

    from voxbook.surfaces.network import Architecture, TopoPreservingUNet3D

    network = TopoPreservingUNet3D(Architecture(**architecture)).eval()
    network.load_state_dict({name: torch.from_numpy(weight) for name, weight in weights.items()})

    def average_flips(windows):
        return sum(network(windows.flip(axes)).sigmoid().flip(axes) for axes in ((), (2,), (3,), (4,))) / 4

    results = []
    for scan, side, batch_size, overlap in jobs:
        start_time, batch = time.perf_counter(), torch.from_numpy(scan)[None, None]
        with torch.inference_mode():
            output = sliding_window_inference(
                batch, side, batch_size, average_flips, overlap, "gaussian", padding_mode="reflect"
            )
        results.append((output[0, 0].numpy(), time.perf_counter() - start_time))
    return results


def export_weights(network):
    """The state as arrays, which do not depend on torch's version."""
    return {name: weight.numpy(force=True) for name, weight in network.state_dict().items()}


if __name__ == "__main__":
    message_path = Path(sys.argv[1])
    function_name, function_arguments = pickle.loads(message_path.read_bytes())
    try:
        reply = globals()[function_name].__wrapped__(*function_arguments)
    except ModuleNotFoundError as error:
        reply = error
    message_path.write_bytes(pickle.dumps(reply))
