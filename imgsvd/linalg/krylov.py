"""Block Krylov spaces of AᵀA: Lanczos steps with full reorthogonalization, and Rayleigh–Ritz extraction.

Blocks are orthonormalized as in Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa (2020), "Shifted
Cholesky QR for computing the QR factorization of ill-conditioned matrices", SIAM J. Sci. Comput. 42(1).
"""

from typing import NamedTuple

import numpy as np

from imgsvd.linalg.factors import TINY, compute_lapack_eigh, compute_lapack_svd, invert_cholesky_factor
from imgsvd.linalg.operand import FLOAT32_ROUNDOFF, Operand, select_rows
from imgsvd.utils.arrays import Array, BoolArray, Float64Array, FloatArray

# By the operand's itemsize: the factor by which Cholesky QR may amplify the roundoff of a projection.
MAX_GROWTH = {4: 20, 8: 2}
# The component that a projection removes carries the errors of the basis, which must shrink by this factor.
CONTRACTION = 0.5
# The first block is not projected, so its only roundoff is that of Cholesky QR itself, in float64.
MAX_FIRST_BLOCK_GROWTH = {4: 2000, 8: 2}
# If Cholesky QR breaks down, its shifted form adds this fraction of each squared row norm to the diagonal.
CHOLESKY_SHIFT = 1e-9
# By itemsize: the fraction that is always added, so that one singular matrix does not fail a whole batch.
MIN_CHOLESKY_SHIFT = {4: 1e-14, 8: 0}
# Linearly dependent rows are orthonormal after four passes.
MAX_PASSES = 12
# In float64, W itself is decomposed if W·Wᵀ has a higher condition number, which would lose the small values.
MAX_GRAM_CONDITION = 1e6


class RitzPairs(NamedTuple):
    """The Ritz pairs of f Krylov spaces of dimension k."""

    values: Float64Array  # θ = σ² (f, k), descending
    weights: Float64Array  # the coordinates of each right singular vector v in the basis, as rows (f, k, k)
    residuals: Float64Array  # ‖AᵀA·v − θ·v‖ (f, k)
    residual_floors: Float64Array  # the part due to quantization, which no further step removes (f, k)
    left: Float64Array | None  # the left singular vectors as rows (f, k, m), if W·Wᵀ is ill-conditioned
    roundoff: Float64Array  # the approximate rounding error of the small values (f,)


