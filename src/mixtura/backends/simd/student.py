"""The t family in a tile: scores from Gaussian scores, and the latent scales of `model.student`."""

import math

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.intrinsics import (
    compute_vector_log,
    get_lane_count,
    load_vector,
    make_zero_vector,
    multiply_add,
    select_lanes,
    store_vector,
    sum_lanes,
)
from mixtura._jit.signatures import Float1D
from mixtura.backends.packing import PackedMixture
from mixtura.backends.simd.tiles import Tile
from mixtura.model.statistics import Statistics
from mixtura.model.student import compute_central_log_scale, compute_prior_log_scale


@jit_internal
def reset_observed_counts(tile: Tile, row_count: int) -> None:
    """Record, for `convert_to_student_scores`, that all values in `tile` are observed."""
    counts = make_zero_vector(tile.scores) + len(tile.features)
    for r in range(0, row_count, get_lane_count(tile.scores)):
        store_vector(tile.assignments, 0, r, counts)


@jit
def convert_to_student_scores(
    tile: Tile, row_count: int, model: PackedMixture, log_shift: float, components: range
) -> None:
    """Replace −δ/2 in `tile.scores` with −½ (ν + d) ln(1 + δ/ν), for `components`.

    `tile.assignments` must hold each row's number d of observed values. `tile.scales` receives
    E[u], and `tile.scale_losses` receives ln(1 + δ/ν) + E[u] − 1. For a large ν, the two terms of
    that sum nearly cancel, so they are added before any rounding to a value near 1.
    """
    zero = make_zero_vector(tile.scores)
    for j in components:
        inverse_nu = zero + 1 / model.degrees_of_freedom[j]
        twice_inverse_nu = inverse_nu + inverse_nu
        negative_half_nu = zero - model.degrees_of_freedom[j] / 2
        offset = zero + (model.log_normalizers[j] - log_shift)
        for r in range(0, row_count, get_lane_count(tile.scores)):
            score = load_vector(tile.scores, j, r)
            observed_count = load_vector(tile.assignments, 0, r)
            is_finite = score > -math.inf
            ratio = select_lanes(is_finite, (offset - score) * twice_inverse_nu, 0)
            base = ratio + 1
            inverse_base = 1 / base
            log_base = multiply_add(ratio - (base - 1), inverse_base, compute_vector_log(base))
            exponent = multiply_add(-0.5, observed_count, negative_half_nu)
            student_score = multiply_add(exponent, log_base, offset)
            store_vector(tile.scores, j, r, select_lanes(is_finite, student_score, score))
            count_ratio = observed_count * inverse_nu
            store_vector(tile.scales, j, r, multiply_add(count_ratio, inverse_base, inverse_base))
            loss = multiply_add(count_ratio - ratio, inverse_base, log_base)
            store_vector(tile.scale_losses, j, r, loss)


@jit
def weight_by_scales(tile: Tile, row_count: int, components: range, out: Statistics) -> None:
    """Multiply the responsibilities γ in `tile.scores` by E[u], for `components`.

    The sums over the tile are added to the scale statistics of `out`; see `finalize_scales`.
    """
    for j in components:
        scale_sum = loss_sum = make_zero_vector(tile.scores)
        for r in range(0, row_count, get_lane_count(tile.scores)):
            responsibility = load_vector(tile.scores, j, r)
            weight = responsibility * load_vector(tile.scales, j, r)
            store_vector(tile.scores, j, r, weight)
            scale_sum = scale_sum + weight
            loss_sum = multiply_add(responsibility, load_vector(tile.scale_losses, j, r), loss_sum)
        out.scale_means[j] += sum_lanes(scale_sum)
        out.log_scale_means[j] -= sum_lanes(loss_sum)


@jit
@optimize_for_size
def finalize_scales(degrees_of_freedom: Float1D, out: Statistics) -> None:
    """Convert the sums from `weight_by_scales` in `out` to the means of E[u] and E[ln u].

    A component without rows gets the prior means, so that it keeps its `degrees_of_freedom`.
    """
    for j in range(degrees_of_freedom.size):
        count = out.counts[j]
        if count > 0 and out.scale_means[j] > 0:
            central = compute_central_log_scale(degrees_of_freedom[j], out.means.shape[1])
            out.scale_means[j] /= count
            out.log_scale_means[j] = central + out.log_scale_means[j] / count
            out.log_scale_means[j] += out.scale_means[j] - 1
        else:
            out.scale_means[j] = 1.0
            out.log_scale_means[j] = compute_prior_log_scale(degrees_of_freedom[j])
