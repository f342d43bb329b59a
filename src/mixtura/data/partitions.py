"""Partitions of a file, a device array or a Dask collection, and per-partition operations.

A partition is a `DataBlock` as it was stored: its arrays may be on disk or on a device, its rows
are unfiltered, its weights are unscaled, its labels are codes of a `LabelEncoder`, and its
`error_covariances` are an error array, as `measurement_errors.py` defines it.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import (
    Array,
    cast_array,
    detach_gradients,
    get_namespace,
    get_numpy_dtype,
    is_array_api,
    is_cpu_tensor,
    supports_float64,
    take_indices,
    to_device_of,
    to_numpy,
)
from mixtura._utils.dtypes import IntArray
from mixtura._utils.threads import Result, ThreadPool
from mixtura.data.dataset import call_into_list
from mixtura.data.measurement_errors import compute_error_covariances
from mixtura.data.row_filter import RowFilter
from mixtura.data.splitting import (
    MAX_BLOCK_FLOPS,
    MAX_BLOCK_VALUES,
    MIN_BLOCK_ROWS,
    Sharding,
    split_evenly,
)
from mixtura.data.weights import compute_copy_counts
from mixtura.io.disk import DiskArray
from mixtura.io.tables import convert_to_numeric, get_matrix_shape

MAX_FILE_PARTITIONS = 256
DEVICE_PARTITION_VALUES = 2**26  # With smaller partitions, Python overhead would leave a GPU idle.

# A partition, and the second argument of the function that runs on it.
PartitionTask = tuple[DataBlock, Any]
# executor(function, merge, tasks, pool) runs `function` on each task, and merges in order.
Executor = Callable[[Callable[..., Any], Callable[..., Any], list[PartitionTask], ThreadPool], Any]


def is_device_array(data: Any) -> bool:
    """Return whether `data` is an array API array whose memory NumPy cannot view."""
    return is_array_api(data) and not is_cpu_tensor(data)


def to_device_matrix(data: Array) -> Array:
    """Return the array API array `data` with shape (n, d). Raise TypeError if it is complex."""
    xp = get_namespace(data)
    if xp.isdtype(data.dtype, "complex floating"):
        convert_to_numeric(np.empty(0, complex), "The data")  # Raises the same error as for NumPy.
    return xp.reshape(detach_gradients(data), get_matrix_shape(data.shape))


@dataclass(frozen=True, kw_only=True)
class PartitionStore:
    """Partitions, and the executor that runs a function where each is stored.

    Attributes:
        partitions: The stored blocks. For Dask, their arrays are delayed values.
        lengths: The number of rows in each partition.
        column_count: The number of columns.
        dtype: The NumPy dtype of the stored rows.
        is_remote: Whether the rows should stay on their device or cluster.
        executor: Runs tasks on threads, on a device or on Dask.
    """

    partitions: list[DataBlock]
    lengths: list[int]
    column_count: int
    dtype: np.dtype[Any]
    is_remote: bool
    executor: Executor

    @property
    def input_offsets(self) -> IntArray:
        """The index of the first row of each partition, followed by the total number of rows."""
        return np.cumsum([0, *self.lengths])

    def map_reduce(
        self,
        function: Callable[[DataBlock, Any], Result],
        merge: Callable[[Result, Result], Result],
        arguments: Mapping[int, Any],
        pool: ThreadPool,
    ) -> Result:
        """Return `function(partitions[i], arguments[i])` for each key i, reduced with `merge`."""
        tasks = [(self.partitions[i], argument) for i, argument in arguments.items()]
        result: Result = self.executor(function, merge, tasks, pool)
        return result

    def map_partitions(
        self,
        function: Callable[[DataBlock, Any], Result],
        arguments: Mapping[int, Any],
        pool: ThreadPool,
    ) -> dict[int, Result]:
        """Return `function(partitions[i], arguments[i])` under each key i of `arguments`."""
        results = self.map_reduce(partial(call_into_list, function), operator.iadd, arguments, pool)
        return dict(zip(arguments, results, strict=True))


def _execute_on_pool(
    function: Callable[[DataBlock, Any], Result],
    merge: Callable[[Result, Result], Result],
    tasks: list[PartitionTask],
    pool: ThreadPool,
) -> Result:
    return pool.map_reduce(lambda i: function(*tasks[i]), merge, len(tasks))


def _execute_on_calling_thread(
    function: Callable[[DataBlock, Any], Result],
    merge: Callable[[Result, Result], Result],
    tasks: list[PartitionTask],
    _: ThreadPool,
) -> Result:
    """Run `tasks` sequentially, because the current device and stream are thread-local."""
    return _execute_on_pool(function, merge, tasks, ThreadPool(1))


def partition_arrays(arrays: DataBlock) -> PartitionStore:
    """Return a store of views of `arrays`, whose rows are on disk or on a device."""
    n, d = arrays.rows.shape
    is_on_device = is_array_api(arrays.rows)
    if is_on_device:
        partition_count = n * d / DEVICE_PARTITION_VALUES
    else:
        partition_count = min(n * d / MAX_BLOCK_VALUES, MAX_FILE_PARTITIONS)
    row_slices = split_evenly(n, max(math.ceil(partition_count), 1))
    return PartitionStore(
        partitions=[arrays.slice_rows(row_slice) for row_slice in row_slices],
        lengths=[row_slice.stop - row_slice.start for row_slice in row_slices],
        column_count=d,
        dtype=get_numpy_dtype(arrays.rows),
        is_remote=is_on_device,
        executor=_execute_on_calling_thread if is_on_device else _execute_on_pool,
    )


def _read_array(array: Array, on_device: bool) -> Array:
    if isinstance(array, DiskArray):
        return array.read_array()
    return array if on_device else to_numpy(array)


def _take_rows(array: Array, indices: IntArray) -> Array:
    if isinstance(array, DiskArray):
        return array.take_rows(indices)
    return take_indices(array, indices)


def iter_partition_blocks(
    partition: DataBlock, flops_per_row: int = 0, on_device: bool = True
) -> Iterator[DataBlock]:
    """Yield `partition` as NumPy blocks of bounded size and of bounded cost at `flops_per_row`.

    If `on_device`, a partition on a device that supports float64 is yielded as a single block on
    that device, unless it has measurement errors or censored values.
    """
    n, d = partition.rows.shape
    on_device = on_device and not partition.has_inexact_values
    on_device = on_device and is_array_api(partition.rows) and supports_float64(partition.rows)
    count_by_flops = min(n * flops_per_row / MAX_BLOCK_FLOPS, n / MIN_BLOCK_ROWS)
    block_count = 1 if on_device else math.ceil(max(n * d / MAX_BLOCK_VALUES, count_by_flops))
    for row_slice in split_evenly(n, min(block_count, n)):
        yield partition.slice_rows(row_slice).map_arrays(partial(_read_array, on_device=on_device))


class ShardSpec(NamedTuple):
    """The specification of one minibatch, from which each partition computes its row indices."""

    shard_index: int
    shard_count: int
    runs_per_shard: int
    seed: int


class PartitionContext(NamedTuple):
    """The state of a dataset that applies to one of its partitions."""

    row_offset: int  # The index in the dataset of the partition's first kept row.
    labels: IntArray | int | None  # If not None, overrides the stored labels.
    shard: ShardSpec | None  # None selects all rows.


def _select_shard(partition: DataBlock, shard: ShardSpec, row_offset: int) -> DataBlock:
    rng = np.random.default_rng([shard.seed, row_offset])
    row_count = partition.rows.shape[0]
    sharding = Sharding.create_random(row_count, shard.shard_count, rng, shard.runs_per_shard)
    indices = sharding.get_shard_indices(shard.shard_index)
    return partition.map_arrays(partial(_take_rows, indices=indices))


class ValueMap(NamedTuple):
    """An elementwise `function` of NumPy blocks, which gets the rows of `row_filter` in `dtype`."""

    row_filter: RowFilter
    dtype: np.dtype[Any]
    function: Callable[[DataBlock], DataBlock]

    def map_kept_rows(self, block: DataBlock) -> DataBlock:
        """Return `function` of `block`, whose rows have already passed `row_filter`."""
        return self.function(block._replace(rows=cast_array(block.rows, self.dtype)))

    def map_block(self, block: DataBlock) -> DataBlock:
        """Return `function` of the rows of `block` that pass `row_filter`."""
        return self.map_kept_rows(self.row_filter.filter_block(block))


@dataclass(frozen=True, kw_only=True)
class PartitionTransform:
    """The row filter and the array conversions that turn a stored partition into blocks.

    The transform is pickled and runs where the partition is stored. `PartitionedDataset` documents
    its fields.
    """

    value_maps: tuple[ValueMap, ...]
    row_filter: RowFilter
    column_indices: IntArray | None
    dtype: np.dtype[Any]
    missing_per_row: float
    weight_scale: float | None
    label_map: IntArray | None

    @property
    def _drops_rows(self) -> bool:
        is_filtered_earlier = any(value_map.row_filter.is_active for value_map in self.value_maps)
        return is_filtered_earlier or self.row_filter.is_active

    def _iter_stored_blocks(
        self, partition: DataBlock, flops_per_row: int = 0, on_device: bool = True
    ) -> Iterator[DataBlock]:
        return iter_partition_blocks(partition, flops_per_row, on_device and not self.value_maps)

    def _compute_mask(self, block: DataBlock) -> NDArray[np.bool_]:
        """Return the (n,) mask of the kept rows of the stored `block`."""
        mask = np.ones(block.rows.shape[0], bool)
        for value_map in self.value_maps:
            if value_map.row_filter.is_active:
                mask[np.flatnonzero(mask)] = value_map.row_filter.compute_mask(block)
            block = value_map.map_block(block)
        if not self.row_filter.is_active:
            return mask
        final_mask = to_numpy(self.row_filter.compute_mask(block))
        if len(final_mask) == len(mask):
            return final_mask
        mask[np.flatnonzero(mask)] = final_mask
        return mask

    def _convert_block(self, block: DataBlock) -> DataBlock:
        if block.error_covariances is not None:
            covariances = compute_error_covariances(block.error_covariances, block.rows)
            block = block._replace(error_covariances=covariances)
        if block.censoring is not None:  # Kernels are compiled only for writable flags.
            block = block._replace(censoring=np.require(block.censoring, requirements=["C", "W"]))
        if self.column_indices is not None:
            block = block.select_columns(self.column_indices)
        labels = None
        if self.label_map is not None and block.labels is not None:
            label_map = to_device_of(block.labels, self.label_map)
            labels = get_namespace(block.labels).take(label_map, block.labels)
        weights = None
        if self.weight_scale is not None and block.weights is not None:
            weights = block.weights * self.weight_scale
        return block._replace(
            rows=cast_array(block.rows, self.dtype),
            labels=labels,
            weights=weights,
            missing_per_row=self.missing_per_row,
        )

    def _iter_blocks(
        self, partition: DataBlock, context: PartitionContext, flops_per_row: int, on_device: bool
    ) -> Iterator[tuple[DataBlock, slice]]:
        """Yield each nonempty transformed block of `partition`, with its dataset row slice."""
        if context.shard is not None:
            partition = _select_shard(partition, context.shard, context.row_offset)
        start = 0
        for block in self._iter_stored_blocks(partition, flops_per_row, on_device):
            for value_map in self.value_maps:
                block = value_map.map_block(block)
            block = self.row_filter.filter_block(block)
            row_count = block.rows.shape[0]
            if not row_count:
                continue
            block = self._convert_block(block)
            stop = start + row_count
            if context.labels is not None:
                if isinstance(context.labels, int):
                    labels = np.full(row_count, context.labels, np.intp)
                else:
                    labels = np.array(context.labels[start:stop], np.intp)
                block = block._replace(labels=to_device_of(block.rows, labels))
            yield block, slice(context.row_offset + start, context.row_offset + stop)
            start = stop

    def map_reduce(
        self,
        function: Callable[[DataBlock, slice], Result],
        merge: Callable[[Result, Result], Result],
        flops_per_row: int,
        on_device: bool,
        partition: DataBlock,
        context: PartitionContext,
    ) -> Result | None:
        """Return `Dataset.map_reduce` over `partition` alone, or None if it has no kept row."""
        blocks = self._iter_blocks(partition, context, flops_per_row, on_device)
        results = (function(block, row_slice) for block, row_slice in blocks)
        first_result = next(results, None)
        return None if first_result is None else reduce(merge, results, first_result)

    def get_input_indices(self, partition: DataBlock, indices: IntArray) -> IntArray:
        """Return the indices in `partition` of the rows that have `indices` after filtering."""
        if not self._drops_rows:
            return indices
        masks = [self._compute_mask(block) for block in self._iter_stored_blocks(partition)]
        return np.flatnonzero(np.concatenate(masks))[indices]

    def read_rows(self, partition: DataBlock, indices: IntArray) -> DataBlock:
        """Return the kept rows of `partition` at the ascending `indices`, as a NumPy block."""
        input_indices = self.get_input_indices(partition, indices)
        block = partition.map_arrays(lambda array: to_numpy(_take_rows(array, input_indices)))
        for value_map in self.value_maps:
            block = value_map.map_kept_rows(block)
        return self._convert_block(block)

    def _iter_duplicate_counts(self, partition: DataBlock) -> Iterator[IntArray]:
        """Yield the duplicate counts of the kept rows of `partition`, one array per block."""
        assert self.weight_scale is not None
        for block in self._iter_stored_blocks(partition):
            weights = to_numpy(block.weights)
            if self._drops_rows:
                weights = weights[self._compute_mask(block)]
            yield compute_copy_counts(weights * self.weight_scale)

    def count_expanded_rows(self, partition: DataBlock, _: object) -> int:
        """Return the sum of the duplicate counts of the kept rows of `partition`."""
        return sum(
            int(duplicate_counts.sum())
            for duplicate_counts in self._iter_duplicate_counts(partition)
        )

    def map_expanded_indices(self, partition: DataBlock, expanded_indices: IntArray) -> IntArray:
        """Return the index among the kept rows of `partition` for each of `expanded_indices`."""
        indices = np.zeros(len(expanded_indices), np.intp)
        expanded_offset = 0
        for duplicate_counts in self._iter_duplicate_counts(partition):
            indices += duplicate_counts.cumsum().searchsorted(
                expanded_indices - expanded_offset, "right"
            )
            expanded_offset += int(duplicate_counts.sum())
        return indices
