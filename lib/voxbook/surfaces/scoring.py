"""The score of the Vesuvius Challenge's surface detection competition."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from voxbook.surfaces.betti import BettiCounts, match_features
from voxbook.surfaces.components import label_components, map_in_threads
from voxbook.surfaces.surface_dice import compute_surface_dice
from voxbook.surfaces.volumes import IGNORE, SHEET, VolumeSource, as_label, as_mask

_DIMENSION_WEIGHTS = np.array([0.34, 0.33, 0.33])


@dataclass(frozen=True, eq=False)
class Score:
    """The competition's metrics. Each is in [0, 1], where 1 is perfect.

    Attributes:
        topo: Weighted mean F1 of the components, loops and cavities under Betti matching.
        surface_dice: Fraction of both surfaces' area that lies within 2 voxels of the other surface.
        voi_score: `1 / (1 + 0.3 VOI)`, with the variation of information between the connected components in bits.
        counts: The `matched`, `predicted` and `true` components, loops and cavities, summed over the eight tiles.
    """

    topo: float
    surface_dice: float
    voi_score: float
    counts: BettiCounts

    @property
    def score(self) -> float:
        """`0.30 topo + 0.35 surface_dice + 0.35 voi_score`."""
        return (30 * self.topo + 35 * self.surface_dice + 35 * self.voi_score) / 100

    def to_dict(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("score", "topo", "surface_dice", "voi_score")}


def score(prediction: VolumeSource, label: VolumeSource) -> Score:
    """Score a mask against a label, each an array or a TIFF file. Voxels labelled 2 count as background in both."""
    predicted = as_mask(prediction, "the prediction")
    label = as_label(label, predicted.shape, "the prediction")
    masks = predicted & (label != IGNORE), label == SHEET
    counts = BettiCounts(*np.sum(map_in_threads(match_features, *map(split_into_tiles, masks)), axis=0))
    voi_score = 1 / (1 + 0.3 * compute_variation_of_information(*masks))
    return Score(compute_topology_score(counts), compute_surface_dice(*masks), voi_score, counts)


def split_into_tiles(volume: np.ndarray) -> list[np.ndarray]:
    """Halve `volume` along each axis. For an odd size, the first half is the larger."""
    halves = [(slice((size + 1) // 2), slice((size + 1) // 2, None)) for size in volume.shape]
    return [volume[tile] for tile in product(*halves) if volume[tile].size]


def compute_topology_score(counts: BettiCounts) -> float:
    """F1 is `2 m / (p + g)`, or `0.5 / (p + 0.5)` if g = 0. A dimension that neither mask has is left out."""
    matched, predicted, true = counts
    present = predicted + true > 0
    f1 = np.where(true > 0, 2 * matched / np.maximum(predicted + true, 1), 0.5 / (predicted + 0.5))
    return float(np.average(f1[present], weights=_DIMENSION_WEIGHTS[present])) if present.any() else 1.0


def compute_variation_of_information(predicted: np.ndarray, true: np.ndarray) -> float:
    """`2 H(P, G) - H(P) - H(G)` in bits, between 26-connected components, over the voxels that are in either mask."""
    union = np.flatnonzero(predicted | true)
    predicted_labels, true_labels = map_in_threads(
        lambda mask: label_components(mask, 26)[0].ravel()[union].astype(np.int64), (predicted, true)
    )

    def compute_entropy(classes: np.ndarray) -> float:
        fractions = np.unique_counts(classes).counts / len(classes)
        return float(-fractions @ np.log2(fractions))

    joint_entropy = compute_entropy(predicted_labels << 32 | true_labels)
    return max(0.0, 2 * joint_entropy - compute_entropy(predicted_labels) - compute_entropy(true_labels))
