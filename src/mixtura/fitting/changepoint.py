"""Statistical tests for a change in the distribution of a stream."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.model.layouts import get_diagonals
from mixtura.model.statistics import Statistics

MAX_STANDARD_ERRORS = 4.0  # A smaller difference is attributed to sampling noise.
MIN_EFFECT_SIZE = 0.1  # In standard deviations. A smaller difference is ignored.
MIN_EFFECTIVE_COUNT = 1e-12  # Prevents a division by zero for an empty component.
CUSUM_THRESHOLD = 100.0  # In standard deviations of one row's log-likelihood.
# The minimum effect size of an abrupt change, whose threshold is scaled by only √backoff.
ABRUPT_EFFECT_SIZE = 3.0
BACKOFF_DECAY = 0.95  # The factor that multiplies the backoff after each window.


def has_shifted(
    baseline: Statistics, recent: Statistics, variances: FloatArray, observation_weight: float
) -> bool:
    """Return whether the weight, a mean or a standard deviation of any component has changed.

    Args:
        baseline: The statistics of the earlier rows.
        recent: The statistics of the later rows.
        variances: The (k, d) variances of the components, which scale the differences.
        observation_weight: The weight of one effective observation.
    """
    baseline_counts = np.maximum(baseline.counts / observation_weight, MIN_EFFECTIVE_COUNT)
    recent_counts = np.maximum(recent.counts / observation_weight, MIN_EFFECTIVE_COUNT)
    size_ratio = recent_counts.sum() / baseline_counts.sum()
    # Variance-stabilizing transform: twice the square root of a Poisson count has unit variance.
    expected_roots = np.sqrt(size_ratio * baseline_counts)
    count_differences = 2 * np.abs(np.sqrt(recent_counts) - expected_roots)
    count_tolerance = MAX_STANDARD_ERRORS * math.sqrt(1 + size_ratio)
    if (count_differences > count_tolerance + MIN_EFFECT_SIZE * expected_roots).any():
        return True

    baseline_std = _compute_standard_deviations(baseline, baseline_counts, observation_weight)
    recent_std = _compute_standard_deviations(recent, recent_counts, observation_weight)
    shifts = np.maximum(np.abs(recent.means - baseline.means), np.abs(recent_std - baseline_std))
    shift_tolerances = MAX_STANDARD_ERRORS * np.sqrt(1 / baseline_counts + 1 / recent_counts)
    return bool((shifts > (shift_tolerances + MIN_EFFECT_SIZE)[:, None] * np.sqrt(variances)).any())


def _compute_standard_deviations(
    statistics: Statistics, effective_counts: FloatArray, observation_weight: float
) -> FloatArray:
    """Return the (k, d) standard deviations of the components in `statistics`."""
    sums_of_squares = np.abs(get_diagonals(statistics.scatter))
    return np.sqrt(sums_of_squares / observation_weight / effective_counts[:, None])


@dataclass(frozen=True)
class ChangeDetector:
    """A two-sided CUSUM test (Page 1954) on the log-likelihood of rows before they are fitted.

    Attributes:
        expected_log_likelihood: The mean log-likelihood of a row, if there is no change.
        log_likelihood_std: The standard deviation of a row's log-likelihood, which is √(d/2) for a
            Gaussian.
        decrease: The cumulative sum, in nats, that detects a lower log-likelihood.
        increase: The cumulative sum that detects a higher log-likelihood.
        abrupt_decrease: The cumulative sum that detects a decrease by more than
            `ABRUPT_EFFECT_SIZE` standard deviations.
        backoff: The multiplier of the threshold, which false alarms increase.
        window_log_likelihood: The total log-likelihood of the current window.
        window_count: The number of effective rows in the current window.
    """

    expected_log_likelihood: float
    log_likelihood_std: float
    decrease: float = 0.0
    increase: float = 0.0
    abrupt_decrease: float = 0.0
    backoff: float = 1.0
    window_log_likelihood: float = 0.0
    window_count: float = 0.0

    def compute_excess_loss(self, log_likelihood: float, row_count: float) -> float:
        """Return the reference log-likelihood of `row_count` rows minus `log_likelihood`, in nats.

        The reference per row is `expected_log_likelihood` minus `MIN_EFFECT_SIZE` standard
        deviations.
        """
        reference = self.expected_log_likelihood - MIN_EFFECT_SIZE * self.log_likelihood_std
        return reference * row_count - log_likelihood

    def add_rows(self, log_likelihood: float, row_count: float) -> Self:
        """Return the detector updated with the total `log_likelihood` of `row_count` rows.

        `row_count` is an effective sample size.
        """
        loss = self.compute_excess_loss(log_likelihood, row_count)
        gain = -loss - 2 * MIN_EFFECT_SIZE * self.log_likelihood_std * row_count
        abrupt_loss = loss - ABRUPT_EFFECT_SIZE * self.log_likelihood_std * row_count
        return replace(
            self,
            decrease=max(self.decrease + loss, 0.0),
            increase=max(self.increase + gain, 0.0),
            abrupt_decrease=max(self.abrupt_decrease + abrupt_loss, 0.0),
            window_log_likelihood=self.window_log_likelihood + log_likelihood,
            window_count=self.window_count + row_count,
        )

    def add_loss(self, loss: float) -> Self:
        """Return the detector with `loss`, in nats, added to `decrease` and `abrupt_decrease`.

        The totals of the window are unchanged.
        """
        return replace(
            self, decrease=self.decrease + loss, abrupt_decrease=self.abrupt_decrease + loss
        )

    def is_triggered(self, row_count: float) -> bool:
        """Return whether a cumulative sum exceeds its threshold.

        `row_count` is the effective sample size of the model.
        """
        threshold = self.log_likelihood_std * min(CUSUM_THRESHOLD, math.sqrt(row_count))
        if self.abrupt_decrease > math.sqrt(self.backoff) * threshold:
            return True
        return max(self.decrease, self.increase) > self.backoff * threshold

    def reset_sums(self, backoff: float) -> Self:
        """Return the detector with cumulative sums of zero and the new `backoff`."""
        return replace(self, decrease=0.0, increase=0.0, abrupt_decrease=0.0, backoff=backoff)

    def start_window(self) -> "ChangeDetector":
        """Return a reset detector whose expected log-likelihood is the last window's mean."""
        if not self.window_count:
            return self
        return ChangeDetector(
            expected_log_likelihood=self.window_log_likelihood / self.window_count,
            log_likelihood_std=self.log_likelihood_std,
            backoff=max(BACKOFF_DECAY * self.backoff, 1.0),
        )
