"""Paths as input: file formats, column selection and errors."""

import os
import tempfile
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.io import disk
from mixtura.io.reader import TableReader
from tests.data.inputs import make_frame, reduce_size_limits
from tests.support import assert_fits_identical, make_clusters

X, LABELS = make_clusters(3000, 3, 2, separation=9)
FRAME = make_frame(X, w=1 + np.arange(3000) % 3, kind=np.array(["b", "a"])[LABELS])
FEATURE_FRAME = FRAME.iloc[:, :3]
FLAT_INDICES = np.arange(X.size).reshape(X.shape)
parametrize_storage = pytest.mark.usefixtures("storage")


@pytest.fixture(params=["memory", "disk"])
def storage(request, monkeypatch):
    if request.param == "disk":
        reduce_size_limits(monkeypatch)


def assert_fit_matches(path, reference_data, **options):
    """Assert that `path` and `reference_data` give the same fit, and return that of `path`."""
    actual = mixtura.fit(path, 2, **options)
    expected = mixtura.fit(reference_data, 2, **options)
    assert actual.mixture.names == expected.mixture.names
    # The effective sample size is a ratio of sums, whose rounding depends on the blocks.
    assert actual.n_rows == pytest.approx(expected.n_rows, rel=1e-12)
    np.testing.assert_allclose(actual.mixture.means, expected.mixture.means, rtol=1e-5)
    return actual


@parametrize_storage
@pytest.mark.parametrize("array", [X.astype(">f8"), X.astype("f4"), (9 * X).astype("i2"), X[:, 0]])
def test_npy_file_matches_array_for_any_dtype(array, tmp_path):
    path = tmp_path / "rows.npy"
    np.save(path, array)
    mixture = assert_fit_matches(path, array).mixture
    assert mixture.logpdf(path).tolist() == mixture.logpdf(array).tolist()
    assert_fit_matches(str(path), array, columns=[-1])


@parametrize_storage
@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_columns_weights_and_labels_are_selected_by_name(suffix, tmp_path):
    frame = FRAME.assign(kind=FRAME.kind.where(FRAME.index % 5 == 0))
    frame = frame.set_index(7 * FRAME.index[::-1].values)
    path = tmp_path / f"rows.{suffix}"
    getattr(frame, f"to_{suffix}")(path)
    mixture = assert_fit_matches(path, frame, weights="w", labels="kind").mixture
    assert mixture.names == ("x0", "x1", "x2")
    assert (mixture.predict(path) == 1 - LABELS).mean() > 0.99
    assert_fit_matches(path, frame, columns=["x2", "x0"], weights=frame.w, labels=LABELS)
    for parameter in "columns", "weights":
        with pytest.raises(ValueError, match=r"no column 'x9'|'x9' is not a|is 'x9', but"):
            mixtura.fit(path, 2, **{parameter: "x9"})


def test_column_name_is_equivalent_to_column_values():
    expected = mixtura.fit(X, 2, weights=FRAME.w, labels=FRAME.kind)
    assert_fits_identical(mixtura.fit(FRAME, 2, weights="w", labels="kind"), expected)


@parametrize_storage
def test_parquet_directory_and_glob_support_partition_keys(tmp_path):
    FRAME.to_parquet(tmp_path, partition_cols=["kind", "w"])
    (tmp_path / "_SUCCESS").touch()
    frame = FRAME.sort_values(["kind", "w"], kind="stable")
    assert_fit_matches(tmp_path, frame, weights="w", labels="kind")
    assert_fit_matches(f"{tmp_path}/kind=a/*/*.parquet", frame[frame.kind == "a"].iloc[:, :3])
    FRAME.iloc[:, 1:3].to_parquet(tmp_path / "other.parquet")
    with pytest.raises(ValueError, match=r"other\.parquet' has the columns"):
        mixtura.fit(tmp_path, 2)


@parametrize_storage
def test_csv_with_title_decimal_comma_and_latin1_matches_frame(tmp_path):
    frame = FEATURE_FRAME.round(2).mask(FLAT_INDICES % 701 == 5)
    body = frame.assign(city="Zürich").to_csv(sep=";", decimal=",", na_rep="#N/A")
    path = tmp_path / "rows.csv"
    path.write_text(f"A title\n{body};;;;\n", "latin-1")
    fit = assert_fit_matches(mixtura.File(path, skip=1, encoding="latin-1"), frame)
    assert fit.notes[0].kind == DiagnosticKind.EXCLUDED_COLUMNS
    assert "'city' (text" in fit.notes[0]
    with pytest.raises(ValueError, match=r"File\(encoding=\.\.\.\)"):
        mixtura.fit(path, 2)


