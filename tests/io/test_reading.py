import io
import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

import imgsvd
import imgsvd.io
from imgsvd import ImgsvdError, Picture, encode

STILL_EXTENSIONS = [".png", ".jpg", ".tif", ".webp", ".avif", ".gif", ".bmp", ".ppm", ".npy"]
MULTIFRAME_EXTENSIONS = [".png", ".tif", ".webp", ".avif", ".gif"]


@pytest.fixture
def thumbnail(photo):
    return photo[100:121, 200:230]


def get_read_error(path, **options):
    with pytest.raises(ImgsvdError) as error_info:
        imgsvd.read(path, **options)
    message = str(error_info.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    return message.removeprefix(f"{path}: ")


@pytest.mark.parametrize("extension", STILL_EXTENSIONS)
def test_read_detects_format_from_contents(tmp_path, thumbnail, extension):
    correct_path, misnamed_path = tmp_path / f"a{extension.upper()}", tmp_path / "été [1] 写真.jpeg"
    imgsvd.write(correct_path, thumbnail)
    misnamed_path.write_bytes(correct_path.read_bytes())
    assert np.array_equal(imgsvd.read(misnamed_path), imgsvd.read(correct_path))
    assert imgsvd.io.count_samples(misnamed_path) == thumbnail.size


def test_read_decodes_isvd_file(tmp_path, thumbnail):
    (path := tmp_path / "a.png").write_bytes(encode(thumbnail, rank=21))
    assert np.array_equal(imgsvd.read(path), thumbnail)
    assert imgsvd.io.count_samples(path) == thumbnail.size


@pytest.mark.parametrize(
    ("extension", "frame_count"),
    [(name, 1) for name in STILL_EXTENSIONS] + [(name, 3) for name in MULTIFRAME_EXTENSIONS],
)
def test_read_never_returns_wrong_pixels_for_truncated_file(
    tmp_path, thumbnail, extension, frame_count, capfd
):
    stack = Picture(
        np.stack([np.roll(thumbnail[:9, :8], step) for step in range(frame_count)]), is_stack=True, dpi=(9, 9)
    )
    data = imgsvd.io.to_bytes(stack, extension)
    (path := tmp_path / "truncated").write_bytes(data)
    expected = imgsvd.read(path).pixels
    for length in {*range(1, len(data), 1 + len(data) // 150), *range(len(data) - 20, len(data))}:
        path.write_bytes(data[:length])
        try:
            assert np.array_equal(imgsvd.read(path), expected), length
        except ImgsvdError as error:
            assert "truncated" in str(error) or length < 20, length  # noqa: PT017
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("extension", [".jpg", ".bmp", ".gif"])
def test_read_rejects_truncated_file_despite_load_truncated_images(tmp_path, photo, monkeypatch, extension):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    (path := tmp_path / "a").write_bytes(imgsvd.io.to_bytes(Picture(photo), extension)[:9000] + bytes(9000))
    assert "truncated" in get_read_error(path)


def test_read_rejects_png_with_flipped_bit(tmp_path, photo):
    data = bytearray(imgsvd.io.to_bytes(Picture(photo), ".png"))
    data[len(data) // 2] ^= 1
    (path := tmp_path / "a.png").write_bytes(data)
    assert "damaged" in get_read_error(path)


@pytest.mark.parametrize(
    ("data", "cause"), [(b"", "empty"), (b"<html>", "not an image"), (b"BMW 320i", "not an image")]
)
def test_read_rejects_non_image(tmp_path, data, cause):
    (path := tmp_path / "a.png").write_bytes(data)
    assert cause in get_read_error(path)


def test_read_rejects_missing_file_and_directory(tmp_path):
    assert get_read_error(tmp_path / "absent.png") == "no such file or directory"
    assert "directory" in get_read_error(tmp_path)


@pytest.mark.parametrize("options", [{"axes": "xyq"}, {"max_samples": 0}, {"max_samples": "9"}])
def test_read_rejects_invalid_options(samples, options):
    with pytest.raises(ImgsvdError, match=f"{next(iter(options))} must be"):
        imgsvd.read(samples / "camera.png", **options)


@pytest.mark.parametrize("extension", STILL_EXTENSIONS)
def test_read_enforces_max_samples(tmp_path, thumbnail, extension):
    imgsvd.write(path := tmp_path / f"a{extension}", thumbnail)
    assert imgsvd.read(path, max_samples=thumbnail.size).pixels.shape == thumbnail.shape
    assert "--max-samples" in get_read_error(path, max_samples=thumbnail.size - 1)


def test_read_rejects_oversized_image_from_header(tmp_path):
    data = bytearray(imgsvd.io.to_bytes(Picture(np.zeros((1, 1), np.uint8)), ".png"))
    data[16:24] = struct.pack(">II", 50_000, 50_000)
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4)
    (path := tmp_path / "a.png").write_bytes(data)
    assert "2,500,000,000 samples" in get_read_error(path)


@pytest.mark.parametrize("extension", STILL_EXTENSIONS)
def test_read_ignores_and_preserves_pillow_pixel_limit(tmp_path, photo, monkeypatch, extension):
    imgsvd.write(path := tmp_path / f"a{extension}", photo)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert imgsvd.read(path).pixels.shape == photo.shape
    assert Image.MAX_IMAGE_PIXELS == 100


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("pillow_format", ["PNG", "JPEG", "TIFF", "WEBP", "AVIF"])
def test_read_applies_orientation_once(tmp_path, thumbnail, pillow_format, orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[274], exif[271] = orientation, "Maker"
    Image.fromarray(thumbnail).save(file, pillow_format, exif=exif, dpi=(100, 200))
    (path := tmp_path / "a").write_bytes(file.getvalue())
    picture = imgsvd.read(path)
    assert np.array_equal(picture, ImageOps.exif_transpose(Image.open(file)))
    assert picture.dpi == (
        None if pillow_format in ("WEBP", "AVIF") else (200, 100) if orientation > 4 else (100, 200)
    )
    imgsvd.write(output_path := tmp_path / "b.png", picture, keep_exif=True)
    assert dict(Image.open(output_path).getexif()) == {271: "Maker"}


def test_read_ignores_corrupt_exif(tmp_path, thumbnail, recwarn):
    Image.fromarray(thumbnail).save(path := tmp_path / "a.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\x09\0abc")
    assert imgsvd.read(path).pixels.shape == thumbnail.shape
    assert not recwarn


@pytest.mark.parametrize("pillow_format", ["JPEG", "TIFF"])
def test_read_preserves_warning_filters_across_threads(tmp_path, thumbnail, pillow_format):
    exif = Image.Exif()
    exif[271] = "Maker"
    Image.fromarray(thumbnail).save(path := tmp_path / "a", pillow_format, exif=exif)
    imgsvd.read(path)
    original_filters = list(warnings.filters)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(imgsvd.read, [path] * 100))
    assert warnings.filters == original_filters
