"""Corrupt files with valid checksums. `python -m tests.codec.corruption SECONDS [GLOB]` fuzzes decoding."""

import io
import itertools
import sys
import time
import warnings
import zlib
from dataclasses import replace
from unittest import mock

import numpy as np

import imgsvd
from imgsvd import codec
from imgsvd.codec import rank_method
from imgsvd.codec.container.file import open_container, split_version_1
from imgsvd.codec.container.header import join_sections, serialize_header
from imgsvd.codec.container.records import ContainerFile, RecordKind, encode_length, encode_record
from imgsvd.codec.dct import bitstream
from imgsvd.codec.entropy.run_length import EntropyEncoder
from imgsvd.codec.fields import encode_block, encode_exp_golomb, encode_varint
from tests.golden.v1.make import GOLDEN_DIRECTORY

GOLDEN_PATHS = sorted(GOLDEN_DIRECTORY.parent.glob("v*/*.isvd"))
MEMORY_LIMIT = 2 << 30


def append_checksum(content):
    return bytes(content) + zlib.crc32(content).to_bytes(4, "little")


def build_version_1_file(sections):
    return append_checksum(codec.MAGIC + b"\1" + join_sections(sections))


def split_version_2_file(data):
    """Return the serialized header and chunks of `data`, which has format version 2 or 3."""
    header, read_chunk = open_container(io.BytesIO(data))
    return serialize_header(header), [
        read_chunk(index).to_bytes() for index in range(header.grid.chunk_count)
    ]


def build_version_2_file(header, chunks):
    """Invert `split_version_2_file`. The checksums are valid for any `header` and `chunks`."""
    chunks = [chunk + zlib.crc32(chunk, index).to_bytes(4, "little") for index, chunk in enumerate(chunks)]
    directory = (
        encode_block(encode_exp_golomb([len(chunk) for chunk in chunks[:-1]])) * (len(chunks) > 1) + header
    )
    directory += encode_varint(2 * len(directory) + (len(chunks) > 1))[::-1]
    checksum = zlib.crc32(directory, 2).to_bytes(4, "little")
    return b"".join([codec.MAGIC, b"\2", *chunks, directory, checksum])


def split_records(data):
    """Return the records of the version 3 file `data`, each as its kind, file ID and body."""
    file = ContainerFile(io.BytesIO(data))
    records = (file.read_record(offset, file.size) for offset in file.iter_marker_offsets())
    return [(record.kind, record.file_id, bytes(record.body.unread)) for record in records]


def join_records(records):
    encoded = [encode_record(*record) for record in records]
    return b"".join(encoded) + encode_length(len(encoded[-1])) * (records[-1][0] == RecordKind.DIRECTORY)


def _corrupt_records(data, rng):
    """Change, swap or remove records, and keep their checksums valid."""
    records = split_records(data)
    for _ in range(rng.choice([1, 1, 2])):
        index, other = rng.choice([0, -1, *rng.integers(len(records), size=2)], 2)
        kind, file_id, body = records[index]
        match rng.integers(10):
            case 0:
                records[index], records[other] = records[other], records[index]
            case 1 if len(records) > 1:
                del records[index]
            case 2:
                records[index] = int(rng.integers(5)), file_id, body
            case 3 | 4 | 5:
                records[index] = kind, file_id, _mutate_bytes(body[:30], rng) + body[30:]
            case _:
                records[index] = kind, file_id, _mutate_bytes(body, rng)
    return join_records(records)


def corrupt_file(data, rng):
    """Return `data` with a few bytes changed, inserted or deleted in one part or anywhere after the magic."""
    if data[4] == 3:
        return _corrupt_records(data, rng)
    if data[4] == 2:
        parts = split_version_2_file(data)
        parts = [parts[0], *parts[1]]
        index = 0 if rng.random() < 0.25 else rng.integers(1, len(parts))
        parts[index] = _mutate_bytes(parts[index], rng)
        return build_version_2_file(parts[0], parts[1:])
    if rng.random() < 0.1:
        return append_checksum(data[:4] + _mutate_bytes(data[4:-4], rng))
    if rng.random() < 0.2:
        return _corrupt_integers(data, rng)
    sections = {tag: bytes(content) for tag, content in split_version_1(data).items()}
    tag = rng.choice([*sections, "H", "D", "D", "D"])
    return build_version_1_file(sections | {tag: _mutate_bytes(sections[tag], rng)})


