"""The meaning of an image's axes, their inference from a shape, and conversion to the order (F, H, W, C)."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from imgsvd.image.samples import as_pixels
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import ImgsvdError

FRAME_AXES = "TZF"  # time, depth, and frames of unspecified kind
MAX_SAMPLES = 10**9  # held in memory at once
MAX_STREAMED_SAMPLES = 10**12

# A single frame with more channels than this is a cube, whose bands are processed as frames.
MAX_COLOR_CHANNELS = 4


@dataclass(frozen=True)
class Layout:
    """The shape and dtype of an image, a letter for each axis, and whether the last channel is alpha."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    axes: str
    has_alpha: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", parse_axes(self.axes))
        if len(self.axes) != len(self.shape):
            raise ImgsvdError(
                f"the axes {self.axes} do not fit the shape {self.shape}; give a letter for each axis"
            )
        if self.has_alpha and (channel_count := self.get_length("C")) < 2:
            raise ImgsvdError(
                f"alpha needs at least 2 channels, got {channel_count}; omit --alpha (has_alpha in Python)"
            )

    def get_length(self, axis: str) -> int:
        """Return the length of `axis`, or 1 if it is absent."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def frame_axes(self) -> str:
        """The axes that index frames, the slowest first."""
        return "".join(axis for axis in self.axes if axis in FRAME_AXES)

    @property
    def frames_shape(self) -> tuple[int, int, int, int]:
        """The shape (F, H, W, C), with T and Z merged."""
        frame_count = math.prod(map(self.get_length, self.frame_axes))
        return frame_count, self.get_length("Y"), self.get_length("X"), self.get_length("C")

    @property
    def color_shape(self) -> tuple[int, int, int, int]:
        """`frames_shape` without alpha."""
        frame_count, height, width, channel_count = self.frames_shape
        return frame_count, height, width, channel_count - self.has_alpha

    @property
    def has_default_axes(self) -> bool:
        """Whether the axes follow from the shape and the presence of a frame axis."""
        return self.axes in ("YX", "YXC", "FYX", "FYXC")

    def to_frames(self, pixels: Array) -> Array:
        """Return `pixels` as (F, H, W, C): a view, unless another axis lies between T and Z."""
        return pixels.transpose(self._order).reshape(self.frames_shape)

    def from_frames(self, frames: Array) -> Array:
        """Invert `to_frames`."""
        unmerged = frames.reshape([self.shape[axis] for axis in self._order])
        return unmerged.transpose(np.argsort(self._order).tolist())

    def split_runs(self, frames: slice) -> list[tuple[int, int]]:
        """Split `frames` into runs (first, count) along the fastest frame axis, for `get_region`."""
        stride = self.get_length(self.frame_axes[-1]) if self.frame_axes else 1
        boundaries = range((frames.start // stride + 1) * stride, frames.stop, stride)
        return [(start, stop - start) for start, stop in pairwise([frames.start, *boundaries, frames.stop])]

    def get_region(self, first: int, count: int, rows: slice) -> tuple[slice, ...]:
        """Return the index into the pixels that selects `rows` of `count` frames, starting at `first`."""
        slices = {axis: slice(0, self.get_length(axis)) for axis in self.axes} | {"Y": rows}
        for axis in reversed(self.frame_axes):
            first, index = divmod(first, self.get_length(axis))
            slices[axis], count = slice(index, index + count), 1
        return tuple(slices.values())

    def split_regions(self, frames: slice, rows: slice) -> list[tuple[slice, ...]]:
        """Cover `rows` of `frames` in order with few indices into the pixels, by merging whole runs."""
        regions: list[tuple[slice, ...]] = []
        axis = self.axes.find(self.frame_axes[-2:-1])
        for region in (self.get_region(*run, rows) for run in self.split_runs(frames)):
            before, after = region[:axis], region[axis + 1 :]
            if regions and (regions[-1][:axis], regions[-1][axis + 1 :]) == (before, after):
                region = (*before, slice(regions.pop()[axis].start, region[axis].stop), *after)
            regions.append(region)
        return regions

    def crop(self, region: tuple[slice, ...]) -> Layout:
        """Return the layout of the pixels in `region`."""
        return replace(self, shape=tuple(extent.stop - extent.start for extent in region))

    def with_channels(self, count: int, *, has_alpha: bool = False) -> Layout:
        """Return this layout with `count` channels. A single channel gets no axis."""
        lengths = dict(zip(self.axes, self.shape, strict=True)) | {"C": count}
        if count == 1:
            del lengths["C"]
        return Layout(tuple(lengths.values()), self.dtype, "".join(lengths), has_alpha)

    def without_alpha(self) -> Layout:
        """Return this layout with the same axes and without the alpha channel."""
        lengths = zip(self.axes, self.shape, strict=True)
        shape = tuple(length - (axis == "C" and self.has_alpha) for axis, length in lengths)
        return replace(self, shape=shape, has_alpha=False)

    @property
    def _order(self) -> list[int]:
        return [self.axes.index(axis) for axis in self.frame_axes + "YXC" if axis in self.axes]


def infer_layout(
    shape: tuple[int, ...], dtype: np.dtype[Any], axes: str | None = None, *, assume_frames: bool = False
) -> Layout:
    """Return the layout of a bare array. This is the only rule for axes that are not given.

    A 2-D array is YX. A 3-D or 4-D array whose last axis has at most 4 elements is YXC or FYXC, and has alpha
    if it is uint8 with 2 or 4 channels. Any other shape is ambiguous. That is an error, unless the caller's
    result does not depend on the choice or is defined only for stacks, and it sets `assume_frames`.
    """
    if not 2 <= len(shape) <= 5 or 0 in shape:
        raise ImgsvdError(f"an image has 2 to 5 axes, none empty, but the array has the shape {shape}")
    sample_dtype = as_pixels(np.zeros(1, dtype)).dtype
    if axes is not None:
        return Layout(shape, sample_dtype, axes)
    if len(shape) == 2:
        return Layout(shape, sample_dtype, "YX")
    channels_last, channels_first = _CANDIDATE_AXES[len(shape)]
    has_channels_last = shape[-1] <= MAX_COLOR_CHANNELS
    if has_channels_last and len(shape) < 5:
        return Layout(shape, sample_dtype, channels_last, is_alpha_implied(sample_dtype, shape[-1]))
    if not assume_frames:
        ambiguity = "could be bands or frames" if len(shape) == 3 else "is ambiguous"
        raise ImgsvdError(
            f"an array of shape {shape} {ambiguity}; name its axes, as in "
            f"axes={channels_last!r} or axes={channels_first!r} (--axes on the command line)"
        )
    return Layout(shape, sample_dtype, channels_last if has_channels_last else channels_first)


_CANDIDATE_AXES = {3: ("YXC", "FYX"), 4: ("FYXC", "FCYX"), 5: ("FZYXC", "FZCYX")}


def is_alpha_implied(dtype: np.dtype[Any], channel_count: int) -> bool:
    """Return whether the last channel of an array without named axes is alpha."""
    return dtype == np.uint8 and channel_count in (2, 4)


def parse_axes(axes: object) -> str:
    """Validate `axes`, and return it in upper case with Y and X for H and W."""
    letters = axes.upper().replace("H", "Y").replace("W", "X") if isinstance(axes, str) else ""
    if not set("YX") <= set(letters) <= set("YXC" + FRAME_AXES) or len(set(letters)) < len(letters):
        raise ImgsvdError(
            f"axes must be Y and X with any of C, T, Z and F, each once, got {axes!r}; for example TYX or hwc"
        )
    if len(letters) > 5:
        raise ImgsvdError(f"an image has at most five axes, got {axes!r}; merge two of T, Z and F")
    return letters


def check_sample_count(shape: tuple[int, ...], max_samples: int, description: str = "the image") -> None:
    """Raise `ImgsvdError` if `shape`, as read from a header, has more than `max_samples` samples."""
    if (sample_count := math.prod(shape)) > max_samples:
        raise ImgsvdError(
            f"{description} has {sample_count:,} samples, over the limit of {max_samples:,}; "
            "raise it with --max-samples (max_samples= in Python)"
        )
