"""Binning of large low-dimensional datasets, which reduces the cost of an EM iteration.

Moving rows to the centers of their bins adds width²/12 to each variance, which Sheppard's
correction (1898) removes. Other errors are negligible if bins are much smaller than components.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.data.dataset import Dataset, create_dataset_like
from mixtura.em.column_statistics import STATISTICS_SAMPLE_SIZE
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.problem import Problem
from mixtura.model.layouts import get_diagonals
from mixtura.model.parameters import Parameters
from mixtura.search.tuning import (
    BINNING_VARIANCE_FACTOR,
    COMPONENT_RADIUS,
    MAX_BIN_FRACTION,
    MAX_BINNING_VARIANCE_RATIO,
    MAX_HISTOGRAM_COLUMNS,
    MIN_ROWS_PER_BIN,
    RELATIVE_BIN_WIDTH,
)

BINS_PER_COLUMN = 2**20  # The flat index of a bin in `MAX_HISTOGRAM_COLUMNS` must fit in int64.

KeyFunction = Callable[[DataBlock], NDArray[Any]]  # returns the key of each row


class KeyCounts(NamedTuple):
    keys: NDArray[Any]
    counts: FloatArray  # the total weight of the rows with each key


@dataclass(frozen=True)
class Histogram:
    """A problem whose rows are the centers of the occupied bins, weighted by their counts."""

    problem: Problem
    binning_variances: FloatArray  # (d,) width²/12

    def remove_binning_variance(self, result: EMResult) -> Parameters | None:
        """Return the parameters of `result` after Sheppard's correction.

        Returns None if `result` is regularized, or the bins are too coarse for a component.
        """
        if result.regularizer.is_active:
            return None
        model = result.model
        variance_ratios = (np.square(model.precision_cholesky) @ self.binning_variances).sum(1)
        if variance_ratios.max() > MAX_BINNING_VARIANCE_RATIO:
            return None
        correction = model.layout.from_diagonals(self.binning_variances)
        return model.parameters._replace(covariances=model.covariances - correction)


def is_histogram_suitable(problem: Problem, initialization: Initialization) -> bool:
    """Return whether a histogram can replace the rows of `problem` to refine `initialization`.

    This requires few columns, no latent values, soft EM without regularization or component
    constraints, and an expected bin count far below the row count.
    """
    dataset = problem.dataset
    n, d = dataset.shape
    if d > MAX_HISTOGRAM_COLUMNS or initialization.regularizer.is_active or problem.spec.is_hard:
        return False
    if problem.has_latent_values or problem.constraints.identifies_components:
        return False
    inverse_stds = get_diagonals(initialization.model.precision_cholesky)
    relative_widths = inverse_stds * _choose_bin_widths(initialization)
    bin_counts = (2 * COMPONENT_RADIUS / relative_widths).prod(1)
    max_bin_count = min(MAX_BIN_FRACTION * n, dataset.max_rows_in_memory)
    return bool(bin_counts.sum() < max_bin_count and bin_counts.max() < n / MIN_ROWS_PER_BIN)


def build_histogram(problem: Problem, initialization: Initialization) -> Histogram | None:
    """Return a histogram of `problem` whose bins resolve the components of `initialization`.

    Returns None if the occupied bins exceed the memory limit or average under `MIN_ROWS_PER_BIN`
    rows.
    """
    widths = _choose_bin_widths(initialization)
    origin = initialization.average_over_components(initialization.model.means)
    bins = _bin_rows(problem.dataset, origin, widths)
    if bins is None or bins.shape[0] > problem.dataset.shape[0] / MIN_ROWS_PER_BIN:
        return None
    binning_variances = np.square(widths) / 12
    added_variances = BINNING_VARIANCE_FACTOR * binning_variances
    column_statistics = replace(
        problem.column_statistics,
        quantization_variances=problem.column_statistics.quantization_variances + added_variances,
        min_variances=problem.column_statistics.min_variances + added_variances,
    )
    binned_problem = replace(problem, dataset=bins, column_statistics=column_statistics, sgd=None)
    return Histogram(binned_problem, binning_variances)


def aggregate_duplicates(problem: Problem) -> Problem:
    """Return `problem` with duplicate values replaced by distinct values and frequency weights.

    This applies only to a large one-column dataset with many duplicates, and without labels,
    inexact values or sampling weights. Any other `problem` is returned unchanged.
    """
    dataset = problem.dataset
    n, d = dataset.shape
    if d > 1 or n <= STATISTICS_SAMPLE_SIZE or dataset.has_labels:
        return problem
    if dataset.has_inexact_values:
        return problem
    if dataset.has_sampling_weights:  # Summing them would change the effective sample sizes.
        return problem
    duplicates = problem.column_statistics.duplicates
    if duplicates.distinct_row_count > MAX_BIN_FRACTION * duplicates.row_count:
        return problem
    value_counts = _count_keys(dataset, _get_first_column)
    if value_counts is None:
        return problem
    block = DataBlock(value_counts.keys[:, None], weights=value_counts.counts)
    return problem.with_dataset(create_dataset_like(block, dataset))


def _get_first_column(block: DataBlock) -> FloatArray:
    return block.rows[:, 0]


# Binning


def _choose_bin_widths(initialization: Initialization) -> FloatArray:
    """Return the (d,) bin widths that resolve every component of `initialization`."""
    precision_diagonals = np.square(initialization.model.precision_cholesky).sum(1)
    widths: FloatArray = RELATIVE_BIN_WIDTH / np.sqrt(precision_diagonals).max(0)
    return widths


def _compute_bin_indices(origin: FloatArray, widths: FloatArray, block: DataBlock) -> IntArray:
    """Return the flat bin index of each row of `block`, in a grid centered on `origin`."""
    flat_indices = np.zeros(len(block.rows), np.int64)
    for column, width in enumerate(widths):
        positions = (block.rows[:, column] - origin[column]) / width + (BINS_PER_COLUMN + 1) / 2
        indices = positions.clip(0, BINS_PER_COLUMN - 1).astype(np.int64)
        flat_indices = flat_indices * BINS_PER_COLUMN + indices
    return flat_indices


def _bin_rows(dataset: Dataset, origin: FloatArray, widths: FloatArray) -> Dataset | None:
    """Return the occupied bins of `dataset`, as their centers weighted by their counts.

    The grid is centered on `origin` and has the (d,) bin `widths`. Returns None if the bins exceed
    `dataset.max_rows_in_memory`.
    """
    bin_counts = _count_keys(dataset, partial(_compute_bin_indices, origin, widths))
    if bin_counts is None:
        return None
    grid_shape = (BINS_PER_COLUMN,) * len(widths)
    offsets = np.column_stack(np.unravel_index(bin_counts.keys, grid_shape)) - BINS_PER_COLUMN // 2
    centers = (origin + offsets * widths).astype(dataset.dtype)
    bins = create_dataset_like(DataBlock(centers, weights=bin_counts.counts), dataset)
    return replace(bins, has_sampling_weights=False)  # A bin is not one observation.


# Counting by key


def _count_keys(dataset: Dataset, compute_keys: KeyFunction) -> KeyCounts | None:
    """Return the distinct values of `compute_keys` over `dataset`, with their total weights.

    Returns None if the keys exceed `dataset.max_rows_in_memory`.
    """
    partial_counts = dataset.map_reduce(
        partial(_count_block_keys, compute_keys),
        partial(_merge_partial_counts, dataset.max_rows_in_memory),
        flops_per_row=200,
    )
    return _sum_by_key(partial_counts) if partial_counts else None


def _count_block_keys(compute_keys: KeyFunction, block: DataBlock, _: slice) -> list[KeyCounts]:
    if block.weights is None:
        keys, counts = np.unique(compute_keys(block), return_counts=True)
        return [KeyCounts(keys, counts.astype(np.float64))]
    return [_sum_by_key([KeyCounts(compute_keys(block), block.weights)])]


def _sum_by_key(partial_counts: list[KeyCounts]) -> KeyCounts:
    keys = np.concatenate([entry.keys for entry in partial_counts])
    counts = np.concatenate([entry.counts for entry in partial_counts])
    distinct_keys, key_indices = np.unique(keys, return_inverse=True)
    return KeyCounts(distinct_keys, np.asarray(np.bincount(key_indices, counts), np.float64))


def _merge_partial_counts(
    max_key_count: int, left: list[KeyCounts], right: list[KeyCounts]
) -> list[KeyCounts]:
    """Return `left` + `right`, summed by key if they have over twice `max_key_count` keys.

    An empty list, as an argument or the result, means that `max_key_count` was exceeded.
    """
    if not left or not right:
        return []
    partial_counts = left + right
    if sum(len(entry.keys) for entry in partial_counts) <= 2 * max_key_count:
        return partial_counts
    summed = _sum_by_key(partial_counts)
    return [summed] if len(summed.keys) <= max_key_count else []
