import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from imgsvd import Picture, read
from imgsvd.denoising.estimation import estimate_band_noise


@pytest.mark.parametrize("missing_fraction", [0, 0.03])
def test_estimate_band_noise_measures_bands_that_differ_100_fold(photo, rng, missing_fraction):
    sigmas = np.geomspace(0.3, 30, 32)
    cube = photo[100:196, 100:196] @ rng.random((3, 32)) + sigmas * rng.normal(size=(96, 96, 32))
    cube[rng.random(cube.shape) < missing_fraction] = np.nan
    cube[..., 20], cube[..., 25], sigmas[[20, 25]] = np.nan, 7, np.nan
    np.testing.assert_allclose(estimate_band_noise(Picture(cube, axes="YXC")), sigmas, rtol=0.2)


@pytest.mark.parametrize("photons", [1, 100])
def test_estimate_band_noise_measures_photon_noise_in_movie(recording, rmse, photons):
    noisy, clean = recording(frames=60, photons=photons)
    assert estimate_band_noise(Picture(noisy, axes="TYX")) == pytest.approx([rmse(noisy, clean)], rel=0.15)


def test_estimate_band_noise_measures_real_stacks(data, rng):
    assert estimate_band_noise(read(data / "stacks/two_photon_movie.tif")) == pytest.approx([240], rel=0.1)
    volume = read(data / "stacks/stent_ct.tif").pixels[100:140] + rng.normal(0, 100, (40, 128, 128))
    assert estimate_band_noise(Picture(volume, axes="ZYX")) == pytest.approx([100], rel=0.1)


def test_estimate_band_noise_measures_each_channel_of_single_image(photo, rng):
    noisy = photo + rng.normal(size=photo.shape) * [8, 30, 15]
    assert estimate_band_noise(Picture(noisy)) == pytest.approx([8, 30, 15], rel=0.1)


def test_estimate_band_noise_returns_nan_for_clean_constant_and_tiny_data(rng):
    smooth = gaussian_filter(rng.normal(size=(12, 48, 48)), 2)
    for frames in (smooth, np.ones((12, 30, 30)), np.full((12, 30, 30), np.nan), rng.normal(size=(12, 4, 4))):
        assert np.isnan(estimate_band_noise(Picture(frames, axes="FYX"))).all()
