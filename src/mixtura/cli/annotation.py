"""Output of the input rows, with prediction columns appended or with missing values imputed."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.messages import InputError
from mixtura.cli.arguments import CommandArguments
from mixtura.cli.csv_formatting import CSVFormat, escape_formula, get_default_separator
from mixtura.cli.messages import format_with_flags, print_messages
from mixtura.cli.output_paths import is_parquet
from mixtura.cli.writers import write_rows
from mixtura.data.measurement_errors import check_errors
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.parameters import NOISE_LABEL
from mixtura.io.column_detection import OUTPUT_COLUMNS
from mixtura.io.error_columns import match_error_columns
from mixtura.io.fields import cast_to_string, is_numeric_array
from mixtura.io.file import RecordBatch
from mixtura.io.formats import PARQUET, detect_format
from mixtura.io.reader import TableReader
from mixtura.io.tables import Table, TableBatch


def make_unique_names(new_names: Sequence[str], existing_names: Sequence[str]) -> list[str]:
    """Return `new_names`, all with a numeric suffix if any collides with `existing_names`.

    The comparison is case-insensitive, as in spreadsheets and databases. If a suffix is added, the
    resulting names are printed to standard error.
    """
    reserved_names = {name.casefold() for name in existing_names}
    names = list(new_names)
    suffix = 1
    while not reserved_names.isdisjoint(names):
        suffix += 1
        names = [f"{name}_{suffix}" for name in new_names]
    if suffix > 1:
        print_messages(f"To avoid duplicate names, the new columns are {', '.join(names)}.")
    return names


def _has_untyped_columns(reader: TableReader) -> bool:
    """Return whether the input of `reader` has text fields and no schema, as in CSV or Excel."""
    return reader.raw_table.names is None


def _make_csv_format(reader: TableReader, new_names: list[str]) -> CSVFormat:
    """Return the header and dialect of `reader`'s input, with `new_names` added to the header."""
    layout = reader.layout
    input_separator = reader.raw_table.separator or ""
    is_csv_input = bool(input_separator)
    names = layout.header.raw_fields or layout.header.names
    if not is_csv_input:
        names = [escape_formula(name) for name in names]
    return CSVFormat(
        header=[*names, *new_names],
        separator=input_separator.strip(" ") or get_default_separator(layout.decimal),
        decimal=layout.decimal or ".",
        escape_formulas=not is_csv_input,
    )


class _CensoredColumnError(Exception):
    """A column that is being written as numbers has a censored value."""


def _find_censored_features(table: Table) -> set[int]:
    if table.censoring is None:
        return set()
    return set(np.flatnonzero(table.censoring.any(axis=0)).tolist())


def _get_input_columns(
    reader: TableReader,
    records: RecordBatch,
    batch: TableBatch,
    output_name: str,
    text_features: set[int],
) -> list[Any]:
    """Return the Arrow columns of `records`, for the output path `output_name`.

    If the output is Parquet and the input has no schema, the parsed values of `batch` replace the
    text of the error columns, and of the features whose index is not in `text_features`.
    """
    columns = list(records.columns)
    if not (is_parquet(output_name) and _has_untyped_columns(reader)):
        return columns
    if _find_censored_features(batch.table) - text_features:
        raise _CensoredColumnError
    numbers_by_index = {
        index: batch.table.values[:, feature]
        for feature, index in enumerate(reader.layout.column_indices.features)
        if feature not in text_features
    }
    if batch.errors is not None:
        names = reader.layout.header.names
        for feature, name in match_error_columns(
            reader.error_columns, reader.feature_names
        ).items():
            numbers_by_index[names.index(name)] = batch.errors[:, feature]
    for index, numbers in numbers_by_index.items():
        columns[index] = pa.array(numbers, mask=np.isnan(numbers))
    return columns


def _write_batches(
    reader: TableReader,
    generate_batches: Callable[[set[int]], Iterator[RecordBatch]],
    csv_format: CSVFormat,
    args: CommandArguments,
) -> None:
    """Write `generate_batches(text_features)`, with the features of `reader` that are censored.

    A Parquet schema is fixed by the first batch. So the first censored value restarts the output,
    after a pass that finds all censored features.
    """
    try:
        write_rows(generate_batches(set()), csv_format, args)
    except _CensoredColumnError:
        features = (_find_censored_features(batch.table) for batch in reader.read_batches())
        write_rows(generate_batches(set().union(*features)), csv_format, args)


def _make_batch(
    reader: TableReader, columns: list[Any], new_names: list[str], output_name: str
) -> RecordBatch:
    """Return a record batch of `columns`, named by the header of `reader` and then `new_names`.

    If the input and `output_name` are both Parquet, the input schema is restored.
    """
    raw_table: Any = reader.raw_table
    if is_parquet(output_name) and detect_format(raw_table.file.path) is PARQUET:
        return raw_table.restore_schema(columns, new_names)
    return pa.record_batch(columns, [*reader.layout.header.names, *new_names])


