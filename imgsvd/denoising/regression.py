"""A quick estimate of the noise in each layer (frame or band), by regression on the other layers.

As in HySime, the residual of the regression is noise. It includes noise of the other layers, weighted by the
squared coefficients; Richardson–Lucy iteration solves that system for the variances, which stay positive.

Bioucas-Dias and Nascimento (2008), "Hyperspectral subspace identification", IEEE Trans. Geosci. Remote Sens.
"""

import numpy as np

from imgsvd.denoising.patches import PATCH_AREA, PATCH_SIDE
from imgsvd.denoising.sampling import find_natural_patches, sample_complete_patches
from imgsvd.denoising.spectrum import RIDGE
from imgsvd.denoising.white_noise import (
    LOW_BAND,
    MIDDLE_BAND,
    MIN_FLAT_PATCHES,
    MIN_TEXTURE_VARIATION,
    FlatPatchStatistics,
    compute_band_energies,
)
from imgsvd.linalg.gram import compute_gram_matrix
from imgsvd.utils.arrays import Array, BoolArray, Float64Array

# The numbers of layers and patches in one regression, which give an estimate within about 5%.
MAX_LAYER_COUNT, PATCH_COUNT = 16, 256

# A residual is noise if its energy in the low band is at most this multiple of that in the middle band. It is
# 1.7 for the correlated noise of a two-photon microscope, and 2.8 or more for texture.
MAX_ENERGY_RATIO = 2.2

# Fewer layers than this do not determine the variances, and leave texture in the residual.
MIN_LAYER_COUNT = 6

# After these iterations, a variance below this fraction of its residual is too uncertain to report.
ITERATION_COUNT, MIN_RESIDUAL_FRACTION = 30, 1 / 3


def estimate_noise_by_regression(
    layers: Array, missing: BoolArray | None
) -> tuple[Float64Array, Float64Array]:
    """Return the median noise deviations (F,) of `layers` (F, H, W), 0 if unreliable, and upper bounds."""
    frames = np.moveaxis(layers, 0, 2)[np.newaxis]
    mask = None if missing is None else np.moveaxis(missing, 0, 2)[np.newaxis]
    sample_count = PATCH_COUNT * PATCH_AREA * len(layers)
    patches, is_imputed = sample_complete_patches(frames, mask, PATCH_SIDE, sample_count)
    has_data = ~is_imputed.all(axis=(0, 2, 3))
    is_complete = ~is_imputed[:, has_data].any(axis=1)
    selected = find_natural_patches(patches) & (is_complete.sum(axis=(1, 2)) >= PATCH_SIDE)
    if len(layers) < 2 or selected.sum() < MIN_FLAT_PATCHES // 2:
        return np.zeros(len(layers)), np.full(len(layers), np.inf)
    patches, is_complete = patches[selected].swapaxes(0, 1), is_complete[selected]
    patches -= patches.mean(axis=(2, 3), where=is_complete, keepdims=True)
    units = np.abs(patches).max(axis=(1, 2, 3))  # normalization keeps the squares within the range of float64
    patches /= np.where(units, units, 1)[:, None, None, None]
    gram = compute_gram_matrix([patches[:, is_complete]])
    precision = np.linalg.inv(gram + np.diag(RIDGE * gram.diagonal() + (gram.diagonal() == 0)))
    weights = precision / precision.diagonal()[:, np.newaxis]
    residuals = np.tensordot(weights, patches, 1)
    variances = totals = np.median(residuals.var(axis=(2, 3), ddof=1, where=is_complete), axis=1) + RIDGE**2
    for _ in range(ITERATION_COUNT):
        variances = variances * totals / (weights**2 @ variances)
    low, middle = np.median(compute_band_energies(residuals, LOW_BAND, MIDDLE_BAND), axis=2)
    statistics = map(FlatPatchStatistics.from_patches, residuals)
    is_homogeneous = [flat.is_white or flat.variation < MIN_TEXTURE_VARIATION for flat in statistics]
    is_noise = (low < MAX_ENERGY_RATIO * middle) & is_homogeneous
    is_noise &= (totals > RIDGE) & (variances > MIN_RESIDUAL_FRACTION * totals)  # a duplicate leaves roundoff
    if len(layers) < MIN_LAYER_COUNT:
        return np.zeros(len(layers)), np.where(totals > RIDGE, units * np.sqrt(totals), np.inf)
    deviations = units * np.sqrt(variances)
    return deviations * is_noise, np.where(has_data, deviations, np.inf)
