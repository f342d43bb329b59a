"""Parquet data sets: discovery, partition keys, differing schemas and list columns."""

import json
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mixtura
from mixtura.io import parquet
from tests.cli.support import DATA, get_cli_error, run_cli

FRAME = pd.DataFrame(DATA, columns=["x", "y"])
VECTORS = np.random.default_rng(1).normal(size=(60, 3))
ELEMENT_NAMES = ["v[0]", "v[1]", "v[2]"]
OUTPUT_COLUMNS = ["cluster", "probability", "log_density", "tail_probability"]


@pytest.fixture(autouse=True)
def _use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_frame(frame, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    frame.to_parquet(path)


def run_fit(path, *flags):
    return json.loads(run_cli("fit", path, "-k", 1, "--json", *flags).stdout)


def assert_fits_rows(path, expected, names=("x", "y")):
    """Assert that the library and the command both fit exactly the rows `expected`."""
    fit = mixtura.fit(path, 1)
    result = run_fit(path)
    assert list(fit.mixture.names) == result["columns"] == list(names)
    assert fit.n_rows == result["n_rows"] == len(expected)
    for means in fit.mixture.means, result["means"]:
        np.testing.assert_allclose(means, [np.mean(expected, axis=0)], rtol=1e-5)


@pytest.mark.parametrize("suffix", ["", "/*", "/**", "/**/*.parquet", "/year=*/*.parquet"])
def test_discovery_follows_links_and_skips_writer_files(suffix):
    root = Path("lr=0.01 [a]/_data").absolute()
    write_frame(FRAME[:30], root / "year=2020/0.parquet")
    write_frame(FRAME[30:], "archive/0.parquet")
    (root / "year=2021").symlink_to(Path("archive").absolute())
    (root / "latest").symlink_to("year=2020")
    for name in "_temporary/0/0.parquet", ".staging/0.parquet", "year=2020/.0.parquet":
        write_frame(FRAME + 100, root / name)
    (root / "_SUCCESS").touch()
    assert_fits_rows(f"{root}{suffix}", DATA)
    run_fit(f"{root}{suffix}", "--output", "o.parquet")
    actual = pd.read_parquet("o.parquet").drop(columns=OUTPUT_COLUMNS)
    expected = FRAME.assign(year=np.repeat([2020, 2021], 30).astype("int32"))
    pd.testing.assert_frame_equal(actual, expected)


def test_discovery_rejects_broken_symlink():
    write_frame(FRAME, "data/year=2020/0.parquet")
    Path("data/year=2021").symlink_to("unmounted")
    with pytest.raises(ValueError, match="year=2021' is a broken symbolic link"):
        mixtura.fit("data", 1)


@pytest.mark.parametrize("writer", ["pandas", "polars"])
def test_partition_key_is_fitted_only_if_selected(writer):
    frame = FRAME.assign(dose=[0.5, 2.25, 7.0] * 20)
    if writer == "polars":
        pl.from_pandas(frame).write_parquet("data", partition_by="dose")
    else:
        frame.to_parquet("data", partition_cols=["dose"])
    assert_fits_rows("data", DATA)
    assert run_fit("data")["notes"] == ["Excluded 'dose' (a partition key)."]
    expected = [pytest.approx(frame[["x", "dose"]].mean().tolist())]
    assert mixtura.fit("data", 1, columns=["x", "dose"]).mixture.means.tolist() == expected
    assert run_fit("data", "--columns", "x,dose")["means"] == expected


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["1", "5000000000"], [1, 5_000_000_000]),
        (["0.5", "2.0"], [0.5, 2.0]),
        (["1", "__HIVE_DEFAULT_PARTITION__"], [1, None]),
        (["007", "100"], ["007", "100"]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["a%2Fb", "c"], ["a/b", "c"]),
    ],
)
def test_output_has_exact_partition_keys(keys, expected):
    for key in keys:
        write_frame(FRAME, f"data/my%20key={key}/0.parquet")
    run_fit("data", "--output", "o.parquet")
    assert pq.read_table("o.parquet")["my key"].to_pylist()[::60] == expected


