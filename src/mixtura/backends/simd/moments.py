"""Accumulation of a tile's weighted moments about the component centers.

With z = x − center, `first_moments` is Σ γ z with shape (k, d), and `second_moments` is Σ γ z zᵀ
with shape (k, stored_rows, d). Sums within a tile have the dtype of the rows; sums across tiles are
float64.

If responsibilities are sparse, each component's rows are queued until they fill a tile, so that the
same kernels run at full throughput on the nonzero entries only.
"""

from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import (
    add_register_sums,
    allocate_array,
    get_lane_count,
    is_any_lane_set,
    load_registers,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
    sum_lanes,
)
from mixtura._jit.signatures import Arena, Float2D, Float3D, Int1D, Int2D, RowFloat2D
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.simd.tiles import (
    PANEL_FEATURES,
    REGISTERS_PER_VECTOR,
    StridedBlock,
    Tile,
    estimate_gather_flops,
    gather_rows,
    pad_row_count,
)
from mixtura.model.linalg import add_outer_product, is_diagonal


@jit_internal
def add_counts(tile: Tile, row_count: int, counts: FloatArray) -> float:
    """Add each Gaussian's Σ γ over `tile` to `counts`, and return Σ γ of any noise component."""
    for j in range(len(tile.scores)):
        total = make_zero_vector(tile.scores)
        for r in range(0, row_count, get_lane_count(tile.scores)):
            total = total + load_vector(tile.scores, j, r)
        if j == counts.size:
            return float(sum_lanes(total))
        counts[j] += sum_lanes(total)
    return 0.0


@jit
def _add_diagonal_moments(
    tile: Tile,
    row_count: int,
    centers: RowFloat2D,
    first_moments: Float2D,
    second_moments: Float3D,
    components: range,
) -> None:
    """Add Σ γ z to `first_moments` and Σ γ z² to `second_moments`, for `components`.

    Features are processed in pairs.
    """
    d = len(tile.features)
    for panel_start in range(0, d, PANEL_FEATURES):
        for j in components:
            for a in range(panel_start, min(panel_start + PANEL_FEATURES, d), 2):
                b = min(a + 1, d - 1)
                linear_a = linear_b = square_a = square_b = make_zero_vector(centers)
                for r in range(0, row_count, get_lane_count(centers)):
                    responsibility = load_vector(tile.scores, j, r)
                    z = load_vector(tile.features, a, r) - centers[j, a]
                    linear_a = linear_a + responsibility * z
                    square_a = multiply_add(responsibility * z, z, square_a)
                    z = load_vector(tile.features, b, r) - centers[j, b]
                    linear_b = linear_b + responsibility * z
                    square_b = multiply_add(responsibility * z, z, square_b)
                first_moments[j, a] += sum_lanes(linear_a)
                second_moments[j, 0, a] += sum_lanes(square_a)
                if b > a:
                    first_moments[j, b] += sum_lanes(linear_b)
                    second_moments[j, 0, b] += sum_lanes(square_b)


@jit_internal
def _weight_feature(
    tile: Tile, row_count: int, j: int, a: int, center: float, panel_row: int
) -> float:
    """Store z in `tile.centered[a]` and γⱼ z in `tile.weighted[panel_row]`, and return Σ γⱼ z."""
    total = make_zero_vector(tile.features)
    for r in range(0, row_count, get_lane_count(tile.features)):
        z = load_vector(tile.features, a, r) - center
        weighted = load_vector(tile.scores, j, r) * z
        store_vector(tile.centered, a, r, z)
        store_vector(tile.weighted, panel_row, r, weighted)
        total = total + weighted
    return float(sum_lanes(total))


