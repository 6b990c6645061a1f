"""Supervoxel tests on the synthetic abdomen, which need no sample data."""

import csv
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage
from scipy.linalg import eigh
from scipy.stats import spearmanr
from skimage.measure import label

import voxbook
from voxbook import Grid, Image
from voxbook.book.matching import compute_warp_error, compute_warped_dice, score_matching
from voxbook.evaluation.abdomen import create_planted_pair, load_abdomen
from voxbook.supervoxels import Features, Matching, Tissue, match, partition
from voxbook.supervoxels.baselines import match_by_forest, match_by_superpatches
from voxbook.supervoxels.context import compute_context_features
from voxbook.supervoxels.fitting import fit_robust_transform
from voxbook.supervoxels.spectral import align_modes, compute_affinity, compute_modes


@pytest.fixture(scope="module")
def abdomen():
    return load_abdomen(None)


@pytest.fixture(scope="module")
def pair(abdomen):
    return create_planted_pair(*abdomen, seed=501)


@pytest.fixture(scope="module")
def part(pair):
    return partition(Tissue.of(pair.fixed), 300)


@pytest.fixture(scope="module")
def directory(pair, tmp_path_factory):
    """Input files. The moving scan's axis order differs from its labels', and its spacing from the fixed scan's."""
    directory = tmp_path_factory.mktemp("match")
    grid = pair.moving.grid.window(0, (0.8, 0.8, 1.5), ((pair.moving.grid.size - 1) / (0.8, 0.8, 1.5) + 1).astype(int))
    organ = voxbook.resample(Image(pair.moving_organ * np.uint16(40_000), pair.moving.grid), None, grid, "nearest")
    transposed = Grid(grid.shape[::-1], grid.to_world[:, [2, 1, 0, 3]])
    files = {
        "fixed": pair.fixed,
        "moving": voxbook.resample(pair.moving, None, transposed),
        "labels": organ,
        "other": Image(pair.fixed_organ, pair.fixed.grid),
        "mri": Image(pair.fixed.data + 1100, pair.fixed.grid),
        "empty": Image(torch.zeros(grid.shape, dtype=torch.uint8), grid),
        "flipped": Image(pair.fixed.data.flip(0, 1), pair.fixed.grid),
    }
    for name, image in files.items():
        voxbook.save_image(image, directory / f"{name}.nii")
    return directory


@settings(max_examples=10)
@given(st.integers(0, 999), st.booleans())
def test_partition_is_connected_within_mask_and_prior(seed, with_prior):
    rng = np.random.default_rng(seed)
    grid = Grid.of(rng.integers(14, 30, 3), rng.uniform(0.6, 3, 3), rng.normal(size=3))
    mask, prior = (ndimage.gaussian_filter(rng.normal(size=grid.shape), 2) > low for low in (-0.02, 0))
    part = partition(Tissue(rng.random(grid.shape, np.float32), mask, grid), 60, prior=prior if with_prior else None)
    assert label(part.ids + 1, connectivity=1).max() == len(part) == part.ids.max() + 1
    assert (part.ids[~mask] == -1).all() and (part.ids[mask] >= 0).mean() > 0.9
    index = np.arange(len(part))
    centres = np.array(ndimage.center_of_mass(mask, part.ids, index))[:, ::-1] * grid.spacing + grid.origin
    np.testing.assert_allclose(part.centroids, centres, atol=1e-6)
    np.testing.assert_allclose(part.means, ndimage.mean(part.tissue.values, part.ids, index), atol=1e-5)
    adjacent = set()
    for axis in range(3):
        ids = np.moveaxis(part.ids, axis, 0)
        adjacent |= {
            (a, b) for a, b in zip(ids[1:].ravel(), ids[:-1].ravel(), strict=True) if a != b and min(a, b) >= 0
        }
    assert set(map(tuple, part.neighbours)) == adjacent | {(b, a) for a, b in adjacent}
    if with_prior:
        assert set(ndimage.mean(prior, part.ids, index)) <= {0, 1}


def test_supervoxels_are_isotropic_and_follow_edges():
    grid = Grid.of((24, 96, 96), (1, 1, 4))
    bright = (grid.points() @ torch.tensor([0.6, 0.64, 0.48]).double() > 80).numpy()
    part = partition(Tissue(bright.astype(np.float32), np.ones(grid.shape, bool), grid), 216)
    assert len(part) == 216
    assert (part.painted(part.majority(bright)).numpy() == bright).mean() > 0.999
    deviations = [
        ndimage.standard_deviation(axis, part.ids, np.arange(216)).mean()
        for axis in grid.points().numpy().transpose(3, 0, 1, 2)
    ]
    assert max(deviations) < 1.15 * min(deviations)


def test_modes_match_dense_eigenvectors_and_alignment_inverts_permutation(part, rng):
    matrix = compute_affinity(part)
    laplacian = np.eye(len(part)) - matrix / np.sqrt(np.outer(matrix.sum(1), matrix.sum(1)))
    actual, expected = compute_modes(part), eigh(laplacian)[1][:, 1:]
    assert all(abs(spearmanr(actual[:, n], expected[:, n])[0]) > 0.9999 for n in range(17))
    assert (actual.min(), actual.max()) == (-1, 1)
    shuffled = (actual * rng.choice([-1, 1], 22))[:, rng.permutation(22)]
    np.testing.assert_array_equal(align_modes(actual[:, :17], shuffled, np.arange(len(part))), actual[:, :17])


