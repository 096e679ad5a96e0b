"""A slow reference decoder that follows docs/format-methods.md and shares no code with the package.

It validates nothing. `decode_version_1` reads a file; the other functions read payloads of both versions.
"""

import io
import itertools
import struct
import zlib
from compression import zstd

import numpy as np
from PIL import Image

SAMPLE_DTYPES = ["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8"]
STRIP_CELLS = 2**15


class ReferenceReader:
    def __init__(self, data):
        self.data = bytes(data)

    def read_bytes(self, count):
        data, self.data = self.data[:count], self.data[count:]
        return data

    def read_varint(self):
        (byte,) = self.read_bytes(1)
        return byte if byte < 128 else byte - 128 + 128 * self.read_varint()

    def read_block(self):
        return ReferenceReader(self.read_bytes(self.read_varint()))

    def read_bit_fields(self, widths):
        stream = int.from_bytes(self.read_bytes(-(-sum(widths) // 8)), "little")
        starts = itertools.accumulate(widths, initial=0)
        return [stream >> start & (1 << width) - 1 for start, width in zip(starts, widths, strict=False)]

    def read_exp_golomb(self, count):
        unary = "".join(f"{byte:08b}"[::-1] for byte in self.data)
        widths = [len(zeros) for zeros in unary.split("1")[:count]]
        self.read_bytes(-(-(sum(widths) + count) // 8))
        return [2**w + m - 1 for w, m in zip(widths, self.read_bit_fields(widths), strict=True)]

    def read_signed_exp_golomb(self, count):
        return np.array([-(n + 1) // 2 if n % 2 else n // 2 for n in self.read_exp_golomb(count)], int)


def decode_version_1(data):
    """Return the samples (F, H, W, C) of the file `data`, including alpha."""
    body, sections = ReferenceReader(data[5:-4]), {}
    while body.data:
        tag = body.read_bytes(1).decode()
        sections[tag] = body.read_block()
    header = sections["H"]
    method, kind, flags = header.read_bytes(3)
    frames, height, width, channels = (
        header.read_varint() if is_present else 1 for is_present in (flags & 1, 1, 1, flags & 2)
    )
    shape, dtype = (frames, height, width, channels - bool(flags & 4)), np.dtype(SAMPLE_DTYPES[kind])
    if method == 0:
        color = decode_lossless(sections["D"], shape, dtype)
    else:
        ranks = header.read_exp_golomb(frames * shape[3]) if flags & 8 else None
        real = (
            decode_rank(sections["D"], shape, ranks, bool(flags & 16))
            if ranks
            else decode_patch(sections["D"], shape)
        )
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        color = np.clip(real if dtype.kind == "f" else np.rint(real), limits.min, limits.max).astype(dtype)
    return (
        np.concatenate([color, decode_lossless(sections["A"], (*shape[:3], 1), dtype)], -1)
        if flags & 4
        else color
    )


def decode_lossless(reader, shape, dtype):
    (kind,) = reader.read_bytes(1)
    if kind == 2:
        return decode_webp(reader, shape).view(dtype)
    if kind == 3:
        planes = np.frombuffer(zstd.decompress(b"\x28\xb5\x2f\xfd" + reader.read_block().data), np.uint8)
        return np.frombuffer(planes.reshape(dtype.itemsize, -1).T.tobytes(), dtype).reshape(shape)
    frames, height, width, channels = shape
    depth = channels * dtype.itemsize
    rows, color_type = (
        (frames * height, [0, 4, 2, 6][depth - 1]) if depth <= 4 else (depth * frames * height, 0)
    )
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, rows, 8, color_type, 0, 0, 0),
        b"IDAT" + reader.data,
        b"IEND",
    )
    png = b"".join(struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    octets = np.asarray(Image.open(io.BytesIO(b"\x89PNG\r\n\x1a\n" + png)))
    octets = octets if depth <= 4 else octets.reshape(depth, -1).T
    words = np.frombuffer(octets.tobytes(), f">u{dtype.itemsize}").astype(f"u{dtype.itemsize}").reshape(shape)
    return (np.cumsum(words, -1, words.dtype) if kind else words).view(dtype)


def decode_webp(reader, shape):
    frames, height, width, channels = shape
    samples = np.zeros((frames * height, width, channels), np.uint8)
    for rows, columns in itertools.product(split_evenly(frames * height, 16383), split_evenly(width, 16383)):
        h, w, _ = samples[rows, columns].shape
        stream = b"\x2f" + struct.pack("<I", w - 1 + (h - 1) * 2**14 + 2**28) + reader.read_block().data
        chunk = b"WEBPVP8L" + struct.pack("<I", len(stream)) + stream + bytes(len(stream) % 2)
        rgba = np.asarray(Image.open(io.BytesIO(b"RIFF" + struct.pack("<I", len(chunk)) + chunk)))
        samples[rows, columns] = rgba[..., [[2], [2, 3], [0, 1, 2], [0, 1, 2, 3]][channels - 1]]
    return samples.reshape(shape)


def build_frequency_table(tail, scale):
    t_, s = (-16, -8, -4, 0, 4, 8, 16, 32, 64)[tail], (3 + scale % 3) * 2 ** (scale // 3)
    mass, table = 8160 * 65536, []
    for t in range(31):
        odds = (s + 8 * max(t_, 0) * t) * 64 // (64 + max(-t_, 0) * t)
        tail_mass = mass * odds // (odds + 512)
        table.append(1 + (mass + 32768) // 65536 - (tail_mass + 32768) // 65536)
        mass = tail_mass
    return [*table, 1 + (mass + 32768) // 65536]


def read_tokens(chunk, lists):
    """Return the tokens of `lists`, each a (count, tail, scale), and a reader of the raw bytes."""
    lanes = chunk.read_varint()
    widths = [16 + e for e in chunk.read_bit_fields([4] * lanes)]
    states = [2**w + m for w, m in zip(widths, chunk.read_bit_fields(widths), strict=True)]
    tokens = []
    for count, tail, scale in lists:
        f = build_frequency_table(tail, scale)
        c = list(itertools.accumulate(f, initial=0))
        for _ in range(count):
            x = states[len(tokens) % lanes]
            t = next(t for t in range(32) if x % 8192 < c[t + 1])
            x = f[t] * (x // 8192) + x % 8192 - c[t]
            states[len(tokens) % lanes] = (
                x if x >= 65536 else 65536 * x + int.from_bytes(chunk.read_bytes(2), "little")
            )
            tokens.append(t)
    return tokens, ReferenceReader(b"".join(struct.pack("<H", x - 65536) for x in states) + chunk.data)


def read_queues(chunk):
    lengths = np.cumsum(chunk.read_signed_exp_golomb(64)).tolist()
    counts = [
        2**n // 2 + m
        for n, m in zip(lengths, chunk.read_bit_fields([max(n - 1, 0) for n in lengths]), strict=True)
    ]
    sizes = [count for count in counts if count] * 2
    tails, scales, shifts = np.cumsum(
        chunk.read_signed_exp_golomb(3 * len(sizes)).reshape(3, -1), axis=1
    ).tolist()
    tokens, raw = read_tokens(chunk, zip(sizes, tails, scales, strict=True))
    extras = iter(raw.read_exp_golomb(tokens.count(31)))
    widths = np.repeat(shifts, sizes).tolist()
    lows = raw.read_bit_fields(widths)
    values = [
        ((t + next(extras) if t == 31 else t) << w) + m for t, w, m in zip(tokens, widths, lows, strict=True)
    ]
    total = sum(counts)
    nonzeros = zip(values[:total], values[total:], raw.read_bit_fields([1] * total), strict=True)
    queues = [[] for _ in counts]
    for queue, count in zip(queues, counts, strict=True):
        for run, magnitude, negative in itertools.islice(nonzeros, count):
            queue += [0] * run + [(magnitude + 1) * (-1) ** negative]
    return [itertools.chain(queue, itertools.repeat(0)) for queue in queues]


class BatchReader:
    def __init__(self, reader):
        self.reader, self.remaining_count = reader, 0

    def read_batch(self, classes):
        classes = np.asarray(classes)
        if classes.size and not self.remaining_count:
            self.remaining_count = self.reader.read_varint()
            self.queues = read_queues(self.reader.read_block())
        self.remaining_count -= classes.size
        return np.array([next(self.queues[c]) for c in classes.flat], np.int64).reshape(classes.shape)


def compute_bit_lengths(values):
    return np.frexp(values)[1]


def build_dct_matrix(n):
    k, i = np.ogrid[:n, :n]
    return np.sqrt((2 - (k == 0)) / n) * np.cos(np.pi * k * (i + 0.5) / n)


def decode_rank(reader, shape, ranks, centered):
    frames, height, width, bands = shape
    counts = np.array(ranks) + centered
    exponents = np.split(np.cumsum(reader.read_signed_exp_golomb(counts.sum())), np.cumsum(counts))
    chunks, channels = BatchReader(reader), np.zeros((len(ranks), height, width))
    running, last = np.zeros((2, len(ranks), height + width), np.int64)
    for k in range(counts.max()):
        active = np.flatnonzero(counts > k)
        if k == 0:
            classes = [np.minimum(40 + compute_bit_lengths(np.r_[:height, :width]), 63)] * len(active)
        else:
            running += (16 * np.minimum(abs(last), 16384) - running) // min(k, 4)
            expected = np.convolve(running[active].ravel(), [1, 2, 3, 4, 4, 4, 3, 2, 1])[4:-4]
            classes = compute_bit_lengths((expected // 16 + 1) ** 2).reshape(len(active), -1)
        last[active] = chunks.read_batch(classes)
        for c in active:
            term = np.outer(
                build_dct_matrix(height).T @ last[c, :height], build_dct_matrix(width).T @ last[c, height:]
            )
            channels[c] += 2 ** (exponents[c][k] / 2) * (term.mean(axis=0) if centered and k == 0 else term)
    return np.moveaxis(channels.reshape(frames, bands, height, width), 1, -1)


def split_evenly(n, max_length):
    p = -(-n // max_length)
    return [slice(n * i // p, n * (i + 1) // p) for i in range(p)]


def decode_patch(reader, shape):
    counts, chunks = reader.read_block(), BatchReader(reader)
    step, flags = 2 ** (counts.read_varint() / 1024 - 1000), counts.read_varint()
    image = np.zeros(shape)
    samples = image.swapaxes(1, 2) if flags & 8 else image
    _, height, width, _ = samples.shape
    for group, p in iter_groups(counts, samples, flags):
        leading = len(group) if flags & 4 else 1
        group = np.moveaxis(group, -1, 1)
        n, h, w = group.shape[0] * group.shape[1], -(-height // 8), -(-width // 8)
        channels = read_group(counts, chunks, n, (p, h, w), leading, flags)
        group[...] = step * channels[:, :height, :width].reshape(group.shape)
    return to_srgb(image) if flags & 4 else image


def iter_groups(counts, samples, flags):
    """Yield each group's view of `samples`, and its plane count."""
    frames, height, width, bands = samples.shape
    if flags & 4:
        while len(samples):
            p = counts.read_varint()
            yield samples[: p // bands], p
            samples = samples[p // bands :]
        return
    max_length = max(min(256, height * width // 16, 2**18 // width), 16)
    for frame_span, band_span in itertools.product(
        split_evenly(frames, max(max_length // bands, 1)), split_evenly(bands, max_length)
    ):
        yield samples[frame_span, ..., band_span], counts.read_varint()


def to_srgb(responses):
    light = responses**3 - 0.003793
    if light.shape[-1] == 3:
        light = (
            light
            @ np.linalg.inv([[0.3, 0.622, 0.078], [0.23, 0.692, 0.078], [0.243423, 0.204767, 0.55181]]).T
        )
    return 255 * np.minimum(12.92 * light, 1.055 * np.maximum(light, 0.0031308) ** (1 / 2.4) - 0.055)


def read_group(counts, chunks, n, grid, leading, flags):
    p, h, w = grid
    precisions = np.array([counts.read_varint() for _ in range(p)])
    filtered = counts.read_varint()
    means = np.cumsum(chunks.read_batch([31] * n))
    vectors = chunks.read_batch(np.full((p, n), 32)) / 2.0 ** precisions[:, None]
    cayley = itertools.repeat(0) if flags & 2 else iter(chunks.read_batch([33] * 1288))
    bases = {(axis, side): build_basis(side, 8, cayley) for axis in (0, 1) for side in (8, 16, 32)}
    weights = chunks.read_batch(np.full((6, 2, 3), 34)) if filtered else None
    strips = [
        slice(4 * run.start, 4 * run.stop)
        for run in split_evenly(-(-h // 4), max(STRIP_CELLS // (4 * p * w), 1))
    ]
    planes, arrays = read_layer(counts, chunks, (leading, h, w), strips, bases, None, flags)
    if filtered:
        planes[0] = apply_restoration_filter(planes[0], weights)
    if p > leading:
        planes = np.concatenate(
            [planes, read_layer(counts, chunks, (p - leading, h, w), strips, bases, arrays, flags)[0]]
        )
    return means[:, None, None] / 32768 + np.tensordot(vectors.T, planes, 1)


def read_shapes(chunks, h, w, layer):
    """Return the shape (a, b), in cells, of the patch that contains each cell."""
    squares = chunks.read_batch(np.full((-(-h // 4), -(-w // 4)), 36 + layer))
    split = np.argwhere(np.kron(squares == 3, np.ones((2, 2))))
    quarters = dict(zip(map(tuple, split), chunks.read_batch([38 + layer] * len(split)), strict=True))
    square_shapes = {-2: (4, 1), -1: (4, 2), 0: (4, 4), 1: (2, 4), 2: (1, 4)}
    quarter_shapes = {-1: (2, 1), 0: (2, 2), 1: (1, 2), 2: (1, 1)}
    return {
        (y, x): square_shapes.get(squares[y // 4, x // 4]) or quarter_shapes[quarters[y // 2, x // 2]]
        for y, x in np.ndindex(h, w)
    }


def read_layer(counts, chunks, grid, strips, bases, first_arrays, flags):
    p, h, w = grid
    layer, arrays = int(first_arrays is not None), []
    shapes = read_shapes(chunks, h, w, layer)
    knots = np.cumsum(chunks.read_batch(np.full((p, 7), 40)), axis=1) / 16 if flags & 4 else np.zeros((p, 7))
    maskings = [read_masking(chunks, shapes, h, w, layer) if flags & 4 else np.zeros((h, w))]
    sizes = [(h, w)]
    while max(sizes[0]) > 8:
        sizes.insert(0, (-(-sizes[0][0] // 4), -(-sizes[0][1] // 4)))
        maskings.insert(0, downsample_masking(maskings[0]))
    means = np.cumsum(chunks.read_batch(np.full((p, *sizes[0]), 35)), axis=-1) * 2 ** knots[:, :1, None]
    activity = np.zeros(means.shape, int)

    def read_array(side, activity):
        arrays.append(
            read_coefficients(
                counts, chunks, side, activity, first_arrays[len(arrays)][:, :1] if layer else None
            )
        )
        return arrays[-1]

    coarse_bases = dict.fromkeys([(0, 4), (1, 4)], build_basis(4, 4, itertools.repeat(0)))
    for level, (rows, columns) in enumerate(sizes[1:]):
        coefficients = read_array(4, activity)
        ones = dict.fromkeys(np.ndindex(means.shape[1:]), (1, 1))
        steps = compute_steps(knots, maskings[level], 4, 8 * 4 ** (len(sizes) - 1 - level))
        means = synthesize_planes(means, coefficients * steps, 4, ones, coarse_bases)[:, :rows, :columns]
        activity = np.kron(abs(coefficients[2:]).sum(axis=0), np.ones((4, 4), int))[:, :rows, :columns]
    coefficients = np.concatenate([read_array(8, activity[:, strip]) for strip in strips], axis=2)
    planes = synthesize_planes(
        means, coefficients * compute_steps(knots, maskings[-1], 8, 8), 8, shapes, bases
    )
    if flags & 4 and not layer:
        planes[0] = apply_deringing(planes[0], maskings[-1])
    return planes, arrays


def apply_deringing(plane, masking):
    limit = 1.5 * (np.kron(np.maximum(masking, 0), np.ones((8, 8))) + 1 / 8)
    padded, filtered = np.pad(plane, 2, "edge"), plane.copy()
    for axis in 0, 1:
        d = np.roll(padded, -1, axis) - padded
        mean = sum_neighborhood(d[None, None] ** 2)[0, 0, 2:-2, 2:-2] / 9
        flow = d[2:-2, 2:-2] / 8 * np.maximum(1 - mean / limit**2, 0)
        filtered += flow - np.roll(flow, 1, axis)  # the last row or column has no flow
    return filtered


def read_masking(chunks, shapes, h, w, layer):
    origins = [(y, x) for (y, x), (a, b) in shapes.items() if y % a == 0 == x % b]
    origins.sort(key=lambda cell: (cell[0] // 4, cell[1] // 4, cell))
    masking = np.zeros((h, w))
    for (y, x), value in zip(origins, np.cumsum(chunks.read_batch([41 + layer] * len(origins))), strict=True):
        a, b = shapes[y, x]
        masking[y : y + a, x : x + b] = value / 3
    return masking


def downsample_masking(masking):
    padded = np.pad(masking, [(0, -n % 4) for n in masking.shape], "edge")
    return -np.log2((4**-padded).reshape(len(padded) // 4, 4, -1, 4).mean(axis=(1, 3))) / 2


def compute_steps(knots, masking, side, pixels):
    knot_octaves = np.log2([1 / 128, 1 / 48, 1 / 24, 1 / 12, 1 / 6, 1 / 3, 3 / 5])
    steps = []
    for u, v in list_component_order(side)[1:]:
        octave = np.log2(np.hypot(u + 0.25, v + 0.25) / (2 * pixels))
        power = np.interp(octave, knot_octaves, [1, 1, 1, 1, 0.85, 0.7, 0.7])
        steps.append([2 ** (np.interp(octave, knot_octaves, row) + power * masking) for row in knots])
    return np.array(steps)


CONTEXT_WEIGHTS = {
    (8, 0, 0): [[33, 1, 0, 0, 0], [7, 0, 118, 0, 0], [6, 0, 216, 0, 5]],
    (8, 0, 1): [[302, 40, 0, 0, 0], [363, 12, 56, 0, 0], [306, 8, 99, 0, 0]],
    (8, 1, 0): [[11, 0, 0, 48, 0], [2, 0, 82, 11, 0], [2, 0, 166, 22, 0]],
    (8, 1, 1): [[158, 22, 0, 0, 0], [197, 1, 36, 0, 0], [159, 1, 96, 0, 0]],
    (4, 0, 0): [[4, 1, 0, 0, 9739], [3, 0, 258, 0, 40]],
    (4, 0, 1): [[350, 33, 0, 0, 0], [290, 4, 129, 0, 0]],
    (4, 1, 0): [[6, 0, 0, 174, 0], [1, 0, 214, 36, 0]],
    (4, 1, 1): [[329, 18, 0, 13, 0], [272, 1, 115, 7, 0]],
}


def list_component_order(side):
    return sorted(np.ndindex(side, side), key=lambda uv: (sum(uv), uv[0]))


def normalize_weights(weights):
    total = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    return (64 * weights + total // 2) // total


def sum_neighborhood(values):
    h, w = values.shape[-2:]
    padded = np.pad(values, [(0, 0), (0, 0), (1, 1), (1, 1)])
    return sum(padded[..., y : y + h, x : x + w] for y, x in np.ndindex(3, 3))


def read_coefficients(counts, chunks, side, activity, first):
    count, points = counts.read_varint(), np.array(list_component_order(side)[1:])
    starts = (0, 2, 5, 9, 14, 20, 27, 35, 42, 53) if side == 8 else (0, 2, 5, 9)
    bands = np.digitize(range(len(points)), starts) - 1
    proximity = 10000 // np.maximum(np.square(points[:, None] - points).sum(axis=-1), 1) ** 2
    earlier, nearby = (
        normalize_weights(proximity * (bands < bands[:, None])),
        normalize_weights(proximity + 3 * np.diag(proximity.diagonal())),
    )
    y, x = np.indices(activity.shape[1:])
    passes = np.where((y + x) % 2, 2, y % 2) if side == 8 else (y + x) % 2
    coefficients = np.zeros((len(points), *activity.shape), np.int64)
    for band in np.unique(bands[:count]):
        ks = np.flatnonzero(bands[:count] == band)
        earlier_sum = np.tensordot(earlier[ks], abs(coefficients), 1) if band else 64 * activity[None]
        first_layer_sum = 0 if first is None else np.tensordot(nearby[ks], abs(first), 1)
        for pass_index, (a, b, c, d, e) in enumerate(CONTEXT_WEIGHTS[side, first is not None, band > 0]):
            expected = (
                a * earlier_sum
                + b * sum_neighborhood(earlier_sum)
                + 64 * c * sum_neighborhood(abs(coefficients[ks]))
                + d * first_layer_sum
                + 64 * e
            )
            z = np.minimum(expected + 512, 2**24)[..., passes == pass_index]
            classes = 2 * (compute_bit_lengths(z) - 10) + (z >> compute_bit_lengths(z) - 2 & 1)
            coefficients[ks[0] : ks[-1] + 1, :, passes == pass_index] = chunks.read_batch(classes)
    return coefficients


def build_lapping_matrix(side):
    g = side // 2
    i = np.arange(g) + 0.5
    q = np.sqrt(2 / g) * np.cos(np.pi * np.outer(i, i) / g)
    delta = np.hstack([np.eye(g), -np.eye(g)[::-1]]) / np.sqrt(2)
    return np.linalg.inv(
        np.eye(side)
        + delta.T @ (build_dct_matrix(g).T @ np.diag([1.25] + [1] * (g - 1)) @ q - np.eye(g)) @ delta
    )


def build_basis(n, side, cayley):
    t = np.zeros((n, n))
    t[np.triu_indices(n, 1)] = list(itertools.islice(cayley, n * (n - 1) // 2))
    s = (t - t.T) / 64
    vectors = np.linalg.inv(np.eye(n) + s) @ (np.eye(n) - s) @ build_dct_matrix(n)
    lapped = np.pad(vectors, [(0, 0), (side // 2, side // 2)])
    lapped[:, :side] = lapped[:, :side] @ build_lapping_matrix(side).T
    lapped[:, -side:] = lapped[:, -side:] @ build_lapping_matrix(side).T
    return vectors / np.linalg.norm(lapped, axis=1, keepdims=True) / (17 / 16 if side == 4 else 1)


def synthesize_planes(means, coefficients, side, shapes, bases):
    p, h, w = means.shape
    cells = np.zeros((p, side, h, side, w))
    for (u, v), component in zip(list_component_order(side), [means, *coefficients], strict=True):
        cells[:, u, :, v] = component
    planes = np.zeros((p, h * side, w * side))
    for (y, x), (a, b) in shapes.items():
        if y % a == 0 == x % b:
            matrix = cells[:, :, y : y + a, :, x : x + b].reshape(p, side * a, side * b).copy()
            matrix[:, :a, :b] = build_dct_matrix(a) @ matrix[:, :a, :b] @ build_dct_matrix(b).T
            patch = bases[0, side * a].T @ matrix @ bases[1, side * b]
            planes[:, y * side : (y + a) * side, x * side : (x + b) * side] = patch
    g, lapping = side // 2, build_lapping_matrix(side)
    for (y, x), (_, b) in shapes.items():
        if x and x % b == 0:
            region = np.s_[:, y * side : (y + 1) * side, x * side - g : x * side + g]
            planes[region] = planes[region] @ lapping.T
    for (y, x), (a, _) in shapes.items():
        if y and y % a == 0:
            region = np.s_[:, y * side - g : y * side + g, x * side : (x + 1) * side]
            planes[region] = lapping @ planes[region]
    return planes


def apply_restoration_filter(plane, weights):
    height, width = plane.shape
    padded = np.pad(plane, 3, "edge")

    def get_shifted(row_offset, column_offset):
        return padded[3 + row_offset : 3 + row_offset + height, 3 + column_offset : 3 + column_offset + width]

    def sum_blocks(values):
        return np.kron(
            values.reshape(height // 4, 4, width // 4, 4)[:, 1:3].sum(axis=(1, 3)), np.ones((4, 4))
        )

    dx, dy = get_shifted(0, 1) - get_shifted(0, -1), get_shifted(1, 0) - get_shifted(-1, 0)
    total = sum_blocks(dx**2 + dy**2) + 1 / 8
    cos, sin = sum_blocks(dx**2 - dy**2) / total, 2 * sum_blocks(dx * dy) / total
    taps = {(0, 1): cos, (1, 0): -cos, (1, 1): sin, (1, -1): -sin, (0, 3): cos, (3, 0): -cos}
    filtered = plane.copy()
    for ((row_offset, column_offset), t), tap_weights in zip(taps.items(), weights, strict=True):
        unclipped, clipped = ((k[0] + k[1] * t + k[2] * t**2) / 256 for k in tap_weights)
        for d in (
            get_shifted(row_offset, column_offset) - plane,
            get_shifted(-row_offset, -column_offset) - plane,
        ):
            filtered += unclipped * d + clipped * np.clip(d, -0.25, 0.25)
    return filtered