def _compute_predictions(mixture: Mixture, batch: TableBatch, threads: int | None) -> list[Any]:
    """Return an Arrow array per entry of `OUTPUT_COLUMNS`, for the rows of `batch`.

    A row in which every value is missing has null predictions.
    """
    table = batch.table
    responsibilities = mixture.responsibilities(
        table, measurement_errors=batch.errors, threads=threads
    )
    assignments = responsibilities.argmax(axis=1)
    clusters = np.where(assignments < len(mixture.weights), assignments, NOISE_LABEL)
    probabilities = responsibilities[np.arange(len(assignments)), assignments]
    log_densities = mixture.logpdf(table, measurement_errors=batch.errors, threads=threads)
    tails = mixture.tail_probability(table, measurement_errors=batch.errors, threads=threads)
    is_empty = np.isnan(table.values).all(axis=1)
    mask = is_empty if is_empty.any() else None
    columns = clusters, probabilities, log_densities, tails
    return [pa.array(column, mask=mask) for column in columns]


def _check_batch_errors(reader: TableReader, batch: TableBatch, row_offset: int) -> None:
    """Validate any errors of `batch`, which starts at data row `row_offset` of `reader`."""
    if batch.errors is None:
        return
    try:
        check_errors(batch.errors, batch.table, range(row_offset, row_offset + len(batch.errors)))
    except InputError as error:
        raise ValueError(format_with_flags(error.message, reader.get_file_row_number)) from error


def write_predictions(reader: TableReader, mixture: Mixture, args: CommandArguments) -> None:
    """Write the rows of `reader` to `args.output`, with the predictions of `mixture` appended."""
    new_names = make_unique_names(OUTPUT_COLUMNS, reader.layout.header.names)

    def generate_batches(text_features: set[int]) -> Iterator[RecordBatch]:
        row_offset = 0
        for records, batch in reader.read_batches_with_records():
            _check_batch_errors(reader, batch, row_offset)
            row_offset += len(records)
            columns = _get_input_columns(reader, records, batch, args.output, text_features)
            columns += _compute_predictions(mixture, batch, args.threads)
            yield _make_batch(reader, columns, new_names, args.output)

    _write_batches(reader, generate_batches, _make_csv_format(reader, new_names), args)


def _replace_missing(column: Any, imputed: FloatArray, is_missing: Any, decimal: str) -> Any:
    """Return the Arrow `column` with the values of `imputed` where `is_missing` is true."""
    if is_numeric_array(column):
        float_type = column.type if pa.types.is_floating(column.type) else pa.float64()
        replacements = pa.array(imputed).cast(float_type)
        return pc.if_else(is_missing, replacements, column.cast(float_type, safe=False))
    strings = pa.array(imputed[is_missing]).cast(pa.string())
    replacements = pc.replace_substring(strings, ".", decimal)
    return pc.replace_with_mask(cast_to_string(column), is_missing, replacements)


def _find_non_data_rows(records: RecordBatch, row_indices: IntArray) -> IntArray:
    """Return the subset of `row_indices` whose row in `records` is blank or has only one field."""
    columns = records.take(row_indices).columns
    is_blank = np.all([pc.equal(cast_to_string(column), "") for column in columns], axis=0)
    has_one_field = np.asarray(columns[min(1, len(columns) - 1)].is_null())
    return np.compress(is_blank | has_one_field, row_indices)


def write_imputed_rows(reader: TableReader, mixture: Mixture, args: CommandArguments) -> int:
    """Write the rows of `reader`, imputed by `mixture`, to `args.output`.

    Return the number of imputed values. Blank rows are not imputed.
    """
    csv_format = _make_csv_format(reader, [])
    imputed_count = 0

    def generate_batches(text_features: set[int]) -> Iterator[RecordBatch]:
        nonlocal imputed_count
        imputed_count = 0
        rng = np.random.default_rng(args.seed)
        for records, batch in reader.read_batches_with_records():
            values = batch.table.values
            is_missing = np.isnan(values)
            if _has_untyped_columns(reader):
                empty_rows = np.flatnonzero(is_missing.all(axis=1))
                is_missing[_find_non_data_rows(records, empty_rows)] = False
            imputed = mixture.impute(batch.table, draw=args.draw, seed=rng, threads=args.threads)
            columns = _get_input_columns(reader, records, batch, args.output, text_features)
            for feature, index in enumerate(reader.layout.column_indices.features):
                columns[index] = _replace_missing(
                    columns[index], imputed[:, feature], is_missing[:, feature], csv_format.decimal
                )
            imputed_count += int(is_missing.sum())
            yield _make_batch(reader, columns, [], args.output)

    _write_batches(reader, generate_batches, csv_format, args)
    return imputed_count
