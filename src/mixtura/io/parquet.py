"""The reader for a Parquet dataset: one file, a directory, or a glob pattern."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mixtura._utils.formatting import format_names
from mixtura._utils.messages import Diagnostic, DiagnosticKind, InputError, Option
from mixtura.io import list_columns
from mixtura.io.columns import ColumnSpec
from mixtura.io.error_columns import read_error_columns
from mixtura.io.file import File, RawTable, RecordBatch
from mixtura.io.list_columns import ListLengths, ModalLength
from mixtura.io.parquet_files import (
    Fragment,
    ParquetLocation,
    read_fragment,
    unify_schema,
    update_metadata,
)
from mixtura.io.reader import TableReader
from mixtura.io.tables import BATCH_VALUE_COUNT, Table, TableBatch, convert_to_table

COLUMN_BUFFER_BYTES = 2**18  # Without a buffer, Arrow reads an entire row group at once.


def _is_nested(data_type: Any) -> bool:
    return bool(pa.types.is_nested(getattr(data_type, "storage_type", data_type)))


def _compute_batch_size(parquet_file: Any, names: Sequence[str]) -> int:
    """Return the row count at which columns `names` of `parquet_file` fill one batch.

    A batch has about `BATCH_VALUE_COUNT` values, including the elements of nested columns.
    """
    metadata = parquet_file.metadata
    values_per_row = len(names)
    nested_prefixes = tuple(
        f"{field.name}."
        for field in parquet_file.schema_arrow
        if _is_nested(field.type) and field.name in names
    )
    if nested_prefixes and metadata.num_rows:
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        for index in range(metadata.num_columns):
            if parquet_file.schema.column(index).path.startswith(nested_prefixes):
                value_count = sum(group.column(index).num_values for group in row_groups)
                values_per_row += value_count // metadata.num_rows
    return max(BATCH_VALUE_COUNT // values_per_row, 1)


class ParquetDataset:
    """The Parquet files at `path`, as one table.

    Attributes:
        schema: The columns of all files, and their partition keys.
        partition_keys: The names of the Hive partition columns, which the files may also store.
        index_columns: The names of the columns that store a pandas index.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        location = ParquetLocation(path)
        with self._translate_errors():
            files = location.list_files()
            if not files:
                raise ValueError(
                    f"There is no Parquet file in or matching {str(path)!r}. Check the path."
                )
            fragments = [read_fragment(file, location.parse_partition_keys(file)) for file in files]
            self.schema = unify_schema(fragments)
        self._fragments = fragments
        key_names = {name for fragment in fragments for name in fragment.partition_keys}
        stored_names = {name for fragment in fragments for name in fragment.schema.names}
        index_names = {name for fragment in fragments for name in fragment.stored_index}
        index_names |= set(self.schema.names) - stored_names - key_names
        self.partition_keys = [name for name in self.schema.names if name in key_names]
        self.index_columns = [name for name in self.schema.names if name in index_names]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError) as error:
            raise ValueError(
                f"Cannot read {str(self._path)!r} as Parquet. {str(error).strip().rstrip('.')}. "
                "Check that it holds only complete Parquet files."
            ) from error

    def find_used_columns(
        self, column_spec: ColumnSpec, excluded_names: Collection[str] = ()
    ) -> list[str]:
        """Return the names of the columns that `column_spec` may read.

        Index columns, partition keys and `excluded_names` are included only if `column_spec`
        selects them. Raise an InputError if a file lacks a required column.
        """
        requested_names = list_columns.find_requested_columns(self.schema.names, column_spec)
        optional_names = {*self.partition_keys, *self.index_columns}
        used_names = set(requested_names)
        if column_spec.columns is None:
            used_names -= {*optional_names, *excluded_names}
        used_names.update(column_spec.auxiliary_columns)
        self._check_stored_in_all_files(used_names.intersection(self.schema.names) - optional_names)
        return [name for name in self.schema.names if name in used_names]

    def _check_stored_in_all_files(self, names: set[str]) -> None:
        for fragment in self._fragments:
            if missing_names := names.difference(fragment.schema.names):
                name = min(missing_names)
                source = next(other for other in self._fragments if name in other.schema.names)
                raise InputError(
                    f"{str(fragment.path)!r} has the columns {format_names(fragment.schema.names)}"
                    f", but {str(source.path)!r} also has {name!r}. Pass ",
                    Option("columns", ...),
                    " with columns that all files have.",
                )

    def sample_list_lengths(self, names: Sequence[str]) -> dict[str, ModalLength]:
        """Return the modal list length of each numeric list column in `names`, keyed by name.

        The mode is computed from the first batch that has a nonempty list.
        """
        modes = {}
        for name in names:
            if list_columns.is_numeric_list(self.schema.field(name).type):
                for batch in self.read_unified_batches([name]):
                    if mode := list_columns.find_modal_length(batch[0]):
                        modes[name] = mode
                        break
        return modes

    def _make_virtual_column(self, fragment: Fragment, name: str, rows: slice) -> Any:
        """Return the slice `rows` of column `name`, which `fragment` does not store.

        The values are the partition key, the range index, or nulls.
        """
        data_type = self.schema.field(name).type
        row_count = rows.stop - rows.start
        key = fragment.partition_keys.get(name)
        if key is not None:
            return pa.repeat(key, row_count).cast(data_type)
        if name in fragment.range_index and data_type == pa.int64():
            return pa.array(fragment.range_index[name][rows], pa.int64())
        return pa.nulls(row_count, data_type)

    def _read_fragment_batches(
        self, fragment: Fragment, names: Sequence[str]
    ) -> Iterator[RecordBatch]:
        stored_names = set(fragment.schema.names)
        columns = [name for name in names if name in stored_names]
        virtual_names = [name for name in names if name not in stored_names]
        with pq.ParquetFile(
            fragment.path.absolute(), pre_buffer=False, buffer_size=COLUMN_BUFFER_BYTES
        ) as parquet_file:
            batch_size = _compute_batch_size(parquet_file, names)
            start = 0
            for batch in parquet_file.iter_batches(batch_size, columns=columns):
                rows = slice(start, start + len(batch))
                start = rows.stop
                for name in virtual_names:
                    column = self._make_virtual_column(fragment, name, rows)
                    batch = batch.append_column(name, column)
                yield batch.select(names)

    def read_stored_batches(self, names: Sequence[str]) -> Iterator[RecordBatch]:
        """Yield record batches of the columns `names`, each in the types of its own file."""
        with self._translate_errors():
            for fragment in self._fragments:
                yield from self._read_fragment_batches(fragment, names)
        pa.default_memory_pool().release_unused()

    def read_unified_batches(self, names: Sequence[str]) -> Iterator[RecordBatch]:
        """Yield record batches of the columns `names`, in the types of `schema`."""
        schema = pa.schema(map(self.schema.field, names), self.schema.metadata)
        with self._translate_errors():
            for batch in self.read_stored_batches(names):
                yield batch.cast(schema)


