"""Spatial noise estimation: a Karhunen–Loève transform (KLT) from channels to planes, and their noise."""

import math
from dataclasses import dataclass, replace

import numpy as np

from imgsvd.denoising.correlated_noise import LARGE_PATCH_SIDE, MIN_FRAME_PIXELS, detect_correlated_noise
from imgsvd.denoising.patches import PATCH_SIDE
from imgsvd.denoising.sampling import (
    SAMPLE_COUNT,
    find_natural_patches,
    has_palette,
    sample_complete_patches,
    select_least_clipped,
)
from imgsvd.denoising.signal_dependent_noise import PhotonNoise
from imgsvd.denoising.white_noise import (
    FLAT_FRACTION,
    MAX_FALLING_FRACTION,
    MIN_FLAT_PATCHES,
    FlatPatchStatistics,
)
from imgsvd.image.layout import MAX_COLOR_CHANNELS
from imgsvd.linalg.gram import compute_gram_matrix, compute_principal_axes
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, BoolArray, Float64Array

# 80% of adjacent pixels differ by more than σ/3 with white noise, and σ/7 with correlated noise. An estimate
# of σ that exceeds this multiple of that difference is due to text on a uniform background.
MAX_SIGMA_TO_DIFFERENCE = 8

# In quantization steps. Rounding adds noise of 0.29 steps and dither 0.45 steps, which cannot be removed.
QUANTIZATION_NOISE = 0.5

# Sampling error makes the estimates of planes with equal noise differ by up to this factor.
MAX_LEVEL_RATIO = 1.1

# A larger fraction of samples at the maximum can make the skewness of noise negative.
MIN_CLIPPED_FRACTION = 0.01


@dataclass(frozen=True)
class PlaneNoise:
    """The noise within frames, after `transform` (C, C) has mapped their channels to planes."""

    transform: Float64Array
    levels: Float64Array  # each plane is denoised as if it had white noise of this standard deviation
    sigma: float  # the RMS over the channels of the standard deviation of the noise
    is_correlated: bool = False
    min_sigma: float = 0  # noise up to this level cannot be removed
    photon_noise: PhotonNoise | None = None  # if set, the variance is stabilized before `transform`
    max_residual_rms: Float64Array | None = None  # if set, limits the local RMS change of each plane
    is_low_count: bool = False  # if set, zeros and isolated samples are noise, not backgrounds and spikes

    @classmethod
    def from_deviations(cls, transform: Float64Array, deviations: Float64Array) -> PlaneNoise:
        """Return white noise with the standard `deviations` (C,) in the planes of `transform`."""
        sigma = math.hypot(*(np.linalg.inv(transform) * deviations).ravel()) / math.sqrt(len(transform))
        return cls(transform, deviations, sigma)

    @classmethod
    def make_noiseless(cls, channel_count: int) -> PlaneNoise:
        """Return the model of a synthetic image, which is never denoised."""
        return cls(np.eye(channel_count), np.zeros(channel_count), 0, min_sigma=math.inf)


def estimate_plane_noise(
    frames: Array, missing: BoolArray | None, sigma: float | None, sample_count: int = SAMPLE_COUNT
) -> PlaneNoise:
    """Estimate the noise in `frames` (F, H, W, C) outside `missing`. A `sigma` specifies white noise."""
    patches, is_imputed = sample_complete_patches(frames, missing, PATCH_SIDE, sample_count)
    channel_count = frames.shape[3]
    if sigma is not None:
        return PlaneNoise(_compute_klt(patches), np.full(channel_count, sigma), sigma)
    if counts := PhotonNoise.from_low_counts(patches):
        identity = np.eye(channel_count)
        return PlaneNoise(
            identity, np.ones(channel_count), counts.sigma, photon_noise=counts, is_low_count=True
        )
    patches, sampled_count = patches[find_natural_patches(patches)], len(patches)
    if len(patches) < np.clip(0.9 * sampled_count, 1, MIN_FLAT_PATCHES) or has_palette(frames):
        return PlaneNoise.make_noiseless(channel_count)
    observed_fraction = 1 - is_imputed.mean()
    unit = float(np.abs(patches).max())  # normalization keeps the squares within the range of float64
    unclipped, scale = select_least_clipped(patches) / unit, unit / math.sqrt(observed_fraction)
    noise = (
        _estimate_correlated_noise(frames, missing, _compute_klt(unclipped), unit, sample_count)
        or _estimate_photon_noise(patches, observed_fraction)
        or _estimate_white_noise(unclipped, scale)
    )
    if not noise.photon_noise and noise.sigma > MAX_SIGMA_TO_DIFFERENCE * scale * _measure_difference(
        unclipped
    ):
        return PlaneNoise.make_noiseless(channel_count)
    return replace(noise, min_sigma=QUANTIZATION_NOISE * unit * _estimate_quantization_step(unclipped))


def _estimate_correlated_noise(
    frames: Array, missing: BoolArray | None, transform: Float64Array, unit: float, sample_count: int
) -> PlaneNoise | None:
    if math.prod(frames.shape[1:3]) < MIN_FRAME_PIXELS:
        return None
    patches, is_imputed = sample_complete_patches(frames, missing, LARGE_PATCH_SIDE, sample_count)
    patches = patches[np.ptp(patches, axis=(2, 3)).any(axis=1)] / unit
    if is_imputed.any() or len(patches) < 2 * MIN_FLAT_PATCHES:  # imputed samples are correlated too
        return None
    peak = 255 / unit if frames.dtype.itemsize == 1 else float(np.ptp(patches))
    if not (correlated := detect_correlated_noise(_transform_patches(transform, patches), peak)):
        return None
    limit = None if correlated.max_residual_rms is None else unit * correlated.max_residual_rms
    noise = PlaneNoise.from_deviations(transform, unit * correlated.deviations)
    return replace(noise, levels=unit * correlated.levels, is_correlated=True, max_residual_rms=limit)


