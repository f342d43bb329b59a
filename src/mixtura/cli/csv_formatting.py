"""Formatting of Arrow columns as CSV text with minimal quoting.

Arrow's CSV writer either quotes every string or rejects those that need quotes, so the text is
assembled with compute kernels.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from itertools import groupby, islice
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from mixtura.io.fields import cast_to_string, is_numeric_array
from mixtura.io.file import RecordBatch

# A spreadsheet evaluates a field with this prefix, unless it is a signed number or only a sign.
FORMULA_PREFIXES = tuple("-+=@\t\r")
IS_FORMULA_PREFIX = np.array([chr(code) in FORMULA_PREFIXES for code in range(256)])  # By byte.
SIGNED_NUMBER_PATTERN = r"^[-+][\p{Nd}.,]*([eE][-+]?\p{Nd}+)?$"
GROUP_FIELD_COUNT = 2**14  # Short columns are formatted together, to amortize the kernel calls.
TEXT_TYPE = pa.large_string()  # With 64-bit offsets, the text of a batch can exceed 2 GB.
STRING_TYPES = (pa.string(), pa.large_string(), pa.string_view())


class CSVFormat(NamedTuple):
    """The header and the dialect of CSV output."""

    header: Sequence[str]
    separator: str = ","
    decimal: str = "."
    escape_formulas: bool = True  # False for CSV input, whose fields must be written unchanged.


def get_default_separator(decimal: str | None) -> str:
    """Return the conventional CSV field separator for the `decimal` separator."""
    return ";" if decimal == "," else ","


def escape_formula(name: str) -> str:
    """Return `name` with a leading apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if name.startswith(FORMULA_PREFIXES) else name


def _join_fields(*parts: Any, separator: str = "") -> Any:
    """Return the element-wise concatenation of `parts`, arrays or strings. A null is empty."""
    operands = [
        pa.scalar(part, TEXT_TYPE) if isinstance(part, str) else part
        for part in (*parts, separator)
    ]
    return pc.binary_join_element_wise(*operands, null_handling="replace")


