"""Selection among factor models, and on data with many columns."""

import pickle

import numpy as np
import pytest

import mixtura
from tests.support import make_factor_clusters, make_latent_clusters


@pytest.mark.parametrize(
    ("n", "d", "k", "q", "mean_scale", "is_shared", "expected_covariance"),
    [
        (600, 120, 4, 3, 0.0, False, "factor"),
        (600, 200, 3, 4, 0.6, True, "factor"),
        (400, 120, 1, 4, 0.0, False, "factor"),
        (80, 600, 5, 0, 0.6, False, "EII"),
        (30, 500, 1, 0, 0.0, False, "EII"),
    ],
)
def test_select_finds_planted_model_of_wide_data(
    n, d, k, q, mean_scale, is_shared, expected_covariance
):
    X, _ = make_factor_clusters(n, d, k, q, 0, mean_scale, is_shared)
    selection = mixtura.select(X)
    assert (selection.best.covariance, selection.best.k) == (expected_covariance, k)
    assert selection.best.n_factors == (q or None)
    assert selection[expected_covariance, k] is selection.best
    table = selection.table
    best_index = np.nanargmin(table["adjusted_criterion"])
    assert table["bic"][best_index] == selection.best.bic
    assert table["status"][table["covariance"].index("VVV")].startswith("skipped")


@pytest.mark.parametrize("k", [1, 4])
def test_select_finds_clusters_within_shared_subspace(k):
    X, _ = make_latent_clusters(400, 120, k, 20)
    best = mixtura.select(X).best
    assert (best.k, best.n_factors) == (k, 20)
    assert (best.mixture.loadings == best.mixture.loadings[0]).all()


def test_select_finds_clusters_of_sparse_flags():
    rng = np.random.default_rng(0)
    X = rng.random((600, 150)) < rng.beta(0.5, 3, (4, 150))[np.arange(600) % 4]
    assert mixtura.select(X.astype(float), [1, 3, 4, 5], covariance="factor").best.k == 4


def test_select_finds_no_clusters_in_independent_sparse_flags():
    X = np.random.default_rng(0).random((400, 100)) < np.geomspace(0.005, 0.2, 100)
    assert mixtura.select(X.astype(float), covariance="factor").best.k == 1


@pytest.mark.parametrize("criterion", ["bic", "icl", "cv"])
def test_select_compares_factor_models_with_structures(criterion):
    X, _ = make_factor_clusters(400, 20, 2, 2, mean_scale=2.0)
    selection = mixtura.select(
        X, [1, 2, 3], covariance=["diag", "factor"], n_factors=2, criterion=criterion
    )
    assert (selection.best.covariance, selection.best.k) == ("factor", 2)
    assert len(selection.table["k"]) == 6
    fit = mixtura.fit(X, 2, covariance="factor", n_factors=2)
    assert selection.best.bic == pytest.approx(fit.bic, abs=0.1)
    assert pickle.loads(pickle.dumps(selection))["factor", 3].k == 3


@pytest.mark.parametrize(("n", "k", "q"), [(480, 8, 0), (600, 4, 3)])
def test_automatic_component_count_finds_clusters_of_wide_data(n, k, q):
    X, _ = make_factor_clusters(n, 150, k, q, mean_scale=0.8)
    estimator = mixtura.GaussianMixture("auto", random_state=0).fit(X)
    assert estimator.covariances_.shape == (k, 150, 150)


def test_select_refuses_factor_count_without_factor_models():
    with pytest.raises(ValueError, match="n_factors requires covariance='factor'"):
        mixtura.select(np.eye(5), covariance="diag", n_factors=1)
