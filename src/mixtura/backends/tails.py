"""The approximate tail probability of a new row, for any pattern of observed columns.

Under component j, the log-density of a row is a constant, its *log-peak*, minus a function of the
squared distance δ. For a new row with m degrees of freedom, δ / m is a scaled F variable. The tail
probability of a log-density is the weighted sum of the F tail probabilities of the components. Its
negative logarithm is the *surprisal*.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import force_inline, jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, Float1D, Float2D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.student import compute_log_constant

NEGLIGIBLE_NATS = 30.0  # A term this far below the largest one is omitted from a sum.
MAX_ERFC_Z_SCORE = 30.0  # From here, the asymptotic series replaces erfc, which would underflow.
MIN_SADDLEPOINT_Z_SCORE = 1e-3  # Below this, the correction is replaced by its limit at 0.
MAX_LOG_RATIO = 700.0  # exp() of a larger value could overflow.
# The weight of the log-density in the surprisal, which orders rows whose tail probability is 1.
TIE_BREAKING_WEIGHT = 1e-9
MIN_SURPRISAL = -1e3 * TIE_BREAKING_WEIGHT  # below the term of any finite log-density


class Components(NamedTuple):
    """The parameters on which `Patterns` depend. The last four are empty if they do not apply."""

    weights: Float1D  # (k,)
    means: Float2D  # (k, d)
    variances: Float2D  # (k, d)
    degrees_of_freedom: Float1D  # (k,)
    variance_shares: Float2D  # (k, d) The share of a variance that is not due to regularization.
    log_derivatives: (
        Float2D  # (k, d) The terms of the log-Jacobian of the transforms, at the means.
    )
    placeholders: Float1D  # (d,) The variance floors of constant or collinear columns.


class Patterns(NamedTuple):
    """The quantities that depend only on which columns of a row are observed.

    There are p patterns: one for each row, or one for all rows.
    """

    observed_counts: Float1D  # (p,)
    log_peaks: Float2D  # (p, k) ln wⱼ plus the log-density of component j at its mean
    # (p, k) What the other components and the transforms add to the log-density of a row of j.
    log_offsets: Float2D
    column_counts: Float2D  # (p, k) m, the degrees of freedom of δ


class DistanceLaws(NamedTuple):
    """For each component, δ τ / m has an F distribution with m and ν degrees of freedom.

    τ = intercept + slope × m, and 1/ν = 1 / (row_count × τ) + tail_weight.
    """

    intercepts: Float1D  # (k,)
    slopes: Float1D  # (k,)
    row_counts: Float1D  # (k,)
    tail_weights: Float1D  # (k,)


@jit_internal
@force_inline
def get_precision(laws: DistanceLaws, j: int, column_count: float) -> float:
    """Return τ of component `j` for m = `column_count`, large enough that row_count × τ ≥ 1."""
    precision: float = laws.intercepts[j] + laws.slopes[j] * column_count
    return max(precision, 1 / float(laws.row_counts[j]))


@jit_internal
@force_inline
def compute_log_kernel(distance: float, nu: FloatArray, j: int, observed_count: float) -> float:
    """Return the log-density of component `j` at the squared `distance`, minus its log-peak.

    `nu` holds the degrees of freedom of t components, and is empty for Gaussians.
    """
    if nu.size:
        return float(-0.5 * (nu[j] + observed_count) * math.log1p(distance / nu[j]))
    return -0.5 * distance


@jit_internal
@force_inline
def compute_log_sum(log_terms: FloatArray, negligible_nats: float) -> float:
    """Return ln Σ exp(`log_terms`), without terms `negligible_nats` below the largest."""
    largest = -math.inf
    for j in range(log_terms.size):
        largest = max(largest, log_terms[j])
    total = 0.0
    for j in range(log_terms.size):
        if log_terms[j] == largest:
            total += 1
        elif log_terms[j] > largest - negligible_nats:
            total += math.exp(log_terms[j] - largest)
    return largest + math.log(total) if total > 1 else largest


@jit
def fill_log_densities(
    arena: Arena,
    distances: Float2D,
    patterns: Patterns,
    nu: Float1D,
    negligible_nats: float,
    out: Float1D,
) -> None:
    """Write to `out` the (n,) log-densities of rows at the (n, k) squared `distances`.

    Components that are `negligible_nats` below the largest are omitted.
    """
    n, k = distances.shape
    log_terms = allocate_array(arena, (k,), np.float64)
    for i in range(n):
        p = min(i, patterns.observed_counts.size - 1)
        for j in range(k):
            log_kernel = compute_log_kernel(distances[i, j], nu, j, patterns.observed_counts[p])
            log_terms[j] = patterns.log_peaks[p, j] + log_kernel
        out[i] = compute_log_sum(log_terms, negligible_nats)


@jit
@optimize_for_size
def fill_patterns(
    arena: Arena,
    rows: Float2D,
    gaussian_peaks: Float2D,
    components: Components,
    out: Patterns,
) -> None:
    """Write to `out` the patterns of the (p, d) `rows`, which are NaN where they are not exact.

    `gaussian_peaks` are the (p, k) log-densities of unweighted Gaussians at their means. The offset
    for the other components is Hershey and Olsen's approximation ln Σₗ wₗ/wⱼ exp(−KL(j ‖ l)), with
    diagonal covariances.
    """
    weights, means, variances, nu, variance_shares, log_derivatives, placeholders = components
    k, d = means.shape
    log_variances = allocate_array(arena, (k, d), np.float64)
    for j in range(k):
        for a in range(d):
            log_variances[j, a] = math.log(variances[j, a]) if k > 1 else 0.0
    columns = allocate_array(arena, (d,), np.intp)
    for p in range(len(rows)):
        observed_count = 0
        for a in range(d):
            columns[observed_count] = a
            observed_count += not math.isnan(rows[p, a])
        out.observed_counts[p] = observed_count
        for j in range(k):
            out.log_peaks[p, j] = gaussian_peaks[p, j] + math.log(weights[j])
            if nu.size:
                out.log_peaks[p, j] += compute_log_constant(nu[j], observed_count)
            overlap = 0.0
            for other in range(k):
                divergence = 0.0 if other != j and weights[j] > 0 else math.inf
                for a in columns[:observed_count]:
                    if divergence > NEGLIGIBLE_NATS:
                        break
                    if not (placeholders.size and placeholders[a]):
                        offset = means[j, a] - means[other, a]
                        ratio = (variances[j, a] + offset * offset) / variances[other, a]
                        log_ratio = log_variances[j, a] - log_variances[other, a]
                        divergence += 0.5 * (ratio - 1 - log_ratio)
                if divergence <= NEGLIGIBLE_NATS:
                    overlap += weights[other] / weights[j] * math.exp(-divergence)
            out.log_offsets[p, j] = math.log1p(overlap)
            column_count = float(observed_count)
            if variance_shares.size:
                for a in columns[:observed_count]:
                    column_count -= 1 - variance_shares[j, a]
            out.column_counts[p, j] = max(column_count, 1.0)
            if log_derivatives.size:
                for a in columns[:observed_count]:
                    out.log_offsets[p, j] += log_derivatives[j, a]


@jit
def convert_to_distances(gaussian_peaks: Float2D, values: Float2D) -> None:
    """Replace the (n, k) Gaussian log-densities in `values` by squared distances."""
    for i in range(len(values)):
        p = min(i, len(gaussian_peaks) - 1)
        for j in range(values.shape[1]):
            distance = 2 * abs(gaussian_peaks[p, j] - values[i, j])
            values[i, j] = math.inf if math.isnan(distance) else distance


@jit
def compute_log_f_tail(log_ratio: float, m: float, nu: float) -> float:
    """Return ln P(F > exp(`log_ratio`)), for `m` and `nu` degrees of freedom.

    This is the saddlepoint approximation r + ln(u/r)/r of the equivalent z-score.
    """
    a = m / 2
    b = nu / 2
    excess = math.expm1(min(log_ratio, MAX_LOG_RATIO))
    relative_excess = excess * (a / (a + b))
    u = excess / (1 + relative_excess) * math.sqrt(a * b / (a + b))
    if abs(u) < MIN_SADDLEPOINT_Z_SCORE:
        z = u + (b - a) / (3 * math.sqrt(a * b * (a + b)))
    else:
        log_base = math.log1p(relative_excess) + max(log_ratio - MAX_LOG_RATIO, 0.0)
        r = math.copysign(math.sqrt(2 * ((a + b) * log_base - a * log_ratio)), u)
        z = r + math.log(u / r) / r
    if z < MAX_ERFC_Z_SCORE:
        return math.log(0.5 * math.erfc(z * math.sqrt(0.5)))
    return -0.5 * z * z - math.log(z * math.sqrt(2 * math.pi)) - 1 / (z * z)


@jit
def fill_surprisals(
    arena: Arena,
    log_densities: Float1D,
    patterns: Patterns,
    weights: Float1D,
    nu: Float1D,
    laws: DistanceLaws,
    out: Float1D,
) -> None:
    """Write to `out` the surprisals of the (n,) `log_densities`, which decrease strictly."""
    k = weights.size
    log_terms = allocate_array(arena, (k,), np.float64)
    log_weights = allocate_array(arena, (k,), np.float64)
    for j in range(k):
        log_weights[j] = math.log(weights[j])
    log_total_weight = compute_log_sum(log_weights, NEGLIGIBLE_NATS)
    for i in range(log_densities.size):
        if not log_densities[i] > -math.inf:
            out[i] = math.inf
            continue
        p = min(i, patterns.observed_counts.size - 1)
        largest_drop = -math.inf
        for j in range(k):
            log_terms[j] = log_weights[j]
            drop = patterns.log_peaks[p, j] + patterns.log_offsets[p, j] - log_densities[i]
            largest_drop = max(largest_drop, drop)
            if not drop > 0:
                continue
            if nu.size:
                exponent = 2 * drop / (nu[j] + patterns.observed_counts[p])
                log_distance = exponent + math.log(-nu[j] * math.expm1(-exponent))
            else:
                log_distance = math.log(drop) + math.log(2)
            m = patterns.column_counts[p, j]
            precision = get_precision(laws, j, m)
            tail_weight = 1 / (laws.row_counts[j] * precision) + laws.tail_weights[j]
            log_ratio = log_distance + math.log(precision / m)
            log_terms[j] += compute_log_f_tail(log_ratio, m, 1 / min(tail_weight, 1.0))
        surprisal = max(log_total_weight - compute_log_sum(log_terms, NEGLIGIBLE_NATS), 0.0)
        out[i] = surprisal + TIE_BREAKING_WEIGHT * math.asinh(largest_drop)
