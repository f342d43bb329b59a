"""The reader for a sheet of an Excel workbook. It converts every cell to text."""

import datetime
import re
import threading
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import openpyxl
import pyarrow as pa
from openpyxl.cell.read_only import EMPTY_CELL

from mixtura._utils.formatting import format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind, FileOption, InputError
from mixtura.io.file import File, RawTable, RecordBatch

MAX_CELL_COUNT = 50_000_000
MAX_UNCOMPRESSED_BYTES = 2**30  # The limit for each part of the zip archive.
SAMPLE_ROWS = 100  # The number of rows that are searched for numbers to select a sheet.
XML_CHUNK_BYTES = 2**20

_NUMERIC_TEXT = re.compile(r"[-+ \d.,eE]*\d\s*")
_RECALCULATION_FLAG = re.compile(rb"""fullCalcOnLoad=["'](1|true)|calcOnSave=["'](0|false)""")
_WARNING_FILTER_LOCK = threading.Lock()  # `warnings.catch_warnings` is not thread-safe.


@dataclass
class _SheetContents:
    """The text of a sheet's cells, and the properties of their stored values.

    Attributes:
        title: The name of the sheet.
        rows: The text of each row, without trailing empty cells.
        has_fractions: Whether any stored number has a fractional part.
        has_cells_without_value: Whether a numeric cell has no value, like an uncomputed formula.
        empty_text_cells: The (row, column) of each cell, such as a formula, whose value is "".
    """

    title: str
    rows: list[list[str]] = field(default_factory=list)
    has_fractions: bool = False
    has_cells_without_value: bool = False
    empty_text_cells: set[tuple[int, int]] = field(default_factory=set)


def _get_first_row_number(file: File) -> int:
    return (file.skip or 0) + 1


def _iter_rows(sheet: Any, **bounds: int) -> Any:
    # Many programs store incorrect dimensions, which would truncate the sheet.
    sheet.reset_dimensions()
    return sheet.iter_rows(**bounds)


def _has_numbers(sheet: Any) -> bool:
    texts = (str(cell.value) for row in _iter_rows(sheet, max_row=SAMPLE_ROWS) for cell in row)
    return sum(bool(_NUMERIC_TEXT.fullmatch(text)) for text in texts) > 1


def _format_titles(sheets: list[Any]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


def _select_sheet(workbook: Any, requested: str | int | None) -> Any:
    """Return the sheet of `workbook` whose title or one-based index is `requested`.

    If `requested` is None, return the only visible sheet with numbers, or the first visible sheet
    if none has numbers.
    """
    sheets = workbook.worksheets
    if requested is None:
        visible_sheets = [sheet for sheet in sheets if sheet.sheet_state == "visible"] or sheets
        candidates = list(filter(_has_numbers, visible_sheets)) or visible_sheets[:1]
        if len(candidates) == 1:
            return candidates[0]
        raise InputError(
            f"Several sheets hold numbers: {_format_titles(candidates)}. Choose one with ",
            FileOption("sheet", ...),
            ".",
        )
    sheet_by_key = {str(number): sheet for number, sheet in enumerate(sheets, 1)}
    sheet_by_key |= {sheet.title: sheet for sheet in sheets}
    if str(requested) not in sheet_by_key:
        raise InputError(
            f"There is no sheet {requested!r}. Pass ",
            FileOption("sheet", ...),
            f" with one of {_format_titles(sheets)}.",
        )
    return sheet_by_key[str(requested)]


def _format_cell(cell: Any, decimal: str) -> str:
    """Return the value of `cell` as text, at full precision and with the decimal mark `decimal`.

    An integer keeps the leading zeros of its number format.
    """
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int):
        number_format = cell.number_format
        if not number_format.strip("0"):
            return f"{value:0{len(number_format)}}"
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).replace("_x000D_", "\r")  # Excel's escape for a carriage return.


def _read_cells(sheet: Any, file: File) -> _SheetContents:
    """Return the stored values of `sheet`, excluding the first `file.skip` rows."""
    contents = _SheetContents(sheet.title)
    column_count = 1
    for row in _iter_rows(sheet, min_row=_get_first_row_number(file)):
        texts = [_format_cell(cell, file.decimal or ".") for cell in row]
        while texts and not texts[-1]:
            texts.pop()
        contents.rows.append(texts)
        for cell in row:
            value = cell.value
            if isinstance(value, float) and value % 1:
                contents.has_fractions = True
            elif value in (None, "") and cell is not EMPTY_CELL:
                if cell.data_type == "n":
                    contents.has_cells_without_value = True
                else:
                    contents.empty_text_cells.add((cell.row, cell.column))
        column_count = max(column_count, len(texts))
        if texts and len(contents.rows) * column_count > MAX_CELL_COUNT:
            raise ValueError(f"The sheet has over {MAX_CELL_COUNT:,} cells. Save it as CSV.")
    return contents


def _has_formulas(archive: zipfile.ZipFile) -> bool:
    """Return whether a sheet in `archive` has a closing formula tag.

    The byte search is much faster than parsing the XML.
    """
    for name in archive.namelist():
        if "worksheets/" not in name:
            continue
        with archive.open(name) as part:
            window = b""
            while chunk := part.read(XML_CHUNK_BYTES):
                window = window[-2:] + chunk
                if b"/f>" in window or b":f>" in window:
                    return True
    return False


