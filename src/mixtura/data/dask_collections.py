"""Dask arrays and data frames as partitions, on the scheduler that the user has configured."""

import pickle
import sys
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial, reduce
from itertools import islice, pairwise
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.threads import Result, ThreadPool
from mixtura.data.labels import FactorizedLabels, LabelEncoder, factorize_column, to_label_array
from mixtura.data.measurement_errors import check_error_shape, convert_errors
from mixtura.data.partitions import PartitionStore, PartitionTask
from mixtura.data.row_filter import check_per_row_shape, to_weight_array
from mixtura.data.validated_data import ValidatedData
from mixtura.data.validation import validate_partitions
from mixtura.io.columns import ColumnSpec
from mixtura.io.disk import SpillingStore
from mixtura.io.error_columns import read_error_columns
from mixtura.io.tables import Table, convert_to_numeric, convert_to_table, get_matrix_shape

MERGE_FAN_IN = 32  # The number of results that one task of the tree reduction merges.
MAX_LOCAL_BYTES = 2**28  # With a local scheduler, rows beyond this size are spilled to disk.

Delayed = Any  # dask.delayed.Delayed


def is_dask_collection(data: Any) -> bool:
    """Return whether `data` is a Dask array, data frame or series, without importing Dask."""
    return "dask" in sys.modules and type(data).__module__.startswith(
        ("dask.array", "dask.dataframe")
    )


def is_dask_array(collection: Any) -> bool:
    """Return whether the Dask `collection` is an array, rather than a data frame or a series."""
    return type(collection).__module__.startswith("dask.array")


def _call_pickled(pickled_function: bytes, *arguments: Any) -> Any:
    return pickle.loads(pickled_function)(*arguments)


def delay_call(function: Callable[..., Any], *arguments: Any) -> Delayed:
    """Return `function(*arguments)` as a delayed value.

    `function` is pickled, because Dask would search its bound arguments for delayed values and
    interpret any tuple among them as a task.
    """
    from dask import delayed

    return delayed(_call_pickled)(pickle.dumps(function), *arguments)


def _delay_map(function: Callable[[Any], Any], values: Sequence[Delayed]) -> list[Delayed]:
    return [delay_call(function, value) for value in values]


def compute_delayed(values: Sequence[Delayed]) -> list[Any]:
    """Compute `values` in a single graph, and return their results."""
    import dask

    return list(dask.compute(*values))


def _persist_delayed(values: Sequence[Delayed]) -> list[Delayed]:
    import dask

    return list(dask.persist(*values))


def _persist_chunks(chunks_by_name: dict[str, list[Delayed]]) -> dict[str, list[Delayed]]:
    """Return `chunks_by_name` persisted in a single graph, so that shared tasks run once."""
    all_chunks = [chunk for chunks in chunks_by_name.values() for chunk in chunks]
    persisted_chunks = iter(_persist_delayed(all_chunks))
    return {
        name: list(islice(persisted_chunks, len(chunks))) for name, chunks in chunks_by_name.items()
    }


def _spill_if_local(chunks: list[Delayed]) -> list[Delayed]:
    """Return `chunks`, spilled to disk beyond `MAX_LOCAL_BYTES` if the scheduler is local.

    A local scheduler, unlike a distributed one, does not spill.
    """
    import dask.base
    import dask.local
    import dask.threaded

    scheduler = dask.base.get_scheduler(collections=chunks)
    if scheduler not in (dask.threaded.get, dask.local.get_sync):
        return chunks
    store_array = dask.delayed(SpillingStore(MAX_LOCAL_BYTES).store_array, pure=False)
    return [store_array(chunk) for chunk in chunks]


def _call_on_partition(
    function: Callable[[DataBlock, Any], Result], argument: Any, *fields: Any
) -> Result:
    return function(DataBlock(*fields), argument)


def _merge_copies(merge: Callable[[Result, Result], Result], *results: Result) -> Result:
    # `merge` may modify its arguments, which Dask reuses if a worker is lost.
    return reduce(merge, deepcopy(results))


