"""The grid of candidate models on one dataset: one for each covariance structure and k."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import numpy as np

from mixtura._utils.limits import MAX_SEARCH_COMPONENTS
from mixtura.em.column_statistics import STATISTICS_SAMPLE_SIZE
from mixtura.em.problem import Problem
from mixtura.fitting.constraints import find_constraint_conflict
from mixtura.model.structures import CovarianceStructure
from mixtura.selection.candidate import CandidateModel
from mixtura.selection.config import SelectionConfig
from mixtura.selection.scoring import ExcessDuplicates, ModelKey, ScoredRun
from mixtura.selection.tuning import (
    COMPETITIVE_MARGIN,
    COMPETITIVE_MARGIN_FACTOR,
    EXPENSIVE_STEP_FLOPS,
    MIN_ROWS_PER_COMPONENT,
    MIN_ROWS_PER_SHRUNK_COMPONENT,
    MIN_THREADED_FLOPS,
)

Result = TypeVar("Result")

TRAILING_REASON = "its structure was far behind at a smaller k"


@dataclass
class ModelGrid:
    """The models that have been fitted to the dataset of `problem`, or skipped.

    Attributes:
        problem: The base problem, which each candidate copies with its own structure.
        config: The arguments of `select`.
        excess_duplicates: The excess duplicates of the user's data.
        rng: The generator that seeds each candidate and draws samples of the rows.
        candidates_by_k: The candidates for each k that has been added, in no particular order; an
            empty list if all its models were skipped.
        candidates: The same candidates, by key.
        skip_reasons: The reason for each skipped model, which is part of its public `status`.
    """

    problem: Problem
    config: SelectionConfig
    excess_duplicates: ExcessDuplicates
    rng: np.random.Generator
    candidates_by_k: dict[int, list[CandidateModel]] = field(default_factory=dict)
    candidates: dict[ModelKey, CandidateModel] = field(default_factory=dict)
    skip_reasons: dict[ModelKey, str] = field(default_factory=dict)
    _problems: dict[CovarianceStructure, Problem] = field(default_factory=dict)
    _has_model_with_enough_rows: bool = False

    @property
    def max_fitted_k(self) -> int:
        """The largest k that has a candidate, or 0 if there is none."""
        return max((k for k, candidates in self.candidates_by_k.items() if candidates), default=0)

    def create_empty_grid(self, problem: Problem) -> Self:
        """Return a grid without candidates for `problem`, which shares this grid's generator."""
        return type(self)(problem, self.config, self.excess_duplicates, self.rng)

    # The models

    def get_model_key(self, structure: CovarianceStructure, k: int) -> ModelKey:
        return ModelKey.from_structure(structure, k, self.problem.dataset.shape[1])

    def list_model_keys(self, k: int) -> list[ModelKey]:
        """Return the distinct requested models with `k` components, with nested models first."""
        keys = {self.get_model_key(structure, k) for structure in self.config.structures.values()}
        return sorted(keys, key=_get_nesting_order)

    def get_problem(self, structure: CovarianceStructure) -> Problem:
        """Return the problem with `structure`, which is cached and shared by its candidates."""
        if structure not in self._problems:
            self._problems[structure] = self.problem.with_structure(structure)
        return self._problems[structure]

    def find_skip_reason(self, key: ModelKey) -> str | None:
        """Return the reason that the model `key` cannot be fitted, or None if it can be."""
        problem = self.problem
        n, d = problem.dataset.shape
        k = key.k
        is_distinct_count_exact = n <= STATISTICS_SAMPLE_SIZE and not problem.is_subsample
        max_k = problem.column_statistics.distinct_row_count if is_distinct_count_exact else n
        if k > max_k:
            return "more components than distinct rows"
        conflict = find_constraint_conflict(self.get_problem(key.structure), k)
        if conflict:
            return conflict
        if problem.constraints.is_fully_labeled and k > problem.constraints.min_components:
            return "no unlabelled rows for more components"
        if k * key.structure.count_stored_rows(d) * d > self.config.max_covariance_entries:
            return f"over {self.config.max_covariance_entries:,} covariance entries"
        if k > MAX_SEARCH_COMPONENTS:
            return f"over {MAX_SEARCH_COMPONENTS:,} components"
        return None

    def is_expensive(self, key: ModelKey) -> bool:
        """Return `CandidateModel.is_expensive` for the model `key`, which needs no candidate."""
        return self.get_problem(key.structure).estimate_step_flops(key.k) > EXPENSIVE_STEP_FLOPS

    def has_enough_rows(self, key: ModelKey) -> bool:
        """Return whether the rows suffice to estimate the model `key` without regularization."""
        limits = self.get_problem(key.structure).limits
        min_component_weight = max(
            MIN_ROWS_PER_COMPONENT * limits.duplication_factor,
            math.ceil(limits.min_component_rows) * limits.weight_per_complete_row,
        )
        has_enough_weight = key.k * min_component_weight <= self.problem.dataset.total_weight
        return has_enough_weight and not limits.has_too_few_rows(key.k)

    # Adding candidates

    def create_candidate(self, key: ModelKey) -> CandidateModel:
        """Return a candidate without runs for the model `key`. It is not added to the grid."""
        return CandidateModel(
            problem=self.get_problem(key.structure),
            k=key.k,
            excess_duplicates=self.excess_duplicates,
            rng=np.random.default_rng(self.rng.integers(2**63)),
        )

    def get_or_add_candidate(self, key: ModelKey) -> CandidateModel:
        if key not in self.candidates:
            candidate = self.create_candidate(key)
            self.candidates[key] = candidate
            self.skip_reasons.pop(key, None)
            self.candidates_by_k.setdefault(key.k, []).append(candidate)
        return self.candidates[key]

    def list_preferred_keys(self, k: int) -> list[ModelKey]:
        """Return the models with `k` components that can be fitted and have enough rows.

        If none has, shrinkage compensates for that, given `MIN_ROWS_PER_SHRUNK_COMPONENT`.
        """
        keys = [key for key in self.list_model_keys(k) if not self.find_skip_reason(key)]
        min_weight = k * MIN_ROWS_PER_SHRUNK_COMPONENT * self.problem.limits.duplication_factor
        shrunk_keys = keys if min_weight <= self.problem.dataset.total_weight else []
        return [key for key in keys if self.has_enough_rows(key)] or shrunk_keys

    def add_models(self, k: int) -> list[ModelKey]:
        """Return the models with `k` components that can be fitted, and record the others.

        A returned model counts as skipped with `TRAILING_REASON` until it has a candidate.
        A model with too few rows is skipped only if the grid has one of `list_preferred_keys`.
        """
        skip_reasons = {key: self.find_skip_reason(key) for key in self.list_model_keys(k)}
        preferred_keys = self.list_preferred_keys(k)
        if preferred_keys:
            self._has_model_with_enough_rows = True
        self.candidates_by_k.setdefault(k, [])
        for key, reason in skip_reasons.items():
            if reason:
                self.skip_reasons[key] = reason
            elif self._has_model_with_enough_rows and key not in preferred_keys:
                self.skip_reasons[key] = "too few rows for its covariances"
            else:
                self.skip_reasons[key] = TRAILING_REASON
        return [key for key in skip_reasons if self.is_available(key)]

    def is_available(self, key: ModelKey) -> bool:
        """Return whether the model `key` has a candidate, or was skipped only for trailing."""
        return key in self.candidates or self.skip_reasons.get(key) == TRAILING_REASON

    # Runs and their ranking

    def find_best_run(self, structure: CovarianceStructure, k: int) -> ScoredRun | None:
        """Return the best run so far of `structure` with `k` components, or None if it has none."""
        candidate = self.candidates.get(self.get_model_key(structure, k))
        return candidate.best_run if candidate and candidate.has_run else None

    def get_best_runs(self) -> dict[ModelKey, ScoredRun]:
        return {key: candidate.best_run for key, candidate in self.candidates.items()}

    def compute_adjusted_criterion(self, run: ScoredRun) -> float:
        """Return the adjusted `config.search_criterion` of `run`. Lower is better."""
        return run.compute_adjusted_criterion(self.config.search_criterion)

    def rank_candidates(
        self, candidates: Iterable[CandidateModel] | None = None
    ) -> list[CandidateModel]:
        """Return the `candidates` that have a run, by ascending adjusted criterion.

        If `candidates` is None, all candidates of the grid are ranked.
        """
        if candidates is None:
            candidates = self.candidates.values()
        return sorted(
            (candidate for candidate in candidates if candidate.has_run),
            key=lambda candidate: self.compute_adjusted_criterion(candidate.best_run),
        )

    def find_best_candidate(
        self, candidates: Iterable[CandidateModel] | None = None
    ) -> CandidateModel:
        """Return the one of `candidates` (default: all) with the lowest adjusted criterion."""
        return self.rank_candidates(candidates)[0]

    def find_best_criterion(self, candidates: Iterable[CandidateModel] | None = None) -> float:
        """Return the lowest adjusted criterion of `candidates` (default: all); ∞ without runs."""
        if candidates is None:
            candidates = self.candidates.values()
        runs = (candidate.best_run for candidate in candidates if candidate.has_run)
        return min(map(self.compute_adjusted_criterion, runs), default=math.inf)

    def is_competitive(self, run: ScoredRun, best_criterion: float) -> bool:
        """Return whether a better optimum of the model of `run` could reach `best_criterion`."""
        margin = _compute_margin(run.scores.n_parameters)
        return self.compute_adjusted_criterion(run) < best_criterion + margin

    def run_trials(
        self, function: Callable[[CandidateModel], None], candidates: Sequence[CandidateModel]
    ) -> None:
        """Call `function` on each of `candidates`, after setting the targets of the expensive ones.

        A trial run of an expensive candidate stops early if it cannot become competitive. There is
        no target unless the criterion is a function of the objective of EM.
        """
        problem = self.problem
        has_targets = not (
            self.config.criterion == "cv" or problem.spec.is_hard or problem.dataset.has_labels
        )
        expensive_candidates = [candidate for candidate in candidates if candidate.is_expensive]
        if has_targets and expensive_candidates and (ranking := self.rank_candidates()):
            best_run = ranking[0].best_run
            for candidate in expensive_candidates:
                if candidate.expects_shrinkage:  # Its effective parameters are not yet known.
                    continue
                p = candidate.parameter_count
                candidate.required_log_likelihood = best_run.compute_equivalent_log_likelihood(
                    self.config.criterion, p, _compute_margin(p)
                )
        self.map_candidates(function, candidates)

    def map_candidates(
        self, function: Callable[[CandidateModel], Result], candidates: Sequence[CandidateModel]
    ) -> dict[CandidateModel, Result]:
        """Return the result of `function` for each of `candidates`, in their order.

        The calls may run on several threads, so each must modify only its own candidate.
        """
        if sum(candidate.step_flops for candidate in candidates) < MIN_THREADED_FLOPS:
            return {candidate: function(candidate) for candidate in candidates}
        # Scheduling the longest calls first balances the load of the threads.
        schedule = sorted(candidates, key=lambda candidate: -candidate.step_flops)
        results = self.problem.dataset.pool.map_items(function, schedule)
        result_by_candidate = dict(zip(schedule, results, strict=True))
        return {candidate: result_by_candidate[candidate] for candidate in candidates}


def _compute_margin(parameter_count: int) -> float:
    """Return the criterion deficit up to which a model with `parameter_count` is competitive."""
    return COMPETITIVE_MARGIN + COMPETITIVE_MARGIN_FACTOR * math.sqrt(parameter_count)


def _get_nesting_order(key: ModelKey) -> tuple[int, int, int]:
    structure = key.structure
    return structure.orientation, structure.shape, structure.volume
