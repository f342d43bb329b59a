"""`GaussianMixture` with factor covariances and on wide data, and what it keeps of its fit."""

import pickle

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture as SklearnGaussianMixture
from sklearn.utils.estimator_checks import check_estimator

import mixtura
from mixtura import BayesianGaussianMixture, GaussianMixture, Mixture
from mixtura.estimators.derived_attributes import MATRIX_ATTRIBUTES
from mixtura.estimators.fitted_attributes import MIN_LARGE_MATRIX_COLUMNS
from tests.distribution.support import make_factor_mixture
from tests.support import compute_log_joint, make_clusters

X, LABELS = make_factor_mixture(2, 12, separation=3).sample(400, seed=0, return_labels=True)


def make_estimator(**changes):
    options = {"n_components": 2, "covariance_type": "factor", "n_factors": 2, "random_state": 0}
    return GaussianMixture(**options | changes)


def test_factor_estimator_passes_sklearn_checks():
    results = check_estimator(GaussianMixture(covariance_type="factor"), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 35


@pytest.mark.parametrize("options", [{}, {"shrinkage": 0.3}, {"family": "t"}, {"n_factors": None}])
def test_factor_estimator_matches_fit(options):
    model = make_estimator(**options).fit(X)
    expected = mixtura.fit(X, 2, covariance="factor", seed=0, **{"n_factors": 2} | options)
    assert model.n_factors_ == 2
    np.testing.assert_array_equal(model.loadings_, expected.mixture.loadings)
    np.testing.assert_array_equal(model.specific_variances_, expected.mixture.specific_variances)
    assert model.bic(X) == pytest.approx(expected.bic)
    assert model.aic(X) == pytest.approx(expected.aic)
    assert adjusted_rand_score(model.predict(X), LABELS) == 1


def test_matrices_of_factor_fit_are_computed_on_access():
    model = make_estimator().fit(X)
    model.sample(3)
    model.bic(X)
    assert not set(dir(model)) & set(MATRIX_ATTRIBUTES)
    covariances = model.loadings_ @ model.loadings_.mT
    covariances += model.specific_variances_[:, None] * np.eye(12)
    np.testing.assert_allclose(model.covariances_, covariances)
    np.testing.assert_allclose(model.precisions_, np.linalg.inv(covariances), atol=1e-10)
    assert not model.covariances_.flags.writeable
    reference = SklearnGaussianMixture(2)
    for name in "weights_", "means_", "precisions_cholesky_":
        setattr(reference, name, getattr(model, name))
    np.testing.assert_allclose(model.score_samples(X), reference.score_samples(X))
    np.testing.assert_allclose(model.predict_proba(X), reference.predict_proba(X), atol=1e-10)
    assert not vars(model).keys() & MATRIX_ATTRIBUTES


def test_assigned_factors_define_model():
    model = make_estimator().fit(X)
    model.predict(X)
    model.loadings_ = model.loadings_[..., :1] * 2
    model.specific_variances_ *= 3
    full = Mixture(model.weights_, model.means_, model.covariances_)
    np.testing.assert_allclose(model.score_samples(X), logsumexp(compute_log_joint(full, X), 1))
    assert model.aic(X) == pytest.approx(2 * (1 + 2 * 3 * 12) - 2 * full.logpdf(X).sum())
    model.covariances_ = full.covariances
    with pytest.raises(ValueError, match="covariances_ was assigned"):
        model.predict(X)


def test_unfitted_estimator_has_no_matrices():
    model = clone(make_estimator().fit(X))
    assert not any(hasattr(model, name) for name in [*MATRIX_ATTRIBUTES, "loadings_"])
    with pytest.raises(NotFittedError):
        _ = model.mixture_


def test_refit_with_other_covariance_type_replaces_attributes():
    model = make_estimator().fit(X)
    model.set_params(covariance_type="diag", n_factors=None).fit(X)
    assert model.loadings_ is model.specific_variances_ is model.n_factors_ is None
    assert model.covariances_.shape == (2, 12)
    with pytest.raises(ValueError, match="warm_start=False"):
        model.set_params(covariance_type="factor", warm_start=True).fit(X)
    assert model.set_params(warm_start=False).fit(X).covariances_.shape == (2, 12, 12)


@pytest.mark.parametrize(
    "options",
    [
        {"init_params": "kmeans"},
        {"init_params": "k-means++", "n_init": 3},
        {"init_params": "random_from_data", "n_init": 4},
        {"init_params": "random", "n_init": 2},
        {"weights_init": [0.5, 0.5]},
        {"tol": 1e-4, "reg_covar": 1e-6},
        {"n_components": "auto"},
    ],
    ids=str,
)
def test_initializations_reach_optimum(options):
    expected = make_estimator().fit(X).score(X)
    assert make_estimator(**options).fit(X).score(X) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_means_init_and_warm_start_keep_component_order(order):
    rows = np.c_[X, np.ones(len(X))]
    means = np.array([rows[label == LABELS].mean(0) for label in order])
    model = make_estimator(means_init=means, n_factors=None, warm_start=True).fit(rows)
    np.testing.assert_allclose(model.means_, means, atol=1e-3)
    model.set_params(means_init=None).fit(rows)
    np.testing.assert_allclose(model.means_, means, atol=1e-3)
    assert model.n_factors_ == 2


def test_float32_fit_has_float32_attributes():
    rows = X.astype(np.float32)
    model = make_estimator().fit(rows)
    arrays = (
        model.loadings_,
        model.specific_variances_,
        model.covariances_,
        model.score_samples(rows),
    )
    assert {array.dtype for array in arrays} == {rows.dtype}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda X: make_estimator().partial_fit(X), "not support covariance_type='factor'"),
        (GaussianMixture(shrinkage=0.5).partial_fit, "partial_fit does not support shrinkage"),
        (make_estimator(precisions_init=np.ones((2, 12))).fit, "precisions_init cannot"),
        (make_estimator(covariance_type="full").fit, "requires covariance_type='factor'"),
        (make_estimator(n_factors=13).fit, "n_factors=13 exceeds"),
        (BayesianGaussianMixture(covariance_type="factor").fit, "Use GaussianMixture"),
    ],
)
def test_unsupported_combinations_are_rejected(method, message):
    with pytest.raises(ValueError, match=message):
        method(X)


