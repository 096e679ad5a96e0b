"""The plots of an image: its spectrum, and its errors, quality and file sizes at each rank."""

from collections.abc import Callable, Iterable
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from imgsvd.lowrank.sweep import RankSweep
from imgsvd.plotting.measurement_plots import draw_bounds, draw_quality, draw_sizes, group_measurements
from imgsvd.plotting.spectrum import ChannelSpectra, draw_channel_spectra
from imgsvd.plotting.style import apply_axes_style, create_figure, draw_plot, render_figure
from imgsvd.report.measure import EstimatedMeasurement, Measurement
from imgsvd.report.thumbnails import to_data_url

PAGE_PLOT_INCHES = 4.6, 3.9  # about the width of a phone, or a third of a laptop screen


def plot_bounds(measurements: Iterable[Measurement], *, ax: Axes | None = None) -> Figure:
    """Plot the measured errors as points and their Eckart–Young bounds as lines, in both norms.

    Parameters
    ----------
    measurements : list of Measurement
        The result of `measure`, for one image or several.
    ax : matplotlib.axes.Axes, optional
        The axes to draw on. By default, a new figure is created.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.plot_bounds(imgsvd.measure("samples/camera.png", ranks=[2, 5, 20])).savefig("bounds.png")
    """
    return draw_plot(partial(draw_bounds, group_measurements(measurements), None), ax)


def plot_sizes(measurements: Iterable[Measurement], *, ax: Axes | None = None) -> Figure:
    """Plot PSNR against file size: `.isvd` and PNG, and with `compare=True` the patch method and JPEG.

    Parameters
    ----------
    measurements, ax
        As in `plot_bounds`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.plot_sizes(imgsvd.measure("samples/camera.png", ranks=[2, 5, 20])).savefig("sizes.png")
    """
    return draw_plot(partial(draw_sizes, group_measurements(measurements)), ax)


def plot_quality(measurements: Iterable[Measurement]) -> Figure:
    """Plot PSNR against rank, and after `compare=True` also SSIM, with a curve for each image and method.

    Parameters
    ----------
    measurements : list of Measurement
        The result of `measure`, for one image or several.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> imgsvd.plot_quality(imgsvd.measure("samples/camera.png", ranks=[2, 5, 20])).savefig("quality.png")
    """
    series_list = group_measurements(measurements)
    has_ssim = any(row.ssim is not None for series in series_list for row in series.rows)
    figure = create_figure(10 if has_ssim else 6.4)
    for column, ax in zip(("psnr", "ssim"), figure.subplots(1, 1 + has_ssim, squeeze=False)[0], strict=False):
        draw_quality(series_list, column, apply_axes_style(ax))
    return figure


def prepare_report_plots(
    name: str, sweep: RankSweep, rows: list[Measurement], *, linear: bool = False
) -> dict[str, Callable[[Axes], None]]:
    """Return the function that draws each plot of the image `name`, keyed by the kind of plot.

    If the channels have different ranks, no single bound curve applies. If `rows` are estimates, the spectrum
    has only the values computed for the bounds, because a full SVD would dominate the run time.
    """
    has_equal_ranks = all(min(step.ranks) == max(step.ranks) for step in sweep.steps)
    series_list = [series._replace(name=name) for series in group_measurements(rows)]
    spectra = ChannelSpectra.from_sweep(sweep)
    if not (spectra.is_complete or isinstance(rows[0], EstimatedMeasurement)):
        spectra = ChannelSpectra.from_picture(sweep.picture, spectra.centered, spectra.color_space)
    marked_ranks = [max(step.ranks) for step in sweep.steps]
    return {
        "spectrum": partial(draw_channel_spectra, spectra, name, marked_ranks, linear),
        "bounds": partial(draw_bounds, series_list, sweep.leading_spectra if has_equal_ranks else None),
        "sizes": partial(draw_sizes, series_list),
    }


def render_image_plots(sweep: RankSweep, rows: list[Measurement], *, linear: bool = False) -> dict[str, str]:
    """Return the plots of `sweep` and its `rows` as data URLs, for `render_image_page`."""
    plots = prepare_report_plots("", sweep, rows, linear=linear)
    return {kind: render_plot_url(draw) for kind, draw in plots.items()}


def render_overview_plots(rows: Iterable[Measurement]) -> dict[str, str]:
    """Return the plots of the `rows` of several images as data URLs, for `render_overview_page`."""
    series_list = group_measurements(rows)
    return {
        "bounds": render_plot_url(partial(draw_bounds, series_list, None)),
        "sizes": render_plot_url(partial(draw_sizes, series_list)),
    }


def render_plot_url(draw: Callable[[Axes], None]) -> str:
    """Call `draw` on axes sized for an HTML page, and return the figure as an SVG data URL."""
    figure = draw_plot(draw, apply_axes_style(create_figure(*PAGE_PLOT_INCHES).add_subplot()))
    return to_data_url(render_figure(figure, ".svg"), "svg+xml")
