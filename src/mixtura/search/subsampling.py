"""Subsamples on which the search runs if the dataset is large or has extreme sampling weights.

Importance sampling oversamples the rows of lowest density, which include rare clusters and
outliers, and lowers their weights in proportion. Weight trimming caps the sampling weights, so that
a few rows cannot dominate the search.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import Array, get_namespace, to_device_of, to_numpy
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.data.weights import compute_copy_counts, scale_to_effective_size
from mixtura.em.initialization import Initialization
from mixtura.em.problem import Problem
from mixtura.search.tuning import (
    BULK_ROWS_PER_TAIL_ROW,
    EXTREME_ROW_COUNT,
    MAX_SAMPLE_SIZE,
    MAX_WEIGHT_CAP_ROW_FRACTION,
    MIN_RETAINED_WEIGHT_FRACTION,
    MIN_SAMPLE_SIZE,
    MIN_SUBSAMPLING_RATIO,
    RARE_WEIGHT_DIVISOR,
    SAMPLE_FLOPS,
    SAMPLE_ROWS_PER_COMPONENT,
    SAMPLE_ROWS_PER_STORED_ROW,
    TAIL_FRACTION,
    WEIGHT_CAP_ROW_MULTIPLE,
)


def choose_sample_size(problem: Problem, k: int) -> int:
    """Return the number of rows of `problem` on which to search for `k` components.

    The result is the full row count if that is at most `MIN_SUBSAMPLING_RATIO` times the sample
    size.
    """
    shape = problem.get_covariance_shape(k)
    _, stored_rows, _ = shape
    if problem.spec.is_variational:  # Its search tries more moves, and can add components later.
        base_size: float = MIN_SAMPLE_SIZE
    else:
        max_size_in_budget = SAMPLE_FLOPS / estimate_row_flops(shape)
        base_size = min(max(max_size_in_budget, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)
    rows_per_component = max(SAMPLE_ROWS_PER_COMPONENT, SAMPLE_ROWS_PER_STORED_ROW * stored_rows)
    sample_size = int(max(base_size, k * rows_per_component))
    n = problem.dataset.expanded_row_count
    return sample_size if n > MIN_SUBSAMPLING_RATIO * sample_size else n


# Log-densities of rows


def compute_log_densities(block: DataBlock, packed_model: PackedMixture) -> Array:
    """Return ln p(x) for each row of `block`, with shape (n,), on the device of `block`."""
    return select_backend(block, packed_model).evaluate_rows(
        block, packed_model, Output.LOG_DENSITY
    )


def adjust_for_missing_values(
    log_densities: Array, variances: FloatArray, block: DataBlock
) -> Array:
    """Return the (n,) `log_densities` of `block`, comparable across patterns of missing values.

    Each missing value adds the expected log-density of a Gaussian with its column's entry of the
    (d,) `variances`, so the ranking of the rows does not depend on the column units.
    """
    if not block.missing_per_row:
        return log_densities
    rows = block.rows
    xp = get_namespace(rows)
    entropies = to_device_of(rows, np.log(2 * np.pi * np.e * variances) / 2, rows.dtype)
    return log_densities - xp.astype(xp.isnan(rows), rows.dtype) @ entropies


def compute_adjusted_log_densities(
    variances: FloatArray, packed_model: PackedMixture, block: DataBlock
) -> Array:
    """Return the (n,) log-densities of `block` after `adjust_for_missing_values`."""
    return adjust_for_missing_values(compute_log_densities(block, packed_model), variances, block)


def _find_block_minimum(
    variances: FloatArray, packed_model: PackedMixture, block: DataBlock, row_slice: slice
) -> tuple[float, int]:
    """Return the lowest adjusted log-density in `block`, and the index of its row."""
    log_densities = compute_adjusted_log_densities(variances, packed_model, block)
    index = int(get_namespace(log_densities).argmin(log_densities))
    return float(log_densities[index]), row_slice.start + index


def find_lowest_density_row(problem: Problem, packed_model: PackedMixture) -> int:
    """Return the index of the row with the lowest adjusted log-density under `packed_model`."""
    variances = problem.column_statistics.robust_variances
    find_minimum = partial(_find_block_minimum, variances, packed_model)
    row_flops = estimate_row_flops(packed_model.precision_cholesky.shape)
    _, row_index = problem.dataset.map_reduce(find_minimum, min, row_flops, on_device=True)
    return row_index


# Importance sampling


@dataclass(frozen=True)
class Strata:
    """A partition of the rows of `dataset` into a low-density tail and the remaining bulk."""

    dataset: Dataset
    tail_indices: IntArray  # by ascending density

    def create_subproblem(
        self, problem: Problem, sample_size: int, rng: np.random.Generator
    ) -> Problem:
        """Return `problem` restricted to a stratified sample with about `sample_size` bulk rows."""
        sample = self.draw_sample(sample_size, rng)
        return problem.with_subsample(sample, is_importance_sampled=len(self.tail_indices) > 0)

    def draw_sample(self, sample_size: int, rng: np.random.Generator) -> InMemoryDataset:
        """Return about `sample_size` rows of the bulk with weight 1, and a sample of the tail.

        The tail is sampled at a higher rate, and its weights are lower in proportion.
        """
        dataset = self.dataset
        if dataset.has_sampling_weights:
            if len(self.tail_indices):
                return self._draw_weighted_sample(sample_size, rng)
            return dataset.sample_rows(sample_size, rng)
        bulk_indices = dataset.sample_indices(sample_size, rng)
        if not len(self.tail_indices):
            return dataset.select_single_copies(bulk_indices)
        bulk_indices = bulk_indices[self._is_in_bulk(bulk_indices)]
        bulk_size = len(bulk_indices)
        tail_indices, inverse_probabilities = self._draw_tail(sample_size, rng)
        bulk_rate = bulk_size / self._bulk_row_count
        weights = np.r_[np.ones(bulk_size), bulk_rate * inverse_probabilities]
        sample = dataset.select_rows(np.r_[bulk_indices, tail_indices])
        if sample.weights is not None:
            weights *= sample.weights
            weights[:bulk_size] /= compute_copy_counts(sample.weights[:bulk_size])
        return sample.replace_arrays(weights=weights)

    def _draw_weighted_sample(self, sample_size: int, rng: np.random.Generator) -> InMemoryDataset:
        """Return a stratified sample of about `sample_size` bulk rows, given sampling weights.

        The weights of the result are scaled to sum to Kish's effective sample size.
        """
        bulk_indices, bulk_weights = self.dataset.sample_indices_by_weight(sample_size, rng)
        is_in_bulk = self._is_in_bulk(bulk_indices)
        tail_indices, inverse_probabilities = self._draw_tail(sample_size, rng)
        sample = self.dataset.select_rows(np.r_[bulk_indices[is_in_bulk], tail_indices])
        assert sample.weights is not None
        tail_weights = sample.weights[-len(tail_indices) :] * inverse_probabilities
        weights = np.r_[bulk_weights[is_in_bulk], tail_weights]
        return sample.replace_arrays(weights=scale_to_effective_size(weights))

    def _draw_tail(self, sample_size: int, rng: np.random.Generator) -> tuple[IntArray, FloatArray]:
        """Return the row indices of a tail sample, and their inverse inclusion probabilities.

        The sample has the `EXTREME_ROW_COUNT` rows of lowest density, and at most `sample_size //
        BULK_ROWS_PER_TAIL_ROW` other tail rows.
        """
        extreme_indices = self.tail_indices[:EXTREME_ROW_COUNT]
        remaining_indices = self.tail_indices[EXTREME_ROW_COUNT:]
        draw_count = min(len(remaining_indices), sample_size // BULK_ROWS_PER_TAIL_ROW)
        drawn_indices = rng.choice(remaining_indices, draw_count, replace=False)
        inverse_rate = len(remaining_indices) / max(draw_count, 1)
        inverse_probabilities = np.repeat([1.0, inverse_rate], [len(extreme_indices), draw_count])
        return np.r_[extreme_indices, drawn_indices], inverse_probabilities

    @cached_property
    def _bulk_row_count(self) -> int:
        """The number of rows in the bulk, after frequency weights are expanded."""
        row_count = self.dataset.expanded_row_count
        if row_count == self.dataset.shape[0]:
            return row_count - len(self.tail_indices)
        return row_count - self.dataset.select_rows(self.tail_indices).expanded_row_count

    def _is_in_bulk(self, indices: IntArray) -> NDArray[np.bool_]:
        sorted_tail = np.sort(self.tail_indices)
        next_tail_indices = sorted_tail.take(sorted_tail.searchsorted(indices), mode="clip")
        is_in_bulk: NDArray[np.bool_] = next_tail_indices != indices
        return is_in_bulk


class TailRows(NamedTuple):
    indices: IntArray
    log_densities: FloatArray  # adjusted for missing values


def stratify_rows(
    problem: Problem, sample: InMemoryDataset, initialization: Initialization
) -> Strata:
    """Return the rows of `problem`, stratified by their density under `initialization`.

    The tail has the rows below the `TAIL_FRACTION` quantile of the density in `sample`. Rare
    components are omitted from the density, as `sample` has too few rows to estimate them.
    """
    weights = initialization.model.weights
    packed_model = initialization.pack_model(problem)
    is_rare = weights < min(TAIL_FRACTION, weights.max() / RARE_WEIGHT_DIVISOR)
    packed_model.log_normalizers[np.flatnonzero(is_rare)] = -np.inf
    variances = problem.column_statistics.robust_variances
    log_densities = compute_adjusted_log_densities(variances, packed_model, sample.read_block())
    rank = int(TAIL_FRACTION * len(log_densities))
    threshold = float(np.partition(log_densities, rank)[rank])

    max_rows = problem.dataset.max_rows_in_memory
    tails = problem.dataset.map_reduce(
        partial(_find_block_tail, threshold, variances, packed_model),
        partial(_merge_tails, max_rows),
        estimate_row_flops(packed_model.precision_cholesky.shape),
        on_device=True,
    )
    return Strata(problem.dataset, _select_lowest_rows(max_rows, tails).indices)


def _find_block_tail(
    threshold: float,
    variances: FloatArray,
    packed_model: PackedMixture,
    block: DataBlock,
    row_slice: slice,
) -> list[TailRows]:
    log_densities = compute_adjusted_log_densities(variances, packed_model, block)
    is_in_tail = log_densities < threshold
    (indices,) = get_namespace(log_densities).nonzero(is_in_tail)
    return [TailRows(row_slice.start + to_numpy(indices), to_numpy(log_densities[is_in_tail]))]


def _select_lowest_rows(max_rows: int, tails: list[TailRows]) -> TailRows:
    """Return the `max_rows` rows of `tails` with the lowest densities, in ascending order."""
    indices = np.concatenate([tail.indices for tail in tails])
    log_densities = np.concatenate([tail.log_densities for tail in tails])
    order = np.argsort(log_densities, kind="stable")[:max_rows]
    return TailRows(indices[order], log_densities[order])


def _merge_tails(max_rows: int, left: list[TailRows], right: list[TailRows]) -> list[TailRows]:
    """Return `left` + `right`, reduced to the `max_rows` lowest if over twice that many rows."""
    tails = left + right
    if sum(len(tail.indices) for tail in tails) <= 2 * max_rows:
        return tails
    return [_select_lowest_rows(max_rows, tails)]


# Weight trimming


def trim_heavy_weights(problem: Problem, k: int, rng: np.random.Generator) -> Problem | None:
    """Return `problem` on a sample with capped sampling weights, for a search of `k` components.

    Returns None if no weight exceeds the cap. The capped weights determine only the initialization;
    the final EM run uses the original weights.
    """
    if not problem.dataset.has_sampling_weights:
        return None
    sample = problem.dataset.sample_rows(choose_sample_size(problem, k), rng)
    weights = sample.weights
    assert weights is not None
    min_row_count = min(
        WEIGHT_CAP_ROW_MULTIPLE * k * problem.limits.min_covariance_rows,
        MAX_WEIGHT_CAP_ROW_FRACTION * len(weights),
    )
    cap = compute_weight_cap(weights, min_row_count)
    if cap >= weights.max():
        return None
    trimmed = sample.replace_arrays(weights=scale_to_effective_size(np.minimum(weights, cap)))
    return replace(problem.with_dataset(trimmed), sgd=None)


def compute_weight_cap(weights: FloatArray, min_row_count: float) -> float:
    """Return the largest cap in `weights` such that Σ min(w, cap) ≥ `min_row_count` × cap.

    The cap is raised if necessary to retain `MIN_RETAINED_WEIGHT_FRACTION` of the total weight.
    """
    caps = np.sort(weights)
    capped_totals = caps.cumsum() + caps * np.arange(len(weights))[::-1]
    cap = caps[capped_totals >= min_row_count * caps].max(initial=0)
    min_cap = np.interp(MIN_RETAINED_WEIGHT_FRACTION * capped_totals[-1], capped_totals, caps)
    return float(max(cap, min_cap))
