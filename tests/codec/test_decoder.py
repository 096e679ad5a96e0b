import tracemalloc
import zlib

import numpy as np
import pytest

import imgsvd
from imgsvd import ImgsvdError, codec, decompose
from imgsvd.codec.container.file import split_version_1
from imgsvd.codec.fields import encode_block, encode_varint
from imgsvd.image.metrics import compute_quality
from tests.codec.corruption import (
    GOLDEN_PATHS,
    append_checksum,
    build_version_1_file,
    build_version_2_file,
    corrupt_file,
    split_version_2_file,
    try_decode,
)
from tests.golden.v1.make import GOLDEN_DIRECTORY


def read_golden_file(name):
    return (GOLDEN_DIRECTORY / f"{name}.isvd").resolve().read_bytes()


def replace_sections(data, **sections):
    return build_version_1_file(
        {tag: bytes(content) for tag, content in split_version_1(data).items()} | sections
    )


@pytest.mark.parametrize("name", ["alpha.patch", "colour.rank", "gray.lossless", "../v2/gray.patch"])
def test_decode_rejects_every_truncation_and_every_changed_byte(name):
    data = read_golden_file(name)
    for offset in range(len(data)):
        assert try_decode(data[:offset]) == "rejected"
        assert (
            try_decode(data[:offset] + bytes([data[offset] ^ 1 + offset % 255]) + data[offset + 1 :])
            == "rejected"
        )
    assert try_decode(data + b"\0") == "rejected"


def test_decode_returns_or_rejects_corrupt_data_with_valid_checksums(rng):
    files = [path.read_bytes() for path in GOLDEN_PATHS if path.stat().st_size < 30_000]
    outcomes = [try_decode(corrupt_file(data, rng), max_samples=10**6) for data in files for _ in range(25)]
    assert set(outcomes) == {"decoded", "rejected"}


def test_decode_suggests_upgrade_for_unknown_features():
    data, version_2_data = read_golden_file("gray.patch"), read_golden_file("../v2/gray.patch")
    directory, chunks = split_version_2_file(version_2_data)
    for unsupported in (
        version_2_data[:4] + b"\4" + version_2_data[5:],
        build_version_2_file(directory[:2] + b"\x40" + directory[3:], chunks),
        replace_sections(data, Z=b""),
        build_version_2_file(directory + b"Z" + encode_block(b""), chunks),
        build_version_2_file(b"\17" + directory[1:], chunks),
        build_version_2_file(directory, [b"\17" + chunks[0][1:]]),
    ):
        with pytest.raises(ImgsvdError, match="upgrade imgsvd"):
            codec.decode(unsupported)


def test_decode_skips_unknown_optional_section():
    data = read_golden_file("gray.patch")
    assert np.array_equal(codec.decode(replace_sections(data, z=b"later")).pixels, codec.decode(data).pixels)


@pytest.mark.parametrize(("data", "message"), [("a.isvd", "must be bytes"), (b"\x89PNG\r\n", "not in the")])
def test_decode_rejects_non_isvd_data(data, message):
    with pytest.raises(ImgsvdError, match=message):
        codec.decode(data)


def test_decode_enforces_max_samples_exactly():
    data = read_golden_file("alpha.patch")
    samples = codec.decode(data).pixels.size
    assert try_decode(data, max_samples=samples) == "decoded"
    with pytest.raises(ImgsvdError, match="max-samples"):
        codec.decode(data, max_samples=samples - 1)


@pytest.mark.parametrize("name", ["gray.lossless", "gray.rank", "gray.patch"])
@pytest.mark.parametrize("size", [(30_000, 30_000), (3, 300_000_000)])
def test_decode_rejects_oversized_shape_without_allocating(name, size, monkeypatch):
    monkeypatch.setattr("imgsvd.utils.memory.BLOCK_BYTES", 0)
    header = bytes(split_version_1(read_golden_file(name))["H"])
    data = replace_sections(
        read_golden_file(name), H=header[:3] + b"".join(map(encode_varint, size)) + header[5:]
    )
    tracemalloc.start()
    result, (_, peak) = try_decode(data), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert result == "rejected"
    assert peak < 5e6


def test_decode_rejects_profile_above_metadata_limit(monkeypatch):
    monkeypatch.setattr("imgsvd.codec.container.header.MAX_METADATA_BYTES", 1000)
    assert (
        try_decode(replace_sections(read_golden_file("gray.rank"), p=zlib.compress(bytes(1000)))) == "decoded"
    )
    assert (
        try_decode(replace_sections(read_golden_file("gray.rank"), p=zlib.compress(bytes(1001))))
        == "rejected"
    )


def test_decode_rejects_duplicate_section():
    assert (
        try_decode(append_checksum(read_golden_file("gray.rank")[:-4] + 2 * (b"l" + encode_block(b"\1"))))
        == "rejected"
    )


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("stored_rank", [30, 100])
def test_decode_supports_any_lower_rank(photo, stored_rank, center):
    crop = photo[100:200, 100:220]
    data = imgsvd.encode(crop, rank=stored_rank, center=center)
    assert codec.verify_bytes(data).method == ("rank" if stored_rank == 30 else "lossless")
    for rank in 1, 7:
        expected = decompose(crop, rank=rank, center=center).to_picture()
        assert compute_quality(expected, codec.decode(data, rank=rank)).psnr > 50
    assert np.array_equal(codec.decode(data, rank=500).pixels, codec.decode(data).pixels)


@pytest.mark.parametrize(
    ("name", "rank", "message"), [("gray.patch", 2, "encoded with rank"), ("gray.rank", 0, "least 1")]
)
def test_decode_rejects_invalid_rank(name, rank, message):
    with pytest.raises(ImgsvdError, match=message):
        codec.decode(read_golden_file(name), rank=rank)


def test_verify_bytes_returns_header_fields():
    header = codec.verify_bytes(read_golden_file("frames.rank"))
    assert (header.method, header.shape, header.dtype) == ("rank", (3, 14, 16, 3), np.uint8)
    assert (header.ranks, header.centered, header.metadata.loop) == ((3,) * 9, False, 2)
