"""Split-and-merge moves, which escape local optima (Ueda, Nakano, Ghahramani and Hinton 2000).

A move merges one component into a second, and splits a third in two. `fit_tests` estimates the loss
of each merge and the gain of each split, so that EM on all rows runs only for the best moves.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mixtura._utils.dtypes import IntArray
from mixtura._utils.records import replace
from mixtura.em.e_step import assign_rows
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.problem import Problem
from mixtura.model.parameters import FactorizedParameters
from mixtura.search.initialization import (
    initialize_from_parameters,
    initialize_from_partition,
)
from mixtura.search.merging import merge_moments
from mixtura.search.redundancy import Redundancy
from mixtura.search.subsampling import compute_adjusted_log_densities
from mixtura.search.tuning import TRIM_FRACTION

MAX_COMBINED_MOVES = 64  # It bounds the pairs of a removal and a split that are ranked.


class Split(NamedTuple):
    """Two halves that can replace a component, and the gain in score on its rows."""

    component: int  # k for the noise
    gain: float
    halves: FactorizedParameters
    test_excess: float  # of the statistic of the test that proposed it, over the critical value


class SplitMergeMove(NamedTuple):
    """The removal of one component and the split of another."""

    estimated_gain: float  # the gain of the split minus the loss of the removal
    removed_component: int
    merge_target: int  # the component that receives most rows of `removed_component`
    split: Split

    def get_components(self) -> tuple[int, int, int]:
        """Return the indices of the components that the move changes."""
        return self.removed_component, self.merge_target, self.split.component


def rank_moves(redundancy: Redundancy, splits: list[Split]) -> list[SplitMergeMove]:
    """Return the moves that combine a removal with one of the ranked `splits`, best first.

    Only the cheapest removals are used, and a pair of mutual targets is merged only once.
    """
    losses = redundancy.losses.tolist()
    targets = redundancy.targets.tolist()
    removals = sorted(range(len(losses)), key=losses.__getitem__)[:MAX_COMBINED_MOVES]
    moves = [
        SplitMergeMove(split.gain - losses[j], j, targets[j], split)
        for j in removals
        for split in splits[:MAX_COMBINED_MOVES]
        if j != split.component
    ]
    moves.sort(key=lambda move: -move.estimated_gain)
    distinct_moves: dict[tuple[int, int, int], SplitMergeMove] = {}
    for move in moves:
        pair = sorted((move.removed_component, move.merge_target))
        distinct_moves.setdefault((pair[0], pair[1], move.split.component), move)
    return list(distinct_moves.values())


def apply_moves(problem: Problem, result: EMResult, moves: list[SplitMergeMove]) -> Initialization:
    """Return an initialization from applying `moves` to the model of `result`.

    No two of `moves` may involve the same component.
    """
    model = FactorizedParameters(*(values.copy() for values in result.model))
    # A component is dropped instead if its target is the one to split, or its rows may be noise.
    pairs = [
        (move.removed_component, move.merge_target)
        for move in moves
        if move.merge_target != move.split.component and not problem.spec.has_noise
    ]
    if pairs:
        targets = [target for _, target in pairs]
        for values, merged in zip(model, merge_moments(model, np.array(pairs)), strict=True):
            if values.size:
                values[targets] = merged
    splits = {move.removed_component: move.split for move in moves}
    return apply_splits(problem, replace(result, model=model), splits)


def apply_splits(
    problem: Problem, initialization: Initialization, splits: dict[int, Split]
) -> Initialization:
    """Return a copy of `initialization` with `splits` applied, each to a different component.

    `splits` maps a destination index to a split. The first half replaces the split component, and
    the second half is stored at the destination index. Indices from k upward add components.
    """
    model = initialization.model
    k = len(model.weights)
    source_indices = [*range(k), *(0 for index in splits if index >= k)]
    parameters = model.select_components(source_indices).parameters
    weights = parameters.weights
    noise_weight = 1 - model.weights.sum() if problem.spec.has_noise else 0.0
    for index, split in splits.items():
        if split.component < k:
            indices = [split.component, index]
            weights[indices] = weights[split.component] * split.halves.weights
        else:
            indices = [index]
            weights[indices] = noise_weight * split.halves.weights
            noise_weight -= weights[index]
        parameters.means[indices] = split.halves.means
        parameters.covariances[indices] = split.halves.covariances
        if problem.spec.is_student:
            parameters.degrees_of_freedom[indices] = split.halves.degrees_of_freedom
    weights /= weights.sum() + noise_weight
    return initialize_from_parameters(problem, parameters)


def apply_merges(
    problem: Problem, initialization: Initialization, pairs: Sequence[tuple[int, int]] | IntArray
) -> Initialization:
    """Return a copy of `initialization` with each of the disjoint component `pairs` merged.

    The merged component is stored at the first index of its pair.
    """
    pair_indices = np.array(pairs)
    model = initialization.model
    merged = merge_moments(model, pair_indices)
    kept_indices = np.delete(np.arange(len(model.weights)), pair_indices[:, 1])
    parameters = model.select_components(kept_indices).parameters
    for values, merged_values in zip(parameters, merged.parameters, strict=True):
        if values.size:
            values[kept_indices.searchsorted(pair_indices[:, 0])] = merged_values
    return initialize_from_parameters(problem, parameters)


def trim_components(problem: Problem, result: EMResult) -> Initialization:
    """Return the components of `result`, each estimated without its lowest-density rows.

    An outlier inflates a small component's variance in its direction, so EM never reassigns it.
    """
    dataset = problem.dataset
    k = len(result.model.weights)
    packed_model = result.pack_model(problem)
    labels = assign_rows(dataset, packed_model)
    if labels.min() == k:  # All rows are noise.
        return result
    log_densities = compute_adjusted_log_densities(
        problem.column_statistics.robust_variances, packed_model, dataset.read_block()
    )
    order = np.lexsort((log_densities, labels))
    counts = np.bincount(labels, minlength=k)
    ranks = np.arange(len(order)) - (counts.cumsum() - counts).repeat(counts)
    trimmed_counts = (TRIM_FRACTION * counts).astype(int)
    retained_indices = order[ranks >= trimmed_counts.repeat(counts)]
    trimmed_problem = problem.with_dataset(dataset.select_rows(retained_indices))
    return initialize_from_partition(trimmed_problem, labels[retained_indices], k)
