"""Detection of a table's layout from its first rows: header, columns and decimal mark."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import IntArray
from mixtura._utils.formatting import format_names
from mixtura._utils.messages import Diagnostic, DiagnosticKind, FileOption, InputError, Option
from mixtura.io.column_detection import detect_feature_columns
from mixtura.io.columns import ColumnIndices, ColumnSpec
from mixtura.io.fields import (
    NO_DATA_MESSAGE,
    CommentDetector,
    FieldGrid,
    NumberParser,
    read_sample_grid,
)
from mixtura.io.file import RawTable
from mixtura.io.header import Header, find_header

_OTHER_MARK = {".": ",", ",": "."}


class _DecimalDetector:
    """A detector of the decimal mark in the `rows` and `columns` of `grid`.

    `names` has the name of every column of `grid`, for messages.
    """

    def __init__(
        self, grid: FieldGrid, rows: IntArray, columns: list[int], names: list[str]
    ) -> None:
        self._grid = grid
        self._rows = rows
        self._columns = columns
        self._names = names
        self._point_values = point_values = grid.point_values[:, columns][rows]
        self._comma_values = comma_values = grid.comma_values[:, columns][rows]
        # For each mark, the fields that parse only with that decimal mark.
        self._requires_mark = {
            ".": np.isnan(comma_values) & ~np.isnan(point_values),
            ",": np.isnan(point_values) & ~np.isnan(comma_values),
        }
        # For each mark, the fields that also parse with it as a thousands separator, such as 3.750.
        self._is_ambiguous = {
            ".": abs(point_values) < abs(comma_values),
            ",": abs(comma_values) < abs(point_values),
        }

    def _format_first_field(self, mask: NDArray[np.bool_]) -> str:
        i, j = divmod(int(mask.argmax()), len(self._columns))
        column = self._columns[j]
        return f"{self._grid.format_field(self._rows[i], column)} of column {self._names[column]!r}"

    def _check_unambiguous(self, mark: str, is_checked: Any = True) -> None:
        """Raise an InputError if `mark` is ambiguous in a column of the mask `is_checked`."""
        mask = self._is_ambiguous[mark] & is_checked
        if mask.any():
            raise InputError(
                f"The {mark!r} of {self._format_first_field(mask)} could mark decimals or "
                "thousands. Pass ",
                FileOption("decimal", mark),
                " for decimals, or ",
                FileOption("decimal", _OTHER_MARK[mark]),
                " for thousands.",
            )

    def _check_consistent(self, mark: str) -> None:
        conflicts = self._requires_mark[_OTHER_MARK[mark]]
        if conflicts.any():
            raise InputError(
                f"{self._format_first_field(conflicts)} conflicts with ",
                FileOption("decimal", mark),
                ". Change the value or the option.",
            )

    def _resolve_workbook_mark(self) -> str | None:
        """Return "." if a text cell has a thousands comma, as in 1,234.5, and otherwise None.

        Numeric cells store no decimal mark, so the meaning of a comma is inferred from the text
        cells of the same column. Raise an InputError if a mark remains ambiguous, or if a text cell
        has a decimal comma.
        """
        texts = [self._grid.columns[j] for j in self._columns]
        has_comma = np.array([pc.match_substring(text, ",") for text in texts]).T[self._rows]
        has_thousands_commas = (has_comma & self._requires_mark["."]).any(axis=0)
        self._check_unambiguous(",", ~has_thousands_commas)
        if has_thousands_commas.any():
            return "."
        # Text such as 3.750 may have been pasted into a column of large integers.
        is_integral = ~self._requires_mark["."].any(axis=0)
        self._check_unambiguous(".", is_integral & (abs(self._point_values) >= 1000).any(axis=0))
        if self._requires_mark[","].any():
            raise InputError(
                f"{self._format_first_field(self._requires_mark[','])} is text with a comma. Pass ",
                FileOption("decimal", ","),
                ".",
            )
        return None

    def _infer_mark(self, separator: str | None) -> tuple[str | None, list[Diagnostic]]:
        required_marks = [mark for mark, mask in self._requires_mark.items() if mask.any()]
        if len(required_marks) > 1:
            raise ValueError(
                f"{self._format_first_field(self._requires_mark['.'])} has a decimal point, but "
                f"{self._format_first_field(self._requires_mark[','])} has a decimal comma. "
                "Use one decimal mark for all numbers."
            )
        if required_marks:
            mark = required_marks[0]
            is_grouped = self._is_ambiguous[_OTHER_MARK[mark]]
            if not is_grouped.any():
                return mark, []
            field = self._format_first_field(is_grouped)
            message = f"Read {field} as thousands, because the decimal mark is {mark!r}."
            return mark, [Diagnostic(DiagnosticKind.NUMBER_FORMAT, message)]
        self._check_unambiguous(",")
        if separator != ",":
            # If a column also has values such as 900, misparsing 3.750 is not a uniform rescaling.
            has_unmarked_numbers = (self._point_values == self._comma_values).any(axis=0)
            self._check_unambiguous(".", has_unmarked_numbers)
        if not self._is_ambiguous["."].any():
            return None, []
        diagnostic = Diagnostic(
            DiagnosticKind.NUMBER_FORMAT,
            f"Read {self._format_first_field(self._is_ambiguous['.'])} as a decimal. "
            "For thousands, pass ",
            FileOption("decimal", ","),
            ".",
        )
        return None, [diagnostic]

    def detect_mark(self, raw_table: RawTable) -> tuple[str | None, list[Diagnostic]]:
        """Return the decimal mark of `raw_table` (None if undetermined) and the diagnostics."""
        if raw_table.file.decimal:
            mark: str | None = raw_table.file.decimal
        elif raw_table.decimal:
            mark = self._resolve_workbook_mark()
        else:
            return self._infer_mark(raw_table.separator)
        if mark:
            self._check_consistent(mark)
        return mark, []


class TableLayout(NamedTuple):
    """The settings for parsing a raw table, detected from a sample of its first rows.

    Attributes:
        header: The column names and the index of the first data row.
        column_indices: The indices of the feature, weight and label columns.
        empty_columns: The indices of the columns excluded for having no values in the sample.
        decimal: The decimal mark, or None if no number determines it.
        comment_detector: The detector of comment and footer rows, or None if the format stores
            column names or no column is numeric.
        row_label_column: The index of the first text column, which is searched for labels such
            as "Total", or None.
        notes: Diagnostics from opening the file and detecting the layout.
    """

    header: Header
    column_indices: ColumnIndices
    empty_columns: list[int]
    decimal: str | None
    comment_detector: CommentDetector | None
    row_label_column: int | None
    notes: list[Diagnostic]


def _check_names_exist(required_names: Sequence[str], names: list[str]) -> None:
    available_names = set(names)
    for name in required_names:
        if name not in available_names:
            raise ValueError(f"There is no column {name!r}. The file has {format_names(names)}.")


def _check_not_excluded(feature_names: Sequence[str], excluded_names: Sequence[str]) -> None:
    for name in feature_names:
        if name in excluded_names:
            raise InputError(
                f"Column {name!r} is in ",
                FileOption("exclude", ...),
                ", but ",
                Option("columns", ...),
                " or the model requires it. Remove it from one of them.",
            )


def detect_layout(
    raw_table: RawTable,
    parser: NumberParser,
    column_spec: ColumnSpec,
    ignored_columns: Sequence[str],
) -> TableLayout:
    """Return the layout of `raw_table`, detected from its first rows as parsed by `parser`.

    If `column_spec.columns` is None, the features are detected among the columns that are not in
    `ignored_columns`.
    """
    grid = read_sample_grid(raw_table, parser)
    excluded_names = raw_table.file.exclude
    required_names = [selector for selector in column_spec.selectors if isinstance(selector, str)]
    required_names += [*column_spec.auxiliary_columns, *ignored_columns, *excluded_names]
    header = find_header(raw_table, grid, set(required_names))
    names = header.names
    _check_names_exist(required_names, names)
    diagnostics = [*raw_table.notes, *header.notes]

    rows = header.data_start + np.flatnonzero(~grid.is_empty[header.data_start :].all(axis=1))
    is_numeric = grid.find_numeric_columns(rows)
    comment_detector = None
    if raw_table.names is None and is_numeric.any():
        raw_header_fields = header.raw_fields or []
        header_fields = [field.strip() for field in raw_header_fields]
        first_numeric_column = int(is_numeric.argmax())
        comment_detector = CommentDetector(
            first_numeric_column, header_fields, raw_table.file.pad_rows
        )
        rows = rows[~comment_detector.classify_grid(grid).is_skipped[rows]]
    if not len(rows):
        raise ValueError(NO_DATA_MESSAGE)

    indices = column_spec.resolve_indices(names, len(names), ignored_columns)
    empty_columns = []
    if column_spec.columns is None:
        candidates = {j: names[j] for j in indices.features}
        empty_columns = [
            j
            for j, name in candidates.items()
            if grid.is_missing[rows, j].all() and name not in excluded_names
        ]
        known_reasons = dict.fromkeys(raw_table.index_columns, "a saved index")
        known_reasons |= dict.fromkeys(excluded_names, "by request")
        features, exclusion_diagnostics = detect_feature_columns(
            grid, rows, candidates, known_reasons, has_header=bool(header.raw_fields)
        )
        indices = indices._replace(features=features)
        diagnostics += exclusion_diagnostics
    else:
        _check_not_excluded([names[j] for j in indices.features], excluded_names)

    decimal_detector = _DecimalDetector(grid, rows, indices.numeric, names)
    decimal, decimal_diagnostics = decimal_detector.detect_mark(raw_table)
    is_text_column = ~is_numeric & grid.is_text[rows].any(axis=0)
    return TableLayout(
        header,
        indices,
        empty_columns,
        decimal,
        comment_detector,
        row_label_column=int(is_text_column.argmax()) if is_text_column.any() else None,
        notes=diagnostics + decimal_diagnostics,
    )
