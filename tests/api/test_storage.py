import dataclasses
import inspect
import io
import pickle
from pathlib import Path

import dask.array
import h5py
import numpy as np
import pytest
import tifffile
import zarr

import imgsvd
from imgsvd import ImgsvdError, Picture
from imgsvd.codec import Decoder
from imgsvd.codec.container import grid
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from tests.golden.v2.make import make_movie

COUNTS = make_movie(24, 20, 30)
HYPERSTACK = COUNTS.reshape(4, 2, 3, 20, 30)


@pytest.fixture(autouse=True)
def small_chunks_in_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(grid, "SMALL_STACK", grid.SMALL_STACK._replace(frames=6, samples=2400))


def make_hdf5_dataset():
    return h5py.File(io.BytesIO(), "w").create_dataset("movie", data=COUNTS.astype(">u2"))


def make_memmap():
    np.save("movie.npy", COUNTS)
    return np.load("movie.npy", mmap_mode="r")


def make_tiff_file():
    tifffile.imwrite("movie.tif", COUNTS)
    return "movie.tif"


@pytest.mark.parametrize(
    "source",
    [
        make_hdf5_dataset,
        make_memmap,
        make_tiff_file,
        lambda: zarr.array(COUNTS),
        lambda: dask.array.from_array(COUNTS, 7),
    ],
)
def test_write_accepts_sliceable_arrays(source):
    imgsvd.write("a.isvd", source(), max_error=3)
    assert np.abs(imgsvd.read("a.isvd").pixels - COUNTS.astype(int)).max() == 3


def test_write_defaults_to_isvd_for_file_object():
    for options, start in ({}, b"\x89SVD"), ({"format": "tif"}, b"II"):
        imgsvd.write(file := io.BytesIO(), COUNTS, axes="ZYX", nodata=7, **options)
        assert file.getvalue().startswith(start)
        restored = imgsvd.read(io.BytesIO(file.getvalue()))
        assert (restored.axes, restored.nodata, restored.pixels.tobytes()) == ("ZYX", 7, COUNTS.tobytes())


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("a.tif", {"max_error": 2}, ImgsvdError, "write .isvd"),
        ("a.isvd", {"rank": 2}, ImgsvdError, "axes="),
        ("a.isvd", {"spacing": {"T": (1, "s")}}, ImgsvdError, "the axes are FYX"),
        ("a.isvd", {"durations": [1, 2]}, ImgsvdError, "2 durations for 24 frames"),
        ("a.tif", {"channel_names": ["a", "b"]}, ImgsvdError, "must have 1 elements"),
        ("a.isvd", {"quality": 80}, ImgsvdError, "8-bit"),
        ("a.isvd", {"psrn": 40}, TypeError, "psrn"),
    ],
)
def test_write_creates_no_file_for_invalid_options(tmp_path, name, options, error, message):
    with pytest.raises(error, match=message):
        imgsvd.write(name, COUNTS, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_lazy_picture_indexing_matches_numpy(name):
    imgsvd.write(name, HYPERSTACK, axes="TCZYX")
    region = HYPERSTACK[0, 0, 0] > 2500
    keys = np.s_[2, -1, ::-2, :0, ..., None], np.s_[1:3, 1], np.s_[..., 4, 7], np.s_[3, 1, 2, 19, 29]
    keys += np.s_[[3, 0, 3], :, 1], np.s_[::3, :, ::2, 3::5, 25:2:-3], np.s_[1, :, :, region], ()
    with imgsvd.open(name) as lazy:
        assert (lazy.shape, lazy.dtype, lazy.ndim, lazy.axes) == (HYPERSTACK.shape, "u2", 5, "TCZYX")
        for key in [*keys[0], *keys[1:]]:
            assert np.array_equal(lazy[key], HYPERSTACK[key])
        with pytest.raises(IndexError):
            lazy[4]
    with pytest.raises(ImgsvdError, match="closed"):
        lazy[0]


def test_lazy_picture_slices_keep_mask():
    imgsvd.write("a.isvd", Picture(COUNTS, axes="TYX", mask=COUNTS % 5 == 0), max_error=9)
    assert np.array_equal(imgsvd.open("a.isvd")[3:20:4, 5].mask, COUNTS[3:20:4, 5] % 5 == 0)


def test_lazy_picture_supports_pickle_and_dask():
    imgsvd.write("a.isvd", COUNTS)
    lazy = pickle.loads(pickle.dumps(imgsvd.open("a.isvd")))
    for chunks in "auto", lazy.chunks:
        assert np.array_equal(dask.array.from_array(lazy, chunks).max(axis=0).compute(), COUNTS.max(axis=0))
    imgsvd.write("b.tif", lazy)
    assert np.array_equal(tifffile.imread("b.tif"), COUNTS)


def test_encode_reports_closed_lazy_picture():
    imgsvd.write("a.tif", COUNTS[0])
    with imgsvd.open("a.tif") as lazy:
        pass
    with pytest.raises(ImgsvdError, match="the file is closed"):
        imgsvd.encode(lazy)


@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_write_infers_alpha_for_uint8_stack_with_four_channels(name):
    imgsvd.write(name, np.zeros((3, 8, 8, 4), np.uint8))
    assert imgsvd.read(name).has_alpha


def test_write_keeps_mask_of_dask_array():
    masked = np.ma.masked_greater(COUNTS, np.median(COUNTS))
    imgsvd.write("a.isvd", dask.array.from_array(masked, chunks=7, asarray=False), axes="TYX")
    assert np.array_equal(imgsvd.read("a.isvd").missing, masked.mask)


METADATA_FIELDS = [field.name for field in dataclasses.fields(Metadata)]


def test_write_has_a_keyword_for_each_metadata_field():
    assert set(METADATA_FIELDS) - set(inspect.signature(imgsvd.write).parameters) == {"dropped"}


@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_write_stores_metadata_keywords(name):
    options = {"spacing": {"T": (0.5, "s")}, "channel_names": ["GFP", "RFP"], "nodata": 7}
    imgsvd.write(name, HYPERSTACK, axes="TCZYX", **options)
    restored = imgsvd.read(name)
    assert (restored.spacing["T"], restored.channel_names, restored.nodata) == ((0.5, "s"), ("GFP", "RFP"), 7)


def test_write_stores_decomposition_as_factors_or_reconstruction(photo):
    decomposition = imgsvd.decompose(photo, rank=10)
    imgsvd.write("a.isvd", decomposition)
    assert Path("a.isvd").read_bytes() == imgsvd.encode(decomposition)
    for name in "b.isvd", "b.tif":
        imgsvd.write(name, decomposition, dpi=(300, 300))
        assert imgsvd.read(name).dpi == (300, 300)
    assert np.array_equal(imgsvd.read("b.tif"), decomposition.to_picture())


@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_lazy_picture_has_metadata_fields_without_decoding(name, monkeypatch):
    imgsvd.write(name, HYPERSTACK, axes="TCZYX", spacing={"T": (0.5, "s")}, channel_names=["GFP", "RFP"])
    expected = imgsvd.read(name)
    monkeypatch.delattr(Stream, "read")
    monkeypatch.setattr(Decoder, "read_selection", lambda *_: pytest.fail("samples were decoded"))
    with imgsvd.open(name) as lazy:
        assert isinstance(lazy, imgsvd.LazyPicture)
        for field in [*METADATA_FIELDS, "axes", "is_stack", "has_alpha"]:
            assert getattr(lazy, field) == getattr(expected, field)
