import numpy as np
import pytest

from imgsvd.linalg.factors import invert_cholesky_factor


@pytest.mark.parametrize("count", [1, 40])
def test_invert_cholesky_factor_matches_lapack(rng, count):
    rows = rng.standard_normal((count, 6, 9))
    gram = rows @ rows.mT
    expected = np.linalg.inv(np.linalg.cholesky(gram))
    np.testing.assert_allclose(invert_cholesky_factor(gram), expected, atol=1e-12)
