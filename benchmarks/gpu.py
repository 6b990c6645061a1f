"""A synthetic slice and a 160 × 192 × 224 volume on a GPU, against the CPU. It needs no sample data."""

import time
import warnings

import torch

import voxbook
from voxbook import Grid
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Recipe, plant_deformation


def measure_registration(case, device: str, **options):
    """The second run's seconds and displacement."""
    for _ in range(2):
        start_time = time.perf_counter()
        result = voxbook.register(case.fixed, case.moving, device=device, **options)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start_time
    return seconds, result.displacement.cpu()


def main():
    warnings.simplefilter("ignore", voxbook.RegistrationFailedWarning)
    print(torch.cuda.get_device_name(), f"against {torch.get_num_threads()} threads")
    for grid in Grid.of((192, 160), 1.2), Grid.of((160, 224, 192), 1.1):
        t1, t2 = create_head_phantom(grid, seed=800)
        recipe = Recipe(seed=800, degrees=8, shift=6, bend=6, noise=0.02)
        for second, options in (t2, {"model": "bspline"}), (t1, {"model": "diffeomorphic", "stiffness": 1}):
            case = plant_deformation(t1, second, recipe)
            (cpu_seconds, expected), (seconds, actual) = (
                measure_registration(case, device, **options) for device in ("cpu", "cuda")
            )
            difference = (actual - expected)[case.head].norm(dim=-1).mean()
            print(grid.shape, options["model"], f"{seconds:.2f} s, CPU {cpu_seconds:.2f} s, {difference:.3f} mm apart")


if __name__ == "__main__":
    main()
