"""Measure the errors of an approximation against the Eckart–Young bounds, without the solver under test.

Eckart and Young (1936), "The approximation of one matrix by another of lower rank", Psychometrika 1(3).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from imgsvd.linalg.chebyshev import SymmetricOperator, compute_leading_eigenpairs
from imgsvd.linalg.factors import SVD, compute_lapack_eigenvalues, compute_lapack_singular_values
from imgsvd.linalg.integer import compute_exact_gram, has_exact_gram
from imgsvd.linalg.preprocessing import scale_to_unit, unscale_values
from imgsvd.linalg.tolerance import EPSILON, TOLERANCES, Solver, Tolerance, estimate_rounding_error
from imgsvd.utils.arrays import Array, Float64Array
from imgsvd.utils.blocks import PRODUCT_SAMPLES, iter_row_blocks

# Each σ² is measured to this relative accuracy, so that the six printed digits of σ are correct,
PRINTED_ACCURACY = 1e-7
# and to this fraction of the tolerance that it is compared with.
TOLERANCE_FRACTION = 0.01
# A near-optimal residual's first singular vector is a combination of the matrix's vectors around the rank.
START_VECTORS_BEFORE, START_VECTORS_AFTER = 4, 12
# Other vectors are negligible in it if their σ² differs by this fraction and this multiple of the deficit.
MIN_RELATIVE_GAP, GAP_MARGIN = 0.01, 10


class NormalMatrix:
    """AᵀA as the float64 `array` (size, size), for A = (matrix − means) / 2^exponent, transposed if wide."""

    def __init__(self, matrix: Array, means: Float64Array | None = None) -> None:
        self.matrix, self.means = matrix, means
        self.size = min(matrix.shape)
        is_exact = means is None and has_exact_gram(matrix)
        samples, self.exponent = (matrix, 0) if is_exact else scale_to_unit(matrix, means)
        self._is_wide = matrix.shape[0] < matrix.shape[1]
        self._tall = samples.T if self._is_wide else samples
        self.array = compute_exact_gram(self._tall.T) if is_exact else self._tall.T @ self._tall
        self.energy = float(np.trace(self.array))

    def matmat(self, rows: Float64Array) -> Float64Array:
        return np.asarray(self.array @ rows.T).T

    def can_resolve(self, eigenvalue: float, accuracy: float) -> bool:
        """Return whether `eigenvalue` has the relative `accuracy` despite a roundoff of about ε·Σa²."""
        return eigenvalue * accuracy > EPSILON * self.energy

    def subtract_factors(self, svd: SVD) -> ResidualNormalMatrix:
        """Return the normal matrix of the residual of `svd`, which need not be accurate or orthogonal."""
        left, right = (svd.vt, svd.u.T) if self._is_wide else (svd.u.T, svd.vt)
        scales: Float64Array = np.ldexp(svd.s, -self.exponent)
        left = left * scales[:, np.newaxis]
        products = np.empty((len(left), self._tall.shape[1]))
        for columns in iter_row_blocks(self._tall.T.shape, PRODUCT_SAMPLES):
            block: Float64Array = np.asarray(self._tall[:, columns], np.float64)
            products[:, columns] = left @ block
        return ResidualNormalMatrix(self, np.ascontiguousarray(right), products, left @ left.T)


class ResidualNormalMatrix(NamedTuple):
    """RᵀR = AᵀA − PᵀV − VᵀP + VᵀLLᵀV, where P = LA and R = A − LᵀV for the first `rank` rows of L and V."""

    normal: NormalMatrix
    right: Float64Array  # V (r, n)
    products: Float64Array  # P (r, n)
    left_gram: Float64Array  # LLᵀ (r, r)

    def compute_energy(self, rank: int) -> float:
        """Return the squared Frobenius norm of R at `rank`."""
        right, update = self._compute_update(rank)
        return max(self.normal.energy - 2 * float(np.vecdot(right, update).sum()), 0)

    def make_operator(self, rank: int) -> SymmetricOperator:
        """Return a function that multiplies by RᵀR at `rank`."""
        right, update = self._compute_update(rank)
        return lambda rows: self.normal.matmat(rows) - rows @ right.T @ update - rows @ update.T @ right

    def _compute_update(self, rank: int) -> tuple[Float64Array, Float64Array]:
        """Return V and W, both (rank, n), such that RᵀR = AᵀA − VᵀW − WᵀV."""
        right = self.right[:rank]
        return right, self.products[:rank] - self.left_gram[:rank, :rank] @ right / 2


class LeadingSpectrum(NamedTuple):
    """The leading singular values of a matrix."""

    values: Float64Array
    tail_norms: Float64Array  # entry i is the norm of all singular values from index i on
    vectors: Float64Array | None = None  # from `compute_leading_eigenpairs` of AᵀA

    @property
    def norm(self) -> float:
        return float(self.tail_norms[0])

    def get_bounds(self, rank: int) -> tuple[float, float]:
        """Return the minimum Frobenius and 2-norm errors at `rank`, which the spectrum must cover."""
        if rank >= len(self.values):
            return 0.0, 0.0
        return float(self.tail_norms[rank]), float(self.values[rank])


class BoundCheck(NamedTuple):
    """An approximation's measured error in one norm, the minimum at its rank, and the absolute tolerance."""

    error: float
    bound: float
    tolerance: float

    @property
    def is_satisfied(self) -> bool:
        return abs(self.error - self.bound) <= self.tolerance


class BoundChecks(NamedTuple):
    frobenius: BoundCheck
    spectral: BoundCheck


