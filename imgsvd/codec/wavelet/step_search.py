"""The search for the step of a transform that meets an RMSE, by the secant method on logarithms."""

import math
from collections.abc import Callable
from typing import NamedTuple

from imgsvd.codec.wavelet.analysis import ChunkAnalysis
from imgsvd.codec.wavelet.transform import QuantizedTransform

MAX_TRIALS = 12
KLT_RADIUS = math.log(1.15)  # a KLT's rank and vectors are reused for steps this close to their own
DEFAULT_SLOPE, SLOPE_RANGE = 0.7, (0.03, 3)  # of log error against log step: 1 for fine steps, 0 in noise
MAX_LOG_STEP_CHANGE = math.log(2)
FINE_MIN_BAND_GAIN = 0.002  # bits per coefficient; about the cost of coding a band as all zeros


class _SecantTrial(NamedTuple):
    log_step: float
    log_error_ratio: float


def find_coarsest_transform(
    analysis: ChunkAnalysis,
    kind: int,
    rmse: float,
    measure_error_ratio: Callable[[QuantizedTransform], float],
    min_error_ratio: float,
) -> QuantizedTransform | None:
    """Return the coarsest transform found whose `measure_error_ratio` (error / target) is ≤ 1, or None."""
    # If a step of `rmse` misses the target, a truncated KLT causes the error, and a finer step cannot help.
    finest = math.log(max(analysis.finest_step, rmse))
    log_step = center = max(math.log(analysis.find_step_for_rmse(rmse, kind)), finest)
    coefficients, best = analysis.compute_coefficients(kind, math.exp(log_step)), None
    trials: list[_SecantTrial] = []
    for attempt in range(MAX_TRIALS):
        is_stale_klt = coefficients.vectors is not None and abs(log_step - center) > KLT_RADIUS
        if is_stale_klt and (not best or attempt < 4):
            center = log_step
            coefficients = analysis.compute_coefficients(kind, math.exp(log_step))
            trials = trials[-1:]
        transform = coefficients.quantize_planes(math.exp(log_step), FINE_MIN_BAND_GAIN)
        ratio = measure_error_ratio(transform)
        if ratio <= 1 and (not best or transform.step > best.step):
            best = transform
        is_at_limit = log_step <= finest if ratio > 1 else not transform.coefficients.any()
        if min_error_ratio <= ratio <= 1 or is_at_limit:
            break
        trials.append(_SecantTrial(log_step, math.log(max(ratio, 1e-3))))
        margin_factor = 1 if best else 2 ** max(attempt - 3, 0)
        log_step = max(_choose_next_log_step(trials, math.log(min_error_ratio) / 2 * margin_factor), finest)
    return best


def _choose_next_log_step(trials: list[_SecantTrial], target: float) -> float:
    """Return the secant step from the last of `trials` and the latest across the target, or the previous."""
    *earlier, last = trials
    opposite = [trial for trial in earlier if (trial.log_error_ratio > 0) != (last.log_error_ratio > 0)]
    other = (opposite or earlier or [last])[-1]
    distance = last.log_step - other.log_step
    slope = (last.log_error_ratio - other.log_error_ratio) / distance if distance else DEFAULT_SLOPE
    change = (target - last.log_error_ratio) / min(max(slope, SLOPE_RANGE[0]), SLOPE_RANGE[1])
    return last.log_step + min(max(change, -MAX_LOG_STEP_CHANGE), MAX_LOG_STEP_CHANGE)
