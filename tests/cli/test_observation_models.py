"""`--family`, `--transform`, `--censoring` and `--measurement-errors` agree with the library."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mixtura
from tests.cli.support import get_cli_error, run_cli, run_cli_json
from tests.data.inputs import reduce_size_limits

RNG = np.random.default_rng(0)
ERRORS = RNG.uniform(0.1, 0.6, 200).round(3)
FRAME = pd.DataFrame(RNG.normal(size=(200, 2)) + np.repeat([[6], [12]], 100, 0), columns=["x", "y"])
FRAME = FRAME.round(3)
CENSORED_FRAME = FRAME.assign(x=[f"<{5.5}" if x < 5.5 else str(x) for x in FRAME["x"]])


@pytest.fixture(autouse=True)
def write_inputs(data_directory):
    FRAME.to_csv("plain.csv", index=False)
    FRAME.assign(x_err=ERRORS).to_csv("errors.csv", index=False)
    CENSORED_FRAME.to_csv("censored.csv", index=False)


def read_predictions(*args):
    return pd.read_csv(io.StringIO(run_cli(*args).stdout))


def fit_frame(frame, *args):
    frame.to_csv("frame.csv", index=False)
    return run_cli_json("fit", "frame.csv", "-k", 2, *args)


@pytest.mark.parametrize(
    ("args", "options", "expected_fields"),
    [
        ([], {}, {"family": "gaussian", "degrees_of_freedom": None, "transforms": {}}),
        (["--family", "t"], {"family": "t"}, {"family": "t", "censoring": {}}),
        (["--transform", "log"], {"transform": "log"}, {"transforms": {"x": "log", "y": "log"}}),
        (["--transform", "auto"], {"transform": "auto"}, {}),
        (
            ["--transform", "y=arcsinh:150"],
            {"transform": {"y": "arcsinh:150"}},
            {"transforms": {"y": "arcsinh:150"}},
        ),
        (
            ["--censoring", "x=5.5:, y=-1:12.5"],
            {"censoring": {"x": (5.5, None), "y": (-1, 12.5)}},
            {"censoring": {"x": [5.5, None], "y": [-1, 12.5]}},
        ),
        (["--censoring", ":12.5"], {"censoring": (None, 12.5)}, {"error_columns": {}}),
    ],
)
def test_flag_equals_keyword(args, options, expected_fields):
    result = run_cli_json("fit", "plain.csv", "-k", 2, "--model", "model.json", *args)
    expected = mixtura.fit(FRAME, 2, **options)
    assert result["log_likelihood"] == pytest.approx(expected.log_likelihood)
    assert {name: result[name] for name in expected_fields} == expected_fields
    log_densities = read_predictions("predict", "model.json", "plain.csv")["log_density"]
    np.testing.assert_allclose(log_densities, expected.mixture.logpdf(FRAME), rtol=1e-6)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--censoring", "x=1"),
        ("--censoring", "x=a:b"),
        ("--censoring", "x=0:,x=:9"),
        ("--transform", "x=log,y"),
        ("--measurement-errors", "x_err"),
    ],
)
def test_malformed_flag_is_usage_error(flag, value):
    assert flag in run_cli("fit", "errors.csv", flag, value, exit_code=2).stderr


@pytest.mark.parametrize("name", ["x_err", "X_Error", "X Err", "x.se", "x_se", "e_x"])
@pytest.mark.parametrize("args", [[], ["--columns", "x,y"]])
def test_error_column_is_detected(name, args):
    result = fit_frame(FRAME.assign(**{name: ERRORS}), *args)
    expected = mixtura.fit(FRAME, 2, measurement_errors=np.c_[ERRORS, 0 * ERRORS])
    assert result["columns"] == ["x", "y"]
    assert result["error_columns"] == {"x": name}
    assert result["log_likelihood"] == pytest.approx(expected.log_likelihood)
    assert any("--measurement-errors none" in note for note in result["notes"])


@pytest.mark.parametrize("name", ["input.parquet", "-"])
def test_error_column_is_detected_in_other_inputs(name):
    FRAME.assign(x_err=ERRORS).to_parquet("input.parquet")
    result = run_cli_json("fit", name, "-k", 2, stdin=Path("errors.csv").read_text())
    assert result["error_columns"] == {"x": "x_err"}


def test_letter_case_distinguishes_otherwise_equal_names():
    frame = FRAME.set_axis(["B", "b"], axis=1).assign(e_b=ERRORS)
    assert fit_frame(frame)["error_columns"] == {"b": "e_b"}


@pytest.mark.parametrize(
    ("errors", "args", "expected_columns"),
    [
        (ERRORS, ["--measurement-errors", "none"], ["x", "y", "x_err"]),
        (ERRORS, ["--columns", "x,x_err"], ["x", "x_err"]),
        (ERRORS, ["--columns", "y"], ["y"]),
        (ERRORS, ["--exclude", "x_err"], ["x", "y"]),
        (ERRORS, ["--weights", "x_err"], ["x", "y"]),
        (ERRORS - 0.2, [], ["x", "y", "x_err"]),
    ],
)
def test_column_with_another_role_is_not_an_error_column(errors, args, expected_columns):
    result = fit_frame(FRAME.assign(x_err=errors), *args)
    assert result["columns"] == expected_columns
    assert result["error_columns"] == {}


@pytest.mark.parametrize(
    ("errors", "args", "reason"),
    [
        (ERRORS, ["--family", "t"], "--family t"),
        (ERRORS, ["--transform", "x=log"], "--transform"),
        (np.r_[ERRORS[:-1], np.nan], [], "row 201"),
        ("high", ["--columns", "x,y"], "'high' in row 2"),
    ],
)
def test_unusable_error_column_is_ignored_with_note(errors, args, reason):
    result = fit_frame(FRAME.assign(x_err=errors), *args)
    assert result["columns"] == ["x", "y"]
    assert result["error_columns"] == {}
    (note,) = (note for note in result["notes"] if note.startswith("Ignored 'x_err'"))
    assert reason in note


def test_family_list_selects_a_family():
    result = run_cli_json("fit", "plain.csv", "-k", 2, "--family", "gaussian,t")
    assert set(result["table"]["family"]) == {"gaussian", "t"}


@pytest.mark.parametrize("method", ["hard", "sgd", "variational"])
def test_detected_errors_combine_with_every_method(method):
    result = run_cli_json("fit", "errors.csv", "-k", 2, "--method", method)
    assert result["error_columns"] == {"x": "x_err"}


@pytest.mark.parametrize(
    "args", [["--family", "t"], ["--transform", "x=log"], ["--exclude", "x_err"]]
)
def test_predict_ignores_errors_that_the_model_cannot_use(args):
    run_cli("fit", "errors.csv", "-k", 2, "--model", "model.json", *args)
    assert "Ignored 'x_err'" in run_cli("predict", "model.json", "errors.csv").stderr


@pytest.mark.parametrize("transform", ["y=log", "auto"])
def test_errors_combine_with_transform_of_another_column(transform):
    result = run_cli_json("fit", "errors.csv", "-k", 2, "--transform", transform)
    assert result["error_columns"] == {"x": "x_err"}


def test_explicit_error_column_is_never_ignored():
    args = "--measurement-errors", "x=sigma"
    FRAME.assign(sigma=ERRORS).to_csv("sigma.csv", index=False)
    run_cli("fit", "sigma.csv", "-k", 2, "--model", "model.json", *args)
    assert "--family" in get_cli_error("fit", "sigma.csv", "-k", 2, "--family", "t", *args)
    FRAME.assign(sigma=np.r_[ERRORS[:-1], np.nan]).to_csv("sigma.csv", index=False)
    for command in ["fit"], ["predict", "model.json"]:
        assert "column 'x' is missing in row 201" in get_cli_error(*command, "sigma.csv", *args)


@pytest.mark.parametrize("name", ["errors.csv", "censored.csv"])
def test_predictions_use_errors_and_censoring(name):
    args = "--model", "model.json", "--output", "output.csv", "--report", "report.html"
    result = run_cli_json("fit", name, "-k", 2, *args)
    output = pd.read_csv("output.csv")
    assert output["log_density"].sum() == pytest.approx(result["log_likelihood"])
    pd.testing.assert_frame_equal(read_predictions("predict", "model.json", name), output)
    pd.testing.assert_frame_equal(output.iloc[:, :-4], pd.read_csv(name))


@pytest.mark.parametrize("command", ["predict", "impute"])
def test_parquet_output_keeps_censored_text_after_first_batch(command, monkeypatch):
    reduce_size_limits(monkeypatch)
    run_cli("fit", "plain.csv", "-k", 2, "--model", "model.json")
    frame = pd.concat([FRAME.astype({"x": str})] * 20 + [CENSORED_FRAME], ignore_index=True)
    frame["y"] += np.random.default_rng(1).uniform(size=len(frame))
    frame.to_csv("late.csv", index=False)
    run_cli(command, "model.json", "late.csv", "--output", "output.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("output.parquet")[["x", "y"]], frame)
