"""Scoring with partial-distance pruning, which skips components that cannot affect a row.

The squared distance over the first `depth` features is at most the full distance, so it gives an
upper bound on the score. A bound more than `cutoff` below an exact score is left in `tile.scores`,
and yields the same responsibility of zero as the exact score. Results are therefore
bit-identical with and without pruning. A pair of row and component that is not yet pruned is a
candidate.
"""

import math

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import (
    are_all_lanes_set,
    get_lane_count,
    is_any_lane_set,
    load_vector,
    select_lanes,
)
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.scoring import (
    find_best_components,
    score_diagonal_components,
    score_gaussians,
)
from mixtura.backends.simd.tiles import (
    StridedBlock,
    Tile,
    estimate_gather_flops,
    gather_rows,
    pad_row_count,
    replace_buffers,
)
from mixtura.model.linalg import is_diagonal

MAX_COST_FRACTION = 0.8  # Prune only below this fraction of the cost of exhaustive scoring.
INITIAL_DEPTH = 12  # The features in the first bound, for a moderate number of columns.
MIN_COMPONENTS_PER_LANE = 8  # With more components, gathering the rows of each is too slow.
# If refinement costs more than this fraction of exhaustive scoring, the depth is not increased.
MAX_REFINEMENT_FRACTION = 0.97
BOUND_TEST_FLOPS = 12  # The multiply-adds that take as long as testing one bound.


@jit_internal
def _estimate_score_flops(factors: FloatArray, depth: int) -> float:
    """Return the multiply-adds of one score over `depth` features, in the layout of `factors`."""
    return depth * (2.0 if is_diagonal(factors) else depth / 2 + 2) + 4


@jit_internal
def _is_pruning_faster(
    tile: Tile, factors: FloatArray, depth: int, refinement_flops: float
) -> bool:
    """Return whether pruning with bounds over `depth` features is faster than exhaustive scoring.

    `refinement_flops` is the mean cost of refinement per pair of row and component.
    """
    k, _, d = factors.shape
    exact_flops = _estimate_score_flops(factors, d)
    bound_flops = _estimate_score_flops(factors, depth) + BOUND_TEST_FLOPS + refinement_flops
    row_flops = k * bound_flops + 2 * exact_flops + estimate_gather_flops(tile, d)
    has_enough_rows = tile.capacity >= 4 * get_lane_count(factors)
    return bool(row_flops < MAX_COST_FRACTION * k * exact_flops and has_enough_rows)


