import math

import imagecodecs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter

import imgsvd
from imgsvd import Picture, codec
from imgsvd.codec.constants import SAMPLE_DTYPES
from imgsvd.image.metrics import compute_quality
from imgsvd.utils import threads
from tests.golden.v2.make import make_movie, make_volume

EFFORTS = ["normal", "fast"]


def make_stack(samples, **options):
    return Picture(samples, is_stack=True, has_alpha=False, **options)


def encode_and_decode(picture, **target):
    """Return the decoded pixels and the file size, after checking the quality that the encoder reports."""
    encoded = codec.encode_measured(picture, **target)
    decoded = codec.decode(encoded.data)
    assert decoded.layout == picture.layout
    assert encoded.quality == pytest.approx(compute_quality(picture, decoded))
    return decoded.pixels, len(encoded.data)


def compute_max_error(a, b):
    """Return max |a - b| in Python numbers, which avoids integer overflow and narrow float rounding."""
    return max(abs(x - y) for x, y in zip(a.ravel().tolist(), b.ravel().tolist(), strict=True))


@st.composite
def generate_stacks(draw):
    """Draw a noisy, smooth or few-valued stack of any dtype and shape, over part or all of its range."""
    shape = [draw(st.sampled_from(sizes)) for sizes in ([1, 2, 11], [1, 2, 9, 20], [1, 7, 18], [1, 1, 3])]
    dtype, rng = draw(st.sampled_from(SAMPLE_DTYPES)), np.random.default_rng(draw(st.integers(0, 99)))
    values = rng.normal(size=shape)
    values = draw(st.sampled_from([values, values.cumsum(0).cumsum(1).cumsum(2), np.rint(values), values**9]))
    values = (values - values.min()) / (np.ptp(values) or 1)
    if dtype.kind == "f":
        scale = draw(
            st.sampled_from({2: [1, 6e4], 4: [1e-42, 1, 1e38], 8: [1e-300, 1, 1e300]}[dtype.itemsize])
        )
        return make_stack(((values - draw(st.sampled_from([0, 0.3, -1e-3]))) * scale).astype(dtype))
    low, span = np.iinfo(dtype).min, min(2 ** draw(st.sampled_from([3, 12, 30, 62])), np.iinfo(dtype).max)
    return make_stack((values * span).astype(dtype) + dtype.type(draw(st.sampled_from([0, low]))))


@settings(max_examples=160)
@given(
    generate_stacks(),
    st.sampled_from([1e-17, 1e-7, 1e-3, 0.02, 0.4, 1e3]),
    st.sampled_from([None, 0.1, 0.7]),
    st.sampled_from(EFFORTS),
)
def test_encode_meets_max_error_for_every_dtype(picture, bound_fraction, rmse_fraction, effort):
    bound = min(bound_fraction * (picture.pixels.max().item() - picture.pixels.min().item()), 1e308)
    rmse = rmse_fraction and rmse_fraction * bound
    pixels, _ = encode_and_decode(picture, max_error=bound, rmse=rmse, effort=effort)
    assert compute_max_error(pixels, picture.pixels) <= bound
    assert rmse is None or compute_quality(picture, make_stack(pixels)).rmse <= rmse


@settings(max_examples=90)
@given(generate_stacks(), st.sampled_from(EFFORTS))
def test_encode_with_zero_max_error_is_bit_exact(picture, effort):
    assert encode_and_decode(picture, max_error=0, effort=effort)[0].tobytes() == picture.pixels.tobytes()


@pytest.mark.parametrize("target", [{}, {"max_error": 5}, {"rmse": 5}, {"psnr": 50, "max_error": 40}])
@pytest.mark.parametrize("effort", EFFORTS)
def test_encode_preserves_the_bits_of_missing_samples(target, effort):
    samples = make_movie(12, 20, 20).astype("f4")
    samples.view("u4")[3, :4, 5] = 0x7FC00001, 0xFFC12345, 0x7F800000, 0xFF800000
    samples[:, 15:] = samples[7] = -3e38
    picture = make_stack(samples, nodata=-3e38)
    pixels, _ = encode_and_decode(picture, effort=effort, **target)
    assert pixels[picture.missing].tobytes() == samples[picture.missing].tobytes()
    assert compute_max_error(pixels[~picture.missing], samples[~picture.missing]) <= target.get(
        "max_error", 40
    )


def test_lossless_encode_preserves_negative_zero():
    samples = np.rint(make_volume((12, 12, 12)))
    assert np.signbit(samples[samples == 0]).any()
    assert encode_and_decode(make_stack(samples))[0].tobytes() == samples.tobytes()


@pytest.mark.parametrize("target", [{"max_error": 3}, {"rmse": 3}, {"rank": 2}, {"size": 900}])
def test_encode_never_turns_a_valid_sample_into_nodata(rng, target):
    samples = rng.choice(np.int16([-3, -2, -1, 1, 2, 3]), (10, 20, 20))
    pixels, _ = encode_and_decode(make_stack(samples, nodata=0), **target)
    assert pixels.all()
    assert compute_max_error(pixels, samples) <= target.get("max_error", math.inf)


def test_encode_meets_max_error_around_a_transient_event(recording):
    counts = recording(frames=80)[0]
    counts[41, 20:22, 30:32] += 3000
    pixels, _ = encode_and_decode(make_stack(counts), max_error=500)
    assert np.abs(pixels - counts.astype(int)).max() <= 500


@pytest.mark.parametrize("bound", [10, 100])
def test_encode_low_rank_movie_is_much_smaller_than_sz3_and_sperr(bound):
    counts = make_movie(100, 48, 48)
    floats = counts.astype("f4")
    other_payloads = [
        imagecodecs.sz3_encode(floats, mode="abs", abs=bound + 0.49),
        imagecodecs.sperr_encode(floats, level=bound + 0.49, mode="pwe"),
    ]
    assert encode_and_decode(make_stack(counts), max_error=bound)[1] < 0.6 * min(map(len, other_payloads))


