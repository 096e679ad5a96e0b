"""A reference decoder of versions 2 and 3 that follows docs/format.md and shares no code with the package."""

import io
import itertools
import json
import math
import zlib
from types import SimpleNamespace

import imagecodecs
import numpy as np
from PIL import Image

from tests.codec import reference_stack
from tests.codec.reference_methods import (
    SAMPLE_DTYPES,
    ReferenceReader,
    decode_lossless,
    decode_patch,
    decode_rank,
)

MAGIC = b"\x89SVD"


def read_header(reader):
    _, kind, flags = reader.read_bytes(3)
    axes = reader.read_block().data.decode()
    lengths = {axis: reader.read_varint() for axis in axes}
    size = math.prod(lengths.get(axis, 1) for axis in "TZF"), lengths["Y"], lengths["X"]
    steps = [reader.read_varint() for _ in range(3)] if flags & 8 else size
    if flags & 16:
        reader.read_varint()
    reader.read_block()
    color_count = lengths.get("C", 1) - (flags & 1)
    ranks = reader.read_exp_golomb(size[0] * color_count) if flags & 2 else None
    sections = {}
    while reader.data:
        tag = reader.read_bytes(1)
        sections[tag] = reader.read_block().data
    nodata = json.loads(zlib.decompress(sections[b"j"])).get("nodata") if b"j" in sections else None
    fields = {"lengths": lengths, "size": size, "steps": steps, "ranks": ranks, "nodata": nodata}
    return SimpleNamespace(dtype=SAMPLE_DTYPES[kind], flags=flags, **fields)


def read_record(data, offset):
    """Return the kind and the body of the record at `offset`, and the offset of its end."""
    assert data[offset : offset + 5] == MAGIC + b"\3"
    stop = offset + 10 + int.from_bytes(data[offset + 5 : offset + 10], "little")
    content = data[offset + 10 : stop].replace(MAGIC + b"\0", MAGIC)
    assert zlib.crc32(content[:-4]).to_bytes(4, "little") == content[-4:]
    return content[0], ReferenceReader(content[5 if content[0] else 1 : -4]), stop


