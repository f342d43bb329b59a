"""Variational Bayes. tests/estimators tests its agreement with scikit-learn."""

import pickle

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp, multigammaln
from sklearn.datasets import make_blobs
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import BayesianGaussianMixture

import mixtura
from mixtura import Prior
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    ALL_COVARIANCES,
    SKLEARN_COVARIANCES,
    add_missing_values,
    assert_all_close,
    assert_nondecreasing,
    find_note,
    get_kinds,
    get_parameters,
    ignore_convergence_warning,
    make_clusters,
)

X, LABELS = make_clusters(900, 2, 3, seed=3, separation=9)

parametrize_weight_prior = pytest.mark.parametrize("weight_prior", ["process", "dirichlet"])


def fit_variational(data, k, **options):
    return mixtura.fit(data, k, method="variational", **options)


def make_spherical_clusters(cluster_size, d, centers, stds):
    """Return rows and labels of clusters with `stds`, whose means are `centers` in column 0."""
    labels = np.arange(len(centers)).repeat(cluster_size)
    rows = np.random.default_rng(0).normal(size=(len(labels), d))
    rows *= np.array(stds, float)[labels, None]
    rows[:, 0] += np.array(centers)[labels]
    return rows, labels


def assert_stds_match_em(mixture, rows, labels, covariance="full"):
    """Assert that `mixture` recovers `labels`, with standard deviations within 15% of EM's."""
    expected = mixtura.fit(rows, labels.max() + 1, init=labels, covariance=covariance).mixture
    predicted = mixture.predict(rows)
    assert adjusted_rand_score(labels, predicted) > 0.95
    order = [np.bincount(predicted[labels == label]).argmax() for label in np.unique(labels)]
    np.testing.assert_allclose(
        np.sqrt(mixture.variances[order]), np.sqrt(expected.variances), rtol=0.15
    )


def test_lower_bound_equals_evidence_for_one_component():
    rows = X[:40]
    n, d = rows.shape
    prior_mean = np.array([1.0, -2])
    prior_scatter = np.eye(2) + 0.3
    beta = 0.4
    nu = 3.5
    prior = Prior(
        weights="dirichlet",
        mean=prior_mean,
        mean_precision=beta,
        covariance=prior_scatter,
        degrees_of_freedom=nu,
    )

    fit = fit_variational(rows, 1, prior=prior)

    delta = rows.mean(0) - prior_mean
    mean_scatter = beta * n / (beta + n) * np.outer(delta, delta)
    posterior_scatter = prior_scatter + n * np.cov(rows.T, bias=True) + mean_scatter
    log_evidence = (
        multigammaln((nu + n) / 2, d)
        - multigammaln(nu / 2, d)
        + nu / 2 * np.log(np.linalg.det(prior_scatter))
        - (nu + n) / 2 * np.log(np.linalg.det(posterior_scatter))
        + d / 2 * np.log(beta / (beta + n))
        - n * d / 2 * np.log(np.pi)
    )
    assert fit.history[-1] == pytest.approx(log_evidence, rel=1e-12)
    assert_all_close([fit.mixture.covariances[0]], [posterior_scatter / (nu + n)], 1e-12)


