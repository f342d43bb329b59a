"""k-means: k-means++ seeding, then Lloyd's algorithm as hard EM with fixed identity covariances."""

import math

import numpy as np

from mixtura._jit.decorators import allow_reassociation, jit, optimize_for_size
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, Float2D, Int1D
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Output
from mixtura.backends.simd.backend import accumulate_statistics_into, evaluate_block_into
from mixtura.backends.simd.tiles import StridedBlock, to_strided_block
from mixtura.data.dataset import Dataset
from mixtura.em.steps import MAX_FLOPS_PER_CALL
from mixtura.model.layouts import DIAGONAL
from mixtura.model.statistics import Statistics, create_empty_statistics
from mixtura.search.projections import Single1D, Single2D, fill_squared_distances
from mixtura.search.tuning import LLOYD_MAX_ITER, LLOYD_TOLERANCE, SEEDING_COMPLETENESS_EXPONENT

MIN_SEEDING_WEIGHT = 1e-9  # It keeps the sum of the weights positive.


def run_kmeans(dataset: Dataset, k: int, rng: np.random.Generator) -> IntArray:
    """Return the (n,) labels of a k-means partition of the rows of `dataset` into `k` clusters.

    Distances are Euclidean over the observed values. The rows must be centered, and in float32.
    """
    block = dataset.read_block()
    rows = block.rows
    weights = np.ones(len(rows)) if block.weights is None else block.weights / block.weights.mean()
    if block.missing_per_row:
        # A zero-filled row may be far from every cluster, so it gets a lower seeding weight.
        is_missing = np.isnan(rows)
        rows = np.where(is_missing, 0, rows)
        observed_fractions = 1 - is_missing.mean(1)
        weights *= observed_fractions**SEEDING_COMPLETENESS_EXPONENT + MIN_SEEDING_WEIGHT

    n, d = rows.shape
    uniform_draws = rng.random((k, 2 + int(math.log(k))))  # as many candidates as in scikit-learn
    labels = np.empty(n, np.intp)

    def fill_labels() -> None:
        center_indices = np.empty(k, np.intp)
        _choose_centers(rows.T.copy(), weights.astype(np.float32), uniform_draws, center_indices)
        buffers = create_empty_statistics(DIAGONAL.get_shape(k, d))
        _run_lloyd(to_strided_block(block), _pack_centers(rows[center_indices]), buffers, labels)

    dataset.pool.run_interruptibly(fill_labels, LLOYD_MAX_ITER * n * k * d > MAX_FLOPS_PER_CALL)
    return labels


@jit
@optimize_for_size
def _run_lloyd(
    block: StridedBlock, model: PackedMixture, buffers: Statistics, labels: Int1D
) -> None:
    """Run Lloyd's algorithm on the centers of `model`, and write the nearest ones to `labels`."""
    k, d = model.centers.shape
    for _ in range(LLOYD_MAX_ITER):
        cost = -accumulate_statistics_into(block, model, True, False, buffers)[0]
        gain = 0.0
        for j in range(k):
            if buffers.counts[j] == 0:
                continue
            for a in range(d):
                gain += 0.5 * buffers.counts[j] * (buffers.means[j, a] - model.centers[j, a]) ** 2
                model.centers[j, a] = buffers.means[j, a]
        if not gain > LLOYD_TOLERANCE * cost / d:
            break
    evaluate_block_into(block, model, Output.ASSIGNMENTS.value, model.biases[:0], labels)


def _pack_centers(centers: FloatArray) -> PackedMixture:
    """Return a model whose log-joint densities are −½ the squared distances from `centers`."""
    k, d = centers.shape
    return PackedMixture(
        centers=np.ascontiguousarray(centers),
        precision_cholesky=np.ones(DIAGONAL.get_shape(k, d), centers.dtype),
        biases=np.zeros((k, d), centers.dtype),
        log_normalizers=np.zeros(k),
    )


@jit
@allow_reassociation
def _choose_centers(
    arena: Arena,
    columns: Single2D,
    weights: Single1D,
    uniform_draws: Float2D,
    center_indices: Int1D,
) -> None:
    """Write the row indices of k centers among the (d, n) `columns`, by greedy k-means++.

    Each center is the best of several candidate rows, which the (k, candidates) `uniform_draws`
    select in proportion to `weights` times the squared distance from the nearest previous center
    (Arthur and Vassilvitskii 2007).
    """
    n = weights.size
    costs = allocate_array(arena, (n,), np.float32)
    trial_costs = allocate_array(arena, (n,), np.float32)
    best_costs = allocate_array(arena, (n,), np.float32)
    cumulative = allocate_array(arena, (n,), np.float64)
    costs[:] = math.inf
    for j in range(center_indices.size):
        probabilities = costs if j else weights
        total = 0.0
        for i in range(n):
            total += probabilities[i]
            cumulative[i] = total

        best_total = math.inf
        for draw in uniform_draws[j, : uniform_draws.shape[1] if j else 1]:
            low = 0
            high = n - 1
            while low < high:
                middle = (low + high) // 2
                if cumulative[middle] > draw * total:
                    high = middle
                else:
                    low = middle + 1
            fill_squared_distances(columns, low, trial_costs)
            trial_total = 0.0
            for i in range(n):
                trial_costs[i] = min(trial_costs[i] * weights[i], costs[i])
                trial_total += trial_costs[i]
            if trial_total < best_total or best_total == math.inf:
                best_total = trial_total
                center_indices[j] = low
                best_costs, trial_costs = trial_costs, best_costs
        costs, best_costs = best_costs, costs
