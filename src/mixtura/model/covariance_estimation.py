"""Maximum-likelihood covariances for the 14 structures (Celeux and Govaert 1995).

Component j has count nⱼ, scatter matrix Wⱼ and volume λⱼ. In the full layout, the "shape" C is the
entire matrix D A Dᵀ, so the formulas for EEI, VEI, EVI and VVI also give EEE, VEE, EVV and VVV. The
other four structures are diagonal in a rotated basis.
"""

import math

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, Float1D, Float3D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import (
    add_outer_product,
    compute_dot_product,
    compute_trace,
    fill_cholesky,
    get_diagonal_row,
    invert_transpose,
    scale_and_add,
    sum_values,
)
from mixtura.model.rotations import (
    add_axis_variances,
    fill_axis_scatter,
    fill_shared_basis,
    find_principal_axes,
    run_rotation_sweep,
)
from mixtura.model.structures import EQUAL, IDENTITY, VARYING, CovarianceStructure

GAIN_TOLERANCE = 1e-15  # In nats per data value. The iteration stops at a smaller gain.
INVERSE_GOLDEN_RATIO = 0.6180339887498949


@jit_internal
@optimize_for_size
def _update_shared_shape(
    counts: FloatArray, scatter: FloatArray, volumes: FloatArray, shape: FloatArray
) -> None:
    """Set `shape` to C = Σ (Wⱼ / λⱼ) / n, over the components with a positive volume."""
    n = sum_values(counts)
    for j in range(len(counts)):
        weight = 1 / (n * volumes[j]) if volumes[j] > 0 else 0.0
        scale_and_add(shape, 1.0 if j > 0 else 0.0, weight, scatter[j])


@jit_internal
@optimize_for_size
def _update_volumes(
    counts: FloatArray,
    scatter: FloatArray,
    shape: FloatArray,
    workspace: FloatArray,
    volumes: FloatArray,
) -> float:
    """Set `volumes` to λⱼ = tr(Wⱼ C⁻¹) / (d nⱼ), and return the approximate gain in nats."""
    stored_rows, d = shape.shape
    factor = workspace[0]
    precision = workspace[1]
    fill_cholesky(shape, factor)
    invert_transpose(factor)
    scale_and_add(precision, 0.0, 0.0, factor)
    for a in range(stored_rows):
        add_outer_product(precision, 1.0, factor[a])
    gain = 0.0
    for j in range(len(counts)):
        volume = 0.0
        for a in range(stored_rows):
            volume += compute_dot_product(scatter[j, a], precision[a]) / (d * counts[j])
        change = volume / volumes[j] - 1 if volume != volumes[j] else 0.0
        # If one volume is zero the others diverge, so −∞ stops the iteration.
        gain += 0.25 * d * counts[j] * change * change if volume > 0 else -math.inf
        volumes[j] = volume
    return gain


@jit_internal
@optimize_for_size
def _equalize_volumes(
    counts: FloatArray, volumes: FloatArray, factor: FloatArray, covariances: FloatArray
) -> None:
    """Scale `covariances` to the volume λ = Σ nⱼ λⱼ / n, where λⱼ = det(Σⱼ)^(1/d).

    `volumes` and `factor` are workspaces.
    """
    k, _, d = covariances.shape
    for j in range(k):
        fill_cholesky(covariances[j], factor)
        log_det = 0.0
        for a in range(d):
            log_det += 2 * math.log(factor[get_diagonal_row(factor, a), a])
        volumes[j] = math.exp(log_det / d) if log_det < math.inf else 0.0
    shared_volume = compute_dot_product(counts, volumes) / sum_values(counts)
    for j in range(k):
        scale = shared_volume / volumes[j] if volumes[j] > 0 else 1.0
        scale_and_add(covariances[j], 0.0, scale, covariances[j])


@jit
@optimize_for_size
def _estimate_volumes_and_shapes(
    counts: Float1D,
    scatter: Float3D,
    structure: CovarianceStructure,
    max_iterations: int,
    volumes: Float1D,
    workspace: Float3D,
    out: Float3D,
) -> None:
    """Write the covariances under the volume and shape constraints of `structure` to `out`.

    A covariance without a finite estimate is left singular. If only the volumes vary, they and the
    shape are updated alternately, starting at `volumes`. `workspace` holds two matrices.
    """
    k, _, d = out.shape
    has_equal_volumes = structure.volume == EQUAL
    if structure.shape == VARYING or (structure.shape == IDENTITY and not has_equal_volumes):
        for j in range(k):
            scale_and_add(out[j], 0.0, 1 / counts[j], scatter[j])
        if has_equal_volumes:
            _equalize_volumes(counts, volumes, workspace[0], out)
    else:
        if has_equal_volumes:
            for j in range(k):
                volumes[j] = 1.0
        shape = out[0]
        for _ in range(max_iterations):
            _update_shared_shape(counts, scatter, volumes, shape)
            if has_equal_volumes:
                break
            gain = _update_volumes(counts, scatter, shape, workspace, volumes)
            if not gain > GAIN_TOLERANCE * sum_values(counts) * d:
                break
        for j in range(k - 1, -1, -1):  # `shape` is `out[0]`, so it is overwritten last.
            scale_and_add(out[j], 0.0, volumes[j], shape)

    if structure.shape == IDENTITY:
        for j in range(k):
            variance = compute_trace(out[j]) / d
            for a in range(d):
                out[j, 0, a] = variance


