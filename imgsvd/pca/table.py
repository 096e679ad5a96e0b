"""Conversion of input data to a table with a row for each observation. It does not import pandas."""

import math
import sys
from numbers import Real
from typing import Any

import numpy as np

from imgsvd.image.picture import Picture
from imgsvd.image.samples import find_missing
from imgsvd.linalg.preprocessing import is_sparse
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, as_real_array, get_mask
from imgsvd.utils.errors import ImgsvdError

# A two-dimensional array with NaN for missing entries, or a SciPy CSR array without duplicate entries.
type ObservationTable = Any

_NUMERIC_KINDS = ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty")


def convert_to_table(data: object) -> tuple[ObservationTable, tuple[int, ...]]:
    """Return `data` as a table (n, p) of at least two observations, and the shape of one observation.

    The observations of a stack are its frames, and those of a single image are its pixels.
    """
    values = convert_to_values(data)
    if isinstance(data, Picture) and not data.is_stack:
        if values.ndim == 2 or values.shape[-1] == 1:
            raise ImgsvdError(
                "data must be a stack, an image with several bands or a table, "
                f"got a single image with 1 band and the shape {values.shape}"
            )
        values = values.reshape(-1, values.shape[-1])
    if values.ndim < 2 or values.shape[0] < 2:
        raise ImgsvdError(
            f"data must have a row for each of at least 2 observations, got the shape {values.shape}; "
            "for a single variable use data.reshape(-1, 1)"
        )
    return values.reshape(values.shape[0], -1), values.shape[1:]


def convert_to_values(data: object) -> ObservationTable:
    """Return `data` as a sparse matrix, or as an array of any shape with NaN for each missing entry.

    For a `Picture`, the result is its color samples with the shape ([F,] H, W[, C]).
    """
    if is_sparse(data):
        return _convert_to_csr(data)
    if isinstance(data, Picture):
        color = extract_color(data) if "C" in data.axes else extract_color(data)[..., 0]
        return color if data.is_stack else color[0]
    masked = _convert_to_masked(_convert_pandas(data) if is_pandas(data) else data)
    values = as_real_array(masked.data, "data")
    return mark_missing(values, find_missing(values, None, get_mask(masked)))


def convert_to_rows(data: object, shape: tuple[int, ...]) -> tuple[ObservationTable, bool]:
    """Return `data`, observations of `shape` or flattened, as a table, and whether it is one observation."""
    values, column_count = convert_to_values(data), math.prod(shape)
    valid_shapes = (_squeeze_channel(shape), (column_count,))
    if values.ndim > 1 and _squeeze_channel(values.shape[1:]) in valid_shapes:
        return values.reshape(values.shape[0], column_count), False
    if _squeeze_channel(values.shape) in valid_shapes:
        return values.reshape(1, column_count), True
    if isinstance(data, Picture) and data.color.shape[-1:] == shape:
        return values.reshape(-1, column_count), False
    expected = f"{column_count} columns" + (f" or the shape {shape}" if len(shape) > 1 else "")
    raise ImgsvdError(f"each row must have {expected}, like the fitted data; got the shape {values.shape}")


def mark_missing(values: Array, missing: BoolArray | None) -> Array:
    """Return `values` as floats with NaN at `missing`, or unchanged if `missing` is None."""
    if missing is None:
        return values
    return np.where(missing, np.result_type(values.dtype, np.float32).type(np.nan), values)


def extract_color(image: Picture) -> Array:
    """Return the color samples (F, H, W, C) of `image`, with NaN for the missing ones."""
    return mark_missing(image.color, image.missing_color)


def find_missing_entries(table: ObservationTable) -> BoolArray | None:
    """Return the mask of the missing entries of `table`, or None if there are none."""
    return None if is_sparse(table) else find_missing(table, None)


def is_pandas(data: object) -> bool:
    """Return whether `data` is a DataFrame or a Series."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def get_column_names(data: Any) -> tuple[str, ...] | None:
    """Return the column names of a data frame or the labels of a Series, or None if they are 0, 1, ...."""
    labels = list(data.index if is_pandas(data) and data.ndim == 1 else getattr(data, "columns", ()))
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def validate_columns(data: object, fitted: tuple[str, ...] | None) -> None:
    """Raise if a column name of `data` differs from `fitted`. `convert_to_rows` checks the column count."""
    for index, (name, expected) in enumerate(zip(get_column_names(data) or (), fitted or (), strict=False)):
        if name != expected:
            raise ImgsvdError(
                f"column {index} is {name!r}, but was {expected!r} in the fit; "
                "select the fitted columns in their order, as in rows[list(model.columns)]"
            )


def copy_labels(template: Any, values: Array) -> Any:
    """Return `values` as a DataFrame or Series with the labels of `template`."""
    labels = {"columns": template.columns} if template.ndim == 2 else {"name": template.name}
    return type(template)(values, index=template.index, **labels)


def _convert_pandas(data: Any) -> Float64Array:
    """Return the entries of the DataFrame or Series `data`, with NaN if missing and 0 or 1 for booleans."""
    if data.ndim == 1:
        return _convert_series(data)
    values = np.empty(data.shape, order="F")
    for index, (_, column) in enumerate(data.items()):
        values[:, index] = _convert_series(column)
    return values


def _convert_series(series: Any) -> Float64Array:
    """Convert a numeric `series`. Reject text, dates and categories even if they are convertible."""
    kind = sys.modules["pandas"].api.types.infer_dtype(series, skipna=True)
    is_mixed_numeric = kind in ("mixed", "mixed-integer") and all(
        isinstance(value, Real | np.bool_) for value in series.dropna()
    )
    if kind not in _NUMERIC_KINDS and not is_mixed_numeric:
        raise ImgsvdError(f"column {series.name!r} must be numeric, got {kind} values; drop or encode it")
    return np.asarray(series.to_numpy(dtype=np.float64, na_value=np.nan))


def _squeeze_channel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return `shape` without a trailing channel axis of length 1."""
    return shape[:-1] if len(shape) > 2 and shape[-1] == 1 else shape


def _convert_to_masked(data: Any) -> Any:
    """Return `data` as a masked array that preserves the masks of a list of rows, with NaN for None."""
    try:
        masked = np.ma.asarray(data)
        return masked.astype(np.float64) if masked.dtype == object else masked
    except (TypeError, ValueError) as error:
        raise ImgsvdError(
            f"data must be a rectangular array of numbers, got a ragged or non-numeric "
            f"{type(data).__name__}; pass rows of equal length, with NaN for missing entries"
        ) from error


def _convert_to_csr(matrix: Any) -> ObservationTable:
    from scipy.sparse import csr_array

    from imgsvd.linalg.sparse import to_canonical_csr

    table = csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
    if table.dtype.kind not in "biuf" or 0 in table.shape:
        raise ImgsvdError(f"data must contain real numbers, got {table.dtype} with the shape {table.shape}")
    table = to_canonical_csr(table if table.dtype.kind == "f" else table.astype(np.float64))
    if not np.isfinite(table.data).all():
        raise ImgsvdError(
            f"sparse data must be finite, got {np.count_nonzero(~np.isfinite(table.data))} NaN or infinite "
            "entries; pass a dense array if entries are missing"
        )
    return table
