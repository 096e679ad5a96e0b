"""The header of a file: the image's layout, method and target, and its metadata in tagged sections.

All format versions use the same tagged sections.
"""

import json
import math
import struct
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from imgsvd.codec.constants import (
    ALPHA_FLAG,
    CENTERED_FLAG,
    CHUNKED_FLAG,
    JSON_TAG,
    MASK_FLAG,
    MAX_METADATA_BYTES,
    METADATA_TAGS,
    METHODS,
    MISSING_FLAG,
    RANKS_FLAG,
    SAMPLE_DTYPES,
    YCBCR_FLAG,
    CodingMethod,
)
from imgsvd.codec.container.grid import ChunkGrid
from imgsvd.codec.container.target_text import format_target, parse_target
from imgsvd.codec.fields import (
    PayloadReader,
    decompress_zlib,
    encode_block,
    encode_exp_golomb,
    encode_varint,
    make_corruption_error,
    make_version_error,
    require_valid,
)
from imgsvd.codec.target import Target
from imgsvd.image.attrs import MAX_ATTRS_BYTES
from imgsvd.image.layout import MAX_STREAMED_SAMPLES, Layout, check_sample_count
from imgsvd.image.metadata import Metadata
from imgsvd.lowrank.color import ColorSpace
from imgsvd.lowrank.rules import ImageRank, build_rank_rule, expand_rank_rule
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.errors import ImgsvdError

SECTION_TAGS = METADATA_TAGS | {"attrs": "a"}
JSON_FIELDS = {field.name for field in fields(Metadata)} - {*SECTION_TAGS, "dropped"}


