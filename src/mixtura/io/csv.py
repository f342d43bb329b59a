"""The reader for CSV files, including rows with too few or too many fields."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import tee
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from mixtura._utils.formatting import format_count
from mixtura._utils.messages import FileOption, InputError, MessagePart
from mixtura.io.csv_dialect import (
    TableExtent,
    detect_dialect,
    find_table_extent,
    is_blank,
    is_comment,
    take_sample,
)
from mixtura.io.csv_records import (
    IrregularRow,
    RecordSource,
    make_stream_opener,
    read_line_blocks,
    split_block,
    split_records,
    translate_read_errors,
)
from mixtura.io.fields import THOUSANDS_SEPARATORS, format_excerpt, has_number, is_phrase
from mixtura.io.file import File, RawTable, RecordBatch

BLOCK_BYTES = 2**20  # The size of the text that is parsed into one batch.
SAMPLE_BYTES = 2**20  # The block size for dialect detection.
MIN_BLOCK_BYTES_PER_COLUMN = 256  # Amortizes the fixed cost of each column of a batch.
_THOUSANDS_SEPARATOR = re.compile(f"[{THOUSANDS_SEPARATORS}]")


def _has_formatted_number(fields: list[str]) -> bool:
    """Return whether any of `fields` is a number, with or without thousands separators."""
    if has_number(fields):
        return True
    return has_number([_THOUSANDS_SEPARATOR.sub("", field) for field in fields])


class _RepairedRow(NamedTuple):
    """The leading `fields` of an irregular row. The remaining columns are filled with nulls."""

    fields: list[str]
    is_footer: bool = False  # If true, a numeric row directly below this row is an error.


@dataclass
class _CSVReader:
    """A reader of the table at byte offset `title_bytes` of `source`.

    `first_row_number` is the one-based line number of the table's first row in `file`.
    """

    file: File
    source: RecordSource
    separator: str
    extent: TableExtent
    title_bytes: int
    first_row_number: int

    def _make_field_count_error(self, row: IrregularRow, row_number: int) -> InputError:
        column_count = self.extent.column_count
        parts: list[MessagePart] = [
            f"Row {row_number}, {format_excerpt(row.text.strip())}, has "
            f"{format_count(len(row.fields), 'field')} and does not split into {column_count} "
            "fields as other rows do. "
        ]
        if len(row.fields) < column_count:
            parts += [
                "Correct or remove it or, if it lacks only its last fields, pass ",
                FileOption("pad_rows", True),
                ".",
            ]
        else:
            parts += [
                "Correct or remove it, or pass ",
                FileOption("skip", ...),
                " with the number of lines above the header. "
                "For one column with decimal commas, pass ",
                FileOption("separator", ";"),
                ".",
            ]
        if self.file.quote is None and '"' in row.text:
            parts += [
                " If its quotes are misread, pass ",
                FileOption("quote", "none"),
                " or ",
                FileOption("quote", '"'),
                ".",
            ]
        elif self.file.quote is None:
            parts += [
                ' If a character other than " encloses fields, pass it as ',
                FileOption("quote", ...),
                ".",
            ]
        return InputError(*parts)

    def _is_sentence(self, fields: list[str]) -> bool:
        """Return whether `fields` are prose split at punctuation, such as `Source: Smith, 2020`."""
        if self.extent.has_leading_spaces or len(fields) < 2:
            return False
        return is_phrase(fields[0]) and all(field.startswith(" ") for field in fields[1:])

    def _repair_row(self, row: IrregularRow, row_number: int) -> _RepairedRow:
        """Return the irregular `row` as a comment, title, footer or padded row.

        Raise an InputError that names `row_number` if `row` has numbers and cannot be repaired.
        """
        fields = row.fields
        column_count = self.extent.column_count
        unsplit_line = [self.separator.join(fields)]
        has_too_few_fields = len(fields) < column_count
        if is_comment(fields[0]):
            return _RepairedRow(unsplit_line)
        if self.separator == "\t" and has_too_few_fields and self.file.quote is None:
            literal_fields = row.text.split("\t")
            if len(literal_fields) == column_count:  # Two stray quotes merged some fields.
                return _RepairedRow(literal_fields)
        is_title = row_number < self.first_row_number + self.extent.header_row
        if is_title:
            return _RepairedRow(fields if has_too_few_fields else unsplit_line)
        if self._is_sentence(fields):
            return _RepairedRow(unsplit_line, is_footer=True)
        if (
            has_too_few_fields
            and len(fields) >= self.extent.used_column_count
            and fields[-1].strip()
        ):
            # The row lacks only the trailing separators that other rows have.
            return _RepairedRow(fields + [""] * (column_count - len(fields)))
        is_padded = has_too_few_fields and self.file.pad_rows
        if _has_formatted_number(fields):
            if is_padded:
                return _RepairedRow(fields)
            raise self._make_field_count_error(row, row_number)
        may_be_units_row = row_number <= self.first_row_number + 1
        starts_with_symbol = not re.match(r"\s*\w|\s*$", fields[0])  # Such as `// north`.
        return _RepairedRow(
            fields if has_too_few_fields and self.separator != " " else unsplit_line,
            is_footer=not (may_be_units_row or starts_with_symbol or is_padded),
        )

    def _read_all_columns(self) -> Iterator[RecordBatch]:
        column_count = self.extent.column_count
        block_bytes = max(BLOCK_BYTES, MIN_BLOCK_BYTES_PER_COLUMN * column_count)
        remaining_title_bytes = self.title_bytes
        row_number = self.first_row_number
        pending_error = None  # For a possible footer at the end of the previous block.
        for block in self.source.read_blocks(block_bytes):
            text = block.text[remaining_title_bytes:]
            remaining_title_bytes = max(remaining_title_bytes - len(block.text), 0)
            if not text:
                continue
            records, irregular_rows = split_block(block._replace(text=text), column_count)
            # The error of each possible footer, keyed by the index of the next regular record.
            footer_errors = {0: pending_error} if pending_error else {}
            inserted_rows: dict[int, list[str]] = {}  # Keyed by the index in the yielded batch.
            for irregular_count, row in enumerate(irregular_rows):
                if is_blank(row.fields):
                    continue
                next_record = row.position - irregular_count
                index = next_record + len(inserted_rows)
                repaired_row = self._repair_row(row, row_number + index)
                inserted_rows[index] = repaired_row.fields
                if repaired_row.is_footer and next_record not in footer_errors:
                    footer_errors[next_record] = self._make_field_count_error(
                        row, row_number + index
                    )
            pending_error = footer_errors.pop(len(records), None)
            for next_record, error in footer_errors.items():
                next_fields = [column[next_record].as_py() for column in records.columns]
                if _has_formatted_number(next_fields):
                    raise error
            if inserted_rows:
                records = _insert_rows(records, inserted_rows)
            row_number += len(records)
            if len(records):
                yield records

    def read_batches(self, columns: list[int]) -> Iterator[RecordBatch]:
        """Yield string batches of the `columns` indices, with null for fields that a row lacks."""
        with translate_read_errors(self.file):
            for records in self._read_all_columns():
                yield records.select(columns)


def _insert_rows(records: RecordBatch, rows: dict[int, list[str]]) -> RecordBatch:
    """Return `records` with `rows` inserted and padded with nulls.

    Each key of `rows` is the index of that row in the result.
    """
    columns = [
        pa.array([row[j] if j < len(row) else None for row in rows.values()], pa.string())
        for j in range(records.num_columns)
    ]
    combined = pa.concat_batches([records, pa.record_batch(columns, schema=records.schema)])
    is_inserted = np.zeros(len(combined), bool)
    is_inserted[list(rows)] = True
    order = np.empty(len(combined), np.int64)
    order[~is_inserted] = np.arange(len(records))
    order[is_inserted] = np.arange(len(records), len(combined))
    return combined.take(order)


def open_raw_table(file: File) -> RawTable:
    """Return the fields of the CSV `file` as strings, after detecting its dialect and title."""
    skip = file.skip or 0
    with translate_read_errors(file):
        read_lines = partial(read_line_blocks, make_stream_opener(file), skip)
        dialect = detect_dialect(file, read_lines(SAMPLE_BYTES))
        source = RecordSource(read_lines, dialect, first_line_number=skip + 1)
        records, lookahead = tee(source.read_records())
        sample_texts = take_sample(record.text.decode() for record in lookahead)
        sample_records = [next(records) for _ in sample_texts]
        sample_fields = split_records(sample_records) if sample_records else []
    if all(map(is_blank, sample_fields)):
        return RawTable(file, column_count=0, read_batches=lambda _: iter(()))
    extent = find_table_extent(sample_fields, dialect.separator, file.pad_rows)
    title_records = [record.text for record in sample_records[: extent.start]]
    title_lines = [line.decode().strip() for text in title_records for line in text.splitlines()]
    title_bytes = sum(map(len, title_records))
    first_row_number = skip + len(title_lines) + 1
    reader = _CSVReader(file, source, dialect.separator, extent, title_bytes, first_row_number)
    return RawTable(
        file,
        extent.column_count,
        reader.read_batches,
        first_row_number=first_row_number,
        title_lines=title_lines,
        preceding_fields=extent.preceding_fields,
        rows_after_blank=extent.rows_after_blank,
        separator=dialect.separator,
    )
