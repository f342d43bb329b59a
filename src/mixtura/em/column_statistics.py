"""Statistics of a row sample: the scale and quantization step of each column, and duplicates.

Duplicate rows, whether repeated or given as frequency weights, increase the total weight but not
the effective sample size.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Annotated, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mixtura._jit.decorators import jit, jit_internal
from mixtura._jit.intrinsics import allocate_array
from mixtura._jit.signatures import Arena, ArrayType, Bool2D, Float2D
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray, RecordArray
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import Dataset
from mixtura.em.recording import (
    MIN_PEAK_RATIO,
    MIN_PILE_ROWS,
    MIN_POINT_MASS_FRACTION,
    Recording,
    detect_recording,
)
from mixtura.io.tables import make_row_slices

STATISTICS_SAMPLE_SIZE = 4096
DENSITY_WINDOW_COUNT = 64  # into which a sorted column is divided, to estimate its median density
GAUSSIAN_MEDIAN_DENSITY = 0.32  # of the values of a standard normal distribution
VALUES_PER_TASK = 2**16  # that one thread sorts at a time
MIN_REPEATED_FRACTION = 0.9  # of a column's values, to estimate its step from repeated values
# A sampled column has no step if it is constant after trimming this many values from each end.
RARE_VALUE_COUNT = 10
STEP_TOLERANCE = 0.01  # in steps, for floating-point error
MIN_GRID_FRACTION = 0.75  # of the spacings of a quantized column. Imputed values may be off-grid.

# Duplication is significant if this fraction and this number of the distinct rows are repeated.
MIN_DUPLICATED_FRACTION = 0.05
MIN_DUPLICATED_ROWS = 20
MULTIPLICITY_CAP_QUANTILE = 0.995  # of the distinct rows, at which multiplicities are winsorized
MIN_DUPLICATION_FACTOR = 1.25  # A smaller factor is rounded to 1.

COLUMN_SUMMARY_DTYPE = np.dtype(
    [
        ("median", np.float64),
        ("variance", np.float64),
        ("robust_variance", np.float64),
        ("min_spacing", np.float64),  # between distinct values
        ("tie_count", np.int64),
        ("value_count", np.int64),  # of values that are not missing
    ]
)
ColumnSummaries: TypeAlias = Annotated[RecordArray, ArrayType(COLUMN_SUMMARY_DTYPE, 1)]


class DuplicateStatistics(NamedTuple):
    """Counts and multiplicities of the duplicate rows in a sample."""

    row_count: int
    distinct_row_count: int
    median_multiplicity: float = 1.0  # of the distinct rows; 1 if a coarse grid explains the ties
    is_continuous: bool = True  # whether independent observations are almost never equal
    mean_duplicate_count: float = 0.0  # duplicates per row; 0 unless duplication is significant


@dataclass(frozen=True)
class ColumnStatistics:
    """Per-column statistics of a row sample. Arrays have shape (d,) unless stated otherwise.

    Attributes:
        medians: The median of each column.
        variances: The variance of each column; 1 for a constant column.
        robust_variances: The variance within clusters, estimated from the median density. It is
            insensitive to outliers and to the distance between clusters.
        quantization_variances: step²/12, the variance that rounding adds; 0 without ties.
        min_variances: The smallest non-degenerate variance: `quantization_variances`, or less in a
            nearly constant column.
        sorted_columns: The observed values of each column, in ascending order.
        duplicates: The statistics of the duplicate rows.
        observed_mask: (n, d) The mask of the observed values; None if no value is missing.
        recordings: The columns that are discrete or have piles within a population, by index.
    """

    medians: FloatArray
    variances: FloatArray
    robust_variances: FloatArray
    quantization_variances: FloatArray
    min_variances: FloatArray
    sorted_columns: list[FloatArray] | FloatArray
    duplicates: DuplicateStatistics
    observed_mask: NDArray[np.bool_] | None
    recordings: Mapping[int, Recording] = field(default_factory=dict)

    @property
    def distinct_row_count(self) -> int:
        return self.duplicates.distinct_row_count

    @cached_property
    def four_values_observed_probability(self) -> float:
        """The approximate probability that four given values of a row are all observed."""
        if self.observed_mask is None:
            return 1.0
        return float(np.mean(self.observed_mask.mean(1) ** 4))

    @cached_property
    def min_observed_fraction(self) -> float:
        """The smallest fraction of observed values in a column."""
        if self.observed_mask is None:
            return 1.0
        return float(self.observed_mask.mean(0).min())

    @property
    def distance_scales(self) -> FloatArray:
        """The (d,) divisors of squared distances, in which one quantization step is at most 1."""
        return np.maximum(self.robust_variances, 12 * self.quantization_variances)

    def select_columns(self, indices: IntArray) -> Self:
        """Return the statistics of the columns at `indices`."""
        return replace(
            self,
            medians=self.medians[indices],
            variances=self.variances[indices],
            robust_variances=self.robust_variances[indices],
            quantization_variances=self.quantization_variances[indices],
            min_variances=self.min_variances[indices],
            sorted_columns=[self.sorted_columns[index] for index in indices],
            observed_mask=None if self.observed_mask is None else self.observed_mask[:, indices],
            recordings={
                position: self.recordings[index]
                for position, index in enumerate(indices.tolist())
                if index in self.recordings
            },
        )

    def is_frequency_peak(self, column: int, value: float) -> bool:
        """Return whether `column` is binary, or has a frequency peak at the value nearest `value`.

        A peak is over `MIN_PEAK_RATIO` times as frequent as each adjacent distinct value.
        """
        values, counts = np.unique(self.sorted_columns[column], return_counts=True)
        index = int(np.abs(values - value).argmin())
        neighbor_counts = np.r_[0, counts, 0][[index, index + 2]]
        return len(values) <= 2 or bool(counts[index] > MIN_PEAK_RATIO * neighbor_counts.max())

    def is_quantized(self, column: int) -> bool:
        """Return whether the spacings of the values of `column` are multiples of its step.

        Any column with a tie has a step, which bounds variances from below. A continuous column
        with exact zeros or a few duplicates therefore has a step, but is not quantized.
        """
        step = math.sqrt(12 * self.quantization_variances[column])
        if not step:
            return False
        if column in self.recordings and self.recordings[column].is_discrete:
            return True
        values, counts = np.unique(self.sorted_columns[column], return_counts=True)
        multiples = np.diff(values) / step
        is_on_grid = np.abs(multiples - np.rint(multiples)) < STEP_TOLERANCE
        # The smaller count of each pair keeps a point mass from dominating the average.
        pair_weights = np.minimum(counts[:-1], counts[1:])
        return bool(np.average(is_on_grid, weights=pair_weights) >= MIN_GRID_FRACTION)


def find_clipping_limits(column_statistics: ColumnStatistics) -> FloatArray:
    """Return the (2, d) lower and upper limits at which the columns are clipped; ∓∞ for none.

    A limit is the minimum or maximum of the sample, if values pile up there and a population
    adjoins it. The levels of a flag, a count or a single rating are not limits.
    """
    limits = np.tile([[-np.inf], [np.inf]], len(column_statistics.medians))
    for column, recording in column_statistics.recordings.items():
        limits[:, column] = recording.limits
    return limits


def _select_observed_rows(columns: list[int], block: DataBlock, _: slice) -> list[FloatArray]:
    """Return, for each of `columns`, the first rows of `block` where that column is observed."""
    rows = block.rows
    return [rows[~np.isnan(rows[:, column])][:DENSITY_WINDOW_COUNT] for column in columns]


def _merge_observed_rows(first: list[FloatArray], second: list[FloatArray]) -> list[FloatArray]:
    pairs = zip(first, second, strict=True)
    return [np.concatenate(pair)[:STATISTICS_SAMPLE_SIZE] for pair in pairs]


def sample_statistics_rows(dataset: Dataset) -> FloatArray:
    """Return the rows of `dataset` from which to compute column statistics, possibly as a view.

    The sample is independent of the user's seed. Rows are appended for each column that has fewer
    than two observed values in the sample.
    """
    sample_size = max(STATISTICS_SAMPLE_SIZE, 4 * dataset.shape[1])
    if dataset.expanded_row_count <= sample_size:  # Creating a generator would take longer.
        sample = dataset.expand_frequency_weights()
    else:
        sample = dataset.sample_rows(sample_size, np.random.default_rng(0))
    rows = sample.read_block().rows
    if not dataset.missing_per_row or len(rows) == dataset.expanded_row_count:
        return rows
    sparse_columns = np.flatnonzero(np.isnan(rows).sum(0) > len(rows) - 2).tolist()
    if not sparse_columns:
        return rows
    select_rows = partial(_select_observed_rows, sparse_columns)
    extra_rows = dataset.map_reduce(select_rows, _merge_observed_rows, 20 * len(sparse_columns))
    return np.concatenate([rows, *extra_rows])


@jit_internal
def _find_lower_median(values: FloatArray) -> float:
    """Return the lower median of `values`, or 0 if the array is empty.

    The array is short, so counting ranks is faster than sorting.
    """
    median_rank = (values.size - 1) // 2
    for value in values:
        smaller_count = 0
        not_larger_count = 0
        for i in range(values.size):
            smaller_count += values[i] < value
            not_larger_count += values[i] <= value
        if smaller_count <= median_rank < not_larger_count:
            return float(value)
    return 0.0


@jit_internal
def _estimate_robust_std(sorted_values: FloatArray, workspace: FloatArray) -> float:
    """Return the standard deviation of a Gaussian with the median density of `sorted_values`."""
    window_size = max(1, sorted_values.size // DENSITY_WINDOW_COUNT)
    window_count = 0
    for i in range(window_size, sorted_values.size, window_size):
        width = sorted_values[i] - sorted_values[i - window_size]
        if width > 0:
            workspace[window_count] = width
            window_count += 1
    median_width = _find_lower_median(workspace[:window_count])
    return median_width * (GAUSSIAN_MEDIAN_DENSITY * sorted_values.size / window_size)


@jit
def _fill_column_summaries(
    arena: Arena, sorted_columns: Float2D, epsilon: float, out: ColumnSummaries, is_tie: Bool2D
) -> None:
    """Write a `COLUMN_SUMMARY_DTYPE` record for each of `sorted_columns` to `out`.

    `is_tie[a, i]` is set if values i and i + 1 of column a are equal up to rounding error, for an
    input dtype with machine epsilon `epsilon`.
    """
    workspace = allocate_array(arena, (2 * DENSITY_WINDOW_COUNT,), np.float64)
    for a in range(len(sorted_columns)):
        n = sorted_columns.shape[1]
        while n > 1 and math.isnan(sorted_columns[a, n - 1]):
            n -= 1
        values = sorted_columns[a, :n]
        row_weight = 1 / n
        shifted_mean = 0.0
        for value in values:
            shifted_mean += (value - values[0]) * row_weight
        variance = 0.0
        for value in values:
            residual = value - values[0] - shifted_mean
            variance += residual * residual * row_weight
        if not variance:
            variance = 1.0
        std = min(_estimate_robust_std(values, workspace), math.sqrt(variance))

        min_spacing = math.inf
        tie_count = 0
        for i in range(1, n):
            spacing = values[i] - values[i - 1]
            # Arithmetic makes equal values differ slightly, as 0.1 + 0.2 does from 0.3.
            is_tie[a, i - 1] = spacing <= min(1e3 * epsilon * abs(values[i]), 1e-5 * std)
            if is_tie[a, i - 1]:
                tie_count += 1
            else:
                min_spacing = min(min_spacing, spacing)
        summary = out[a]
        summary["median"] = values[n // 2]
        summary["variance"] = variance
        summary["robust_variance"] = std * std if std > 1e-140 else variance
        summary["min_spacing"] = min_spacing
        summary["tie_count"] = tie_count
        summary["value_count"] = n


def summarize_columns(
    rows: FloatArray, epsilon: float, pool: ThreadPool
) -> tuple[FloatArray, RecordArray, NDArray[np.bool_]]:
    """Return the (d, n) sorted columns of `rows`, their (d,) summaries, and the (d, n) tie mask."""
    n, d = rows.shape
    sorted_columns = np.empty((d, n))
    summaries = np.empty(d, COLUMN_SUMMARY_DTYPE)
    is_tie = np.empty((d, n), np.bool_)

    def summarize_slice(indices: slice) -> None:
        columns = rows[:, indices].T.copy()
        columns.sort()  # NaN comes last.
        sorted_columns[indices] = columns
        _fill_column_summaries(
            sorted_columns[indices], epsilon, summaries[indices], is_tie[indices]
        )

    pool.map_items(summarize_slice, make_row_slices(sorted_columns, VALUES_PER_TASK))
    return sorted_columns, summaries, is_tie


def _compute_multiplicities(rows: FloatArray) -> IntArray:
    """Return the number of occurrences of each distinct row of `rows`, in ascending order."""
    values = np.ascontiguousarray(rows + 0.0)  # Adding 0.0 converts −0.0 to 0.0.
    keys = values.view("u8" if values[0].nbytes == 8 else f"V{values[0].nbytes}")
    return np.sort(np.unique(keys, return_counts=True)[1])


def _count_duplicates(rows: FloatArray, summaries: RecordArray) -> DuplicateStatistics:
    n = len(rows)
    tie_counts = summaries["tie_count"].astype(np.float64)
    if not tie_counts.all():
        return DuplicateStatistics(n, n)
    multiplicities = None
    if tie_counts.min() < n / 20:  # Two columns of minimal tie count often separate all rows.
        multiplicities = _compute_multiplicities(rows[:, np.argsort(tie_counts)[:2]])
    if multiplicities is None or len(multiplicities) < n:
        multiplicities = _compute_multiplicities(rows)
    distinct_count = len(multiplicities)

    level_counts = summaries["value_count"] - tie_counts
    log_grid_size = np.log(level_counts).sum()
    # On a coarse grid, independent observations are often equal.
    if log_grid_size <= math.log(10 * distinct_count):
        return DuplicateStatistics(n, distinct_count, is_continuous=False)
    max_distinct_fraction = (level_counts / summaries["value_count"]).max()
    has_high_cardinality_column = max_distinct_fraction * n > 0.9 * distinct_count
    is_continuous = bool(
        log_grid_size > 2.5 * math.log(distinct_count) or has_high_cardinality_column
    )
    median = float(multiplicities[(distinct_count - 1) // 2])
    min_duplicated_count = max(MIN_DUPLICATED_FRACTION * distinct_count, MIN_DUPLICATED_ROWS)
    if not is_continuous or np.count_nonzero(multiplicities > 1) < min_duplicated_count:
        return DuplicateStatistics(n, distinct_count, median, is_continuous)

    multiplicities = multiplicities[multiplicities <= max(MIN_POINT_MASS_FRACTION * n, median)]
    cap = multiplicities[int(MULTIPLICITY_CAP_QUANTILE * len(multiplicities))]
    multiplicities = np.minimum(multiplicities, cap)
    mean_multiplicity = float(np.square(multiplicities).sum() / multiplicities.sum())
    return DuplicateStatistics(n, distinct_count, median, is_continuous, mean_multiplicity - 1)


def estimate_weighted_multiplicity(dataset: Dataset, duplicates: DuplicateStatistics) -> float:
    """Return Σw²/Σw (Kish 1965) over the row multiplicities w in `dataset`.

    The estimate is extrapolated from `duplicates`, the statistics of a sample.
    """
    factor = 1 + duplicates.mean_duplicate_count * dataset.expanded_row_count / duplicates.row_count
    return factor if factor >= MIN_DUPLICATION_FACTOR else 1.0


def _estimate_grid_step(sorted_values: FloatArray, is_tie: NDArray[np.bool_]) -> float:
    """Return the median spacing of the repeated values in `sorted_values`.

    `is_tie` marks equal adjacent values. The result is 0 if fewer than three distinct values are
    repeated, or if the repeated values are less than `MIN_REPEATED_FRACTION` of all values.
    """
    run_starts = np.flatnonzero(np.r_[True, ~is_tie])
    run_lengths = np.diff(run_starts, append=len(sorted_values))
    is_repeated = run_lengths > 1
    spacings = np.diff(sorted_values[run_starts[is_repeated]])
    repeated_count = run_lengths[is_repeated].sum()
    if len(spacings) < 2 or repeated_count < MIN_REPEATED_FRACTION * len(sorted_values):
        return 0.0
    nearest_spacings = np.minimum(np.r_[np.inf, spacings], np.r_[spacings, np.inf])
    return float(np.sort(nearest_spacings)[len(spacings) // 2])


def _has_positive_trimmed_range(sorted_values: FloatArray) -> bool:
    if len(sorted_values) <= 2 * RARE_VALUE_COUNT + 1:
        return False
    return bool(sorted_values[RARE_VALUE_COUNT] < sorted_values[-1 - RARE_VALUE_COUNT])


def _is_flag(sorted_values: FloatArray) -> bool:
    """Return whether `sorted_values` are all 0 or 1, with at least two of each."""
    zero_count = np.count_nonzero(sorted_values == 0)
    one_count = np.count_nonzero(sorted_values == 1)
    return bool(min(zero_count, one_count) >= 2 and zero_count + one_count == len(sorted_values))


def compute_column_statistics(
    rows: FloatArray, epsilon: float, pool: ThreadPool
) -> ColumnStatistics:
    """Return the column statistics of the (n, d) `rows`, computed on `pool`.

    `epsilon` is the machine epsilon of the input dtype.
    """
    n, d = rows.shape
    table, summaries, is_tie = summarize_columns(rows, epsilon, pool)
    variances = summaries["variance"].copy()
    tie_counts = summaries["tie_count"]
    value_counts = summaries["value_count"]
    lengths = value_counts.tolist()
    observed_mask = ~np.isnan(rows) if min(lengths) < n else None
    sorted_columns = [table[a, :length] for a, length in enumerate(lengths)]

    duplicates = DuplicateStatistics(n, n)
    quantization_variances = min_variances = np.zeros(d)
    recordings = {}
    if np.count_nonzero(tie_counts):
        duplicates = _count_duplicates(rows, summaries)
        steps = summaries["min_spacing"]
        if duplicates.median_multiplicity == 1:  # A few values may be off the grid.
            for a in np.flatnonzero(tie_counts > value_counts / 2).tolist():
                grid_step = _estimate_grid_step(sorted_columns[a], is_tie[a, : lengths[a] - 1])
                steps[a] = max(steps[a], grid_step)
        has_step = (tie_counts > 0) & (tie_counts < value_counts - 1)
        if n >= STATISTICS_SAMPLE_SIZE:
            has_step &= [
                _has_positive_trimmed_range(column) or _is_flag(column) for column in sorted_columns
            ]
        if duplicates.distinct_row_count <= min(d + 1, n / MIN_PEAK_RATIO):
            has_step[:] = False  # The few distinct rows are point masses, not grid points.
        multiplicity = 1 + duplicates.mean_duplicate_count
        for a in np.flatnonzero(has_step & (tie_counts >= MIN_PILE_ROWS - 1)).tolist():
            ties = is_tie[a, : lengths[a] - 1]
            if recording := detect_recording(sorted_columns[a], ties, steps[a], multiplicity):
                recordings[a] = recording
                steps[a] = max(steps[a], recording.step)
        quantization_variances = np.square(np.where(has_step, steps, 0)) / 12
        # A rare indicator has a variance below step²/12 without being degenerate.
        min_variances = np.minimum(quantization_variances, variances / 3)
    return ColumnStatistics(
        medians=summaries["median"].copy(),
        variances=variances,
        robust_variances=summaries["robust_variance"].copy(),
        quantization_variances=quantization_variances,
        min_variances=min_variances,
        sorted_columns=sorted_columns,
        duplicates=duplicates,
        observed_mask=observed_mask,
        recordings=recordings,
    )
