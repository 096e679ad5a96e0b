"""The decoding of one chunk to samples, by the method that it names."""

import math
from typing import Any

import numpy as np

from imgsvd.codec import lossless
from imgsvd.codec.container.chunk import Chunk, clip_to_limits, decode_mask, restore_exact_samples
from imgsvd.codec.container.header import Header
from imgsvd.codec.fields import PayloadReader, make_corruption_error, require_valid
from imgsvd.image.layout import Layout, check_sample_count
from imgsvd.image.samples import avoid_nodata, cast_samples
from imgsvd.lowrank.rules import ImageRank
from imgsvd.utils.arrays import Array
from imgsvd.utils.memory import raise_mmap_threshold

PADDING_ALLOWANCE = 1 << 22  # padding samples that need too little memory to count against `max_samples`


def decode_chunk(
    chunk: Chunk, header: Header, box_shape: tuple[int, ...], rank: ImageRank | None, max_samples: int
) -> Array:
    """Return the samples (F, H, W, C) for `box_shape` (F, H, W), as a masked array if there is a mask."""
    has_all_channels = chunk.method == "lossless" and chunk.alpha is None
    if not has_all_channels and (has_alpha := header.layout.has_alpha) != (chunk.alpha is not None):
        raise make_corruption_error(f"a chunk's alpha flag contradicts the header's {has_alpha=}")
    shape = (*box_shape, (header.frames_shape if has_all_channels else header.color_shape)[3])
    samples = _decode_color(chunk, header, shape, rank, max_samples)
    if chunk.method != "lossless":
        samples = avoid_nodata(clip_to_limits(samples, chunk.limits), header.metadata.nodata)
    if chunk.exact is not None:
        samples = restore_exact_samples(samples, PayloadReader(chunk.exact))
    if chunk.alpha is not None:
        alpha = lossless.decode_samples(memoryview(chunk.alpha), (*box_shape, 1), header.dtype)
        samples = np.concatenate([samples, alpha], axis=-1)
    if chunk.mask is not None:
        samples = np.ma.array(samples, mask=decode_mask(chunk.mask, samples.shape))
    return samples


def decode_scaled_payload(data: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return the samples of `shape` (F, H, W, C) from the scale of each channel and a chunk of quotients."""
    reader = PayloadReader(data)
    scales, chunk = reader.read_array("<f8", shape[3]), Chunk.from_bytes(reader.unread)
    is_valid = chunk.method in ("lossless", "stack") and chunk.mask is None
    require_valid(is_valid, f"the quotients must be unmasked and lossless or a stack, got {chunk.method!r}")
    header = Header(layout=Layout(shape, np.dtype(np.float64), "FYXC", False))
    return restore_scaled_samples(
        decode_chunk(chunk, header, shape[:3], None, math.prod(shape)), scales, dtype
    )


def restore_scaled_samples(quotients: Array, scales: Array, dtype: np.dtype[Any]) -> Array:
    """Return `quotients` × `scales` as `dtype`. NaN, which marks a missing sample, becomes 0."""
    with np.errstate(all="ignore"):  # corrupt values may overflow, which only produces wrong pixels
        return cast_samples(np.nan_to_num(quotients * scales, copy=False), dtype)


def _decode_color(
    chunk: Chunk, header: Header, shape: tuple[int, ...], rank: ImageRank | None, max_samples: int
) -> Array:
    data = memoryview(chunk.color)
    raise_mmap_threshold()
    match chunk.method:
        case "lossless":
            return lossless.decode_samples(data, shape, header.dtype)
        case "patch":
            from imgsvd.codec import dct

            if (padded_count := dct.count_padded_samples(shape)) > 2 * max_samples + PADDING_ALLOWANCE:
                check_sample_count((padded_count,), max_samples)
            return dct.decode_payload(data, shape, header.dtype)
        case "jpeg":
            from imgsvd.codec import jpeg

            return jpeg.decode_payload(data, shape, header.dtype)
        case "scaled":
            return decode_scaled_payload(data, shape, header.dtype)
        case "stack":
            from imgsvd.codec import wavelet

            return wavelet.decode_payload(data, shape, header.dtype)
    from imgsvd.codec import rank_method

    require_valid(header.ranks, "a chunk has the method 'rank', but the header has no ranks")
    with np.errstate(all="ignore"):  # corrupt values may overflow, which only produces wrong pixels
        return rank_method.reconstruct_color(rank_method.decode_terms(data, header), header, rank)
