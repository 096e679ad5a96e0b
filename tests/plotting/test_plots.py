import pickle

import numpy as np
import pytest
from matplotlib.figure import Figure

from imgsvd import (
    ImgsvdError,
    Picture,
    decompose,
    measure,
    plot_bounds,
    plot_quality,
    plot_sizes,
    plot_spectrum,
)
from imgsvd.lowrank.sweep import RankSweep
from imgsvd.plotting.plots import prepare_report_plots
from imgsvd.plotting.style import draw_plot, render_figure
from imgsvd.report.measure import select_total_rows

pytestmark = pytest.mark.filterwarnings("error")


RATINGS = np.array(
    [
        [1, 1, 1, 0, 0],
        [3, 3, 3, 0, 0],
        [4, 4, 4, 0, 0],
        [5, 5, 5, 0, 0],
        [0, 2, 0, 4, 4],
        [0, 0, 0, 5, 5],
        [0, 1, 0, 2, 2],
    ],
    float,
)


def list_legend_labels(figure):
    return [text.get_text() for text in figure.axes[-1].get_legend().get_texts()]


@pytest.fixture(scope="module")
def rows(thumbnail):
    return measure(thumbnail, ranks=[10, 5, 60, 30], compare=True)


def test_plot_spectrum_shows_channel_values_and_pooled_energy(thumbnail):
    values_ax, energy_ax = plot_spectrum(thumbnail).axes
    values = np.linalg.svd(np.moveaxis(thumbnail, -1, 0).astype(float), compute_uv=False)
    np.testing.assert_allclose([line.get_ydata() for line in values_ax.lines], values, rtol=1e-6)
    np.testing.assert_allclose(
        energy_ax.lines[0].get_ydata(), np.cumsum((values**2).sum(0)) / (values**2).sum()
    )


def test_plot_bounds_draws_errors_as_points_and_bounds_as_lines(rows):
    inexact = sorted(select_total_rows(rows), key=lambda row: row.rank)[:-1]
    columns = ["frobenius_bound", "frobenius_error", "spectral_bound", "spectral_error"]
    for line, column in zip(plot_bounds(rows).axes[0].lines, columns, strict=True):
        assert line.get_xydata().tolist() == [[row.rank, getattr(row, column)] for row in inexact]
        assert (line.get_linestyle() == "None") == column.endswith("error")


def test_report_bounds_plot_covers_every_rank():
    picture = Picture(np.dstack([np.diag([4.0, 3, 2, 1]), np.diag([5.0, 1, 1, 1]), np.zeros((4, 4))]))
    plots = prepare_report_plots("", RankSweep(picture, ranks=[3]), measure(picture, ranks=[3]))
    frobenius, _, spectral, _ = draw_plot(plots["bounds"]).axes[0].lines
    np.testing.assert_allclose(frobenius.get_ydata() ** 2, [17, 7, 2])
    np.testing.assert_allclose(spectral.get_ydata(), [3, 2, 1])


def test_plot_sizes_shows_jpeg_and_rank_method(rows):
    ax = plot_sizes(rows).axes[0]
    lines = dict(zip([text.get_text() for text in ax.get_legend().get_texts()], ax.lines, strict=True))
    inexact = sorted(select_total_rows(rows), key=lambda row: row.rank)[:-1]
    assert lines["JPEG"].get_xydata().tolist() == [[row.jpeg_bytes, row.jpeg_psnr] for row in inexact]
    assert lines["rank method"].get_xydata().tolist() == [[row.isvd_bytes, row.isvd_psnr] for row in inexact]


def test_plots_draw_on_supplied_axes(thumbnail, rows):
    figure = Figure()
    axes = figure.subplots(1, 3)
    assert (
        plot_spectrum(thumbnail, ax=axes[0])
        is plot_bounds(rows, ax=axes[1])
        is plot_sizes(rows, ax=axes[2])
        is figure
    )
    assert all(ax.lines for ax in axes)


@pytest.mark.parametrize("pixels", [np.zeros((4, 4)), np.ones((1, 1), np.uint8), np.diag([3e30, 2e30, 1e30])])
def test_plots_accept_degenerate_images_without_warning(pixels):
    rows = measure(pixels)
    for figure in (plot_spectrum(pixels), plot_bounds(rows), plot_quality(rows), plot_sizes(rows)):
        figure.set_dpi(40)
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_plots_show_file_names_literally_without_directory(thumbnail, tmp_path):
    paths = [tmp_path / "_$a^^b$.npy", tmp_path / "other.npy"]
    for path in paths:
        np.save(path, thumbnail)
    first, second = (measure(path, ranks=[2, 4]) for path in paths)
    for figure in (plot_spectrum(paths[0]), plot_bounds(first), plot_sizes(first + second)):
        svg = render_figure(figure, ".svg").decode()
        assert paths[0].name in svg
        assert tmp_path.name not in svg


@pytest.mark.parametrize("plot", [plot_bounds, plot_quality, plot_sizes])
def test_plots_reject_non_measurements(plot, thumbnail):
    for invalid in ([], thumbnail, None):
        with pytest.raises(ImgsvdError, match="what measure returns"):
            plot(invalid)


@pytest.mark.parametrize("matrix", [RATINGS, np.vander(np.arange(7.0), 5)])
def test_plot_spectrum_shows_every_value_of_small_matrix(matrix):
    figure = plot_spectrum(matrix)
    figure.draw_without_rendering()
    ax, legend = figure.axes[0], figure.axes[1].get_legend().get_window_extent()
    np.testing.assert_allclose(ax.lines[0].get_ydata(), np.linalg.svd(matrix, compute_uv=False), atol=1e-9)
    points = ax.transData.transform(ax.lines[0].get_xydata())
    assert all(ax.bbox.contains(*point) and not legend.contains(*point) for point in points)
    assert figure.bbox.contains(*legend.p0)
    assert legend.y1 < ax.xaxis.label.get_window_extent().y0


