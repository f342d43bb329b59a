"""Application of a row-wise function to any input, with outputs in the input's container type."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import get_namespace, to_device_of, to_numpy
from mixtura._utils.dtypes import FloatArray
from mixtura.data.dask_collections import (
    create_empty_partition,
    delay_call,
    is_dask_array,
    to_delayed_partitions,
)
from mixtura.data.files import read_query_batches
from mixtura.data.partitions import is_device_array, partition_arrays, to_device_matrix
from mixtura.io.columns import ColumnSpec, select_model_columns
from mixtura.io.tables import Table, check_no_infinities, read_list_columns

# function(block, block_index) returns an array with an entry for each row, or a tuple of them.
BlockFunction = Callable[[Any, int], Any]


def _concatenate_outputs(outputs: list[Any], concatenate: Callable[[list[Any]], Any]) -> Any:
    if isinstance(outputs[0], tuple):
        return tuple(concatenate(list(arrays)) for arrays in zip(*outputs, strict=True))
    return concatenate(outputs)


def map_file(function: BlockFunction, path: Any, column_names: Sequence[str] | None) -> Any:
    """Return the NumPy outputs of `function` for the `column_names` of the file at `path`."""
    column_spec = ColumnSpec(select_model_columns(column_names))
    outputs = []
    start = 0
    for block_index, batch in enumerate(read_query_batches(path, column_spec)):
        stop = start + len(batch.table.values)
        check_no_infinities(batch.table, range(start, stop))
        outputs.append(function(batch.table, block_index))
        start = stop
    return _concatenate_outputs(outputs, np.concatenate)


def map_device_array(function: BlockFunction, array: Any, _: object) -> Any:
    """Return the outputs of `function` for host copies of `array`, moved to its device."""
    blocks = [array]
    if is_device_array(array) and array.ndim == 2:
        store = partition_arrays(DataBlock(to_device_matrix(array)))
        blocks = [partition.rows for partition in store.partitions]

    def concatenate_on_device(host_arrays: list[Any]) -> Any:
        arrays = [to_device_of(array, host_array) for host_array in host_arrays]
        return arrays[0] if len(arrays) == 1 else get_namespace(array).concat(arrays)

    outputs = [function(to_numpy(block), index) for index, block in enumerate(blocks)]
    return _concatenate_outputs(outputs, concatenate_on_device)


def _apply_to_partition(function: BlockFunction, partition_index: int, partition: Any) -> Any:
    try:
        return function(partition, partition_index)
    except ValueError as error:
        raise ValueError(f"In partition {partition_index}: {error}") from error


def _get_imputed_dtype(dtype: Any) -> Any:
    """Return the dtype, after imputation, of a pandas column of `dtype`."""
    if isinstance(dtype, np.dtype) and dtype.kind in "biu":  # These dtypes cannot store NaN.
        return dtype
    if dtype.kind in "OU" and dtype.type in (str, np.object_):  # Text such as "<0.5" is kept.
        return dtype
    return np.float32 if getattr(dtype, "numpy_dtype", dtype) == np.float32 else np.float64


def _cast_to_imputed_dtypes(data: Any, column_names: Sequence[str] | None) -> Any:
    """Return pandas `data` with imputed dtypes for `column_names`, or for all columns if None."""
    if data.ndim == 1:
        return data.astype(_get_imputed_dtype(data.dtype))
    keys = [key for key in data.columns if column_names is None or str(key) in column_names]
    return data.astype({key: _get_imputed_dtype(data[key].dtype) for key in keys})


def _convert_to_pandas(output: Any, partition: Any, column_names: Sequence[str] | None) -> Any:
    """Return `output` as a series or a data frame with the index of `partition`."""
    import pandas as pd

    if not isinstance(output, np.ndarray):
        # Every partition must have the dtypes that are declared to Dask.
        return _cast_to_imputed_dtypes(output, column_names)
    container = pd.Series if output.ndim == 1 else pd.DataFrame
    return container(output, partition.index)


def _apply_to_frame_partition(
    function: BlockFunction,
    column_names: Sequence[str] | None,
    partition: Any,
    partition_info: Any = None,  # Dask passes this by name.
) -> Any:
    output = _apply_to_partition(function, partition_info["number"], partition)
    return _convert_to_pandas(output, partition, column_names)


def map_dask_collection(
    function: BlockFunction, collection: Any, column_names: Sequence[str] | None
) -> Any:
    """Return the outputs of `function` as lazy collections with the partitions of `collection`."""
    import dask.array

    empty_partition = create_empty_partition(collection)
    empty_output = function(empty_partition, 0)  # Raises eagerly for mismatched columns.
    if not (is_dask_array(collection) or isinstance(empty_output, tuple)):
        # Mapping over the frame with all its columns shares its graph, so a shuffle runs once.
        return collection.map_partitions(
            partial(_apply_to_frame_partition, function, column_names),
            meta=_convert_to_pandas(empty_output, empty_partition, column_names),
        )
    outputs = [
        delay_call(partial(_apply_to_partition, function, index), partition)
        for index, partition in enumerate(to_delayed_partitions(collection))
    ]
    lengths = collection.chunks[0] if is_dask_array(collection) else [np.nan] * len(outputs)

    def make_dask_array(chunks: list[Any], template: NDArray[Any]) -> Any:
        arrays = [
            dask.array.from_delayed(chunk, (length, *template.shape[1:]), dtype=template.dtype)
            for chunk, length in zip(chunks, lengths, strict=True)
        ]
        return dask.array.concatenate(arrays)

    if isinstance(empty_output, np.ndarray):
        return make_dask_array(outputs, empty_output)
    return tuple(
        make_dask_array([delay_call(itemgetter(index), output) for output in outputs], template)
        for index, template in enumerate(empty_output)
    )


def _fill_list_column(
    series: Any, matrix: NDArray[Any], imputed_columns: dict[str, FloatArray]
) -> Any:
    """Return the list column `series` with its elements replaced by any `imputed_columns`.

    `matrix` has the (n, length) values of `series`. `imputed_columns` is keyed by element name.
    """
    import narwhals as nw
    import pyarrow as pa

    from mixtura.io import list_columns

    name = str(series.name)
    matrix = matrix.astype(np.float32 if matrix.dtype == np.float32 else np.float64)
    element_names = list_columns.expand_names([name], {name: matrix.shape[1]})
    elements = []
    for index, element_name in enumerate(element_names):
        values = imputed_columns.get(element_name, matrix[:, index]).astype(matrix.dtype)
        elements.append(pa.array(values, mask=np.isnan(values)))
    list_type = series.head(0).to_arrow().type
    if not list_columns.is_numeric_list(list_type):
        list_type = pa.list_(pa.float64())
    table = pa.table({name: list_columns.join_elements(elements, list_type)})
    return nw.from_arrow(table, backend=series.implementation)[name].alias(series.name)


def _fill_text_column(series: Any, values: FloatArray, is_missing: NDArray[np.bool_]) -> Any:
    """Return the string column `series` with the text of `values` where `is_missing`."""
    texts = list(map(repr, values[is_missing].tolist()))
    return series.scatter(np.flatnonzero(is_missing).tolist(), texts)


def _fill_frame(frame: Any, names: tuple[str, ...], table: Table, imputed: FloatArray) -> Any:
    """Return a copy of `frame` with each incomplete column of `table` replaced from `imputed`.

    `names` has the column names of `table` and of the (n, d) array `imputed`.
    """
    import narwhals as nw

    key_by_name = {str(key): key for key in frame.columns}
    is_missing = np.isnan(table.values)
    incomplete_indices = np.flatnonzero(is_missing.any(axis=0)).tolist()
    imputed_columns = {names[index]: imputed[:, index] for index in incomplete_indices}
    columns = []
    for index, (name, values) in zip(incomplete_indices, imputed_columns.items(), strict=True):
        if name not in key_by_name:
            continue
        key = key_by_name[name]
        if index in table.text_columns:
            columns.append(_fill_text_column(frame.get_column(key), values, is_missing[:, index]))
        else:
            dtype = nw.Float32 if frame.schema[key] == nw.Float32 else nw.Float64
            columns.append(nw.new_series(key, values, dtype, backend=frame.implementation))
    for name, matrix in read_list_columns(frame, list(imputed_columns)).items():
        series = frame.get_column(key_by_name[name])
        columns.append(_fill_list_column(series, matrix, imputed_columns))
    return frame.with_columns(columns) if columns else frame.clone()


def wrap_like_input(data: Any, table: Table, imputed: FloatArray) -> Any:
    """Return a copy of `data` with its missing values replaced from the (n, d) array `imputed`.

    `table` is the numeric conversion of `data`. A data frame keeps its index, its complete columns,
    and the columns that are not in `table`.
    """
    if isinstance(data, np.ndarray | list | tuple):
        array = imputed.reshape(np.shape(data))
        return np.ma.MaskedArray(array, False) if np.ma.isMaskedArray(data) else array

    import narwhals as nw  # Slow to import, and arrays do not need it.

    wrapped_data = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(wrapped_data, nw.Series):
        frame = _fill_frame(wrapped_data.alias("values").to_frame(), ("values",), table, imputed)
        return frame["values"].alias(wrapped_data.name).to_native()
    if isinstance(wrapped_data, nw.DataFrame):
        return _fill_frame(wrapped_data, table.names or (), table, imputed).to_native()
    if not (table.names and hasattr(data, "__arrow_c_stream__")):
        array = imputed.reshape(np.shape(data))
        is_arrow_array = hasattr(data, "null_count")
        return sys.modules["pyarrow"].array(array) if is_arrow_array else array
    frame = _fill_frame(nw.from_arrow(data, backend="pyarrow"), table.names, table, imputed)
    arrow_table = frame.to_native().combine_chunks()
    is_record_batch = hasattr(data, "__arrow_c_array__")
    return arrow_table.to_batches()[0] if is_record_batch and len(arrow_table) else arrow_table
