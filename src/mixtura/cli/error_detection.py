"""Detection of the error column beside a measurement, such as `x_err` beside `x`."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mixtura._utils.messages import Diagnostic, DiagnosticKind, Message, Option
from mixtura.cli.arguments import AUTO, NONE, parse_error_columns
from mixtura.data.files import create_reader, open_reader
from mixtura.io.columns import ColumnSpec
from mixtura.io.error_columns import detect_error_columns
from mixtura.io.file import File
from mixtura.io.reader import TableReader

# Returns the reason why the model cannot use the errors of a feature, or None if it can.
ConflictFinder = Callable[[str], str | None]


class _Candidate(NamedTuple):
    feature: str
    error_column: str


def _scan_candidates(
    reader: TableReader, candidates: list[_Candidate]
) -> dict[_Candidate, str | None]:
    """Return the `candidates` without negative values, each with any reason why it is unusable.

    The entire input of `reader` is read, so the result does not depend on the order of its rows.
    """
    names = list(dict.fromkeys(name for candidate in candidates for name in candidate))
    scanner = create_reader(reader.raw_table, ColumnSpec(names))
    reasons: dict[_Candidate, str | None] = dict.fromkeys(candidates)
    row_offset = 0
    for batch in scanner.read_batches():
        table = batch.table
        for candidate in list(reasons):
            feature_index, error_index = map(names.index, candidate)
            errors = table.values[:, error_index]
            is_unknown = np.isnan(errors) & ~np.isnan(table.values[:, feature_index])
            if table.censoring is not None:
                is_unknown |= table.censoring[:, error_index] != 0
            if (errors < 0).any():
                del reasons[candidate]
            elif is_unknown.any() and reasons[candidate] is None:
                row_number = scanner.get_file_row_number(row_offset + int(is_unknown.argmax()))
                reasons[candidate] = f"it has no exact number beside the value in row {row_number}"
        row_offset += len(table.values)
    return reasons


def _describe_unused_column(candidate: _Candidate, reason: str) -> Diagnostic:
    return Diagnostic(
        DiagnosticKind.ERROR_COLUMNS,
        f"Ignored {candidate.error_column!r}, which appears to hold the errors of "
        f"{candidate.feature!r}, because ",
        reason,
        ".",
    )


def _describe_used_columns(error_columns: dict[str, str]) -> Diagnostic:
    pairs = ", ".join(f"{name!r} for {feature!r}" for feature, name in error_columns.items())
    return Diagnostic(
        DiagnosticKind.ERROR_COLUMNS,
        f"Using error columns as standard deviations of measurement: {pairs}. To turn this off, "
        "pass ",
        Option("measurement_errors", NONE),
        ".",
    )


def _list_available_columns(
    reader: TableReader, column_spec: ColumnSpec, ignored_columns: Sequence[str]
) -> Sequence[str]:
    """Return the columns of `reader` to which the user has given no other role."""
    if column_spec.columns is None:
        return reader.feature_names
    reserved_names = {
        *reader.feature_names,
        *column_spec.auxiliary_columns,
        *ignored_columns,
        *reader.raw_table.file.exclude,
    }
    return [name for name in reader.layout.header.names if name not in reserved_names]


def open_reader_with_errors(
    file: File,
    column_spec: ColumnSpec,
    measurement_errors: str,
    find_conflict: ConflictFinder,
    ignored_columns: Sequence[str] = (),
) -> TableReader:
    """Return a reader of `file` that also reads error columns.

    A detected error column that cannot be used is ignored, rather than fitted. The layout of the
    reader has a diagnostic for each detected column.

    Args:
        file: The input.
        column_spec: The feature, weight and label columns.
        measurement_errors: The value of `--measurement-errors`.
        find_conflict: Returns the reason why the errors of a feature cannot be used, or None.
        ignored_columns: Columns that are features only if `column_spec` selects them.
    """
    if measurement_errors != AUTO:
        column_spec = column_spec._replace(
            measurement_errors=parse_error_columns(measurement_errors)
        )
        return open_reader(file, column_spec, ignored_columns)
    reader = open_reader(file, column_spec, ignored_columns)
    available_names = _list_available_columns(reader, column_spec, ignored_columns)
    matches = detect_error_columns(available_names, reader.feature_names)
    candidates = [_Candidate(feature, name) for name, feature in matches.items()]
    if not candidates:
        return reader
    try:
        reasons = _scan_candidates(reader, candidates)
    except ValueError as error:
        if column_spec.columns is None:  # The candidates would otherwise be read as features.
            raise
        problem = getattr(error, "message", str(error))
        reasons = dict.fromkeys(candidates, Message("reading the errors failed (", problem, ")"))

    error_columns: dict[str, str] = {}
    unused_names = []
    diagnostics = []
    for candidate, invalid_reason in reasons.items():
        reason = find_conflict(candidate.feature) or invalid_reason
        if not reason and candidate.feature in error_columns:
            reason = f"{error_columns[candidate.feature]!r} is used instead"
        if reason:
            unused_names.append(candidate.error_column)
            diagnostics.append(_describe_unused_column(candidate, reason))
        else:
            error_columns[candidate.feature] = candidate.error_column
    if error_columns:
        diagnostics.append(_describe_used_columns(error_columns))
    column_spec = column_spec._replace(measurement_errors=error_columns)
    reader = create_reader(reader.raw_table, column_spec, [*ignored_columns, *unused_names])
    reader.layout.notes.extend(diagnostics)
    return reader
