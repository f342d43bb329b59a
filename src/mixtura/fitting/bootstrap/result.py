"""`Bootstrap`, the result of `Fit.bootstrap`: standard errors and confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import (
    SummaryMixin,
    TextTable,
    build_component_table,
    format_mean_and_std,
)
from mixtura._utils.validation import check_non_negative
from mixtura.distribution.mixture import Mixture
from mixtura.model.layouts import get_diagonals, to_full_matrices
from mixtura.model.student import MAX_DEGREES_OF_FREEDOM, MIN_DEGREES_OF_FREEDOM

MIN_ROW_COUNT = 4  # The small-sample correction has a pole at 2.


@dataclass(frozen=True, eq=False)
class Estimates:
    """One value for each parameter of a mixture, such as its standard error.

    Each array has the shape of its parameter, after any leading axis of replicates or bounds.

    Attributes:
        weights: The values for the component weights, with shape (..., k).
        means: The values for the means, with shape (..., k, d).
        noise_weight: The values for the weight of the noise component, with shape (...).
        degrees_of_freedom: The values for those of the t family, with shape (..., k); else None.
    """

    weights: FloatArray
    means: FloatArray
    _stack: FloatArray  # The covariances in their layout. Pickles contain this name.
    noise_weight: FloatArray
    degrees_of_freedom: FloatArray | None = None
    _has_only_variances: bool = False  # Whether `_stack` omits the covariances of a factor model.

    @property
    def covariances(self) -> FloatArray:
        """The values for the covariance matrices, with shape (..., k, d, d).

        Raises:
            ValueError: For a factor model, of which only the variances are bootstrapped.
        """
        if self._has_only_variances:
            raise ValueError(
                "The bootstrap of a factor model stores no d by d covariances. Use variances, or "
                "fit with covariance='full'."
            )
        return to_full_matrices(self._stack)

    @property
    def variances(self) -> FloatArray:
        """The diagonals of `covariances`, with shape (..., k, d)."""
        return get_diagonals(self._stack)

    def _map_arrays(self, function: Callable[[FloatArray], FloatArray]) -> "Estimates":
        return replace(
            self,
            weights=function(self.weights),
            means=function(self.means),
            _stack=function(self._stack),
            noise_weight=function(self.noise_weight),
            degrees_of_freedom=None
            if self.degrees_of_freedom is None
            else function(self.degrees_of_freedom),
        )

    def __repr__(self) -> str:
        names = ["weights", "means", "variances"]
        if self.noise_weight.any():
            names.append("noise_weight")
        if self.degrees_of_freedom is not None:
            names.append("degrees_of_freedom")
        return "\n".join(f"{name}:\n{getattr(self, name)}" for name in names)


def _compute_std(values: FloatArray) -> FloatArray:
    """Return the sample standard deviation of `values` along axis 0.

    Shifting and scaling prevent overflow, and give exactly 0 for equal values.
    """
    deltas = values - values[0]
    scale = np.maximum(np.abs(deltas).max(0), np.finfo(np.float64).tiny)
    std: FloatArray = (deltas / scale).std(0, ddof=1) * scale
    return std


def _set_diagonals(matrices: FloatArray, diagonals: FloatArray) -> None:
    view = get_diagonals(matrices)
    view.flags.writeable = True  # NumPy returns a diagonal as a read-only view.
    view[...] = diagonals


class SmallSampleCorrection(NamedTuple):
    """A correction for the undercoverage and the bias of percentile intervals in small samples.

    The variance of the replicates is too small by a factor that depends on the row count n, and is
    itself an estimate, so the normal quantile is replaced by Student's (Hesterberg 2015). For
    Gaussian rows, the factor is (n − 1)/(n + 1) with n − 1 degrees of freedom for a mean, and
    ((n − 2)/(n + 1))² with about n/3 for the logarithm of a variance.
    """

    covariances: FloatArray  # (k, stored_rows, d) The optimum at which the replicates start.
    row_counts: FloatArray  # (k,) The effective sample size of each component.
    is_shared: bool  # Whether all components have one covariance.

    def correct_bounds(
        self, bounds: Estimates, medians: Estimates, tail_probability: float
    ) -> Estimates:
        """Return the percentile `bounds` with corrected means and covariances.

        `medians` are the medians of the replicates, and `tail_probability` is (1 − level) / 2.
        """
        from scipy.special import stdtrit  # SciPy is slow to import.

        normal_quantile = NormalDist().inv_cdf(tail_probability)
        n = np.maximum(self.row_counts, MIN_ROW_COUNT)[:, None]
        t_quantiles = stdtrit(n - 1, tail_probability)
        expansion = np.sqrt((n + 1) / (n - 1)) * t_quantiles / normal_quantile
        means = medians.means + expansion * (bounds.means - medians.means)

        degrees_of_freedom = n / 3
        if self.is_shared:
            n = n.mean(keepdims=True)
            degrees_of_freedom = degrees_of_freedom.sum(keepdims=True)
        t_quantiles = stdtrit(degrees_of_freedom, tail_probability)
        expansion = (n + 1) / (n - 2) * t_quantiles / normal_quantile
        # Bootstrap bias correction: the bias is estimated as the median minus the estimate.
        centers = self.covariances + (self.covariances - medians._stack)
        covariances = centers + expansion[..., None] * (bounds._stack - medians._stack)
        variances = get_diagonals(self.covariances)
        with np.errstate(over="ignore", under="ignore"):
            ratios = (bounds.variances / medians.variances) ** expansion
            _set_diagonals(covariances, variances * (variances / medians.variances) * ratios)
        return replace(bounds, means=means, _stack=covariances)


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(SummaryMixin):
    """The sampling distribution of the parameters of a fit. It stores no rows of the data.

    `replicates`, `errors` and the result of `intervals` are `Estimates`, with the attributes
    `weights`, `means`, `covariances`, `variances`, `noise_weight` and `degrees_of_freedom`. Their
    components are in the order of `mixture`, and their units are those of its parameters.

    Attributes:
        mixture: The mixture of the fit.
        replicates: The parameters of each replicate, along a leading axis.
        notes: The diagnostics of the bootstrap, as strings with a `kind`; see `Fit.notes`.
    """

    mixture: Mixture
    replicates: Estimates
    notes: tuple[str, ...]
    _correction: SmallSampleCorrection | None = None

    @cached_property
    def errors(self) -> Estimates:
        """The standard error of each parameter, in the shape of that parameter."""
        return self.replicates._map_arrays(_compute_std)

    def intervals(self, level: float = 0.95) -> Estimates:
        """Return percentile confidence intervals for the parameters.

        The intervals of means and covariances have a small-sample correction for the number of
        rows in their component. The range of n replicates has the level (n − 1)/(n + 1). For a
        higher `level`, that range is extrapolated with Gaussian quantiles.

        Args:
            level: The confidence level, strictly between 0 and 1.

        Returns:
            The lower and the upper bounds, along a leading axis of length 2.

        Raises:
            ValueError: If `level` is not between 0 and 1.
        """
        if not 0 < check_non_negative("level", level) < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level}.")
        tail_probability = (1 - level) / 2
        min_tail_probability = 1 / (len(self.replicates.weights) + 1)
        normal = NormalDist()
        quantile_ratio = normal.inv_cdf(tail_probability) / normal.inv_cdf(min_tail_probability)
        extrapolation = max(quantile_ratio - 1, 0)

        def compute_bounds(values: FloatArray) -> FloatArray:
            # Weibull's method uses rank p(n + 1), below which a new value falls with probability p.
            probabilities = [tail_probability, 1 - tail_probability, 0.5]
            quantiles = np.quantile(values, probabilities, axis=0, method="weibull")
            percentile_bounds = quantiles[:2]
            median = quantiles[2]
            return np.asarray(percentile_bounds + extrapolation * (percentile_bounds - median))

        bounds = self.replicates._map_arrays(compute_bounds)
        bounds.weights.clip(0, 1, out=bounds.weights)
        bounds.noise_weight.clip(0, 1, out=bounds.noise_weight)
        if bounds.degrees_of_freedom is not None:
            bounds.degrees_of_freedom.clip(
                MIN_DEGREES_OF_FREEDOM, MAX_DEGREES_OF_FREEDOM, out=bounds.degrees_of_freedom
            )
        _set_diagonals(bounds._stack, bounds.variances.clip(0, None))
        if self._correction is None:
            return bounds
        medians = self.replicates._map_arrays(lambda values: np.median(values, axis=0))
        return self._correction.correct_bounds(bounds, medians, tail_probability)

    def _build_summary_blocks(self) -> list[str | TextTable]:
        """Return a heading, and a table of each weight and mean ± its standard error."""
        mixture = self.mixture
        errors = self.errors
        weight_fields = list(map(format_mean_and_std, mixture.weights, errors.weights))
        noise_fields = None
        if mixture.noise_box is not None:
            noise_fields = [format_mean_and_std(mixture.noise_weight, float(errors.noise_weight))]
        table = build_component_table(
            mixture.names, weight_fields, mixture.means, errors.means, noise_fields
        )
        n = len(self.replicates.weights)
        return [f"Weights and means ± their standard errors, from {n:,} replicates", *table]
