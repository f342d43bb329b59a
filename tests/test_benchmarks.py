"""The benchmarks run, and report a ratio only for equal work. No test depends on a duration."""

import os
import re
import time
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.__main__ import has_errors, main
from benchmarks.adapters import ModelGrid
from benchmarks.isolation import Worker, WorkerError, WorkerTimeoutError, call_isolated
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN
from benchmarks.likelihood import compute_mean_log_likelihood
from benchmarks.problems import COMMON_STRUCTURES, Case, Shape
from benchmarks.rendering import format_table
from benchmarks.results import Report, Result, Status, SuiteResults, load_report
from benchmarks.runner import Options, Runner
from benchmarks.suites import GROUPS, SUITES, em, fitting, select_suites, selection
from mixtura import Mixture

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.skipif(os.name != "posix", reason="The workers need process groups."),
]

OPTIONS = Options(threads=1, quick=True, budget_seconds=0.05)


@pytest.fixture
def in_process_workers(monkeypatch):
    monkeypatch.setattr(Worker, "call_function", lambda self, function, timeout: function())


@pytest.fixture
def run_suite(in_process_workers, tmp_path):
    """Return a function that runs a quick suite in this process, and loads its saved results."""

    def run_command(name, *arguments):
        output_path = tmp_path / "results.json"
        options = ["--quick", "--threads", "1", "--peers", "scikit-learn,scipy"]
        assert main([name, *options, "--output", str(output_path), *arguments]) == 0
        [suite] = load_report(output_path).suites
        return suite

    return run_command


def list_ratios(suite):
    """Return the ratio of each result to its baseline, which is None if either is invalid."""
    return [
        result.compute_ratio(baseline)
        for baseline, *others in suite.group_by_case()
        for result in others
    ]


def list_metric(suite, name, labels=None):
    """Return the metric `name` of each result that has it and whose labels include `labels`."""
    return [
        result.metrics[name]
        for result in suite.results
        if name in result.metrics and (labels or {}).items() <= result.labels.items()
    ]


def write_clusters(path):
    """Write three clusters of 40 rows to `path`, with labels and one incomplete row."""
    X = np.random.default_rng(0).normal(size=(120, 2)) + 20 * (np.arange(120) % 3)[:, None]
    path.write_text("x,y,label\n1,,a\n" + "".join(f"{x},{y},a\n" for x, y in X))


# The harness


def test_main_prints_ratio_skips_missing_peer_and_renders_saved_results(
    capsys, monkeypatch, tmp_path
):
    libraries = (MIXTURA, SCIKIT_LEARN, replace(SCIKIT_LEARN, name="absent"))
    monkeypatch.setitem(SUITES, "step", replace(SUITES["step"], libraries=libraries))
    output_path = tmp_path / "results.json"
    chart_path = tmp_path / "chart.svg"
    arguments = ["step", "--quick", "--shape", "500,2,3", "--threads", "1"]
    assert main([*arguments, "--output", str(output_path)]) == 0
    stdout = capsys.readouterr().out
    assert "absent skipped" in stdout
    assert "| n, d, k | Data | mixtura | scikit-learn |" in stdout
    assert re.search(r"\| 500, 2, 3 \| .* ms \| \S+ ms \(\S+×\S*\) \|", stdout)

    report = load_report(output_path)
    assert report.versions["absent"] is None
    assert report.versions["numpy"] == np.__version__
    assert "cores" in report.machine["Hardware"]
    assert main(["--render", str(output_path), "--chart", str(chart_path)]) == 0
    assert capsys.readouterr().out == stdout
    assert "fastest peer" in chart_path.read_text("utf-8")


def test_main_lists_every_group_and_suite(capsys):
    assert main(["--list"]) == 0
    actual = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert sorted(actual) == sorted({*GROUPS, *SUITES})


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["unknown"],
        ["step", "--peers", "unknown"],
        ["step", "--shape", "10,0,2"],
        ["step", "--threads", "0"],
        ["public-data", "--data", __file__],
        ["--render", __file__],
    ],
)
def test_main_rejects_invalid_arguments(arguments):
    with pytest.raises(SystemExit) as raised:
        main(arguments)
    assert raised.value.code == 2


