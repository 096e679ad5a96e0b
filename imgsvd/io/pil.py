"""Pillow primitives: the pixels of one PIL frame as an array, and one frame of a `Picture` as a PIL image.

The format modules use them, so this module imports no reader. `pil_conversion` converts complete images.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageMode

from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.io.samples import convert_cmyk_to_rgb
from imgsvd.utils.arrays import Array
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.errors import ImgsvdError

_MODE_CONVERSIONS = {"1": "L", "La": "LA", "RGBa": "RGBA", "PA": "RGBA"}
_MODE_CONVERSIONS |= dict.fromkeys(("P", "RGBX", "YCbCr", "HSV", "LAB"), "RGB")
_INFO_FIELDS = ("icc_profile", "cicp", "gamma", "primaries", "light_levels", "mastering_display", "dpi")
_warning_filters_lock = threading.RLock()


@contextmanager
def suppress_pillow_warnings() -> Iterator[None]:
    """Ignore Pillow's warnings about malformed EXIF tags, under a lock because filters are process-wide."""
    with _warning_filters_lock, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"PIL\.")
        yield


def extract_frame_pixels(image: Image.Image) -> Array:
    """Return the current frame of `image` as (H, W, C): gray or RGB, followed by alpha if present."""
    if image.mode == "CMYK":
        return convert_cmyk_to_rgb(_copy_pixels(image), image.info.get("icc_profile"))
    if image.mode == "P" and image.has_transparency_data:
        return _copy_pixels(image.convert("RGBA"))
    pixels = _copy_pixels(image.convert(mode) if (mode := _MODE_CONVERSIONS.get(image.mode)) else image)
    if (color_key := image.info.get("transparency")) is None or pixels.shape[-1] not in (1, 3):
        return pixels
    alpha = (pixels != color_key).any(axis=-1, keepdims=True) * pixels.dtype.type(np.iinfo(pixels.dtype).max)
    return np.concatenate([pixels, alpha], axis=-1)


def _copy_pixels(image: Image.Image) -> Array:
    """Copy `image` to (H, W, C) block by block, because `np.asarray(image)` makes two extra full copies."""
    mode = ImageMode.getmode(image.mode)
    pixels = np.empty((image.height, image.width, len(mode.bands)), np.dtype(mode.typestr).newbyteorder("="))
    for rows in iter_row_blocks(pixels.shape):
        block = Image.new(image.mode, (image.width, rows.stop - rows.start), None)
        block.paste(image, (0, -rows.start))  # unlike `crop`, not subject to Pillow's pixel limit
        pixels[rows] = np.atleast_3d(np.asarray(block))
    return pixels


def to_pil(picture: Picture) -> Image.Image:
    """Return the first frame of `picture` as a PIL image with equal values, color space and resolution."""
    pixels = picture.frames[0]
    color_count, dtype = picture.color.shape[-1], pixels.dtype.name
    if pixels.shape[-1] == 1 and dtype in ("uint8", "uint16", "int8", "int16", "int32", "float32"):
        image = Image.fromarray(pixels[..., 0].astype(np.int32) if dtype[0] == "i" else pixels[..., 0])
    elif dtype == "uint8" and color_count in (1, 3):
        image = Image.fromarray(pixels)
    else:
        raise ImgsvdError(
            f"Pillow has no mode for {pixels.shape[-1]}-channel {dtype} pixels; use imgsvd.read or write"
        )
    image.info.update(build_pil_info(picture))
    return image


def build_pil_info(metadata: Metadata) -> dict[Any, Any]:
    """Return the color space and the resolution of `metadata` as entries for `Image.info`."""
    return {name: value for name, value in metadata.get_set_fields().items() if name in _INFO_FIELDS}
