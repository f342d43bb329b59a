"""The solver of the mixture estimators: the global search, or EM from given initializations."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mixtura._utils.records import replace
from mixtura._utils.validation import make_rng
from mixtura.data.validated_data import ValidatedData
from mixtura.em.final_run import run_to_convergence
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.loop import evaluate_initialization, run_plain_em_step
from mixtura.em.m_step import MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.estimators.initialization import (
    SKLEARN_INIT_METHODS,
    InitialParameters,
    SklearnInitializer,
)
from mixtura.estimators.validation import resolve_random_state, resolve_seed
from mixtura.fitting.driver import (
    attach_prior,
    find_best_fit,
    get_final_problem,
    select_best_result,
)
from mixtura.fitting.preprocessing import PreparedFit, compute_unpenalized_statistics
from mixtura.fitting.prior import (
    compute_lower_bound_constant,
    inherit_prior,
    resolve_prior_defaults,
)
from mixtura.search.random_starts import initialize_from_kmeans
from mixtura.search.subsampling import choose_sample_size
from mixtura.search.tuning import MAX_SHORT_RUN_ITERATIONS, SIGNIFICANT_GAIN
from mixtura.search.variational import finalize_variational_result, sort_by_weight

SKLEARN_DEFAULT_TOL = 1e-3
# The short EM runs of the search would exceed a smaller `max_iter`.
MIN_SEARCH_ITERATIONS = MAX_SHORT_RUN_ITERATIONS


@dataclass
class VerboseLogger:
    """Prints the progress of a fit, as `verbose` and `verbose_interval` do in scikit-learn."""

    level: int
    interval: int
    _start_time: float = field(default_factory=time.perf_counter)

    def log_message(self, message: str, details: str = "") -> None:
        """Print `message` if `level` > 0, with any `details` and the elapsed time if above 1."""
        if not self.level:
            return
        if details and self.level > 1:
            elapsed_seconds = time.perf_counter() - self._start_time
            message += f"\t after {elapsed_seconds:.5f} s\t {details}"
        print(message)

    def log_iteration(self, iteration: int, change: float) -> None:
        if self.level and iteration % self.interval == 0:
            self.log_message(f"  Iteration {iteration}", f"ll change {change:.5f}")

    def log_result(self, converged: bool, lower_bound: float) -> None:
        outcome = "converged" if converged else "did not converge"
        self.log_message(f"Initialization {outcome}.", f"lower bound {lower_bound:.5f}")


def convert_to_lower_bounds(objectives: Any, total_weight: float, constant: float | None) -> Any:
    """Return `objectives`, which are totals over rows, as scikit-learn's `lower_bound_` values.

    The result is `objectives` / `total_weight` if `constant` is None (maximum likelihood), and
    otherwise `objectives` − `constant`.
    """
    return objectives / total_weight if constant is None else objectives - constant


def _compute_lower_bounds(problem: Problem, objectives: Any) -> Any:
    spec = problem.spec
    constant = compute_lower_bound_constant(spec.prior) if spec.is_variational else None
    return convert_to_lower_bounds(objectives, problem.dataset.total_weight, constant)


def _count_active_components(result: EMResult) -> int:
    return int(np.count_nonzero(result.statistics.counts >= MIN_ACTIVE_COUNT))


def _has_new_cluster(candidate: EMResult, incumbent: EMResult) -> bool:
    """Return whether `candidate` improves on `incumbent` by adding active components.

    The log-likelihood must increase by more than `SIGNIFICANT_GAIN`.
    """
    has_more_components = _count_active_components(candidate) > _count_active_components(incumbent)
    gain = candidate.statistics.log_likelihood - incumbent.statistics.log_likelihood
    return bool(has_more_components and gain > SIGNIFICANT_GAIN)


@dataclass
class EstimatorSolver:
    """A solver for `fit_dataset` that implements scikit-learn's parameters.

    Attributes:
        init_params: "search", or one of `SKLEARN_INIT_METHODS`.
        n_init: The number of initializations; for the search, the minimum number.
        max_iter: The maximum number of iterations of a run.
        tol: The convergence threshold, in the units of `lower_bound_`. None runs to the optimum.
        initial_parameters: The values of the `*_init` parameters, or of a warm start.
        previous_lower_bound: The `lower_bound_` of the previous fit for a warm start; otherwise −∞.
        restarts_empty_components: Whether to repeat the search if a component is empty. This
            applies to a variational warm start from a search result, because EM cannot reactivate
            an empty component.
        random_state: The estimator's `random_state` parameter.
        logger: The logger that implements `verbose`.
    """

    init_params: str
    n_init: int
    max_iter: int
    tol: float | None
    initial_parameters: InitialParameters
    previous_lower_bound: float
    restarts_empty_components: bool
    random_state: Any
    logger: VerboseLogger

    @property
    def can_search(self) -> bool:
        return self.max_iter >= MIN_SEARCH_ITERATIONS

    @property
    def uses_search(self) -> bool:
        """Whether the result is that of the global search, with no further EM run."""
        return (
            self.can_search
            and self.init_params not in SKLEARN_INIT_METHODS
            and self.initial_parameters.is_empty
        )

    @property
    def sklearn_compatible(self) -> bool:
        """Whether to run plain EM with scikit-learn's stopping rule."""
        return not self.can_search or self.tol is not None

    def __call__(self, prepared_fit: PreparedFit, problem: Problem) -> EMResult:
        """Return the best EM result for `problem`, under the configuration of `prepared_fit`."""
        if prepared_fit.config.has_factors:
            return self._fit_factor_model(prepared_fit, problem)
        if self.uses_search:
            self.logger.log_message("Initialization 0")
            return self._finalize_result(problem, self._run_search(prepared_fit, problem))
        config = prepared_fit.config
        if not (self.initial_parameters.prior and config.prior):
            return self._run_all_initializations(prepared_fit, problem)
        prior = inherit_prior(config.prior, self.initial_parameters.prior)
        _, prior_params = resolve_prior_defaults(
            prior, problem, config.k, prepared_fit.column_reduction
        )
        result = self._run_all_initializations(prepared_fit, problem.with_prior(prior_params))
        return attach_prior(result, prior_params)

    def _run_search(self, prepared_fit: PreparedFit, problem: Problem) -> EMResult:
        tol = self.tol
        if tol and problem.spec.is_variational:  # The variational `lower_bound_` is a total.
            tol /= problem.dataset.total_weight
        config = replace(prepared_fit.config, tol=tol, min_starts=self.n_init)
        if prepared_fit.prior and config.k == 1:  # Empirical Bayes requires several clusters.
            config = replace(config, prior=prepared_fit.prior)
        return find_best_fit(
            problem, config, make_rng(resolve_seed(self.random_state)), is_final=self.uses_search
        )

    def _fit_factor_model(self, prepared_fit: PreparedFit, problem: Problem) -> EMResult:
        """Return the best result for the factor model `problem`, which has no plain EM step."""
        config = replace(prepared_fit.config, tol=self.tol, min_starts=self.n_init)
        parameters = self.initial_parameters
        rng = make_rng(resolve_seed(self.random_state))
        inits: Iterable[Any] = ["search"]
        if parameters.means is not None:
            inits = [parameters.build_mixture(problem)]
        elif self.init_params in SKLEARN_INIT_METHODS:
            initializer = self._create_sklearn_initializer(prepared_fit.data, config.k)
            inits = (initializer.draw_labels(problem, config.k) for _ in range(self.n_init))
        results = []
        for index, init in enumerate(inits):
            self.logger.log_message(f"Initialization {index}")
            result = find_best_fit(problem, replace(config, init=init), rng)
            if parameters.means is None and parameters.weights is not None:
                model = prepared_fit.restore_parameters(result.model.parameters)
                completed = replace(parameters, means=model.means, covariances=model.covariances)
                result = find_best_fit(
                    problem, replace(config, init=completed.build_mixture(problem)), rng
                )
            results.append(self._finalize_result(problem, result) if result.history else result)
        return max(results, key=lambda result: result.statistics.log_likelihood)

    def _run_all_initializations(self, prepared_fit: PreparedFit, problem: Problem) -> EMResult:
        """Run EM on `problem` from each initialization, and return the best result."""
        results = []
        for index, fallback in enumerate(self._iter_fallbacks(prepared_fit, problem)):
            self.logger.log_message(f"Initialization {index}")
            initialization = self.initial_parameters.build_initialization(problem, fallback)
            if self.sklearn_compatible:
                results.append(self._run_plain_em(prepared_fit, problem, initialization))
            else:
                result = run_to_convergence(problem, initialization, None)
                results.append(self._finalize_result(problem, result))
        if not self.sklearn_compatible:
            best = select_best_result(problem, results)
        elif problem.max_iter:
            best = max(results, key=lambda result: result.history[-1])
        else:
            best = results[-1]

        may_restart = self.restarts_empty_components and self.can_search
        if may_restart and best.statistics.counts.min() < MIN_ACTIVE_COUNT:
            candidate = finalize_variational_result(
                problem, self._run_search(prepared_fit, problem), None, prior_changed=True
            )
            if _has_new_cluster(candidate, best):
                return self._finalize_result(problem, candidate)
        return best

    def _iter_fallbacks(
        self, prepared_fit: PreparedFit, problem: Problem
    ) -> Iterator[Initialization | None]:
        """Yield one initialization per run, to supply the values missing from `initial_parameters`.

        Yield a single None if `initial_parameters` requires no fallback.
        """
        k = prepared_fit.config.k
        uses_sklearn_method = self.init_params in SKLEARN_INIT_METHODS
        has_means = self.initial_parameters.means is not None
        if self.initial_parameters.is_complete or (has_means and not uses_sklearn_method):
            yield None
        elif uses_sklearn_method:
            initializer = self._create_sklearn_initializer(prepared_fit.data, k)
            for _ in range(self.n_init):
                yield initializer.draw_initialization(problem, k)
        elif self.can_search:
            yield sort_by_weight(problem, self._run_search(prepared_fit, problem))
        else:
            rng = make_rng(resolve_seed(self.random_state))
            for _ in range(self.n_init):
                sample = problem.dataset.sample_rows(choose_sample_size(problem, k), rng)
                initialization = initialize_from_kmeans(problem.with_subsample(sample), k, rng)
                yield sort_by_weight(problem, initialization)

    def _create_sklearn_initializer(self, data: ValidatedData, k: int) -> SklearnInitializer:
        if not data.is_in_memory:
            raise ValueError(
                f"init_params={self.init_params!r} requires X in memory. "
                "Use init_params='search', or pass means_init."
            )
        rows = data.rows
        if k > len(rows):
            raise ValueError(
                f"init_params={self.init_params!r} requires at least n_components={k} rows, "
                f"regardless of their weights, but X has {len(rows)}. Lower n_components, or use "
                "init_params='search'."
            )
        if data.missing_per_row:
            rows = np.where(np.isnan(rows), np.nanmean(rows, 0), rows)
        random_state = resolve_random_state(self.random_state)
        return SklearnInitializer(self.init_params, rows, random_state, self.sklearn_compatible)

    def _run_plain_em(
        self, prepared_fit: PreparedFit, problem: Problem, initialization: Initialization
    ) -> EMResult:
        """Return the result of plain EM from `initialization`, with scikit-learn's stopping rule.

        Each lower bound is computed before its M-step, so the returned model is one iteration ahead
        of the last lower bound.
        """
        k = prepared_fit.config.k
        if not problem.max_iter:
            if not prepared_fit.prior:  # Normalize the weights.
                initialization = initialization.extract_submixture(list(range(k)))
            return evaluate_initialization(problem, initialization)
        if problem.structure.has_iterative_m_step:
            problem = problem.with_exact_m_step()
        if not problem.spec.auto_regularize:
            problem = replace(problem, reinitialize_empty=False)
        offset = prepared_fit.log_jacobian
        if prepared_fit.column_reduction:
            evaluated = evaluate_initialization(problem, initialization)
            offset = prepared_fit.compute_log_likelihood_offset(
                evaluated, compute_unpenalized_statistics(problem, evaluated)
            )
        # With `tol=None`, stop when the total objective changes by less than `SKLEARN_DEFAULT_TOL`.
        # If `max_iter` is reached first, scikit-learn's criterion determines `converged`.
        reporting_tol = SKLEARN_DEFAULT_TOL if self.tol is None else self.tol
        stopping_tol = reporting_tol
        if self.tol is None and not prepared_fit.prior:
            stopping_tol /= problem.dataset.total_weight

        current = Initialization(
            model=initialization.model,
            regularizer=problem.limits.create_regularizer(k),
            reinitialization_count=initialization.reinitialization_count,
        )
        lower_bound = self.previous_lower_bound
        change = math.inf
        history: list[float] = []
        while len(history) < problem.max_iter:
            current, statistics, objective = run_plain_em_step(problem, current)
            history.append(objective)
            previous_bound = lower_bound
            lower_bound = _compute_lower_bounds(problem, objective + offset)
            change = lower_bound - previous_bound
            self.logger.log_iteration(len(history), change)
            if abs(change) < stopping_tol:
                break
        converged = bool(abs(change) < reporting_tol)
        self.logger.log_result(converged, lower_bound)
        if prepared_fit.column_reduction:
            statistics = evaluate_initialization(problem, current).statistics
        return EMResult(
            model=current.model,
            regularizer=current.regularizer,
            reinitialization_count=current.reinitialization_count,
            statistics=statistics,
            history=history,
            converged=converged,
        )

    def _finalize_result(self, problem: Problem, result: EMResult) -> EMResult:
        """Log the iterations of the accelerated run `result`, and return it with `converged` set.

        If the run reached `max_iter` with `tol=None`, it counts as converged if its last change is
        below `SKLEARN_DEFAULT_TOL`.
        """
        if result.converged and not self.logger.level:
            return result
        final_problem = get_final_problem(problem, result)
        lower_bounds = _compute_lower_bounds(final_problem, np.array(result.history))
        changes = np.diff(lower_bounds, prepend=-math.inf)
        converged = result.converged
        if not converged and self.tol is None:
            converged = bool(abs(changes[-1]) < SKLEARN_DEFAULT_TOL)
        for iteration, change in enumerate(changes, 1):
            self.logger.log_iteration(iteration, change)
        self.logger.log_result(converged, lower_bounds[-1])
        return replace(result, converged=converged)
