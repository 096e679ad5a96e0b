"""The search for the quantization step that just meets a target RMSE or size.

A rate–distortion model predicts the error and the size at any step. The analysis and each trial correct that
prediction, so the first or second trial is usually accepted. Further trials narrow a bracket.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from imgsvd.codec.constants import MAX_STEP_CODE, STEP_CODES_PER_OCTAVE
from imgsvd.codec.dct import bitstream, synthesis
from imgsvd.codec.dct.analysis import GroupAnalysis
from imgsvd.codec.dct.klt import ChannelKLT, RateDistortionModel
from imgsvd.codec.dct.model import DCTModel, decode_step, iter_channel_groups, transpose_if_wide
from imgsvd.utils.arrays import Array

MAX_ANALYSES, MAX_TRIALS = 6, 8  # the trial limit applies to each analysis
# An analysis is reused for codes this close to its own, which costs at most about 2% in size.
ANALYSIS_RADIUS = STEP_CODES_PER_OCTAVE * 2 // 3

# Refined coefficients respond less to a small change of step than predicted, so a correction is enlarged by
# the fraction OVERSHOOT of itself, but by at most the fraction MAX_OVERSHOOT of the value.
OVERSHOOT, MAX_OVERSHOOT = 0.65, 0.009

# In octaves relative to the sample range: the coarsest step, the finest, and the finest for float32.
COARSEST_OCTAVE, FINEST_OCTAVE, FINEST_FLOAT32_OCTAVE = 6, -40, -11
FINEST_RELATIVE_OCTAVE = -42  # relative to the largest sample, so that a mean fits a stored integer
FINEST_INTEGER_OCTAVE = -2  # a step of ¼ reconstructs integers exactly


def encode_to_rmse(
    samples: Array, rmse: float, measure_rmse: Callable[[Array], float], valid_fraction: float = 1.0
) -> tuple[bytes, Array] | None:
    """Return the smallest payload found within `rmse` and its decoded samples, or None.

    `measure_rmse` measures decoded samples, over the fraction `valid_fraction` of them.
    """
    model, actual_rmse, decoded = _ErrorSearch(samples, rmse, measure_rmse, valid_fraction).find_model()
    return (bitstream.write_model(model, samples.shape), decoded) if actual_rmse <= rmse else None


def encode_to_size(samples: Array, size: int) -> tuple[bytes, Array]:
    """Return the best payload found within `size` bytes (else the smallest) and its decoded samples."""
    model, _, data = _SizeSearch(samples, max(size, 1)).find_model()
    return data, synthesis.synthesize_samples(model, samples.shape, samples.dtype)


def estimate_payload_sizes(samples: Array, rmses: Sequence[float]) -> list[int]:
    """Return the `encode_to_rmse` payload size for each of `rmses`, from the rate–distortion model."""
    search = _ErrorSearch(samples, 0, lambda _: 0, 1.0)
    steps = (decode_step(search.solve_code(rmse)) / search.scale for rmse in rmses)
    return [round(search.rate_distortion.predict_size(step)) for step in steps]


def estimate_rmses(samples: Array, steps: Iterable[float]) -> list[float]:
    """Return the RMSE at each of the quantization `steps`, from the rate–distortion model."""
    search = _ErrorSearch(samples, 0, lambda _: 0, 1.0)
    return [search.scale * search.rate_distortion.predict_rmse(step / search.scale) for step in steps]


class _StepTrial(NamedTuple):
    code: int
    value: float


class _StepSearch[Outcome](ABC):
    """Finds a step code whose value is just within `limit`. Values grow away from the safest code."""

    MIN_RATIO: float  # a value from this fraction of the limit up to the limit is accepted
    FINE_IS_SAFE: bool

    def __init__(self, samples: Array, limit: float) -> None:
        self.samples, self._limit, self._target = samples, limit, limit * ((1 + self.MIN_RATIO) / 2)
        span, finest = _compute_octave_limits(samples)
        ends = _encode_octave(finest), _encode_octave(max(span + COARSEST_OCTAVE, finest))
        self._safest_code, self._farthest_code = ends if self.FINE_IS_SAFE else ends[::-1]
        self._finest_float32_code = _encode_octave(span + FINEST_FLOAT32_OCTAVE)
        self.scale = decode_step(_encode_octave(span))
        coded, self._transposed = transpose_if_wide(samples)
        self._groups = list(iter_channel_groups(coded.shape))
        self._klts = [ChannelKLT(coded[channels], self.scale) for channels in self._groups]
        self.rate_distortion = RateDistortionModel(self._klts)
        self.analyses: list[GroupAnalysis] = []
        self._trials: list[_StepTrial] = []
        self._best: tuple[DCTModel, float, Outcome] | None = None

    @abstractmethod
    def predict_value(self, code: int) -> float:
        """Return the predicted value at `code`, up to a factor that varies slowly with the code."""

    @abstractmethod
    def estimate_value(self, code: int) -> float:
        """Return the analyses' estimate of the value. `code` is that of their last analysis or refinement."""

    @abstractmethod
    def measure_model(self, model: DCTModel) -> tuple[float, Outcome]:
        """Return the exact value of `model`, and the result that it was measured on."""

    def find_model(self) -> tuple[DCTModel, float, Outcome]:
        """Return the model closest to the limit from below, or else the safest, with its `measure_model`."""
        initial_step = decode_step(self.solve_code(self._target)) / self.scale
        for klt in self._klts:
            klt.select_vectors(initial_step)
        self.rate_distortion = RateDistortionModel(self._klts)
        center = self.solve_code(self._target)
        low = min(self._safest_code, self._farthest_code) - 1
        high = max(self._safest_code, self._farthest_code) + 1
        for attempt in range(MAX_ANALYSES):
            is_last = attempt == MAX_ANALYSES - 1
            next_center = self._search_near(center, is_first=attempt == 0, is_last=is_last)
            if next_center is None:
                break
            low, high = (center, high) if next_center > center else (low, center)
            center = next_center if low < next_center < high else (low + high) // 2
        if self._best is None:
            self._analyze_groups(self._safest_code)
            model = self.build_model(self._safest_code)
            return model, *self.measure_model(model)
        return self._best

    def build_model(self, code: int) -> DCTModel:
        groups = [analysis.quantize_group(decode_step(code)) for analysis in self.analyses]
        return DCTModel(code, self._uses_float64, groups, transposed=self._transposed)

    def _search_near(self, center: int, *, is_first: bool, is_last: bool) -> int | None:
        """Analyze at `center` and try the codes near it. Return the next code to analyze at, if any."""
        self._analyze_groups(center)
        code = self._correct_code(_StepTrial(center, self.estimate_value(center)), gain=1)
        if is_first and abs(code - center) > ANALYSIS_RADIUS:
            return code
        code = _clip_code(code, center - ANALYSIS_RADIUS, center + ANALYSIS_RADIUS) if is_first else center
        for analysis in self.analyses:
            analysis.refine_coefficients(decode_step(code))
        if is_first:
            code = self._correct_code(_StepTrial(code, self.estimate_value(code)))
            code = _clip_code(code, center - ANALYSIS_RADIUS, center + ANALYSIS_RADIUS)
        for _ in range(MAX_TRIALS):
            if self.MIN_RATIO * self._limit <= self._run_trial(code) <= self._limit:
                return None
            code = self._choose_next_code()
            if any(trial.code == code for trial in self._trials):
                break
            if abs(code - center) > ANALYSIS_RADIUS * 5 // 4 and not is_last:
                return code
        # The value is discontinuous across the limit; another analysis has different discontinuities.
        return None if code in (self._safest_code, self._farthest_code) or code == center else code

    def _analyze_groups(self, code: int) -> None:
        is_wide = self.samples.dtype.kind != "f" and self.samples.itemsize > 2  # float32 may be off by one
        self._uses_float64 = is_wide or code < self._finest_float32_code
        self.analyses.clear()
        self._trials.clear()
        for klt, channels in zip(self._klts, self._groups, strict=True):
            self.analyses.append(GroupAnalysis(klt, channels, decode_step(code), self._uses_float64))

    def _run_trial(self, code: int) -> float:
        model = self.build_model(code)
        value, outcome = self.measure_model(model)
        self._trials.append(_StepTrial(code, value))
        if value <= self._limit and (self._best is None or value >= self._best[1]):
            self._best = model, value, outcome
        return value

    def _choose_next_code(self) -> int:
        """Return the next code, interpolated between the latest trials around the limit or extrapolated."""
        last, earlier = self._trials[-1], self._trials[-2::-1]
        for index, other in enumerate(earlier):
            if (other.value <= self._limit) != (last.value <= self._limit):
                fraction = (self._target - last.value) / (other.value - last.value) if index < 2 else 0.5
                low, high = sorted((last.code, other.code))
                return _clip_code(last.code + round(fraction * (other.code - last.code)), low + 1, high - 1)
        if not earlier:
            return self._correct_code(last)
        predicted = _compute_log_ratio(self.predict_value(last.code), self.predict_value(earlier[0].code))
        observed = _compute_log_ratio(last.value, earlier[0].value)
        gain = min(max(predicted / observed, 1), 4) if predicted * observed > 0 else 4
        return self._correct_code(last, gain)

    def _correct_code(self, trial: _StepTrial, gain: float | None = None) -> int:
        """Return the code expected to reach the target, if the model overstates changes `gain` times."""
        log_ratio = _compute_log_ratio(self._target, trial.value)
        if gain is None:
            log_ratio += math.copysign(min(OVERSHOOT * abs(log_ratio), MAX_OVERSHOOT), log_ratio)
        return self.solve_code(self.predict_value(trial.code) * math.exp(log_ratio * (gain or 1)))

    def solve_code(self, value: float) -> int:
        """Return by bisection the farthest code whose prediction is at most `value`, or else the safest."""
        near, far = self._safest_code, self._farthest_code
        if self.predict_value(far) <= value:
            return far
        while abs(far - near) > 1:
            middle = (near + far) // 2
            near, far = (middle, far) if self.predict_value(middle) <= value else (near, middle)
        return near


