"""A slow reference decoder for docs/format-stacks.md that uses no package code and no BLAS."""

import bisect
import itertools
import math
import struct
import zlib
from compression import zstd

import numpy as np

from tests.codec.reference_methods import ReferenceReader

PHASES = [(0, 0), (1, 1), (0, 1), (1, 0)]


def decode_stack(reader, shape, dtype):
    frames, height, width, channels = shape
    layers = channels * frames
    top, fine, to_samples = read_levels(reader, dtype)
    if not top:
        return to_samples(np.zeros(shape, int))
    read = read_fast_levels if reader.data[0] == 4 else read_normal_levels
    samples = to_samples(np.clip(read(reader, layers, height, width, top, fine), 0, top))
    return np.moveaxis(samples.reshape(channels, frames, height, width), 0, -1)


def read_normal_levels(reader, layers, height, width, top, fine):
    kind, size, bias = struct.unpack("<Bfb", reader.read_bytes(6))
    mean, *corner, step = (reader.read_varint() for _ in range(5))
    shapes = [(1, corner[0], layers)] * (kind == 0) + [corner] + [(layers, height, width)] * bool(step)
    plans = [read_plan(reader, array_shape) for array_shape in shapes]
    arrays = zip(shapes, plans, read_queues(reader, len(shapes)), strict=True)

    vectors = read_array(*next(arrays))[0] if kind == 0 else None
    planes = dequantize_array(
        read_array(*next(arrays)), (corner[0] if kind == 0 else layers, height, width), bias
    )
    for axes in [[(1, 2)], [(1, 2)], [(1, 2), (0,)], [(0, 1, 2)]][kind]:
        invert_pyramid(planes, axes)
    planes, units = np.pad(planes.astype(int), [(0, 0), (0, height % 2), (0, width % 2)]), 2**6
    if kind == 0:
        rows = invert_pyramid(dequantize_array(vectors, vectors.shape, 0), (1,)).astype(int)
        rows = np.rint(rows * 2.0**16 / np.sqrt(np.maximum((rows**2).sum(1, keepdims=True), 1))).astype(int)
        planes, units = np.einsum("kl,kyx->lyx", rows, planes.clip(-(2**27), 2**27)), 2**22
    levels = np.clip(np.rint(planes * (size / units)) + mean, 0, top).astype(int)
    if step:
        levels = read_array(*next(arrays), levels, step, fine == 3 and step == 8)
    return levels[:, :height, :width]


def read_fast_levels(reader, layers, height, width, top, fine):
    _, size, bits = struct.unpack("<Bfb", reader.read_bytes(6))
    mean, plane_count, step = (reader.read_varint() for _ in range(3))
    fraction, exponent = math.frexp(size)
    rows = read_blocks(reader, (plane_count, 1, layers), 16)[:, 0]
    rows = np.rint(rows * 2.0**bits / np.sqrt(np.maximum((rows**2).sum(1, keepdims=True), 1))).astype(int)
    planes = read_blocks(reader, (plane_count, height, width), 16 * fraction)
    sums = np.einsum("kl,kyx->lyx", rows, planes)
    base = np.clip(np.floor(np.ldexp(sums, exponent - 4 - bits) + 0.5).astype(int) + mean, 0, top)
    return base + step * read_tiles(reader, base.shape) if step else base


