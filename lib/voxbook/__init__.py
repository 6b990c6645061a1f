"""Training-free, differentiable registration of scans of different modalities.

Names load on first use, so that `import voxbook` and `voxbook --help` do not wait for torch.
"""

from importlib import import_module
from typing import Any

__version__ = "0.4.0"

_HOMES = {
    "register": "registration.api",
    "Result": "registration.result",
    "SelfSimilarity": "registration.descriptors.self_similarity",
    "Grid": "geometry.grid",
    "Image": "geometry.image",
    "Series": "geometry.image",
    "Transform": "geometry.transforms",
    "AffineTransform": "geometry.transforms",
    "CompositeTransform": "geometry.transforms",
    "resample": "io.apply",
    "load_image": "io.images",
    "load_series": "io.images",
    "save_image": "io.image_writers",
    "load_transform": "io.transforms",
    "save_transform": "io.transforms",
    "export_transform": "io.export",
    "Points": "io.points",
    "load_points": "io.points",
    "save_points": "io.points",
    "evaluate_transform": "evaluation.accuracy",
    "run_batch": "jobs.batch",
    "predict_scroll": "jobs.scroll",
    "Viewer": "visualization.viewer",
    "save_report": "visualization.report",
    "InexactGradientWarning": "registration.differentiation.implicit",
    "RegistrationFailedWarning": "registration.result",
    "FoldingWarning": "geometry.freeform",
    "InputWarning": "base.errors",
    "InputError": "base.errors",
}
_MODULES = ("nn", "supervoxels", "surfaces", "variants")
__all__ = [name for name, home in _HOMES.items() if not home.startswith("jobs")]  # which need extras


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"voxbook.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'voxbook' has no attribute {name!r}")
    return getattr(import_module(f"voxbook.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_MODULES, "__version__"]
