"""Refinement of the runs of a fitted grid.

The best candidate gets a global search, and every improvement warm-starts the neighboring models.
"""

import math
from collections import defaultdict

from mixtura.model.structures import CovarianceStructure
from mixtura.search.multistart import MultistartSearch
from mixtura.search.tuning import MIN_ROWS_PER_TESTED_PARAMETER, MIN_SCORE_GAIN
from mixtura.selection.candidate import CandidateModel
from mixtura.selection.grid import ModelGrid
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.tuning import (
    LEADING_STRUCTURE_COUNT,
    MAX_COMPLETE_K,
    MAX_EXTRA_SEARCH_STEP_FLOPS,
    MAX_FAILED_MOVES,
    MAX_REFINEMENT_ROUNDS,
    MAX_SEARCH_STEP_FLOPS,
    MIN_WARM_START_GAIN,
)
from mixtura.selection.warm_starts import (
    initialize_by_birth,
    initialize_by_merging,
    initialize_from_run_statistics,
)

WarmStarts = dict[CandidateModel, list[ScoredRun]]  # the source runs of each candidate


def refine_grid(grid: ModelGrid) -> None:
    """Improve the runs of `grid` by warm starts from larger k, and by global searches.

    The best candidate is searched, and so is any other that becomes best. If a search does not
    confirm its candidate's run, local optima are likely, so the runners-up are searched too.
    """
    _warm_start_from_larger_k(grid)
    is_confirmed = True
    for _ in range(MAX_REFINEMENT_ROUNDS):
        candidate = _choose_search_candidate(grid, includes_runners_up=not is_confirmed)
        if candidate is None:
            break
        baseline = candidate.best_score
        is_confirmed = search_candidate(candidate)
        is_best = candidate is grid.find_best_candidate()
        if is_best or candidate.best_score > baseline + MIN_SCORE_GAIN:
            _propagate_runs(grid, [candidate])

    structure, best_k = grid.find_best_candidate().model_key
    for k in grid.candidates_by_k:
        if k < best_k:  # Any of these could be the elbow.
            fit_trailing_models(grid, [grid.get_model_key(structure, k)])


# Global search


def _allows_extra_search(candidate: CandidateModel) -> bool:
    """Return whether `candidate` has a low cost, and the many local optima of several columns."""
    d = candidate.problem.dataset.shape[1]
    return d > 1 and candidate.step_flops <= MAX_EXTRA_SEARCH_STEP_FLOPS


def _choose_search_candidate(grid: ModelGrid, includes_runners_up: bool) -> CandidateModel | None:
    """Return the best candidate of `grid` if it has not been searched, and otherwise None.

    If `includes_runners_up`, the next competitive candidate is returned in place of None.
    """
    best, *others = grid.rank_candidates()
    if not best.is_searched:
        return best
    best_criterion = grid.compute_adjusted_criterion(best.best_run)
    for candidate in others if includes_runners_up else []:
        is_eligible = not candidate.is_searched and _allows_extra_search(candidate)
        if is_eligible and grid.is_competitive(candidate.best_run, best_criterion):
            return candidate
    return None


def search_candidate(candidate: CandidateModel) -> bool:
    """Run the global search of `fit` on `candidate`, and return whether it confirms the best run.

    It does if both have the same score. Otherwise local optima are likely, so the better of the two
    gets further moves. So does a model with few rows per parameter.
    """
    has_run = candidate.has_run
    candidate.is_searched = has_run  # A first run has yet to be compared with the warm starts.
    if candidate.k == 1 or (has_run and candidate.step_flops > MAX_SEARCH_STEP_FLOPS):
        return True
    previous_score = candidate.best_score
    search = MultistartSearch(candidate.problem, candidate.k, candidate.rng)
    # With many components on non-Gaussian data, some split is always significant, so the default
    # would run every restart.
    search.run_restarts(1 if candidate.is_expensive and candidate.k > MAX_COMPLETE_K else None)
    gain = candidate.add_run(search.candidates[0].result).penalized_score - previous_score
    is_confirmed = abs(gain) < 1  # A trial run may stop a nat below its optimum.
    if gain < 0 and not is_confirmed:
        candidate.add_run(search.optimize_initialization(candidate.best_run.result).best.result)
    min_rows = MIN_ROWS_PER_TESTED_PARAMETER * candidate.parameter_count
    is_in_doubt = not is_confirmed or candidate.problem.dataset.total_weight < min_rows
    can_remove_component = candidate.k > max(2, candidate.problem.constraints.min_components)
    if is_in_doubt and has_run and can_remove_component and _allows_extra_search(candidate):
        _run_random_moves(candidate)
    return is_confirmed


