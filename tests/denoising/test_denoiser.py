import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from skimage.restoration import denoise_nl_means

from imgsvd import ImgsvdError, ImgsvdWarning, Picture, denoise, estimate_noise, read
from imgsvd.denoising import frames

RMSE_AT_40_DB = 2.55


@pytest.mark.parametrize("sigma", [10, 20, 40])
def test_denoise_exceeds_nonlocal_means_by_half_a_db(photo, rng, rmse, sigma):
    clean = photo[60:220, 120:320]
    noisy = clean + rng.normal(0, sigma, clean.shape)
    baseline = denoise_nl_means(noisy, 5, 6, h=0.6 * sigma, sigma=sigma, channel_axis=-1)
    assert 20 * np.log10(rmse(baseline, clean) / rmse(denoise(noisy), clean)) > 0.5


@pytest.mark.parametrize("name", ["camera.png", "coffee.png"])
def test_denoise_preserves_clean_photograph(samples, rmse, name):
    image = read(samples / name).pixels[128:384, :384]
    assert rmse(denoise(image), image) < RMSE_AT_40_DB / 2


def test_denoise_keeps_clean_texture_above_40_db(data, rmse):
    image = read(data / "kodak/kodim13.png").pixels[:256, :256]
    assert rmse(denoise(image), image) < RMSE_AT_40_DB


def test_denoise_leaves_small_animation_unchanged(data, expect_no_noise):
    image = read(data / "formats/gif/animated_tiny.gif")
    with expect_no_noise():
        assert np.array_equal(denoise(image), image)


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("size", [8, 10, 16, 24])
def test_denoise_leaves_text_on_uniform_background_unchanged(expect_no_noise, mode, size):
    page = Image.new(mode, (300, 220), "lavender")
    text = ("The quick brown fox jumps over the lazy dog " * 3 + "\n") * 30
    ImageDraw.Draw(page).multiline_text((4, 4), text, "midnightblue", font_size=size)
    with expect_no_noise() if mode == "L" else nullcontext():  # RGB has an estimate below its rounding error
        assert np.array_equal(denoise(page), page)


def test_denoise_preserves_dtype_alpha_metadata_and_input(gray, rng, rmse):
    clean = gray.astype(np.uint16) * 200 + 5000
    alpha = rng.integers(1, 65535, gray.shape)
    pixels = np.dstack([clean + rng.normal(0, 3000, gray.shape), alpha]).clip(0).astype(np.uint16)
    pixels.flags.writeable = False
    result = denoise(Picture(pixels, has_alpha=True, icc_profile=b"profile", dpi=(300, 300)))
    assert (result.pixels.dtype, result.icc_profile, result.dpi) == (np.uint16, b"profile", (300, 300))
    assert np.array_equal(result.alpha[0], alpha)
    assert rmse(result.pixels[..., 0], clean) < 0.6 * rmse(pixels[..., 0], clean)


@pytest.mark.parametrize(("scale", "offset"), [(1e-30, 0), (1e30, 0), (1, 1e9)])
def test_denoise_is_invariant_to_scale_and_offset(gray, rng, rmse, scale, offset):
    noisy = gray + rng.normal(0, 15, gray.shape)
    assert rmse((denoise(noisy * scale + offset).pixels - offset) / scale, denoise(noisy)) < 0.1


def test_denoise_treats_equal_color_channels_as_grayscale(gray, rng, rmse):
    noisy = gray + rng.normal(0, 15, gray.shape)
    assert rmse(denoise(np.dstack([noisy] * 3)), denoise(noisy).pixels[..., None]) < 0.1


def test_denoise_removes_clipping_bias_in_shadows_and_highlights(rng):
    clean = np.repeat([[8, 128, 247]], 64, axis=1).repeat(96, axis=0)
    noisy = (clean + rng.normal(0, 30, clean.shape)).round().clip(0, 255).astype(np.uint8)
    assert denoise(noisy).pixels.reshape(96, 3, 64)[..., 8:-8].mean(axis=(0, 2)) == pytest.approx(
        [8, 128, 247], abs=2
    )


def test_denoise_does_not_treat_zero_photon_counts_as_clipping(rng):
    counts = rng.poisson(np.repeat([[1.0, 40, 40, 40]], 48, axis=1).repeat(96, axis=0)).astype(float)
    assert denoise(counts, sigma=6).pixels[:, :36].mean() == pytest.approx(1, abs=0.1)


def test_denoise_leaves_no_seams_between_tiles(gray, rng, rmse, monkeypatch):
    noisy = gray + rng.normal(0, 20, gray.shape)
    untiled = denoise(noisy).pixels
    monkeypatch.setattr(frames, "MAX_TILE_SIDE", 100)
    tiled = denoise(noisy).pixels
    assert rmse(tiled[:, 98:102], gray[:, 98:102]) < 1.05 * rmse(untiled[:, 98:102], gray[:, 98:102])


