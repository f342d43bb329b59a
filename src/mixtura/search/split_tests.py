"""Tests of whether the rows of one component are Gaussian, each of which proposes a bisection.

The statistic of a test is a log-likelihood ratio in nats, minus its expectation for Gaussian rows.
It approximates a lower bound on the gain from splitting the component.
"""

import math
from enum import IntEnum

import numpy as np

from mixtura._jit.decorators import allow_reassociation, jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array, allocate_zeros
from mixtura._jit.signatures import Arena, Bool1D, Bool2D, Float1D, Float2D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import compute_dot_product, is_diagonal, sum_values
from mixtura.search.projections import (
    Single1D,
    Single2D,
    fill_kurtosis_matrix,
    fill_projections,
    fill_squared_distances,
    fill_whitened_columns,
    find_extreme_eigenvector,
    maximize_cumulant,
    normalize_vector,
    sum_products,
)
from mixtura.search.tuning import NEIGHBORHOOD_CENTER_COUNT, SPLIT_DIRECTION_ITERATIONS

BIN_COUNT = 32  # of the histogram of a projection
BINS_PER_STD = 4
_INNER_EDGES = (np.arange(1, BIN_COUNT) - BIN_COUNT / 2) / BINS_PER_STD
GAUSSIAN_BIN_PROBABILITIES = np.diff(
    [0, *(math.erfc(-edge / math.sqrt(2)) / 2 for edge in _INNER_EDGES), 1]
)
BALL_SIZE_RATIO = 4.0  # of the expected row counts of successive balls, which start at one row
MAX_BALL_FRACTION = 0.1  # of the rows that are expected in a ball
MIN_THRESHOLD_GAIN = 3.0  # in nats; a smaller gain can come from a few rows in a Gaussian tail.


class SplitTest(IntEnum):
    """The tests, named by the statistic of the rows that each one examines."""

    PRINCIPAL_AXIS = 0  # clusters that are separated along the widest direction
    SKEWNESS = 1  # a small cluster, or outliers, on one side
    MIN_KURTOSIS = 2  # clusters of similar sizes, along any direction
    MAX_KURTOSIS = 3  # crossing or concentric clusters
    NEIGHBORHOOD = 4  # a tight cluster inside the component


@jit_internal
@optimize_for_size
def _find_threshold(histogram: FloatArray, total_weight: float, min_fraction: float) -> float:
    """Return the bin edge that best divides `histogram` into two Gaussians, or NaN.

    The threshold maximizes the complete-data likelihood (Kittler and Illingworth 1986), with at
    least `min_fraction` on each side. It is NaN if no threshold gains `MIN_THRESHOLD_GAIN`.
    """
    total_sum = total_squares = 0.0
    for b in range(BIN_COUNT):
        total_sum += histogram[b] * b
        total_squares += histogram[b] * b * b
    best_edge = math.nan
    best_score = -0.5 * math.log(max(total_squares - total_sum * total_sum, 0.0) + 1 / 12)
    best_score += MIN_THRESHOLD_GAIN / total_weight
    fraction = left_sum = left_squares = 0.0
    for b in range(BIN_COUNT - 1):
        fraction += histogram[b]
        left_sum += histogram[b] * b
        left_squares += histogram[b] * b * b
        if histogram[b] > 0 and min_fraction <= fraction <= 1 - min_fraction:
            score = _score_group(fraction, left_sum, left_squares)
            score += _score_group(1 - fraction, total_sum - left_sum, total_squares - left_squares)
            if score > best_score:
                best_edge = b + 1.0
                best_score = score
    return best_edge


@jit_internal
def _score_group(fraction: float, first_moment: float, second_moment: float) -> float:
    """Return the term of a group of bins in the complete-data log-likelihood per row."""
    variance = max(second_moment / fraction - (first_moment / fraction) ** 2, 0.0) + 1 / 12
    return fraction * 0.5 * math.log(fraction * fraction / variance)


