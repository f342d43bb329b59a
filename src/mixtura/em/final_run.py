"""The last run of a fit, and the choice of its stopping criteria."""

import math
from dataclasses import replace

import numpy as np

from mixtura.em.convergence import StoppingCriteria
from mixtura.em.degeneracy import Regularizer
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.limits import SMALL_COMPONENT_FACTOR
from mixtura.em.loop import run_em, run_regularized_em, shrink_result
from mixtura.em.problem import Problem
from mixtura.em.stochastic import (
    compute_weight_per_effective_sample,
    count_batches,
    run_stochastic_em,
)

MAX_RETRIES = 3  # of a converged run, each with the regularization reset
# The limit on the updates of routine shrinkage, and the change in it that ends them. An estimated
# amount has a sampling error that is far above its tolerance.
MAX_ESTIMATED_SHRINKAGE_UPDATES = 3
ESTIMATED_SHRINKAGE_TOLERANCE = 0.05
MAX_FIXED_SHRINKAGE_UPDATES = 100
FIXED_SHRINKAGE_TOLERANCE = 1e-6
MIN_SGD_BATCHES = 8  # With fewer per epoch, batch EM is used.

# The initial tolerance is (flops per iteration / TOLERANCE_FLOPS)², within these bounds in nats.
TOLERANCE_FLOPS = 4e9
MIN_TOLERANCE = 1e-7
MAX_TOLERANCE = 0.1
# The relaxation takes √(RELAXATION_FLOPS / flops per iteration) iterations, within these bounds.
RELAXATION_FLOPS = 1e10
MIN_RELAXATION_ITERATIONS = 8.0
MAX_RELAXATION_ITERATIONS = 500.0
# The corresponding values for a run with `use_loose_tolerance`, which omits the square root.
LOOSE_TOLERANCE = 1e-2
LOOSE_RELAXATION_FLOPS = 1e8
MIN_LOOSE_RELAXATION_ITERATIONS = 12.0
MAX_LOOSE_RELAXATION_ITERATIONS = 100.0
FINAL_TOLERANCE_FRACTION = 1 / 4  # of the sampling noise of the log-likelihood


def estimate_rounding_error(problem: Problem) -> float:
    """Return the floating-point error of a log-likelihood of `problem`, in nats."""
    dataset = problem.dataset
    n, d = dataset.shape
    return 10 * d * math.sqrt(n) * (dataset.total_weight / n) * float(np.finfo(dataset.dtype).eps)


def _choose_relaxation_iterations(
    problem: Problem, step_flops: float, use_loose_tolerance: bool
) -> float:
    if problem.spec.is_hard:
        iterations = MAX_RELAXATION_ITERATIONS
    elif use_loose_tolerance:
        iterations = max(LOOSE_RELAXATION_FLOPS / step_flops, MIN_LOOSE_RELAXATION_ITERATIONS)
        iterations = min(iterations, MAX_LOOSE_RELAXATION_ITERATIONS)
    else:
        iterations = max(math.sqrt(RELAXATION_FLOPS / step_flops), MIN_RELAXATION_ITERATIONS)
        iterations = min(iterations, MAX_RELAXATION_ITERATIONS)
    if problem.spec.ridge:  # The fixed point is not a maximum, so the last steps are plain EM.
        iterations **= 2  # Acceleration takes the square root of the iteration count.
    return float(min(iterations, max(problem.max_iter, 100)))


def create_final_criteria(
    problem: Problem,
    k: int,
    tol: float | None,
    previous_iteration_count: int = 0,
    use_loose_tolerance: bool = False,
) -> StoppingCriteria:
    """Return the stopping criteria of `run_to_convergence` for `problem` with `k` components.

    If `tol` is None, a lower cost per iteration gives a smaller initial tolerance and more
    relaxation iterations. The other arguments are those of `run_to_convergence`.
    """
    step_flops = problem.estimate_step_flops(k)
    min_tolerance = LOOSE_TOLERANCE if use_loose_tolerance else MIN_TOLERANCE
    tolerance = min(max(min_tolerance, (step_flops / TOLERANCE_FLOPS) ** 2), MAX_TOLERANCE)
    initial_tol = problem.get_tolerance(tolerance + estimate_rounding_error(problem))
    if tol is None:
        sampling_noise = max(problem.count_parameters(k), 1) / 2  # nats
        criteria = StoppingCriteria(
            problem.max_iter,
            initial_tol,
            final_tol=FINAL_TOLERANCE_FRACTION * sampling_noise,
            relaxation_iterations=_choose_relaxation_iterations(
                problem, step_flops, use_loose_tolerance
            ),
        )
    else:
        criteria = StoppingCriteria(
            problem.max_iter,
            initial_tol if problem.spec.is_hard else 0.0,
            min_gain=float(tol * problem.dataset.total_weight),
        )
    return criteria.get_resumed_criteria(previous_iteration_count)


