"""Conditional distributions: conditioning on values, and regression."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.limits import MAX_COVARIANCE_ENTRIES
from mixtura._utils.messages import InputError, RowIndex
from mixtura.backends.dispatch import select_backend, write_row_outputs
from mixtura.backends.packing import PackedMixture, estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.backends.regression import RegressionParams, compute_regression_moments
from mixtura.data.dataset import apply_to_blocks
from mixtura.distribution.evaluation import Evaluator, get_output_dtype
from mixtura.distribution.factor_algebra import condition_factors
from mixtura.distribution.missing_values import iterate_missing_distributions
from mixtura.distribution.moments import ComponentMixtures, check_means_exist, compute_moments
from mixtura.distribution.observations import read_observations
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.transforms import transform_rows
from mixtura.io.tables import Table
from mixtura.model.factors import join_factors, split_factors, sum_squares
from mixtura.model.layouts import has_factor_layout, to_full_matrices
from mixtura.model.parameters import MAX_NOISE_WEIGHT, Parameters

MIN_GAUSSIAN_WEIGHT = 1e-300  # Replaces the conditional Gaussian weights if all of them underflow.
FLOPS_PER_TARGET_PAIR = 100  # The cost of accumulating one entry of the conditional covariance.
OVERFLOW_MESSAGE = " is so far from every component that its distance overflows. Check its units."


def _compute_slopes_and_covariances(
    joint: Parameters, input_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return the regression of the last t columns of `joint` on its first `input_count` columns.

    With Σ = UᵀU and F = U⁻ᵀ, the slopes are −U₂₂ᵀF₂₁ and the residual covariance is U₂₂ᵀU₂₂.

    Returns:
        The slopes, with shape (k, t, input_count), or (k, t, 0) if the layout is diagonal; and the
        residual covariances, in the layout of `joint`.
    """
    k, d = joint.means.shape
    layout = joint.layout
    if layout.is_diagonal:
        return np.empty((k, d - input_count, 0)), joint.covariances[..., input_count:]
    residual_cholesky = layout.compute_cholesky(joint.covariances)[:, input_count:, input_count:]
    precision_cholesky = layout.compute_precision_cholesky(joint.covariances)
    slopes = -residual_cholesky.mT @ precision_cholesky[:, input_count:, :input_count]
    return slopes, residual_cholesky.mT @ residual_cholesky


def _scale_covariances(covariances: FloatArray, multipliers: FloatArray) -> FloatArray:
    """Return each of `covariances`, in any layout, times its entry of the (k,) `multipliers`."""
    if not has_factor_layout(covariances):
        return covariances * multipliers[:, None, None]
    specific_variances, factors = split_factors(covariances)
    return join_factors(
        specific_variances * multipliers[:, None], factors * np.sqrt(multipliers)[:, None, None]
    )


