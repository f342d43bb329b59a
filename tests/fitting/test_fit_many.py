"""`fit_many` returns for each dataset the result of `fit`."""

import pickle
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest

import mixtura
from mixtura.fitting.many import api
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_fits_identical,
    get_kinds,
    make_clusters,
)

DATASET_TRANSFORMS = [
    *[lambda X: X] * 5,
    lambda X: X.round(1),
    lambda X: X.round().astype(int),
    lambda X: pd.DataFrame(X, columns=["a", "b"]),
    lambda X: np.r_[X[1:], [[25, -9]]],
    lambda X: np.c_[X[:, 0], 3 * X[:, 0] + 1],
    lambda X: np.c_[X[:, 0], np.ones(len(X))],
    lambda X: X[np.arange(len(X)) // 3],
    lambda X: add_missing_values(X, 0.05),
]


def make_datasets(dataset_count):
    """Return datasets of 90 or 120 rows, many of which need regularization or a diagnostic."""
    datasets = []
    for i in range(dataset_count):
        row_count = 120 if i % 2 else 90
        X, _ = make_clusters(row_count, 2, 3, seed=i, separation=6)
        transform = DATASET_TRANSFORMS[i % len(DATASET_TRANSFORMS)]
        datasets.append(transform(X))
    return datasets


def make_grouped_frame(frame_type):
    """Return a frame of six groups, in which x is about 100 times the index of the group.

    Groups are indexed by first appearance. The columns "site" and "plot" each identify the group.
    """
    group_indices = np.tile(np.arange(6), 30)
    sites = ["e", "b", None, "a", "d", "c"]
    columns = {
        "site": [sites[index] for index in group_indices],
        "plot": 9 - group_indices,
        "x": 100.0 * group_indices + np.random.default_rng(0).normal(size=len(group_indices)),
    }
    return frame_type(columns)


def assert_equal_to_individual_fits(fits, datasets, **options):
    for actual, data in zip(fits, datasets, strict=True):
        expected = mixtura.fit(data, 3, **options)
        assert_fits_identical(actual, expected)
        assert actual.notes == expected.notes
        assert get_kinds(actual.notes) == get_kinds(expected.notes)
        assert actual.icl == expected.icl
        assert actual.converged == expected.converged
        assert actual.mixture.names == expected.mixture.names


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"tol": 1e-3, "starts": 1, "seed": 7},
        {"ridge": 1e-6, "tol": 1e-4, "starts": 2},
        {"covariance": "VVE", "accelerate": False, "tol": 1e-4, "starts": 1},
        *({"covariance": name, "starts": 1} for name in ALL_COVARIANCES),
    ],
)
def test_kmeans_fits_equal_individual_fits(options):
    datasets = make_datasets(26)

    fits = mixtura.fit_many(datasets, 3, init="kmeans", **options)

    assert_equal_to_individual_fits(fits, datasets, init="kmeans", **options)


def test_fit_many_accepts_iterator_of_mixed_input_types(tmp_path):
    X, _ = make_clusters(9000, 2, 3, separation=9)
    path = tmp_path / "rows.npy"
    np.save(path, X)
    datasets = [path, X, X[:50].tolist(), X[:70, 0], X[:80].astype(np.float32)]

    assert_equal_to_individual_fits(mixtura.fit_many(iter(datasets), 3), datasets)


def test_fit_many_returns_empty_list_without_datasets():
    assert mixtura.fit_many([], 3) == []


@pytest.mark.parametrize("min_threaded_size", [0, 600, 10**9])
def test_fits_equal_individual_fits_for_any_schedule(min_threaded_size, monkeypatch):
    monkeypatch.setattr(api, "MIN_THREADED_SIZE", min_threaded_size)
    datasets = make_datasets(12)
    weighted_data = datasets[-1]
    weights = np.arange(len(weighted_data)) % 3 + 1

    *fits, weighted_fit = mixtura.fit_many(datasets, 3, threads=2, weights=[None] * 11 + [weights])

    assert_equal_to_individual_fits(fits, datasets[:-1])
    assert not weighted_fit.history.flags.writeable
    assert not weighted_fit.mixture.means.flags.writeable
    actual = weighted_fit.bootstrap(weighted_data, 5)
    expected = mixtura.fit(weighted_data, 3, weights=weights).bootstrap(weighted_data, 5)
    np.testing.assert_array_equal(actual.errors.means, expected.errors.means)


def test_weights_and_labels_accept_list_or_column_name():
    X, labels = make_clusters(90, 2, 3, separation=9)
    weights = np.arange(90) % 3 + 1

    weighted_fit, labeled_fit = mixtura.fit_many(
        [X, X], 3, weights=[weights, None], labels=[None, labels]
    )
    (column_weighted_fit,) = mixtura.fit_many([pd.DataFrame(X).assign(w=weights)], 3, weights="w")

    assert_equal_to_individual_fits([weighted_fit], [X], weights=weights)
    assert_equal_to_individual_fits([labeled_fit], [X], labels=labels)
    assert_fits_identical(column_weighted_fit, weighted_fit)
    with pytest.raises(ValueError, match=r"weights.* 2 data ?sets.* 90"):
        mixtura.fit_many([X, X], 3, weights=weights)


def test_weights_dict_is_matched_to_groups_by_key():
    frame = pd.DataFrame(make_clusters(180, 2, 3, separation=9)[0])
    groups = frame.groupby(np.repeat(["a", "b"], 90))
    weights = np.full(90, 2)

    fits = mixtura.fit_many(groups, 3, weights={"b": weights}, weight_type="frequency")

    assert [fit.n_rows for fit in fits] == [90, 180]
    with pytest.raises(ValueError, match=r"weights.*key 'B'"):
        mixtura.fit_many(groups, 3, weights={"B": weights})


