"""The encoder for a quality setting: perceptual quantization steps, chosen in one pass without a search.

Contrast masking hides larger errors in textured or bright regions. As in SSIM, an error has the weight 1 / (1
+ variance / constant), with the local variance of the luma.

Reference: Wang, Bovik, Sheikh and Simoncelli (2004), "Image quality assessment: from error visibility to
structural similarity", IEEE Transactions on Image Processing.
"""

import math
from typing import NamedTuple

import numpy as np

from imgsvd.codec import constants
from imgsvd.codec.constants import CELL_SIDE, COARSE_CELL_SIDE, KNOT_UNITS, MASKING_UNITS, MEAN_UNITS
from imgsvd.codec.dct import bitstream, synthesis, tiling, xyb
from imgsvd.codec.dct.analysis import analyze_means
from imgsvd.codec.dct.bases import analyze_patches, build_cosine_bases
from imgsvd.codec.dct.inpainting import inpaint_hidden_samples
from imgsvd.codec.dct.lapping import PatchTiling, apply_prefilter
from imgsvd.codec.dct.model import (
    ChannelGroup,
    DCTModel,
    PlaneLayer,
    StepOffsets,
    compute_cell_steps,
    compute_pyramid_steps,
    decode_step,
    get_grid_shape,
    get_strip_rows,
    get_strip_window,
    list_layer_slices,
    list_strips,
    transpose_if_wide,
)
from imgsvd.codec.dct.quantization import apply_dead_zone, round_coefficients
from imgsvd.codec.dct.tiling import PartitionChoices, apply_box_blur, sum_blocks
from imgsvd.codec.dct.xyb import ColorTransform
from imgsvd.utils.arrays import BoolArray, FloatArray, IntArray, UInt8Array
from imgsvd.utils.threads import map_threaded

BLOCK_SIZE = CELL_SIDE // 2  # pixels
# Masking and steps are fitted to SSIMULACRA2 on ten Kodak photographs. These variances halve the weight of
# an error: within a block, and among the means of the surrounding blocks.
FINE_VARIANCE, WIDE_VARIANCE = 6e-4, 4e-4
FINE_FRACTION = 0.125
LUMINANCE_OCTAVES = 0.5  # increase of the error weight from white to black; does not lower the score
MID_GRAY = 0.6
MASKING_EXPONENT = 0.32  # step = weight^-exponent; ½ would quantize textured regions too coarsely
CHROMA_EDGE_VARIANCE, MAX_CHROMA_WEIGHT = 2e-3, 10  # colored text is far above it, most photographs below

# The binary logarithm of the step at which Kodak photographs score each quality in SSIMULACRA2.
QUALITIES = (1, 20, 40, 60, 70, 80, 85, 90, 95, 100)
STEP_OCTAVES = (-2.0, -2.55, -3.2, -4.05, -4.65, -5.43, -6.0, -6.82, -8.2, -11.2)
# A blurry image scores higher at the same step, so the step scales with detail^-exponent. The lower bound
# protects a small, sharp subject on a uniform background.
DETAIL_THRESHOLD, DETAIL_EXPONENT, MIN_DETAIL = 3.0, 0.38, 0.17
# The step offsets of Y, X and B in octaves, at each of the `KNOT_FREQUENCIES`. They are fitted to
# SSIMULACRA2, except for high-frequency chroma: the score is almost insensitive to it, but saturated edges
# need finer steps.
KNOT_OCTAVES = np.array(
    [
        [-0.4, -0.7, -1.05, -1.05, 0.0, 0.5, 1.05],
        [1.0, 1.15, 1.05, 1.1, 1.4, 2.0, 2.4],
        [-0.7, -0.8, 0.15, 0.7, 0.7, 0.8, 1.6],
    ]
)
TILING_OCTAVES = (0.3, 1.0)  # the uniform luma and chroma steps assumed when choosing patches


def _compute_error_weights(luma: FloatArray) -> FloatArray:
    """Return the error weight of each cell (h, w) of `luma` (F, H, W), as the maximum over the frames."""
    means, fine = _compute_block_moments(luma)
    wide = apply_box_blur(apply_box_blur(np.square(means))) - np.square(apply_box_blur(apply_box_blur(means)))
    weights = FINE_FRACTION / (1 + fine / FINE_VARIANCE) + (1 - FINE_FRACTION) / (1 + wide / WIDE_VARIANCE)
    weights *= np.exp2(LUMINANCE_OCTAVES * (MID_GRAY - means))
    return np.asarray(sum_blocks(weights, 2, 2).max(axis=0) / 4)


def _compute_chroma_weights(chroma: FloatArray, unit: float) -> FloatArray:
    """Return the factor by which color edges in `chroma` (P, H, W) raise each cell's error weight (h, w).

    Such edges mask nothing: ringing in saturated colors leaves the gamut and is visible as mottling.
    """
    variances = sum_blocks(_compute_block_moments(chroma)[1].sum(axis=0), 2, 2) * (unit**2 / 4)
    return np.asarray(np.minimum(np.hypot(1, variances / CHROMA_EDGE_VARIANCE), MAX_CHROMA_WEIGHT))


def _compute_masking(weights: FloatArray, tiling: PatchTiling) -> IntArray:
    """Return the step increase of each cell's patch, in `MASKING_UNITS`, from the error `weights` (h, w)."""
    labels = tiling.label_patches()
    means = np.bincount(labels.ravel(), weights.ravel()) / np.bincount(labels.ravel())
    return np.asarray(np.rint(-MASKING_EXPONENT * MASKING_UNITS * np.log2(means)).astype(np.int8)[labels])


