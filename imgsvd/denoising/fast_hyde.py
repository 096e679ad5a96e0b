"""FastHyDe: project low-rank layers on their signal subspace, denoise the eigenimages, and reconstruct.

Zhuang and Bioucas-Dias (2018), "Fast hyperspectral image denoising and inpainting based on low-rank and
sparse representations", IEEE J. Selected Topics in Applied Earth Observations and Remote Sensing 11(3).
"""

import numpy as np

from imgsvd.denoising.frames import denoise_frame, round_with_error_diffusion
from imgsvd.denoising.low_rank import LowRankModel
from imgsvd.denoising.plane_noise import PlaneNoise
from imgsvd.denoising.spectrum import LayerSpectrum
from imgsvd.image.samples import cast_samples
from imgsvd.linalg.gram import compute_gram_matrix
from imgsvd.utils.arrays import Array, FloatArray
from imgsvd.utils.blocks import PRODUCT_SAMPLES, iter_row_blocks
from imgsvd.utils.threads import map_threaded

# A small transient, such as a moving particle, is too weak to form an eigenimage. It is detected in blocks of
# this side whose residual energy is this multiple of the median; for noise, the probability is 1e-5.
BLOCK_SIDE, TRANSIENT_ENERGY_RATIO = 4, 3.5

# Below this sigma (up to 4 photons), rounding without error diffusion shifts a pixel's mean by 0.1 or more.
LOW_COUNT_SIGMA = 2


def denoise_layers(model: LowRankModel, out: Array) -> int:
    """Denoise `out` (F, H, W), a copy of the layers of `model`, in place, and return the rank.

    Missing samples, spikes, constant layers and constant pixels are unchanged.
    """
    layers = model.layers
    distinct, (height, width) = layers.distinct_indices, layers.is_varying.shape
    blocks = list(iter_row_blocks((height, len(distinct), width), PRODUCT_SAMPLES, BLOCK_SIDE))
    block_samples = len(distinct) * layers.is_varying[blocks[0]].size
    is_imputed = np.empty((len(distinct), height, width), bool)

    def whiten_block(rows: slice) -> FloatArray:
        samples = out[distinct, rows].reshape(len(distinct), -1)
        return model.whiten_samples(samples) * layers.is_varying[rows].ravel()

    def repair_block(rows: slice) -> None:
        samples, missing = layers.get_pixels(rows)
        missing |= ~layers.is_varying[rows]
        repaired, excluded = model.repair_samples(
            *(array.reshape(len(array), -1) for array in (samples, missing))
        )
        is_imputed[:, rows] = excluded = excluded.reshape(samples.shape)
        if excluded.any():
            imputed = cast_samples(model.unwhiten_samples(repaired), out.dtype).reshape(samples.shape)
            out[distinct, rows] = np.where(excluded, imputed, samples)

    def reconstruct_block(rows: slice) -> None:
        shape = is_imputed[:, rows].shape
        estimate = np.tensordot(axes, eigenimages[:, rows], (0, 0))
        _restore_transients(estimate, whiten_block(rows).reshape(shape) - estimate)
        estimate = model.unwhiten_samples(estimate.reshape(len(distinct), -1))
        if out.dtype.kind != "f" and model.sigma < LOW_COUNT_SIGMA:
            estimate = round_with_error_diffusion(estimate)
        estimate = cast_samples(estimate, out.dtype).reshape(shape)
        out[distinct, rows] = np.where(is_imputed[:, rows], layers.samples[distinct, rows], estimate)

    map_threaded(repair_block, blocks, block_samples)
    pixel_count = int(np.count_nonzero(layers.is_varying))
    covariance = compute_gram_matrix(whiten_block(rows).astype(np.float64) for rows in blocks) / pixel_count
    spectrum = LayerSpectrum.from_covariance(covariance, 1, pixel_count)
    axes = spectrum.axes[: spectrum.rank].astype(np.result_type(out.dtype, np.float32))
    filters = spectrum.compute_filters().astype(axes.dtype)
    eigenimages = np.hstack(map_threaded(lambda rows: filters @ whiten_block(rows), blocks, block_samples))
    eigenimages = eigenimages.reshape(-1, height, width)
    map_threaded(lambda image: _denoise_eigenimage(image, model), list(eigenimages), height * width)
    map_threaded(reconstruct_block, blocks, block_samples)
    for index, source in enumerate(layers.source_indices):
        if 0 <= source < index:
            np.copyto(out[index], out[source], where=layers.samples[index] == layers.samples[source])
    return spectrum.rank


def _denoise_eigenimage(image: FloatArray, model: LowRankModel) -> None:
    """Denoise `image` (H, W) in place. It may not be a natural image, so at most its noise is removed."""
    sigma = np.array([1 / model.observed_fraction])
    noise = PlaneNoise(np.eye(1), model.low_frequency_level * sigma, sigma[0], max_residual_rms=sigma)
    denoise_frame(image[..., np.newaxis].copy(), None, noise, image[..., np.newaxis])


def _restore_transients(estimate: FloatArray, residual: FloatArray) -> None:
    """Add to `estimate` (F, h, W) the blocks of `residual` that have too much energy to be noise."""
    side, (height, width) = BLOCK_SIDE, residual.shape[1:]
    squares = np.pad(np.square(residual), ((0, 0), (0, -height % side), (0, -width % side)))
    rows = squares.reshape(len(squares), -1, side, squares.shape[2]).sum(axis=2)
    energies = rows.reshape(*rows.shape[:2], -1, side) @ np.ones(side, rows.dtype)
    baseline = np.median(energies, axis=0)
    baseline = np.maximum(baseline, np.median(baseline) / 2)  # the median of few frames can be low by chance
    is_transient = energies > TRANSIENT_ENERGY_RATIO * baseline
    gains = np.divide(energies - baseline, energies, out=np.zeros_like(energies), where=is_transient)
    affected = is_transient.any(axis=(1, 2))
    gains = gains[affected].repeat(side, axis=1).repeat(side, axis=2)
    estimate[affected] += gains[:, :height, :width] * residual[affected]
