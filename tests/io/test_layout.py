"""Layout detection: number formats, titles, headers, comments and excluded columns."""

from typing import NamedTuple

import numpy as np
import pytest

from mixtura import File
from mixtura._utils.messages import Diagnostic, DiagnosticKind
from mixtura.data.files import read_file
from mixtura.io import csv, fields
from mixtura.io.columns import ColumnSpec
from tests.support import find_note, get_kinds

EXPECTED_VALUES = [[1.5, 3750], [-2.25, 900], [4, 12000]]


class ReadResult(NamedTuple):
    values: list[list[float]]
    names: tuple[str, ...]
    notes: tuple[Diagnostic, ...]

    @property
    def exclusion_note(self):
        return find_note(self.notes, DiagnosticKind.EXCLUDED_COLUMNS)


@pytest.fixture
def read_text(tmp_path):
    """Return a function that writes `text` to a CSV file and reads it with `options`."""

    def read_text(text, columns=None, **options):
        path = tmp_path / "data.csv"
        path.write_text(text, encoding="utf-8")
        raw_data = read_file(File(path, **options), ColumnSpec(columns))
        return ReadResult(raw_data.table.values.tolist(), raw_data.table.names, raw_data.notes)

    return read_text


@pytest.fixture
def read_rows(read_text):
    """Return a function that reads `rows`, each a string of fields separated by semicolons."""

    def read_rows(*rows, **options):
        return read_text("\n".join(rows), separator=";", **options)

    return read_rows


@pytest.mark.parametrize(
    "rows",
    [
        ["1.5;3750", "-2.25;900", "4;12000"],
        [" 1.5 ; 3750", "\u00a0-2.25;900 ", "+4;12000.0"],
        ["15e-1;3.75E3", "−2.25;9e2", "4.;1.2e+4"],
        ["1.5;3,750", "-2.25;900", "4;12,000.00"],
        ["1,5;3750", "-2,25;900", "4;12000"],
        ["1,5;3.750", "-2,25;900", "4;12.000"],
        ["1.5;3'750", "-2.25;900", "4;12\u2019000.0"],
        ["1,5;3 750", "-2,25;900", "4;12 000,0"],
        ["1.5;3 750", "-2.25;900", "4;12\u2009000"],
        ["1,5;3\u00a0750", "-2,25;900", "4;12\u202f000,0"],
    ],
)
def test_parser_returns_same_values_for_all_number_formats(read_rows, rows):
    actual = read_rows("a; b ", *rows)
    assert actual.values == EXPECTED_VALUES
    assert actual.names == ("a", "b")


def test_reader_preserves_order_and_precision_across_batches(read_rows):
    expected = np.random.default_rng(0).normal(size=(130_000, 2)).tolist()
    assert read_rows("a;b", *(f"{a!r};{b!r}" for a, b in expected)).values == expected


@pytest.mark.parametrize("token", ["", " ", "NA", "n/a", "NaN", "null", "NULL", "#N/A"])
def test_parser_maps_missing_token_to_nan(read_rows, token):
    actual = read_rows("a;b", f"{token};1", "5;2.5", "7;NA").values
    np.testing.assert_array_equal(actual, [[np.nan, 1], [5, 2.5], [7, np.nan]])


def test_reader_keeps_row_of_empty_fields(read_rows):
    actual = read_rows("a;b", "5;2", ";", "7;1").values
    np.testing.assert_array_equal(actual, [[5, 2], [np.nan, np.nan], [7, 1]])


def test_ambiguous_decimal_mark_requires_decimal_option(read_rows):
    with pytest.raises(ValueError, match=r"'3,750' in row 2 of column 'a'.*decimal="):
        read_rows("a", "3,750", "12")
    with pytest.raises(ValueError, match=r"'3.750' in row 2 of column 'a'.*decimal="):
        read_rows("a", "3.750", "900")
    assert read_rows("a", "3,750", "12", decimal=",").values == [[3.75], [12]]
    assert read_rows("a", "3,750", "12", decimal=".").values == [[3750], [12]]
    assert read_rows("a", "3.750", "12", decimal=",").values == [[3750], [12]]


