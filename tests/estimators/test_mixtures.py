"""`GaussianMixture` and `BayesianGaussianMixture`: the estimator API, and its extensions."""

import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from scipy.stats import norm
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import mixtura
from mixtura import BayesianGaussianMixture, GaussianMixture
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_all_close,
    assert_has_structure,
    get_parameters,
    make_clusters,
    make_random_mixture,
)

X, LABELS = make_clusters(600, 3, 3, separation=9)
# An explicit `tol` and `init_params` select scikit-learn's initialization and stopping rule.
SKLEARN_COMPATIBLE_OPTIONS = {"tol": 1e-4, "init_params": "kmeans", "random_state": 0}

parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [GaussianMixture, BayesianGaussianMixture]
)
ignore_sklearn_convergence_warning = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.ConvergenceWarning"
)


@ignore_sklearn_convergence_warning
@parametrize_with_checks([GaussianMixture(), BayesianGaussianMixture()])
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    ("estimator_class", "method"),
    [(GaussianMixture, "soft"), (BayesianGaussianMixture, "variational")],
)
def test_default_estimator_matches_fit_function(estimator_class, method):
    model = estimator_class(4, random_state=2).fit(X)
    expected = mixtura.fit(X, 4, seed=2, method=method)
    assert isinstance(model, getattr(sklearn.mixture, estimator_class.__name__))
    assert_all_close(get_parameters(model.mixture_), get_parameters(expected.mixture), 1e-12)
    assert model.notes_ == expected.notes
    assert model.n_iter_ == expected.n_iter


@parametrize_estimators
def test_fit_is_equivariant_to_column_scales(estimator_class):
    scales = np.array([1e-7, 1, 1e7])
    expected = estimator_class(3, random_state=0).fit(X)
    actual = estimator_class(3, random_state=0).fit(X * scales)
    assert_all_close([actual.means_ / scales], [expected.means_], 1e-6)


def test_larger_n_init_does_not_lower_score():
    rows, _ = make_clusters(300, 4, 6, separation=3)
    baseline = GaussianMixture(6, n_init=1, random_state=0).fit(rows)
    model = GaussianMixture(6, n_init=100, random_state=0).fit(rows)
    assert model.score(rows) >= baseline.score(rows) - 1e-6


@parametrize_estimators
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_fit_score_and_sample_support_every_structure(estimator_class, covariance):
    model = estimator_class(3, covariance_type=covariance, random_state=0).fit(X)
    assert_has_structure(model.mixture_.covariances, covariance, 1e-6)
    assert model.score(X) == pytest.approx(model.mixture_.logpdf(X).mean(), abs=0.05)
    samples, _ = model.sample(7)
    assert samples.shape == (7, 3)
    if estimator_class is GaussianMixture:
        assert model.bic(X) == pytest.approx(mixtura.fit(X, 3, covariance=covariance).bic)


@parametrize_estimators
def test_auto_selects_n_components(estimator_class):
    model = estimator_class("auto", random_state=0).fit(X)
    assert model.n_components == "auto"
    assert model.n_components_ == len(model.weights_) == 3


@parametrize_estimators
@pytest.mark.parametrize("options", [{"random_state": 0}, SKLEARN_COMPATIBLE_OPTIONS])
def test_frequency_weights_equal_repeated_rows(estimator_class, options):
    counts = np.random.default_rng(0).integers(0, 4, len(X))
    X_repeated = X.repeat(counts, axis=0)
    expected = estimator_class(3, **options).fit(X_repeated)
    actual = estimator_class(3, **options).set_params(weight_type="frequency")
    actual.fit(X, sample_weight=counts)
    assert_all_close([np.sort(actual.means_, axis=0)], [np.sort(expected.means_, axis=0)], 1e-5)
    expected_score = expected.score(X_repeated)
    assert actual.score(X, sample_weight=counts) == pytest.approx(expected_score, abs=1e-3)


def fit_reference(model, rows):
    """Return a default fit to `rows` under the prior of `model`, so their bounds are comparable."""
    reference = type(model)(3, random_state=0).fit(rows)
    if isinstance(model, BayesianGaussianMixture):
        reference._fitted_prior = model._fitted_prior
        reference.set_params(warm_start=True).fit(rows)
    return reference


