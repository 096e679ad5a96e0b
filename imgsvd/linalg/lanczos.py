"""The block Lanczos solver, which extends Krylov spaces until their leading triplets have converged.

Golub, Luk and Overton (1981), "A block Lanczos method for computing the singular values and corresponding
singular vectors of a matrix", ACM Transactions on Mathematical Software 7.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from imgsvd.linalg.factors import TripletBatch, compute_lapack_svd
from imgsvd.linalg.krylov import KrylovSpace, RitzPairs
from imgsvd.linalg.operand import FLOAT32_ROUNDOFF, DenseOperand, Operand, select_rows
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.start import compute_start_block
from imgsvd.linalg.stopping import ConvergenceStatus, check_convergence, refine_ritz_values
from imgsvd.linalg.tolerance import Tolerance
from imgsvd.utils.arrays import Float64Array, IntArray

# Smaller blocks save little, and are more likely to start nearly orthogonal to a singular vector.
MIN_BLOCK_SIZE = 8
# These thresholds were fastest on photographs.
SMALL_MATRIX_SAMPLES = 1_000_000
LOW_RANK, MIDDLE_RANK, HIGH_RANK = 24, 64, 128
LONG_SIDE = 2000
# A filtered start needs AᵀA, and a block of 1.2·rank + 2 vectors. It is faster within these limits on n.
MAX_FILTERED_SIDE, FILTERED_COLUMNS_PER_VECTOR = 160, 12
# Low-precision products leave a residual floor that rises with the rank and falls with the vector length.
# At a high rank they also add a second orthogonalization pass to each step.
LOW_PRECISION_LENGTH_PER_RANK = 12
# A float step costs as much as several convergence checks if the sample count exceeds this many times the
# squared Krylov dimension. The first check then comes at this fraction of the estimated dimension.
STEP_COST_RATIO, EARLY_CHECK_FRACTION = 500, 0.9
# In a small matrix a second check costs more than a step, so the first check is delayed.
COLUMNS_PER_EXTRA_VECTOR = 100
# Each step divides the residual bound by about this factor.
REDUCTION_PER_STEP = 8
# The minimum interval between checks, as a fraction of the growth since the first. It is smaller in the
# last two steps.
FAR_SPACING, NEAR_SPACING = 1 / 3, 1 / 10
# A space that contains the requested energy must grow by about this factor until its leading triplets do.
ENERGY_GROWTH_FACTOR = 1.3


class LanczosPlan(NamedTuple):
    """The tuning parameters of a run. They affect its speed and not its accuracy."""

    block_size: int  # small blocks need fewer vectors in total, and large ones multiply faster
    uses_low_precision: bool = False  # for the products that only determine search directions
    has_filtered_start: bool = False  # whether the first block comes from `compute_start_block`

    @classmethod
    def choose_for(cls, operand: Operand, rule: RankRule) -> LanczosPlan:
        (m, n), rank = operand.shape, rule.rank or MIDDLE_RANK
        is_small = m * n < SMALL_MATRIX_SAMPLES
        block_size = max(4 * math.ceil(0.3 * rank + 0.5), MIN_BLOCK_SIZE)
        max_side = min(FILTERED_COLUMNS_PER_VECTOR * block_size, MAX_FILTERED_SIDE)
        is_dense_float32 = isinstance(operand, DenseOperand) and operand.dtype == np.float32
        if is_dense_float32 and is_small and rule.rank and 2 * block_size <= n <= max_side:
            return cls(block_size, has_filtered_start=True)
        if rank <= (MIDDLE_RANK if is_small or operand.has_fast_thin_products else LOW_RANK):
            block_size = MIN_BLOCK_SIZE
        else:
            block_size = 16 if rank <= HIGH_RANK or n < LONG_SIDE else 24
        max_rank = min(m / LOW_PRECISION_LENGTH_PER_RANK, HIGH_RANK)  # an energy may require a higher one
        return cls(block_size, operand.has_fast_thin_products and rule.rank is not None and rank <= max_rank)

    def get_first_check_size(self, operand: Operand, rank: int) -> int:
        """Return the Krylov dimension of the first convergence check."""
        if self.has_filtered_start:
            return self.block_size
        size = estimate_krylov_dimension(rank, self.block_size, operand.shape[1])
        sample_count = math.prod(operand.shape)
        if not operand.has_fast_thin_products and sample_count > STEP_COST_RATIO * size**2:
            size = round(EARLY_CHECK_FRACTION * size)
        elif sample_count < SMALL_MATRIX_SAMPLES:
            size += operand.shape[1] // COLUMNS_PER_EXTRA_VECTOR
        elif size**3 > sample_count * self.block_size:  # a second check would cost several steps
            size += self.block_size
        return max(size, rank + self.block_size + 1)

    def get_next_check_size(self, size: int, first_size: int, excess: float) -> int:
        """Return the Krylov dimension of the next check. `excess` is the residual bound over its target."""
        step_count = min(math.ceil(math.log(excess, REDUCTION_PER_STEP)), size // (3 * self.block_size))
        spacing = FAR_SPACING if excess > REDUCTION_PER_STEP**2 else NEAR_SPACING
        min_step_count = int(spacing * (size - first_size) / self.block_size)  # grows if convergence is slow
        return size + self.block_size * max(1, step_count, min_step_count)


class KrylovLimitError(Exception):
    """The Krylov dimension would exceed its limit, so a direct method is faster."""


def estimate_krylov_dimension(rank: int, block_size: int, column_count: int) -> int:
    """Return the dimension at which most photographs have converged, by a formula fitted to the Kodak set."""
    size = 1.45 * rank + 6 * math.sqrt(rank) + block_size - 11
    return round(size / (1 + size / (8 * column_count)))  # convergence is faster near the full dimension


def solve_by_lanczos(
    operand: Operand,
    indices: IntArray,
    rule: RankRule,
    tolerance: Tolerance,
    max_size: int,
    plan: LanczosPlan | None = None,
) -> Iterator[TripletBatch]:
    """Yield the triplets that `rule` selects as the matrices at `indices` converge within `max_size` vectors.

    A matrix is omitted if the dtype of `operand` is not precise enough for it.
    """
    plan, n = plan or LanczosPlan.choose_for(operand, rule), operand.shape[1]
    check_size = first_size = plan.get_first_check_size(operand, rule.rank or 1)
    active = operand if len(indices) == len(operand.energy) else operand.select_matrices(indices)
    start, capacity = None, min(check_size + check_size // 4, n) + 2 * plan.block_size
    if plan.has_filtered_start and isinstance(active, DenseOperand):
        start, capacity = compute_start_block(active.matrices, plan.block_size), check_size
    search_operand = active.to_low_precision() if plan.uses_low_precision else active
    space = KrylovSpace(active, search_operand, min(plan.block_size, n), capacity, start)
    if rule.min_energy is not None:
        check_size = first_size = _extend_to_energy(space, rule.min_energy, max_size)
    while min(check_size, n) <= max_size:
        while space.size < min(check_size, n):
            space.append_block()
        ritz = space.compute_ritz_pairs()
        status = check_convergence(space, ritz, rule, tolerance)
        if refine_ritz_values(space, ritz, status, rule.min_energy):
            operand.energy[indices] = space.operand.energy
            status = check_convergence(space, ritz, rule, tolerance)
        if status.is_done.any():
            yield _extract_triplets(space, indices, ritz, status)
        if len(retried := indices[status.needs_precision]):
            precise = LanczosPlan(plan.block_size)
            yield from solve_by_lanczos(operand, retried, rule, tolerance, max_size, precise)
        if len(retried := indices[status.needs_larger_block]):
            larger = LanczosPlan(int(status.ranks.max()) + 1)  # finds every multiplicity up to the rank
            yield from solve_by_lanczos(operand, retried, rule, tolerance, max_size, larger)
        if not len(indices := indices[status.needs_steps]):
            return
        if not status.needs_steps.all():
            space.remove_other_matrices(status.needs_steps)
        check_size = plan.get_next_check_size(space.size, first_size, status.excess[status.needs_steps].max())
    raise KrylovLimitError


def _extend_to_energy(space: KrylovSpace, energy: float, max_size: int) -> int:
    """Extend `space` until it contains the fraction `energy`, and return the dimension of the first check."""
    n = space.operand.shape[1]
    remaining_energy = (energy - FLOAT32_ROUNDOFF) * space.operand.energy
    while True:
        remaining_energy -= np.square(space.append_block(), dtype=np.float64).sum(axis=(1, 2))
        check_size = min(int(ENERGY_GROWTH_FACTOR * space.size) + space.block_size, n)
        if remaining_energy.max() <= 0 or check_size > max_size or space.size == n:
            return check_size


def _extract_triplets(
    space: KrylovSpace, indices: IntArray, ritz: RitzPairs, status: ConvergenceStatus
) -> TripletBatch:
    operand, done = space.operand, np.flatnonzero(status.is_done)
    indices, ranks = indices[done], status.ranks[done]
    rank = ranks.max()
    if ritz.left is not None:
        # The values decay steeply, so one more product reduces the error to the roundoff level.
        basis = ritz.left[:, :rank]
        rotation, singular_values, vectors = compute_lapack_svd(operand.rmatmat(basis))
        return TripletBatch(indices, ranks, rotation.mT @ basis, singular_values, vectors)
    weights = ritz.weights[done, :rank].astype(operand.dtype, order="C")
    values: Float64Array = np.sqrt(ritz.values[done, :rank])
    right: Float64Array = np.asarray(weights @ select_rows(space.basis, done), np.float64)
    right *= np.vecdot(right, right)[..., np.newaxis] ** -0.5
    left: Float64Array = np.asarray(weights @ select_rows(space.image, done), np.float64)
    divisors: Float64Array = np.where(values > 0, values, 1)
    left *= 1 / divisors[..., np.newaxis]
    return TripletBatch(indices, ranks, left, values, right)
