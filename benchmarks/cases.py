"""The benchmark's planted cases, as `fixtures/cases.toml` defines them. None was used in tuning."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np

from common import FIXTURES, require_samples
from voxbook import Image
from voxbook.evaluation.fixtures import load_brainweb, load_recipes, load_template_pair
from voxbook.evaluation.planted import Case, plant_deformation


def thicken_slices(image: Image, axis: int, slices: int) -> Image:
    """Average groups of `slices` slices along `axis` (0 is x), as a 2D acquisition would."""
    factors = np.where(np.arange(3) == axis, slices, 1)
    grid = image.grid.window((factors - 1) / 2, factors, image.grid.size // factors)
    return Image(image.data.float().unfold(2 - axis, slices, slices).mean(-1), grid)


def crop_template(image: Image) -> Image:
    """Crop most of the template's empty margin."""
    start, size = np.array([16, 18, 0]), np.array([165, 200, 165])
    window = tuple(slice(first, first + length) for first, length in zip(start[::-1], size[::-1], strict=True))
    return Image(image.data[window].contiguous(), image.grid.window(start, 1, size))


@cache
def load_aligned_pair(name: str) -> tuple[Image, Image]:
    """The aligned images for `name`, the part of a case's name before its first comma."""
    if name == "template":
        return tuple(map(crop_template, load_template_pair(spacing=1)))
    t1, t2 = load_brainweb(require_samples(), 90 if name == "slice" else None)
    if name == "3 mm slices":
        return thicken_slices(t1, 2, 3), thicken_slices(t2, 2, 3)
    if name == "crossed slices":
        return thicken_slices(t1, 2, 3), thicken_slices(t2, 1, 4)
    return (t2, t1) if name == "T2-T1" else (t1, t2)


def load_case_factories(group: str) -> dict[str, Callable[[], Case]]:
    """A factory for each case of `group`, by name."""

    def create_case(name, recipe):
        return plant_deformation(*load_aligned_pair(name.split(",")[0]), recipe)

    recipes = load_recipes(FIXTURES, group)
    if group == "brainweb-slice":
        recipes = {f"slice, {name}": recipe for name, recipe in recipes.items()}
    return {name: partial(create_case, name, recipe) for name, recipe in recipes.items()}
