"""Detection of a table's title rows, header row, units row and column names."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_count
from mixtura._utils.messages import (
    Diagnostic,
    DiagnosticKind,
    FileOption,
    InputError,
    Message,
    Option,
)
from mixtura.io.fields import (
    COMMENT_PATTERN,
    NO_DATA_MESSAGE,
    FieldGrid,
    format_excerpt,
    has_number,
)
from mixtura.io.file import RawTable

MAX_TITLE_ROWS = 40
MAX_COMPARED_ROWS = 100  # The number of rows tested for decimal commas misread as separators.
MIN_SINGLE_DIGIT_ROWS = 10  # This many rows such as `5,2` suggest one column of decimals.
MIN_OUTLIER_DISTANCE = 10  # In column ranges. A first row farther from the means may be a header.

_DECIMAL_COMMA_NUMBER = re.compile(r"[-+−]?\d+(\.\d{3})*,\d+([eE][-+]?\d+)?")
_UNIT = re.compile(
    r"[(\[].*[)\]]|[%°$€£].?|[kcmnuµμ]?(m|g|s|[lL]|Hz|Pa|V|W)([2²3³]|/\w+)?|years|days"
)


class Header(NamedTuple):
    """The column names of a table, and the start of its data."""

    names: list[str]  # The distinct column names.
    raw_fields: list[str] | None  # The header as written, or None if the file has no header row.
    data_start: int  # The index of the first row of data.
    notes: list[Diagnostic]


def _clean_names(fields: list[str], required_names: set[str]) -> list[str]:
    """Return the header `fields` without quotes, formula escapes or a comment marker.

    The CSV parser retains the quotes of a field that begins with a space. A leading # is kept in
    names such as `# of visits`, and in any of `required_names`.
    """
    names = [re.sub(r"""^"(.*)"$|^'([-+=@].*)""", r"\1\2", field) for field in fields]
    if names[0] not in required_names and not any(name.startswith("#") for name in names[1:]):
        names[0] = re.sub(r"^(##+\s*|#\s+(?!of ))(?=[^#\s])", "", names[0])
    return names


def _deduplicate_names(names: list[str]) -> list[str]:
    """Return `names`, with the column number appended to each empty or repeated name."""
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name} column {j + 1}".strip()
        for j, name in enumerate(names)
    ]


def _is_units_row(grid: FieldGrid, row: int, is_numeric: NDArray[np.bool_]) -> bool:
    """Return whether `row` of `grid` contains units, such as "kg", in the columns `is_numeric`.

    At least half of these nonempty fields must be units, and none may be a number.
    """
    fields = [field for j, field in enumerate(grid.get_fields(row)) if field and is_numeric[j]]
    unit_count = sum(bool(_UNIT.fullmatch(field)) for field in fields)
    return not grid.is_number[row][is_numeric].any() and 0 < len(fields) <= 2 * unit_count


def _count_title_rows(
    raw_table: RawTable, grid: FieldGrid, rows: IntArray, is_numeric: NDArray[np.bool_]
) -> int:
    """Return the number of title rows among `rows`, the indices of the nonempty rows of `grid`.

    Title rows precede the header. They have fewer nonempty fields than the header, or are separated
    from it by a blank row. `is_numeric` is the mask of the numeric columns.
    """
    head = rows[:MAX_TITLE_ROWS]
    is_nonempty = ~grid.is_empty[head]
    field_counts = is_nonempty.sum(axis=1)
    text_counts = grid.is_text[head][:, is_numeric].sum(axis=1)
    is_data = 2 * grid.is_number[head][:, is_numeric].sum(axis=1) > is_numeric.sum()
    data_start = int(is_data.argmax())
    title_row_count = int(np.flatnonzero(text_counts[:data_start]).max(initial=0))
    if title_row_count:
        follows_blank = (
            head[title_row_count] - head[title_row_count - 1] > 1
            or head[title_row_count] in raw_table.rows_after_blank
        )
        max_title_field_count = field_counts[:title_row_count].max()
        if not follows_blank and max_title_field_count >= field_counts[title_row_count]:
            return 0
    first_column = is_nonempty.any(axis=0).argmax()
    while (
        title_row_count < data_start
        and field_counts[title_row_count] == 1 < field_counts[data_start]
        and grid.is_text[head[title_row_count], first_column]
    ):
        title_row_count += 1  # A single field is not the header of several columns.
    if title_row_count and _is_units_row(grid, rows[title_row_count], is_numeric):
        has_names_above = not grid.is_empty[rows[title_row_count - 1], is_numeric].any()
        if has_names_above:
            title_row_count -= 1
    return title_row_count


