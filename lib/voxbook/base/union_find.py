"""Disjoint sets, as an array that holds each node's parent."""

import numpy as np

from voxbook.base.jit import kernel


@kernel
def find_root(parent: np.ndarray, node: int) -> int:
    while parent[node] != node:
        parent[node] = parent[parent[node]]
        node = parent[node]
    return node
