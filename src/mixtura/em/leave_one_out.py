"""Leave-one-out distances: those that training rows would have if the fit had not seen them.

The responsibilities of the other rows are held constant. A row has the *mass* g = w γ u in a
component, for its weight w, responsibility γ and latent t scale u. If the covariance is a scatter
matrix over M rows and pseudo-rows, and the mean is over N rows, the Sherman-Morrison formula gives

    δ' = c² (1 − g/M) δ / (1 − h),   c = N / (N − g),   h = c g δ / M.

docs/anomaly-detection.md gives the leverage h for other structures.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import (
    allow_reassociation,
    force_inline,
    jit,
    jit_internal,
    optimize_for_size,
    restrict_to_float64,
)
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, Bool2D, Float1D, Float2D, Int1D, ReadOnlyRowFloat2D
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.tails import (
    Components,
    DistanceLaws,
    Patterns,
    compute_log_kernel,
    fill_log_densities,
    get_precision,
)
from mixtura.model.factors import split_factors, sum_squares
from mixtura.model.layouts import has_factor_layout
from mixtura.model.linalg import sum_values
from mixtura.model.structures import EQUAL, IDENTITY, VARYING, CovarianceStructure

NEGLIGIBLE_NATS = 6.0  # A component this far below the most probable one is omitted.
MIN_EXACT_COMPLEMENT = 1e-11  # A small ridge leaves little more, if the rows are few.
MIN_COMPLEMENT = 1e-6  # of a leverage. A row that alone determines a variance has the leverage 1.
# An approximate leverage can exceed 1, so 1 / (1 − h) continues along its tangent from here.
MAX_APPROXIMATE_LEVERAGE = 0.8
PRIOR_ROW_WEIGHT = 0.01  # It gives a component without sampled rows the law of its own draws.
MIN_MEAN_LEVERAGE = 1e-9
OUTLIER_Z_SCORE = 4.0  # Distances beyond it do not enter the estimate of the tail weight.
TRIMMING_ITERATIONS = 3
TAIL_STANDARD_ERRORS = 2.0  # The tail weight is reduced by this multiple of its sampling error.
MAX_TAIL_WEIGHT = 0.5


class Estimation(NamedTuple):
    """How the parameters of each component depend on its rows."""

    structure: CovarianceStructure
    counts: Float1D  # (k,) N
    shrinkage_counts: Float1D  # (k,) ν
    shrinkage_target: Float1D  # (d,) The pooled variances, to which every row contributes.
    prior_covariance_count: float  # The pseudo-rows of any prior, for each component.
    prior_mean_count: float
    is_fixed: Bool2D  # (k, 2) for the mean and for the covariance
    observed_fraction: float  # of the values


class Assignment(NamedTuple):
    """What determines the masses of n rows, besides their distances. Each array may be empty."""

    weights: Float1D  # (n,)
    is_excluded: Bool2D  # (n, k) Where a label excludes a component.
    noise_log_densities: Float1D  # (n,) Those of the noise component, with its weight.
    is_hard: bool


@jit
def fill_masses(
    distances: Float2D, patterns: Patterns, nu: Float1D, assignment: Assignment, out: Float2D
) -> None:
    """Write the masses w γ u of rows at the (n, k) squared `distances` to `out`."""
    n, k = distances.shape
    weights, is_excluded, noise_log_densities, is_hard = assignment
    threshold = 0.0 if is_hard else -NEGLIGIBLE_NATS
    for i in range(n):
        p = min(i, patterns.observed_counts.size - 1)
        observed_count = patterns.observed_counts[p]
        noise = noise_log_densities[i] if noise_log_densities.size else -math.inf
        largest = noise
        for j in range(k):
            log_joint = compute_log_kernel(distances[i, j], nu, j, observed_count)
            log_joint += patterns.log_peaks[p, j]
            if is_excluded.size and is_excluded[i, j]:
                log_joint = -math.inf
            out[i, j] = log_joint
            largest = max(largest, log_joint)
        total = math.exp(noise - largest) if noise - largest >= threshold else 0.0
        for j in range(k):
            log_ratio = out[i, j] - largest
            if log_ratio < 0 and log_ratio >= threshold:
                out[i, j] = math.exp(log_ratio)
            else:
                out[i, j] = log_ratio == 0
            total += out[i, j]
        scale = (weights[i] if weights.size else 1.0) / max(total, 1.0)
        for j in range(k):
            out[i, j] *= scale
            if nu.size:
                out[i, j] *= (nu[j] + observed_count) / (nu[j] + distances[i, j])


@jit_internal
@force_inline
def _compute_inflation(leverage: float, is_exact: bool) -> float:
    """Return 1 / (1 − `leverage`), continued beyond the range in which that is reliable."""
    max_leverage = 1 - MIN_EXACT_COMPLEMENT if is_exact else MAX_APPROXIMATE_LEVERAGE
    excess = 0.0 if is_exact or leverage < max_leverage else leverage - max_leverage
    inflation = 1 / (1 - (leverage if leverage < max_leverage else max_leverage))
    return inflation + excess * inflation * inflation


@jit_internal
def _get_rate(constraint: int, own_count: float, pooled_count: float) -> float:
    """Return 1/M for a factor of the covariance with `constraint`, or 0 if it is not estimated."""
    if constraint == IDENTITY:
        return 0.0
    return 1 / (own_count if constraint == VARYING else pooled_count)


@jit_internal
@allow_reassociation
def _inflate_by_columns(
    row: FloatArray,
    mean: FloatArray,
    precisions: FloatArray,
    rate: float,
    common_leverage: float,
    is_exact: bool,
) -> tuple[float, float]:
    """Return Σ z², and its inflation under the leverages `common_leverage` + `rate` z²."""
    total = 0.0
    inflated_total = 0.0
    for a in range(row.size):
        offset = row[a] - mean[a]
        square = offset * offset * precisions[a]
        square = square if square > 0 else 0.0  # NaN for a missing value
        total += square
        inflated_total += square * _compute_inflation(common_leverage + rate * square, is_exact)
    return total, inflated_total / total if total > 0 else 1.0


@jit
@restrict_to_float64
def fill_new_distances(
    arena: Arena,
    rows: ReadOnlyRowFloat2D,
    distances: Float2D,
    masses: Float2D,
    patterns: Patterns,
    components: Components,
    estimation: Estimation,
    out: Float2D,
) -> None:
    """Write to `out` the leave-one-out values of the (n, k) squared `distances` of `rows`."""
    n, k = distances.shape
    structure = estimation.structure
    is_diagonal = structure.orientation == IDENTITY
    is_tied = max(structure.volume, structure.shape, structure.orientation) == EQUAL
    is_separable = EQUAL not in (structure.volume, structure.shape, structure.orientation)
    fraction = estimation.observed_fraction
    is_exact = (is_tied or is_separable) and (is_diagonal or fraction == 1)
    total_count = sum_values(estimation.counts) * fraction
    total_pseudo_count = sum_values(estimation.shrinkage_counts)
    total_pseudo_count += k * estimation.prior_covariance_count
    precisions = allocate_array(arena, (rows.shape[1],), np.float64)
    pooled_count = total_count + total_pseudo_count
    for j in range(k):
        count = estimation.counts[j] * fraction
        shrinkage_count = estimation.shrinkage_counts[j]
        pseudo_count = shrinkage_count + estimation.prior_covariance_count
        volume_rate = _get_rate(structure.volume, count + pseudo_count, pooled_count)
        shape_rate = _get_rate(structure.shape, count + pseudo_count, pooled_count)
        # A correlation is estimated from the rows in which both columns are observed.
        orientation_rate = _get_rate(
            structure.orientation,
            count * fraction + pseudo_count,
            total_count * fraction + total_pseudo_count,
        )
        if structure.orientation == EQUAL and structure.shape == VARYING:
            # Shared axes follow the components whose variances differ most along them, so the rate
            # lies between that of all rows and that of one component.
            orientation_rate = math.sqrt(orientation_rate / (count * fraction + pseudo_count))
        target_rate = shrinkage_count / (count + pseudo_count) / total_count
        mean_rate = 0.0 if estimation.is_fixed[j, 0] else 1 / (count + estimation.prior_mean_count)
        variances = components.variances[j] if is_diagonal else estimation.shrinkage_target
        for a in range(precisions.size):
            precisions[a] = 1 / variances[a]
        mean = components.means[j]
        for i in range(n):
            mass = masses[i, j]
            distance = out[i, j] = distances[i, j]
            if not mass > 0:
                continue
            remainder = 1 - mass * mean_rate
            if remainder < MIN_COMPLEMENT:  # The component consists of this row.
                out[i, j] = (distance + 1) / (MIN_COMPLEMENT * MIN_COMPLEMENT)
                continue
            offset_factor = 1 / remainder
            out[i, j] *= offset_factor * offset_factor
            if estimation.is_fixed[j, 1]:
                continue
            m = patterns.column_counts[min(i, patterns.observed_counts.size - 1), j]
            scaled_mass = offset_factor * mass
            leverage = 0.0
            if volume_rate != shape_rate:
                leverage = scaled_mass * distance * (volume_rate - shape_rate) / m
            if is_diagonal and structure.shape != IDENTITY:
                rate = scaled_mass * (shape_rate + target_rate)
                _, inflation = _inflate_by_columns(
                    rows[i], mean, precisions, rate, leverage, is_exact
                )
                inflation *= 1 - mass * target_rate
            else:
                rate = orientation_rate
                if shape_rate != orientation_rate:  # Along any axes, E Σ z⁴ = 3 δ² / (m + 2).
                    rate += (shape_rate - orientation_rate) * 3 / (m + 2)
                inflation = _compute_inflation(leverage + scaled_mass * distance * rate, is_exact)
                if shrinkage_count > 0 and not is_diagonal:
                    rate = mass / total_count
                    total, target_inflation = _inflate_by_columns(
                        rows[i], mean, precisions, offset_factor * rate, 0.0, False
                    )
                    # The target matters for the part of the row that the other rows do not predict.
                    unpredicted = distance * inflation * shrinkage_count * orientation_rate
                    share = unpredicted / total if unpredicted < total else 1.0
                    inflation *= 1 + share * ((1 - rate) * target_inflation - 1)
            out[i, j] *= inflation * max(1 - mass * volume_rate, MIN_COMPLEMENT)


def compute_factor_inflations(
    scaled_offsets: FloatArray,
    whitening: FloatArray,
    rates: FloatArray,
    variance_share: float,
    observed_fraction: float,
) -> FloatArray:
    """Return δ'/δ for the (n, d) offsets y = D (x − μ) of training rows from a factor component.

    The (n,) `rates` are g/N. A row's share in a specific variance is `variance_share` times that.

    Without the row, an axis turns away from it. That scales the row's score by s / (s + p), and
    moves the rest of its square to the residual. The *pull* p is the rate times the squared
    residual. The *spike* s is the axis's variance in the population beyond the residual variance b.
    In a sample it has the eigenvalue (b + s)(1 + mean p / s), which is solved for s.
    """
    axes = split_factors(whitening)[1]
    q, d = axes.shape
    excesses = sum_squares(axes)
    directions = axes / np.sqrt(np.maximum(excesses, np.finfo(float).tiny))[:, None]
    scores = scaled_offsets @ directions.T
    residual_squares = np.square(scaled_offsets - scores @ directions)
    score_squares = np.square(scores)
    residual_norms = residual_squares.sum(1)
    inverse_eigenvalues = 1 / (1 + excesses)
    factor_distances = score_squares @ inverse_eigenvalues

    offset_factors = 1 / np.maximum(1 - rates, MIN_COMPLEMENT)
    scaled_rates = offset_factors * rates
    pulls = scaled_rates * residual_norms
    mean_pull = rates @ pulls / rates.sum()
    residual_variance = rates @ residual_norms / rates.sum() / max(d - q, 1) / observed_fraction
    residual_variance = min(max(residual_variance, MIN_COMPLEMENT), 1)
    product = mean_pull * residual_variance
    separations = np.maximum(1 + excesses - residual_variance - mean_pull, 2 * math.sqrt(product))
    spikes = (
        separations + np.sqrt(np.maximum(np.square(separations) - 4 * product, 0))
    ) / 2 + MIN_COMPLEMENT
    kept_squares = score_squares * np.square(spikes / (spikes + pulls[:, None]))

    # Each column is regressed on the scores, so a residual grows by 1 / (1 − leverage). The moved
    # squares are the first order of that growth.
    complements = np.maximum(1 - scaled_rates * factor_distances, MIN_COMPLEMENT)
    moved_squares = (score_squares - kept_squares).sum(1) * (1 + complements) / 2
    moved_squares = np.minimum(moved_squares / np.square(complements), score_squares.sum(1))
    new_factor_distances = kept_squares @ inverse_eigenvalues / complements * (1 - rates)
    new_factor_distances = np.minimum(new_factor_distances, kept_squares.sum(1))

    column_variances = np.maximum(1 - sum_squares(directions.T), MIN_COMPLEMENT) * residual_variance
    column_complements = residual_squares * (variance_share * scaled_rates / complements)[:, None]
    column_complements /= -column_variances
    column_complements += 1
    residual_squares /= np.maximum(column_complements, MIN_COMPLEMENT, out=column_complements)
    variance_inflations = np.where(residual_norms, residual_squares.sum(1) / residual_norms, 1)
    variance_inflations *= 1 - variance_share * rates
    new_distances = (residual_norms + moved_squares) * variance_inflations + new_factor_distances
    distances = residual_norms + factor_distances
    return np.where(distances, np.square(offset_factors) * new_distances / distances, 1)


@jit_internal
def _estimate_precisions(
    distances: FloatArray,
    new_distances: FloatArray,
    masses: FloatArray,
    patterns: Patterns,
    is_full: bool,
    out: DistanceLaws,
) -> None:
    """Write to `out` the laws of the leave-one-out `new_distances`, without a tail weight.

    For a Gaussian of N rows with a full covariance, the mean of δ/δ' is (N − 1 − d) / N for any
    data, which gives the exact law for N − 1 rows. Only if `is_full` does τ depend on m.
    """
    n, k = distances.shape
    for j in range(k):
        mass_sum = ratio_sum = distance_sum = column_sum = 0.0
        for i in range(n):
            mass = masses[i, j]
            if mass > 0:
                mass_sum += mass
                column_sum += mass * patterns.column_counts[min(i, len(patterns.log_peaks) - 1), j]
                distance_sum += mass * distances[i, j]
                new_distance = new_distances[i, j]
                ratio_sum += mass * (distances[i, j] / new_distance if new_distance > 0 else 1.0)
        m = column_sum / mass_sum if mass_sum > 0 else 1.0
        ratio_sum += PRIOR_ROW_WEIGHT
        precision = ratio_sum / (distance_sum / m + PRIOR_ROW_WEIGHT)
        leverage = max(1 - ratio_sum / (mass_sum + PRIOR_ROW_WEIGHT), MIN_MEAN_LEVERAGE)
        out.intercepts[j] = 1 - leverage / (m + 1) if is_full else precision
        out.slopes[j] = (precision - out.intercepts[j]) / m
        out.row_counts[j] = max((1 - leverage) * (m + 1) / leverage, 1.0) / precision


@jit
def _match_spread(
    arena: Arena,
    distances: Float2D,
    masses: Float2D,
    log_densities: Float1D,
    patterns: Patterns,
    is_shrunk: bool,
    laws: DistanceLaws,
) -> None:
    """Adjust `laws` in place to the mean and the variance of the fourth root of the `distances`.

    That root is nearly normal under an F law. With ν denominator degrees of freedom, it has the
    additional mean factor (1 − 5/4ν)^(−¼) and relative variance 1 / (8ν − 12). A significant excess
    of variance becomes the tail weight. If `is_shrunk`, the ν of the laws is only a lower bound.

    A distance counts only if its component contributes to the leave-one-out `log_densities`.
    """
    n, k = distances.shape
    roots = allocate_array(arena, (n * k,), np.float64)
    weights = allocate_array(arena, (n * k,), np.float64)
    count = 0
    expected_variance = estimation_variance = 0.0
    for j in range(k):
        m = -1.0
        scale = variance = nu_variance = 0.0
        for i in range(n):
            p = min(i, len(patterns.log_peaks) - 1)
            log_ratio = patterns.log_peaks[p, j] - distances[i, j] / 2 - log_densities[i]
            if not (masses[i, j] > 0 and log_ratio > -NEGLIGIBLE_NATS):
                continue
            if m != patterns.column_counts[p, j]:
                m = patterns.column_counts[p, j]
                precision = get_precision(laws, j, m)
                nu = max(laws.row_counts[j] * precision, 1 / MAX_TAIL_WEIGHT)
                # ln E (χ²/2)^r is ln Γ(m/2 + r) − ln Γ(m/2).
                log_mean = math.lgamma(m / 2 + 0.25) - math.lgamma(m / 2)
                log_mean_square = math.lgamma(m / 2 + 0.5) - math.lgamma(m / 2)
                scale = precision / 2 * (1 - 5 / (4 * nu)) * math.exp(-4 * log_mean)
                nu_variance = 1 / (8 * nu - 12)
                variance = math.expm1(log_mean_square - 2 * log_mean) + nu_variance
            roots[count] = math.sqrt(math.sqrt(scale * distances[i, j]))
            weights[count] = masses[i, j]
            expected_variance += masses[i, j] * variance
            estimation_variance += masses[i, j] * nu_variance
            count += 1
    total_weight = sum_values(weights[:count])
    expected_variance /= total_weight
    estimation_variance /= total_weight

    limit = math.inf
    mean = variance = relative_error = 0.0
    for _ in range(TRIMMING_ITERATIONS):
        weight_sum = weight_squares = root_sum = root_squares = largest = 0.0
        for i in range(count):
            if roots[i] < limit:
                weight_sum += weights[i]
                weight_squares += weights[i] * weights[i]
                root_sum += weights[i] * roots[i]
                root_squares += weights[i] * roots[i] * roots[i]
                largest = max(largest, roots[i])
        mean = root_sum / weight_sum
        variance = root_squares / weight_sum - mean * mean
        relative_error = math.sqrt(2 * weight_squares) / weight_sum
        limit = mean + OUTLIER_Z_SCORE * math.sqrt(variance)
        if not largest > limit:
            break
    excess = variance / (mean * mean) - expected_variance
    error = relative_error * expected_variance
    scale = row_count_factor = 1.0
    tail_weight = 0.0
    if excess > TAIL_STANDARD_ERRORS * error:
        share = 1 - TAIL_STANDARD_ERRORS * error / excess
        tail_weight = min(8 / (1 / (share * excess) + 12), MAX_TAIL_WEIGHT)
        scale = mean ** (4 * share) * (1 - 5 / 4 * tail_weight)
    elif is_shrunk and excess < 0:
        # The posterior mean of the deficit, whose prior has half its largest value as its error.
        share = 1 / (1 + (2 * error / estimation_variance) ** 2)
        deficit = share * min(-excess, estimation_variance)
        row_count_factor = 1 / max(1 - deficit / estimation_variance, MIN_COMPLEMENT)
        scale = mean ** (4 * share) * (1 + 10 * deficit)
    for j in range(k):
        laws.intercepts[j] /= scale
        laws.slopes[j] /= scale
        laws.row_counts[j] *= scale * row_count_factor
        laws.tail_weights[j] = tail_weight


@jit
def score_new_distances(
    distances: Float2D,
    new_distances: Float2D,
    masses: Float2D,
    patterns: Patterns,
    nu: Float1D,
    estimation: Estimation,
    law_values: Float2D,
    log_densities: Float1D,
) -> None:
    """Write the fields of the `DistanceLaws` to `law_values`, and the (n,) `log_densities`.

    Both are for the (n, k) leave-one-out `new_distances` of training rows at `distances`.
    """
    fill_log_densities(new_distances, patterns, nu, NEGLIGIBLE_NATS, log_densities)
    laws = DistanceLaws(law_values[0], law_values[1], law_values[2], law_values[3])
    is_full = estimation.structure.orientation != IDENTITY
    _estimate_precisions(distances, new_distances, masses, patterns, is_full, laws)
    for j in range(nu.size):
        laws.tail_weights[j] = 1 / nu[j]
    if not nu.size:
        is_shrunk = sum_values(estimation.shrinkage_counts) + estimation.prior_covariance_count > 0
        _match_spread(new_distances, masses, log_densities, patterns, is_shrunk, laws)


def estimate_elasticity(
    offsets: FloatArray, precision_cholesky: FloatArray, inflations: FloatArray
) -> float:
    """Return d ln δ' / d ln m, as m falls from the full column count by dropping random columns.

    The (n, d) `offsets` x − μ of training rows have the (n,) `inflations` δ'/δ. Dropping column a
    reduces a distance by vₐ² / Pₐₐ, for the precision P and v = P (x − μ). Without the row, v grows
    by the inflation, and P by a multiple of vvᵀ.
    """
    if has_factor_layout(precision_cholesky):
        scales, axes = split_factors(precision_cholesky)
        axes = axes * scales / np.sqrt(1 + sum_squares(axes))[:, None]
        gradients = offsets * np.square(scales) - offsets @ axes.T @ axes
        diagonal = np.square(scales) - np.einsum("qa,qa->a", axes, axes)
    else:
        gradients = offsets @ precision_cholesky.T @ precision_cholesky
        diagonal = np.einsum("ba,ba->a", precision_cholesky, precision_cholesky)
    shares = np.square(gradients) / np.vecdot(gradients, offsets)[:, None]
    relative_drops = shares / (diagonal + np.maximum(inflations - 1, 0)[:, None] * shares)
    elasticities = np.sort(inflations * relative_drops.sum(1))
    return float(elasticities[len(elasticities) // 2])


@jit
@optimize_for_size
def finalize_laws(
    laws: DistanceLaws, estimation: Estimation, order: Int1D, law_values: Float2D
) -> float:
    """Write the `laws` of the components in `order` to `law_values`; return their total magnitude.

    The `laws` are for fits to N − 1 rows. With one more row, the deficit 1 − τ of an unregularized
    Gaussian falls by the factor N / (N + 1). Other laws are unchanged.
    """
    magnitude = 0.0
    d = estimation.shrinkage_target.size
    for index in range(order.size):
        j = order[index]
        share = 0.0
        is_regularized = estimation.shrinkage_counts[j] > 0 or (
            estimation.structure.orientation != IDENTITY
            and estimation.counts[j] + estimation.prior_covariance_count <= d + 1  # by a ridge
        )
        if not (laws.tail_weights[j] or is_regularized or estimation.is_fixed[j, 1]):
            share = 1 / (max(estimation.counts[j], 1.0) + estimation.prior_covariance_count + 1)
        law_values[0, index] = laws.intercepts[j] + share * (1 - laws.intercepts[j])
        law_values[1, index] = laws.slopes[j] * (1 - share)
        law_values[2, index] = laws.row_counts[j] / (1 - share)
        law_values[3, index] = laws.tail_weights[j]
        for field in range(4):
            magnitude += abs(law_values[field, index])
    return magnitude