def test_lower_bound_with_missing_values_is_just_below_monte_carlo_evidence():
    rows = add_missing_values(X[LABELS == 0][:12], 0.3)
    prior = Prior(
        weights="dirichlet",
        mean=np.nanmean(rows, 0),
        mean_precision=10,
        covariance=20,
        degrees_of_freedom=20,
    )

    fit = fit_variational(rows, 1, prior=prior)

    rng = np.random.default_rng(0)
    draw_count = 200_000
    covariance_prior = stats.invwishart(prior.degrees_of_freedom, prior.covariance * np.eye(2))
    covariances = covariance_prior.rvs(draw_count, random_state=rng)
    mean_factors = np.linalg.cholesky(covariances / prior.mean_precision)
    means = prior.mean + np.einsum("iab,ib->ia", mean_factors, rng.normal(size=(draw_count, 2)))
    log_likelihoods = np.zeros(draw_count)
    for row in rows:
        is_observed = ~np.isnan(row)
        marginal_covariances = covariances[:, is_observed][:, :, is_observed]
        residuals = (row - means)[:, is_observed]
        solutions = np.linalg.solve(marginal_covariances, residuals[..., None])[..., 0]
        squared_distances = (residuals * solutions).sum(1)
        log_dets = np.linalg.slogdet(2 * np.pi * marginal_covariances).logabsdet
        log_likelihoods -= (squared_distances + log_dets) / 2
    log_evidence = logsumexp(log_likelihoods) - np.log(draw_count)
    assert log_evidence - 1 < fit.history[-1] < log_evidence


@ignore_convergence_warning
@parametrize_weight_prior
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
@pytest.mark.parametrize("accelerate", [True, False])
def test_lower_bound_is_monotonic(covariance, weight_prior, accelerate):
    rows = add_missing_values(make_clusters(200, 3, 3)[0], 0.1)
    rng = np.random.default_rng(0)

    fit = fit_variational(
        rows,
        6,
        init=rng.integers(6, size=200),
        weights=rng.uniform(0.5, 3, 200),
        max_iter=80,
        covariance=covariance,
        prior=Prior(weights=weight_prior),
        accelerate=accelerate,
    )

    assert fit.history[-1] > fit.history[0] + 1
    assert_nondecreasing(fit.history, 1e-9)


@parametrize_weight_prior
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("n", [900, 30_000])
def test_excess_components_are_pruned(n, missing_fraction, weight_prior):
    rows, labels = make_clusters(n, 4, 3, seed=3, separation=9)
    incomplete = add_missing_values(rows, missing_fraction)

    fit = fit_variational(incomplete, 10, prior=Prior(weights=weight_prior))

    assert fit.k == 10
    assert fit.posterior.k == 3
    assert fit.n_parameters == 44
    assert fit.posterior.rows.sum() == pytest.approx(n)
    assert fit.mixture.weights[3:].sum() < 3 / n
    assert (np.diff(fit.mixture.weights) < 1e-12).all()
    assert adjusted_rand_score(labels, fit.mixture.predict(rows)) > 0.99
    assert "3" in find_note(fit.notes, DiagnosticKind.UNUSED_COMPONENTS)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_lower_bound_reaches_sklearn_lower_bound(covariance):
    reference = BayesianGaussianMixture(n_components=8, covariance_type=covariance, random_state=0)
    reference.fit(X)
    prior = Prior(mean_precision=1, covariance=reference.covariance_prior_)

    fit = fit_variational(X, 8, covariance=covariance, prior=prior)

    assert fit.history[-1] - fit.posterior.constant > np.sum(reference.lower_bound_) - 0.01


@pytest.mark.parametrize("k", [4, 10])
def test_default_prior_neither_merges_nor_inflates_small_distant_clusters(k):
    rows, labels = make_blobs(150, 10, centers=4, random_state=0)

    fit = fit_variational(rows, k)

    assert adjusted_rand_score(labels, fit.mixture.predict(rows)) == 1
    assert fit.mixture.variances[:4].mean() == pytest.approx(1, abs=0.15)
    assert DiagnosticKind.DOMINANT_PRIOR not in get_kinds(fit.notes)


def test_prior_that_dominates_variances_is_reported():
    rows, labels = make_blobs(150, 10, centers=4, random_state=0)
    prior = Prior(covariance=np.cov(rows.T), mean_precision=1)

    fit = fit_variational(rows, 4, init=labels, prior=prior)

    assert DiagnosticKind.DOMINANT_PRIOR in get_kinds(fit.notes)