def test_inferred_decimal_mark_is_reported(read_rows):
    actual = read_rows("a", "3.750", "12.000")
    assert actual.values == [[3.75], [12]]
    note = find_note(actual.notes, DiagnosticKind.NUMBER_FORMAT)
    assert "'3.750' in row 2 of column 'a' as a decimal" in note
    note = find_note(read_rows("a", "3.750", "1,5").notes, DiagnosticKind.NUMBER_FORMAT)
    assert "'3.750' in row 2 of column 'a' as thousands" in note


def test_decimal_detection_ignores_text_columns(read_rows):
    assert read_rows("a;b", "3.750;x", "1.250;y", "8.000;1,5").values == [[3.75], [1.25], [8]]


@pytest.mark.parametrize("text", ["red", "2007-11-11", "11.11.2007", "3 May", "10:30", "2021_01"])
def test_text_and_date_columns_are_excluded(read_rows, text):
    actual = read_rows("a;b", f"{text};5", f"{text};2")
    assert actual.values == [[5], [2]]
    assert actual.names == ("b",)
    reason = "dates" if "2007" in text else "text"
    assert f"'a' ({reason})" in actual.exclusion_note


@pytest.mark.parametrize(
    ("name", "index"),
    [
        ("id", range(1, 31)),
        ("n", [*range(15), *range(15)]),
        ("", range(90, 0, -3)),
        ("t", range(0, 300, 10)),
    ],
)
def test_index_and_counter_columns_are_excluded(read_rows, name, index):
    actual = read_rows(f"{name};x", *(f"{i};0.{i}5" for i in index))
    assert actual.names == ("x",)
    assert "a row index or counter" in actual.exclusion_note


@pytest.mark.parametrize(
    ("name", "texts", "reason"),
    [
        ("zip", ["10115", "01067", "80331"], "identifiers or codes"),
        ("card", [f"4{i}" * 9 for i in (7, 1, 5)], "identifiers or codes"),
        ("Patient ID", ["71", "12", "55"], "identifiers or codes"),
        ("day", ["20200131", "19991201", "20210704"], "dates"),
        ("Year", ["2007", "2009", "2007"], "dates"),
        ("Start date", ["45301", "45333.5", "45210"], "dates"),
        ("timestamp", ["1700000500", "1700000020", "1700009000"], "dates"),
        ("Day", ["45301", "45333", "45210"], "dates"),
        ("day", ["71", "12", "55"], None),
        ("steps per day", ["45301", "12333", "25210"], None),
        ("sales to date", ["71", "12", "55"], None),
        ("acid", ["71", "12", "55"], None),
        ("mass", ["2e30", "1.5e30", "7e29"], None),
    ],
)
def test_numeric_identifier_and_date_columns_are_excluded(read_rows, name, texts, reason):
    actual = read_rows(f"{name};x", *(f"{text};0.{i}" for i, text in enumerate(texts)))
    if reason:
        assert actual.names == ("x",)
        assert f"({reason})" in actual.exclusion_note
    else:
        assert actual.names == (name, "x")


def test_class_labels_and_earlier_output_columns_are_excluded(read_rows):
    rows = [f"{i % 2};{i * i};0.{i};{i % 3};0.{i};-{i}.5" for i in range(9)]
    actual = read_rows("Class;target;probability;cluster_2;probability_2;log_density_2", *rows)
    assert actual.names == ("target", "probability")
    assert "'Class' (class labels); 'cluster_2'" in actual.exclusion_note


@pytest.mark.parametrize(
    "title",
    [["Title;;"], ["Title;;", ";;"], ["By:;us;", "n;3;"], ["By:;us;them", ";;"], [";Sizes;"]],
)
def test_title_with_separators_is_skipped_and_reported(read_rows, title):
    actual = read_rows(*title, "a;b;c", "5;2;1", "3;8;1.5", "9;1;7")
    assert len(actual.values) == 3
    assert actual.names == ("a", "b", "c")
    assert "title" in find_note(actual.notes, DiagnosticKind.SKIPPED_LINES)


