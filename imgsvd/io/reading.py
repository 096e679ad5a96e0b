"""Reading: detect the format from the contents, check the size in the header, decode, and apply options."""

import io
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from imgsvd.image.layout import MAX_SAMPLES, MAX_STREAMED_SAMPLES, check_sample_count
from imgsvd.image.picture import Picture
from imgsvd.image.samples import avoid_nodata, cast_samples, find_missing
from imgsvd.image.stream import Stream, concatenate_blocks
from imgsvd.io.color import drop_mismatched_profile
from imgsvd.io.formats import ReadOptions, ScanResult, translate_decoder_errors
from imgsvd.io.input_file import InputFile
from imgsvd.io.registry import FORMATS, FileFormat
from imgsvd.io.samples import LUMA_WEIGHTS
from imgsvd.io.unsupported import describe_unsupported_directory, describe_unsupported_format
from imgsvd.utils.arrays import Array, get_mask
from imgsvd.utils.atomic import StrPath, check_local_path, prefix_errors
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.errors import RECOVER_OPTION, ImgsvdError

type PathOrFile = StrPath | BinaryIO

SIGNATURE_BYTES = 132  # enough to distinguish AVIF from HEIC, and DICOM from TIFF
DEFAULT_OPTIONS = ReadOptions()


class _ScannedFile(NamedTuple):
    scan: ScanResult
    translate_errors: Callable[[], AbstractContextManager[None]]  # to one-line errors with the file name


def read(
    path: PathOrFile,
    *,
    axes: str | None = None,
    max_samples: int = MAX_SAMPLES,
    nodata: float | None = None,
    alpha: bool | None = None,
    gray: bool = False,
    variable: str | None = None,
) -> Picture:
    """Read an image as gray, RGB or bands with straight alpha, at its bit depth, with orientation applied.

    Parameters
    ----------
    path : str, Path or binary file object
        The format is detected from the contents.
    axes : str, optional
        The axes of a `.npy` array, such as "hwc" or "TZYX". Other formats specify their axes.
    max_samples : int
        An image with more samples is rejected before it is decoded.
    nodata : number, optional
        The value that marks a missing sample. It overrides the value in the file.
    alpha : bool, optional
        Whether the last channel is alpha. It overrides the file's metadata.
    gray : bool
        Convert red, green and blue to luminance.
    variable : str, optional
        The variable of a netCDF file that has several.

    Returns
    -------
    Picture

    Examples
    --------
    >>> imgsvd.read("samples/chelsea.png", gray=True)
    Picture(<uint8 (300, 451)>, axes='YX', has_alpha=False)
    """
    options = ReadOptions(axes, max_samples, nodata, alpha, gray, variable)
    with _scan_file(path, options) as (scan, translate_errors), translate_errors():
        check_sample_count(scan.shape, max_samples)
        return apply_read_options(_create_stream(scan, options), options).load()


@contextmanager
def open_stream(path: PathOrFile, options: ReadOptions = DEFAULT_OPTIONS) -> Iterator[Stream]:
    """Open `path` as a `Stream`. A format without random access to its frames is decoded completely."""
    with _scan_file(path, options) as (scan, translate_errors):
        with translate_errors():
            stream = apply_read_options(_create_stream(scan, options), options)

        def read_block(frames: slice, rows: slice) -> Array:
            with translate_errors():
                return stream.source(frames, rows)

        yield replace(stream, source=read_block)


def detect_format(path: PathOrFile) -> FileFormat:
    """Return the format whose signature matches the contents of `path`."""
    with prefix_errors(get_file_name(path)), _open_input(path) as file:
        return _match_signature(file)


def count_samples(path: StrPath, options: ReadOptions = DEFAULT_OPTIONS) -> int:
    """Return frames × height × width × channels of the image at `path`, without decoding any pixels."""
    with _scan_file(path, options) as (scan, _):
        return math.prod(scan.shape)


def count_frames(path: StrPath, options: ReadOptions) -> int:
    with _scan_file(path, options) as (scan, translate_errors), translate_errors():
        if scan.open_stream is None:
            return scan.shape[0] if len(scan.shape) == 4 else 1
        return scan.open_stream().layout.frames_shape[0]


def check_file_complete(path: StrPath) -> None:
    """Raise if `path` is not an image or is truncated, with as little decoding as its format allows."""
    with _scan_file(path, DEFAULT_OPTIONS) as (scan, translate_errors), translate_errors():
        if check := scan.check_complete or scan.open_stream:
            check()


def get_file_name(path: PathOrFile) -> str:
    """Return the name of `path`, which may be a file object, for use in messages."""
    if isinstance(path, str | os.PathLike):
        return os.fspath(path)
    if not (hasattr(path, "read") or hasattr(path, "write")):
        raise ImgsvdError(f"path must be a string, a Path or a binary file, got {type(path).__name__}")
    name = getattr(path, "name", None)
    return name if isinstance(name, str) else "<file object>"


