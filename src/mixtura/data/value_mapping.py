"""Elementwise changes to the values of validated data, such as a transform or censoring."""

from collections.abc import Callable

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import replace
from mixtura._utils.threads import ThreadPool
from mixtura.data.ranges import compute_column_bounds, get_default_dtype, merge_bounds
from mixtura.data.validated_data import ValidatedData
from mixtura.io.tables import Table


def _compute_block_bounds(block: DataBlock, _: slice) -> FloatArray:
    return compute_column_bounds(block.rows, has_missing=block.missing_per_row > 0)


def map_data(
    data: ValidatedData,
    function: Callable[[DataBlock], DataBlock],
    bounds: FloatArray | None = None,
    pool: ThreadPool | None = None,
) -> ValidatedData:
    """Return `data` with `function` applied to its kept rows.

    Data in memory is mapped at once, into one copy. Partitioned data is mapped whenever it is read.

    Args:
        data: The validated input, which may be the result of an earlier call.
        function: A picklable function of a NumPy block with float32 or float64 rows. It changes
            `rows` and `censoring` elementwise, keeps NaN, and does not modify its argument. The
            dtype of its `rows`, and whether it has `censoring`, must not depend on the values.
        bounds: (2, d) A lower and an upper bound of each mapped column. If None, they are computed
            in a pass over the data.
        pool: The threads that process blocks. By default, only the calling thread is used.
    """
    dtype = get_default_dtype(data.schema)
    dataset = replace(data.dataset, dtype=dtype, pool=pool or data.dataset.pool)
    dataset = dataset.map_values(function)
    if bounds is None:
        flops_per_row = 20 * dataset.shape[1]
        bounds = dataset.map_reduce(_compute_block_bounds, merge_bounds, flops_per_row)
    return replace(
        data,
        dataset=replace(dataset, pool=data.dataset.pool),
        schema=Table(bounds.astype(dataset.dtype), data.column_names),
    )