@jit_internal
def _add_panel_products(
    tile: Tile, row_count: int, start: int, stop: int, remainder: int, second_moment: FloatArray
) -> None:
    """Add columns `start` to `stop` of the upper triangle of Σ γ z zᵀ to `second_moment`.

    Each register accumulates one column. The first `remainder` rows are processed individually.
    """
    zero = make_zero_vector(tile.centered)
    register_lanes = get_lane_count(tile.centered) // REGISTERS_PER_VECTOR
    for b in range(remainder):
        for a in range(start, stop, REGISTERS_PER_VECTOR):
            total = zero
            for r in range(0, row_count, register_lanes):
                weighted = load_registers(tile.weighted, a - start, r, 1)
                total = multiply_add(load_registers(tile.centered, b, r, 0), weighted, total)
            add_register_sums(second_moment, b, a, total)
    for b in range(remainder, stop, 4):
        for a in range(max(start, b), stop, REGISTERS_PER_VECTOR):
            sum0 = sum1 = sum2 = sum3 = zero
            for r in range(0, row_count, register_lanes):
                weighted = load_registers(tile.weighted, a - start, r, 1)
                sum0 = multiply_add(load_registers(tile.centered, b, r, 0), weighted, sum0)
                sum1 = multiply_add(load_registers(tile.centered, b + 1, r, 0), weighted, sum1)
                sum2 = multiply_add(load_registers(tile.centered, b + 2, r, 0), weighted, sum2)
                sum3 = multiply_add(load_registers(tile.centered, b + 3, r, 0), weighted, sum3)
            add_register_sums(second_moment, b, a, sum0)
            add_register_sums(second_moment, b + 1, a, sum1)
            add_register_sums(second_moment, b + 2, a, sum2)
            add_register_sums(second_moment, b + 3, a, sum3)


@jit
def add_full_moments(
    tile: Tile,
    row_count: int,
    centers: RowFloat2D,
    first_moments: Float2D,
    second_moments: Float3D,
    components: range,
) -> None:
    """Add Σ γ z to `first_moments`, and the upper triangle of Σ γ z zᵀ to `second_moments`.

    Only `components` are updated. Products are summed in 4 by 4 blocks, so that each load is used
    four times. The first d mod 4 features are processed individually.
    """
    d = len(tile.features)
    remainder = d % 4
    for j in components:
        for a in range(remainder):
            first_moments[j, a] += _weight_feature(tile, row_count, j, a, centers[j, a], a)
            for b in range(a + 1):
                total = make_zero_vector(centers)
                for r in range(0, row_count, get_lane_count(centers)):
                    z = load_vector(tile.centered, b, r)
                    total = multiply_add(z, load_vector(tile.weighted, a, r), total)
                second_moments[j, b, a] += sum_lanes(total)
        for start in range(remainder, d, PANEL_FEATURES):
            stop = min(start + PANEL_FEATURES, d)
            for a in range(start, stop):
                panel_row = a - start
                first_moments[j, a] += _weight_feature(
                    tile, row_count, j, a, centers[j, a], panel_row
                )
            _add_panel_products(tile, row_count, start, stop, remainder, second_moments[j])


@jit_internal
def add_moments(
    tile: Tile,
    row_count: int,
    centers: FloatArray,
    first_moments: FloatArray,
    second_moments: FloatArray,
    components: range,
) -> None:
    """Add the moments of the rows of `tile` for `components`, in the layout of `second_moments`."""
    if is_diagonal(second_moments):
        _add_diagonal_moments(tile, row_count, centers, first_moments, second_moments, components)
    else:
        add_full_moments(tile, row_count, centers, first_moments, second_moments, components)


@jit_internal
@optimize_for_size
def finalize_moments(
    centers: FloatArray, counts: FloatArray, first_moments: FloatArray, second_moments: FloatArray
) -> None:
    """Convert `first_moments` to means and `second_moments` to scatter matrices, in place.

    The moments are sums about `centers`, with the total weights `counts`.
    """
    k, stored_rows, d = second_moments.shape
    for j in range(k):
        for a in range(stored_rows):
            for b in range(a):
                second_moments[j, a, b] = second_moments[j, b, a]
        for a in range(d):
            first_moments[j, a] = first_moments[j, a] / counts[j] if counts[j] > 0 else 0.0
        add_outer_product(second_moments[j], -counts[j], first_moments[j])
        for a in range(d):
            first_moments[j, a] += centers[j, a]


class RowQueues(NamedTuple):
    """Per-component queues of the rows with a nonzero responsibility, pending accumulation."""

    lengths: Int1D  # (k,), or empty if queueing is never faster for this block.
    row_indices: Int2D  # (k, ·) Indices into the block.
    responsibilities: RowFloat2D  # (k, ·)
    max_nonzeros_per_row: float  # The break-even density of nonzero responsibilities.


