"""The update of the state of a stream, and of the fitted attributes, by one batch."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.formatting import format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind
from mixtura.data.dataset import InMemoryDataset
from mixtura.distribution.mixture import Mixture
from mixtura.estimators.partial_fit.context import MIN_COLUMN_STATISTICS_ROWS, BatchContext
from mixtura.estimators.partial_fit.search import (
    MAX_ROW_GAIN,
    TRAINING_SEED,
    SearchOutcome,
    has_detected_change,
    search_history,
)
from mixtura.estimators.partial_fit.state import MAX_OUTLIER_FRACTION, PartialFitState
from mixtura.fitting.changepoint import ChangeDetector
from mixtura.fitting.online import OnlineEM
from mixtura.fitting.stream_history import StreamHistory, create_dataset
from mixtura.model.layouts import to_public_shape

CHECKPOINT_GROWTH_FACTOR = 1.5  # The ratio of the row counts at consecutive checkpoints.
MAX_COLUMN_STATISTICS_ROWS = 4096  # The last checkpoint's row count, if initial values are given.


class _StepResult(NamedTuple):
    online_em: OnlineEM  # The model after the step.
    log_likelihood: float  # The total over the step's effective rows, before the update.
    effective_count: float  # The effective sample size of the step's rows.


def create_initial_state(context: BatchContext) -> PartialFitState:
    """Return the state of a new stream for `context.estimator`.

    The initial values are its fitted attributes or its `*_init` parameters. Without initial means,
    the state uses a global search.
    """
    estimator = context.estimator
    covariance_format = context.covariance_format
    total_weight = estimator._total_weight
    if hasattr(estimator, "means_"):
        parameters = estimator._get_warm_start_parameters(covariance_format, total_weight or 1.0)
    else:
        parameters = estimator._get_initial_parameters(covariance_format)
    if parameters.means is None:
        return PartialFitState()
    if parameters.covariances is None:
        return PartialFitState(uses_search=False, pending_initialization=parameters)

    # The column statistics come from synthetic rows until the first checkpoint, because a few real
    # rows would overestimate the quantization steps.
    k = covariance_format.k
    mixture = Mixture(np.full(k, 1 / k), parameters.means, to_public_shape(parameters.covariances))
    online_problem = context.create_online_problem(mixture.sample(MIN_COLUMN_STATISTICS_ROWS, 0))
    initialization = parameters.build_initialization(online_problem.problem, None)
    online_em = OnlineEM.from_initialization(online_problem, initialization, total_weight)
    return PartialFitState(
        online_em=online_em,
        uses_search=False,
        history=StreamHistory(summary=online_em.get_statistics() if total_weight else None),
        next_checkpoint=MIN_COLUMN_STATISTICS_ROWS,
    )


def process_batch(context: BatchContext, state: PartialFitState) -> PartialFitState:
    """Return `state` after the batch of `context`, and set the estimator's fitted attributes."""
    rows = context.batch.rows
    weights = np.ones(len(rows)) if context.batch.weights is None else context.batch.weights
    window_size = context.window_size
    row_count = state.history.row_count + len(rows)
    is_window_full = row_count >= window_size
    if not is_window_full:  # The caller may overwrite its arrays before the next call.
        rows = rows.copy()
        weights = weights.copy()
    state = replace(state, history=state.history.append_batch(rows, weights))

    last_checkpoint = window_size if state.uses_search else MAX_COLUMN_STATISTICS_ROWS
    has_checkpoint = state.next_checkpoint < math.inf
    is_checkpoint = has_checkpoint and row_count >= min(state.next_checkpoint, last_checkpoint)
    if is_checkpoint:
        is_last = row_count >= last_checkpoint
        next_checkpoint = math.inf if is_last else CHECKPOINT_GROWTH_FACTOR * row_count
        state = replace(state, next_checkpoint=next_checkpoint)
        if not state.uses_search:
            state = _update_column_statistics(context, state)
    if state.online_em:
        state = _update_model(context, state, weights)

    is_scheduled = is_checkpoint and state.uses_search
    max_outliers = MAX_OUTLIER_FRACTION * max(row_count, window_size)
    outcome = _run_search_if_required(context, state, is_scheduled, max_outliers)
    state = outcome.state
    assert state.online_em
    assert state.detector
    if not outcome.has_set_attributes:
        covariance_format = replace(context.covariance_format, k=state.online_em.k)
        fit = state.online_em.build_fit(covariance_format.covariance_type)
        context.estimator._set_fitted_attributes(fit, covariance_format, context.table.values.dtype)
    if state.outlier_count:
        context.estimator.notes_ += (_describe_outliers(state.outlier_count),)
    if not is_window_full:
        return state
    return replace(
        state,
        history=StreamHistory(summary=state.online_em.get_statistics()),
        detector=state.detector.start_window(),
        outlier_weights=(),
        earlier_outlier_count=state.outlier_count,
    )


