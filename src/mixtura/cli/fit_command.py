"""`mixtura fit`: read a file, fit or select a model, and write the outputs."""

import json
import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import typer

from mixtura._utils.formatting import format_names
from mixtura._utils.messages import InputError, Message, Option
from mixtura._utils.progress import ProgressBar
from mixtura.cli.arguments import (
    AUTO,
    CommandArguments,
    format_command_line,
    make_file,
    parse_censoring,
    parse_component_counts,
    parse_json_object,
    parse_names,
    parse_transform,
)
from mixtura.cli.error_detection import open_reader_with_errors
from mixtura.cli.messages import describe_columns, format_with_flags, print_messages
from mixtura.cli.output_paths import STANDARD_OUTPUT, check_output_paths, open_output
from mixtura.data.files import collect_sheet_batches
from mixtura.data.labels import UNKNOWN_LABEL, LabelColumn, factorize_labels
from mixtura.data.validation import RawData
from mixtura.distribution.mixture import Mixture
from mixtura.fitting.api import fit
from mixtura.fitting.config import INIT_METHODS
from mixtura.fitting.prior import Prior
from mixtura.fitting.result import Fit
from mixtura.io.columns import ColumnSpec
from mixtura.io.disk import DiskArray
from mixtura.io.reader import TableReader
from mixtura.model.structures import STRUCTURES_BY_NAME
from mixtura.selection.api import select
from mixtura.selection.result import Selection

ComponentCounts = range | int | None

# The attributes of `Fit` that `--json` prints.
JSON_ATTRIBUTES = (
    "k",
    "covariance",
    "n_factors",
    "n_rows",
    "log_likelihood",
    "bic",
    "aic",
    "icl",
    "n_iter",
    "converged",
)
# The flags that are passed to `fit` or `select` without conversion.
FORWARDED_OPTIONS = (
    "method",
    "init",
    "starts",
    "seed",
    "tol",
    "max_iter",
    "accelerate",
    "ridge",
    "shrinkage",
    "n_factors",
    "noise",
    "weight_type",
    "threads",
    "progress",
)


def _parse_fit_options(args: CommandArguments) -> dict[str, Any]:
    """Return the keyword arguments of `fit` or `select` from `args`, without reading any file."""
    options = {name: getattr(args, name) for name in FORWARDED_OPTIONS}
    families = parse_names(args.family) or [args.family]
    options["family"] = families[0] if len(families) == 1 else families
    options["transform"] = parse_transform(args.transform)
    options["censoring"] = parse_censoring(args.censoring)
    prior_values = parse_json_object(args.prior, "--prior")
    if prior_values is not None:
        valid_keys = [field.name for field in fields(Prior)]
        unknown_keys = prior_values.keys() - valid_keys
        if unknown_keys:
            raise ValueError(
                f"--prior has the unknown key {unknown_keys.pop()!r}. "
                f"Use any of {format_names(valid_keys)}."
            )
        options["prior"] = Prior(**prior_values)
    options["fixed"] = parse_json_object(args.fixed, "--fixed")
    return options


def _find_error_conflict(options: dict[str, Any], feature: str) -> str | None:
    """Return the reason why a fit with `options` cannot use the errors of `feature`, or None."""
    if "t" in np.atleast_1d(options["family"]):
        return Message(Option("family", "t"), " does not support measurement errors")
    transform = options["transform"]
    name = transform.get(feature) if isinstance(transform, dict) else transform
    if name not in (None, AUTO):  # An automatic choice leaves a column with errors alone.
        return Message("a column with ", Option("transform"), " cannot have measurement errors")
    return None


def _read_data(reader: TableReader, progress: bool | None) -> RawData:
    with ProgressBar(progress, "Reading", " rows") as progress_bar:
        batches = reader.read_batches()
        return collect_sheet_batches(
            progress_bar.track_items(batches, lambda batch: len(batch.table.values))
        )


def _read_initial_labels(reader: TableReader, args: CommandArguments) -> Any:
    """Return the (n,) values of the column `args.init` in the input of `reader`."""
    column_spec = ColumnSpec(reader.feature_names, None, args.init)
    labels = _read_data(TableReader(reader.raw_table, column_spec), args.progress).labels
    assert labels
    codes = labels.codes.read_array() if isinstance(labels.codes, DiskArray) else labels.codes
    return np.asarray(labels.categories[codes])


