"""Products of float matrices with a few vectors, blocked for the threads, the cache and BLAS."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from imgsvd.utils.arrays import Array, FloatArray
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.threads import has_avx512, map_threaded

# Matrices of up to this many samples are multiplied in one call, which avoids the overhead of blocking.
MAX_UNBLOCKED_SAMPLES = 125_000
# A product with up to this many samples finishes before another thread can start.
MAX_SERIAL_SAMPLES = 1_000_000
BLOCK_SAMPLES, MAX_BLOCK_COUNT = 2_000_000, 16
# On AVX-512, OpenBLAS computes a product of up to this many multiplications without packing its operands,
# which halves the time of thin products. That is faster for tiles with at least this many rows per vector.
SMALL_PRODUCT_SIZE, MIN_TILE_ROWS_PER_VECTOR = 1_000_000, 5
# This many rows are converted, or multiplied twice, at a time: enough for BLAS to run at full speed.
CACHED_ROW_COUNT = 160


class BlockedMultiplier:
    """Computes products in `dtype` with each matrix of `stack` (f, m, n), which may have a narrower dtype."""

    def __init__(self, stack: Array, dtype: np.dtype[Any]) -> None:
        self.stack, self.dtype = stack, dtype
        self._blocks = split_rows_for_threads(stack.shape[1], stack.size)
        is_one_tile = len(self._blocks) == 1 and stack.dtype == dtype and not has_avx512()
        self._is_small = is_one_tile or stack[0].size <= MAX_UNBLOCKED_SAMPLES

    def matmat(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors` (f, b, n) @ stackᵀ, computed transposed so that BLAS reads the stack in order."""
        if self._is_small:
            return np.asarray(self.stack @ vectors.mT).mT
        product = np.empty((*self.stack.shape[:2], vectors.shape[1]), self.dtype)

        def multiply_block(block: slice) -> None:
            for rows, tiles in self._iter_tiles(block, vectors.shape[1]):
                output = product[:, rows].reshape(*tiles.shape[:3], -1)
                np.matmul(tiles, vectors.mT[:, np.newaxis], out=output)

        map_threaded(multiply_block, self._blocks)
        return product.mT

    def rmatmat(self, vectors: FloatArray) -> FloatArray:
        """Return `vectors` (f, b, m) @ stack."""
        if self._is_small:
            return np.asarray(vectors @ self.stack)

        def multiply_tiles(rows: slice, tiles: FloatArray) -> FloatArray:
            terms = vectors[..., rows].reshape(*vectors.shape[:2], *tiles.shape[1:3]).swapaxes(1, 2) @ tiles
            return sum_in_place(terms.swapaxes(0, 1))

        def multiply_block(block: slice) -> FloatArray:
            return sum_in_place(itertools.starmap(multiply_tiles, self._iter_tiles(block, vectors.shape[1])))

        return sum_in_place(map_threaded(multiply_block, self._blocks))

    def multiply_normal(self, vectors: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `matmat(vectors)` and `rmatmat` of that, using each tile for both while it is cached."""
        if self._is_small:
            return (product := self.matmat(vectors)), self.rmatmat(product)
        _, vector_count, width = vectors.shape
        height = max(CACHED_ROW_COUNT, SMALL_PRODUCT_SIZE // (vector_count * width))
        columns = np.ascontiguousarray(vectors.mT)
        product = np.empty((*self.stack.shape[:2], vector_count), self.dtype)

        def multiply_tile(rows: slice, tile: FloatArray) -> FloatArray:
            return np.asarray(np.matmul(tile, columns, out=product[:, rows]).mT @ tile)

        def multiply_block(block: slice) -> FloatArray:
            return sum_in_place(itertools.starmap(multiply_tile, self._iter_strips(block, height)))

        return product.mT, sum_in_place(map_threaded(multiply_block, self._blocks))

    def _iter_strips(self, block: slice, height: int) -> Iterator[tuple[slice, FloatArray]]:
        """Yield the rows of `block` in `dtype`, `height` at a time. Converted strips reuse one buffer."""
        buffer = None
        for start in range(block.start, block.stop, height):
            rows = np.s_[start : min(start + height, block.stop)]
            strip = self.stack[:, rows]
            if strip.dtype == self.dtype:
                yield rows, strip
            else:
                buffer = np.empty_like(strip, self.dtype) if buffer is None else buffer[:, : strip.shape[1]]
                buffer[...] = strip
                yield rows, buffer

    def _iter_tiles(self, block: slice, vector_count: int) -> Iterator[tuple[slice, FloatArray]]:
        """Yield each strip of `block` as tiles (f, count, height, n) for small products, or as one tile."""
        matrix_count, row_count, width = self.stack.shape
        height = SMALL_PRODUCT_SIZE // (vector_count * width) // 8 * 8
        min_height = MIN_TILE_ROWS_PER_VECTOR * vector_count
        strip_height = row_count if self.stack.dtype == self.dtype else CACHED_ROW_COUNT
        for rows, strip in self._iter_strips(block, strip_height):
            tiled_length, length = 0, strip.shape[1]
            if min_height <= height <= length and strip[0].flags.c_contiguous and has_avx512():
                tiled_length = length // height * height
                tiles = strip[:, :tiled_length].reshape(matrix_count, -1, height, width)
                yield np.s_[rows.start : rows.start + tiled_length], tiles
            if tiled_length < length:
                yield np.s_[rows.start + tiled_length : rows.stop], strip[:, np.newaxis, tiled_length:]


def split_rows_for_threads(row_count: int, sample_count: int) -> list[slice]:
    """Return one row block or an even number. They ignore the thread count, so rounding is reproducible."""
    if sample_count <= MAX_SERIAL_SAMPLES:
        return [slice(0, row_count)]
    block_count = min(2 * math.ceil(sample_count / (2 * BLOCK_SAMPLES)), MAX_BLOCK_COUNT)
    return split_evenly(row_count, math.ceil(row_count / block_count))


def sum_squares(values: FloatArray) -> float:
    return float(np.vdot(values, values))


def sum_in_place(arrays: Iterable[Array]) -> Array:
    """Return the sum of `arrays`, accumulated in the first of them."""
    return reduce(operator.iadd, arrays)
