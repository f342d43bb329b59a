"""A point mass must not inflate the variances of a structure with shared and varying factors."""

import numpy as np
import pytest

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import assert_has_structure, assert_nondecreasing, get_kinds

PARTLY_SHARED_COVARIANCES = ["VEI", "EVI", "VEE", "EVE", "VEV", "EVV"]


def make_zero_inflated(seed, row_count=400):
    """Return two Gaussian columns, with about half of the second set to zero."""
    rng = np.random.default_rng(seed)
    is_nonzero = rng.random(row_count) < 0.5
    zero_inflated = np.where(is_nonzero, rng.normal(50, 10, row_count), 0.0)
    return np.c_[rng.normal(40, 10, row_count), zero_inflated]


def assert_std_within_half_range(mixture, X):
    """Assert Popoviciu's inequality: no standard deviation exceeds half of the range of `X`."""
    column_ranges = np.nanmax(X, 0) - np.nanmin(X, 0)
    assert (np.sqrt(mixture.variances) <= column_ranges / 2).all()


@pytest.mark.parametrize("covariance", PARTLY_SHARED_COVARIANCES)
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("method", ["soft", "hard"])
def test_fit_keeps_std_within_half_range(covariance, k, method):
    X = make_zero_inflated(seed=k)

    fit = mixtura.fit(X, k, covariance=covariance, method=method)

    assert_std_within_half_range(fit.mixture, X)
    assert_has_structure(fit.mixture.covariances, covariance, 1e-6)
    assert (np.diff(fit.history) > -1e-8).all()


@pytest.mark.parametrize("covariance", PARTLY_SHARED_COVARIANCES)
@pytest.mark.parametrize("k", [2, 4])
@pytest.mark.parametrize("method", ["soft", "hard"])
def test_em_is_monotonic_on_zero_inflated_data(covariance, k, method):
    X = make_zero_inflated(seed=k)
    options = {"init": "random", "starts": 1, "tol": 0, "max_iter": 30}

    fit = mixtura.fit(X, k, covariance=covariance, method=method, **options)

    assert_nondecreasing(fit.history, 1e-8)


@pytest.mark.parametrize("covariance", ["VEI", "EVV"])
def test_fit_separates_point_mass_and_reports_inflation(covariance):
    X = make_zero_inflated(seed=0)
    nonzero_mean = X[X[:, 1] > 0, 1].mean()

    fit = mixtura.fit(X, 2, covariance=covariance)

    assert np.sort(fit.mixture.means[:, 1]) == pytest.approx([0, nonzero_mean], abs=0.1)
    assert fit.notes[0].kind == DiagnosticKind.VARIANCE_INFLATION
    assert DiagnosticKind.COVARIANCE_SHRINKAGE not in get_kinds(fit.notes)


@pytest.mark.parametrize("covariance", ["VEI", "EVV"])
def test_inflation_is_detected_with_missing_values(covariance):
    X = make_zero_inflated(seed=1)
    X[np.random.default_rng(0).random(len(X)) < 0.4, 0] = np.nan

    assert_std_within_half_range(mixtura.fit(X, 2, covariance=covariance).mixture, X)


@pytest.mark.parametrize("method", ["soft", "sgd", "variational"])
def test_inflation_is_detected_on_large_data(method):
    X = make_zero_inflated(seed=2, row_count=40_000)

    assert_std_within_half_range(mixtura.fit(X, 2, covariance="VEE", method=method).mixture, X)


def test_select_matches_within_cluster_std():
    X = make_zero_inflated(seed=3)

    selection = mixtura.select(X, range(1, 5))

    labels = selection.best.mixture.predict(X)
    expected = [X[labels == label].std(0) for label in range(selection.best.k)]
    np.testing.assert_allclose(np.sqrt(selection.best.mixture.variances), expected, atol=0.1)
    for covariance in PARTLY_SHARED_COVARIANCES:
        assert_std_within_half_range(selection[covariance, 3].mixture, X)


def test_high_variance_cluster_is_not_reported_as_inflated():
    rng = np.random.default_rng(0)
    X = np.r_[np.zeros((200, 2)), rng.normal(size=(300, 2)) * [1, 5] + 40]

    fit = mixtura.fit(X, 2, covariance="VEI")

    np.testing.assert_allclose(fit.mixture.variances[0], X[200:].var(0), rtol=0.5)
    assert DiagnosticKind.VARIANCE_INFLATION not in get_kinds(fit.notes)
