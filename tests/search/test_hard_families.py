"""The default search reaches the optimum of the true labels where EM from k-means does not."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import mixtura
from benchmarks.hard_families import HARD_FAMILIES
from mixtura.search.multistart import MultistartSearch
from tests.support import add_missing_values, make_clusters


def compute_deficit(rows, labels, **options):
    """Return the nats by which a default fit ends below the fit from the true `labels`."""
    k = labels.max() + 1
    expected = mixtura.fit(rows, k, init=labels, **options)
    return expected.log_likelihood - mixtura.fit(rows, k, **options).log_likelihood


@pytest.mark.parametrize("is_sorted", [False, True], ids=["shuffled", "sorted"])
@pytest.mark.parametrize("family", HARD_FAMILIES)
def test_search_reaches_optimum_of_true_labels(family, is_sorted):
    rows, labels = HARD_FAMILIES[family](np.random.default_rng(100 + is_sorted))
    order = np.argsort(labels, kind="stable") if is_sorted else slice(None)

    assert compute_deficit(rows[order], labels[order]) < max(1, len(rows) / 10_000)


@pytest.mark.parametrize("method", ["hard", "sgd", "variational"])
@pytest.mark.parametrize("seed", range(2))
def test_every_method_separates_parallel_clusters(method, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=12_000)
    rows = rng.normal(size=(len(labels), 20)) * np.r_[1, np.full(19, 30)]
    rows[:, 0] += 8 * labels
    rows = rows @ np.linalg.qr(rng.normal(size=(20, 20))).Q

    mixture = mixtura.fit(rows, 3, method=method).mixture

    assert adjusted_rand_score(labels, mixture.predict(rows)) > 0.99


@pytest.mark.parametrize("seed", range(8))
def test_search_reaches_optimum_with_many_missing_values(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(6, size=1500)
    rows = 6 * rng.normal(size=(6, 4))[labels] + rng.normal(size=(1500, 4))

    assert compute_deficit(add_missing_values(rows, 0.35), labels) < 1


@pytest.mark.parametrize("seed", range(4))
def test_search_recovers_clusters_with_fewer_rows_than_columns(seed):
    labels = np.arange(3).repeat(40)
    rows = np.random.default_rng(seed).normal(size=(120, 150)) + 8 * np.eye(150)[labels]

    assert adjusted_rand_score(labels, mixtura.fit(rows, 3).mixture.predict(rows)) == 1


@pytest.fixture
def short_runs(monkeypatch):
    """The list of the short runs of all searches."""
    runs = []
    add_short_run = MultistartSearch.add_short_run

    def record_short_run(*arguments):
        runs.append(add_short_run(*arguments))
        return runs[-1]

    monkeypatch.setattr(MultistartSearch, "add_short_run", record_short_run)
    return runs


@pytest.mark.parametrize(("n", "d", "k"), [(200, 2, 3), (2000, 8, 4), (900, 60, 3)])
def test_separated_clusters_cost_one_short_run(n, d, k, short_runs):
    mixtura.fit(make_clusters(n, d, k, separation=40)[0], k)

    assert len(short_runs) == 1


def test_too_few_components_cause_restarts(short_runs):
    mixtura.fit(make_clusters(2000, 3, 6, separation=40)[0], 2)

    assert len(short_runs) >= 3