@dataclass(frozen=True, kw_only=True)
class Header:
    """The contents of a file other than its samples.

    `method` is "lossless" if every sample is restored exactly. `target` is the requested target, which
    format version 1 does not store. `ranks` has one entry per channel of `color_space` if the target selects
    ranks, even if the file is lossless, and is otherwise empty. `missing_count` counts missing samples.
    """

    layout: Layout
    metadata: Metadata = field(default_factory=Metadata, repr=False)
    method: CodingMethod = "lossless"
    target: Target | None = None
    ranks: tuple[int, ...] = ()
    centered: bool = False
    color_space: ColorSpace = "rgb"
    missing_count: int = 0
    has_mask: bool = False
    chunk_shape: tuple[int, ...] | None = None  # frames, rows and columns; None for a single chunk
    frame_bounds: IntArray | None = field(default=None, compare=False, repr=False)  # as in `ChunkGrid`

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def frames_shape(self) -> tuple[int, ...]:
        return self.layout.frames_shape

    @property
    def color_shape(self) -> tuple[int, ...]:
        return self.layout.color_shape

    @property
    def grid(self) -> ChunkGrid:
        return ChunkGrid(self.frames_shape[:3], self.chunk_shape or self.frames_shape[:3], self.frame_bounds)

    @property
    def chunk_samples(self) -> int:
        """The sample count of the largest chunk."""
        return (
            math.prod(map(min, self.grid.chunk_shape, self.frames_shape[:3], strict=True))
            * self.frames_shape[3]
        )

    def with_frame_bounds(self, frame_bounds: IntArray, max_frame_count: int | None = None) -> Header:
        """Return this header with these groups. `max_frame_count` is that of the longest stored group."""
        chunk_shape = max_frame_count or int(np.diff(frame_bounds).max()), *self.grid.chunk_shape[1:]
        header = replace(self, chunk_shape=chunk_shape, frame_bounds=frame_bounds)
        chunk_count = header.grid.chunk_count
        require_valid(not self.ranks or chunk_count == 1, f"ranks need one chunk, got {chunk_count}")
        return header

    def with_frame_count(self, frame_count: int) -> Header:
        """Return this header with the shortest slowest frame axis that holds `frame_count` frames."""
        layout = self.layout
        if self.ranks or not layout.frame_axes:
            return self
        stride = math.prod(map(layout.get_length, layout.frame_axes[1:]))
        lengths = dict(zip(layout.axes, layout.shape, strict=True))
        lengths[layout.frame_axes[0]] = -(-frame_count // stride)
        layout = build_layout(tuple(lengths.values()), layout.dtype, layout.axes, layout.has_alpha)
        return replace(self, layout=layout)

    def limit_ranks(self, rank: ImageRank | None) -> tuple[int, ...]:
        """Return `ranks`, each lowered to at most `rank`, which may have a value for each channel."""
        if rank is None:
            return self.ranks
        if (rule := build_rank_rule(rank)).is_auto:
            raise ImgsvdError(
                "rank='auto' is a target for encoding; to decode at a lower rank give an integer"
            )
        pairs = zip(expand_rank_rule(rule, self.color_shape), self.ranks, strict=True)
        return tuple(min(int(channel_rule.rank or stored), stored) for channel_rule, stored in pairs)

    def check_chunk_samples(self, max_samples: int) -> None:
        description = "a chunk" if self.grid.chunk_count > 1 else "the image"
        check_sample_count((self.chunk_samples,), max_samples, description)


def serialize_header(header: Header) -> bytes:
    layout, grid = header.layout, header.grid
    is_chunked, has_missing = grid.chunk_count > 1, bool(header.missing_count)
    flags = (
        ALPHA_FLAG * layout.has_alpha
        | RANKS_FLAG * bool(header.ranks)
        | CENTERED_FLAG * header.centered
        | CHUNKED_FLAG * is_chunked
        | MISSING_FLAG * has_missing
        | MASK_FLAG * header.has_mask
        | YCBCR_FLAG * (header.color_space == "ycbcr")
    )
    counts = [*layout.shape, *grid.chunk_shape * is_chunked, *[header.missing_count] * has_missing]
    data = bytes([METHODS.index(header.method), SAMPLE_DTYPES.index(layout.dtype), flags])
    data += encode_block(layout.axes.encode()) + b"".join(map(encode_varint, counts))
    data += encode_block(format_target(header.target).encode()) + encode_exp_golomb(header.ranks)
    return data + join_sections(_serialize_metadata(header.metadata, layout.frames_shape[0]))


def parse_header(reader: PayloadReader, version: int) -> Header:
    method_code, dtype_code, flags = reader.read_bytes(3)
    last_flag = YCBCR_FLAG if version >= 3 else MASK_FLAG
    if method_code >= len(METHODS) or dtype_code >= len(SAMPLE_DTYPES) or flags >= 2 * last_flag:
        raise make_version_error(f"a header with {method_code=}, {dtype_code=} and {flags=}")
    axes = str(reader.read_block(), "latin-1")
    shape = tuple(reader.read_varint() for _ in axes)
    layout = build_layout(shape, SAMPLE_DTYPES[dtype_code], axes, bool(flags & ALPHA_FLAG))
    chunk_shape = tuple(reader.read_varint() for _ in range(3)) if flags & CHUNKED_FLAG else None
    if chunk_shape and (0 in chunk_shape or flags & RANKS_FLAG):
        raise make_corruption_error(f"chunk_shape must be positive, and absent with ranks, got {chunk_shape}")
    if flags & YCBCR_FLAG and not (flags & RANKS_FLAG and layout.color_shape[3] == 3):
        raise make_corruption_error(f"YCbCr needs ranks and 3 color channels, got {flags=} and {shape=}")
    centered = bool(flags & CENTERED_FLAG)
    color_space: ColorSpace = "ycbcr" if flags & YCBCR_FLAG else "rgb"
    return Header(
        layout=layout,
        method=METHODS[method_code],
        centered=centered,
        color_space=color_space,
        chunk_shape=chunk_shape,
        has_mask=bool(flags & MASK_FLAG),
        missing_count=reader.read_varint() if flags & MISSING_FLAG else 0,
        target=parse_target(str(reader.read_block(), "latin-1"), centered, color_space),
        ranks=read_ranks(reader, layout) if flags & RANKS_FLAG else (),
        metadata=parse_metadata(split_sections(reader), layout.frames_shape[0]),
    )


def build_layout(shape: tuple[int, ...], dtype: np.dtype[Any], axes: str, has_alpha: bool) -> Layout:
    """Return the `Layout` of stored values, and raise `CorruptDataError` if they are invalid."""
    if not 0 < math.prod(shape) <= MAX_STREAMED_SAMPLES:
        raise make_corruption_error(f"the shape must have 1 to {MAX_STREAMED_SAMPLES} samples, got {shape}")
    try:
        return Layout(shape, dtype, axes, has_alpha)
    except ImgsvdError:
        raise make_corruption_error(f"{axes=} is not valid with {shape=} and {has_alpha=}") from None


def read_ranks(reader: PayloadReader, layout: Layout) -> tuple[int, ...]:
    frame_count, height, width, channel_count = layout.color_shape
    ranks = reader.read_exp_golomb(frame_count * channel_count).tolist()
    if invalid := [rank for rank in ranks if not 1 <= rank <= min(height, width)]:
        raise make_corruption_error(f"a rank must be 1 to {min(height, width)}, got {invalid[0]}")
    return tuple(ranks)


def join_sections(sections: Mapping[str, bytes]) -> bytes:
    return b"".join(tag.encode("ascii") + encode_block(data) for tag, data in sections.items())


def split_sections(reader: PayloadReader, critical_tags: str = "") -> dict[str, memoryview]:
    """Return the remaining sections of `reader` by tag. An uppercase tag must be in `critical_tags`."""
    sections = {}
    while reader.unread:
        tag = chr(reader.read_bytes(1)[0])
        if not (tag.isascii() and tag.isalpha()) or tag in sections:
            raise make_corruption_error(f"a section tag must be a unique ASCII letter, got {tag!r}")
        if tag.isupper() and tag not in critical_tags:
            raise make_version_error(f"a section with the tag {tag!r}")
        sections[tag] = reader.read_block()
    return sections


def parse_metadata(sections: Mapping[str, memoryview], frame_count: int) -> Metadata:
    def parse_tag(tag: str) -> Any:
        return _parse_section(tag, PayloadReader(sections[tag]), frame_count)

    try:
        values = {name: parse_tag(tag) for name, tag in SECTION_TAGS.items() if tag in sections}
        json_values = parse_tag(JSON_TAG) if JSON_TAG in sections else {}
        return Metadata(**values, **{name: json_values[name] for name in JSON_FIELDS if name in json_values})
    except ImgsvdError, TypeError, ValueError, OverflowError, RecursionError:
        raise make_corruption_error(f"the metadata in the sections {list(sections)} is not valid") from None


def _serialize_metadata(metadata: Metadata, frame_count: int) -> dict[str, bytes]:
    """Return the sections of `metadata` by tag, after verifying that each can be parsed."""
    values = metadata.get_set_fields()
    json_values = {name: value for name, value in values.items() if name in JSON_FIELDS}
    entries = [(name, tag, values[name]) for name, tag in SECTION_TAGS.items() if name in values]
    if json_values:
        entries.append((" or ".join(json_values), JSON_TAG, json_values))
    sections = {}
    for name, tag, value in entries:
        try:
            sections[tag] = _serialize_section(tag, value)
            _parse_section(tag, PayloadReader(sections[tag]), frame_count)
        except ImgsvdError, TypeError, ValueError, struct.error:
            raise ImgsvdError(f"{name} is not valid or too large to store; set it to None") from None
    return sections


def _serialize_section(tag: str, value: Any) -> bytes:
    match tag:
        case "c":
            return bytes(value)
        case "l":
            return encode_varint(value)
        case "r":
            return struct.pack("<2d", *value)
        case "t":
            value = np.asarray(value, "<f8").tobytes()
        case "a" | "j":
            value = json.dumps(value, separators=(",", ":"), default=np.generic.item).encode()
    return zlib.compress(value, 9)


def _parse_section(tag: str, reader: PayloadReader, frame_count: int) -> Any:
    match tag:
        case "c":
            return reader.read_struct("4B")
        case "l":
            return reader.read_varint()
        case "r":
            return _require_finite("dpi", reader.read_struct("<2d"))
        case "t":
            max_bytes = min(8 * frame_count, MAX_METADATA_BYTES)
            durations = PayloadReader(decompress_zlib(reader.unread, max_bytes))
            return _require_finite("durations", tuple(durations.read_array("<f8", frame_count).tolist()))
        case "a":
            return json.loads(decompress_zlib(reader.unread, MAX_ATTRS_BYTES))
        case "j":
            return json.loads(decompress_zlib(reader.unread, MAX_METADATA_BYTES))
    return decompress_zlib(reader.unread, MAX_METADATA_BYTES)


def _require_finite(name: str, values: tuple[float, ...]) -> tuple[float, ...]:
    if invalid := [value for value in values if not math.isfinite(value)]:
        raise make_corruption_error(f"{name} must be finite, got {invalid[0]}")
    return values
