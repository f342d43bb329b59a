"""The global search on the history of a stream, and the test that accepts its result."""

import copy
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura.data.weights import FREQUENCY, SAMPLING
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.loop import evaluate_initialization, run_em
from mixtura.em.problem import DEFAULT_MAX_ITER
from mixtura.em.stochastic import MIN_WINDOW_SIZE
from mixtura.estimators.base import MixtureEstimator
from mixtura.estimators.initialization import SKLEARN_INIT_METHODS
from mixtura.estimators.partial_fit.context import BatchContext
from mixtura.estimators.partial_fit.state import PartialFitState
from mixtura.estimators.validation import attach_feature_names
from mixtura.fitting.online import OnlineEM, match_components
from mixtura.fitting.stream_history import ReplayedRows, create_dataset

SEARCH_TOLERANCE = 1e-3  # In nats per row, for every search after the first window.
# The criteria of the EM run after such a search, which uses the full weights of the synthetic rows.
REFINEMENT_CRITERIA = StoppingCriteria(max_iter=50, initial_tol=0.1, final_tol=0.1)
MAX_ROW_GAIN = 20.0  # The limit on one row's log-likelihood ratio between two models, in nats.
# A gain is large if it exceeds the expected optimism by the smaller of these two margins.
LARGE_GAIN_PER_ROW = 0.1  # In nats per effective row.
MAX_LARGE_GAIN_MARGIN = MIN_WINDOW_SIZE  # In nats.
BACKOFF_FACTOR = 2  # Multiplies the backoff of the change detector after a false alarm.

# A candidate is fitted and evaluated on independent samples of synthetic rows.
TRAINING_SEED = 0
VALIDATION_SEED = 1


class SearchOutcome(NamedTuple):
    state: PartialFitState
    has_set_attributes: bool  # Whether the search has set the fitted attributes of the estimator.


def has_detected_change(context: BatchContext, state: PartialFitState) -> bool:
    """Return whether the change detector of `state` is triggered and a search is permitted.

    If the stream started from given initial values, a search requires `context.min_search_rows`
    rows.
    """
    online_em = state.online_em
    detector = state.detector
    if not (online_em and detector):
        return False
    if state.is_in_first_window_after_init:  # Convergence alone increases the log-likelihood.
        detector = replace(detector, increase=0.0)
    can_search = state.uses_search or online_em.row_count >= context.min_search_rows
    return can_search and detector.is_triggered(online_em.effective_count)


def search_history(
    context: BatchContext, state: PartialFitState, is_scheduled: bool, is_forced: bool
) -> SearchOutcome:
    """Run a global search on the history of `state`, and return the outcome.

    The result replaces the current model if its log-likelihood is significantly higher.

    Args:
        context: The inputs of the current `partial_fit` call.
        state: The state after the current batch.
        is_scheduled: Whether this is a checkpoint of the first window. The improvement then need
            not be significant, unless the window has outliers.
        is_forced: Whether to accept the result unconditionally.
    """
    is_initial = state.uses_search and state.history.summary is None
    is_last_checkpoint = is_scheduled and state.next_checkpoint == math.inf
    replay = context.replay_history(state, TRAINING_SEED, fill_columns=not is_last_checkpoint)
    candidate, fitted_estimator = _fit_history(context, state, replay, is_initial)

    backoff = 1.0
    if state.online_em and state.detector:
        gain = _compute_gain(context, state, candidate, state.online_em)
        expected_optimism = candidate.problem.count_parameters(candidate.k)
        margin = min(MAX_LARGE_GAIN_MARGIN, LARGE_GAIN_PER_ROW * candidate.effective_count)
        large_gain = expected_optimism + margin
        if gain <= large_gain:
            backoff = state.detector.backoff
            if has_detected_change(context, state):
                backoff *= BACKOFF_FACTOR
        # A few outliers, or unused components in the initial values, can cause a small gain.
        requires_large_gain = state.outlier_weights or state.is_in_first_window_after_init
        is_significant = gain > (large_gain if requires_large_gain else expected_optimism)
        if state.outlier_weights:  # The excluded rows may be inliers under the updated model.
            skips_significance_test = gain > 0 and not _has_outliers(context, state, replay)
        else:
            skips_significance_test = is_initial or (is_scheduled and gain > 0)
        if not (is_significant or skips_significance_test or is_forced):
            state = replace(state, detector=state.detector.reset_sums(backoff))
            return SearchOutcome(state, has_set_attributes=False)

    state = replace(
        state,
        online_em=candidate,
        pending_initialization=None,
        detector=candidate.create_detector().reset_sums(backoff),
        outlier_weights=(),
    )
    if not is_initial or math.isfinite(context.half_life):
        return SearchOutcome(state, has_set_attributes=False)
    estimator = context.estimator
    vars(estimator).update(vars(fitted_estimator), init_params=estimator.init_params)
    return SearchOutcome(state, has_set_attributes=True)


