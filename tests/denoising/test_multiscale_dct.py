import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from imgsvd import denoise
from imgsvd.denoising.multiscale_dct import shrink_patches


@given(st.integers(1, 40), st.integers(1, 40))
def test_shrink_patches_round_trips_plane_with_unit_gains(height, width):
    plane = np.random.default_rng(0).normal(size=(height, width)).astype(np.float32)
    np.testing.assert_allclose(shrink_patches(plane, np.ones_like), plane, atol=1e-5)


@pytest.mark.parametrize("contrast", [1.5, 3, 8])
def test_denoise_does_not_increase_error_of_white_texture_in_any_plane(rng, rmse, contrast):
    clean = rng.normal(0, contrast, (64, 64, 4))
    noisy = clean + rng.normal(size=clean.shape)
    assert rmse(denoise(noisy, sigma=1), clean) < 1.005 * rmse(noisy, clean)


def test_shrink_patches_preserves_constant_plane_for_any_weights(rng):
    plane = np.full((21, 30), 5, np.float32)
    result = shrink_patches(plane, lambda squares: rng.random(squares.shape, np.float32))
    np.testing.assert_allclose(result, plane, atol=1e-5)