def test_plot_spectrum_marks_selected_ranks(thumbnail):
    def list_marked_ranks(figure):
        return [segment[0, 0] for lines in figure.axes[0].collections for segment in lines.get_segments()]

    assert list_marked_ranks(plot_spectrum(thumbnail)) == []
    assert list_marked_ranks(plot_spectrum(thumbnail, ranks=[20, 5, 999])) == [5, 20, 60]
    assert list_marked_ranks(plot_spectrum(decompose(thumbnail, rank=9))) == [9]
    assert list_marked_ranks(
        draw_plot(
            prepare_report_plots(
                "", RankSweep(Picture(thumbnail), ranks=[2, 4]), measure(thumbnail, ranks=[2, 4])
            )["spectrum"]
        )
    ) == [2, 4]


def test_plot_spectrum_centers_for_centered_decomposition(thumbnail):
    actual, expected = (
        plot_spectrum(decompose(thumbnail, rank=2, center=True)),
        plot_spectrum(thumbnail, center=True),
    )
    np.testing.assert_array_equal(actual.axes[0].lines[0].get_ydata(), expected.axes[0].lines[0].get_ydata())


def test_plot_spectrum_linear_option_sets_rank_scale(thumbnail):
    assert [plot_spectrum(thumbnail, linear=linear).axes[0].get_xscale() for linear in (False, True)] == [
        "log",
        "linear",
    ]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["R", "G", "B"]),
        ({"axes": "YXT"}, ["frame 0", "frame 1", "frame 2"]),
        ({"axes": "YXZ"}, ["slice 0", "slice 1", "slice 2"]),
        ({"channel_names": ["DAPI", "GFP", "$x$"]}, ["DAPI", "GFP", "$x$"]),
    ],
)
def test_plot_spectrum_labels_lines_by_axes(thumbnail, options, names):
    assert list_legend_labels(plot_spectrum(Picture(thumbnail, **options))) == [*names, "energy"]


def test_plot_sizes_labels_points_with_ranks(rows):
    labels = {text.xy: text.get_text() for text in plot_sizes(rows).axes[0].texts}
    by_rank = {row.rank: (row.isvd_bytes, row.isvd_psnr) for row in select_total_rows(rows)}
    assert [labels[by_rank[rank]] for rank in (5, 10, 30)] == ["rank 5", "10", "30"]


def test_plots_are_picklable(thumbnail, rows):
    for figure in (plot_spectrum(thumbnail, ranks=[3]), plot_bounds(rows), plot_sizes(rows)):
        assert list_legend_labels(pickle.loads(pickle.dumps(figure))) == list_legend_labels(figure)


def test_plot_quality_draws_curve_for_each_method(thumbnail):
    rows = measure(
        thumbnail, ranks=[5, 2], compare=True, methods={"dim": lambda matrix, rank: matrix * rank / 9}
    )
    figure = plot_quality(rows)
    assert list_legend_labels(figure) == ["svd", "dim"]
    for ax, column in zip(figure.axes, ["psnr", "ssim"], strict=True):
        for line, method in zip(ax.lines, ["svd", "dim"], strict=True):
            points = [
                [row.rank, getattr(row, column)] for row in select_total_rows(rows) if row.method == method
            ]
            assert line.get_xydata().tolist() == sorted(points)


def test_plot_quality_separates_unnamed_images(thumbnail):
    figure = plot_quality(measure(thumbnail, ranks=[2, 5]) + measure(thumbnail // 2, ranks=[2, 5]))
    assert list_legend_labels(figure) == ["image 1", "image 2"]


def test_plots_label_unequal_channel_ranks(thumbnail):
    rows = measure(thumbnail, energies=[0.999])
    assert plot_bounds(rows).axes[0].get_xlabel() == "largest rank of a channel"
    assert plot_sizes(rows).axes[0].texts[0].get_text() == f"rank ≤ {rows[-1].rank}"


def test_plot_bounds_shows_error_of_method_where_bound_is_zero():
    rows = measure(np.diag([3.0, 0]), ranks=[1], methods={"half": lambda matrix, _: matrix / 2})
    assert plot_bounds(rows).axes[0].lines[-1].get_xydata().tolist() == [[1, 1.5]]


def test_plot_spectrum_uses_color_space_of_decomposition(thumbnail):
    figure = plot_spectrum(decompose(thumbnail, rank=(9, 2, 2), color_space="ycbcr"))
    assert list_legend_labels(figure)[:3] == ["Y", "Cb", "Cr"]
    expected = np.linalg.svd(thumbnail @ [0.299, 0.587, 0.114], compute_uv=False)
    np.testing.assert_allclose(figure.axes[0].lines[0].get_ydata(), expected, rtol=1e-6)


def test_bound_curve_omits_ranks_that_only_some_channel_spectra_cover(photo):
    pixels = photo + np.array([0, 0, 1e6])  # the last channel needs LAPACK, which gives all its values
    sweep, rows = RankSweep(Picture(pixels), ranks=[5, 300]), measure(pixels, ranks=[5, 300])
    ranks, bounds = draw_plot(prepare_report_plots("", sweep, rows)["bounds"]).axes[0].lines[0].get_data()
    values = np.linalg.svd(np.moveaxis(pixels, -1, 0), compute_uv=False)
    assert 5 in ranks
    assert bounds == pytest.approx([np.linalg.norm(values[:, int(rank) :]) for rank in ranks], rel=1e-4)
