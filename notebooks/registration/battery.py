# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # The battery
#
# **Does the method remain accurate on sixty difficult cases?**
#
# A method can pass [five cases](gate) by chance. Card 7 specifies a battery that combines twelve transforms with bias
# fields (*bias*), noise in one or both images, and lesions that are dark in T1 and bright in T2 (*blobs*). voxbook runs
# with its defaults, which were chosen on other seeds. If any gate fails, the book's build fails.

# %% tags=["parameters"]
profile = "quick"
descriptor = "ssc"  # or "module:name" for a custom descriptor
groups = []  # names from fixtures/cases.toml; by default all

# %% tags=["hide-input"]
import time

from voxbook.book.figures import plot_cases
from voxbook.book.plots import plot_heat_map, plot_spread
from voxbook.evaluation.battery import (
    MIN_RANK_CORRELATION,
    Battery,
    build_accuracy_criteria,
    build_recovery_criterion,
    build_round_trip_criterion,
    compute_noise_rank_correlation,
)
from voxbook.evaluation.degenerate import (
    build_degenerate_criteria,
    run_degenerate_pairs,
)
from voxbook.view.chapter import (
    Chapter,
    check,
    display_items,
    quote,
    resolve_descriptor,
)

chapter = Chapter("battery", profile)
options = {"descriptor": resolve_descriptor(descriptor)}
chapter.predict("battery", "oracle", "class-ratio", "noise-ranks")

# %% [markdown]
# ## The cases
#
# There are 15 groups, each a 256 × 256 phantom with its own ground-truth transform. Each group is run under four noise
# conditions: no noise, and 5% Rician noise in the T1, in the T2 and in both. These are three of the sixty cases:

# %%
battery = Battery.of(chapter.fixtures, groups)
if chapter.stores_tables:
    battery.store_oracle(chapter.command)

# %% tags=["hide-input"]
keys = list(battery.cases)
plot_cases(
    {
        "{},\n{}".format(*key): battery.cases[key]
        for key in (keys[0], keys[len(keys) // 3 + 1], keys[-1])
    }
)

# %% [markdown]
# ## Gate 1: accuracy
#
# The maximum error in each transform class has a fixed limit. In addition, each class's mean error may exceed that of
# the SimpleITK *oracle* by at most 15% plus 0.05 pixels. The oracle takes seconds per case, so its errors are read from
# a table stored by `python run.py book --full --only battery`. It is rerun for any case whose images, settings or
# SimpleITK version differ from the table's.

# %%
start_time = time.perf_counter()
transforms = battery.register_cases(**options)
seconds = time.perf_counter() - start_time
errors = battery.compute_errors(transforms)

# %% tags=["hide-input"]
methods = {"ours": "voxbook", "oracle": "SimpleITK"}
long_errors = errors.rename(columns=methods | {"class": "scenario"}).melt(
    "scenario", list(methods.values()), "variant", "error"
)
display_items(plot_spread(long_errors))
check(build_accuracy_criteria(errors))

# %% [markdown]
# Each dot is one case. The heat map shows the mean of voxbook's error minus the oracle's, by class and noise condition:

# %% tags=["hide-input"]
errors["difference"] = errors.ours - errors.oracle
display_items(
    plot_heat_map(
        errors.pivot_table("difference", "class", "noise", sort=False),
        "voxbook error − oracle error (px)",
    )
)
win_count, oracle_failure_count = (
    (errors.difference < 0).sum(),
    (errors.oracle > 5).sum(),
)
quote(
    win_count=win_count,
    case_count=len(errors),
    oracle_failure_count=oracle_failure_count,
)

# %% [markdown]
# Blue means that voxbook is more accurate, which it is on {glue:text}`win_count:.0f` of {glue:text}`case_count:.0f`
# cases. The oracle fails, with an error above 5 pixels, on {glue:text}`oracle_failure_count:.0f` cases, which inflates
# voxbook's advantage in those rows. The fixed limits do not depend on the oracle.

# %% tags=["remove-input"]
oracle_successes = errors[errors.oracle <= 5]
max_error_ratio = oracle_successes.ours.max() / oracle_successes.oracle.max()
chapter.verdict(
    "oracle",
    f"{max_error_ratio:.2f}×, leaving out the oracle's failures",
    max_error_ratio <= 0.9,
)
max_error_by_class = errors.groupby("class").ours.max()
class_error_ratio = max_error_by_class.max() / max_error_by_class.min()
chapter.verdict(
    "class-ratio", f"a factor of {class_error_ratio:.0f}", class_error_ratio < 3
)

# %% [markdown]
# The last prediction is reported, but is not a gate. It penalises a method for high accuracy on the easy classes, and
# could be satisfied by increasing the error on them.
#
# ## Gate 2: do both methods rank the noise conditions alike?
#
# Within each group, we rank the four noise conditions by each method's error. Kendall's $\tau$ is 1 if the two rankings
# agree and −1 if they are reversed. Groups with $\tau$ below 0.7 are listed, but do not fail the build.

# %%
rank_correlations = compute_noise_rank_correlation(errors)
discordant_groups = rank_correlations[
    ~(rank_correlations >= MIN_RANK_CORRELATION)
]
display_items(
    discordant_groups.rename_axis("group").reset_index(name="Kendall's τ")
)

# %% tags=["remove-input"]
chapter.verdict(
    "noise-ranks",
    f"in {len(rank_correlations) - len(discordant_groups)} of {len(rank_correlations)}",
    discordant_groups.empty,
)

# %% [markdown]
# With four values, one swapped pair already gives $\tau = 0.67$, so the card's threshold requires identical rankings.
# Also, where all four errors are a few hundredths of a pixel, their order is random.
#
# ## Gate 3: inverse consistency
#
# We also register each pair independently in the opposite direction. The composition of the two transforms should be
# the identity.

# %%
start_time = time.perf_counter()
round_trips = battery.measure_round_trips(transforms, **options)
display_items(round_trips)
check(build_round_trip_criterion(round_trips))

# %% [markdown]
# ## Gate 4: recovery from perturbations
#
# We perturb each solution by 1 pixel, by 5 pixels and by 0.1 radians, and use it to initialise a new registration with
# the initial search disabled. Only the affine part is passed on, so the deformation must be estimated again. A run has
# recovered if its error is at most 110% of the original error plus 0.02 pixels.

# %%
recoveries = battery.measure_recoveries(transforms, **options)
recovery_counts = recoveries.groupby("perturbation", sort=False).recovered.agg(
    ["sum", "count"]
)
display_items(
    recovery_counts.set_axis(["recovered", "total"], axis=1).reset_index()
)
check(build_recovery_criterion(recoveries))

# %% [markdown]
# ## Gate 5: degenerate images
#
# Three aligned pairs have regions where the local variance in the descriptor's denominator is zero: a head with a block
# of uniform white matter, a constant image with one outlier pixel, and a constant image. For each, the result must stay
# at the identity, with finite values and gradients.

# %%
degenerate_runs = run_degenerate_pairs(**options)
display_items(degenerate_runs)
check(build_degenerate_criteria(degenerate_runs))

# %% tags=["remove-input"]
quote(seconds=seconds + time.perf_counter() - start_time)
chapter.verdict(
    "battery", f"worst error {errors.ours.max():.2f} px", held=True
)  # check() has already raised if a gate failed

# %% [markdown]
# All voxbook runs, including the recovery runs, took {glue:text}`seconds:.0f` seconds in total.
#
# To run your own descriptor through these gates, see [adding a descriptor](../../docs/extending.md).
