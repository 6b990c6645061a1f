# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Supervoxels and their spectrum
#
# **Can 2,000 regions represent a million voxels?**
#
# This part tests the paper *Robust Supervoxel Matching Combining Mid-Level Spectral and Context-Rich Features*. Its
# method partitions two CT scans into supervoxels, computes features from the eigenvectors of a graph Laplacian, and
# matches nearest neighbours in feature space. This chapter shows each step on one pair.

# %% tags=["parameters"]
profile = "quick"
seed = 301

# %% tags=["hide-input"]
import numpy as np

from voxbook.book.figures import plot_image_rows
from voxbook.book.matching import score_matching
from voxbook.evaluation.abdomen import (
    create_planted_pair,
    describe_provenance,
    load_abdomen,
)
from voxbook.evaluation.gate import Criterion
from voxbook.io.samples import find_sample_directory
from voxbook.supervoxels import Features, Tissue, match_partitions, partition
from voxbook.supervoxels.spectral import (
    match_nearest_centroids,
    standardise_centroids,
)
from voxbook.view.chapter import check, display_items, quote
from voxbook.visualization.planes import build_central_planes
from voxbook.visualization.supervoxels import (
    compute_position_colours,
    draw_signed_values,
    draw_supervoxel_borders,
    draw_supervoxel_colours,
)

pair = create_planted_pair(*load_abdomen(find_sample_directory()), seed)
display_items(describe_provenance(find_sample_directory()))

# %% [markdown]
# ## The partition
#
# Simple linear iterative clustering (SLIC) assigns each voxel between −200 and 200 HU to the cluster centre that
# minimises
#
# $$(\text{distance} / S)^2 + (\text{difference in intensity} / 0.2)^2,$$
#
# where $S^3$ is the volume per supervoxel, and intensities are scaled to $[0, 1]$. With a *prior*, the liver and the
# other tissue are partitioned separately.

# %%
fixed, moving = (
    partition(Tissue.of(scan)) for scan in (pair.fixed, pair.moving)
)
prior_partition = partition(fixed.tissue, prior=pair.fixed_organ)
fixed_plane, moving_plane = (
    build_central_planes(scan.grid)[1] for scan in (pair.fixed, pair.moving)
)
images = [
    draw_supervoxel_borders(fixed_plane, fixed),
    draw_supervoxel_borders(fixed_plane, prior_partition),
    draw_supervoxel_borders(moving_plane, moving),
]
plot_image_rows(
    {"Coronal": images}, ["Fixed", "Fixed, with the prior", "Moving"]
)

# %% tags=["remove-cell"]
max_dice = pair.compute_dice_percent(
    fixed.painted(fixed.majority(pair.fixed_organ))
)
quote(max_dice=max_dice, centroid_spacing=fixed.pitch)

# %% [markdown]
# The two scans have different partitions, so no match can be exact: adjacent centroids are
# {glue:text}`centroid_spacing:.0f` mm apart. Even with the best label for every supervoxel, the liver's Dice would be
# only {glue:text}`max_dice:.0f`. This is the partition's upper bound on Dice, labelled *ceiling* in the tables.
#
# ## The spectrum
#
# The graph connects every pair of supervoxels. With centroids $X$ and mean intensities $I$, the edge weight is
#
# $$A_{ij} = \exp\left(-0.1\left(|X_i - X_j| / S_X + 0.1\,|I_i - I_j| / S_I\right)\right),$$
#
# where each $S$ is the standard deviation of the corresponding distances. The features, or *modes*, are the 17
# non-trivial eigenvectors of $L = 1 - D^{-1/2} A D^{-1/2}$ with the smallest eigenvalues, each histogram-equalised to
# $[-1, 1]$. Their order and signs are arbitrary, so the Hungarian algorithm matches the moving scan's modes to the
# fixed scan's.

# %%
features, mode_indices = Features(fixed, moving), range(5)
rows = {
    "Fixed": (fixed_plane, fixed, features.modes[0]),
    "Moving, as computed": (moving_plane, moving, features.raw_modes[1]),
    "Moving, reordered": (moving_plane, moving, features.modes[1]),
}
plot_image_rows(
    {
        name: [
            draw_signed_values(plane, scan_partition, modes[:, index])
            for index in mode_indices
        ]
        for name, (plane, scan_partition, modes) in rows.items()
    },
    [f"Mode {index + 1}" for index in mode_indices],
)

# %% tags=["remove-cell"]
nearest_indices, first_modes = (
    match_nearest_centroids(fixed, moving),
    features.modes[0][:, :3],
)
mode_correlation = (
    np.mean(features.modes[0] * features.modes[1][nearest_indices]) * 3
)
residual_fraction = (
    np.linalg.lstsq(standardise_centroids(fixed), first_modes)[1].sum()
    / np.square(first_modes).sum()
)
quote(linear_percentage=100 * (1 - residual_fraction))

# %% [markdown]
# After reordering, the modes of the two scans agree. But they contain little anatomical information: a linear function
# of position explains {glue:text}`linear_percentage:.0f`% of the variance of the first three. They act as coordinates
# relative to the field of view, so they change when it changes.
#
# ## The matches
#
# The paper's method, *sm-SC*, uses 595 features per supervoxel: means of the modes over groups of supervoxels up to 125
# mm away. Our *guided* method instead correlates the intensities around each supervoxel, fits a smooth transform to the
# mutual best matches, and repeats the matching near the positions that this transform predicts. Below, each fixed
# supervoxel has the colour of its match.

# %%
colours = compute_position_colours(moving)
matchings = {
    "sm-SC": features.spectral_context(),
    "guided": match_partitions(fixed, moving).matching,
}
images = [
    draw_supervoxel_colours(fixed_plane, fixed, colours[matching.forward])
    for matching in matchings.values()
]
plot_image_rows(
    {
        "Coronal": [
            draw_supervoxel_colours(moving_plane, moving, colours),
            *images,
        ]
    },
    ["Moving", *matchings],
)

# %% [markdown]
# Both methods give a smooth map, so visual inspection cannot rank them. [The next chapter](matching) compares them
# quantitatively.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion.at_least("Supervoxel count", len(fixed), 1990),
    Criterion.at_least(
        "Dice upper bound with the prior",
        pair.compute_dice_percent(
            prior_partition.painted(prior_partition.majority(pair.fixed_organ))
        ),
        98,
    ),
    Criterion.at_least(
        "Mean correlation of the reordered modes", mode_correlation, 0.5
    ),
    Criterion.at_least(
        "Dice of the guided matches",
        score_matching(pair, matchings["guided"])["Dice"],
        80,
    ),
)
