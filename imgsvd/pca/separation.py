"""Separation of the frames of a static camera into background and foreground, by robust PCA.

1. A robust low-rank fit to a sample of the pixels gives the time courses of the illumination.
2. A robust regression of every pixel on those time courses gives the eigenimages of the background.
3. The background of a frame is its robust fit to the eigenimages.

All steps work on the samples minus an estimated black level, so the result does not depend on their offset.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from imgsvd.image.layout import Layout
from imgsvd.image.metadata import Metadata
from imgsvd.image.picture import Picture
from imgsvd.image.stream import Stream, concatenate_blocks
from imgsvd.linalg.completion import INTERMEDIATE_CRITERIA, LowRankFit, MatrixCompletion
from imgsvd.linalg.ranks import check_rank
from imgsvd.linalg.robust import (
    compute_row_medians,
    estimate_row_deviations,
    fit_robust_scores,
    sample_indices,
)
from imgsvd.pca.table import extract_color
from imgsvd.utils.arrays import Array, BoolArray, FloatArray, IntArray
from imgsvd.utils.blocks import CACHE_SAMPLES, PRODUCT_SAMPLES, iter_row_blocks
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.progress import track_progress
from imgsvd.utils.threads import map_threaded

# The number of training frames is reduced for large frames, to bound the memory.
MAX_TRAINING_FRAMES, MIN_TRAINING_FRAMES, MAX_TRAINING_BYTES = 256, 16, 2**28

# The number of samples per frame in steps 1 and 3, which is sufficient to fit `MAX_RANK` scores.
PROBE_COUNT = 2500

# A pixel is occluded, not noisy, beyond this many of its robust standard deviations, each limited to this
# multiple of the median pixel's. The pair had the lowest error on scenes with slow and stationary objects.
OUTLIER_CUTOFF, MAX_DEVIATION_RATIO = 2, 3

# Illumination changes are strong and widespread, noise is weak, and objects are small. On test scenes,
# `_compute_prominence` is mostly above 5 for illumination and below 2 for noise and objects.
MIN_PROMINENCE = 3
MAX_RANK = 10

# The noise level is at least this fraction of the largest sample, even in a noiseless rendered scene.
MIN_RELATIVE_NOISE = 1e-4

# The initial black level is this quantile of the pixels' medians, and at least this many times the noise
# below a typical pixel, so that the first component is the scene.
BLACK_LEVEL_QUANTILE, MIN_CONTRAST = 0.05, 10
# A refined level may raise the noise by this factor for each component that it saves. It may shift by this
# multiple of the samples' RMS, and its first time course u must have this |Σu| / Σ|u|.
NOISE_FACTOR_PER_RANK, MAX_BLACK_LEVEL_RATIO, MIN_SIGN_AGREEMENT = 1.1, 1000, 0.9


def separate_background(stack: Picture, *, rank: int | None = None) -> tuple[Picture, Picture]:
    """Return the low-rank background of `stack` and the signed foreground, which is the remainder."""
    background = BackgroundSeparator(Stream.from_picture(stack), rank).stream_background().load()
    layout, metadata = _describe_foreground(Stream.from_picture(stack))
    return background, Picture.from_frames(_subtract_background(stack, background), layout, metadata)


class BackgroundSeparator:
    """Splits `stream` into background and foreground streams, with a model for each plane of a hyperstack."""

    def __init__(self, stream: Stream, rank: int | None) -> None:
        if rank is not None:
            check_rank(rank)
        self._stream, planes = stream, _group_frames_by_plane(stream.layout)
        if planes.shape[1] < 3:
            raise ImgsvdError(
                f"stack must have at least 3 frames, got {planes.shape[1]}; "
                "pass a video or a stack, or combine images with --stack"
            )
        self._plane_indices = np.argsort(planes, axis=None) // planes.shape[1]
        self._models = [
            BackgroundModel.from_frames(*_flatten_frames(self._sample_frames(indices)), rank)
            for indices in planes
        ]

    @property
    def rank(self) -> int:
        return max(len(model.eigenimages) for model in self._models)

    def stream_background(self) -> Stream:
        return self._derive_stream(lambda _, background: _read_masked_frames(background))

    def stream_foreground(self) -> Stream:
        """Return the signed difference between the input and its background."""
        layout, metadata = _describe_foreground(self._stream)
        foreground = self._derive_stream(_subtract_background)
        return replace(foreground, layout=layout, metadata=metadata, has_mask=False)

    def stream_absolute_foreground(self) -> Stream:
        """Return the absolute difference between the input and its background, in the input's dtype."""

        def compute_magnitude(part: Picture, background: Picture) -> Array:
            return _read_masked_frames(part.with_color(np.abs(_subtract_background(part, background))))

        return self._derive_stream(compute_magnitude)

    def _derive_stream(self, compute_samples: Callable[[Picture, Picture], Array]) -> Stream:
        """Return a stream like the input, with the samples `compute_samples(frames, background)`."""

        def read_samples(frames: slice, rows: slice) -> Array:
            blocks = []
            for block in self._stream.split_frame_blocks(frames, PRODUCT_SAMPLES):
                part = self._stream.read_picture(block)
                background = self._compute_background(part, self._plane_indices[block])
                blocks.append(compute_samples(part, background)[:, rows])
            return concatenate_blocks(blocks)

        return replace(self._stream, source=read_samples)

    def _compute_background(self, part: Picture, plane_indices: IntArray) -> Picture:
        rows, missing = _flatten_frames(part)
        background = np.empty(rows.shape, np.result_type(rows.dtype, np.float32))
        for plane in np.unique(plane_indices):
            in_plane = plane_indices == plane
            mask = None if missing is None else missing[in_plane]
            background[in_plane] = self._models[plane].predict_background(rows[in_plane], mask)
        return part.with_color(background.reshape(part.layout.color_shape))

    def _sample_frames(self, frame_indices: IntArray) -> Picture:
        stream = self._stream
        max_samples = min(MAX_TRAINING_BYTES // stream.layout.dtype.itemsize, stream.max_samples)
        capacity = max_samples // math.prod(stream.layout.frames_shape[1:])
        count = min(max(capacity, MIN_TRAINING_FRAMES), MAX_TRAINING_FRAMES)
        selected = frame_indices[sample_indices(len(frame_indices), count)].tolist()
        frames = (stream.read(slice(index, index + 1)) for index in track_progress(selected, "frames"))
        samples, nodata = concatenate_blocks(list(frames)), stream.metadata.nodata
        return Picture(samples, is_stack=True, has_alpha=stream.layout.has_alpha, nodata=nodata)


class BackgroundModel(NamedTuple):
    """A background `offsets` (p,) + scores @ `eigenimages` (r, p), the samples that fit it, and the noise."""

    offsets: FloatArray
    eigenimages: FloatArray
    probe_indices: IntArray
    sigma: float

    @classmethod
    def from_frames(cls, frames: Array, missing: BoolArray | None, rank: int | None) -> BackgroundModel:
        """Fit flattened `frames` (F, p). If `rank` is None, select the rank that the illumination needs."""
        probe_indices = _select_probes(frames, missing)
        probes, known = _extract_columns(frames, missing, probe_indices)
        black_level, fit = _fit_black_level(probes, known, rank)
        u, s, vt = fit.svd
        residual = (probes - black_level - (u * s) @ vt).reshape(1, -1)
        sigma = float(estimate_row_deviations(residual, None if known is None else known.reshape(1, -1))[0])
        sigma = max(sigma, MIN_RELATIVE_NOISE * float(np.abs(fit.completed).max())) or 1

        offsets = np.full(frames.shape[1], black_level)

        def fit_pixels(block: slice) -> FloatArray:
            pixels, known = _extract_columns(frames, missing, block)
            values = pixels if known is None else np.where(known, pixels, np.nan)
            lowest = np.fmin.reduce(values)  # a constant pixel, as in a border, ignores the illumination
            np.copyto(offsets[block], lowest, where=lowest == np.fmax.reduce(values))
            pixels -= offsets[block]
            scores = fit_robust_scores(pixels.T, u.T, None if known is None else known.T, sigma)
            return scores.astype(pixels.dtype)

        eigenimages = map_threaded(fit_pixels, list(iter_row_blocks(frames.T.shape)), CACHE_SAMPLES, "pixels")
        return cls(offsets, np.concatenate(eigenimages).T, probe_indices, sigma)

    def predict_background(self, frames: Array, missing: BoolArray | None) -> FloatArray:
        """Return the background (k, p) of flattened `frames` (k, p)."""
        probes, known = _extract_columns(frames, missing, self.probe_indices)
        probes -= self.offsets[self.probe_indices]
        scores = fit_robust_scores(probes, self.eigenimages[:, self.probe_indices], known, self.sigma)
        return np.asarray(np.dot(scores.astype(probes.dtype), self.eigenimages) + self.offsets)


def _select_probes(frames: Array, missing: BoolArray | None) -> IntArray:
    """Sample varying columns of `frames`; a black, saturated or missing border would imply zero noise."""
    indices = sample_indices(frames.shape[1], 8 * PROBE_COUNT)
    values = frames[:, indices]
    values = values if missing is None else np.where(missing[:, indices], np.nan, values)
    varying = indices[np.fmax.reduce(values) > np.fmin.reduce(values)]
    candidates = varying if len(varying) >= len(indices) / 8 else indices
    return np.asarray(candidates[sample_indices(len(candidates), PROBE_COUNT)])


def _extract_columns(
    frames: Array, missing: BoolArray | None, columns: IntArray | slice
) -> tuple[FloatArray, BoolArray | None]:
    """Return `columns` of `frames` as floats, and the mask of their known entries."""
    floats = frames[:, columns].astype(np.result_type(frames.dtype, np.float32))
    return floats, None if missing is None else ~missing[:, columns]


def _fit_black_level(
    probes: FloatArray, known: BoolArray | None, rank: int | None
) -> tuple[np.floating[Any], LowRankFit]:
    """Return the value that the illumination leaves unchanged, and the fit of `probes` minus that value.

    A wrong black level adds a constant matrix, and so 1 to the rank. The constant that lowers the rank of
    U·S·Vᵀ is 1 / (1ᵀ·V·S⁻¹·Uᵀ·1), by Wedderburn's rank reduction formula.
    """
    level = _choose_initial_black_level(probes, known)
    fit = _fit_illumination(probes - level, known, rank)
    u, s, vt = (fit if rank is None else _fit_illumination(probes - level, known, rank + 1)).svd
    if len(s) == 1 or s[-1] <= MIN_RELATIVE_NOISE * s[0]:
        return level, fit
    reciprocal = np.sum(u.sum(axis=0) * vt.sum(axis=1) * (s[0] / s))  # in units of 1/σ₁
    if abs(reciprocal) * MAX_BLACK_LEVEL_RATIO < math.sqrt(probes.size):
        return level, fit
    other_level = level + probes.dtype.type(s[0] / reciprocal)
    other = _fit_illumination(probes - other_level, known, rank)
    brightness = other.svd.u[:, 0]  # illumination has one sign; noise, which a flat scene leaves, has both
    is_valid = abs(brightness.sum()) > MIN_SIGN_AGREEMENT * np.abs(brightness).sum()
    is_better = other.noise < fit.noise * NOISE_FACTOR_PER_RANK ** (len(fit.svd.s) - len(other.svd.s))
    return (other_level, other) if is_valid and is_better else (level, fit)


def _choose_initial_black_level(probes: FloatArray, known: BoolArray | None) -> np.floating[Any]:
    """Return a dark pixel's value, lowered if necessary so that even a flat scene exceeds the noise."""
    mask = np.ones(probes.shape, bool) if known is None else known
    medians = compute_row_medians(probes.T, mask.T)[mask.any(axis=0)]
    steps = np.abs(np.diff(np.where(mask, probes, np.nan), axis=0))[mask[1:] & mask[:-1]]
    if not steps.size:
        return probes.dtype.type(0)
    dark, typical = np.quantile(medians, [BLACK_LEVEL_QUANTILE, 0.5], method="lower")
    noise = np.quantile(steps, 0.5, method="lower") or steps.min(where=steps > 0, initial=abs(typical) or 1)
    return probes.dtype.type(min(dark, typical - MIN_CONTRAST * noise))


def _fit_illumination(probes: FloatArray, known: BoolArray | None, rank: int | None) -> LowRankFit:
    missing = None if known is None else ~known
    completion = MatrixCompletion(
        probes, missing, cutoff=OUTLIER_CUTOFF, max_deviation_ratio=MAX_DEVIATION_RATIO
    )
    fits = []
    for trial_rank in range(1, min(rank or MAX_RANK, *probes.shape) + 1):
        completion.refine(trial_rank, INTERMEDIATE_CRITERIA)
        fits.append(completion.build_fit("auto"))
        if rank is None and trial_rank > 1 and _compute_prominence(fits[-1]) < MIN_PROMINENCE:
            return fits[-2]
    return fits[-1]


def _compute_prominence(fit: LowRankFit) -> float:
    """Return the last singular value of `fit` over the largest of noise, times its fraction of the image."""
    u, s, vt = fit.svd
    first_area, last_area = np.abs(vt[[0, -1]]).sum(axis=1) ** 2  # (Σ|v|)² is a flat unit vector's support
    noise_edge = max(fit.noise * (math.sqrt(len(u)) + math.sqrt(vt.shape[1])), MIN_RELATIVE_NOISE * s[0])
    return float(s[-1] / (noise_edge or 1) * last_area / first_area)


def _group_frames_by_plane(layout: Layout) -> IntArray:
    """Return the frame indices with a row for each plane. Rows follow T, or else the outermost frame axis."""
    axes = layout.frame_axes or "F"
    indices = np.arange(layout.frames_shape[0]).reshape([layout.get_length(axis) for axis in axes])
    time_axis = axes.index("T") if layout.get_length("T") > 1 else int(np.argmax(np.array(indices.shape) > 1))
    return np.moveaxis(indices, time_axis, -1).reshape(-1, indices.shape[time_axis])


def _describe_foreground(stream: Stream) -> tuple[Layout, Metadata]:
    layout = stream.layout.without_alpha()
    metadata = replace(stream.metadata.extract_spatial(), channel_names=stream.metadata.channel_names)
    return replace(layout, dtype=np.result_type(layout.dtype, np.float32)), metadata


def _subtract_background(image: Picture, background: Picture) -> FloatArray:
    color = extract_color(image)
    return np.subtract(color, background.color, dtype=np.result_type(color.dtype, np.float32))


def _read_masked_frames(image: Picture) -> Array:
    """Return the frames of `image`, as a masked array if it has a mask."""
    return Stream.from_picture(image).read()


def _flatten_frames(image: Picture) -> tuple[Array, BoolArray | None]:
    """Return the color samples (F, p) of `image`, and the mask of the missing ones."""
    color, missing = image.color, image.missing_color
    return color.reshape(len(color), -1), None if missing is None else missing.reshape(len(color), -1)
