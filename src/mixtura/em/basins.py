"""The significant minima of the density of one column, found on a histogram at several scales."""

import math

import numpy as np

from mixtura._utils.dtypes import FloatArray

MAX_BIN_COUNT = 128
TRIMMED_FRACTION = 0.002  # of the values at each end, so that outliers do not widen the bins
MAX_MINIMUM_RATIO = 0.8  # of the density at a minimum to that at the lower adjacent mode
# The difference of those two counts must exceed base + √(factor × ln windows) standard errors. The
# second term is about the range of the counts under a constant density.
BASE_Z_SCORE = 1.2
MULTIPLE_TESTING_FACTOR = 3


def find_basin_edges(sorted_values: FloatArray, step: float, multiplicity: float) -> list[float]:
    """Return the ascending locations of the significant density minima of `sorted_values`.

    `step` is their quantization step, and `multiplicity` the typical number of copies of a row. A
    single frequent value is not a mode.
    """
    trimmed_count = int(TRIMMED_FRACTION * len(sorted_values))
    values = sorted_values[trimmed_count : len(sorted_values) - trimmed_count]
    span = float(values[-1] - values[0])
    if span <= 2 * step:
        return []
    # A bin is a whole number of steps wide, or else some bins would hold more levels than others.
    width = step * math.ceil(span / step / MAX_BIN_COUNT)
    origin = float(values[0]) - step / 2
    counts = np.bincount(((values - origin) / width).astype(np.intp))
    padded_counts = np.concatenate(([0], counts, [0]))
    smoothed_counts = np.minimum(counts, np.maximum(padded_counts[:-2], padded_counts[2:]))
    # Only the modes are smoothed: a frequent value still fills a minimum.
    positions = _find_minima(counts / multiplicity, smoothed_counts / multiplicity)
    return [origin + width * position for position in positions]


def _sum_windows(counts: FloatArray, size: int) -> FloatArray:
    cumulative = np.concatenate(([0], counts.cumsum()))
    return cumulative[size:] - cumulative[:-size]


def _find_minima(counts: FloatArray, mode_counts: FloatArray) -> list[float]:
    """Return the ascending positions, in bins, of the significant minima of the histogram `counts`.

    The modes on either side of a minimum are taken from `mode_counts`. The histogram is divided
    recursively at the most significant minimum over all window sizes.
    """
    best_z_score = BASE_Z_SCORE
    best_position = 0.0
    size = 1
    while 3 * size <= len(counts):
        mode_sums = _sum_windows(mode_counts, size)
        left_modes = np.maximum.accumulate(mode_sums)[: -2 * size]
        right_modes = np.maximum.accumulate(mode_sums[::-1])[::-1][2 * size :]
        modes = np.minimum(left_modes, right_modes)
        sums = _sum_windows(counts, size)[size:-size]
        # For a Poisson count c, √(c + 3/8) has variance 1/4 (Anscombe's transform).
        z_scores = math.sqrt(2) * (np.sqrt(modes + 3 / 8) - np.sqrt(sums + 3 / 8))
        z_scores -= math.sqrt(MULTIPLE_TESTING_FACTOR * math.log(len(counts) / size))
        z_scores[sums > MAX_MINIMUM_RATIO * modes] = 0
        if z_scores.max() > best_z_score:
            best_z_score = z_scores.max()
            indices = np.flatnonzero(z_scores == best_z_score)
            best_position = int(indices[len(indices) // 2]) + 1.5 * size
        size *= 2
    if not best_position:
        return []
    cut = int(best_position)
    left = _find_minima(counts[:cut], mode_counts[:cut])
    right = _find_minima(counts[cut:], mode_counts[cut:])
    return [*left, best_position, *(cut + position for position in right)]
