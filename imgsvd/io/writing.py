"""Writing: select the format by extension, check that it can store the image, then encode it."""

import io
import os
import shutil
import struct
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.samples import match_nodata
from imgsvd.image.stream import Stream
from imgsvd.io import color
from imgsvd.io.reading import PathOrFile, get_file_name
from imgsvd.io.registry import CAPABILITIES, FORMATS_BY_EXTENSION, QUALITY_EXTENSIONS, FileFormat
from imgsvd.utils.atomic import open_atomic, prefix_errors
from imgsvd.utils.errors import ImgsvdError


def write_image(
    path: PathOrFile,
    image: Picture | Stream,
    *,
    format: str | None = None,
    overwrite: bool = False,
    keep_exif: bool = False,
    quality: float | None = None,
    sources: Sequence[os.stat_result] = (),
) -> None:
    """Write `image` to `path` atomically, in any format except `.isvd`."""
    stream = apply_ome_suffix(_as_stream(image), get_file_name(path))
    with prefix_errors(get_file_name(path)):
        extension = resolve_extension(path, format)
        _prepare_write(stream, extension, keep_exif, quality)  # validate before any directory is created
        with open_output(path, overwrite=overwrite, sources=sources) as file:
            write_stream(file, stream, extension, keep_exif=keep_exif, quality=quality)


def apply_ome_suffix(stream: Stream, file_name: str) -> Stream:
    """Mark `stream` for writing as OME-TIFF if `file_name` ends in `.ome.tif` or `.ome.tiff`."""
    if not file_name.lower().endswith((".ome.tif", ".ome.tiff")):
        return stream
    dtype, axes = stream.layout.dtype.name, stream.layout.axes
    if dtype in ("int64", "uint64", "float16") or (set("FTZ") < set(axes) and axes[0] != "F"):
        raise ImgsvdError(f"{file_name}: OME-TIFF cannot hold {dtype} with the axes {axes}; omit .ome")
    return replace(stream, metadata=replace(stream.metadata, ome=stream.metadata.ome or {}))


def resolve_extension(path: PathOrFile, format: str | None) -> str:
    """Return `format`, or else the extension of `path`, in lowercase and with a leading dot."""
    if format:
        return "." + format.lower().removeprefix(".")
    suffix = Path(get_file_name(path)).suffix
    if not suffix and not isinstance(path, str | os.PathLike):
        raise ImgsvdError(f"a file object needs a format, got format={format!r}; pass one such as 'png'")
    return suffix.lower()


@contextmanager
def open_output(
    path: PathOrFile, *, overwrite: bool, sources: Sequence[os.stat_result] = ()
) -> Iterator[BinaryIO]:
    """Yield an empty seekable file whose contents are written to `path` if no exception is raised."""
    if isinstance(path, str | os.PathLike):
        with open_atomic(Path(path), overwrite=overwrite, sources=sources, inherits_time=True) as file:
            yield file
    elif isinstance(path, io.TextIOBase):
        raise ImgsvdError(f"the file is open as text ({type(path).__name__}); open it with mode 'wb'")
    else:
        with tempfile.TemporaryFile() as temporary_file:
            yield temporary_file
            temporary_file.seek(0)
            shutil.copyfileobj(temporary_file, path)


def write_stream(
    file: BinaryIO,
    image: Picture | Stream,
    extension: str,
    *,
    keep_exif: bool = False,
    quality: float | None = None,
) -> None:
    """Write `image` to an empty seekable `file`: TIFF and NPY block by block, other formats from memory."""
    file_format, stream = _prepare_write(_as_stream(image), extension, keep_exif, quality)
    name, supports_streaming = file_format.name, CAPABILITIES[extension.lower()].supports_streaming
    content = stream if supports_streaming else stream.load()
    if isinstance(content, Picture) and _has_marked_missing_samples(content):
        raise ImgsvdError(f"{name} ({extension}) cannot hold missing samples; write .tif instead")
    try:
        file_format.module.write_file(file, content, *([] if quality is None else [int(quality)]))
    except (ValueError, OverflowError, RuntimeError, struct.error) as error:  # such as too much metadata
        alternative = ".isvd" if supports_streaming else ".tif"
        raise ImgsvdError(f"{name} cannot hold this image ({error}); write {alternative} instead") from error


def to_bytes(
    image: Picture | Stream, extension: str, *, keep_exif: bool = False, quality: float | None = None
) -> bytes:
    """Return the file contents that `write_image` would write for `image` and `extension`."""
    file = io.BytesIO()
    write_stream(file, image, extension, keep_exif=keep_exif, quality=quality)
    return file.getvalue()


