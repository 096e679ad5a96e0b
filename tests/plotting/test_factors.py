import numpy as np
import pytest

from imgsvd import ImgsvdError, plot_factors

pytestmark = pytest.mark.filterwarnings("error")


def test_plot_factors_prints_values_whose_product_is_the_approximation():
    matrix = np.array([[1, 2, 0], [3, 4, -1], [5, 7, 2], [1, 1, 1]])
    figure = plot_factors(matrix, rank=2)
    original, u, sigma, vt, product = (
        np.reshape([float(text.get_text().replace("−", "-")) for text in ax.texts], ax.images[0].get_shape())
        for ax in figure.axes
    )
    np.testing.assert_array_equal(original, matrix)
    np.testing.assert_allclose(sigma, np.diag(np.linalg.svd(matrix)[1][:2]), rtol=1e-3)
    np.testing.assert_allclose(u @ sigma @ vt, product, atol=0.01)
    assert figure.axes[-1].get_title() == "= A₂"


@pytest.mark.parametrize("shape", [(1, 1), (60, 2), (30, 40)])
def test_plot_factors_renders_any_shape_and_clamps_rank(shape):
    figure = plot_factors(np.zeros(shape), rank=99)
    figure.draw_without_rendering()
    assert figure.axes[2].get_xlabel() == f"{min(shape)} × {min(shape)}"
    assert bool(figure.axes[0].texts) == (shape == (1, 1))


def test_plot_factors_rejects_color_image(thumbnail):
    with pytest.raises(ImgsvdError, match="select one channel"):
        plot_factors(thumbnail, rank=2)
