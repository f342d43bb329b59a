"""Shrinkage that no degeneracy requires: the user's fixed amount, or an estimate for few rows.

`shrinkage` has the formulas for one covariance. This module applies them to the components of a
mixture, under its covariance structure.
"""

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura.em.degeneracy import Regularizer
from mixtura.em.m_step import EMPTY_COUNT
from mixtura.em.problem import Problem
from mixtura.em.regularization import (
    compute_shrinkage_target,
    count_pooled_rows,
    find_variance_floors,
)
from mixtura.em.shrinkage import (
    MIN_CROSS_VALIDATION_ROWS,
    apply_fade,
    choose_shrinkage_count,
    compute_fade,
    compute_leave_one_out_losses,
    count_ample_rows,
    count_effective_parameters,
    list_candidate_counts,
    select_candidate_count,
)
from mixtura.model.statistics import Statistics
from mixtura.model.structures import VARYING

MIN_SAMPLE_WEIGHT = 1e-12  # The lower bound of 1 − s, which keeps the pseudo-counts finite.


def _find_free_covariances(problem: Problem, k: int) -> NDArray[np.bool_]:
    """Return the (k,) mask of the components of `problem` whose covariance is not fixed."""
    is_free = np.ones(k, np.bool_)
    fixed = problem.constraints.fixed
    if fixed:
        is_free[: len(fixed.has_covariance)] = ~fixed.has_covariance[:k]
        if problem.structure.is_tied:
            is_free[:] = is_free.all()
    return is_free


def set_fixed_shrinkage(
    problem: Problem, regularizer: Regularizer, counts: FloatArray, scatter: FloatArray
) -> None:
    """Give the target the weight `problem.spec.shrinkage`, for these `counts` and `scatter`.

    `regularizer` is updated in place.
    """
    weight = problem.spec.shrinkage
    assert weight
    is_free = _find_free_covariances(problem, len(counts))
    count_ratio = weight / max(1 - weight, MIN_SAMPLE_WEIGHT)
    regularizer.shrinkage_counts[:] = np.where(is_free, count_ratio * counts, 0.0)
    regularizer.shrinkage_target[:] = compute_shrinkage_target(problem, counts, scatter)


def can_estimate_shrinkage(problem: Problem) -> bool:
    """Return whether a covariance of `problem` is shrunk if it has less than ample rows."""
    spec = problem.spec
    if spec.shrinkage is not None or not spec.auto_regularize or spec.is_variational:
        return False
    if problem.is_subsample or spec.has_fixed_shared_factors:
        return False
    return not spec.structure.get_layout(problem.dataset.shape[1]).is_diagonal


def has_ample_rows(problem: Problem, counts: FloatArray) -> bool:
    """Return whether components with `counts` are too large for any estimated shrinkage.

    A count is in rows if it is divided by its design effect.
    """
    if not can_estimate_shrinkage(problem):
        return True
    row_count = _count_fade_rows(problem, counts / problem.limits.weight_per_informative_row)
    return row_count >= count_ample_rows(problem.dataset.shape[1])


def _count_fade_rows(problem: Problem, row_counts: FloatArray) -> float:
    """Return the smallest row count from which a covariance's orientation is estimated.

    Components that share any factor have one weight of the target, so their mean count is used.
    """
    structure = problem.structure
    if structure.orientation != VARYING:
        return count_pooled_rows(row_counts)
    return float(row_counts.min() if structure.is_separable else row_counts.mean())


def _compute_eigenvalues(
    statistics: Statistics, loading: FloatArray, target: FloatArray, members: list[int] | slice
) -> FloatArray:
    """Return the block eigenvalues, relative to `target`, of the summed scatter of `members`.

    The scatter includes the (k, d) diagonal `loading`.
    """
    layout = statistics.layout
    loaded_scatter = statistics.counts[members] @ loading[members]
    scatter = statistics.scatter[members].sum(0) + layout.from_diagonals(loaded_scatter[None])[0]
    return layout.compute_block_eigenvalues(scatter, target)