@pytest.mark.parametrize("covariance", [*SKLEARN_COVARIANCES, "VEV", "EVI"])
@pytest.mark.parametrize(
    ("cluster_size", "d", "centers", "stds"),
    [
        (20, 2, [0, 50], [1, 1]),
        (60, 1, [0, 8, 1e6], [1, 1, 1]),
        (100, 8, [0, 1000], [1, 1]),
        (4000, 4, [0, 1e5], [1, 1]),
    ],
)
def test_default_prior_matches_em_stds(cluster_size, d, centers, stds, covariance):
    rows, labels = make_spherical_clusters(cluster_size, d, centers, stds)

    fit = fit_variational(rows, 6, covariance=covariance)

    assert fit.posterior.k == len(centers)
    assert_stds_match_em(fit.mixture, rows, labels, covariance)
    assert (np.diff(fit.history) > -1e-6).all()

    # That history may have one entry, so also iterate under the same prior from random labels.
    init = np.random.default_rng(0).permutation(len(rows)) % 6
    options = {"covariance": covariance, "prior": fit.posterior.prior, "tol": 0, "max_iter": 10}
    assert_nondecreasing(fit_variational(rows, 6, init=init, **options).history, 1e-6)


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
@pytest.mark.parametrize(
    ("centers", "stds"),
    [([0, 90, 180], [1e-5, 10, 10]), ([0, 0], [0.01, 10]), ([0, 0.2, 80], [0.01, 0.01, 10])],
)
def test_default_prior_matches_em_stds_for_unequal_variances(centers, stds, covariance):
    rows, labels = make_spherical_clusters(80, 3, centers, stds)

    fit = fit_variational(rows, 8, covariance=covariance)

    assert fit.posterior.k == len(centers)
    assert_stds_match_em(fit.mixture, rows, labels, covariance)


@pytest.mark.parametrize("initialization", ["kmeans", "init", "labels", "mixture"])
def test_default_prior_matches_em_stds_for_any_initialization(initialization):
    rows, labels = make_spherical_clusters(50, 2, [0, 1000], [0.1, 3])
    diffuse_mixture = mixtura.Mixture([0.5, 0.5], [[300, 0], [700, 0]], np.full((2, 2), 1e5))
    options_by_initialization = {
        "kmeans": {"init": "kmeans"},
        "init": {"init": labels},
        "labels": {"labels": labels},
        "mixture": {"init": diffuse_mixture},
    }

    fit = fit_variational(rows, 2, **options_by_initialization[initialization])

    assert_stds_match_em(fit.mixture, rows, labels)


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("shape", [(100, 1), (200, 2), (300, 8)])
def test_single_gaussian_has_one_active_component(shape, covariance):
    rows = np.random.default_rng(1).normal(size=shape)

    assert fit_variational(rows, 8, covariance=covariance).posterior.k == 1


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("mean", [1.0, 2]),
        ("mean_precision", 0.5),
        ("covariance", np.eye(2)),
        ("degrees_of_freedom", 7),
    ],
)
def test_explicit_hyperparameter_is_used_unchanged(name, value):
    fit = fit_variational(X, 5, prior=Prior(**{name: value}))

    np.testing.assert_array_equal(getattr(fit.posterior.prior, name), value)
    # The reported prior must reproduce the fit.
    refit = fit_variational(X, 5, prior=fit.posterior.prior, init=fit.mixture)
    assert refit.history[-1] == pytest.approx(fit.history[-1], abs=1e-4)


@pytest.mark.parametrize("constant_column_count", [0, 1])
def test_bootstrap_uses_estimated_prior(constant_column_count):
    rows, _ = make_spherical_clusters(100, 2, [0, 1000], [0.1, 3])
    rows = np.c_[rows, np.ones((len(rows), constant_column_count))]
    fit = pickle.loads(pickle.dumps(fit_variational(rows, 2)))

    lower, upper = fit.bootstrap(rows, 60).intervals().variances[:, :, :2]

    variances = fit.mixture.variances[:, :2]
    assert ((lower < variances) & (variances < upper)).all()
    assert (upper < 2.5 * lower).all()


