"""Classification of a raw table's fields as numbers, censored or missing values, or text."""

import re
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura.io.file import RawTable, RecordBatch
from mixtura.io.sentinels import expand_codes

SAMPLE_FIELD_COUNT = 2**18  # The size of the sample from which the layout is detected.
HEAD_ROWS = 100  # The number of rows that can contain a header, and the minimum sample size.
MAX_FIELD_CHARACTERS = 80  # Longer sampled fields are truncated, as they cannot be numbers.
MAX_HEAD_FIELD_CHARACTERS = 4096  # The limit in the first `HEAD_ROWS`, for long column names.
MAX_MATCHED_CHARACTERS = 200  # Limits backtracking in patterns that are matched against prose.
MAX_EXCERPT_CHARACTERS = 60

MISSING_TOKENS = "", "NA", "N/A", "NaN", "null", "#N/A"
THOUSANDS_SEPARATORS = " \u2009\u00a0\u202f'\u2019"  # Valid with either decimal mark.
NO_DATA_MESSAGE = "The file has no rows of data. It needs numbers below a header."

# The signs that precede the limit of a censored value, including full-width and slanted forms.
_LESS_THAN_SIGNS = "<≤\u2266\u2a7d\uff1c"
_GREATER_THAN_SIGNS = ">≥\u2267\u2a7e\uff1e"
_CENSORING_PREFIX = f"[{_LESS_THAN_SIGNS}{_GREATER_THAN_SIGNS}]=?"

# A number with either decimal mark, which may be censored.
NUMBER_PATTERN = re.compile(
    rf"\s*({_CENSORING_PREFIX}\s*)?[-+−]?(\d+([.,]\d+)*\.?|[.,]\d+)([eE][-+]?\d+)?\s*"
)
# The float64 maximum, which overflows on parsing if it was rounded up when printed.
OVERFLOW_PATTERN = re.compile(r"[-+]?1\.(8|79\d*)0*[eE]\+?308")
# A leading #, except in Excel's error values.
COMMENT_PATTERN = re.compile(r"#(?!N/A|[A-Z/0]+[!?]|##+$)")
_PHRASE_PATTERN = re.compile(r".*[^\W\d]{4}.*[ :].*|.*[ :].*[^\W\d]{4}.*")
# Three consecutive letters, except in an infinity or in an Excel error such as #VALUE!.
_WORD_PATTERN = re.compile(r"(?i)(?![-+]?inf)[^#]*[^\W\d]{3}")

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def has_number(fields: Sequence[str]) -> bool:
    return any(map(NUMBER_PATTERN.fullmatch, fields))


def is_phrase(text: str) -> bool:
    """Return whether `text` has at least four consecutive letters, and a space or a colon."""
    return bool(_PHRASE_PATTERN.match(text[:MAX_MATCHED_CHARACTERS]))


def format_excerpt(text: str) -> str:
    """Return the `repr` of the first `MAX_EXCERPT_CHARACTERS` characters of `text`."""
    return repr(text[:MAX_EXCERPT_CHARACTERS])


def is_numeric_array(column: Any) -> bool:
    """Return whether the Arrow array `column` has an integer, floating-point or decimal type."""
    data_type = column.type
    return bool(
        pa.types.is_integer(data_type)
        or pa.types.is_floating(data_type)
        or pa.types.is_decimal(data_type)
    )


def cast_to_string(column: Any) -> Any:
    """Return the Arrow array `column` as strings, with "" for null and durations in seconds."""
    if pa.types.is_duration(column.type):  # The stored unit depends on the writing program.
        ticks = column.cast(pa.int64()).cast(pa.float64(), safe=False)
        column = pc.divide(ticks, _TICKS_PER_SECOND[column.type.unit])
    try:
        strings = column.cast(pa.string())
    except pa.ArrowException:  # Arrow has no cast for lists, invalid UTF-8 and similar values.
        values = column.to_pylist()
        strings = pa.array([None if value is None else str(value) for value in values], pa.string())
    return strings.fill_null("") if strings.null_count else strings


