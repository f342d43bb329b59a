"""Quasi-Newton acceleration of EM: L-BFGS on the moments, preconditioned by the EM step.

A mixture's complete-data model is an exponential family, with two dual coordinate systems. With
z = x − center, the moments of a component are Σ γ (1, z, z zᵀ), and its natural parameters are the
coefficients of (1, z, z zᵀ) in its log joint density. The inner product of the two is in nats,
independent of the units of the data.

An EM step changes the moments by r and the natural parameters by g. To first order, g is the
gradient of the objective, and r is g times the inverse of the complete-data information (Jamshidian
and Jennrich 1997). The differences between steps therefore give the curvature that EM ignores. A
quasi-Newton step yields moments, which the standard M-step converts to valid parameters.

In the t family, the moments are weighted by the latent scale u, and each component has two more
coordinates. One is its count Σ γ. The other is 1/ν, whose step is that of Fisher scoring, because
the EM step for a large ν is too short by a factor of about ν²/d².
"""

import math
from typing import Annotated, NamedTuple, TypeAlias

import numpy as np

from mixtura._jit.decorators import jit, jit_internal, optimize_for_size
from mixtura._jit.signatures import ArrayType, Float2D, Float3D, Float4D
from mixtura._utils.dtypes import FloatArray, RecordArray
from mixtura.model.linalg import (
    add_outer_product,
    add_scaled_vector,
    compute_dot_product,
    copy_values,
    get_diagonal_row,
    get_first_stored_column,
    is_diagonal,
    subtract_scaled_vector,
    sum_values,
)
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import Statistics, get_scale_sum
from mixtura.model.student import (
    MAX_DEGREES_OF_FREEDOM,
    MIN_DEGREES_OF_FREEDOM,
    compute_prior_log_scale,
    estimate_tail_information,
)

MAX_HISTORY_SIZE = 10  # curvature pairs; 30 converge no faster
MAX_STATE_ELEMENTS = 2**25  # 256 MiB
MAX_BACKTRACKS = 8  # of one line search
E_STEP_BACKTRACK_COST = 3  # A backtrack after an E-step adds this to `backtrack_count`.
MIN_BACKTRACK_RATIO = 0.1  # of the new step length to the rejected one

# In either coordinate system, a component is a (2 + stored_rows, d) array with these parts.
CONSTANT_ROW = 0  # Only its first element is used.
LINEAR_ROW = 1
QUADRATIC_ROW = 2  # the first row of a matrix in the layout of the covariances
# The t family's coordinates of all components follow, in further arrays of that shape.
STUDENT_COORDINATE_COUNT = 2

LINE_SEARCH_DTYPE = np.dtype(
    [
        ("pair_count", np.int64),  # curvature pairs since the history was last cleared
        ("initial_step_length", np.float64),  # above 1 where the objective is convex
        ("step_length", np.float64),  # along the search direction; 0 for a plain EM step
        ("slope", np.float64),  # of the objective along the search direction
        ("backtrack_count", np.int64),
        ("is_disabled", np.bool_),
    ],
    align=True,
)
LineSearchState: TypeAlias = Annotated[RecordArray, ArrayType(LINE_SEARCH_DTYPE, 1)]
# The inner product of a pair, and its coefficient in the two-loop recursion.
PAIR_SCALARS_DTYPE = np.dtype([("curvature", np.float64), ("coefficient", np.float64)])
PairScalars: TypeAlias = Annotated[RecordArray, ArrayType(PAIR_SCALARS_DTYPE, 1)]


class _Vectors(NamedTuple):
    """Views of `LBFGSState.vectors`. "Base" refers to the last accepted iterate."""

    base_moments: FloatArray
    moments: FloatArray  # from which the current model was estimated
    em_step: FloatArray  # r
    gradient: FloatArray  # g
    base_em_step: FloatArray
    base_gradient: FloatArray
    natural_parameters: FloatArray  # of the current model
    direction: FloatArray
    workspace: FloatArray


class _CurvaturePair(NamedTuple):
    """Views of one entry of `LBFGSState.history`: the changes between two iterates."""

    displacement: FloatArray
    gradient_decrease: FloatArray
    em_step_decrease: FloatArray


