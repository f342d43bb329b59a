"""Constant and collinear columns change neither the clusters nor the ranking of models."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    SKLEARN_COVARIANCES,
    assert_all_close,
    compute_log_joint,
    make_clusters,
    parse_indices,
)

X, _ = make_clusters(400, 2, 3, separation=5)


@pytest.mark.parametrize("value", [0, 0.1, 1e9])
def test_constant_column_shifts_every_bic_equally(value):
    frame = pd.DataFrame({"x": X[:, 0], "site": value, "y": X[:, 1]})
    bic_shifts = []
    for covariance in SKLEARN_COVARIANCES:
        for k in 1, 3, 4:
            fit = mixtura.fit(frame, k, covariance=covariance)

            reference = mixtura.fit(X, k, covariance=covariance)
            np.testing.assert_array_equal(fit.mixture.predict(frame), reference.mixture.predict(X))
            assert (fit.mixture.means[:, 1] == value).all()
            assert fit.notes[0].kind == DiagnosticKind.CONSTANT_COLUMN
            assert "'site'" in fit.notes[0]
            bic_shifts.append(fit.bic - reference.bic)

    assert np.ptp(bic_shifts) < 1e-8


@pytest.mark.parametrize("covariance", ["full", "tied"])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("coefficients", "expected_columns"),
    [([1, 0], [0, 2]), ([1, 1], [0, 1, 2]), ([-2.54, 1e3], [0, 1, 2])],
)
def test_collinear_column_shifts_every_bic_equally(
    coefficients, expected_columns, dtype, covariance
):
    rows = np.c_[X, X @ coefficients + 32].astype(dtype)
    bic_shifts = []
    for k in 1, 2, 3:
        fit = mixtura.fit(rows, k, covariance=covariance)

        reference = mixtura.fit(rows[:, :2], k, covariance=covariance)
        assert_all_close([fit.mixture.means[:, :2]], [reference.mixture.means], 1e-12)
        assert fit.notes[0].kind == DiagnosticKind.COLLINEAR_COLUMN
        assert "column 2" in fit.notes[0].lower()
        assert parse_indices(fit.notes[0], "column") == expected_columns
        assert fit.history[-1] == pytest.approx(fit.log_likelihood)
        bic_shifts.append(fit.bic - reference.bic)

    assert np.ptp(bic_shifts) < 0.01


def test_log_likelihood_includes_dependent_columns():
    rows = np.c_[X, X.sum(1), np.ones(len(X))]

    fit = mixtura.fit(rows, 3)

    expected = logsumexp(compute_log_joint(fit.mixture, rows), 1).sum()
    assert fit.log_likelihood == pytest.approx(expected)


def test_mixture_init_accepts_dependent_columns():
    rows = np.c_[np.ones(len(X)), X, X.sum(1)]
    fit = mixtura.fit(rows, 3)

    refit = mixtura.fit(rows, 3, init=fit.mixture)

    assert refit.log_likelihood == pytest.approx(fit.log_likelihood)


def test_distant_clusters_are_not_detected_as_collinearity():
    fit = mixtura.fit(np.r_[X, X + 1e7], 2)

    assert fit.notes == ()
    assert_all_close(fit.mixture.covariances, [np.cov(X.T, bias=True)] * 2, 1e-6)


@pytest.mark.parametrize("slope", [0, 1])
def test_column_is_retained_if_one_row_violates_dependency(slope):
    x = np.random.default_rng(0).normal(size=100_000)
    rows = np.c_[x, slope * x]
    rows[54_321, 1] += 1

    mixture = mixtura.fit(rows, 1).mixture

    assert_all_close([mixture.covariances[0]], [np.cov(rows.T, bias=True)], 1e-10)
