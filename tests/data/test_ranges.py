"""Column bounds are exact for every memory layout."""

import numpy as np
import pytest

from mixtura.data.ranges import compute_column_bounds

LAYOUTS = {
    "row-major": np.ascontiguousarray,
    "column-major": np.asfortranarray,
    "strided": lambda X: np.repeat(X, 2, axis=1)[::-1, ::2],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("row_count", [1, 100, 512, 1001])
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_column_bounds_equal_minimum_and_maximum(layout, row_count, dtype):
    X = np.random.default_rng(0).normal(0, 1000, (row_count, 3)).astype(dtype)
    X[-1, 0] = 9999

    actual = compute_column_bounds(LAYOUTS[layout](X), has_missing=False)

    np.testing.assert_array_equal(actual, [X.min(0), X.max(0)], strict=True)


@pytest.mark.parametrize("row_count", [100, 1001])
def test_column_bounds_ignore_nan_only_if_values_are_missing(row_count):
    X = np.random.default_rng(0).normal(size=(row_count, 3))
    X[5, 1] = np.nan
    X[:, 2] = np.nan

    bounds = compute_column_bounds(X, has_missing=True)

    np.testing.assert_array_equal(bounds[:, :2], [np.nanmin(X[:, :2], 0), np.nanmax(X[:, :2], 0)])
    assert bounds[:, 2].tolist() == [np.inf, -np.inf]
    assert np.isnan(compute_column_bounds(X, has_missing=False)[:, 1:]).all()
