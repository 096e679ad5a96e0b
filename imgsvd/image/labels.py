"""The labels of an xarray `DataArray` (name, dimensions, coordinates and attributes) as JSON in `attrs`.

docs/adapters.md specifies the representation.
"""

import math
import sys
from base64 import b64decode, b64encode
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from imgsvd.image.layout import MAX_SAMPLES, Layout, check_sample_count
from imgsvd.image.metadata import Metadata
from imgsvd.utils.errors import ImgsvdError, warn

LABELS_KEY = "xarray"
BOOLEAN_KEY = "imgsvd.is_boolean"  # marks samples that were converted from Booleans to 0 and 255
RESERVED_KEYS = (LABELS_KEY, BOOLEAN_KEY)

# The first name of each axis is its dimension name in an image without labels.
_DIMENSION_NAMES = {
    "X": ("x", "lon", "longitude", "rlon", "west_east", "col", "column", "width"),
    "Y": ("y", "lat", "latitude", "rlat", "south_north", "row"),
    "T": ("time", "t", "valid_time"),
    "Z": ("z", "level", "lev", "plev", "pressure_level", "depth", "altitude"),
    "C": ("channel", "c", "channels", "band", "bands", "wavelength", "color", "rgb", "rgba"),
    "F": ("frame", "f"),
}
_AXES_BY_NAME = {name: axis for axis, names in _DIMENSION_NAMES.items() for name in names}
# If X or Y is unidentified, it replaces the axis of the lowest priority.
_PRIORITIES = {"": 0, "F": 1, "T": 1, "Z": 1, "C": 2, "Y": 3, "X": 3}


def is_data_array(value: object) -> bool:
    """Test without importing xarray: if it is not loaded, `value` cannot be a `DataArray`."""
    return isinstance(value, getattr(sys.modules.get("xarray"), "DataArray", ()))


def infer_axes(array: Any) -> str | None:
    """Return the axes of the `DataArray` `array`, or None if none of its dimensions can be identified.

    Unidentified dimensions become X and Y, starting from the last one, and then frame axes.
    """
    if array.ndim > 5:
        raise ImgsvdError(f"an image has at most 5 axes, got the dimensions {array.dims}; select along one")
    letters = [_identify_axis(array[dimension]) for dimension in array.dims]
    if not any(letters):
        return None
    letters = ["" if letter in letters[:index] else letter for index, letter in enumerate(letters)]
    for axis in (axis for axis in "XY" if axis not in letters):
        letters[min(reversed(range(array.ndim)), key=lambda index: _PRIORITIES[letters[index]])] = axis
    unused = (axis for axis in "FZT" if axis not in letters)
    return "".join([letter or next(unused) for letter in letters])


def _identify_axis(coordinate: Any) -> str:
    """Return the axis letter that the name, the CF `axis` attribute or the dtype implies, or ""."""
    names = (coordinate.name, coordinate.attrs.get("axis"), "t" if coordinate.dtype.kind == "M" else None)
    return next((axis for name in names if (axis := _AXES_BY_NAME.get(str(name).lower()))), "")


def serialize_labels(array: Any, layout: Layout) -> dict[str, Any]:
    """Return the labels of the `DataArray` `array`, whose dimensions are the last axes of `layout`."""
    dimensions = [None] * (2 - array.ndim) + [str(dimension) for dimension in array.dims]
    return {
        "name": serialize_value(array.name),
        "dims": dict(zip(layout.axes, dimensions, strict=True)),
        "attrs": serialize_value(array.attrs),
        "coords": serialize_coordinates(array.coords.variables),
    }


def serialize_coordinates(variables: Mapping[Any, Any]) -> dict[str, Any]:
    """Return xarray's `variables` as JSON. cftime dates become numbers with CF's `units` and `calendar`."""
    from xarray.coders import CFDatetimeCoder

    coordinates = {}
    for name, variable in variables.items():
        if getattr(variable.dtype, "tz", None):
            warn(f"the coordinate {name} is stored in UTC, without its time zone {variable.dtype.tz}")
        if variable.dtype == object and isinstance(variable.values.flat[0], tuple):
            warn(f"only the levels of the MultiIndex {name} are stored; set_index restores it")
            continue
        if variable.dtype == object and all(isinstance(item, str) for item in variable.values.flat):
            variable = variable.to_base_variable().astype(str)  # as in netCDF; chunks="auto" rejects objects
        encoded = CFDatetimeCoder().encode(variable) if variable.dtype == object else variable
        coordinates[str(name)] = {
            "dims": [str(dimension) for dimension in variable.dims],
            "attrs": serialize_value(encoded.attrs),
            "is_cf_encoded": encoded.dtype != variable.dtype,
            "values": serialize_value(encoded.values),
        }
    return coordinates


