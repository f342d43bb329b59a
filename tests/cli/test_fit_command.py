"""The flags, printed output and error reporting of `mixtura fit`."""

import inspect
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import typer

import mixtura
from mixtura._utils.messages import DiagnosticKind, FileOption, Message, Option, RowIndex
from mixtura.cli import main
from mixtura.cli.commands import app
from mixtura.cli.messages import format_with_flags
from tests.cli.support import CSV, DATA, get_cli_error, parse_csv, run_cli, run_cli_json
from tests.support import find_note


def write_input(content, encoding="utf-8"):
    """Write `content` to a CSV file, and return its name."""
    Path("input.csv").write_text(content, encoding=encoding)
    return "input.csv"


def test_fit_prints_components_to_stdout_and_notes_to_stderr():
    result = run_cli("fit", "data.csv", "-k", 2)
    assert "0.667" in result.stdout
    assert "Using 2 columns: 'x', 'y'." in result.stderr
    library_notes = mixtura.fit(np.r_[DATA, [[np.nan, np.nan]]], 2).notes
    empty_rows_note = find_note(library_notes, DiagnosticKind.EMPTY_ROWS)
    assert " 1 row " in empty_rows_note
    for note in "'id' (a row index or counter); 'kind' (text)", empty_rows_note:
        assert note in result.stderr
        assert note not in result.stdout


def test_json_contains_fitted_parameters():
    actual = run_cli_json("fit", "data.csv", "-k", 2)
    assert (actual["k"], actual["n_rows"], actual["columns"]) == (2, 60, ["x", "y"])
    np.testing.assert_allclose(actual["weights"], [2 / 3, 1 / 3])
    np.testing.assert_allclose(actual["means"], [DATA[:40].mean(0), DATA[40:].mean(0)])
    assert actual["bic"] == pytest.approx(11 * np.log(60) - 2 * actual["log_likelihood"])


def test_fit_includes_row_with_missing_value():
    result = run_cli("fit", write_input(f"{CSV}61,NA,21.5,bird\n"), "-k", 2, "--json")
    actual = json.loads(result.stdout)
    expected = mixtura.fit(np.r_[DATA, [[np.nan, 21.5]]], 2)
    assert actual["n_rows"] == 61
    assert actual["means"] == expected.mixture.means.tolist()
    assert "missing values in 1 row: 1 in column 'x'" in result.stderr


def test_fit_forwards_covariance_method_seed_and_columns():
    flags = ["--covariance", "diag", "--method", "hard", "--seed", "7", "--columns", "y, x"]
    actual = run_cli_json("fit", "data.csv", "-k", 5, *flags)
    expected = mixtura.fit(DATA[:, ::-1], 5, covariance="diag", method="hard", seed=7)
    assert actual["covariance"] == expected.covariance
    assert actual["columns"] == ["y", "x"]
    np.testing.assert_allclose(actual["means"], expected.mixture.means)


@pytest.mark.parametrize(
    ("flags", "k_values", "structure_count"),
    [
        ([], range(1, 7), 14),
        (["-k", "2:4"], range(2, 5), 14),
        (["-k", "1:3", "--covariance", "diag", "--criterion", "icl"], range(1, 4), 1),
        (["-k", "2", "--covariance", "all"], [2], 14),
        (["-k", "2", "--covariance", "EII, full"], [2], 2),
    ],
)
def test_fit_selects_among_multiple_models(flags, k_values, structure_count):
    actual = run_cli_json("fit", "data.csv", *flags)
    table = actual["table"]
    assert actual["k"] == actual["elbow"] == 2
    assert sorted(set(table["k"])) == list(k_values)
    assert len(set(table["covariance"])) == structure_count
    assert actual["criterion"] == ("icl" if "icl" in flags else "bic")
    assert actual["bic"] in table["bic"]


def test_selection_prints_summary_and_json_without_nan():
    assert "BIC of 84 models" in run_cli("fit", "data.csv").stdout
    output = run_cli("fit", "data.csv", "-k", "19:20", "--covariance", "EII,VVV", "--json").stdout
    assert "NaN" not in output
    assert json.loads(output)["table"]["bic"][2:] == [None, None]


