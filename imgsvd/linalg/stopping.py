"""The stopping criterion of block Lanczos: the Ritz residuals must bound the energy deficit of the triplets.

The deficit is Σ(σᵢ² − θᵢ) over the retained Ritz values θᵢ. Every array has one entry or row for each matrix
that is still being iterated.

Each term, residual² / gap, has the form of the Kato–Temple bound. The gap is estimated from the Ritz values,
so the sum is not a rigorous bound.

Kato (1949), "On the upper and lower bounds of eigenvalues", Journal of the Physical Society of Japan 4.
"""

from typing import NamedTuple

import numpy as np

from imgsvd.linalg.factors import TINY
from imgsvd.linalg.krylov import KrylovSpace, RitzPairs
from imgsvd.linalg.operand import FLOAT32_ROUNDOFF, Operand
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.tolerance import Tolerance, estimate_rounding_error
from imgsvd.utils.arrays import BoolArray, Float64Array, IntArray

# Between equal values there is no gap, so the residual itself bounds the error. It has this weight because a
# larger value among N equal ones contributes only 1/√N of its excess to the residuals.
TIE_WEIGHT = 100
# An unconverged value is underestimated at first. This weight does not slow down photographs.
UNCONVERGED_WEIGHT = 4
# If a block of values is clustered at the rank, one may converge late, so the target is divided by this.
CLUSTER_WEIGHT = 4
# Values are a cluster if they differ by less than this fraction of their gap to θᵣ₊₁, plus their residuals.
CLUSTER_WIDTH = 0.03
# Float32 is sufficient if the tolerance is this many times the energy of its roundoff,
ROUNDOFF_MARGIN = 5
# and θᵣ₊₁ is this many times its roundoff.
RITZ_VALUE_MARGIN = 100
# Low-precision products are sufficient if their quantization uses at most this fraction of the tolerance.
MAX_FLOOR_FRACTION = 0.6
# An error below this fraction of the allowance for float64 roundoff does not justify another step.
NEGLIGIBLE_FRACTION = 1 / 16
# Nearly all the roundoff of a product is in the energy fractions of this many leading triplets.
DOMINANT_TRIPLET_COUNT = 8


class ConvergenceStatus(NamedTuple):
    """For each matrix at most one flag is set. None is set if the operand's dtype is not precise enough."""

    ranks: IntArray
    excess: Float64Array  # the bound on the deficit, divided by its target
    is_done: BoolArray
    needs_steps: BoolArray
    needs_precision: BoolArray  # low-precision products prevent convergence
    needs_larger_block: BoolArray  # converged, but a multiplicity may exceed the block size


def check_convergence(
    space: KrylovSpace, ritz: RitzPairs, rule: RankRule, tolerance: Tolerance
) -> ConvergenceStatus:
    """Compare the `ritz` pairs of `space` with `tolerance`, using the current values."""
    operand, values, size = space.operand, ritz.values, space.size
    energy, rows = operand.energy, np.arange(len(values))
    ranks = np.minimum(rule.select_ranks(values / energy[:, np.newaxis]), size)
    last_value, next_value = values[rows, ranks - 1], values[rows, np.minimum(ranks, size - 1)]
    is_retained = np.arange(size) < ranks[:, np.newaxis]
    retained_energy = np.vecdot(values, is_retained)
    tail = energy - retained_energy - FLOAT32_ROUNDOFF * operand.stored_energy
    max_deficit = tolerance.compute_max_deficit(np.maximum(tail, np.vecdot(values, ~is_retained)), next_value)
    if rule.min_energy is not None:  # the next lower rank must not reach the energy after further convergence
        max_deficit = np.minimum(max_deficit, (rule.min_energy * energy - retained_energy + last_value) / 2)

    min_deficit = _estimate_min_deficit(space, values[:, 0])
    is_resolved = (max_deficit >= min_deficit) & (next_value >= RITZ_VALUE_MARGIN * ritz.roundoff)
    is_resolved |= operand.dtype == np.float64
    weight = np.where(_is_clustered_at_rank(values, ranks, space.block_size), CLUSTER_WEIGHT, 1)
    target = np.maximum(max_deficit / weight, min_deficit)
    residuals = np.array([ritz.residuals, ritz.residual_floors])
    excess, floor = _bound_deficit(ritz, residuals, is_retained) / target

    can_grow = size < operand.shape[1]  # a space of full dimension is exact
    is_pending = is_resolved & can_grow & ((excess > 1) | (ranks == size))
    needs_precision = is_pending & (floor > MAX_FLOOR_FRACTION)
    is_converged = is_resolved & ~is_pending
    is_saturated = _has_saturated_cluster(ritz, space.block_size, last_value, next_value, max_deficit / ranks)
    needs_block = is_converged & can_grow & is_saturated
    is_done, needs_steps = is_converged & ~needs_block, is_pending & ~needs_precision
    return ConvergenceStatus(ranks, excess, is_done, needs_steps, needs_precision, needs_block)


