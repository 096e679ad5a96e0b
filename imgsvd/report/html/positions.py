"""The positions of the rank slider, with the energy, PSNR and file size at each."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from imgsvd.codec.chunk_encoder import SUFFICIENT_DB, SUFFICIENT_DB_8_BIT
from imgsvd.codec.lossless import might_fit
from imgsvd.image import metrics
from imgsvd.image.metrics import compute_errors
from imgsvd.image.samples import cast_samples
from imgsvd.linalg.factors import SVD
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.rules import ChannelRankRule
from imgsvd.lowrank.sweep import RankSweep, compute_total_energy_fraction, count_stored_values
from imgsvd.report.comparison import choose_comparison
from imgsvd.report.labels import format_ranks, has_residual
from imgsvd.report.measure import Measurement, is_estimate
from imgsvd.report.text import ESTIMATE_PREFIX, format_bytes, format_decibels, format_percentage, is_exact
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, FloatArray, IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# Work is samples × ranks. Up to MAX_EXACT_WORK (about a second), every pixel is reconstructed at every rank.
# Above it, only a lattice of pixels is, which estimates the PSNR of a photograph to about 0.03 dB.
MAX_EXACT_WORK, LATTICE_WORK = 2.5e8, 1e7
MIN_LATTICE_SIDE = 24  # pixels along the lattice's shorter side, regardless of the frame count
# The size model is calibrated at ranks that differ by at most this factor.
MAX_KNOT_RATIO = 2.5
# With the encoder's step, term k has a signal-to-noise ratio of about SNR_FACTOR · rank · σₖ² / ‖error‖².
SNR_FACTOR = 8


class ErrorCurve(NamedTuple):
    """The error norm of each channel at ranks 1, 2, …, over `sample_count` samples in all channels."""

    norms: list[Float64Array]
    sample_count: int
    is_estimate: bool

    def compute_rmse(self, ranks: Sequence[int]) -> float:
        norms = (curve[rank - 1] for curve, rank in zip(self.norms, ranks, strict=True))
        return math.hypot(*norms) / math.sqrt(self.sample_count)


def compute_error_curve(sweep: RankSweep, decomposition: Decomposition, max_rank: int) -> ErrorCurve:
    """Return the error of the rounded and clipped pixels of `decomposition` at each rank up to `max_rank`.

    For a large image this is a ratio estimate: the spectrum gives the error before rounding, and a lattice of
    pixels gives the factor by which rounding, clipping and transparency change it. The spectrum is that of
    `sweep`, continued with the singular values of `decomposition`.
    """
    color, mask = sweep.picture.color, sweep.picture.evaluation_mask
    factors = decomposition.factors
    stride, spectra = _choose_lattice_stride(color.shape, max_rank), sweep.leading_spectra

    def compute_channel_norms(index: int) -> Float64Array:
        frame, band = divmod(index, color.shape[-1])
        (u, s, vt), lattice = factors[index], np.s_[frame, ::stride, ::stride, band]
        svd = SVD(u[::stride, :max_rank], s[:max_rank], vt[:max_rank, ::stride])
        means = decomposition.means[index][::stride]
        rounded = _compute_error_norms(color[lattice], svd, means, None if mask is None else mask[lattice])
        if stride == 1:
            return rounded
        unrounded = _compute_error_norms(color[lattice].astype(np.float64), svd, means, None)
        tails = spectra[index].tail_norms[: len(svd.s) + 1]  # the bounds from rank 0, as far as known
        fractions = np.cumsum((svd.s[len(tails) - 1 :] / (tails[-1] or math.inf)) ** 2)
        bounds = np.append(tails[1:], tails[-1] * np.sqrt(np.maximum(1 - fractions, 0)))
        ratios = np.divide(rounded, unrounded, out=np.ones_like(bounds), where=unrounded > 0)
        return np.asarray(bounds * ratios)

    norms = map_threaded(compute_channel_norms, range(len(factors)), color[0, ..., 0].size, "slider")
    return ErrorCurve(norms, color.size if mask is None else int(np.count_nonzero(mask)), stride > 1)


def _choose_lattice_stride(shape: tuple[int, ...], max_rank: int) -> int:
    """Return a stride for an image of `shape`. It is odd, to sample every offset within a JPEG block."""
    if (work := math.prod(shape) * max_rank) <= MAX_EXACT_WORK:
        return 1
    return min(math.ceil(math.sqrt(work / LATTICE_WORK)), min(shape[1:3]) // MIN_LATTICE_SIDE) | 1


def _compute_error_norms(matrix: Array, svd: SVD, means: FloatArray, mask: BoolArray | None) -> Float64Array:
    """Return the error norm of each partial sum of `svd`, cast to the dtype of the (H, W) `matrix`."""
    norms, scaled_vt = np.zeros(len(svd.s)), svd.vt * svd.s[:, np.newaxis]
    to_4d = np.s_[np.newaxis, ..., np.newaxis]
    for rows in iter_row_blocks(matrix.shape):
        block = np.ascontiguousarray(matrix[rows])[to_4d]
        block_mask = None if mask is None else mask[rows][to_4d]
        partial_sum = np.zeros(matrix[rows].shape) + means
        for term, (u, v) in enumerate(zip(svd.u[rows].T, scaled_vt, strict=True)):
            partial_sum += np.multiply.outer(u, v)
            errors = compute_errors(block, cast_samples(partial_sum, matrix.dtype)[to_4d], block_mask)
            norms[term] = math.hypot(norms[term], errors.norm)
    return norms


class SliderPosition(NamedTuple):
    ranks: tuple[int, ...]
    readout: dict[str, str]


def build_slider_positions(
    decomposition: Decomposition,
    curve: ErrorCurve,
    row_by_ranks: Mapping[tuple[int, ...], Measurement],
    max_rank: int,
) -> list[SliderPosition]:
    """Return a position for each rank up to `max_rank`, and for each key of `row_by_ranks` within it.

    `row_by_ranks` has the "all" row of each tuple of channel ranks that is already measured.
    """
    peak = next(iter(row_by_ranks.values())).peak
    truncations = [decomposition.truncate(rank=rank) for rank in range(1, max_rank + 1)]
    truncations += [decomposition.apply_rule(ChannelRankRule(ranks)) for ranks in row_by_ranks]
    step_by_ranks = {step.ranks: step for step in truncations if max(step.ranks) <= max_rank}
    steps = sorted(step_by_ranks.values(), key=lambda step: sum(step.ranks))
    positions = []
    rows = [row_by_ranks.get(step.ranks) for step in steps]
    for step, row, size in zip(steps, rows, estimate_sizes(steps, rows, curve), strict=True):
        psnr = row.psnr if row else metrics.compute_psnr(curve.compute_rmse(step.ranks), peak)
        is_measured = row is not None or not curve.is_estimate
        is_inexact = not is_exact(psnr) or has_residual(step)
        label = format_decibels(psnr, 1 + is_measured, has_residual=is_inexact)
        readout = {
            "title": format_ranks(step.ranks).capitalize(),
            "energy": format_percentage(compute_total_energy_fraction(step), has_residual=is_inexact),
            "psnr": label if is_measured else ESTIMATE_PREFIX + label,
            "size": ESTIMATE_PREFIX * (not row or is_estimate(row, "isvd_bytes")) + format_bytes(size),
            "numbers": f"{sum(count_stored_values(step)):,}",
        }
        positions.append(SliderPosition(step.ranks, readout))
    return positions


def estimate_sizes(
    steps: Sequence[Decomposition], rows: Sequence[Measurement | None], curve: ErrorCurve
) -> list[int]:
    """Return the .isvd size of each of `steps`: that of its row, or else an estimate.

    The estimate is a rate model, scaled to the sizes at a few knots and limited to the lossless size.
    """
    picture, counts = steps[0].source, np.array([sum(step.ranks) for step in steps])
    is_sampled = any(row and is_estimate(row, "isvd_bytes") for row in rows)
    comparison = choose_comparison(picture, compare=is_sampled, estimate=True)
    rmses = [curve.compute_rmse(step.ranks) for step in steps]
    sizes = {index: row.isvd_bytes or 0 for index, row in enumerate(rows) if row}
    lossless_rows = (index for index, row in enumerate(rows) if row and row.psnr < math.inf == row.isvd_psnr)
    full_rank_count = min(picture.frames.shape[1:3]) * len(steps[0].ranks)
    end = next(lossless_rows, int(np.searchsorted(counts, full_rank_count)))  # later files are lossless
    knots = {index: size for index, size in sizes.items() if index < end}
    missing = _choose_knots(counts[:end], set(knots))
    estimates = map_threaded(
        lambda index: comparison.estimate_lossy_size(steps[index], rmses[index]), missing, picture.pixels.size
    )
    result = np.full(len(steps), math.inf)
    if knots := dict(sorted([*knots.items(), *zip(missing, estimates, strict=True)])):
        sufficient_db = SUFFICIENT_DB_8_BIT if picture.dtype.itemsize == 1 else SUFFICIENT_DB
        floored_rmses = np.maximum(rmses[:end], comparison.peak * 10 ** (-sufficient_db / 20))
        rates = np.array(list(map(_compute_rate, steps[:end], floored_rmses, strict=True)))
        scales = np.log(np.divide(list(knots.values()), rates[list(knots)]))
        result[:end] = rates * np.exp(np.interp(np.log(counts[:end]), np.log(counts[list(knots)]), scales))
    if end < len(steps) or might_fit(picture.frames, int(result.max())):
        result = np.minimum(result, sizes.get(end) or comparison.lossless_size)
    return [sizes.get(index, round(size)) for index, size in enumerate(result.tolist())]


def _choose_knots(counts: IntArray, known: set[int]) -> list[int]:
    """Return the indices to add to `known` to cover both ends of `counts`, in steps of `MAX_KNOT_RATIO`."""
    knots = set(known)
    for index in range(len(counts)):
        previous = counts[max((knot for knot in knots if knot <= index), default=0)]
        if index in {0, len(counts) - 1} or counts[index + 1] > previous * MAX_KNOT_RATIO:
            knots.add(index)
    return sorted(knots - known)


def _compute_rate(step: Decomposition, rmse: float) -> float:
    """Return a value proportional to the bits of the terms of `step`, as Gaussian sources: Σ log(1 + SNR)."""
    values = np.concatenate([svd.s for svd in step.factors]) / (rmse or math.inf)
    return 1 + float(np.log1p(SNR_FACTOR * len(values) / step.source.color.size * values**2).sum())
