"""Compiled linear algebra on vectors and on covariance matrices in either layout.

A matrix has shape (d, d) in the full layout and (1, d) in the diagonal one; see `layouts`. These
are loops, not LAPACK calls: they take nanoseconds on small matrices, report failure without
raising, and give bit-identical results for any number of BLAS threads.
"""

import math

from mixtura._jit.decorators import allow_reassociation, jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import Float2D, Float3D
from mixtura._utils.dtypes import FloatArray

# The largest ratio of a column's variance to its residual variance given other columns. Above it,
# a Cholesky pivot is rounding error.
MAX_VARIANCE_INFLATION = 1e14


@jit_internal
def is_diagonal(matrices: FloatArray) -> bool:
    """Return whether `matrices`, one matrix or a batch, are stored in the diagonal layout.

    This is `get_matrix_layout(matrices).is_diagonal` for compiled code.
    """
    return bool(matrices.shape[-2] == 1)


@jit_internal
def get_diagonal_row(matrices: FloatArray, a: int) -> int:
    """Return the index of the stored row that holds diagonal entry `a` of `matrices`."""
    return int(min(a, matrices.shape[-2] - 1))


@jit_internal
def get_first_stored_column(matrices: FloatArray, a: int) -> int:
    """Return the first column in which row `a` of triangular or full `matrices` can be nonzero."""
    return a if is_diagonal(matrices) else 0


@jit_internal
def subtract_scaled_vector(target: FloatArray, scale: float, source: FloatArray) -> None:
    """Set `target -= scale * source`, for vectors."""
    for i in range(target.size):
        target[i] -= scale * source[i]


@jit_internal
def add_scaled_vector(out: FloatArray, x: FloatArray, scale: float, y: FloatArray) -> None:
    """Set `out = x + scale * y`, for vectors."""
    for i in range(out.size):
        out[i] = x[i] + scale * y[i]


@jit_internal
def copy_values(out: FloatArray, source: FloatArray) -> None:
    """Copy the vector `source` to `out`."""
    for i in range(out.size):
        out[i] = source[i]


@jit_internal
@optimize_for_size
def sum_values(values: FloatArray) -> float:
    """Return the sum of the vector `values`, added in order."""
    total = 0.0
    for i in range(values.size):
        total += values[i]
    return total


@jit_internal
@allow_reassociation
def compute_dot_product(x: FloatArray, y: FloatArray) -> float:
    """Return the dot product of `x` and the first `len(x)` entries of `y`."""
    total = 0.0
    for i in range(x.size):
        total += x[i] * y[i]
    return total


@jit_internal
@optimize_for_size
def are_matrices_equal(left: FloatArray, right: FloatArray) -> bool:
    """Return whether the matrices `left` and `right`, of one shape, are equal in every entry."""
    for a in range(left.shape[0]):
        for b in range(left.shape[1]):
            if left[a, b] != right[a, b]:
                return False
    return True


@jit_internal
@optimize_for_size
def scale_and_add(out: FloatArray, out_scale: float, scale: float, matrix: FloatArray) -> None:
    """Set `out = out_scale * out + scale * matrix`. If `out_scale` is 0, `out` is not read."""
    for a in range(out.shape[0]):
        for b in range(out.shape[1]):
            scaled_entry = out_scale * out[a, b] if out_scale else 0.0
            out[a, b] = scaled_entry + scale * matrix[a, b]


@jit_internal
@optimize_for_size
def compute_trace(matrix: FloatArray) -> float:
    """Return the trace of `matrix`."""
    trace = 0.0
    for a in range(matrix.shape[1]):
        trace += matrix[get_diagonal_row(matrix, a), a]
    return trace


@jit_internal
def add_outer_product(matrix: FloatArray, scale: float, vector: FloatArray) -> None:
    """Set `matrix += scale * v vᵀ` for the (d,) `vector` v. The update is exactly symmetric."""
    if is_diagonal(matrix):
        for b in range(vector.size):
            matrix[0, b] += scale * (vector[b] * vector[b])
    else:
        for a in range(len(matrix)):
            for b in range(vector.size):
                matrix[a, b] += scale * (vector[a] * vector[b])


@jit_internal
def _load_column_block(matrix: FloatArray, row: int, column: int) -> tuple[float, ...]:
    """Return `matrix[row : row + 4, column]` as a tuple, which stays in registers."""
    return (
        matrix[row, column],
        matrix[row + 1, column],
        matrix[row + 2, column],
        matrix[row + 3, column],
    )


@jit_internal
@allow_reassociation
def _eliminate_row_block(
    factor: FloatArray, target_row: int, source_row: int, start: int, stop: int
) -> None:
    """Set `factor[i, start:stop] -= factor[j, i] * factor[j, start:stop]` for 4 by 4 row pairs.

    i takes four values from `target_row`, and j four from `source_row`. Without this blocking, the
    factorization of a large matrix would be limited by memory bandwidth.
    """
    scales0 = _load_column_block(factor, source_row, target_row)
    scales1 = _load_column_block(factor, source_row, target_row + 1)
    scales2 = _load_column_block(factor, source_row, target_row + 2)
    scales3 = _load_column_block(factor, source_row, target_row + 3)
    target0 = factor[target_row, start:stop]
    target1 = factor[target_row + 1, start:]
    target2 = factor[target_row + 2, start:]
    target3 = factor[target_row + 3, start:]
    source0 = factor[source_row, start:]
    source1 = factor[source_row + 1, start:]
    source2 = factor[source_row + 2, start:]
    source3 = factor[source_row + 3, start:]
    for b in range(target0.size):
        x0 = source0[b]
        x1 = source1[b]
        x2 = source2[b]
        x3 = source3[b]
        target0[b] -= scales0[0] * x0 + scales0[1] * x1 + scales0[2] * x2 + scales0[3] * x3
        target1[b] -= scales1[0] * x0 + scales1[1] * x1 + scales1[2] * x2 + scales1[3] * x3
        target2[b] -= scales2[0] * x0 + scales2[1] * x1 + scales2[2] * x2 + scales2[3] * x3
        target3[b] -= scales3[0] * x0 + scales3[1] * x1 + scales3[2] * x2 + scales3[3] * x3


