"""The pass over rows with measurement errors or censored values, one vector of rows at a time.

With g and B = T⁻¹ from `sweep`, padded with zeros in the missing columns, the true row has the
conditional mean μ + Σ g and the covariance Σ − ΣBΣ. The pass therefore sums only γ g and
γ (g gᵀ − B), and its caller multiplies by Σ once.
"""

import math
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size, restrict_to_float64
from mixtura._jit.intrinsics import (
    allocate_array,
    allocate_zeros,
    get_lane_count,
    is_any_lane_set,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
    sum_lanes,
)
from mixtura._jit.signatures import Arena, ArrayType, Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.moments import add_counts
from mixtura.backends.simd.scoring import (
    UNDERFLOW_CUTOFF_FLOAT64,
    compute_hard_assignments,
    compute_soft_assignments,
    find_best_components,
    mask_scores_by_label,
    score_noise,
    sum_log_densities,
)
from mixtura.backends.simd.sweep import (
    Workspace,
    get_entry_index,
    sweep_censored_columns,
    sweep_column,
)
from mixtura.backends.simd.tiles import StridedBlock, Tile, allocate_tile, load_tile
from mixtura.model.linalg import get_diagonal_row, get_first_stored_column, is_diagonal
from mixtura.model.statistics import Statistics

# Relative to each error variance. It keeps T positive definite if S is singular and Σ negligible.
ERROR_JITTER = 1e-13

ErrorCovariances: TypeAlias = Annotated[FloatArray, ArrayType(np.float64, 3, is_writable=False)]
Censoring: TypeAlias = Annotated[NDArray[np.int8], ArrayType(np.int8, 2, is_writable=False)]


class InexactBlock(NamedTuple):
    """A float64 block with the arrays of `DataBlock`, each of which is empty if it is absent."""

    block: StridedBlock
    error_covariances: ErrorCovariances
    censoring: Censoring


class InexactMixture(NamedTuple):
    """A packed float64 mixture, with its covariances in the layout of T."""

    packed: PackedMixture
    covariances: Float3D  # (k, stored_rows, d)
    log_weights: Float1D  # (k,) With any penalty that `packed.log_normalizers` includes.


class RowOutputs(NamedTuple):
    """The per-row results of a pass. An empty array is not computed."""

    log_joint: Float2D  # (n, m)
    gradients: Float3D  # (n, k, d) g


@jit_internal
@optimize_for_size
def _load_inexact_rows(
    rows: InexactBlock,
    start: int,
    valid_count: int,
    tile: Tile,
    workspace: Workspace,
    initial_state: FloatArray,
) -> None:
    """Write y and S of the rows in `tile` to `initial_state`, with 0 for a missing value.

    Censored values become NaN in `tile.features`, which then has only the exact values.
    """
    errors = rows.error_covariances
    d, lanes = workspace.sides.shape
    for a in range(d):
        for lane in range(lanes):
            value = tile.features[a, lane]
            is_present = lane < valid_count and not math.isnan(value)
            side = rows.censoring[start + lane, a] if is_present and rows.censoring.size else 0
            workspace.sides[a, lane] = side
            initial_state[a, lane] = value if is_present else 0.0
            tile.features[a, lane] = value if is_present and not side else math.nan
        if errors.size:
            row = get_diagonal_row(errors, a)
            for b in range(get_first_stored_column(errors, a), a + 1):
                index = get_entry_index(d, workspace.is_diagonal, a, b)
                scale = 1 + ERROR_JITTER if a == b else 1.0
                for lane in range(valid_count):
                    initial_state[index, lane] = scale * errors[start + lane, row, b]


@jit_internal
def _score_component(
    tile: Tile,
    model: InexactMixture,
    j: int,
    workspace: Workspace,
    initial_state: FloatArray,
    state: FloatArray,
) -> None:
    """Sweep `state` for Gaussian `j`, and write the log-joint densities to `tile.scores`."""
    covariance = model.covariances[j]
    d = len(tile.features)
    zero = make_zero_vector(state)
    for a in range(d):
        store_vector(state, a, 0, load_vector(initial_state, a, 0) - model.packed.centers[j, a])
        for b in range(get_first_stored_column(covariance, a), a + 1):
            index = get_entry_index(d, workspace.is_diagonal, a, b)
            entry = covariance[get_diagonal_row(covariance, a), b]
            store_vector(state, index, 0, load_vector(initial_state, index, 0) + entry)
    score = zero + model.log_weights[j]
    for a in range(d):
        value = load_vector(tile.features, a, 0)
        is_observed = value == value
        if is_any_lane_set(is_observed):
            score = score + sweep_column(state, workspace, a, is_observed, zero, zero)
    score = score + sweep_censored_columns(state, workspace)
    store_vector(tile.scores, j, 0, select_lanes(math.inf > score, score, -math.inf))


