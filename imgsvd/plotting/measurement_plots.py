"""Plots of measurements: errors against their bounds, quality against rank, and PSNR against file size."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, pairwise
from operator import attrgetter
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from imgsvd.linalg.bounds import LeadingSpectrum
from imgsvd.plotting import axes
from imgsvd.plotting.style import BLUE, CATEGORICAL_COLORS, GREEN, PURPLE, TEXT_COLOR, VERMILION
from imgsvd.report.labels import PATCH_METHOD, RANK_METHOD
from imgsvd.report.measure import ALL_CHANNELS, Measurement, is_estimate, select_total_rows
from imgsvd.report.methods import SVD_METHOD
from imgsvd.report.text import EXACT_PSNR, format_rounded_bytes
from imgsvd.utils.arrays import Float64Array
from imgsvd.utils.errors import ImgsvdError

MARKERS = "os^DvP"  # one per series; with more series than markers, the legend omits their names


class MeasurementSeries(NamedTuple):
    """The rows of one image and method in ascending order of rank, and their plot style."""

    name: str
    rows: list[Measurement]
    marker: str
    is_dense: bool
    has_unequal_ranks: bool  # whether the rank of an "all" row is only the largest of its channels

    def get_column(self, name: str) -> Float64Array:
        """Return the column `name` as floats, with NaN for None."""
        return np.array([getattr(row, name) for row in self.rows], float)

    @property
    def style(self) -> dict[str, Any]:
        if self.is_dense:
            return {"linewidth": 0.6, "markersize": 3, "alpha": 0.5, "rasterized": True}
        return {"linewidth": 1.4, "markersize": 6, "markerfacecolor": "white", "markeredgewidth": 1.4}


def group_measurements(measurements: Iterable[Measurement]) -> list[MeasurementSeries]:
    """Return a series for the "all" rows of each image and method, or without those for each channel."""
    rows = list(measurements) if isinstance(measurements, Iterable) else []
    if not rows or not all(isinstance(row, Measurement) for row in rows):
        raise ImgsvdError(
            f"measurements must be a non-empty list of Measurement, got {type(measurements).__name__} "
            f"with item types {sorted({type(row).__name__ for row in rows})}; pass what measure returns"
        )
    groups: dict[tuple[object, ...], list[Measurement]] = {}
    channel_ranks = _collect_channel_ranks(rows)
    occurrences: Counter[object] = Counter()
    for row in dict.fromkeys(select_total_rows(rows) or rows):
        key = row.file, row.frame, row.channel, row.centered, row.color_space, row.method
        # Arrays have no file name, so a repeated rank starts another series.
        position = key, row.rank, channel_ranks.get(id(row))
        occurrences[position] += 1
        groups.setdefault((*key, occurrences[position]), []).append(row)
    has_methods = any(row.method != SVD_METHOD for row in rows)
    is_dense = len(groups) > len(MARKERS) and not has_methods
    return [
        MeasurementSeries(
            _format_series_name(group[0], has_methods) or (f"image {key[-1]}" if len(groups) > 1 else ""),
            sorted(group, key=attrgetter("rank", "energy")),
            MARKERS[0 if is_dense else index % len(MARKERS)],
            is_dense,
            any(len(set(channel_ranks.get(id(row), ()))) > 1 for row in group),
        )
        for index, (key, group) in enumerate(groups.items())
    ]


def _collect_channel_ranks(rows: Sequence[Measurement]) -> dict[int, tuple[int, ...]]:
    """Map the `id` of each "all" row to the ranks of the channel rows that precede it."""
    bounds = [-1, *(index for index, row in enumerate(rows) if row.channel == ALL_CHANNELS)]
    ranks = tuple(row.rank for row in rows)
    return {id(rows[stop]): ranks[start + 1 : stop] for start, stop in pairwise(bounds)}


def _configure_rank_axis(ax: Axes, series_list: list[MeasurementSeries], min_rank: int | None = None) -> int:
    """Fit the x axis of `ax` to the ranks of `series_list`, and return the largest."""
    ranks = [row.rank for series in series_list for row in series.rows]
    axes.configure_rank_axis(ax, min_rank or min(ranks), max(ranks))
    if any(series.has_unequal_ranks for series in series_list):
        ax.set_xlabel("largest rank of a channel")
    return max(ranks)


def _build_series_legend(series_list: list[MeasurementSeries]) -> list[tuple[str, Line2D]]:
    """Return a legend entry for each of `series_list`, unless there is one or there are too few markers."""
    has_entries = len(series_list) > 1 and not series_list[0].is_dense
    return [(series.name, _make_marker_handle(series.marker)) for series in series_list if has_entries]


def _make_marker_handle(marker: str) -> Line2D:
    return Line2D([], [], color=TEXT_COLOR, linestyle="", marker=marker, markerfacecolor="white")


def _format_series_name(row: Measurement, has_methods: bool) -> str:
    frame = "" if row.frame is None else f"frame {row.frame}"
    channel = "" if row.channel == ALL_CHANNELS else row.channel
    parts = [row.method * has_methods, PurePath(row.file or "").name, frame, channel]
    parts += ["centered" * row.centered, "YCbCr" * (row.color_space == "ycbcr")]
    return ", ".join(filter(None, parts))


def draw_quality(series_list: list[MeasurementSeries], column: str, ax: Axes) -> None:
    """Draw `column`, "psnr" or "ssim", against the rank. A PSNR of `EXACT_PSNR` or more is omitted."""
    _configure_rank_axis(ax, series_list)
    entries = []
    for series, color in zip(series_list, cycle(CATEGORICAL_COLORS)):
        ranks, values = series.get_column("rank"), series.get_column(column)
        is_valid = np.abs(values) < EXACT_PSNR
        lines = ax.plot(ranks[is_valid], values[is_valid], color=color, marker=series.marker, **series.style)
        entries.append((series.name, lines[0]))
    if not any(np.size(line.get_xdata()) for line in ax.lines):
        axes.draw_placeholder(ax, f"The {column.upper()} is infinite or undefined at these ranks.")
    elif _build_series_legend(series_list):
        axes.add_legend(ax, entries)
    ax.set_ylabel("PSNR (dB)" if column == "psnr" else "SSIM")
    axes.add_title(ax, series_list[0].name if len(series_list) == 1 else "")


NORM_STYLES = {"frobenius": ("Frobenius norm", BLUE), "spectral": ("2-norm", VERMILION)}


def draw_bounds(
    series_list: list[MeasurementSeries], spectra: Sequence[LeadingSpectrum] | None, ax: Axes
) -> None:
    """Draw the errors and bounds. With the channel `spectra` of one image, draw the bound at every rank."""
    max_rank = _configure_rank_axis(ax, series_list, None if spectra is None else 1)
    curves = {} if spectra is None else _compute_bound_curves(spectra, max_rank)
    for norm in NORM_STYLES:
        for series in series_list:
            _draw_norm(ax, series, norm, curves.get(norm))
    if ax.lines:
        ax.set_yscale("log")
        axes.configure_log_axis(ax.yaxis)
        axes.add_legend(ax, _build_bounds_legend(series_list))
    else:
        axes.draw_placeholder(ax, "Errors and bounds are zero, or below 10⁻⁷ of the peak.")
    is_centered = all(series.rows[0].centered for series in series_list)
    ax.set_ylabel("error of the centered matrix" if is_centered else "error")
    axes.add_title(ax, series_list[0].name if len(series_list) == 1 else "")


def _compute_bound_curves(spectra: Sequence[LeadingSpectrum], max_rank: int) -> dict[str, Float64Array]:
    """Return the whole image's bound in each norm, at the ranks up to `max_rank` that all `spectra` cover."""
    covered_rank = min(len(spectrum.values) for spectrum in spectra) - 1
    ranks = range(1, max(min(max_rank, covered_rank), 1) + 1)
    bounds = np.array([[spectrum.get_bounds(rank) for rank in ranks] for spectrum in spectra])
    return {"frobenius": np.hypot.reduce(bounds[..., 0]), "spectral": bounds[..., 1].max(axis=0)}


