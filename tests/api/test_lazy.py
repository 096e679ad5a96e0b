import io
import multiprocessing
import os
import pickle

import fsspec
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

import imgsvd
from imgsvd import ImgsvdError
from imgsvd.io.formats import raw

SAMPLES = np.arange(4 * 5 * 6 * 3, dtype="u2").reshape(4, 5, 6, 3)
SCALAR_INDICES = st.integers(-5, 4) | st.booleans() | st.sampled_from([None, ..., 1.0, "a", np.uint8(1)])
ARRAY_INDICES = numpy_strategies.arrays(
    int, st.sampled_from([(), (1,), (2,), (2, 1)]), elements=st.integers(-4, 3)
)
MASKS = numpy_strategies.arrays(bool, st.sampled_from([(4,), (5,), (3,), (4, 5), (5, 6), (6, 3)]))
INDICES = st.one_of(st.slices(7), SCALAR_INDICES, ARRAY_INDICES, MASKS).flatmap(
    lambda index: st.sampled_from([index, index.tolist()] if isinstance(index, np.ndarray) else [index])
)


@pytest.fixture(scope="module")
def lazy_pictures(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lazy")
    np.save(directory / "c.npy", SAMPLES)
    np.save(directory / "fortran.npy", np.asfortranarray(SAMPLES.astype(">u2")))
    imgsvd.write(directory / "a.tif", SAMPLES, axes="TCYX")
    imgsvd.write(directory / "a.isvd", SAMPLES, axes="YTXZ")
    return [imgsvd.open(path) for path in directory.iterdir()]


@settings(max_examples=100)
@given(key=st.lists(INDICES, max_size=5).map(tuple) | INDICES)
@example(key=np.s_[:, [0], ..., [1], :])
@example(key=np.s_[1, 2, 3, 0, ...])
@example(key=np.s_[[], 1])
def test_indexing_matches_numpy(lazy_pictures, key):
    for lazy in lazy_pictures:
        try:
            expected = SAMPLES[key]
        except IndexError:
            with pytest.raises(IndexError):
                lazy[key]
        else:
            actual = lazy[key]
            assert type(actual) is type(expected)
            np.testing.assert_array_equal(actual, expected, strict=True)


def test_array_protocol_respects_order_and_copy(lazy_pictures, monkeypatch):
    monkeypatch.setattr(raw, "MAX_READ_BYTES", 50)
    for lazy in lazy_pictures:
        array = np.asarray(lazy, order="F")
        assert array.flags.f_contiguous
        assert np.array_equal(array, SAMPLES)
        lazy[:][:] = 0
        assert np.array_equal(lazy[1:3, 2:], SAMPLES[1:3, 2:])
        with pytest.raises(ValueError, match="copy=False"):
            np.asarray(lazy, copy=False)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("name", ["a.tif", "a.npy"])
def test_forked_process_does_not_share_file_offset(tmp_path, rng, name):
    movie = rng.integers(0, 65536, (600, 32, 32, 1), "u2")
    imgsvd.write(tmp_path / name, movie)
    with imgsvd.open(tmp_path / name) as lazy:
        expected = movie.reshape(lazy.shape)
        lazy[0]
        child = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_array_equal(lazy[400], expected[400])
        )
        child.start()
        child.join(30)
        assert child.exitcode == 0
        assert all(np.array_equal(lazy[index], expected[index]) for index in range(0, 600, 7))


@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("name", ["a.isvd", "a.tif", "a.npy", "a.png"])
def test_changed_file_raises(tmp_path, name, is_truncated):
    imgsvd.write(path := tmp_path / name, SAMPLES)
    with imgsvd.open(path) as lazy:
        pickled = pickle.dumps(lazy)
        os.truncate(path, 70) if is_truncated else os.utime(path, (1, 1))
        for read in lambda: lazy[-1], lambda: imgsvd.encode(lazy), lambda: pickle.loads(pickled):
            with pytest.raises(ImgsvdError, match=f"^{path}: the file was modified or truncated"):
                read()


def test_replacing_path_does_not_affect_open_file(tmp_path):
    imgsvd.write(path := tmp_path / "a.tif", SAMPLES)
    with imgsvd.open(path) as lazy:
        imgsvd.write(path, ~SAMPLES, overwrite=True)
        assert np.array_equal(lazy, SAMPLES)


def test_write_rejects_truncated_memmap(tmp_path):
    np.save(path := tmp_path / "a.npy", SAMPLES)
    array = np.load(path, mmap_mode="r")
    os.truncate(path, 200)
    with pytest.raises(ImgsvdError, match="truncated"):
        imgsvd.write(tmp_path / "a.isvd", array)


def test_open_reads_only_required_chunks_of_file_object(rng):
    class CountingFile(io.BytesIO):
        read_count = 0

        def read(self, size=-1):
            self.read_count += len(block := super().read(size))
            return block

    movie = rng.integers(0, 256, (8, 100, 50), "u1")
    file = CountingFile(b"prefix" + imgsvd.encode(movie, chunks=(4, 20, 50)))
    file.seek(6)
    with imgsvd.open(file) as lazy:
        assert np.array_equal(lazy[1, [0, 99]], movie[1, [0, 99]])
        assert file.read_count < 0.25 * movie.size
        with pytest.raises(ImgsvdError, match="open a path"):
            pickle.dumps(lazy)
    assert not file.closed


@pytest.mark.parametrize("name", ["a.isvd", "a.tif"])
def test_open_accepts_fsspec_file(tmp_path, name):
    imgsvd.write(tmp_path / name, SAMPLES, axes="TCYX")
    with fsspec.open(tmp_path / name) as file, imgsvd.open(file) as lazy:
        assert np.array_equal(lazy[2], SAMPLES[2])
    with pytest.raises(ImgsvdError, match="open and seekable"):
        imgsvd.open(file)


def test_selection_is_read_in_blocks_and_keeps_mask(tmp_path, monkeypatch):
    samples = np.ma.masked_greater(SAMPLES, 300)
    imgsvd.write(tmp_path / "a.tif", samples, axes="TCYX")
    for block_samples in 30, 200:
        monkeypatch.setattr("imgsvd.image.selection.BLOCK_SAMPLES", block_samples)
        with imgsvd.open(tmp_path / "a.tif") as lazy:
            assert lazy[[0, 1, 3], 1:, ::2].tolist() == samples[[0, 1, 3], 1:, ::2].tolist()


def test_open_rewinds_isvd_file_object_and_detects_that_it_is_closed():
    imgsvd.write(file := io.BytesIO(), SAMPLES, chunks=(1, 5, 6, 3))
    for index in range(3):
        lazy = imgsvd.open(file)
        assert np.array_equal(lazy[index], SAMPLES[index])
    file.close()
    with pytest.raises(ImgsvdError, match="the file object is closed"):
        lazy[0]
