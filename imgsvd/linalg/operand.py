"""The linear operators of the solver: stacks of matrices that are centered, scaled and oriented for it."""

from abc import ABC, abstractmethod
from copy import copy
from typing import Any, Self

import numpy as np

from imgsvd.linalg.preprocessing import scale_to_unit
from imgsvd.linalg.products import BlockedMultiplier, split_rows_for_threads, sum_in_place
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, FloatArray, IntArray, check_finite
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# Float32 rounding errors are correlated over constant regions of an image, so the product with a unit vector
# may have an error of this fraction of ‖A‖_F. For photographs it is 1e-7.
FLOAT32_ROUNDOFF = 6e-6
# With Σa² in this range, neither σ₁² nor the smallest significant products leave the range of float32.
SAFE_ENERGY_RANGE = (1e-15, 1e30)
# Above this many samples a float copy exceeds the cache, so it is faster to convert a narrower dtype again
# for each product, unless the rows are so long that even one block of them exceeds the cache.
MAX_CACHED_SAMPLES, MAX_ROW_LENGTH = 4_000_000, 16_384


class Operand(ABC):
    """For each matrix of `stack`, A = (matrix − means) / 2^exponent, transposed if its aspect is too wide.

    The aspect is width / height, and its limit is `max_aspect`. The first axis of every array, attributes
    included, indexes the f matrices, which the solver processes as one batch.
    """

    has_fast_thin_products = False  # whether the cost for each vector is as low with 8 vectors as with 16
    energy: Float64Array  # Σa²
    centered_energy: Float64Array | float = 0.0  # the part that multiplies the quantization error of vectors
    stored_energy: Float64Array  # Σa² of the values that are actually multiplied; it determines the roundoff

    def __init__(
        self, stack: Any, means: Float64Array | None, dtype: type[np.floating[Any]], max_aspect: int = 1
    ) -> None:
        self.stack, self.means, self.max_aspect = stack, means, max_aspect
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        height, width = stack[0].shape
        self.is_transposed = max_aspect * height < width
        self.shape: tuple[int, int] = (width, height) if self.is_transposed else (height, width)
        self.exponent = np.zeros(len(stack), int)

    def matmat(self, rows: FloatArray) -> FloatArray:
        """Return A·x (f, b, m) for each vector x in `rows` (f, b, n)."""
        return self.multiply_transposed(rows) if self.is_transposed else self.multiply(rows)

    def rmatmat(self, rows: FloatArray) -> FloatArray:
        """Return Aᵀ·y (f, b, n) for each vector y in `rows` (f, b, m)."""
        return self.multiply(rows) if self.is_transposed else self.multiply_transposed(rows)

    def multiply_normal(self, rows: FloatArray, search_operand: Operand) -> tuple[FloatArray, FloatArray]:
        """Return A·x and AᵀA·x for each x in `rows`. The product with Aᵀ uses `search_operand`."""
        product = self.matmat(rows)
        return product, search_operand.rmatmat(product)

    @abstractmethod
    def multiply(self, rows: FloatArray) -> FloatArray:
        """Return `matmat(rows)` for the matrices in their original orientation."""

    @abstractmethod
    def multiply_transposed(self, rows: FloatArray) -> FloatArray:
        """Return `rmatmat(rows)` for the matrices in their original orientation."""

    def to_low_precision(self) -> Operand:
        """Return an operand of the same matrices that quantizes vectors coarsely, if that is faster."""
        return self

    def compute_quantization_variances(self, rows: FloatArray) -> Float64Array:
        """Return the variance (f, b) that quantization before a product adds to each entry of `rows`."""
        return np.zeros(rows.shape[:2])

    def select_matrices(self, selection: IntArray | BoolArray) -> Self:
        """Return the operand of the matrices in `selection`."""
        operand = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, np.ndarray):
                setattr(operand, name, value[selection])
        return operand

    def to_float64(self, indices: IntArray) -> Operand:
        """Return the matrices at the ascending `indices` as a float64 operand."""
        return select_float64(self.stack, self.means, indices, self.max_aspect)


