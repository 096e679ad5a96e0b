"""One variable of a netCDF-3 or netCDF-4 file, through xarray. Outputs are netCDF-4, and are not packed.

Times stay numbers with their `units` and `calendar`, so that every calendar is restored exactly.

References
----------
NetCDF Climate and Forecast (CF) Metadata Conventions, sections 2.5.1 (missing data) and 8.1 (packed data).
"""

import io
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from imgsvd.image.data_array import convert_data_array, parse_labels
from imgsvd.image.labels import LABELS_KEY, get_labels, is_boolean, serialize_coordinates, serialize_value
from imgsvd.image.metadata import Metadata
from imgsvd.image.samples import cast_nodata, fill_missing_with_nan
from imgsvd.image.stream import Stream
from imgsvd.io.formats import ReadOptions, ScanResult
from imgsvd.io.input_file import FileVersion, InputFile
from imgsvd.io.unsupported import RECIPE_REMEDY, format_unsupported_message
from imgsvd.utils.arrays import Array
from imgsvd.utils.errors import ImgsvdError, require_extra
from imgsvd.utils.progress import track_progress

CHUNK_CACHE_BYTES = 2**28  # HDF5's default of a few megabytes decompresses a chunk again for each frame
DECODED_ATTRIBUTES = frozenset({"scale_factor", "add_offset", "_Unsigned", "missing_value"})
REFERENCE_ATTRIBUTES = ("bounds", "climatology", "grid_mapping")  # they name variables that hold no data
RANGE_ATTRIBUTES = frozenset({"valid_min", "valid_max", "valid_range"})
MAX_LISTED_VARIABLES = 40


def scan_file(file: BinaryIO, options: ReadOptions) -> ScanResult:
    group, _, name = (options.variable or "").rpartition("/")
    if (signature := file.read(4)) == b"CDF\x05":
        raise NotImplementedError("CDF-5")
    file.seek(0)
    if not signature.startswith(b"CDF"):
        stream = _open_netcdf4(file, group, name)
    elif isinstance(file, InputFile) and isinstance(file.name, str):
        stream = _open_mapped_netcdf3(Path(file.name).absolute(), file.version, name)
    else:
        stream = _convert_variable(_open_dataset(io.BytesIO(file.read()), engine="scipy"), name)
    return ScanResult.from_stream(stream.layout.shape, lambda: stream)


def _open_dataset(source: Any, **options: Any) -> Any:
    with require_extra("xarray", "netCDF files"):
        import xarray as xr
    return xr.open_dataset(source, decode_cf=False, cache=False, create_default_indexes=False, **options)


def _open_mapped_netcdf3(path: Path, version: FileVersion, name: str) -> Stream:
    """SciPy loads a file object completely, but maps a path. It is closed after each block to free memory."""
    with require_extra("xarray", "netCDF files"):
        from xarray.backends import ScipyDataStore

    with ScipyDataStore(path) as store:
        stream = _convert_variable(_open_dataset(store), name)

    def read_block(frames: slice, rows: slice) -> Array:
        with InputFile(path, version) as file, file.detect_changes(), store:
            return stream.source(frames, rows)

    return replace(stream, source=read_block)


def _open_netcdf4(file: BinaryIO, group: str, name: str) -> Stream:
    """Open a variable of `file`. netCDF-4 is HDF5 with a provenance attribute or with dimension scales."""
    with require_extra("xarray", f"for an HDF5 file, {RECIPE_REMEDY}; netCDF-4 files"):
        import h5netcdf
        import h5py
        from xarray.backends import H5NetCDFStore

    root = h5py.File(file, "r", rdcc_nbytes=CHUNK_CACHE_BYTES)
    variables: dict[str, Any] = {}
    root.visititems(lambda key, item: variables.update({key: item} if "DIMENSION_LIST" in item.attrs else {}))
    if not variables and "_NCProperties" not in root.attrs:
        raise ImgsvdError(format_unsupported_message("HDF5"))
    if group.strip("/") not in {"", *(path.rpartition("/")[0] for path in variables)}:
        raise ImgsvdError(f"the file has no variable in the group {group!r}; {_format_remedy([*variables])}")
    netcdf_file = h5netcdf.File(root, "r", phony_dims="access", decode_vlen_strings=True)
    dataset = _open_dataset(H5NetCDFStore(netcdf_file, group or None))
    for item in dataset, *dataset.variables.values():
        item.attrs = _convert_attrs(item.attrs)
    stream = _convert_variable(dataset, name, [path for path in variables if "/" in path and not group])

    def read_block(frames: slice, rows: slice, _open_variables: object = variables) -> Array:
        """Refer to `variables`, because HDF5 discards the chunk cache of a variable that is not open."""
        return stream.source(frames, rows)

    return replace(stream, source=read_block)


def _format_remedy(names: list[str]) -> str:
    listed = ", ".join(names[:MAX_LISTED_VARIABLES]) + ", …" * (len(names) > MAX_LISTED_VARIABLES)
    return f"pass --variable (variable= in Python) with one of {listed}" if names else "pass another file"


