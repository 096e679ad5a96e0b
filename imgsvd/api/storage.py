"""`encode` and `write`: an image to `.isvd` bytes, or to a file of any format."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from imgsvd import codec, io
from imgsvd.api.conversion import (
    ImageOrDecomposition,
    as_picture,
    as_picture_or_decomposition,
    open_as_stream,
)
from imgsvd.codec.target import Effort, ErrorUnit
from imgsvd.image.labels import RESERVED_KEYS
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from imgsvd.io.lossy import read_jpeg_source
from imgsvd.lowrank.color import ColorSpace
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.lowrank.rules import ImageRank
from imgsvd.utils.atomic import prefix_errors
from imgsvd.utils.errors import ImgsvdError

ISVD_EXTENSION = ".isvd"


def encode(
    image: ImageOrDecomposition,
    *,
    axes: str | None = None,
    quality: float | None = None,
    max_error: float | None = None,
    psnr: float | None = None,
    rmse: float | None = None,
    size: int | None = None,
    rank: ImageRank | None = None,
    energy: float | None = None,
    relative_error: float | None = None,
    center: bool = False,
    color_space: ColorSpace = "rgb",
    error_unit: ErrorUnit = "absolute",
    effort: Effort = "normal",
    chunks: Sequence[int] | None = None,
    keep_exif: bool = False,
) -> bytes:
    """Encode an image as `.isvd` bytes.

    Give at most one target; only `max_error` may be combined with `psnr` or `rmse`. Without a target, the
    image is stored losslessly.

    Parameters
    ----------
    image : path, array, PIL image, Picture or Decomposition
        A `Decomposition` is stored as its factors, and takes no target.
    axes : str, optional
        The axes of an array, as in `Picture`. Without them, the last two axes of a stack are Y and X;
        the rank targets and `error_unit="noise"` require them if the shape is ambiguous.
    quality : float, optional
        From 1 to 100, for 8-bit gray or color. 100 is lossless.
    max_error : float, optional
        The largest absolute error of any valid sample. 0 is lossless.
    psnr, rmse : float, optional
        The minimum PSNR in decibels, or the maximum root mean squared error.
    size : int, optional
        The maximum size in bytes.
    rank, energy, relative_error : optional
        Store each channel's leading singular triplets, as `decompose` selects them.
    center, color_space
        As in `decompose`, with `rank`, `energy` or `relative_error`.
    error_unit : {"absolute", "range", "noise"}
        The unit of `max_error` and `rmse`: that of the samples, the maximum minus the minimum of the valid
        samples, or each channel's estimated noise standard deviation.
    effort : {"normal", "fast"}
        "fast" gives larger files in less time, losslessly or with `max_error`, `rmse` or `psnr`.
    chunks : sequence of int, optional
        The shape of the units that `open` decodes: a length for each axis. A chunk holds all channels.
    keep_exif : bool
        Keep EXIF data, which may include the location of a photograph.

    Returns
    -------
    bytes

    Examples
    --------
    >>> counts = np.random.default_rng(0).poisson(900, (64, 64)).astype("u2")
    >>> decoded = imgsvd.decode(imgsvd.encode(counts, max_error=4)).pixels
    >>> int(abs(decoded - counts.astype(int)).max())
    4
    """
    target = codec.Target(**_select_fields(codec.Target, locals()))
    converted = as_picture_or_decomposition(image, axes, assume_frames=not target.depends_on_axes)
    return codec.encode(converted, keep_exif=keep_exif, jpeg=read_jpeg_source(image), **target.to_keywords())


def write(
    path: io.PathOrFile,
    image: ImageOrDecomposition,
    *,
    overwrite: bool = False,
    keep_exif: bool = False,
    format: str | None = None,
    axes: str | None = None,
    quality: float | None = None,
    max_error: float | None = None,
    psnr: float | None = None,
    rmse: float | None = None,
    size: int | None = None,
    rank: ImageRank | None = None,
    energy: float | None = None,
    relative_error: float | None = None,
    center: bool = False,
    color_space: ColorSpace = "rgb",
    error_unit: ErrorUnit = "absolute",
    effort: Effort = "normal",
    chunks: Sequence[int] | None = None,
    has_alpha: bool | None = None,
    nodata: float | None = None,
    spacing: Mapping[str, tuple[float, str]] | None = None,
    channel_names: Sequence[str] | None = None,
    lookup_tables: bytes | None = None,
    georeferencing: Mapping[str, Any] | None = None,
    imagej: Mapping[str, Any] | None = None,
    ome: Mapping[str, Any] | None = None,
    icc_profile: bytes | None = None,
    cicp: Sequence[int] | None = None,
    gamma: float | None = None,
    primaries: Sequence[float] | None = None,
    light_levels: Sequence[float] | None = None,
    mastering_display: Sequence[float] | None = None,
    dpi: Sequence[float] | None = None,
    durations: Sequence[float] | None = None,
    loop: int | None = None,
    exif: bytes | None = None,
    attrs: Mapping[str, Any] | None = None,
) -> None:
    """Write an image atomically, in the format that the extension names.

    Parameters
    ----------
    path : path or binary file
    image : path, array, PIL image, Picture or Decomposition
        An array may be any object with `shape`, `dtype` and slicing, such as a memmap or an array of HDF5,
        Zarr or Dask. It is streamed to `.isvd`, TIFF and `.npy`, so it need not fit in memory. A
        `Decomposition` is stored as its factors in `.isvd`, and as its reconstruction in other formats.
        The output of a path inherits its modification time, and has no wider permissions.
    overwrite : bool
        Replace an existing file.
    keep_exif : bool
        Keep the image's EXIF data, which may include the location of a photograph. `exif` implies it.
    format : str, optional
        An extension that overrides the file name's. A file object without a name defaults to "isvd".
    axes, quality, max_error, psnr, rmse, size, rank, energy, relative_error, center, color_space, \
