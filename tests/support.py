"""Synthetic data, reference implementations that are independent of the library, and assertions."""

import re

import numpy as np
import pytest
from scipy.stats import multivariate_normal

from mixtura import Mixture
from mixtura._utils import methods
from mixtura._utils.messages import DiagnosticKind
from mixtura.model.structures import STRUCTURE_ALIASES, STRUCTURES

SKLEARN_COVARIANCES = list(STRUCTURE_ALIASES)
ALL_COVARIANCES = list(STRUCTURES)
SCALE_EQUIVARIANT_COVARIANCES = ["EEI", "VEI", "EVI", "VVI", "EEE", "VEE", "EVV", "VVV"]
LIKELIHOOD_METHODS = ["soft", "hard"]
ALL_METHODS = list(methods.METHODS)
PLAIN_EM_OPTIONS = {"tol": 0, "accelerate": False, "ridge": 0}
REGULARIZATION_KINDS = {
    DiagnosticKind.COVARIANCE_SHRINKAGE,
    DiagnosticKind.ESTIMATED_SHRINKAGE,
    DiagnosticKind.QUANTIZED_COLUMN,
    DiagnosticKind.VARIANCE_FLOOR,
    DiagnosticKind.VARIANCE_INFLATION,
}

ignore_convergence_warning = pytest.mark.filterwarnings("ignore::mixtura.ConvergenceWarning")


def make_random_mixture(d, k, seed=0, separation=2.0, diagonal=False):
    """Return a mixture of `k` unequal components, with means about `separation` apart."""
    rng = np.random.default_rng(seed)
    factors = np.eye(d) + 0.5 * rng.normal(size=(k, d, d)) / np.sqrt(d)
    covariances = factors @ factors.mT + 0.2 * np.eye(d)
    if diagonal:
        covariances = np.einsum("kaa->ka", covariances)
    weights = rng.dirichlet(np.full(k, 10.0))
    means = rng.normal(size=(k, d)) * separation / np.sqrt(d)
    return Mixture(weights, means, covariances)


def make_clusters(n, d, k, seed=0, separation=2.0):
    """Return an (n, d) sample of `make_random_mixture`, and its (n,) component labels."""
    mixture = make_random_mixture(d, k, seed, separation)
    rng = np.random.default_rng(seed + 1)
    labels = rng.choice(k, n, p=mixture.weights)
    cholesky_factors = np.linalg.cholesky(mixture.covariances)[labels]
    residuals = np.einsum("nab,nb->na", cholesky_factors, rng.normal(size=(n, d)))
    return mixture.means[labels] + residuals, labels


def add_missing_values(X, fraction, seed=0):
    """Return a copy of `X` with about `fraction` of its values set to NaN, but no whole row."""
    is_missing = np.random.default_rng(seed).random(X.shape) < fraction
    is_empty_row = is_missing.all(1, keepdims=True)
    return np.where(is_missing & ~is_empty_row, np.nan, X)


def compute_log_joint(mixture, X):
    """Return ln(weight × density) of the observed values in each row of `X`, using SciPy.

    The result has one column for each component of `mixture`, and a last one for any noise. The
    noise density also applies outside `mixture.noise_box`.
    """
    X = np.asarray(X, np.float64)
    noise_box = mixture.noise_box
    weights = list(mixture.weights)
    if noise_box is not None:
        weights.append(mixture.noise_weight)
    log_joint = np.tile(np.log(weights), (len(X), 1))

    patterns, pattern_indices = np.unique(~np.isnan(X), axis=0, return_inverse=True)
    for i, is_observed in enumerate(patterns):
        if not is_observed.any():
            continue
        has_pattern = pattern_indices == i
        observed_values = X[has_pattern][:, is_observed]
        for j, covariance in enumerate(mixture.covariances):
            marginal = multivariate_normal(
                mixture.means[j, is_observed], covariance[is_observed][:, is_observed]
            )
            log_joint[has_pattern, j] += marginal.logpdf(observed_values)
        if noise_box is not None:
            lower_bounds, upper_bounds = noise_box
            log_joint[has_pattern, -1] -= np.log(upper_bounds - lower_bounds)[is_observed].sum()
    return log_joint


def compute_conditional_moments(mean, covariance, row):
    """Return the (d,) mean and (d, d) covariance of a Gaussian, given `row` where it is not NaN."""
    is_observed = ~np.isnan(row)
    cross_covariance = covariance[is_observed]
    coefficients = np.linalg.solve(cross_covariance[:, is_observed], cross_covariance).T
    conditional_mean = mean + coefficients @ (row - mean)[is_observed]
    return conditional_mean, covariance - coefficients @ cross_covariance


