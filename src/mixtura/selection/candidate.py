"""One model of the grid, and the best run that has been found for it."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from mixtura.em.convergence import StoppingCriteria
from mixtura.em.final_run import FINAL_TOLERANCE_FRACTION, run_to_convergence
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.loop import run_em, shrink_result
from mixtura.em.problem import Problem
from mixtura.em.routine_shrinkage import has_ample_rows
from mixtura.search.multistart import run_short_em
from mixtura.search.random_starts import generate_initializations
from mixtura.selection.scoring import ExcessDuplicates, ModelKey, ScoredRun
from mixtura.selection.tuning import (
    EXPENSIVE_STEP_FLOPS,
    LARGE_K_TRIAL_ITERATIONS,
    MAX_ATTEMPT_COUNT,
    MAX_COMPLETE_K,
    MIN_BIRTH_GAIN_FRACTION,
    TRIAL_RELAXATION_ITERATIONS,
    TRIAL_TOLERANCE,
)
from mixtura.selection.warm_starts import (
    initialize_by_birth,
    initialize_by_merging,
    initialize_from_run_statistics,
)


@dataclass(eq=False)
class CandidateModel:
    """A covariance structure with `k` components, and its best run so far.

    Attributes:
        problem: The problem, with the candidate's structure.
        k: The number of components.
        excess_duplicates: The excess duplicates of the dataset.
        rng: A generator per candidate, so that thread scheduling does not affect results.
        finished_run: The best run that has been run to convergence, if any.
        is_searched: Whether the candidate has had a global search that followed its warm starts.
        required_log_likelihood: A trial run stops early once it is not predicted to reach this.
    """

    problem: Problem
    k: int
    excess_duplicates: ExcessDuplicates
    rng: np.random.Generator
    finished_run: ScoredRun | None = None
    is_searched: bool = False
    required_log_likelihood: float = -math.inf
    _best_run: ScoredRun | None = None
    # The partition signature and attempt of each warm start. The result of a run is attempt 0.
    _visited_partitions: set[tuple[tuple[int, ...], int]] = field(default_factory=set)

    @cached_property
    def model_key(self) -> ModelKey:
        return ModelKey(self.problem.structure, self.k)

    @cached_property
    def parameter_count(self) -> int:
        return self.problem.count_parameters(self.k)

    @cached_property
    def step_flops(self) -> float:
        """The approximate multiply-adds of one EM iteration."""
        return self.problem.estimate_step_flops(self.k)

    @property
    def is_expensive(self) -> bool:
        return self.step_flops > EXPENSIVE_STEP_FLOPS

    @property
    def expects_shrinkage(self) -> bool:
        """Whether components of equal size would have routine shrinkage."""
        counts = np.full(self.k, self.problem.dataset.total_weight / self.k)
        return bool(self.problem.spec.shrinkage) or not has_ample_rows(self.problem, counts)

    @property
    def attempt_count(self) -> int:
        """The number of times that a random move is tried. One column has few local optima."""
        return min(self.problem.dataset.shape[1], MAX_ATTEMPT_COUNT)

    @property
    def has_run(self) -> bool:
        return self._best_run is not None

    @property
    def best_run(self) -> ScoredRun:
        """The run with the highest penalized score. It requires `has_run`."""
        assert self._best_run
        return self._best_run

    @property
    def best_score(self) -> float:
        """The penalized score of `best_run`, or −∞ without a run."""
        return self._best_run.penalized_score if self._best_run else -math.inf

    def add_run(self, result: EMResult, is_finished: bool = False) -> ScoredRun:
        """Return `result` with its scores, and store it if it is the best run.

        `is_finished` marks `result` as run to convergence. Any other run first receives the routine
        shrinkage of a finished one, so that their scores are comparable.
        """
        if not is_finished:
            result = shrink_result(self.problem, result)
        run = ScoredRun.from_result(self.problem, result, self.excess_duplicates)
        if not self.has_run or run.penalized_score >= self.best_score:
            self._best_run = run
        if is_finished and (self.finished_run is None or run is self._best_run):
            self.finished_run = run
        self._visited_partitions.add((run.partition_signature, 0))
        return run

    def run_trial(
        self, initialization: Initialization, incumbent_objective: float = -math.inf
    ) -> EMResult:
        """Return a run from `initialization` at a loose tolerance.

        The run stops early once it is not predicted to exceed `incumbent_objective` and
        `required_log_likelihood`.
        """
        problem = self.problem
        incumbent_objective = max(incumbent_objective, self.required_log_likelihood)
        if problem.spec.is_hard or problem.constraints.fixed:  # These need more than one EM run.
            return run_short_em(problem, initialization, self.k, incumbent_objective)
        if problem.structure.requires_rotation:
            problem = problem.configure_short_run(self.k)
        max_iter = problem.max_iter
        if self.is_expensive and self.k > MAX_COMPLETE_K:
            max_iter = min(max_iter, LARGE_K_TRIAL_ITERATIONS)
        criteria = StoppingCriteria(
            max_iter,
            TRIAL_TOLERANCE,
            final_tol=FINAL_TOLERANCE_FRACTION * self.parameter_count / 2,
            relaxation_iterations=TRIAL_RELAXATION_ITERATIONS / (2 if self.is_expensive else 1),
            incumbent_objective=incumbent_objective,
        )
        result = run_em(problem, initialization, criteria)
        if result.reinitialization_count:  # Reinitializations during the search are not reported.
            return replace(result, reinitialization_count=0)
        return result

    def try_initialization(self, initialization: Initialization) -> None:
        """Run a trial from `initialization`, and add the result.

        An unregularized result is discarded if its log-likelihood is below the best penalized
        score.
        """
        result = self.run_trial(initialization, self.best_score)
        is_below_best_score = result.statistics.log_likelihood < self.best_score
        if not is_below_best_score or result.regularizer.is_active:
            self.add_run(result)

    def try_random_initialization(self, feature_scaling: int = 0) -> None:
        """Run a trial from a k-means partition under the scaling at index `feature_scaling`."""
        initializations = generate_initializations(self.problem, self.k, self.rng, feature_scaling)
        self.try_initialization(next(initializations))

    def has_visited_partition(self, source_run: ScoredRun, attempt: int = 0) -> bool:
        """Return whether warm start `attempt` from the partition of `source_run` was tried.

        Attempt 0 also counts as tried if a run of this candidate ended at that partition.
        """
        return (source_run.partition_signature, attempt) in self._visited_partitions

    def initialize_from_run(self, source_run: ScoredRun) -> Initialization:
        """Return a new initialization from `source_run`, which has at most k + 1 components."""
        attempt = 0
        while self.has_visited_partition(source_run, attempt):
            attempt += 1
        self._visited_partitions.add((source_run.partition_signature, attempt))
        if source_run.k > self.k:
            return initialize_by_merging(self.problem, source_run, attempt)
        return initialize_from_run_statistics(self.problem, source_run, self.k, attempt)

    def warm_start_from_run(self, *source_runs: ScoredRun) -> None:
        """Run a trial from one new initialization for each of `source_runs`."""
        for source_run in source_runs:
            self.try_initialization(self.initialize_from_run(source_run))

    def try_birth(self, smaller_run: ScoredRun) -> None:
        """Add a component to `smaller_run`, which has this structure and k − 1, and run a trial.

        The trial is skipped if the birth's estimated gain is far below the gain of `best_run`.
        """
        birth = initialize_by_birth(self.problem, smaller_run, self.rng)
        best_gain = self.best_run.adjusted_log_likelihood - smaller_run.adjusted_log_likelihood
        if birth.estimated_gain > MIN_BIRTH_GAIN_FRACTION * best_gain:
            self.try_initialization(birth.initialization)

    def add_converged_run(
        self, initialization: Initialization, tol: float | None, use_loose_tolerance: bool = False
    ) -> ScoredRun:
        """Run EM from `initialization` to convergence, then add and return the scored run.

        `tol` and `use_loose_tolerance` set the stopping criteria, as in `run_to_convergence`.
        """
        result = run_to_convergence(
            self.problem, initialization, tol, use_loose_tolerance=use_loose_tolerance
        )
        return self.add_run(result, is_finished=True)