def get_labels(metadata: Metadata) -> dict[str, Any]:
    """Return the labels in `metadata`, or an empty dictionary."""
    labels = (metadata.attrs or {}).get(LABELS_KEY)
    return labels if isinstance(labels, dict) and {"dims", "coords"} <= labels.keys() else {}


def is_boolean(dtype: np.dtype[Any], metadata: Metadata) -> bool:
    """Return whether samples of `dtype` with `metadata` were converted from Booleans."""
    return dtype == np.uint8 and BOOLEAN_KEY in (metadata.attrs or {})


def get_dimension_names(layout: Layout, metadata: Metadata) -> dict[str, str]:
    """Return the dimension name of each axis, except for axes that were added to a 0-D or 1-D array."""
    stored, names = get_labels(metadata).get("dims", {}), {}
    for axis, length in zip(layout.axes, layout.shape, strict=True):
        if stored.get(axis, "") is not None or length > 1:
            default = _DIMENSION_NAMES[axis][0]
            names[axis] = stored.get(axis) or default + "_" * (default in stored.values())
    return names


def select_labels(metadata: Metadata, selections: Mapping[str, slice | None]) -> Metadata:
    """Slice the coordinates along each axis in `selections`. None moves them to `metadata.dropped`."""
    if not (labels := get_labels(metadata)):
        return metadata
    slices = {labels["dims"].get(axis): selection for axis, selection in selections.items()}
    coordinates, dropped = dict(labels["coords"]), []
    for name, coordinate in labels["coords"].items():
        key = tuple(slices.get(dimension, slice(None)) for dimension in coordinate["dims"])
        if None in key:
            del coordinates[name]
            dropped.append(f"coordinate {name}")
        elif slices.keys() & coordinate["dims"]:
            coordinates[name] = coordinate | {
                "values": serialize_value(parse_value(coordinate["values"])[key])
            }
    attrs = {**(metadata.attrs or {}), LABELS_KEY: labels | {"coords": coordinates}}
    return replace(metadata, attrs=attrs, dropped=(*metadata.dropped, *dropped))


def serialize_value(value: Any) -> Any:
    """Return `value` as JSON, from which `parse_value` restores it with its dtype."""
    if isinstance(value, Mapping):
        return {"dict": {str(key): serialize_value(item) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [serialize_value(item) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or type(value) in (str, int, bool) or (type(value) is float and math.isfinite(value)):
        return value
    array = (
        np.asarray(value) if isinstance(value, np.ndarray | np.generic | float | complex | bytes) else None
    )
    if array is None or array.dtype.kind == "V":
        warn(f"the label {value!r:.60} is stored as a string, because its type is {type(value).__name__}")
        return str(value)
    description = {"shape": list(array.shape), "is_scalar": not isinstance(value, np.ndarray)}
    if array.dtype.kind in "OT":
        return description | {"dtype": "O", "items": serialize_value(array.ravel().tolist())}
    from imagecodecs import pcodec_encode

    array = array.astype(array.dtype.newbyteorder("<"), copy=False)
    data = pcodec_encode(array.ravel().view(_get_word_dtype(array.dtype))) if array.nbytes else b""
    return description | {"dtype": array.dtype.str, "pcodec": b64encode(data).decode()}


def parse_value(value: Any) -> Any:
    """Invert `serialize_value`."""
    if not isinstance(value, dict):
        return [parse_value(item) for item in value] if isinstance(value, list) else value
    if "dict" in value:
        return {key: parse_value(item) for key, item in value["dict"].items()}
    if "tuple" in value:
        return tuple(parse_value(value["tuple"]))
    dtype, count = np.dtype(value["dtype"]), math.prod(value["shape"])
    check_sample_count((count, dtype.itemsize), MAX_SAMPLES, "a coordinate")
    array = np.fromiter(parse_value(value["items"]), object) if dtype.hasobject else np.zeros(count, dtype)
    if not dtype.hasobject and value["pcodec"]:
        from imagecodecs import pcodec_decode

        words = array.view(_get_word_dtype(dtype))
        words[:] = pcodec_decode(b64decode(value["pcodec"]), shape=words.shape, dtype=words.dtype)
    return array[0] if value["is_scalar"] else array.reshape(value["shape"])


def _get_word_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the widest unsigned integer dtype whose size divides that of `dtype`."""
    return np.dtype(f"<u{math.gcd(dtype.itemsize, 8)}")
