"""`MixtureClassifier`: the Gaussian Bayes classifier and mixture discriminant analysis."""

import array_api_strict
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax, softmax
from sklearn.datasets import load_digits, load_wine
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.naive_bayes import GaussianNB
from sklearn.utils.estimator_checks import check_estimator

from mixtura import Mixture, MixtureClassifier
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_all_close,
    assert_has_structure,
    compute_log_joint,
    estimate_from_labels,
    find_note,
    make_clusters,
)

X_WINE, Y_WINE = load_wine(return_X_y=True)


def make_checkerboard(n, seed=0):
    """Return `n` rows and their classes: "a" has two clusters and "b" has three, interleaved."""
    centers = np.array([[0, 0], [7, 7], [0, 7], [7, 0], [14, 7]])
    cluster_indices = np.arange(n) % len(centers)
    X = centers[cluster_indices] + np.random.default_rng(seed).normal(size=(n, 2))
    return X, np.where(cluster_indices < 2, "a", "b")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "estimator", [MixtureClassifier(), MixtureClassifier(2, covariance_type="diag")], ids=str
)
def test_classifier_passes_sklearn_estimator_checks(estimator):
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 50


@pytest.mark.parametrize("priors", [None, [0.7, 0.2, 0.1]])
def test_one_component_per_class_matches_qda_lda_and_naive_bayes(priors):
    class_fractions, means, covariances = estimate_from_labels(X_WINE, Y_WINE, "full")
    expected_priors = class_fractions if priors is None else priors
    qda_log_joint = compute_log_joint(Mixture(expected_priors, means, covariances), X_WINE)
    naive_bayes = GaussianNB(priors=priors, var_smoothing=0).fit(X_WINE, Y_WINE)
    # scikit-learn's LDA would also weight the pooled covariance by `priors`, so apply them here.
    lda = LinearDiscriminantAnalysis(solver="lsqr").fit(X_WINE, Y_WINE)
    lda_odds = lda.predict_proba(X_WINE) * expected_priors / class_fractions
    expected_probabilities = {
        "full": softmax(qda_log_joint, axis=1),
        "diag": naive_bayes.predict_proba(X_WINE),
        "tied": lda_odds / lda_odds.sum(axis=1, keepdims=True),
    }
    for covariance, expected in expected_probabilities.items():
        model = MixtureClassifier(covariance_type=covariance, priors=priors).fit(X_WINE, Y_WINE)
        assert_all_close([model.predict_proba(X_WINE)], [expected], 1e-8)
        assert_all_close([model.priors_], [expected_priors], 1e-8)
        np.testing.assert_array_equal(model.predict(X_WINE), expected.argmax(axis=1))


@pytest.mark.parametrize("n_components", ["auto", {"a": 2, "b": 3}, {"a": "auto", "b": 3}])
def test_several_components_per_class_fit_multimodal_classes(n_components):
    X_train, y_train = make_checkerboard(500)
    X_test, y_test = make_checkerboard(999, seed=1)
    model = MixtureClassifier(n_components).fit(X_train, y_train)
    baseline = MixtureClassifier().fit(X_train, y_train)
    assert model.n_components_.tolist() == [2, 3]
    assert model.score(X_test, y_test) > 0.99
    assert baseline.score(X_test, y_test) < 0.97


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_fit_combines_shared_structure_missing_values_partial_labels_and_weights(covariance):
    X, y = make_checkerboard(400)
    X = add_missing_values(X, 0.1)
    y = np.where(np.arange(400) < 200, y, None)
    counts = np.arange(400) % 3
    model = MixtureClassifier({"a": 2, "b": 3}, covariance_type=covariance)
    actual = model.fit(X, y, sample_weight=counts).predict_proba(X)
    assert_has_structure(model.mixture_.covariances, covariance)
    assert model.score(*make_checkerboard(999, seed=1)) > 0.99
    expected = model.fit(X.repeat(counts, axis=0), y.repeat(counts)).predict_proba(X)
    assert_all_close([actual], [expected], 1e-4)


@pytest.mark.parametrize(
    ("marker", "options"), [(None, {}), (np.nan, {}), (pd.NA, {}), (-1, {"unlabelled": -1})]
)
def test_unlabeled_rows_improve_accuracy(marker, options):
    X, y = make_clusters(2000, 6, 3, separation=7)
    is_labeled = np.arange(2000) < 15
    y_partial = np.where(is_labeled, y, marker)
    baseline = MixtureClassifier().fit(X[is_labeled], y[is_labeled])
    model = MixtureClassifier(**options).fit(X, y_partial)
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.score(X, y) > baseline.score(X, y) + 0.01
    assert model.score(X, y_partial) == model.score(X[is_labeled], y[is_labeled])


def test_predict_log_proba_does_not_underflow_for_float32_input():
    model = MixtureClassifier().fit(X_WINE, Y_WINE)
    expected = log_softmax(compute_log_joint(model.mixture_, X_WINE), axis=1)
    assert expected.min() < -100
    assert_all_close([model.predict_log_proba(X_WINE.astype(np.float32))], [expected], 1e-3)


def test_pandas_na_is_treated_as_missing():
    X = add_missing_values(X_WINE[:, :3], 0.2)
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).astype("Float64").astype(object)
    model = MixtureClassifier()
    expected = model.fit(X, Y_WINE).predict_proba(X)
    actual = model.fit(frame, Y_WINE).predict_proba(frame)
    assert (actual == expected).all()
    assert model.mixture_.names == ("a", "b", "c")


def test_minus_one_is_a_class_by_default():
    assert MixtureClassifier().fit(X_WINE, Y_WINE - 1).classes_.tolist() == [-1, 0, 1]


