"""Recovery from a failed M-step: the choice of the regularizer and of its magnitude.

`degeneracy` defines the two regularizers. This module also reinitializes empty components and clips
diverged components.
"""

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.messages import InputError, Option
from mixtura.em.column_statistics import ColumnStatistics
from mixtura.em.degeneracy import Regularizer
from mixtura.em.inflation import get_neutral_shrinkage, increase_shrinkage
from mixtura.em.limits import EXTRA_COVARIANCE_ROWS
from mixtura.em.m_step import EMPTY_COUNT
from mixtura.em.problem import Problem
from mixtura.em.shrinkage import compute_leave_one_out_losses, list_candidate_counts
from mixtura.model.layouts import get_diagonals, get_matrix_layout
from mixtura.model.parameters import NO_CLASSES, FactorizedParameters
from mixtura.model.statistics import Statistics

VARIANCE_FLOOR_RATIO = 1e-6  # of a column's robust variance, for a variance that is otherwise zero
LOADING_GROWTH_FACTOR = 4  # applied whenever a loaded covariance is still degenerate
MAX_RANGE_MULTIPLE = 3  # of a column's range, for a standard deviation or the offset of a mean


class InsufficientPrecisionError(ArithmeticError):
    """A covariance became singular or overflowed in float32. The fit may succeed in float64."""


def increase_regularization(
    problem: Problem, regularizer: Regularizer, statistics: Statistics, model: FactorizedParameters
) -> None:
    """Increase the regularization in `regularizer`, after the M-step rejected `model`.

    `regularizer.degenerate_mask` marks the degenerate entries. A component that has collapsed onto
    one value of a column receives diagonal loading. A component that is singular because it has few
    distinct rows receives shrinkage.
    """
    counts = statistics.counts
    k = len(counts)
    limits = problem.limits
    is_float32 = bool(regularizer.epsilon > np.finfo(np.float64).eps)
    _handle_overflow(regularizer, statistics, model, is_float32)

    is_degenerate = regularizer.degenerate_mask
    variances = get_diagonals(model.covariances)
    rounding_variances = 4 * np.square(regularizer.epsilon * model.means)
    is_collapsed = variances <= np.maximum(regularizer.min_variances, rounding_variances)
    is_singular = is_degenerate & ~is_collapsed
    is_unshrunk = regularizer.shrinkage_counts == 0
    row_counts = np.full(k, counts.sum() - k + 1) if _uses_pooled_rows(problem, k) else counts
    min_rows = limits.min_covariance_rows * limits.duplication_factor
    is_small = row_counts < max(min_rows, regularizer.small_count_threshold)

    is_unconfirmed = regularizer.unconfirmed_mask & is_singular & (is_unshrunk & ~is_small)[:, None]
    if is_unconfirmed.any():
        is_confirmed = _has_enough_complete_rows(problem, model, row_counts, is_unconfirmed)
        if is_confirmed.any():
            regularizer.unconfirmed_mask[is_confirmed] = False
            return
        is_small |= is_unconfirmed.any(1)

    needs_shrinkage = (is_small & is_singular.any(1)) | (counts < regularizer.min_count)
    needs_shrinkage &= is_unshrunk & is_degenerate.any(1)
    if needs_shrinkage.any() and not problem.spec.is_variational:
        _add_shrinkage(problem, regularizer, statistics, needs_shrinkage)
    elif is_float32 and (is_degenerate & ~(variances < regularizer.min_variances)).any():
        raise InsufficientPrecisionError
    else:
        _add_diagonal_loading(problem, regularizer, model)


def _handle_overflow(
    regularizer: Regularizer, statistics: Statistics, model: FactorizedParameters, is_float32: bool
) -> None:
    """Raise an error if `statistics` overflowed, and replace diverged covariances in `model`."""
    with np.errstate(over="ignore"):
        loaded_scatter = statistics.scatter + regularizer.diagonal_loading[:, None]
        is_finite = np.isfinite(loaded_scatter).all() and np.isfinite(np.square(model.means)).all()
    has_diverged = not np.isfinite(model.covariances).all()
    if is_float32 and (has_diverged or not is_finite):
        raise InsufficientPrecisionError
    if not is_finite:
        raise InputError(
            Option("init"),
            " is so far from the data that squared distances overflow. Use initial means closer "
            "to the data.",
        )
    if has_diverged:  # An iterative M-step can diverge on a singular scatter.
        counts = np.maximum(statistics.counts, 1e-300)
        model.covariances[:] = statistics.scatter / counts[:, None, None]
        model.precision_cholesky[:] = 0