def choose_default_extension(image: Picture | Stream) -> str:
    """Return ".png", or ".tif" if `image` is measurement data, has pages, or cannot be stored as PNG."""
    stream = _as_stream(image)
    layout, metadata = stream.layout, stream.metadata
    is_multipage = layout.frames_shape[0] > 1 and metadata.durations is None
    is_scientific = is_multipage or not layout.has_default_axes or metadata.is_measurement
    needs_tiff = (
        is_scientific or metadata.attrs or stream.has_mask or _find_unsupported_feature(stream, ".png")
    )
    needs_png = metadata.cicp and _find_unsupported_feature(stream, ".tif")  # only PNG stores a CICP code
    return ".tif" if needs_tiff and not needs_png else ".png"


def list_dropped_metadata(image: Picture | Stream, extension: str, keep_exif: bool) -> list[str]:
    """Return the display names of the metadata of `image` that an output with `extension` does not store."""
    if extension.lower() == ".isvd":
        metadata, dropped = image.metadata, []
    else:
        metadata, capabilities = _as_stream(image).metadata, CAPABILITIES[extension.lower()]
        dropped = [] if capabilities.supports_axes or image.layout.has_default_axes else ["axes"]
        for field, name in metadata.get_display_names().items():
            if field not in capabilities.metadata_fields and not _is_srgb_field(metadata, field):
                dropped.append(name)
    if metadata.exif is not None and not keep_exif:
        dropped.append(metadata.get_display_names()["exif"])
    return list(dict.fromkeys([*dropped, *metadata.dropped]))


def _as_stream(image: Picture | Stream) -> Stream:
    stream = Stream.from_picture(image) if isinstance(image, Picture) else image
    metadata = color.drop_mismatched_profile(stream.metadata, stream.layout.color_shape[-1])
    return replace(stream, metadata=metadata.drop_mismatched_labels(stream.layout))


def _has_marked_missing_samples(picture: Picture) -> bool:
    """Return whether `picture` has a mask or NoData samples. Float formats store NaN and infinity as is."""
    is_nodata = match_nodata(picture.color, picture.nodata)
    return picture.mask is not None or (is_nodata is not None and bool(is_nodata.any()))


def _prepare_write(
    stream: Stream, extension: str, keep_exif: bool, quality: float | None
) -> tuple[FileFormat, Stream]:
    """Validate the arguments. Return the format, and `stream` without EXIF data unless `keep_exif`."""
    if (key := extension.lower()) not in CAPABILITIES:
        cause = f"cannot write {extension} files" if extension else "the file name has no extension"
        raise ImgsvdError(f"{cause}; use one of .isvd {' '.join(CAPABILITIES)}")
    file_format = FORMATS_BY_EXTENSION[key]
    if quality is not None and key not in QUALITY_EXTENSIONS:
        remedy = f"omit it, or write {' '.join(sorted(QUALITY_EXTENSIONS))}"
        raise ImgsvdError(f"{file_format.name} has no quality setting, got quality={quality!r}; {remedy}")
    if quality is not None and quality not in range(1, 101):
        raise ImgsvdError(f"quality must be an integer from 1 to 100, got {quality!r}; 85 is typical")
    if not keep_exif:
        stream = replace(stream, metadata=replace(stream.metadata, exif=None))
    if feature := _find_unsupported_feature(stream, key):
        candidates = (choose_default_extension(stream), ".png", ".tif")
        supported = (other for other in candidates if not _find_unsupported_feature(stream, other))
        fallback = next(supported, ".npy")
        raise ImgsvdError(f"{file_format.name} ({extension}) cannot hold {feature}; write {fallback} instead")
    return file_format, stream


def _find_unsupported_feature(stream: Stream, extension: str) -> str | None:
    """Describe the first feature of `stream` that the format of `extension` cannot store, or return None."""
    layout, metadata, capabilities = stream.layout, stream.metadata, CAPABILITIES[extension]
    frame_count, height, width, color_count = layout.color_shape
    fields = capabilities.metadata_fields
    if capabilities.dtypes and layout.dtype.name not in capabilities.dtypes:
        return f"{layout.dtype.itemsize * 8}-bit samples of type {layout.dtype}"
    if capabilities.color_counts and color_count not in capabilities.color_counts:
        return f"{color_count} color channels"
    if layout.has_alpha and not capabilities.supports_alpha:
        return "alpha"
    if frame_count > 1 and not capabilities.supports_frames:
        return f"{frame_count} frames"
    if max(height, width) > capabilities.max_dimension:
        return f"{width}×{height} pixels (at most {capabilities.max_dimension} per dimension)"
    if metadata.exif and "exif" not in fields:
        return "EXIF data"
    if not capabilities.has_color_space:
        return None
    return color.find_unsupported_color_space(
        metadata, supports_profile="icc_profile" in fields, supports_cicp="cicp" in fields
    )


def _is_srgb_field(metadata: Metadata, field: str) -> bool:
    """Return whether `field` of `metadata` only specifies sRGB, which a file without it implies."""
    if field == "cicp":
        return bool(metadata.cicp and color.is_srgb_code(metadata.cicp))
    profile = metadata.icc_profile
    return field == "icc_profile" and bool(profile and color.is_srgb_profile(profile))
