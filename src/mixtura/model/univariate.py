"""Compiled kernels for the distribution function F of a univariate mixture, and for its inverse.

F(x) is the total weight of the components with a mean below x, minus their weighted tail
probabilities above x, plus the weighted tail probabilities below x of the other components. Each
term is then small where F requires relative accuracy: in both tails, and between clusters.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal
from mixtura._jit.signatures import Float1D

MAX_Z_SCORE = 39.0  # Beyond this many standard deviations, a tail probability underflows to zero.
MAX_NEWTON_ITERATIONS = 200  # Enough for bisection alone to reach machine precision.
LOG_RATIO_TOLERANCE = 1e-13  # The residual of Newton's method at which one more step is exact.
STEP_TOLERANCE = 2e-16  # The relative step that no longer changes x.
BRACKET_MARGIN = 1e-14  # Relative. Rounding error can change the sign of F(knot) − p.


class UnivariateComponents(NamedTuple):
    """The Gaussian components of a mixture over one column, followed by any noise component."""

    weights: Float1D
    means: Float1D
    scales: Float1D  # Standard deviations; for the noise component, half the width of `box`.
    box: Float1D  # (2,) The bounds of the noise component, or empty.


@jit_internal
def _compute_cdf_terms(
    x: float, p: float, mixture: UnivariateComponents, with_slopes: bool
) -> tuple[float, float, float, float]:
    """Return (positive, negative, positive_slope, negative_slope) for `mixture` at `x`.

    The first two are nonnegative, and positive − negative = F(x) − `p`. The slopes are their
    absolute derivatives, and are valid only if `with_slopes` is true.
    """
    weight_below = weight_above = 0.0
    positive = negative = positive_slope = negative_slope = 0.0
    for j in range(mixture.weights.size):
        weight = mixture.weights[j]
        z = abs(x - mixture.means[j]) / mixture.scales[j]
        tail = density = 0.0
        if mixture.box.size and j == mixture.weights.size - 1:
            distance_to_bound = min(x - mixture.box[0], mixture.box[1] - x)
            tail = max(distance_to_bound, 0.0) / (2 * mixture.scales[j])
            density = 0.5 if tail > 0 else 0.0
        elif z < MAX_Z_SCORE:
            tail = 0.5 * math.erfc(z * math.sqrt(0.5))
            if with_slopes:
                density = math.exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
        weighted_tail = weight * tail
        weighted_density = weight * density / mixture.scales[j]
        if x > mixture.means[j]:
            weight_below += weight
            negative += weighted_tail
            negative_slope += weighted_density
        else:
            weight_above += weight
            positive += weighted_tail
            positive_slope += weighted_density
    offset = weight_below - p if weight_below <= 0.5 else (1 - p) - weight_above
    return positive + max(offset, 0.0), negative + max(-offset, 0.0), positive_slope, negative_slope


@jit
def apply_cdf(values: Float1D, mixture: UnivariateComponents) -> None:
    """Replace each x in the vector `values` with F(x) under `mixture`. NaN is preserved."""
    for i in range(values.size):
        if not math.isnan(values[i]):
            positive, negative, _, _ = _compute_cdf_terms(values[i], 0.0, mixture, False)
            values[i] = positive - negative


@jit_internal
def _solve_quantile(
    p: float, low: float, high: float, x: float, mixture: UnivariateComponents
) -> float:
    """Return the root of F(x) = `p` between `low` and `high`, starting at `x`.

    Uses Newton's method on ln(positive / negative), and bisection if a step leaves the bracket or
    converges too slowly.
    """
    last_step = second_last_step = high - low
    for _ in range(MAX_NEWTON_ITERATIONS):
        positive, negative, positive_slope, negative_slope = _compute_cdf_terms(x, p, mixture, True)
        if positive == negative:
            break
        if positive < negative:
            low = x
        else:
            high = x
        log_ratio = math.log(positive / negative)
        step = log_ratio / (positive_slope / positive + negative_slope / negative)
        is_in_bracket = low <= x - step <= high
        if abs(log_ratio) < LOG_RATIO_TOLERANCE and is_in_bracket:
            return x - step
        if not (is_in_bracket and 0 < abs(step) < second_last_step / 2):
            is_negligible = abs(step) <= STEP_TOLERANCE * abs(x)
            if is_negligible and positive_slope + negative_slope > 0 and abs(log_ratio) < 1:
                break
            step = x - (low / 2 + high / 2)
            if not low < x - step < high:
                return high
        x -= step
        second_last_step = last_step
        last_step = abs(step)
    return x


@jit
def apply_inverse_cdf(
    values: Float1D, mixture: UnivariateComponents, knots: Float1D, knot_cdf: Float1D
) -> None:
    """Replace each probability in the vector `values` with its quantile under `mixture`.

    The ascending `knots`, at which F equals `knot_cdf`, bracket the roots.
    """
    for i in range(values.size):
        p = values[i]
        if not 0 < p < 1:
            values[i] = (p - 0.5) * math.inf  # −∞ at 0, ∞ at 1, and NaN at NaN.
            continue
        insertion_index = np.searchsorted(knot_cdf, p * (1 - BRACKET_MARGIN))
        lower = min(max(insertion_index, 1), knots.size - 1) - 1
        upper = lower + 1
        while upper < knots.size - 1 and knot_cdf[upper] <= p * (1 + BRACKET_MARGIN):
            upper += 1
        fraction = (p - knot_cdf[lower]) / (knot_cdf[upper] - knot_cdf[lower])
        if not 0 <= fraction <= 1:
            fraction = 0.5
        initial_x = knots[lower] + (knots[upper] - knots[lower]) * fraction
        values[i] = _solve_quantile(p, knots[lower], knots[upper], initial_x, mixture)