def _is_numeric_header(values: FloatArray) -> bool:
    """Return whether the first row of `values` could be a header, such as indices or years."""
    first_row = values[0]
    other_rows = values[1:][~np.isnan(values[1:]).any(axis=1)]
    if not other_rows.size:
        return False
    with np.errstate(over="ignore"):
        distances = abs(first_row - other_rows.mean(axis=0))
        is_outlier = distances > MIN_OUTLIER_DISTANCE * np.ptp(other_rows, axis=0)
        steps = np.diff(np.vstack([first_row, other_rows]))
    if len(other_rows) > 2 and is_outlier.all():
        return True
    if len(first_row) < 2:  # pandas writes 0 as the name of an unnamed column.
        return bool(len(other_rows) > 2 and first_row[0] == 0 and other_rows.all())
    is_consecutive = (steps[0] == 1).all() and not 0 < first_row[0] < 1000
    has_integer_steps = ((steps > 0) & (steps == np.floor(steps))).all(axis=1)
    has_equal_steps = has_integer_steps & (steps == steps[:, :1]).all(axis=1)
    is_unique_candidate_row = any(
        mask[0] and not mask[1:].any() for mask in (has_integer_steps, has_equal_steps)
    )
    return bool(is_consecutive or (is_unique_candidate_row and first_row[0] >= 100))


def _is_header(grid: FieldGrid, row: int, is_numeric: NDArray[np.bool_]) -> bool:
    """Return whether `row` of `grid` is a header, from its fields in the columns `is_numeric`.

    Raise an InputError if the row could be either a header or data.
    """
    number_columns = np.flatnonzero(grid.is_number[row] & is_numeric)
    text_count = np.count_nonzero(grid.is_text[row] & is_numeric)
    if text_count > len(number_columns) or not is_numeric.any():
        return True
    point_values = grid.point_values[row:, number_columns]
    values = np.where(np.isnan(point_values), grid.comma_values[row:, number_columns], point_values)
    if text_count or _is_numeric_header(values):
        raise InputError(
            "The first row could be a header or data: it has "
            f"{grid.format_field(row, number_columns[0])}. If it is a header, list the names to "
            "fit in ",
            Option("columns", ...),
            ". If not, add a header above it.",
        )
    return False


def _has_r_row_names(raw_table: RawTable, grid: FieldGrid) -> bool:
    """Return whether the first column of `grid` could be row names written by R.

    R writes no header field for that column.
    """
    is_data = grid.is_number.any(axis=1)
    row_names, *other_columns = (column.filter(is_data).to_pylist() for column in grid.columns)
    if len(set(row_names)) < len(row_names):
        return False
    has_digit_column = any(all(map(str.isdecimal, column)) for column in other_columns)
    if raw_table.separator == "," and has_digit_column:
        return False  # The extra field may come from a decimal comma.
    is_quoted = raw_table.title_lines[-1].startswith('"')
    is_integral = all(map(str.isdecimal, row_names))
    is_increasing = is_integral and (np.diff(grid.point_values[is_data, 0]) > 0).all()
    return bool(grid.is_text[is_data, 0].all() or is_increasing or (is_quoted and is_integral))


