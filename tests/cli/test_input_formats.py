"""Each variant of a file gives the baseline result, or an error that names the flag to pass."""

import datetime
import gzip
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.cli.support import DATA, get_cli_error, run_cli, run_cli_json

FRAME = pd.DataFrame(
    {"name": "bird", "x": DATA[:, 0].round(2), "y": (DATA[:, 1] * 99 + 3000).round()}
)
FRAME.loc[[3, 9], "x"] = np.nan
BASELINE_CSV = FRAME.to_csv(index=False, lineterminator="\n", float_format="%g")
_, HEADERLESS_CSV = BASELINE_CSV.split("\n", 1)
DECIMAL_COMMA_CSV = BASELINE_CSV.replace(",", ";").replace(".", ",")
SHEET_ROWS = [list(FRAME), *FRAME.astype(object).where(FRAME.notna(), None).to_numpy().tolist()]


def fit_file(name, *flags, stdin=None):
    """Return the row count, the means and the column names of a fit with k = 2."""
    output = run_cli_json("fit", name, "-k", 2, *flags, stdin=stdin)
    return output["n_rows"], output["means"], output["columns"]


def write_file(content, name="rows.csv"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def write_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    workbook.save("rows.xlsx")
    return "rows.xlsx"


@pytest.fixture
def baseline():
    row_count, means, columns = fit_file(write_file(BASELINE_CSV, "baseline.csv"))
    assert row_count == 60
    assert columns == ["x", "y"]
    return row_count, means, columns


CSV_VARIANTS = {
    "tabs": BASELINE_CSV.replace(",", "\t"),
    "decimal commas": DECIMAL_COMMA_CSV,
    "thousands": re.sub(r";(\d)(\d{3})\n", r";\1.\2\n", DECIMAL_COMMA_CSV),
    "byte-order mark": "\ufeff" + BASELINE_CSV,
    "CRLF": BASELINE_CSV.replace("\n", "\r\n"),
    "mixed line ends": BASELINE_CSV.replace("\n", "\r\n", 7),
    "title": "Birds\n" + BASELINE_CSV,
    "title and blank": "Birds\n\n" + BASELINE_CSV,
    "title with commas": "Birds, 2020\nseen by: us, you, them, all\n\n" + BASELINE_CSV,
    "title from Excel": "Birds,,\n,,\n" + BASELINE_CSV,
    "title and decimal commas": "Vögel, 2020\n\n" + DECIMAL_COMMA_CSV,
    "separator line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "blank rows": "\n" + BASELINE_CSV.replace("\n", "\n\n", 4) + "\n\n",
    "rows of separators": BASELINE_CSV.replace("\n", "\n,,\n", 4) + ",,\n",
    "rows of spaces": BASELINE_CSV.replace("\n", "\n  \n", 2) + " ",
    "spaces": BASELINE_CSV.replace(",", " , "),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "aligned": FRAME.to_string(),
    "R": FRAME.to_csv(sep=" ", na_rep="NA", index_label=False, quoting=2),
    "comments": f"# By us, 2020, north\n{BASELINE_CSV}".replace("\nbird", "\n# next\nbird", 3),
    "saved index": FRAME.to_csv(),
    **{na: FRAME.to_csv(index=False, na_rep=na) for na in ["NA", "N/A", "NaN", "null", "#N/A"]},
}


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_matches_baseline(variant, baseline):
    assert fit_file(write_file(CSV_VARIANTS[variant])) == baseline


@pytest.mark.parametrize(
    ("content", "names"),
    [
        (HEADERLESS_CSV, ["column 2", "column 3"]),
        (DECIMAL_COMMA_CSV.split("\n", 1)[1], ["column 2", "column 3"]),
        (f"имя,长度,κιλά\n{HEADERLESS_CSV}", ["长度", "κιλά"]),
    ],
)
def test_header_can_be_absent_or_non_ascii(content, names, baseline):
    assert fit_file(write_file(content)) == (*baseline[:2], names)


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        (BASELINE_CSV.replace("bird", "b€").encode("cp1252"), ["--encoding", "cp1252"]),
        (BASELINE_CSV.encode("utf-16"), ["--encoding", "utf-16"]),
        (BASELINE_CSV.encode("utf-16-le"), ["--encoding", "utf-16-le"]),
        (FRAME.to_csv(index=False, na_rep="?"), ["--na", "?"]),
        (FRAME.to_csv(index=False, na_rep="NA", sep=":"), ["--separator", ":"]),
    ],
    ids=["cp1252", "utf-16", "no BOM", "na", "separator"],
)
def test_error_names_flag_that_resolves_it(content, flags, baseline):
    assert flags[0] in get_cli_error("fit", write_file(content), "-k", 2)
    assert fit_file("rows.csv", *flags) == baseline


