"""Round trips of scientific TIFF files, verified with independent readers."""

import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import Affine

import imgsvd
import imgsvd.io
from imgsvd import ImgsvdError, Picture


@pytest.fixture(params=["directly", "through isvd"])
def round_trip(request, tmp_path):
    def copy_file(path):
        picture = imgsvd.read(path)
        if request.param != "directly":
            picture = imgsvd.decode(imgsvd.encode(picture, rmse=0))
        assert imgsvd.io.choose_default_extension(picture) == ".tif"
        imgsvd.write(target := tmp_path / "output.tif", picture)
        return target

    return copy_file


@pytest.fixture
def counts(rng):
    return rng.integers(0, 4000, (3, 4, 2, 10, 12), np.uint16)


def test_round_trip_preserves_imagej_hyperstack(tmp_path, round_trip, counts, rng):
    luts = list(rng.integers(0, 256, (2, 3, 256), np.uint8))
    settings = {"unit": "um", "spacing": 0.5, "finterval": 2.5, "tunit": "min", "mode": "composite", "cf": 0}
    settings |= {"Ranges": (1.0, 900.0, 5.0, 3000.0), "Labels": [f"µ{n}" for n in range(24)], "Info": "a\nb"}
    metadata = {"axes": "TZCYX", "LUTs": luts, **settings}
    tifffile.imwrite(
        path := tmp_path / "a.tif", counts, imagej=True, resolution=((113, 10), 8), metadata=metadata
    )
    picture = imgsvd.read(path)
    assert (picture.axes, picture.frames.shape, picture.dropped) == ("TZCYX", (12, 10, 12, 2), ())
    assert picture.spacing == {"X": (1 / 11.3, "um"), "Y": (0.125, "um"), "Z": (0.5, "um"), "T": (2.5, "min")}
    with tifffile.TiffFile(round_trip(path)) as tiff, Image.open(tiff.filehandle.path) as image:
        assert tiff.series[0].axes == "TZCYX"
        assert np.array_equal(tiff.asarray(), counts)
        assert np.array_equal(tiff.imagej_metadata["LUTs"], luts)
        assert {key: tiff.imagej_metadata[key] for key in settings} == settings
        assert {"channels=2", "slices=4", "frames=3", "unit=um"} <= set(image.tag_v2[270].splitlines())
        assert float(image.tag_v2[282]) == pytest.approx(11.3)
        image.seek(13)
        assert np.array_equal(image, counts[1, 2, 1])


@pytest.mark.parametrize("axes", ["TZCYX", "ZCTYX", "CTZYX"])
def test_round_trip_preserves_ome_metadata(tmp_path, round_trip, counts, axes):
    names = [f"<{n}> & µ" for n in range(counts.shape[axes.index("C")])]
    channels = {
        "Name": names,
        "EmissionWavelength": [509] * len(names),
    }
    metadata = {
        "axes": axes,
        "PhysicalSizeX": 90,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeZ": 0.3,
        "TimeIncrement": 2,
        "Channel": channels,
    }
    tifffile.imwrite(
        path := tmp_path / "a.tif", counts, ome=True, photometric="minisblack", metadata=metadata
    )
    assert imgsvd.read(path).channel_names == tuple(names)
    with tifffile.TiffFile(target := round_trip(path)) as tiff, Image.open(target) as image:
        assert (tiff.series[0].kind, tiff.series[0].axes) == ("ome", axes)
        assert np.array_equal(tiff.asarray(), counts)
        pixels = ElementTree.fromstring(image.tag_v2[270].encode("latin-1")).find("{*}Image/{*}Pixels")
        assert pixels.get("DimensionOrder") == axes[::-1]
        assert (float(pixels.get("PhysicalSizeX")), pixels.get("PhysicalSizeXUnit")) == (90, "nm")
        assert (float(pixels.get("PhysicalSizeZ")), float(pixels.get("TimeIncrement"))) == (0.3, 2)
        actual = [
            (channel.get("Name"), channel.get("EmissionWavelength"))
            for channel in pixels.findall("{*}Channel")
        ]
        assert actual == [(name, "509") for name in names]


def test_read_maps_ome_positions_to_frames(tmp_path, counts):
    with tifffile.TiffWriter(path := tmp_path / "a.ome.tif") as writer:
        for position in counts:
            writer.write(position, photometric="minisblack", metadata={"axes": "ZCYX"})
    picture = imgsvd.read(path)
    assert picture.axes == "FZCYX"
    assert np.array_equal(picture, counts)


