"""Splitting CSV files into fields: dialects, quoting, irregular rows and encodings."""

import csv as python_csv
import gzip
import io
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from mixtura import File
from mixtura.data.files import read_file
from mixtura.io import csv, csv_quoting, csv_records
from mixtura.io.columns import ColumnSpec
from mixtura.io.fields import NumberParser, read_sample_grid
from mixtura.io.formats import open_raw_table

CLEAN_CSV = "a,b\n1.5,2\n3,4\n"
EXPECTED_ROWS = [("a", "b"), ("1.5", "2"), ("3", "4")]


@pytest.fixture
def read_rows(tmp_path):
    def read_rows(content, name="data.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        raw_table = open_raw_table(File(path, **options))
        batches = raw_table.read_batches(list(range(raw_table.column_count)))
        return [tuple(row.values()) for batch in batches for row in batch.to_pylist()]

    return read_rows


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CLEAN_CSV, {}),
        (CLEAN_CSV.rstrip(), {}),
        ("\ufeff" + CLEAN_CSV, {}),
        *[(CLEAN_CSV.replace("\n", newline), {}) for newline in ("\r\n", "\r", "\n\n")],
        *[(CLEAN_CSV.replace(",", separator), {}) for separator in ";\t|"],
        ('"a","b"\n"1.5","2"\n"3","4"\n', {}),
        (CLEAN_CSV.replace(",", " "), {"separator": " "}),
        (CLEAN_CSV.replace(",", "\t"), {"separator": r"\t"}),
        (CLEAN_CSV.replace(",", "'"), {"separator": "'"}),
        (CLEAN_CSV.encode("utf-16"), {"encoding": "utf-16"}),
        ("Title\n\n" + CLEAN_CSV, {"skip": 2}),
        ("Title\n\n" + CLEAN_CSV, {}),
        ('"A title\nof two lines"\n' + CLEAN_CSV, {}),
        ("a,b\r\n1.5,2\n \n3,4\r\n", {}),
        (CLEAN_CSV.replace(",", " "), {}),
        ("   a   b\n 1.5   2 \n   3   4\n", {}),
        ("# Made by us, 2020\n" * 100 + CLEAN_CSV, {}),
    ],
)
def test_reader_returns_same_fields_for_all_dialects(read_rows, content, options):
    assert read_rows(content, **options) == EXPECTED_ROWS


def test_reader_keeps_row_starting_with_excel_error(read_rows):
    assert read_rows("a,b\n#N/A,2\n3,4\n")[1] == ("#N/A", "2")


def test_pad_rows_pads_with_null_in_later_blocks(read_rows, monkeypatch):
    monkeypatch.setattr(csv, "BLOCK_BYTES", 500)
    rows = [(str(i), "a\nb" if i == 9 else "2") for i in range(900)]
    text = "".join(f'{key},"{value}"\n' for key, value in rows)
    text = text.replace("\n6,", "\n\n6,")  # A blank line is not a row.
    assert read_rows(f"a,b\n{text}3\n4,5\n", pad_rows=True)[1:] == [*rows, ("3", None), ("4", "5")]


def test_quoted_field_preserves_separators_quotes_and_newlines(read_rows):
    assert read_rows('a,b\n1,"x, ""y""\nz"\n')[1] == ("1", 'x, "y"\nz')


@pytest.mark.parametrize("name", ["d*.csv", "d[1].csv", "d?.csv", "it's.csv", "c=1/d.csv"])
def test_reader_treats_wildcards_in_existing_path_literally(read_rows, name):
    read_rows("x,y\n8,9\n", "d1.csv")
    assert read_rows(CLEAN_CSV, name) == EXPECTED_ROWS


