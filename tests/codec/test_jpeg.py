import io

import numpy as np
import pytest
from PIL import Image

import imgsvd
from imgsvd import codec
from imgsvd.codec import jpeg
from imgsvd.codec.fields import CorruptDataError

SECRET = b"taken at home"


def save_jpeg(path, pixels, orientation=1, mode=None, **options):
    exif = Image.Exif()
    exif[274], exif[270] = orientation, SECRET.decode()
    image = Image.fromarray(pixels)
    image.convert(mode or image.mode).save(
        path, "JPEG", exif=exif, comment=SECRET, **{"quality": 50} | options
    )
    return path


@pytest.mark.parametrize(
    "options",
    [
        *({"orientation": orientation} for orientation in range(1, 9)),
        {"mode": "L"},
        {"progressive": True},
        {"restart_marker_rows": 1, "subsampling": "4:2:2"},
        {"keep_rgb": True},
    ],
    ids=str,
)
def test_encode_recompresses_jpeg_without_loss(tmp_path, photo, options):
    path = save_jpeg(tmp_path / "a.jpg", photo[:150, :203], **options)
    data = imgsvd.encode(path)
    assert len(data) < path.stat().st_size
    assert codec.verify_bytes(data).method == "lossless"
    assert np.array_equal(imgsvd.decode(data).pixels, imgsvd.read(path).pixels)


@pytest.mark.parametrize("target", [{"quality": 85}, {"max_error": 1}, {"psnr": 55}, {"size": 8800}], ids=str)
def test_encode_recompresses_jpeg_if_target_needs_more_bytes(tmp_path, photo, target):
    path = save_jpeg(tmp_path / "a.jpg", photo, quality=25, optimize=True)
    data = imgsvd.encode(path, **target)
    assert len(data) < path.stat().st_size
    assert np.array_equal(imgsvd.decode(data).pixels, imgsvd.read(path).pixels)


@pytest.mark.parametrize("target", [{"quality": 60}, {"size": 5000}], ids=str)
def test_encode_keeps_lossy_result_if_it_is_smaller(tmp_path, photo, target):
    data = imgsvd.encode(save_jpeg(tmp_path / "a.jpg", photo, quality=95), **target)
    assert codec.verify_bytes(data).method == "patch"


def test_encode_stores_pixels_of_cmyk_jpeg(tmp_path, photo):
    path = save_jpeg(tmp_path / "a.jpg", photo[:64, :64], mode="CMYK")
    assert np.array_equal(imgsvd.decode(imgsvd.encode(path)).pixels, imgsvd.read(path).pixels)


def test_strip_metadata_removes_segments_between_scans_and_trailing_images(photo):
    original = save_jpeg(io.BytesIO(), photo[:64, :64], progressive=True).getvalue()
    last_scan, comment = original.rindex(b"\xff\xda"), b"\xff\xfe\0\x0f" + SECRET
    stripped = jpeg.strip_metadata(original[:last_scan] + comment + original[last_scan:] + original + SECRET)
    assert SECRET not in stripped
    assert stripped.count(b"\xff\xd8") == 1
    assert np.array_equal(*(np.asarray(Image.open(io.BytesIO(data))) for data in (original, stripped)))


@pytest.mark.parametrize("shape", [(8, 8), (64, 128), (256, 256), (300, 400), (3, 9000), (600, 17)], ids=str)
def test_decode_payload_checks_dimensions_before_decoding(shape):
    bitstream = jpeg.strip_metadata(save_jpeg(io.BytesIO(), np.zeros(shape, "u1")).getvalue())
    samples = np.zeros((1, *shape, 1), "u1")
    payload = memoryview(jpeg.encode_payload(bitstream, samples))
    assert np.array_equal(jpeg.decode_payload(payload, samples.shape, samples.dtype), samples)
    with pytest.raises(CorruptDataError, match="JPEG XL image must have 1×1 pixels"):
        jpeg.decode_payload(payload, (1, 1, 1, 1), samples.dtype)


def test_decode_payload_rejects_corrupt_data_or_keeps_shape(photo, rng):
    source = save_jpeg(io.BytesIO(), photo[:24, :40]).getvalue()
    samples = imgsvd.read(io.BytesIO(source)).frames
    payload, rejected_count = jpeg.encode_payload(jpeg.strip_metadata(source), samples), 0
    for position in rng.integers(len(payload), size=200):
        corrupt = bytearray(payload)
        corrupt[position] ^= 1 << rng.integers(8)
        try:
            assert (
                jpeg.decode_payload(memoryview(corrupt), samples.shape, samples.dtype).shape == samples.shape
            )
        except CorruptDataError:
            rejected_count += 1
    assert rejected_count > 100
