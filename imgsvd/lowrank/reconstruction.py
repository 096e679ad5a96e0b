"""The reconstruction of color samples from each channel's factors, tile by tile."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from imgsvd.image.samples import cast_samples
from imgsvd.linalg.factors import SVD
from imgsvd.linalg.preprocessing import OVERFLOW_MESSAGE
from imgsvd.utils.arrays import Array, Float64Array
from imgsvd.utils.blocks import CACHE_SAMPLES, iter_row_blocks, split_evenly
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.threads import limit_blas_threads, map_threaded

# Samples are reconstructed in tiles of at least this width, whose factors and product fit in a core's cache.
TILE_WIDTH = 256

type TileRegion = tuple[int, slice, slice, int]  # a frame, rows, columns and a channel
type TileCallback = Callable[[Float64Array, TileRegion], None]


def reconstruct_samples(
    factors: Sequence[SVD],
    means: Sequence[Float64Array],
    channel_count: int,
    dtype: np.dtype[Any],
    on_tile: TileCallback | None = None,
) -> Array:
    """Return the color samples (F, H, W, channel_count) of `factors` and `means`, cast to `dtype`.

    `on_tile` is called with each tile before it is cast, from several threads.
    """
    height, width = len(factors[0].u), len(means[0])
    color = np.empty((len(factors) // channel_count, height, width, channel_count), dtype)
    column_slices = split_evenly(width, max(TILE_WIDTH, CACHE_SAMPLES // height))

    def reconstruct_block(block: tuple[int, slice]) -> None:
        frame, rows = block
        for channel in range(channel_count):
            index = frame * channel_count + channel
            (u, s, vt), mean = factors[index], means[index]
            left, is_centered = u[rows] * s, mean.any()
            for columns in column_slices:
                tile = left @ vt[:, columns]
                if is_centered:
                    _add_means(tile, mean[columns])
                if on_tile:
                    on_tile(tile, (frame, rows, columns, channel))
                color[frame, rows, columns, channel] = cast_samples(tile, dtype)

    blocks = list(itertools.product(range(len(color)), iter_row_blocks((height, min(width, TILE_WIDTH)))))
    # BLAS threads would change the rounding, and the decoder must reproduce what the encoder measured.
    with limit_blas_threads():
        map_threaded(reconstruct_block, blocks, color.size // len(blocks))
    return color


def _add_means(tile: Float64Array, means: Float64Array) -> None:
    try:
        with np.errstate(over="raise"):
            tile += means
    except FloatingPointError:
        raise ImgsvdError(f"the approximation {OVERFLOW_MESSAGE}") from None