def _choose_common_ratio(
    problem: Problem, statistics: Statistics, loading: FloatArray, target: FloatArray
) -> float:
    """Return the pseudo-count per row, with the fade, for covariances that share a factor.

    A shared orientation needs at most the shrinkage of the pooled scatter. Factors that vary need
    at most the shrinkage that is best for the separate scatters, which keeps their differences.
    """
    structure = problem.structure
    d = len(target)
    row_weight = problem.limits.weight_per_informative_row
    row_counts = statistics.counts / row_weight
    fade_rows = max(_count_fade_rows(problem, row_counts), 1.0)
    ratios = list_candidate_counts(fade_rows) / fade_rows

    def compute_losses(members: list[int] | slice, row_count: float) -> FloatArray:
        eigenvalues = _compute_eigenvalues(statistics, loading, target, members) / row_weight
        return compute_leave_one_out_losses(eigenvalues, row_count, ratios * row_count, d)

    best_ratios = []
    if structure.orientation != VARYING:
        best_ratios.append(select_candidate_count(ratios, compute_losses(slice(None), fade_rows)))
    if not structure.is_tied:
        losses = np.sum([compute_losses([j], count) for j, count in enumerate(row_counts)], axis=0)
        best_ratios.append(select_candidate_count(ratios, losses))
    pseudo_count = apply_fade(min(best_ratios) * fade_rows, fade_rows, compute_fade(fade_rows, d))
    return float(pseudo_count / fade_rows)


def _choose_shrinkage_counts(
    problem: Problem,
    statistics: Statistics,
    design_effects: FloatArray,
    regularizer: Regularizer,
    target: FloatArray,
) -> FloatArray:
    """Return the (k,) estimated pseudo-counts for `statistics`, with the fade.

    A component with a variance floor in `regularizer` gets none, which would hide its collapse.
    """
    loading = regularizer.diagonal_loading
    counts = statistics.counts
    k, d = loading.shape
    row_weights = design_effects * problem.limits.weight_per_informative_row
    row_counts = counts / row_weights
    is_eligible = ~loading[:, find_variance_floors(problem, regularizer)].any(1)
    pseudo_counts = np.zeros(k)
    if problem.structure.is_separable:
        is_eligible &= _find_free_covariances(problem, k)
        is_eligible &= (row_counts > MIN_CROSS_VALIDATION_ROWS) & (row_counts < count_ample_rows(d))
        for j in np.flatnonzero(is_eligible).tolist():
            eigenvalues = _compute_eigenvalues(statistics, loading, target, [j])[0] / row_weights[j]
            pseudo_counts[j] = choose_shrinkage_count(eigenvalues, row_counts[j], d)
    elif is_eligible.all():
        pseudo_counts = row_counts * _choose_common_ratio(problem, statistics, loading, target)
    # EM imputes missing values under the shrunk covariance, which supplies the rest of the weight.
    return problem.limits.duplication_factor * design_effects * pseudo_counts