@jit_internal
@optimize_for_size
def allocate_queues(
    arena: Arena, tile: Tile, block: StridedBlock, precision_cholesky: FloatArray
) -> RowQueues:
    """Return empty queues for `block`, and for a mixture with the factors `precision_cholesky`."""
    k, _, d = precision_cholesky.shape
    moment_flops = d * (3.0 if is_diagonal(precision_cholesky) else d / 2 + 4)
    break_even_component_count = (
        k * (moment_flops - 3) / (moment_flops + estimate_gather_flops(tile, d))
    )
    can_be_faster = break_even_component_count > 1 and block.row_count >= 4 * get_lane_count(
        precision_cholesky
    )
    queue_count = k if can_be_faster else 0
    capacity = min(2 * tile.capacity, block.row_count) + 1
    lengths = allocate_array(arena, (queue_count,), np.intp)
    for j in range(queue_count):
        lengths[j] = 0
    return RowQueues(
        lengths=lengths,
        row_indices=allocate_array(arena, (queue_count, capacity), np.intp),
        responsibilities=allocate_array(arena, (queue_count, capacity), precision_cholesky.dtype),
        max_nonzeros_per_row=break_even_component_count,
    )


@jit_internal
@optimize_for_size
def is_tile_sparse(tile: Tile, row_count: int, queues: RowQueues) -> bool:
    """Return whether the responsibilities of `tile` are sparse enough to use `queues`.

    The density of nonzero responsibilities is estimated from the first four vectors of rows.
    """
    lanes = get_lane_count(tile.scores)
    sample_size = min(row_count, 4 * lanes)
    nonzero_counts = make_zero_vector(tile.scores)
    for j in range(queues.lengths.size):
        for r in range(0, sample_size, lanes):
            is_nonzero = load_vector(tile.scores, j, r) > 0
            nonzero_counts = select_lanes(is_nonzero, nonzero_counts + 1, nonzero_counts)
    return bool(0 < sum_lanes(nonzero_counts) < queues.max_nonzeros_per_row * sample_size)


@jit_internal
@optimize_for_size
def enqueue_rows(tile: Tile, start: int, valid_count: int, queues: RowQueues) -> None:
    """Append to `queues` the rows of `tile` with a nonzero responsibility.

    `tile` holds `valid_count` rows, beginning at row `start` of the block.
    """
    lanes = get_lane_count(tile.scores)
    for j in range(queues.lengths.size):
        length = np.uintp(queues.lengths[j])
        row_indices = queues.row_indices[j]
        responsibilities = queues.responsibilities[j]
        for r in range(0, valid_count, lanes):
            if is_any_lane_set(load_vector(tile.scores, j, r) > 0):
                for i in range(r, min(r + lanes, valid_count)):
                    # Branchless append: an entry that is not counted is overwritten by the next.
                    responsibility = tile.scores[j, np.uintp(i)]
                    row_indices[length] = start + i
                    responsibilities[length] = responsibility
                    length += np.uintp(responsibility > 0)
        queues.lengths[j] = length


@jit_internal
@optimize_for_size
def drain_queues(
    tile: Tile,
    block: StridedBlock,
    queues: RowQueues,
    is_last_tile: bool,
    centers: FloatArray,
    first_moments: FloatArray,
    second_moments: FloatArray,
) -> None:
    """Add the moments of the rows in `queues` to `first_moments` and `second_moments`.

    Rows are dequeued in full tiles, or completely if `is_last_tile`. Overwrites `tile`.
    """
    min_length = 1 if is_last_tile else tile.capacity
    for j in range(queues.lengths.size):
        while queues.lengths[j] >= min_length:
            valid_count = min(queues.lengths[j], tile.capacity)
            queues.lengths[j] -= valid_count
            offset = queues.lengths[j]
            row_count = pad_row_count(tile, valid_count)
            row_indices = queues.row_indices[j, offset : offset + valid_count]
            gather_rows(tile.features, block, 0, row_indices)
            for r in range(row_count):
                tile.scores[j, r] = queues.responsibilities[j, offset + r] if r < valid_count else 0
            add_moments(tile, row_count, centers, first_moments, second_moments, range(j, j + 1))
