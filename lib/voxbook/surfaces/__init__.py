"""Segmentation of thin sheets in scroll CT. Requires the `surfaces` extra. Volumes are arrays indexed `[z, y, x]`.

Names are imported lazily, so that scoring and cleaning do not import torch.
"""

from importlib import import_module
from typing import Any

_MODULE_BY_NAME = {
    "score": "scoring",
    "Score": "scoring",
    "clean": "cleaning",
    "TopoPreservingUNet3D": "network",
    "Architecture": "network",
    "SheetLoss": "losses",
    "Augmentation": "augmentation",
    "Plan": "plans",
    "PLANS": "plans",
    "train": "training",
    "Predictor": "prediction",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'voxbook.surfaces' has no attribute {name!r}")
    return getattr(import_module(f"voxbook.surfaces.{_MODULE_BY_NAME[name]}"), name)