def _update_column_statistics(context: BatchContext, state: PartialFitState) -> PartialFitState:
    """Return `state` with column statistics from its history, which includes the current batch.

    If the initial covariances are derived from these statistics, earlier batches are refitted.
    """
    replay = context.replay_history(state, TRAINING_SEED)
    online_problem = context.create_replay_problem(replay, state.online_em)
    if not state.pending_initialization:
        assert state.online_em
        return replace(state, online_em=replace(state.online_em, online_problem=online_problem))

    initialization = state.pending_initialization.build_initialization(online_problem.problem, None)
    online_em = OnlineEM.from_initialization(online_problem, initialization, 0.0)
    online_em = replace(online_em, has_sampling_weights=context.has_sampling_weights)
    if state.online_em:
        earlier_history = replace(state.history, batches=state.history.batches[:-1])
        earlier_rows = earlier_history.replay_rows(
            half_life=math.inf,
            observation_weight=state.online_em.observation_weight,
            max_synthetic_rows=math.inf,
            rng=np.random.default_rng(0),
        )
        dataset = create_dataset(earlier_rows.rows, earlier_rows.weights, context.batch.pool)
        online_em = online_em.process_batch(dataset, context.half_life)
    return replace(state, online_em=online_em, detector=None, outlier_weights=())


def _update_model(
    context: BatchContext, state: PartialFitState, weights: FloatArray
) -> PartialFitState:
    """Return `state` after online EM on `context.batch`, whose rows have the (n,) `weights`.

    Outliers are not fitted, and their weights are appended to `outlier_weights`.
    """
    assert state.online_em
    previous = replace(state.online_em, has_sampling_weights=context.has_sampling_weights)
    detector = state.detector or previous.create_detector()
    step = _run_online_step(previous, context.batch, weights, context.half_life)

    excess_loss = detector.compute_excess_loss(step.log_likelihood, step.effective_count)
    is_outlier = _find_batch_outliers(context, state.history, previous, detector, excess_loss)
    if is_outlier is None:
        detector = detector.add_rows(step.log_likelihood, step.effective_count)
        return replace(state, online_em=step.online_em, detector=detector)

    online_em = previous
    detector = detector.add_loss(MAX_ROW_GAIN * int(is_outlier.sum()))
    if not is_outlier.all():
        inliers = context.batch.select_rows(np.flatnonzero(~is_outlier))
        step = _run_online_step(previous, inliers, weights[~is_outlier], context.half_life)
        online_em = step.online_em
        detector = detector.add_rows(step.log_likelihood, step.effective_count)
    outlier_weights = (*state.outlier_weights, *weights[is_outlier].tolist())
    return replace(state, online_em=online_em, detector=detector, outlier_weights=outlier_weights)


def _run_online_step(
    previous: OnlineEM, dataset: InMemoryDataset, weights: FloatArray, half_life: float
) -> _StepResult:
    """Return the update of `previous` by `dataset`, whose rows have the (n,) `weights`."""
    online_em = previous.process_batch(dataset, half_life)
    log_likelihood = online_em.log_likelihood
    if dataset.missing_per_row:
        log_likelihood -= float(weights @ previous.compute_missing_entropy(dataset.rows))
    return _StepResult(
        online_em=online_em,
        log_likelihood=log_likelihood / online_em.observation_weight,
        effective_count=dataset.total_weight / online_em.observation_weight,
    )


def _find_batch_outliers(
    context: BatchContext,
    history: StreamHistory,
    online_em: OnlineEM,
    detector: ChangeDetector,
    excess_loss: float,
) -> NDArray[np.bool_] | None:
    """Return the (n,) mask of the outliers in `context.batch`, or None if there are no outliers.

    The rows are tested only if `excess_loss`, the total for the batch, exceeds the minimum loss of
    an outlier.
    """
    may_have_outliers = (
        excess_loss > online_em.compute_outlier_loss(detector)
        and online_em.row_count >= context.min_search_rows
    )
    if not may_have_outliers:
        return None
    window_rows = history.mask_constant_columns(history.concatenate_batches().rows)
    window_mask = online_em.find_outliers(window_rows, detector, context.estimator.threads)
    batch_mask = window_mask[-context.batch.shape[0] :]
    return batch_mask if batch_mask.any() else None


def _run_search_if_required(
    context: BatchContext, state: PartialFitState, is_scheduled: bool, max_outliers: float
) -> SearchOutcome:
    """Return the outcome of a global search on `state`, or the unchanged `state` if none runs.

    A search runs if `is_scheduled`, if a change is detected, or if the window has more than
    `max_outliers` outliers.
    """
    has_too_many_outliers = len(state.outlier_weights) > max_outliers
    if not (is_scheduled or has_too_many_outliers or has_detected_change(context, state)):
        return SearchOutcome(state, has_set_attributes=False)
    filtered = state.exclude_isolated_outliers(max_outliers, context.estimator.threads)
    excluded_count = filtered.earlier_outlier_count - state.earlier_outlier_count
    outcome = search_history(context, filtered, is_scheduled, is_forced=has_too_many_outliers)
    # The excluded rows stay in the window, because later rows may form a cluster with them.
    restored = replace(
        outcome.state,
        history=state.history,
        outlier_weights=state.outlier_weights[:excluded_count] + outcome.state.outlier_weights,
        earlier_outlier_count=state.earlier_outlier_count,
    )
    return outcome._replace(state=restored)


def _describe_outliers(outlier_count: int) -> Diagnostic:
    return Diagnostic(
        DiagnosticKind.STREAM_OUTLIERS,
        f"partial_fit excluded {format_count(outlier_count, 'row')} that had a very low density "
        "under every component and formed no cluster. To include such outliers, use fit.",
    )