def _corrupt_integers(data, rng):
    """Re-encode `data` with a few integers changed, which the entropy decoder cannot detect."""
    header, sections, write_batch = (
        codec.verify_bytes(data),
        split_version_1(data),
        EntropyEncoder.write_batch,
    )

    def write_corrupt_batch(encoder, values, classes):
        values = values.astype(np.int64)
        if values.size and rng.random() < 0.15:
            values.flat[rng.integers(values.size)] = rng.choice([-1, 1]) * 2 ** rng.integers(59)
        write_batch(encoder, values, classes)

    with mock.patch.object(EntropyEncoder, "write_batch", write_corrupt_batch):
        if header.method == "patch":
            shape = header.color_shape
            sections["D"] = bitstream.write_model(bitstream.read_model(sections["D"], shape), shape)
        elif header.method == "rank":
            sections["D"] = rank_method.encode_terms(rank_method.decode_terms(sections["D"], header), header)
    return build_version_1_file({tag: bytes(content) for tag, content in sections.items()})


def _mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        offset = int(len(content) * rng.random() ** rng.choice([1, 3]))  # the counts are near the start
        match rng.integers(6):
            case 0:
                del content[offset : offset + rng.integers(1, 9)]
            case 1:
                content[offset:offset] = rng.bytes(rng.integers(1, 5))
            case 2:
                content[offset : offset + 1] = bytes([rng.choice([0, 255])]) * rng.integers(1, 5)
            case 3:
                content[offset : offset + 1] = rng.bytes(1)
            case _ if content:
                content[offset] ^= 1 << rng.integers(8)
    return bytes(content)


def try_decode(data, **options):
    """Return "decoded" or "rejected". Warnings, memory errors and unexpected exceptions propagate."""
    with warnings.catch_warnings(action="error"):
        try:
            imgsvd.decode(data, **options)
        except imgsvd.ImgsvdError as error:
            if "too little memory" in str(error):
                raise
            return "rejected"
    return "decoded"


def try_recover(data):
    """Like `try_decode`, for the first and last intact frames of `data` opened with `recover`."""
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", imgsvd.ImgsvdWarning)
        try:
            decoder = codec.Decoder(io.BytesIO(data), max_samples=10**6, recover=True)
            for frame in 0, decoder.header.frames_shape[0] - 1:
                if not any(frame in frames for frames in decoder.lost_ranges):
                    replace(decoder.stream, max_samples=10**6).read(slice(frame, frame + 1))
        except imgsvd.ImgsvdError as error:
            if "too little memory" in str(error):
                raise
            return "rejected"
    return "decoded"


def fuzz_decoder(seconds, seed, pattern):
    import resource  # only on Unix

    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT, MEMORY_LIMIT))
    rng, counts, max_seconds = np.random.default_rng(seed), {"decoded": 0, "rejected": 0}, 0
    deadline = time.monotonic() + seconds
    for path in itertools.cycle(path for path in GOLDEN_PATHS if path.match(pattern)):
        start = time.monotonic()
        if start > deadline:
            break
        data = corrupt_file(path.read_bytes(), rng)
        try:
            counts[try_decode(data, rank=2 if "rank" in path.name and rng.random() < 0.2 else None)] += 1
            counts[try_recover(data if rng.random() < 0.5 else _mutate_bytes(data, rng)[:-9])] += 1
        except BaseException:
            print(f"failure with {path.name}, corrupted to {data.hex()}")
            raise
        max_seconds = max(max_seconds, time.monotonic() - start)
    print(f"{counts}; the slowest took {max_seconds:.2f} s")


if __name__ == "__main__":
    fuzz_decoder(float(sys.argv[1]), seed=int(time.time()), pattern=[*sys.argv, "*"][2])
