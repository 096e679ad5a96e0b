"""Coding of an integer array in passes, each with a linear predictor and a linear context model.

Both depend only on earlier passes, so a pass is a few vectorized operations. The writer and the reader
perform the same integer arithmetic.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import numpy as np

from imgsvd.codec.constants import (
    CLASS_ORIGIN,
    EXPECTED_BITS,
    FRACTION_BITS,
    MAX_CONTEXT_ROOT,
    MAX_DEPTH,
    MAX_MERGE,
    MAX_PREDICTOR_WEIGHT,
    MAX_PRIOR,
    MAX_RELATIVE_MAGNITUDE,
    MIN_PRIOR,
    MIN_SCALE_PRIOR,
    OCTAVE_CLASS_COUNT,
    PHASES,
    PREDICTOR_BITS,
    QUEUE_CLASS_COUNT,
    RELATIVE_BITS,
    UNIT_PRIOR_ROOT,
)
from imgsvd.codec.entropy.queues import QueueReader
from imgsvd.codec.fields import (
    PayloadReader,
    encode_exp_golomb,
    encode_signed_exp_golomb,
    make_corruption_error,
    require_range,
)
from imgsvd.codec.wavelet.neighbors import LazyTerm, Tier, TierNeighborhood, get_phase_shape, list_tiers
from imgsvd.utils.arrays import IntArray
from imgsvd.utils.threads import map_threaded

type IntOrArray = IntArray | int


@dataclass(frozen=True)
class PassPlan:
    """The coding parameters of an array (layers, rows, columns). The writer appends weights in each pass."""

    shape: tuple[int, ...]
    depth: int  # of the tiers
    merge_bits: int  # 2^merge_bits adjacent classes share a queue
    priors: IntArray  # each layer's mean magnitude, in half octaves
    weights: list[int] = field(default_factory=list)  # of the predictors
    roots: list[int] = field(default_factory=list)  # square roots of the context models' weights

    def to_bytes(self) -> bytes:
        counts = encode_exp_golomb([self.depth, self.merge_bits, len(self.weights), len(self.roots)])
        priors = encode_signed_exp_golomb(np.diff(self.priors, prepend=0))
        return counts + priors + encode_signed_exp_golomb(self.weights) + encode_exp_golomb(self.roots)

    @classmethod
    def from_reader(cls, reader: PayloadReader, shape: tuple[int, ...]) -> PassPlan:
        depth, merge_bits, *counts = reader.read_exp_golomb(4).tolist()
        priors = np.cumsum(reader.read_signed_exp_golomb(shape[0]))
        weights, roots = reader.read_signed_exp_golomb(counts[0]), reader.read_exp_golomb(counts[1])
        _check_range("depth", [depth], 0, MAX_DEPTH)
        _check_range("merge_bits", [merge_bits], 0, MAX_MERGE)
        _check_range("priors", priors.tolist(), MIN_PRIOR, MAX_PRIOR)
        _check_range("weights", weights.tolist(), -MAX_PREDICTOR_WEIGHT, MAX_PREDICTOR_WEIGHT)
        _check_range("roots", roots.tolist(), 0, MAX_CONTEXT_ROOT)
        return cls(shape, depth, merge_bits, priors.astype(np.int32), weights.tolist(), roots.tolist())


def _check_range(name: str, values: list[int], minimum: int, maximum: int) -> None:
    for value in values:
        require_range(name, value, minimum, maximum)


class ResidualCoding(NamedTuple):
    """A value is coded as `base` (an array of phases) + prediction + integer × `step`."""

    base: IntArray
    step: int
    snaps_to_counts: bool  # whether predictions are rounded to whole counts, as lossless coding requires


class CodingPass(NamedTuple):
    cells: tuple[int, slice]  # index of the pass's cells in an array of phases
    shape: tuple[int, ...]  # of those cells
    crop: tuple[slice, ...]  # index of the cells that contain a sample
    scales: IntArray  # for each layer, the unit of relative magnitudes, in half octaves
    prior: IntArray  # for each layer, the prior relative to the scale


class PassCoder(Protocol):
    """The operations of a pass that differ between writing and reading."""

    def predict_values(self, coding_pass: CodingPass, terms: Sequence[LazyTerm]) -> IntOrArray:
        """Return the weighted sum of the predictor's `terms`."""

    def code_integers(
        self, coding_pass: CodingPass, terms: Sequence[LazyTerm], prediction: IntOrArray, signs: IntOrArray
    ) -> IntArray:
        """Write or read one integer per cell, classified by the context `terms`, and return the integers."""


