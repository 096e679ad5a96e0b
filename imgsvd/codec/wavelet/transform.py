"""The transform that predicts the levels, a KLT across layers and wavelets, with dead-zone quantization.

Synthesis multiplies integers stored as float64, whose sums are exact, so every BLAS gives identical results.
"""

import math
from dataclasses import dataclass

import numpy as np

from imgsvd.codec.constants import (
    COEFFICIENT_UNITS,
    FLOAT32_COEFFICIENT_LIMIT,
    MAX_PLANE_MAGNITUDE,
    MIN_SPLIT_LENGTH,
    PYRAMID_AXES,
    VECTOR_BITS,
)
from imgsvd.codec.wavelet import lifting
from imgsvd.codec.wavelet.levels import LevelMap
from imgsvd.codec.wavelet.neighbors import get_phase_shape, to_phases
from imgsvd.utils.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# Tuned on the cubes, movies and volumes of benchmarks/stacks.py. Magnitudes are in steps.
ROUNDING_OFFSET = 0.32  # added before a magnitude is rounded down
DEAD_ZONES = (0.62, 1.25)  # smaller magnitudes become 0: with many significant neighbors, and with none
HALFWAY_NEIGHBOR_COUNT = 1.7  # this many significant neighbors put the dead zone halfway between those
SQUARED_ERROR_PER_BIT = 0.15  # the squared error that one additional bit removes
NONZERO_BITS = 5  # cost of a nonzero coefficient


@dataclass(frozen=True)
class QuantizedTransform:
    """Levels ≈ `mean` + `step` × the synthesis of `coefficients` (planes, rows, columns).

    `coefficients` is the low-frequency corner; all others are zero. For a KLT, `vectors` (planes, layers)
    holds the wavelet coefficients of its basis, at an arbitrary scale.
    """

    kind: int
    step: float
    bias: int  # added to every nonzero magnitude, in `COEFFICIENT_UNITS`
    mean: int
    coefficients: IntArray
    vectors: IntArray | None = None

    def predict_levels(self, level_map: LevelMap, shape: tuple[int, ...]) -> IntArray:
        """Return the predicted levels of `shape` (layers, rows, columns) as an array of phases."""
        plane_count = shape[0] if self.vectors is None else len(self.vectors)
        planes_shape = plane_count, *shape[1:]
        planes = _synthesize_integers(self.coefficients, planes_shape, PYRAMID_AXES[self.kind], self.bias)
        prediction: IntArray = np.empty(get_phase_shape(shape), level_map.dtype)
        if self.vectors is None:
            for layers in iter_row_blocks(shape):
                phases = to_phases(planes[layers], np.float64)
                prediction[:, layers] = self._round_to_levels(phases, 1, level_map)
            return prediction
        basis = synthesize_basis(self.vectors).T
        planes = planes.clip(-MAX_PLANE_MAGNITUDE, MAX_PLANE_MAGNITUDE)

        def mix_planes(phase: tuple[FloatArray, IntArray]) -> None:
            source, target = phase[0].reshape(plane_count, -1), phase[1].reshape(len(basis), -1)
            for cells in iter_row_blocks(target.T.shape):
                mixed = basis @ source[:, cells]
                target[:, cells] = self._round_to_levels(mixed, 1 << VECTOR_BITS, level_map)

        phase_pairs = list(zip(to_phases(planes, np.float64), prediction, strict=True))
        map_threaded(mix_planes, phase_pairs, prediction[0].size)
        return prediction

    def _round_to_levels(self, values: FloatArray, units: int, level_map: LevelMap) -> FloatArray:
        values *= self.step / (COEFFICIENT_UNITS * units)
        np.rint(values, out=values)
        values += self.mean
        return np.asarray(values.clip(0.0, float(level_map.max_level), out=values))


def synthesize_basis(vectors: IntArray) -> FloatArray:
    """Return the KLT basis coded by `vectors`, as unit-norm rows in integer multiples of 2^-`VECTOR_BITS`."""
    return normalize_rows(_synthesize_integers(vectors, vectors.shape, [(1,)], 0), VECTOR_BITS)


def normalize_rows(rows: FloatArray, bits: int) -> FloatArray:
    """Return the integer `rows` scaled to a norm of 2^`bits`, and rounded."""
    norms = np.sqrt(np.maximum(np.square(rows, dtype=np.float64).sum(axis=1, keepdims=True), 1))
    return np.asarray(np.rint(np.ldexp(rows, bits) / norms))


