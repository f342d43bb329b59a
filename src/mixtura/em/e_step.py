"""The E-step and other passes over a dataset, each reduced from its blocks."""

import operator
from functools import partial

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.data.dataset import Dataset
from mixtura.model.layouts import to_full_matrices
from mixtura.model.statistics import Statistics, merge_statistics

# Assumed for the cost of a pass, because counting the censored rows would take another pass.
CENSORED_ROW_FRACTION = 0.25


def estimate_e_step_flops(dataset: Dataset, shape: tuple[int, ...]) -> int:
    """Return the approximate multiply-adds per row of `dataset`, for covariances of `shape`."""
    flops = estimate_row_flops(shape, dataset.missing_per_row)
    if dataset.has_inexact_values:
        k, stored_rows, d = shape
        fraction = 1.0 if dataset.has_errors else CENSORED_ROW_FRACTION
        flops += int(fraction * k * d * (2 * stored_rows * stored_rows + 150))
    return flops


def _accumulate_block(
    model: PackedMixture, hard: bool, pooled: bool, block: DataBlock, _: slice
) -> Statistics:
    return select_backend(block, model).accumulate_statistics(block, model, hard, pooled)


def run_e_step(
    dataset: Dataset, model: PackedMixture, hard: bool, pooled: bool = False
) -> Statistics:
    """Return the sufficient statistics of `dataset` under `model`, from one pass.

    If `hard`, each row is assigned to its most probable component. If `pooled`, only the sum of the
    scatter matrices is guaranteed to be correct.
    """
    row_flops = estimate_e_step_flops(dataset, model.precision_cholesky.shape)
    accumulate = partial(_accumulate_block, model, hard, pooled)
    return dataset.map_reduce(accumulate, merge_statistics, row_flops, on_device=True)


def run_full_e_step(dataset: Dataset, model: PackedMixture) -> Statistics:
    """Return the soft statistics of `dataset` under `model`, always with (k, d, d) scatters."""
    factors = to_full_matrices(model.precision_cholesky).astype(model.centers.dtype, copy=False)
    return run_e_step(dataset, model._replace(precision_cholesky=factors), hard=False)


def _sum_weight_powers(model: PackedMixture, hard: bool, block: DataBlock, _: slice) -> FloatArray:
    """Return Σγw and Σγw² over the rows of `block` for each component of `model`, shape (2, k)."""
    assert block.weights is not None
    backend = select_backend(block, model)
    squared_block = block._replace(weights=block.weights * block.weights)
    weight_sums = backend.accumulate_statistics(block, model, hard, False).counts
    squared_weight_sums = backend.accumulate_statistics(squared_block, model, hard, False).counts
    return np.array([weight_sums, squared_weight_sums])


def count_effective_rows(dataset: Dataset, model: PackedMixture, hard: bool) -> FloatArray:
    """Return Kish's effective sample size (Σγw)²/Σγw² of each component of `model`, shape (k,).

    w are the row weights of `dataset`, and γ the responsibilities, which are 0 or 1 if `hard`.
    """
    row_flops = 2 * estimate_e_step_flops(dataset, model.precision_cholesky.shape)
    sum_powers = partial(_sum_weight_powers, model, hard)
    sums, squared_sums = dataset.map_reduce(sum_powers, operator.add, row_flops, on_device=True)
    row_counts: FloatArray = sums * sums / np.maximum(squared_sums, np.finfo(np.float64).tiny)
    return row_counts


def assign_block_rows(model: PackedMixture, block: DataBlock, _: slice) -> IntArray:
    """Return the most probable component of `model` for each row of `block`; k denotes noise."""
    assignments: IntArray = select_backend(block, model).evaluate_rows(
        block, model, Output.ASSIGNMENTS
    )
    return assignments


def assign_rows(dataset: Dataset, model: PackedMixture) -> IntArray:
    """Return the most probable component of `model` for each row of `dataset`, with shape (n,).

    Labels are ignored. The index k denotes the noise component.
    """
    row_flops = estimate_e_step_flops(dataset, model.precision_cholesky.shape)
    return dataset.map_reduce(partial(assign_block_rows, model), np.append, row_flops)
