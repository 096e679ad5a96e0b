import io
import math
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import imgsvd
from imgsvd import ImgsvdError, Picture, codec, decompose
from imgsvd.api.conversion import as_picture_or_decomposition
from imgsvd.codec.constants import SAMPLE_DTYPES
from imgsvd.image.metrics import compute_quality


def encode_and_verify(image, **options):
    """Encode `image`, assert that the result describes the decoded file, and return the result."""
    picture = image if isinstance(image, Picture) else Picture(image)
    original = picture.pixels.copy()
    encoded = codec.encode_measured(as_picture_or_decomposition(picture), **options)
    decoded = codec.decode(encoded.data)
    assert np.array_equal(picture.pixels, original)
    assert (decoded.pixels.shape, decoded.pixels.dtype) == (original.shape, original.dtype)
    assert np.array_equal(decoded.alpha, picture.alpha)
    assert compute_quality(picture, decoded) == encoded.quality
    assert codec.verify_bytes(encoded.data).method == encoded.method
    return encoded


def save_with_pillow(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, **options)
    return file


@st.composite
def draw_picture(draw):
    """Draw an image of smooth noise with any dtype, layout and scale."""
    shape = [
        draw(st.sampled_from(sizes)) for sizes in ([1, 1, 3], [1, 2, 9, 40], [1, 7, 33, 70], [1, 2, 3, 4, 19])
    ]
    dtype = draw(st.sampled_from(SAMPLE_DTYPES))
    values = np.random.default_rng(draw(st.integers(0, 99))).normal(size=shape).cumsum(axis=1).cumsum(axis=2)
    values = (values - values.min()) / (np.ptp(values) or 1)
    if dtype.kind == "f":
        scale = draw(st.sampled_from({2: [1, 6e4], 4: [1e-30, 1e30], 8: [1e-200, 1, 1e200]}[dtype.itemsize]))
        values = (values - 0.3) * scale
    else:
        low, high = max(np.iinfo(dtype).min, -(2**52)), min(np.iinfo(dtype).max, 2**52)
        values = low + values * (high - low)
    return Picture(values.astype(dtype), is_stack=True)


@given(draw_picture(), st.sampled_from([8, 25, 40, 58, 95, math.inf]))
def test_encode_meets_psnr_for_any_image(picture, psnr):
    assert encode_and_verify(picture, psnr=psnr).quality.psnr >= psnr


@settings(max_examples=20)
@given(draw_picture(), st.sampled_from([30, 200, 1500]))
def test_encode_meets_size_or_reports_minimum_size(picture, size):
    try:
        imgsvd.encode(picture, size=size)
    except ImgsvdError as error:
        size = int(re.search(r"takes (\d+) bytes", str(error))[1])
    assert len(encode_and_verify(picture, size=size).data) <= size


@given(draw_picture(), st.sampled_from([{"rank": 1}, {"rank": 5}, {"energy": 0.999}]), st.booleans())
def test_encode_by_rank_loses_at_most_a_tenth_of_a_decibel(picture, rule, center):
    unquantized_psnr = compute_quality(picture, decompose(picture, center=center, **rule).to_picture()).psnr
    assert encode_and_verify(picture, center=center, **rule).quality.psnr >= min(unquantized_psnr - 0.1, 60)


@pytest.mark.parametrize("name", ["chelsea", "camera"])
@pytest.mark.parametrize("psnr", [25, 34, 45])
def test_encode_exceeds_psnr_by_under_a_tenth_of_a_decibel(samples, name, psnr):
    encoded = encode_and_verify(imgsvd.read(samples / f"{name}.png"), psnr=psnr)
    assert encoded.method == "patch"
    assert psnr <= encoded.quality.psnr < psnr + 0.1


def test_encode_meets_rmse_within_one_percent(photo):
    assert 297 < encode_and_verify(photo.astype(np.uint16) * 100, rmse=300).quality.rmse <= 300


@pytest.mark.parametrize("size", [700, 6000, 60_000])
def test_encode_meets_size_within_three_percent(photo, size):
    assert 0.97 * size <= len(encode_and_verify(photo, size=size).data) <= size


def test_encode_needs_under_55_percent_of_jpeg_size(photo):
    jpeg = save_with_pillow(photo, format="JPEG", quality=50, optimize=True)
    psnr = compute_quality(Picture(photo), Picture(np.asarray(Image.open(jpeg)))).psnr
    assert len(imgsvd.encode(photo, psnr=psnr)) < 0.55 * len(jpeg.getvalue())


def test_encode_at_rank_50_needs_under_3_5_bits_per_coefficient(samples):
    encoded = encode_and_verify(imgsvd.read(samples / "coffee.png"), rank=50)
    assert (encoded.method, encoded.ranks) == ("rank", (50, 50, 50))
    assert 8 * len(encoded.data) < 3.5 * 3 * 50 * (400 + 600 + 1)


def test_encode_of_decomposition_equals_encode_by_rank(photo):
    assert imgsvd.encode(decompose(photo, rank=9)) == imgsvd.encode(photo, rank=9)


def test_encode_is_deterministic(photo):
    assert imgsvd.encode(photo[:90], psnr=33) == imgsvd.encode(Image.fromarray(photo[:90]), psnr=33)


@pytest.mark.parametrize("options", [{"rank": 100}, {"rank": 85}, {"psnr": 70}, {"rmse": 0}, {"size": 10**6}])
def test_encode_uses_lossless_method_when_smaller(photo, options):
    crop = photo[100:200, 100:220]
    encoded = encode_and_verify(crop, **options)
    assert (encoded.method, encoded.quality.rmse) == ("lossless", 0)
    assert len(encoded.data) < len(save_with_pillow(crop, format="PNG").getvalue())


