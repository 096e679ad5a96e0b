"""Importing this module registers the `.isvd` format with Pillow and imageio.

`Image.save` accepts `encode`'s targets, as in `image.save("a.isvd", quality=85)`. The default is lossless.
"""

import io
import operator
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

import imgsvd.imageio  # noqa: F401 (through Pillow, imageio would lose frames and precision)
from imgsvd import codec
from imgsvd.image.picture import Picture
from imgsvd.io.color import drop_mismatched_profile
from imgsvd.io.exif import split_orientation
from imgsvd.io.pil import build_pil_info, to_pil
from imgsvd.io.pil_conversion import concatenate_pil_images, convert_current_frame, get_orientation
from imgsvd.io.samples import apply_orientation
from imgsvd.utils.errors import ImgsvdError

FORMAT = "ISVD"
TARGET_OPTIONS = tuple(
    field.name for field in fields(codec.Target) if field.name not in ("center", "unit_values")
)
METADATA_OPTIONS = ("icc_profile", "dpi")
OTHER_OPTIONS = ("center", "keep_exif", "exif", "append_images", "duration", "loop")
IGNORED_OPTIONS = ("optimize",)  # programs pass it to every format, and it does not affect the pixels


class IsvdError(ImgsvdError, OSError):
    """An `ImgsvdError` that is also the `OSError` that Pillow's callers expect for an invalid file."""


class IsvdImageFile(ImageFile.ImageFile):
    """An `.isvd` image. The header is read on opening, and each frame is decoded on demand.

    `_open`, `_mode` and `_size` are prescribed by Pillow's plugin interface.
    """

    format = FORMAT
    format_description = "imgsvd low-rank image"

    def _open(self) -> None:
        assert self.fp is not None
        self._buffer, self._frame_index, self._is_loaded = io.BytesIO(self.fp.read()), 0, False
        with _raise_as_os_error():
            self._stream = codec.open_stream(self._buffer)
            layout, metadata = self._stream.layout, self._stream.metadata
            self.n_frames, height, width, channels = layout.frames_shape
            template = to_pil(Picture(np.zeros((1, 1, channels), layout.dtype), has_alpha=layout.has_alpha))
        self._mode, self._size = self._stored_mode, self._stored_size = template.mode, (width, height)
        self.is_animated = self.n_frames > 1
        self.info.update(build_pil_info(metadata))
        set_fields = metadata.get_set_fields()
        self.info.update({name: value for name, value in set_fields.items() if name in ("exif", "loop")})
        self._update_duration()

    def seek(self, frame: int) -> None:
        if not 0 <= (frame := operator.index(frame)) < self.n_frames:
            raise EOFError(f"frame must be 0 to {self.n_frames - 1}, got {frame}")
        if frame != self._frame_index:
            self._frame_index, self._is_loaded = frame, False
            self._mode, self._size = self._stored_mode, self._stored_size  # edits may have changed them
            self._update_duration()

    def tell(self) -> int:
        return self._frame_index

    def load(self) -> Any:
        if not self._is_loaded:
            with _raise_as_os_error():
                picture = self._stream.read_picture(slice(self._frame_index, self._frame_index + 1))
                decoded = to_pil(picture).copy()
            self.im, self._mode, self._size = decoded.im, decoded.mode, decoded.size
            self._is_loaded, self.readonly = True, 0
            super().verify()  # this only closes the file, if Pillow opened it
        return Image.Image.load(self)

    def save(self, fp: Any, format: str | None = None, **params: Any) -> None:
        """Save the image. For GIF, convert `loop` from a play count (as in APNG) to a repeat count."""
        name = format or Image.registered_extensions().get(_get_suffix(fp), "")
        if name.upper() == "GIF" and (play_count := self.info.get("loop")):
            params.setdefault("loop", play_count - 1 or None)
        super().save(fp, format, **params)

    def verify(self) -> None:
        with _raise_as_os_error():
            codec.verify_file(io.BytesIO(self._buffer.getvalue()))
        super().verify()

    def __getstate__(self) -> list[Any]:
        return [super().__getstate__(), self._buffer.getvalue(), self._frame_index]

    def __setstate__(self, state: list[Any]) -> None:
        image, data, frame = state
        super().__init__(io.BytesIO(data))
        super().__setstate__(image)
        self._frame_index, self._is_loaded = frame, True

    def _update_duration(self) -> None:
        if durations := self._stream.metadata.durations:
            self.info["duration"] = durations[self._frame_index]