def _find_exclusion_reasons(
    dataset: ParquetDataset,
    column_spec: ColumnSpec,
    candidates: list[str],
    modes: dict[str, ModalLength],
) -> dict[str, str]:
    """Return the reason to exclude each partition key and unsupported nested column of `dataset`.

    The result is keyed by column name, and omits the weight and label keys of `column_spec`.
    `modes` has the modal length of each numeric list column among the `candidates`.
    """
    keys = [name for name in dataset.partition_keys if name not in column_spec.auxiliary_columns]
    reasons = dict.fromkeys(keys, "a partition key")
    data_types = {name: dataset.schema.field(name).type for name in candidates}
    for name, data_type in data_types.items():
        if _is_nested(data_type) and name not in modes:
            reasons[name] = "nested values"
    ragged_names = [name for name, mode in modes.items() if mode.fraction <= 0.5]
    has_numeric_scalars = any(map(list_columns.is_numeric_type, data_types.values()))
    # Ragged lists are kept if no other feature exists, so that the error names the invalid row.
    if len(ragged_names) < len(modes) or has_numeric_scalars:
        reasons |= dict.fromkeys(ragged_names, "lists of unequal length")
    if candidates and reasons.keys() >= set(candidates):
        raise ValueError(
            f"There is no column to fit, only nested values in {format_names(candidates)}. "
            "Save them as columns of numbers, or as lists of numbers of equal length."
        )
    return reasons


