"""The `Operand` of a SciPy sparse matrix, whose column means are subtracted implicitly in each product."""

from typing import Any

import numpy as np
import scipy.sparse

from imgsvd.linalg.factors import compute_lapack_singular_values
from imgsvd.linalg.operand import Operand
from imgsvd.linalg.products import split_rows_for_threads, sum_in_place
from imgsvd.utils.arrays import Float64Array, FloatArray, IntArray, compute_scale_exponent
from imgsvd.utils.blocks import PRODUCT_SAMPLES, iter_row_blocks
from imgsvd.utils.errors import ImgsvdError
from imgsvd.utils.threads import map_threaded

# All singular values need a dense triangular factor of the shorter side, which at this size takes 200 MB.
MAX_SPECTRUM_SIDE = 5000


def to_canonical_csr(matrix: Any) -> Any:
    """Return `matrix` as a CSR array without duplicate entries. `matrix` is not modified."""
    csr = scipy.sparse.csr_array(matrix)
    if not csr.has_canonical_format:
        csr = csr.copy()
        csr.sum_duplicates()
    return csr


def compute_sparse_squares(matrix: Any, means: Float64Array | None) -> Float64Array:
    """Return all σ²/σ₁² of `matrix - means`, from a QR factorization that is updated block by block."""
    if (side := min(matrix.shape)) > MAX_SPECTRUM_SIDE:
        raise ImgsvdError(
            f"rank='auto' and relative_error below 0.001 need all singular values, and the sparse matrix has "
            f"more than {MAX_SPECTRUM_SIDE}; give an integer rank or a larger relative_error"
        )
    offsets, factor = np.broadcast_to(0.0 if means is None else means, matrix.shape), np.empty((0, side))
    tall, offsets = (matrix.tocsr(), offsets) if matrix.shape[1] == side else (matrix.T.tocsr(), offsets.T)
    for rows in iter_row_blocks(tall.shape, max(PRODUCT_SAMPLES, side**2)):
        factor = np.linalg.qr(np.vstack([factor, tall[rows].toarray() - offsets[rows]]), mode="r")
    values = compute_lapack_singular_values(factor)
    return np.square(values / (values[0] or 1))


class SparseOperand(Operand):
    """An operand whose stack is the one sparse `matrix`."""

    def __init__(self, matrix: Any, means: Float64Array | None, dtype: type[np.floating[Any]]) -> None:
        super().__init__([matrix], means, dtype)
        csr = to_canonical_csr(matrix)
        self.exponent[0] = exponent = compute_scale_exponent(csr.data)
        values = np.ldexp(csr.data, -exponent, dtype=np.float64)
        means = np.zeros(csr.shape[1]) if means is None else np.ldexp(means, -exponent)
        centered = values - means[csr.indices]
        zero_counts = csr.shape[0] - np.bincount(csr.indices, minlength=csr.shape[1])
        self.energy = np.array([centered @ centered + zero_counts @ means**2])
        self.stored_energy = np.array([values @ values])
        csr = scipy.sparse.csr_array((values.astype(dtype), csr.indices, csr.indptr), csr.shape)
        self._blocks = [(rows, csr[rows]) for rows in split_rows_for_threads(csr.shape[0], csr.nnz)]
        self._means = means.astype(dtype)

    def multiply(self, rows: FloatArray) -> FloatArray:
        columns = np.ascontiguousarray(rows[0].T)
        product: FloatArray = np.concatenate(map_threaded(lambda block: block[1] @ columns, self._blocks))
        product -= self._means @ columns
        return product.T[np.newaxis]

    def multiply_transposed(self, rows: FloatArray) -> FloatArray:
        terms = map_threaded(lambda block: block[1].T @ rows[0, :, block[0]].T, self._blocks)
        product: FloatArray = sum_in_place(terms)
        product -= np.outer(self._means, rows[0].sum(axis=1))
        return product.T[np.newaxis]

    def to_float64(self, indices: IntArray) -> SparseOperand:
        return SparseOperand(self.stack[0], self.means, np.float64)
