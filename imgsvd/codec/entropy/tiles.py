"""Entropy coding of an integer array in tiles, which are classified by their magnitude.

The classes are stored, so all tiles of a class are decoded at once, and a tile of zeros costs almost no time.
"""

import math

import numpy as np

from imgsvd.codec.entropy.huffman import read_integers, write_integers
from imgsvd.codec.fields import PayloadReader, encode_varint, require_range
from imgsvd.utils.arrays import Array, IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

MAX_TILE_CLASS, DTYPES = 63, (np.int8, np.int16, np.int32, np.int64)
MAX_TILE_SHAPE = (256, 8, 8)  # bounds the padding
CLASS_SIZE_FACTOR = 40  # of n samples, a class has at least 40·√n, to amortize its code table and its time


def write_tiles(values: IntArray, tile_shape: tuple[int, ...]) -> bytes:
    """Code `values` (layers, rows, columns) in tiles of about `tile_shape`."""
    rows, columns = map(min, tile_shape[1:], values.shape[1:], strict=True)
    tile_shape = min(math.prod(tile_shape) // (rows * columns), len(values)), rows, columns
    magnitude = max(int(values.max()), -int(values.min()))
    dtype_index = (magnitude >= 1 << 6) + (magnitude >= 1 << 14) + (magnitude >= 1 << 30)
    tiles = _split_tiles(values, tile_shape, DTYPES[dtype_index])
    ones = np.ones(tiles.shape[1], np.float32)  # a matrix product is several times as fast as `sum`
    sums = np.concatenate(
        [np.abs(tiles[rows]).astype(np.float32) @ ones for rows in iter_row_blocks(tiles.shape)]
    )
    classes = np.frexp(sums)[1].astype(np.uint8)
    # Renumber the classes consecutively, and merge each rare class with the next.
    min_samples = CLASS_SIZE_FACTOR * math.sqrt(tiles.size)
    mapping, class_index, tile_count = [0], 1, 0
    for count in np.bincount(classes)[1:].tolist():
        mapping.append(class_index)
        tile_count += count
        if tile_count * tiles.shape[1] >= min_samples:
            class_index, tile_count = class_index + 1, 0
    classes = np.array(mapping, np.int8).take(classes)
    parts = [
        *map(encode_varint, [dtype_index, *tile_shape]),
        write_integers(np.diff(classes, prepend=np.int8(0))),
    ]
    groups = _group_by_class(classes)
    parts += map_threaded(
        lambda indices: write_integers(tiles.take(indices, axis=0).ravel()), groups, values.size // 8
    )
    return b"".join(parts)


def read_tiles(reader: PayloadReader, shape: tuple[int, ...]) -> IntArray:
    """Read an array of `shape` (layers, rows, columns)."""
    require_range("an array's dtype index", dtype_index := reader.read_varint(), 0, len(DTYPES) - 1)
    dtype = DTYPES[dtype_index]
    layers, rows, columns = tile_shape = [reader.read_varint() for _ in shape]
    for side, length, max_side in zip(tile_shape, shape, MAX_TILE_SHAPE, strict=True):
        require_range("a tile's side", side, 1, min(length, max_side))
    counts = [-(-length // side) for length, side in zip(shape, tile_shape, strict=True)]
    classes = read_integers(reader, math.prod(counts), np.int8).cumsum(dtype=np.int8).view(np.uint8)
    require_range("a tile's class", int(classes.max()), 0, MAX_TILE_CLASS)
    tiles = np.zeros((len(classes), math.prod(tile_shape)), dtype)
    for indices in _group_by_class(classes):
        values = read_integers(reader, len(indices) * tiles.shape[1], dtype)
        tiles[indices] = values.reshape(-1, tiles.shape[1])
    runs = tiles.view(f"V{columns * tiles.itemsize}").reshape(*counts[1:], counts[0], layers, rows)
    padded: Array = runs.transpose(2, 3, 0, 4, 1).copy().view(dtype)
    return padded.reshape(np.multiply(counts, tile_shape))[tuple(map(slice, shape))]


def _split_tiles(values: IntArray, tile_shape: tuple[int, ...], dtype: type) -> IntArray:
    """Return a row for each tile of `values`, padded with zeros. The tile's layer index varies fastest."""
    counts = [-(-length // side) for length, side in zip(values.shape, tile_shape, strict=True)]
    padded = np.zeros(np.multiply(counts, tile_shape), dtype)
    padded[tuple(map(slice, values.shape))] = values
    layers, rows, columns = tile_shape
    # Copying a tile's row as one element is several times as fast.
    runs = padded.view(f"V{columns * padded.itemsize}").reshape(counts[0], layers, counts[1], rows, counts[2])
    return runs.transpose(2, 4, 0, 1, 3).copy().view(dtype).reshape(math.prod(counts), -1)


def _group_by_class(classes: IntArray) -> list[IntArray]:
    """Return the indices of the tiles of each class from 1. Class 0 has the tiles that are all zero."""
    return [np.flatnonzero(classes == class_index) for class_index in range(1, int(classes.max()) + 1)]
