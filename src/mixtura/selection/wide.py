"""Selection among factor models, and among all models of wide data.

These models have no warm starts. Each is fitted as by `fit`, at values of k that grow geometrically
and then close in on the best.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from mixtura._utils.records import cached_property, replace
from mixtura.em.e_step import run_e_step
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.fitting.driver import find_best_fit
from mixtura.fitting.low_rank import fit_wide_model
from mixtura.fitting.postprocessing import build_fit
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.search.factor_starts import assign_to_components
from mixtura.selection.adjustments import Adjustment, AdjustmentReason
from mixtura.selection.config import SelectionConfig
from mixtura.selection.cross_validation import CrossValidation
from mixtura.selection.grid import ModelGrid
from mixtura.selection.result import ResultRow, Selection
from mixtura.selection.scoring import compute_deduplicated_criterion
from mixtura.selection.screening import get_screening_sample_size
from mixtura.selection.table import diagnose_k_at_limit, find_elbow
from mixtura.selection.tuning import (
    K_GROWTH_FACTOR,
    MIN_REPORTED_GAIN,
    MIN_ROWS_PER_COMPONENT,
    WIDE_LOOKAHEAD,
)
from mixtura.selection.wide_criterion import adjust_for_many_columns, compute_level_variance_gain


def _compute_adjustment(problem: Problem, result: EMResult) -> Adjustment:
    """Return the adjustment of the deduplicated criterion of `result`, as in the grid."""
    duplication_factor = problem.limits.duplication_factor
    level_gain = compute_level_variance_gain(problem, result) if problem.spec.has_factors else 0.0
    log_likelihood = result.statistics.log_likelihood
    reasons = {
        AdjustmentReason.DUPLICATES: duplication_factor > 1,
        AdjustmentReason.ROUNDING: level_gain > MIN_REPORTED_GAIN,
    }
    return Adjustment(
        2 * (log_likelihood - (log_likelihood - level_gain) / duplication_factor),
        frozenset(reason for reason, applies in reasons.items() if applies),
    )


@dataclass
class IndependentFits:
    """The fits of one covariance for the values of k that have been tried.

    Attributes:
        prepared_fit: The preprocessed input.
        grid: A grid without candidates, which has the problem, the arguments and the generator.
        covariance: "factor", or for wide data the name of a full or spherical structure.
        is_wide: Whether the criterion is adjusted for many columns.
        on_k_fitted: Called after each fit.
        rows: The row of the table for each k.
    """

    prepared_fit: PreparedFit
    grid: ModelGrid
    covariance: str
    is_wide: bool
    on_k_fitted: Callable[[], None]
    rows: dict[int, ResultRow] = field(default_factory=dict)

    @property
    def config(self) -> SelectionConfig:
        return self.grid.config

    def _specialize_problem(self, problem: Problem) -> Problem:
        """Return `problem` with the covariance."""
        config = replace(self.config.fit_config, covariance=self.covariance)
        spec = replace(problem.spec, structure=config.structure)
        if config.has_factors:
            spec = replace(
                spec,
                has_factors=True,
                factor_count=config.get_factor_count(problem.dataset.shape[1]),
            )
        return problem.with_model(spec)

    def _run_fit(self, problem: Problem, k: int) -> EMResult:
        config = replace(self.config.fit_config, k=k, covariance=self.covariance)
        if problem.structure.is_spherical:  # The first partition suits spherical clusters.
            return fit_wide_model(problem, replace(config, starts=1), self.grid.rng)
        return find_best_fit(problem, config, self.grid.rng, is_final=True)

    @cached_property
    def _cross_validation(self) -> CrossValidation:
        """The folds of the rows, or of a sample of them if they are many."""
        problem = self.grid.problem
        sample = problem.dataset.sample_rows(get_screening_sample_size(self.grid), self.grid.rng)
        return CrossValidation.from_grid(
            self.grid.create_empty_grid(problem.with_subsample(sample))
        )

    def _cross_validate(self, k: int) -> float:
        """Return −2 ln L of the held-out rows under `k` components, scaled to all rows."""
        folds = self._cross_validation
        log_likelihood = total_weight = 0.0
        for grid, validation_set in zip(folds.grids, folds.validation_sets, strict=True):
            problem = self._specialize_problem(grid.problem)
            packed_model = self._run_fit(problem, k).pack_model(problem)
            log_likelihood += run_e_step(validation_set, packed_model, hard=False).log_likelihood
            total_weight += validation_set.total_weight
        log_likelihood *= self.grid.problem.dataset.total_weight / total_weight
        return -2 * (log_likelihood + self.prepared_fit.log_jacobian)

    def _find_skip_reason(self, k: int) -> str | None:
        problem = self._specialize_problem(self.grid.problem)
        row_count = problem.dataset.total_weight / problem.limits.duplication_factor
        if k > self.config.k_values[0] and MIN_ROWS_PER_COMPONENT * k > row_count:
            return "too few rows for its covariances"
        return self.grid.find_skip_reason(self.grid.get_model_key(problem.structure, k))

    def _build_row(self, k: int) -> ResultRow:
        problem = self._specialize_problem(self.grid.problem)
        fit_config = self.config.fit_config
        row = ResultRow(self.covariance, k, 0, "fitted", None, math.nan, family=fit_config.family)
        if reason := self._find_skip_reason(k):
            return row._replace(
                n_parameters=problem.count_parameters(k), status=f"skipped: {reason}"
            )
        result = self._run_fit(problem, k)
        own_row = self._score_result(row, problem, result)
        if not (
            problem.spec.has_factors and self.is_wide and k > 1 and self.config.criterion != "cv"
        ):
            return own_row
        # Clusters that differ only in their means would pay k times for the same factors.
        labels = assign_to_components(problem, result.model.parameters)
        shared_problem = problem.with_model(replace(problem.spec, shares_factors=True))
        shared_config = replace(fit_config, k=k, covariance=self.covariance, init=labels)
        shared_result = find_best_fit(shared_problem, shared_config, self.grid.rng)
        shared_row = self._score_result(row, shared_problem, shared_result)
        return min(own_row, shared_row, key=lambda row: row.adjusted_criterion)

    def _score_result(self, row: ResultRow, problem: Problem, result: EMResult) -> ResultRow:
        """Return `row` with the fit and the scores of `result`."""
        criterion = self.config.criterion
        fit = build_fit(self.prepared_fit, problem, result, self.covariance)
        status = "regularised" if result.regularizer.is_active else "fitted"
        if self.config.fit_config.has_reached_max_iter(fit.converged):
            status += ", not converged"
        row = row._replace(n_parameters=fit.n_parameters, status=status, fit=fit)
        if criterion == "cv":
            score = self._cross_validate(row.k)
            return row._replace(cv=score, adjusted_criterion=score)
        adjustment = _compute_adjustment(problem, result)
        value = compute_deduplicated_criterion(fit, problem, criterion) + adjustment.amount
        row = row._replace(adjusted_criterion=value, adjustment_reason=adjustment.format_reasons())
        return adjust_for_many_columns(row, criterion, problem) if self.is_wide else row

    def _find_best_k(self) -> int:
        fitted_rows = [row for row in self.rows.values() if row.fit]
        if not fitted_rows:
            k, row = next(iter(self.rows.items()))
            raise ValueError(
                f"No model can be fitted. With k = {k}, it was {row.status}. Change k."
            )
        return min(fitted_rows, key=lambda row: row.adjusted_criterion).k

    def _generate_open_ended_k(self) -> Iterator[int]:
        """Yield growing values of k until the criterion worsens, then those around the best."""
        k = self.config.k_values[0]
        while True:
            yield k
            best_k = self._find_best_k()
            if (
                k == self.config.max_k
                or sum(tried > best_k for tried in self.rows) >= WIDE_LOOKAHEAD
            ):
                break
            k = min(max(round(K_GROWTH_FACTOR * k), k + 1), self.config.max_k)
        while True:
            best_k = self._find_best_k()
            lower = max((k for k in self.rows if k < best_k), default=best_k)
            upper = min((k for k in self.rows if k > best_k), default=best_k)
            farther = lower if best_k - lower > upper - best_k else upper
            if abs(farther - best_k) <= 1:
                return
            yield (best_k + farther) // 2

    def build_selection(self) -> Selection:
        """Fit the models, and return their selection."""
        config = self.config
        for k in self._generate_open_ended_k() if config.is_open_ended else config.k_values:
            self.rows[k] = self._build_row(k)
            self.on_k_fitted()
        k_values = sorted(self.rows)
        best_k = self._find_best_k()
        best = self.rows[best_k].fit
        assert best
        best = replace(best, notes=(*best.notes, *diagnose_k_at_limit(best_k, k_values)))
        self.rows[best_k] = self.rows[best_k]._replace(fit=best)
        return Selection(
            best=best,
            criterion=config.criterion,
            elbow=find_elbow({k: row.fit for k, row in self.rows.items() if row.fit}),
            _rows=tuple(self.rows[k] for k in k_values),
            _fitted_column_count=self.grid.problem.dataset.shape[1],
        )
