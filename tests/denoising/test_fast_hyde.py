from dataclasses import replace

import numpy as np
import pytest

from imgsvd import Picture, denoise, read
from imgsvd.denoising import runs
from imgsvd.denoising.denoiser import Denoiser
from imgsvd.image.stream import Stream


def make_stack(frames):
    return Picture(frames, is_stack=True)


def denoise_with_summary(image, sigma=None):
    denoiser = Denoiser(Stream.from_picture(image), sigma)
    return denoiser.stream.load(), denoiser.summary


def compute_best_truncation_error(noisy, clean):
    u, s, vt = np.linalg.svd(noisy.reshape(len(noisy), -1).astype(float), full_matrices=False)
    return min(np.std((u[:, :r] * s[:r]) @ vt[:r] - clean.reshape(len(clean), -1)) for r in range(1, 20))


@pytest.fixture
def pan(photo):
    return np.stack([photo[100:164, 100 + 2 * step : 164 + 2 * step, 1] for step in range(16)])


@pytest.fixture
def pages(photo):
    return np.stack([photo[y : y + 64, x : x + 64, 1] for y in range(0, 200, 64) for x in range(0, 380, 64)])


@pytest.mark.parametrize("is_sigma_known", [False, True])
@pytest.mark.parametrize(("frames", "rank", "sigma"), [(60, 4, 0.2), (60, 4, 3), (8, 3, 1), (150, 12, 1)])
def test_denoiser_is_within_10_percent_of_best_truncation_for_known_rank(
    rng, rmse, frames, rank, sigma, is_sigma_known
):
    clean = np.tensordot(rng.normal(size=(frames, rank)), rng.normal(size=(rank, 40, 40)), 1)
    noisy = clean + rng.normal(0, sigma, clean.shape)
    result, summary = denoise_with_summary(make_stack(noisy), sigma=sigma if is_sigma_known else None)
    assert (summary.method, summary.rank) == ("frames", rank)
    assert summary.sigma == pytest.approx(sigma, rel=0.05)
    assert rmse(result, clean) < 1.1 * compute_best_truncation_error(noisy, clean)


def test_denoise_outperforms_best_truncation_on_color_stack(photo, rng, rmse):
    clean = np.tensordot(rng.random((30, 2)), [photo[100:164, 100:164], photo[30:94, 200:264]], 1)
    noisy = clean + rng.normal(0, 30, clean.shape)
    assert rmse(denoise(make_stack(noisy)), clean) < 0.8 * compute_best_truncation_error(noisy, clean)


def test_denoiser_uses_bands_for_cube_with_unequal_noise(pages, rng, rmse):
    clean = pages[:3].T @ rng.random((3, 40))
    noisy = clean + rng.normal(size=clean.shape) * np.linspace(10, 30, 40)
    result, summary = denoise_with_summary(Picture(noisy))
    assert (summary.method, summary.rank) == ("bands", 3)
    assert rmse(result, clean) < compute_best_truncation_error(noisy.T, clean.T)


@pytest.mark.parametrize("options", [{}, {"photons": 1}, {"photons": 100, "bleaching": 0.7}])
def test_denoiser_outperforms_best_truncation_on_photon_noise(recording, rmse, options):
    noisy, clean = recording(frames=120, **options)
    result, summary = denoise_with_summary(make_stack(noisy))
    assert summary.sigma == pytest.approx(rmse(noisy, clean), rel=0.05)
    assert rmse(result, clean) < compute_best_truncation_error(noisy, clean)


def test_denoise_splits_long_stack_into_runs(recording, monkeypatch):
    monkeypatch.setattr(runs, "MAX_SERIES_FRAMES", 25)
    noisy = recording(frames=40, side=32)[0]
    parts = [denoise(make_stack(run)).pixels for run in np.split(noisy, 2)]
    assert np.array_equal(denoise(make_stack(noisy)), np.concatenate(parts))


def test_denoise_keeps_clean_pans_and_unrelated_pages_above_40_db(pan, pages, rmse, expect_no_noise):
    for frames in (pan, pages, pages.repeat(3, axis=0)):
        with expect_no_noise():
            assert rmse(denoise(make_stack(frames)), frames) < 2.55


def test_denoiser_does_not_mix_unrelated_pages(pages, rng, rmse):
    pages = pages[:14]
    noisy = pages + rng.normal(0, 40, pages.shape)
    result, summary = denoise_with_summary(make_stack(noisy))
    assert summary.method == "patches"
    expected = [denoise(page, sigma=40).pixels for page in noisy]
    assert rmse(result, pages) == pytest.approx(rmse(expected, pages), rel=0.02)


def test_denoiser_preserves_small_moving_particle(pages, rng):
    clean = np.repeat(np.tile(pages[0], (2, 2))[None], 100, axis=0).astype(float)
    path = np.arange(100), np.arange(100) + 5, np.arange(100) + 10
    clean[path] += 120
    result, summary = denoise_with_summary(make_stack(clean + rng.normal(0, 10, clean.shape)))
    assert summary.method == "frames"
    assert np.mean(result.pixels[path] - clean[path]) > -20


