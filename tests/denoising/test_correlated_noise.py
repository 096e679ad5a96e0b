import numpy as np
import pytest
from scipy.ndimage import convolve, gaussian_filter

from imgsvd import denoise, estimate_noise, read


@pytest.mark.parametrize("blur", [0.5, 0.8, 1.3])
def test_denoise_removes_blurred_noise_that_differs_between_channels(photo, rng, rmse, blur):
    clean = photo[40:240, 120:320]
    noise = gaussian_filter(rng.normal(size=clean.shape), (blur, blur, 0))
    noise *= np.array([12, 8, 15]) / noise.std()
    assert estimate_noise(clean + noise) == pytest.approx(noise.std(), rel=0.3)
    assert rmse(denoise(clean + noise), clean) < 0.9 * noise.std()


def test_denoise_removes_blurred_noise_from_grayscale_image(samples, rng, rmse):
    clean = read(samples / "camera.png").pixels[:256, 128:384]
    noise = gaussian_filter(rng.normal(0, 40, clean.shape), 0.8)
    assert rmse(denoise(clean + noise), clean) < 0.7 * noise.std()


@pytest.mark.parametrize("name", ["Canon5D2_5_160_6400_reciever", "NikonD800_6-3_125_5000_plant"])
def test_denoise_gains_2_db_on_high_iso_photograph(data, rmse, name):
    noisy, clean = (read(data / f"noisy/{name}_{kind}.jpg") for kind in ("noisy", "clean"))
    assert 20 * np.log10(rmse(noisy, clean) / rmse(denoise(noisy), clean)) > 2


@pytest.mark.parametrize("number", ["01", "05", "13", "14"])
def test_estimate_noise_ignores_full_frame_texture(data, expect_no_noise, number):
    pixels = read(data / f"kodak/kodim{number}.png").pixels
    with expect_no_noise():
        assert max(map(estimate_noise, (pixels, pixels[..., 1], pixels[256:, :256]))) < 3


def test_denoise_does_not_overestimate_mild_noise_in_blurred_image(photo, rng, rmse):
    clean = gaussian_filter(photo[40:240, 120:320] * 1.0, (1, 1, 0))
    noise = gaussian_filter(rng.normal(0, 6, clean.shape), (0.6, 0.6, 0))
    assert rmse(denoise(clean + noise), clean) < 0.8 * noise.std()


def simulate_demosaicing(pixels):
    """Sample `pixels` (H, W, 3) with a Bayer mosaic, and interpolate bilinearly."""
    colors = np.indices(pixels.shape[:2]) % 2
    square, cross = np.outer([1, 2, 1], [1, 2, 1]) / 4, np.array([[0, 1, 0], [1, 4, 1], [0, 1, 0]]) / 4
    mosaic = pixels * (colors.sum(axis=0)[..., None] == np.arange(3))
    return np.dstack(
        [convolve(mosaic[..., c], k, mode="mirror") for c, k in enumerate((square, cross, square))]
    )


@pytest.mark.parametrize(("sigma", "min_gain_db"), [(2, 0), (5, 2)])
def test_denoise_reduces_mild_noise_after_demosaicing(data, rng, rmse, sigma, min_gain_db):
    scene = read(data / "kodak/kodim23.png").pixels[128:384, 256:512].astype(float)
    clean, noisy = (
        simulate_demosaicing(scene),
        simulate_demosaicing(scene + rng.normal(0, sigma, scene.shape)),
    )
    assert 20 * np.log10(rmse(noisy, clean) / rmse(denoise(noisy), clean)) > min_gain_db


@pytest.mark.parametrize("number", ["05", "13"])
def test_denoise_keeps_blurred_texture_above_40_db(data, rmse, number):
    pixels = gaussian_filter(read(data / f"kodak/kodim{number}.png").pixels[128:384, 256:512], (1, 1, 0))
    assert rmse(denoise(pixels), pixels) < 2.55
