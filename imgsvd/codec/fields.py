"""The primitive fields of a file (varints, blocks, bit fields, Exp-Golomb codes), and decoding errors."""

import struct
import zlib
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from imgsvd.utils.arrays import Array, BoolArray, IntArray
from imgsvd.utils.errors import RECOVER_OPTION, ImgsvdError

MAX_BITS = 60  # of any integer in a file, so that the sum of a few of them still fits in int64


class CorruptDataError(ImgsvdError):
    """The data violates the format. `reason` describes the violation."""

    reason = ""


def make_corruption_error(reason: str) -> CorruptDataError:
    error = CorruptDataError(
        f"the .isvd data is damaged ({reason}); read the intact chunks with {RECOVER_OPTION}"
    )
    error.reason = reason
    return error


def make_version_error(feature: str) -> ImgsvdError:
    """Return the error for a `feature` that only a newer release can read."""
    return ImgsvdError(f"the .isvd data has {feature}, which this version cannot read; upgrade imgsvd")


def require_valid(condition: object, reason: str) -> None:
    """Raise `CorruptDataError` with `reason` if `condition` is false."""
    if not condition:
        raise make_corruption_error(reason)


def require_range(name: str, value: int, minimum: int, maximum: int) -> None:
    """Raise `CorruptDataError` unless `minimum` ≤ `value` ≤ `maximum`. `name` identifies the field."""
    if not minimum <= value <= maximum:
        raise make_corruption_error(f"{name} must be {minimum} to {maximum}, got {value}")


def encode_varint(value: int) -> bytes:
    """Return `value` as LEB128: 7 bits per byte, least significant first, with a continuation bit."""
    value = int(value)
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + encode_varint(value >> 7)


def encode_block(data: bytes) -> bytes:
    """Return `data` prefixed with its length."""
    return encode_varint(len(data)) + data


def pack_bit_fields(values: IntArray, widths: IntArray) -> bytes:
    """Pack the low `widths[i]` bits of each `values[i]`, least significant first, padded to a whole byte."""
    word_indices, shifts, bit_count = _locate_bit_fields(widths)
    low_bits = values.astype(np.uint64) & _make_masks(widths)
    words = np.zeros(bit_count // 64 + 2, "<u8")
    np.add.at(words, word_indices, low_bits << shifts)
    np.add.at(words, word_indices + 1, low_bits >> 1 >> (63 - shifts))
    return words.tobytes()[: (bit_count + 7) // 8]


def encode_exp_golomb(values: ArrayLike) -> bytes:
    """Return the Exp-Golomb codes of non-negative `values`: all lengths in unary, then all mantissas."""
    if not len(successors := np.asarray(values, np.int64).ravel() + 1):
        return b""  # saves most of the time of a header
    widths = compute_bit_lengths(successors) - 1
    unary = np.zeros(widths.sum() + len(widths), bool)
    unary[np.cumsum(widths + 1) - 1] = True
    return pack_flags(unary) + pack_bit_fields(successors, widths)


def encode_signed_exp_golomb(values: ArrayLike) -> bytes:
    return encode_exp_golomb(encode_zigzag(np.asarray(values, np.int64)))


def encode_zigzag(values: IntArray) -> IntArray:
    """Map the `values` 0, -1, 1, -2, … to 0, 1, 2, 3, …"""
    return np.asarray(values + values ^ values >> 8 * values.itemsize - 1)


def decode_zigzag(values: IntArray) -> IntArray:
    return np.asarray(values >> 1 ^ -(values & 1))


def pack_flags(values: BoolArray) -> bytes:
    return np.packbits(values, bitorder="little").tobytes()


def compute_bit_lengths(values: IntArray) -> NDArray[np.intp]:
    """Return `int.bit_length` of each of the non-negative `values`."""
    return np.searchsorted(1 << np.arange(63), values, side="right")


def decompress_zlib(data: bytes | memoryview, max_bytes: int) -> bytes:
    """Decompress the zlib stream `data`, and reject it if the output exceeds `max_bytes`."""
    stream = zlib.decompressobj()
    try:
        output = stream.decompress(data, max_bytes + 1)
    except zlib.error as error:
        raise make_corruption_error(f"a zlib stream is invalid: {error}") from None
    if not stream.eof or len(output) > max_bytes:
        raise make_corruption_error(f"a zlib stream is truncated or expands to more than {max_bytes} bytes")
    return output


class PayloadReader:
    """A bounds-checked sequential reader of the fields that this module encodes."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.unread = memoryview(data)

    def read_bytes(self, count: int) -> memoryview:
        if count > len(self.unread):
            raise make_corruption_error(f"a field needs {count} bytes, but {len(self.unread)} remain")
        data, self.unread = self.unread[:count], self.unread[count:]
        return data

    def read_struct(self, struct_format: str) -> tuple[Any, ...]:
        return struct.unpack(struct_format, self.read_bytes(struct.calcsize(struct_format)))

    def read_array(self, dtype: str, count: int) -> Array:
        return np.frombuffer(self.read_bytes(count * np.dtype(dtype).itemsize), dtype)

    def read_varint(self) -> int:
        value = 0
        for shift in range(0, MAX_BITS - 6, 7):
            byte = self.read_bytes(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        raise make_corruption_error(f"a varint is longer than {MAX_BITS // 7} bytes")

    def read_block(self) -> memoryview:
        return self.read_bytes(self.read_varint())

    def read_flags(self, count: int) -> BoolArray:
        packed = self.read_array("u1", (count + 7) // 8)
        return np.unpackbits(packed, count=count, bitorder="little").view(bool)

    def read_bit_fields(self, widths: IntArray) -> NDArray[np.int64]:
        word_indices, shifts, bit_count = _locate_bit_fields(widths)
        data = self.read_bytes((bit_count + 7) // 8)
        words = np.zeros(bit_count // 64 + 2, "<u8")
        words.view(np.uint8)[: len(data)] = data
        values = words.take(word_indices) >> shifts | words.take(word_indices + 1) << 1 << (63 - shifts)
        return np.asarray(values & _make_masks(widths)).view(np.int64)

    def read_exp_golomb(self, count: int) -> NDArray[np.int64]:
        lookahead = np.frombuffer(self.unread[: count * 8], np.uint8)  # a unary length is at most 8 bytes
        ends = np.flatnonzero(np.unpackbits(lookahead, bitorder="little").view(bool))[:count]
        widths = np.diff(ends, prepend=-1) - 1
        if len(ends) != count or (widths >= MAX_BITS).any():
            raise make_corruption_error(f"expected {count} Exp-Golomb codes of at most {MAX_BITS} bits")
        self.read_bytes((int(widths.sum()) + count + 7) // 8)
        return np.asarray((1 << widths | self.read_bit_fields(widths)) - 1)

    def read_signed_exp_golomb(self, count: int) -> IntArray:
        return decode_zigzag(self.read_exp_golomb(count))

    def check_exhausted(self) -> None:
        if self.unread:
            raise make_corruption_error(f"{len(self.unread)} bytes remain after the last field")


def _locate_bit_fields(widths: IntArray) -> tuple[IntArray, NDArray[np.uint64], int]:
    """Return each field's first 64-bit word, its bit offset in that word, and the sum of `widths`."""
    starts = np.cumsum(widths, dtype=np.int64) - widths
    return starts >> 6, (starts & 63).view(np.uint64), int(widths.sum())


def _make_masks(widths: IntArray) -> NDArray[np.uint64]:
    return np.asarray((np.int64(1) << widths) - 1).view(np.uint64)