class _ErrorSearch(_StepSearch[Array]):
    MIN_RATIO = 10 ** (-0.098 / 20)  # under 0.1 dB
    FINE_IS_SAFE = True

    def __init__(
        self, samples: Array, rmse: float, measure_rmse: Callable[[Array], float], valid_fraction: float
    ) -> None:
        super().__init__(samples, rmse)
        self._measure_rmse, self._valid_fraction = measure_rmse, valid_fraction

    def predict_value(self, code: int) -> float:
        relative_rmse = self.rate_distortion.predict_rmse(decode_step(code) / self.scale)
        return self._to_measured_rmse(self.scale * relative_rmse)

    def estimate_value(self, code: int) -> float:
        mse = sum(analysis.squared_error for analysis in self.analyses) / self.samples.size
        return self._to_measured_rmse(math.sqrt(max(mse, 0)) * decode_step(code))

    def measure_model(self, model: DCTModel) -> tuple[float, Array]:
        decoded = synthesis.synthesize_samples(model, self.samples.shape, self.samples.dtype)
        return self._measure_rmse(decoded), decoded

    def _to_measured_rmse(self, rmse: float) -> float:
        """Convert a Gaussian error's `rmse` to that of the valid, rounded samples, monotonically."""
        rmse /= math.sqrt(self._valid_fraction)  # inpainted samples have almost no error
        if self.samples.dtype.kind == "f" or not rmse:
            return rmse
        if rmse > 0.5:
            return math.hypot(rmse, 12**-0.5)
        one_level, two_levels = (math.erfc(threshold / rmse / math.sqrt(2)) for threshold in (0.5, 1.5))
        return math.sqrt(one_level + 3 * two_levels) + rmse / 1000


