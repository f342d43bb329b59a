"""Detection of a CSV file's separator, and of the line at which its table begins."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from mixtura._utils.messages import FileOption, InputError
from mixtura.io.fields import COMMENT_PATTERN, NUMBER_PATTERN, has_number
from mixtura.io.file import File

SEPARATORS = [";", "\t", "|", ","]
SAMPLE_RECORDS = 80  # The sample size for detecting the separator and the title lines.
MIN_SAMPLE_RECORDS = 5  # This minimum takes precedence over `MAX_SAMPLE_CHARACTERS`.
MAX_SAMPLE_CHARACTERS = 2**24
MAX_SAMPLE_COMMENTS = 10_000  # After this many records, comments count toward `SAMPLE_RECORDS`.
MAX_SNIFFED_CHARACTERS = 2**15  # Limits the input of CleverCSV.

_SPACE_GROUPED_NUMBER = re.compile(r"[-+−]?\d{1,3}( \d{3})+([.,]\d+)?")
_QUOTED_FIELD = re.compile(  # Between any separators, with doubled or escaped quotes inside.
    r"""(?<![^;\t|, \r\n])"(?:(?:[^"\\]++|\\[\s\S])*+|(?:[^"]++|"")*+)"(?![^;\t|, \r\n])"""
)
_RECORD = re.compile(rf"""(?:[^"\r\n]++|{_QUOTED_FIELD.pattern}|")++""")


class Dialect(NamedTuple):
    """The rules by which the lines of a CSV file split into fields."""

    separator: str
    is_aligned: bool  # Whether a run of spaces is one separator.
    quote: str | None
    is_quote_declared: bool  # Whether `File.quote` is set. If not, quoting is detected by a scan.


class TableExtent(NamedTuple):
    """The position and the width of the table among the first records of a CSV file.

    Attributes:
        column_count: The number of fields in a row.
        start: The index of the table's first record.
        preceding_fields: The fields of the last earlier record that is not blank or a border.
        rows_after_blank: The indices of the rows that follow a blank line.
        header_row: The index of the last row that could be the header, or -1.
        used_column_count: `column_count` without the empty columns from trailing separators.
        has_leading_spaces: Whether a space follows the separators in rows of data.
    """

    column_count: int
    start: int
    preceding_fields: Sequence[str]
    rows_after_blank: list[int]
    header_row: int
    used_column_count: int
    has_leading_spaces: bool


def is_comment(text: str) -> bool:
    """Return whether `text` starts a comment. Text such as `#12` is a row label, not a comment."""
    return bool(COMMENT_PATTERN.match(text)) and not text[1:2].isdecimal()


def is_blank(fields: Sequence[str]) -> bool:
    return len(fields) < 2 and not "".join(fields).strip()


def _is_space_separated(line: str) -> bool:
    """Return whether `line` has several numbers, with only spaces as separators."""
    tokens = line.split()
    text_tokens = [token for token in tokens if not NUMBER_PATTERN.fullmatch(token)]
    has_other_separator = "\t" in line or not set("".join(text_tokens)).isdisjoint(SEPARATORS)
    has_padded_comma = " ," in line  # `20 ,19` is two fields, although `,19` is a number.
    return len(tokens) - len(text_tokens) > 1 and not (has_other_separator or has_padded_comma)


def _has_space_grouped_numbers(lines: list[str], spaced_lines: list[str]) -> bool:
    """Return whether the spaces in `spaced_lines` separate thousands, as in `1.5,22 795`.

    `spaced_lines` is the stripped subset of `lines` that `_is_space_separated` accepts.
    """
    if all(map(_SPACE_GROUPED_NUMBER.fullmatch, spaced_lines)):
        return True
    header_index = max([line.strip() for line in lines].index(spaced_lines[0]) - 1, 0)
    # A comma count that differs from the header's indicates decimal commas.
    if lines[header_index].count(",") != spaced_lines[0].count(","):
        return False
    fields = [field.strip() for line in spaced_lines for field in line.split(",")]
    return all(
        not field or NUMBER_PATTERN.fullmatch(field) or _SPACE_GROUPED_NUMBER.fullmatch(field)
        for field in fields
    )


def take_sample(records: Iterable[str]) -> list[str]:
    """Return the first `records`, up to a count of `SAMPLE_RECORDS` that excludes comments."""
    sample: list[str] = []
    row_count = 0
    character_count = 0
    for record in records:
        sample.append(record)
        character_count += len(record)
        if len(sample) > MAX_SAMPLE_COMMENTS or not is_comment(record):
            row_count += 1
        is_large = character_count > MAX_SAMPLE_CHARACTERS and row_count >= MIN_SAMPLE_RECORDS
        if row_count == SAMPLE_RECORDS or is_large:
            break
    return sample


def _read_masked_lines(blocks: Iterator[bytes]) -> list[str]:
    """Return the first records of `blocks`, with each quoted field replaced by the word "text".

    Other quotes, backslashes and blank lines are removed. Comments are removed unless every line is
    a comment.
    """
    head = next(blocks, b"")
    if head.count(b'"') % 2:  # A quoted field may continue in the next blocks.
        head += b"".join(islice(blocks, MAX_SAMPLE_CHARACTERS // len(head)))
    records = take_sample(match[0] for match in _RECORD.finditer(head.decode()))
    lines = [re.sub(r'["\\]', "", _QUOTED_FIELD.sub("text", record)) for record in records]
    lines = [line for line in lines if line.strip()]
    return [line for line in lines if not is_comment(line)] or lines


def _detect_separator(lines: list[str]) -> str:
    """Return the separator of `lines`, or a space if they are aligned with spaces."""
    spaced_lines = [
        line.strip() for line in lines if _is_space_separated(line[:MAX_SNIFFED_CHARACTERS])
    ]
    if 2 * len(spaced_lines) > len(lines) and not _has_space_grouped_numbers(lines, spaced_lines):
        return " "
    counts = {separator: {line.count(separator) for line in lines} for separator in SEPARATORS}
    if not any(any(counts[separator]) for separator in SEPARATORS if separator != ","):
        return ","
    consistent_separators = [
        separator
        for separator in SEPARATORS
        if len(counts[separator]) == 1 and 0 not in counts[separator]
    ]
    if len(consistent_separators) == 1:
        return consistent_separators[0]
    from clevercsv import Detector  # Importing it takes a fifth of the time of a small fit.

    # Long lines are sorted last, because one long field would otherwise fill the sample.
    sample = "\n".join(sorted(lines, key=lambda line: len(line) > MAX_SNIFFED_CHARACTERS // 8))
    dialect = Detector().detect(
        sample[:MAX_SNIFFED_CHARACTERS], delimiters=consistent_separators or SEPARATORS
    )
    return dialect.delimiter if dialect and dialect.delimiter else ","


def _is_delimiter(text: object) -> bool:
    return isinstance(text, str) and len(text) == 1 and text.isascii() and text not in "\r\n"


def detect_dialect(file: File, blocks: Iterator[bytes]) -> Dialect:
    """Return the dialect of `file`. If `file.separator` is None, detect it from `blocks`."""
    if file.separator is None:
        separator = _detect_separator(_read_masked_lines(blocks))
    else:
        separator = {r"\t": "\t", "tab": "\t"}.get(file.separator, file.separator)
        if not _is_delimiter(separator) or separator == '"':
            raise InputError(
                FileOption("separator", ...),
                f" must be one character, such as ';', not {separator!r}.",
            )
    quote = {None: '"', "none": None, "": None}.get(file.quote, file.quote)
    if quote is not None and (not _is_delimiter(quote) or quote in (separator, " ", "\\")):
        raise InputError(
            FileOption("quote", ...),
            f" must be 'none', or one character that is not the separator, not {quote!r}.",
        )
    is_aligned = separator == " " and file.separator is None
    return Dialect(separator, is_aligned, quote, is_quote_declared=file.quote is not None)


def _find_longer_header(rows: dict[int, list[str]], start: int) -> int | None:
    """Return the index of a header above `start` with more fields than `rows[start]`, or None.

    `rows` has the fields of each record, keyed by record index.
    """
    text_indices = [i for i in rows if i < start and not has_number(rows[i])]
    if not text_indices or not has_number(rows[start]):
        return None
    header_index = text_indices[-1]
    header = rows[header_index]
    max_field_count = max(len(row) for i, row in rows.items() if i > header_index)
    is_sentence = any(field.startswith(" ") for field in header) and max_field_count < len(header)
    has_extra_fields = any(header[len(rows[start]) :]) and max_field_count <= len(header)
    return header_index if has_extra_fields and not is_sentence else None


def _is_hash_labeled_row(fields: Sequence[str], column_count: int) -> bool:
    """Return whether `fields`, which begin with #, are a data row of `column_count` fields.

    The first field of such a row is a label, such as an ID or a hexadecimal color.
    """
    if len(fields) != column_count or not has_number(fields[1:]):
        return False
    return fields[0][1:2].isalpha() and " " not in fields[0]


def _is_border(fields: Sequence[str]) -> bool:
    """Return whether `fields` are empty, or a comment of only punctuation, such as `#-----`."""
    text = "".join(fields)
    return not text or (is_comment(text) and not re.search(r"[^\W_]", text))


def _find_table_start(
    nonblank_records: dict[int, list[str]], is_space_separated: bool, pad_rows: bool
) -> tuple[int, int]:
    """Return the index of the table's first record, and the table's column count.

    `nonblank_records` has the fields of each record, keyed by record index.
    """
    rows = {
        i: fields for i, fields in nonblank_records.items() if not is_comment(fields[0])
    } or nonblank_records
    numeric_indices = [i for i, fields in rows.items() if has_number(fields)]
    last_index = max(numeric_indices or rows)  # Later records may be a footer.
    field_counts = Counter(len(rows[i]) for i in reversed(rows) if i <= last_index)
    [(column_count, _)] = field_counts.most_common(1)
    start = next(i for i, fields in rows.items() if len(fields) == column_count)
    if pad_rows or not is_space_separated:
        header_index = _find_longer_header(rows, start)
        if header_index is not None:
            return header_index, len(rows[header_index])
    if start not in numeric_indices:
        return start, column_count
    if pad_rows and len(numeric_indices) == len(rows):  # No header determines the column count.
        start = min(rows)
        column_count = max(map(len, rows.values()))
    while _is_hash_labeled_row(nonblank_records.get(start - 1, ()), column_count):
        start -= 1
    previous_fields = nonblank_records.get(start - 1, [])
    has_marker_field = is_space_separated and previous_fields and not previous_fields[0].strip("#")
    if len(previous_fields) == column_count and not (
        has_marker_field or _is_border(previous_fields)
    ):
        start -= 1  # A header such as `# of visits`.
    return start, column_count


def find_table_extent(records: list[list[str]], separator: str, pad_rows: bool) -> TableExtent:
    """Return the extent of the table in the sampled `records`, each a list of fields.

    The table begins at the first record that has the modal number of fields, or at its header.
    """
    nonblank_records = {i: fields for i, fields in enumerate(records) if not is_blank(fields)}
    start, column_count = _find_table_start(nonblank_records, separator == " ", pad_rows)
    rows_after_blank = []
    if column_count > 1:  # In a single column, a blank line is a missing value.
        blank_indices = [i for i, fields in enumerate(records[start:]) if is_blank(fields)]
        rows_after_blank = [i - blank_count for blank_count, i in enumerate(blank_indices)]
    rows = [fields for i, fields in nonblank_records.items() if i >= start]
    full_rows = {i: fields for i, fields in enumerate(rows) if len(fields) == column_count}
    data_start = next((i for i, fields in full_rows.items() if has_number(fields)), 1)
    # A row of missing values is not a header, so a later candidate must follow a blank line.
    header_rows = [i for i in full_rows if i < data_start and (i == 0 or i in rows_after_blank)]
    used_column_counts = (
        j + 1
        for j in reversed(range(column_count))
        if any(fields[j].strip() for fields in full_rows.values())
    )
    title_records = (fields for fields in reversed(records[:start]) if not _is_border(fields))
    first_data_row = full_rows.get(data_start, [])
    return TableExtent(
        column_count,
        start,
        preceding_fields=next(title_records, ()),
        rows_after_blank=rows_after_blank,
        header_row=max(header_rows, default=-1),
        used_column_count=next(used_column_counts, column_count),
        has_leading_spaces=any(field.startswith(" ") for field in first_data_row[1:]),
    )
