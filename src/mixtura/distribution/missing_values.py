"""The distribution of a row's missing values under each component, in transformed units.

Given d₁ exact values at the squared distance δ, a t component has ν + d₁ degrees of freedom, and
its scale matrix is the Gaussian conditional covariance times (ν + δ) / (ν + d₁).

Given censored values too, a Gaussian component is a continuous mixture of Gaussians, over the true
values of the censored entries. Weighted nodes represent those values. Each node follows from
uniform numbers by sequential conditioning (the Geweke-Hajivassiliou-Keane simulator).
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.distribution.factor_algebra import VALUES_PER_CHUNK, condition_factors
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.quadrature import make_unit_interval_rule
from mixtura.model.layouts import to_full_matrices
from mixtura.model.parameters import Parameters

# The spacing of the product rule for one and for two censored values in a row.
PRODUCT_RULE_STEPS = {1: 1 / 8, 2: 1 / 5}
LOG2_SOBOL_NODE_COUNT = 10  # For more censored values.
RESAMPLED_NODE_COUNT = 256  # A draw given several censored values resamples one of these nodes.
MAX_SQUARED_DISTANCE = 1e250  # Keeps the scale matrix of a t component finite.


class MissingDistributions(NamedTuple):
    """For n rows with m missing values each, their distribution under k components at p nodes."""

    row_indices: IntArray  # (n,)
    columns: IntArray  # (n, m) The ascending indices of the missing columns.
    node_weights: FloatArray  # (n, k, p) They sum to 1 over the nodes.
    locations: FloatArray  # (n, k, p, m)
    # The scale matrix is LLᵀ + Ψ. Except in a factor model, L is its Cholesky factor and Ψ is None.
    loadings: FloatArray  # (n, k, 1, m, q) L
    degrees_of_freedom: Any  # (k, 1), or None for Gaussians.
    specific_variances: FloatArray | None = None  # (n, k, 1, m) The diagonal of Ψ.


@cache
def _make_unit_cube_rule(dimension: int) -> tuple[FloatArray, FloatArray]:
    """Return (p, `dimension`) nodes in the open unit cube, and their (p,) weights."""
    if dimension == 0:
        return np.empty((1, 0)), np.ones(1)
    if dimension in PRODUCT_RULE_STEPS:
        nodes, weights = make_unit_interval_rule(PRODUCT_RULE_STEPS[dimension])
        indices = np.indices([len(nodes)] * dimension).reshape(dimension, -1).T
        return nodes[indices], weights[indices].prod(1)
    from scipy.stats import qmc  # SciPy is slow to import.

    nodes = qmc.Sobol(dimension, rng=0).random_base2(LOG2_SOBOL_NODE_COUNT)
    return nodes.clip(min=np.finfo(float).eps), np.ones(len(nodes))


def _sample_truncated_normal(
    bounds: FloatArray, signs: FloatArray, cholesky: FloatArray, uniforms: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return z ~ N(0, I) given sign · (Lz − bound) ≥ 0 in each of c entries, as weighted nodes.

    Args:
        bounds: (n, k, c)
        signs: (n, k, c) The censoring flags.
        cholesky: (n, k, c, c) The lower triangular L.
        uniforms: Numbers in (0, 1] that broadcast to (n, k, p, c).

    Returns:
        The (n, k, p, c) nodes z, and their (n, k, p) unnormalized log-weights.
    """
    from scipy.special import log_ndtr, ndtri_exp

    n, k, c = bounds.shape
    z = np.zeros((n, k, uniforms.shape[-2], c))
    log_weights = np.zeros(z.shape[:-1])
    for a in range(c):
        means = np.vecdot(z, cholesky[:, :, None, a])
        sign = signs[:, :, None, a]
        z_scores = sign * (means - bounds[:, :, None, a]) / cholesky[:, :, None, a, a]
        log_probabilities = log_ndtr(z_scores)
        z[..., a] = -sign * np.minimum(
            ndtri_exp(np.log(uniforms[..., a]) + log_probabilities), z_scores
        )
        log_weights += log_probabilities
    return z, log_weights


def _compute_t_scale_factors(
    degrees_of_freedom: FloatArray, distances: FloatArray, exact_count: int
) -> FloatArray:
    """Return (ν + δ) / (ν + d₁), for the squared `distances` δ of d₁ = `exact_count` values."""
    nu = degrees_of_freedom
    return np.asarray((nu + np.fmin(distances, MAX_SQUARED_DISTANCE)) / (nu + exact_count))