@pytest.mark.parametrize("title", [["Birds;2020"], ["Device;X1", "Rate;50"]])
def test_full_width_title_ends_at_blank_line(read_rows, title):
    actual = read_rows(*title, "", "a;b", "5;2", "", "3;8", "9;1")
    assert actual.values == [[5, 2], [3, 8], [9, 1]]
    assert actual.names == ("a", "b")


@pytest.mark.parametrize("title", [[], ["Title", ""]])
@pytest.mark.parametrize(("header_suffix", "row_suffix"), [(";", ""), ("", ";"), (";", ";;")])
def test_trailing_separators_are_ignored(read_rows, title, header_suffix, row_suffix):
    rows = [f"{a};{b}{row_suffix}" for a, b in EXPECTED_VALUES]
    actual = read_rows(*title, f"a;b{header_suffix}", *rows)
    assert actual.values == EXPECTED_VALUES
    assert actual.names == ("a", "b")
    if title:
        assert "1 line" in find_note(actual.notes, DiagnosticKind.SKIPPED_LINES)
    else:
        assert DiagnosticKind.SKIPPED_LINES not in get_kinds(actual.notes)


@pytest.mark.parametrize(
    ("label", "aggregate", "digits"),
    [("Mittelwert", np.mean, 2), ("", np.mean, 9), ("合計", np.sum, 2), ("Median", np.median, 2)],
)
def test_summary_row_after_sample_is_rejected_for_any_label(
    read_rows, monkeypatch, label, aggregate, digits
):
    monkeypatch.setattr(fields, "SAMPLE_FIELD_COUNT", 300)
    monkeypatch.setattr(csv, "BLOCK_BYTES", 1000)
    values = np.random.default_rng(0).normal(5, 1, (500, 2))
    rows = ["kind;a;b", *(f"x;{a:.2f};{b:.2f}" for a, b in values)]
    a, b = aggregate(values if digits == 2 else values.round(2), axis=0)
    assert len(read_rows(*rows).values) == 500
    with pytest.raises(ValueError, match=r"[Rr]ow 502 "):
        read_rows(*rows, f"{label};{a:.{digits}f};{b:.{digits}f}", "n;500;500")


def test_duplicated_row_equal_to_mean_is_data(read_rows):
    assert len(read_rows("a;b;c", *["1;1;1", "5;5;5", "3;3;3"] * 20).values) == 60
    values = np.random.default_rng(0).normal(size=30).tolist()
    mean = float(np.mean(values))
    imputed_values = [*values[:9], mean, *values[9:], mean]
    assert len(read_rows("a", *map(repr, imputed_values)).values) == 32


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        (["a;b", "mm;(g)", "1.5;3750", "-2.25;900", "4;12000"], "units in row 2"),
        (["a;b", "1.5;3750", "# 7;8;9", "-2.25;900", "#3;4", "4;12000"], "2 lines"),
        (["a;b", "1.5;3750", "a;b", "-2.25;900", "4;12000"], "row 3"),
        (["a;b", "1.5;3750", "-2.25;900", "4;12000", "Source: us; them; all", "END"], "row 5"),
    ],
)
def test_units_comments_and_footers_are_skipped_and_reported(read_rows, rows, expected_text):
    actual = read_rows(*rows)
    assert actual.values == EXPECTED_VALUES
    assert actual.names == ("a", "b")
    assert expected_text in find_note(actual.notes, DiagnosticKind.SKIPPED_LINES)


@pytest.mark.parametrize(
    ("rows", "expected_text"),
    [
        (["a;b", "r;1.5;3750", "s;-2.25;900", "t;4;12000"], "'column 1' (text)"),
        (['"a";"b"', '"7";1.5;3750', '"2";-2.25;900', '"5";4;12000'], "a row index"),
        (["a;b;note", "1.5;3750;", "-2.25;900;shy", "4;12000;"], "'note' (text)"),
    ],
)
def test_row_names_and_sparse_text_are_excluded_and_reported(read_rows, rows, expected_text):
    actual = read_rows(*rows)
    assert actual.values == EXPECTED_VALUES
    assert actual.names == ("a", "b")
    assert expected_text in actual.exclusion_note


