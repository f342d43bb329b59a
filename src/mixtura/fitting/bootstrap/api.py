"""The steps of `Fit.bootstrap`: verify the data, fit the replicates, and diagnose them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura._utils.formatting import format_count
from mixtura._utils.limits import MAX_COVARIANCE_ENTRIES
from mixtura._utils.messages import Diagnostic, DiagnosticKind, Option
from mixtura._utils.progress import ProgressBar
from mixtura._utils.threads import ThreadPool
from mixtura.data.adapters import is_out_of_core, load_data
from mixtura.data.validated_data import ValidatedData, create_unchecked_dataset
from mixtura.distribution.mixture import Mixture
from mixtura.em.convergence import EMStatus
from mixtura.em.e_step import count_effective_rows
from mixtura.em.initialization import EMResult
from mixtura.em.loop import unflatten_parameters
from mixtura.em.problem import Problem
from mixtura.fitting.bootstrap.factor_replicates import FactorReplicateFitter
from mixtura.fitting.bootstrap.replicates import ReplicateBatch, ReplicateFitter
from mixtura.fitting.bootstrap.result import Bootstrap, Estimates, SmallSampleCorrection
from mixtura.fitting.config import FitConfig, check_fit_config
from mixtura.fitting.constraints import add_constraints
from mixtura.fitting.driver import find_best_fit, retry_in_float64
from mixtura.fitting.observation import compute_log_likelihood
from mixtura.fitting.preprocessing import PreparedFit, compute_unpenalized_statistics
from mixtura.fitting.prior import compute_expected_weights
from mixtura.fitting.retained_data import RetainedData, compute_label_checksum
from mixtura.io.columns import ColumnSpec, select_model_columns
from mixtura.io.tables import convert_to_table
from mixtura.model.layouts import FULL
from mixtura.model.parameters import FactorizedParameters, Parameters

MAX_REPLICATES = 10**6
# The data matches a fit if its total weight and its log-likelihood agree within these tolerances.
TOTAL_WEIGHT_RTOL = 1e-9
LOG_LIKELIHOOD_RTOL = 1e-6
LOG_LIKELIHOOD_TOLERANCE = 1e-3  # In nats per row.
SCREENED_LOG_LIKELIHOOD_TOLERANCE = 0.1  # In nats per row, for a score estimated from a subsample.
# A fit is at the optimum if each mean differs from the optimum by at most half a standard error
# plus this fraction of the component's standard deviation.
MEAN_TOLERANCE = 1e-3
MIN_COMPONENT_ROWS = 15  # The smallest component size at which interval coverage is tested.
MIN_NOISE_ROWS = 50  # The smallest noise component size at which interval coverage is tested.


def load_matching_data(
    data: Any,
    weights: Any,
    labels: Any,
    measurement_errors: Any,
    pool: ThreadPool,
    *,
    mixture: Mixture,
    retained_data: RetainedData,
    n_rows: float,
    log_likelihood: float,
    is_screened: bool,
) -> ValidatedData:
    """Return the validated `data` and its per-row arguments, which must be those of the fit.

    The keyword-only arguments describe the fit. If `is_screened`, `log_likelihood` may be an
    estimate from a subsample, and is compared with a larger tolerance.

    Raises:
        ValueError: If the shape, the total weight or the log-likelihood differs from the fit's.
    """
    hint = "Pass the data that it was fitted to"
    weights = retained_data.resolve_array("weights", weights)
    labels = retained_data.resolve_array("labels", labels)
    column_spec = ColumnSpec(
        columns=select_model_columns(mixture.names),
        weights=weights,
        labels=labels,
        weight_type=retained_data.weight_type,
        measurement_errors=retained_data.resolve_array("measurement_errors", measurement_errors),
    )
    if not (column_spec.auxiliary_columns or is_out_of_core(data)):
        data = convert_to_table(data, mixture.names)
        column_spec = column_spec._replace(columns=None)
        row_count = len(data.values)
        arrays = retained_data.arrays.values()
        if any(array is not None and len(array) != row_count for array in arrays):
            raise ValueError(
                f"The data has {format_count(row_count, 'row')}, unlike the fit's. {hint}."
            )
    validated_data = load_data(data, column_spec, pool)
    dataset = validated_data.create_dataset(pool, dtype=FLOAT64)

    d = validated_data.shape[1]
    expected_d = mixture.means.shape[1]
    if d != expected_d:
        raise ValueError(
            f"The fit has {format_count(expected_d, 'column')}, but the data has {d}. {hint}."
        )
    # A stored fit may have weights without a type, and then their scale is unknown.
    has_scale = retained_data.weight_type is not None or "weights" not in retained_data.arrays
    if has_scale and abs(dataset.total_weight - n_rows) > TOTAL_WEIGHT_RTOL * n_rows:
        raise ValueError(
            f"The fit has {n_rows:,.0f} rows, but the data has {dataset.total_weight:,.0f}. {hint}."
        )

    actual_log_likelihood = compute_log_likelihood(mixture, dataset) * (
        n_rows / dataset.total_weight
    )
    row_tolerance = SCREENED_LOG_LIKELIHOOD_TOLERANCE if is_screened else LOG_LIKELIHOOD_TOLERANCE
    tolerance = row_tolerance * n_rows + LOG_LIKELIHOOD_RTOL * abs(log_likelihood)
    if abs(actual_log_likelihood - log_likelihood) > tolerance:
        if retained_data.arrays:
            hint += ", in the same order"
        raise ValueError(
            f"The data's log-likelihood is {actual_log_likelihood:.2f}, but the fit's is "
            f"{log_likelihood:.2f}. {hint}."
        )
    return validated_data


@np.errstate(under="ignore")
def run_bootstrap(
    mixture: Mixture,
    config: FitConfig,
    label_checksum: int | None,
    data: ValidatedData,
    replicate_count: int,
    rng: np.random.Generator,
    pool: ThreadPool,
    progress_bar: ProgressBar,
) -> Bootstrap:
    """Return `replicate_count` replicates of `mixture`, which was fitted to `data` with `config`.

    EM first converges from `mixture` on the unchanged rows. Each replicate starts at that optimum.
    """
    prepared_fit = _prepare_refit(mixture, config, label_checksum, data, pool, progress_bar)
    _check_replicate_count(replicate_count, prepared_fit)
    problem, optimum = retry_in_float64(
        prepared_fit.problem.load_into_memory(),
        lambda problem: find_best_fit(problem, prepared_fit.config, rng),
    )
    fitter = (
        FactorReplicateFitter(problem, optimum, prepared_fit.config)
        if config.has_factors
        else ReplicateFitter(problem, optimum)
    )

    def run_batch(batch: range, batch_rng: np.random.Generator) -> ReplicateBatch:
        batch_result = fitter.fit_replicates(len(batch), batch_rng)
        progress_bar.add_count(len(batch))
        return batch_result

    batches = pool.map_with_rng(run_batch, fitter.split_into_batches(replicate_count), rng)
    flat_parameters = np.concatenate([batch.flat_parameters for batch in batches])
    statuses = np.concatenate([batch.statuses for batch in batches])
    switched_count = sum(batch.switched_count for batch in batches)
    stored_optimum = fitter.stored_optimum
    models = unflatten_parameters(flat_parameters, stored_optimum.covariances.shape)

    optimum_parameters = prepared_fit.restore_parameters(stored_optimum.parameters)
    row_counts = _count_component_rows(problem, optimum)
    correction = SmallSampleCorrection(
        covariances=optimum_parameters.covariances,
        row_counts=row_counts,
        is_shared=problem.structure.is_tied,
    )
    replicates = _build_estimates(prepared_fit, models)
    bootstrap = Bootstrap(mixture, replicates, notes=(), _correction=correction)
    notes = (
        *_check_optimum(bootstrap, optimum_parameters.means),
        *_check_small_components(row_counts),
        *_check_small_noise_component(problem, optimum),
        *_check_hard_em_bias(problem, optimum),
        *_check_weights(problem),
        *_check_duplicate_rows(problem),
        *_check_replicates(statuses, switched_count),
    )
    return replace(bootstrap, notes=notes)


def _prepare_refit(
    mixture: Mixture,
    original_config: FitConfig,
    label_checksum: int | None,
    data: ValidatedData,
    pool: ThreadPool,
    progress_bar: ProgressBar,
) -> PreparedFit:
    """Return the prepared fit of `original_config` to `data`, initialized at `mixture`.

    `tol` and `max_iter` have their defaults, because early stopping would underestimate the
    variance of the replicates. Raise ValueError if the labels do not match `label_checksum`.
    """
    k = len(mixture.weights)
    config = check_fit_config(
        data,
        k,
        original_config.covariance,
        # Stochastic and soft EM have the same optimum.
        method="soft" if original_config.method == "sgd" else original_config.method,
        init=mixture,
        ridge=original_config.ridge,
        noise=original_config.noise,
        family=original_config.family,
        transform=mixture.transforms,
        n_factors=None if mixture.loadings is None else mixture.loadings.shape[2],
        shrinkage=original_config.shrinkage,
    )
    config = add_constraints(config, data, None, k)
    dataset = create_unchecked_dataset(data, pool, config.label_components)
    if compute_label_checksum(dataset) != label_checksum:
        raise ValueError(
            "The labels differ from the fit's. Pass the same rows and labels, in the same order."
        )
    config = replace(
        config,
        prior=original_config.prior,
        fixed=original_config.fixed,
        for_selection=original_config.for_selection,
        observation=original_config.observation,
    )
    return PreparedFit.from_dataset(data, config, pool, progress_bar.refresh_display)


def _check_replicate_count(replicate_count: int, prepared_fit: PreparedFit) -> None:
    """Raise if `replicate_count` replicates, over all columns, would exceed the size limits."""
    d = prepared_fit.data.shape[1]
    reduction = prepared_fit.column_reduction
    has_collinear_columns = reduction is not None and reduction.slopes.any()
    layout = FULL if has_collinear_columns else prepared_fit.problem.structure.get_layout(d)
    entry_count = math.prod(layout.get_shape(prepared_fit.config.k, d))
    max_count = min(MAX_REPLICATES, MAX_COVARIANCE_ENTRIES // entry_count)
    if replicate_count > max_count:
        raise ValueError(
            f"n is {replicate_count:,}, above the limit of {max_count:,} for this model. Use fewer "
            "replicates."
        )


def _count_component_rows(problem: Problem, optimum: EMResult) -> FloatArray:
    """Return the (k,) effective sample size of each component of `optimum`."""
    if problem.dataset.has_sampling_weights:
        packed_model = optimum.pack_model(problem)
        return count_effective_rows(problem.dataset, packed_model, problem.spec.is_hard)
    return optimum.statistics.counts


def _build_estimates(prepared_fit: PreparedFit, models: FactorizedParameters) -> Estimates:
    """Return the parameters of the (n, k, ...) `models` over all columns. Modifies `models`."""
    spec = prepared_fit.problem.spec
    n, k = models.weights.shape
    if prepared_fit.prior:
        for i in range(n):
            model = FactorizedParameters._make(array[i] for array in models)
            model.weights[:] = compute_expected_weights(spec.prior, model, spec.has_noise)
    # The restoration treats components independently, so all replicates can share one call.
    components = Parameters(
        *(array.reshape(n * k, *array.shape[2:]) for array in models.parameters if array.size)
    )
    components = prepared_fit.restore_parameters(components)
    replicates = Parameters(
        *(array.reshape(n, k, *array.shape[1:]).copy() for array in components if array.size)
    )
    noise_weights = np.maximum(1 - replicates.weights.sum(1), 0) if spec.has_noise else np.zeros(n)
    return Estimates(
        replicates.weights,
        replicates.means,
        replicates.covariances,
        noise_weights,
        replicates.degrees_of_freedom if spec.is_student else None,
        _has_only_variances=spec.has_factors,
    )


# Diagnostics


def _check_optimum(bootstrap: Bootstrap, optimum_means: FloatArray) -> Iterator[Diagnostic]:
    mixture = bootstrap.mixture
    tolerances = bootstrap.errors.means / 2 + MEAN_TOLERANCE * np.sqrt(mixture.variances)
    if (np.abs(optimum_means - mixture.means) > tolerances).any():
        yield Diagnostic(
            DiagnosticKind.NOT_AT_OPTIMUM,
            "The intervals are centered on an optimum that differs from the fit, which may have "
            "stopped early. To converge it, refit with its mixture as ",
            Option("init"),
            ", without ",
            Option("tol"),
            " or ",
            Option("max_iter"),
            ".",
        )


def _check_small_components(row_counts: FloatArray) -> Iterator[Diagnostic]:
    indices = np.flatnonzero(row_counts < MIN_COMPONENT_ROWS - 0.5)
    if len(indices):
        noun = "Components" if len(indices) > 1 else "Component"
        yield Diagnostic(
            DiagnosticKind.SMALL_COMPONENT,
            f"{noun} {', '.join(map(str, indices))}: with fewer than {MIN_COMPONENT_ROWS} rows, "
            "the intervals are approximate.",
        )


def _check_small_noise_component(problem: Problem, optimum: EMResult) -> Iterator[Diagnostic]:
    min_count = MIN_NOISE_ROWS * problem.limits.duplication_factor
    if problem.spec.has_noise and optimum.statistics.noise_count < min_count:
        yield Diagnostic(
            DiagnosticKind.SMALL_NOISE_COMPONENT,
            f"The noise component has fewer than {MIN_NOISE_ROWS} rows, so the interval for its "
            "weight may not cover the true value.",
        )


def _check_hard_em_bias(problem: Problem, optimum: EMResult) -> Iterator[Diagnostic]:
    """Yield a diagnostic if `problem` uses hard EM and the entropy at `optimum` exceeds √n."""
    if not problem.spec.is_hard:
        return
    entropy = compute_unpenalized_statistics(problem, optimum).entropy
    if entropy**2 > problem.dataset.total_weight:
        yield Diagnostic(
            DiagnosticKind.HARD_EM_BIAS,
            "The clusters overlap, so hard EM's estimates and their intervals are biased. For "
            "consistent estimates, use ",
            Option("method", "soft"),
            ".",
        )


def _check_weights(problem: Problem) -> Iterator[Diagnostic]:
    if problem.dataset.has_sampling_weights:
        yield Diagnostic(
            DiagnosticKind.SAMPLING_WEIGHTS,
            "The weights are sampling weights, so each row counts as one observation.",
        )
    elif problem.dataset.has_weights:
        yield Diagnostic(
            DiagnosticKind.FREQUENCY_WEIGHTS,
            "The weights are frequency weights, so each is a number of observations.",
        )


def _check_duplicate_rows(problem: Problem) -> Iterator[Diagnostic]:
    if problem.limits.duplication_factor > 1:
        yield Diagnostic(
            DiagnosticKind.DUPLICATE_ROWS,
            "Many rows are repeated, and each duplicate counts as an observation. If they are not "
            "independent, the standard errors are too small.",
        )


def _check_replicates(statuses: IntArray, switched_count: int) -> Iterator[Diagnostic]:
    """Yield diagnostics for label switching, and for degenerate or unconverged replicates.

    `statuses` has the `EMStatus` of each replicate. `switched_count` is the number of replicates
    whose components were permuted.
    """
    total = f"of {len(statuses):,} replicates"
    if switched_count:
        yield Diagnostic(
            DiagnosticKind.LABEL_SWITCHING,
            f"Components switched labels in {switched_count:,} {total}, as they overlap heavily.",
        )
    if degenerate_count := np.count_nonzero(statuses == EMStatus.DEGENERATE.value):
        yield Diagnostic(
            DiagnosticKind.DEGENERATE_REPLICATES,
            f"A component became degenerate, and was regularized, in {degenerate_count:,} {total}.",
        )
    if unconverged_count := np.count_nonzero(statuses == EMStatus.MAX_ITER_REACHED.value):
        yield Diagnostic(
            DiagnosticKind.NOT_CONVERGED,
            f"{unconverged_count:,} {total} had not converged, so the standard errors may be too "
            "small.",
        )
