"""Decoding of a CSV file or pipe into blocks of complete records, and splitting into fields."""

import codecs
import mmap
import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.csv

from mixtura._utils.messages import FileOption, InputError
from mixtura.io.csv_dialect import Dialect
from mixtura.io.csv_quoting import QuoteScanner, RecordKind
from mixtura.io.fields import format_excerpt
from mixtura.io.file import STANDARD_INPUT, File, RecordBatch

StreamOpener = Callable[[], Any]  # Returns a new stream of the file's contents in UTF-8.

HEAD_BYTES = 2**18  # The size of the file prefix that is checked for binary data.
HEAD_LINES = 80  # The number of lines that are checked for NUL characters.
SCAN_BYTES = 2**18  # The block size for scans of quotes, and for the first records.

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19]")
_PLACEHOLDER = b"\xff"  # This byte never occurs in UTF-8.


def _has_few_control_characters(text: str) -> bool:
    return 100 * len(_CONTROL_CHARACTER.findall(text)) <= len(text)


def _is_text(head: bytes) -> bool:
    """Return whether the bytes `head` are text in an 8-bit encoding, UTF-16 or UTF-32."""
    if b"\0" not in head and _has_few_control_characters(head.decode("latin-1")):
        return True
    for encoding in "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be":
        text = head.decode(encoding, "replace")
        has_digits = 100 * len(re.findall(r"[\r\n0-9]", text)) > len(text)
        if has_digits and not _CONTROL_CHARACTER.search(text):
            return True
    return False


def _check_head(head: bytes, file: File) -> None:
    """Raise an error unless `head`, the first bytes of `file`, is text in `file.encoding`."""
    with suppress(UnicodeError):
        text = codecs.getincrementaldecoder(file.encoding)().decode(head)
        lines = text.split("\n", HEAD_LINES)[:HEAD_LINES]
        nul_line = next((number for number, line in enumerate(lines, 1) if "\0" in line), None)
        if nul_line is None:
            return
        if _has_few_control_characters(text):
            raise ValueError(f"Line {nul_line} of {file.label} has a NUL character. Remove it.")
    if _is_text(head):
        raise UnicodeError
    raise ValueError(
        f"Cannot read {file.label}. It holds binary data, not CSV text. Export the table "
        "as CSV or, if the file is xlsx, Parquet, .npy or gzip, give its name that suffix."
    )


def _resolve_encoding(encoding: str) -> str:
    """Return the canonical name of the text codec `encoding`."""
    try:
        name = codecs.lookup(encoding).name
        "1".encode(name)  # Raises LookupError for a codec that is not for text, such as hex.
    except LookupError:
        raise InputError(
            "Unknown ",
            FileOption("encoding", encoding),
            ". Use a text encoding such as utf-8, cp1252 or utf-16.",
        ) from None
    return name


def make_stream_opener(file: File) -> StreamOpener:
    """Return a function that opens a new UTF-8 stream of `file` on each call.

    A pipe, which can be read only once, or a file in another encoding is first copied to a
    temporary file.
    """
    encoding = _resolve_encoding(file.encoding)
    path = os.fspath(file.path)
    is_regular_file = path != STANDARD_INPUT and os.path.isfile(path)
    if is_regular_file:
        source = pa.input_stream(path)
    elif path == STANDARD_INPUT:
        source = sys.stdin.buffer
    else:
        source = open(path, "rb")  # noqa: SIM115
    with source:
        head = source.read(HEAD_BYTES)
        _check_head(head, file)
        if is_regular_file and encoding == "utf-8":
            return partial(pa.input_stream, path)
        chunks = chain([head], iter(partial(source.read, HEAD_BYTES), b""))
        with tempfile.TemporaryFile() as utf8_copy:
            utf8_copy.writelines(text.encode() for text in codecs.iterdecode(chunks, encoding))
            utf8_copy.flush()
            if not utf8_copy.tell():  # An empty file cannot be memory-mapped.
                return partial(pa.BufferReader, b"")
            mapping = mmap.mmap(utf8_copy.fileno(), 0, access=mmap.ACCESS_READ)
    return partial(pa.BufferReader, mapping)