def _get_suffix(target: Any) -> str:
    name = target if isinstance(target, str | bytes | os.PathLike) else getattr(target, "name", "")
    return "" if isinstance(name, int | None) else Path(os.fsdecode(name)).suffix.lower()


def _save_frame(image: Image.Image, file: IO[bytes], _name: str | bytes) -> None:
    with _raise_as_os_error():
        options = _validate_options(image)
        file.write(_encode_picture(convert_current_frame(image), image, options))


def _save_all_frames(image: Image.Image, file: IO[bytes], _name: str | bytes) -> None:
    with _raise_as_os_error():
        options = _validate_options(image)
        picture = concatenate_pil_images([image, *options.get("append_images", ())])
        if (count := picture.layout.frames_shape[0]) > 1:
            duration: Any = options.get("duration", picture.durations)
            durations = [duration or 0] * count if np.ndim(duration) == 0 else duration
            loop = options.get("loop", picture.loop)
            picture = replace(picture, durations=tuple(durations) if any(durations) else None, loop=loop)
        file.write(_encode_picture(picture, image, options))


def _validate_options(image: Image.Image) -> Mapping[Any, Any]:
    """Return the options passed to `image.save`. By convention, the keys of `image.info` are accepted."""
    known = (*TARGET_OPTIONS, *METADATA_OPTIONS, *OTHER_OPTIONS, *IGNORED_OPTIONS, *image.info)
    if unknown := [name for name in image.encoderinfo if name not in known]:
        raise ImgsvdError(
            f"unknown option {unknown[0]}; pass one of {', '.join(TARGET_OPTIONS)}, or none for lossless"
        )
    return dict(image.encoderinfo)


def _encode_picture(picture: Picture, image: Image.Image, options: Mapping[Any, Any]) -> bytes:
    """Encode `picture`, the conversion of `image`. As in Pillow's formats, `exif` replaces its EXIF data."""
    metadata = {name: options[name] for name in METADATA_OPTIONS if name in options}
    orientation = 1
    if exif := options.get("exif"):
        block = exif.tobytes() if isinstance(exif, Image.Exif) else exif
        orientation, metadata["exif"] = split_orientation(block)
        applied = get_orientation(image)
        picture = _orient_picture(picture, {6: 8, 8: 6}.get(applied, applied))  # the inverse orientation
    picture = _orient_picture(replace(picture, **metadata), orientation)
    picture = drop_mismatched_profile(picture, picture.layout.color_shape[-1])
    target = {name: options[name] for name in TARGET_OPTIONS if options.get(name) is not None}
    target = target or {"max_error": 0}
    keep_exif = bool(options.get("keep_exif", exif))
    return codec.encode(picture, **target, center=bool(options.get("center")), keep_exif=keep_exif)


def _orient_picture(picture: Picture, orientation: int) -> Picture:
    """Apply the EXIF `orientation` to the pixels, because an `.isvd` file stores them as displayed."""
    if orientation not in range(2, 9):
        return picture
    frames = apply_orientation(picture.frames, orientation)
    lengths = dict(zip(picture.axes, picture.shape, strict=True))
    lengths["Y"], lengths["X"] = frames.shape[1:3]
    layout = replace(picture.layout, shape=tuple(lengths.values()))
    mask = picture.mask
    if mask is not None:
        mask = layout.from_frames(apply_orientation(picture.layout.to_frames(mask), orientation))
    dpi = picture.dpi[::-1] if picture.dpi and orientation >= 5 else picture.dpi
    return replace(picture, pixels=layout.from_frames(frames), mask=mask, dpi=dpi)


@contextmanager
def _raise_as_os_error() -> Iterator[None]:
    try:
        yield
    except ImgsvdError as error:
        raise IsvdError(str(error)) from None


Image.register_open(FORMAT, IsvdImageFile, lambda prefix: prefix.startswith(codec.MAGIC))
Image.register_save(FORMAT, _save_frame)
Image.register_save_all(FORMAT, _save_all_frames)
Image.register_extension(FORMAT, ".isvd")
Image.register_mime(FORMAT, "image/x-isvd")
