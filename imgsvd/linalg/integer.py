"""Exact products of 8-bit matrices with NumKong's integer kernels, four times as fast as float32 products."""

import itertools
import math
from copy import copy
from functools import cache

import numkong
import numpy as np
from numpy.typing import NDArray

from imgsvd.linalg.operand import Operand
from imgsvd.linalg.products import split_rows_for_threads
from imgsvd.utils.arrays import Array, Float32Array, Float64Array, FloatArray, UInt8Array
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.threads import map_threaded

type Int8Array = NDArray[np.int8]

# A 32-bit accumulator holds this many products of two bytes, signed or unsigned.
MAX_SUM_LENGTH = 2**16
# Below this many samples float products are as fast, because they need no quantization of the vectors.
MIN_SAMPLES = 90_000
# The speed of a product with both bytes of a vector, relative to a float32 product.
SPEEDUP = 3
OFFSET = 128
# By byte count: one int8 holds up to 127, and a high and a low one 127·256 + 127. The dither may add 1.
MAX_QUANTIZED = {1: 126, 2: 32_638}
MIN_MAGNITUDE = 1e-30  # replaces the magnitude of a zero vector
# An exact sum is rounded to float32 once, which has this fraction of the error energy of a float32 sum.
EXACT_SUM_ERROR_RATIO = 1e-3
DITHER_VARIANCE = 1 / 6  # in squared quantization steps
# This many rows are transposed together, so that one cache line of each stays in the L1 cache.
TRANSPOSE_BLOCK_ROWS, CACHE_LINE_BYTES = 256, 64
# NumPy transposes a word as fast as a byte, and splits words into bytes with SIMD instructions.
WORD_DTYPE = np.dtype("<u4")


