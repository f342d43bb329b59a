"""Conditioning and sampling under Σ = Ψ + LLᵀ, without a d by d matrix.

A row is x = μ + Lz + e, with the factors z ~ N(0, I) and e ~ N(0, Ψ). Given z, the columns are
independent, so observed columns inform the others only through the posterior of z. In the notation
of `model.factors`, L is D⁻¹ times the matrix with the columns aᵢ.
"""

from typing import NamedTuple

import numpy as np

from mixtura._utils.blas import limit_blas_threads
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.model.factors import split_factors, sum_squares
from mixtura.model.layouts import FACTOR, compute_precision_cholesky, get_diagonals

VALUES_PER_CHUNK = 2**19  # Limits the size of temporary arrays.
FILTER_BLOCK_COLUMNS = 64
# With fewer columns, in total or for each factor, a dense factorization is faster than the filter.
MIN_FILTER_COLUMNS = 450
MIN_FILTER_COLUMNS_PER_FACTOR = 4
# The filter's relative error is about 1e-10 at this ratio of a variance to its specific variance.
MAX_FILTER_VARIANCE_RATIO = 1e4


class FactorConditionals(NamedTuple):
    """The Gaussians of m missing values in each of n rows, under each of k components.

    If all rows miss the same columns, the last two arrays have length 1 instead of n.
    """

    means: FloatArray  # (n, k, m)
    distances: FloatArray  # (n, k) The squared Mahalanobis distances of the observed values.
    loadings: FloatArray  # (n, k, m, q)
    specific_variances: FloatArray  # (n, k, m)


@np.errstate(over="ignore", invalid="ignore")
def condition_factors(
    means: FloatArray, whitening: FloatArray, rows: FloatArray, columns: IntArray
) -> FactorConditionals:
    """Return the distribution of the (n, m) `columns` of each of `rows`, given its other values.

    `means` and `whitening` are those of the components. The result is not finite on overflow.
    """
    scales, axes = split_factors(whitening)
    is_observed = np.ones(rows.shape, bool)
    np.put_along_axis(is_observed, columns, False, 1)
    patterns = columns[:1] if (columns == columns[0]).all() else columns
    offsets = np.where(is_observed, (rows - means[:, None]) * scales[:, None], 0)  # (k, n, d)
    with limit_blas_threads():
        observed_axes = axes[:, None] * is_observed[: len(patterns), None]
        precisions = observed_axes @ observed_axes.mT + np.eye(axes.shape[1])
        roots = np.linalg.inv(np.linalg.cholesky(precisions))  # R with Cov(z) = RᵀR
        whitened_scores = np.vecdot(roots, (offsets @ axes.mT)[:, :, None])
        scores = np.vecdot(roots.mT, whitened_scores[:, :, None])
        predictions = scores @ axes
        stds = 1 / scales[:, patterns]
        loadings = (axes.mT[:, patterns] * stds[..., None]) @ roots.mT
    distances = sum_squares(np.where(is_observed, offsets - predictions, 0)) + sum_squares(scores)
    missing_means = means[:, columns] + np.take_along_axis(predictions, columns[None], 2) * stds
    arrays = missing_means, distances, loadings, stds * stds
    return FactorConditionals._make(array.swapaxes(0, 1) for array in arrays)


def transform_with_factors(
    rows: FloatArray, components: IntArray, means: FloatArray, whitening: FloatArray
) -> None:
    """Replace each row z of `rows` with μⱼ + Sⱼ z, where j is from `components` and SⱼSⱼᵀ = Σⱼ.

    S is D⁻¹ times the symmetric square root of DΣD. Rows with the noise index k are unchanged.
    """
    with limit_blas_threads():
        for j in np.unique(components[components < len(means)]).tolist():
            scales, axes = split_factors(whitening[j])
            indices = np.flatnonzero(components == j)
            samples = rows[indices]
            samples += (samples @ axes.T / (1 + np.sqrt(1 + sum_squares(axes)))) @ axes
            rows[indices] = means[j] + samples / scales


@limit_blas_threads()
def expand_factor_covariances(covariances: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the factor `covariances` as (k, d, d) matrices, and their precision Cholesky factors.

    A row of the latter regresses a column on the preceding ones. That is a Kalman filter for z over
    blocks of columns, and takes O(d² q) operations instead of O(d³).
    """
    matrices = FACTOR.to_full_matrices(covariances)
    specific_variances, factors = split_factors(covariances)
    k, q, d = factors.shape
    variance_ratio = (get_diagonals(matrices) / specific_variances).max()
    min_columns = max(MIN_FILTER_COLUMNS, MIN_FILTER_COLUMNS_PER_FACTOR * q)
    if d < min_columns or variance_ratio > MAX_FILTER_VARIANCE_RATIO:
        return matrices, compute_precision_cholesky(matrices)
    precision_cholesky = np.zeros((k, d, d))
    posterior_covariances = np.tile(np.eye(q), (k, 1, 1))
    weighted_factors = -factors / specific_variances[:, None]
    for start in range(0, d, FILTER_BLOCK_COLUMNS):
        block = slice(start, start + FILTER_BLOCK_COLUMNS)
        cross_covariances = factors[..., block].mT @ posterior_covariances
        residual_covariances = cross_covariances @ factors[..., block]
        np.einsum("kaa->ka", residual_covariances)[...] += specific_variances[:, block]
        block_cholesky = compute_precision_cholesky(residual_covariances)
        gains = block_cholesky @ cross_covariances
        precision_cholesky[:, block, block] = block_cholesky
        np.matmul(gains, weighted_factors[..., :start], out=precision_cholesky[:, block, :start])
        posterior_covariances -= gains.mT @ gains
    return matrices, precision_cholesky


def _sum_preceding_outer_products(vectors: FloatArray, initial: FloatArray) -> FloatArray:
    """Return `initial` + Σ vvᵀ over the first 0, 1, ..., m of the (m, q) `vectors`."""
    return np.concatenate([initial[None], vectors[:, :, None] * vectors[:, None]]).cumsum(0)


def compute_sequential_residuals(
    whitening: FloatArray, variance_floors: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the variance of each column given the preceding ones, under one component.

    The second (d,) result is the fraction of that variance that the (d,) `variance_floors` explain.
    """
    scales, axes = split_factors(whitening)
    q, d = axes.shape
    scaled_floors = variance_floors * scales * scales
    variances = np.ones(d)
    floor_variances = scaled_floors.copy()
    precisions: FloatArray = np.eye(q)[None]
    floor_moments: FloatArray = np.zeros((1, q, q))
    chunk_size = max(VALUES_PER_CHUNK // (q * q), 1)
    for start in range(0, d, chunk_size):
        chunk = slice(start, start + chunk_size)
        loadings = axes.T[chunk]
        precisions = _sum_preceding_outer_products(loadings, precisions[-1])
        floor_moments = _sum_preceding_outer_products(
            loadings * np.sqrt(scaled_floors[chunk, None]), floor_moments[-1]
        )
        with limit_blas_threads():
            gains = np.linalg.solve(precisions[:-1], loadings[..., None])[..., 0]
        variances[chunk] += np.vecdot(gains, loadings)
        floor_variances[chunk] += np.vecdot(gains, np.vecdot(floor_moments[:-1], gains[:, None]))
    return variances / scales / scales, floor_variances / variances
