"""`DataBlock`: the per-row arrays that a dataset yields and a backend consumes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.devices import take_indices
from mixtura._utils.dtypes import FloatArray, IntArray


class DataBlock(NamedTuple):
    """Arrays with one entry for each of n rows. An array that the data lacks is None.

    The arrays may be on a device. Every field except `missing_per_row` is a per-row array, which
    datasets slice, filter, shard, transfer and concatenate together with `rows`.

    Attributes:
        rows: (n, d) The values, with NaN for missing ones. A dataset yields them as aligned floats.
        labels: (n,) The component of each row, or -1 where it is unknown.
        weights: (n,) The weight of each row, in float64.
        missing_per_row: The typical number of missing values in a row, or 0 if none is missing.
            A dataset sets it when it reads the block.
        error_covariances: The covariance of each row's measurement error, in float64: (n, 1, d)
            variances or (n, d, d) matrices. It is finite, also where a value is missing.
        censoring: (n, d) In int8, −1 where the true value is at most the entry of `rows`, 1 where
            it is at least that entry, and 0 where the entry is exact or missing.
    """

    rows: FloatArray
    labels: IntArray | None = None
    weights: FloatArray | None = None
    missing_per_row: float = 0.0
    error_covariances: FloatArray | None = None
    censoring: NDArray[np.int8] | None = None

    @property
    def has_inexact_values(self) -> bool:
        """Whether the block has measurement errors or censored values."""
        return self.error_covariances is not None or self.censoring is not None

    def get_arrays(self) -> dict[str, Any]:
        """Return the per-row arrays that are not None, by field name."""
        return {
            name: array
            for name, array in zip(self._fields, self, strict=True)
            if array is not None and name != "missing_per_row"
        }

    def map_arrays(self, function: Callable[[Any], Any]) -> "DataBlock":
        """Return the block with `function` applied to each per-row array that is not None."""
        return DataBlock._make(
            [
                value if value is None or name == "missing_per_row" else function(value)
                for name, value in zip(self._fields, self, strict=True)
            ]
        )

    def select_columns(self, indices: IntArray) -> "DataBlock":
        """Return a copy of the columns at `indices`, with their errors and censoring."""
        block = self._replace(rows=take_indices(self.rows, indices, axis=1))
        if self.censoring is not None:
            block = block._replace(censoring=self.censoring.take(indices, axis=1))
        if self.error_covariances is not None:
            covariances = self.error_covariances.take(indices, axis=2)
            if covariances.shape[1] > 1:
                covariances = covariances.take(indices, axis=1)
            block = block._replace(error_covariances=covariances)
        return block

    def take_rows(self, indices: IntArray) -> "DataBlock":
        """Return a copy of the rows at `indices`."""
        return self.map_arrays(lambda array: take_indices(array, indices))

    def slice_rows(self, row_slice: slice) -> "DataBlock":
        """Return a view of the rows in `row_slice`, without reading or transferring them."""
        return self.map_arrays(lambda array: array[row_slice, ...])