def test_schema_unification_preserves_values():
    first_frame = pd.DataFrame(
        {"x": pd.array([3, 1, 7], "Int64"), "y": [0.5, 9, 2], "id": 2**60 + 1}
    )
    second_frame = pd.DataFrame({"id": 0.5, "y": [1.5, 4], "x": [0.25, 8]}, index=[70, 4])
    second_frame = pd.concat([second_frame, second_frame[:1] * 3])
    write_frame(first_frame, "data/a.parquet")
    write_frame(second_frame, "data/b.parquet")
    expected = pd.concat([first_frame, second_frame])[["x", "y"]].astype(float)
    np.testing.assert_allclose(
        mixtura.fit("data", 1, columns=["x"]).mixture.mean(), expected.x.mean()
    )
    run_fit("data", "--columns", "x,y", "--output", "o.parquet")
    actual = pd.read_parquet("o.parquet")
    pd.testing.assert_frame_equal(actual[["x", "y"]], expected)
    assert actual.id.tolist() == [str(2**60 + 1)] * 3 + ["0.5", "0.5", "1.5"]


def test_named_range_index_is_written_and_not_fitted():
    frame = FRAME.set_axis(pd.RangeIndex(100, 160, name="sample"))
    write_frame(frame[:20], "data/a.parquet")
    write_frame(frame[20:], "data/b.parquet")
    assert_fits_rows("data", DATA)
    run_fit("data", "--output", "o.parquet")
    assert pq.read_table("o.parquet")["sample"].to_pylist() == list(range(100, 160))


def test_column_missing_from_some_files_requires_columns_flag():
    write_frame(FRAME[:20], "data/a.parquet")
    write_frame(FRAME[20:].assign(z=1.5), "data/b.parquet")
    assert "also has 'z'. Pass --columns" in get_cli_error("fit", "data")
    assert run_fit("data", "--columns", "x,y", "--output", "o.parquet")["n_rows"] == 60
    assert pq.read_table("o.parquet")["z"].to_pylist() == [None] * 20 + [1.5] * 40


@pytest.mark.parametrize("command", ["predict", "impute"])
def test_output_keeps_field_metadata(command):
    size = pl.Series(["small", "large"] * 30, dtype=pl.Enum(["small", "medium", "large"]))
    expected = pl.from_pandas(FRAME).with_columns(size=size)
    expected.write_parquet("in.parquet")
    run_fit("in.parquet", "--model", "m.json")
    run_cli(command, "m.json", "in.parquet", "--output", "o.parquet")
    actual = pl.read_parquet("o.parquet").select(expected.columns)
    assert actual.schema == expected.schema
    assert actual.equals(expected)