def _find_preceding_header(raw_table: RawTable, grid: FieldGrid) -> list[str] | None:
    """Return the last title line of `raw_table` as header fields, or None if it is not a header.

    A header can have a different field count than the rows of `grid` because of trailing
    separators, a leading #, or R's row names.
    """
    fields = list(raw_table.preceding_fields)
    used_column_count = int(np.flatnonzero(~grid.is_empty.all(axis=0))[-1]) + 1
    if raw_table.separator == " " and fields and not fields[0].strip("#"):
        del fields[0]  # `numpy.savetxt` writes the header as a comment.
    if has_number(fields) or "".join(fields[used_column_count:]).strip():
        return None
    if 0 < len(fields) == used_column_count - 1:
        is_comment = COMMENT_PATTERN.match(raw_table.preceding_fields[0])
        if not is_comment and _has_r_row_names(raw_table, grid):
            fields = ["", *fields]
    if len(fields) < used_column_count:
        return None
    return fields[:used_column_count] + [""] * (raw_table.column_count - used_column_count)


def _is_comma_detected(raw_table: RawTable) -> bool:
    return raw_table.separator == "," and not raw_table.file.separator


def _diagnose_integer_pairs(raw_table: RawTable, grid: FieldGrid, start: int) -> list[Diagnostic]:
    """Return a diagnostic if the rows of `grid` from `start` are ambiguous pairs such as `5,25`.

    Such a row is either two integers or one number with a decimal comma. Raise an InputError if a
    second field has a leading zero, or if there are at least `MIN_SINGLE_DIGIT_ROWS` second fields
    and each is one digit.
    """
    if not _is_comma_detected(raw_table) or raw_table.column_count != 2:
        return []
    has_comma = pc.not_equal(grid.columns[1][start:], "")  # An integer has no decimal comma.
    integer_parts = grid.columns[0][start:].filter(has_comma).to_pylist()
    fractional_parts = grid.columns[1][start:].filter(has_comma).to_pylist()
    if not fractional_parts or grid.get_raw_fields(start)[1].startswith(" "):
        return []
    unsigned_parts = fractional_parts + [part.removeprefix("-") for part in integer_parts]
    if not all(map(str.isdecimal, unsigned_parts)):
        return []
    example = f"'{integer_parts[0]},{fractional_parts[0]}'"
    hint = Message(FileOption("separator", ";"), " for one with a decimal comma.")
    has_leading_zero = any(re.match(r"0\d", part) for part in fractional_parts)
    has_single_digits = all(len(part) == 1 for part in fractional_parts)
    if has_leading_zero or (has_single_digits and len(fractional_parts) >= MIN_SINGLE_DIGIT_ROWS):
        raise InputError(
            f"{example} in row {start + raw_table.first_row_number} could be two numbers or one. "
            "Pass ",
            FileOption("separator", ","),
            " for two, or ",
            hint,
        )
    return [Diagnostic(DiagnosticKind.NUMBER_FORMAT, f"Read {example} as two numbers. Pass ", hint)]


def _check_no_split_decimals(raw_table: RawTable, grid: FieldGrid, start: int) -> None:
    """Raise an InputError if every comma in `grid` from row `start` could be a decimal mark.

    For example, the line `a 20,5` could be two fields separated by a space.
    """
    if not _is_comma_detected(raw_table) or raw_table.column_count < 2:
        return
    rows = start + np.flatnonzero(~grid.is_empty[start:, 1] & grid.is_number[start:].any(axis=1))
    lines = [",".join(grid.get_raw_fields(row)).strip() for row in rows[:MAX_COMPARED_ROWS]]
    for separator in " \t;|":
        if not lines or not all(separator in line for line in lines):
            continue
        fields = [field for line in lines for field in line.split(separator) if "," in field]
        if all(_DECIMAL_COMMA_NUMBER.fullmatch(field.strip()) for field in fields):
            raise InputError(
                f"The comma of {format_excerpt(lines[0])} in row "
                f"{rows[0] + raw_table.first_row_number} could be a separator or a decimal mark. "
                "Pass ",
                FileOption("separator", ","),
                " if it is a separator, and otherwise ",
                FileOption("separator", "tab" if separator == "\t" else separator),
                ".",
            )