def _compute_block_moments(planes: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean and the variance of each block of `planes`."""
    means = sum_blocks(planes, BLOCK_SIZE, BLOCK_SIZE) / BLOCK_SIZE**2
    return means, sum_blocks(np.square(planes), BLOCK_SIZE, BLOCK_SIZE) / BLOCK_SIZE**2 - np.square(means)


class _QuantizedStrip(NamedTuple):
    choices: PartitionChoices
    masking: IntArray
    means: FloatArray
    integers: IntArray


def encode_to_quality(
    samples: UInt8Array, quality: float, visible: BoolArray | None = None
) -> tuple[bytes, UInt8Array]:
    """Return the payload and decoded samples for gray or RGB `samples` (F, H, W, C) at `quality` 1 to 100."""
    filled = samples if visible is None else inpaint_hidden_samples(samples, visible)
    coded, transposed = transpose_if_wide(filled)
    code = round(_compute_log_step(coded, quality) * constants.STEP_CODES_PER_OCTAVE)
    step, knots = decode_step(code), np.rint(KNOT_OCTAVES * KNOT_UNITS).astype(np.int64)
    transforms = xyb.iter_color_transforms(coded, step)
    groups = [_encode_group(coded, transform, step, knots) for transform in transforms]
    model = DCTModel(code, False, groups, perceptual=True, transposed=transposed)
    payload = bitstream.write_model(model, samples.shape)
    return payload, synthesis.synthesize_samples(model, samples.shape, samples.dtype)


def _compute_log_step(samples: UInt8Array, quality: float) -> float:
    """Return log₂ of the step for `quality`. It is larger if few pixels of `samples` have fine detail."""
    green = xyb.sample_rows(samples)[..., samples.shape[-1] // 2].astype(np.float32)
    squares = np.square(xyb.compute_differences(xyb.compute_differences(green, 1), 1))
    detail = float(np.mean(squares / (squares + DETAIL_THRESHOLD**2)))
    step_offset = -DETAIL_EXPONENT * math.log2(max(detail, MIN_DETAIL))
    return step_offset + float(np.interp(quality, QUALITIES, STEP_OCTAVES))


def _encode_group(image: UInt8Array, transform: ColorTransform, step: float, knots: IntArray) -> ChannelGroup:
    samples = image[transform.frames]
    frames, height, width, bands = samples.shape
    means = np.rint(transform.means.ravel() / step * MEAN_UNITS).astype(np.int64)
    unmixing = (np.linalg.inv(np.ldexp(transform.vectors, -xyb.VECTOR_PRECISION)).T / step).astype(np.float32)
    knots, parts = knots[:bands].repeat(frames, axis=0), list_layer_slices(frames * bands, frames)

    def encode_layers(cells: slice) -> list[_QuantizedStrip]:
        planes, luma = xyb.compute_planes_and_luma(
            get_strip_window(samples, cells), transform.means, unmixing
        )
        rows = get_strip_rows(cells)
        cell_rows = slice(rows.start // CELL_SIDE, rows.stop // CELL_SIDE)
        chroma_weights = _compute_chroma_weights(planes[frames:], step / math.sqrt(frames))[cell_rows]
        weights = _compute_error_weights(luma)[cell_rows] * chroma_weights, chroma_weights**2
        return [
            _encode_strip(planes[part], rows, knots[part], weights[index], is_chroma=index > 0)
            for index, part in enumerate(parts)
        ]

    strips = list_strips(get_grid_shape(height, width), frames * bands)
    strips_by_layer = zip(*map_threaded(encode_layers, strips, samples.size // len(strips)), strict=True)
    layers = [_assemble_layer(layer, knots[part]) for layer, part in zip(strips_by_layer, parts, strict=True)]
    channels, precisions = np.s_[transform.frames, :, :, 0:bands], np.full(len(means), xyb.VECTOR_PRECISION)
    return ChannelGroup(channels, means, transform.vectors, precisions, {}, layers, None)


def _encode_strip(
    planes: FloatArray, rows: slice, knots: IntArray, weights: FloatArray, *, is_chroma: bool
) -> _QuantizedStrip:
    """Encode one layer of a strip. `weights` (h, w) has the error weight of each cell."""
    first_plane = planes[0, rows]
    choices = tiling.choose_partition(first_plane * 2 ** -TILING_OCTAVES[is_chroma], is_downsampled=is_chroma)
    patch_tiling = choices.to_tiling(get_grid_shape(*first_plane.shape))
    masking = _compute_masking(weights, patch_tiling)
    apply_prefilter(planes, patch_tiling, rows.start // CELL_SIDE)
    bases = build_cosine_bases(CELL_SIDE)
    coefficients = analyze_patches(np.ascontiguousarray(planes[:, rows]), patch_tiling, bases)
    details = coefficients[1:]
    details /= compute_cell_steps(knots, masking, len(details))
    integers = _quantize_coefficients(details, CELL_SIDE)
    return _QuantizedStrip(choices, masking, coefficients[0].copy(), integers)


def _assemble_layer(strips: tuple[_QuantizedStrip, ...], knots: IntArray) -> PlaneLayer:
    choices, masking, means, fine = zip(*strips, strict=True)
    steps = StepOffsets(knots, np.vstack(masking))
    top, levels = analyze_means(np.concatenate(means, axis=1))
    top_steps, level_steps = compute_pyramid_steps(steps)
    scaled_levels = (level / step for level, step in zip(levels, level_steps, strict=True))
    coarse = [_quantize_coefficients(level, COARSE_CELL_SIDE) for level in scaled_levels]
    top_integers = np.rint(top / top_steps).astype(np.int64)
    return PlaneLayer(PartitionChoices.concatenate_strips(choices), top_integers, coarse, list(fine), steps)


def _quantize_coefficients(coefficients: FloatArray, cell_size: int) -> IntArray:
    return round_coefficients(apply_dead_zone(coefficients, cell_size).coefficients, 1)
