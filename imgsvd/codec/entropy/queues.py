"""Entropy coding of dense integer arrays: one queue for each class, coded with its own histogram.

The decoder reads all queues at once and dequeues from them as earlier integers determine later classes. A
queue of mostly zeros is run-length coded, so that the work scales with the bits and not with the samples.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.codec.constants import MAX_TIER_CELLS, QUEUE_CLASS_COUNT
from imgsvd.codec.entropy.histograms import read_lists, write_lists
from imgsvd.codec.fields import (
    PayloadReader,
    decode_zigzag,
    encode_exp_golomb,
    encode_varint,
    encode_zigzag,
    make_corruption_error,
)
from imgsvd.utils.arrays import Array, IntArray
from imgsvd.utils.threads import map_threaded

SPARSE_FRACTION = 0.2  # below this nonzero fraction, run lengths take fewer tokens and no more bits
BATCH_INDEX_BITS = 25  # low bits of a sort key: the index in the batch, below the class
_CLASS_ENDS = np.arange(1, QUEUE_CLASS_COUNT + 1, dtype=np.uint32) << BATCH_INDEX_BITS
_BATCH_INDICES = np.arange(MAX_TIER_CELLS, dtype=np.uint32)  # enough for most batches


class QueueWriter:
    """Collects the integers of one array in a queue for each class."""

    def __init__(self) -> None:
        self.queues: dict[int, list[IntArray]] = {}

    def write_batches(self, batches: Sequence[tuple[IntArray, IntArray]]) -> None:
        """For each (values, classes) in turn, append each value to the queue of its class."""

        def sort_batch(batch: tuple[IntArray, IntArray]) -> tuple[IntArray, list[tuple[int, int]]]:
            order, counts = _sort_by_class(batch[1])
            return batch[0].ravel().take(order), counts

        for values, counts in map_threaded(sort_batch, batches, sum(batch[0].size for batch in batches) // 4):
            start = 0
            for class_index, count in counts:
                self.queues.setdefault(class_index, []).append(values[start : start + count])
                start += count


class QueueReader:
    def __init__(self, queues: dict[int, IntArray], dtype: DTypeLike) -> None:
        self._queues, self._empty = queues, np.zeros(0, dtype)

    def read_batch(self, classes: IntArray) -> Array:
        """Dequeue one integer for each element of `classes`."""
        order, counts = _sort_by_class(classes)
        parts = []
        for class_index, count in counts:
            queue = self._queues.get(class_index, self._empty)
            parts.append(queue[:count])
            self._queues[class_index] = queue[count:]
        sorted_values = np.concatenate(parts or [self._empty])
        if (length := len(sorted_values)) != classes.size:
            raise make_corruption_error(f"a batch needs {classes.size} queued values, got {length}")
        values, is_nonzero = np.zeros(length, sorted_values.dtype), sorted_values != 0
        is_sparse = np.count_nonzero(is_nonzero) < SPARSE_FRACTION * length
        selection = is_nonzero.nonzero()[0] if is_sparse else slice(None)
        values[order[selection].astype(np.intp)] = sorted_values[selection]
        return values.reshape(classes.shape)


def write_queues(arrays: list[QueueWriter]) -> bytes:
    """Code the queues of all `arrays` together, since each rANS call has a fixed cost of milliseconds."""
    spans, lengths, counts, lists = [], [], [], []
    for array in arrays:
        class_range = range(min(array.queues), max(array.queues) + 1)
        spans += [class_range.start, len(class_range) - 1]
        for class_index in class_range:
            queue = np.concatenate(array.queues.get(class_index, [np.zeros(0, np.int32)]))
            lengths.append(len(queue))
            is_nonzero = queue != 0
            if np.count_nonzero(is_nonzero) < SPARSE_FRACTION * len(queue):
                indices = np.flatnonzero(is_nonzero)
                lists += [np.diff(indices, prepend=-1) - 1, encode_zigzag(queue[indices]) - 1]
                counts.append(len(indices) + 1)
            else:
                lists.append(encode_zigzag(queue))
                counts.append(0)
    header = encode_exp_golomb(spans) + b"".join(map(encode_varint, lengths + counts))
    return header + write_lists(list(filter(len, lists)))


def read_queues(reader: PayloadReader, arrays: list[tuple[int, DTypeLike]]) -> list[QueueReader]:
    """Read the rest of `reader` as the queues of `arrays`, given as (integer count, dtype) pairs."""
    spans = reader.read_exp_golomb(2 * len(arrays)).reshape(-1, 2).tolist()
    if (max_class := max(map(sum, spans))) >= QUEUE_CLASS_COUNT:
        raise make_corruption_error(f"a queue class must be below {QUEUE_CLASS_COUNT}, got {max_class}")
    lengths = [{first + offset: reader.read_varint() for offset in range(span + 1)} for first, span in spans]
    totals, array_sizes = [sum(queues.values()) for queues in lengths], [size for size, _ in arrays]
    if totals != array_sizes:
        raise make_corruption_error(f"queue lengths must sum to {array_sizes}, got {totals}")
    nonzero_counts, sizes = [], []
    for length in chain.from_iterable(class_lengths.values() for class_lengths in lengths):
        if (count := reader.read_varint() - 1) > length:
            raise make_corruption_error(f"a queue's nonzero count must be at most {length}, got {count}")
        nonzero_counts.append(count)
        sizes += [length] if count < 0 else [count, count]
    lists, counts = iter(read_lists(reader, list(filter(None, sizes)))), iter(nonzero_counts)
    readers = []
    for class_lengths, (_, dtype) in zip(lengths, arrays, strict=True):
        queues = {}
        for class_index, length in class_lengths.items():
            count = next(counts)
            if length:
                queues[class_index] = _decode_queue(lists, length, count, dtype)
        readers.append(QueueReader(queues, dtype))
    return readers


def _decode_queue(lists: Iterator[IntArray], length: int, nonzero_count: int, dtype: DTypeLike) -> IntArray:
    """Return a queue of `length` integers. `nonzero_count` is negative unless it is run-length coded."""
    if nonzero_count < 0:
        return decode_zigzag(next(lists).astype(dtype))
    queue = np.zeros(length, dtype)
    if nonzero_count:
        indices = np.cumsum(np.clip(next(lists), 0, length) + 1) - 1
        if indices[-1] >= length:
            raise make_corruption_error(f"a run must end before index {length}, got {indices[-1]}")
        queue[indices] = decode_zigzag(next(lists) + 1)
    return queue


def _sort_by_class(classes: IntArray) -> tuple[IntArray, list[tuple[int, int]]]:
    """Return the order that sorts `classes`, and (class, count) pairs. This is faster than `argsort`."""
    keys = classes.astype(np.uint32).ravel()
    keys <<= BATCH_INDEX_BITS
    is_cached = len(keys) <= len(_BATCH_INDICES)
    keys |= _BATCH_INDICES[: len(keys)] if is_cached else np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    ends = keys.searchsorted(_CLASS_ENDS).tolist()
    keys &= (1 << BATCH_INDEX_BITS) - 1
    spans = enumerate(pairwise([0, *ends]))
    return keys, [(class_index, end - start) for class_index, (start, end) in spans if end > start]
