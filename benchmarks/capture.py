"""Capture range: how many of 100 rigid offsets, up to 45° and 50 mm, end within 1 mm. On noisy, biased BrainWeb."""

import numpy as np

import voxbook
from cases import load_aligned_pair
from common import record_result
from voxbook.evaluation.clinical import perturb_header
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.evaluation.planted import Recipe, plant_deformation


def main():
    case = plant_deformation(*load_aligned_pair("T1-T2"), Recipe(seed=420, bias=0.3, noise=0.02))
    rng, errors = np.random.default_rng(420), []
    points = case.fixed.grid.points()[case.head][::997]
    for _ in range(100):
        vectors = rng.standard_normal((2, 3))
        degrees, shift = np.array([45, 50]) * rng.uniform(size=2) ** (1 / 3)  # uniform in each ball's volume
        perturbed, perturbation = perturb_header(case.moving, vectors, degrees, shift)
        transform = voxbook.register(case.fixed, perturbed, "rigid").transform
        errors.append(compute_rms_norm(transform(points) - perturbation(points)))
    successes = int(np.sum(np.less(errors, 1)))
    record_result("capture", {"case": "100 starts", "method": "voxbook", "found": successes, "worst": max(errors)})


if __name__ == "__main__":
    main()