def _encode_labels(labels: LabelColumn, k: ComponentCounts) -> tuple[LabelColumn, list[str]]:
    """Map the sorted distinct `labels`, numeric or not, to the cluster indices 0, 1, 2, ...

    Returns:
        The encoded labels, and a list with one diagnostic that states the mapping. The list is
        empty if no row is labeled.

    Raises:
        ValueError: If there are more distinct labels than the largest value of `k`.
    """
    classes, class_indices = factorize_labels(labels.categories, "--labels", UNKNOWN_LABEL)
    max_k = k[-1] if isinstance(k, range) else k
    if max_k and len(classes) > max_k:
        raise ValueError(
            f"--labels has {len(classes)} different labels, but -k is {max_k}. Increase -k."
        )
    assignments = []
    for j, label in enumerate(classes.tolist()):
        label_text = f"{label:.15g}" if isinstance(label, float) else repr(label)
        assignments.append(f"{j} is {label_text}")
    diagnostics = []
    if assignments:
        diagnostics.append(f"By the labels, cluster {', '.join(assignments)}.")
    return labels._replace(categories=class_indices), diagnostics


def _fit_or_select(
    data: RawData, k: ComponentCounts, args: CommandArguments, options: dict[str, Any]
) -> Fit | Selection:
    """Return `fit(data)` if `k`, `args` and `options` specify one model, else `select(data)`."""
    default_covariance = "full" if isinstance(k, int) else "all"
    structures = parse_names(args.covariance) or [default_covariance]
    covariance = structures[0] if len(structures) == 1 else structures
    has_one_family = isinstance(options["family"], str)
    if (
        isinstance(k, int)
        and isinstance(covariance, str)
        and covariance != "all"
        and has_one_family
    ):
        return fit(data, k, covariance=covariance, **options)
    if "prior" in options or not isinstance(options["init"], str):
        raise ValueError(
            "--prior, and --init with a model or a column, require a single model. "
            "Pass one value for -k and at most one for --covariance and --family."
        )
    return select(data, k, covariance=covariance, criterion=args.criterion, **options)


def _get_best_fit(result: Fit | Selection) -> Fit:
    return result if isinstance(result, Fit) else result.best


def _replace_nan(value: Any) -> Any:
    """Return None for NaN, which JSON cannot represent, and any other `value` unchanged."""
    return None if isinstance(value, float) and math.isnan(value) else value


def _describe_observation_model(mixture: Mixture, reader: TableReader) -> dict[str, Any]:
    """Return the JSON fields of the family, transforms and limits of `mixture`, and its errors."""
    names = reader.feature_names
    degrees_of_freedom = mixture.degrees_of_freedom
    transforms = {
        name: transform.to_text()
        for name, transform in zip(names, mixture.transforms or (), strict=False)
        if transform is not None
    }
    limits = {}
    if mixture.censoring is not None:
        for name, pair in zip(names, mixture.censoring.T.tolist(), strict=True):
            if any(map(math.isfinite, pair)):
                limits[name] = [limit if math.isfinite(limit) else None for limit in pair]
    return {
        "family": "gaussian" if degrees_of_freedom is None else "t",
        "degrees_of_freedom": None if degrees_of_freedom is None else degrees_of_freedom.tolist(),
        "transforms": transforms,
        "censoring": limits,
        "error_columns": reader.error_columns,
    }


