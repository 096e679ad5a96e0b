"""The `Measurement` columns that need an encoding or SSIM, which are omitted, measured or estimated."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import ClassVar, NamedTuple

import imagecodecs
import numpy as np

from imgsvd import codec, io
from imgsvd.codec import lossless
from imgsvd.codec.dct import estimate_payload_sizes
from imgsvd.image import metrics
from imgsvd.image.metrics import compute_quality
from imgsvd.image.picture import Picture
from imgsvd.io.samples import normalize_strides
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.report.ssim import compute_ssim, estimate_ssim
from imgsvd.utils.arrays import Array, BoolArray, IntArray
from imgsvd.utils.progress import track_progress

# Above this many pixels per frame, a full comparison takes several times as long as the rest of a report.
LARGE_PIXEL_COUNT = 2_000_000
# PNG and JPEG sizes are estimated from every eighth strip. A strip is two rows of JPEG's largest blocks.
SAMPLE_STRIP_HEIGHT, SAMPLE_STRIP_SPACING = 32, 8
# Screenshots and diagrams compress losslessly by about this factor; that size limits any .isvd file of them.
GRAPHICS_COMPRESSION_RATIO = 100

FILE_PSNR_COLUMNS = ("isvd_psnr", "patch_psnr", "jpeg_psnr")

JPEG_SETTINGS = (
    "libjpeg-turbo with optimized Huffman tables, at the lowest quality that reaches the PSNR; "
    "4:2:0 chroma, or 4:4:4 where only that reaches it; with the color profile, if there is one"
)
JPEG_MAX_SIDE = 65500  # libjpeg's limit
JPEG_QUALITIES = range(1, 101)
# JPEG stores an ICC profile uncompressed, in APP2 segments.
ICC_SEGMENT_BYTES, ICC_SEGMENT_HEADER_BYTES = 65519, 18


class EncodedFile(NamedTuple):
    """The `size` of a file in bytes, and the `rmse` of its decoded pixels."""

    size: int
    rmse: float


class JPEGSizeSearch:
    """A binary search over the JPEG quality of one image, which caches the error of each trial.

    The files equal Pillow's. Pillow is not used because its Huffman optimizer overflows on noisy images.
    """

    def __init__(self, picture: Picture) -> None:
        frame_count, height, width, band_count = picture.color.shape
        is_opaque = picture.alpha is None or picture.alpha.min() == 255
        is_supported = picture.dtype == np.uint8 and frame_count == 1 and band_count in (1, 3)
        fits_jpeg = is_supported and is_opaque and max(height, width) <= JPEG_MAX_SIDE
        self._picture = Picture(normalize_strides(picture.color[0])) if fits_jpeg else None
        icc_bytes = len(picture.icc_profile or b"")  # counted because .isvd files store it too
        self._profile_bytes = icc_bytes + ICC_SEGMENT_HEADER_BYTES * math.ceil(icc_bytes / ICC_SEGMENT_BYTES)
        self._measure_quality = cache(_measure_jpeg_quality)

    def find_file(self, psnr: float) -> EncodedFile | None:
        """Return the file of the lowest quality that reaches `psnr`, or None if JPEG cannot reach it."""
        if self._picture is None or not math.isfinite(psnr):
            return None
        for subsampling in ("420", "444"):
            measure = partial(self._measure_quality, self._picture, subsampling)
            index = bisect_left(JPEG_QUALITIES, psnr, key=lambda quality: measure(quality).psnr)
            if index < len(JPEG_QUALITIES):
                data = _encode_jpeg(self._picture, subsampling, JPEG_QUALITIES[index], optimize=True)
                return EncodedFile(len(data) + self._profile_bytes, measure(JPEG_QUALITIES[index]).rmse)
        return None


def _encode_jpeg(picture: Picture, subsampling: str, quality: int, *, optimize: bool) -> bytes:
    return bytes(
        imagecodecs.jpeg8_encode(picture.pixels, level=quality, subsampling=subsampling, optimize=optimize)
    )


def _measure_jpeg_quality(picture: Picture, subsampling: str, quality: int) -> metrics.Quality:
    data = _encode_jpeg(picture, subsampling, quality, optimize=False)  # faster, with the same pixels
    return compute_quality(picture, Picture(imagecodecs.jpeg8_decode(data)))


class BasicComparison:
    """The sizes that every measurement has: each rank as .isvd and as PNG. The other columns are None.

    A PSNR argument is relative to the image's own `peak`, as the codec's target is.
    """

    ESTIMATED_COLUMNS: ClassVar[tuple[str, ...]] = ()
    measure_ssim: Callable[[Array, Array, float, BoolArray | None], float | None] | None = None

    def __init__(self, picture: Picture) -> None:
        self.picture, self.peak = picture, metrics.compute_peak(picture)

    @cached_property
    def lossless_size(self) -> int:
        return len(codec.encode(self.picture, max_error=0))

    @cached_property
    def _alpha_bytes(self) -> int:
        alpha = self.picture.alpha
        return 0 if alpha is None else len(codec.encode(Picture(alpha, is_stack=True), max_error=0))

    def estimate_lossy_size(self, step: Decomposition, rmse: float) -> int:
        return codec.estimate_factors_size(step, rmse) + self._alpha_bytes

    def measure_isvd_file(self, step: Decomposition, rmse: float) -> EncodedFile:
        return _summarize_encoding(codec.encode_factors(step, rmse))

    def measure_png_size(self, reconstruction: Picture) -> int | None:
        fits_png = io.choose_default_extension(reconstruction) == ".png"
        return len(io.to_bytes(reconstruction, ".png")) if fits_png else None

    def measure_jpeg_file(self, psnr: float) -> EncodedFile | None:
        return None

    def measure_patch_files(self, psnrs: Sequence[float]) -> list[EncodedFile | None]:
        return [None] * len(psnrs)


class FullComparison(BasicComparison):
    """Adds SSIM, and the encoded sizes of JPEG and of the patch method at the same PSNR."""

    def __init__(self, picture: Picture) -> None:
        super().__init__(picture)
        self._jpeg, self.measure_ssim = JPEGSizeSearch(picture), compute_ssim

    def measure_jpeg_file(self, psnr: float) -> EncodedFile | None:
        return self._jpeg.find_file(psnr)

    def measure_patch_files(self, psnrs: Sequence[float]) -> list[EncodedFile | None]:
        return [
            _summarize_encoding(codec.encode_measured(self.picture, psnr=psnr))
            if 0 < psnr < math.inf
            else None
            for psnr in track_progress(psnrs, "encodings")
        ]


class SampledComparison(BasicComparison):
    """Estimates the columns of `FullComparison` from a sample of the image and the codec's size models."""

    ESTIMATED_COLUMNS = ("ssim", "isvd_bytes", "png_bytes", "patch_bytes", "jpeg_bytes", *FILE_PSNR_COLUMNS)

    def __init__(self, picture: Picture) -> None:
        super().__init__(picture)
        self._row_indices = _select_sample_rows(picture.layout.get_length("Y"))
        self._jpeg, self.measure_ssim = JPEGSizeSearch(self._sample_rows(picture)), estimate_ssim
        self._profile_bytes = len(picture.icc_profile or b"")
        graphics_size = picture.pixels.nbytes // GRAPHICS_COMPRESSION_RATIO
        self._min_lossless_size = 0 if lossless.might_fit(picture.frames, graphics_size) else graphics_size

    @cached_property
    def lossless_size(self) -> int:
        """The lossless size: measured for graphics, which encode quickly, and sampled for a photograph."""
        if not self._min_lossless_size:
            return super().lossless_size
        return self._extrapolate_size(len(codec.encode(self._sample_rows(self.picture), max_error=0)))

    def measure_isvd_file(self, step: Decomposition, rmse: float) -> EncodedFile:
        return self._prefer_lossless(self.estimate_lossy_size(step, rmse), rmse)

    def measure_png_size(self, reconstruction: Picture) -> int | None:
        size = super().measure_png_size(self._sample_rows(reconstruction))
        return size and self._extrapolate_size(size)

    def measure_jpeg_file(self, psnr: float) -> EncodedFile | None:
        file = self._jpeg.find_file(psnr)
        return file and file._replace(size=self._extrapolate_size(file.size))

    def measure_patch_files(self, psnrs: Sequence[float]) -> list[EncodedFile | None]:
        rmses = {psnr: self.peak * 10 ** (-psnr / 20) for psnr in psnrs if 0 < psnr < math.inf}
        sizes = estimate_payload_sizes(self.picture.color, list(rmses.values()))
        file_by_psnr = {
            psnr: self._prefer_lossless(size + self._profile_bytes + self._alpha_bytes, rmse)
            for (psnr, rmse), size in zip(rmses.items(), sizes, strict=True)
        }
        return list(map(file_by_psnr.get, psnrs))

    def _prefer_lossless(self, size: int, rmse: float) -> EncodedFile:
        might_fit = size > self._min_lossless_size and lossless.might_fit(self.picture.frames, size)
        return min(EncodedFile(size, rmse), EncodedFile(self.lossless_size if might_fit else size + 1, 0))

    def _sample_rows(self, picture: Picture) -> Picture:
        pixels = np.take(picture.pixels, self._row_indices, picture.axes.index("Y"))
        return replace(picture, pixels=pixels, icc_profile=None)

    def _extrapolate_size(self, size: int) -> int:
        height = self.picture.layout.get_length("Y")
        return round(size * height / len(self._row_indices)) + self._profile_bytes


def choose_comparison(picture: Picture, *, compare: bool, estimate: bool) -> BasicComparison:
    if not compare:
        return BasicComparison(picture)
    is_large = math.prod(picture.layout.frames_shape[1:3]) > LARGE_PIXEL_COUNT
    return SampledComparison(picture) if estimate and is_large else FullComparison(picture)


def _summarize_encoding(result: codec.EncodingResult) -> EncodedFile:
    return EncodedFile(len(result.data), result.quality.rmse)


def _select_sample_rows(height: int) -> IntArray:
    """Return the row indices of evenly spaced strips below `height`, aligned with JPEG's block rows."""
    strip_count = math.ceil(height / SAMPLE_STRIP_HEIGHT)
    selected_count = math.ceil(strip_count / SAMPLE_STRIP_SPACING)
    selected_strips = (2 * np.arange(selected_count) + 1) * strip_count // (2 * selected_count)
    return np.flatnonzero(np.isin(np.arange(height) // SAMPLE_STRIP_HEIGHT, selected_strips))
