import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, ImgsvdWarning, Picture, codec

NOISE = np.geomspace(2, 200, 24)


@pytest.fixture(scope="module")
def cube(photo):
    """A (60, 91, 24) cube of rank 3 whose bands have the noise standard deviations `NOISE`."""
    rng = np.random.default_rng(0)
    signal = photo[::5, ::5] @ (8 + 6 * np.sin(np.arange(24) / [[3], [5], [9]]))
    return 2000 + signal + rng.normal(size=signal.shape) * NOISE


def compute_band_errors(original, data):
    return np.abs(imgsvd.decode(data).pixels - original.astype(float)).reshape(-1, original.shape[-1])


@pytest.mark.parametrize("effort", ["normal", "fast"])
@pytest.mark.parametrize("dtype", ["u2", "f4", "f8"])
def test_max_error_in_noise_units_bounds_each_band(cube, dtype, effort):
    samples = cube.astype(dtype)
    data = imgsvd.encode(samples, axes="YXC", max_error=0.5, error_unit="noise", effort=effort)
    bounds = np.array(codec.verify_bytes(data).target.compute_absolute_bounds()["max_error"])
    errors = compute_band_errors(samples, data).max(axis=0)
    assert (errors <= bounds).all()
    assert (errors > 0.95 * bounds - (dtype == "u2")).all()
    assert (bounds < 0.6 * NOISE).all()
    assert np.median(bounds / NOISE) > 0.4
    assert len(data) < 0.6 * len(imgsvd.encode(samples, axes="YXC", max_error=1, effort=effort))


@pytest.mark.parametrize("chunks", [None, (30, 50, 24)])
def test_rmse_in_noise_units_bounds_normalized_error(cube, chunks):
    samples = cube.astype("u2")
    data = imgsvd.encode(samples, axes="YXC", rmse=0.3, error_unit="noise", chunks=chunks)
    normalized = compute_band_errors(samples, data) / codec.verify_bytes(data).target.unit_values
    assert 0.28 < np.sqrt(np.mean(normalized**2)) <= 0.3
    assert np.sqrt(np.mean(normalized**2, axis=0)).max() < 0.45


def test_noise_units_restore_missing_samples_and_constant_bands(cube):
    samples = cube.astype("f4")
    samples[..., 3], samples[:5, :9], samples[20, 20, 7] = 0.1, -9999, np.nan
    with pytest.warns(ImgsvdWarning, match="in 1 of 24 channels"):
        data = imgsvd.encode(Picture(samples, axes="YXC", nodata=-9999), max_error=0.5, error_unit="noise")
    decoded = imgsvd.decode(data).pixels
    assert np.array_equal(decoded[..., 3], samples[..., 3])
    assert np.array_equal(decoded == -9999, samples == -9999)
    assert np.array_equal(np.isnan(decoded), np.isnan(samples))


def test_noise_units_scale_with_movie(recording):
    movie, expected = recording(frames=60, photons=200)
    for gain in (1.0, 1e-6):
        data = imgsvd.encode(movie * gain, axes="TYX", max_error=0.5, error_unit="noise")
        error = np.abs(imgsvd.decode(data).pixels - movie * gain).max()
        assert error == pytest.approx(0.5 * gain * np.std(movie - expected), rel=0.2)


def test_noise_units_require_noise_and_unambiguous_axes(cube):
    with pytest.raises(ImgsvdError, match="no noise can be estimated"):
        imgsvd.encode(np.add.outer(np.arange(64.0), np.arange(64.0)), max_error=0.5, error_unit="noise")
    with pytest.raises(ImgsvdError, match="axes="):
        imgsvd.encode(cube, max_error=0.5, error_unit="noise")


@pytest.mark.parametrize("name", ["max_error", "rmse"])
def test_range_units_exclude_missing_samples(cube, name):
    samples = cube[..., :3].copy()
    samples[0, 0] = -9999
    data = imgsvd.encode(Picture(samples, nodata=-9999), error_unit="range", **{name: 0.001})
    bound = 0.001 * np.ptp(samples[samples != -9999])
    assert codec.verify_bytes(data).target.compute_absolute_bounds() == {name: (bound,)}
    assert (
        0.95 * bound
        < getattr(imgsvd.compare_images(Picture(samples, nodata=-9999), imgsvd.decode(data)), name)
        <= bound
    )


def estimate_movie_noise(samples):
    data = imgsvd.encode(samples, axes="TYX", max_error=0.5, error_unit="noise", effort="fast")
    return codec.verify_bytes(data).target.unit_values[0]


@pytest.mark.parametrize(("fill_value", "fraction"), [(9.97e36, 0.004), (-9999, 0.05)])
def test_noise_units_ignore_scattered_fill_values(rng, fill_value, fraction):
    samples = rng.normal(1000, 10, (12, 40, 40)).astype("f4")
    samples[rng.random(samples.shape) < fraction] = fill_value
    assert estimate_movie_noise(samples) == pytest.approx(10, rel=0.1)


def test_noise_units_ignore_missing_frames(rng):
    samples = rng.normal(1000, 10, (12, 40, 40))
    samples[2:10] = np.nan
    assert estimate_movie_noise(samples) == pytest.approx(10, rel=0.1)


def test_range_units_warn_if_outliers_widen_the_range():
    samples = np.linspace(0, 50, 400).reshape(20, 20)
    samples[5, 5] = -9999
    with pytest.warns(ImgsvdWarning, match=r"from 50 to 1e\+04"):
        imgsvd.encode(samples, max_error=0.01, error_unit="range")


def test_range_units_store_constant_image_exactly():
    data = imgsvd.encode(np.full((20, 20), 0.1), max_error=0.01, error_unit="range")
    assert (imgsvd.decode(data).pixels == 0.1).all()
