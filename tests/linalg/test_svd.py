import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw
from threadpoolctl import threadpool_limits

import imgsvd
from imgsvd import ImgsvdError, truncated_svd
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.svd import solve_matrix, solve_stack

TOLERANCES = {"auto": (1e-4, 1e-2), "exact": (1e-9, 1e-9)}


def assert_optimal(matrix, svd, rank, solver="auto"):
    """Assert that `svd` meets the tolerance of `solver`, using only LAPACK as the reference."""
    scale = np.abs(matrix.astype(np.result_type(matrix, float))).max() or 1.0
    a = matrix.astype(np.result_type(matrix, float)) / scale
    u, s, vt = svd
    rank = min(rank, *a.shape)
    assert (u.shape, s.shape, vt.shape) == ((len(a), rank), (rank,), (rank, a.shape[1]))
    values = np.append(np.linalg.svd(a, compute_uv=False), 0)
    atol = 10 * max(a.shape) * np.finfo(float).eps * values[0]
    residual = a - (u * (s / scale)) @ vt
    frobenius, spectral = TOLERANCES[solver]
    assert np.linalg.norm(residual) <= np.linalg.norm(values[rank:]) * (1 + frobenius) + atol
    assert np.linalg.norm(residual, 2) <= values[rank] * (1 + spectral) + atol
    assert np.all(np.diff(s) <= 0)
    np.testing.assert_allclose(u.conj().T @ u, np.eye(rank), atol=1e-4)
    np.testing.assert_allclose(vt @ vt.conj().T, np.eye(rank), atol=1e-4)


def make_planted_matrix(values, shape=(260, 340), seed=0):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((side, len(values))))[0] for side in shape)
    return (u * values) @ v.T


def make_noise(*shape):
    return np.random.default_rng(1).standard_normal(shape)


def draw_two_lines():
    image = Image.new("L", (372, 200), 255)
    ImageDraw.Draw(image).line([61, 98, 165, 47], fill=0, width=1)
    ImageDraw.Draw(image).line([54, 160, 148, 66], fill=0, width=2)
    return np.asarray(image)


