"""Deterministic initializations: from a partition, from labels or from parameters.

Every initialization is the M-step of some sufficient statistics.
"""

import operator
from functools import partial
from typing import Any

import numpy as np

from mixtura._jit.decorators import jit, optimize_for_size
from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import take_indices, to_numpy
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, estimate_row_flops, pack_factorized_parameters
from mixtura.data.dataset import Dataset
from mixtura.distribution.conditioning import impute_conditional_means
from mixtura.em.column_statistics import ColumnStatistics
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.e_step import run_e_step
from mixtura.em.final_run import run_to_convergence
from mixtura.em.initialization import EMResult, Initialization, initialize_from_statistics
from mixtura.em.loop import evaluate_initialization, run_em
from mixtura.em.m_step import MIN_NOISE_FRACTION
from mixtura.em.problem import Problem
from mixtura.em.spec import Inference, ModelSpec
from mixtura.em.variational import NO_PRIOR
from mixtura.model.layouts import get_diagonals, select_columns
from mixtura.model.linalg import sum_values
from mixtura.model.parameters import Parameters
from mixtura.model.statistics import Statistics, create_empty_statistics, merge_statistics
from mixtura.model.structures import STRUCTURES
from mixtura.search.tuning import (
    COVARIANCE_JITTER,
    INITIAL_NOISE_FRACTION,
    NEGLIGIBLE_NOISE_DIVISOR,
    SINGLE_GAUSSIAN_MAX_ITER,
    SINGLE_GAUSSIAN_TOLERANCE,
    UNCONSTRAINED_GAUSSIAN_MAX_ITER,
)

# The statistics of a partition


def compute_partition_statistics(
    problem: Problem, labels: IntArray | int | None, k: int
) -> Statistics:
    """Return the sufficient statistics of the `k` groups into which `labels` divides the rows.

    `labels` is an (n,) array, one label for all rows, or None for the labels of `problem.dataset`.
    Label `k` is the noise component. Missing values are treated as independent of observed values.
    Without missing values, inexact values are treated as exact.
    """
    dataset = problem.dataset if labels is None else problem.dataset.replace_labels(labels)
    label_count = k + 1 if problem.spec.has_noise else k
    if dataset.missing_per_row:
        means, variances = _estimate_observed_moments(
            dataset, problem.column_statistics, label_count
        )
        layout = problem.structure.get_layout(dataset.shape[1])
        precision_cholesky = layout.convert_matrices(variances[:, None] ** -0.5)
        weights = np.ones(label_count)
        packed_model = pack_factorized_parameters(weights, means, precision_cholesky, dataset.dtype)
        statistics = run_e_step(dataset, packed_model, hard=True)
    else:
        shape = problem.get_covariance_shape(label_count)
        accumulate = partial(_accumulate_groups, shape)
        row_flops = estimate_row_flops(shape)
        statistics = dataset.map_reduce(accumulate, merge_statistics, row_flops, on_device=True)
    return Statistics(
        counts=statistics.counts[:k],
        means=statistics.means[:k],
        scatter=statistics.scatter[:k],
        log_likelihood=0.0,
        entropy=0.0,
        noise_count=float(statistics.counts[k]) if problem.spec.has_noise else 0.0,
    )


def _accumulate_groups(shape: tuple[int, int, int], block: DataBlock, _: slice) -> Statistics:
    """Return the statistics of the complete rows of `block` by label, for covariances of `shape`.

    To avoid cancellation, each group's moments are accumulated about its last row.
    """
    k, _stored_rows, d = shape
    n = block.rows.shape[0]
    if not n:
        return create_empty_statistics(shape)
    member_indices = np.zeros(k, np.intp)
    member_indices[to_numpy(block.labels)] = np.arange(n)
    centers = np.ascontiguousarray(to_numpy(take_indices(block.rows, member_indices)))
    packed_model = PackedMixture(
        centers=centers,
        precision_cholesky=np.zeros(shape, centers.dtype),
        biases=np.zeros((k, d), centers.dtype),
        log_normalizers=np.zeros(k),
    )
    block = block._replace(error_covariances=None, censoring=None)
    return select_backend(block, packed_model).accumulate_statistics(
        block, packed_model, True, False
    )


