"""Division of a query's input into blocks, together with the measurement errors of each block."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from mixtura._utils.devices import to_numpy
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.messages import InputError, Option, RowIndex
from mixtura.data.adapters import map_rows
from mixtura.data.dask_collections import is_dask_array, is_dask_collection
from mixtura.data.measurement_errors import check_error_shape, convert_errors
from mixtura.io.columns import ColumnSpec, select_model_columns
from mixtura.io.error_columns import arrange_errors
from mixtura.io.tables import Table, convert_to_table, get_matrix_shape


def _list_required_columns(names: Sequence[str] | None, errors: Any) -> list[str] | None:
    """Return a model's column `names` and the error columns in `errors`, or None for all."""
    if names is None:
        return None
    error_names = ColumnSpec(measurement_errors=errors).auxiliary_columns
    return list(dict.fromkeys([*names, *error_names]))


def split_error_columns(
    data: Any, names: Sequence[str] | None, errors: Mapping[Any, str]
) -> tuple[Table, FloatArray]:
    """Return the columns `names` of the in-memory `data`, and their (n, d) standard deviations.

    `errors` has the name of each column's error column. If `names` is None, all other columns are
    returned.
    """
    table = convert_to_table(data, _list_required_columns(names, errors))
    column_spec = ColumnSpec(select_model_columns(names), measurement_errors=errors)
    indices = column_spec.resolve_indices(table.names, table.values.shape[1])
    features = table.select_columns(indices.features)
    return features, arrange_errors(
        table.select_columns(indices.errors), errors, features.names or ()
    )


def check_error_order(data: Any, names: Sequence[str] | None, errors: Any) -> None:
    """Raise an InputError if `errors` has no names, and the frame `data` reorders the `names`.

    The errors could then be in either order.
    """
    if names is None or hasattr(errors, "columns"):
        return
    frame_names = [str(name) for name in getattr(data, "columns", ()) if str(name) in names]
    if len(frame_names) == len(names) and frame_names != list(names):
        raise InputError(
            Option("measurement_errors"),
            f" is an array, but the data has the columns in another order than the mixture's "
            f"{list(names)}. Put both in that order, or pass the errors by name.",
        )


def _count_rows(block: Any) -> int:
    return get_matrix_shape(np.shape(block.values if isinstance(block, Table) else block))[0]


def _make_row_count_error(errors: Any) -> InputError:
    return InputError(
        Option("measurement_errors"),
        f" has {len(errors):,} rows, but the data has a different number. Pass one for each row.",
    )


def offset_row_indices(function: Callable[..., Any], data: Any) -> Callable[..., Any]:
    """Return `function`, for consecutive blocks of `data`, with corrected rows in its InputErrors.

    A row index then counts from the start of `data`, or from the start of a Dask partition.
    """
    if is_dask_collection(data):
        return function
    row_count = 0

    def query_next_block(block: Any, *arguments: Any) -> Any:
        nonlocal row_count
        try:
            result = function(block, *arguments)
        except InputError as error:
            parts = [
                RowIndex(row_count + part.index) if isinstance(part, RowIndex) else part
                for part in error.message.parts
            ]
            raise InputError(*parts) from None
        row_count += _count_rows(block)
        return result

    return query_next_block


def map_query(function: Callable[[Any], Any], data: Any, names: Sequence[str] | None) -> Any:
    """Return `map_rows` of the arguments, with row indices as in `offset_row_indices`."""
    return map_rows(offset_row_indices(function, data), data, names)


def _split_joined_block(
    function: Callable[..., Any], dtype: np.dtype[Any], error_shape: tuple[int, ...], block: Any
) -> Any:
    """Call `function` on `block`, whose last columns are flattened errors of `error_shape`."""
    d = block.shape[1] - math.prod(error_shape)
    errors = block[:, d:].reshape(len(block), *error_shape)
    return function(block[:, :d].astype(dtype), errors=errors)


def _map_dask_array_with_errors(function: Callable[..., Any], data: Any, errors: Any) -> Any:
    """Implement `map_query_with_errors` for Dask `data` and a NumPy or Dask array `errors`."""
    import dask.array

    if not is_dask_array(data) or np.isnan([*data.shape, *errors.shape]).any():
        raise InputError(
            Option("measurement_errors"),
            " is an array, but the partition lengths are unknown. Add the errors to the Dask frame "
            "and pass {column: name of its error column}, or call .compute_chunk_sizes() on each "
            "Dask array.",
        )
    n, d = get_matrix_shape(data.shape)
    check_error_shape((n, 1) if errors.shape == (n,) else errors.shape, n, d)
    rows = data.reshape(n, d)
    flat_errors = dask.array.asarray(errors).reshape(n, -1).rechunk((rows.chunks[0], -1))
    joined = dask.array.concatenate([rows, flat_errors], axis=1)
    query_block = partial(_split_joined_block, function, data.dtype, errors.shape[1:])
    return map_query(query_block, joined, None)


def map_query_with_errors(
    function: Callable[..., Any], data: Any, names: Sequence[str] | None, errors: Any
) -> Any:
    """Return the concatenation of `function(block, errors=block_errors)` over `data`.

    Args:
        function: The query of one in-memory block. For Dask, it must be picklable.
        data: A path, a Dask collection or a device array.
        names: The column names of the model, or None.
        errors: The `measurement_errors` of `data`, or None. An array is sliced for each block.
    """
    if errors is None or isinstance(errors, Mapping):
        columns = _list_required_columns(names, errors)
        return map_query(partial(function, errors=errors), data, columns)
    if is_dask_collection(data) and is_dask_collection(errors) and is_dask_array(errors):
        return _map_dask_array_with_errors(function, data, errors)
    errors = errors.compute() if is_dask_collection(errors) else to_numpy(errors)
    errors = convert_errors(errors, names)
    if is_dask_collection(data):
        return _map_dask_array_with_errors(function, data, errors)
    row_count = 0

    def query_next_block(block: Any) -> Any:
        nonlocal row_count
        start = row_count
        row_count += _count_rows(block)
        if row_count > len(errors):
            raise _make_row_count_error(errors)
        return function(block, errors=errors[start:row_count])

    result = map_query(query_next_block, data, names)
    if row_count < len(errors):
        raise _make_row_count_error(errors)
    return result
