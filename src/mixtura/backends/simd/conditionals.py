"""The conditional Gaussian of a row's missing values M given its observed values O, per component.

With the precision P = Σ⁻¹ and z = x − mean, z_M has covariance C = P_MM⁻¹ and mean −C P_MO z_O. The
cost of a missingness pattern is therefore cubic in its missing columns, not its observed ones.

A short vector holds one quantity for a `group` of `SHORT_LANES` components, so lanes are filled for
any pattern. Arithmetic is in float64, about centers rounded to the dtype of the rows. `missing` is
the ascending indices of a pattern's missing columns.
"""

import math
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import force_inline, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import (
    Vector,
    allocate_array,
    allocate_zeros,
    compute_vector_log,
    compute_vector_maximum,
    load_short_vector,
    make_zero_short_vector,
    multiply_add,
    store_vector,
)
from mixtura._jit.signatures import Arena, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.tiles import SHORT_LANES, Tile
from mixtura.model.linalg import is_diagonal, subtract_scaled_vector
from mixtura.model.student import compute_central_log_scale, compute_log_constant

LOG_TWO_PI = math.log(2 * math.pi)
MIN_RELATIVE_PIVOT = 1e-16  # A smaller fraction of the diagonal entry is rounding error.


class Conditionals(NamedTuple):
    """The workspace for conditioning. In a shape, m· means m entries of `SHORT_LANES` lanes."""

    means: Float3D  # (groups, 1, d·)
    precisions: Float3D  # (groups, stored_rows, d·)
    scatter: Float3D  # (groups, stored_rows, d·) The upper triangle of Σ γ C.
    # (stored_rows, d·) P_MM = L D Lᵀ, stored as L below the diagonal, D⁻¹ on it, and D Lᵀ above.
    factor: Float2D
    right_hand_side: Float2D  # (1, d·)
    centered_row: Float2D  # (1, d·) z, with zeros in the missing columns.
    # (missing values, groups·) Conditional means. Empty in the diagonal layout: they are the means.
    imputed_values: Float2D
    log_volumes: Float2D  # (rows, groups·) ½ ln det 2πC, at the first row of each pattern.
    # (d + 1, k) For the t family: the changes in c(ν, ·) and in the central E[ln u] if a row has
    # 0 to d missing values. See `model.student`.
    log_constant_changes: Float2D
    log_scale_changes: Float2D


@jit_internal
def _load_entry(matrix: FloatArray, a: int, b: int) -> Vector:
    return load_short_vector(matrix, a, b * SHORT_LANES)


@jit_internal
def _store_entry(matrix: FloatArray, a: int, b: int, value: Vector) -> None:
    store_vector(matrix, a, b * SHORT_LANES, value)


@jit_internal
@optimize_for_size
def allocate_conditionals(arena: Arena, tile: Tile, model: PackedMixture) -> Conditionals:
    """Return a workspace for `tile`, with the means and precision matrices of `model` filled in."""
    k, stored_rows, d = model.precision_cholesky.shape
    has_diagonal_layout = is_diagonal(model.precision_cholesky)
    group_count = (k + SHORT_LANES - 1) // SHORT_LANES
    max_imputed_values = 0 if has_diagonal_layout else tile.capacity * d
    student_count = model.degrees_of_freedom.size
    conditionals = Conditionals(
        means=allocate_array(arena, (group_count, 1, d * SHORT_LANES), np.float64),
        precisions=allocate_array(arena, (group_count, stored_rows, d * SHORT_LANES), np.float64),
        scatter=allocate_zeros(arena, (group_count, stored_rows, d * SHORT_LANES), np.float64),
        factor=allocate_array(arena, (stored_rows, d * SHORT_LANES), np.float64),
        right_hand_side=allocate_zeros(arena, (1, d * SHORT_LANES), np.float64),
        centered_row=allocate_zeros(arena, (1, d * SHORT_LANES), np.float64),
        imputed_values=allocate_array(
            arena, (max_imputed_values, group_count * SHORT_LANES), np.float64
        ),
        log_volumes=allocate_array(arena, (tile.capacity, group_count * SHORT_LANES), np.float64),
        log_constant_changes=allocate_array(arena, (d + 1, student_count), np.float64),
        log_scale_changes=allocate_array(arena, (d + 1, student_count), np.float64),
    )
    for j in range(student_count):
        nu = model.degrees_of_freedom[j]
        log_constant = compute_log_constant(nu, d)
        log_scale = compute_central_log_scale(nu, d)
        for m in range(d + 1):
            conditionals.log_constant_changes[m, j] = compute_log_constant(nu, d - m) - log_constant
            conditionals.log_scale_changes[m, j] = compute_central_log_scale(nu, d - m) - log_scale
    precision_row = allocate_array(arena, (d,), np.float64)
    for slot in range(group_count * SHORT_LANES):
        group = slot // SHORT_LANES
        lane = slot % SHORT_LANES
        j = min(slot, k - 1)  # Unused lanes repeat the last component.
        factor = model.precision_cholesky[j]
        for a in range(stored_rows):
            interleaved_row = conditionals.precisions[group, a]
            if slot >= k:
                for b in range(d):
                    index = b * SHORT_LANES + lane
                    interleaved_row[index] = interleaved_row[index - 1]
                continue
            for b in range(d):
                precision_row[b] = factor[0, b] * factor[0, b] if has_diagonal_layout else 0.0
            if not has_diagonal_layout:
                for c in range(a, d):
                    subtract_scaled_vector(precision_row[: c + 1], -factor[c, a], factor[c])
            for b in range(d):
                interleaved_row[b * SHORT_LANES + lane] = precision_row[b]
        for b in range(d):
            conditionals.means[group, 0, b * SHORT_LANES + lane] = model.centers[j, b]
    return conditionals


