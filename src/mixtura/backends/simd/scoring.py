"""The scores of a tile's rows, and their conversion to responsibilities.

A score is the log-joint density ln(wⱼ p(x | j)) minus `log_shift`, the largest log-normalizer:

    score = log_normalizer − log_shift − ½ |y|²,  y = precision_cholesky (x − center) + bias

The shift keeps float32 scores accurate at any scale of the data.
"""

import math

from mixtura._jit.decorators import jit, jit_internal
from mixtura._jit.intrinsics import (
    Vector,
    compute_vector_exp,
    compute_vector_log,
    compute_vector_maximum,
    get_lane_count,
    is_any_lane_set,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
    sum_lanes,
)
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import PackedMixture, compute_outside_penalty
from mixtura.backends.simd.tiles import Tile, pad_row_count
from mixtura.model.linalg import is_diagonal

# `compute_vector_exp` underflows for a score more than this cutoff below the row's maximum.
UNDERFLOW_CUTOFF_FLOAT32 = 80.0
UNDERFLOW_CUTOFF_FLOAT64 = 700.0


@jit_internal
def _standardize_feature(tile: Tile, r: int, model: PackedMixture, j: int, a: int) -> Vector:
    z = load_vector(tile.features, a, r) - model.centers[j, a]
    return multiply_add(model.precision_cholesky[j, 0, a], z, model.biases[j, a])


@jit
def score_diagonal_components(
    tile: Tile,
    start: int,
    stop: int,
    model: PackedMixture,
    log_shift: float,
    components: range,
) -> None:
    """Score rows `start` to `stop` of `tile` under `components`, in the diagonal layout.

    Two vectors of rows share each parameter load. An unpaired last vector is scored twice.
    """
    lanes = get_lane_count(tile.features)
    zero = make_zero_vector(tile.features)
    for r0 in range(start, stop, 2 * lanes):
        r1 = min(r0 + lanes, stop - lanes)
        for j in components:
            distance0 = distance1 = zero
            for a in range(len(tile.features)):
                y0 = _standardize_feature(tile, r0, model, j, a)
                y1 = _standardize_feature(tile, r1, model, j, a)
                distance0 = multiply_add(y0, y0, distance0)
                distance1 = multiply_add(y1, y1, distance1)
            offset = model.log_normalizers[j] - log_shift
            store_vector(tile.scores, j, r0, multiply_add(-0.5, distance0, offset))
            store_vector(tile.scores, j, r1, multiply_add(-0.5, distance1, offset))


@jit_internal
def _center_feature(tile: Tile, a: int, r: int, center: FloatArray) -> Vector:
    """Return feature `a` of z = x − `center`, and store it in `tile.centered_vectors`."""
    z = load_vector(tile.features, a, r) - center[a]
    store_vector(tile.centered_vectors, a, 0, z)
    return z


@jit
def score_full_components(
    tile: Tile,
    row_count: int,
    model: PackedMixture,
    log_shift: float,
    components: range,
    store_whitened: bool,
) -> None:
    """Score the rows of `tile` under `components`, in the full layout.

    Four entries of y are computed together, so that each load of z = x − center is used four times.
    With `store_whitened`, y is written to `tile.centered`.
    """
    d = len(tile.features)
    remainder = d % 4
    zero = make_zero_vector(model.centers)
    for j in components:
        center = model.centers[j]
        factor = model.precision_cholesky[j]
        bias = model.biases[j]
        for r in range(0, row_count, get_lane_count(model.centers)):
            distance = zero
            for a in range(3):  # The constant bound lets LLVM unroll the loop over the remainder.
                if a < remainder:
                    y = multiply_add(factor[a, a], _center_feature(tile, a, r, center), bias[a])
                    for b in range(a):
                        y = multiply_add(factor[a, b], load_vector(tile.centered_vectors, b, 0), y)
                    distance = multiply_add(y, y, distance)
                    if store_whitened:
                        store_vector(tile.centered, a, r, y)
            for a in range(remainder, d, 4):
                row0 = factor[a]
                row1 = factor[a + 1]
                row2 = factor[a + 2]
                row3 = factor[a + 3]
                # The 4 by 4 triangle on the diagonal.
                z = _center_feature(tile, a, r, center)
                y0 = multiply_add(row0[a], z, bias[a])
                y1 = multiply_add(row1[a], z, bias[a + 1])
                y2 = multiply_add(row2[a], z, bias[a + 2])
                y3 = multiply_add(row3[a], z, bias[a + 3])
                z = _center_feature(tile, a + 1, r, center)
                y1 = multiply_add(row1[a + 1], z, y1)
                y2 = multiply_add(row2[a + 1], z, y2)
                y3 = multiply_add(row3[a + 1], z, y3)
                z = _center_feature(tile, a + 2, r, center)
                y2 = multiply_add(row2[a + 2], z, y2)
                y3 = multiply_add(row3[a + 2], z, y3)
                y3 = multiply_add(row3[a + 3], _center_feature(tile, a + 3, r, center), y3)
                # The rectangular block to the left of that triangle.
                for b in range(a):
                    z = load_vector(tile.centered_vectors, b, 0)
                    y0 = multiply_add(row0[b], z, y0)
                    y1 = multiply_add(row1[b], z, y1)
                    y2 = multiply_add(row2[b], z, y2)
                    y3 = multiply_add(row3[b], z, y3)
                distance = multiply_add(y0, y0, distance)
                distance = multiply_add(y1, y1, distance)
                distance = multiply_add(y2, y2, distance)
                distance = multiply_add(y3, y3, distance)
                if store_whitened:
                    store_vector(tile.centered, a, r, y0)
                    store_vector(tile.centered, a + 1, r, y1)
                    store_vector(tile.centered, a + 2, r, y2)
                    store_vector(tile.centered, a + 3, r, y3)
            offset = model.log_normalizers[j] - log_shift
            store_vector(tile.scores, j, r, multiply_add(-0.5, distance, offset))


