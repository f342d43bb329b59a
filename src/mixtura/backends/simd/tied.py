"""The fast path for tied covariances: rows are whitened once, and one pooled scatter is summed."""

import numpy as np

from mixtura._jit.decorators import jit_internal, optimize_for_size
from mixtura._jit.intrinsics import (
    allocate_array,
    get_lane_count,
    load_vector,
    make_zero_vector,
    multiply_add,
    store_vector,
    sum_lanes,
)
from mixtura._jit.signatures import Arena
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.moments import add_full_moments
from mixtura.backends.simd.scoring import score_diagonal_components, score_full_components
from mixtura.backends.simd.tiles import Tile, replace_buffers, select_by_precision
from mixtura.model.linalg import add_outer_product, are_matrices_equal, is_diagonal, sum_values

# Below these sizes the fast path is not faster.
MIN_FEATURES = 6
MIN_COMPONENTS = 3
MIN_ROWS_PER_COMPONENT = 8  # To amortize whitening the centers.


@jit_internal
def _get_max_squared_distance(centers: FloatArray) -> float:
    """Return the limit on the squared Mahalanobis distance from the first of `centers` to another.

    The limit depends on the dtype, as the rounding error of a whitened row is proportional to its
    norm.
    """
    return select_by_precision(centers, 1e3, 1e7)


@jit_internal
def _get_max_cancellation(centers: FloatArray) -> float:
    """Return the maximum ratio of second moments to pooled scatter, for the dtype of `centers`."""
    return select_by_precision(centers, 50.0, 1e4)


@jit_internal
@optimize_for_size
def whiten_mixture(arena: Arena, model: PackedMixture, n: int) -> PackedMixture:
    """Return `model` in the whitened coordinates of its first component, with unit covariances.

    The result has no components if the covariances differ, or if the fast path would be slower or
    inaccurate for `n` rows.
    """
    centers = model.centers
    factors = model.precision_cholesky
    k, d = centers.shape
    can_use_tied_kernel = (
        not is_diagonal(factors)
        and d >= MIN_FEATURES
        and MIN_COMPONENTS <= k <= n // MIN_ROWS_PER_COMPONENT
    )
    for j in range(1, k):
        can_use_tied_kernel = can_use_tied_kernel and are_matrices_equal(factors[j], factors[0])
    component_count = k if can_use_tied_kernel else 0
    whitened_means = allocate_array(arena, (component_count, d), centers.dtype)
    unit_factors = allocate_array(arena, (component_count, 1, d), centers.dtype)
    zero_biases = allocate_array(arena, (component_count, d), centers.dtype)
    max_squared_distance = 0.0
    for j in range(component_count):
        squared_distance = 0.0
        for a in range(d):
            mean = np.float64(model.biases[0, a]) - model.biases[j, a]
            for b in range(a + 1):
                mean += factors[0, a, b] * (np.float64(centers[j, b]) - centers[0, b])
            whitened_means[j, a] = mean
            unit_factors[j, 0, a] = 1
            zero_biases[j, a] = 0
            squared_distance += mean * mean
        max_squared_distance = max(max_squared_distance, squared_distance)
    if not max_squared_distance < _get_max_squared_distance(centers):
        component_count = 0
    return PackedMixture(
        centers=whitened_means[:component_count],
        precision_cholesky=unit_factors,
        biases=zero_biases,
        log_normalizers=model.log_normalizers,
        noise_box=model.noise_box,
        component_classes=model.component_classes,
        degrees_of_freedom=model.degrees_of_freedom,
    )


@jit_internal
def score_tied_components(
    tile: Tile,
    row_count: int,
    model: PackedMixture,
    whitened_model: PackedMixture,
    log_shift: float,
    components: range,
) -> None:
    """Score the rows of `tile` under the tied `components`, in whitened coordinates.

    The first component of `model` whitens the rows. `whitened_model` is from `whiten_mixture`.
    """
    score_full_components(tile, row_count, model, log_shift, range(1), True)
    whitened_tile = replace_buffers(tile, tile.centered, tile.scores)
    score_diagonal_components(whitened_tile, 0, row_count, whitened_model, log_shift, components)


