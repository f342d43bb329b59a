"""The initial and final states of a run, and an M-step that recovers from degeneracy."""

from dataclasses import dataclass

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura.backends.packing import PackedMixture, pack_factorized_parameters
from mixtura.em.degeneracy import Regularizer
from mixtura.em.e_step import count_effective_rows
from mixtura.em.inflation import is_inflated
from mixtura.em.m_step import EMPTY_COUNT, MIN_MEAN_COUNT, run_parallel_m_step
from mixtura.em.matching import find_best_order
from mixtura.em.problem import Problem
from mixtura.em.regularization import (
    increase_regularization,
    reduce_inflation,
    reinitialize_empty_components,
)
from mixtura.em.routine_shrinkage import (
    count_saved_parameters,
    has_ample_rows,
    set_fixed_shrinkage,
    update_routine_shrinkage,
)
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import NO_SCALES, Statistics
from mixtura.model.student import INITIAL_DEGREES_OF_FREEDOM

NO_COVARIANCES = np.empty((0, 0, 0))  # for an iterative M-step that has no previous estimate
MIN_INITIAL_NOISE_COUNT = 1.0  # EM would be very slow to raise a smaller count.


@dataclass(frozen=True)
class Initialization:
    """The initial parameters of an EM run, with their regularization."""

    model: FactorizedParameters
    regularizer: Regularizer  # with the regularization that `model` was estimated under
    reinitialization_count: int  # of empty components, so far

    def pack_model(self, problem: Problem) -> PackedMixture:
        """Return `model` packed for the dtype and the constraints of `problem`."""
        constraints = problem.constraints
        return pack_factorized_parameters(
            self.model.weights,
            self.model.means,
            self.model.precision_cholesky,
            problem.dataset.dtype,
            constraints.noise_box,
            constraints.component_classes,
            self.model.degrees_of_freedom,
        )

    def update_regularizer(self, problem: Problem, statistics: Statistics) -> Regularizer:
        """Return `update_routine_shrinkage` of `regularizer`, for `statistics` under `model`."""
        dataset = problem.dataset
        counts = statistics.counts
        design_effects = np.ones(len(counts))
        # The largest weight bounds each design effect. Over all rows, the design effect is 1.
        if (
            dataset.has_sampling_weights
            and problem.structure.is_separable
            and not has_ample_rows(problem, counts / dataset.weight_range[1])
        ):
            row_counts = count_effective_rows(
                dataset, self.pack_model(problem), problem.spec.is_hard
            )
            design_effects = np.maximum(counts, EMPTY_COUNT) / np.maximum(row_counts, 1)
        return update_routine_shrinkage(problem, self.regularizer, statistics, design_effects)

    def average_over_components(self, values: FloatArray) -> FloatArray:
        """Return the mean of the (k, ...) `values` over axis 0, weighted by `model.weights`."""
        weights = self.model.weights / self.model.weights.sum()
        average: FloatArray = np.einsum("k,k...->...", weights, values)
        return average

    def select_components(self, indices: list[int] | IntArray) -> "Initialization":
        """Return a copy with the components at `indices`, whose weights are not renormalized."""
        model = self.model.select_components(indices)
        return Initialization(model, self.regularizer.select_components(indices), 0)

    def extract_submixture(self, indices: list[int]) -> "Initialization":
        """Return a copy with the components at `indices`, with weights renormalized to sum to 1."""
        submixture = self.select_components(indices)
        submixture.model.weights[:] /= submixture.model.weights.sum()
        return submixture


@dataclass(frozen=True)
class EMResult(Initialization):
    """The final state of an EM run. It is also a valid initialization for another run."""

    statistics: Statistics  # under `model`; the log-likelihood includes the penalty for loading
    history: list[float]  # the objective after each iteration since the last restart
    converged: bool

    def count_parameters(self, problem: Problem, k: int) -> int:
        """Return the number of parameters that criteria charge, if `k` components are in use."""
        if problem.is_subsample:  # All rows may need less shrinkage than the sample.
            return problem.count_parameters(k)
        saved_count = count_saved_parameters(problem, self.regularizer, self.statistics)
        return problem.count_parameters(k) - round(saved_count)


def allocate_model(statistics: Statistics) -> FactorizedParameters:
    """Return uninitialized parameter arrays with the shapes of those in `statistics`."""
    return FactorizedParameters(
        np.empty(statistics.counts.shape),
        np.empty(statistics.means.shape),
        np.empty(statistics.scatter.shape),
        np.empty(statistics.scatter.shape),
        np.empty(statistics.scale_means.shape),
    )