@jit_internal
@optimize_for_size
def _initialize_volumes(previous: FloatArray, volumes: FloatArray) -> None:
    """Set `volumes` to the traces of the `previous` covariances, divided by the largest."""
    max_volume = 0.0
    for j in range(len(volumes)):
        volumes[j] = compute_trace(previous[j])
        if volumes[j] > max_volume:
            max_volume = volumes[j]
    if max_volume > 0:  # Without this scaling, a shape in far smaller units would underflow.
        for j in range(len(volumes)):
            volumes[j] /= max_volume


@jit_internal
@optimize_for_size
def _combine_covariances(covariances: FloatArray, volumes: FloatArray, out: FloatArray) -> None:
    """Write a weighted sum of `covariances` to `out`. The sum has their common eigenvectors.

    The weights are a low-discrepancy sequence divided by `volumes`, so that the sum is not
    spherical, which would leave its eigenvectors undetermined.
    """
    for j in range(len(volumes)):
        weight = (1 + j * INVERSE_GOLDEN_RATIO % 1) / volumes[j] if volumes[j] > 0 else 0.0
        scale_and_add(out, 1.0 if j > 0 else 0.0, weight, covariances[j])


@jit
@optimize_for_size
def estimate_covariances(
    arena: Arena,
    counts: Float1D,
    scatter: Float3D,
    structure: CovarianceStructure,
    previous: Float3D,
    max_iterations: int,
    covariances: Float3D,
) -> None:
    """Write the maximum-likelihood covariances under `structure` to `covariances`.

    Five structures have no closed form. Their iterations start at the `previous` covariances, so
    the likelihood does not decrease for any `max_iterations`.

    Args:
        counts: Σγ for each component, with shape (k,).
        scatter: The scatter matrices, with shape (k, stored_rows, d).
    """
    k, stored_rows, d = covariances.shape
    volumes = allocate_array(arena, (k,), np.float64)
    _initialize_volumes(previous, volumes)
    if structure.orientation == IDENTITY or structure.orientation == structure.shape:
        workspace = allocate_array(arena, (2, stored_rows, d), np.float64)
        _estimate_volumes_and_shapes(
            counts, scatter, structure, max_iterations, volumes, workspace, covariances
        )
        return

    has_shared_axes = structure.orientation == EQUAL
    axis_scatter = allocate_array(arena, (k, 1, d), np.float64)
    variances = allocate_array(arena, (k, 1, d), np.float64)
    workspace = allocate_array(arena, (2, 1, d), np.float64)
    component_bases = allocate_array(arena, (1 if has_shared_axes else k, d, 2, d), np.float64)
    shared_basis = allocate_array(arena, (d if has_shared_axes else 0, 1 + k, d), np.float64)
    if has_shared_axes:
        initial_basis = component_bases[0]
        _combine_covariances(previous, volumes, covariances[0])
        find_principal_axes(covariances[0], initial_basis)
        fill_shared_basis(initial_basis, scatter, shared_basis)
    else:
        for j in range(k):
            find_principal_axes(scatter[j], component_bases[j])
            fill_axis_scatter(component_bases[j], axis_scatter[j : j + 1])

    is_converged = not has_shared_axes
    for remaining_iterations in range(max_iterations, -1, -1):
        if has_shared_axes:
            fill_axis_scatter(shared_basis, axis_scatter)
        _estimate_volumes_and_shapes(
            counts, axis_scatter, structure, max_iterations, volumes, workspace, variances
        )
        if is_converged or remaining_iterations == 0:
            break
        gain = 0.5 * run_rotation_sweep(shared_basis, variances)
        is_converged = not gain > GAIN_TOLERANCE * sum_values(counts) * d

    for j in range(k):
        basis = shared_basis if has_shared_axes else component_bases[j]
        scale_and_add(covariances[j], 0.0, 0.0, scatter[j])
        add_axis_variances(basis, variances[j, 0], covariances[j])