def _draw_norm(ax: Axes, series: MeasurementSeries, norm: str, curve: Float64Array | None) -> None:
    """Draw the bounds in `norm` as a line and the errors as points, omitting zeros from the log axis."""
    ranks, errors, bounds = (series.get_column(name) for name in ("rank", f"{norm}_error", f"{norm}_bound"))
    floor = axes.NOISE_FLOOR * series.rows[0].peak
    if not (is_inexact := errors > floor).any():
        return
    line = (ranks, bounds) if curve is None else (np.arange(1, len(curve) + 1), curve)
    style: dict[str, Any] = series.style | {"color": NORM_STYLES[norm][1]}
    x, y = (values[line[1] > floor] for values in line)
    if len(x) == 1:  # a line with one point would be invisible
        x, y = x * [1 / 1.05, 1.05], y.repeat(2)
    ax.plot(x, y, **style)
    ax.plot(ranks[is_inexact], errors[is_inexact], series.marker, **style)


def _build_bounds_legend(series_list: list[MeasurementSeries]) -> list[tuple[str, Line2D]]:
    bar_style: dict[str, Any] = {"linewidth": 6, "solid_capstyle": "butt"}
    norms = [(label, Line2D([], [], color=color, **bar_style)) for label, color in NORM_STYLES.values()]
    points = _build_series_legend(series_list) or [("measured error", _make_marker_handle("o"))]
    return [*norms, ("Eckart–Young bound", Line2D([], [], color=TEXT_COLOR, linewidth=1.4)), *points]


