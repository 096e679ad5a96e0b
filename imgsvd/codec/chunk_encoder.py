"""The encoding of one chunk: select the method, meet the target, and measure the decoded error."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from operator import call
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from imgsvd.codec import dct, lossless
from imgsvd.codec.constants import MAX_STACK_SAMPLES, CodingMethod
from imgsvd.codec.container.chunk import (
    Chunk,
    clip_to_limits,
    encode_exact_samples,
    encode_limits,
    encode_mask,
)
from imgsvd.codec.container.header import Header
from imgsvd.codec.outliers import find_outliers
from imgsvd.codec.rank_method import FactorQuantizer, encode_terms, reconstruct_color
from imgsvd.codec.target import Effort
from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.image.metrics import ErrorStatistics, compute_errors
from imgsvd.image.picture import Picture
from imgsvd.image.samples import avoid_nodata, merge_masks, select_valid_samples
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.utils.arrays import Array, BoolArray, FloatArray, IntArray
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.memory import raise_mmap_threshold
from imgsvd.utils.threads import map_threaded

if TYPE_CHECKING:
    from imgsvd.codec.wavelet import WaveletEncoder

FLOAT_MARGIN = 2.0**-20  # a relative margin, so that the bound also holds when it is checked in float32
OVERFLOW_MARGIN = 2.0**24  # range needed above the largest sample, for steps and for the norm of 10¹² errors
# With a quality target, lossless coding is preferred up to this multiple of the lossy size. Icons and
# diagrams then stay exact; for photographs the ratio is about 5.
LOSSLESS_SIZE_RATIO = 1.3
# WebP or PNG is tried only if it might reach this fraction of another exact size. On noisy stacks it is
# within a few percent of the stack method, and takes five times as long.
TRIAL_SIZE_RATIO = 0.85
MIN_PATCH_TRIAL_PIXELS = 32 * 32  # on smaller frames the patch method is larger, and up to 10 times as slow

# The PSNR that quantizing the factors may lose, and the loss that is targeted so that a retry is rare.
MAX_LOSS_DB, TARGET_LOSS_DB = 0.099, 0.09
# Factors need no higher PSNR than this, for 8-bit and for deeper images: about the samples' own precision.
SUFFICIENT_DB_8_BIT, SUFFICIENT_DB = 60.01, 100.0
MAX_ATTEMPTS = 8
SQUARED_STEP_PER_MSE = 11  # 12 for a uniform quantizer; the dead zone adds some error


class EncodedChunk(NamedTuple):
    """A chunk, with the statistics that the header and the quality report need."""

    chunk: Chunk
    errors: ErrorStatistics  # over the valid samples
    method: CodingMethod  # "lossless" if every sample is restored exactly, whatever `chunk.method` is
    missing_count: int = 0
    is_visible: bool = True  # false if alpha is zero everywhere

    @property
    def size(self) -> int:
        return len(self.chunk.to_bytes())


class ChunkEncoder:
    """Encodes the samples of one chunk to any target.

    The outliers for `tolerance` are stored exactly, like missing samples. None leaves them to the method.
    """

    def __init__(self, picture: Picture, effort: Effort = "normal", tolerance: float | None = np.inf) -> None:
        raise_mmap_threshold()
        self.picture, self.color, self.effort = picture, picture.color, effort
        self.missing, self.valid = picture.missing_color, picture.evaluation_mask
        self._outliers = None if tolerance is None else find_outliers(self.color, self.missing, tolerance)
        self._is_exact = self.missing if self._outliers is None else merge_masks(self.missing, self._outliers)
        self.filled = self.color
        if self._is_exact is not None:
            self.filled = dct.inpaint_hidden_samples(self.color, ~self._is_exact)

    @property
    def valid_count(self) -> int:
        """The number of samples over which errors are measured."""
        return self.color.size if self.valid is None else int(np.count_nonzero(self.valid))

    @cached_property
    def is_measurable(self) -> bool:
        """Whether errors can be computed in float64, without overflow and without rounding large integers."""
        if self.color.itemsize < 8:
            return True
        low, high = self.filled.min().item(), self.filled.max().item()
        if self.color.dtype.kind == "f":
            return math.isfinite(max(high, -low) * OVERFLOW_MARGIN)
        return bool(max(high, -low) <= max(2**53, (high - low) * 2**20))

    def encode_to_quality(self, quality: float) -> EncodedChunk:
        """Encode to the perceptual `quality`, which does not preserve the color of transparent pixels."""
        alpha = self.picture.alpha
        visible = alpha > 0 if alpha is not None and alpha.any() else None
        lossy = self.wrap_payload("patch", *dct.encode_to_quality(self.filled, quality, visible))
        max_size = int(LOSSLESS_SIZE_RATIO * lossy.size)
        if visible is None or visible.all():
            return self.try_lossless(max_size) or lossy
        cleared = ChunkEncoder(self.picture.with_color(self.color * visible[..., np.newaxis]))
        if exact := cleared.try_lossless(max_size):
            return exact._replace(method="patch") if self.color[~visible].any() else exact
        return lossy

    def encode_to_rmse(self, rmse: float) -> EncodedChunk:
        """Encode to at most `rmse` with the patch method, or exactly if that is smaller or necessary."""
        valid_fraction = 1.0 if self._is_exact is None else 1 - float(self._is_exact.mean())
        can_be_lossy = rmse and self.is_measurable and valid_fraction
        result = can_be_lossy and dct.encode_to_rmse(self.filled, rmse, self._measure_rmse, valid_fraction)
        return self.prefer_lossless(self.wrap_payload("patch", *result)) if result else self.encode_exactly()

    def encode_to_size(self, size: int, compute_file_size: Callable[[EncodedChunk], int]) -> EncodedChunk:
        """Return the most accurate chunk for which `compute_file_size` is at most `size`."""
        if (exact := self.try_lossless(size)) and compute_file_size(exact) <= size:
            return exact
        sizes = []
        if self.is_measurable:
            empty_chunk = self._build_chunk("patch", b"", self._is_exact, self._limits)
            overhead = compute_file_size(self._describe_chunk(empty_chunk, ErrorStatistics(), "patch"))
            for budget in (size - overhead, 0):  # a budget of 0 groups the frames for the smallest file
                lossy = self.wrap_payload("patch", *dct.encode_to_size(self.filled, budget))
                sizes.append(compute_file_size(lossy))
                if sizes[-1] <= size:
                    return lossy
        if (exact_size := compute_file_size(exact := self.encode_lossless())) <= size:
            return exact
        min_size = min([exact_size, *sizes])
        min_size += len(str(min_size + 9)) - len(str(size))  # the header stores the digits of the target
        raise ImgsvdError(
            f"size={size} is out of reach; the smallest file of this image takes {min_size} bytes"
        )

    def encode_to_bounds(self, max_error: float, rmse: float, is_exhaustive: bool) -> EncodedChunk:
        """Encode within `max_error` and `rmse`, either of which may be infinite, with the stack method.

        With `is_exhaustive`, an `rmse` is met with several transforms, and the smallest result is returned.
        """
        is_float = self.color.dtype.kind == "f"
        bound = max_error * (1 - FLOAT_MARGIN) if is_float else float(np.floor(max_error))
        if not bound or not rmse or not self.is_measurable or not (encoder := self._wavelet_encoder):
            return self.encode_exactly()

        def encode_stack() -> EncodedChunk:
            if rmse == math.inf:
                result = encoder.encode_to_max_error(bound)
            else:
                result = encoder.encode_to_rmse(rmse, self._measure_rmse, bound, 2 if is_exhaustive else 1)
            if not result:
                return self.encode_exactly()
            return self.prefer_lossless(self.wrap_payload("stack", *result, bound))

        tasks = [encode_stack]
        if is_exhaustive and bound == math.inf and self.color[0, ..., 0].size >= MIN_PATCH_TRIAL_PIXELS:
            tasks.append(partial(self.encode_to_rmse, rmse))
        return min(map_threaded(call, tasks, self.color.size), key=lambda candidate: candidate.size)

    def encode_exactly(self) -> EncodedChunk:
        """Encode without loss, with the lossless method or the stack method, whichever is smaller."""
        frame_count, *_, channel_count = self.picture.frames.shape
        is_photo = self.color.dtype == np.uint8 and frame_count == 1 and channel_count <= MAX_COLOR_CHANNELS
        if is_photo and self.effort == "normal":
            return self.encode_lossless()
        result = self._wavelet_encoder and self._wavelet_encoder.encode_lossless()
        candidates = [self.wrap_payload("stack", *result, 0)] if result else []
        if self.effort == "fast":
            return self.prefer_lossless(candidates[0]) if candidates else self.encode_lossless()
        candidates.append(self.encode_lossless("fast"))  # the smallest for noisy floats of both signs
        best = min(candidates, key=lambda candidate: candidate.size)
        if not lossless.might_fit(self.picture.frames, int(TRIAL_SIZE_RATIO * best.size)):
            return best
        return min(self.encode_lossless(), best, key=lambda candidate: candidate.size)

    def encode_lossless(self, effort: Effort | None = None) -> EncodedChunk:
        """Encode with the lossless method: WebP or PNG, or Zstandard if `effort` or the default is "fast"."""
        payload = lossless.encode_samples(self.picture.frames, effort or self.effort)
        chunk = Chunk("lossless", payload, mask=self._mask)
        return self._describe_chunk(chunk, ErrorStatistics(self.valid_count), "lossless")

    def try_lossless(self, max_size: int) -> EncodedChunk | None:
        """Return the result of `encode_lossless`, or None if it exceeds `max_size` bytes."""
        if not lossless.might_fit(self.picture.frames, max_size, self.effort):
            return None
        exact = self.encode_lossless()
        return exact if exact.size <= max_size else None

    def prefer_lossless(self, candidate: EncodedChunk) -> EncodedChunk:
        """Return the result of `encode_lossless` if it is no larger than `candidate`, else `candidate`."""
        return self.try_lossless(candidate.size) or candidate

    def wrap_payload(
        self, method: CodingMethod, payload: bytes, decoded: Array, bound: float | FloatArray = math.inf
    ) -> EncodedChunk:
        """Return the chunk of a `payload` that decodes to `decoded`, with errors above `bound` corrected.

        `bound` may have a value for each channel.
        """
        # The stack method maps integers of up to 32 bits to levels that cannot leave their range.
        is_in_range = method == "stack" and decoded.dtype.kind != "f" and decoded.itemsize < 8
        limits, is_exact = self._limits if np.any(bound) and not is_in_range else None, self._is_exact
        decoded = self._restore_outliers(avoid_nodata(clip_to_limits(decoded, limits), self.picture.nodata))
        errors = compute_errors(self.color, decoded, self.valid) if np.any(bound) else None
        is_checked = errors and self.valid is None and errors.max_error <= np.min(bound) < 2**53
        must_check = not is_checked and np.isfinite(bound).any()
        if must_check and (violations := self._find_violations(decoded, bound)).any():
            decoded, is_exact = np.where(violations, self.color, decoded), merge_masks(is_exact, violations)
            errors = errors and compute_errors(self.color, decoded, self.valid)
        errors = errors or ErrorStatistics(self.valid_count)
        bits = _as_bits(decoded), _as_bits(self.color)
        is_lossless = not np.any(bound) or (not errors.max_error and np.array_equal(*bits))
        chunk = self._build_chunk(method, payload, is_exact, limits)
        return self._describe_chunk(chunk, errors, "lossless" if is_lossless else method)

    def compute_rmse(self, decoded: Array) -> float:
        """Return the RMSE of the `decoded` color samples (F, H, W, C)."""
        decoded = avoid_nodata(clip_to_limits(decoded, self._limits), self.picture.nodata)
        return compute_errors(self.color, decoded, self.valid).rmse

    def estimate_errors(self, steps: FloatArray) -> FloatArray:
        """Return the RMSE of the stack method at each of the quantization `steps`."""
        encoder = self._wavelet_encoder if self.is_measurable else None
        return encoder.measure_errors(steps, self._measure_rmse) if encoder else np.zeros(len(steps))

    def _measure_rmse(self, decoded: Array) -> float:
        return self.compute_rmse(self._restore_outliers(decoded))

    def _restore_outliers(self, decoded: Array) -> Array:
        return decoded if self._outliers is None else np.where(self._outliers, self.color, decoded)

    def _find_violations(self, decoded: Array, bound: float | FloatArray) -> BoolArray:
        """Return where the error of `decoded` exceeds `bound`. A `bound` of 0 compares bit patterns."""
        if not np.any(bound):
            return np.asarray(_as_bits(decoded) != _as_bits(self.color))
        with np.errstate(over="ignore", invalid="ignore"):
            if decoded.dtype.kind == "f":
                return np.asarray(np.abs(np.subtract(decoded, self.color, dtype=np.float64)) > bound)
            distance = np.maximum(decoded, self.color) - np.minimum(decoded, self.color)
        return np.asarray(_as_bits(distance) > (bound if isinstance(bound, np.ndarray) else int(bound)))

    def _describe_chunk(self, chunk: Chunk, errors: ErrorStatistics, method: CodingMethod) -> EncodedChunk:
        missing, alpha = self.picture.missing, self.picture.alpha
        missing_count = 0 if missing is None else int(np.count_nonzero(missing))
        return EncodedChunk(chunk, errors, method, missing_count, alpha is None or bool((alpha > 0).any()))

    def _build_chunk(
        self, method: CodingMethod, payload: bytes, is_exact: BoolArray | None, limits: bytes | None
    ) -> Chunk:
        exact = None if is_exact is None else encode_exact_samples(self.color, is_exact)
        return Chunk(method, payload, self._alpha, exact, self._mask, limits)

    @cached_property
    def _limits(self) -> bytes | None:
        return encode_limits(select_valid_samples(self.color, self.missing))

    @cached_property
    def _wavelet_encoder(self) -> WaveletEncoder | None:
        from imgsvd.codec.wavelet import FastEncoder, WaveletEncoder

        encoder_type = FastEncoder if self.effort == "fast" else WaveletEncoder
        return encoder_type(self.filled, self._is_exact) if self.color.size <= MAX_STACK_SAMPLES else None

    @cached_property
    def _alpha(self) -> bytes | None:
        alpha = self.picture.alpha
        return None if alpha is None else lossless.encode_samples(alpha[..., np.newaxis], self.effort)

    @cached_property
    def _mask(self) -> bytes | None:
        mask = self.picture.mask
        return None if mask is None else encode_mask(self.picture.layout.to_frames(mask))


def encode_rank_chunk(
    decomposition: Decomposition, header: Header, peak: float, rmse: float | None
) -> EncodedChunk:
    """Encode `decomposition` with a coarse quantization step that loses at most `MAX_LOSS_DB` of PSNR.

    `rmse` is the error of `decomposition.to_picture()`, or None to measure it.
    """
    encoder = ChunkEncoder(decomposition.source, tolerance=None)
    if not _can_quantize(encoder, header, peak):
        return encoder.encode_lossless()
    if rmse is None:
        rmse = encoder.compute_rmse(decomposition.to_picture().color)
    quantizer = FactorQuantizer(decomposition)
    max_rmse, target_fraction, step = _choose_initial_step(quantizer, header, peak, rmse)
    for attempt in range(MAX_ATTEMPTS):
        if (terms := quantizer.quantize_terms(step)) is None:
            break
        encoded = encoder.wrap_payload("rank", encode_terms(terms, header), reconstruct_color(terms, header))
        if encoded.errors.rmse <= max_rmse:
            return encoder.prefer_lossless(encoded)
        added_fraction = (encoded.errors.rmse / max_rmse) ** 2 - (rmse / max_rmse) ** 2
        step *= max(math.sqrt(target_fraction / added_fraction), 0.25) * 0.9**attempt
    return encoder.encode_lossless()


def estimate_rank_payload_size(decomposition: Decomposition, header: Header, peak: float, rmse: float) -> int:
    """Return the payload size of the first attempt of `encode_rank_chunk`, which almost always succeeds."""
    encoder, quantizer = ChunkEncoder(decomposition.source, tolerance=None), FactorQuantizer(decomposition)
    if _can_quantize(encoder, header, peak):
        *_, step = _choose_initial_step(quantizer, header, peak, rmse)
        if terms := quantizer.quantize_terms(step):
            return len(encode_terms(terms, header))
    return len(lossless.encode_samples(encoder.color))


def _can_quantize(encoder: ChunkEncoder, header: Header, peak: float) -> bool:
    is_full_rank, samples = min(header.ranks) == min(header.frames_shape[1:3]), encoder.filled
    return bool(not is_full_rank and peak and encoder.is_measurable and samples.min() < samples.max())


def _choose_initial_step(
    quantizer: FactorQuantizer, header: Header, peak: float, rmse: float
) -> tuple[float, float, float]:
    """Return the maximum RMSE, the fraction of its square that quantization should add, and that step."""
    sufficient_db = SUFFICIENT_DB_8_BIT if header.dtype.itemsize == 1 else SUFFICIENT_DB
    max_rmse = max(rmse * 10 ** (MAX_LOSS_DB / 20), peak * 10 ** (-sufficient_db / 20))
    fraction = (1 - (rmse / max_rmse) ** 2) * TARGET_LOSS_DB / MAX_LOSS_DB
    coefficients_per_sample = quantizer.coefficient_count / math.prod(header.color_shape)
    if header.color_space == "ycbcr":
        coefficients_per_sample *= 3  # the inverse transform multiplies squared errors by 2.5 to 3.3
    return max_rmse, fraction, max_rmse * math.sqrt(fraction * SQUARED_STEP_PER_MSE / coefficients_per_sample)


def _as_bits(samples: Array) -> IntArray:
    """Return a view of `samples` as unsigned integers."""
    return samples.view(f"u{samples.itemsize}")
