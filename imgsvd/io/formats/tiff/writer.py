"""Writing TIFF: uncompressed, which every program reads, in the dialect that stores the most metadata."""

import io
import json
import math
from dataclasses import replace
from fractions import Fraction
from typing import Any, BinaryIO

import numpy as np
import tifffile

from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from imgsvd.io.formats.raw import write_samples
from imgsvd.io.formats.tiff import geo, imagej, ome, tags
from imgsvd.io.formats.tiff.tags import DialectTags
from imgsvd.utils.arrays import Array, UInt8Array, get_mask
from imgsvd.utils.errors import ImgsvdError

BIGTIFF_BYTES = 2**32 - 2**25  # tifffile's threshold for switching from 32-bit offsets to BigTIFF
IFD_BYTES = 256  # an upper bound on the size of the tags of one page
PRIVATE_FIELDS = ("durations", "loop", "spacing", "channel_names", "lookup_tables", "imagej", "ome", "attrs")
IMAGEJ_PAGE_ORDERS = ("", "T", "Z", "C", "TZ", "TC", "ZC", "TZC")


def write_file(file: BinaryIO, stream: Stream) -> None:
    exif = stream.metadata.exif
    if not exif:
        _write_pages(file, stream)
    elif _exceeds_classic_tiff(stream.layout):
        raise ImgsvdError("a TIFF of 4 GB or more cannot hold EXIF data; omit --keep-exif")
    else:
        buffer = io.BytesIO()
        _write_pages(buffer, stream)
        file.write(tags.add_exif_tags(buffer, exif))


def _write_pages(file: BinaryIO, stream: Stream) -> None:
    """Write the pages with space reserved for their samples, then the samples, and then any mask pages."""
    layout, metadata = stream.layout, stream.metadata
    file_layout, dialect = _choose_layout_and_dialect(layout, metadata)
    # ImageJ does not support BigTIFF. Above 4 GB it writes one IFD, and the samples of all pages after it.
    has_single_ifd = _exceeds_classic_tiff(layout) and dialect.description.startswith("ImageJ")
    is_bigtiff = _exceeds_classic_tiff(layout) and not has_single_ifd
    handle = tifffile.FileHandle(file, name="image.tif")  # the `name` of a file object may be an integer
    with tifffile.TiffWriter(handle, bigtiff=is_bigtiff, byteorder="<", ome=False) as writer:
        private_tags = _build_private_tags(stream, file_layout, dialect)
        offset_and_size = writer.write(
            shape=file_layout.shape[file_layout.axes.index("Y") :] if has_single_ifd else file_layout.shape,
            dtype=file_layout.dtype,
            **_build_color_options(file_layout, metadata),
            **_build_resolution_options(dialect, metadata),
            iccprofile=metadata.icc_profile,
            software=False,
            description=dialect.description.encode(),
            metadata=None,
            extratags=[*dialect.extra_tags, *geo.build_tags(metadata), *private_tags],
            returnoffset=True,
        )
        assert offset_and_size is not None  # the samples are uncompressed
        end_offset = file.tell()
        file.seek(offset_and_size[0])
        mask_writer = _MaskPageWriter(layout)
        for frames, rows, samples in write_samples(file, stream, file_layout):
            mask_writer.add_block(frames, rows, samples)
        file.seek(max(end_offset, file.tell()))
        if has_single_ifd and mask_writer.packed_mask is not None:
            raise ImgsvdError("an ImageJ stack of 4 GB or more cannot hold a mask; write .isvd instead")
        mask_writer.write_pages(writer, file_layout)


class _MaskPageWriter:
    """Accumulates the mask of a stream, and writes it as 1-bit pages in which 0 marks a missing sample."""

    def __init__(self, layout: Layout) -> None:
        frame_count, height, self._width, channel_count = layout.frames_shape
        self._shape = frame_count, height, math.ceil(self._width / 8), channel_count
        self.packed_mask: UInt8Array | None = None

    def add_block(self, frames: slice, rows: slice, samples: Array) -> None:
        if (mask := get_mask(samples)) is not None:
            if self.packed_mask is None:
                self.packed_mask = np.zeros(self._shape, np.uint8)
            self.packed_mask[frames, rows] = np.packbits(mask, axis=2)

    def write_pages(self, writer: tifffile.TiffWriter, layout: Layout) -> None:
        """Write a page for each plane of `layout`, or for each plane and channel if the channels differ."""
        if self.packed_mask is None:
            return
        shape = tuple(self._shape[2] if axis == "X" else layout.get_length(axis) for axis in layout.axes)
        bits = replace(layout, shape=shape).from_frames(self.packed_mask)
        if layout.axes.endswith("C"):
            bits = bits[..., 0] if (bits == bits[..., :1]).all() else np.moveaxis(bits, -1, -3)
        for index in np.ndindex(bits.shape[:-2]):
            valid = np.unpackbits(bits[index], axis=1, count=self._width) == 0
            text = json.dumps({"shape": valid.shape})  # without it, tifffile rejects the image's description
            writer.write(
                valid, photometric="mask", subfiletype=4, software=False, description=text, metadata=None
            )


def _build_private_tags(stream: Stream, file_layout: Layout, dialect: DialectTags) -> list[tuple[Any, ...]]:
    """Return a private tag for the metadata of `stream` that `dialect` cannot store, if there is any."""
    layout, values = stream.layout, stream.metadata.get_set_fields()
    names = (*PRIVATE_FIELDS, "dpi") if dialect.resolution else PRIVATE_FIELDS  # both use the resolution tags
    fields = {name: values[name] for name in names if name in values and name not in dialect.stored_fields}
    if layout != file_layout or not dialect.preserves_axes:
        fields |= {"axes": layout.axes, "shape": layout.shape}
    return [tags.build_private_tag(fields)] if fields else []