def _check_title_is_comment(raw_table: RawTable) -> None:
    """Raise an InputError if the headerless `raw_table` has a title line that is not a comment.

    Such a line may be a header or a data row with too few fields.
    """
    for distance, line in enumerate(reversed(raw_table.title_lines), 1):
        if line and not COMMENT_PATTERN.match(line):
            row_number = raw_table.first_row_number - distance
            raise InputError(
                f"Row {row_number}, {format_excerpt(line)}, does not split into "
                f"{raw_table.column_count} fields as the rows below do, and they have no header. "
                "Correct it; or, if it is a title, pass ",
                FileOption("skip", row_number),
                ". If it is data that lacks its last fields, pass ",
                FileOption("pad_rows", True),
                ". For one column with decimal commas, pass ",
                FileOption("separator", ";"),
                ".",
            )


def _diagnose_title(title_lines: list[str]) -> list[Diagnostic]:
    if not title_lines:
        return []
    line_count = format_count(len(title_lines), "line")
    message = f"Skipped {line_count} of title, from {title_lines[0][:40]!r}."
    return [Diagnostic(DiagnosticKind.SKIPPED_LINES, message)]


def find_header(raw_table: RawTable, grid: FieldGrid, required_names: set[str]) -> Header:
    """Return the header of `raw_table`, detected from `grid`, its first rows.

    A first row that has all `required_names` is the header, even if it contains numbers.
    """
    if raw_table.names is not None:
        return Header(_deduplicate_names(raw_table.names), None, data_start=0, notes=[])
    rows = np.flatnonzero(~grid.is_empty.all(axis=1))
    if len(rows) < 2:
        raise ValueError(NO_DATA_MESSAGE)
    is_numeric = grid.find_numeric_columns(rows[1:])
    # The only censored value of a column may be its name, such as `<18`.
    grid = grid.reclassify_as_text(grid.is_censored & (grid.is_censored.sum(axis=0) == 1))
    title_row_count = 0
    if raw_table.file.skip is None:
        title_row_count = _count_title_rows(raw_table, grid, rows, is_numeric)
    title_lines = [line for line in raw_table.title_lines if line]
    title_lines += [" ".join(grid.get_fields(i)).strip() for i in rows[:title_row_count]]
    diagnostics = _diagnose_title(title_lines)
    row = int(rows[title_row_count])
    row_number = row + raw_table.first_row_number

    names = _clean_names(grid.get_fields(row), required_names)
    if (required_names and required_names <= set(names)) or _is_header(grid, row, is_numeric):
        if grid.is_short_row(row) and not grid.is_empty[row:, -1].all():
            raise InputError(
                f"The header in row {row_number} has fewer fields than the rows below. "
                "Name every column, or pass ",
                FileOption("skip", ...),
                " with the number of lines above it.",
            )
        raw_fields = grid.get_raw_fields(row)
        data_start = row + 1
        if raw_fields[-1].startswith(" "):  # The header may be the single name `mass, g`.
            diagnostics += _diagnose_integer_pairs(raw_table, grid, data_start)
        if data_start < len(grid) and _is_units_row(grid, data_start, is_numeric):
            message = f"Skipped the units in row {row_number + 1}."
            diagnostics.append(Diagnostic(DiagnosticKind.SKIPPED_LINES, message))
            data_start += 1
        return Header(_deduplicate_names(names), raw_fields, data_start, diagnostics)

    preceding_header = None if title_row_count else _find_preceding_header(raw_table, grid)
    if preceding_header:
        names = _clean_names([field.strip() for field in preceding_header], required_names)
        diagnostics = _diagnose_title(title_lines[:-1])
        return Header(_deduplicate_names(names), preceding_header, row, diagnostics)

    _check_no_split_decimals(raw_table, grid, row)
    _check_title_is_comment(raw_table)
    diagnostics += _diagnose_integer_pairs(raw_table, grid, row)
    message = f"Found no header, so row {row_number} is read as data."
    diagnostics.append(Diagnostic(DiagnosticKind.MISSING_HEADER, message))
    return Header(_deduplicate_names([""] * raw_table.column_count), None, row, diagnostics)
