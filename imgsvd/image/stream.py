"""`Stream`: an image whose frames are read on demand, so that it need not fit in memory."""

import math
import mmap
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from imgsvd.image.labels import select_labels
from imgsvd.image.layout import FRAME_AXES, MAX_STREAMED_SAMPLES, Layout, check_sample_count
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.samples import as_pixels
from imgsvd.utils.arrays import Array, get_mask
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.errors import ImgsvdError

ALL = slice(None)
BLOCK_SAMPLES = 2**24  # 64 frames of 512 × 512: few file reads, and little memory


@dataclass(frozen=True)
class Stream:
    """`source(frames, rows)` returns those samples as (F, H, W, C), as a masked array if any is masked.

    It is called from one thread at a time, with slices within the image, and is fastest in sequential order.
    """

    layout: Layout
    metadata: Metadata
    source: Callable[[slice, slice], Array]
    has_mask: bool = False  # whether any sample may be masked
    max_samples: int = MAX_STREAMED_SAMPLES  # the limit for one read

    def __post_init__(self) -> None:
        if (sample_count := math.prod(self.layout.shape)) > MAX_STREAMED_SAMPLES:
            raise ImgsvdError(f"the stack has {sample_count:,} samples, over the limit of 10¹²; split it")

    @classmethod
    def from_picture(cls, picture: Picture) -> Stream:
        """Wrap a `picture` that is in memory or memory-mapped."""
        pixels = picture.pixels if picture.mask is None else np.ma.array(picture.pixels, mask=picture.mask)
        return cls.from_array(pixels, picture.layout, picture.metadata)

    @classmethod
    def from_array(cls, array: Any, layout: Layout, metadata: Metadata) -> Stream:
        """Wrap an `array` whose slices are ndarrays, such as a memmap or an `ExternalArray`."""
        memory_map: Any = _find_memory_map(array)

        def read_region(region: tuple[slice, ...]) -> Array:
            if memory_map is not None and memory_map.base.size() < memory_map.offset + memory_map.nbytes:
                raise ImgsvdError(f"{memory_map.filename} was truncated after it was mapped; open it again")
            block = array[region]
            pixels, shape = np.asarray(block), layout.crop(region).shape
            if pixels.shape != shape or not np.can_cast(pixels.dtype, layout.dtype):
                raise ImgsvdError(
                    f"expected a slice of {shape} {layout.dtype} samples, got {pixels.shape} {pixels.dtype}; "
                    "the array must not change while it is read"
                )
            pixels = as_pixels(pixels).astype(layout.dtype, copy=False)
            # Release the pages that were read, except in mode "c", where they hold edits.
            if memory_map is not None and memory_map.mode != "c" and sys.platform != "win32":
                pixels = pixels.copy()
                memory_map.base.madvise(mmap.MADV_DONTNEED)
            mask = get_mask(block)
            return layout.crop(region).to_frames(pixels if mask is None else np.ma.array(pixels, mask=mask))

        def read_frames(frames: slice, rows: slice) -> Array:
            return concatenate_blocks([read_region(region) for region in layout.split_regions(frames, rows)])

        return cls(layout, metadata, read_frames, get_mask(array) is not None)

    def read(self, frames: slice = ALL, rows: slice = ALL) -> Array:
        """Return `rows` of `frames` as (F, H, W, C)."""
        count, height, width, channels = self.layout.frames_shape
        frames, rows = slice(*frames.indices(count)[:2]), slice(*rows.indices(height)[:2])
        shape = frames.stop - frames.start, rows.stop - rows.start, width, channels
        description = "the image" if shape == self.layout.frames_shape else "the part that is needed at once"
        check_sample_count(shape, self.max_samples, description)
        if len(samples := self.source(frames, rows)) != shape[0]:
            raise ImgsvdError(f"expected {shape[0]} frames, got {len(samples)}; an input file has changed")
        return samples

    def read_picture(self, frames: slice = ALL, rows: slice = ALL) -> Picture:
        """Return `rows` of `frames` as a stack with alpha and missing samples, but no other metadata."""
        samples = self.read(frames, rows)
        return Picture(samples, is_stack=True, has_alpha=self.layout.has_alpha, nodata=self.metadata.nodata)

    def load(self) -> Picture:
        """Read the whole image."""
        return Picture.from_frames(self.read(), self.layout, self.metadata)

    def split_blocks(self, samples: int = BLOCK_SAMPLES) -> list[tuple[slice, slice]]:
        """Cover the image in order with (frames, rows) blocks of about `samples` samples."""
        rows = iter_row_blocks(self.layout.frames_shape[1:], min(samples, self.max_samples))
        return list(product(self.split_frame_blocks(ALL, samples), rows))

    def split_frame_blocks(self, frames: slice = ALL, samples: int = BLOCK_SAMPLES) -> list[slice]:
        """Split `frames` into blocks of at most `samples` and `max_samples`, but of at least one frame."""
        count, *frame = self.layout.frames_shape
        start, stop, _ = frames.indices(count)
        blocks = iter_row_blocks((stop - start, *frame), min(samples, self.max_samples))
        return [slice(start + block.start, start + block.stop) for block in blocks]

    def select_frames(self, frames: slice) -> Stream:
        """Restrict the stream to `frames`. A hyperstack keeps its axes for whole steps of the slowest one."""
        frame_count = self.layout.frames_shape[0]
        start, stop, _ = frames.indices(frame_count)
        if stop <= start:
            description = f"none of the {frame_count:,} frames"
            if frame_count <= 1:
                description = "no frame, since there is only one"
            raise ImgsvdError(f"the frame range {start}:{stop} holds {description}; indices start at 0")
        if stop - start == frame_count:
            return self
        lengths = dict(zip(self.layout.axes, self.layout.shape, strict=True))
        slowest = self.layout.frame_axes[0]
        stride = frame_count // lengths[slowest]
        if is_merged := bool(start % stride or stop % stride):
            frame_lengths = {axis: length for axis, length in lengths.items() if axis not in FRAME_AXES}
            lengths = {"F": stop - start} | frame_lengths
        else:
            lengths[slowest] = (stop - start) // stride
        metadata = self.metadata.select_frames(self.layout, start, stop)
        selection = None if is_merged else slice(start // stride, stop // stride)
        metadata = select_labels(
            metadata, dict.fromkeys(self.layout.frame_axes if is_merged else slowest, selection)
        )
        if is_merged and len(self.layout.split_runs(slice(start, stop))) > 1:
            metadata = _drop_frame_spacing(metadata)
        layout = replace(self.layout, shape=tuple(lengths.values()), axes="".join(lengths))

        def read_selected(selected: slice, rows: slice) -> Array:
            return self.source(slice(start + selected.start, start + selected.stop), rows)

        return replace(self, layout=layout, metadata=metadata, source=read_selected)


def concatenate_blocks(blocks: list[Array], axis: int = 0) -> Array:
    """Like `np.concatenate`, but keep masks, and return a single block without copying."""
    if len(blocks) == 1:
        return blocks[0]
    is_masked = any(isinstance(part, np.ma.MaskedArray) for part in blocks)
    return np.ma.concatenate(blocks, axis) if is_masked else np.concatenate(blocks, axis)


def _drop_frame_spacing(metadata: Metadata) -> Metadata:
    """Remove the spacing of frame axes, which does not describe frames that span several axes."""
    spacing = {axis: step for axis, step in (metadata.spacing or {}).items() if axis not in FRAME_AXES}
    dropped = [f"calibration of {axis}" for axis in metadata.spacing or () if axis in FRAME_AXES]
    return replace(metadata, spacing=spacing or None, dropped=(*metadata.dropped, *dropped))


def _find_memory_map(array: Any) -> Array | None:
    """Return the `np.memmap` that owns the memory of `array`, if there is one."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None
