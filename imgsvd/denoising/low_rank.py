"""A low-rank plus noise model of layers (the frames of one channel, or the bands of one frame).

The model is a robust fit to a sample of the matrix of layers × pixels. It excludes constant pixels, and
constant and duplicate layers.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from imgsvd.denoising.patches import PATCH_AREA, PATCH_SIDE, get_patch_basis
from imgsvd.denoising.repair import REPAIR_RANK, SPIKE_CUTOFF
from imgsvd.denoising.sampling import SAMPLE_COUNT
from imgsvd.denoising.spectrum import LayerSpectrum, estimate_layer_noise
from imgsvd.denoising.white_noise import HIGH_BAND, MIN_FLAT_PATCHES, compute_band_energies
from imgsvd.image.stream import ALL
from imgsvd.linalg.completion import LowRankFit, fit_low_rank
from imgsvd.linalg.gram import compute_gram_matrix
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.robust import compute_row_medians, sample_indices
from imgsvd.utils.arrays import Array, BoolArray, FloatArray, IntArray

# A duplicate layer may differ from its original in this fraction of the pixels, which allows for spikes.
MAX_DIFFERENT_FRACTION = 0.01

# The robust fit is iterative and has a low rank, so it uses a smaller sample than the covariance does.
FIT_SAMPLE_COUNT, MIN_FIT_PIXELS, MAX_FIT_COUNT = 2**16, 512, 3

# Variances that differ by less than this factor are considered equal.
VARIANCE_TOLERANCE = 1.35

# Photon noise is stronger on average than in the flat patches, and may be spatially correlated. So if the
# noise bulk has at least this many eigenvalues, the high-frequency energy of the layers is the bound instead.
MIN_BULK_SIZE = 12


@dataclass(frozen=True)
class LayerStack:
    """Layers with their missing samples, and which pixels and layers have independent noise."""

    samples: Array  # (F, H, W)
    missing: BoolArray | None  # (F, H, W)
    is_varying: BoolArray  # (H, W); false for constant pixels, such as a zeroed background
    source_indices: IntArray  # (F,): a layer's index, that of the layer that it duplicates, or −1 if constant

    @classmethod
    def from_samples(cls, samples: Array, missing: BoolArray | None) -> LayerStack:
        is_constant = ~_find_varying(samples, missing, axis=(1, 2))
        ignored = missing
        if is_constant.any():
            ignored = np.broadcast_to(is_constant[:, None, None], samples.shape) | (
                missing is not None and missing
            )
        is_varying = _find_varying(samples, ignored, axis=0)
        source_indices, candidates = np.full(len(samples), -1), np.flatnonzero(~is_constant)
        if is_varying.any():
            y, x = _sample_coordinates(is_varying, 2 * SAMPLE_COUNT // len(samples))
            source_indices[candidates] = candidates[_find_source_indices(samples[:, y, x][candidates])]
        return cls(samples, missing, is_varying, source_indices)

    @property
    def distinct_indices(self) -> IntArray:
        """The indices of the layers that are neither constant nor duplicates."""
        return np.flatnonzero(self.source_indices == np.arange(len(self.source_indices)))

    def sample_pixels(self, count: int) -> tuple[Array, BoolArray]:
        """Return the distinct layers at up to `count` varying pixels as (F, n), and the missing mask."""
        return self.get_pixels(*_sample_coordinates(self.is_varying, count))

    def sample_patches(self, count: int) -> tuple[Array, BoolArray]:
        """Return the distinct layers at up to `count` varying patches as (F, 64n), and the missing mask."""
        step, shape = PATCH_SIDE // 2, (PATCH_SIDE, PATCH_SIDE)
        is_valid = np.asarray(sliding_window_view(self.is_varying, shape)[::step, ::step].all(axis=(2, 3)))
        y, x = (
            step * corner[:, None, None] + offset
            for corner, offset in zip(_sample_coordinates(is_valid, count), np.indices(shape), strict=True)
        )
        return self.get_pixels(y.ravel(), x.ravel())

    def get_pixels(self, y: IntArray | slice, x: IntArray | slice = ALL) -> tuple[Array, BoolArray]:
        """Return the distinct layers at (`y`, `x`) with 0 for missing samples, and the missing mask."""
        indices = self.distinct_indices
        samples = self.samples[:, y, x][indices]
        missing = np.zeros(samples.shape, bool) if self.missing is None else self.missing[:, y, x][indices]
        samples[missing] = 0
        return samples, missing


@dataclass(frozen=True)
class LowRankModel:
    """(distinct `layers` − `means`) / `deviations` ≈ `fit` + unit noise; imputed samples have no noise."""

    layers: LayerStack
    means: FloatArray  # (F,)
    deviations: FloatArray  # (F,)
    fit: LowRankFit
    observed_fraction: float  # of the samples
    low_frequency_level: float = 1  # of the unit noise; above 1 if the noise is spatially correlated

    @property
    def sigma(self) -> float:
        return math.hypot(*self.deviations) / math.sqrt(len(self.deviations) * self.observed_fraction)

    def whiten_samples(self, samples: Array) -> FloatArray:
        """Center `samples` (F, n) of the distinct layers, and scale them to unit noise."""
        return _standardize_samples(samples, self.means, self.deviations)

    def unwhiten_samples(self, rows: FloatArray) -> FloatArray:
        return np.asarray(rows * self.deviations[:, np.newaxis] + self.means[:, np.newaxis])

    def repair_samples(self, samples: Array, missing: BoolArray) -> tuple[FloatArray, BoolArray]:
        """Return whitened `samples` (F, n) with `missing` entries and spikes imputed, and their mask."""
        rows = self.whiten_samples(samples)
        thresholds = self.fit.outlier_thresholds
        assert thresholds
        # With few layers, a spike biases the fit and so reduces its residual. Project with a lower cutoff.
        strict_fit = replace(self.fit, outlier_thresholds=thresholds._replace(cutoff=thresholds.cutoff / 4))
        scores, excluded = strict_fit.project(rows.T, missing.T)
        if (affected := excluded.any(axis=1)).any():
            values, fitted, known = rows.T[affected], scores[affected] @ self.fit.svd.vt, ~missing.T[affected]
            inliers = known & thresholds.find_inliers(values - fitted, known)
            rows.T[affected], excluded[affected] = np.where(inliers, values, fitted), ~inliers
        return rows, excluded.T


def fit_layer_model(layers: LayerStack, sigma: float, *, is_sigma_known: bool) -> LowRankModel | None:
    """Return the model of `layers`, or None if its residual is too strong for `sigma` or is not white.

    `sigma` is the spatial noise estimate. It is exact with `is_sigma_known`, and otherwise an upper bound.
    """
    layer_count = len(layers.distinct_indices)
    if layer_count < 2 or min(layers.is_varying.shape) < PATCH_SIDE:
        return None
    patches = layers.sample_patches(max(SAMPLE_COUNT // (4 * PATCH_AREA * layer_count), MIN_FLAT_PATCHES))
    if not patches[0].size:
        return None
    pixels = layers.sample_pixels(max(2 * SAMPLE_COUNT // layer_count, 8 * layer_count))
    fit_pixels = layers.sample_pixels(max(FIT_SAMPLE_COUNT // layer_count, MIN_FIT_PIXELS))
    known_sigma = sigma if is_sigma_known else None
    unit = sigma or float(np.abs(pixels[0], dtype=np.float64).max()) or 1
    model = _fit_robust_model(layers, *fit_pixels, np.full(layer_count, unit), rank=1)
    for _ in range(MAX_FIT_COUNT):  # a better fit detects more spikes and imputes more accurately
        repaired = model.repair_samples(*pixels)[0]
        means = model.unwhiten_samples(repaired.mean(axis=1, dtype=np.float64, keepdims=True))[:, 0]
        deviations, spectrum, high_level = _measure_noise(model, repaired, patches, known_sigma)
        previous, model = model, _fit_robust_model(layers, *fit_pixels, deviations, spectrum.rank)
        if model.observed_fraction == 1 and np.all(model.fit.outlier_mask == previous.fit.outlier_mask):
            break
    model = replace(model, means=means)  # the larger sample determines them better
    if not 0 < spectrum.rank < layer_count:
        return None
    if model.sigma > _compute_max_sigma(spectrum, sigma, 0 if is_sigma_known else high_level):
        return None
    level = _measure_low_frequency_level(model.repair_samples(*patches)[0], spectrum)
    return replace(model, low_frequency_level=max(level, 1)) if level else None


def _measure_noise(
    model: LowRankModel, pixels: FloatArray, patches: tuple[Array, BoolArray], sigma: float | None
) -> tuple[FloatArray, LayerSpectrum, float]:
    """Return the noise deviations (F,), spectrum and high-frequency RMS of whitened `pixels` (F, n)."""
    unit, pixel_count = model.sigma, pixels.shape[1]
    scales = model.deviations[:, np.newaxis] / unit
    covariance = compute_gram_matrix([(pixels - pixels.mean(axis=1, keepdims=True)) * scales]) / pixel_count
    repaired = (model.repair_samples(*patches)[0] * scales).reshape(len(scales), -1, PATCH_SIDE, PATCH_SIDE)
    high_energies = compute_band_energies(repaired, HIGH_BAND)[0].mean(axis=1)
    if sigma is None:
        noise = estimate_layer_noise(covariance, pixel_count, high_energies)
    else:  # use `sigma`, or the level of the noise bulk if that is slightly higher
        variance = model.observed_fraction * (sigma / unit) ** 2
        initial = LayerSpectrum.from_covariance(covariance, VARIANCE_TOLERANCE * variance, pixel_count)
        bulk = VARIANCE_TOLERANCE * initial.variances[initial.rank :]
        noise = np.full(len(scales), variance * max(np.median(bulk) if len(bulk) else 1, 1))
    spectrum = LayerSpectrum.from_covariance(covariance, noise, pixel_count)
    return unit * np.sqrt(noise), spectrum, unit * math.sqrt(high_energies.mean())


def _compute_max_sigma(spectrum: LayerSpectrum, spatial_sigma: float, high_level: float) -> float:
    """Return the largest residual RMS that counts as noise. A camera pan has a bulk too, but a high rank."""
    layer_count, rank = len(spectrum.variances), spectrum.rank
    has_large_bulk = layer_count - rank >= max(MIN_BULK_SIZE, layer_count / 2)
    factor = has_large_bulk * math.sqrt(min(layer_count / rank, MIN_BULK_SIZE))
    return max(math.sqrt(VARIANCE_TOLERANCE) * spatial_sigma, math.sqrt(factor) * high_level)


def _fit_robust_model(
    layers: LayerStack, samples: Array, missing: BoolArray, deviations: FloatArray, rank: int
) -> LowRankModel:
    medians = compute_row_medians(samples, ~missing).astype(np.float64)
    rule = RankRule(rank=max(min(rank, REPAIR_RANK, len(samples) // 2), 1))
    standardized = _standardize_samples(samples, medians, deviations)
    fit = fit_low_rank(standardized.T, rule, missing.T, center=True, cutoff=SPIKE_CUTOFF)
    means = medians + deviations * fit.means
    return LowRankModel(layers, means, deviations, replace(fit, means=0 * fit.means), 1 - missing.mean())


def _standardize_samples(samples: Array, means: FloatArray, deviations: FloatArray) -> FloatArray:
    """Return (`samples` − `means`) / `deviations` by row, in float32 if that represents the samples."""
    dtype = np.result_type(samples.dtype, np.float32)
    rows = np.subtract(samples, means[:, np.newaxis], dtype=dtype)
    rows /= deviations[:, np.newaxis].astype(dtype)
    return np.asarray(rows)


def _measure_low_frequency_level(patches: FloatArray, spectrum: LayerSpectrum) -> float | None:
    """Return the low-frequency RMS of the residual of `patches` (F, 64n), or None if it is not noise.

    Unrelated frames also have the eigenvalues of noise, but their energy keeps rising toward the lowest
    frequencies, where that of noise is constant.
    """
    leading = spectrum.axes[: spectrum.rank]
    basis, frequencies = get_patch_basis(PATCH_SIDE)
    coefficients = (patches - leading.T @ (leading @ patches)).reshape(-1, PATCH_AREA) @ basis.T
    # Estimate the Gaussian variance from a quantile to ignore small moving objects, which are restored later.
    energies = np.quantile(coefficients**2, 0.8, axis=0) / 1.64 / (1 - len(leading) / len(patches))
    bands = np.digitize(frequencies, (1 / 8, 1 / 4, 1 / 2), right=True)
    lowest, low, middle = (energies[bands == band].mean() for band in range(3))
    is_noise = low > 1 / 10 and lowest < VARIANCE_TOLERANCE * low * np.clip(
        low / middle, 1, VARIANCE_TOLERANCE
    )
    return math.sqrt(low) if is_noise else None


def _sample_coordinates(mask: BoolArray, count: int) -> tuple[IntArray, ...]:
    indices = np.flatnonzero(mask)
    return np.unravel_index(indices[sample_indices(len(indices), count)], mask.shape)


def _find_varying(samples: Array, missing: BoolArray | None, axis: int | tuple[int, int]) -> BoolArray:
    """Return where the `samples` that are not `missing` vary along `axis`."""
    if missing is None:
        return np.asarray(samples.min(axis) < samples.max(axis))
    limits = np.finfo(samples.dtype) if samples.dtype.kind == "f" else np.iinfo(samples.dtype)
    known = ~missing
    return np.asarray(
        samples.min(axis, where=known, initial=limits.max)
        < samples.max(axis, where=known, initial=limits.min)
    )


def _find_source_indices(rows: Array) -> IntArray:
    """Map each of `rows` to the first equal row, or else to a nearly equal previous row, or else to itself.

    Entries equal to the median of their row are not counted, since sparse photon counts are mostly zero.
    """
    first_indices: dict[bytes, int] = {}
    sources = np.array([first_indices.setdefault(row.tobytes(), index) for index, row in enumerate(rows)])
    informative_counts = np.count_nonzero(rows != compute_row_medians(rows)[:, np.newaxis], axis=1)
    different_counts = np.count_nonzero(rows[1:] != rows[:-1], axis=1)
    for index in 1 + np.flatnonzero(different_counts < MAX_DIFFERENT_FRACTION * informative_counts[1:]):
        sources[index] = sources[index - 1]
    return np.asarray(sources[sources])
