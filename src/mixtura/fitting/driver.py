"""The fit driver: initialization, the search on a subsample, and the final EM run on all rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace

import numpy as np

from mixtura._utils.limits import MAX_SEARCH_COMPONENTS
from mixtura.distribution.mixture import Mixture
from mixtura.em.final_run import run_to_convergence
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.loop import evaluate_initialization, run_single_e_step
from mixtura.em.problem import Problem
from mixtura.em.regularization import InsufficientPrecisionError
from mixtura.em.variational import PriorParams
from mixtura.fitting.config import FitConfig
from mixtura.fitting.low_rank import expand_row_span, fit_factor_model, fit_wide_model, is_wide_fit
from mixtura.fitting.prior import get_prior_estimator
from mixtura.model.parameters import Parameters
from mixtura.search.empirical_bayes import (
    PriorEstimator,
    compute_width_ratio,
    estimate_clusters,
    inflates_clusters,
)
from mixtura.search.histogram import aggregate_duplicates
from mixtura.search.initialization import (
    initialize_from_labels,
    initialize_from_parameters,
    initialize_single_gaussian,
    select_fitted_columns,
)
from mixtura.search.large_data import (
    refine_on_full_data,
    refine_on_growing_samples,
    refit_in_best_order,
    split_components,
)
from mixtura.search.multistart import MultistartSearch
from mixtura.search.precision import converge_short_run, run_in_float32
from mixtura.search.random_starts import RANDOM_INITIALIZERS
from mixtura.search.scoring import compute_penalized_score
from mixtura.search.subsampling import Strata, choose_sample_size, trim_heavy_weights
from mixtura.search.tuning import SIGNIFICANT_GAIN
from mixtura.search.variational import create_search, finalize_variational_result

# Below this many multiply-adds per iteration (about 2 ms), additional runs take negligible time.
LOW_COST_STEP_FLOPS = 1e8
LOW_COST_START_COUNT = 5  # The default number of restarts below `LOW_COST_STEP_FLOPS`.
MAX_PRIOR_UPDATES = 5  # The maximum number of empirical Bayes iterations.
# Splits are retried if the prior's variance exceeded the new estimate by this factor, because
# such a prior can merge clusters.
RESPLIT_RATIO = 10


@dataclass(frozen=True)
class EMResultWithPrior(EMResult):
    """An EM result with its prior, which may differ from the prior of the input problem."""

    prior: PriorParams


def attach_prior(result: EMResult, prior: PriorParams) -> EMResultWithPrior:
    """Return `result` with the `prior` under which it was obtained."""
    values = {field.name: getattr(result, field.name) for field in fields(EMResult)}
    return EMResultWithPrior(**values, prior=prior)


def get_final_problem(problem: Problem, result: EMResult) -> Problem:
    """Return `problem` with the prior under which `result` was obtained."""
    return problem.with_prior(result.prior) if isinstance(result, EMResultWithPrior) else problem


def retry_in_float64(
    problem: Problem, solver: Callable[[Problem], EMResult]
) -> tuple[Problem, EMResult]:
    """Run `solver` on `problem`, and again in float64 if the precision is insufficient.

    Returns the problem with the dtype and the prior that were used, and the result.
    """
    try:
        result = solver(problem)
    except InsufficientPrecisionError:
        problem = problem.to_float64()
        result = solver(problem)
    return get_final_problem(problem, result), result


def find_best_fit(
    problem: Problem, config: FitConfig, rng: np.random.Generator, is_final: bool = False
) -> EMResult:
    """Return the best EM result for `problem` from the initializations that `config` specifies.

    The prior may be estimated from the data; `get_final_problem` returns the one that was used.
    If `is_final`, only `build_fit` uses the result, so full covariances may stay in a row span.
    """
    if problem.spec.has_factors:
        return fit_factor_model(problem, config, rng)
    problem = problem.with_sgd_seed(rng)
    if is_wide_fit(problem, config):
        result = fit_wide_model(problem, config, rng)
        return result if is_final else expand_row_span(problem, result)
    estimator = get_prior_estimator(config.prior) if config.prior else None
    initialization = _create_deterministic_initialization(problem, config)
    if initialization:
        if estimator:
            return _run_empirical_bayes(problem, config, initialization, estimator)
        return run_to_convergence(problem, initialization, config.tol)

    problem = aggregate_duplicates(problem)
    if estimator:
        return _run_empirical_bayes_search(problem, config, estimator, rng)
    result = _solve_from_random_starts(problem, config, rng)
    if problem.spec.is_variational:
        return finalize_variational_result(problem, result, config.tol)
    return result


def select_best_result(problem: Problem, results: Iterable[EMResult]) -> EMResult:
    """Return the element of `results` with the highest penalized score for `problem`.

    Scoring is skipped if there is only one result.
    """
    candidates = list(results)
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda result: compute_penalized_score(problem, result))


def get_start_count(problem: Problem, config: FitConfig) -> int:
    """Return the number of "kmeans" or "random" initializations: `config.starts`, or a default."""
    is_low_cost = problem.estimate_step_flops(config.k) < LOW_COST_STEP_FLOPS
    return config.starts or (LOW_COST_START_COUNT if is_low_cost else 1)


def _create_deterministic_initialization(
    problem: Problem, config: FitConfig
) -> Initialization | None:
    """Return the initialization of `problem` if it requires no random draws; otherwise None.

    That applies if `config.init` is a mixture or a partition, if all rows are labeled, or if k = 1
    without a noise component.
    """
    init = config.init
    k = config.k
    ordered_problem = replace(problem, exact_m_step=True, preserve_order=True)
    if isinstance(init, Mixture):
        layout = problem.structure.get_layout(problem.dataset.shape[1])
        covariances = (
            layout.from_diagonals(init.variances) if layout.is_diagonal else init.covariances
        )
        weights, means, covariances = select_fitted_columns(
            problem, init.weights, init.means, covariances
        )
        parameters = Parameters(weights=weights, means=means, covariances=covariances)
        if init.degrees_of_freedom is not None:
            parameters = parameters._replace(degrees_of_freedom=init.degrees_of_freedom)
        return initialize_from_parameters(ordered_problem, parameters)
    if not isinstance(init, str):
        return initialize_from_labels(ordered_problem, init, k)
    if problem.dataset.has_labels and problem.constraints.is_fully_labeled:
        return initialize_from_labels(ordered_problem, None, k)
    if k == 1 and not problem.spec.has_noise:
        return initialize_single_gaussian(problem)
    return None


# Random initializations


def _solve_from_random_starts(
    problem: Problem, config: FitConfig, rng: np.random.Generator
) -> EMResult:
    """Return the best converged result of the initialization method that `config.init` names."""
    assert isinstance(config.init, str)
    trimmed_problem = trim_heavy_weights(problem, config.k, rng)
    search_problem = trimmed_problem or problem
    if config.init == "search":
        result = _run_global_search(search_problem, config, rng)
    else:
        results = [
            _run_random_start(search_problem, config, config.init, rng)
            for _ in range(get_start_count(search_problem, config))
        ]
        result = select_best_result(search_problem, results)
    return run_to_convergence(problem, result, config.tol) if trimmed_problem else result


def _draw_subsample(problem: Problem, k: int, rng: np.random.Generator) -> Problem:
    """Return `problem` restricted to a random sample of rows, sized for `k` components."""
    return problem.with_subsample(problem.dataset.sample_rows(choose_sample_size(problem, k), rng))


def _run_random_start(
    problem: Problem, config: FitConfig, init_method: str, rng: np.random.Generator
) -> EMResult:
    """Return the converged result from one initialization by `init_method`."""
    sample_problem = _draw_subsample(problem, config.k, rng)
    initialization = RANDOM_INITIALIZERS[init_method](sample_problem, config.k, rng)
    if sample_problem.is_subsample and problem.accelerate and config.tol is None:
        strata = Strata(problem.dataset, np.empty(0, np.intp))
        initial = evaluate_initialization(sample_problem, initialization)
        initialization = refine_on_growing_samples(problem, initial, strata, rng, try_moves=False)
    result = run_to_convergence(problem, initialization, config.tol)
    return refit_in_best_order(problem, result, config.tol)


def _run_global_search(problem: Problem, config: FitConfig, rng: np.random.Generator) -> EMResult:
    """Return the best result of a multistart search on a subsample, converged on all rows."""
    k = config.k
    if k > MAX_SEARCH_COMPONENTS:
        raise ValueError(
            f"k is {k:,}, above the limit of {MAX_SEARCH_COMPONENTS:,} for the search. Use a "
            "smaller k, or k-means initialization."
        )

    def run_search(sample_problem: Problem) -> MultistartSearch:
        search = create_search(sample_problem, k, rng)
        search.run_restarts(config.starts)
        if config.min_starts > search.start_count:
            search.run_restarts(config.min_starts - search.start_count)
        return search

    sample_problem = _draw_subsample(problem, k, rng)
    search = run_in_float32(run_search, sample_problem)
    if sample_problem.is_subsample:
        return refine_on_full_data(problem, search, config.tol)
    return _converge_best_result(sample_problem, search, config.tol)


def _converge_best_result(
    problem: Problem, search: MultistartSearch, tol: float | None
) -> EMResult:
    """Return the best result of `search`, converged to `tol` on `problem`.

    A short run does not show whether EM ends at a degenerate optimum. While it does, the next best
    non-degenerate results are converged too.
    """
    best, *others = search.candidates
    results = [converge_short_run(problem, best.result, tol)]
    for score, result in others:
        if not results[-1].regularizer.is_active or score < best.score - SIGNIFICANT_GAIN:
            break
        if not result.regularizer.is_active:
            results.append(converge_short_run(problem, result, tol))
    return select_best_result(problem, results)


# Variational inference with an estimated prior


def _run_empirical_bayes(
    problem: Problem, config: FitConfig, initialization: Initialization, estimator: PriorEstimator
) -> EMResult:
    """Return the EM result from `initialization` under a prior that `estimator` estimates.

    EM is repeated, at most `MAX_PRIOR_UPDATES` times, while the prior inflates a cluster's
    variance.
    """
    statistics = run_single_e_step(problem, initialization, problem.dataset)[0]
    prior = estimator.estimate_bounded_prior(
        problem.spec.prior, estimate_clusters(problem, statistics)
    )
    for _ in range(MAX_PRIOR_UPDATES):
        problem = problem.with_prior(prior)
        reinitialization = _create_deterministic_initialization(problem, config) or initialization
        result = run_to_convergence(problem, reinitialization, config.tol)
        prior = estimator.estimate_bounded_prior(
            prior, estimate_clusters(problem, result.statistics)
        )
        if not inflates_clusters(problem.spec.prior, prior):
            break
    return attach_prior(result, problem.spec.prior)


def _run_empirical_bayes_search(
    problem: Problem, config: FitConfig, estimator: PriorEstimator, rng: np.random.Generator
) -> EMResult:
    """Return the best result from random initializations, under a prior from `estimator`.

    The search uses the pooled prior. Its result is then refitted under the bounded prior, which is
    re-estimated at most `MAX_PRIOR_UPDATES` times.
    """
    problem = problem.with_prior(estimator.estimate_initial_prior(problem, rng))
    result = _solve_from_random_starts(problem, config, rng)
    last_split_prior = problem.spec.prior
    finalized_result = None
    for _ in range(MAX_PRIOR_UPDATES):
        clusters = estimate_clusters(problem, result.statistics)
        split_prior = estimator.estimate_split_prior(problem.spec.prior, clusters)
        if (
            config.init == "search"
            and compute_width_ratio(last_split_prior, split_prior) > RESPLIT_RATIO
        ):
            last_split_prior = split_prior
            result = split_components(problem.with_prior(split_prior), result, rng)
            clusters = estimate_clusters(problem, result.statistics)
        bounded_prior = estimator.estimate_bounded_prior(problem.spec.prior, clusters)
        if result is finalized_result and not inflates_clusters(problem.spec.prior, bounded_prior):
            break
        problem = problem.with_prior(bounded_prior)
        result = finalize_variational_result(problem, result, config.tol, prior_changed=True)
        finalized_result = result
    return attach_prior(result, problem.spec.prior)