@parametrize_estimators
@pytest.mark.parametrize("init_params", ["search", "kmeans", "k-means++"])
@pytest.mark.parametrize("tol", [None, 1e-6])
def test_fit_with_missing_values_reaches_optimum(estimator_class, init_params, tol):
    rows = add_missing_values(X, 0.1)
    model = estimator_class(3, init_params=init_params, tol=tol, n_init=3, random_state=0).fit(rows)
    assert adjusted_rand_score(LABELS, model.predict(rows)) > 0.9
    if init_params != "search":  # The search can end so near the optimum that one step suffices.
        assert len(model.lower_bounds_) > 1
    assert (np.diff(model.lower_bounds_) > -1e-9).all()
    assert model.lower_bound_ == pytest.approx(fit_reference(model, rows).lower_bound_, abs=1e-3)


@ignore_sklearn_convergence_warning
@parametrize_estimators
@pytest.mark.parametrize(
    "rows",
    [add_missing_values(X, 0.1), np.c_[X, np.ones(len(X)), X.sum(axis=1)]],
    ids=["missing values", "dependent columns"],
)
def test_single_iteration_warm_starts_converge_monotonically(estimator_class, rows):
    model = estimator_class(3, warm_start=True, max_iter=1, random_state=0)
    lower_bounds = []
    for _ in range(100):
        lower_bounds.append(model.fit(rows).lower_bound_)
        if model.converged_:
            break
    assert model.converged_
    assert len(lower_bounds) > 1
    assert np.diff(lower_bounds).min() > -1e-6
    assert lower_bounds[-1] == pytest.approx(fit_reference(model, rows).lower_bound_, abs=0.01)


def test_sample_weight_is_routed_through_parallel_grid_search():
    weights = np.random.default_rng(0).integers(1, 3, len(X))
    with sklearn.config_context(enable_metadata_routing=True):
        model = GaussianMixture(random_state=0).set_fit_request(sample_weight=True)
        model.set_score_request(sample_weight=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), model)
        parameter_grid = {"gaussianmixture__n_components": [1, 3]}
        search = GridSearchCV(pipeline, parameter_grid, cv=2, n_jobs=2)
        search.fit(X, sample_weight=weights)
    expected = GaussianMixture(3, random_state=0)
    expected.fit(StandardScaler().fit_transform(X), sample_weight=weights)
    assert_all_close([search.best_estimator_[-1].means_], [expected.means_], 1e-12)


@parametrize_estimators
def test_estimator_fitted_to_frame_supports_pickle_clone_and_refit(estimator_class, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "c"])
    model = estimator_class(3, random_state=np.random.RandomState(0)).fit(frame)
    assert model.feature_names_in_.tolist() == ["a", "b", "c"]
    assert model.mixture_.names == ("a", "b", "c")
    joblib.dump(model, tmp_path / "model")
    for restored in joblib.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert (restored.predict_proba(frame) == model.predict_proba(frame)).all()
    assert not hasattr(clone(model), "mixture_")
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[["c", "b", "a"]])
    assert not hasattr(model.fit(X), "feature_names_in_")


@parametrize_estimators
def test_refit_with_invalid_data_leaves_attributes_unchanged(estimator_class):
    model = estimator_class(3, random_state=0).fit(X)
    expected_state = pickle.dumps(vars(model))
    with pytest.raises(ValueError, match=r"infinite.*row 1"):
        model.fit([[0, 1], [np.inf, 2], [3, 4]])
    assert pickle.dumps(vars(model)) == expected_state


@parametrize_estimators
def test_warm_start_rejects_changed_n_components(estimator_class):
    model = estimator_class(3, random_state=0).fit(X)
    with pytest.raises(ValueError, match=r"warm_start.*\(3, 3\)"):
        model.set_params(warm_start=True, n_components=4).fit(X)


