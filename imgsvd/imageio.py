"""Importing this module registers the `.isvd` format with imageio, as the v3 plugin "isvd".

`imwrite` accepts the keywords of `imgsvd.write`, and is lossless by default.

Examples
--------
>>> import imageio.v3 as iio
>>> import imgsvd.imageio
>>> iio.imwrite("movie.isvd", np.zeros((5, 48, 64), "u2"), max_error=2)
>>> iio.imread("movie.isvd", index=3).shape
(48, 64)
"""

import io
import operator
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from imageio.config import FileExtension, PluginConfig, known_extensions, known_plugins
from imageio.core.request import RETURN_BYTES, ImageMode, InitializationError, IOMode, Request
from imageio.core.v3_plugin_api import ImageProperties, PluginV3

from imgsvd.api import lazy, storage
from imgsvd.codec import MAGIC
from imgsvd.image.labels import BOOLEAN_KEY, is_boolean
from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.utils.arrays import Array, get_mask
from imgsvd.utils.errors import ImgsvdError, warn

PLUGIN_NAME, EXTENSION = "isvd", storage.ISVD_EXTENSION


class IsvdPlugin(PluginV3):
    """An `.isvd` file. Its images are the elements along its slowest frame axis, if it has one.

    Without `index`, `read` and `properties` refer to the whole array, in the shape that was written.
    """

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._pending_frames: list[Array] = []
        self._write_options: dict[str, Any] | None = None
        self._opened: lazy.LazyPicture | None = None
        # Reading the signature of a pipe would consume it for the other plugins.
        can_seek = getattr(request.raw_uri, "seekable", lambda: True)()
        is_readable = request.mode.io_mode == IOMode.read and can_seek
        if request.extension != EXTENSION and not (is_readable and request.firstbytes.startswith(MAGIC)):
            raise InitializationError(f"the extension is {request.extension}; pass extension='{EXTENSION}'")

    @property
    def _path(self) -> Path | None:
        """The path, unless the resource is a file object, bytes, a URL or a member of a ZIP archive."""
        path = Path(self.request.filename)
        return path if path.is_absolute() and path.parent.is_dir() else None

    @property
    def _picture(self) -> lazy.LazyPicture:
        if self._opened is None:
            source: Any = self._path or self.request.get_file()
            is_seekable = isinstance(source, Path) or (isinstance(source, io.IOBase) and source.seekable())
            self._opened = lazy.open(source if is_seekable else io.BytesIO(source.read()))
        return self._opened

    @cached_property
    def _batch_axis(self) -> int | None:
        """The index of the axis that enumerates images. imageio's `volread` takes a stack as one image."""
        frame_axes = self._picture.stream.layout.frame_axes
        is_volume = self.request.mode.image_mode == ImageMode.single_volume
        return self._picture.axes.index(frame_axes[0]) if frame_axes and not is_volume else None

    @property
    def _image_count(self) -> int:
        return 1 if self._batch_axis is None else self._picture.shape[self._batch_axis]

    def _validate_index(self, index: Any) -> int:
        if not -(count := self._image_count) <= operator.index(index) < count:
            raise ImageIndexError(f"index must be 0 to {count - 1}, got {index}")
        return int(index)

    def read(self, *, index: Any = None) -> Array:
        """Return the whole array, image `index`, or with `index=...` all images along a new first axis."""
        picture, axis = self._picture, self._batch_axis
        key: Any = ... if index in (None, ...) else self._validate_index(index)
        samples = picture[...] if axis is None or key is ... else picture[(*[slice(None)] * axis, key)]
        if get_mask(samples) is not None:
            warn("imageio cannot return the file's mask of missing samples; read it with imgsvd.read")
        samples = np.asarray(samples > 127 if is_boolean(picture.dtype, picture) else samples)
        if index is ...:
            return samples[np.newaxis] if axis is None else np.moveaxis(samples, axis, 0)
        return samples

    def iter(self) -> Iterator[Array]:
        return (self.read(index=index) for index in range(self._image_count))

    def _list_axes(self, index: Any) -> str:
        """Return the axes of the array that `read` returns for `index`."""
        axes, axis = self._picture.axes, self._batch_axis
        if index is None:
            return axes
        batch_axis = "F" if axis is None else axes[axis]
        if index is not ...:
            self._validate_index(index)
        return batch_axis * (index is ...) + (axes if axis is None else axes.replace(batch_axis, ""))

    def properties(self, index: Any = None) -> ImageProperties:
        picture, axes = self._picture, self._list_axes(index)
        is_batch = index is ... or (index is None and self._batch_axis == 0)
        steps = {axis: spacing.step for axis, spacing in (picture.spacing or {}).items()}
        return ImageProperties(
            shape=tuple(map(picture.stream.layout.get_length, axes)),
            dtype=np.dtype(bool) if is_boolean(picture.dtype, picture) else picture.dtype,
            n_images=self._image_count if is_batch else None,
            is_batch=is_batch,
            spacing=tuple(steps.get(axis, 1.0) for axis in axes) if steps else None,
        )

    def metadata(self, index: Any = None, exclude_applied: bool = True) -> dict[str, Any]:
        """Return `axes`, `has_alpha` and the metadata fields that are set, as `imwrite` accepts them."""
        picture, is_single = self._picture, index not in (None, ...)
        axes = self._list_axes(index if is_single else None)
        fields = {"axes": axes, "has_alpha": picture.has_alpha, **picture.metadata.get_set_fields()}
        if BOOLEAN_KEY in (attrs := picture.attrs or {}):  # `write` sets it from the dtype of its array
            fields["attrs"] = {key: value for key, value in attrs.items() if key != BOOLEAN_KEY} or None
        if is_single and (spacing := picture.spacing):
            fields["spacing"] = {key: step for key, step in spacing.items() if key in axes}
        if is_single and (durations := picture.durations):
            fields["durations"] = tuple(np.reshape(durations, (self._image_count, -1))[index].tolist())
        return fields

    def write(self, ndimage: Any, *, is_batch: bool | None = None, **options: Any) -> bytes | None:
        """Write an array or a list of images. Repeated calls with one image each append frames."""
        if isinstance(ndimage, list | tuple) and ndimage and np.ndim(ndimage[0]) >= 2:
            ndimage, is_batch = _stack_images(ndimage), True
        shape: tuple[int, ...] = ndimage.shape if isinstance(ndimage, np.ndarray) and not is_batch else ()
        is_image = len(shape) == 2 or (len(shape) == 3 and shape[2] <= MAX_COLOR_CHANNELS)
        can_append = is_image and "axes" not in options and self.request.raw_uri != RETURN_BYTES
        is_continuation = can_append and self._pending_frames and options == self._write_options
        if self._write_options is not None and not is_continuation:
            raise ImgsvdError("a second write must append one image with the same options; pass a list")
        self._write_options = options
        if can_append:
            self._pending_frames.append(ndimage.copy())
            return None
        return self._write_array(ndimage, bool(is_batch), options)

    def _write_array(self, array: Any, is_batch: bool, options: dict[str, Any]) -> bytes | None:
        if is_batch and np.ndim(array) == 3:  # a last axis of at most 4 elements would be taken for channels
            options = {"axes": "FYX"} | options
        if isinstance(array, np.ndarray) and array.dtype == bool:
            options = options | {"attrs": {**(options.get("attrs") or {}), BOOLEAN_KEY: True}}
        buffer, options = io.BytesIO(), {"overwrite": True} | options
        storage.write(self._path or buffer, array, format="isvd", **options)
        if self.request.raw_uri == RETURN_BYTES:
            return buffer.getvalue()
        if self._path is None:
            self.request.get_file().write(buffer.getbuffer())
        return None

    def close(self) -> None:
        frames, self._pending_frames = self._pending_frames, []
        try:
            if frames:
                array = _stack_images(frames) if len(frames) > 1 else frames[0]
                self._write_array(array, len(frames) > 1, self._write_options or {})
        finally:
            if self._opened is not None:
                self._opened.close()
            super().close()


class ImageIndexError(ImgsvdError, ValueError, IndexError):
    """imageio's v3 interface specifies `ValueError` for an invalid index, and v2 `IndexError`."""


def _stack_images(images: Any) -> Array:
    """Stack `images` along a new first axis. Promoting different dtypes could change values."""
    arrays = [np.asanyarray(image) for image in images]
    if len(types := list(dict.fromkeys(f"{array.shape} {array.dtype}" for array in arrays))) > 1:
        raise ImgsvdError(f"the images must have one shape and dtype, got {types[0]} and {types[1]}")
    return np.ma.stack(arrays) if any(get_mask(array) is not None for array in arrays) else np.stack(arrays)


# imageio tries the plugins in order if there is no extension, and this one must precede Pillow's.
_other_plugins = {name: known_plugins.pop(name) for name in list(known_plugins) if name != PLUGIN_NAME}
known_plugins.update({PLUGIN_NAME: PluginConfig(PLUGIN_NAME, "IsvdPlugin", __name__)} | _other_plugins)
known_extensions[EXTENSION] = [FileExtension(extension=EXTENSION, priority=[PLUGIN_NAME], name="imgsvd")]