def _estimate_min_deficit(space: KrylovSpace, first_value: Float64Array) -> Float64Array:
    """Return the smallest energy deficit that the operand's roundoff permits. `first_value` is θ₁."""
    operand, stored_energy = space.operand, space.operand.stored_energy
    if operand.dtype == np.float64:
        mean_energy = np.abs(stored_energy - operand.energy)  # nonzero for a centered sparse matrix
        negligible_error = NEGLIGIBLE_FRACTION * estimate_rounding_error(operand.shape, 1)
        return np.asarray(negligible_error**2 * (first_value + mean_energy))
    quantization = operand.compute_quantization_variances(space.basis).sum(axis=1) * operand.centered_energy
    return np.asarray(ROUNDOFF_MARGIN * (FLOAT32_ROUNDOFF**2 * stored_energy + quantization))


def _bound_deficit(ritz: RitzPairs, residuals: Float64Array, is_retained: BoolArray) -> Float64Array:
    """Return the quadratic residual bound, Σ residual² / gap, on the energy deficit.

    Each gap extends to the largest discarded eigenvalue. That is θᵣ₊₁ to within its residual, unless a larger
    one is still unconverged: any Ritz pair implies an eigenvalue of at least θ + residual² / θ.
    """
    values, is_next = ritz.values, np.arange(is_retained.shape[1]) == is_retained.sum(axis=1, keepdims=True)
    increase = UNCONVERGED_WEIGHT * residuals**2 / (values + ritz.roundoff[:, np.newaxis] + TINY)
    discarded = (values + np.maximum(increase, residuals * is_next)) * ~is_retained
    gaps, retained = values - discarded.max(axis=-1, keepdims=True), residuals * is_retained
    return np.asarray(np.vecdot(retained, retained / np.maximum(gaps, retained / TIE_WEIGHT + TINY)))


def _is_clustered_at_rank(values: Float64Array, ranks: IntArray, block_size: int) -> BoolArray:
    """Return whether the `block_size` Ritz `values` around each of `ranks` are nearly equal."""
    ends = np.clip([ranks - block_size // 2, ranks + block_size // 2 - 1], 0, values.shape[1] - 1)
    upper, lower = values[np.arange(len(ranks)), ends]
    return np.asarray(upper - lower < CLUSTER_WIDTH * lower)


def _has_saturated_cluster(
    ritz: RitzPairs, block_size: int, last_value: Float64Array, next_value: Float64Array, atol: Float64Array
) -> BoolArray:
    """Return whether a cluster of retained values fills a block, so that it may have undetected values.

    That matters only if they could exceed `last_value`, θᵣ, by more than `atol`. `next_value` is θᵣ₊₁.
    """
    upper, lower = ritz.values[:, : 1 - block_size or None], ritz.values[:, block_size - 1 :]
    sums = np.cumsum(ritz.residuals, axis=1)
    radius = sums[:, block_size - 1 :] - (sums - ritz.residuals)[:, : upper.shape[1]]  # sum over a cluster
    gaps = lower - next_value[:, np.newaxis]
    is_cluster = (gaps > 0) & (upper - lower < CLUSTER_WIDTH * gaps + radius)
    return np.asarray((is_cluster & (upper + radius > (last_value + atol)[:, np.newaxis])).any(axis=1))


def refine_ritz_values(
    space: KrylovSpace, ritz: RitzPairs, status: ConvergenceStatus, energy: float | None
) -> bool:
    """Measure `ritz.values` and Σa² in float64 where roundoff could change the rank that reaches `energy`.

    Only converged matrices are measured, and the dominant values first. Return whether any value changed.
    """
    operand, values = space.operand, ritz.values
    if energy is None or operand.dtype == np.float64 or not status.is_done.any():
        return False
    uncertainty = FLOAT32_ROUNDOFF * operand.stored_energy / operand.energy
    start, indices = 0, np.flatnonzero(status.is_done)
    precise_operand: Operand | None = None
    for max_count in (DOMINANT_TRIPLET_COUNT, space.size):
        fractions: Float64Array = values[indices] / operand.energy[indices, np.newaxis]
        surplus: Float64Array = fractions.cumsum(axis=1) - energy
        margins = uncertainty[indices] * (fractions[:, start:].sum(axis=1) if start else 1)
        is_uncertain = np.abs(surplus).min(axis=1) < 2 * margins  # the deficit may use half of the distance
        if not is_uncertain.any() or start == space.size:
            break
        precise_operand = precise_operand or operand.to_float64(indices := indices[is_uncertain])
        stop = min(max_count, space.size, start + 1 + int(np.count_nonzero(surplus < 0, axis=1).max()))
        right: Float64Array = ritz.weights[indices, start:stop] @ space.basis[indices]
        products = precise_operand.matmat(right)
        scales: Float64Array = np.ldexp(1.0, 2 * (precise_operand.exponent - operand.exponent[indices]))
        squares: Float64Array = np.vecdot(products, products) / np.vecdot(right, right)
        values[indices, start:stop] = squares * scales[:, np.newaxis]
        operand.energy[indices], start = precise_operand.energy * scales, stop
        np.minimum.accumulate(values, axis=1, out=values)  # equal values may have changed their order
    return start > 0