def _get_bytes(fields: Any) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return a view of the concatenated bytes of the n `fields`, and their (n + 1,) offsets."""
    _, offset_buffer, data_buffer = fields.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[fields.offset :][: len(fields) + 1]
    return np.frombuffer(data_buffer, np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def _find_fields_containing(fields: Any, characters: str) -> NDArray[np.bool_]:
    """Return the mask of the `fields` that contain any of the ASCII `characters`.

    Scanning the data buffer is several times faster than matching a pattern against each field.
    """
    data, offsets = _get_bytes(fields)
    text = data.tobytes()
    mask = np.zeros(len(fields), bool)
    for code in characters.encode():
        if code in text:
            mask[offsets.searchsorted(np.flatnonzero(data == code), "right") - 1] = True
    return mask


def _replace_fields(fields: Any, mask: NDArray[np.bool_], replacements: Any) -> Any:
    """Return `pc.replace_with_mask(fields, mask, replacements)`, computed faster by a gather."""
    indices = np.arange(len(fields))
    indices[np.flatnonzero(mask)] = np.arange(len(replacements)) + len(fields)
    return pa.concat_arrays([fields, replacements]).take(indices)


def _quote_fields(fields: Any, separator: str) -> Any:
    """Return `fields`, quoted where they contain `separator`, a quote or a line break."""
    needs_quotes = _find_fields_containing(fields, f'{separator}"\r\n')
    if not needs_quotes.any():
        return fields
    escaped = pc.replace_substring(fields.filter(needs_quotes), '"', '""')
    return _replace_fields(fields, needs_quotes, _join_fields('"', escaped, '"'))


def _escape_formulas(fields: Any) -> Any:
    """Return `fields`, with a leading apostrophe where a spreadsheet would evaluate them."""
    data, offsets = _get_bytes(fields)
    is_nonempty = offsets[:-1] < offsets[1:]
    has_prefix = np.zeros(len(fields), bool)
    has_prefix[is_nonempty] = IS_FORMULA_PREFIX[data[offsets[:-1][is_nonempty]]]
    if not has_prefix.any():
        return fields
    candidates = fields.filter(has_prefix)
    is_number = pc.match_substring_regex(candidates, SIGNED_NUMBER_PATTERN)
    escaped = pc.if_else(is_number, candidates, _join_fields("'", candidates))
    return _replace_fields(fields, has_prefix, escaped)


def _format_floats(column: Any) -> Any:
    """Return the shortest text that round-trips for each float in `column`.

    Arrow's cast takes three times as long as orjson, and writes 1.0 as an integer.
    """
    if column.type == pa.float16():
        column = column.cast(pa.float32())
    values = column.to_numpy(zero_copy_only=False)  # A null becomes NaN.
    json_items = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]
    fields = pc.split_pattern(pa.array([json_items], TEXT_TYPE), ",").values[: len(values)]
    is_json_null = ~np.isfinite(values)
    if not is_json_null.any():
        return fields
    replacements = pc.replace_substring(column.filter(is_json_null).cast(TEXT_TYPE), "nan", "NaN")
    return _replace_fields(fields, is_json_null, replacements)


def _format_decimals(column: Any) -> Any:
    """Return the decimal `column` as text without exponents. Arrow formats zero as "0E-10"."""
    fields = column.cast(TEXT_TYPE)
    has_exponent = _find_fields_containing(fields, "E")
    encoded = fields.filter(has_exponent).dictionary_encode()
    expanded = [f"{Decimal(text):f}" for text in encoded.dictionary.to_pylist()]
    replacements = pa.array(expanded, TEXT_TYPE).take(encoded.indices)
    return _replace_fields(fields, has_exponent, replacements)


def _format_numbers(column: Any, csv_format: CSVFormat) -> Any:
    """Return the CSV fields of the numeric `column`."""
    if pa.types.is_floating(column.type):
        fields = _format_floats(column)
    elif pa.types.is_decimal(column.type):
        fields = _format_decimals(column)
    else:
        fields = column.cast(TEXT_TYPE)
    if csv_format.decimal == ",":
        fields = pc.replace_substring(fields, ".", ",")
    if csv_format.separator.isalnum() or csv_format.separator in ("+", "-", csv_format.decimal):
        return _quote_fields(fields, csv_format.separator)
    return fields


def _format_text(fields: Any, csv_format: CSVFormat) -> Any:
    """Return the CSV fields of the strings `fields`."""
    if fields.null_count:  # The data buffer may hold arbitrary bytes for a null.
        fields = fields.fill_null("")
    if csv_format.escape_formulas:
        fields = _escape_formulas(fields)
    return _quote_fields(fields, csv_format.separator)


def _cast_to_text(column: Any) -> Any:
    """Return `column` as `TEXT_TYPE`. Strings bypass the 32-bit offsets of `cast_to_string`."""
    data_type = column.type
    if data_type in STRING_TYPES:
        return column.cast(TEXT_TYPE)
    if pa.types.is_dictionary(data_type):
        return _cast_to_text(column.dictionary).take(column.indices)
    storage_type = getattr(data_type, "storage_type", data_type)
    if pa.types.is_nested(storage_type) or "binary" in str(storage_type):
        raise ValueError("CSV cannot represent the file's lists or bytes. Write .parquet instead.")
    return cast_to_string(column).cast(TEXT_TYPE)


def _group_columns(columns: list[Any], row_count: int) -> Iterator[list[Any]]:
    """Yield runs of adjacent `columns` of one type, with about `GROUP_FIELD_COUNT` fields each."""
    group_size = GROUP_FIELD_COUNT // (row_count + 1) + 1
    for _, run in groupby(columns, attrgetter("type")):
        while group := list(islice(run, group_size)):
            yield group


def _format_columns(batch: RecordBatch, csv_format: CSVFormat) -> list[Any]:
    """Return the CSV fields of each column of `batch`. An empty field may be null."""
    columns = [
        column if is_numeric_array(column) else _cast_to_text(column) for column in batch.columns
    ]
    row_count = len(batch)
    formatted_columns = []
    for group in _group_columns(columns, row_count):
        format_values = _format_numbers if is_numeric_array(group[0]) else _format_text
        values = pa.concat_arrays(group) if len(group) > 1 else group[0]
        fields = format_values(values, csv_format)
        formatted_columns += [fields.slice(j * row_count, row_count) for j in range(len(group))]
    return formatted_columns


def format_header(csv_format: CSVFormat) -> bytes:
    """Return the header line of `csv_format` in UTF-8."""
    names = _quote_fields(pa.array(csv_format.header, TEXT_TYPE), csv_format.separator)
    return f"{csv_format.separator.join(names.to_pylist())}\n".encode()


def format_rows(batch: RecordBatch, csv_format: CSVFormat) -> memoryview:
    """Return the rows of `batch` as UTF-8 lines in the dialect of `csv_format`.

    Raises:
        ValueError: If a column has a nested or binary type.
    """
    columns = _format_columns(batch, csv_format)
    columns[-1] = _join_fields(columns[-1], "\n")
    data, _ = _get_bytes(_join_fields(*columns, separator=csv_format.separator))
    return data.data
