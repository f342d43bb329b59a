"""Numeric tables, and the conversion of arrays, frames and series to them."""

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.devices import is_array_api, take_indices, to_numpy
from mixtura._utils.dtypes import FLOAT32, FLOAT64, FloatArray, IntArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option, RowIndex
from mixtura.io.columns import ColumnSpec

BATCH_VALUE_COUNT = 2**18  # The target number of values in a batch that is read from a file.
NON_NUMERIC_TYPES = (str, bytes, np.datetime64, np.timedelta64, np.complexfloating)


class Table(NamedTuple):
    """A matrix of real numbers, with optional column names."""

    values: NDArray[Any]  # (n, d), in any memory order. It can be a view of the caller's data.
    names: tuple[str, ...] | None
    censoring: NDArray[np.int8] | None = None  # (n, d), as in `DataBlock`. None if all are exact.
    text_columns: tuple[int, ...] = ()  # The indices of a frame's columns that held strings.

    def select_columns(self, indices: Sequence[int]) -> "Table":
        """Return a copy of the columns at `indices`. The values may be on a device."""
        values = take_indices(self.values, np.array(indices), axis=1)
        names = self.names and tuple(self.names[index] for index in indices)
        censoring = None if self.censoring is None else self.censoring.take(indices, axis=1)
        return Table(values, names, drop_empty_censoring(censoring))

    def get_exact_values(self, parameter: str) -> NDArray[Any]:
        """Return `values`, or raise an InputError that names `parameter` if one is censored."""
        if self.censoring is None or not self.censoring.any():
            return self.values
        i, j = np.argwhere(self.censoring)[0].tolist()
        text = f"{'<' if self.censoring[i, j] < 0 else '>'}{self.values[i, j]:g}"
        raise InputError(
            f"Column {format_column(self.names, j)} has the censored value {text!r}, but ",
            Option(parameter),
            " requires exact numbers. Replace it with a number.",
        )


def drop_empty_censoring(censoring: NDArray[np.int8] | None) -> NDArray[np.int8] | None:
    """Return the flags `censoring`, or None if no value is censored."""
    return censoring if censoring is not None and censoring.any() else None


class TableBatch(NamedTuple):
    """Consecutive rows of a file, with the values of any weight, label and error columns."""

    table: Table
    weights: FloatArray | None = None  # (n,) float64
    labels: Any = None  # (n,) Arrow array
    errors: FloatArray | None = None  # (n, d) standard deviations, not yet validated


def convert_to_table(data: Any, requested_columns: Sequence[str] | None = None) -> Table:
    """Return `data` as a `Table`. For a data frame, `requested_columns` selects the columns."""
    if isinstance(data, Table):
        return data
    if isinstance(data, str | bytes | os.PathLike):
        raise TypeError("The data is text or a path. Read it into an array or a frame first.")
    if table := convert_float_frame(data, requested_columns):
        return table
    frame = wrap_frame(data)
    if frame is None:
        values = convert_to_numeric(data, "The data")
        if values.ndim != 2:
            values = values.reshape(get_matrix_shape(values.shape))
        return Table(values, None)
    if hasattr(frame, "columns"):
        return _convert_frame(frame, requested_columns)
    return _convert_series(frame, requested_columns)


