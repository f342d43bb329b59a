"""Detection and removal of dependent columns: constant columns and collinear columns.

Dependent columns are dropped before the fit, so that they affect neither the clusters nor the
ranking of models. They are restored in the fitted mixture with a small variance floor.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.data.dataset import Dataset
from mixtura.em.collinearity import center_rows, find_collinear_columns
from mixtura.em.column_statistics import (
    ColumnStatistics,
    compute_column_statistics,
    sample_statistics_rows,
)
from mixtura.em.regularization import VARIANCE_FLOOR_RATIO
from mixtura.model.factors import join_factors, split_factors
from mixtura.model.layouts import get_diagonals, get_layout, has_factor_layout, to_full_matrices
from mixtura.model.parameters import Parameters

# A column may be collinear if its relative residual variance on earlier columns is below this.
COLLINEARITY_THRESHOLD = 1e-9
# Such a column is dropped if no residual exceeds this fraction of its robust standard deviation.
MAX_RELATIVE_RESIDUAL = 1e-4
# A standardized slope is zero if it is below this, or below this multiple of the machine epsilon.
MIN_STANDARDIZED_SLOPE = 1e-9
MIN_SLOPE_EPSILONS = 100
ROUNDING_EPSILONS = 8  # The rounding error of a linear combination, in machine epsilons.
# The smallest variance floor, relative to the explained variance, that is not lost to rounding.
MIN_RELATIVE_FLOOR = 1e-12
PRECHECK_EXTRA_ROWS = 64  # The full-rank precheck uses about this many rows plus 2d.
FLOPS_PER_VALUE = 20  # The cost per value of the pass that computes residuals.


@dataclass(frozen=True)
class ColumnReduction:
    """The dropped columns of a dataset, as a linear function of the kept columns.

    Every row x satisfies x[dropped] = origin[dropped] + slopes (x[kept] − origin[kept]).
    """

    kept_columns: IntArray
    dropped_columns: IntArray
    origin: FloatArray  # (d,)
    slopes: FloatArray  # (dropped, kept) Zero for a constant column.
    variance_floors: FloatArray  # (dropped,) The conditional variance assigned to each column.

    @property
    def padded_variance_floors(self) -> FloatArray:
        """The (d,) `variance_floors`, with zero for the kept columns."""
        floors = np.zeros(len(self.origin))
        floors[self.dropped_columns] = self.variance_floors
        return floors

    def restore_noise_box(self, noise_box: FloatArray) -> FloatArray:
        """Return `noise_box` extended to the dropped columns, which must be constant."""
        if not noise_box.size:
            return noise_box
        restored_box = np.empty((2, len(self.origin)))
        restored_box[:, self.kept_columns] = noise_box
        restored_box[:, self.dropped_columns] = compute_constant_column_bounds(
            self.origin[self.dropped_columns], self.variance_floors
        )
        return restored_box

    def restore_parameters(self, parameters: Parameters) -> Parameters:
        """Return `parameters`, which cover only the kept columns, extended to all d columns."""
        means = np.empty((len(parameters.means), len(self.origin)))
        means[:, self.kept_columns] = parameters.means
        offsets = (parameters.means - self.origin[self.kept_columns]) @ self.slopes.T
        means[:, self.dropped_columns] = self.origin[self.dropped_columns] + offsets
        if has_factor_layout(parameters.covariances) and not self.slopes.any():
            variances, factors = split_factors(parameters.covariances)
            covariances = join_factors(
                self._insert_columns(variances, self.variance_floors),
                self._insert_columns(factors, 0.0),
            )
        elif get_layout(parameters.covariances).is_diagonal and not self.slopes.any():
            covariances = self._insert_columns(parameters.covariances, self.variance_floors)
        else:
            covariances = self._restore_full_covariances(to_full_matrices(parameters.covariances))
        return parameters._replace(means=means, covariances=covariances)

    def _insert_columns(self, values: FloatArray, fill_values: FloatArray | float) -> FloatArray:
        """Return the (..., kept) `values` with `fill_values` in the dropped columns."""
        restored = np.empty((*values.shape[:-1], len(self.origin)))
        restored[..., self.kept_columns] = values
        restored[..., self.dropped_columns] = fill_values
        return restored

    def _restore_full_covariances(self, covariances: FloatArray) -> FloatArray:
        """Return the (k, d, d) covariances over all columns, from the kept columns' `covariances`.

        Each Σ becomes A Σ Aᵀ plus the variance floors, where x = A x[kept] + b.
        """
        kept, dropped = self.kept_columns, self.dropped_columns
        cross_covariances = self.slopes @ covariances
        explained = cross_covariances @ self.slopes.T
        restored = np.empty((len(covariances), len(self.origin), len(self.origin)))
        restored[:, kept[:, None], kept] = covariances
        restored[:, dropped[:, None], kept] = cross_covariances
        restored[:, kept[:, None], dropped] = cross_covariances.mT
        restored[:, dropped[:, None], dropped] = explained / 2 + explained.mT / 2
        # This exceeds `variance_floors` only if a component's variance far exceeds the data's.
        min_floors = MIN_RELATIVE_FLOOR * get_diagonals(covariances) @ np.square(self.slopes).T
        floors = np.maximum(self.variance_floors, min_floors)
        restored[:, self.dropped_columns, self.dropped_columns] += floors
        return restored


def compute_constant_column_bounds(values: FloatArray, variances: FloatArray) -> FloatArray:
    """Return the (2, m) bounds of the noise box in m columns with the constant `values`.

    The uniform density then equals the peak of a Gaussian with `variances`, so these columns favor
    neither the noise nor the components.
    """
    half_widths = np.maximum(np.sqrt(np.pi / 2 * variances), np.spacing(np.abs(values)))
    return np.array([values - half_widths, values + half_widths])


# Estimation of linear dependencies from a sample


class _LinearDependencies(NamedTuple):
    """Estimated relations x[columns] = origin[columns] + slopes (x − origin) for m columns."""

    columns: IntArray  # (m,)
    origin: FloatArray  # (d,)
    slopes: FloatArray  # (m, d)


def _is_subsample_full_rank(rows: FloatArray) -> bool:
    """Return whether a small subsample of `rows` has full rank, so that no column is collinear.

    This precheck is sufficient for most inputs. The Gram matrix of all `rows` would start BLAS
    threads, which then busy-wait.
    """
    n, d = rows.shape
    if n <= d:
        return False
    stride = max(n // (2 * d + PRECHECK_EXTRA_ROWS), 1)
    centered = center_rows(rows[::stride])
    is_collinear, _ = find_collinear_columns(centered, math.sqrt(COLLINEARITY_THRESHOLD))
    return not np.count_nonzero(is_collinear)


def _regress_collinear_columns(
    rows: FloatArray, varying_columns: IntArray, epsilon: float
) -> tuple[IntArray, FloatArray]:
    """Return the m collinear columns among `varying_columns`, and their (m, d) regression slopes.

    The slopes are fitted to `rows` by least squares. `epsilon` is the input's machine epsilon.
    """
    centered = center_rows(rows.take(varying_columns, 1))
    is_collinear, stds = find_collinear_columns(centered, COLLINEARITY_THRESHOLD)
    slopes = np.zeros((np.count_nonzero(is_collinear), rows.shape[1]))
    if is_collinear.any():
        centered /= stds
        coefficients = np.linalg.lstsq(centered[:, ~is_collinear], centered[:, is_collinear])[0].T
        min_slope = max(MIN_STANDARDIZED_SLOPE, MIN_SLOPE_EPSILONS * epsilon)
        coefficients[np.abs(coefficients) < min_slope] = 0
        predictors = varying_columns[~is_collinear]
        slopes[:, predictors] = coefficients * stds[is_collinear, None] / stds[~is_collinear]
    return varying_columns[is_collinear], slopes


def _estimate_dependencies(
    rows: FloatArray,
    column_statistics: ColumnStatistics,
    is_constant: NDArray[np.bool_],
    epsilon: float,
    drop_collinear: bool,
    has_missing: bool,
) -> _LinearDependencies:
    """Return the linear dependencies among the columns of the sample `rows`.

    The columns marked in `is_constant` come first. Collinear columns follow if `drop_collinear`.
    """
    columns = np.flatnonzero(is_constant)
    origin = column_statistics.medians.copy()
    slopes = np.zeros((len(columns), rows.shape[1]))
    if not drop_collinear:
        return _LinearDependencies(columns, origin, slopes)

    complete_rows = rows[~np.isnan(rows[:, ~is_constant]).any(1)] if has_missing else rows
    varying_columns = np.flatnonzero(~is_constant & (complete_rows != complete_rows[:1]).any(0))
    distinct_row_count = min(
        column_statistics.distinct_row_count,
        len(complete_rows) / column_statistics.duplicates.median_multiplicity,
    )
    if 1 < len(varying_columns) < distinct_row_count - 1:  # Fewer rows always lie in a hyperplane.
        means = np.ascontiguousarray(complete_rows).mean(0, np.float64)
        origin[varying_columns] = means[varying_columns]
        collinear_columns, collinear_slopes = _regress_collinear_columns(
            complete_rows, varying_columns, epsilon
        )
        columns = np.r_[columns, collinear_columns]
        slopes = np.r_[slopes, collinear_slopes]
    return _LinearDependencies(columns, origin, slopes)


# Verification on all rows


class _MaxResiduals(NamedTuple):
    residuals: FloatArray  # (m,) Each largest absolute residual, minus its rounding error.
    rows: FloatArray  # (m, d) The row with each of those residuals.


def _compute_block_residuals(
    relations: _LinearDependencies,
    epsilon: float,
    undefined_residual: float,
    block: DataBlock,
    _: slice,
) -> _MaxResiduals:
    """Return the largest residuals of `relations` in `block`.

    An observed value with a missing predictor has the residual `undefined_residual`.
    """
    origin = relations.origin
    predictor_columns = np.flatnonzero(relations.slopes.any(0))
    slopes = relations.slopes[:, predictor_columns].T
    responses = block.rows[:, relations.columns].astype(np.float64)
    predictors = block.rows[:, predictor_columns].astype(np.float64)
    is_missing = np.isnan(predictors)
    predictors[is_missing] = 0
    predicted_offsets = (predictors - origin[predictor_columns]) @ slopes
    residuals = np.abs(responses - origin[relations.columns] - predicted_offsets)
    residuals -= ROUNDING_EPSILONS * epsilon * (np.abs(predictors) @ np.abs(slopes))
    if block.missing_per_row:
        residuals[is_missing @ (slopes != 0)] = undefined_residual
        residuals[np.isnan(responses)] = -np.inf
    return _MaxResiduals(residuals=residuals.max(0), rows=block.rows[residuals.argmax(0)])


def _merge_residuals(first: _MaxResiduals, second: _MaxResiduals) -> _MaxResiduals:
    is_second_larger = second.residuals > first.residuals
    return _MaxResiduals(
        residuals=np.maximum(first.residuals, second.residuals),
        rows=np.where(is_second_larger[:, None], second.rows, first.rows),
    )


def _compute_max_residuals(
    dataset: Dataset, relations: _LinearDependencies, epsilon: float, has_noise: bool
) -> _MaxResiduals:
    """Return the largest residuals of `relations` over all rows of `dataset`."""
    # A value whose predictor is missing is informative, so its column is kept. With a noise
    # component, the column is still reported as collinear: the other rows lie in a hyperplane.
    undefined_residual = -np.inf if has_noise else np.inf
    column_count = len(relations.columns) + int(np.count_nonzero(relations.slopes.any(0)))
    return dataset.map_reduce(
        partial(_compute_block_residuals, relations, epsilon, undefined_residual),
        _merge_residuals,
        FLOPS_PER_VALUE * column_count,
    )


def _build_column_reduction(
    relations: _LinearDependencies,
    is_confirmed: NDArray[np.bool_],
    column_statistics: ColumnStatistics,
    epsilon: float,
) -> ColumnReduction:
    """Return the reduction that drops the columns of the `relations` marked in `is_confirmed`."""
    origin = relations.origin
    dropped_columns = relations.columns[is_confirmed]
    kept_columns = np.setdiff1d(np.arange(len(origin)), dropped_columns)
    slopes = relations.slopes[is_confirmed][:, kept_columns]
    stds = np.sqrt(column_statistics.variances[kept_columns])
    explained_variances = np.square(slopes * stds).sum(1)
    min_variance = column_statistics.robust_variances[kept_columns].min()
    reference_variances = np.where(explained_variances > 0, explained_variances, min_variance)
    rounding_errors = ROUNDING_EPSILONS * epsilon * np.abs(slopes) @ np.abs(origin[kept_columns])
    return ColumnReduction(
        kept_columns=kept_columns,
        dropped_columns=dropped_columns,
        origin=origin,
        slopes=slopes,
        variance_floors=VARIANCE_FLOOR_RATIO * reference_variances + np.square(rounding_errors),
    )


def drop_dependent_columns(
    dataset: Dataset, epsilon: float, drop_collinear: bool, has_noise: bool
) -> tuple[Dataset, ColumnStatistics, ColumnReduction | None]:
    """Return `dataset` without dependent columns, its column statistics, and the reduction.

    Linear dependencies are estimated from a sample, and then verified on all rows. The reduction is
    None if no column is dropped.

    Args:
        dataset: The rows, with all input columns.
        epsilon: The machine epsilon of the input's dtype.
        drop_collinear: Whether to drop collinear columns in addition to constant columns.
        has_noise: Whether the model has a noise component.
    """
    rows = sample_statistics_rows(dataset)
    n, d = rows.shape
    column_statistics = compute_column_statistics(rows, epsilon, dataset.pool)
    constant_flags = [column[0] == column[-1] for column in column_statistics.sorted_columns]
    has_missing = dataset.missing_per_row > 0
    if not any(constant_flags) and (
        not drop_collinear or d == 1 or (not has_missing and _is_subsample_full_rank(rows))
    ):
        return dataset, column_statistics, None

    is_constant = np.array(constant_flags)
    relations = _estimate_dependencies(
        rows, column_statistics, is_constant, epsilon, drop_collinear, has_missing
    )
    if not len(relations.columns):
        return dataset, column_statistics, None

    max_residuals = _compute_max_residuals(dataset, relations, epsilon, has_noise)
    stds = np.sqrt(column_statistics.robust_variances)
    tolerances = np.where(is_constant, 0, MAX_RELATIVE_RESIDUAL * stds)
    is_confirmed = max_residuals.residuals <= tolerances[relations.columns]
    if not is_confirmed.all() and n < dataset.expanded_row_count:
        # A column may vary only outside the sample, so add the rows that violate a relation.
        rows = np.r_[rows, max_residuals.rows[~is_confirmed]]
        column_statistics = compute_column_statistics(rows, epsilon, dataset.pool)
    if np.count_nonzero(is_confirmed) == d:
        is_confirmed[0] = False  # At least one column must be fitted.
    if not is_confirmed.any():
        return dataset, column_statistics, None

    reduction = _build_column_reduction(relations, is_confirmed, column_statistics, epsilon)
    return (
        replace(dataset, column_indices=reduction.kept_columns),
        column_statistics.select_columns(reduction.kept_columns),
        reduction,
    )
