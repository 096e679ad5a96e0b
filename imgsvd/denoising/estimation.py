"""Noise estimation for each series of an image: what `estimate_noise` reports and `denoise` removes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from imgsvd.denoising.low_rank import LayerStack, LowRankModel, fit_layer_model
from imgsvd.denoising.plane_noise import PlaneNoise, estimate_plane_noise
from imgsvd.denoising.regression import MAX_LAYER_COUNT, estimate_noise_by_regression
from imgsvd.denoising.runs import FrameRun, FrameSeries, plan_runs
from imgsvd.denoising.sampling import SAMPLE_COUNT, has_palette
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, BoolArray, FloatArray
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.threads import limit_blas_threads

# `estimate_band_noise` samples a stack at this many positions, since its noise may change along it.
POSITION_COUNT = 3

# A spatial estimate above this multiple of the upper bound from regression is texture.
MAX_BOUND_RATIO = 1.15


@dataclass(frozen=True)
class SeriesNoise:
    """The noise in `series`: from the `low_rank` model of its layers if there is one, or else `spatial`."""

    series: FrameSeries
    spatial: PlaneNoise
    low_rank: LowRankModel | None
    sample_count: int

    @property
    def sigma(self) -> float:
        return (self.low_rank or self.spatial).sigma

    @property
    def is_negligible(self) -> bool:
        return self.sigma <= self.spatial.min_sigma


@limit_blas_threads()
def estimate_picture_noise(image: Picture) -> float:
    """Return the standard deviation of the noise in `image`, as the RMS over its channels and frames."""
    estimates = []
    for run in plan_runs(image.layout):
        part = Stream.from_picture(image).read_picture(run.frames)
        estimates += [
            (noise.sigma, noise.sample_count)
            for noise in estimate_run_noise(part.color, find_excluded_samples(part), run, None)
        ]
    return pool_sigmas(estimates)


@limit_blas_threads()
def estimate_band_noise(picture: Picture) -> FloatArray:
    """Return the noise standard deviation (C,) of each color channel, or NaN without a reliable estimate.

    The estimate comes from a bounded sample: by regression on adjacent frames or bands, or else spatially.
    Where the noise varies within a channel, regression gives its median.
    """
    color, missing = picture.color, find_excluded_samples(picture)
    frame_count, channel_count = len(color), color.shape[3]
    is_spectral = channel_count > frame_count
    frame_groups = split_evenly(frame_count, 1 if is_spectral else MAX_LAYER_COUNT)
    frame_groups = [frame_groups[index] for index in sample_indices(len(frame_groups), POSITION_COUNT)]
    if has_palette(color):
        return np.full(channel_count, np.nan)
    results = np.zeros((2, channel_count))
    for channels in split_evenly(channel_count, MAX_LAYER_COUNT if is_spectral else 1):
        estimates = [
            estimate_noise_by_regression(
                select_layers(color, series), None if missing is None else select_layers(missing, series)
            )
            for series in (FrameSeries(frames, channels, is_spectral) for frames in frame_groups)
        ]
        by_frame = np.hstack(estimates).reshape(2, -1, channels.stop - channels.start)
        results[:, channels] = np.quantile(by_frame, 0.5, axis=1, method="lower")
    sigmas, upper_bounds = results
    sample_count = SAMPLE_COUNT // min(channel_count, 64)
    for index in np.flatnonzero(sigmas == 0):
        mask = None if missing is None else missing[..., index, np.newaxis]
        noise = estimate_plane_noise(color[..., index, np.newaxis], mask, None, sample_count)
        is_reliable = noise.min_sigma < noise.sigma < MAX_BOUND_RATIO * upper_bounds[index]
        sigmas[index] = noise.sigma if is_reliable else np.nan
    return np.asarray(sigmas)


def pool_sigmas(estimates: Sequence[tuple[float, int]]) -> float:
    """Return the weighted RMS of `estimates`, which are (standard deviation, sample count) pairs."""
    total = sum(count for _, count in estimates)
    return math.hypot(*(sigma * math.sqrt(count / total) for sigma, count in estimates if count))


def estimate_run_noise(
    color: Array, missing: BoolArray | None, run: FrameRun, sigma: float | None
) -> Iterator[SeriesNoise]:
    """Yield the noise of each series of `run`, with samples `color` (F, H, W, C). `sigma` overrides it."""
    channel_count = color.shape[3]
    for series in run.iter_series(channel_count):
        joint = _estimate_spatial_noise(color, missing, series, sigma)
        is_single_layer = len(select_layers(color, series)) == 1
        if math.isinf(joint.spatial.min_sigma) or joint.spatial.is_low_count or is_single_layer:
            yield joint
        elif series.is_spectral or channel_count == 1:
            yield _add_low_rank_model(color, missing, joint, sigma)
        else:  # the noise level and the time course differ between channels
            by_channel = []
            for channel in split_evenly(channel_count, 1):
                noise = _estimate_spatial_noise(color, missing, series._replace(channels=channel), sigma)
                by_channel.append(_add_low_rank_model(color, missing, noise, sigma))
            yield from by_channel if any(noise.low_rank for noise in by_channel) else [joint]


def find_excluded_samples(image: Picture) -> BoolArray | None:
    """Return the mask of the missing or transparent color samples of `image`, or None if there are none."""
    return None if (mask := image.evaluation_mask) is None else ~mask


def select_frames(color: Array, series: FrameSeries) -> Array:
    """Return a view (F, H, W, C) of `series` in `color`."""
    return color[series.frames, :, :, series.channels]


def select_layers(color: Array, series: FrameSeries) -> Array:
    """Return a view (F, H, W) of the bands of `series` in `color`, or of the frames of its first channel."""
    frames = select_frames(color, series)
    return np.moveaxis(frames[0], 2, 0) if series.is_spectral else frames[..., 0]


def _estimate_spatial_noise(
    color: Array, missing: BoolArray | None, series: FrameSeries, sigma: float | None
) -> SeriesNoise:
    frames, mask = select_frames(color, series), None if missing is None else select_frames(missing, series)
    sample_count = frames.size - (0 if mask is None else int(np.count_nonzero(mask)))
    return SeriesNoise(series, estimate_plane_noise(frames, mask, sigma), None, sample_count)


def _add_low_rank_model(
    color: Array, missing: BoolArray | None, noise: SeriesNoise, sigma: float | None
) -> SeriesNoise:
    """Return `noise` with a model across the layers, which can detect noise that texture masks spatially."""
    if sigma == 0 or math.isinf(noise.spatial.min_sigma) or noise.spatial.is_low_count:
        return noise
    mask = None if missing is None else select_layers(missing, noise.series)
    layers = LayerStack.from_samples(select_layers(color, noise.series), mask)
    model = fit_layer_model(layers, noise.spatial.sigma, is_sigma_known=sigma is not None)
    return replace(noise, low_rank=model)
