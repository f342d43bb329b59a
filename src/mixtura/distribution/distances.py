"""The squared distances of rows from each component, and the terms of their missing patterns.

A fit scores its training rows with them, and a calibrated mixture its queries.
"""

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.records import cached_property
from mixtura.backends.dispatch import write_row_outputs
from mixtura.backends.packing import PackedMixture, pack_factorized_parameters, pack_parameters
from mixtura.backends.protocol import Output
from mixtura.backends.tails import (
    Components,
    DistanceLaws,
    Patterns,
    convert_to_distances,
    fill_patterns,
    fill_surprisals,
)
from mixtura.distribution.transforms import ColumnTransforms, iterate_transforms
from mixtura.model.layouts import get_diagonals
from mixtura.model.parameters import FactorizedParameters, Parameters

NO_VECTOR = np.empty(0)
NO_MATRIX = np.empty((0, 0))
CENSORED_DEGREES_OF_FREEDOM = 2  # −2 ln of a uniform probability is χ² with 2 degrees of freedom.


def compute_log_derivatives(rows: FloatArray, transforms: ColumnTransforms | None) -> FloatArray:
    """Return the (n, d) terms of the log-Jacobian of the transformed `rows`; 0 where missing."""
    log_derivatives = np.zeros(rows.shape)
    for column, transform in iterate_transforms(transforms):
        log_derivatives[:, column] = -transform.compute_inverse_log_derivative(rows[:, column])
    return np.where(np.isfinite(log_derivatives) & ~np.isnan(rows), log_derivatives, 0)


def _evaluate_components(block: DataBlock, model: PackedMixture) -> FloatArray:
    log_densities = np.empty((len(block.rows), len(model.centers)))
    write_row_outputs(block, model, Output.LOG_JOINT, log_densities)
    return log_densities


def _mask_censored(block: DataBlock) -> FloatArray:
    """Return the rows of `block`, with NaN for each censored value."""
    return block.rows if block.censoring is None else np.where(block.censoring, np.nan, block.rows)


class DistanceEvaluator:
    """An evaluator of float64 blocks in transformed units, under the components of `model`.

    Args:
        model: The components, in any layout.
        transforms: The transform of each column, if any.
        variance_shares: As in `TailCalibration`.
        placeholders: The (d,) variance floors of constant or collinear columns, if any.
    """

    def __init__(
        self,
        model: FactorizedParameters,
        transforms: ColumnTransforms | None,
        variance_shares: FloatArray | None,
        placeholders: FloatArray | None = None,
    ) -> None:
        self._model = model
        self._transforms = transforms
        self._gaussians = pack_factorized_parameters(
            np.array([1.0] * len(model.weights)), model.means, model.precision_cholesky, FLOAT64
        )
        self.components = Components(
            model.weights,
            model.means,
            get_diagonals(model.covariances).copy(),
            model.degrees_of_freedom,
            NO_MATRIX if variance_shares is None else variance_shares,
            compute_log_derivatives(model.means, transforms) if transforms else NO_MATRIX,
            NO_VECTOR if placeholders is None else placeholders,
        )

    @cached_property
    def _centered_gaussians(self) -> PackedMixture:
        """The unweighted Gaussians moved to the origin, where their densities are the peaks."""
        return self._gaussians._replace(centers=np.zeros(self._model.means.shape))

    @cached_property
    def _doubled_floor_gaussians(self) -> PackedMixture:
        """`_centered_gaussians` with twice the placeholders."""
        covariances = self._model.covariances.copy()
        k, stored_rows, d = covariances.shape
        columns = np.arange(d)
        covariances[:, columns if stored_rows == d else 0, columns] += self.components.placeholders
        return pack_parameters(Parameters(np.ones(k), np.zeros((k, d)), covariances), FLOAT64)

    def compute_distances(self, block: DataBlock) -> tuple[FloatArray, Patterns]:
        """Return the (n, k) squared distances of the rows of `block`, and their patterns.

        A censored value contributes −2 ln of its conditional probability. If `block` is complete
        and exact, its rows share one pattern.
        """
        if block.missing_per_row or block.has_inexact_values:
            rows = np.where(np.isnan(_mask_censored(block)), np.nan, 0.0)
            missing_per_row = float(np.isnan(rows).any())
            origins = DataBlock(rows, None, None, missing_per_row, block.error_covariances)
            peaks = _evaluate_components(origins, self._centered_gaussians)
        else:
            origins = DataBlock(np.zeros((1, block.rows.shape[1])))
            peaks = self._gaussians.log_normalizers[None]
        shape = peaks.shape
        patterns = Patterns(np.empty(shape[0]), np.empty(shape), np.empty(shape), np.empty(shape))
        fill_patterns(origins.rows, peaks, self.components, patterns)
        column_counts = patterns.column_counts
        if self.components.placeholders.size:
            # Each constraint among the observed columns doubles the determinant.
            drops = peaks - _evaluate_components(origins, self._doubled_floor_gaussians)
            np.fmax(column_counts - np.round(2 * drops / np.log(2)), 1, out=column_counts)
        if block.censoring is not None:
            censored_counts = np.count_nonzero(block.censoring, axis=1)[:, None]
            column_counts[(patterns.observed_counts == 0) & block.censoring.any(1)] = 0
            column_counts += CENSORED_DEGREES_OF_FREEDOM * censored_counts
        distances = _evaluate_components(block, self._gaussians)
        convert_to_distances(peaks, distances)
        return distances, patterns

    def add_log_jacobians(self, block: DataBlock, log_densities: FloatArray) -> None:
        """Add the log-Jacobians of the exact values of `block` to its (n,) `log_densities`."""
        if self._transforms:
            log_densities += compute_log_derivatives(_mask_censored(block), self._transforms).sum(1)

    def compute_surprisals(
        self, log_densities: FloatArray, patterns: Patterns, laws: DistanceLaws
    ) -> FloatArray:
        """Return the surprisals of the (n,) `log_densities`, which are in original units."""
        surprisals = np.empty(len(log_densities))
        model = self._model
        fill_surprisals(
            log_densities, patterns, model.weights, model.degrees_of_freedom, laws, surprisals
        )
        return surprisals
