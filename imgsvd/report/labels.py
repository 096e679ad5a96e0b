"""Labels for an image, its frames, channels and ranks, and the choice of the frame to display."""

import math
from collections.abc import Sequence

import numpy as np

from imgsvd.image.display import select_display_bands
from imgsvd.image.layout import MAX_COLOR_CHANNELS, Layout
from imgsvd.image.metrics import compute_errors, compute_peak
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.tolerance import estimate_rounding_error
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.rules import ChannelRankRule
from imgsvd.lowrank.sweep import RankSweep, compute_total_energy_fraction, list_channel_names
from imgsvd.report.source import ImageSource
from imgsvd.report.text import EXACT_PSNR, ROUNDING_TOLERANCE, format_bytes, format_number, format_percentage

CENTERED_NOTE = "Column means are removed first: energy and errors concern the centered matrix."
YCBCR_NOTE = "Ranks, energy and bounds concern Y, Cb and Cr; the PSNR is that of the RGB pixels."
# The display names of the two .isvd methods that reports compare, shared by tables, legends and captions.
RANK_METHOD, PATCH_METHOD = "rank method", "patch method"
FILE_PSNR_TOLERANCE = 0.15  # dB; quantizing the factors normally costs at most 0.1
CONTRAST_SAMPLE_SIDE = 128  # pixels; subsampling a frame's longer side to this suffices to estimate contrast


def find_highest_contrast_frame(picture: Picture) -> int:
    """Return the index of the frame of `picture` whose displayed bands have the most absolute deviation."""
    color = picture.color
    if len(color) == 1:
        return 0
    stride, mask = math.ceil(max(color.shape[1:3]) / CONTRAST_SAMPLE_SIDE), picture.evaluation_mask
    region = np.s_[::stride, ::stride, select_display_bands(picture)]

    def compute_contrast(frame: int) -> float:
        values = color[frame][region] if mask is None else color[frame][region][mask[frame][region]]
        scaled = np.divide(values, 2 * max(values.size, 1), dtype=np.float64)  # so that sums cannot overflow
        return float(np.abs(scaled - scaled.sum() / max(values.size, 1)).sum())

    return max(range(len(color)), key=compute_contrast)


def format_frame_name(picture: Picture, frame: int) -> str:
    """Return the index of `frame` on each axis in ImageJ's terms: "frame 7" or "frame 3, slice 1"."""
    layout = picture.layout
    nouns = {"T": "frame", "Z": "slice", "F": "page" if "T" in layout.axes else "frame"}
    indices = np.unravel_index(frame, [layout.get_length(axis) for axis in layout.frame_axes])
    return ", ".join(f"{nouns[axis]} {index}" for axis, index in zip(layout.frame_axes, indices, strict=True))


def format_selection_name(picture: Picture, frame: int, bands: Sequence[int]) -> str:
    """Name `bands` of `frame`, as in "G" or "slice 2, band 40". Return "" if they are all of `picture`."""
    frame_count, _, _, band_count = picture.layout.color_shape
    parts = [format_frame_name(picture, frame)] if frame_count > 1 else []
    if len(bands) < band_count:
        name = list_channel_names(picture)[bands[0]]
        parts.append(f"{get_band_noun(band_count)} {name}" if name.isdecimal() else name)
    return ", ".join(parts)


def get_band_noun(band_count: int) -> str:
    """Return "band" if `band_count` is that of a spectral cube, and "channel" otherwise."""
    return "band" if band_count > MAX_COLOR_CHANNELS else "channel"


def format_ranks(ranks: Sequence[int]) -> str:
    """Format per-channel `ranks` as "rank 20" if equal, else as "ranks 12, 15, 17" or "ranks 3–9"."""
    if min(ranks) == max(ranks):
        return f"rank {ranks[0]}"
    return "ranks " + (", ".join(map(str, ranks)) if len(ranks) <= 3 else f"{min(ranks)}–{max(ranks)}")


def describe_image(picture: Picture | Stream | Layout) -> list[str]:
    """Return short labels for `picture`, such as "600 × 400", "8-bit RGB" and, for a stack, "12 frames"."""
    layout = picture if isinstance(picture, Layout) else picture.layout
    frame_count, height, width, band_count = layout.color_shape
    depth = f"{8 * layout.dtype.itemsize}-bit" if layout.dtype.kind == "u" else layout.dtype.name
    if isinstance(picture, Picture):
        is_rgb = list_channel_names(picture) == ["R", "G", "B"]
    else:
        is_rgb = band_count == 3 and layout.axes.endswith("C")
    if band_count == 1:
        pixel_format = f"{depth} gray{'+alpha' * layout.has_alpha}"
    elif is_rgb:
        pixel_format = f"{depth} RGB{'A' * layout.has_alpha}"
    else:
        pixel_format = f"{band_count} {get_band_noun(band_count)}s{'+alpha' * layout.has_alpha}, {depth}"
    lengths = [f"{layout.get_length(axis)} {axis}" for axis in layout.frame_axes]
    stack_label = f"{frame_count} frames" + (f" ({' × '.join(lengths)})" if len(lengths) > 1 else "")
    return [f"{width} × {height}", pixel_format] + ([stack_label] if frame_count > 1 else [])