@pytest.mark.parametrize("k", ["two", "3:1", "1:", "1:2:3", "2.5", ""])
def test_invalid_k_shows_valid_syntax(k):
    assert "1:20" in run_cli("fit", "data.csv", "-k", k, exit_code=2).stderr


def test_fit_forwards_reader_flags():
    name = write_input("Title\né, g\n1,250\n2,750\n", encoding="latin-1")
    flags = ["--skip", "1", "--separator", ";", "--decimal", ",", "--encoding", "latin-1"]
    actual = run_cli_json("fit", name, "--columns", '"é, g"', "-k", 1, *flags)
    assert actual["columns"] == ["é, g"]
    assert actual["means"] == [[pytest.approx(2)]]


def test_column_names_cannot_inject_markup_or_terminal_escapes():
    result = run_cli("fit", write_input(CSV.replace("x,y", "[red]x,\x1b]0;y\x07", 1)), "-k", 2)
    assert "[red]x" in result.stdout
    assert "\x1b" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("", ["-k", "2"], "no rows"),
        (CSV.replace("NA", "oops"), ["-k", "2"], "'oops' in row 62"),
        (CSV, ["-k", "2", "--columns", "z"], "no column 'z'"),
        (CSV, ["-k", "2", "--covariance", "round"], "round"),
        (CSV, ["-k", "99"], "99"),
        ("x\n1,5\n2,5\n", ["-k", "1"], "--separator"),
    ],
    ids=["empty", "text", "column", "covariance", "k", "separator"],
)
def test_invalid_input_reports_one_line_error(content, flags, expected):
    assert expected in get_cli_error("fit", write_input(content), *flags)


def test_fit_forwards_remaining_options():
    frame = pd.DataFrame(DATA, columns=["x", "y"])
    frame = frame.assign(w=np.arange(60) % 3, kind=[*[None] * 58, 7, 7], first=np.arange(60) // 40)
    frame.to_csv("data.csv", index=False)
    labels = np.where(frame.kind == 7, 0, -1)
    initial_mixture = mixtura.fit(frame[["y", "x"]], 2).mixture
    initial_mixture.save("start.json")
    for flags, options in [
        (
            "--weights w --labels kind --noise",
            {"weights": frame.w, "labels": labels, "noise": True},
        ),
        ("--init random --starts 2 --ridge 0.5", {"init": "random", "starts": 2, "ridge": 0.5}),
        ("--init start.json --max-iter 0", {"init": initial_mixture, "max_iter": 0}),
        (
            "--init first --tol 0 --max-iter 2 --no-accelerate --threads 1",
            {"init": frame["first"], "tol": 0, "max_iter": 2, "accelerate": False},
        ),
        ('--fixed {"means":[[1,1],null]}', {"fixed": {"means": [[1, 1], None]}}),
        (
            '--method variational --prior {"mean_precision":9}',
            {"method": "variational", "prior": mixtura.Prior(mean_precision=9)},
        ),
    ]:
        result = run_cli("fit", "data.csv", "-k", 2, "--json", "--columns", "x,y", *flags.split())
        expected = mixtura.fit(frame[["x", "y"]], 2, **options).mixture
        np.testing.assert_allclose(json.loads(result.stdout)["means"], expected.means)
        assert ("cluster 0 is 7" in result.stderr) == ("labels" in options)


def test_every_fit_parameter_has_flag():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["fit"].params}
    assert set(inspect.signature(mixtura.fit).parameters) - flags == {"data"}


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        (Option("max_iter"), "--max-iter"),
        (Option("columns", ...), "--columns"),
        (Option("k", 3), "-k 3"),
        (Option("ridge", 0), "--ridge 0"),
        (Option("method", "soft"), "--method soft"),
        (Option("weights", "body mass"), "--weights 'body mass'"),
        (Option("noise", True), "--noise"),
        (Option("accelerate", False), "--no-accelerate"),
        (FileOption("na", "-999"), "--na '-999'"),
        (FileOption("skip", 1), "--skip 1"),
    ],
)
def test_format_with_flags_converts_option(option, expected):
    assert format_with_flags(Message("Pass ", option, ".")) == f"Pass {expected}."


