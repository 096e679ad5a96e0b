"""The decoding of a file: the whole image, or a box of it."""

import io
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import batched, product
from typing import BinaryIO, NamedTuple

import numpy as np

from imgsvd.codec.chunk_cache import ChunkCache
from imgsvd.codec.chunk_decoder import decode_chunk
from imgsvd.codec.container.chunk import clip_to_limits, encode_limits
from imgsvd.codec.container.file import open_container
from imgsvd.codec.container.grid import SLAB_BYTES, get_box_shape
from imgsvd.codec.container.header import Header
from imgsvd.codec.container.records import ContainerFile
from imgsvd.codec.container.recovery import recover_container
from imgsvd.codec.fields import CorruptDataError
from imgsvd.image.layout import MAX_SAMPLES, check_sample_count
from imgsvd.image.picture import Picture
from imgsvd.image.samples import select_valid_samples
from imgsvd.image.selection import AxisIndices, Selection, select_samples, shift_indices
from imgsvd.image.stream import Stream
from imgsvd.lowrank.decomposition import decompose_picture
from imgsvd.lowrank.rules import ImageRank
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import RECOVER_OPTION, ImgsvdError
from imgsvd.utils.progress import track_progress
from imgsvd.utils.threads import limit_blas_threads, map_threaded

BATCH_CHUNKS = 1024  # listed at once, which bounds the memory for a selection of very many chunks


class _AxisPart(NamedTuple):
    """The selected indices along one axis that are in the chunks with one `coordinate`."""

    coordinate: int
    destination: slice  # in the result
    indices: AxisIndices  # in the chunk


def decode(data: bytes, *, rank: ImageRank | None = None, max_samples: int = MAX_SAMPLES) -> Picture:
    """Decode `.isvd` bytes to a `Picture`.

    Parameters
    ----------
    data : bytes
        The output of `encode`. For a file use `read`, or `open` to decode only a part of it.
    rank : int or sequence of int, optional
        The maximum rank of every channel, or of each. The data must have been encoded by rank.
    max_samples : int
        An image with more samples is rejected before it is decoded.

    Returns
    -------
    Picture

    Examples
    --------
    >>> imgsvd.decode(imgsvd.encode("samples/camera.png", rank=20), rank=5).shape
    (512, 512)
    """
    stream = Decoder(_wrap_bytes(data), rank=rank, max_samples=max_samples).stream
    check_sample_count(stream.layout.shape, max_samples)
    return stream.load()


def verify_bytes(data: bytes) -> Header:
    """Apply `verify_file` to the bytes `data`."""
    return verify_file(_wrap_bytes(data))


def read_header(file: BinaryIO) -> Header:
    """Return the header of `file` without reading a chunk. A truncated file is rejected."""
    return open_container(ContainerFile(file)).header


def verify_file(file: BinaryIO) -> Header:
    """Verify every checksum of `file` without decoding samples, and return its header."""
    header, read_chunk = open_container(ContainerFile(file))
    for index in track_progress(range(header.grid.chunk_count), "chunks"):
        with _locate_corruption(header, index):
            read_chunk(index)
    return header