@given(
    st.tuples(st.integers(1, 4), st.integers(1, 20), st.integers(1, 20), st.integers(1, 6)),
    st.sampled_from(["uint8", "int16", "uint64", "float16", "float32"]),
    st.sampled_from([None, 0, 1e-3, 5, 1e4]),
)
def test_denoise_preserves_shape_dtype_and_level_of_small_images(shape, dtype, sigma):
    pixels = np.random.default_rng(0).normal(100, 5, shape).astype(dtype)
    with warnings.catch_warnings(record=True, action="always", category=ImgsvdWarning) as caught:
        result = denoise(Picture(pixels, is_stack=True), sigma=sigma).pixels
    assert sigma is None or not caught
    assert caught or sigma is not None or not np.array_equal(result, pixels)
    assert (result.shape, result.dtype) == (shape, dtype)
    assert np.abs(result.astype(float) - 100).max() < 25


@pytest.mark.parametrize("sigma", [-1, np.nan, np.inf, "5", True])
def test_denoise_rejects_invalid_sigma(gray, sigma):
    with pytest.raises(ImgsvdError, match="sigma must be"):
        denoise(gray, sigma=sigma)


@pytest.mark.parametrize("kind", ["spikes", "zeroed", "hole", "scattered"])
def test_denoise_preserves_and_ignores_spikes_zeroed_regions_and_missing_samples(gray, rng, rmse, kind):
    clean = gray + 500.0
    noisy = clean + rng.normal(0, 20, gray.shape)
    outside = np.hypot(*(np.indices(gray.shape) - 80)) > 70
    lattice = (np.indices(gray.shape) % 31 == 5).all(axis=0)
    affected, value = {
        "spikes": (lattice, 60000),
        "zeroed": (outside, 0),
        "hole": (outside, np.nan),
        "scattered": (rng.random(gray.shape) < 0.05, np.inf),
    }[kind]
    corrupted = np.where(affected, value, noisy)
    result = denoise(corrupted).pixels
    np.testing.assert_array_equal(result[affected], corrupted[affected])
    assert estimate_noise(corrupted) == pytest.approx(estimate_noise(noisy), rel=0.06)
    assert rmse(result[~affected], clean[~affected]) < 1.05 * rmse(
        denoise(noisy).pixels[~affected], clean[~affected]
    )


def test_denoise_accepts_image_without_valid_samples():
    assert np.isnan(denoise(np.full((20, 20), np.nan)).pixels).all()


def test_denoise_never_maps_valid_sample_to_nodata(rng):
    pixels = rng.normal(100, 5, (64, 64)).round().astype(np.int16)
    assert np.array_equal(denoise(Picture(pixels, nodata=100)).missing, pixels == 100)


def test_denoise_handles_unequal_channel_noise_as_well_as_equal_noise(photo, rng, rmse):
    clean = photo[60:220, 120:320]
    noise = rng.normal(size=clean.shape)
    assert rmse(denoise(clean + noise * [40, 10, 25]), clean) < rmse(denoise(clean + noise * 25), clean)


@pytest.mark.parametrize(("mode", "colors"), [("RGB", 256), ("RGB", 16), ("L", 16)])
def test_denoise_leaves_dithered_palette_image_unchanged(photo, expect_no_noise, mode, colors):
    image = Image.fromarray(photo).convert(mode).convert("RGB")
    palette = image.quantize(colors, Image.Quantize.MEDIANCUT)
    dithered = image.quantize(palette=palette, dither=Image.Dither.FLOYDSTEINBERG).convert(mode)
    with expect_no_noise():
        assert np.array_equal(denoise(dithered), dithered)


def test_denoise_does_not_amplify_weak_noise_on_strong_detail(gray, rng, rmse):
    clean = np.kron(gray[:40, :50], np.ones((3, 3))) * 1000.0
    assert rmse(denoise(clean + rng.normal(size=clean.shape), sigma=1), clean) < 1


@pytest.mark.parametrize(("gain", "read_noise"), [(4, 8), (20, 0)])
def test_denoise_removes_photon_noise_better_than_with_constant_sigma(photo, rng, rmse, gain, read_noise):
    clean = photo[:256, :256, 1] ** 2.0 / 150
    noisy = gain * rng.poisson(clean / gain) + rng.normal(0, read_noise, clean.shape)
    result, sigma = denoise(noisy).pixels, rmse(noisy, clean)
    assert estimate_noise(noisy) == pytest.approx(sigma, rel=0.08)
    assert rmse(result, clean) < min(rmse(denoise(noisy, sigma=k * sigma), clean) for k in (0.9, 1.1))
    assert result.mean() == pytest.approx(clean.mean(), rel=0.01)


def test_denoise_preserves_masked_region_below_photon_dark_level(photo, rng):
    noisy = np.pad(500.0 + 4 * rng.poisson(photo[..., 1] ** 2.0 / 600), ((0, 0), (80, 0)))
    assert np.abs(denoise(noisy).pixels[:, :40]).max() < 0.5
