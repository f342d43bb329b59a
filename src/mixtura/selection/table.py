"""Construction of the `Selection`: each model's fit and status, the diagnostics and the elbow."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixtura._utils.formatting import format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind
from mixtura.em.initialization import EMResult
from mixtura.em.loop import evaluate_initialization
from mixtura.fitting.postprocessing import build_fit, build_unfinished_fit
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.fitting.result import Fit, Scores
from mixtura.model.structures import CovarianceStructure
from mixtura.selection.config import SelectionConfig
from mixtura.selection.driver import GridResult, ScreenedRun
from mixtura.selection.result import ResultRow, Selection
from mixtura.selection.scoring import ModelKey, ScoredRun
from mixtura.selection.tuning import MIN_ELBOW_GAIN_RATIO


class ModelOutcome(NamedTuple):
    fit: Fit | None  # None if the model was skipped
    status: str  # the public value of the column `status`


@dataclass(frozen=True)
class SelectionBuilder:
    """A builder of the `Selection` for `grid_result`, in the user's columns and structure names."""

    prepared_fit: PreparedFit
    config: SelectionConfig
    grid_result: GridResult

    def build_selection(self) -> Selection:
        """Return the selection, with a row for each requested structure name and each tried k."""
        keys = []
        rows = []
        outcomes = {}  # Equivalent structures have separate rows, but share one model.
        for name, structure in self._structures.items():
            for k in self.grid_result.k_values:
                key = ModelKey.from_structure(structure, k, self._column_count)
                if key not in outcomes:
                    outcomes[key] = self._build_outcome(key)
                keys.append(key)
                rows.append(self._build_row(name, key, outcomes[key]))

        criterion = self.config.criterion
        best_key = self.grid_result.best_key
        best_index = keys.index(best_key)
        best_row = rows[best_index]
        diagnostics = [*self._diagnose_ranking(best_row, rows), *self._diagnose_selection()]
        for index, row in enumerate(rows):
            if row.fit and keys[index] == best_key:
                rows[index] = row._replace(fit=_append_diagnostics(row.fit, *diagnostics))
            elif row.get_value(criterion) < best_row.get_value(criterion):
                status = f"{row.status}, passed over as degenerate"
                rows[index] = row._replace(status=status, is_passed_over=True)
        best_fit = rows[best_index].fit
        assert best_fit
        return Selection(
            best=best_fit,
            criterion=criterion,
            elbow=self._find_structure_elbow(self.config.structures[best_row.covariance]),
            _rows=tuple(rows),
            _fitted_column_count=self._column_count,
        )

    @cached_property
    def _column_count(self) -> int:
        return self.prepared_fit.problem.dataset.shape[1]

    @cached_property
    def _structures(self) -> dict[str, CovarianceStructure]:
        """The structures in the table, by name. For one column, "all" means EII and VII."""
        structures = self.config.structures
        if self.config.has_all_structures and self._column_count == 1:
            return {
                name: structure for name, structure in structures.items() if structure.is_spherical
            }
        return structures

    @cached_property
    def _log_likelihood_offset(self) -> float:
        """The log-likelihood that EM omits, under the best model."""
        best_run = self.grid_result.best_run
        return self.prepared_fit.compute_log_likelihood_offset(
            best_run.result, best_run.unpenalized_statistics
        )

    def _get_structure_name(self, key: ModelKey) -> str:
        """Return the first requested name of a structure that is equivalent to the model `key`."""
        return next(
            name
            for name, structure in self._structures.items()
            if ModelKey.from_structure(structure, key.k, self._column_count) == key
        )

    def _count_parameters(self, key: ModelKey) -> int:
        count = self.prepared_fit.problem.with_structure(key.structure).count_parameters(key.k)
        return count + self.config.fit_config.observation.parameter_count

    # Rows

    def _build_row(self, name: str, key: ModelKey, outcome: ModelOutcome) -> ResultRow:
        """Return the row for `outcome` of the model `key`, under the structure name `name`."""
        fit = outcome.fit
        if fit and fit.covariance != name:
            fit = replace(fit, covariance=name)
        row = ResultRow(
            covariance=name,
            k=key.k,
            n_parameters=fit.n_parameters if fit else self._count_parameters(key),
            status=outcome.status,
            fit=fit,
            cv=self.grid_result.cv_scores.get(key, math.nan) - 2 * self.prepared_fit.log_jacobian,
            family=self.config.fit_config.family,
        )
        if fit is None:
            return row
        adjustment = self.grid_result.adjustments[key]
        return row._replace(
            adjusted_criterion=row.get_value(self.config.criterion) + adjustment.amount,
            adjustment_reason=adjustment.format_reasons(),
        )

    def _build_outcome(self, key: ModelKey) -> ModelOutcome:
        grid_result = self.grid_result
        if key in grid_result.skip_reasons:
            return ModelOutcome(fit=None, status=f"skipped: {grid_result.skip_reasons[key]}")
        if key in grid_result.screened_runs:
            return self._build_screened_outcome(grid_result.screened_runs[key])
        run = grid_result.finished_runs[key]
        if run.model_key != key:
            return self._build_nested_outcome(key, run)
        return self._build_fitted_outcome(run)

    def _build_fitted_outcome(self, run: ScoredRun) -> ModelOutcome:
        fit = build_fit(
            self.prepared_fit,
            run.problem,
            run.result,
            self._get_structure_name(run.model_key),
            run.unpenalized_statistics,
            check_outliers=run.model_key == self.grid_result.best_key,
        )
        status = "regularised" if run.result.regularizer.is_active else "fitted"
        if self.config.fit_config.has_reached_max_iter(fit.converged):
            status += ", not converged"
        return ModelOutcome(fit, status)

    def _build_nested_outcome(self, key: ModelKey, nested_run: ScoredRun) -> ModelOutcome:
        """Return the outcome of the model `key`, none of whose runs improved on `nested_run`."""
        fit = build_fit(
            self.prepared_fit,
            nested_run.problem,
            _pad_components(nested_run, key.k),
            self._get_structure_name(key),
            check_outliers=False,
        )
        nested_model = f"{self._get_structure_name(nested_run.model_key)} with k = {nested_run.k}"
        padding = ", with a component duplicated" if nested_run.k < key.k else ""
        diagnostic = Diagnostic(
            DiagnosticKind.NO_IMPROVEMENT,
            f"No non-degenerate fit of this model improved on the nested model {nested_model}. "
            f"This fit has the parameters of the nested model{padding}.",
        )
        fit = replace(fit, n_parameters=self._count_parameters(key), notes=(*fit.notes, diagnostic))
        return ModelOutcome(fit, f"no sound improvement on {nested_model}")

    def _build_screened_outcome(self, screened: ScreenedRun) -> ModelOutcome:
        run = screened.scored_run
        log_likelihood = screened.scores.log_likelihood + self._log_likelihood_offset
        fit = build_unfinished_fit(
            self.prepared_fit,
            run.problem,
            run.result,
            self._get_structure_name(run.model_key),
            replace(screened.scores, log_likelihood=log_likelihood),
        )
        qualifier_clause = "" if screened.is_exact else ", and its scores are estimates"
        diagnostic = Diagnostic(
            DiagnosticKind.SCREENED_OUT,
            f"This model was screened out before it converged on all rows{qualifier_clause}. "
            "To run it to convergence, pass its mixture to fit as init.",
        )
        return ModelOutcome(_append_diagnostics(fit, diagnostic), "screened out")

    # Diagnostics of the best fit

    def _diagnose_ranking(self, best_row: ResultRow, rows: list[ResultRow]) -> Iterator[Diagnostic]:
        """Yield a diagnostic if any of `rows` has a lower unadjusted criterion than `best_row`."""
        criterion = self.config.criterion
        best_value = best_row.get_value(criterion)
        lower_rows = [row for row in rows if row.get_value(criterion) < best_value]
        if not lower_rows:
            return
        lowest_row = min(lower_rows, key=lambda row: row.get_value(criterion))
        name = criterion.upper()
        yield Diagnostic(
            DiagnosticKind.ADJUSTED_RANKING,
            f"The models were ranked by {name} adjusted for degeneracies. {lowest_row.covariance} "
            f"with k = {lowest_row.k} has a lower {name} than this model, "
            f"{lowest_row.get_value(criterion):.2f} against {best_value:.2f}, but an adjusted "
            f"{name} of {_format_adjusted_criterion(lowest_row)} against "
            f"{_format_adjusted_criterion(best_row)}.",
        )

    def _diagnose_selection(self) -> Iterator[Diagnostic]:
        """Yield diagnostics if the best k is the largest tried, or if rows are duplicated."""
        best_run = self.grid_result.best_run
        yield from diagnose_k_at_limit(best_run.k, self.grid_result.k_values)

        n = best_run.scores.n_rows
        weight_clause = (
            ", counted by weight," if self.prepared_fit.problem.dataset.has_weights else ""
        )
        duplication_factor = best_run.problem.limits.duplication_factor
        if duplication_factor > 1:
            effective_rows = format_count(round(n / duplication_factor), "row")
            yield Diagnostic(
                DiagnosticKind.DUPLICATE_ROWS,
                f"Many rows{weight_clause} are duplicates, which do not support more components. "
                f"The models were compared at an effective sample size of {effective_rows}.",
            )

        excess_duplicates = best_run.excess_duplicates
        distinct_count = len(excess_duplicates.rows)
        if distinct_count:
            duplicate_count = round(float(excess_duplicates.fractions.sum()) * n)
            if distinct_count == 1:
                distinct_rows_phrase = "a single row that occurs far more often than its neighbors"
            else:
                distinct_rows_phrase = (
                    f"{distinct_count} distinct rows that occur far more often than their neighbors"
                )
            yield Diagnostic(
                DiagnosticKind.EXCESS_DUPLICATES,
                f"About {duplicate_count:,} rows{weight_clause} are duplicates of "
                f"{distinct_rows_phrase}. The duplicates were fitted, but excluded from the "
                "comparison of models. A component may still consist only of them.",
            )

    # The elbow

    def _find_structure_elbow(self, structure: CovarianceStructure) -> int:
        """Return the elbow of the adjusted log-likelihood of `structure` as a function of k."""
        scores_by_k = {}
        for k in self.grid_result.k_values:
            key = ModelKey.from_structure(structure, k, self._column_count)
            if key not in self.grid_result.skip_reasons:
                scores_by_k[k] = self._compute_adjusted_scores(key)
        return find_elbow(scores_by_k)

    def _compute_adjusted_scores(self, key: ModelKey) -> Scores:
        """Return the scores of the model `key` on all rows, without any degenerate gain."""
        if key in self.grid_result.screened_runs:
            screened = self.grid_result.screened_runs[key]
            run = screened.scored_run
            scores = screened.scores
        else:
            run = self.grid_result.finished_runs[key]
            scores = replace(run.scores, n_parameters=self._count_parameters(key))
        degenerate_gain = run.criterion_adjustment / 2 * scores.n_rows / run.scores.n_rows
        return replace(scores, log_likelihood=scores.log_likelihood - degenerate_gain)


