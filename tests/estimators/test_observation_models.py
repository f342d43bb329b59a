"""The estimators agree with `mixtura.fit` on t families, transforms, censoring and errors."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import mixtura
from mixtura import BayesianGaussianMixture, GaussianMixture, MixtureClassifier

RNG = np.random.default_rng(0)
CLASSES = np.repeat([0, 1], [240, 160])
X = np.exp(0.2 * RNG.standard_t(5, size=(400, 2)) + 2 * CLASSES[:, None])
ERRORS = RNG.uniform(0.01, 0.1, X.shape)
FRAME = pd.DataFrame(X, columns=["a", "b"])
CENSORED_FRAME = FRAME.assign(a=["<0.9" if value <= 0.9 else str(value) for value in X[:, 0]])

# The parameters of an estimator, and its measurement errors.
GAUSSIAN_CASES = {
    "log": ({"column_transform": "log"}, None),
    "power": ({"column_transform": {0: "power"}}, None),
    "auto": ({"column_transform": "auto"}, None),
    "limits": ({"censoring": {0: (0.9, None)}}, None),
    "log and limits": ({"column_transform": "log", "censoring": {1: (None, 8)}}, None),
    "errors": ({}, ERRORS),
}
CASES = GAUSSIAN_CASES | {
    "t": ({"family": "t"}, None),
    "t and log": ({"family": "t", "column_transform": "log"}, None),
}
for_each_case = pytest.mark.parametrize(("parameters", "errors"), CASES.values(), ids=CASES)


def fit_with_library(parameters, errors, **options):
    options |= {name.removeprefix("column_"): value for name, value in parameters.items()}
    return mixtura.fit(X, 2, measurement_errors=errors, **options)


@for_each_case
def test_gaussian_mixture_equals_library_fit(parameters, errors):
    expected = fit_with_library(parameters, errors)
    model = GaussianMixture(2, random_state=0, **parameters)
    labels = model.fit_predict(X, measurement_errors=errors)
    model = pickle.loads(pickle.dumps(model))
    mixture = expected.mixture
    np.testing.assert_allclose(model.means_, mixture.means)
    np.testing.assert_equal(model.degrees_of_freedom_, mixture.degrees_of_freedom)
    np.testing.assert_equal(model.censoring_, mixture.censoring)
    assert model.transforms_ == model.mixture_.transforms == mixture.transforms

    arguments = {"measurement_errors": errors}
    np.testing.assert_array_equal(labels, mixture.predict(X, **arguments))
    np.testing.assert_allclose(model.score_samples(X, **arguments), mixture.logpdf(X, **arguments))
    np.testing.assert_allclose(
        model.predict_proba(X, **arguments), mixture.responsibilities(X, **arguments), atol=1e-9
    )
    assert model.score(X, **arguments) == pytest.approx(model.lower_bound_)
    assert model.bic(X, **arguments) == pytest.approx(expected.bic)
    assert model.aic(X, **arguments) == pytest.approx(expected.aic)
    samples, components = model.sample(2000)
    np.testing.assert_allclose(np.median(samples[components == 1], 0), np.exp(2), rtol=0.1)


@for_each_case
@pytest.mark.parametrize("init_params", ["kmeans", "k-means++", "random", "random_from_data"])
def test_plain_em_increases_lower_bound(parameters, errors, init_params):
    options = {"tol": 1e-6, "reg_covar": 1e-9, "init_params": init_params, "random_state": 0}
    model = GaussianMixture(2, **options, **parameters).fit(X, measurement_errors=errors)
    assert np.diff(model.lower_bounds_).min() > -1e-9
    assert model.score(X, measurement_errors=errors) == pytest.approx(model.lower_bound_, abs=1e-4)


@for_each_case
def test_warm_start_continues_from_optimum(parameters, errors):
    model = GaussianMixture(2, random_state=0, warm_start=True, **parameters)
    model.fit(X, measurement_errors=errors)
    transforms = model.transforms_
    expected_bic = model.bic(X, measurement_errors=errors)
    model.set_params(tol=1e-4).fit(X, measurement_errors=errors)
    assert model.n_iter_ == 1
    assert model.transforms_ == transforms
    assert model.bic(X, measurement_errors=errors) == pytest.approx(expected_bic, abs=0.01)


@pytest.mark.parametrize(("parameters", "errors"), GAUSSIAN_CASES.values(), ids=GAUSSIAN_CASES)
def test_bayesian_scores_are_close_to_mixture_density(parameters, errors):
    model = BayesianGaussianMixture(2, random_state=0, warm_start=True, **parameters)
    for _ in range(2):
        labels = model.fit_predict(X, measurement_errors=errors)
        expected = model.mixture_.logpdf(X, measurement_errors=errors).mean()
        assert model.score(X, measurement_errors=errors) == pytest.approx(expected, abs=0.05)
        assert np.mean(labels == CLASSES) > 0.97
    assert model.mixture_.degrees_of_freedom is None


@for_each_case
def test_classifier_equals_labeled_fit(parameters, errors):
    expected = fit_with_library(parameters, errors, labels=CLASSES).mixture
    model = MixtureClassifier(priors=[0.6, 0.4], **parameters)
    model.fit(X, CLASSES, measurement_errors=errors)
    np.testing.assert_allclose(
        model.predict_log_proba(X, measurement_errors=errors),
        expected.log_responsibilities(X, measurement_errors=errors),
        rtol=0.02,
        atol=0.01,
    )


@for_each_case
@pytest.mark.parametrize("n_components", [2, "auto"])
def test_classifier_with_subclasses_recovers_unlabeled_rows(parameters, errors, n_components):
    model = MixtureClassifier(n_components, unlabelled=-1, **parameters)
    model.fit(X, np.where(np.arange(400) % 5, CLASSES, -1), measurement_errors=errors)
    assert model.score(X, CLASSES, measurement_errors=errors) > 0.98


@pytest.mark.parametrize("model", [GaussianMixture(2, random_state=0), MixtureClassifier()])
def test_censored_text_equals_limit(model):
    expected = clone(model).set_params(censoring={"a": (0.9, None)}).fit(FRAME, CLASSES)
    actual = clone(model).fit(CENSORED_FRAME, CLASSES)
    np.testing.assert_allclose(
        actual.predict_proba(CENSORED_FRAME), expected.predict_proba(FRAME), atol=1e-4
    )
    rows = np.flatnonzero(X[:, 0] <= 0.9)
    assert actual.score(CENSORED_FRAME.iloc[rows], CLASSES[rows]) == pytest.approx(
        expected.score(FRAME.iloc[rows], CLASSES[rows]), rel=1e-3
    )


@pytest.mark.parametrize("is_file", [False, True])
def test_error_columns_equal_error_array(is_file, tmp_path):
    data = FRAME.assign(sigma=ERRORS[:, 0])
    if is_file:
        data.to_parquet(data := tmp_path / "data.parquet")
    weights = np.arange(400) % 3
    scores = []
    for rows, errors in (data, {"a": "sigma"}), (FRAME, ERRORS * [1, 0]):
        model = GaussianMixture(2, random_state=0).fit(rows, measurement_errors=errors)
        assert model.feature_names_in_.tolist() == ["a", "b"]
        scores.append(model.score(rows, sample_weight=weights, measurement_errors=errors))
    assert scores[0] == pytest.approx(scores[1])


def test_estimator_with_column_transform_is_not_a_transformer():
    model = GaussianMixture("auto", column_transform="log", family="t", random_state=0)
    pipeline = make_pipeline(FunctionTransformer(), model).fit(X)
    assert not hasattr(pipeline, "transform")
    assert model.n_components_ == 2


def test_cross_validation_splits_errors_with_rows():
    parameters = {"measurement_errors": ERRORS}
    scores = cross_val_score(MixtureClassifier(), X, CLASSES, cv=2, params=parameters)
    assert scores.min() > 0.97


def test_assigned_attribute_changes_scores():
    model = GaussianMixture(2, family="t", column_transform="arcsinh:2", random_state=0).fit(X)
    for name, value in [
        ("degrees_of_freedom_", np.array([3.0, 4.0])),
        ("transforms_", ("arcsinh:3", None)),
    ]:
        previous_score = model.score(X)
        setattr(model, name, value)
        assert model.score(X) == pytest.approx(model.mixture_.logpdf(X).mean())
        assert model.score(X) != previous_score


@pytest.mark.parametrize(
    "parameters", [{"family": "t"}, {"column_transform": "log"}, {"censoring": (0.9, None)}]
)
def test_partial_fit_is_refused(parameters):
    model = GaussianMixture(2, random_state=0, **parameters)
    with pytest.raises(ValueError, match=f"partial_fit does not support {next(iter(parameters))}"):
        model.partial_fit(X)
    model.fit(X).set_params(family="gaussian", column_transform=None, censoring=None)
    with pytest.raises(ValueError, match="does not support a previous fit"):
        model.partial_fit(X)
    with pytest.raises(ValueError, match="does not support censored values"):
        clone(model).partial_fit(CENSORED_FRAME)


def test_initial_values_in_other_units_are_refused():
    with pytest.raises(ValueError, match="column_transform must be fixed"):
        GaussianMixture(2, column_transform="auto", means_init=X[:2]).fit(X)
    model = GaussianMixture(2, column_transform="log", warm_start=True, random_state=0).fit(X)
    with pytest.raises(ValueError, match="requires the transforms of the previous fit"):
        model.set_params(column_transform=None).fit(X)


@pytest.mark.parametrize("estimator_class", [GaussianMixture, MixtureClassifier])
def test_error_message_names_column_transform(estimator_class):
    with pytest.raises(ValueError, match="column_transform='arcsinh'"):
        estimator_class(column_transform="log").fit(X - 1, CLASSES)
