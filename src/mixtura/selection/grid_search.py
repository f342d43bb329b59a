"""The grid search in order of increasing k, and its stopping rule.

The candidates for each k are warm-started from the previous k, and then from one another. The
structures that lead get more initializations, and an open-ended search skips those that trail.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice

from mixtura.em.shrinkage import compute_fade
from mixtura.fitting.driver import find_best_fit
from mixtura.model.structures import CovarianceStructure
from mixtura.search.initialization import fit_single_gaussian
from mixtura.search.random_starts import generate_initializations
from mixtura.search.tuning import INLIER_FRACTIONS
from mixtura.selection.candidate import CandidateModel
from mixtura.selection.grid import ModelGrid
from mixtura.selection.refinement import refine_grid, search_candidate, warm_start_across_structures
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.tuning import (
    COMPONENTS_PER_EXTRA_LOOKAHEAD,
    LEADING_STRUCTURE_COUNT,
    LOOKAHEAD,
    MAX_COMPLETE_K,
    MAX_SEARCH_STEP_FLOPS,
    MIN_PROBE_ROWS_PER_COMPONENT,
)

FEATURE_SCALING_COUNT = 4  # the scalings through which `generate_initializations` cycles


def fill_grids(
    grids: list[ModelGrid],
    find_best_key: Callable[[], ModelKey],
    on_k_fitted: Callable[[], None],
    required_k: int = 0,
) -> None:
    """Fit and refine the models of each requested k that is not yet in `grids`.

    Args:
        grids: The main grid, followed by those of any cross-validation folds.
        find_best_key: Returns the current best model, from whose k the lookahead is counted.
        on_k_fitted: Called once for each k, after its models are first fitted.
        required_k: The minimum k at which an open-ended search may stop.
    """
    main_grid = grids[0]
    config = main_grid.config

    def can_stop_at(k: int) -> bool:
        if not config.is_open_ended:
            return False
        if not main_grid.candidates_by_k[k]:
            return True
        return k >= max(required_k, _add_lookahead(find_best_key().k))

    remaining_k_values = [k for k in config.k_values if k not in main_grid.candidates_by_k]
    for k in remaining_k_values:
        for grid in grids:
            extend_grid(grid, k)
        on_k_fitted()
        if main_grid.candidates and (k == config.max_k or can_stop_at(k)):
            for grid in grids:
                refine_grid(grid)
            if can_stop_at(k):  # The refinement may have changed the best model.
                required_k = _probe_larger_k(main_grid)
                if not required_k:
                    return


# Adding one k


def extend_grid(grid: ModelGrid, k: int) -> None:
    """Add and fit the candidates with `k` components. `k` must exceed every k in `grid`."""
    previous_k = grid.max_fitted_k
    best_criterion = grid.find_best_criterion()
    keys = grid.add_models(k)
    if not keys:
        return
    leading_keys = _rank_keys(grid, keys, previous_k)[:LEADING_STRUCTURE_COUNT]
    restart_key = _choose_restart_key(grid, keys, leading_keys[0])
    priority_keys = {restart_key} | {
        key for key in leading_keys if _can_lead(grid, key, previous_k, best_criterion)
    }
    candidates = [
        grid.get_or_add_candidate(key)
        for key in keys
        if key in priority_keys or not _is_trailing(grid, key, best_criterion)
    ]
    if k == 1 or grid.config.uses_independent_starts:
        grid.map_candidates(partial(_fit_independently, grid), candidates)
    if k == 1:
        return

    # Once k is clearly too large, births are unlikely to change the selection.
    has_births = any(
        grid.is_competitive(candidate.best_run, best_criterion)
        for candidate in grid.candidates_by_k.get(k - 1, [])
    )

    def initialize_candidate(candidate: CandidateModel) -> None:
        key = candidate.model_key
        if key == restart_key:
            _restart_candidate(candidate, previous_k)
        elif previous_k < k - 1:
            candidate.try_random_initialization()
        smaller_run = grid.find_best_run(key.structure, previous_k)
        if smaller_run and has_births and key in leading_keys:
            _grow_leading_candidate(grid, candidate, smaller_run, is_best=key == leading_keys[0])
        elif smaller_run:
            candidate.warm_start_from_run(smaller_run)

    # An expensive candidate without priority is initialized only from another structure.
    grown_candidates = [
        candidate
        for candidate in candidates
        if candidate.model_key in priority_keys or not candidate.is_expensive
    ]
    grid.run_trials(initialize_candidate, grown_candidates)
    source_runs = [candidate.best_run for candidate in candidates if candidate.has_run]
    warm_start_across_structures(grid, candidates, source_runs)


def _grow_leading_candidate(
    grid: ModelGrid, candidate: CandidateModel, smaller_run: ScoredRun, is_best: bool
) -> None:
    """Initialize `candidate` from `smaller_run`, which has k − 1, by a split and by a birth.

    If its structure `is_best` and it is inexpensive, this is repeated with other components.
    """
    has_repeats = is_best and not candidate.is_expensive
    for attempt in range(candidate.attempt_count if has_repeats else 1):
        if attempt < smaller_run.k:
            candidate.warm_start_from_run(smaller_run)
        else:  # Every component has been split.
            candidate.try_random_initialization(feature_scaling=attempt - 1)
        # While splits improve the criterion, an expensive model saves the run of a birth.
        criterion = grid.compute_adjusted_criterion(candidate.best_run)
        if not candidate.is_expensive or criterion > grid.compute_adjusted_criterion(smaller_run):
            candidate.try_birth(smaller_run)


def _rank_keys(grid: ModelGrid, keys: list[ModelKey], previous_k: int) -> list[ModelKey]:
    """Return `keys`, sorted by the criteria of their structures at `previous_k`.

    Ties are broken in favor of the more flexible structure, which is later in `keys`.
    """

    def get_previous_criterion(key: ModelKey) -> float:
        run = grid.find_best_run(key.structure, previous_k)
        return grid.compute_adjusted_criterion(run) if run else math.inf

    keys_by_descending_flexibility = keys[::-1]
    return sorted(keys_by_descending_flexibility, key=get_previous_criterion)


def _can_lead(grid: ModelGrid, key: ModelKey, previous_k: int, best_criterion: float) -> bool:
    """Return whether the model `key` is inexpensive or was competitive at `previous_k`."""
    run = grid.find_best_run(key.structure, previous_k)
    if run and grid.is_competitive(run, best_criterion):
        return True
    return not grid.is_expensive(key)


def _choose_restart_key(grid: ModelGrid, keys: list[ModelKey], best_key: ModelKey) -> ModelKey:
    """Return `best_key`, or its tied form in `keys` if its rotations are expensive."""
    structure, k = best_key
    if structure.requires_rotation and grid.is_expensive(best_key):
        tied_key = _choose_tied_model(grid, structure, k)
        if tied_key is not None and tied_key in keys:
            return tied_key
    return best_key


def _restart_candidate(candidate: CandidateModel, previous_k: int) -> None:
    """Add a run of `candidate` that is independent of the runs with `previous_k` components.

    For an expensive model, a global search at each power of two replaces k-means at every k.
    """
    k = candidate.k
    if previous_k < k - 1:
        search_candidate(candidate)
    elif candidate.is_expensive and candidate.step_flops <= MAX_SEARCH_STEP_FLOPS:
        if k.bit_count() == 1:
            search_candidate(candidate)
    elif candidate.problem.dataset.shape[1] > 1:
        candidate.try_random_initialization(feature_scaling=k % FEATURE_SCALING_COUNT)


def _is_trailing(grid: ModelGrid, key: ModelKey, best_criterion: float) -> bool:
    """Return whether an open-ended search skips the model `key`.

    A structure that is not competitive with `best_criterion` is skipped until k has doubled.
    """
    config = grid.config
    if not config.is_open_ended or config.criterion == "cv" or config.uses_independent_starts:
        return False
    if key.k <= MAX_COMPLETE_K and not grid.is_expensive(key):
        return False
    for k in range(key.k - 1, key.k // 2, -1):
        run = grid.find_best_run(key.structure, k)
        if run:
            return not grid.is_competitive(run, best_criterion)
    return False


def _fit_independently(grid: ModelGrid, candidate: CandidateModel) -> None:
    """Add the runs of `candidate` that use no other model of `grid`."""
    problem = candidate.problem
    if candidate.k > 1:
        fit_config = replace(grid.config.fit_config, k=candidate.k)
        candidate.add_run(find_best_fit(problem, fit_config, candidate.rng), is_finished=True)
    elif problem.spec.has_noise:
        initializations = generate_initializations(problem, 1, candidate.rng)
        for initialization in islice(initializations, len(INLIER_FRACTIONS)):
            candidate.try_initialization(initialization)
    else:
        candidate.add_run(fit_single_gaussian(problem))


# Stopping an open-ended search


def find_required_k(grid: ModelGrid, best_k: int) -> int:
    """Return the k up to which `grid` must be extended before `best_k` can be selected.

    Returns 0 if no extension is needed or possible.
    """
    config = grid.config
    last_k = max(grid.candidates_by_k)
    required_k = min(_add_lookahead(best_k), config.max_k)
    if config.is_open_ended and grid.candidates_by_k[last_k] and last_k < required_k:
        return required_k
    return 0


def _add_lookahead(best_k: int) -> int:
    return best_k + LOOKAHEAD + best_k // COMPONENTS_PER_EXTRA_LOOKAHEAD


def _probe_larger_k(grid: ModelGrid) -> int:
    """Return a k beyond `grid` at which one random restart scores better than the best model.

    Returns 0 if no k in a geometric sequence does. The probe is needed because the criterion has a
    plateau over a range of k if many clusters form a ring or a lattice. With few rows a
    column, it even rises at first, because a component that spans several clusters is not shrunk.
    """
    best_criterion = grid.compute_adjusted_criterion(grid.find_best_candidate().best_run)
    largest_candidates = grid.candidates_by_k[grid.max_fitted_k]
    structure = grid.find_best_candidate(largest_candidates).problem.structure
    n, d = grid.problem.dataset.shape
    max_k = min(grid.config.max_k, n // MIN_PROBE_ROWS_PER_COMPONENT)
    k = max(grid.candidates_by_k)
    while k < max_k:
        k = min(2 * k, max_k)
        key = _choose_tied_model(grid, structure, k)
        if key and key in grid.list_preferred_keys(k):
            candidate = grid.create_candidate(key)
            is_mostly_shrunk = candidate.expects_shrinkage and compute_fade(n / k, d) > 1 / 2
            if candidate.step_flops > MAX_SEARCH_STEP_FLOPS and not is_mostly_shrunk:
                break
            if is_mostly_shrunk and candidate.step_flops <= MAX_SEARCH_STEP_FLOPS:
                search_candidate(candidate)  # EM cannot repair a poor partition of so few rows.
            else:
                grid.run_trials(CandidateModel.try_random_initialization, [candidate])
            if grid.compute_adjusted_criterion(candidate.best_run) < best_criterion:
                return k
    return 0


def _choose_tied_model(grid: ModelGrid, structure: CovarianceStructure, k: int) -> ModelKey | None:
    """Return the key for `k` components with the tied form of `structure`, or else `structure`.

    Returns None if neither is requested. A tied covariance is preferred because it has the lowest
    penalty for redundant components.
    """
    tied_structure = structure.to_simplest_equivalent(1, grid.problem.dataset.shape[1])
    requested_keys = grid.list_model_keys(k)
    for key in (grid.get_model_key(tied_structure, k), grid.get_model_key(structure, k)):
        if key in requested_keys:
            return key
    return None