VECTOR_COUNT = len(_Vectors._fields)
PAIR_VECTOR_COUNT = len(_CurvaturePair._fields)


class LBFGSState(NamedTuple):
    """The state of L-BFGS. Vectors are packed in few arrays to reduce the overhead of a call."""

    vectors: Float2D  # (VECTOR_COUNT, size)
    shaped_vectors: Float4D  # the same memory as (VECTOR_COUNT, k, 2 + stored_rows, d)
    history: Float3D  # (history_size, PAIR_VECTOR_COUNT, size), a ring buffer
    pair_scalars: PairScalars  # (history_size,)
    line_search: LineSearchState  # (1,)
    centers: Float2D  # (k, d) the origins of the moments
    history_size: int  # 0 if L-BFGS is not used


def create_lbfgs_state(model: FactorizedParameters, enabled: bool) -> LBFGSState:
    """Return an L-BFGS state without curvature pairs, for moments about the means of `model`.

    The history size is limited by `MAX_STATE_ELEMENTS`, and is 0 unless `enabled`.
    """
    k, stored_rows, d = model.covariances.shape
    row_count = QUADRATIC_ROW + stored_rows
    student_size = STUDENT_COORDINATE_COUNT * model.degrees_of_freedom.size
    shape = k + math.ceil(student_size / (row_count * d)), row_count, d
    size = math.prod(shape)
    history_size = 0
    if enabled:
        available_vector_count = MAX_STATE_ELEMENTS // size - VECTOR_COUNT
        history_size = max(0, min(MAX_HISTORY_SIZE, available_vector_count // PAIR_VECTOR_COUNT))
    shaped_vectors = np.zeros((VECTOR_COUNT if history_size else 0, *shape))
    return LBFGSState(
        vectors=shaped_vectors.reshape(-1, size),
        shaped_vectors=shaped_vectors,
        history=np.empty((history_size, PAIR_VECTOR_COUNT, size)),
        pair_scalars=np.empty(history_size, PAIR_SCALARS_DTYPE),
        line_search=np.zeros(1, LINE_SEARCH_DTYPE),
        centers=model.means.copy(),
        history_size=history_size,
    )


@jit_internal
def _get_vectors(rows: FloatArray) -> _Vectors:
    return _Vectors(rows[0], rows[1], rows[2], rows[3], rows[4], rows[5], rows[6], rows[7], rows[8])


@jit_internal
def _get_pair(history: FloatArray, slot: int) -> _CurvaturePair:
    return _CurvaturePair(history[slot, 0], history[slot, 1], history[slot, 2])


@jit_internal
def _get_student_index(state: LBFGSState, j: int) -> int:
    """Return the index of the count of t component `j` in a vector of `state`; 1/ν follows it."""
    _, _, row_count, d = state.shaped_vectors.shape
    return int(len(state.centers) * row_count * d + STUDENT_COORDINATE_COUNT * j)


@jit_internal
def reset_line_search(state: LBFGSState) -> None:
    """Prepare `state` for another run on a similar objective, keeping its curvature pairs."""
    line_search = state.line_search[0]
    line_search["initial_step_length"] = 0.0
    line_search["step_length"] = 0.0
    line_search["is_disabled"] = False


@jit_internal
@optimize_for_size
def _convert_to_moments(statistics: Statistics, centers: FloatArray, out: FloatArray) -> None:
    """Write the moments of `statistics` about `centers` to `out`."""
    k, stored_rows, d = statistics.scatter.shape
    for j in range(k):
        count = get_scale_sum(statistics, j)
        out[j, CONSTANT_ROW, 0] = count
        for b in range(d):
            out[j, LINEAR_ROW, b] = statistics.means[j, b] - centers[j, b]
        for a in range(stored_rows):
            for b in range(d):
                out[j, QUADRATIC_ROW + a, b] = statistics.scatter[j, a, b]
        add_outer_product(out[j, QUADRATIC_ROW:], count, out[j, LINEAR_ROW])
        for b in range(d):
            out[j, LINEAR_ROW, b] *= count


@jit_internal
@optimize_for_size
def _convert_from_moments(moments: FloatArray, centers: FloatArray, out: Statistics) -> None:
    """Convert `moments` about `centers` to counts, means and scatter matrices in `out`."""
    k, stored_rows, d = out.scatter.shape
    for j in range(k):
        count = moments[j, CONSTANT_ROW, 0]
        out.counts[j] = count
        for a in range(stored_rows):
            for b in range(d):
                out.scatter[j, a, b] = moments[j, QUADRATIC_ROW + a, b]
        for b in range(d):
            out.means[j, b] = moments[j, LINEAR_ROW, b] / count if count else 0.0
        add_outer_product(out.scatter[j], -count, out.means[j])
        for b in range(d):
            out.means[j, b] += centers[j, b]


@jit_internal
def _fill_quadratic_coefficients(factor: FloatArray, out: FloatArray) -> None:
    """Write −½ FᵀF to `out`, where F is the precision Cholesky `factor`."""
    d = factor.shape[1]
    for a in range(d):
        if is_diagonal(factor):
            out[0, a] = -0.5 * factor[0, a] * factor[0, a]
            continue
        for b in range(a + 1):
            out[a, b] = 0.0
        for c in range(a, d):
            subtract_scaled_vector(out[a, : a + 1], 0.5 * factor[c, a], factor[c, : a + 1])
        for b in range(a):
            out[b, a] = out[a, b]


@jit_internal
@optimize_for_size
def _convert_to_natural_parameters(
    model: FactorizedParameters,
    diagonal_loading: FloatArray,
    has_noise: bool,
    centers: FloatArray,
    out: FloatArray,
    count_coefficients: FloatArray,
) -> None:
    """Write (ln w − ½ ln det Σ − ½ δᵀPδ − ½ tr PR, Pδ, −½ P) for each component to `out`.

    Here P = Σ⁻¹, δ = mean − center, and R = diag(`diagonal_loading`). The count of a noise
    component is determined by the others, so w is then relative to the noise weight. In the t
    family, −½ δᵀPδ stays in `out`, and the other constant terms go to `count_coefficients`.
    """
    k, d = model.means.shape
    reference_weight = 1 - sum_values(model.weights) if has_noise else 1.0
    for j in range(k):
        factor = model.precision_cholesky[j]
        quadratic = out[j, QUADRATIC_ROW:]
        _fill_quadratic_coefficients(factor, quadratic)
        constant = math.log(model.weights[j] / reference_weight + 1e-300)
        mean_term = 0.0
        for a in range(d):
            row = get_diagonal_row(factor, a)
            stop = a + 1 if is_diagonal(factor) else d
            linear = 0.0
            for b in range(get_first_stored_column(factor, a), stop):
                linear -= 2 * quadratic[row, b] * (model.means[j, b] - centers[j, b])
            out[j, LINEAR_ROW, a] = linear
            constant += math.log(factor[row, a]) + quadratic[row, a] * diagonal_loading[j, a]
            mean_term -= 0.5 * linear * (model.means[j, a] - centers[j, a])
        if model.degrees_of_freedom.size:
            count_coefficients[STUDENT_COORDINATE_COUNT * j] = constant
            constant = 0.0
        out[j, CONSTANT_ROW, 0] = constant + mean_term


@jit_internal
@optimize_for_size
def _fill_student_steps(
    state: LBFGSState, statistics: Statistics, model: FactorizedParameters
) -> None:
    """Write the step of each count, and the value, step and gradient of each 1/ν, to `state`."""
    vectors = _get_vectors(state.vectors)
    for j in range(model.degrees_of_freedom.size):
        index = _get_student_index(state, j)
        count = statistics.counts[j]
        vectors.em_step[index] = count - vectors.moments[index]
        nu = model.degrees_of_freedom[j]
        excess = statistics.log_scale_means[j] - statistics.scale_means[j] + 1
        row_gradient = nu * nu / 2 * (compute_prior_log_scale(nu) - excess)
        information = estimate_tail_information(nu, model.means.shape[1])
        target = 1 / nu + row_gradient / information
        target = min(max(target, 1 / MAX_DEGREES_OF_FREEDOM), 1 / MIN_DEGREES_OF_FREEDOM)
        vectors.moments[index + 1] = 1 / nu
        vectors.em_step[index + 1] = target - 1 / nu
        vectors.gradient[index + 1] = count * information * (target - 1 / nu)


@jit_internal
@optimize_for_size
def _convert_student_coordinates(state: LBFGSState, out: Statistics) -> None:
    """Complete `out`, whose counts are still Σ γ u, from the t family's moments in `state`."""
    moments = _get_vectors(state.vectors).moments
    for j in range(out.scale_means.size):
        index = _get_student_index(state, j)
        out.scale_means[j] = out.counts[j] / moments[index] if moments[index] else 1.0
        out.counts[j] = moments[index]
        nu = 1 / max(moments[index + 1], 0.5 / MAX_DEGREES_OF_FREEDOM)
        out.log_scale_means[j] = compute_prior_log_scale(nu) + out.scale_means[j] - 1


@jit_internal
@optimize_for_size
def _add_curvature_pair(state: LBFGSState) -> None:
    """Append the change from the base iterate to the current iterate to `state.history`.

    If the curvature is not positive, as near a saddle point, the pair is discarded and the initial
    step length is doubled instead.
    """
    vectors = _get_vectors(state.vectors)
    line_search = state.line_search[0]
    displacement = vectors.direction
    gradient_decrease = vectors.workspace
    add_scaled_vector(displacement, vectors.moments, -1.0, vectors.base_moments)
    add_scaled_vector(gradient_decrease, vectors.base_gradient, -1.0, vectors.gradient)
    curvature = compute_dot_product(displacement, gradient_decrease)
    if not curvature > 0:
        line_search["initial_step_length"] = 2 * max(1.0, line_search["step_length"])
        return
    slot = line_search["pair_count"] % state.history_size
    pair = _get_pair(state.history, slot)
    copy_values(pair.displacement, displacement)
    copy_values(pair.gradient_decrease, gradient_decrease)
    add_scaled_vector(pair.em_step_decrease, vectors.base_em_step, -1.0, vectors.em_step)
    state.pair_scalars[slot]["curvature"] = curvature
    line_search["initial_step_length"] = 1.0
    line_search["pair_count"] += 1


@jit_internal
@optimize_for_size
def _run_two_loop_recursion(state: LBFGSState) -> float:
    """Write the L-BFGS direction (Nocedal 1980) to `state`; return the predicted gain in nats."""
    vectors = _get_vectors(state.vectors)
    line_search = state.line_search[0]
    direction = vectors.direction
    residual = vectors.workspace
    copy_values(direction, vectors.em_step)
    copy_values(residual, vectors.gradient)
    stop = line_search["pair_count"]
    start = max(0, stop - state.history_size)
    for i in range(stop - 1, start - 1, -1):
        slot = i % state.history_size
        pair = _get_pair(state.history, slot)
        scalars = state.pair_scalars[slot]
        coefficient = compute_dot_product(pair.displacement, residual) / scalars["curvature"]
        scalars["coefficient"] = coefficient
        subtract_scaled_vector(residual, coefficient, pair.gradient_decrease)
        subtract_scaled_vector(direction, coefficient, pair.em_step_decrease)
    for i in range(start, stop):
        slot = i % state.history_size
        pair = _get_pair(state.history, slot)
        scalars = state.pair_scalars[slot]
        projection = compute_dot_product(pair.gradient_decrease, direction) / scalars["curvature"]
        subtract_scaled_vector(direction, projection - scalars["coefficient"], pair.displacement)

    slope = compute_dot_product(direction, vectors.gradient)
    if not slope > 0:  # `direction` does not increase the objective: discard the history.
        copy_values(direction, vectors.em_step)
        line_search["pair_count"] = 0
        slope = abs(compute_dot_product(direction, vectors.gradient))
    line_search["slope"] = slope
    return float(0.5 * slope * max(1.0, line_search["initial_step_length"]))


@jit
@optimize_for_size
def update_search_direction(
    state: LBFGSState,
    iteration: int,
    statistics: Statistics,
    model: FactorizedParameters,
    next_model: FactorizedParameters,
    diagonal_loading: Float2D,
    has_noise: bool,
) -> float:
    """Update `state` with the accepted `model`, and return the predicted remaining gain in nats.

    `statistics` and `next_model` are the results of the EM step from `model`, which becomes the
    base iterate. The gain is NaN for `iteration` 0, as the moments of an initialization are
    unknown.
    """
    vectors = _get_vectors(state.vectors)
    shaped_vectors = _get_vectors(state.shaped_vectors)
    centers = state.centers
    _convert_to_moments(statistics, centers, shaped_vectors.em_step)
    subtract_scaled_vector(vectors.em_step, 1.0, vectors.moments)
    predicted_gain = math.nan
    if iteration > 0:
        start = _get_student_index(state, 0)
        _convert_to_natural_parameters(
            next_model,
            diagonal_loading,
            has_noise,
            centers,
            shaped_vectors.gradient,
            vectors.gradient[start:],
        )
        _convert_to_natural_parameters(
            model,
            diagonal_loading,
            has_noise,
            centers,
            shaped_vectors.natural_parameters,
            vectors.natural_parameters[start:],
        )
        subtract_scaled_vector(vectors.gradient, 1.0, vectors.natural_parameters)
    _fill_student_steps(state, statistics, model)
    if iteration > 1:
        _add_curvature_pair(state)
    if iteration > 0:
        predicted_gain = _run_two_loop_recursion(state)
    copy_values(vectors.base_moments, vectors.moments)
    copy_values(vectors.base_em_step, vectors.em_step)
    copy_values(vectors.base_gradient, vectors.gradient)
    return predicted_gain


@jit_internal
def start_line_search(state: LBFGSState, accelerate: bool) -> None:
    """Set the initial step length in `state`. It is 0 (a plain EM step) unless `accelerate`."""
    line_search = state.line_search[0]
    has_curvature = line_search["pair_count"] > 0 or line_search["initial_step_length"] > 1
    if accelerate and has_curvature and not line_search["is_disabled"]:
        line_search["step_length"] = line_search["initial_step_length"]
    else:
        line_search["step_length"] = 0.0
    line_search["backtrack_count"] = 0


@jit_internal
@optimize_for_size
def backtrack_step(state: LBFGSState, loss: float) -> None:
    """Reduce the step length in `state` after the objective decreased by `loss` nats.

    The new length comes from quadratic interpolation. A `loss` of NaN, for a step to invalid
    parameters, halves the length.
    """
    line_search = state.line_search[0]
    ratio = 0.5
    if loss > 0:
        linear_gain = line_search["step_length"] * line_search["slope"]
        ratio = max(MIN_BACKTRACK_RATIO, 0.5 * linear_gain / (linear_gain + loss))
    line_search["step_length"] *= ratio
    line_search["backtrack_count"] += 1 if math.isnan(loss) else E_STEP_BACKTRACK_COST
    if line_search["backtrack_count"] > MAX_BACKTRACKS:
        line_search["step_length"] = 0.0
        line_search["pair_count"] = 0


@jit
@optimize_for_size
def apply_step(state: LBFGSState, out: Statistics) -> bool:
    """Advance the moments in `state` by one step, and return whether it is a quasi-Newton step.

    A quasi-Newton step also writes the resulting statistics to the arrays of `out`.
    """
    if not state.history_size:
        return False
    vectors = _get_vectors(state.vectors)
    step_length = state.line_search[0]["step_length"]
    if step_length > 0:
        add_scaled_vector(vectors.moments, vectors.base_moments, step_length, vectors.direction)
        _convert_from_moments(_get_vectors(state.shaped_vectors).moments, state.centers, out)
        _convert_student_coordinates(state, out)
        return True
    add_scaled_vector(vectors.moments, vectors.base_moments, 1.0, vectors.base_em_step)
    return False
