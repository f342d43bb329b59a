"""Validation of an in-memory table or a partition store, which produces `ValidatedData`."""

from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import cast_array, to_numpy
from mixtura._utils.dtypes import FLOAT32, FLOAT64, FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import InMemoryDataset, round_if_integral
from mixtura.data.labels import LabelColumn, drop_unused_categories, to_label_array
from mixtura.data.measurement_errors import compute_error_covariances, to_error_array
from mixtura.data.partitioned_dataset import PartitionedDataset
from mixtura.data.partitions import PartitionStore, iter_partition_blocks
from mixtura.data.ranges import merge_bounds
from mixtura.data.row_filter import (
    RowCounts,
    RowFilter,
    check_per_row_shape,
    filter_rows,
    to_weight_array,
)
from mixtura.data.validated_data import ValidatedData
from mixtura.data.weights import (
    MIN_DUPLICATING_WEIGHT,
    SAMPLING,
    Weighting,
    WeightSummary,
    resolve_weights,
    summarize_weights,
)
from mixtura.io.tables import Table


class RawData(NamedTuple):
    """The selected columns of an input, before validation.

    If they come from a file, the arrays are either all in memory or all on disk.
    """

    table: Table
    weights: Any = None
    labels: LabelColumn | None = None
    notes: tuple[str, ...] = ()
    errors: Any = None


def _check_not_empty(n: int, d: int) -> None:
    if n == 0 or d == 0:
        raise ValueError(f"The data is empty: {n} rows by {d} columns. Pass at least one of each.")


def validate_table(
    table: Table,
    weights: Any,
    labels: Any = None,
    weights_name: str = "weights",
    weight_type: str | None = None,
    measurement_errors: Any = None,
) -> ValidatedData:
    """Return the `ValidatedData` of the in-memory `table`.

    Rows with a negligible weight or only missing values are dropped.

    Args:
        table: The (n, d) values, with their column names and censoring.
        weights: An array-like of n weights, or None.
        labels: An array-like of n labels, a `LabelColumn`, or None.
        weights_name: The name of the weights parameter, for error messages.
        weight_type: "frequency", "sampling", or None to infer it.
        measurement_errors: (n, d) standard deviations, (n, d, d) covariances, or None.
    """
    n, d = table.values.shape
    _check_not_empty(n, d)
    if weights is not None:
        weights = to_weight_array(weights, n, weights_name)
    filtered_data = filter_rows(table, weights, weights_name)
    summary = summarize_weights(filtered_data.weights)
    if summary.has_negligible_weights:
        filtered_data = filter_rows(
            table, weights, weights_name, negligible_weight=summary.negligible_weight
        )
        summary = summarize_weights(filtered_data.weights)
    diagnostics = filtered_data.row_counts.create_notes(table.names, weights_name)

    weighting = resolve_weights(summary, weight_type, filtered_data.read_weighted_rows)
    scaled_weights = None
    if filtered_data.weights is not None and weighting.scale is not None:
        scaled_weights = filtered_data.weights * weighting.scale

    label_values = None
    label_indices = None
    if isinstance(labels, LabelColumn):
        codes = filtered_data.select_kept_rows(labels.codes)
        code_counts = np.bincount(codes, minlength=len(labels.categories))
        label_values, label_map = drop_unused_categories(labels.categories, code_counts)
        label_indices = label_map[codes]
    elif labels is not None:
        label_array = to_label_array(labels)
        check_per_row_shape(label_array.shape, n, "labels")
        label_values = filtered_data.select_kept_rows(label_array)

    block = DataBlock(filtered_data.rows, labels=label_indices, weights=scaled_weights)
    if measurement_errors is not None:
        errors = to_error_array(measurement_errors, table)
        errors = filtered_data.select_kept_errors(errors, table.names)
        block = block._replace(error_covariances=compute_error_covariances(errors, block.rows))
    if table.censoring is not None and filtered_data.row_counts.has_censoring:
        censoring = np.ascontiguousarray(filtered_data.select_kept_rows(table.censoring))
        block = block._replace(censoring=censoring)

    dataset = InMemoryDataset(
        block,
        input_indices=filtered_data.kept_indices,
        dtype=FLOAT64,
        pool=ThreadPool(1),
        missing_per_row=filtered_data.row_counts.missing_per_row,
        has_sampling_weights=scaled_weights is not None and weighting.weight_type == SAMPLING,
    )
    return ValidatedData(
        dataset=dataset,
        schema=Table(filtered_data.column_bounds, table.names),
        input_row_count=n,
        weight_type=weighting.weight_type,
        label_values=label_values,
        row_counts=filtered_data.row_counts,
        notes=(*diagnostics, *weighting.notes),
    )