def test_read_restores_array_paged_along_other_axes(tmp_path, counts):
    array = np.moveaxis(counts[0], 1, -1)
    tifffile.imwrite(path := tmp_path / "a.tif", array, photometric="minisblack", metadata={"axes": "TYXC"})
    picture = imgsvd.read(path)
    assert picture.axes == "TYXC"
    assert np.array_equal(picture, array)


def create_geotiff(path, bands, **options):
    count, height, width = bands.shape
    georeferencing = {"crs": "EPSG:32632", "transform": Affine(10, 1, 5e5, 2, -10, 5e6)}
    return rasterio.open(
        path, "w", "GTiff", width, height, count, dtype=bands.dtype, **georeferencing, **options
    )


@pytest.mark.parametrize("interleave", ["pixel", "band"])
def test_round_trip_preserves_geotiff(tmp_path, round_trip, counts, interleave):
    bands = counts[0, :, 0].astype(np.int16)
    bands[:, :3] = -9999
    with create_geotiff(path := tmp_path / "a.tif", bands, nodata=-9999, interleave=interleave) as file:
        file.write(bands)
        file.descriptions, file.scales, file.units = ("blå", "B3", "B4", "B8"), (1e-4,) * 4, ("m",) * 4
    picture = imgsvd.read(path)
    assert (picture.missing.sum(), picture.has_alpha, picture.channel_names[0]) == (4 * 3 * 12, False, "blå")
    with rasterio.open(path) as original, rasterio.open(round_trip(path)) as restored:
        for name in ("crs", "transform", "nodata", "descriptions", "scales", "units"):
            assert getattr(restored, name) == getattr(original, name)
        assert np.array_equal(restored.read(), bands)


def test_round_trip_preserves_geotiff_mask_and_palette(tmp_path, round_trip):
    classes, valid = np.arange(120, dtype=np.uint8).reshape(1, 10, 12) % 3, np.tri(10, 12, dtype=bool)
    with (
        rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True),
        create_geotiff(path := tmp_path / "a.tif", classes) as file,
    ):
        file.write(classes)
        file.write_colormap(1, {0: (0, 0, 255), 1: (0, 99, 0), 2: (200, 200, 0)})
        file.write_mask(valid)
    assert np.array_equal(imgsvd.read(path).missing, ~valid)
    with rasterio.open(round_trip(path)) as restored:
        assert np.array_equal(restored.read(), classes)
        assert np.array_equal(restored.read_masks(1) > 0, valid)
        assert restored.colormap(1)[1] == (0, 99, 0, 255)


def test_read_marks_absent_sparse_tiles_as_missing(tmp_path):
    heights, options = np.ones((1, 32, 32), np.float32), {"tiled": True, "blockxsize": 16, "blockysize": 16}
    with create_geotiff(
        path := tmp_path / "a.tif", heights, nodata=-3.4e38, sparse_ok=True, **options
    ) as file:
        file.write(heights[:, :16, :16], window=((0, 16), (0, 16)))
    assert imgsvd.read(path).missing.sum() == 3 * 256


@pytest.mark.parametrize("name", ["beads_lut", "elevation_nodata", "mitosis_hyperstack", "sentinel2_nan"])
def test_round_trip_preserves_real_files(data, round_trip, name):
    source = data / "science" / f"{name}.tif"
    original, restored = imgsvd.read(source), imgsvd.read(target := round_trip(source))
    np.testing.assert_array_equal(tifffile.imread(target), tifffile.imread(source), strict=True)
    assert restored.axes == original.axes
    np.testing.assert_equal(
        restored.get_set_fields() | {"dropped": ()}, original.get_set_fields() | {"dropped": ()}
    )


@st.composite
def generate_picture(draw):
    extra_axes = draw(st.lists(st.sampled_from("TZCF"), unique=True, max_size=3))
    axes = "".join(draw(st.permutations([*extra_axes, "Y", "X"]) | st.just([*extra_axes, "Y", "X"])))
    shape = [draw(st.integers(1, 4)) for _ in axes]
    rng = np.random.default_rng(draw(st.integers(0, 9)))
    pixels = rng.integers(0, 100, shape).astype(draw(st.sampled_from(["u1", "u2", "i4", "i8", "f4"])))
    channels = shape[axes.index("C")] if "C" in axes else 1
    fields = {
        "spacing": {"X": (0.25, "µm"), "Y": (0.5, "µm")},
        "channel_names": tuple("abcd"[:channels]),
        "lookup_tables": rng.bytes(768 * channels),
        "nodata": 7,
        "mask": rng.random(shape) < 0.3,
    }
    selected_fields = draw(st.sets(st.sampled_from(sorted(fields))))
    return Picture(pixels, axes=axes, **{name: fields[name] for name in selected_fields})


