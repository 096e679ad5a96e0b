"""Conversion of an xarray `DataArray` to a `Stream`, and of an image's metadata to xarray's labels."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from imgsvd.image.external import ExternalArray
from imgsvd.image.labels import (
    BOOLEAN_KEY,
    LABELS_KEY,
    get_dimension_names,
    get_labels,
    infer_axes,
    parse_value,
    serialize_labels,
)
from imgsvd.image.layout import Layout, infer_layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.stream import Stream
from imgsvd.utils.errors import warn

# xarray's conventions for a `DataArray` in a file, if it has no name or that of a coordinate.
UNNAMED_VARIABLE, NAME_ATTRIBUTE = "__xarray_dataarray_variable__", "__xarray_dataarray_name__"


class DataArrayLabels(NamedTuple):
    """The parsed labels of an image. `coordinates` has the (dimensions, values, attributes) of each name."""

    name: Any
    dimensions: dict[str, str]  # by the letter of the axis
    coordinates: dict[str, tuple[Any, ...]]
    attrs: dict[str, Any]
    dataset_attrs: dict[str, Any]
    cf_encoded_names: list[str]  # of the variables whose times are numbers with a CF `units` attribute


def convert_data_array(array: Any, axes: str | None = None, *, assume_frames: bool = False) -> Stream:
    """Wrap the `DataArray` `array` without loading it. Its labels are stored in `attrs`."""
    axes = axes or (infer_axes(array) if array.ndim >= 2 else "YX")
    padded = array if array.ndim >= 2 else array.expand_dims(["_Y", "_X"][array.ndim :])
    samples = ExternalArray(padded.variable)  # sliced faster than a `DataArray`, which has coordinates
    layout = infer_layout(samples.shape, samples.dtype, axes, assume_frames=assume_frames)
    attrs = {LABELS_KEY: serialize_labels(array, layout)} | (
        {BOOLEAN_KEY: True} if array.dtype == bool else {}
    )
    metadata = Metadata(nodata=samples.nodata, attrs=attrs)
    return replace(Stream.from_array(samples, layout, metadata), has_mask=samples.has_mask)


def parse_labels(layout: Layout, metadata: Metadata) -> DataArrayLabels:
    """Return the stored labels, and coordinates from `spacing` and `channel_names` where there are none."""
    labels, dimensions = get_labels(metadata), get_dimension_names(layout, metadata)
    lengths = {name: layout.get_length(axis) for axis, name in dimensions.items()}
    coordinates: dict[str, tuple[Any, ...]] = {}
    for axis, name in dimensions.items():
        if spacing := (metadata.spacing or {}).get(axis):
            coordinates[name] = ((name,), np.arange(lengths[name]) * spacing.step, {"units": spacing.unit})
        if axis == "C" and metadata.channel_names:
            channel_names = [*metadata.channel_names, "alpha"][: lengths[name]]
            coordinates[name] = ((name,), np.array(channel_names), {})
    is_cf_encoded, encoded_names = labels.get("is_cf_encoded", False), []
    for name, coordinate in labels.get("coords", {}).items():
        values = parse_value(coordinate["values"])
        if values.shape != tuple(map(lengths.get, coordinate["dims"], values.shape, strict=False)):
            warn(f"the coordinate {name} is omitted: its shape {values.shape} does not match {lengths}")
            continue
        coordinates[name] = (tuple(coordinate["dims"]), values, parse_value(coordinate["attrs"]))
        encoded_names += [name] * (coordinate["is_cf_encoded"] or is_cf_encoded)
    user_attrs = {key: value for key, value in (metadata.attrs or {}).items() if value is not labels}
    user_attrs.pop(BOOLEAN_KEY, None)
    attrs, dataset_attrs = (parse_value(labels.get(key)) or {} for key in ("attrs", "dataset_attrs"))
    name = parse_value(labels.get("name", "image"))
    if name is None or name in coordinates or name in lengths:
        name, dataset_attrs = UNNAMED_VARIABLE, dataset_attrs | ({NAME_ATTRIBUTE: name} if name else {})
    encoded_names += [name] * is_cf_encoded
    return DataArrayLabels(name, dimensions, coordinates, attrs | user_attrs, dataset_attrs, encoded_names)