def _read_complete_lines(open_stream: StreamOpener, block_bytes: int) -> Iterator[bytes]:
    with open_stream() as stream:
        pending_chunks: list[bytes | memoryview] = []
        chunk = stream.read(block_bytes).removeprefix(codecs.BOM_UTF8)
        while next_chunk := stream.read(block_bytes):
            end = chunk.rfind(b"\n") + 1
            if not end:
                end = chunk.rfind(b"\r", 0, -1) + 1  # A final CR may be the start of a CRLF.
            if end:
                yield b"".join([*pending_chunks, memoryview(chunk)[:end]])
                pending_chunks.clear()
            pending_chunks.append(chunk[end:])
            chunk = next_chunk
    if block := b"".join([*pending_chunks, chunk]):
        yield block if block.endswith((b"\n", b"\r")) else block + b"\n"


def read_line_blocks(open_stream: StreamOpener, skip: int, block_bytes: int) -> Iterator[bytes]:
    """Yield the lines of `open_stream()` after the first `skip`, as blocks of valid UTF-8.

    Each block has about `block_bytes` bytes and ends with a line break. A line longer than
    `block_bytes` is not split.
    """
    for block in _read_complete_lines(open_stream, block_bytes):
        if not block.isascii():
            block.decode()  # Raises UnicodeDecodeError for invalid UTF-8.
        if skip:
            lines = block.splitlines(keepends=True)
            block = b"".join(lines[skip:])
            skip = max(skip - len(lines), 0)
        if block:
            yield block


@contextmanager
def translate_read_errors(file: File) -> Iterator[None]:
    """Convert decoding, Arrow and operating system errors to a ValueError that names `file`."""
    try:
        yield
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {file.label}. It is not text in the {file.encoding} encoding. "
            "Save it as CSV in UTF-8, or pass ",
            FileOption("encoding", ...),
            ", such as cp1252 for Excel on Windows, or utf-16.",
        ) from error
    except (pa.ArrowException, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise ValueError(f"Cannot read {file.label}. {cause}.") from error


class RecordBlock(NamedTuple):
    """The UTF-8 text of complete records, with quoting that follows RFC 4180."""

    text: bytes
    separator: str
    quote: str | None  # None if any quotes in `text` are literal.


class IrregularRow(NamedTuple):
    """A record that does not have the expected number of fields."""

    position: int  # The zero-based index of the record in its block.
    text: str
    fields: list[str]


def _parse_block(
    block: RecordBlock, column_count: int
) -> tuple[RecordBatch, list[pyarrow.csv.InvalidRow]]:
    """Return the records of `block` with `column_count` fields, and Arrow's invalid rows."""
    invalid_rows = []

    def collect_row(row: pyarrow.csv.InvalidRow) -> str:
        invalid_rows.append(row)
        return "skip"

    names = [str(index) for index in range(column_count)]
    # Arrow's I/O thread would need the GIL to release a Python buffer, even during shutdown.
    source = pa.BufferOutputStream()
    source.write(block.text)
    table = pyarrow.csv.read_csv(
        source.getvalue(),
        pyarrow.csv.ReadOptions(
            use_threads=False, block_size=len(block.text) + 1, column_names=names
        ),
        pyarrow.csv.ParseOptions(
            delimiter=block.separator,
            quote_char=block.quote or False,
            newlines_in_values=True,
            ignore_empty_lines=column_count > 1,  # In a single column, they are missing values.
            invalid_row_handler=collect_row,
        ),
        pyarrow.csv.ConvertOptions(
            check_utf8=False, column_types=dict.fromkeys(names, pa.string())
        ),
    )
    batches = table.combine_chunks().to_batches()
    records = batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema)
    return records, invalid_rows


def split_block(block: RecordBlock, column_count: int) -> tuple[RecordBatch, list[IrregularRow]]:
    """Return the records of `block` with `column_count` fields, and the irregular rows.

    The irregular rows are sorted by position in `block`.
    """
    records, invalid_rows = _parse_block(block, column_count)
    rows_by_field_count = defaultdict(list)
    for row in invalid_rows:
        rows_by_field_count[row.actual_columns].append(row)
    irregular_rows = []
    for field_count, rows in rows_by_field_count.items():
        text = "".join(f"{row.text}\n" for row in rows).encode()
        group, _ = _parse_block(block._replace(text=text), field_count)
        for row, *fields in zip(rows, *group.to_pydict().values(), strict=True):
            irregular_rows.append(IrregularRow(row.number - 1, row.text, fields))
    return records, sorted(irregular_rows)