def _sum_observed_powers(origin: FloatArray, k: int, block: DataBlock, _: slice) -> FloatArray:
    """Return the (3, k, d) sums of 1, z and z² by label, for the observed z = x − `origin`."""
    assert block.labels is not None
    d = len(origin)
    row_indices, column_indices = np.nonzero(~np.isnan(block.rows))
    flat_indices = block.labels[row_indices] * d + column_indices
    deltas = block.rows[row_indices, column_indices] - origin[column_indices]
    weights = np.ones(len(row_indices)) if block.weights is None else block.weights[row_indices]
    powers = (weights, weights * deltas, weights * deltas * deltas)
    sums = [np.bincount(flat_indices, values, k * d) for values in powers]
    return np.array(sums, np.float64).reshape(3, k, d)


def _estimate_observed_moments(
    dataset: Dataset, column_statistics: ColumnStatistics, k: int
) -> tuple[FloatArray, FloatArray]:
    """Return the (k, d) means and variances of the observed values of `dataset`, by label.

    If a label has no observed value in a column, the median and the variance of that column in
    `column_statistics` are used.
    """
    origin = column_statistics.medians
    counts, sums, squared_sums = dataset.map_reduce(
        partial(_sum_observed_powers, origin, k), operator.add, flops_per_row=200 * dataset.shape[1]
    )
    mean_offsets = sums / np.maximum(counts, 1e-300)
    scatter = np.maximum(squared_sums - sums * mean_offsets, 0)
    shrunk_variances = (scatter + column_statistics.robust_variances) / (counts + 1)
    variances = np.where(counts > 0, shrunk_variances, column_statistics.variances)
    return origin + mean_offsets, variances


@jit
@optimize_for_size
def shrink_to_pooled_scatter(statistics: Statistics) -> None:
    """Shrink each scatter of `statistics`, in place, toward the pooled covariance.

    The pooled covariance has the weight of d pseudo-observations.
    """
    counts = statistics.counts
    scatter = statistics.scatter
    k, stored_rows, d = scatter.shape
    total_count = sum_values(counts)
    for a in range(stored_rows):
        for b in range(d):
            pooled_scatter = 0.0
            for j in range(k):
                pooled_scatter += scatter[j, a, b]
            for j in range(k):
                scatter[j, a, b] += d * pooled_scatter / total_count
                scatter[j, a, b] *= counts[j] / (counts[j] + d)


def _add_default_noise(problem: Problem, statistics: Statistics) -> Statistics:
    """Return `statistics`, with a negligible noise count replaced by the default count.

    If `problem` has no noise component, `statistics` is returned unchanged.
    """
    if not problem.spec.has_noise:
        return statistics
    gaussian_count = float(statistics.counts.sum())
    if statistics.noise_count > MIN_NOISE_FRACTION / NEGLIGIBLE_NOISE_DIVISOR * gaussian_count:
        return statistics
    noise_count = gaussian_count * INITIAL_NOISE_FRACTION / (1 - INITIAL_NOISE_FRACTION)
    return statistics._replace(noise_count=noise_count)


# From a partition or labels


def initialize_from_partition(problem: Problem, labels: IntArray, k: int) -> Initialization:
    """Return the Gaussians of the `k` groups in `labels`, shrunk toward the pooled covariance."""
    statistics = compute_partition_statistics(problem, labels, k)
    shrink_to_pooled_scatter(statistics)
    return initialize_from_statistics(problem, statistics)


def initialize_from_labels(
    problem: Problem, labels: IntArray | int | None, k: int
) -> Initialization:
    """Return an initialization with the maximum-likelihood Gaussian of each of `k` groups.

    `labels` is an (n,) array, one label for all rows, or None for the labels of `problem.dataset`.
    """
    statistics = compute_partition_statistics(problem, labels, k)
    return initialize_from_statistics(problem, _add_default_noise(problem, statistics))


def initialize_from_labeled_sample(problem: Problem, k: int) -> Initialization:
    """Return an initialization of `k` Gaussians estimated from `problem.labeled_sample`.

    A component without labeled rows is initialized by splitting another component.
    """
    sample = problem.labeled_sample
    assert sample is not None
    assert sample.labels is not None
    subproblem = problem.without_constraints().with_dataset(sample)
    initialization = initialize_from_partition(subproblem, sample.labels, k)
    return initialize_from_parameters(problem, initialization.model.parameters)