def test_encode_smooth_volume_with_tight_bound_is_smaller_than_sperr(rng):
    smooth = gaussian_filter(rng.normal(size=(48, 48, 48)), 4)
    bound = 1e-4 * smooth.std()
    sperr = imagecodecs.sperr_encode(smooth, level=bound, mode="pwe")
    assert encode_and_decode(make_stack(smooth), max_error=bound)[1] < len(sperr)


def test_encode_volume_is_smaller_than_sperr_at_equal_rmse():
    smooth = make_volume((40, 40, 40)).astype("f4")
    sperr = imagecodecs.sperr_encode(smooth, level=1, mode="bpp")
    rmse = float(np.sqrt(np.mean(np.square(imagecodecs.sperr_decode(sperr) - smooth))))
    assert encode_and_decode(make_stack(smooth), rmse=rmse)[1] < len(sperr)


@pytest.mark.parametrize("rescale", [lambda counts: counts * 8, lambda counts: (counts / 7).astype("f4")])
def test_encode_few_distinct_values_cost_about_as_much_as_their_indices(rescale):
    counts = make_movie(40, 48, 48) // 16
    assert encode_and_decode(make_stack(rescale(counts)))[1] < 1.05 * encode_and_decode(make_stack(counts))[1]


@pytest.mark.parametrize("effort", EFFORTS)
@pytest.mark.parametrize("layer_count", [48, 96, 1024])
def test_file_size_is_continuous_in_the_layer_count(rng, effort, layer_count):
    spectra = np.sin(np.outer(np.linspace(0, 1, layer_count + 1), [1, 4, 9]))
    cube = (2000 + 300 * rng.normal(size=(20, 20, 3)) @ spectra.T).astype("u2")
    pictures = (Picture(cube[..., :count], axes="YXC") for count in (layer_count, layer_count + 1))
    first, second = (encode_and_decode(picture, max_error=8, effort=effort)[1] for picture in pictures)
    assert second < 1.2 * first


@pytest.mark.parametrize("effort", EFFORTS)
def test_rmse_of_small_noisy_frames_takes_about_the_bits_of_a_uniform_quantizer(rng, effort):
    samples = rng.normal(1000, 10, (250, 8, 8, 1)).astype("u2")
    _, size = encode_and_decode(make_stack(samples), rmse=5, effort=effort)
    assert 8 * size / samples.size < 1.7  # the entropy is 1.44 bits


def test_lossless_noisy_floats_are_no_larger_with_normal_effort(rng):
    picture = make_stack(rng.normal(size=(8, 48, 48, 1)).astype("f4"))
    normal_size, fast_size = (encode_and_decode(picture, effort=effort)[1] for effort in EFFORTS)
    assert normal_size <= fast_size


@pytest.mark.parametrize("scale", [1e-307, 1e307])
def test_rmse_of_several_chunks_holds_at_the_limits_of_float64(rng, scale):
    samples = rng.random((2, 8, 8, 1)) * scale
    pixels, _ = encode_and_decode(make_stack(samples), rmse=scale / 3, effort="fast", chunks=(1, 8, 8))
    assert np.square((pixels - samples) / scale).mean() <= 1 / 9


def test_encode_is_independent_of_the_thread_count(monkeypatch):
    picture, files = make_stack(np.tile(make_movie(7, 74, 74), (1, 5, 5))), []
    for thread_count in "1", "3":
        monkeypatch.setenv("IMGSVD_THREADS", thread_count)
        files.append([imgsvd.encode(picture, max_error=10, effort=effort) for effort in EFFORTS])
    assert files[0] == files[1]
    assert all(
        np.abs(imgsvd.decode(data).pixels - picture.pixels.astype(int)).max() <= 10 for data in files[1]
    )


@pytest.mark.parametrize("effort", EFFORTS)
def test_one_chunk_is_encoded_and_decoded_on_the_thread_pool(monkeypatch, effort):
    get_pool, pool_requests = threads._get_pool, []
    monkeypatch.setattr(threads, "_get_pool", lambda size: pool_requests.append(size) or get_pool(size))
    monkeypatch.setenv("IMGSVD_THREADS", "2")
    data = imgsvd.encode(make_stack(make_movie(32, 96, 96)), max_error=10, effort=effort)
    encoding_count = len(pool_requests)
    imgsvd.decode(data)
    assert codec.verify_bytes(data).grid.chunk_count == 1
    assert 0 < encoding_count < len(pool_requests)


def test_encode_label_volume_is_smaller_than_deflate():
    labels = np.digitize(make_volume((32, 48, 48)), [-0.3, -0.1, 0.1, 0.3]).astype("u2") * 77
    assert encode_and_decode(make_stack(labels))[1] < len(imagecodecs.zlib_encode(labels.tobytes()))


@pytest.mark.parametrize("target", [{}, {"max_error": 1}, {"rmse": 1}])
def test_encode_constant_stack_takes_under_50_bytes(target):
    assert len(imgsvd.encode(make_stack(np.full((50, 64, 64), 7, "u2")), **target)) < 50


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rmse", [1e-40, 5e-324])
@pytest.mark.parametrize("dtype", ["u2", "f2"])
def test_tiny_rmse_is_lossless_without_overflow(rng, dtype, rmse):
    samples = rng.poisson(900, (5, 7, 7)).astype(dtype)
    assert np.array_equal(imgsvd.decode(imgsvd.encode(samples, rmse=rmse)).pixels, samples)
