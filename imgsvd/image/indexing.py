"""NumPy's indexing rules, for an image whose samples are read on demand."""

from dataclasses import replace
from typing import Any

import numpy as np

from imgsvd.image.layout import MAX_SAMPLES, Layout
from imgsvd.image.selection import SelectionReader
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.errors import ImgsvdError


def read_indexed(read_selection: SelectionReader, layout: Layout, key: Any) -> Any:
    """Return `pixels[key]` of an image with `layout`, reading only the samples (F, H, W, C) that it needs."""
    indices, final_key = _split_key(key, layout.shape)
    shape = tuple(map(len, indices))
    if not (sample_count := np.prod(shape, dtype=float)):
        return np.empty(shape, layout.dtype)[final_key]
    if sample_count > MAX_SAMPLES:
        raise ImgsvdError(f"a slice must have at most 10⁹ samples, got {sample_count:,.0f}; read it in parts")
    axis_indices = dict(zip(layout.axes, indices, strict=True))
    frames = channels = np.zeros(1, int)
    for axis in layout.frame_axes:
        frames = np.add.outer(frames * layout.get_length(axis), axis_indices[axis]).ravel()
    samples = read_selection([frames, axis_indices["Y"], axis_indices["X"], axis_indices.get("C", channels)])
    return replace(layout, shape=shape, has_alpha=False).from_frames(samples)[final_key]


def _split_key(key: Any, shape: tuple[int, ...]) -> tuple[list[IntArray], tuple[Any, ...]]:
    """Return the sorted indices that `key` selects on each axis, and the equivalent key into that subset."""
    items = [_normalize_index(item) for item in (key if isinstance(key, tuple) else [key])]
    axis_counts = [
        item.ndim if _is_mask(item) else int(item is not None and item is not ...) for item in items
    ]
    if (implicit_count := len(shape) - sum(axis_counts)) < 0:
        raise IndexError(f"too many indices: the array has {len(shape)} axes, got {sum(axis_counts)}")
    indices: list[IntArray] = []
    final_key: list[Any] = []
    for item, axis_count in zip(items, axis_counts, strict=True):
        lengths = shape[len(indices) :][: implicit_count if item is ... else axis_count]
        if isinstance(item, slice):
            direction = 1 if (selected := range(lengths[0])[item]).step > 0 else -1
            indices.append(np.arange(selected.start, selected.stop, selected.step)[::direction])
            final_key.append(slice(None, None, direction))
        elif not axis_count:  # `None`, `...` or a Boolean scalar; even an empty `...` affects the axis order
            indices += map(np.arange, lengths)
            final_key.append(item)
        elif _is_mask(item) and item.shape != lengths:
            raise IndexError(f"a Boolean index must have the shape {lengths} of its axes, got {item.shape}")
        else:
            for array, length in zip(item.nonzero() if _is_mask(item) else [item], lengths, strict=True):
                if (invalid := array[(array < -length) | (array >= length)]).size:
                    raise IndexError(f"index {invalid[0]} is out of bounds for an axis of length {length}")
                unique, inverse = np.unique_inverse(array.astype(np.intp) % length)
                indices.append(unique)
                final_key.append(inverse)
    return [*indices, *map(np.arange, shape[len(indices) :])], tuple(final_key)


def _normalize_index(item: Any) -> Any:
    """Return an element of a key as `None`, `...`, a slice, or an array of integers or Booleans."""
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = np.asarray(item)
    if array.dtype.kind in "biu":
        return array
    if array.size or isinstance(item, np.ndarray):
        raise IndexError(f"an index must be a slice, ..., None, integers or Booleans, got {item!r:.60}")
    return array.astype(np.intp)  # an empty list


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool
