"""With the same initialization and explicit parameters, the estimators match scikit-learn's."""

import copy
import inspect
import warnings

import numpy as np
import pytest
import sklearn.mixture

import mixtura
from tests.support import SKLEARN_COVARIANCES, make_clusters

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = make_clusters(300, 3, 3, separation=4)[0] + 5
X_TEST = np.r_[make_clusters(20, 3, 2, seed=5)[0] + 5, [[60.0, -40, 9]]]
EXPLICIT_PARAMETERS = {
    "n_components": 4,
    "init_params": "kmeans",
    "tol": 1e-3,
    "reg_covar": 1e-4,
    "max_iter": 60,
    "random_state": 1,
}
COVARIANCE_PRIORS = {
    "full": np.eye(3) + 0.5,
    "tied": np.eye(3) + 0.5,
    "diag": [1, 2, 3],
    "spherical": 0.4,
}

parametrize_estimators = pytest.mark.parametrize(
    "class_name", ["GaussianMixture", "BayesianGaussianMixture"]
)
parametrize_covariances = pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)


def make_estimator_pair(class_name, **overrides):
    """Return Mixtura's and scikit-learn's estimator, with `EXPLICIT_PARAMETERS | overrides`."""
    parameters = EXPLICIT_PARAMETERS | overrides
    model = getattr(mixtura, class_name)(**copy.deepcopy(parameters))
    reference = getattr(sklearn.mixture, class_name)(**copy.deepcopy(parameters))
    return model, reference


def get_fitted_attributes(reference):
    attributes = {name: value for name, value in vars(reference).items() if name.endswith("_")}
    # For tied covariances, scikit-learn wraps each variational bound in an array.
    attributes["lower_bound_"] = np.sum(attributes["lower_bound_"])
    attributes["lower_bounds_"] = np.ravel(attributes["lower_bounds_"])
    return attributes


def assert_matches_reference(model, reference, X_test=X_TEST):
    """Assert that `model` has the fitted attributes of `reference`, and its outputs on `X_test`."""
    for name, expected in get_fitted_attributes(reference).items():
        actual = getattr(model, name)
        assert np.shape(actual) == np.shape(expected), name
        np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8, err_msg=name)
    for name in "score_samples", "predict_proba", "predict", "score", "bic", "aic":
        if hasattr(reference, name):
            actual = getattr(model, name)(X_test)
            expected = getattr(reference, name)(X_test)
            np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-8, err_msg=name)


@parametrize_estimators
def test_signature_extends_sklearn_signature(class_name):
    parameters = inspect.signature(getattr(mixtura, class_name)).parameters
    sklearn_parameters = inspect.signature(getattr(sklearn.mixture, class_name)).parameters
    added_names = ["half_life", "threads", "weight_type", "family", "column_transform", "censoring"]
    if class_name == "BayesianGaussianMixture":
        added_names.remove("family")
    else:
        added_names += ["n_factors", "shrinkage"]
    assert list(parameters) == [*sklearn_parameters, *added_names]


@parametrize_estimators
@parametrize_covariances
@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_seeded_fit_matches_sklearn(class_name, covariance, init_params):
    model, reference = make_estimator_pair(
        class_name, covariance_type=covariance, init_params=init_params, n_init=2
    )
    assert_matches_reference(model.fit(X), reference.fit(X))


@parametrize_covariances
@pytest.mark.parametrize("prior_type", ["dirichlet_process", "dirichlet_distribution"])
def test_fit_with_explicit_priors_matches_sklearn(covariance, prior_type):
    model, reference = make_estimator_pair(
        "BayesianGaussianMixture",
        covariance_type=covariance,
        weight_concentration_prior_type=prior_type,
        weight_concentration_prior=0.7,
        mean_precision_prior=0.3,
        mean_prior=[4, 5, 6],
        degrees_of_freedom_prior=4.5,
        covariance_prior=COVARIANCE_PRIORS[covariance],
    )
    assert_matches_reference(model.fit(X), reference.fit(X))


@parametrize_covariances
@pytest.mark.parametrize(
    "parameter_names",
    [
        ["weights"],
        ["means"],
        ["precisions"],
        ["weights", "means"],
        ["means", "precisions"],
        ["weights", "means", "precisions"],
    ],
    ids="+".join,
)
@pytest.mark.parametrize(("tol", "max_iter"), [(0, 7), (1e-5, 500)])
def test_fit_from_initial_parameters_matches_sklearn(covariance, parameter_names, tol, max_iter):
    initial_model = sklearn.mixture.GaussianMixture(4, covariance_type=covariance, random_state=0)
    initial_model.fit(X[:60])
    init_parameters = {
        f"{name}_init": getattr(initial_model, f"{name}_") for name in parameter_names
    }
    model, reference = make_estimator_pair(
        "GaussianMixture", covariance_type=covariance, tol=tol, max_iter=max_iter, **init_parameters
    )
    if len(parameter_names) == 3:  # A complete initialization must also override the default.
        model.set_params(init_params="search")
    assert_matches_reference(model.fit(X), reference.fit(X))


