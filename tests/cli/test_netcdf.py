import gzip
import io
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from xarray.testing import assert_identical

import imgsvd
from imgsvd import ImgsvdError

PACKING = {"dtype": "i2", "scale_factor": 1.7, "add_offset": 66825.5, "_FillValue": -32767}


@pytest.fixture
def reanalysis(rng):
    """A dataset in the style of ERA-Interim, with two variables that `to_netcdf` packs."""
    coordinates = {
        "time": np.arange("2020-01-01", "2020-01-05", dtype="M8[D]").astype("M8[ns]"),
        "level": ("level", np.array([200, 500, 850], "i4"), {"units": "millibars"}),
        "latitude": np.linspace(90, -90, 9, dtype="f4"),
        "longitude": np.arange(12, dtype="f4") * 30,
    }
    values = 60000 + rng.normal(0, 100, (4, 3, 9, 12)).cumsum(-1)
    values[1, 2, :4] = np.nan
    variable = xr.Variable(list(coordinates), values, {"units": "m**2 s**-2"}, PACKING)
    return xr.Dataset({"z": variable, "u": variable[:, :, ::-1]}, coordinates, {"Conventions": "CF-1.0"})


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_packed_variable_returns_unpacked_within_bound(cli, reanalysis, engine):
    reanalysis.to_netcdf("a.nc", engine=engine)
    expected = xr.load_dataset("a.nc")[["z"]]
    result = cli("compress", "a.nc", "--variable", "z", "--max-error", 5, "-o", "a.isvd")
    assert result.exit_code == 0
    assert "other variables" in result.stderr
    assert cli("decompress", "a.isvd", "-o", "b.nc").exit_code == 0
    assert cli("compare", "a.nc", "a.isvd", "--variable", "z").exit_code == 0
    imgsvd.write("b.isvd", xr.open_dataset("a.nc").z, max_error=5)
    for name in "a.isvd", "b.nc", "b.isvd":
        actual = xr.load_dataset(name)
        assert 0 < abs(actual.z - expected.z).max() <= 5
        assert "scale_factor" not in actual.z.encoding
        assert_identical(actual.z.isnull(), expected.z.isnull())
        assert_identical(actual.z.copy(data=expected.z), expected.z)
        assert actual.attrs == ({} if name == "b.isvd" else expected.attrs)
    picture = imgsvd.read(io.BytesIO(Path("a.nc").read_bytes()), variable="z")
    np.testing.assert_array_equal(picture, expected.z)


def test_missing_or_unknown_variable_lists_variables(cli, reanalysis):
    reanalysis.to_netcdf("a.nc")
    for options in (), ("--variable", "q"):
        result = cli("compress", "a.nc", *options)
        assert result.exit_code == 1
        assert "one of z, u" in result.stderr
    assert cli("compress", "a.nc", "--variable", "z").exit_code == 0
    assert "another variable" in cli("compress", "a.nc", "--variable", "u", "--skip-existing").stderr


def test_variable_in_group_is_selected_by_path(cli, reanalysis):
    reanalysis.to_netcdf("a.nc", group="forecast")
    for variable in None, "analysis/z":
        with pytest.raises(ImgsvdError, match=r"one of .*forecast/z"):
            imgsvd.read("a.nc", variable=variable)
    assert imgsvd.read("a.nc", variable="forecast/z").axes == "TZYX"


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_integers_calendar_bounds_and_projection_are_preserved(cli, rng, engine):
    time_attrs = {"units": "days since 1850-01-01", "calendar": "360_day", "bounds": "time_bnds"}
    attrs = {"_FillValue": np.int32(3), "grid_mapping": "crs", "coordinates": "lat"}
    variables = {
        "cover": (("time", "y", "x"), rng.integers(0, 9, (2, 5, 6), "i4"), attrs),
        "time": ("time", [15.0, 45], time_attrs),
        "time_bnds": (("time", "bnds"), [[0.0, 30], [30, 60]]),
        "lat": (("y", "x"), rng.random((5, 6))),
        "crs": ((), np.int32(0), {"grid_mapping_name": "mercator"}),
    }
    xr.Dataset(variables).to_netcdf("a.nc", engine=engine)
    assert cli("compress", "a.nc", "-o", "a.isvd").exit_code == 0
    assert cli("decompress", "a.isvd", "-o", "b.nc").exit_code == 0
    assert (imgsvd.read("a.isvd").dtype, imgsvd.read("b.nc").nodata) == ("i4", 3)
    expected = xr.load_dataset("a.nc", decode_times=False).set_coords(["crs", "time_bnds"])
    for name in "a.isvd", "b.nc":
        assert_identical(xr.load_dataset(name, decode_times=False).set_coords("time_bnds"), expected)


