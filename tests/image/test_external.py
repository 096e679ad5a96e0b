import io

import dask.array
import h5py
import numpy as np
import pytest
import zarr
from scipy.io import netcdf_file

import imgsvd
from imgsvd import ImgsvdError, Picture

PACKED_SAMPLES = np.random.default_rng(0).integers(-500, 500, (6, 8, 9), "i2")
IS_MISSING = np.random.default_rng(1).random(PACKED_SAMPLES.shape) < 0.1
SAMPLES_WITH_NODATA = np.where(IS_MISSING, -9999, PACKED_SAMPLES)


def convert_in_every_way(array):
    """Yield the `Picture` of `array` from its constructor, from `encode`, and from streamed writes."""
    yield Picture(array, axes="TYX")
    yield imgsvd.decode(imgsvd.encode(array, axes="TYX", max_error=0))
    for extension in "isvd", "tif":
        imgsvd.write(file := io.BytesIO(), array, axes="TYX", format=extension)
        yield imgsvd.read(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("is_unpacked", [False, True])
def test_packed_netcdf_variable_has_values_of_its_slices(tmp_path, is_unpacked):
    with netcdf_file(tmp_path / "a.nc", "w") as file:
        for name, length in zip("tyx", PACKED_SAMPLES.shape, strict=True):
            file.createDimension(name, length)
        variable = file.createVariable("a", "i2", tuple("tyx"))
        variable[:], variable.scale_factor, variable._FillValue = SAMPLES_WITH_NODATA, 0.25, np.int16(-9999)
    with netcdf_file(tmp_path / "a.nc", mmap=False, maskandscale=is_unpacked) as file:
        for picture in convert_in_every_way(file.variables["a"]):
            assert np.array_equal(picture.missing, IS_MISSING)
            assert np.array_equal(
                picture.pixels[~IS_MISSING], PACKED_SAMPLES[~IS_MISSING] / (4 if is_unpacked else 1)
            )


def test_every_declared_value_of_hdf5_dataset_is_missing(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("a", data=SAMPLES_WITH_NODATA)
        dataset.attrs.update(_FillValue=[-9999], missing_value=PACKED_SAMPLES[0, 0, :2])
        for picture in convert_in_every_way(dataset):
            assert picture.nodata == -9999
            assert np.array_equal(
                picture.missing, IS_MISSING | np.isin(PACKED_SAMPLES, PACKED_SAMPLES[0, 0, :2])
            )
        with pytest.raises(ImgsvdError, match="missing"):
            Picture(dataset).check_complete()


@pytest.mark.parametrize(
    ("options", "nodata"),
    [({}, None), ({"fill_value": -9999}, -9999), ({"attributes": {"_FillValue": "AAAAAICHw8A="}}, -9999)],
)
def test_zarr_array_declares_nodata(options, nodata):
    assert Picture(zarr.create_array({}, data=SAMPLES_WITH_NODATA.astype("f4"), **options)).nodata == nodata


def test_fit_pca_ignores_fill_value_of_table():
    table = SAMPLES_WITH_NODATA.reshape(48, 9).astype(float)
    actual = imgsvd.fit_pca(zarr.create_array({}, data=table, fill_value=-9999), rank=1)
    expected = imgsvd.fit_pca(np.where(table == -9999, np.nan, table), rank=1)
    np.testing.assert_allclose(actual.singular_values, expected.singular_values)


def test_unknown_shape_raises():
    array = dask.array.from_array(PACKED_SAMPLES)
    with pytest.raises(ImgsvdError, match="compute_chunk_sizes"):
        imgsvd.encode(array[array[:, 0, 0] > 0])


def test_array_that_shrinks_while_streaming_raises():
    class ShrunkArray:
        shape = PACKED_SAMPLES.shape
        __getitem__ = staticmethod(PACKED_SAMPLES[:3].__getitem__)

    with pytest.raises(ImgsvdError, match="must not change"):
        imgsvd.write(io.BytesIO(), ShrunkArray(), axes="TYX")


def test_write_reads_lazy_array_once():
    class CountingArray:
        shape, read_count = PACKED_SAMPLES.shape, 0

        def __getitem__(self, key):
            self.read_count += PACKED_SAMPLES[key].size
            return PACKED_SAMPLES[key]

    imgsvd.write(io.BytesIO(), array := CountingArray(), axes="TYX", max_error=3)
    assert PACKED_SAMPLES.size <= array.read_count < 1.1 * PACKED_SAMPLES.size
