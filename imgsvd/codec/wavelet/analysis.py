"""Selection of the transform: its kind and step from sampled tiles, and the rank and vectors of a KLT."""

import math
from functools import cached_property, partial

import numpy as np

from imgsvd.codec.constants import (
    COEFFICIENT_UNITS,
    KLT,
    MAX_PLANE_MAGNITUDE,
    MIN_SPLIT_LENGTH,
    PLANAR,
    PYRAMID_AXES,
    SEPARABLE,
    SPATIAL,
    VECTOR_BITS,
)
from imgsvd.codec.wavelet import lifting
from imgsvd.codec.wavelet.fitting import sample_indices
from imgsvd.codec.wavelet.transform import (
    SQUARED_ERROR_PER_BIT,
    QuantizedTransform,
    WaveletCoefficients,
    estimate_coding_gains,
    synthesize_basis,
)
from imgsvd.linalg.gram import compute_gram_matrix, compute_principal_axes
from imgsvd.linalg.products import sum_in_place
from imgsvd.utils.arrays import FloatArray, IntArray
from imgsvd.utils.blocks import iter_row_blocks
from imgsvd.utils.threads import map_threaded

TILE_SIZE, SAMPLED_FRACTION = 24, 1 / 12  # side and coverage of the tiles on which kinds are compared
STATISTIC_SAMPLES = 10_000  # this many sampled coefficients suffice for a quantile or a mean
SUBSPACE_RANK = 256  # at most this many planes of a KLT of more than 512 layers
GRAM_PIXELS_PER_PLANE = 0.3  # the KLT is computed from this many pixels for each layer and plane
GRAM_SAMPLES = 1 << 19  # a float64 block of this size fits in the CPU cache
CANDIDATE_STEPS = np.exp2(np.arange(2, 41) / 4)  # evaluated on the sampled tiles, in units of the RMSE
FLOAT32_RANGE = 1 << 20  # float32 is not precise enough for larger levels
FINEST_STEP = 2.0**-27  # relative to the norm of all levels, so that coefficients fit in 32 bits
MAX_VECTOR_NORM = 1 << 14  # in steps, so that the squared norm is an exact sum

# Tuned on the cubes, movies and volumes of benchmarks/stacks.py.
ENTRY_BITS = 3  # cost of one vector entry
RATE_KNEE = 0.4  # in steps: a magnitude x costs about ½·log₂(1 + (x/RATE_KNEE)²) bits, with its error
TYPICAL_DEAD_ZONE = 0.7  # in steps
MIN_STEP_RATIO = 4.4  # between candidate steps; for Gaussian noise the ratios are 1.4 to 3
MIN_STEP_GAIN = 2  # a step within this factor of its minimum is not refined
MAX_OMITTED_DEVIATION = 1.5  # in steps; the largest standard deviation of a KLT plane beyond the rank
COARSE_MIN_BAND_GAIN = 0.25  # bits per coefficient; a band that saves less is left to the faster residual