def _convert_variable(stored: Any, name: str, nested_names: Sequence[str] = ()) -> Stream:
    """Return the variable `name` of the undecoded dataset `stored`. An empty `name` selects the only one."""
    import xarray as xr

    dataset = xr.decode_cf(stored, decode_times=False, decode_timedelta=False)
    attribute_sets = [variable.attrs for variable in dataset.variables.values()]
    references = " ".join(str(attrs.get(key, "")) for attrs in attribute_sets for key in REFERENCE_ATTRIBUTES)
    dataset = dataset.set_coords(dataset.data_vars.keys() & set(references.replace(":", " ").split()))
    names = [str(key) for key, variable in dataset.data_vars.variables.items() if variable.ndim]
    names += nested_names
    if name not in dataset.variables and (name or len(names) != 1 or names[0] not in dataset.variables):
        cause = f"no variable {name!r}" if name else f"{len(names)} variable{'s' * (len(names) != 1)}"
        raise ImgsvdError(f"the file has {cause}; {_format_remedy(names)}")
    name, nodata = name or names[0], None
    if stored[name].dtype.kind in "iu" and DECODED_ATTRIBUTES.isdisjoint(stored[name].attrs):
        # Integers that are not packed keep their dtype, with NoData instead of NaN.
        nodata = stored.variables[name].attrs.pop("_FillValue", None)
        dataset[name] = xr.decode_cf(stored, decode_times=False, decode_timedelta=False).variables[name]
    array = _unpack_valid_range(dataset[name])
    stream = convert_data_array(array, assume_frames=True)
    # The coordinates of the dataset include cell bounds, which have a dimension that `array` lacks.
    bounds = {value.attrs.get(key) for value in array.coords.values() for key in REFERENCE_ATTRIBUTES}
    cell_bounds = {key: dataset.variables[key] for key in dataset.variables if key in bounds}
    labels = get_labels(stream.metadata)
    labels["coords"] |= serialize_coordinates(cell_bounds)
    labels |= {"dataset_attrs": serialize_value(dataset.attrs), "is_cf_encoded": True}
    dropped = ("other variables",) * bool(set(names) - {array.name})
    attrs = {**(stream.metadata.attrs or {}), LABELS_KEY: labels}
    return replace(stream, metadata=Metadata(nodata=nodata, attrs=attrs, dropped=dropped))


def _unpack_valid_range(array: Any) -> Any:
    """Convert the limits of a packed `array` to unpacked units. Otherwise readers mask valid samples."""
    scale, offset = array.encoding.get("scale_factor", 1), array.encoding.get("add_offset", 0)
    for key in RANGE_ATTRIBUTES & array.attrs.keys():
        if (scale, offset) != (1, 0) and (limit := np.asarray(array.attrs[key])).dtype.kind in "iu":
            array = array.assign_attrs({key: limit.astype(array.dtype) * scale + offset})
    return array


def write_file(file: BinaryIO, stream: Stream) -> None:
    with require_extra("xarray", "netCDF files"):
        import h5netcdf
        import xarray as xr

    layout, labels = stream.layout, parse_labels(stream.layout, stream.metadata)
    if "/" in (name := str(labels.name)):
        raise ValueError(f"the variable name {name!r} contains a slash")
    # xarray encodes the coordinates. It would load the samples completely, so h5netcdf appends them.
    coordinates = {key: (*value[:2], _convert_attrs(value[2])) for key, value in labels.coordinates.items()}
    dataset = xr.Dataset(coordinates, attrs=_convert_attrs(labels.dataset_attrs))
    dataset.to_netcdf(cast("io.IOBase", file), engine="h5netcdf")
    attrs, dtype = _convert_attrs(labels.attrs), layout.dtype
    if has_booleans := is_boolean(dtype, stream.metadata):
        attrs["dtype"], dtype = "bool", np.dtype("i1")  # xarray's convention
    elif stream.has_mask or dtype.kind == "f":
        dtype = np.promote_types(dtype, "f4")
    fill_value = cast_nodata(dtype, stream.metadata.nodata)
    if attrs.pop("_FillValue", None) is None and "missing_value" in attrs:
        fill_value = None
    elif fill_value is None and dtype.kind == "f":
        fill_value = np.nan
    dimensions = labels.dimensions
    names = {*dimensions.values()}
    auxiliary = [key for key, value in coordinates.items() if key not in names and names.issuperset(value[0])]
    with h5netcdf.File(file, "a") as root:
        for axis, dimension in dimensions.items():
            if dimension not in root.dimensions:
                root.dimensions[dimension] = layout.get_length(axis)
        variable = root.create_variable(name, tuple(dimensions.values()), dtype, fillvalue=fill_value)
        variable.attrs.update(attrs | ({"coordinates": " ".join(auxiliary)} if auxiliary else {}))
        for frames, rows in track_progress(stream.split_blocks(), "writing"):
            samples = stream.read(frames, rows)
            samples = fill_missing_with_nan(samples, None) if stream.has_mask else samples
            samples = (samples > 127 if has_booleans else samples).astype(dtype, copy=False)
            for region in layout.split_regions(frames, rows):
                cropped = layout.crop(region)
                block, samples = np.split(samples, cropped.frames_shape[:1])
                key = tuple(region[layout.axes.index(axis)] for axis in dimensions)
                variable[key] = cropped.from_frames(block).reshape([*map(cropped.get_length, dimensions)])


def _convert_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    return {key: _convert_attribute(value) for key, value in attrs.items()}


def _convert_attribute(value: Any) -> Any:
    """Return `value` as text or numbers. What netCDF has no type for, such as a dictionary, becomes JSON."""
    if isinstance(value, str):  # h5netcdf decodes character attributes as ASCII, and escapes other bytes
        return value.encode(errors="surrogateescape").decode(errors="replace")
    items = list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1 else [value]
    kinds = {np.asarray(item).dtype.kind if np.isscalar(item) else "O" for item in items}
    if kinds <= set("iuf") or kinds == {"S"}:
        return value
    if kinds == {"U"}:
        return list(map(str, items))
    return json.dumps(value, default=lambda item: item.tolist() if hasattr(item, "tolist") else str(item))
