import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import imgsvd
from imgsvd import ImgsvdError, Picture, decompose
from imgsvd.testing import assert_eckart_young


def test_truncate_is_optimal_without_new_svd(photo, monkeypatch):
    decomposition = decompose(photo, rank=40)
    monkeypatch.setattr("imgsvd.lowrank.decomposition.solve_stack", None)
    for rank in (1, 9, 40):
        truncated = decomposition.truncate(rank=rank)
        assert truncated.ranks == (rank,) * 3
        for channel in range(3):
            assert_eckart_young(photo[..., channel], truncated.approximation()[..., channel], rank)


def test_decompose_selects_rank_for_each_channel(photo):
    squares = np.linalg.svd(np.moveaxis(photo, -1, 0).astype(float), compute_uv=False) ** 2
    fractions = np.cumsum(squares, axis=1) / squares.sum(axis=1, keepdims=True)
    ranks = tuple(1 + (fractions < 0.995).sum(axis=1))
    assert len(set(ranks)) > 1
    decomposition = decompose(photo, energy=0.995)
    assert decomposition.ranks == decompose(photo, rank=80).truncate(energy=0.995).ranks == ranks
    assert decomposition.energies == pytest.approx(
        [fractions[c, r - 1] for c, r in enumerate(ranks)], abs=1e-6
    )


def test_decompose_reports_discarded_energy_of_flat_artwork(rng):
    page = np.full((378, 291), 250, np.uint8)
    page[50:90, 40:200] -= rng.integers(0, 30, (40, 160), np.uint8)
    squares = np.linalg.svd(page.astype(float), compute_uv=False) ** 2
    assert 1 - decompose(page, rank=10).energies[0] == pytest.approx(
        squares[10:].sum() / squares.sum(), rel=0.005
    )


def test_truncate_rejects_higher_rank_or_energy(photo):
    with pytest.raises(ImgsvdError, match="rank 5, got 6"):
        decompose(photo, rank=5).truncate(rank=6)
    with pytest.raises(ImgsvdError, match="decompose again"):
        decompose(photo, rank=5).truncate(energy=0.9999)
    assert decompose(photo[:4], rank=9).truncate(rank=7).ranks == (4, 4, 4)


def test_decompose_with_center_subtracts_column_means(photo):
    channel = photo[..., 1]
    decomposition = decompose(channel, rank=6, center=True)
    means = channel.mean(axis=0)
    np.testing.assert_allclose(decomposition.means[0], means)
    assert_eckart_young(channel - means, decomposition.approximation() - means, 6, atol=1e-9)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("value", [0, np.uint8(200), np.float32(0.1), 0.1])
def test_to_picture_restores_constant_image_exactly(value, center):
    constant = np.full((70, 90), value)
    decomposition = decompose(constant, energy=0.9, center=center)
    assert decomposition.ranks == (1,)
    np.testing.assert_array_equal(decomposition.to_picture().pixels, constant, strict=True)


def test_to_picture_clips_and_approximation_does_not():
    decomposition = decompose(np.array([[255, 255], [255, 0]], np.uint8), rank=1)
    assert decomposition.approximation()[0, 0] == pytest.approx(298.56, abs=0.005)
    assert decomposition.to_picture().pixels.tolist() == [[255, 185], [185, 114]]


@given(
    arrays(st.sampled_from(["u1", "i1", "u2", "i2", "u4"]), array_shapes(min_dims=2, max_dims=3, max_side=9)),
    st.sampled_from([{"rank": 99}, {"energy": 1.0}]),
    st.booleans(),
)
def test_to_picture_restores_integers_exactly_at_full_rank(pixels, rule, center):
    restored = decompose(Picture(pixels), center=center, **rule).to_picture()
    np.testing.assert_array_equal(restored.pixels, pixels, strict=True)


def test_decompose_orders_factors_by_frame_and_preserves_alpha(rng):
    stack = Picture(
        rng.integers(0, 65536, (2, 12, 15, 4), np.uint16), is_stack=True, has_alpha=True, dpi=(72, 72)
    )
    decomposition = decompose(stack, rank=3)
    assert decomposition.approximation().shape == (2, 12, 15, 3)
    u, s, vt = decomposition.factors[4]
    assert_eckart_young(stack.pixels[1, ..., 1], (u * s) @ vt, 3)
    restored = decomposition.to_picture()
    np.testing.assert_array_equal(restored.alpha, stack.alpha)
    assert (restored.is_stack, restored.dpi, restored.pixels.dtype) == (True, (72, 72), np.uint16)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("missing_value", [np.nan, -9999])
def test_decompose_ignores_and_restores_missing_samples(rng, missing_value, center):
    clean = np.dstack([rng.random((40, 2)) @ rng.random((2, 50)) for _ in range(2)])
    pixels = clean.copy()
    pixels[rng.random((40, 50)) < 0.1, 1] = missing_value
    decomposition = decompose(Picture(pixels, nodata=-9999), rank=2, center=center)
    np.testing.assert_allclose(decomposition.approximation(), clean, atol=1e-2)
    np.testing.assert_allclose(decomposition.to_picture().pixels, pixels, atol=1e-2)


@pytest.mark.parametrize("shape", [(5, 4), (130, 110)])
@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_decompose_centers_values_near_float64_limit(rng, shape, solver):
    unscaled = 1.7 - 1e-3 * rng.random(shape)
    expected = decompose(unscaled, rank=2, center=True, solver=solver).approximation()
    huge = decompose(unscaled * 1e308, rank=2, center=True, solver=solver)
    np.testing.assert_allclose(huge.approximation() / 1e308, expected, rtol=1e-7)


def test_decompose_rejects_centering_overflow():
    with pytest.raises(ImgsvdError, match="scale the values down"):
        decompose(np.array([[1.7e308], [1.7e308], [-1.7e308]]), rank=1, center=True)


@pytest.mark.parametrize("shape", [(37, 60, 70), (7, 60, 70, 3), (2, 60, 70, 21)])
def test_decompose_preserves_order_of_batched_channels(rng, shape):
    picture = Picture(rng.integers(0, 256, shape, np.uint8), is_stack=True)
    expected = np.linalg.norm(np.moveaxis(picture.frames, -1, 1).astype(float), 2, axis=(2, 3)).ravel()
    np.testing.assert_allclose([svd.s[0] for svd in decompose(picture, rank=3).factors], expected, rtol=1e-6)


def test_decomposition_repr_shows_ranks(thumbnail):
    assert "ranks=(4, 4, 4)" in repr(decompose(thumbnail, rank=4))
    assert "ranks=<60 from 2 to 2>" in repr(decompose(Picture(thumbnail, is_stack=True), rank=2))


def test_compute_clipped_fractions_needs_less_memory_than_one_float_plane(rng):
    pixels = np.outer(rng.integers(0, 16, 2000), rng.integers(0, 16, 2000)).astype(np.uint8)
    decomposition = imgsvd.decompose(pixels, rank=1)
    tracemalloc.start()
    fractions = decomposition.compute_clipped_fractions()
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert fractions == (0,)
    assert peak_bytes < 8 * pixels.size