@jit_internal
def score_gaussians(
    tile: Tile, row_count: int, model: PackedMixture, log_shift: float, components: range
) -> None:
    """Write the scores of the Gaussian `components` to `tile.scores`."""
    if is_diagonal(model.precision_cholesky):
        score_diagonal_components(tile, 0, row_count, model, log_shift, components)
    else:
        score_full_components(tile, row_count, model, log_shift, components, False)


@jit
def score_noise(
    tile: Tile, row_count: int, model: PackedMixture, log_shift: float, is_bounded: bool
) -> None:
    """Write the scores of any noise component of `model` to `tile.scores`.

    If `is_bounded`, the score of a row outside the noise box is −∞.
    """
    box = model.noise_box
    if box.size == 0:
        return
    k, d = model.centers.shape
    penalty = math.inf if is_bounded else compute_outside_penalty(box)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        score = make_zero_vector(tile.scores) + (model.log_normalizers[k] - log_shift)
        if penalty:
            outside_score = score - penalty
            for a in range(d):
                x = load_vector(tile.features, a, r)
                score = select_lanes(box[0, a] > x, outside_score, score)
                score = select_lanes(x > box[1, a], outside_score, score)
        store_vector(tile.scores, k, r, score)


@jit_internal
def compute_log_shift(model: PackedMixture) -> float:
    """Return the largest log-normalizer of `model`."""
    log_shift = model.log_normalizers[0]
    for log_normalizer in model.log_normalizers:
        log_shift = max(log_shift, log_normalizer)
    return float(log_shift)


@jit_internal
def compute_shift_correction(
    model: PackedMixture, log_shift: float, counts: FloatArray, noise_count: float
) -> float:
    """Return the term that converts the sum of shifted scores to the log-likelihood, in nats.

    It restores `log_shift` and the rounding error of each log-normalizer of `model`, weighted by
    `counts` and `noise_count`. That error is the same in every row, so in float32 its sum would
    exceed the gain of an EM iteration.
    """
    correction = 0.0
    for j in range(model.log_normalizers.size):
        count = counts[j] if j < counts.size else noise_count
        if count > 0:
            log_normalizer = model.log_normalizers[j]
            rounded = model.centers.dtype.type(log_normalizer - log_shift)
            correction += count * (log_normalizer - rounded)
    return correction


@jit_internal
def _get_component_class(j: int, component_classes: IntArray) -> int:
    return int(component_classes[j] if j < component_classes.size else j)


@jit_internal
def find_allowed_components(labels: IntArray, component_classes: IntArray, k: int) -> range:
    """Return a subrange of `range(k)` that includes every component whose class is in `labels`.

    The range is complete if any row is unlabeled, and short if the rows are sorted by label.
    """
    min_label = max_label = labels[0] if labels.size else -1
    for r in range(labels.size):
        min_label = min(min_label, labels[r])
        max_label = max(max_label, labels[r])
    if min_label < 0:
        return range(k)
    start = k
    stop = 0
    for j in range(k):
        if min_label <= _get_component_class(j, component_classes) <= max_label:
            start = min(start, j)
            stop = max(stop, j + 1)
    return range(start, stop)


