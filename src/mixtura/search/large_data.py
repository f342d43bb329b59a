"""Refinement of the best mixture on a sample into an optimum on all rows.

The search is first repeated on an importance sample. It continues on a histogram if binning reduces
the row count enough, and otherwise on samples of increasing size. The final EM run uses all rows.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from mixtura.em.final_run import MAX_RELAXATION_ITERATIONS, run_to_convergence
from mixtura.em.initialization import EMResult, Initialization, rematch_components
from mixtura.em.loop import evaluate_initialization
from mixtura.em.problem import Problem
from mixtura.search.histogram import build_histogram, is_histogram_suitable
from mixtura.search.initialization import initialize_from_parameters
from mixtura.search.multistart import MultistartSearch, SplitMergeResult, run_short_em
from mixtura.search.precision import converge_short_run, run_in_float32
from mixtura.search.scoring import compute_penalized_score
from mixtura.search.subsampling import Strata, choose_sample_size, stratify_rows
from mixtura.search.tuning import (
    MAX_ROWS_FOR_MOVES,
    MIN_ROWS_PER_PARAMETER,
    OUTLIER_BASE_GAIN,
    OUTLIER_GAIN_PER_PARAMETER,
    SAMPLE_GROWTH_FACTOR,
)
from mixtura.search.variational import VariationalSearch, create_search


class StageResult(NamedTuple):
    """The outcome of the search on one sample. It keeps no reference to the rows."""

    result: EMResult
    try_moves: bool  # whether a component is spare, for a cluster that more rows may reveal


def refine_on_full_data(problem: Problem, search: MultistartSearch, tol: float | None) -> EMResult:
    """Return a run on all rows of `problem`, converged to `tol`, from the best result of `search`.

    `search` must have run on a sample of the rows.
    """
    rng = search.rng
    sample = search.problem.dataset.load_into_memory().with_dtype(problem.dataset.dtype)
    result = search.candidates[0].result
    strata = stratify_rows(problem, sample, result)
    result, try_moves = run_in_float32(
        partial(_search_importance_sample, result, rng),
        strata.create_subproblem(problem, sample.shape[0], rng),
    )

    refined = _refine_on_histogram(problem, result, rng)
    if refined is None:
        result = refine_on_growing_samples(problem, result, strata, rng, try_moves)
        result = converge_short_run(problem, result, tol)
    else:
        previous_iteration_count = int(MAX_RELAXATION_ITERATIONS)
        result = run_to_convergence(problem, refined, tol, previous_iteration_count)
    return refit_in_best_order(problem, result, tol)


def refit_in_best_order(problem: Problem, result: EMResult, tol: float | None) -> EMResult:
    """Return `result`, or a refit to `tol` with reordered components if that scores higher.

    A sample may have too few labels to determine which order matches the constraints of `problem`.
    """
    reordered = rematch_components(problem, result)
    if reordered is None:
        return result
    reordered_result = run_to_convergence(problem, reordered, tol)
    return max(result, reordered_result, key=partial(compute_penalized_score, problem))


def _summarize_outcome(outcome: SplitMergeResult) -> StageResult:
    diagnosis = outcome.diagnosis
    is_variational = diagnosis.tester.problem.spec.is_variational
    return StageResult(outcome.best.result, is_variational or diagnosis.has_redundant_component)


def _can_try_moves_on_all_rows(problem: Problem) -> bool:
    dataset = problem.dataset
    return dataset.shape[0] <= min(MAX_ROWS_FOR_MOVES, dataset.max_rows_in_memory)


def split_components(problem: Problem, result: EMResult, rng: np.random.Generator) -> EMResult:
    """Return the variational `result`, improved by split moves on all rows of `problem`.

    No components are merged. If `problem` has too many rows for moves, `result` is returned
    unchanged.
    """
    if not _can_try_moves_on_all_rows(problem):
        return result
    k = problem.spec.prior.component_count
    search = VariationalSearch(problem.load_into_memory(), k, rng, only_splits=True)
    return search.optimize_initialization(result).best.result


def _search_importance_sample(
    incumbent: EMResult, rng: np.random.Generator, subproblem: Problem
) -> StageResult:
    """Return `incumbent`, with any clusters of the importance sample `subproblem` that it lacks."""
    search = create_search(subproblem, len(incumbent.model.weights), rng)
    initial = evaluate_initialization(subproblem, incumbent)
    refitted = search.add_short_run(incumbent)
    gain = refitted.result.statistics.log_likelihood - initial.statistics.log_likelihood
    parameter_count = subproblem.count_parameters(search.k)
    if gain > OUTLIER_GAIN_PER_PARAMETER * parameter_count + OUTLIER_BASE_GAIN:
        search.run_restarts(None)  # Far outliers have displaced the components from their clusters.
    return _summarize_outcome(search.run_split_merge(search.candidates[0], only_if_redundant=True))


def _search_from(
    initialization: Initialization, rng: np.random.Generator, problem: Problem
) -> StageResult:
    """Return a short run from `initialization`, after moves if a component is redundant."""
    search = create_search(problem, len(initialization.model.weights), rng)
    outcome = search.optimize_initialization(initialization, only_if_redundant=True)
    return _summarize_outcome(outcome)


def _refine_on_histogram(
    problem: Problem, result: EMResult, rng: np.random.Generator
) -> Initialization | None:
    """Return an initialization for `problem` from split-and-merge moves and EM on a histogram.

    `result` determines the bin widths and the starting point. Returns None if the bins are too many
    or too coarse.
    """
    if not is_histogram_suitable(problem, result):
        return None
    histogram = build_histogram(problem, result)
    if histogram is None:
        return None
    short_result = _search_from(result, rng, histogram.problem).result
    long_result = run_to_convergence(histogram.problem, short_result, None)
    for binned_result in (long_result, short_result):
        parameters = histogram.remove_binning_variance(binned_result)
        if parameters is not None:
            return initialize_from_parameters(problem, parameters)
    return None


def _list_sample_sizes(problem: Problem, k: int, try_moves: bool) -> list[int]:
    """Return the ascending sizes of the samples of `problem` on which to refine `k` components."""
    n = problem.dataset.shape[0]
    max_rows = problem.dataset.max_rows_in_memory
    # Where the likelihood is flat, EM on fewer rows would only overfit.
    min_size = max(
        choose_sample_size(problem, k) * math.sqrt(SAMPLE_GROWTH_FACTOR),
        MIN_ROWS_PER_PARAMETER * problem.count_parameters(k),
    )
    level_count = int(math.log(n / min_size, SAMPLE_GROWTH_FACTOR))
    sizes = {min(n // SAMPLE_GROWTH_FACTOR**level, max_rows) for level in range(1, level_count + 1)}
    if try_moves and (not sizes or _can_try_moves_on_all_rows(problem)):
        sizes.add(min(max_rows, MAX_ROWS_FOR_MOVES))
    return sorted(sizes)


def refine_on_growing_samples(
    problem: Problem, result: EMResult, strata: Strata, rng: np.random.Generator, try_moves: bool
) -> EMResult:
    """Return `result` after short runs on increasingly large samples from `strata`.

    If `try_moves`, split-and-merge moves are tried while a component is redundant, because more
    rows can reveal a cluster for it to model.
    """
    n = problem.dataset.shape[0]
    k = len(result.model.weights)
    for size in _list_sample_sizes(problem, k, try_moves):
        if size < n:
            subproblem = strata.create_subproblem(problem, size, rng)
        elif try_moves:
            subproblem = problem.load_into_memory()
        else:
            break
        if try_moves:
            result, try_moves = run_in_float32(partial(_search_from, result, rng), subproblem)
        else:
            result = run_short_em(subproblem, result, k)
    return result