@jit_internal
@force_inline
def factorize_pattern(conditionals: Conditionals, group: int, missing: IntArray) -> None:
    """Write the LDLᵀ factorization of P_MM for `group` and `missing` to `conditionals.factor`.

    Does nothing in the diagonal layout.
    """
    precision = conditionals.precisions[group]
    factor = conditionals.factor
    if is_diagonal(precision):
        return
    for i in range(missing.size):
        for j in range(i + 1):
            entry = _load_entry(precision, missing[i], missing[j])
            residual = entry
            for c in range(j):
                residual = residual - _load_entry(factor, j, c) * _load_entry(factor, c, i)
            if j < i:
                _store_entry(factor, j, i, residual)
                _store_entry(factor, i, j, residual * _load_entry(factor, j, j))
            else:
                pivot = compute_vector_maximum(residual, MIN_RELATIVE_PIVOT * entry)
                _store_entry(factor, i, i, 1.0 / pivot)


@jit_internal
@force_inline
def compute_log_volume(conditionals: Conditionals, group: int, missing: IntArray) -> Vector:
    """Return ½ ln det 2πC for `group` and the `missing` columns. Requires `factorize_pattern`."""
    precision = conditionals.precisions[group]
    log_det = make_zero_short_vector(precision) + missing.size * LOG_TWO_PI
    for i in range(missing.size):
        if is_diagonal(precision):
            log_det = log_det - compute_vector_log(_load_entry(precision, 0, missing[i]))
        else:
            log_det = log_det + compute_vector_log(_load_entry(conditionals.factor, i, i))
    return 0.5 * log_det


@jit_internal
@force_inline
def _solve_ldl(conditionals: Conditionals, start: int, size: int) -> None:
    """Multiply the first `size` entries of `conditionals.right_hand_side` by C, in place.

    Entries before `start` are treated as zero, and are not updated.
    """
    factor = conditionals.factor
    solution = conditionals.right_hand_side
    for i in range(start + 1, size):
        residual = _load_entry(solution, 0, i)
        for c in range(start, i):
            residual = residual - _load_entry(factor, i, c) * _load_entry(solution, 0, c)
        _store_entry(solution, 0, i, residual)
    for i in range(size - 1, start - 1, -1):
        residual = _load_entry(solution, 0, i) * _load_entry(factor, i, i)
        for c in range(size - 1, i, -1):
            residual = residual - _load_entry(factor, c, i) * _load_entry(solution, 0, c)
        _store_entry(solution, 0, i, residual)


