"""Censoring at fixed limits: validation of the limits, and flagging of the values beyond them."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_column
from mixtura._utils.messages import InputError, Option
from mixtura.data.validated_data import ValidatedData
from mixtura.data.value_mapping import map_data
from mixtura.io.columns import resolve_column_indices


def _resolve_limit_pair(pair: Any, scope: str) -> tuple[float, float]:
    """Return `pair` as (lower, upper), with an infinity for None. Messages include `scope`."""
    values = pair.tolist() if isinstance(pair, np.ndarray) else pair
    is_pair = isinstance(values, list | tuple) and len(values) == 2
    if not is_pair or not all(value is None or isinstance(value, Real) for value in values):
        raise InputError(
            Option("censoring"),
            f" has {pair!r}{scope}. Pass (lower, upper), each a number or None for no limit.",
        )
    lower = -np.inf if values[0] is None else float(values[0])
    upper = np.inf if values[1] is None else float(values[1])
    if not lower < upper:
        raise InputError(
            Option("censoring"),
            f" has the limits {lower:g} and {upper:g}{scope}. "
            "The lower limit must be less than the upper limit.",
        )
    return lower, upper


def resolve_censoring_limits(censoring: Any, names: Sequence[str] | None, d: int) -> FloatArray:
    """Return the (2, d) lower and upper limits of `censoring`, with −∞ and ∞ for no limit.

    Args:
        censoring: {column: (lower, upper)}, or one (lower, upper) for all columns. A column is a
            name or an index, and None is no limit.
        names: The names of the columns, or None if they have none.
        d: The number of columns.
    """
    limits = np.tile([[-np.inf], [np.inf]], d)
    if not isinstance(censoring, Mapping):
        limits.T[:] = _resolve_limit_pair(censoring, scope="")
    elif censoring:
        indices = resolve_column_indices(list(censoring), names, d, "censoring")
        for index, pair in zip(indices, censoring.values(), strict=True):
            scope = f" for column {format_column(names, index)}"
            limits[:, index] = _resolve_limit_pair(pair, scope)
    return limits


def _round_limits(limits: FloatArray, dtype: np.dtype[Any]) -> NDArray[Any]:
    with np.errstate(over="ignore"):  # A limit beyond the range of `dtype` is never reached.
        return limits.astype(dtype)


def censor_block(block: DataBlock, limits: FloatArray) -> DataBlock:
    """Return the NumPy `block` with each value at or beyond a limit set to that limit and flagged.

    A value that equals the limit rounded to float32 is at the limit, in any dtype, because a frame
    of mixed dtypes is converted to float64. A value that is already censored in the opposite
    direction is unchanged. The result always has `censoring`, and `block` is not modified.

    Args:
        block: The rows, with any existing flags.
        limits: (2, d) The lower and upper limit of each column, with −∞ and ∞ for no limit.
    """
    rows = np.array(block.rows, block.rows.dtype if block.rows.dtype.kind == "f" else np.float64)
    flags = np.zeros(rows.shape, np.int8) if block.censoring is None else block.censoring.copy()
    rounded_limits = _round_limits(limits, rows.dtype)
    float32_limits = _round_limits(limits, np.dtype(np.float32))
    for side, j in np.argwhere(np.isfinite(rounded_limits)).tolist():
        values = rows[:, j]
        limit = rounded_limits[side, j]
        flag = 1 if side else -1
        is_censored = values >= limit if side else values <= limit
        if float32_limits[side, j] != limit:
            is_censored |= values == float32_limits[side, j]
        is_censored &= flags[:, j] != -flag
        np.copyto(values, limit, where=is_censored)
        np.copyto(flags[:, j], flag, where=is_censored)
    return block._replace(rows=rows, censoring=flags)


def censor_data(data: ValidatedData, limits: FloatArray) -> ValidatedData:
    """Return `data` censored at the (2, d) `limits`, or `data` itself if no value reaches them."""
    bounds = censor_block(DataBlock(data.schema.values), limits)
    if not np.any(bounds.censoring):
        return data
    if data.schema.values.dtype == np.float16:  # Blocks are read in a higher precision.
        limits = _round_limits(limits, data.schema.values.dtype).astype(np.float64)
    # A value that is censored in the opposite direction can remain beyond a limit.
    known_bounds = None if data.dataset.has_censoring else bounds.rows
    return map_data(data, partial(censor_block, limits=limits), known_bounds)
