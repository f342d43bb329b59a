"""The backend for the factor layout, in which a row and a component cost O(d q)."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.blas import limit_blas_threads
from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import Array, to_device_of, to_numpy
from mixtura._utils.dtypes import FloatArray
from mixtura.backends import reference
from mixtura.backends.factor_distances import (
    MIN_PRODUCT_ROWS,
    NEGLIGIBLE_RESPONSIBILITY,
    FactorComponent,
    score_probable_components,
    score_rows,
    split_indices,
)
from mixtura.backends.packing import PackedMixture
from mixtura.backends.protocol import Output, allocate_output
from mixtura.model.factors import split_factors
from mixtura.model.statistics import NO_SCALES, Statistics
from mixtura.model.student import compute_prior_log_scale

MAX_SCORE_COUNT = 2**19  # of the rows that are scored together, times k


class FactorMoments(NamedTuple):
    """Float64 sums over the rows, with y = D (x − center) and the vectors aᵢ of each component.

    They merge by addition. u is the latent scale of the t family, and 1 for Gaussians. Missing
    values contribute their expectations.
    """

    counts: FloatArray  # (k,) Σ γ
    scale_sums: FloatArray  # (k,) Σ γ u
    log_scale_sums: FloatArray  # (k,) Σ γ ln u
    sums: FloatArray  # (k, d) Σ γ u y
    squares: FloatArray  # (k, d) Σ γ u y², the diagonal of the second moments
    projections: FloatArray  # (k, q, d) Σ γ u (aᵢ·y) y, the second moments along each axis
    log_likelihood: float
    entropy: float
    noise_count: float

    def to_statistics(self, model: PackedMixture) -> Statistics:
        """Return the statistics of the rows under `model`, with diagonal scatter matrices."""
        scales = split_factors(model.precision_cholesky)[0]
        has_rows = self.counts > 0
        shifts = self.sums / np.where(has_rows, self.scale_sums, 1)[:, None]
        scale_means = log_scale_means = NO_SCALES
        if model.degrees_of_freedom.size:
            counts = np.where(has_rows, self.counts, 1)
            prior_means = list(map(compute_prior_log_scale, model.degrees_of_freedom.tolist()))
            scale_means = np.where(has_rows, self.scale_sums / counts, 1)
            log_scale_means = np.where(has_rows, self.log_scale_sums / counts, prior_means)
        scatter = np.maximum(self.squares - shifts * self.sums, 0) / scales / scales
        return Statistics(
            counts=self.counts.copy(),
            means=model.centers + shifts / scales,
            scatter=scatter[:, None],
            log_likelihood=self.log_likelihood,
            entropy=self.entropy,
            noise_count=self.noise_count,
            scale_means=scale_means,
            log_scale_means=log_scale_means,
        )


def merge_moments(total: FactorMoments, addend: FactorMoments) -> FactorMoments:
    """Return the moments of the rows of both `total` and `addend`, under the same model."""
    return FactorMoments._make(map(operator.add, total, addend))


def _iter_chunks(block: DataBlock, model: PackedMixture) -> Iterator[tuple[slice, DataBlock]]:
    """Yield the row slices of `block` that are scored together, with their C-contiguous rows."""
    size = max(MAX_SCORE_COUNT // len(model.centers), MIN_PRODUCT_ROWS)
    for start in range(0, len(block.rows), size):
        chunk = block.slice_rows(slice(start, start + size))
        yield slice(start, start + size), chunk._replace(rows=np.ascontiguousarray(chunk.rows))


def _add_component_moments(
    block: DataBlock,
    model: PackedMixture,
    index: int,
    weights: FloatArray,
    scaled_weights: FloatArray,
    out: FactorMoments,
) -> None:
    """Add the moments of component `index` to `out`, for the (n,) `weights` γ and γu of `block`."""
    rows = block.rows
    component = FactorComponent(model, index, rows.dtype)
    for indices in split_indices(np.flatnonzero(weights), rows.shape[1]):
        offsets = component.compute_offsets(rows, indices)
        if block.missing_per_row:
            offsets += component.bias
            component.impute_offsets(
                offsets, weights[indices], out.squares[index], out.projections[index]
            )
            offsets -= component.bias
        row_weights = scaled_weights[indices].astype(rows.dtype)
        coefficients = np.empty((len(component.axes) + 1, len(indices)), rows.dtype)
        coefficients[0] = row_weights
        np.multiply(component.axes @ offsets.T, row_weights, out=coefficients[1:])
        products = coefficients @ offsets
        out.sums[index] += products[0]
        out.projections[index] += products[1:]
        offsets *= offsets
        out.squares[index] += row_weights @ offsets


class Assignment(NamedTuple):
    """The result of the E-step for each row, before any moments are summed."""

    distances: FloatArray  # (k, n) squared; only a lower bound where the weight is 0
    weights: FloatArray  # (k, n) responsibilities times row weights; exactly 0 where negligible
    log_likelihood: float
    entropy: float
    noise_count: float


def compute_assignment(block: DataBlock, model: PackedMixture, hard: bool) -> Assignment:
    """Return the soft or `hard` assignment of the C-contiguous rows of `block` under `model`."""
    k = len(model.centers)
    with np.errstate(all="ignore"):
        distances, log_joint = score_probable_components(block, model)
        responsibilities, log_densities = reference.compute_responsibilities(log_joint, hard)
        is_negligible = responsibilities < NEGLIGIBLE_RESPONSIBILITY[block.rows.itemsize]
        responsibilities[is_negligible] = 0
        log_responsibilities = np.where(is_negligible, 0, log_joint - log_densities[:, None])
    if block.weights is not None:
        responsibilities *= block.weights[:, None]
        log_densities *= block.weights
    return Assignment(
        distances,
        np.ascontiguousarray(responsibilities[:, :k].T),
        log_likelihood=float(log_densities.sum()),
        entropy=0.0 - float((responsibilities * log_responsibilities).sum()),
        noise_count=float(responsibilities[:, k:].sum()),
    )


def accumulate_moments(block: DataBlock, model: PackedMixture, hard: bool) -> FactorMoments:
    """Run the E-step on the NumPy `block` under `model`; see `Backend.accumulate_statistics`."""
    k, q, d = split_factors(model.precision_cholesky)[1].shape
    shapes = k, k, k, (k, d), (k, d), (k, q, d)
    moments = FactorMoments._make([*map(np.zeros, shapes), 0.0, 0.0, 0.0])
    with limit_blas_threads(), np.errstate(all="ignore"):
        for _, chunk in _iter_chunks(block, model):
            assignment = compute_assignment(chunk, model, hard)
            moments = moments._replace(
                log_likelihood=moments.log_likelihood + assignment.log_likelihood,
                entropy=moments.entropy + assignment.entropy,
                noise_count=moments.noise_count + assignment.noise_count,
            )
            weights = scaled_weights = assignment.weights
            if model.degrees_of_freedom.size:
                scales, log_scales = reference.compute_latent_scales(
                    chunk.rows, assignment.distances, model
                )
                scaled_weights = weights * scales
                moments.log_scale_sums[:] += np.where(weights, weights * log_scales, 0).sum(1)
            moments.counts[:] += weights.sum(1)
            moments.scale_sums[:] += scaled_weights.sum(1)
            if chunk.missing_per_row:
                chunk = chunk._replace(rows=chunk.rows.astype(np.float64, copy=False))
            for j in range(k):
                _add_component_moments(chunk, model, j, weights[j], scaled_weights[j], moments)
    return moments


def _compute_expected_rows(
    rows: FloatArray, responsibilities: FloatArray, model: PackedMixture
) -> FloatArray:
    """Return `rows` with each missing value replaced by its mean under `responsibilities`."""
    k, d = model.centers.shape
    is_missing = np.isnan(rows)
    is_incomplete = is_missing.any(1)
    rows = rows.astype(np.float64)
    expected = np.zeros(rows.shape)
    if model.noise_box.size:
        expected += responsibilities[:, k:] * (model.noise_box[:2] / 2).sum(0)
    for j in range(k):
        component = FactorComponent(model, j, rows.dtype)
        has_weight = is_incomplete & (responsibilities[:, j] > 0)
        for indices in split_indices(np.flatnonzero(has_weight), d):
            offsets = component.compute_offsets(rows, indices)
            offsets += component.bias
            component.impute_offsets(offsets)
            means = component.center + (offsets - component.bias) / component.scales
            expected[indices] += responsibilities[indices, j, None] * means
    return np.where(is_missing, expected, rows)


class FactorBackend:
    """The `Backend` for models in the factor layout. It copies rows on a device to the host."""

    def accumulate_statistics(
        self, block: DataBlock, model: PackedMixture, hard: bool = False, pooled: bool = False
    ) -> Statistics:
        """Return the statistics of `block` under `model`, with diagonal scatter matrices."""
        return accumulate_moments(block.map_arrays(to_numpy), model, hard).to_statistics(model)

    def evaluate_rows(self, block: DataBlock, model: PackedMixture, output: Output) -> Array:
        """Return `output` for each row of `block` under `model`; see `Backend`."""
        host_block = block.map_arrays(to_numpy)
        out = allocate_output(host_block, model, output)
        self.write_row_outputs(host_block, model, output, out)
        return out if isinstance(block.rows, np.ndarray) else to_device_of(block.rows, out)

    def write_row_outputs(
        self, block: DataBlock, model: PackedMixture, output: Output, out: NDArray[Any]
    ) -> bool:
        """Write `output` for each row of `block` to `out`; see `dispatch.write_row_outputs`."""
        all_finite = True
        with limit_blas_threads(), np.errstate(all="ignore"):
            for row_slice, chunk in _iter_chunks(block, model):
                _, log_joint = score_rows(chunk, model)
                is_finite = np.isfinite(log_joint.max(1))
                all_finite &= bool(is_finite.all())
                if output == Output.IMPUTED_VALUES:
                    responsibilities = reference.convert_log_joint(
                        chunk._replace(weights=None),
                        log_joint,
                        model,
                        Output.BOUNDED_RESPONSIBILITIES,
                    )
                    values = _compute_expected_rows(chunk.rows, responsibilities, model)
                else:
                    values = reference.convert_log_joint(chunk, log_joint, model, output)
                if output == Output.LOG_DENSITY:
                    values[np.isnan(values)] = -np.inf
                out[row_slice] = values
        return all_finite