@pytest.mark.parametrize("covariance_type", ["full", "diag", "factor"])
@pytest.mark.parametrize("name", ["weights_", "means_", "covariances_"])
def test_calibration_is_kept_until_a_parameter_changes(covariance_type, name):
    expected = mixtura.fit(X, 2, covariance=covariance_type, seed=0).mixture
    model = GaussianMixture(2, covariance_type=covariance_type, random_state=0).fit(X)
    model = pickle.loads(pickle.dumps(model))
    assert model.mixture_.tail_calibration is not None
    np.testing.assert_allclose(model.mixture_.tail_probability(X), expected.tail_probability(X))
    if covariance_type == "factor" and name == "covariances_":
        name = "loadings_"
    getattr(model, name)[0] *= 1.1
    assert model.mixture_.tail_calibration is None


def test_criteria_use_effective_parameters_unless_reg_covar_is_set():
    rows = make_clusters(60, 100, 2)[0]
    model = GaussianMixture(2, random_state=0).fit(rows)
    expected = mixtura.fit(rows, 2, seed=0)
    assert model.bic(rows) == pytest.approx(expected.bic)
    nominal_count = 1 + 2 * 100 + 100 * 101
    assert expected.n_parameters < nominal_count
    model = GaussianMixture(2, reg_covar=0.1, init_params="kmeans", random_state=0).fit(rows)
    assert model.aic(rows) == pytest.approx(2 * nominal_count - 2 * 60 * model.score(rows))


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_deferred_precisions_invert_covariances_after_each_fit(covariance_type):
    d = MIN_LARGE_MATRIX_COLUMNS
    model = GaussianMixture(covariance_type=covariance_type, reg_covar=0.1, max_iter=2)
    for seed in range(2):
        model.fit(np.random.default_rng(seed).normal(size=(30, d)))
        assert "precisions_" not in vars(model)
        restored = pickle.loads(pickle.dumps(model))
        for estimator in model, restored:
            assert estimator.precisions_ is estimator.precisions_
            assert np.allclose(estimator.precisions_ @ estimator.covariances_, np.eye(d))


def test_factor_fit_without_iterations_returns_initialization():
    model = make_estimator(max_iter=0).fit(X)
    assert (model.n_iter_, model.converged_) == (0, False)
    assert np.isfinite(model.score(X))