def split_records(records: Sequence[RecordBlock]) -> list[list[str]]:
    """Return the fields of each of `records`, which may have different numbers of fields."""
    quote = next((record.quote for record in records if record.quote), None)
    # A CR and the LF of the next record would form a single CRLF.
    text = b"".join(record.text.rstrip(b"\r\n") + b"\n" for record in records)
    block = RecordBlock(text, records[0].separator, quote)
    single_fields, irregular_rows = split_block(block, column_count=1)
    rows = [[field] for field in single_fields[0].to_pylist()]
    for row in irregular_rows:
        rows.insert(row.position, row.fields)
    return rows


def _collapse_spaces(text: bytes) -> bytes:
    """Return the lines of `text` stripped, with each run of spaces replaced by one space."""
    text = re.sub(rb"  +", b" ", text).lstrip(b" ")
    for line_break in b"\r", b"\n":
        text = text.replace(b" " + line_break, line_break).replace(line_break + b" ", line_break)
    return text


class RecordSource:
    """The records of a CSV file, with normalized quoting.

    `read_lines(block_bytes)` yields blocks of the file's lines, from line `first_line_number` on.
    """

    def __init__(
        self, read_lines: Callable[[int], Iterator[bytes]], dialect: Dialect, first_line_number: int
    ) -> None:
        self._read_lines = read_lines
        self._dialect = dialect
        self._first_line_number = first_line_number

    @cached_property
    def _scanner(self) -> QuoteScanner:
        dialect = self._dialect
        return QuoteScanner(dialect.separator, dialect.quote or '"', dialect.is_quote_declared)

    @cached_property
    def _is_quoted(self) -> bool:
        """Whether quotes enclose fields. Evaluated lazily, as it can require a scan of the file."""
        if self._dialect.is_quote_declared:
            return True
        return not self._scanner.is_unquoted(self._read_lines(SCAN_BYTES))

    def _make_ambiguity_error(self) -> InputError:
        line_number = self._first_line_number
        segment_lists = self._scanner.scan_blocks(self._read_lines(SCAN_BYTES))
        for segment in chain.from_iterable(segment_lists):
            lines = segment.text.splitlines()
            if segment.kind is RecordKind.AMBIGUOUS:
                break
            line_number += len(lines)
        return InputError(
            f"Row {line_number}, {format_excerpt(lines[0].decode())}, opens a quote that closes in "
            f"row {line_number + len(lines) - 1}, but those lines could be separate rows. Pass ",
            FileOption("quote", "none"),
            " if quotes are text, or ",
            FileOption("quote", '"'),
            " if they enclose one field.",
        )

    def _read_normalized_blocks(self, block_bytes: int) -> Iterator[RecordBlock]:
        separator = self._dialect.separator
        quote = self._dialect.quote
        blocks = self._read_lines(block_bytes)
        for text in blocks:
            if quote and quote.encode() in text and self._is_quoted:
                break
            yield RecordBlock(text, separator, None)
        else:
            return
        for segments in self._scanner.scan_blocks(chain([text], blocks)):
            if any(segment.kind is RecordKind.AMBIGUOUS for segment in segments):
                raise self._make_ambiguity_error()
            normalized_text = b"".join(map(self._scanner.normalize_segment, segments))
            yield RecordBlock(normalized_text, separator, quote)

    def _remove_alignment(self, block: RecordBlock) -> RecordBlock:
        """Return `block` with each run of spaces outside quoted fields collapsed to one space."""
        parts = [block.text]
        if block.quote:  # The parts at odd indices are then the quoted fields.
            parts = self._scanner.quoted_field_pattern.split(block.text)
        parts[::2] = _collapse_spaces(_PLACEHOLDER.join(parts[::2])).split(_PLACEHOLDER)
        return block._replace(text=b"".join(parts))

    def read_blocks(self, block_bytes: int) -> Iterator[RecordBlock]:
        """Return an iterator over blocks of complete records, each of about `block_bytes` bytes."""
        blocks = self._read_normalized_blocks(block_bytes)
        return map(self._remove_alignment, blocks) if self._dialect.is_aligned else blocks

    def read_records(self) -> Iterator[RecordBlock]:
        """Yield each record of the file as a separate `RecordBlock`, including its line break."""
        for block in self.read_blocks(SCAN_BYTES):
            if block.quote:
                for match in self._scanner.record_pattern.finditer(block.text):
                    yield block._replace(text=match[0])
            else:
                for line in block.text.splitlines(keepends=True):
                    yield block._replace(text=line)