def diagnose_k_at_limit(best_k: int, k_values: list[int]) -> Iterator[Diagnostic]:
    """Yield a diagnostic if `best_k` is the last of several ascending `k_values`."""
    if len(k_values) > 1 and best_k == k_values[-1]:
        yield Diagnostic(
            DiagnosticKind.K_AT_LIMIT,
            f"The best k, {best_k}, is the largest that was tried. A larger k may be better.",
        )


def find_elbow(scores_by_k: Mapping[int, Scores]) -> int:
    """Return the last k in `scores_by_k` whose gain is a large multiple of every later gain.

    A gain is the increase in log-likelihood per added component. It is bounded below by its BIC
    penalty, because smaller gains are sampling noise. Hierarchical clusters give earlier elbows
    with larger ratios, so a ratio needs to reach only the square root of the largest ratio. If no
    ratio reaches `MIN_ELBOW_GAIN_RATIO`, the elbow is the last k whose gain exceeds its BIC
    penalty.
    """
    k_values = np.array(sorted(scores_by_k))
    curve = [scores_by_k[k] for k in k_values.tolist()]
    gains = np.diff(np.maximum.accumulate([scores.log_likelihood for scores in curve]))
    added_parameters = np.diff([scores.n_parameters for scores in curve])
    bic_penalties = np.maximum(added_parameters, 1) * np.log(curve[0].n_rows) / 2
    slopes = np.maximum(gains, bic_penalties) / np.diff(k_values)
    max_later_slopes = np.maximum.accumulate(slopes[::-1])[::-1][1:]
    ratios = slopes[:-1] / max_later_slopes
    if len(ratios) and ratios.max() >= MIN_ELBOW_GAIN_RATIO:
        is_elbow = ratios >= max(MIN_ELBOW_GAIN_RATIO, np.sqrt(ratios.max()))
        return int(k_values[1:-1][is_elbow][-1])
    is_significant = np.r_[True, gains > bic_penalties]
    return int(k_values[is_significant][-1])


