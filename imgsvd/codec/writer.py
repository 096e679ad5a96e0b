"""The writing of encoded chunks to a file, and the combination of their statistics."""

import io
from collections.abc import Iterable
from dataclasses import replace
from typing import BinaryIO, NamedTuple

from imgsvd.codec.chunk_encoder import EncodedChunk
from imgsvd.codec.constants import CodingMethod
from imgsvd.codec.container.header import Header
from imgsvd.codec.container.version3 import ContainerWriter, encode_compact_file
from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.image.metrics import ErrorStatistics, Quality

# The largest single chunk that is written as a compact file, which has no second copy of the header. The
# copies take about 80 bytes, which matters more for still images, whose sizes are compared with JPEG's.
MAX_COMPACT_STILL_BYTES, MAX_COMPACT_STACK_BYTES = 1 << 18, 1 << 12


class EncodingResult(NamedTuple):
    """An encoded file, the quality of its decoded samples, and its `Header.method` and `Header.ranks`."""

    data: bytes  # empty if the bytes were written to a file object
    quality: Quality
    method: CodingMethod
    ranks: tuple[int, ...]


def write_chunks(
    file: BinaryIO, header: Header, chunks: Iterable[EncodedChunk], peak: float
) -> EncodingResult:
    """Write `chunks` to `file`. The quality excludes fully transparent chunks, unless all are."""
    writer: ContainerWriter | None = None
    grid, errors = header.grid, dict[bool, ErrorStatistics]()
    for index, encoded in enumerate(chunks):
        header = update_header(header, encoded)
        previous_errors = errors.get(encoded.is_visible, ErrorStatistics())
        errors[encoded.is_visible] = ErrorStatistics.combine([previous_errors, encoded.errors])
        if _is_compact(header, encoded):
            file.write(encode_compact_file(header, encoded.chunk))
        else:
            writer, frames = writer or ContainerWriter(file, header), grid.get_box(index)[0]
            writer.write_chunk(encoded.chunk, frames.stop - frames.start)
    if writer:
        writer.write_directory(header)
    return EncodingResult(b"", errors[max(errors)].to_quality(peak), header.method, header.ranks)


def update_header(header: Header, encoded: EncodedChunk) -> Header:
    """Return `header` with the fields that summarize the chunks updated for the chunk `encoded`."""
    return replace(
        header,
        method=header.method if encoded.method == "lossless" else encoded.method,
        missing_count=header.missing_count + encoded.missing_count,
        has_mask=header.has_mask or encoded.chunk.mask is not None,
    )


def compute_file_size(header: Header, chunk: EncodedChunk) -> int:
    """Return the size in bytes of a file with `header` and the single `chunk`."""
    write_chunks(file := io.BytesIO(), header, [chunk], 1)
    return file.tell()


def _is_compact(header: Header, encoded: EncodedChunk) -> bool:
    if header.grid.chunk_count > 1:
        return False
    if header.target and header.target.size:  # the search for a size needs a constant overhead
        return True
    is_still = header.frames_shape[0] == 1 and header.frames_shape[3] <= MAX_COLOR_CHANNELS
    return encoded.size <= (MAX_COMPACT_STILL_BYTES if is_still else MAX_COMPACT_STACK_BYTES)