def _make_number_pattern(decimal: str | None) -> str:
    """Return a regular expression for a number with the decimal mark `decimal`.

    If `decimal` is None, the expression accepts a decimal point but no comma.
    """
    if decimal == ",":
        mark = ","
        separators = "." + THOUSANDS_SEPARATORS
    else:
        mark = r"\."
        separators = "," + THOUSANDS_SEPARATORS if decimal else THOUSANDS_SEPARATORS
    ungrouped = rf"(\d+({mark}\d*)?|{mark}\d+)([eE][-+]?\d+)?"
    grouped = rf"[1-9]\d?\d?([{separators}]\d{{3}})+({mark}\d*)?"
    return f"^[-+]?({ungrouped}|{grouped})$"


def _parse_formatted_numbers(strings: Any, decimal: str | None, is_missing: Any) -> FloatArray:
    """Return `strings` as float64, allowing thousands separators and the decimal mark `decimal`.

    Entries in the mask `is_missing` become NaN, and other non-numeric text becomes infinity.
    """
    digits = pc.replace_substring(pc.utf8_trim_whitespace(strings), "−", "-")
    is_match = pc.match_substring_regex(digits, _make_number_pattern(decimal))
    is_number = pc.and_not(is_match, is_missing)
    group_mark = "." if decimal == "," else ","
    for character in "+", *THOUSANDS_SEPARATORS, group_mark:
        digits = pc.replace_substring(digits, character, "")
    digits = pc.replace_substring(digits, ",", ".")
    digits = pc.if_else(is_number, digits, pc.if_else(is_missing, "nan", "inf"))
    return np.asarray(digits.cast(pa.float64()))


def _match_censoring_prefix(strings: Any) -> Any:
    """Return the Arrow mask of the `strings` that begin with a sign such as <, or None if none."""
    # A search of the bytes is far faster than the pattern, and suffices for most files.
    _, _, text_buffer = strings.buffers()
    text = text_buffer.to_pybytes() if text_buffer else b""
    if text.isascii() and b"<" not in text and b">" not in text:
        return None
    mask = pc.match_substring_regex(pc.utf8_ltrim_whitespace(strings), f"^{_CENSORING_PREFIX}")
    return mask if pc.any(mask).as_py() else None


class ParsedFields(NamedTuple):
    """The values of some fields, and their flags as in `DataBlock.censoring`, of the same shape."""

    values: FloatArray
    censoring: NDArray[np.int8] | None = None  # None if no field is censored.

    def mask_censored_values(self) -> FloatArray:
        """Return `values` with NaN in place of each censored value."""
        if self.censoring is None:
            return self.values
        return np.where(self.censoring, np.nan, self.values)


