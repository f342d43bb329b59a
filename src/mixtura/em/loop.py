"""One run of EM, which restarts whenever a component becomes empty or degenerate."""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import replace
from mixtura.backends.packing import PackedMixture, allocate_packed_mixture
from mixtura.data.dataset import Dataset
from mixtura.em.convergence import EMStatus, StoppingCriteria, create_convergence_state
from mixtura.em.degeneracy import Regularizer
from mixtura.em.e_step import count_effective_rows, run_e_step
from mixtura.em.inflation import is_inflated
from mixtura.em.initialization import (
    NO_COVARIANCES,
    EMResult,
    Initialization,
    allocate_model,
    run_m_step_with_recovery,
    shrink_model,
)
from mixtura.em.lbfgs import create_lbfgs_state
from mixtura.em.m_step import MIN_MEAN_COUNT
from mixtura.em.problem import Problem
from mixtura.em.regularization import (
    InsufficientPrecisionError,
    clip_components,
    reduce_inflation,
    shrink_few_effective_rows,
)
from mixtura.em.routine_shrinkage import (
    can_estimate_shrinkage,
    set_fixed_shrinkage,
)
from mixtura.em.steps import EMState, IterationResults, pack_model, run_em_iterations
from mixtura.em.variational import compute_log_evidence
from mixtura.model.layouts import compute_gram_matrices
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics

MAX_REINITIALIZATIONS = 10  # Above this count, empty components are not reinitialized.
ROUNDING_EPSILONS = 10  # The relative rounding error of an objective, in machine epsilons.


def run_em(
    problem: Problem, initialization: Initialization, criteria: StoppingCriteria
) -> EMResult:
    """Run EM on `problem` from `initialization` until `criteria` are met, and return the result.

    The regularization is constant between restarts, so the objective never decreases within
    `history`. Only routine shrinkage is inherited, because the optimum may not require the other
    regularization of `initialization`.
    """
    if criteria.max_iter:
        regularizer = _create_initial_regularizer(problem, initialization)
        initialization = Initialization(
            initialization.model, regularizer, initialization.reinitialization_count
        )
    return run_regularized_em(problem, initialization, criteria)


def _create_initial_regularizer(problem: Problem, initialization: Initialization) -> Regularizer:
    """Return a regularizer for `problem` with only the routine shrinkage of `initialization`."""
    model = initialization.model
    regularizer = problem.limits.create_regularizer(len(model.weights))
    previous = initialization.regularizer
    if problem.spec.shrinkage:
        counts = problem.dataset.total_weight * model.weights
        scatter = counts[:, None, None] * model.covariances
        set_fixed_shrinkage(problem, regularizer, counts, scatter)
    elif (
        previous.routine_mask.size
        and can_estimate_shrinkage(problem)
        and not problem.spec.is_student
    ):
        regularizer.shrinkage_counts[:] = np.where(
            previous.routine_mask, previous.shrinkage_counts, 0.0
        )
        regularizer.shrinkage_target[:] = previous.shrinkage_target
        return regularizer._replace(routine_mask=previous.routine_mask.copy())
    return regularizer


def run_regularized_em(
    problem: Problem, initialization: Initialization, criteria: StoppingCriteria
) -> EMResult:
    """Return the result of `run_em`, but with all the regularization of `initialization`.

    A restart increases `initialization.regularizer` in place.
    """
    model = initialization.model
    reinitialization_count = initialization.reinitialization_count
    regularizer = initialization.regularizer
    while True:
        state = create_em_state(problem, model, regularizer, criteria)
        status, statistics, objectives = _iterate_until_stopped(problem, state)
        model = state.model
        if not _prepare_restart(problem, state, status, statistics):
            converged = status != EMStatus.MAX_ITER_REACHED
            history = objectives[1:]
            return EMResult(
                model, regularizer, reinitialization_count, statistics, history, converged
            )
        reinitialization_count = _restart_model(
            problem, state, status, statistics, reinitialization_count
        )
        criteria = criteria.get_resumed_criteria(len(objectives))
        problem = _limit_reinitializations(problem, reinitialization_count)


def evaluate_initialization(problem: Problem, initialization: Initialization) -> EMResult:
    """Return `initialization` unchanged, with its statistics on the rows of `problem`."""
    return run_em(problem, initialization, StoppingCriteria(max_iter=0))


def shrink_result(problem: Problem, result: EMResult) -> EMResult:
    """Return `result` after one more iteration with routine shrinkage, if `problem` has any.

    The history and the convergence flag are those of `result`.
    """
    shrunk = shrink_model(problem, result, result.statistics)
    if shrunk is result:
        return result
    evaluated = evaluate_initialization(problem, shrunk)
    return replace(evaluated, history=result.history, converged=result.converged)