def _execute_on_dask(
    function: Callable[[DataBlock, Any], Result],
    merge: Callable[[Result, Result], Result],
    tasks: list[PartitionTask],
    _: ThreadPool,
) -> Result:
    """Run `function` on each of `tasks`, and `merge` the results in an ordered tree reduction."""
    results = [
        delay_call(partial(_call_on_partition, function, argument), *partition)
        for partition, argument in tasks
    ]
    while len(results) > 1:
        results = [
            delay_call(partial(_merge_copies, merge), *results[start : start + MERGE_FAN_IN])
            for start in range(0, len(results), MERGE_FAN_IN)
        ]
    result: Result = compute_delayed(results)[0]
    return result


def create_empty_partition(collection: Any) -> Any:
    """Return a partition with no rows that has the columns and dtypes of `collection`."""
    if not is_dask_array(collection):
        return sys.modules["dask.dataframe"].utils.make_meta(collection)
    if np.isnan(collection.shape[1:]).any():
        raise ValueError("The number of columns is unknown. Call .compute_chunk_sizes() first.")
    get_matrix_shape(collection.shape)  # Raises for more than two dimensions.
    return np.empty((0, *collection.shape[1:]), collection.dtype)


def to_delayed_partitions(collection: Any) -> list[Delayed]:
    """Return the delayed partitions of `collection`, each a row range with all columns."""
    if not is_dask_array(collection):
        return list(collection.to_delayed())
    if max(collection.numblocks[1:], default=1) > 1:
        collection = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
    # An optimized graph could not share tasks with the graphs of the weights and labels.
    return list(collection.to_delayed(optimize_graph=False).flat)


def _pack_arguments(*arguments: Any) -> Any:
    return arguments


def _to_aligned_partitions(collections: dict[str, Any]) -> dict[str, list[Delayed]]:
    """Return the delayed partitions of each of `collections`, under the same keys.

    `collections["rows"]` is the feature data. Frames with equal divisions are computed in a single
    graph, because a shuffle orders the rows differently in each graph.
    """
    data = collections["rows"]
    aligned_collections = {
        name: collection
        for name, collection in collections.items()
        if not (is_dask_array(data) or is_dask_array(collection))
        and collection.divisions == data.divisions
    }
    partitions = {}
    if len(aligned_collections) > 1:
        from dask.dataframe import map_partitions

        packed_collection = map_partitions(
            _pack_arguments,
            *aligned_collections.values(),
            meta=create_empty_partition(data),
            enforce_metadata=False,
            transform_divisions=False,
            align_dataframes=False,
        )
        packed_partitions = to_delayed_partitions(packed_collection)
        for index, name in enumerate(aligned_collections):
            partitions[name] = _delay_map(itemgetter(index), packed_partitions)
    return {
        name: partitions.get(name) or to_delayed_partitions(collection)
        for name, collection in collections.items()
    }


def _get_censoring(table: Table) -> NDArray[np.int8]:
    return np.zeros(table.values.shape, np.int8) if table.censoring is None else table.censoring


def _convert_weights(weights_name: str, partition: Any) -> NDArray[Any]:
    if isinstance(partition, np.ndarray) or partition.ndim != 1:
        weights = convert_to_numeric(partition, weights_name)
    else:
        weights = convert_to_table(partition).get_exact_values(weights_name)[:, 0]
    return weights.astype(np.float64, copy=False)


def _recode_labels(code_map: NDArray[Any], labels: FactorizedLabels) -> NDArray[Any]:
    return np.take(code_map, labels.codes)


def _concatenate_slices(slices: list[slice], *chunks: NDArray[Any]) -> NDArray[Any]:
    return np.concatenate(
        [chunk[row_slice] for chunk, row_slice in zip(chunks, slices, strict=True)]
    )