def run_passes(
    coder: PassCoder, plan: PassPlan, residual: ResidualCoding | None = None, is_parallel: bool = False
) -> IntArray:
    """Code an integer array or a `residual`. Return the values as phases, in `residual.base` if given.

    With `is_parallel`, the tiers of odd layers after the first run in any order, as none depends on another.
    """
    shape = get_phase_shape(plan.shape)
    magnitudes = np.empty(shape, np.int32)
    decoded = np.empty(shape, residual.base.dtype if residual else np.int32)
    totals, layer_count = np.zeros((shape[0], *shape[2:]), np.int64), 0

    def code_tier(tier: Tier) -> None:
        nonlocal totals, layer_count
        priors = plan.priors[tier.layers, np.newaxis, np.newaxis]
        scales = np.maximum(priors, MIN_SCALE_PRIOR)
        prior = (4 - (scales - priors & 1)) << EXPECTED_BITS - 2 >> (scales - priors >> 1)
        typical = (4 * totals // max(layer_count, 1)).astype(np.int32)
        magnitude_neighbors = TierNeighborhood(magnitudes, tier)
        value_neighbors = TierNeighborhood(decoded, tier)
        for phase, (y, x) in enumerate(PHASES):
            crop = slice(None), slice((plan.shape[1] + 1 - y) // 2), slice((plan.shape[2] + 1 - x) // 2)
            coding_pass = CodingPass((phase, tier.layers), (len(scales), *shape[2:]), crop, scales, prior)
            terms = magnitude_neighbors.list_context_terms() + [typical[phase].view] * bool(layer_count)
            if residual:
                integers, values = _code_residual_pass(coder, residual, coding_pass, terms, value_neighbors)
                residual.base[coding_pass.cells] += values
            else:
                terms.append(partial(_compute_decay_term, plan.shape, y, x))
                integers = values = coder.code_integers(coding_pass, terms, 0, 1)
            value_neighbors.add_phase(values)
            magnitude_neighbors.add_phase(to_relative_magnitudes(np.abs(integers), scales))
        if tier.layers.step > 2 or not layer_count:  # the last tiers are most of the work but add little
            totals += magnitudes[:, tier.layers].sum(axis=1, dtype=np.int32)
            layer_count += len(scales)

    tiers = list_tiers(shape[1], shape[2] * shape[3], plan.depth)
    parallel_tiers = [
        tier for tier in tiers[1:] if tier.layers.step == 2 and tier.layers.start > 1 and is_parallel
    ]
    for tier in tiers[: len(tiers) - len(parallel_tiers)]:
        code_tier(tier)
    map_threaded(code_tier, parallel_tiers)
    return residual.base if residual else decoded


def _code_residual_pass(
    coder: PassCoder,
    residual: ResidualCoding,
    coding_pass: CodingPass,
    terms: list[LazyTerm],
    neighborhood: TierNeighborhood,
) -> tuple[IntArray, IntArray]:
    """Code one pass of `residual`. Return its integers and the values to add to the base."""
    prediction = coder.predict_values(coding_pass, neighborhood.list_predictor_terms())
    prediction = prediction + (1 << PREDICTOR_BITS - 1) >> PREDICTOR_BITS
    signs: IntOrArray = 1
    if residual.snaps_to_counts:  # the rounded-off fraction predicts the sign and the magnitude
        level, half = residual.base[coding_pass.cells] + prediction, 1 << FRACTION_BITS - 1
        fraction = (level + half & 2 * half - 1) - half
        prediction, signs = prediction - fraction, fraction >> FRACTION_BITS | 1
        terms += [
            lambda: to_relative_magnitudes(fraction * fraction, coding_pass.scales + 2 * FRACTION_BITS),
            lambda: to_relative_magnitudes(np.abs(level), coding_pass.scales + 2 * FRACTION_BITS),
        ]
    integers = coder.code_integers(coding_pass, terms, prediction, signs)
    values = integers * (residual.step * signs)
    values += prediction
    return integers, values


def _compute_decay_term(shape: tuple[int, ...], y: int, x: int) -> IntArray:
    """Return a context term for phase (`y`, `x`) that decays with the distance from a layer's low band."""
    _, rows, columns = shape
    distances = 2 + np.arange(rows + columns + 1)
    decay = (rows * columns << RELATIVE_BITS) // distances**2
    magnitudes = np.minimum(decay, MAX_RELATIVE_MAGNITUDE).astype(np.int32)
    return magnitudes.take(np.arange(y, rows + y, 2)[:, np.newaxis] + np.arange(x, columns + x, 2))


def sum_weighted_terms(weights: Sequence[int], terms: Sequence[LazyTerm]) -> IntOrArray:
    total: IntOrArray = 0
    for part in (term() * weight for weight, term in zip(weights, terms, strict=True) if weight):
        total = np.add(total, part, out=part if isinstance(total, int) or total.ndim < part.ndim else total)
    return total


def to_relative_magnitudes(magnitudes: IntArray, scales: IntArray) -> IntArray:
    """Return `magnitudes` / 2^(`scales` / 2) in fixed point, overwriting `magnitudes`."""
    magnitudes *= ((4 - (scales & 1)) << RELATIVE_BITS).astype(magnitudes.dtype)
    magnitudes >>= ((scales >> 1) + 2).astype(magnitudes.dtype)
    return np.asarray(_clip_in_place(magnitudes, 0, MAX_RELATIVE_MAGNITUDE), np.int32)


def compute_classes(
    roots: Sequence[int], terms: Sequence[LazyTerm], coding_pass: CodingPass, merge_bits: int
) -> IntArray:
    """Return classes in half octaves of the expected magnitude, read from the leading bits of a float32."""
    context = sum_weighted_terms([root**2 for root in roots[:-1]], terms)
    prior_term = roots[-1] ** 2 * coding_pass.prior // UNIT_PRIOR_ROOT**2 + 1
    expected = np.add(context, prior_term, out=np.empty(coding_pass.shape, np.int32))
    bits = _clip_in_place(expected, 1, (1 << 24) - 1).astype(np.float32).view(np.int32)
    bits >>= 22
    bits += coding_pass.scales - 2 * (127 + EXPECTED_BITS) - CLASS_ORIGIN
    half_octaves = bits.astype(np.int8)
    classes = np.maximum(half_octaves - OCTAVE_CLASS_COUNT, half_octaves >> 1)
    return np.asarray(_clip_in_place(classes, 0, QUEUE_CLASS_COUNT - 1) >> merge_bits)[coding_pass.crop]


def _clip_in_place(values: IntArray, low: int, high: int) -> IntArray:
    """Clip `values` in place. With bounds of its dtype, this is three times as fast as `np.minimum`."""
    return values.clip(values.dtype.type(low), values.dtype.type(high), out=values)


class ArrayReader:
    """The decoding `PassCoder`."""

    def __init__(self, plan: PassPlan, queues: QueueReader) -> None:
        self._weights, self._roots = iter(plan.weights), iter(plan.roots)
        self._merge_bits, self._queues = plan.merge_bits, queues

    def predict_values(self, coding_pass: CodingPass, terms: Sequence[LazyTerm]) -> IntOrArray:
        return sum_weighted_terms(_consume_weights(self._weights, len(terms)), terms)

    def code_integers(
        self, coding_pass: CodingPass, terms: Sequence[LazyTerm], prediction: IntOrArray, signs: IntOrArray
    ) -> IntArray:
        roots = _consume_weights(self._roots, len(terms) + 1)
        classes = compute_classes(roots, terms, coding_pass, self._merge_bits)
        return pad_integers(self._queues.read_batch(classes), coding_pass.shape)


def pad_integers(integers: IntArray, shape: tuple[int, ...]) -> IntArray:
    """Return `integers` padded to `shape`, with zeros for the cells that extend past an odd edge."""
    if integers.shape == shape:
        return integers
    cells = np.zeros(shape, integers.dtype)
    cells[:, : integers.shape[1], : integers.shape[2]] = integers
    return cells


def _consume_weights(weights: Iterator[int], count: int) -> list[int]:
    consumed = list(islice(weights, count))
    if len(consumed) != count:
        raise make_corruption_error(f"a pass needs {count} weights, got {len(consumed)}")
    return consumed
