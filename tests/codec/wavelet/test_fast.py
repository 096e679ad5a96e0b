import imagecodecs
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import imgsvd
from imgsvd import ImgsvdError, Picture
from imgsvd.codec import lossless, wavelet
from tests.codec import reference_methods, reference_stack
from tests.codec.wavelet.test_encoder import encode_and_decode, make_stack
from tests.golden.v2.make import make_movie, make_volume


def make_payloads():
    """Return (samples, payload) pairs that cover every kind of levels, integer width and list."""
    rng, movie = np.random.default_rng(0), make_movie(21, 35, 40)[..., np.newaxis]
    volume = make_volume((9, 5, 33))[..., np.newaxis]
    wide = rng.integers(0, 2**36, (2, 9, 1, 3))
    encoders = [wavelet.FastEncoder(samples, None) for samples in (movie, movie // 64 * 64, volume, wide)]
    return [
        encoders[0].encode_to_max_error(30),
        encoders[0].encode_to_max_error(150),
        encoders[1].encode_lossless(),
        encoders[2].encode_to_max_error(1e-7),
        encoders[2].encode_to_rmse(0.01, lambda other: np.sqrt(np.mean((other - volume) ** 2)), np.inf),
        encoders[3].encode_lossless(),
    ]


def test_decode_payload_matches_the_reference_decoder():
    for data, decoded in make_payloads():
        shape, dtype = decoded.shape, decoded.dtype
        assert np.array_equal(wavelet.decode_payload(memoryview(data), shape, dtype), decoded)
        reader = reference_methods.ReferenceReader(data)
        assert np.array_equal(reference_stack.decode_stack(reader, shape, dtype), decoded)
        assert not reader.data


@pytest.mark.filterwarnings("error")
def test_decode_payload_returns_samples_or_raises_imgsvd_error_for_corrupt_data(rng):
    for data, decoded in make_payloads():
        for _ in range(100):
            corrupt = bytearray(data)
            corrupt[int(rng.random() ** 4 * len(data))] = rng.integers(256)
            try:
                samples = wavelet.decode_payload(memoryview(corrupt), decoded.shape, decoded.dtype)
            except ImgsvdError:
                continue
            assert (samples.shape, samples.dtype) == (decoded.shape, decoded.dtype)


@pytest.mark.parametrize("side", range(1, 17))
def test_dct_matrix_is_far_from_rounding_ties_and_has_a_gain_of_at_most_4(side):
    matrix = reference_stack.compute_dct_matrix(side)
    assert np.abs(matrix % 1 - 0.5).min() > 1e-6
    assert np.abs(np.rint(matrix)).sum(axis=0).max() <= 4 * 256


@pytest.mark.parametrize(("bound", "max_ratio"), [(10, 0.7), (100, 0.6)])
def test_fast_low_rank_movie_is_smaller_than_sz3(bound, max_ratio):
    counts = make_movie(100, 48, 48)
    sz3 = imagecodecs.sz3_encode(counts.astype("f4"), mode="abs", abs=bound + 0.49)
    assert encode_and_decode(make_stack(counts), max_error=bound, effort="fast")[1] < max_ratio * len(sz3)


def test_fast_smooth_volume_of_high_rank_is_smaller_than_sz3(rng):
    smooth = gaussian_filter(rng.normal(size=(96, 48, 48)), 2).astype("f4")
    bound = 1e-4 * float(smooth.std())
    sz3 = imagecodecs.sz3_encode(smooth, mode="abs", abs=bound)
    assert encode_and_decode(make_stack(smooth), max_error=bound, effort="fast")[1] < len(sz3)


def test_fast_rmse_is_met_closely_across_chunks():
    counts = make_movie(40, 48, 48)
    pixels, _ = encode_and_decode(make_stack(counts), rmse=20, effort="fast", chunks=(20, 48, 48))
    assert 19 < np.sqrt(np.mean(np.square(pixels - counts.astype(float)))) <= 20


@pytest.mark.parametrize("dtype", ["u1", "i2", "f8"])
def test_fast_lossless_method_round_trips_through_both_decoders(rng, dtype):
    samples = (50 * rng.random((2, 5, 7, 3))).astype(dtype)
    data = lossless.encode_samples(samples, "fast")
    assert np.array_equal(lossless.decode_samples(memoryview(data), samples.shape, samples.dtype), samples)
    reader = reference_methods.ReferenceReader(data)
    assert np.array_equal(reference_methods.decode_lossless(reader, samples.shape, samples.dtype), samples)
    with pytest.raises(ImgsvdError, match="Zstandard"):
        lossless.decode_samples(memoryview(data), (1, 5, 7, 3), samples.dtype)


def test_fast_label_volume_is_about_as_small_as_zstd():
    labels = np.digitize(make_volume((32, 48, 48)), [-0.3, -0.1, 0.1, 0.3]).astype("u1") * 60
    size = len(imgsvd.encode(Picture(labels, axes="ZYX"), effort="fast"))
    assert size < 1.1 * len(imagecodecs.zstd_encode(labels, 3))
