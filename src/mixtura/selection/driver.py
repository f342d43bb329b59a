"""The stages of model selection: fill the grid, converge the top candidates, select the best."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mixtura._utils.messages import InputError, Option
from mixtura.fitting.result import Scores
from mixtura.selection.adjustments import (
    Adjustment,
    AdjustmentReason,
    compute_adjustment,
    find_adjustment_reasons,
)
from mixtura.selection.cross_validation import CrossValidation
from mixtura.selection.grid import ModelGrid
from mixtura.selection.grid_search import fill_grids, find_required_k
from mixtura.selection.nesting import enforce_nesting
from mixtura.selection.refinement import search_candidate
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.screening import Screening, get_screening_sample_size
from mixtura.selection.tuning import FOLD_COUNT

ScoresByModel = dict[ModelKey, float]
RunsByModel = dict[ModelKey, ScoredRun]


class ScreenedRun(NamedTuple):
    """A run that was not converged on all rows, because its criterion was too far from the best."""

    scored_run: ScoredRun
    scores: Scores  # on all rows
    is_exact: bool  # False if `scores` are estimated from a sample
    adjusted_criterion: float  # on all rows


@dataclass(frozen=True)
class GridResult:
    """The outcome of a grid search, in which each model is converged, screened out or skipped.

    Attributes:
        best_key: The selected model.
        k_values: The numbers of components that were tried, ascending.
        finished_runs: The converged run of each model, or the run of a nested model if the model
            did not improve on it.
        screened_runs: The last run of each model that was screened out.
        skip_reasons: The reason for each skipped model.
        adjustments: The adjustment to the criterion of each model that was not skipped.
        cv_scores: The cross-validation scores, if the criterion is "cv".
    """

    best_key: ModelKey
    k_values: list[int]
    finished_runs: RunsByModel
    screened_runs: dict[ModelKey, ScreenedRun]
    skip_reasons: dict[ModelKey, str]
    adjustments: dict[ModelKey, Adjustment]
    cv_scores: ScoresByModel = field(default_factory=dict)

    @property
    def best_run(self) -> ScoredRun:
        return self.finished_runs[self.best_key]


def select_best_model(grid: ModelGrid, on_k_fitted: Callable[[], None]) -> GridResult:
    """Fit the models of `grid.config`, and return the selected model and each model's outcome.

    `grid` must have no candidates yet. `on_k_fitted` is called once for each k, after the first fit
    of its models.
    """
    problem = grid.problem
    dataset = problem.dataset
    sample_size = get_screening_sample_size(grid)
    if sample_size < dataset.expanded_row_count:
        sample = dataset.sample_rows(sample_size, grid.rng)
        search_grid = grid.create_empty_grid(problem.with_subsample(sample))
        screening = Screening(sample_grid=search_grid, full_grid=grid)
        select_model = partial(_select_by_screening, screening)
    else:
        expanded_dataset = dataset.expand_frequency_weights()
        search_grid = grid.create_empty_grid(problem.with_dataset(expanded_dataset))
        select_model = partial(_select_on_all_rows, search_grid)
    cross_validation = None
    if grid.config.criterion == "cv":
        cross_validation = CrossValidation.from_grid(search_grid)

    # The stopping rule in k uses trial runs. Converged runs, or runs on all rows, can select a
    # larger k, and the grid must then be extended beyond that k.
    required_k = 0
    while True:
        cv_scores = _fill_grid(search_grid, cross_validation, on_k_fitted, required_k)
        grid_result = select_model(cv_scores)
        required_k = find_required_k(search_grid, grid_result.best_key.k)
        if not required_k:
            return grid_result


def _fill_grid(
    grid: ModelGrid,
    cross_validation: CrossValidation | None,
    on_k_fitted: Callable[[], None],
    required_k: int,
) -> ScoresByModel:
    """Fit the models of `grid` up to at least `required_k` components.

    Returns the score of each model under `cross_validation`, or an empty dict if that is None.
    """

    def find_best_key() -> ModelKey:
        if cross_validation:
            return _find_best_key(cross_validation.compute_current_scores(), grid.get_best_runs())
        return grid.find_best_candidate().model_key

    fold_grids = cross_validation.grids if cross_validation else []
    fill_grids([grid, *fold_grids], find_best_key, on_k_fitted, required_k)
    if not grid.candidates:
        key, reason = next(iter(grid.skip_reasons.items()))
        raise ValueError(
            f"No model can be fitted. With k = {key.k}: {reason}. Change k, or the other options."
        )
    if not cross_validation:
        return {}
    cv_scores = cross_validation.compute_final_scores()
    best_key = _find_best_key(cv_scores, grid.get_best_runs())
    search_candidate(grid.candidates[best_key])
    return cv_scores


def _find_best_key(scores: ScoresByModel, runs: RunsByModel) -> ModelKey:
    """Return the key that minimizes `scores` plus the criterion adjustment of its run in `runs`.

    A model whose entry in `runs` is the run of a nested model is not eligible.
    """
    eligible_keys = [key for key, run in runs.items() if run.model_key == key and key in scores]
    if not eligible_keys:
        raise InputError(
            "No model can be fitted with ",
            Option("criterion", "cv"),
            f", which holds out 1/{FOLD_COUNT} of the rows. Use a smaller k, or another criterion.",
        )
    return min(eligible_keys, key=lambda key: scores[key] + runs[key].criterion_adjustment)


def _select_on_all_rows(grid: ModelGrid, cv_scores: ScoresByModel) -> GridResult:
    """Return the selection result for `grid`, which was fitted to all rows.

    Models are ranked by `cv_scores`, or by the information criterion if `cv_scores` is empty.
    """
    if cv_scores:
        finished_runs = enforce_nesting(grid, list(grid.candidates.values()))
        return GridResult(
            best_key=_find_best_key(cv_scores, finished_runs),
            k_values=list(grid.candidates_by_k),
            finished_runs=finished_runs,
            screened_runs={},
            skip_reasons=grid.skip_reasons,
            adjustments=_compute_cv_adjustments(cv_scores, finished_runs),
            cv_scores=cv_scores,
        )
    best_criterion = grid.find_best_criterion()
    top_candidates = {
        key
        for key, candidate in grid.candidates.items()
        if not candidate.is_expensive or grid.is_competitive(candidate.best_run, best_criterion)
    }
    return _converge_top_candidates(grid, top_candidates)


def _select_by_screening(screening: Screening, cv_scores: ScoresByModel) -> GridResult:
    """Return the selection result on all rows, from the sample fits of `screening`.

    Models are ranked by the sample's `cv_scores`, or by the information criterion if `cv_scores` is
    empty.
    """
    sample_grid = screening.sample_grid
    full_grid = screening.full_grid
    if not cv_scores:
        screening.promote_best_sample_model(sample_grid.find_best_candidate().model_key)
        screening.run_local_search()
        top_candidates = {
            key for key, candidate in full_grid.candidates.items() if candidate.finished_run
        }
        return _converge_top_candidates(full_grid, top_candidates, screening)

    best_key = _find_best_key(cv_scores, sample_grid.get_best_runs())
    screening.promote_best_sample_model(best_key)
    finished_runs = enforce_nesting(full_grid, [full_grid.candidates[best_key]])
    scale = full_grid.problem.dataset.total_weight / sample_grid.problem.dataset.total_weight
    return GridResult(
        best_key=best_key,
        k_values=list(sample_grid.candidates_by_k),
        finished_runs=finished_runs,
        screened_runs=_collect_screened_runs(full_grid, finished_runs, best_key, screening),
        skip_reasons=sample_grid.skip_reasons,
        adjustments=_compute_cv_adjustments(cv_scores, sample_grid.get_best_runs(), scale),
        cv_scores={key: scale * score for key, score in cv_scores.items()},
    )


def _converge_top_candidates(
    grid: ModelGrid, top_candidates: set[ModelKey], screening: Screening | None = None
) -> GridResult:
    """Run `top_candidates` to convergence, and return the result by the information criterion.

    Any other model of `grid` or `screening` that then ranks first is also run to convergence.
    """
    while True:
        candidates = [
            candidate for key, candidate in grid.candidates.items() if key in top_candidates
        ]
        finished_runs = enforce_nesting(grid, candidates)
        scores = {  # `_find_best_key` adds the adjustment back.
            key: grid.compute_adjusted_criterion(run) - run.criterion_adjustment
            for key, run in finished_runs.items()
        }
        best_key = _find_best_key(scores, finished_runs)
        best_criterion = grid.compute_adjusted_criterion(finished_runs[best_key])
        screened_runs = _collect_screened_runs(grid, finished_runs, best_key, screening)
        better_key = _find_better_model(screened_runs, best_criterion)
        if better_key is None:
            break
        if screening and better_key not in grid.candidates:
            screening.promote_model(better_key)
        top_candidates = top_candidates | {better_key}

    criterion = grid.config.criterion
    adjustments = {key: compute_adjustment(run, criterion) for key, run in finished_runs.items()}
    for key, screened in screened_runs.items():
        adjustments[key] = Adjustment(
            amount=screened.adjusted_criterion - getattr(screened.scores, criterion),
            reasons=find_adjustment_reasons(screened.scored_run, in_sample=key in grid.candidates),
        )
    search_grid = screening.sample_grid if screening else grid
    return GridResult(
        best_key=best_key,
        k_values=list(search_grid.candidates_by_k),
        finished_runs=finished_runs,
        screened_runs=screened_runs,
        skip_reasons=search_grid.skip_reasons,
        adjustments=adjustments,
    )


def _find_better_model(
    screened_runs: dict[ModelKey, ScreenedRun], best_criterion: float
) -> ModelKey | None:
    """Return the best key in `screened_runs`, or None if it is not below `best_criterion`."""
    if not screened_runs:
        return None
    key = min(screened_runs, key=lambda key: screened_runs[key].adjusted_criterion)
    return key if screened_runs[key].adjusted_criterion < best_criterion else None


def _collect_screened_runs(
    grid: ModelGrid, finished_runs: RunsByModel, best_key: ModelKey, screening: Screening | None
) -> dict[ModelKey, ScreenedRun]:
    """Return a `ScreenedRun` for each model of `grid` or `screening` not in `finished_runs`.

    Scores of models fitted only to the sample are estimated with the run of `best_key` as a control
    variate.
    """
    screened_runs = {
        key: ScreenedRun(
            scored_run=run,
            scores=run.scores,
            is_exact=True,
            adjusted_criterion=grid.compute_adjusted_criterion(run),
        )
        for key, run in grid.get_best_runs().items()
        if key not in finished_runs
    }
    if screening:
        best_run = finished_runs[best_key]
        for key, sample_run in screening.sample_grid.get_best_runs().items():
            if key not in grid.candidates:
                screened_runs[key] = ScreenedRun(
                    scored_run=sample_run,
                    scores=screening.estimate_scores(sample_run, best_run),
                    is_exact=screening.is_exact,
                    adjusted_criterion=screening.estimate_adjusted_criterion(sample_run, best_run),
                )
    return screened_runs


def _compute_cv_adjustments(
    cv_scores: ScoresByModel, runs: RunsByModel, scale: float = 1.0
) -> dict[ModelKey, Adjustment]:
    """Return the adjustment to `cv_scores` for each of `runs`, multiplied by `scale`."""
    adjustments = {}
    for key, run in runs.items():
        amount = run.criterion_adjustment
        reasons = find_adjustment_reasons(run)
        if run.model_key != key:  # The run is that of a nested model, so use that model's score.
            amount += cv_scores.get(run.model_key, math.nan) - cv_scores.get(key, math.nan)
            reasons |= {AdjustmentReason.NO_IMPROVEMENT}
        adjustments[key] = Adjustment(amount=scale * amount, reasons=reasons)
    return adjustments
