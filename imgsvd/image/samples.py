"""Sample dtypes and missing samples: NaN, infinities, the NoData value, and masked elements."""

from typing import Any

import numpy as np

from imgsvd.utils.arrays import Array, BoolArray, as_real_array, get_mask

# Programs write sentinels such as 1e20 and float32's minimum with as few as two digits (-3.4e38).
MIN_SENTINEL, SENTINEL_TOLERANCE = 1e20, 1e-3


def cast_samples(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast float `values` to `dtype`, rounding for an integer type and clipping to its range."""
    if values.dtype == dtype:
        return values
    if dtype.kind == "f":
        largest = min(float(np.finfo(dtype).max), float(np.finfo(values.dtype).max))
        return np.asarray(np.clip(values, -largest, largest), dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rounded = np.rint(values)
    ceiling = rounded.dtype.type(high)
    if int(ceiling) > high:  # the float nearest to a wide type's maximum lies above it
        ceiling = np.nextafter(ceiling, rounded.dtype.type(0))
    return np.asarray(np.clip(rounded, low, ceiling, out=rounded), dtype)


def get_opaque_alpha(dtype: np.dtype[Any]) -> float:
    """Return the alpha value of an opaque pixel of `dtype`."""
    return 1.0 if dtype.kind == "f" else float(np.iinfo(dtype).max)


def as_pixels(values: object) -> Array:
    """Like `as_real_array`, but convert booleans to 0 and 255."""
    pixels = as_real_array(values, "pixels")
    return pixels * np.uint8(255) if np.asarray(values).dtype == bool else pixels


def find_missing(samples: Array, nodata: float | None, mask: BoolArray | None = None) -> BoolArray | None:
    """Return the mask of the missing `samples`, or None if there are none."""
    missing = mask
    if samples.dtype.kind == "f" and not np.isfinite([samples.min(), samples.max()]).all():
        missing = merge_masks(missing, ~np.isfinite(samples))
    if (is_nodata := match_nodata(samples, nodata)) is not None:
        missing = merge_masks(missing, is_nodata)
    return missing if missing is not None and missing.any() else None


def fill_missing_with_nan(samples: Array, nodata: float | None) -> Array:
    """Return a floating-point copy of `samples` in which masked and NoData samples are NaN."""
    values = np.array(samples, np.promote_types(samples.dtype, "f4"))
    for missing in get_mask(samples), match_nodata(np.asarray(samples), nodata):
        if missing is not None:
            values[missing] = np.nan
    return values


def match_nodata(samples: Array, nodata: float | None) -> BoolArray | None:
    """Return where `samples` equal a finite `nodata`, or approximate one of at least `MIN_SENTINEL`."""
    if (value := cast_nodata(samples.dtype, nodata)) is None:
        return None
    if abs(float(value)) < MIN_SENTINEL:
        return np.asarray(samples == value)
    with np.errstate(over="ignore"):
        return np.asarray(abs(samples - value) <= abs(value) * SENTINEL_TOLERANCE)


def cast_nodata(dtype: np.dtype[Any], nodata: float | None) -> Any:
    """Return `nodata` as a scalar of `dtype`, or None if no finite sample can equal it."""
    if nodata is None or not np.isfinite(float(nodata)):
        return None
    if dtype.kind == "f":  # an extreme that is written with too few digits can overflow
        largest = float(np.finfo(dtype).max)
        is_in_range = abs(nodata) / largest < 1 + SENTINEL_TOLERANCE
        return dtype.type(np.clip(nodata, -largest, largest)) if is_in_range else None
    limits = np.iinfo(dtype)
    return dtype.type(int(nodata)) if nodata == int(nodata) and limits.min <= nodata <= limits.max else None


def avoid_nodata(samples: Array, nodata: float | None, original: Array | None = None) -> Array:
    """Move the `samples` that equal `nodata` to an adjacent value: toward `original`, or else upward."""
    value = cast_nodata(samples.dtype, nodata)
    if value is None or not (is_nodata := samples == value).any():
        return samples
    limits: Any = np.finfo(samples.dtype) if samples.dtype.kind == "f" else np.iinfo(samples.dtype)
    if samples.dtype.kind == "f":
        below, above = np.nextafter(value, limits.min), np.nextafter(value, limits.max)
    else:
        below, above = value - (value > limits.min), value + (value < limits.max)
    below, above = below if below != value else above, above if above != value else below
    adjusted = samples.copy()
    adjusted[is_nodata] = above if original is None else np.where(original[is_nodata] < value, below, above)
    return adjusted


def merge_masks(first: BoolArray | None, second: BoolArray) -> BoolArray:
    return second if first is None else first | second


def select_valid_samples(samples: Array, missing: BoolArray | None) -> Array:
    """Return the `samples` that are not `missing`, without a copy if `missing` is None."""
    return samples if missing is None else samples[~missing]