def estimate_from_labels(X, labels, covariance):
    """Return the maximum-likelihood weights, means and (k, d, d) covariances, given `labels`.

    `covariance` is one of `SKLEARN_COVARIANCES`.
    """
    d = X.shape[1]
    groups = [X[labels == label] for label in np.unique(labels)]
    weights = np.array([len(rows) for rows in groups]) / len(X)
    means = np.array([rows.mean(0) for rows in groups])
    full = np.array([np.atleast_2d(np.cov(rows.T, bias=True)) for rows in groups])
    covariances_by_type = {
        "full": full,
        "tied": np.broadcast_to(np.tensordot(weights, full, 1), full.shape),
        "diag": full * np.eye(d),
        "spherical": np.einsum("kaa->k", full)[:, None, None] / d * np.eye(d),
    }
    return weights, means, covariances_by_type[covariance]


def get_parameters(mixture):
    return mixture.weights, mixture.means, mixture.covariances


def get_kinds(notes):
    """Return the `DiagnosticKind` of each entry of `notes`, in order."""
    return [note.kind for note in notes]


def find_note(notes, kind):
    """Return the first entry of `notes` whose kind is `kind`. Fail if there is none."""
    assert kind in get_kinds(notes), f"No note of kind {kind!r} in {notes!r}"
    return next(note for note in notes if note.kind == kind)


def parse_indices(note, noun):
    """Return the sorted indices that `note` lists after `noun`, as in "components 3, 4"."""
    index_lists = re.findall(rf"\b{noun}s? (\d+(?:(?:, | and )\d+)*)", note, re.IGNORECASE)
    return sorted({int(index) for index in re.findall(r"\d+", " ".join(index_lists))})


def is_regularized(fit):
    """Return whether a note of `fit` reports regularization."""
    return not REGULARIZATION_KINDS.isdisjoint(get_kinds(fit.notes))


def assert_has_structure(covariances, name, tolerance=1e-7):
    """Assert that the (k, d, d) `covariances` satisfy the structure `name`, such as "VEI"."""

    def assert_constraint(description, actual, expected):
        actual, expected = np.broadcast_arrays(actual, expected)
        atol = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, atol=atol, err_msg=description)

    volume, shape, orientation = name
    identity = np.eye(covariances.shape[1])
    volumes = np.exp(np.log(np.linalg.eigvalsh(covariances)).mean(1))
    normalized = covariances / volumes[:, None, None]

    if volume == "E":
        assert_constraint("equal volumes", volumes / volumes[0], 1)

    if shape == "I":
        assert_constraint("spherical shapes", normalized, identity)
    elif shape == "E" and orientation == "V":
        eigenvalues = np.linalg.eigvalsh(normalized)
        assert_constraint("equal shapes", eigenvalues, eigenvalues[0])
    elif shape == "E":
        assert_constraint("equal shapes", normalized, normalized[0])

    if orientation == "I":
        assert_constraint("axis-aligned orientations", normalized, normalized * identity)
    elif orientation == "E":
        # Symmetric matrices share their eigenvectors if and only if they commute.
        products = normalized[:, None] @ normalized
        assert_constraint("equal orientations", products, normalized @ normalized[:, None])


def assert_all_close(actual, expected, tolerance):
    """Assert that two sequences of arrays agree pairwise, with `tolerance` as rtol and atol."""
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, rtol=tolerance, atol=tolerance)


def assert_fits_identical(actual, expected):
    """Assert that two fits have exactly equal parameters, log-likelihood and history."""
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 0)
    assert actual.log_likelihood == expected.log_likelihood
    assert actual.history.tolist() == expected.history.tolist()


def assert_nondecreasing(history, tolerance):
    """Assert that `history` has at least two entries, and never decreases by `tolerance`."""
    assert len(history) > 1, "A history of fewer than two entries cannot show monotonicity."
    np.testing.assert_array_less(-tolerance, np.diff(history))


def make_factor_clusters(n, d, k, q, seed=0, mean_scale=0.3, is_shared=False):
    """Return `n` rows and their labels, from `k` clusters with `q` factors over unit noise.

    If `is_shared`, all clusters have the same loadings.
    """
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % k
    loadings = rng.normal(size=(1 if is_shared else k, q, d))[0 * labels if is_shared else labels]
    X = np.einsum("nq,nqd->nd", rng.normal(size=(n, q)), loadings) + rng.normal(size=(n, d))
    return X + mean_scale * rng.normal(size=(k, d))[labels], labels


def make_latent_clusters(n, d, k, q, seed=0):
    """Return `n` rows and their labels, from `k` clusters within one subspace of `q` dimensions."""
    rng = np.random.default_rng(seed)
    labels = np.arange(n) % k
    latent = rng.normal(size=(n, q)) + 2 * rng.normal(size=(k, q))[labels]
    return latent @ rng.normal(size=(q, d)) + 0.5 * rng.normal(size=(n, d)), labels
