"""Hole filling by topology-constrained growth and shrinking of a mask, one voxel at a time.

A voxel is added only if the mask in its neighbourhood is connected, so growth can close a hole but cannot merge two
sheets, or two windings of one. It may not enclose a cavity either. The voxels are then removed in reverse order, unless
that would reopen a hole. The remainder is a membrane across each hole; without holes, every step is undone.

A neighbourhood is 27 bits, indexed `9 z + 3 y + x`. Its component counts are the topological numbers of Bertrand and
Malandain.
"""

from typing import Literal

import numpy as np

from voxbook.base.jit import kernel
from voxbook.surfaces.components import list_cube_offsets

_NEIGHBOUR_OFFSETS = list_cube_offsets(-1, 1)


def _pack_bits(selected: np.ndarray) -> int:
    return int(selected @ 2 ** np.arange(27))


_DISTANCES = np.abs(_NEIGHBOUR_OFFSETS).sum(1)
_FACES, _EDGES, _NEIGHBOURS = _pack_bits(_DISTANCES == 1), _pack_bits(_DISTANCES == 2), _pack_bits(_DISTANCES > 0)
_NOT_FIRST_X, _NOT_LAST_X, _NOT_FIRST_Y, _NOT_LAST_Y = (
    _pack_bits(_NEIGHBOUR_OFFSETS[:, a] != end) for a in (2, 1) for end in (-1, 1)
)
_SOLID, _FREE, _QUEUED, _VISITED = 1, 2, 4, 8  # voxel states: in the mask, candidate, in the queue, flood-filled
_RETAINED = 16  # closed a hole, or is adjacent to a retained voxel
_SIMPLE, _MERGES, _CLOSES, _FILLS = range(4)  # a new voxel: has no effect, merges parts, closes a hole, fills a cavity
_CACHE_SIZE = 65521  # entries in the cache of neighbourhood classifications; a prime
_MAX_CAVITY_RADIUS = 32  # voxels; a background region that extends further from its opening is not a cavity
_MAX_CAVITY_VOXELS = (2 * _MAX_CAVITY_RADIUS + 3) ** 3


def fill_holes(mask: np.ndarray, candidates: tuple[np.ndarray, np.ndarray], connectivity: Literal[6, 26]) -> np.ndarray:
    """Return the flat indices of the voxels that fill holes in `mask`.

    Args:
        candidates: Two arrays of flat indices that growth may use, none on the array's border. The first is exhausted
            before the second, which keeps an adjacent sheet from growing into a hole and blocking it.
        connectivity: Of a background path that counts as a hole: 6, or 26 as in the score.
    """
    seal_corners = connectivity == 26
    state, grown = _grow_mask(mask, candidates, seal_corners)
    return _shrink(state.ravel(), grown[::-1].copy(), _NEIGHBOUR_OFFSETS @ mask.strides, seal_corners)


