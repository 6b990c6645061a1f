import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from voxbook import SelfSimilarity

names, dims, seeds = st.sampled_from(["ssc", "mind"]), st.sampled_from([2, 3]), st.integers(0, 10_000)


@pytest.mark.parametrize(("name", "dim", "channels", "maps"), [("ssc", 3, 12, 6), ("ssc", 2, 12, 4), ("mind", 3, 6, 3)])
def test_channels_share_their_distance_maps(name, dim, channels, maps):
    descriptor = SelfSimilarity.named(name, dim)
    assert (len(descriptor.pairs), len(descriptor.shared_maps[0])) == (channels, maps)


@given(names, dims, seeds)
def test_descriptor_matches_direct_formula(name, dim, seed):
    image = np.random.default_rng(seed).random((9, 11, 10)[:dim])
    descriptor, padded, distances = SelfSimilarity.named(name, dim), np.pad(image, 2, mode="edge"), []
    for a, b in descriptor.pairs:
        distance = (
            ndimage.shift(padded, np.negative(a), order=0) - ndimage.shift(padded, np.negative(b), order=0)
        ) ** 2
        for axis in range(dim):
            distance = ndimage.correlate1d(distance, [0.125, 0.75, 0.125], axis)
        distances.append(distance[(slice(2, -2),) * dim])
    expected = np.exp(-(np.array(distances) + 0.01) / (np.mean(distances, 0) + 0.01))
    np.testing.assert_allclose(descriptor(torch.tensor(image), 0.01), expected)


@pytest.mark.parametrize("name", ["ssc", "mind"])
def test_descriptor_passes_gradcheck(name, rng):
    assert torch.autograd.gradcheck(
        SelfSimilarity.named(name, 2), torch.tensor(rng.random((16, 16)), requires_grad=True)
    )


@given(names, dims, seeds, st.sampled_from([-1e6, -1.0, 1e-6, 37.0]))
def test_descriptor_is_invariant_to_affine_intensity_changes(name, dim, seed, scale):
    image, descriptor = torch.tensor(np.random.default_rng(seed).random((8,) * dim)), SelfSimilarity.named(name, dim)
    torch.testing.assert_close(descriptor(scale * (image + 5)), descriptor(image))


def test_float32_stays_accurate_beside_a_far_brighter_region(rng):
    image, descriptor = torch.tensor(rng.random((64, 64)), dtype=torch.float32), SelfSimilarity.named("ssc", 2)
    image[:, :20] *= 1e6
    torch.testing.assert_close(descriptor(image, 1e-3).double(), descriptor(image.double(), 1e-3), atol=1e-6, rtol=0)


def test_constant_image_has_finite_descriptors_and_gradients():
    image = torch.full((8, 8), 3.0, requires_grad=True)
    descriptors = SelfSimilarity.named("ssc", 2)(image)
    assert descriptors.isfinite().all()
    assert torch.autograd.grad(descriptors.sum(), image)[0].isfinite().all()
