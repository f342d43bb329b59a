"""Classification of the quotes of a CSV file as field delimiters or literal text.

Arrow treats any quote at the start of a field as an opening quote, and does not report an unclosed
quote. Its `escape_char` option removes every backslash. This module therefore validates records
against RFC 4180, and converts other quoting conventions to RFC 4180 before Arrow parses them.
"""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from mixtura.io.fields import MISSING_TOKENS

LOOKAHEAD_BYTES = 2**23  # A quote that is unclosed after this many bytes of rows is literal.
MAX_COMPARED_LINES = 50  # Limits the lines of a quoted field that are compared with rows.
MIN_ENCLOSED_ROWS = 5  # This many row-like lines in a quoted field make it ambiguous.
_NUMERIC_FIELD = re.compile(r"""[^\w"]*+\d[\d\W]*+(?<!")([eE][-+]?\d+\s*)?""")
_MISSING_FIELD = re.compile(rf"""(?i)[^\w"]*+|\s*({"|".join(filter(None, MISSING_TOKENS))})\s*""")


class RecordKind(Enum):
    SINGLE_LINE = auto()  # Any number of records, each well-formed on one line.
    MULTILINE = auto()  # A record with a line break in a quoted field.
    ESCAPED = auto()  # A record with backslash-escaped quotes inside a quoted field.
    STRAY = auto()  # A line with a field that begins with a quote but is not enclosed in quotes.
    AMBIGUOUS = auto()  # A well-formed record whose lines could also be separate rows.


class Segment(NamedTuple):
    """Consecutive complete records of one `kind`."""

    kind: RecordKind
    text: bytes


def _is_similar_row(fields: list[str], other_fields: list[str]) -> bool:
    """Return whether `fields` and `other_fields` have equal length and matching numeric columns.

    The columns in which both are numeric must outnumber those with one number and one text field.
    If there are no such conflicts, a single number is sufficient.
    """
    if len(fields) != len(other_fields):
        return False
    agreement_count = 0
    conflict_count = 0
    number_count = 0
    for pair in zip(fields, other_fields, strict=True):
        pair_number_count = sum(bool(_NUMERIC_FIELD.fullmatch(field)) for field in pair)
        number_count += pair_number_count
        if pair_number_count == 2:
            agreement_count += 1
        elif pair_number_count == 1 and not any(map(_MISSING_FIELD.fullmatch, pair)):
            conflict_count += 1
    return agreement_count > conflict_count or (number_count > 0 and conflict_count == 0)


