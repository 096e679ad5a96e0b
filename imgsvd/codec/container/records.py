"""The records of format version 3, which can be located and verified without the rest of the file.

Each record starts with `MARKER`. A zero byte is inserted after the magic wherever it occurs within a record,
like JPEG's byte stuffing, so neither samples nor an embedded .isvd file can be mistaken for a record.
"""

import os
import threading
import zlib
from collections.abc import Iterator
from enum import IntEnum
from typing import BinaryIO, NamedTuple

from imgsvd.codec.constants import CHECKSUM_BYTES, MAGIC
from imgsvd.codec.fields import PayloadReader, make_corruption_error, require_valid

MARKER = MAGIC + b"\3"  # also the signature of the file, which starts with a record
LENGTH_BYTES, FILE_ID_BYTES = 5, 4
PREFIX_BYTES = len(MARKER) + LENGTH_BYTES
SCAN_BYTES = 1 << 22  # searched for markers at once


class RecordKind(IntEnum):
    COMPACT = 0  # a whole file: the header and the only chunk
    HEADER = 1
    CHUNK = 2
    DIRECTORY = 3


class Record(NamedTuple):
    kind: int
    file_id: bytes  # the same in all records of a file; empty in a compact file
    body: PayloadReader
    start: int
    stop: int


def encode_record(kind: RecordKind, file_id: bytes, *parts: bytes) -> bytes:
    """Return a record whose body is the concatenation of `parts`."""
    content = b"".join([bytes([kind]), file_id, *parts])
    content = (content + compute_checksum(content)).replace(MAGIC, MAGIC + b"\0")
    return MARKER + encode_length(len(content)) + content


def encode_length(length: int) -> bytes:
    return length.to_bytes(LENGTH_BYTES, "little")


def compute_checksum(data: bytes | memoryview, seed: int = 0) -> bytes:
    return zlib.crc32(data, seed).to_bytes(CHECKSUM_BYTES, "little")


def verify_checksum(data: bytes, seed: int = 0) -> memoryview:
    """Verify the CRC-32 at the end of `data`, and return the bytes before it."""
    content, stored = memoryview(data)[:-CHECKSUM_BYTES], data[-CHECKSUM_BYTES:]
    found = compute_checksum(content, seed)
    require_valid(found == stored, f"checksum {found.hex()}, expected {stored.hex()}")
    return content


class ContainerFile:
    """Thread-safe random access to the `size` bytes from the position of `file` to its end."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._origin, self._lock = file, file.tell(), threading.Lock()
        file.seek(0, os.SEEK_END)
        self.size = max(file.tell() - self._origin, 0)
        self.signature = self.read_range(0, min(len(MARKER), self.size))

    def read_range(self, start: int, stop: int) -> bytes:
        if not 0 <= start <= stop <= self.size:
            raise make_corruption_error("the file is unfinished or truncated, or a length is invalid")
        with self._lock:
            self._file.seek(self._origin + start)
            data = self._file.read(stop - start)
            while len(data) < stop - start and (rest := self._file.read(stop - start - len(data))):
                data += rest  # a raw file may return fewer bytes than requested
        return data

    def read_record(self, start: int, limit: int, *, checks_marker: bool = True) -> Record:
        """Read and verify the record at the offset `start`, which must end at or before `limit`."""
        prefix = self.read_range(start, start + PREFIX_BYTES)
        stop = start + PREFIX_BYTES + int.from_bytes(prefix[len(MARKER) :], "little")
        if stop > limit or (checks_marker and not prefix.startswith(MARKER)):
            raise make_corruption_error("the file is unfinished or truncated, or a record is misplaced")
        content = self.read_range(start + PREFIX_BYTES, stop).replace(MAGIC + b"\0", MAGIC)
        body = PayloadReader(verify_checksum(content))
        (kind,) = body.read_bytes(1)
        file_id = b"" if kind == RecordKind.COMPACT else bytes(body.read_bytes(FILE_ID_BYTES))
        return Record(kind, file_id, body, start, stop)

    def iter_marker_offsets(self) -> Iterator[int]:
        for start in range(0, self.size, SCAN_BYTES):
            block, offset = self.read_range(start, min(start + SCAN_BYTES + len(MARKER) - 1, self.size)), -1
            while (offset := block.find(MARKER, offset + 1)) >= 0:
                yield start + offset
