"""The adjusted criterion, which ranks runs of different models.

The likelihood is unbounded at degenerate solutions, so the gain that is due to a degeneracy is
subtracted. For a criterion −2 ln L + penalty(p, n), with p parameters and n rows,

    adjusted criterion = −2 (ln L − G − E − T) / r + penalty(p, n / r) + 2 A

    ln L  the log-likelihood of the mixture alone, without labels or hard assignments
    G     the gain from levels, clipping, rounding, collapse and large weights (`degenerate_gain`)
    E     the log-likelihood of excess duplicates (`ExcessDuplicates`)
    T     the gain from small components with spuriously low variance (`spurious_gain`)
    r     the multiplicity of a typical row (`DegeneracyLimits.duplication_factor`)
    A     the AICc correction (`small_sample_gain`)

The entropy in ICL's penalty is divided by r too. In docs/algorithms.md, G is V + Q + C + W, and r
is the letter rho.
"""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture
from mixtura.em.column_statistics import sample_statistics_rows
from mixtura.em.e_step import run_e_step, run_full_e_step
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.em.recording import MIN_PEAK_RATIO, compute_min_point_mass_count
from mixtura.fitting.preprocessing import compute_unpenalized_statistics
from mixtura.fitting.result import Scores
from mixtura.model.statistics import Statistics
from mixtura.model.structures import STRUCTURES, CovarianceStructure
from mixtura.search.recording_gain import compute_recording_gains
from mixtura.search.scoring import (
    compute_degeneracy_penalty,
    compute_nondegenerate_log_likelihood,
)
from mixtura.search.subsampling import compute_log_densities
from mixtura.search.tuning import SIGNIFICANT_GAIN, SPURIOUS_VARIANCE_RATIO
from mixtura.selection.tuning import (
    AICC_PARAMETER_FRACTION,
    DUPLICATE_NEIGHBORS_PER_COLUMN,
    MAX_DUPLICATED_ROWS,
    SIGNATURE_RESOLUTION,
    SOFT_COUNT_TOLERANCE,
)


class ModelKey(NamedTuple):
    """The covariance structure and component count that identify a model in the grid."""

    structure: CovarianceStructure
    k: int

    @classmethod
    def from_structure(cls, structure: CovarianceStructure, k: int, d: int) -> Self:
        """Return the canonical key for `structure` with `k` components and `d` columns.

        Structures that are equivalent for `k` and `d` have the same key.
        """
        return cls(structure.to_simplest_equivalent(k, d), k)


class ExcessDuplicates(NamedTuple):
    """Rows that are far more frequent than their neighbors, but too rare to be point masses.

    The excess duplicates are excluded from the likelihood that compares models.
    """

    rows: FloatArray  # (m, d) distinct rows
    fractions: FloatArray  # (m,) each row's count minus its neighbors' maximum count, divided by n

    def compute_log_likelihood(self, problem: Problem, result: EMResult) -> float:
        """Return the log-likelihood under `result` of the excess duplicates in `problem`."""
        if not len(self.rows):
            return 0.0
        log_densities = compute_log_densities(DataBlock(self.rows), result.pack_model(problem))
        return problem.dataset.total_weight * float(self.fractions @ log_densities)


