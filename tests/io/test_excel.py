"""Reading Excel workbooks: numbers stored as text, and formulas without results."""

import zipfile

import numpy as np
import openpyxl
import pytest

from mixtura import File
from mixtura._utils.messages import DiagnosticKind
from mixtura.data.files import read_file
from mixtura.io import fields
from mixtura.io.columns import ColumnSpec
from tests.support import find_note


def write_workbook(path, rows, formula_results=(), full_calc_on_load=True):
    """Write `rows`, and save `formula_results` with their formulas, in order."""
    workbook = openpyxl.Workbook()
    workbook.calculation.fullCalcOnLoad = full_calc_on_load or None
    for row in rows:
        workbook.active.append(row)
    source_path = path.with_name("source.xlsx")
    workbook.save(source_path)
    with zipfile.ZipFile(source_path) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            xml = source.read(name).replace(b"<v></v>", b"<v/>").replace(b"<v />", b"<v/>")
            for result in formula_results:
                xml = xml.replace(b"<v/>", f"<v>{result}</v>".encode(), 1)
            target.writestr(name, xml)
    return path


@pytest.mark.parametrize("row_count", [3, 150])
def test_text_with_ambiguous_comma_requires_decimal(tmp_path, monkeypatch, row_count):
    monkeypatch.setattr(fields, "SAMPLE_FIELD_COUNT", 100)
    densities = np.random.default_rng(0).normal(1.5, 0.1, row_count).round(3).tolist()
    rows = [["density"], *([density] for density in densities), ["1,523"]]
    path = write_workbook(tmp_path / "a.xlsx", rows)
    with pytest.raises(ValueError, match=r"'1,523'.*decimal="):
        read_file(path, ColumnSpec())
    for decimal, expected in (",", 1.523), (".", 1523):
        values = read_file(File(path, decimal=decimal), ColumnSpec()).table.values
        assert values[:, 0].tolist() == [*densities, expected]


def test_text_with_ambiguous_point_requires_decimal(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["x", "mass"], [1.5, 3800], [2.25, "3.750"]])
    with pytest.raises(ValueError, match=r"'3\.750'.*decimal="):
        read_file(path, ColumnSpec())
    values = read_file(File(path, decimal=","), ColumnSpec()).table.values
    assert values.tolist() == [[1.5, 3800], [2.25, 3750]]


@pytest.mark.parametrize(
    ("results", "full_calc_on_load", "is_fitted"),
    [([0, 0, 0], True, False), ([0, 0, 0], False, True), ([3, 0, 9], True, True)],
)
def test_only_computed_formulas_are_fitted(tmp_path, results, full_calc_on_load, is_fitted):
    rows = [["x", "y"], [1.5, "=2*A2"], [0, "=2*A3"], [4.5, "=2*A4"]]
    path = write_workbook(tmp_path / "a.xlsx", rows, results, full_calc_on_load)
    raw_data = read_file(path, ColumnSpec())
    expected = [[1.5, 0, 4.5], results] if is_fitted else [[1.5, 0, 4.5]]
    assert raw_data.table.values.T.tolist() == expected
    if not is_fitted:
        assert "3 formulas" in find_note(raw_data.notes, DiagnosticKind.UNCOMPUTED_FORMULAS)


def test_formula_placeholder_among_numbers_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [["x"], [1.5], ["=2*A2"], [4.5]], [0])
    with pytest.raises(ValueError, match=r"'=2\*A2' in row 3"):
        read_file(path, ColumnSpec())


def test_thousands_in_another_column_do_not_resolve_a_comma(tmp_path):
    rows = [["density", "cost"], [1.5, "1,234.5"], ["1,523", "2,100.25"], [1.4, "980.5"]]
    with pytest.raises(ValueError, match=r"'1,523'.*decimal="):
        read_file(write_workbook(tmp_path / "a.xlsx", rows), ColumnSpec())


def test_uncomputed_formula_error_reports_row_and_cause(tmp_path):
    rows = [["x", "y"], [1.5, 3], [2.5, "=A3*2"], [0.5, 7], [4.5, 2]]
    with pytest.raises(ValueError, match=r"row 3.*formula with no saved value"):
        read_file(write_workbook(tmp_path / "a.xlsx", rows), ColumnSpec())
