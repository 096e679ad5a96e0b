"""The rank method: the DCT of each channel's singular vectors, quantized with steps proportional to 1/σ.

A channel is Σ wₖ·aₖ·bₖᵀ, where aₖ and bₖ are the inverse DCTs of integers and wₖ is a stored weight.
Column means are an additional first term, whose `a` is constant.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from imgsvd.codec.constants import (
    CLASS_COUNT,
    FIRST_TERM_CLASS,
    MAX_EXPONENT,
    MAX_MAGNITUDE,
    NEIGHBOR_WEIGHTS,
    RUNNING_MEAN_TERMS,
)
from imgsvd.codec.container.header import Header
from imgsvd.codec.entropy.run_length import EntropyDecoder, EntropyEncoder
from imgsvd.codec.fields import PayloadReader, compute_bit_lengths, encode_signed_exp_golomb, require_valid
from imgsvd.linalg.dct import compute_dct, compute_inverse_dct
from imgsvd.linalg.factors import SVD
from imgsvd.lowrank.color import convert_factors_to_rgb
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.reconstruction import reconstruct_samples
from imgsvd.lowrank.rules import ImageRank
from imgsvd.utils.arrays import Array, Float64Array, FloatArray, IntArray, UInt8Array
from imgsvd.utils.blocks import split_evenly

MAX_INTEGER = 2.0**52  # float64 does not represent much larger integers exactly
ROUNDING_OFFSET = 0.42  # added to a magnitude before truncation; below ½, the saved bits outweigh the error

# An FFT of prime length needs 150 bytes per sample, so a longer vector is transformed in blocks.
MAX_DIRECT_IDCT_LENGTH, IDCT_BLOCK_COUNT = 1 << 21, 12


@dataclass(frozen=True)
class QuantizedTerms:
    """The terms of all channels, in channel order: weight `exponents` (terms,), `integers` (terms, H + W)."""

    exponents: NDArray[np.int64]
    integers: NDArray[np.int64]


class FactorQuantizer:
    """Quantizes a decomposition with any step Δ, adding a squared error of about Δ²/12 per coefficient."""

    def __init__(self, decomposition: Decomposition) -> None:
        height = decomposition.source.frames.shape[1]
        vectors, values = [], []
        for (u, s, vt), means in zip(decomposition.factors, decomposition.means, strict=True):
            if decomposition.centered:
                scale = float(np.abs(means).max()) or 1.0
                norm = float(np.linalg.norm(means / scale)) or 1.0
                u = np.column_stack([np.full(height, height**-0.5), u])
                s = np.append(scale * norm * height**0.5, s)
                vt = np.vstack([means / scale / norm, vt])
            vectors.append(np.hstack([compute_dct(u.T), compute_dct(vt)]))
            values.append(s)
        self._vectors, self._values = np.concatenate(vectors), np.concatenate(values)

    @property
    def coefficient_count(self) -> int:
        return self._vectors.size

    def quantize_terms(self, step: float) -> QuantizedTerms | None:
        """Return the terms quantized with `step`, or None if `step` is too small for float64."""
        with np.errstate(over="ignore"):
            norms = self._values / step
        if not norms.max() < MAX_INTEGER:
            return None
        exponents = np.rint(2 * (math.log2(step) - np.log2(np.maximum(norms, 1))))
        norms = np.sqrt(norms * np.exp2(math.log2(step) - exponents / 2))
        scaled = self._vectors * norms[:, np.newaxis]
        integers = (scaled + np.copysign(ROUNDING_OFFSET, scaled)).astype(np.int64)
        return QuantizedTerms(exponents.astype(np.int64), integers)


def encode_terms(terms: QuantizedTerms, header: Header) -> bytes:
    encoder = EntropyEncoder()
    for rows, classes in _iter_stages(terms.integers, header):
        encoder.write_batch(terms.integers[rows], classes)
    return encode_signed_exp_golomb(np.diff(terms.exponents, prepend=0)) + encoder.finish()


def decode_terms(data: memoryview, header: Header) -> QuantizedTerms:
    reader = PayloadReader(data)
    term_count, length = int(_count_terms(header).sum()), sum(header.frames_shape[1:3])
    exponents = np.cumsum(reader.read_signed_exp_golomb(term_count))
    largest = np.abs(exponents).max()
    require_valid(
        largest <= MAX_EXPONENT, f"a weight's exponent must be within ±{MAX_EXPONENT}, got {largest}"
    )
    decoder = EntropyDecoder(reader)
    count, expected_count = decoder.remaining_count, term_count * length
    require_valid(count == expected_count, f"the factors must have {expected_count} integers, got {count}")
    integers = np.zeros((term_count, length), np.int64)
    for rows, classes in _iter_stages(integers, header):
        indices, values = decoder.read_batch(classes.ravel())
        integers[rows[indices // length], indices % length] = values
    return QuantizedTerms(exponents, integers)


def reconstruct_color(terms: QuantizedTerms, header: Header, rank: ImageRank | None = None) -> Array:
    """Return the samples (F, H, W, C) of `terms`, from at most `rank` singular triplets per channel."""
    _, height, width, channel_count = header.color_shape
    dtype = np.float32 if header.dtype.itemsize == 1 else np.float64  # float32 suffices and is twice as fast
    left, left_norms = _compute_unit_vectors(terms.integers[:, :height], dtype)
    right, right_norms = _compute_unit_vectors(terms.integers[:, height:], dtype)
    values = np.exp2(terms.exponents / 2 + np.log2(left_norms * right_norms)).astype(dtype)
    counts, centered = _count_terms(header), header.centered
    factors, means = [], []
    for first, count in zip((np.cumsum(counts) - counts).tolist(), header.limit_ranks(rank), strict=True):
        means.append(values[first] * left[first].mean() * right[first] if centered else np.zeros(width))
        triplets = slice(first + centered, first + centered + count)
        factors.append(SVD(left[triplets].T, values[triplets], right[triplets]))
    rgb_factors, rgb_means = convert_factors_to_rgb(factors, means, header.color_space)
    return reconstruct_samples(rgb_factors, rgb_means, channel_count, header.dtype)


def _compute_unit_vectors(integers: IntArray, dtype: type) -> tuple[FloatArray, FloatArray]:
    """Return the normalized inverse DCT of each row of `integers`, and the norms, clipped to at least 1."""
    is_short = integers.shape[1] <= MAX_DIRECT_IDCT_LENGTH
    vectors = compute_inverse_dct(integers) if is_short else _compute_blocked_idct(integers)
    norms = np.maximum(np.sqrt(np.einsum("ij,ij->i", vectors, vectors)), 1)
    vectors /= norms[:, np.newaxis]
    return vectors.astype(dtype, copy=False), norms


def _compute_blocked_idct(rows: IntArray) -> Float64Array:
    """Return the inverse DCT of `rows`, by a chirp-z transform per block of frequencies and of samples."""
    from scipy.signal import zoom_fft

    n = rows.shape[1]
    vectors, blocks = np.zeros(rows.shape), split_evenly(n, -(-n // IDCT_BLOCK_COUNT))
    for frequencies, span in itertools.product([block for block in blocks if rows[:, block].any()], blocks):
        centers = np.arange(span.start, span.stop) + 0.5
        interval = [centers[0], centers[-1] + 1]
        spectrum = zoom_fft(rows[:, frequencies], interval, len(centers), fs=2 * n, endpoint=False)
        vectors[:, span] += (spectrum * np.exp(-1j * np.pi / n * frequencies.start * centers)).real
    vectors -= rows[:, :1] * (1 - 0.5**0.5)
    vectors *= math.sqrt(2 / n)
    return vectors


def _count_terms(header: Header) -> IntArray:
    """Return each channel's term count: its rank, plus one for the column means."""
    return np.asarray(np.add(header.ranks, header.centered))


