"""Interleaved range asymmetric numeral systems (rANS), with enough lanes for NumPy to vectorize each step.

Token i belongs to lane i mod `lane_count`, and all lanes use one queue of 16-bit words. A lane's initial
state has 16 unused bits, which store two of the raw bytes that follow the tokens.

References
----------
J. Duda (2013). Asymmetric numeral systems: entropy coding combining speed of Huffman coding with
compression rate of arithmetic coding. arXiv:1311.2540.
F. Giesen (2014). Interleaved entropy coders. arXiv:1402.3392.
"""

import numpy as np
from numpy.typing import NDArray

from imgsvd.codec.constants import MAX_LANE_TOKENS, RANS_MIN_STATE, RANS_PRECISION
from imgsvd.codec.fields import (
    PayloadReader,
    compute_bit_lengths,
    encode_varint,
    make_corruption_error,
    pack_bit_fields,
    require_range,
)
from imgsvd.utils.arrays import IntArray

TOKENS_PER_LANE = 320  # each lane has half a byte of overhead, and one step of all lanes takes 4 µs


def encode_tokens(tokens: IntArray, table_indices: IntArray, frequencies: IntArray, raw: bytes) -> bytes:
    """Encode each `tokens[i]` with the table `frequencies[table_indices[i]]`, and append the bytes `raw`."""
    lane_count = max(-(-len(tokens) // TOKENS_PER_LANE), 1)
    entries = table_indices * frequencies.shape[1] + tokens
    columns = [frequencies, _accumulate_frequencies(frequencies), (1 << RANS_PRECISION) - frequencies]
    table = np.stack([*columns, (frequencies << 32 - RANS_PRECISION) - 1]).astype(np.uint32).reshape(4, -1)

    raw = raw.ljust(2 * lane_count, b"\0")
    states = np.frombuffer(raw, "<u2", lane_count) + np.uint32(RANS_MIN_STATE)
    words, is_emitted = np.empty(len(tokens), "<u2"), np.empty(len(tokens), bool)
    for first in reversed(range(0, len(tokens), lane_count)):
        step = slice(first, first + lane_count)
        size, start, complement, max_state = table.take(entries[step], axis=1)
        state = states[: len(size)]
        words[step] = state
        overflows = np.greater(state, max_state, out=is_emitted[step])
        state >>= overflows.view(np.uint8) * np.uint8(16)
        state += state // size * complement + start
    widths = compute_bit_lengths(states) - 1
    final_states = pack_bit_fields(widths - 16, np.full(lane_count, 4)) + pack_bit_fields(states, widths)
    emitted = words.compress(is_emitted).tobytes()
    return encode_varint(lane_count) + final_states + emitted + raw[2 * lane_count :]


def decode_tokens(
    reader: PayloadReader, counts: IntArray, frequencies: IntArray
) -> tuple[NDArray[np.int64], PayloadReader]:
    """Return `counts[j]` tokens for each table `frequencies[j]` in turn, and a reader of the raw bytes."""
    lane_count, token_count = reader.read_varint(), int(counts.sum())
    require_range("lane_count", lane_count, max(-(-token_count // MAX_LANE_TOKENS), 1), len(reader.unread))
    widths = 16 + reader.read_bit_fields(np.full(lane_count, 4))
    states = 1 << widths | reader.read_bit_fields(widths)
    remainder = reader.read_bytes(len(reader.unread))
    words = np.frombuffer(remainder, "<u2", len(remainder) // 2).astype(np.int64)

    sizes, starts = frequencies.ravel(), _accumulate_frequencies(frequencies).ravel()
    slot_entries = np.repeat(np.arange(len(sizes), dtype=np.uint16), sizes)
    # Until a token is decoded, its entry holds the first slot of its table.
    entries = np.repeat(np.arange(len(counts)) << RANS_PRECISION, counts)
    precision, mask = np.array(RANS_PRECISION), np.array((1 << RANS_PRECISION) - 1)
    min_state, word_bits = np.array(RANS_MIN_STATE), np.array(16)
    state: NDArray[np.int64] = states
    word_count = 0
    for first in range(0, token_count, lane_count):
        entry = entries[first : first + lane_count]
        if len(entry) < lane_count:
            state = states[: len(entry)]
        slot: NDArray[np.int64] = state & mask
        entry[:] = slot_entries[entry + slot]
        state >>= precision
        state *= sizes[entry]
        state += slot
        state -= starts[entry]
        underflows = (state < min_state).nonzero()[0]
        next_words = words[word_count : word_count + len(underflows)]
        if len(next_words) < len(underflows):
            raise make_corruption_error(f"the rANS decoder needs more than the {len(words)} stored words")
        state[underflows] = state[underflows] << word_bits | next_words
        word_count += len(underflows)
    if invalid_count := np.count_nonzero(states >> 16 != 1):
        raise make_corruption_error(f"{invalid_count} of {lane_count} rANS lanes end in an invalid state")
    raw = states.astype("<u2").tobytes() + remainder[2 * word_count :]
    return entries & frequencies.shape[1] - 1, PayloadReader(raw)


def _accumulate_frequencies(frequencies: IntArray) -> IntArray:
    """Return the exclusive prefix sums of `frequencies` (tables, tokens): each token's first slot."""
    return np.asarray(np.cumsum(frequencies, axis=1) - frequencies)