def test_numeric_missing_marker_matches_any_representation(baseline):
    FRAME.fillna(-999).to_parquet("rows.parquet")
    for name in "rows.parquet", write_file(FRAME.fillna(-999).to_csv()):
        assert fit_file(name, "--na", "?", "--na", -999) == baseline


def test_stdin_and_gzip_match_baseline(baseline):
    assert fit_file("-", stdin=DECIMAL_COMMA_CSV) == baseline
    assert fit_file(write_file(gzip.compress(BASELINE_CSV.encode()), "a.csv.gz")) == baseline
    assert "no rows" in run_cli("fit", "-", stdin="", exit_code=1).stderr


@pytest.mark.parametrize(
    "sheets",
    [
        {"Data": SHEET_ROWS},
        {"Data": [["Birds"], [], *SHEET_ROWS[:9], [], *SHEET_ROWS[9:], []]},
        {"Data": [[], *([None, *row] for row in [["Birds"], *SHEET_ROWS])]},
        {"Data": [["#N/A" if value is None else value for value in row] for row in SHEET_ROWS]},
        {"Data": [row.split(";") for row in DECIMAL_COMMA_CSV.splitlines()]},
        {
            "Data": [
                [*row, datetime.date(2020, 1, 9) if i else "day"]
                for i, row in enumerate(SHEET_ROWS)
            ]
        },
        {"About": [["Birds of the north"]], "Data": SHEET_ROWS, "Empty": []},
    ],
    ids=["plain", "title", "indented", "errors", "text", "dates", "cover"],
)
def test_workbook_variant_matches_baseline(sheets, baseline):
    assert fit_file(write_workbook(**sheets)) == baseline


def test_workbook_ambiguity_raises_error(baseline):
    name = write_workbook(Old=SHEET_ROWS[:30], New=SHEET_ROWS)
    assert "'Old', 'New'. Choose one with --sheet" in get_cli_error("fit", name)
    assert fit_file(name, "--sheet", "New") == fit_file(name, "--sheet", 2) == baseline
    assert "no sheet 'X'" in get_cli_error("fit", name, "--sheet", "X")
    assert "'#DIV/0!' in row 62" in get_cli_error(
        "fit", write_workbook(A=[*SHEET_ROWS, ["a", "#DIV/0!", 1]])
    )
    mixed_name = write_workbook(A=[["x"], [3.125], ["1,5"], [7]])
    assert "'1,5' in row 3" in get_cli_error("fit", mixed_name)
    actual = run_cli_json("fit", mixed_name, "-k", 1, "--decimal", ",")
    assert actual["means"] == [[pytest.approx(11.625 / 3)]]
    assert "as a workbook" in get_cli_error("fit", write_file(BASELINE_CSV, "text.xlsx"))


def test_oversized_workbook_is_rejected_before_loading(monkeypatch):
    monkeypatch.setattr("mixtura.io.excel.MAX_UNCOMPRESSED_BYTES", 1000)
    monkeypatch.delattr(openpyxl, "load_workbook")
    assert "Save it as CSV" in get_cli_error("fit", write_workbook(A=SHEET_ROWS))


def test_typed_files_follow_same_column_rules(baseline):
    frame = FRAME.assign(
        n=range(60), day=pd.Timestamp(2020, 1, 9), seen=True, y=FRAME.y.astype(str)
    )
    frame.set_index(frame.n.to_numpy()[::-1] ** 2).to_parquet("rows.parquet")
    np.save("rows.npy", np.c_[np.arange(60), FRAME[["x", "y"]]].astype(">f8"))
    np.save("fields.npy", FRAME[["x", "y"]].to_records())
    np.save("long.npy", FRAME[["x", "y"]].to_numpy(np.longdouble))
    assert fit_file("rows.parquet") == fit_file("fields.npy") == baseline
    assert fit_file("long.npy")[:2] == baseline[:2]
    assert fit_file("rows.npy") == (*baseline[:2], ["column 2", "column 3"])
    frame.assign(y=["oops", *frame.y[1:]]).to_parquet("rows.parquet")
    assert "'oops' in row 1 of column 'y'" in get_cli_error("fit", "rows.parquet")


