"""Fits of factor models, and of full covariances on wide data."""

import tracemalloc

import dask.array as da
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn import datasets
from sklearn.decomposition import FactorAnalysis
from sklearn.metrics import adjusted_rand_score
from threadpoolctl import threadpool_info

import mixtura
from tests.support import make_factor_clusters, make_latent_clusters

K = 3
X, LABELS = make_factor_clusters(600, 120, K, 3)


def compute_ari(fit, data, labels=LABELS):
    return adjusted_rand_score(labels, np.asarray(fit.mixture.predict(data)))


def assert_nondecreasing(history):
    assert np.diff(history).min(initial=0) >= -1e-10 * np.abs(history).max()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["iris", "wine", "diabetes"])
@pytest.mark.parametrize("n_factors", [1, 2])
def test_single_component_reaches_likelihood_of_factor_analysis(name, n_factors):
    data = getattr(datasets, f"load_{name}")().data
    fit = mixtura.fit(data, 1, covariance="factor", n_factors=n_factors)
    expected = FactorAnalysis(n_factors, svd_method="lapack").fit(data).score(data) * len(data)
    assert fit.log_likelihood >= expected - 1e-6
    assert_nondecreasing(fit.history)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("d", "q", "mean_scale", "is_shared"),
    [(200, 6, 0.0, False), (200, 2, 0.3, False), (200, 3, 0.5, True), (16, 2, 3.0, False)],
)
def test_planted_clusters_and_rank_are_recovered(seed, d, q, mean_scale, is_shared):
    data, labels = make_factor_clusters(1200, d, 4, q, seed, mean_scale, is_shared)
    fit = mixtura.fit(data, 4, covariance="factor", seed=seed)
    assert fit.n_factors == q
    assert fit.mixture.loadings.shape == (4, d, q)
    assert compute_ari(fit, data, labels) > 0.97


def test_factor_fit_without_regularization_is_stationary_point_of_likelihood():
    data, _ = make_factor_clusters(900, 8, K, 2, mean_scale=1.0)
    fit = mixtura.fit(data, K, covariance="factor", n_factors=2, ridge=0)
    mixture = fit.mixture
    assert_nondecreasing(fit.history)
    log_joint = np.log(mixture.weights) + np.transpose(
        [
            multivariate_normal(*moments).logpdf(data)
            for moments in zip(mixture.means, mixture.covariances, strict=True)
        ]
    )
    log_densities = logsumexp(log_joint, axis=1, keepdims=True)
    assert fit.log_likelihood == pytest.approx(log_densities.sum(), rel=1e-12)
    assert fit.n_parameters == K - 1 + K * (8 + 8 + 8 * 2 - 1)
    for j, weights in enumerate(np.exp(log_joint - log_densities).T):
        sample_covariance = np.cov(data.T, aweights=weights, ddof=0)
        precision = np.linalg.inv(mixture.covariances[j])
        gradient = precision @ sample_covariance @ precision - precision
        np.testing.assert_allclose(gradient @ mixture.loadings[j], 0, atol=1e-3)
        np.testing.assert_allclose(
            gradient.diagonal() * mixture.specific_variances[j], 0, atol=1e-3
        )


def test_factor_fit_with_ample_rows_is_maximum_likelihood():
    data, _ = make_factor_clusters(1500, 8, K, 2, mean_scale=2.0)
    fits = [
        mixtura.fit(data, K, covariance="factor", n_factors=2, ridge=ridge) for ridge in (None, 0)
    ]
    assert fits[0].log_likelihood == pytest.approx(fits[1].log_likelihood, abs=1e-3)


def test_pooled_specific_variances_predict_better_than_maximum_likelihood():
    data, _ = make_factor_clusters(1090, 120, K, 3)
    default, unshrunk, shared = (
        mixtura.fit(data[:90], K, covariance="factor", n_factors=3, shrinkage=shrinkage)
        for shrinkage in (None, 0, 1)
    )
    scores = [fit.mixture.logpdf(data[90:]).mean() for fit in (default, unshrunk)]
    assert scores[0] > scores[1] + 3
    assert default.n_parameters < unshrunk.n_parameters
    variances = shared.mixture.specific_variances
    np.testing.assert_allclose(variances / variances[0], 1, rtol=1e-4)


