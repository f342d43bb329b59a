"""Dask inputs are computed once, stay on the workers, and survive the loss of a worker."""

import os
import signal
import tracemalloc

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from distributed import Client

import mixtura
from mixtura.data import dask_collections
from tests.data.inputs import make_frame, make_uneven_lengths
from tests.support import (
    PLAIN_EM_OPTIONS,
    assert_fits_identical,
    make_clusters,
    make_random_mixture,
)

X, LABELS = make_clusters(40_000, 3, 3, separation=9)
EM_OPTIONS = {"init": make_random_mixture(3, 3, seed=5), "max_iter": 6, **PLAIN_EM_OPTIONS}


def test_fit_computes_graph_once_and_predict_is_lazy():
    computed_lengths = []

    def record_block(block):
        computed_lengths.append(len(block))
        return block

    array = dask.array.from_array(np.c_[X, LABELS + 1], (10_000, 4))
    array = array.map_blocks(record_block, meta=X[:0])
    mixture = mixtura.fit(array[:, :3], 3, weights=array[:, 3]).mixture
    predictions = mixture.predict(array[:, :3])
    assert computed_lengths == [10_000] * 4
    assert predictions.chunks == ((10_000,) * 4,)
    assert predictions.compute().tolist() == mixture.predict(X).tolist()


def test_local_scheduler_spills_partitions_to_disk(monkeypatch):
    data = dask.array.from_array(np.tile(X, (40, 1)), (len(X), 3)) + 1
    expected = mixtura.fit(data, 3, **EM_OPTIONS)
    monkeypatch.setattr(dask_collections, "MAX_LOCAL_BYTES", 2 * X.nbytes)
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            assert_fits_identical(mixtura.fit(data, 3, **EM_OPTIONS), expected)
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < data.nbytes / 2
    finally:
        tracemalloc.stop()


def test_frame_matches_columns_by_name_and_accepts_predictions():
    categories = np.array(["b", "a", None], object)
    frame = make_frame(X[:900], kind=categories[LABELS[:900]], note="text")
    dask_frame = dask.dataframe.from_pandas(frame, 4)
    options = {"columns": ["x2", "x0"], "labels": "kind"}
    actual = mixtura.fit(dask_frame, 3, **options).mixture
    expected = mixtura.fit(frame, 3, **options).mixture
    assert actual.names == ("x2", "x0")
    np.testing.assert_allclose(actual.means, expected.means, atol=1e-9)
    dask_frame["cluster"] = actual.predict(dask_frame)
    assert dask_frame["cluster"].compute().tolist() == actual.predict(frame).tolist()
    with pytest.raises(TypeError, match=r"'note' \w+ text"):
        mixtura.fit(dask_frame, 3, labels="kind")
    with pytest.raises(ValueError, match="lacks the model's columns"):
        actual.predict(dask_frame[["x0"]])


def test_weights_and_outputs_stay_aligned_after_shuffle():
    frame = make_frame(X[:6000], w=np.where(LABELS[:6000], 1, 5), key=np.arange(6000) % 50)
    shuffled = dask.dataframe.from_pandas(frame, 12).set_index("key")
    columns = ["x0", "x1", "x2"]
    expected = mixtura.fit(frame[columns], 3, weights=frame.w, **EM_OPTIONS).mixture
    actual = mixtura.fit(shuffled[columns], 3, weights=shuffled.w, **EM_OPTIONS).mixture
    np.testing.assert_allclose(actual.weights, expected.weights, atol=1e-9)
    rows = shuffled.assign(cluster=actual.predict(shuffled)).compute()
    assert rows.cluster.tolist() == actual.predict(rows).tolist()
    responsibilities, rows = dask.compute(actual.responsibilities(shuffled), shuffled)
    np.testing.assert_allclose(responsibilities, actual.responsibilities(rows))


def test_series_named_like_array_attribute_is_one_column():
    series = pd.Series(X[:900, 0], name="chunks")
    dask_series = dask.dataframe.from_pandas(series, 4)
    expected = mixtura.fit(series, 2).mixture
    for data in dask_series, dask_series.to_frame():
        actual = mixtura.fit(data, 2).mixture
        np.testing.assert_allclose(actual.cdf(data).compute(), expected.cdf(series), atol=1e-9)


def test_fit_rejects_weights_of_wrong_length():
    for weights in np.ones(7), dask.array.ones(7), dask.dataframe.from_pandas(pd.Series([1] * 7)):
        with pytest.raises(ValueError, match=r"each of the 40000 rows, but has shape \(7,\)"):
            mixtura.fit(dask.array.from_array(X), 3, weights=weights)


@pytest.mark.filterwarnings(
    "ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning"
)
def test_distributed_fit_is_identical_after_worker_is_killed(monkeypatch):
    data = dask.array.from_array(X, (make_uneven_lengths(len(X)), 3))
    weights = 1 + LABELS % 2
    expected_weighted_fit = mixtura.fit(data, 3, weights=weights, **EM_OPTIONS)
    expected_default_fit = mixtura.fit(data, 3)
    compute_delayed = dask_collections.compute_delayed
    call_count = 0
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 100}
    with Client(n_workers=2, threads_per_worker=1, **cluster_options) as client:
        initial_pids = client.run(os.getpid)

        def compute_with_worker_failure(values):
            nonlocal call_count
            call_count += 1
            if call_count == 7:
                os.kill(min(initial_pids.values()), signal.SIGKILL)
            return compute_delayed(values)

        monkeypatch.setattr(dask_collections, "compute_delayed", compute_with_worker_failure)
        actual = mixtura.fit(data, 3, weights=weights, **EM_OPTIONS)
        assert_fits_identical(actual, expected_weighted_fit)
        assert call_count > 8
        assert_fits_identical(mixtura.fit(data, 3), expected_default_fit)
        assert client.run(os.getpid) != initial_pids
        log_likelihood = expected_default_fit.mixture.logpdf(data).sum().compute()
        assert log_likelihood == pytest.approx(expected_default_fit.log_likelihood)


def test_fit_rejects_unknown_column_count():
    rows = dask.array.ones((5, 3))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        mixtura.fit(rows[:, rows[0] > 0], 1)


@pytest.mark.parametrize(
    "dtype", ["Int64", "boolean", "Float32", "double[pyarrow]", "int8[pyarrow]"]
)
def test_impute_declares_the_dtypes_of_every_partition(dtype):
    frame = pd.DataFrame({"x": pd.array([None, 1, 0, 1], dtype), "y": [1, 2, 3, 4]})
    frame["count"] = pd.array([1, None, 2, 3], "Int64")
    mixture = mixtura.Mixture([1], [[0.5, 0]], [[1, 1]], names=["x", "y"])
    imputed = mixture.impute(dask.dataframe.from_pandas(frame, npartitions=2))
    for partition in imputed.partitions:
        assert partition.compute().dtypes.equals(imputed.dtypes)
    expected = frame.assign(x=np.array([0.5, 1, 0, 1], "f4" if dtype == "Float32" else "f8"))
    pd.testing.assert_frame_equal(imputed.compute(), expected)
    series = mixture.marginal("x").impute(dask.dataframe.from_pandas(frame.x, npartitions=2))
    assert series.dtype == series.partitions[1].compute().dtype == expected.x.dtype