def test_bootstrap_uses_explicit_prior_after_pickling():
    strong_prior = Prior(mean=[0, 0], mean_precision=900.0, weights="dirichlet", concentration=1e4)
    fit = pickle.loads(pickle.dumps(fit_variational(X, 3, prior=strong_prior, init=LABELS)))

    bootstrap = fit.bootstrap(X, 50)

    lower, upper = bootstrap.intervals().means
    assert ((lower < fit.mixture.means) & (fit.mixture.means < upper)).all()
    assert bootstrap.errors.weights.max() < 1e-3


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_estimator_retains_estimated_prior_across_warm_starts(covariance):
    rows, labels = make_spherical_clusters(100, 2, [0, 1000], [1, 1])
    model = mixtura.BayesianGaussianMixture(
        4, covariance_type=covariance, warm_start=True, random_state=0
    )

    def get_hyperparameters():
        return model.covariance_prior_, model.mean_precision_prior_, model.mean_prior_

    model.fit(rows)
    expected = get_hyperparameters()

    assert np.max(model.covariance_prior_) == pytest.approx(2, rel=0.3)
    for update_model in model.fit, model.fit, model.partial_fit:
        update_model(rows[20:])
        assert_all_close(get_hyperparameters(), expected, 1e-12)
        assert_stds_match_em(model.mixture_, rows, labels, covariance)


def test_full_data_activates_more_components_than_subsample():
    rows = np.random.default_rng(0).standard_t(8, size=(40_000, 5))

    assert fit_variational(rows, 6).posterior.k > fit_variational(rows[:4000], 6).posterior.k


def test_variational_fit_is_equivariant_to_scale_and_offset():
    scales = np.array([1e-8, 1e9])

    transformed = fit_variational((X + 1000) * scales, 5).mixture

    expected = fit_variational(X, 5).mixture
    assert_all_close([transformed.means / scales - 1000], [expected.means], 1e-4)


def test_variational_fit_ignores_constant_column():
    fit = fit_variational(np.c_[X, np.full(len(X), 7.0)], 5)

    expected = fit_variational(X, 5).mixture
    assert_all_close(get_parameters(fit.mixture.marginal([0, 1])), get_parameters(expected), 1e-4)


def test_variational_fit_assigns_outliers_to_noise():
    rows = np.r_[X, np.random.default_rng(0).uniform(-40, 40, (100, 2))]

    fit = fit_variational(rows, 8, noise=True)

    assert fit.posterior.k == 3
    assert fit.mixture.noise_weight == pytest.approx(0.1, abs=0.015)


def test_variational_fit_can_assign_all_rows_to_noise():
    rows = np.random.default_rng(0).random((40, 300))

    fit = fit_variational(rows, 3, noise=True, covariance="diag")

    assert fit.posterior.k == 0
    assert fit.mixture.noise_weight > 0.9


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"prior": Prior(weights="uniform")}, "weights.*'uniform'"),
        ({"prior": Prior(concentration=0)}, "concentration.*0"),
        ({"prior": Prior(mean=[1, 2, 3])}, r"mean.*shape \(2,\)"),
        ({"prior": Prior(mean_precision=-1)}, "mean_precision"),
        ({"prior": Prior(covariance=[[1, 2], [2, 1]])}, "positive definite"),
        ({"prior": Prior(degrees_of_freedom=1)}, "degrees_of_freedom.* 1"),
        ({"prior": {"mean": 0}}, "mixtura.Prior"),
        ({"fixed": {"covariances": 1}}, "'variational'.*fixed"),
        ({"prior": Prior(), "method": "soft"}, "'soft'.*prior"),
    ],
)
def test_variational_fit_rejects_invalid_option(options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(X, 2, **{"method": "variational"} | options)


def test_select_rejects_variational_method():
    with pytest.raises(ValueError, match=r"variational.*number of components"):
        mixtura.select(X, method="variational")
