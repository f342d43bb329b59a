"""Stochastic EM approaches the optimum of batch EM, for any row order and input type."""

import numpy as np
import pytest

import mixtura
from mixtura.data.splitting import Sharding
from tests.data.inputs import INPUT_FACTORIES, REPRESENTATIVE_INPUTS, reduce_size_limits
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_fits_identical,
    assert_has_structure,
    ignore_convergence_warning,
    make_clusters,
    make_random_mixture,
)

N = 60_000
K = 4
X, LABELS = make_clusters(N, 3, K, separation=5)
INITIAL_MIXTURE = mixtura.Mixture(
    np.full(K, 1 / K), make_random_mixture(3, K, separation=5).means + 0.6, np.full((K, 3), 3)
)
ROW_ORDERS = {
    "shuffled": np.arange(N),
    "sorted": np.argsort(LABELS, kind="stable"),
    "interleaved": np.argsort(LABELS, kind="stable").reshape(K, -1).T.ravel(),
}


def fit_one_epoch(data, **options):
    fit = mixtura.fit(data, K, init=INITIAL_MIXTURE, method="sgd", max_iter=1, **options)
    assert fit.n_iter == 1
    return fit


def compute_suboptimality(fit, rows, **options):
    """Return the log-likelihood per row by which batch EM on `rows` exceeds `fit`."""
    optimum = mixtura.fit(rows, K, init=INITIAL_MIXTURE, **options)
    return (optimum.log_likelihood - fit.log_likelihood) / optimum.n_rows


@pytest.mark.parametrize(("n", "shard_count"), [(1, 3), (1000, 7), (100_003, 16)])
def test_shards_partition_rows_evenly(n, shard_count):
    sharding = Sharding.create_random(n, shard_count, np.random.default_rng(0), 50)

    shards = [sharding.get_shard_indices(i) for i in range(shard_count)]

    assert np.sort(np.concatenate(shards)).tolist() == list(range(n))
    if n >= 1000:
        assert max(np.diff(shard).max() for shard in shards) <= n / 25


@ignore_convergence_warning
@pytest.mark.parametrize("order", ROW_ORDERS)
def test_one_epoch_approaches_optimum_for_any_row_order(order):
    fit = fit_one_epoch(X[ROW_ORDERS[order]])

    assert compute_suboptimality(fit, X) < 0.003
    assert fit.log_likelihood / N > INITIAL_MIXTURE.logpdf(X).mean() + 0.1
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(X).sum())


@ignore_convergence_warning
@pytest.mark.parametrize("input_type", REPRESENTATIVE_INPUTS)
def test_one_epoch_approaches_optimum_for_any_input_type(input_type, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    rows = add_missing_values(X[ROW_ORDERS["sorted"]], 0.02)
    weights = np.arange(N) % 3
    data, input_options = INPUT_FACTORIES[input_type](rows, tmp_path, weights=weights)

    fit = fit_one_epoch(data, **{"weights": weights} | input_options)

    assert compute_suboptimality(fit, rows, weights=weights) < 0.01


@ignore_convergence_warning
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_sgd_preserves_covariance_structure(covariance):
    rows = X[:20_000]

    fit = fit_one_epoch(rows, covariance=covariance)

    assert compute_suboptimality(fit, rows, covariance=covariance) < 0.02
    assert_has_structure(fit.mixture.covariances, covariance)


@ignore_convergence_warning
def test_sgd_supports_labels_noise_and_fixed_parameters():
    rows = X.copy()
    rows[::40] = np.random.default_rng(0).uniform(-30, 30, rows[::40].shape)
    options = {
        "noise": True,
        "labels": np.where(np.arange(N) % 40 == 1, LABELS, -1),
        "fixed": {"weights": [0.2, np.nan, np.nan, np.nan]},
    }

    fit = fit_one_epoch(rows, **options)

    assert compute_suboptimality(fit, rows, **options) < 0.003
    assert fit.mixture.weights[0] == 0.2


def test_sgd_converges_in_few_epochs_independent_of_thread_count():
    fit = mixtura.fit(X, K, method="sgd", threads=1)

    assert_fits_identical(mixtura.fit(X, K, method="sgd", threads=2), fit)
    assert fit.converged
    assert fit.n_iter < 6
    assert fit.log_likelihood > mixtura.fit(X, K).log_likelihood - 1e-3 * N


@ignore_convergence_warning
def test_sgd_is_scale_equivariant():
    scales = np.array([1e-6, 1, 1e9])

    scaled_mixture = mixtura.fit(X * scales, K, method="sgd", max_iter=1).mixture

    expected = mixtura.fit(X, K, method="sgd", max_iter=1).mixture
    np.testing.assert_allclose(scaled_mixture.means / scales, expected.means, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_sgd_preserves_rare_cluster(seed):
    rng = np.random.default_rng(seed)
    common_rows, _ = make_clusters(500_000, 2, 3, separation=6)
    rows = rng.permutation(np.r_[common_rows, rng.normal(40, 1, (30, 2))])
    optimum = mixtura.fit(rows, 4)

    fit = mixtura.fit(rows, 4, method="sgd", init=optimum.mixture)

    assert fit.mixture.weights[-1] * len(rows) == pytest.approx(30, abs=3)
    assert fit.log_likelihood > optimum.log_likelihood - 30


def test_select_with_sgd_recovers_cluster_count():
    rows, _ = make_clusters(40_000, 3, 3, separation=9)

    best_fit = mixtura.select(rows, covariance="VVV", method="sgd").best

    assert best_fit.k == 3
    assert best_fit.method == "sgd"
