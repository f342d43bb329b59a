"""Preprocessing: from validated data and a `FitConfig` to the `Problem` that EM solves."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.limits import MAX_COVARIANCE_ENTRIES
from mixtura._utils.messages import InputError, Option
from mixtura._utils.methods import METHODS
from mixtura._utils.records import cached_property, replace
from mixtura._utils.threads import ThreadPool
from mixtura.backends.packing import pack_parameters
from mixtura.data.dataset import Dataset
from mixtura.data.ranges import get_machine_epsilon
from mixtura.data.validated_data import ValidatedData, create_unchecked_dataset
from mixtura.em.column_statistics import (
    STATISTICS_SAMPLE_SIZE,
    ColumnStatistics,
    compute_column_statistics,
    estimate_weighted_multiplicity,
    sample_statistics_rows,
)
from mixtura.em.e_step import run_e_step
from mixtura.em.initialization import EMResult
from mixtura.em.problem import DEFAULT_MAX_ITER, Problem, SGDConfig
from mixtura.em.recording import compute_min_point_mass_count
from mixtura.em.spec import Family, Inference, ModelSpec
from mixtura.fitting.column_reduction import ColumnReduction, drop_dependent_columns
from mixtura.fitting.config import FitConfig, check_factor_options
from mixtura.fitting.constraints import build_problem_constraints, check_no_collinear_columns
from mixtura.fitting.extreme_rows import Inliers, separate_extreme_rows
from mixtura.fitting.observation import apply_observation_model, find_error_columns
from mixtura.fitting.prior import Prior, requires_all_columns, resolve_prior_defaults
from mixtura.fitting.retained_data import RetainedData
from mixtura.model.parameters import Parameters
from mixtura.model.statistics import Statistics


@dataclass(frozen=True)
class PreparedFit:
    """A `Problem`, with the metadata that maps its solution to the input rows and columns.

    Attributes:
        problem: The problem, without extreme rows and dependent columns.
        config: The validated arguments, without extreme rows.
        column_reduction: The linear relation of the dropped columns to the kept columns; None if no
            column is dropped.
        data: The validated input, censored and transformed, without extreme rows.
        retained_data: The weights and labels that the `Fit` stores for the bootstrap.
        prior: The prior filled with scikit-learn's defaults, which the solver may replace by
            estimates; None unless the fit is variational.
        inliers: The result of separating the extreme rows.
        input_dataset: All rows, in original units.
        log_jacobian: The log-Jacobian of the transforms, summed over the rows.
    """

    problem: Problem
    config: FitConfig
    column_reduction: ColumnReduction | None
    data: ValidatedData
    retained_data: RetainedData
    prior: Prior | None
    inliers: Inliers
    input_dataset: Dataset
    log_jacobian: float

    @classmethod
    def from_dataset(
        cls,
        data: ValidatedData,
        config: FitConfig,
        pool: ThreadPool,
        report_progress: Callable[[int], None],
    ) -> Self:
        """Return the prepared fit of `config` to `data`, without extreme rows or dependent columns.

        `report_progress` is called with the number of iterations since its previous call.
        """
        data.row_counts.check_columns(data.column_names)
        epsilon = get_machine_epsilon(data.schema)
        input_dataset = create_unchecked_dataset(data, pool, config.label_components)
        retained_data = RetainedData.from_data(data, input_dataset)
        data, log_jacobian = apply_observation_model(data, config.observation, pool)
        inliers = separate_extreme_rows(data, config, pool)
        data = inliers.data
        config = inliers.config
        dataset = data.create_dataset(pool, config.label_components)
        if config.prior and config.fixed:
            raise InputError(
                Option("method", "variational"),
                " takes no fixed values. Use a strong prior, or ",
                Option("method", "soft"),
                ".",
            )
        if config.has_factors:  # The constraints are added after the other arguments are checked.
            check_factor_options(data, config)
        dataset, column_statistics, reduction = _reduce_columns(dataset, config, epsilon)
        if reduction and config.noise:
            check_no_collinear_columns(reduction, data.column_names)

        method = METHODS[config.method]
        spec = ModelSpec(
            config.structure,
            Inference.HARD if method.is_hard else Inference.SOFT,
            has_noise=config.noise,
            constraints=build_problem_constraints(dataset, config, inliers.noise_box),
            ridge=config.ridge or 0.0,
            auto_regularize=config.ridge is None,
            family=Family(config.family),
            shrinkage=config.shrinkage,
            has_factors=config.has_factors,
            factor_count=config.get_factor_count(dataset.shape[1]),
        )
        problem = Problem(
            dataset,
            spec,
            column_statistics,
            estimate_weighted_multiplicity(dataset, column_statistics.duplicates),
            accelerate=config.accelerate,
            max_iter=DEFAULT_MAX_ITER if method.is_stochastic else config.max_iter,
            sgd=SGDConfig(config.max_iter, seed=0) if method.is_stochastic else None,
            exact_m_step=bool(config.fixed and config.fixed.has_covariance.any()),
            pool_scatter=config.structure.is_tied and not config.fixed,
            report_progress=partial(_report_progress, pool, report_progress),
        )
        if config.for_selection:  # Redundant components often collapse, which requires float64.
            problem = _allow_point_masses(problem.to_float64())
        prior = config.prior
        if prior:
            prior, prior_params = resolve_prior_defaults(prior, problem, config.k, reduction)
            problem = problem.with_prior(prior_params)
        return cls(
            problem=problem,
            config=config,
            column_reduction=reduction,
            data=data,
            retained_data=retained_data,
            prior=prior,
            inliers=inliers,
            input_dataset=input_dataset,
            log_jacobian=log_jacobian,
        )

    @cached_property
    def error_column_mask(self) -> NDArray[np.bool_] | None:
        """The (d,) mask of the input columns with measurement errors; None without errors."""
        if not self.input_dataset.has_errors:
            return None
        return np.isin(np.arange(self.data.shape[1]), find_error_columns(self.input_dataset))

    @property
    def noise_box(self) -> FloatArray:
        """The (2, d) inner noise box over all columns; empty without a noise component."""
        box = self.problem.constraints.noise_box[:2]
        return self.column_reduction.restore_noise_box(box) if self.column_reduction else box

    def restore_parameters(self, parameters: Parameters) -> Parameters:
        """Return `parameters` extended to all columns, with weights scaled by `weight_scale`.

        The scaling assigns the weight of the extreme rows to the noise component.
        """
        parameters = parameters._replace(weights=parameters.weights * self.inliers.weight_scale)
        if self.column_reduction:
            return self.column_reduction.restore_parameters(parameters)
        return parameters

    def compute_log_likelihood_offset(self, result: EMResult, statistics: Statistics) -> float:
        """Return the log-likelihood that EM omits: that of the dropped columns, and `log_jacobian`.

        `statistics` are the unpenalized statistics of `result`.
        """
        if not self.column_reduction:
            return self.log_jacobian
        dataset = replace(self.problem.to_float64().dataset.without_labels, column_indices=None)
        parameters = self.column_reduction.restore_parameters(result.model.parameters)
        packed_model = pack_parameters(parameters, dataset.dtype, self.noise_box)
        log_likelihood = run_e_step(dataset, packed_model, hard=False).log_likelihood
        return log_likelihood - statistics.log_likelihood + self.log_jacobian


def compute_unpenalized_statistics(problem: Problem, result: EMResult) -> Statistics:
    """Return the statistics of a soft E-step under `result`, without labels, prior or penalties."""
    if (
        problem.spec.is_hard
        or problem.spec.is_variational
        or problem.dataset.has_labels
        or np.count_nonzero(result.regularizer.diagonal_loading)
    ):
        return run_e_step(problem.dataset.without_labels, result.pack_model(problem), hard=False)
    return result.statistics


def _reduce_columns(
    dataset: Dataset, config: FitConfig, epsilon: float
) -> tuple[Dataset, ColumnStatistics, ColumnReduction | None]:
    """Return `dataset` without dependent columns, its column statistics, and the reduction.

    Constant columns are dropped. Collinear columns are dropped unless the layout is diagonal, but
    all models of a selection drop the same columns. No column is dropped if `config` has a ridge, a
    fixed mean or covariance, a user-specified prior covariance, or `keep_all_columns`.
    """
    fixed = config.fixed
    has_fixed_moments = fixed is not None and (fixed.has_mean.any() or fixed.has_covariance.any())
    if (
        config.ridge
        or config.keep_all_columns
        or has_fixed_moments
        or requires_all_columns(config.prior)
    ):
        rows = sample_statistics_rows(dataset)
        return dataset, compute_column_statistics(rows, epsilon, dataset.pool), None
    d = dataset.shape[1]
    drop_collinear = not config.structure.get_layout(d).is_diagonal or (
        config.for_selection and d * d <= MAX_COVARIANCE_ENTRIES
    )
    drop_collinear &= not dataset.has_inexact_values  # Their true values need not be collinear.
    drop_collinear &= not config.keep_collinear_columns
    return drop_dependent_columns(dataset, epsilon, drop_collinear, config.noise)


def _allow_point_masses(problem: Problem) -> Problem:
    """Return `problem` with a duplication factor of 1, if its repeated rows may be point masses.

    That applies if the median multiplicity reaches the minimum count of a point mass. Otherwise
    `problem` is returned unchanged, and repeated rows reduce the effective sample size.
    """
    duplicates = problem.column_statistics.duplicates
    sample_size = min(problem.dataset.total_weight, STATISTICS_SAMPLE_SIZE)
    if duplicates.median_multiplicity < compute_min_point_mass_count(sample_size):
        return problem
    column_statistics = replace(
        problem.column_statistics, duplicates=duplicates._replace(median_multiplicity=1.0)
    )
    return replace(problem, column_statistics=column_statistics, weight_per_effective_sample=1.0)


def _report_progress(
    pool: ThreadPool, callback: Callable[[int], None], iteration_count: int
) -> None:
    """Raise if `pool` was cancelled, and otherwise pass `iteration_count` to `callback`."""
    pool.check_cancelled()
    callback(iteration_count)
