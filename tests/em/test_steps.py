"""EM iterations: agreement with scikit-learn, monotonicity and reproducibility."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture

import mixtura
from mixtura.data.dataset import InMemoryDataset
from mixtura.em import m_step
from tests.support import (
    ALL_COVARIANCES,
    ALL_METHODS,
    PLAIN_EM_OPTIONS,
    SKLEARN_COVARIANCES,
    assert_all_close,
    assert_fits_identical,
    assert_has_structure,
    compute_log_joint,
    estimate_from_labels,
    get_parameters,
    ignore_convergence_warning,
    is_regularized,
    make_clusters,
)

parametrize_covariance = pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
parametrize_method = pytest.mark.parametrize("method", ALL_METHODS)
ignore_sklearn_convergence_warning = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)


def make_initial_mixture(X, k):
    """Return a mixture of `k` components with equal weights and identity covariances."""
    return mixtura.Mixture(np.full(k, 1 / k), X[:k] / 4, np.ones((k, X.shape[1])))


def fit_sklearn(X, init, covariance, max_iter, ridge=0):
    """Return scikit-learn's model after `max_iter` iterations from a `make_initial_mixture`."""
    k, d = init.means.shape
    identity_precisions = {
        "full": np.tile(np.eye(d), (k, 1, 1)),
        "tied": np.eye(d),
        "diag": np.ones((k, d)),
        "spherical": np.ones(k),
    }
    model = GaussianMixture(
        k,
        covariance_type=covariance,
        max_iter=max_iter,
        tol=0,
        reg_covar=ridge,
        weights_init=init.weights,
        means_init=init.means,
        precisions_init=identity_precisions[covariance],
    )
    return model.fit(X)


def extract_sklearn_parameters(model):
    """Return the weights, means and (k, d, d) covariances of a scikit-learn `model`."""
    k, d = model.means_.shape
    covariances = model.covariances_
    if model.covariance_type == "tied":
        covariances = np.tile(covariances, (k, 1, 1))
    elif model.covariance_type in ("diag", "spherical"):
        covariances = covariances.reshape(k, 1, -1) * np.eye(d)
    return model.weights_, model.means_, covariances


@ignore_sklearn_convergence_warning
@parametrize_covariance
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-9), (np.float32, 1e-4)])
@pytest.mark.parametrize(
    ("n", "d", "k"), [(61, 1, 1), (1003, 1, 3), (257, 2, 1), (1031, 3, 4), (2999, 17, 5)]
)
def test_plain_em_matches_sklearn(n, d, k, dtype, tolerance, covariance):
    X = make_clusters(n, d, k)[0].astype(dtype)
    X_float64 = X.astype(np.float64)
    init = make_initial_mixture(X, k)

    fit = mixtura.fit(X, k, covariance=covariance, init=init, max_iter=10, **PLAIN_EM_OPTIONS)

    reference = fit_sklearn(X_float64, init, covariance, max_iter=10)
    expected_criteria = [reference.bic(X_float64), reference.aic(X_float64)]
    assert fit.n_iter == 10
    assert_all_close(get_parameters(fit.mixture), extract_sklearn_parameters(reference), tolerance)
    assert_all_close([fit.bic, fit.aic], expected_criteria, tolerance)


@ignore_sklearn_convergence_warning
@parametrize_covariance
def test_ridge_matches_sklearn_reg_covar(covariance):
    X, _ = make_clusters(300, 3, 2)
    init = make_initial_mixture(X, 2)
    options = PLAIN_EM_OPTIONS | {"ridge": 0.3}

    fit = mixtura.fit(X, 2, covariance=covariance, init=init, max_iter=5, **options)

    reference = fit_sklearn(X, init, covariance, max_iter=5, ridge=0.3)
    assert_all_close(get_parameters(fit.mixture), extract_sklearn_parameters(reference), 1e-9)


