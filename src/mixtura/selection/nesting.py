"""Final EM runs of the candidates, with likelihoods that are monotonic in model nesting.

A model is nested in another if it has no more components and its structure is a special case of the
other's structure. No model may have a lower likelihood than a model nested in it, unless
that model owes its likelihood to discrete or clipped columns. Routine shrinkage gives up likelihood
to save parameters, so a shrunk model is also exempt if its criterion is better than all of theirs.
"""

from collections import defaultdict
from collections.abc import Iterator

from mixtura.em.final_run import LOOSE_TOLERANCE
from mixtura.model.structures import CovarianceStructure
from mixtura.selection.candidate import CandidateModel
from mixtura.selection.grid import ModelGrid
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.tuning import TIGHT_TOLERANCE_MARGIN

RunsByStructure = dict[CovarianceStructure, dict[int, ScoredRun]]  # inner keys: ascending k


def enforce_nesting(grid: ModelGrid, candidates: list[CandidateModel]) -> dict[ModelKey, ScoredRun]:
    """Return a converged run for each of the `candidates` of `grid`, by model key.

    Each is the candidate's best run that improves on all of `candidates` that are nested in it. If
    no run improves on them, the best run of those nested models is returned instead.
    """
    best_criterion = grid.find_best_criterion(candidates)
    tol = grid.config.fit_config.tol
    can_accept_trials = tol is None and grid.config.criterion != "cv"
    final_runs: RunsByStructure = defaultdict(dict)

    def finish_run(candidate: CandidateModel, run: ScoredRun) -> ScoredRun:
        if run is candidate.finished_run:
            return run
        use_loose_tolerance = (
            grid.compute_adjusted_criterion(run) > best_criterion + TIGHT_TOLERANCE_MARGIN
        )
        result = run.result
        # The regularization of a trial run may be unnecessary at the optimum.
        regularizer = result.regularizer
        is_regularized = regularizer.is_active or regularizer.shrinkage_counts.any()
        is_optimum = result.converged and not is_regularized
        is_precise = _has_negligible_gain(result.history)
        is_sufficient = is_precise or not grid.is_competitive(run, best_criterion)
        if can_accept_trials and use_loose_tolerance and is_optimum and is_sufficient:
            return run
        return candidate.add_converged_run(result, tol, use_loose_tolerance)

    def is_improvement(run: ScoredRun, nested_run: ScoredRun, tolerance: float = 0.0) -> bool:
        if run.is_improvement_on(nested_run, tolerance):
            return True
        key = run.model_key
        return grid.candidates[key].expects_shrinkage and all(
            grid.compute_adjusted_criterion(run) < grid.compute_adjusted_criterion(other)
            for structure, runs_by_k in final_runs.items()
            for k, other in runs_by_k.items()
            if k <= key.k and structure.is_nested_in(key.structure)
        )

    def finish_candidate(candidate: CandidateModel) -> ScoredRun:
        nested_run = _find_best_nested_run(final_runs, candidate.model_key)
        if nested_run is None:
            return finish_run(candidate, candidate.best_run)
        for run in _iter_trial_runs(candidate, nested_run):
            # A trial run may gain another nat.
            if is_improvement(run, nested_run, tolerance=1):
                finished_run = finish_run(candidate, run)
                if is_improvement(finished_run, nested_run):
                    return finished_run
        return nested_run

    for level in _group_by_nesting_level(candidates):
        for candidate, run in grid.map_candidates(finish_candidate, level).items():
            final_runs[candidate.problem.structure][candidate.k] = run
    return {
        ModelKey(structure, k): run
        for structure, runs_by_k in final_runs.items()
        for k, run in runs_by_k.items()
    }


def _has_negligible_gain(history: list[float]) -> bool:
    """Return whether the objective in `history` gained under `LOOSE_TOLERANCE` in two steps."""
    return len(history) > 2 and history[-1] - history[-3] < LOOSE_TOLERANCE


def _group_by_nesting_level(candidates: list[CandidateModel]) -> list[list[CandidateModel]]:
    """Return `candidates` in groups, such that a nested model is always in an earlier group."""
    candidates_by_level = defaultdict(list)
    for candidate in candidates:
        structure = candidate.problem.structure
        level = candidate.k + structure.volume + structure.shape + structure.orientation
        candidates_by_level[level].append(candidate)
    return [candidates_by_level[level] for level in sorted(candidates_by_level)]


def _find_best_nested_run(final_runs: RunsByStructure, key: ModelKey) -> ScoredRun | None:
    """Return the run in `final_runs` with the highest likelihood among models nested in `key`."""
    nested_runs = []
    for structure, runs_by_k in final_runs.items():
        if structure.is_nested_in(key.structure):
            # Within a structure, the final run of each k improves on those of smaller k.
            largest_k = next((k for k in reversed(runs_by_k) if k <= key.k), None)
            if largest_k is not None:
                nested_runs.append(runs_by_k[largest_k])
    return max(nested_runs, key=lambda run: run.log_likelihood, default=None)


def _iter_trial_runs(candidate: CandidateModel, nested_run: ScoredRun) -> Iterator[ScoredRun]:
    """Yield the best run of `candidate`, and then a new trial run from `nested_run`."""
    yield candidate.best_run
    yield candidate.add_run(candidate.run_trial(candidate.initialize_from_run(nested_run)))
