"""Variance inflation: a covariance structure forces variances far above the sample variances.

If some covariance factors are shared and others vary, a small variance in one direction forces
large variances elsewhere. Under a shared shape (VEI, VEE, VEV), it reduces that direction in the
shape, and the volumes of the other components grow to compensate. Under a shared volume
(EVI, EVE, EVV), the other variances of the same component grow. The likelihood of a point mass is
then unbounded, even if the estimate never becomes singular.
"""

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.em.degeneracy import NEAR_SINGULAR_VARIANCE_RATIO, Regularizer
from mixtura.em.limits import SMALL_COMPONENT_FACTOR
from mixtura.em.m_step import EMPTY_COUNT, MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.model.layouts import get_diagonals
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics

# A variance is inflated above these multiples of the component's sample variance.
MAX_RATIO_ABOVE_RANGE = 2.0  # if it also exceeds (range / 2)², the bound for any rows
MAX_RATIO_WITH_COLLAPSE = 4.0  # if it also exceeds the column's variance, and a component collapsed
# Pseudo-observations per row of a component.
MIN_SHRINKAGE_PER_ROW = 2.0**-8
MAX_SHRINKAGE_PER_ROW = 2.0**8


def can_inflate(problem: Problem) -> bool:
    """Return whether `problem` has both shared and varying factors, and allows regularization."""
    spec = problem.spec
    if spec.structure.is_tied or spec.structure.is_separable or problem.dataset.shape[1] == 1:
        return False
    if spec.has_fixed_shared_factors or spec.shrinkage:
        return False
    return spec.auto_regularize


def get_neutral_shrinkage(problem: Problem) -> float:
    """Return the largest pseudo-count at which the rows of `problem` determine the shared factors.

    Shrinkage of a component with too few rows is at most this value. Shrinkage that corrects
    variance inflation always exceeds it.
    """
    return problem.limits.duplication_factor * problem.limits.min_covariance_rows


def is_inflation_regularized(problem: Problem, regularizer: Regularizer) -> bool:
    """Return whether `regularizer` has shrinkage from `increase_shrinkage`."""
    shrinkage_counts = regularizer.required_shrinkage_counts
    if not can_inflate(problem) or problem.limits.has_too_few_rows(len(shrinkage_counts)):
        return False
    return bool(shrinkage_counts.max() > get_neutral_shrinkage(problem))


def _compute_range_bound(problem: Problem, means: FloatArray) -> FloatArray:
    """Return (range / 2)², Popoviciu's bound on the variance, for each column of `problem`.

    The range is extended to include `means`, because the row sample may omit the extremes.
    """
    columns = problem.column_statistics.sorted_columns
    minima = np.fmin([column[0] for column in columns], means.min(0))
    maxima = np.fmax([column[-1] for column in columns], means.max(0))
    bound: FloatArray = np.square(maxima - minima) / 4
    return bound


def _compute_unshared_variances(
    problem: Problem,
    regularizer: Regularizer,
    counts: FloatArray,
    row_variances: FloatArray,
    means: FloatArray,
) -> FloatArray:
    """Return the (k, d) variance estimates that would result if no factor were shared.

    They combine `row_variances` and `counts` with `regularizer` and any prior of `problem`.
    """
    pseudo_counts = regularizer.shrinkage_counts[:, None]
    scatter = counts * (row_variances + regularizer.diagonal_loading)
    scatter += pseudo_counts * regularizer.shrinkage_target
    if problem.spec.is_variational:
        prior = problem.spec.prior
        mean_scatter = prior.mean_precision * np.square(means - prior.mean)
        scatter += (get_diagonals(prior.scatter) + mean_scatter) / prior.sample_expansion
        pseudo_counts = pseudo_counts + prior.degrees_of_freedom / prior.sample_expansion
    variances: FloatArray = scatter / (counts + pseudo_counts)
    return variances


def _has_collapsed_component(
    problem: Problem, counts: FloatArray, row_variances: FloatArray
) -> bool:
    """Return whether a component with a significant count has near-zero `row_variances`."""
    limits = problem.limits
    pooled_variances = (counts * row_variances).sum(0) / counts.sum()
    thresholds = np.maximum(limits.min_variances, NEAR_SINGULAR_VARIANCE_RATIO * pooled_variances)
    min_count = SMALL_COMPONENT_FACTOR * limits.min_covariance_rows * limits.duplication_factor
    return bool(((row_variances < thresholds) & (counts >= min_count)).any())


def is_inflated(
    problem: Problem, regularizer: Regularizer, statistics: Statistics, model: FactorizedParameters
) -> bool:
    """Return whether `model` has an inflated variance that more shrinkage can reduce."""
    if not can_inflate(problem):
        return False
    variances = get_diagonals(model.covariances)
    is_candidate = variances > problem.column_statistics.variances
    if not np.count_nonzero(is_candidate):
        return False
    counts = np.maximum(statistics.counts, EMPTY_COUNT)[:, None]
    row_variances = get_diagonals(statistics.scatter) / counts
    if problem.dataset.missing_per_row:  # The scatter of missing values is the model's variance.
        row_variances = np.minimum(row_variances, _compute_range_bound(problem, model.means))
    is_candidate &= variances > MAX_RATIO_ABOVE_RANGE * row_variances
    is_candidate &= counts >= MIN_ACTIVE_COUNT
    if not np.count_nonzero(is_candidate) or problem.limits.has_too_few_rows(len(counts)):
        return False
    if regularizer.shrinkage_counts.sum() >= MAX_SHRINKAGE_PER_ROW * counts.sum():
        return False

    mean_squared_errors = row_variances + np.square(statistics.means - model.means)
    unshared_variances = _compute_unshared_variances(
        problem, regularizer, counts, mean_squared_errors, model.means
    )
    exceeds_variance_ratio = is_candidate & (
        variances > MAX_RATIO_WITH_COLLAPSE * unshared_variances
    )
    if exceeds_variance_ratio.any() and (
        is_inflation_regularized(problem, regularizer)
        or _has_collapsed_component(problem, counts, row_variances)
    ):
        return True
    is_candidate &= variances > MAX_RATIO_ABOVE_RANGE * unshared_variances
    return bool((is_candidate & (variances > _compute_range_bound(problem, model.means))).any())


def increase_shrinkage(problem: Problem, regularizer: Regularizer, counts: FloatArray) -> None:
    """Raise the shrinkage pseudo-counts of all components in `regularizer`, in place.

    Repeated calls at least double the pseudo-count per row. Pseudo-counts are proportional to
    `counts`, so that the shrinkage target does not dominate small components.
    """
    shrinkage_counts = regularizer.shrinkage_counts
    ratio = max(MIN_SHRINKAGE_PER_ROW, 2 * get_neutral_shrinkage(problem) / counts.max())
    if is_inflation_regularized(problem, regularizer):
        ratio = max(ratio, 2 * shrinkage_counts.sum() / counts.sum())
    shrinkage_counts[:] = np.maximum(shrinkage_counts, ratio * counts)
    regularizer.routine_mask[:] = False
