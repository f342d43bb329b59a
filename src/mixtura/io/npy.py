"""The reader for NumPy's .npy files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura.io.columns import ColumnSpec
from mixtura.io.disk import DiskArray, SharedFile
from mixtura.io.file import File, RawTable, RecordBatch
from mixtura.io.tables import (
    BATCH_VALUE_COUNT,
    Table,
    TableBatch,
    convert_to_numeric,
    get_matrix_shape,
)

MIN_BATCH_ROWS = 100


def _open_matrix(path: Path) -> DiskArray:
    """Return a lazy (n, d) view of the .npy file at `path`. The dtype is not validated."""
    try:
        memmap = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError) as error:
        raise ValueError(
            f"{str(path)!r} is not a complete .npy file of numbers: {error}. "
            "Write it again with numpy.save."
        ) from error
    shape = get_matrix_shape(memmap.shape)
    strides = memmap.strides + (0,) * (2 - memmap.ndim)
    return DiskArray(SharedFile(path.open("rb")), memmap.offset, shape, strides, memmap.dtype)


def _read_row_blocks(array: DiskArray) -> Iterator[NDArray[Any]]:
    """Yield consecutive blocks of rows of `array`. An array without rows yields one empty block."""
    block_rows = max(BATCH_VALUE_COUNT // max(array.shape[1], 1), MIN_BATCH_ROWS)
    for start in range(0, max(len(array), 1), block_rows):
        yield array[start : start + block_rows, ...].read_array()


def open_numeric_array(path: Path) -> DiskArray:
    """Return the array at `path` with shape (n, d), after checking that its dtype is real."""
    array = _open_matrix(path)
    convert_to_numeric(np.empty(0, array.dtype), "The file")
    return array


def read_batches(path: Path, column_spec: ColumnSpec) -> Iterator[TableBatch]:
    """Return an iterator of batches of the .npy file at `path`.

    `column_spec` selects the columns by index, as for an in-memory array.
    """
    array = open_numeric_array(path)
    features = column_spec.resolve_indices(None, array.shape[1]).features
    blocks = _read_row_blocks(array)
    return (TableBatch(Table(rows.take(features, axis=1), None)) for rows in blocks)


def _cast_for_arrow(column: NDArray[Any]) -> NDArray[Any]:
    """Return a copy of `column` in native byte order, with long double cast to float64."""
    is_long_double = column.dtype.char == "g"
    return np.array(column, np.float64 if is_long_double else column.dtype.newbyteorder("="))


def open_raw_table(file: File) -> RawTable:
    """Return the .npy `file` as a raw table. Each field of a structured array is a column."""
    import pyarrow as pa  # Slow to import, and `read_batches` does not need it.

    array = _open_matrix(Path(file.path))
    field_names = array.dtype.names
    if field_names:
        is_supported = array.dtype.kind == "V" and array.shape[1] <= 1
        names = list(field_names)
    else:
        is_supported = array.dtype.kind in "biufU"
        names = [f"column {j + 1}" for j in range(array.shape[1])]
    if not is_supported:
        raise ValueError(f"{file.label} holds {array.dtype} values. Save real numbers instead.")

    def read_columns(indices: list[int]) -> Iterator[RecordBatch]:
        for rows in _read_row_blocks(array):
            columns = [rows[names[j]][:, 0] if field_names else rows[:, j] for j in indices]
            arrays = [pa.array(_cast_for_arrow(column)) for column in columns]
            yield pa.record_batch(arrays, [names[j] for j in indices])

    return RawTable(file, len(names), read_columns, names)
