"""Censoring at limits, and the mapping of values, which are the same for every kind of input."""

import operator
from dataclasses import replace

import numpy as np
import pytest

from mixtura._utils.blocks import DataBlock
from mixtura._utils.threads import ThreadPool
from mixtura.data.adapters import load_data
from mixtura.data.censoring import censor_block, censor_data, resolve_censoring_limits
from mixtura.data.splitting import concatenate_blocks
from mixtura.data.validated_data import find_rows_outside, remove_rows
from mixtura.data.value_mapping import map_data
from mixtura.io.columns import ColumnSpec
from tests.data.inputs import INPUT_FACTORIES, reduce_size_limits

INF = np.inf


def test_censor_block_clips_and_keeps_existing_flags():
    rows = np.array([[-1, 0, 0.5, 1, 7, np.nan, -3, 0.25, 9]]).T
    flags = np.array([[0, 0, 0, 0, 0, 0, 1, -1, 1]], np.int8).T
    rows.flags.writeable = flags.flags.writeable = False
    block = censor_block(DataBlock(rows, censoring=flags), np.array([[0.0], [1.0]]))
    np.testing.assert_array_equal(block.rows[:, 0], [0, 0, 0.5, 1, 1, np.nan, -3, 0.25, 1])
    np.testing.assert_array_equal(block.censoring[:, 0], [-1, -1, 0, 1, 1, 0, 1, -1, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_value_at_limit_is_censored(dtype):
    rows = np.float32([[0.1], [0.4], [0.7]]).astype(dtype)
    block = censor_block(DataBlock(rows), np.array([[0.1], [0.7]]))
    assert block.rows.dtype == dtype
    np.testing.assert_array_equal(block.censoring[:, 0], [-1, 0, 1])


@pytest.mark.parametrize(
    ("censoring", "expected"),
    [
        ({"b": (0, None)}, [[-INF, 0], [INF, INF]]),
        ({0: [None, 2], "b": (-1, 1)}, [[-INF, -1], [2, 1]]),
        ((0, None), [[0, 0], [INF, INF]]),
    ],
)
def test_limits_are_resolved_by_column(censoring, expected):
    np.testing.assert_array_equal(resolve_censoring_limits(censoring, ("a", "b"), 2), expected)


@pytest.mark.parametrize(
    "censoring", [{"c": (0, 1)}, {"a": 0}, (1, 1), (np.nan, 1), ("0", 1), "on"]
)
def test_invalid_limits_are_rejected(censoring):
    with pytest.raises(ValueError, match="censoring"):
        resolve_censoring_limits(censoring, ("a", "b"), 2)


def take_logarithm(block):
    return block._replace(rows=np.log(block.rows))


def collect_block(block, _):
    return [block]


def remove_rows_outside(data, limits):
    return remove_rows(data, find_rows_outside(data.dataset, limits), limits)


def load_mapped_data(data, **arguments):
    """Return `data` after two maps, each of which follows a different row filter."""
    data = load_data(data, ColumnSpec(**arguments, weight_type="frequency"), ThreadPool(1))
    data = censor_data(data, np.array([[0.5, -INF, -INF], [INF, INF, 2]]))
    data = remove_rows_outside(data, np.array([[0.0] * 3, [5.0] * 3]))
    data = map_data(data, take_logarithm)
    return remove_rows_outside(data, np.array([[-2.0] * 3, [5.0] * 3]))


@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_mapped_data_is_the_same_for_every_input(kind, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    rng = np.random.default_rng(0)
    X = rng.lognormal(size=(3000, 3))
    weights = rng.integers(4, size=3000).astype(float)
    X[weights == 0, 1] = -1
    X[::11] = np.nan
    factors = rng.normal(size=(3000, 3, 3))
    errors = factors @ factors.swapaxes(1, 2)
    rows, arguments = INPUT_FACTORIES[kind](X, tmp_path, weights=weights)
    actual = load_mapped_data(rows, **arguments, measurement_errors=errors)
    expected = load_mapped_data(X, weights=weights, measurement_errors=errors)
    assert actual.dataset.has_censoring
    assert actual.expanded_row_count == expected.expanded_row_count

    indices = actual.get_input_indices(np.arange(actual.shape[0]))
    dataset = replace(actual.dataset, column_indices=np.array([2, 0]))
    block = concatenate_blocks(dataset.map_reduce(collect_block, operator.iadd, 1, on_device=True))
    kept_rows = X[indices][:, [2, 0]]
    np.testing.assert_allclose(block.rows, np.log(kept_rows.clip([-INF, 0.5], [2, INF])))
    is_censored = np.c_[kept_rows[:, 0] >= 2, kept_rows[:, 1] <= 0.5]
    np.testing.assert_array_equal(block.censoring, is_censored * [1, -1])
    np.testing.assert_allclose(block.error_covariances, errors[indices][:, [2, 0]][:, :, [2, 0]])

    actual_sample = actual.dataset.sample_rows(200, np.random.default_rng(1)).read_block()
    expected_sample = expected.dataset.sample_rows(200, np.random.default_rng(1)).read_block()
    for name, array in expected_sample.get_arrays().items():
        np.testing.assert_allclose(getattr(actual_sample, name), array)


def test_censor_data_updates_bounds_and_skips_limits_that_no_value_reaches():
    data = load_data(np.float32([1, 2, 3]), ColumnSpec(), ThreadPool(1))
    assert censor_data(data, np.array([[0.0], [4.0]])) is data
    schema = censor_data(data, np.array([[1.5], [4.0]])).schema
    np.testing.assert_array_equal(schema.values, np.float32([[1.5], [3]]), strict=True)