class _SizeSearch(_StepSearch[bytes]):
    MIN_RATIO = 0.985  # 97% is documented, and a trial is cheap
    FINE_IS_SAFE = False

    def predict_value(self, code: int) -> float:
        return self.rate_distortion.predict_size(decode_step(code) / self.scale)

    def estimate_value(self, code: int) -> float:
        return self.measure_model(self.build_model(code))[0]

    def measure_model(self, model: DCTModel) -> tuple[float, bytes]:
        data = bitstream.write_model(model, self.samples.shape)
        return len(data), data


def _compute_octave_limits(samples: Array) -> tuple[int, int]:
    """Return the binary logarithms of the range of `samples` and of the finest useful step."""
    low, high = (0.0, 255.0) if samples.itemsize == 1 else (float(samples.min()), float(samples.max()))
    largest = math.frexp(max(-low, high))[1]
    span = math.frexp(high / 2 - low / 2)[1] + 1 if high > low else largest
    finest = max(span + FINEST_OCTAVE, largest + FINEST_RELATIVE_OCTAVE)
    return span, finest if samples.dtype.kind == "f" else max(finest, FINEST_INTEGER_OCTAVE)


def _encode_octave(octave: int) -> int:
    return _clip_code(octave * STEP_CODES_PER_OCTAVE, -MAX_STEP_CODE, MAX_STEP_CODE)


def _clip_code(code: int, low: int, high: int) -> int:
    return min(max(code, low), high)


def _compute_log_ratio(a: float, b: float) -> float:
    """Return ln(`a` / `b`) clipped to ±2, so that a zero or an outlier has a bounded effect on the search."""
    return 2.0 if a > 7 * b else -2.0 if b > 7 * a else math.log(a / b) if b else 0.0
