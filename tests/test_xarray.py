import io
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr
from xarray.testing import assert_identical

import imgsvd
from imgsvd import ImgsvdError, ImgsvdWarning
from imgsvd.api.lazy import LazyPicture


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.isvd"


@pytest.fixture
def field(rng):
    """A 4-D variable with every kind of coordinate and attribute."""
    coordinates = {
        "time": np.array(["2020-01-01T00:00:00.000000001", "2021-01-01", "2022-01-01", "NaT"], "M8[ns]"),
        "level": ("level", np.array([200, 500, 850], ">i4"), {"units": "hPa"}),
        "label": ("level", np.array(["high", "µ", ""])),
        "source": ("level", np.array(["a", "bc", "d"], object)),
        "step": ("time", np.arange(4).astype("m8[s]")),
        "latitude": (("y", "x"), rng.random((6, 7)).astype("f4")),
        "height": np.float32(2),
        "model": "IFS",
    }
    attrs = {"units": "m", "range": np.array([1, 2], "i2"), "gain": np.float32(0.1), "offset": np.nan}
    attrs |= {"is_final": True, "flags": (1, [2.5, None]), "history": {"dict": 1}, "empty": np.zeros(0)}
    return xr.DataArray(rng.random((4, 3, 6, 7)), coordinates, ("time", "level", "y", "x"), "z", attrs)


def test_round_trip_preserves_labels_and_their_types(path, field):
    imgsvd.write(path, field)
    actual = xr.open_dataarray(path)
    assert_identical(actual, field)
    assert_identical(xr.open_dataset(path), field.to_dataset())
    assert (actual.gain.dtype, actual.range.dtype, actual.latitude.dtype) == ("f4", "i2", "f4")
    assert_identical(xr.open_dataarray(io.BytesIO(path.read_bytes())), field)


@pytest.mark.parametrize(
    ("dimensions", "axes"),
    [
        ("", "YX"),
        ("time", "YX"),
        ("x y", "XY"),
        ("time station", "YX"),
        ("time lat", "XY"),
        ("lon lat time", "XYT"),
        ("band y x", "CYX"),
        ("y x band", "YXC"),
        ("a b d", "FYX"),
        ("member time level lat lon", "FTZYX"),
        ("a b d y x", "FZTYX"),
    ],
)
def test_axes_follow_dimensions(path, rng, dimensions, axes):
    names = dimensions.split()
    array = xr.DataArray(rng.random((2, 3, 5, 4, 6)[: len(names)]), dims=names)
    imgsvd.write(path, array)
    assert imgsvd.read(path).axes == axes
    assert_identical(xr.open_dataarray(path), array)


def test_every_function_takes_axes_from_dimensions(field):
    assert imgsvd.Picture(field).axes == imgsvd.decompose(field, rank=1).to_picture().axes == "TZYX"
    with pytest.raises(ImgsvdError, match="at most 5 axes"):
        imgsvd.encode(field.expand_dims(["a", "b"]))


def test_unmasked_boolean_and_coordinate_named_arrays_return_as_written(path, field):
    packed = (field * 9).astype("i2").assign_attrs(_FillValue=np.int16(3), scale_factor=0.5)
    for array in packed, field > 0.5, field.latitude:
        imgsvd.write(path, array, overwrite=True)
        assert_identical(actual := xr.open_dataarray(path).load(), array)
        assert actual.dtype == array.dtype


def test_attrs_keyword_adds_to_labels(path, field):
    imgsvd.write(path, field.chunk(time=2), attrs={"operator": "AB"})
    assert_identical(xr.open_dataarray(path), field.assign_attrs(operator="AB"))


def test_unsupported_attribute_becomes_string_with_warning(path, field):
    with pytest.warns(ImgsvdWarning, match="stored as a string"):
        imgsvd.write(path, field.assign_attrs(source_range=range(3)))
    assert xr.open_dataarray(path).source_range == "range(0, 3)"


def test_multiindex_is_stored_as_levels_with_warning(path, field):
    stacked = field.stack(point=("level", "x"))
    with pytest.warns(ImgsvdWarning, match="set_index"):
        imgsvd.write(path, stacked)
    assert_identical(xr.open_dataarray(path).set_index(point=["level", "x"]), stacked)


def test_opening_decodes_nothing_and_indexing_follows_xarray(path, field, monkeypatch):
    imgsvd.write(path, field)
    with monkeypatch.context() as patch:
        patch.delattr(LazyPicture, "__getitem__")
        actual = xr.open_dataarray(path, cache=False)
    points = xr.DataArray([2, 0, 2], dims="point")
    for key in (
        {"time": -1, "x": [5, 1]},
        {"time": [3, 0], "level": 1, "y": [0, 2], "x": slice(None, None, -2)},
        {"y": points, "x": points},
        {"time": 0, "level": 0, "y": 0, "x": 0},
        {"time": slice(0, 0)},
    ):
        assert_identical(actual.isel(key), field.isel(key))


@pytest.mark.parametrize("chunks", [None, {}, "auto", {"time": 1}])
@pytest.mark.filterwarnings("ignore:The specified chunks separate")
def test_closed_and_pickled_arrays_reopen_only_the_same_file(path, field, chunks):
    imgsvd.write(path, field)
    with xr.open_dataarray(path, chunks=chunks, cache=False) as actual:
        assert (actual.chunks is None) == (chunks is None)
    assert_identical(pickle.loads(pickle.dumps(actual)), field)
    imgsvd.write(path, field[:2], overwrite=True)
    with pytest.raises(ImgsvdError, match="modified"):
        actual.load()


def test_image_without_labels_has_coordinates_and_nan(path):
    pixels = np.ma.masked_equal(np.arange(12, dtype="i2").reshape(2, 2, 3), 5)
    imgsvd.write(path, pixels, axes="CYX", nodata=7, spacing={"X": (0.5, "um")}, channel_names=["a", "b"])
    coordinates = {"channel": ["a", "b"], "x": ("x", [0, 0.5, 1], {"units": "um"})}
    values = np.where(pixels == 7, np.nan, pixels).astype("f4")
    values[pixels.mask] = np.nan
    assert_identical(
        xr.open_dataarray(path), xr.DataArray(values, coordinates, ("channel", "y", "x"), "image")
    )
    unmasked = xr.open_dataset(path, mask_and_scale=False, drop_variables="x")
    assert (unmasked.image.dtype, unmasked.image._FillValue, list(unmasked.coords)) == ("i2", 7, ["channel"])


def test_coordinate_of_cropped_picture_is_omitted_with_warning(path, field):
    picture = imgsvd.decode(imgsvd.encode(field))
    imgsvd.write(path, replace(picture, pixels=picture.pixels[..., :3]))
    with pytest.warns(ImgsvdWarning, match="latitude is omitted"):
        assert_identical(xr.open_dataarray(path), field[..., :3].drop_vars("latitude"))


def test_entry_point_imports_no_codec():
    code = "import sys, xarray; assert 'isvd' in xarray.backends.list_engines(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    expected = {"imgsvd", "imgsvd.xarray", "imgsvd.utils", "imgsvd.utils.errors"}
    assert {name for name in modules if name.startswith("imgsvd")} == expected