def _estimate_photon_noise(patches: Float64Array, observed_fraction: float) -> PlaneNoise | None:
    if not (photon_noise := PhotonNoise.from_patches(patches)):
        return None
    brightness, scale = patches.mean(axis=(1, 2, 3)), 1 / math.sqrt(observed_fraction)
    bright = patches[brightness >= np.median(brightness)]  # the transform does not stabilize low counts
    noise = _estimate_white_noise(photon_noise.stabilize_variance(bright), scale)
    return (
        replace(noise, sigma=scale * photon_noise.sigma, photon_noise=photon_noise) if noise.sigma else None
    )


def _estimate_white_noise(patches: Float64Array, scale: float) -> PlaneNoise:
    """Estimate the white noise of `patches` (N, C, 8, 8) × `scale`.

    Color channels are whitened first, which keeps the noise of the planes independent. Noise that is
    independent between bands is at most their smallest principal component, so any excess in a plane is
    texture. Only a color camera concentrates the noise of its channels in the first plane.
    """
    weights = _compute_whitening_weights(patches)
    is_clipped = np.mean(patches == patches.max(axis=(0, 2, 3), keepdims=True)) > MIN_CLIPPED_FRACTION
    transform = _compute_klt(patches * weights[:, np.newaxis, np.newaxis]) * weights
    planes = _transform_patches(transform, patches)
    statistics = [FlatPatchStatistics.from_patches(plane) for plane in planes]
    contrasts = planes.std(axis=(1, 2, 3))
    if len(planes) == 3:  # a color camera correlates the noise of chroma, which has little contrast
        contrasts[:] = math.sqrt(np.mean(contrasts**2))
    pairs = zip(statistics, contrasts, strict=True)
    levels = np.array([plane.sigma * plane.is_noise(contrast, bool(is_clipped)) for plane, contrast in pairs])
    detail = np.abs(np.diff(planes)).mean(axis=(1, 2, 3))
    nonzero = np.flatnonzero(detail >= np.finfo(np.float32).eps * detail.max())  # equal bands give zeros
    min_level = levels[nonzero[-1 - int(FLAT_FRACTION * len(nonzero))]]
    levels = np.maximum(levels, min_level) * np.isin(np.arange(len(levels)), nonzero)
    is_luma_noise = statistics[0].is_clearly_white or levels[0] <= MAX_FALLING_FRACTION * contrasts[0]
    bounded = nonzero[1:] if len(planes) == 3 and is_luma_noise else nonzero
    levels[bounded] = np.minimum(levels[bounded], MAX_LEVEL_RATIO * min_level)
    return PlaneNoise.from_deviations(transform, scale * levels)


def _compute_whitening_weights(patches: Float64Array) -> Float64Array:
    """Return weights (C,) that equalize the noise of color `patches`, or ones if it is not clearly white."""
    statistics = [FlatPatchStatistics.from_patches(channel) for channel in patches.swapaxes(0, 1)]
    sigmas = np.array([channel.sigma for channel in statistics])
    is_white = statistics[sigmas.argmax()].is_clearly_white
    is_reliable = len(sigmas) <= MAX_COLOR_CHANNELS and sigmas.all() and is_white
    return np.asarray(sigmas.max() / sigmas if is_reliable else np.ones(len(sigmas)))


def _transform_patches(transform: Float64Array, patches: Float64Array) -> Float64Array:
    """Map `patches` (N, C, side, side) to planes (C, N, side, side)."""
    return np.tensordot(transform, patches, axes=(1, 1))


def _compute_klt(patches: Float64Array) -> Float64Array:
    """Return the principal axes (C, C) of pixel differences in `patches`, which compact the detail.

    Spikes are excluded: their differences are several times the 99th percentile of the others.
    """
    if (channel_count := patches.shape[1]) == 1:
        return np.eye(1)
    differences = (patches[:, :, 2:, 2:] - patches[:, :, :-2, :-2]).swapaxes(0, 1).reshape(channel_count, -1)
    magnitudes = np.abs(differences).max(axis=0)
    if not magnitudes.any():
        return np.eye(channel_count)
    limit = 3 * np.quantile(magnitudes[magnitudes > 0], 0.99)
    return compute_principal_axes(compute_gram_matrix([differences[:, magnitudes <= limit] / limit]))[1]


def _measure_difference(patches: Float64Array) -> float:
    """Return the 20th percentile plus the smallest nonzero value of the adjacent differences in `patches`."""
    differences = np.abs(np.diff(patches[::2, :, ::2])).max(axis=1)
    return float(np.quantile(differences, 0.2) + differences[differences > 0].min(initial=differences.max()))


def _estimate_quantization_step(patches: Float64Array) -> float:
    """Return the upper quartile of the steps between values in `patches`, or 0 if they are not quantized."""
    channels = patches[sample_indices(len(patches))].swapaxes(0, 1)
    max_count = channels[0].size / 8
    channel_steps = [steps for channel in channels if len(steps := np.diff(np.unique(channel)))]
    return min(
        (float(np.quantile(steps, 3 / 4)) if len(steps) < max_count else 0 for steps in channel_steps),
        default=0,
    )
