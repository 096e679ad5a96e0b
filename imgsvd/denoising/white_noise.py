"""Estimation of the white noise in a plane, by Ponomarenko's method.

The noise is measured in the high-frequency DCT coefficients of the flat patches: those with the least
low-frequency energy. The coefficients of white noise are independent, so this selection adds no bias.

Colom and Buades (2013), "Analysis and extension of the Ponomarenko et al. method, estimating a noise curve
from a single image", Image Processing On Line 3.
"""

import math
from typing import NamedTuple

import numpy as np

from imgsvd.denoising.patches import get_patch_basis
from imgsvd.utils.arrays import FloatArray

# Frequency bands in cycles per pixel. Each contains about 20 of the 64 DCT coefficients of a patch.
LOW_BAND, MIDDLE_BAND, HIGH_BAND = (0.05, 0.27), (0.27, 0.45), (0.45, 1)
HIGHEST_BAND = 0.52, 1  # the upper half of the high band

# The fraction of the patches that count as flat, and the number that gives an estimate within 3%.
FLAT_FRACTION, MIN_FLAT_PATCHES = 0.1, 50

# Signal-dependent noise is measured in this many brightness bins with equal patch counts.
BRIGHTNESS_BIN_COUNT = 6

# Sensor noise is symmetric or has a positive skewness. The shadows of gravel and grass give −0.25 to −0.7.
MIN_NOISE_SKEWNESS = -0.2

# Limits on sigma over the image's standard deviation. With a falling spectrum, removing this much texture
# leaves a PSNR above 35 dB. Texture that is aliased enough to have a flat spectrum measures 0.45 or more.
MAX_FALLING_FRACTION, MAX_ALIASED_FRACTION = 0.22, 0.4

# The band energies of white noise are independent, whereas texture raises all bands of a patch together, even
# if its spectrum is flat. In small crops of satellite images, these fractions of the estimate are noise at
# these correlations. The first correlation is twice the sampling error of the smallest sample.
COUPLINGS, NOISE_FRACTIONS = (0.25, 0.55), (1, 0.45)

# With more patches, the flat ones are a small enough fraction to exclude such texture.
MAX_COUPLED_PATCHES = 300

# Clipped and signal-dependent noise reach a variation of 1.6, and noise on weaker texture reaches 2.1.
MAX_NOISE_VARIATION, MIN_TEXTURE_VARIATION = 1.8, 2.2


def compute_band_energies(patches: FloatArray, *bands: tuple[float, float]) -> FloatArray:
    """Return the mean squared DCT coefficient (len(bands), ...) of `patches` (..., side, side) by band."""
    basis, frequencies = get_patch_basis(patches.shape[-1])
    rows = patches.reshape(-1, len(basis))
    squares = np.square((rows - rows[:, :1]) @ basis.T)
    band_masks = np.array([(low <= frequencies) & (frequencies < high) for low, high in bands])
    means = (band_masks / band_masks.sum(axis=1, keepdims=True)) @ squares.T
    return np.asarray(means.reshape(len(bands), *patches.shape[:-2]))


class FlatPatchStatistics(NamedTuple):
    """The mean energy of flat patches in three bands, and statistics that distinguish texture from noise."""

    middle: float
    high: float
    highest: float
    variation: float  # the deviation of the high band's energy over that of white noise (χ² with 20 terms)
    skewness: float
    coupling: float  # the correlation between the log energies of the middle and high bands
    margin: float  # the sampling error of a ratio of the energies; that of `skewness` is half as large

    @classmethod
    def from_patches(cls, patches: FloatArray) -> FlatPatchStatistics:
        """Select and measure the flat patches among the `patches` (N, 8, 8) of one plane."""
        low, *bands = compute_band_energies(patches, LOW_BAND, MIDDLE_BAND, HIGH_BAND, HIGHEST_BAND)
        order, flat_count = np.argsort(low), max(int(FLAT_FRACTION * len(low)), MIN_FLAT_PATCHES)
        flat = order[:flat_count]
        middle, high, highest = (band[flat] for band in bands)
        coupling = 0.0
        if len(low) < MAX_COUPLED_PATCHES:
            logs = np.log(np.array(bands[:2])[:, order[: 2 * flat_count]] + np.finfo(np.float64).tiny)
            logs -= logs.mean(axis=1, keepdims=True)
            coupling = logs[0] @ logs[1] / (np.linalg.norm(logs, axis=1).prod() or 1)
        variation = high.std() / (math.sqrt(2 / 20) * high.mean() or 1)
        return cls(
            middle.mean(),
            high.mean(),
            highest.mean(),
            variation,
            compute_skewness(patches[flat]),
            coupling,
            1.4 / math.sqrt(len(low)),
        )

    @property
    def sigma(self) -> float:
        """The standard deviation of the white noise.

        From the middle to the high band, the energy of texture falls about threefold and that of noise is
        constant, so half of the difference is subtracted as texture. The energy of the highest band is an
        upper bound, and `noise_fraction` discounts texture whose spectrum is flat.
        """
        limit = min((self.middle + self.high) / 2, (1 + self.margin) * self.highest)
        variance = np.clip(self.high - (self.middle - self.high) / 2, 0, limit)
        return math.sqrt(variance) * self.noise_fraction

    @property
    def noise_fraction(self) -> float:
        """The fraction of the high-frequency RMS that `coupling` attributes to noise."""
        return float(np.interp(self.coupling, COUPLINGS, NOISE_FRACTIONS))

    @property
    def is_white(self) -> bool:
        """Whether the energy falls by less than 1/4 between the bands, so that noise dominates."""
        return self.high > 3 / 4 * self.middle

    @property
    def is_clearly_white(self) -> bool:
        """Whether `is_white` holds by more than the sampling error, and the energy is as even as noise."""
        return self.high > (3 / 4 + self.margin) * self.middle and self.variation <= MAX_NOISE_VARIATION

    @property
    def is_texture(self) -> bool:
        """Whether the energy falls between the bands and varies. A steeper fall needs less variation."""
        max_variation = 4 / 3 if self.high < 5 / 8 * self.middle else MIN_TEXTURE_VARIATION
        return not self.is_white and (self.variation > max_variation or self.coupling > COUPLINGS[1])

    def is_noise(self, contrast: float, is_clipped: bool) -> bool:
        """Return whether `sigma` is reliable in an image whose standard deviation is `contrast`.

        An estimate that is a large part of `contrast` may be texture as fine as the pixels. The spectrum of
        noise is flat at the highest frequencies, and only clipping gives noise a negative skewness.
        """
        is_flat = self.high > (0.7 + self.margin) * self.middle and self.variation <= MAX_NOISE_VARIATION
        is_falling = not is_flat and self.highest < (4 / 5 + self.margin) * self.high
        is_uneven = self.variation > MAX_NOISE_VARIATION and self.high < 5 / 6 * self.middle
        is_aliased = is_uneven or (self.skewness < MIN_NOISE_SKEWNESS - self.margin / 2 and not is_clipped)
        max_fraction = (
            MAX_FALLING_FRACTION if is_falling else MAX_ALIASED_FRACTION if is_aliased else math.inf
        )
        return not self.is_texture and self.sigma / max_fraction <= self.noise_fraction * contrast


def compute_skewness(patches: FloatArray) -> float:
    """Return the mean skewness of the samples within `patches` (N, side, side)."""
    centered = patches - patches.mean(axis=(1, 2), keepdims=True)
    standardized = centered / np.maximum(centered.std(axis=(1, 2), keepdims=True), np.finfo(np.float32).tiny)
    return float(np.mean(standardized**2 * standardized))
