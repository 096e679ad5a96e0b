"""The lossless method, which also stores alpha: lossless WebP for 8-bit images, and PNG for all others.

With `effort="fast"` it is Zstandard. Only the compressed pixel data is stored. The WebP or PNG header is
rebuilt from the shape, so the two agree.
"""

import io
import itertools
import math
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from imgsvd.codec.constants import PNG, PNG_OF_DIFFERENCES, WEBP, WEBP_MAX_SIDE, ZSTD
from imgsvd.codec.entropy.huffman import compress_zstd, read_zstd
from imgsvd.codec.fields import PayloadReader, encode_block, make_corruption_error
from imgsvd.codec.target import Effort
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, IntArray, UInt8Array
from imgsvd.utils.blocks import split_evenly

# The Pillow mode and the PNG color type, by bytes per pixel.
PNG_MODES = {1: ("L", 0), 2: ("LA", 4), 3: ("RGB", 2), 4: ("RGBA", 6)}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_CHUNK_BYTES = 1 << 30  # a PNG chunk must be shorter than 2³¹ bytes
MAX_DEFLATE_RATIO = 1032  # the maximum compression ratio of deflate
WEBP_HEADER_BYTES = 25  # the RIFF header (12), the chunk header (8), and the VP8L signature and size (5)


class _EffortSettings(NamedTuple):
    deflate_level: int
    webp_level: int
    webp_method: int


MIN_EFFORT, LOW_EFFORT = _EffortSettings(2, 0, 0), _EffortSettings(6, 20, 1)
DEFAULT_EFFORT = _EffortSettings(6, 80, 4)  # Pillow's defaults


class _SizeProbe(NamedTuple):
    """A size estimate from runs of rows. A margin is the largest factor by which it was seen to be high."""

    run_length: int
    effort: _EffortSettings
    margin: float
    flat_margin: float  # larger, because drawings repeat content that is outside the sampled rows


# For a photograph, the coarse probe takes 1% of the time of lossy encoding, and is almost always sufficient.
COARSE_PROBE, FINE_PROBE = _SizeProbe(2, MIN_EFFORT, 3, 8), _SizeProbe(16, LOW_EFFORT, 1.5, 2.25)
# The full trial of a stack takes longer than the stack method, so its margin is small.
STACK_PROBE = _SizeProbe(4, LOW_EFFORT, 1.1, math.nan)
ROWS_PER_RUN, MIN_RUNS = 128, 4
SMALL_IMAGE_BYTES = 1 << 15  # encoded in a few milliseconds, which is more reliable than an estimate
SPREAD_ROWS, GOLDEN_RATIO = 16, (1 + 5**0.5) / 2  # golden-ratio sampling does not alias with lines of text
FLAT_FRACTION = 0.4  # an image is flat if a larger fraction of its pixels equal their left neighbor
# On a flat background, most nonzero differences exceed the threshold in text, but not in photographs.
HARD_EDGE_THRESHOLD, HARD_EDGE_FRACTION = 8, 0.5
ZSTD_RUNS, ZSTD_RUN_SAMPLES = 16, 512  # sampled for an estimate, which takes under 1% of the fastest encoding
ZSTD_MARGIN, MAX_ZSTD_RATIO = 1.2, 3  # of that estimate to the size with Zstandard, and to the size with PNG
COMPARED_COLUMNS = 256  # sufficient to detect duplicate rows


def encode_samples(samples: Array, effort: Effort = "normal") -> bytes:
    """Return the payload of `samples` (F, H, W, C)."""
    if effort == "fast":
        return _encode_zstd(samples)
    rows = samples.reshape(-1, *samples.shape[2:])
    if _is_webp_compatible(rows.shape, rows.dtype):
        return _encode_webp(rows, DEFAULT_EFFORT)
    sampled_rows = _sample_rows(rows, np.arange(len(rows)), COARSE_PROBE.run_length)
    best_kind = min(_list_png_kinds(rows), key=lambda kind: len(_encode_png(sampled_rows, MIN_EFFORT, kind)))
    return _encode_png(rows, DEFAULT_EFFORT, best_kind)


