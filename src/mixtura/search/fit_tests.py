"""The tests of a fit: which components are redundant, and which splits would gain.

Effort follows the evidence. The tests cost a few passes over the rows. EM runs on the rows of a
component only if a test suggests that splitting it can outweigh the cheapest merge.
"""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import cached_property
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.model.structures import STRUCTURES
from mixtura.search.completion import draw_gaussian_rows
from mixtura.search.local_problems import (
    bisect_noise,
    estimate_noise_merge_loss,
    fit_bisection,
)
from mixtura.search.recording_gain import compute_recording_gains
from mixtura.search.redundancy import ComponentSample, Redundancy, measure_redundancy
from mixtura.search.scoring import compute_penalized_score, find_degeneracies
from mixtura.search.split_merge import Split
from mixtura.search.split_tests import SplitTest, run_split_tests
from mixtura.search.tuning import (
    DITHER_VARIANCE_FACTOR,
    FLAT_RELATIVE_ENTROPY,
    MAX_FAILED_MOVES,
    MAX_GAIN_PER_STATISTIC,
    MIN_CLUSTER_SEPARATION,
    REDUNDANT_LOSS_PER_PARAMETER,
    REDUNDANT_LOSS_PER_ROW,
    SIGNIFICANT_GAIN,
    SPLIT_STATISTIC_PER_COLUMN,
)


class Evidence(NamedTuple):
    """The strongest `SplitTest` on the rows of one component."""

    statistic: float
    labels: NDArray[np.bool_]  # (n,) the bisection that the test proposes


@dataclass
class FitTester:
    """The tests of fits to `problem`, with a cache of the split of each set of rows."""

    problem: Problem
    rng: np.random.Generator
    _split_cache: dict[bytes, Split] = field(default_factory=dict)

    @cached_property
    def _uniform_draws(self) -> FloatArray:
        """One variate per row, so that an unchanged component keeps its rows and its cache key."""
        return self.rng.random(self.problem.dataset.shape[0])

    @cached_property
    def _dither_stds(self) -> FloatArray:
        """The (d,) scales of the noise that hides the grid of quantized columns from the tests."""
        return np.sqrt(DITHER_VARIANCE_FACTOR * self.problem.column_statistics.min_variances)

    def measure_redundancy(self, result: EMResult) -> Redundancy:
        """Return the loss in score from removing each component of `result`, and its rows.

        With a noise component, the rows of the removed component may become noise instead.
        """
        problem = self.problem
        redundancy = measure_redundancy(problem, result, self._uniform_draws)
        losses = redundancy.losses
        k = len(losses)
        if k == 1:  # A sole Gaussian has no target.
            losses[0] = np.inf
        recording_gain = 0.0
        if problem.recordings:
            gains = compute_recording_gains(problem, result)
            recording_gain = gains.total
            losses -= gains.estimate_merge_savings(redundancy.targets)
            # The score excludes the gain of a component that only separates levels from another.
            partners = gains.populations.level_partners
            has_partner = partners >= 0
            redundancy.targets[has_partner] = partners[has_partner]
            losses[has_partner] = np.minimum(losses[has_partner], 0)
        if problem.spec.is_variational:  # A merge saves the prior's penalty for one component.
            penalty = result.statistics.log_likelihood - compute_penalized_score(problem, result)
            losses -= (penalty - recording_gain) / k
        if result.regularizer.is_active:  # The score excludes the gain of a spurious component.
            is_spurious = find_degeneracies(problem, result).is_spurious
            losses[is_spurious] = np.minimum(losses[is_spurious], 0)
        if problem.spec.has_noise:
            for j in range(k):
                noise_loss = estimate_noise_merge_loss(problem, result, j, redundancy.samples)
                losses[j] = min(losses[j], noise_loss)
        return redundancy

    def propose_splits(
        self,
        result: EMResult,
        samples: list[ComponentSample],
        cost: float,
        seeks_tight_clusters: bool = True,
        weak_split_count: int = MAX_FAILED_MOVES,
    ) -> list[Split]:
        """Return the splits of the components of `result` that may gain over `cost`, best first.

        `samples` holds the rows of each component. The `weak_split_count` least Gaussian components
        are split even if their tests are not significant. `seeks_tight_clusters` adds the most
        expensive test.
        """
        problem = self.problem
        limits = problem.limits
        k, d = result.model.means.shape
        min_rows = max(limits.min_pooled_rows + 1, 2 * limits.min_component_rows)
        splits = []
        evidence: dict[int, Evidence] = {}
        for j, sample in enumerate(samples):
            if len(sample.row_indices) <= min_rows:
                continue
            if j == k:
                splits.append(Split(j, *bisect_noise(problem, sample, self.rng), test_excess=0.0))
            elif cached := self._split_cache.get(_get_cache_key(sample)):
                splits.append(cached._replace(component=j))
            else:
                evidence[j] = self._test_component(result, j, sample, seeks_tight_clusters)

        # Any split gains about half a nat per parameter by chance.
        chance_gain = problem.count_parameters(k) / k / 2 + 2 * SIGNIFICANT_GAIN
        min_statistic = (cost - chance_gain) / MAX_GAIN_PER_STATISTIC
        critical_value = SIGNIFICANT_GAIN / 2 + SPLIT_STATISTIC_PER_COLUMN * d
        for rank, j in enumerate(sorted(evidence, key=lambda j: -evidence[j].statistic)):
            statistic, labels = evidence[j]
            test_excess = statistic - limits.duplication_factor * critical_value
            if not statistic > min_statistic or (test_excess < 0 and rank >= weak_split_count):
                break
            if labels.any() and not labels.all():
                bisection = fit_bisection(problem, samples[j], labels.astype(np.intp))
                splits.append(Split(j, *bisection, test_excess))
                self._split_cache[_get_cache_key(samples[j])] = splits[-1]
        return sorted(splits, key=lambda split: -split.gain)

    def _read_test_rows(self, result: EMResult, j: int, sample: ComponentSample) -> FloatArray:
        """Return the float64 rows in `sample`, completed and dithered for component `j`."""
        block = self.problem.dataset.read_block(sample.row_indices)
        rows: FloatArray = np.asarray(block.rows, np.float64)
        if self.problem.has_latent_values:
            rows = draw_gaussian_rows(block, result.extract_submixture([j]).model, self.rng)
        if np.count_nonzero(self._dither_stds):
            rows = rows + self._dither_stds * self.rng.standard_normal(rows.shape)
        return rows

    def _test_component(
        self, result: EMResult, j: int, sample: ComponentSample, scans_neighborhoods: bool
    ) -> Evidence:
        """Return the strongest split test on `sample`, the rows of component `j`."""
        model = result.model
        problem = self.problem
        limits = problem.limits
        statistics = np.empty(len(SplitTest))
        labels = np.empty((len(SplitTest), len(sample.row_indices)), np.bool_)
        run_split_tests(
            self._read_test_rows(result, j, sample),
            sample.weights,
            model.means[j],
            model.covariances[j],
            model.precision_cholesky[j],
            problem.column_statistics.distance_scales,
            problem.structure == STRUCTURES["VVV"],
            scans_neighborhoods,
            limits.min_covariance_rows * limits.min_row_weight,
            statistics,
            labels,
        )
        best_test = statistics.argmax()
        return Evidence(float(statistics[best_test]), labels[best_test])


