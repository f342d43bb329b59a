"""Parsing of a raw table into batches of numbers, with validation of every row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import IntArray
from mixtura._utils.formatting import format_count
from mixtura._utils.messages import (
    Diagnostic,
    DiagnosticKind,
    FileOption,
    InputError,
    Message,
    Option,
)
from mixtura._utils.threads import prefetch_items
from mixtura.io.aggregates import CheckpointRecorder
from mixtura.io.columns import ColumnSpec
from mixtura.io.error_columns import arrange_errors
from mixtura.io.fields import (
    NUMBER_PATTERN,
    OVERFLOW_PATTERN,
    NumberParser,
    ParsedFields,
    cast_to_string,
    format_excerpt,
)
from mixtura.io.file import RawTable, RecordBatch
from mixtura.io.layout import detect_layout
from mixtura.io.sentinels import SentinelDetector
from mixtura.io.summary_rows import check_no_summary_rows
from mixtura.io.tables import Table, TableBatch


class _Field(NamedTuple):
    text: str
    row_number: int
    column: int


class TableReader:
    """A reader of the columns of `raw_table` that `column_spec` selects.

    Row numbers are one-based and refer to the file. `ignored_columns` are features only if
    `column_spec` selects them.
    """

    def __init__(
        self, raw_table: RawTable, column_spec: ColumnSpec, ignored_columns: Sequence[str] = ()
    ) -> None:
        self.raw_table = raw_table
        self._parser = NumberParser(raw_table.file.na)
        self.layout = detect_layout(raw_table, self._parser, column_spec, ignored_columns)
        header = self.layout.header
        self.feature_names = tuple(header.names[j] for j in self.layout.column_indices.features)
        self.error_columns = column_spec.error_columns
        self._first_data_row_number = raw_table.first_row_number + header.data_start
        self._skipped_row_numbers: list[int] = []
        self._padded_row_numbers: list[IntArray] = []  # One nonempty array for each batch.

    @property
    def row_notes(self) -> list[Diagnostic]:
        """The diagnostics of skipped and padded rows, complete once all batches are read."""
        diagnostics = []
        if self._skipped_row_numbers:
            line_count = format_count(len(self._skipped_row_numbers), "line")
            message = (
                f"Skipped {line_count} of comment, footer or repeated header, "
                f"from row {self._skipped_row_numbers[0]}."
            )
            diagnostics.append(Diagnostic(DiagnosticKind.SKIPPED_LINES, message))
        if self._padded_row_numbers:
            row_count = format_count(sum(map(len, self._padded_row_numbers)), "row")
            message = (
                f"Too few fields in {row_count}, from row {self._padded_row_numbers[0][0]}: "
                "the last values are treated as missing."
            )
            diagnostics.append(Diagnostic(DiagnosticKind.PADDED_ROWS, message))
        return diagnostics

    def get_file_row_number(self, index: int) -> int:
        """Return the one-based row number in the file of the data row with zero-based `index`."""
        row_number = self._first_data_row_number + index
        for skipped_row_number in self._skipped_row_numbers:
            if skipped_row_number <= row_number:
                row_number += 1
        return row_number

    def _make_field_error(self, field: _Field) -> InputError:
        """Return the error for a `field` that is not a number or is in `layout.empty_columns`."""
        name = self.layout.header.names[field.column]
        location = f"{format_excerpt(field.text.strip())} in row {field.row_number}"
        if field.column in self.layout.empty_columns:
            return InputError(
                f"Column {name!r} has no values before {location}. List the columns to fit in ",
                Option("columns", ...),
                ".",
            )
        if OVERFLOW_PATTERN.fullmatch(field.text.strip().replace(",", ".")):
            hint = Message(
                "Pass it as ",
                FileOption("na", ...),
                " if it marks missing values. It is too large for ",
                FileOption("keep", ...),
                ".",
            )
        elif field.text.startswith("="):
            hint = Message(
                "It is a formula with no saved value. Recalculate and save it in a spreadsheet."
            )
        elif NUMBER_PATTERN.fullmatch(field.text):
            hint = Message(
                "Use the number format of the rows above it, or pass ",
                FileOption("decimal", ...),
                " with the file's decimal mark.",
            )
        else:
            hint = Message(
                "Correct it, pass it as ",
                FileOption("na", ...),
                " if it is missing, or use ",
                Option("columns", ...),
                " to choose other columns.",
            )
            if field.row_number == self._first_data_row_number:
                hint = Message(hint, " If it is the header, pass ", FileOption("skip", ...), ".")
        return InputError(f"{location} of column {name!r} is not a finite number. ", hint)

    def _make_censoring_error(self, field: _Field) -> InputError:
        """Return the error for a censored `field` in the weight column or in an error column."""
        is_weight = field.column == self.layout.column_indices.weights
        return InputError(
            f"{format_excerpt(field.text.strip())} in row {field.row_number} of column "
            f"{self.layout.header.names[field.column]!r} is a censored value, but ",
            Option("weights" if is_weight else "measurement_errors"),
            " requires exact numbers. Replace it with a number.",
        )

    def _read_below_header(self, columns: list[int]) -> Iterator[tuple[RecordBatch, IntArray]]:
        """Yield the records of `columns` below the header, with their row numbers."""
        start_row_number = self.raw_table.first_row_number
        for records in prefetch_items(self.raw_table.read_batches(columns)):
            stop_row_number = start_row_number + len(records)
            row_numbers = np.arange(
                max(start_row_number, self._first_data_row_number), stop_row_number
            )
            start_row_number = stop_row_number
            if len(row_numbers):
                yield records.slice(len(records) - len(row_numbers)), row_numbers

    def _read_data_records(self, columns: list[int]) -> Iterator[tuple[RecordBatch, IntArray]]:
        """Yield the records of `columns` that are not comments or footers, with their row numbers.

        Raise an InputError if numbers follow a footer, which may be the header of a second table.
        """
        detector = self.layout.comment_detector
        if detector is None:
            yield from self._read_below_header(columns)
            return
        footer = None
        for records, row_numbers in self._read_below_header(columns):
            masks = detector.classify_records(records, self._parser, self.layout.decimal)
            if footer is None and masks.is_footer.any():
                i = int(masks.is_footer.argmax())
                text = records[detector.column][i].as_py()
                footer = _Field(text, int(row_numbers[i]), detector.column)
            is_skipped = masks.is_skipped
            if is_skipped.any():
                self._skipped_row_numbers += row_numbers[is_skipped].tolist()
                records = records.filter(~is_skipped)
                row_numbers = row_numbers[~is_skipped]
            if footer and self._has_numbers(records.filter(row_numbers > footer.row_number)):
                raise self._make_field_error(footer)
            if len(row_numbers):
                yield records, row_numbers

    def _has_numbers(self, records: RecordBatch) -> bool:
        if not len(records):
            return False
        numeric_records = records.select(self.layout.column_indices.numeric)
        values = self._parser.parse_numbers(numeric_records, self.layout.decimal)
        return bool(np.isfinite(values).any())

    def _parse_values(
        self, records: RecordBatch, row_numbers: IntArray, batch_indices: dict[int, int]
    ) -> ParsedFields:
        """Return the (n, d) fields of the numeric columns of `records`, and track padded rows.

        `row_numbers` has the n row numbers in the file. `batch_indices` maps a column's index in
        the file to its index in `records`.
        """
        numeric_count = len(self.layout.column_indices.numeric)
        columns = [*self.layout.column_indices.numeric, *self.layout.empty_columns]
        selected_records = records.select([batch_indices[column] for column in columns])
        values, censoring = self._parser.parse_fields(selected_records, self.layout.decimal)
        is_invalid = np.isinf(values)
        # A column that was excluded as empty must not have numbers after the sample.
        is_invalid[:, numeric_count:] = np.isfinite(values[:, numeric_count:])
        if censoring is not None:  # Weights and errors must be exact.
            auxiliary = slice(len(self.feature_names), numeric_count)
            is_invalid[:, auxiliary] |= censoring[:, auxiliary] != 0
        if is_invalid.any():
            i, j = np.argwhere(is_invalid)[0].tolist()
            text = cast_to_string(selected_records[j][i : i + 1])[0].as_py()
            field = _Field(text, int(row_numbers[i]), columns[j])
            if censoring is not None and censoring[i, j] and j < numeric_count:
                raise self._make_censoring_error(field)
            raise self._make_field_error(field)
        if self.raw_table.names is None:
            last_column = records[self.raw_table.column_count - 1]
            if last_column.null_count:
                is_padded = np.asarray(last_column.is_null()) & ~np.isnan(values).all(axis=1)
                if is_padded.any():
                    self._padded_row_numbers.append(row_numbers[is_padded])
        if censoring is not None:
            censoring = censoring[:, :numeric_count]
        return ParsedFields(values[:, :numeric_count], censoring)

    def _make_batch(
        self, records: RecordBatch, fields: ParsedFields, batch_indices: dict[int, int]
    ) -> TableBatch:
        values, censoring = fields
        indices = self.layout.column_indices
        weights = None
        if indices.weights is not None:  # A row without any value needs no weight.
            weights = np.where(np.isnan(values).all(axis=1), 0, values[:, -1])
        labels = None
        if indices.labels is not None:
            labels = self._parser.parse_labels(records[batch_indices[indices.labels]])
        d = len(indices.features)
        errors = None
        if indices.errors:
            error_names = tuple(self.layout.header.names[j] for j in indices.errors)
            error_table = Table(values[:, d : d + len(error_names)], error_names)
            errors = arrange_errors(error_table, self.error_columns, self.feature_names)
        if censoring is not None:
            censoring = np.ascontiguousarray(censoring[:, :d])
        table = Table(values[:, :d], self.feature_names, censoring)
        return TableBatch(table, weights, labels, errors)

    def _parse_columns(self, columns: list[int]) -> Iterator[tuple[RecordBatch, TableBatch]]:
        """Yield the records of `columns` with their parsed batch.

        The last batch is deferred until the checks for sentinels and summary rows pass, so that a
        file of one batch is rejected before any output is written.
        """
        layout = self.layout
        batch_indices = {column: index for index, column in enumerate(columns)}
        numeric_names = [layout.header.names[j] for j in layout.column_indices.numeric]
        sentinel_detector = SentinelDetector(numeric_names, self.raw_table.file.keep)
        recorder = CheckpointRecorder()
        self._skipped_row_numbers = []
        self._padded_row_numbers = []
        pending_output = None
        for records, row_numbers in self._read_data_records(columns):
            fields = self._parse_values(records, row_numbers, batch_indices)
            # A limit is not a missing-value code, and a spreadsheet omits it from a total.
            values = fields.mask_censored_values()
            row_labels = None
            if layout.row_label_column is not None:
                row_labels = records[batch_indices[layout.row_label_column]]
            recorder.add_batch(values, row_numbers, row_labels)
            sentinel_detector.add_batch(values, row_numbers)
            if pending_output is not None:
                yield pending_output
            pending_output = records, self._make_batch(records, fields, batch_indices)
        sentinel_detector.check_no_sentinels()
        check_no_summary_rows(recorder.get_checkpoints())
        if pending_output is not None:
            yield pending_output

    def read_batches_with_records(self) -> Iterator[tuple[RecordBatch, TableBatch]]:
        """Return an iterator of (unparsed records of all columns, parsed batch) pairs."""
        return self._parse_columns(list(range(self.raw_table.column_count)))

    def read_batches(self) -> Iterator[TableBatch]:
        """Return an iterator of parsed batches. Parquet and .npy skip the unused columns."""
        columns = list(range(self.raw_table.column_count))
        if self.raw_table.names is not None:
            layout = self.layout
            indices = layout.column_indices
            used_indices = {
                *indices.numeric,
                *layout.empty_columns,
                indices.labels,
                layout.row_label_column,
            }
            columns = [j for j in columns if j in used_indices]
        return (batch for _, batch in self._parse_columns(columns))
