"""The encoder of the "stack" method, which finds the steps that meet a maximum error, an RMSE, or both."""

import math
from collections.abc import Callable
from functools import partial
from operator import call
from typing import NamedTuple

import numpy as np

from imgsvd.codec.constants import FRACTION_BITS, GRID_LEVELS
from imgsvd.codec.wavelet import bitstream, levels
from imgsvd.codec.wavelet.analysis import SUBSPACE_RANK, ChunkAnalysis
from imgsvd.codec.wavelet.fitting import ArrayWriter
from imgsvd.codec.wavelet.levels import LevelMap
from imgsvd.codec.wavelet.neighbors import to_phases
from imgsvd.codec.wavelet.passes import ResidualCoding
from imgsvd.codec.wavelet.step_search import (
    FINE_MIN_BAND_GAIN,
    find_coarsest_transform,
)
from imgsvd.codec.wavelet.transform import QuantizedTransform
from imgsvd.utils.arrays import Array, BoolArray, FloatArray, IntArray
from imgsvd.utils.threads import map_threaded

GRID_STEP = 63  # levels per residual step for floats; odd, so that a step has a central level
GRID_RMSE = 32  # levels per RMSE for floats; their rounding adds 0.01% to the squared error
MIN_LEVEL_RMSE = 1e-3  # levels are integers, so a finer transform gains nothing, and overflows float32
SMALL_LAYER_PIXELS = 64 * 64  # up to this size, KLT vectors and padding may double the bits of a transform
UNIFORM_PEAK_TO_RMSE = 1.72  # slightly below √3, the ratio of maximum to RMSE of a uniform error


class WaveletPayload(NamedTuple):
    data: bytes
    decoded: Array  # the samples that a decoder reconstructs


