"""Queries on rows with missing values, and imputation."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import log_softmax, logsumexp, softmax

from mixtura import Mixture
from tests.distribution.support import (
    assert_sample_moments,
    compute_reference_moments,
    make_test_mixture,
    parametrize_mixtures,
)
from tests.support import add_missing_values, assert_all_close, compute_log_joint, make_clusters

X = add_missing_values(make_clusters(300, 4, 3)[0], 0.3)


@parametrize_mixtures
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_queries_marginalize_missing_values(mixture, dtype, tolerance):
    rows = np.r_[np.zeros((40, 4)), X].astype(dtype)
    log_joint = compute_log_joint(mixture, rows)
    actual = mixture.logpdf(rows), mixture.responsibilities(rows), mixture.predict(rows)
    assignments = np.where(log_joint.argmax(1) == 3, -1, log_joint.argmax(1))
    assert_all_close(
        actual, [logsumexp(log_joint, 1), softmax(log_joint, 1), assignments], tolerance
    )
    assert actual[0].dtype == dtype
    assert_all_close([mixture.log_responsibilities(rows)], [log_softmax(log_joint, 1)], tolerance)


def test_marginals_are_accurate_for_near_singular_covariance():
    cholesky = np.array([[1, 0, 0], [1, 1e-5, 0], [0.5, 0.3, 1]])
    mixture = Mixture([1], [[1e6, 0, 0]], [cholesky @ cholesky.T])
    rows = [[np.nan, np.nan, 2], [1e6 + 1, np.nan, 2], [np.nan, 1, np.nan]]
    assert_all_close([mixture.logpdf(rows)], [compute_log_joint(mixture, rows)[:, 0]], 1e-5)


@parametrize_mixtures
def test_distant_incomplete_row_has_finite_responsibilities(mixture):
    distant_rows = [[1e200, np.nan, 0, 0]]
    assert mixture.logpdf(distant_rows)[0] == -np.inf
    assert mixture.responsibilities(distant_rows).sum() == pytest.approx(1)
    assert logsumexp(mixture.log_responsibilities(distant_rows)) == pytest.approx(0)
    assert np.isfinite(mixture.impute(distant_rows)).all()


@parametrize_mixtures
def test_impute_gives_conditional_means_and_preserves_observed_values(mixture):
    rows = np.r_[X, np.full((1, 4), np.nan), [[30, np.nan, 0, np.nan]]]
    imputed = mixture.impute(rows)
    is_observed = ~np.isnan(rows)
    assert_all_close(
        [imputed], [[compute_reference_moments(mixture, row)[0] for row in rows]], 1e-10
    )
    assert (imputed[is_observed] == rows[is_observed]).all()
    assert not is_observed.all()


@parametrize_mixtures
def test_imputed_draws_have_conditional_moments(mixture):
    row = np.array([np.nan, 2.5, np.nan, np.nan])
    rows = np.tile(row, (200_000, 1))
    mean, covariance = compute_reference_moments(mixture, row)
    samples = mixture.impute(rows, draw=True, seed=1)
    assert_sample_moments(
        samples[:, [0, 2, 3]], mean[[0, 2, 3]], covariance[[0, 2, 3]][:, [0, 2, 3]]
    )
    assert (samples[:, 1] == 2.5).all()
    assert (mixture.impute(rows, draw=True, seed=1, threads=1) == samples).all()
    assert (mixture.impute(rows[:9], draw=True) != mixture.impute(rows[:9], draw=True)).any()


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch])
def test_impute_preserves_frame_type_and_other_columns(make_frame):
    mixture = make_test_mixture(names=["w", "x", "y", "z"])
    frame = make_frame(
        {
            "z": [0.5, np.nan, 1],
            "note": ["a", None, "c"],
            "y": [1, None, 3],
            "x": [1, 2, 3],
            "w": [None, 1.0, 2],
        }
    )
    rows = [[np.nan, 1, 1, 0.5], [1, 2, np.nan, np.nan], [2, 3, 3, 1]]
    imputed = mixture.impute(frame)
    assert type(imputed) is type(frame)
    actual = pa.table(imputed)
    original = pa.table(frame)
    assert actual.select(["note", "x"]).equals(original.select(["note", "x"]))
    assert actual.column_names == original.column_names
    np.testing.assert_array_equal(
        np.column_stack([actual[name] for name in "wxyz"]), mixture.impute(rows)
    )
    assert original["y"].null_count == 1


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_impute_accepts_column_of_null_type(make_frame):
    mixture = make_test_mixture(names=["w", "x", "y", "z"])
    imputed = mixture.impute(make_frame({"w": [None], "x": [1.0], "y": [2.0], "z": [3.0]}))
    assert np.asarray(imputed["w"])[0] == mixture.impute([[np.nan, 1, 2, 3]])[0, 0]


def test_impute_preserves_pandas_index_and_column_labels():
    frame = pd.DataFrame(X, index=np.arange(300)[::-1] // 2).astype({1: "Float64", 2: np.float32})
    imputed = make_test_mixture().impute(frame)
    assert imputed.index.equals(frame.index)
    assert imputed.columns.tolist() == [0, 1, 2, 3]
    assert imputed[2].dtype == np.float32
    assert_all_close([imputed.to_numpy(float)], [make_test_mixture().impute(X)], 1e-5)


@pytest.mark.parametrize(
    "column",
    [
        np.array([1, np.nan], np.float32),
        np.ma.masked_equal([1, 9], 9),
        pd.Series([1, None], ["a", "b"]),
        pl.Series("x", [1, None]),
        pa.array([1, None]),
        pa.chunked_array([[1], [None]], pa.int8()),
    ],
    ids=lambda column: type(column).__name__,
)
def test_impute_preserves_type_of_single_column(column):
    imputed = Mixture([1], [5], [1]).impute(column)
    assert isinstance(imputed, pa.Array if isinstance(column, pa.Array) else type(column))
    assert np.asarray(imputed).tolist() == [1, 5]
    assert getattr(imputed, "name", None) == getattr(column, "name", None)