def test_fit_messages_use_file_row_numbers():
    name = write_file(f"Title\n{BASELINE_CSV}bird,-1e6,-1\n")
    assert re.search(r"Row 63 .*outlier", run_cli("fit", name, "-k", 1).stderr)
    assert re.search(r"extreme.*: 63\.", run_cli("fit", name, "-k", 1, "--noise").stderr)
    assert "row 63 has -1" in get_cli_error("fit", name, "--weights", "y")
    name = write_file(f"{BASELINE_CSV}# one\n# two\nbird,1,-1\n# three\n")
    assert "row 64 has -1" in get_cli_error("fit", name, "--weights", "y")


@pytest.mark.parametrize("header", ["", "x y"])
def test_savetxt_output_is_parsed(header):
    np.savetxt("a.txt", DATA, header=header)
    _, means, names = fit_file("a.txt")
    np.testing.assert_allclose(means, [DATA[:40].mean(0), DATA[40:].mean(0)])
    assert names == (header.split() or ["column 1", "column 2"])


@pytest.mark.parametrize("digits", [1, 2])
@pytest.mark.parametrize("header", ["", "mass, g\n"])
def test_decimal_comma_column_is_not_split(digits, header):
    values = (DATA[:, 0] + 5).round(digits)
    Path("a.csv").write_text(
        header + "".join(f"{x:.{digits}f}\n" for x in values).replace(".", ",")
    )
    assert "could be two numbers or one" in get_cli_error("fit", "a.csv")
    actual = run_cli_json("fit", "a.csv", "-k", 1, "--separator", ";")
    np.testing.assert_allclose(actual["means"], [[values.mean()]])


def test_headerless_integer_pairs_produce_note():
    result = run_cli("fit", "-", "-k", 1, "--json", stdin="50,25\n7,130\n63,10\n")
    np.testing.assert_allclose(json.loads(result.stdout)["means"], [[40, 55]])
    assert "Read '50,25' as two numbers" in result.stderr


def test_formula_without_cached_value_is_rejected():
    workbook = openpyxl.Workbook()
    for row in [["x", "y"], [1.5, 2], [4, "=A3*2"], [None, 7], [2, 1]]:
        workbook.active.append(row)
    workbook.active["A4"].number_format = "0.0"
    workbook.save("a.xlsx")
    assert "'=A3*2' in row 3 of column 'y'" in get_cli_error("fit", "a.xlsx")
    result = run_cli("fit", "a.xlsx", "-k", 1, "--json", "--columns", "x")
    np.testing.assert_allclose(json.loads(result.stdout)["means"], [[2.5]])
    assert "No value is saved for 1 formula, from B3" in result.stderr


def test_formula_with_empty_result_is_missing():
    workbook = openpyxl.Workbook()
    for row in [["x", "y"], [1.5, 2], [4, '=""'], [None, 7], [2, 1]]:
        workbook.active.append(row)
    workbook.active["A4"].number_format = "0.0"
    workbook.save("a.xlsx")
    with zipfile.ZipFile("a.xlsx") as original, zipfile.ZipFile("b.xlsx", "w") as modified:
        for name in original.namelist():  # Excel marks a cached empty string with t="str".
            modified.writestr(name, original.read(name).replace(b'<c r="B3"', b'<c r="B3" t="str"'))
    actual = run_cli_json("fit", "b.xlsx", "-k", 1, "--columns", "y")
    np.testing.assert_allclose(actual["means"], [[10 / 3]])


def test_columns_flag_accepts_name_with_line_break():
    name = "x\n(mm)"
    text = f'"{name}",y\n1.5,2\n4,3\n2,7\n'
    actual = run_cli_json("fit", "-", "-k", 1, "--columns", f'"{name}"', stdin=text)
    assert actual["columns"] == [name]


def test_short_row_is_rejected_without_pad_rows():
    name = write_file("x,y\n1.5,2\n4\n3.5,7\n3,3\n")
    assert re.search(r"Row 3, '4'.*--pad-rows", get_cli_error("fit", name))
    result = run_cli("fit", name, "-k", 1, "--json", "--columns", "x", "--pad-rows")
    np.testing.assert_allclose(json.loads(result.stdout)["means"], [[3]])


def test_quote_none_disables_quoting(baseline):
    name = write_file(BASELINE_CSV.replace("bird", '"bird', 1).replace("\nbird", '\nbird"', 1))
    assert "--quote 'none'" in get_cli_error("fit", name)
    assert fit_file(name, "--quote", "none") == baseline