def test_non_utf8_file_requires_encoding_option(read_rows):
    content = "é,b\n1,2\n".encode("latin-1")
    with pytest.raises(ValueError, match=r"not text in the utf-8 encoding.*encoding="):
        read_rows(content)
    assert read_rows(content, encoding="latin-1")[0] == ("é", "b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2\n3,4,5\n6,7\n", "Row 3, '3,4,5'"),
        ("Title\na,b\n1,2\n3,4,\n6,7\n", "Row 4, '3,4,'"),
        ("1,2\n3\n6,7\n", "Row 2, '3'"),
        ("a  b  c\n1  2  3\n4     6\n7  8  9\n", "Row 3, '4 6'"),
        ("a,b,c\n1,2,3\n4,6\n7,8,9\n", "Row 3, '4,6', has 2 fields.*pad_rows=True"),
        ("a,b,c\n1,2\n4,5\n7,8,9\n", "Row 2, '1,2'.*pad_rows=True"),
        ("a,b,c\n1,2,3\n\n \n7,8,9\n4,6", "Row 4, '4,6'.*pad_rows=True"),
        ("a,b,c\n1,2,3,\n4,6,\n7,8,9,\n", "Row 3, '4,6,'.*pad_rows=True"),
        ("a,b,c\nx,2,3\ny,5,6\nz,22 795\n", "Row 4, 'z,22 795'.*pad_rows=True"),
        ("a,b,c\nx,2,3\ny,NA\nz,8,9\n", "Row 3, 'y,NA'.*pad_rows=True"),
        ("a,b,c\nx,2,3\nHomo sapiens,5\n", "Row 3, 'Homo sapiens,5'.*pad_rows=True"),
        ('a,b,c\nx,2,3\n"y, z,5,6\nz,8,9\n', "Row 3, .* has 4 fields.*quote="),
    ],
)
def test_reader_rejects_wrong_field_count(read_rows, content, message):
    with pytest.raises(ValueError, match=message):
        read_rows(content)


@pytest.mark.parametrize("row", ["1,2,3", "1", '1,"2\n3,4"'])
def test_field_count_error_reports_row_number_in_later_block(read_rows, row):
    with pytest.raises(ValueError, match=r"(Row|line) 30001\b"):
        read_rows("1,2\n" * 30_000 + row + "\n5,6\n")


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_encoding_option_rejects_unknown_and_binary_codecs(read_rows, encoding):
    with pytest.raises(ValueError, match=r"Unknown File\(encoding="):
        read_rows(CLEAN_CSV, encoding=encoding)


def test_missing_file_error_reports_path(tmp_path):
    with pytest.raises(ValueError, match=r"no file .*absent\.csv"):
        open_raw_table(File(tmp_path / "absent.csv"))


