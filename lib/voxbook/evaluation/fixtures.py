"""The named cases of `fixtures/cases.toml`. `python -m voxbook.evaluation.fixtures DIRECTORY` caches them."""

import sys
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from voxbook.base.atomic import stage_file
from voxbook.base.errors import InputError
from voxbook.evaluation.phantom import create_head_phantom
from voxbook.evaluation.planted import Case, Recipe, plant_deformation
from voxbook.geometry.grid import Grid
from voxbook.geometry.image import Image
from voxbook.io.images import as_image, load_image

SLICE = Grid.of((256, 256))
BRAINWEB = "BrainWeb: "  # name prefix of scenarios planted in BrainWeb
_CACHE_FORMAT = 1
_QUANTIZATION_STEP = 2.0**-12  # quantization step, in intensity units or mm: far below the noise, and aids compression


def load_recipes(fixtures: Path, group: str) -> dict[str, Recipe]:
    groups = tomllib.loads((fixtures / "cases.toml").read_text(encoding="utf-8"))
    return {name: Recipe(**fields) for name, fields in groups[group].items()}


def create_phantom_case(recipe: Recipe, grid: Grid = SLICE) -> Case:
    return plant_deformation(*create_head_phantom(grid, recipe.seed), recipe)


def create_demo_case() -> Case:
    """A 3D synthetic head at 1.6 mm, which takes a few seconds to generate."""
    recipe = Recipe(seed=7, degrees=12, shift=8, bend=5, bias=0.3, noise=0.02)
    return create_phantom_case(recipe, Grid.of((112, 144, 120), spacing=1.6))


def load_brainweb(samples: Path, axial_slice: int | None = None) -> tuple[Image, Image]:
    """BrainWeb's simulated T1 and T2, whole or as one slice padded to 256 × 256."""

    def load_contrast(name: str) -> Image:
        volume = load_image(samples / "brainweb" / f"{name}.mha")
        if axial_slice is None:
            return volume
        padding = (SLICE.size - volume.grid.size[:2]) // 2
        widths = np.column_stack([padding, SLICE.size - volume.grid.size[:2] - padding]).ravel().tolist()
        return Image(torch.nn.functional.pad(volume.data[axial_slice], widths), SLICE.window(-padding, 1, SLICE.size))

    return load_contrast("t1"), load_contrast("t2")


def create_scenario_cases(
    fixtures: Path, names: Sequence[str], seeds: Sequence[int], grid: Grid = SLICE, samples: Path | None = None
) -> dict[tuple[str, int], Case]:
    """The named scenarios on one phantom per seed and, given the sample data, on one BrainWeb slice per seed too."""
    recipes, heads = load_recipes(fixtures, "scenarios"), {"": [create_head_phantom(grid, seed) for seed in seeds]}
    if samples is not None and grid is SLICE:
        heads[BRAINWEB] = [load_brainweb(samples, 60 + 7 * seed % 60) for seed in seeds]  # from the eyes to the crown
    return {
        (source + name, seed): plant_deformation(*pair, replace(recipes[name], seed=seed))
        for source, pairs in heads.items()
        for name in names
        for seed, pair in zip(seeds, pairs, strict=True)
    }


def load_template_pair(spacing: int = 2) -> tuple[Image, Image]:
    """The ICBM152 2009a T1 template that nilearn ships, and a T2 *simulated* from its grey- and white-matter maps."""
    from nilearn import datasets  # slow to import, and part of the `book` extra

    loaders = datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template
    t1, grey, white = (as_image(load(resolution=spacing), "the template") for load in loaders)
    brain = (t1.data / (0.25 * t1.data.max())).clamp(0, 1)  # no skull; fluid is at 25% of the maximum
    fluid = (brain - grey.data - white.data).clamp(min=0)
    return t1, Image((fluid + 0.52 * grey.data + 0.34 * white.data).clamp(min=0).float(), t1.grid)


def create_brainweb_slice_cases(fixtures: Path, samples: Path) -> dict[str, Case]:
    pair = load_brainweb(samples, axial_slice=90)
    return {name: plant_deformation(*pair, recipe) for name, recipe in load_recipes(fixtures, "brainweb-slice").items()}


def load_gate_cases(fixtures: Path) -> dict[str, Case]:
    """Load the five cached phantom cases."""

    def load_case(path: Path) -> Case:
        with np.load(path) as arrays:
            if arrays["format"] != _CACHE_FORMAT:
                raise InputError(f"{path} was written by a newer voxbook")
            fixed, moving, clean = (Image(torch.from_numpy(arrays[key]), SLICE) for key in ("fixed", "moving", "clean"))
            return Case(fixed, moving, arrays["truth"], arrays["head"], clean)

    return {name: load_case(fixtures / f"{name}.npz") for name in load_recipes(fixtures, "phantom")}


def cache_gate_cases(fixtures: Path) -> None:
    for name, recipe in load_recipes(fixtures, "phantom").items():
        case = create_phantom_case(recipe)
        arrays = case.fixed.numpy(), case.moving.numpy(), case.clean_moving.numpy(), case.truth
        fixed, moving, clean, truth = (np.round(array / _QUANTIZATION_STEP) * _QUANTIZATION_STEP for array in arrays)
        with stage_file(fixtures / f"{name}.npz") as path:
            np.savez_compressed(
                path, format=_CACHE_FORMAT, fixed=fixed, moving=moving, clean=clean, truth=truth, head=case.head
            )


if __name__ == "__main__":
    cache_gate_cases(Path(sys.argv[1]))