class NumberParser:
    """A parser that maps missing fields to NaN, and fields that are not numbers to infinity.

    A censored value, such as `<0.5`, is mapped to its limit. `na` has the strings that mark a
    missing value, in addition to `MISSING_TOKENS`.
    """

    def __init__(self, na: Sequence[str]) -> None:
        tokens = [*MISSING_TOKENS, *(token.strip() for token in na)]
        self._missing_tokens = pa.array(tokens + [token.lower() for token in tokens])
        codes = _parse_formatted_numbers(pa.array(tokens), ".", is_missing=False)
        overflow_codes = [float(token) for token in tokens if OVERFLOW_PATTERN.fullmatch(token)]
        self._sentinels = expand_codes([*codes[np.isfinite(codes)], *overflow_codes])

    def _is_missing(self, strings: Any) -> Any:
        return pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(strings)), self._missing_tokens)

    def _cast_simple_numbers(self, strings: Any, decimal: str | None) -> FloatArray:
        """Return `strings` as float64 by Arrow's cast, with the decimal mark `decimal`.

        Raise ArrowInvalid if any string cannot be cast.
        """
        is_missing = pc.is_in(strings, self._missing_tokens)
        strings = pc.if_else(is_missing, "nan", pc.ascii_trim_whitespace(strings))
        if decimal == ",":
            strings = pc.replace_substring(strings, ".", "?")  # A point must fail the cast.
            strings = pc.replace_substring(strings, ",", ".")
        return np.asarray(strings.cast(pa.float64()))

    def _parse_exact_strings(self, strings: Any, decimal: str | None) -> FloatArray:
        with suppress(pa.ArrowInvalid):
            return self._cast_simple_numbers(strings, decimal)
        return _parse_formatted_numbers(strings, decimal, self._is_missing(strings))

    def _parse_strings(self, strings: Any, decimal: str | None) -> ParsedFields:
        has_prefix = _match_censoring_prefix(strings)
        if has_prefix is None:
            return ParsedFields(self._parse_exact_strings(strings, decimal))
        texts = pc.utf8_trim_whitespace(strings.filter(has_prefix))
        limits = pc.utf8_ltrim(pc.utf8_slice_codeunits(texts, 1), "=")
        values = np.array(
            self._parse_exact_strings(pc.replace_with_mask(strings, has_prefix, limits), decimal)
        )
        indices = np.flatnonzero(has_prefix)
        is_missing = np.asarray(self._is_missing(texts))
        # `na` may contain the entire field. Its limit alone is never a missing-value marker.
        limit_values = _parse_formatted_numbers(limits, decimal, is_missing=False)
        values[indices] = np.where(is_missing, np.nan, limit_values)
        is_upper_bound = np.asarray(pc.match_substring_regex(texts, f"^[{_LESS_THAN_SIGNS}]"))
        censoring = np.zeros(len(values), np.int8)
        censoring[indices] = np.where(is_upper_bound, -1, 1) * np.isfinite(values[indices])
        return ParsedFields(values, censoring if censoring.any() else None)

    def parse_numbers(self, records: RecordBatch, decimal: str | None) -> FloatArray:
        """Return `records` as a (rows, columns) float64 array, using the decimal mark `decimal`."""
        return self.parse_fields(records, decimal).values

    def parse_fields(self, records: RecordBatch, decimal: str | None) -> ParsedFields:
        """Return the values of `parse_numbers`, with their censoring."""
        values = np.empty((records.num_columns, records.num_rows))
        censoring = None
        string_columns = {}
        for j, column in enumerate(records.columns):
            if is_numeric_array(column):
                values[j] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            else:
                string_columns[j] = cast_to_string(column)
        if string_columns:
            fields = self._parse_strings(pa.concat_arrays(list(string_columns.values())), decimal)
            shape = len(string_columns), records.num_rows
            values[list(string_columns)] = fields.values.reshape(shape)
            if fields.censoring is not None:
                censoring = np.zeros(values.shape, np.int8)
                censoring[list(string_columns)] = fields.censoring.reshape(shape)
        for sentinel in self._sentinels:
            is_sentinel = values == sentinel
            if censoring is not None:
                is_sentinel &= censoring == 0
            values[is_sentinel] = np.nan
        return ParsedFields(values.T, None if censoring is None else censoring.T)

    def parse_labels(self, column: Any) -> Any:
        """Return the Arrow array `column` as trimmed strings, with null for missing values."""
        strings = pc.utf8_trim_whitespace(cast_to_string(column))
        return pc.if_else(self._is_missing(strings), None, strings)


def _parse_head_and_body(records: RecordBatch, parser: NumberParser, decimal: str) -> FloatArray:
    """Return `parser.parse_numbers(records, decimal)`, parsing the first `HEAD_ROWS` separately.

    Otherwise the text of a header would force the slow parsing path on all rows.
    """
    if len(records) <= HEAD_ROWS:
        return parser.parse_numbers(records, decimal)
    head = parser.parse_numbers(records.slice(0, HEAD_ROWS), decimal)
    body = parser.parse_numbers(records.slice(HEAD_ROWS), decimal)
    return np.vstack([head, body])