class ConditionalMixture:
    """The distribution of the t columns `targets` of `mixture`, given the other (input) columns.

    Within each component, the targets are a linear function of the inputs plus a Gaussian or t
    error, in transformed units.
    """

    def __init__(self, mixture: MixtureParameters, targets: list[int]) -> None:
        inputs = mixture.get_complement(targets)
        self.targets = targets
        self._mixture = mixture
        self.input_evaluator = Evaluator(mixture.select_columns(inputs))
        self._target_marginal = mixture.select_columns(targets)
        self._joint = mixture.select_columns(inputs + targets)

    @cached_property
    def _slopes_and_covariances(self) -> tuple[FloatArray, FloatArray]:
        input_count = self.input_evaluator.mixture.column_count
        return _compute_slopes_and_covariances(self._joint.gaussians, input_count)

    @np.errstate(over="ignore", invalid="ignore")
    def _condition_components(self, rows: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the Gaussian conditional means and covariances for the one row of inputs `rows`.

        The third result has the (k,) squared Mahalanobis distances of the inputs.
        """
        joint = self._joint
        if joint.has_factors:
            conditionals = condition_factors(
                joint.gaussians.means,
                joint.precision_cholesky,
                np.pad(rows, [(0, 0), (0, len(self.targets))]),
                np.arange(rows.shape[1], joint.column_count)[None],
            )
            specific_variances = split_factors(self._target_marginal.gaussians.covariances)[0]
            covariances = join_factors(specific_variances, conditionals.loadings[0].mT)
            return conditionals.means[0], covariances, conditionals.distances[0]
        inputs = self.input_evaluator.mixture
        slopes, covariances = self._slopes_and_covariances
        deviations = rows - inputs.gaussians.means
        means = self._target_marginal.gaussians.means
        if slopes.size:
            means = means + np.einsum("kta,ka->kt", slopes, deviations)
        whitened = inputs.gaussians.layout.multiply_vectors(inputs.precision_cholesky, deviations)
        return means, covariances, sum_squares(whitened)

    def condition_on(self, values: FloatArray) -> MixtureParameters:
        """Return the mixture of the targets, given that the inputs equal the vector `values`."""
        marginal = self._target_marginal
        inputs = self.input_evaluator.mixture
        rows = (
            transform_rows(values[None], inputs.transforms) if inputs.transforms else values[None]
        )
        if np.isinf(rows).any():
            raise ValueError(f"A conditioning value{OVERFLOW_MESSAGE}")
        responsibilities = self.input_evaluator.compute_bounded_responsibilities(DataBlock(rows))[0]
        weights = responsibilities[: len(marginal.gaussians.weights)]
        if not weights.any():
            weights = np.full(len(weights), MIN_GAUSSIAN_WEIGHT)
        noise = marginal.noise
        if marginal.has_noise:
            noise = noise._replace(weight=min(responsibilities[-1], MAX_NOISE_WEIGHT))

        means, covariances, distances = self._condition_components(rows)
        components = Parameters(weights, means, covariances)
        placeholders = self._joint.variance_floor_residuals[len(values) :]
        if inputs.degrees_of_freedom is not None:
            nu = inputs.degrees_of_freedom
            factors = (nu + distances) / (nu + len(values))
            if not np.isfinite(factors).all():
                raise ValueError(f"A conditioning value{OVERFLOW_MESSAGE}")
            components = components._replace(
                covariances=_scale_covariances(covariances, factors),
                degrees_of_freedom=nu + len(values),
            )
            placeholders = placeholders * factors.min()
        if not np.isfinite(means).all():
            raise ValueError(f"A conditioning value{OVERFLOW_MESSAGE}")
        return replace(
            marginal,
            gaussians=components,
            noise=noise,
            placeholders=placeholders,
            tail_calibration=None,
        )

    @cached_property
    def _regression_params(self) -> RegressionParams:
        """The intercepts, slopes and residual covariances per component. Noise has zero slopes."""
        intercepts = self._target_marginal.gaussians.means
        slopes, covariances = self._slopes_and_covariances
        covariances = to_full_matrices(covariances)
        if self._target_marginal.has_noise:
            noise = self._target_marginal.noise
            intercepts = np.concatenate([intercepts, noise.mean[None]])
            slopes = np.concatenate([slopes, np.zeros_like(slopes[:1])])
            covariances = np.concatenate([covariances, np.diag(noise.variances)[None]])
        return RegressionParams(
            intercepts=np.ascontiguousarray(intercepts),
            slopes=np.ascontiguousarray(slopes),
            covariances=np.ascontiguousarray(covariances),
        )

    def _regress_by_conditioning(
        self, block: DataBlock, means: FloatArray, covariances: FloatArray
    ) -> bool:
        """Write the targets' `means` and `covariances` for any layout, family and observation.

        Returns whether every row of `block` has a finite density under some component.
        """
        n, input_count = block.rows.shape
        evaluator = self.input_evaluator
        responsibilities = np.empty((n, len(evaluator.mixture.weights_with_noise)))
        packed_model = evaluator.get_packed_for_block(block)
        if not write_row_outputs(
            block, packed_model, Output.BOUNDED_RESPONSIBILITIES, responsibilities
        ):
            return False
        padding = [(0, 0), (0, len(self.targets))]
        joint_block = DataBlock(
            np.pad(block.rows, padding, constant_values=np.nan),
            censoring=None if block.censoring is None else np.pad(block.censoring, padding),
        )
        columns = range(input_count, self._joint.column_count)
        for distributions in iterate_missing_distributions(
            self._joint, joint_block, selected_count=len(columns)
        ):
            components = ComponentMixtures.from_missing_values(
                distributions, responsibilities, distributions.columns >= input_count
            )
            indices = distributions.row_indices
            means[indices], covariances[indices] = compute_moments(
                self._joint, columns, components, with_covariances=True
            )
        return True

    def compute_moments(self, table: Table, threads: int | None) -> tuple[FloatArray, FloatArray]:
        """Return the (n, t) means and (n, t, t) covariances of the targets, per row of `table`."""
        n = len(table.values)
        t = len(self.targets)
        packed_model = self.input_evaluator.get_packed(FLOAT64)
        if t * t > MAX_COVARIANCE_ENTRIES:
            raise ValueError(
                f"The covariance of {t:,} targets has {t * t:,} entries for each row, above the "
                f"limit of {MAX_COVARIANCE_ENTRIES:,}. Use fewer columns as targets."
            )
        means = np.empty((n, t))
        covariances = np.empty((n, t, t))

        marginal = self._target_marginal
        has_gaussian_targets = marginal.transforms is None and marginal.degrees_of_freedom is None
        params = None if marginal.has_factors else self._regression_params
        inputs = self.input_evaluator.mixture
        if marginal.degrees_of_freedom is not None:  # Checked first, to raise for lazy input too.
            degrees_of_freedom = marginal.degrees_of_freedom + inputs.column_count
            check_means_exist(self._mixture, self.targets, degrees_of_freedom)

        def regress_block(block: DataBlock, row_slice: slice) -> None:
            if inputs.needs_conversion(table) or not np.isfinite(block.rows).all():
                block = read_observations(inputs, table, row_slice).get_valid_block()
            outputs = means[row_slice], covariances[row_slice]
            if params is not None and has_gaussian_targets and block.censoring is None:
                is_finite = compute_regression_moments(block, packed_model, params, *outputs)
            else:
                is_finite = self._regress_by_conditioning(block, *outputs)
            if not is_finite:
                log_densities = np.empty(len(block.rows))
                self.input_evaluator.evaluate_block_in_float64(
                    block, Output.LOG_DENSITY, log_densities
                )
                row_index = row_slice.start + int(log_densities.argmin())
                raise InputError("Row ", RowIndex(row_index), OVERFLOW_MESSAGE)

        row_flops = estimate_row_flops(packed_model.precision_cholesky.shape)
        if params is None:
            row_flops += 2 * self._joint.gaussians.covariances.size
        else:
            row_flops += 2 * params.slopes.size + params.covariances.size
        row_flops += FLOPS_PER_TARGET_PAIR * t * t
        apply_to_blocks(regress_block, table.values, FLOAT64, row_flops, threads)
        dtype = get_output_dtype(table.values)
        return means.astype(dtype, copy=False), covariances.astype(dtype, copy=False)


def impute_conditional_means(rows: FloatArray, packed_model: PackedMixture) -> FloatArray:
    """Return a copy of the (n, d) `rows`, with each NaN replaced by its conditional mean."""
    block = DataBlock(rows, missing_per_row=1.0)
    imputed: FloatArray = select_backend(block, packed_model).evaluate_rows(
        block, packed_model, Output.IMPUTED_VALUES
    )
    return imputed
