"""Noise that depends on the signal: clipped Gaussian noise and photon (Poisson) noise.

Clipping biases shadows upward and highlights downward, which is corrected after denoising. The variance of
photon noise grows with the intensity, and the generalized Anscombe transform makes it constant.

Mäkitalo and Foi (2011), "A closed-form approximation of the exact unbiased inverse of the Anscombe
variance-stabilizing transformation", IEEE Transactions on Image Processing 20(9).
"""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from imgsvd.denoising.sampling import SAMPLE_COUNT, select_least_clipped
from imgsvd.denoising.white_noise import BRIGHTNESS_BIN_COUNT, MIN_FLAT_PATCHES, FlatPatchStatistics
from imgsvd.linalg.robust import sample_indices
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, FloatArray

# For a true value d standard deviations from a clipping limit, the mean distance of its clipped noisy samples
# from that limit is dΦ(d) + φ(d). Beyond d = 4, the two distances agree to 1e-5.
TRUE_DISTANCES = np.linspace(0, 4, 81)
CLIPPED_DISTANCES = np.array([d * NormalDist().cdf(d) + NormalDist().pdf(d) for d in TRUE_DISTANCES.tolist()])

# For photon noise, a line must fit the variance of the median brightness bin within this relative error, and
# both the line and the variances must rise by this factor. Texture that grows with brightness fits worse.
MAX_FIT_ERROR, MIN_VARIANCE_RISE = 0.2, 1.8

# Up to this mean, counts are denoised by `low_counts`, and are rounded with error diffusion.
MAX_LOW_COUNT = 8

# The index of dispersion of Poisson counts is 1 within this error, due to image detail, plus sampling error.
MAX_DISPERSION_ERROR = 0.3

# The index at the three pixel offsets agrees within this ratio; thin lines give 0.7 to 0.85.
MIN_DISPERSION_RATIO = 0.87


