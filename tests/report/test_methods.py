import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio

from imgsvd import ImgsvdError, contact_sheet, decompose, measure, truncated_svd
from imgsvd.linalg.bounds import BoundCheck, BoundChecks
from imgsvd.report.methods import format_error_ratio


def keep_top_rows(matrix, rank):
    matrix[rank:] = 0
    return matrix


@pytest.mark.parametrize("center", [False, True])
def test_measure_compares_method_with_bounds(thumbnail, center):
    rows = measure(
        thumbnail, ranks=[4], center=center, methods={"rows": keep_top_rows, "again": keep_top_rows}
    )
    assert [row.method for row in rows] == ["svd"] * 4 + ["rows"] * 4 + ["again"] * 4
    means = center * thumbnail.mean(axis=0)
    matrices, row = np.moveaxis(thumbnail - means, -1, 0), rows[7]
    assert row.frobenius_error == rows[11].frobenius_error == pytest.approx(np.linalg.norm(matrices[:, 4:]))
    assert row.spectral_error == pytest.approx(np.linalg.matrix_norm(matrices[:, 4:], ord=2).max())
    assert (row.frobenius_bound, row.spectral_bound) == (rows[3].frobenius_bound, rows[3].spectral_bound)
    assert row.energy == pytest.approx((matrices[:, :4] ** 2).sum() / (matrices**2).sum())
    expected = thumbnail.copy()
    expected[4:] = np.rint(means)
    assert row.psnr == pytest.approx(peak_signal_noise_ratio(thumbnail, expected))
    assert row.isvd_bytes is row.png_bytes is row.stored_numbers is None


def test_measure_passes_each_channel_its_rank_and_accepts_svd(picture_variant):
    methods = {"exact": lambda matrix, rank: truncated_svd(matrix, rank=rank, solver="exact")}
    rows = measure(picture_variant, energies=[0.995], methods=methods)
    expected_ranks = decompose(picture_variant, energy=0.995).ranks
    assert tuple(row.rank for row in rows[len(expected_ranks) + 1 : -1]) == expected_ranks
    assert rows[-1].frobenius_error == pytest.approx(rows[-1].frobenius_bound, rel=1e-6, abs=0)
    assert rows[-1].psnr == pytest.approx(rows[len(expected_ranks)].psnr, abs=0.01)


@pytest.mark.parametrize("function", [measure, contact_sheet])
@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda matrix, _: matrix.T, r"shape \(60, 91\), got \(91, 60\)"),
        (lambda matrix, _: matrix * np.nan, "finite"),
        (lambda matrix, _: matrix * 1j, "complex"),
        (lambda matrix, _: None, "NoneType"),
    ],
)
def test_invalid_result_names_method(thumbnail, function, method, message):
    with pytest.raises(ImgsvdError, match=f"'mine' at rank 2 .*{message}"):
        function(thumbnail, ranks=[2], methods={"mine": method})


@pytest.mark.parametrize("methods", [keep_top_rows, {"svd": keep_top_rows}, {"mine": 3}])
def test_measure_rejects_invalid_methods(thumbnail, methods):
    with pytest.raises(ImgsvdError, match="methods must map"):
        measure(thumbnail, methods=methods)


def test_exception_of_method_propagates_with_its_name(thumbnail):
    with pytest.raises(ZeroDivisionError, match="raised by method 'mine'"):
        measure(thumbnail, ranks=[2], methods={"mine": lambda *_: 1 / 0})


@pytest.mark.parametrize(
    ("ratio", "text"),
    [(1 + 1e-9, "1.000000"), (1 + 3e-7, "1.000001"), (1.00003, "1.000030"), (1.25, "1.2500")],
)
def test_format_error_ratio_is_1_only_at_bound(ratio, text):
    check = BoundCheck(error=7 * ratio, bound=7, tolerance=7e-4)
    assert format_error_ratio([BoundChecks(check, check)]) == f"{text} × bound"
