"""Values, spacing and channels of TIFF, PNG, JPEG, NRRD, Analyze and MetaImage files."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import nibabel
import nrrd
import numpy as np
import PIL.Image
import pytest
import SimpleITK as sitk
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import voxbook
from voxbook import Grid, Image, InputError, InputWarning, load_image, load_series, load_transform, save_image
from voxbook.geometry.image import Metadata

STACK = np.random.default_rng(0).integers(0, 60000, (8, 32, 48)).astype(np.uint16)
GREY = {"photometric": "minisblack"}
IMAGEJ = {"imagej": True, "metadata": {"axes": "ZYX"}}


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (STACK, GREY | {"tile": (16, 16)}),
        (STACK, GREY | {"compression": "zstd"}),
        (STACK, GREY | {"compression": "lzw", "metadata": None, "byteorder": ">"}),
        (STACK, IMAGEJ | {"truncate": True}),
        (STACK, GREY | {"truncate": True}),
        (STACK, {"ome": True, "metadata": {"axes": "ZYX"}, "compression": "zlib"}),
        ((STACK // 64).astype(np.float16), GREY),
        (STACK / 7, GREY),
    ],
)
def test_tiff_values_are_exact_and_truncation_is_refused(tmp_path, array, options):
    tifffile.imwrite(path := tmp_path / "a.tif", array, **options)
    np.testing.assert_array_equal(load_image(path).numpy(), array, strict=True)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    with pytest.raises(InputError, match="truncated"):
        load_image(path)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {"imagej": True, "resolution": (2, 4), "metadata": {"axes": "ZYX", "spacing": 3, "unit": "um"}},
            (5e-4, 2.5e-4, 3e-3),
        ),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "unit": r"\u00B5m"}}, (5e-4, 5e-4, 1e-3)),
        ({"imagej": True, "resolution": (2, 2), "metadata": {"axes": "ZYX", "unit": "mm"}}, (0.5, 0.5, 1)),
        (
            {"ome": True, "metadata": {"axes": "ZYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5, "PhysicalSizeZ": 3}},
            (5e-4, 5e-4, 3e-3),
        ),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, (1, 1, 1)),
        ({"resolution": (28.35, 28.35), "resolutionunit": "centimeter"}, (1, 1, 1)),
        ({"imagej": True, "metadata": {"axes": "ZYX"}}, (1, 1, 1)),
        ({"imagej": True, "metadata": {"axes": "ZYX", "unit": "a.u."}}, (1, 1, 1)),
    ],
)
def test_tiff_spacing_is_physical_and_kept_on_writing(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **options)
    save_image(load_image(tmp_path / "a.tif"), tmp_path / "b.tif")
    for name in "a.tif", "b.tif":
        np.testing.assert_allclose(load_image(tmp_path / name).grid.spacing, expected, rtol=1e-6)
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "b.tif")), STACK)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
def test_pixel_size_written_by_itk_is_read(tmp_path, suffix):
    sitk.WriteImage(Image(STACK[0], Grid.of((32, 48), (0.5, 0.25))).to_sitk(), tmp_path / f"a{suffix}")
    np.testing.assert_allclose(load_image(tmp_path / f"a{suffix}").grid.spacing, (0.5, 0.25), rtol=1e-6)


def test_tiff_channel_and_time_axes_are_not_slices(tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([STACK, STACK // 2], 1), imagej=True, metadata={"axes": "ZCYX"})
    np.testing.assert_array_equal(load_image(path).numpy(), np.stack([STACK, STACK // 2], -1))
    tifffile.imwrite(path, STACK, imagej=True, metadata={"axes": "TYX", "finterval": 2.5})
    series = load_series(path)
    assert (len(series), series.grid.shape, series.seconds) == (8, (32, 48), 2.5)
    tifffile.imwrite(path, np.tile(STACK, (2, 1, 1)), imagej=True)
    with pytest.warns(InputWarning, match="read as slices"):
        assert load_image(path).grid.shape == (16, 32, 48)


def test_concurrent_reads_preserve_warning_filters(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", STACK, **GREY)
    spline = sitk.BSplineTransformInitializer(sitk.GetImageFromArray(STACK), (3, 3, 3))
    sitk.WriteTransform(spline, tmp_path / "t.h5")
    load_image(tmp_path / "a.tif")
    filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        images = pool.map(load_image, [tmp_path / "a.tif"] * 40)
        transforms = pool.map(load_transform, [tmp_path / "t.h5"] * 40)
        assert {image.grid.shape for image in images} == {STACK.shape}
        assert {transform.knots.shape for transform in transforms} == {(6, 6, 6)}
    assert warnings.filters == filters


@given(
    st.sampled_from([".nii.gz", ".nrrd", ".mha", ".tif"]),
    st.sampled_from([np.uint8, np.int16, np.float32]),
    st.sampled_from([(4, 5), (3, 4, 5)]),
    st.sampled_from([2, 3, 4, 5, 10]),
)
def test_channels_survive_a_round_trip(tmp_path_factory, suffix, dtype, shape, channel_count):
    array = np.random.default_rng(0).integers(0, 255, (*shape, channel_count)).astype(dtype)
    path, grid = tmp_path_factory.mktemp("channels") / f"a{suffix}", Grid.of(shape, (0.5, 2, 3)[: len(shape)])
    save_image(Image(array, grid), path)
    actual = load_image(path)
    np.testing.assert_array_equal(actual.numpy(), array, strict=True)
    assert actual.grid.matches(grid)


@pytest.mark.parametrize("suffix", [".nii", ".png", ".tif"])
def test_color_is_written_as_other_readers_expect(tmp_path, rng, suffix):
    array = rng.integers(0, 255, (6, 7, 3), np.uint8)
    save_image(Image(array, Grid.of((6, 7)), Metadata(is_color=True)), path := tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), array)
    assert load_image(path).metadata.is_color


def test_deep_color_png_and_jpeg_keep_their_channels(tmp_path):
    deep = np.moveaxis(STACK[:4], 0, -1).copy()
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(deep))
    np.testing.assert_array_equal(load_image(tmp_path / "a.png").numpy(), deep[..., :3])
    PIL.Image.fromarray((deep[..., :3] >> 8).astype(np.uint8)).save(tmp_path / "A.JPG", dpi=(300, 300))
    image = load_image(tmp_path / "A.JPG")
    np.testing.assert_array_equal(image.numpy(), PIL.Image.open(tmp_path / "A.JPG"))
    assert image.grid.spacing.tolist() == [1, 1]


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize(
    "palette", [[0, 0, 0, 128, 0, 0, 0, 128, 0, 0, 0, 128], np.repeat([0, 85, 170, 255], 3).tolist()]
)
def test_paletted_labels_keep_their_indices(command, tmp_path, palette, suffix):
    indices = (np.indices((16, 16))[0] // 4).astype(np.uint8)
    image = PIL.Image.fromarray(indices)
    image.putpalette(palette)
    image.save(path := tmp_path / f"a{suffix}")
    sitk.WriteTransform(sitk.AffineTransform(2), tmp_path / "t.tfm")
    assert command("apply", path, "-t", tmp_path / "t.tfm", "--like", path, "--labels", "-o", tmp_path / "b.png") == 0
    output = PIL.Image.open(tmp_path / "b.png")
    np.testing.assert_array_equal(output, indices)
    assert output.getpalette()[:12] == palette
    assert load_image(path).numpy()[-1, -1].max() == palette[-1]


def write_nrrd(path, array, **fields):
    directions = np.vstack([np.full((array.ndim - 3, 3), np.nan), 2 * np.eye(3)])
    header = {"space": "left-posterior-superior", "space directions": directions, "space origin": [2, 4, 6]}
    header["kinds"] = ["vector"] * (array.ndim - 3) + ["domain"] * 3
    nrrd.write(str(path), array, header | fields, index_order="C")
    return path


def test_nrrd_units_and_spaces_become_lps_millimetres(tmp_path):
    grid = load_image(write_nrrd(tmp_path / "a.nrrd", STACK, **{"space units": ["um", "microns", "um"]})).grid
    np.testing.assert_allclose([grid.spacing, grid.origin], [[0.002] * 3, [0.002, 0.004, 0.006]])
    for space in "right-anterior-superior", "left-anterior-superior", "RAS":
        image = load_image(path := write_nrrd(tmp_path / "a.nrrd", STACK, space=space))
        expected = sitk.ReadImage(path)
        assert (image.to_sitk().GetDirection(), tuple(image.grid.origin)) == (
            expected.GetDirection(),
            expected.GetOrigin(),
        )
    with pytest.raises(InputError, match="unit 'furlong' is unknown"):
        load_image(write_nrrd(tmp_path / "a.nrrd", STACK, **{"space units": ["furlong"] * 3}))


@pytest.mark.parametrize(
    ("fields", "point", "expected"),
    [
        ({}, (10, 8, 8), (15, 8, 8)),
        ({"space": "right-anterior-superior"}, (-10, -8, 8), (-15, -8, 8)),
        ({"displacement field type": "modeling"}, (10, 8, 8), (5, 8, 8)),
        ({"measurement frame": [[0, 1, 0], [-1, 0, 0], [0, 0, 1]]}, (10, 8, 8), (10, 13, 8)),
        ({"space units": ["cm"] * 3}, (100, 80, 80), (150, 80, 80)),
    ],
)
def test_nrrd_field_moves_points_in_lps(tmp_path, fields, point, expected):
    path = write_nrrd(tmp_path / "a.nrrd", np.zeros((8, 12, 10, 3), np.float32) + np.float32([5, 0, 0]), **fields)
    np.testing.assert_allclose(load_transform(path)([point])[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        (["TranslationTransform"] * 2, "several transforms"),
        (["InverseBSplineTransform"], "InverseBSplineTransform is not supported: invert it in Slicer"),
        (["BSplineDeformableTransform", "TranslationTransform"], "bulk transform"),
    ],
)
def test_unsupported_transform_file_is_refused_by_name(tmp_path, kinds, message):
    entries = (f"#Transform 0\nTransform: {kind}_double_3_3\nParameters: 1 0 0\nFixedParameters:\n" for kind in kinds)
    (tmp_path / "a.tfm").write_text("#Insight Transform File V1.0\n" + "".join(entries))
    with pytest.raises(InputError, match=message):
        load_transform(tmp_path / "a.tfm")


@pytest.mark.parametrize("kind", [nibabel.Spm2AnalyzeImage, nibabel.Nifti1Pair])
@pytest.mark.parametrize("name", ["a.hdr", "a.img"])
def test_hdr_img_pair_matches_nibabel(tmp_path, kind, name):
    affine = np.array([[-2.5, 0, 0, 3], [0, 2.5, 0, -40], [0, 0, 2, 7], [0, 0, 0, 1]])
    nibabel.save(kind(STACK.T.astype(np.float32), affine), tmp_path / "a.hdr")
    image = load_image(tmp_path / name)
    np.testing.assert_allclose(image.grid.to_world, np.diag([-1, -1, 1, 1]) @ affine)
    np.testing.assert_array_equal(image.numpy(), STACK)


def test_upper_case_metaimage_is_read(tmp_path):
    sitk.WriteImage(sitk.GetImageFromArray(STACK), tmp_path / "a.mha")
    np.testing.assert_array_equal(load_image((tmp_path / "a.mha").rename(tmp_path / "B.MHA")).numpy(), STACK)


def test_masked_array_elements_are_missing():
    image = voxbook.resample(np.ma.masked_greater(STACK, 50000), None, Grid.of(STACK.shape))
    np.testing.assert_array_equal(image.data.isnan(), STACK > 50000)


@pytest.mark.parametrize(("sample_count", "extrasamples"), [(4, None), (4, [0]), (5, [0, 0])])
def test_extra_samples_of_an_rgb_tiff_are_kept(tmp_path, sample_count, extrasamples):
    array = np.moveaxis(STACK[:sample_count], 0, -1)
    tifffile.imwrite(tmp_path / "a.tif", array, photometric="rgb", planarconfig="contig", extrasamples=extrasamples)
    np.testing.assert_array_equal(load_image(tmp_path / "a.tif").numpy(), array)


def test_declared_alpha_of_a_tiff_is_dropped(tmp_path, rng):
    PIL.Image.fromarray(array := rng.integers(0, 255, (6, 7, 4), np.uint8)).save(tmp_path / "a.tif")
    np.testing.assert_array_equal(load_image(tmp_path / "a.tif").numpy(), array[..., :3])


@pytest.mark.parametrize("suffix", [".mha", ".nrrd"])
@pytest.mark.parametrize("value", [0, 1, 255])
def test_constant_fourth_channel_is_not_alpha(tmp_path, rng, suffix, value):
    array = rng.integers(0, 2, (6, 7, 4), np.uint8)
    array[..., 3] = value
    save_image(Image(array, Grid.of((6, 7))), path := tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(load_image(path).numpy(), array)


@pytest.mark.parametrize("suffix", [".nii", ".mgz", ".mha", ".nrrd", ".tif", ".png"])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint64, np.float16, np.complex64])
def test_rare_dtype_round_trips_or_is_refused(tmp_path, suffix, dtype):
    array, path = (STACK[0] % 100).astype(dtype), tmp_path / f"a{suffix}"
    if dtype is np.complex64 and suffix in (".mgz", ".mha", ".png"):
        with pytest.raises(InputError, match="cannot write"):
            save_image(array, path)
    else:
        save_image(array, path)
        np.testing.assert_array_equal(load_image(path).numpy(), array)


def test_animated_png_is_refused(tmp_path):
    first, second = map(PIL.Image.fromarray, STACK[:2].astype(np.uint8))
    first.save(tmp_path / "a.png", save_all=True, append_images=[second])
    with pytest.raises(InputError, match="2 frames"):
        load_image(tmp_path / "a.png")


@pytest.mark.parametrize("suffix", [".tfm", ".mat", ".h5"])
def test_upper_case_transform_is_read(tmp_path, suffix):
    sitk.WriteTransform(sitk.TranslationTransform(3, (1, 2, 3)), path := tmp_path / f"a{suffix}")
    assert load_transform(path.rename(tmp_path / f"B{suffix.upper()}")).matrix[:3, 3].tolist() == [1, 2, 3]


def test_metaimage_distance_units_become_millimetres(tmp_path):
    header = "NDims = 2\nDimSize = 4 4\nElementSpacing = 2 3\nOffset = 10 20\nDistanceUnits = um\n"
    (tmp_path / "a.mha").write_text(header + "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n" + "a" * 16)
    grid = load_image(tmp_path / "a.mha").grid
    np.testing.assert_allclose([grid.spacing, grid.origin], [[0.002, 0.003], [0.01, 0.02]])


@pytest.mark.parametrize("fields", [{}, {"centerings": ["node"] * 3}, {"centerings": ["cell"] * 3}])
def test_nrrd_axis_mins_match_simpleitk(tmp_path, fields):
    nrrd.write(path := str(tmp_path / "a.nrrd"), STACK, {"spacings": [2, 3, 4], "axis mins": [5, 6, 7]} | fields)
    np.testing.assert_allclose(load_image(path).grid.origin, sitk.ReadImage(path).GetOrigin())


def test_nrrd_series_keeps_its_time_step(tmp_path):
    header = {"kinds": ["domain"] * 3 + ["time"], "spacings": [1, 1, 1, 2500], "units": ["mm"] * 3 + ["ms"]}
    nrrd.write(path := str(tmp_path / "a.nrrd"), STACK.reshape(8, 32, 24, 2), header)
    assert load_series(path).seconds == 2.5


def test_second_tiff_series_is_refused_unless_it_is_a_thumbnail(tmp_path):
    for name, second in {"split.tif": STACK[:2], "thumbnail.tif": STACK[0, ::4, ::4]}.items():
        with tifffile.TiffWriter(tmp_path / name) as writer:
            writer.write(STACK)
            writer.write(second, **GREY)
    assert load_image(tmp_path / "thumbnail.tif").grid.shape == STACK.shape
    with pytest.raises(InputError, match="2 images or stacks"):
        load_image(tmp_path / "split.tif")


def test_sibling_of_a_multi_file_tiff_is_not_overwritten(command, tmp_path, capsys):
    pixels = 'DimensionOrder="XYZCT" Type="uint16" SizeX="48" SizeY="32" SizeZ="2" SizeC="1" SizeT="1"'
    planes = "".join(
        f'<TiffData FirstZ="{z}" PlaneCount="1"><UUID FileName="{z}.tif">{z}</UUID></TiffData>' for z in "01"
    )
    for z in 0, 1:
        description = f'<OME UUID="{z}"><Image><Pixels {pixels}>{planes}</Pixels></Image></OME>'
        tifffile.imwrite(tmp_path / f"{z}.tif", STACK[z], description=description, metadata=None)
    sitk.WriteTransform(sitk.AffineTransform(3), tmp_path / "t.tfm")
    path = tmp_path / "0.tif"
    assert command("apply", path, "-t", tmp_path / "t.tfm", "--like", path, "-o", tmp_path / "1.tif") == 2
    assert "one of the inputs" in capsys.readouterr().err


def test_named_tiff_channels_are_not_slices(tmp_path):
    metadata = {"axes": "CYX", "Channel": {"Name": list("abcdefghijklmnop")}}
    tifffile.imwrite(tmp_path / "a.ome.tif", np.tile(STACK, (2, 1, 1)), metadata=metadata)
    assert load_image(tmp_path / "a.ome.tif").grid.shape == (32, 48)


@pytest.mark.parametrize(
    ("count", "options"),
    [(6, {"imagej": True}), (6, {"ome": True}), (4, {"photometric": "rgb", "planarconfig": "separate"})],
)
def test_ambiguous_tiff_planes_are_kept_with_a_warning(tmp_path, count, options):
    array = STACK[:count].copy()
    array[-1] = 7
    tifffile.imwrite(tmp_path / "a.tif", array, **options)
    with pytest.warns(InputWarning, match=f"{count} unnamed channels"):
        np.testing.assert_array_equal(load_image(tmp_path / "a.tif").numpy(), np.moveaxis(array, 0, -1))


def test_declared_alpha_of_grey_tiff_and_nrrd_is_dropped(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(STACK[:2], 0, -1), extrasamples=["unassalpha"], **GREY)
    np.testing.assert_array_equal(load_image(tmp_path / "a.tif").numpy(), STACK[0])
    array = STACK.reshape(8, 32, 12, 4)
    path = write_nrrd(tmp_path / "a.nrrd", array, kinds=["RGBA-color", *["domain"] * 3])
    np.testing.assert_array_equal(load_image(path).numpy(), array[..., :3])


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r\n"])
def test_nrrd_may_have_spaces_in_vectors_and_a_final_newline(tmp_path, ending):
    header = b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\nspace: LPS\n"
    header += b"space directions: (1, 0, 0) ( 0, 2, 0 ) (0, 0, 3)\n\n"
    (tmp_path / "a.nrrd").write_bytes(header + b"1234567\n" + ending)
    image = load_image(tmp_path / "a.nrrd")
    assert (image.numpy().tobytes(), image.grid.spacing.tolist()) == (b"1234567\n", [1, 2, 3])
