"""Merges of two Gaussian components: the choice of a partner, the result, and the loss."""

import math

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, Float1D, Int1D, Int2D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.linalg import (
    add_outer_product,
    add_scaled_vector,
    compute_dot_product,
    fill_precision_cholesky,
    get_diagonal_row,
    get_first_stored_column,
    is_diagonal,
    scale_and_add,
)
from mixtura.model.parameters import FactorizedParameters

TINY = 1e-300  # keeps the logarithm of a zero weight or precision finite


@jit
@optimize_for_size
def _compute_log_peak(model: FactorizedParameters, j: int) -> float:
    """Return ln w − ½ ln det Σ for component `j` of `model`."""
    factor = model.precision_cholesky[j]
    log_peak = math.log(model.weights[j] + TINY)
    for a in range(factor.shape[1]):
        log_peak += math.log(factor[get_diagonal_row(factor, a), a] + TINY)
    return log_peak


@jit
@optimize_for_size
def _fill_merge_targets(arena: Arena, model: FactorizedParameters, targets: Int1D) -> None:
    k, d = model.means.shape
    delta = allocate_array(arena, (d,), np.float64)
    best_scores = allocate_array(arena, (k,), np.float64)
    for i in range(k):
        best_scores[i] = -math.inf
        targets[i] = (i + 1) % k
    for j in range(k):
        factor = model.precision_cholesky[j]
        log_peak = _compute_log_peak(model, j)
        for i in range(k):
            add_scaled_vector(delta, model.means[i], -1.0, model.means[j])
            score = log_peak
            for a in range(d):
                start = get_first_stored_column(factor, a)
                factor_row = factor[get_diagonal_row(factor, a), start : a + 1]
                std_ratio = (
                    factor_row[-1] / model.precision_cholesky[i, get_diagonal_row(factor, a), a]
                )
                score -= 0.5 * (compute_dot_product(factor_row, delta[start:]) ** 2 + std_ratio**2)
                if score < best_scores[i]:
                    break
            if i != j and score > best_scores[i]:
                best_scores[i] = score
                targets[i] = j


def find_merge_targets(model: FactorizedParameters) -> IntArray:
    """Return, for each component, the other one that explains its rows best.

    That is the highest expected log-joint density, in which the trace tr(Σⱼ⁻¹Σᵢ) is approximated by
    the ratios of the conditional variances. Without it, a tight cluster would attract a broad one.
    """
    targets = np.empty(len(model.weights), np.intp)
    _fill_merge_targets(model, targets)
    return targets


@jit
@optimize_for_size
def _fill_merged_moments(
    model: FactorizedParameters, pairs: Int2D, out: FactorizedParameters
) -> None:
    for m in range(len(pairs)):
        i = min(pairs[m, 0], pairs[m, 1])
        j = max(pairs[m, 0], pairs[m, 1])
        out.weights[m] = model.weights[i] + model.weights[j]
        fraction = (model.weights[i] + TINY) / (out.weights[m] + 2 * TINY)
        if model.degrees_of_freedom.size:
            out.degrees_of_freedom[m] = min(
                model.degrees_of_freedom[i], model.degrees_of_freedom[j]
            )
        delta = out.means[m]
        add_scaled_vector(delta, model.means[i], -1.0, model.means[j])
        scale_and_add(out.covariances[m], 0.0, fraction, model.covariances[i])
        scale_and_add(out.covariances[m], 1.0, 1 - fraction, model.covariances[j])
        add_outer_product(out.covariances[m], fraction * (1 - fraction), delta)
        add_scaled_vector(out.means[m], model.means[j], fraction, delta)
    fill_precision_cholesky(out.covariances, out.precision_cholesky)


def merge_moments(model: FactorizedParameters, pairs: IntArray) -> FactorizedParameters:
    """Return one moment-matched component for each of the (m, 2) component `pairs` of `model`.

    In the t family, the scale matrices are matched, and the tails are the heavier of the two.
    """
    merged = model.select_components(pairs[:, 0])
    _fill_merged_moments(model, pairs, merged)
    return merged


@jit
@optimize_for_size
def _fill_complete_data_losses(
    model: FactorizedParameters, pairs: Int2D, merged: FactorizedParameters, out: Float1D
) -> None:
    for m in range(len(pairs)):
        out[m] = -merged.weights[m] * _compute_log_peak(merged, m)
        for j in pairs[m]:
            out[m] += model.weights[j] * _compute_log_peak(model, j)


def compute_complete_data_losses(model: FactorizedParameters, pairs: IntArray) -> FloatArray:
    """Return the complete-data log-likelihood per row that merging each of `pairs` loses."""
    losses = np.empty(len(pairs))
    _fill_complete_data_losses(model, pairs, merge_moments(model, pairs), losses)
    return losses


@jit_internal
@optimize_for_size
def _compute_projected_std(covariance: FloatArray, direction: FloatArray) -> float:
    variance = 0.0
    for a in range(direction.size):
        if is_diagonal(covariance):
            variance += direction[a] * covariance[0, a] * direction[a]
        else:
            variance += direction[a] * compute_dot_product(covariance[a], direction)
    return math.sqrt(variance)


@jit
@optimize_for_size
def fill_separations(
    arena: Arena, model: FactorizedParameters, pairs: Int2D, column_scales: Float1D, out: Float1D
) -> None:
    """Write the distance of each of `pairs`, in standard deviations along the line of its means.

    The projection is orthogonal in columns scaled by the variances `column_scales`. Unlike a
    Mahalanobis distance, the result is not inflated by an overfitted covariance.
    """
    direction = allocate_array(arena, (column_scales.size,), np.float64)
    for m in range(len(pairs)):
        i = pairs[m, 0]
        j = pairs[m, 1]
        distance = 0.0
        for a in range(direction.size):
            delta = model.means[i, a] - model.means[j, a]
            direction[a] = delta / column_scales[a]
            distance += delta * direction[a]
        std_sum = _compute_projected_std(model.covariances[i], direction)
        std_sum += _compute_projected_std(model.covariances[j], direction)
        out[m] = 2 * distance / (std_sum + TINY)