@parametrize_estimators
@parametrize_covariances
def test_warm_starts_match_sklearn_when_data_changes(class_name, covariance):
    model, reference = make_estimator_pair(
        class_name, covariance_type=covariance, warm_start=True, max_iter=3, tol=0.05
    )
    for rows in X, X, X, X[:200], X[:200]:
        assert_matches_reference(model.fit(rows), reference.fit(rows))


@parametrize_estimators
def test_fit_with_zero_iterations_matches_sklearn(class_name):
    model, reference = make_estimator_pair(class_name, max_iter=0)
    assert_matches_reference(model.fit(X), reference.fit(X))


@parametrize_estimators
@parametrize_covariances
def test_univariate_fit_matches_sklearn(class_name, covariance):
    model, reference = make_estimator_pair(class_name, covariance_type=covariance)
    assert_matches_reference(model.fit(X[:, :1]), reference.fit(X[:, :1]), X_TEST[:, :1])


@parametrize_estimators
def test_fit_advances_random_state_like_sklearn(class_name):
    random_state = np.random.RandomState(3)
    model, reference = make_estimator_pair(class_name, n_init=3, random_state=random_state)
    assert_matches_reference(model.fit(X), reference.fit(X))
    assert model.random_state.rand() == reference.random_state.rand()


def get_attributes_and_outputs(model, rows):
    """Return a dict of the attributes of `model`, its outputs on `rows`, and five samples."""
    values = dict(vars(model))
    for name in "predict", "predict_proba", "score_samples":
        values[name] = getattr(model, name)(rows)
    values["samples"], values["sample_labels"] = model.sample(5)
    return values


@parametrize_estimators
@parametrize_covariances
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
def test_default_fit_has_sklearn_shapes_and_dtypes(class_name, covariance, dtype):
    rows = (10 * X).astype(dtype)
    parameters = {"n_components": 2, "covariance_type": covariance, "random_state": 0}
    model = getattr(mixtura, class_name)(**parameters).fit(rows)
    reference = getattr(sklearn.mixture, class_name)(**parameters).fit(rows)
    actual_values = get_attributes_and_outputs(model, rows)
    # scikit-learn's `sample` warns that its float32 covariances are not symmetric.
    with warnings.catch_warnings(action="ignore"):
        expected_values = get_attributes_and_outputs(reference, rows)
    for name, expected in expected_values.items():
        actual = actual_values[name]
        if isinstance(expected, np.ndarray) and name != "lower_bound_":
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
            assert actual.flags.writeable, name
    assert isinstance(model.lower_bounds_, list)
    assert len(model.lower_bounds_) == model.n_iter_


@parametrize_estimators
@pytest.mark.parametrize(("n", "k", "scale"), [(6, 1, 1), (20, 3, 1000)])
def test_explicit_reg_covar_disables_automatic_regularization(class_name, n, k, scale):
    rows = np.random.default_rng(0).normal(size=(n, 10)) * scale
    model, reference = make_estimator_pair(class_name, n_components=k, reg_covar=1e-6)
    model.fit(rows)
    reference.fit(rows)
    # The covariances are nearly singular, so both libraries lose precision in the score.
    assert model.score(rows) == pytest.approx(reference.score(rows), abs=0.01)
    np.testing.assert_allclose(model.covariances_, reference.covariances_, atol=1e-8 * scale**2)


@pytest.mark.parametrize(
    ("second_mean", "weights_init"), [(10, [0.5, 0.5]), (1e3, [0.5, 0.5]), (1, [1, 0])]
)
@pytest.mark.filterwarnings("ignore:divide by zero")
def test_weight_of_empty_component_matches_sklearn(second_mean, weights_init):
    rows = np.random.default_rng(0).normal(size=(50, 1))
    model, reference = make_estimator_pair(
        "GaussianMixture",
        n_components=2,
        weights_init=weights_init,
        means_init=[[0], [second_mean]],
        precisions_init=[[[1]], [[1]]],
    )
    model.set_params(init_params="search")
    np.testing.assert_allclose(model.fit(rows).weights_, reference.fit(rows).weights_, atol=1e-8)
