"""Gaussian mixture regression on NumPy arrays: the mean and covariance of targets given inputs."""

from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size, restrict_to_float64
from mixtura._jit.intrinsics import (
    allocate_array,
    compute_vector_maximum,
    get_lane_count,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
)
from mixtura._jit.signatures import Arena, Float2D, Float3D
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.conditionals import (
    Conditionals,
    allocate_conditionals,
    propagate_covariance,
)
from mixtura.backends.simd.missing import (
    MissingPatterns,
    allocate_patterns,
    find_missing_patterns,
    get_first_rows,
    get_missing_columns,
    impute_tile,
    score_observed_values,
)
from mixtura.backends.simd.scoring import (
    UNDERFLOW_CUTOFF_FLOAT64,
    are_best_scores_finite,
    compute_log_shift,
    compute_soft_assignments,
    find_best_components,
    score_gaussians,
    score_noise,
)
from mixtura.backends.simd.tiles import (
    SHORT_LANES,
    StridedBlock,
    Tile,
    allocate_tile,
    load_tile,
    to_strided_block,
)

MIN_TOTAL_WEIGHT = 1e-308  # Avoids division by zero while all responsibilities so far are zero.


class RegressionParams(NamedTuple):
    """Under component j, the t targets are N(intercept + slopes (x − center), covariance).

    Each array has one more entry for any noise component.
    """

    intercepts: Float2D  # (k, t)
    slopes: Float3D  # (k, t, d), or (k, t, 0) if all are zero.
    covariances: Float3D  # (k, t, t)


class RunningMoments(NamedTuple):
    """Running moments of the targets over the components. The last axis (·) indexes the rows."""

    total_weight: FloatArray  # (1, ·) Σ γ
    means: FloatArray  # (t, ·)
    scatter: FloatArray  # (t², ·) Only the lower triangle is valid.
    deltas: FloatArray  # (t, lanes) A prediction minus the previous mean.


@jit_internal
def _add_component_prediction(
    tile: Tile,
    row_count: int,
    center: FloatArray,
    params: RegressionParams,
    j: int,
    moments: RunningMoments,
) -> None:
    """Update `moments` with the prediction of component `j` (West 1979); j = 0 initializes them."""
    slopes = params.slopes[j]
    target_count, d = slopes.shape
    zero = make_zero_vector(tile.scores)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        responsibility = load_vector(tile.scores, j, r)
        previous_weight = load_vector(moments.total_weight, 0, r) if j else zero
        total_weight = previous_weight + responsibility
        scale = 1.0 / compute_vector_maximum(total_weight, MIN_TOTAL_WEIGHT)
        old_fraction = previous_weight * scale
        new_fraction = responsibility * scale
        store_vector(moments.total_weight, 0, r, total_weight)
        for b in range(d):
            store_vector(tile.centered_vectors, b, 0, load_vector(tile.features, b, r) - center[b])
        for a in range(target_count):
            mean = load_vector(moments.means, a, r) if j else zero
            prediction = zero
            for b in range(d):
                z = load_vector(tile.centered_vectors, b, 0)
                prediction = multiply_add(slopes[a, b], z, prediction)
            prediction = prediction + params.intercepts[j, a]
            # The prediction of a component with zero responsibility may have overflowed.
            prediction = select_lanes(responsibility > 0, prediction, mean)
            updated_mean = multiply_add(old_fraction, mean, new_fraction * prediction)
            store_vector(moments.means, a, r, updated_mean)
            delta = prediction - mean
            store_vector(moments.deltas, a, 0, delta)
            weighted_delta = old_fraction * responsibility * delta
            for b in range(a + 1):
                index = a * target_count + b
                scatter = load_vector(moments.scatter, index, r) if j else zero
                scatter = multiply_add(params.covariances[j, a, b], responsibility, scatter)
                scatter = multiply_add(weighted_delta, load_vector(moments.deltas, b, 0), scatter)
                store_vector(moments.scatter, index, r, scatter)


