"""Inference of the weight type, frequency or sampling, and scaling of the weights.

A frequency weight counts identical observations, and is not rescaled. A sampling weight belongs to
one observation, and is defined only up to a common factor. Sampling weights are rescaled to sum to
Kish's (1965) effective sample size, (Σw)²/Σw², which is then the n of every criterion and prior.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.messages import Diagnostic, DiagnosticKind, InputError, Option
from mixtura._utils.validation import check_choice

FREQUENCY = "frequency"
SAMPLING = "sampling"
WEIGHT_TYPES = FREQUENCY, SAMPLING
WEIGHT_TOLERANCE = 1e-9  # The relative tolerance for rounding error in a weight.
MAX_TOTAL_FREQUENCY = 1e15  # float64 represents every integer only up to 9e15.
MIN_DUPLICATING_WEIGHT = 1.5  # The smallest frequency weight that rounds to 2.

# Thresholds of the test for a frequency table.
MIN_SAMPLE_ROWS = 2**14
SAMPLE_ROWS_PER_SQRT_ROW = 30  # A sample of m rows has adjacent pairs in proportion to m² / n.
MAX_BIN_RATIO = 1.8  # The maximum ratio of consecutive bin widths. An omitted bin gives 2.
STEP_MULTIPLE_TOLERANCE = 0.05  # The tolerance, in steps, for a multiple of the grid step.
MAX_PAIR_RATIO = 3  # The maximum ratio of equal to adjacent pairs of observations.
MIN_STRATIFIED_PAIRS = 8  # The minimum number of adjacent pairs for estimating the dispersion.
MIN_MEAN_STRATA = 1.75  # The minimum mean row count per grid point of a stratified table.
MAX_STRATIFIED_DISPERSION = 0.1  # Independent observations have a dispersion index of 1.

# Returns the (m, d) values and the (m,) unscaled weights of the rows with the given indices.
RowReader = Callable[[IntArray], tuple[NDArray[Any], FloatArray]]


def compute_copy_counts(weights: FloatArray) -> IntArray:
    """Return the duplicate count, max(round(w), 1), for each w of the frequency `weights`."""
    duplicate_counts = np.rint(weights, out=np.empty(len(weights), np.int64), casting="unsafe")
    return np.maximum(duplicate_counts, 1, out=duplicate_counts)


class WeightSummary(NamedTuple):
    """Statistics of positive weights. The sums are of w / `maximum`, so they cannot overflow."""

    row_count: int = 0
    minimum: float = math.inf
    maximum: float = 0.0
    total: float = 0.0
    total_squares: float = 0.0
    is_integral: bool = True

    def merge_summary(self, other: "WeightSummary") -> "WeightSummary":
        """Return the summary of these weights together with those of `other`."""
        if self.maximum < other.maximum:
            return other.merge_summary(self)
        if not other.row_count:
            return self
        ratio = other.maximum / self.maximum
        return WeightSummary(
            self.row_count + other.row_count,
            min(self.minimum, other.minimum),
            self.maximum,
            self.total + ratio * other.total,
            self.total_squares + ratio * ratio * other.total_squares,
            self.is_integral and other.is_integral,
        )

    @property
    def negligible_weight(self) -> float:
        """The threshold at or below which a weight is treated as 0. It is always less than 1."""
        return min(WEIGHT_TOLERANCE * self.maximum, 0.5)

    @property
    def has_negligible_weights(self) -> bool:
        """Whether any weight is at most `negligible_weight`."""
        return self.minimum <= self.negligible_weight


def summarize_weights(weights: FloatArray | None) -> WeightSummary:
    """Return the summary of positive `weights`, which is empty for None."""
    if weights is None or not len(weights):
        return WeightSummary()
    maximum = float(weights.max())
    with np.errstate(under="ignore"):
        relative_weights = weights / maximum
        total_squares = float(np.square(relative_weights).sum())
    is_integral = bool((np.abs(weights - np.rint(weights)) / WEIGHT_TOLERANCE <= weights).all())
    return WeightSummary(
        row_count=len(weights),
        minimum=float(weights.min()),
        maximum=maximum,
        total=float(relative_weights.sum()),
        total_squares=total_squares,
        is_integral=is_integral,
    )


def _find_unit_steps(differences: FloatArray) -> NDArray[np.bool_]:
    """Return a mask of the `differences` that equal one grid step.

    `differences` are between the sorted distinct values of a column. Histogram bin centers, whose
    spacing is constant or changes gradually, are all one step apart. Rounded values differ by
    multiples of their step. For other columns the mask is all false.
    """
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        ratios = differences[1:] / differences[:-1]
        multiples = differences / np.fmin.reduce(differences, initial=np.inf)
        is_multiple = np.abs(multiples - np.rint(multiples)) < STEP_MULTIPLE_TOLERANCE
    is_gradual = (ratios < MAX_BIN_RATIO) & (ratios > 1 / MAX_BIN_RATIO)
    is_step = np.zeros(len(differences), np.bool_)
    if 3 * np.count_nonzero(is_gradual) > 2 * len(is_gradual):
        is_step[:] = ~np.isnan(differences)
    elif 2 * np.count_nonzero(is_multiple) > len(is_multiple):
        is_step[:] = multiples < 1.5
    return is_step


def _compute_grid_indices(column: NDArray[Any]) -> NDArray[np.uint64]:
    """Return a grid index for each value of `column`. Only values one step apart differ by 1."""
    levels, level_indices = np.unique(column, return_inverse=True)
    is_step = _find_unit_steps(np.diff(levels.astype(np.float64)))
    level_positions = np.r_[0, np.where(is_step, 1, 2).cumsum()]
    indices: NDArray[np.uint64] = level_positions[level_indices].astype(np.uint64)
    return indices


def _is_stratified_table(
    row_counts: IntArray, totals: FloatArray, lower: IntArray, upper: IntArray
) -> bool:
    """Return whether each grid point has one row per stratum, as in a table by age and sex.

    In such a table, the `row_counts` at the adjacent point indices `lower` and `upper` are equal.
    For independent observations they differ by Poisson noise, with a dispersion index of 1. Each
    pair is weighted by `totals[lower]`, because a table omits the rows with a count of 0.
    """
    if len(lower) < MIN_STRATIFIED_PAIRS or row_counts.mean() < MIN_MEAN_STRATA:
        return False
    squared_differences = np.square(row_counts[lower] - row_counts[upper])
    dispersions = squared_differences / (row_counts[lower] + row_counts[upper])
    return bool(np.average(dispersions, weights=totals[lower]) < MAX_STRATIFIED_DISPERSION)


def is_frequency_table(rows: NDArray[Any], counts: FloatArray, fraction: float) -> bool:
    """Return whether `rows` and the integer weights `counts` form a frequency table.

    In a frequency table, pairs of equal observations are about as frequent as pairs on adjacent
    grid points. The test compares the equal pairs implied by `counts` with the adjacent pairs along
    each column, and along the diagonal to cover positively correlated columns. Each distinct row
    must also occur once, or once per stratum.

    Args:
        rows: (m, d) A uniform sample of the rows.
        counts: (m,) The weights of `rows`.
        fraction: The probability that a row is in the sample.
    """
    # A linear hash of the grid indices, so that a step along a column adds a constant.
    steps = np.frombuffer(np.random.default_rng(0).bytes(8 * rows.shape[1]), np.uint64)
    hashes = np.zeros(len(rows), np.uint64)
    for column, step in zip(rows.T, steps, strict=True):
        hashes += _compute_grid_indices(column) * step
    points, point_indices, row_counts = np.unique(hashes, return_inverse=True, return_counts=True)

    totals = np.rint(np.bincount(point_indices, np.minimum(counts, MAX_TOTAL_FREQUENCY)))
    # Clipping prevents a point mass, as in a zero-inflated column, from dominating the pair counts.
    repeated_totals = totals[totals > 1]
    totals = np.minimum(totals, np.median(repeated_totals) if len(repeated_totals) else 1)
    equal_pair_count = totals @ (totals - 1)
    for step in np.r_[steps, steps.sum(keepdims=True)]:
        upper = np.minimum(points.searchsorted(points + step), len(points) - 1)
        lower = np.flatnonzero(points[upper] == points + step)
        upper = upper[lower]
        adjacent_pair_count = totals[lower] @ totals[upper] / fraction
        if equal_pair_count > MAX_PAIR_RATIO * adjacent_pair_count:
            continue
        if len(points) == len(rows) or _is_stratified_table(row_counts, totals, lower, upper):
            return True
    return False


def _infer_weight_type(summary: WeightSummary, read_rows: RowReader) -> tuple[str, str]:
    """Return the inferred weight type, and its reason as a clause for a diagnostic.

    If `summary.is_integral`, a sample from `read_rows` is tested with `is_frequency_table`.
    """
    if not summary.is_integral:
        return SAMPLING, "they are not all integers"
    row_count = summary.row_count
    target_size = max(MIN_SAMPLE_ROWS, int(SAMPLE_ROWS_PER_SQRT_ROW * math.sqrt(row_count)))
    sample_size = min(target_size, row_count)
    indices = np.arange(sample_size)
    if sample_size < row_count:
        indices = np.sort(np.random.default_rng(0).choice(row_count, sample_size, replace=False))
    rows, weights = read_rows(indices)
    if is_frequency_table(rows, weights, fraction=sample_size / row_count):
        return FREQUENCY, "the rows form a frequency table"
    return SAMPLING, "the rows do not form a frequency table"


class Weighting(NamedTuple):
    """The resolved type and scale factor of a dataset's weights, with their diagnostics."""

    weight_type: str | None = None  # None if there are no weights.
    scale: float | None = None  # The weight multiplier, or None if all scaled weights equal 1.
    notes: tuple[Diagnostic, ...] = ()


