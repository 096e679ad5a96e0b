import numpy as np
import pandas as pd
import pytest

from imgsvd import PCA, ImgsvdError, fit_pca, outlier_scores


@pytest.fixture
def housing_table():
    columns = {
        "rooms": pd.array([1, 2, None, 4, 5], "Int64"),
        "area": [30.0, 50, 70, 90, 110],
        "garden": pd.array([False, None, True, True, True], "boolean"),
        "lift": [True, False, False, False, True],
    }
    return pd.DataFrame(columns, index=list("abcde"))


def test_fit_pca_converts_nullable_and_boolean_columns(housing_table):
    rows = [[1, 30, 0, 1], [2, 50, None, 0], [None, 70, 1, 0], [4, 90, 1, 0], [5, 110, 1, 1]]
    assert np.array_equal(
        fit_pca(housing_table, rank=2).transform(housing_table), fit_pca(rows, rank=2).transform(rows)
    )
    np.testing.assert_allclose(outlier_scores(housing_table), outlier_scores(rows), atol=1e-6)


def test_fill_preserves_labels_of_data_frame_and_series(housing_table):
    model = fit_pca(housing_table, rank=1)
    filled = model.fill(housing_table)
    assert (list(filled), list(filled.index)) == (list(housing_table), list("abcde"))
    assert filled.loc["c", "rooms"] == pytest.approx(3, abs=0.1)
    pd.testing.assert_series_equal(model.fill(housing_table.loc["c"]), filled.loc["c"])


@pytest.mark.parametrize("method", ["transform", "fill", "update"])
def test_model_retains_and_validates_column_names_after_update_and_load(housing_table, tmp_path, method):
    fit_pca(housing_table, rank=1).update(housing_table).save(tmp_path / "model.npz")
    model = PCA.load(tmp_path / "model.npz")
    assert model.columns == ("rooms", "area", "garden", "lift")
    with pytest.raises(ImgsvdError, match="column 0 is 'area', but was 'rooms'"):
        getattr(model, method)(housing_table[["area", "rooms", "garden", "lift"]])


@pytest.mark.parametrize(
    "values", [list("12345"), pd.date_range("2020", periods=5), pd.Categorical(range(5))]
)
def test_fit_pca_names_non_numeric_column_in_error(housing_table, values):
    with pytest.raises(ImgsvdError, match="'other'"):
        fit_pca(housing_table.assign(other=values), rank=1)
