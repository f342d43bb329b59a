"""Streaming output of record batches as CSV or Parquet."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pyarrow as pa

from mixtura._utils.progress import ProgressBar
from mixtura._utils.threads import THREAD_NAME, prefetch_items
from mixtura.cli.arguments import CommandArguments
from mixtura.cli.csv_formatting import CSVFormat, format_header, format_rows, get_default_separator
from mixtura.cli.output_paths import is_parquet, open_output
from mixtura.io.file import RecordBatch

MAX_FORMATTING_THREADS = 8  # Each thread holds a batch and its text in memory.
MIN_ROW_GROUP_BYTES = 2**25  # Small Parquet row groups are slow to read.


def _write_csv(
    batches: Iterator[RecordBatch], stream: BinaryIO, csv_format: CSVFormat, threads: int | None
) -> None:
    """Write the header and `batches` to `stream`, formatting up to `threads` batches at a time."""
    # This precedes the header, so that an unsupported column type leaves no partial output.
    first_rows = format_rows(next(batches), csv_format)
    stream.write(format_header(csv_format))
    stream.write(first_rows)
    thread_count = min(threads or pa.cpu_count(), MAX_FORMATTING_THREADS)
    with ThreadPoolExecutor(thread_count, THREAD_NAME) as executor:
        pending_rows: deque[Future[memoryview]] = deque()
        for batch in batches:
            pending_rows.append(executor.submit(format_rows, batch, csv_format))
            if len(pending_rows) > thread_count:
                stream.write(pending_rows.popleft().result())
        for future in pending_rows:
            stream.write(future.result())


def _write_parquet(batches: Iterator[RecordBatch], stream: BinaryIO) -> None:
    from pyarrow.parquet import ParquetWriter

    first_batch = next(batches)
    with closing(ParquetWriter(stream, first_batch.schema)) as writer:
        row_group: list[RecordBatch] = []
        byte_count = 0
        for batch in chain([first_batch], batches):
            row_group.append(batch)
            byte_count += batch.nbytes
            if byte_count > MIN_ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(row_group))
                row_group = []
                byte_count = 0
        writer.write_table(pa.Table.from_batches(row_group, first_batch.schema))


def write_rows(
    batches: Iterator[RecordBatch], csv_format: CSVFormat, args: CommandArguments
) -> None:
    """Write `batches` to `args.output`, in the format that its suffix indicates.

    `batches` must yield at least one batch, which may be empty.
    """
    name = args.output
    suffix = Path(name).suffix.lower()
    if suffix in (".tsv", ".tab"):
        csv_format = csv_format._replace(separator="\t")
    elif suffix == ".csv" and csv_format.separator == "\t":
        csv_format = csv_format._replace(separator=get_default_separator(csv_format.decimal))
    with (
        open_output(name) as stream,
        ProgressBar(args.progress, "Writing", " rows") as progress_bar,
    ):
        tracked_batches = progress_bar.track_items(prefetch_items(batches), len)
        if is_parquet(name):
            _write_parquet(tracked_batches, stream)
        else:
            _write_csv(tracked_batches, stream, csv_format, args.threads)
