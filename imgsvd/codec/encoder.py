"""The encoder's entry points: a `Picture` or a `Decomposition` to bytes, and a `Stream` to a file."""

import io
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, BinaryIO

from imgsvd.codec.chunk_encoder import (
    LOSSLESS_SIZE_RATIO,
    ChunkEncoder,
    EncodedChunk,
    encode_rank_chunk,
    estimate_rank_payload_size,
)
from imgsvd.codec.container.chunk import Chunk
from imgsvd.codec.container.header import Header, serialize_header
from imgsvd.codec.error_units import measure_error_unit
from imgsvd.codec.pipeline import choose_chunk_shape, encode_chunks
from imgsvd.codec.target import Target
from imgsvd.codec.writer import EncodingResult, compute_file_size, write_chunks
from imgsvd.image.layout import MAX_SAMPLES, check_sample_count
from imgsvd.image.metrics import ErrorStatistics, compute_peak
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.lowrank.decomposition import Decomposition, decompose_picture
from imgsvd.utils.errors import ImgsvdError


def encode(image: Picture | Decomposition, **options: Any) -> bytes:
    """Return the bytes of `encode_measured`."""
    return encode_measured(image, reports_psnr=False, **options).data


def encode_measured(
    image: Picture | Decomposition,
    *,
    keep_exif: bool = False,
    jpeg: bytes | None = None,
    reports_psnr: bool = True,
    **targets: Any,
) -> EncodingResult:
    """Encode `image` as `.isvd` bytes, and measure their quality. `targets` are the fields of `Target`."""
    target = Target(**targets)
    if isinstance(image, Decomposition):
        if keywords := target.to_keywords():
            raise ImgsvdError(
                f"a Decomposition accepts no target, got {keywords}; for a lower rank use .truncate(rank=...)"
            )
        return encode_factors(image, keep_exif=keep_exif)
    options = {
        "keep_exif": keep_exif,
        "max_samples": image.pixels.size,
        "jpeg": jpeg,
        "reports_psnr": reports_psnr,
    }
    return _write_to_bytes(write_stream, Stream.from_picture(image), target, **options)


def encode_factors(
    decomposition: Decomposition,
    rmse: float | None = None,
    *,
    keep_exif: bool = False,
    target: Target | None = None,
) -> EncodingResult:
    """Encode `decomposition` with the rank method.

    `rmse` is the error of `decomposition.to_picture()`, if the caller has measured it. `target` is recorded
    in the file as the requested target, and defaults to the largest rank.
    """
    header, peak = _build_factors_header(decomposition, target, keep_exif), compute_peak(decomposition.source)
    return _write_to_bytes(write_chunks, header, [encode_rank_chunk(decomposition, header, peak, rmse)], peak)


def estimate_factors_size(decomposition: Decomposition, rmse: float) -> int:
    """Estimate the size of `encode_factors`, without alpha and missing samples, in a third of its time."""
    header = _build_factors_header(decomposition, None, keep_exif=False)
    payload_size = estimate_rank_payload_size(decomposition, header, compute_peak(decomposition.source), rmse)
    empty_chunk = EncodedChunk(Chunk("rank", b""), ErrorStatistics(), "rank")
    return compute_file_size(header, empty_chunk) + payload_size


def write_stream(
    file: BinaryIO,
    stream: Stream,
    target: Target,
    *,
    keep_exif: bool = False,
    max_samples: int = MAX_SAMPLES,
    jpeg: bytes | None = None,
    reports_psnr: bool = True,
) -> EncodingResult:
    """Encode `stream` to `file` in bounded memory. Only the rank method and a size load all of it.

    `jpeg` is the file that `stream` was decoded from, which is recompressed if that is smaller.
    Without `reports_psnr`, the result's PSNR is not meaningful, which saves a pass over `stream`.
    """
    target, max_samples = target.resolve_default(stream), min(max_samples, stream.max_samples)
    if target.uses_rank_method:
        check_sample_count(stream.layout.shape, max_samples)
        factors = decompose_picture(stream.load(), **target.to_keywords())
        result = encode_factors(factors, keep_exif=keep_exif, target=target)
    else:
        target = measure_error_unit(stream, target)
        header = _build_header(stream, target, keep_exif)
        if jpeg is None or target.chunks is not None or stream.layout.frames_shape[0] > 1:
            return _write_samples(file, stream, header, target, max_samples, reports_psnr)
        result = _encode_jpeg(jpeg, stream, header, target, max_samples)
    file.write(result.data)
    return result._replace(data=b"")


def _write_samples(
    file: BinaryIO,
    stream: Stream,
    header: Header,
    target: Target,
    max_samples: int,
    reports_psnr: bool = True,
) -> EncodingResult:
    header = replace(header, chunk_shape=choose_chunk_shape(header, target, max_samples))
    header.check_chunk_samples(max_samples)
    peak = compute_peak(stream) if reports_psnr or target.psnr is not None else 1.0
    return write_chunks(file, header, encode_chunks(stream, header, target, peak), peak)


def _encode_jpeg(
    jpeg: bytes, stream: Stream, header: Header, target: Target, max_samples: int
) -> EncodingResult:
    """Return the lossless recompression of `jpeg`, unless another method meets `target` in fewer bytes."""
    from imgsvd.codec.jpeg import MIN_SIZE_RATIO, encode_payload, strip_metadata

    encode_samples = cache(partial(_write_to_bytes, _write_samples, stream, header, target, max_samples))
    max_size = target.size or math.inf
    if target.size is None and not target.is_lossless:
        max_size = len(encode_samples().data) * (LOSSLESS_SIZE_RATIO if target.quality else 1)
    encoder, bitstream = ChunkEncoder(stream.read_picture()), strip_metadata(jpeg)
    if MIN_SIZE_RATIO * len(bitstream) <= max_size and (payload := encode_payload(bitstream, encoder.color)):
        chunk = encoder.prefer_lossless(encoder.wrap_payload("jpeg", payload, encoder.color, 0))
        exact = _write_to_bytes(write_chunks, header, [chunk], compute_peak(stream))
        if len(exact.data) <= max_size:
            return exact
    return encode_samples()


def _write_to_bytes(write: Callable[..., EncodingResult], *arguments: Any, **options: Any) -> EncodingResult:
    """Call `write` with a file in memory and `arguments`, and return its result with the file's contents."""
    result = write(file := io.BytesIO(), *arguments, **options)
    return result._replace(data=file.getvalue())


def _build_header(stream: Stream, target: Target, keep_exif: bool) -> Header:
    metadata = replace(stream.metadata, exif=stream.metadata.exif if keep_exif else None)
    header = Header(layout=stream.layout, metadata=metadata, target=target)
    serialize_header(header)  # reject metadata that cannot be stored before any chunk is encoded
    return header


def _build_factors_header(decomposition: Decomposition, target: Target | None, keep_exif: bool) -> Header:
    ranks, centered, color_space = decomposition.ranks, decomposition.centered, decomposition.color_space
    is_uniform = color_space == "rgb" or min(ranks) == max(ranks)
    rank = max(ranks) if is_uniform else [max(ranks[channel::3]) for channel in range(3)]
    target = target or Target(rank=rank, center=centered, color_space=color_space)
    header = _build_header(Stream.from_picture(decomposition.source), target, keep_exif)
    return replace(header, ranks=ranks, centered=centered, color_space=color_space)
