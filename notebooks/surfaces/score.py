# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Scoring a surface
#
# **How much does one wrong voxel lower the score?**
#
# To read a scroll from its CT scan, each layer of papyrus must be traced without crossing to the adjacent layer. The
# Vesuvius Challenge's surface detection competition therefore scored topology as well as overlap:
#
# $$\text{score} = 0.30\,\text{topo} + 0.35\,\text{surface Dice} + 0.35\,\text{VOI score}.$$
#
# This part of the book implements the method in one entrant's *write-up*, and tests its claims. We begin with the
# score, using a 32³ label of two flat sheets and predictions that each contain one error. A *speck* is an isolated
# voxel, and a *bridge* is a false connection between sheets.

# %% tags=["hide-input"]
import numpy as np
import pandas as pd

from voxbook.book.figures import plot_image_rows
from voxbook.book.sheet_experiments import create_two_sheets
from voxbook.book.sheet_figures import (
    COLOUR_LEGEND,
    METRIC_LABELS,
    compare_with_label,
)
from voxbook.evaluation.gate import Criterion
from voxbook.surfaces import score
from voxbook.view.chapter import check, display_items

label, predictions = create_two_sheets()
for names in np.array_split(list(predictions), 2):
    slices = [
        compare_with_label(predictions[name], label)[:18, 8] for name in names
    ]
    display_items(plot_image_rows({"": slices}, names))
display_items(COLOUR_LEGEND)

# %%
scores = {name: score(mask, label) for name, mask in predictions.items()}
table = pd.DataFrame(
    {"prediction": prediction_name} | result.to_dict()
    for prediction_name, result in scores.items()
)
display_items(table.rename(columns=METRIC_LABELS))

# %% [markdown]
# A bridge of five voxels lowers the score about as much as shifting the whole mask by one voxel.
#
# ## Surface Dice tolerates small errors
#
# Surface Dice is the fraction of both masks' surface area that lies within 2 voxels of the other mask's surface. It
# does not penalise the shift by 1, the isolated voxel, the hole or the bridge.
#
# ## VOI measures merges and splits
#
# Label the connected components of the prediction $P$ and the ground truth $G$, with 0 for the background. The
# variation of information (VOI) is computed over the voxels in either mask:
#
# $$\text{VOI} = H(P \mid G) + H(G \mid P), \qquad \text{VOI score} = \frac{1}{1 + 0.3\,\text{VOI}}.$$
#
# With the bridge, the entropy of the true component given the predicted one is one bit, so the VOI score is close to
# $1 / 1.3$. A missing sheet is not penalised, because label 0 then identifies exactly its voxels.
#
# ## The topology score matches features
#
# The volume is divided into eight tiles. In each, the connected components (minus one), loops and cavities are counted,
# and *Betti matching* pairs the features that correspond between the masks. Each feature type scores
# $F_1 = 2m / (p + g)$ from the matched, predicted and ground-truth counts, or $0.5 / (p + 0.5)$ if the ground truth has
# none. A type that occurs in neither mask is excluded.

# %% tags=["hide-input"]
feature_types = "components", "loops", "cavities"
display_items(
    pd.DataFrame(
        {"prediction": name}
        | {
            f"{feature_type}: m, p, g": ", ".join(map(str, counts))
            for feature_type, counts in zip(
                feature_types, np.transpose(result.counts), strict=True
            )
        }
        for name, result in scores.items()
    )
)

# %% [markdown]
# A one-voxel hole creates a loop, which adds a feature type with an $F_1$ of one third to the score. With a shift of 3,
# the counts are correct but no features match. [The method](../../docs/surface-method.md#the-score) describes how the
# matching is computed.
#
# ## Ignored voxels
#
# Where the label is 2, both masks are set to 0. A bridge in such a region is not penalised:

# %%
masked_label = label.copy()
masked_label[:, 4:12, 4:12] = 2
masked_score = score(predictions["a bridge"], masked_label).score
masked_score

# %% [markdown]
# ## Criteria
#
# The reference scores were computed with the organisers' code.

# %% tags=["remove-input"]
expected_scores = [1, 0.966667, 0.900907, 0.875609]
expected_scores += [0.868750, 0.536716, 0.583333, 0.269231]
differences = np.subtract(
    [actual.score for actual in scores.values()], expected_scores
)
check(
    Criterion(
        "Max difference from the reference scores", abs(differences).max(), 1e-6
    ),
    Criterion.at_least(
        "Score with the bridge in an ignored region", masked_score, 1
    ),
)
