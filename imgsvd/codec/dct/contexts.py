"""Context modeling: the coding order of coefficients, and the class of each from its expected magnitude.

A stage is one band of components in one pass over the cells of all planes. The expected magnitude is a sum of
products of small integers. Float32 represents these exactly up to 2²⁴, where the last class begins, so every
processor and BLAS computes the same classes.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from imgsvd.codec import constants
from imgsvd.codec.constants import BAND_STARTS, CELL_PASSES, CONTEXT_WEIGHTS, KERNEL_UNITS, ContextWeights
from imgsvd.codec.dct.bases import list_frequencies
from imgsvd.utils.arrays import Array, Float32Array, FloatArray, IntArray, UInt8Array


class CoefficientContext(NamedTuple):
    """The information available to the decoder before it reads an array of coefficients."""

    cell_size: int
    activity: Float32Array  # (P, h, w): `compute_activity` of the next coarser level
    first_layer: IntArray | None  # the first layer's co-located coefficients, when coding the second layer


class FrequencyKernels(NamedTuple):
    earlier_bands: Float32Array
    all_bands: Float32Array


class CodingStage(NamedTuple):
    """Rows and columns of an array from `add_margin`, and their expected magnitudes times 2¹⁶."""

    components: slice
    cells: IntArray
    expected: FloatArray

    def compute_classes(self) -> UInt8Array:
        """Return each class in half octaves, from the float32 exponent and the leading mantissa bit."""
        bits = np.minimum(self.expected + (1 << constants.MIN_CLASS_OCTAVE), 1 << 24).view(np.int32)
        return np.asarray(
            (bits >> 22).astype(np.uint8) - np.uint8(2 * (127 + constants.MIN_CLASS_OCTAVE) % 256)
        )


def add_margin(coefficients: Array) -> Array:
    """Return `coefficients` (components, P, h, w) as (components, cells), with zeros after each plane."""
    component_count, plane_count, h, w = coefficients.shape
    padded = np.zeros((component_count, plane_count, h + 1, w + 1), coefficients.dtype)
    padded[..., :h, :w] = coefficients
    return padded.reshape(component_count, plane_count * (h + 1) * (w + 1))


def remove_margin(coefficients: Array, grid: tuple[int, ...]) -> Array:
    plane_count, h, w = grid
    return coefficients.reshape(len(coefficients), plane_count, h + 1, w + 1)[..., :h, :w]


def iter_stages(
    magnitudes: Float32Array, context: CoefficientContext, weights: ContextWeights = CONTEXT_WEIGHTS
) -> Iterator[CodingStage]:
    """Yield the coding stages of one array of coefficients.

    `magnitudes` has the layout of `add_margin` and starts as zeros; the caller fills it in after each stage.
    """
    cell_size, activity, first_layer = context
    plane_count, _, w = activity.shape
    earlier_bands, all_bands = build_kernels(cell_size)
    if first_layer is not None:
        kernel = all_bands[: len(magnitudes), : len(first_layer)]
        layer_terms = kernel @ np.abs(add_margin(first_layer), dtype=np.float32)
    for band in _list_bands(cell_size, len(magnitudes)):
        if band.start:
            past = earlier_bands[band, : band.start] @ magnitudes[: band.start]
        else:
            past = add_margin(activity[np.newaxis]) * KERNEL_UNITS
        pass_weights = weights[cell_size, first_layer is not None, band.start > 0]
        passes = zip(_list_pass_cells(activity.shape, cell_size), pass_weights, strict=True)
        for cells, (cell_weight, neighbor_weight, band_weight, layer_weight, constant) in passes:
            weighted = magnitudes[band] * (band_weight * KERNEL_UNITS)
            weighted += past * neighbor_weight
            expected = compute_box_sums(weighted, w + 1)
            expected += past * cell_weight
            if first_layer is not None and layer_weight:
                by_plane = expected.reshape(len(expected), plane_count, -1)
                by_plane += layer_terms[band, np.newaxis] * layer_weight
            yield CodingStage(band, cells, expected.take(cells, axis=1) + constant * KERNEL_UNITS)


def compute_box_sums(values: FloatArray, stride: int) -> FloatArray:
    """Return 3 × 3 sums over the flattened `values`, in which vertical neighbors are `stride` apart."""
    flat = values.ravel()
    columns = flat.copy()
    columns[stride:] += flat[:-stride]
    columns[:-stride] += flat[stride:]
    sums = columns.copy()
    sums[1:] += columns[:-1]
    sums[:-1] += columns[1:]
    return sums.reshape(values.shape)


def compute_activity(coefficients: IntArray, grid: tuple[int, ...]) -> Float32Array:
    """Return, for each cell of `grid` (h, w), the summed magnitude of its parent cell's `coefficients`."""
    sums = np.abs(coefficients[constants.FIRST_ACTIVITY_COMPONENT :], dtype=np.float32).sum(axis=0)
    return np.asarray(sums.repeat(4, axis=1).repeat(4, axis=2)[:, : grid[0], : grid[1]])


@lru_cache(maxsize=16)
def _list_pass_cells(grid: tuple[int, ...], cell_size: int) -> list[IntArray]:
    _, h, w = grid
    passes = np.array(CELL_PASSES[cell_size], np.int8)[np.arange(h)[:, np.newaxis] % 2, np.arange(w) % 2]
    numbered = add_margin(np.broadcast_to(passes + 1, (1, *grid)))
    return [np.flatnonzero(numbered == index + 1) for index in range(np.max(CELL_PASSES[cell_size]) + 1)]


def _list_bands(cell_size: int, count: int) -> list[slice]:
    """Return the slice of each frequency band among the first `count` components after the mean."""
    starts = [start for start in BAND_STARTS[cell_size] if start < count]
    return [slice(start, stop) for start, stop in pairwise([*starts, count])]


@cache
def build_kernels(cell_size: int) -> FrequencyKernels:
    """Return weights in 64ths that decay with frequency distance, over earlier bands and over all bands."""
    points = list_frequencies(cell_size)[1:]
    distances = np.square(points[:, np.newaxis] - points).sum(axis=-1)
    weights = constants.KERNEL_BASE_WEIGHT // np.maximum(distances, 1) ** 2
    band = np.searchsorted(BAND_STARTS[cell_size], np.arange(len(points)), "right")
    earlier_bands = weights * (band[:, np.newaxis] > band)
    all_bands = weights * np.where(distances, 1, constants.SAME_FREQUENCY_FACTOR)
    return FrequencyKernels(_normalize_rows(earlier_bands), _normalize_rows(all_bands))


def _normalize_rows(weights: IntArray) -> Float32Array:
    totals = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return np.asarray((KERNEL_UNITS * weights + totals // 2) // totals, np.float32)