class ChunkAnalysis:
    """Transform statistics of one chunk's `levels` (layers, rows, columns), from 0 to `max_level`.

    With `is_coarse`, they serve a transform that a residual corrects, which needs fewer KLT planes.
    """

    # Tuned on the data of benchmarks/stacks.py and on smooth fields.
    _coarse_rank = 48
    _max_pixel_strides = (1, 32)  # of the KLT, by `is_coarse`; only a residual corrects an unsampled event
    # The fraction of nonzero coefficients at each candidate step.
    _densities: tuple[float, ...] = (0.04, 0.15, 0.45, 0.8)
    _min_steps = (2.0, 1.2)  # of the first candidate and of the others, in residual steps

    def __init__(self, levels: IntArray, max_level: int, is_coarse: bool = False) -> None:
        self._mean = round(float(levels.flat[sample_indices(levels.size)].mean()))
        dtype = np.float32 if max_level < FLOAT32_RANGE else np.float64
        self._values: FloatArray = np.subtract(levels, self._mean, dtype=dtype)
        self._max_level, self._is_coarse = max_level, is_coarse
        self._finest_klt_step = max_level * math.sqrt(len(levels)) * COEFFICIENT_UNITS / MAX_PLANE_MAGNITUDE
        self._subspace_rank = self._coarse_rank if is_coarse else SUBSPACE_RANK
        self._analyze_kinds()

    @cached_property
    def finest_step(self) -> float:
        return max(float(np.linalg.norm(self._values)), 1) * FINEST_STEP

    def _analyze_kinds(self) -> None:
        """Compute the KLT, and the coefficient magnitudes of each kind on sampled tiles."""
        layer_count, tiles = len(self._values), sample_tiles(self._values, TILE_SIZE, SAMPLED_FRACTION)
        kinds = [PLANAR] + [SEPARABLE, SPATIAL] * (layer_count >= MIN_SPLIT_LENGTH)
        if layer_count > 1:
            kinds.append(KLT)
            self._klt = self._compute_klt()
        magnitudes = map_threaded(partial(self._sample_magnitudes, tiles), kinds, tiles.size)
        self._magnitudes = dict(zip(kinds, magnitudes, strict=True))
        self._weight = self._values.size / tiles.size

    def _compute_klt(self) -> tuple[FloatArray, FloatArray]:
        """Return the singular values and vectors of the layers, estimated from sampled pixels."""
        rows = self._values.reshape(len(self._values), -1)
        pixel_count = GRAM_PIXELS_PER_PLANE * self._subspace_rank * len(rows)
        stride = min(max(int(rows.shape[1] / pixel_count), 1), self._max_pixel_strides[self._is_coarse])
        pixels = rows.take(sample_indices(rows.shape[1], rows.shape[1] // stride), axis=1)
        values, vectors = _compute_left_singular_pairs(pixels, self._subspace_rank)
        return values * math.sqrt(stride), vectors

    def quantize_coarsely(self, residual_step: int) -> QuantizedTransform:
        """Return a transform for a residual with `residual_step`, which codes noise in fewer bits.

        The step leaves a few coefficients nonzero, and more while their magnitudes fall steeply, as they do
        in smooth data.
        """
        indices = sample_indices(next(iter(self._magnitudes.values())).size, STATISTIC_SAMPLES)
        ranks = ((1 - np.array(self._densities)) * (len(indices) - 1)).astype(int)
        thresholds = np.min([np.sort(sample.take(indices))[ranks] for sample in self._magnitudes.values()], 0)
        step, *finer_steps = (thresholds / TYPICAL_DEAD_ZONE).tolist()
        min_step = self._min_steps[0]
        for finer_step in finer_steps:
            if finer_step * MIN_STEP_RATIO > step or step < MIN_STEP_GAIN * min_step * residual_step:
                break
            step, min_step = finer_step, self._min_steps[1]
        step = max(step, min_step * residual_step, self.finest_step)
        if self._is_rank_too_low(step):
            self._subspace_rank = min(4 * self._subspace_rank, SUBSPACE_RANK)
            self._analyze_kinds()
            return self.quantize_coarsely(residual_step)
        return self.quantize_best_kind(step, COARSE_MIN_BAND_GAIN)

    def _is_rank_too_low(self, step: float) -> bool:
        """Return whether the KLT is truncated at a plane that is still significant at `step`."""
        layer_count, pixel_count = len(self._values), self._values[0].size
        if layer_count <= 2 * self._subspace_rank or self._subspace_rank >= min(SUBSPACE_RANK, pixel_count):
            return False
        return bool(self._klt[0][-1] > MAX_OMITTED_DEVIATION * step * math.sqrt(pixel_count + layer_count))

    def find_step_for_rmse(self, rmse: float, kind: int | None = None) -> float:
        """Return the step at which the transform `kind`, by default the first, has the error `rmse`."""
        kind = next(iter(self._magnitudes)) if kind is None else kind
        indices = sample_indices(self._magnitudes[kind].size, STATISTIC_SAMPLES)
        steps = rmse * CANDIDATE_STEPS
        errors = estimate_quantization_errors(self._magnitudes[kind].take(indices), steps)
        return float(np.interp(rmse, np.maximum.accumulate(errors), steps))

    def rank_kinds(self, step: float) -> list[int]:
        """Return the transform kinds usable at `step`, in order of increasing estimated bits."""

        def estimate_cost(kind: int) -> float:
            bits = self._weight * _estimate_bits(self._magnitudes[kind], step)
            if kind == KLT:
                values = self._klt[0][self._select_planes(self._estimate_sampled_gains(step))]
                layer_count = len(self._values)
                bits += layer_count * _estimate_bits(values / math.sqrt(layer_count), step)
                bits += self._values.size * math.log2(max(self._finest_klt_step / step, 1))  # in the residual
            return bits

        usable = (
            kind
            for kind in self._magnitudes
            if kind != KLT or self._is_coarse or step > self._finest_klt_step
        )
        return sorted(usable, key=estimate_cost)

    def compute_coefficients(self, kind: int, step: float) -> WaveletCoefficients:
        """Return coefficients for steps near `step`. A KLT's are fitted to its quantized vectors."""
        if kind != KLT:
            return WaveletCoefficients(kind, self._mean, _apply_pyramids(self._values.copy(), kind), None)
        scaled = self._scale_vectors(self._select_all_planes(step), step)
        vectors = np.rint(lifting.analyze_pyramid(scaled, (1,))).astype(np.int32)
        planes = self._fit_planes(np.ldexp(synthesize_basis(vectors), -VECTOR_BITS))
        return WaveletCoefficients(kind, self._mean, _apply_pyramids(planes, kind), vectors)

    def quantize_best_kind(self, step: float, min_band_gain: float) -> QuantizedTransform:
        """Return the kind of transform with the fewest estimated bits, quantized by `step`."""
        if (kind := self.rank_kinds(step)[0]) == KLT:
            step = max(step, self._finest_klt_step)
        return self.compute_coefficients(kind, step).quantize_planes(step, min_band_gain)

    def _sample_magnitudes(self, tiles: FloatArray, kind: int) -> FloatArray:
        """Return the coefficient magnitudes (planes, n) of `tiles` (layers, count, rows, columns)."""
        planes = self._project_tiles(tiles) if kind == KLT else tiles.copy()
        return np.abs(_apply_pyramids(planes, kind)).reshape(len(planes), -1)

    def _project_tiles(self, tiles: FloatArray) -> FloatArray:
        """Return a KLT plane for each layer of `tiles`. Those beyond the rank sample the remainder."""
        vectors = self._klt[1].astype(tiles.dtype)
        planes, rank = np.tensordot(vectors, tiles, 1), len(vectors)
        if rank == len(tiles):
            return planes
        remainder = tiles[rank:] - np.tensordot(vectors.T[rank:], planes, 1)
        return np.concatenate([planes, remainder * math.sqrt(len(tiles) / len(remainder))])

    def _fit_planes(self, basis: FloatArray) -> FloatArray:
        """Return the planes that fit the values best with the rows of `basis`."""
        dual: FloatArray = np.linalg.solve(basis @ basis.T + 1e-9 * np.eye(len(basis)), basis)
        weights, rows = dual.astype(self._values.dtype), self._values.reshape(len(self._values), -1)
        planes = np.empty((len(weights), rows.shape[1]), rows.dtype)
        blocks = list(iter_row_blocks(rows.T.shape, GRAM_SAMPLES))
        map_threaded(lambda pixels: np.matmul(weights, rows[:, pixels], out=planes[:, pixels]), blocks)
        return planes.reshape(-1, *self._values.shape[1:])

    def _estimate_sampled_gains(self, step: float) -> FloatArray:
        return self._weight * estimate_coding_gains(self._magnitudes[KLT][: len(self._klt[0])] / step)

    def _select_planes(self, gains: FloatArray) -> IntArray:
        """Return the indices of the first plane and of those whose `gains` exceed the bits of a vector."""
        return np.flatnonzero(np.append(True, gains[1:] > ENTRY_BITS * len(self._values)))

    def _select_all_planes(self, step: float) -> IntArray:
        """Return the indices of the KLT planes that save bits at `step`."""
        (values, vectors), gains = self._klt, self._estimate_sampled_gains(step)
        # The tiles may miss a small event, so the planes that they reject are evaluated on all pixels.
        vector_bits = ENTRY_BITS * len(self._values)
        has_energy = np.square(values / step) > vector_bits * SQUARED_ERROR_PER_BIT
        borderline = np.flatnonzero((gains <= vector_bits) & has_energy)
        rows = self._values.reshape(len(self._values), -1)
        scaled = vectors[borderline].astype(rows.dtype) / step
        blocks = iter_row_blocks(rows.T.shape)
        gains[borderline] = sum(estimate_coding_gains(scaled @ rows[:, columns]) for columns in blocks)
        return self._select_planes(gains)

    def _scale_vectors(self, selected: IntArray, step: float) -> FloatArray:
        """Return KLT vectors, scaled so that a rounding error costs as much as one in a coefficient."""
        values, vectors = self._klt
        norms = np.clip(values[selected] / step, math.sqrt(len(self._values)), MAX_VECTOR_NORM)
        return np.asarray(vectors[selected] * norms[:, np.newaxis])


def _compute_left_singular_pairs(rows: FloatArray, subspace_rank: int) -> tuple[FloatArray, FloatArray]:
    """Return the singular values and the left singular vectors of `rows` (layers, pixels).

    With more than twice `subspace_rank` layers, only that many are approximated, by subspace iteration
    from sampled pixels, so that the time is linear in the layer count (Halko, Martinsson and Tropp, 2011).
    """
    rank = min(subspace_rank, rows.shape[1])
    if len(rows) > 2 * rank or len(rows) > rows.shape[1]:
        basis = np.linalg.qr(rows.take(sample_indices(rows.shape[1], rank), axis=1))[0]
        if rank < rows.shape[1]:
            basis = np.linalg.qr(rows @ (rows.T @ basis))[0]
        values, vectors = _compute_left_singular_pairs(basis.T @ rows, rank)
        return values, vectors @ basis.T
    blocks = [rows[:, columns] for columns in iter_row_blocks(rows.T.shape, GRAM_SAMPLES)]
    grams = map_threaded(lambda block: compute_gram_matrix([block.astype(np.float64)]), blocks)
    return compute_principal_axes(sum_in_place(grams))


def estimate_quantization_errors(magnitudes: FloatArray, steps: FloatArray) -> FloatArray:
    """Return the RMSE of quantizing `magnitudes` with a dead zone, for each of `steps`."""
    scaled = magnitudes / steps[:, np.newaxis].astype(magnitudes.dtype)
    return np.asarray(
        steps * np.sqrt(np.square(scaled - np.floor(scaled + 1 - TYPICAL_DEAD_ZONE)).mean(axis=1))
    )


def _apply_pyramids(planes: FloatArray, kind: int) -> FloatArray:
    """Transform `planes`, whose first axis is the layers and whose last two are the rows and columns."""
    for axes in PYRAMID_AXES[kind]:
        lifting.analyze_pyramid(planes, tuple(axis and axis + planes.ndim - 3 for axis in axes))
    return planes


def _estimate_bits(magnitudes: FloatArray, step: float) -> float:
    return float(np.log(1 + np.square(magnitudes / (RATE_KNEE * step))).sum()) / math.log(4)


def sample_tiles(values: FloatArray, side: int, fraction: float) -> FloatArray:
    """Return tiles (layers, count, rows, columns) of `values`, sampled on a golden-ratio lattice."""
    _, height, width = values.shape
    rows, columns = min(height, side), min(width, side)
    count = math.ceil(height * width * fraction / (rows * columns))
    positions = np.arange(count) + 0.5
    tops, lefts = positions / count * (height - rows), positions * (5**0.5 - 1) / 2 % 1 * (width - columns)
    windows = np.lib.stride_tricks.sliding_window_view(values, (rows, columns), axis=(1, 2))
    return np.ascontiguousarray(windows[:, tops.astype(int), lefts.astype(int)])