def _synthesize_integers(
    integers: IntArray, shape: tuple[int, ...], pyramids: list[tuple[int, ...]], bias: int
) -> FloatArray:
    is_narrow = integers.min() > -FLOAT32_COEFFICIENT_LIMIT and integers.max() < FLOAT32_COEFFICIENT_LIMIT
    values: FloatArray = np.zeros(shape, np.float32 if is_narrow else np.float64)
    corner = values[tuple(map(slice, integers.shape))]
    np.multiply(integers, COEFFICIENT_UNITS, out=corner, dtype=values.dtype)
    corner += np.sign(integers).astype(np.int8) * np.int8(bias)
    for axes in reversed(pyramids):
        lifting.synthesize_pyramid(values, axes)
    return values


@dataclass(frozen=True)
class WaveletCoefficients:
    """A transform before quantization."""

    kind: int
    mean: int
    planes: FloatArray
    vectors: IntArray | None

    def quantize_planes(self, step: float, min_band_gain: float) -> QuantizedTransform:
        """Quantize by `step`, omitting outer bands that save under `min_band_gain` bits per coefficient."""
        step, (min_zone, max_zone) = float(np.float32(step)), DEAD_ZONES
        is_significant = np.abs(self.planes) >= min_zone * step
        indices = np.flatnonzero(is_significant)
        values = self.planes.take(indices) / step
        counts = _count_significant_neighbors(is_significant).take(indices)
        widening = (max_zone - min_zone) * HALFWAY_NEIGHBOR_COUNT / (HALFWAY_NEIGHBOR_COUNT + counts - 1)
        nonzero = np.flatnonzero(np.abs(values) >= min_zone + widening)
        values, coordinates = values[nonzero], np.unravel_index(indices[nonzero], self.planes.shape)
        gains = estimate_coding_gains(values[:, np.newaxis].copy())
        corner = self._find_coded_shape(coordinates, gains, min_band_gain)
        is_inside = np.all([axis < length for axis, length in zip(coordinates, corner, strict=True)], axis=0)
        values, integers = values[is_inside], np.zeros(corner, np.int32)
        magnitudes = np.maximum(np.floor(np.abs(values) + ROUNDING_OFFSET), 1)
        integers[tuple(axis[is_inside] for axis in coordinates)] = np.copysign(magnitudes, values)
        bias = round(COEFFICIENT_UNITS * float(np.sum(np.abs(values) - magnitudes)) / max(len(values), 1))
        return QuantizedTransform(self.kind, step, bias, self.mean, integers, self.vectors)

    def _find_coded_shape(
        self, coordinates: tuple[IntArray, ...], gains: FloatArray, min_band_gain: float
    ) -> list[int]:
        shape = list(self.planes.shape)
        for axis in sorted({axis for axes in PYRAMID_AXES[self.kind] for axis in axes}, reverse=True):
            while shape[axis] >= MIN_SPLIT_LENGTH:
                is_outer = coordinates[axis] >= (shape[axis] + 1) // 2
                if gains @ is_outer >= min_band_gain * math.prod(shape) / 2:
                    break
                shape[axis], gains = (shape[axis] + 1) // 2, gains * ~is_outer
        return shape


def estimate_coding_gains(values: FloatArray) -> FloatArray:
    """Return the net gain in bits of coding each row of `values`, which are in steps and are overwritten."""
    floor = values.dtype.type(NONZERO_BITS * SQUARED_ERROR_PER_BIT)
    excess = np.square(values, out=values).clip(floor, values.dtype.type(np.inf), out=values)
    excess -= floor
    return np.asarray(excess.sum(axis=1) / SQUARED_ERROR_PER_BIT, np.float64)


def _count_significant_neighbors(is_significant: BoolArray) -> UInt8Array:
    """Return the number of true values in each 3 × 3 × 3 neighborhood of `is_significant`, flattened."""
    counts, (_, rows, columns) = is_significant.view(np.uint8).ravel(), is_significant.shape
    for stride in 1, columns, rows * columns:
        wider = counts.copy()
        wider[stride:] += counts[:-stride]
        wider[:-stride] += counts[stride:]
        counts = wider
    return counts
