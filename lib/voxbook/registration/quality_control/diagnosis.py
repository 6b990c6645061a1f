"""The likely cause of a failed registration, and what to try next."""

from torch import Tensor

from voxbook.geometry.grid import Grid
from voxbook.registration.objectives.similarity import DescribedPair

_MAX_SIZE_RATIO = 8  # of the fields of view; a head and a crop of its hippocampus are about 5 apart
_MIN_MASK_FRACTION = 0.01  # of the image's voxels
_MIN_OVERLAP = 0.1  # of the fixed image's weight
_UNRELATED_CORRELATION = 0.1  # of the descriptors; two misaligned heads still give 0.15 or more


def diagnose_failure(
    pair: DescribedPair,
    grids: tuple[Grid, Grid],
    masks: tuple[Tensor | None, Tensor | None],
    model: str,
    has_initial: bool,
) -> str:
    """One sentence on the cause and one on the remedy, which is never an option that was given.

    Args:
        pair: The failed alignment.
        grids, masks: Of the fixed and the moving image. A mask is None unless the user gave it.
        model: As requested.
    """
    scans = pair.level.fixed.scan, pair.level.moving_scan
    for role, scan, halvings in zip(("fixed", "moving"), scans, pair.level.halvings, strict=True):
        if not scan.get_level(halvings)[0].data.any():
            return f"The {role} image is constant. Check that it is the right file."
    sizes = [float(grid.extent.max()) for grid in grids]
    if max(sizes) > _MAX_SIZE_RATIO * min(sizes):
        return "The fields of view are {:.3g} and {:.3g} mm long. Check the voxel sizes and their units.".format(*sizes)
    for role, mask in zip(("fixed", "moving"), masks, strict=True):
        if mask is not None and (fraction := float(mask.float().mean())) < _MIN_MASK_FRACTION:
            return f"The {role} mask covers only {fraction:.2%} of its image. Enlarge it."
    if has_initial:
        return "The initial transform may be too far from the solution. Check its direction, or omit it."
    if pair.overlap_fraction < _MIN_OVERLAP:
        return "The aligned images barely overlap. Give an initial transform, or crop the larger image."
    if pair.correlation < _UNRELATED_CORRELATION:
        return "The images have almost no structure in common. Check that they show the same anatomy."
    if model in ("rigid", "affine", "bspline"):
        return f"The anatomy may differ by more than the {model} model can represent. Try the default model, auto."
    remedy = (
        "Mask out what only one of them shows" if masks[0] is None and masks[1] is None else "Give an initial transform"
    )
    return (
        f"Parts of the images differ, or their modalities show different structures. {remedy}, and inspect the result."
    )