@jit
def _test_projections(
    arena: Arena,
    projections: Single1D,
    weights: Single1D,
    total_weight: float,
    min_fraction: float,
    is_symmetric: bool,
    labels: Bool1D,
) -> float:
    """Return the statistic of a test of `projections` for normality, and write a bisection.

    The likelihood ratio is that of a histogram to a Gaussian, plus that of any variance above 1.
    `labels` separates the tails from the center if `is_symmetric` and they are heavy. Otherwise it
    divides the rows at a gap with `min_fraction` on each side, or else at the mean.
    """
    n = projections.size
    mean = np.float32(sum_products(weights, projections))
    weighted = allocate_array(arena, (n,), np.float32)
    for i in range(n):
        projections[i] -= mean
        weighted[i] = weights[i] * projections[i]
    variance = sum_products(weighted, projections)
    if not variance > 1e-12:
        return -math.inf

    scale = np.float32(BINS_PER_STD / math.sqrt(variance))
    bins = allocate_array(arena, (n,), np.uint32)
    for i in range(n):
        position = projections[i] * scale + np.float32(BIN_COUNT / 2)
        bins[i] = np.int32(min(max(position, np.float32(0)), np.float32(BIN_COUNT - 1)))
    histogram = allocate_zeros(arena, (BIN_COUNT,), np.float64)
    for i in range(n):
        histogram[bins[i]] += weights[i]

    statistic = 0.0
    for b in range(BIN_COUNT):
        if histogram[b] > 0:
            log_ratio = math.log(histogram[b] / GAUSSIAN_BIN_PROBABILITIES[b])
            statistic += total_weight * histogram[b] * log_ratio - 0.5
    if variance > 1:
        statistic += 0.5 * total_weight * (variance - 1 - math.log(variance))

    for i in range(n):
        weighted[i] *= projections[i] * projections[i]
    if is_symmetric and sum_products(weighted, projections) > 3 * variance * variance:
        for i in range(n):
            labels[i] = abs(projections[i] * scale) > BINS_PER_STD
    else:
        edge = _find_threshold(histogram, total_weight, min_fraction)
        first_upper_bin = BIN_COUNT // 2 if math.isnan(edge) else int(edge)
        for i in range(n):
            labels[i] = bins[i] >= first_upper_bin
    return statistic


@jit
@allow_reassociation
def _sum_weights_within(weights: Single1D, squared_distances: Single1D, limit: float) -> float:
    single_limit = np.float32(limit)
    total = np.float32(0)
    for i in range(weights.size):
        weight = weights[i]
        total += weight if squared_distances[i] <= single_limit else np.float32(0)
    return float(total)


@jit
@optimize_for_size
def _test_neighborhoods(
    arena: Arena,
    columns: Single2D,
    weights: Single1D,
    squared_norms: Single1D,
    total_weight: float,
    min_fraction: float,
    labels: Bool1D,
) -> float:
    """Return the statistic of a scan for a ball with excess rows, and mark its rows in `labels`.

    The balls are centered on rows. The likelihood ratio is that of a Poisson count (Kulldorff
    1997), and a ball must hold `min_fraction` of the weight.
    """
    d, n = columns.shape
    squared_distances = allocate_array(arena, (n,), np.float32)
    center_count = min(NEIGHBORHOOD_CENTER_COUNT, int(1 / min_fraction) * 3, n)
    row_weight = total_weight * sum_products(weights, weights)  # Kish's design effect
    # The expected weight of a small ball is exp(log_scale − |center|² / 2) × radius^d.
    log_scale = math.log(total_weight) - 0.5 * d * math.log(2) - math.lgamma(0.5 * d + 1)
    max_size = max(MAX_BALL_FRACTION * total_weight / row_weight, 1.0)
    size_count = 1 + int(math.log(max_size) / math.log(BALL_SIZE_RATIO))
    best_statistic = -math.inf
    best_center = 0
    best_limit = 0.0
    for center_number in range(center_count):
        center = center_number * n // center_count
        fill_squared_distances(columns, center, squared_distances)
        log_density = log_scale - 0.5 * squared_norms[center]
        for size_index in range(size_count):
            log_size = math.log(row_weight) + size_index * math.log(BALL_SIZE_RATIO)
            limit = min(math.exp((log_size - log_density) * 2 / d), 0.25 * d)
            fraction = _sum_weights_within(weights, squared_distances, limit)
            if not min_fraction <= fraction <= 1 - min_fraction:
                continue
            curvature = 0.5 * limit * max(squared_norms[center] - d, 0.0) / (d + 2)
            log_expected = log_density + 0.5 * d * math.log(limit) + curvature
            expected = math.exp(min(log_expected, math.log(total_weight)))
            count = total_weight * (fraction - weights[center])
            if count > expected:
                statistic = count * (math.log(count) - log_expected - 1) + expected
                if statistic > best_statistic:
                    best_statistic = statistic
                    best_center = center
                    best_limit = limit
    fill_squared_distances(columns, best_center, squared_distances)
    for i in range(n):
        labels[i] = squared_distances[i] <= best_limit
    return best_statistic - math.log(size_count * center_count)


