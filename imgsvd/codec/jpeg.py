"""The "jpeg" method: the DCT coefficients of a JPEG file, recompressed without loss by JPEG XL.

The payload is an orientation byte and a JPEG XL file, from which the decoder restores the JPEG bitstream.

References
----------
ISO/IEC 18181-1 and 18181-2. JPEG XL image coding system: core coding system, and file format.
"""

import re

import imagecodecs
import numpy as np

from imgsvd.codec.fields import PayloadReader, make_corruption_error, require_range, require_valid
from imgsvd.utils.arrays import Array

MIN_SIZE_RATIO = 0.6  # of a payload to its JPEG; 0.8 is typical, so a smaller limit is not worth a trial
TRANSPOSE, FLIP_ROWS, FLIP_COLUMNS = 1, 2, 4  # the bits of the orientation byte, applied in this order
COLOR_SPACES = {1: "GRAYSCALE", 3: "RGB"}  # by channel count

MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # excludes byte stuffing, restart markers and padding
START_OF_IMAGE, END_OF_IMAGE, START_OF_SCAN = b"\xff\xd8", b"\xff\xd9", b"\xff\xda"
ADOBE_SEGMENT = b"\xff\xee\0\x0eAdobe"  # the only application segment that affects the decoded samples
FIRST_APPLICATION_MARKER = b"\xff\xe0"  # this and all higher markers hold metadata


def encode_payload(bitstream: bytes, samples: Array) -> bytes | None:
    """Return the payload of a result of `strip_metadata`, or None unless it decodes to `samples`."""
    if samples.dtype != np.uint8 or len(samples) > 1 or samples.shape[-1] not in COLOR_SPACES:
        return None
    try:
        stored = _decode_jpeg(bitstream, samples.shape[-1])
        matches = (code for code in range(8) if np.array_equal(_apply_orientation(stored, code), samples))
        if (orientation := next(matches, None)) is None:
            return None
        data = bytes(imagecodecs.jpegxl_encode_jpeg(bitstream))
        is_reversible = imagecodecs.jpegxl_decode_jpeg(data) == bitstream
    except imagecodecs.Jpeg8Error, imagecodecs.JpegxlError:  # such as CMYK or arithmetic coding
        return None
    return bytes([orientation]) + data if is_reversible else None


def decode_payload(data: memoryview, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    """Return the samples of `shape` (F, H, W, C) and `dtype` from the payload `data`."""
    is_supported = dtype == np.uint8 and shape[0] == 1 and shape[3] in COLOR_SPACES
    require_valid(is_supported, f"the jpeg method cannot hold {dtype} samples of shape {shape}")
    reader = PayloadReader(data)
    (orientation,) = reader.read_bytes(1)
    require_range("the orientation", orientation, 0, 7)
    height, width = shape[2:0:-1] if orientation & TRANSPOSE else shape[1:3]
    _check_dimensions(reader.unread, height, width)
    try:
        stored = _decode_jpeg(bytes(imagecodecs.jpegxl_decode_jpeg(reader.unread)), shape[3])
    except (imagecodecs.Jpeg8Error, imagecodecs.JpegxlError, ValueError) as error:
        raise make_corruption_error(f"the JPEG XL data is not valid: {error}") from None
    samples = _apply_orientation(stored, orientation)
    require_valid(samples.shape == shape, f"the JPEG must have the shape {shape}, got {samples.shape}")
    return np.ascontiguousarray(samples)


def strip_metadata(jpeg: bytes) -> bytes:
    """Return the first image of `jpeg`, without the comments and application segments around its scans."""
    parts, position, is_in_scan = [START_OF_IMAGE], 0, False
    while match := MARKER.search(jpeg, position):
        if is_in_scan:
            parts.append(jpeg[position : match.start()])
        if match[0] == END_OF_IMAGE:
            break
        position = match.end() + max(int.from_bytes(jpeg[match.end() : match.end() + 2]), 2)
        segment, is_in_scan = jpeg[match.start() : position], match[0] == START_OF_SCAN
        if match[0] < FIRST_APPLICATION_MARKER or segment.startswith(ADOBE_SEGMENT):
            parts.append(segment)
    return b"".join([*parts, END_OF_IMAGE])


def _decode_jpeg(bitstream: bytes, channel_count: int) -> Array:
    pixels: Array = imagecodecs.jpeg8_decode(bitstream, outcolorspace=COLOR_SPACES[channel_count])
    return np.atleast_3d(pixels)[np.newaxis]


def _apply_orientation(samples: Array, orientation: int) -> Array:
    samples = samples.swapaxes(1, 2) if orientation & TRANSPOSE else samples
    return samples[:, :: -1 if orientation & FLIP_ROWS else 1, :: -1 if orientation & FLIP_COLUMNS else 1]


def _check_dimensions(data: memoryview, height: int, width: int) -> None:
    """Check the `SizeHeader` of the JPEG XL file `data`, before an image of that size is allocated."""
    while (box_type := bytes(data[4:8])) not in (b"jxlc", b"jxlp"):
        require_range("a JPEG XL box length", box_length := int.from_bytes(data[:4]), 8, len(data))
        data = data[box_length:]
    bits = int.from_bytes(data[10 if box_type == b"jxlc" else 14 :][:10], "little")

    def read_bits(count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << count)
        return value

    def read_side() -> int:
        return 8 * (read_bits(5) + 1) if is_small else read_bits((9, 13, 18, 30)[read_bits(2)]) + 1

    is_small = read_bits(1)
    # A nonzero ratio code replaces the width by at most twice the height.
    is_match = read_side() == height and (read_bits(3) or read_side() == width)
    require_valid(is_match, f"the JPEG XL image must have {width}×{height} pixels")
