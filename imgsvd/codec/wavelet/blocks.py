"""The transform of `effort="fast"`: a KLT across layers and a block DCT, all as matrix products.

Synthesis multiplies integers stored as floats, in float32 if no partial sum can exceed 2²⁴ and otherwise in
float64. Either gives the exact sum, so every BLAS gives identical results.

Reference: Budagavi et al. (2013), "Core transform design in the High Efficiency Video Coding (HEVC)
standard", IEEE Journal of Selected Topics in Signal Processing.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.codec.constants import VECTOR_BITS
from imgsvd.codec.wavelet.levels import LevelMap
from imgsvd.codec.wavelet.transform import QuantizedTransform, WaveletCoefficients, normalize_rows
from imgsvd.linalg.dct import get_dct_basis
from imgsvd.utils.arrays import Array, FloatArray, IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# Constants of the format.
BLOCK_KIND = 4  # follows the kinds in `PYRAMID_AXES`
BLOCK_SIDE, DCT_BITS = 16, 8  # DCT_BITS are the fractional bits of the DCT matrix
STEP_BITS, PLANE_BITS = 10, 4  # the significant bits of a step; a step is 8 to 16 units of a plane

BLOCK_SAMPLES = 1 << 16  # two arrays of this size fit in the L2 cache
SHRINKAGE = 0.2  # in steps; subtracted from a magnitude before it is rounded, which gives a dead zone


@dataclass(frozen=True)
class BlockTransform(QuantizedTransform):
    """A transform whose `coefficients` and `vectors` are DCTs, padded to whole blocks. It has no `bias`."""

    basis_bits: int = VECTOR_BITS  # fractional bits of the entries of a KLT vector

    def predict_levels(
        self, level_map: LevelMap, shape: tuple[int, ...], level_dtype: DTypeLike | None = None
    ) -> IntArray:
        """Return the predicted levels of `shape` (layers, rows, columns), as layers instead of phases."""
        assert self.vectors is not None
        fraction, exponent = math.frexp(self.step)
        planes = _synthesize_blocks(self.coefficients, math.ldexp(fraction, PLANE_BITS), shape)
        basis = synthesize_block_basis(self.vectors, self.basis_bits, shape[0]).T
        unit = math.ldexp(1, exponent - PLANE_BITS - self.basis_bits)
        peaks = np.maximum(planes.max(axis=1), -planes.min(axis=1))[:-1]
        max_sum = (np.abs(basis) @ peaks).max() * unit + level_map.max_level + 1
        dtype = np.float32 if max_sum < min(unit, 0.5) * 2**24 else np.float64
        # The last plane is constant. It adds the mean, and one half so that truncation rounds to nearest.
        weights = np.column_stack([basis * unit, np.full(len(basis), self.mean + 0.5)]).astype(dtype)
        planes, limits = planes.astype(dtype, copy=False), (dtype(0), dtype(level_map.max_level))
        levels: IntArray = np.empty((shape[0], planes.shape[1]), level_dtype or level_map.dtype)

        def mix_planes(pixels: slice) -> None:
            mixed = weights @ planes[:, pixels]
            levels[:, pixels] = mixed.clip(*limits, out=mixed)

        map_threaded(mix_planes, list(iter_row_blocks(levels.T.shape)))
        return levels.reshape(shape)


@dataclass(frozen=True)
class BlockCoefficients(WaveletCoefficients):
    """A `BlockTransform` before quantization."""

    basis_bits: int

    def quantize_planes(self, step: float, min_band_gain: float) -> BlockTransform:
        """Quantize by `step`, rounded to `STEP_BITS`. `min_band_gain` is unused: no band is omitted."""
        fraction, exponent = math.frexp(step)
        step = math.ldexp(round(math.ldexp(fraction, STEP_BITS)), exponent - STEP_BITS)
        is_narrow = max(self.planes.max(), -self.planes.min()) < step * 2**14
        integers = np.empty(self.planes.shape, np.int16 if is_narrow else np.int32)
        shrinkage = self.planes.dtype.type(SHRINKAGE)
        for planes in iter_row_blocks(integers.shape):
            scaled = self.planes[planes] * (1 / step)
            scaled -= scaled.clip(-shrinkage, shrinkage)
            integers[planes] = np.rint(scaled, out=scaled)
        return BlockTransform(self.kind, step, 0, self.mean, integers, self.vectors, self.basis_bits)


def choose_level_dtype(level_map: LevelMap, step: int) -> type:
    """Return the narrowest dtype for levels and their residual with `step`, for less memory traffic."""
    return np.int16 if level_map.max_level + step < 1 << 15 else level_map.dtype


def synthesize_block_basis(vectors: IntArray, bits: int, layer_count: int) -> FloatArray:
    """Return the KLT basis coded by `vectors` (planes, padded layers), in integer multiples of 2^-`bits`."""
    rows = _synthesize_blocks(vectors[:, np.newaxis], 1 << PLANE_BITS, (1, 1, layer_count))[:-1]
    return normalize_rows(rows, bits)


def _synthesize_blocks(integers: IntArray, factor: float, shape: tuple[int, ...]) -> FloatArray:
    """Return the inverse DCT of `factor` × `integers` with a row for each plane, and then a row of ones.

    The planes are cropped to the rows and columns of `shape`.
    """
    peaks = np.abs(integers).max(axis=(1, 2)).astype(np.int64)
    matrices = [_get_dct_matrix(min(length, BLOCK_SIDE)).T for length in shape[1:]]
    planes: Array = np.empty((len(integers) + 1, *shape[1:]), "f4" if peaks.max() < 1 << 15 else "f8")
    planes[-1] = 1

    def synthesize_planes(block: slice) -> None:
        # `factor` is at most 16, and the magnitudes in a row of a matrix sum to at most 4.
        values: Array = integers[block].astype("f4" if peaks[block].max() < 1 << 16 - DCT_BITS else "f8")
        values *= factor
        for axis in 2, 1:
            values = _multiply_blocks(matrices[axis - 1], np.rint(values, out=values), axis)
        planes[block] = np.rint(values, out=values)[:, : shape[1], : shape[2]]

    map_threaded(synthesize_planes, list(iter_row_blocks(integers.shape, BLOCK_SAMPLES)))
    return planes.reshape(len(planes), -1)


def get_padded_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` (planes, rows, columns) with whole blocks. A side below `BLOCK_SIDE` is one block."""
    return shape[0], *(length + -length % min(length, BLOCK_SIDE) for length in shape[1:])