def test_context_features_start_with_centred_superpatches(part):
    values = compute_modes(part, 17)
    features = compute_context_features(part, values, 35, part.pitch)
    assert features.shape == (len(part), 595)
    for q in 1, 4:
        near = np.linalg.norm(part.centroids - part.centroids[9], axis=1) <= q * part.pitch / 2
        np.testing.assert_allclose(features[9, q - 1 :: 35], values[near].mean(0))


@pytest.mark.parametrize("matcher", [match_by_superpatches, match_by_forest])
def test_baselines_recover_identity(part, matcher):
    assert (matcher(part, part) == np.arange(len(part))).mean() > 0.8


def test_inconsistency_is_round_trip_distance(part):
    forward = np.arange(len(part))
    forward[3] = 7
    inconsistency = Matching(part, part, forward, np.arange(len(part))).inconsistency
    expected = np.linalg.norm(part.centroids[3] - part.centroids[7])
    assert inconsistency.sum() == inconsistency[3] == pytest.approx(expected)


def test_robust_fit_ignores_majority_of_outliers(rng):
    source = rng.uniform(-150, 150, (1000, 3))
    truth = source @ (np.eye(3) + rng.normal(0, 0.05, (3, 3))) + [40, -300, 20]
    target = np.where(rng.random((1000, 1)) < 0.6, rng.permutation(truth), truth + rng.normal(0, 3, truth.shape))
    assert np.abs(fit_robust_transform(source, target, 20)(source).numpy() - truth).max() < 3


def test_default_matcher_outperforms_spectral_context(pair):
    actual = match(pair.fixed, pair.moving)
    default_scores = score_matching(pair, actual.matching)
    paper_scores = score_matching(pair, Features(actual.matching.fixed, actual.matching.moving).spectral_context())
    assert compute_warped_dice(pair, None) < paper_scores["Dice"] < default_scores["Dice"]
    assert compute_warped_dice(pair, None) < 75 and compute_warped_dice(pair, actual.transform) > 90
    assert default_scores["inconsistency"] < paper_scores["inconsistency"]
    assert compute_warp_error(pair, actual.transform) < 6 and not actual.failed


def test_mind_features_match_across_modalities(abdomen):
    pair = create_planted_pair(*abdomen, seed=502, other_modality=True)
    assert compute_warped_dice(pair, match(pair.fixed, pair.moving, moving_window="auto", count=800).transform) > 88


def test_command_matches_scans_on_different_grids(command, pair, directory, monkeypatch):
    monkeypatch.chdir(directory)
    assert command("match", "fixed.nii", "moving.nii", "--labels", "labels.nii", "-o", "out", "--count", 1000) == 0
    labels, ids = (voxbook.load_image(f"out/{name}.nii.gz") for name in ("labels", "fixed-supervoxels"))
    assert labels.grid.matches(pair.fixed.grid) and set(np.unique(labels.numpy())) == {0, 40_000}
    assert pair.compute_dice_percent(labels) > 90
    with (directory / "out/matches.csv").open(newline="") as file:
        rows = np.array(list(csv.reader(file))[1:], float)
    truth = np.stack([ndimage.mean(pair.truth[..., axis], ids.numpy(), rows[:, 0]) for axis in range(3)], 1)
    assert np.median(np.linalg.norm(rows[:, 5:8] - truth, axis=1)) < 18
    page = (directory / "out/report.html").read_text(encoding="utf-8")
    assert "Coronal: Fixed: carried labels" in page and 'href="matches.csv"' in page
    assert 90 < max(map(int, re.findall(r"<td>(\d+)%</td>", page))) <= 100
    assert command("match", "flipped.nii", "fixed.nii", "--labels", "other.nii", "-o", "bad", "--count", 500) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mri.nii moving.nii --labels labels.nii", "not a CT in Hounsfield units"),
        ("fixed.nii moving.nii --labels labels.nii --window 5000 6000", "mask is empty"),
        ("fixed.nii moving.nii --labels labels.nii --window 200 -200", "low < high"),
        ("fixed.nii moving.nii --labels labels.nii --window 200", "LOW HIGH or auto"),
        ("fixed.nii moving.nii --labels labels.nii --moving-mask empty.nii", "moving mask is empty"),
        ("fixed.nii moving.nii --labels other.nii", "must lie on the moving scan's grid"),
        ("fixed.nii moving.nii --labels moving.nii", "must be integers"),
        ("fixed.nii moving.nii --labels empty.nii", "labels are empty"),
        ("fixed.nii moving.nii --labels labels.nii --count 5", "50 to 10,000"),
    ],
)
def test_invalid_input_prints_one_error_line(command, directory, monkeypatch, capfd, arguments, message):
    monkeypatch.chdir(directory)
    assert command("match", *arguments.split(), "-o", "new") == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line and not (directory / "new").exists()


def test_automatic_window_ignores_ct_padding(abdomen):
    scan = abdomen[0]
    is_padding = torch.arange(scan.grid.shape[-1]) < 4
    actual, expected = (
        Tissue.of(Image(torch.where(is_padding, value, scan.data), scan.grid), "auto").mask for value in (-3024, -1000)
    )
    assert (actual == expected).mean() > 0.999 and not actual.all()
