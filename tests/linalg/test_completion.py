import numpy as np
import pytest

from imgsvd.linalg.completion import fit_low_rank
from imgsvd.linalg.ranks import RankRule


@pytest.fixture
def low_rank_matrix(rng):
    """A 120 × 60 matrix of rank 3."""
    return rng.normal(size=(120, 3)) * [30, 10, 5] @ rng.normal(size=(3, 60))


def reconstruct_matrix(fit):
    return fit.means + (fit.svd.u * fit.svd.s) @ fit.svd.vt


def compute_rms(values):
    return np.sqrt(np.mean(values**2))


@pytest.mark.parametrize("predict", [False, True])
@pytest.mark.parametrize("scale", [1e-300, 1, 1e300])
def test_fit_low_rank_recovers_missing_half(low_rank_matrix, rng, predict, scale):
    expected, missing = low_rank_matrix + 1000, rng.random(low_rank_matrix.shape) < 0.5
    matrix = np.where(missing, np.nan, expected * scale)
    fit = fit_low_rank(matrix, RankRule(rank=3), missing, center=True, predict=predict)
    np.testing.assert_allclose(fit.completed / scale, expected, atol=1e-3)
    assert np.array_equal(fit.completed[~missing], matrix[~missing])


def test_fit_low_rank_of_complete_matrix_equals_truncated_svd(low_rank_matrix, rng):
    matrix = low_rank_matrix + rng.normal(size=low_rank_matrix.shape)
    values = np.linalg.svd(matrix, compute_uv=False)
    fit = fit_low_rank(matrix, RankRule(rank=3))
    np.testing.assert_allclose(fit.svd.s, values[:3])
    np.testing.assert_allclose(fit.energy_fractions, values[:3] ** 2 / np.sum(values**2), rtol=1e-5)


@pytest.mark.parametrize("energy", [0.9, 0.99, 0.999])
def test_fit_low_rank_reaches_energy_at_nearly_minimal_rank(thumbnail, rng, energy):
    matrix, missing = thumbnail[..., 0], rng.random(thumbnail.shape[:2]) < 0.2

    def measure_energy_fraction(fit):
        return 1 - np.sum((reconstruct_matrix(fit) - matrix)[~missing] ** 2) / np.sum(matrix[~missing] ** 2.0)

    fit = fit_low_rank(matrix, RankRule(energy=energy), missing)
    rank = len(fit.svd.s)
    assert measure_energy_fraction(fit) >= energy
    assert fit.energy_fractions.sum() == pytest.approx(measure_energy_fraction(fit), abs=1e-5)
    assert (
        rank <= 2 or measure_energy_fraction(fit_low_rank(matrix, RankRule(rank=rank - 2), missing)) < energy
    )


@pytest.mark.parametrize("rank", [3, 10, 60])
def test_fit_low_rank_with_predict_estimates_noise_at_any_rank(low_rank_matrix, rng, rank):
    missing = rng.random(low_rank_matrix.shape) < 0.5
    fit = fit_low_rank(
        low_rank_matrix + rng.normal(size=low_rank_matrix.shape), RankRule(rank=rank), missing, predict=True
    )
    assert fit.noise == pytest.approx(1, abs=0.08)
    assert compute_rms((fit.completed - low_rank_matrix)[missing]) < 0.5


@pytest.mark.parametrize("outlier", [1e5, 1e12])
@pytest.mark.parametrize("orient", [np.asarray, np.transpose])
def test_fit_low_rank_and_project_find_large_outliers(low_rank_matrix, rng, orient, outlier):
    clean = orient(low_rank_matrix)
    is_outlier, missing = rng.random((2, *clean.shape)) < [[[0.01]], [[0.1]]]
    matrix = np.where(is_outlier, outlier, clean + rng.normal(size=clean.shape)).astype(np.float32)
    fit = fit_low_rank(matrix[:50], RankRule(rank=3), missing[:50], center=True, cutoff=6)
    assert np.array_equal(fit.outlier_mask, (is_outlier & ~missing)[:50])
    assert fit.noise == pytest.approx(1, abs=0.05)
    scores, excluded = fit.project(matrix[50:], missing[50:])
    assert np.array_equal(excluded, (is_outlier | missing)[50:])
    assert compute_rms(fit.means + scores @ fit.svd.vt - clean[50:]) < 0.5


@pytest.mark.parametrize("options", [{}, {"center": True, "predict": True}, {"cutoff": 3}])
@pytest.mark.parametrize("rule", [RankRule(rank=9), RankRule(energy=1)])
@pytest.mark.parametrize("matrix", [np.zeros((5, 4)), np.full((5, 4), 7, "u1"), np.ones((1, 6), "f2")])
def test_fit_low_rank_handles_constant_matrices_and_missing_rows(matrix, rule, options):
    missing = np.zeros(matrix.shape, bool)
    missing[1:2] = missing[:, 2] = True
    np.testing.assert_allclose(
        reconstruct_matrix(fit_low_rank(matrix, rule, missing, **options)), matrix, atol=1e-4
    )
    assert not fit_low_rank(matrix, rule, missing | True, **options).completed.any()


@pytest.mark.parametrize(
    ("options", "noise", "expected_rank"),
    [
        ({"rank": "auto"}, 0, 3),
        ({"rank": "auto"}, 1, 3),
        ({"rank": "auto"}, 1e4, 1),
        ({"relative_error": 1e-8}, 0, 3),
        ({"relative_error": 0.25}, 0, 2),
    ],
)
def test_fit_low_rank_selects_rank_by_noise_or_error(low_rank_matrix, rng, options, noise, expected_rank):
    matrix = low_rank_matrix + noise * rng.normal(size=low_rank_matrix.shape)
    known = rng.random(matrix.shape) > 0.3
    fit = fit_low_rank(matrix, RankRule(**options), ~known)
    assert len(fit.svd.s) == expected_rank
    error = compute_rms((reconstruct_matrix(fit) - matrix)[known])
    assert error <= options.get("relative_error", 1) * compute_rms(matrix[known])