def _iterate_until_stopped(problem: Problem, state: EMState) -> IterationResults:
    objectives: list[float] = []
    # The E-step is approximate for correlated censored values, and loses digits for measurement
    # errors under a nearly singular covariance. If a step lowers the objective, it is undone.
    is_approximate = problem.dataset.has_inexact_values and not problem.spec.ridge
    accepted_parameters = scored_parameters = state.flat_parameters[0]
    while True:
        if is_approximate:
            scored_parameters = state.flat_parameters[0].copy()
        iteration_results = run_em_iterations(state, problem.dataset, problem.constraints)
        if is_approximate and iteration_results.objectives:
            if objectives and _has_decreased(
                problem, objectives[-1], iteration_results.objectives[0]
            ):
                state.flat_parameters[0] = accepted_parameters
                return IterationResults(
                    EMStatus.CONVERGED.value, _rerun_e_step(problem, state), objectives
                )
            accepted_parameters = scored_parameters
        objectives += iteration_results.objectives
        problem.report_progress(len(iteration_results.objectives))
        if iteration_results.status != EMStatus.RUNNING:
            _check_precision(problem.dataset, iteration_results.statistics)
            return IterationResults(
                iteration_results.status, iteration_results.statistics, objectives
            )


def _has_decreased(problem: Problem, previous: float, current: float) -> bool:
    epsilon = float(np.finfo(problem.dataset.dtype).eps)
    return previous - current > ROUNDING_EPSILONS * epsilon * abs(previous)


def _rerun_e_step(problem: Problem, state: EMState) -> Statistics:
    initialization = Initialization(state.model, state.regularizer, 0)
    return run_single_e_step(problem, initialization, problem.dataset, problem.spec.is_hard)[0]


def _check_precision(dataset: Dataset, statistics: Statistics) -> None:
    if dataset.dtype == np.float32 and not math.isfinite(statistics.log_likelihood):
        raise InsufficientPrecisionError


def _limit_reinitializations(problem: Problem, reinitialization_count: int) -> Problem:
    if reinitialization_count < MAX_REINITIALIZATIONS:
        return problem
    return replace(problem, reinitialize_empty=False)


def _prepare_restart(problem: Problem, state: EMState, status: int, statistics: Statistics) -> bool:
    """Return whether a run that stopped with `status` and `statistics` must restart.

    The M-step detects neither variance inflation nor a small effective sample size. In those two
    cases, this function adds shrinkage to `state.regularizer`.
    """
    counts = statistics.counts
    regularizer = state.regularizer
    limits = problem.limits
    if counts.sum() < len(counts) * MIN_MEAN_COUNT:  # All rows are assigned to the noise component.
        return False
    if status == EMStatus.DEGENERATE:
        return True
    if not state.criteria.max_iter:
        return False
    if is_inflated(problem, regularizer, statistics, state.model):
        reduce_inflation(problem, regularizer, statistics)
        return True
    if not (problem.dataset.has_sampling_weights and limits.requires_min_rows):
        return False
    # A component's effective sample size is at least its count divided by the largest weight.
    if counts.min() >= limits.min_component_rows * problem.dataset.weight_range[1]:
        return False
    packed_model = Initialization(state.model, regularizer, 0).pack_model(problem)
    row_counts = count_effective_rows(problem.dataset, packed_model, problem.spec.is_hard)
    return shrink_few_effective_rows(problem, regularizer, statistics, row_counts)


def _restart_model(
    problem: Problem,
    state: EMState,
    status: int,
    statistics: Statistics,
    reinitialization_count: int,
) -> int:
    """Overwrite `state.model` with a valid M-step, and return the new reinitialization count."""
    model = state.model
    regularizer = state.regularizer
    previous = model.covariances.copy() if status == EMStatus.DEGENERATE else NO_COVARIANCES
    reinitialization_count = run_m_step_with_recovery(
        problem, statistics, regularizer, previous, model, reinitialization_count
    )
    if problem.dataset.missing_per_row and clip_components(statistics, problem.column_statistics):
        reinitialization_count = run_m_step_with_recovery(
            problem, statistics, regularizer, NO_COVARIANCES, model, reinitialization_count
        )
    return reinitialization_count


def flatten_parameters(model: FactorizedParameters) -> FloatArray:
    """Return a (2, size) array in which each row is the concatenated arrays of `model`."""
    return np.concatenate(model + model, axis=None).reshape(2, -1)


