"""The range of an image's samples without isolated extremes, such as hot and dead pixels.

The outermost samples at either end are isolated if the gap between them and the other samples is wider than
the range of those others. A long tail of real signal has no such gap.
"""

from collections.abc import Iterable

import numpy as np

from imgsvd.utils.arrays import Array, BoolArray, Float64Array
from imgsvd.utils.blocks import iter_row_blocks

# At each end at most 1 sample in SAMPLES_PER_OUTLIER is isolated, or 1 of MIN_SAMPLE_COUNT or more.
SAMPLES_PER_OUTLIER, MIN_SAMPLE_COUNT = 1000, 100
MAX_TAIL_LENGTH = 10**6  # bounds the memory for a streamed stack


def compute_sample_range(frames: Array, mask: BoolArray | None = None) -> tuple[float, float]:
    """Return the minimum and maximum of `frames` (F, H, W, C) within `mask`, without isolated extremes."""
    return compute_streamed_range([(frames, mask)], frames.size)


def compute_streamed_range(
    blocks: Iterable[tuple[Array, BoolArray | None]], size: int
) -> tuple[float, float]:
    """Like `compute_sample_range`, for `size` samples that arrive as pairs of frames and their mask."""
    tail_length = min(size // SAMPLES_PER_OUTLIER, MAX_TAIL_LENGTH) + 2
    extremes, sample_count = np.zeros(0), 0  # the smallest and the largest `tail_length`, sorted
    for frames, mask in blocks:
        for samples in _iter_valid_samples(frames, mask):
            sample_count += len(samples)
            samples = _select_tail_candidates(samples, tail_length)
            if len(extremes) == 2 * tail_length:
                samples = samples[(samples < extremes[tail_length - 1]) | (samples > extremes[tail_length])]
            if len(samples):
                extremes = np.sort(np.concatenate([extremes.astype(samples.dtype), samples]))
                if len(extremes) > 2 * tail_length:
                    extremes = np.concatenate([extremes[:tail_length], extremes[-tail_length:]])
    if not sample_count:
        return 0.0, 0.0
    max_outlier_count = min(sample_count // SAMPLES_PER_OUTLIER, MAX_TAIL_LENGTH)
    candidate_count = 1 + max(max_outlier_count, sample_count >= MIN_SAMPLE_COUNT)
    lows = extremes[:candidate_count][::-1].astype(np.float64)
    highs = extremes[-candidate_count:].astype(np.float64)
    return -_find_value_before_gap(-lows, -highs[0]), _find_value_before_gap(highs, lows[0])


def _select_tail_candidates(samples: Array, tail_length: int) -> Array:
    """Return a few samples whose smallest and largest `tail_length` are those of `samples`, without sorting.

    The k-th smallest of the minima of disjoint groups is an upper bound for the k smallest samples.
    """
    if len(samples) < 16 * tail_length:
        return samples
    group_count = 4 * tail_length
    groups = samples[: len(samples) // group_count * group_count].reshape(-1, group_count)
    low = np.partition(groups.min(axis=0), tail_length - 1)[tail_length - 1]
    high = np.partition(groups.max(axis=0), -tail_length)[-tail_length]
    outer = samples.take(np.flatnonzero((samples < low) | (samples > high)))
    return np.concatenate([outer, np.repeat([low, high], tail_length)])


def _iter_valid_samples(frames: Array, mask: BoolArray | None) -> Iterable[Array]:
    for block in iter_row_blocks(frames.shape, 4 * MAX_TAIL_LENGTH):
        for rows in iter_row_blocks(frames[block].swapaxes(0, 1).shape, 4 * MAX_TAIL_LENGTH):
            samples = frames[block, rows]
            yield samples.ravel("K") if mask is None else samples[mask[block, rows]]


def _find_value_before_gap(tail: Float64Array, other_end: float) -> float:
    """Return the last value of the ascending `tail` before a gap wider than its distance from `other_end`."""
    with np.errstate(over="ignore"):
        spans = tail[:-1] - other_end
        gaps = np.flatnonzero((np.diff(tail) > spans) & (spans > 0))
    return float(tail[gaps[0] if len(gaps) else -1])
