"""Draw the README's image from a synthetic head."""

from pathlib import Path

import voxbook
from voxbook.book.figures import plot_before_and_after
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe

case = create_phantom_case(Recipe(seed=7, degrees=12, shift=8, bend=5, bias=0.3, noise=0.02))
figure = plot_before_and_after(voxbook.register(case.fixed, case.moving))
figure.savefig(Path(__file__).parent.parent / "docs" / "before-after.png", dpi=150, bbox_inches="tight")
