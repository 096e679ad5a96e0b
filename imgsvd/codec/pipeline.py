"""The encoding of a stream: split it into chunks, encode them in parallel, and combine their statistics.

An RMSE target is allocated to the chunks by reverse water-filling: each chunk gets the error that a common
quantization step produces in it.

References
----------
T. M. Cover and J. A. Thomas (2006). Elements of Information Theory, 2nd edition, chapter 10. Wiley.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np

from imgsvd.codec import dct
from imgsvd.codec.channel_scaling import ScaledChunkEncoder
from imgsvd.codec.chunk_encoder import ChunkEncoder, EncodedChunk
from imgsvd.codec.constants import CELL_SIDE, MAX_STACK_SAMPLES
from imgsvd.codec.container import grid
from imgsvd.codec.container.header import Header
from imgsvd.codec.target import Target, is_8_bit_gray_or_color, is_for_viewing
from imgsvd.codec.writer import compute_file_size
from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.utils.arrays import FloatArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress
from imgsvd.utils.threads import limit_blas_threads, map_threaded

# The limits on a batch of chunks that are encoded in parallel. A chunk of a large stack needs up to 110 MB.
BATCH_CHUNKS, BATCH_SAMPLES = 8, 1 << 25
# In units of the RMSE. The common step is about 3.4 if all coefficients are significant, and otherwise more.
PROBE_STEPS = np.array([3, 5, 9, 20, 80])
MIN_RMSE = 1e-280  # the steps for a smaller RMSE, or for one above its reciprocal, overflow float64
UNIFORM_ERROR_FRACTION = 0.002  # of the squared error is allocated uniformly, so that no chunk's RMSE is 0


def choose_chunk_shape(header: Header, target: Target, max_samples: int) -> tuple[int, ...] | None:
    """Return the chunk shape (frames, rows, columns) for `target`, or None for a single chunk."""
    if target.size is not None:
        return None
    layout = header.layout
    if target.is_lossless:
        is_photograph = (
            target.effort == "normal" and layout.frames_shape[0] == 1 and is_8_bit_gray_or_color(layout)
        )
    else:
        is_photograph = target.quality is not None or _uses_patch_method(header, target)
    if target.chunks is not None:
        chunk_shape = grid.convert_chunks(target.chunks, layout)
        count = math.prod(chunk_shape) * layout.color_shape[3]
        if not is_photograph and count > MAX_STACK_SAMPLES:
            raise ImgsvdError(
                f"chunks may have at most {MAX_STACK_SAMPLES:,} samples, got {count:,} for {target.chunks}"
            )
        return chunk_shape
    if is_photograph:
        return grid.choose_photograph_chunk_shape(
            layout, max_samples, is_perceptual=target.quality is not None
        )
    return grid.choose_stack_chunk_shape(layout, max_samples, is_fast=target.effort == "fast")


def encode_chunks(stream: Stream, header: Header, target: Target, peak: float) -> Iterator[EncodedChunk]:
    """Encode each chunk of `stream` with the method for its layout and `target`. PSNR refers to `peak`."""
    target = target.to_absolute()
    if target.is_lossless or (not math.isfinite(peak) and target.size is None):
        return _map_chunks(stream, header, lambda encoder, _: encoder.encode_exactly())
    if (size := target.size) is not None:
        compute_size = partial(compute_file_size, header)
        return _map_chunks(stream, header, lambda encoder, _: encoder.encode_to_size(size, compute_size))
    if (quality := target.quality) is not None:
        return _map_chunks(stream, header, lambda encoder, _: encoder.encode_to_quality(quality))
    rmse, max_error = target.compute_max_rmse(peak), target.max_error or math.inf
    header = replace(header, target=replace(target, psnr=None, rmse=rmse)) if target.psnr else header
    if _uses_patch_method(header, target):
        rmses = _allocate_rmse(stream, header, rmse, _estimate_patch_errors)
        return _map_chunks(stream, header, lambda encoder, i: encoder.encode_to_rmse(float(rmses[i])))
    rmses = _allocate_rmse(stream, header, rmse, ChunkEncoder.estimate_errors)
    is_small = math.prod(header.shape) <= grid.SMALL_STACK_SAMPLES
    is_exhaustive = is_small and target.effort == "normal" and not _is_thin(header)
    return _map_chunks(
        stream, header, lambda encoder, i: encoder.encode_to_bounds(max_error, float(rmses[i]), is_exhaustive)
    )


def _uses_patch_method(header: Header, target: Target) -> bool:
    """Return whether `target` limits only the mean error, and the image is a still image or an animation."""
    frame_count, *_, channel_count = header.color_shape
    is_still = frame_count == 1 and channel_count <= MAX_COLOR_CHANNELS
    is_suitable = is_still or is_for_viewing(header.layout, header.metadata)
    is_plain = target.max_error is None and target.effort == "normal" and not target.to_absolute().unit_values
    return is_suitable and is_plain and not _is_thin(header)


def _is_thin(header: Header) -> bool:
    """Return whether a side is shorter than a cell, so that the patch method would mostly encode padding."""
    return min(header.frames_shape[1:3]) < CELL_SIDE


def _estimate_patch_errors(encoder: ChunkEncoder, steps: FloatArray) -> FloatArray:
    return np.array(dct.estimate_rmses(encoder.filled, steps) if encoder.is_measurable else 0 * steps)


def _allocate_rmse(
    stream: Stream,
    header: Header,
    rmse: float,
    estimate_errors: Callable[[ChunkEncoder, FloatArray], FloatArray],
) -> FloatArray:
    """Return each chunk's RMSE. With alpha all get `rmse`, since the visible chunks are not yet known."""
    if header.grid.chunk_count == 1 or not MIN_RMSE < rmse < 1 / MIN_RMSE or header.layout.has_alpha:
        return np.full(header.grid.chunk_count, rmse)

    def measure_chunk(encoder: ChunkEncoder, _: int) -> tuple[FloatArray, int]:
        return estimate_errors(encoder, rmse * PROBE_STEPS) / rmse, encoder.valid_count

    errors, counts = map(np.array, zip(*_map_chunks(stream, header, measure_chunk, "survey"), strict=True))
    squares, weights = np.square(errors), counts / max(counts.sum(), 1)  # (chunks, steps) and (chunks,)
    # Interpolate each chunk's squared error at the step where the weighted mean of the squares is 1.
    step_indices = np.arange(len(PROBE_STEPS))
    position = np.interp(1, np.maximum.accumulate(weights @ squares), step_indices)
    allocated = squares @ np.maximum(1 - np.abs(step_indices - position), 0) + UNIFORM_ERROR_FRACTION
    return rmse * np.asarray(np.sqrt(allocated / (weights @ allocated or 1)))