@pytest.mark.parametrize("is_fitted", [False, True])
@pytest.mark.parametrize("matrix_type", ["upper factor", "lower factor", "covariances"])
def test_assigned_attributes_determine_scores_and_samples(is_fitted, matrix_type):
    expected = make_random_mixture(3, 2)
    model = GaussianMixture(2, random_state=0)
    if is_fitted:
        model.fit(X).predict(X)  # The prediction caches an evaluator of the old parameters.
    model.weights_ = expected.weights
    model.means_ = expected.means
    if matrix_type == "covariances":
        model.covariances_ = expected.covariances
    elif matrix_type == "lower factor":
        model.precisions_cholesky_ = np.linalg.cholesky(np.linalg.inv(expected.covariances))
    else:
        model.precisions_cholesky_ = np.linalg.inv(np.linalg.cholesky(expected.covariances)).mT
    assert_all_close([model.score_samples(X)], [expected.logpdf(X)], 1e-10)
    assert_all_close(get_parameters(model.mixture_), get_parameters(expected), 1e-10)
    samples, labels = model.sample(40_000)
    assert (np.diff(labels) >= 0).all()
    assert labels.mean() == pytest.approx(expected.weights[1], abs=0.01)
    assert_all_close([np.cov(samples[labels == 1].T)], [expected.covariances[1]], 0.06)


def test_score_reflects_mutated_means_and_unnormalized_weights():
    model = GaussianMixture(2, covariance_type="spherical")
    model.weights_ = np.array([2.0, 0])
    model.means_ = np.array([[0.0], [1]])
    with pytest.raises(NotFittedError, match="precisions_cholesky_"):
        model.predict([[0]])
    model.precisions_cholesky_ = np.array([0.5, 1])
    for mean in 0, 3:
        model.means_[0] = mean
        assert model.score([[1]]) == pytest.approx(np.log(2 * norm(mean, 2).pdf(1)))


def test_sample_is_repeatable_only_with_integer_random_state():
    model = GaussianMixture(3, random_state=0).fit(X)
    assert (model.sample(5)[0] == model.sample(5)[0]).all()
    for random_state in None, np.random.RandomState(0), np.random.default_rng(0):
        model.set_params(random_state=random_state)
        assert (model.sample(5)[0] != model.sample(5)[0]).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_fit_of_few_rows_preserves_order_of_means_init(order, dtype):
    rng = np.random.default_rng(0)
    other_init_parameters = {"weights_init": [0.5, 0.5], "precisions_init": [[1.0], [1.0]]}
    for n in 2, 3, 5, 9, 50:
        rows = np.sort(rng.gamma(2, size=(n, 1)), axis=0).astype(dtype)
        means_init = rows[[0, -1]][order]
        for options in {}, other_init_parameters:
            model = GaussianMixture(2, covariance_type="diag", means_init=means_init, **options)
            model.fit(rows)
            assert model.means_[order[0], 0] <= model.means_[order[1], 0]


@pytest.mark.parametrize("d", [2, 10])
def test_bic_is_minimized_at_true_k_when_k_approaches_row_count(d):
    labels = np.arange(54) % 2
    rows = (np.random.default_rng(0).normal(size=(54, d)) + 60 * labels[:, None]).astype(np.float32)
    k_values = np.arange(1, 50)
    bic_values = [GaussianMixture(k, random_state=0).fit(rows).bic(rows) for k in k_values]
    assert np.isfinite(bic_values).all()
    assert k_values[np.argmin(bic_values)] == 2


@pytest.mark.parametrize("column_type", ["bimodal", "zeros", "integers", "binary", "constant"])
def test_bayesian_fit_returns_all_components_for_any_column_type(column_type):
    rng = np.random.default_rng(0)
    columns = {
        "bimodal": rng.normal(size=9000) + np.where(rng.random(9000) < 0.3, 8, 0),
        "zeros": rng.lognormal(size=9000) * np.where(rng.random(9000) < 0.3, 1, 0),
        "integers": rng.poisson(4, 9000),
        "binary": rng.integers(2, size=9000),
        "constant": np.full(9000, 3.0),
    }
    rows = columns[column_type][:, None]
    model = BayesianGaussianMixture(10, weight_concentration_prior=0.001).fit(rows)
    assert model.weights_.shape == (10,)
    assert model.covariances_.shape == (10, 1, 1)
    assert model.weights_.min() > 0
    assert model.weights_ @ model.means_ == pytest.approx(rows.mean(), rel=0.02)
    assert model.predict_proba(rows).sum(axis=1) == pytest.approx(1)


