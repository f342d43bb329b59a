"""The four commands. Each imports its implementation lazily, so that `--help` is fast."""

from types import SimpleNamespace
from typing import Annotated

import typer

import mixtura
from mixtura.cli import flags
from mixtura.cli.messages import handle_errors

app = typer.Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"mixtura {mixtura.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    """Find clusters in a table with a Gaussian mixture, and use the model on new rows.

    \b
    mixtura fit penguins.csv --report penguins.html --output clustered.csv --model penguins.json
    mixtura predict penguins.json new.csv
    """


@app.command()
def fit(
    context: typer.Context,
    file: flags.InputFile,
    k: flags.ComponentCount = None,
    columns: flags.FitColumns = None,
    output: flags.FitOutput = None,
    report: flags.ReportOutput = None,
    model: flags.ModelOutput = None,
    json: flags.Json = False,
    covariance: flags.Covariance = None,
    n_factors: flags.FactorCount = None,
    family: flags.Family = "gaussian",
    transform: flags.Transform = None,
    censoring: flags.Censoring = None,
    measurement_errors: flags.MeasurementErrors = "auto",
    criterion: flags.Criterion = "bic",
    method: flags.Method = "soft",
    weights: flags.Weights = None,
    weight_type: flags.WeightType = None,
    labels: flags.Labels = None,
    noise: flags.Noise = False,
    separator: flags.Separator = None,
    quote: flags.Quote = None,
    pad_rows: flags.PadRows = False,
    decimal: flags.Decimal = None,
    encoding: flags.Encoding = "utf-8",
    skip: flags.Skip = None,
    sheet: flags.Sheet = None,
    na: flags.MissingMarkers = None,
    keep: flags.Keep = None,
    exclude: flags.Exclude = None,
    init: flags.Init = "search",
    starts: flags.Starts = None,
    tol: flags.Tolerance = None,
    max_iter: flags.MaxIter = None,
    accelerate: flags.Accelerate = True,
    ridge: flags.Ridge = None,
    shrinkage: flags.Shrinkage = None,
    fixed: flags.Fixed = None,
    prior: flags.Prior = None,
    seed: flags.Seed = 0,
    threads: flags.Threads = None,
    progress: flags.Progress = None,
) -> None:
    """Find the clusters in a file.

    Without -k, the number of clusters and the covariance structure are selected from the data. The
    result is printed to standard output, and diagnostics to standard error.
    """
    args = SimpleNamespace(**locals())
    with handle_errors():
        from mixtura.cli.fit_command import run_fit

        run_fit(args)


@app.command()
def predict(
    model: flags.ModelFile,
    file: flags.InputFile,
    output: flags.Output = "-",
    columns: flags.ModelColumns = None,
    measurement_errors: flags.MeasurementErrors = "auto",
    separator: flags.Separator = None,
    quote: flags.Quote = None,
    pad_rows: flags.PadRows = False,
    decimal: flags.Decimal = None,
    encoding: flags.Encoding = "utf-8",
    skip: flags.Skip = None,
    sheet: flags.Sheet = None,
    na: flags.MissingMarkers = None,
    keep: flags.Keep = None,
    exclude: flags.Exclude = None,
    threads: flags.Threads = None,
    progress: flags.Progress = None,
) -> None:
    """Add each row's cluster and its tail probability, an anomaly score, to a file."""
    args = SimpleNamespace(**locals())
    with handle_errors():
        from mixtura.cli.model_commands import run_predict

        run_predict(args)


@app.command()
def impute(
    model: flags.ModelFile,
    file: flags.InputFile,
    output: flags.Output = "-",
    draw: flags.Draw = False,
    columns: flags.ModelColumns = None,
    separator: flags.Separator = None,
    quote: flags.Quote = None,
    pad_rows: flags.PadRows = False,
    decimal: flags.Decimal = None,
    encoding: flags.Encoding = "utf-8",
    skip: flags.Skip = None,
    sheet: flags.Sheet = None,
    na: flags.MissingMarkers = None,
    keep: flags.Keep = None,
    exclude: flags.Exclude = None,
    seed: flags.Seed = None,
    threads: flags.Threads = None,
    progress: flags.Progress = None,
) -> None:
    """Impute a file's missing values from the observed values of each row."""
    args = SimpleNamespace(**locals())
    with handle_errors():
        from mixtura.cli.model_commands import run_impute

        run_impute(args)


@app.command()
def sample(
    model: flags.ModelFile,
    n: flags.SampleCount = 1000,
    output: flags.Output = "-",
    clusters: flags.WithClusters = False,
    seed: flags.Seed = None,
    threads: flags.Threads = None,
    progress: flags.Progress = None,
) -> None:
    """Sample new rows from a model."""
    args = SimpleNamespace(**locals())
    with handle_errors():
        from mixtura.cli.model_commands import run_sample

        run_sample(args)