def test_denoise_preserves_content_of_outlier_frame(recording, rmse):
    noisy, clean = (frames.copy() for frames in recording(frames=100, photons=100))
    noisy[50], clean[50] = noisy[50, ::-1], clean[50, ::-1]
    assert rmse(denoise(make_stack(noisy)).pixels[50], clean[50]) < rmse(noisy[50], clean[50])


def test_denoise_is_robust_to_blank_and_duplicate_frames(recording, rmse):
    noisy, clean = recording(frames=100)
    noisy[10], noisy[11] = 0, noisy[12]
    result = denoise(make_stack(noisy)).pixels
    assert not result[10].any()
    assert rmse(result[13:], clean[13:]) < compute_best_truncation_error(noisy[13:], clean[13:])


@pytest.fixture
def movie(pages, rng):
    """60 frames of rank 2, with and without noise of standard deviation 20."""
    clean = 500 + 2.0 * pages[0, :48, :48] + np.multiply.outer(np.sin(np.arange(60) / 4), pages[8, :48, :48])
    return (clean + rng.normal(0, 20, clean.shape)).round().astype(np.uint16), clean


@pytest.mark.parametrize("frames", [12, 60])
@pytest.mark.parametrize("kind", ["spikes", "zeroed", "nodata", "masked"])
def test_denoiser_preserves_and_ignores_spikes_zeroed_regions_and_missing_samples(
    movie, rng, rmse, kind, frames
):
    noisy, clean = (array[:frames] for array in movie)
    uniform = rng.random(noisy.shape)
    affected, value, options = {
        "spikes": (uniform < 1e-3, 60000, {}),
        "zeroed": (np.broadcast_to(np.arange(48) < 20, noisy.shape), 0, {}),
        "nodata": (uniform < 0.05, 9, {"nodata": 9}),
        "masked": (uniform < 0.05, 700, {"mask": uniform < 0.05}),
    }[kind]
    result, summary = denoise_with_summary(
        Picture(np.where(affected, np.uint16(value), noisy), is_stack=True, **options)
    )
    assert (result.pixels[affected] == value).all()
    assert (result.missing is not None) == bool(options)
    assert summary.sigma == pytest.approx(20, rel=0.03)
    assert rmse(result.pixels[~affected], clean[~affected]) < 1.2 * rmse(
        denoise(make_stack(noisy)).pixels[~affected], clean[~affected]
    )


def test_denoise_processes_duplicate_frames_once(movie):
    once, twice = (denoise(make_stack(movie[0].repeat(times, axis=0))).pixels for times in (1, 2))
    np.testing.assert_allclose(twice, once.repeat(2, axis=0), atol=1)


def test_denoise_detects_duplicate_frame_with_spike(movie, rmse):
    noisy, clean = movie
    noisy[20], noisy[20, 5, 5] = noisy[19], 60000
    result = denoise(make_stack(noisy)).pixels
    assert rmse(result[19], clean[19]) < 6
    assert result[20, 5, 5] == 60000


def test_denoiser_removes_spatially_correlated_noise_across_frames(movie, rng, rmse):
    clean, noise = movie[1], rng.normal(0, 15, movie[1].shape)
    result, summary = denoise_with_summary(make_stack(clean + noise + np.roll(noise, 1, axis=2)))
    assert (summary.method, summary.sigma) == ("frames", pytest.approx(21.2, rel=0.03))
    assert rmse(result, clean) < 5


def test_denoiser_uses_frames_for_two_photon_movie(data):
    summary = denoise_with_summary(make_stack(read(data / "stacks/two_photon_movie.tif").pixels[:100]))[1]
    assert (summary.method, summary.sigma) == ("frames", pytest.approx(240, rel=0.1))


def test_denoiser_keeps_rank_low_if_photon_noise_varies_between_pixels(pages, rng):
    intensity = 100 * (pages[0, :32, :32] / 255) ** 3 * (2 + np.sin(np.arange(300) / 9))[:, None, None]
    assert denoise_with_summary(make_stack(rng.poisson(intensity)))[1].rank <= 3


def test_denoise_preserves_pixel_means_when_rounding_low_counts(pages, rng, rmse):
    intensity = pages[0] / 128
    counts = rng.poisson(intensity, (100, 64, 64)).astype(np.uint16)
    result = denoise(make_stack(counts)).pixels
    assert rmse(result.mean(axis=0), intensity) < rmse(counts.mean(axis=0), intensity)
    assert rmse(result, intensity) < 0.6 * rmse(counts, intensity)


def test_denoiser_limits_runs_to_max_samples(movie, rmse):
    noisy, clean = movie
    denoised = Denoiser(replace(Stream.from_picture(make_stack(noisy)), max_samples=noisy.size // 3)).stream
    assert rmse(denoised.read(slice(10, 30))[..., 0], clean[10:30]) < 7
