"""Registrations with and without an induced failure, for calibrating `Result.failed`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage

from voxbook.evaluation.clinical import list_clinical_pairs, load_clinical_case, perturb_header
from voxbook.evaluation.fixtures import SLICE, load_brainweb
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Recipe, plant_deformation
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.geometry.pyramid import Pyramid
from voxbook.geometry.transforms import AffineTransform, Transform
from voxbook.io.images import load_image
from voxbook.registration.api import register
from voxbook.registration.inputs import MODELS
from voxbook.registration.result import Result

MAX_SUCCESS_ERROR, MIN_FAILURE_ERROR = 2.0, 5.0  # mm RMS from the ground truth
SOURCES = ("phantom slice", "phantom", "BrainWeb slice", "BrainWeb", "stripped", "PET-like", "clinical")
FAILURE_MODES = ("none", "rotated header", "none", "bad initialization", "none", "unrelated")

ErrorFunction = Callable[[Transform], float]


@dataclass(frozen=True, eq=False)
class Trial:
    """A registration and its RMS error in mm, which is infinite for unrelated images."""

    source: str
    failure_mode: str
    result: Result
    error: float


def run_trials(source: str, seeds: range, samples: Path | None = None) -> Iterator[Trial]:
    """One trial per seed, cycling through failure modes and models. Only `error` tells whether a trial failed."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        failure_mode = FAILURE_MODES[seed % len(FAILURE_MODES)]
        model = MODELS[seed // len(FAILURE_MODES) % 3]
        fixed, moving, compute_error = _create_pair(source, seed, model == "bspline", samples)
        vectors, initial, inverse_perturbation = rng.standard_normal((2, fixed.grid.dim)), None, None
        if failure_mode == "rotated header":
            moving, perturbation = perturb_header(moving, vectors, rng.uniform(90, 180), 20)
            inverse_perturbation = perturbation.inverse()
        elif failure_mode == "bad initialization":
            initial = perturb_header(moving, vectors, rng.uniform(30, 90), rng.uniform(20, 60))[1]
        elif failure_mode == "unrelated":
            moving = Image(_create_unrelated_image(moving.grid, rng, samples), moving.grid)
        result = register(fixed, moving, model, initial=initial)
        transform = result.transform if inverse_perturbation is None else result.transform.then(inverse_perturbation)
        yield Trial(source, failure_mode, result, np.inf if failure_mode == "unrelated" else compute_error(transform))


def _create_pair(source: str, seed: int, deformable: bool, samples: Path | None) -> tuple[Image, Image, ErrorFunction]:
    rng = np.random.default_rng([seed, 1])
    if source.startswith("phantom"):
        aligned = create_head_phantom(SLICE if source.endswith("slice") else Grid.of((60, 76, 64), 3.0), seed)
    elif samples is None:
        raise ValueError(f"source {source!r} requires the sample data, got samples=None")
    elif source == "clinical":
        pairs = list_clinical_pairs(samples)
        scans = load_clinical_case(*pairs[rng.integers(len(pairs))], seed)
        return scans.fixed, scans.moving, scans.compute_distance
    elif source == "BrainWeb slice":
        aligned = load_brainweb(samples, int(rng.integers(60, 120)))
    else:
        aligned = _load_brainweb_2mm(samples, source)
    degrees, shift, deformation, bias, noise = rng.uniform(0, [25, 20, 7 * deformable, 0.6, 0.08])
    first, second = aligned[:: rng.choice([1, -1])]
    case = plant_deformation(
        first, second, Recipe(seed, degrees, shift, deformation, bias=bias, noise=noise, blobs=int(rng.integers(4)))
    )
    moving = case.moving
    if rng.random() < 0.25:  # crop a third of the field of view
        slice_count = 2 * len(moving.data) // 3
        moving = Image(moving.data[:slice_count], Grid((slice_count, *moving.grid.shape[1:]), moving.grid.to_world))
    points = case.fixed.grid.points()[case.head][::7]
    truth = points + torch.from_numpy(case.truth[case.head][::7])
    overlap = moving.grid.holds(AffineTransform(torch.from_numpy(moving.grid.to_index))(truth))
    return case.fixed, moving, lambda transform: compute_rms_norm((transform(points) - truth)[overlap])


@cache
def _load_brainweb_2mm(samples: Path, source: str) -> tuple[Image, Image]:
    """The T1 and, by `source`, the T2, the T2 without its outer 12 mm, or a blurred PET-like image of the brain."""
    t1, t2 = (Pyramid(Image(image.data.float(), image.grid))[1, 1, 1] for image in load_brainweb(samples))
    brain = ndimage.binary_erosion(plant_deformation(t1, t2, Recipe(0)).head, iterations=4)
    uptake = ndimage.gaussian_filter((brain + 0.1) * t1.numpy() * t2.numpy(), 1.3)  # 6 mm FWHM
    second = {"BrainWeb": t2.numpy(), "stripped": brain * t2.numpy(), "PET-like": uptake}[source]
    return t1, Image(torch.from_numpy(second).float(), t2.grid)


def _create_unrelated_image(grid: Grid, rng: np.random.Generator, samples: Path | None) -> torch.Tensor:
    """Smoothed noise or, with probability 0.5 if the sample data has it, a chest CT."""
    chest = None if samples is None else samples / "lung/baseline.mha"
    if chest is None or not chest.exists() or rng.random() < 0.5:
        return torch.from_numpy(ndimage.gaussian_filter(rng.standard_normal(grid.shape), rng.uniform(0, 4))).float()
    voxels = load_image(chest).data.float()
    voxels = voxels if grid.dim == 3 else voxels[rng.integers(30, 100)]
    return torch.nn.functional.interpolate(voxels[None, None], grid.shape, mode="area")[0, 0]
