"""Tiny cases, and comparisons of networks and clean-ups on synthetic scrolls. Needs the `book` extra."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from voxbook.base.extras import require_extra
from voxbook.evaluation.scrolls import generate_scroll, save_scrolls
from voxbook.surfaces.checkpoints import load_checkpoint
from voxbook.surfaces.cleaning import clean
from voxbook.surfaces.network import TopoPreservingUNet3D
from voxbook.surfaces.plans import Plan
from voxbook.surfaces.prediction import Predictor
from voxbook.surfaces.recipe import apply_writeup_recipe
from voxbook.surfaces.scoring import score
from voxbook.surfaces.training import BEST_CHECKPOINT, History, train

with require_extra("book"):
    from skimage.filters import frangi

_TRAINING_VOLUME_COUNT, _VOLUME_SIDE = 12, 96


def create_two_sheets() -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A 32³ label of two flat sheets, and predictions that each contain one error."""
    label = np.zeros((32, 32, 32), np.uint8)
    label[4:6] = label[11:13] = 1

    def fill_box(box: Any, value: int) -> np.ndarray:
        prediction = label.copy()
        prediction[box] = value
        return prediction

    return label, {
        "identical": label,
        "a speck": fill_box(np.s_[8, 8, 8], 1),
        "a hole": fill_box(np.s_[4:6, 8, 8], 0),
        "a bridge": fill_box(np.s_[6:11, 8, 8], 1),
        "shifted by 1": np.roll(label, 1, 0),
        "shifted by 3": np.roll(label, 3, 0),
        "one sheet lost": fill_box(np.s_[11:13], 0),
        "empty": np.zeros_like(label),
    }


def train_network(plan: Plan, slice_spacing: float = 1.0) -> tuple[TopoPreservingUNet3D, History]:
    """The best checkpoint's network and the training history, on the synthetic volumes of seeds 0 to 11."""
    with TemporaryDirectory() as directory:
        data, run = Path(directory, "data"), Path(directory, "run")
        save_scrolls(data, _TRAINING_VOLUME_COUNT, 0, _VOLUME_SIDE, slice_spacing=slice_spacing)
        history = train(data, run, plan)
        return load_checkpoint(run / BEST_CHECKPOINT)[0], history


def weight_by_vesselness(probabilities: np.ndarray) -> np.ndarray:
    """Scale `probabilities` by 0.7 to 1 with Frangi's vesselness, which lowers the mean by about the write-up's 25%."""
    response = frangi(probabilities, sigmas=(1, 2), black_ridges=False)
    return probabilities * (0.7 + 0.3 * response / response.max())


POSTPROCESSORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "network": lambda p: p > 0.5,
    "network, safe": clean,
    "network, safe on its mask": lambda p: clean(p > 0.5),
    "network, write-up": lambda p: clean(p, "writeup"),
    "network, write-up in 3D": lambda p: apply_writeup_recipe(p > 0.5, slicewise=False),
    "network, Frangi, safe": lambda p: clean(weight_by_vesselness(p)),
    "network at 0.3, safe": lambda p: clean(p, threshold=0.3),
    "network at 0.7, safe": lambda p: clean(p, threshold=0.7),
}


def score_masks(masks: Mapping[str, np.ndarray], label: np.ndarray) -> list[dict[str, Any]]:
    """One row of metrics per mask, with `error = 1 - score`."""
    metrics = {name: score(mask, label).to_dict() for name, mask in masks.items()}
    return [{"variant": name, **row, "error": 1 - row["score"]} for name, row in metrics.items()]


def run_ablation(plan: Plan, seed: int, slice_spacing: float, volumes: Iterable[int]) -> dict[str, float]:
    """Train with `seed`. Returns the mean metrics on the held-out `volumes`, without post-processing."""
    network, history = train_network(replace(plan, seed=seed), slice_spacing)
    predictor, rows = Predictor(network, plan.patch), []
    for scroll in (generate_scroll(volume, _VOLUME_SIDE, slice_spacing) for volume in volumes):
        rows.append(score(predictor(scroll.scan) > 0.5, scroll.label).to_dict())
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return means | {"error": 1 - means["score"], "validation Dice": max(row["dice"] or 0 for row in history)}
