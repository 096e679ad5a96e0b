"""The CDF 9/7 wavelet transform by lifting, as a Mallat pyramid.

Synthesis operates on integers stored as floats: every sum is exact, and every product is rounded.

Reference: Daubechies and Sweldens (1998), "Factoring wavelet transforms into lifting steps", Journal of
Fourier Analysis and Applications.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from imgsvd.codec.constants import BAND_GAINS, LIFTING_UNITS, LIFTING_WEIGHTS, MIN_SPLIT_LENGTH
from imgsvd.utils.arrays import FloatArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

EVEN, ODD = slice(0, None, 2), slice(1, None, 2)
BLOCK_SAMPLES = 1 << 18  # small enough for the CPU cache, and large enough for a thread
MAX_MATRIX_BYTES = 512  # a shorter row is split faster by a matrix product, which needs no transposed copy


def analyze_pyramid(values: FloatArray, axes: tuple[int, ...]) -> FloatArray:
    """Transform `values` in place along `axes`, with the low bands first and without rounding."""
    for box, axis in _list_splits(values.shape, axes):
        band = values[box]
        if axis == band.ndim - 1 and band.shape[axis] * band.itemsize <= MAX_MATRIX_BYTES:
            band[...] = np.tensordot(band, _get_split_matrix(band.shape[axis]).astype(band.dtype), 1)
        else:
            _apply_to_blocks(_split_band, band, axis)
    return values


def synthesize_pyramid(values: FloatArray, axes: tuple[int, ...]) -> FloatArray:
    """Invert `analyze_pyramid` in place."""
    for box, axis in reversed(_list_splits(values.shape, axes)):
        _apply_to_blocks(_merge_band, values[box], axis)
    return values


def _split_band(band: FloatArray) -> None:
    halves = [band[EVEN].copy(), band[ODD].copy()]
    for index, weight in enumerate(LIFTING_WEIGHTS):
        halves[1 - index % 2] += _sum_neighbors(halves, 1 - index % 2) * (weight / LIFTING_UNITS)
    for subband, half, gain in zip(_get_subbands(band), halves, BAND_GAINS, strict=True):
        np.multiply(half, LIFTING_UNITS / gain, out=subband)


@lru_cache(32)
def _get_split_matrix(length: int) -> FloatArray:
    _split_band(matrix := np.eye(length))
    return matrix.T


def _merge_band(band: FloatArray) -> None:
    subbands = zip(_get_subbands(band), BAND_GAINS, strict=True)
    halves = [_scale_and_round(subband.copy(), gain) for subband, gain in subbands]
    for index, weight in reversed(list(enumerate(LIFTING_WEIGHTS))):
        halves[1 - index % 2] -= _scale_and_round(_sum_neighbors(halves, 1 - index % 2), weight)
    band[EVEN], band[ODD] = halves


def _get_subbands(band: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return views of the low and the high half of `band`."""
    return band[: (len(band) + 1) // 2], band[(len(band) + 1) // 2 :]


def _apply_to_blocks(function: Callable[[FloatArray], None], band: FloatArray, axis: int) -> None:
    """Apply `function` in parallel to blocks of `band`, each with `axis` first. `band` is at least 2-D."""
    lines = np.moveaxis(band, axis, 1)
    blocks = [lines[rows].swapaxes(0, 1) for rows in iter_row_blocks(lines.shape, BLOCK_SAMPLES)]
    map_threaded(function, blocks, blocks[0].size)


def _list_splits(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[tuple[tuple[slice, ...], int]]:
    """Return the index of each low band to split and the axis to split it along, finest first."""
    lengths, splits = list(shape), []
    while split_axes := [axis for axis in axes if lengths[axis] >= MIN_SPLIT_LENGTH]:
        splits += [(tuple(map(slice, lengths)), axis) for axis in split_axes]
        for axis in split_axes:
            lengths[axis] = (lengths[axis] + 1) // 2
    return splits


def _sum_neighbors(halves: list[FloatArray], parity: int) -> FloatArray:
    """Return, for each sample of `halves[parity]`, the sum of its two neighbors. The ends are mirrored."""
    other, sums = halves[1 - parity], np.empty_like(halves[parity])
    first = 1 - parity
    last = min(len(sums), len(other) - parity)
    np.add(other[: last - first], other[1 : last - first + 1], out=sums[first:last])
    sums[:first], sums[last:] = 2 * other[0], 2 * other[-1]
    return sums


def _scale_and_round(values: FloatArray, weight: int) -> FloatArray:
    values *= weight / LIFTING_UNITS
    return np.asarray(np.rint(values, out=values))
