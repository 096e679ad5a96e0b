"""HEIC, read through the optional dependency pillow-heif."""

import io
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from imgsvd.image.picture import Picture
from imgsvd.io.color import build_cicp_code
from imgsvd.io.formats import ReadOptions, ScanResult, isobmff
from imgsvd.io.info import build_picture
from imgsvd.io.samples import check_frames_match, scale_to_full_range, unpremultiply_alpha
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.errors import require_extra

SUPPORTED_ITEM_TYPES = (b"hvc1", b"iden", b"iovl")  # HEVC, and the identity and overlay derived images


def scan_file(file: BinaryIO, options: ReadOptions) -> ScanResult:
    with require_extra("heif", "HEIC files"):
        import pillow_heif
    data = file.read()
    primary = _find_primary_item(memoryview(data))
    container = pillow_heif.open_heif(
        io.BytesIO(data), convert_hdr_to_8bit=False, bgr_mode=False, hdr_to_16bit=False
    )
    images = sorted(container, key=lambda image: not image.info["primary"])
    depths = [f"{image.info['bit_depth']!r}-bit" for image in images]
    check_frames_match(list(zip(map(_get_shape, images), depths, strict=True)), "images")

    def decode_picture() -> Picture:
        try:
            frames = np.stack([_decode_pixels(image) for image in images])
        except SyntaxError as error:  # pillow-heif raises this for an unsupported feature
            raise NotImplementedError(" ".join(str(error).split())) from error
        info = _convert_info(images[0].info) | isobmff.parse_hdr_info(primary.properties)
        info["dropped"] += isobmff.list_dropped_properties(primary.properties)
        return build_picture(frames, info)

    return ScanResult((len(images), *_get_shape(images[0])), decode_picture)


def _find_primary_item(data: memoryview) -> isobmff.HeifItem:
    items, primary_id = isobmff.parse_items(data)
    if primary_id is None:
        is_video = isobmff.find_box(data, b"moov")
        raise NotImplementedError("a video") if is_video else ValueError("expected a pitm box, found none")
    if (item := isobmff.resolve_coded_item(items, primary_id)).item_type not in SUPPORTED_ITEM_TYPES:
        raise NotImplementedError(f"image item type {item.item_type.decode('latin-1')!r}")
    return item


def _get_shape(image: Any) -> tuple[int, int, int]:
    return image.size[1], image.size[0], len(image.mode.partition(";")[0])


def _decode_pixels(image: Any) -> IntArray:
    pixels = scale_to_full_range(np.atleast_3d(np.asarray(image)), 2 ** image.info["bit_depth"] - 1)
    return unpremultiply_alpha(pixels) if image.premultiplied_alpha else pixels


def _convert_info(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return pillow-heif's `info` with imgsvd's keys added. An ICC profile overrides the CICP code."""
    nclx = None if info.get("icc_profile") else info.get("nclx_profile")
    return {
        **info,
        "orientation": 1,  # libheif has applied the container's orientation, which EXIF only duplicates
        "cicp": nclx and build_cicp_code(nclx["color_primaries"], nclx["transfer_characteristics"]),
        "dropped": ["depth or gain map"] if info.get("aux") or info.get("depth_images") else [],
    }