def _map_chunks[Result](
    stream: Stream, header: Header, function: Callable[[ChunkEncoder, int], Result], label: str = "chunks"
) -> Iterator[Result]:
    """Yield `function(encoder, index)` for each chunk in order, and report progress under `label`."""
    pictures = enumerate(_iter_chunk_pictures(stream, header))
    samples, target = header.chunk_samples, (header.target or Target()).to_absolute()
    tolerance = min(bound for bound in (target.max_error, target.rmse, math.inf) if bound is not None)

    def process_chunk(item: tuple[int, Picture]) -> Result:
        index, picture = item
        if target.unit_values is not None:
            return function(ScaledChunkEncoder(picture, target, tolerance), index)
        return function(ChunkEncoder(picture, target.effort, tolerance), index)

    batches = iter_row_blocks((header.grid.chunk_count, samples), min(BATCH_CHUNKS * samples, BATCH_SAMPLES))
    for batch in track_progress(list(batches), label):
        items = list(islice(pictures, batch.stop - batch.start))
        with limit_blas_threads():
            results = map_threaded(process_chunk, items, samples)
        del items
        yield from results


def _iter_chunk_pictures(stream: Stream, header: Header) -> Iterator[Picture]:
    """Yield the samples of each chunk in order, as copies so that only one slab is in memory at a time."""
    chunk_grid, layout = header.grid, header.layout
    for slab in chunk_grid.iter_slabs(layout.frames_shape[3] * layout.dtype.itemsize):
        samples = stream.read(*slab[:2])
        for index in chunk_grid.list_overlapping_chunks(slab):
            chunk = samples[grid.intersect_boxes(chunk_grid.get_box(index), slab)]
            chunk = chunk if chunk.shape == samples.shape else chunk.copy("K")
            yield Picture(chunk, is_stack=True, has_alpha=layout.has_alpha, nodata=header.metadata.nodata)
        del samples