def _resolve_frequency_weights(summary: WeightSummary, reason: str | None) -> Weighting:
    total = summary.total * summary.maximum
    if not 1 - WEIGHT_TOLERANCE <= total <= MAX_TOTAL_FREQUENCY:
        raise InputError(
            f"The weights total {total:.6g}, but frequency weights must total between 1 and "
            f"{MAX_TOTAL_FREQUENCY:g}. Pass ",
            Option("weight_type", SAMPLING),
            ".",
        )
    if reason is None:
        return Weighting(FREQUENCY, 1.0)
    diagnostic = Diagnostic(
        DiagnosticKind.FREQUENCY_WEIGHTS,
        f"The weights are treated as frequency weights, because {reason}: n is their total, "
        f"{total:,.0f}. If each row is one observation, pass ",
        Option("weight_type", SAMPLING),
        ".",
    )
    return Weighting(FREQUENCY, 1.0, (diagnostic,))


def _resolve_sampling_weights(summary: WeightSummary, reason: str | None) -> Weighting:
    effective_size = summary.total**2 / summary.total_squares
    size_clause = (
        f"n is the effective sample size of the {summary.row_count:,} rows, "
        f"{round(effective_size, 1):,.10g}"
    )
    if reason is None:
        diagnostic = Diagnostic(
            DiagnosticKind.SAMPLING_WEIGHTS, f"With sampling weights, {size_clause}."
        )
    else:
        diagnostic = Diagnostic(
            DiagnosticKind.SAMPLING_WEIGHTS,
            f"The weights are treated as sampling weights, because {reason}: {size_clause}. "
            "If they count repeated observations, pass ",
            Option("weight_type", FREQUENCY),
            ".",
        )
    if summary.minimum == summary.maximum:
        return Weighting(SAMPLING, None, (diagnostic,))
    return Weighting(
        SAMPLING, summary.total / summary.total_squares / summary.maximum, (diagnostic,)
    )


def resolve_weights(
    summary: WeightSummary, weight_type: str | None, read_rows: RowReader
) -> Weighting:
    """Return the type and the scale of the weights that `summary` describes.

    Args:
        summary: Statistics of the weights of the kept rows.
        weight_type: "frequency", "sampling", or None to infer it from the weights and the rows.
        read_rows: Reads a sample of the rows, if the type is inferred from integer weights.
    """
    if weight_type is not None:
        check_choice("weight_type", weight_type, WEIGHT_TYPES)
    if not summary.row_count:
        return Weighting()
    if summary.is_integral and summary.maximum < MIN_DUPLICATING_WEIGHT:
        return Weighting(weight_type or FREQUENCY)  # The types are equivalent for unit weights.
    reason = None
    if weight_type is None:
        weight_type, reason = _infer_weight_type(summary, read_rows)
    if weight_type == FREQUENCY:
        return _resolve_frequency_weights(summary, reason)
    return _resolve_sampling_weights(summary, reason)


def scale_to_effective_size(weights: FloatArray) -> FloatArray:
    """Return sampling `weights` rescaled to sum to Kish's effective sample size."""
    scaled_weights: FloatArray = weights * (weights.sum() / np.square(weights).sum())
    return scaled_weights