def apply_read_options(stream: Stream, options: ReadOptions) -> Stream:
    """Return `stream` with the `max_samples`, `alpha`, `nodata` and `gray` of `options` applied."""
    stream = replace(stream, max_samples=int(min(options.max_samples, MAX_STREAMED_SAMPLES)))
    if options.alpha is not None:
        stream = replace(stream, layout=replace(stream.layout, has_alpha=bool(options.alpha)))
    if options.nodata is not None:
        stream = replace(stream, metadata=replace(stream.metadata, nodata=options.nodata))
    return _convert_to_gray(stream) if options.gray and stream.layout.color_shape[-1] > 1 else stream


def _create_stream(scan: ScanResult, options: ReadOptions) -> Stream:
    if scan.open_stream:
        return scan.open_stream()
    check_sample_count(scan.shape, options.max_samples)
    return Stream.from_picture(scan.decode())


@contextmanager
def _scan_file(path: PathOrFile, options: ReadOptions) -> Iterator[_ScannedFile]:
    prefix_file_name = partial(prefix_errors, get_file_name(path))
    with ExitStack() as exit_stack:
        with prefix_file_name():
            file = exit_stack.enter_context(_open_input(path))
            file_format = _match_signature(file)
            module = file_format.module  # imported here so that a missing library is not reported as damage

        @contextmanager
        def translate_errors() -> Iterator[None]:
            detect_changes = file.detect_changes if isinstance(file, InputFile) else nullcontext
            with prefix_file_name(), detect_changes(), translate_decoder_errors(file_format.name):
                yield

        with translate_errors():
            scan = module.scan_file(file, options)
        yield _ScannedFile(scan, translate_errors)


def find_format(file: BinaryIO) -> FileFormat | None:
    """Return the format whose signature is at the position of `file`, which is not changed."""
    position, signature = file.tell(), file.read(SIGNATURE_BYTES)
    file.seek(position)
    return next((entry for entry in FORMATS if re.match(entry.signature, signature, re.DOTALL)), None)


def _match_signature(file: BinaryIO) -> FileFormat:
    if file_format := find_format(file):
        return file_format
    if message := describe_unsupported_format(file):
        raise ImgsvdError(message)
    if not file.tell():
        raise ImgsvdError("the file is empty; copy or export it again")
    names = ", ".join(file_format.name for file_format in FORMATS)
    remedy = f"; for a damaged .isvd file use {RECOVER_OPTION}" * (
        Path(get_file_name(file)).suffix in (".isvd", "")
    )
    raise ImgsvdError(f"this is not an image in a format that imgsvd reads ({names}){remedy}")


def _open_input(path: PathOrFile) -> AbstractContextManager[BinaryIO]:
    """Open `path` as a seekable file at offset 0. A file object is read from its position and not closed."""
    if isinstance(path, str | os.PathLike):
        check_local_path(path)
        if message := describe_unsupported_directory(Path(path)):
            raise ImgsvdError(message)
        return InputFile(path)
    if isinstance(path, io.TextIOBase):
        raise ImgsvdError(f"the file is open as text ({type(path).__name__}); open it with mode 'rb'")
    return nullcontext(path if path.seekable() and not path.tell() else io.BytesIO(path.read()))


def _convert_to_gray(stream: Stream) -> Stream:
    layout, metadata = stream.layout, stream.metadata
    if (color_count := layout.color_shape[-1]) != 3:
        raise ImgsvdError(f"--gray requires red, green and blue, got {color_count} channels; omit --gray")
    metadata = drop_mismatched_profile(metadata, 1)
    retained = ("nodata", "cicp", "gamma", "attrs", "exif", "dropped")
    gray_metadata = replace(
        metadata.extract_spatial(), **{name: getattr(metadata, name) for name in retained}
    )
    gray_fields = gray_metadata.get_set_fields()
    dropped = [name for field, name in metadata.get_display_names().items() if field not in gray_fields]

    def read_block(frames: slice, rows: slice) -> Array:
        samples = stream.source(frames, rows)
        luma = _compute_luma(samples[..., :3], metadata.nodata)
        return concatenate_blocks([luma, samples[..., 3:]], axis=-1) if layout.has_alpha else luma

    gray_layout = layout.with_channels(1 + layout.has_alpha, has_alpha=layout.has_alpha)
    gray_metadata = replace(gray_metadata, dropped=(*gray_metadata.dropped, *dropped))
    return replace(stream, layout=gray_layout, metadata=gray_metadata, source=read_block)


def _compute_luma(color: Array, nodata: float | None) -> Array:
    """Return the luma (F, H, W, 1) of `color` (F, H, W, 3). A missing sample becomes its pixel's luma."""
    mask, flat_color = get_mask(color), np.asarray(color).reshape(-1, 3)
    luma = np.empty(len(flat_color), flat_color.dtype)
    for block in iter_row_blocks(flat_color.shape):
        rgb = flat_color[block]
        missing = find_missing(rgb, nodata)
        valid_rgb = rgb if missing is None else np.where(missing, 0, rgb)
        luma[block] = avoid_nodata(cast_samples(valid_rgb @ LUMA_WEIGHTS, flat_color.dtype), nodata)
        if missing is not None:
            missing_indices = np.flatnonzero(missing.any(axis=1))
            luma[block][missing_indices] = rgb[missing_indices, missing[missing_indices].argmax(axis=1)]
    luma = luma.reshape(*color.shape[:3], 1)
    return luma if mask is None else np.ma.array(luma, mask=mask.any(axis=-1, keepdims=True))