@dataclass(frozen=True)
class ClippedNoise:
    """Gaussian noise of standard deviation `sigma`, clipped to `low` and `high`, which may be infinite."""

    low: float
    high: float
    sigma: float

    @classmethod
    def from_frames(cls, frames: Array, missing: BoolArray | None, sigma: float) -> ClippedNoise:
        """Detect the clipping limits of `frames` (F, H, W, C), ignoring the `missing` samples."""
        indices = np.unravel_index(sample_indices(frames.size, SAMPLE_COUNT // 8), frames.shape)
        samples = frames[indices] if missing is None else frames[indices][~missing[indices]]
        if not len(samples):
            return cls(-math.inf, math.inf, sigma)
        low, high = (
            float(limit) if _is_clipped(samples, limit, sigma) else default
            for limit, default in ((samples.min(), -math.inf), (samples.max(), math.inf))
        )
        return cls(low, high, sigma)

    def remove_bias(self, denoised: FloatArray) -> FloatArray:
        """Replace `denoised`, the means of clipped samples, by the true values in place, and return it."""
        for limit, unit in ((self.low, self.sigma), (self.high, -self.sigma)):
            if math.isfinite(limit):
                corrections = TRUE_DISTANCES - CLIPPED_DISTANCES
                denoised += unit * np.interp((denoised - limit) / unit, CLIPPED_DISTANCES, corrections)
        return np.clip(denoised, self.low, self.high, out=denoised)


@dataclass(frozen=True)
class PhotonNoise:
    """Noise of variance `gain` · (value − `dark_level`), whose RMS over the image is `sigma`."""

    gain: float
    dark_level: float
    sigma: float

    @classmethod
    def from_patches(cls, patches: Float64Array) -> PhotonNoise | None:
        """Fit the model to natural `patches` (N, C, 8, 8); return None if it does not describe them."""
        if len(patches) * patches.shape[1] < 2 * BRIGHTNESS_BIN_COUNT * MIN_FLAT_PATCHES:
            return None
        selected = select_least_clipped(patches).reshape(-1, *patches.shape[2:])
        low, unit = patches.mean(axis=(2, 3)).min(), np.ptp(patches)
        selected = (selected - low) / unit
        bins = np.array_split(selected[np.argsort(selected.mean(axis=(1, 2)))], BRIGHTNESS_BIN_COUNT)
        brightness = np.array([bin_patches.mean() for bin_patches in bins])
        statistics = [FlatPatchStatistics.from_patches(bin_patches) for bin_patches in bins]
        variances = np.array([0 if flat.is_texture else flat.sigma**2 for flat in statistics])
        if not variances.all():
            return None
        slope, intercept = _fit_theil_sen(brightness, variances)
        line = slope * brightness + intercept
        is_linear = np.median(np.abs(variances - line) - MAX_FIT_ERROR * line) < 0
        is_rising = all(curve[-1] > MIN_VARIANCE_RISE * curve[0] for curve in (line, variances))
        if not (is_linear and is_rising):
            return None
        mean_brightness = np.maximum(patches.mean(axis=(2, 3)) - low, 0).mean()
        sigma = unit * math.sqrt(slope * mean_brightness / unit + intercept)
        if _is_clipped(patches.ravel(), patches.min(), sigma):  # clipping also lowers the variance of shadows
            return None
        return cls(unit * slope, low - unit * intercept / slope, sigma)

    @classmethod
    def from_low_counts(cls, patches: Float64Array) -> PhotonNoise | None:
        """Return the model of `patches` (N, C, 8, 8) if they are low Poisson counts, and otherwise None.

        Two Poisson counts a and b of equal mean have E[(a − b)² | a + b] = a + b at any distance. Masks and
        dither violate this for a + b > 1, and in line art adjacent pixels differ less than distant ones.
        """
        if len(values := np.unique(patches)) < 3:
            return None
        dark_level, gain = float(values[0]), float(np.diff(values).min())
        if (mean := float(patches.mean()) - dark_level) > MAX_LOW_COUNT * gain:
            return None
        counts, means = (patches - dark_level) / gain, []
        for y, x in (0, 1), (1, 0), (2, 2):
            first, second = counts[..., y:, x:], counts[..., : -y or None, : -x or None]
            indices = np.minimum((first - second) ** 2 / np.maximum(first + second, 1), 4)  # edges exceed 4
            used = indices[first + second > 1.5]
            if not len(used) or abs(used.mean() - 1) > MAX_DISPERSION_ERROR + 3 / math.sqrt(len(used)):
                return None
            means.append(indices.mean())
        is_independent = min(means) > MIN_DISPERSION_RATIO * max(means)
        return cls(gain, dark_level, gain * math.sqrt(mean / gain)) if is_independent else None

    def stabilize_variance(self, values: Array) -> Float64Array:
        """Apply the generalized Anscombe transform to `values`. It is linear below `dark_level`."""
        counts = np.subtract(values, self.dark_level, dtype=np.float64) / self.gain
        return np.asarray(2 * np.sqrt(np.maximum(counts, 0) + 3 / 8) + np.minimum(counts, 0))

    def invert_stabilization(self, denoised: FloatArray) -> FloatArray:
        """Apply the unbiased inverse of `stabilize_variance` to `denoised`."""
        roots = np.maximum(denoised, math.sqrt(1.5))
        tail = ((5 / 8 * math.sqrt(1.5) / roots - 11 / 8) / roots + math.sqrt(1.5) / 4) / roots
        return np.asarray(self.dark_level + self.gain * (roots**2 / 4 - 1 / 8 + tail + denoised - roots))


def _is_clipped(samples: Array, limit: float, sigma: float) -> bool:
    """Return whether `samples` accumulate at `limit` and are uniform next to it, unlike low photon counts."""
    distances = np.abs(samples.astype(np.float64) - limit)
    at_limit, near, far = np.diff([0, *(np.count_nonzero(distances <= d) for d in (0, sigma / 2, sigma))])
    is_continuous = distances[distances > 0].min(initial=sigma) < sigma / 6
    return bool(is_continuous and at_limit > math.sqrt(len(samples)) and near < 2 * min(at_limit, far))


def _fit_theil_sen(brightness: FloatArray, variances: FloatArray) -> tuple[float, float]:
    """Return the Theil–Sen slope and the non-negative intercept of `variances` against `brightness`."""
    first, second = np.triu_indices(BRIGHTNESS_BIN_COUNT, 1)
    steps = np.maximum(brightness[second] - brightness[first], 1e-9)
    slope = float(np.median((variances[second] - variances[first]) / steps))
    return slope, max(float(np.median(variances - slope * brightness)), 0)
