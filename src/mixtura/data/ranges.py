"""The range of each column, and the floating-point precision that this range requires."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.devices import Array, get_namespace, to_numpy
from mixtura._utils.dtypes import FLOAT32, FLOAT64, FloatArray
from mixtura._utils.formatting import format_column
from mixtura.io.tables import Table

# The minimum span of a column and the maximum magnitude for which sums of squares neither underflow
# nor overflow.
FLOAT32_RANGE = 1e-10, 1e15
FLOAT64_RANGE = 1e-140, 1e140
# The number of rows that are reduced as one, because NumPy reduces short rows slowly.
REDUCTION_GROUP_ROWS = 128


def _reduce_rows(reduction: np.ufunc, rows: NDArray[Any], **options: Any) -> NDArray[Any]:
    """Return `reduction.reduce(rows, **options)` over the rows of an (n, d) array."""
    n, d = rows.shape
    if n > d * REDUCTION_GROUP_ROWS:
        grouped_count = n - n % REDUCTION_GROUP_ROWS
        groups = rows[:grouped_count].reshape(-1, REDUCTION_GROUP_ROWS, d)
        rows = np.concatenate([reduction.reduce(groups), rows[grouped_count:]])
    reduced: NDArray[Any] = reduction.reduce(rows, **options)
    return reduced


def compute_column_bounds(rows: Array, has_missing: bool) -> NDArray[Any]:
    """Return the minimum and the maximum of each column of `rows`, with shape (2, d).

    If `has_missing`, NaN is ignored, and a column of only NaN has the bounds ∞ and −∞. Otherwise
    a column with a NaN has NaN bounds.
    """
    if not isinstance(rows, np.ndarray):
        xp = get_namespace(rows)
        lows = xp.where(xp.isnan(rows), np.inf, rows) if has_missing else rows
        highs = xp.where(xp.isnan(rows), -np.inf, rows) if has_missing else rows
        return np.array([to_numpy(xp.min(lows, axis=0)), to_numpy(xp.max(highs, axis=0))])
    if not has_missing:
        return np.array([_reduce_rows(np.minimum, rows), _reduce_rows(np.maximum, rows)])
    return np.array(
        [_reduce_rows(np.fmin, rows, initial=np.inf), _reduce_rows(np.fmax, rows, initial=-np.inf)]
    )


def merge_bounds(left: FloatArray, right: FloatArray) -> FloatArray:
    """Return the smallest (2, d) bounds that contain both `left` and `right`."""
    return np.array([np.minimum(left[0], right[0]), np.maximum(left[1], right[1])])


def get_machine_epsilon(table: Table) -> float:
    """Return the machine epsilon of the dtype of `table`, and at least that of float64."""
    dtype = table.values.dtype
    is_low_precision = dtype.kind == "f" and dtype.itemsize < FLOAT64.itemsize
    return float(np.finfo(dtype if is_low_precision else np.float64).eps)


def get_default_dtype(table: Table) -> np.dtype[Any]:
    """Return float32 if `table` is float32, and otherwise float64, regardless of its values."""
    dtype = table.values.dtype
    return FLOAT32 if dtype.kind == "f" and dtype.itemsize == FLOAT32.itemsize else FLOAT64


def select_working_dtype(schema: Table) -> np.dtype[Any]:
    """Return float32 if `schema` is float32 and within `FLOAT32_RANGE`, and otherwise float64.

    The two rows of `schema` are the minimum and the maximum of each column.

    Raises:
        ValueError: The variance of a column would overflow or underflow in float64.
    """
    if schema.values.dtype.kind != "f":
        return FLOAT64
    min_float32_span, max_float32_magnitude = FLOAT32_RANGE
    min_float64_span, max_float64_magnitude = FLOAT64_RANGE
    dtype = get_default_dtype(schema)
    for index, (minimum, maximum) in enumerate(schema.values.T.tolist()):
        magnitude = max(-minimum, maximum)
        span = maximum - minimum
        if magnitude > max_float64_magnitude:
            raise ValueError(
                f"Column {format_column(schema.names, index)} reaches {magnitude:.3g}, and its "
                f"variance would overflow. Rescale it to stay below {max_float64_magnitude:g}."
            )
        if 0 < span < min_float64_span:
            raise ValueError(
                f"Column {format_column(schema.names, index)} spans only {span:.3g}, and its "
                f"variance would underflow. Rescale it to span more than {min_float64_span:g}."
            )
        if magnitude > max_float32_magnitude or 0 < span < min_float32_span:
            dtype = FLOAT64
    return dtype
