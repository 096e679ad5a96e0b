import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

import imgsvd
from imgsvd import ImgsvdError
from imgsvd.codec import lossless
from tests.codec import reference_methods


def measure_webp_size(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "WEBP", lossless=True, quality=80, method=4, exact=True)
    return file.tell()


@pytest.fixture(scope="module")
def text_image():
    image = Image.new("RGB", (500, 400), (30, 32, 40))
    words = np.random.default_rng(0).choice(["rank", "matrix", "of", "the", "singular", "value"], (28, 16))
    ImageDraw.Draw(image).text((4, 4), "\n".join(map(" ".join, words)), (200, 220, 180))
    return np.asarray(image)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "f4", "i8"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 5])
def test_encode_samples_round_trips_through_both_decoders(rng, dtype, channels):
    dtype = np.dtype(dtype)
    octets = rng.choice(np.uint8([0, 0, 7, 128, 255]), (2, 9, 11, channels * dtype.itemsize))
    samples = octets.view(dtype)  # includes nonzero color where alpha is 0
    data = lossless.encode_samples(samples)
    assert lossless.decode_samples(memoryview(data), samples.shape, dtype).tobytes() == samples.tobytes()
    assert (
        reference_methods.decode_lossless(
            reference_methods.ReferenceReader(data), samples.shape, dtype
        ).tobytes()
        == samples.tobytes()
    )


@pytest.mark.parametrize("shape", [(1, 2, 40_000, 2), (3, 6000, 2, 3), (1, 1, 1_100_000, 5)])
def test_encode_samples_round_trips_sides_above_library_limits(shape):
    samples = (np.arange(np.prod(shape)) // 77).astype(np.uint8).reshape(shape)
    assert np.array_equal(
        lossless.decode_samples(memoryview(lossless.encode_samples(samples)), shape, samples.dtype), samples
    )


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_decode_samples_rejects_truncated_payload(thumbnail, dtype):
    samples = thumbnail[np.newaxis].astype(dtype)
    data = lossless.encode_samples(samples)
    for length in 0, 1, 9, len(data) // 2:
        with pytest.raises(ImgsvdError, match="damaged"):
            lossless.decode_samples(memoryview(data[:length]), samples.shape, samples.dtype)


@pytest.mark.parametrize("target", [{}, {"quality": 60}, {"psnr": 40}, {"size": 10**6}, {"max_error": 0}])
def test_encode_of_text_is_at_most_5_percent_larger_than_webp(text_image, target):
    assert len(imgsvd.encode(text_image, **target)) <= 1.05 * measure_webp_size(text_image)


def test_fast_encode_of_repeated_content_is_about_as_small_as_zstd(rng):
    pixels = np.tile(rng.integers(0, 256, (37, 300), "u1"), (8, 1))
    zstd_size = len(lossless.encode_samples(pixels[np.newaxis, ..., np.newaxis], "fast"))
    assert len(imgsvd.encode(pixels, effort="fast", max_error=3)) < zstd_size + 100


def test_might_fit_accepts_actual_size(text_image, photo):
    dithered = np.asarray(Image.fromarray(photo).convert("1").convert("L"))[..., np.newaxis]
    for pixels in (
        text_image,
        photo,
        dithered,
        np.tile(photo[:50], (9, 1, 1)),
        photo[:70, :90].repeat(5, 0).repeat(5, 1),
    ):
        assert lossless.might_fit(pixels[np.newaxis], len(lossless.encode_samples(pixels[np.newaxis])))


def test_might_fit_accepts_palette_animation_with_similar_frames(photo):
    frames = np.array([np.asarray(Image.fromarray(photo[:90, :120]).convert("P").convert("RGB"))] * 12)
    for index, frame in enumerate(frames):
        frame[:, 8 * index] = 0
    assert lossless.might_fit(frames, len(lossless.encode_samples(frames)))


def test_might_fit_rejects_photograph_at_default_quality_size(photo):
    assert not lossless.might_fit(photo[np.newaxis], len(imgsvd.encode(photo, quality=85)))


def test_lossless_8_bit_movie_is_only_sampled_for_webp(photo, rng, monkeypatch):
    movie = rng.poisson(photo[:96, :96, 1] / 4 + 20, (40, 96, 96)).astype("u1")
    sizes, encode_webp = [], lossless._encode_webp
    monkeypatch.setattr(
        lossless, "_encode_webp", lambda rows, *items: sizes.append(rows.size) or encode_webp(rows, *items)
    )
    imgsvd.encode(movie, axes="TYX")
    assert 0 < sum(sizes) < movie.size / 10