@given(generate_picture())
def test_tiff_round_trip_preserves_any_axes_and_metadata(picture):
    restored = imgsvd.read(io.BytesIO(imgsvd.io.to_bytes(picture, ".tif")))
    np.testing.assert_array_equal(restored.pixels, picture.pixels, strict=True)
    assert not restored.ome  # None, or an empty mapping that marks the file as OME-TIFF
    assert (restored.axes, replace(restored, ome=None).get_set_fields()) == (
        picture.axes,
        picture.get_set_fields(),
    )
    assert np.array_equal(restored.missing, picture.missing)


@given(generate_picture())
def test_to_bytes_preserves_axis_order_in_npy(picture):
    data = imgsvd.io.to_bytes(replace(picture, mask=None), ".npy")
    np.testing.assert_array_equal(np.load(io.BytesIO(data)), picture.pixels, strict=True)


@pytest.mark.parametrize(
    ("extension", "options"),
    [(".png", {"nodata": 0}), (".png", {"mask": np.eye(3)}), (".npy", {"mask": np.eye(3)})],
)
def test_write_rejects_missing_samples_in_unsupported_format(tmp_path, extension, options):
    with pytest.raises(ImgsvdError, match=r"missing samples; write \.tif"):
        imgsvd.write(tmp_path / f"a{extension}", Picture(np.eye(3, dtype=np.uint8), **options))
    assert not list(tmp_path.iterdir())


def test_list_dropped_metadata_names_unsupported_fields(counts):
    picture = Picture(counts, axes="TZCYX", spacing={"Z": (1, "um")}, exif=b"x", dropped=("XMP",))
    assert imgsvd.io.list_dropped_metadata(picture, ".npy", False) == ["axes", "calibration", "EXIF", "XMP"]
    assert imgsvd.io.list_dropped_metadata(picture, ".tif", True) == ["XMP"]


def test_read_returns_only_local_pages_of_multifile_ome(tmp_path, counts):
    tifffile.imwrite(
        path := tmp_path / "a.ome.tif", counts[0, :, 0], photometric="minisblack", metadata={"axes": "ZYX"}
    )
    external_reference = (
        '<TiffData FirstT="1"><UUID FileName="b.ome.tif">urn:uuid:1</UUID></TiffData></Pixels>'
    )
    tifffile.tiffcomment(
        path,
        tifffile.tiffcomment(path).replace('SizeT="1"', 'SizeT="2"').replace("</Pixels>", external_reference),
    )
    picture = imgsvd.read(path)
    assert np.array_equal(picture, counts[0, :, 0])
    assert picture.dropped == ("axes of the OME set",)


def test_write_uses_ome_for_ome_suffix(tmp_path, counts):
    imgsvd.write(path := tmp_path / "a.OME.tif", Picture(counts, axes="TZCYX", imagej={"mode": "composite"}))
    with tifffile.TiffFile(path) as tiff:
        assert (tiff.series[0].kind, tiff.series[0].axes) == ("ome", "TZCYX")


@pytest.mark.parametrize("dpi", [None, (300, 300)])
@pytest.mark.parametrize(
    "spacing",
    [
        {"Z": (2, "um")},
        {"X": (2, "um")},
        {"Y": (2, "um")},
        {"X": (2, "um"), "Y": (-2, "um")},
        {"X": (2, ""), "Y": (2, "")},
        {"X": (2, "𝜇m"), "Y": (4, "Å")},
        {"X": (1e-10, "m"), "Y": (1e-10, "m")},
    ],
)
def test_round_trip_preserves_spacing_unsupported_by_imagej(tmp_path, spacing, dpi):
    imgsvd.write(
        path := tmp_path / "a.tif", Picture(np.ones((3, 4, 5), "u2"), axes="ZYX", spacing=spacing, dpi=dpi)
    )
    restored = imgsvd.read(path)
    assert (restored.spacing, restored.dpi) == (spacing, dpi)
    with tifffile.TiffFile(path) as tiff:
        assert "X" in spacing or "unit" not in tiff.imagej_metadata


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_round_trip_does_not_convert_three_bands_to_rgb(tmp_path, thumbnail, round_trip, dtype):
    tifffile.imwrite(
        path := tmp_path / "a.tif", thumbnail.astype(dtype), photometric="minisblack", planarconfig="contig"
    )
    assert np.array_equal(imgsvd.decode(imgsvd.encode(path)), thumbnail.astype(dtype))
    with tifffile.TiffFile(round_trip(path)) as tiff:
        assert (tiff.pages.first.photometric, tiff.pages.first.shape) == (
            tifffile.PHOTOMETRIC.MINISBLACK,
            thumbnail.shape,
        )


