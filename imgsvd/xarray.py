"""The xarray backend for `.isvd` files. xarray finds it through the entry point `xarray.backends`.

xarray imports this module whenever it opens any file, so the rest of the package is imported on demand.
"""

import os
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from imgsvd.utils.errors import require_extra

with require_extra("xarray", "labeled arrays"):
    import xarray as xr
    from xarray.backends import BackendArray, BackendEntrypoint, CachingFileManager, DummyFileManager
    from xarray.core import indexing  # documented in xarray's guide to adding a backend

if TYPE_CHECKING:
    from imgsvd.api.lazy import LazyPicture


class IsvdBackendEntrypoint(BackendEntrypoint):
    """Opens an `.isvd` file as a lazy dataset of one variable.

    Examples
    --------
    >>> import xarray as xr
    >>> imgsvd.write("ramp.isvd", xr.DataArray(np.eye(3), dims=("y", "x"), name="ramp"), overwrite=True)
    >>> xr.open_dataarray("ramp.isvd").sum("x").values
    array([1., 1., 1.])
    """

    description = "Open .isvd files with imgsvd"

    def guess_can_open(self, filename_or_obj: Any) -> bool:
        if isinstance(filename_or_obj, str | os.PathLike):
            return Path(filename_or_obj).suffix.lower() == ".isvd"
        if not (hasattr(filename_or_obj, "seekable") and filename_or_obj.seekable()):
            return False
        position, signature = filename_or_obj.tell(), filename_or_obj.read(4)
        filename_or_obj.seek(position)
        return bool(signature == b"\x89SVD")

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask_and_scale: bool = True,
        decode_times: Any = True,
        decode_timedelta: Any = None,
        decode_coords: Any = True,  # without effect, because coordinates are stored as such
    ) -> xr.Dataset:
        from imgsvd.api.lazy import open as open_picture
        from imgsvd.image.data_array import parse_labels
        from imgsvd.image.labels import is_boolean
        from imgsvd.image.samples import cast_nodata

        is_path = isinstance(filename_or_obj, str | os.PathLike)
        picture = open_picture(Path(filename_or_obj).expanduser() if is_path else filename_or_obj)
        labels = parse_labels(picture.stream.layout, picture.metadata)
        attrs, dimensions = labels.attrs, labels.dimensions
        chunks = {name: picture.chunks[picture.axes.index(axis)] for axis, name in dimensions.items()}
        encoding: dict[str, Any] = {"preferred_chunks": chunks}
        # A `DataArray` that declares its missing value was not masked when it was written, and stays so.
        is_declared = not attrs.keys().isdisjoint(("_FillValue", "missing_value", "nodata"))
        if (nodata := cast_nodata(picture.dtype, picture.nodata)) is not None and not is_declared:
            (encoding if mask_and_scale else attrs)["_FillValue"] = nodata
        dtype = np.dtype(bool) if is_boolean(picture.dtype, picture) else picture.dtype
        fills_missing = mask_and_scale and not is_declared and (nodata is not None or picture.stream.has_mask)
        array = IsvdBackendArray(picture, "".join(dimensions), dtype, fills_missing, is_path)
        data = xr.Variable(list(chunks), indexing.LazilyIndexedArray(array), attrs, encoding)
        variables: dict[Any, Any] = {labels.name: data}
        variables |= {name: xr.Variable(*fields) for name, fields in labels.coordinates.items()}
        if encoded := {name: variables[name] for name in labels.cf_encoded_names}:
            options = {"decode_times": decode_times, "decode_timedelta": decode_timedelta}
            variables |= xr.decode_cf(
                xr.Dataset(encoded), mask_and_scale=False, concat_characters=False, **options
            ).variables
        data_variables = {labels.name: variables.pop(labels.name)}
        dataset = xr.Dataset(data_variables, xr.Coordinates(variables, indexes={}), labels.dataset_attrs)
        dataset = dataset.drop_vars(drop_variables or [], errors="ignore")
        dataset.set_close(array.manager.close)
        return dataset


class IsvdBackendArray(BackendArray):
    """The `axes` of `picture`, whose other axes have length 1. `fills_missing` makes missing samples NaN."""

    def __init__(
        self, picture: LazyPicture, axes: str, dtype: np.dtype[Any], fills_missing: bool, is_path: bool
    ) -> None:
        self.axes, self.fills_missing = axes, fills_missing
        self.shape = tuple(picture.shape[picture.axes.index(axis)] for axis in axes)
        self.dtype = np.promote_types(dtype, "f4") if fills_missing else dtype
        # The manager limits the number of open files. It reopens a closed one, which must not have changed.
        self.manager: Any = DummyFileManager(picture)
        if is_path:
            self.manager = CachingFileManager(_reopen_picture, pickle.dumps(picture), mode="r")
            picture.close()

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_samples)

    def _read_samples(self, key: tuple[Any, ...]) -> Any:
        from imgsvd.image.samples import fill_missing_with_nan

        with self.manager.acquire_context() as picture:
            # Integers become slices, because NumPy would reorder the axes of integers and an array.
            items = dict(zip(self.axes, key, strict=True))
            indices = [items.get(axis, 0) for axis in picture.axes]
            is_integer = [isinstance(index, int) for index in indices]
            samples = picture[tuple(slice(i, i + 1 or None) if isinstance(i, int) else i for i in indices)]
        samples = fill_missing_with_nan(samples, picture.nodata) if self.fills_missing else samples
        samples = np.asarray(samples).squeeze(tuple(np.flatnonzero(is_integer)))
        return np.asarray(samples > 127 if self.dtype == bool else samples)


def _reopen_picture(pickled_picture: bytes, mode: str) -> Any:
    return pickle.loads(pickled_picture)
