"""The truncated SVD of a matrix, by the fastest method that meets the tolerance."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from imgsvd.linalg.complex import extract_complex_triplets, to_real_form
from imgsvd.linalg.factors import SVD, TripletBatch, compute_lapack_eigh, compute_lapack_svd, compute_signs
from imgsvd.linalg.gram import compute_principal_axes
from imgsvd.linalg.integer import Int8Operand
from imgsvd.linalg.lanczos import (
    MIDDLE_RANK,
    MIN_BLOCK_SIZE,
    KrylovLimitError,
    estimate_krylov_dimension,
    solve_by_lanczos,
)
from imgsvd.linalg.operand import FLOAT32_ROUNDOFF, DenseOperand, Operand, select_float64, select_rows
from imgsvd.linalg.preprocessing import as_finite_matrices, unscale_values
from imgsvd.linalg.products import MAX_SERIAL_SAMPLES, split_rows_for_threads, sum_in_place
from imgsvd.linalg.ranks import Rank, RankRule
from imgsvd.linalg.tolerance import TOLERANCES, Solver, check_solver
from imgsvd.utils.arrays import Array, Float64Array, IntArray, as_real_array
from imgsvd.utils.blocks import split_evenly
from imgsvd.utils.memory import raise_mmap_threshold
from imgsvd.utils.threads import limit_blas_threads, map_threaded

# The triplets, and the fraction of the energy in each.
type SVDSolution = tuple[SVD, Float64Array]
type IndexedSolutions = Iterable[tuple[int, SVDSolution]]

# Lanczos is faster than AᵀA while the Krylov dimension is below this fraction of the shorter side.
MAX_KRYLOV_FRACTION = 0.8
# Decomposing AᵀA is faster up to this shorter side, with a fixed rank and without one. It is also faster than
# the constant overhead of Lanczos until the matrices AᵀA of a batch have this many entries in total.
MAX_DIRECT_SIDE, MAX_DIRECT_SIDE_FOR_ENERGY, MAX_DIRECT_ENTRIES = 20, 40, 7000
# The roundoff of σ₁² is significant in the discarded energy unless that is this many times as large.
TAIL_MARGIN = 100
# A step reads a matrix only once if it is not transposed. With this many samples for each triplet and up to
# this ratio of width to height, that saves more time than the longer vectors cost.
ONE_PASS_SAMPLES, MAX_ONE_PASS_ASPECT = 60_000, 2
# AᵀA has an error of about ε·σ₁², so a σ² above this fraction of σ₁² still has six correct digits.
GRAM_RESOLUTION = 1e-10
# In float32 its error is about this fraction of Σa². The last retained σ², and the mean discarded σ², must
# exceed that error by these factors.
FLOAT32_GRAM_ERROR, CHOLESKY_VALUE_MARGIN, CHOLESKY_TAIL_MARGIN = 1e-7, 1000, 50
# A float32 AᵀA is faster if long side / short side is at least this ratio, and short side / rank at most.
THIN_RATIO = 12


def truncated_svd(
    matrix: ArrayLike,
    *,
    rank: Rank | None = None,
    energy: float | None = None,
    relative_error: float | None = None,
    solver: Solver = "auto",
) -> SVD:
    """Compute the leading singular triplets of a matrix, so that matrix ≈ (u * s) @ vt.

    Parameters
    ----------
    matrix : array_like or SciPy sparse array
        Finite real or complex numbers without masked entries, of shape (..., m, n). All matrices of a batch
        get the largest rank that any of them needs. A sparse array must be 2-D, and stays sparse.
    rank : int or "auto", optional
        The maximum number of triplets. "auto" returns those above the Gavish–Donoho threshold for white noise
        of unknown level, and at least one.
    energy : float, optional
        Instead of `rank`, return the fewest triplets that contain this fraction of Σσ², in (0, 1].
    relative_error : float, optional
        Instead of `rank`, return the fewest triplets with ‖A − Aᵣ‖_F ≤ `relative_error`·‖A‖_F, in [0, 1).
    solver : {"auto", "exact"}
        The Frobenius error exceeds the minimum by a relative 1e-4 at most with "auto", and 1e-9 with "exact".

    Returns
    -------
    SVD
        `u` (..., m, r), `s` (..., r) descending and `vt` (..., r, n), in float64 or complex128.

    Examples
    --------
    >>> imgsvd.truncated_svd(np.diag([1, 3, 2]), rank=2).s.round(9)
    array([3., 2.])
    """
    rule = RankRule(rank=rank, energy=energy, relative_error=relative_error)
    check_solver(solver)
    raise_mmap_threshold()
    is_float_matrix = type(matrix) is np.ndarray and matrix.ndim == 2 and matrix.dtype.kind == "f"
    # The operand finds a NaN while it sums the squares, which saves two passes.
    matrices = (as_real_array if is_float_matrix else as_finite_matrices)(matrix, "matrix")
    if matrices.dtype.kind != "c":
        return _solve_at_common_rank(matrices, rule, solver)
    rule = RankRule(rank=2 * int(rule.rank)) if rule.rank else rule
    return extract_complex_triplets(matrices, _solve_at_common_rank(to_real_form(matrices), rule, solver, 2))


def _solve_at_common_rank(matrices: Any, rule: RankRule, solver: Solver, multiple: int = 1) -> SVD:
    """Solve `matrices` (..., m, n) at the largest rank that `rule` selects, rounded up to a `multiple`."""
    if matrices.ndim == 2:
        svd, _ = solve_matrix(matrices, rule, solver)
        rank = multiple * math.ceil(len(svd.s) / multiple)
        return svd if rank == len(svd.s) else solve_matrix(matrices, RankRule(rank=rank), solver)[0]
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    batch_size = max(1, MAX_SERIAL_SAMPLES // stack[0].size)

    def solve_indices(indices: IntArray, rule: RankRule) -> dict[int, SVD]:
        batches = [indices[rows] for rows in split_evenly(len(indices), batch_size)]
        results = map_threaded(lambda batch: solve_stack(select_rows(stack, batch), rule, solver), batches)
        return {index: svd for index, (svd, _) in zip(indices.tolist(), chain(*results), strict=True)}

    svds = solve_indices(np.arange(len(stack)), rule)
    ranks = np.array([len(svd.s) for svd in svds.values()])
    rank = multiple * math.ceil(ranks.max() / multiple)
    if len(indices := np.flatnonzero(ranks < rank)):
        svds |= solve_indices(indices, RankRule(rank=rank))
    parts = zip(*svds.values(), strict=True)
    return SVD(*(np.reshape(part, matrices.shape[:-2] + part[0].shape) for part in parts))


def solve_matrix(
    matrix: Any, rule: RankRule, solver: Solver, means: Float64Array | None = None
) -> SVDSolution:
    """Return the triplets of `matrix - means` that `rule` selects, and their energy fractions.

    `matrix` must be finite. It is an array or a SciPy sparse matrix, which is never made dense.
    """
    if isinstance(matrix, np.ndarray):
        return solve_stack(matrix[np.newaxis], rule, solver, None if means is None else means[np.newaxis])[0]
    from imgsvd.linalg.sparse import SparseOperand, compute_sparse_squares

    if rule.is_auto or rule.needs_small_values:
        squares = compute_sparse_squares(matrix, means)
        rule, solver = RankRule(rank=rule.select_from_spectrum(squares, matrix.shape, matrix.dtype)), "exact"
    rule, side = rule.clamp_rank(min(matrix.shape)), min(matrix.shape)
    with limit_blas_threads():
        result: dict[int, SVDSolution] = {}
        for dtype in (np.float32, np.float64) if solver == "auto" else (np.float64,):
            result = result or dict(_run_lanczos(SparseOperand(matrix, means, dtype), rule, solver, side))
    return result[0]


def solve_stack(
    stack: Array, rule: RankRule, solver: Solver, means: Float64Array | None = None
) -> list[SVDSolution]:
    """Apply `solve_matrix` to `stack` (f, m, n) and `means` (f, n) as a batch, to speed up small matrices.

    The methods are tried in this order: 32-bit Lanczos, float64 Lanczos, AᵀA, and LAPACK's SVD.
    """
    indices, side = range(len(stack)), min(stack.shape[1:])
    rule, max_size = rule.clamp_rank(side), int(MAX_KRYLOV_FRACTION * side)
    is_approximate = solver == "auto" and rule.energy != 1 and not rule.needs_small_values
    solutions: dict[int, SVDSolution] = {}
    max_direct_side = MAX_DIRECT_SIDE if rule.rank else MAX_DIRECT_SIDE_FOR_ENERGY
    is_large = side > max_direct_side and len(stack) * side**2 > MAX_DIRECT_ENTRIES
    is_low_rank = estimate_krylov_dimension(rule.rank or 1, MIN_BLOCK_SIZE, side) <= max_size
    if is_approximate and is_large and is_low_rank and not rule.is_auto:
        with suppress(KrylovLimitError), limit_blas_threads():
            solutions.update(_solve_in_32_bits(stack, means, rule, max_size))
            for index in set(indices) - set(solutions) if side**2 > MAX_DIRECT_ENTRIES else ():
                operand = select_float64(stack, means, np.array([index]))
                solutions[index] = dict(_run_lanczos(operand, rule, solver, max_size))[0]
    for solve in (_solve_by_gram, _solve_by_lapack) if is_approximate else (_solve_by_lapack,):
        if len(solutions) < len(stack):
            unsolved = [index for index in indices if index not in solutions]
            operand = select_float64(stack, means, np.array(unsolved))
            solutions.update((unsolved[i], solution) for i, solution in _run_method(solve, operand, rule))
    return [solutions[index] for index in indices]


def _solve_in_32_bits(stack: Array, means: Array | None, rule: RankRule, max_size: int) -> IndexedSolutions:
    if Int8Operand.is_suitable(stack):
        return _run_lanczos(Int8Operand(stack, means), rule, "auto", max_size)
    is_large = stack[0].size > ONE_PASS_SAMPLES * (rule.rank or MIDDLE_RANK)
    operand = DenseOperand(stack, means, np.float32, MAX_ONE_PASS_ASPECT if is_large else 1)
    # A float32 AᵀA seldom resolves an uncentered image.
    is_thin = len(stack) == 1 and means is not None and _is_thin(operand.shape, rule)
    solutions = list(_iter_solutions(operand, _solve_by_cholesky(operand, rule, max_size))) if is_thin else []
    return solutions or _run_lanczos(operand, rule, "auto", max_size)


def _run_lanczos(operand: Operand, rule: RankRule, solver: Solver, max_size: int) -> IndexedSolutions:
    solve = partial(solve_by_lanczos, tolerance=TOLERANCES[solver], max_size=max_size)
    return _run_method(solve, operand, rule)


def _run_method[T: Operand](
    solve: Callable[[T, IntArray, RankRule], Iterator[TripletBatch]], operand: T, rule: RankRule
) -> IndexedSolutions:
    """Yield the solutions of the zero matrices of `operand`, and those that `solve` finds for the others."""
    if not operand.energy.all():
        indices, rank = np.flatnonzero(operand.energy == 0), rule.rank or 1
        left, right = (np.tile(np.eye(rank, side), (len(indices), 1, 1)) for side in operand.shape)
        ranks, values = np.full(len(indices), rank), np.zeros((len(indices), rank))
        yield from _iter_solutions(operand, [TripletBatch(indices, ranks, left, values, right)])
    if len(indices := np.flatnonzero(operand.energy)):
        yield from _iter_solutions(operand, solve(operand, indices, rule))


def _solve_by_gram(operand: DenseOperand, indices: IntArray, rule: RankRule) -> Iterator[TripletBatch]:
    """Yield the triplets of those matrices at `indices` for which AᵀA resolves them."""
    matrices = select_rows(operand.matrices, indices)
    squares, right = compute_lapack_eigh(matrices.mT @ matrices)
    side = squares.shape[1]
    ranks = _select_ranks(operand, squares, rule)
    last_indices = side // 2 if rule.is_auto else np.minimum(ranks, side - 1)  # the median, or σᵣ₊₁
    is_resolved = squares[np.arange(len(ranks)), last_indices] >= GRAM_RESOLUTION * squares[:, 0]
    if len(resolved := np.flatnonzero(is_resolved)):
        rank = ranks[resolved].max()
        values, right = np.sqrt(squares[resolved, :rank]), right[resolved, :rank]
        left = right @ select_rows(matrices, resolved).mT
        left /= np.where(values > 0, values, 1)[..., np.newaxis]
        yield TripletBatch(indices[resolved], ranks[resolved], left, values, right)


def _solve_by_lapack(operand: DenseOperand, indices: IntArray, rule: RankRule) -> Iterator[TripletBatch]:
    u, s, vt = compute_lapack_svd(select_rows(operand.matrices, indices))
    ranks = _select_ranks(operand, s**2, rule)
    rank = ranks.max()
    yield TripletBatch(indices, ranks, u.mT[:, :rank].copy(), s[:, :rank], vt[:, :rank].copy())


def _select_ranks(operand: Operand, squares: Float64Array, rule: RankRule) -> IntArray:
    if rule.rank:
        return rule.select_ranks(squares)
    return np.array([rule.select_from_spectrum(row, operand.shape, operand.stack.dtype) for row in squares])


def _is_thin(shape: tuple[int, ...], rule: RankRule) -> bool:
    """Return whether one float32 product AᵀA is faster than many products with a few vectors."""
    return THIN_RATIO * min(shape) <= max(shape) and min(shape) <= THIN_RATIO * (rule.rank or 0)


def _solve_by_cholesky(operand: DenseOperand, rule: RankRule, max_size: int) -> Iterator[TripletBatch]:
    """Yield the triplets of one tall, thin float32 matrix, if AᵀA resolves them.

    Block Lanczos runs on the small Cholesky factor of AᵀA, which has the same right singular vectors as A.
    """
    (matrix,), (m, n), indices = operand.matrices, operand.shape, np.arange(1)
    blocks = split_rows_for_threads(m, m * n)
    gram = sum_in_place(map_threaded(lambda rows: matrix[rows].T @ matrix[rows], blocks))
    error = FLOAT32_GRAM_ERROR * operand.energy[0]
    with suppress(np.linalg.LinAlgError):
        shifted = gram + error * np.eye(n)  # positive definite despite roundoff, with the same eigenvectors
        factor = DenseOperand(np.linalg.cholesky(shifted).T[np.newaxis], None, np.float32)
        for batch in solve_by_lanczos(factor, indices, rule, TOLERANCES["auto"], max_size):
            s = batch.values[0]
            tail_energy = factor.energy[0] - s @ s
            if s[-1] ** 2 > CHOLESKY_VALUE_MARGIN * error and tail_energy > CHOLESKY_TAIL_MARGIN * n * error:
                (product,) = operand.matmat(batch.right.astype(operand.dtype))
                values, rotation = compute_principal_axes(product @ product.T)
                left = rotation.astype(operand.dtype) @ product / values[:, np.newaxis]
                right = rotation @ batch.right
                yield TripletBatch(indices, batch.ranks, left[np.newaxis], values[np.newaxis], right)


def _iter_solutions(operand: Operand, batches: Iterable[TripletBatch]) -> IndexedSolutions:
    """Yield the solutions of `batches` in the original scale and orientation, with canonical signs."""
    for batch in batches:
        indices, ranks, left, values, right = batch
        energy = operand.energy[indices]
        if operand.dtype != np.float64:
            _refine_first_triplet(operand, batch)
        if operand.is_transposed:
            left, right = right, left
        signs = compute_signs(right)[..., np.newaxis]
        left *= signs
        right *= signs
        fractions = values**2 / np.where(energy, energy, 1)[:, np.newaxis]
        fractions[energy == 0, 0] = 1
        values = unscale_values(values, operand.exponent[indices, np.newaxis])
        solutions = list(zip(map(SVD, left.mT, values, right, strict=True), fractions, strict=True))
        for i in np.flatnonzero(ranks < values.shape[1]):
            retained = np.s_[i, : ranks[i]]
            solutions[i] = SVD(left[retained].T, values[retained], right[retained]), fractions[retained]
        yield from zip(indices.tolist(), solutions, strict=True)


def _refine_first_triplet(operand: Operand, batch: TripletBatch) -> None:
    """Recompute σ₁ and u₁ of `batch` in float64 if their roundoff is significant in the discarded energy."""
    indices, _, left, values, right = batch
    tail_energy = operand.energy[indices] - np.vecdot(values, values)
    roundoff = FLOAT32_ROUNDOFF * operand.stored_energy[indices]
    if len(rows := np.flatnonzero((tail_energy < TAIL_MARGIN * roundoff) & (values[:, 0] > 0))):
        precise_operand = operand.to_float64(indices[rows])
        products = precise_operand.matmat(right[rows, :1])[:, 0]
        products *= np.ldexp(1.0, precise_operand.exponent - operand.exponent[indices[rows]])[:, np.newaxis]
        norms: Float64Array = np.linalg.vector_norm(products, axis=1)
        values[rows, 0] = np.maximum(norms, values[rows, 1:].max(axis=1, initial=0))
        left[rows, 0] = products / values[rows, :1]