# From parameters


def initialize_from_parameters(problem: Problem, parameters: Parameters) -> Initialization:
    """Return an initialization from `parameters`, projected onto the structure of `problem`."""
    total_weight = problem.dataset.total_weight
    counts = total_weight * parameters.weights
    statistics = Statistics(
        counts=counts,
        means=np.array(parameters.means, order="C"),
        scatter=np.ascontiguousarray(counts[:, None, None] * parameters.covariances),
        log_likelihood=0.0,
        entropy=0.0,
        noise_count=total_weight * max(1 - float(parameters.weights.sum()), 0.0),
    ).with_degrees_of_freedom(parameters.degrees_of_freedom)
    unregularized_spec = replace(
        problem.spec, inference=Inference.SOFT, prior=NO_PRIOR, ridge=0.0, auto_regularize=False
    )
    return initialize_from_statistics(
        replace(problem, spec=unregularized_spec), _add_default_noise(problem, statistics)
    )


def select_fitted_columns(
    problem: Problem, weights: Any, means: Any, covariances: Any
) -> tuple[Any, Any, Any]:
    """Return `weights`, `means` and `covariances`, restricted to the columns that `problem` fits.

    The arguments cover all columns of the table. Any of them may be None.
    """
    column_indices = problem.dataset.column_indices
    if column_indices is not None and means is not None:
        means = means[:, column_indices]
    if column_indices is not None and covariances is not None:
        covariances = select_columns(covariances, column_indices)
    return weights, means, covariances


# A single Gaussian


def initialize_single_gaussian(problem: Problem) -> Initialization:
    """Return the maximum-likelihood Gaussian of `problem`; approximate if values are missing."""
    return initialize_from_labels(problem, 0, 1)


def fit_single_gaussian(problem: Problem) -> EMResult:
    """Return a one-component fit to `problem`: in closed form if possible, otherwise by EM."""
    initialization = initialize_single_gaussian(problem)
    if not problem.has_latent_values:
        return evaluate_initialization(problem, initialization)
    criteria = StoppingCriteria(SINGLE_GAUSSIAN_MAX_ITER, SINGLE_GAUSSIAN_TOLERANCE)
    return run_em(problem, initialization, problem.cap_iterations(criteria))


def fit_unconstrained_gaussian(problem: Problem) -> Parameters:
    """Return the non-degenerate maximum-likelihood Gaussian in the layout of `problem`, in float64.

    If `problem` has a ridge, which later regularizes it, the covariance may be nearly singular.
    """
    layout = problem.structure.get_layout(problem.dataset.shape[1])
    spec = ModelSpec(STRUCTURES["VVI" if layout.is_diagonal else "VVV"], shrinkage=0.0)
    unconstrained = problem.without_constraints().to_float64().with_model(spec)
    unconstrained = replace(
        unconstrained, accelerate=True, max_iter=UNCONSTRAINED_GAUSSIAN_MAX_ITER
    )
    if problem.spec.ridge and not problem.dataset.missing_per_row:
        statistics = compute_partition_statistics(unconstrained, 0, 1)
        covariances = statistics.scatter / statistics.counts
        jitter = COVARIANCE_JITTER * (get_diagonals(covariances) + problem.spec.ridge)
        return Parameters(
            weights=np.ones(1),
            means=statistics.means,
            covariances=covariances + layout.convert_matrices(jitter[:, None]),
        )
    gaussian = initialize_single_gaussian(unconstrained)
    if unconstrained.has_latent_values:
        gaussian = run_to_convergence(unconstrained, gaussian, tol=None)
    return gaussian.model.parameters


def impute_rows(problem: Problem, initialization: Initialization | None = None) -> FloatArray:
    """Return the (n, d) rows of `problem` with conditional means in place of missing values.

    The means are those under `initialization`, or by default under a single Gaussian.
    """
    rows = problem.dataset.read_block().rows
    if not problem.dataset.missing_per_row:
        return rows
    unconstrained = problem.without_constraints()
    if initialization is None:
        initialization = fit_single_gaussian(unconstrained)
    return impute_conditional_means(rows, initialization.pack_model(unconstrained))
