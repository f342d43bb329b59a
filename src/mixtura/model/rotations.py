"""Orientation estimates by plane rotations: Jacobi's method, and Flury and Gautschi's (1986).

Unlike LAPACK's eigensolvers, rotations compute small eigenvalues to high relative accuracy (Demmel
and Veselić 1992), which columns with very different scales require.

For m symmetric matrices Wⱼ, a `basis` has shape (d, 1 + m, d). `basis[a, 0]` is the axis u, and
`basis[a, 1 + j]` is Wⱼ u, so that one rotation updates both.
"""

import math

from mixtura._jit.decorators import allow_reassociation, jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import Float1D, Float2D, Float3D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import add_outer_product, compute_dot_product

MAX_SWEEPS = 30
# The squared correlation between axes at which to stop. Convergence is quadratic, so after the last
# sweep the remaining value is about the square of this tolerance.
SWEEP_TOLERANCE = 1e-12


@jit_internal
@allow_reassociation
def _project_onto_plane(u: FloatArray, v: FloatArray, row: int) -> tuple[float, float, float]:
    """Return uᵀWu, vᵀWv and the symmetrized uᵀWv, for the W in `row` of basis entries `u`, `v`."""
    uu = vv = uv = 0.0
    for c in range(u.shape[1]):
        uu += u[0, c] * u[row, c]
        vv += v[0, c] * v[row, c]
        uv += u[0, c] * v[row, c] + v[0, c] * u[row, c]
    return uu, vv, 0.5 * uv


@jit_internal
@allow_reassociation
def _rotate_plane(u: FloatArray, v: FloatArray, cos: float, sin: float) -> None:
    """Rotate the basis entries `u` and `v` in place, by the angle with `cos` and `sin`."""
    for row in range(len(u)):
        for c in range(u.shape[1]):
            x = u[row, c]
            y = v[row, c]
            u[row, c] = cos * x + sin * y
            v[row, c] = cos * y - sin * x


@jit
def run_rotation_sweep(basis: Float3D, variances: Float3D) -> float:
    """Rotate each axis pair in `basis` to minimize Σⱼₐ uₐᵀWⱼuₐ / varianceⱼₐ; return the decrease.

    `variances` has shape (m, 1, d). If it is empty, rotate toward the eigenvectors of the first
    matrix instead, by descending eigenvalue, and return the largest squared correlation found.
    """
    d = len(basis)
    is_jacobi = len(variances) == 0
    matrix_count = 1 if is_jacobi else len(variances)
    progress = 0.0
    for a in range(d):
        for b in range(a + 1, d):
            # A rotation by θ lowers the sum by cos_term (cos 2θ − 1) + sin_term sin 2θ.
            cos_term = sin_term = 0.0
            for j in range(matrix_count):
                aa, bb, ab = _project_onto_plane(basis[a], basis[b], 1 + j)
                if is_jacobi:
                    weight = 1 / (abs(aa) + abs(bb) + abs(ab))
                    squared_correlation = 1.0 if aa < bb else abs(ab / aa * (ab / bb))
                    progress = max(progress, squared_correlation)
                    if squared_correlation < SWEEP_TOLERANCE**2:
                        weight = 0.0  # The rotation is skipped.
                else:
                    weight = 1 / variances[j, 0, b] - 1 / variances[j, 0, a]
                cos_term += 0.5 * weight * (aa - bb)
                sin_term += weight * ab
            radius = math.sqrt(cos_term * cos_term + sin_term * sin_term)
            if not 0 < radius < math.inf:
                continue
            larger = math.sqrt(0.5 + 0.5 * abs(cos_term) / radius)
            smaller = 0.5 * sin_term / (radius * larger)
            cos = larger if cos_term > 0 else smaller
            sin = smaller if cos_term > 0 else larger
            _rotate_plane(basis[a], basis[b], cos, sin)
            if not is_jacobi:
                progress += 2 * radius * sin * sin
    return progress


@jit_internal
@optimize_for_size
def find_principal_axes(matrix: FloatArray, basis: FloatArray) -> None:
    """Fill the (d, 2, d) `basis` with the eigenvectors of `matrix`, by descending eigenvalue."""
    d = len(basis)
    for a in range(d):
        for c in range(d):
            basis[a, 0, c] = 1.0 if a == c else 0.0
            basis[a, 1, c] = matrix[a, c]
    no_variances = basis[:0]
    for _ in range(MAX_SWEEPS):
        if not run_rotation_sweep(basis, no_variances) > SWEEP_TOLERANCE:
            return


@jit_internal
@optimize_for_size
def fill_axis_scatter(basis: FloatArray, out: FloatArray) -> None:
    """Write uᵀWu, for each matrix W and axis u of `basis`, to the (m, 1, d) `out`."""
    for j in range(len(out)):
        for a in range(len(basis)):
            out[j, 0, a] = compute_dot_product(basis[a, 0], basis[a, 1 + j])


@jit
def fill_shared_basis(source_basis: Float3D, matrices: Float3D, out: Float3D) -> None:
    """Fill the basis `out` for the (m, d, d) `matrices`, with the axes of `source_basis`."""
    for a in range(len(out)):
        axis = source_basis[a, 0]
        for c in range(len(axis)):
            out[a, 0, c] = axis[c]
        for j in range(len(matrices)):
            for c in range(len(axis)):
                out[a, 1 + j, c] = compute_dot_product(matrices[j, c], axis)


@jit
def add_axis_variances(basis: Float3D, variances: Float1D, out: Float2D) -> None:
    """Add Σₐ varianceₐ uₐuₐᵀ to the (d, d) `out`, for the axes uₐ of `basis`."""
    for a in range(len(basis)):
        add_outer_product(out, variances[a], basis[a, 0])
