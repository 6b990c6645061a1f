"""Distinguishing a label image from a scan."""

import numpy as np

from voxbook.geometry.image import Image

_LABEL_INTENTS = 1002, 1003  # NIfTI's
_MIN_EQUAL_FRACTION = 0.7  # a scan that was upsampled twofold by repetition reaches 0.5, and regions 7 voxels wide 0.75
_MAX_ROW_COUNT = 5000


def resembles_labels(image: Image) -> bool:
    """Whether the header says so, or the values are integers and, away from the background, piecewise constant."""
    if image.metadata.nifti_fields.get("intent_code") in _LABEL_INTENTS:
        return True
    rows = image.numpy().reshape(-1, *image.data.shape[image.grid.dim - 1 :])
    rows = rows[:: len(rows) // _MAX_ROW_COUNT | 1].reshape(-1, image.grid.shape[-1], *rows.shape[2:] or [1])
    if rows.dtype.kind == "c" or (rows.dtype.kind == "f" and (rows != rows.round()).any()):
        return False
    is_foreground = (rows != rows[0, 0]).any(-1) if image.has_channels else rows[..., 0] > rows.min()
    counted, is_equal = is_foreground[:, 1:] | is_foreground[:, :-1], (rows[:, 1:] == rows[:, :-1]).all(-1)
    return bool(counted.any() and np.mean(is_equal[counted]) >= _MIN_EQUAL_FRACTION)