def _rechunk_rows(
    chunks: list[Delayed], lengths: list[int], check_shape: Callable[[tuple[int, ...]], None]
) -> list[Delayed]:
    """Return the rows of `chunks` in chunks of `lengths`, after calling `check_shape` on all."""
    shapes = compute_delayed(_delay_map(np.shape, chunks))
    source_lengths = [shape[0] for shape in shapes]
    check_shape((sum(source_lengths), *shapes[0][1:]))
    if source_lengths == lengths:
        return chunks
    offsets = np.cumsum([0, *source_lengths])
    output_chunks = []
    for start, stop in pairwise(np.cumsum([0, *lengths]).tolist()):
        first_index = min(int(offsets.searchsorted(start, "right")), len(chunks)) - 1
        stop_index = max(int(offsets.searchsorted(stop)), first_index + 1)
        slices = [
            slice(max(start - offset, 0), stop - offset)
            for offset in offsets[first_index:stop_index]
        ]
        concatenate = partial(_concatenate_slices, slices)
        output_chunks.append(delay_call(concatenate, *chunks[first_index:stop_index]))
    return _persist_delayed(output_chunks)


def _distribute_rows(values: NDArray[Any], lengths: list[int]) -> list[Delayed]:
    """Return `values` as persisted chunks of `lengths`.

    The values are embedded in the task graph, so Dask can restore them after a worker failure.
    """
    chunks = np.split(values, np.cumsum(lengths)[:-1])
    return _persist_delayed([delay_call(partial(np.asarray, chunk)) for chunk in chunks])


class _ColumnSelection(NamedTuple):
    collection: Any  # With only the feature and auxiliary columns.
    feature_names: tuple[str, ...] | None
    key_by_name: dict[str, Any]  # A data frame's column keys need not be strings.


def _select_columns(collection: Any, column_spec: ColumnSpec) -> _ColumnSelection:
    schema = convert_to_table(create_empty_partition(collection))
    feature_indices = column_spec.resolve_indices(schema.names, schema.values.shape[1]).features
    if is_dask_array(collection) or collection.ndim != 2:
        if column_spec.columns is not None and collection.ndim != 1:
            collection = collection[:, feature_indices]
        return _ColumnSelection(collection, schema.names, {})
    assert schema.names
    key_by_name = dict(zip(schema.names, collection.columns, strict=True))
    feature_names = tuple(schema.names[index] for index in feature_indices)
    used_names = dict.fromkeys([*feature_names, *column_spec.auxiliary_columns])
    used_keys = [key_by_name[name] for name in used_names]
    return _ColumnSelection(collection[used_keys], feature_names, key_by_name)


def _has_text(collection: Any) -> bool:
    """Return whether `collection` has a column that can hold strings, such as "<0.5"."""
    if is_dask_array(collection):
        return False
    dtypes = [collection.dtype] if collection.ndim == 1 else collection.dtypes
    return any(dtype.kind in "OU" for dtype in dtypes)


def _persist_inputs(
    selection: _ColumnSelection, column_spec: ColumnSpec, weights_name: str
) -> dict[str, list[Delayed]]:
    """Return the persisted chunks of `selection`, keyed by the field names of `DataBlock`.

    An array of `column_spec` is included if it is given as column names or as a Dask collection.
    If a column can hold strings, "text_columns" has that field of each partition's `Table`.
    The input graph runs once, and reruns only for partitions lost in a worker failure.
    """
    names = selection.feature_names
    arguments = {"weights": column_spec.weights, "labels": column_spec.labels}
    converters: dict[str, Callable[[Any], Any]] = {
        "rows": partial(convert_to_table, requested_columns=names),
        "error_covariances": partial(convert_errors, names=names),
        "weights": partial(_convert_weights, weights_name),
        "labels": factorize_column,
    }
    collections = {name: value for name, value in arguments.items() if is_dask_collection(value)}
    if is_dask_collection(column_spec.error_values):
        collections["error_covariances"] = column_spec.error_values
    partitions = _to_aligned_partitions({"rows": selection.collection, **collections})
    for name, value in arguments.items():
        if isinstance(value, str):
            get_column = itemgetter(selection.key_by_name[value])
            partitions[name] = _delay_map(get_column, partitions["rows"])
    chunks = {name: _delay_map(converters[name], partitions[name]) for name in partitions}
    if error_columns := column_spec.error_columns:
        read_errors = partial(
            read_error_columns, error_columns=error_columns, feature_names=names or ()
        )
        chunks["error_covariances"] = _spill_if_local(_delay_map(read_errors, partitions["rows"]))
    tables = chunks["rows"]
    chunks["rows"] = _spill_if_local(_delay_map(attrgetter("values"), tables))
    if _has_text(selection.collection):
        chunks["censoring"] = _spill_if_local(_delay_map(_get_censoring, tables))
        chunks["text_columns"] = _delay_map(attrgetter("text_columns"), tables)
    return _persist_chunks(chunks)


