"""Entropy coding of lists of non-negative integers, each by rANS with its own histogram.

A value is split into a token and `shift` raw bits. Its lowest bit, which is a folded sign, stays in the
token, so that the histogram captures skew.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.codec.constants import MAX_SHIFT, QUEUE_TOKEN_COUNT, RANS_PRECISION
from imgsvd.codec.entropy import rans
from imgsvd.codec.fields import (
    PayloadReader,
    encode_exp_golomb,
    encode_signed_exp_golomb,
    encode_varint,
    make_corruption_error,
    require_range,
)
from imgsvd.utils.arrays import IntArray

ESCAPE = QUEUE_TOKEN_COUNT - 1
# The shift scales the mean of a list of n values to about ∛n / 6, where the table and the uniform bins cost
# about the same, but to at most about 4, where uniform bins cost under 0.01 bit.
TOKEN_COST, TYPICAL_TOKEN = 6, 4
# Each rANS lane can carry two raw bytes. If there are too few raw bytes, the last tokens are coded first and
# their output is nested in the lanes. NESTED_TOKENS_PER_LANE tokens encode to about two bytes, and fewer than
# MIN_NESTED_TOKENS do not justify another rANS call.
NESTED_TOKENS_PER_LANE, MIN_NESTED_TOKENS = 14, 1500


def write_lists(lists: list[IntArray]) -> bytes:
    if not lists:
        return b""
    shifts, roots, tokens, escapes, raw = [], [], [], [], []
    for values in lists:
        typical = min(len(values) ** (1 / 3) / TOKEN_COST, TYPICAL_TOKEN)
        shift = max(int(values.sum(dtype=np.int64) / len(values) / max(typical, 1) / 2).bit_length() - 1, 0)
        high = values >> shift + 1 << 1 | values & 1 if shift else values
        tokens.append(np.minimum(high, ESCAPE).astype(np.uint8))
        counts = np.bincount(tokens[-1])
        escapes.append(high[high >= ESCAPE] - ESCAPE if len(counts) > ESCAPE else high[:0])
        raw.append(pack_bit_planes(values >> 1, shift) if shift else b"")
        shifts.append(shift)
        roots.append(np.ceil(np.sqrt(counts) / 2 - 0.25).astype(np.int64))
    tables = encode_exp_golomb(shifts) + encode_exp_golomb([len(list_roots) - 1 for list_roots in roots])
    deltas = [row - np.concatenate([[0], row[:1], row[:-2]])[: len(row)] for row in roots]
    raw_bytes = encode_exp_golomb(np.concatenate(escapes)) + b"".join(raw)
    sizes = [len(values) for values in lists]
    coded = _write_tokens(np.concatenate(tokens), sizes, _compute_frequencies(roots), raw_bytes)
    return tables + encode_signed_exp_golomb(np.concatenate(deltas)) + coded


def read_lists(reader: PayloadReader, sizes: list[int]) -> list[IntArray]:
    if not sizes:
        return []
    shifts, lengths = reader.read_exp_golomb(len(sizes)), reader.read_exp_golomb(len(sizes)) + 1
    require_range("a list's shift", int(shifts.max()), 0, MAX_SHIFT)
    require_range("a histogram's bin count", int(lengths.max()), 1, QUEUE_TOKEN_COUNT)
    roots = np.split(reader.read_signed_exp_golomb(int(lengths.sum())), np.cumsum(lengths)[:-1])
    for list_roots in roots:
        list_roots[1:2] += list_roots[0]
        list_roots[::2], list_roots[1::2] = list_roots[::2].cumsum(), list_roots[1::2].cumsum()
        low, high = list_roots.min(), list_roots.max()
        if low < 0 or not 0 < high < 1 << 16:
            raise make_corruption_error(f"histogram roots must be 0 to 65535, not all 0, got {low} to {high}")
    tokens, raw = _read_tokens(reader, np.array(sizes), _compute_frequencies(roots))
    escaped = np.flatnonzero(tokens == ESCAPE)
    tokens[escaped] += raw.read_exp_golomb(len(escaped))
    lists = np.split(tokens, np.cumsum(sizes)[:-1])
    for index, shift in enumerate(shifts.tolist()):
        if shift:
            high_bits, low_bits = lists[index], read_bit_planes(raw, len(lists[index]), shift, np.int64)
            lists[index] = (high_bits >> 1 << shift | low_bits) << 1 | high_bits & 1
    return lists


def _write_tokens(tokens: IntArray, sizes: list[int], frequencies: IntArray, raw: bytes) -> bytes:
    rows = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
    nested_count = (len(tokens) // rans.TOKENS_PER_LANE - len(raw) // 2) * NESTED_TOKENS_PER_LANE
    if nested_count < MIN_NESTED_TOKENS:
        return encode_varint(0) + rans.encode_tokens(tokens, rows, frequencies, raw)
    nested = rans.encode_tokens(tokens[-nested_count:], rows[-nested_count:], frequencies, raw)
    outer = rans.encode_tokens(tokens[:-nested_count], rows[:-nested_count], frequencies, nested)
    return encode_varint(nested_count) + outer


def _read_tokens(
    reader: PayloadReader, sizes: IntArray, frequencies: IntArray
) -> tuple[IntArray, PayloadReader]:
    """Return the tokens of lists of `sizes`, and a reader of the raw bytes."""
    nested_count = reader.read_varint()
    if nested_count >= sizes.sum():
        raise make_corruption_error(f"nested_count must be below {sizes.sum()}, got {nested_count}")
    outer_sizes = np.diff(np.minimum(sizes.cumsum(), sizes.sum() - nested_count), prepend=0)
    tokens, raw = rans.decode_tokens(reader, outer_sizes, frequencies)
    if not nested_count:
        return tokens, raw
    rows = outer_sizes < sizes
    nested_tokens, raw = rans.decode_tokens(raw, (sizes - outer_sizes)[rows], frequencies[rows])
    return np.concatenate([tokens, nested_tokens]), raw


def _compute_frequencies(roots: Sequence[IntArray]) -> IntArray:
    """Return the squared `roots`, scaled to the rANS total. The largest absorbs the rounding remainder."""
    squares = np.zeros((len(roots), QUEUE_TOKEN_COUNT), np.int64)
    for row, list_roots in zip(squares, roots, strict=True):
        row[: len(list_roots)] = list_roots * list_roots
    total = 1 << RANS_PRECISION
    frequencies = -(-squares * (total - QUEUE_TOKEN_COUNT) // squares.sum(axis=1, keepdims=True))
    frequencies[np.arange(len(roots)), squares.argmax(axis=1)] += total - frequencies.sum(axis=1)
    return np.asarray(frequencies)


def pack_bit_planes(values: IntArray, bit_count: int) -> bytes:
    """Return the lowest `bit_count` bits of `values`: whole bytes first, then single bit planes."""
    octets = [(values >> 8 * index).astype(np.uint8) for index in range(math.ceil(bit_count / 8))]
    bits = [np.packbits(octets[-1] & 1 << bit, bitorder="little") for bit in range(bit_count % 8)]
    return b"".join(part.tobytes() for part in octets[: bit_count // 8] + bits)


def read_bit_planes(reader: PayloadReader, length: int, bit_count: int, dtype: DTypeLike) -> IntArray:
    values, high_byte = np.zeros(length, dtype), np.zeros(length, np.uint8)
    for index in range(bit_count // 8):
        values |= reader.read_array("u1", length).astype(dtype) << 8 * index
    for bit in range(bit_count % 8):
        high_byte |= reader.read_flags(length).view(np.uint8) * np.uint8(1 << bit)
    return np.asarray(values | high_byte.astype(dtype) << bit_count // 8 * 8)
