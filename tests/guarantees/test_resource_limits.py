"""Guarantee 5: working memory is independent of n, and an oversized job is rejected early."""

import tracemalloc
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest

import mixtura
from mixtura.data import dataset
from tests.cli.support import get_cli_error
from tests.guarantees.entry_points import fit_with_estimator, fit_with_function
from tests.guarantees.subprocesses import requires_linux, run_script
from tests.support import add_missing_values, make_clusters

X_WIDE = np.random.default_rng(0).normal(size=(4, 20_000))


@contextmanager
def trace_allocations():
    """Enable `tracemalloc`, and yield a function that returns the peak allocation in bytes."""
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


fit_on_one_thread = partial(mixtura.fit, threads=1)

JOBS = {
    "one component": partial(fit_on_one_thread, k=1),
    "default": partial(fit_on_one_thread, k=3),
    "hard": partial(fit_on_one_thread, k=3, method="hard", covariance="diag"),
    "variational": partial(fit_on_one_thread, k=3, method="variational"),
    "sgd": partial(fit_on_one_thread, k=3, method="sgd", max_iter=1, tol=0),
    "noise": partial(fit_on_one_thread, k=3, noise=True, starts=1),
    "missing values": partial(fit_on_one_thread, k=3, starts=1),
    "estimator": mixtura.GaussianMixture(3, random_state=0, threads=1).fit,
    "select": partial(mixtura.select, k=[2, 3], covariance="VVI", threads=1),
}


@pytest.mark.parametrize("job_name", JOBS)
def test_peak_memory_is_independent_of_row_count(job_name, monkeypatch):
    # Lower the limits on the sizes of a sample and a block, so that 200,000 rows exceed both.
    monkeypatch.setattr(dataset, "MAX_VALUES_IN_MEMORY", 2**16)
    monkeypatch.setattr(dataset, "MAX_BLOCK_VALUES", 2**16)
    X, _ = make_clusters(100_000, 4, 3, separation=20)
    X = np.tile(X, (8, 1))
    X += np.random.default_rng(0).random(X.shape)
    if job_name == "missing values":
        X = add_missing_values(X, 0.01)
    run_job = JOBS[job_name]
    run_job(X[:50_000])  # Exclude imports and compilation from the measurement.

    peak_bytes = {}
    for row_count in 200_000, 800_000:
        with trace_allocations() as get_peak_bytes:
            run_job(X[:row_count])
            peak_bytes[row_count] = get_peak_bytes()
    bytes_per_row = (peak_bytes[800_000] - peak_bytes[200_000]) / 600_000
    assert bytes_per_row < 1


ENTRY_POINTS = {
    "fit": fit_with_function,
    "estimator": fit_with_estimator,
    "partial_fit": lambda X, k: mixtura.GaussianMixture(k, means_init=X[:k]).partial_fit(X),
    "variational estimator": partial(fit_with_estimator, method="variational"),
    "select": partial(mixtura.select, covariance="full"),
    "fit_many": lambda X, k: mixtura.fit_many([X], k),
    "classifier": lambda X, k: mixtura.MixtureClassifier().fit(X, [0, 0, 1, 1]),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_oversized_covariance_is_rejected_before_allocation(entry_point):
    entry_point(X_WIDE[:, :2], 1)  # Exclude imports and compilation from the measurement.
    with trace_allocations() as get_peak_bytes:
        with pytest.raises(ValueError, match=r"268,435,456.*diag"):
            entry_point(X_WIDE, 1)
        assert get_peak_bytes() < 20e6


def test_cli_fit_rejects_oversized_covariance(tmp_path):
    np.save(tmp_path / "wide.npy", X_WIDE)
    assert "diag" in get_cli_error("fit", tmp_path / "wide.npy", "-k", 1)


def test_search_rejects_too_many_components():
    X = np.arange(20_000.0)
    with pytest.raises(ValueError, match=r"16,384.*k-?means"):
        mixtura.fit(X, len(X))
    with pytest.raises(ValueError, match="16,384"):
        mixtura.select(X, len(X))


@requires_linux
def test_memory_limit_allows_diagonal_model_and_rejects_dense_operations(tmp_path):
    script = """
        import resource
        from pathlib import Path
        import numpy as np
        import pytest
        import mixtura

        X = np.random.default_rng(0).normal(size=(40, 20_000))
        mixtura.fit(X[:, :3], 2).mixture.sample(1)
        page_count = int(Path("/proc/self/statm").read_text().split()[0])
        max_bytes = page_count * resource.getpagesize() + 2**29
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))

        with pytest.raises(ValueError, match="diag"):
            mixtura.fit(X, 2)
        mixture = mixtura.fit(X, 2, covariance="diag", starts=1, threads=1).mixture
        mixture.save("wide.json")
        assert mixtura.Mixture.load("wide.json").predict(mixture.sample(5)).shape == (5,)

        with pytest.raises(ValueError, match="variances"):
            mixture.covariances
        with pytest.raises(ValueError, match="variances"):
            mixture.covariance()
        with pytest.raises(ValueError, match="fewer columns"):
            mixture.regress(X[:1, :1], range(1, 20_000))

        with open("wide.json", "r+") as file:
            file.truncate(2**34)  # The file is sparse, so it uses no disk space.
        with pytest.raises(ValueError, match="17,179,869,184 bytes"):
            mixtura.Mixture.load("wide.json")
    """
    run_script(script, tmp_path)
