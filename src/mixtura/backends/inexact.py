"""The backend for NumPy blocks of Gaussian rows with measurement errors or censored values.

An inexact row costs O(d³) for each component, so the other rows go to the backend for exact rows.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.limits import MAX_INEXACT_COVARIANCE_ENTRIES
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Output, allocate_output
from mixtura.backends.reference import convert_log_joint
from mixtura.backends.simd.backend import SimdBackend
from mixtura.backends.simd.inexact import InexactBlock, InexactMixture, RowOutputs, run_inexact_pass
from mixtura.backends.simd.tiles import to_strided_block
from mixtura.model.layouts import FULL, get_matrix_layout
from mixtura.model.statistics import Statistics, create_empty_statistics, merge_statistics

NO_ERRORS = np.empty((0, 1, 0))
NO_CENSORING = np.empty((0, 0), np.int8)
NO_OUTPUTS = RowOutputs(log_joint=np.empty((0, 0)), gradients=np.empty((0, 0, 0)))


def _find_censored_rows(censoring: NDArray[np.int8]) -> IntArray:
    """Return the indices of the rows with one censored value, and then of those with several.

    The first group requires no iteration, so it is kept out of the vectors of the second.
    """
    counts = np.einsum("ia,ia->i", censoring, censoring, dtype=np.int32)
    return np.concatenate([np.flatnonzero(counts == 1), np.flatnonzero(counts > 1)])


def _prepare_block(block: DataBlock) -> InexactBlock:
    errors = NO_ERRORS if block.error_covariances is None else block.error_covariances
    return InexactBlock(
        block=to_strided_block(block._replace(rows=np.asarray(block.rows, np.float64))),
        error_covariances=np.ascontiguousarray(errors),
        censoring=NO_CENSORING
        if block.censoring is None
        else np.ascontiguousarray(block.censoring),
    )


def _prepare_mixture(block: DataBlock, model: PackedMixture) -> InexactMixture:
    """Return `model` in float64, with covariances in the full layout if `block` requires that."""
    k, d = model.centers.shape
    layout = model.layout
    factors = np.array(model.precision_cholesky, np.float64)
    # A singular factor has a log-normalizer of −∞, which excludes its component in any case.
    factors[~(layout.get_diagonals(factors) > 0).all(1)] = layout.from_diagonals(np.ones(d))
    inverses = layout.invert_matrices(factors)
    covariances = layout.compute_gram_matrices(layout.transpose_matrices(inverses))
    errors = block.error_covariances
    if errors is not None and not get_matrix_layout(errors).is_diagonal:
        covariances = FULL.convert_matrices(covariances)
    if covariances.size > MAX_INEXACT_COVARIANCE_ENTRIES:
        raise ValueError(
            f"With measurement errors or censored values, {k} covariances of {d} columns have "
            f"{covariances.size:,} entries, above the limit of "
            f"{MAX_INEXACT_COVARIANCE_ENTRIES:,}. Use diagonal covariances and errors, or fewer "
            "columns."
        )
    biases = np.asarray(model.biases, np.float64)
    means = model.centers - layout.multiply_vectors(inverses, biases)
    log_peaks = layout.compute_log_determinants(factors) - d / 2 * math.log(2 * math.pi)
    return InexactMixture(
        packed=model._replace(centers=means, precision_cholesky=factors, biases=biases),
        covariances=np.ascontiguousarray(covariances),
        log_weights=model.log_normalizers[:k] - log_peaks,
    )


def _accumulate_inexact_rows(block: DataBlock, model: PackedMixture, hard: bool) -> Statistics:
    mixture = _prepare_mixture(block, model)
    covariances = mixture.covariances
    layout = get_matrix_layout(covariances)
    sums = create_empty_statistics(covariances.shape)
    totals = run_inexact_pass(_prepare_block(block), mixture, hard, NO_OUTPUTS, sums)

    counts = sums.counts[:, None, None]
    shifts = layout.multiply_vectors(covariances, sums.means) / np.maximum(counts[:, 0], 1e-300)
    # The pass fills one triangle, so this counts each pair of off-diagonal entries in one of them.
    triangles = 2 * sums.scatter - layout.from_diagonals(layout.get_diagonals(sums.scatter))
    products = layout.multiply_matrices(
        layout.multiply_matrices(covariances, triangles), covariances
    )
    scatter: FloatArray = products + counts * (covariances - layout.compute_outer_products(shifts))
    scatter = model.layout.convert_matrices((scatter + layout.transpose_matrices(scatter)) / 2)
    means = mixture.packed.centers + shifts
    return Statistics(sums.counts, means, np.ascontiguousarray(scatter), *totals)


def _compute_noise_means(block: DataBlock, box: FloatArray) -> FloatArray:
    """Return the (n, d) conditional means of the rows of `block` if they are uniform on `box`."""
    sides = 0 if block.censoring is None else block.censoring
    is_missing = np.isnan(block.rows)
    lower = np.where(is_missing | (sides < 0), box[0], block.rows)
    upper = np.where(is_missing | (sides > 0), box[1], block.rows)
    return lower / 2 + upper / 2


def _evaluate_inexact_rows(
    block: DataBlock, model: PackedMixture, output: Output
) -> tuple[NDArray[Any], bool]:
    """Return `output` for `block`, and whether each row has a finite log-joint density."""
    mixture = _prepare_mixture(block, model)
    n, d = block.rows.shape
    k = len(model.centers)
    is_imputation = output == Output.IMPUTED_VALUES
    outputs = RowOutputs(
        log_joint=np.empty((n, len(model.log_normalizers))),
        gradients=np.empty((n, k if is_imputation else 0, d)),
    )
    run_inexact_pass(
        _prepare_block(block), mixture, False, outputs, create_empty_statistics((0, 0, 0))
    )
    all_finite = bool(np.isfinite(outputs.log_joint).any(1).all())
    with np.errstate(invalid="ignore", under="ignore"):
        kind = Output.BOUNDED_RESPONSIBILITIES if is_imputation else output
        values = convert_log_joint(block, outputs.log_joint, mixture.packed, kind)
    if output == Output.LOG_DENSITY:
        values[np.isnan(values)] = -np.inf
    if not is_imputation:
        return values, all_finite

    gradients = np.where(values[:, :k, None] > 0, outputs.gradients, 0).swapaxes(0, 1)
    shifts = get_matrix_layout(mixture.covariances).multiply_matrices(
        gradients, mixture.covariances
    )
    means = np.einsum("nk,knd->nd", values[:, :k], mixture.packed.centers[:, None] + shifts)
    if model.noise_box.size:
        means += values[:, k:] * _compute_noise_means(block, model.noise_box)
    if block.error_covariances is None:
        means = np.where(np.isnan(block.rows) | (block.censoring != 0), means, block.rows)
    return means, all_finite


class InexactBackend:
    """The `Backend` for blocks with `has_inexact_values`."""

    def __init__(self, exact_backend: SimdBackend) -> None:
        self._exact_backend = exact_backend

    def accumulate_statistics(
        self, block: DataBlock, model: PackedMixture, hard: bool = False, pooled: bool = False
    ) -> Statistics:
        """Return the sufficient statistics of the true rows of `block`; see `Backend`."""
        if block.error_covariances is not None or block.censoring is None:
            return _accumulate_inexact_rows(block, model, hard)
        indices = _find_censored_rows(block.censoring)
        # A weight of zero excludes a censored row faster than a copy of the other rows would.
        weights = np.ones(len(block.rows)) if block.weights is None else block.weights.copy()
        weights[indices] = 0
        exact_block = block._replace(weights=weights)
        statistics = self._exact_backend.accumulate_statistics(exact_block, model, hard, pooled)
        if not len(indices):
            return statistics
        censored_block = block.take_rows(indices)
        return merge_statistics(statistics, _accumulate_inexact_rows(censored_block, model, hard))

    def evaluate_rows(self, block: DataBlock, model: PackedMixture, output: Output) -> NDArray[Any]:
        """Return `output` for each row of `block` under `model`; see `Backend`."""
        out = allocate_output(block, model, output)
        self.write_row_outputs(block, model, output, out)
        return out

    def write_row_outputs(
        self, block: DataBlock, model: PackedMixture, output: Output, out: NDArray[Any]
    ) -> bool:
        """Write `output` for each row of `block` to `out`; see `dispatch.write_row_outputs`."""
        all_finite = True
        indices: slice | IntArray = slice(None)
        if block.error_covariances is None and block.censoring is not None:
            exact_block = block._replace(missing_per_row=float(np.isnan(block.rows).any()))
            all_finite = self._exact_backend.write_row_outputs(exact_block, model, output, out)
            indices = _find_censored_rows(block.censoring)
            block = block.take_rows(indices)
        if not len(block.rows):
            return all_finite
        with np.errstate(over="ignore"):
            out[indices], is_finite = _evaluate_inexact_rows(block, model, output)
        return all_finite and is_finite
