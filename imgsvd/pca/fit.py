"""Principal component analysis: the truncated SVD of a centered table whose rows are observations."""

from dataclasses import replace

import numpy as np

from imgsvd.linalg.completion import fit_low_rank
from imgsvd.linalg.preprocessing import compute_column_means
from imgsvd.linalg.ranks import RankRule
from imgsvd.linalg.svd import solve_matrix
from imgsvd.linalg.tolerance import Solver
from imgsvd.pca.model import PCAModel
from imgsvd.pca.moments import (
    MIN_SUBTRACTED_FRACTION,
    ColumnMoments,
    measure_small_residual,
    standardize_table,
    validate_magnitude,
)
from imgsvd.pca.table import ObservationTable, find_missing_entries
from imgsvd.utils.arrays import BoolArray, Float64Array
from imgsvd.utils.errors import ImgsvdError


def fit_table(
    table: ObservationTable, rule: RankRule, *, standardize: bool = False, solver: Solver = "auto"
) -> PCAModel:
    """Return the PCA model of `table` (n, p), from `convert_to_table`, at the rank that `rule` selects."""
    missing = find_missing_entries(table)
    if missing is not None and (missing.all(axis=0).any() or missing.all(axis=1).any()):
        rows, columns = ~np.all(missing, axis=1), ~np.all(missing, axis=0)
        validate_observation_count(int(rows.sum()))
        model = fit_table(table[np.ix_(rows, columns)], rule, standardize=standardize, solver=solver)
        return _insert_constant_columns(model, columns)
    validate_magnitude(table, per_column=standardize)
    row_count, column_count = table.shape
    moments = ColumnMoments.from_table(table) if standardize else None
    scale = moments.compute_scale(table.dtype) if moments else np.ones(column_count)
    if missing is not None:
        matrix = table / scale if moments else table
        fit = fit_low_rank(matrix, rule, missing, center=True, predict=True, solver=solver)
        mean, svd, energy_fractions = fit.means * scale, fit.svd, fit.energy_fractions
        is_small = 1 - energy_fractions.sum() < MIN_SUBTRACTED_FRACTION
        residual = is_small * fit.noise**2 * (column_count - len(svd.s)) * max(row_count - 1 - len(svd.s), 0)
    else:
        mean = moments.mean if moments else compute_column_means(table)
        matrix, means = standardize_table(table, mean, scale) if moments else (table, mean)
        svd, energy_fractions = solve_matrix(matrix, rule, solver, means)
        residual = measure_small_residual(table, mean, scale, svd.vt, 1 - energy_fractions.sum())
    if rule.rank is None:  # `update` cannot apply "auto", since the model does not retain the noise spectrum
        rule = RankRule(rank=len(svd.s)) if rule.is_auto else RankRule(energy=rule.min_energy)
    return PCAModel(
        mean=mean,
        scale=scale,
        components=svd.vt,
        singular_values=svd.s,
        total_variance=float(svd.s[0] ** 2 / energy_fractions[0] / (row_count - 1)),
        measured_residual_variance=residual / (row_count - 1),
        count=row_count,
        shape=(column_count,),
        rule=rule,
        solver=solver,
        column_variance=moments.variance if moments else None,
    )


def validate_observation_count(count: int) -> None:
    """Raise if `count`, the number of observations with a known entry, is too small."""
    if count < 2:
        raise ImgsvdError(
            f"data must have at least 2 observations that are not entirely missing, got {count}"
        )


def _insert_constant_columns(model: PCAModel, is_fitted: BoolArray) -> PCAModel:
    """Return `model` with a constant column, at the mean of the others, where `is_fitted` (p,) is false."""

    def expand_columns(values: Float64Array, fill_value: float) -> Float64Array:
        expanded = np.full((*values.shape[:-1], len(is_fitted)), fill_value, np.float64)
        expanded[..., is_fitted] = values
        return expanded

    return replace(
        model,
        mean=expand_columns(model.mean, model.mean.mean()),
        scale=expand_columns(model.scale, 1),
        components=expand_columns(model.components, 0),
        shape=is_fitted.shape,
        column_variance=None if model.column_variance is None else expand_columns(model.column_variance, 0),
    )
