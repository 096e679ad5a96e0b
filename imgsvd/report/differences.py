"""The streaming comparison of an image with its reference: errors, missing samples and dropped metadata."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from imgsvd.image import metrics
from imgsvd.image.layout import Layout
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.report.comparison import LARGE_PIXEL_COUNT
from imgsvd.report.ssim import R2_STEPS, WINDOW_SIDE, compute_ssim, estimate_ssim
from imgsvd.utils.arrays import Array, BoolArray
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress

# SSIM is exact for a color image that reports also measure exactly, which must fit in one block.
BLOCK_SAMPLES = 3 * LARGE_PIXEL_COUNT
SSIM_PLANE_COUNT = 128  # of a larger stack; estimating this many takes about a second


@dataclass(frozen=True, kw_only=True)
class ImageComparison:
    """The result of `compare_images`. Errors cover the samples that are valid in both images.

    Attributes
    ----------
    max_error, max_error_index
        The largest absolute error, including that of alpha, and its index in the reference's pixels.
    rmse, mean_error, psnr, peak
        `mean_error` is the signed mean of image − reference.
    ssim, is_ssim_estimated
        The mean over frames and channels, or None if no 7 × 7 window is valid or the peak is 0.
    missing_mismatch_count
        The number of samples that are missing in only one of the images.
    dropped_metadata
        The names of the reference's metadata that the image lacks.
    """

    max_error: float
    max_error_index: tuple[int, ...]
    rmse: float
    mean_error: float
    psnr: float
    peak: float
    ssim: float | None
    is_ssim_estimated: bool
    missing_mismatch_count: int
    dropped_metadata: tuple[str, ...]


class ComparisonInput(NamedTuple):
    """`open_stream` takes default axes or None. A bare array or .npy file declares no axes."""

    open_stream: Callable[[str | None], AbstractContextManager[Stream]]
    has_declared_axes: bool


def compare_inputs(
    reference: ComparisonInput,
    image: ComparisonInput,
    data_range: float | None = None,
    on_block: Callable[[Picture, Picture], None] | None = None,
) -> ImageComparison:
    """Compare `image` with `reference` block by block. `data_range` replaces the reference's peak.

    `on_block` is called with each pair of blocks.
    """
    with _open_pair(reference, image) as (reference_stream, image_stream):
        layout, image_layout = reference_stream.layout, image_stream.layout
        if (layout.shape, layout.frames_shape) != (image_layout.shape, image_layout.frames_shape):
            raise ImgsvdError(
                f"the shapes differ: the reference is {layout.shape} ({layout.axes}), "
                f"and the image is {image_layout.shape} ({image_layout.axes})"
            )
        peak = metrics.compute_peak(reference_stream) if data_range is None else data_range
        accumulator = _DifferenceAccumulator(layout, peak)
        image_stream = replace(image_stream, layout=replace(image_layout, has_alpha=layout.has_alpha))
        for block in track_progress(reference_stream.split_blocks(BLOCK_SAMPLES), "blocks"):
            pictures = reference_stream.read_picture(*block), image_stream.read_picture(*block)
            accumulator.add_block(*pictures, block[0].start, block[1].start)
            if on_block:
                on_block(*pictures)
        return accumulator.build_result(_list_dropped_metadata(reference_stream, image_stream))


def compute_relative_errors(
    reference: Picture, image: Picture, units: Sequence[float]
) -> metrics.ErrorStatistics:
    """Summarize the errors of `image`, divided by each channel's element of `units`, which may be 0."""
    errors = metrics.compute_absolute_error(reference.color, image.color)
    with np.errstate(all="ignore"):  # missing samples may have any value
        quotients = np.where(errors > 0, np.minimum(errors / np.array(units), np.finfo("f4").max), 0)
    return metrics.compute_errors(quotients, np.zeros_like(quotients), reference.evaluation_mask)


@contextmanager
def _open_pair(reference: ComparisonInput, image: ComparisonInput) -> Iterator[tuple[Stream, Stream]]:
    """Open both inputs. One without axes of its own takes the axes and the alpha of the other."""
    is_swapped = image.has_declared_axes and not reference.has_declared_axes
    first, second = (image, reference) if is_swapped else (reference, image)
    with (
        first.open_stream(None) as opened,
        second.open_stream(None if second.has_declared_axes else opened.layout.axes) as other,
    ):
        if is_swapped and other.layout.shape == opened.layout.shape:
            other = replace(other, layout=replace(other.layout, has_alpha=opened.layout.has_alpha))
        yield (other, opened) if is_swapped else (opened, other)


def _list_dropped_metadata(reference: Stream, image: Stream) -> tuple[str, ...]:
    present = {*image.metadata.get_display_names().values(), *image.metadata.dropped}
    names = [*reference.metadata.get_display_names().values(), *reference.metadata.dropped]
    has_lost_axes = image.layout.has_default_axes and not reference.layout.has_default_axes
    return tuple(dict.fromkeys(["axes"] * has_lost_axes + [name for name in names if name not in present]))


