"""Parsing of a data frame's string column, which holds numbers and censored values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from mixtura.io.fields import NumberParser, ParsedFields, format_excerpt


def convert_to_strings(objects: Sequence[Any], is_null: Sequence[bool]) -> Any:
    """Return `objects` as an Arrow string array, with "" where `is_null`."""
    pairs = zip(objects, is_null, strict=True)
    return pa.array(["" if is_missing else str(value) for value, is_missing in pairs], pa.string())


def parse_text_column(strings: Any, description: str) -> ParsedFields:
    """Return the (n, 1) values and censoring of the Arrow array `strings`.

    The decimal mark is the only one with which every field parses. `description` is the subject of
    error messages.
    """
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    records = pa.record_batch([strings], ["text"])
    parser = NumberParser(na=())
    fields_without_commas = parser.parse_fields(records, None)
    needs_mark = np.isinf(fields_without_commas.values[:, 0])
    if not needs_mark.any():
        return fields_without_commas

    def format_first_field(mask: Any) -> str:
        return format_excerpt(strings[int(mask.argmax())].as_py())

    candidates = [parser.parse_fields(records, decimal) for decimal in ".,"]
    is_invalid = np.isinf([candidate.values[:, 0] for candidate in candidates])
    valid_indices = np.flatnonzero(~is_invalid.any(axis=1))
    if len(valid_indices) == 1:
        return candidates[int(valid_indices[0])]
    is_text = is_invalid.all(axis=0)
    if is_text.any():
        raise TypeError(
            f"{description} holds text, such as {format_first_field(is_text)}. "
            "Convert it to numbers, or choose other columns."
        )
    raise ValueError(
        f"{description} has {format_first_field(needs_mark)}, whose comma could mark decimals or "
        "thousands. Write all its numbers with a decimal point and no comma."
    )
