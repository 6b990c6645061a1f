"""Betti matching of two masks (Stucki, Paetzold, Shit, Menze and Bauer, 2023), without computing a barcode.

Voxels are the vertices of a cubical complex, and a cell is in a mask if all its corners are. Starting from the union U
of the masks, the other cells are added in the raster order of their lowest corners, and then by axis. Each component,
loop or cavity of a mask X that survives in U is destroyed by one of those cells; call them D(X). The matched count of a
dimension is the size of D(prediction) ∩ D(truth).

Components and cavities need only connectivity. For loops, Alexander duality turns the complement of X into a graph
whose nodes are cubes and whose links are faces. Take the faces outside U in reverse order. A face is in D(X) if and
only if the cycle that it closes is independent of the earlier cycles in the homology of that complement. Each edge
outside X gives one relation: the four faces around it sum to zero. Nearly all relations state that a cycle is trivial
or that two are equivalent, which a union-find records. The remainder go through Gaussian elimination.
"""

from itertools import combinations
from typing import NamedTuple

import numpy as np

from voxbook.base.jit import kernel
from voxbook.base.union_find import find_root
from voxbook.surfaces.components import label_components

_PREDICTED, _TRUE, _UNION, _TILE = 1, 2, 4, 8  # voxel flags; a cell's flags are the AND of its corners' flags


class BettiCounts(NamedTuple):
    """Each field is an array of three counts: components (minus one), loops and cavities."""

    matched: np.ndarray
    predicted: np.ndarray
    true: np.ndarray


def compute_euler_number(mask: np.ndarray) -> int:
    """Return vertices - edges + faces - cubes, which equals components - loops + cavities."""
    total = 0
    for axes in (axes for dimension in range(4) for axes in combinations(range(3), dimension)):
        cells = mask
        for axis in axes:
            before = (slice(None),) * axis
            cells = cells[(*before, slice(1, None))] & cells[(*before, slice(-1))]
        total += (-1) ** len(axes) * int(np.count_nonzero(cells))
    return total


def match_features(predicted: np.ndarray, true: np.ndarray) -> BettiCounts:
    """Count the matched, predicted and true topological features of two boolean volumes of the same shape."""
    masks, counts, backgrounds = [np.pad(mask, 1) for mask in (predicted, true)], [], []
    for mask in masks:
        component_count = label_components(mask, 6)[1]
        background_labels, background_count = label_components(~mask, 26)
        loop_count = component_count + background_count - 1 - compute_euler_number(mask)
        counts.append(np.array([max(component_count - 1, 0), loop_count, background_count - 1]))
        backgrounds.append(background_labels.ravel())
    matched, in_both = np.zeros(3, int), np.minimum(*counts) > 0
    if in_both.any():
        flags = masks[0] * np.uint8(_PREDICTED | _UNION) | masks[1] * np.uint8(_TRUE | _UNION)
        flags[1:-1, 1:-1, 1:-1] |= _TILE
        flags, strides = flags.ravel(), flags.strides
        if in_both[2]:
            first, second = (_find_cavity_destroyers(labels, flags) for labels in backgrounds)
            matched[2] = len(np.intersect1d(first, second))
        del backgrounds, background_labels
        if in_both[1]:
            matched[1] = _count_matched_loops(flags, strides)
        if in_both[0]:
            matched[0] = _count_matched_components(flags, strides)
    return BettiCounts(matched, *counts)


def _find_cavity_destroyers(background_labels: np.ndarray, flags: np.ndarray) -> np.ndarray:
    """Return D(X) for cavities: the last voxel outside U of each cavity in `background_labels`."""
    voxels = np.flatnonzero((background_labels != background_labels[0]) & (flags & _UNION == 0))[::-1]
    return voxels[np.unique(background_labels[voxels], return_index=True)[1]]


@kernel
def _count_matched_components(flags: np.ndarray, strides: tuple[int, int, int]) -> int:
    """Count matched components. An edge outside U is in D(X) if both components that it merges intersect X."""
    parent, component_flags, matched = np.arange(len(flags), dtype=np.int32), flags.copy(), 0
    for required_flags in (_TILE | _UNION, _TILE):
        for voxel in range(len(flags) - strides[0]):
            if flags[voxel] & required_flags != required_flags:
                continue
            for stride in strides:
                if flags[voxel] & flags[voxel + stride] & (_TILE | _UNION) == required_flags:
                    root, other_root = find_root(parent, voxel), find_root(parent, voxel + stride)
                    if root != other_root:
                        common_flags = component_flags[root] & component_flags[other_root] & (_PREDICTED | _TRUE)
                        matched += required_flags == _TILE and common_flags == _PREDICTED | _TRUE
                        component_flags[min(root, other_root)] = component_flags[root] | component_flags[other_root]
                        parent[max(root, other_root)] = min(root, other_root)
    return matched


def _count_matched_loops(flags: np.ndarray, strides: tuple[int, ...]) -> int:
    faces, cubes = _build_dual_graph(flags, strides)
    cycles = np.zeros(len(faces), np.int32)
    shared_count = _number_cycles(faces, strides, _TILE | _UNION, _TILE, cubes, cycles, 1)
    is_destroyer = np.ones(shared_count, bool)
    for mask in _PREDICTED, _TRUE:
        count = _number_cycles(faces, strides, _UNION | mask, _UNION, cubes.copy(), cycles, shared_count)
        parent = np.arange(count, dtype=np.int32)
        relations = _apply_relations(flags, strides, mask, cycles, parent)
        is_destroyer &= _find_independent_cycles(parent, relations)[:shared_count]
    return int(np.count_nonzero(is_destroyer[1:]))