def get_required_accuracy(tolerance: Tolerance) -> float:
    """Return the relative accuracy that a measurement needs to be printed and compared with `tolerance`."""
    return max(min(PRINTED_ACCURACY, TOLERANCE_FRACTION * min(tolerance)), EPSILON)


def compute_leading_spectrum(normal: NormalMatrix, ranks: Sequence[int], accuracy: float) -> LeadingSpectrum:
    """Compute the max(ranks) + 1 values that the bounds need, or all by LAPACK if AᵀA lacks `accuracy`."""
    max_rank = max((rank for rank in ranks if rank < normal.size), default=0)
    squares, vectors = compute_leading_eigenpairs(normal.matmat, normal.size, max_rank + 1, accuracy)
    if normal.can_resolve(squares[max_rank], accuracy):
        tail_energies = np.maximum(normal.energy - np.cumsum(np.append(0, squares[:-1])), squares)
        values, tail_norms = unscale_values(np.sqrt([squares, tail_energies]), normal.exponent)
        return LeadingSpectrum(values, tail_norms, vectors)
    array, exponent = scale_to_unit(normal.matrix, normal.means)
    values = compute_lapack_singular_values(array)
    return LeadingSpectrum(*unscale_values([values, np.hypot.accumulate(values[::-1])[::-1]], exponent))


def compute_singular_values(
    matrix: Array, means: Float64Array | None = None, ranks: Sequence[int] | None = None
) -> Float64Array:
    """Return all singular values of `matrix - means` in descending order, for plotting.

    AᵀA, which is four times as fast as LAPACK's SVD, is used if it resolves the values that the bounds at
    `ranks` (by default, all) depend on. The later values are then accurate to 1e-8·σ₁.
    """
    normal = NormalMatrix(matrix, means)
    squares = compute_lapack_eigenvalues(normal.array)
    last_index = -1 if ranks is None else min(max(ranks), normal.size - 1)
    if normal.can_resolve(squares[last_index], PRINTED_ACCURACY):
        return unscale_values(np.sqrt(squares), normal.exponent)
    array, exponent = scale_to_unit(matrix, means)
    return unscale_values(compute_lapack_singular_values(array), exponent)


def compute_error_norms(matrix: Array, approximation: Array, accuracy: float) -> Float64Array:
    """Return the Frobenius norm and the 2-norm of `matrix - approximation`."""
    array, exponent = scale_to_unit(matrix, approximation)
    wide = array if array.shape[0] < array.shape[1] else array.T
    squares, _ = compute_leading_eigenpairs(lambda rows: rows @ wide @ wide.T, len(wide), 1, accuracy)
    return unscale_values(np.sqrt([np.vecdot(array, array).sum(), squares[0]]), exponent)


def compare_with_bounds(
    errors: Float64Array, bounds: tuple[float, float], tolerance: Tolerance, atol: float
) -> BoundChecks:
    """Pair the Frobenius and 2-norm `errors` with their `bounds`, allowing `tolerance` · bound + `atol`."""
    norms = zip(errors.tolist(), bounds, tolerance, strict=True)
    return BoundChecks(*(BoundCheck(error, bound, rtol * bound + atol) for error, bound, rtol in norms))


def check_ranks(
    matrix: Array, means: Float64Array | None, svd: SVD, ranks: Sequence[int], solver: Solver
) -> tuple[LeadingSpectrum, list[BoundChecks]]:
    """Return the spectrum of `matrix - means`, and the errors and bounds of `svd` at each of `ranks`."""
    tolerance = TOLERANCES[solver]
    accuracy = get_required_accuracy(tolerance)
    normal = NormalMatrix(matrix, means)
    spectrum = compute_leading_spectrum(normal, ranks, accuracy)
    residual = normal.subtract_factors(svd)

    def measure_errors(rank: int) -> Float64Array:
        tail_energy, next_square = np.ldexp(spectrum.get_bounds(rank), -normal.exponent) ** 2
        if normal.can_resolve(next_square, accuracy):
            energy, operator = residual.compute_energy(rank), residual.make_operator(rank)
            start = _select_start_vectors(spectrum.vectors, rank, energy - tail_energy)
            squares, _ = compute_leading_eigenpairs(operator, normal.size, 1, accuracy, start)
            return unscale_values(np.sqrt([energy, squares[0]]), normal.exponent)
        array, exponent = scale_to_unit(matrix, means)
        product = (svd.u[:, :rank] * np.ldexp(svd.s[:rank], -exponent)) @ svd.vt[:rank]
        return unscale_values(compute_error_norms(array, product, accuracy), exponent)

    atol = estimate_rounding_error(matrix.shape, float(spectrum.values[0]))
    errors = {rank: measure_errors(rank) for rank in set(ranks)}
    checks = [compare_with_bounds(errors[rank], spectrum.get_bounds(rank), tolerance, atol) for rank in ranks]
    return spectrum._replace(vectors=None), checks


def _select_start_vectors(vectors: Float64Array | None, rank: int, deficit: float) -> Float64Array | None:
    """Return the `vectors` around `rank` if they provably span the residual's first singular vector.

    `deficit` is the residual's squared Frobenius norm minus its minimum.
    """
    if vectors is None:
        return None
    start, stop = max(rank - START_VECTORS_BEFORE, 0), min(rank + START_VECTORS_AFTER, len(vectors))
    above, square, below = np.linalg.norm(vectors[[start - 1, rank, stop - 1]], axis=1)
    gap = min(square - below, above - square if start else square)
    return vectors[start:stop] if gap > max(MIN_RELATIVE_GAP * square, GAP_MARGIN * deficit) else None