@jit_internal
@optimize_for_size
def _marginalize_noise_scores(
    tile: Tile, box: FloatArray, workspace: Workspace, initial_state: FloatArray
) -> None:
    """Integrate the noise density in `tile.scores` over each missing or censored value."""
    d, lanes = workspace.sides.shape
    for a in range(d):
        width = box[1, a] - box[0, a]
        for lane in range(lanes):
            if math.isnan(tile.features[a, lane]):
                side = workspace.sides[a, lane]
                limit = initial_state[a, lane]
                length = limit - box[0, a] if side < 0 else box[1, a] - limit if side else width
                tile.scores[-1, lane] += math.log(min(max(length, 0.0), width))


@jit_internal
def _add_gradient_moments(
    tile: Tile, j: int, workspace: Workspace, state: FloatArray, out: Statistics
) -> None:
    """Add Σ γ g to `out.means[j]`, and the lower triangle of Σ γ (g gᵀ − B) to `out.scatter[j]`."""
    d = len(tile.features)
    responsibility = load_vector(tile.scores, j, 0)
    weights = workspace.column  # 1 where a value is known, and the row is in the component.
    for a in range(d):
        value = load_vector(tile.features, a, 0)
        side = load_vector(workspace.sides, a, 0)
        weight = select_lanes(value == value, 1, side * side) * responsibility
        store_vector(weights, a, 0, weight)
        gradient = load_vector(state, a, 0)
        out.means[j, a] += sum_lanes(select_lanes(weight > 0, weight * gradient, 0))
        for b in range(get_first_stored_column(out.scatter, a), a + 1):
            entry = load_vector(state, get_entry_index(d, workspace.is_diagonal, a, b), 0)
            entry = multiply_add(gradient, load_vector(state, b, 0), entry) * weight
            entry = select_lanes(load_vector(weights, b, 0) > 0, entry, 0)
            total = sum_lanes(select_lanes(weight > 0, entry, 0))
            out.scatter[j, get_diagonal_row(out.scatter, a), b] += total


@jit_internal
@optimize_for_size
def _write_row_outputs(
    tile: Tile,
    start: int,
    valid_count: int,
    workspace: Workspace,
    states: FloatArray,
    outputs: RowOutputs,
) -> None:
    for lane in range(valid_count):
        for j in range(len(tile.scores)):
            outputs.log_joint[start + lane, j] = tile.scores[j, lane]
        for j in range(outputs.gradients.shape[1]):
            for a in range(len(tile.features)):
                is_missing = math.isnan(tile.features[a, lane]) and not workspace.sides[a, lane]
                outputs.gradients[start + lane, j, a] = 0.0 if is_missing else states[j, a, lane]


@jit
@restrict_to_float64
def run_inexact_pass(
    arena: Arena,
    rows: InexactBlock,
    model: InexactMixture,
    hard: bool,
    outputs: RowOutputs,
    out: Statistics,
) -> tuple[float, float, float]:
    """Fill `outputs` for `rows` if it is not empty, and otherwise add their sums to `out`.

    Returns the scalar statistics: (log_likelihood, entropy, noise_count).
    """
    block = rows.block
    packed = model.packed
    k, stored_rows, d = model.covariances.shape
    lanes = get_lane_count(block.values)
    tile = allocate_tile(arena, block, packed.log_normalizers.size, d)
    state_size = d + stored_rows * d
    states = allocate_zeros(arena, (k, state_size, lanes), np.float64)
    initial_state = allocate_zeros(arena, (state_size, lanes), np.float64)
    workspace = Workspace(
        sides=allocate_array(arena, (d, lanes), np.float64),
        column=allocate_array(arena, (d, lanes), np.float64),
        posterior=allocate_array(arena, (state_size, lanes), np.float64),
        site_precisions=allocate_array(arena, (d, lanes), np.float64),
        site_offsets=allocate_array(arena, (d, lanes), np.float64),
        is_diagonal=is_diagonal(model.covariances),
    )
    log_likelihood = entropy = noise_count = 0.0
    for start in range(0, block.row_count, lanes):
        valid_count = min(lanes, block.row_count - start)
        load_tile(tile, block, start, valid_count, packed.centers[0])
        _load_inexact_rows(rows, start, valid_count, tile, workspace, initial_state)
        for j in range(k):
            _score_component(tile, model, j, workspace, initial_state, states[j])
        if packed.noise_box.size:
            score_noise(tile, lanes, packed, 0.0, False)
            _marginalize_noise_scores(tile, packed.noise_box, workspace, initial_state)
        if outputs.log_joint.size:
            _write_row_outputs(tile, start, valid_count, workspace, states, outputs)
            continue

        labels = block.labels[start : start + valid_count]
        mask_scores_by_label(tile, labels, packed.component_classes)
        find_best_components(tile, lanes)
        if hard:
            compute_hard_assignments(tile, lanes)
        else:
            entropy += compute_soft_assignments(tile, lanes, UNDERFLOW_CUTOFF_FLOAT64)
        log_likelihood += sum_log_densities(tile, lanes)
        noise_count += add_counts(tile, lanes, out.counts)
        for j in range(k):
            if is_any_lane_set(load_vector(tile.scores, j, 0) > 0):
                _add_gradient_moments(tile, j, workspace, states[j], out)
    return log_likelihood, entropy, noise_count
