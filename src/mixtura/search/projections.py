"""Projection pursuit: the directions in which the rows of one component are least Gaussian.

The kernels work on whitened rows z = F (x − μ), stored as (d, n) float32 `columns`, so that every
loop runs over the rows. Whitened rows are well conditioned, so float32 is sufficient for any data.
`weights` are the (n,) weights of the rows, scaled to sum to 1.
"""

import math
from collections.abc import Iterator
from typing import Annotated, TypeAlias

import numpy as np

from mixtura._jit.decorators import allow_reassociation, jit, optimize_for_size
from mixtura._jit.intrinsics import allocate_array, allocate_zeros
from mixtura._jit.signatures import Arena, ArrayType, Float1D, Float2D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import (
    compute_dot_product,
    copy_values,
    get_diagonal_row,
    get_first_stored_column,
    is_diagonal,
    subtract_scaled_vector,
)

Single1D: TypeAlias = Annotated[FloatArray, ArrayType(np.float32, 1)]
Single2D: TypeAlias = Annotated[FloatArray, ArrayType(np.float32, 2)]

CHUNK_ROWS = 128  # that are processed together, so that they stay in the cache
MAX_WHITENED_VALUE = 1e6  # Larger values are clipped, so that fourth powers are finite in float32.
EIGENVECTOR_ITERATIONS = 60  # of the power method on a d by d matrix
CONVERGED_COSINE = 0.9995  # between successive directions of a fixed-point iteration


@jit
def fill_whitened_columns(
    arena: Arena, rows: Float2D, mean: Float1D, precision_cholesky: Float2D, columns: Single2D
) -> None:
    """Write F (x − `mean`) for each row x of the (n, d) `rows` to the (d, n) `columns`."""
    n, d = rows.shape
    centered = allocate_array(arena, (d, CHUNK_ROWS), np.float64)
    whitened = allocate_array(arena, (CHUNK_ROWS,), np.float64)
    for start in range(0, n, CHUNK_ROWS):
        count = min(CHUNK_ROWS, n - start)
        for i in range(count):
            for a in range(d):
                centered[a, i] = rows[start + i, a] - mean[a]
        for a in range(d):
            factor_row = precision_cholesky[get_diagonal_row(precision_cholesky, a)]
            whitened[:] = 0.0
            for b in range(get_first_stored_column(precision_cholesky, a), a + 1):
                subtract_scaled_vector(whitened[:count], -factor_row[b], centered[b])
            column = columns[a, start:]
            for i in range(count):
                column[i] = min(max(whitened[i], -MAX_WHITENED_VALUE), MAX_WHITENED_VALUE)


@jit
@allow_reassociation
def sum_products(x: Single1D, y: Single1D) -> float:
    """Return the dot product of `x` and the first `len(x)` entries of `y`."""
    total = np.float32(0)
    for i in range(x.size):
        total += x[i] * y[i]
    return float(total)


@jit
def fill_squared_distances(columns: Single2D, center_index: int, out: Single1D) -> None:
    """Write the squared distance of each row from row `center_index`, or from 0 if that is −1."""
    out[:] = 0
    for a in range(len(columns)):
        column = columns[a]
        center = column[center_index] if center_index >= 0 else np.float32(0)
        for i in range(out.size):
            out[i] += (column[i] - center) * (column[i] - center)


@jit
def fill_projections(columns: Single2D, direction: Float1D, out: Single1D) -> None:
    """Write the dot product of each row with the (d,) `direction` to `out`."""
    out[:] = 0
    for a in range(len(columns)):
        column = columns[a]
        coefficient = np.float32(direction[a])
        for i in range(out.size):
            out[i] += coefficient * column[i]


@jit
@optimize_for_size
def normalize_vector(vector: Float1D) -> None:
    """Scale `vector` to unit length, unless it is zero."""
    scale = 1 / (math.sqrt(compute_dot_product(vector, vector)) + 1e-150)
    for a in range(vector.size):
        vector[a] *= scale