class KrylovSpace:
    """For each matrix A of `operand`, an orthonormal `basis` Q (size, n) and its `image` W = Q·Aᵀ (size, m).

    The first block spans `start`. By default that is Aᵀ times seeded noise, after one step of subspace
    iteration, which costs little more than the block that it saves and makes the eigenproblem smaller.
    Products that only determine search directions use `search_operand`: `operand` or its low-precision form.
    """

    def __init__(
        self, operand: Operand, search_operand: Operand, block_size: int, capacity: int, start: Array | None
    ) -> None:
        count, (m, n) = len(operand.energy), operand.shape
        self.operand, self.search_operand, self.block_size, self.size = operand, search_operand, block_size, 0
        self._basis = np.empty((count, capacity, n), operand.dtype)
        self._image = np.empty((count, capacity, m), operand.dtype)
        self._gram = np.empty((count, 0, 0))  # the lower triangle of W·Wᵀ, extended on demand
        self._epsilon = float(np.finfo(operand.dtype).eps)
        self._rng = np.random.default_rng(0)
        if start is None:
            noise = np.broadcast_to(self._draw_noise(block_size, m), (count, block_size, m))
            block = self._orthonormalize_rows(search_operand.rmatmat(noise), self.basis)
            _, start = search_operand.multiply_normal(block, search_operand)
        self._next_block = start  # later AᵀA times the newest block, minus its part in the two newest blocks

    @property
    def basis(self) -> FloatArray:
        return self._basis[:, : self.size]

    @property
    def image(self) -> FloatArray:
        return self._image[:, : self.size]

    def remove_other_matrices(self, mask: BoolArray) -> None:
        """Remove the matrices that are not in `mask` (f,), so that later steps skip them."""
        is_precise, self.operand = self.search_operand is self.operand, self.operand.select_matrices(mask)
        self.search_operand = self.operand if is_precise else self.operand.to_low_precision()
        self._basis, self._image = self._basis[mask], self._image[mask]
        self._gram, self._next_block = self._gram[mask], self._next_block[mask]

    def append_block(self) -> FloatArray:
        """Take one Lanczos step, and return the image of the new block."""
        block = self._orthonormalize_rows(self._next_block[:, : self.basis.shape[2] - self.size], self.basis)
        new_rows = np.s_[:, self.size : self.size + block.shape[1]]
        self.size += block.shape[1]
        if self.size > self._basis.shape[1]:
            self._basis, self._image = (np.concatenate([x, x], axis=1) for x in (self._basis, self._image))
        self._basis[new_rows] = block
        self._image[new_rows], normal_product = self.operand.multiply_normal(block, self.search_operand)
        self._next_block = _project_out(normal_product, self.basis[:, -2 * self.block_size :])
        return self._image[new_rows]

    def compute_ritz_pairs(self) -> RitzPairs:
        """Apply the Rayleigh–Ritz method to each space."""
        self._extend_gram()
        values, weights = compute_lapack_eigh(gram := self._gram)
        left = None
        roundoff = self._epsilon * gram.diagonal(0, 1, 2)[:, self.block_size :].max(axis=1, initial=0)
        if self.operand.dtype == np.float64 and (MAX_GRAM_CONDITION * values[:, -1] < values[:, 0]).any():
            rotation, singular_values, left = compute_lapack_svd(self.image)
            values, weights = singular_values**2, rotation.mT
        # Only the products of the newest block leave the space, so each residual is a combination of those.
        rows = _project_out(self._next_block, self.basis) if self.size > self.block_size else self._next_block
        remainder = rows.astype(np.float64)
        last_weights = weights[..., -remainder.shape[1] :]
        squared_residuals = np.abs(np.vecdot(last_weights @ (remainder @ remainder.mT), last_weights))
        floors = self._estimate_residual_floors(values, weights)
        return RitzPairs(values, weights, np.sqrt(squared_residuals + floors**2), floors, left, roundoff)

    def _estimate_residual_floors(self, values: Float64Array, weights: Float64Array) -> Float64Array:
        """Return the residuals due to quantizing W, which Aᵀ scales by the energy outside the space."""
        if self.search_operand is self.operand:
            return np.zeros(values.shape)
        variances = self.search_operand.compute_quantization_variances(self.image)[..., np.newaxis]
        energy = self.operand.energy
        outside_energy = np.maximum(energy - values.sum(axis=1), 0) + FLOAT32_ROUNDOFF * energy
        return np.asarray(np.sqrt((weights**2 @ variances)[..., 0] * outside_energy[:, np.newaxis]))

    def _extend_gram(self) -> None:
        if not self._gram.size:  # the first block contains σ₁, whose float32 roundoff would dominate the rest
            first_block = self.image[:, : self.block_size].astype(np.float64)
            self._gram = first_block @ first_block.mT
        if (old_size := self._gram.shape[1]) == self.size:
            return
        old, new = self.image[:, :old_size], self.image[:, old_size:]
        gram = np.zeros((len(old), self.size, self.size))
        gram[:, :old_size, :old_size] = self._gram
        gram[:, old_size:, :old_size], gram[:, old_size:, old_size:] = new @ old.mT, new @ new.mT
        self._gram = gram

    def _orthonormalize_rows(self, rows: FloatArray, basis: FloatArray, pass_count: int = 1) -> FloatArray:
        """Orthonormalize `rows` (f, b, n) against `basis` and each other, by projection and Cholesky QR.

        A pass that amplifies its roundoff is repeated after adding noise at the level of that roundoff. If A
        has no further direction, the noise supplies one.
        """
        max_squared_growth = (MAX_GROWTH if self.size else MAX_FIRST_BLOCK_GROWTH)[basis.itemsize] ** 2
        scales: Float64Array | float = TINY
        if self.size:
            coefficients: FloatArray = basis @ rows.mT
            rows = rows - coefficients.mT @ basis
            removed_energy = np.asarray(np.vecdot(coefficients, coefficients, axis=1, dtype=np.float64))
            scales += max_squared_growth / CONTRACTION**2 * removed_energy
        projected = rows.astype(np.float64, order="C", copy=False)
        gram: Float64Array = projected @ projected.mT
        diagonal = gram.reshape(len(gram), -1)[:, :: gram.shape[1] + 1]
        scales = scales + diagonal
        diagonal += MIN_CHOLESKY_SHIFT[basis.itemsize] * scales
        try:
            inverse = invert_cholesky_factor(gram)
        except np.linalg.LinAlgError:
            diagonal += CHOLESKY_SHIFT * scales
            inverse = invert_cholesky_factor(gram)
        rows = np.asarray(inverse @ projected, basis.dtype)
        squared_growth: Float64Array = np.matvec(inverse * inverse, scales)
        if squared_growth.max() < max_squared_growth:
            return rows
        if pass_count == MAX_PASSES:
            raise np.linalg.LinAlgError(f"cannot extend the Krylov space beyond dimension {self.size}")
        repeated = np.flatnonzero(~(squared_growth.max(axis=1) < max_squared_growth))
        noise = self._epsilon / rows.shape[2] ** 0.5 * self._draw_noise(*rows.shape[1:])
        noisy_rows, basis = rows[repeated] + noise, select_rows(basis, repeated)
        rows[repeated] = self._orthonormalize_rows(noisy_rows, basis, pass_count + 1)
        return rows

    def _draw_noise(self, count: int, length: int) -> FloatArray:
        return self._rng.random((count, length), self.operand.dtype) - 0.5


def _project_out(rows: FloatArray, basis: FloatArray) -> FloatArray:
    return np.asarray(rows - (basis @ rows.mT).mT @ basis)
