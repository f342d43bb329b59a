"""Matching components to labels, fixed values or a reference model, as an assignment problem."""

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.dispatch import write_row_outputs
from mixtura.backends.packing import pack_factorized_parameters
from mixtura.backends.protocol import Output
from mixtura.data.dataset import InMemoryDataset
from mixtura.em.constraints import FixedParameters
from mixtura.em.problem import Problem
from mixtura.model.layouts import (
    compute_gram_matrices,
    compute_precision_cholesky,
    get_diagonals,
    whiten_rows,
)
from mixtura.model.parameters import FactorizedParameters

MAX_LOSS = 1e30  # nats; replaces any larger or undefined loss
MIN_REORDER_GAIN = 1e-3  # nats; the minimum gain for which a component changes its index


def _compute_label_losses(sample: InMemoryDataset, model: FactorizedParameters) -> FloatArray:
    """Return the negative log-likelihoods of the labeled `sample` under `model`, shape (k, k).

    Entry (j, c) is the weighted sum over the rows with label c, under component j.
    """
    k = len(model.weights)
    block = sample.read_block()
    assert block.labels is not None
    assert block.weights is not None
    packed_model = pack_factorized_parameters(
        model.weights,
        model.means,
        model.precision_cholesky,
        sample.dtype,
        degrees_of_freedom=model.degrees_of_freedom,
    )
    log_joint = np.empty((len(block.rows), k))
    write_row_outputs(block, packed_model, Output.LOG_JOINT, log_joint)
    losses = np.zeros((k, k))
    np.add.at(losses.T, block.labels, block.weights[:, None] * np.fmin(-log_joint, MAX_LOSS))
    return losses


def _compute_fixed_value_losses(
    fixed: FixedParameters, model: FactorizedParameters, counts: FloatArray
) -> FloatArray:
    """Return the losses in complete-data log-likelihood from imposing `fixed`, shape (k, m).

    Entry (i, j) is the loss if component i of `model`, with count `counts[i]`, takes the values of
    entry j of `fixed`.
    """
    k, d = model.means.shape
    factors = model.precision_cholesky
    fixed_covariances = model.layout.convert_matrices(fixed.covariances)
    losses = np.zeros((k, len(fixed.weights)))
    masks = zip(fixed.has_weight, fixed.has_mean, fixed.has_covariance, strict=True)
    for j, (has_weight, has_mean, has_covariance) in enumerate(masks):
        offsets = model.means - fixed.means[j] if has_mean else np.zeros((k, d))
        if has_weight:
            ratios = fixed.weights[j] / model.weights
            losses[:, j] += counts * (ratios - 1 - np.log(ratios))
        if has_covariance:  # The count times the KL divergence
            factor = compute_precision_cholesky(np.ascontiguousarray(fixed_covariances[j : j + 1]))
            divergences = (model.covariances * compute_gram_matrices(factor)).sum((1, 2)) - d
            divergences += 2 * np.log(get_diagonals(factors) / get_diagonals(factor)).sum(1)
            distances = np.square(whiten_rows(offsets, factor[0])).sum(1)
            losses[:, j] += counts / 2 * (divergences + distances)
        elif has_mean:  # The covariance increases by the outer product of the offset.
            residuals = map(whiten_rows, offsets, factors)
            losses[:, j] += counts / 2 * np.log1p([np.square(row).sum() for row in residuals])
    return losses


def _solve_assignment(losses: FloatArray) -> IntArray:
    """Return the permutation `order` that minimizes Σᵢ `losses[order[i], i]`."""
    from scipy.optimize import linear_sum_assignment  # Slow to import, and seldom needed.

    order: IntArray = linear_sum_assignment(losses.T)[1]
    return order


def find_best_order(problem: Problem, model: FactorizedParameters, counts: FloatArray) -> IntArray:
    """Return the permutation of the components of `model` that best matches `problem.constraints`.

    `model` is estimated without constraints, and has the (k,) `counts`. The permutation minimizes
    the loss in log-likelihood.
    """
    k = len(counts)
    sample = problem.labeled_sample
    fixed = problem.constraints.fixed
    with np.errstate(all="ignore"):
        losses = _compute_label_losses(sample, model) if sample else np.zeros((k, k))
        if fixed:
            fixed_losses = _compute_fixed_value_losses(fixed, model, counts)
            losses[:, : len(fixed.weights)] += np.fmin(fixed_losses, MAX_LOSS)
    return _solve_assignment(losses - np.eye(k) * (MIN_REORDER_GAIN + 1e-12 * np.abs(losses)))


def align_components(
    models: FactorizedParameters, reference: FactorizedParameters, is_pinned: NDArray[np.bool_]
) -> int:
    """Reorder the components of the (n, k, ...) `models` in place, to match `reference`.

    Components where `is_pinned` keep their index. Returns the number of models that changed.
    """
    n, k = models.weights.shape
    free_indices = np.flatnonzero(~is_pinned)
    if not len(free_indices):
        return 0
    arrays = [values for values in models if values.size]
    stacked = FactorizedParameters(*(values.reshape(n * k, *values.shape[2:]) for values in arrays))
    targets = FixedParameters(reference.weights, reference.means, reference.covariances)
    with np.errstate(all="ignore"):
        losses = _compute_fixed_value_losses(targets, stacked, stacked.weights)
    losses = np.fmin(losses, MAX_LOSS).reshape(n, k, k)[:, free_indices][..., free_indices]
    losses = losses - 1e-9 * np.eye(len(free_indices))  # A tie keeps the order.

    identity = np.arange(len(free_indices))
    changed_count = 0
    for i in np.flatnonzero((losses.argmin(2) != identity).any(1)):
        order = _solve_assignment(losses[i])
        if (order != identity).any():
            changed_count += 1
            for values in arrays:
                values[i, free_indices] = values[i, free_indices[order]]
    return changed_count