def run_m_step_with_recovery(
    problem: Problem,
    statistics: Statistics,
    regularizer: Regularizer,
    previous_covariances: FloatArray,
    out: FactorizedParameters,
    reinitialization_count: int,
) -> int:
    """Write the M-step for `statistics` to `out`, and return the updated `reinitialization_count`.

    Until the M-step yields valid parameters, empty components in `statistics` are reinitialized and
    the regularization in `regularizer` is increased, both in place.
    """
    step_params = problem.step_params
    counts = statistics.counts
    while True:
        if problem.spec.shrinkage:
            set_fixed_shrinkage(problem, regularizer, counts, statistics.scatter)
        if run_parallel_m_step(
            problem.dataset.pool, statistics, step_params, regularizer, previous_covariances, out
        ):
            if not is_inflated(problem, regularizer, statistics, out):
                return reinitialization_count
            reduce_inflation(problem, regularizer, statistics)
            # An iterative M-step would stay near the inflated covariances.
            previous_covariances = NO_COVARIANCES
            continue
        if not counts.any():
            counts[:] = EMPTY_COUNT
        count_scale = len(counts) * MIN_MEAN_COUNT / counts.sum()
        if count_scale > 1:
            counts[:] *= 4 * count_scale
            statistics.scatter[:] *= 4 * count_scale
            continue
        is_empty = counts < step_params.min_count
        fixed = problem.constraints.fixed
        if fixed:
            is_empty[: len(fixed.weights)] &= ~fixed.has_mean
        if is_empty.any():
            regularizer.shrinkage_counts[is_empty] = 0
            reinitialize_empty_components(
                statistics,
                is_empty,
                problem.column_scales,
                reinitialization_count,
                problem.constraints.component_classes,
            )
            reinitialization_count += 1
        else:
            increase_regularization(problem, regularizer, statistics, out)


def shrink_model(
    problem: Problem, current: Initialization, statistics: Statistics
) -> Initialization:
    """Return the M-step for `statistics` with their routine shrinkage, or `current` without any.

    `current` supplies the other regularization, and the start of an iterative M-step.
    """
    regularizer = current.update_regularizer(problem, statistics)
    if regularizer is current.regularizer:
        return current
    model = allocate_model(statistics)
    count = run_m_step_with_recovery(
        replace(problem, exact_m_step=True, reinitialize_empty=False),
        statistics,
        regularizer,
        current.model.covariances,
        model,
        current.reinitialization_count,
    )
    return Initialization(model, regularizer, count)


def initialize_from_statistics(problem: Problem, statistics: Statistics) -> Initialization:
    """Return an initialization from the M-step for `statistics`.

    Unless `problem.preserve_order`, the components are permuted to match `problem.constraints`.
    `statistics` may be those of either family.
    """
    if not problem.spec.is_student:
        if statistics.scale_means.size:
            statistics = statistics._replace(scale_means=NO_SCALES, log_scale_means=NO_SCALES)
    elif not statistics.scale_means.size:
        degrees_of_freedom = np.full(len(statistics.counts), INITIAL_DEGREES_OF_FREEDOM)
        statistics = statistics.with_degrees_of_freedom(degrees_of_freedom)
    if not problem.preserve_order:
        if problem.spec.has_noise:
            noise_count = max(statistics.noise_count, MIN_INITIAL_NOISE_COUNT)
            statistics = statistics._replace(noise_count=noise_count)
        if problem.constraints.identifies_components:
            statistics = statistics.select_components(_find_order(problem, statistics))
    model = allocate_model(statistics)
    regularizer = problem.limits.create_regularizer(len(statistics.counts))
    count = run_m_step_with_recovery(problem, statistics, regularizer, NO_COVARIANCES, model, 0)
    return Initialization(model, regularizer, count)


def _find_order(problem: Problem, statistics: Statistics) -> IntArray:
    unconstrained = problem.without_constraints(keep_noise=problem.spec.has_noise)
    model = initialize_from_statistics(unconstrained, statistics).model
    return find_best_order(problem, model, statistics.counts)


def rematch_components(problem: Problem, result: EMResult) -> Initialization | None:
    """Return an initialization from `result`, permuted to match `problem.constraints`.

    Returns None if the current order is the best match, or if a component is empty.
    """
    if not problem.constraints.identifies_components:
        return None
    if result.statistics.counts.min() < EMPTY_COUNT:
        return None
    order = _find_order(problem, result.statistics)
    if (order == np.arange(len(order))).all():
        return None
    statistics = result.statistics.select_components(order)
    return initialize_from_statistics(replace(problem, preserve_order=True), statistics)
