"""The information criteria, pickling and representation of a `Fit`."""

import pickle

import numpy as np
import pytest
from scipy.special import entr, logsumexp, softmax

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    ALL_METHODS,
    assert_fits_identical,
    compute_log_joint,
    find_note,
    ignore_convergence_warning,
    make_clusters,
)

X, _ = make_clusters(400, 3, 2)


@ignore_convergence_warning
@pytest.mark.parametrize(
    ("covariance", "parameter_count"), [("full", 19), ("tied", 13), ("diag", 13), ("spherical", 9)]
)
@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("max_iter", [0, 2, None])
def test_criteria_match_returned_mixture(covariance, parameter_count, method, max_iter):
    fit = mixtura.fit(X, 2, covariance=covariance, method=method, max_iter=max_iter)

    log_joint = compute_log_joint(fit.mixture, X)
    log_likelihood = logsumexp(log_joint, axis=1).sum()
    entropy = entr(softmax(log_joint, axis=1)).sum()
    bic = parameter_count * np.log(len(X)) - 2 * log_likelihood
    assert fit.k == 2
    assert fit.covariance == covariance
    assert fit.n_parameters == parameter_count
    assert fit.log_likelihood == pytest.approx(log_likelihood, rel=1e-12)
    assert fit.bic == pytest.approx(bic, rel=1e-12)
    assert fit.aic == pytest.approx(2 * parameter_count - 2 * log_likelihood, rel=1e-12)
    assert fit.icl == pytest.approx(bic + 2 * entropy, rel=1e-12)


def test_pickled_fit_excludes_training_data():
    fit = mixtura.fit(X, 2, tol=1e-3)

    pickled = pickle.dumps(fit)

    assert len(pickled) < X.nbytes / 4
    assert_fits_identical(pickle.loads(pickled), fit)


def test_repr_includes_components_and_notes():
    fit = mixtura.fit(np.c_[[1.0, 2, 3, 4], np.zeros(4)], 1)

    unwrapped_text = " ".join(repr(fit).split())

    assert "2.50 ± 1.12" in unwrapped_text
    assert f"Note: {find_note(fit.notes, DiagnosticKind.CONSTANT_COLUMN)}" in unwrapped_text