@pytest.mark.usefixtures("in_process_workers")
def test_main_skips_suite_without_data_directory(capsys, tmp_path):
    assert main(["public-data", "--output", str(tmp_path / "results.json")]) == 0
    assert "--data" in capsys.readouterr().err
    assert load_report(tmp_path / "results.json").suites == []


def test_select_suites_includes_gpu_only_by_name():
    assert SUITES["gpu"] not in select_suites(["all", "em"])
    assert len(select_suites(["all", "em", "gpu"])) == len(SUITES)


@pytest.mark.parametrize(
    ("function", "timeout", "expected"),
    [(partial(int, "x"), 60, WorkerError), (partial(time.sleep, 60), 0.1, WorkerTimeoutError)],
)
def test_call_isolated_distinguishes_failure_from_timeout(function, timeout, expected):
    with pytest.raises(WorkerError) as raised:
        call_isolated(function, threads=1, timeout=timeout)
    assert raised.type is expected


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize("failing_library", [MIXTURA, SCIKIT_LEARN], ids=lambda item: item.name)
def test_runner_reports_timeout_for_each_operation(failing_library):
    def measure_operations(library, options):
        if library == failing_library:
            raise WorkerTimeoutError("No result.")
        return [Result(1.0, labels={"Operation": name}) for name in ("first", "second")]

    runner = Runner("test", [MIXTURA, SCIKIT_LEARN], OPTIONS)
    results = runner.compare_interleaved(Case(Shape(10, 1, 1)), measure_operations)
    suite = SuiteResults("test", "", "", results)
    assert list_ratios(suite) == [None, None]
    assert format_table(suite).count("| timeout |") == 2
    assert has_errors(Report({}, {}, {}, [suite])) == (failing_library == MIXTURA)


@pytest.mark.usefixtures("in_process_workers")
def test_runner_tunes_thread_count_only_for_peers():
    def measure_threads(library, options):
        return [Result(options.threads)]

    runner = Runner("test", [MIXTURA, SCIKIT_LEARN], replace(OPTIONS, threads=4))
    results = runner.compare_isolated({}, measure_threads, tune_peer_threads=True)
    assert [result.value for result in results] == [4, 1]


def test_format_table_reports_speedup_over_fastest_valid_peer():
    labels = {"Case": "x"}
    results = [
        Result(0.002, metrics={"Score": -1.5}, labels=labels, library="mixtura"),
        Result(2.0, labels=labels, library="slow"),
        Result(0.003, labels=labels, library="fast"),
        Result(0.001, labels=labels, library="wrong", status=Status.MISMATCH),
    ]
    actual = format_table(SuiteResults("test", "", "", results)).splitlines()[-1]
    expected = "| x | 2 ms | **1.5×** | 2 s (1000×) | 3 ms (**1.5×**) | mismatch | -1.5000 |"
    assert actual == expected


# Data and the reference likelihood


def test_case_space_is_seeded_and_reaches_every_bound():
    cases, same_seed_cases, other_seed_cases = (
        list(em.GENERAL_SPACE.draw_cases(np.random.default_rng(seed))) for seed in (0, 0, 1)
    )
    assert cases == same_seed_cases != other_seed_cases
    sizes = np.array([case.shape[:3] for case in cases])
    assert sizes.min(axis=0).tolist() == [50, 1, 1]
    assert sizes.max(axis=0).tolist() == [10**7, 512, 1024]


@pytest.mark.parametrize("name", fitting.FAMILIES)
def test_mixture_family_rows_have_moments_of_parameters(name):
    family = fitting.FAMILIES[name]
    rng = np.random.default_rng(0)
    _, d, k = family.draw_sizes(rng)
    X, parameters = family.draw_dataset(20_000, d, k, rng)
    weights = parameters.weights
    mean = weights @ parameters.means
    deltas = parameters.means - mean
    covariance = np.tensordot(weights, parameters.covariances, 1) + (weights * deltas.T) @ deltas
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (X - mean).T)
    assert whitened @ whitened.T / len(X) == pytest.approx(np.eye(d), abs=0.1)


