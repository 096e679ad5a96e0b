"""The run-length entropy coder of the rank and patch methods, for signed integers that are mostly zero.

Each integer has a class, which groups integers of similar expected magnitude. A class is stored as two
lists: the lengths of its zero runs, and its nonzero magnitudes. The lists can be decoded without knowing
the integers' positions, so the decoder decodes a whole segment at once, and returns it in batches as earlier
integers determine the classes of later ones.

Each list uses the discrete Pareto distribution that fits it best. A value is a rANS-coded token and `shift`
raw low bits. `ESCAPE_TOKEN` indicates that the remainder follows as an Exp-Golomb code.
"""

import math
from functools import cache

import numpy as np
from numpy.typing import NDArray

from imgsvd.codec.constants import (
    CLASS_COUNT,
    ESCAPE_TOKEN,
    INDEX_BITS,
    RANS_PRECISION,
    SCALE_COUNT,
    SHIFT_COUNT,
    TAIL_WEIGHTS,
    TOKEN_COUNT,
)
from imgsvd.codec.entropy import rans
from imgsvd.codec.fields import (
    MAX_BITS,
    PayloadReader,
    compute_bit_lengths,
    encode_block,
    encode_exp_golomb,
    encode_signed_exp_golomb,
    encode_varint,
    make_corruption_error,
    pack_bit_fields,
    pack_flags,
)
from imgsvd.utils.arrays import FloatArray, IntArray, UInt8Array

# A segment ends after this many nonzero integers. Its tables then take 0.1% of it, and its arrays 40 MB.
SEGMENT_NONZEROS = 1 << 18
MEAN_BITS = 3  # the bit length of a list's mean after the shift, which keeps escape tokens rare

# A key holds a class in its high bits, and an integer's index within that class in its low `INDEX_BITS` bits.
_FIRST_KEYS = np.arange(CLASS_COUNT) << INDEX_BITS
_ALL_CLASSES = np.arange(CLASS_COUNT, dtype=np.uint8)


class EntropyEncoder:
    """Encodes batches of integers, which the decoder must request in the same order."""

    def __init__(self) -> None:
        self._segments: list[bytes] = []
        self._start_segment()

    def write_batch(self, values: IntArray, classes: UInt8Array | int) -> None:
        """Append `values`. `classes` has one class for each value, or is a single class for all."""
        order, ends, sizes = _sort_by_class(np.broadcast_to(np.uint8(classes), values.shape).ravel())
        sorted_values = values.take(order)
        indices = (sorted_values != 0).nonzero()[0]
        self._next_keys += sizes
        nonzero_counts = _compute_differences(indices.searchsorted(ends))
        self._keys.append(indices + (self._next_keys - ends).repeat(nonzero_counts))
        self._values.append(sorted_values[indices])
        self._nonzero_count += len(indices)
        if self._nonzero_count >= SEGMENT_NONZEROS:
            self._flush_segment()

    def finish(self) -> bytes:
        """Return the encoded bytes of all batches."""
        self._flush_segment()
        return b"".join(self._segments)

    def _start_segment(self) -> None:
        self._next_keys = _FIRST_KEYS.copy()  # the key of the next integer of each class
        self._keys: list[IntArray] = []
        self._values: list[IntArray] = []
        self._nonzero_count = 0

    def _flush_segment(self) -> None:
        if total_count := int((self._next_keys - _FIRST_KEYS).sum()):
            keys = np.concatenate(self._keys)
            order, ends, counts = _sort_by_class((keys >> INDEX_BITS).astype(np.uint8))
            indices = keys[order] & (1 << INDEX_BITS) - 1
            runs = np.diff(indices, prepend=-1) - 1
            starts = (ends - counts)[counts > 0]
            runs[starts] = indices[starts]
            values = np.concatenate(self._values, dtype=np.int64)[order]
            signs = pack_flags(values < 0)
            lists = _encode_lists(np.concatenate([runs, np.abs(values) - 1]), np.tile(counts, 2), signs)
            self._segments.append(encode_varint(total_count) + encode_block(_encode_counts(counts) + lists))
        self._start_segment()