def split_version_3(data):
    """Return the header of the file `data`, the frame count of each group, and a reader of each chunk."""
    kind, body, offset = read_record(data, 0)
    if kind == 0:
        header = read_header(body.read_block())
        return header, [header.size[0]], [body]
    directory_offset = len(data) - 5 - int.from_bytes(data[-5:], "little")
    last_kind, directory, _ = read_record(data, directory_offset)
    assert (kind, last_kind) == (1, 3)
    header, chunks = read_header(directory.read_block()), []
    directory.read_block()
    frame_counts = directory.read_exp_golomb(directory.read_varint())
    tile_count = math.prod(-(-header.size[axis] // header.steps[axis]) for axis in (1, 2))
    for index, length in enumerate(directory.read_exp_golomb(len(frame_counts) * tile_count)):
        kind, body, stop = read_record(data, offset)
        assert (kind, stop - offset) == (2, length)
        assert read_header(body.read_block()).size[1:] == header.size[1:]
        group, tile = divmod(index, tile_count)
        assert [body.read_varint() for _ in range(3)] == [
            sum(frame_counts[:group]),
            frame_counts[group],
            tile,
        ]
        chunks.append(body)
        offset = stop
    assert offset == directory_offset
    return header, frame_counts, chunks


def split_version_2(data):
    tail = ReferenceReader(data[-5::-1])
    length, has_index = divmod(tail.read_varint(), 2)
    end = len(tail.data) - length
    assert zlib.crc32(data[end:-4], 2).to_bytes(4, "little") == data[-4:]
    directory = ReferenceReader(data[end : end + length])
    index = directory.read_block() if has_index else ReferenceReader(b"")
    header, chunks = read_header(directory), []
    counts = [-(-length // step) for length, step in zip(header.size, header.steps, strict=True)]
    starts = [*itertools.accumulate(index.read_exp_golomb(math.prod(counts) - 1), initial=5), end]
    for chunk_index, (start, stop) in enumerate(itertools.pairwise(starts)):
        assert zlib.crc32(data[start : stop - 4], chunk_index).to_bytes(4, "little") == data[stop - 4 : stop]
        chunks.append(ReferenceReader(data[start : stop - 4]))
    return header, [header.steps[0]] * counts[0], chunks


def decode_file(data):
    """Return the pixels of the file `data` in their stored axis order, as a masked array."""
    header, frame_counts, chunks = (split_version_3 if data[4] == 3 else split_version_2)(data)
    lengths, (_, height, width), (_, rows, columns) = header.lengths, header.size, header.steps
    frames = np.ma.zeros((*header.size, lengths.get("C", 1)), header.dtype)
    groups = itertools.pairwise(itertools.accumulate(frame_counts, initial=0))
    corners = itertools.product(groups, range(0, height, rows), range(0, width, columns))
    for ((first, stop), top, left), chunk in zip(corners, chunks, strict=True):
        box = np.s_[first:stop, top : top + rows, left : left + columns]
        frames[box] = decode_chunk(chunk, frames[box], header.ranks, header.flags, header.nodata)
    order = [axis for axis in lengths if axis in "TZF"] + [axis for axis in "YXC" if axis in lengths]
    return frames.reshape([lengths[axis] for axis in order]).transpose(
        [order.index(axis) for axis in lengths]
    )


def decode_chunk(reader, template, ranks, flags, nodata):
    (first,) = reader.read_bytes(1)
    alpha, exact, mask, limits = (reader.read_block() if first & flag else None for flag in (16, 32, 64, 128))
    method, dtype, shape = first & 15, template.dtype, (*template.shape[:3], template.shape[3] - bool(alpha))
    if method == 0:
        color = decode_lossless(reader, shape, dtype)
    elif method == 3:
        color = reference_stack.decode_stack(reader, shape, dtype)
    elif method == 4:
        color = decode_jpeg(reader).reshape(shape)
    elif method == 5:
        scales = np.frombuffer(reader.read_bytes(8 * shape[3]), "<f8")
        quotients = decode_chunk(reader, np.empty(shape), None, 0, None).data
        color = reference_stack.cast_to_dtype(np.nan_to_num(quotients * scales), dtype)
    else:
        values = (
            decode_rank(reader, shape, ranks, bool(flags & 4)) if method == 1 else decode_patch(reader, shape)
        )
        if method == 1 and flags & 64:
            luma, cb, cr = np.moveaxis(values, -1, 0)
            red, blue = luma + 1.402 * cr, luma + 1.772 * cb
            values = np.stack([red, (luma - 0.299 * red - 0.114 * blue) / 0.587, blue], axis=-1)
        color = reference_stack.cast_to_dtype(values, dtype)
    if method and limits:
        color = np.clip(color, *np.frombuffer(limits.data, dtype.newbyteorder("<")))
    if method and nodata is not None:
        color[color == dtype.type(nodata)] = get_next_value(dtype.type(nodata))
    if exact:
        is_exact = decode_mask(exact.read_block(), shape)
        color[is_exact] = np.frombuffer(zlib.decompress(exact.data), dtype.newbyteorder("<"))
    if alpha:
        color = np.concatenate([color, decode_lossless(alpha, (*shape[:3], 1), dtype)], -1)
    return np.ma.array(color, mask=decode_mask(mask, template.shape) if mask else False)


def decode_jpeg(reader):
    (orientation,) = reader.read_bytes(1)
    pixels = np.array(Image.open(io.BytesIO(imagecodecs.jpegxl_decode_jpeg(reader.data))))
    pixels = pixels.swapaxes(0, 1) if orientation & 1 else pixels
    return pixels[:: -1 if orientation & 2 else 1, :: -1 if orientation & 4 else 1]


def decode_mask(reader, shape):
    bits = np.unpackbits(np.frombuffer(zlib.decompress(reader.data), np.uint8), bitorder="little")
    return bits[: math.prod(shape)].reshape(shape).cumsum(axis=1) % 2 == 1


def get_next_value(value):
    if value.dtype.kind == "f":
        return np.nextafter(value, -np.inf if value == np.finfo(value.dtype).max else np.inf)
    return value - 1 if value == np.iinfo(value.dtype).max else value + 1
