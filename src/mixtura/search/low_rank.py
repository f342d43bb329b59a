"""The search for clusters in many columns, which yields a mixture of factor analyzers.

k-means cuts the rows into more groups than components, in several low-dimensional coordinates. The
groups are merged down to k, and short runs in all columns rank the resulting partitions. A
partition that two of the coordinates agree on needs no ranking.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from operator import attrgetter

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import cached_property, replace
from mixtura.data.dataset import InMemoryDataset, create_dataset_like
from mixtura.em.column_statistics import compute_column_statistics
from mixtura.em.e_step import assign_rows
from mixtura.em.factor_run import (
    FactorState,
    get_max_factor_count,
)
from mixtura.em.matching import find_best_order
from mixtura.em.problem import Problem
from mixtura.em.spec import ModelSpec
from mixtura.model.structures import STRUCTURES
from mixtura.search.agglomeration import compute_partition_cost, generate_merged_partitions
from mixtura.search.factor_starts import (
    ShortRun,
    assign_to_components,
    choose_search_rank,
    initialize_factors,
    release_weights,
    run_short_factor_em,
)
from mixtura.search.kmeans import run_kmeans
from mixtura.search.multistart import MultistartSearch
from mixtura.search.random_starts import argsort_by_knn_distance
from mixtura.search.reduction import compute_diffusion_coordinates, compute_principal_coordinates
from mixtura.search.tuning import INLIER_FRACTIONS

EMBEDDING_COUNT = 4
MAX_DISAGREEMENT = 0.02  # Partitions agree if they differ in a smaller fraction of the rows.
MAX_TIED_DIMENSION = 64  # of the coordinates in which a tied covariance is searched
TIED_START_COUNT = 3
MAX_MATRIX_SEARCH_COLUMNS = 32  # Up to here, the search for full covariances adds a partition.


@dataclass
class ReducedRows:
    """The rows of the in-memory `problem`, in coordinates that suit about `k` clusters."""

    problem: Problem
    k: int
    rng: np.random.Generator

    @cached_property
    def coordinates(self) -> FloatArray:
        """The (n, r) principal coordinates."""
        return compute_principal_coordinates(self.problem, self.k, self.rng)

    def choose_rank(self) -> int:
        """Return the rank for short runs. Axes that the means can explain need no factor."""
        rank = choose_search_rank(self.problem, self.k)
        r = int(self.coordinates.shape[1])
        if self.problem.spec.factor_count or r == self.problem.dataset.shape[1]:
            return rank
        return min(rank, max(r - self.k + 1, 1))

    def run_shared_factors(self) -> list[ShortRun]:
        """Return a short run with shared factors for every axis, unless the axes are too many.

        Separate factors of a lower rank would prefer slices along those axes to the clusters.
        """
        n, r = self.coordinates.shape
        is_reduced = r < self.problem.dataset.shape[1]
        if not is_reduced or r > MAX_TIED_DIMENSION or n < 2 * (r + self.k):
            return []
        spec = self.problem.spec
        problem = self.problem.with_model(replace(spec, shares_factors=True))
        rank = spec.factor_count or min(r, get_max_factor_count(problem.dataset.shape[1]))
        state = initialize_factors(problem, self._search_tied_covariance(), self.k, rank, self.rng)
        return [run_short_factor_em(problem, _match_labels(problem, state))]

    def _search_tied_covariance(self) -> IntArray:
        """Return the (n,) partition of the search for one covariance, in the coordinates."""
        dataset = self.problem.dataset.load_into_memory()
        rows = self.coordinates.astype(np.float64)
        reduced = create_dataset_like(DataBlock(rows, weights=dataset.weights), dataset).with_dtype(
            rows.dtype
        )
        statistics = compute_column_statistics(rows, float(np.finfo(np.float32).eps), dataset.pool)
        problem = Problem(
            reduced, ModelSpec(STRUCTURES["EEE"], shrinkage=0.0), statistics, pool_scatter=True
        )
        search = MultistartSearch(problem, self.k, self.rng)
        search.run_restarts(TIED_START_COUNT)
        return assign_rows(reduced, search.candidates[0].result.pack_model(problem))

    def generate_merge_sequences(self) -> Iterator[Iterator[IntArray]]:
        """Yield sequences of ever coarser partitions, each from about 2k groups down to one.

        They cycle through `EMBEDDING_COUNT` coordinates, of which the first two differ the most.
        Whitening reveals clusters beneath large factors that they all share.
        """
        coordinates = self.coordinates
        stds = coordinates.std(0)
        whitened = coordinates / (stds + np.float32(1e-6) * stds.max() + np.float32(1e-30))
        dataset = self.problem.dataset.load_into_memory()
        group_count = min(2 * self.k + 2, len(coordinates))
        variants = (coordinates, False), (whitened, True), (coordinates, True), (whitened, False)
        for embedding, uses_diffusion in cycle(variants):
            if uses_diffusion:
                embedding = compute_diffusion_coordinates(self.problem, embedding, self.k, self.rng)
            block = DataBlock(embedding, weights=dataset.weights)
            embedded = InMemoryDataset(block, dtype=embedding.dtype, pool=dataset.pool)
            yield generate_merged_partitions(
                coordinates, run_kmeans(embedded, group_count, self.rng)
            )

    def find_partitions(self, start_count: int | None) -> list[IntArray]:
        """Return the distinct ones of `start_count` partitions into k groups.

        If `start_count` is None, a partition that is found twice and has the lowest cost is
        returned alone. Otherwise each kind of coordinates gives one.
        """
        partitions: list[IntArray] = []
        for sequence in islice(self.generate_merge_sequences(), start_count or EMBEDDING_COUNT):
            labels = next(labels for labels in sequence if labels.max() < self.k)
            match = next(
                (other for other in partitions if _do_partitions_agree(labels, other)), None
            )
            if match is None:
                partitions.append(labels)
            elif not start_count:
                cost = partial(compute_partition_cost, self.coordinates)
                if len(partitions) == 1 or min(partitions, key=cost) is match:
                    return [match]
        return partitions


def _find_partitions_with_noise(
    problem: Problem, k: int, start_count: int | None, rng: np.random.Generator
) -> list[IntArray]:
    """Return partitions of the rows in dense regions, with the label `k` for the other rows."""
    rows = problem.dataset.read_block().rows
    imputed = np.where(np.isnan(rows), problem.column_statistics.medians.astype(rows.dtype), rows)
    density_order = argsort_by_knn_distance(problem, imputed, rng)
    partitions = []
    for fraction in INLIER_FRACTIONS:
        indices = np.sort(density_order[: max(int(fraction * len(rows)), k)])
        inliers = ReducedRows(problem.with_dataset(problem.dataset.select_rows(indices)), k, rng)
        for inlier_labels in inliers.find_partitions(start_count):
            labels = np.full(len(rows), k, np.intp)
            labels[indices] = inlier_labels
            partitions.append(labels)
    return partitions


def _search_full_covariances(problem: Problem, k: int, rng: np.random.Generator) -> IntArray:
    """Return the (n,) partition of the search for full covariances; `k` labels the noise."""
    spec = problem.spec
    full_problem = problem.with_model(
        ModelSpec(
            STRUCTURES["VVV"],
            has_noise=spec.has_noise,
            constraints=spec.constraints,
            family=spec.family,
        )
    )
    search = MultistartSearch(full_problem, k, rng)
    search.run_restarts(None)
    return assign_rows(problem.dataset, search.candidates[0].result.pack_model(full_problem))


def _do_partitions_agree(first: IntArray, second: IntArray) -> bool:
    """Return whether nearly all rows of each group of one partition share a group of the other."""
    size = int(max(first.max(), second.max())) + 1
    table = np.bincount(first * size + second, minlength=size * size).reshape(size, size)
    matched_count = min(table.max(0).sum(), table.max(1).sum())
    is_paired = np.count_nonzero(table.max(1)) == len(np.unique(table.argmax(1)[table.any(1)]))
    return bool(is_paired and matched_count >= (1 - MAX_DISAGREEMENT) * len(first))


def _match_labels(problem: Problem, state: FactorState) -> FactorState:
    """Return `state` with its components in the order that fits any labels of `problem`."""
    if not problem.constraints.identifies_components:
        return state
    unconstrained = problem.without_constraints(keep_noise=problem.spec.has_noise)
    expectation = run_short_factor_em(unconstrained, state).expectation
    order = find_best_order(problem, expectation.model, expectation.statistics.counts)
    return state._replace(parameters=expectation.model.select_components(order).parameters)


def search_factor_mixture(
    problem: Problem, k: int, start_count: int | None, rng: np.random.Generator
) -> tuple[FactorState, IntArray]:
    """Return the best mixture of `k` factor analyzers on `problem`, and its (n,) partition.

    The rows must be in memory. `start_count` is the number of partitions, or None.
    """
    n, d = problem.dataset.shape
    runs: list[ShortRun] = []
    if problem.spec.has_noise:
        rank = choose_search_rank(problem, k)
        partitions = _find_partitions_with_noise(problem, k, start_count, rng)
    else:
        reduced = ReducedRows(problem, k, rng)
        partitions = reduced.find_partitions(start_count)
        rank = reduced.choose_rank()
        if len(partitions) > 1:
            runs = reduced.run_shared_factors()
    if d <= MAX_MATRIX_SEARCH_COLUMNS and n >= 2 * k * (d + 2):
        partitions.append(_search_full_covariances(problem, k, rng))
    states = [
        _match_labels(problem, initialize_factors(problem, labels, k, rank, rng))
        for labels in partitions
    ]
    if labeled_sample := problem.labeled_sample:
        state = initialize_factors(problem.with_dataset(labeled_sample), None, k, rank, rng)
        states.append(state._replace(parameters=release_weights(problem, state.parameters)))
    if len(states) == 1:
        return states[0], partitions[0]
    runs += [run_short_factor_em(problem, state) for state in states]
    best = max(runs, key=attrgetter("score")).state
    return best, assign_to_components(problem, best.parameters)
