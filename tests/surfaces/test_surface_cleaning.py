import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from surface_oracles import CUBE, plain_recipe
from voxbook import InputError
from voxbook.book.sheet_experiments import create_two_sheets
from voxbook.evaluation.scrolls import generate_scroll
from voxbook.surfaces import clean, score
from voxbook.surfaces.betti import match_features

Z, Y, X = np.indices((48, 48, 48))
HEIGHTS = {
    "flat": 20 + 0 * X,
    "slanted": 8 + 0.35 * X + 0.2 * Y,
    "diagonal": X - 2.0,
    "wavy": 20 + 3 * np.sin(X / 6) * np.cos(Y / 7),
}


def create_sheet(height, thickness):
    return (height <= Z) & (height + thickness > Z)


def has_leak(mask, height):
    """Return whether a 6-connected background path leads from below the sheet to above it."""
    background = ndimage.label(~mask)[0]
    return np.intersect1d(background[height - 6 > Z], background[height + 9 < Z]).size > 0


@pytest.mark.parametrize("shape", HEIGHTS)
@pytest.mark.parametrize("thickness", [1, 2, 3])
@pytest.mark.parametrize("axis", [0, 2])
def test_clean_preserves_intact_sheets_and_fills_holes(shape, thickness, axis):
    def clean_along_axis(volume):
        return clean(volume.swapaxes(0, axis)).swapaxes(0, axis)

    intact = create_sheet(HEIGHTS[shape], thickness)
    pair = intact | create_sheet(HEIGHTS[shape] + thickness + 2, thickness)
    np.testing.assert_array_equal(clean_along_axis(pair), pair)
    holed = intact & (np.hypot(X - 22, Y - 25) > 3.2) & (np.hypot(X - 12, Y - 12) > 0)
    repaired = clean_along_axis(holed)
    assert has_leak(holed, HEIGHTS[shape]) and not has_leak(repaired, HEIGHTS[shape])
    assert shape != "flat" or score(repaired, intact).topo == 1
    assert (repaired >= holed).all() and (repaired <= ndimage.binary_dilation(intact, CUBE, 2)).all()


def test_hole_filling_keeps_adjacent_sheets_separate():
    label = create_sheet(20, 2) | create_sheet(23, 1) | create_sheet(25, 2)
    holed = label & ~((np.hypot(X - 12, Y - 12) < 4) & (Z < 24))
    holed[5, 5:8, 5] = True
    assert score(holed, label).score < 0.9 and score(clean(holed), label).score > 0.99


def test_spiral_windings_are_not_merged():
    radius = np.hypot(X - 24, Y - 24) - 4 * np.arctan2(Y - 24, X - 24) / (2 * np.pi)
    spiral = (radius % 4 < 2) & (np.hypot(X - 24, Y - 24) > 6) & (np.hypot(X - 24, Y - 24) < 22)
    spiral &= clean(0.9 * spiral, least_voxels=200)
    assert spiral.sum() > 20_000
    for prediction in spiral, 0.3 + 0.6 * spiral:
        np.testing.assert_array_equal(clean(prediction), spiral)


def test_clean_removes_weak_bridges_but_keeps_weak_sheet_regions(rng):
    probabilities = 0.95 * (create_sheet(10, 2) | create_sheet(16, 1))
    probabilities[:, :, 30:34] *= 0.6
    probabilities[30] = 0.7 + 0.15 * np.tanh(9 * ndimage.gaussian_filter(rng.normal(size=(48, 48)), 2))
    sheets = probabilities > 0.5
    probabilities[12:16, 8:10, 8:10] = 0.6
    cleaned = clean(probabilities)
    assert ndimage.label(cleaned, CUBE)[1] == 3 and cleaned[sheets].mean() > 0.995


@pytest.mark.parametrize("shape", HEIGHTS)
def test_noisy_one_voxel_sheet_is_preserved(shape, rng):
    intact = create_sheet(HEIGHTS[shape], 1)
    probabilities = intact * (0.75 + 0.2 * np.tanh(30 * ndimage.gaussian_filter(rng.normal(size=Z.shape), 2)))
    assert (clean(probabilities) >= intact).all()


def test_low_confidence_sheet_is_kept_and_debris_is_removed():
    probabilities = 0.95 * create_sheet(30, 4) + 0.55 * create_sheet(10, 2) * (np.maximum(X, Y) < 8)
    probabilities[9:12, 3:6, 3:6] = 0.55
    debris = np.sqrt((Z - 20) ** 2 + (Y - 20) ** 2 + (X - 20) ** 2) < 3
    np.testing.assert_array_equal(clean(probabilities + 0.8 * debris), probabilities > 0.5)