@dataclass(frozen=True, eq=False)
class ScoredRun:
    """The result of an EM run, with the terms of its adjusted criterion.

    Attributes:
        problem: The problem that the run solved.
        result: The final state of the run.
        unpenalized_statistics: The statistics of the mixture alone, as a `Fit` reports them.
        adjusted_log_likelihood: ln L − G − `degeneracy_penalty`.
        degeneracy_penalty: The penalty for degenerate components, independent of their gain.
        recording_gain: The part V of G, from the shape of discrete or clipped columns.
        spurious_gain: The term T, the gain from small components with spuriously low variance.
        parameter_count: The effective number of parameters.
        penalized_score: The score that ranks runs of the same model. Higher is better.
        partition_signature: The sorted, quantized counts of the components. It is equal for runs
            that partition the rows similarly.
        excess_duplicates: The excess duplicates of the dataset.
    """

    problem: Problem
    result: EMResult
    unpenalized_statistics: Statistics
    adjusted_log_likelihood: float
    degeneracy_penalty: float
    recording_gain: float
    spurious_gain: float
    parameter_count: int
    penalized_score: float
    partition_signature: tuple[int, ...]
    excess_duplicates: ExcessDuplicates
    _criterion_cache: dict[str, float] = field(default_factory=dict)

    @classmethod
    def from_result(
        cls, problem: Problem, result: EMResult, excess_duplicates: ExcessDuplicates
    ) -> Self:
        """Return the scored run for `result` on `problem`, given its `excess_duplicates`."""
        statistics = compute_unpenalized_statistics(problem, result)
        recording_gain = _compute_recording_gain(problem, result)
        log_likelihood = compute_nondegenerate_log_likelihood(problem, result) - recording_gain
        degeneracy_penalty = compute_degeneracy_penalty(problem, result)
        spurious_gain = _compute_spurious_gain(problem, result)
        k = len(statistics.counts)
        parameter_count = result.count_parameters(problem, k)
        # Shrinkage forgoes the chance gain of half a nat for each parameter that it saves.
        forgone_gain = (problem.count_parameters(k) - parameter_count) / 2
        penalized_score = log_likelihood + forgone_gain - degeneracy_penalty - spurious_gain
        # The criteria use the likelihood of the mixture, not that of the partition or the labels.
        is_hard = problem.spec.is_hard
        if is_hard or problem.dataset.has_labels:
            em_statistics = result.statistics
            if result.regularizer.diagonal_loading.any():  # Exclude the penalty for the loading.
                em_statistics = run_e_step(problem.dataset, result.pack_model(problem), is_hard)
            log_likelihood += statistics.log_likelihood - em_statistics.log_likelihood
        quantized_counts = [
            int(math.sqrt(SIGNATURE_RESOLUTION * count)) for count in statistics.counts.tolist()
        ]
        return cls(
            problem=problem,
            result=result,
            unpenalized_statistics=statistics,
            adjusted_log_likelihood=log_likelihood - degeneracy_penalty,
            degeneracy_penalty=degeneracy_penalty,
            recording_gain=recording_gain,
            spurious_gain=spurious_gain,
            parameter_count=parameter_count,
            penalized_score=penalized_score,
            partition_signature=tuple(sorted(quantized_counts)),
            excess_duplicates=excess_duplicates,
        )

    @property
    def k(self) -> int:
        return len(self.unpenalized_statistics.counts)

    @property
    def model_key(self) -> ModelKey:
        return ModelKey(self.problem.structure, self.k)

    @property
    def log_likelihood(self) -> float:
        return self.unpenalized_statistics.log_likelihood

    @cached_property
    def min_count(self) -> float:
        """The sum of the responsibilities of the smallest component."""
        return float(self.unpenalized_statistics.counts.min())

    @cached_property
    def scores(self) -> Scores:
        """The information criteria without any adjustment."""
        return Scores(
            n_rows=self.problem.dataset.total_weight,
            n_parameters=self.parameter_count,
            log_likelihood=self.log_likelihood,
            entropy=self.unpenalized_statistics.entropy,
        )

    @cached_property
    def packed_mixture(self) -> PackedMixture:
        return self.result.pack_model(self.problem)

    @cached_property
    def full_statistics(self) -> Statistics:
        """The statistics with (k, d, d) scatters, which require an E-step for a diagonal model."""
        dataset = self.problem.dataset
        if not self.unpenalized_statistics.layout.is_diagonal or dataset.shape[1] == 1:
            return self.unpenalized_statistics
        return run_full_e_step(dataset.without_labels, self.packed_mixture)

    @property
    def degenerate_gain(self) -> float:
        """The term G: the log-likelihood due to levels, clipping, collapse and large weights."""
        return self.log_likelihood - (self.adjusted_log_likelihood + self.degeneracy_penalty)

    @cached_property
    def excluded_log_likelihood(self) -> float:
        """G + E: the log-likelihood from degeneracies and excess duplicates, proportional to n."""
        duplicate_term = self.excess_duplicates.compute_log_likelihood(self.problem, self.result)
        return self.degenerate_gain + duplicate_term

    @property
    def small_sample_gain(self) -> float:
        """The term A: the AICc correction, in nats, for few data values per parameter."""
        dataset = self.problem.dataset
        value_count = dataset.total_weight * dataset.shape[1]
        distinct_value_count = value_count / self.problem.limits.duplication_factor
        return _compute_aicc_correction(distinct_value_count, self.scores.n_parameters)

    @cached_property
    def criterion_adjustment(self) -> float:
        """The amount added to any criterion: 2 (ln L − (ln L − G − E − T) / r + A)."""
        net_log_likelihood = self.log_likelihood - self.excluded_log_likelihood - self.spurious_gain
        deduplicated_log_likelihood = net_log_likelihood / self.problem.limits.duplication_factor
        return 2 * (self.log_likelihood - deduplicated_log_likelihood + self.small_sample_gain)

    def compute_adjusted_criterion(self, criterion: str) -> float:
        """Return the adjusted `criterion`, which is "bic", "aic" or "icl". Lower is better."""
        if criterion not in self._criterion_cache:
            value = compute_deduplicated_criterion(self.scores, self.problem, criterion)
            self._criterion_cache[criterion] = value + self.criterion_adjustment
        return self._criterion_cache[criterion]

    def compute_equivalent_log_likelihood(
        self, criterion: str, parameter_count: int, margin: float
    ) -> float:
        """Return the ln L at which another model is `margin` above this run's adjusted `criterion`.

        That model has `parameter_count` parameters, no entropy and no degeneracy, so the result is
        a lower bound for an actual run.
        """
        scores = replace(self.scores, n_parameters=parameter_count, log_likelihood=0.0, entropy=0.0)
        penalty = compute_deduplicated_criterion(scores, self.problem, criterion)
        deduplicated = (penalty - self.compute_adjusted_criterion(criterion) - margin) / 2
        duplicate_term = self.excluded_log_likelihood - self.degenerate_gain
        return deduplicated * self.problem.limits.duplication_factor + duplicate_term

    def is_improvement_on(self, other: "ScoredRun", tolerance: float = 0.0) -> bool:
        """Return whether the log-likelihood is at least that of `other`, less `tolerance`.

        The same must hold for the adjusted log-likelihood, which excludes gains from degeneracies.
        With discrete or clipped columns, a significant adjusted gain suffices, because a run that
        fits the levels can have a higher likelihood than any that fits the clusters.
        """
        adjusted_gain = self.adjusted_log_likelihood - other.adjusted_log_likelihood
        if (
            self.degeneracy_penalty
            and self.k == other.k
            and other.min_count < self.problem.limits.min_covariance_rows
        ):
            # Both runs isolate the same few rows, so compare them without the degeneracy penalty.
            adjusted_gain += self.degeneracy_penalty - other.degeneracy_penalty
        if self.problem.recordings and adjusted_gain > SIGNIFICANT_GAIN:
            return True
        return min(self.log_likelihood - other.log_likelihood, adjusted_gain) >= -tolerance


