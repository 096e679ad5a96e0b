"""The partition of an image into chunks: a regular grid over frames, rows and columns, but not channels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from imgsvd.image.layout import Layout
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.errors import ImgsvdError

type Box = tuple[slice, ...]  # frames, rows and columns

# A slab is the data that is read or cached at once. It has whole frames if they fit, which read fastest.
SLAB_BYTES = 1 << 28
ANIMATION_SAMPLES = 1 << 23  # the maximum per chunk of an animation, unless one frame has more
# A larger frame is split into strips of rows: later for a perceptual target, where borders may be visible.
STRIP_SAMPLES, PERCEPTUAL_STRIP_SAMPLES = 1 << 25, 1 << 28
MIN_STRIP_ROWS = 128  # a thinner strip is mostly borders and padding, so its columns are split instead


class _ChunkLimits(NamedTuple):
    frames: int
    samples: int


# A small stack has long chunks, which store their spatial vectors only once. A large stack has short ones:
# reading a frame decodes all frames of its chunks, and each thread needs about 40 bytes per chunk sample.
SMALL_STACK_SAMPLES = 1 << 24
SMALL_STACK, LARGE_STACK = _ChunkLimits(1024, 9 << 19), _ChunkLimits(128, 1 << 21)
# Reading a frame decodes 32 frames, or up to 256 small ones, which amortize the fixed cost of a chunk.
MIN_FAST_FRAMES, MAX_FAST_FRAMES = 32, 256
TILED_FRAMES = 256  # a longer stack is split in time before it is tiled, so corruption affects fewer frames
TYPICAL_CHANNELS = 4  # a chunk with more channels has proportionally fewer frames


@dataclass(frozen=True)
class ChunkGrid:
    """A grid of chunks, indexed in row-major order. The last chunk along each axis may be smaller.

    If groups of frames differ in length, `frame_bounds` has the first frame of each, then the frame count.
    """

    shape: tuple[int, ...]
    chunk_shape: tuple[int, ...]
    frame_bounds: IntArray | None = None

    @property
    def chunk_counts(self) -> tuple[int, ...]:
        counts = tuple(-(-length // step) for length, step in zip(self.shape, self.chunk_shape, strict=True))
        return counts if self.frame_bounds is None else (len(self.frame_bounds) - 1, *counts[1:])

    @property
    def chunk_count(self) -> int:
        return math.prod(self.chunk_counts)

    @property
    def tile_count(self) -> int:
        """The number of chunks in each group of frames."""
        return math.prod(self.chunk_counts[1:])

    def get_box(self, index: int) -> Box:
        coordinates = map(int, np.unravel_index(index, self.chunk_counts))
        return tuple(self.get_span(axis, coordinate) for axis, coordinate in enumerate(coordinates))

    def get_span(self, axis: int, coordinate: int) -> slice:
        """Return the extent along `axis` of the chunks with `coordinate` on that axis."""
        if axis == 0 and self.frame_bounds is not None:
            return slice(*self.frame_bounds[coordinate : coordinate + 2].tolist())
        step = self.chunk_shape[axis]
        return slice(coordinate * step, min((coordinate + 1) * step, self.shape[axis]))

    def find_coordinate(self, axis: int, index: int) -> int:
        """Return the coordinate of the chunks that hold the frame, row or column `index`."""
        if axis == 0 and self.frame_bounds is not None:
            return int(np.searchsorted(self.frame_bounds, index, side="right")) - 1
        return index // self.chunk_shape[axis]

    def list_overlapping_chunks(self, box: Box) -> list[int]:
        """Return the indices of the chunks that overlap the nonempty `box`, in ascending order."""
        _, row_count, column_count = self.chunk_counts
        ranges = (
            range(self.find_coordinate(axis, span.start), self.find_coordinate(axis, span.stop - 1) + 1)
            for axis, span in enumerate(box)
        )
        return [(group * row_count + row) * column_count + column for group, row, column in product(*ranges)]

    def iter_slabs(self, pixel_bytes: int) -> Iterator[Box]:
        """Yield full-width boxes of whole chunks that cover an image of `pixel_bytes` per pixel, in order."""
        (frame_count, height, width), (length, tile_height, _) = self.shape, self.chunk_shape
        row_count = max(SLAB_BYTES // (length * width * pixel_bytes) // tile_height, 1) * tile_height
        row_count = height if length * height * width * pixel_bytes <= SLAB_BYTES else row_count
        for first, top in product(range(0, frame_count, length), range(0, height, row_count)):
            frames = slice(first, min(first + length, frame_count))
            yield frames, slice(top, min(top + row_count, height)), slice(0, width)


def get_box_shape(box: Box) -> tuple[int, ...]:
    return tuple(max(span.stop - span.start, 0) for span in box)


def intersect_boxes(box: Box, outer: Box) -> Box:
    """Return the intersection of `box` and `outer`, relative to the origin of `outer`."""
    return tuple(
        slice(max(span.start - bounds.start, 0), min(span.stop, bounds.stop) - bounds.start)
        for span, bounds in zip(box, outer, strict=True)
    )


def choose_photograph_chunk_shape(
    layout: Layout, max_samples: int, *, is_perceptual: bool
) -> tuple[int, ...]:
    """Return a chunk shape of whole frames if possible, because tile borders would be visible."""
    frames, height, width, channels = layout.frames_shape
    length = _compute_even_step(frames, min(ANIMATION_SAMPLES, max_samples) // (height * width * channels))
    strip_samples = PERCEPTUAL_STRIP_SAMPLES if is_perceptual else STRIP_SAMPLES
    width = _compute_even_step(width, strip_samples // (min(height, MIN_STRIP_ROWS) * channels))
    return length, _compute_even_step(height, strip_samples // (width * channels)), width


def choose_stack_chunk_shape(layout: Layout, max_samples: int, *, is_fast: bool = False) -> tuple[int, ...]:
    """Return a chunk shape of many frames of a nearly square tile. The whole frames fit in `max_samples`."""
    frames, height, width, channels = layout.frames_shape
    is_small = math.prod(layout.shape) <= SMALL_STACK_SAMPLES
    limits = SMALL_STACK if is_small else LARGE_STACK
    row_bytes = width * channels * layout.dtype.itemsize
    preferred_length = min(limits.frames, max(limits.samples // (height * width * channels), TILED_FRAMES))
    if is_fast:
        fitting_length = LARGE_STACK.samples // (height * width * channels)
        preferred_length = min(max(fitting_length, MIN_FAST_FRAMES), MAX_FAST_FRAMES)
    preferred_length = max(preferred_length, _compute_min_length(layout, limits.samples))
    max_length = min(
        preferred_length * TYPICAL_CHANNELS // max(channels, TYPICAL_CHANNELS),
        SLAB_BYTES // (height * row_bytes),
        max_samples // (height * width * channels),
    )
    length = _compute_even_step(frames, max_length) if is_small else min(frames, max(max_length, 1))
    tile_pixels = limits.samples // (length * channels)
    max_height = min(max(math.isqrt(tile_pixels), tile_pixels // width), SLAB_BYTES // (length * row_bytes))
    tile_height = _compute_even_step(height, max_height)
    return length, tile_height, _compute_even_step(width, tile_pixels // tile_height)


def _compute_min_length(layout: Layout, chunk_samples: int) -> int:
    """Return the frame count at which a chunk of small frames outweighs its fixed cost in time and bytes.

    Frames fill half of `chunk_samples`, up to the length that has a KLT. Beyond that length they fill 1/32 of
    it, if 16 groups remain to limit the effect of corruption.
    """
    frame_count, full_length = layout.frames_shape[0], chunk_samples // math.prod(layout.frames_shape[1:])
    return max(min(full_length // 2, SMALL_STACK.frames), min(full_length // 32, frame_count // 16))


def convert_chunks(chunks: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    """Return the chunk shape for `chunks`, a length for each axis or for frames, rows and columns."""
    if len(chunks) == len(layout.axes):
        lengths = dict(zip(layout.axes, map(min, chunks, layout.shape, strict=True), strict=True))
        if lengths.get("C", 1) < layout.get_length("C"):
            raise ImgsvdError(
                f"a chunk holds all {layout.get_length('C')} channels of the axes {layout.axes}, "
                f"got chunks={chunks}; to split that axis, move it first and name it Z"
            )
        frame_count = 1
        for axis in layout.frame_axes:
            if frame_count > 1 and lengths[axis] < layout.get_length(axis):
                raise ImgsvdError(
                    f"a chunk holds consecutive frames, got chunks={chunks} for the axes {layout.axes}; "
                    f"give {layout.get_length(axis)} for {axis}, or 1 for the axes before it"
                )
            frame_count *= lengths[axis]
        chunks = frame_count, lengths["Y"], lengths["X"]
    elif len(chunks) != 3:
        raise ImgsvdError(
            f"chunks must have a length for each of the axes {layout.axes}, "
            f"or for frames, rows and columns, got {chunks}"
        )
    return tuple(map(min, chunks, layout.frames_shape[:3], strict=True))


def _compute_even_step(length: int, max_step: int) -> int:
    """Return the step that splits `length` into the fewest nearly equal parts of at most `max_step`."""
    return -(-length // len(split_evenly(length, max(max_step, 1))))