def _condition_on_exact_values(
    components: Parameters, precision_cholesky: FloatArray, rows: FloatArray, columns: IntArray
) -> tuple[FloatArray, FloatArray]:
    """Return the distribution of the (n, u) `columns` of each of `rows`, given its other values.

    Returns:
        The (n, k, u) locations and the (n, k, u, u) scale matrices.
    """
    n, d = rows.shape
    is_exact = np.ones((n, d), bool)
    np.put_along_axis(is_exact, columns, False, 1)
    deviations = np.where(is_exact, rows - components.means[:, None], 0)  # (k, n, d)
    precisions = precision_cholesky.mT @ precision_cholesky
    patterns = columns[:1] if (columns == columns[0]).all() else columns
    matrices = np.linalg.inv(precisions[:, patterns[:, :, None], patterns[:, None, :]])
    gradients = np.take_along_axis(deviations @ precisions, columns[None], 2)
    offsets = -np.vecdot(matrices, gradients[:, :, None])
    if components.degrees_of_freedom.size:
        np.put_along_axis(deviations, columns[None], offsets, 2)
        whitened = deviations @ precision_cholesky.mT
        nu = components.degrees_of_freedom[:, None]
        with np.errstate(over="ignore", invalid="ignore"):
            distances = np.vecdot(whitened, whitened)
        factors = _compute_t_scale_factors(nu, distances, d - columns.shape[1])
        matrices = matrices * factors[:, :, None, None]
    locations = components.means[:, columns] + offsets
    return locations.swapaxes(0, 1), matrices.swapaxes(0, 1)


