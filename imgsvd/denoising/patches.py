"""Transforms between image planes and the DCT coefficients of their overlapping patches."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from imgsvd.linalg.dct import get_dct_basis
from imgsvd.utils.arrays import Float32Array, Float64Array, FloatArray
from imgsvd.utils.blocks import iter_row_blocks

PATCH_SIDE = 8
PATCH_AREA = PATCH_SIDE * PATCH_SIDE


@cache
def get_patch_basis(side: int) -> tuple[Float32Array, Float64Array]:
    """Return the 2-D DCT basis (side², side²) as rows, and their ascending frequencies in cycles/pixel."""
    frequencies = np.hypot(*np.divmod(np.arange(side**2), side)) / (2 * side)
    order = np.argsort(frequencies, kind="stable")
    return np.kron(get_dct_basis(side), get_dct_basis(side)).astype(np.float32)[order], frequencies[order]


def analyze_planes(planes: FloatArray, side: int, coefficient_counts: Sequence[int]) -> Float32Array:
    """Return the lowest `coefficient_counts[c]` DCT terms (h, w, d) of the patches of each plane c."""
    windows = sliding_window_view(planes, (side, side), axis=(1, 2)).transpose(0, 3, 4, 1, 2)
    height, width = windows.shape[3:]
    coefficients = np.empty((height, width, sum(coefficient_counts)), np.float32)
    for rows in iter_row_blocks((height, width, side**2)):
        block = coefficients[rows].reshape(-1, coefficients.shape[2])
        for plane, (basis, columns) in zip(windows, _list_bases(side, coefficient_counts), strict=True):
            np.matmul(plane[:, :, rows].reshape(side**2, -1).T, basis.T, out=block[:, columns])
    return coefficients


def synthesize_planes(coefficients: FloatArray, side: int, coefficient_counts: Sequence[int]) -> Float32Array:
    """Overlap-add the patches with `coefficients` (h, w, d) into planes (C, H, W)."""
    height, width = coefficients.shape[:2]
    planes = np.zeros((len(coefficient_counts), height + side - 1, width + side - 1), np.float32)
    for rows in iter_row_blocks((height, width, side), multiple=side):
        block = coefficients[rows].reshape(-1, coefficients.shape[2])
        for plane, (basis, columns) in zip(planes, _list_bases(side, coefficient_counts), strict=True):
            for (y, x), pixels in zip(np.ndindex(side, side), basis.T @ block[:, columns].T, strict=True):
                plane[y:, x:][rows, :width] += pixels.reshape(-1, width)
    return planes


def accumulate_weights(weights: FloatArray, side: int) -> FloatArray:
    """Return, for each pixel, the sum of the `weights` (h, w) of the patches of `side` that cover it."""
    for _ in range(2):
        sums = np.zeros((len(weights) + side - 1, weights.shape[1]), weights.dtype)
        for offset in range(side):
            sums[offset : offset + len(weights)] += weights
        weights = np.ascontiguousarray(sums.T)
    return weights


def _list_bases(side: int, coefficient_counts: Sequence[int]) -> list[tuple[Float32Array, slice]]:
    """Return the truncated basis of each plane, and the slice of its coefficients within a patch."""
    bounds = pairwise(accumulate(coefficient_counts, initial=0))
    return [(get_patch_basis(side)[0][: stop - start], slice(start, stop)) for start, stop in bounds]