class FieldGrid:
    """The fields of `records`, parsed with both decimal marks. Arrays have shape (rows, columns).

    Attributes:
        columns: The trimmed text of each column, as an Arrow array.
        point_values: The values with a decimal point, or NaN where parsing fails.
        comma_values: The values with a decimal comma, or NaN where parsing fails.
        is_empty: Whether a field has no text.
        is_missing: Whether a field is empty or another missing-value token.
        is_number: Whether a field is a number with at least one of the marks.
        is_censored: Whether a field is a number that follows a sign such as <.
        is_text: Whether a field is neither a number nor missing.
    """

    def __init__(
        self, records: RecordBatch, parser: NumberParser, first_row_number: int = 1
    ) -> None:
        self.records = records
        self.first_row_number = first_row_number
        self.columns = [pc.utf8_trim_whitespace(cast_to_string(raw)) for raw in records.columns]
        point_values = _parse_head_and_body(records, parser, ".")
        comma_values = _parse_head_and_body(records, parser, ",")
        self.is_empty = np.array([pc.equal(column, "") for column in self.columns]).T
        self.is_missing = np.isnan(point_values) | np.isnan(comma_values)
        self.point_values = np.where(np.isinf(point_values) | self.is_missing, np.nan, point_values)
        self.comma_values = np.where(np.isinf(comma_values) | self.is_missing, np.nan, comma_values)
        self.is_number = ~(np.isnan(self.point_values) & np.isnan(self.comma_values))
        self.is_text = ~(self.is_number | self.is_missing)
        self.is_censored = np.zeros_like(self.is_number)
        for j, column in enumerate(self.columns):
            has_prefix = _match_censoring_prefix(column)
            if has_prefix is not None:
                self.is_censored[:, j] = np.asarray(has_prefix) & self.is_number[:, j]

    def __len__(self) -> int:
        return len(self.records)

    def reclassify_as_text(self, mask: NDArray[np.bool_]) -> Self:
        """Return a copy of the grid in which the fields in `mask` are text."""
        grid = copy(self)
        grid.is_text = self.is_text | mask
        grid.is_number = self.is_number & ~mask
        grid.is_censored = self.is_censored & ~mask
        return grid

    def get_fields(self, row: int) -> list[str]:
        """Return the fields of `row`, without surrounding whitespace."""
        return [column[int(row)].as_py() for column in self.columns]

    def get_raw_fields(self, row: int) -> list[str]:
        """Return the fields of `row`, with surrounding whitespace."""
        return [column[int(row)].as_py() or "" for column in self.records.columns]

    def is_short_row(self, row: int) -> bool:
        return not self.records.columns[-1][int(row)].is_valid

    def find_numeric_columns(self, rows: Any) -> NDArray[np.bool_]:
        """Return a mask of the columns that are numeric in `rows`.

        A numeric column has at least one exact number, and at least as many as text fields.
        Censored values count as neither, because categories such as `<18` have the same form.
        """
        text_counts = self.is_text[rows].sum(axis=0)
        exact_counts = (self.is_number & ~self.is_censored)[rows].sum(axis=0)
        return np.asarray(exact_counts >= text_counts.clip(min=1))

    def format_field(self, row: int, column: int) -> str:
        """Return the quoted field at (`row`, `column`) and its file row number, for a message."""
        text = self.columns[column][int(row)].as_py()
        return f"{format_excerpt(text)} in row {row + self.first_row_number}"


def _truncate_text(records: RecordBatch, max_characters: int) -> RecordBatch:
    """Return a copy of `records` with long string columns truncated to `max_characters`.

    A column is truncated only if its mean size per field exceeds `max_characters` bytes.
    """
    columns = []
    for column in records.columns:
        is_string = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
        if is_string and column.nbytes > max_characters * len(column):
            column = pc.utf8_slice_codeunits(pc.utf8_ltrim_whitespace(column), 0, max_characters)
        columns.append(pa.concat_arrays([column]))  # A slice would keep its entire buffer alive.
    return pa.record_batch(columns, schema=records.schema)


