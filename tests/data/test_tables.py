"""In-memory containers of the same values give the same fit."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.sparse import csr_array

import mixtura
from tests.support import assert_all_close, assert_fits_identical, get_parameters, make_clusters

X = np.round(make_clusters(301, 3, 2, separation=10)[0] * 100)
COLUMNS = dict(zip("xyz", X.T, strict=True))


def make_arrow_backed_frame(columns):
    return pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype)


parametrize_frame_types = pytest.mark.parametrize(
    "make_frame", [pd.DataFrame, make_arrow_backed_frame, pl.DataFrame, pa.table, pa.record_batch]
)


def make_read_only(X):
    X = X.copy()
    X.flags.writeable = False
    return X


def make_unaligned_array(X):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    return records["value"]


CONTAINER_FACTORIES = {
    "Fortran order": np.asfortranarray,
    "strided": lambda X: np.repeat(np.repeat(X, 2, 0), 3, 1)[::2, ::3],
    "negative strides": lambda X: X[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": make_read_only,
    "unaligned": make_unaligned_array,
    "big-endian": lambda X: X.astype(">f8"),
    "integer": lambda X: X.astype(np.int16),
    "long double": lambda X: X.astype(np.longdouble),
    "object": lambda X: X.astype(object),
    "masked": np.ma.masked_invalid,
    "lists": np.ndarray.tolist,
    "pandas": pd.DataFrame,
    "pandas nullable": lambda X: pd.DataFrame(X).astype({0: "Int64", 1: "Float64"}),
    "pandas all nullable": lambda X: pd.DataFrame(X).astype("Float64"),
    "pandas on Arrow": lambda X: pd.DataFrame(X).astype("double[pyarrow]"),
    "pandas objects": lambda X: pd.DataFrame(X).astype(object),
    "polars": pl.DataFrame,
    "polars mixed": lambda X: pl.DataFrame(X).cast({"column_0": pl.Int32}),
    "Arrow": lambda X: pa.table(list(X.T), names=list("xyz")),
}


@pytest.mark.parametrize("container", CONTAINER_FACTORIES)
def test_fit_is_identical_for_every_container(container):
    data = CONTAINER_FACTORIES[container](X.copy())
    expected = mixtura.fit(X, 2)
    assert_fits_identical(mixtura.fit(data, 2), expected)
    np.testing.assert_array_equal(expected.mixture.logpdf(data), expected.mixture.logpdf(X))
    np.testing.assert_array_equal(np.array(data, np.float64), X)


@pytest.mark.parametrize("make_vector", [np.array, list, pd.Series, pl.Series, pa.array])
def test_vector_is_one_column(make_vector):
    assert_fits_identical(mixtura.fit(make_vector(X[:, 0]), 2), mixtura.fit(X[:, :1], 2))


@parametrize_frame_types
def test_frame_columns_are_matched_by_name(make_frame):
    mixture = mixtura.fit(make_frame(COLUMNS), 2).mixture
    shuffled = make_frame({"note": ["text"] * len(X), **dict(reversed(COLUMNS.items()))})
    assert mixture.names == ("x", "y", "z")
    np.testing.assert_array_equal(mixture.logpdf(shuffled), mixture.logpdf(X))
    with pytest.raises(ValueError, match=r"lacks the model's columns \['z'\]"):
        mixture.logpdf(make_frame(dict(zip("xyw", X.T, strict=True))))


@parametrize_frame_types
@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        (["a", "b", "c"], "Column 'mass' holds text"),
        (np.arange(3).astype("datetime64[ms]"), "Column 'mass' holds Datetime"),
        ([1.0, 2.0, -np.inf], "Column 'mass' has an infinite value in row 2"),
    ],
)
def test_invalid_column_error_names_column(make_frame, values, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(make_frame({"age": [1.0, 5.0, 2.0], "mass": values}), 1)


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        ([["1", "2"], ["3", "4"]], "holds text"),
        (np.array([[1, "2"], [3, 4]], object), "holds text"),
        ("penguins.csv", "There is no file"),
        ([[np.datetime64("2020-01-01"), 1.0]], "holds datetime"),
        (X + 1j, "complex"),
        (csr_array(X), "sparse"),
        ([[1, 2], [3]], "unequal length"),
        (np.ones((2, 2, 2)), "Reshape it"),
        (pl.LazyFrame(COLUMNS), "lazy frame"),
        (pd.DataFrame(X, columns=list("xxy")), "'x'"),
        ([[1, None], [3, None]], "Column 1 has no values"),
        (pd.DataFrame({"x": [1, 2], "y": [pd.NA] * 2}, dtype="Int64"), "Column 'y' has no values"),
        ([[1, np.nan], [np.inf, 2]], "Column 0 has an infinite value in row 1"),
        (np.r_[X * [1, 1e200, 1], [[0, np.nan, 0]]], "Column 1 reaches .* Rescale"),
        (X * [1, 1e200, 1], "Column 1 reaches .* Rescale"),
        (X * [1, 1, 1e-200], "Column 2 spans only .* Rescale"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fit_rejects_invalid_table(data, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(data, 1)


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e6), (2.0**-100, 0), (2.0**100, 0)])
def test_float32_fit_is_equivariant_to_offset_and_scale(scale, offset):
    rows = (X * scale + offset).astype(np.float32)  # The cast is exact.
    mixture = mixtura.fit(rows, 2).mixture
    actual = mixture.weights, (mixture.means - offset) / scale, mixture.covariances / scale**2
    assert_all_close(actual, get_parameters(mixtura.fit(X, 2).mixture), 1e-4)


@parametrize_frame_types
def test_integers_beyond_float64_precision_are_rounded(make_frame):
    nanoseconds = 17 * 10**17 + 10**10 * np.arange(9) + 1
    assert mixtura.fit(make_frame({"t": nanoseconds}), 1).mixture.means == pytest.approx(
        1.70000004e18
    )


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_named_series_is_matched_by_name(make_frame):
    frame = make_frame(COLUMNS)
    mixture = mixtura.fit(frame["x"], 2).mixture
    np.testing.assert_array_equal(mixture.logpdf(frame["x"]), mixture.logpdf(X[:, 0]))
    with pytest.raises(ValueError, match=r"lacks the model's columns \['x'\]"):
        mixture.logpdf(frame["y"])


@parametrize_frame_types
def test_list_column_expands_to_one_column_per_element(make_frame):
    data = make_frame({"v": X[:, :2].tolist(), "z": X[:, 2]})
    fit = mixtura.fit(data, 2)
    assert fit.mixture.names == ("v[0]", "v[1]", "z")
    assert_all_close(get_parameters(fit.mixture), get_parameters(mixtura.fit(X, 2).mixture), 1e-12)
    marginal = fit.mixture.marginal(["z", "v[1]"])
    np.testing.assert_array_equal(marginal.logpdf(data), marginal.logpdf(X[:, [2, 1]]))
    with pytest.raises(ValueError, match="'v' has lists of unequal length: 1 in row 2"):
        mixtura.fit(make_frame({"v": [[1, 2], [3, 5], [4]]}), 1)


@parametrize_frame_types
def test_impute_returns_list_column(make_frame):
    mixture = mixtura.Mixture([1], [[0.5, 1.5]], [[1, 1]], names=["v[0]", "v[1]"])
    data = make_frame({"v": [None, [1, None], [3, 4]], "kind": ["a", "b", "c"]})
    imputed = mixture.impute(data)
    assert type(imputed) is type(data)
    assert pa.table(imputed)["v"].to_pylist() == [[0.5, 1.5], [1, 1.5], [3, 4]]


@parametrize_frame_types
def test_list_column_is_selected_by_name(make_frame):
    data = make_frame({"tags": [[1] * (i % 3) for i in range(len(X))], "v": X.tolist()})
    assert_fits_identical(mixtura.fit(data, 2, columns="v"), mixtura.fit(X, 2))
    assert mixtura.fit(data, 2, columns=["v[2]"]).mixture.names == ("v[2]",)
