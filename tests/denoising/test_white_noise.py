import numpy as np
import pytest
from PIL import Image
from skimage import data as sample_images

from imgsvd import ImgsvdWarning, Picture, denoise, estimate_noise, read


def resize_texture(name, side, resampling=Image.Resampling.LANCZOS):
    return np.asarray(Image.fromarray(getattr(sample_images, name)()).resize((side, side), resampling))


@pytest.mark.parametrize("resampling", [Image.Resampling.LANCZOS, Image.Resampling.NEAREST])
@pytest.mark.parametrize("side", [64, 128, 256])
@pytest.mark.parametrize("name", ["gravel", "grass"])
def test_denoise_leaves_clean_texture_unchanged_and_warns(name, side, resampling):
    texture = resize_texture(name, side, resampling)
    with pytest.warns(ImgsvdWarning, match="no noise could be distinguished"):
        assert np.array_equal(denoise(texture), texture)


def test_estimate_noise_returns_zero_and_warns_for_clean_color_texture():
    texture = resize_texture("gravel", 200)[..., np.newaxis] * [1, 0.8, 0.6] / 255
    with pytest.warns(ImgsvdWarning, match="the estimate is 0"):
        assert estimate_noise(texture) == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("name", "sigma"), [("gravel", 15), ("grass", 25)])
def test_denoise_reduces_white_noise_on_texture(rng, rmse, name, sigma):
    texture = getattr(sample_images, name)()[:176, :176]
    assert rmse(denoise(texture + rng.normal(0, sigma, texture.shape)), texture) < 0.8 * sigma


@pytest.mark.filterwarnings("ignore::imgsvd.ImgsvdWarning")
@pytest.mark.parametrize("bands", [[3], [2, 3], [1, 2, 3], [0, 1, 2, 3]])
def test_denoise_does_not_increase_error_of_satellite_bands(data, rng, bands):
    clean = read(data / "science/sentinel2_nan.tif").pixels[16:80, 16:80, bands]
    noisy = clean + rng.normal(0, 100, clean.shape)
    result = denoise(Picture(noisy, axes="YXC")).pixels
    assert np.nanmean((result - clean) ** 2) <= np.nanmean((noisy - clean) ** 2)


@pytest.mark.parametrize(
    ("y", "x", "side", "bands"),
    [(17, 39, 24, [4, 30, 31]), (31, 23, 32, [2, 6, 9, 26, 34]), (26, 25, 48, [9, 31, 35])],
)
def test_denoise_leaves_small_crop_unchanged_if_turbulence_masks_noise(
    data, rng, expect_no_noise, y, x, side, bands
):
    clean = 1e7 * read(data / "stacks/vorticity_volume.tif").pixels[
        bands, y : y + side, x : x + side
    ].transpose(1, 2, 0)
    noisy = clean + rng.normal(0, 3, clean.shape)
    with expect_no_noise():
        assert np.array_equal(denoise(noisy, axes="YXC"), noisy)


@pytest.mark.parametrize(("y", "x", "side"), [(46, 31, 32), (26, 27, 48)])
def test_estimate_noise_discounts_texture_with_flat_spectrum_in_small_crop(data, rng, y, x, side):
    clean = read(data / "science/sentinel2_nan.tif").pixels[y : y + side, x : x + side, 1:]
    sensor_sigma = 10
    assert estimate_noise(clean + rng.normal(0, 12, clean.shape)) < 1.1 * np.hypot(12, sensor_sigma)