def describe_source(source: ImageSource) -> list[str]:
    """Return the `describe_image` labels of `source`, its peak if over 8 bits, and its file size if any."""
    labels = describe_image(source.picture)
    if source.picture.dtype.itemsize > 1:
        labels.append(f"peak {format_number(compute_peak(source.picture))}")
    return labels if source.file_size is None else [*labels, format_bytes(source.file_size)]


def format_rank_rule(rule: RankRule) -> str:
    """Format `rule` as "rank 20", "auto rank", "energy ≥ 95%" or "relative error ≤ 5%"."""
    if rule.energy is not None:
        return f"energy ≥ {100 * rule.energy:.12g}%"
    if rule.relative_error is not None:
        return f"relative error ≤ {100 * rule.relative_error:.12g}%"
    if isinstance(rule, ChannelRankRule):
        return format_ranks(rule.channel_ranks)
    return "auto rank" if rule.is_auto else f"rank {rule.rank}"


def has_residual(step: Decomposition) -> bool:
    """Return whether the float approximation `step` differs from its image by more than rounding error."""
    picture = step.source
    if min(step.ranks) == min(picture.layout.frames_shape[1:3]):
        return False
    if min(step.energies) < 1 - ROUNDING_TOLERANCE:
        return True
    approximation = picture.layout.without_alpha().to_frames(step.approximation())
    max_error = compute_errors(picture.color, approximation, picture.evaluation_mask).max_error
    return max_error > estimate_rounding_error(picture.color.shape[1:3], float(np.abs(approximation).max()))


def list_step_labels(step: Decomposition, rule: RankRule, is_inexact: bool) -> list[str]:
    """Return the labels of `step`: its `rule` unless that is a fixed rank, its ranks, and its energy."""
    is_full = min(step.ranks) == min(step.source.layout.frames_shape[1:3])
    energy = compute_total_energy_fraction(step) if is_inexact else 1
    # With fewer digits than the requested energy, the rounded-down label could be below it.
    digit_count = max(len(f"{100 * (rule.min_energy or 0):.12g}".partition(".")[2]), 1)
    names = [format_rank_rule(rule)] * (rule.rank is None) + [format_ranks(step.ranks) + " (full)" * is_full]
    return [*names, f"{format_percentage(energy, digit_count, has_residual=is_inexact)} energy"]


def format_file_size(size: int, file_psnr: float, tile_psnr: float) -> str:
    """Format `size`, with the quality of the decoded file if that differs from the tile's."""
    if math.isclose(min(file_psnr, EXACT_PSNR), min(tile_psnr, EXACT_PSNR), abs_tol=FILE_PSNR_TOLERANCE):
        return format_bytes(size)
    if max(file_psnr, tile_psnr) > EXACT_PSNR:
        return f"{format_bytes(size)}, {'lossless' if file_psnr == math.inf else 'lossy'}"
    return f"{format_bytes(size)} at {file_psnr:.1f} dB"


def get_sample_unit(picture: Picture) -> str:
    """Return the name of the unit in which the errors of `picture` are reported."""
    return "8-bit levels" if picture.dtype.itemsize == 1 else "sample values"


def format_display_range(low: float, high: float) -> str:
    """Format the display range with enough digits to distinguish `low` from `high`."""
    limits = [format_number(limit) for limit in (low, high)]
    if high - low < max(abs(low), abs(high)) / 100:
        limits = [f"{limit:,.15g}" for limit in (low, high)]
    return "from {} (black) to {} (white)".format(*limits)


def list_sweep_notes(sweep: RankSweep) -> list[str]:
    """Return notes on the measurements of `sweep`: centering, color space, clamped ranks."""
    max_rank = min(sweep.picture.layout.frames_shape[1:3])
    is_clamped = any((rule.rank or 0) > max_rank for rule in sweep.rules)
    notes = [CENTERED_NOTE] * sweep.decomposition.centered
    notes += [YCBCR_NOTE] * (sweep.decomposition.color_space == "ycbcr")
    return notes + ["A rank above the shorter side is lowered to it."] * is_clamped
