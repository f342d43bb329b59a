"""The test of whether a component is redundant: the loss from merging it into another.

The log-likelihood of a set of components is their complete-data log-likelihood plus the entropy of
their responsibilities. The first term has a closed form, so one pass over the rows gives the loss
of every merge. The same pass divides the rows among the components, for the tests of splits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit, optimize_for_size
from mixtura._jit.signatures import Float1D, Float2D, Int1D, Int2D
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import write_row_outputs
from mixtura.backends.packing import estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.em.initialization import EMResult, allocate_model
from mixtura.em.m_step import run_m_step
from mixtura.em.problem import Problem
from mixtura.search.merging import (
    compute_complete_data_losses,
    fill_separations,
    find_merge_targets,
)
from mixtura.search.scoring import estimate_block_optimism
from mixtura.search.tuning import NEGLIGIBLE_RESPONSIBILITY


class ComponentSample(NamedTuple):
    """The rows that are assigned to one component."""

    row_indices: IntArray
    weights: FloatArray  # the part of each row's weight that is assigned to the component


class Redundancy(NamedTuple):
    """The merge of each of k components into its target, and the rows of each component."""

    targets: IntArray  # (k,)
    losses: FloatArray  # (k,) in log-likelihood minus optimism, in nats
    separations: FloatArray  # (k,) from the target, in standard deviations
    samples: list[ComponentSample]  # with the noise last


@jit
def _assign_rows_at_random(
    responsibilities: Float2D,
    weights: Float1D,
    uniform_draws: Float1D,
    targets: Int1D,
    entropies: Float1D,
    assigned_weights: Float2D,
) -> None:
    """Divide the `weights` of n rows among m components, by their (n, m) `responsibilities`.

    Hard assignment would truncate overlapping components, which would overestimate the gain of a
    split. A weight above 1 is divided by systematic sampling, from the row's `uniform_draws`. The
    result is written to the zeros in the (m, n) `assigned_weights`. The entropy of the choice
    between each Gaussian and its entry of `targets` is added to `entropies`.
    """
    n, m = responsibilities.shape
    for i in range(n):
        row = responsibilities[i]
        part_count = max(math.floor(weights[i] + 0.5), 1)
        position = uniform_draws[i]
        for j in range(m):
            if not row[j] > NEGLIGIBLE_RESPONSIBILITY:
                continue
            next_position = position + row[j] * part_count
            part_difference = math.floor(next_position) - math.floor(position)
            assigned_weights[j, i] = part_difference * weights[i] / part_count
            position = next_position
            other = row[targets[j]] if j < targets.size else 0.0
            if other > NEGLIGIBLE_RESPONSIBILITY:
                pair_sum = row[j] + other
                entropy = row[j] * math.log(pair_sum / row[j]) + other * math.log(pair_sum / other)
                entropies[j] += weights[i] * entropy


@jit
@optimize_for_size
def _subtract_optimism(
    row_counts: Float1D, pairs: Int2D, block_size: int, scale: float, losses: Float1D
) -> None:
    """Subtract from `losses` `scale` times the optimism that merging each of `pairs` removes."""
    q = float(block_size)
    for m in range(len(pairs)):
        merged_count = 0.0
        for j in pairs[m]:
            losses[m] -= scale * estimate_block_optimism(row_counts[j], q, 1.0, block_size)
            merged_count += row_counts[j]
        losses[m] += scale * estimate_block_optimism(merged_count, q, 1.0, block_size)


def _estimate_merge_losses(problem: Problem, result: EMResult, pairs: IntArray) -> FloatArray:
    """Return the loss in complete-data log-likelihood minus optimism from merging `pairs`."""
    statistics = result.statistics
    # The closed form requires the parameters that are optimal for the responsibilities.
    model = allocate_model(statistics)
    regularizer = result.regularizer._replace(degenerate_mask=np.empty(model.means.shape, np.bool_))
    previous = result.model.covariances
    if not run_m_step(statistics, problem.step_params, regularizer, previous, model):
        model = result.model
    losses = problem.dataset.total_weight * compute_complete_data_losses(model, pairs)
    if not (problem.structure.is_tied or problem.spec.is_variational):
        limits = problem.limits
        block_count, block_size = problem.structure.get_component_blocks(model.means.shape[1])
        row_counts = statistics.counts * (limits.observed_fraction / limits.duplication_factor)
        scale = float(block_count * limits.duplication_factor)
        _subtract_optimism(row_counts, pairs, block_size, scale, losses)
    return losses


def measure_redundancy(problem: Problem, result: EMResult, uniform_draws: FloatArray) -> Redundancy:
    """Return the loss from merging each component of `result`, and the rows of each.

    The (n,) `uniform_draws` select the component of each row.
    """
    k = len(result.model.weights)
    packed_model = result.pack_model(problem)
    component_count = len(packed_model.log_normalizers)
    targets = find_merge_targets(result.model)

    def assign_block(block: DataBlock, row_slice: slice) -> list[NDArray[Any]]:
        n = len(block.rows)
        responsibilities = np.empty((n, component_count))
        write_row_outputs(
            block._replace(weights=None), packed_model, Output.RESPONSIBILITIES, responsibilities
        )
        weights = np.ones(n) if block.weights is None else block.weights
        entropies = np.zeros((1, k))
        assigned = np.zeros((component_count, n))
        _assign_rows_at_random(
            responsibilities, weights, uniform_draws[row_slice], targets, entropies[0], assigned
        )
        flat_indices = np.flatnonzero(assigned > 0)
        labels, row_indices = np.divmod(flat_indices, n)
        return [labels, row_slice.start + row_indices, assigned.take(flat_indices), entropies]

    row_flops = estimate_row_flops(packed_model.precision_cholesky.shape)
    labels, row_indices, weights, entropies = problem.dataset.map_concatenate(
        assign_block, row_flops
    )
    order = np.argsort(labels, kind="stable")
    row_indices = row_indices[order]
    weights = weights[order]
    stops = np.bincount(labels, minlength=component_count).cumsum().tolist()
    samples = [
        ComponentSample(row_indices[start:stop], weights[start:stop])
        for start, stop in zip([0, *stops], stops, strict=False)
    ]

    pairs = np.array(list(enumerate(targets.tolist())))
    losses = _estimate_merge_losses(problem, result, pairs) + entropies.sum(0)
    # The closed form treats missing values as known, which exaggerates every difference.
    losses *= problem.limits.observed_fraction
    separations = np.empty(k)
    fill_separations(result.model, pairs, problem.column_statistics.distance_scales, separations)
    return Redundancy(targets, losses, separations, samples)
