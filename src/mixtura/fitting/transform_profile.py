"""The best transform of one column, for fixed responsibilities.

Each candidate is scored by the likelihood of one Gaussian for each component, in original units. On
the pooled column, a transform would instead squeeze separate clusters into one mode.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura.distribution.transforms import Transform

MAX_BOX_COX_EXPONENT = 3.0
MAX_YEO_JOHNSON_EXPONENT = 2.0
EXPONENT_STEP = 0.5
COFACTOR_QUANTILES = (0.02, 0.9)  # of the nonzero absolute values, between which a cofactor lies
COFACTOR_GRID_SIZE = 5
BISECTION_COUNT = 6
MIN_RELATIVE_SPREAD = 1e-8  # of transformed values. Below it, half of their digits are lost.
SUM_ROUNDING_ERROR = 1e-13  # relative, of a sum of squares
CENSORED_ITERATIONS = 20  # of EM for the Gaussians of a censored column


def count_transform_parameters(transform: Transform | None) -> int:
    """Return the number of parameters that the choice of `transform` is charged.

    Any transform counts as one, because on a narrow range it is nearly linear, and would be
    better than none in half of all samples. For the same reason the logit, which is nearly the log
    for small values, counts as two.
    """
    if transform is None:
        return 0
    return 1 if transform == "log" else 2


@dataclass(frozen=True)
class ColumnProfile:
    """The values of one column in n rows, none of them missing, and their components.

    Attributes:
        values: (n,) In original units.
        sides: (n,) As in `DataBlock.censoring`.
        responsibilities: (n, k) Multiplied by the row weights.
        scales: (n, k) The latent scales of the t family, or ones.
        bounds: (2,) The extremes of the column in all rows, of which these may be a sample.
        min_variance: The resolution of the values, as a variance in original units.
        is_tied: Whether the components have equal variances.
    """

    values: FloatArray
    sides: NDArray[np.int8]
    responsibilities: FloatArray
    scales: FloatArray
    bounds: FloatArray
    min_variance: float
    is_tied: bool

    @cached_property
    def _scaled_responsibilities(self) -> FloatArray:
        return self.responsibilities * self.scales

    @cached_property
    def _scale_sums(self) -> FloatArray:
        return np.asarray(self._scaled_responsibilities.sum(0))

    @cached_property
    def _counts(self) -> FloatArray:
        return np.asarray(self.responsibilities.sum(0))

    @cached_property
    def _exact_row_weights(self) -> FloatArray:
        return np.where(self.sides, 0, self.responsibilities.sum(1))

    def choose_transform(self, parameter_cost: float) -> Transform | None:
        """Return the transform, or None, that is best at `parameter_cost` nats per parameter."""
        candidates = [Transform("log"), Transform("logit"), self._fit_arcsinh(), self.fit_power()]
        return max(
            [None, *candidates],
            key=lambda transform: (
                self.compute_log_likelihood(transform)
                - parameter_cost * count_transform_parameters(transform)
            ),
        )

    def fit_power(self) -> Transform:
        """Return the most likely Box-Cox power, or Yeo-Johnson's unless all values are positive."""
        is_positive = self.bounds[0] > 0
        kind = "power" if is_positive else "yeo-johnson"
        max_exponent = MAX_BOX_COX_EXPONENT if is_positive else MAX_YEO_JOHNSON_EXPONENT

        grid = np.arange(0, max_exponent + 1e-9, EXPONENT_STEP)
        return self._find_best_transform(lambda value: Transform(kind, round(value, 3)), grid)

    def _fit_arcsinh(self) -> Transform:
        log_magnitudes = np.log(np.abs(self.values[self.values != 0]))
        low, high = np.quantile(log_magnitudes, COFACTOR_QUANTILES)
        grid = np.linspace(low, high, COFACTOR_GRID_SIZE)
        return self._find_best_transform(
            lambda value: Transform("arcsinh", float(f"{math.exp(value):.2g}")), grid
        )

    def _find_best_transform(
        self, create: Callable[[float], Transform], grid: FloatArray
    ) -> Transform:
        """Return the most likely `create(value)` within the evenly spaced `grid`, by bisection."""

        @cache
        def compute_score(value: float) -> float:
            return self.compute_log_likelihood(create(value))

        values = grid.tolist()
        best = max(values, key=compute_score)
        step = values[1] - values[0]
        for _ in range(BISECTION_COUNT):
            step /= 2
            best = max(
                best, max(best - step, values[0]), min(best + step, values[-1]), key=compute_score
            )
        return create(best)

    @np.errstate(all="ignore")
    def compute_log_likelihood(self, transform: Transform | None) -> float:
        """Return the maximal log-likelihood under `transform`; −∞ if it does not apply."""
        values = self.values
        log_derivatives: FloatArray = np.zeros(len(values))
        if transform is not None:
            if not np.isfinite(transform.transform_values(self.bounds)).all():
                return -math.inf
            log_derivatives = transform.compute_log_derivative(values)
            values = transform.transform_values(values)
        offset = values.mean()
        values = values - offset
        if not np.abs(values).max() > MIN_RELATIVE_SPREAD * abs(offset):
            return -math.inf

        weights = self._scaled_responsibilities
        # The resolution is transformed too, so a transform gains nothing from repeated values.
        rounding_scatter = self.min_variance * np.exp(2 * log_derivatives) @ weights
        counts = self._counts
        means = values @ weights / self._scale_sums
        scatter = np.square(values) @ weights
        scatter = np.maximum(
            scatter - self._scale_sums * np.square(means), SUM_ROUNDING_ERROR * scatter
        )
        scatter += rounding_scatter
        log_likelihood = log_derivatives @ self._exact_row_weights
        if not self.sides.any():
            log_likelihood -= counts @ (np.log(self._estimate_variances(counts, scatter)) + 1) / 2
        else:
            log_likelihood += self._fit_censored_gaussians(values, means, scatter, rounding_scatter)
        return float(log_likelihood) if np.isfinite(log_likelihood) else -math.inf

    def _estimate_variances(self, counts: FloatArray, scatter: FloatArray) -> FloatArray:
        if self.is_tied:
            return np.full(len(counts), scatter.sum() / counts.sum())
        return scatter / counts

    def _fit_censored_gaussians(
        self,
        values: FloatArray,
        means: FloatArray,
        scatter: FloatArray,
        rounding_scatter: FloatArray,
    ) -> float:
        """Return the log-likelihood of the transformed `values`, after EM from their moments."""
        from scipy.special import log_ndtr  # SciPy is slow to import.

        is_exact = self.sides == 0
        exact_weights = self.responsibilities[is_exact]
        counts = self._counts
        exact_counts = exact_weights.sum(0)
        exact_sums = values[is_exact] @ exact_weights
        exact_squares = np.square(values[is_exact]) @ exact_weights + rounding_scatter
        keys = values[~is_exact] + 1j * self.sides[~is_exact]
        distinct_keys, key_indices = np.unique(keys, return_inverse=True)
        limits = distinct_keys.real[:, None]
        sides = distinct_keys.imag[:, None]
        weights = np.zeros((len(limits), len(counts)))
        np.add.at(weights, key_indices, self.responsibilities[~is_exact])

        log_likelihood = -math.inf
        for _ in range(CENSORED_ITERATIONS):
            variances = self._estimate_variances(counts, scatter)
            stds = np.sqrt(variances)
            z_scores = sides * (means - limits) / stds
            log_probabilities = log_ndtr(z_scores)
            exact_scatter = exact_squares - means * (2 * exact_sums - exact_counts * means)
            exact_losses = exact_counts * np.log(variances) + exact_scatter / variances
            log_likelihood = (weights * log_probabilities).sum() - exact_losses.sum() / 2

            ratios = np.exp(-z_scores * z_scores / 2 - log_probabilities) / math.sqrt(2 * math.pi)
            shifts = (
                exact_sums - exact_counts * means + (weights * sides * ratios).sum(0) * stds
            ) / counts
            scatter = exact_scatter + (weights * (1 - ratios * z_scores)).sum(0) * variances
            scatter -= counts * shifts * shifts
            means = means + shifts
        return log_likelihood