def _mask_columns(raw_table: RawTable, masked_names: Collection[str]) -> RawTable:
    """Return `raw_table` with the columns `masked_names` replaced by nulls."""

    def read_masked_batches(indices: list[int]) -> Iterator[RecordBatch]:
        for batch in raw_table.read_batches(indices):
            nulls = pa.nulls(len(batch), pa.string())
            names = batch.schema.names
            columns = [
                nulls if name in masked_names else column
                for name, column in zip(names, batch.columns, strict=True)
            ]
            yield pa.record_batch(columns, names)

    return replace(raw_table, read_batches=read_masked_batches)


@dataclass(frozen=True, kw_only=True)
class ParquetRawTable(RawTable):
    """A raw table of `dataset` in which the list columns in `list_lengths` are split by element."""

    dataset: ParquetDataset
    list_lengths: ListLengths

    def open_reader(self, column_spec: ColumnSpec, ignored_columns: Sequence[str]) -> TableReader:
        """Return a `TableReader` for `column_spec`, with each selected list split into elements.

        If `column_spec.columns` is None, `ignored_columns`, partition keys and unsupported nested
        columns are excluded.
        """
        dataset = self.dataset
        used_names = dataset.find_used_columns(column_spec, self.file.exclude)
        candidates = [name for name in used_names if name not in column_spec.auxiliary_columns]
        modes = dataset.sample_list_lengths(candidates)
        reasons = {}
        if column_spec.columns is None:
            reasons = _find_exclusion_reasons(dataset, column_spec, candidates, modes)
        lengths = {name: mode.length for name, mode in modes.items() if name not in reasons}
        diagnostics = [
            Diagnostic(DiagnosticKind.EXCLUDED_COLUMNS, f"Excluded {name!r} ({reason}).")
            for name, reason in reasons.items()
        ]
        raw_table = _make_raw_table(self.file, dataset, lengths, diagnostics)
        column_spec = list_columns.expand_column_spec(dataset.schema.names, column_spec, lengths)
        # Layout detection converts many rows to text, which takes gigabytes for long lists.
        nested_names = {field.name for field in dataset.schema if _is_nested(field.type)}
        masked_table = _mask_columns(raw_table, nested_names - (set(used_names) - reasons.keys()))
        reader = TableReader(masked_table, column_spec, [*ignored_columns, *reasons])
        reader.raw_table = raw_table
        return reader

    def restore_schema(self, columns: list[Any], added_names: list[str]) -> RecordBatch:
        """Return a batch of `columns`, with the list columns and the metadata of the dataset.

        `columns` holds this table's columns, followed by one for each of `added_names`.
        """
        remaining_columns = iter(columns)
        arrays = []
        fields = []
        retyped_names = []
        for field in self.dataset.schema:
            if field.name in self.list_lengths:
                elements = list(islice(remaining_columns, self.list_lengths[field.name]))
                array = list_columns.join_elements(elements, field.type)
            else:
                array = next(remaining_columns)
            if array.type != field.type:
                field = pa.field(field.name, array.type, metadata=field.metadata)
                retyped_names.append(field.name)
            arrays.append(array)
            fields.append(field)
        for name, array in zip(added_names, remaining_columns, strict=True):
            arrays.append(array)
            fields.append(pa.field(name, array.type))
        metadata = update_metadata(self.dataset.schema.metadata, retyped_names)
        return pa.record_batch(arrays, pa.schema(fields, metadata))


def _split_lists(batch: RecordBatch, lengths: ListLengths, first_row_number: int) -> RecordBatch:
    """Return `batch` with each list column in `lengths` replaced by its element columns.

    Errors number the rows from `first_row_number`.
    """
    fields = []
    columns = []
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in lengths:
            list_columns.check_lengths(column, field.name, lengths[field.name], first_row_number)
            names = list_columns.expand_names([field.name], lengths)
            fields += [pa.field(name, field.type.value_type) for name in names]
            columns += list_columns.split_elements(column, lengths[field.name])
        else:
            fields.append(field)
            columns.append(column)
    return pa.record_batch(columns, pa.schema(fields, batch.schema.metadata))