def run_to_convergence(
    problem: Problem,
    initialization: Initialization,
    tol: float | None,
    previous_iteration_count: int = 0,
    use_loose_tolerance: bool = False,
) -> EMResult:
    """Run EM or stochastic EM from `initialization` to an optimum, and return the result.

    Args:
        problem: The model specification and the dataset.
        initialization: The initial parameters.
        tol: The user's tolerance per row, or None.
        previous_iteration_count: The number of iterations that produced `initialization`. They
            count toward the relaxation of the tolerance.
        use_loose_tolerance: Whether to use a larger tolerance, for a model that is not selected.
    """
    k = len(initialization.model.weights)
    if problem.sgd:
        sample_weight = compute_weight_per_effective_sample(problem.dataset)
        batch_count = count_batches(problem, k, problem.dataset.total_weight / sample_weight)
        if batch_count >= MIN_SGD_BATCHES:
            return run_stochastic_em(problem, initialization, tol, batch_count, sample_weight)
        problem = replace(problem, max_iter=problem.sgd.max_epochs)
    if not problem.accelerate:
        problem = problem.with_exact_m_step()
    criteria = create_final_criteria(problem, k, tol, previous_iteration_count, use_loose_tolerance)
    result = run_em(problem, initialization, criteria)

    # Regularization that was required in earlier iterations may be unnecessary at the optimum.
    should_retry = result.regularizer.is_active
    for _ in range(MAX_RETRIES):
        if not (should_retry and result.converged and tol != 0):
            break
        criteria = criteria.get_resumed_criteria(len(result.history))
        result = run_em(problem, result, criteria)
        should_retry = _has_large_shrunk_component(problem, result)
    # Further iterations of the t family would undo the shrinkage by their latent scales.
    is_shrunk_once = problem.spec.is_student and not problem.spec.shrinkage
    if is_shrunk_once or not (result.converged and tol != 0):
        return shrink_result(problem, result) if criteria.max_iter else result
    return _converge_shrinkage(problem, result, criteria)


def _converge_shrinkage(problem: Problem, result: EMResult, criteria: StoppingCriteria) -> EMResult:
    """Alternate updates of routine shrinkage with runs from `result`, until the two agree."""
    is_fixed = bool(problem.spec.shrinkage)
    max_updates = MAX_FIXED_SHRINKAGE_UPDATES if is_fixed else MAX_ESTIMATED_SHRINKAGE_UPDATES
    tolerance = FIXED_SHRINKAGE_TOLERANCE if is_fixed else ESTIMATED_SHRINKAGE_TOLERANCE
    tolerance = max(tolerance, math.sqrt(np.finfo(problem.dataset.dtype).eps))
    for _ in range(max_updates):
        regularizer = result.update_regularizer(problem, result.statistics)
        if regularizer is result.regularizer or _is_shrinkage_close(
            regularizer, result.regularizer, tolerance
        ):
            break
        criteria = criteria.get_resumed_criteria(len(result.history))
        initialization = Initialization(result.model, regularizer, result.reinitialization_count)
        result = run_regularized_em(problem, initialization, criteria)
        if not result.converged:
            break
    return shrink_result(problem, result) if is_fixed else result


def _is_shrinkage_close(first: Regularizer, second: Regularizer, tolerance: float) -> bool:
    """Return whether both have the same pseudo-counts and target, to the relative `tolerance`."""
    return bool(
        np.allclose(first.shrinkage_counts, second.shrinkage_counts, tolerance, 0)
        and np.allclose(first.shrinkage_target, second.shrinkage_target, tolerance, 0)
        and first.is_active == second.is_active
    )


def _has_large_shrunk_component(problem: Problem, result: EMResult) -> bool:
    if problem.dataset.missing_per_row:  # A large component can still lack complete rows.
        return False
    limits = problem.limits
    min_count = SMALL_COMPONENT_FACTOR * limits.min_covariance_rows * limits.duplication_factor
    return bool(
        result.regularizer.required_shrinkage_counts[result.statistics.counts > min_count].any()
    )