def assert_matches_gdal(path):
    """Assert that the samples and the missing samples of `path` are those that GDAL reads."""
    picture = imgsvd.read(path)
    with rasterio.open(path) as file, imgsvd.io.open_stream(path) as stream:
        expected = np.moveaxis(file.read(), 0, -1)
        is_missing = np.moveaxis(file.read_masks() == 0, 0, -1) | ~np.isfinite(expected)
        np.testing.assert_array_equal(picture.frames[0], expected, strict=True)
        np.testing.assert_array_equal(np.asarray(stream.read(rows=slice(3, 19)))[0], expected[3:19])
    if not picture.has_alpha:
        actual = np.zeros(picture.shape, bool) if picture.missing is None else picture.missing
        assert np.array_equal(actual.reshape(expected.shape), is_missing)
    return picture


TILED = {"tiled": True, "blockxsize": 16, "blockysize": 16}


@pytest.mark.parametrize(
    ("dtype", "band_count", "options"),
    [
        ("f4", 1, {"compress": "lerc", "blockysize": 8}),
        ("f4", 3, {"compress": "lerc_zstd", **TILED}),
        ("f8", 2, {"compress": "lerc_deflate", "interleave": "band"}),
        ("f4", 2, {"compress": "lerc", "endianness": "big"}),
        ("u1", 4, {"compress": "lerc", "photometric": "rgb", "alpha": "yes"}),
        ("f4", 3, {"compress": "deflate", "predictor": 3, "endianness": "big", **TILED}),
        ("u2", 3, {"compress": "lzw", "predictor": 2}),
        ("u1", 3, {"compress": "jpeg", "interleave": "band", **TILED}),
        ("u1", 3, {"compress": "jpeg", "photometric": "minisblack"}),
        ("u1", 1, {"nbits": 1, "nodata": 1}),
        ("u1", 3, {"nbits": 4, "nodata": 3, **TILED}),
        ("u4", 1, {"nbits": 24, "endianness": "big"}),
        ("u1", 3, {"photometric": "miniswhite"}),
    ],
)
def test_read_matches_gdal(tmp_path, rng, dtype, band_count, options):
    bands = rng.integers(0, 2 ** options.get("nbits", 8), (band_count, 21, 19)).astype(dtype)
    if bands.dtype.kind == "f":
        bands[:, 2] = bands[0, 17, 3] = np.nan
    if "alpha" in options:
        bands[-1] = 255 * (bands[-1] > 99)
    with create_geotiff(path := tmp_path / "a.tif", bands, **options) as file:
        file.write(bands)
    assert assert_matches_gdal(path).dropped == ()


@pytest.mark.parametrize(
    ("dtype", "text", "sample"),
    [
        ("f4", "-3.40282e+038", np.finfo("f4").min),
        ("f4", "-3.40282e+038", -3.40282e38),
        ("f4", "-3.4e38", np.finfo("f4").min),
        ("f8", "-3.40282346639e+38", np.finfo("f4").min),
        ("f8", "9.96921e+36", np.float32(9.96921e36)),
        ("f4", "-1.#IND", np.nan),
        ("f4", "1.#QNAN", np.nan),
        ("f4", "-1.#INF", -np.inf),
    ],
)
def test_nodata_spelling_matches_gdal_and_survives_lossy_coding(tmp_path, rng, dtype, text, sample):
    heights = rng.random((20, 20)).astype(dtype)
    heights[0] = sample
    tags = [(42113, "s", 0, text, True), (33550, "d", 3, (1, 1, 0), True), (33922, "d", 6, (1,) * 6, True)]
    tifffile.imwrite(path := tmp_path / "a.tif", heights, extratags=tags, metadata=None)
    decoded = imgsvd.decode(imgsvd.encode(assert_matches_gdal(path), rmse=0.01))
    np.testing.assert_array_equal(decoded.pixels[0], heights[0])
    assert decoded.missing.sum() == 20
    assert abs(decoded.pixels[1:] - heights[1:]).max() < 0.1