class Int8Operand(Operand):
    """The `Operand` of uint8 matrices. It stores the samples minus 128 as int8, and their transposes.

    A vector is quantized to 16 bits and split into a high and a low byte, whose products are exact. Dithering
    keeps the quantization error from accumulating over constant regions. That error multiplies only the
    deviations of the samples from their mean, because the mean is multiplied by the unquantized vector.
    """

    has_fast_thin_products = True
    _byte_count = 2  # for each entry of a quantized vector; 1 at low precision

    def __init__(self, stack: UInt8Array, means: Float64Array | None) -> None:
        super().__init__(stack, means, np.float32)
        count, height, width = stack.shape
        matrices, transposes = _copy_and_transpose(stack, OFFSET)
        self._matrices, self._transposes = matrices.view(np.int8), transposes.view(np.int8)
        self._dither = np.tile(np.random.default_rng(0).random(max(height, width), np.float32), (count, 1, 1))

        sums, square_sums = np.array([numkong.moments(matrix) for matrix in self._matrices], np.float64).T
        if means is None:
            global_means = OFFSET + sums / (height * width)
            self.energy = square_sums + 2 * OFFSET * sums + OFFSET**2 * height * width
            self.centered_energy = np.maximum(square_sums - sums**2 / (height * width), 0)
            self._global_means = global_means.astype(np.float32).reshape(-1, 1, 1)
            self._offsets = OFFSET - self._global_means
        else:
            offsets = means - OFFSET
            energies = map(_compute_centered_energy, self._transposes, square_sums, offsets, strict=True)
            self.centered_energy = self.energy = np.array(list(energies))
            self._global_means = np.zeros((len(stack), 1, 1), np.float32)
            self._offsets = (OFFSET - means[:, np.newaxis]).astype(np.float32)
        self.stored_energy = np.maximum(self.energy, EXACT_SUM_ERROR_RATIO * square_sums)

    @staticmethod
    def is_suitable(stack: Array) -> bool:
        """Return whether it speeds up `stack`. Two int8 products beat a float one only with AVX-512 VNNI."""
        return _fits_integer_kernels(stack) and numkong.get_capabilities()["icelake"]

    def multiply(self, rows: FloatArray) -> FloatArray:
        quantized, step = self._quantize_rows(rows)
        if self.means is None:
            offset = _sum_rows(quantized) * self._offsets
        else:
            offset = _sum_rows(quantized * self._offsets)
        return self._multiply_quantized(self._matrices, rows, quantized, step, offset)

    def multiply_transposed(self, rows: FloatArray) -> FloatArray:
        quantized, step = self._quantize_rows(rows)
        offset = _sum_rows(quantized) * self._offsets
        return self._multiply_quantized(self._transposes, rows, quantized, step, offset)

    def to_low_precision(self) -> Int8Operand:
        operand = copy(self)
        operand._byte_count, operand._offsets = 1, self._offsets + self._global_means
        return operand

    def compute_quantization_variances(self, rows: FloatArray) -> Float64Array:
        return DITHER_VARIANCE * np.square(self._compute_steps(rows)[..., 0], dtype=np.float64)

    def _compute_steps(self, rows: FloatArray) -> FloatArray:
        magnitudes = np.abs(rows).max(axis=-1, keepdims=True, initial=MIN_MAGNITUDE)
        return np.asarray(magnitudes / MAX_QUANTIZED[self._byte_count])

    def _quantize_rows(self, rows: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return integer values (f, b, n) and steps (f, b, 1) whose product approximates `rows`."""
        step = self._compute_steps(rows)
        quantized = rows / step
        quantized += self._dither[..., : rows.shape[-1]]
        return np.floor(quantized, out=quantized), step

    def _multiply_quantized(
        self, matrices: Int8Array, rows: FloatArray, quantized: FloatArray, step: FloatArray, offset: Array
    ) -> FloatArray:
        """Return `rows` (f, b, n) @ `matrices`ᵀ (f, n, m), plus `offset`, which is in units of `step`."""
        correction = offset * step
        if self._byte_count == 1:
            limbs = quantized.astype(np.int8, order="C")
        else:
            words = quantized.astype(np.int16, order="C")
            limbs = np.concatenate([(words + 128) >> 8, words], axis=1, dtype=np.int8, casting="unsafe")
            correction += _sum_rows(rows) * self._global_means
        weights = _get_byte_weights(self._byte_count, rows.shape[1]) * step
        product: FloatArray = weights @ _multiply_int8(matrices, limbs).mT
        product += correction
        return product


def _sum_rows(rows: FloatArray) -> FloatArray:
    return np.add.reduce(rows, axis=-1, keepdims=True)


@cache
def _get_byte_weights(byte_count: int, vector_count: int) -> Float32Array:
    """Return the matrix (vector_count, byte_count · vector_count) that recombines bytes, high ones first."""
    return np.kron(256 ** np.arange(byte_count)[::-1], np.eye(vector_count)).astype(np.float32)


def _multiply_int8(matrices: Int8Array, vectors: Int8Array) -> Float32Array:
    """Return `matrices` (f, m, n) @ `vectors`ᵀ (f, n, b)."""
    packed = [numkong.dots_pack(block, dtype="int8") for block in vectors]
    products = np.empty((len(vectors), len(matrices[0]), vectors.shape[1]), np.float32)

    def multiply_rows(rows: slice) -> None:
        for matrix, block, product in zip(matrices, packed, products, strict=True):
            product[rows] = np.asarray(numkong.dots_packed(matrix[rows], block))

    map_threaded(multiply_rows, split_rows_for_threads(len(matrices[0]), matrices[0].size // SPEEDUP))
    return products


def _compute_centered_energy(columns: Int8Array, square_sum: float, means: Float64Array) -> float:
    """Return Σ(a − means)² of `columns` (n, m). The term about the exact means is computed in integers."""
    height = columns.shape[1]
    sums = columns.sum(axis=1, dtype=np.int32).astype(np.int64)
    exact_term = (height * int(square_sum) - sum(total * total for total in sums.tolist())) / height
    return float(exact_term + height * np.square(sums / height - means).sum())


def has_exact_gram(matrix: Array) -> bool:
    """Return whether `compute_exact_gram` speeds up `matrix`. With AVX2 it halves the time of float64."""
    kernels = numkong.get_capabilities()
    return _fits_integer_kernels(matrix) and (kernels["haswell"] or kernels["neonsdot"])


def compute_exact_gram(matrix: Array) -> Float64Array:
    """Return `matrix @ matrix.T` without rounding, for a uint8 `matrix`."""
    upper = np.asarray(numkong.dots_symmetric(_to_row_major(matrix)))
    gram = np.empty(upper.shape)
    for rows in split_evenly(len(gram), TRANSPOSE_BLOCK_ROWS):
        diagonal_block = np.triu(upper[rows, rows])
        gram[rows, rows] = diagonal_block + np.triu(diagonal_block, 1).T
        gram[rows, rows.stop :] = upper[rows, rows.stop :]
        gram[rows.stop :, rows] = upper[rows, rows.stop :].T
    return gram


def _fits_integer_kernels(matrix: Array) -> bool:
    shape = matrix.shape[-2:]
    return matrix.dtype == np.uint8 and shape[0] * shape[1] >= MIN_SAMPLES and max(shape) <= MAX_SUM_LENGTH


def _to_row_major(matrix: UInt8Array) -> UInt8Array:
    if abs(matrix.strides[0]) >= abs(matrix.strides[1]):
        return np.ascontiguousarray(matrix)
    return np.asarray(_copy_and_transpose(matrix.T[np.newaxis], 0)[1][0])


def _copy_and_transpose(stack: UInt8Array, xor_mask: int) -> tuple[UInt8Array, UInt8Array]:
    """Return row-major copies of `stack ^ xor_mask` (f, m, n) and of its transposes (f, n, m)."""
    if abs(stack.strides[1]) < abs(stack.strides[2]):
        return _copy_and_transpose(stack.mT, xor_mask)[::-1]
    count, height, width = stack.shape
    # Allocate once: smaller arrays are returned to the system after each call, and cause page faults again.
    buffer = np.empty((count, height * _pad_stride(width) + width * _pad_stride(height)), np.uint8)
    matrices = buffer[:, : height * _pad_stride(width)].reshape(count, height, -1)
    transposes = buffer[:, height * _pad_stride(width) :].reshape(count, width, -1)[..., :height]

    def copy_block(block: tuple[int, slice]) -> None:
        index, rows = block
        matrices[index, rows, :width] = stack[block]
        matrices[block] ^= xor_mask
        words = matrices[block].view(WORD_DTYPE).T.copy()
        for byte in range(WORD_DTYPE.itemsize):
            columns = transposes[index, byte :: WORD_DTYPE.itemsize, rows]
            columns[...] = words[: len(columns)]
            words >>= 8

    blocks = list(itertools.product(range(count), split_evenly(height, TRANSPOSE_BLOCK_ROWS)))
    map_threaded(copy_block, blocks, stack.size // len(blocks))
    return matrices[..., :width], transposes


def _pad_stride(width: int) -> int:
    """Round `width` up to an odd number of cache lines, so that a column maps to all cache sets."""
    return (math.ceil(width / CACHE_LINE_BYTES) | 1) * CACHE_LINE_BYTES