def test_character_attribute_is_decoded_as_utf8(cli, reanalysis):
    reanalysis[["z"]].to_netcdf("a.nc")
    with h5py.File("a.nc", "a") as file:
        file["z"].attrs["units"] = np.bytes_("°C".encode())
    imgsvd.write("b.nc", "a.nc")
    assert xr.load_dataarray("b.nc").units == "°C"


def test_valid_range_is_unpacked(cli, reanalysis):
    reanalysis.z.assign_attrs(valid_range=np.array([-100, 100], "i2")).to_netcdf("a.nc")
    imgsvd.write("b.nc", "a.nc")
    np.testing.assert_allclose(xr.load_dataarray("b.nc").valid_range, [66655.5, 66995.5])


def test_frame_selection_and_stacking_leave_no_wrong_coordinates(cli, reanalysis):
    imgsvd.write("a.isvd", reanalysis.z)
    assert cli("decompress", "a.isvd", "--frames", "3:9", "-o", "b.nc").exit_code == 0
    assert_identical(xr.load_dataarray("b.nc"), reanalysis.z[1:3])
    assert "coordinate time" in cli("decompress", "a.isvd", "--frames", "1:5", "-o", "c.nc").stderr
    assert xr.load_dataarray("c.nc").dims == ("frame", "latitude", "longitude")
    assert "coordinate time" in cli("compress", "a.isvd", "b.nc", "--stack", "-o", "d.isvd").stderr
    assert list(xr.open_dataarray("d.isvd").coords) == ["level", "latitude", "longitude"]


@pytest.mark.parametrize("shape", [(), (5,), (2, 5), (2, 3, 2, 5, 6)])
@pytest.mark.parametrize("dtype", ["?", "u8", "f2"])
def test_netcdf_output_holds_any_shape_and_dtype(tmp_path, rng, shape, dtype):
    array = xr.DataArray(rng.integers(0, 3, shape).astype(dtype)).assign_coords(model="IFS")
    imgsvd.write(tmp_path / "a.nc", array.assign_attrs(history={"a": None}, names=["a", "b"]))
    expected = array.assign_attrs(history='{"a": null}', names=["a", "b"])
    assert_identical(xr.load_dataarray(tmp_path / "a.nc"), expected)


@pytest.mark.parametrize("engine", ["scipy", "h5netcdf"])
def test_truncated_file_raises(cli, reanalysis, engine):
    reanalysis[["z"]].to_netcdf(path := Path("a.nc"), engine=engine)
    with imgsvd.open(path) as picture:
        assert picture[1, 2].shape == (9, 12)
        path.write_bytes(path.read_bytes()[:-200])
        with pytest.raises(ImgsvdError, match="modified or truncated"):
            picture[3]
    with pytest.raises(ImgsvdError, match="truncated or damaged"):
        imgsvd.read(path)


@pytest.mark.parametrize(("engine", "module"), [("scipy", "xarray"), ("h5netcdf", "h5netcdf")])
def test_missing_extra_gives_install_command(cli, reanalysis, monkeypatch, engine, module):
    reanalysis[["z"]].to_netcdf("a.nc", engine=engine)
    imgsvd.write("a.isvd", reanalysis.z)
    for name in [name for name in sys.modules if name.partition(".")[0] == module]:
        monkeypatch.setitem(sys.modules, name, None)
    for command in ("compress", "a.nc"), ("decompress", "a.isvd", "-o", "b.nc"):
        assert 'pip install ".[xarray]"' in cli(*command).stderr


def test_other_scientific_formats_are_named(cli):
    nifti = (348).to_bytes(4, "little") + bytes(340) + b"n+1\0"
    Path("series").mkdir()
    contents = {
        "a.nii": nifti,
        "a.nii.gz": gzip.compress(nifti),
        "series/1": b"II*".ljust(128, b"\0") + b"DICM",
    }
    for name, data in (contents | {"a.fits": b"SIMPLE  =                    T"}).items():
        Path(name).write_bytes(data)
    for name, size in ("a.h5", 0), ("a.mat", 512):
        with h5py.File(name, "w", userblock_size=size) as file:
            file["data"] = np.eye(3)
    zarr.create_array("a.zarr", data=np.eye(3))
    names = {"NIfTI": "a.nii a.nii.gz", "DICOM": "series series/1", "FITS": "a.fits", "HDF5": "a.h5 a.mat"}
    for format_name, paths in (names | {"Zarr": "a.zarr a.zarr/zarr.json"}).items():
        for path in paths.split():
            assert f"is {format_name} data" in cli("compress", path, "-o", "out/").stderr
            with pytest.raises(ImgsvdError, match=f"{format_name} .* docs/adapters.md"):
                imgsvd.read(path)