@parametrize_covariance
@parametrize_method
@pytest.mark.parametrize(("accelerate", "tolerance"), [(False, 1e-11), (True, 1e-9)])
def test_em_on_uneven_and_empty_blocks_matches_single_block(
    covariance, method, accelerate, tolerance, monkeypatch
):
    X, _ = make_clusters(1000, 3, 3)
    options = PLAIN_EM_OPTIONS | {
        "covariance": covariance,
        "method": method,
        "init": make_initial_mixture(X, 3),
        "accelerate": accelerate,
        "max_iter": 10,
    }
    expected = mixtura.fit(X, 3, **options)
    block_bounds = [(0, 0), (0, 1), (1, 300), (300, 300), (300, 1000), (0, 0)]
    blocks = [slice(start, stop) for start, stop in block_bounds]
    monkeypatch.setattr(InMemoryDataset, "split_into_blocks", lambda *_: blocks)

    actual = mixtura.fit(X, 3, threads=2, **options)

    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), tolerance)
    assert_all_close([actual.history], [expected.history], 1e-11)


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
@parametrize_method
@pytest.mark.parametrize("accelerate", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_em_is_monotonic_and_preserves_structure(covariance, method, accelerate, seed):
    X, _ = make_clusters(600, 3, 4, seed)
    options = {"covariance": covariance, "method": method, "accelerate": accelerate}
    fits = [mixtura.fit(X, 4, init="random", seed=seed, **options)]
    if method == "variational":
        # With an estimated prior, the final run may start at its optimum and make no progress.
        prior = mixtura.Prior(covariance=np.cov(X.T), mean_precision=1)
        fits.append(mixtura.fit(X, 4, init="random", seed=seed, prior=prior, **options))
    elif is_regularized(fits[0]):  # So may the run after an update of the shrinkage.
        fits.append(mixtura.fit(X, 4, init="random", seed=seed, shrinkage=0, **options))

    assert fits[-1].history[-1] > fits[-1].history[0]
    for fit in fits:
        assert (np.diff(fit.history) > -1e-9).all()
        assert_has_structure(fit.mixture.covariances, covariance)


@parametrize_covariance
def test_hard_em_converges_to_estimates_of_its_partition(covariance):
    X, _ = make_clusters(900, 3, 3, separation=4)

    fit = mixtura.fit(X, 3, covariance=covariance, method="hard", init="random")

    log_joint = compute_log_joint(fit.mixture, X)
    expected = estimate_from_labels(X, log_joint.argmax(1), covariance)
    assert fit.converged
    assert_all_close(get_parameters(fit.mixture), expected, 1e-11)
    assert fit.history[-1] == pytest.approx(log_joint.max(1).sum(), rel=1e-12)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("n", [3000, 200_000])
def test_hard_em_stops_when_assignments_are_unchanged(n, is_rounded, dtype):
    labels = np.arange(n) % 3
    X = np.random.default_rng(0).normal(size=(n, 5)) + 20 * labels[:, None]
    if is_rounded:
        X = np.round(X)

    fit = mixtura.fit(X.astype(dtype), 3, method="hard", init=labels)

    assert fit.converged
    assert fit.n_iter == 1


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_hard_em_reaches_fixed_point_on_large_overlapping_data(dtype):
    X = make_clusters(100_000, 2, 3, separation=5)[0].astype(dtype)

    fit = mixtura.fit(X, 3, method="hard", starts=1)

    expected = estimate_from_labels(X.astype(np.float64), fit.mixture.predict(X), "full")
    assert fit.converged
    assert_all_close(get_parameters(fit.mixture), expected, 1e-6)


@ignore_convergence_warning
@parametrize_method
@pytest.mark.parametrize("covariance", ["full", "diag"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_fit_is_independent_of_thread_count(covariance, method, dtype):
    X = make_clusters(150_001, 6, 8)[0].astype(dtype)
    options = {"covariance": covariance, "method": method, "starts": 1, "max_iter": 4}

    serial_fit = mixtura.fit(X, 8, threads=1, **options)

    for thread_count in 2, 5:
        assert_fits_identical(mixtura.fit(X, 8, threads=thread_count, **options), serial_fit)
    mixture = serial_fit.mixture
    np.testing.assert_array_equal(mixture.logpdf(X, threads=2), mixture.logpdf(X, threads=1))


@pytest.mark.parametrize("accelerate", [False, True])
def test_parallel_factorization_equals_serial(accelerate, monkeypatch):
    X, _ = make_clusters(20_000, 12, 8, separation=0.3)
    options = {"init": "random", "starts": 1, "max_iter": 25, "tol": 0, "accelerate": accelerate}
    expected = mixtura.fit(X, 8, **options)
    monkeypatch.setattr(m_step, "PARALLEL_FACTORIZATION_FLOPS", 0)

    assert_fits_identical(mixtura.fit(X, 8, threads=3, **options), expected)


@pytest.mark.parametrize("has_collinear_column", [False, True])
def test_fit_is_independent_of_memory_order(has_collinear_column):
    X, _ = make_clusters(1000, 6, 3)
    if has_collinear_column:
        X = np.c_[X, X[:, 0] + X[:, 1]]

    assert_fits_identical(mixtura.fit(np.asfortranarray(X), 3), mixtura.fit(X, 3))