def _run_random_moves(candidate: CandidateModel) -> None:
    """Remove and add random components of `candidate` until `MAX_FAILED_MOVES` in a row fail.

    Unlike in a split-and-merge move, EM also runs between the removal and the addition.
    """
    problem = candidate.problem
    k = candidate.k
    rng = candidate.rng
    failure_count = 0
    while failure_count < MAX_FAILED_MOVES:
        previous_score = candidate.best_score
        merge_attempt, split_attempt = rng.integers(k, size=2).tolist()
        smaller = CandidateModel(problem, k - 1, candidate.excess_duplicates, rng)
        smaller.try_initialization(
            initialize_by_merging(problem, candidate.best_run, merge_attempt)
        )
        if failure_count % 2:
            initialization = initialize_by_birth(problem, smaller.best_run, rng).initialization
        else:
            initialization = initialize_from_run_statistics(
                problem, smaller.best_run, k, split_attempt
            )
        candidate.try_initialization(initialization)
        has_improved = candidate.best_score > previous_score + MIN_SCORE_GAIN
        failure_count = 0 if has_improved else failure_count + 1


# Warm starts from another k


def _warm_start_from_larger_k(grid: ModelGrid) -> None:
    """Warm-start each candidate of `grid` from k + 1 if its run appears to be a local optimum.

    The test is that k + 1 is competitive, and that its gain exceeds half the gain from k − 1 to k
    plus `MIN_WARM_START_GAIN`. k descends, so that an improvement can continue to the next k.
    """
    best_criterion = grid.find_best_criterion()
    for k in sorted(grid.candidates_by_k.keys() - {1}, reverse=True):
        warm_starts = {}
        for candidate in grid.candidates_by_k[k]:
            larger_run = grid.find_best_run(candidate.problem.structure, k + 1)
            if not larger_run or candidate.has_visited_partition(larger_run):
                continue
            if not grid.is_competitive(larger_run, best_criterion):
                continue
            log_likelihood = candidate.best_run.adjusted_log_likelihood
            next_gain = larger_run.adjusted_log_likelihood - log_likelihood
            previous_gain = -math.inf
            if smaller_run := grid.find_best_run(candidate.problem.structure, k - 1):
                previous_gain = log_likelihood - smaller_run.adjusted_log_likelihood
            if next_gain > previous_gain / 2 + MIN_WARM_START_GAIN:
                warm_starts[candidate] = [larger_run]
        _run_warm_starts(grid, warm_starts)


def _propagate_runs(grid: ModelGrid, sources: list[CandidateModel]) -> None:
    """Warm-start the neighbors of `sources`, and then those of the best candidates that improve.

    The neighbors of a model have its k, or its structure and k ± 1. The first source also
    gets births.
    """
    for _ in range(MAX_REFINEMENT_ROUNDS):
        baselines = grid.get_best_runs()
        runs_by_k = defaultdict(list)
        warm_starts: WarmStarts = defaultdict(list)
        for source in sources:
            runs_by_k[source.k].append(source.best_run)
            for k in (source.k - 1, source.k + 1):
                key = ModelKey(source.problem.structure, k)
                if k > 1 and grid.is_available(key):
                    warm_starts[grid.get_or_add_candidate(key)].append(source.best_run)
        best_run = sources[0].best_run
        best_criterion = grid.find_best_criterion()
        # An estimate of the gain is too uncertain to exclude a competitive model.
        for candidate in grid.candidates_by_k[best_run.k]:
            if candidate.has_visited_partition(best_run) or not candidate.has_run:
                continue
            if grid.is_competitive(candidate.best_run, best_criterion):
                warm_starts[candidate].append(best_run)
        _run_warm_starts(grid, warm_starts)
        larger = grid.candidates.get(ModelKey(best_run.problem.structure, best_run.k + 1))
        if larger:
            for _ in range(larger.attempt_count):
                larger.try_birth(best_run)
            if _has_only_degenerate_warm_starts(larger, best_run):
                search_candidate(larger)
        fit_trailing_models(grid, grid.list_model_keys(grid.find_best_candidate().k))
        for k in sorted(runs_by_k.keys() - {1}):
            warm_start_across_structures(grid, grid.candidates_by_k[k], runs_by_k[k])

        best_criterion = grid.find_best_criterion()
        sources = [
            candidate
            for candidate in grid.rank_candidates()
            if grid.is_competitive(candidate.best_run, best_criterion)
            and _has_improved(candidate.best_run, baselines.get(candidate.model_key))
        ][:LEADING_STRUCTURE_COUNT]
        if not sources:
            return