def _has_placeholder_results(file: File) -> bool:
    """Return whether the workbook `file` has formulas and flags their cached results as stale.

    XlsxWriter sets this flag and stores 0 as each result. The XML is read directly, because
    openpyxl reports `fullCalcOnLoad` as true if the attribute is absent.
    """
    with zipfile.ZipFile(file.path) as archive:
        parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        return any(map(_RECALCULATION_FLAG.search, parts)) and _has_formulas(archive)


def _insert_uncomputed_formulas(
    file: File, contents: _SheetContents, has_placeholders: bool
) -> list[str]:
    """Write the text of each uncomputed formula of `file` into `contents.rows`.

    The cell is then not parsed as a number or a missing value. If `has_placeholders`, a column
    whose cached results are all 0 is also uncomputed. Return the coordinates of these formulas,
    such as "B3".
    """
    first_row_number = _get_first_row_number(file)
    with closing(openpyxl.load_workbook(file.path, read_only=True)) as workbook:
        rows = _iter_rows(workbook[contents.title], min_row=first_row_number)
        formulas = [
            cell
            for cell in chain.from_iterable(rows)
            if cell.data_type == "f" and (cell.row, cell.column) not in contents.empty_text_cells
        ]
    results = []
    for cell in formulas:
        texts = contents.rows[cell.row - first_row_number]
        texts += [""] * (cell.column - len(texts))
        results.append(texts[cell.column - 1])
    # A program can store computed results, so a 0 is valid in a column with nonzero results.
    computed_columns = {
        cell.column for cell, result in zip(formulas, results, strict=True) if result.strip("0")
    }
    coordinates = []
    for cell, result in zip(formulas, results, strict=True):
        if not result or (has_placeholders and cell.column not in computed_columns):
            formula_text = str(getattr(cell.value, "text", cell.value))
            contents.rows[cell.row - first_row_number][cell.column - 1] = formula_text
            coordinates.append(cell.coordinate)
    return coordinates


def _check_uncompressed_size(file: File) -> None:
    """Raise a ValueError if a part of the archive `file` exceeds `MAX_UNCOMPRESSED_BYTES`.

    Counting the cells of such a sheet would take minutes.
    """
    with zipfile.ZipFile(file.path) as archive:
        if any(part.file_size > MAX_UNCOMPRESSED_BYTES for part in archive.infolist()):
            raise ValueError(f"A sheet of {file.label} exceeds 1 GiB uncompressed. Save it as CSV.")


def _read_sheet(file: File) -> tuple[_SheetContents, list[Diagnostic]]:
    """Return the contents of the sheet that `file` selects, and the diagnostics."""
    diagnostics = []
    with closing(openpyxl.load_workbook(file.path, read_only=True, data_only=True)) as workbook:
        contents = _read_cells(_select_sheet(workbook, file.sheet), file)
        if file.sheet is None and len(workbook.worksheets) > 1:
            diagnostics.append(
                Diagnostic(DiagnosticKind.SHEET_SELECTED, f"Read the sheet {contents.title!r}.")
            )
    has_placeholders = _has_placeholder_results(file)
    if contents.has_cells_without_value or has_placeholders:
        coordinates = _insert_uncomputed_formulas(file, contents, has_placeholders)
        if coordinates:
            diagnostics.append(
                Diagnostic(
                    DiagnosticKind.UNCOMPUTED_FORMULAS,
                    f"No value is saved for {format_count(len(coordinates), 'formula')}, from "
                    f"{coordinates[0]}. Open the workbook in a spreadsheet, recalculate it and "
                    "save it.",
                )
            )
    return contents, diagnostics


def open_raw_table(file: File) -> RawTable:
    """Return the selected sheet of the workbook `file`, with the cached result of each formula."""
    try:
        _check_uncompressed_size(file)
        with _WARNING_FILTER_LOCK, warnings.catch_warnings():
            # openpyxl warns about unsupported styles and extensions, which do not affect values.
            warnings.filterwarnings("ignore", module="openpyxl")
            contents, diagnostics = _read_sheet(file)
    except ValueError:
        raise
    except Exception as error:  # openpyxl propagates zip, XML and lookup errors.
        raise ValueError(
            f"Cannot read {file.label} as a workbook: {error}. "
            "Save it again as xlsx without a password, or as CSV."
        ) from error
    rows = contents.rows
    while rows and not rows[-1]:
        rows.pop()
    column_count = max(map(len, rows), default=0)
    columns = [
        pa.array([row[j] if j < len(row) else "" for row in rows], pa.string())
        for j in range(column_count)
    ]
    table = pa.table(columns, [str(j) for j in range(column_count)])

    def read_columns(indices: list[int]) -> Iterator[RecordBatch]:
        yield from table.select(indices).to_batches()

    return RawTable(
        file,
        column_count,
        read_columns,
        first_row_number=_get_first_row_number(file),
        decimal="." if contents.has_fractions else None,
        notes=diagnostics,
    )
