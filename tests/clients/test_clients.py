"""Third-party libraries built on scikit-learn's mixtures, run with Mixtura's estimators instead.

The libraries are optional dependencies. `make clients` installs them and runs these tests.
"""

import numpy as np
import pandas as pd
import pytest
import sklearn.mixture
from sklearn.metrics import roc_auc_score

import mixtura
from tests.support import assert_all_close, make_clusters

pytestmark = pytest.mark.filterwarnings("ignore")  # The libraries emit unrelated warnings.

X, LABELS = make_clusters(600, 3, 3, separation=9)
X_WITH_OUTLIERS = np.r_[X, np.random.default_rng(0).uniform(-30, 30, (12, 3))]
IS_OUTLIER = np.arange(len(X_WITH_OUTLIERS)) >= len(X)


def patch_estimators(monkeypatch, module):
    """Replace the scikit-learn mixture classes in the namespace of `module` with Mixtura's."""
    for class_name in "GaussianMixture", "BayesianGaussianMixture":
        if hasattr(module, class_name):
            monkeypatch.setattr(module, class_name, getattr(mixtura, class_name))


def test_scikit_image_fisher_vector_matches_sklearn(monkeypatch):
    feature = pytest.importorskip("skimage.feature")
    parameters = {
        "covariance_type": "diag",
        "tol": 1e-4,
        "reg_covar": 1e-6,
        "init_params": "kmeans",
        "random_state": 0,
    }
    reference = feature.learn_gmm(X, n_modes=4, gm_args=parameters)
    model = mixtura.GaussianMixture(4, **parameters).fit(X)
    expected = feature.fisher_vector(X[:50], reference)
    assert_all_close([feature.fisher_vector(X[:50], model)], [expected], 1e-8)

    patch_estimators(monkeypatch, sklearn.mixture)
    model = feature.learn_gmm([X[:300], X[300:]], n_modes=4)
    assert isinstance(model, mixtura.GaussianMixture)
    assert np.isfinite(feature.fisher_vector(X[:50], model, improved=True)).all()


def test_rdt_normalizer_finds_modes_and_round_trips(monkeypatch):
    transformers = pytest.importorskip("rdt.transformers")
    patch_estimators(monkeypatch, sklearn.mixture)
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=3000) + 12 * rng.integers(3, size=3000)})
    normalizer = transformers.ClusterBasedNormalizer()
    transformed = normalizer.fit_transform(frame, "x")
    assert isinstance(normalizer._bgm_transformer, mixtura.BayesianGaussianMixture)
    assert normalizer.valid_component_indicator.tolist() == [True] * 3 + [False] * 7
    errors = (normalizer.reverse_transform(transformed) - frame).abs()
    assert errors.x.quantile(0.99) < 1e-9


def test_pyod_decision_scores_match_sklearn(monkeypatch):
    module = pytest.importorskip("pyod.models.gmm")
    expected = module.GMM(3, random_state=0).fit(X_WITH_OUTLIERS).decision_scores_
    patch_estimators(monkeypatch, module)
    detector = module.GMM(3, random_state=0).fit(X_WITH_OUTLIERS)
    assert isinstance(detector.detector_, mixtura.GaussianMixture)
    assert_all_close([detector.decision_scores_], [expected], 1e-8)


@pytest.mark.parametrize(
    ("module_name", "class_name"),
    [
        ("gmm_classifier", "GMMClassifier"),
        ("bayesian_gmm_classifier", "BayesianGMMClassifier"),
    ],
)
def test_scikit_lego_classifier_matches_sklearn(module_name, class_name, monkeypatch):
    module = pytest.importorskip(f"sklego.mixture.{module_name}")
    model = getattr(module, class_name)(n_components=2, random_state=0)
    X_test = X_WITH_OUTLIERS[::7]
    expected = model.fit(X, LABELS).predict_proba(X_test)
    patch_estimators(monkeypatch, module)
    actual = model.fit(X, LABELS).predict_proba(X_test)
    assert_all_close([actual], [expected], 1e-8)
    assert all(hasattr(class_model, "mixture_") for class_model in model.gmms_.values())


@pytest.mark.parametrize(
    ("module_name", "class_name"),
    [
        ("gmm_outlier_detector", "GMMOutlierDetector"),
        ("bayesian_gmm_detector", "BayesianGMMOutlierDetector"),
    ],
)
def test_scikit_lego_detector_finds_outliers(module_name, class_name, monkeypatch):
    module = pytest.importorskip(f"sklego.mixture.{module_name}")
    patch_estimators(monkeypatch, module)
    model = getattr(module, class_name)(n_components=3, random_state=0).fit(X)
    assert hasattr(model.gmm_, "mixture_")
    assert roc_auc_score(IS_OUTLIER, model.predict(X_WITH_OUTLIERS) == -1) > 0.95