@pytest.mark.parametrize("covariance", COMMON_STRUCTURES)
def test_reference_likelihood_equals_mean_logpdf(covariance):
    problem = Case(Shape(500, 3, 2, covariance)).build_problem(threads=1)
    fitted = SCIKIT_LEARN.load_adapter().run_em(problem, 2).output
    expected = Mixture(*fitted).logpdf(problem.X).mean()
    assert compute_mean_log_likelihood(problem.X, fitted) == pytest.approx(expected, abs=1e-10)


def test_nondegenerate_likelihood_rejects_spurious_component():
    problem = Case(Shape(100, 2, 2)).build_problem(threads=1)
    valid = problem.initial._replace(weights=np.array([0.05, 0.95]))
    spurious = problem.initial._replace(weights=np.array([0.03, 0.97]))
    assert np.isfinite(fitting.compute_nondegenerate_log_likelihood(problem.X, valid))
    assert fitting.compute_nondegenerate_log_likelihood(problem.X, spurious) == -np.inf


def test_matched_fraction_excludes_lower_and_skipped_models():
    actual_grid, expected_grid = (
        ModelGrid(("EII", 1), 0, {("EII", k): value for k, value in enumerate(log_likelihoods)})
        for log_likelihoods in ([-5, -5.05, -5.2, np.nan], [-6, -5, -5, -5])
    )
    assert selection.compute_matched_fraction(actual_grid, expected_grid) == 0.5


# Suites


def run_case(suite_name, case, monkeypatch):
    """Return the results of the suite `suite_name` on `case`, with scikit-learn as its peer."""
    monkeypatch.setattr(Runner, "list_cases", lambda self, spaces, fixed: [case])
    suite = SUITES[suite_name]
    names = (MIXTURA.name, SCIKIT_LEARN.name)
    libraries = [library for library in suite.libraries if library.name in names]
    with closing(Runner(suite_name, libraries, OPTIONS)) as runner:
        return SuiteResults(suite_name, suite.title, "", list(suite.run(runner)))


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_step_suite_detects_extra_iteration(dtype, monkeypatch):
    adapter = SCIKIT_LEARN.load_adapter()
    run_em = adapter.run_em
    monkeypatch.setattr(adapter, "run_em", lambda problem, count: run_em(problem, count + 1))
    suite = run_case("step", Case(Shape(500, 2, 3), dtype=dtype), monkeypatch)
    assert [result.status for result in suite.results] == [Status.OK, Status.MISMATCH]
    assert has_errors(Report({}, {}, {}, [suite]))
    assert "| mismatch |" in format_table(suite)
    assert "×" not in format_table(suite)


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize(
    ("name", "operation_count"),
    [("score", 2), ("sample", 1), ("impute", 1), ("fit", 2), ("estimators", 4), ("options", 1)],
)
def test_suite_reports_ratio_for_every_operation(name, operation_count, monkeypatch):
    option = "missing" if name == "options" else ""
    case = Case(Shape(500, 3, 3), "pixels", layout="frame", option=option)
    ratios = list_ratios(run_case(name, case, monkeypatch))
    assert len(ratios) == operation_count
    assert all(ratios)


@pytest.mark.parametrize(
    ("name", "ratio_count"),
    [("classifier", 4), ("estimator-large", 3), ("estimator-small", 7), ("tails", 1)],
)
def test_quick_suite_reports_every_ratio(name, ratio_count, run_suite):
    ratios = list_ratios(run_suite(name))
    assert len(ratios) == ratio_count
    assert all(ratios)


def test_threads_suite_reports_fraction_of_peak(run_suite):
    [fraction] = list_metric(run_suite("threads", "--seconds", "0.02"), "Fraction of peak")
    assert fraction > 0


def test_cdf_suite_reports_ratio_only_for_equal_output(run_suite, monkeypatch):
    monkeypatch.setattr(Mixture, "quantile", lambda self, p: p)
    results = run_suite("cdf").results
    actual = {r.labels["Operation"]: r.status for r in results if r.library == "scipy"}
    assert actual == {"cdf": Status.OK, "quantile": Status.MISMATCH}