class WaveletEncoder:
    """Encodes `samples` (F, H, W, C). Samples where `missing` is true may decode to any value.

    The encoding methods return None if the samples span too many steps for 64-bit arithmetic.
    """

    _fraction_bits = FRACTION_BITS  # of integer levels in lossless coding and for an RMSE
    _analysis_type: type[ChunkAnalysis] = ChunkAnalysis
    _table_margin = 1.0  # a lossless table replaces an error bound if its gaps are this many steps wide
    _min_error_ratio = 0.999  # an RMSE from this fraction of the target up to the target is accepted

    def __init__(self, samples: Array, missing: BoolArray | None) -> None:
        self._shape, self._layers = samples.shape, bitstream.to_layers(samples)
        self._valid = self._layers if missing is None or missing.all() else samples[~missing]
        self._missing = None if missing is None else bitstream.to_layers(missing)
        self._extremes = np.array([self._valid.min(), self._valid.max()])
        self._low, self._high = self._extremes.tolist()
        if missing is not None:
            self._layers = self._layers.clip(self._low, self._high)
        self._is_float = samples.dtype.kind == "f"

    def encode_lossless(self) -> WaveletPayload | None:
        table = levels.build_table_map(self._valid, 0, self._fraction_bits)
        level_map = table or levels.build_count_map(self._valid, self._fraction_bits)
        return self._encode_with_coarse_transform(level_map, 1 << self._fraction_bits) if level_map else None

    def encode_to_max_error(self, bound: float) -> WaveletPayload | None:
        """Return a payload in which no valid sample has an error above `bound`."""
        bound = min(bound, self._high - self._low)
        if self._requires_lossless(bound):
            return self.encode_lossless()
        sample_step = 2 * bound if self._is_float else 2 * int(bound) + 1
        if table := levels.build_table_map(
            self._valid, sample_step * self._table_margin, self._fraction_bits
        ):
            return self._encode_with_coarse_transform(table, 1 << self._fraction_bits)
        level_map = self._build_level_map(0, 2 * self._shrink_bound_for_rounding(bound) / GRID_STEP)
        if level_map:
            step = self._compute_residual_step(level_map, bound)
            return self._encode_with_coarse_transform(level_map, step)
        return self.encode_lossless()

    def encode_to_rmse(
        self, rmse: float, measure_rmse: Callable[[Array], float], bound: float, kind_count: int = 1
    ) -> WaveletPayload | None:
        """Return a payload with `measure_rmse` at most `rmse` and errors at most `bound`, which may be inf.

        The `kind_count` most promising transform kinds are encoded in full.
        """
        candidates = self._encode_with_fine_transforms(rmse, measure_rmse, bound, kind_count)
        uniform_bound = min(bound, UNIFORM_PEAK_TO_RMSE * rmse)
        has_overhead = self._layers[0].size <= SMALL_LAYER_PIXELS or self._missing is not None
        if bound < 2 * UNIFORM_PEAK_TO_RMSE * rmse:
            candidates.append(self.encode_to_max_error(bound))
        elif len(self._layers) > 2 * SUBSPACE_RANK or has_overhead:  # a residual also codes what a KLT omits
            candidates.append(self.encode_to_max_error(uniform_bound))
        if self._requires_lossless(uniform_bound) or levels.build_table_map(
            self._valid, 2 * uniform_bound, 0
        ):
            candidates.append(self.encode_lossless())
        if accepted := [result for result in candidates if result and measure_rmse(result.decoded) <= rmse]:
            return min(accepted, key=lambda result: len(result.data))
        fallback = self.encode_to_max_error(uniform_bound)
        if fallback and measure_rmse(fallback.decoded) <= rmse:
            return fallback
        return self.encode_to_max_error(min(bound, rmse))

    def measure_errors(self, steps: FloatArray, measure_rmse: Callable[[Array], float]) -> FloatArray:
        """Return `measure_rmse` of the transform without a residual at each of the increasing `steps`."""
        level_map = self._build_level_map(self._fraction_bits, steps[0] / GRID_RMSE)
        if not level_map or not level_map.max_level:
            return np.zeros(len(steps))
        analysis = self._analysis_type(
            level_map.to_levels(self._layers, level_map.dtype), level_map.max_level
        )
        level_steps = np.clip(steps * level_map.levels_per_unit, analysis.finest_step, 1e30).tolist()

        def measure(transform: QuantizedTransform) -> float:
            return measure_rmse(self._predict_samples(level_map, transform))

        return np.array(self._measure_errors(analysis, level_steps, measure, 1 / level_map.levels_per_unit))

    def _measure_errors(
        self,
        analysis: ChunkAnalysis,
        steps: list[float],
        measure: Callable[[QuantizedTransform], float],
        unit: float,
    ) -> list[float]:
        """Return `measure` of the transform at each of `steps`. They are in levels, each of size `unit`."""
        return [measure(analysis.quantize_best_kind(step, FINE_MIN_BAND_GAIN)) for step in steps]

    def _encode_with_fine_transforms(
        self, rmse: float, measure_rmse: Callable[[Array], float], bound: float, kind_count: int
    ) -> list[WaveletPayload | None]:
        """Encode with fine transforms, plus a residual for the few samples that exceed a finite `bound`."""
        level_map = self._build_level_map(self._fraction_bits, min(rmse, bound) / GRID_RMSE)
        if not level_map or not level_map.max_level:
            return [self._build_constant_payload(level_map) if level_map else None]
        values = level_map.to_levels(self._layers, level_map.dtype)
        level_rmse = min(max(rmse * level_map.levels_per_unit, MIN_LEVEL_RMSE), level_map.max_level)
        analysis = self._analysis_type(values, level_map.max_level)
        step = 0 if bound == math.inf else self._compute_residual_step(level_map, bound)

        def measure_error_ratio(transform: QuantizedTransform) -> float:
            return measure_rmse(self._predict_samples(level_map, transform)) / rmse

        def encode_kind(kind: int) -> WaveletPayload | None:
            transform = find_coarsest_transform(
                analysis, kind, level_rmse, measure_error_ratio, self._min_error_ratio
            )
            return self._build_payload(level_map, values, transform, step) if transform else None

        kinds = analysis.rank_kinds(analysis.find_step_for_rmse(level_rmse))
        return map_threaded(encode_kind, kinds[:kind_count], values.size)

    def _encode_with_coarse_transform(self, level_map: LevelMap, step: int) -> WaveletPayload:
        """Encode with a coarse transform and a residual quantized by `step`."""
        if not level_map.max_level:
            return self._build_constant_payload(level_map)
        values = self._to_levels(level_map, step)
        transform = self._analysis_type(values, level_map.max_level, is_coarse=True).quantize_coarsely(step)
        return self._build_payload(level_map, values, transform, step)

    def _build_payload(
        self, level_map: LevelMap, values: IntArray, transform: QuantizedTransform, step: int
    ) -> WaveletPayload:
        phases = transform.predict_levels(level_map, values.shape)
        coding = ResidualCoding(phases, step, bitstream.should_snap_to_counts(level_map, step))
        missing_phases = None if self._missing is None else to_phases(self._missing, bool)
        write_array = partial(ArrayWriter, is_thorough=coding.snaps_to_counts or not step)
        residual = partial(write_array, values, coding, missing_phases)
        vectors = [] if transform.vectors is None else [transform.vectors[np.newaxis]]
        jobs = [partial(write_array, array) for array in [*vectors, transform.coefficients]]
        arrays = map_threaded(call, jobs + [residual] * bool(step), values.size)
        data = bitstream.write_payload(level_map, transform, step, arrays)
        return WaveletPayload(data, bitstream.restore_samples(level_map, phases, self._shape))

    def _to_levels(self, level_map: LevelMap, step: int) -> IntArray:
        """Return the levels of the samples, in a dtype that suits a residual with `step`."""
        return level_map.to_levels(self._layers, level_map.dtype)

    def _build_constant_payload(self, level_map: LevelMap) -> WaveletPayload:
        return WaveletPayload(level_map.to_bytes(), np.full(self._shape, level_map.values[0]))

    def _predict_samples(self, level_map: LevelMap, transform: QuantizedTransform) -> Array:
        prediction = transform.predict_levels(level_map, self._layers.shape)
        return bitstream.restore_samples(level_map, prediction, self._shape)

    def _build_level_map(self, fraction_bits: int, unit: float) -> LevelMap | None:
        """Return a count map with `fraction_bits`, or for floats and very wide ranges a grid of `unit`."""
        count_map = None if self._is_float else levels.build_count_map(self._extremes, fraction_bits)
        return count_map or levels.build_grid_map(self._extremes, unit)

    def _requires_lossless(self, bound: float) -> bool:
        return not bound if self._is_float else bound < 1

    def _compute_residual_step(self, level_map: LevelMap, bound: float) -> int:
        """Return the largest odd step whose half is within `bound` after levels are rounded to samples."""
        if level_map.kind == GRID_LEVELS:
            level_bound = self._shrink_bound_for_rounding(bound) / level_map.unit
            half = int(min(level_bound - 0.499999, level_map.max_level))
        else:
            half = (int(bound) << level_map.fraction_bits) + max((1 << level_map.fraction_bits >> 1) - 1, 0)
        return 2 * min(half, level_map.max_level) + 1

    def _shrink_bound_for_rounding(self, bound: float) -> float:
        """Return an error that stays within `bound` after rounding to the dtype, which at most doubles it."""
        eps = float(np.finfo(self._valid.dtype if self._is_float else np.float64).eps)
        spacing = max(self._high, -self._low) * eps + (not self._is_float)
        return float(max(bound - spacing / 2, bound / 2))
