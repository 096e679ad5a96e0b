"""The first block of the Krylov space of a small matrix: seeded noise times a Chebyshev polynomial of AᵀA.

One Lanczos step then meets the tolerance for most images, so the eigenproblem is little larger than the rank.

Rutishauser (1970), "Simultaneous iteration method for symmetric matrices", Numerische Mathematik 16.
"""

import math

import numpy as np

from imgsvd.linalg.factors import TINY, invert_cholesky_factor
from imgsvd.utils.arrays import Float64Array, FloatArray

# The degrees between orthonormalizations. With higher ones, roundoff along σ₁ dominates every row.
FILTER_DEGREES = (2, 3)
# This fraction of its diagonal keeps the Gram matrix of linearly dependent rows positive definite.
DIAGONAL_SHIFT = 1e-13


def compute_start_block(matrices: FloatArray, block_size: int) -> Float64Array:
    """Return rows (f, block_size, n) near the leading right singular subspaces of `matrices` (f, m, n).

    Each filter damps the eigenvalues of AᵀA from 0 to the smallest Rayleigh quotient of the rows.
    """
    gram: Float64Array = np.asarray(matrices.mT @ matrices, np.float64)
    rows: Float64Array = np.random.default_rng(0).standard_normal((block_size, gram.shape[1])) @ gram
    for degree in FILTER_DEGREES:
        row_gram: Float64Array = rows @ rows.mT
        diagonal = row_gram.reshape(len(gram), -1)[:, :: block_size + 1]
        diagonal += DIAGONAL_SHIFT * diagonal + TINY
        rows = invert_cholesky_factor(row_gram) @ rows
        product: Float64Array = rows @ gram
        cutoff: Float64Array = np.vecdot(rows, product).min(axis=1).reshape(-1, 1, 1)
        for index in range(degree):  # one factor for each root of the polynomial
            product = rows @ gram if index else product
            rows *= -(math.sin(math.pi * (index + 0.5) / (2 * degree)) ** 2) * cutoff
            rows += product
    return rows
