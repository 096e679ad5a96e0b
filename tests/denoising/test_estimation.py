import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from imgsvd import Picture, denoise, estimate_noise, read


@pytest.mark.parametrize("sigma", [5, 20, 40])
def test_estimate_noise_measures_clipped_noise(photo, gray, rng, expect_no_noise, sigma):
    for clean in (photo, gray):
        with expect_no_noise():
            assert estimate_noise(clean) == 0
        noisy = (clean + rng.normal(0, sigma, clean.shape)).round().clip(0, 255).astype(np.uint8)
        assert estimate_noise(noisy) == pytest.approx(sigma, rel=0.08)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1e200, 0), (1, 1e9)])
def test_estimate_noise_returns_units_of_samples(gray, rng, scale, offset):
    noisy = gray + rng.normal(0, 10, gray.shape)
    assert estimate_noise(noisy * scale + offset) == pytest.approx(estimate_noise(noisy) * scale, rel=1e-4)


def test_estimate_noise_ignores_noiseless_border(gray, rng):
    assert estimate_noise(np.pad(gray + rng.normal(0, 10, gray.shape), 80)) == pytest.approx(10, rel=0.08)


def test_estimate_noise_ignores_transparent_pixels(gray, rng):
    alpha = np.where(np.arange(200) < 100, 0, np.full_like(gray, 255))
    noisy = gray + rng.normal(0, 1, gray.shape) * np.where(alpha, 20, 2)
    assert estimate_noise(Picture(np.dstack([noisy, alpha]), has_alpha=True)) == pytest.approx(20, rel=0.1)


def test_estimate_noise_returns_zero_for_constant_dithered_and_tiny_images(gray, rng, expect_no_noise):
    dithered = gray > rng.integers(0, 256, gray.shape)
    for image in (np.full((40, 40), 7), dithered, gray[:3, :3]):
        with expect_no_noise():
            assert estimate_noise(image) == 0


@pytest.mark.parametrize("blur", [0, 0.7])
def test_estimate_noise_distinguishes_fine_texture_in_stack(rng, blur):
    texture = gaussian_filter(rng.normal(0, 300, (32, 32)), blur)
    frames = texture + rng.normal(0, 2, (20, 32, 32))
    assert estimate_noise(Picture(frames, is_stack=True)) == pytest.approx(2, rel=0.03)


def test_estimate_noise_ignores_fine_texture_common_to_bands(rng):
    bands = rng.normal(0, 100, (96, 96, 1)) * [1, 1.2, 0.8, 0.9] + rng.normal(0, 5, (96, 96, 4))
    assert estimate_noise(bands) == pytest.approx(5, rel=0.25)


def test_denoise_does_not_treat_weak_noise_in_wide_range_as_quantization(rng, rmse):
    clean = np.kron(rng.uniform(100, 60000, (3, 3)), np.ones((32, 32))) + np.arange(96) * 7.3
    noisy = (clean + rng.normal(0, 2, clean.shape)).round().astype(np.uint16)
    assert rmse(denoise(noisy), clean) < 1.5


def test_estimate_noise_does_not_treat_dark_photograph_as_palette_image(rng):
    dark = (np.array([20, 18, 15]) + rng.normal(0, 3, (64, 64, 1))).round().astype(np.uint8)
    assert estimate_noise(dark) == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("bands", [slice(0, 200, 25), slice(5, 85, 10), slice(10, 200, 50)])
def test_denoise_reduces_noise_with_few_bands(data, rng, rmse, bands):
    clean = np.load(data / "stacks/indian_pines_145x145x200.npy")[:96, :96, bands]
    noisy = Picture(clean + rng.normal(0, 100, clean.shape))
    assert estimate_noise(noisy) == pytest.approx(100, rel=0.2)
    assert rmse(denoise(noisy), clean) < 90


def test_estimate_noise_ignores_pixel_scale_detail_in_satellite_image(data, expect_no_noise):
    bands = read(data / "science/sentinel2_nan.tif").pixels
    with expect_no_noise():
        assert max(map(estimate_noise, (bands, bands[..., :3], bands[..., 2], bands[..., 3]))) < 10


def test_denoise_leaves_noiseless_simulation_unchanged(data, expect_no_noise):
    volume = read(data / "stacks/vorticity_volume.tif")
    with expect_no_noise():
        assert np.array_equal(denoise(volume), volume)


def test_denoise_reduces_noise_in_four_unrelated_channels(gray, rng, rmse):
    clean = np.dstack([gray[y : y + 80, x : x + 100] for y in (0, 80) for x in (0, 100)])
    noisy = Picture(clean + rng.normal(size=clean.shape) * [10, 40, 20, 10])
    assert rmse(denoise(noisy), clean) < 0.5 * rmse(noisy, clean)