@pytest.mark.parametrize(("nodata", "row_count"), [(-np.inf, 8), (np.nan, 8), (5, 0)])
def test_read_fills_sparse_strips_with_nodata(tmp_path, nodata, row_count):
    bands, options = np.ones((1, 20, 8), "f4"), {"nodata": nodata, "blockysize": row_count or 20}
    with create_geotiff(path := tmp_path / "a.tif", bands, sparse_ok=True, **options) as file:
        if row_count:
            file.write(bands[:, :row_count], window=((0, row_count), (0, 8)))
    assert assert_matches_gdal(path).missing.sum() == (20 - row_count) * 8


@pytest.mark.parametrize(("dtype", "bit_count"), [("u1", 1), ("u1", 4), ("u2", 16)])
def test_geotiff_palette_keeps_classes_and_keeps_or_reports_colors(tmp_path, dtype, bit_count):
    classes = np.eye(20, dtype=dtype)[np.newaxis]
    with create_geotiff(path := tmp_path / "a.tif", classes, nbits=bit_count) as file:
        file.write_colormap(1, {0: (0, 0, 255), 1: (0, 99, 0)})
        file.write(classes)
    imgsvd.write(target := tmp_path / "b.tif", picture := assert_matches_gdal(path))
    with rasterio.open(target) as file:
        assert picture.dropped == ("palette",) if bit_count > 8 else file.colormap(1)[1] == (0, 99, 0, 255)


def test_read_keeps_16_bit_palette_colors(tmp_path, rng):
    palette, indices = rng.integers(0, 65536, (3, 65536), np.uint16), np.uint16([[0, 300, 65535]])
    tifffile.imwrite(path := tmp_path / "a.tif", indices, photometric="palette", colormap=palette)
    np.testing.assert_array_equal(imgsvd.read(path).pixels, palette.T[indices], strict=True)


def test_read_ignores_orientation_of_geotiff(tmp_path, counts):
    tags = [(274, "H", 1, 6, True), (33550, "d", 3, (1, 1, 0), True), (33922, "d", 6, (1,) * 6, True)]
    tifffile.imwrite(path := tmp_path / "a.tif", counts.reshape(24, -1), extratags=tags, metadata=None)
    assert_matches_gdal(path)


@pytest.mark.parametrize("suffix", [".tfw", ".TFW", ".wld"])
@pytest.mark.parametrize("raster_type", [None, 1, 2])
def test_round_trip_embeds_world_file(tmp_path, round_trip, raster_type, suffix):
    tags = [(34735, "H", 8, (1, 1, 0, 1, 1025, 0, 1, raster_type), True)] if raster_type else []
    tifffile.imwrite(path := tmp_path / "a.tif", np.eye(4, dtype="u1"), extratags=tags, metadata=None)
    path.with_suffix(suffix).write_text("30\n1\n2\n-30\n500015\n4000015\n")
    path.with_suffix(".prj").touch()
    assert imgsvd.read(path).dropped == (".prj file",)
    with rasterio.open(path) as original, rasterio.open(round_trip(path)) as restored:
        assert restored.transform == original.transform != Affine.identity()


def test_read_applies_external_mask_and_nodata(tmp_path):
    bands = np.eye(20, dtype="u1")[np.newaxis]
    with create_geotiff(path := tmp_path / "a.tif", bands, nodata=1, profile="geotiff") as file:
        file.write(bands)
    assert assert_matches_gdal(path).nodata == 1
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), create_geotiff(path, bands) as file:
        file.write(bands)
        file.write_mask(np.tri(20, dtype=bool))
    assert assert_matches_gdal(path).missing.sum() == 190


def test_output_has_no_gdal_statistics(tmp_path, counts):
    with create_geotiff(path := tmp_path / "a.tif", counts[0, 0]) as file:
        file.update_tags(1, STATISTICS_MAXIMUM="3999", sensor="x")
    picture = imgsvd.read(path)
    assert picture.dropped == ("GDAL statistics",)
    with tifffile.TiffFile(path) as tiff:  # a picture from an .isvd file of release 2.0 has the statistics
        tags = picture.georeferencing | {"GDAL_METADATA": tiff.pages.first.tags.valueof(42112)}
    imgsvd.write(target := tmp_path / "b.tif", replace(picture, georeferencing=tags))
    with rasterio.open(target) as file:
        assert file.tags(1) == {"sensor": "x"}
