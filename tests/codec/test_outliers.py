import numpy as np
import pytest

from imgsvd.codec.outliers import find_outliers
from tests.codec.wavelet.test_encoder import encode_and_decode, make_stack
from tests.golden.v2.make import make_movie


@pytest.mark.parametrize("target", [{"max_error": 30}, {"rmse": 30, "effort": "fast"}, {"effort": "fast"}])
@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        ("f4", [9.96921e36, -1e30, 1e12]),
        ("f8", [np.finfo("f8").max, np.finfo("f8").min]),
        ("i4", [2**31 - 1, -(2**31), 2**29]),
        ("i8", [-(2**63)]),
    ],
)
def test_outliers_are_exact_and_add_few_bytes(dtype, values, target):
    samples = make_movie(20, 24, 24).astype(dtype)
    _, baseline_size = encode_and_decode(make_stack(samples), **target)
    samples[3, 4, : len(values)] = values
    pixels, size = encode_and_decode(make_stack(samples), **target)
    assert pixels[3, 4, : len(values)].tolist() == samples[3, 4, : len(values)].tolist()
    assert size < 1.05 * baseline_size + 100


@pytest.mark.parametrize("target", [{"max_error": 30}, {"rmse": 10, "effort": "fast"}])
@pytest.mark.parametrize(("dtype", "max_exponent"), [("f4", 30), ("u2", 4.8)])
def test_spikes_of_mixed_magnitude_cost_about_their_own_bytes(dtype, max_exponent, target, rng):
    samples = rng.normal(1000, 10, (16, 32, 32, 1)).astype(dtype)
    _, baseline_size = encode_and_decode(make_stack(samples), **target)
    samples.flat[rng.choice(samples.size, 100)] = 10 ** rng.uniform(3.3, max_exponent, 100)
    assert encode_and_decode(make_stack(samples), **target)[1] < baseline_size + 100 * (samples.itemsize + 4)


def test_find_outliers_ignores_smooth_peaks_lines_and_spikes_near_the_tolerance(rng):
    noise, (rows, columns) = rng.normal(size=(1, 100, 100, 1)), np.ogrid[-50:50, -50:50]
    for shape in np.exp(-(rows**2 + columns**2) / 20), (rows == 0) * (columns + 50) / 100:
        assert find_outliers(noise + 1000 * shape[..., np.newaxis], None, 0.5) is None
    noise[0, ::10, ::10, 0] = spikes = rng.uniform(20, 40, (10, 10))
    assert noise[find_outliers(noise, None, 0.5)].tolist() == spikes.ravel().tolist()
    assert find_outliers(noise, None, 5) is None


def test_find_outliers_ignores_noise_of_three_values(rng):
    assert find_outliers(rng.choice(np.uint16([7, 8, 8, 8, 9]), (4, 30, 30, 1)), None, 0) is None


def test_find_outliers_finds_a_fill_value_of_any_frequency(rng):
    samples, is_fill = rng.normal(size=(4, 30, 30, 1)), rng.random((4, 30, 30, 1)) < 0.6
    assert np.array_equal(find_outliers(np.where(is_fill, -9999, samples), None), is_fill)


def test_find_outliers_ignores_long_tails_and_bands_with_different_offsets(rng):
    assert find_outliers(rng.lognormal(0, 2, (4, 50, 50, 1)), None) is None
    assert find_outliers(rng.normal(size=(1, 50, 50, 2)) + np.array([0, 1e6]), None) is None
