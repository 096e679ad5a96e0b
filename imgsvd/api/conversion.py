"""Conversion of a path, an array or a PIL image to the `Picture` or `Stream` that lower layers take."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from imgsvd.image.data_array import convert_data_array
from imgsvd.image.external import ExternalArray, is_external_array
from imgsvd.image.labels import is_data_array
from imgsvd.image.layout import Layout, infer_layout, parse_axes
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.samples import as_pixels
from imgsvd.image.stream import Stream
from imgsvd.lowrank.decomposition import Decomposition
from imgsvd.report.source import ImageSource
from imgsvd.utils.errors import ImgsvdError

if TYPE_CHECKING:
    from PIL.Image import Image


class SliceableArray(Protocol):
    """An ndarray, a `LazyPicture`, or an array of a library such as HDF5, Zarr or Dask."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def __getitem__(self, key: Any, /) -> Any: ...


type ImageLike = SliceableArray | Image | Picture | str | os.PathLike[str]
type ImageOrDecomposition = ImageLike | Decomposition


def as_picture(image: Any, axes: str | None = None, *, assume_frames: bool = False) -> Picture:
    """Convert an `ImageLike` or nested lists to a `Picture`. The keywords are those of `infer_layout`."""
    if isinstance(image, Picture):
        picture = image
    elif isinstance(image, str | os.PathLike):
        from imgsvd.io import read

        picture = read(image, axes=axes)
    elif _is_lazy_picture(image):
        picture = image.stream.load()
    elif _is_pil_image(image):
        from imgsvd.io.pil_conversion import convert_pil_image

        picture = convert_pil_image(image)
    elif is_external_array(image):
        with open_as_stream(image, axes, assume_frames=assume_frames) as stream:
            return stream.load()
    else:
        pixels = image if isinstance(image, np.ndarray) else as_pixels(image)
        layout = infer_layout(pixels.shape, pixels.dtype, axes, assume_frames=assume_frames)
        return Picture.from_pixels(pixels, layout, Metadata())
    return picture if axes is None else replace(picture, axes=_relabel_frame_axis(picture.layout, axes).axes)


@contextmanager
def open_as_stream(image: Any, axes: str | None = None, *, assume_frames: bool = False) -> Iterator[Stream]:
    """Yield the image of `as_picture` as a `Stream`, without loading a file or a sliceable array."""
    if isinstance(image, str | os.PathLike):
        from imgsvd import io

        with io.open_stream(image, io.ReadOptions(axes=axes)) as stream:
            yield replace(stream, layout=_relabel_frame_axis(stream.layout, axes))
    elif _is_lazy_picture(image):
        yield replace(image.stream, layout=_relabel_frame_axis(image.stream.layout, axes))
    elif is_data_array(image):
        yield convert_data_array(image, axes, assume_frames=assume_frames)
    elif is_external_array(image):
        array = ExternalArray(image)
        layout = infer_layout(array.shape, array.dtype, axes, assume_frames=assume_frames)
        stream = Stream.from_array(array, layout, Metadata(nodata=array.nodata))
        yield replace(stream, has_mask=array.has_mask)
    elif isinstance(image, np.ndarray):
        layout = infer_layout(image.shape, image.dtype, axes, assume_frames=assume_frames)
        yield Stream.from_array(image, layout, Metadata())
    else:
        yield Stream.from_picture(as_picture(image, axes, assume_frames=assume_frames))


def as_picture_or_decomposition(
    image: ImageOrDecomposition, axes: str | None = None, *, assume_frames: bool = False
) -> Picture | Decomposition:
    """Apply `as_picture` to an image, or to the source of a `Decomposition`."""
    if isinstance(image, Decomposition):
        return image if axes is None else replace(image, source=as_picture(image.source, axes))
    return as_picture(image, axes, assume_frames=assume_frames)


def as_observations(data: Any, axes: str | None) -> Any:
    """Return an image or `data` with `axes` as a `Picture`, and a table with its missing values masked."""
    is_image = isinstance(data, Picture | str | os.PathLike) or _is_lazy_picture(data) or _is_pil_image(data)
    if is_image or axes is not None:
        return as_picture(data, axes)
    if is_external_array(data) and ((table := ExternalArray(data)).has_mask or table.nodata is not None):
        return table.load() if table.nodata is None else np.ma.masked_equal(table.load(), table.nodata)
    return data


def as_source(image: ImageOrDecomposition, axes: str | None = None) -> ImageSource:
    """Convert `image` for a report, with the name and size of its file if it is a path."""
    converted = as_picture_or_decomposition(image, axes)
    if isinstance(converted, Decomposition):
        return ImageSource(converted.source, decomposition=converted)
    if isinstance(image, str | os.PathLike):
        return ImageSource(converted, Path(image).name, os.fspath(image), Path(image).stat().st_size)
    return ImageSource(converted)


def _relabel_frame_axis(layout: Layout, axes: str | None) -> Layout:
    """Apply `axes` to an image that has its own. They must be equal, except that T or Z may replace F."""
    if axes is None:
        return layout
    if parse_axes(axes) not in (layout.axes.replace("F", letter) for letter in "FTZ"):
        raise ImgsvdError(
            f"axes={axes!r} differs from the image's own axes, {layout.axes}; "
            "omit it, or pass the pixels as an array"
        )
    return replace(layout, axes=axes)


def _is_lazy_picture(value: object) -> bool:
    """Test by attribute, because importing `LazyPicture` would load the codec and the format registry."""
    return isinstance(getattr(value, "stream", None), Stream)


def _is_pil_image(value: object) -> bool:
    """Test without importing Pillow: if it is not loaded, `value` cannot be one of its images."""
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)