def _get_cache_key(sample: ComponentSample) -> bytes:
    return sample.row_indices.tobytes() + sample.weights.tobytes()


@dataclass
class Diagnosis:
    """The evidence that `result` is not the best fit. Each part is computed when first needed."""

    tester: FitTester
    result: EMResult

    @cached_property
    def redundancy(self) -> Redundancy:
        return self.tester.measure_redundancy(self.result)

    @cached_property
    def has_redundant_component(self) -> bool:
        """Whether the loss from some merge is weak evidence for two clusters."""
        problem = self.tester.problem
        k = len(self.result.model.weights)
        duplication_factor = problem.limits.duplication_factor
        threshold = duplication_factor * SIGNIFICANT_GAIN / 2
        threshold += REDUNDANT_LOSS_PER_ROW * problem.dataset.total_weight / k
        # Overfitting can explain the loss of a pair only if no gap separates it.
        max_overfit = duplication_factor * REDUNDANT_LOSS_PER_PARAMETER * self._component_size
        overfits = np.where(self.redundancy.separations < MIN_CLUSTER_SEPARATION, max_overfit, 0)
        return bool(np.count_nonzero(self.redundancy.losses < threshold + overfits))

    @cached_property
    def is_flat(self) -> bool:
        """Whether the components overlap so much that few rows have a clear one.

        The likelihood is then flat, and only a significant test is a reason to search further.
        """
        k = len(self.result.model.weights)
        max_entropy = self.tester.problem.dataset.total_weight * math.log(k)
        return self.result.statistics.entropy > FLAT_RELATIVE_ENTROPY * max_entropy

    @cached_property
    def splits(self) -> list[Split]:
        """The splits that may outweigh the cheapest merge, by descending gain."""
        is_redundant = self.has_redundant_component
        return self.tester.propose_splits(
            self.result,
            self.redundancy.samples,
            cost=self.redundancy.losses.min(),
            seeks_tight_clusters=is_redundant,
            weak_split_count=MAX_FAILED_MOVES if is_redundant and not self.is_flat else 0,
        )

    @property
    def has_significant_split(self) -> bool:
        """Whether some component is clearly not one Gaussian."""
        duplication_factor = self.tester.problem.limits.duplication_factor
        threshold = duplication_factor * (SIGNIFICANT_GAIN + self._component_size) / 2
        return any(max(split.gain, split.test_excess) > threshold for split in self.splits)

    @property
    def _component_size(self) -> float:
        """The number of parameters per component."""
        k = len(self.result.model.weights)
        return self.tester.problem.count_parameters(k) / k
