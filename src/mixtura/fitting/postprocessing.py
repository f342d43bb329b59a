"""Postprocessing: conversion of an `EMResult` to the public `Fit`."""

import numpy as np

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.mixture import Mixture
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.fitting.diagnostics import (
    DiagnosticContext,
    collect_diagnostics,
    describe_nonconvergence,
)
from mixtura.fitting.observation import compute_log_likelihood
from mixtura.fitting.preprocessing import PreparedFit, compute_unpenalized_statistics
from mixtura.fitting.prior import (
    build_posterior,
    compute_expected_weights,
    fill_prior,
    freeze_prior,
)
from mixtura.fitting.result import Fit, Scores
from mixtura.fitting.tail_calibration import estimate_tail_calibration
from mixtura.model.layouts import to_covariance_arguments
from mixtura.model.parameters import MAX_NOISE_WEIGHT, Parameters
from mixtura.model.statistics import Statistics


def build_fit(
    prepared_fit: PreparedFit,
    problem: Problem,
    result: EMResult,
    covariance: str,
    statistics: Statistics | None = None,
    check_outliers: bool = True,
) -> Fit:
    """Return the `Fit` for `result`, a final run on all rows of `problem`.

    Args:
        prepared_fit: The preprocessed input.
        problem: The problem with the structure, dtype and prior that the run used.
        result: The result of the EM run.
        covariance: The name of the covariance structure, as passed by the user.
        statistics: The unpenalized statistics of `result`, if they are already known.
        check_outliers: Whether to run the pass that detects a far outlier.
    """
    config = prepared_fit.config
    posterior = None
    active_count = len(result.model.weights)
    if config.prior:
        prior_params = problem.spec.prior
        prior = fill_prior(config.prior, prior_params, prepared_fit.column_reduction)
        config = replace(config, prior=freeze_prior(prior, prepared_fit.column_reduction))
        prepared_fit = replace(prepared_fit, config=config)
        posterior = build_posterior(prior, prior_params, result.model)
        weights = compute_expected_weights(prior_params, result.model, problem.spec.has_noise)
        result = replace(result, model=result.model._replace(weights=weights))
        active_count = max(posterior.k, 1)

    if statistics is None:
        statistics = compute_unpenalized_statistics(problem, result)
    offset = prepared_fit.compute_log_likelihood_offset(result, statistics)
    scores = Scores(
        n_rows=problem.dataset.total_weight,
        n_parameters=result.count_parameters(problem, active_count),
        log_likelihood=statistics.log_likelihood + offset,
        entropy=statistics.entropy,
    )
    fit = build_unfinished_fit(prepared_fit, problem, result, covariance, scores, check_outliers)

    outside_box_log_likelihood = fit.log_likelihood - scores.log_likelihood
    history = np.array(result.history) + (offset + outside_box_log_likelihood)
    history.flags.writeable = False
    notes = fit.notes
    if config.has_reached_max_iter(result.converged):
        notes += (describe_nonconvergence(config.method, len(history)),)
    return replace(
        fit, posterior=posterior, history=history, converged=result.converged, notes=notes
    )


def build_unfinished_fit(
    prepared_fit: PreparedFit,
    problem: Problem,
    result: EMResult,
    covariance: str,
    scores: Scores,
    check_outliers: bool = False,
) -> Fit:
    """Return a `Fit` with `scores` and the mixture and diagnostics of `result`, but no history.

    `result` may be unconverged, or from a subsample. The other arguments are as for `build_fit`.
    """
    parameters = prepared_fit.restore_parameters(result.model.parameters)
    component_order = _order_components(prepared_fit, parameters.weights)
    calibration = estimate_tail_calibration(prepared_fit, problem, result, component_order)
    mixture = _build_mixture(prepared_fit, parameters, component_order, calibration)
    if mixture.loadings is not None and not problem.spec.has_factors:
        mixture = mixture._expand_factors()  # Full covariances were fitted in the span of the rows.
    config = prepared_fit.config
    if config.observation.parameter_count:
        scores = replace(
            scores, n_parameters=scores.n_parameters + config.observation.parameter_count
        )
    if not prepared_fit.inliers.box_has_all_rows:
        # The E-step omits the extreme rows, and does not apply the tail of the noise density.
        scores = replace(
            scores,
            n_rows=prepared_fit.input_dataset.total_weight,
            log_likelihood=compute_log_likelihood(mixture, prepared_fit.input_dataset),
        )
    if check_outliers:  # Row indices must refer to the input, not to expanded or aggregated rows.
        dataset = prepared_fit.problem.dataset.with_dtype(problem.dataset.dtype)
        problem = problem.with_dataset(dataset)
    context = DiagnosticContext(
        problem=problem,
        result=result,
        column_reduction=prepared_fit.column_reduction,
        component_order=component_order,
        data=prepared_fit.data,
    )
    return Fit(
        **vars(scores),
        mixture=mixture,
        covariance=covariance,
        method=config.method,
        posterior=None,
        history=np.empty(0),
        converged=False,
        notes=tuple(collect_diagnostics(context, check_outliers)),
        _config=replace(config.without_rows(), k=len(component_order), covariance=covariance),
        _retained_data=prepared_fit.retained_data,
    )


def _order_components(prepared_fit: PreparedFit, weights: FloatArray) -> IntArray:
    """Return the (k,) component indices in output order: by default, by descending `weights`.

    The order is unchanged if the user specified the initialization, and for a variational fit,
    because a stick-breaking posterior depends on the order.
    """
    if prepared_fit.config.preserve_order or prepared_fit.prior:
        return np.arange(len(weights))
    return prepared_fit.problem.constraints.argsort_by_weight(weights)


def _build_mixture(
    prepared_fit: PreparedFit,
    parameters: Parameters,
    order: IntArray,
    calibration: TailCalibration | None,
) -> Mixture:
    """Return the mixture of `parameters`, which cover all columns, with components in `order`."""
    noise_box = prepared_fit.noise_box
    has_noise = noise_box.size > 0
    noise_weight = 0.0
    if has_noise:
        noise_weight = float(np.clip(1 - parameters.weights.sum(), 0, MAX_NOISE_WEIGHT))
    column_reduction = prepared_fit.column_reduction
    degrees_of_freedom = parameters.degrees_of_freedom
    return Mixture(
        parameters.weights[order],
        parameters.means[order],
        **to_covariance_arguments(parameters.covariances[order]),
        names=prepared_fit.data.column_names,
        noise_weight=noise_weight,
        noise_box=noise_box if has_noise else None,
        noise_tail=not prepared_fit.inliers.box_has_all_rows,
        placeholders=column_reduction.padded_variance_floors if column_reduction else None,
        degrees_of_freedom=degrees_of_freedom[order] if degrees_of_freedom.size else None,
        transforms=prepared_fit.config.observation.transforms,
        censoring=prepared_fit.config.observation.limits,
        deconvolved=prepared_fit.error_column_mask,
        tail_calibration=calibration,
    )
