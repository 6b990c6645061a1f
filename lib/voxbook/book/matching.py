"""Supervoxel matching methods, scored on pairs with an organ mask in each scan."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from voxbook.evaluation.abdomen import LabelledPair
from voxbook.evaluation.metrics import compute_rms_norm
from voxbook.geometry.image import Image
from voxbook.geometry.resampling import resample
from voxbook.geometry.transforms import Transform
from voxbook.registration.api import register
from voxbook.supervoxels import Features, Matching, Partition, Tissue, match_partitions, partition
from voxbook.supervoxels.baselines import match_by_forest, match_by_superpatches
from voxbook.supervoxels.spectral import match_nearest_centroids
from voxbook.supervoxels.tissue import Window

LUNG_WINDOW = (-1100.0, -400.0)  # Hounsfield units
DEFAULT_METHOD, _GUIDED_METHOD = "guided, voxel by voxel", "guided"
Row = dict[str, Any]


def partition_pair(
    pair: LabelledPair, windows: tuple[Window, Window], prior: bool = False
) -> tuple[Partition, Partition]:
    scans = zip((pair.fixed, pair.moving), windows, (pair.fixed_organ, pair.moving_organ), strict=True)
    first, second = (
        partition(Tissue.of(scan, window), prior=organ if prior else None) for scan, window, organ in scans
    )
    return first, second


def score_paper_methods(
    pair: LabelledPair, window: Window = None, prior: bool = False, forest: bool = True
) -> list[Row]:
    """Dice in percent, from moving to fixed; and the inconsistency in mm, averaged over both directions."""
    fixed, moving = partition_pair(pair, (window, window), prior)
    features, ours = Features(fixed, moving), match_partitions(fixed, moving)

    def match_bidirectionally(matcher: Callable[[Partition, Partition], np.ndarray]) -> Matching:
        return Matching(fixed, moving, matcher(fixed, moving), matcher(moving, fixed))

    matchings = {
        "nearest centroid": match_bidirectionally(match_nearest_centroids),
        "sm-I": features.intensity(),
        "sm-S": features.spectral(),
        "sm-IC": features.intensity_context(),
        "sm-SC": features.spectral_context(),
        "spm-I": match_bidirectionally(match_by_superpatches),
        **({"uvm-C": match_bidirectionally(match_by_forest)} if forest else {}),
        _GUIDED_METHOD: ours.matching,
    }
    rows = [{"method": "nothing", "Dice": compute_warped_dice(pair, None)}]
    rows += [{"method": name} | score_matching(pair, matching) for name, matching in matchings.items()]
    rows.append(
        {"method": "ceiling", "Dice": pair.compute_dice_percent(fixed.painted(fixed.majority(pair.fixed_organ)))}
    )
    rows.append(
        {"method": DEFAULT_METHOD}
        | score_matching(pair, ours.matching)
        | {"Dice": compute_warped_dice(pair, ours.transform)}
    )
    if not prior:
        dense = register(pair.fixed, pair.moving, "bspline").transform
        rows.append({"method": "dense registration", "Dice": compute_warped_dice(pair, dense)})
    return rows


def score_paper_suggestions(pair: LabelledPair, multimodal_pair: LabelledPair) -> list[Row]:
    """The paper's three suggestions, each with its baseline. `multimodal_pair` is `pair` in two modalities."""
    unimodal, multimodal = partition_pair(pair, (None, None)), partition_pair(multimodal_pair, (None, "auto"))
    initial = match_partitions(*unimodal).transform
    transforms = {
        ("coarse to fine", "one level"): match_partitions(*unimodal, levels=1).transform,
        ("coarse to fine", "three levels"): initial,
        ("two modalities", "intensity"): match_partitions(*multimodal).transform,
        ("two modalities", "MIND"): match_partitions(*multimodal, "mind").transform,
        ("starting register", "its own search"): register(pair.fixed, pair.moving, "bspline").transform,
        ("starting register", "from the matches"): register(
            pair.fixed, pair.moving, "bspline", initial=initial
        ).transform,
    }
    rows = [
        {
            "question": question,
            "method": name,
            "Dice": compute_warped_dice(pair, estimate),
            "error": compute_warp_error(pair, estimate),
        }
        for (question, name), estimate in transforms.items()
    ]
    spectral = multimodal_pair.compute_dice_percent(
        Features(*multimodal).spectral_context().propagate(multimodal_pair.moving_organ)
    )
    rows.insert(2, {"question": "two modalities", "method": "sm-SC", "Dice": spectral})
    return rows


def score_matching(pair: LabelledPair, matching: Matching) -> Row:
    inconsistency = np.mean([directed.inconsistency.mean() for directed in (matching, matching.reversed())])
    return {
        "Dice": pair.compute_dice_percent(matching.propagate(pair.moving_organ)),
        "inconsistency": float(inconsistency),
    }


def compute_warped_dice(pair: LabelledPair, transform: Transform | None) -> float:
    organ = Image(torch.from_numpy(pair.moving_organ), pair.moving.grid)
    return pair.compute_dice_percent(resample(organ, transform, pair.fixed.grid, "nearest"))


def compute_warp_error(pair: LabelledPair, transform: Transform) -> float:
    """RMS distance from the planted warp in mm, over the body voxels within both fields of view."""
    assert pair.truth is not None
    body = pair.overlap & (pair.fixed.numpy() > -200)
    mapped = (pair.fixed.grid.points() + transform.displacement(pair.fixed.grid)).numpy()
    return compute_rms_norm((mapped - pair.truth)[body])
