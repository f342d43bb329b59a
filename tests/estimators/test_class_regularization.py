"""The regularization of `MixtureClassifier`, and its factor covariances."""

import pickle

import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.datasets import load_breast_cancer, load_digits, make_classification
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.model_selection import StratifiedKFold, cross_val_score

from mixtura import MixtureClassifier
from mixtura.estimators.class_regularization import _compute_log_joints, _group_rows
from tests.support import estimate_from_labels

DATASETS = {
    "digits": lambda: load_digits(return_X_y=True),
    "breast cancer": lambda: load_breast_cancer(return_X_y=True),
    "synthetic": lambda: make_classification(
        300, 40, n_informative=12, n_redundant=0, n_clusters_per_class=1, random_state=0
    ),
}


def make_classes(class_size, d, seed=0):
    """Return rows of three classes, which differ in their means and in two factors."""
    rng = np.random.default_rng(seed)
    y = np.arange(3 * class_size) % 3
    factors = np.einsum("iq,iqa->ia", rng.normal(size=(len(y), 2)), rng.normal(size=(3, 2, d))[y])
    return rng.normal(0, 0.5, (3, d))[y] + factors + rng.normal(size=(len(y), d)), y


@pytest.mark.parametrize("d", [3, 20])
@pytest.mark.parametrize("is_tied", [False, True])
def test_leave_one_out_scores_match_refits(is_tied, d):
    X, y = make_classes(6, d)
    target = np.linspace(1, 2, d)
    data = _group_rows(X, np.ones(len(y)), y, has_sampling_weights=False)

    actual = _compute_log_joints(data, slice(None), target, np.r_[0.5], np.r_[1.5], is_tied)[0]

    expected = np.empty(actual.shape)
    for i, row in enumerate(X):
        groups = [X[(y == j) & (np.arange(len(y)) != i)] for j in range(3)]
        for j, group in enumerate(groups):
            members = groups if is_tied else [group]
            residuals = np.vstack([member - member.mean(0) for member in members])
            pseudo_count = 0.5 * 6 * len(members)
            scatter = residuals.T @ residuals + pseudo_count * np.diag(target)
            covariance = scatter / (len(residuals) + pseudo_count)
            expected[j, i] = multivariate_normal(group.mean(0), covariance).logpdf(row)
    assert actual - actual[0, 0] == pytest.approx(expected - expected[0, 0], abs=1e-9)


@pytest.mark.parametrize("dataset_name", DATASETS)
def test_default_matches_best_regularized_qda(dataset_name):
    X, y = DATASETS[dataset_name]()
    folds = StratifiedKFold(5, shuffle=True, random_state=0)

    accuracy = cross_val_score(MixtureClassifier(), X, y, cv=folds).mean()

    expected = max(
        cross_val_score(QuadraticDiscriminantAnalysis(reg_param=value), X, y, cv=folds).mean()
        for value in (0.001, 0.01, 0.1, 0.5, 0.9)
    )
    assert accuracy > expected - np.sqrt(expected * (1 - expected) / len(y))


def test_integer_weights_choose_regularization_of_repeated_rows():
    X, y = make_classes(15, 20)
    counts = np.random.default_rng(0).choice([1, 1, 1, 2], len(y))

    actual = MixtureClassifier().fit(X, y, sample_weight=counts).mixture_

    expected = MixtureClassifier().fit(X.repeat(counts, 0), y.repeat(counts)).mixture_
    assert actual.covariances == pytest.approx(expected.covariances)


@pytest.mark.parametrize("shrinkage", [0, 0.3, 1])
def test_fixed_shrinkage_mixes_class_covariances_with_pooled_variances(shrinkage):
    X, y = make_classes(30, 8)
    weights, _, covariances = estimate_from_labels(X, y, "full")
    target = np.eye(8) * np.average(covariances, 0, weights)

    model = MixtureClassifier(shrinkage=shrinkage).fit(X, y)

    expected = (1 - shrinkage) * covariances + shrinkage * target
    assert model.mixture_.covariances == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("n_components", [1, 2])
def test_factor_classifier_keeps_its_layout_with_priors(n_components):
    X, y = make_classes(200, 30)
    options = {"covariance_type": "factor", "n_factors": 2, "priors": [0.3, 0.3, 0.4]}

    model = MixtureClassifier(n_components, **options).fit(X[:300], y[:300])

    assert model.mixture_.loadings.shape == (3 * n_components, 30, 2)
    assert np.bincount(model.component_classes_, model.mixture_.weights) == pytest.approx(
        options["priors"]
    )
    assert model.score(X[300:], y[300:]) > 0.95


def test_pickle_without_regularization_parameters_loads_with_defaults():
    X, y = make_classes(30, 4)
    model = MixtureClassifier().fit(X, y)
    del model.shrinkage, model.n_factors

    loaded = pickle.loads(pickle.dumps(model))

    assert loaded.get_params() == MixtureClassifier().get_params()
    assert (loaded.fit(X, y).predict(X) == model.predict(X)).all()