@pytest.mark.parametrize("covariance", ["factor", "full"])
@pytest.mark.parametrize(
    "option", ["missing", "labels", "hard", "float32", "sampling weights", "dask", "file", "log"]
)
def test_wide_fit_recovers_clusters_with_each_option(covariance, option, tmp_path):
    rng = np.random.default_rng(1)
    np.save(tmp_path / "rows.npy", X)
    known_labels = np.where(np.arange(len(X)) % 40 == 0, LABELS, -1)
    data, arguments = {
        "missing": (np.where(rng.random(X.shape) < 0.1, np.nan, X), {}),
        "labels": (X, {"labels": known_labels}),
        "hard": (X, {"method": "hard"}),
        "float32": ((X + 1000).astype(np.float32), {}),
        "sampling weights": (X, {"weights": rng.uniform(0.5, 2, len(X))}),
        "dask": (da.from_array(X, (250, -1)), {}),
        "file": (tmp_path / "rows.npy", {}),
        "log": (np.exp(X / 4), {"transform": "log"}),
    }[option]
    fit = mixtura.fit(data, K, covariance=covariance, **arguments)
    assert compute_ari(fit, data) > 0.97
    assert fit.n_factors == (3 if covariance == "factor" else None)
    if option == "labels":
        assert (fit.mixture.predict(X) == LABELS).mean() > 0.98
    if option != "sampling weights":
        log_densities = np.asarray(fit.mixture.logpdf(data), np.float64)
        assert fit.log_likelihood == pytest.approx(log_densities.sum(), rel=1e-6)


@pytest.mark.parametrize("covariance", ["factor", "full"])
def test_wide_fit_assigns_uniform_rows_to_noise(covariance):
    outliers = np.random.default_rng(1).uniform(X.min(0), X.max(0), (60, X.shape[1]))
    data = np.r_[X, outliers]
    fit = mixtura.fit(data, K, covariance=covariance, noise=True)
    assert (fit.mixture.predict(outliers) == -1).all()
    assert compute_ari(fit, X) > 0.97


@pytest.mark.parametrize("covariance", ["factor", "full"])
@pytest.mark.parametrize("d", [120, 700])
def test_wide_t_fit_estimates_degrees_of_freedom(covariance, d):
    scales = np.random.default_rng(1).chisquare(5, (len(X), 1)) / 5
    gaussian_rows, _ = make_factor_clusters(len(X), d, 1, 3, mean_scale=0.0)
    fit = mixtura.fit(gaussian_rows / np.sqrt(scales), 1, covariance=covariance, family="t")
    assert fit.mixture.degrees_of_freedom == pytest.approx(5, rel=0.3)
    gaussian_fit = mixtura.fit(gaussian_rows, 1, covariance=covariance, family="t")
    assert gaussian_fit.mixture.degrees_of_freedom.min() > 50


@pytest.mark.parametrize("covariance", ["factor", "full"])
def test_wide_fit_with_weight_two_equals_duplicated_row(covariance):
    data, labels = X[:150], LABELS[:150]
    counts = 1 + np.arange(150) % 2
    options = {"covariance": covariance, "weight_type": "frequency"}
    weighted = mixtura.fit(data, K, init=labels, weights=counts, **options)
    repeated = mixtura.fit(
        data.repeat(counts, 0), K, init=labels.repeat(counts), covariance=covariance
    )
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood, rel=1e-6)


@pytest.mark.parametrize("covariance", ["factor", "full"])
def test_wide_fit_is_independent_of_threads_and_column_units(covariance):
    data, _ = make_factor_clusters(1400, 500, 4, 3)
    blas_threads = [library["num_threads"] for library in threadpool_info()]
    first, second = (mixtura.fit(data, 4, covariance=covariance, threads=count) for count in (1, 3))
    np.testing.assert_array_equal(first.mixture.variances, second.mixture.variances)
    assert [library["num_threads"] for library in threadpool_info()] == blas_threads
    units = np.geomspace(1e-3, 1e3, 500)  # Their product is 1.
    scaled = mixtura.fit(data * units + 5 * units, 4, covariance=covariance)
    assert scaled.log_likelihood == pytest.approx(first.log_likelihood, rel=1e-5)


@pytest.mark.parametrize("shrinkage", [0.2, 0.9])
def test_fit_in_row_span_equals_shrunk_sample_covariances(shrinkage):
    data, labels = make_factor_clusters(90, 120, K, 3, mean_scale=3.0)
    fit = mixtura.fit(data, K, init=labels, shrinkage=shrinkage)
    covariances = np.array([np.cov(data[labels == j].T, ddof=0) for j in range(K)])
    target = np.diag(np.bincount(labels) / 90 @ covariances.diagonal(0, 1, 2))
    expected = (1 - shrinkage) * covariances + shrinkage * target
    np.testing.assert_allclose(fit.mixture.covariances, expected, atol=1e-5)
    assert fit.mixture.loadings is None
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(data).sum(), rel=1e-10)