class _DifferenceAccumulator:
    """Pools the differences of blocks (F, H, W, C) of two images with `layout`."""

    def __init__(self, layout: Layout, peak: float) -> None:
        self._layout, self._peak = layout, peak
        self._errors = metrics.ErrorStatistics()
        self._error_sum = self._max_error = 0.0
        self._max_error_position = 0, 0, 0, 0
        self._mismatch_count = 0
        self._is_large = math.prod(layout.shape) > BLOCK_SAMPLES
        self._ssim_sum = self._ssim_weight = 0.0
        plane_count = layout.color_shape[0] * layout.color_shape[3]
        self._ssim_planes = np.arange(plane_count)
        if self._is_large and plane_count > SSIM_PLANE_COUNT:  # a low-discrepancy sample favors no channel
            self._ssim_planes = (np.arange(SSIM_PLANE_COUNT) * R2_STEPS[0] % 1 * plane_count).astype(int)

    def add_block(self, reference: Picture, image: Picture, first_frame: int, first_row: int) -> None:
        missing = [picture.missing_color for picture in (reference, image)]
        mask, valid = reference.evaluation_mask, None
        if missing[0] is not None or missing[1] is not None:
            first, second = (np.broadcast_to(False if m is None else m, image.color.shape) for m in missing)
            self._mismatch_count += int(np.count_nonzero(first != second))
            valid = ~(first | second)
            mask = valid if mask is None else mask & valid
        errors = metrics.compute_errors(reference.color, image.color, mask)
        self._errors = metrics.ErrorStatistics.combine([self._errors, errors])
        self._error_sum += _sum_differences(reference.color, image.color, mask)
        self._update_max_error(errors, reference.color, image.color, mask, (first_frame, first_row, 0, 0))
        if reference.has_alpha:
            alphas = reference.frames[..., -1:], image.frames[..., -1:]
            is_finite = np.isfinite(alphas[0]) & np.isfinite(alphas[1])
            origin = first_frame, first_row, 0, reference.color.shape[-1]
            self._update_max_error(metrics.compute_errors(*alphas, is_finite), *alphas, is_finite, origin)
        frames, channels = np.divmod(self._ssim_planes, reference.color.shape[-1])
        is_in_block = (first_frame <= frames) & (frames < first_frame + len(reference.color))
        for frame, channel in zip(frames[is_in_block] - first_frame, channels[is_in_block], strict=True):
            plane = np.s_[frame, ..., channel]
            masks = (None if array is None else array[plane] for array in (mask, valid))
            self._add_ssim(reference.color[plane], image.color[plane], *masks)

    def build_result(self, dropped_metadata: tuple[str, ...]) -> ImageComparison:
        layout, (frame, *position) = self._layout, self._max_error_position
        frame_shape = [layout.get_length(axis) for axis in layout.frame_axes]
        coordinates = [int(value) for value in np.unravel_index(frame, frame_shape)] + [*map(int, position)]
        index = dict(zip(layout.frame_axes + "YXC", coordinates, strict=True))
        return ImageComparison(
            **self._errors.to_quality(self._peak)._replace(max_error=self._max_error)._asdict(),
            max_error_index=tuple(index[axis] for axis in layout.axes),
            mean_error=self._error_sum / max(self._errors.sample_count, 1),
            ssim=self._ssim_sum / self._ssim_weight if self._ssim_weight else None,
            is_ssim_estimated=self._is_large,
            missing_mismatch_count=self._mismatch_count,
            dropped_metadata=dropped_metadata,
        )

    def _update_max_error(
        self,
        errors: metrics.ErrorStatistics,
        reference: Array,
        image: Array,
        mask: BoolArray | None,
        origin: tuple[int, int, int, int],
    ) -> None:
        """Record the position of `errors.max_error` if it is the largest. The block starts at `origin`."""
        if errors.max_error > self._max_error:
            absolute_error = metrics.compute_absolute_error(reference, image)
            flat_index = (absolute_error if mask is None else np.where(mask, absolute_error, 0)).argmax()
            self._max_error = errors.max_error
            self._max_error_position = tuple(np.add(origin, np.unravel_index(flat_index, image.shape)))

    def _add_ssim(
        self, reference: Array, image: Array, mask: BoolArray | None, valid: BoolArray | None
    ) -> None:
        """Add the SSIM of two (H, W) planes, over entirely `valid` windows centered in `mask`."""
        if valid is not None and not valid.all():
            from scipy.ndimage import minimum_filter

            if not (mask := mask & minimum_filter(valid, WINDOW_SIDE)).any():
                return
            placeholder = reference.flat[mask.argmax()]  # NaN would spread through the running sums
            reference, image = np.where(valid, reference, placeholder), np.where(valid, image, placeholder)
        ssim = (estimate_ssim if self._is_large else compute_ssim)(reference, image, self._peak, mask)
        if ssim is not None:
            self._ssim_sum += ssim * len(reference)
            self._ssim_weight += len(reference)


def _sum_differences(reference: Array, image: Array, mask: BoolArray | None) -> float:
    with np.errstate(over="ignore", invalid="ignore"):  # missing samples may have any value
        differences = np.subtract(image, reference, dtype=np.float64)
        return float(differences.sum(where=True if mask is None else mask))