def _uses_pooled_rows(problem: Problem, k: int) -> bool:
    """Return whether the minimum row count of `problem` applies to all `k` components jointly."""
    return problem.structure.is_tied or problem.limits.has_too_few_rows(k)


def _has_enough_complete_rows(
    problem: Problem,
    model: FactorizedParameters,
    row_counts: FloatArray,
    is_unconfirmed: NDArray[np.bool_],
) -> NDArray[np.bool_]:
    """Return the (k, d) mask of the `is_unconfirmed` residuals that have enough complete rows.

    A row is complete for a near-singular residual of `model` if all the collinear columns are
    observed. The (k,) `row_counts` include incomplete rows.
    """
    is_confirmed = is_unconfirmed.copy()
    if model.layout.is_diagonal:
        return is_confirmed
    observed_mask = problem.column_statistics.observed_mask
    assert observed_mask is not None
    for j, a in zip(*np.nonzero(is_unconfirmed), strict=True):
        stds = np.sqrt(np.abs(model.covariances[j].diagonal()))
        loadings = np.abs(model.precision_cholesky[j, a]) * stds
        is_collinear_column = loadings > 1 if loadings.any() else np.arange(len(loadings)) <= a
        complete_fraction = observed_mask[:, is_collinear_column].all(1).mean()
        complete_rows = row_counts[j] * complete_fraction / problem.limits.duplication_factor
        min_rows = np.count_nonzero(is_collinear_column) + EXTRA_COVARIANCE_ROWS
        is_confirmed[j, a] = complete_rows >= 2 * min_rows
    return is_confirmed


# Shrinkage


def _choose_shrinkage_count(
    scatters: FloatArray, row_counts: FloatArray, target: FloatArray
) -> float:
    """Return the pseudo-count that minimizes the leave-one-out loss of shrinkage toward `target`.

    The loss is summed over the scatter matrices `scatters`, which have `row_counts` rows.
    """
    pseudo_counts = list_candidate_counts(row_counts.max())
    losses = np.zeros(len(pseudo_counts))
    layout = get_matrix_layout(scatters)
    for scatter, row_count in zip(scatters, row_counts, strict=True):
        blocks = layout.compute_block_eigenvalues(scatter, target)
        losses += compute_leave_one_out_losses(blocks, row_count, pseudo_counts, blocks.shape[1])
    return float(pseudo_counts[losses.argmin()])


def compute_shrinkage_target(
    problem: Problem, counts: FloatArray, scatter: FloatArray
) -> FloatArray:
    """Return Ψ, the (d,) pooled variances of components with `counts` and `scatter` matrices.

    They are bounded below by the variance floors of `problem`, and include its ridge. A spherical
    structure has their mean in every column.
    """
    pooled_variances = get_diagonals(scatter).sum(0) / max(counts.sum(), EMPTY_COUNT)
    floors = VARIANCE_FLOOR_RATIO * problem.column_statistics.robust_variances
    floors = np.maximum(problem.limits.min_variances, floors)
    target: FloatArray = np.maximum(pooled_variances + problem.spec.ridge, floors)
    return np.full(len(target), target.mean()) if problem.structure.is_spherical else target


def _set_shrinkage_target(
    problem: Problem, regularizer: Regularizer, statistics: Statistics
) -> None:
    """Set `regularizer.shrinkage_target` to the pooled variances of `statistics`.

    The target is unchanged if any component already has shrinkage.
    """
    if not regularizer.shrinkage_counts.any():
        target = compute_shrinkage_target(problem, statistics.counts, statistics.scatter)
        regularizer.shrinkage_target[:] = target


def count_pooled_rows(row_counts: FloatArray) -> float:
    """Return the size of one sample with the degrees of freedom of groups with `row_counts`."""
    return max(float(row_counts.sum()) - len(row_counts) + 1, 1.0)


