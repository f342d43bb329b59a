"""Compiled kernels that draw samples from a mixture, on NumPy arrays."""

import math

import numpy as np

from mixtura._jit.decorators import jit
from mixtura._jit.intrinsics import (
    compute_vector_log,
    compute_vector_maximum,
    compute_vector_sin,
    compute_vector_sqrt,
    get_lane_count,
    load_vector,
    store_vector,
)
from mixtura._jit.signatures import Float1D, Float2D, Float3D, Int1D
from mixtura._utils.dtypes import FloatArray
from mixtura.model.linalg import compute_dot_product, is_diagonal

MAX_LANES = 32  # Of any CPU. Padding to this width makes the draws independent of the CPU.
MIN_VECTORIZED_COLUMNS = 16  # For a shorter dot product, the scalar loop is faster.


@jit
def _apply_box_muller(pairs: Float2D) -> None:
    """Convert the (2, m) uniform `pairs` to standard normals in place (Box and Muller 1958)."""
    for i in range(0, pairs.shape[1], get_lane_count(pairs)):
        radius = compute_vector_sqrt(-2.0 * compute_vector_log(1.0 - load_vector(pairs, 0, i)))
        half_angle = math.pi * (load_vector(pairs, 1, i) - 0.5)
        sine = compute_vector_sin(half_angle)
        cosine = compute_vector_sin(
            math.pi / 2 - compute_vector_maximum(half_angle, 0.0 - half_angle)
        )
        store_vector(pairs, 0, i, radius * (cosine - sine) * (cosine + sine))
        store_vector(pairs, 1, i, radius * 2.0 * sine * cosine)


def sample_standard_normal(n: int, d: int, rng: np.random.Generator) -> FloatArray:
    """Return (`n`, `d`) standard normal draws from `rng`, over twice as fast as NumPy's sampler."""
    pair_count = math.ceil(n * d / 2 / MAX_LANES) * MAX_LANES
    pairs = rng.random((2, pair_count))
    _apply_box_muller(pairs)
    return pairs.reshape(-1)[: n * d].reshape(n, d)


@jit
def transform_standard_normal(
    rows: Float2D, components: Int1D, means: Float2D, covariance_cholesky: Float3D
) -> None:
    """Replace each standard normal row z of `rows` with μⱼ + Lⱼ z, where j is from `components`.

    Lⱼ is the lower triangular `covariance_cholesky[j]`. The noise index k is treated as k − 1.
    """
    k, d = means.shape
    for i in range(len(rows)):
        j = min(components[i], k - 1)
        z = rows[i]
        if is_diagonal(covariance_cholesky):
            for a in range(d):
                z[a] = means[j, a] + covariance_cholesky[j, 0, a] * z[a]
            continue
        for a in range(d - 1, -1, -1):  # Entry a depends only on the entries up to a.
            if a >= MIN_VECTORIZED_COLUMNS:
                deviation = compute_dot_product(covariance_cholesky[j, a, : a + 1], z)
            else:
                deviation = 0.0
                for b in range(a + 1):
                    deviation += covariance_cholesky[j, a, b] * z[b]
            z[a] = means[j, a] + deviation


@jit
def assign_components(
    uniform_draws: Float1D, cumulative_weights: Float1D, components: Int1D
) -> None:
    """Write to `components` the component index for each of `uniform_draws` (inverse CDF method).

    `cumulative_weights` is the unnormalized CDF, and `uniform_draws` is overwritten. The binary
    searches are interleaved and branchless, which avoids branch mispredictions.
    """
    for i in range(uniform_draws.size):
        uniform_draws[i] *= cumulative_weights[-1]
        components[i] = 0
    count = cumulative_weights.size
    while count > 1:
        half = count // 2
        for i in range(uniform_draws.size):
            midpoint = cumulative_weights[np.uintp(components[i] + half - 1)]
            components[i] += half * (midpoint <= uniform_draws[i])
        count -= half
