"""Tiles: a few hundred rows, transposed so that one vector holds one feature of many rows.

In the kernels of this package, `valid_count` is the number of data rows in a tile, and `row_count`
is that number padded to a multiple of the lane count.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array, get_lane_count, transpose_4x4
from mixtura._jit.signatures import (
    Arena,
    Float1D,
    Int1D,
    ReadOnlyRowFloat1D,
    RowFloat1D,
    RowFloat2D,
)
from mixtura._jit.targets import get_target
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray

TILE_BYTES = 2048  # Per feature.
PANEL_FEATURES = 12  # The features of a tile that fit in the L1 cache together; a multiple of 4.
CACHE_LINE_BYTES = 64
REGISTERS_PER_VECTOR = get_target().registers_per_vector
SHORT_LANES = get_target().short_lanes
NO_LABELS = np.empty(0, np.intp)
NO_WEIGHTS = np.empty(0)


class StridedBlock(NamedTuple):
    """A block of rows for compiled code. All memory orders share one Numba type."""

    values: ReadOnlyRowFloat1D  # 1-D. Entry (i, a) is at i * row_stride + a * column_stride.
    row_count: int
    row_stride: int
    column_stride: int
    labels: Int1D  # (n,) The class of each row, −1 if unknown; or empty.
    weights: Float1D  # (n,) Frequency weights, or empty.
    has_missing: bool  # whether NaN marks missing values


def to_strided_block(block: DataBlock) -> StridedBlock:
    """Return a view of `block`, whose rows are aligned, native-endian NumPy floats.

    The rows are copied only if a stride is negative.
    """
    rows = block.rows
    if min(rows.strides) < 0:
        rows = rows.copy()
    n, d = rows.shape
    row_stride = rows.strides[0] // rows.itemsize
    column_stride = rows.strides[1] // rows.itemsize
    if rows.flags.forc:
        values = rows.ravel("K")  # `as_strided` takes longer than an E-step over 100 rows.
    else:
        span = (n - 1) * row_stride + (d - 1) * column_stride + 1 if n else 0
        values = as_strided(rows, (span,), (rows.itemsize,))
    return StridedBlock(
        values=values,
        row_count=n,
        row_stride=row_stride,
        column_stride=column_stride,
        labels=NO_LABELS if block.labels is None else np.ascontiguousarray(block.labels),
        weights=NO_WEIGHTS if block.weights is None else np.ascontiguousarray(block.weights),
        has_missing=bool(block.missing_per_row),
    )


class Tile(NamedTuple):
    """The workspace of a pass over a block. The last axis (·) indexes the rows of the tile."""

    features: RowFloat2D  # (d, ·)
    row_weights: RowFloat2D  # (1, ·) Zero for the padding rows.
    scores: RowFloat2D  # (k, ·) Shifted log-joint densities, then weighted responsibilities.
    log_density: RowFloat2D  # (1, ·)
    assignments: RowFloat2D  # (1, ·) The component with the highest score.
    centered_vectors: RowFloat2D  # (d, lanes) x − center for one vector of rows.
    centered: RowFloat2D  # (d, ·) x − center
    weighted: RowFloat2D  # (PANEL_FEATURES, ·) γ (x − center)
    scales: RowFloat2D  # (k, ·) Used by the t family only; see `student`.
    scale_losses: RowFloat2D  # (k, ·) Likewise.
    row_indices: Int1D  # (·,) A list of selected rows.
    capacity: int  # The maximum `row_count`.


@jit_internal
@optimize_for_size
def allocate_tile(arena: Arena, block: StridedBlock, k: int, d: int) -> Tile:
    """Return a tile for the `d` columns of `block` and `k` components, including any noise."""
    like = block.values
    lanes = get_lane_count(like)
    capacity = min(TILE_BYTES // like.itemsize, (block.row_count // lanes + 1) * lanes)
    # Not a power of two, which would map all features to the same cache sets.
    stride = capacity + CACHE_LINE_BYTES // like.itemsize
    dtype = like.dtype
    return Tile(
        features=allocate_array(arena, (d, stride), dtype),
        row_weights=allocate_array(arena, (1, stride), dtype),
        scores=allocate_array(arena, (k, stride), dtype),
        log_density=allocate_array(arena, (1, stride), dtype),
        assignments=allocate_array(arena, (1, stride), dtype),
        centered_vectors=allocate_array(arena, (d, lanes), dtype),
        centered=allocate_array(arena, (d, stride), dtype),
        weighted=allocate_array(arena, (PANEL_FEATURES, stride), dtype),
        scales=allocate_array(arena, (k, stride), dtype),
        scale_losses=allocate_array(arena, (k, stride), dtype),
        row_indices=allocate_array(arena, (stride,), np.intp),
        capacity=capacity,
    )


@jit_internal
def replace_buffers(tile: Tile, features: FloatArray, scores: FloatArray) -> Tile:
    """Return a shallow copy of `tile` with the arrays `features` and `scores`."""
    return Tile(
        features=features,
        row_weights=tile.row_weights,
        scores=scores,
        log_density=tile.log_density,
        assignments=tile.assignments,
        centered_vectors=tile.centered_vectors,
        centered=tile.centered,
        weighted=tile.weighted,
        scales=tile.scales,
        scale_losses=tile.scale_losses,
        row_indices=tile.row_indices,
        capacity=tile.capacity,
    )


@jit_internal
def select_by_precision(array: FloatArray, float32_value: float, float64_value: float) -> float:
    """Return `float32_value` or `float64_value`, according to the dtype of `array`."""
    return float64_value if array.itemsize == 8 else float32_value


@jit_internal
def pad_row_count(tile: Tile, valid_count: int) -> int:
    """Return `valid_count` rounded up to a multiple of the lane count of `tile`."""
    lanes = get_lane_count(tile.features)
    return int((valid_count + lanes - 1) // lanes * lanes)


@jit_internal
def estimate_gather_flops(tile: Tile, d: int) -> float:
    """Return the cost of gathering `d` values of one row into `tile`, in multiply-adds."""
    return float((d + 8) * get_lane_count(tile.features))


@jit_internal
def _get_row_offset(block: StridedBlock, start: int, indices: IntArray, r: int) -> int:
    """Return the offset of row `start + indices[r]` in `block.values`, clamping both indices."""
    row = min(start + indices[min(r, indices.size - 1)], block.row_count - 1)
    return int(row * block.row_stride)


@jit
@optimize_for_size
def gather_rows(out: RowFloat2D, block: StridedBlock, start: int, indices: Int1D) -> None:
    """Copy the rows `start + indices` of `block` to the columns of `out`, in full vectors."""
    values = block.values
    d = len(out)
    lanes = get_lane_count(out)
    transposed_count = d - d % 4 if block.column_stride == 1 else 0
    for r in range(0, (indices.size + lanes - 1) // lanes * lanes, 4):
        offsets = (
            _get_row_offset(block, start, indices, r),
            _get_row_offset(block, start, indices, r + 1),
            _get_row_offset(block, start, indices, r + 2),
            _get_row_offset(block, start, indices, r + 3),
        )
        for a in range(0, transposed_count, 4):
            transpose_4x4(out, a, r, values, offsets)
        for a in range(transposed_count, d):
            # Unsigned indices skip Numba's test for a negative index.
            feature = out[np.uintp(a), r:]
            column_offset = a * block.column_stride
            feature[0] = values[np.uintp(offsets[0] + column_offset)]
            feature[1] = values[np.uintp(offsets[1] + column_offset)]
            feature[2] = values[np.uintp(offsets[2] + column_offset)]
            feature[3] = values[np.uintp(offsets[3] + column_offset)]


@jit
def load_tile(
    tile: Tile, block: StridedBlock, start: int, valid_count: int, padding_row: RowFloat1D
) -> int:
    """Copy `valid_count` rows of `block`, from `start`, into `tile`. Return the padded count."""
    row_count = pad_row_count(tile, valid_count)
    use_transpose = block.column_stride == 1 and len(tile.features) >= 4
    if use_transpose:
        for r in range(valid_count):
            tile.row_indices[r] = r
        gather_rows(tile.features, block, start, tile.row_indices[:valid_count])
    for a in range(len(tile.features)):
        feature = tile.features[a]
        if not use_transpose:
            offset = start * block.row_stride + a * block.column_stride
            for r in range(valid_count):
                feature[r] = block.values[np.uintp(offset + r * block.row_stride)]
        for r in range(valid_count, row_count):
            feature[r] = padding_row[a]
    for r in range(row_count):
        tile.row_weights[0, r] = r < valid_count
    weights = block.weights[start : start + valid_count]
    for r in range(weights.size):
        tile.row_weights[0, r] = weights[r]
    return row_count
