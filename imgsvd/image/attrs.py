"""The user's metadata `attrs`: its conversion to plain JSON values, and its size limit."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from imgsvd.utils.errors import ImgsvdError

MAX_ATTRS_BYTES = 2**24  # as compact JSON; enough for 800,000 float64 coordinates
MAX_ATTRS_DEPTH = 64  # JSON parsers are recursive, and this also rejects a container that contains itself


def normalize_attrs(attrs: object) -> dict[str, Any]:
    """Return a deep copy of `attrs` that JSON restores exactly: tuples and arrays become lists."""
    if not isinstance(attrs, Mapping):
        raise ImgsvdError(f"attrs must be a dict with string keys, got {attrs!r:.60}")
    normalized: dict[str, Any] = _to_json_value(attrs, ())
    if (size := len(json.dumps(normalized, separators=(",", ":")))) > MAX_ATTRS_BYTES:
        raise ImgsvdError(
            f"attrs must be at most 16 MiB as JSON, got {size:,} bytes; store large arrays in their own files"
        )
    return normalized


def _to_json_value(value: Any, keys: tuple[str, ...]) -> Any:
    """Convert `value`, which the dictionary `keys` lead to. A list adds an empty key."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        value = value.tolist()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if len(keys) >= MAX_ATTRS_DEPTH:
        raise ImgsvdError(f"attrs must be nested at most {MAX_ATTRS_DEPTH} levels deep; flatten it")
    if isinstance(value, list | tuple):
        return [_to_json_value(item, (*keys, "")) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {str(key): _to_json_value(item, (*keys, key)) for key, item in value.items()}
    name = "attrs" + "".join(f"[{key!r:.40}]" for key in keys if key)
    raise ImgsvdError(
        f"{name} must be JSON (strings, finite numbers, Booleans, None, lists, and dicts with string keys), "
        f"got {value!r:.60}; convert it, for example with str"
    )
