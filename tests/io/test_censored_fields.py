"""Fields such as `<0.5` are censored values, in every file format and in string columns."""

import dask.dataframe
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from mixtura import Mixture
from mixtura._utils.messages import DiagnosticKind
from mixtura._utils.threads import ThreadPool
from mixtura.data.adapters import load_data, map_rows
from mixtura.data.files import read_file
from mixtura.io.columns import ColumnSpec
from mixtura.io.file import File
from mixtura.io.tables import convert_to_table
from tests.data.inputs import reduce_size_limits

RNG = np.random.default_rng(0)
VALUES = RNG.normal(size=(3000, 2)).round(4)
# The first and the last batches of a file have no censored value.
FLAGS = np.zeros(VALUES.shape, np.int8)
FLAGS[1500:1900, 1] = RNG.integers(-1, 2, 400)
VALUES[7, 1] = np.nan
TEXTS = [
    None if np.isnan(value) else f"{['', '>', '<'][flag]}{value}"
    for value, flag in zip(VALUES[:, 1], FLAGS[:, 1], strict=True)
]
FRAME = pd.DataFrame({"x": VALUES[:, 0], "y": TEXTS})
INPUT_KINDS = ["csv", "xlsx", "parquet", "File", "pandas", "objects", "polars", "arrow", "dask"]


def make_input(kind, frame, directory):
    path = directory / f"data.{'parquet' if kind == 'File' else kind}"
    match kind:
        case "csv":
            frame.to_csv(path, index=False)
        case "xlsx":
            frame.to_excel(path, index=False)
        case "parquet" | "File":
            frame.to_parquet(path)
        case "pandas":
            return frame
        case "objects":
            numbers = pd.to_numeric(frame["y"], errors="coerce")
            return frame.assign(y=numbers.astype(object).fillna(frame["y"].astype(object)))
        case "polars":
            return pl.from_pandas(frame)
        case "arrow":
            return pa.table(frame)
        case "dask":
            return dask.dataframe.from_pandas(frame, npartitions=4)
    return File(path) if kind == "File" else path


def load_input(data, **arguments):
    return load_data(data, ColumnSpec(**arguments), ThreadPool(1))


@pytest.fixture
def read_lines(tmp_path):
    """Return a function that reads a CSV file of `lines` with `options`."""

    def read_lines(*lines, **options):
        path = tmp_path / "data.csv"
        path.write_text("\n".join(lines) + "\n", encoding="utf-8")
        return read_file(File(path, **options), ColumnSpec())

    return read_lines


@pytest.mark.parametrize("kind", INPUT_KINDS)
def test_every_input_gives_same_values_and_flags(kind, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    data = load_input(make_input(kind, FRAME, tmp_path))
    block = data.dataset.read_block()
    np.testing.assert_array_equal(block.rows, VALUES)
    np.testing.assert_array_equal(block.censoring, FLAGS, strict=True)
    (note,) = (note for note in data.notes if note.kind == DiagnosticKind.CENSORED_VALUES)
    assert f"{np.count_nonzero(FLAGS)} in column 'y'" in note


def sum_flags(block):
    table = convert_to_table(block, ("x", "y"))
    return np.zeros(len(table.values)) if table.censoring is None else table.censoring.sum(axis=1)


@pytest.mark.parametrize("kind", ["csv", "parquet", "pandas", "dask"])
def test_query_receives_flags(kind, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    flags = map_rows(sum_flags, make_input(kind, FRAME, tmp_path), ("x", "y"))
    np.testing.assert_array_equal(flags, FLAGS[:, 1])


@pytest.mark.parametrize("kind", ["csv", "parquet", "pandas", "dask"])
@pytest.mark.parametrize("arguments", [{"weights": "y"}, {"measurement_errors": {"x": "y"}}])
def test_censored_weight_or_error_is_rejected(kind, arguments, tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2.25, 4.5], "y": ["1.5", "<0.5", "2.5"]})
    (parameter,) = arguments
    with pytest.raises(ValueError, match=f"'<0.5'.* {parameter} requires exact numbers"):
        load_input(make_input(kind, frame, tmp_path), **arguments)


