"""Draws of the latent Gaussian rows behind recorded ones, for the tests of one component.

If the rows come from the component, the draws are Gaussian with its mean and covariance.
Conditional means would instead lie on hyperplanes, or be too narrow, which every test would report.
"""

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray
from mixtura.backends.dispatch import select_backend
from mixtura.backends.packing import PackedMixture, pack_factorized_parameters
from mixtura.backends.protocol import Output
from mixtura.model.layouts import get_diagonals, get_matrix_layout, whiten_rows
from mixtura.model.parameters import FactorizedParameters

MAX_REJECTION_ROUNDS = 8  # for a censored row, which then gets its conditional mean


def _compute_conditional_means(block: DataBlock, packed_model: PackedMixture) -> FloatArray:
    means: FloatArray = select_backend(block, packed_model).evaluate_rows(
        block, packed_model, Output.IMPUTED_VALUES
    )
    return means


def _draw_errors(covariances: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Return one (d,) error for each of the n `covariances`, which may be singular."""
    normals = rng.standard_normal(get_diagonals(covariances).shape)
    if get_matrix_layout(covariances).is_diagonal:
        return np.sqrt(get_diagonals(covariances)) * normals
    factors = get_matrix_layout(covariances).compute_cholesky(covariances)
    errors: FloatArray = np.einsum("na,nab->nb", normals, np.where(np.isinf(factors), 0, factors))
    return errors


def _draw_given_values(
    block: DataBlock,
    model: FactorizedParameters,
    packed_model: PackedMixture,
    rng: np.random.Generator,
) -> FloatArray:
    """Return a draw of the true rows of `block`, which has no censoring, by Matheron's rule."""
    layout = model.layout
    cholesky = layout.transpose_matrices(layout.compute_cholesky(model.covariances))
    noise = layout.whiten_rows(rng.standard_normal(block.rows.shape), cholesky[0])
    rows = block.rows - noise
    if block.error_covariances is not None:
        rows -= _draw_errors(block.error_covariances, rng)
    return _compute_conditional_means(block._replace(rows=rows), packed_model) + noise


def _draw_given_limits(
    block: DataBlock,
    model: FactorizedParameters,
    packed_model: PackedMixture,
    rng: np.random.Generator,
) -> FloatArray:
    """Return a draw of the true rows of the censored `block`, by rejection sampling."""
    sides = block.censoring
    assert sides is not None
    rows = np.empty(block.rows.shape)
    uncensored = block._replace(
        rows=np.where(sides, np.nan, block.rows), missing_per_row=1.0, censoring=None
    )
    pending = np.arange(len(rows))
    for _ in range(MAX_REJECTION_ROUNDS):
        subset = uncensored.take_rows(pending)
        rows[pending] = _draw_given_values(subset, model, packed_model, rng)
        pending = pending[(sides[pending] * (rows[pending] - block.rows[pending]) < 0).any(1)]
        if not len(pending):
            return rows
    rows[pending] = _compute_conditional_means(block.take_rows(pending), packed_model)
    return rows


def draw_gaussian_rows(
    block: DataBlock, model: FactorizedParameters, rng: np.random.Generator
) -> FloatArray:
    """Return a float64 draw of the latent rows of `block`, given the one component of `model`.

    For the t family, each row's offset from the mean is multiplied by the root of a draw of its
    latent scale.
    """
    block = block._replace(rows=np.asarray(block.rows, np.float64), labels=None, weights=None)
    packed_model = pack_factorized_parameters(
        model.weights, model.means, model.precision_cholesky, block.rows.dtype
    )
    if model.degrees_of_freedom.size:
        nu = model.degrees_of_freedom[0]
        centered = _compute_conditional_means(block, packed_model) - model.means
        squared_distances = np.square(whiten_rows(centered, model.precision_cholesky[0])).sum(1)
        observed_counts = np.count_nonzero(~np.isnan(block.rows), axis=1)
        scales = rng.chisquare(nu + observed_counts) / (nu + squared_distances)
        block = block._replace(
            rows=model.means + (block.rows - model.means) * np.sqrt(scales)[:, None]
        )
    if block.censoring is not None:
        return _draw_given_limits(block, model, packed_model, rng)
    if block.missing_per_row or block.error_covariances is not None:
        return _draw_given_values(block, model, packed_model, rng)
    return block.rows
