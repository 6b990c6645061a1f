# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Real scans
#
# **Do the results on phantoms carry over to real anatomy in 3D?**
#
# The phantom has uniform tissues and sharp edges, whereas real scans have texture, thick slices and artefacts. We test
# on two more realistic data sets: real anatomy with a known synthetic transform, and unprocessed clinical scans.

# %% tags=["parameters"]
profile = "quick"
seeds = None

# %% tags=["hide-input"]
import pandas as pd
import SimpleITK as sitk

import voxbook
from voxbook.book.figures import plot_before_and_after
from voxbook.evaluation.clinical import list_clinical_pairs, load_clinical_case
from voxbook.evaluation.fixtures import load_template_pair
from voxbook.evaluation.gate import Criterion
from voxbook.evaluation.planted import Recipe, plant_deformation
from voxbook.io.samples import find_sample_directory
from voxbook.view.chapter import Chapter, check, display_items, quote

chapter = Chapter("scans", profile, seeds)

# %% [markdown]
# ## The ICBM152 template
#
# This T1 is an average of 152 real brains, made at the Montreal Neurological Institute (Fonov et al., NeuroImage,
# 2011). It ships with nilearn, so it needs no download. The T2 is **simulated** from the template's grey- and
# white-matter maps. We load both at 2 mm, rotate, translate and deform the T1, and add bias and noise.

# %%
t1, t2 = load_template_pair(spacing=2)
rows = []
for seed in chapter.seeds[::2]:
    case = plant_deformation(
        t1, t2, Recipe(seed, 12, shift=8, bend=6, bias=0.3, noise=0.02)
    )
    result = voxbook.register(case.fixed, case.moving)
    error_before = case.compute_displacement_error(sitk.Transform())
    error_after = case.compute_displacement_error(result.transform.to_sitk())
    rows.append((seed, error_before, error_after, result.min_jacobian))
template_runs = pd.DataFrame(
    rows, columns=["seed", "before (mm)", "after (mm)", "min Jacobian"]
)
display_items(template_runs)

# %% tags=["remove-cell"]
quote(max_error=template_runs["after (mm)"].max())

# %% [markdown]
# The displacement RMSE is at most {glue:text}`max_error:.2f` mm, a fraction of a voxel. The viewer below shows the last
# case. Untick *Registered* to see the initial alignment. In the checkerboard, contours should be continuous across
# squares. The warp grid shows a regular grid in the moving image, mapped into the fixed image.

# %%
voxbook.Viewer(result)

# %% [markdown]
# ## Clinical scans
#
# These are T1, T2 and FLAIR scans of people with multiple sclerosis, with slices 3 to 4 mm thick (Lesjak, Pernuš, Likar
# and Špiclin, Neuroinformatics, 2016; CC-BY). There is no ground truth, but the authors published their alignment,
# which is accurate to about 1 mm. Scans from one visit are already nearly aligned, so we first perturb the moving
# image's header by a rotation of 10° and a translation of 10 mm. Some of these scans were used to choose voxbook's
# defaults.

# %% tags=["hide-input"]
sample_directory, criteria = find_sample_directory(), []
if sample_directory:
    pairs, rows = list_clinical_pairs(sample_directory), []
    for seed, pair in list(enumerate(pairs))[:: 1 if chapter.full else 7]:
        clinical_case = load_clinical_case(*pair, seed)
        result = voxbook.register(
            clinical_case.fixed, clinical_case.moving, "rigid"
        )
        names = [path.name.removesuffix(".nii.gz") for path in pair]
        error_before = clinical_case.compute_distance(lambda points: points)
        rows.append(
            (
                pair[0].parent.name,
                *names,
                error_before,
                clinical_case.compute_distance(result.transform),
            )
        )
    clinical_runs = pd.DataFrame(
        rows,
        columns=["patient", "fixed", "moving", "before (mm)", "after (mm)"],
    )
    display_items(clinical_runs, plot_before_and_after(result))
    max_distance = clinical_runs["after (mm)"].max()
    criteria = [
        Criterion(
            "Max distance from the published alignment (mm)", max_distance, 1.0
        )
    ]
else:
    display_items(
        "**Skipped:** this build had no [sample data](../../docs/measurements.md#sample-data)."
    )

# %% [markdown]
# The distances are RMS values over the central region of the head. The skull does not deform between scans, so these
# runs use the rigid model.
#
# ## Criteria

# %% tags=["remove-input"]
check(
    Criterion(
        "Max RMSE on the template (mm)", template_runs["after (mm)"].max(), 0.6
    ),
    Criterion.at_least(
        "Min Jacobian determinant",
        template_runs["min Jacobian"].min(),
        0.1,
    ),
    criteria,
)
