"""PSNR, RMSE and maximum error of decoded or reconstructed pixels."""

import math
from collections.abc import Iterable
from itertools import product
from typing import NamedTuple

import numpy as np

from imgsvd.image.picture import Picture
from imgsvd.image.sample_range import compute_sample_range, compute_streamed_range
from imgsvd.image.stream import Stream
from imgsvd.utils.arrays import Array, BoolArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.progress import track_progress

SAFE_MAGNITUDES = 1e-100, 1e100  # whose squares sum without overflow or underflow in float64


class Quality(NamedTuple):
    psnr: float
    rmse: float
    peak: float
    max_error: float


class ErrorStatistics(NamedTuple):
    """The count, Euclidean norm and maximum magnitude of a set of sample errors."""

    sample_count: int = 0
    norm: float = 0.0
    max_error: float = 0.0

    @classmethod
    def combine(cls, parts: Iterable[ErrorStatistics]) -> ErrorStatistics:
        sample_count, norms, max_error = zip(cls(), *parts, strict=True)
        return cls(sum(sample_count), math.hypot(*norms), max(max_error))

    @property
    def rmse(self) -> float:
        return self.norm / math.sqrt(max(self.sample_count, 1))

    def to_quality(self, peak: float) -> Quality:
        return Quality(compute_psnr(self.rmse, peak), self.rmse, peak, self.max_error)


def compute_peak(picture: Picture | Stream) -> float:
    """Return the PSNR peak: 255 for 8-bit images, otherwise the sample range without isolated extremes."""
    if picture.layout.dtype.itemsize == 1:
        return 255.0
    if isinstance(picture, Picture):
        low, high = compute_sample_range(picture.color, picture.evaluation_mask)
    else:
        blocks = (picture.read_picture(*block) for block in track_progress(picture.split_blocks(), "range"))
        size = math.prod(picture.layout.color_shape)
        low, high = compute_streamed_range(((block.color, block.evaluation_mask) for block in blocks), size)
    return high - low


def compute_psnr(rmse: float, peak: float) -> float:
    """Return 20·log₁₀(peak / rmse), which is infinite if `rmse` is 0."""
    if rmse == 0:
        return math.inf
    return 20 * math.log10(peak / rmse) if peak else -math.inf


def compute_errors(original: Array, other: Array, mask: BoolArray | None = None) -> ErrorStatistics:
    """Summarize the differences of two (F, H, W, C) arrays over the samples in `mask`."""
    parts = []
    for block in product(iter_row_blocks(original.shape), iter_row_blocks(original.shape[1:])):
        absolute_error = compute_absolute_error(original[block], other[block])
        sample_count = absolute_error.size
        if mask is not None:
            absolute_error[~mask[block]] = 0
            sample_count = int(np.count_nonzero(mask[block]))
        max_error = float(absolute_error.max())
        parts.append(ErrorStatistics(sample_count, _compute_norm(absolute_error, max_error), max_error))
    return ErrorStatistics.combine(parts)


def compute_quality(original: Picture, other: Picture) -> Quality:
    """Compare `other` with `original` over the `evaluation_mask` of `original`."""
    errors = compute_errors(original.color, other.color, original.evaluation_mask)
    return errors.to_quality(compute_peak(original))


def compute_absolute_error(original: Array, other: Array) -> Array:
    """Return |original − other|. Integers stay integers: exact at 64 bits, and fast at 8 and 16."""
    if original.dtype == other.dtype and original.dtype.kind in "iu":
        wrapped = np.asarray(np.maximum(original, other) - np.minimum(original, other))
        return wrapped.view(f"u{other.itemsize}")
    with np.errstate(over="ignore", invalid="ignore"):  # missing samples may have any value
        difference: Array = np.subtract(original, other, dtype=np.float64)
    return np.abs(difference, out=difference)


def _compute_norm(absolute_error: Array, max_error: float) -> float:
    """Return the Euclidean norm in float64, scaling first if a square could overflow or underflow."""
    if absolute_error.dtype.kind == "u" and absolute_error.itemsize <= 2:  # exact, and three times as fast
        import numkong

        return math.sqrt(numkong.moments(absolute_error.ravel("K"))[1])
    exponent = 0 if SAFE_MAGNITUDES[0] < max_error < SAFE_MAGNITUDES[1] else math.frexp(max_error)[1]
    scaled = np.ldexp(absolute_error, -exponent) if exponent else np.asarray(absolute_error, np.float64)
    scaled = np.ravel(scaled, "K")
    with np.errstate(over="ignore"):
        return float(np.ldexp(math.sqrt(np.dot(scaled, scaled)), exponent))
