"""Low-rank plus diagonal covariances, Σ = Ψ + LLᵀ, and their storage in one array.

The first stored row of a matrix is the diagonal of Ψ, and the next q rows are the columns of L. If
that would make d or more rows, a row of zeros follows, so that no shape is that of a full matrix.

A *whitening* has the same shape, and takes the role of the precision Cholesky factor. Its first row
is the diagonal of D = Ψ^−½. The next rows are orthogonal vectors aᵢ with DΣD = I + Σ aᵢaᵢᵀ.
With y = D (x − μ) and the factor scores fᵢ = aᵢ·y / (1 + |aᵢ|²),

    (x − μ)ᵀ Σ⁻¹ (x − μ) = |y − Σ fᵢ aᵢ|² + |f|²
    ln det Σ             = ln det Ψ + Σ ln(1 + |aᵢ|²)
"""

import numpy as np

from mixtura._utils.dtypes import FloatArray


def count_factor_rows(factor_count: int, d: int) -> int:
    """Return the number of stored rows of a matrix with `factor_count` factors in `d` columns."""
    return factor_count + (1 if factor_count + 1 < d else 2)


def count_loading_parameters(factor_count: int, d: int) -> int:
    """Return the number of parameters that `factor_count` factors add to `d` variances.

    The loadings are determined only up to a rotation, and cannot add more than the correlations.
    """
    q = min(factor_count, d)
    return min(d * q - q * (q - 1) // 2, d * (d - 1) // 2)


def join_factors(diagonals: FloatArray, factors: FloatArray) -> FloatArray:
    """Return the stored form of the (..., d) `diagonals` and the (..., q, d) `factors`."""
    *batch_shape, q, d = factors.shape
    stored = np.zeros((*batch_shape, count_factor_rows(q, d), d))
    stored[..., 0, :] = diagonals
    stored[..., 1 : q + 1, :] = factors
    return stored


def split_factors(stored: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return views of the (..., d) diagonals and the (..., q, d) factors in `stored`."""
    stored_rows, d = stored.shape[-2:]
    return stored[..., 0, :], stored[..., 1 : stored_rows if stored_rows < d else -1, :]


def sum_squares(vectors: FloatArray) -> FloatArray:
    """Return the squared norms of `vectors` along the last axis, without a temporary array."""
    squared_norms: FloatArray = np.vecdot(vectors, vectors)
    return squared_norms


def compute_whitening(covariances: FloatArray) -> FloatArray:
    """Return the whitening of each of the stored `covariances`."""
    specific_variances, factors = split_factors(covariances)
    scales = specific_variances**-0.5
    axes = factors * scales[..., None, :]
    # One rotation leaves short axes oblique by the rounding error of the longest squared length.
    for _ in range(2):
        gram = axes @ axes.mT
        lengths = np.sqrt(1 + gram.diagonal(0, -2, -1))
        cosines = np.triu(gram / lengths[..., None] / lengths[..., None, :], 1)
        if np.abs(cosines).max() < 1e-13:
            break
        axes = np.linalg.eigh(gram).eigenvectors.mT[..., ::-1, :] @ axes
    return join_factors(scales, axes)


def compute_half_log_precisions(whitening: FloatArray) -> FloatArray:
    """Return −½ ln det Σ for each matrix of `whitening`, in float64."""
    scales, axes = split_factors(whitening.astype(np.float64, copy=False))
    half_log_dets: FloatArray = np.log(scales).sum(-1) - np.log1p(sum_squares(axes)).sum(-1) / 2
    return half_log_dets


def compute_factor_distances(scaled_offsets: FloatArray, axes: FloatArray) -> FloatArray:
    """Return the (..., n) squared Mahalanobis distances of the (..., n, d) offsets y = D (x − μ).

    `axes` are the (..., q, d) vectors of a whitening. The distance is a sum of squares, so it is
    accurate even if the factors explain nearly all of the variance.
    """
    scores = scaled_offsets @ axes.mT / (1 + sum_squares(axes))[..., None, :]
    residuals = scores @ axes
    residuals -= scaled_offsets
    return sum_squares(residuals) + sum_squares(scores)
