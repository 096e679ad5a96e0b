"""Spatial denoising of one frame in tiles: a multiscale DCT pilot estimate, refined by non-local Bayes."""

from itertools import product

import numpy as np
from scipy.ndimage import uniform_filter

from imgsvd.denoising.multiscale_dct import compute_pilot_estimate
from imgsvd.denoising.nonlocal_bayes import REFINED_PLANE_COUNT, refine_estimate
from imgsvd.denoising.plane_noise import PlaneNoise
from imgsvd.denoising.repair import repair_tile
from imgsvd.denoising.signal_dependent_noise import MAX_LOW_COUNT, ClippedNoise
from imgsvd.image.samples import cast_samples
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, FloatArray
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.threads import map_threaded

# The largest tile whose working set fits in the processor cache, and its overlap with adjacent tiles.
MAX_TILE_SIDE, TILE_MARGIN = 320, 12

# Restoring the mean of windows of this side restores only 0.1% of the noise variance.
MEAN_WINDOW_SIDE = 33


def denoise_frame(
    frame: Array,
    missing: BoolArray | None,
    noise: PlaneNoise,
    out: Array,
    clipping: ClippedNoise | None = None,
    progress_label: str | None = None,
) -> None:
    """Denoise `frame` (H, W, C) into `out` of equal dtype. Missing, spike and zeroed samples are copied."""

    def denoise_tile(window: tuple[slice, ...]) -> None:
        outer = tuple(slice(max(axis.start - TILE_MARGIN, 0), axis.stop + TILE_MARGIN) for axis in window)
        inner = tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(window, outer, strict=True))
        tile, is_imputed = frame[outer], np.zeros(frame[outer].shape, bool)
        if not noise.is_low_count:
            tile, is_imputed = repair_tile(tile, None if missing is None else missing[outer], noise.sigma)
        if photon_noise := noise.photon_noise:
            estimate = photon_noise.invert_stabilization(
                _denoise_planes(photon_noise.stabilize_variance(tile), noise)
            )
            if not noise.is_low_count:  # an inexact dark level biases the inverse transform in the shadows
                estimate += uniform_filter(tile - estimate, (MEAN_WINDOW_SIDE, MEAN_WINDOW_SIDE, 1))
            tile = estimate
        else:
            tile = _denoise_planes(tile, noise)
        result = clipping.remove_bias(tile[inner]) if clipping else tile[inner]
        if out.dtype.kind != "f" and np.abs(result).mean() < MAX_LOW_COUNT:
            result = round_with_error_diffusion(result.reshape(-1, result.shape[2])).reshape(result.shape)
        out[window] = np.where(is_imputed[inner], frame[window], cast_samples(result, out.dtype))

    windows = list(product(*(split_evenly(length, MAX_TILE_SIDE) for length in frame.shape[:2])))
    map_threaded(denoise_tile, windows, frame.size // len(windows), progress_label)


def round_with_error_diffusion(values: FloatArray) -> Float64Array:
    """Return integer values (m, n) whose cumulative sums over m are those of `values`, rounded."""
    return np.diff(np.cumsum(values, axis=0, dtype=np.float64).round(), axis=0, prepend=0)


def _denoise_planes(tile: FloatArray, noise: PlaneNoise) -> FloatArray:
    planes = (noise.transform @ tile.reshape(-1, tile.shape[-1]).T).reshape(-1, *tile.shape[:2])
    low, high = planes.min(axis=(1, 2)), planes.max(axis=(1, 2))
    is_noisy = (noise.levels > np.finfo(np.float32).eps * (high - low).max()) & (high > low)
    if is_noisy.any():
        midpoints, levels = ((low + high) / 2)[is_noisy, None, None], noise.levels[is_noisy, None, None]
        scaled = ((planes[is_noisy] - midpoints) / levels).astype(np.float32)
        pilots = map_threaded(  # non-local Bayes supersedes the Wiener filter of a plane that it refines
            lambda index: compute_pilot_estimate(scaled[index], use_wiener=index >= REFINED_PLANE_COUNT),
            range(len(scaled)),
            scaled[0].size,
        )
        estimates = refine_estimate(scaled, np.stack(pilots))
        if noise.max_residual_rms is not None:
            estimates = _limit_residual(
                scaled, estimates, noise.max_residual_rms[is_noisy, None, None] / levels
            )
        planes[is_noisy] = estimates * levels + midpoints
    inverse = np.linalg.inv(noise.transform)
    return np.asarray(planes.reshape(len(planes), -1).T @ inverse.T).reshape(tile.shape)


def _limit_residual(planes: FloatArray, estimates: FloatArray, max_rms: FloatArray) -> FloatArray:
    """Limit the local RMS of `planes` − `estimates` to `max_rms`: Morozov's discrepancy principle."""
    residual = planes - estimates
    energies = uniform_filter(residual**2, (1, TILE_MARGIN, TILE_MARGIN))
    return np.asarray(planes - residual / np.maximum(energies / max_rms**2, 1))
