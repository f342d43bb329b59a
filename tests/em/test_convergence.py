"""The stopping criteria and the acceleration of EM."""

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.stats import norm

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import PLAIN_EM_OPTIONS, SKLEARN_COVARIANCES, get_kinds, make_clusters

X, LABELS = make_clusters(2000, 2, 3, separation=4)


@pytest.mark.parametrize("ridge", [0, 0.1])
def test_default_tolerance_reaches_optimum(ridge):
    fit = mixtura.fit(X, 3, init=LABELS, ridge=ridge)

    continued_fit = mixtura.fit(X, 3, init=fit.mixture, max_iter=2000, tol=0, ridge=ridge)
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(continued_fit.log_likelihood, abs=1e-3)


def test_float32_fit_reaches_float64_optimum():
    X_float32 = make_clusters(200_000, 2, 3, separation=4)[0].astype(np.float32)
    X_float64 = X_float32.astype(np.float64)

    mixture = mixtura.fit(X_float32, 3, starts=1).mixture

    optimum = mixtura.fit(X_float64, 3, init=mixture)
    assert optimum.log_likelihood - mixture.logpdf(X_float64).sum() < 0.2


def test_em_stops_at_first_gain_per_row_below_tol():
    fit = mixtura.fit(X, 3, init="random", starts=1, tol=1e-4, accelerate=False)

    gains_per_row = np.diff(fit.history) / len(X)
    assert fit.converged
    assert gains_per_row[-1] < 1e-4 <= gains_per_row[:-1].min()


def test_zero_tol_runs_max_iter_iterations():
    assert mixtura.fit(X, 1, max_iter=30_000, **PLAIN_EM_OPTIONS).n_iter == 30_000


def test_reaching_max_iter_emits_warning_and_note():
    with pytest.warns(mixtura.ConvergenceWarning, match="max_iter") as warning_records:
        fit = mixtura.fit(X, 3, init="random", max_iter=2)

    assert not fit.converged
    assert fit.n_iter == 2
    assert get_kinds(fit.notes) == [DiagnosticKind.NOT_CONVERGED]
    assert fit.notes == (str(warning_records[0].message),)
    assert warning_records[0].filename == __file__


@pytest.mark.parametrize("seed", range(5))
def test_fit_reaches_scipy_optimum_on_overlapping_gaussians(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=20_000) + np.where(rng.random(20_000) < 0.3, 2, 0)

    def compute_negative_log_likelihood(parameters):
        weight, mean_0, mean_1, std_0, std_1 = parameters
        densities = weight * norm.pdf(x, mean_0, std_0) + (1 - weight) * norm.pdf(x, mean_1, std_1)
        return -np.log(densities).sum()

    bounds = [(0.1, 0.9), (-1, 1), (1, 3), (0.5, 2), (0.5, 2)]
    optimum = minimize(compute_negative_log_likelihood, [0.7, 0, 2, 1, 1], bounds=bounds, tol=1e-14)
    assert mixtura.fit(x, 2, seed=seed).log_likelihood > -optimum.fun - 0.005


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_acceleration_needs_five_times_fewer_iterations(covariance):
    rows, labels = make_clusters(5000, 2, 3, separation=1.5)

    def compute_log_likelihood(**options):
        fit = mixtura.fit(rows, 3, covariance=covariance, init=labels, tol=0, **options)
        return fit.log_likelihood

    actual = compute_log_likelihood(max_iter=100)
    assert actual > compute_log_likelihood(max_iter=100, accelerate=False)
    assert actual > compute_log_likelihood(max_iter=500, accelerate=False) - 0.01


@pytest.mark.parametrize(("accelerate", "iteration_limit"), [(False, 600), (True, 400)])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("n", "d", "k"), [(5000, 1, 4), (20_000, 2, 5), (3000, 6, 3)])
def test_em_converges_on_flat_likelihood(n, d, k, dtype, accelerate, iteration_limit):
    """`iteration_limit` is well below the default `max_iter` of 1,000."""
    rows = np.random.default_rng(0).normal(size=(n, d)).astype(dtype)

    fit = mixtura.fit(rows, k, init="kmeans", starts=1, accelerate=accelerate)

    assert fit.converged
    assert fit.n_iter < iteration_limit


@pytest.mark.parametrize(("d", "covariance"), [(1, "full"), (2, "full"), (2, "diag"), (4, "full")])
def test_fit_on_large_overlapping_data_is_within_sampling_noise_of_optimum(d, covariance):
    rows, labels = make_clusters(200_000, d, 4, separation=2)

    fit = mixtura.fit(rows, 4, covariance=covariance)

    optimum = mixtura.fit(rows, 4, covariance=covariance, init=labels, tol=0, max_iter=150)
    assert fit.log_likelihood > optimum.log_likelihood - 3
