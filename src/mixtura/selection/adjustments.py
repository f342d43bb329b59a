"""The difference between a model's criterion and its adjusted criterion, and the reasons for it."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from mixtura.em.degeneracy import Regularizer
from mixtura.em.regularization import (
    find_level_loading,
    find_quantization_loading,
    find_variance_floors,
)
from mixtura.model.layouts import get_diagonals
from mixtura.search.recording_gain import compute_recording_gains
from mixtura.search.scoring import (
    compute_design_effect_penalty,
    compute_level_grid_gain,
    compute_nondegenerate_log_likelihood,
    find_degeneracies,
)
from mixtura.search.tuning import NEGLIGIBLE_QUANTIZATION_RATIO
from mixtura.selection.scoring import ScoredRun
from mixtura.selection.tuning import MIN_REPORTED_GAIN


class AdjustmentReason(Enum):
    """The public values of the column `adjustment_reason`, in their output order."""

    ROUNDING = "rounding"
    CLIPPING = "clipping"
    REPEATED_VALUE = "repeated value"
    POINT_MASS = "point mass"
    COLLAPSED = "collapsed component"
    SPURIOUS = "spurious component"
    DUPLICATES = "duplicates"
    HEAVY_WEIGHTS = "heavy weights"
    SMALL_SAMPLE = "small-sample term"
    NO_IMPROVEMENT = "no sound improvement"
    MANY_COLUMNS = "many columns"


class Adjustment(NamedTuple):
    amount: float  # the adjusted criterion minus the criterion
    reasons: frozenset[AdjustmentReason]

    def format_reasons(self) -> str:
        """Return `reasons` as a comma-separated string for the column `adjustment_reason`."""
        if not self.reasons:
            return ""
        return ", ".join(reason.value for reason in AdjustmentReason if reason in self.reasons)


def compute_adjustment(run: ScoredRun, criterion: str) -> Adjustment:
    """Return the adjustment to the information criterion `criterion` of `run`, on all rows."""
    amount = run.compute_adjusted_criterion(criterion) - getattr(run.scores, criterion)
    return Adjustment(amount=amount, reasons=find_adjustment_reasons(run))


def find_adjustment_reasons(run: ScoredRun, in_sample: bool = True) -> frozenset[AdjustmentReason]:
    """Return the reasons why the criterion of `run` is adjusted.

    Args:
        run: The run whose criterion is adjusted.
        in_sample: Whether `run` is scored on its training rows. If False, the reasons that are due
            to overfitting are omitted.
    """
    reasons: set[AdjustmentReason] = set()
    if abs(run.degenerate_gain) > MIN_REPORTED_GAIN:
        reasons.update(_iter_degeneracy_reasons(run))
    if (
        run.recording_gain > MIN_REPORTED_GAIN
        or find_level_loading(run.problem, run.result.regularizer).any()
    ):
        reasons.update(_iter_recording_reasons(run))
    if run.problem.limits.duplication_factor > 1 or len(run.excess_duplicates.rows):
        reasons.add(AdjustmentReason.DUPLICATES)
    if in_sample and run.spurious_gain > MIN_REPORTED_GAIN:
        reasons.add(AdjustmentReason.SPURIOUS)
    if in_sample and run.small_sample_gain > MIN_REPORTED_GAIN:
        reasons.add(AdjustmentReason.SMALL_SAMPLE)
    return frozenset(reasons)


def _iter_recording_reasons(run: ScoredRun) -> Iterator[AdjustmentReason]:
    """Yield the causes of `run.recording_gain`, possibly with repetitions."""
    recordings = run.problem.recordings
    has_gain = compute_recording_gains(run.problem, run.result).shape_gains.any(0)
    has_gain |= find_level_loading(run.problem, run.result.regularizer).any(0)
    for column in np.flatnonzero(has_gain).tolist() or recordings:
        if recordings[column].is_discrete:
            yield AdjustmentReason.ROUNDING
        elif np.isfinite(recordings[column].limits).any():
            yield AdjustmentReason.CLIPPING
        else:
            yield AdjustmentReason.REPEATED_VALUE


def _iter_degeneracy_reasons(run: ScoredRun) -> Iterator[AdjustmentReason]:
    """Yield the causes of `run.degenerate_gain`, possibly with repetitions."""
    problem = run.problem
    result = run.result
    regularizer = result.regularizer
    degeneracies = find_degeneracies(problem, result)
    if compute_design_effect_penalty(problem, result) > MIN_REPORTED_GAIN:
        yield AdjustmentReason.HEAVY_WEIGHTS
    has_grid_gain = compute_level_grid_gain(problem) > MIN_REPORTED_GAIN
    if has_grid_gain or find_quantization_loading(problem, regularizer).any():
        yield AdjustmentReason.ROUNDING

    no_min_variances = np.zeros_like(regularizer.min_variances)
    if _has_gain_with_regularizer(run, regularizer._replace(min_variances=no_min_variances)):
        variances = get_diagonals(result.model.covariances)
        is_narrow = variances < NEGLIGIBLE_QUANTIZATION_RATIO * regularizer.min_variances
        narrow_columns = np.flatnonzero(is_narrow.any(0)).tolist()
        if any(problem.column_statistics.is_quantized(column) for column in narrow_columns):
            yield AdjustmentReason.ROUNDING
        else:
            yield AdjustmentReason.COLLAPSED
    is_collapsed = degeneracies.is_singular.any(1) & ~degeneracies.is_point_mass
    if is_collapsed.any() or degeneracies.is_confined.any():
        yield AdjustmentReason.COLLAPSED

    # Any other loading is a variance floor, for which every row of the component is penalized.
    if find_variance_floors(problem, regularizer).any():
        if degeneracies.is_point_mass.any():
            yield AdjustmentReason.POINT_MASS
        else:
            yield AdjustmentReason.COLLAPSED

    no_shrinkage = np.zeros_like(regularizer.shrinkage_counts)
    if _has_gain_with_regularizer(run, regularizer._replace(shrinkage_counts=no_shrinkage)):
        yield AdjustmentReason.SPURIOUS


def _has_gain_with_regularizer(run: ScoredRun, regularizer: Regularizer) -> bool:
    """Return whether the adjusted log-likelihood of `run` is higher under `regularizer`."""
    modified_result = replace(run.result, regularizer=regularizer)
    modified_log_likelihood = compute_nondegenerate_log_likelihood(run.problem, modified_result)
    log_likelihood = compute_nondegenerate_log_likelihood(run.problem, run.result)
    return modified_log_likelihood - log_likelihood > MIN_REPORTED_GAIN
