"""Representations in a notebook, the quality map and the diagnosis of a failure."""

import numpy as np
import pytest
import torch
from matplotlib import pyplot

from voxbook import Grid, Image, register, resample


@pytest.fixture(scope="module")
def result(cases):
    return register(cases["free-form"].fixed, cases["free-form"].moving, "bspline")


def test_representations_are_short_and_have_thumbnails(result):
    for value in result, result.warped, result.transform:
        assert len(repr(value)) < 300 and 'src="data:image/png' in value._repr_html_()
    assert repr(result).startswith("Result(failed=False, model='bspline'") and result.diagnosis is None
    assert "<img" not in result.transform.parts[0]._repr_html_()


def test_asarray_gives_the_voxels(result):
    image = Image(result.warped.data.clone().requires_grad_(), result.warped.grid)
    np.testing.assert_array_equal(np.asarray(image), result.warped.numpy(), strict=True)
    assert np.array(image, np.float64).dtype == np.float64


def test_plot_shows_before_and_after(result):
    figure = result.plot()
    assert [axes.get_title() for axes in figure.axes] == ["Slice: fixed", "Slice: before", "Slice: after"]
    pyplot.close(figure)


def test_quality_map_is_low_in_a_misaligned_region(cases):
    fixed = cases["identity"].fixed
    moving = fixed.data.clone()
    moving[60:110, 90:150] = fixed.data[70:120, 100:160]
    result = register(fixed, Image(moving, fixed.grid), "rigid")
    quality = resample(result.quality_map, None, fixed.grid).data
    assert not result.failed and quality[70:100, 100:140].nanmean() < 0.6 and quality[140:].nanmean() > 0.95


@pytest.mark.parametrize(
    ("spacing", "options", "expected"),
    [
        (1000, {"initial": np.eye(3)}, "units"),
        (1, {"initial": np.eye(3)}, "omit it"),
        (1, {"initial": np.eye(3), "fixed_mask": np.pad(np.ones((8, 8)), 44)}, "fixed mask covers only 0.69%"),
        (1, {}, "same anatomy"),
    ],
)
def test_diagnosis_names_the_cause(rng, spacing, options, expected):
    fixed, moving = (Image(torch.from_numpy(rng.random((96, 96))), Grid.of((96, 96), one)) for one in (1, spacing))
    result = register(fixed, moving, "affine", **options)
    assert result.failed and expected in result.diagnosis
