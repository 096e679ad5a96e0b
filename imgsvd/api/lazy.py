"""`open` and `LazyPicture`: a file as an array whose slices are decoded on demand."""

import math
import os
import uuid
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from io import TextIOBase
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from imgsvd import codec, io
from imgsvd.image.indexing import read_indexed
from imgsvd.image.layout import MAX_SAMPLES, Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.selection import SelectionReader, make_selection_reader
from imgsvd.image.stream import Stream
from imgsvd.io.input_file import FileVersion, InputFile
from imgsvd.io.reading import find_format
from imgsvd.utils.arrays import Array
from imgsvd.utils.atomic import check_local_path, prefix_errors
from imgsvd.utils.errors import ImgsvdError


class _Reader(NamedTuple):
    stream: Stream
    read_selection: SelectionReader
    chunk_shape: tuple[int, ...]  # in frames, rows and columns
    lost_ranges: list[range]
    version: FileVersion | None  # None for a file object


class LazyPicture(Metadata):
    """A file as a read-only array with NumPy's indexing; `open` returns one.

    It has `shape`, `dtype`, `ndim` and `size`, and `axes`, `is_stack`, `has_alpha` and every metadata field
    of `Picture`. Reading these decodes no samples. `chunks` is the shape of the units that are decoded.
    `close()` or the end of a `with` block closes the file, unless the caller opened it.
    """

    def __init__(
        self, source: io.PathOrFile, version: FileVersion | None = None, recover: bool = False
    ) -> None:
        self._resources, self._name, self._recover = ExitStack(), io.get_file_name(source), recover
        self.close = weakref.finalize(self, self._resources.close)
        reader = _open_reader(source, version, recover, self._resources)
        # By process ID: a forked process would share the file offset, and has none of a decoder's threads.
        self._readers = {os.getpid(): reader}
        self._path, self._version, self._token = Path(self._name).absolute(), reader.version, uuid.uuid4().hex
        layout, self.metadata = reader.stream.layout, reader.stream.metadata
        super().__init__(**self.metadata.get_set_fields())
        self.shape, self.dtype, self.axes = layout.shape, layout.dtype, layout.axes
        self.is_stack, self.has_alpha = bool(layout.frame_axes), layout.has_alpha
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.chunks, self._lost_ranges = _expand_chunk_shape(reader.chunk_shape, layout), reader.lost_ranges

    @cached_property
    def lost_frames(self) -> list[int]:
        """The indices of the frames in damaged chunks, with T and Z merged. It is empty without `recover`."""
        return list(chain.from_iterable(self._lost_ranges))

    @property
    def stream(self) -> Stream:
        return self._get_reader().stream

    def _get_reader(self) -> _Reader:
        if not self.close.alive:
            raise ImgsvdError(f"{self._name}: the file is closed; open it again")
        if (process_id := os.getpid()) not in self._readers:
            self._readers[process_id] = _open_reader(*self._get_open_arguments(), self._resources)
        return self._readers[process_id]

    def _get_open_arguments(self) -> tuple[Path, FileVersion, bool]:
        if self._version is None:
            raise ImgsvdError(f"{self._name}: another process cannot use a file object; open a path instead")
        return self._path, self._version, self._recover

    def __getitem__(self, key: Any) -> Any:
        return read_indexed(self._get_reader().read_selection, self.stream.layout, key)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("copy=False is impossible, because the samples are in a file; use np.asarray")
        return np.asarray(self[...], dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"LazyPicture(<{self.dtype} {self.shape}>, axes='{self.axes}')"

    def __reduce__(self) -> tuple[type, tuple[Path, FileVersion, bool]]:
        """Pickle no samples, so that another process opens the same version of the file itself."""
        return LazyPicture, self._get_open_arguments()

    def __dask_tokenize__(self) -> tuple[object, ...]:
        return self._get_open_arguments() if self._version else (self._token,)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _open_reader(
    source: io.PathOrFile, version: FileVersion | None, recover: bool, resources: ExitStack
) -> _Reader:
    """Open `source` and add it to `resources`. If a `version` is given, the file must still have it."""
    prefix_name = partial(prefix_errors, io.get_file_name(source))

    @contextmanager
    def translate_errors() -> Iterator[None]:
        with prefix_name():
            if getattr(file, "closed", False):
                raise ImgsvdError("the file object is closed; keep it open while the array is in use")
            with detect_changes():
                yield

    with ExitStack() as opened:
        with prefix_name():
            file = _open_seekable_file(source, version, opened)
            file_format = find_format(file)
        input_file = file if isinstance(file, InputFile) else None
        # A recovered file may still be growing. Its checksums detect other changes.
        detect_changes = input_file.detect_changes if input_file and (version or not recover) else nullcontext
        version = input_file.version if input_file else None
        if file_format.name == "ISVD" if file_format else recover:
            decoder = codec.Decoder(file, recover=recover, guard=translate_errors)
            stream, grid = replace(decoder.stream, max_samples=MAX_SAMPLES), decoder.header.grid
            reader = _Reader(stream, decoder.read_selection, grid.chunk_shape, decoder.lost_ranges, version)
        else:
            stream = opened.enter_context(io.open_stream(file))
            chunk_shape = 1, *stream.layout.frames_shape[1:3]
            reader = _Reader(stream, make_selection_reader(stream), chunk_shape, [], version)
        resources.enter_context(opened.pop_all())
    return reader


def _open_seekable_file(source: io.PathOrFile, version: FileVersion | None, opened: ExitStack) -> BinaryIO:
    if isinstance(source, str | os.PathLike):
        check_local_path(source)
        return opened.enter_context(InputFile(source, version))
    if isinstance(source, TextIOBase) or getattr(source, "closed", False) or not source.seekable():
        raise ImgsvdError("source must be a path, or an open and seekable file with the mode 'rb'")
    position = source.tell()  # an earlier `open` or `write` leaves it within the data
    source.seek(0)
    source.seek(0 if source.read(len(codec.MAGIC)) == codec.MAGIC else position)
    return source


def _expand_chunk_shape(chunk_shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    """Return a chunk's length along each axis of `layout`. Its frames fill the fastest frame axis first."""
    frame_count, row_count, column_count = chunk_shape
    lengths = {"Y": row_count, "X": column_count}
    for axis in reversed(layout.frame_axes):
        lengths[axis] = max(min(frame_count, layout.get_length(axis)), 1)
        frame_count //= layout.get_length(axis)
    return tuple(lengths.get(axis, layout.get_length(axis)) for axis in layout.axes)


def open(source: io.PathOrFile, *, recover: bool = False) -> LazyPicture:
    """Open a file as an array whose slices are decoded on demand.

    A slice decodes only the chunks of an `.isvd` file that it intersects, and only the frames of a TIFF,
    `.npy` or video file.

    Parameters
    ----------
    source : path or binary file
        A file object, such as fsspec's, must be seekable and stay open. It is read from offset 0 if `.isvd`
        data starts there, and otherwise from its position.
    recover : bool
        Open a truncated, unfinished or damaged `.isvd` file, which reads all of it once. Frames keep their
        indices. `lost_frames` lists those in damaged chunks, and an unfinished file ends at its last intact
        frame. An `ImgsvdWarning` reports what is lost.

    Returns
    -------
    LazyPicture
        `dask.array.from_array` and every function that takes an image accept it.

    Examples
    --------
    >>> imgsvd.write("ramp.isvd", np.arange(6000).reshape(60, 10, 10), overwrite=True)
    >>> with imgsvd.open("ramp.isvd") as ramp:
    ...     ramp[10:13, 0, 0]
    array([1000, 1100, 1200])
    """
    return LazyPicture(source, recover=recover)
