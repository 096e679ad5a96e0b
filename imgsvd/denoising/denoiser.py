"""Denoising of a stream: across frames or bands where they have low rank, and otherwise by patches."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import replace
from numbers import Real
from typing import Literal, NamedTuple

import numpy as np

from imgsvd.denoising.estimation import (
    SeriesNoise,
    estimate_run_noise,
    find_excluded_samples,
    pool_sigmas,
    select_frames,
    select_layers,
)
from imgsvd.denoising.fast_hyde import denoise_layers
from imgsvd.denoising.frames import denoise_frame
from imgsvd.denoising.low_counts import denoise_counts
from imgsvd.denoising.runs import FrameRun, plan_runs
from imgsvd.denoising.signal_dependent_noise import ClippedNoise
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream, concatenate_blocks
from imgsvd.utils.arrays import Array, BoolArray
from imgsvd.utils.errors import ImgsvdError, warn
from imgsvd.utils.threads import limit_blas_threads, map_threaded

type DenoisingMethod = Literal["none", "patches", "frames", "bands"]
METHODS: tuple[DenoisingMethod, ...] = "none", "patches", "frames", "bands"


class DenoisingSummary(NamedTuple):
    """The noise level in `sample_count` samples, the method used, and the rank across frames or bands."""

    sigma: float
    sample_count: int
    method: DenoisingMethod
    rank: int | None = None
    is_correlated: bool = False


def denoise_picture(image: Picture, *, sigma: float | None = None) -> Picture:
    """Return `image` without white noise of standard deviation `sigma`, or without the estimated noise."""
    denoiser = Denoiser(Stream.from_picture(image), sigma)
    frames = denoiser.stream.read()
    denoiser.warn_if_unreliable("sigma")
    return replace(image, pixels=image.layout.from_frames(np.ma.getdata(frames)))


class Denoiser:
    """Denoises `source` lazily, one run of frames at a time, as `stream` is read."""

    def __init__(self, source: Stream, sigma: float | None = None) -> None:
        self._source, self._sigma = source, None if sigma is None else _validate_sigma(sigma)
        self._runs = plan_runs(source.layout, source.max_samples)
        self._summaries: dict[int, list[DenoisingSummary]] = {}
        self._cache: dict[int, Array] = {}  # only the most recent run

    @property
    def stream(self) -> Stream:
        return replace(self._source, source=self._read_samples)

    @property
    def summary(self) -> DenoisingSummary:
        """The summary of the frames read so far, with the last of `METHODS` used and the highest rank."""
        summaries = [summary for run in self._summaries.values() for summary in run]
        return DenoisingSummary(
            pool_sigmas([(summary.sigma, summary.sample_count) for summary in summaries]),
            sum(summary.sample_count for summary in summaries),
            max((summary.method for summary in summaries), key=METHODS.index),
            max((summary.rank for summary in summaries if summary.rank is not None), default=None),
            any(summary.is_correlated for summary in summaries),
        )

    def warn_if_unreliable(self, option: str) -> None:
        """Warn if the estimate was 0 for any of the frames read so far. `option` is the name of `sigma`."""
        counts = [part.sample_count for run in self._summaries.values() for part in run if not part.sigma]
        if (unchanged_count := sum(counts)) and self._sigma is None:
            warn(
                f"no noise could be distinguished from the image content, so {unchanged_count:,} of "
                f"{self.summary.sample_count:,} samples are unchanged; pass {option} to denoise them"
            )

    def _read_samples(self, frames: slice, rows: slice) -> Array:
        start = bisect_right(self._runs, frames.start, key=lambda run: run.frames.stop)
        stop = bisect_left(self._runs, frames.stop, key=lambda run: run.frames.start)
        return concatenate_blocks([self._read_run(index, frames, rows) for index in range(start, stop)])

    def _read_run(self, index: int, frames: slice, rows: slice) -> Array:
        """Return `frames` and `rows` within run `index` as a copy, since a view would retain the run."""
        start = self._runs[index].frames.start
        if index not in self._cache:
            self._cache.clear()
            self._cache[index], self._summaries[index] = self._denoise_run(self._runs[index])
        return self._cache[index][max(frames.start - start, 0) : frames.stop - start, rows].copy()

    @limit_blas_threads()
    def _denoise_run(self, run: FrameRun) -> tuple[Array, list[DenoisingSummary]]:
        part = self._source.read_picture(run.frames)
        denoised, missing = part.color.copy(), find_excluded_samples(part)
        summaries = [
            _denoise_series(noise, part.color, missing, denoised)
            for noise in estimate_run_noise(part.color, missing, run, self._sigma)
        ]
        frames = part.with_color(denoised).pixels
        return frames if part.mask is None else np.ma.array(frames, mask=part.mask), summaries


def _validate_sigma(sigma: object) -> float:
    if isinstance(sigma, bool) or not isinstance(sigma, Real) or not 0 <= float(sigma) < math.inf:
        raise ImgsvdError(
            f"sigma must be a finite number of at least 0, got {sigma!r}; omit it to estimate it"
        )
    return float(sigma)


def _denoise_series(
    noise: SeriesNoise, color: Array, missing: BoolArray | None, out: Array
) -> DenoisingSummary:
    """Denoise `noise.series` of `color` (F, H, W, C) into `out`, which is initially a copy of `color`."""
    series, spatial = noise.series, noise.spatial
    summary = DenoisingSummary(noise.sigma, noise.sample_count, "patches")
    if noise.is_negligible:
        return summary._replace(method="none")
    method: DenoisingMethod = "bands" if series.is_spectral else "frames"
    if noise.low_rank:
        return summary._replace(
            method=method, rank=denoise_layers(noise.low_rank, select_layers(out, series))
        )
    frames, results = select_frames(color, series), select_frames(out, series)
    masks = None if missing is None else select_frames(missing, series)
    if spatial.is_low_count and spatial.photon_noise:
        rank = denoise_counts(results, masks, spatial.photon_noise)
        return (
            summary._replace(method=method, rank=rank) if len(frames) > 1 or series.is_spectral else summary
        )
    is_white_gaussian = not spatial.photon_noise and not spatial.is_correlated
    clipping = ClippedNoise.from_frames(frames, masks, noise.sigma) if is_white_gaussian else None
    frames_label, tiles_label = ("frames", None) if len(frames) > 1 else (None, "tiles")

    def process_frame(index: int) -> None:
        mask = None if masks is None else masks[index]
        denoise_frame(frames[index], mask, spatial, results[index], clipping, tiles_label)

    map_threaded(process_frame, range(len(frames)), frames[0].size, frames_label)
    return summary._replace(is_correlated=spatial.is_correlated)