def _choose_pooled_shrinkage(problem: Problem, statistics: Statistics, target: FloatArray) -> float:
    """Return the pseudo-count, in distinct rows, for the pooled scatter of `statistics`."""
    row_weight = problem.limits.weight_per_informative_row
    row_count = count_pooled_rows(statistics.counts / row_weight)
    scatters = statistics.scatter.sum(0, keepdims=True) / row_weight
    return _choose_shrinkage_count(scatters, np.array([row_count]), target)


def _choose_max_shrinkage(problem: Problem, statistics: Statistics, target: FloatArray) -> float:
    """Return the maximum pseudo-count per component, above which the shared factors are biased.

    Pseudo-observations enter the shared factors as if they were added to the pooled scatter. If the
    columns are strongly correlated, even a few with the diagonal `target` hide its narrow axes.
    """
    if problem.structure.is_separable:
        return np.inf
    pooled_count = _choose_pooled_shrinkage(problem, statistics, target)
    return min(get_neutral_shrinkage(problem), _bound_pseudo_count(problem, pooled_count))


def _bound_pseudo_count(problem: Problem, pseudo_count: float) -> float:
    """Return `pseudo_count` distinct rows as a total weight; at least one with missing values.

    Values imputed from a collapsed covariance bias cross-validation toward no shrinkage.
    """
    min_pseudo_count = 0.0 if problem.column_statistics.observed_mask is None else 1.0
    return problem.limits.duplication_factor * max(pseudo_count, min_pseudo_count)


def _add_shrinkage(
    problem: Problem, regularizer: Regularizer, statistics: Statistics, mask: NDArray[np.bool_]
) -> None:
    """Add to `regularizer` shrinkage toward the pooled variances, for the components in `mask`."""
    _set_shrinkage_target(problem, regularizer, statistics)
    target = regularizer.shrinkage_target
    k = len(statistics.counts)
    if _uses_pooled_rows(problem, k):
        pseudo_count = _choose_pooled_shrinkage(problem, statistics, target)
        regularizer.shrinkage_counts[:] = _bound_pseudo_count(problem, pseudo_count) / k
        return
    row_weight = problem.limits.weight_per_informative_row
    row_counts = np.maximum(statistics.counts[mask] / row_weight, 1)
    pseudo_count = _choose_shrinkage_count(
        statistics.scatter[mask] / row_weight, row_counts, target
    )
    max_shrinkage = _choose_max_shrinkage(problem, statistics, target)
    regularizer.shrinkage_counts[mask] = min(
        _bound_pseudo_count(problem, pseudo_count), max_shrinkage
    )


def shrink_few_effective_rows(
    problem: Problem, regularizer: Regularizer, statistics: Statistics, row_counts: FloatArray
) -> bool:
    """Add shrinkage to `regularizer` for components with a small effective sample size.

    The (k,) `row_counts` are the effective sample sizes, which `statistics.counts` does not
    determine under sampling weights. Returns whether any shrinkage was added.
    """
    mask = (row_counts > 0) & (row_counts < problem.limits.min_component_rows)
    mask &= regularizer.shrinkage_counts == 0
    if not mask.any():
        return False
    _set_shrinkage_target(problem, regularizer, statistics)
    row_weights = np.maximum(statistics.counts[mask], EMPTY_COUNT) / row_counts[mask]
    pseudo_count = _choose_shrinkage_count(
        statistics.scatter[mask] / row_weights[:, None, None],
        np.maximum(row_counts[mask], 1),
        regularizer.shrinkage_target,
    )
    max_shrinkage = _choose_max_shrinkage(problem, statistics, regularizer.shrinkage_target)
    regularizer.shrinkage_counts[mask] = np.minimum(pseudo_count * row_weights, max_shrinkage)
    # The shrinkage replaces any variance floor of these components.
    regularizer.diagonal_loading[mask] = regularizer.diagonal_loading.min(0)
    return True