def read_blocks(reader, shape, factor):
    sides = [1, min(shape[1], 16), min(shape[2], 16)]
    padded_shape = [-(-length // side) * side for length, side in zip(shape, sides, strict=True)]
    values = np.rint(read_tiles(reader, padded_shape) * factor).astype(int)
    for axis in 2, 1:
        n, lines = sides[axis], np.moveaxis(values, axis, -1)
        matrix = np.rint(compute_dct_matrix(n)).astype(int)
        values = np.moveaxis(
            np.rint(lines.reshape(-1, n) @ matrix / 256).astype(int).reshape(lines.shape), -1, axis
        )
    return values[:, : shape[1], : shape[2]]


def compute_dct_matrix(n):
    k, i = np.ogrid[:n, :n]
    return 256 * np.sqrt(np.where(k, 2, 1) / n) * np.cos(np.pi * k * (2 * i + 1) / (2 * n))


def read_tiles(reader, shape):
    _, *sides = (reader.read_varint() for _ in range(4))
    counts = [-(-length // side) for length, side in zip(shape, sides, strict=True)]
    classes = np.cumsum(read_sequence(reader, math.prod(counts)))
    tiles = np.zeros((len(classes), *sides), int)
    for class_index in range(1, classes.max() + 1):
        is_member = classes == class_index
        tiles[is_member] = read_sequence(reader, tiles[is_member].size).reshape(-1, *sides)
    values = np.zeros(np.multiply(counts, sides), int)
    for tile, (row, column, layer) in zip(tiles, np.ndindex(*counts[1:], counts[0]), strict=True):
        values[tuple(slice(i * n, (i + 1) * n) for i, n in zip((layer, row, column), sides, strict=True))] = (
            tile
        )
    return values[: shape[0], : shape[1], : shape[2]]


def read_sequence(reader, length):
    if count := reader.read_varint():
        folded, runs = np.zeros(length, int), read_huffman_list(reader, count - 1)
        folded[np.cumsum(runs + 1) - 1] = read_huffman_list(reader, count - 1) + 1
    else:
        folded = read_huffman_list(reader, length)
    return np.where(folded % 2, -(folded + 1) // 2, folded // 2)


def read_huffman_list(reader, length):
    values = np.zeros(length, int)
    if not length:
        return values
    width_code, shift = divmod(reader.read_bytes(1)[0], 64)
    for index in range(shift // 8):
        values += np.array(list(reader.read_bytes(length))) << 8 * index
    for bit in range(shift // 8 * 8, shift):
        values += np.array(reader.read_bit_fields([1] * length)) << bit
    if width := [0, 2, 4, 8][width_code]:
        octets = zstd.decompress(b"\x28\xb5\x2f\xfd" + reader.read_block().data)
        tokens = np.array([byte >> bit & 2**width - 1 for byte in octets for bit in range(0, 8, width)])[
            :length
        ]
        tokens[tokens == 2**width - 1] += read_huffman_list(reader, int(np.sum(tokens == 2**width - 1)))
        values += tokens << shift
    return values


def cast_to_dtype(values, dtype):
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return np.clip(values if dtype.kind == "f" else np.rint(values), limits.min, limits.max).astype(dtype)


def read_levels(reader, dtype):
    (first,), count = reader.read_bytes(1), reader.read_varint()
    kind, fine, unsigned = first % 4, 3 * (first // 4), np.dtype(f"<u{dtype.itemsize}")
    stored = zlib.decompress(reader.read_block().data) if kind == 1 else reader.read_bytes(dtype.itemsize)
    keys, top_bit = np.frombuffer(stored, unsigned).cumsum(dtype=unsigned), 2 ** (8 * dtype.itemsize - 1)
    (unit,) = struct.unpack("<d", reader.read_bytes(8)) if kind == 2 else (1,)

    def from_keys(keys):
        flipped = keys if dtype.kind == "u" else keys ^ top_bit
        return (np.where(keys < top_bit, ~keys, flipped) if dtype.kind == "f" else flipped).view(dtype)

    def to_samples(levels):
        if kind == 2:
            return cast_to_dtype(levels * unit + float(from_keys(keys)[0]), dtype)
        indices = levels + 2**fine // 2 >> fine
        return from_keys(keys[indices] if kind == 1 else keys[0] + indices.astype(unsigned))

    return count << fine, fine, to_samples


def read_queues(reader, arrays):
    spans = reader.read_exp_golomb(2 * arrays)
    names = [(a, spans[2 * a] + offset) for a in range(arrays) for offset in range(spans[2 * a + 1] + 1)]
    lengths, counts = ([reader.read_varint() for _ in names] for _ in range(2))
    sizes = [
        size for n, c in zip(lengths, counts, strict=True) for size in ([c - 1] * 2 if c else [n]) if size
    ]
    lists, queues = iter(read_lists(reader, sizes)), [{} for _ in range(arrays)]
    for (array, kind), length, count in zip(names, lengths, counts, strict=True):
        folded = next(lists) if length and not count else np.zeros(length, int)
        if count > 1:
            runs, values = next(lists), next(lists)
            folded[np.cumsum(runs + 1) - 1] = values + 1
        queues[array][kind] = iter(np.where(folded % 2, -(folded + 1) // 2, folded // 2).tolist())
    return queues


def read_lists(reader, sizes):
    if not sizes:
        return []
    shifts, lengths = reader.read_exp_golomb(len(sizes)), reader.read_exp_golomb(len(sizes))
    changes, tables = iter(reader.read_signed_exp_golomb(sum(lengths) + len(sizes)).tolist()), []
    for length in lengths:
        roots = []
        for t in range(length + 1):
            roots.append(next(changes) + (roots[max(t - 2, 0)] if t else 0))
        table = [-(-8128 * root**2 // sum(r**2 for r in roots)) for root in roots]
        table[roots.index(max(roots))] += 8192 - sum(table)
        tables.append(table)
    rows, last = np.repeat(range(len(sizes)), sizes).tolist(), reader.read_varint()
    tokens, raw = read_tokens(reader, rows[: len(rows) - last], tables)
    if last:
        last_tokens, raw = read_tokens(raw, rows[-last:], tables)
        tokens = np.append(tokens, last_tokens)
    tokens[tokens == 63] += np.array(raw.read_exp_golomb(np.count_nonzero(tokens == 63)), int)
    lists = []
    for list_tokens, shift in zip(np.split(tokens, np.cumsum(sizes)[:-1]), shifts, strict=True):
        low, bit_count = 0, 0
        for width in [8] * (shift // 8) + [1] * (shift % 8):
            low, bit_count = (
                low + (np.array(raw.read_bit_fields([width] * len(list_tokens))) << bit_count),
                bit_count + width,
            )
        lists.append(2 * ((list_tokens >> 1) * 2**shift + low) + list_tokens % 2)
    return lists


def read_tokens(reader, rows, tables):
    lanes = reader.read_varint()
    widths = [16 + e for e in reader.read_bit_fields([4] * lanes)]
    states, tokens = [2**w + m for w, m in zip(widths, reader.read_bit_fields(widths), strict=True)], []
    starts = [np.cumsum([0, *table]).tolist() for table in tables]
    for i, row in enumerate(rows):
        x = states[i % lanes]
        t = bisect.bisect(starts[row], x % 8192) - 1
        x = tables[row][t] * (x // 8192) + x % 8192 - starts[row][t]
        states[i % lanes] = x if x >= 65536 else 65536 * x + struct.unpack("<H", reader.read_bytes(2))[0]
        tokens.append(t)
    return np.array(tokens), ReferenceReader(
        b"".join(struct.pack("<H", x - 65536) for x in states) + reader.data
    )


def read_plan(reader, shape):
    depth, merge, weights, roots = reader.read_exp_golomb(4)
    priors = np.cumsum(reader.read_signed_exp_golomb(shape[0]))
    return (
        depth,
        merge,
        priors,
        iter(reader.read_signed_exp_golomb(weights)),
        iter(reader.read_exp_golomb(roots)),
    )


def iter_tiers(count, cells, depth):
    yield 0, np.arange(0, count, 2**depth)
    for d in (2**level for level in reversed(range(depth))):
        layers, max_layers = np.arange(d, count, 2 * d), max(2**16 // cells, 1)
        yield from ((d, layers[start : start + max_layers]) for start in range(0, len(layers), max_layers))


def sum_shifted(a, i, j):
    k = np.arange(len(a))
    inside = (k + i >= 0) & (k + j < len(a))
    return np.where(inside, a.take(k + i, mode="clip") + a.take(k + j, mode="clip"), 2 * a)


def compute_relative_magnitude(m, s, is_level=True):
    """Return the magnitudes `m` relative to the scale `s`. Only coefficients can wrap around in int32."""
    return np.clip((m * 16 * (4 - s % 2)).astype(int if is_level else np.int32) >> (s >> 1) + 2, 0, 4095)


class Neighborhood:
    """The sums of values or of magnitudes that docs/format-stacks.md defines for one pass."""

    def __init__(self, array, layers, d, y, x):
        self.array, self.layers, self.d, self.y, self.x, self.w = array, layers, d, y, x, array.shape[2] // 2

    def get_current(self, y, x):
        return self.array[self.layers, y::2, x::2].ravel()

    def sum_references(self, y, x):
        before, after = self.layers - self.d, self.layers + self.d
        after = np.where(after < len(self.array), after, before)
        return (self.array[before, y::2, x::2] + self.array[after, y::2, x::2]).ravel()

    def sum_horizontal(self, f, r):
        return sum_shifted(f(self.y, 1 - self.x), self.x - r, self.x + r - 1)

    def sum_vertical(self, f, r):
        return sum_shifted(f(1 - self.y, self.x), self.w * (self.y - r), self.w * (self.y + r - 1))

    def sum_diagonal(self, f):
        pairs = sum_shifted(f(1 - self.y, 1 - self.x), self.x - 1, self.x)
        return sum_shifted(pairs, self.w * (self.y - 1), self.w * self.y)

    def list_predictor_terms(self, p):
        terms = [self.sum_references(self.y, self.x)] * bool(self.d)
        for f in [self.sum_references] * bool(self.d) + [self.get_current]:
            terms += [self.sum_horizontal(f, 1), self.sum_vertical(f, 1)] * (p >= 2) + [
                self.sum_diagonal(f)
            ] * (p % 2)
        return terms + [self.sum_horizontal(self.get_current, 2), self.sum_vertical(self.get_current, 2)] * (
            p >= 2
        )

    def list_context_terms(self, p):
        orthogonal_sums = [
            self.sum_horizontal(f, 1) + self.sum_vertical(f, 1)
            for f in (self.sum_references, self.get_current)
        ]
        terms = [self.sum_references(self.y, self.x), orthogonal_sums[0]] * bool(self.d)
        terms += [orthogonal_sums[1]] * (p >= 2) + [self.sum_diagonal(self.get_current)] * (p % 2)
        if self.d or p:
            a = sum(self.get_current(*phase) for phase in PHASES[:p]) + sum(
                self.sum_references(*phase) for phase in PHASES if self.d
            )
            b = a + sum_shifted(a, -1, 1)
            terms.append(b + sum_shifted(b, -self.w, self.w) >> 3)
        return terms


def read_array(shape, plan, queues, base=None, step=0, rounds_prediction=False):
    (count, rows, columns), (depth, merge, priors, weights, roots) = shape, plan
    values = np.zeros((count, rows + rows % 2, columns + columns % 2), int)
    sizes, inside, averaged_layers = values.copy(), values.astype(bool), []
    inside[:, :rows, :columns] = True
    for d, layers in iter_tiers(count, values[0].size // 4, depth):
        for p, (y, x) in enumerate(PHASES):
            cells = layers, slice(y, None, 2), slice(x, None, 2)
            prior = priors[layers].repeat(values[0].size // 4)
            scale, prediction, sign = np.maximum(prior, -4), 0, 1
            terms = Neighborhood(sizes, layers, d, y, x).list_context_terms(p)
            if d:
                terms.append(
                    np.tile(
                        4 * sizes[averaged_layers, y::2, x::2].sum(0).ravel() // len(averaged_layers),
                        len(layers),
                    )
                )
            if step:
                prediction = (
                    sum(
                        next(weights) * term
                        for term in Neighborhood(values, layers, d, y, x).list_predictor_terms(p)
                    )
                    + 32
                    >> 6
                )
            else:
                distance = 2 + np.indices(values.shape)[1:].sum(0)[cells].ravel()
                terms.append(np.minimum(16 * rows * columns // distance**2, 4095))
            if rounds_prediction:
                v = base[cells].ravel() + prediction
                e = (v + 4) % 8 - 4
                prediction, sign = prediction - e, np.where(e < 0, -1, 1)
                terms += [
                    compute_relative_magnitude(e**2, scale + 6),
                    compute_relative_magnitude(abs(v), scale + 6),
                ]
            z, g = sum(next(roots) ** 2 * term for term in terms), scale - prior
            z = np.clip(z + (next(roots) ** 2 * ((4 - g % 2) * 4096 >> (g >> 1)) >> 8) + 1, 1, 2**24 - 1)
            length = np.frexp(z)[1]
            h = 2 * length + (4 * z >> length) % 2 + scale - 4
            classes, integers = np.clip(np.maximum(h - 11, h >> 1), 0, 63) >> merge, np.zeros_like(z)
            integers[inside[cells].ravel()] = [next(queues[kind]) for kind in classes[inside[cells].ravel()]]
            sizes[cells] = compute_relative_magnitude(abs(integers), scale, bool(step)).reshape(
                sizes[cells].shape
            )
            values[cells] = (prediction + integers * sign * (step or 1)).reshape(sizes[cells].shape)
        averaged_layers += layers.tolist() * (d != 1)
    return base + values if step else values[:, :rows, :columns]


def dequantize_array(corner, shape, bias):
    array = np.zeros(shape, np.float32 if abs(corner).max() < 2**15 else np.float64)
    array[tuple(map(slice, corner.shape))] = 64 * corner + bias * np.sign(corner)
    return array


def invert_pyramid(array, axes):
    band, splits = array.shape, []
    while long_axes := [axis for axis in axes if band[axis] >= 9]:
        splits += itertools.product([band], long_axes)
        band = [(n + 1) // 2 if axis in long_axes else n for axis, n in enumerate(band)]
    for band, axis in reversed(splits):
        line = np.moveaxis(array[tuple(map(slice, band))], axis, 0)
        a, b = np.split(line, [(len(line) + 1) // 2])
        a, b = np.rint(a * (14376 / 16384)), np.rint(b * (18465 / 16384))
        for target, source, k in (a, b, 7266), (b, a, 14466), (a, b, -868), (b, a, -25987):
            i = np.arange(len(target)) - (target is a)
            target -= np.rint(
                (source.take(i, 0, mode="clip") + source.take(i + 1, 0, mode="clip")) * (k / 16384)
            )
        line[::2], line[1::2] = a, b
    return array
