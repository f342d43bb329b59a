"""Loading of data from a path. A file is parsed once, into arrays in memory or on disk."""

import inspect
import os
import traceback
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura.data.labels import LabelColumn, LabelEncoder, parse_text_categories
from mixtura.data.validation import RawData
from mixtura.io import disk, npy
from mixtura.io.columns import ColumnSpec
from mixtura.io.disk import RowSpool
from mixtura.io.file import File
from mixtura.io.formats import NPY, PARQUET, FileFormat, detect_format, open_raw_table
from mixtura.io.sentinels import SentinelDetector
from mixtura.io.tables import Table, TableBatch

if TYPE_CHECKING:
    from mixtura.io.reader import TableReader


def is_path(data: Any) -> bool:
    """Return whether `data` names a file, a directory or a glob pattern."""
    return isinstance(data, str | os.PathLike | File)


def _expand_path(path: Any) -> str:
    return os.path.expanduser(os.fsdecode(path))


def _detect_typed_format(path: Any) -> FileFormat | None:
    """Return the format of `path` if it is typed, or None if `path` requires a `TableReader`."""
    if isinstance(path, File):
        return None
    file_format = detect_format(_expand_path(path))
    return file_format if file_format.is_typed else None


def open_reader(
    file: File, column_spec: ColumnSpec, ignored_columns: Sequence[str] = ()
) -> "TableReader":
    """Return a reader that detects the header and the numeric columns of `file`.

    `ignored_columns` are features only if `column_spec` selects them.
    """
    return create_reader(open_raw_table(file), column_spec, ignored_columns)


def create_reader(
    raw_table: Any, column_spec: ColumnSpec, ignored_columns: Sequence[str] = ()
) -> "TableReader":
    """Return the reader of `open_reader` for the `RawTable` of a file that is already open."""
    from mixtura.io.reader import TableReader  # Arrow is slow to import.

    if detect_format(raw_table.file.path) is PARQUET:
        reader: TableReader = raw_table.open_reader(column_spec, ignored_columns)
        return reader
    return TableReader(raw_table, column_spec, ignored_columns)


def _open_path(path: Any, column_spec: ColumnSpec) -> "TableReader":
    return open_reader(path if isinstance(path, File) else File(_expand_path(path)), column_spec)


def _read_typed_batches(
    path: Any, file_format: FileFormat, column_spec: ColumnSpec
) -> Iterator[TableBatch]:
    """Yield the batches of `column_spec` from `path`, using the reader of `file_format`.

    After the last batch, raise an InputError if a missing-value code such as -999 was detected.
    """
    detector = None
    weight_detector = SentinelDetector([column_spec.weights])
    for batch in file_format.reader_module.read_batches(Path(_expand_path(path)), column_spec):
        if detector is None:
            detector = SentinelDetector(batch.table.names)
        if len(batch.table.values):  # The detector takes its thresholds from its first batch.
            detector.add_batch(batch.table.values)
        if batch.weights is not None:
            weight_detector.add_batch(batch.weights[:, None])
        yield batch
    if detector is not None:
        detector.check_no_sentinels()
    weight_detector.check_no_sentinels()


def _warn_caller(message: str) -> None:
    """Issue `message` as a warning attributed to the first stack frame outside this package."""
    stack_level = 1
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] != "mixtura":
            break
        stack_level += 1
    warnings.warn(message, stacklevel=stack_level)


def read_query_batches(path: Any, column_spec: ColumnSpec) -> Iterator[TableBatch]:
    """Yield the batches of the columns that `column_spec` selects from `path`.

    Skipped or padded lines are reported as a warning, because a query returns no diagnostics.
    """
    file_format = _detect_typed_format(path)
    if file_format is not None:
        yield from _read_typed_batches(path, file_format, column_spec)
        return
    reader = _open_path(path, column_spec)
    yield from reader.read_batches()
    raw_table = reader.raw_table
    header = reader.layout.header
    header_row_count = 0 if header.raw_fields is None else 1
    has_skipped_lines = header.data_start > header_row_count or any(raw_table.title_lines)
    diagnostics = [*header.notes, *reader.row_notes] if has_skipped_lines else reader.row_notes
    if diagnostics:
        _warn_caller(f"In {raw_table.file.label}: {' '.join(diagnostics)}")


def _collect_batches(batches: Iterable[TableBatch]) -> RawData:
    """Return the concatenated `batches`, which are spooled to disk if they are large."""
    encoder = LabelEncoder()
    spool = RowSpool()
    column_names = None
    text_columns: set[int] = set()
    for batch in batches:
        codes = None if batch.labels is None else encoder.encode_labels(batch.labels)
        table = batch.table
        block = DataBlock(table.values, codes, batch.weights)
        spool.append_block(
            block._replace(error_covariances=batch.errors, censoring=table.censoring)
        )
        column_names = table.names
        text_columns.update(table.text_columns)
    block = spool.get_block()
    labels = None if block.labels is None else LabelColumn(encoder.categories, block.labels)
    table = Table(block.rows, column_names, block.censoring, tuple(text_columns))
    return RawData(table, block.weights, labels, errors=block.error_covariances)


def collect_sheet_batches(batches: Iterable[TableBatch]) -> RawData:
    """Return the concatenated `batches` of a `TableReader`, with their text labels parsed."""
    raw_data = _collect_batches(batches)
    if raw_data.labels is None:
        return raw_data
    categories = parse_text_categories(raw_data.labels.categories)
    return raw_data._replace(labels=raw_data.labels._replace(categories=categories))


def read_file(path: Any, column_spec: ColumnSpec) -> RawData:
    """Return the feature and auxiliary columns that `column_spec` selects from `path`."""
    file_format = _detect_typed_format(path)
    if file_format is None:
        reader = _open_path(path, column_spec)
        raw_data = collect_sheet_batches(reader.read_batches())
        return raw_data._replace(notes=(*reader.layout.notes, *reader.row_notes))
    batches = _read_typed_batches(path, file_format, column_spec)
    if file_format is not NPY or column_spec.columns is not None or column_spec.auxiliary_columns:
        return _collect_batches(batches)
    deque(batches, maxlen=0)  # Only the sentinel check is needed, as the file is memory-mapped.
    rows: Any = npy.open_numeric_array(Path(_expand_path(path)))
    if rows.nbytes <= disk.MAX_IN_MEMORY_BYTES:
        rows = np.array(rows.read_array())
    return RawData(Table(rows, None))