error_unit, effort, chunks
        As in `encode`. Only `.isvd` takes a target, except that JPEG, WebP and AVIF take `quality`.
    has_alpha, nodata, spacing, channel_names, lookup_tables, georeferencing, imagej, ome, icc_profile, \
cicp, gamma, primaries, light_levels, mastering_display, dpi, durations, loop, exif, attrs
        Fields of `Picture`. Each one that is given replaces the image's own value.

    Examples
    --------
    >>> movie = np.random.default_rng(0).poisson(900, (20, 32, 32)).astype("u2")
    >>> imgsvd.write("movie.isvd", movie, axes="TYX", spacing={"T": (0.5, "s")}, max_error=10, overwrite=True)
    >>> imgsvd.read("movie.isvd").spacing
    {'T': Spacing(step=0.5, unit='s')}
    """
    target = codec.Target(**_select_fields(codec.Target, locals()))
    overrides = Metadata(**_select_fields(Metadata, locals()))
    keep_exif = keep_exif or exif is not None
    extension = _resolve_extension(path, format, target)
    source = image.source if isinstance(image, Decomposition) else image
    with open_as_stream(source, axes, assume_frames=not target.depends_on_axes) as stream:
        stream = override_fields(stream, overrides, has_alpha)
        decomposition = _replace_source(image, stream) if isinstance(image, Decomposition) else None
        sources = [Path(image).stat()] if isinstance(image, str | os.PathLike) else []
        options: dict[str, Any] = {"overwrite": overwrite, "sources": sources}
        if extension != ISVD_EXTENSION:
            content = stream if decomposition is None else decomposition.to_picture()
            io.write_image(path, content, format=format, keep_exif=keep_exif, quality=quality, **options)
            return
        with prefix_errors(io.get_file_name(path)), io.open_output(path, **options) as file:
            if decomposition is None:
                jpeg = read_jpeg_source(image)
                codec.write_stream(file, stream, target, keep_exif=keep_exif, jpeg=jpeg, reports_psnr=False)
            else:
                file.write(encode(decomposition, keep_exif=keep_exif, **target.to_keywords()))


def _select_fields(dataclass_type: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `arguments` that are fields of `dataclass_type`."""
    return {field.name: arguments[field.name] for field in fields(dataclass_type) if field.name in arguments}


def _resolve_extension(path: io.PathOrFile, format: str | None, target: codec.Target) -> str:
    """Return the extension of the output format, after checking that it supports `target`."""
    is_unnamed = not isinstance(path, str | os.PathLike) and not Path(io.get_file_name(path)).suffix
    extension = ISVD_EXTENSION if is_unnamed and not format else io.resolve_extension(path, format)
    isvd_targets = [name for name in target.to_keywords() if name != "quality"]
    if extension != ISVD_EXTENSION and isvd_targets:
        raise ImgsvdError(f"{isvd_targets[0]} is a target for .isvd files, not for {extension}; write .isvd")
    return extension


def override_fields(stream: Stream, overrides: Metadata, has_alpha: bool | None) -> Stream:
    """Return `stream` with the fields that are set in `overrides`, which must fit its layout."""
    layout = stream.layout if has_alpha is None else replace(stream.layout, has_alpha=has_alpha)
    overrides.check_durations(layout)
    if unknown_axes := sorted(set(overrides.spacing or ()) - set(layout.axes)):
        raise ImgsvdError(
            f"spacing names the axis {unknown_axes[0]}, but the axes are {layout.axes}; give axes="
        )
    names, channel_count = overrides.channel_names, layout.get_length("C")
    if names is not None and len(names) not in (channel_count, channel_count - layout.has_alpha):
        raise ImgsvdError(
            f"channel_names must have {channel_count} elements, one per channel, got {len(names)}"
        )
    if overrides.attrs is not None:  # the dimensions and coordinates of a `DataArray` are not replaced
        attrs = stream.metadata.attrs or {}
        retained = {key: attrs[key] for key in RESERVED_KEYS if key in attrs}
        overrides = replace(overrides, attrs=retained | dict(overrides.attrs))
    return replace(stream, layout=layout, metadata=replace(stream.metadata, **overrides.get_set_fields()))


def _replace_source(decomposition: Decomposition, stream: Stream) -> Decomposition:
    """Return `decomposition` with the axes and metadata of `stream`, which holds its source."""
    if stream.layout.has_alpha != decomposition.source.has_alpha:
        raise ImgsvdError(
            f"has_alpha={stream.layout.has_alpha} would change the channels of the Decomposition; "
            "set it on the Picture before decomposing"
        )
    source = as_picture(decomposition.source, stream.layout.axes)
    return replace(decomposition, source=replace(source, **stream.metadata.get_set_fields()))
