"""The distances and log-joint densities of rows under a model in the factor layout.

All components are evaluated by two matrix products, which BLAS computes. Distances that lose
digits in that expansion are computed again from the residuals. `model.factors` has the notation.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import allow_reassociation, jit, jit_internal
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import (
    Arena,
    Float1D,
    Float2D,
    Int1D,
    ReadOnlyRowFloat2D,
    RowFloat1D,
    RowFloat2D,
)
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends import reference
from mixtura.backends.packing import PackedMixture
from mixtura.model.factors import compute_factor_distances, join_factors, split_factors, sum_squares
from mixtura.model.statistics import NO_SCALES

CACHED_VALUES = 2**17  # of a temporary array that should stay in the cache
MIN_PRODUCT_ROWS = 256  # With fewer, BLAS spends its time on packing the parameters.
MAX_DIRECT_ROWS = 4  # Up to this count, the expansion takes longer to build than it saves.
# A distance is computed again if the terms of its expansion exceed it by this factor, by item size.
MAX_CANCELLATION = {4: 30.0, 8: 3e3}
NEGLIGIBLE_RESPONSIBILITY = {4: 1e-8, 8: 1e-17}  # relative to the row's weight, by item size

MIN_PRUNED_COMPONENTS = 16
MIN_PRUNED_FLOPS = 1e8  # of a block
PROBE_ROW_COUNT = 16
BOUND_COLUMN_FACTOR = 1.3  # A bound has this multiple of the columns that a typical row needs.
MAX_BOUND_FRACTION = {4: 0.4, 8: 0.8}  # of the columns that a typical row needs, by item size
BOUND_TOLERANCE = 2e-3  # relative; above the rounding error of an accurate float32 expansion
MAX_CANDIDATE_FRACTION = 0.1  # of the pairs, above which the expansion is faster than residuals


@jit
def _fill_scaled_offsets(
    rows: ReadOnlyRowFloat2D,
    indices: Int1D,
    center: RowFloat1D,
    scales: RowFloat1D,
    out: RowFloat2D,
) -> None:
    """Write (x − `center`) × `scales` to `out`, for each row x of `rows` at `indices`."""
    for i in range(indices.size):
        row = rows[indices[i]]
        offsets = out[i]
        for a in range(center.size):
            offsets[a] = (row[a] - center[a]) * scales[a]


def compute_scaled_offsets(
    rows: FloatArray, indices: IntArray, center: FloatArray, scales: FloatArray
) -> FloatArray:
    """Return (`rows`[`indices`] − `center`) × `scales` in one pass. All have the same dtype."""
    offsets = np.empty((len(indices), len(center)), rows.dtype)
    _fill_scaled_offsets(rows, indices, center, scales, offsets)
    return offsets


def split_indices(indices: IntArray, d: int) -> Iterator[IntArray]:
    """Yield consecutive parts of `indices` whose rows of `d` columns stay in the cache."""
    size = max(CACHED_VALUES // d, 16)
    return (indices[start : start + size] for start in range(0, len(indices), size))


# Missing values


@jit_internal
def _solve_cholesky(cholesky: FloatArray, vector: FloatArray) -> None:
    """Replace `vector` by C⁻¹ `vector`, for the lower triangular factor `cholesky` of C."""
    q = vector.size
    for i in range(q):
        value = vector[i]
        for m in range(i):
            value -= cholesky[i, m] * vector[m]
        vector[i] = value / cholesky[i, i]
    for i in range(q - 1, -1, -1):
        vector[i] /= cholesky[i, i]
        for m in range(i):
            vector[m] -= cholesky[i, m] * vector[i]


@jit
@allow_reassociation
def _impute_offsets(
    arena: Arena,
    offsets: Float2D,
    loadings: Float2D,
    eigenvalues: Float1D,
    scores: Float2D,
    weights: Float1D,
    log_dets: Float1D,
    squares: Float1D,
    projections: Float2D,
) -> None:
    """Replace each NaN in the (n, d) `offsets` y by its conditional mean under one component.

    Row a of the (d, q) `loadings` is lₐ, and Λ = diag(`eigenvalues`) = I + Σₐ lₐlₐᵀ. Given the
    observed values, the factors have the precision C = I + Σ lₐlₐᵀ over the observed columns. On
    entry, `scores` holds Σ yₐlₐ over those columns. ln det C is written to `log_dets`.

    Unless `weights` is empty, each row's conditional covariance V is added with its weight: Vₐₐ to
    the (d,) `squares`, and its projection Λ C⁻¹ lₐ to the (d, q) `projections`.
    """
    n, d = offsets.shape
    q = eigenvalues.size
    cholesky = allocate_array(arena, (q, q), np.float64)
    solution = allocate_array(arena, (q,), np.float64)
    columns = allocate_array(arena, (d,), np.intp)  # the missing ones, then the observed ones
    for r in range(n):
        missing_count = 0
        for a in range(d):
            if math.isnan(offsets[r, a]):
                columns[missing_count] = a
                missing_count += 1
            else:
                columns[d - 1 - (a - missing_count)] = a
        subtracts_missing = 2 * missing_count < d
        for i in range(q):
            for m in range(i):
                cholesky[i, m] = 0.0
            cholesky[i, i] = eigenvalues[i] if subtracts_missing else 1.0
        sign = -1.0 if subtracts_missing else 1.0
        for a in columns[:missing_count] if subtracts_missing else columns[missing_count:]:
            for i in range(q):
                for m in range(i + 1):
                    cholesky[i, m] += sign * loadings[a, i] * loadings[a, m]
        log_dets[r] = 0.0
        for i in range(q):
            for m in range(i + 1):
                value = cholesky[i, m]
                for p in range(m):
                    value -= cholesky[i, p] * cholesky[m, p]
                # C − I is positive semidefinite, so only rounding gives a pivot below 1.
                cholesky[i, m] = value / cholesky[m, m] if m < i else math.sqrt(max(value, 1.0))
            log_dets[r] += 2 * math.log(cholesky[i, i])
        _solve_cholesky(cholesky, scores[r])
        for a in columns[:missing_count]:
            offsets[r, a] = 0.0
            for i in range(q):
                offsets[r, a] += loadings[a, i] * scores[r, i]
                solution[i] = loadings[a, i]
            if weights.size:
                _solve_cholesky(cholesky, solution)
                squares[a] += weights[r]
                for i in range(q):
                    squares[a] += weights[r] * loadings[a, i] * solution[i]
                    projections[a, i] += weights[r] * eigenvalues[i] * solution[i]


class FactorComponent:
    """One component of a packed model, in `dtype`."""

    def __init__(self, model: PackedMixture, index: int, dtype: np.dtype[Any]) -> None:
        whitening = model.precision_cholesky[index].astype(dtype, copy=False)
        self.scales, self.axes = split_factors(whitening)
        self.center = model.centers[index].astype(dtype, copy=False)
        self.bias = model.biases[index]

    def compute_offsets(self, rows: FloatArray, indices: IntArray) -> FloatArray:
        """Return D (x − center) for the `rows` at `indices`."""
        return compute_scaled_offsets(rows, indices, self.center, self.scales)

    def impute_offsets(
        self,
        offsets: FloatArray,
        weights: FloatArray = NO_SCALES,
        squares: FloatArray = NO_SCALES,
        projections: FloatArray | None = None,
    ) -> FloatArray:
        """Impute the float64 `offsets` from the mean in place, and return ½ ln det 2πV of each row.

        V is the conditional covariance of the missing values in the units of the rows. With
        `weights`, its moments are added to the (d,) `squares` and the (q, d) `projections`.
        """
        is_missing = np.isnan(offsets)
        loadings = np.ascontiguousarray(self.axes.T)
        eigenvalues = 1 + sum_squares(self.axes)
        scores = np.where(is_missing, 0, offsets) @ loadings
        log_dets = np.empty(len(offsets))
        transposed = np.zeros(loadings.shape)
        _impute_offsets(
            offsets, loadings, eigenvalues, scores, weights, log_dets, squares, transposed
        )
        if projections is not None:
            projections += transposed.T
        log_widths = 0.5 * math.log(2 * math.pi) - np.log(self.scales)
        log_volumes: FloatArray = (
            is_missing @ log_widths + (np.log(eigenvalues).sum() - log_dets) / 2
        )
        return log_volumes


# Distances


def _expand_distances(rows: FloatArray, model: PackedMixture) -> FloatArray:
    """Return the (k, n) squared distances of the complete `rows`; NaN where they are inaccurate."""
    n, d = rows.shape
    dtype = rows.dtype
    scales, axes = split_factors(model.precision_cholesky)
    k, q, _ = axes.shape
    origin = model.centers.mean(0)
    common_scales = scales.min(0)  # They keep the squares of the rows within the range of `dtype`.
    relative_scales = scales / common_scales
    mean_offsets = (model.centers - origin) * scales - model.biases
    constants = sum_squares(mean_offsets)[:, None]
    coefficients = np.empty((k, q + 1, d), dtype)
    coefficients[:, 0] = 2 * mean_offsets
    np.divide(axes, np.sqrt(1 + sum_squares(axes))[..., None], out=coefficients[:, 1:])
    mean_scores = coefficients[:, 1:] @ mean_offsets[..., None]
    coefficients *= relative_scales[:, None]
    relative_scales *= relative_scales
    distances = np.empty((k, n), dtype)
    size = max(CACHED_VALUES // max(d, k * q), MIN_PRODUCT_ROWS)
    for start in range(0, n, size):
        offsets = compute_scaled_offsets(
            rows, np.arange(start, min(start + size, n)), origin, common_scales
        )
        products = (coefficients.reshape(-1, d) @ offsets.T).reshape(k, q + 1, -1)
        offsets *= offsets
        magnitudes = relative_scales @ offsets.T + constants
        scores = products[:, 1:]
        scores -= mean_scores
        values = magnitudes - products[:, 0] - np.einsum("kqn,kqn->kn", scores, scores)
        is_accurate = magnitudes < MAX_CANCELLATION[dtype.itemsize] * np.maximum(values, 1)
        distances[:, start : start + size] = np.where(is_accurate, values, np.nan)
    return distances


def _fill_exact_distances(
    rows: FloatArray, model: PackedMixture, mask: NDArray[np.bool_], out: FloatArray
) -> None:
    """Write the squared distances of `rows` to `out` where `mask`, without expansion."""
    for j in np.flatnonzero(mask.any(1)).tolist():
        component = FactorComponent(model, j, rows.dtype)
        for indices in split_indices(np.flatnonzero(mask[j]), rows.shape[1]):
            offsets = component.compute_offsets(rows, indices)
            offsets += component.bias
            out[j, indices] = compute_factor_distances(offsets, component.axes)


def _compute_complete_distances(rows: FloatArray, model: PackedMixture) -> FloatArray:
    """Return the (k, n) squared distances of `rows`, which have no missing value."""
    if len(rows) <= MAX_DIRECT_ROWS:
        scales, axes = split_factors(model.precision_cholesky)
        all_offsets = (rows - model.centers[:, None]) * scales[:, None] + model.biases[:, None]
        return compute_factor_distances(all_offsets, axes)
    distances = _expand_distances(rows, model)
    _fill_exact_distances(rows, model, np.isnan(distances), distances)
    return distances


def compute_distances(block: DataBlock, model: PackedMixture) -> tuple[FloatArray, FloatArray]:
    """Return the (k, n) squared distances of the observed values of `block`, in float64.

    The second result is the `log_volumes` of `reference.score_distances`. The rows must be
    C-contiguous.
    """
    rows = block.rows
    shape = len(model.centers), len(rows)
    log_volumes = np.zeros(shape)
    distances = np.empty(shape)
    if not block.missing_per_row:
        distances[:] = _compute_complete_distances(rows, model)
        return distances, log_volumes
    is_incomplete = np.isnan(rows).any(1)
    distances[:, ~is_incomplete] = _compute_complete_distances(rows[~is_incomplete], model)
    rows = rows.astype(np.float64, copy=False)
    for j in range(shape[0]):
        component = FactorComponent(model, j, rows.dtype)
        for indices in split_indices(np.flatnonzero(is_incomplete), rows.shape[1]):
            offsets = component.compute_offsets(rows, indices)
            offsets += component.bias
            log_volumes[j, indices] = component.impute_offsets(offsets)
            distances[j, indices] = compute_factor_distances(offsets, component.axes)
    return distances, log_volumes


def score_rows(block: DataBlock, model: PackedMixture) -> tuple[FloatArray, FloatArray]:
    """Return the (k, n) squared distances and the (n, m) log-joint densities of `block`."""
    distances, log_volumes = compute_distances(block, model)
    distances[np.isnan(distances)] = np.inf  # A row has overflowed.
    return distances, reference.score_distances(block.rows, distances, log_volumes, model)


# Pruning


def _bound_distances(rows: FloatArray, model: PackedMixture, column_count: int) -> FloatArray:
    """Return (k, n) lower bounds of the squared distances of the complete `rows`.

    They are the distances under the marginals of `column_count` columns, computed in float32.
    """
    columns = np.arange(column_count) * rows.shape[1] // column_count
    scales, axes = (values.take(columns, -1) for values in split_factors(model.precision_cholesky))
    means = model.centers[:, columns] - model.biases[:, columns] / scales
    origin, common_scales = means.mean(0), scales.min(0)
    if column_count < rows.shape[1]:
        axes = np.linalg.eigh(axes @ axes.mT).eigenvectors.mT @ axes
    marginal = model._replace(
        centers=((means - origin) * common_scales).astype(np.float32),
        precision_cholesky=join_factors(scales / common_scales, axes).astype(np.float32),
        biases=np.zeros(means.shape, np.float32),
    )
    scaled_rows = ((rows.take(columns, 1) - origin) * common_scales).astype(np.float32, copy=False)
    bounds = np.fmax(_expand_distances(scaled_rows, marginal), 0)  # 0 replaces NaN.
    return (1 - BOUND_TOLERANCE) * bounds.astype(np.float64)


def _choose_bound_columns(block: DataBlock, model: PackedMixture) -> int:
    """Return the number of columns whose bounds prune most components, or 0 if none is worthwhile.

    A marginal distance grows in proportion to the columns. It must exceed the smallest distance in
    all columns, which is judged from the first rows of `block`.
    """
    k, stored_rows, d = model.precision_cholesky.shape
    n = len(block.rows)
    is_expensive = k >= MIN_PRUNED_COMPONENTS and n * k * stored_rows * d >= MIN_PRUNED_FLOPS
    if (
        not is_expensive
        or block.missing_per_row
        or model.degrees_of_freedom.size
        or 2 * stored_rows > d
    ):
        return 0
    distances = np.sort(_compute_complete_distances(block.rows[:PROBE_ROW_COUNT], model), axis=0)
    margin = -2 * math.log(NEGLIGIBLE_RESPONSIBILITY[block.rows.itemsize])
    competitors = distances[math.ceil(MAX_CANDIDATE_FRACTION / 4 * k)]
    fraction = float(np.quantile((distances[0] + margin) / competitors, 0.75))
    if not fraction < MAX_BOUND_FRACTION[block.rows.itemsize]:
        return 0
    return int(min(BOUND_COLUMN_FACTOR * (fraction * d + 2 * stored_rows), d))


def score_probable_components(
    block: DataBlock, model: PackedMixture
) -> tuple[FloatArray, FloatArray]:
    """Return the results of `score_rows`, with the labels applied.

    A pair of row and component whose responsibility is negligible may have only a bound.
    """
    rows = block.rows
    k = len(model.centers)

    def score_distances(distances: FloatArray) -> FloatArray:
        log_joint = reference.score_distances(rows, distances, 0.0, model)
        return np.asarray(reference.mask_by_label(log_joint, block.labels, model))

    if column_count := _choose_bound_columns(block, model):
        distances = _bound_distances(rows, model, column_count)
        is_best = score_distances(distances)[:, :k].argmax(1) == np.arange(k)[:, None]
        _fill_exact_distances(rows, model, is_best, distances)
        log_joint = score_distances(distances)[:, :k].T
        thresholds = log_joint.T[is_best.T] + math.log(NEGLIGIBLE_RESPONSIBILITY[rows.itemsize])
        is_candidate = ~(log_joint < thresholds) & ~is_best
        if is_candidate.mean() < MAX_CANDIDATE_FRACTION:
            _fill_exact_distances(rows, model, is_candidate, distances)
            distances[np.isnan(distances)] = np.inf
            return distances, score_distances(distances)
    distances, log_joint = score_rows(block, model)
    return distances, reference.mask_by_label(log_joint, block.labels, model)
