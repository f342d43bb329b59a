"""`mixtura predict`, `impute` and `sample`: the commands that apply a saved model."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import compress

import numpy as np
import pyarrow as pa

from mixtura._utils.formatting import format_count, format_names
from mixtura.cli.annotation import make_unique_names, write_imputed_rows, write_predictions
from mixtura.cli.arguments import NONE, CommandArguments, make_file, parse_names
from mixtura.cli.csv_formatting import CSVFormat, escape_formula
from mixtura.cli.error_detection import open_reader_with_errors
from mixtura.cli.messages import describe_columns, print_messages
from mixtura.cli.output_paths import check_output_paths
from mixtura.cli.writers import write_rows
from mixtura.distribution.mixture import Mixture
from mixtura.io.columns import ColumnSpec
from mixtura.io.file import RecordBatch
from mixtura.io.reader import TableReader
from mixtura.io.tables import BATCH_VALUE_COUNT

MIN_SAMPLE_BATCH_ROWS = 100


def _find_error_conflict(
    mixture: Mixture, feature_names: Sequence[str], feature: str
) -> str | None:
    """Return the reason why `mixture` must not use the errors of `feature`, or None.

    `feature_names` has the name in the file of each column of `mixture`.
    """
    deconvolved = mixture.deconvolved
    if deconvolved is None or feature not in compress(feature_names, deconvolved):
        return "the model was fitted without them, so its variances already include them"
    return None


def _open_inputs(args: CommandArguments, measurement_errors: str) -> tuple[TableReader, Mixture]:
    """Return a reader for `args.file`, and the model in `args.model`.

    The reader selects `args.columns` if it is set, otherwise the model's column names. If the model
    has no names, the reader selects all detected measurement columns in file order.
    `measurement_errors` is the value of that flag.
    """
    check_output_paths([args.model, args.file], output=args.output)
    mixture = Mixture.load(args.model)
    columns = parse_names(args.columns) or mixture.names
    find_conflict = partial(_find_error_conflict, mixture, columns or ())
    reader = open_reader_with_errors(
        make_file(args), ColumnSpec(columns), measurement_errors, find_conflict
    )
    d = mixture.means.shape[1]
    if len(reader.feature_names) != d:
        raise ValueError(
            f"The model has {format_count(d, 'column')}, but the file provides "
            f"{format_names(reader.feature_names)}. List one per model column in --columns."
        )
    print_messages(*reader.layout.notes, describe_columns(reader.feature_names))
    return reader, mixture


def run_predict(args: CommandArguments) -> None:
    """Write the rows of `args.file` to `args.output`, with the predictions of `args.model`."""
    reader, mixture = _open_inputs(args, args.measurement_errors)
    write_predictions(reader, mixture, args)
    print_messages(*reader.row_notes)


def run_impute(args: CommandArguments) -> None:
    """Write the rows of `args.file` to `args.output`, imputed with the model in `args.model`."""
    reader, mixture = _open_inputs(args, measurement_errors=NONE)
    imputed_count = write_imputed_rows(reader, mixture, args)
    print_messages(*reader.row_notes, f"Imputed {format_count(imputed_count, 'value')}.")


def run_sample(args: CommandArguments) -> None:
    """Write `args.n` samples from the model in `args.model` to `args.output`."""
    check_output_paths([args.model], output=args.output)
    mixture = Mixture.load(args.model)
    rng = np.random.default_rng(args.seed)
    d = mixture.means.shape[1]
    header = list(mixture.names or (f"column {index + 1}" for index in range(d)))
    if args.clusters:
        header += make_unique_names(["cluster"], header)
    batch_size = max(BATCH_VALUE_COUNT // d, MIN_SAMPLE_BATCH_ROWS)

    def generate_batches() -> Iterator[RecordBatch]:
        for start in range(0, max(args.n, 1), batch_size):  # `-n 0` needs one empty batch.
            row_count = min(batch_size, args.n - start)
            rows, labels = mixture.sample(row_count, rng, return_labels=True, threads=args.threads)
            columns = [*rows.T, labels] if args.clusters else list(rows.T)
            yield pa.record_batch(columns, header)

    csv_format = CSVFormat([escape_formula(name) for name in header])
    write_rows(generate_batches(), csv_format, args)