@pytest.mark.parametrize(
    "text",
    [
        "x   ,y\n20  ,19\n35  ,7\n21  ,44\n",
        "x,y\n20 ,19\n35 ,7\n21 ,44\n",
        "#id,x,y\n#A0,20,19\n#A1,35,7\nB2,21,44\n",
        "#ff0000,20,19\n#aa0000,35,7\n#00ff05,21,44\n",
    ],
)
def test_padded_fields_and_hash_labels_preserve_values(read_text, text):
    assert read_text(text).values == [[20, 19], [35, 7], [21, 44]]


@pytest.mark.parametrize("label", ["#7", "#A7"])
def test_hash_labeled_row_without_values_is_kept(read_rows, label):
    assert len(read_rows("id;a;b", "x;5;2", f"{label};NA;NA", "y;9;1").values) == 3


def test_citation_footer_is_skipped(read_text):
    actual = read_text("name,x,y\na,5,2\nb,3,8\nc,9,1\nSource: Smith et al., 2020\n(3 rows)\n")
    np.testing.assert_array_equal(actual.values, [[5, 2], [3, 8], [9, 1]])
    assert "2 lines" in find_note(actual.notes, DiagnosticKind.SKIPPED_LINES)


def test_padded_row_is_reported_if_last_column_is_excluded(read_text):
    actual = read_text("x,y,kind\n5,2,a\n3,8\n9,1,b\n", pad_rows=True)
    assert DiagnosticKind.PADDED_ROWS in get_kinds(actual.notes)


def test_single_column_has_no_false_summary_rows(read_rows):
    rng = np.random.default_rng(0)
    for _ in range(60):
        for values in np.sort(rng.lognormal(0, 2, 30)), rng.normal(size=90) + [0, 9] * 45:
            assert len(read_rows("a", *(f"{value:.2f}" for value in values)).values) == len(values)


def test_padded_row_has_missing_values(read_rows):
    actual = read_rows("a;b", "5;2", "3", "9;1", pad_rows=True)
    np.testing.assert_array_equal(actual.values, [[5, 2], [3, np.nan], [9, 1]])
    assert "1 row, from row 3" in find_note(actual.notes, DiagnosticKind.PADDED_ROWS)


def test_category_named_mean_is_data(read_rows):
    assert len(read_rows("a;b", *["mean;2.5", "nice;1.5"] * 5).values) == 10


def test_columns_option_sets_order_and_can_select_counter(read_rows):
    actual = read_rows("id;x;y", "1;5;oops", "2;3;NA", "3;9;1", columns=["x", "id"])
    assert actual.values == [[5, 1], [3, 2], [9, 3]]
    assert actual.names == ("x", "id")


def test_file_without_header_keeps_first_row(read_rows):
    actual = read_rows("red;1.5;7", "blue;2;3")
    assert actual.values == [[1.5, 7], [2, 3]]
    assert actual.names == ("column 2", "column 3")
    assert DiagnosticKind.MISSING_HEADER in get_kinds(actual.notes)
    assert len(read_rows("red;NA;NA", "blue;2;3").values) == 2


@pytest.mark.parametrize("header", ["0;1", "2019;2020", "x;400"])
def test_numeric_header_requires_columns_option(read_rows, header):
    with pytest.raises(ValueError, match=r"header or data.*columns="):
        read_rows(header, "5;2", "3;8")
    assert read_rows(header, "5;2", "3;8", columns=header.split(";")).values == [[5, 2], [3, 8]]


