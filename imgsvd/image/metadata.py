"""`Metadata`: the fields that describe an image's samples, in one type for every format."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from imgsvd.image.attrs import normalize_attrs
from imgsvd.image.layout import Layout
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.errors import ImgsvdError

# The fields that mark samples as measured data.
MEASUREMENT_FIELDS = frozenset(
    {"nodata", "spacing", "channel_names", "lookup_tables", "georeferencing", "imagej", "ome"}
)


class Spacing(NamedTuple):
    """The distance between adjacent samples along an axis, such as 0.1 "um" or 2.5 "s"."""

    step: float
    unit: str


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Metadata:
    """The metadata fields of `Picture` and `LazyPicture`. All are optional; all but bytes are valid JSON."""

    # The color space, which is stored but not applied.
    icc_profile: bytes | None = None
    cicp: tuple[int, int, int, int] | None = None  # ITU-T H.273: primaries, transfer, matrix, full range
    gamma: float | None = None  # as PNG states it: 0.45455 is about sRGB
    primaries: tuple[float, ...] | None = None  # x and y of white, red, green and blue
    light_levels: tuple[float, float] | None = None  # MaxCLL and MaxFALL, in cd/m²
    mastering_display: tuple[float, ...] | None = None  # x, y of red, green, blue, white; max, min cd/m²

    dpi: tuple[float, float] | None = None  # horizontal and vertical
    durations: tuple[float, ...] | None = None  # of each frame of an animation, in milliseconds
    loop: int | None = None  # the number of plays; 0 means infinite

    # Measurements.
    nodata: float | None = None  # the value that marks a missing sample
    spacing: Mapping[str, Spacing] | None = None  # by the letter of the axis
    channel_names: tuple[str, ...] | None = None
    lookup_tables: bytes | None = None  # for each channel 256 reds, 256 greens and 256 blues
    georeferencing: Mapping[str, Any] | None = None  # GeoTIFF's and GDAL's tags, by name
    imagej: Mapping[str, Any] | None = None  # other ImageJ settings: calibration, origin, display ranges
    ome: Mapping[str, Any] | None = None  # OME's image name, and the channels' colors and wavelengths

    attrs: Mapping[str, Any] | None = None  # the user's metadata: JSON values, at most 16 MiB
    exif: bytes | None = None  # without its orientation, which is already applied
    dropped: tuple[str, ...] = ()  # the names of the file's other metadata, which no output includes

    def __post_init__(self) -> None:
        for name, value in self.get_set_fields().items():
            try:
                object.__setattr__(self, name, _normalize_field(name, value))
            except AttributeError, TypeError, ValueError:
                expected = _EXAMPLES.get(name, "as docs/python.md describes it")
                raise ImgsvdError(f"{name} must be {expected}, got {value!r:.60}") from None

    def get_set_fields(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, by name."""
        values = ((field, getattr(self, field.name)) for field in fields(Metadata))
        return {field.name: value for field, value in values if value is not field.default}

    @property
    def is_measurement(self) -> bool:
        """Whether any field marks the samples as measured data rather than as an image for viewing."""
        return not MEASUREMENT_FIELDS.isdisjoint(self.get_set_fields())

    def check_durations(self, layout: Layout) -> None:
        """Raise `ImgsvdError` unless `durations` is unset or has one element for each frame of `layout`."""
        frame_count = layout.frames_shape[0]
        if self.durations is not None and len(self.durations) != frame_count:
            raise ImgsvdError(f"got {len(self.durations)} durations for {frame_count} frames; give one each")

    def extract_spatial(self) -> Metadata:
        """Return only the fields that locate samples in space and time, for other values on the same grid."""
        tags = {name: tag for name, tag in (self.georeferencing or {}).items() if name != "GDAL_METADATA"}
        return Metadata(
            dpi=self.dpi,
            durations=self.durations,
            loop=self.loop,
            spacing=self.spacing,
            georeferencing=tags or None,
        )

    def select_frames(self, layout: Layout, start: int, stop: int) -> Metadata:
        """Return the metadata of the frames from `start` to `stop` of an image with `layout`."""
        metadata = self.drop_mismatched_labels(layout)
        settings = dict(metadata.imagej or {})
        if labels := settings.get("Labels"):
            page_indices = compute_page_indices(layout)
            is_per_page = len(labels) == page_indices.size
            indices = np.sort(page_indices[start:stop], axis=None) if is_per_page else range(start, stop)
            settings["Labels"] = [labels[index] for index in indices]
        if "Z" in layout.axes and "zorigin" in settings:  # the slice index of z = 0
            stride = layout.get_length("T") if layout.frame_axes.startswith("Z") else 1
            settings["zorigin"] -= start // stride % layout.get_length("Z")
        durations = self.durations and self.durations[start:stop]
        return replace(metadata, durations=durations, imagej=settings or None)

    def drop_mismatched_labels(self, layout: Layout) -> Metadata:
        """Move ImageJ's slice labels to `dropped` unless there is one for each frame or page of `layout`."""
        settings, (frame_count, _, _, channel_count) = dict(self.imagej or {}), layout.frames_shape
        if len(settings.pop("Labels", ())) in (0, frame_count, frame_count * channel_count):
            return self
        return replace(self, imagej=settings or None, dropped=(*self.dropped, "ImageJ labels"))

    def get_display_names(self) -> dict[str, str]:
        """Return the name that messages use for each field that is set."""
        values = self.get_set_fields().items()
        return {field: _DISPLAY_NAMES[field] for field, value in values if field != "dropped" and value != {}}