@pytest.mark.parametrize(
    ("last_line", "pattern"),
    [
        ("1.5,oops,", "'oops' in row 3002 of column 'b'"),
        ('"1,5",2,', "'1,5' in row 3002 of column 'a'"),
        ("1.5,2,7", "Column 'c' has no values before '7' in row 3002"),
        ("1.5,2,,,9", "Row 3002, .* does not split into 3 fields"),
        ("{},{},".format(*np.abs(X[:, :2]).sum(axis=0)), "Row 3002 is the total"),
    ],
)
def test_error_in_last_batch_of_csv_reports_row_number(last_line, pattern, tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    lines = ["a,b,c", *(f"{a},{b}," for a, b in np.abs(X[:, :2])), last_line]
    path = tmp_path / "rows.csv"
    path.write_text("\n".join(lines))
    with pytest.raises(ValueError, match=pattern):
        mixtura.fit(path, 2)


def test_large_csv_is_parsed_once_and_leaves_no_temporary_file(tmp_path, monkeypatch):
    reduce_size_limits(monkeypatch)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    path = tmp_path / "rows.csv"
    FRAME.to_csv(path)
    parse_columns = mock.create_autospec(
        TableReader._parse_columns, side_effect=TableReader._parse_columns
    )
    monkeypatch.setattr(TableReader, "_parse_columns", parse_columns)
    assert mixtura.fit(path, 2, tol=0, max_iter=5, init="kmeans", starts=1).n_iter == 5
    assert parse_columns.call_count == 1
    assert os.listdir(temporary_directory) == []
    temporary_directory.rmdir()
    with pytest.raises(OSError, match="Set TMPDIR"):
        mixtura.fit(path, 2)


def test_small_file_is_not_spooled_to_disk(tmp_path, monkeypatch):
    monkeypatch.delattr(disk._SpooledArray, "spill_batches")
    path = tmp_path / "rows.pq"
    FEATURE_FRAME.to_parquet(path)
    assert_fits_identical(mixtura.fit(path, 2), mixtura.fit(X, 2))


def write_truncated_npy(path):
    np.save(path, X)
    os.truncate(path, 999)


@pytest.mark.parametrize(
    ("file_name", "write_file", "pattern"),
    [
        ("none.npy", lambda path: None, "There is no file"),
        ("*.parquet", lambda path: None, "no Parquet file"),
        ("a.npy", lambda path: path.write_text("1,2"), "not a complete .npy file"),
        ("a.npy", write_truncated_npy, "not a complete .npy"),
        ("a.npy", lambda path: np.save(path, np.array([None])), "not a complete .npy"),
        ("a.npy", lambda path: np.save(path, np.array(["a"])), "holds text"),
        ("a.npy", lambda path: np.save(path, np.ones((3, 2, 2))), "has shape"),
        ("a.npy", lambda path: np.save(path, X[:0]), "is empty"),
        ("a.parquet", lambda path: path.write_text("1,2"), "as Parquet"),
        ("a.parquet", lambda path: FRAME.to_parquet(path), "'kind' holds text"),
        ("a.parquet", lambda path: pd.DataFrame({"a": X[:0, 0]}).to_parquet(path), "is empty"),
    ],
)
def test_fit_rejects_invalid_file(file_name, write_file, pattern, tmp_path):
    write_file(tmp_path / file_name)
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(tmp_path / file_name, 2)


def test_parquet_files_may_differ_in_stored_index(tmp_path):
    frame = pd.DataFrame({"x": [1.0, 2, 4, 8, 16, 32]})
    frame[:3].to_parquet(tmp_path / "a.parquet")
    frame.loc[[5, 3, 4]].to_parquet(tmp_path / "b.parquet")
    assert mixtura.fit(tmp_path, 1).mixture.means.tolist() == [[pytest.approx(10.5)]]


@pytest.mark.parametrize(
    ("file_name", "options", "pattern"),
    [
        ("rows.npz", {}, ".npz files cannot be read"),
        ("*.npy", {}, "rows.npy' as Parquet.*a pattern must hold only Parquet"),
        ("rows.npy", {"columns": [2, 1, 0]}, "only reorders data that has no names"),
    ],
)
def test_fit_rejects_unsupported_path(file_name, options, pattern, tmp_path):
    np.savez(tmp_path / "rows.npz", np.eye(3))
    np.save(tmp_path / "rows.npy", np.eye(3))
    with pytest.raises(ValueError, match=pattern):
        mixtura.fit(tmp_path / file_name, 1, **options)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [("x,y\n1,2\n# recalibrated\n3,5\n", "row 3"), ("Survey\n\nx,y\n1,2\n3,5\n", "'Survey'")],
)
def test_query_warns_of_skipped_lines(text, pattern, tmp_path):
    mixture = mixtura.Mixture([1], [[0, 0]], [[1, 1]], names=["x", "y"])
    path = tmp_path / "rows.csv"
    path.write_text(text)
    with pytest.warns(UserWarning, match=f"Skipped 1 line.*{pattern}") as records:
        actual = mixture.logpdf(path)
    assert [record.filename for record in records] == [__file__]
    assert actual.tolist() == mixture.logpdf([[1, 2], [3, 5]]).tolist()


def test_sentinel_in_parquet_requires_na_or_keep_option(tmp_path):
    frame = FEATURE_FRAME.mask(FLAT_INDICES % 300 == 22)
    path = tmp_path / "rows.parquet"
    frame.fillna(-999).to_parquet(path)
    with pytest.raises(ValueError, match=r"-999 in row 7 of column 'x1'.*File\(na=.*File\(keep="):
        mixtura.fit(path, 2)
    assert_fit_matches(mixtura.File(path, na=[-999]), frame)
    assert_fit_matches(mixtura.File(path, keep=[-999]), frame.fillna(-999))
    assert_fit_matches(path, frame, columns=["x0", "x2"])


def test_query_rejects_short_row_unless_padding_is_enabled(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("x,y\n5,2\n3\n9,1\n4,4\n")
    mixture = mixtura.Mixture([1], means=[[5, 3]], covariances=[[1, 1]])
    with pytest.raises(ValueError, match=r"Row 3.*File\(pad_rows=True\)"):
        mixture.predict(path)
    with pytest.warns(UserWarning, match="Too few fields in 1 row, from row 3"):
        assert len(mixture.predict(mixtura.File(path, pad_rows=True))) == 4
