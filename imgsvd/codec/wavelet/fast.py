"""The encoder for `effort="fast"`, which takes its step from sampled blocks instead of coding trials."""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np

from imgsvd.codec.constants import VECTOR_BITS
from imgsvd.codec.wavelet import bitstream, blocks
from imgsvd.codec.wavelet.analysis import (
    ENTRY_BITS,
    FINEST_STEP,
    ChunkAnalysis,
    estimate_quantization_errors,
    sample_tiles,
)
from imgsvd.codec.wavelet.encoder import WaveletEncoder, WaveletPayload
from imgsvd.codec.wavelet.fitting import sample_indices
from imgsvd.codec.wavelet.levels import LevelMap
from imgsvd.codec.wavelet.transform import QuantizedTransform, estimate_coding_gains
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

# Tuned on the data of benchmarks/stacks.py.
SAMPLED_FRACTION, MIN_SAMPLED_PIXELS = 0.04, 600  # the coverage of the sampled blocks
MIN_PLANE_GAIN = 0.06  # bits per pixel that a plane must save to justify its time
MIN_PLANE_DEVIATION = 0.5  # in steps; such a plane is kept even if the sampled blocks miss its content
MIN_BASIS_BITS, ERROR_SAMPLES = 7, 1 << 15


class BlockAnalysis(ChunkAnalysis):
    """The analysis of a chunk for the only kind of transform of `effort="fast"`."""

    _coarse_rank, _max_pixel_strides = 24, (4, 32)
    _densities, _min_steps = (0.08, 0.3, 0.6), (1.7, 1.3)

    @cached_property
    def finest_step(self) -> float:
        return self._max_level * blocks.BLOCK_SIDE * math.sqrt(len(self._values)) * FINEST_STEP

    def rank_kinds(self, step: float) -> list[int]:
        return [blocks.BLOCK_KIND]

    def compute_coefficients(self, kind: int, step: float) -> blocks.BlockCoefficients:
        """Return the coefficients of the leading KLT planes that together save the most bits at `step`."""
        values, (layer_count, height, width) = self._klt[0], self._values.shape
        gains = self._weight * estimate_coding_gains(self._magnitudes[kind][: len(values)] / step)
        net_gains = gains - ENTRY_BITS * layer_count - self._is_coarse * MIN_PLANE_GAIN * height * width
        min_value = MIN_PLANE_DEVIATION * step * (math.sqrt(height * width) + math.sqrt(layer_count))
        rank = max(net_gains.cumsum().argmax() + 1, np.count_nonzero(values > min_value))
        scaled = self._scale_vectors(np.arange(rank), step)
        vectors = np.rint(blocks.analyze_blocks(scaled[:, np.newaxis])[:, 0]).astype(np.int32)
        # With these bits, rounding the basis adds an error of at most 0.07 steps.
        bits = min(
            max(math.frexp(values[0] / step / math.sqrt(height * width))[1] + 2, MIN_BASIS_BITS), VECTOR_BITS
        )
        planes = self._fit_planes(np.ldexp(blocks.synthesize_block_basis(vectors, bits, layer_count), -bits))
        return blocks.BlockCoefficients(kind, self._mean, blocks.analyze_blocks(planes), vectors, bits)

    def _analyze_kinds(self) -> None:
        rows = self._values.reshape(len(self._values), -1)
        self._klt = self._compute_klt()
        tiles = sample_tiles(
            self._values,
            blocks.BLOCK_SIDE,
            min(max(SAMPLED_FRACTION, MIN_SAMPLED_PIXELS / rows.shape[1]), 1 / 2),
        )
        planes = self._project_tiles(tiles).reshape(-1, *tiles.shape[2:])
        self._magnitudes = {blocks.BLOCK_KIND: np.abs(blocks.analyze_blocks(planes)).reshape(len(rows), -1)}
        self._weight = rows.size / tiles.size


class FastEncoder(WaveletEncoder):
    """Encodes with the block transform, and a residual without a predictor or a context model."""

    _fraction_bits, _analysis_type, _table_margin, _min_error_ratio = 0, BlockAnalysis, 1.3, 0.98

    def _measure_errors(
        self,
        analysis: ChunkAnalysis,
        steps: list[float],
        measure: Callable[[QuantizedTransform], float],
        unit: float,
    ) -> list[float]:
        """Measure the first step only. The transform is orthogonal, so the others add coefficient errors."""
        coefficients = analysis.compute_coefficients(blocks.BLOCK_KIND, steps[0])
        first_error = measure(coefficients.quantize_planes(steps[0], 0))
        sample = coefficients.planes.take(sample_indices(coefficients.planes.size, ERROR_SAMPLES))
        squares = np.square(estimate_quantization_errors(np.abs(sample), np.array(steps)))
        added = np.maximum(squares - squares[0], 0) * coefficients.planes.size / self._layers.size
        return list(np.hypot(first_error, np.sqrt(added) * unit))

    def _to_levels(self, level_map: LevelMap, step: int) -> IntArray:
        return level_map.to_levels(self._layers, blocks.choose_level_dtype(level_map, step))

    def _build_payload(
        self, level_map: LevelMap, values: IntArray, transform: QuantizedTransform, step: int
    ) -> WaveletPayload:
        assert isinstance(transform, blocks.BlockTransform)
        decoded = transform.predict_levels(level_map, values.shape, values.dtype)
        residual = np.empty(values.shape, np.int8 if level_map.max_level < 127 * step else values.dtype)

        def quantize_residual(layers: slice) -> None:
            integers = values[layers] - decoded[layers]
            integers += step // 2
            integers //= step
            if self._missing is not None:
                integers *= ~self._missing[layers]
            residual[layers] = integers
            integers *= step
            decoded[layers] += integers

        map_threaded(quantize_residual, list(iter_row_blocks(values.shape)) if step else [])
        data = bitstream.write_block_payload(level_map, transform, step, residual)
        return WaveletPayload(data, bitstream.restore_samples(level_map, decoded, self._shape))
