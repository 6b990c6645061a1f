"""Sliders that plant a new case and register it again. They need a running kernel, and the `book` extra."""

from typing import Any

from voxbook.base.extras import require_extra
from voxbook.book.figures import plot_before_and_after
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.planted import Recipe
from voxbook.registration.api import register

with require_extra("book"):
    import ipywidgets
    from IPython.display import display
    from matplotlib.figure import Figure


def plot_planted_registration(
    degrees: float = 15, bend: float = 4, noise: float = 0.02, bias: float = 0.2, descriptor: str = "ssc"
) -> Figure:
    """A synthetic slice before and after registration, with the error in its title."""
    case = create_phantom_case(Recipe(seed=0, degrees=degrees, bend=bend, noise=noise, bias=bias))
    result = register(case.fixed, case.moving, descriptor=descriptor)
    figure = plot_before_and_after(result)
    error = case.compute_displacement_error(result.transform.to_sitk())
    figure.suptitle(f"Error {error:.2f} px after {result.iterations} iterations")
    return figure


def build_controls() -> ipywidgets.interactive:
    """`plot_planted_registration` behind sliders. Its `result` is the latest figure."""

    def update_figure(**settings: Any) -> Figure:
        display(figure := plot_planted_registration(**settings))
        return figure

    ranges = {"degrees": (15, 90, 5), "bend": (4, 12, 1), "noise": (0.02, 0.2, 0.01), "bias": (0.2, 0.9, 0.1)}
    sliders = {
        name: ipywidgets.FloatSlider(value, min=0, max=maximum, step=step, continuous_update=False)
        for name, (value, maximum, step) in ranges.items()
    }
    return ipywidgets.interactive(update_figure, **sliders, descriptor=["ssc", "mind"])