@pytest.mark.parametrize("value", [np.uint8(77), np.uint16(5000), np.float64(-3.5), np.uint8([200, 31, 90])])
@pytest.mark.parametrize("options", [{"rank": 2}, {"psnr": 30}])
def test_encode_restores_constant_image_exactly(value, options):
    assert encode_and_verify(np.full((200, 300, 3), value), **options).quality.rmse == 0


def test_encode_by_quality_discards_transparent_color(photo, rng):
    alpha = np.zeros(photo.shape[:2], np.uint8)
    alpha[50:200, 100:300] = 255
    noisy = np.where(alpha[..., np.newaxis], photo, rng.integers(0, 256, photo.shape, np.uint8))
    assert len(encode_and_verify(np.dstack([noisy, alpha]), quality=85).data) < 1.4 * len(
        imgsvd.encode(photo[50:200, 100:300], quality=85)
    )


@pytest.mark.parametrize("visible", [0, 20])
def test_encode_by_error_bound_preserves_transparent_color(thumbnail, visible):
    alpha = np.zeros(thumbnail.shape[:2], np.uint8)
    alpha[:visible] = 255
    pixels = np.dstack([thumbnail, alpha])
    assert (
        np.abs(codec.decode(encode_and_verify(pixels, max_error=3).data).pixels - pixels.astype(int)).max()
        == 3
    )
    assert (
        np.std(codec.decode(encode_and_verify(pixels, rmse=2).data).pixels[..., :3] - thumbnail.astype(int))
        < 2.5
    )


def test_encode_preserves_small_feature_in_one_frame(photo):
    frames = np.stack([photo[:299, :, 1] // 2] * 12)
    frames[7, -3:, 200:204] = 255
    decoded = codec.decode(imgsvd.encode(Picture(frames, is_stack=True), psnr=42))
    assert decoded.pixels[7, -3:, 200:204].min() > 180


def test_encode_of_similar_frames_costs_little_more_than_one(photo):
    frames = np.stack([photo[:128, :128] * gain for gain in np.linspace(0.8, 1, 20)])
    assert len(imgsvd.encode(Picture(frames, is_stack=True), rmse=3)) < 1.5 * len(
        imgsvd.encode(frames[-1], rmse=3)
    )


def test_encode_of_unrelated_frames_costs_little_more_than_separate_files(photo):
    frames = np.stack([photo[y : y + 96, x : x + 96] for y in (0, 100, 200) for x in (0, 110, 220, 330)])
    separate_size = sum(len(imgsvd.encode(frame, psnr=34)) for frame in frames)
    assert len(imgsvd.encode(Picture(frames, is_stack=True), psnr=34)) < 1.15 * separate_size


@pytest.mark.parametrize("options", [{"rank": 2}, {"rmse": 5}, {"size": 5000}])
def test_encode_stores_integers_beyond_float64_precision_exactly(photo, options):
    pixels = photo[:30, :30].astype(np.uint64) + np.uint64(2**63)
    assert np.array_equal(codec.decode(imgsvd.encode(pixels, **options)).pixels, pixels)


def test_encode_uses_lossless_method_for_repeated_rows(rng):
    row = rng.integers(0, 256, 4000, np.uint8)
    assert encode_and_verify(np.tile(row, (100, 1)), psnr=50).method == "lossless"


def test_encode_drops_exif_unless_keep_exif(photo):
    picture = Picture(photo[:20, :20], exif=b"Exif\0\0where I live")
    assert codec.decode(imgsvd.encode(picture, rank=2)).exif is None
    assert codec.decode(imgsvd.encode(picture, rank=2, keep_exif=True)).exif == picture.exif


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_error": 1, "size": 900}, "got size and max_error"),
        ({"max_error": math.inf}, "finite"),
        ({"quality": 0}, "from 1 to 100"),
        ({"rank": 2, "psnr": 30}, "got rank and psnr"),
        ({"psnr": 30, "center": True}, "center goes with rank or energy"),
        ({"psnr": -3}, "above 0, got -3"),
        ({"psnr": math.nan}, "got nan"),
        ({"rmse": -1}, "at least 0"),
        ({"size": "40kB"}, "whole number of bytes"),
        ({"size": 99.5}, "whole number of bytes"),
        ({"size": 20}, "size=20 is out of reach"),
        ({"energy": 95}, "write 0.95"),
    ],
)
def test_encode_rejects_invalid_target(photo, options, message):
    with pytest.raises(ImgsvdError, match=message):
        imgsvd.encode(photo[:40, :40], **options)


@pytest.mark.parametrize("metadata", [{"dpi": (math.nan, 1)}, {"loop": -1}, {"icc_profile": "sRGB"}])
def test_encode_rejects_unstorable_metadata(photo, metadata):
    with pytest.raises(ImgsvdError, match=f"{next(iter(metadata))} is not valid"):
        imgsvd.encode(Picture(photo[:9, :9], **metadata), rank=1)


def test_encode_rejects_target_for_decomposition(photo):
    with pytest.raises(ImgsvdError, match="truncate"):
        imgsvd.encode(decompose(photo, rank=3), rank=2)


def test_encode_reaches_reported_minimum_size_for_animation(data):
    animation = imgsvd.read(data / "formats" / "gif" / "animated_tiny.gif")
    with pytest.raises(ImgsvdError, match="out of reach") as exc_info:
        imgsvd.encode(animation, size=10)
    min_size = int(str(exc_info.value).split()[-2])
    assert len(imgsvd.encode(animation, size=min_size)) <= min_size