def reduce_inflation(problem: Problem, regularizer: Regularizer, statistics: Statistics) -> None:
    """Increase the shrinkage in `regularizer` for all components, after `is_inflated` is True."""
    _set_shrinkage_target(problem, regularizer, statistics)
    if problem.dataset.missing_per_row:  # The scatter of missing values is inflated too.
        target = regularizer.shrinkage_target
        np.minimum(target, problem.column_statistics.variances, out=target)
    increase_shrinkage(problem, regularizer, statistics.counts)


# Diagonal loading


def _add_diagonal_loading(
    problem: Problem, regularizer: Regularizer, model: FactorizedParameters
) -> None:
    """Increase `regularizer.diagonal_loading` for the degenerate variances of `model`.

    A quantized column receives step²/12 in all components. A component that has collapsed onto one
    level of a wider population receives that level's latent variance. Any other degenerate variance
    receives a variance floor.
    """
    loading = regularizer.diagonal_loading
    min_variances = regularizer.min_variances
    variances = np.abs(get_diagonals(model.covariances))
    robust_variances = problem.column_statistics.robust_variances
    floors = VARIANCE_FLOOR_RATIO * np.maximum(robust_variances, 1e-2 * variances)
    floors = np.maximum(floors, 4 * np.square(regularizer.epsilon * model.means))
    level_variances = _choose_level_loading(problem, regularizer, model)
    is_degenerate = regularizer.degenerate_mask & (level_variances == 0)
    is_quantized = (is_degenerate & (min_variances >= floors)).any(0)
    is_quantized &= loading.min(0) < min_variances

    needs_floor = is_degenerate & ~is_quantized
    if problem.structure.requires_rotation:  # Oblique axes spread the loading over all columns.
        needs_floor |= (needs_floor & (loading > 0)).any(1, keepdims=True) & (loading == 0)
    increased_loading = np.maximum(
        np.maximum(floors, min_variances), LOADING_GROWTH_FACTOR * loading
    )
    loading[:] = np.where(needs_floor, increased_loading, np.maximum(loading, level_variances))

    quantization_variances = problem.column_statistics.quantization_variances
    if problem.structure.is_spherical:
        d = len(is_quantized)
        is_quantized = np.full(d, is_quantized.any())
        quantization_variances = np.full(d, quantization_variances.mean())
        loading[:] = loading.max(1, keepdims=True)
    loading[:, is_quantized] = np.maximum(loading, quantization_variances)[:, is_quantized]


def _choose_level_loading(
    problem: Problem, regularizer: Regularizer, model: FactorizedParameters
) -> FloatArray:
    """Return the (k, d) loading for the components of `model` that collapsed onto a level or pile.

    Step²/12 would keep them there, because a frequent level stands for more than one step of the
    latent values. The other components in its basin get the same loading, or they would take its
    rows. All other entries are 0.
    """
    column_statistics = problem.column_statistics
    loading = np.zeros(model.means.shape)
    if not problem.spec.auto_regularize:
        return loading
    variances = np.abs(get_diagonals(model.covariances))
    for a, recording in problem.recordings.items():
        means = model.means[:, a]
        level_variances = recording.get_level_variances(means)
        floor = VARIANCE_FLOOR_RATIO * column_statistics.robust_variances[a]
        resolution = max(column_statistics.quantization_variances[a], regularizer.min_variances[a])
        resolution = max(resolution, floor)
        is_collapsed = regularizer.degenerate_mask[:, a] & (variances[:, a] <= resolution)
        is_collapsed &= recording.is_at_level(means, np.sqrt(resolution))
        is_collapsed &= level_variances > np.maximum(resolution, regularizer.diagonal_loading[:, a])
        basins = recording.find_basins(means)
        is_loaded = np.isin(basins, basins[is_collapsed])
        loading[is_loaded, a] = level_variances[is_loaded]
    return loading


def find_level_loading(problem: Problem, regularizer: Regularizer) -> NDArray[np.bool_]:
    """Return the (k, d) mask of the entries that `regularizer` loads with a level's variance."""
    mask = np.zeros(regularizer.diagonal_loading.shape, np.bool_)
    for a, recording in problem.recordings.items():
        loading = regularizer.diagonal_loading[:, a]
        mask[:, a] = (loading[:, None] == recording.level_variances).any(1) & (loading > 0)
    return mask