@pytest.mark.parametrize("kind", ["parquet", "pandas", "dask"])
@pytest.mark.parametrize("texts", [["01234", "94110"], ["<50", ">=50"]])
def test_string_column_without_both_kinds_of_value_must_be_selected(kind, texts, tmp_path):
    data = make_input(kind, pd.DataFrame({"x": VALUES[:4, 0], "y": texts * 2}), tmp_path)
    with pytest.raises(TypeError, match="Column 'y' holds text"):
        load_input(data)
    assert load_input(data, columns=["x", "y"]).shape == (4, 2)


@pytest.mark.parametrize("kind", ["pandas", "objects", "polars", "arrow", "dask"])
def test_imputed_frame_keeps_censored_text(kind, tmp_path):
    data = make_input(kind, FRAME, tmp_path)
    imputed = Mixture([1], [[0, 0.25]], [[1, 1]], names=["x", "y"]).impute(data)
    table = convert_to_table(imputed.compute() if kind == "dask" else imputed)
    np.testing.assert_array_equal(table.values, np.nan_to_num(VALUES, nan=0.25))
    np.testing.assert_array_equal(table.censoring, FLAGS)
    assert load_input(data).missing_per_row > 0


def test_string_column_accepts_only_unambiguous_commas():
    table = convert_to_table(pd.Series(["<0,5", "1,250", "NA"]))
    np.testing.assert_array_equal(table.values[:, 0], [0.5, 1.25, np.nan])
    with pytest.raises(ValueError, match="could mark decimals or thousands"):
        convert_to_table(pd.Series(["<5", "1,250"]))
    with pytest.raises(TypeError, match="holds text, such as '18-30'"):
        convert_to_table(pd.Series(["<18", "18-30"]))


@pytest.mark.parametrize("mark", ".,")
@pytest.mark.parametrize("header", [["a;b"], []])
@pytest.mark.parametrize(
    ("prefix", "flag"),
    [
        ("<", -1),
        (" < ", -1),
        ("<=", -1),
        ("≤", -1),
        ("<\u00a0", -1),
        (">", 1),
        (">= ", 1),
        ("≥", 1),
    ],
)
def test_prefix_marks_censored_value(read_lines, prefix, flag, header, mark):
    lines = [f"{prefix}0.5;1.25", "2.75;3.5", f"{prefix}-1e-2;8.5", "4.25;2.5"]
    table = read_lines(*header, *(line.replace(".", mark) for line in lines)).table
    np.testing.assert_array_equal(table.values[:, 0], [0.5, 2.75, -0.01, 4.25])
    np.testing.assert_array_equal(table.censoring, [[flag, 0], [0, 0], [flag, 0], [0, 0]])


def test_single_column_with_spaces_after_signs_is_one_column(read_lines):
    table = read_lines("lead", "< 0.5", "< 0.5", "1.75", "< 0.25").table
    np.testing.assert_array_equal(table.censoring[:, 0], [-1, -1, 0, -1])


@pytest.mark.parametrize("bands", [["<18", "18-30", ">65"], ["<50", ">=50", "<50"]])
def test_categorical_bands_are_excluded(read_lines, bands):
    lines = [f"{value},{band}" for value, band in zip(VALUES[:30, 0], bands * 10, strict=True)]
    table = read_lines("x,age", *lines).table
    assert table.names == ("x",)
    assert table.censoring is None


def test_bands_in_header_are_names(read_lines):
    table = read_lines("<18,18-65,>65", "1.5,2.5,3.25", "4.5,1.5,2.75").table
    assert table.names == ("<18", "18-65", ">65")


@pytest.mark.parametrize("text", ["<", "<NA", "<LOD", "<<1", "<inf"])
def test_sign_without_number_is_rejected(read_lines, text):
    with pytest.raises(ValueError, match="in row 4 of column 'a' is not a finite number"):
        read_lines("a", "1.5", "2.5", text, "<0.5")


def test_missing_value_markers_apply_to_entire_fields(read_lines):
    lines = "a", "1.5", ">999", "2.5", "<0.5", "999"
    table = read_lines(*lines, na=["999", "<0.5"]).table
    np.testing.assert_array_equal(table.values[:, 0], [1.5, 999, 2.5, np.nan, np.nan])
    np.testing.assert_array_equal(table.censoring[:, 0], [0, 1, 0, 0, 0])
    assert read_lines(*lines[:-1]).table.values.max() == 999
