"""The mapping between samples and levels, the non-negative integers on which the "stack" method computes."""

import math
import struct
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from imgsvd.codec.constants import (
    FRACTION_BITS,
    GRID_LEVELS,
    INT32_LEVEL_LIMIT,
    INTEGER_LEVELS,
    LEVEL_BITS,
    TABLE_LEVELS,
)
from imgsvd.codec.fields import (
    PayloadReader,
    decompress_zlib,
    encode_block,
    encode_varint,
    make_corruption_error,
)
from imgsvd.codec.wavelet.fitting import sample_indices
from imgsvd.image.samples import cast_samples
from imgsvd.utils.arrays import Array, IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# A subset has wider gaps than all samples, so a table that a probe rejects is rejected at little cost.
PROBE_SIZES = (1 << 11, 1 << 17)


@dataclass(frozen=True)
class LevelMap:
    """Maps the levels 0 to `max_level` to samples. `values` starts with the minimum sample.

    For `INTEGER_LEVELS`, level >> `fraction_bits` is added to the minimum's sort key. For `TABLE_LEVELS`, it
    is an index into `values`. For `GRID_LEVELS`, the sample is the minimum plus level × `unit`.
    """

    kind: int
    max_level: int
    values: Array = field(repr=False)
    fraction_bits: int = 0
    unit: float = 1.0

    @property
    def dtype(self) -> type:
        return np.int32 if self.max_level < INT32_LEVEL_LIMIT else np.int64

    @property
    def levels_per_unit(self) -> float:
        """The number of levels in a sample difference of 1. It is not meaningful for a table."""
        return (1 << self.fraction_bits) / self.unit

    def to_levels(self, samples: Array, dtype: DTypeLike) -> IntArray:
        """Return the nearest level of each of `samples` (layers, rows, columns)."""
        levels: IntArray = np.empty(samples.shape, dtype)
        _convert_blocks(self._convert_samples, samples, levels)
        return np.left_shift(levels, self.fraction_bits, out=levels) if self.fraction_bits else levels

    def _convert_samples(self, samples: Array) -> Array:
        if self.kind == GRID_LEVELS:
            steps = np.subtract(samples, self.values[0], dtype=np.float64)
            steps /= self.unit
            return np.asarray(np.rint(steps, out=steps))
        if self.kind == INTEGER_LEVELS and samples.dtype.kind != "f":
            return np.asarray(samples - self.values[0]).view(f"u{samples.itemsize}")
        keys = to_sort_keys(samples)
        if self.kind == INTEGER_LEVELS:
            return keys - to_sort_keys(self.values[:1])
        if samples.itemsize <= 2:  # a lookup is much faster than a search
            return self._lookup_table.take(keys)
        return to_sort_keys(self.values).searchsorted(keys)

    @cached_property
    def _lookup_table(self) -> IntArray:
        return (
            to_sort_keys(self.values).searchsorted(np.arange(1 << 8 * self.values.itemsize)).astype(np.int32)
        )

    def to_samples(self, levels: IntArray) -> Array:
        """Return the sample for each of `levels`, which is overwritten."""
        samples = np.empty(levels.shape, self.values.dtype)
        _convert_blocks(self._convert_levels, levels.reshape(-1), samples.reshape(-1))
        return samples

    def _convert_levels(self, levels: IntArray) -> Array:
        levels.clip(levels.dtype.type(0), levels.dtype.type(self.max_level), out=levels)
        if self.kind == GRID_LEVELS:
            samples, dtype = levels * self.unit + self.values[0], self.values.dtype
            top = self.max_level * self.unit + float(self.values[0])
            is_in_range = dtype.kind == "f" and abs(top) <= float(np.finfo(dtype).max)
            return samples.astype(dtype) if is_in_range else cast_samples(samples, dtype)
        if self.fraction_bits:
            levels += 1 << self.fraction_bits - 1
            levels >>= self.fraction_bits
        if self.kind == TABLE_LEVELS:
            return self.values.take(levels)
        if self.values.dtype.kind != "f":  # the sum wraps around like that of the keys
            return np.asarray(levels.astype(self.values.dtype, copy=False) + self.values[0])
        minimum = to_sort_keys(self.values[:1])
        return from_sort_keys(levels.astype(minimum.dtype) + minimum, self.values.dtype)

    def to_bytes(self) -> bytes:
        keys = to_sort_keys(self.values)
        deltas = np.diff(keys, prepend=keys[:1] * 0).astype(f"<u{self.values.itemsize}")
        flags = self.kind | bool(self.fraction_bits) << 2
        header = bytes([flags]) + encode_varint(self.max_level >> self.fraction_bits)
        if self.kind == TABLE_LEVELS:
            return header + encode_block(zlib.compress(deltas.tobytes(), 9))
        return header + deltas.tobytes() + struct.pack("<d", self.unit) * (self.kind == GRID_LEVELS)

    @classmethod
    def from_reader(cls, reader: PayloadReader, dtype: np.dtype[Any], sample_count: int) -> LevelMap:
        (flags,), max_count = reader.read_bytes(1), reader.read_varint()
        kind, fraction_bits = flags & 3, FRACTION_BITS * (flags >> 2)
        if flags >= 8 or kind not in (INTEGER_LEVELS, TABLE_LEVELS, GRID_LEVELS):
            raise make_corruption_error(f"the level flags must be 0 to 2 or 4 to 6, got {flags}")
        if (max_level := max_count << fraction_bits) >= 1 << LEVEL_BITS:
            raise make_corruption_error(f"max_level must be below 2^{LEVEL_BITS}, got {max_level}")
        source, length = reader, 1
        if kind == TABLE_LEVELS:
            if (length := max_count + 1) > sample_count:
                raise make_corruption_error(f"the table length must be at most {sample_count}, got {length}")
            source = PayloadReader(decompress_zlib(reader.read_block(), length * dtype.itemsize))
        keys = source.read_array(f"<u{dtype.itemsize}", length).cumsum(dtype=f"u{dtype.itemsize}")
        unit = reader.read_struct("<d")[0] if kind == GRID_LEVELS else 1.0
        return cls(kind, max_level, from_sort_keys(keys, dtype), fraction_bits, unit)


