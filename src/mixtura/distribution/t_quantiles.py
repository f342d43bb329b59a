"""The CDF of a univariate mixture of t distributions, and its inverse, from SciPy's functions."""

from functools import cached_property

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.distribution.transforms import MAX_FLOAT
from mixtura.model.univariate import UnivariateComponents

ASYMPTOTIC_Z_SCORE = 1e100  # Beyond this, a tail is a power law, and SciPy's z² can overflow.
# The CDF is tabulated at these z-scores of each component, to bracket the quantiles.
_KNOT_DISTANCES = np.sinh(np.r_[np.arange(0, 5, 0.25), np.arange(5, 710, 4)])
KNOT_Z_SCORES = np.r_[-_KNOT_DISTANCES, _KNOT_DISTANCES]
MAX_KNOTS = 4096
PROBABILITY_TOLERANCE = 1e-15  # Relative


class LowerTail:
    """P(X ≤ x) for t `components` with these (k,) `degrees_of_freedom`, and any noise component.

    It is a sum of positive terms, so it has relative accuracy wherever it is small.
    """

    def __init__(self, components: UnivariateComponents, degrees_of_freedom: FloatArray) -> None:
        self._components = components
        self._degrees_of_freedom = degrees_of_freedom

    @np.errstate(all="ignore")
    def compute_cdf(self, x: FloatArray) -> FloatArray:
        """Return P(X ≤ `x`). NaN is preserved."""
        from scipy.special import stdtr  # SciPy is slow to import.

        weights, means, scales, box = self._components
        probabilities = np.zeros(x.shape)
        for j, nu in enumerate(self._degrees_of_freedom):
            deviations = x - means[j]
            distances = np.minimum(np.abs(deviations) / scales[j], ASYMPTOTIC_Z_SCORE)
            log_excess = np.log(np.abs(deviations)) - np.log(scales[j] * ASYMPTOTIC_Z_SCORE)
            tails = stdtr(nu, -distances) * np.exp(-nu * np.maximum(log_excess, 0))
            probabilities += weights[j] * np.where(deviations > 0, 1 - tails, tails)
        if box.size:
            probabilities += weights[-1] * np.clip((x - box[0]) / (box[1] - box[0]), 0, 1)
        return np.where(x == np.inf, 1, np.minimum(probabilities, 1))

    @cached_property
    def _cdf_table(self) -> tuple[FloatArray, FloatArray]:
        """Ascending knots that span all finite numbers, and the CDF at each knot."""
        _, means, scales, _ = self._components
        with np.errstate(over="ignore"):
            knots = np.unique(means[:, None] + scales[:, None] * KNOT_Z_SCORES)
        knots = knots[np.abs(knots) < MAX_FLOAT / 4][:: len(knots) // MAX_KNOTS + 1]
        knots = np.r_[-MAX_FLOAT / 4, knots, MAX_FLOAT / 4]
        return knots, np.maximum.accumulate(self.compute_cdf(knots))

    def compute_quantiles(self, p: FloatArray) -> FloatArray:
        """Return the quantiles of the vector `p`, in [0, ½]. One beyond float64 is infinite."""
        from scipy.optimize.elementwise import find_root

        knots, knot_cdf = self._cdf_table
        upper_indices = np.searchsorted(knot_cdf, p)
        quantiles = np.where(upper_indices == 0, -np.inf, np.inf)
        is_bracketed = (upper_indices > 0) & (upper_indices < len(knots))
        upper_indices = upper_indices[is_bracketed]

        def compute_residuals(x: FloatArray, probabilities: FloatArray) -> FloatArray:
            cdf = self.compute_cdf(x)
            return (cdf - probabilities) / (cdf + probabilities)

        if len(upper_indices):
            with np.errstate(all="ignore"):
                quantiles[is_bracketed] = find_root(
                    compute_residuals,
                    (knots[upper_indices - 1], knots[upper_indices]),
                    args=(p[is_bracketed],),
                    tolerances={"fatol": PROBABILITY_TOLERANCE},
                ).x
        return quantiles


class UnivariateTMixture:
    """The CDF and quantiles of the arguments of `LowerTail`, accurate in both tails."""

    def __init__(self, components: UnivariateComponents, degrees_of_freedom: FloatArray) -> None:
        reflection = components._replace(means=-components.means, box=-components.box[::-1])
        self._lower_tail = LowerTail(components, degrees_of_freedom)
        self._reflected_tail = LowerTail(reflection, degrees_of_freedom)

    def apply_cdf(self, values: FloatArray) -> None:
        """Replace each x in the vector `values` with P(X ≤ x)."""
        values[:] = self._lower_tail.compute_cdf(values)

    def apply_inverse_cdf(self, values: FloatArray) -> None:
        """Replace each probability in the vector `values` with its quantile. NaN is preserved."""
        is_lower = values <= 0.5
        is_upper = values > 0.5
        values[is_lower] = self._lower_tail.compute_quantiles(values[is_lower])
        values[is_upper] = -self._reflected_tail.compute_quantiles(1 - values[is_upper])
