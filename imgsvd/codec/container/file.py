"""The opening of a file of any format version, and the structure of versions 1 and 2, which are only read.

Version 1 is a single chunk in tagged sections with one checksum. Version 2 has a checksum for each chunk, and
a trailing directory.
"""

from typing import BinaryIO

import numpy as np

from imgsvd.codec.constants import (
    CHECKSUM_BYTES,
    MAGIC,
    METHODS,
    SAMPLE_DTYPES,
    V1_ALPHA,
    V1_CENTERED,
    V1_CHANNEL_AXIS,
    V1_RANKS,
    V1_STACK,
    VERSION,
)
from imgsvd.codec.container.chunk import Chunk
from imgsvd.codec.container.header import (
    Header,
    build_layout,
    parse_header,
    parse_metadata,
    read_ranks,
    split_sections,
)
from imgsvd.codec.container.records import ContainerFile, verify_checksum
from imgsvd.codec.container.version3 import ContainerReader, open_version_3
from imgsvd.codec.fields import (
    PayloadReader,
    make_corruption_error,
    make_version_error,
    require_valid,
)
from imgsvd.utils.errors import RECOVER_OPTION, ImgsvdError

SIGNATURE_BYTES = len(MAGIC) + 1  # with the version
TAIL_BYTES = 8 + CHECKSUM_BYTES  # the longest varint of the directory's length, and the checksum


def open_container(file: BinaryIO) -> ContainerReader:
    """Open the container, of any format version, that extends from the position of `file` to its end."""
    return open_any_version(ContainerFile(file))


def open_any_version(file: ContainerFile) -> ContainerReader:
    if not file.signature.startswith(MAGIC):
        raise ImgsvdError(
            f"the data is not in the .isvd format: it starts with {file.signature!r}; "
            f"for other image files use imgsvd.read(path), and if it is damaged use {RECOVER_OPTION}"
        )
    (version,) = PayloadReader(file.signature[len(MAGIC) :]).read_bytes(1)
    if version > VERSION:
        error = make_version_error(f"format version {version}")
        raise ImgsvdError(f"{error}, or if the file is damaged use {RECOVER_OPTION}")
    require_valid(version, f"the format version must be 1 to {VERSION}, got {version}")
    return (_open_version_1, _open_version_2, open_version_3)[version - 1](file)


def split_version_1(data: bytes) -> dict[str, memoryview]:
    """Verify the checksum of the version 1 file `data`, and return its sections by tag."""
    sections = split_sections(PayloadReader(verify_checksum(data)[SIGNATURE_BYTES:]), "HAD")
    require_valid({"H", "D"} <= sections.keys(), f"sections H and D are required, got {list(sections)}")
    return sections


def _open_version_1(file: ContainerFile) -> ContainerReader:
    sections = split_version_1(file.read_range(0, file.size))
    reader = PayloadReader(sections["H"])
    method_code, dtype_code, flags = reader.read_bytes(3)
    if method_code > METHODS.index("patch") or dtype_code >= len(SAMPLE_DTYPES) or flags >= 2 * V1_CENTERED:
        raise make_corruption_error(f"invalid header: {method_code=}, {dtype_code=}, {flags=}")
    method, has_alpha, has_ranks = METHODS[method_code], bool(flags & V1_ALPHA), bool(flags & V1_RANKS)
    require_valid(has_alpha == ("A" in sections), f"the sections {list(sections)} contradict {has_alpha=}")
    require_valid(method != ("patch" if has_ranks else "rank"), f"{method=} contradicts {has_ranks=}")
    axes = "F" * bool(flags & V1_STACK) + "YX" + "C" * bool(flags & V1_CHANNEL_AXIS)
    shape = tuple(reader.read_varint() for _ in axes)
    layout = build_layout(shape, SAMPLE_DTYPES[dtype_code], axes, has_alpha)
    ranks, centered = read_ranks(reader, layout) if has_ranks else (), bool(flags & V1_CENTERED)
    reader.check_exhausted()
    metadata = parse_metadata(sections, layout.frames_shape[0])
    header = Header(layout=layout, metadata=metadata, method=method, ranks=ranks, centered=centered)
    return ContainerReader(header, lambda _: Chunk(method, sections["D"], sections.get("A")))


def _open_version_2(file: ContainerFile) -> ContainerReader:
    def read_chunk(index: int) -> Chunk:
        return Chunk.from_bytes(verify_checksum(file.read_range(*offsets[index : index + 2].tolist()), index))

    tail = PayloadReader(file.read_range(file.size - TAIL_BYTES, file.size - CHECKSUM_BYTES)[::-1])
    length, has_index = divmod(tail.read_varint(), 2)
    data_end = file.size - TAIL_BYTES + len(tail.unread) - length
    directory = PayloadReader(verify_checksum(file.read_range(data_end, file.size), 2)[:length])
    chunk_index = PayloadReader(directory.read_block() if has_index else b"")
    header = parse_header(directory, 2)
    lengths = chunk_index.read_exp_golomb(header.grid.chunk_count - 1)
    chunk_index.check_exhausted()
    total, limit = lengths.sum(dtype=float), data_end - SIGNATURE_BYTES
    require_valid(total < limit, f"the indexed chunk lengths must sum to less than {limit}, got {total:.0f}")
    offsets = np.concatenate([np.cumsum(np.append(SIGNATURE_BYTES, lengths)), [data_end]])
    return ContainerReader(header, read_chunk)
