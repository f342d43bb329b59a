"""How the values of a column were recorded: as discrete levels, or with piles of equal values.

A *pile* is a value that is far more frequent than its neighbors. It is a *point mass* if the other
values stay away from it. Otherwise it belongs to the population around it, and at the minimum or
maximum of the column it is a *clipping limit*. The *basins* of a column are the intervals between
the significant minima of its density.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.em.basins import find_basin_edges

# Piles

MIN_PILE_ROWS = 5
MIN_PEAK_RATIO = 5  # of the frequency of an interior pile to that of its neighbors
MIN_EDGE_RATIO = 1.5  # the same for a pile at the minimum or maximum
MIN_EDGE_Z_SCORE = 4  # of the count of such a pile, for a Poisson count like its neighbors'
EDGE_NEIGHBOR_COUNT = 3  # distinct values with which that pile is compared
# An interior pile has at least max(fraction × n, min(factor × √n, small-data fraction × n)) rows.
MIN_POINT_MASS_FRACTION = 0.05
POINT_MASS_SQRT_FACTOR = 2
SMALL_DATA_POINT_MASS_FRACTION = 0.25
# Values adjoin a pile if, of the nearest ones, this fraction lies in the first quarter of their
# span. It is 0.25 for a constant density, and about 0.2 in the tail of a clipped Gaussian.
MIN_ADJOINING_FRACTION = 0.07
MIN_NEAREST_VALUES = 20

# Discrete columns. Level counts are effective ones, 1 / Σp², about 3.5 per standard deviation.

MAX_DISCRETE_LEVELS = 11  # up to which any grid is discrete
MAX_SCALE_LEVELS = 30  # up to which a grid is discrete if an end level is frequent
MAX_COUNT_LEVELS = 150  # up to which counts are discrete
MIN_ROWS_PER_LEVEL = 4
MIN_ROWS_PER_SCALE_LEVEL = 12
MIN_END_LEVEL_FRACTION = 0.03  # of the rows, for a frequent end level
# Integers that start far from 0 are counts if variance / mean is near 1, up to this mean.
MAX_POISSON_MEAN = 60
POISSON_DISPERSION_TOLERANCE = 0.3
MIN_INTEGER_FRACTION = 0.7  # of the values of a count. Imputed values may be fractional.
MAIN_LEVEL_FRACTION = 0.8  # of the rows, whose levels determine the step. Others may be off-grid.
IMPUTED_MEAN_TOLERANCE = 0.1  # in standard deviations
SPACING_TOLERANCE = 0.05  # relative difference up to which two spacings are equal

# A transformed grid: most ratios of adjacent spacings differ from 1, by less than a missing level.
MAX_SPACING_RATIO = 1.8  # That of the logarithms of 1, 2 and 3 is 1.71.
MIN_SPACING_CHANGE = 1e-3  # A smaller one is floating-point error.
MIN_SMOOTH_FRACTION = 0.6  # It is 0.29 for the spacings of continuous values.
MIN_SMOOTH_RATIOS = 6
MIN_WARP_FACTOR = 2.5  # of the widest spacing to the narrowest
# No level or pile resolves a variance below this fraction of the variance of its basin.
LEVEL_VARIANCE_FRACTION = 0.25

INVERSE_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples are equidistributed modulo 1.


class Recording(NamedTuple):
    """A column that is discrete, or that has piles within its populations."""

    step: float  # between the levels of a discrete column; 0 for any other column
    limits: tuple[float, float]  # the clipping limits; −∞ and ∞ for none
    # The piles that are not point masses, and the end levels of a discrete column except a flag.
    piles: FloatArray
    basin_edges: FloatArray  # (b − 1,) ascending. A point mass is a basin of its own.
    basin_variances: FloatArray  # (b,) of the values in each basin; 0 for a point mass

    @property
    def is_discrete(self) -> bool:
        return self.step > 0

    @property
    def level_variances(self) -> FloatArray:
        """The (b,) latent variance that a level or a pile in each basin stands for."""
        return LEVEL_VARIANCE_FRACTION * self.basin_variances

    def find_basins(self, values: FloatArray) -> IntArray:
        """Return the index of the basin of each of `values`."""
        return self.basin_edges.searchsorted(values)

    def get_level_variances(self, values: FloatArray) -> FloatArray:
        """Return the latent variance that a level or a pile at each of `values` stands for."""
        return self.level_variances[self.find_basins(values)]

    def is_at_level(self, values: FloatArray, tolerances: FloatArray | float) -> NDArray[np.bool_]:
        """Return the mask of the `values` at a level or, within `tolerances`, at a pile.

        A point mass is neither.
        """
        if self.is_discrete:
            return self.get_level_variances(values) > 0
        return self.is_at_pile(values, tolerances)

    def is_at_pile(self, values: FloatArray, tolerances: FloatArray | float) -> NDArray[np.bool_]:
        """Return the mask of the `values` that are within `tolerances` of one of `piles`."""
        distances = np.abs(values - self.piles[:, None])
        return np.asarray((distances <= tolerances).any(0))


class Levels(NamedTuple):
    """The distinct values of a column in ascending order, and their frequencies."""

    values: FloatArray
    counts: IntArray


def compute_min_point_mass_count(n: float) -> float:
    """Return the minimum number of equal values among `n` rows that counts as a point mass."""
    small_data_count = min(
        POINT_MASS_SQRT_FACTOR * math.sqrt(n), SMALL_DATA_POINT_MASS_FRACTION * n
    )
    return max(MIN_POINT_MASS_FRACTION * n, small_data_count)


def detect_recording(
    sorted_values: FloatArray, is_tie: NDArray[np.bool_], min_step: float, multiplicity: float
) -> Recording | None:
    """Return how `sorted_values` were recorded, or None if they can be treated as continuous.

    `is_tie` marks equal adjacent values, and `min_step` is a lower bound of the quantization step.
    `multiplicity` is the typical number of copies of a row.
    """
    run_bounds = np.flatnonzero(np.concatenate(([True], ~is_tie, [True])))
    levels = Levels(sorted_values[run_bounds[:-1]], run_bounds[1:] - run_bounds[:-1])
    if levels.counts.max() < MIN_PILE_ROWS:
        return None
    level_count = _count_effective_levels(levels.counts)
    is_count = level_count <= MAX_COUNT_LEVELS and min_step <= 1 and _is_count(sorted_values)
    is_discrete = is_count or level_count <= MAX_DISCRETE_LEVELS or _is_scale(levels, level_count)
    warped_step = _find_warped_step(levels) if level_count <= MAX_COUNT_LEVELS else 0.0
    is_discrete |= warped_step > 0
    if not is_discrete and not _may_have_pile(levels.counts):
        return None
    step = max(min_step, _estimate_level_step(levels)) if is_discrete else min_step

    piles = []
    point_mass_intervals = []
    for index in _find_piles(levels, step, multiplicity, is_discrete and not warped_step):
        bounds = run_bounds[index : index + 2]
        interval = _find_isolating_interval(sorted_values, bounds, max(step, warped_step))
        if interval is None:
            piles.append(levels.values[index])
        elif levels.counts[index] >= compute_min_point_mass_count(len(sorted_values)):
            point_mass_intervals.append(interval)
    if not (is_discrete or piles):
        return None

    can_be_clipped = level_count > (MAX_SCALE_LEVELS if is_count else MAX_DISCRETE_LEVELS)
    lowest, highest = levels.values[[0, -1]].tolist()
    limits = (
        lowest if can_be_clipped and lowest in piles else -math.inf,
        highest if can_be_clipped and highest in piles else math.inf,
    )
    if is_discrete and highest - lowest > 1.5 * step:
        piles = sorted({lowest, highest, *piles})
    spread_values = _spread_levels(levels, warped_step) if warped_step else sorted_values
    minima = find_basin_edges(spread_values, step, multiplicity)
    edges, variances = _divide_into_basins(sorted_values, step, minima, point_mass_intervals)
    return Recording(step if is_discrete else 0.0, limits, np.array(piles), edges, variances)


def _divide_into_basins(
    sorted_values: FloatArray,
    step: float,
    edges: list[float],
    point_mass_intervals: list[tuple[float, float]],
) -> tuple[FloatArray, FloatArray]:
    """Return `edges` with those of the point masses, and the variance in each resulting basin."""
    for low, high in point_mass_intervals:
        edges = [edge for edge in edges if not low < edge < high] + [low, high]
    sorted_edges = np.array(sorted(filter(math.isfinite, edges)))
    basins = np.split(sorted_values, sorted_values.searchsorted(sorted_edges))
    variances = np.array([basin.var() if len(basin) else 0.0 for basin in basins])
    if len(basins) > 1:  # A separate basin that is nearly constant is a point mass too.
        variances[variances < step**2 / 12] = 0
    for low, _ in point_mass_intervals:
        variances[sorted_edges.searchsorted(low, "right")] = 0
    return sorted_edges, variances


# Discrete columns


def _count_effective_levels(counts: IntArray) -> float:
    """Return 1 / Σp² over the repeated levels with `counts`, or ∞ if few values are repeated.

    The most frequent level is excluded, because it may be a pile in a continuous column.
    """
    other_counts = np.sort(counts)[:-1]
    repeated_counts = other_counts[other_counts > 1]
    repeated_total = int(repeated_counts.sum())
    if 2 * repeated_total <= other_counts.sum():
        return 1.0 if len(counts) == 2 else math.inf
    level_count = repeated_total**2 / int(repeated_counts @ repeated_counts)
    row_count = repeated_total if len(repeated_counts) > 2 else counts.sum()
    return level_count if row_count >= MIN_ROWS_PER_LEVEL * level_count else math.inf


def _is_count(sorted_values: FloatArray) -> bool:
    """Return whether `sorted_values` are integers that start near 0 or have Poisson dispersion."""
    if sorted_values[0] < 0 or np.mean(sorted_values % 1 == 0) < MIN_INTEGER_FRACTION:
        return False
    variance = sorted_values.var()
    mean = sorted_values.mean()
    is_poisson = (
        mean <= MAX_POISSON_MEAN and abs(variance / mean - 1) < POISSON_DISPERSION_TOLERANCE
    )
    return bool(is_poisson or sorted_values[0] ** 2 <= variance)


def _is_scale(levels: Levels, level_count: float) -> bool:
    """Return whether `levels`, effectively `level_count`, are those of a bounded scale."""
    n = levels.counts.sum()
    if level_count > min(MAX_SCALE_LEVELS, n / MIN_ROWS_PER_SCALE_LEVEL):
        return False
    return bool(levels.counts[[0, -1]].max() >= MIN_END_LEVEL_FRACTION * n)


def _find_warped_step(levels: Levels) -> float:
    """Return the widest step if `levels` are a transformed grid, such as log counts; otherwise 0.

    The spacings of such a grid change smoothly, and by a large factor. No single step describes its
    rounding.
    """
    spacings = np.diff(levels.values[levels.counts >= MIN_PILE_ROWS])
    ratios = spacings[1:] / spacings[:-1]
    is_smooth = (ratios > 1 / MAX_SPACING_RATIO) & (ratios < MAX_SPACING_RATIO)
    is_smooth &= np.abs(ratios - 1) > MIN_SPACING_CHANGE
    if np.count_nonzero(is_smooth) < max(MIN_SMOOTH_FRACTION * len(ratios), MIN_SMOOTH_RATIOS):
        return 0.0
    smooth_spacings = np.r_[spacings[:-1][is_smooth], spacings[1:][is_smooth]]
    widest_step = float(smooth_spacings.max())
    return widest_step if widest_step > MIN_WARP_FACTOR * smooth_spacings.min() else 0.0


def _spread_levels(levels: Levels, max_step: float) -> FloatArray:
    """Return the rows of `levels`, spread evenly over intervals of at most `max_step`."""
    half_spacings = np.minimum(np.diff(levels.values), max_step) / 2
    below = np.r_[half_spacings[0], half_spacings]
    widths = below + np.r_[half_spacings, half_spacings[-1]]
    indices = np.arange(len(widths)).repeat(levels.counts)
    ranks = np.arange(len(indices)) - (levels.counts.cumsum() - levels.counts)[indices]
    offsets = widths[indices] * (ranks + 0.5) / levels.counts[indices]
    return np.asarray((levels.values - below)[indices] + offsets)


def _estimate_level_step(levels: Levels) -> float:
    """Return the median spacing of the most frequent `levels`, without any imputed mean."""
    values, counts = levels
    order = np.argsort(-counts, kind="stable")
    other_counts = np.where(counts > 1, counts, 0)[order[1:]].cumsum()
    main_count = 2 + other_counts.searchsorted(MAIN_LEVEL_FRACTION * other_counts[-1])
    mean = np.average(values, weights=counts)
    std = math.sqrt(np.average(np.square(values - mean), weights=counts))
    main_values = np.sort(values[order[: max(main_count, 3)]])
    index = int(np.abs(main_values - mean).argmin())
    is_near_mean = abs(main_values[index] - mean) < IMPUTED_MEAN_TOLERANCE * std
    if is_near_mean and 0 < index < len(main_values) - 1:
        below, above = np.diff(main_values[index - 1 : index + 2])
        if not math.isclose(below, above, rel_tol=SPACING_TOLERANCE):
            main_values = np.delete(main_values, index)
    spacings = np.sort(np.diff(main_values))
    return float(spacings[(len(spacings) - 1) // 2])


# Piles


def _may_have_pile(counts: IntArray) -> bool:
    """Return False if the `counts` of distinct values rule out a pile, which is a fast test."""
    if max(counts[0], counts[-1]) >= MIN_PILE_ROWS:
        return True
    return bool(counts.max() >= compute_min_point_mass_count(int(counts.sum())))


def _find_piles(levels: Levels, step: float, multiplicity: float, is_discrete: bool) -> list[int]:
    """Return the indices of the piles in `levels`.

    The neighbors of a level are the values within one `step` on a side if the column `is_discrete`,
    and otherwise the adjacent distinct values.
    """
    values, counts = levels
    if is_discrete:
        cumulative = np.concatenate(([0], counts.cumsum()))
        below = cumulative[:-1] - cumulative[values.searchsorted(values - 1.5 * step)]
        above = cumulative[values.searchsorted(values + 1.5 * step)] - cumulative[1:]
    else:
        padded_counts = np.concatenate(([0], counts, [0]))
        below = padded_counts[:-2]
        above = padded_counts[2:]
    is_pile = counts > MIN_PEAK_RATIO * np.maximum(below, above)
    is_pile &= counts >= compute_min_point_mass_count(int(counts.sum()))
    is_pile[0] |= _has_edge_pile(counts / multiplicity)
    is_pile[-1] |= _has_edge_pile(counts[::-1] / multiplicity)
    indices: list[int] = np.flatnonzero(is_pile).tolist()
    return indices


def _has_edge_pile(counts: FloatArray) -> bool:
    """Return whether the first of `counts` is significantly larger than the next ones."""
    expected = max(counts[1 : 1 + EDGE_NEIGHBOR_COUNT].max(), 1)
    min_count = max(MIN_EDGE_RATIO * expected, expected + MIN_EDGE_Z_SCORE * math.sqrt(expected))
    return bool(counts[0] >= min_count)


def _find_isolating_interval(
    sorted_values: FloatArray, bounds: IntArray, step: float
) -> tuple[float, float] | None:
    """Return a nearly empty interval around a pile, or None if other values adjoin the pile.

    The pile is `sorted_values[bounds[0] : bounds[1]]`, and `step` is the quantization step.
    """
    start, stop = bounds.tolist()
    value = float(sorted_values[start])
    margin_below = _measure_empty_margin(value - sorted_values[:start][::-1], stop - start, step)
    margin_above = _measure_empty_margin(sorted_values[stop:] - value, stop - start, step)
    return (value - margin_below, value + margin_above) if margin_below and margin_above else None


def _measure_empty_margin(distances: FloatArray, pile_count: int, step: float) -> float:
    """Return the width of a nearly empty margin beside a pile of `pile_count` rows, or 0 if none.

    `distances` are those of the values on one side, ascending. As many of them as the pile has rows
    set the scale, so that a small pile may lie in a thin tail, but a large one may not.
    """
    if not len(distances):
        return math.inf
    nearest_count = max(min(pile_count, len(distances) // 4), MIN_NEAREST_VALUES)
    # Each rounded value is spread over its interval.
    offsets = step * (np.arange(1, len(distances) + 1) * INVERSE_GOLDEN_RATIO % 1)
    nearest = np.sort(distances - offsets)[:nearest_count]
    margin = float(nearest[-1]) / 4
    adjoining_count = np.count_nonzero(nearest <= margin)
    is_empty = adjoining_count <= max(MIN_ADJOINING_FRACTION * nearest_count - 1, 0)
    return margin if is_empty and distances[adjoining_count] > 1.5 * step else 0.0
