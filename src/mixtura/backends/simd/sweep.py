"""The density of inexact rows under one Gaussian, with one row in each lane, in float64.

A row is measured as y = x + e, with x ~ N(μ, Σ) and e ~ N(0, S), so y has covariance T = Σ + S.
The sweep operator (Dempster 1969) conditions on one column of y at a time, in the lanes that have
observed it. Afterwards a `state` holds g = T⁻¹(y − μ) and −T⁻¹ for the swept columns, and the
conditional residuals and covariance for the others.

A censored value tells only on which side of a limit y lies. Expectation propagation (Minka 2001)
replaces it with a Gaussian pseudo-observation, a site, which gives y the moments of the truncated
distribution and is swept like any other. That is exact if a row's censored values are independent
given the observed ones: for one such value, or a diagonal T.

A `state` has shape (d + stored_rows d, lanes): the vector, and then the lower triangle of the
matrix.
"""

import math
from typing import NamedTuple

from mixtura._jit.decorators import force_inline, jit_internal
from mixtura._jit.intrinsics import (
    Vector,
    compute_vector_erfcx,
    compute_vector_exp,
    compute_vector_log,
    compute_vector_maximum,
    compute_vector_sqrt,
    is_any_lane_set,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from mixtura._utils.dtypes import FloatArray

MIN_PIVOT = 1e-300  # Rounding error can make the pivot of a nearly singular matrix negative.
MAX_Z_SCORE = 8.0  # Beyond it, a limit truncates less than the rounding error of a probability.
MIN_Z_SCORE = -1e3  # Below it, the variance of a truncated Gaussian is lost to cancellation.
MAX_PROPAGATION_PASSES = 50
# On the squared change of a posterior mean in a pass, over its variance. The error of the
# log-density is of this order.
PROPAGATION_TOLERANCE = 1e-12


class Workspace(NamedTuple):
    """The buffers for one vector of rows. Each has shape (d, lanes) unless stated otherwise."""

    sides: FloatArray  # `DataBlock.censoring`
    column: FloatArray  # One column of the matrix in a state.
    posterior: FloatArray  # A state: limit − E[y] and the covariance of y, given the sites.
    site_precisions: FloatArray
    site_offsets: FloatArray  # The pseudo-observation minus the limit.
    is_diagonal: bool  # Whether T is diagonal.


@jit_internal
@force_inline
def get_entry_index(d: int, is_diagonal: bool, a: int, b: int) -> int:
    """Return the index in a state over `d` columns of the matrix entry (`a`, `b`), for b ≤ a."""
    return d + (b if is_diagonal else a * d + b)


@jit_internal
@force_inline
def _get_coupled_columns(workspace: Workspace, a: int) -> range:
    return range(a, a + 1) if workspace.is_diagonal else range(len(workspace.column))


@jit_internal
def _subtract_column_products(
    state: FloatArray, workspace: Workspace, a: int, vector_scale: Vector, matrix_scale: Vector
) -> None:
    """Subtract `vector_scale` c from the vector of `state`, and `matrix_scale` c cᵀ from the rest.

    c is column `a` of the matrix, which is left in `workspace.column`.
    """
    d = len(workspace.column)
    columns = _get_coupled_columns(workspace, a)
    for b in columns:
        index = get_entry_index(d, workspace.is_diagonal, max(a, b), min(a, b))
        store_vector(workspace.column, b, 0, load_vector(state, index, 0))
    for b in columns:
        negative_entry = 0 - load_vector(workspace.column, b, 0)
        store_vector(
            state, b, 0, multiply_add(negative_entry, vector_scale, load_vector(state, b, 0))
        )
        factor = negative_entry * matrix_scale
        row_start = get_entry_index(d, workspace.is_diagonal, b, 0)
        for c in range(columns.start, b + 1):
            entry = load_vector(state, row_start + c, 0)
            entry = multiply_add(factor, load_vector(workspace.column, c, 0), entry)
            store_vector(state, row_start + c, 0, entry)


@jit_internal
def sweep_column(
    state: FloatArray,
    workspace: Workspace,
    a: int,
    is_known: Vector,
    offset: Vector,
    variance: Vector,
) -> Vector:
    """Condition `state` on column `a` in the lanes of `is_known`, and return its log-density.

    `offset` is added to the value, and `variance` to its variance. Other lanes are unchanged, and
    have a result of 0.
    """
    d = len(workspace.column)
    diagonal_index = get_entry_index(d, workspace.is_diagonal, a, a)
    diagonal = load_vector(state, diagonal_index, 0)
    pivot = compute_vector_maximum(diagonal + variance, MIN_PIVOT)
    precision = select_lanes(is_known, 1 / pivot, 0)
    previous_residual = load_vector(state, a, 0)
    residual = previous_residual + offset
    gradient = residual * precision
    _subtract_column_products(state, workspace, a, gradient, precision)
    for b in _get_coupled_columns(workspace, a):
        entry = load_vector(workspace.column, b, 0)
        index = get_entry_index(d, workspace.is_diagonal, max(a, b), min(a, b))
        store_vector(state, index, 0, select_lanes(is_known, entry * precision, entry))
    store_vector(state, diagonal_index, 0, select_lanes(is_known, 0 - precision, diagonal))
    store_vector(state, a, 0, select_lanes(is_known, gradient, previous_residual))
    loss = multiply_add(residual, gradient, compute_vector_log(2 * math.pi * pivot))
    return select_lanes(is_known, -0.5 * loss, 0)


@jit_internal
@force_inline
def _truncate_standard_normal(z: Vector) -> tuple[Vector, Vector, Vector]:
    """Return ln P(y > −`z`) for y ~ N(0, 1), and its mean and 1 − variance in that event."""
    is_likely = z > 0
    z = select_lanes(z > MAX_Z_SCORE, MAX_Z_SCORE, z)
    half_square = 0.5 * z * z
    # The probability and the density are divided by exp(−z²/2) where that may underflow.
    scaled_tail = 0.5 * compute_vector_erfcx(select_lanes(is_likely, z, 0 - z) * math.sqrt(0.5))
    kernel = compute_vector_exp(select_lanes(is_likely, 0 - half_square, 0))
    probability = select_lanes(is_likely, 1 - scaled_tail * kernel, scaled_tail)
    log_probability = compute_vector_log(probability) - select_lanes(is_likely, 0, half_square)
    mean = kernel / (math.sqrt(2 * math.pi) * probability)
    reduction = select_lanes(z > MIN_Z_SCORE, mean * (mean + z), 1 - MIN_Z_SCORE**-2)
    return log_probability, mean, reduction


@jit_internal
def _update_site(workspace: Workspace, a: int) -> tuple[Vector, Vector]:
    """Match the site of column `a` to the truncated moments, and update `workspace.posterior`.

    Returns the log of the site's normalizing constant, and the squared standardized change in the
    posterior mean. Both are 0 in the lanes where the column is not censored.
    """
    posterior = workspace.posterior
    side = load_vector(workspace.sides, a, 0)
    is_censored = side * side > 0
    index = get_entry_index(len(workspace.column), workspace.is_diagonal, a, a)
    variance = select_lanes(is_censored, load_vector(posterior, index, 0), 1)
    precision = 1 / compute_vector_maximum(variance, MIN_PIVOT)
    mean = select_lanes(is_censored, 0 - load_vector(posterior, a, 0), 0)

    # The cavity is the posterior without this site.
    site_precision = load_vector(workspace.site_precisions, a, 0)
    cavity_precision = precision - site_precision
    cavity_variance = 1 / cavity_precision
    site_term = site_precision * load_vector(workspace.site_offsets, a, 0)
    cavity_mean = cavity_variance * (mean * precision - site_term)
    signed_std = side * compute_vector_sqrt(cavity_variance)
    z = signed_std * cavity_precision * cavity_mean
    log_probability, shift, reduction = _truncate_standard_normal(z)

    site_precision = select_lanes(is_censored, cavity_precision * reduction / (1 - reduction), 0)
    site_shift = shift / reduction
    store_vector(workspace.site_precisions, a, 0, site_precision)
    store_vector(workspace.site_offsets, a, 0, multiply_add(signed_std, site_shift, cavity_mean))
    mean_change = multiply_add(signed_std, shift, cavity_mean) - mean
    variance_loss = select_lanes(is_censored, variance - cavity_variance * (1 - reduction), 0)
    _subtract_column_products(
        posterior, workspace, a, mean_change * precision, variance_loss * precision * precision
    )
    site_loss = compute_vector_log(2 * math.pi * cavity_variance / reduction) + shift * site_shift
    log_constant = select_lanes(is_censored, multiply_add(0.5, site_loss, log_probability), 0)
    return log_constant, mean_change * mean_change * precision


@jit_internal
def sweep_censored_columns(state: FloatArray, workspace: Workspace) -> Vector:
    """Condition `state` on the censored values, and return their log-probability.

    The observed values must be swept already, and the residual of a censored value is that of its
    limit.
    """
    d = len(workspace.column)
    zero = make_zero_vector(state)
    censored_counts = zero
    for a in range(d):
        side = load_vector(workspace.sides, a, 0)
        censored_counts = multiply_add(side, side, censored_counts)
        store_vector(workspace.site_precisions, a, 0, zero)
        store_vector(workspace.site_offsets, a, 0, zero)
    if not is_any_lane_set(censored_counts > 0):
        return zero
    for index in range(len(state)):
        store_vector(workspace.posterior, index, 0, load_vector(state, index, 0))

    is_exact = workspace.is_diagonal or not is_any_lane_set(censored_counts > 1)
    log_probability = zero
    for _ in range(MAX_PROPAGATION_PASSES):
        log_probability = total_change = zero
        for a in range(d):
            side = load_vector(workspace.sides, a, 0)
            if is_any_lane_set(side * side > 0):
                log_constant, change = _update_site(workspace, a)
                log_probability = log_probability + log_constant
                total_change = total_change + change
        if is_exact or not is_any_lane_set(total_change > PROPAGATION_TOLERANCE):
            break
    for a in range(d):
        precision = load_vector(workspace.site_precisions, a, 0)
        is_censored = precision > 0
        if is_any_lane_set(is_censored):
            offset = load_vector(workspace.site_offsets, a, 0)
            variance = 1 / select_lanes(is_censored, precision, 1)
            log_density = sweep_column(state, workspace, a, is_censored, offset, variance)
            log_probability = log_probability + log_density
    return log_probability