class _ScanResult(NamedTuple):
    """Statistics of the kept rows of a block, which merge over blocks and partitions."""

    row_counts: RowCounts
    column_bounds: FloatArray  # (2, d)
    code_counts: IntArray  # The number of rows with each label code.
    weight_summary: WeightSummary

    def merge_result(self, other: "_ScanResult") -> "_ScanResult":
        return _ScanResult(
            self.row_counts.merge_counts(other.row_counts),
            merge_bounds(self.column_bounds, other.column_bounds),
            self.code_counts + other.code_counts,
            self.weight_summary.merge_summary(other.weight_summary),
        )


class _PartitionScanner(NamedTuple):
    """A picklable validator that computes the `_ScanResult` of a partition where it is stored."""

    column_names: tuple[str, ...] | None
    dtype: np.dtype[Any]
    category_count: int
    weights_name: str
    negligible_weight: float = 0.0

    def _scan_block(self, block: DataBlock, row_offset: int) -> _ScanResult:
        table = Table(cast_array(block.rows, self.dtype), self.column_names, block.censoring)
        filtered_data = filter_rows(
            table, to_numpy(block.weights), self.weights_name, row_offset, self.negligible_weight
        )
        if block.error_covariances is not None:
            filtered_data.select_kept_errors(block.error_covariances, table.names, row_offset)
        code_counts = np.zeros(0, np.intp)
        if block.labels is not None:
            codes = filtered_data.select_kept_rows(to_numpy(block.labels))
            code_counts = np.bincount(codes, minlength=self.category_count)
        return _ScanResult(
            filtered_data.row_counts,
            filtered_data.column_bounds,
            code_counts,
            summarize_weights(filtered_data.weights),
        )

    def scan_partition(self, partition: DataBlock, row_offset: int) -> _ScanResult:
        """Return the statistics of `partition`, whose first row is input row `row_offset`."""
        results = []
        for block in iter_partition_blocks(partition):
            results.append(self._scan_block(block, row_offset))
            row_offset += block.rows.shape[0]
        return reduce(_ScanResult.merge_result, results)


def _get_partition_starts(store: PartitionStore) -> dict[int, int]:
    """Return the index of the first row of each nonempty partition, by partition index."""
    offsets = store.input_offsets.tolist()
    return {i: offsets[i] for i, length in enumerate(store.lengths) if length}


def _accumulate_offsets(store: PartitionStore, counts: dict[int, int]) -> IntArray:
    """Return the cumulative sums of `counts` over the partitions of `store`, starting with 0.

    `counts` is keyed by partition index, and an absent key counts as 0.
    """
    return np.cumsum([0, *(counts.get(i, 0) for i in range(len(store.lengths)))], dtype=np.int64)


