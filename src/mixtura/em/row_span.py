"""EM for full covariances in the span of each component's rows, which are fewer than the columns.

A shrunk covariance (S + νΨ) / (N + ν) is diagonal plus the rank of the scatter S. It is stored in
the factor layout, and comes from the eigenvectors of the rows' Gram matrix, so no step costs d³.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.factor import compute_assignment
from mixtura.backends.packing import PackedMixture
from mixtura.em.convergence import EMStatus, create_convergence_state
from mixtura.em.e_step import estimate_e_step_flops
from mixtura.em.factor_run import LowRankResult, check_run_convergence
from mixtura.em.factor_step import MAX_SHRINKAGE, estimate_weights, get_variance_floors
from mixtura.em.final_run import create_final_criteria
from mixtura.em.initialization import Initialization
from mixtura.em.m_step import EMPTY_COUNT
from mixtura.em.problem import Problem
from mixtura.em.shrinkage import choose_shrinkage_count, count_effective_parameters
from mixtura.model.factors import count_factor_rows, split_factors, sum_squares
from mixtura.model.parameters import NO_DEGREES_OF_FREEDOM, FactorizedParameters
from mixtura.model.statistics import Statistics

MIN_SHRINKAGE = 1e-9  # The factor layout needs a positive diagonal part.
NEGLIGIBLE_WEIGHT = 1e-9  # A row of less weight does not enter a component's span.


class StudentTails(NamedTuple):
    """The estimates of the t family from another model of the same rows."""

    degrees_of_freedom: FloatArray  # (k,)
    scales: FloatArray  # (n,) the expected latent scale of each row


class _Shrinkage(NamedTuple):
    counts: FloatArray  # (k,) ν
    target: FloatArray  # (d,) Ψ


def _compute_principal_roots(rows: FloatArray) -> FloatArray:
    """Return orthogonal rows R with RᵀR = `rows`ᵀ`rows`, as many as the smaller dimension."""
    if len(rows) <= rows.shape[1]:
        roots: FloatArray = np.linalg.eigh(rows @ rows.T).eigenvectors.T @ rows
        return roots
    values, vectors = np.linalg.eigh(rows.T @ rows)
    return np.asarray((vectors * np.sqrt(np.abs(values))).T)


def _choose_shrinkage_count(problem: Problem, eigenvalues: FloatArray, count: float) -> float:
    """Return ν for a component with `count` rows, whose scatter has `eigenvalues` relative to Ψ."""
    count = max(count, EMPTY_COUNT)
    if problem.spec.shrinkage is not None:
        amount = min(problem.spec.shrinkage, MAX_SHRINKAGE)
        return count * amount / (1 - amount)
    row_weight = problem.limits.duplication_factor
    d = problem.dataset.shape[1]
    pseudo_count = choose_shrinkage_count(eigenvalues / row_weight, count / row_weight, d)
    return max(row_weight * pseudo_count, MIN_SHRINKAGE * count)


def _run_m_step(
    problem: Problem,
    rows: FloatArray,
    weights: FloatArray,
    noise_count: float,
    shrinkage: _Shrinkage | None,
) -> tuple[FactorizedParameters, Statistics, _Shrinkage]:
    """Return the model, the diagonal statistics and the shrinkage for the (k, n) row `weights`.

    If `shrinkage` is None, it is estimated.
    """
    k, d = len(weights), rows.shape[1]
    pool = problem.dataset.pool
    counts = weights.sum(1)
    means = np.tile(problem.column_statistics.medians, (k, 1))

    def center_rows(j: int) -> FloatArray:
        indices = np.flatnonzero(weights[j] > NEGLIGIBLE_WEIGHT * min(weights[j].max(), 1))
        centered = rows[indices].astype(np.float64, copy=False)
        if len(indices):
            means[j] = np.average(centered, 0, weights[j, indices])
        centered -= means[j]
        centered *= np.sqrt(weights[j, indices])[:, None]
        return centered

    centered_rows = pool.map_items(center_rows, range(k))
    scatter = np.array([np.einsum("nd,nd->d", rows, rows) for rows in centered_rows])
    statistics = Statistics(counts, means, scatter[:, None], 0.0, 0.0, noise_count)
    pooled_variances = scatter.sum(0) / max(counts.sum(), EMPTY_COUNT)
    target = (
        shrinkage.target
        if shrinkage
        else np.maximum(pooled_variances, get_variance_floors(problem, k))
    )
    rank = min(max(1, *map(len, centered_rows)), d)
    whitening = np.zeros((k, count_factor_rows(rank, d), d))
    covariances = np.zeros(whitening.shape)

    def estimate_covariance(j: int) -> float:
        centered_rows[j] /= np.sqrt(target)
        roots = _compute_principal_roots(centered_rows[j])
        if shrinkage:
            pseudo_count = float(shrinkage.counts[j])
        else:
            pseudo_count = _choose_shrinkage_count(problem, sum_squares(roots), counts[j])
        covariances[j, 0] = target * (pseudo_count / (counts[j] + pseudo_count))
        whitening[j, 0] = covariances[j, 0] ** -0.5
        axes = np.divide(roots, np.sqrt(pseudo_count), out=whitening[j, 1 : len(roots) + 1])
        np.divide(axes, whitening[j, 0], out=covariances[j, 1 : len(roots) + 1])
        return pseudo_count

    pseudo_counts = np.array(pool.map_items(estimate_covariance, range(k)))
    model = FactorizedParameters(
        estimate_weights(problem, statistics), means, covariances, whitening
    )
    return model, statistics, _Shrinkage(pseudo_counts, target)


def _compute_penalty(model: FactorizedParameters, shrinkage: _Shrinkage) -> float:
    """Return Σ ν KL(N(0, Ψ) ‖ N(0, Σ)), for covariances whose diagonal parts are multiples of Ψ."""
    d = len(shrinkage.target)
    amounts = model.covariances[:, 0, 0] / shrinkage.target[0]
    eigenvalues = sum_squares(split_factors(model.precision_cholesky)[1])
    traces = (d - (eigenvalues / (1 + eigenvalues)).sum(1)) / amounts
    log_dets = d * np.log(amounts) + np.log1p(eigenvalues).sum(1)
    return float(shrinkage.counts @ (traces - d + log_dets)) / 2


def _assign_block(model: PackedMixture, hard: bool, block: DataBlock, _: slice) -> list[FloatArray]:
    """Return the (n, k) row weights, and the (1, 3) totals and (1,) largest own distance."""
    block = block._replace(rows=np.ascontiguousarray(block.rows))
    assignment = compute_assignment(block, model, hard)
    max_distance = assignment.distances.max(initial=0, where=assignment.weights > 0)
    totals = assignment.log_likelihood, assignment.entropy, assignment.noise_count
    return [assignment.weights.T, np.array([totals]), np.array([max_distance])]


def _count_parameters(problem: Problem, model: FactorizedParameters, counts: FloatArray) -> int:
    """Return the effective parameter count of `model`, whose components have `counts` rows."""
    k, d = len(counts), problem.dataset.shape[1]
    eigenvalues = sum_squares(split_factors(model.precision_cholesky)[1])  # in units of ν
    covariance_count: float = d + sum(
        count_effective_parameters(values, count, 1.0, d)
        for values, count in zip(eigenvalues, counts.tolist(), strict=True)
    )
    full_count = k * d * (d + 1) // 2
    return (
        problem.count_parameters(k) - full_count + round(min(float(covariance_count), full_count))
    )


def run_row_span_em(
    problem: Problem, labels: IntArray, k: int, tol: float | None, tails: StudentTails | None = None
) -> LowRankResult:
    """Run EM to `tol` from the (n,) `labels` of the complete rows of `problem`.

    Label `k` is the noise component. The shrinkage is that of the first M-step. The t family has
    only that step, with the given `tails`. A row lies within the span that it helps to define, so
    further steps would take its small distance for a large latent scale.
    """
    dataset = problem.dataset.load_into_memory()
    block = dataset.read_block()
    row_weights = np.ones(len(labels)) if block.weights is None else block.weights
    weights = (labels == np.arange(k)[:, None]) * row_weights
    degrees_of_freedom: FloatArray = NO_DEGREES_OF_FREEDOM
    if tails:
        degrees_of_freedom = tails.degrees_of_freedom
        scale_means = (weights @ tails.scales + EMPTY_COUNT) / (weights.sum(1) + EMPTY_COUNT)
        weights *= tails.scales / scale_means[:, None]
    noise_count = max(float(row_weights[labels == k].sum()), 1.0) * problem.spec.has_noise
    criteria = create_final_criteria(problem, k, tol)
    convergence = create_convergence_state()
    regularizer = problem.limits.create_regularizer(k)
    shrinkage = None
    history: list[float] = []
    converged = False
    while not converged and len(history) < problem.max_iter:
        model, statistics, shrinkage = _run_m_step(
            problem, block.rows, weights, noise_count, shrinkage
        )
        model = model._replace(degrees_of_freedom=degrees_of_freedom)
        statistics = statistics.with_degrees_of_freedom(degrees_of_freedom)
        packed_model = Initialization(model, regularizer, 0).pack_model(problem)
        next_weights, totals, max_distances = dataset.map_concatenate(
            partial(_assign_block, packed_model, problem.spec.is_hard),
            estimate_e_step_flops(dataset, model.covariances.shape),
        )
        problem.report_progress(1)
        log_likelihood, entropy, next_noise_count = totals.sum(0).tolist()
        history.append(log_likelihood - _compute_penalty(model, shrinkage))
        # To second order, a row that changes its weight by ε gains under ε² d² / 2.
        change = np.square(next_weights.T - weights).sum() * dataset.shape[1] ** 2
        change += (next_noise_count - noise_count) ** 2
        status = check_run_convergence(convergence, history[-1], change, criteria)
        converged = status == EMStatus.CONVERGED or tails is not None
        weights, noise_count = next_weights.T, next_noise_count
    assert shrinkage is not None
    return LowRankResult(
        model=model,
        regularizer=regularizer._replace(
            shrinkage_counts=shrinkage.counts,
            shrinkage_target=shrinkage.target,
            routine_mask=(statistics.counts >= regularizer.min_count)
            | bool(problem.spec.shrinkage),
        ),
        reinitialization_count=0,
        statistics=statistics._replace(log_likelihood=log_likelihood, entropy=entropy),
        history=history,
        converged=bool(converged),
        max_squared_distance=float(max_distances.max()),
        parameter_count=_count_parameters(problem, model, statistics.counts),
    )
