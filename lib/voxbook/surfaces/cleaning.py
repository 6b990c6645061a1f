"""Postprocessing of a prediction into a mask of sheets."""

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from voxbook.base.errors import InputError
from voxbook.surfaces.components import label_components, list_cube_offsets
from voxbook.surfaces.gaps import BLOCK_SIZE, find_gap_candidates
from voxbook.surfaces.hole_filling import fill_holes, find_rejected_voxels
from voxbook.surfaces.recipe import MIN_COMPONENT_VOXELS, apply_writeup_recipe
from voxbook.surfaces.volumes import VolumeSource, as_confidence
from voxbook.surfaces.windows import Box

RECIPES = "safe", "writeup", "none"
_MAX_HOLE_WIDTH = 16  # voxels; larger values gained little on the synthetic scrolls, and are slower
_LOW_CONFIDENCE, _MAX_CONFIDENCE = 25, 255  # byte confidences: probabilities 0.1 and 1
_WEAK_FRACTION = 0.4  # of the range from the threshold to 1: by default, voxels under 0.7 are weak
_MAX_BRIDGE_VOXELS = 25  # a bridge's cross-section is smaller, and a sheet's is larger
# Debris is a component under 1000 voxels and under 2% of the largest component, with over 5% interior voxels and a
# mean probability under 0.9.
_MAX_DEBRIS_VOXELS, _MAX_DEBRIS_FRACTION, _MIN_DEBRIS_CORE_FRACTION, _HIGH_CONFIDENCE = 1000, 0.02, 0.05, 230
# A hole in a thin surface is an error. Sheets that are segmented at their full thickness have real pores and tunnels
# between their plies, so there only the probabilities can show an error. Real sheets have a core fraction near 0.45.
_MAX_SURFACE_CORE_FRACTION = 0.1
_CORE_SAMPLE_STRIDE = 61  # a prime
_MARGIN = 3  # voxels of padding, so that no neighbourhood leaves the array


def clean(
    prediction: VolumeSource, recipe: str = "safe", threshold: float = 0.5, least_voxels: int = MIN_COMPONENT_VOXELS
) -> np.ndarray:
    """Convert a mask or probabilities, given as an array or a TIFF file, to a postprocessed boolean mask.

    Args:
        recipe: `"safe"` removes low-confidence bridges and small components and fills holes, without thinning or
            merging sheets. In sheets over about 5 voxels thick, whose pores are real, it fills only holes with a mean
            probability over 0.1. `"writeup"` is slice-wise closing, hole filling and opening. `"none"` only applies the
            threshold.
        threshold: The probability that a voxel must exceed, rounded to a multiple of 1/256.
        least_voxels: Minimum size of a connected component, in voxels.
    """
    if recipe not in RECIPES:
        raise InputError(f"recipe must be one of {', '.join(RECIPES)}, got {recipe!r}")
    if not 0 < threshold < 1:
        raise InputError(f"threshold must be in (0, 1), got {threshold}")
    confidence = as_confidence(prediction)
    min_confidence = min(max(round(256 * threshold), 1), _MAX_CONFIDENCE)
    if recipe != "safe":
        mask = confidence >= min_confidence
        return apply_writeup_recipe(mask, least_voxels) if recipe == "writeup" else mask
    shape = confidence.shape
    box = tuple(slice(_MARGIN, _MARGIN + size) for size in shape)
    confidence = np.pad(confidence, [(_MARGIN, _MARGIN + -(size + 2 * _MARGIN) % BLOCK_SIZE) for size in shape])
    mask = _remove_weak_bridges(confidence, min_confidence)
    may_be_porous = _measure_core_fraction(mask) > _MAX_SURFACE_CORE_FRACTION
    _remove_small_components(mask, confidence, box, least_voxels, keep_fragments=may_be_porous)
    unfilled = mask.copy() if may_be_porous else None
    _fill_sheet_holes(mask, confidence > _LOW_CONFIDENCE, box)
    if unfilled is not None:
        _revert_unsupported_patches(mask, unfilled, confidence)
    return mask[box].copy()


def _measure_core_fraction(mask: np.ndarray) -> float:
    """Estimate the fraction of `mask` that survives erosion by a ball of radius 2. It is 0 up to a thickness of 4."""
    samples = cores = np.flatnonzero(mask.ravel()[::_CORE_SAMPLE_STRIDE]) * _CORE_SAMPLE_STRIDE
    offsets = list_cube_offsets(-2, 2)
    for step in offsets[np.square(offsets).sum(1) <= 4] @ mask.strides:
        cores = cores[mask.ravel()[cores + step]]
    return len(cores) / max(len(samples), 1)


def _revert_unsupported_patches(mask: np.ndarray, unfilled: np.ndarray, confidence: np.ndarray) -> None:
    """Remove from `mask` each component of added voxels whose mean probability is at most 0.1."""
    added = mask > unfilled
    voxels = np.flatnonzero(added)
    labels = label_components(added, 26)[0].ravel()[voxels]
    is_unsupported = np.bincount(labels, confidence.ravel()[voxels]) <= _LOW_CONFIDENCE * np.bincount(labels)
    mask.ravel()[voxels[is_unsupported[labels]]] = False