def _has_only_degenerate_warm_starts(candidate: CandidateModel, source_run: ScoredRun) -> bool:
    """Return whether the unsearched `candidate` is degenerate although `source_run` is not.

    Under shared axes, one small component can ruin the fit of all, which another start may avoid.
    """
    if candidate.is_searched or not candidate.problem.structure.requires_rotation:
        return False
    is_source_degenerate = source_run.result.regularizer.is_active
    return candidate.best_run.result.regularizer.is_active and not is_source_degenerate


def _has_improved(run: ScoredRun, baseline: ScoredRun | None) -> bool:
    if baseline is None:
        return True
    return run.adjusted_log_likelihood > baseline.adjusted_log_likelihood + MIN_WARM_START_GAIN


def _run_warm_starts(grid: ModelGrid, warm_starts: WarmStarts) -> None:
    grid.run_trials(
        lambda candidate: candidate.warm_start_from_run(*warm_starts[candidate]), list(warm_starts)
    )


# Warm starts from another structure


def fit_trailing_models(grid: ModelGrid, keys: list[ModelKey]) -> None:
    """Fit those of the models `keys`, which have the same k, that `grid` skipped as trailing."""
    keys = [key for key in keys if grid.is_available(key) and key not in grid.candidates]
    if keys:
        source_runs = [candidate.best_run for candidate in grid.candidates_by_k[keys[0].k]]
        candidates = [grid.get_or_add_candidate(key) for key in keys]
        warm_start_across_structures(grid, candidates, source_runs)


def warm_start_across_structures(
    grid: ModelGrid, candidates: list[CandidateModel], source_runs: list[ScoredRun]
) -> None:
    """Warm-start each of `candidates` from at most one of `source_runs`, which have the same k.

    It is the untried run with the highest estimate of the candidate's log-likelihood, if that is a
    gain of `MIN_WARM_START_GAIN`. Runs whose components all have enough rows take precedence.
    """
    if not candidates:
        return
    smaller_runs = {
        candidate.problem.structure: grid.find_best_run(
            candidate.problem.structure, candidate.k - 1
        )
        for candidate in grid.candidates_by_k[candidates[0].k]
    }
    warm_starts = {}
    for candidate in candidates:
        threshold = -math.inf
        if candidate.has_run:
            threshold = candidate.best_run.adjusted_log_likelihood + MIN_WARM_START_GAIN
            threshold = max(threshold, candidate.required_log_likelihood)
        priorities = {}
        for run in source_runs:
            estimate = _estimate_log_likelihood(candidate, run, smaller_runs)
            if estimate > threshold and not candidate.has_visited_partition(run):
                has_enough_rows = run.min_count >= candidate.problem.limits.min_component_rows
                priorities[run] = (has_enough_rows, estimate)
        if priorities:
            warm_starts[candidate] = [max(priorities, key=priorities.__getitem__)]
    _run_warm_starts(grid, warm_starts)


def _estimate_log_likelihood(
    candidate: CandidateModel,
    source_run: ScoredRun,
    smaller_runs: dict[CovarianceStructure, ScoredRun | None],
) -> float:
    """Return the expected adjusted log-likelihood of `candidate` at the partition of `source_run`.

    A redundant parameter gains half a nat. A structure with fewer parameters also loses at least as
    much as it did in `smaller_runs`, the best run of each structure with k − 1 components.
    """
    added_parameters = candidate.parameter_count - source_run.scores.n_parameters
    difference = added_parameters / 2
    if added_parameters < 0:
        own_run = smaller_runs[candidate.problem.structure]
        other_run = smaller_runs[source_run.problem.structure]
        if own_run and other_run:
            observed = own_run.adjusted_log_likelihood - other_run.adjusted_log_likelihood
            difference = min(difference, observed)
    return source_run.adjusted_log_likelihood + difference
