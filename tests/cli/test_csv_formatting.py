"""CSV output agrees with Python's `csv` module, and numbers round-trip through it."""

import csv
import io
import re
from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtura.cli.csv_formatting import CSVFormat, format_header, format_rows
from mixtura.cli.writers import write_rows
from tests.cli.support import parse_csv

STRING_TYPES = [
    pa.string(),
    pa.large_string(),
    pa.string_view(),
    pa.dictionary(pa.int32(), pa.string()),
]
SEPARATORS = st.sampled_from(",;\t| .-e1")
STRINGS = st.text(st.sampled_from(list(",;\t|\"'\r\n =+-@.1e\0é😀")), max_size=6)


def format_columns(columns, **dialect):
    """Return the CSV text of the Arrow arrays `columns`, without a header."""
    batch = pa.record_batch(columns, ["name"] * len(columns))
    return bytes(format_rows(batch, CSVFormat([], **dialect))).decode()


def format_with_csv_module(row, separator):
    """Return `row` as one line. The terminator "\\r\\n" makes `csv` quote both line breaks."""
    stream = io.StringIO()
    csv.writer(stream, delimiter=separator, lineterminator="\r\n").writerow(row)
    return stream.getvalue().removesuffix("\r\n") + "\n"


def escape_field(field):
    is_number = re.fullmatch(r"[-+][\d.,]*([eE][-+]?\d+)?", field)
    return f"'{field}" if re.match(r"[-+=@\t\r]", field) and not is_number else field


@given(
    rows=st.lists(st.tuples(*[st.none() | STRINGS] * 3), min_size=1, max_size=8),
    string_type=st.sampled_from(STRING_TYPES),
    separator=SEPARATORS,
    escape_formulas=st.booleans(),
)
def test_strings_match_csv_module(rows, string_type, separator, escape_formulas):
    # The slice gives each array a nonzero offset, and removes the only row if there is one.
    columns = [pa.array(column, string_type)[1:] for column in zip(*rows, strict=True)]
    expected = [[field or "" for field in row] for row in rows[1:]]
    if escape_formulas:
        expected = [list(map(escape_field, row)) for row in expected]
    actual = format_columns(columns, separator=separator, escape_formulas=escape_formulas)
    assert actual == "".join(format_with_csv_module(row, separator) for row in expected)
    assert parse_csv(actual, separator) == expected


@given(names=st.lists(STRINGS, min_size=2, max_size=4), separator=SEPARATORS)
def test_header_matches_csv_module(names, separator):
    actual = format_header(CSVFormat(names, separator)).decode()
    assert actual == format_with_csv_module(names, separator)


@pytest.mark.parametrize("width", [16, 32, 64])
@given(data=st.data(), separator=SEPARATORS, decimal=st.sampled_from(".,"))
def test_numbers_round_trip(width, data, separator, decimal):
    floats = st.floats(width=width) | st.integers(-9, 9).map(float)
    rows = data.draw(st.lists(st.tuples(st.none() | floats, st.integers(-(2**63), 2**63 - 1))))
    float_column = pa.array([row[0] for row in rows], pa.float64()).cast(f"float{width}")
    columns = [float_column, pa.array([row[1] for row in rows], pa.int64())]
    text = format_columns(columns, separator=separator, decimal=decimal)
    parsed_rows = parse_csv(text, separator)
    assert text == "".join(format_with_csv_module(row, separator) for row in parsed_rows)
    for fields, (expected_float, expected_integer) in zip(parsed_rows, rows, strict=True):
        assert fields[1] == str(expected_integer)
        if expected_float is None:
            assert fields[0] == ""
        else:
            actual = np.dtype(f"float{width}").type(fields[0].replace(decimal, "."))
            assert repr(float(actual)) == repr(expected_float)  # Compares NaN and -0.0 too.


@pytest.mark.parametrize(
    ("value", "arrow_type", "expected"),
    [
        (1.0, pa.float64(), "1.0"),
        (-0.0, pa.float64(), "-0.0"),
        (1e-7, pa.float64(), "1e-7"),
        (1700000000123.0, pa.float64(), "1700000000123.0"),
        (1e16, pa.float64(), "1e+16"),
        (np.nan, pa.float64(), "NaN"),
        (-np.inf, pa.float64(), "-inf"),
        (0.1, pa.float32(), "0.1"),
        (np.float16(0.1), pa.float16(), "0.099975586"),
        (2**64 - 1, pa.uint64(), "18446744073709551615"),
        (Decimal(0), pa.decimal128(20, 10), "0.0000000000"),
        (Decimal("-1e-8"), pa.decimal256(50, 10), "-0.0000000100"),
        (True, pa.bool_(), "true"),
        (None, pa.null(), ""),
    ],
)
def test_value_has_expected_text(value, arrow_type, expected):
    assert format_columns([pa.array([value], arrow_type)]) == f"{expected}\n"
    assert format_columns([pa.array([None, value], arrow_type)]) == f"\n{expected}\n"
    assert format_columns([pa.array([], arrow_type)]) == ""


@pytest.mark.parametrize("value", [0.0, -3.0, 1e10, 1e15, 1e21])
def test_pandas_reads_integral_floats_as_floats(value):
    actual = pd.read_csv(io.StringIO(format_columns([pa.array([value])])), header=None)
    pd.testing.assert_frame_equal(actual, pd.DataFrame([value]))


def test_bytes_of_null_string_are_ignored():
    _, offsets, data = pa.array(['="', "a"]).buffers()
    column = pa.Array.from_buffers(pa.string(), 2, [pa.py_buffer(b"\x02"), offsets, data])
    assert format_columns([column]) == "\na\n"


@pytest.mark.parametrize("column", [pa.array([[1]]), pa.array([b"a"]).dictionary_encode()])
def test_nested_or_binary_column_is_rejected(column):
    with pytest.raises(ValueError, match="lists or bytes"):
        format_columns([column])


@pytest.mark.parametrize("threads", [1, 3, None])
@pytest.mark.parametrize("shape", [(2000, 3), (200, 300)])
def test_batches_are_written_in_order(shape, threads):
    expected = pd.DataFrame(np.random.default_rng(0).normal(size=shape)).add_prefix("x")
    batches = pa.table(expected).to_batches(100)
    batches.insert(1, batches[0][:0])
    args = SimpleNamespace(output="o.csv", progress=False, threads=threads)
    write_rows(iter(batches), CSVFormat(list(expected)), args)
    actual = pd.read_csv("o.csv", dtype=object).map(float)
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