def _pad_components(run: ScoredRun, k: int) -> EMResult:
    """Return a result with `k` components that has the same density as `run`.

    The component with the largest non-fixed weight is duplicated, and its weight is divided equally
    among the duplicates.
    """
    result = run.result
    weights = result.model.weights.copy()
    free_weights = weights.copy()
    fixed = run.problem.constraints.fixed
    if fixed:
        free_weights[: len(fixed.weights)][fixed.has_weight] = 0
    source_index = int(free_weights.argmax())
    copy_count = k - run.k
    copy_weight = free_weights[source_index] / (copy_count + 1)
    if copy_weight:  # `copy_weight` is 0 if all weights are fixed.
        weights[source_index] = copy_weight
    padded = result.extract_submixture(list(range(run.k)) + [source_index] * copy_count)
    padded.model.weights[: run.k] = weights
    padded.model.weights[run.k :] = copy_weight
    padded_result = evaluate_initialization(run.problem, padded)
    return replace(padded_result, history=result.history, converged=result.converged)


def _append_diagnostics(fit: Fit, *diagnostics: Diagnostic) -> Fit:
    return replace(fit, notes=fit.notes + diagnostics)


def _format_adjusted_criterion(row: ResultRow) -> str:
    return f"{row.adjusted_criterion:.2f} ({row.adjustment_reason or 'no adjustment'})"