def get_matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return (n, d) for an array of `shape`: (n, 1) for a vector, and (1, 1) for a scalar."""
    if len(shape) > 2:
        raise ValueError(f"The data has shape {tuple(shape)}. Reshape it to rows by columns.")
    n = shape[0] if len(shape) > 0 else 1
    d = shape[1] if len(shape) > 1 else 1
    return n, d


def has_mask(data: Any) -> bool:
    """Return whether `data` is a masked array or a list of them, whose masks `asarray` drops."""
    types = set(map(type, data)) if isinstance(data, list | tuple) else {type(data)}
    return any(issubclass(cls, np.ma.MaskedArray) for cls in types - {np.ndarray, list, float})


def convert_to_numeric(data: Any, description: str) -> NDArray[Any]:
    """Return `data` as a real-valued array, with NaN for None, `pandas.NA` and masked values.

    `description` is the subject of error messages, such as "The data".
    """
    if hasattr(type(data), "toarray"):
        raise TypeError(f"{description} is sparse. Make it dense with `.toarray()`.")
    if isinstance(data, dict):
        raise TypeError(f"{description} is a dict. Convert it to a frame or an array.")
    is_masked_array = has_mask(data)
    try:
        data = np.ma.asarray(data) if is_masked_array else to_numpy(data)
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(
            f"{description} has rows of unequal length. Pad or remove them."
        ) from error
    if values.dtype.kind == "O":
        values = _convert_objects(values, description)
    else:
        _check_real_dtype(values.dtype, description)
    if is_masked_array and np.ma.is_masked(data):
        return np.where(np.ma.getmaskarray(data), np.nan, values)
    return values


def _check_real_dtype(dtype: np.dtype[Any], description: str) -> None:
    if dtype.names:
        raise TypeError(
            f"{description} is an array of records. Convert its fields to data frame columns."
        )
    if dtype.kind not in "biuf":
        contents = "text" if dtype.kind in "STU" else f"{dtype} values"
        raise TypeError(
            f"{description} holds {contents}. Convert it to real numbers, or exclude it."
        )


def _convert_objects(objects: NDArray[Any], description: str) -> FloatArray:
    """Return the object array `objects` as float64. Error messages begin with `description`."""
    # `astype` would silently convert numeric strings, dates and complex numbers.
    non_numeric = (value for value in objects.flat if isinstance(value, NON_NUMERIC_TYPES))
    _check_real_dtype(np.asarray(next(non_numeric, 0.0)).dtype, description)
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    values = (None if value is pandas_na else value for value in objects.flat)
    try:
        return np.fromiter(values, object, objects.size).astype(np.float64).reshape(objects.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{description} must hold only numbers: {error}.") from error


def wrap_frame(data: Any) -> Any:
    """Return `data` as a narwhals frame or series, or None if it is neither."""
    if isinstance(data, np.ndarray | list | tuple) or is_array_api(data):
        return None
    import narwhals as nw  # Slow to import, and arrays do not need it.

    try:
        frame = nw.from_native(data, allow_series=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        duplicates = " ".join(str(error).splitlines()[1:])
        raise ValueError(f"Some columns have the same name {duplicates}. Rename them.") from error
    if isinstance(frame, nw.Series | nw.DataFrame):
        return frame
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("The data is a lazy frame. Collect or compute it first.")
    if hasattr(data, "__arrow_c_stream__"):  # Such as an Arrow record batch.
        return nw.from_arrow(data, backend="pyarrow")
    return None


def convert_float_frame(data: Any, requested_columns: Sequence[str] | None = None) -> Table | None:
    """Return `data` as a `Table` if it is a pandas frame of one float dtype, and otherwise None.

    This fast path avoids the per-column inspection, which costs more than a pass over the data.
    """
    if type(data) is not getattr(sys.modules.get("pandas"), "DataFrame", None):
        return None
    names = tuple(map(str, data.columns.tolist()))
    if requested_columns not in (None, names) or len(set(names)) < len(names):
        return None
    if set(data.dtypes.tolist()) not in ({FLOAT64}, {FLOAT32}):
        return None
    return Table(data.to_numpy(), names)


def _convert_series(series: Any, requested_columns: Sequence[str] | None) -> Table:
    if series.name and requested_columns and len(requested_columns) == 1:
        return _convert_frame(series.to_frame(), requested_columns)
    names = (str(series.name),) if series.name else None
    return _convert_column(series)._replace(names=names)


def _convert_frame(frame: Any, requested_columns: Sequence[str] | None) -> Table:
    index_by_name = {str(name): index for index, name in enumerate(frame.columns)}
    if len(index_by_name) < len(frame.columns):
        raise ValueError("Two columns have the same name when converted to strings. Rename one.")
    if matrices := read_list_columns(frame, requested_columns or None):
        return _convert_frame_with_lists(frame, requested_columns, index_by_name, matrices)
    return _convert_scalar_columns(frame, tuple(requested_columns or index_by_name), index_by_name)


def _convert_scalar_columns(
    frame: Any, names: tuple[str, ...], index_by_name: dict[str, int]
) -> Table:
    """Return a `Table` of the non-list columns `names` of the narwhals `frame`."""
    import narwhals as nw

    if missing_names := [name for name in names if name not in index_by_name]:
        raise ValueError(
            f"The data lacks the model's columns {missing_names}; it has {list(index_by_name)}. "
            "Rename them, or pass an array to match columns by position."
        )
    if not names:
        return Table(np.empty((len(frame), 0)), None)
    if names != tuple(index_by_name):
        frame = frame[:, [index_by_name[name] for name in names]]
    if set(frame.schema.dtypes()) in ({nw.Float64()}, {nw.Float32()}):
        values = frame.to_numpy()  # Often a view, not a copy.
        if values.dtype.kind == "f":  # `pandas.NA` makes it an object array.
            return Table(values, names)
    values = np.empty(frame.shape, order="F")
    censoring = None
    text_columns = []
    for j, series in enumerate(frame.iter_columns()):
        column = _convert_column(series)
        values[:, j] = column.values[:, 0]
        if column.text_columns:
            text_columns.append(j)
        if column.censoring is not None:
            if censoring is None:
                censoring = np.zeros(frame.shape, np.int8)
            censoring[:, j] = column.censoring[:, 0]
    return Table(values, names, censoring, tuple(text_columns))


def _has_strings(series: Any) -> bool:
    import narwhals as nw

    if series.dtype == nw.Object:
        return any(issubclass(cls, str) for cls in set(map(type, series.to_list())))
    return bool(series.dtype == nw.String)


def _convert_text_column(series: Any, description: str) -> Table:
    """Return the numbers and censored values in `series`. Messages begin with `description`."""
    from mixtura.io import text_columns  # It imports Arrow, which is slow.

    native_dtype = getattr(series.to_native(), "dtype", None)
    if isinstance(native_dtype, np.dtype):  # An object column can mix numbers and strings.
        strings = text_columns.convert_to_strings(series.to_list(), series.is_null().to_list())
    else:
        strings = series.to_arrow()
    values, censoring = text_columns.parse_text_column(strings, description)
    return Table(values, None, censoring, text_columns=(0,))


def _convert_column(series: Any) -> Table:
    """Return the narwhals `series` as a table of one unnamed column."""
    import narwhals as nw

    description = "The data" if series.name in (None, "") else f"Column {str(series.name)!r}"
    if not series.dtype.is_numeric() and series.null_count() == len(series):
        # The dtype of an all-null column is arbitrary.
        return Table(np.full((len(series), 1), np.nan), None)
    if _has_strings(series):
        return _convert_text_column(series, description)
    if series.dtype in (nw.Boolean, nw.Decimal, nw.Int128, nw.UInt128):
        series = series.cast(nw.Float64)
    elif not series.dtype.is_numeric() and series.dtype not in (nw.Object, nw.Unknown):
        contents = f"{type(series.dtype).__name__} values"
        raise TypeError(
            f"{description} holds {contents}. Convert it to numbers, or choose other columns."
        )
    return Table(convert_to_numeric(series.to_numpy(), description)[:, None], None)


def _find_list_candidates(frame: Any) -> list[str]:
    """Return the names of the columns of the narwhals `frame` whose dtype can store lists."""
    import narwhals as nw

    container_dtypes = nw.List, nw.Array, nw.Object
    return [str(label) for label, dtype in frame.schema.items() if dtype in container_dtypes]


def _convert_to_list_array(series: Any) -> Any:
    """Return `series` as an Arrow array if it can contain lists, and otherwise None."""
    import narwhals as nw

    if series.dtype == nw.Object:
        head = series.drop_nulls().head(1).to_list()
        if not (head and isinstance(head[0], list | tuple | np.ndarray)):
            return None
    import pyarrow as pa  # Slow to import, and other columns do not need it.

    try:
        return series.to_arrow()
    except pa.ArrowException:
        return None


def read_list_columns(frame: Any, names: Sequence[str] | None) -> dict[str, NDArray[Any]]:
    """Return the list columns of the narwhals `frame` as arrays of shape (n, length), by name.

    Unless `names` is None, read only the columns that have an element, such as "v[0]", in `names`.
    """
    label_by_name = {str(label): label for label in frame.columns}
    if names is not None and label_by_name.keys() >= set(names):
        return {}
    candidates = _find_list_candidates(frame)
    if not candidates:
        return {}
    from mixtura.io import list_columns  # It imports Arrow, which is slow.

    elements = list_columns.parse_element_names(set(names or ()) - label_by_name.keys())
    matrices = {}
    for name in candidates:
        positions = [element.position for element in elements if element.column == name]
        if names is not None and not positions:
            continue
        series = frame.get_column(label_by_name[name])
        if positions and series.null_count() == len(series):
            matrices[name] = np.full((len(series), max(positions) + 1), np.nan)
            continue
        column = _convert_to_list_array(series)
        if column is None or not list_columns.is_numeric_list(column.type):
            continue
        if mode := list_columns.find_modal_length(column):
            list_columns.check_lengths(column, name, mode.length)
            matrices[name] = list_columns.convert_to_matrix(column, mode.length)
    return matrices


def expand_list_columns(frame: Any, column_spec: ColumnSpec) -> tuple[list[str], ColumnSpec]:
    """Return the column names of `frame` and an updated `column_spec`.

    In both, each selected list column is replaced by its elements, such as "v[0]" and "v[1]".
    """
    names = [str(label) for label in frame.columns]
    if not _find_list_candidates(frame):
        return names, column_spec
    from mixtura.io import list_columns

    requested = set(list_columns.find_requested_columns(names, column_spec))
    indices = [index for index, name in enumerate(names) if name in requested]
    matrices = read_list_columns(frame[:, indices], None)
    lengths = {name: matrix.shape[1] for name, matrix in matrices.items()}
    expanded_names = list_columns.expand_names(names, lengths)
    return expanded_names, list_columns.expand_column_spec(names, column_spec, lengths)


def _convert_frame_with_lists(
    frame: Any,
    requested_columns: Sequence[str] | None,
    index_by_name: dict[str, int],
    matrices: dict[str, NDArray[Any]],
) -> Table:
    """Return the `requested_columns` of `frame`, or all columns if None, as a `Table`.

    `matrices` has the (n, length) values of each list column, keyed by column name.
    """
    from mixtura.io import list_columns

    lengths = {name: matrix.shape[1] for name, matrix in matrices.items()}
    list_columns.check_element_names(list(index_by_name), lengths)
    names = tuple(requested_columns or list_columns.expand_names(index_by_name, lengths))
    blocks = [
        Table(matrix, tuple(list_columns.expand_names([name], lengths)))
        for name, matrix in matrices.items()
    ]
    element_names = list_columns.expand_names(matrices, lengths)
    element_name_set = set(element_names)
    scalar_names = tuple(name for name in names if name not in element_name_set)
    if scalar_names:
        blocks.append(_convert_scalar_columns(frame, scalar_names, index_by_name))
    if blocks[0].names == names:
        return blocks[0]
    is_float32 = all(block.values.dtype == FLOAT32 for block in blocks)
    values = np.hstack([block.values for block in blocks], dtype=FLOAT32 if is_float32 else FLOAT64)
    stacked_indices = {name: j for j, name in enumerate([*element_names, *scalar_names])}
    table = Table(values.take([stacked_indices[name] for name in names], axis=1), names)
    scalar_table = blocks[-1]
    if not scalar_table.text_columns:
        return table
    scalar_indices = [names.index(name) for name in scalar_names]
    censoring = None
    if scalar_table.censoring is not None:
        censoring = np.zeros(table.values.shape, np.int8)
        censoring[:, scalar_indices] = scalar_table.censoring
    text_columns = tuple(scalar_indices[j] for j in scalar_table.text_columns)
    return table._replace(censoring=censoring, text_columns=text_columns)


def check_no_infinities(table: Table, row_indices: Sequence[int] | NDArray[Any]) -> None:
    """Raise an InputError if `table` has an infinite value.

    `row_indices` has the input index of each row of `table`, for the error message.
    """
    for row_slice in make_row_slices(table.values):
        is_infinite = np.isinf(table.values[row_slice])
        if is_infinite.any():
            row, column = divmod(int(is_infinite.argmax()), table.values.shape[1])
            raise InputError(
                f"Column {format_column(table.names, column)} has an infinite value in row ",
                RowIndex(int(row_indices[row_slice.start + row])),
                ". Remove it, or use NaN to mark it as missing.",
            )


def group_by_missing_pattern(values: NDArray[Any]) -> list[tuple[list[int], slice | IntArray]]:
    """Return (observed columns, rows) for each pattern of NaN in `values`, of shape (n, d)."""
    is_missing = np.isnan(values)
    if not is_missing.any():
        return [(list(range(values.shape[1])), slice(None))]
    patterns = np.packbits(is_missing, axis=1)
    order = np.lexsort(patterns.T)
    group_starts = 1 + np.flatnonzero(np.diff(patterns[order], axis=0).any(axis=1))
    groups = np.split(order, group_starts)
    return [(np.flatnonzero(~is_missing[rows[0]]).tolist(), rows) for rows in groups]


def make_row_slices(values: NDArray[Any], max_values: int = 2**18) -> list[slice]:
    """Return row slices of `values` with up to `max_values` entries and at least one row each.

    Processing one slice at a time bounds the size of temporary arrays.
    """
    step = max(1, max_values // values.shape[1])
    return [slice(start, start + step) for start in range(0, len(values), step)]