class EntropyDecoder:
    """Decodes the rest of `reader`, which an `EntropyEncoder` wrote, in the encoder's batches."""

    def __init__(self, reader: PayloadReader) -> None:
        self._segments: list[tuple[int, memoryview]] = []
        while reader.unread:
            self._segments.append((reader.read_varint(), reader.read_block()))
        self._segments.reverse()
        self.remaining_count = sum(total_count for total_count, _ in self._segments)
        self._segment_remaining = 0
        self._keys = self._values = self._cursors = self._next_keys = np.zeros(0, np.int64)

    def check_remaining(self, count: int) -> None:
        """Reject the data unless `count` integers remain. Call this before allocating memory for them."""
        if count > self.remaining_count:
            raise make_corruption_error(f"too few integers: expected {count}, got {self.remaining_count}")

    def read_class(self, shape: tuple[int, ...], class_index: int) -> NDArray[np.int64]:
        """Return a dense batch of `shape` whose integers all have the class `class_index`."""
        self.check_remaining(math.prod(shape))
        batch = np.zeros(shape, np.int64)
        batch.put(*self.read_batch(np.full(batch.size, class_index, np.uint8)))
        return batch

    def read_batch(self, classes: UInt8Array) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
        """Return the indices and the values of the nonzero integers of a batch with the 1-D `classes`."""
        if not len(classes):
            return np.zeros(0, np.intp), np.zeros(0, np.int64)
        self.check_remaining(len(classes))
        if not self._segment_remaining:
            self._decode_segment(*self._segments.pop())
        self.remaining_count -= len(classes)
        self._segment_remaining -= len(classes)
        if self._segment_remaining < 0:
            raise make_corruption_error(f"a segment ends within a batch of {len(classes)} integers")

        order, ends, sizes = _sort_by_class(classes)
        self._next_keys += sizes
        starts, self._cursors = self._cursors, self._keys.searchsorted(self._next_keys)
        counts = self._cursors - starts
        totals = counts.cumsum()
        selected = np.arange(totals[-1]) + (self._cursors - totals).repeat(counts)
        return order[self._keys[selected] + (ends - self._next_keys).repeat(counts)], self._values[selected]

    def finish(self) -> None:
        """Reject the data if any integer is unread."""
        if self.remaining_count:
            raise make_corruption_error(f"too many integers: {self.remaining_count} are unused")

    def _decode_segment(self, total_count: int, data: memoryview) -> None:
        reader = PayloadReader(data)
        counts = _read_counts(reader)
        max_count = min(total_count, 8 * len(data))  # each nonzero integer has a sign bit
        if (count := sum(counts.tolist())) > max_count:
            raise make_corruption_error(f"a segment's nonzero count must be at most {max_count}, got {count}")
        lists, raw = _decode_lists(reader, np.tile(counts, 2))
        runs, magnitudes = lists.reshape(2, -1)
        if not runs.sum(dtype=float) + len(runs) <= total_count < 1 << INDEX_BITS:
            raise make_corruption_error(f"the zero runs do not fit a segment of {total_count} integers")
        self._values = (magnitudes + 1) * (1 - 2 * raw.read_flags(len(runs)).view(np.int8))

        self._cursors = np.cumsum(counts) - counts  # the index of each class's next nonzero integer
        offsets = np.concatenate([[0], np.cumsum(runs + 1)])
        self._keys = offsets[1:] + np.repeat(_FIRST_KEYS - offsets[self._cursors] - 1, counts)
        self._next_keys = _FIRST_KEYS.copy()
        self._segment_remaining = total_count


@cache
def build_frequency_tables() -> NDArray[np.int64]:
    """Return the frequencies (tails, scales, tokens) of the distributions, computed in integer arithmetic.

    The odds of exceeding token t are scale / (1 + t·|tail|) for a light tail, and otherwise scale + t·tail.
    """
    index = np.arange(SCALE_COUNT)
    scales = (3 + index % 3) << index // 3  # in units of 1/512: three per octave, from 0.006 to 8
    tails = np.array(TAIL_WEIGHTS)[:, np.newaxis]
    light, heavy = np.maximum(-tails, 0), np.maximum(tails, 0)
    mass = np.full((len(TAIL_WEIGHTS), SCALE_COUNT), (1 << RANS_PRECISION) - TOKEN_COUNT << 16)
    frequencies = np.ones((len(TAIL_WEIGHTS), SCALE_COUNT, TOKEN_COUNT), np.int64)
    for token in range(ESCAPE_TOKEN):
        odds = (scales + 8 * heavy * token) * 64 // (64 + light * token)
        tail_mass = mass * odds // (odds + 512)
        frequencies[..., token] += (mass + 0x8000 >> 16) - (tail_mass + 0x8000 >> 16)
        mass = tail_mass
    frequencies[..., ESCAPE_TOKEN] += mass + 0x8000 >> 16
    return frequencies