@pytest.mark.parametrize(
    "rows",
    [
        ["country;1990;2000;2010", "a;1,5;2,5;3,1", "b;2,5;2,5;4"],
        ["1990;2000;2010", "1200;2500;3100", "2600;1500;900", "1800;1900;4000"],
        ["1650.5;1648.6", "0.1;0.2", "0.4;0.3", "0.2;0.2"],
        ["2020", "1.5", "2.5", "3.1"],
        ["0", "1.5", "2.5", "3.1"],
        [";0", "0;1.5", "1;2.5", "2;3.1"],
    ],
)
def test_header_of_years_or_wavelengths_is_ambiguous(read_rows, rows):
    with pytest.raises(ValueError, match="header or data"):
        read_rows(*rows)


@pytest.mark.parametrize("d", [1, 2, 3, 6])
def test_random_integer_rows_have_no_header(read_rows, d):
    for expected in np.random.default_rng(d).integers(100, 900, (5, 30, d)).tolist():
        assert read_rows(*(";".join(map(str, row)) for row in expected)).values == expected


def test_column_names_are_preserved_and_deduplicated(read_rows):
    actual = read_rows("Na;质量;x;x;", "5;2;1;7;4", "3;8;1;2;9").names
    assert actual == ("Na", "质量", "x column 3", "x column 4", "column 5")


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (["a", "5", "oops", "2"], {}, "'oops' in row 3 of column 'a' is not a finite number"),
        (["Title", "a", "5", "oops", "2"], {"skip": 1}, "'oops' in row 4"),
        (["a", "5", "inf", "2"], {}, "'inf' in row 3"),
        (["a", "5", "1.2.3", "2"], {}, r"'1\.2\.3' in row 3"),
        (["a;b", "5;x", "2;y"], {"columns": ["b"]}, "'x' in row 2 of column 'b'"),
        (["a;b", "x;y", "5;2", "3;8"], {}, "'x' in row 2.*skip="),
        (["a", "oops", "5", "2"], {}, "'oops' in row 2"),
        (["1.5;2", "5;2;", "3;8;"], {}, "Row 1, '1.5;2', does not split into 3"),
        (["a;b", "4;5;2", "1;3;8"], {}, "Row 1, 'a;b', does not split into 3.*skip=1"),
        (["Title;;", "1990;2000;2010", "5;2;1", "3;8;1", "2;2;9"], {}, "header or data"),
        (["a;b", "1.5;2,5", "3;4"], {}, "'1.5'.*decimal point.*'2,5'.*decimal comma"),
        (["a", "1.5", "3"], {"decimal": ","}, "'1.5' in row 2.*decimal="),
        *[(["a;b", f"{x};1"], {}, "not a plain number") for x in ("3 kg", "3.5kg", "$5", "12%")],
        (["a;b", "(1.5);1"], {}, "not a plain number"),
        (["a;b", *["x;2.5"] * 5, "Summe;12.5"], {}, "Row 7 is the total"),
        (["a;b", *["1.5;2.5"] * 5, ";12.5"], {}, "Row 7 is the total"),
        (["a;b", *["x;2.5"] * 5, "Total;12.5", "n;5"], {}, "'Total' in row 7 marks a summary"),
        (["a;b", *["x;2.5"] * 5, "Average:;2.5"], {}, "'Average:' in row 7 marks a summary"),
        (["a;b", "Welt;12.5", *["x;2.5"] * 5], {}, "Row 2 is the total of the rows below"),
        (["a;b", "5;2", "3;8", "Site two;", "9;1"], {}, "'Site two' in row 4"),
        (["a;b", "5;2", "3;8", "4;4", "low;high", "9;1"], {}, "'low' in row 5"),
        (["a;b", "5;2", "3;8", "#VALUE!;"], {}, "'#VALUE!' in row 4"),
        (["By;us;all", "", "a;b", "r;5;2", "s;3;8"], {}, "header in row 2 has fewer fields"),
        (["a;b", "5;2"], {"columns": ["c"]}, "no column 'c'.*'a', 'b'"),
        (["a;b", "x;y"], {}, "no numeric column"),
        (["a;b"], {}, "no rows of data"),
    ],
)
def test_reader_error_reports_cause(read_rows, rows, options, message):
    with pytest.raises(ValueError, match=message):
        read_rows(*rows, **options)
