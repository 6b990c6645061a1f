# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Why intensity fails
#
# **Which similarity metric has its optimum at the true alignment of a T1 and a T2?**
#
# Registration searches for the transform that minimises a *cost*. If the minimum is not at the true alignment, no
# solver can give the correct result. So we first examine the cost functions themselves.

# %% tags=["parameters"]
profile = "quick"
seeds = None
noise = 0.02

# %% tags=["hide-input"]
import numpy as np
import torch
from scipy.ndimage import binary_erosion

from voxbook import SelfSimilarity
from voxbook.book.figures import plot_image_rows
from voxbook.book.landscapes import (
    compute_cost_landscapes,
    compute_minimum_offsets,
)
from voxbook.book.plots import plot_landscapes, plot_spread
from voxbook.evaluation.fixtures import create_phantom_case
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.planted import Recipe
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("intensity", profile, seeds)
chapter.predict("intensity")

# %% [markdown]
# ## A worked example
#
# Take a row of four pixels with one bright stripe, `0 1 1 0`. Another contrast shows the same stripe dark: `1 0 0 1`.
# When the rows are aligned, every pixel differs and the squared difference is at its maximum. After a shift of one
# pixel, half of the pixels agree, so the wrong alignment has the lower cost.
#
# ## Four cost functions
#
# For a fixed image $F$ and a shifted moving image $M$, we compare the sum of squared differences, normalised
# cross-correlation, mutual information, and the squared difference of MIND descriptors $d$. Lower is better in each.
#
# $$
# \text{SSD} = \operatorname{mean} (F - M)^2, \qquad \text{NCC} = -\operatorname{corr}(F, M),
# $$
#
# $$
# \text{MI} = -\sum_{f, m} p(f, m) \ln \frac{p(f, m)}{p(f)\, p(m)}, \qquad
# \text{MIND} = \operatorname{mean} \lVert d[F] - d[M] \rVert^2 .
# $$
#
# Here $p$ is the joint histogram of the two images' intensities. SSD assumes that the intensities are equal, and NCC
# that they are linearly related. MI assumes only statistical dependence. MIND compares local structure instead of
# intensities.
#
# We translate the phantom's T2 relative to its T1, and evaluate each cost over the whole head and over the brain alone.

# %%
landscapes = {}
for seed in chapter.seeds:
    case = create_phantom_case(Recipe(seed, noise=noise))
    brain_mask = binary_erosion(case.head, iterations=15)
    for name, region in {"Whole head": case.head, "Brain": brain_mask}.items():
        landscapes[name, seed] = compute_cost_landscapes(case, region, reach=7)
plot_landscapes(
    {name: landscapes[name, seed] for name in ("Whole head", "Brain")}
)

# %% [markdown]
# Dark means low cost. The cross marks the true alignment, and the circle marks the minimum. At the true alignment, SSD
# and NCC have a *maximum*, while MI and MIND have a narrow minimum. The result is the same for every seed:

# %%
runs = compute_minimum_offsets(landscapes)
display_items(
    plot_spread(runs, label="Error of the cost minimum (px)", log=False)
)

# %% tags=["remove-input"]
min_intensity_error = runs[runs.variant.isin(["SSD", "NCC"])].error.min()
max_mind_error = runs[runs.variant == "MIND"].error.max()
chapter.verdict(
    "intensity",
    f"SSD and NCC miss by {min_intensity_error:.0f} px or more, MIND by {max_mind_error:.0f}",
    min_intensity_error >= 1 > max_mind_error,
)

# %% [markdown]
# The basin around each minimum is only a few pixels wide. The solver therefore starts on downsampled images, where the
# same number of pixels covers a larger distance.
#
# ## The descriptor channels
#
# MIND has four channels in 2D. Each measures the similarity between a pixel and one of its neighbours, and is bright
# where they are similar.

# %%
noise_free_case = create_phantom_case(Recipe(chapter.seeds[0]))
mind_descriptor = SelfSimilarity.named("mind", dim=2)
crop = np.s_[..., 60:150, 45:135]
images = {"T1": noise_free_case.fixed.data, "T2": noise_free_case.moving.data}
channels = {name: mind_descriptor(image) for name, image in images.items()}
plot_image_rows(
    {
        name: [images[name][crop].numpy(), *channels[name][crop].numpy()]
        for name in images
    },
    ["Image", "Above", "Left", "Right", "Below"],
)


# %% tags=["remove-cell"]
def compute_correlation(pair):
    return torch.corrcoef(
        torch.stack([x[..., brain_mask].flatten() for x in pair])
    )[0, 1]


brain_mask = torch.from_numpy(
    binary_erosion(noise_free_case.head, iterations=15)
)
channel_correlation = compute_correlation(channels.values())
quote(
    intensity_correlation=compute_correlation(images.values()),
    channel_correlation=channel_correlation,
)

# %% [markdown]
# A channel is bright on edges parallel to its offset, dark on edges perpendicular to it, and mid-grey in uniform
# regions. Within the brain, the correlation between T1 and T2 is {glue:text}`intensity_correlation:.2f` for the
# intensities and {glue:text}`channel_correlation:+.2f` for the channels. The channels are invariant to the sign of an
# edge, which is what differs between contrasts.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion("Max error of the MIND minimum (px)", max_mind_error, 0),
    Criterion(
        "Max error of the MI minimum (px)",
        runs[runs.variant == "MI"].error.max(),
        0,
    ),
    Criterion.at_least(
        "Min error of the SSD and NCC minima (px)", min_intensity_error, 1
    ),
    Criterion.at_least(
        "Correlation of the T1 and T2 descriptors", channel_correlation, 0.5
    ),
)
