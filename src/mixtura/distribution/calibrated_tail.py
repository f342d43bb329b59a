"""The tail probability of a new row under a fitted mixture, from its `TailCalibration`.

Rows are ranked by the density of the components, without any noise. No sample is drawn, so the cost
of a row does not depend on the number of missing-value patterns.
"""

from dataclasses import replace

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.records import cached_property
from mixtura.backends.packing import estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.backends.tails import NEGLIGIBLE_NATS, Patterns, fill_log_densities
from mixtura.data.dataset import apply_to_blocks
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.distances import DistanceEvaluator
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.observations import read_observations
from mixtura.distribution.parameters import MixtureParameters
from mixtura.io.tables import Table, make_row_slices
from mixtura.model.layouts import compute_precision_cholesky
from mixtura.model.parameters import NO_BOX, FactorizedParameters, NoiseComponent

# The surprisals of complete rows are interpolated in the square root of the log-density's drop from
# the highest peak, up to this many nats per column and this many more.
TABLE_NATS_PER_COLUMN = 2
TABLE_EXTRA_NATS = 50
TABLE_SIZE = 2048
OVERHEAD_FLOPS_PER_ROW = 1000
MAX_CHUNK_VALUES = 2**17  # of the (n, k) arrays for incomplete rows


class CalibratedTailEstimator:
    """An estimator of the tail probabilities of new rows under `mixture` and `calibration`."""

    def __init__(self, mixture: MixtureParameters, calibration: TailCalibration) -> None:
        self._mixture = mixture
        self._calibration = calibration
        gaussians = mixture.gaussians
        model = FactorizedParameters(
            gaussians.weights,
            gaussians.means,
            gaussians.covariances,
            compute_precision_cholesky(gaussians.covariances),
            gaussians.degrees_of_freedom,
        )
        self._distance_evaluator = DistanceEvaluator(
            model, mixture.transforms, calibration.variance_shares, mixture.placeholders
        )
        self._density_evaluator = Evaluator(
            replace(mixture.in_transformed_units, noise=NoiseComponent(0, NO_BOX))
        )

    @cached_property
    def _complete_pattern(self) -> Patterns:
        block = DataBlock(self._mixture.gaussians.means[:1])
        return self._distance_evaluator.compute_distances(block)[1]

    def _compute_surprisals(self, log_densities: FloatArray, patterns: Patterns) -> FloatArray:
        laws = self._calibration.laws
        return self._distance_evaluator.compute_surprisals(log_densities, patterns, laws)

    @cached_property
    def _table(self) -> tuple[float, float, FloatArray]:
        """The first log-density, the step in the root of its drop, and the tabulated surprisals."""
        pattern = self._complete_pattern
        peaks = (pattern.log_peaks + pattern.log_offsets)[np.isfinite(pattern.log_peaks)]
        max_drop = np.ptp(peaks) + TABLE_EXTRA_NATS
        max_drop += TABLE_NATS_PER_COLUMN * self._mixture.column_count
        step = np.sqrt(max_drop) / (TABLE_SIZE - 1)
        log_densities = peaks.max() - np.square(step * np.arange(TABLE_SIZE))
        return peaks.max(), step, self._compute_surprisals(log_densities, pattern)

    def _score_complete_rows(self, block: DataBlock) -> FloatArray:
        """Return the surprisals of `block`, whose values are all observed and exact."""
        log_densities = self._density_evaluator.evaluate_on_host(block.rows, Output.LOG_DENSITY, 1)
        self._distance_evaluator.add_log_jacobians(block, log_densities)
        peak, step, table = self._table
        with np.errstate(invalid="ignore"):
            positions = np.sqrt(peak - log_densities) / step
        is_outside = ~(positions < TABLE_SIZE - 1)
        positions[is_outside] = 0
        indices = positions.astype(np.intp)
        surprisals: FloatArray = table[indices] + (positions - indices) * np.diff(table)[indices]
        surprisals[is_outside] = self._compute_surprisals(
            log_densities[is_outside], self._complete_pattern
        )
        return surprisals

    def _score_incomplete_rows(self, block: DataBlock) -> FloatArray:
        """Return the surprisals of `block`, which may have missing or inexact values."""
        gaussians = self._mixture.gaussians
        surprisals = np.empty(len(block.rows))
        chunk_size = max(MAX_CHUNK_VALUES // len(gaussians.weights), 1)
        for row_slice in make_row_slices(surprisals[:, None], chunk_size):
            chunk = block.slice_rows(row_slice)
            distances, patterns = self._distance_evaluator.compute_distances(chunk)
            log_densities = np.empty(len(distances))
            fill_log_densities(
                distances, patterns, gaussians.degrees_of_freedom, NEGLIGIBLE_NATS, log_densities
            )
            self._distance_evaluator.add_log_jacobians(chunk, log_densities)
            surprisals[row_slice] = self._compute_surprisals(log_densities, patterns)
        return surprisals

    def _estimate_block(self, block: DataBlock) -> FloatArray:
        """Return the tail probabilities of the float64 `block`, which is in transformed units."""
        if not (block.missing_per_row or block.has_inexact_values):
            return self._calibration.compute_probabilities(self._score_complete_rows(block))
        is_missing = np.isnan(block.rows)
        is_incomplete = is_missing.any(1) | (block.error_covariances is not None)
        if block.censoring is not None:
            is_incomplete |= block.censoring.any(1)
        surprisals = np.empty(len(block.rows))
        if not is_incomplete.all():
            complete_block = DataBlock(block.rows[~is_incomplete])
            surprisals[~is_incomplete] = self._score_complete_rows(complete_block)
        incomplete_block = block.take_rows(np.flatnonzero(is_incomplete))
        surprisals[is_incomplete] = self._score_incomplete_rows(incomplete_block)
        return np.where(is_missing.all(1), 1, self._calibration.compute_probabilities(surprisals))

    def estimate_probabilities(
        self, table: Table, threads: int | None, error_covariances: FloatArray | None = None
    ) -> FloatArray:
        """Return the (n,) tail probabilities of `table`, measured with any `error_covariances`.

        They are 1 for an all-missing row, and 0 for a row outside the domain of a transform.
        """
        probabilities = np.empty(len(table.values))

        @np.errstate(all="ignore")
        def estimate_rows(_: DataBlock, row_slice: slice) -> None:
            observations = read_observations(self._mixture, table, row_slice, error_covariances)
            out = probabilities[row_slice]
            out[:] = self._estimate_block(observations.block)
            if observations.is_outside_domain is not None:
                out[observations.is_outside_domain.any(1)] = 0

        if len(probabilities):
            row_flops = estimate_row_flops(self._mixture.gaussians.covariances.shape)
            row_flops += OVERHEAD_FLOPS_PER_ROW
            apply_to_blocks(estimate_rows, table.values, FLOAT64, row_flops, threads)
        return probabilities
