"""`File`, a path with its reader options, and `RawTable`, the unparsed output of every reader."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from mixtura._utils.messages import Diagnostic

STANDARD_INPUT = "-"

RecordBatch = Any  # `pyarrow.RecordBatch`. Arrow is slow to import.


@dataclass(frozen=True)
class File:
    """A CSV, TSV, xlsx, Parquet or .npy file, with the options for reading it.

    Pass it as the `data` argument of a fit or a query. The header, the feature columns and the
    number format are then detected by the same rules as on the command line.

    Attributes:
        path: The path of the file. "-" reads CSV from standard input.
        separator: The field separator. None detects a comma, semicolon, `|`, tab or spaces.
        quote: The character that encloses fields, or "none" if quotes are ordinary text. None
            detects whether double quotes enclose fields.
        pad_rows: Whether to pad a row that has too few fields with missing values. Otherwise such
            a row is an error.
        decimal: The decimal mark, "." or ",". None detects it from the numbers.
        encoding: The name of a Python text codec, such as "cp1252" or "utf-16".
        skip: The number of lines above the header. None detects any title lines.
        sheet: The name or the one-based index of a workbook's sheet. None selects the only sheet
            that contains numbers.
        na: Additional strings that mark a missing value, such as "?" or "-999".
        keep: Values to read as measurements even if detected as missing-value codes, such as -999.
        exclude: The names of columns to exclude from the fit.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    separator: str | None = None
    quote: str | None = None
    pad_rows: bool = False
    decimal: str | None = None
    encoding: str = "utf-8"
    skip: int | None = None
    sheet: str | int | None = None
    na: Sequence[str] = ()
    keep: Sequence[str | float] = ()
    exclude: Sequence[str] = ()

    @property
    def label(self) -> str:
        """The quoted path, or "standard input", for use in messages."""
        path = os.fspath(self.path)
        return "standard input" if path == STANDARD_INPUT else repr(path)


@dataclass(frozen=True)
class RawTable:
    """The fields of `file`, before header detection and number parsing.

    Attributes:
        file: The path and the reader options.
        column_count: The number of fields in each row.
        read_batches: Takes distinct column indices, and yields record batches of these columns.
            Each call restarts at the first row.
        names: The column names, if the format stores them separately from the rows.
        index_columns: The names of the columns that the format marks as a row index.
        first_row_number: The one-based number, in the file, of the first row.
        title_lines: The lines above the first row, which have a different number of fields.
        preceding_fields: The fields of the last title line that is not blank or a border.
        rows_after_blank: The indices of the sampled rows that follow a blank line. Blank lines
            are not rows.
        separator: The field separator, for CSV.
        decimal: The decimal mark, if the format determines it.
        notes: Diagnostics from opening the file.
    """

    file: File
    column_count: int
    read_batches: Callable[[list[int]], Iterator[RecordBatch]]
    names: list[str] | None = None
    index_columns: Sequence[str] = ()
    first_row_number: int = 1
    title_lines: Sequence[str] = ()
    preceding_fields: Sequence[str] = ()
    rows_after_blank: Sequence[int] = ()
    separator: str | None = None
    decimal: str | None = None
    notes: Sequence[Diagnostic] = ()