def compute_deduplicated_criterion(scores: Scores, problem: Problem, criterion: str) -> float:
    """Return `criterion` of `scores` for n / r rows: −2 ln L + penalty(p, n / r).

    r is the duplication factor of `problem`. The caller adjusts ln L.
    """
    duplication_factor = problem.limits.duplication_factor
    if duplication_factor != 1:
        scores = replace(
            scores,
            n_rows=scores.n_rows / duplication_factor,
            entropy=scores.entropy / duplication_factor,
        )
    return float(getattr(scores, criterion))


def find_excess_duplicates(problem: Problem) -> ExcessDuplicates:
    """Return the excess duplicates in a sample of `problem.dataset`."""
    sample = np.asarray(sample_statistics_rows(problem.dataset), np.float64)
    sample_size = len(sample)
    duplicate_count = sample_size - problem.column_statistics.distinct_row_count
    if not problem.spec.auto_regularize or duplicate_count < MIN_PEAK_RATIO:
        return ExcessDuplicates(rows=sample[:0], fractions=np.empty(0))

    n = problem.dataset.expanded_row_count
    distinct_rows, counts = np.unique(sample, axis=0, return_counts=True)
    point_mass_fraction = compute_min_point_mass_count(n) / n
    is_frequent = (counts > MIN_PEAK_RATIO) & (counts / sample_size < point_mass_fraction)
    order = np.argsort(-counts[is_frequent], kind="stable")
    frequent_indices = np.flatnonzero(is_frequent)[order][:MAX_DUPLICATED_ROWS]

    distance_scales = problem.column_statistics.distance_scales
    neighbor_count = DUPLICATE_NEIGHBORS_PER_COLUMN * problem.dataset.shape[1]
    max_neighbor_counts = np.zeros(len(frequent_indices))
    for i, row in enumerate(distinct_rows[frequent_indices]):
        squared_distances = (np.square(distinct_rows - row) / distance_scales).sum(1)
        neighbor_indices = np.argsort(squared_distances, kind="stable")[1 : neighbor_count + 1]
        max_neighbor_counts[i] = counts[neighbor_indices].max(initial=1)

    frequent_counts = counts[frequent_indices]
    is_excess = frequent_counts > MIN_PEAK_RATIO * max_neighbor_counts
    excess_counts = (frequent_counts - max_neighbor_counts)[is_excess]
    return ExcessDuplicates(
        rows=distinct_rows[frequent_indices[is_excess]], fractions=excess_counts / sample_size
    )


