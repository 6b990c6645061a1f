"""The fused kernels of the descriptor distance against its torch definition."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from voxbook import Grid, Image, SelfSimilarity
from voxbook.base.dispatch import disable_kernels
from voxbook.geometry.separable import SeparableField
from voxbook.registration.objectives.dense_distance import DenseDistance, compute_hessians
from voxbook.registration.objectives.robust_losses import Loss
from voxbook.registration.objectives.samplers import DenseSampler, SubgridSampler
from voxbook.registration.objectives.subgrid_distance import SubgridDistance
from voxbook.registration.pyramid.fixed import FixedPyramid
from voxbook.registration.pyramid.levels import PairPyramid
from voxbook.registration.pyramid.preprocessing import Scan
from voxbook.registration.transform_models.cells import Cells

CPU = torch.device("cpu")
names, seeds = st.sampled_from(["ssc", "mind"]), st.integers(0, 10_000)


def create_random_problem(rng, descriptor, shape, is_masked=True):
    """A level of two noise images on an anisotropic grid, its cells, and its points under a random deformation."""
    dim = len(shape)
    grid = Grid.of(shape, rng.uniform(1, 3, dim))
    fixed, moving, *masks = torch.from_numpy(rng.random((4, *shape), np.float32))
    masks = [(mask > 0.3) * mask if is_masked else None for mask in masks]
    scans = [
        Scan.build(Image(data, grid), mask, torch.float32) for data, mask in zip((fixed, moving), masks, strict=True)
    ]
    level = PairPyramid(FixedPyramid(scans[0], descriptor), scans[1], smoothing=0).get_level(((0,) * dim,) * 2)
    matrix = np.eye(dim + 1)
    matrix[:-1] += rng.normal(0, 0.02, (dim, dim + 1))
    coefficients, bases = (
        torch.from_numpy(rng.random((dim, *[2] * dim))),
        [torch.from_numpy(rng.random((n, 2))) for n in shape],
    )
    points = SeparableField.from_grid(grid, CPU).add(coefficients / 4, bases).apply_matrix(matrix)
    return level, Cells.build(4, grid, CPU), points


@torch.no_grad()
def assert_kernels_match_definitions(compute, tolerance):
    """`compute` returns a list of tensors."""
    actual = compute()
    with disable_kernels():
        expected = compute()
    assert not all(map(torch.equal, actual, expected, strict=True)), "no kernel ran"
    for first, second in zip(actual, expected, strict=True):
        torch.testing.assert_close(first, second, atol=tolerance * second.abs().max().item(), rtol=0)


@given(
    names,
    st.sampled_from([2, 3]),
    seeds,
    st.sampled_from([0.0, 0.5, 0.9]),
    st.integers(1, 2),
    st.sampled_from([0.0, 0.5, 1.0]),
    st.booleans(),
)
def test_dense_kernels_match_definitions(name, dim, seed, patch, dilation, forward_share, huber):
    rng = np.random.default_rng(seed)
    descriptor = replace(SelfSimilarity.named(name, dim, dilation), patch=patch)
    level, cells, points = create_random_problem(rng, descriptor, tuple(rng.integers(2, 40, dim)))
    distance = DenseDistance(DenseSampler(level, level.fixed.margin), cells, forward_share, 0.02, Loss(huber, 0.5))
    warped, overlap = level.warp(points)
    assert_kernels_match_definitions(
        lambda: [*distance.compare_warped(level.fixed, warped, overlap), compute_hessians(level.fixed, overlap, cells)],
        2e-5,
    )


@given(names, seeds, st.sampled_from([60, 900, 9000]), st.booleans(), st.booleans())
def test_subgrid_kernels_match_definitions(name, seed, max_count, is_masked, huber):
    rng = np.random.default_rng(seed)
    level, cells, points = create_random_problem(
        rng, SelfSimilarity.named(name, 3), tuple(rng.integers(8, 24, 3)), is_masked
    )
    sampler, forward_share = SubgridSampler.build(level, max_count), rng.random()

    def compute():
        distance = SubgridDistance(sampler.with_level(level), cells, forward_share, (0.01, 0.02), Loss(huber, 0.5))
        return [*distance(points), distance.compute_hessians(points)]

    assert_kernels_match_definitions(compute, 3e-4)


@pytest.mark.parametrize("is_dense", [True, False])
def test_kernels_do_not_depend_on_thread_count(is_dense):
    def compute_gradient(thread_count):
        torch.set_num_threads(thread_count)
        level, cells, points = create_random_problem(
            np.random.default_rng(0), SelfSimilarity.named("ssc", 3), (60, 90, 70)
        )
        if is_dense:
            return DenseDistance(DenseSampler(level, level.fixed.margin), cells, 0.5, 0.02, Loss(False, 0.5))(
                points
            ).gradient
        distance = SubgridDistance(SubgridSampler.build(level, 400_000), cells, 0.5, (0.01, 0.02), Loss(False, 0.5))
        return distance(points).gradient, distance.compute_hessians(points)

    original_count = torch.get_num_threads()
    try:
        torch.testing.assert_close(compute_gradient(1), compute_gradient(4), atol=1e-5 if is_dense else 1e-3, rtol=1e-5)
    finally:
        torch.set_num_threads(original_count)
