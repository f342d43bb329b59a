"""The search: fit once, test the fit, and spend more effort only where a test fails.

A k-means partition gets a short EM run. Split-and-merge moves follow while the tests of `fit_tests`
propose one that raises the score. Restarts follow only if those tests are not conclusive.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple, TypeVar

import numpy as np

from mixtura._utils.records import cached_property, replace
from mixtura.em.constraints import NO_CONSTRAINTS
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.initialization import EMResult, Initialization, rematch_components
from mixtura.em.loop import run_em
from mixtura.em.problem import Problem
from mixtura.em.spec import Inference
from mixtura.search.fit_tests import Diagnosis, FitTester
from mixtura.search.initialization import initialize_from_labeled_sample
from mixtura.search.random_starts import (
    generate_initializations,
    has_multimodal_projection,
    has_untestable_components,
    initialize_from_tied_fit,
)
from mixtura.search.scoring import compute_penalized_score
from mixtura.search.split_merge import SplitMergeMove, apply_moves, rank_moves, trim_components
from mixtura.search.tuning import (
    MAX_FAILED_MOVES,
    MAX_RESTART_COUNT,
    MAX_SHORT_RUN_ITERATIONS,
    MIN_MATCHING_RUNS,
    MIN_ROWS_PER_TESTED_PARAMETER,
    MIN_SCORE_GAIN,
    MIN_SHORT_RUN_ITERATIONS,
    REDUNDANT_LOSS_PER_ROW,
    SCORE_NOISE_FACTOR,
    SHORT_RUN_TOLERANCE_PER_PARAMETER,
    SIGNIFICANT_GAIN,
)

Move = TypeVar("Move")


MAX_CANDIDATES = 8  # results that a search retains
MAX_EXTRA_ROUNDS = 20  # The rounds of moves are limited to k plus this, as a safeguard.


class Candidate(NamedTuple):
    """The result of a short EM run, with its penalized score."""

    score: float
    result: EMResult


class SplitMergeResult(NamedTuple):
    """The best candidate after a sequence of split-and-merge moves."""

    best: Candidate
    diagnosis: Diagnosis  # of `best`, or of its predecessor if that is within sampling noise


def select_disjoint_moves(
    moves: list[Move], get_components: Callable[[Move], Sequence[int]]
) -> list[Move]:
    """Return a greedy selection of `moves`, in order, in which no two share a component.

    `get_components` returns the component indices of a move.
    """
    selected = []
    used_components: set[int] = set()
    for move in moves:
        components = get_components(move)
        if used_components.isdisjoint(components):
            selected.append(move)
            used_components.update(components)
    return selected


def _compute_min_gain(problem: Problem, k: int) -> float:
    """Return the smallest gain in score that counts as an improvement for `k` components.

    If `problem` is a subsample, the gain must exceed the sampling noise for one component of p
    parameters: p/2, or 2√p on an importance sample, whose score already subtracts the optimism.
    """
    if not problem.is_subsample:
        return MIN_SCORE_GAIN
    p = max(problem.count_parameters(k) / k, 1)
    return 2 * math.sqrt(p) if problem.is_importance_sampled else p / 2


def _compute_tolerance(problem: Problem, k: int) -> float:
    """Return the convergence tolerance of a short run with `k` components, in nats."""
    tolerance = SHORT_RUN_TOLERANCE_PER_PARAMETER * problem.count_parameters(k)
    return max(tolerance, _compute_min_gain(problem, k) / 4)


def run_short_em(
    problem: Problem,
    initialization: Initialization,
    k: int,
    incumbent_objective: float = -math.inf,
    max_iter: int = MAX_SHORT_RUN_ITERATIONS,
) -> EMResult:
    """Return an EM run of `k` components from `initialization`, at a loose ranking tolerance.

    The run stops after `max_iter` iterations, or once it is not predicted to exceed
    `incumbent_objective`.
    """
    min_gain = _compute_min_gain(problem, k)
    if problem.structure.requires_rotation:
        problem = problem.configure_short_run(k)
    if problem.is_subsample:  # With few rows per parameter, more iterations would overfit.
        rows_per_parameter = problem.dataset.total_weight / max(problem.count_parameters(k), 1)
        max_iter = min(max(int(rows_per_parameter), MIN_SHORT_RUN_ITERATIONS), max_iter)
    if problem.spec.is_hard:  # Hard EM stalls near its initialization, so soft EM runs first.
        soft_problem = replace(problem, spec=replace(problem.spec, inference=Inference.SOFT))
        soft_criteria = problem.cap_iterations(StoppingCriteria(max_iter // 2, min_gain))
        initialization = run_em(soft_problem, initialization, soft_criteria)

    tolerance = problem.get_tolerance(_compute_tolerance(problem, k))
    criteria = problem.cap_iterations(
        StoppingCriteria(max_iter, tolerance, incumbent_objective=incumbent_objective)
    )
    result = run_em(problem, initialization, criteria)
    if problem.constraints.fixed:  # The best matching can change as the clusters change in size.
        reordered = rematch_components(problem, result)
        if reordered is not None:
            reordered_result = run_em(problem, reordered, criteria)
            result = max(result, reordered_result, key=partial(compute_penalized_score, problem))
    if result.reinitialization_count:  # Reinitializations during the search are not reported.
        result = replace(result, reinitialization_count=0)
    return result


@dataclass
class MultistartSearch:
    """The state of a search for the best mixture of `k` components.

    Attributes:
        problem: The model and the rows, which may be a sample.
        k: The number of components.
        rng: The source of all random draws.
        candidates: The best runs so far, by descending score.
        start_count: The number of initializations generated so far.
    """

    problem: Problem
    k: int
    rng: np.random.Generator
    candidates: list[Candidate] = field(default_factory=list)
    start_count: int = 0

    @cached_property
    def tester(self) -> FitTester:
        return FitTester(self.problem, self.rng)

    @cached_property
    def min_gain(self) -> float:
        """The smallest gain in score that counts as an improvement, in nats."""
        return _compute_min_gain(self.problem, self.k)

    @cached_property
    def _tolerance(self) -> float:
        return _compute_tolerance(self.problem, self.k)

    @cached_property
    def _has_few_rows(self) -> bool:
        """Whether the rows are too few for the split tests to find every cluster."""
        problem = self.problem
        row_count = problem.dataset.total_weight / problem.limits.weight_per_complete_row
        return row_count < MIN_ROWS_PER_TESTED_PARAMETER * problem.count_parameters(self.k)

    def generate_initializations(self) -> Iterator[Initialization]:
        """Yield an initialization from the labeled rows, if any, then random ones indefinitely."""
        initializations = generate_initializations(self.problem, self.k, self.rng)
        if self.problem.constraints.labeled_dataset:
            labeled_initialization = initialize_from_labeled_sample(self.problem, self.k)
            initializations = chain([labeled_initialization], initializations)
        for initialization in initializations:
            self.start_count += 1
            yield initialization

    def add_short_run(
        self, initialization: Initialization, incumbent_objective: float = -math.inf
    ) -> Candidate:
        """Return the scored short run from `initialization`, and add it to `candidates`.

        The run stops early once it is not predicted to exceed `incumbent_objective`.
        """
        problem = self.problem
        result = run_short_em(problem, initialization, self.k, incumbent_objective)
        candidate = Candidate(compute_penalized_score(problem, result), result)
        ranked = sorted([*self.candidates, candidate], key=attrgetter("score"), reverse=True)
        self.candidates = ranked[:MAX_CANDIDATES]
        return candidate

    def find_first_improvement(
        self, initializations: Iterable[Initialization], best: Candidate
    ) -> Candidate | None:
        """Return the first run from `initializations` to exceed `best` by `min_gain`, or None."""
        for initialization in initializations:
            candidate = self.add_short_run(initialization, best.score)
            if candidate.score > best.score + self.min_gain:
                return candidate
        return None

    # Split-and-merge moves

    def optimize_initialization(
        self, initialization: Initialization, only_if_redundant: bool = False
    ) -> SplitMergeResult:
        """Return a short run from `initialization`, improved by `run_split_merge`."""
        return self.run_split_merge(self.add_short_run(initialization), only_if_redundant)

    def run_split_merge(self, best: Candidate, only_if_redundant: bool = False) -> SplitMergeResult:
        """Return `best` after moves, until none raises its score by more than sampling noise.

        If `only_if_redundant`, no move is tried unless `best` has a redundant component.
        """
        diagnosis = Diagnosis(self.tester, best.result)
        if only_if_redundant and not diagnosis.has_redundant_component:
            return SplitMergeResult(best, diagnosis)
        for _ in range(self.k + MAX_EXTRA_ROUNDS):
            improved = self.find_first_improvement(self.generate_moves(diagnosis), best)
            if improved is None and diagnosis.has_redundant_component and not diagnosis.is_flat:
                improved = self._reassign_overfitted_rows(best)
            if improved is None:
                break
            has_gained = self._exceeds_sampling_noise(improved, best)
            best = improved
            if not has_gained:
                break
            diagnosis = Diagnosis(self.tester, best.result)
        return SplitMergeResult(best, diagnosis)

    def _exceeds_sampling_noise(self, candidate: Candidate, incumbent: Candidate) -> bool:
        """Return whether `candidate` is better than `incumbent` by more than sampling noise.

        Overlapping clusters have many optima that are equally good. The noise in their scores grows
        with the parameter count, and with the entropy of the responsibilities.
        """
        problem = self.problem
        row_entropy = candidate.result.statistics.entropy / problem.dataset.total_weight
        noise = SCORE_NOISE_FACTOR * row_entropy * math.sqrt(problem.count_parameters(self.k))
        return candidate.score - incumbent.score > max(noise, self._tolerance)

    def _reassign_overfitted_rows(self, incumbent: Candidate) -> Candidate | None:
        """Return an improvement on `incumbent` from reassigning single rows, or None.

        A small component overfits its own rows, so EM does not reassign them. Trimming does, and
        so does a fit with a tied covariance.
        """
        problem = self.problem
        has_single_copies = problem.dataset.expanded_row_count == problem.dataset.shape[0]
        if problem.is_subsample or not (has_single_copies and self._has_few_rows):
            return None
        best = incumbent
        while trimmed := self.find_first_improvement([trim_components(problem, best.result)], best):
            has_gained = self._exceeds_sampling_noise(trimmed, best)
            best = trimmed
            if not has_gained:
                break
        if best is not incumbent:
            return best
        return self.find_first_improvement([initialize_from_tied_fit(problem, best.result)], best)

    def generate_moves(self, diagnosis: Diagnosis) -> Iterator[Initialization]:
        """Yield the initializations that result from applying moves to the fit in `diagnosis`.

        The first combines the disjoint moves with a significant gain, if there are several. The
        best `MAX_FAILED_MOVES` moves follow individually.
        """
        problem = self.problem
        result = diagnosis.result
        # The estimates hold the other components fixed, so they can be far too low.
        margin = SIGNIFICANT_GAIN + REDUNDANT_LOSS_PER_ROW * problem.dataset.total_weight / self.k
        moves = [
            move
            for move in rank_moves(diagnosis.redundancy, diagnosis.splits)
            if move.estimated_gain + max(move.split.gain, 0) > -margin
        ]
        significant_moves = select_disjoint_moves(
            [move for move in moves if move.estimated_gain > SIGNIFICANT_GAIN + self.min_gain],
            SplitMergeMove.get_components,
        )
        if len(significant_moves) > 1:
            yield apply_moves(problem, result, significant_moves)
        for move in moves[:MAX_FAILED_MOVES]:
            yield apply_moves(problem, result, [move])

    # Restarts

    def run_restarts(self, start_count: int | None) -> None:
        """Run `start_count` restarts, each followed by split-and-merge moves.

        If `start_count` is None, the first run is followed by restarts only if it is in doubt.
        """
        initializations = self.generate_initializations()
        if start_count:
            for initialization in islice(initializations, start_count):
                self.optimize_initialization(initialization)
            return
        if has_untestable_components(self.problem, self.k):
            self.add_short_run(next(initializations))
            return

        best, diagnosis = self.optimize_initialization(next(initializations))
        if self._needs_restarts(diagnosis):
            self.restart_until_agreement(initializations, best)
        elif self._may_hide_parallel_clusters(diagnosis):
            improved = self.find_first_improvement([next(initializations)], best)
            if improved:
                self.run_split_merge(improved)

    def restart_until_agreement(
        self, initializations: Iterator[Initialization], best: Candidate
    ) -> None:
        """Optimize `initializations` until `MIN_MATCHING_RUNS` runs reach the highest score.

        `best` counts as the first run.
        """
        scores = [best.score]
        for initialization in islice(initializations, MAX_RESTART_COUNT):
            scores.append(self.optimize_initialization(initialization).best.score)
            min_score = max(scores) - self.min_gain
            if sum(score >= min_score for score in scores) >= MIN_MATCHING_RUNS:
                return

    def _needs_restarts(self, diagnosis: Diagnosis) -> bool:
        """Return whether the fit in `diagnosis` fails its tests, or they do not cover it.

        If no move can use a significant split, the components must be rearranged as a whole. The
        tests know neither the constraints nor the penalty of a degenerate result. They draw inexact
        values from the fit itself, which hides its faults.
        """
        is_constrained = self.problem.constraints is not NO_CONSTRAINTS
        is_degenerate = diagnosis.result.regularizer.is_active
        is_inexact = self.problem.dataset.has_inexact_values
        return is_constrained or is_degenerate or is_inexact or diagnosis.has_significant_split

    def _may_hide_parallel_clusters(self, diagnosis: Diagnosis) -> bool:
        """Return whether the components in `diagnosis` may each be a slice of several clusters.

        With few rows, only a projection of all rows reveals those, which the first restart uses.
        """
        if not (diagnosis.has_redundant_component and self._has_few_rows):
            return False
        return not diagnosis.is_flat or has_multimodal_projection(self.problem)