@parametrize_estimators
@pytest.mark.parametrize("options", [{"max_iter": 2, "tol": 1e-9}, {"max_iter": 40, "tol": 0}])
def test_reaching_max_iter_emits_one_sklearn_convergence_warning(estimator_class, options):
    with pytest.warns(ConvergenceWarning, match="did not converge") as caught_warnings:
        model = estimator_class(5, init_params="random", random_state=0, **options).fit(X)
    assert len(caught_warnings) == 1
    assert not model.converged_
    assert model.n_iter_ == options["max_iter"]


@pytest.mark.parametrize("options", [{}, SKLEARN_COMPATIBLE_OPTIONS])
def test_verbose_logs_initialization_and_iterations(options, capsys):
    model = GaussianMixture(3, verbose=2, verbose_interval=1, **options).fit(X)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Initialization 0"
    assert sum("Iteration" in line for line in lines) == model.n_iter_
    assert f"lower bound {model.lower_bound_:.5f}" in lines[-1]
    model.set_params(verbose=False).fit(X)
    assert capsys.readouterr() == ("", "")


@parametrize_estimators
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_components", 0),
        ("n_components", "many"),
        ("covariance_type", "round"),
        ("tol", -1),
        ("reg_covar", np.nan),
        ("max_iter", -1),
        ("n_init", 0),
        ("init_params", "best"),
        ("verbose_interval", 0),
    ],
)
def test_fit_rejects_invalid_parameter(estimator_class, name, value):
    with pytest.raises(ValueError, match=name):
        estimator_class(**{name: value}).fit(X)


@pytest.mark.parametrize("tol", [None, 1e-3])
def test_bayesian_warm_start_finds_new_clusters(tol):
    model = BayesianGaussianMixture(5, warm_start=True, tol=tol, random_state=0)
    model.fit(X[LABELS == 0])
    model.fit(X[LABELS == 0])
    assert adjusted_rand_score(LABELS, model.fit(X).predict(X)) > 0.99


@pytest.mark.parametrize("max_iter", [20, 40])
def test_fit_converges_with_max_iter_sufficient_for_sklearn(max_iter):
    rows = np.random.default_rng(0).normal(size=(2000, 2))
    assert GaussianMixture(5, max_iter=max_iter, random_state=0).fit(rows).converged_


def test_subclass_may_override_fit_but_not_private_sklearn_hook():
    class FitOverride(GaussianMixture):
        __hash__ = None

        def fit(self, X, y=None):
            return super().fit(X)

    class MStepOverride(FitOverride):
        def _m_step(self, *_):
            pass

    assert adjusted_rand_score(LABELS, FitOverride(3, random_state=0).fit_predict(X)) > 0.99
    with pytest.raises(TypeError, match="overrides _m_step"):
        MStepOverride(3).fit(X)


@pytest.mark.parametrize(
    "score_columns", [["a", "b"], ["b", "a"], [0, 1], ["0", "1"], ["a", 1], None]
)
@pytest.mark.parametrize("fit_columns", [["a", "b"], [0, 1], None])
def test_feature_name_validation_matches_sklearn(fit_columns, score_columns):
    rows, _ = make_clusters(50, 2, 1)

    def make_input(columns):
        return rows if columns is None else pd.DataFrame(rows, columns=columns)

    def get_score_or_error(model):
        model.fit(make_input(fit_columns))
        try:
            score = model.score(make_input(score_columns))
        except (UserWarning, ValueError, TypeError) as error:
            return str(error)
        return round(score, 4), list(getattr(model, "feature_names_in_", []))

    expected = get_score_or_error(sklearn.mixture.GaussianMixture())
    assert get_score_or_error(GaussianMixture()) == expected


@pytest.mark.parametrize("weight_type", [None, "frequency"])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_weighted_score_equals_weighted_mean_of_score_samples(weight_type, scale):
    X_train = np.random.default_rng(0).normal(size=(50, 2))
    model = GaussianMixture(weight_type=weight_type).fit(X_train)
    X_test = scale * X_train[:2]
    weights = [0.1, 0.2]
    expected = np.average(model.score_samples(X_test), weights=weights)
    assert model.score(X_test, sample_weight=weights) == pytest.approx(expected)
