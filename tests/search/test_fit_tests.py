"""The tests of a fit: the loss of a merge, and the tests of normality."""

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import mixtura
from mixtura.model.layouts import compute_precision_cholesky
from mixtura.model.parameters import FactorizedParameters
from mixtura.search.merging import compute_complete_data_losses, find_merge_targets, merge_moments
from mixtura.search.projections import find_extreme_eigenvector
from mixtura.search.split_tests import SplitTest, run_split_tests

N = 3000
D = 6


def make_model(weights, means, covariances):
    arrays = [np.array(values, float) for values in (weights, means, covariances)]
    return FactorizedParameters(*arrays, compute_precision_cholesky(arrays[-1]))


def run_tests(rows):
    """Return the statistics and the bisections of the split tests on `rows`."""
    n, d = rows.shape
    covariance = np.cov(rows.T, bias=True).reshape(d, d)
    precision_cholesky = compute_precision_cholesky(covariance[None])[0]
    statistics = np.empty(len(SplitTest))
    labels = np.empty((len(SplitTest), n), bool)
    gaussian = rows.mean(0), covariance, precision_cholesky
    run_split_tests(
        rows, np.ones(n), *gaussian, np.ones(d), True, True, d + 2.0, statistics, labels
    )
    return statistics, labels


def draw_two_clusters(test, rng):
    """Return rows with the kind of two clusters that `test` is meant for, and their labels."""
    rows = rng.normal(size=(N, D))
    is_small = test in (SplitTest.SKEWNESS, SplitTest.NEIGHBORHOOD)
    labels = rng.random(N) < (0.03 if is_small else 0.5)
    if test == SplitTest.MIN_KURTOSIS:
        rows[:, 1:] *= 100
    if test == SplitTest.MAX_KURTOSIS:
        rows[labels, 0] *= 30
        rows[~labels, 1] *= 30
    elif test == SplitTest.NEIGHBORHOOD:
        rows[labels] = 0.3 + 0.03 * rows[labels]
    else:
        rows[labels, 0] += 10
    return rows @ np.linalg.qr(rng.normal(size=(D, D))).Q, labels


@pytest.mark.parametrize("test", SplitTest, ids=lambda test: test.name)
def test_split_test_bisection_leads_to_true_clusters(test):
    rows, expected = draw_two_clusters(test, np.random.default_rng(0))

    statistics, labels = run_tests(rows)

    assert statistics[test] > 100
    mixture = mixtura.fit(rows, 2, init=labels[test]).mixture
    assert adjusted_rand_score(expected, mixture.predict(rows)) > 0.8


@pytest.mark.parametrize(("n", "d"), [(60, 1), (300, 2), (3000, 6), (20_000, 10), (2000, 40)])
def test_split_tests_seldom_reject_gaussian_rows(n, d):
    rng = np.random.default_rng(0)

    maxima = [run_tests(rng.normal(size=(n, d)))[0].max() for _ in range(20)]

    assert np.median(maxima) < 10 + 0.8 * d
    assert max(maxima) < 3 * (10 + 0.8 * d)


@pytest.mark.parametrize("sign", [-1.0, 1.0])
def test_extreme_eigenvector_matches_numpy(sign):
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(D, D))).Q
    matrix = axes * [-2, -0.5, 0, 0.3, 1, 6] @ axes.T
    actual = np.empty(D)

    find_extreme_eigenvector(matrix, sign, actual)

    assert abs(actual @ np.linalg.eigh(sign * matrix)[1][:, -1]) > 0.999


def test_merge_matches_gaussian_of_both_groups():
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=(n, 3)) @ rng.normal(size=(3, 3)) + n / 50 for n in (100, 300)]
    rows = np.concatenate(groups)

    def compute_log_likelihood(group):
        gaussian = multivariate_normal(group.mean(0), np.cov(group.T, bias=True))
        return gaussian.logpdf(group).sum() + len(group) * np.log(len(group) / len(rows))

    model = make_model(
        [len(group) / len(rows) for group in groups],
        [group.mean(0) for group in groups],
        [np.cov(group.T, bias=True) for group in groups],
    )
    pairs = np.array([[1, 0]])

    merged = merge_moments(model, pairs)
    np.testing.assert_allclose(merged.means[0], rows.mean(0))
    np.testing.assert_allclose(merged.covariances[0], np.cov(rows.T, bias=True))
    expected = sum(map(compute_log_likelihood, groups)) - compute_log_likelihood(rows)
    assert len(rows) * compute_complete_data_losses(model, pairs)[0] == pytest.approx(expected)


def test_merge_target_of_broad_component_is_not_its_tight_core():
    variances = np.array([1, 1, 0.01])[:, None, None]
    model = make_model(np.full(3, 1 / 3), [[0, 0], [0.5, 0], [0, 0]], variances * np.eye(2))

    assert find_merge_targets(model).tolist() == [1, 0, 0]
