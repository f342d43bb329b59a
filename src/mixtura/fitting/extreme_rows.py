"""The support of the noise component: the bounding box of the data without its extreme rows.

One extreme value could enlarge the box so that the noise density is too low to absorb outliers.
Extreme rows are therefore assigned to the noise before the fit, and are excluded from EM.

Boxes and ranges have shape (2, d): the lower bounds, and then the upper bounds.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import is_outside_box
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.formatting import format_count
from mixtura._utils.messages import Diagnostic, DiagnosticKind, MessagePart, RowIndex
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import Dataset
from mixtura.data.labels import UNKNOWN_LABEL
from mixtura.data.ranges import FLOAT64_RANGE, compute_column_bounds, merge_bounds
from mixtura.data.validated_data import (
    ValidatedData,
    create_unchecked_dataset,
    find_rows_outside,
    remove_rows,
)
from mixtura.em.column_statistics import sample_statistics_rows
from mixtura.fitting.config import FitConfig
from mixtura.model.parameters import NO_BOX

TAIL_FRACTION = 0.1  # The fraction of a column's values, at each end, that can be extreme.
MIN_COLUMN_VALUES = 10  # Fewer values give no reliable central range.
# Sorted values are distant if the spacing before them exceeds this multiple of the preceding range.
MAX_SPACING = 5.0
# Distant values are a cluster, and not extreme, if there are at least this many of them, and their
# interquartile range is at most this fraction of the spacing before them.
MIN_CLUSTER_VALUES = 5
MAX_CLUSTER_IQR = 0.05
MAX_TRIMMED_ROWS = 256  # The number of outermost rows whose effect on the volume is evaluated.
MAX_LISTED_ROWS = 8  # The number of row indices in the diagnostic.
# The cost per value of each pass, which determines its block size.
EXTENT_FLOPS = 200
TRIMMING_FLOPS = 40
COMPARISON_FLOPS = 20


# Separation of the extreme rows


@dataclass(frozen=True)
class Inliers:
    """The input of a fit without its extreme rows. Only a fit with noise has extreme rows.

    Attributes:
        data: The remaining rows.
        config: The configuration, with its per-row arrays restricted to the rows of `data`.
        noise_box: The box over all columns, in the format of `PackedMixture.noise_box`.
        box_has_all_rows: Whether the inner box contains every row of the input.
        weight_scale: The factor that scales the fitted component weights, so that the noise weight
            includes the extreme rows.
    """

    data: ValidatedData
    config: FitConfig
    noise_box: FloatArray
    box_has_all_rows: bool = True
    weight_scale: float = 1.0


def separate_extreme_rows(data: ValidatedData, config: FitConfig, pool: ThreadPool) -> Inliers:
    """Return the `Inliers` of `data`: its rows and `config` without extreme rows, and the box."""
    dataset = create_unchecked_dataset(data, pool, config.label_components)
    if not config.noise:
        return Inliers(data, config, noise_box=NO_BOX)
    extent = compute_extent(dataset)
    unfiltered = Inliers(data, config, noise_box=extent)
    bounds = find_noise_bounds(dataset, extent)
    if bounds is None:
        return unfiltered
    extreme_indices = find_rows_outside(dataset, bounds.limits)
    extreme_count = len(extreme_indices)
    if extreme_count == 0:
        noise_box = _nest_boxes(bounds.box, extent)
        return replace(unfiltered, noise_box=noise_box, box_has_all_rows=False)
    # With heavy tails in many columns, most rows can have a distant value. No row is then removed.
    if dataset.shape[0] - extreme_count < max(extreme_count, config.k):
        return unfiltered

    inlier_data = remove_rows(data, extreme_indices, bounds.limits)
    note = _describe_extreme_rows(data, extreme_indices)
    inlier_data = replace(inlier_data, notes=(*data.notes, note))
    inlier_dataset = create_unchecked_dataset(inlier_data, pool)
    has_fixed_weight = config.fixed is not None and config.fixed.has_weight.any()
    inlier_fraction = inlier_dataset.total_weight / dataset.total_weight
    return Inliers(
        data=inlier_data,
        config=_remove_config_rows(config, data, extreme_indices),
        noise_box=_nest_boxes(bounds.box, compute_extent(inlier_dataset)),
        box_has_all_rows=False,
        weight_scale=1.0 if has_fixed_weight else inlier_fraction,
    )


def _remove_config_rows(config: FitConfig, data: ValidatedData, indices: IntArray) -> FitConfig:
    """Return `config` without the entries at `indices` in its arrays over the rows of `data`."""
    if isinstance(config.init, np.ndarray):
        config = replace(config, init=np.delete(config.init, indices))
    if config.label_components is not None and data.has_row_labels:
        config = replace(config, label_components=np.delete(config.label_components, indices))
    return config


def _describe_extreme_rows(data: ValidatedData, indices: IntArray) -> Diagnostic:
    index_list: list[MessagePart] = []
    for index in data.get_input_indices(indices[:MAX_LISTED_ROWS]).tolist():
        index_list += [", " if index_list else "", RowIndex(index)]
    if len(indices) > MAX_LISTED_ROWS:
        index_list.append(", and more")
    return Diagnostic(
        DiagnosticKind.EXTREME_ROWS,
        f"Assigned {format_count(len(indices), 'row')} with an extreme value to the noise, outside "
        "its box: ",
        *index_list,
        ".",
    )


def _nest_boxes(box: FloatArray, extent: FloatArray) -> FloatArray:
    """Return `box` clipped to `extent`, followed by `extent` as an outer box if it is larger.

    The rows of a distant cluster then have a low noise density, so a component can fit them.
    """
    inner_box = extent.clip(*box)
    return inner_box if (inner_box == extent).all() else np.r_[inner_box, extent]


# Estimation of the bounds


class NoiseBounds(NamedTuple):
    box: FloatArray  # The support of the noise.
    limits: FloatArray  # `box` extended over distant clusters. A value outside it is extreme.


def compute_extent(dataset: Dataset) -> FloatArray:
    """Return the (2, d) minimum and maximum of each column of `dataset`."""
    row_flops = EXTENT_FLOPS * dataset.shape[1]
    extent = dataset.map_reduce(_compute_block_extent, merge_bounds, row_flops, on_device=True)
    return extent.astype(np.float64)


def _compute_block_extent(block: DataBlock, _: slice) -> FloatArray:
    return compute_column_bounds(block.rows, block.missing_per_row > 0)


@np.errstate(over="ignore")  # A spacing or a range that overflows still compares correctly.
def find_noise_bounds(dataset: Dataset, extent: FloatArray) -> NoiseBounds | None:
    """Return the noise bounds for `dataset`, or None if the noise box equals `extent`."""
    sample = np.sort(sample_statistics_rows(dataset).astype(np.float64), axis=0)
    sorted_columns = [column[~np.isnan(column)] for column in sample.T]
    central_ranges = np.array([_find_central_range(column) for column in sorted_columns]).T
    max_distances = MAX_SPACING * (central_ranges[1] - central_ranges[0])
    if (np.abs(extent - central_ranges) <= max_distances).all():
        return None

    # The sample omits most tail values, so a pass collects all values outside the sample's box.
    sample_box = _extend_ranges(sorted_columns, central_ranges).box
    row_flops = COMPARISON_FLOPS * dataset.shape[1]
    tails = dataset.map_concatenate(partial(_select_values_outside, sample_box), row_flops)
    column_bounds = _extend_ranges(tails, sample_box)
    limits = _trim_volume(dataset, column_bounds.limits, central_ranges)
    box = limits.clip(*column_bounds.box)
    if dataset.has_labels:  # A labeled row is never noise.
        limits = dataset.map_reduce(partial(_include_labeled_rows, limits), merge_bounds, row_flops)
    return None if (box == extent).all() else NoiseBounds(box=box, limits=limits)


def _select_values_outside(box: FloatArray, block: DataBlock, _: slice) -> list[FloatArray]:
    """Return, for each column of `block`, the values outside `box`."""
    is_outside = (block.rows < box[0]) | (block.rows > box[1])
    return [column[mask] for column, mask in zip(block.rows.T, is_outside.T, strict=True)]


def _include_labeled_rows(box: FloatArray, block: DataBlock, _: slice) -> FloatArray:
    """Return `box` extended to contain the labeled rows of `block`."""
    assert block.labels is not None
    labeled_rows = block.rows[block.labels != UNKNOWN_LABEL]
    return compute_column_bounds(np.r_[box, labeled_rows], block.missing_per_row > 0)


def _find_central_range(sorted_values: FloatArray) -> tuple[float, float]:
    """Return the minimum and maximum of `sorted_values`, trimmed by `TAIL_FRACTION` at each end."""
    if len(sorted_values) < MIN_COLUMN_VALUES:
        return sorted_values[0], sorted_values[-1]
    tail_length = int(TAIL_FRACTION * len(sorted_values))
    low = sorted_values[tail_length]
    high = sorted_values[-1 - tail_length]
    if low == high:  # One value dominates, as in a sparse column, so use the distinct values.
        distinct_values = np.unique(sorted_values)
        quartile_index = len(distinct_values) // 4
        low = min(low, distinct_values[quartile_index])
        high = max(high, distinct_values[-1 - quartile_index])
    return low, high


def _extend_ranges(columns: list[FloatArray], ranges: FloatArray) -> NoiseBounds:
    """Return the (2, d) `ranges` extended over the values in `columns` that are not extreme."""
    box = np.empty(ranges.shape)
    limits = np.empty(ranges.shape)
    for j, (values, (low, high)) in enumerate(zip(columns, ranges.T, strict=True)):
        box[0, j], limits[0, j] = np.negative(_find_upper_bounds(-values, -high, -low))
        box[1, j], limits[1, j] = _find_upper_bounds(values, low, high)
    return NoiseBounds(box=box, limits=limits)


def _find_upper_bounds(values: FloatArray, low: float, high: float) -> tuple[float, float]:
    """Return the upper bounds of `NoiseBounds.box` and `NoiseBounds.limits` for one column.

    The range from `low` to `high` is extended over the larger `values`. The box ends before the
    first distant value, and the limit is the largest value of the last distant cluster.
    """
    tail = np.r_[high, np.unique(values[values > high])]
    spacings = np.diff(tail)
    ranges = tail[:-1] - low
    is_distant = (spacings > MAX_SPACING * ranges) & (ranges > 0)
    if not is_distant.any():
        return tail[-1], tail[-1]

    box_end = tail[is_distant.argmax()]
    candidates = tail[1:]
    # The group that starts at a candidate extends over half of the spacing before it.
    group_stops = candidates.searchsorted(candidates + spacings / 2)
    group_sizes = group_stops - np.arange(len(group_stops))
    is_group_start = (
        (candidates > box_end)
        & (spacings > MAX_SPACING * (box_end - low))
        & (group_sizes >= MIN_CLUSTER_VALUES)
        & (np.abs(candidates) < FLOAT64_RANGE[1])
    )
    limit = box_end
    for start in np.flatnonzero(is_group_start):
        group = candidates[start : group_stops[start]]
        iqr = np.ptp(np.quantile(group, [0.25, 0.75]))
        if iqr <= MAX_CLUSTER_IQR * spacings[start]:
            limit = group[-1]
    return box_end, limit


def _trim_volume(dataset: Dataset, limits: FloatArray, central_ranges: FloatArray) -> FloatArray:
    """Return `limits` reduced to exclude the outermost rows of `dataset` that inflate its volume.

    Rows are excluded if they multiply the volume by more than 1 + `MAX_SPACING` per row, which is
    the effect of one distant value in one column. Smaller spacings in several columns can reduce
    the noise density by the same factor. Rows in a cluster are kept. Distances are measured from
    `central_ranges`.
    """
    from scipy.spatial.distance import cdist  # SciPy is slow to import.

    row_flops = TRIMMING_FLOPS * dataset.shape[1]
    extents_and_rows = dataset.map_concatenate(
        partial(_split_block_rows, limits, central_ranges), row_flops
    )
    extent, rows = _split_outermost_rows(np.concatenate(extents_and_rows), central_ranges)
    offsets = _compute_scaled_offsets(rows, central_ranges)
    points, point_indices = np.unique(offsets, axis=0, return_inverse=True)
    neighbor_counts = (cdist(points, points, "chebyshev") < MAX_SPACING / 2).sum(1)
    is_clustered = neighbor_counts[point_indices] >= MIN_CLUSTER_VALUES
    extent = compute_column_bounds(np.r_[extent, rows[is_clustered]], True)

    # Duplicates count once, so that frequency weights are equivalent to repeated rows.
    first_indices = np.sort(np.unique(point_indices, return_index=True)[1])
    rows = rows[first_indices[~is_clustered[first_indices]]]
    lows = np.fmin.accumulate(np.r_[extent[:1], rows])
    highs = np.fmax.accumulate(np.r_[extent[1:], rows])
    has_range = central_ranges[1] > central_ranges[0]
    log_volumes = np.log((highs - lows)[:, has_range]).sum(1)
    kept_count = (log_volumes - np.log1p(MAX_SPACING) * np.arange(len(lows))).argmin()
    return limits if kept_count == len(rows) else np.array([lows[kept_count], highs[kept_count]])


def _split_block_rows(
    limits: FloatArray, central_ranges: FloatArray, block: DataBlock, _: slice
) -> tuple[FloatArray, FloatArray]:
    return _split_outermost_rows(block.rows[~is_outside_box(block.rows, limits)], central_ranges)


def _split_outermost_rows(
    rows: FloatArray, central_ranges: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the bounding box of the inner `rows`, and the outermost rows by ascending distance.

    The distance is the largest scaled offset from `central_ranges`.
    """
    distances = np.abs(_compute_scaled_offsets(rows, central_ranges)).max(1)
    indices = np.flatnonzero(distances > MAX_SPACING)
    indices = indices[distances[indices].argsort(kind="stable")][-MAX_TRIMMED_ROWS:]
    inner_rows = np.delete(rows, indices, axis=0)
    return compute_column_bounds(np.r_[central_ranges, inner_rows], True), rows[indices]


@np.errstate(over="ignore", invalid="ignore")
def _compute_scaled_offsets(rows: FloatArray, central_ranges: FloatArray) -> FloatArray:
    """Return the (n, d) offsets of `rows` from `central_ranges`, in range widths; 0 for NaN."""
    lows, highs = central_ranges
    widths = np.where(highs > lows, highs - lows, np.inf)
    offsets: FloatArray = np.nan_to_num((rows - rows.clip(lows, highs)) / widths)
    return offsets
