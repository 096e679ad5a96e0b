"""The napari reader for `.isvd` files, which `napari.yaml` declares. napari itself installs Dask."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from imgsvd.api import lazy
from imgsvd.image.samples import fill_missing_with_nan

type Paths = str | os.PathLike[str] | Sequence[str]
type LayerData = tuple[Any, dict[str, Any], str]

MAX_CHANNEL_LAYERS = 16  # more channels are the bands of a cube, and get a slider
# napari rejects a file if its unit registry, Pint's, does not know a unit.
KNOWN_UNITS = frozenset(
    {"nm", "um", "µm", "μm", "micron", "mm", "cm", "m", "km", "inch", "ms", "s", "sec", "min", "h"}
)


def get_reader(path: Paths) -> Callable[[Paths], list[LayerData]]:
    """Return the reader for `path`. npe2 has already matched its extension."""
    return read_layers


def read_layers(path: Paths) -> list[LayerData]:
    """Return a lazy image layer for the file at `path`, or for several files as one stack."""
    import dask.array

    paths = [path] if isinstance(path, str | os.PathLike) else path
    pictures = [lazy.open(item) for item in paths]
    picture, layout = pictures[0], pictures[0].stream.layout
    is_rgb = (
        layout.color_shape[-1] == 3 and layout.dtype.name in ("uint8", "uint16") and not picture.channel_names
    )
    channel_axis = "C" * ("C" in layout.axes)
    axes = layout.frame_axes + ("YXC" if is_rgb else channel_axis + "YX")
    arrays = [_to_dask(item).transpose([item.axes.index(axis) for axis in axes]) for item in pictures]
    data, labels = (arrays[0], [*axes]) if len(arrays) == 1 else (dask.array.stack(arrays), ["file", *axes])
    options: dict[str, Any] = {"name": Path(paths[0]).stem, "rgb": is_rgb, "multiscale": False}
    if channel_axis and not is_rgb and (count := layout.get_length("C")) <= MAX_CHANNEL_LAYERS:
        options["channel_axis"] = labels.index("C")
        if picture.channel_names:
            options["name"] = [*picture.channel_names, "alpha"][:count]
    if is_rgb or "channel_axis" in options:
        labels.remove("C")
    spacings = [(picture.spacing or {}).get(label, (1.0, "")) for label in labels]
    options["scale"] = tuple(step for step, _ in spacings)
    options["units"] = tuple(unit if unit in KNOWN_UNITS else "pixel" for _, unit in spacings)
    return [(data, options | {"axis_labels": tuple(labels)}, "image")]


def _to_dask(picture: lazy.LazyPicture) -> Any:
    """Return `picture` with a chunk for each frame. Missing samples are NaN, which contrast limits ignore."""
    import dask.array

    chunks = tuple(-1 if axis in "YXC" else 1 for axis in picture.axes)
    array = dask.array.from_array(picture, chunks, asarray=False, meta=np.empty(0, picture.dtype))
    if picture.nodata is None and not picture.stream.has_mask:
        return array
    fill_missing = partial(fill_missing_with_nan, nodata=picture.nodata)
    return array.map_blocks(fill_missing, meta=fill_missing(np.empty((0,) * picture.ndim, picture.dtype)))
