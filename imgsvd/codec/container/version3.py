"""The structure of format version 3: a header record, a record for each chunk, and a directory record.

A file is only appended to, so it can be written to a pipe or during an acquisition. A small file is instead
one compact record. Each chunk record repeats the header fields that decoding needs, for `recovery.py`.
"""

from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from imgsvd.codec.container.chunk import Chunk
from imgsvd.codec.container.header import Header, parse_header, serialize_header
from imgsvd.codec.container.records import (
    LENGTH_BYTES,
    ContainerFile,
    Record,
    RecordKind,
    compute_checksum,
    encode_length,
    encode_record,
)
from imgsvd.codec.fields import PayloadReader, encode_block, encode_exp_golomb, encode_varint, require_valid
from imgsvd.image.metadata import Metadata

MAX_COPIED_LENGTH = 1024  # the directory repeats a metadata field only if its `repr` is at most this long


class ContainerReader(NamedTuple):
    """An open file. `read_chunk(index)` reads a chunk and verifies its checksum, and is thread-safe."""

    header: Header
    read_chunk: Callable[[int], Chunk]


class ChunkPosition(NamedTuple):
    """A group is a range of frames whose chunks, the tiles, cover the rows and columns in row-major order."""

    first_frame: int
    frame_count: int
    tile: int


class ContainerWriter:
    """Appends chunks to `file` in order, after `header`, whose frame count may be less than the final one."""

    def __init__(self, file: BinaryIO, header: Header) -> None:
        self._file, self._header_data, self._file_id = file, serialize_header(header), b""
        decoding_fields = replace(header, target=None, metadata=Metadata(nodata=header.metadata.nodata))
        self._descriptor = encode_block(serialize_header(decoding_fields))
        self._tile_count = header.grid.tile_count
        self._frame_bounds, self._record_lengths = array("q", [0]), array("q")

    @property
    def frame_count(self) -> int:
        return self._frame_bounds[-1]

    @contextmanager
    def discard_on_error(self) -> Iterator[None]:
        """Discard the chunks that are written in the block if it raises. The file must be seekable."""
        offset = self._file.tell()
        bound_count, chunk_count = len(self._frame_bounds), len(self._record_lengths)
        try:
            yield
        except BaseException:
            self._file.truncate(self._file.seek(offset))
            del self._frame_bounds[bound_count:], self._record_lengths[chunk_count:]
            raise

    def write_chunk(self, chunk: Chunk, frame_count: int) -> None:
        data, tile = chunk.to_bytes(), len(self._record_lengths) % self._tile_count
        if not self._record_lengths:
            self._file_id = compute_checksum(self._header_data + compute_checksum(data))
            self._file.write(encode_record(RecordKind.HEADER, self._file_id, self._header_data))
        if not tile:
            self._frame_bounds.append(self.frame_count + frame_count)
        position = map(encode_varint, ChunkPosition(self._frame_bounds[-2], frame_count, tile))
        record = encode_record(RecordKind.CHUNK, self._file_id, self._descriptor, *position, data)
        self._file.write(record)
        self._record_lengths.append(len(record))

    def write_directory(self, header: Header) -> None:
        """Finish the file with the final `header`, without its large metadata, and the index of chunks."""
        values, names = header.metadata.get_set_fields(), header.metadata.get_display_names()
        large: dict[str, Any] = {name: None for name in names if len(repr(values[name])) > MAX_COPIED_LENGTH}
        metadata = replace(header.metadata, **large)
        header = replace(header, metadata=metadata).with_frame_bounds(np.array(self._frame_bounds))
        record = encode_record(
            RecordKind.DIRECTORY,
            self._file_id,
            encode_block(serialize_header(header)),
            encode_block(",".join(sorted({names[name] for name in large})).encode()),
            encode_varint(len(self._frame_bounds) - 1),
            encode_exp_golomb(np.diff(self._frame_bounds)),
            encode_exp_golomb(self._record_lengths),
        )
        self._file.write(record + encode_length(len(record)))


def encode_compact_file(header: Header, chunk: Chunk) -> bytes:
    header_block = encode_block(serialize_header(header))
    return encode_record(RecordKind.COMPACT, b"", header_block, chunk.to_bytes())


def open_compact_record(record: Record) -> ContainerReader:
    header = parse_header_block(record.body)
    require_valid(header.grid.chunk_count == 1, f"a compact file has {header.grid.chunk_count} chunks, not 1")
    return ContainerReader(header, lambda _: Chunk.from_bytes(record.body.unread))


def open_version_3(file: ContainerFile) -> ContainerReader:
    """Verify the header and the directory of `file`, and return a reader that uses the index."""
    first = file.read_record(0, file.size)
    if first.kind == RecordKind.COMPACT:
        require_valid(first.stop == file.size, f"{file.size - first.stop} bytes follow the last record")
        return open_compact_record(first)
    end = file.size - LENGTH_BYTES
    directory = file.read_record(end - int.from_bytes(file.read_range(end, file.size), "little"), end)
    actual = first.kind, directory.kind, directory.file_id, directory.stop
    expected = RecordKind.HEADER, RecordKind.DIRECTORY, first.file_id, end
    require_valid(
        actual == expected, f"the kinds, file ID and end of the directory are {actual}, not {expected}"
    )

    header, index = parse_header_block(directory.body), directory.body
    index.read_block()  # the names of the metadata that only the header record has
    frame_counts = index.read_exp_golomb(index.read_varint())
    is_valid = frame_counts.all() and frame_counts.sum(dtype=float) == header.frames_shape[0]
    require_valid(is_valid, f"the groups must be nonempty and have {header.frames_shape[0]} frames in total")
    header = replace(header, metadata=parse_header(first.body, 3).metadata)
    header = header.with_frame_bounds(np.append(0, np.cumsum(frame_counts)))
    lengths = index.read_exp_golomb(header.grid.chunk_count)
    index.check_exhausted()
    total = directory.start - first.stop
    require_valid(lengths.sum(dtype=float) == total, f"the indexed chunk lengths must sum to {total}")
    offsets, grid = np.cumsum(np.append(first.stop, lengths)), header.grid

    def read_chunk(index: int) -> Chunk:
        record, frames = file.read_record(*offsets[index : index + 2].tolist()), grid.get_box(index)[0]
        is_chunk = (record.kind, record.file_id) == (RecordKind.CHUNK, first.file_id)
        require_valid(is_chunk, f"its record has kind {record.kind} and file ID {record.file_id.hex()}")
        _, position, chunk = parse_chunk_record(record)
        expected = frames.start, frames.stop - frames.start, index % grid.tile_count
        require_valid(position == expected, f"its record has {position}")
        return chunk

    return ContainerReader(header, read_chunk)


def parse_header_block(reader: PayloadReader) -> Header:
    return parse_header(PayloadReader(reader.read_block()), 3)


def parse_chunk_record(record: Record) -> tuple[memoryview, ChunkPosition, Chunk]:
    """Return the serialized header fields in a chunk `record`, its position, and the chunk."""
    descriptor, position = record.body.read_block(), [record.body.read_varint() for _ in range(3)]
    return descriptor, ChunkPosition(*position), Chunk.from_bytes(record.body.unread)
