"""Guarantees 7 and 8: thread and fork safety, global state, and determinism across threads."""

import operator
import os
import pickle
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from threadpoolctl import threadpool_info, threadpool_limits

import mixtura
from tests.guarantees.edge_cases import scale_max_examples, seeds
from tests.guarantees.entry_points import parametrize_entry_points
from tests.guarantees.subprocesses import requires_linux, run_script
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_all_close,
    get_parameters,
    make_clusters,
)

X, LABELS = make_clusters(3000, 4, 3, separation=8)
X_WIDE, _ = make_clusters(900, 20, 2, separation=20)


def fit_and_predict(class_name, k=3, **parameters):
    model = getattr(mixtura, class_name)(k, random_state=0, **parameters)
    return model.fit(X, LABELS).predict_proba(X)


JOBS = [
    lambda: mixtura.fit(X, 3).mixture.logpdf(X),
    lambda: mixtura.fit(X_WIDE, 2).mixture.means,
    lambda: mixtura.select(X[:200], [1, 2, 3]).table["bic"],
    lambda: mixtura.fit(X[:200], 3).bootstrap(X[:200], 50).errors.means,
    lambda: mixtura.GaussianMixture(3, random_state=0).partial_fit(X).means_,
    partial(fit_and_predict, "BayesianGaussianMixture"),
    partial(fit_and_predict, "MixtureClassifier", 2),
]
# scikit-learn's k-means sets and restores the BLAS thread limit, so concurrent calls can race.
JOBS += 4 * [partial(fit_and_predict, "GaussianMixture", init_params="kmeans", n_init=4)]


def get_global_state():
    return [
        threadpool_info(),
        list(warnings.filters),
        pickle.dumps(np.random.get_state()),  # noqa: NPY002
        random.getstate(),
        np.geterr(),
        np.get_printoptions(),
        dict(os.environ),
        signal.getsignal(signal.SIGINT),
        set(threading.enumerate()),
    ]


def test_concurrent_fits_equal_serial_fits_and_preserve_global_state():
    expected = [job() for job in JOBS]
    with threadpool_limits(2, "blas"):
        initial_state = get_global_state()
        with ThreadPoolExecutor(len(JOBS)) as pool:
            actual = list(pool.map(operator.call, JOBS))
        assert get_global_state() == initial_state
    np.testing.assert_equal(actual, expected)


def test_concurrent_queries_on_one_model_equal_serial_queries():
    model = mixtura.GaussianMixture(3, random_state=0).fit(X)
    X_missing = add_missing_values(X[:500], 0.01)

    def make_queries(model, mixture):
        return 3 * [
            lambda: model.predict_proba(X_missing),
            lambda: model.score_samples(X_missing.astype(np.float32)),
            lambda: mixture.tail_probability(X),
            lambda: mixture.impute(X_missing, draw=True, seed=0),
            lambda: mixture.regress(X[:, 1:], 0),
            lambda: mixture.regress(X[:, :2], [2, 3]),
        ]

    # The serial queries use a copy, so that the concurrent ones start with empty caches.
    model_copy = pickle.loads(pickle.dumps(model))
    expected = [query() for query in make_queries(model_copy, model.mixture_)]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(operator.call, make_queries(model, model.mixture_)))
    np.testing.assert_equal(actual, expected)


def test_fit_is_independent_of_numpy_error_state():
    X_rounded = np.round(X[:300] * 3)
    expected = mixtura.fit(X_rounded, 5).mixture
    with np.errstate(all="raise"):
        actual = mixtura.fit(X_rounded, 5).mixture
        assert_all_close(get_parameters(actual), get_parameters(expected), 0)


@requires_linux
def test_fit_in_forked_child_equals_fit_in_parent(tmp_path):
    script = """
        import os, signal
        import numpy as np
        import mixtura

        X = np.random.default_rng(0).normal(size=(60_000, 16))
        X += np.arange(60_000)[:, None] % 3 * 9

        def run_fits():
            model = mixtura.GaussianMixture(3, init_params="kmeans", random_state=0, threads=2)
            mixture = mixtura.fit(X, 3, starts=1, threads=2).mixture
            return [model.fit(X).means_.tolist(), mixture.logpdf(X, threads=2).tolist()]

        expected = run_fits()
        if os.fork() == 0:
            signal.alarm(100)
            os._exit(0 if run_fits() == expected else 1)
        _, status = os.wait()
        assert status == 0
    """
    run_script(script, tmp_path, os.environ | {"OMP_NUM_THREADS": "2"})


@requires_linux
@pytest.mark.parametrize("row_count", [2000, 40_000])  # 40,000 rows use worker threads.
def test_kmeans_init_terminates_when_fork_precedes_import(tmp_path, row_count):
    script = f"""
        import os, signal
        import numpy as np
        from sklearn.cluster import KMeans

        X = np.random.default_rng(0).normal(size=({row_count}, 2))
        X[::2] += 9
        KMeans(3, n_init=1).fit(X)  # Start the OpenMP worker threads.
        if os.fork() == 0:
            signal.alarm(100)
            import mixtura
            model = mixtura.GaussianMixture(2, init_params="kmeans", threads=2).fit(X)
            os._exit(0 if np.allclose(model.weights_, 0.5) else 1)
        _, status = os.wait()
        assert status == 0
    """
    run_script(script, tmp_path, os.environ | {"OMP_NUM_THREADS": "2"})


@parametrize_entry_points
@scale_max_examples(0.04)
@given(seeds)
def test_fit_is_bit_identical_for_any_mixtura_and_blas_thread_count(entry_point, seed):
    rng = np.random.default_rng(seed)
    d = rng.choice([1, 3, 8, 24])
    k = rng.integers(1, 5)
    n = rng.choice([30_000, 300_000]) // d
    X, _ = make_clusters(n, d, k, seed, separation=6)
    X = add_missing_values(X, rng.choice([0, 0, 0.002]))
    X = X.astype(rng.choice(["float32", "float64"]))
    if rng.random() < 0.2:
        X = np.c_[X, X.sum(axis=1)]
    options = {
        "covariance": rng.choice(ALL_COVARIANCES),
        "method": rng.choice(["soft", "hard", "sgd", "variational"]),
    }
    with threadpool_limits(1, "blas"):
        expected = entry_point(X, k, threads=1, **options)
    with threadpool_limits(2, "blas"):
        actual = entry_point(X, k, threads=rng.integers(2, 8), **options)
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 0)
    assert actual.notes == expected.notes
    assert actual.log_likelihood == expected.log_likelihood