_DISPLAY_NAMES = {
    "icc_profile": "color profile",
    "cicp": "CICP code",
    "gamma": "gamma",
    "primaries": "primaries",
    "light_levels": "HDR light levels",
    "mastering_display": "HDR light levels",
    "dpi": "resolution",
    "durations": "timing",
    "loop": "loop count",
    "nodata": "NoData value",
    "spacing": "calibration",
    "channel_names": "channel names",
    "lookup_tables": "lookup tables",
    "georeferencing": "georeferencing",
    "imagej": "ImageJ settings",
    "ome": "OME metadata",
    "attrs": "attrs",
    "exif": "EXIF",
}
_LENGTHS = {"cicp": 4, "primaries": 8, "light_levels": 2, "mastering_display": 10, "dpi": 2}
_EXAMPLES = {name: f"{length} numbers" for name, length in _LENGTHS.items()} | {
    "dpi": "(horizontal, vertical), for example (300, 300)",
    "nodata": "a number",
    "spacing": "a step and a unit for each axis, for example {'X': (0.1, 'um')}",
}


def compute_page_indices(layout: Layout) -> IntArray:
    """Return the index of the YX plane of each frame and channel in `layout`. A trailing C is one plane."""
    single_axes = "YXC" if layout.axes.endswith("XC") else "YX"
    shape = [1 if axis in single_axes else layout.get_length(axis) for axis in layout.axes]
    indices = np.arange(math.prod(shape)).reshape(shape)
    return Layout(indices.shape, indices.dtype, layout.axes).to_frames(indices)[:, 0, 0]


def _normalize_field(name: str, value: Any) -> Any:
    """Convert `value` of the field `name` to plain Python values, with tuples for lists."""
    if name in ("nodata", "gamma"):
        if not isinstance(value, Real):
            raise TypeError
        return np.asarray(value).item()
    if name == "attrs":
        return normalize_attrs(value)
    if name == "spacing":
        return {axis.upper(): Spacing(_parse_step(step), str(unit)) for axis, (step, unit) in value.items()}
    if name in ("georeferencing", "imagej", "ome"):
        return {key: tuple(item) if isinstance(item, list) else item for key, item in value.items()}
    if name in ("channel_names", "dropped"):
        return tuple(map(str, value))
    if name == "durations" or name in _LENGTHS:
        if len(value) != _LENGTHS.get(name, len(value)):
            raise ValueError
        return tuple(map(int if name == "cicp" else float, value))
    return value


def _parse_step(step: Any) -> float:
    if not 0 < abs(float(step)) < math.inf:
        raise ValueError
    return float(step)
