"""The rank slider of an HTML page: its range, and the pixels, frames and bands that it displays."""

import math
from typing import NamedTuple

import matplotlib
import numpy as np

from imgsvd.image.display import select_display_bands
from imgsvd.image.metrics import compute_peak, compute_quality
from imgsvd.image.picture import Picture
from imgsvd.lowrank.decomposition import Decomposition, decompose_picture
from imgsvd.lowrank.sweep import RankSweep, choose_default_ranks, compute_channel_spectra
from imgsvd.report.html.pixels import (
    RESIDUAL_SATURATION,
    ChannelSelection,
    build_profile_table,
    pack_selection,
)
from imgsvd.report.html.positions import ErrorCurve, build_slider_positions, compute_error_curve
from imgsvd.report.labels import find_highest_contrast_frame, format_selection_name
from imgsvd.report.measure import Measurement
from imgsvd.report.thumbnails import RESIDUAL_COLORMAP

# A larger image is subsampled with a stride. Unlike averaging, that shows exactly the library's pixels.
MAX_PIXEL_COUNT, MAX_SIDE = 1280 * 1024, 2560
# For a stack or cube, the page has as many frames or bands as fit in MAX_PIXEL_COUNT, within these limits.
MIN_SELECTION_COUNT, MAX_SELECTION_COUNT = 3, 12
# For explicit ranks, the slider ends at or below the higher rank that these allow, to keep the page small.
MIN_RANK_LIMIT, MAX_VALUE_COUNT = 200, 700_000
# For the default ranks, it continues until DEFAULT_PSNR (dB), or until the subsampled factors of all channels
# have MAX_FACTOR_COUNT values: about 12 MB of the page, and full rank for an RGB image of MAX_PIXEL_COUNT.
DEFAULT_PSNR, MAX_FACTOR_COUNT = 40.0, 8_000_000
RMSE_MARGIN = 0.98  # allows for the solver's tolerance, and for rounding errors that are not uniform


class RankSlider(NamedTuple):
    width: int
    height: int
    position_count: int
    initial_position: int  # 1-based
    step_positions: list[int | None]  # the position of each sweep step, or None if it is beyond the slider
    selection_names: list[str]
    initial_selection: int
    notes: list[str]
    script_data: dict[str, object]


