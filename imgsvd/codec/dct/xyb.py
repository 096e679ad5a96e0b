"""The color transform of perceptual coding, based on JPEG XL's XYB color space.

Samples are converted from 8-bit sRGB to cube roots of cone responses, in which equal errors are about equally
visible at any lightness and saturation. The planes are XYB's luma, and its two chroma components minus their
regression on the luma. Similar frames are also decorrelated by a KLT.

Reference: Alakuijala et al. (2019), "JPEG XL next-generation image compression architecture and coding
tools", Proceedings of SPIE 11137.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from imgsvd.codec import constants
from imgsvd.codec.constants import SRGB_GAMMA, SRGB_KNEE, SRGB_OFFSET, SRGB_SLOPE
from imgsvd.codec.dct.lapping import pad_to_cells
from imgsvd.linalg.gram import compute_gram_matrix, compute_principal_axes
from imgsvd.utils.arrays import Array, Float32Array, FloatArray, IntArray, UInt8Array
from imgsvd.utils.blocks import iter_row_blocks, split_evenly

# Y, X and B from the cone responses, with X scaled as in SSIMULACRA2.
OPPONENT_MATRIX = np.array([[0.5, 0.5, 0], [7, -7, 0], [-0.5, -0.5, 1]])
VECTOR_PRECISION = 10  # fractional bits of a vector's entries

SAMPLED_PIXELS = 1 << 15  # of each frame, for the means and the Gram matrices
DIFFERENCE_DISTANCE = 3  # the Gram matrices are of differences over this many pixels
DIFFERENCE_LIMIT = 0.1  # larger differences are attenuated, so that a few saturated edges do not dominate
MAX_MIXED_BITS_RATIO = 0.8  # frames are mixed if that reduces their estimated bits to this fraction or less


def convert_from_srgb(pixels: UInt8Array) -> FloatArray:
    """Return the cone responses (C, n), from about 0.16 to 1, of gray or RGB `pixels` (n, C)."""
    linear = _get_absorbance(pixels.shape[1]) @ _build_linear_table().take(pixels).T
    linear += constants.ABSORBANCE_BIAS
    return _raise_to_power(linear, 1 / 3)


def convert_to_srgb(responses: FloatArray) -> FloatArray:
    """Return sRGB pixels (n, C), neither rounded nor clipped, from the cone `responses` (n, C)."""
    linear = responses * responses
    linear *= responses
    linear -= constants.ABSORBANCE_BIAS
    linear = linear @ _get_absorbance(responses.shape[1], inverse=True).T
    curve = _raise_to_power(np.maximum(linear, SRGB_KNEE), 1 / SRGB_GAMMA)
    curve *= 255 * (1 + SRGB_OFFSET)
    curve -= 255 * SRGB_OFFSET
    linear *= 255 * SRGB_SLOPE
    return np.asarray(np.fmin(linear, curve, out=linear))


def _raise_to_power(values: FloatArray, exponent: float) -> FloatArray:
    """Overwrite positive `values`. Without AVX-512, NumPy vectorizes `exp` and `log`, but not `cbrt`."""
    np.log(values, out=values)
    values *= exponent
    return np.asarray(np.exp(values, out=values))


@cache
def _get_absorbance(bands: int, *, inverse: bool = False) -> FloatArray:
    matrix = np.array(constants.ABSORBANCE if bands == 3 else [[1]], np.float32)
    return np.linalg.inv(matrix) if inverse else matrix


@cache
def _build_linear_table() -> Float32Array:
    levels = np.arange(256) / 255
    curve = ((levels + SRGB_OFFSET) / (1 + SRGB_OFFSET)) ** SRGB_GAMMA
    return np.where(levels <= SRGB_KNEE * SRGB_SLOPE, levels / SRGB_SLOPE, curve).astype(np.float32)


class ColorTransform(NamedTuple):
    """A range of frames as means + Σ plane × vector. The planes are Y of all frames, then X, then B."""

    frames: slice
    means: FloatArray
    vectors: Array


def sample_rows(samples: UInt8Array) -> UInt8Array:
    _, height, width, _ = samples.shape
    stride = min(-(-height * width // SAMPLED_PIXELS), height)
    return samples[:, stride // 2 :: stride]


def compute_differences(rows: FloatArray, distance: int) -> FloatArray:
    return np.asarray(rows - np.roll(rows, distance, axis=-1))


def iter_color_transforms(samples: UInt8Array, step: float) -> Iterator[ColorTransform]:
    """Yield a transform for each group of `samples` (F, H, W, C): a run of similar frames, or one frame."""
    frames, *_, bands = samples.shape
    opponents = OPPONENT_MATRIX if bands == 3 else np.eye(1)
    for run in split_evenly(frames, constants.MAX_MIXED_FRAMES):
        responses = _compute_responses(sample_rows(samples[run]))
        means = responses.mean(axis=(2, 3), dtype=np.float64).T
        differences = compute_differences(responses, DIFFERENCE_DISTANCE).reshape(bands, len(means), -1)
        differences = np.tensordot(opponents, differences, 1)
        frame_vectors = _compute_frame_vectors(differences[0] / step)
        if frame_vectors is not None:
            yield ColorTransform(run, means, _compute_plane_vectors(frame_vectors, opponents, differences))
            continue
        for index, frame in enumerate(range(run.start, run.stop)):
            vectors = _compute_plane_vectors(np.eye(1), opponents, differences[:, index])
            yield ColorTransform(slice(frame, frame + 1), means[index], vectors)


def _compute_frame_vectors(differences: FloatArray) -> FloatArray | None:
    """Return the KLT across frames for the luma `differences` (F, n) in steps, or None if not useful."""
    vectors = compute_principal_axes(compute_gram_matrix([differences]))[1]
    separate_bits = np.log1p(np.square(differences)).sum()
    mixed_bits = np.log1p(np.square(vectors @ differences)).sum()
    return vectors if mixed_bits <= MAX_MIXED_BITS_RATIO * separate_bits else None


def _compute_plane_vectors(
    frame_vectors: FloatArray, opponents: FloatArray, differences: FloatArray
) -> IntArray:
    """Return the planes' vectors as integers. The luma vector includes each chroma's regression on luma."""
    differences = differences.reshape(len(opponents), -1)
    damped = differences / np.sqrt(np.square(differences).sum(axis=0) + DIFFERENCE_LIMIT**2)
    gram = compute_gram_matrix([damped])
    band_vectors = np.eye(len(opponents))
    band_vectors[0, 1:] = gram[0, 1:] / (gram[0, 0] + DIFFERENCE_LIMIT**2)
    band_vectors = band_vectors @ np.linalg.inv(opponents).T
    vectors = np.concatenate([np.kron(frame_vectors, vector) for vector in band_vectors])
    return np.asarray(np.rint(np.ldexp(vectors, VECTOR_PRECISION)), np.int64)


def _compute_responses(samples: UInt8Array) -> FloatArray:
    """Return the cone responses (C, F, H, W) of `samples` (F, H, W, C)."""
    return convert_from_srgb(samples.reshape(-1, samples.shape[-1])).reshape(-1, *samples.shape[:3])


def compute_planes_and_luma(
    samples: UInt8Array, means: FloatArray, unmixing: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the planes (P, H, W) of `samples` (F, H, W, C) in steps and the luma, padded to cells."""
    frames, height, width, _ = samples.shape
    planes, luma = (np.empty((count, height, width), np.float32) for count in (len(unmixing), frames))
    for rows in iter_row_blocks((height, width, len(unmixing))):
        responses = _compute_responses(samples[:, rows])
        luma[:, rows] = responses[:2].mean(axis=0)
        channels = responses.swapaxes(0, 1).reshape(len(unmixing), -1)
        channels -= means.reshape(-1, 1).astype(np.float32)
        planes[:, rows] = (unmixing @ channels).reshape(len(planes), -1, width)
    return pad_to_cells(planes, constants.CELL_SIDE), pad_to_cells(luma, constants.CELL_SIDE)