@jit_internal
@force_inline
def fill_conditional_means(
    conditionals: Conditionals, group: int, missing: IntArray, tile: Tile, r: int, offset: int
) -> None:
    """Write the conditional means of the `missing` columns of row `r` of `tile`, for `group`.

    They are stored in `conditionals.imputed_values[offset:]`. Requires `factorize_pattern`.
    """
    means = conditionals.means[group]
    precision = conditionals.precisions[group]
    z = conditionals.centered_row
    solution = conditionals.right_hand_side
    d = len(tile.features)
    zero = make_zero_short_vector(z)
    for b in range(d):
        _store_entry(z, 0, b, tile.features[b, r] - _load_entry(means, 0, b))
    for a in missing:
        _store_entry(z, 0, a, zero)
    for i, a in enumerate(missing):
        # Two accumulators halve the dependency chain.
        sum0 = zero
        sum1 = _load_entry(precision, a, 0) * _load_entry(z, 0, 0) if d % 2 else zero
        for b in range(d % 2, d, 2):
            sum0 = multiply_add(_load_entry(precision, a, b), _load_entry(z, 0, b), sum0)
            sum1 = multiply_add(_load_entry(precision, a, b + 1), _load_entry(z, 0, b + 1), sum1)
        _store_entry(solution, 0, i, sum0 + sum1)
    _solve_ldl(conditionals, 0, missing.size)
    for i, a in enumerate(missing):
        mean = _load_entry(means, 0, a) - _load_entry(solution, 0, i)
        _store_entry(conditionals.imputed_values, offset + i, group, mean)


@jit_internal
@force_inline
def add_conditional_covariance(
    conditionals: Conditionals, group: int, missing: IntArray, counts: Vector
) -> None:
    """Add `counts` times C to `conditionals.scatter`, for the components of `group`."""
    precision = conditionals.precisions[group]
    scatter = conditionals.scatter[group]
    solution = conditionals.right_hand_side
    factorize_pattern(conditionals, group, missing)
    for i, a in enumerate(missing):
        if is_diagonal(precision):
            total = _load_entry(scatter, 0, a) + counts / _load_entry(precision, 0, a)
            _store_entry(scatter, 0, a, total)
            continue
        for c in range(i, missing.size):
            _store_entry(
                solution, 0, c, make_zero_short_vector(solution) + (1.0 if c == i else 0.0)
            )
        _solve_ldl(conditionals, i, missing.size)
        for c in range(i, missing.size):
            b = missing[c]
            total = multiply_add(counts, _load_entry(solution, 0, c), _load_entry(scatter, a, b))
            _store_entry(scatter, a, b, total)


@jit_internal
@optimize_for_size
def propagate_covariance(
    conditionals: Conditionals, group: int, missing: IntArray, slopes: FloatArray, out: FloatArray
) -> None:
    """Write the lower triangle of B C Bᵀ to the (t, t·) `out`, for the (k, t, d) `slopes` B."""
    k, target_count, _ = slopes.shape
    solution = conditionals.right_hand_side
    first_component = group * SHORT_LANES
    factorize_pattern(conditionals, group, missing)
    if is_diagonal(conditionals.factor):  # In this layout, only d = 1 has nonzero slopes.
        variance = 1.0 / _load_entry(conditionals.precisions[group], 0, 0)
        _store_entry(conditionals.factor, 0, 0, variance)
    for a in range(target_count):
        for lane in range(SHORT_LANES):
            j = min(first_component + lane, k - 1)
            for i, c in enumerate(missing):
                solution[0, i * SHORT_LANES + lane] = slopes[j, a, c]
        _solve_ldl(conditionals, 0, missing.size)
        for lane in range(min(SHORT_LANES, k - first_component)):
            j = first_component + lane
            for b in range(a + 1):
                entry = 0.0
                for i, c in enumerate(missing):
                    entry += solution[0, i * SHORT_LANES + lane] * slopes[j, b, c]
                out[a, b * SHORT_LANES + lane] = entry


@jit_internal
@optimize_for_size
def add_conditional_scatter(conditionals: Conditionals, second_moments: FloatArray) -> None:
    """Add `conditionals.scatter` to the (k, stored_rows, d) `second_moments`."""
    k, stored_rows, d = second_moments.shape
    for j in range(k):
        group = j // SHORT_LANES
        lane = j % SHORT_LANES
        for a in range(stored_rows):
            for b in range(d):
                second_moments[j, a, b] += conditionals.scatter[group, a, b * SHORT_LANES + lane]
