"""Conformance of every `Dataset` implementation: all per-row arrays stay aligned with the rows."""

import operator

import numpy as np
import pytest

from mixtura._utils.blocks import DataBlock
from mixtura._utils.threads import ThreadPool
from mixtura.data.adapters import load_data
from mixtura.data.splitting import concatenate_blocks
from mixtura.data.validated_data import find_rows_outside, remove_rows
from mixtura.io.columns import ColumnSpec
from tests.data.inputs import INPUT_FACTORIES, reduce_size_limits

# Column 0 identifies each row. The CSV reader would exclude the index itself as a row counter.
INPUT_INDICES = np.arange(3000)
X = np.c_[np.sqrt(INPUT_INDICES), np.ones((3000, 2))]
X[::11] = np.nan
LABELS = INPUT_INDICES % 3
WEIGHTS = INPUT_INDICES % 4.0
KEPT_INDICES = INPUT_INDICES[(INPUT_INDICES % 11 > 0) & (WEIGHTS > 0)]


@pytest.fixture(params=["memory", *INPUT_FACTORIES])
def data(request, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    rows = X
    arguments = {"weights": WEIGHTS, "labels": LABELS}
    if request.param != "memory":
        rows, arguments = INPUT_FACTORIES[request.param](X, tmp_path, **arguments)
    return load_data(rows, ColumnSpec(**arguments, weight_type="frequency"), ThreadPool(1))


def create_dataset(data):
    return data.create_dataset(ThreadPool(1), data.label_values.astype(np.intp))


def collect_block(block, _):
    return [block]


def read_block_rows(dataset):
    return concatenate_blocks(dataset.map_reduce(collect_block, operator.iadd, flops_per_row=1))


def assert_has_input_rows(block, indices):
    expected = DataBlock(X[indices], labels=LABELS[indices], weights=WEIGHTS[indices])
    np.testing.assert_equal(block.get_arrays(), expected.get_arrays())


def test_map_reduce_visits_kept_rows_in_order(data):
    dataset = create_dataset(data)
    assert_has_input_rows(read_block_rows(dataset), KEPT_INDICES)
    assert dataset.total_weight == dataset.expanded_row_count == WEIGHTS[KEPT_INDICES].sum()
    np.testing.assert_array_equal(data.select_kept_rows(INPUT_INDICES), KEPT_INDICES)


def test_read_block_accepts_unsorted_and_repeated_indices(data):
    indices = np.array([1500, 2, 2, 700])
    assert_has_input_rows(create_dataset(data).read_block(indices), KEPT_INDICES[indices])


def test_iter_batches_yields_each_row_once(data):
    batches = create_dataset(data).iter_batches(3, np.random.default_rng(0))
    block = concatenate_blocks([read_block_rows(batch) for batch in batches])
    order = np.argsort(block.rows[:, 0])
    assert_has_input_rows(block.map_arrays(operator.itemgetter(order)), KEPT_INDICES)


def test_remove_rows_updates_arrays_totals_and_indices(data):
    limits = np.array([[10.0, 0, 0], [50, 2, 2]])
    filtered = remove_rows(data, find_rows_outside(create_dataset(data), limits), limits)
    expected = KEPT_INDICES[(KEPT_INDICES >= 100) & (KEPT_INDICES <= 2500)]
    dataset = create_dataset(filtered)
    assert_has_input_rows(read_block_rows(dataset), expected)
    assert dataset.total_weight == dataset.expanded_row_count == WEIGHTS[expected].sum()
    np.testing.assert_array_equal(filtered.select_kept_rows(INPUT_INDICES), expected)