def _encode_lists(values: IntArray, counts: IntArray, raw: bytes) -> bytes:
    """Encode the lists concatenated in `values`, and append `raw`. Their lengths `counts` are not stored."""
    counts, tables = counts[counts > 0], build_frequency_tables()
    list_indices = np.repeat(np.arange(len(counts)), counts)
    means = np.add.reduceat(values, np.cumsum(counts) - counts, dtype=np.float64) / counts
    shifts = np.clip(compute_bit_lengths(means.astype(np.int64)) - MEAN_BITS, 0, SHIFT_COUNT - 1)
    widths = shifts.take(list_indices)
    high_bits = values >> widths
    tokens = np.minimum(high_bits, ESCAPE_TOKEN)

    histograms = np.bincount(list_indices * TOKEN_COUNT + tokens, minlength=len(counts) * TOKEN_COUNT)
    costs = -histograms.reshape(-1, TOKEN_COUNT) @ np.log2(tables.reshape(-1, TOKEN_COUNT)).T
    tails, scales = _select_distributions(costs)
    parameters = encode_signed_exp_golomb(np.diff([tails, scales, shifts], prepend=0))
    shifted = np.flatnonzero(widths)
    escapes = encode_exp_golomb(high_bits[high_bits >= ESCAPE_TOKEN] - ESCAPE_TOKEN)
    raw = escapes + pack_bit_fields(values[shifted], widths[shifted]) + raw
    return parameters + rans.encode_tokens(tokens, list_indices, tables[tails, scales], raw)


def _select_distributions(costs: FloatArray) -> tuple[IntArray, IntArray]:
    """Return each list's tail and scale by its `costs` in bits, plus the cost of changing the parameters."""
    indices = np.arange(SCALE_COUNT)
    change_costs = 2 * compute_bit_lengths(np.abs(indices[:, np.newaxis] - indices))
    selected = [(0, 0)]
    for list_costs in costs.reshape(-1, len(TAIL_WEIGHTS), SCALE_COUNT):
        tail, scale = selected[-1]
        total = list_costs + change_costs[tail, : len(TAIL_WEIGHTS), np.newaxis] + change_costs[scale]
        selected.append(divmod(int(total.argmin()), SCALE_COUNT))
    tails, scales = np.array(selected)[1:].T
    return tails, scales


def _decode_lists(reader: PayloadReader, counts: IntArray) -> tuple[NDArray[np.int64], PayloadReader]:
    """Return the concatenated lists of lengths `counts`, and a reader of the raw bytes."""
    counts = counts[counts > 0]
    parameters = np.cumsum(reader.read_signed_exp_golomb(3 * len(counts)).reshape(3, -1), axis=1)
    limits = len(TAIL_WEIGHTS), SCALE_COUNT, SHIFT_COUNT
    if len(invalid := parameters.T[((parameters.T < 0) | (limits <= parameters.T)).any(axis=1)]):
        raise make_corruption_error(f"tail, scale and shift must be indices below {limits}, got {invalid[0]}")
    tails, scales, shifts = parameters
    values, raw = rans.decode_tokens(reader, counts, build_frequency_tables()[tails, scales])
    escaped = np.flatnonzero(values == ESCAPE_TOKEN)
    values[escaped] += raw.read_exp_golomb(len(escaped))
    widths = np.repeat(shifts, counts)
    shifted = np.flatnonzero(widths)
    high_bits, widths = values[shifted], widths[shifted]
    if (high_bits >> MAX_BITS - widths).any():
        raise make_corruption_error(f"an integer has more than {MAX_BITS} bits")
    values[shifted] = high_bits << widths | raw.read_bit_fields(widths)
    return values, raw


def _encode_counts(counts: IntArray) -> bytes:
    """Encode the bit lengths of `counts` as differences, then each count without its leading bit."""
    lengths = compute_bit_lengths(counts)
    mantissas = pack_bit_fields(counts, np.maximum(lengths - 1, 0))
    return encode_signed_exp_golomb(_compute_differences(lengths)) + mantissas


def _read_counts(reader: PayloadReader) -> NDArray[np.int64]:
    lengths = np.cumsum(reader.read_signed_exp_golomb(CLASS_COUNT))
    if len(invalid := lengths[(lengths < 0) | (lengths > INDEX_BITS)]):
        raise make_corruption_error(f"a count's bit length must be 0 to {INDEX_BITS}, got {invalid[0]}")
    return np.asarray(1 << lengths >> 1 | reader.read_bit_fields(np.maximum(lengths - 1, 0)))


def _sort_by_class(classes: UInt8Array) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.intp]]:
    """Return the stable sort order of `classes`, and the end index and the size of each class in it."""
    order = classes.argsort(kind="stable")
    ends = classes.searchsorted(_ALL_CLASSES, "right", order)
    return order, ends, _compute_differences(ends)


def _compute_differences(values: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return `np.diff(values, prepend=0)`, ten times as fast."""
    differences = values.copy()
    differences[1:] -= values[:-1]
    return differences