def update_routine_shrinkage(
    problem: Problem, regularizer: Regularizer, statistics: Statistics, design_effects: FloatArray
) -> Regularizer:
    """Return `regularizer` with the routine shrinkage of `problem` for `statistics`.

    The result is `regularizer` itself if there is no routine shrinkage before or after the update,
    and otherwise a copy. The shrinkage that a degeneracy requires is retained, unless its only
    cause is a count below the minimum. The estimate then replaces it, for continuity in the count.
    The (k,) `design_effects` are the counts per effective row under sampling weights.
    """
    counts = statistics.counts
    if problem.spec.shrinkage:
        updated = regularizer.select_components(np.arange(len(counts)))
        updated = updated._replace(shrinkage_target=regularizer.shrinkage_target.copy())
        set_fixed_shrinkage(problem, updated, counts, statistics.scatter)
        return updated

    structure = problem.structure
    required_counts = regularizer.required_shrinkage_counts
    is_partly_shared = not (structure.is_separable or structure.is_tied)
    if has_ample_rows(problem, counts / design_effects) or (
        is_partly_shared and required_counts.all()
    ):
        if not regularizer.routine_mask.any():
            return regularizer
        pseudo_counts: FloatArray = np.zeros(len(counts))
        target = regularizer.shrinkage_target.copy()
    else:
        target = compute_shrinkage_target(problem, counts, statistics.scatter)
        pseudo_counts = _choose_shrinkage_counts(
            problem, statistics, design_effects, regularizer, target
        )

    if is_partly_shared:  # The size of a required pseudo-count shows whether inflation caused it.
        pseudo_counts[required_counts > 0] = 0
    has_too_few_rows = (counts < regularizer.min_count) & (pseudo_counts > 0)
    is_routine = (pseudo_counts > 0) & (required_counts == 0) & ~has_too_few_rows
    if not problem.dataset.missing_per_row:
        required_counts = np.where(has_too_few_rows, 0.0, required_counts)
    return regularizer.select_components(np.arange(len(counts)))._replace(
        shrinkage_counts=np.maximum(pseudo_counts, required_counts),
        shrinkage_target=target,
        routine_mask=is_routine,
    )


def count_saved_parameters(
    problem: Problem, regularizer: Regularizer, statistics: Statistics
) -> float:
    """Return the free parameters of `problem` minus the effective ones under `regularizer`.

    A covariance with an orientation keeps the fraction of its parameters that
    `count_effective_parameters` gives. Variances along given axes keep the weight of the rows. The
    target adds its variances, to the extent that no covariance determines them.

    A component on a single row saves nothing. That row has no residual, so it lowers the target,
    and the likelihood would otherwise outgrow any criterion as k approaches the row count.
    """
    structure = problem.structure
    shrinkage_counts = regularizer.shrinkage_counts
    counts = statistics.counts
    if not (structure.is_tied or problem.spec.shrinkage):
        min_count = MIN_CROSS_VALIDATION_ROWS * problem.limits.duplication_factor
        shrinkage_counts = np.where(counts > min_count, shrinkage_counts, 0.0)
    if not shrinkage_counts[counts > 0].any():
        return 0.0
    k, d = regularizer.diagonal_loading.shape

    def compute_saved_fraction(
        members: list[int] | slice, shrinkage_count: float, has_orientation: bool
    ) -> float:
        row_count = float(counts[members].sum())
        if not (shrinkage_count and has_orientation and d > 1):
            return shrinkage_count / max(row_count + shrinkage_count, EMPTY_COUNT)
        eigenvalues = _compute_eigenvalues(
            statistics, regularizer.diagonal_loading, regularizer.shrinkage_target, members
        )
        effective_count = count_effective_parameters(eigenvalues[0], row_count, shrinkage_count, d)
        return 1 - effective_count / statistics.layout.count_parameters(d)

    per_component_count, shared_count = structure.count_covariance_parameters(d)
    saved_count = 0.0
    fractions = []
    if per_component_count:
        fractions = [
            compute_saved_fraction([j], shrinkage_counts[j], structure.orientation == VARYING)
            for j in range(k)
        ]
        saved_count = per_component_count * sum(fractions)
    if shared_count:
        # Unless the covariances are tied, the least shrunk one keeps the shared factors free.
        min_ratio = (shrinkage_counts[counts > 0] / counts[counts > 0]).min()
        pooled_count = shrinkage_counts.sum() if structure.is_tied else min_ratio * counts.sum()
        fractions.append(
            compute_saved_fraction(slice(None), pooled_count, not structure.is_diagonal)
        )
        saved_count += shared_count * fractions[-1]
    target_count = 1 if structure.is_spherical else d
    return saved_count - target_count * min(fractions, default=0.0)
