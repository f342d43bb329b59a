"""Measurement errors are validated, and are the same from every kind of input."""

import numpy as np
import pandas as pd
import pytest

from mixtura._utils.threads import ThreadPool
from mixtura.data.adapters import load_data
from mixtura.data.measurement_errors import to_error_covariances
from mixtura.io.columns import ColumnSpec
from mixtura.io.tables import Table
from tests.data.inputs import INPUT_FACTORIES, make_frame, reduce_size_limits

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
X[::11] = np.nan
X[5, 0] = np.nan
DEVIATIONS = np.where(np.isnan(X), np.nan, RNG.uniform(size=X.shape))
FACTORS = RNG.normal(size=(3000, 3, 2))
COVARIANCES = FACTORS @ FACTORS.swapaxes(1, 2)
IS_KEPT = ~np.isnan(X).all(axis=1)
TABLE = Table(X[1:5], ("a", "b", "c"))


def load_dataset(data, **arguments):
    return load_data(data, ColumnSpec(**arguments), ThreadPool(1)).dataset


@pytest.fixture(autouse=True)
def use_small_partitions(monkeypatch):
    reduce_size_limits(monkeypatch)


@pytest.mark.parametrize("errors", [DEVIATIONS, COVARIANCES], ids=["diagonal", "full"])
@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_error_array_gives_same_blocks_for_every_input(kind, errors, tmp_path):
    data, _ = INPUT_FACTORIES[kind](X, tmp_path)
    if kind == "dask array":
        _, arguments = INPUT_FACTORIES[kind](X, tmp_path, measurement_errors=errors)
    else:
        arguments = {"measurement_errors": errors}
    dataset = load_dataset(data, **arguments)
    expected = to_error_covariances(errors, Table(X, None))[IS_KEPT]
    assert dataset.has_errors
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(dataset.read_block().error_covariances, expected)
    (blocks,) = dataset.map_concatenate(get_error_covariances, flops_per_row=1)
    np.testing.assert_array_equal(blocks, expected)
    assert dataset.read_block(slice(0)).error_covariances.shape == (0, *expected.shape[1:])


def get_error_covariances(block, _):
    return [block.error_covariances]


def make_named_input(kind, directory, **columns):
    if kind == "frame":
        return make_frame(X, **columns)
    return INPUT_FACTORIES[kind](X, directory, **columns)[0]


@pytest.mark.parametrize("kind", ["frame", "csv", "parquet", "dask frame"])
def test_error_columns_equal_error_array(kind, tmp_path):
    data = make_named_input(kind, tmp_path, u=DEVIATIONS[:, 2], v=DEVIATIONS[:, 0])
    actual = load_dataset(data, measurement_errors={"x2": "u", "x0": "v"}).read_block()
    expected = load_dataset(X, measurement_errors=DEVIATIONS * [1, 0, 1]).read_block()
    np.testing.assert_equal(actual.get_arrays(), expected.get_arrays())


@pytest.mark.parametrize("kind", ["frame", "csv", "parquet", "dask frame"])
def test_missing_error_of_observed_value_is_rejected(kind, tmp_path):
    errors = DEVIATIONS[:, 1].copy()
    errors[2500] = np.nan
    data = make_named_input(kind, tmp_path, u=errors)
    with pytest.raises(ValueError, match=r"column 'x1' is missing in row 2500\. Supply"):
        load_dataset(data, measurement_errors={"x1": "u"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"measurement_errors": {"x0": "w"}}, "is 'w', but the data's columns are"),
        ({"measurement_errors": {"y": "u"}}, "'y' is not a column"),
        ({"measurement_errors": {"x0": 0.5}}, "Pass the name of its error column"),
        ({"measurement_errors": {"x0": "u"}, "columns": ["x0", "u"]}, "cannot also be in columns"),
    ],
)
def test_invalid_error_columns_are_rejected(arguments, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(make_frame(X, u=DEVIATIONS[:, 0]), **arguments)


def test_error_of_row_with_zero_weight_is_not_validated():
    dataset = load_dataset([1.0, 2, 3], weights=[1, 0, 1], measurement_errors=[0, np.nan, 2])
    np.testing.assert_array_equal(dataset.read_block().error_covariances, [[[0]], [[4]]])


def test_error_frame_is_matched_by_name_or_else_by_position():
    expected = to_error_covariances(DEVIATIONS[1:5], TABLE)
    frame = pd.DataFrame(DEVIATIONS[1:5], columns=TABLE.names)
    for errors in frame[["c", "a", "b"]], frame.add_suffix("_err"):
        np.testing.assert_array_equal(to_error_covariances(errors, TABLE), expected)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        (np.ones(4), r"has shape \(4, 1\)"),
        (np.ones((4, 1, 3)), "has shape"),
        (-np.ones((4, 3)), "column 'a' is -1 in row 0"),
        (np.full((4, 3), np.inf), "column 'a' is inf in row 0"),
        (np.tile(np.tri(3), (4, 1, 1)), "not symmetric"),
        (np.tile(2 - np.eye(3), (4, 1, 1)), "not positive semidefinite"),
        (np.tile(np.where(np.eye(3), 1, np.nan), (4, 1, 1)), "not finite"),
        ({"a": "u"}, "names error columns"),
    ],
)
def test_invalid_errors_are_rejected(errors, message):
    with pytest.raises(ValueError, match=message):
        to_error_covariances(errors, TABLE)
