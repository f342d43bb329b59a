"""The E-step for rows with missing values, by imputation and the complete-data kernels.

For each component in turn, missing values are set to their conditional means. The density of the
observed values is that of the imputed row, divided by the conditional density at its mode. The
expected moments are those of the imputed row, plus the conditional covariance. Rows with the same
missingness pattern share one factorization.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array, load_short_vector, store_vector, sum_lanes
from mixtura._jit.signatures import Arena, Int1D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.conditionals import (
    Conditionals,
    add_conditional_covariance,
    compute_log_volume,
    factorize_pattern,
    fill_conditional_means,
)
from mixtura.backends.simd.moments import add_moments
from mixtura.backends.simd.scoring import score_gaussians
from mixtura.backends.simd.student import (
    convert_to_student_scores,
    reset_observed_counts,
    weight_by_scales,
)
from mixtura.backends.simd.tiles import SHORT_LANES, Tile
from mixtura.model.statistics import Statistics

HASH_TABLE_SIZE = 1021  # A prime, about twice the largest tile capacity.
HASH_MULTIPLIER = 1_000_003


class MissingPatterns(NamedTuple):
    """The missing values of a tile in row-major order, and its rows grouped by pattern."""

    value_count: Int1D  # (1,)
    pattern_count: Int1D  # (1,)
    rows: Int1D  # The row of each missing value.
    columns: Int1D  # The column of each missing value.
    row_offsets: Int1D  # Row r has the missing values from row_offsets[r] to row_offsets[r + 1].
    first_rows: Int1D  # The first row of each pattern, which is the head of its linked list.
    next_rows: Int1D  # For each row, the next in the list of its pattern, or −1.
    hash_table: Int1D  # First rows, by the hash of their pattern; −1 in an empty slot.


@jit_internal
@optimize_for_size
def allocate_patterns(arena: Arena, tile: Tile) -> MissingPatterns:
    """Return uninitialized buffers for the missing values of `tile`."""
    max_values = tile.capacity * len(tile.features) + 1
    return MissingPatterns(
        value_count=allocate_array(arena, (1,), np.intp),
        pattern_count=allocate_array(arena, (1,), np.intp),
        rows=allocate_array(arena, (max_values,), np.intp),
        columns=allocate_array(arena, (max_values,), np.intp),
        row_offsets=allocate_array(arena, (tile.capacity + 1,), np.intp),
        first_rows=allocate_array(arena, (tile.capacity,), np.intp),
        next_rows=allocate_array(arena, (tile.capacity,), np.intp),
        hash_table=allocate_array(arena, (HASH_TABLE_SIZE,), np.intp),
    )


@jit_internal
def get_missing_columns(patterns: MissingPatterns, r: int) -> IntArray:
    """Return the ascending indices of the missing columns of row `r` in `patterns`."""
    return patterns.columns[patterns.row_offsets[r] : patterns.row_offsets[r + 1]]


@jit_internal
def get_first_rows(patterns: MissingPatterns) -> IntArray:
    """Return the index of the first row of each missingness pattern in `patterns`."""
    return patterns.first_rows[: patterns.pattern_count[0]]


@jit_internal
def _are_indices_equal(left: IntArray, right: IntArray) -> bool:
    if left.size != right.size:
        return False
    is_equal = True
    for i in range(left.size):
        is_equal &= left[i] == right[i]
    return is_equal


@jit
def find_missing_patterns(tile: Tile, valid_count: int, patterns: MissingPatterns) -> None:
    """Fill `patterns` from the NaNs in the first `valid_count` rows of `tile`."""
    value_count = 0
    pattern_count = 0
    patterns.row_offsets[0] = 0
    for slot in range(HASH_TABLE_SIZE):
        patterns.hash_table[slot] = -1
    for r in range(valid_count):
        for a in range(len(tile.features)):
            # Branchless append, because a test for NaN would be mispredicted.
            patterns.rows[np.uintp(value_count)] = r
            patterns.columns[np.uintp(value_count)] = a
            value_count += tile.features[a, r] != tile.features[a, r]
        patterns.row_offsets[r + 1] = value_count
        missing = get_missing_columns(patterns, r)
        if not missing.size:
            continue
        hash_code = 0
        for a in missing:
            hash_code = hash_code * HASH_MULTIPLIER + a + 1
        slot = hash_code % HASH_TABLE_SIZE
        first_row = patterns.hash_table[slot]
        while first_row >= 0:
            if _are_indices_equal(get_missing_columns(patterns, first_row), missing):
                break
            slot = (slot + 1) % HASH_TABLE_SIZE
            first_row = patterns.hash_table[slot]
        if first_row < 0:
            patterns.hash_table[slot] = r
            patterns.first_rows[pattern_count] = r
            patterns.next_rows[r] = -1
            pattern_count += 1
        else:
            patterns.next_rows[r] = patterns.next_rows[first_row]
            patterns.next_rows[first_row] = r
    patterns.value_count[0] = value_count
    patterns.pattern_count[0] = pattern_count


@jit_internal
def _condition_patterns(tile: Tile, patterns: MissingPatterns, conditionals: Conditionals) -> None:
    """Fill `conditionals.log_volumes` and `conditionals.imputed_values` for the rows of `tile`."""
    for group in range(len(conditionals.means)):
        for first_row in get_first_rows(patterns):
            missing = get_missing_columns(patterns, first_row)
            factorize_pattern(conditionals, group, missing)
            log_volume = compute_log_volume(conditionals, group, missing)
            store_vector(conditionals.log_volumes, first_row, group * SHORT_LANES, log_volume)
            r = first_row
            while r >= 0 and len(conditionals.imputed_values):
                offset = patterns.row_offsets[r]
                fill_conditional_means(conditionals, group, missing, tile, r, offset)
                r = patterns.next_rows[r]


@jit_internal
def impute_tile(
    tile: Tile, model: PackedMixture, patterns: MissingPatterns, conditionals: Conditionals, j: int
) -> None:
    """Set the missing values in `tile.features` to their conditional means under Gaussian `j`."""
    center = model.centers[j]
    imputed_values = conditionals.imputed_values[:, j]
    for i in range(patterns.value_count[0]):
        # Unsigned indices skip Numba's test for a negative index.
        a = np.uintp(patterns.columns[i])
        r = np.uintp(patterns.rows[i])
        tile.features[a, r] = imputed_values[np.uintp(i)] if imputed_values.size else center[a]


@jit_internal
def _marginalize_scores(
    tile: Tile, model: PackedMixture, patterns: MissingPatterns, conditionals: Conditionals
) -> None:
    """Convert `tile.scores` from the densities of imputed rows to those of the observed values."""
    k = len(model.centers)
    box = model.noise_box
    for first_row in get_first_rows(patterns):
        noise_log_volume = 0.0
        if box.size:
            for a in get_missing_columns(patterns, first_row):
                noise_log_volume += math.log(box[1, a] - box[0, a])
        missing_count = get_missing_columns(patterns, first_row).size
        for j in range(model.degrees_of_freedom.size):
            change = conditionals.log_constant_changes[missing_count, j]
            conditionals.log_volumes[first_row, j] += change
        r = first_row
        while r >= 0:
            for j in range(k):
                tile.scores[j, np.uintp(r)] += conditionals.log_volumes[np.uintp(first_row), j]
            if box.size:
                tile.scores[k, r] += noise_log_volume
            r = patterns.next_rows[r]


@jit
def score_observed_values(
    tile: Tile,
    row_count: int,
    model: PackedMixture,
    log_shift: float,
    patterns: MissingPatterns,
    conditionals: Conditionals,
) -> None:
    """Write the scores of each row's observed values under `model` to `tile.scores`.

    Any noise scores must already be in `tile.scores`; the missing columns are marginalized out.
    """
    _condition_patterns(tile, patterns, conditionals)
    for j in range(len(model.centers)):
        impute_tile(tile, model, patterns, conditionals, j)
        score_gaussians(tile, row_count, model, log_shift, range(j, j + 1))
    if model.degrees_of_freedom.size:
        reset_observed_counts(tile, row_count)
        for i in range(patterns.value_count[0]):
            tile.assignments[0, patterns.rows[i]] -= 1
        convert_to_student_scores(tile, row_count, model, log_shift, range(len(model.centers)))
    _marginalize_scores(tile, model, patterns, conditionals)


@jit_internal
def _add_pattern_covariances(
    tile: Tile, patterns: MissingPatterns, conditionals: Conditionals, out: Statistics
) -> None:
    """Add each pattern's conditional covariance, times its Σ γ, to `conditionals.scatter`.

    For the t family, `out.log_scale_means` receives the pattern's change in Σ γ E[ln u].
    """
    k = out.counts.size
    counts = conditionals.log_volumes  # The buffer is free once the rows are scored.
    for first_row in get_first_rows(patterns):
        for j in range(counts.shape[1]):
            counts[0, j] = 0.0
        r = first_row
        while r >= 0:
            for j in range(k):
                counts[0, j] += tile.scores[j, np.uintp(r)]
            r = patterns.next_rows[r]
        missing = get_missing_columns(patterns, first_row)
        for j in range(out.log_scale_means.size):
            out.log_scale_means[j] += counts[0, j] * conditionals.log_scale_changes[missing.size, j]
        for group in range(len(conditionals.means)):
            group_counts = load_short_vector(counts, 0, group * SHORT_LANES)
            if sum_lanes(group_counts) > 0:
                add_conditional_covariance(conditionals, group, missing, group_counts)


@jit
def add_expected_moments(
    tile: Tile,
    row_count: int,
    model: PackedMixture,
    patterns: MissingPatterns,
    conditionals: Conditionals,
    out: Statistics,
) -> None:
    """Add the moments of the imputed rows of `tile` to `out.means` and `out.scatter`.

    The conditional covariances are added to `conditionals.scatter`.
    """
    k = out.counts.size
    _add_pattern_covariances(tile, patterns, conditionals, out)
    if model.degrees_of_freedom.size:
        weight_by_scales(tile, row_count, range(k), out)
    for j in range(k):
        impute_tile(tile, model, patterns, conditionals, j)
        add_moments(tile, row_count, model.centers, out.means, out.scatter, range(j, j + 1))


@jit_internal
@optimize_for_size
def write_expected_values(
    tile: Tile,
    model: PackedMixture,
    patterns: MissingPatterns,
    conditionals: Conditionals,
    out: FloatArray,
) -> None:
    """Write Σⱼ γⱼ E[x | observed values, j] to the missing entries of the (n, d) `out`."""
    k = len(model.centers)
    box = model.noise_box
    imputed_values = conditionals.imputed_values
    for i in range(patterns.value_count[0]):
        a = patterns.columns[i]
        r = patterns.rows[i]
        out[r, a] = tile.scores[k, r] * (box[0, a] / 2 + box[1, a] / 2) if box.size else 0.0
        for j in range(k):
            mean = imputed_values[i, j] if len(imputed_values) else model.centers[j, a]
            out[r, a] += tile.scores[j, r] * mean if tile.scores[j, r] > 0 else 0.0