def read_sample_grid(raw_table: RawTable, parser: NumberParser) -> FieldGrid:
    """Return the grid of the first rows of `raw_table`, up to `SAMPLE_FIELD_COUNT` fields."""
    column_count = raw_table.column_count
    sample_rows = max(SAMPLE_FIELD_COUNT // max(column_count, 1), HEAD_ROWS)
    batches = []
    row_count = 0
    for batch in raw_table.read_batches(list(range(column_count))):
        batch = batch.slice(0, sample_rows - row_count)
        if batch.get_total_buffer_size() > MAX_FIELD_CHARACTERS * len(batch) * column_count:
            head_count = min(max(HEAD_ROWS - row_count, 0), len(batch))
            batches.append(_truncate_text(batch.slice(0, head_count), MAX_HEAD_FIELD_CHARACTERS))
            batches.append(_truncate_text(batch.slice(head_count), MAX_FIELD_CHARACTERS))
        else:
            batches.append(batch)
        row_count += len(batch)
        if row_count == sample_rows:
            break
    if not row_count:
        raise ValueError(NO_DATA_MESSAGE)
    return FieldGrid(pa.concat_batches(batches), parser, raw_table.first_row_number)


class CommentMasks(NamedTuple):
    """Disjoint masks, of shape (rows,), of the comment rows and the footer rows."""

    is_comment: NDArray[np.bool_]  # A comment or a repeated header, which is valid anywhere.
    is_footer: NDArray[np.bool_]  # Prose, which is valid only below the last number.

    @property
    def is_skipped(self) -> NDArray[np.bool_]:
        return self.is_comment | self.is_footer


@dataclass(frozen=True)
class CommentDetector:
    """A detector of comments, repeated headers and footers among the rows of data.

    A candidate row begins with #, or has text in `column`.

    Attributes:
        column: The index of the first numeric column.
        header_fields: The trimmed fields of the header.
        pad_rows: `File.pad_rows`. If it is false, only comments and footers have null fields.
    """

    column: int
    header_fields: list[str]
    pad_rows: bool

    def _find_short_lines(self, records: RecordBatch) -> NDArray[np.bool_]:
        """Return a mask of the `records` that end before `column`, all false if `pad_rows`."""
        if self.pad_rows:
            return np.zeros(len(records), bool)
        return np.asarray(records[self.column].is_null())

    def classify_grid(self, grid: FieldGrid) -> CommentMasks:
        """Return the masks of the comments and the footers in `grid`."""
        is_comment = np.zeros(len(grid), bool)
        is_footer = np.zeros(len(grid), bool)
        has_no_number = np.asarray(~grid.is_number.any(axis=1))
        starts_with_hash = np.asarray(pc.starts_with(grid.columns[0], "#"))
        is_marked = starts_with_hash & ~grid.is_number[:, self.column]
        is_text_row = grid.is_text[:, self.column] & has_no_number
        for i in np.flatnonzero(is_marked | is_text_row).tolist():
            fields = grid.get_fields(i)
            cannot_be_row_label = self.column == 0 or (has_no_number[i] and " " in fields[0])
            if COMMENT_PATTERN.match(fields[0]) and cannot_be_row_label:
                is_comment[i] = True
            elif is_text_row[i]:
                is_comment[i] = fields == self.header_fields
                is_free_text = is_phrase(fields[self.column]) or not all(fields)
                is_footer[i] = is_free_text and bool(_WORD_PATTERN.match(fields[self.column]))
        is_comment |= self._find_short_lines(grid.records)
        return CommentMasks(is_comment, is_footer & ~is_comment)

    def classify_records(
        self, records: RecordBatch, parser: NumberParser, decimal: str | None
    ) -> CommentMasks:
        """Return the masks of the comments and the footers in `records`.

        For speed, `parser` first parses only `column`, with the decimal mark `decimal`, and only
        the candidate rows are passed to `classify_grid`.
        """
        is_candidate = np.array(pc.starts_with(records[0].fill_null(""), "#"))
        _, _, text_buffer = records[self.column].buffers()
        may_have_letters = np.frombuffer(text_buffer or b"", np.uint8).max(initial=0) > ord("9")
        if is_candidate.any() or may_have_letters:
            values = parser.parse_numbers(records.select([self.column]), decimal)[:, 0]
            is_candidate = np.isinf(values) | (is_candidate & np.isnan(values))
        is_candidate |= self._find_short_lines(records)
        masks = CommentMasks(np.zeros(len(records), bool), np.zeros(len(records), bool))
        if is_candidate.any():
            candidate_masks = self.classify_grid(FieldGrid(records.filter(is_candidate), parser))
            masks.is_comment[is_candidate] = candidate_masks.is_comment
            masks.is_footer[is_candidate] = candidate_masks.is_footer
        return masks