def might_fit(samples: Array, size: int, effort: Effort = "normal") -> bool:
    """Return False if sampled rows show that the payload of `samples` is much larger than `size` bytes."""
    if samples.nbytes <= SMALL_IMAGE_BYTES:
        return True
    is_stack = len(samples) > 1 or samples.shape[3] > 4
    if effort == "fast":  # short runs miss the repeated glyphs of a screenshot
        return (not is_stack and samples.itemsize == 1) or _estimate_zstd_size(samples) <= size * ZSTD_MARGIN
    if is_stack and samples.itemsize > 1 and _estimate_zstd_size(samples) > size * MAX_ZSTD_RATIO:
        return False
    rows = samples.reshape(-1, *samples.shape[2:])
    keys = rows[:, :: max(rows.shape[1] // COMPARED_COLUMNS, 1)].copy().reshape(len(rows), -1)
    unique_indices = np.sort(np.unique(keys.view(f"V{keys[0].nbytes}"), return_index=True)[1])
    fractions = np.arange(min(SPREAD_ROWS, len(unique_indices))) * GOLDEN_RATIO % 1
    spread_rows = rows[unique_indices[(fractions * len(unique_indices)).astype(int)]]
    is_flat = np.all(spread_rows == np.roll(spread_rows, 1, axis=1), axis=-1).mean() > FLAT_FRACTION
    if _is_webp_compatible(rows.shape, rows.dtype) and (
        (is_flat and _has_hard_edges(spread_rows)) or (len(samples) > 1 and _has_palette(spread_rows))
    ):
        return True  # sampling cannot show how often glyphs or frames repeat, and such images encode quickly
    if is_stack and not is_flat:
        return _estimate_size(rows, unique_indices, STACK_PROBE) <= size * STACK_PROBE.margin
    return all(
        _estimate_size(rows, unique_indices, probe) <= size * (probe.flat_margin if is_flat else probe.margin)
        for probe in (COARSE_PROBE, FINE_PROBE)
    )


def decode_samples(data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the samples of `shape` (F, H, W, C) and `dtype` in the payload `data`."""
    reader = PayloadReader(data)
    (kind,) = reader.read_bytes(1)
    rows_shape = (shape[0] * shape[1], *shape[2:])
    if kind == WEBP and _is_webp_compatible(shape, dtype):
        return _decode_webp(reader, rows_shape).view(dtype).reshape(shape)
    if kind == ZSTD:
        planes = read_zstd(reader, math.prod(shape) * dtype.itemsize).reshape(dtype.itemsize, -1)
        reader.check_exhausted()
        samples: Array = np.stack(list(planes), axis=-1).view(dtype.newbyteorder("<"))
        return samples.astype(dtype, copy=False).reshape(shape)
    if kind not in (PNG, PNG_OF_DIFFERENCES):
        raise make_corruption_error(f"lossless payload kind {kind} is not valid for {shape} {dtype} samples")
    words = _decode_png(reader.unread, rows_shape, dtype.itemsize)
    if kind == PNG_OF_DIFFERENCES:
        np.cumsum(words, axis=-1, dtype=words.dtype, out=words)
    return words.view(dtype).reshape(shape)


def _encode_zstd(samples: Array) -> bytes:
    """Encode the first byte of all `samples`, then the second byte, and so on."""
    octets = np.ascontiguousarray(samples, samples.dtype.newbyteorder("<")).reshape(-1, 1).view(np.uint8)
    return bytes([ZSTD]) + compress_zstd(np.ascontiguousarray(octets.T), None)


def _estimate_zstd_size(samples: Array) -> float:
    """Estimate the size of `_encode_zstd` from a few runs of pixels."""
    pixel_count, channel_count = math.prod(samples.shape[:3]), samples.shape[3]
    run_length = max(min(ZSTD_RUN_SAMPLES // channel_count, pixel_count // ZSTD_RUNS), 1)
    starts = sample_indices(pixel_count - run_length + 1, ZSTD_RUNS)
    runs = samples[np.unravel_index(starts[:, np.newaxis] + np.arange(run_length), samples.shape[:3])]
    return len(_encode_zstd(runs)) * samples.size / runs.size


def _sample_rows(rows: Array, indices: IntArray, run_length: int) -> Array:
    """Return evenly spaced runs of `run_length` rows from `rows[indices]`."""
    run_count = max(len(indices) // ROWS_PER_RUN, MIN_RUNS)
    starts = (2 * np.arange(run_count) + 1) * len(indices) // (2 * run_count)
    positions = np.unique((starts[:, np.newaxis] + np.arange(run_length)) % len(indices))
    return np.asarray(rows[indices[positions]])


def _has_hard_edges(rows: Array) -> bool:
    """Return whether most nonzero differences along the 8-bit `rows` are large, as they are in text."""
    differences = np.abs(np.diff(rows.astype(np.int16), axis=1)).max(axis=-1)
    edge_count = np.count_nonzero(differences > HARD_EDGE_THRESHOLD)
    return bool(edge_count >= HARD_EDGE_FRACTION * np.count_nonzero(differences))


def _has_palette(rows: Array) -> bool:
    """Return whether `rows` (R, W, C) are in color and have at most 256 colors, like a GIF."""
    return rows.shape[-1] > 2 and len(np.unique(rows.copy().view(f"V{rows.shape[-1]}"))) <= 256


def _estimate_size(rows: Array, indices: IntArray, probe: _SizeProbe) -> float:
    """Estimate the payload size of `rows[indices]`. The first row includes the tables, so it counts once."""

    def measure_size(subset: Array) -> int:
        if _is_webp_compatible(subset.shape, subset.dtype):
            return len(_encode_webp(subset, probe.effort))
        return min(len(_encode_png(subset, probe.effort, kind)) for kind in _list_png_kinds(subset))

    sampled = _sample_rows(rows, indices, probe.run_length)
    first_size = measure_size(sampled[:1])
    if len(sampled) == 1:
        return first_size
    return first_size + (measure_size(sampled) - first_size) * (len(indices) - 1) / (len(sampled) - 1)


def _is_webp_compatible(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 1 and shape[-1] <= 4


def _split_webp_tiles(rows: UInt8Array) -> list[UInt8Array]:
    spans = (split_evenly(length, WEBP_MAX_SIDE) for length in rows.shape[:2])
    return [rows[tile] for tile in itertools.product(*spans)]


def _encode_webp(rows: Array, effort: _EffortSettings) -> bytes:
    """Encode the 8-bit `rows` (R, W, C). Gray is passed as three equal channels, which WebP stores as one."""
    from imagecodecs import webp_encode

    parts = [bytes([WEBP])]
    for tile in _split_webp_tiles(rows.view(np.uint8)):
        channels = range(tile.shape[-1])
        color = tile.take(channels if len(channels) > 2 else [0, 0, *channels], axis=-1)
        webp = webp_encode(color, effort.webp_level, lossless=True, method=effort.webp_method, numthreads=1)
        parts.append(encode_block(bytes(webp[WEBP_HEADER_BYTES:])))
    return b"".join(parts)


def _decode_webp(reader: PayloadReader, shape: tuple[int, ...]) -> UInt8Array:
    from imagecodecs import WebpError, webp_decode

    rows, has_alpha = np.empty(shape, np.uint8), shape[-1] % 2 == 0
    for tile in _split_webp_tiles(rows):
        height, width, channel_count = tile.shape
        header = struct.pack("<BI", 0x2F, width - 1 | height - 1 << 14 | has_alpha << 28)
        stream = header + reader.read_block()
        chunk = b"WEBPVP8L" + struct.pack("<I", len(stream)) + stream + bytes(len(stream) % 2)
        try:
            pixels = webp_decode(b"RIFF" + struct.pack("<I", len(chunk)) + chunk, hasalpha=has_alpha)
        except WebpError:
            raise make_corruption_error(f"the WebP data of a {tile.shape} tile is not valid") from None
        tile[...] = pixels[..., -channel_count:]
    reader.check_exhausted()
    return rows


def _list_png_kinds(rows: Array) -> list[int]:
    """Return the payload kinds that apply to `rows`. Channel differences need at least two channels."""
    return [PNG, PNG_OF_DIFFERENCES][: rows.shape[-1]]


def _encode_png(rows: Array, effort: _EffortSettings, kind: int) -> bytes:
    """Encode the bytes of `rows` (R, W, C) as PNG pixels, or as byte planes if a pixel has over 4 bytes."""
    from PIL import Image

    source = rows.view(f"u{rows.itemsize}")
    words = source.copy(order="C")
    if kind == PNG_OF_DIFFERENCES:
        words[..., 1:] -= source[..., :-1]
    octets = words.astype(words.dtype.newbyteorder(">"), copy=False).view(np.uint8)
    if octets.shape[-1] not in PNG_MODES:
        octets = np.ascontiguousarray(np.moveaxis(octets, -1, 0)).reshape(-1, rows.shape[1], 1)
    height, width, depth = octets.shape
    file = io.BytesIO()
    image = Image.frombytes(PNG_MODES[depth][0], (width, height), octets.data)
    image.save(file, "PNG", compress_level=effort.deflate_level)
    reader, parts = PayloadReader(file.getbuffer()[len(PNG_SIGNATURE) :]), [memoryview(bytes([kind]))]
    while reader.unread:
        length, chunk_type = reader.read_struct(">I4s")
        body = reader.read_bytes(length + 4)[:length]  # drop the checksum
        if chunk_type == b"IDAT":
            parts.append(body)
    return b"".join(parts)


def _decode_png(data: memoryview, shape: tuple[int, ...], itemsize: int) -> Array:
    """Return the rows of `shape` (R, W, C) in `data`, as unsigned integers of `itemsize` bytes."""
    from PIL.PngImagePlugin import PngImageFile

    if (byte_count := math.prod(shape) * itemsize) > len(data) * MAX_DEFLATE_RATIO:
        raise make_corruption_error(f"{len(data)} bytes of PNG data cannot expand to {byte_count} bytes")
    height, width, channel_count = shape
    pixel_bytes = channel_count * itemsize
    depth, plane_count = (pixel_bytes, 1) if pixel_bytes in PNG_MODES else (1, pixel_bytes)
    try:
        chunks = [
            b"IHDR" + struct.pack(">II5B", width, plane_count * height, 8, PNG_MODES[depth][1], 0, 0, 0),
            *(b"IDAT" + data[span] for span in split_evenly(len(data), PNG_CHUNK_BYTES)),
            b"IEND",
        ]
        framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
        with PngImageFile(io.BytesIO(PNG_SIGNATURE + b"".join(framed))) as image:
            octets = np.asarray(image)
    except OSError, SyntaxError, ValueError, OverflowError, struct.error:
        raise make_corruption_error(f"the PNG data of {shape} samples is not valid") from None
    if plane_count > 1:
        octets = octets.reshape(plane_count, -1).T
    words = np.ascontiguousarray(octets).reshape(-1).view(f">u{itemsize}")
    return words.astype(f"u{itemsize}").reshape(shape)
