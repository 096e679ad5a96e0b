import io
import zipfile

import imageio.v2 as iio2
import imageio.v3 as iio
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import imgsvd
import imgsvd.pillow
from imgsvd import ImgsvdError, ImgsvdWarning

MOVIE = np.random.default_rng(0).integers(0, 4096, (5, 12, 16), dtype="u2")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.isvd"


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8"])
def test_round_trip_preserves_dtype_and_values(path, rng, dtype):
    array = MOVIE > 2000 if dtype == "?" else np.frombuffer(rng.bytes(MOVIE.size * int(dtype[1])), dtype)
    iio.imwrite(path, array := array.reshape(MOVIE.shape))
    assert iio.improps(path).dtype == iio.imread(path).dtype == dtype
    assert iio.imread(path).tobytes() == array.tobytes()


@pytest.mark.parametrize("axes", ["YX", "YXC", "CYX", "TYX", "YXT", "CZYX", "TZYXC"])
def test_index_iteration_and_properties_agree(path, rng, axes):
    lengths = {"Y": 6, "X": 7, "C": 3, "T": 4, "Z": 2}
    array = rng.integers(0, 256, [lengths[axis] for axis in axes], "u1")
    iio.imwrite(path, array, axes=axes)
    batch_axis = next((index for index, axis in enumerate(axes) if axis in "TZ"), None)
    images = array[np.newaxis] if batch_axis is None else np.moveaxis(array, batch_axis, 0)
    for index, expected in (None, array), (..., images), (0, images[0]), (-1, images[-1]):
        assert_array_equal(iio.imread(path, index=index), expected, strict=True)
        assert iio.improps(path, index=index).shape == expected.shape
    assert_array_equal(list(iio.imiter(path)), images)
    assert iio.improps(path, index=...).n_images == len(images)
    assert iio.improps(path, index=0).n_images is None
    with pytest.raises(ValueError, match=f"index must be 0 to {len(images) - 1}"):
        iio.imread(path, index=len(images))


@pytest.mark.parametrize("index", [None, 1])
def test_imwrite_accepts_targets_and_result_of_immeta(path, index):
    spacing = {"T": (2.0, "s"), "X": (0.5, "um")}
    iio.imwrite(path, MOVIE, axes="TYX", max_error=50, spacing=spacing, durations=[9] * 5, attrs={"a": 1})
    assert 0 < abs(iio.imread(path) - MOVIE.astype(int)).max() <= 50
    assert iio.improps(path).spacing == (2, 1, 0.5)
    metadata = iio.immeta(path, index=index)
    iio.imwrite(path, iio.imread(path, index=index), **metadata)
    assert iio.immeta(path) == metadata


def test_bytes_file_objects_and_archives_keep_all_frames(tmp_path):
    data = iio.imwrite("<bytes>", MOVIE, extension=".isvd")
    iio.imwrite(file := io.BytesIO(), MOVIE, extension=".isvd")
    iio.imwrite(archive_path := f"{tmp_path}/a.zip/a.isvd", MOVIE)
    assert file.getvalue() == data == zipfile.Path(tmp_path / "a.zip", "a.isvd").read_bytes()
    (tmp_path / "unnamed").write_bytes(data)
    for source in data, io.BytesIO(data), archive_path, tmp_path / "unnamed":
        assert_array_equal(iio.imread(source), MOVIE, strict=True)


def test_other_formats_are_left_to_their_plugins():
    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    data = iio.imwrite("<bytes>", MOVIE[0], extension=".png")
    assert data.startswith(b"\x89PNG")
    for source in data, io.BytesIO(data), Pipe(data):
        assert_array_equal(iio.imread(source), MOVIE[0])


def test_lists_and_repeated_writes_are_frames(path):
    narrow = MOVIE[..., :3]
    iio.imwrite(path, list(narrow))
    assert_array_equal(iio.imread(path, index=2), narrow[2])
    with iio.imopen(path, "w") as file:
        buffer = np.empty_like(narrow[0])
        for buffer[...] in narrow:
            file.write(buffer)
    assert_array_equal(list(iio.imiter(path)), narrow)


def test_write_that_would_lose_data_raises_and_keeps_file(path):
    with iio.imopen(path, "w") as file:
        file.write(MOVIE)
        with pytest.raises(ImgsvdError, match="pass a list"):
            file.write(MOVIE[0])
    with pytest.raises(ImgsvdError, match="one shape and dtype"):
        iio.imwrite(path, [MOVIE[0], MOVIE[1] / 2])
    with pytest.raises(ImgsvdError, match="max_error"):
        iio.imwrite(path, MOVIE[0], max_error=-1)
    assert_array_equal(iio.imread(path), MOVIE)


def test_v2_functions_keep_all_frames(path):
    iio2.volwrite(path, MOVIE)
    assert_array_equal(iio2.volread(path), MOVIE)
    iio2.mimwrite(path, list(MOVIE))
    assert_array_equal(iio2.mimread(path), MOVIE)
    with iio2.get_reader(path) as reader:
        assert_array_equal(list(reader), MOVIE)


def test_imread_warns_of_mask(path):
    imgsvd.write(path, np.ma.masked_less(MOVIE, 100))
    with pytest.warns(ImgsvdWarning, match="mask"):
        iio.imread(path)