@jit_internal
def _count_blocked_rows(a: int, d: int) -> int:
    """Return the number of leading rows that `_eliminate_row_block` eliminates from row `a`.

    These are the rows before the block of four that contains `a`. The count is 0 if that block
    extends beyond the `d` rows of the matrix.
    """
    block_start = a - a % 4
    return block_start if block_start + 4 <= d else 0


@jit
def fill_cholesky(covariance: Float2D, factor: Float2D) -> None:
    """Write to `factor` the upper triangular U with UᵀU = `covariance`.

    Pivot a is the variance of column a given the preceding columns. If it is not positive, U has ∞
    on its diagonal, and the later columns are regressed without column a.
    """
    stored_rows, d = factor.shape
    for a in range(stored_rows):
        copy_values(factor[a], covariance[a])
    for a in range(d):
        if not is_diagonal(factor):
            blocked_rows = _count_blocked_rows(a, d)
            if a == blocked_rows:
                for c in range(0, a, 4):
                    _eliminate_row_block(factor, a, c, a, d)
            for c in range(blocked_rows, a):
                subtract_scaled_vector(factor[a, a:], factor[c, a], factor[c, a:])
            for b in range(a):
                factor[a, b] = 0.0
        row = get_diagonal_row(factor, a)
        pivot = factor[row, a]
        residual_std = math.sqrt(pivot) if pivot > 0 else math.inf
        factor[row, a] = residual_std
        for b in range(a + 1, stored_rows):
            factor[a, b] /= residual_std


@jit
@optimize_for_size
def fill_cholesky_batch(covariances: Float3D, factors: Float3D) -> None:
    """Apply `fill_cholesky` to each of `covariances`, and write the results to `factors`."""
    for j in range(len(covariances)):
        fill_cholesky(covariances[j], factors[j])


@jit
def invert_transpose(factor: Float2D) -> None:
    """Replace the upper triangular `factor` U with U⁻ᵀ, by forward substitution."""
    d = factor.shape[1]
    if is_diagonal(factor):
        for a in range(d):
            factor[0, a] = 1 / factor[0, a]
        return
    for a in range(d):
        blocked_rows = _count_blocked_rows(a, d)
        if a == blocked_rows:
            for c in range(0, a, 4):
                _eliminate_row_block(factor, a, c, 0, c + 4)
        for c in range(blocked_rows, a):
            subtract_scaled_vector(factor[a, : c + 1], factor[c, a], factor[c, : c + 1])
        for c in range(a):
            factor[c, a] = 0.0
        factor[a, a] = 1 / factor[a, a]
        for b in range(a):
            factor[a, b] *= factor[a, a]


@jit
@optimize_for_size
def fill_precision_cholesky(covariances: Float3D, factors: Float3D) -> None:
    """Write to `factors` the lower triangular F with FᵀF = Σ⁻¹, for each Σ in `covariances`.

    Row a of F gives the standardized residual of column a, regressed on the preceding columns. It
    is zero if the residual variance is not positive.
    """
    for j in range(len(covariances)):
        if j > 0 and are_matrices_equal(covariances[j], covariances[j - 1]):
            for a in range(factors.shape[1]):
                copy_values(factors[j, a], factors[j - 1, a])
        else:
            fill_cholesky(covariances[j], factors[j])
            invert_transpose(factors[j])


@jit
@optimize_for_size
def find_singular_covariance(covariances: Float3D, factors: Float3D) -> int:
    """Return the index of the first numerically singular matrix in `covariances`, or −1.

    `factors` is a workspace of the same shape. Rounding can give a singular matrix a positive
    pivot, so the test is against `MAX_VARIANCE_INFLATION`.
    """
    k, stored_rows, d = covariances.shape
    fill_precision_cholesky(covariances, factors)
    for j in range(k):
        for b in range(d):
            row = get_diagonal_row(covariances, b)
            for a in range(row, stored_rows):
                entry = factors[j, a, b]
                inflation = entry * (entry * abs(covariances[j, row, b]))
                if not inflation < MAX_VARIANCE_INFLATION or factors[j, row, b] == 0:
                    return j
    return -1


@jit_internal
def compute_noise_variance_fraction(
    precision_cholesky: FloatArray, a: int, variances: FloatArray
) -> float:
    """Return Σ_b F[a, b]² variances[b], for row `a` of the `precision_cholesky` factor F.

    This is the fraction of the residual variance of column `a` that independent noise with the (d,)
    `variances` would explain. The sum over `a` is tr(Σ⁻¹ diag(variances)).
    """
    row = get_diagonal_row(precision_cholesky, a)
    fraction = 0.0
    for b in range(get_first_stored_column(precision_cholesky, a), a + 1):
        entry = precision_cholesky[row, b]
        fraction += entry * (entry * variances[b])
    return fraction