def _convert_blocks(convert: Callable[[Array], Array], source: Array, target: Array) -> None:
    """Set `target` to `convert` of `source` in parallel, in blocks that are contiguous in `source`."""
    if source.ndim == 3 and source.strides[0] < source.strides[1]:
        source, target = source.swapaxes(0, 1), target.swapaxes(0, 1)
    blocks = list(iter_row_blocks(source.shape))
    map_threaded(lambda block: np.copyto(target[block], convert(source[block]), "unsafe"), blocks)


def to_sort_keys(samples: Array) -> IntArray:
    """Return unsigned integers of the same width as `samples` that sort in the same order."""
    bits, sign = samples.view(f"u{samples.itemsize}"), 1 << 8 * samples.itemsize - 1
    if samples.dtype.kind == "f":
        return np.asarray(np.where(bits >= sign, ~bits, bits | sign))
    return bits if samples.dtype.kind == "u" else np.asarray(bits ^ sign)


def from_sort_keys(keys: IntArray, dtype: np.dtype[Any]) -> Array:
    sign = 1 << 8 * dtype.itemsize - 1
    if dtype.kind == "f":
        return np.asarray(np.where(keys >= sign, keys ^ sign, ~keys).view(dtype))
    return np.asarray((keys if dtype.kind == "u" else keys ^ sign).view(dtype))


def build_count_map(samples: Array, fraction_bits: int) -> LevelMap | None:
    """Return a map of every dtype value in the range of `samples`, or None if there are too many."""
    keys = to_sort_keys(samples)
    minimum = keys.min()
    max_level = int(keys.max()) - int(minimum) << fraction_bits
    if max_level >= 1 << LEVEL_BITS:
        return None
    values = from_sort_keys(minimum[np.newaxis], samples.dtype)
    return LevelMap(INTEGER_LEVELS, max_level, values, fraction_bits)


def build_grid_map(samples: Array, unit: float) -> LevelMap | None:
    minimum = samples.min()
    max_level = (float(samples.max()) - float(minimum)) / unit if unit else math.inf
    if not max_level + 1 < 1 << LEVEL_BITS:  # also true for NaN
        return None
    return LevelMap(GRID_LEVELS, round(max_level), minimum[np.newaxis], unit=unit)


def build_table_map(samples: Array, step: float, fraction_bits: int) -> LevelMap | None:
    """Return a map of the distinct `samples` if indexing them takes fewer bits than quantizing by `step`.

    A `step` of 0 means the spacing between adjacent values of the dtype.
    """
    for probe_size in (*PROBE_SIZES, samples.size):
        is_whole = probe_size >= samples.size
        subset = to_sort_keys(
            samples.ravel("K") if is_whole else samples.flat[sample_indices(samples.size, probe_size)]
        )
        subset = np.sort(subset, kind="stable" if subset.itemsize <= 2 else "quicksort")  # a radix sort
        starts = np.flatnonzero(np.append(True, subset[1:] != subset[:-1]))
        values = from_sort_keys(subset[starts], samples.dtype)
        if len(starts) == 1 or (len(starts) > len(subset) // 2 and (is_whole or probe_size > PROBE_SIZES[0])):
            return None
        with np.errstate(over="ignore"):  # an infinite gap correctly selects the table
            gaps = np.diff(values.astype(float)) / step if step else np.diff(subset[starts]).astype(float)
        nearest = np.maximum(np.minimum(np.append(gaps, np.inf), np.append(np.inf, gaps)), 1e-9)
        saved_bits = np.log2(nearest) @ np.diff(starts, append=len(subset)) * samples.size / len(subset)
        if saved_bits <= 8 * values.nbytes:
            return None
        if is_whole:
            break
    return LevelMap(TABLE_LEVELS, len(values) - 1 << fraction_bits, values, fraction_bits)