def unflatten_parameters(flat: FloatArray, shape: tuple[int, ...]) -> FactorizedParameters:
    """Return parameters as views of the (..., size) `flat`, with covariances of `shape`."""
    k, _, d = shape
    batch_shape = flat.shape[:-1]
    means_stop = k + k * d
    covariances_stop = means_stop + math.prod(shape)
    factors_stop = covariances_stop + math.prod(shape)
    return FactorizedParameters(
        flat[..., :k],
        flat[..., k:means_stop].reshape(*batch_shape, k, d),
        flat[..., means_stop:covariances_stop].reshape(batch_shape + shape),
        flat[..., covariances_stop:factors_stop].reshape(batch_shape + shape),
        flat[..., factors_stop:],
    )


def create_em_state(
    problem: Problem,
    model: FactorizedParameters,
    regularizer: Regularizer,
    criteria: StoppingCriteria,
) -> EMState:
    """Return the state of a new run on `problem`, initialized with a copy of `model`."""
    step_params = problem.step_params
    flat_parameters = flatten_parameters(model)
    shape = model.covariances.shape
    # Without latent values, one M-step of hard EM is optimal for the assignments.
    accelerate = problem.accelerate and (problem.has_latent_values or not step_params.is_hard)
    # The stopping rule uses the predicted gain even where no quasi-Newton step is taken.
    relaxes_tolerance = math.isnan(criteria.min_gain) and criteria.relaxation_iterations > 1
    uses_lbfgs = criteria.max_iter > 0 and (accelerate or step_params.is_hard or relaxes_tolerance)
    return EMState(
        model=unflatten_parameters(flat_parameters[0], shape),
        next_model=unflatten_parameters(flat_parameters[1], shape),
        flat_parameters=flat_parameters,
        step_params=step_params,
        regularizer=regularizer,
        criteria=criteria,
        convergence=create_convergence_state(),
        lbfgs=create_lbfgs_state(model, uses_lbfgs),
        accelerate=accelerate,
        has_iterative_m_step=step_params.structure.has_iterative_m_step,
    )


def run_single_e_step(
    problem: Problem, initialization: Initialization, dataset: Dataset, hard: bool = False
) -> tuple[Statistics, float, PackedMixture]:
    """Run a soft or `hard` E-step on `dataset` with the parameters of `initialization`.

    Returns the sufficient statistics, the penalty to subtract from their log-likelihood, and the
    packed model.
    """
    model = initialization.model
    constraints = problem.constraints
    packed_model = allocate_packed_mixture(
        model.covariances.shape,
        dataset.dtype,
        constraints.noise_box,
        constraints.component_classes,
        model.degrees_of_freedom,
    )
    penalty = pack_model(model, problem.spec.prior, initialization.regularizer, packed_model)
    statistics = run_e_step(dataset, packed_model, hard, pooled=problem.pool_scatter)
    _check_precision(dataset, statistics)
    return statistics, penalty, packed_model


def run_plain_em_step(
    problem: Problem, current: Initialization
) -> tuple[Initialization, Statistics, float]:
    """Run one unaccelerated EM iteration from `current`, for a caller with its own stopping rule.

    `problem` must have no noise component. Returns the next model, which retains the
    regularization; the statistics of the E-step; and the objective of `current`. Under a prior, the
    objective is the lower bound of the next model with the responsibilities of `current`, as in
    scikit-learn.
    """
    dataset = problem.dataset
    statistics, penalty, packed_model = run_single_e_step(problem, current, dataset)
    objective = statistics.log_likelihood - penalty
    next_model = allocate_model(statistics)
    reinitialization_count = run_m_step_with_recovery(
        _limit_reinitializations(problem, current.reinitialization_count),
        statistics,
        current.regularizer,
        current.model.covariances,
        next_model,
        current.reinitialization_count,
    )
    if problem.spec.is_variational:
        entropy = statistics.entropy
        if dataset.missing_per_row:
            entropy = _compute_latent_entropy(current.model, packed_model, statistics)
        objective = compute_log_evidence(problem.spec.prior, next_model) + entropy
        objective -= dataset.total_weight * dataset.shape[1] / 2 * math.log(2 * math.pi)
    problem.report_progress(1)
    next_initialization = Initialization(next_model, current.regularizer, reinitialization_count)
    return shrink_model(problem, next_initialization, statistics), statistics, objective


def _compute_latent_entropy(
    model: FactorizedParameters, packed_model: PackedMixture, statistics: Statistics
) -> float:
    """Return the joint entropy of the assignments and the missing values under `model`, in nats.

    It is the log-likelihood in `statistics` minus the expected complete-data log-likelihood.
    """
    counts = statistics.counts
    outer_products = model.layout.compute_outer_products(statistics.means - model.means)
    scatter = statistics.scatter + counts[:, None, None] * outer_products
    squared_distance = (compute_gram_matrices(model.precision_cholesky) * scatter).sum()
    expected_log_normalizer = counts @ packed_model.log_normalizers
    return float(statistics.log_likelihood - expected_log_normalizer + squared_distance / 2)
