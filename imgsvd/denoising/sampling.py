"""Sampling of patches for noise estimation, and selection of those that are representative of the noise."""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from imgsvd.denoising.repair import fill_patches
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, BoolArray, Float64Array

# With this many samples, the noise estimate varies by about 1%.
SAMPLE_COUNT = 2**20

# A small image is sampled with more overlap, so that its flat patches are a minority.
MIN_PATCH_COUNT = 128

# A patch with at most this many distinct values in each channel is dithered or line art.
MAX_SYNTHETIC_VALUES = 4


def sample_complete_patches(
    frames: Array, missing: BoolArray | None, side: int, sample_count: int = SAMPLE_COUNT
) -> tuple[Float64Array, BoolArray]:
    """Return patches (N, C, side, side) of `frames` (F, H, W, C), and the mask of their imputed samples.

    If nearly every patch has `missing` samples, the patches with the fewest are selected and imputed.
    """
    patches = _sample_patches(frames, side, sample_count).astype(np.float64, order="C")
    if missing is None or not len(patches):
        return patches, np.zeros(patches.shape, bool)
    masks = _sample_patches(missing, side, sample_count)
    missing_fractions = masks.mean(axis=(1, 2, 3))
    selected = missing_fractions < 3 / 4
    if not selected.any():
        return patches[:0], masks[:0]
    selected &= missing_fractions <= np.quantile(missing_fractions[selected], 1 / 4)
    return fill_patches(patches[selected], masks[selected]), masks[selected]


def find_natural_patches(patches: Float64Array) -> BoolArray:
    """Return the mask (N,) of the `patches` (N, C, side, side) that are not synthetic, masked or saturated.

    In those, over half of the adjacent pixels are equal; noise of one quantization step leaves 28% equal.
    """
    equal_fractions = (patches[..., 1:] == patches[..., :-1]).all(axis=1).mean(axis=(1, 2))
    values = np.sort(patches.reshape(*patches.shape[:2], patches.shape[2] ** 2))
    distinct_counts = 1 + np.count_nonzero(values[..., 1:] != values[..., :-1], axis=2).max(axis=1)
    return np.asarray((equal_fractions <= 1 / 2) & (distinct_counts > MAX_SYNTHETIC_VALUES))


def select_least_clipped(patches: Float64Array) -> Float64Array:
    """Return the `patches` with the fewest samples at a channel's extremes, where clipping reduces noise."""
    low, high = patches.min(axis=0).min(axis=(1, 2)), patches.max(axis=0).max(axis=(1, 2))
    is_extreme = (patches == low[:, None, None]) | (patches == high[:, None, None])
    clipped_fractions = is_extreme[:, low < high].mean(axis=(1, 2, 3))
    return np.asarray(patches[clipped_fractions <= np.quantile(clipped_fractions, 1 / 4)])


def has_palette(frames: Array) -> bool:
    """Return whether 8-bit RGB `frames` (F, H, W, C) have few, isolated colors, so that grain is dither.

    A dark photograph also has few colors, but many of them have a neighbor that is one level brighter.
    A GIF frame may combine several palettes.
    """
    if frames.dtype != np.uint8 or frames.shape[3] != 3:
        return False
    y, x = np.divmod(sample_indices(frames[0, ..., 0].size, SAMPLE_COUNT // 64), frames.shape[2])
    palettes = (np.unique(frames[index, y, x] @ [1, 2**8, 2**16]) for index in sample_indices(len(frames), 8))
    max_size = max(256, len(y) // 16)
    return all(len(rgb) <= max_size and np.isin(rgb + 0x010101, rgb).mean() < 1 / 8 for rgb in palettes)


def _sample_patches(frames: Array, side: int, sample_count: int) -> Array:
    """Return patches (N, C, side, side) of `frames` (F, H, W, C) at positions that depend only on the shape.

    All offsets occur, so the patches are not aligned with the blocks of a JPEG file.
    """
    channel_count = frames.shape[3]
    if min(frames.shape[1:3]) < side:
        return np.empty((0, channel_count, side, side), frames.dtype)
    windows = sliding_window_view(frames, (side, side), axis=(1, 2))
    total = math.prod(windows.shape[:3])
    count = max(2 * math.prod(frames.shape[:3]) // side**2, MIN_PATCH_COUNT)
    count = min(sample_count // (channel_count * side**2), count, total)
    indices = np.sort(np.random.default_rng(0).choice(total, max(count, 1), replace=False))
    return np.asarray(windows[np.unravel_index(indices, windows.shape[:3])])