@pytest.fixture(params=[False, True], ids=["one block", "many blocks"])
def block_sizes(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(csv, "BLOCK_BYTES", 100)
        monkeypatch.setattr(csv, "SAMPLE_BYTES", 400)
        monkeypatch.setattr(csv_records, "SCAN_BYTES", 300)
        monkeypatch.setattr(csv_quoting, "LOOKAHEAD_BYTES", 1000)


def make_rows(texts, text_index=0):
    """Return a header and 300 rows, whose text field is `texts[index]` or a default word."""
    values = np.random.default_rng(0).normal(size=(300, 2))
    rows = [["x", "y"], *([f"{x:.3f}", f"{y:.3f}"] for x, y in values)]
    for index, row in enumerate(rows):
        row.insert(text_index, texts.get(index, "plain"))
    return [tuple(row) for row in rows]


def join_rows(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def write_rows(rows, **options):
    stream = io.StringIO()
    python_csv.writer(stream, **options).writerows(rows)
    return stream.getvalue()


@pytest.mark.usefixtures("block_sizes")
@pytest.mark.parametrize("text_index", [0, 1, 2])
@pytest.mark.parametrize("separator", ["\t", ",", ";"])
@pytest.mark.parametrize(
    "texts",
    [
        {10: '"Best" buy'},
        {1: '"never closed'},
        {300: '"never closed'},
        {5: '"whole field"', 290: 'a 15" screen'},
        {10: '"so good', 150: 'screen of 15"', 280: '"Best" buy'},
        {3: "C:\\new\\table\\", 200: '"a" and "b"', 201: 'x\\"y'},
    ],
)
def test_unbalanced_quotes_are_literal(read_rows, texts, separator, text_index):
    rows = make_rows(texts, text_index)
    assert read_rows(join_rows(rows, separator)) == rows


@pytest.mark.usefixtures("block_sizes")
@pytest.mark.parametrize("text_index", [0, 1, 2])
@pytest.mark.parametrize(("start_row", "stop_row"), [(1, 2), (200, 201), (200, 230)])
@pytest.mark.parametrize("fields", [('"so good', 'screen of 15"'), ('"', '"')])
def test_paired_literal_quotes_do_not_merge_rows(
    read_rows, fields, start_row, stop_row, text_index
):
    rows = make_rows(dict(zip((start_row, stop_row), fields, strict=True)), text_index)
    assert read_rows(join_rows(rows, "\t")) == rows
    with pytest.raises(
        ValueError, match=f"Row {start_row + 1}, .* row {stop_row + 1}.*quote='none'"
    ):
        read_rows(join_rows(rows))
    assert read_rows(join_rows(rows), quote="none") == rows
    expected = [*map(tuple, python_csv.reader(io.StringIO(join_rows(rows))))]
    assert read_rows(join_rows(rows), quote='"') == expected


def test_literal_quotes_in_two_columns_do_not_merge_fields(read_rows):
    rows = [("a", "x", "b"), ("p", "1", "q"), ('"so', "2", '15"'), ("r", "3", "s")]
    assert read_rows(join_rows(rows, "\t")) == rows


def test_unbalanced_quote_among_quoted_fields_is_literal(read_rows):
    content = '# note,"open\na,x\n"p, q",1\n"Best" buy,2\n# more,"open,\n15",3\n'
    expected = [("p, q", "1"), ('"Best" buy', "2"), ('# more,"open,', None), ('15"', "3")]
    assert read_rows(content)[1:] == expected


QUOTED_TEXTS = [
    *('"Best" buy', '5", black', '"\n"', "a, b; c\td", "one\r\n\r\ntwo, three, four\nfive"),
    *("Street\n12, Main St, Town", "C:\\new, old\\", '{"a": "b\\"c", "d": 1}', "a\n# b\n"),
]


@pytest.mark.usefixtures("block_sizes")
@pytest.mark.parametrize("text_index", [0, 1, 2])
@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("options", [{}, {"quoting": python_csv.QUOTE_ALL}])
def test_quoted_fields_round_trip(read_rows, options, separator, text_index):
    rows = make_rows({1 + 33 * index: text for index, text in enumerate(QUOTED_TEXTS)}, text_index)
    assert read_rows(write_rows(rows, delimiter=separator, **options)) == rows


@pytest.mark.parametrize("index", [1, 290])
@pytest.mark.parametrize("text", ['5", black', '5"', 'a 5"\ndisk', 'C:\\new "a"\\'])
def test_backslash_escaped_quotes_round_trip(read_rows, text, index):
    rows = make_rows({index: text})
    options = {"quoting": python_csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"}
    assert read_rows(write_rows(rows, **options)) == rows


def test_reader_preserves_literal_backslashes(read_rows):
    content = 'a,x\nC:\\new\\,1\n"5\\", black",2\n"C:\\new \\"a\\" b",3\n"\\\\host\\dir\\",4\n'
    expected = ["C:\\new\\", '5", black', 'C:\\new "a" b', "\\\\host\\dir\\"]
    assert [row[0] for row in read_rows(content)[1:]] == expected


def test_quote_option_sets_quote_character(read_rows):
    assert read_rows("a,x\n'p, ''q''',1\n\"r,2\n", quote="'")[1:] == [("p, 'q'", "1"), ('"r', "2")]
    with pytest.raises(ValueError, match=r"File\(quote=.* must be"):
        read_rows(CLEAN_CSV, quote=",")


def test_quoted_fields_preserve_spaces_in_aligned_columns(read_rows):
    content = '  a       x   y\n "p  q"   1   2 \n  r       3   4\n'
    assert read_rows(content) == [("a", "x", "y"), ("p  q", "1", "2"), ("r", "3", "4")]


@pytest.mark.parametrize("index", [1, 290])
@pytest.mark.parametrize("separator", ["\t", ","])
@pytest.mark.parametrize("pattern", ["12.3456 45.6789, ", 'One line; "two", three.\n'])
def test_reader_accepts_multi_megabyte_field(read_rows, pattern, separator, index):
    rows = make_rows({index: pattern * 150_000}, text_index=2)
    assert read_rows(write_rows(rows, delimiter=separator)) == rows


def test_sample_grid_truncates_long_fields(tmp_path):
    name = "a long name " * 20 + "ends"
    path = tmp_path / "data.csv"
    path.write_text(f"x,{name}\n" + "".join(f"{i}.5,{'word ' * 600}\n" for i in range(3000)))
    grid = read_sample_grid(open_raw_table(File(path)), NumberParser([]))
    assert grid.get_fields(0) == ["x", name]
    np.testing.assert_array_equal(grid.point_values[1:, 0], np.arange(3000) + 0.5)
    assert sum(column.nbytes for column in grid.columns) < path.stat().st_size / 10


@pytest.mark.usefixtures("block_sizes")
@pytest.mark.parametrize("footer", ["END", "Source: us, them", "Source: Smith et al., 2020", "# 5"])
def test_reader_accepts_footers_and_comments_with_few_fields(read_rows, footer):
    rows = make_rows({})
    content = join_rows(rows[:99]) + "# batch,2\n" + join_rows(rows[99:]) + f"\n{footer}\n"
    assert [row for row in read_rows(content) if row[-1] is not None] == rows


def test_reader_accepts_row_without_trailing_separator(read_rows):
    assert read_rows("a,b,\n1,2,\n3,4\n5,6,\n")[2] == ("3", "4", "")


@pytest.mark.parametrize("header", ["", "a,b,c\n"])
def test_pad_rows_pads_first_row(read_rows, header):
    expected = [("1", "2", None), ("3", "4", None), ("5", "6", "7")]
    assert read_rows(f"{header}1,2\n3,4\n5,6,7\n", pad_rows=True)[-3:] == expected


@pytest.mark.parametrize("pattern", ["a {}", "{} north", "2020-01-31 {}"])
def test_ambiguous_decimal_comma_requires_separator_option(tmp_path, pattern):
    values = np.random.default_rng(0).normal(20, 2, 50).round(1)
    path = tmp_path / "data.txt"
    path.write_text("".join(pattern.format(value).replace(".", ",") + "\n" for value in values))
    with pytest.raises(ValueError, match=r"in row 1 could .*separator=' '"):
        read_file(path, ColumnSpec())
    table = read_file(File(path, separator=" "), ColumnSpec()).table
    np.testing.assert_array_equal(table.values[:, 0], values)


@pytest.mark.parametrize(
    ("comment", "row_format"),
    [
        ("####\n## a: the first, in s.\n####\n## a | 1s_peak \n", "{} | {} |"),
        ("# Made by us\n# a,1s_peak\n#-----,-----\n", "{},{}"),
        ("#=====\n## a  1s_peak\n#=====\n", "{}  {}"),
        ("# a,1s_peak\n", "{},{}"),
    ],
)
def test_commented_header_provides_column_names(tmp_path, comment, row_format):
    values = np.random.default_rng(0).normal(size=(20, 2)).round(4)
    path = tmp_path / "data.txt"
    path.write_text(comment + "".join(row_format.format(*row) + "\n" for row in values))
    table = read_file(path, ColumnSpec()).table
    assert table.names == ("a", "1s_peak")
    np.testing.assert_array_equal(table.values, values)


def make_binary_files():
    values = np.random.default_rng(0).normal(500, 90, 1000)
    archive = io.BytesIO()
    parquet = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        writer.writestr("data.csv", CLEAN_CSV)
    pyarrow.parquet.write_table(pa.table({"x": values}), parquet)
    return {
        "fcs": b"FCS3.0    256    400".ljust(512) + values.astype("<f4").tobytes(),
        "int16": values.astype("<i2").tobytes(),
        "rda": gzip.compress(values.tobytes(), mtime=0),
        "sqlite": b"SQLite format 3\0\x10\0\x01\x01".ljust(4096, b"\0"),
        "zip": archive.getvalue(),
        "parquet": parquet.getvalue(),
    }


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("file_type", list(make_binary_files()))
def test_binary_file_error_does_not_suggest_encoding(read_rows, file_type, encoding):
    with pytest.raises(ValueError, match="binary data") as error_info:
        read_rows(make_binary_files()[file_type], encoding=encoding)
    assert "encoding=" not in str(error_info.value)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-32", "shift_jis"])
def test_decoding_error_suggests_encoding_option(read_rows, encoding):
    content = f"{CLEAN_CSV}°,5\n".encode(encoding)
    with pytest.raises(ValueError, match="encoding="):
        read_rows(content)
    assert read_rows(content, encoding=encoding) == [*EXPECTED_ROWS, ("°", "5")]


def test_nul_character_error_reports_line_number(read_rows):
    with pytest.raises(ValueError, match=r"Line 10 .* NUL"):
        read_rows(join_rows(make_rows({9: "a\0b"})))


def test_separator_detection_recognizes_space_grouped_thousands(read_rows):
    assert read_rows("h,v\n173,22 795\n168,1 300\n")[1:] == [("173", "22 795"), ("168", "1 300")]
    assert read_rows("h v\n173,22 795\n168,1 300\n")[1:] == [("173,22", "795"), ("168,1", "300")]