def _build_resolution_options(dialect: DialectTags, metadata: Metadata) -> dict[str, Any]:
    resolution = dialect.resolution or metadata.dpi
    return {
        "resolution": resolution and tuple(map(_to_rational, resolution)),
        "resolutionunit": "inch" if metadata.dpi and not dialect.resolution else "none",
    }


def _choose_layout_and_dialect(layout: Layout, metadata: Metadata) -> tuple[Layout, DialectTags]:
    """Return the layout in which an image with `layout` is stored, and the dialect tags that describe it."""
    is_interleaved = bool(metadata.georeferencing) or layout.has_alpha  # GDAL and alpha require interleaving
    file_layout = _to_page_layout(layout, channels_last=is_interleaved)
    is_ome = metadata.ome is not None
    is_calibrated = is_ome or any((metadata.spacing, metadata.lookup_tables, metadata.imagej))
    if (is_interleaved and not is_ome) or not (is_calibrated or tags.get_page_axes(file_layout).strip("F")):
        return file_layout, _build_tifffile_tags(file_layout, metadata)
    planar_layout = file_layout if is_interleaved else _move_channels_to_pages(file_layout)
    page_order, dtype = tags.get_dialect_axes(planar_layout).partition("Y")[0], file_layout.dtype.name
    needs_ome = is_ome or (metadata.channel_names and not metadata.imagej)
    if dtype in imagej.DTYPES and page_order in IMAGEJ_PAGE_ORDERS and not needs_ome:
        return planar_layout, imagej.build_tags(planar_layout, metadata)
    if dtype in ome.DTYPES and (ome.has_positions(planar_layout) or len(set(page_order)) == len(page_order)):
        return planar_layout, ome.build_tags(planar_layout, metadata)
    return file_layout, _build_tifffile_tags(file_layout, metadata)


def _move_channels_to_pages(layout: Layout) -> Layout:
    """Make a trailing C axis of `layout` a page axis. Microscopy software interleaves only 8-bit RGB."""
    if not layout.axes.endswith("C") or (layout.dtype == np.uint8 and layout.shape[-1] == 3):
        return layout
    return _reorder_axes(layout, tags.get_page_axes(layout) + "CYX")


def _build_tifffile_tags(layout: Layout, metadata: Metadata) -> DialectTags:
    """Return the JSON description of `layout` in tifffile's "shaped" dialect."""
    fields: dict[str, Any] = {"shape": layout.shape}
    if not layout.has_default_axes:
        fields["axes"] = layout.axes.replace("XC", "XS").replace("F", "Q")
    if metadata.durations:
        fields["animation"] = {"durations": metadata.durations, "loop": metadata.loop}
    return DialectTags(json.dumps(fields), [], ("durations", "loop"), preserves_axes=layout.has_default_axes)


def _to_page_layout(layout: Layout, *, channels_last: bool) -> Layout:
    """Reorder `layout` to end in YXC unless it ends in YX or YXC, and remove other axes of length 1."""
    is_page_order = layout.axes.endswith("YXC") or (layout.axes.endswith("YX") and not channels_last)
    axes = layout.axes if is_page_order else layout.frame_axes + "YXC"
    retained_axes = "".join(axis for axis in axes if axis in "YX" or layout.get_length(axis) > 1)
    return _reorder_axes(layout, retained_axes)


def _reorder_axes(layout: Layout, axes: str) -> Layout:
    return replace(layout, shape=tuple(map(layout.get_length, axes)), axes=axes)


def _build_color_options(layout: Layout, metadata: Metadata) -> dict[str, Any]:
    """Return tifffile's color options. 3 channels are RGB unless they are bands, or named and not uint8."""
    sample_count = layout.shape[-1] if layout.axes.endswith("C") else 1
    table = metadata.lookup_tables
    if table and len(table) == 3 * 256 and layout.dtype == np.uint8 and layout.get_length("C") == 1:
        palette = np.frombuffer(table, np.uint8).reshape(3, 256).astype(np.uint16) * 257
        return {"photometric": "palette", "colormap": palette}
    names = metadata.channel_names
    has_bands = names == tags.DEFAULT_BAND_NAMES or (names and layout.dtype != np.uint8)
    is_rgb = sample_count - layout.has_alpha == 3 and not has_bands
    extra_band_count = 0 if is_rgb else sample_count - layout.has_alpha - 1
    return {
        "photometric": "rgb" if is_rgb else "minisblack",
        "planarconfig": "contig" if sample_count > 1 else None,
        "extrasamples": ["unspecified"] * extra_band_count + ["unassalpha"] * layout.has_alpha or None,
    }


def _to_rational(value: float) -> tuple[int, int]:
    """Return the fraction of two 32-bit integers that is nearest to `value`, such as 113 / 10 for 11.3."""
    max_denominator = max(int((2**32 - 1) / max(abs(value), 1)), 1)
    return Fraction(abs(value)).limit_denominator(max_denominator).as_integer_ratio()


def _exceeds_classic_tiff(layout: Layout) -> bool:
    frame_count, _, _, channel_count = layout.frames_shape
    data_bytes = math.prod(layout.shape) * layout.dtype.itemsize
    return data_bytes + frame_count * channel_count * IFD_BYTES > BIGTIFF_BYTES
