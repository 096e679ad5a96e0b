"""`StackWriter`: an `.isvd` stack that is written frame by frame, such as during an acquisition."""

import io
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np

from imgsvd.api.conversion import ImageLike, as_picture
from imgsvd.api.storage import ISVD_EXTENSION, override_fields
from imgsvd.codec.appender import StackAppender, check_appendable_target
from imgsvd.codec.target import Target
from imgsvd.image.layout import FRAME_AXES, Layout, parse_axes
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream, concatenate_blocks
from imgsvd.utils.arrays import Array
from imgsvd.utils.atomic import StrPath, check_local_path, open_atomic, prefix_errors
from imgsvd.utils.errors import ImgsvdError, warn

_TARGET_OPTIONS = {field.name for field in fields(Target)} - {"unit_values"}
_METADATA_OPTIONS = {field.name for field in fields(Metadata)} - {"dropped", "durations"}


class StackWriter:
    """Write an `.isvd` stack frame by frame, in bounded memory and without knowing the number of frames.

    `close()` or the end of a `with` block finishes the file, also after an exception. If the process is
    killed, `open(path, recover=True)` reads at least the frames that were appended before the last `flush()`.

    Parameters
    ----------
    path : path
    axes : str
        The axes of the stack. The first is T, Z or F, and a frame has the others.
    overwrite : bool
        Replace an existing file, at the time that the first frames are written.
    has_alpha, keep_exif, **options
        As in `write`, except for what needs the whole stack: `size`, the rank targets, `durations`,
        `error_unit="range"`, and `psnr` of more than 8 bits. `error_unit="noise"` measures the first frames.
        Metadata fields that are not given are those of the first frame.

    Examples
    --------
    >>> with imgsvd.StackWriter("live.isvd", axes="TYX", max_error=2, overwrite=True) as writer:
    ...     for index in range(5):
    ...         writer.append(np.full((16, 16), index, "u2"))
    ...         writer.flush()
    >>> imgsvd.read("live.isvd").shape
    (5, 16, 16)
    """

    def __init__(
        self,
        path: StrPath,
        *,
        axes: str,
        overwrite: bool = False,
        has_alpha: bool | None = None,
        keep_exif: bool = False,
        **options: Any,
    ) -> None:
        self._frames: list[Array] = []  # appended but not yet encoded, each as (F, H, W, C)
        self._unwritten = io.BytesIO()  # encoded but not yet written, so that a failed write can be resumed
        self._appender: StackAppender | None = None
        self._file: BinaryIO | None = None
        self._offset = 0  # of `_unwritten` in the file
        self._name, self._axes, self._has_alpha, self._is_closed = path, parse_axes(axes), has_alpha, False
        if self._axes[0] not in FRAME_AXES:
            raise ImgsvdError(f"axes must start with T, Z or F, the axis to append to, got {axes!r}")
        self._keep_exif = keep_exif
        if unknown := sorted(options.keys() - _TARGET_OPTIONS - _METADATA_OPTIONS):
            raise ImgsvdError(f"StackWriter has no option {unknown[0]}; omit it, or use imgsvd.write")
        self._target = Target(**{name: options.pop(name) for name in _TARGET_OPTIONS & options.keys()})
        self._metadata = Metadata(**options)
        check_appendable_target(self._target)
        with prefix_errors(path):
            check_local_path(path)
            self._path = Path(path).absolute()
            if self._path.suffix.lower() != ISVD_EXTENSION:
                raise ImgsvdError("StackWriter writes only .isvd files; end the name with .isvd")
            self._is_reserved = not (overwrite and self._path.is_file())
            if self._is_reserved:  # fail before the acquisition if the file cannot be created
                with open_atomic(self._path, overwrite=False):
                    pass

    def append(self, frame: ImageLike) -> None:
        """Append a copy of `frame`. After an error the frame is not appended, and the writer stays usable."""
        if self._is_closed:
            raise ImgsvdError(f"{self._name}: the StackWriter is closed; append frames before close()")
        with prefix_errors(self._name):
            picture = as_picture(frame, self._axes[1:])
            appender = self._appender = self._appender or self._create_appender(picture)
            layout = appender.header.layout
            if (picture.shape, picture.dtype) != (layout.shape[1:], layout.dtype):
                raise ImgsvdError(
                    f"frame must have the shape {layout.shape[1:]} and dtype {layout.dtype} of the first "
                    f"frame, got {picture.shape} and {picture.dtype}"
                )
        if len(self._frames) >= appender.buffer_length:
            self.flush()
        mask = picture.mask if picture.nodata in (None, appender.header.metadata.nodata) else picture.missing
        pixels = picture.pixels if mask is None else np.ma.array(picture.pixels, mask=mask)
        self._frames.append(picture.layout.to_frames(pixels).copy())

    def flush(self) -> None:
        """Encode and write the appended frames. After an error, such as a full disk, it can be repeated."""
        with prefix_errors(self._name):
            self._write_bytes()
            if self._appender and self._frames:
                self._appender.append_frames(concatenate_blocks(self._frames))
                self._frames = []
                self._write_bytes()

    def close(self) -> None:
        """Flush, and finish the file. After an error it can be repeated."""
        self.flush()
        was_closed, self._is_closed = self._is_closed, True
        if self._appender and self._file:
            if not was_closed:
                self._appender.write_directory()
                self.flush()
            self._file.close()
        elif not was_closed:
            if self._is_reserved:
                self._path.unlink(missing_ok=True)
            raise ImgsvdError(f"{self._name}: no frame was appended, so nothing is written")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, exception: Any, _: object) -> None:
        try:
            self.close()
        except ImgsvdError as error:
            if exception_type is None:
                raise
            exception.add_note(str(error))

    def __del__(self) -> None:
        if frames := getattr(self, "_frames", None):
            warn(f"{self._name}: {len(frames):,} frames are lost, because the StackWriter was not closed")
        if file := getattr(self, "_file", None):
            file.close()

    def _create_appender(self, first: Picture) -> StackAppender:
        layout = Layout((1, *first.shape), first.dtype, self._axes, first.has_alpha)
        metadata = replace(first.metadata, durations=None, exif=first.exif if self._keep_exif else None)
        stream = Stream.from_array(first.pixels[np.newaxis], layout, metadata)
        stream = override_fields(stream, self._metadata, self._has_alpha)
        return StackAppender(self._unwritten, stream, self._target)

    def _write_bytes(self) -> None:
        if not (data := self._unwritten.getvalue()):
            return
        if self._file is None:
            with open_atomic(self._path, overwrite=True) as file:
                file.write(data)
            self._file = io.FileIO(self._path, "a")
        while remainder := memoryview(data)[self._file.tell() - self._offset :]:
            self._file.write(remainder)
        self._offset += len(data)
        self._unwritten.seek(0)
        self._unwritten.truncate()
