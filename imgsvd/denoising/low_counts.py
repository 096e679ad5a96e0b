"""Denoising of low photon counts, which are too sparse for the robust fit and the Gaussian noise estimate.

The expected counts are first modeled as the denoised sum of the layers times each layer's fraction of it.
Dividing the residual by the square root of that model gives it unit noise, as in Keenan and Kotula's weighted
PCA. Its significant eigenimages are then denoised and added to the model.

Keenan and Kotula (2004), "Accounting for Poisson noise in the multivariate analysis of ToF-SIMS spectrum
images", Surface and Interface Analysis 36(3).
"""

import numpy as np
from scipy.ndimage import maximum_filter, uniform_filter

from imgsvd.denoising.frames import MEAN_WINDOW_SIDE, denoise_frame
from imgsvd.denoising.plane_noise import PlaneNoise
from imgsvd.denoising.signal_dependent_noise import PhotonNoise
from imgsvd.denoising.spectrum import LayerSpectrum
from imgsvd.image.samples import cast_samples
from imgsvd.image.stream import ALL
from imgsvd.linalg.gram import compute_gram_matrix
from imgsvd.utils.arrays import Array, BoolArray, FloatArray
from imgsvd.utils.blocks import PRODUCT_SAMPLES, iter_row_blocks

COUNT_NOISE = PhotonNoise(gain=1, dark_level=0, sigma=1)

# A 3×3 block whose count is this many standard deviations from its estimate is a transient or a spike.
TRANSIENT_CUTOFF = 4.5


def denoise_counts(frames: Array, missing: BoolArray | None, noise: PhotonNoise) -> int:
    """Denoise `frames` (F, H, W, C) in place, preserving their sum, and return the rank."""
    layers, masks = (
        [layer for frame in array for layer in np.moveaxis(frame, 2, 0)]
        for array in (frames, np.broadcast_to(missing is not None and missing, frames.shape))
    )
    indices = range(len(layers))

    def read_counts(index: int, rows: slice = ALL) -> FloatArray:
        counts = np.subtract(layers[index][rows], noise.dark_level, dtype=np.float64) / noise.gain
        return np.asarray(np.where(masks[index][rows], 0, counts))

    def whiten_block(rows: slice) -> FloatArray:
        residual = np.array(
            [read_counts(i, rows) - fractions[i] * total[rows] * ~masks[i][rows] for i in indices]
        )
        variances = np.multiply.outer(np.where(fractions > 0, fractions, np.inf), total_variance[rows])
        return np.asarray(residual / np.sqrt(variances)).reshape(len(layers), -1)

    def reconstruct_layer(index: int) -> FloatArray:
        residual = np.sqrt(fractions[index] * total_variance) * np.tensordot(axes[:, index], eigenimages, 1)
        estimate = np.maximum(fractions[index] * total + residual, 0) * ~masks[index]
        return noise.gain * _match_counts(estimate, read_counts(index))

    fractions: FloatArray = np.maximum([read_counts(index).sum() for index in indices], 0.0)
    fractions /= fractions.sum()
    total = sum(map(read_counts, indices), np.zeros(frames.shape[1:3]))
    coverage = sum((fractions[index] * ~masks[index] for index in indices), np.zeros(total.shape))
    local_total, local_coverage = (uniform_filter(image, MEAN_WINDOW_SIDE) for image in (total, coverage))
    total = _denoise_image(total + (1 - coverage) * local_total / (local_coverage + 1e-6), COUNT_NOISE)
    total_variance = np.maximum(total, total.mean() / 100)
    blocks = list(iter_row_blocks((len(total), len(layers), total.shape[1]), PRODUCT_SAMPLES))
    covariance = compute_gram_matrix(map(whiten_block, blocks)) / total.size
    spectrum = LayerSpectrum.from_covariance(covariance, 1, total.size)
    axes, filters = spectrum.axes[: spectrum.rank], spectrum.compute_filters()
    eigenimages = np.hstack([filters @ whiten_block(rows) for rows in blocks]).reshape(-1, *total.shape)
    for image in eigenimages:
        image[:] = _denoise_image(image, None)
    if is_integer := frames.dtype.kind != "f":  # error diffusion through a pixel's layers, then to the next
        pixel_sums = sum(map(reconstruct_layer, indices), np.zeros(total.shape))
        offsets = pixel_sums.cumsum().reshape(total.shape) - pixel_sums
    for index, layer in enumerate(layers):
        estimate = reconstruct_layer(index)
        if is_integer:
            estimate, offsets = (offsets + estimate).round() - offsets.round(), offsets + estimate
        np.copyto(layer, cast_samples(noise.dark_level + estimate, layer.dtype), where=~masks[index])
    return spectrum.rank + 1


def _denoise_image(image: FloatArray, photon_noise: PhotonNoise | None) -> FloatArray:
    """Return `image` (H, W) without `photon_noise`, or without white noise of unit variance if it is None."""
    noise = PlaneNoise(np.eye(1), np.ones(1), 1, photon_noise=photon_noise, is_low_count=True)
    result = np.empty_like(image)
    denoise_frame(image[..., np.newaxis], None, noise, result[..., np.newaxis])
    return result


def _match_counts(estimate: FloatArray, counts: FloatArray) -> FloatArray:
    """Return `counts` (H, W) where they contradict `estimate`, and elsewhere `estimate` with their sum."""
    observed, expected = (
        COUNT_NOISE.stabilize_variance(9 * uniform_filter(x, 3)) for x in (counts, estimate)
    )
    is_transient = maximum_filter(np.abs(observed - expected) > TRANSIENT_CUTOFF, 3)
    scale = counts.sum(where=~is_transient) / (estimate.sum(where=~is_transient) or 1)
    return np.where(is_transient, counts, scale * estimate)
