"""The `Dataset` whose rows stay in a file, on a device or on a Dask cluster."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import Result
from mixtura.data.dataset import Dataset, InMemoryDataset, create_dataset_like, round_if_integral
from mixtura.data.partitions import (
    PartitionContext,
    PartitionStore,
    PartitionTransform,
    ShardSpec,
    ValueMap,
)
from mixtura.data.row_filter import RowFilter
from mixtura.data.splitting import RUNS_PER_SHARD, concatenate_blocks
from mixtura.data.weights import compute_copy_counts

MAX_REMOTE_BATCHES = 64  # Each batch is a round trip to a cluster or a device.


def _merge_optional_results(
    merge: Callable[[Result, Result], Result], left: Any, right: Any
) -> Any:
    """Return `merge(left, right)`, or the other operand if one is None (an empty partition)."""
    if left is None:
        return right
    return left if right is None else merge(left, right)


def _collect_block(block: DataBlock, _: slice) -> list[DataBlock]:
    return [block]


@dataclass(frozen=True, kw_only=True)
class PartitionedDataset(Dataset):
    """A dataset that filters and converts each partition of `store` whenever it is read.

    Attributes:
        store: The partitions.
        row_offsets: The number of kept rows before each partition, followed by their total.
        expanded_offsets: The number of expanded rows before each partition, then their total.
        weight_sum: The value of `total_weight`.
        value_maps: The functions that are applied to the stored blocks, in order.
        row_filter: Selects the rows to keep, after `value_maps`.
        is_censored: The value of `has_censoring`.
        weight_scale: The multiplier of the stored weights, or None to omit weights.
        label_map: The label for each stored code, or None to ignore the stored codes.
        label_override: A replacement for the stored labels: an (n,) array, or one label for all.
        shard: In a minibatch, the rows of each partition that `map_reduce` reads.
    """

    store: PartitionStore
    row_offsets: IntArray
    expanded_offsets: IntArray
    weight_sum: float
    value_maps: tuple[ValueMap, ...] = ()
    row_filter: RowFilter
    is_censored: bool = False
    weight_scale: float | None = None
    label_map: IntArray | None = None
    label_override: IntArray | int | None = None
    shard: ShardSpec | None = None

    @property
    def transform(self) -> PartitionTransform:
        """The picklable filter and conversion settings that are applied to each partition."""
        return PartitionTransform(
            value_maps=self.value_maps,
            row_filter=self.row_filter,
            column_indices=self.column_indices,
            dtype=self.dtype,
            missing_per_row=self.missing_per_row,
            weight_scale=self.weight_scale,
            label_map=self.label_map,
        )

    @property
    def shape(self) -> tuple[int, int]:
        d = self.store.column_count if self.column_indices is None else len(self.column_indices)
        return int(self.row_offsets[-1]), d

    @property
    def total_weight(self) -> float:
        return self.weight_sum

    @property
    def expanded_row_count(self) -> int:
        return int(self.expanded_offsets[-1])

    @property
    def has_weights(self) -> bool:
        return self.weight_scale is not None

    @property
    def has_labels(self) -> bool:
        return self.label_override is not None or self.label_map is not None

    @property
    def has_errors(self) -> bool:
        return self.store.partitions[0].error_covariances is not None

    @property
    def has_censoring(self) -> bool:
        return self.is_censored

    @property
    def is_remote(self) -> bool:
        return self.store.is_remote

    def replace_labels(self, labels: IntArray | int | None) -> Self:
        return replace(self, label_override=labels, label_map=None)

    def map_labels(self, label_map: IntArray) -> Self:
        if self.label_map is not None:
            return replace(self, label_map=label_map[self.label_map])
        assert self.label_override is not None
        labels = label_map[self.label_override]
        return self.replace_labels(labels if labels.ndim else int(labels))

    def map_values(self, function: Callable[[DataBlock], DataBlock]) -> Self:
        assert self.column_indices is None
        rows = np.empty((0, self.shape[1]), self.dtype)
        censoring = np.empty(rows.shape, np.int8) if self.is_censored else None
        template = function(DataBlock(rows, censoring=censoring))
        return replace(
            self,
            dtype=template.rows.dtype,
            value_maps=(*self.value_maps, ValueMap(self.row_filter, self.dtype, function)),
            row_filter=RowFilter(),
            is_censored=template.censoring is not None,
        )

    def _get_label_override(self, indices: slice | IntArray) -> IntArray | int | None:
        if isinstance(self.label_override, np.ndarray):
            return self.label_override[indices]
        return self.label_override

    def map_reduce(
        self,
        function: Callable[[DataBlock, slice], Result],
        merge: Callable[[Result, Result], Result],
        flops_per_row: int,
        on_device: bool = False,
    ) -> Result:
        contexts = {}
        for i in np.flatnonzero(np.diff(self.row_offsets)).tolist():
            start, stop = self.row_offsets[i : i + 2].tolist()
            labels = self._get_label_override(slice(start, stop))
            contexts[i] = PartitionContext(start, labels, self.shard)
        reduce_partition = partial(
            self.transform.map_reduce, function, merge, flops_per_row, on_device
        )
        result: Result | None = self.store.map_reduce(
            reduce_partition, partial(_merge_optional_results, merge), contexts, self.pool
        )
        if result is None:  # The shard is empty.
            return function(self.read_block(slice(0)), slice(0, 0))
        return result

    def _query_partitions(
        self,
        function: Callable[[DataBlock, IntArray], Result],
        indices: IntArray,
        offsets: IntArray,
    ) -> dict[int, Result]:
        """Return `function(partition, local_indices)`, keyed by partition index.

        `indices` must be ascending. Partition i receives the `indices` in [`offsets[i]`, `offsets[i
        + 1]`), minus `offsets[i]`. A partition that receives none is skipped.
        """
        boundaries = indices.searchsorted(offsets)
        local_indices = {
            i: indices[boundaries[i] : boundaries[i + 1]] - offsets[i]
            for i in np.flatnonzero(np.diff(boundaries)).tolist()
        }
        return self.store.map_partitions(function, local_indices, self.pool)

    def select_rows(self, indices: slice | IntArray) -> InMemoryDataset:
        n, d = self.shape
        if isinstance(indices, slice):
            indices = np.arange(*indices.indices(n))
        if not len(indices) and self.has_inexact_values:  # One row gives the shapes of the arrays.
            return self.select_rows(slice(1)).select_rows(slice(0))
        if not len(indices):
            block = DataBlock(np.empty((0, d), self.dtype), missing_per_row=self.missing_per_row)
            return create_dataset_like(block, self)
        order = np.argsort(indices, kind="stable")
        blocks = self._query_partitions(self.transform.read_rows, indices[order], self.row_offsets)
        subset = create_dataset_like(concatenate_blocks(list(blocks.values()), order), self)
        labels = self._get_label_override(indices)
        return subset if labels is None else subset.replace_labels(labels)

    def remove_rows(self, indices: IntArray, limits: FloatArray) -> Self:
        removed_rows = self.select_rows(indices)
        duplicate_counts = np.ones_like(indices)
        if removed_rows.weights is not None and self.expanded_row_count != self.shape[0]:
            duplicate_counts = compute_copy_counts(removed_rows.weights)
        removed_row_offsets = indices.searchsorted(self.row_offsets)
        removed_expanded_offsets = np.r_[0, duplicate_counts.cumsum()][removed_row_offsets]
        label_override = self.label_override
        if isinstance(label_override, np.ndarray):
            label_override = np.delete(label_override, indices)
        return replace(
            self,
            row_offsets=self.row_offsets - removed_row_offsets,
            expanded_offsets=self.expanded_offsets - removed_expanded_offsets,
            weight_sum=round_if_integral(self.weight_sum - removed_rows.total_weight),
            row_filter=self.row_filter._replace(limits=limits),
            label_override=label_override,
        )

    def get_input_indices(self, indices: IntArray) -> IntArray:
        input_offsets = self.store.input_offsets
        if self.shape[0] == input_offsets[-1]:
            return indices
        local_indices = self._query_partitions(
            self.transform.get_input_indices, indices, self.row_offsets
        )
        return np.concatenate([input_offsets[i] + local_indices[i] for i in local_indices])

    def map_expanded_indices(self, expanded_indices: IntArray) -> IntArray:
        if self.expanded_row_count == self.shape[0]:
            return expanded_indices
        local_indices = self._query_partitions(
            self.transform.map_expanded_indices, expanded_indices, self.expanded_offsets
        )
        return np.concatenate([self.row_offsets[i] + local_indices[i] for i in local_indices])

    def _iter_shards(self, shard_count: int, rng: np.random.Generator) -> Iterator[Self]:
        partition_count = np.count_nonzero(np.diff(self.row_offsets))
        runs_per_partition = math.ceil(RUNS_PER_SHARD / partition_count)
        seed = int(rng.integers(2**63))
        for shard_index in rng.permutation(shard_count).tolist():
            yield replace(self, shard=ShardSpec(shard_index, shard_count, runs_per_partition, seed))

    def iter_batches(self, batch_count: int, rng: np.random.Generator) -> Iterator[Dataset]:
        if self.is_remote:
            yield from self._iter_shards(min(batch_count, MAX_REMOTE_BATCHES), rng)
            return
        # A file is read in the largest shards that fit in memory, and each is split into batches.
        shard_count = math.ceil(self.shape[0] / self.max_rows_in_memory)
        batches_per_shard = math.ceil(batch_count / shard_count)
        for shard in self._iter_shards(shard_count, rng):
            block = concatenate_blocks(shard.map_reduce(_collect_block, operator.iadd, 0))
            yield from create_dataset_like(block, self).iter_batches(batches_per_shard, rng)
