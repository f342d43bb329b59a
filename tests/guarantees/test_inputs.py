"""Guarantee 4: every input is read correctly, or rejected with an error that states the cause."""

import re
from decimal import Decimal
from fractions import Fraction
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import mixtura
from tests.cli.support import get_cli_error, run_cli
from tests.guarantees.entry_points import (
    FitOutput,
    fit_with_cli,
    fit_with_estimator,
    fit_with_function,
)
from tests.support import assert_all_close, get_parameters, make_clusters

X, LABELS = make_clusters(120, 3, 2, separation=9)
X = np.round(4 * (X - X.min()))  # Small integers, which every dtype in DTYPES represents exactly.
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])


def convert_to_read_only(X):
    array = X.copy()
    array.flags.writeable = False
    return array


def convert_to_unaligned(X):
    return np.frombuffer(b"." + X.tobytes(), offset=1).reshape(X.shape)


def convert_to_record_field(X):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    return records["value"]


def convert_to_objects(X, number_type):
    return np.array([[number_type(int(value)) for value in row] for row in X], object)


DTYPES = ["u1", "i2", "i8", "u8", ">i4", "f2", "f4", ">f4", ">f8", "g"]
CONVERTERS = {
    "read-only": convert_to_read_only,
    "Fortran order": np.asfortranarray,
    "strided": lambda X: X.repeat(2, axis=0).repeat(3, axis=1)[::2, ::3],
    "negative strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "unaligned": convert_to_unaligned,
    "record field": convert_to_record_field,
    "masked array": np.ma.asarray,
    "nested lists": np.ndarray.tolist,
    "int objects": partial(convert_to_objects, number_type=int),
    "Decimal objects": partial(convert_to_objects, number_type=Decimal),
    "Fraction objects": partial(convert_to_objects, number_type=Fraction),
    "pandas": pd.DataFrame,
    "pandas nullable": lambda X: pd.DataFrame(X).astype("Int64"),
    "polars": pl.DataFrame,
    "arrow": lambda X: pa.table(dict(zip("abc", X.T, strict=True))),
}
CONVERTERS |= {dtype: partial(np.array, dtype=dtype) for dtype in DTYPES}


def fit_with_classifier(X, _k):
    model = mixtura.MixtureClassifier().fit(X, LABELS)
    model.predict_proba(X)
    return FitOutput(model.mixture_, model.notes_, None)


def fit_with_selection(X, k):
    best = mixtura.select(X, k, covariance="full").best
    return FitOutput(best.mixture, best.notes, best.log_likelihood)


parametrize_python_entry_points = pytest.mark.parametrize(
    "entry_point", [fit_with_function, fit_with_estimator, fit_with_classifier, fit_with_selection]
)


@parametrize_python_entry_points
@pytest.mark.parametrize("input_format", CONVERTERS)
def test_fit_is_independent_of_input_format(entry_point, input_format):
    data = CONVERTERS[input_format](X)
    expected = entry_point(X, 2).mixture
    actual = entry_point(data, 2).mixture
    assert_all_close(get_parameters(actual), get_parameters(expected), 1e-3)
    np.testing.assert_allclose(expected.logpdf(data), expected.logpdf(X), rtol=1e-5)
    np.testing.assert_array_equal(np.asarray(data, float), X, err_msg="The input was modified.")


@pytest.mark.parametrize("input_format", ["Fortran order", *DTYPES])
def test_cli_fit_is_independent_of_npy_order_and_dtype(input_format):
    expected = fit_with_function(X, 2).mixture
    actual = fit_with_cli(CONVERTERS[input_format](X), 2).mixture
    assert_all_close(get_parameters(actual), get_parameters(expected), 1e-3)


@parametrize_python_entry_points
def test_fit_treats_booleans_as_zero_and_one(entry_point):
    X_boolean = np.median(X, axis=0) < X
    expected = entry_point(X_boolean.astype(np.float64), 2).mixture
    actual = entry_point(X_boolean, 2).mixture
    assert_all_close(get_parameters(actual), get_parameters(expected), 1e-9)