def test_factor_fit_allocates_no_matrix_of_all_column_pairs():
    d = 6000
    data, labels = make_factor_clusters(80, d, 2, 2)
    mixtura.fit(data[:, :120], 2, covariance="factor")  # It loads the kernels.
    tracemalloc.start()
    fit = mixtura.fit(data, 2, covariance="factor")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2 * d * d
    assert compute_ari(fit, data, labels) == 1


def test_factor_fit_restores_constant_column():
    fit = mixtura.fit(np.c_[X, np.full(len(X), 7.0)], K, covariance="factor")
    expected = mixtura.fit(X, K, covariance="factor").mixture
    np.testing.assert_allclose(fit.mixture.means[:, :-1], expected.means)
    assert (fit.mixture.means[:, -1] == 7).all()
    assert not fit.mixture.loadings[:, -1].any()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"covariance": "full", "n_factors": 2}, "n_factors requires covariance='factor'"),
        ({"n_factors": 121}, "exceeds the number of columns, 120"),
        ({"n_factors": 0}, "n_factors"),
        ({"shrinkage": 1.5}, "from 0 to 1"),
        ({"method": "variational"}, "no conjugate prior"),
        ({"method": "sgd"}, "cannot be combined with method='sgd'"),
        ({"fixed": {"weights": [0.5, np.nan, np.nan]}}, "cannot be combined with fixed"),
        ({"censoring": (-1, None)}, "censored values"),
        ({"measurement_errors": np.ones(X.shape)}, "measurement_errors"),
    ],
)
def test_invalid_factor_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        mixtura.fit(X, K, **{"covariance": "factor"} | arguments)


@pytest.mark.parametrize("covariance", ["factor", "full", "tied"])
@pytest.mark.parametrize("seed", [1, 2, 4, 7])
def test_wide_fit_finds_clusters_within_shared_subspace(covariance, seed):
    data, labels = make_latent_clusters(600, 100, 4, 10, seed)
    assert compute_ari(mixtura.fit(data, 4, covariance=covariance), data, labels) > 0.85


def test_ordinary_em_continues_from_search_in_row_span():
    data, labels = make_factor_clusters(150, 110, K, 0, mean_scale=1.0)
    estimator = mixtura.GaussianMixture(K, weights_init=[0.3, 0.3, 0.4], random_state=0).fit(data)
    assert adjusted_rand_score(labels, estimator.predict(data)) == 1


@pytest.mark.parametrize(("k", "covariance"), [(1, "full"), (2, "tied")])
@pytest.mark.parametrize("ridge", [1e-6, 1e-3])
def test_tail_probability_is_calibrated_if_only_ridge_spans_columns(k, covariance, ridge):
    data = np.random.default_rng(0).normal(size=(1060, 120))
    mixture = mixtura.fit(data[:60], k, covariance=covariance, ridge=ridge).mixture
    probabilities = mixture.tail_probability(data[60:])
    assert np.mean(probabilities < 0.01) < 0.05
    assert 0.25 < np.median(probabilities) < 0.75


@pytest.mark.parametrize(
    ("n", "d", "k", "arguments"),
    [
        (1, 10, 1, {"n_factors": 2}),
        (2, 120, 2, {"noise": True}),
        (8, 2, 3, {}),
        (12, 40, 1, {"n_factors": 8, "family": "t"}),
    ],
)
def test_factor_fit_of_few_rows_with_outlier_is_finite(n, d, k, arguments):
    data = np.random.default_rng(1).normal(size=(n, d))
    data[0] *= 1e4
    fit = mixtura.fit(data, k, covariance="factor", **arguments)
    assert np.isfinite(fit.mixture.logpdf(data)).all()


def test_rank_grows_although_smooth_spectra_converge_slowly():
    rng = np.random.default_rng(2)
    grid = np.linspace(0, 1, 200)
    peaks = np.exp(-np.square(grid[::8, None] - grid) / 0.01)
    labels = np.arange(900) % K
    heights = rng.normal(size=(900, 25)) + 2 * rng.normal(size=(K, 25))[labels]
    data = heights @ peaks + 0.1 * rng.normal(size=(900, 200))
    assert compute_ari(mixtura.fit(data, K, covariance="factor"), data, labels) > 0.97