@pytest.mark.parametrize("convert_rows", [pd.DataFrame, np.asarray])
def test_fit_many_rejects_single_dataset(convert_rows):
    X, _ = make_clusters(180, 2, 3, separation=9)

    with pytest.raises(TypeError, match=r"single.*mixtura\.fit"):
        mixtura.fit_many(convert_rows(X), 3)


@pytest.mark.parametrize("init", ["search", "kmeans"])
@pytest.mark.parametrize(
    ("invalid_data", "pattern"),
    [
        ([[1.0, 2.0]], r"\bk\b.*3.*number of rows"),
        (np.full((90, 2), np.inf), "Column 0 .*infinite"),
        (np.empty((0, 2)), "empty"),
        ([["a", "b"]], "text"),
    ],
)
def test_error_identifies_invalid_dataset(invalid_data, pattern, init):
    datasets = make_datasets(60)
    datasets[41] = invalid_data

    with pytest.raises((ValueError, TypeError), match=f"Data ?set 41: .*{pattern}"):
        mixtura.fit_many(datasets, 3, init=init)
    with pytest.raises((ValueError, TypeError), match=r"Data ?set 'west'"):
        mixtura.fit_many({"east": datasets[0], "west": invalid_data}, 3, init=init)


def test_datasets_in_memory_are_validated_before_any_fit(monkeypatch):
    fit_dataset_spy = Mock(wraps=api.fit_dataset)
    monkeypatch.setattr(api, "fit_dataset", fit_dataset_spy)
    large_data, _ = make_clusters(9000, 2, 3)

    with pytest.raises(ValueError, match=r"Data ?set 2: .*infinite"):
        mixtura.fit_many([large_data, large_data[:90], np.full((9000, 2), np.inf)], 3)

    fit_dataset_spy.assert_not_called()


def test_single_warning_counts_unconverged_fits():
    datasets = [make_clusters(200, 2, 3, seed)[0] for seed in range(3)]

    with pytest.warns(mixtura.ConvergenceWarning, match=r"\b3 .*fits") as warning_records:
        mixtura.fit_many(datasets, 3, init="kmeans", max_iter=2)

    assert len(warning_records) == 1


@pytest.mark.parametrize(
    "keys",
    [
        ["site", "plot"],
        [["site", "plot"]],
        [pl.col("site").alias("name"), pl.col("plot")],
        [pl.col("site", "plot")],
        ["site", "plot", (pl.col("x") > 1e9)],
    ],
)
def test_polars_groups_are_ordered_by_first_appearance_without_key_columns(keys):
    groups = make_grouped_frame(pl.DataFrame).group_by(*keys)

    fits = mixtura.fit_many(groups, 1)

    assert [fit.key[:2] for fit in fits[1:4]] == [("b", 8), (None, 7), ("a", 6)]
    assert [round(fit.mixture.means[0, 0] / 100) for fit in fits] == list(range(6))
    assert {fit.mixture.names for fit in fits} == {("x",)}
    assert not groups.maintain_order


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("keys", ["site", "plot", ["site", "plot"]])
def test_pandas_groups_preserve_order_without_key_columns(keys, sort):
    frame = make_grouped_frame(pd.DataFrame)[[*np.atleast_1d(keys), "x"]]
    groups = frame.groupby(keys, sort=sort, dropna=False)
    expected_means = groups["x"].mean()

    for grouped_data in groups, groups["x"], groups[["x"]]:
        fits = mixtura.fit_many(grouped_data, 1)

        assert [str(fit.key) for fit in fits] == [str(key) for key, _ in groups]
        np.testing.assert_allclose([fit.mixture.means.item() for fit in fits], expected_means)


def test_key_column_is_retained_if_named_in_columns_or_weights():
    pandas_groups = make_grouped_frame(pd.DataFrame)[["plot", "x"]].groupby("plot", sort=False)
    polars_groups = make_grouped_frame(pl.DataFrame).drop("site").group_by("plot")

    for groups in pandas_groups, polars_groups:
        fits = mixtura.fit_many(groups, 1, columns=["plot", "x"])
        weighted_fits = mixtura.fit_many(groups, 1, weights="plot", weight_type="frequency")

        assert fits[0].mixture.means[0, 0] == 9
        assert weighted_fits[0].n_rows == 9 * 30


@pytest.mark.parametrize("init", ["search", "kmeans"])
def test_fit_key_is_dict_key_or_none(init):
    datasets = {f"set {seed}": make_clusters(90, 2, 3, seed, separation=9)[0] for seed in range(5)}

    fits = mixtura.fit_many(datasets, 3, init=init, threads=2)

    assert [fit.key for fit in pickle.loads(pickle.dumps(fits))] == list(datasets)
    assert mixtura.fit_many(list(datasets.values()), 3, init=init, threads=1)[1].key is None
    del vars(fits[0])["key"]  # A pickle of version 0.1.0 lacks this attribute.
    assert pickle.loads(pickle.dumps(fits[0])).key is None


def test_fit_many_skips_unobserved_category():
    sites = pd.Categorical(["c", "a"] * 10, categories=["a", "b", "c"])
    frame = pd.DataFrame({"site": sites, "x": np.arange(20.0)})

    fits = mixtura.fit_many(frame.groupby("site", observed=False), 1)

    assert [(fit.key, fit.mixture.means[0, 0]) for fit in fits] == [("a", 10), ("c", 9)]
