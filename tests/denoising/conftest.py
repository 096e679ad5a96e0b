import numpy as np
import pytest

from imgsvd import ImgsvdWarning


@pytest.fixture
def gray(photo):
    return photo[60:220, 120:320, 1]


@pytest.fixture
def expect_no_noise():
    """Return a context manager that asserts the warning of an input without distinguishable noise."""
    return lambda: pytest.warns(ImgsvdWarning, match="no noise could be distinguished")


@pytest.fixture
def rmse():
    return lambda a, b: np.sqrt(np.mean((np.asarray(a, float) - np.asarray(b)) ** 2))
