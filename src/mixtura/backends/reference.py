"""The E-step written directly from its equations, on the array API.

It is the general path of the array API backend, and the test oracle for every backend.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from array_api_compat import array_namespace, device

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import Array, cast_array, is_outside_box, to_device_of, to_numpy
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture, compute_outside_penalty
from mixtura.backends.protocol import Output
from mixtura.model.statistics import NO_SCALES, Statistics
from mixtura.model.student import (
    compute_central_log_scale,
    compute_log_constant,
    compute_prior_log_scale,
)

MATMUL_BATCH_ROWS = 4096  # The rows summed by each product of a batched matrix multiplication.


class ImputedRows(NamedTuple):
    """The conditional distributions of rows given their observed values, under each component."""

    centered: Array  # (k, n, d) x − center, with conditional means for the missing values.
    covariances: Array | None  # (k, n, stored_rows, d) Conditional covariances C, if any.
    log_volumes: Array  # (k, n) ½ ln det 2πC, or 0.0 if no value is missing.


def _convert_to_array_type(rows: Array, values: Array) -> Array:
    return to_device_of(rows, values, rows.dtype)


def _copy_to_host(array: Array) -> Array:
    return np.array(to_numpy(array), np.float64, order="C")


def _impute_rows(rows: Array, model: PackedMixture) -> ImputedRows:
    """Return the conditional distributions of the missing values in the (n, d) `rows`."""
    xp = array_namespace(rows)
    is_missing = xp.isnan(rows)
    centered = rows - _convert_to_array_type(rows, model.centers)[:, None, :]
    if not xp.any(is_missing):
        return ImputedRows(centered, None, 0.0)
    factors = _convert_to_array_type(rows, model.precision_cholesky)
    mask = xp.astype(is_missing, rows.dtype)
    centered = xp.where(is_missing, 0.0, centered)
    if model.layout.is_diagonal:
        log_volumes = xp.sum(mask * (0.5 * math.log(2 * math.pi) - xp.log(factors)), axis=2)
        return ImputedRows(centered, (mask / factors**2)[:, :, None, :], log_volumes)
    precisions = factors.mT @ factors
    pair_mask = mask[:, :, None] * mask[:, None, :]
    identity = xp.eye(rows.shape[1], dtype=rows.dtype, device=device(rows))
    # P_MM, padded to d by d with the identity.
    padded_precisions = pair_mask * precisions[:, None, :, :] + (1 - pair_mask) * identity
    covariances = pair_mask * xp.linalg.inv(padded_precisions)
    centered = centered - (covariances @ (centered @ precisions)[..., None])[..., 0]
    _, log_det_precisions = xp.linalg.slogdet(padded_precisions)
    log_dets = xp.sum(mask, axis=1) * math.log(2 * math.pi) - log_det_precisions
    return ImputedRows(centered, covariances, 0.5 * log_dets)


def _compute_squared_distances(rows: Array, imputed: ImputedRows, model: PackedMixture) -> Array:
    """Return the (k, n) squared Mahalanobis distances of the observed values of `rows`."""
    factors = _convert_to_array_type(rows, model.precision_cholesky)
    centered = imputed.centered
    whitened = centered * factors if model.layout.is_diagonal else centered @ factors.mT
    whitened += _convert_to_array_type(rows, model.biases)[:, None, :]
    return array_namespace(rows).linalg.vector_norm(whitened, axis=2) ** 2


def _tabulate_by_observed_count(
    function: Callable[[float, int], float], rows: Array, model: PackedMixture, like: Array
) -> Array:
    """Return the (k, n) values `function(ν, d)`, for the number d of observed values in a row.

    The result has the dtype and the device of the array `like`.
    """
    xp = array_namespace(rows)
    observed_counts = to_numpy(xp.sum(xp.astype(~xp.isnan(rows), xp.int64), axis=1))
    counts, indices = np.unique(observed_counts, return_inverse=True)
    table = [[function(nu, d) for d in counts.tolist()] for nu in model.degrees_of_freedom.tolist()]
    return _convert_to_array_type(like, np.array(table)[:, indices])


def _compute_student_terms(
    rows: Array, squared_distances: Array, model: PackedMixture
) -> tuple[Array, Array]:
    """Return ν + d and ln(1 + δ/ν), both with shape (k, n); see `model.student`."""
    nu = _convert_to_array_type(squared_distances, model.degrees_of_freedom[:, None])
    log_bases = array_namespace(rows).log1p(squared_distances / nu)
    return _tabulate_by_observed_count(operator.add, rows, model, squared_distances), log_bases


def score_distances(
    rows: Array, squared_distances: Array, log_volumes: Array, model: PackedMixture
) -> Array:
    """Return the (n, m) log-joint densities of `rows`, in the dtype of `squared_distances`.

    `squared_distances` has shape (k, n), and `log_volumes` is the field of `ImputedRows`.
    """
    xp = array_namespace(rows)
    k, d = model.centers.shape
    log_normalizers = _convert_to_array_type(squared_distances, model.log_normalizers)
    log_kernels = -0.5 * squared_distances
    if model.degrees_of_freedom.size:
        exponents, log_bases = _compute_student_terms(rows, squared_distances, model)
        log_kernels = -0.5 * exponents * log_bases + _tabulate_by_observed_count(
            lambda nu, count: compute_log_constant(nu, count) - compute_log_constant(nu, d),
            rows,
            model,
            squared_distances,
        )
    log_joint = log_normalizers[:k] + (log_volumes + log_kernels).T
    if not model.noise_box.size:
        return log_joint
    box = _convert_to_array_type(squared_distances, model.noise_box)
    missing_log_volumes = xp.astype(xp.isnan(rows), box.dtype) @ xp.log(box[1, :] - box[0, :])
    noise_log_joint = log_normalizers[k] + missing_log_volumes
    penalty = compute_outside_penalty(model.noise_box)
    if penalty:
        is_outside = is_outside_box(rows, model.noise_box)
        noise_log_joint = xp.where(is_outside, noise_log_joint - penalty, noise_log_joint)
    return xp.concat([log_joint, noise_log_joint[:, None]], axis=1)


def compute_log_joint(rows: Array, model: PackedMixture) -> Array:
    """Return ln(wⱼ p(observed values | j)) for `rows`, with one column per component of `model`."""
    imputed = _impute_rows(rows, model)
    squared_distances = _compute_squared_distances(rows, imputed, model)
    return score_distances(rows, squared_distances, imputed.log_volumes, model)


def mask_by_label(log_joint: Array, labels: Array | None, model: PackedMixture) -> Array:
    """Return `log_joint` with −∞ for the components of `model` that each row's label excludes.

    `labels` has shape (n,), with −1 for an unlabeled row, or is None.
    """
    if labels is None:
        return log_joint
    classes = np.r_[model.component_classes, len(model.component_classes) : log_joint.shape[1]]
    is_allowed = (labels == to_device_of(labels, classes)[:, None]) | (labels < 0)
    return array_namespace(log_joint).where(is_allowed.T, log_joint, -math.inf)


def compute_responsibilities(
    log_joint: Array, hard: bool, weights: Array | None = None
) -> tuple[Array, Array]:
    """Return the (n, k) responsibilities and the (n,) log-likelihoods for the (n, k) `log_joint`.

    If `hard`, each row is assigned to its most probable component. Both results are multiplied by
    the (n,) `weights`, if given.
    """
    xp = array_namespace(log_joint)
    log_likelihoods = xp.max(log_joint, axis=1)
    if hard:
        components = xp.arange(log_joint.shape[1], device=device(log_joint))
        is_best = xp.argmax(log_joint, axis=1)[:, None] == components
        responsibilities = xp.astype(is_best, log_joint.dtype)
        row_sums = 1.0
    else:
        responsibilities = xp.exp(log_joint - log_likelihoods[:, None])
        row_sums = xp.sum(responsibilities, axis=1)
        log_likelihoods = log_likelihoods + xp.log(row_sums)
    if weights is None:
        row_weights = xp.ones_like(log_likelihoods)
    else:
        row_weights = xp.astype(weights, log_joint.dtype)
    responsibilities *= (row_weights / row_sums)[:, None]
    return responsibilities, row_weights * log_likelihoods


def convert_log_joint(
    block: DataBlock, log_joint: Array, model: PackedMixture, output: Output
) -> Array:
    """Return `output` for the rows of `block`, from their (n, k) `log_joint` densities."""
    xp = array_namespace(log_joint)
    if output == Output.ASSIGNMENTS:
        assignments = xp.argmax(log_joint, axis=1)
        is_finite = xp.isfinite(xp.max(log_joint, axis=1))
        return xp.where(is_finite, assignments, -xp.ones_like(assignments))
    if output == Output.LOG_JOINT:
        return cast_array(log_joint, model.centers.dtype)
    if output >= Output.LOG_DENSITY and model.noise_box.size:
        is_outside = is_outside_box(block.rows, model.noise_box)
        is_noise = to_device_of(block.rows, np.arange(log_joint.shape[1]) == len(model.centers))
        log_joint = xp.where(is_outside[:, None] & is_noise, -np.inf, log_joint)
    if output == Output.LOG_DENSITY:
        _, values = compute_responsibilities(log_joint, hard=False)
    else:
        values, _ = compute_responsibilities(log_joint, hard=False, weights=block.weights)
    return cast_array(values, model.centers.dtype)


def sum_outer_products(left: Array, right: Array) -> Array:
    """Return `left @ right.mT` in float64, where the last axis of both indexes the rows.

    The rows are split into batches, because a single product would use few cores of a GPU and
    lose precision in float32.
    """
    xp = array_namespace(left)
    n = left.shape[-1]
    batched_count = n - n % MATMUL_BATCH_ROWS

    def split_batches(array: Array) -> Array:
        shape = (*array.shape[:-1], -1, MATMUL_BATCH_ROWS)
        return xp.moveaxis(xp.reshape(array[..., :batched_count], shape), -2, -3)

    total = 0.0
    if batched_count < n:
        total = xp.astype(left[..., batched_count:] @ right[..., batched_count:].mT, xp.float64)
    if not batched_count:
        return total
    return total + xp.sum(split_batches(left) @ split_batches(right).mT, axis=-3, dtype=xp.float64)


def compute_latent_scales(
    rows: Array, squared_distances: Array, model: PackedMixture
) -> tuple[Array, Array]:
    """Return the (k, n) E[u] and E[ln u] of `rows`, given their (k, n) `squared_distances`."""
    nu = _convert_to_array_type(squared_distances, model.degrees_of_freedom[:, None])
    exponents, log_bases = _compute_student_terms(rows, squared_distances, model)
    central_log_scales = _tabulate_by_observed_count(compute_central_log_scale, rows, model, nu)
    return exponents / (nu + squared_distances), central_log_scales - log_bases


def _estimate_scales(
    rows: Array, squared_distances: Array, responsibilities: Array, model: PackedMixture
) -> tuple[Array, FloatArray, FloatArray]:
    """Return the (k, n) E[u] of `rows`, and the (k,) means of E[u] and E[ln u] on the host.

    The means are weighted by the (k, n) `responsibilities`. A component without rows gets the prior
    means.
    """
    xp = array_namespace(rows)
    scales, log_scales = compute_latent_scales(rows, squared_distances, model)
    counts, scale_sums, log_scale_sums = (
        _copy_to_host(xp.sum(responsibilities * values, axis=1, dtype=xp.float64))
        for values in (1.0, scales, log_scales)
    )
    prior_means = np.array([compute_prior_log_scale(nu) for nu in model.degrees_of_freedom])
    scale_means = np.divide(scale_sums, counts, out=np.ones(len(counts)), where=counts > 0)
    return scales, scale_means, np.divide(log_scale_sums, counts, out=prior_means, where=counts > 0)


def accumulate_statistics(block: DataBlock, model: PackedMixture, hard: bool = False) -> Statistics:
    """Return the sufficient statistics of `block` under `model`, with O(k n d) temporary arrays."""
    xp = array_namespace(block.rows)
    k = len(model.centers)
    imputed = _impute_rows(block.rows, model)
    squared_distances = _compute_squared_distances(block.rows, imputed, model)
    log_joint = score_distances(block.rows, squared_distances, imputed.log_volumes, model)
    log_joint = mask_by_label(log_joint, block.labels, model)
    responsibilities, log_likelihoods = compute_responsibilities(log_joint, hard, block.weights)
    log_likelihood = float(xp.sum(log_likelihoods, dtype=xp.float64))
    finite_log_joint = xp.where(responsibilities > 0, log_joint, 0.0)
    expected_log_joint = float(xp.sum(responsibilities * finite_log_joint, dtype=xp.float64))

    counts = _copy_to_host(xp.sum(responsibilities, axis=0, dtype=xp.float64))
    row_weights = responsibilities[:, :k].T[:, :, None]
    weighted = row_weights * imputed.centered
    scale_sums = counts[:k]
    scale_means: FloatArray = NO_SCALES
    log_scale_means: FloatArray = NO_SCALES
    if model.degrees_of_freedom.size:
        scales, scale_means, log_scale_means = _estimate_scales(
            block.rows, squared_distances, row_weights[..., 0], model
        )
        weighted *= scales[..., None]
        scale_sums = scale_sums * scale_means
    shifts = _copy_to_host(xp.sum(weighted, axis=1))
    shifts /= np.where(scale_sums > 0, scale_sums, 1)[:, None]
    if model.layout.is_diagonal:
        second_moments = _copy_to_host(xp.sum(weighted * imputed.centered, axis=1, keepdims=True))
    else:
        second_moments = _copy_to_host(sum_outer_products(weighted.mT, imputed.centered.mT))
    if imputed.covariances is not None:
        weighted_covariances = row_weights[..., None] * imputed.covariances
        second_moments += _copy_to_host(xp.sum(weighted_covariances, axis=1))
    if not model.layout.is_diagonal:
        second_moments = (second_moments + second_moments.mT) / 2
    return Statistics(
        counts=counts[:k],
        means=model.centers + shifts,
        scatter=second_moments
        - scale_sums[:, None, None] * model.layout.compute_outer_products(shifts),
        log_likelihood=log_likelihood,
        entropy=0.0 if hard else log_likelihood - expected_log_joint,
        noise_count=float(counts[k:].sum()),
        scale_means=scale_means,
        log_scale_means=log_scale_means,
    )