def find_quantization_loading(problem: Problem, regularizer: Regularizer) -> NDArray[np.bool_]:
    """Return the (d,) mask of the quantized columns that `regularizer` loads with step²/12.

    The loading must apply to all components. For a spherical structure, it is the mean of step²/12
    over the columns of `problem`.
    """
    column_statistics = problem.column_statistics
    loading = regularizer.diagonal_loading.min(0)
    variances = column_statistics.quantization_variances
    expected = variances.mean() if problem.structure.is_spherical else variances
    mask: NDArray[np.bool_] = (loading > 0) & (loading == expected)
    for column in np.flatnonzero(mask).tolist():
        mask[column] = column_statistics.is_quantized(column)
    return mask


def find_variance_floors(problem: Problem, regularizer: Regularizer) -> NDArray[np.bool_]:
    """Return the (d,) mask of the columns in which `regularizer` has a variance floor."""
    is_floor = (regularizer.diagonal_loading > 0) & ~find_level_loading(problem, regularizer)
    return np.asarray(is_floor.any(0)) & ~find_quantization_loading(problem, regularizer)


# Empty and diverged components


def reinitialize_empty_components(
    statistics: Statistics,
    is_empty: NDArray[np.bool_],
    column_scales: FloatArray,
    attempt: int,
    component_classes: IntArray = NO_CLASSES,
) -> None:
    """Reinitialize each `is_empty` component of `statistics` by splitting another one, in place.

    The component to split has the largest scatter relative to `column_scales`, or the next largest
    for each further `attempt`. Components of the same class in `component_classes` take precedence.
    The split is along the column with the largest relative scatter.
    """
    counts = statistics.counts
    means = statistics.means
    scatter = statistics.scatter
    layout = statistics.layout
    for target in np.flatnonzero(is_empty):
        relative_scatter = np.maximum(get_diagonals(scatter), 0) / column_scales
        candidates = np.lexsort((-counts, -relative_scatter.sum(1)))
        candidates = candidates[counts[candidates] >= 2 * EMPTY_COUNT]
        if component_classes.size:
            is_same_class = component_classes[candidates] == component_classes[target]
            if is_same_class.any():
                candidates = candidates[is_same_class]
        parent = candidates[attempt % len(candidates)]
        parent_scatter = relative_scatter[parent]
        # The tolerance keeps rounding error from deciding a tie.
        column = (parent_scatter >= parent_scatter.max() * (1 - 1e-9)).argmax()

        covariance = scatter[parent] / counts[parent]
        shift = np.zeros(len(column_scales))
        if parent_scatter[column] > 0:
            cross_covariances = layout.extract_column(covariance, int(column))
            # A half-normal mean is √(2/π) standard deviations from the truncation point.
            shift = np.sqrt(2 / np.pi) * cross_covariances / np.sqrt(cross_covariances[column])
        covariance -= layout.compute_outer_products(shift[None])[0]
        counts[parent] = counts[target] = counts[parent] / 2
        means[target] = means[parent] + shift
        means[parent] -= shift
        scatter[parent] = scatter[target] = counts[parent] * covariance


def clip_components(statistics: Statistics, column_statistics: ColumnStatistics) -> bool:
    """Clip diverged components of `statistics` in place, and return whether any was clipped.

    The limit on a standard deviation is `MAX_RANGE_MULTIPLE` times the column's range in
    `column_statistics`. Under equal volumes, a collapse in one column inflates the other variances.
    Imputed values inherit those variances, which would therefore grow with every restart.
    """
    ranges = [column[-1] - column[0] for column in column_statistics.sorted_columns]
    max_stds = MAX_RANGE_MULTIPLE * np.maximum(ranges, np.sqrt(column_statistics.variances))
    with np.errstate(all="ignore"):
        precisions = statistics.counts[:, None] / get_diagonals(statistics.scatter)
        scales = np.fmin(max_stds * np.sqrt(precisions), 1)
    statistics.scatter[:] *= statistics.layout.compute_outer_products(scales)
    medians = column_statistics.medians
    clipped_means = statistics.means.clip(medians - max_stds, medians + max_stds)
    statistics.means[:] = np.where(scales < 1, clipped_means, statistics.means)
    return bool((scales < 1).any())
