"""Hole candidates: short gaps in a mask that are tangent to its sheets. Masks are bit-packed into 64-bit words."""

from functools import reduce

import numpy as np
from scipy import ndimage

from voxbook.surfaces.components import list_cube_offsets, map_in_threads

BLOCK_SIZE = 8  # voxels; the sides of a mask must be multiples of this
_DIRECTIONS = list_cube_offsets(-1, 1)[14:]
_MAX_CROSSING_RATIO = 0.5  # sin 30°; smaller values miss holes, and larger ones are slower


def _shift_bits(words: np.ndarray, bits: int) -> np.ndarray:
    """Rotate the bit string `words` by `bits` positions towards higher indices."""
    word_shift, bit_shift = divmod(int(bits), 64)
    words = np.roll(words, word_shift)
    return words << np.uint64(bit_shift) | np.roll(words, 1) >> np.uint64(64 - bit_shift) if bit_shift else words


def _dilate_bits(words: np.ndarray, step: int, count: int) -> np.ndarray:
    """Return the union of `words` shifted by 0, `step`, ..., `count * step` bits."""
    done = 0
    while done < count:
        increment = min(done + 1, count - done)
        words, done = words | _shift_bits(words, increment * step), done + increment
    return words


def find_gap_candidates(mask: np.ndarray, region: np.ndarray, max_length: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices in `region` of gaps up to `max_length` voxels long, and of their adjacent voxels.

    Gaps are found by closing along lines in 13 directions. A direction is tangent to the sheets in a block if it
    crosses their surface at most half as often as another does. Lines wrap around the array, which can only add
    candidates.
    """
    words, allowed = (np.packbits(volume, bitorder="little").view("<u8") for volume in (mask, region))
    depth, height, width = (size // BLOCK_SIZE for size in mask.shape)
    steps, lengths = _DIRECTIONS @ mask.strides, np.linalg.norm(_DIRECTIONS, axis=1)

    def view_blocks(words: np.ndarray) -> np.ndarray:
        return words.view(np.uint8).reshape(depth, BLOCK_SIZE, height, BLOCK_SIZE, width)

    def count_crossings(step: int, length: float) -> np.ndarray:
        counts = np.bitwise_count(view_blocks(words ^ _shift_bits(words, step))).sum(1, np.uint8).sum(2, np.float32)
        return ndimage.gaussian_filter(counts / length, 0.6)

    def dilate(words: np.ndarray) -> np.ndarray:
        shifted = (_shift_bits(words, sign * step) for step in mask.strides for sign in (-1, 1))
        return reduce(np.bitwise_or, shifted, words)

    def unpack_indices(words: np.ndarray) -> np.ndarray:
        return np.flatnonzero(np.unpackbits((words & allowed).view(np.uint8), bitorder="little").view(bool))

    def find_gaps(words: np.ndarray) -> np.ndarray:
        gaps = np.zeros_like(words)
        for step, count, tangent in zip(steps, (max_length // lengths).astype(int), is_tangent, strict=True):
            closed = ~_dilate_bits(~_dilate_bits(words, step, count), -step, count)
            view_blocks(gaps)[...] |= view_blocks(closed) * tangent
        return gaps

    rates, thick = np.stack(map_in_threads(count_crossings, steps, lengths)), words
    is_tangent = (rates <= _MAX_CROSSING_RATIO * rates.max(0))[:, :, None, :, None]
    for step in mask.strides:
        thick = thick & _shift_bits(thick, step)
    for step in mask.strides:
        thick = _dilate_bits(thick, -step, 1)
    thickened = words | dilate(words & ~dilate(thick))  # lines leave an oblique sheet 1 voxel thick
    gaps, adjacent = map_in_threads(find_gaps, (words, thickened))
    gaps, adjacent = map_in_threads(unpack_indices, (gaps & ~words, dilate(adjacent & ~words) & ~gaps & ~words))
    return gaps, adjacent