@pytest.mark.parametrize("seed", [610, 611, 612])
def test_clean_preserves_perfect_score(seed):
    scroll = generate_scroll(seed, 64)
    assert score(clean(scroll.sheets), scroll.label).score == 1


@given(st.integers(0, 10**6), st.floats(0.3, 2), st.floats(0.4, 0.95), st.booleans())
def test_clean_adds_no_merges_or_cavities_and_keeps_mask_voxels(seed, blur, quantile_level, use_probabilities):
    rng = np.random.default_rng(seed)
    field = ndimage.gaussian_filter(rng.normal(size=rng.integers(1, 30, 3)), blur)
    probabilities = (0.5 + (field - np.quantile(field, quantile_level)) / (field.std() + 1e-9)).clip(0, 1)
    before = clean(probabilities, "none")
    after = clean(probabilities if use_probabilities else before, least_voxels=0)
    component_labels, count = ndimage.label(after, CUBE)
    labels_before = ndimage.label(before, CUBE)[0]
    assert use_probabilities or ((after >= before).all() and count == labels_before.max())
    assert count == np.unique(np.stack([component_labels, labels_before])[:, before & after], axis=1).shape[1]
    assert match_features(after, after).true[2] <= match_features(before, before).true[2]


def test_writeup_recipe_matches_scipy(rng):
    scroll = generate_scroll(613, 48)
    for noise in 0, 1, 2:
        mask = ndimage.gaussian_filter(scroll.sheets + rng.normal(0, noise, scroll.sheets.shape), 0.8) > 0.5
        np.testing.assert_array_equal(clean(mask, "writeup"), plain_recipe(mask))


@pytest.mark.parametrize(
    "encode", [lambda m: m > 0, lambda m: 255 * m, lambda m: m * 0.7 + 0.05, lambda m: m * 200 + 9]
)
def test_command_accepts_masks_and_probabilities(command, tmp_path, encode):
    label, predictions = create_two_sheets()
    tifffile.imwrite(
        source := tmp_path / "a.tif", encode(predictions["a hole"] | predictions["a speck"] & (Z == 8)[:32, :32, :32])
    )
    assert command("surface", "clean", source, "-o", tmp_path / "b.tif") == 0
    cleaned = tifffile.imread(tmp_path / "b.tif")
    assert cleaned.dtype == np.uint8 and cleaned.max() == 1 and score(cleaned, label).topo == 1
    assert command("surface", "clean", source, "-o", source) == 2


@pytest.mark.parametrize("volume", [Z % 3, (Z % 3).astype(np.uint8), Z - 0.5, Z.astype(np.uint16)])
def test_clean_rejects_labels_logits_and_scans(volume):
    with pytest.raises(InputError, match="must be a binary mask or probabilities"):
        clean(volume)


def create_porous_sheets(rng):
    """Create sheets 8 voxels thick with pores, tunnels and a detached fragment, as in real papyrus."""
    pores = ndimage.gaussian_filter(rng.normal(size=Z.shape), 1.5)
    mask = (create_sheet(HEIGHTS["wavy"], 8) | create_sheet(5, 8)) & (pores < np.quantile(pores, 0.97))
    mask &= np.hypot(X - 22, Y - 25) > 2.2
    mask[14, 5, 5] = True
    return mask


def test_thick_porous_sheets_are_unchanged(rng):
    mask = create_porous_sheets(rng)
    assert has_leak(mask, HEIGHTS["wavy"])
    for prediction in mask, 0.03 + 0.94 * mask:
        np.testing.assert_array_equal(clean(prediction), mask)


def test_thick_sheet_loses_uncertain_holes_and_isolated_components(rng):
    probabilities = np.maximum(create_porous_sheets(rng), 0.3 * create_sheet(HEIGHTS["wavy"], 8))
    probabilities[42, 20, 20] = 1
    cleaned = clean(probabilities)
    assert cleaned[15:, 25, 22].any() and not (probabilities[15:, 25, 22] > 0.5).any()
    assert not cleaned[42].any()


@pytest.mark.parametrize("scale", [255, 120])
def test_score_rejects_byte_probabilities_but_accepts_instance_labels(rng, scale):
    label = create_two_sheets()[0]
    with pytest.raises(InputError, match="may be probabilities"):
        score((scale * (0.6 * label + 0.4 * rng.random(label.shape))).astype(np.uint8), label)
    assert score((ndimage.label(label)[0] * 7).astype(np.uint8), label).score == score(255 * label, label).score == 1
