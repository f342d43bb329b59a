"""Fixed weights, means and covariances, with the `fixed` argument."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp
from sklearn.cluster import KMeans

import mixtura
from tests.support import (
    ALL_COVARIANCES,
    assert_all_close,
    assert_has_structure,
    compute_log_joint,
    make_clusters,
)

X, LABELS = make_clusters(400, 2, 3, separation=7)
CENTERS = np.array([X[j == LABELS].mean(0) for j in range(3)])
FREE = np.nan
STRUCTURE_ERROR = "fixed covariances.*structure"


@pytest.mark.parametrize(
    ("covariance", "fixed_covariances"),
    [("EII", {}), ("spherical", {"covariances": 1}), ("full", {"covariances": [np.eye(3)] * 6})],
)
def test_hard_em_with_equal_weights_and_variances_equals_kmeans(covariance, fixed_covariances):
    rows, _ = make_clusters(700, 3, 4)
    equal_weights = np.full(6, 1 / 6)
    init = mixtura.Mixture(equal_weights, rows[:6], np.ones((6, 3)))
    fixed = {"weights": equal_weights, **fixed_covariances}

    fit = mixtura.fit(rows, 6, covariance=covariance, method="hard", init=init, fixed=fixed)

    reference = KMeans(6, init=rows[:6], tol=0, algorithm="lloyd").fit(rows)
    assert reference.n_iter_ > 10
    assert_all_close([fit.mixture.means], [reference.cluster_centers_], 1e-10)
    assert (fit.mixture.predict(rows) == reference.labels_).all()


def test_free_parameters_maximize_constrained_likelihood():
    fixed = {
        "weights": [0.5, FREE, FREE],
        "means": [FREE, CENTERS[1] + 0.5, FREE],
        "covariances": [FREE, FREE, 2],
    }

    fit = mixtura.fit(X, 3, covariance="diag", fixed=fixed)

    def compute_negative_log_likelihood(perturbation):
        weight_shift, mean_shifts, log_variance_shifts = np.split(perturbation, [1, 5])
        weights = fit.mixture.weights + np.array([0, 1, -1]) * weight_shift / 100
        means = fit.mixture.means.copy()
        means[[0, 2]] += mean_shifts.reshape(2, 2)
        variances = fit.mixture.variances.copy()
        variances[:2] *= np.exp(log_variance_shifts.reshape(2, 2))
        perturbed = mixtura.Mixture(weights, means, variances)
        return -logsumexp(compute_log_joint(perturbed, X), 1).sum()

    optimum = minimize(compute_negative_log_likelihood, np.full(9, 0.01))
    assert fit.n_parameters == 9
    assert fit.log_likelihood == pytest.approx(-optimum.fun, abs=1e-5)


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
@pytest.mark.parametrize("fixed_indices", [[0], [0, 2], [0, 1, 2]])
def test_fit_with_optimal_fixed_covariances_recovers_optimum(covariance, fixed_indices):
    optimum = mixtura.fit(X, 3, covariance=covariance)
    expected = optimum.mixture
    covariances = [expected.covariances[j] if j in fixed_indices else FREE for j in range(3)]
    init = mixtura.Mixture(expected.weights, expected.means + 0.1, np.ones((3, 2)))

    fit = mixtura.fit(X, 3, covariance=covariance, init=init, fixed={"covariances": covariances})

    assert_all_close(
        fit.mixture.covariances[fixed_indices], expected.covariances[fixed_indices], 1e-14
    )
    assert_has_structure(fit.mixture.covariances, covariance)
    assert fit.log_likelihood == pytest.approx(optimum.log_likelihood, abs=1e-4)
    # In two dimensions, each varying factor has one parameter for each free covariance.
    free_count = 3 - len(fixed_indices)
    assert fit.n_parameters == 8 + free_count * covariance.count("V")


@pytest.mark.parametrize("n", [400, 60_000])
def test_search_matches_fixed_values_to_clusters(n):
    rows, labels = make_clusters(n, 3, 4, separation=24)
    proportions = np.bincount(labels) / n
    fixed = {
        "weights": [proportions[0], FREE, proportions[2], FREE],
        "means": [FREE, FREE, FREE, rows[labels == 3].mean(0)],
    }

    mixture = mixtura.fit(rows, 4, fixed=fixed).mixture

    assert np.mean(mixture.predict(rows) == labels) > 0.99


def test_fit_with_all_parameters_fixed_only_evaluates_likelihood():
    mixture = mixtura.fit(X, 3).mixture
    fixed = {"weights": mixture.weights, "means": mixture.means, "covariances": mixture.covariances}

    fit = mixtura.fit(X, 3, fixed=fixed)

    assert fit.n_parameters == 0
    assert fit.bic == pytest.approx(-2 * mixture.logpdf(X).sum())


def test_empty_component_with_fixed_mean_is_not_reinitialized():
    fixed = {"means": [[900, 900], FREE, FREE, FREE], "covariances": [1, FREE, FREE, FREE]}

    fit = mixtura.fit(X, 4, fixed=fixed)

    assert fit.mixture.means[0].tolist() == [900, 900]
    assert fit.mixture.weights[0] == 0
    assert fit.log_likelihood == pytest.approx(mixtura.fit(X, 3).log_likelihood)


def test_fixed_means_frame_is_matched_by_column_name():
    means = pd.DataFrame(CENTERS[:, ::-1], columns=["y", "x"])

    fit = mixtura.fit(pd.DataFrame(X, columns=["x", "y"]), 3, fixed={"means": means})

    assert (fit.mixture.means == CENTERS).all()


def test_select_adds_free_components_and_skips_incompatible_structures():
    selection = mixtura.select(X, fixed={"covariances": [np.cov(X[LABELS == 0].T)]})

    statuses = dict(zip(selection.table["covariance"], selection.table["status"], strict=True))
    skipped = {name for name, status in statuses.items() if "not of that structure" in status}
    assert selection.best.k == 3
    assert skipped == {"EII", "VII", "EEI", "VEI", "EVI", "VVI"}


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"fixed": ["means"]}, "fixed.*dict"),
        ({"fixed": {"mean": CENTERS}}, "fixed.*'mean'"),
        ({"fixed": {"means": CENTERS[:2]}}, r"means.*shape \(3, 2\)"),
        ({"fixed": {"means": [[0, FREE], FREE, FREE]}}, "means.*NaN.*component 0"),
        ({"fixed": {"means": CENTERS * np.inf}}, "infinite"),
        ({"fixed": {"weights": [0.7, 0.7, FREE]}}, "weights.*at most 1"),
        ({"fixed": {"weights": [0, FREE, FREE]}}, r"weights.*\[0\.0, nan, nan\]"),
        ({"fixed": {"weights": [0.2] * 3}}, r"weights.*sum.* 0\.6"),
        ({"fixed": {"weights": [0.5, 0.5, FREE]}}, "weights.*other components"),
        ({"fixed": {"weights": [1 / 3] * 3}, "noise": True}, "weights.*noise"),
        ({"fixed": {"covariances": [1, -1, FREE]}}, "component 1 .*positive definite"),
        (
            {"fixed": {"covariances": [1, 2, FREE]}, "covariance": "tied"},
            f"'tied'.*{STRUCTURE_ERROR}",
        ),
        (
            {"fixed": {"covariances": [1, 2, FREE]}, "covariance": "EVV"},
            f"'EVV'.*{STRUCTURE_ERROR}",
        ),
        ({"fixed": {"covariances": [[1, 2]] * 3}, "covariance": "spherical"}, STRUCTURE_ERROR),
        ({"fixed": {"covariances": [np.cov(X.T)] * 3}, "covariance": "diag"}, STRUCTURE_ERROR),
    ],
)
def test_fit_rejects_invalid_fixed_parameters(options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(X, 3, **options)
