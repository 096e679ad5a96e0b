"""Separation of signal and noise in the covariance (F, F) of F layers (frames or bands) of P pixels.

Regression on the other layers gives the noise of each layer, as in HySime; it decreases as a specimen
bleaches, and differs between bands. By the Marchenko–Pastur law, noise of unit variance has eigenvalues up to
(1 + √(F/P))². Larger eigenvalues are signal.

Bioucas-Dias and Nascimento (2008), "Hyperspectral subspace identification", IEEE Trans. Geosci. Remote Sens.
Gavish and Donoho (2017), "Optimal shrinkage of singular values", IEEE Trans. Information Theory 63(4).
"""

import math
from typing import NamedTuple

import numpy as np

from imgsvd.linalg.gram import compute_principal_axes
from imgsvd.utils.arrays import Float64Array
from imgsvd.utils.blocks import split_evenly

# Iterations of factor analysis; a fourth changes the noise estimate by less than 1%.
ITERATION_COUNT = 3

# Noise that varies between pixels spreads the eigenvalues as if P were smaller by up to this factor.
MAX_SPREAD_FACTOR = 4

# The noise variance of a layer is at most this multiple of its high-frequency energy. Any excess is signal
# that occurs only in that layer.
MAX_NOISE_TO_HIGH_BAND = 1.5

# Variances below this fraction of the largest are rounding error of the covariance.
RIDGE = 1e-13


class LayerSpectrum(NamedTuple):
    """The descending `variances` (F,) of layers with unit noise, along their principal `axes` (F, F)."""

    variances: Float64Array
    axes: Float64Array
    pixel_count: int

    @classmethod
    def from_covariance(
        cls, covariance: Float64Array, noise_variances: Float64Array | float, pixel_count: int
    ) -> LayerSpectrum:
        """Return the spectrum of `covariance` (F, F) after whitening by `noise_variances` (F,)."""
        values, axes = compute_principal_axes(
            covariance / np.sqrt(np.outer(noise_variances, noise_variances))
        )
        return cls(values**2, axes, pixel_count)

    @property
    def rank(self) -> int:
        """The number of eigenvalues above the noise bulk, whose eigenvalues have the variance F/P."""
        aspect = len(self.variances) / self.pixel_count
        bulk = self.variances[self.variances <= self._compute_bulk_edge(MAX_SPREAD_FACTOR * aspect)]
        spread = np.clip(bulk.var(), aspect, MAX_SPREAD_FACTOR * aspect) if len(bulk) else aspect
        return int(np.count_nonzero(self.variances > self._compute_bulk_edge(spread)))

    def compute_filters(self) -> Float64Array:
        """Return the signal axes (rank, F), each divided by the inflation of its eigenimage by overfitting.

        In the spiked model of Gavish and Donoho, a signal of variance x has the eigenvalue (1 + x)(β + x)/x
        with β = F/P, and the inflation is 1 + β/x.
        """
        aspect = len(self.variances) / self.pixel_count
        excess = self.variances[: self.rank] - 1 - aspect
        inflation = 1 + 2 * aspect / (excess + np.sqrt(excess**2 - 4 * aspect))
        return np.asarray(self.axes[: self.rank] / inflation[:, np.newaxis])

    def _compute_bulk_edge(self, aspect: float) -> float:
        """Return the Marchenko–Pastur upper edge for the ratio `aspect`, plus a margin for fluctuation."""
        return (1 + math.sqrt(aspect) + 2 / math.sqrt(self.pixel_count)) ** 2


def estimate_layer_noise(
    covariance: Float64Array, pixel_count: int, high_energies: Float64Array
) -> Float64Array:
    """Return the noise variances (F,) by factor analysis, limited by the layers' `high_energies` (F,)."""
    covariance = covariance + RIDGE * max(np.trace(covariance), 1) * np.eye(len(covariance))
    noise = _limit_noise(_compute_regression_residuals(covariance, pixel_count), high_energies)
    for _ in range(ITERATION_COUNT):
        spectrum = LayerSpectrum.from_covariance(covariance, noise, pixel_count)
        rank = min(spectrum.rank, len(covariance) - 1)
        weights = spectrum.axes[rank:] ** 2 + RIDGE
        residual = spectrum.variances[rank:] @ weights / weights.sum(axis=0)
        residual = residual * pixel_count / max(pixel_count - rank, 1)
        noise = _limit_noise(noise * np.maximum(residual, RIDGE), high_energies)
    return noise


def _compute_regression_residuals(covariance: Float64Array, pixel_count: int) -> Float64Array:
    """Return each layer's residual variance after regression on the others: an upper bound on its noise."""
    blocks = [covariance[layers, layers] for layers in split_evenly(len(covariance), pixel_count // 2)]
    return np.concatenate(
        [pixel_count / (pixel_count - len(block)) / np.diag(np.linalg.inv(block)) for block in blocks]
    )


def _limit_noise(noise: Float64Array, high_energies: Float64Array) -> Float64Array:
    high_energies = high_energies + RIDGE * noise.max()
    typical_ratio = max(np.median(noise / high_energies), 1.0)
    return np.asarray(np.minimum(noise, MAX_NOISE_TO_HIGH_BAND * typical_ratio * high_energies))