class DenseOperand(Operand):
    """The `Operand` of an array (f, m, n), which it never modifies. `samples` may have a narrower dtype."""

    def __init__(
        self, stack: Array, means: Float64Array | None, dtype: type[np.floating[Any]], max_aspect: int = 1
    ) -> None:
        super().__init__(stack, means, dtype, max_aspect)
        self.samples, self.energy = _prepare_samples(stack, means, self.dtype)
        is_safe = (SAFE_ENERGY_RANGE[0] < self.energy) & (self.energy < SAFE_ENERGY_RANGE[1])
        if means is None:  # an energy of 0 is an underflow unless the matrix is 0
            is_safe[self.energy == 0] = ~stack[self.energy == 0].any(axis=(1, 2))
        if not np.isfinite(self.energy).all():
            check_finite(stack, "matrix")
        if stack.itemsize > 2 and not is_safe.all():
            offsets = [None] * len(stack) if means is None else means
            arrays, exponents = zip(*map(scale_to_unit, stack, offsets, strict=True), strict=True)
            self.samples, self.energy = _prepare_samples(np.array(arrays), None, self.dtype)
            self.exponent = np.array(exponents)
        self.stored_energy = self.energy

    @property
    def matrices(self) -> FloatArray:
        """The matrices A (f, m, n)."""
        return np.asarray(self.samples.mT if self.is_transposed else self.samples, self.dtype)

    def multiply_normal(self, rows: FloatArray, search_operand: Operand) -> tuple[FloatArray, FloatArray]:
        if self.is_transposed:
            return super().multiply_normal(rows, search_operand)
        return BlockedMultiplier(self.samples, self.dtype).multiply_normal(rows)

    def multiply(self, rows: FloatArray) -> FloatArray:
        return BlockedMultiplier(self.samples, self.dtype).matmat(rows)

    def multiply_transposed(self, rows: FloatArray) -> FloatArray:
        return BlockedMultiplier(self.samples, self.dtype).rmatmat(rows)


def select_float64(stack: Array, means: Array | None, indices: IntArray, max_aspect: int = 1) -> DenseOperand:
    """Return the float64 operand of the matrices of `stack` at the ascending `indices`."""
    means = None if means is None else means[indices]
    return DenseOperand(select_rows(stack, indices), means, np.float64, max_aspect)


def select_rows(array: Array, indices: IntArray) -> Array:
    """Return `array[indices]` for ascending `indices`, as a view if they are consecutive."""
    return array[indices[0] : indices[-1] + 1] if indices[-1] - indices[0] < len(indices) else array[indices]


def _prepare_samples(stack: Array, means: Array | None, dtype: np.dtype[Any]) -> tuple[Array, Float64Array]:
    """Return `stack - means` and each Σa². It subtracts in float64, so a large offset loses no precision."""
    _, height, width = stack.shape
    is_large = height * width > MAX_CACHED_SAMPLES and width <= MAX_ROW_LENGTH
    stored_dtype = stack.dtype if is_large and means is None and stack.itemsize < dtype.itemsize else dtype
    is_reusable = means is None and stack.dtype == stored_dtype and stack[0].flags.forc
    samples = stack if is_reusable else _allocate_like(stack, stored_dtype)
    is_row_major = samples[0].flags.c_contiguous

    def convert_block(block: slice) -> Float64Array:
        energy = np.zeros(len(stack))
        source, target = stack[:, block], samples[:, block]
        with np.errstate(over="ignore", under="ignore"):
            for rows in iter_row_blocks(source.shape[1:]) if is_row_major else [slice(None)]:
                if means is not None:
                    np.subtract(source[:, rows], means[:, np.newaxis], out=target[:, rows], dtype=np.float64)
                elif not is_reusable:
                    target[:, rows] = source[:, rows]
                vectors = np.asarray(target[:, rows] if is_row_major else target.mT, dtype)
                energy += np.vecdot(vectors, vectors).sum(axis=1, dtype=np.float64)
        return energy

    return samples, sum_in_place(map_threaded(convert_block, split_rows_for_threads(height, stack.size)))


def _allocate_like(stack: Array, dtype: np.dtype[Any]) -> Array:
    """Allocate contiguous matrices in the memory order that is closer to that of `stack`."""
    if abs(stack.strides[1]) < abs(stack.strides[2]):
        return np.empty(stack.mT.shape, dtype).mT
    return np.empty(stack.shape, dtype)
