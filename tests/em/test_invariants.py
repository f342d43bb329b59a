"""The invariants of EM, for every structure, method and combination of features."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import pytest
from scipy.special import logsumexp

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    ALL_COVARIANCES,
    ALL_METHODS,
    LIKELIHOOD_METHODS,
    PLAIN_EM_OPTIONS,
    add_missing_values,
    assert_all_close,
    assert_has_structure,
    compute_log_joint,
    get_kinds,
    get_parameters,
    is_regularized,
    make_clusters,
)

N = 150
D = 3
K = 3
ROWS, TRUE_LABELS = make_clusters(N, D, K, separation=7)
ROWS[-8:] = np.random.default_rng(0).uniform(-12, 12, (8, D))
FREQUENCIES = np.random.default_rng(1).choice(4, N, p=[0.1, 0.5, 0.3, 0.1])
PARTIAL_LABELS = np.where((np.arange(N) < 30) & (TRUE_LABELS < 2), TRUE_LABELS, -1)
FIXED_PARAMETERS = {
    "weights": [np.nan, 0.3, np.nan],
    "means": [ROWS[TRUE_LABELS == 0].mean(0) + 0.2, np.nan, np.nan],
    "covariances": [np.nan, np.nan, 1.5],
}
FEATURES = ("missing", "weights", "labels", "noise", "fixed")
FEATURE_SETS = [
    set(features) for size in range(len(FEATURES) + 1) for features in combinations(FEATURES, size)
]


class FitInputs(NamedTuple):
    """The data of a fit, with frequency weights, and its constraints."""

    data: np.ndarray
    frequencies: np.ndarray
    labels: np.ndarray
    noise: bool
    fixed: dict | None

    def get_weighted_arguments(self):
        """Return the keyword arguments that pass `frequencies` as weights."""
        return {
            "data": self.data,
            "weights": self.frequencies,
            "weight_type": "frequency",
            "labels": self.labels,
            "noise": self.noise,
            "fixed": self.fixed,
        }

    def get_expanded_arguments(self):
        """Return the keyword arguments that repeat each row by its frequency."""
        return {
            "data": self.data.repeat(self.frequencies, 0),
            "labels": self.labels.repeat(self.frequencies),
            "noise": self.noise,
            "fixed": self.fixed,
        }


def make_inputs(features):
    """Return the inputs that use exactly `features`, a subset of `FEATURES`."""
    return FitInputs(
        data=add_missing_values(ROWS, 0.15) if "missing" in features else ROWS,
        frequencies=FREQUENCIES if "weights" in features else np.ones(N, int),
        labels=PARTIAL_LABELS if "labels" in features else np.full(N, -1),
        noise="noise" in features,
        fixed=FIXED_PARAMETERS if "fixed" in features else None,
    )


def has_likelihood_objective(fit):
    """Return whether `fit.history` ends at the unpenalized objective of `fit.mixture`."""
    is_copied_from_nested_model = DiagnosticKind.NO_IMPROVEMENT in get_kinds(fit.notes)
    if is_copied_from_nested_model and len(np.unique(fit.mixture.means, axis=0)) < fit.k:
        return False  # The history is that of a smaller model, whose components were duplicated.
    return len(fit.history) > 0 and not fit.posterior and not is_regularized(fit)


def assert_em_invariants(fit, data, labels, noise, fixed):
    """Assert that `fit` is consistent with the unweighted rows `data` and with its constraints."""
    mixture = fit.mixture
    log_joint = compute_log_joint(mixture, data)
    assert fit.n_rows == len(data)
    assert fit.log_likelihood == pytest.approx(logsumexp(log_joint, 1).sum(), rel=1e-9)
    assert (np.diff(fit.history) > -1e-8).all()
    assert (mixture.noise_box is not None) == noise
    assert mixture.weights.sum() + mixture.noise_weight == pytest.approx(1, abs=1e-12)
    assert_has_structure(mixture.covariances, fit.covariance, 1e-6)

    if has_likelihood_objective(fit):
        is_allowed = (labels[:, None] < 0) | (labels[:, None] == np.arange(log_joint.shape[1]))
        reduce_components = np.max if fit.method == "hard" else logsumexp
        objective = reduce_components(np.where(is_allowed, log_joint, -np.inf), 1).sum()
        assert fit.history[-1] == pytest.approx(objective, rel=1e-9)

    if fixed:
        assert mixture.weights[1] == 0.3
        assert (mixture.means[0] == fixed["means"][0]).all()
        assert (mixture.covariances[2] == 1.5 * np.eye(D)).all()


def assert_fits_close(actual, expected, tolerance):
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), tolerance)
    assert_all_close([actual.bic, actual.icl], [expected.bic, expected.icl], tolerance)


@pytest.mark.parametrize("method", ALL_METHODS)
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_fit_satisfies_invariants_for_all_feature_sets(covariance, method):
    model_options = {"k": K, "covariance": covariance, "method": method}
    plain_em_options = model_options | PLAIN_EM_OPTIONS | {"max_iter": 4}
    for features in FEATURE_SETS:
        if method == "variational" and "fixed" in features:
            continue
        inputs = make_inputs(features)
        weighted = inputs.get_weighted_arguments()
        expanded = inputs.get_expanded_arguments()

        fit = mixtura.fit(**weighted, **model_options, starts=1)
        assert_em_invariants(fit, **expanded)

        # After the search, a history may have one entry, which is trivially monotonic.
        plain_fit = mixtura.fit(**weighted, **plain_em_options, init=TRUE_LABELS)
        assert len(plain_fit.history) > 1
        assert_em_invariants(plain_fit, **expanded)

        if "weights" in features:
            assert_fits_close(fit, mixtura.fit(**expanded, **model_options, starts=1), 1e-9)
            expanded_init = TRUE_LABELS.repeat(FREQUENCIES)
            expected = mixtura.fit(**expanded, **plain_em_options, init=expanded_init)
            assert_fits_close(plain_fit, expected, 1e-6)


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize(
    ("features", "min_k"),
    [
        pytest.param({"missing"}, 1, id="missing"),
        pytest.param({"weights"}, 1, id="weights"),
        pytest.param({"labels"}, 2, id="labels"),
        pytest.param({"noise"}, 1, id="noise"),
        pytest.param({"fixed"}, 3, id="fixed"),
        pytest.param(set(FEATURES), 3, id="all"),
    ],
)
def test_select_satisfies_invariants_for_every_model(features, min_k, method):
    inputs = make_inputs(features)
    expanded = inputs.get_expanded_arguments()

    selection = mixtura.select(**inputs.get_weighted_arguments(), k=range(1, 5), method=method)

    table = selection.table
    for covariance, k, status in zip(table["covariance"], table["k"], table["status"], strict=True):
        assert status.startswith("skipped") == (k < min_k)
        if k >= min_k:
            assert_em_invariants(selection[covariance, k], **expanded)
    if "weights" in features:
        expected = mixtura.select(**expanded, k=range(1, 5), method=method)
        assert_fits_close(selection.best, expected.best, 1e-9)


@pytest.mark.parametrize("init", ["search", "kmeans", "random"])
def test_fit_on_large_data_satisfies_invariants_for_any_thread_count(init):
    repeat_count = 400
    small_inputs = make_inputs(FEATURES)
    jitter = np.random.default_rng(0).normal(0, 0.3, (N * repeat_count, D))
    inputs = small_inputs._replace(
        data=small_inputs.data.repeat(repeat_count, 0) + jitter,
        frequencies=small_inputs.frequencies.repeat(repeat_count),
        labels=small_inputs.labels.repeat(repeat_count),
    )
    arguments = inputs.get_weighted_arguments() | {"k": K, "covariance": "VVV", "init": init}

    serial_fit = mixtura.fit(**arguments, threads=1)
    parallel_fit = mixtura.fit(**arguments, threads=2)

    assert_fits_close(parallel_fit, serial_fit, 0)
    assert_em_invariants(serial_fit, **inputs.get_expanded_arguments())
