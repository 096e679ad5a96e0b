import io

import numpy as np
import pytest
from PIL import Image

import imgsvd
import imgsvd.io
from imgsvd import ImgsvdError, Picture
from imgsvd.image.stream import Stream


@pytest.fixture
def movie(rng):
    return rng.integers(0, 4000, (6, 2, 9, 11), np.uint16)


@pytest.mark.parametrize("extension", [".tif", ".npy"])
@pytest.mark.parametrize("block_samples", [50, 500])
@pytest.mark.parametrize("axes", ["TCYX", "CZYX", "TZYX", "YTXC"])
def test_write_streams_block_by_block(tmp_path, monkeypatch, movie, extension, block_samples, axes):
    split_blocks = Stream.split_blocks
    monkeypatch.setattr(Stream, "split_blocks", lambda stream: split_blocks(stream, block_samples))
    imgsvd.write(path := tmp_path / f"a{extension}", Picture(movie, axes=axes))
    assert np.array_equal(imgsvd.read(path, axes=axes), movie)


@pytest.mark.parametrize("extension", ["png", "tif", "npy"])
def test_read_and_write_start_at_file_object_position(thumbnail, extension):
    file = io.BytesIO()
    file.write(b"before")
    imgsvd.io.write_image(file, Picture(thumbnail), format=extension)
    file.seek(6)
    assert np.array_equal(imgsvd.read(file), thumbnail)
    assert not file.closed


def test_file_object_without_format_or_in_text_mode_is_rejected(thumbnail):
    with pytest.raises(ImgsvdError, match="needs a format"):
        imgsvd.io.write_image(io.BytesIO(), Picture(thumbnail))
    with pytest.raises(ImgsvdError, match="open as text"):
        imgsvd.read(io.StringIO())


def test_read_gray_matches_pillow_luminance(samples):
    with Image.open(samples / "chelsea.png") as image:
        expected = np.asarray(image.convert("L"), int)
    assert abs(imgsvd.read(samples / "chelsea.png", gray=True).pixels - expected).max() <= 1


def test_read_gray_preserves_alpha_and_missing_samples(tmp_path):
    np.save(path := tmp_path / "a.npy", np.uint8([[[100, 100, 100, 5], [200, 9, 0, 6], [10, 8, 10, 7]]]))
    picture = imgsvd.read(path, gray=True, nodata=9)
    assert picture.pixels.tolist() == [[[100, 5], [9, 6], [10, 7]]]
    assert picture.missing[0, :, 0].tolist() == [False, True, False]


def write_files(directory, pictures, extension=".tif"):
    paths = [directory / f"{index}{extension}" for index in range(len(pictures))]
    for path, picture in zip(paths, pictures, strict=True):
        imgsvd.write(path, picture)
    return paths


@pytest.mark.parametrize(("file_axes", "expected_axes"), [("CYX", "FCYX"), ("ZYX", "FZYX"), ("TYX", "TYX")])
def test_open_stack_concatenates_files(tmp_path, movie, file_axes, expected_axes):
    paths = write_files(
        tmp_path,
        [Picture(pixels, axes=file_axes, spacing={"X": (2, "nm"), "Y": (2, "nm")}) for pixels in movie],
    )
    with imgsvd.io.open_stack(paths) as stream:
        loaded = stream.load()
        assert np.array_equal(stream.read(slice(3, 6), slice(2, 4)), loaded.frames[3:6, 2:4])
    assert (loaded.axes, loaded.spacing["X"]) == (expected_axes, (2, "nm"))
    assert np.array_equal(loaded.pixels.reshape(movie.shape), movie)


@pytest.mark.parametrize(
    ("mismatched", "message"),
    [
        (Picture(np.zeros((4, 5), "u1")), "frames of 5×4×1 uint8, but"),
        (Picture(np.zeros((4, 4), "u2")), "uint16, but"),
        (Picture(np.zeros((4, 4), "u1"), nodata=3), "NoData value 3, but"),
    ],
)
def test_open_stack_rejects_mismatched_files(tmp_path, mismatched, message):
    paths = write_files(tmp_path, [np.zeros((4, 4), "u1"), mismatched])
    with (
        pytest.raises(ImgsvdError, match=f"1.tif has .*{message} .*0.tif"),
        imgsvd.io.open_stack(paths) as stream,
    ):
        stream.load()


def test_open_stream_limits_blocks_to_max_samples(tmp_path, movie):
    imgsvd.write(path := tmp_path / "a.tif", movie, axes="TCYX")
    with imgsvd.io.open_stream(path, imgsvd.io.ReadOptions(max_samples=2 * movie[0].size)) as stream:
        assert stream.split_frame_blocks(slice(1, 6)) == [slice(1, 3), slice(3, 5), slice(5, 6)]
        imgsvd.io.write_image(tmp_path / "b.npy", stream)
        with pytest.raises(ImgsvdError, match="1,188 samples"):
            stream.load()
    assert np.array_equal(np.load(tmp_path / "b.npy"), movie)