def _format_json(result: Fit | Selection, reader: TableReader, diagnostics: list[str]) -> str:
    """Return the JSON text of the best fit of `result`, any selection table and `diagnostics`.

    `reader` has the columns that were fitted.
    """
    best_fit = _get_best_fit(result)
    mixture = best_fit.mixture
    output = {name: getattr(best_fit, name) for name in JSON_ATTRIBUTES}
    output["weights"] = mixture.weights.tolist()
    output["means"] = mixture.means.tolist()
    output["variances"] = mixture.variances.tolist()
    if mixture.loadings is not None and mixture.specific_variances is not None:
        output["loadings"] = mixture.loadings.tolist()
        output["specific_variances"] = mixture.specific_variances.tolist()
    elif not STRUCTURES_BY_NAME[best_fit.covariance].is_diagonal:
        output["covariances"] = mixture.covariances.tolist()
    output["columns"] = mixture.names
    output["noise_weight"] = mixture.noise_weight
    output |= _describe_observation_model(mixture, reader)
    if isinstance(result, Selection):
        output["criterion"] = result.criterion
        output["elbow"] = result.elbow
        output["table"] = {
            column: list(map(_replace_nan, values)) for column, values in result.table.items()
        }
    output["notes"] = diagnostics
    return json.dumps(output)


def _write_outputs(
    result: Fit | Selection,
    data: RawData,
    reader: TableReader,
    diagnostics: list[str],
    args: CommandArguments,
) -> None:
    """Write `result` to each of `args.report`, `args.output` and `args.model` that is set.

    No existing file is replaced until all rows of `--output` have been written.
    """
    mixture = _get_best_fit(result).mixture
    with ExitStack() as pending_files:
        if args.report is not None:
            from mixtura.report.page import render_report  # Matplotlib is slow to import.

            file_diagnostics = [
                *map(format_with_flags, reader.layout.notes),
                describe_columns(reader.feature_names),
                *map(format_with_flags, reader.row_notes),
            ]
            command = format_command_line(args)
            page = render_report(result, data, args.file, diagnostics, file_diagnostics, command)
            stream = pending_files.enter_context(open_output(args.report))
            stream.write(page.encode(errors="backslashreplace"))
        if args.output is not None:
            from mixtura.cli.annotation import write_predictions

            write_predictions(reader, mixture, args)
        if args.model is not None:
            mixture.save(args.model)


def run_fit(args: CommandArguments) -> None:
    """Run `mixtura fit` with `args`. Output paths are validated before the input is read."""
    k = parse_component_counts(args.k)
    options = _parse_fit_options(args)
    check_output_paths([args.file], output=args.output, model=args.model, report=args.report)
    has_rows_on_stdout = args.output == STANDARD_OUTPUT
    if args.json and has_rows_on_stdout:
        raise ValueError(
            "--json and --output - both need standard output. Pass a file name to --output."
        )

    columns: Sequence[str] | None = parse_names(args.columns)
    init_columns = []
    if args.init.lower().endswith(".json"):
        # Only `--model` may overwrite the initial model.
        check_output_paths([args.init], output=args.output, report=args.report)
        initial_mixture = Mixture.load(args.init)
        options["init"] = initial_mixture
        columns = columns or initial_mixture.names
        if k is None:
            k = len(initial_mixture.weights)
    elif args.init not in INIT_METHODS:
        init_columns = [args.init]

    column_spec = ColumnSpec(columns, args.weights, args.labels)
    find_conflict = partial(_find_error_conflict, options)
    reader = open_reader_with_errors(
        make_file(args), column_spec, args.measurement_errors, find_conflict, init_columns
    )
    print_messages(*reader.layout.notes, describe_columns(reader.feature_names))
    data = _read_data(reader, args.progress)
    print_messages(*reader.row_notes)
    diagnostics: list[str] = []
    if data.labels:
        labels, diagnostics = _encode_labels(data.labels, k)
        data = data._replace(labels=labels)
    if init_columns:
        options["init"] = _read_initial_labels(reader, args)

    try:
        result = _fit_or_select(data, k, args, options)
    except InputError as error:
        raise ValueError(format_with_flags(error.message, reader.get_file_row_number)) from error
    for diagnostic in _get_best_fit(result).notes:
        diagnostics.append(format_with_flags(diagnostic, reader.get_file_row_number))
    print_messages(*diagnostics)

    _write_outputs(result, data, reader, diagnostics, args)
    if args.json:
        file_diagnostics = map(format_with_flags, [*reader.layout.notes, *reader.row_notes])
        typer.echo(_format_json(result, reader, [*file_diagnostics, *diagnostics]))
    else:
        typer.echo(result.summary(), err=has_rows_on_stdout)
