"""The encoder side of `passes`: predictor and context model fitting, and closed-loop quantization."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from imgsvd.codec.constants import (
    EXPECTED_BITS,
    MAX_CONTEXT_ROOT,
    MAX_DEPTH,
    MAX_PREDICTOR_WEIGHT,
    MAX_PRIOR,
    MIN_PRIOR,
    PHASES,
    PREDICTOR_BITS,
    UNIT_PRIOR_ROOT,
)
from imgsvd.codec.entropy.queues import QueueWriter
from imgsvd.codec.wavelet.neighbors import LazyTerm, to_phases
from imgsvd.codec.wavelet.passes import (
    CodingPass,
    IntOrArray,
    PassPlan,
    ResidualCoding,
    compute_classes,
    pad_integers,
    run_passes,
    sum_weighted_terms,
)
from imgsvd.linalg import robust
from imgsvd.utils.arrays import BoolArray, FloatArray, IntArray
from imgsvd.utils.blocks import iter_row_blocks

FIT_SAMPLES, FIT_ROUNDS = 1200, 4  # much larger values save only 0.5%
OVERRELAXATION = 1.5  # exponent of the multiplicative update, which reduces the rounds needed
EPSILON = 1e-6  # prevents an all-zero term from making a fit singular
# A term takes about 5% of the decoding time. A predictor term must remove this fraction of the squared error,
# and a context term must contribute this fraction of the expected magnitude. Together they cost 1% in size.
MIN_PREDICTOR_GAINS, MIN_CONTEXT_FRACTIONS = (0.015, 0.008), (0.13, 0.09)  # by `is_thorough`
MIN_COEFFICIENT_CONTEXT_FRACTION = 0.03  # coefficients are fewer and harder to predict
# The first tier has no reference layers, so it is limited to this many cells and to one layer in this many.
FIRST_TIER_CELLS, FIRST_TIER_SPACING = 10_000, 8
MAX_FITTED_SPACING = 8  # tiers whose layers are at least this far apart are small, and share one fit
NONZEROS_PER_TIER = 400  # a tier's weights take about 150 bits, which this many nonzero integers amortize
MAX_PRIOR_RATIO = 2  # prior / geometric mean, limited so that small magnitudes do not round to 0
MERGE_THRESHOLDS = (150, 5000, 30000)  # classes are merged once for each threshold above the nonzero count


class ArrayWriter:
    """The encoding `PassCoder`. The constructor codes `values` (layers, rows, columns) or their residual.

    `residual.base` is updated to the decoded values. Samples where `is_missing` may decode to any value.
    With `is_thorough`, every pass has its own fit, with more terms, which saves 2% to 5% of the size.
    """

    def __init__(
        self,
        values: IntArray,
        residual: ResidualCoding | None = None,
        is_missing: BoolArray | None = None,
        is_thorough: bool = False,
    ) -> None:
        self._residuals = to_phases(values, values.dtype)
        self._step, self._is_missing = residual.step if residual else 1, is_missing
        self._is_thorough, self._min_gain = is_thorough, MIN_PREDICTOR_GAINS[is_thorough]
        self._min_fraction = (
            MIN_CONTEXT_FRACTIONS[is_thorough] if residual else MIN_COEFFICIENT_CONTEXT_FRACTION
        )
        if residual:
            self._residuals -= residual.base
            for phase, (y, x) in zip(self._residuals, PHASES, strict=True):
                phase[:, (values.shape[1] + 1 - y) // 2 :] = phase[:, :, (values.shape[2] + 1 - x) // 2 :] = 0
        if is_missing is not None:
            self._residuals[is_missing] = 0
        self.plan, self.queues = self._build_plan(values.shape), QueueWriter()
        self._weights: dict[tuple[int, int], list[int]] = {}
        self._roots: dict[tuple[int, int], list[int]] = {}
        self._passes: list[tuple[CodingPass, tuple[IntArray, IntArray]]] = []
        run_passes(self, self.plan, residual, is_parallel=True)
        del self._residuals
        passes = sorted(self._passes, key=lambda item: _get_pass_order(item[0]))
        for coding_pass, _ in passes:
            self.plan.weights.extend(self._weights.get(self._get_model_key(coding_pass), []))
            self.plan.roots.extend(self._roots[self._get_model_key(coding_pass)])
        self.queues.write_batches([batch for _, batch in passes])
        self._passes.clear()

    def predict_values(self, coding_pass: CodingPass, terms: Sequence[LazyTerm]) -> IntOrArray:
        if not terms:
            return 0
        if (key := self._get_model_key(coding_pass)) not in self._weights:
            terms = [term().view for term in terms]  # computed once, for the fit and for the sum
            self._weights[key] = self._fit_weights(coding_pass, terms)
        return sum_weighted_terms(self._weights[key], terms)

    def _fit_weights(self, coding_pass: CodingPass, terms: Sequence[LazyTerm]) -> list[int]:
        indices = sample_indices(math.prod(coding_pass.shape))
        layers, cells = np.divmod(indices, math.prod(coding_pass.shape[1:]))
        residuals = self._residuals[coding_pass.cells].reshape(coding_pass.shape[0], -1)
        targets = residuals[layers, cells].astype(np.float64)
        noise = np.exp2(coding_pass.scales.ravel() / 2).take(layers) * self._step
        sampled_terms = np.array([term().take(indices) for term in terms], np.float64)
        return _fit_predictor(sampled_terms, targets, noise, self._min_gain)

    def code_integers(
        self, coding_pass: CodingPass, terms: Sequence[LazyTerm], prediction: IntOrArray, signs: IntOrArray
    ) -> IntArray:
        integers = self._quantize_in_place(self._residuals[coding_pass.cells] - prediction) * signs
        integers = pad_integers(integers[coding_pass.crop], coding_pass.shape)
        if self._is_missing is not None:
            integers[self._is_missing[coding_pass.cells]] = 0
        if (key := self._get_model_key(coding_pass)) not in self._roots:
            arrays = [term() for term in terms]
            self._roots[key] = _fit_context(arrays, integers, coding_pass, self._min_fraction)
            terms = [array.view for array in arrays]
        classes = compute_classes(self._roots[key], terms, coding_pass, self.plan.merge_bits)
        self._passes.append((coding_pass, (integers[coding_pass.crop], classes)))
        return integers

    def _get_model_key(self, coding_pass: CodingPass) -> tuple[int, int]:
        """Return a key that is equal for passes that reuse the first one's fit."""
        phase, layers = coding_pass.cells
        is_shared = layers.start and not self._is_thorough
        return phase, min(layers.step, MAX_FITTED_SPACING) if is_shared else layers.start

    def _quantize_in_place(self, values: IntArray) -> IntArray:
        """Return `values` in units of the step, rounded in place."""
        if self._step > 1:
            values += self._step // 2
            values //= self._step
        return values

    def _build_plan(self, shape: tuple[int, ...]) -> PassPlan:
        means, nonzero_count = np.zeros(shape[0]), 0
        for layers in iter_row_blocks(shape):
            magnitudes = self._quantize_in_place(np.abs(self._residuals[:, layers]))
            means[layers] = (magnitudes.sum(axis=(0, 2, 3), dtype=np.int64) + 0.5) / (shape[1] * shape[2])
            nonzero_count += int(np.count_nonzero(magnitudes))
            if means[layers].max() > MAX_PRIOR_RATIO:
                geometric_means = np.exp(np.log(magnitudes[0] + 1, dtype=np.float32).mean(axis=(1, 2)))
                means[layers] = np.minimum(means[layers], MAX_PRIOR_RATIO * geometric_means)
        priors = np.clip(np.rint(2 * np.log2(means)), MIN_PRIOR, MAX_PRIOR)
        max_spacing = max(self._residuals[0].size // FIRST_TIER_CELLS, FIRST_TIER_SPACING - 1)
        useful_depth = min(shape[0] - 1, max_spacing).bit_length()
        depth = min(useful_depth, nonzero_count // NONZEROS_PER_TIER, MAX_DEPTH)
        merge_bits = sum(nonzero_count < threshold for threshold in MERGE_THRESHOLDS)
        return PassPlan(shape, depth, merge_bits, priors.astype(np.int32))


def _get_pass_order(coding_pass: CodingPass) -> tuple[int, ...]:
    """Return a key that sorts passes in the order of decoding."""
    phase, layers = coding_pass.cells
    return layers.start > 0, -layers.step, layers.start, phase


@lru_cache(64)
def sample_indices(count: int, max_count: int = FIT_SAMPLES) -> IntArray:
    """Return at most `max_count` evenly spaced, jittered indices below `count`. The result is cached."""
    return robust.sample_indices(count, max_count)


def _fit_predictor(
    terms: FloatArray, targets: FloatArray, noise: FloatArray, min_fraction: float
) -> list[int]:
    """Fit `terms` to `targets` by iteratively reweighted least squares, since bits grow with log(error)."""
    errors = np.zeros_like(targets)
    for _ in range(2):
        scaled = terms / (errors**2 + noise**2)
        normal, moments = scaled @ terms.T, scaled @ targets
        normal += np.eye(len(terms)) * (1 + EPSILON * normal.trace())
        inverse = np.linalg.inv(normal)
        previous_errors, errors = errors, targets - inverse @ moments @ terms
    # Select terms by their gain given all the others or, if they are too collinear, by their gain alone.
    min_gain = min_fraction * np.sum(errors**2 / (previous_errors**2 + noise**2))
    is_selected = (inverse @ moments) ** 2 / inverse.diagonal() > min_gain
    is_selected = is_selected if is_selected.any() else moments**2 / normal.diagonal() > min_gain
    weights = np.zeros(len(terms))
    weights[is_selected] = np.linalg.solve(normal[is_selected][:, is_selected], moments[is_selected])
    integers = np.rint(np.ldexp(weights, PREDICTOR_BITS))
    return list(map(int, np.clip(integers, -MAX_PREDICTOR_WEIGHT, MAX_PREDICTOR_WEIGHT)))


def _fit_context(
    terms: list[IntArray], integers: IntArray, coding_pass: CodingPass, min_fraction: float
) -> list[int]:
    """Return the square roots of the maximum-likelihood weights of `terms`, by multiplicative updates.

    Magnitudes are modeled as geometric. Nonzero `integers` may be rare, so they are sampled separately.
    """
    all_indices, nonzero = sample_indices(integers.size), np.flatnonzero(integers != 0)
    if not len(nonzero) or not terms:
        return [0] * len(terms) + [UNIT_PRIOR_ROOT]
    nonzero_indices = nonzero[sample_indices(len(nonzero))]
    indices = np.concatenate([nonzero_indices, all_indices])
    layers, cells = np.divmod(indices, integers[0].size)
    rows = [term.take(indices if term.ndim == 3 else cells) for term in terms]
    samples = np.array([*rows, coding_pass.prior.take(layers) / UNIT_PRIOR_ROOT**2], np.float32)
    samples *= np.exp2(coding_pass.scales.ravel() / 2 - EXPECTED_BITS, dtype=np.float32).take(layers)
    oversampling = len(nonzero_indices) / len(nonzero) * integers.size / len(all_indices)
    magnitudes = np.abs(integers.take(nonzero_indices)).astype(np.float32) / oversampling
    split = len(nonzero_indices)
    nonzero_terms, all_terms = samples[:, :split], samples[:, split:]
    weights = magnitudes.sum() / (all_terms.sum(axis=1) + EPSILON) / len(samples)
    for _ in range(FIT_ROUNDS):
        expected = weights @ samples + EPSILON
        zero_probabilities = 1 / (expected + 1)
        numerators = nonzero_terms @ (magnitudes * zero_probabilities[:split] / expected[:split])
        denominators = all_terms @ zero_probabilities[split:]
        weights *= ((numerators + EPSILON) / (denominators + EPSILON)) ** OVERRELAXATION
        weights = np.minimum(weights, MAX_CONTEXT_ROOT**2)
    fractions = (nonzero_terms / (weights @ nonzero_terms + EPSILON)).mean(axis=1) * weights
    roots = np.rint(np.sqrt(weights)).astype(int) * (fractions > min_fraction)
    return [*roots[:-1].tolist(), max(int(roots[-1]), 1)]