@jit_internal
@optimize_for_size
def can_pool_scatter(whitened_model: PackedMixture) -> bool:
    """Return whether one scatter matrix, summed about the first center, is numerically accurate.

    Each squared coordinate of `whitened_model.centers` must be below the cancellation limit.
    """
    centers = whitened_model.centers
    k, d = centers.shape
    max_cancellation = _get_max_cancellation(centers)
    is_near = k > 0
    for j in range(k):
        for a in range(d):
            is_near &= centers[j, a] * centers[j, a] < max_cancellation
    return bool(is_near)


@jit_internal
def add_pooled_moments(
    tile: Tile,
    row_count: int,
    centers: FloatArray,
    first_moments: FloatArray,
    second_moments: FloatArray,
    workspace: FloatArray,
) -> None:
    """Add Σ γⱼ z to `first_moments[j]` and Σⱼ Σ γⱼ z zᵀ to `second_moments[0]`.

    Here z = x − `centers[0]`. `workspace` has shape (1, d). Overwrites `tile.assignments`.
    """
    k, d = first_moments.shape
    zero = make_zero_vector(centers)
    lanes = get_lane_count(centers)
    for r in range(0, row_count, lanes):
        total = zero
        for j in range(k):
            total = total + load_vector(tile.scores, j, r)
        store_vector(tile.assignments, 0, r, total)
    pooled_tile = replace_buffers(tile, tile.features, tile.assignments)
    add_full_moments(pooled_tile, row_count, centers, workspace, second_moments, range(1))
    for start in range(0, d, 4):
        a = min(start, d - 4)  # The last four features may overlap the preceding ones.
        for j in range(k):
            sum0 = sum1 = sum2 = sum3 = zero
            for r in range(0, row_count, lanes):
                responsibility = load_vector(tile.scores, j, r)
                sum0 = multiply_add(responsibility, load_vector(tile.centered, a, r), sum0)
                sum1 = multiply_add(responsibility, load_vector(tile.centered, a + 1, r), sum1)
                sum2 = multiply_add(responsibility, load_vector(tile.centered, a + 2, r), sum2)
                sum3 = multiply_add(responsibility, load_vector(tile.centered, a + 3, r), sum3)
            sums = sum_lanes(sum0), sum_lanes(sum1), sum_lanes(sum2), sum_lanes(sum3)
            for b in range(start, a + 4):
                first_moments[j, b] += sums[b - a]


@jit_internal
@optimize_for_size
def finalize_pooled_moments(
    centers: FloatArray,
    counts: FloatArray,
    first_moments: FloatArray,
    second_moments: FloatArray,
    workspace: FloatArray,
) -> bool:
    """Convert pooled moments, in place, to means and to scatters proportional to `counts`.

    Returns False, with the moments invalid, if cancellation loses too much precision. `workspace`
    has shape (1, d).
    """
    k, d = first_moments.shape
    pooled_scatter = second_moments[0]
    min_diagonal = workspace[0]
    for a in range(d):
        min_diagonal[a] = pooled_scatter[a, a] / _get_max_cancellation(centers)
        for b in range(a):
            pooled_scatter[a, b] = pooled_scatter[b, a]
    for j in range(k):
        for a in range(d):
            first_moments[j, a] = first_moments[j, a] / counts[j] if counts[j] > 0 else 0.0
        add_outer_product(pooled_scatter, -counts[j], first_moments[j])
        origin = centers[0] if counts[j] > 0 else centers[j]  # An empty component does not move.
        for a in range(d):
            first_moments[j, a] += origin[a]
    for a in range(d):
        if not pooled_scatter[a, a] > min_diagonal[a]:
            return False
    total_count = sum_values(counts)
    for j in range(k - 1, -1, -1):  # `pooled_scatter` is matrix 0, so it is overwritten last.
        fraction = counts[j] / total_count
        for a in range(d):
            for b in range(d):
                second_moments[j, a, b] = fraction * pooled_scatter[a, b]
    return True