def analyze_blocks(planes: FloatArray) -> FloatArray:
    """Return the DCT of each block of `planes` (planes, rows, columns), after padding with edge values."""
    _, height, width = planes.shape
    coefficients = np.empty(get_padded_shape(planes.shape), planes.dtype)
    inverses = [_get_inverse_matrix(min(length, BLOCK_SIDE)) for length in (height, width)]

    def analyze_planes(block: slice) -> None:
        padded = coefficients[block]
        padded[:, :height, :width] = planes[block]
        padded[:, :height, width:] = planes[block, :, -1:]
        padded[:, height:] = padded[:, height - 1 : height]
        padded[:] = _multiply_blocks(inverses[1], _multiply_blocks(inverses[0], padded, 1), 2)

    map_threaded(analyze_planes, list(iter_row_blocks(coefficients.shape, BLOCK_SAMPLES)))
    return coefficients


@cache
def _get_inverse_matrix(side: int) -> FloatArray:
    return np.linalg.inv(_get_dct_matrix(side).T)


@cache
def _get_dct_matrix(side: int) -> FloatArray:
    """Return the orthonormal DCT-II in multiples of 2^-`DCT_BITS`. No entry is near a rounding tie."""
    return np.asarray(np.ldexp(np.rint(np.ldexp(get_dct_basis(side), DCT_BITS)), -DCT_BITS))


def _multiply_blocks(matrix: FloatArray, values: FloatArray, axis: int) -> FloatArray:
    """Multiply `matrix` with each run of its length along `axis`, 1 or 2, of `values`."""
    matrix, side = matrix.astype(values.dtype, order="C" if axis == 1 else "F"), len(matrix)
    if axis == 2:
        return np.asarray(values.reshape(-1, side) @ matrix.T).reshape(values.shape)
    return np.asarray(matrix @ values.reshape(-1, side, values.shape[2])).reshape(values.shape)