@kernel
def _build_dual_graph(flags: np.ndarray, strides: tuple[int, int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return face flags, indexed `3 voxel + normal`, and a union-find of cubes whose last element is the exterior."""
    size, (z, y, x) = len(flags), strides
    faces, cubes = np.zeros(3 * size, np.uint8), np.full(size, size - 1, np.int32)
    for v in range(size - z - y - x):
        faces[3 * v] = flags[v] & flags[v + y] & flags[v + x] & flags[v + y + x]
        faces[3 * v + 1] = flags[v] & flags[v + z] & flags[v + x] & flags[v + z + x]
        faces[3 * v + 2] = flags[v] & flags[v + z] & flags[v + y] & flags[v + z + y]
        if flags[v] & flags[v + z + y + x] & _TILE:
            cubes[v] = v
    return faces, cubes


@kernel
def _number_cycles(
    faces: np.ndarray,
    strides: tuple[int, int, int],
    flag_mask: int,
    required_flags: int,
    cubes: np.ndarray,
    cycles: np.ndarray,
    count: int,
) -> int:
    """Merge cubes across the faces with `flags & flag_mask == required_flags`, in reverse order.

    A face that closes a cycle gets the next cycle index in `cycles`, and any other gets 0. Returns the new `count`.
    """
    for voxel in range(len(cubes) - 1, -1, -1):
        for normal in range(2, -1, -1):
            face = 3 * voxel + normal
            if faces[face] & flag_mask == required_flags:
                root, other_root = find_root(cubes, voxel), find_root(cubes, voxel - strides[normal])
                cubes[min(root, other_root)] = max(root, other_root)
                cycles[face] = count * (root == other_root)
                count += root == other_root
    return count


@kernel
def _try_merge_cycles(parent: np.ndarray, a: int, b: int, c: int, d: int) -> bool:
    """Record `a + b + c + d = 0` if it reduces to an equivalence of two cycles, and return whether it did.

    The lower cycle index becomes the representative.
    """
    a, b, c, d = find_root(parent, a), find_root(parent, b), find_root(parent, c), find_root(parent, d)
    a, b, c, d = min(a, b), max(a, b), min(c, d), max(c, d)
    a, c, b, d = min(a, c), max(a, c), min(b, d), max(b, d)
    b, c = min(b, c), max(b, c)
    if a == b:
        parent[d] = c
    elif b == c:
        parent[d] = a
    elif c == d:
        parent[b] = a
    else:
        return False
    return True


@kernel
def _apply_relations(
    flags: np.ndarray, strides: tuple[int, int, int], mask: int, cycles: np.ndarray, parent: np.ndarray
) -> np.ndarray:
    """Apply the relation of every edge outside `mask`, and return the unresolved ones as `(n, 4)` cycle indices."""
    unresolved = [(np.int64(0), np.int64(0), np.int64(0), np.int64(0))]
    for v in range(len(flags) - strides[0] - 1, strides[0], -1):
        for axis, first, second in ((2, 0, 1), (1, 0, 2), (0, 1, 2)):
            if flags[v] & flags[v + strides[axis]] & (_TILE | mask) == _TILE:
                a, b = np.int64(cycles[3 * v + first]), np.int64(cycles[3 * (v - strides[second]) + first])
                c, d = np.int64(cycles[3 * v + second]), np.int64(cycles[3 * (v - strides[first]) + second])
                if not _try_merge_cycles(parent, a, b, c, d):
                    unresolved.append((a, b, c, d))
    while True:
        previous_count = len(unresolved)
        unresolved = [(a, b, c, d) for a, b, c, d in unresolved[::-1] if not _try_merge_cycles(parent, a, b, c, d)]
        if len(unresolved) >= 0.98 * previous_count:  # another sweep would cost more than it saves
            break
    relations = np.empty((len(unresolved), 4), np.int32)
    for row, relation in enumerate(unresolved):
        for column in range(4):
            relations[row, column] = find_root(parent, relation[column])
    return relations


@kernel
def _add_mod2(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the sum modulo 2 (the symmetric difference) of two sorted index sets."""
    total, i, j, n = np.empty(len(left) + len(right), np.int32), 0, 0, 0
    while i < len(left) or j < len(right):
        take_left = j == len(right) or (i < len(left) and left[i] <= right[j])
        take_right = i == len(left) or (j < len(right) and right[j] <= left[i])
        total[n] = left[i] if take_left else right[j]
        i, j, n = i + take_left, j + take_right, n + (take_left != take_right)
    return total[:n]


@kernel
def _find_independent_cycles(parent: np.ndarray, relations: np.ndarray) -> np.ndarray:
    """Flag the cycles that `relations` do not express as a sum of earlier cycles."""
    reduced = [np.empty(0, np.int32)]
    pivot_rows = np.zeros(len(parent), np.int32)
    for relation in relations:
        row = reduced[0]
        for column in range(4):
            if relation[column]:
                row = _add_mod2(row, relation[column : column + 1])
        while len(row) and pivot_rows[row[-1]]:
            row = _add_mod2(row, reduced[pivot_rows[row[-1]]])
        if len(row):
            pivot_rows[row[-1]] = len(reduced)
            reduced.append(row)
    independent = np.empty(len(parent), np.bool_)
    for cycle in range(len(parent)):
        independent[cycle] = parent[cycle] == cycle and not pivot_rows[cycle]
    return independent
