"""Multiscale DCT denoising: the pilot estimate of a plane that has white noise of unit variance.

The first pass hard-thresholds the DCT coefficients of overlapping patches. A second can apply the empirical
Wiener filter of that result. Noise at scales larger than a patch is removed at half resolution.

Pierazzo, Morel and Facciolo (2017), "Multi-scale DCT denoising", Image Processing On Line 7.
"""

from collections.abc import Callable

import numpy as np

from imgsvd.denoising.patches import PATCH_AREA, PATCH_SIDE, accumulate_weights, get_patch_basis
from imgsvd.utils.arrays import FloatArray

# In standard deviations of the noise. It was the best value from 2.4 to 3.1 on photographs.
HARD_THRESHOLD = 2.8

# Thresholding increases the error of a patch that has signal at all frequencies. For noise, the mean energy
# of the higher half of the frequencies exceeds this value in 0.1% of the patches.
MIN_TEXTURE_ENERGY = 2

# The (y, x) offset of each tiling, evenly distributed over a patch. Twice as many tilings gain 0.02 dB.
TILING_OFFSETS = (0, 0), (4, 4), (2, 6), (6, 2), (1, 3), (5, 7), (3, 1), (7, 5)

# One row of a patch as a single item, which NumPy copies several times faster than eight floats.
PATCH_ROW_DTYPE = np.dtype((np.void, PATCH_SIDE * np.dtype(np.float32).itemsize))


def compute_pilot_estimate(plane: FloatArray, use_wiener: bool = False) -> FloatArray:
    """Return the denoised float32 `plane` (H, W), whose noise has standard deviation 1."""
    fine = shrink_patches(plane, _compute_threshold_gains)
    if use_wiener:
        fine = shrink_patches(plane, compute_wiener_gains, fine)
    if min(plane.shape) >= 8 * PATCH_SIDE:
        coarse = compute_pilot_estimate(_downsample_plane(plane), use_wiener)
        fine += _upsample_plane(coarse - _downsample_plane(fine))[: plane.shape[0], : plane.shape[1]]
    return fine


def shrink_patches(
    plane: FloatArray, compute_gains: Callable[[FloatArray], FloatArray], guide: FloatArray | None = None
) -> FloatArray:
    """Multiply the AC coefficients of the patches of float32 `plane` (H, W) by gains, and average them.

    `compute_gains` maps the squared coefficients (N, 64) of `guide`, or else of `plane`, to gains. A patch's
    weight is the inverse of its residual noise variance.
    """
    side, (height, width), basis = PATCH_SIDE, plane.shape, get_patch_basis(PATCH_SIDE)[0]
    margins = (side, side + -height % side), (side, side + -width % side)
    padded = [np.pad(image, margins, "reflect") for image in (plane, guide) if image is not None]
    total, corner_weights = np.zeros_like(padded[0]), np.zeros_like(padded[0])
    row_count, column_count = len(total) // side - 1, total.shape[1] // side - 1
    for y, x in TILING_OFFSETS:
        tiling = np.s_[y : y - side, x : x - side]
        patches = (_swap_row_axes(image[tiling], row_count, side) for image in padded)
        spectra = [rows.reshape(-1, PATCH_AREA) @ basis.T for rows in patches]
        coefficients, gains = spectra[0], compute_gains(np.square(spectra[-1]))
        gains[:, 0] = 1
        weights = 1 / np.einsum("ij,ij->i", gains, gains)
        coefficients *= gains
        coefficients *= weights[:, np.newaxis]
        total[tiling] += _swap_row_axes(coefficients @ basis, row_count, column_count).reshape(
            side * row_count, -1
        )
        corner_weights[tiling][::side, ::side] = weights.reshape(row_count, column_count)
    coverage = accumulate_weights(corner_weights[:-side, :-side], side)
    return np.asarray(total[side:, side:][:height, :width] / coverage[side:, side:][:height, :width])


def compute_wiener_gains(squares: FloatArray) -> FloatArray:
    """Replace the signal energies `squares` by their Wiener gains for unit noise."""
    return np.divide(squares, squares + 1, out=squares)


def _compute_threshold_gains(squares: FloatArray) -> FloatArray:
    """Return hard-threshold gains, raised in texture by James–Stein shrinkage of the higher frequencies."""
    half = PATCH_AREA // 2
    energies = squares[:, half:] @ np.full(half, 1 / half, np.float32)
    min_gains = 1 - MIN_TEXTURE_ENERGY / np.maximum(energies, MIN_TEXTURE_ENERGY)
    np.greater(squares, HARD_THRESHOLD**2, out=squares)
    np.maximum(squares, min_gains[:, np.newaxis], out=squares)
    return squares


def _swap_row_axes(samples: FloatArray, first_length: int, second_length: int) -> FloatArray:
    """Convert between a tiling and its patches: swap axes 1 and 2 of the 3-D array of 8-pixel rows."""
    rows = samples.view(PATCH_ROW_DTYPE).reshape(first_length, second_length, -1)
    return np.ascontiguousarray(rows.swapaxes(1, 2)).view(np.float32)


def _downsample_plane(plane: FloatArray) -> FloatArray:
    """Return half the sum of each 2×2 block of `plane`, which preserves the variance of the noise."""
    padded = np.pad(plane, [(0, length % 2) for length in plane.shape], "reflect")
    rows = padded[::2] + padded[1::2]
    return np.asarray((rows[:, ::2] + rows[:, 1::2]) / 2)


def _upsample_plane(plane: FloatArray) -> FloatArray:
    """Invert `_downsample_plane` for the low frequencies of `plane` only, since the high ones are aliased."""
    for _ in range(2):
        rows = np.pad(plane.T, ((2, 2), (0, 0)), "edge")
        smooth = rows[:-2] + 2 * rows[1:-1] + rows[2:]
        plane = np.empty((2 * len(smooth) - 4, smooth.shape[1]), np.float32)
        plane[::2], plane[1::2] = 3 * smooth[1:-1] + smooth[:-2], 3 * smooth[1:-1] + smooth[2:]
    return plane / (2 * 16**2)
