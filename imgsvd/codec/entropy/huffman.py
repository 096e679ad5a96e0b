"""Entropy coding of lists of integers by the Huffman stage of Zstandard.

A value is split into a token and `shift` raw bits. A Huffman code spends at least one bit on a byte, so
small tokens share a byte, and a list of mostly zeros is run-length coded.

Reference: Collet and Kucherawy (2021), RFC 8878.
"""

from compression import zstd

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.codec.entropy.histograms import pack_bit_planes, read_bit_planes
from imgsvd.codec.fields import (
    PayloadReader,
    decode_zigzag,
    encode_block,
    encode_varint,
    encode_zigzag,
    make_corruption_error,
    require_range,
)
from imgsvd.utils.arrays import Array, IntArray, UInt8Array

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"  # the start of every frame, which is not stored
TOKEN_WIDTHS = (0, 2, 4, 8)  # in bits; without tokens, all bits are raw
MEAN_SAMPLES, MIN_CODED_LENGTH = 512, 64  # a shorter list takes fewer bytes raw than in a frame
SPARSE_FRACTION = 0.2  # below this nonzero fraction, run lengths take fewer bits
# The maximum mean of tokens of 2, 4 and 8 bits, at which about 1% of a geometric distribution is escaped.
MAX_MEANS = (0.6, 2.5, 24)
# The code table of a shorter list costs more than full bytes save, so its tokens have a small mean.
MIN_PACKED_LENGTH, SHORT_LIST_MEAN = 3000, 6
# The weakest search for matches. Short matches take more bits than their literals, and three times the time.
ZSTD_OPTIONS: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.min_match: 7,
    zstd.CompressionParameter.hash_log: 6,
}


def compress_zstd(data: Array, options: dict[int, int] | None = ZSTD_OPTIONS) -> bytes:
    """Return a block that holds the contiguous `data` as a Zstandard frame without its magic number."""
    return encode_block(zstd.compress(data.data, options=options)[len(ZSTD_MAGIC) :])


def read_zstd(reader: PayloadReader, size: int) -> UInt8Array:
    """Read the `size` bytes that `compress_zstd` coded."""
    from imagecodecs import ZstdError, zstd_decode  # unlike `zstd`, it allocates no window

    output = np.empty(size, np.uint8)
    try:
        decoded_size = len(zstd_decode(ZSTD_MAGIC + reader.read_block(), out=output))
    except ZstdError as error:
        raise make_corruption_error(f"a Zstandard frame of {size} bytes is invalid: {error}") from None
    require_range("the size of a Zstandard frame", decoded_size, size, size)
    return output


def write_integers(values: IntArray) -> bytes:
    """Code the signed `values`, whose magnitudes are below half of their dtype's maximum."""
    is_nonzero = values != 0
    if np.count_nonzero(is_nonzero) >= SPARSE_FRACTION * len(values):
        return encode_varint(0) + _write_list(encode_zigzag(values))
    indices = np.flatnonzero(is_nonzero)
    runs = indices.astype(np.int32)
    runs[1:] -= runs[:-1] + 1
    nonzero_list = _write_list(encode_zigzag(values.take(indices)) - 1)
    return encode_varint(len(indices) + 1) + _write_list(runs) + nonzero_list


def read_integers(reader: PayloadReader, count: int, dtype: DTypeLike) -> IntArray:
    """Read `count` signed values as `dtype`."""
    if (nonzero_count := reader.read_varint() - 1) < 0:
        return decode_zigzag(_read_list(reader, count, dtype))
    require_range("the count of nonzero values", nonzero_count, 0, count)
    indices = (_read_list(reader, nonzero_count, np.uint32).astype(np.intp) + 1).cumsum()
    require_range("the end of the last run", int(indices[-1:].sum()), 0, count)
    values = np.zeros(count + 1, dtype)
    values[indices] = decode_zigzag(_read_list(reader, nonzero_count, dtype) + 1)
    return values[1:]


def _write_list(values: IntArray) -> bytes:
    """Code the non-negative `values`. Their count is not stored."""
    sample, is_long = values[:: len(values) // MEAN_SAMPLES | 1], len(values) >= MIN_PACKED_LENGTH
    if len(values) >= MIN_CODED_LENGTH:
        mean = float(sample.sum()) / len(sample)
        width = 2 if mean < MAX_MEANS[0] and is_long else 4 if mean < MAX_MEANS[1] else 8
        shift = int(mean / (MAX_MEANS[2] if is_long else SHORT_LIST_MEAN)).bit_length()
        high, escape = values >> shift if shift else values, (1 << width) - 1
        escaped = (high >= escape).nonzero()[0]
        if 2 * len(escaped) <= len(values):
            tokens = np.empty(len(values) + -len(values) % (8 // width), np.uint8)
            tokens[: len(values)], tokens[len(values) :] = high, 0
            tokens[escaped] = escape
            for bits in (2, 4)[width // 4 :]:
                pairs = tokens.view("<u2")
                tokens = (pairs | pairs >> 8 - bits).astype(np.uint8)
            header = bytes([TOKEN_WIDTHS.index(width) << 6 | shift]) + pack_bit_planes(values, shift)
            return header + compress_zstd(tokens) + _write_list(high.take(escaped).astype(np.int64) - escape)
    shift = int(values.max(initial=0)).bit_length()
    return bytes([shift]) + pack_bit_planes(values, shift) if len(values) else b""


def _read_list(reader: PayloadReader, count: int, dtype: DTypeLike) -> IntArray:
    """Read `count` values as `dtype`."""
    width_index, shift = divmod(reader.read_bytes(1)[0], 64) if count else (0, 0)
    require_range("a list's shift", shift, 0, 8 * np.dtype(dtype).itemsize)
    if not (width := TOKEN_WIDTHS[width_index]):
        return read_bit_planes(reader, count, shift, dtype)
    low_bits = read_bit_planes(reader, count, shift, dtype) if shift else 0
    tokens = read_zstd(reader, -(-count * width // 8))
    for bits in (4, 2)[: 3 - width_index]:
        pairs = tokens.astype("<u2")
        pairs |= pairs << 8 - bits
        pairs &= 257 * ((1 << bits) - 1)
        tokens = pairs.view(np.uint8)
    values: IntArray = tokens[:count].astype(dtype)
    escaped = (tokens[:count] == (1 << width) - 1).nonzero()[0]
    require_range("a list's escape count", len(escaped), 0, count // 2)
    if len(escaped):
        values[escaped] += _read_list(reader, len(escaped), dtype)
    if shift:
        values <<= shift
        values |= low_bits
    return values
