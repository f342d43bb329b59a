"""Detection of totals, subtotals and averages among the rows of data."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from mixtura.data.files import read_file
from mixtura.io import aggregates
from mixtura.io.columns import ColumnSpec
from mixtura.io.summary_rows import check_no_summary_rows


def scan_rows(values, labels=None, batch_size=37):
    recorder = aggregates.CheckpointRecorder()
    values = np.array(values, float)
    for start in range(0, len(values), batch_size):
        rows = np.arange(start, min(start + batch_size, len(values)))
        batch_labels = pa.array(labels[start : start + batch_size]) if labels else None
        recorder.add_batch(values[rows], rows, batch_labels)
    check_no_summary_rows(recorder.get_checkpoints())


def build_groups(aggregate, is_above, label, sizes=(50, 23, 61, 40), summarized_groups=range(4)):
    """Return the values, the labels, and a pattern that matches the error for any summary row."""
    rng = np.random.default_rng(0)
    values = []
    labels = []
    summary_rows = []
    for group, size in enumerate(sizes):
        first_row = len(values)
        values += rng.normal([50, 20], [5, 2], (size, 2)).round(2).tolist()
        labels += [f"region {group}"] * size
        if group in summarized_groups:
            row = first_row if is_above else len(values)
            summary_rows.append(row)
            values.insert(row, aggregate(values[first_row:], axis=0).round(2))
            labels.insert(row, None if label is None else label.format(group))
    pattern = f"[Rr]ow ({'|'.join(map(str, summary_rows))}) "
    return values, None if label is None else labels, pattern


@pytest.mark.parametrize("head_value_count", [aggregates.HEAD_VALUE_COUNT, 20])
@pytest.mark.parametrize("label", ["{} Total", "小計", ""])
@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("aggregate", [np.sum, np.mean])
def test_check_rejects_labeled_subtotals(monkeypatch, aggregate, is_above, label, head_value_count):
    monkeypatch.setattr(aggregates, "HEAD_VALUE_COUNT", head_value_count)
    values, labels, pattern = build_groups(aggregate, is_above, label)
    with pytest.raises(ValueError, match=pattern):
        scan_rows(values, labels)


@pytest.mark.parametrize("sizes", [(50, 23, 61, 40), (1, 2, 3, 2, 4, 3, 2)])
@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("aggregate", [np.sum, np.mean])
def test_check_rejects_subtotals_without_label_column(aggregate, is_above, sizes):
    values, _, pattern = build_groups(aggregate, is_above, None, sizes, range(7))
    with pytest.raises(ValueError, match=pattern):
        scan_rows(values)


@pytest.mark.parametrize("head_value_count", [aggregates.HEAD_VALUE_COUNT, 20])
@pytest.mark.parametrize("is_above", [False, True])
def test_check_rejects_subtotal_of_one_inner_group(monkeypatch, is_above, head_value_count):
    monkeypatch.setattr(aggregates, "HEAD_VALUE_COUNT", head_value_count)
    values, labels, pattern = build_groups(np.sum, is_above, "Summe", summarized_groups=[2])
    with pytest.raises(ValueError, match=pattern):
        scan_rows(values, labels)


@pytest.mark.parametrize("is_above", [False, True])
def test_check_rejects_pivot_table_with_grand_total_and_ratio(is_above):
    values, _, _ = build_groups(np.sum, is_above, None)
    values.insert(0 if is_above else len(values), np.sum(values, axis=0) / 2)
    rows = [[sales, cost, sales / cost] for sales, cost in values]
    with pytest.raises(ValueError, match="is the total"):
        scan_rows(rows, [f"item {row}" for row in range(len(rows))])


@pytest.mark.parametrize("row", [0, 100, 198, 199])
@pytest.mark.parametrize("scale", [1, 8])
def test_check_accepts_company_named_total(tmp_path, row, scale):
    values = np.random.default_rng(row).normal([170, 70], [9, 12], (200, 2)).round(1)
    values[row] *= scale
    names = ["Total" if index == row else f"firm {index}" for index in range(200)]
    pd.DataFrame(values, names, ["sales", "cost"]).to_csv(tmp_path / "a.csv")
    np.testing.assert_array_equal(read_file(tmp_path / "a.csv", ColumnSpec()).table.values, values)


@pytest.mark.parametrize("shape", [(20, 1), (30, 2), (300, 1), (1500, 3), (200, 8)])
def test_check_accepts_data_without_summaries(shape):
    rng = np.random.default_rng(0)
    counts = rng.poisson(2, shape)
    amounts = rng.lognormal(3, 1.5, shape).round(2)
    for values in [
        counts,
        np.hstack([counts, counts.cumsum(axis=0)]),
        np.hstack([amounts, amounts.cumsum(axis=0)]),
        np.where(counts == 0, amounts, 0),
        np.sort(amounts, axis=0),
        np.arange(shape[0])[:, None] * rng.random(shape[1]),
        np.repeat(amounts, 3, axis=0),
        np.zeros(shape),
        np.array([[900], [-900], *[[5], [-5], [7], [-7]] * 5]) * (1 + rng.random(shape[1])),
    ]:
        scan_rows(values, batch_size=500)


@pytest.mark.parametrize(
    ("label", "has_unique_names"), [("{} Average", True), ("Mittelwert", True), ("平均", False)]
)
def test_check_rejects_labeled_averages_with_few_digits(label, has_unique_names):
    rng = np.random.default_rng(0)
    values = []
    labels = []
    for group, size in enumerate([20, 26, 23, 21]):
        rows = rng.normal(50, 5, (size, 1)).round()
        values += [*rows, rows.mean(axis=0).round()]
        labels += [f"{group}-{row if has_unique_names else 0}" for row in range(size)]
        labels.append(label.format(group))
    with pytest.raises(ValueError, match=r"[Rr]ow (20|47|71|93) "):
        scan_rows(values, labels)


def test_check_accepts_category_named_average():
    rng = np.random.default_rng(0)
    for row_count in [30, 50, 100] * 10:
        labels = rng.choice(["Poor", "Fair", "Average", "Good", "Best"], row_count).tolist()
        scan_rows(rng.integers(1, 6, (row_count, 1)), labels)


@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize(("aggregate", "is_sorted"), [("sum", False), ("mean", True)])
def test_check_rejects_block_of_group_summaries(aggregate, is_sorted, is_above):
    rng = np.random.default_rng(0)
    regions = rng.choice([*"NSEW"], 200)
    values = rng.normal([50, 20], [5, 2], (200, 2)).round(2)
    frame = pd.DataFrame(values, np.sort(regions) if is_sorted else regions)
    block = frame.groupby(level=0).agg(aggregate).round(2).rename("{} all".format)
    table = pd.concat([block, frame] if is_above else [frame, block])
    with pytest.raises(ValueError, match="Row [0-3] " if is_above else "Row 20[0-3] "):
        scan_rows(table, table.index.tolist())


def test_check_rejects_unlabeled_subtotals_after_head(monkeypatch):
    monkeypatch.setattr(aggregates, "HEAD_VALUE_COUNT", 20)
    values, _, pattern = build_groups(np.sum, False, None, [50] * 12, range(5, 9))
    with pytest.raises(ValueError, match=pattern):
        scan_rows(values, batch_size=1000)


@pytest.mark.parametrize("shape", [(21, 1), (21, 2), (1000, 4)])
def test_check_accepts_values_of_many_magnitudes(shape):
    for seed in range(8):
        scan_rows(10 ** -np.random.default_rng(seed).exponential(30, shape))  # Such as p-values.


def test_bounded_checkpoints_detect_grand_total(monkeypatch):
    monkeypatch.setattr(aggregates, "MAX_BATCHES", 3)
    values = np.random.default_rng(0).normal(50, 5, (2000, 2)).round(2)
    recorder = aggregates.CheckpointRecorder()
    for rows in np.split(np.arange(2000), 100):
        recorder.add_batch(values[rows], rows, None)
    assert len(recorder.get_checkpoints().values) == 5 * 20
    check_no_summary_rows(recorder.get_checkpoints())
    recorder.add_batch(values.sum(0, keepdims=True), np.array([2000]), None)
    with pytest.raises(ValueError, match="Row 2000 is the total"):
        check_no_summary_rows(recorder.get_checkpoints())
