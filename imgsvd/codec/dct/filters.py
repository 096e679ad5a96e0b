"""Filters for a decoded plane: deringing in perceptual payloads, and a least-squares restoration filter.

Deringing is one step of anisotropic diffusion controlled by the masking. A masked patch contains an edge and
has a coarse step, so a gradient that is small relative to that step is ringing.

Restoration removes ringing and sharpens edges. Each pair of opposite neighbors gives two second differences,
one unclipped and one of clipped gradients, with weights quadratic in the pair's alignment with the local
gradient. The filter is thus continuous in the samples, and rounding differences cannot flip a decision.

Reference: Perona and Malik (1990), "Scale-space and edge detection using anisotropic diffusion", IEEE TPAMI.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np

from imgsvd.codec import constants
from imgsvd.codec.constants import FILTER_BLOCK_SIDE, FILTER_OFFSETS, FILTER_SHAPE, FILTER_UNITS
from imgsvd.codec.dct.contexts import compute_box_sums
from imgsvd.codec.dct.tiling import upsample_nearest
from imgsvd.utils.arrays import FloatArray, IntArray

DERINGING_MARGIN = 2  # in samples: one neighbor, and the 3 × 3 gradients around it

# The restoration filter.
RIDGE = 30.0  # keeps the weights small where the image barely constrains them
WEIGHT_GAIN = 1.2  # coefficients are later refined for the filter, which favors a stronger one
BAND_SAMPLES = 48_000  # a band of this size fits in the CPU cache

_ANGLES = 2 * np.arctan2(*np.transpose(FILTER_OFFSETS))
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]).round()


def dering_plane(plane: FloatArray, masking: IntArray) -> None:
    """Filter `plane` (H, W), in steps, in place. `masking` (h, w) has one value for each cell."""
    limits = constants.DERINGING_SLOPE * (
        np.maximum(masking, 0) / constants.MASKING_UNITS + constants.DERINGING_OFFSET
    )
    scales = upsample_nearest(
        (constants.DERINGING_RATE / (9 * limits**2)).astype(plane.dtype), constants.CELL_SIDE
    )
    padded, scales = np.pad(plane, DERINGING_MARGIN, "edge"), np.pad(scales, DERINGING_MARGIN).ravel()
    flat, width = padded.ravel(), padded.shape[1]
    horizontal, vertical = flat[1:] - flat[:-1], flat[width:] - flat[:-width]
    for shift, gradients in (1, horizontal), (width, vertical):
        flow = compute_box_sums(np.square(gradients), width)
        flow *= scales[:-shift]
        np.subtract(constants.DERINGING_RATE, flow, out=flow)
        np.maximum(flow, 0, out=flow)
        flow *= gradients
        flat[:-shift] += flow
        flat[shift:] -= flow
    plane[...] = padded[DERINGING_MARGIN:-DERINGING_MARGIN, DERINGING_MARGIN:-DERINGING_MARGIN]


def restore_plane(plane: FloatArray, weights: IntArray) -> None:
    """Filter `plane` (H, W), in steps, in place. `weights` has the shape `FILTER_SHAPE`."""
    scaled = (weights / FILTER_UNITS).astype(plane.dtype)
    for rows, band in _iter_bands(plane):
        width = band.shape[1]
        gains = (scaled @ _compute_alignments(band)).repeat(FILTER_BLOCK_SIDE, axis=-1)
        gains = gains.reshape(2 * len(FILTER_OFFSETS), -1, 1, width)
        filtered = band[FILTER_BLOCK_SIDE:-FILTER_BLOCK_SIDE].reshape(-1, FILTER_BLOCK_SIDE, width).copy()
        for gain, difference in zip(gains, _iter_second_differences(band), strict=True):
            change = difference.reshape(filtered.shape)
            change *= gain
            filtered += change
        plane[rows] = filtered.reshape(-1, width)[:, FILTER_BLOCK_SIDE:-FILTER_BLOCK_SIDE]


class RestorationFit:
    """The normal equations of the filter weights, from one row of each block in every second band."""

    def __init__(self) -> None:
        self._gram = np.zeros((math.prod(FILTER_SHAPE) + 1,) * 2)
        self._fitted_count = 0

    def add_plane(self, plane: FloatArray, original: FloatArray) -> None:
        for rows, band in islice(_iter_bands(plane), 0, None, 2):
            width = band.shape[1]
            powers = _compute_alignments(band).repeat(FILTER_BLOCK_SIDE, axis=-1)
            powers = powers.reshape(len(FILTER_OFFSETS), 1, 3, -1, width)
            powers[..., :FILTER_BLOCK_SIDE] = powers[..., -FILTER_BLOCK_SIDE:] = 0
            sampled, differences = np.s_[1::FILTER_BLOCK_SIDE], _iter_second_differences(band)
            lines = np.array([difference.reshape(-1, width)[sampled].copy() for difference in differences])
            terms = np.zeros((len(self._gram), *lines.shape[1:]), plane.dtype)
            products = terms[:-1].reshape(*FILTER_SHAPE, -1, width)
            np.multiply(lines.reshape(len(FILTER_OFFSETS), 2, 1, -1, width), powers, out=products)
            errors = original[rows][sampled] - plane[rows][sampled]
            terms[-1, :, FILTER_BLOCK_SIDE:-FILTER_BLOCK_SIDE] = errors
            matrix = terms.reshape(len(terms), -1)
            self._gram += matrix @ matrix.T
            self._fitted_count += matrix.shape[1]

    def solve_weights(self, sample_count: int) -> tuple[IntArray, float]:
        """Return the best weights and their estimated squared error reduction on `sample_count` samples."""
        gram, moments = self._gram[:-1, :-1], self._gram[-1, :-1]
        weights = np.linalg.solve(gram + np.diag(RIDGE + 1e-5 * gram.diagonal()), moments)
        noise_gain = len(moments) * self._gram[-1, -1] / self._fitted_count  # expected from overfitting
        gain = float(weights @ moments - 2 * noise_gain) * sample_count / self._fitted_count
        return np.rint(weights * WEIGHT_GAIN * FILTER_UNITS).astype(np.int64).reshape(FILTER_SHAPE), gain


def _iter_bands(plane: FloatArray) -> Iterator[tuple[slice, FloatArray]]:
    """Yield bands of rows from an edge-padded copy of `plane`, each with a margin of one block."""
    padded = np.pad(plane, FILTER_BLOCK_SIDE, "edge")
    rows = FILTER_BLOCK_SIDE * max(BAND_SAMPLES // (FILTER_BLOCK_SIDE * padded.shape[1]), 2)
    for top in range(0, len(plane), rows):
        yield slice(top, top + rows), padded[top : top + rows + 2 * FILTER_BLOCK_SIDE]


def _iter_second_differences(band: FloatArray) -> Iterator[FloatArray]:
    """Yield the unclipped and clipped second difference of `band` for each offset, in a reused array."""
    flat, margin = band.ravel(), FILTER_BLOCK_SIDE * band.shape[1]
    difference, buffer = np.empty(len(flat) - 2 * margin, band.dtype), np.empty_like(flat)
    for row_offset, column_offset in FILTER_OFFSETS:
        shift = row_offset * band.shape[1] + column_offset
        gradients = buffer[: len(difference) + shift]
        np.subtract(flat[margin : shift - margin], flat[margin - shift : -margin], out=gradients)
        yield np.subtract(gradients[shift:], gradients[:-shift], out=difference)
        gradients.clip(-constants.FILTER_CLIP, constants.FILTER_CLIP, out=gradients)
        yield np.subtract(gradients[shift:], gradients[:-shift], out=difference)


def _compute_alignments(band: FloatArray) -> FloatArray:
    """Return powers 0 to 2 of cos 2θ, as (offsets, 3, blocks), for the blocks of `band`.

    θ is the angle between an offset and the gradients in the block's two middle rows.
    """
    width = band.shape[1]
    flat, margin = band.ravel(), FILTER_BLOCK_SIDE * width
    right, left = (
        flat[margin + shift : shift - margin].reshape(-1, margin)[:, width : 3 * width] for shift in (1, -1)
    )
    blocks = band[FILTER_BLOCK_SIDE:-FILTER_BLOCK_SIDE].reshape(-1, margin)
    dx, dy = right - left, blocks[:, 2 * width :] - blocks[:, : 2 * width]
    products = np.array([dx * dx, dy * dy, dx * dy])
    columns = (products[..., :width] + products[..., width:]).reshape(3, -1)
    xx, yy, xy = columns[:, 0::4] + columns[:, 1::4] + columns[:, 2::4] + columns[:, 3::4]
    powers = np.ones((len(FILTER_OFFSETS), 3, len(xx)), band.dtype)
    orientations = np.array([xx - yy, 2 * xy]) / (xx + yy + constants.FILTER_FLAT_ENERGY)
    powers[:, 1] = _DIRECTIONS.astype(band.dtype) @ orientations
    np.square(powers[:, 1], out=powers[:, 2])
    return powers
