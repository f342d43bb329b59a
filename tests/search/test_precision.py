"""The search runs in float32, but the result has the precision of the data."""

import numpy as np
import pytest

import mixtura
from tests.support import assert_all_close, get_parameters, make_clusters

ROWS, LABELS = make_clusters(3000, 3, 3, separation=40)


@pytest.mark.parametrize(
    "transform_rows",
    [
        pytest.param(lambda rows: rows, id="ordinary"),
        pytest.param(lambda rows: rows + 1e9, id="large offset"),
        pytest.param(lambda rows: rows * 1e-30, id="small scale"),
        pytest.param(lambda rows: rows * 1e60, id="beyond the range of float32"),
        pytest.param(lambda rows: rows @ [[1, 1, 0], [0, 1e-4, 0], [0, 0, 1]], id="near collinear"),
    ],
)
def test_fit_of_float64_rows_equals_fit_from_true_labels(transform_rows):
    rows = transform_rows(ROWS)
    expected = mixtura.fit(rows, 3, init=LABELS).mixture
    order = np.argsort(-expected.weights)

    actual = mixtura.fit(rows, 3)

    assert actual.notes == ()
    scale = np.abs(expected.covariances).max()
    weights, _, covariances = get_parameters(actual.mixture)
    assert_all_close([weights], [expected.weights[order]], 1e-12)
    assert_all_close([covariances / scale], [expected.covariances[order] / scale], 1e-9)


def test_unsampled_value_beyond_float32_range_gets_own_component():
    rows = np.tile(ROWS, (20, 1)) + np.random.default_rng(0).normal(size=(20 * len(ROWS), 3))
    rows[12_345, 0] = 1e45

    weights = mixtura.fit(rows, 4).mixture.weights

    assert weights[-1] * len(rows) == pytest.approx(1)
    assert weights[2] > 0.2