@pytest.mark.parametrize(
    "list_type", [pa.list_(pa.float64()), pa.large_list(pa.float32()), pa.list_(pa.float64(), 3)]
)
def test_list_column_expands_to_element_columns(list_type, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_VALUE_COUNT", 40)
    table = pa.table({"v": pa.array(VECTORS.tolist(), list_type), "x": DATA[:, 0]})
    pq.write_table(table, "in.parquet")
    assert_fits_rows("in.parquet", np.c_[VECTORS, DATA[:, 0]], [*ELEMENT_NAMES, "x"])
    assert mixtura.fit("in.parquet", 1, columns="v").mixture.names == tuple(ELEMENT_NAMES)
    assert run_fit("in.parquet", "--columns", "x,v[1]")["columns"] == ["x", "v[1]"]
    assert run_fit("in.parquet", "--columns", "v", "--model", "m.json")["columns"] == ELEMENT_NAMES
    run_cli("predict", "m.json", "in.parquet", "--output", "o.parquet")
    actual = pq.read_table("o.parquet")
    mixture = mixtura.Mixture.load("m.json")
    assert actual.select(["v", "x"]).equals(table)
    for log_density in actual["log_density"], mixture.logpdf("in.parquet"):
        np.testing.assert_allclose(log_density, mixture.logpdf(VECTORS), rtol=1e-5)
    assert run_cli("predict", "m.json", "in.parquet").stdout.startswith("v[0],v[1],v[2],x,")


def test_null_lists_and_elements_are_missing_values(monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_VALUE_COUNT", 1)
    mixtura.Mixture([1], [[0.5, 1.5, 2.5]], [[1, 1, 1]], names=ELEMENT_NAMES).save("m.json")
    vectors = [None, [1, None, 3], [4, 5, 6]]
    expected = [[0.5, 1.5, 2.5], [1, 1.5, 3], [4, 5, 6]]
    pq.write_table(pa.table({"v": vectors}), "in.parquet")
    assert mixtura.Mixture.load("m.json").impute("in.parquet").tolist() == expected
    for command, rows in ("predict", vectors), ("impute", expected):
        run_cli(command, "m.json", "in.parquet", "--output", "o.parquet")
        assert pq.read_table("o.parquet")["v"].to_pylist() == rows


def test_unequal_list_length_error_reports_row(monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_VALUE_COUNT", 40)
    vectors = [*VECTORS.tolist()[:59], [1.0]]
    write_frame(FRAME.assign(v=vectors), "in.parquet")
    assert "'v' has lists of unequal length: 1 in row 60, but 3" in get_cli_error(
        "fit", "in.parquet"
    )
    with pytest.raises(ValueError, match="'v' has lists of unequal length: 1 in row 59, but 3"):
        mixtura.fit("in.parquet", 1)
    run_fit("in.parquet", "--columns", "x,y", "--output", "o.parquet")
    assert pq.read_table("o.parquet")["v"].to_pylist() == vectors


def test_ragged_list_column_is_excluded():
    write_frame(FRAME.assign(tokens=[[7] * (i % 9) for i in range(60)]), "in.parquet")
    assert "Excluded 'tokens' (lists of unequal length)." in run_fit("in.parquet")["notes"]
    assert "unequal length" in get_cli_error("fit", "in.parquet", "--columns", "tokens")


def test_batch_size_counts_list_elements():
    pq.write_table(pa.table({"v": list(np.zeros((2000, 500), "f4"))}), "in.parquet")
    batches = parquet.ParquetDataset(Path("in.parquet")).read_stored_batches(["v"])
    assert max(map(len, batches)) * 500 <= parquet.BATCH_VALUE_COUNT


@pytest.mark.parametrize(
    ("source", "flag", "target", "is_allowed"),
    [
        ("data/*.parquet", "--output", "data/new.parquet", False),
        ("data/*.parquet", "--output", "alias/new.parquet", False),
        ("data/*.parquet", "--model", "hard.json", False),
        ("data/*.parquet", "--report", "soft.html", False),
        ("data/*.parquet", "--output", "dangling.parquet", False),
        ("data/*", "--model", "data/m.json", False),
        ("*/*.parquet", "--output", "empty/new.parquet", False),
        ("data/**/*.parquet", "--output", "archive/new.parquet", False),
        ("data", "--output", "archive/1.parquet", False),
        ("data", "--report", "archive/r.html", False),
        ("data/*.parquet", "--output", "data/new.csv", True),
        ("data/*.parquet", "--output", "data/_new.parquet", True),
        ("data/*.parquet", "--output", "archive/new.parquet", True),
        ("data/0.parquet", "--output", "data/new.parquet", True),
        ("data", "--output", "data.parquet", True),
    ],
)
def test_output_path_must_not_modify_input(source, flag, target, is_allowed, monkeypatch):
    os.makedirs("survey [2024]/empty")
    monkeypatch.chdir("survey [2024]")
    write_frame(FRAME, "data/0.parquet")
    write_frame(FRAME, "archive/1.parquet")
    os.symlink("../archive", "data/old")
    os.symlink("data", "alias")
    os.symlink("data/0.parquet", "soft.html")
    os.symlink("data/new.parquet", "dangling.parquet")
    os.link("data/0.parquet", "hard.json")
    row_count = mixtura.fit(source, 1).n_rows
    if is_allowed:
        run_fit(source, flag, target)
    else:
        assert "would overwrite the input" in get_cli_error("fit", source, "-k", 1, flag, target)
    fit = mixtura.fit(source, 1)
    assert (fit.n_rows, fit.mixture.names) == (row_count, ("x", "y"))


def test_unused_nested_column_is_not_converted_to_text():
    table = pa.table({"x": np.arange(4000) % 7 / 2, "v": list(np.ones((4000, 400), "f4"))})
    pq.write_table(table.append_column("tags", [[["a"]] * 4000]), "in.parquet")
    run_fit("in.parquet", "--columns", "x")  # Imports and compilation are not measured.
    tracemalloc.start()
    try:
        notes = run_fit("in.parquet", "--exclude", "v")["notes"]
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < table.nbytes
    assert notes[:2] == ["Excluded 'tags' (nested values).", "Excluded 1 column: 'v' (by request)."]
