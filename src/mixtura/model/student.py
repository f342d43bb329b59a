"""The Student t family, as a Gaussian whose precision is multiplied by a latent scale.

A row of a component with ν degrees of freedom has a scale u ~ Gamma(ν/2, ν/2), and given u it is
N(μ, Σ/u). For d observed values at the squared Mahalanobis distance δ,

    ln p(x) = −½ ln det 2πΣ + c(ν, d) − ½ (ν + d) ln(1 + δ/ν)
    E[u]    = (ν + d) / (ν + δ)
    E[ln u] = ψ((ν + d)/2) − ln((ν + δ)/2)

where ψ is the digamma function. A fit estimates ν for each component.
"""

import math

from mixtura._jit.decorators import jit, optimize_for_size

# From 1 upward, the scale matrix of d + 2 rows in general position exists (Kent and Tyler 1991).
MIN_DEGREES_OF_FREEDOM = 1.0
MAX_DEGREES_OF_FREEDOM = 1000.0  # With more, the family cannot be told from a Gaussian.
INITIAL_DEGREES_OF_FREEDOM = 6.0

MIN_ASYMPTOTIC_ARGUMENT = 20.0  # From here, the series for ψ and ln Γ have an error below 1e-15.
MAX_FIXED_POINT_ITERATIONS = 40


@jit
@optimize_for_size
def compute_log_constant(degrees_of_freedom: float, d: int) -> float:
    """Return c(ν, `d`) = ln Γ((ν + d)/2) − ln Γ(ν/2) − ½ d ln(ν/2), which tends to 0 with 1/ν."""
    x = degrees_of_freedom / 2
    y = x + d / 2
    if x < MAX_DEGREES_OF_FREEDOM:
        return math.lgamma(y) - math.lgamma(x) - d / 2 * math.log(x)
    # Stirling's series avoids the cancellation of the two large terms.
    corrections = (1 / y - 1 / x) / 12 - (1 / (y * y * y) - 1 / (x * x * x)) / 360
    return (y - 0.5) * math.log1p(d / 2 / x) - d / 2 + corrections


@jit
@optimize_for_size
def compute_prior_log_scale(degrees_of_freedom: float) -> float:
    """Return ψ(ν/2) − ln(ν/2), the mean of ln u before any value is observed."""
    x = degrees_of_freedom / 2
    total = 0.0
    while x < MIN_ASYMPTOTIC_ARGUMENT:
        total -= 1 / x
        x += 1
    y = 1 / (x * x)
    series = y * (1 / 12 - y * (1 / 120 - y * (1 / 252 - y / 240)))
    return total + math.log(2 * x / degrees_of_freedom) - 0.5 / x - series


@jit
@optimize_for_size
def compute_central_log_scale(degrees_of_freedom: float, d: int) -> float:
    """Return E[ln u] for a row whose `d` observed values are at the mean of the component."""
    return compute_prior_log_scale(degrees_of_freedom + d) + math.log1p(d / degrees_of_freedom)


@jit
@optimize_for_size
def estimate_degrees_of_freedom(scale_mean: float, log_scale_mean: float) -> float:
    """Return the M-step for ν, given the means of E[u] and E[ln u] over a component's rows.

    It solves ψ(ν/2) − ln(ν/2) = `log_scale_mean` − `scale_mean` + 1, within the limits on ν. The
    left side is nearly proportional to 1/ν, so a fixed-point iteration converges quickly.
    """
    target = log_scale_mean - scale_mean + 1
    if not target < -1 / MAX_DEGREES_OF_FREEDOM:
        return MAX_DEGREES_OF_FREEDOM
    estimate = max(-1 / target, MIN_DEGREES_OF_FREEDOM)
    for _ in range(MAX_FIXED_POINT_ITERATIONS):
        previous = estimate
        estimate = max(
            estimate * compute_prior_log_scale(estimate) / target, MIN_DEGREES_OF_FREEDOM
        )
        if abs(estimate - previous) < 1e-13 * estimate:
            break
    return min(estimate, MAX_DEGREES_OF_FREEDOM)


@jit
@optimize_for_size
def estimate_tail_information(degrees_of_freedom: float, d: int) -> float:
    """Return the approximate Fisher information of one row in `d` columns about 1/ν.

    The formula is that of Lange, Little and Taylor (1989), with a series for the trigamma.
    """
    nu = degrees_of_freedom
    a = 2 / nu
    b = 2 / (nu + d)
    trigamma_difference = (a - b) + (a * a - b * b) / 2 + (a * a * a - b * b * b) / 6
    information = trigamma_difference / 4 - d * (nu + d + 4) / (2 * nu * (nu + d) * (nu + d + 2))
    return information * nu * nu * nu * nu
