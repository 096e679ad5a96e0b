"""The encoding of a stack whose length is not known, one block of frames at a time."""

import math
from dataclasses import replace
from typing import BinaryIO

from imgsvd.codec.container.header import Header
from imgsvd.codec.container.version3 import ContainerWriter
from imgsvd.codec.error_units import measure_error_unit
from imgsvd.codec.pipeline import choose_chunk_shape, encode_chunks
from imgsvd.codec.target import Target
from imgsvd.codec.writer import update_header
from imgsvd.image.layout import MAX_SAMPLES, MAX_STREAMED_SAMPLES
from imgsvd.image.metrics import compute_peak
from imgsvd.image.stream import Stream
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import ImgsvdError, warn

BUFFER_SAMPLES = 1 << 25  # the limit of a group with the default chunk shape: 128 frames of 512 × 512


def check_appendable_target(target: Target) -> None:
    """Raise `ImgsvdError` if `target` depends on frames that are not yet known."""
    if target.size or target.uses_rank_method or target.error_unit == "range":
        name = "error_unit='range'" if target.error_unit == "range" else target.list_target_names()[0]
        raise ImgsvdError(f"{name} needs the whole stack; use an absolute max_error or rmse, or imgsvd.write")


class StackAppender:
    """Writes a stack to `file`. `first` is one step along its first axis, which sets layout and metadata.

    Each block is encoded once, as its own groups of chunks. `buffer_length` steps fill one group.
    """

    def __init__(self, file: BinaryIO, first: Stream, target: Target) -> None:
        target, layout = target.resolve_default(first), first.layout
        if target.psnr and layout.dtype.itemsize > 1 and not target.is_lossless:
            raise ImgsvdError(f"psnr of {layout.dtype} samples needs the range of the whole stack; use rmse")
        header = Header(layout=layout, metadata=first.metadata, target=target)
        longest = header.with_frame_count(MAX_STREAMED_SAMPLES // 2 // math.prod(layout.frames_shape[1:]))
        longest = replace(longest, chunk_shape=choose_chunk_shape(longest, target, BUFFER_SAMPLES))
        longest.check_chunk_samples(MAX_SAMPLES)
        self.header = replace(header, chunk_shape=longest.chunk_shape)
        self.buffer_length = max(longest.grid.chunk_shape[0] // layout.frames_shape[0], 1)
        self._target, self._writer = target, ContainerWriter(file, self.header)

    def append_frames(self, frames: Array) -> None:
        """Encode and write `frames` (F, H, W, C): all of them, or none after an error."""
        header = self.header.with_frame_count(len(frames))
        stream = Stream(header.layout, header.metadata, lambda *box: frames[box])
        try:
            target = self._target = measure_error_unit(stream, self._target)
        except ImgsvdError:
            target = Target(max_error=0, effort=self._target.effort)
            if not self._writer.frame_count:
                warn("no noise can be estimated in the first frames, so frames are lossless until it can")
        summary = replace(self.header, target=target)
        chunks = encode_chunks(stream, replace(header, target=target), target, compute_peak(stream))
        with self._writer.discard_on_error():  # such as Ctrl-C, after which the frames are appended again
            for index, encoded in enumerate(chunks):
                span, summary = header.grid.get_box(index)[0], update_header(summary, encoded)
                self._writer.write_chunk(encoded.chunk, span.stop - span.start)
        self.header = summary

    def write_directory(self) -> None:
        self._writer.write_directory(self.header.with_frame_count(self._writer.frame_count))
