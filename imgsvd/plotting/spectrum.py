"""The spectrum plot: singular values, their cumulative energy, and the selected ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from imgsvd.image.picture import Picture
from imgsvd.lowrank.color import ColorSpace
from imgsvd.lowrank.sweep import RankSweep, compute_channel_spectra, list_channel_names
from imgsvd.plotting import axes
from imgsvd.plotting.style import BLUE, CATEGORICAL_COLORS, GREEN, SECONDARY_COLOR, TEXT_COLOR, VERMILION
from imgsvd.report.labels import format_selection_name, get_band_noun
from imgsvd.utils.arrays import FloatArray

RGB_COLORS = {"R": VERMILION, "G": GREEN, "B": BLUE}
MAX_MARKER_COUNT = 32  # up to this many singular values get a marker each, including zeros
MAX_LEGEND_LINES = 6  # more lines share one color and one legend entry
MAX_VECTOR_LINES = 100  # more lines are rasterized in a PDF or SVG, which makes the file smaller
MIN_LABEL_SPACING = 0.05  # fraction of the axis; a rank closer to the previous label gets no label


class ChannelSpectra(NamedTuple):
    """The leading singular `values` of shape (channels, count), and the Frobenius `norm` of the image."""

    picture: Picture
    values: FloatArray
    centered: bool
    norm: float
    color_space: ColorSpace

    @classmethod
    def from_picture(cls, picture: Picture, center: bool, color_space: ColorSpace) -> ChannelSpectra:
        values = compute_channel_spectra(picture, center, color_space)
        return cls(picture, values, center, math.hypot(*values.flat), color_space)

    @classmethod
    def from_sweep(cls, sweep: RankSweep) -> ChannelSpectra:
        """Return the leading singular values of `sweep`, truncated to the shortest channel spectrum."""
        spectra = sweep.leading_spectra
        count = min(len(spectrum.values) for spectrum in spectra)
        values = np.array([spectrum.values[:count] for spectrum in spectra])
        norm = math.hypot(*(spectrum.norm for spectrum in spectra))
        return cls(sweep.picture, values, sweep.decomposition.centered, norm, sweep.decomposition.color_space)

    @property
    def energies(self) -> FloatArray:
        """The cumulative fraction of the image's energy at each rank."""
        return np.cumsum(((self.values / self.norm) ** 2).sum(axis=0))

    @property
    def max_rank(self) -> int:
        return min(self.picture.layout.frames_shape[1:3])

    @property
    def is_complete(self) -> bool:
        return bool(self.values.shape[1] == self.max_rank)


def draw_channel_spectra(
    spectra: ChannelSpectra, name: str, ranks: Sequence[int], linear: bool, ax: Axes
) -> None:
    count, max_rank = spectra.values.shape[1], spectra.max_rank
    marked_ranks = sorted({min(rank, max_rank) for rank in ranks})
    axes.configure_rank_axis(ax, 1, max([count, *marked_ranks]), linear=linear)
    if not spectra.is_complete:
        ax.set_xlabel(f"rank (the first {count:,} of {max_rank:,})")
    ax.set_ylabel("singular value, centered" if spectra.centered else "singular value")
    axes.add_title(ax, name, pad=2 * axes.ANNOTATION_FONT_SIZE if marked_ranks else None)
    if not spectra.values.any():
        axes.draw_placeholder(ax, "All singular values are zero.")
        return
    entries = _style_lines(_draw_values(ax, spectra.values), spectra.picture, spectra.color_space)
    energy_ax = ax.twinx()
    entries.append(("energy", _draw_energy(energy_ax, spectra.energies)))
    if marked_ranks:
        entries.append((f"rank{'s' * (len(marked_ranks) > 1)} in use", _mark_ranks(ax, marked_ranks)))
    axes.add_legend(energy_ax, entries)


def _draw_values(ax: Axes, values: FloatArray) -> list[Line2D]:
    """Plot `values` on a log axis, or on a linear axis if they are few and a log axis would omit some."""
    is_resolved, is_short = values > axes.NOISE_FLOOR * values.max(), values.shape[1] <= MAX_MARKER_COUNT
    is_linear = is_short and not is_resolved.all()
    plotted_values = values if is_linear else np.where(is_resolved, values, np.nan)
    marker = "o" if np.isfinite(plotted_values).sum(axis=1).max() <= MAX_MARKER_COUNT else ""
    ranks = np.arange(1, values.shape[1] + 1)
    lines = ax.plot(ranks, plotted_values.T, linewidth=1.4, marker=marker, markersize=4)
    if not is_linear:
        ax.set_yscale("log")
        axes.configure_log_axis(ax.yaxis)
    return lines


def _style_lines(lines: list[Line2D], picture: Picture, color_space: ColorSpace) -> list[tuple[str, Line2D]]:
    """Color `lines`, and return legend entries that name their frame and channel in `picture`."""
    frame_count, _, _, band_count = picture.layout.color_shape
    if len(lines) > MAX_LEGEND_LINES:
        for line in lines:
            line.set(color=BLUE, linewidth=0.6, markersize=2, alpha=max(len(lines) ** -0.5, 0.1))
            line.set_rasterized(len(lines) > MAX_VECTOR_LINES)
        counts = [f"{frame_count} frames"] * (frame_count > 1)
        counts += [f"{band_count} {get_band_noun(band_count)}s"] * (band_count > 1)
        return [(" × ".join(counts), Line2D([], [], color=BLUE))]
    is_rgb = frame_count == 1 and list_channel_names(picture, color_space) == list(RGB_COLORS)
    for line, color in zip(lines, RGB_COLORS.values() if is_rgb else CATEGORICAL_COLORS, strict=False):
        line.set_color(color)
    picture = replace(picture, channel_names=tuple(list_channel_names(picture, color_space)))
    indices = np.ndindex(frame_count, band_count)
    names = [format_selection_name(picture, frame, [band]) for frame, band in indices]
    return [(name or "singular values", line) for name, line in zip(names, lines, strict=True)]


def _draw_energy(ax: Axes, energies: FloatArray) -> Line2D:
    (line,) = ax.plot(np.arange(1, len(energies) + 1), energies, "--", color=SECONDARY_COLOR, linewidth=1.4)
    if energies[0] > 1 - axes.NOISE_FLOOR:
        ax.set_ylim(0, 1.02)
    ax.set_ylabel("cumulative energy")
    ax.yaxis.set_major_formatter(_format_percent_tick)
    ax.spines["top"].set_visible(False)
    return line


def _mark_ranks(ax: Axes, ranks: list[int]) -> Line2D:
    """Draw a dotted line at each of `ranks`, labeled above `ax`, and return the legend handle."""
    transform = ax.get_xaxis_transform()
    ax.vlines(ranks, 0, 1, transform=transform, colors=TEXT_COLOR, linestyles=":", linewidth=0.8)
    positions = (ax.transData + ax.transAxes.inverted()).transform([(rank, 1) for rank in ranks])[:, 0]
    previous_position = math.inf
    for rank, position in zip(ranks[::-1], positions[::-1], strict=True):
        if previous_position - position > MIN_LABEL_SPACING:
            font_size = axes.ANNOTATION_FONT_SIZE
            ax.text(rank, 1.01, str(rank), transform=transform, ha="center", va="bottom", fontsize=font_size)
            previous_position = position
    return Line2D([], [], color=TEXT_COLOR, linestyle=":", linewidth=0.8)


def _format_percent_tick(fraction: float, _: object) -> str:
    return f"{100 * fraction:.10g}%"