def _remove_weak_bridges(confidence: np.ndarray, min_confidence: int) -> np.ndarray:
    """Threshold `confidence`, omitting the small groups of weak voxels that would merge high-confidence regions."""
    mask = confidence >= min_confidence
    strong = confidence >= min_confidence + int(_WEAK_FRACTION * (256 - min_confidence))
    rejected = find_rejected_voxels(strong, np.flatnonzero(mask > strong))
    labels, on_thin_sheet = _label_voxel_groups(rejected, mask, 2 * list_cube_offsets(-2, 2))
    mask.ravel()[rejected[(np.bincount(labels)[labels] < _MAX_BRIDGE_VOXELS) & ~on_thin_sheet]] = False
    return mask


def _remove_small_components(
    mask: np.ndarray, confidence: np.ndarray, box: Box, min_voxels: int, keep_fragments: bool
) -> None:
    """Remove components under `min_voxels`, and debris, from `mask` in place.

    A component with probability 1 on the volume's border is kept, since it may be the corner of a sheet. An interior
    voxel has all 18 face and edge neighbours, so a sheet 2 voxels thick has none. With `keep_fragments`, a
    high-confidence component within 3 voxels of a sheet is also kept, since it may be a fragment of that sheet.
    """
    component_labels, count = label_components(mask, 26)
    flat_labels, voxels, offsets = component_labels.ravel(), np.flatnonzero(mask), list_cube_offsets(-1, 1)
    labels = flat_labels[voxels]
    sizes = np.bincount(labels, minlength=count + 1)
    cores = small = voxels[(sizes < min(_MAX_DEBRIS_VOXELS, _MAX_DEBRIS_FRACTION * sizes.max()))[labels]]
    for step in offsets[np.abs(offsets).sum(1) < 3] @ mask.strides:
        cores = cores[mask.ravel()[cores + step]]
    is_thick = np.bincount(flat_labels[cores], minlength=count + 1) > _MIN_DEBRIS_CORE_FRACTION * sizes
    is_uncertain = np.bincount(flat_labels[small], confidence.ravel()[small], count + 1) < _HIGH_CONFIDENCE * sizes
    is_removed = (sizes < min_voxels) | (is_thick & is_uncertain)
    for face in ((slice(None),) * axis + (end,) for axis in range(3) for end in (0, -1)):
        is_removed[component_labels[box][face][confidence[box][face] == _MAX_CONFIDENCE]] = False
    if keep_fragments:
        candidates = voxels[is_removed[labels] & (confidence.ravel()[voxels] >= _HIGH_CONFIDENCE)]
        is_sheet = np.append(False, ~is_removed[1:])
        for step in list_cube_offsets(-_MARGIN, _MARGIN) @ mask.strides:
            is_removed[flat_labels[candidates[is_sheet[flat_labels[candidates + step]]]]] = False
    mask.ravel()[voxels[is_removed[labels]]] = False


def _fill_sheet_holes(mask: np.ndarray, uncertain: np.ndarray, box: Box) -> None:
    """Fill 6-connected holes in place, and then seal them against 26-connected paths, as the score requires.

    A hole that is only 26-connected is sealed only within `uncertain`, since every thin oblique sheet has such holes.
    Such a sheet cannot be sealed, so its 6-connected holes get an equally thin patch.
    """
    inside, near_patches = np.zeros_like(mask), np.zeros_like(mask)
    inside[box] = True
    patches = np.sort(fill_holes(mask, find_gap_candidates(mask, inside, _MAX_HOLE_WIDTH), connectivity=6))
    near_patches.ravel()[patches[:, None] + list_cube_offsets(-1, 1) @ mask.strides] = True
    mask.ravel()[patches[_label_voxel_groups(patches, mask, list_cube_offsets(-2, 1))[1]]] = True
    near_patches &= inside
    # Unguided growth gives a smoother seal. Where an adjacent sheet blocks it, a second pass starts from the patches.
    for preferred, allowed in (patches[:0], near_patches | uncertain), (patches, near_patches):
        mask.ravel()[fill_holes(mask, (preferred, np.flatnonzero(allowed > mask)), connectivity=26)] = True


def _label_voxel_groups(voxels: np.ndarray, mask: np.ndarray, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For sorted flat indices `voxels`, return each one's 26-connected label and whether it lies on a thin sheet.

    A group is on a thin sheet if no solid 2 × 2 × 2 block of `mask` begins at any of its voxels plus `offsets`.
    """
    neighbours = voxels[:, None] + list_cube_offsets(-1, 1)[:13] @ mask.strides
    nearest = np.searchsorted(voxels, neighbours.T).T
    links = np.nonzero(voxels[nearest] == neighbours)
    graph = coo_array((np.ones(len(links[0]), bool), (links[0], nearest[links])), (len(voxels),) * 2)
    labels, solid = connected_components(graph, directed=False)[1], mask.ravel()
    for step in mask.strides:
        solid = solid[:-step] & solid[step:]
    touches_block = solid.take(voxels[:, None] + offsets @ mask.strides, mode="clip").any(1)
    return labels, ~np.isin(labels, labels[touches_block])