Y, X = np.mgrid[:260, :340]
BLOB = np.exp(-((X - Y - 30) ** 2 + (Y - 100) ** 2) / 9000)
HARD_MATRICES = {
    "black": np.zeros((260, 340), np.uint8),
    "constant": np.full((260, 340), 200, np.uint8),
    "one pixel": np.array([[7]], np.uint8),
    "one lit pixel": ((X == 5) & (Y == 9)) * np.uint8(255),
    "one row": make_noise(1, 500),
    "one column": make_noise(500, 1),
    "stripes": (X % 2 * 255).astype(np.uint8),
    "diagonal stripes": ((X + Y) % 40 < 20) * np.uint8(255),
    "checkerboard": ((X // 8 + Y // 8) % 2 * 255).astype(np.uint8),
    "faint marks on a blank page": np.pad(np.rint(make_noise(60, 60)), ((20, 180), (30, 250))) + 250,
    "two lines on white": draw_two_lines(),
    "one diagonal line on white": np.where((X == Y) & (Y < 90), 0, 255).astype(np.uint8),
    "a few stars": ((make_noise(260, 340) > 3) * 200 + (make_noise(340, 260).T > 2)).astype(np.uint8),
    "equal squares": np.kron(np.eye(30), np.ones((9, 11))),
    "low rank": make_planted_matrix(np.linspace(9, 1, 12)),
    "low rank in float32": make_planted_matrix(np.linspace(9, 1, 12)).astype(np.float32),
    "ramp": (X + Y).astype(np.uint16),
    "smooth": BLOB,
    "smooth in float32": BLOB.astype(np.float32),
    "smooth in 8 bits": np.rint(BLOB * 255).astype(np.uint8),
    "hilbert": 1 / (X + Y + 1),
    "noise": make_noise(260, 340),
    "identity": np.eye(300),
    "repeated above a tail": make_planted_matrix(np.r_[np.full(28, 3.0), np.linspace(2, 0.1, 200)]),
    "repeated on two levels": make_planted_matrix(np.r_[np.full(40, 2.0), np.ones(200)]),
    "nearly repeated": make_planted_matrix(np.r_[3 + np.linspace(1e-3, 0, 28), 2.5 * 0.9 ** np.arange(200)]),
    "a tight cluster": make_planted_matrix(np.r_[np.linspace(2.82, 2.7, 30), np.linspace(1, 0.8, 200)]),
    "one value above a large gap": make_planted_matrix(np.r_[1e9, np.linspace(2, 1, 200)]),
    "16 bits on an offset": (60000 + 2 * make_noise(260, 340) + 20 * BLOB).astype(np.uint16),
    "float32 on an offset": (1e6 + make_noise(260, 340)).astype(np.float32),
    "a few huge outliers": np.where(make_noise(260, 340) > 4, 1e7, 100 * BLOB + make_noise(340, 260).T),
    "noise below an 8-bit step": (BLOB + 1e-4 * make_noise(260, 340)).astype(np.float32),
    "tiny": (1e-30 * (BLOB + make_noise(260, 340) / 50)).astype(np.float32),
    "huge": (1e30 * (BLOB + make_noise(260, 340) / 50)).astype(np.float32),
    "tiny in float64": 1e-250 * make_noise(260, 340),
    "huge in float64": 1e250 * make_noise(260, 340),
    "float16": make_noise(260, 340).astype(np.float16),
    "strided": make_noise(520, 680)[::-2, ::2],
    "broadcast and read-only": np.broadcast_to(make_noise(340), (260, 340)),
    "very tall": make_noise(100_000, 3),
}


@pytest.mark.parametrize("name", HARD_MATRICES)
def test_auto_solver_meets_tolerance_on_hard_matrices(name):
    for rank in (1, 2, 10, 35, 150):
        assert_optimal(HARD_MATRICES[name], truncated_svd(HARD_MATRICES[name], rank=rank), rank)


@pytest.mark.parametrize("name", [name for name in HARD_MATRICES if HARD_MATRICES[name].dtype == np.uint8])
def test_int8_operand_meets_tolerance_on_hard_matrices(name, monkeypatch):
    monkeypatch.setattr("imgsvd.linalg.svd.Int8Operand.is_suitable", lambda stack: True)
    for rank in (2, 10, 35):
        assert_optimal(HARD_MATRICES[name], truncated_svd(HARD_MATRICES[name], rank=rank), rank)


@pytest.mark.parametrize(("shape", "rank"), [((32, 32), 1), ((32, 32), 5), ((48, 70), 10), ((70, 48), 10)])
def test_truncated_svd_meets_tolerance_on_batch_of_hard_crops(photo, shape, rank):
    matrices = [matrix for matrix in HARD_MATRICES.values() if min(matrix.shape) >= 200] + [photo[..., 1]]
    crops = np.array([a[y : y + shape[0], y : y + shape[1]] for a in matrices for y in (0, 60)], float)
    is_moderate = np.abs(np.log10(np.abs(crops).max(axis=(1, 2)) + 1e-300)) < 20
    for batch in (crops, crops[is_moderate].astype(np.float32)):
        for matrix, *svd in zip(batch, *truncated_svd(batch, rank=rank), strict=True):
            assert_optimal(matrix, svd, rank)


def test_truncated_svd_of_batch_needs_no_full_eigenproblem(monkeypatch, photo):
    monkeypatch.setattr("imgsvd.linalg.svd.compute_lapack_eigh", None)
    monkeypatch.setattr("imgsvd.linalg.svd.compute_lapack_svd", None)
    batch = np.array([photo[y : y + 64, y : y + 64, 0] for y in range(0, 100, 10)] + [make_noise(64, 64)])
    for matrix, *svd in zip(batch, *truncated_svd(batch, rank=10), strict=True):
        assert_optimal(matrix, svd, 10)


@pytest.mark.parametrize("rule", [RankRule(rank=12), RankRule(energy=0.99)])
def test_int8_operand_iterates_on_unconverged_matrices_of_batch(monkeypatch, photo, rule):
    monkeypatch.setattr("imgsvd.linalg.svd.Int8Operand.is_suitable", lambda stack: True)
    names = ["black", "a few stars", "smooth in 8 bits", "checkerboard", "one diagonal line on white"]
    stack = np.array([np.resize(photo, (260, 340)), *(HARD_MATRICES[name] for name in names)])
    for matrix, (svd, _) in zip(stack, solve_stack(stack, rule, "auto"), strict=True):
        assert_optimal(matrix, svd, rule.rank or len(svd.s))


def test_energy_near_threshold_needs_no_float64_iteration(monkeypatch, photo):
    monkeypatch.setattr("imgsvd.linalg.svd.select_float64", None)
    matrix = photo[..., 0] + np.float32(1000)
    fractions = np.cumsum(np.linalg.svd(matrix.astype(float), compute_uv=False) ** 2)
    for offset, rank in [(-2e-8, 30), (2e-8, 31)]:
        svd = truncated_svd(matrix, energy=fractions[29] / fractions[-1] + offset)
        assert_optimal(matrix, svd, rank)


@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("shape", [(5, 5), (200, 200), (3, 40, 40)])
def test_truncated_svd_counts_nonfinite_values(shape, dtype, solver):
    matrix = np.ones(shape, dtype)
    matrix.flat[[1, -1]] = np.nan, -np.inf
    with pytest.raises(ImgsvdError, match="found 2 NaN or infinite values"):
        truncated_svd(matrix, rank=2, solver=solver)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("rule", [RankRule(rank=9), RankRule(rank=250), RankRule(energy=0.9)])
def test_solve_stack_is_optimal_for_every_matrix(rule, center):
    names = [
        "noise",
        "black",
        "smooth",
        "low rank",
        "huge in float64",
        "repeated above a tail",
        "checkerboard",
    ]
    stack = np.array([HARD_MATRICES[name] for name in names], float)
    means = stack.mean(axis=1) * center
    for matrix, mean, (svd, fractions) in zip(
        stack, means, solve_stack(stack, rule, "auto", means if center else None), strict=True
    ):
        expected = solve_matrix(matrix, rule, "auto", mean if center else None)[1]
        np.testing.assert_allclose(fractions, expected, atol=1e-4)
        assert_optimal(matrix - mean, svd, len(expected))


@pytest.mark.parametrize("name", HARD_MATRICES)
def test_exact_solver_meets_tolerance_on_hard_matrices(name):
    assert_optimal(
        HARD_MATRICES[name], truncated_svd(HARD_MATRICES[name], rank=10, solver="exact"), 10, "exact"
    )


@pytest.mark.parametrize("name", sorted(set(HARD_MATRICES) - {"black"}))
def test_energy_selects_smallest_sufficient_rank(name):
    matrix = HARD_MATRICES[name]
    squares = np.linalg.svd(matrix / np.abs(matrix, dtype=float).max(), compute_uv=False) ** 2
    for energy in (0.1, 0.9, 0.99999):
        svd = truncated_svd(matrix, energy=energy)
        assert len(svd.s) == 1 + np.count_nonzero(np.cumsum(squares) / squares.sum() < energy - 1e-13)
        assert_optimal(matrix, svd, len(svd.s))


def test_energy_selects_rank_in_tail_of_small_equal_values():
    squares = np.r_[1, np.full(299, 1e-8)]
    energy = squares[:60].sum() / squares.sum() - 1e-9
    assert len(truncated_svd(np.diag(np.sqrt(squares)), energy=energy).s) == 60


@pytest.mark.parametrize("margin", [0, 150])
def test_energy_selects_correct_rank_near_threshold(photo, margin):
    matrix = np.pad(photo[..., 0], margin, constant_values=250)
    squares = np.linalg.svd(matrix.astype(float), compute_uv=False) ** 2
    rank_20_energy = squares[:20].sum() / squares.sum()
    for offset, rank in [(-1e-7, 20), (-1e-11, 20), (1e-11, 21), (1e-7, 21)]:
        assert len(truncated_svd(matrix, energy=rank_20_energy + offset).s) == rank


@pytest.mark.parametrize("rank", [10, 50])
def test_auto_solver_meets_tolerance_on_scanned_page(data, rank):
    page = np.asarray(Image.open(data / "large" / "scan_page_1bit.tif").convert("L"))[300:1500, 300:1200]
    assert_optimal(page, truncated_svd(page, rank=rank), rank)


@given(
    shape=st.tuples(st.integers(1, 220), st.integers(1, 220)),
    rank=st.integers(1, 40),
    decay=st.floats(0, 6),
    repeats=st.integers(1, 30),
    offset=st.sampled_from([0, 1, 1e4]),
)
def test_auto_solver_meets_tolerance_on_planted_spectra(shape, rank, decay, repeats, offset):
    matrix = make_planted_matrix((1.0 + np.arange(min(shape)) // repeats) ** -decay, shape) + offset
    assert_optimal(matrix, truncated_svd(matrix, rank=rank), rank)


@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize(("shape", "rank"), [((300, 200), 12), ((200, 300), 12), ((40, 13), 13), ((1, 5), 2)])
def test_solve_matrix_centers_sparse_matrix_implicitly(shape, rank, solver):
    matrix = scipy.sparse.random_array(shape, density=0.2, rng=0, format="coo")
    means = matrix.toarray().mean(axis=0)
    svd, _ = solve_matrix(matrix, RankRule(rank=rank), solver, means)
    assert_optimal(matrix.toarray() - means, svd, rank, solver)


def test_truncated_svd_of_low_rank_image_avoids_full_svd(monkeypatch):
    monkeypatch.setattr("imgsvd.linalg.svd.compute_lapack_svd", None)
    assert_optimal(HARD_MATRICES["checkerboard"], truncated_svd(HARD_MATRICES["checkerboard"], rank=10), 10)


def test_truncated_svd_matches_known_small_examples():
    u, s, vt = truncated_svd(np.array([[255, 255], [255, 0]], np.uint8), rank=1)
    assert ((u * s) @ vt)[0, 0] == pytest.approx(298.56, abs=0.005)
    assert len(truncated_svd([[200, 100], [100, 200]], energy=0.8).s) == 1
    assert len(truncated_svd(np.diag([3, 2, 1]), energy=9 / 14).s) == 1
    assert len(truncated_svd(np.diag([3, 2, 1]), energy=9 / 14 + 1e-9).s) == 2


@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_truncated_svd_follows_sign_convention(photo, solver):
    assert (truncated_svd(photo[..., 0], rank=10, solver=solver).vt.sum(axis=1) > 0).all()
    zero_sum_matrix = np.outer([1, 2], [0.1, -3, 4, -1.1])
    assert truncated_svd(zero_sum_matrix, rank=1, solver=solver).vt[0, 1] > 0


def test_truncated_svd_is_deterministic_and_preserves_input(rng):
    matrix = rng.random((200, 300), np.float32)
    original = matrix.copy()
    for first, second in zip(truncated_svd(matrix, rank=5), truncated_svd(matrix, rank=5), strict=True):
        np.testing.assert_array_equal(first, second)
    np.testing.assert_array_equal(matrix, original)


@pytest.mark.parametrize("solver", ["auto", "exact"])
def test_lapack_wrappers_fall_back_to_slower_driver(monkeypatch, caplog, solver):
    def raise_linalg_error(*args, **options):
        raise np.linalg.LinAlgError("did not converge")

    matrix = make_noise(120, 100)
    with monkeypatch.context() as patch:
        for name in ("svd", "eigh", "eigvalsh"):
            patch.setattr(np.linalg, name, raise_linalg_error)
        svd = truncated_svd(matrix, rank=5, solver=solver)
        imgsvd.testing.assert_eckart_young(matrix, (svd.u * svd.s) @ svd.vt, 5)
    assert_optimal(matrix, svd, 5, solver)
    assert "retrying with gesvd" in caplog.text


@pytest.mark.parametrize(
    ("matrix", "options", "message"),
    [
        ([[1, np.nan]], {"rank": 1}, "NaN or infinite.*(whole|complete) matrix"),
        ([[1, -np.inf]], {"rank": 1}, "NaN or infinite"),
        (np.zeros((0, 3)), {"rank": 1}, "empty"),
        ([1, 2], {"rank": 1}, "must be 2-D"),
        ([[complex(1, np.inf)]], {"rank": 1}, "NaN or infinite"),
        (np.ma.masked_equal([[1j, 2]], 2), {"rank": 1}, "masked"),
        ([[1j, 2], [3]], {"rank": 1}, "rectangular"),
        (scipy.sparse.csr_array([[np.nan, 0]]), {"rank": 1}, "NaN or infinite"),
        (scipy.sparse.csr_array((0, 3)), {"rank": 1}, "not empty"),
        (scipy.sparse.eye_array(6000), {"rank": "auto"}, "give an integer rank"),
        ([[1]], {"relative_error": 5}, "for 5% write 0.05"),
        ([[1]], {"relative_error": -0.1}, r"in \[0, 1\)"),
        (np.full((9, 9), 1e308), {"rank": 1}, "scale the values down"),
        ([[1]], {"rank": 0}, "at least 1, got 0"),
        ([[1]], {"rank": 2.5}, "must be an integer"),
        ([[1]], {"energy": 95}, "for 95% write 0.95"),
        ([[1]], {"energy": np.nan}, r"in \(0, 1\]"),
        ([[1]], {}, "one of rank, energy and relative_error, got none"),
        ([[1]], {"rank": 1, "energy": 0.5}, "got rank and energy"),
        ([[1]], {"rank": 1, "solver": "fast"}, "'auto' or 'exact'"),
    ],
)
def test_truncated_svd_rejects_invalid_arguments(matrix, options, message):
    with pytest.raises(ImgsvdError, match=message):
        truncated_svd(matrix, **options)


def test_truncated_svd_converges_on_small_palette_image(data):
    channel = imgsvd.read(data / "formats" / "pngsuite" / "s38i3p04.png").pixels[..., 0]
    assert_optimal(channel, truncated_svd(channel, rank=4), 4)


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize("shape", [(150, 7001), (7001, 150)])
def test_truncated_svd_is_independent_of_thread_count(shape, layout):
    matrix = np.asarray(make_planted_matrix(1 / np.arange(1, 101), shape), np.float32, order=layout)
    results = []
    for thread_count in (1, 2):
        with threadpool_limits(thread_count):
            results.append(truncated_svd(matrix, rank=5))
    assert_optimal(matrix, results[1], 5)
    np.testing.assert_array_equal(results[0].u, results[1].u)


@pytest.mark.parametrize("decay", [0, 0.5, 2, 5])
@pytest.mark.parametrize("shape", [(110, 1500), (1500, 110)])
def test_solve_matrix_meets_tolerance_on_thin_centered_matrix(shape, decay):
    matrix = make_planted_matrix((1.0 + np.arange(100) // 3) ** -decay, shape) + 7
    means = matrix.mean(axis=0)
    svd, _ = solve_matrix(matrix, RankRule(rank=14), "auto", means)
    assert_optimal(matrix - means, svd, 14)


def test_truncated_svd_clamps_rank_to_shorter_side():
    assert len(truncated_svd(np.eye(3), rank=10**400).s) == 3


def make_complex_matrix(values, shape=(90, 120), seed=0):
    rng = np.random.default_rng(seed)
    u, v = (np.linalg.qr(rng.standard_normal((side, len(values), 2)) @ [1, 1j])[0] for side in shape)
    return (u * values) @ v.conj().T


MATRIX_KINDS = pytest.mark.parametrize(
    ("make_matrix", "convert"),
    [
        (make, convert)
        for make in (make_planted_matrix, make_complex_matrix)
        for convert in (np.asarray, scipy.sparse.coo_array)
    ],
)


@MATRIX_KINDS
@pytest.mark.parametrize("solver", ["auto", "exact"])
@pytest.mark.parametrize("values", [1 / np.arange(1, 81), np.ones(20), [3, 2, 1], [0]])
def test_truncated_svd_meets_tolerance_on_complex_and_sparse_matrices(make_matrix, convert, values, solver):
    matrix = make_matrix(values, (90, 120))
    svd = truncated_svd(convert(matrix), rank=6, solver=solver)
    assert_optimal(matrix, svd, 6, solver)
    np.testing.assert_allclose(np.angle(svd.vt[0].sum()), 0, atol=1e-9)


@MATRIX_KINDS
@pytest.mark.parametrize("relative_error", [0.3, 2e-3, 1e-5, 1e-8, 1e-11])
def test_relative_error_selects_least_rank(make_matrix, convert, relative_error):
    values = 0.7 ** np.arange(90)
    matrix = make_matrix(values, (90, 120))
    limit = relative_error * np.linalg.norm(values)
    expected_rank = next(rank for rank in range(90) if np.linalg.norm(values[rank:]) <= limit)
    svd = truncated_svd(convert(matrix), relative_error=relative_error)
    assert_optimal(matrix, svd, expected_rank)
    assert np.linalg.norm(matrix - svd.to_array()) <= limit


@MATRIX_KINDS
@pytest.mark.parametrize(("noise", "expected_rank"), [(0, 4), (1e-9, 4), (1e-2, 4), (1, 2), (100, 1)])
def test_auto_rank_retains_values_above_noise(make_matrix, convert, noise, expected_rank, rng):
    matrix = make_matrix([90, 50, 2, 1], (60, 90)) + noise * rng.standard_normal((60, 90))
    assert_optimal(matrix, truncated_svd(convert(matrix), rank="auto"), expected_rank)


@pytest.mark.parametrize(
    ("matrix", "options", "expected_rank"),
    [
        ([[5]], {"rank": "auto"}, 1),
        (scipy.sparse.csr_array(np.ones((4, 1), np.uint8)), {"rank": 2}, 1),
        (np.zeros((3, 4)), {"rank": "auto"}, 1),
        (np.diag([2, 1, 0, 0]), {"rank": "auto"}, 2),
        (np.diag([2.87, 1, 1, 1, 1, 9, 2.85]), {"rank": "auto"}, 2),  # the published threshold is 2.858
        (make_planted_matrix([3, 2, 1]).astype(np.float32), {"rank": "auto"}, 3),
        (make_planted_matrix([3, 2, 1]), {"relative_error": 0}, 3),
        (np.diag([4, 3]), {"relative_error": 0.6}, 1),
        (np.diag([4, 3]), {"relative_error": 0.6 - 1e-12}, 2),
    ],
)
def test_truncated_svd_selects_rank_in_edge_cases(matrix, options, expected_rank):
    assert len(truncated_svd(matrix, **options).s) == expected_rank


@pytest.mark.parametrize("make_matrix", [make_planted_matrix, make_complex_matrix])
@pytest.mark.parametrize(
    "options", [{"rank": 5}, {"rank": "auto"}, {"energy": 0.99}, {"relative_error": 1e-8}]
)
def test_truncated_svd_of_batch_uses_largest_rank(make_matrix, options):
    batch = np.reshape([make_matrix(np.ones(rank), (50, 60), rank) for rank in range(6)], (2, 3, 50, 60))
    svd = truncated_svd(batch, **options)
    np.testing.assert_allclose(svd.to_array(), batch, atol=1e-12)
    for index in np.ndindex(2, 3):
        assert_optimal(batch[index], [factor[index] for factor in svd], 5)


def test_truncated_svd_does_not_densify_sparse_array():
    size = 100_000  # 80 GB if dense
    matrix = scipy.sparse.diags_array(1 / np.arange(1, size + 1) ** 2)
    np.testing.assert_allclose(truncated_svd(matrix, relative_error=0.1).s, [1, 1 / 4, 1 / 9], rtol=1e-4)
