"""Detection of samples far outside the range of the others: undeclared fill values, hot pixels, cosmic rays.

A transform spreads each over many coefficients, or cannot represent their range, so they are stored exactly.
"""

import numpy as np

from imgsvd.image.sample_range import compute_sample_range
from imgsvd.image.samples import cast_samples, merge_masks, select_valid_samples
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, BoolArray

MIN_DISTANCE = 8  # of an isolated extreme from the other samples, in units of their range
PROBE_SAMPLES, EXTREME_TAIL, SPIKE_TAIL = 2048, 100, 20  # 1 in this many at each end may be an outlier
MIN_SPIKE_DISTANCE = 3  # from the rest of the probe, in units of its range: 11 deviations of Gaussian noise
MIN_RANGE_TO_TOLERANCE = 6  # a spike within 18 times the allowed error is cheaper to code than to store


def find_outliers(samples: Array, missing: BoolArray | None, tolerance: float = np.inf) -> BoolArray | None:
    """Return the mask of the outliers in `samples` (F, H, W, C), or None if there are none.

    They are isolated extremes, and spikes that far exceed `tolerance`, the error that the target allows.
    """
    if samples.itemsize == 1 or not (valid := select_valid_samples(samples, missing)).size:
        return None
    minimum, maximum, dtype = valid.min(), valid.max(), valid.dtype if valid.itemsize < 8 else np.dtype(float)
    probe = valid.flat[sample_indices(valid.size, PROBE_SAMPLES)]
    probe = np.sort(probe[(minimum < probe) & (probe < maximum)].astype(np.float64))

    def find_distant_samples(low: float, high: float, factor: float, min_range: float) -> BoolArray | None:
        distance = factor * max(high - low, min_range)
        low, high = cast_samples(np.array([low - distance, high + distance]), dtype)
        if low <= minimum and maximum <= high:
            return None
        is_distant: BoolArray = (samples < low) | (samples > high)
        return is_distant if missing is None else is_distant & ~missing

    spikes: BoolArray | None = None
    tail = len(probe) // SPIKE_TAIL + 1
    if len(probe) > 2 * tail and (low := float(probe[tail])) < (high := float(probe[-1 - tail])):
        spikes = find_distant_samples(low, high, MIN_SPIKE_DISTANCE, MIN_RANGE_TO_TOLERANCE * tolerance)
        spikes = spikes if spikes is not None and _are_spikes(samples, spikes, low / 2 + high / 2) else None
        tail = len(probe) // EXTREME_TAIL + 1
        if find_distant_samples(float(probe[tail]), float(probe[-1 - tail]), MIN_DISTANCE, 0) is None:
            return spikes
    # The minimum and the maximum may be fill values, which occur any number of times.
    is_inner = (minimum < samples) & (samples < maximum)
    low, high = compute_sample_range(samples, is_inner if missing is None else is_inner & ~missing)
    extremes = None if low == high else find_distant_samples(low, high, MIN_DISTANCE, 0)
    return spikes if extremes is None else merge_masks(spikes, extremes)


def _are_spikes(samples: Array, mask: BoolArray, center: float) -> bool:
    """Return whether most `samples` in `mask` differ from their neighbors by half their distance to `center`.

    A transform codes smooth peaks and lines in fewer bits, so this must hold along both rows and columns.
    """
    indices = np.flatnonzero(mask)
    frames, rows, columns, channels = np.unravel_index(indices[sample_indices(len(indices))], mask.shape)
    values = samples[frames, rows, columns, channels].astype(np.float64)
    neighbors = samples[frames, rows - 1, columns, channels], samples[frames, rows, columns - 1, channels]
    with np.errstate(over="ignore", invalid="ignore"):  # a missing neighbor may have any value
        is_smooth = 2 * np.abs(values - np.array(neighbors)) < np.abs(values - center)
    return bool(is_smooth[np.array(mask.shape[1:3]) > 1].any(axis=0).mean() < 1 / 2)
