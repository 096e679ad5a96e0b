import numpy as np
import pytest

from imgsvd import Picture, codec
from imgsvd.image.metrics import compute_quality
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.report import comparison
from imgsvd.report.html import positions
from imgsvd.report.html.positions import compute_error_curve
from imgsvd.report.measure import select_total_rows


def measure_rmses(sweep):
    return [compute_quality(sweep.picture, step.to_picture()).rmse for step in sweep.steps]


@pytest.mark.parametrize("center", [False, True])
def test_error_curve_matches_rmse_of_reconstructed_pixels(picture_variant, center):
    sweep = RankSweep(picture_variant, ranks=[1, 7, 30], center=center)
    curve = compute_error_curve(sweep, sweep.decomposition, 30)
    assert not curve.is_estimate
    assert [curve.compute_rmse(step.ranks) for step in sweep.steps] == pytest.approx(
        measure_rmses(sweep), rel=1e-4
    )


@pytest.mark.parametrize("has_alpha", [False, True])
def test_error_curve_estimate_accounts_for_clipping_and_transparency(photo, monkeypatch, has_alpha):
    monkeypatch.setattr(positions, "MAX_EXACT_WORK", 0)
    monkeypatch.setattr(positions, "LATTICE_WORK", 2e6)
    pixels = np.clip(3 * photo.astype(int) - 250, 0, 255).astype(np.uint8)
    alpha = np.broadcast_to(np.arange(451) > 200, (300, 451)) * np.uint8(255)
    sweep = RankSweep(Picture(np.dstack([pixels, alpha]) if has_alpha else pixels), ranks=[1, 7, 40])
    curve = compute_error_curve(sweep, sweep.decomposition, 40)
    assert curve.is_estimate
    assert [curve.compute_rmse(step.ranks) for step in sweep.steps] == pytest.approx(
        measure_rmses(sweep), rel=0.01
    )


def test_error_curve_estimate_continues_beyond_sweep(photo, monkeypatch):
    monkeypatch.setattr(positions, "MAX_EXACT_WORK", 0)
    extended = RankSweep(Picture(photo), ranks=[30, 100])
    curve = compute_error_curve(RankSweep(extended.picture, ranks=[10]), extended.decomposition, 100)
    assert [curve.compute_rmse(step.ranks) for step in extended.steps] == pytest.approx(
        measure_rmses(extended), rel=0.01
    )


@pytest.mark.parametrize("ranks", [[60], [5, 119], [2, 20, 120]])
def test_sizes_are_within_5_percent_up_to_lossless_size(make_report_inputs, photo, ranks):
    _, sweep, rows = make_report_inputs(photo[60:180, 100:260], ranks=ranks)
    row_by_rank = {row.rank: row for row in select_total_rows(rows)}
    all_ranks = range(1, ranks[-1] + 1)
    steps = [sweep.decomposition.truncate(rank=rank) for rank in all_ranks]
    curve = compute_error_curve(sweep, sweep.decomposition, ranks[-1])
    sizes = positions.estimate_sizes(steps, list(map(row_by_rank.get, all_ranks)), curve)
    assert sizes[2::9] == pytest.approx([len(codec.encode(step)) for step in steps[2::9]], rel=0.05)


def test_sampled_comparison_limits_size_of_photograph_to_lossless_size(photo):
    sweep = RankSweep(Picture(photo), ranks=[10, 280])
    sampled = comparison.SampledComparison(sweep.picture)
    low_rank_file, high_rank_file = map(
        sampled.measure_isvd_file, sweep.steps, measure_rmses(sweep), strict=True
    )
    assert low_rank_file.rmse > 0
    assert high_rank_file == (pytest.approx(len(codec.encode(sweep.picture, max_error=0)), rel=0.1), 0)


@pytest.mark.parametrize("ranks", [[10, 300], [300]])
def test_error_curve_estimate_covers_ranks_below_full_rank(photo, monkeypatch, ranks):
    monkeypatch.setattr(positions, "MAX_EXACT_WORK", 0)
    sweep, expected = RankSweep(Picture(photo), ranks=ranks), RankSweep(Picture(photo), ranks=[30, 100])
    curve = compute_error_curve(sweep, sweep.decomposition, 100)
    assert [curve.compute_rmse(step.ranks) for step in expected.steps] == pytest.approx(
        measure_rmses(expected), rel=0.01
    )
