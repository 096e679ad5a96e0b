"""Singular triplets, their sign convention, and LAPACK wrappers that fall back to the slower driver."""

import logging
import math
from typing import NamedTuple

import numpy as np

from imgsvd.utils.arrays import Array, Float64Array, FloatArray, IntArray

# The sign of a sum below this many times √n may be changed by rounding.
SIGN_THRESHOLD = 1e-4
TINY = 1e-200  # replaces the squared norm of a zero row
# Forward substitution across a batch is faster than LAPACK with this many matrices for each of their rows.
MIN_MATRICES_PER_ROW = 4


class SVD(NamedTuple):
    """The factors u (..., m, r), s (..., r) descending and vt (..., r, n), in float64 or complex128."""

    u: Array
    s: Float64Array
    vt: Array

    def to_array(self) -> Array:
        """Return the product U·diag(s)·Vᴴ, of shape (..., m, n)."""
        return np.asarray((self.u * self.s[..., np.newaxis, :]) @ self.vt)


class TripletBatch(NamedTuple):
    """The singular triplets of f matrices of an operand. Only the first `ranks[i]` of matrix i are valid."""

    indices: IntArray  # (f,), into the operand's stack
    ranks: IntArray  # (f,)
    left: Float64Array  # (f, r, m)
    values: Float64Array  # (f, r)
    right: Float64Array  # (f, r, n)


def truncate_factors(svd: SVD, rank: int) -> SVD:
    """Return the first `rank` triplets of `svd`, as views."""
    return SVD(svd.u[:, :rank], svd.s[:rank], svd.vt[:rank])


def compute_signs(vt: Array) -> Array:
    """Return the sign that makes each row's sum positive, or its first large entry if the sum is near 0."""
    pivots = vt.sum(axis=-1)
    if (is_small := np.abs(pivots) < SIGN_THRESHOLD * math.sqrt(vt.shape[-1])).any():
        magnitudes: Float64Array = np.abs(rows := vt[is_small])
        is_large = magnitudes >= magnitudes.max(axis=1, keepdims=True) / 2
        pivots[is_small] = rows[np.arange(len(rows)), is_large.argmax(axis=1)]
    return np.asarray(np.where(pivots == 0, np.float64(1), np.sign(pivots).conj()))


def invert_cholesky_factor(gram: Float64Array) -> Float64Array:
    """Return L⁻¹ for each L·Lᵀ in `gram` (f, k, k), where L is lower triangular."""
    factor: Float64Array = np.linalg.cholesky(gram)
    if len(gram) < MIN_MATRICES_PER_ROW * gram.shape[1]:
        return np.asarray(np.linalg.inv(factor))
    factor = factor.transpose(1, 2, 0).copy()
    for i, row in enumerate(factor):  # in place: the earlier rows are already those of the inverse
        row[i] = 1 / row[i]
        row[:i] = np.einsum("jf,jkf->kf", row[:i] * -row[i], factor[:i, :i])
    return factor.transpose(2, 0, 1).copy()


def compute_lapack_svd(matrix: FloatArray) -> SVD:
    """Return the thin SVD of `matrix` (..., m, n), with the gesvd driver if gesdd does not converge."""
    try:
        return SVD(*np.linalg.svd(matrix, full_matrices=False))
    except np.linalg.LinAlgError:
        import scipy.linalg

        logging.getLogger(__name__).warning("gesdd failed on shape %s; retrying with gesvd", matrix.shape)
        return SVD(*scipy.linalg.svd(matrix, full_matrices=False, lapack_driver="gesvd"))


def compute_lapack_singular_values(matrix: Float64Array) -> Float64Array:
    try:
        return np.linalg.svd(matrix, compute_uv=False)
    except np.linalg.LinAlgError:
        return compute_lapack_svd(matrix).s


def compute_lapack_eigh(gram: FloatArray) -> tuple[Float64Array, Float64Array]:
    """Return the eigenvalues (descending, at least 0) and eigenvectors (rows) of `gram`'s lower triangle."""
    try:
        values, vectors = np.linalg.eigh(gram)
    except np.linalg.LinAlgError:
        import scipy.linalg

        values, vectors = scipy.linalg.eigh(gram, driver="ev")
    return np.maximum(values[..., ::-1], 0), vectors.mT[..., ::-1, :]


def compute_lapack_eigenvalues(gram: Float64Array) -> Float64Array:
    """Return the eigenvalues of `gram` (n, n), descending and at least 0."""
    try:
        return np.maximum(np.linalg.eigvalsh(gram)[::-1], 0)
    except np.linalg.LinAlgError:
        return compute_lapack_singular_values(gram)
