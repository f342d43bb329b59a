"""The search under a variational prior, in which the number of active components can change.

Variational EM takes thousands of iterations to empty a redundant component, and never reactivates
an empty one. Merges and splits are therefore separate moves here, and empty components are omitted
until the final run.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from mixtura.em.final_run import MAX_RELAXATION_ITERATIONS, run_to_convergence
from mixtura.em.initialization import EMResult, Initialization, initialize_from_statistics
from mixtura.em.m_step import MIN_ACTIVE_COUNT
from mixtura.em.problem import Problem
from mixtura.model.statistics import create_empty_statistics
from mixtura.search.fit_tests import Diagnosis
from mixtura.search.multistart import (
    Candidate,
    MultistartSearch,
    SplitMergeResult,
    select_disjoint_moves,
)
from mixtura.search.redundancy import Redundancy
from mixtura.search.split_merge import apply_merges, apply_splits
from mixtura.search.tuning import MAX_FAILED_MOVES, SIGNIFICANT_GAIN

MAX_SORT_ROUNDS = 3  # final runs, each after sorting the components by weight


@dataclass
class VariationalSearch(MultistartSearch):
    """A variational search for at most `k` active components. `only_splits` disables merges."""

    only_splits: bool = False

    def add_short_run(
        self, initialization: Initialization, incumbent_objective: float = -math.inf
    ) -> Candidate:
        """Return the scored short run from `initialization`, and add it to `candidates`.

        If the run empties unconstrained components, they are removed and the run is continued. It
        stops early once it is not predicted to exceed `incumbent_objective`.
        """
        problem = self.problem
        initialization = sort_by_weight(problem, initialization)
        candidate = super().add_short_run(initialization, incumbent_objective)
        counts = candidate.result.statistics.counts
        is_retained = counts >= min(MIN_ACTIVE_COUNT * problem.limits.min_row_weight, counts.max())
        is_retained[: self._constrained_count] = True
        if is_retained.all():
            return candidate
        self.candidates = [entry for entry in self.candidates if entry is not candidate]
        pruned = candidate.result.select_components(np.flatnonzero(is_retained))
        return self.add_short_run(pruned, incumbent_objective)

    def run_restarts(self, start_count: int | None) -> None:
        """Run `start_count` restarts, each followed by split-and-merge moves.

        If `start_count` is None, restarts follow the first run only if all its components are
        active and one of them has a significant split.
        """
        if start_count:
            super().run_restarts(start_count)
            return
        initializations = self.generate_initializations()
        best, diagnosis = self.optimize_initialization(next(initializations))
        is_full = len(best.result.model.weights) == self.problem.spec.prior.component_count
        if is_full and diagnosis.has_significant_split:
            self.restart_until_agreement(initializations, best)

    def run_split_merge(self, best: Candidate, only_if_redundant: bool = False) -> SplitMergeResult:
        """Return `best` after merges, splits and split-and-merge moves that raise its score.

        An inactive component counts as redundant, so `only_if_redundant` has no effect.
        """
        return super().run_split_merge(best)

    @property
    def _constrained_count(self) -> int:
        """The number of leading components that have labels or fixed parameters."""
        constraints = self.problem.constraints
        return constraints.min_components if constraints.identifies_components else 0

    def _rank_merges(self, redundancy: Redundancy) -> dict[tuple[int, int], float]:
        """Return the loss of each merge that removes no constrained component, ascending."""
        losses: dict[tuple[int, int], float] = {}
        for j in np.argsort(redundancy.losses, kind="stable").tolist():
            first, second = sorted((j, int(redundancy.targets[j])))
            if first < second and second >= self._constrained_count and not self.only_splits:
                losses.setdefault((first, second), redundancy.losses[j])
        return losses

    def generate_moves(self, diagnosis: Diagnosis) -> Iterator[Initialization]:
        """Yield the initializations that result from applying moves to the fit in `diagnosis`.

        The first applies all disjoint merges with a positive estimated gain, and the second all
        such splits. Single merges and splits with an insignificant estimated loss follow. If all
        components are active, the last moves combine a merge with a split.
        """
        problem = self.problem
        result = diagnosis.result
        redundancy = diagnosis.redundancy
        k = len(result.model.weights)
        capacity = problem.spec.prior.component_count - k

        losses = self._rank_merges(redundancy)
        gaining_pairs = [pair for pair, loss in losses.items() if loss < 0]
        gaining_pairs = select_disjoint_moves(gaining_pairs, lambda pair: pair)
        if gaining_pairs:
            yield apply_merges(problem, result, gaining_pairs)

        splits = self.tester.propose_splits(result, redundancy.samples, 0) if capacity else []
        gaining_splits = [split for split in splits if split.gain > self.min_gain]
        gaining_splits = select_disjoint_moves(gaining_splits, lambda split: [split.component])
        if gaining_splits:
            yield apply_splits(problem, result, dict(enumerate(gaining_splits[:capacity], k)))

        for pair in islice(losses, MAX_FAILED_MOVES):
            if losses[pair] < SIGNIFICANT_GAIN and gaining_pairs != [pair]:
                yield apply_merges(problem, result, [pair])
        untried_splits = splits[1:] if len(gaining_splits) == 1 else splits
        for split in untried_splits[:MAX_FAILED_MOVES]:
            if split.gain > -SIGNIFICANT_GAIN:
                yield apply_splits(problem, result, {k: split})
        if not (capacity or self.only_splits):
            yield from super().generate_moves(diagnosis)


def create_search(problem: Problem, k: int, rng: np.random.Generator) -> MultistartSearch:
    """Return a search for `k` components: a `VariationalSearch` if `problem` is variational."""
    search_class = VariationalSearch if problem.spec.is_variational else MultistartSearch
    return search_class(problem, k, rng)


def sort_by_weight(problem: Problem, initialization: Initialization) -> Initialization:
    """Return `initialization` with its components sorted by descending weight.

    This order has the highest probability under a stick-breaking prior. If the components are
    already sorted, the same object is returned.
    """
    order = problem.constraints.argsort_by_weight(initialization.model.weights)
    if (order == np.arange(len(order))).all():
        return initialization
    return initialization.select_components(order)


def finalize_variational_result(
    problem: Problem, result: EMResult, tol: float | None, prior_changed: bool = False
) -> EMResult:
    """Return `result`, padded to the prior's component count, sorted by weight and converged.

    The evidence lower bound depends on the number and the order of the components. `tol` is the
    convergence threshold. `prior_changed` means that `result` was fitted under a different prior
    than that of `problem`.
    """
    if prior_changed:
        initialization = sort_by_weight(problem, _append_empty_components(problem, result))
        result = run_to_convergence(problem, initialization, tol)
    for _ in range(MAX_SORT_ROUNDS):
        has_all_components = len(result.model.weights) == problem.spec.prior.component_count
        padded = result if has_all_components else _append_empty_components(problem, result)
        initialization = sort_by_weight(problem, padded)
        if initialization is result:
            break
        previous_iteration_count = int(MAX_RELAXATION_ITERATIONS)
        result = run_to_convergence(problem, initialization, tol, previous_iteration_count)
    return result


def _append_empty_components(problem: Problem, result: EMResult) -> Initialization:
    """Return the posterior of `result`, padded with empty components to the prior's count."""
    k = len(result.model.weights)
    shape = problem.get_covariance_shape(problem.spec.prior.component_count)
    statistics = create_empty_statistics(shape)._replace(noise_count=result.statistics.noise_count)
    statistics.counts[:k] = result.statistics.counts
    statistics.means[:k] = result.statistics.means
    statistics.scatter[:k] = result.statistics.scatter
    return initialize_from_statistics(replace(problem, preserve_order=True), statistics)