def _encode_label_chunks(chunks: list[Delayed], encoder: LabelEncoder) -> list[Delayed]:
    """Return the delayed codes that `encoder` assigns to `chunks`, each a `FactorizedLabels`."""
    uniques = compute_delayed(_delay_map(attrgetter("uniques"), chunks))
    code_maps = [encoder.register_labels(chunk_uniques) for chunk_uniques in uniques]
    return _persist_delayed(
        [
            delay_call(partial(_recode_labels, code_map), chunk)
            for code_map, chunk in zip(code_maps, chunks, strict=True)
        ]
    )


def load_dask_collection(
    collection: Any, column_spec: ColumnSpec, pool: ThreadPool, weights_name: str
) -> ValidatedData:
    """Persist and validate the Dask `collection`, with the per-row arrays of `column_spec`."""
    selection = _select_columns(collection, column_spec)
    chunks = _persist_inputs(selection, column_spec, weights_name)
    text_columns = set().union(*compute_delayed(chunks.pop("text_columns", [])))
    metadata = compute_delayed(_delay_map(attrgetter("shape", "dtype"), chunks["rows"]))
    shapes, dtypes = zip(*metadata, strict=True)
    lengths = [shape[0] for shape in shapes]
    check_vector = partial(check_per_row_shape, row_count=sum(lengths))

    if "weights" in chunks:
        chunks["weights"] = _rechunk_rows(
            chunks["weights"], lengths, partial(check_vector, parameter=weights_name)
        )
    elif column_spec.weights is not None:
        weights = to_weight_array(column_spec.weights, sum(lengths), weights_name)
        chunks["weights"] = _distribute_rows(weights, lengths)

    encoder = LabelEncoder()
    if "labels" in chunks:
        codes = _encode_label_chunks(chunks["labels"], encoder)
        chunks["labels"] = _rechunk_rows(codes, lengths, partial(check_vector, parameter="labels"))
    elif column_spec.labels is not None:
        labels = to_label_array(column_spec.labels)
        check_per_row_shape(labels.shape, sum(lengths), "labels")
        chunks["labels"] = _distribute_rows(encoder.encode_labels(labels), lengths)

    if column_spec.error_values is not None:
        check_shape = partial(check_error_shape, n=sum(lengths), d=shapes[0][1])
        if "error_covariances" in chunks:
            error_chunks = _rechunk_rows(chunks["error_covariances"], lengths, check_shape)
        else:
            errors = convert_errors(column_spec.error_values, selection.feature_names)
            check_shape(errors.shape)
            error_chunks = _distribute_rows(errors, lengths)
        chunks["error_covariances"] = error_chunks

    store = PartitionStore(
        partitions=[
            DataBlock(**{name: chunks[name][i] for name in chunks}) for i in range(len(lengths))
        ],
        lengths=lengths,
        column_count=shapes[0][1],
        dtype=np.result_type(*set(dtypes)),
        is_remote=True,
        executor=_execute_on_dask,
    )
    data = validate_partitions(
        store,
        column_names=selection.feature_names,
        categories=encoder.categories if "labels" in chunks else None,
        weight_type=column_spec.weight_type,
        weights_name=weights_name,
        pool=pool,
    )
    if column_spec.columns is None:
        data.row_counts.check_text_columns(text_columns, selection.feature_names)
    return data