def _compute_recording_gain(problem: Problem, result: EMResult) -> float:
    """Return V for `result`, plus any parameters that it saves by splitting a population's levels.

    Clipping narrows a population, and the variance of a count grows with its mean. A shared
    covariance imitates that with an extra component, so it gets BIC's penalty for separate ones.
    """
    if not problem.recordings:
        return 0.0
    gains = compute_recording_gains(problem, result)
    if (gains.populations.level_partners < 0).all():
        return gains.total
    population_count, d = gains.shape_gains.shape
    separate = STRUCTURES["VVI" if result.model.layout.is_diagonal else "VVV"]
    saved_count = separate.count_parameters(population_count, d)
    saved_count -= problem.structure.count_parameters(population_count, d)
    return gains.total + 0.5 * saved_count * math.log(max(problem.dataset.total_weight, 1.0))


def _compute_spurious_gain(problem: Problem, result: EMResult) -> float:
    """Return T, the log-likelihood that small components of `result` gain from low variances.

    The gain is in nats, relative to the average covariance. It is a selection bias: among the many
    small subsets of the rows, some are nearly collinear.
    """
    if problem.structure.is_tied:
        return 0.0
    limits = problem.limits
    counts = result.statistics.counts
    # If the multiplicities are unequal, a spurious component fits the most duplicated rows.
    median_multiplicity = problem.column_statistics.duplicates.median_multiplicity
    row_weight = limits.weight_per_complete_row * limits.duplication_factor / median_multiplicity
    is_small = counts < (limits.min_reliable_rows - SOFT_COUNT_TOLERANCE) * row_weight
    if not np.count_nonzero(is_small):
        return 0.0

    # The diagonal of F Σ Fᵀ: the average variance Σ along each whitened axis of a component.
    average_covariance = result.average_over_components(result.model.covariances)
    precision_cholesky = result.model.precision_cholesky[is_small]
    layout = result.model.layout
    products = layout.multiply_matrices(precision_cholesky, average_covariance)
    variance_ratios = layout.sum_rows(products * precision_cholesky)
    gains = 0.5 * counts[is_small] * np.log(np.maximum(variance_ratios, 1)).sum(1)
    is_spurious = variance_ratios.max(1) > SPURIOUS_VARIANCE_RATIO
    return float(gains @ is_spurious)


def _compute_aicc_correction(value_count: float, parameter_count: int) -> float:
    """Return the term A for `parameter_count` parameters and `value_count` data values.

    A is the small-sample term of AICc (Hurvich and Tsai 1989), minus its value at
    `AICC_PARAMETER_FRACTION` parameters per data value. The term diverges as the two counts become
    equal, so A is clipped to between 0 and one nat per parameter.
    """
    correction = _compute_aicc_term(value_count, parameter_count)
    baseline = _compute_aicc_term(value_count, AICC_PARAMETER_FRACTION * value_count)
    return min(max(correction - baseline, 0.0), parameter_count)


def _compute_aicc_term(value_count: float, p: float) -> float:
    return p * (p + 1) / max(value_count - p - 1, 1)