class QuoteScanner:
    """A classifier of the records of a file that has this `separator` and `quote` character.

    `is_declared` is whether the user specified `quote`. If so, no well-formed record is ambiguous.
    """

    def __init__(self, separator: str, quote: str, is_declared: bool) -> None:
        self._separator = separator
        self._quote = quote.encode()
        self._is_declared = is_declared
        # Single letters for the escaped separator and quote keep the patterns readable.
        s = rf"\x{ord(separator):02x}"
        q = rf"\x{ord(quote):02x}"
        padding = "" if separator == " " else " *"
        field_start = rf"(?<![^{s}\r\n])"
        field_end = rf"{padding}(?=[{s}\r\n])"
        line_break = r"(?:\r\n?|\n)"
        one_line_body = rf"[^{q}\r\n]*+(?:{q}{q}[^{q}\r\n]*+)*+"
        doubled_body = rf"[^{q}]*+(?:{q}{q}[^{q}]*+)*+"
        escaped_body = rf"[^{q}\\]*+(?:\\[\s\S][^{q}\\]*+)*+"
        strict_field = rf"[^{q}{s}\r\n]*+"
        # An unquoted field that may contain a quote, as in `15" disk`.
        lenient_field = rf"(?:[^{q}{s}\r\n][^{s}\r\n]*+)?"

        def join_fields(body: str, unquoted_field: str) -> str:
            field = rf"(?:{q}{body}{q}{padding}|{unquoted_field})"
            return rf"{field}(?:{s}{field})*+{line_break}"

        def compile_record(body: str, unquoted_field: str) -> re.Pattern[bytes]:
            return re.compile(join_fields(body, unquoted_field).encode())

        def compile_lines(body: str, unquoted_field: str) -> re.Pattern[bytes]:
            record = join_fields(body, unquoted_field)
            return re.compile(rf"(?:[^{q}\r\n]*+{line_break}|{record})*+".encode())

        self._lines = compile_lines(one_line_body, lenient_field)
        self._unescaped_lines = compile_lines(rf"{one_line_body}(?<!\\)", strict_field)
        # RE2 checks a block several times faster, and has no possessive quantifiers.
        self._strict_block = f"^(?:{join_fields(one_line_body, strict_field)})*$".replace("*+", "*")
        self._strict_record = compile_record(doubled_body, strict_field)
        self._escaped_record = compile_record(escaped_body, strict_field)
        self._lenient_escaped_record = compile_record(escaped_body, lenient_field)
        self.record_pattern = compile_record(doubled_body, lenient_field)
        open_records = (
            rf"(?:(?:{q}{body}{q}{padding}|{lenient_field}){s})*+{q}{body}\Z"
            for body in (doubled_body, escaped_body)
        )
        self._open_record = re.compile("|".join(open_records).encode())
        self._line = re.compile(rf"[^\r\n]*+{line_break}".encode())
        self._escaped_field = re.compile(rf"{field_start}{q}({escaped_body}){q}".encode())
        self._stray_field = re.compile(
            rf"{field_start}(?:{q}{one_line_body}{q}{field_end}|({q}[^{s}\r\n]*+))".encode()
        )
        self.quoted_field_pattern = re.compile(rf"{field_start}({q}{doubled_body}{q})".encode())

    def _encloses_rows(self, text: bytes) -> bool:
        """Return whether the lines of the record `text` are similar rows if quotes are ignored."""
        lines = [line for line in text.splitlines() if line.strip()]
        if self._is_declared or len(lines) < 2:
            return False
        separator = self._separator.strip(" ") or None
        first_row = lines[0].decode().split(separator)
        last_row = lines[-1].decode().split(separator)
        if len(first_row) != len(last_row) and len(lines) < MIN_ENCLOSED_ROWS + 2:
            return False
        if _is_similar_row(first_row, last_row):
            return True
        inner_rows = [line.decode().split(separator) for line in lines[1:-1][:MAX_COMPARED_LINES]]
        similar_count = sum(
            _is_similar_row(row, first_row) or _is_similar_row(row, last_row) for row in inner_rows
        )
        has_enough_rows = len(first_row) == len(last_row) or similar_count >= MIN_ENCLOSED_ROWS
        return has_enough_rows and 2 * similar_count > len(inner_rows)

    def _generate_parses(
        self, buffer: bytes, start: int, may_have_escapes: bool
    ) -> Iterator[Segment]:
        """Yield each parse of the record at offset `start` of `buffer`, the most likely first.

        A backslash before a quote is ambiguous: it can be the last character of a field, as in a
        Windows path, or an escape. A parse that leaves no quote in an unquoted field has priority.
        `may_have_escapes` is whether `buffer` has such a backslash.
        """
        match = self._escaped_record.match(buffer, start) if may_have_escapes else None
        if match and not self._has_strict_records(buffer, start, match.end()):
            yield Segment(RecordKind.ESCAPED, match[0])
        if match := self.record_pattern.match(buffer, start):
            yield Segment(RecordKind.MULTILINE, match[0])
        if match := self._lenient_escaped_record.match(buffer, start):
            yield Segment(RecordKind.ESCAPED, match[0])

    def _has_strict_records(self, buffer: bytes, start: int, end: int) -> bool:
        """Return whether consecutive RFC 4180 records from `start` cover `buffer[start:end]`."""
        while start < end:
            match = self._strict_record.match(buffer, start)
            if not match:
                return False
            start = match.end()
        return True

    def _classify_record(
        self, buffer: bytes, start: int, is_final: bool, may_have_escapes: bool
    ) -> Segment | None:
        """Return the segment of the record at offset `start` of `buffer`, or None if incomplete.

        `is_final` is whether `buffer` extends to the end of the file. If so, the result is not
        None.
        """
        line = self._line.match(buffer, start)[0]  # type: ignore[index]
        if line.startswith((b"# ", b"##")):  # A quote in a comment ends with its line.
            return Segment(RecordKind.STRAY, line)
        ambiguous_segment = None
        for segment in self._generate_parses(buffer, start, may_have_escapes):
            if not self._encloses_rows(segment.text):
                if segment.kind is RecordKind.MULTILINE and segment.text == line:
                    return Segment(RecordKind.SINGLE_LINE, line)
                return segment
            if ambiguous_segment is None:
                ambiguous_segment = Segment(RecordKind.AMBIGUOUS, segment.text)
        if ambiguous_segment is not None:
            return ambiguous_segment
        if not is_final and self._open_record.match(buffer, start):
            exceeds_lookahead = len(buffer) - start > LOOKAHEAD_BYTES
            if not (exceeds_lookahead and self._encloses_rows(buffer[start:])):
                return None
        return Segment(RecordKind.STRAY, line)

    def _is_strict(self, text: bytes) -> bool:
        """Return whether each line of `text` is a record of RFC 4180."""
        if self._quote not in text:
            return True
        array = pa.array([text], pa.large_binary())
        return bool(pc.match_substring_regex(array, self._strict_block)[0].as_py())

    def scan_blocks(self, blocks: Iterator[bytes]) -> Iterator[list[Segment]]:
        """Yield lists of segments of complete records, from `blocks` of complete lines."""
        for buffer in blocks:
            if self._is_strict(buffer):
                yield [Segment(RecordKind.SINGLE_LINE, buffer)]
                continue
            is_final = False
            while True:
                segments, offset = self._scan_buffer(buffer, is_final)
                if segments:
                    yield segments
                if offset == len(buffer):
                    break
                # Doubling the buffer keeps the scan time linear in the length of an open field.
                extension = _join_blocks(blocks, len(buffer) - offset)
                buffer = buffer[offset:] + extension
                is_final = not extension

    def _scan_buffer(self, buffer: bytes, is_final: bool) -> tuple[list[Segment], int]:
        """Return the segments of `buffer` before any incomplete record, and their end offset."""
        may_have_escapes = b"\\" + self._quote in buffer
        lines_pattern = self._unescaped_lines if may_have_escapes else self._lines
        segments = []
        start = 0
        while start < len(buffer):
            segment: Segment | None
            if text := lines_pattern.match(buffer, start)[0]:  # type: ignore[index]
                segment = Segment(RecordKind.SINGLE_LINE, text)
            else:
                segment = self._classify_record(buffer, start, is_final, may_have_escapes)
            if segment is None:
                break
            segments.append(segment)
            start += len(segment.text)
        return segments, start

    def _quote_field(self, field: bytes) -> bytes:
        return self._quote + field.replace(self._quote, 2 * self._quote) + self._quote

    def _rewrite_escaped_field(self, match: re.Match[bytes]) -> bytes:
        """Return the field in `match` with doubled quotes instead of backslash escapes.

        Spark escapes both quotes and backslashes, whereas R escapes only quotes. A backslash before
        any other character identifies R's convention.
        """
        field = match[1]
        if b"\\" + self._quote not in field:
            return match[0]
        escape = re.compile(rb"\\([\\%s])" % re.escape(self._quote))
        if b"\\" in escape.sub(b"", field):
            return self._quote_field(field.replace(b"\\" + self._quote, self._quote))
        return self._quote_field(escape.sub(rb"\1", field))

    def _rewrite_stray_field(self, match: re.Match[bytes]) -> bytes:
        return self._quote_field(match[1]) if match[1] else match[0]

    def normalize_segment(self, segment: Segment) -> bytes:
        """Return the text of `segment` with RFC 4180 quoting."""
        if segment.kind is RecordKind.ESCAPED:
            return self._escaped_field.sub(self._rewrite_escaped_field, segment.text)
        if segment.kind is RecordKind.STRAY:
            return self._stray_field.sub(self._rewrite_stray_field, segment.text)
        return segment.text

    def _has_quoted_fields(self, segments: list[Segment]) -> bool:
        """Return whether a field of `segments` requires quoting, or most lines have quotes."""
        if any(segment.kind in (RecordKind.MULTILINE, RecordKind.ESCAPED) for segment in segments):
            return True
        text = b"".join(
            segment.text for segment in segments if segment.kind is RecordKind.SINGLE_LINE
        )
        if self._quote not in text:
            return False
        fields = [field[1:-1] for field in self.quoted_field_pattern.findall(text)]
        contents = b"".join(fields)
        # Quotes around a tab are usually two stray quotes.
        has_separator = self._separator != "\t" and self._separator.encode() in contents
        line_count = sum(len(segment.text.splitlines()) for segment in segments)
        return has_separator or self._quote in contents or 2 * len(fields) > line_count

    def _has_literal_quote(self, segment: Segment) -> bool:
        if segment.kind is RecordKind.AMBIGUOUS:
            return self._separator == "\t"  # Text fields often contain commas, but rarely tabs.
        return segment.kind is RecordKind.STRAY or not self._is_strict(segment.text)

    def is_unquoted(self, blocks: Iterator[bytes]) -> bool:
        """Return whether `blocks` have a literal quote, and no evidence of quoted fields."""
        has_literal_quote = False
        for index, segments in enumerate(self.scan_blocks(blocks)):
            if index == 0 and segments[0].kind is RecordKind.SINGLE_LINE:
                first_line = self._line.match(segments[0].text)[0]  # type: ignore[index]
                if self.quoted_field_pattern.search(first_line):
                    return False
            if self._has_quoted_fields(segments):
                return False
            has_literal_quote = has_literal_quote or any(map(self._has_literal_quote, segments))
        return has_literal_quote


def _join_blocks(blocks: Iterable[bytes], min_bytes: int) -> bytes:
    """Return the concatenation of the next `blocks`, stopping once it has at least `min_bytes`."""
    joined_blocks = bytearray()
    for block in blocks:
        joined_blocks += block
        if len(joined_blocks) >= min_bytes:
            break
    return bytes(joined_blocks)