METHOD_STYLES = {
    "patch_bytes": (PATCH_METHOD, GREEN),
    "jpeg_bytes": ("JPEG", VERMILION),
    "isvd_bytes": (RANK_METHOD, BLUE),
    "png_bytes": ("PNG of that rank", PURPLE),
}
RANK_COLUMNS = ("isvd_bytes", "png_bytes")  # the sizes of files that store a rank-r approximation


def draw_sizes(series_list: list[MeasurementSeries], ax: Axes) -> None:
    entries = {}
    series_list = [series for series in series_list if series.rows[0].method == SVD_METHOD] or series_list
    for column, (label, color) in METHOD_STYLES.items():
        for series in series_list:
            if line := _draw_method(ax, series, column, color):
                estimated = " (estimated)" * is_estimate(series.rows[0], column)
                entries[label + estimated] = Line2D([], [], color=color, linestyle=line.get_linestyle())
    if entries:
        ax.set_xscale("log")
        ax.margins(0.08)
        axes.configure_log_axis(ax.xaxis, format_rounded_bytes)
        axes.add_legend(ax, [*entries.items(), *_build_series_legend(series_list)])
    else:
        ax.set_xticks([])
        axes.draw_placeholder(ax, "No file of these measurements has a finite PSNR.")
    ax.set(xlabel="file size", ylabel="PSNR (dB)")
    axes.add_title(ax, series_list[0].name if len(series_list) == 1 else "")


def _draw_method(ax: Axes, series: MeasurementSeries, column: str, color: str) -> Line2D | None:
    """Draw each file of `column` at the PSNR to which it decodes. For PNG, that is the row's `psnr`."""
    sizes, ranks = series.get_column(column), series.get_column("rank")
    psnr = series.get_column("psnr" if column == "png_bytes" else column.replace("bytes", "psnr"))
    is_valid = np.isfinite(sizes) & (np.abs(psnr) < EXACT_PSNR)
    if not is_valid.any():
        return None
    sizes, psnr, ranks = sizes[is_valid], psnr[is_valid], ranks[is_valid]
    line_style = "--" if is_estimate(series.rows[0], column) else "-"
    (line,) = ax.plot(sizes, psnr, line_style, color=color, marker=series.marker, **series.style)
    if column in RANK_COLUMNS and not series.is_dense:
        for rank, size, y in zip(ranks, sizes, psnr, strict=True):
            label = f"{'rank ' * bool(rank == ranks[0])}{'≤ ' * series.has_unequal_ranks}{rank:.0f}"
            style: dict[str, Any] = {"color": color, "fontsize": axes.ANNOTATION_FONT_SIZE, "va": "top"}
            ax.annotate(label, (size, y), (5, -3), textcoords="offset points", **style)
    return line
