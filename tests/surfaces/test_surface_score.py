import json
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from scipy import ndimage
from surface_distance.lookup_tables import create_table_neighbour_code_to_surface_area

import surface_oracles as oracles
from reference_tools import count_betti_matches
from voxbook import InputError
from voxbook.book.sheet_experiments import create_two_sheets
from voxbook.evaluation.scrolls import generate_scroll
from voxbook.io.tiff_stacks import read_stack
from voxbook.surfaces import score
from voxbook.surfaces.betti import match_features
from voxbook.surfaces.surface_dice import ELEMENT_AREAS

LABEL, PREDICTIONS = create_two_sheets()


def create_random_pair(rng, low=2, high=16):
    shape, blur, fraction = rng.integers(low, high, 3), rng.uniform(0, 1), rng.uniform(0.05, 0.8)
    field, change = (ndimage.gaussian_filter(rng.normal(size=shape), blur) for _ in range(2))
    return [values > np.quantile(values, fraction) for values in (field, field + rng.uniform(0, 2) * change)]


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "identical": (1, 1, 1, 1),
        "empty": (0.269231, 0, 0, 0.769231),
        "a hole": (0.900907, 0.671642, 1, 0.998327),
        "a bridge": (0.875609, 0.857143, 1, 0.767046),
        "one sheet lost": (0.583333, 0, 0.666667, 1),
        "shifted by 1": (0.868750, 1, 1, 0.625),
        "shifted by 3": (0.536716, 0, 0.764244, 0.769231),
        "a speck": (0.966667, 0.888889, 1, 1),
    }.items(),
)
def test_score_matches_organisers_reference_values(name, expected):
    assert list(score(PREDICTIONS[name], LABEL).to_dict().values()) == pytest.approx(expected, abs=1e-6)


def test_betti_counts_match_reference_on_random_pairs(rng):
    pairs = [create_random_pair(rng, high=40 if index % 50 == 0 else 16) for index in range(500)]
    expected = count_betti_matches(pairs)[0]
    np.testing.assert_array_equal([match_features(*pair) for pair in pairs], expected)
    assert (expected[:, 0].sum(0) > 10).all()


@pytest.mark.parametrize("seed", [600, 601, 602])
def test_betti_counts_match_reference_on_scrolls(seed, rng):
    scroll = generate_scroll(seed, 65)
    noisy = ndimage.gaussian_filter(scroll.sheets + rng.normal(0, 1.5, scroll.sheets.shape), 1) > 0.45
    for mask in noisy, scroll.scan > np.median(scroll.scan):
        tiles = oracles.split_into_tiles(mask & (scroll.label != 2), scroll.label == 1)
        expected = count_betti_matches(tiles)[0].sum(0)
        np.testing.assert_array_equal(score(mask, scroll.label).counts, expected)
        assert expected[0].any()


def test_surface_dice_and_voi_match_reference_libraries(rng):
    areas = create_table_neighbour_code_to_surface_area((1, 1, 1))
    np.testing.assert_allclose(ELEMENT_AREAS, areas[[int(f"{code:08b}"[::-1], 2) for code in range(256)]])
    for _ in range(30):
        predicted, true = create_random_pair(rng, 6, 24)
        true[:, :, true.shape[2] // 2 :] = False
        actual = score(np.asfortranarray(predicted), true)
        assert actual.surface_dice == pytest.approx(oracles.surface_dice(predicted, true), abs=1e-12)
        assert actual.voi_score == pytest.approx(1 / (1 + 0.3 * oracles.voi(predicted, true)), abs=1e-12)


def test_ignored_voxels_do_not_affect_score(rng):
    label = LABEL.copy()
    label[:, 3:15, 3:15] = 2
    assert score(np.where(label == 2, rng.integers(0, 9, label.shape), label), label).score == 1
    assert score(LABEL, np.full_like(LABEL, 2)).score == score(0 * LABEL[:1], 0 * LABEL[:1]).score == 1


@pytest.mark.parametrize(
    ("prediction", "label", "message"),
    [
        (LABEL[1:], LABEL, r"shape \(32, 32, 32\), but the prediction has \(31, 32, 32\)"),
        (LABEL, 255 * LABEL, "got 255"),
        (LABEL, LABEL / 2, "got 0.5"),
        (LABEL / 2, LABEL, "threshold it first"),
        (LABEL[0], LABEL[0], "must be a nonempty 3D volume"),
        (LABEL + np.nan, LABEL, "not finite"),
        ("absent.tif", LABEL, "no such file"),
    ],
)
def test_invalid_input_raises_specific_error(prediction, label, message):
    with pytest.raises(InputError, match=message):
        score(prediction, label)


def write_pages(path, volume):
    for plane in volume:
        tifffile.imwrite(path, plane, append=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda path, volume: tifffile.imwrite(path, volume, compression="lzw"),
        lambda path, volume: tifffile.imwrite(path, volume, compression="lzw", metadata=None),
        lambda path, volume: tifffile.imwrite(path, volume, imagej=True),
        lambda path, volume: tifffile.imwrite(path, volume[None].astype(np.int64), bigtiff=True),
        lambda path, volume: tifffile.imwrite(path, volume.astype(bool)),
        write_pages,
    ],
)
def test_truncated_stack_is_never_read_partially(tmp_path, write):
    write(path := tmp_path / "a.TIF", LABEL)
    np.testing.assert_array_equal(read_stack(path), LABEL)
    content = path.read_bytes()
    for length in range(0, len(content), len(content) // 23):
        path.write_bytes(content[:length])
        try:
            np.testing.assert_array_equal(read_stack(path), LABEL)
        except InputError as error:
            assert "truncated" in str(error)


def test_rgb_image_is_rejected_as_volume(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", LABEL[..., :3], photometric="rgb")
    with pytest.raises(InputError, match="a colour image"):
        read_stack(tmp_path / "a.tif")


def test_command_prints_json_without_loading_torch(tmp_path):
    for name, volume in {"p.tif": 255 * PREDICTIONS["a hole"], "l.tif": LABEL}.items():
        tifffile.imwrite(tmp_path / name, volume)
    code = "import sys, voxbook.cli.main; voxbook.cli.main.main(); assert 'torch' not in sys.modules"
    arguments = "surface", "score", "p.tif", "l.tif", "--json"
    printed = json.loads(subprocess.check_output([sys.executable, "-c", code, *arguments], cwd=tmp_path))
    expected = {"score": 0.900907, "topo": 0.671642, "surface_dice": 1, "voi_score": 0.998327}
    assert printed == pytest.approx(expected, abs=1e-6)
