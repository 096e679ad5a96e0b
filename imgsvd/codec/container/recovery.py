"""The recovery of the intact chunks of a truncated, unfinished or damaged file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import BinaryIO

import numpy as np

from imgsvd.codec.constants import MAGIC
from imgsvd.codec.container.chunk import Chunk
from imgsvd.codec.container.file import open_any_version
from imgsvd.codec.container.header import Header, parse_header
from imgsvd.codec.container.records import ContainerFile, Record, RecordKind
from imgsvd.codec.container.version3 import (
    ChunkPosition,
    ContainerReader,
    open_compact_record,
    parse_chunk_record,
    parse_header_block,
)
from imgsvd.codec.fields import CorruptDataError, PayloadReader, make_corruption_error
from imgsvd.utils.errors import ImgsvdError, warn
from imgsvd.utils.progress import track_progress

MAX_LISTED_RANGES = 10  # in a warning


def recover_container(binary_file: BinaryIO) -> tuple[ContainerReader, list[range]]:
    """Verify every chunk. Return a reader, and the sorted ranges of the frames that are in lost chunks."""
    file = ContainerFile(binary_file)
    try:
        reader = open_any_version(file)
    except ImgsvdError as error:
        reader, lost = _RecordScan(file).open_reader(error)
    else:
        grid, lost = reader.header.grid, []
        for index in track_progress(range(grid.chunk_count), "chunks"):
            try:
                reader.read_chunk(index)
            except CorruptDataError:
                _append_range(lost, grid.get_box(index)[0].start, grid.get_box(index)[0].stop)
    if lost:
        listed = [f"{frames.start}:{frames.stop}" for frames in lost[:MAX_LISTED_RANGES]]
        warn(
            f"{sum(map(len, lost)):,} of {reader.header.frames_shape[0]:,} frames are in damaged or absent "
            f"chunks: {', '.join(listed)}{', ...' * (len(lost) > len(listed))}"
        )
    return reader, lost


class _RecordScan:
    """The intact records of `file`, for a file whose header or directory cannot be used."""

    def __init__(self, file: ContainerFile) -> None:
        self._file = file
        self._records: dict[int, Record] = {}  # the first one of each kind
        self._byte_ranges: dict[ChunkPosition, tuple[int, int]] = {}
        self._descriptor, self._has_mask = b"", False
        for record in _iter_intact_records(file):
            self._records.setdefault(record.kind, record)
            if record.kind == RecordKind.CHUNK:
                descriptor, position, chunk = parse_chunk_record(record)
                self._descriptor, self._has_mask = bytes(descriptor), self._has_mask or chunk.mask is not None
                self._byte_ranges.setdefault(position, (record.start, record.stop))

    def open_reader(self, error: ImgsvdError) -> tuple[ContainerReader, list[range]]:
        """Return the result of `recover_container`. `error` is the reason that the file did not open."""
        if compact := self._records.get(RecordKind.COMPACT):
            reader = open_compact_record(compact)
            warn("only bytes outside the image are damaged; nothing is lost")
            return reader, []
        if not self._byte_ranges:
            if self._file.signature.startswith(MAGIC) and not isinstance(error, CorruptDataError):
                raise error  # it needs a newer release
            raise ImgsvdError("no chunk can be recovered, because no intact .isvd record was found")
        header = self._read_header()
        groups = self._count_tiles(header)
        complete = [frames for frames, count in groups.items() if count == header.grid.tile_count]
        if RecordKind.DIRECTORY not in self._records:
            header = _truncate_header(header, (complete or list(groups))[-1].stop)
        frame_count, bounds = header.frames_shape[0], {0}
        bounds.update(min(bound, frame_count) for frames in groups for bound in (frames.start, frames.stop))
        frame_bounds = sorted({*bounds, frame_count})
        header = header.with_frame_bounds(np.array(frame_bounds), max(map(len, groups)))
        lost: list[range] = []
        for start, stop in pairwise(frame_bounds):
            if groups.get(range(start, stop)) != header.grid.tile_count:
                _append_range(lost, start, stop)

        def read_chunk(index: int) -> Chunk:
            group, tile = divmod(index, header.grid.tile_count)
            position = ChunkPosition(frame_bounds[group], frame_bounds[group + 1] - frame_bounds[group], tile)
            if position not in byte_ranges:
                raise make_corruption_error("it is lost")
            record = file.read_record(*byte_ranges[position], checks_marker=False)
            _, stored_position, chunk = parse_chunk_record(record)
            if (record.file_id, stored_position) != (file_id, position):
                raise make_corruption_error("the file was modified after it was opened")
            return chunk

        file, byte_ranges, file_id = self._file, self._byte_ranges, self._records[RecordKind.CHUNK].file_id
        return ContainerReader(header, read_chunk), lost

    def _read_header(self) -> Header:
        """Combine the copies of the header, and report the metadata that none of them has."""
        first, directory = self._records.get(RecordKind.HEADER), self._records.get(RecordKind.DIRECTORY)
        header = parse_header(first.body if first else PayloadReader(self._descriptor), 3)
        omitted = "all metadata other than NoData"
        if directory:
            final, omitted = parse_header_block(directory.body), str(directory.body.read_block(), "latin-1")
            header = replace(final, metadata=header.metadata) if first else final
            warn("the file is damaged outside its chunks, or its length has changed")
        if omitted and not first:
            warn(f"the header is damaged; lost with it: {omitted.replace(',', ', ')}")
        return replace(header, has_mask=self._has_mask)

    def _count_tiles(self, header: Header) -> dict[range, int]:
        """Return the number of intact tiles of each group, in the order of frames."""
        groups: dict[range, int] = {}
        for first_frame, frame_count, tile in sorted(self._byte_ranges):
            if not frame_count or tile >= header.grid.tile_count:
                raise make_corruption_error(f"a chunk has {frame_count=} and {tile=}")
            frames = range(first_frame, first_frame + frame_count)
            groups[frames] = groups.get(frames, 0) + 1
        return groups


def _iter_intact_records(file: ContainerFile) -> Iterator[Record]:
    """Yield the records with the file ID of the first intact one. No record is read past the next marker."""
    file_id, is_old_version = None, file.signature in (MAGIC + b"\1", MAGIC + b"\2")
    for start, limit in pairwise(chain([0], file.iter_marker_offsets(), [file.size])):
        with suppress(CorruptDataError):
            record = file.read_record(start, limit, checks_marker=False)
            file_id = record.file_id if file_id is None else file_id
            if record.file_id == file_id:
                yield record
        if is_old_version and file_id is None:  # it has no byte stuffing, so a marker is part of its content
            return


def _truncate_header(header: Header, frame_count: int) -> Header:
    """Return `header` for an unfinished file, with whole steps of the slowest frame axis."""
    declared_count, resized = header.frames_shape[0], header.with_frame_count(frame_count)
    declared = f" of {declared_count:,} declared" * (frame_count < declared_count)
    warn(f"the file is unfinished, or its end is lost; it ends after {frame_count:,} frames{declared}")
    if resized.frames_shape[0] >= declared_count:
        return resized
    return replace(resized, metadata=header.metadata.select_frames(header.layout, 0, resized.frames_shape[0]))


def _append_range(ranges: list[range], start: int, stop: int) -> None:
    """Append `start` to `stop` to the sorted `ranges`, merging it with the last one if they are adjacent."""
    ranges.append(range(ranges.pop().start if ranges and ranges[-1].stop >= start else start, stop))
