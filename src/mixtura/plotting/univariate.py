"""Plots of one column."""

import numpy as np
from matplotlib.axes import Axes

from mixtura._utils.dtypes import FloatArray
from mixtura.plotting.data import HistogramData, UncertaintyCurveData
from mixtura.plotting.scales import set_axis_scale, to_axis_units
from mixtura.plotting.style import (
    HISTOGRAM_COLOR,
    annotate_cluster,
    get_color,
    get_or_create_axes,
    label_axes,
)

MIN_BINS = 10
MAX_BINS = 150
BINS_PER_COMPONENT = 4
MIN_RELATIVE_DENSITY = 2e-4  # A Gaussian's curve ends about four standard deviations from its mean.


def _compute_bin_edges(values: FloatArray, k: int) -> FloatArray:
    """Return histogram edges for the (n,) `values` of a mixture with `k` components.

    If the values are quantized, the bin width is a multiple of their step, which avoids aliasing.
    """
    n = len(values)
    unique_values = np.unique(values)
    value_range = np.ptp(unique_values)
    target_count = max(2.5 * n ** (1 / 3), min(BINS_PER_COMPONENT * k, n / 4))
    bin_count = int(np.clip(target_count, MIN_BINS, MAX_BINS))
    bin_width = value_range / bin_count

    differences = np.diff(unique_values)
    step = differences.min()
    is_quantized = step > bin_width / 10 and np.allclose(
        differences / step, np.rint(differences / step), atol=0.01
    )
    if not is_quantized:
        return np.linspace(unique_values[0], unique_values[-1], bin_count + 1)
    bin_width = step * max(round(bin_width / step), 1)
    bin_count = int(value_range / bin_width + 1.01)
    start = unique_values[0] - step / 2
    return np.linspace(start, start + bin_count * bin_width, bin_count + 1)


def draw_density_curves(data: HistogramData, ax: Axes, annotate: bool = True) -> None:
    """Draw the histogram of `data`, each weighted component density and their sum on `ax`.

    If `annotate` is true, label each curve with its component index.
    """
    components = data.components
    k = len(components.weights)
    grid = to_axis_units(data.scale, data.grid)
    y_max = data.density.max()

    is_observed = np.isfinite(data.values)
    values = data.values[is_observed]
    if len(values) and np.ptp(values):
        edges = _compute_bin_edges(values, k)
        heights, _ = np.histogram(
            values, edges, weights=data.row_weights[is_observed], density=True
        )
        ax.stairs(heights, to_axis_units(data.scale, edges), fill=True, color=HISTOGRAM_COLOR)
        # Without the upper bound, one very narrow component would flatten all other curves.
        y_max = np.clip(y_max, heights.max(), 2 * heights.max())

    if len(components.visible_indices) > 1 or data.has_noise:
        ax.plot(grid, data.density, color="black", linewidth=1, linestyle=":", zorder=3)
    for j in components.visible_indices:
        density = data.component_densities[:, j]
        peak = density.max()
        is_drawn = density >= MIN_RELATIVE_DENSITY * peak
        line_width = 1.8 if annotate else 1.2
        ax.plot(grid[is_drawn], density[is_drawn], color=get_color(j), linewidth=line_width)
        if annotate:
            position = grid[density.argmax()], min(peak, y_max)
            annotate_cluster(ax, j, position, k, alignment="bottom")
    ax.set(xlim=to_axis_units(data.scale, data.limits), ylim=(0, 1.08 * y_max))


def plot_histogram(data: HistogramData, ax: Axes | None) -> Axes:
    """Plot the component densities of `data` over a histogram of its values."""
    ax = get_or_create_axes(ax)
    set_axis_scale(ax, "x", data.scale)
    draw_density_curves(data, ax)
    y_label = "Density" if data.scale is None else f"Density on the {data.scale.name} scale"
    label_axes(ax, data.label, y_label)
    return ax


def plot_uncertainty_curve(data: UncertaintyCurveData, ax: Axes | None) -> Axes:
    """Plot the misclassification probability of `data` as a curve, with a point per row."""
    ax = get_or_create_axes(ax)
    points = data.points
    set_axis_scale(ax, "x", data.scale)
    ax.plot(to_axis_units(data.scale, data.grid), data.uncertainty, color="black", linewidth=0.8)
    ax.scatter(
        to_axis_units(data.scale, points.coordinates[:, 0]),
        points.uncertainty,
        s=14,
        c=[get_color(cluster) for cluster in points.clusters.tolist()],
        linewidths=0,
        rasterized=True,
        zorder=3,
    )
    _, y_max = ax.get_ylim()
    ax.set_ylim(-0.02, max(y_max, 0.55))
    label_axes(ax, data.label, "Probability of another cluster")
    return ax
