"""The entry points for any type of input: `load_data` for a fit, and `map_rows` for a query.

`INPUT_ADAPTERS` has one entry for each type of input that is not a table in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import is_array_api, to_device_of
from mixtura._utils.threads import ThreadPool
from mixtura.data.dask_collections import is_dask_collection, load_dask_collection
from mixtura.data.files import is_path, read_file
from mixtura.data.labels import LabelColumn, encode_label_column, to_label_array
from mixtura.data.mapping import BlockFunction, map_dask_collection, map_device_array, map_file
from mixtura.data.measurement_errors import to_error_array
from mixtura.data.partitions import is_device_array, partition_arrays, to_device_matrix
from mixtura.data.row_filter import check_per_row_shape, to_weight_array
from mixtura.data.validated_data import ValidatedData
from mixtura.data.validation import RawData, validate_partitions, validate_table
from mixtura.io.columns import ColumnSpec
from mixtura.io.disk import DiskArray
from mixtura.io.error_columns import read_error_columns
from mixtura.io.tables import Table, convert_to_table, expand_list_columns, wrap_frame


def _extract_frame_columns(frame: Any, column_spec: ColumnSpec) -> RawData:
    names, column_spec = expand_list_columns(frame, column_spec)
    indices = column_spec.resolve_indices(names, len(names))
    table = convert_to_table(frame, [names[index] for index in indices.features])
    weights = None
    if indices.weights is not None:
        weights = convert_to_table(frame, [column_spec.weights]).get_exact_values("weights")[:, 0]
    labels = None
    if indices.labels is not None:
        key_by_name = {str(key): key for key in frame.columns}
        labels = encode_label_column(frame.get_column(key_by_name[column_spec.labels]).to_native())
    errors = None
    if indices.errors:
        errors = read_error_columns(frame, column_spec.error_columns, table.names or ())
    return RawData(table, weights, labels, errors=errors)


def _extract_columns(data: Any, column_spec: ColumnSpec) -> RawData:
    """Return the feature columns of `data`, and any auxiliary columns in `column_spec`."""
    if isinstance(data, RawData):
        return data
    selects_columns = column_spec.columns is not None or bool(column_spec.auxiliary_columns)
    if selects_columns:
        frame = wrap_frame(data)
        if hasattr(frame, "columns"):
            return _extract_frame_columns(frame, column_spec)
    table = Table(to_device_matrix(data), None) if is_device_array(data) else convert_to_table(data)
    if not selects_columns:
        return RawData(table)
    indices = column_spec.resolve_indices(table.names, table.values.shape[1]).features
    return RawData(table.select_columns(indices))


def _partition_and_validate(
    raw_data: RawData, weight_type: str | None, pool: ThreadPool, weights_name: str
) -> ValidatedData:
    """Return the `ValidatedData` of `raw_data`, whose rows are on disk or on a device.

    In-memory weights and labels are copied to the device of the rows, but are not written to disk.
    In-memory errors stay in host memory.
    """
    rows = raw_data.table.values
    row_count = rows.shape[0]
    weights = raw_data.weights
    if weights is not None and not isinstance(weights, DiskArray):
        weights = to_weight_array(weights, row_count, weights_name)
    labels: Any = raw_data.labels
    if labels is not None and not isinstance(labels, LabelColumn):
        label_array = to_label_array(labels)
        check_per_row_shape(label_array.shape, row_count, "labels")
        labels = encode_label_column(label_array)
    arrays = DataBlock(rows, labels=None if labels is None else labels.codes, weights=weights)
    if is_array_api(rows):
        arrays = arrays.map_arrays(partial(to_device_of, rows))
    errors = raw_data.errors
    if errors is not None and not isinstance(errors, DiskArray):
        errors = to_error_array(errors, raw_data.table)
    arrays = arrays._replace(error_covariances=errors, censoring=raw_data.table.censoring)
    return validate_partitions(
        partition_arrays(arrays),
        column_names=raw_data.table.names,
        categories=None if labels is None else labels.categories,
        weight_type=weight_type,
        weights_name=weights_name,
        pool=pool,
    )


def _load_table(
    data: Any, column_spec: ColumnSpec, pool: ThreadPool, weights_name: str
) -> ValidatedData:
    """Return the `ValidatedData` of `data`: an array, a data frame, or the `RawData` of a file."""
    raw_data = _extract_columns(data, column_spec)
    raw_data = raw_data._replace(
        weights=column_spec.weights if raw_data.weights is None else raw_data.weights,
        labels=column_spec.labels if raw_data.labels is None else raw_data.labels,
        errors=column_spec.error_values if raw_data.errors is None else raw_data.errors,
    )
    validated_data: ValidatedData
    if isinstance(raw_data.table.values, np.ndarray):
        validated_data = validate_table(
            raw_data.table,
            raw_data.weights,
            raw_data.labels,
            weights_name,
            column_spec.weight_type,
            raw_data.errors,
        )
    else:
        validated_data = _partition_and_validate(
            raw_data, column_spec.weight_type, pool, weights_name
        )
    if column_spec.columns is None:
        table = raw_data.table
        validated_data.row_counts.check_text_columns(table.text_columns, table.names)
    if not raw_data.notes:
        return validated_data
    return replace(validated_data, notes=raw_data.notes + validated_data.notes)


def _load_file(
    path: Any, column_spec: ColumnSpec, pool: ThreadPool, weights_name: str
) -> ValidatedData:
    return _load_table(read_file(path, column_spec), column_spec, pool, weights_name)


class InputAdapter(NamedTuple):
    """The functions that detect, load and map over one type of input.

    Attributes:
        is_supported: Returns whether an input is of this type.
        load_data: Implements `load_data`.
        map_blocks: Implements `map_numbered_blocks`.
        block_thread_count: The default number of threads for each mapped block; None for all cores.
    """

    is_supported: Callable[[Any], bool]
    load_data: Callable[[Any, ColumnSpec, ThreadPool, str], ValidatedData]
    map_blocks: Callable[[BlockFunction, Any, Sequence[str] | None], Any]
    block_thread_count: int | None = None


INPUT_ADAPTERS = (
    InputAdapter(is_path, _load_file, map_file),
    # Dask's scheduler already runs blocks in parallel.
    InputAdapter(
        is_dask_collection, load_dask_collection, map_dask_collection, block_thread_count=1
    ),
    InputAdapter(is_array_api, _load_table, map_device_array),
)


def _find_adapter(data: Any) -> InputAdapter | None:
    if isinstance(data, np.ndarray):
        return None
    return next((adapter for adapter in INPUT_ADAPTERS if adapter.is_supported(data)), None)


def has_input_adapter(data: Any) -> bool:
    """Return whether an adapter supports `data`, so that queries must use `map_rows`."""
    return _find_adapter(data) is not None


def is_out_of_core(data: Any) -> bool:
    """Return whether `data` is a path, a Dask collection, or an array on a non-CPU device."""
    return is_device_array(data) if is_array_api(data) else has_input_adapter(data)


def load_data(
    data: Any, column_spec: ColumnSpec, pool: ThreadPool, weights_name: str = "weights"
) -> ValidatedData:
    """Return the validated rows of `data`, with the columns and arrays of `column_spec`.

    Args:
        data: An array, a data frame, a path, a `File`, a Dask collection, or `ValidatedData`.
        column_spec: The columns to read, and the weights, labels and measurement errors.
        pool: The threads that scan the partitions of a file.
        weights_name: The name of the weights parameter, for error messages.
    """
    if isinstance(data, ValidatedData):
        return data
    adapter = _find_adapter(data)
    if adapter is None:
        return _load_table(data, column_spec, pool, weights_name)
    return adapter.load_data(data, column_spec, pool, weights_name)


def get_block_thread_count(data: Any, threads: int | None) -> int | None:
    """Return the number of threads for each mapped block of `data`: `threads`, or its default."""
    if threads is not None:
        return threads
    adapter = _find_adapter(data)
    return None if adapter is None else adapter.block_thread_count


def map_numbered_blocks(
    function: BlockFunction, data: Any, column_names: Sequence[str] | None
) -> Any:
    """Return the concatenation of `function(block, block_index)` over the blocks of `data`.

    The result is lazy for a Dask collection, and on the same device for a device array.
    `column_names` are the columns that `function` requires, or None to match them by position.
    """
    adapter = _find_adapter(data)
    if adapter is None:
        return function(data, 0)
    return adapter.map_blocks(function, data, column_names)


def _call_without_index(function: Callable[[Any], Any], block: Any, _: int) -> Any:
    return function(block)


def map_rows(function: Callable[[Any], Any], data: Any, column_names: Sequence[str] | None) -> Any:
    """Return the concatenation of `function(block)` over the blocks of `data`.

    `column_names` and the result type are as in `map_numbered_blocks`.
    """
    return map_numbered_blocks(partial(_call_without_index, function), data, column_names)
