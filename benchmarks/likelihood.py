"""A reference log-likelihood in float64, which is independent of every benchmarked library."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_t

from benchmarks.datasets import Parameters

BLOCK_ROWS = 8192


def compute_log_likelihood(X: np.ndarray, parameters: Parameters) -> float:
    """Return the sum over the rows x of `X` of ln Σⱼ wⱼ N(x; μⱼ, Σⱼ)."""
    weights, means, covariances = (np.asarray(array, dtype=np.float64) for array in parameters)
    if covariances.ndim == 2:
        compute_distances = _compute_diagonal_distances
        factors = 1 / covariances
        log_dets = np.log(covariances).sum(axis=1)
    else:
        compute_distances = _compute_full_distances
        factors = np.linalg.inv(np.linalg.cholesky(covariances))
        log_dets = np.linalg.slogdet(covariances).logabsdet
    log_weights = np.log(weights / weights.sum())
    log_normalizers = log_weights - (log_dets + X.shape[1] * np.log(2 * np.pi)) / 2

    total = 0.0
    for start in range(0, len(X), BLOCK_ROWS):
        block = X[start : start + BLOCK_ROWS].astype(np.float64)
        log_joint = log_normalizers - compute_distances(block, means, factors) / 2
        total += logsumexp(log_joint, axis=1).sum()
    return float(total)


def compute_mean_log_likelihood(X: np.ndarray, parameters: Parameters) -> float:
    """Return the log-likelihood of `parameters` on `X`, divided by the number of rows."""
    return compute_log_likelihood(X, parameters) / len(X)


def compute_t_log_likelihood(
    X: np.ndarray, parameters: Parameters, degrees_of_freedom: np.ndarray
) -> float:
    """Return the log-likelihood on `X` of t components with full scale matrices."""
    log_joint = [
        np.log(weight) + multivariate_t(mean, scale, nu).logpdf(X)
        for weight, mean, scale, nu in zip(*parameters, degrees_of_freedom, strict=True)
    ]
    return float(logsumexp(log_joint, axis=0).sum())


def compute_deconvolved_log_likelihood(
    X: np.ndarray, errors: np.ndarray, parameters: Parameters
) -> float:
    """Return the log-likelihood of `parameters` on `X`, given (n, d, d) error covariances."""
    log_joint = []
    for weight, mean, covariance in zip(*parameters, strict=True):
        totals = errors + np.reshape(covariance, errors.shape[1:])
        distances = np.einsum(
            "na,na->n", X - mean, np.linalg.solve(totals, (X - mean)[..., None])[..., 0]
        )
        log_joint.append(
            np.log(weight) - (distances + np.linalg.slogdet(2 * np.pi * totals).logabsdet) / 2
        )
    return float(logsumexp(log_joint, axis=0).sum())


def _compute_diagonal_distances(
    X: np.ndarray, means: np.ndarray, precisions: np.ndarray
) -> np.ndarray:
    """Return (n, k) squared Mahalanobis distances, given (k, d) `precisions`."""
    constants = (means**2 * precisions).sum(axis=1)
    return X**2 @ precisions.T - 2 * X @ (means * precisions).T + constants


def _compute_full_distances(X: np.ndarray, means: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return (n, k) squared Mahalanobis distances, given (k, d, d) inverse Cholesky `factors`."""
    whitened = (factor @ (X - mean).T for mean, factor in zip(means, factors, strict=True))
    return np.stack([np.square(z).sum(axis=0) for z in whitened], axis=1)
