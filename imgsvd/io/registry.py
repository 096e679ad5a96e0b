"""The format registry: the signature, the capabilities and the implementing module of each file format."""

from dataclasses import dataclass, replace
from importlib import import_module
from types import ModuleType

from imgsvd.image.metadata import MEASUREMENT_FIELDS
from imgsvd.io.formats import PNG_MAX_DIMENSION


@dataclass(frozen=True)
class FormatCapabilities:
    """What the `write_file(file, picture)` of a format module can store. None means no restriction."""

    dtypes: tuple[str, ...] | None = ("uint8",)
    color_counts: tuple[int, ...] | None = (1, 3)
    max_dimension: int = 2**31 - 1
    supports_alpha: bool = False
    supports_frames: bool = False
    supports_axes: bool = False  # it stores the axis letters and their order
    has_color_space: bool = True  # readers interpret its samples in a color space, by default sRGB
    metadata_fields: frozenset[str] = frozenset()  # field names of `Metadata`
    supports_streaming: bool = False  # `write_file` takes a `Stream` instead of a `Picture`
    supports_quality: bool = False  # `write_file` takes a quality from 1 to 100 as its third argument


@dataclass(frozen=True)
class FileFormat:
    name: str
    signature: bytes  # a regular expression for the start of a file
    extensions: dict[str, FormatCapabilities | None]  # None for a read-only extension
    supports_streaming: bool = False  # its frames are read block by block, in bounded memory

    @property
    def module(self) -> ModuleType:
        return import_module(f"imgsvd.io.formats.{self.name.lower()}")


# The maximum dimensions are those of libjpeg, libwebp, libavif and GIF's 16-bit fields.
_UINT_DTYPES = ("uint8", "uint16")
_PHOTO_FIELDS, _TIMING_FIELDS = frozenset({"icc_profile", "exif"}), frozenset({"durations", "loop"})
_COLOR_FIELDS = frozenset({"cicp", "gamma", "primaries", "light_levels", "mastering_display"})
_ANIMATED = FormatCapabilities(supports_alpha=True, supports_frames=True)
_ARRAY = replace(_ANIMATED, dtypes=None, color_counts=None, supports_streaming=True)
_PNG_FIELDS = _PHOTO_FIELDS | _TIMING_FIELDS | _COLOR_FIELDS | {"dpi"}
_PNG = replace(_ANIMATED, dtypes=_UINT_DTYPES, max_dimension=PNG_MAX_DIMENSION, metadata_fields=_PNG_FIELDS)
_JPEG_FIELDS = _PHOTO_FIELDS | {"dpi"}
_JPEG = FormatCapabilities(max_dimension=65500, metadata_fields=_JPEG_FIELDS, supports_quality=True)
_JPEG_EXTENSIONS = dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG)
_TIFF_FIELDS = _PHOTO_FIELDS | _TIMING_FIELDS | MEASUREMENT_FIELDS | {"dpi", "attrs"}
_TIFF = replace(_ARRAY, supports_axes=True, metadata_fields=_TIFF_FIELDS)
_WEBP_FIELDS = _PHOTO_FIELDS | _TIMING_FIELDS
_WEBP = replace(_ANIMATED, max_dimension=16383, metadata_fields=_WEBP_FIELDS, supports_quality=True)
_AVIF_FIELDS = _PHOTO_FIELDS | {"durations"}
_AVIF = replace(_ANIMATED, max_dimension=16384, metadata_fields=_AVIF_FIELDS, supports_quality=True)
_GIF = replace(_ANIMATED, max_dimension=65535, metadata_fields=_TIMING_FIELDS)
_BMP = FormatCapabilities(metadata_fields=frozenset({"dpi"}))
_NPY = replace(_ARRAY, has_color_space=False)
_NETCDF_FIELDS = frozenset({"nodata", "spacing", "channel_names", "attrs"})
_NETCDF = replace(_NPY, supports_axes=True, metadata_fields=_NETCDF_FIELDS)
_PPM, _PGM = FormatCapabilities(_UINT_DTYPES), FormatCapabilities(_UINT_DTYPES, color_counts=(1,))
_PNM_EXTENSIONS = {".pgm": _PGM, ".ppm": _PPM, ".pnm": _PPM, ".pfm": FormatCapabilities(("float32",))}
_TIFF_SIGNATURE = rb"(?!.{128}DICM)(II[*+]\0|MM\0[*+])"  # a DICOM file may start with a TIFF header
_NETCDF_SIGNATURE = rb"CDF[\x01\x02\x05]|\x89HDF\r\n\x1a\n"  # netCDF-4 is a subset of HDF5
_VIDEO_SIGNATURE = rb"RIFF....AVI |....(ftyp(?!crx )|moov|mdat|wide|free)|\x1a\x45\xdf\xa3|\0\0\x01\xba|OggS"

FORMATS = (
    FileFormat("PNG", rb"\x89PNG\r\n\x1a\n", {".png": _PNG, ".apng": _PNG}),
    FileFormat("JPEG", rb"\xff\xd8\xff", {**_JPEG_EXTENSIONS, ".mpo": None}),
    FileFormat("TIFF", _TIFF_SIGNATURE, {".tif": _TIFF, ".tiff": _TIFF}, supports_streaming=True),
    FileFormat("WebP", rb"RIFF....WEBP", {".webp": _WEBP}),
    FileFormat("AVIF", rb"....ftyp(avi[fs]|m[is]f1(....){0,12}avi[fs])", {".avif": _AVIF}),
    FileFormat("HEIF", rb"....ftyp(he[iv][cxms]|m[is]f1)", {".heic": None, ".heif": None, ".hif": None}),
    FileFormat("GIF", rb"GIF8[79]a", {".gif": _GIF}),
    FileFormat("BMP", rb"BM.{12}[\x0c-\x7c]\0\0\0", {".bmp": _BMP}),
    FileFormat("PNM", rb"P[1-7Ff][\s#]", {**_PNM_EXTENSIONS, ".pbm": None, ".pam": None}),
    FileFormat("NPY", rb"\x93NUMPY", {".npy": _NPY}, supports_streaming=True),
    FileFormat("netCDF", _NETCDF_SIGNATURE, {".nc": _NETCDF, ".nc4": _NETCDF}, supports_streaming=True),
    FileFormat("ISVD", rb"\x89SVD", {".isvd": None}, supports_streaming=True),
    # Without extensions, a video is read only if named: a directory of photographs may contain long videos.
    FileFormat("video", _VIDEO_SIGNATURE, {}, supports_streaming=True),
)

# Read-only extensions have no entry.
CAPABILITIES = {
    extension: capabilities
    for file_format in FORMATS
    for extension, capabilities in file_format.extensions.items()
    if capabilities
}
FORMATS_BY_EXTENSION = {key: file_format for file_format in FORMATS for key in file_format.extensions}
READ_EXTENSIONS = frozenset(FORMATS_BY_EXTENSION)
WRITE_EXTENSIONS = frozenset(CAPABILITIES)
STREAMED_EXTENSIONS = frozenset(key for key in CAPABILITIES if CAPABILITIES[key].supports_streaming)
STREAMED_EXTENSIONS |= {".isvd"}
QUALITY_EXTENSIONS = frozenset(key for key in CAPABILITIES if CAPABILITIES[key].supports_quality)
_LOSSY_FORMATS = ("JPEG", "GIF", "AVIF")
LOSSY_EXTENSIONS = frozenset(key for key in CAPABILITIES if FORMATS_BY_EXTENSION[key].name in _LOSSY_FORMATS)