def test_masked_values_are_treated_as_missing():
    X = add_missing_values(X_WINE[:, :4], 0.2)
    X_masked = np.ma.MaskedArray(X_WINE[:, :4], np.isnan(X))
    model = MixtureClassifier()
    actual = model.fit(X_masked, Y_WINE).predict_proba(X_masked)
    expected = model.fit(X, Y_WINE).predict_proba(X)
    assert (actual == expected).all()


@pytest.mark.parametrize("n_components", [1, 2])
def test_column_unobserved_in_one_class_is_reported_and_preserves_accuracy(n_components):
    X, y = make_clusters(600, 3, 2, separation=12)
    X[:, 2] = np.random.default_rng(0).normal(size=600)
    X_train = X.copy()
    X_train[y == 0, 2] = np.nan
    model = MixtureClassifier(n_components).fit(X_train, y)
    assert model.score(X, y) > 0.97
    assert "column 2" in find_note(model.notes_, DiagnosticKind.UNOBSERVED_COLUMN)


@pytest.mark.parametrize("covariance", ["full", "tied", "diag"])
def test_default_regularization_handles_columns_constant_within_class(covariance):
    X, y = load_digits(return_X_y=True)
    model = MixtureClassifier(covariance_type=covariance).fit(X[::2], y[::2])
    assert model.score(X[1::2], y[1::2]) > 0.87


@pytest.mark.parametrize(
    ("options", "y", "pattern"),
    [
        ({"priors": [0.5, 0.5]}, Y_WINE, "priors.*3 probabilities"),
        ({"n_components": "many"}, Y_WINE, "n_components.*'many'"),
        ({"n_components": 0}, Y_WINE, "n_components.*at least 1"),
        ({"n_components": {0: 2}}, Y_WINE, r"n_components.*\[0, 1, 2\]"),
        ({"covariance_type": "round"}, Y_WINE, "covariance_type.*'round'"),
        ({}, [None] * len(Y_WINE), r"\by\b.*no label"),
        ({}, Y_WINE[1:], r"X.*178.*\by\b.*177"),
    ],
)
def test_fit_rejects_invalid_argument(options, y, pattern):
    with pytest.raises(ValueError, match=pattern):
        MixtureClassifier(**options).fit(X_WINE, y)


def test_score_accepts_device_arrays():
    host_arrays = (X_WINE[:, :2].copy(), Y_WINE, Y_WINE + 1.0)  # X, y and sample_weight
    device = array_api_strict.Device("device1")
    device_arrays = [array_api_strict.asarray(array, device=device) for array in host_arrays]
    model = MixtureClassifier().fit(*host_arrays)
    assert model.score(*device_arrays) == model.score(*host_arrays)


@pytest.mark.parametrize("n_components", [1, 2])
@pytest.mark.parametrize("empty_class", [0, 1, 2])
@pytest.mark.parametrize("cause", ["zero weight", "empty rows"])
def test_class_without_rows_has_probability_zero(cause, empty_class, n_components):
    X = X_WINE[:, :3]
    is_included = empty_class != Y_WINE
    model = MixtureClassifier(n_components)
    if cause == "zero weight":
        model.fit(X, Y_WINE, sample_weight=is_included.astype(float))
    else:
        model.fit(np.where(is_included[:, None], X, np.nan), Y_WINE)
    reference = MixtureClassifier(n_components).fit(X[is_included], Y_WINE[is_included])
    assert model.classes_.tolist() == [0, 1, 2]
    assert model.n_components_[empty_class] == model.priors_[empty_class] == 0
    expected = np.insert(reference.predict_proba(X), empty_class, 0, axis=1)
    np.testing.assert_allclose(model.predict_proba(X), expected, atol=1e-9)
    np.testing.assert_allclose(np.exp(model.predict_log_proba(X)), expected, atol=1e-9)
    np.testing.assert_array_equal(model.predict(X), reference.predict(X))


def test_priors_are_renormalized_over_classes_with_rows():
    weights = np.where(Y_WINE == 1, 0.0, 1.0)
    model = MixtureClassifier(priors=[0.2, 0.2, 0.6]).fit(X_WINE, Y_WINE, sample_weight=weights)
    np.testing.assert_allclose(model.priors_, [0.25, 0, 0.75])
    with pytest.raises(ValueError, match=r"priors.*zero.*\[0, 2\]"):
        MixtureClassifier(priors=[0, 1, 0]).fit(X_WINE, Y_WINE, sample_weight=weights)


def test_score_ignores_empty_rows_and_validates_weights():
    X = X_WINE[:, :2]
    model = MixtureClassifier().fit(X, Y_WINE)
    X_padded = np.r_[X, np.full((50, 2), np.nan)]
    y_padded = np.r_[Y_WINE, np.full(50, 2)]
    expected_accuracy = (model.predict(X) == Y_WINE).mean()
    assert model.score(X_padded, y_padded) == pytest.approx(expected_accuracy)
    with pytest.raises(ValueError, match=r"sample_weight.*negative"):
        model.score(X_padded, y_padded, sample_weight=-np.ones(len(X_padded)))


@pytest.mark.parametrize(
    ("weight_type", "is_split"), [("frequency", True), ("sampling", False), (None, False)]
)
def test_per_class_selection_uses_weight_type(weight_type, is_split):
    """Each class has two Gaussians, distinguishable with 120,000 observations but not with 120."""
    X = np.random.default_rng(0).normal(size=(240, 1)).round(1)
    X[::2] += 2
    y = np.repeat([0, 1], 120)
    weights = 999 + np.arange(240) % 3
    model = MixtureClassifier("auto", weight_type=weight_type).fit(X, y, sample_weight=weights)
    assert (model.n_components_ > 1).tolist() == [is_split, is_split]