def _apply_weighting(
    dataset: PartitionedDataset, weighting: Weighting, summary: WeightSummary, pool: ThreadPool
) -> PartitionedDataset:
    """Return `dataset` with the weight scale, total weight and expanded offsets of `weighting`."""
    dataset = replace(dataset, weight_scale=weighting.scale)
    if weighting.scale is None:
        return dataset
    total_weight = summary.total * (summary.maximum * weighting.scale)
    dataset = replace(dataset, weight_sum=round_if_integral(total_weight))
    if weighting.weight_type == SAMPLING:
        return replace(dataset, has_sampling_weights=True)
    if summary.maximum < MIN_DUPLICATING_WEIGHT:
        return dataset
    store = dataset.store
    expanded_counts = store.map_partitions(
        dataset.transform.count_expanded_rows, _get_partition_starts(store), pool
    )
    return replace(dataset, expanded_offsets=_accumulate_offsets(store, expanded_counts))


def validate_partitions(
    store: PartitionStore,
    *,
    column_names: tuple[str, ...] | None,
    categories: NDArray[Any] | None,
    weight_type: str | None,
    weights_name: str,
    pool: ThreadPool,
) -> ValidatedData:
    """Return the `ValidatedData` of `store`, without loading all its rows into memory.

    The checks are those of `validate_table`. `categories` has the label of each code in the
    partitions, or is None if they have no labels.
    """
    input_row_count = sum(store.lengths)
    _check_not_empty(input_row_count, store.column_count)
    is_low_precision = store.dtype.kind == "f" and store.dtype.itemsize <= FLOAT32.itemsize
    dtype = FLOAT32 if is_low_precision else FLOAT64

    category_count = 0 if categories is None else len(categories)
    scanner = _PartitionScanner(column_names, dtype, category_count, weights_name)
    partition_starts = _get_partition_starts(store)
    partition_scans = store.map_partitions(scanner.scan_partition, partition_starts, pool)
    scan = reduce(_ScanResult.merge_result, partition_scans.values())
    if scan.weight_summary.has_negligible_weights:
        scanner = scanner._replace(negligible_weight=scan.weight_summary.negligible_weight)
        partition_scans = store.map_partitions(scanner.scan_partition, partition_starts, pool)
        scan = reduce(_ScanResult.merge_result, partition_scans.values())
    row_counts = scan.row_counts
    diagnostics = row_counts.create_notes(column_names, weights_name)
    if not row_counts.has_censoring:
        partitions = [partition._replace(censoring=None) for partition in store.partitions]
        store = replace(store, partitions=partitions)

    kept_counts = {i: result.row_counts.kept_count for i, result in partition_scans.items()}
    row_offsets = _accumulate_offsets(store, kept_counts)
    unscaled_dataset = PartitionedDataset(
        dtype=dtype,
        pool=ThreadPool(1),
        missing_per_row=row_counts.missing_per_row,
        store=store,
        row_offsets=row_offsets,
        expanded_offsets=row_offsets,
        weight_sum=row_counts.kept_count,
        weight_scale=1.0,
        is_censored=row_counts.has_censoring,
        row_filter=RowFilter(
            drops_empty_rows=row_counts.empty_count > 0,
            negligible_weight=scanner.negligible_weight if row_counts.zero_weight_count else None,
        ),
    )

    def read_rows(indices: IntArray) -> tuple[FloatArray, FloatArray]:
        block = unscaled_dataset.read_block(indices)
        assert block.weights is not None
        return block.rows, block.weights

    weighting = resolve_weights(scan.weight_summary, weight_type, read_rows)
    dataset = _apply_weighting(unscaled_dataset, weighting, scan.weight_summary, pool)
    label_values = None
    if categories is not None:
        label_values, label_map = drop_unused_categories(categories, scan.code_counts)
        dataset = replace(dataset, label_map=label_map)
    schema_dtype = store.dtype if is_low_precision else FLOAT64
    return ValidatedData(
        dataset=dataset,
        schema=Table(scan.column_bounds.astype(schema_dtype), column_names),
        input_row_count=input_row_count,
        weight_type=weighting.weight_type,
        label_values=label_values,
        row_counts=row_counts,
        notes=(*diagnostics, *weighting.notes),
    )
