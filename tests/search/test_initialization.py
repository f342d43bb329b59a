"""The `init`, `starts` and `seed` arguments."""

import numpy as np
import pandas as pd
import pytest
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import mixtura
from tests.support import (
    LIKELIHOOD_METHODS,
    SKLEARN_COVARIANCES,
    assert_all_close,
    assert_fits_identical,
    estimate_from_labels,
    get_parameters,
    ignore_convergence_warning,
    make_clusters,
    make_random_mixture,
)

X, LABELS = make_clusters(500, 3, 4, separation=20)


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize("init", ["search", "kmeans"])
def test_fit_recovers_separated_clusters_in_descending_weight_order(covariance, method, init):
    fit = mixtura.fit(X, 4, covariance=covariance, method=method, init=init)

    assert adjusted_rand_score(LABELS, fit.mixture.predict(X)) == 1
    assert (np.diff(fit.mixture.weights) <= 0).all()
    assert fit.notes == ()


def test_kmeans_init_is_fixed_point_of_lloyd_algorithm():
    fit = mixtura.fit(X, 4, covariance="spherical", init="kmeans", max_iter=0)

    reference = KMeans(4, init=fit.mixture.means.copy()).fit(X)
    assert_all_close([fit.mixture.means], [reference.cluster_centers_], 1e-10)


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_label_init_equals_maximum_likelihood_estimates(covariance):
    mixture = mixtura.fit(X, 4, covariance=covariance, init=LABELS, max_iter=0).mixture

    assert_all_close(get_parameters(mixture), estimate_from_labels(X, LABELS, covariance), 1e-11)


@pytest.mark.parametrize(
    "convert_labels", [list, pd.Series, pd.Categorical, lambda labels: labels.astype(object)]
)
@pytest.mark.parametrize("classes", [[0, 1, 2, 3], [1, 2, 3, 4], [-1.5, 0, 2, 9], list("abcd")])
def test_label_init_orders_components_by_sorted_label(classes, convert_labels):
    fit = mixtura.fit(X, 4, init=convert_labels(np.array(classes)[LABELS]))

    np.testing.assert_array_equal(fit.mixture.predict(X), LABELS)


def test_mixture_init_matches_columns_by_name():
    init = mixtura.Mixture(*get_parameters(make_random_mixture(3, 4)), names=["x", "y", "z"])
    frame = pd.DataFrame(X, columns=["y", "z", "x"])

    mixture = mixtura.fit(frame, 4, init=init, max_iter=0).mixture

    order = [1, 2, 0]
    expected = [init.weights, init.means[:, order], init.covariances[:, order][:, :, order]]
    assert_all_close(get_parameters(mixture), expected, 1e-14)


def test_multiple_starts_return_best_run():
    rng = np.random.default_rng(3)
    single_start_log_likelihoods = [
        mixtura.fit(X, 4, init="random", starts=1, seed=rng).log_likelihood for _ in range(6)
    ]

    fit = mixtura.fit(X, 4, init="random", starts=6, seed=3)

    assert np.ptp(single_start_log_likelihoods) > 1
    assert fit.log_likelihood == pytest.approx(max(single_start_log_likelihoods), abs=1e-6)


@ignore_convergence_warning
@pytest.mark.parametrize("init", ["search", "kmeans", "random"])
def test_seed_determines_initialization(init):
    def fit_with_seed(seed):
        return mixtura.fit(X, 9, init=init, seed=seed, max_iter=1)

    fit = fit_with_seed(5)

    assert_fits_identical(fit_with_seed(5), fit)
    assert fit_with_seed(6).log_likelihood != fit.log_likelihood


def test_fit_recovers_clusters_from_rows_sorted_by_cluster():
    rows, labels = make_clusters(60_000, 2, 5, separation=30)

    mixture = mixtura.fit(rows[np.argsort(labels)], 5).mixture

    assert adjusted_rand_score(labels, mixture.predict(rows)) > 0.99