@jit_internal
@optimize_for_size
def choose_initial_depth(tile: Tile, model: PackedMixture) -> int:
    """Return the number of features in the bounds of a block's first `tile`; 0 disables pruning.

    The t family is not pruned, because its heavy tails leave few responsibilities negligible.
    """
    if model.degrees_of_freedom.size:
        return 0
    precision_cholesky = model.precision_cholesky
    d = precision_cholesky.shape[2]
    depth = min(d // 2, max(INITIAL_DEPTH, d // 8))
    return int(depth) if _is_pruning_faster(tile, precision_cholesky, depth, 0.0) else 0


@jit_internal
def _score_selected_rows(
    tile: Tile,
    block: StridedBlock,
    start: int,
    count: int,
    model: PackedMixture,
    log_shift: float,
    j: int,
    depth: int,
) -> float:
    """Score `tile.row_indices[:count]` under component `j` over `depth` features; return flops."""
    row_count = pad_row_count(tile, count)
    gather_rows(tile.centered[:depth], block, start, tile.row_indices[:count])
    # `tile.weighted` has too few rows to index by j, so the model is sliced to start at j.
    shifted_model = PackedMixture(
        centers=model.centers[j:],
        precision_cholesky=model.precision_cholesky[j:],
        biases=model.biases[j:],
        log_normalizers=model.log_normalizers[j:],
        noise_box=model.noise_box,
        component_classes=model.component_classes,
        degrees_of_freedom=model.degrees_of_freedom[j:],
    )
    gathered_tile = replace_buffers(tile, tile.centered[:depth], tile.weighted)
    score_gaussians(gathered_tile, row_count, shifted_model, log_shift, range(1))
    for i in range(count):
        tile.scores[j, tile.row_indices[i]] = tile.weighted[0, i]
    score_flops = _estimate_score_flops(model.precision_cholesky, depth)
    return row_count * (score_flops + estimate_gather_flops(tile, depth))


@jit_internal
@optimize_for_size
def _list_best_bound_rows(tile: Tile, row_count: int, j: int, out: IntArray) -> int:
    """Write the rows whose highest bound is that of component `j` to `out`; return their count."""
    lanes = get_lane_count(tile.scores)
    count = 0
    for r in range(0, row_count, lanes):
        if is_any_lane_set(load_vector(tile.assignments, 0, r) == j):
            for i in range(r, r + lanes):
                out[count] = i
                count += tile.assignments[0, i] == j  # Branchless append.
    return count


@jit_internal
def _is_candidate(tile: Tile, j: int, r: int, cutoff: float) -> bool:
    """Return whether component `j` is a candidate in row `r` of `tile`, given `cutoff`.

    A NaN score is never pruned.
    """
    is_pruned = tile.log_density[0, r] - tile.scores[j, r] > cutoff
    is_exact = tile.assignments[0, r] == j
    return not (is_pruned | is_exact)


@jit_internal
def _is_vector_pruned(tile: Tile, j: int, r: int, cutoff: float) -> bool:
    """Return whether component `j` is a candidate in no row of the vector that starts at `r`."""
    margin = load_vector(tile.log_density, 0, r) - load_vector(tile.scores, j, r)
    is_exact = load_vector(tile.assignments, 0, r) == j
    return bool(are_all_lanes_set(select_lanes(is_exact, math.inf, margin) > cutoff))


@jit_internal
@optimize_for_size
def _list_candidate_rows(tile: Tile, row_count: int, j: int, cutoff: float, out: IntArray) -> int:
    """Write the rows in which component `j` is a candidate to `out`, and return their count."""
    lanes = get_lane_count(tile.scores)
    count = 0
    for r in range(0, row_count, lanes):
        if not _is_vector_pruned(tile, j, r, cutoff):
            for i in range(r, r + lanes):
                out[count] = i
                count += _is_candidate(tile, j, i, cutoff)  # Branchless append.
    return count


@jit_internal
def _refine_by_gathering(
    tile: Tile,
    block: StridedBlock,
    start: int,
    row_count: int,
    model: PackedMixture,
    log_shift: float,
    cutoff: float,
    initial_depth: int,
) -> float:
    """Score each component's candidate rows of `tile` at increasing depth, and return the flops.

    The rows are gathered from `block`. The first k steps score each row exactly under the component
    with the highest bound. That cost is fixed, and is not counted.
    """
    k, d = model.centers.shape
    row_indices = tile.row_indices
    best_scores = tile.log_density[0]
    exhaustive_flops = row_count * _estimate_score_flops(model.precision_cholesky, d)
    gathered_row_flops = exhaustive_flops / row_count + estimate_gather_flops(tile, d)
    refinement_flops = 0.0
    for step in range(2 * k):
        j = step % k
        is_first_phase = step < k
        if is_first_phase:
            count = _list_best_bound_rows(tile, row_count, j, row_indices)
            depth = d
        else:
            count = _list_candidate_rows(tile, row_count, j, cutoff, row_indices)
            depth = min(2 * initial_depth, d)
            if count * gathered_row_flops > 2 * exhaustive_flops:
                score_gaussians(tile, row_count, model, log_shift, range(j, j + 1))
                refinement_flops += exhaustive_flops
                count = 0
        while count:
            flops = _score_selected_rows(tile, block, start, count, model, log_shift, j, depth)
            if not is_first_phase:
                refinement_flops += flops
            scored_count = count
            count = 0
            for i in range(scored_count):
                r = row_indices[i]
                if depth < d:
                    row_indices[count] = r
                    count += _is_candidate(tile, j, r, cutoff)  # Branchless append.
                elif is_first_phase or tile.scores[j, r] > best_scores[r]:
                    best_scores[r] = tile.scores[j, r]
            depth = 2 * depth if 3 * depth < d else d
    return refinement_flops


@jit_internal
def _refine_by_vector(
    tile: Tile, row_count: int, model: PackedMixture, log_shift: float, cutoff: float
) -> float:
    """Compute exact scores for each pair of vectors in `tile` with a candidate; return the flops.

    This is faster than gathering if each component has few rows. It requires the diagonal layout.
    """
    k, d = model.centers.shape
    lanes = get_lane_count(tile.scores)
    refinement_count = 0
    for r0 in range(0, row_count, 2 * lanes):
        r1 = min(r0 + lanes, row_count - lanes)
        for r in range(r0, r1 + lanes):
            j = int(tile.assignments[0, r])  # If j = k, the noise score is already exact.
            score_diagonal_components(
                tile, r0, r1 + lanes, model, log_shift, range(j, min(j + 1, k))
            )
            tile.log_density[0, r] = tile.scores[j, r]
        for j in range(k):
            if not (
                _is_vector_pruned(tile, j, r0, cutoff) and _is_vector_pruned(tile, j, r1, cutoff)
            ):
                score_diagonal_components(tile, r0, r1 + lanes, model, log_shift, range(j, j + 1))
                refinement_count += 1
    return float(refinement_count * 2 * lanes * _estimate_score_flops(model.precision_cholesky, d))


@jit
@optimize_for_size
def score_pruned_tile(
    tile: Tile,
    block: StridedBlock,
    start: int,
    row_count: int,
    model: PackedMixture,
    log_shift: float,
    cutoff: float,
    depth: int,
) -> int:
    """Write to `tile.scores` the exact scores within `cutoff` of each row's maximum.

    The other entries may be upper bounds, initially over `depth` features. `tile` holds the rows of
    `block` from `start`. Returns the depth for the next tile, adapted to the cost of refinement; 0
    disables pruning.
    """
    factors = model.precision_cholesky
    k, _, d = factors.shape
    truncated_tile = replace_buffers(tile, tile.features[:depth], tile.scores)
    score_gaussians(truncated_tile, row_count, model, log_shift, range(k))
    find_best_components(tile, row_count)
    has_many_components = k >= 2 * d + MIN_COMPONENTS_PER_LANE * get_lane_count(factors)
    if is_diagonal(factors) and has_many_components:
        flops = _refine_by_vector(tile, row_count, model, log_shift, cutoff)
    else:
        flops = _refine_by_gathering(tile, block, start, row_count, model, log_shift, cutoff, depth)

    refinement_flops = flops / (k * row_count)
    larger_depth = depth + depth // 5 + 1
    extra_flops = _estimate_score_flops(factors, larger_depth) - _estimate_score_flops(
        factors, depth
    )
    max_refinement_flops = MAX_REFINEMENT_FRACTION * _estimate_score_flops(factors, d)
    should_increase_depth = 2 * extra_flops < refinement_flops < max_refinement_flops
    if should_increase_depth and _is_pruning_faster(tile, factors, larger_depth, 0.0):
        return larger_depth
    return depth if _is_pruning_faster(tile, factors, depth, refinement_flops) else 0
