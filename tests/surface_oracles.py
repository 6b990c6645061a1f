"""The score's terms from third-party libraries, and the write-up's postprocessing in plain SciPy."""

import warnings
from itertools import product

import numpy as np
import surface_distance
from scipy import ndimage
from skimage.metrics import variation_of_information

CUBE = np.ones((3, 3, 3))


def split_into_tiles(predicted, true):
    halves = [[slice(part[0], part[-1] + 1) for part in np.array_split(range(size), 2)] for size in true.shape]
    return [(predicted[tile], true[tile]) for tile in product(*halves)]


def surface_dice(predicted, true):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        distances = surface_distance.compute_surface_distances(true, predicted, (1, 1, 1))
    return surface_distance.compute_surface_dice_at_tolerance(distances, 2)


def voi(predicted, true):
    either = predicted | true
    return variation_of_information(*(ndimage.label(mask, CUBE)[0][either] for mask in (predicted, true))).sum()


def plain_recipe(mask):
    def remove_small_components(mask):
        component_labels = ndimage.label(mask, CUBE)[0]
        return mask & (np.bincount(component_labels.ravel()) >= 50)[component_labels]

    def apply_slicewise(function, mask, axis=0):
        return np.stack([function(plane) for plane in np.moveaxis(mask, axis, 0)], axis)

    def fill_holes(mask):
        for axis in range(3):
            mask = apply_slicewise(ndimage.binary_fill_holes, mask, axis)
        return mask

    mask = remove_small_components(mask)
    for step in (
        lambda mask: apply_slicewise(lambda plane: ndimage.binary_closing(np.pad(plane, 1))[1:-1, 1:-1], mask),
        fill_holes,
        lambda mask: apply_slicewise(ndimage.binary_opening, mask),
    ):
        changed = step(mask)
        if ndimage.label(changed, CUBE)[1] >= ndimage.label(mask, CUBE)[1]:
            mask = changed
    return remove_small_components(mask)
