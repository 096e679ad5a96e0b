"""One module for each file format, and the types that they have in common.

Every format module has `scan_file(file, options)`. Most have `write_file(file, picture)`, which takes a
`Stream` if the registry sets `supports_streaming`. A module is imported when its format is first used.
"""

import errno
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from imgsvd.image.layout import MAX_SAMPLES, parse_axes
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.utils.errors import ImgsvdError

PNG_COMPRESSION_LEVEL = 1  # for zlib; with png.py's run-length strategy, higher levels give the same bytes
PNG_MAX_DIMENSION = 10**6  # libpng's limit


@dataclass(frozen=True)
class ReadOptions:
    """The validated keyword arguments of `read`."""

    axes: str | None = None
    max_samples: int = MAX_SAMPLES
    nodata: float | None = None
    alpha: bool | None = None
    gray: bool = False
    variable: str | None = None

    def __post_init__(self) -> None:
        if self.axes is not None:
            parse_axes(self.axes)
        if not isinstance(self.variable, str | None):
            raise ImgsvdError(f"variable must be the name of a netCDF variable, got {self.variable!r:.60}")
        limit: object = self.max_samples
        if not isinstance(limit, Real) or not self.max_samples >= 1:
            raise ImgsvdError(f"max_samples must be a number of at least 1, got {limit!r}")
        Metadata(nodata=self.nodata)


class ScanResult(NamedTuple):
    """The result of `scan_file`: the `shape` in the file's header, and a function that decodes the samples.

    A format with random access to its frames also provides `open_stream`. A format provides `check_complete`
    if neither `scan_file` nor `open_stream` detects a truncated file.
    """

    shape: tuple[int, ...]
    decode: Callable[[], Picture]
    open_stream: Callable[[], Stream] | None = None
    check_complete: Callable[[], object] | None = None

    @classmethod
    def from_stream(cls, shape: tuple[int, ...], open_stream: Callable[[], Stream]) -> ScanResult:
        return cls(shape, lambda: open_stream().load(), open_stream)


@contextmanager
def translate_decoder_errors(format_name: str) -> Iterator[None]:
    """Convert the exceptions that decoders raise on corrupt data, which have any type, to `ImgsvdError`."""
    try:
        with _suppress_unhandled_logs():
            yield
    except ImgsvdError, Warning:
        raise
    except MemoryError as error:
        raise ImgsvdError(f"not enough memory to read the {format_name} file; use a smaller image") from error
    except NotImplementedError as error:
        message = f"this {format_name} variant is not supported ({error}); convert it first"
        raise ImgsvdError(message) from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno and error.errno != errno.EINVAL:
            raise  # a real I/O error; EINVAL comes from seeking to a corrupt offset
        detail = " ".join(str(error).split()) or type(error).__name__
        message = f"the {format_name} file is truncated or damaged ({detail}); copy or export it again"
        raise ImgsvdError(message) from error


@contextmanager
def _suppress_unhandled_logs() -> Iterator[None]:
    """Keep Python from printing the decoders' log records. An application's handlers still receive them."""
    handler = logging.NullHandler()
    loggers = [logging.getLogger(name) for name in ("imagecodecs", "tifffile", "PIL")]
    for logger in loggers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
