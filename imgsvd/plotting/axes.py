"""Axis scales, titles and legends that all plots share."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator
from matplotlib.transforms import ScaledTranslation

from imgsvd.plotting.fonts import measure_text_width, prepare_literal_text, truncate_to_width
from imgsvd.plotting.style import DPI, SECONDARY_COLOR

TITLE_FONT_SIZE, LEGEND_FONT_SIZE, ANNOTATION_FONT_SIZE = 11, 9, 8  # points
MAX_LABEL_WIDTH, HANDLE_WIDTH = 280, 72  # pixels: the text of a legend entry; its handle and padding
LEGEND_OFFSET = 0.48  # inches from the axes down to the legend, clearing the ticks and the axis label
NOISE_FLOOR = 1e-7  # smaller fractions of the maximum may be rounding error, and are omitted from log axes


def format_tick_number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e7 else f"{value:g}"


def configure_log_axis(axis: Axis, format_value: Callable[[float], str] = format_tick_number) -> None:
    """Label the powers of ten on `axis`, and some of their multiples if it spans under three decades."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    multiples = range(1, 10) if decades < 1 else (1, 2, 5) if decades < 3 else (1,)
    axis.set_major_locator(LogLocator(subs=list(multiples)))
    axis.set_major_formatter(partial(_format_tick, format_value))  # unlike a lambda, it can be pickled
    axis.set_minor_locator(NullLocator())


def configure_rank_axis(ax: Axes, min_rank: int, max_rank: int, *, linear: bool = False) -> None:
    """Make the x axis of `ax` a logarithmic or `linear` rank axis, labeled only at integers."""
    ax.set_xlabel("rank")
    if linear:
        margin = max(0.03 * (max_rank - min_rank), 0.3)
        ax.set_xlim(min_rank - margin, max_rank + margin)
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    else:
        margin = max((max_rank / min_rank) ** 0.04, 1.1)
        ax.set(xscale="log", xlim=(min_rank / margin, max_rank * margin))
        configure_log_axis(ax.xaxis, _format_integer_tick)


def add_title(ax: Axes, name: str, *, pad: float | None = None) -> None:
    """Set the file `name` as the title of `ax`, truncated to the width of the axes."""
    title, options = prepare_literal_text(truncate_to_width(name, _get_axes_width(ax), TITLE_FONT_SIZE))
    ax.set_title(title, fontsize=TITLE_FONT_SIZE, pad=pad, **options)


def add_legend(ax: Axes, entries: Sequence[tuple[str, Line2D]]) -> None:
    """Add a legend below `ax`, where it covers no data. The labels in `entries` may be file names."""
    names = [truncate_to_width(label, MAX_LABEL_WIDTH, LEGEND_FONT_SIZE) for label, _ in entries]
    legend = ax.legend(
        [handle for _, handle in entries],
        ["."] * len(entries),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=ax.transAxes + ScaledTranslation(0, -LEGEND_OFFSET, ax.figure.dpi_scale_trans),
        ncols=_choose_legend_column_count(names, _get_axes_width(ax)),
        borderaxespad=0,
        columnspacing=1.2,
        fontsize=LEGEND_FONT_SIZE,
        frameon=False,
    )
    for text, (string, options) in zip(legend.get_texts(), map(prepare_literal_text, names), strict=True):
        text.set(text=string, **options)


def draw_placeholder(ax: Axes, message: str) -> None:
    """Draw `message` in `ax` to explain why there is no data."""
    ax.set_yticks([])
    ax.grid(visible=False)
    ax.text(
        0.5, 0.6, message, transform=ax.transAxes, ha="center", va="center", color=SECONDARY_COLOR, wrap=True
    )


def _get_axes_width(ax: Axes) -> float:
    """Return the width of `ax` in pixels at `DPI`, the unit of `measure_text_width`."""
    return float(ax.get_position().width * ax.figure.bbox.width * DPI / ax.figure.dpi)


def _choose_legend_column_count(names: Sequence[str], max_width: float) -> int:
    """Return the column count of the legend of `names` that has the fewest rows and fits in `max_width`."""
    widths = [measure_text_width(name, LEGEND_FONT_SIZE) + HANDLE_WIDTH for name in names]
    counts = (math.ceil(len(names) / row_count) for row_count in range(1, len(names)))
    return next((count for count in counts if sum(map(max, np.array_split(widths, count))) <= max_width), 1)


def _format_tick(format_value: Callable[[float], str], value: float, _: object) -> str:
    return format_value(value)


def _format_integer_tick(rank: float) -> str:
    return f"{rank:.0f}" if math.isclose(rank, round(rank)) else ""