@parametrize_python_entry_points
@pytest.mark.parametrize("dtype", ["f8", "i8"])
@pytest.mark.parametrize("convert", [np.ma.asarray, list], ids=["array", "list of rows"])
def test_fit_treats_masked_values_as_missing(entry_point, dtype, convert):
    mask = np.arange(X.size).reshape(X.shape) % 11 == 0
    X_masked = np.ma.array(np.where(mask, 9999, X).astype(dtype), mask=mask)
    expected = entry_point(np.where(mask, np.nan, X), 2).mixture
    actual = entry_point(convert(X_masked), 2).mixture
    assert_all_close(get_parameters(actual), get_parameters(expected), 1e-9)


# Each entry is the data, and a regular expression that the error message must match.
INVALID_INPUTS = {
    "complex": (X + 1j, "(?i)complex"),
    "complex objects": ((X + 1j).astype(object), "(?i)complex"),
    "sparse matrix": (sparse.csr_matrix(X), "(?i)sparse"),
    "sparse array": (sparse.coo_array(X), "(?i)sparse"),
    "text": (np.full(X.shape, "a"), "text|string"),
    "dates": (X.astype("i8").astype("M8[D]"), "datetime"),
    "pandas date column": (FRAME.assign(c=pd.Timestamp("2020")), "(?i)date"),
    "polars date column": (pl.DataFrame({"a": X[:, 0].astype("i8")}).cast(pl.Date), "(?i)date"),
    "durations": (FRAME.astype("i8").astype("m8[s]"), "(?i)duration"),
    "records": (FRAME.to_records(index=False), "fields"),
    "three axes": (X[..., None], "shape|dim"),
    "ragged": ([[1, 2], [3]], "unequal|inhomogeneous"),
    "no rows": (X[:0], "empty|0 sample|no rows"),
    "infinite": (np.where(X.max() == X, np.inf, X), "infinite|not a finite"),
    "too large": (X * 1e200, "Rescale"),
    "too small": (X * 1e-200, "Rescale"),
    "duplicate name": (FRAME.set_axis(["a", "b", "a"], axis=1), "same name|unique"),
}


@parametrize_python_entry_points
@pytest.mark.parametrize("case_name", INVALID_INPUTS)
def test_fit_rejects_invalid_input(entry_point, case_name):
    data, pattern = INVALID_INPUTS[case_name]
    with pytest.raises((ValueError, TypeError), match=pattern):
        entry_point(data, 2)


@pytest.mark.parametrize(
    "case_name", ["complex", "text", "dates", "three axes", "no rows", "infinite"]
)
def test_cli_fit_rejects_invalid_input(case_name, tmp_path):
    data, pattern = INVALID_INPUTS[case_name]
    np.save(tmp_path / "data.npy", data)
    assert re.search(pattern, get_cli_error("fit", tmp_path / "data.npy"))


def test_mixture_matches_columns_by_name():
    mixture = mixtura.fit(FRAME, 2).mixture
    reordered_frame = FRAME[["c", "a", "b"]].assign(other="text")
    np.testing.assert_array_equal(mixture.logpdf(reordered_frame), mixture.logpdf(X))
    with pytest.raises(ValueError, match=r"lacks.*'b'"):
        mixture.logpdf(FRAME[["a", "c"]])
    with pytest.raises(ValueError, match=r"same name"):
        mixture.logpdf(FRAME[["a", "b", "c", "a"]])


@pytest.mark.parametrize(
    "class_name", ["GaussianMixture", "BayesianGaussianMixture", "MixtureClassifier"]
)
@pytest.mark.parametrize("columns", [["c", "a", "b"], ["a", "b"], ["a", "b", "b"]])
def test_estimator_rejects_mismatched_feature_names(class_name, columns):
    model = getattr(mixtura, class_name)().fit(FRAME, LABELS)
    with pytest.raises(ValueError, match=r"feature names|unique|same name"):
        model.predict(FRAME[columns])


def test_cli_predict_matches_columns_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for column_names in "abc", "cab", "ac", "abca":
        FRAME[list(column_names)].to_csv(f"{column_names}.csv", index=False)
    run_cli("fit", "abc.csv", "-k", 2, "--model", "model.json")
    run_cli("predict", "model.json", "cab.csv", "--output", "output.csv")
    expected = mixtura.Mixture.load("model.json").predict(X)
    np.testing.assert_array_equal(pd.read_csv("output.csv").cluster, expected)
    assert "'b'" in get_cli_error("predict", "model.json", "ac.csv")
    assert "'a'" in get_cli_error("predict", "model.json", "abca.csv")