class Decoder:
    """A thread-safe reader of `file`, which must stay open. `max_samples` applies to each chunk.

    With `recover`, `lost_ranges` has the frames in damaged chunks, and reading such a chunk is an error.
    Every access to `file` is in the context that `guard` returns.
    """

    def __init__(
        self,
        file: BinaryIO,
        *,
        rank: ImageRank | None = None,
        max_samples: int = MAX_SAMPLES,
        recover: bool = False,
        guard: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        with guard():
            data = ContainerFile(file)
            reader, self.lost_ranges = recover_container(data) if recover else (open_container(data), [])
        header, self._read_chunk = reader
        self.header = header
        if rank is not None and not header.ranks:
            raise ImgsvdError(f"rank={rank} requires a file encoded with rank or energy; omit rank")
        self._rank, self._guard = None if rank is None else header.limit_ranks(rank), guard
        self._max_samples, self._grid, self._is_recovered = max_samples, header.grid, recover
        slab_samples = SLAB_BYTES // header.dtype.itemsize
        slab_chunks, self._prefetch_count = max(slab_samples // header.chunk_samples, 1), 0
        if (cache_size := self._grid.tile_count) > 2 * slab_chunks:
            cache_size = min(self._grid.chunk_counts[2], slab_chunks)
            self._prefetch_count = 2 * slab_samples // math.prod(header.frames_shape[1:])
        self._cache = ChunkCache(self._decode_chunk, cache_size, slab_chunks)
        self._prefetched: tuple[int, Array] = 0, np.empty(0)  # the first index of whole frames, and those

    @property
    def stream(self) -> Stream:
        return Stream(self.header.layout, self.header.metadata, self._read_block, self.header.has_mask)

    def _read_block(self, frames: slice, rows: slice) -> Array:
        """Read ahead in a group that exceeds the cache, since any frame of it needs all of its chunks."""
        (_, *frame), (first, samples) = map(range, self.header.frames_shape), self._prefetched
        if not first <= frames.start < frames.stop <= first + len(samples):
            self._prefetched = first, samples = frames.start, np.empty(0)
            group = self._grid.get_span(0, self._grid.find_coordinate(0, first))
            if (stop := min(first + self._prefetch_count, group.stop)) <= frames.stop:
                return self.read_selection([range(first, frames.stop), frame[0][rows], *frame[1:]])
            self._prefetched = first, samples = first, self.read_selection([range(first, stop), *frame])
        return samples[frames.start - first : frames.stop - first, rows].copy()

    def read_selection(self, selection: Selection) -> Array:
        """Return the samples (F, H, W, C) of `selection`, as a masked array if a chunk has a mask."""
        shape = tuple(map(len, selection))
        try:
            with self._guard(), limit_blas_threads():
                is_whole_image = self._grid.chunk_count == 1 and shape == self.header.frames_shape
                return self._decode_chunk(0) if is_whole_image else self._assemble_selection(selection)
        except MemoryError:
            raise ImgsvdError(f"there is too little memory to decode {shape[:3]} pixels") from None

    def _assemble_selection(self, selection: Selection) -> Array:
        samples, chunk_masks = np.empty(tuple(map(len, selection)), self.header.dtype), []
        if not samples.size:
            return samples
        _, row_count, column_count = self._grid.chunk_counts

        def copy_chunk(parts: tuple[_AxisPart, ...]) -> None:
            (group, row, column), destination, indices = zip(*parts, strict=True)
            chunk = self._cache.get_chunk((group * row_count + row) * column_count + column)
            samples[destination] = selected = select_samples(chunk, [*indices, selection[3]])
            if isinstance(selected, np.ma.MaskedArray):
                chunk_masks.append((destination, selected.mask))

        chunks = product(*(self._split_indices(axis, selection[axis]) for axis in range(3)))
        for batch in batched(chunks, BATCH_CHUNKS, strict=False):
            map_threaded(copy_chunk, batch, self.header.chunk_samples)
        if not chunk_masks:
            return samples
        mask = np.zeros(samples.shape, bool)
        for destination, chunk_mask in chunk_masks:
            mask[destination] = chunk_mask
        return np.ma.array(samples, mask=mask)

    def _split_indices(self, axis: int, indices: AxisIndices) -> Iterator[_AxisPart]:
        """Split the sorted `indices` along `axis` at the borders of the chunks."""
        start = 0
        while start < len(indices):
            coordinate = self._grid.find_coordinate(axis, int(indices[start]))
            span = self._grid.get_span(axis, coordinate)
            stop = bisect_left(indices, span.stop, start)
            yield _AxisPart(coordinate, slice(start, stop), shift_indices(indices[start:stop], -span.start))
            start = stop

    def _decode_chunk(self, index: int) -> Array:
        header, box_shape = self.header, get_box_shape(self._grid.get_box(index))
        header.check_chunk_samples(self._max_samples)
        with _locate_corruption(header, index, self._is_recovered):
            chunk = self._read_chunk(index)
            samples = decode_chunk(chunk, header, box_shape, self._rank, self._max_samples)
        if chunk.method == "rank" or self._rank in (None, header.ranks):
            return samples
        # A rank target was stored losslessly, so the lower rank has to be computed.
        picture = Picture.from_frames(samples, header.layout, header.metadata)
        factors = decompose_picture(
            picture, rank=self._rank, center=header.centered, color_space=header.color_space
        )
        valid = select_valid_samples(picture.color, picture.missing_color)
        color = clip_to_limits(factors.to_picture().color, encode_limits(valid))
        return Stream.from_picture(picture.with_color(color)).read()


@contextmanager
def _locate_corruption(header: Header, index: int, is_recovered: bool = False) -> Iterator[None]:
    """Add the position of chunk `index` to a `CorruptDataError`."""
    try:
        yield
    except CorruptDataError as error:
        if header.grid.chunk_count == 1 and not is_recovered:
            raise
        frames, rows, columns = (f"{span.start}:{span.stop}" for span in header.grid.get_box(index))
        remedy = "read only frames that are not in lost_frames"
        raise ImgsvdError(
            f"chunk {index} (frames {frames}, rows {rows}, columns {columns}) is damaged ({error.reason}); "
            + (remedy if is_recovered else f"read the other chunks with {RECOVER_OPTION}")
        ) from None


def _wrap_bytes(data: bytes) -> BinaryIO:
    if not isinstance(data, bytes | bytearray | memoryview):
        raise ImgsvdError(f"data must be bytes, got {type(data).__name__}; for a file use imgsvd.read(path)")
    return io.BytesIO(data)