def _condition_on_censored_values(
    locations: FloatArray,
    matrices: FloatArray,
    limits: FloatArray,
    flags: FloatArray,
    uniforms: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return Gaussians over c + m entries, given that the first c are beyond the (n, c) `limits`.

    `locations` and `matrices` are from `_condition_on_exact_values`. `flags` are the (n, c)
    censoring flags, and `uniforms` is as in `_sample_truncated_normal`.

    Returns:
        The log-weights, locations and Cholesky factors of the last m entries.
    """
    c = limits.shape[1]
    bounds = limits[:, None] - locations[..., :c]
    signs = np.broadcast_to(flags[:, None], bounds.shape)
    # The weights vary least if the least probable interval comes first.
    stds = np.sqrt(matrices.diagonal(axis1=2, axis2=3)[..., :c])
    order = np.broadcast_to(np.arange(locations.shape[2]), locations.shape).copy()
    order[..., :c] = np.argsort(-signs * bounds / stds)
    matrices = np.take_along_axis(matrices, order[..., :, None], 2)
    cholesky = np.linalg.cholesky(np.take_along_axis(matrices, order[..., None, :], 3))
    z, log_weights = _sample_truncated_normal(
        np.take_along_axis(bounds, order[..., :c], 2),
        np.take_along_axis(signs, order[..., :c], 2),
        cholesky[..., :c, :c],
        uniforms,
    )
    node_locations = locations[:, :, None, c:] + z @ cholesky[..., c:, :c].mT
    return log_weights, node_locations, cholesky[..., c:, c:]


def _find_columns(mask: Any) -> IntArray:
    """Return the (n, m) column indices of `mask`, which has m nonzero entries in each row."""
    return np.nonzero(mask)[1].reshape(len(mask), -1)


def _group_rows(is_missing: Any, flags: Any) -> Iterator[tuple[IntArray, int, int]]:
    """Yield (row indices, missing count, censored count) for the rows with a missing value."""
    base = is_missing.shape[1] + 1
    keys = is_missing.sum(1) * base + np.count_nonzero(flags, axis=1)
    for key in np.unique(keys[keys >= base]).tolist():
        yield np.flatnonzero(keys == key), key // base, key % base


def _condition_factor_model(
    mixture: MixtureParameters, rows: FloatArray, indices: IntArray
) -> MissingDistributions:
    """Return the distributions for the exact `rows` at `indices`, with equal missing counts."""
    rows = rows[indices]
    columns = _find_columns(np.isnan(rows))
    means, distances, loadings, specific_variances = condition_factors(
        mixture.gaussians.means, mixture.precision_cholesky, rows, columns
    )
    nu = mixture.degrees_of_freedom
    if nu is not None:
        exact_count = mixture.column_count - columns.shape[1]
        factors = _compute_t_scale_factors(nu, distances, exact_count)[..., None]
        loadings = loadings * np.sqrt(factors)[..., None]
        specific_variances = specific_variances * factors
        nu = nu[:, None] + exact_count
    return MissingDistributions(
        row_indices=indices,
        columns=columns,
        node_weights=np.ones((*distances.shape, 1)),
        locations=means[:, :, None],
        loadings=np.broadcast_to(loadings, (len(rows), *loadings.shape[1:]))[:, :, None],
        degrees_of_freedom=nu,
        specific_variances=np.broadcast_to(specific_variances, means.shape)[:, :, None],
    )


def _iterate_factor_distributions(
    mixture: MixtureParameters, rows: FloatArray, selected_count: int
) -> Iterator[MissingDistributions]:
    """Yield the results of `iterate_missing_distributions` for a factor model and exact `rows`."""
    k, stored_rows, d = mixture.gaussians.covariances.shape
    is_missing = np.isnan(rows)
    for row_indices, missing_count, _ in _group_rows(is_missing, np.zeros((len(rows), 0))):
        has_one_pattern = (is_missing[row_indices] == is_missing[row_indices[0]]).all()
        values_per_row = d + stored_rows * (missing_count if has_one_pattern else d)
        values_per_row += selected_count**2
        chunk_size = max(VALUES_PER_CHUNK // (k * values_per_row), 1)
        for start in range(0, len(row_indices), chunk_size):
            yield _condition_factor_model(mixture, rows, row_indices[start : start + chunk_size])


def iterate_missing_distributions(
    mixture: MixtureParameters,
    block: DataBlock,
    rng: np.random.Generator | None = None,
    selected_count: int = 1,
) -> Iterator[MissingDistributions]:
    """Yield the distributions of the missing values of the float64 `block`, for groups of rows.

    The nodes are a quadrature rule if `rng` is None, and otherwise an importance sample. A group is
    small enough for the caller to expand the scale matrices of `selected_count` columns.
    """
    if mixture.has_factors:
        if block.censoring is None:
            yield from _iterate_factor_distributions(mixture, block.rows, selected_count)
            return
        mixture = mixture.without_factors
    components = mixture.gaussians
    k, d = components.means.shape
    precision_cholesky = to_full_matrices(mixture.precision_cholesky)
    is_missing = np.isnan(block.rows)
    flags = np.zeros(is_missing.shape, np.int8) if block.censoring is None else block.censoring

    def condition_rows(indices: IntArray, uniforms: FloatArray, weights: FloatArray) -> Any:
        rows = block.rows[indices]
        missing_columns = _find_columns(is_missing[indices])
        censored_columns = _find_columns(flags[indices])
        locations, matrices = _condition_on_exact_values(
            components, precision_cholesky, rows, np.hstack([censored_columns, missing_columns])
        )
        if censored_columns.size:
            limits = np.take_along_axis(rows, censored_columns, 1)
            signs = np.take_along_axis(flags[indices], censored_columns, 1).astype(np.float64)
            log_weights, locations, cholesky = _condition_on_censored_values(
                locations, matrices, limits, signs, uniforms
            )
            weights = weights * np.exp(log_weights - log_weights.max(2, keepdims=True))
            weights /= weights.sum(2, keepdims=True)
        else:
            locations = locations[:, :, None]
            cholesky = np.linalg.cholesky(matrices)
        nu = components.degrees_of_freedom[:, None] + (d - missing_columns.shape[1])
        cholesky = np.broadcast_to(cholesky, (len(rows), *cholesky.shape[1:]))
        return MissingDistributions(
            row_indices=indices,
            columns=missing_columns,
            node_weights=np.broadcast_to(weights, locations.shape[:3]),
            locations=locations,
            loadings=cholesky[:, :, None],
            degrees_of_freedom=nu if nu.size else None,
        )

    for row_indices, missing_count, censored_count in _group_rows(is_missing, flags):
        if rng is None:
            uniforms, weights = _make_unit_cube_rule(censored_count)
        else:
            weights = np.ones(RESAMPLED_NODE_COUNT if censored_count > 1 else 1)
        values_per_row = k * (d + len(weights) * (missing_count + censored_count) ** 2)
        chunk_size = max(VALUES_PER_CHUNK // values_per_row, 1)
        for start in range(0, len(row_indices), chunk_size):
            indices = row_indices[start : start + chunk_size]
            if rng is not None:
                uniforms = 1 - rng.random((len(indices), 1, len(weights), censored_count))
            yield condition_rows(indices, uniforms, weights)
