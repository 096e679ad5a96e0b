"""Detection of single images that are already stored with lossy compression."""

import os
import re
from pathlib import Path

from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.io.reading import detect_format

# For each lossy format, the bytes that mark its lossless mode. A chance match only selects lossless storage.
_IDENTITY_MATRIX = rb"colrnclx....\0\0"  # RGB without conversion to YCbCr, which lossless color requires
LOSSLESS_MARKERS = {
    "JPEG": rb"\xff\xc3\0[\x0b\x11\x14]",  # the frame header SOF3, for 1, 3 or 4 components
    "WebP": rb"VP8L",
    "AVIF": _IDENTITY_MATRIX,
    "HEIF": _IDENTITY_MATRIX,
}


def is_lossy_photograph(path: Path, layout: Layout, metadata: Metadata) -> bool:
    """Return whether `path` is a single lossy 8-bit image without calibration or georeferencing."""
    if layout.dtype.name != "uint8" or layout.frame_axes or metadata.is_measurement:
        return False
    marker = LOSSLESS_MARKERS.get(detect_format(path).name)
    if marker is None or _has_world_file(path):
        return False
    if marker == _IDENTITY_MATRIX and layout.color_shape[-1] == 1:  # lossless gray has no marker
        return False
    return not re.search(marker, path.read_bytes(), re.DOTALL)


def read_jpeg_source(source: object) -> bytes | None:
    """Return the contents of `source` if it is the path of a JPEG file."""
    if isinstance(source, str | os.PathLike) and detect_format(source).name == "JPEG":
        return Path(source).read_bytes()
    return None


def _has_world_file(path: Path) -> bool:
    """Return whether a world file, such as a.jgw, a.jpgw or a.wld for a.jpg, georeferences `path`."""
    suffixes = [".wld", *([f"{path.suffix}w", f"{path.suffix[:2]}{path.suffix[-1]}w"] if path.suffix else [])]
    spellings = (case(suffix) for suffix in suffixes for case in (str.lower, str.upper))
    return any(path.with_suffix(suffix).exists() for suffix in spellings)