def _fit_history(
    context: BatchContext, state: PartialFitState, replay: ReplayedRows, is_initial: bool
) -> tuple[OnlineEM, MixtureEstimator]:
    """Return the model from a search on `replay`, and the copy of the estimator that ran it."""
    previous = state.online_em
    rows = replay.rows
    if previous and replay.synthetic_count:
        rows = _dequantize_rows(context, replay, previous)
    estimator = _fit_estimator_copy(context, rows, replay.balanced_weights, is_initial)

    fitted_context = replace(context, estimator=estimator)
    online_problem = fitted_context.create_replay_problem(replay, previous)
    parameters = estimator._get_warm_start_parameters(
        fitted_context.covariance_format, estimator._total_weight
    )
    initialization = parameters.build_initialization(online_problem.problem, None)
    if previous:
        online_em = previous.add_row_weights(np.array(state.outlier_weights))
    else:
        online_em = OnlineEM.from_initialization(online_problem, initialization, 0.0)
        online_em = online_em.add_row_weights(state.history.batches[0].weights)
        online_em = replace(
            online_em,
            state=replace(online_em.state, half_life=context.half_life),
            has_sampling_weights=context.has_sampling_weights,
        )
    counts = replay.weights * online_em.weight_scale
    dataset = create_dataset(replay.rows, counts, context.batch.pool)
    problem = online_problem.problem.with_dataset(dataset)
    if is_initial or not previous:
        result = evaluate_initialization(problem, initialization)
        return online_em.restart_from_result(online_problem, result), estimator

    current = previous.state.current
    initialization = match_components(problem, initialization, current)
    result = run_em(problem, initialization, REFINEMENT_CRITERIA)
    candidate = online_em.restart_from_result(online_problem, result)
    if candidate.k != previous.k:
        return candidate, estimator
    # The current model may be in the basin of a better optimum, without having converged to it.
    refined = online_em.restart_from_result(
        online_problem, run_em(problem, current, REFINEMENT_CRITERIA)
    )
    if _compute_gain(context, state, candidate, refined) > problem.count_parameters(candidate.k):
        return candidate, estimator
    return refined, estimator


def _dequantize_rows(
    context: BatchContext, replay: ReplayedRows, online_em: OnlineEM
) -> FloatArray:
    """Return the rows of `replay`, with uniform jitter one quantization step wide on the real rows.

    Among continuous synthetic rows, the search would fit quantized values as point masses.
    """
    problem = context.create_replay_problem(replay, online_em).problem
    steps = np.sqrt(12 * problem.column_statistics.quantization_variances)  # variance = step² / 12
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, replay.rows.shape) * steps
    noise[: replay.synthetic_count] = 0
    dequantized: FloatArray = replay.rows + noise
    return dequantized


def _fit_estimator_copy(
    context: BatchContext, rows: FloatArray, weights: FloatArray, is_initial: bool
) -> MixtureEstimator:
    """Return a copy of `context.estimator` fitted to `rows` with the (n,) `weights`.

    Rows are repeated if there are fewer than max(k, 2). The estimator's `init_params`, `*_init`,
    `tol` and `max_iter` apply only if `is_initial`.
    """
    estimator = copy.copy(context.estimator)
    row_count = len(rows)
    indices = np.arange(max(row_count, context.covariance_format.k, 2)) % row_count
    overrides: dict[str, Any] = {}
    if not is_initial:
        overrides = {
            "weights_init": None,
            "means_init": None,
            "precisions_init": None,
            "tol": None if estimator._fitted_prior else SEARCH_TOLERANCE,
            "init_params": "search",
            "max_iter": DEFAULT_MAX_ITER,
        }
    elif len(indices) > row_count and estimator.init_params in SKLEARN_INIT_METHODS:
        overrides = {"init_params": "search"}  # scikit-learn would warn about duplicate rows.
    vars(estimator).update(overrides)

    table = attach_feature_names(estimator, rows[indices].astype(context.table.values.dtype))
    weights = weights[indices] / min(weights.sum(), 1.0)  # Frequencies must total at least 1.
    sample_weight = None if (weights == 1).all() else weights
    weight_type = FREQUENCY if context.weight_type == FREQUENCY else SAMPLING
    estimator._fit_table(table, sample_weight, weight_type, is_warm_start=False)
    return estimator


def _compute_gain(
    context: BatchContext, state: PartialFitState, candidate: OnlineEM, reference: OnlineEM
) -> float:
    """Return the log-likelihood ratio of `candidate` to `reference` on the history of `state`.

    The result is in nats, and each row's ratio is limited to `MAX_ROW_GAIN`.
    """
    replay = context.replay_history(state, VALIDATION_SEED)
    rows = state.history.mask_constant_columns(replay.rows)
    threads = context.estimator.threads
    candidate_log_densities = candidate.compute_mixture().logpdf(rows, threads=threads)
    reference_log_densities = reference.compute_mixture().logpdf(rows, threads=threads)
    with np.errstate(invalid="ignore"):
        row_gains = np.fmin(candidate_log_densities - reference_log_densities, MAX_ROW_GAIN)
        return float(replay.weights @ row_gains) / candidate.observation_weight


def _has_outliers(context: BatchContext, state: PartialFitState, replay: ReplayedRows) -> bool:
    assert state.online_em
    assert state.detector
    rows = state.history.mask_constant_columns(replay.rows)
    is_outlier = state.online_em.find_outliers(rows, state.detector, context.estimator.threads)
    return bool(is_outlier.any())