def test_format_with_flags_maps_row_index_and_preserves_text():
    message = Message("Row ", RowIndex(4), " of Row 7, noise=True")
    assert format_with_flags(message, lambda index: index + 2) == "Row 6 of Row 7, noise=True"


def test_notes_name_flags_and_preserve_column_names():
    name = write_input(CSV.replace("x,y", "max_iter,noise=True", 1))
    result = run_cli("fit", name, "-k", 9, "--max-iter", 1, "--init", "random")
    assert " --max-iter" in result.stderr
    assert "'max_iter', 'noise=True'" in result.stderr


def test_missing_file_error_names_path():
    assert "'absent.json': No such file" in get_cli_error("sample", "absent.json")


def test_summary_uses_stderr_if_rows_use_stdout():
    result = run_cli("fit", "-", "-k", 2, "--output", "-", stdin=CSV)
    assert len(parse_csv(result.stdout)) == 62
    assert "BIC" in result.stderr


@pytest.mark.parametrize(
    "args", [["fit"], ["fit", "data.csv", "--nose"], ["fit", "data.csv", "-k", "x"]]
)
def test_usage_error_is_one_line(args, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(args)
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("Error: ")


def test_help_version_and_completion_do_not_import_numpy():
    def run_subprocess(*args, **environment):
        command = [sys.executable, "-X", "importtime", "-m", "mixtura", *args]
        result = subprocess.run(
            command, capture_output=True, text=True, env=os.environ | environment
        )
        assert "numpy" not in result.stderr
        return result.stdout

    help_text = run_subprocess("--help")
    assert "impute" in help_text
    assert "--install-completion" in help_text
    assert run_subprocess("--version") == f"mixtura {version('mixtura')}\n"
    completions = run_subprocess(
        _MIXTURA_COMPLETE="complete_bash", COMP_WORDS="mixtura fit --rep", COMP_CWORD="2"
    )
    assert completions.split() == ["--report"]


@pytest.mark.parametrize("k", ["2", "1:2"])
def test_fit_rejects_more_labels_than_clusters(k):
    name = write_input("x,kind\n1.5,a\n4,b\n2,c\n7,\n")
    error = get_cli_error("fit", name, "--labels", "kind", "-k", k)
    assert "3 different labels, but -k is 2" in error


def test_json_notes_report_skipped_lines_and_columns():
    text = f"Survey\n\n{CSV}Source: the field station,,,\n"
    notes = run_cli_json("fit", "-", "-k", 1, stdin=text)["notes"]
    for expected in "1 line of title", "'kind' (text", "1 line of comment, footer":
        assert sum(expected in note for note in notes) == 1


def test_exclude_is_repeatable():
    result = run_cli("fit", "data.csv", "-k", 1, "--exclude", "x", "--exclude", "id,kind")
    assert "Using 1 column: 'y'" in result.stderr


def test_requested_column_name_keeps_comment_marker():
    name = write_input("# x,y\n5,2\n3,8\n9,1\n4,4\n")
    run_cli("fit", name, "-k", 1, "--columns", "# x", "--model", "model.json")
    assert "Using 1 column: '# x'" in run_cli("predict", "model.json", name).stderr


def test_factor_model_json_has_loadings_instead_of_covariances():
    rows = np.random.default_rng(0).standard_normal((80, 6)).cumsum(1)
    pd.DataFrame(rows, columns=list("abcdef")).to_csv("wide.csv", index=False)
    args = "-k", 2, "--covariance", "factor", "--n-factors", 2, "--shrinkage", 0.5
    actual = run_cli_json("fit", "wide.csv", *args, "--output", "o.parquet")
    expected = mixtura.fit(rows, 2, covariance="factor", n_factors=2, shrinkage=0.5).mixture
    assert actual["n_factors"] == 2
    assert "covariances" not in actual
    np.testing.assert_allclose(actual["loadings"], expected.loadings)
    np.testing.assert_allclose(actual["specific_variances"], expected.specific_variances)
    actual_tails = pd.read_parquet("o.parquet")["tail_probability"]
    np.testing.assert_allclose(actual_tails, expected.tail_probability(rows))
    assert "factor covariance with 2 factors" in run_cli("fit", "wide.csv", *args).stdout
    assert "--covariance factor" in get_cli_error("fit", "wide.csv", "-k", 2, "--n-factors", 2)