@jit
@optimize_for_size
def find_extreme_eigenvector(arena: Arena, matrix: Float2D, sign: float, out: Float1D) -> None:
    """Write to `out` the eigenvector of the symmetric `matrix` with the largest `sign` × value.

    `matrix` may be in either layout. The power method runs on `sign` × `matrix`, shifted by a
    multiple of the identity that makes the largest eigenvalue dominant.
    """
    d = out.size
    best_index = 0
    squared_norm = 0.0
    for a in range(d):
        row = matrix[get_diagonal_row(matrix, a)]
        squared_norm = max(squared_norm, compute_dot_product(row, row))
        if sign * row[a] > sign * matrix[get_diagonal_row(matrix, best_index), best_index]:
            best_index = a
    out[:] = 0.0
    out[best_index] = 1.0
    if is_diagonal(matrix):
        return

    shift = math.sqrt(squared_norm)
    product = allocate_array(arena, (d,), np.float64)
    for _ in range(EIGENVECTOR_ITERATIONS):
        for a in range(d):
            product[a] = sign * compute_dot_product(matrix[a], out) + shift * out[a]
        rayleigh_quotient = compute_dot_product(product, out)
        if rayleigh_quotient < 0:  # The opposite end of the spectrum dominates.
            shift -= rayleigh_quotient
        copy_values(out, product)
        normalize_vector(out)


@jit
def fill_kurtosis_matrix(
    arena: Arena, columns: Single2D, weights: Single1D, squared_norms: Single1D, out: Float2D
) -> None:
    """Write E[(|z|² − d − 2) z zᵀ] to `out`, or E[z⁴ − 3 z²] by column if `out` is diagonal.

    The matrix is zero for a Gaussian. For independent sources, its eigenvectors are their
    directions, and its eigenvalues their excess kurtoses (FOBI; Cardoso 1989).
    """
    d, n = columns.shape
    chunk_rows = 4 * CHUNK_ROWS
    weighted = allocate_array(arena, (chunk_rows,), np.float32)
    out[:] = 0.0
    for start in range(0, n, chunk_rows):
        count = min(chunk_rows, n - start)
        chunk_weights = weights[start:]
        chunk_norms = squared_norms[start:]
        for a in range(d):
            column = columns[a, start:]
            if is_diagonal(out):
                for i in range(count):
                    excess = column[i] * column[i] - np.float32(3)
                    weighted[i] = chunk_weights[i] * excess * column[i]
                out[0, a] += sum_products(weighted[:count], column)
                continue
            for i in range(count):
                weighted[i] = chunk_weights[i] * (chunk_norms[i] - np.float32(d + 2)) * column[i]
            for b in range(a + 1):
                out[a, b] += sum_products(weighted[:count], columns[b, start:])
                out[b, a] = out[a, b]


@jit
def maximize_cumulant(
    arena: Arena,
    columns: Single2D,
    weights: Single1D,
    order: int,
    max_iter: int,
    direction: Float1D,
    projections: Single1D,
) -> None:
    """Rotate the unit `direction` toward an extremum of the cumulant of `order` 2, 3 or 4.

    These are the power method and the fixed-point iterations of FastICA (Hyvärinen 1999), at most
    `max_iter` of them. The projections onto the last direction are written to `projections`.
    """
    d, n = columns.shape
    derivatives = allocate_array(arena, (n,), np.float32)
    gradient = allocate_zeros(arena, (d,), np.float64)
    fill_projections(columns, direction, projections)
    for _ in range(max_iter if d > 1 else 0):
        for i in range(n):
            derivatives[i] = weights[i] * projections[i]
        if order == 3:
            for i in range(n):
                derivatives[i] *= projections[i]
        elif order == 4:
            gaussian_term = np.float32(3 * sum_products(derivatives, projections))
            for i in range(n):
                derivatives[i] *= projections[i] * projections[i] - gaussian_term
        for a in range(d):
            gradient[a] = sum_products(derivatives, columns[a])
        normalize_vector(gradient)
        cosine = abs(compute_dot_product(gradient, direction))
        if not cosine > 0:
            return
        copy_values(direction, gradient)
        fill_projections(columns, direction, projections)
        if cosine > CONVERGED_COSINE:
            return


def generate_least_kurtosis_projections(columns: FloatArray, max_iter: int) -> Iterator[FloatArray]:
    """Yield the (n,) projections of least kurtosis of the whitened (d, n) `columns`.

    Clusters of similar sizes are separated along these directions, however small their variance is
    (Peña and Prieto 2001). Each direction is orthogonal to the previous ones, and takes at most
    `max_iter` iterations of FastICA.
    """
    d, n = columns.shape
    weights = np.full(n, 1 / n, np.float32)
    matrix = np.empty((d, d))
    direction = np.empty(d)
    for _ in range(d):
        projections = np.empty(n, np.float32)
        fill_squared_distances(columns, -1, projections)
        fill_kurtosis_matrix(columns, weights, projections, matrix)
        find_extreme_eigenvector(matrix, -1.0, direction)
        maximize_cumulant(columns, weights, 4, max_iter, direction, projections)
        yield projections
        columns = columns - direction.astype(np.float32)[:, None] * projections