@jit_internal
def mask_scores_by_label(tile: Tile, labels: IntArray, component_classes: IntArray) -> None:
    """Set `tile.scores` to −∞ for the components whose class differs from a row's label.

    This includes the noise component. Rows whose entry of `labels` is −1 are unchanged.
    """
    label_buffer = tile.assignments  # Unused until `find_best_components`.
    for r in range(labels.size):
        label_buffer[0, r] = labels[r]
    for r in range(labels.size, pad_row_count(tile, labels.size)):
        label_buffer[0, r] = labels[0]
    for r in range(0, labels.size, get_lane_count(tile.scores)):
        label = load_vector(label_buffer, 0, r)
        for j in range(len(tile.scores)):
            score = load_vector(tile.scores, j, r)
            masked = select_lanes(label > -1, -math.inf, score)
            is_allowed = label == _get_component_class(j, component_classes)
            store_vector(tile.scores, j, r, select_lanes(is_allowed, score, masked))


@jit
def find_best_components(tile: Tile, row_count: int) -> None:
    """Write each row's best score to `tile.log_density`, and its argmax to `tile.assignments`."""
    zero = make_zero_vector(tile.scores)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        max_score = zero - math.inf
        best_component = zero
        for j in range(len(tile.scores)):
            score = load_vector(tile.scores, j, r)
            best_component = select_lanes(score > max_score, j, best_component)
            max_score = compute_vector_maximum(score, max_score)
        store_vector(tile.log_density, 0, r, max_score)
        store_vector(tile.assignments, 0, r, best_component)


@jit_internal
def are_best_scores_finite(tile: Tile, row_count: int) -> bool:
    """Return whether each row's maximum score in `tile` is finite, after `find_best_components`."""
    is_nonfinite = make_zero_vector(tile.scores)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        is_nonfinite = select_lanes(
            load_vector(tile.log_density, 0, r) > -math.inf, is_nonfinite, 1
        )
    return bool(sum_lanes(is_nonfinite) == 0)


@jit_internal
def compute_hard_assignments(tile: Tile, row_count: int) -> None:
    """Replace `tile.scores` with the row weight for the best component, and zero for the others."""
    for r in range(0, row_count, get_lane_count(tile.scores)):
        best_component = load_vector(tile.assignments, 0, r)
        row_weight = load_vector(tile.row_weights, 0, r)
        for j in range(len(tile.scores)):
            store_vector(tile.scores, j, r, select_lanes(best_component == j, row_weight, 0))


@jit
def compute_soft_assignments(tile: Tile, row_count: int, cutoff: float) -> float:
    """Replace `tile.scores` with their softmax times the row weight, and return the entropy.

    A score more than `cutoff` below the row's maximum yields zero. `tile.log_density` becomes the
    log-sum-exp. A row whose scores all overflow has equal responsibilities and log-density −∞.
    """
    k = len(tile.scores)
    lanes = get_lane_count(tile.scores)
    always_exponentiate = k < 2 * lanes  # With few components, testing the cutoff is slower.
    zero = make_zero_vector(tile.scores)
    entropy = zero
    for r in range(0, row_count, lanes):
        max_score = load_vector(tile.log_density, 0, r)
        row_weight = load_vector(tile.row_weights, 0, r)
        min_log_ratio = select_lanes(max_score > -math.inf, zero - cutoff, 0)
        ratio_sum = weighted_log_ratio_sum = zero
        for j in range(k):
            log_ratio = compute_vector_maximum(
                load_vector(tile.scores, j, r) - max_score, min_log_ratio
            )
            ratio = zero
            if always_exponentiate or is_any_lane_set(log_ratio > -cutoff):
                ratio = select_lanes(log_ratio > -cutoff, compute_vector_exp(log_ratio), 0)
            store_vector(tile.scores, j, r, ratio)
            ratio_sum = ratio_sum + ratio
            weighted_log_ratio_sum = multiply_add(ratio, log_ratio, weighted_log_ratio_sum)
        scale = row_weight / ratio_sum
        log_ratio_sum = compute_vector_log(ratio_sum)
        for j in range(k):
            store_vector(tile.scores, j, r, load_vector(tile.scores, j, r) * scale)
        store_vector(tile.log_density, 0, r, max_score + log_ratio_sum)
        entropy = entropy + (row_weight * log_ratio_sum - weighted_log_ratio_sum * scale)
    return float(sum_lanes(entropy))


@jit_internal
def sum_log_densities(tile: Tile, row_count: int) -> float:
    """Return the weighted sum of `tile.log_density`. Rows of zero weight may have any value."""
    total = make_zero_vector(tile.scores)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        row_weight = load_vector(tile.row_weights, 0, r)
        weighted = row_weight * load_vector(tile.log_density, 0, r)
        total = total + select_lanes(row_weight > 0, weighted, 0)
    return float(sum_lanes(total))