def test_imputation_suite_gives_column_means_unit_error(run_suite):
    results = run_suite("imputation-error").results
    errors = {result.variant: result.metrics["RMSE"] for result in results}
    assert errors["SimpleImputer"] == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("ignore:.*converge")
def test_public_data_suite_distinguishes_success_from_failure(run_suite, tmp_path):
    for name in ("penguins", "iris"):  # The optimum, near -460, is between their targets.
        write_clusters(tmp_path / f"{name}.csv")
    suite = run_suite("public-data", "--data", str(tmp_path), "--seeds", "1")
    assert {result.labels["n, d, k"] for result in suite.results} == {"120, 2, 3"}
    assert list_metric(suite, "Successes", {"Data": "penguins"}) == ["1/1"] * 3
    assert list_metric(suite, "Successes", {"Data": "iris"}) == ["0/1"] * 3


@pytest.mark.filterwarnings("ignore:.*converge")
def test_synthetic_data_suite_counts_successes_of_every_family(run_suite):
    suite = run_suite("synthetic-data", "--seeds", "1")
    assert list_metric(suite, "Successes", {"Family": "distinct"}) == ["1/1"] * 4
    totals = list_metric(suite, "Successes", {"Family": "total"})
    assert [total.partition("/")[2] for total in totals] == [str(len(fitting.FAMILIES))] * 4


@pytest.mark.filterwarnings("ignore::mixtura.ConvergenceWarning")
def test_large_data_suite_reaches_optimum(run_suite):
    suite = run_suite("large-data")
    actual, expected = list_metric(suite, "Log-likelihood", {"Data": "distinct, float64"})
    assert actual == pytest.approx(expected, abs=1)
    [remaining_gain] = list_metric(suite, "Remaining gain")
    assert -0.005 < remaining_gain < 10


def test_select_components_suite_counts_only_true_k(run_suite, tmp_path):
    write_clusters(tmp_path / "r15.csv")
    [result] = run_suite("select-components", "--data", str(tmp_path), "--seeds", "1").results
    assert result.labels == {"Data": "r15", "n, d, k": "120, 2, 15"}
    assert result.metrics == {"Best k": "0/1", "Elbow": "0/1"}


def test_select_large_suite_finds_distinct_clusters(run_suite):
    labels = {"n, d, k": "2k, 2, 3", "Data": "distinct, float64"}
    assert list_metric(run_suite("select-large"), "Best k", labels) == [3]


def test_select_non_gaussian_suite_reports_bic_of_each_library(run_suite):
    results = run_suite("select-non-gaussian").results
    mixtura_bic, scikit_learn_bic = (result.metrics["BIC"] for result in results)
    assert mixtura_bic < scikit_learn_bic


def test_coverage_suite_reports_high_coverage_of_means(run_suite):
    [coverage] = list_metric(run_suite("coverage"), "Means")
    assert coverage > 0.75


def test_variational_suite_finds_three_modes(run_suite):
    suite = run_suite("variational")
    mixtura_result, sklearn_result = suite.results
    assert all(list_ratios(suite))
    assert mixtura_result.metrics["Components"] == 3
    assert mixtura_result.metrics["Score"] >= sklearn_result.metrics["Score"]


@pytest.mark.parametrize(("name", "metric"), [("files", "Score"), ("sgd", "Deficit")])
def test_scale_suite_reaches_optimum(name, metric, run_suite):
    assert list_metric(run_suite(name), metric) == pytest.approx([0, 0, 0], abs=0.02)


@pytest.mark.parametrize(
    ("name", "case_count", "tolerance"), [("many", 4, 1), ("command-large", 1, 0.02)]
)
def test_suite_score_is_close_to_scikit_learn(name, case_count, tolerance, run_suite):
    suite = run_suite(name)
    assert all(list_ratios(suite))
    differences = [
        mixtura_result.metrics["Score"] - sklearn_result.metrics["Score"]
        for mixtura_result, sklearn_result in suite.group_by_case()
    ]
    assert differences == pytest.approx([0] * case_count, abs=tolerance)
