"""The types and help texts of the CLI parameters. This module must be fast to import."""

from typing import Annotated, Any, Literal

from typer import Argument, Option

from mixtura._utils.methods import METHODS


def _make_option(help_text: str, metavar: str | None = None, *names: str, **settings: Any) -> Any:
    return Option(*names, help=help_text, metavar=metavar, **settings)


def _make_switch(help_text: str, name: str) -> Any:
    """Return a boolean option called `name`, without a `--no-` form."""
    return Option(name, help=help_text)


# Positional arguments
InputFile = Annotated[
    str,
    Argument(
        metavar="FILE",
        help="A CSV, TSV, xlsx, Parquet or .npy file; - reads CSV from standard input.",
    ),
]
ModelFile = Annotated[str, Argument(metavar="MODEL.json", help="A model saved by fit --model.")]

# The outputs of `fit`
FitOutput = Annotated[
    str | None,
    _make_option("Write the rows with their clusters; - is standard output.", "OUT.csv|.parquet"),
]
ModelOutput = Annotated[
    str | None, _make_option("Save the model for the other commands.", "OUT.json")
]
ReportOutput = Annotated[
    str | None, _make_option("Write an HTML report with a summary and plots.", "OUT.html")
]
Json = Annotated[bool, _make_switch("Print the result as one JSON object.", "--json")]

# The model and the algorithm
ComponentCount = Annotated[
    str | None,
    _make_option(
        "The number of clusters, or a range to select from. Default: automatic.", "3|1:20", "-k"
    ),
]
FitColumns = Annotated[
    str | None, _make_option("The columns to fit. Default: the numeric measurements.", "A,B")
]
Covariance = Annotated[
    str | None,
    _make_option(
        "The covariance structure: full, tied, diag, spherical, factor (for many columns) or a "
        "name such as VVE; or a list, or all, to select from. Default: full for a single k, "
        "otherwise all.",
        "NAME",
    ),
]
FactorCount = Annotated[
    int | None,
    _make_option("The number of factors, for --covariance factor. Default: automatic.", "Q", min=1),
]
Family = Annotated[
    str,
    _make_option(
        "The distribution of a cluster: gaussian, or t for heavy tails; or both, to select from.",
        "NAME",
    ),
]
Transform = Annotated[
    str | None,
    _make_option(
        "Fit skewed columns on another scale: auto; log, arcsinh, logit or power for all columns; "
        "or pairs such as mass=log,cd4=arcsinh:150.",
        "NAME|COLUMN=NAME",
    ),
]
Censoring = Annotated[
    str | None,
    _make_option(
        "Treat values at a detector's limit as censored: auto, or pairs such as "
        "lead=0.5:,cd4=0:1023. An empty side has no limit.",
        "COLUMN=LOWER:UPPER",
    ),
]
MeasurementErrors = Annotated[
    str,
    _make_option(
        "The columns of standard deviations, as in mass=sigma,age=age_sd; none; or auto, which "
        "detects x_err, x_error, x_se and e_x beside a column x.",
        "COLUMN=ERRORS",
    ),
]
Criterion = Annotated[
    Literal["bic", "aic", "icl", "cv"], _make_option("The model selection criterion.")
]
Method = Annotated[
    Literal[*METHODS],  # type: ignore[valid-type]
    _make_option("The variant of EM. For variational, -k is an upper limit."),
]
Weights = Annotated[
    str | None, _make_option("The column of frequency or sampling weights.", "COLUMN")
]
WeightType = Annotated[
    Literal["frequency", "sampling"] | None,
    _make_option("How to interpret --weights. Default: inferred from the weights and the rows."),
]
Labels = Annotated[
    str | None, _make_option("The column of known clusters, empty where unknown.", "COLUMN")
]
Noise = Annotated[
    bool, _make_switch("Add a uniform noise component for outliers, as cluster -1.", "--noise")
]
Init = Annotated[
    str,
    _make_option(
        "The initialization: search, kmeans, random, a MODEL.json, or a column of labels.", "START"
    ),
]
Starts = Annotated[int | None, _make_option("The number of initializations.", "N", min=1)]
Tolerance = Annotated[
    float | None,
    _make_option(
        "Stop when an iteration changes the objective per row by less than X.", "X", min=0
    ),
]
MaxIter = Annotated[
    int | None, _make_option("The maximum iterations per run. Default: 1000.", "N", min=0)
]
Accelerate = Annotated[bool, _make_option("Use quasi-Newton acceleration, or only plain EM.")]
Ridge = Annotated[
    float | None,
    _make_option("Add X to every variance. Default: automatic regularization.", "X", min=0),
]
Shrinkage = Annotated[
    float | None,
    _make_option(
        "The weight of the pooled variances in each covariance. Default: estimated.",
        "S",
        min=0,
        max=1,
    ),
]
Fixed = Annotated[
    str | None, _make_option('Fixed parameters, such as {"means": [[0, 0], null]}.', "JSON")
]
Prior = Annotated[
    str | None, _make_option('The variational prior, such as {"concentration": 0.1}.', "JSON")
]

# Execution
Seed = Annotated[
    int | None, _make_option("The random seed. The same seed gives the same result.", "N", min=0)
]
Threads = Annotated[
    int | None, _make_option("The number of threads. Default: all cores.", "N", min=1)
]
Progress = Annotated[
    bool | None, _make_option("Show a progress bar. Default: on a terminal, after one second.")
]

# Reading the input file
Separator = Annotated[
    str | None, _make_option("The field separator. Default: detected among , ; | and tab.", "CHAR")
]
Quote = Annotated[
    str | None,
    _make_option("The quote character, or none for no quoting. Default: detected.", "CHAR|none"),
]
PadRows = Annotated[
    bool, _make_switch("Pad rows that have too few fields with missing values.", "--pad-rows")
]
Decimal = Annotated[
    Literal[".", ","] | None, _make_option("The decimal separator. Default: detected.")
]
Encoding = Annotated[str, _make_option("The text encoding, such as cp1252 or utf-16.", "NAME")]
Skip = Annotated[
    int | None, _make_option("The number of lines above the header. Default: detected.", "N", min=0)
]
Sheet = Annotated[str | None, _make_option("The worksheet, by name or number.", "NAME")]
MissingMarkers = Annotated[
    list[str] | None,
    _make_option("An additional missing-value marker, such as -999. Repeatable.", "TEXT"),
]
Keep = Annotated[
    list[str] | None,
    _make_option("A number, such as -999, that does not mark missing data. Repeatable.", "NUMBER"),
]
Exclude = Annotated[
    list[str] | None, _make_option("Columns to exclude from the fit. Repeatable.", "A,B")
]

# `predict`, `impute` and `sample`
Output = Annotated[
    str, _make_option("The output file. Default: CSV on standard output.", "OUT.csv|.parquet")
]
ModelColumns = Annotated[
    str | None,
    _make_option("The file's columns, in the model's order. Default: matched by name.", "A,B"),
]
SampleCount = Annotated[int, _make_option("The number of rows to sample.", "N", "-n", min=0)]
WithClusters = Annotated[bool, _make_switch("Add the cluster of each row.", "--clusters")]
Draw = Annotated[bool, _make_switch("Impute random draws, not conditional means.", "--draw")]