def _iter_stages(integers: IntArray, header: Header) -> Iterator[tuple[IntArray, UInt8Array]]:
    """Yield, for each k, the row indices of every channel's k-th term in `integers`, and their classes.

    The classes depend only on earlier stages, so a decoder can fill `integers` while it iterates.
    """
    counts = _count_terms(header)
    rows = np.cumsum(counts) - counts
    first_classes = np.concatenate([_classify_first_term(side) for side in header.frames_shape[1:3]])
    yield rows, np.tile(first_classes, (len(rows), 1))
    means, radius = np.zeros((len(rows), len(first_classes)), np.int64), len(NEIGHBOR_WEIGHTS) // 2
    for term in range(1, counts.max()):
        has_term = counts > term
        rows, counts, means = rows[has_term] + 1, counts[has_term], means[has_term]
        magnitudes = np.minimum(np.abs(integers[rows - 1]), MAX_MAGNITUDE) << 4
        means += (magnitudes - means) // min(term, RUNNING_MEAN_TERMS)
        expected = np.convolve(means.ravel(), NEIGHBOR_WEIGHTS)[radius:-radius].reshape(means.shape)
        yield rows, compute_bit_lengths((expected // 16 + 1) ** 2).astype(np.uint8)


def _classify_first_term(length: int) -> UInt8Array:
    """Return the classes of a vector of `length` coefficients, by the bit length of each frequency index."""
    classes = np.full(length, CLASS_COUNT - 1, np.uint8)
    for bits in range(CLASS_COUNT - FIRST_TERM_CLASS):
        classes[1 << bits >> 1 : 1 << bits] = FIRST_TERM_CLASS + bits
    return classes
