import numpy as np
import pytest
from PIL import Image, ImageDraw

from imgsvd import ImgsvdWarning, Picture, denoise


@pytest.fixture
def intensity():
    """A (48, 48) pattern with mean 1."""
    y, x = np.mgrid[:48, :48]
    return 1 + 0.8 * np.sin(x / 7.64) * np.cos(y / 9)


@pytest.mark.parametrize("dtype", [np.float32, np.uint16])
@pytest.mark.parametrize("dose", [0.05, 0.5, 5])
@pytest.mark.parametrize("axes", ["YX", "TYX", "YXC"])
def test_denoise_preserves_mean_of_low_counts(intensity, rng, rmse, axes, dose, dtype):
    weights = np.linspace(0.1, 1.9, 12)
    expected = (
        dose
        * {
            "YX": np.tile(intensity, (2, 2)),
            "TYX": np.multiply.outer(weights, intensity),
            "YXC": np.dstack([intensity, 2 - intensity]) @ [weights / 2, weights[::-1] / 2],
        }[axes]
    )
    counts = rng.poisson(expected).astype(dtype)
    result = denoise(Picture(counts, axes=axes)).pixels
    assert result.min() >= 0
    assert result.mean() == pytest.approx(counts.mean(), rel=0.002)
    assert rmse(result, expected) < (0.4 if dtype == np.float32 else 1.01) * rmse(counts, expected)


def test_denoise_infers_gain_and_dark_level_of_low_counts(intensity, rng):
    counts = rng.poisson(intensity).astype(float)
    np.testing.assert_allclose((denoise(100 + 7 * counts).pixels - 100) / 7, denoise(counts), atol=1e-3)


def test_denoise_preserves_transient_and_spike_in_low_counts(intensity, rng):
    counts = rng.poisson(0.2 * intensity, (30, 48, 48)).astype(float)
    counts[5, 10:13, 10:13], counts[20, 30, 30] = 4, 500
    result = denoise(Picture(counts, axes="TYX")).pixels
    assert result[5, 10:13, 10:13].mean() == pytest.approx(4, rel=0.25)
    assert result[20, 30, 30] == pytest.approx(500, rel=0.1)
    assert result[:, 30, 30].sum() == pytest.approx(counts[:, 30, 30].sum(), rel=0.1)


def test_denoise_ignores_missing_low_counts(rng):
    counts = rng.poisson(2, (64, 64)).astype(float)
    counts[:, :16] = np.nan
    result = denoise(counts).pixels
    assert np.array_equal(np.isnan(result), np.isnan(counts))
    assert result[:, 16:19].mean() == pytest.approx(2, rel=0.1)


def test_denoise_leaves_labeled_lines_unchanged(rng, expect_no_noise):
    for _ in range(30):
        image = Image.new("L", (64, 64))
        for label, width in rng.integers(1, 4, (10, 2)).tolist():
            ImageDraw.Draw(image).line(rng.integers(0, 64, 4).tolist(), label, width)
        with expect_no_noise():
            assert np.array_equal(denoise(image), image)


@pytest.mark.parametrize("width", [1, 2, 8])
def test_denoise_leaves_label_image_unchanged(width):
    y, x = np.mgrid[:64, :64]
    labels = np.where(y % 16 < width, 1, 2 * (x % 16 < width)).astype(np.uint8)
    with pytest.warns(ImgsvdWarning, match="4,096 of 4,096 samples are unchanged"):
        assert np.array_equal(denoise(labels), labels)
