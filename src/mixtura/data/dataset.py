"""The `Dataset` interface, through which a fit reads its rows, and its in-memory implementation."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import cast_array
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import cached_property, replace
from mixtura._utils.threads import Result, ThreadPool
from mixtura.data.splitting import (
    MAX_BLOCK_FLOPS,
    MAX_BLOCK_VALUES,
    MIN_BLOCK_FLOPS,
    MIN_BLOCK_ROWS,
    PREFERRED_MIN_BLOCK_ROWS,
    TARGET_BLOCK_COUNT,
    Sharding,
    split_evenly,
)
from mixtura.data.weights import (
    MIN_DUPLICATING_WEIGHT,
    compute_copy_counts,
    scale_to_effective_size,
)

ALL_ROWS = slice(None)
MAX_VALUES_IN_MEMORY = 2**21  # The maximum size of a sample, or of any other per-row array.
MAP_FLOPS_PER_VALUE = 300  # The cost of a logarithm or a similar function in NumPy.


def round_if_integral(total_weight: float) -> float:
    """Return `total_weight` as an int if it is integral up to rounding error, else unchanged."""
    nearest = round(total_weight)
    return nearest if math.isclose(total_weight, nearest, rel_tol=1e-12) else total_weight


def call_into_list(function: Callable[..., Result], *arguments: Any) -> list[Result]:
    """Return `[function(*arguments)]`, so that `operator.iadd` collects results in order."""
    return [function(*arguments)]


def _compute_weight_range(block: DataBlock, _: slice) -> list[FloatArray]:
    weights = np.ones(1) if block.weights is None else block.weights
    return [np.array([weights.min(), weights.max()])]


def _draw_poisson_sample(
    base_rate: float, weight_rate: float, seed: int, block: DataBlock, row_slice: slice
) -> tuple[IntArray, FloatArray]:
    """Return the dataset indices and Horvitz-Thompson weights of a Poisson sample of `block`.

    A row of weight w has inclusion probability min(`base_rate` + `weight_rate` * w, 1). `row_slice`
    is the position of `block` in the dataset, and `seed` seeds the random stream.
    """
    assert block.weights is not None
    probabilities = np.minimum(base_rate + weight_rate * block.weights, 1)
    # Row i uses draw i of the stream, so the sample is independent of the block boundaries.
    bit_generator = np.random.PCG64(seed)
    bit_generator.advance(row_slice.start)
    uniform_draws = np.random.Generator(bit_generator).random(len(probabilities))
    indices = np.flatnonzero(uniform_draws < probabilities)
    return row_slice.start + indices, block.weights[indices] / probabilities[indices]


@dataclass(frozen=True, kw_only=True)
class Dataset(ABC):
    """Rows and their per-row arrays, read as `DataBlock`s.

    Block boundaries depend only on the shape of the data and the cost of a row, so results are
    bitwise identical for every thread count. A row with frequency weight w represents max(round(w),
    1) duplicates, which are called *expanded rows*.

    Attributes:
        dtype: The dtype to which rows are cast when they are read.
        pool: The threads that process blocks.
        column_indices: The indices of the columns to read, or None for all.
        missing_per_row: The cubic mean of the NaN count per row; 0 only if no row has any.
        has_sampling_weights: Whether each row is one observation, regardless of its weight.
    """

    dtype: np.dtype[Any]
    pool: ThreadPool
    column_indices: IntArray | None = None
    missing_per_row: float = 0.0
    has_sampling_weights: bool = False

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """The numbers of rows and columns, (n, d)."""

    @property
    @abstractmethod
    def total_weight(self) -> float:
        """The sum of the weights, or n if there are none."""

    @property
    @abstractmethod
    def expanded_row_count(self) -> int:
        """The number of rows after frequency weights are expanded into duplicates."""

    @property
    @abstractmethod
    def has_weights(self) -> bool:
        """Whether blocks have `weights`."""

    @property
    @abstractmethod
    def has_labels(self) -> bool:
        """Whether blocks have `labels`."""

    @property
    def has_errors(self) -> bool:
        """Whether blocks have `error_covariances`."""
        return False

    @property
    def has_censoring(self) -> bool:
        """Whether blocks have `censoring`."""
        return False

    @property
    def has_inexact_values(self) -> bool:
        """Whether blocks have measurement errors or censored values."""
        return self.has_errors or self.has_censoring

    @abstractmethod
    def map_reduce(
        self,
        function: Callable[[DataBlock, slice], Result],
        merge: Callable[[Result, Result], Result],
        flops_per_row: int,
        on_device: bool = False,
    ) -> Result:
        """Return `function(block, row_slice)` for each block, reduced in order with `merge`.

        Both callables must be picklable, as they may run on other machines. `flops_per_row` sets
        the size of the blocks. Arrays on a device are copied to NumPy unless `on_device` is true.
        """

    @abstractmethod
    def select_rows(self, indices: slice | IntArray) -> "InMemoryDataset":
        """Return the rows at `indices` as a dataset in memory."""

    @abstractmethod
    def remove_rows(self, indices: IntArray, limits: FloatArray) -> Self:
        """Return the dataset without the rows that have a value outside the (2, d) `limits`.

        `indices` must be the ascending indices of exactly these rows.
        """

    @abstractmethod
    def iter_batches(self, batch_count: int, rng: np.random.Generator) -> Iterator["Dataset"]:
        """Yield about `batch_count` disjoint minibatches, each a stratified sample from `rng`."""

    @abstractmethod
    def replace_labels(self, labels: IntArray | int | None) -> Self:
        """Return the dataset with `labels`: an (n,) array, one label for all rows, or None."""

    @abstractmethod
    def map_labels(self, label_map: IntArray) -> Self:
        """Return the dataset with each label j replaced by `label_map[j]`."""

    @abstractmethod
    def map_values(self, function: Callable[[DataBlock], DataBlock]) -> Self:
        """Return the dataset with `function` applied to its blocks, as `map_data` describes.

        The result has the dtype that `function` returns. `column_indices` must be None.
        """

    @abstractmethod
    def map_expanded_indices(self, expanded_indices: IntArray) -> IntArray:
        """Return the row index of each expanded row in the ascending `expanded_indices`."""

    @abstractmethod
    def get_input_indices(self, indices: IntArray) -> IntArray:
        """Return the indices that the rows at the ascending `indices` had before filtering."""

    @property
    def is_remote(self) -> bool:
        """Whether the rows are on a device or a cluster that is selected per calling thread."""
        return False

    @property
    def max_rows_in_memory(self) -> int:
        """The maximum row count of a sample, or of any other per-row array."""
        n, d = self.shape
        return min(n, max(MAX_VALUES_IN_MEMORY // d, 1))

    @cached_property
    def weight_range(self) -> tuple[float, float]:
        """The minimum and the maximum weight."""
        (extremes,) = self.map_concatenate(_compute_weight_range, flops_per_row=1)
        return float(extremes.min()), float(extremes.max())

    @property
    def without_labels(self) -> Self:
        """The dataset with its labels removed."""
        return self.replace_labels(None) if self.has_labels else self

    def with_dtype(self, dtype: np.dtype[Any]) -> Self:
        """Return the dataset whose rows are read as `dtype`."""
        return self if dtype == self.dtype else replace(self, dtype=dtype)

    def get_single_block(self, flops_per_row: int) -> DataBlock | None:
        """Return all rows as one block, or None unless they are in memory and fit in one block.

        `flops_per_row` determines the block count.
        """
        return None

    def read_block(self, indices: slice | IntArray = ALL_ROWS) -> DataBlock:
        """Return the rows at `indices` as a block of NumPy arrays."""
        return self.select_rows(indices).read_block()

    def load_into_memory(self) -> "InMemoryDataset":
        """Return all rows as a dataset in memory."""
        return self.select_rows(ALL_ROWS)

    def map_concatenate(
        self, function: Callable[[DataBlock, slice], Sequence[NDArray[Any]]], flops_per_row: int
    ) -> list[NDArray[Any]]:
        """Return the arrays of `function(block, row_slice)`, each concatenated over the blocks.

        `flops_per_row` determines the block size.
        """
        outputs = self.map_reduce(partial(call_into_list, function), operator.iadd, flops_per_row)
        return [np.concatenate(arrays) for arrays in zip(*outputs, strict=True)]

    def expand_frequency_weights(self) -> "InMemoryDataset":
        """Return an in-memory dataset with each row repeated by its rounded frequency weight."""
        if self.expanded_row_count == self.shape[0]:
            return self.load_into_memory()
        indices = self.map_expanded_indices(np.arange(self.expanded_row_count))
        return self.select_single_copies(indices)

    def select_single_copies(self, indices: IntArray) -> "InMemoryDataset":
        """Return the rows at `indices`, each with its weight divided by its duplicate count."""
        subset = self.select_rows(indices)
        if subset.weights is None or self.expanded_row_count == self.shape[0]:
            return subset
        weights = subset.weights / compute_copy_counts(subset.weights)
        return subset.replace_arrays(weights=None if (weights == 1).all() else weights)

    def sample_rows(self, sample_size: int, rng: np.random.Generator) -> "InMemoryDataset":
        """Return about `sample_size` expanded rows, drawn from `rng` without replacement."""
        if sample_size >= self.expanded_row_count:
            return self.select_rows(ALL_ROWS).expand_frequency_weights()
        if self.has_sampling_weights:
            indices, weights = self.sample_indices_by_weight(sample_size, rng)
            sample = self.select_rows(indices)
            return sample.replace_arrays(weights=scale_to_effective_size(weights))
        return self.select_single_copies(self.sample_indices(sample_size, rng))

    def sample_indices(self, sample_size: int, rng: np.random.Generator) -> IntArray:
        """Return the ascending row indices of `sample_size` expanded rows, drawn from `rng`.

        Expanded rows are drawn without replacement, so a weighted row's index can repeat.
        """
        draws = rng.choice(self.expanded_row_count, sample_size, replace=False, shuffle=False)
        return self.map_expanded_indices(np.sort(draws))

    def sample_indices_by_weight(
        self, sample_size: int, rng: np.random.Generator
    ) -> tuple[IntArray, FloatArray]:
        """Return the ascending indices of about `sample_size` rows, and Horvitz-Thompson weights.

        Half of the sample is drawn in proportion to the sampling weights, because a uniform sample
        would omit rare rows of large weight. The other half is drawn uniformly, because rows of
        small weight may form a cluster.
        """
        base_rate = sample_size / 2 / self.shape[0]
        weight_rate = sample_size / 2 / self.total_weight
        seed = int(rng.integers(2**63))
        draw_sample = partial(_draw_poisson_sample, base_rate, weight_rate, seed)
        indices, weights = self.map_concatenate(draw_sample, flops_per_row=10)
        return indices, weights


@dataclass(frozen=True)
class InMemoryDataset(Dataset):
    """A dataset of NumPy arrays.

    Attributes:
        arrays: All rows, in any real dtype and memory layout, with their per-row arrays. They may
            be the caller's memory, and are never modified.
        input_indices: The index of each row before filtering, or None if no row was dropped.
    """

    arrays: DataBlock
    input_indices: IntArray | None = None

    @property
    def rows(self) -> NDArray[Any]:
        """The rows as stored, before `column_indices` and `dtype` are applied."""
        return self.arrays.rows

    @property
    def labels(self) -> IntArray | None:
        return self.arrays.labels

    @property
    def weights(self) -> FloatArray | None:
        return self.arrays.weights

    @cached_property
    def shape(self) -> tuple[int, int]:
        n, d = self.arrays.rows.shape
        return n, d if self.column_indices is None else len(self.column_indices)

    @cached_property
    def total_weight(self) -> float:
        if self.weights is None:
            return len(self.rows)
        return round_if_integral(float(self.weights.sum()))

    @cached_property
    def _duplicate_counts(self) -> IntArray | None:
        """The (n,) duplicate count of each row, or None if every count is 1."""
        if self.weights is None or self.has_sampling_weights:
            return None
        if self.weights.max(initial=0) < MIN_DUPLICATING_WEIGHT:
            return None
        return compute_copy_counts(self.weights)

    @cached_property
    def expanded_row_count(self) -> int:
        return (
            len(self.rows) if self._duplicate_counts is None else int(self._duplicate_counts.sum())
        )

    @property
    def has_weights(self) -> bool:
        return self.arrays.weights is not None

    @property
    def has_labels(self) -> bool:
        return self.arrays.labels is not None

    @property
    def has_errors(self) -> bool:
        return self.arrays.error_covariances is not None

    @property
    def has_censoring(self) -> bool:
        return self.arrays.censoring is not None

    def replace_arrays(self, **arrays: Any) -> Self:
        """Return the dataset with the `DataBlock` fields in `arrays`, such as weights, replaced."""
        return replace(self, arrays=self.arrays._replace(**arrays))

    def replace_labels(self, labels: IntArray | int | None) -> Self:
        if isinstance(labels, int):
            # `np.broadcast_to` would take as long as an E-step on a small dataset.
            buffer = np.intp(labels).tobytes()
            labels = np.ndarray(len(self.rows), np.intp, buffer, strides=(0,))
        return self.replace_arrays(labels=labels)

    def map_labels(self, label_map: IntArray) -> Self:
        assert self.labels is not None
        return self.replace_arrays(labels=label_map[self.labels])

    def map_values(self, function: Callable[[DataBlock], DataBlock]) -> Self:
        assert self.column_indices is None
        template = function(self.read_block(slice(0)))
        rows = np.empty(self.shape, template.rows.dtype)
        censoring = None if template.censoring is None else np.empty(self.shape, np.int8)

        def store_mapped_block(block: DataBlock, row_slice: slice) -> None:
            mapped_block = function(block)
            rows[row_slice] = mapped_block.rows
            if censoring is not None:
                assert mapped_block.censoring is not None
                censoring[row_slice] = mapped_block.censoring

        self.map_reduce(store_mapped_block, lambda *_: None, MAP_FLOPS_PER_VALUE * self.shape[1])
        return self.replace_arrays(rows=rows, censoring=censoring).with_dtype(rows.dtype)

    def split_into_blocks(self, flops_per_row: int) -> list[slice]:
        """Return the row slice of each block, for a computation that costs `flops_per_row`."""
        n, d = self.shape
        flops = n * flops_per_row
        if flops < MIN_BLOCK_FLOPS and n * d < MAX_BLOCK_VALUES:
            return [slice(0, n)]
        min_interruptible_block_count = max(TARGET_BLOCK_COUNT, flops / MAX_BLOCK_FLOPS)
        count_by_flops = min(flops / MIN_BLOCK_FLOPS, min_interruptible_block_count)
        # flops_per_row / d² grows with the number of components, as does the cost of a merge.
        amortizing_rows = min(
            128 * flops_per_row / d**2,
            8 * MAX_BLOCK_FLOPS / flops_per_row,
            PREFERRED_MIN_BLOCK_ROWS,
        )
        count_by_rows = n / max(amortizing_rows, MIN_BLOCK_ROWS)
        block_count = max(min(count_by_flops, count_by_rows), n * d / MAX_BLOCK_VALUES, 1)
        # A power of two divides evenly among common core counts.
        return split_evenly(n, 1 << (int(block_count).bit_length() - 1))

    def get_single_block(self, flops_per_row: int) -> DataBlock | None:
        return self.read_block() if len(self.split_into_blocks(flops_per_row)) == 1 else None

    def read_block(self, indices: slice | IntArray = ALL_ROWS) -> DataBlock:
        # Slicing is a large part of the cost of a pass over a small dataset.
        if indices is ALL_ROWS:
            block = self.arrays
        elif isinstance(indices, slice):
            block = self.arrays.slice_rows(indices)
        else:
            block = self.arrays.take_rows(indices)
        if self.column_indices is not None:
            block = block.select_columns(self.column_indices)
        labels = block.labels
        if labels is not None and not labels.flags.writeable:
            labels = labels.copy()  # Kernels are compiled only for writable labels.
        rows = cast_array(block.rows, self.dtype)
        is_unchanged = rows is block.rows and labels is block.labels
        if is_unchanged and block.missing_per_row == self.missing_per_row:
            return block
        return block._replace(rows=rows, labels=labels, missing_per_row=self.missing_per_row)

    def map_reduce(
        self,
        function: Callable[[DataBlock, slice], Result],
        merge: Callable[[Result, Result], Result],
        flops_per_row: int,
        on_device: bool = False,
    ) -> Result:
        row_slices = self.split_into_blocks(flops_per_row)
        indices = [ALL_ROWS] if len(row_slices) == 1 else row_slices
        return self.pool.map_reduce(
            lambda i: function(self.read_block(indices[i]), row_slices[i]),
            merge,
            len(row_slices),
        )

    def select_rows(self, indices: slice | IntArray) -> "InMemoryDataset":
        return create_dataset_like(self.read_block(indices), self)

    def remove_rows(self, indices: IntArray, limits: FloatArray) -> Self:
        kept_indices = np.delete(np.arange(len(self.rows)), indices)
        return replace(
            self,
            arrays=self.arrays.take_rows(kept_indices),
            input_indices=self.get_input_indices(kept_indices),
        )

    def load_into_memory(self) -> Self:
        return self

    def iter_batches(self, batch_count: int, rng: np.random.Generator) -> Iterator[Dataset]:
        sharding = Sharding.create_random(len(self.rows), batch_count, rng)
        shard_order = rng.permutation(batch_count).tolist()
        return (self.select_rows(sharding.get_shard_indices(i)) for i in shard_order)

    def map_expanded_indices(self, expanded_indices: IntArray) -> IntArray:
        if self._duplicate_counts is None:
            return expanded_indices
        return self._duplicate_counts.cumsum().searchsorted(expanded_indices, "right")

    def get_input_indices(self, indices: IntArray) -> IntArray:
        return indices if self.input_indices is None else self.input_indices[indices]


def create_dataset_like(block: DataBlock, template: Dataset) -> InMemoryDataset:
    """Return `block` as a dataset with the dtype, thread pool and weight type of `template`."""
    return InMemoryDataset(
        block,
        dtype=template.dtype,
        pool=template.pool,
        missing_per_row=block.missing_per_row,
        has_sampling_weights=template.has_sampling_weights and block.weights is not None,
    )


def apply_to_blocks(
    function: Callable[[DataBlock, slice], None],
    rows: NDArray[Any],
    dtype: np.dtype[Any],
    flops_per_row: int,
    threads: int | None,
) -> None:
    """Call `function(block, row_slice)` on each block of `rows`, cast to `dtype`, in any order.

    `flops_per_row` determines the block size, and `threads` is the thread count.
    """
    with ThreadPool(threads) as pool:
        dataset = InMemoryDataset(DataBlock(rows), dtype=dtype, pool=pool)
        dataset.map_reduce(function, lambda *_: None, flops_per_row)