def find_rejected_voxels(mask: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the flat indices in `candidates` that are unreachable from `mask` or would merge parts of it."""
    state = _grow_mask(mask, (candidates[:0], candidates), seal_corners=False)[0]
    return candidates[state.ravel()[candidates] & _SOLID == 0]


def _grow_mask(
    mask: np.ndarray, candidates: tuple[np.ndarray, np.ndarray], seal_corners: bool
) -> tuple[np.ndarray, np.ndarray]:
    state, (queue, grown) = mask.view(np.uint8).copy(), np.empty((2, sum(map(len, candidates)) + 1), np.int64)
    return state, grown[: _grow(state, candidates, _NEIGHBOUR_OFFSETS @ mask.strides, seal_corners, queue, grown)]


@kernel
def _pack_neighbourhood(state: np.ndarray, voxel: int, offsets: np.ndarray) -> int:
    bits = 0
    for row in range(9):
        index = np.uint64(voxel + offsets[3 * row])
        row_bits = (state[index] & 1) | (state[index + np.uint64(1)] & 1) << 1 | (state[index + np.uint64(2)] & 1) << 2
        bits |= int(np.int64(row_bits)) << 3 * row
    return bits & _NEIGHBOURS


@kernel
def _find_first_component(bits: int, by_faces: bool) -> int:
    """Return the bits of one component of a neighbourhood that is adjacent to its centre, or 0.

    With `by_faces`, paths are 6-connected and exclude the corners.
    """
    starts = bits & _FACES if by_faces else bits
    component, previous = starts & -starts, 0
    while component != previous:
        previous = component
        component |= (previous << 1 & _NOT_FIRST_X) | (previous >> 1 & _NOT_LAST_X)
        frontier = previous if by_faces else component
        component |= (frontier << 3 & _NOT_FIRST_Y) | (frontier >> 3 & _NOT_LAST_Y)
        frontier = previous if by_faces else component
        component = (component | frontier << 9 | frontier >> 9) & bits & (_FACES | _EDGES if by_faces else _NEIGHBOURS)
    return component


@kernel
def _is_connected(bits: int, seal_corners: bool) -> bool:
    if seal_corners and (not bits & _FACES or bits & _FACES & ~_find_first_component(bits, seal_corners)):
        return False
    return bits != 0 and bits == _find_first_component(bits, np.bool_(False))


@kernel
def _classify_voxel(solid: int, seal_corners: bool) -> int:
    """Return the topological effect of adding a voxel whose neighbourhood bits are `solid`."""
    if not _is_connected(solid, seal_corners):
        return _MERGES
    empty = _NEIGHBOURS & ~solid
    component = _find_first_component(empty, not seal_corners)
    if not component:
        return _FILLS
    return _CLOSES if empty & ~component & (_NEIGHBOURS if seal_corners else _FACES) else _SIMPLE


@kernel
def _encloses_cavity(
    volume: np.ndarray, voxel: int, steps: np.ndarray, positions: np.ndarray, stack: np.ndarray
) -> bool:
    """Return whether adding `voxel` would enclose a cavity of at most `_MAX_CAVITY_RADIUS` around it.

    The flood fill from each background neighbour is depth-first and keeps its direction, to leave open regions quickly.
    """
    state, (_, height, width) = volume.ravel(), volume.shape
    origin = voxel // (height * width), voxel // width % height, voxel % width
    for start in range(len(steps)):
        if state[voxel + steps[start]] & _SOLID:
            continue
        state[voxel] |= _VISITED
        stack[0], count, current, direction, is_open = (voxel, 0, 0, 0, 0), 1, 0, start, False
        while not is_open:
            for attempt in range(len(steps) if current else 1):
                step = (direction + attempt) % len(steps)
                if not state[stack[current, 0] + steps[step]] & (_SOLID | _VISITED):
                    stack[count, 0], stack[count, 4] = stack[current, 0] + steps[step], current
                    for axis in range(3):
                        stack[count, 1 + axis] = distance = stack[current, 1 + axis] + positions[step, axis]
                        is_inside = 0 < origin[axis] + distance < volume.shape[axis] - 1
                        is_open |= abs(distance) > _MAX_CAVITY_RADIUS or not is_inside
                    state[stack[count, 0]] |= _VISITED
                    current, direction, count = count, step, count + 1
                    break
            else:
                current = stack[current, 4]
                if not current:
                    break
        for flooded in stack[:count, 0]:
            state[flooded] &= ~_VISITED
        if not is_open:
            return True
    return False


@kernel
def _grow(
    volume: np.ndarray,
    candidates: tuple[np.ndarray, np.ndarray],
    offsets: np.ndarray,
    seal_corners: bool,
    queue: np.ndarray,
    grown: np.ndarray,
) -> int:
    """Grow breadth-first, and return the count in `grown`. A rejected voxel is retried when a neighbour is added."""
    state, passable = volume.ravel(), (_DISTANCES > 0) & ((3 if seal_corners else 1) >= _DISTANCES)
    faces, steps, positions = offsets[_DISTANCES == 1], offsets[passable], _NEIGHBOUR_OFFSETS[passable]
    stack, head, tail, count = np.empty((_MAX_CAVITY_VOXELS, 5), np.int64), 0, 0, 0
    cache = np.full(_CACHE_SIZE, -1, np.int32)
    for voxels in candidates:
        for voxel in voxels:
            state[voxel] = state[voxel] or _FREE
        for voxel in voxels:
            neighbour_flags = 0
            for step in faces:
                neighbour_flags |= state[voxel + step]
            if state[voxel] == _FREE and neighbour_flags & _SOLID:
                state[voxel], queue[tail], tail = _QUEUED, voxel, (tail + 1) * (tail + 1 < len(queue))
        while head != tail:
            voxel, head = queue[head], (head + 1) * (head + 1 < len(queue))
            solid, state[voxel] = _pack_neighbourhood(state, voxel, offsets), _FREE
            slot = np.uint32(solid) % np.uint32(_CACHE_SIZE)
            if cache[slot] >> 2 != solid:
                cache[slot] = solid << 2 | _classify_voxel(solid, seal_corners)
            effect = cache[slot] & 3
            if effect == _MERGES or (effect == _CLOSES and _encloses_cavity(volume, voxel, steps, positions, stack)):
                continue
            state[voxel], grown[count], count = _SOLID | _RETAINED * (effect != _SIMPLE), voxel, count + 1
            for step in faces:
                if state[voxel + step] == _FREE:
                    state[voxel + step], queue[tail] = _QUEUED, voxel + step
                    tail = (tail + 1) * (tail + 1 < len(queue))
    return count


@kernel
def _shrink(state: np.ndarray, voxels: np.ndarray, offsets: np.ndarray, seal_corners: bool) -> np.ndarray:
    """Remove `voxels` in order while the topology is unchanged, and return the retained ones.

    A voxel with no retained neighbour has the same neighbourhood as when it was added, so it is removed untested.
    """
    count, previous_count = len(voxels), -1
    while count != previous_count:
        previous_count, count = count, 0
        for voxel in voxels[:previous_count]:
            if (
                not state[voxel] & _RETAINED
                or _classify_voxel(_pack_neighbourhood(state, voxel, offsets), seal_corners) == _SIMPLE
            ):
                state[voxel] = 0
            else:
                voxels[count], count = voxel, count + 1
                for step in offsets:
                    state[voxel + step] |= _RETAINED
    return voxels[:count]