def _make_raw_table(
    file: File, dataset: ParquetDataset, lengths: ListLengths, diagnostics: list[Diagnostic]
) -> ParquetRawTable:
    names = list_columns.expand_names(dataset.schema.names, lengths)
    source_names = [name for name in dataset.schema.names for _ in range(lengths.get(name, 1))]

    def read_columns(indices: list[int]) -> Iterator[RecordBatch]:
        distinct_sources = list(dict.fromkeys(source_names[j] for j in indices))
        row_number = 1
        for batch in dataset.read_unified_batches(distinct_sources):
            if lengths:
                batch = _split_lists(batch, lengths, row_number).select([names[j] for j in indices])
            row_number += len(batch)
            yield batch

    return ParquetRawTable(
        file,
        len(names),
        read_columns,
        names,
        index_columns=dataset.index_columns,
        notes=diagnostics,
        dataset=dataset,
        list_lengths=lengths,
    )


def open_raw_table(file: File) -> RawTable:
    """Return the columns of the Parquet dataset at `file.path`, with its lists unexpanded."""
    return _make_raw_table(file, ParquetDataset(Path(file.path)), lengths={}, diagnostics=[])


def _parse_partition_keys(batch: RecordBatch, keys: list[str]) -> RecordBatch:
    """Return `batch` with each numeric text column in `keys`, as in month=01, cast to float64."""
    for name in keys:
        try:
            values = batch[name].cast(pa.float64())
        except pa.ArrowException:
            continue  # `convert_to_table` raises an error that names the column.
        batch = batch.set_column(batch.schema.get_field_index(name), name, values)
    return batch


def read_batches(path: Path, column_spec: ColumnSpec) -> Iterator[TableBatch]:
    """Yield batches of the dataset at `path`, selecting `column_spec` as for a data frame.

    Index columns and partition keys are features only if they are selected. The first batch has no
    rows, so that an empty dataset still has column names and a dtype.
    """
    dataset = ParquetDataset(path)
    schema = dataset.schema
    auxiliary_names = column_spec.auxiliary_columns
    used_names = dataset.find_used_columns(column_spec)
    modes = dataset.sample_list_lengths(
        [name for name in used_names if name not in auxiliary_names]
    )
    lengths = {name: mode.length for name, mode in modes.items()}
    names = list_columns.expand_names(schema.names, lengths)
    column_spec = list_columns.expand_column_spec(schema.names, column_spec, lengths)
    ignored_columns = [*dataset.partition_keys, *dataset.index_columns]
    indices = column_spec.resolve_indices(names, len(names), ignored_columns)

    feature_names = tuple(names[j] for j in indices.features)
    source_names = list_columns.find_requested_columns(schema.names, ColumnSpec(feature_names))
    source_types = [schema.field(name).type for name in source_names]
    value_types = [getattr(data_type, "value_type", data_type) for data_type in source_types]
    is_float32 = all(value_type == pa.float32() for value_type in value_types)
    dtype = np.float32 if is_float32 else np.float64
    numeric_names = {names[j] for j in indices.numeric}
    numeric_keys = [name for name in dataset.partition_keys if name in numeric_names]

    yield TableBatch(Table(np.empty((0, len(feature_names)), dtype), feature_names))
    row_count = 0
    for batch in dataset.read_stored_batches(list(dict.fromkeys(source_names + auxiliary_names))):
        if not len(batch):
            continue
        for name in source_names:
            if name in lengths:
                column = batch[name].cast(schema.field(name).type)
                list_columns.check_lengths(column, name, lengths[name], row_count)
        row_count += len(batch)
        labels = None if indices.labels is None else batch[column_spec.labels]
        batch = _parse_partition_keys(batch, numeric_keys)
        weights = None
        if indices.weights is not None:
            weight_table = convert_to_table(batch, [column_spec.weights])
            weights = weight_table.get_exact_values("weights")[:, 0].astype(np.float64)
        errors = None
        if indices.errors:
            errors = read_error_columns(batch, column_spec.error_columns, feature_names)
        table = convert_to_table(batch, feature_names)
        table = table._replace(values=table.values.astype(dtype, copy=False))
        yield TableBatch(table, weights, labels, errors)