@jit_internal
@optimize_for_size
def _add_input_uncertainty(
    tile: Tile,
    patterns: MissingPatterns,
    conditionals: Conditionals,
    slopes: FloatArray,
    workspace: FloatArray,
    moments: RunningMoments,
) -> None:
    """Add to `moments` the covariance that missing inputs propagate through Gaussian `slopes`."""
    k, target_count, _ = slopes.shape
    for first_row in get_first_rows(patterns):
        missing = get_missing_columns(patterns, first_row)
        for group in range(len(conditionals.means)):
            propagate_covariance(conditionals, group, missing, slopes, workspace)
            r = first_row
            while r >= 0:
                for lane in range(min(SHORT_LANES, k - group * SHORT_LANES)):
                    responsibility = tile.scores[group * SHORT_LANES + lane, r]
                    for a in range(target_count):
                        for b in range(a + 1):
                            covariance = workspace[a, b * SHORT_LANES + lane]
                            moments.scatter[a * target_count + b, r] += responsibility * covariance
                r = patterns.next_rows[r]


@jit_internal
def _write_moments(moments: RunningMoments, means: FloatArray, covariances: FloatArray) -> None:
    n, target_count = means.shape
    for a in range(target_count):
        for r in range(n):
            means[r, a] = moments.means[a, r]
        for b in range(target_count):
            entries = moments.scatter[max(a, b) * target_count + min(a, b)]
            for r in range(n):
                covariances[r, a, b] = entries[r]


@jit
@restrict_to_float64
def _regress_block_into(
    arena: Arena,
    block: StridedBlock,
    model: PackedMixture,
    params: RegressionParams,
    means: Float2D,
    covariances: Float3D,
) -> bool:
    k, d = model.centers.shape
    target_count = means.shape[1]
    tile = allocate_tile(arena, block, model.log_normalizers.size, d)
    log_shift = compute_log_shift(model)
    stride = tile.scores.shape[1]
    dtype = block.values.dtype
    moments = RunningMoments(
        total_weight=allocate_array(arena, (1, stride), dtype),
        means=allocate_array(arena, (target_count, stride), dtype),
        scatter=allocate_array(arena, (target_count * target_count, stride), dtype),
        deltas=allocate_array(arena, (target_count, get_lane_count(block.values)), dtype),
    )
    if block.has_missing:
        patterns = allocate_patterns(arena, tile)
        conditionals = allocate_conditionals(arena, tile, model)
        workspace = allocate_array(arena, (target_count, target_count * SHORT_LANES), np.float64)
    all_finite = True
    for start in range(0, block.row_count, tile.capacity):
        valid_count = min(tile.capacity, block.row_count - start)
        row_count = load_tile(tile, block, start, valid_count, model.centers[0])
        score_noise(tile, row_count, model, log_shift, True)
        if not block.has_missing:
            score_gaussians(tile, row_count, model, log_shift, range(k))
        else:
            find_missing_patterns(tile, valid_count, patterns)
            score_observed_values(tile, row_count, model, log_shift, patterns, conditionals)
        find_best_components(tile, row_count)
        all_finite &= are_best_scores_finite(tile, row_count)
        compute_soft_assignments(tile, row_count, UNDERFLOW_CUTOFF_FLOAT64)
        for j in range(len(tile.scores)):
            # The noise component has zero slopes, so its center does not affect the prediction.
            gaussian = min(j, k - 1)
            if block.has_missing:
                impute_tile(tile, model, patterns, conditionals, gaussian)
            _add_component_prediction(tile, row_count, model.centers[gaussian], params, j, moments)
        if block.has_missing and params.slopes.size:
            slopes = params.slopes[:k]
            _add_input_uncertainty(tile, patterns, conditionals, slopes, workspace, moments)
        stop = start + valid_count
        _write_moments(moments, means[start:stop], covariances[start:stop])
    return all_finite


def compute_regression_moments(
    block: DataBlock,
    model: PackedMixture,
    params: RegressionParams,
    means: FloatArray,
    covariances: FloatArray,
) -> bool:
    """Write the targets' (n, t) `means` and (n, t, t) `covariances`, for the float64 `block`.

    `model` is the marginal mixture of the inputs. Returns whether every row has a finite log-joint
    density under some component.
    """
    return _regress_block_into(to_strided_block(block), model, params, means, covariances)