@jit_internal
@optimize_for_size
def _find_principal_axis(
    arena: Arena,
    covariance: FloatArray,
    precision_cholesky: FloatArray,
    column_scales: FloatArray,
    direction: FloatArray,
) -> None:
    """Write to `direction` the whitened principal axis of `covariance` in scaled columns.

    `column_scales` holds the variance by which each column is scaled.
    """
    d = direction.size
    scaled = allocate_array(arena, (len(covariance), d), np.float64)
    stds = allocate_array(arena, (d,), np.float64)
    for a in range(d):
        stds[a] = math.sqrt(column_scales[a])
    for a in range(len(covariance)):
        for b in range(d):
            scaled[a, b] = covariance[a, b] / stds[b if is_diagonal(scaled) else a] / stds[b]
    find_extreme_eigenvector(scaled, 1.0, direction)
    if not is_diagonal(covariance):
        for a in range(d):
            stds[a] *= direction[a]
        for a in range(d):
            direction[a] = compute_dot_product(precision_cholesky[a], stds)
        normalize_vector(direction)


@jit
@optimize_for_size
def run_split_tests(
    arena: Arena,
    rows: Float2D,
    row_weights: Float1D,
    mean: Float1D,
    covariance: Float2D,
    precision_cholesky: Float2D,
    column_scales: Float1D,
    is_unconstrained: bool,
    scans_neighborhoods: bool,
    min_count: float,
    statistics: Float1D,
    labels: Bool2D,
) -> None:
    """Run each `SplitTest` on the complete (n, d) `rows` of a component.

    Args:
        row_weights: (n,) The weight with which each row belongs to the component.
        mean, covariance, precision_cholesky: The parameters of the component.
        column_scales: (d,) The variances by which columns are scaled for the principal axis.
        is_unconstrained: Whether `covariance` is the sample covariance, which whitens the rows.
        scans_neighborhoods: Whether to run `SplitTest.NEIGHBORHOOD`, the most expensive test.
        min_count: The smallest weight of a half.
        statistics: Receives the statistic of each test, or −∞.
        labels: (tests, n) Receives the bisection of each test.
    """
    n, d = rows.shape
    columns = allocate_array(arena, (d, n), np.float32)
    weights = allocate_array(arena, (n,), np.float32)
    squared_norms = allocate_array(arena, (n,), np.float32)
    projections = allocate_array(arena, (n,), np.float32)
    direction = allocate_array(arena, (d,), np.float64)
    kurtosis_matrix = allocate_array(arena, (len(covariance), d), np.float64)
    total_weight = sum_values(row_weights)
    min_fraction = min_count / total_weight
    for i in range(n):
        weights[i] = row_weights[i] / total_weight
    fill_whitened_columns(rows, mean, precision_cholesky, columns)
    fill_squared_distances(columns, -1, squared_norms)
    fill_kurtosis_matrix(columns, weights, squared_norms, kurtosis_matrix)

    statistics[:] = -math.inf
    max_iter = SPLIT_DIRECTION_ITERATIONS
    for test in range(SplitTest.NEIGHBORHOOD.value):
        if test == SplitTest.PRINCIPAL_AXIS:
            _find_principal_axis(arena, covariance, precision_cholesky, column_scales, direction)
            fill_projections(columns, direction, projections)
            if not is_unconstrained:
                maximize_cumulant(columns, weights, 2, max_iter, direction, projections)
        elif test == SplitTest.SKEWNESS:
            for i in range(n):
                projections[i] = weights[i] * (squared_norms[i] - np.float32(d))
            for a in range(d):
                direction[a] = sum_products(projections, columns[a])
            normalize_vector(direction)
            maximize_cumulant(columns, weights, 3, max_iter, direction, projections)
        else:
            sign = -1.0 if test == SplitTest.MIN_KURTOSIS else 1.0
            find_extreme_eigenvector(kurtosis_matrix, sign, direction)
            maximize_cumulant(columns, weights, 4, max_iter, direction, projections)
        is_symmetric = test == SplitTest.MAX_KURTOSIS
        statistics[test] = _test_projections(
            projections, weights, total_weight, min_fraction, is_symmetric, labels[test]
        )
    if scans_neighborhoods:
        test = SplitTest.NEIGHBORHOOD.value
        statistics[test] = _test_neighborhoods(
            columns, weights, squared_norms, total_weight, min_fraction, labels[test]
        )
