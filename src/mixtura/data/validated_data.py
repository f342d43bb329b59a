"""`ValidatedData`: a dataset with the schema, row counts and diagnostics of its validation."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import is_outside_box
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.data.ranges import compute_column_bounds, get_default_dtype, select_working_dtype
from mixtura.data.row_filter import RowCounts
from mixtura.io.tables import Table


@dataclass(frozen=True, kw_only=True)
class ValidatedData:
    """The validated input, excluding rows with negligible weight or only missing values.

    Attributes:
        dataset: The kept rows. Any labels in it are indices into `label_values`. A fit uses
            `create_dataset`, which also sets the dtype and the thread pool.
        schema: A table with the names and the dtype of the columns. Its two rows are a lower and
            an upper bound of the kept values of each column.
        input_row_count: The number of rows, including the dropped ones.
        weight_type: "frequency" or "sampling", or None if no weights were passed.
        label_values: The original label values: the distinct values if `dataset` has labels, and
            otherwise one value per kept row. None if no labels were passed.
        row_counts: The numbers of dropped and incomplete rows.
        notes: Diagnostics from reading and validating the input.
    """

    dataset: Dataset
    schema: Table
    input_row_count: int
    weight_type: str | None
    label_values: NDArray[Any] | None
    row_counts: RowCounts
    notes: tuple[str, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return self.dataset.shape

    @property
    def expanded_row_count(self) -> int:
        return self.dataset.expanded_row_count

    @property
    def missing_per_row(self) -> float:
        return self.dataset.missing_per_row

    @property
    def column_names(self) -> tuple[str, ...] | None:
        return self.schema.names

    @property
    def is_remote(self) -> bool:
        return self.dataset.is_remote

    @property
    def is_in_memory(self) -> bool:
        return isinstance(self.dataset, InMemoryDataset)

    @property
    def has_weights(self) -> bool:
        """Whether weights were passed, even if all are 0 or 1 and `dataset` therefore has none."""
        return self.weight_type is not None

    @property
    def has_row_labels(self) -> bool:
        """Whether `label_values` has an entry for each row, rather than for each distinct label."""
        return self.label_values is not None and not self.dataset.has_labels

    @property
    def rows(self) -> NDArray[Any]:
        """The (n, d) kept rows. Unless `is_in_memory`, each access loads them into memory."""
        return self.dataset.load_into_memory().rows

    @property
    def weights(self) -> FloatArray | None:
        """The scaled weights of `rows`, or None if all are 1."""
        return self.dataset.load_into_memory().weights

    def create_dataset(
        self,
        pool: ThreadPool,
        components: IntArray | None = None,
        dtype: np.dtype[Any] | None = None,
    ) -> Dataset:
        """Return `dataset` with the thread pool, the component labels and the dtype of a fit.

        Args:
            pool: The threads that process blocks.
            components: The component index for each of `label_values`, or None to omit labels.
            dtype: The dtype of the blocks. By default it is chosen by `select_working_dtype`,
                which raises ValueError if a variance would overflow or underflow.
        """
        if dtype is None:
            dtype = select_working_dtype(self.schema)
        dataset = replace(self.dataset, dtype=dtype, pool=pool)
        if components is None:
            return dataset.without_labels
        if dataset.has_labels:
            return dataset.map_labels(components)
        return dataset.replace_labels(components)

    def get_input_indices(self, indices: IntArray) -> IntArray:
        """Return the indices in the input of the kept rows at the ascending `indices`."""
        return self.dataset.get_input_indices(indices)

    def _get_kept_indexer(self) -> slice | IntArray:
        n = self.shape[0]
        return slice(None) if n == self.input_row_count else self.get_input_indices(np.arange(n))

    def select_kept_rows(self, values: NDArray[Any]) -> NDArray[Any]:
        """Return the entries of `values` at the kept rows. `values` has one entry per input row."""
        return values[self._get_kept_indexer()]

    def scatter_to_input_rows(self, values: Any, fill_value: Any) -> NDArray[Any]:
        """Return an array with `values` at the kept rows and `fill_value` at the dropped rows.

        The result has `input_row_count` rows and the dtype of `fill_value`.
        """
        result = np.full((self.input_row_count, *np.shape(values)[1:]), fill_value)
        result[self._get_kept_indexer()] = values
        return result

    def reorder_rows(self, order: IntArray) -> Self:
        """Return the data with the kept rows permuted by `order` and renumbered from 0.

        The data must be in memory and have no labels.
        """
        assert isinstance(self.dataset, InMemoryDataset)
        arrays = self.dataset.arrays.take_rows(order)
        return replace(
            self,
            dataset=replace(self.dataset, arrays=arrays, input_indices=None),
            input_row_count=len(order),
        )


def create_unchecked_dataset(
    data: ValidatedData, pool: ThreadPool, components: IntArray | None = None
) -> Dataset:
    """Return `data.create_dataset(pool, components)` without the check of the value range."""
    return data.create_dataset(pool, components, get_default_dtype(data.schema))


def _find_block_rows_outside(
    limits: FloatArray, block: DataBlock, row_slice: slice
) -> list[IntArray]:
    return [row_slice.start + np.flatnonzero(is_outside_box(block.rows, limits))]


def find_rows_outside(dataset: Dataset, limits: FloatArray) -> IntArray:
    """Return the ascending indices of the rows with a value outside the (2, d) `limits`."""
    find_in_block = partial(_find_block_rows_outside, limits)
    (indices,) = dataset.map_concatenate(find_in_block, flops_per_row=20 * dataset.shape[1])
    return indices


def remove_rows(data: ValidatedData, indices: IntArray, limits: FloatArray) -> ValidatedData:
    """Return `data` without the rows that have a value outside the (2, d) `limits`.

    `indices` must be the result of `find_rows_outside` for `limits`.
    """
    dataset = data.dataset.remove_rows(indices, limits)
    if isinstance(dataset, InMemoryDataset):
        bounds = compute_column_bounds(dataset.rows, data.missing_per_row > 0)
    else:
        bounds = limits.astype(data.schema.values.dtype)
    schema = Table(bounds, data.column_names)
    label_values = data.label_values
    if label_values is not None and data.has_row_labels:
        label_values = np.delete(label_values, indices)
    return replace(data, dataset=dataset, schema=schema, label_values=label_values)