def build_slider(sweep: RankSweep, total_rows: list[Measurement]) -> RankSlider:
    """Return the slider for `sweep`. `total_rows` has the "all" row of each of its steps."""
    picture, max_rank = sweep.picture, max(row.rank for row in total_rows)
    sides = picture.layout.frames_shape[1:3]
    stride = math.ceil(max(math.sqrt(math.prod(sides) / MAX_PIXEL_COUNT), max(sides) / MAX_SIDE))
    height, width = (math.ceil(side / stride) for side in sides)
    initial = ChannelSelection(find_highest_contrast_frame(picture), tuple(select_display_bands(picture)))
    max_count = min(max(MAX_PIXEL_COUNT // (height * width), MIN_SELECTION_COUNT), MAX_SELECTION_COUNT)
    selections = _choose_selections(picture, initial, max_count)
    values_per_rank = len(selections) * len(initial.bands) * (height + width)
    rank_limit = min(max_rank, max(MIN_RANK_LIMIT, MAX_VALUE_COUNT // values_per_rank))
    step_ranks, is_limited = [step.ranks for step in sweep.steps], rank_limit < max_rank
    if [rule.rank for rule in sweep.rules] == choose_default_ranks(picture):
        decomposition, curve, rank_limit, is_limited = _extend_range(sweep, total_rows[-1].psnr, stride)
    else:
        decomposition = sweep.decomposition
        curve = compute_error_curve(sweep, decomposition, rank_limit)
    row_by_ranks = dict(zip(step_ranks, total_rows, strict=True))
    positions = build_slider_positions(decomposition, curve, row_by_ranks, rank_limit)
    position_by_ranks = {position.ranks: number for number, position in enumerate(positions, 1)}
    step_positions = [position_by_ranks.get(ranks) for ranks in step_ranks]
    ranks = np.array([position.ranks for position in positions])
    data = {
        "width": width,
        "height": height,
        "isInteger": picture.dtype.kind != "f",
        "selections": [pack_selection(decomposition, selection, ranks, stride) for selection in selections],
        "positions": [position.readout for position in positions],
        "saturation": RESIDUAL_SATURATION,
        "palette": matplotlib.colormaps[RESIDUAL_COLORMAP](np.arange(256), bytes=True).ravel().tolist(),
        "profile": build_profile_table(picture.icc_profile),
    }
    conditions = {
        f"The images show one pixel of each {stride} × {stride}; the numbers cover all pixels.": stride > 1,
        "The numbers cover the whole image, whichever part is shown.": len(selections) > 1,
        f"The slider stops at rank {rank_limit}, to keep the page small.": is_limited,
    }
    valid_positions = sorted(filter(None, step_positions)) or [len(positions)]
    names = [format_selection_name(picture, *selection) for selection in selections]
    notes = [note for note, applies in conditions.items() if applies]
    return RankSlider(
        width,
        height,
        len(positions),
        valid_positions[len(valid_positions) // 2],
        step_positions,
        names,
        selections.index(initial),
        notes,
        data,
    )


def _extend_range(
    sweep: RankSweep, last_psnr: float, stride: int
) -> tuple[Decomposition, ErrorCurve, int, bool]:
    """Return factors, their curve, the rank that reaches `DEFAULT_PSNR`, and whether a limit lowers it."""
    picture, factors, last_rank = sweep.picture, sweep.decomposition, max(sweep.steps[-1].ranks)
    sides = picture.layout.frames_shape[1:3]
    limit = min(*sides, MAX_FACTOR_COUNT * stride // (len(factors.ranks) * sum(sides)))
    # A second decomposition is not worth its time if the limit would not even double the range.
    if last_psnr >= DEFAULT_PSNR or limit < min(2 * last_rank, *sides):
        curve = compute_error_curve(sweep, factors, last_rank)
        return factors, curve, last_rank, last_psnr < DEFAULT_PSNR and last_rank < min(sides)
    max_rmse = compute_peak(picture) * 10 ** (-DEFAULT_PSNR / 20)
    limit = min(limit, max(_find_sufficient_rank(picture, factors.centered, max_rmse), 2 * last_rank))
    factors = decompose_picture(picture, rank=limit, center=factors.centered, solver=sweep.solver)
    curve, correction = compute_error_curve(sweep, factors, limit), 1.0
    for rank in range(last_rank + 1, limit + 1):
        if (estimate := curve.compute_rmse([rank] * len(curve.norms))) * correction <= max_rmse:
            if (rmse := compute_quality(picture, factors.truncate(rank=rank).to_picture()).rmse) <= max_rmse:
                return factors, curve, rank, False
            correction = rmse / (estimate or rmse)
    return factors, curve, limit, limit < min(sides)


def _find_sufficient_rank(picture: Picture, center: bool, max_rmse: float) -> int:
    """Return a rank that reaches `max_rmse`, from the singular values, which are cheaper than the vectors."""
    values = np.asarray(np.hypot.reduce(compute_channel_spectra(picture, center), axis=0))
    sample_count = picture.color.size if (mask := picture.evaluation_mask) is None else int(mask.sum())
    rmses = np.hypot.accumulate(values[::-1]) / math.sqrt(sample_count)
    rounding_rmse = 0 if picture.dtype.kind == "f" else 12**-0.5
    return int(np.count_nonzero(np.hypot(rmses, rounding_rmse) > RMSE_MARGIN * max_rmse))


def _choose_selections(picture: Picture, initial: ChannelSelection, max_count: int) -> list[ChannelSelection]:
    """Return `initial` and about `max_count` other selections, evenly spaced over the frames and bands."""
    frame_count, _, _, band_count = picture.layout.color_shape
    groups = [initial.bands]
    if len(initial.bands) < band_count:
        groups = [
            (band,)
            for band in _sample_indices(band_count, max_count // min(frame_count, MIN_SELECTION_COUNT))
        ]
    frames = _sample_indices(frame_count, max_count // len(groups))
    return sorted({initial, *(ChannelSelection(frame, group) for frame in frames for group in groups)})


def _sample_indices(length: int, max_count: int) -> list[int]:
    return sorted({round(index) for index in np.linspace(0, length - 1, max_count)})
