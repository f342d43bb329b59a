"""Plots of two columns, or of a projection onto two directions."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from mixtura._utils.dtypes import FloatArray
from mixtura.plotting.data import NOISE_CLUSTER, DensityGrid, Points, ScatterData
from mixtura.plotting.scales import set_axis_scale, to_axis_units
from mixtura.plotting.style import (
    MAX_FULL_SIZE_COMPONENTS,
    NOISE_COLOR,
    NOISE_MARKER,
    annotate_cluster,
    get_color,
    get_marker,
    get_or_create_axes,
    label_axes,
)

MAX_UNCERTAINTY_AREA = 160  # The marker area, in square points, for an uncertainty of 1.
CONTOUR_FLOOR_NATS = 20  # The log-density is clipped this far below the lowest contour.


def get_marker_area(points: Points) -> float:
    """Return the marker area for `points`, in square points. It decreases with the row count."""
    point_count = max(len(points.clusters), 1)
    return float(np.clip(500 / point_count**0.6, 2, 22))


def _convert_coordinates(data: ScatterData, coordinates: Any) -> tuple[Any, Any]:
    """Return the pair (x, y) of `coordinates` in the original units of the axes of `data`."""
    x, y = coordinates
    return to_axis_units(data.x_scale, x), to_axis_units(data.y_scale, y)


def _prepare_axes(data: ScatterData, ax: Axes | None) -> Axes:
    ax = get_or_create_axes(ax)
    set_axis_scale(ax, "x", data.x_scale)
    set_axis_scale(ax, "y", data.y_scale)
    return ax


def draw_points(data: ScatterData, ax: Axes, areas: float | FloatArray) -> None:
    """Draw the points of `data` on `ax`, with the color and marker of each point's cluster.

    `areas` is the marker area in square points: a scalar, or an array with shape (n,).
    """
    points = data.points
    point_areas = np.broadcast_to(areas, len(points.clusters))
    for cluster in np.unique(points.clusters).tolist():
        is_member = points.clusters == cluster
        x, y = _convert_coordinates(data, points.coordinates[is_member].T)
        ax.scatter(
            x,
            y,
            s=point_areas[is_member],
            c=get_color(cluster),
            marker=get_marker(cluster),
            alpha=0.7,
            linewidths=0,
            rasterized=True,
        )


def draw_ellipses(data: ScatterData, ax: Axes, line_width: float) -> None:
    """Draw the 95% probability ellipse of each visible component of `data` on `ax`."""
    components = data.components
    if len(components.weights) > MAX_FULL_SIZE_COMPONENTS:
        line_width /= 2
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.array([np.cos(angles), np.sin(angles)])
    for j in components.visible_indices:
        cholesky = np.linalg.cholesky(components.covariances[j])
        ellipse = components.means[j, :, None] + cholesky @ (components.ellipse_radii[j] * circle)
        x, y = _convert_coordinates(data, ellipse)
        ax.plot(x, y, color=get_color(j), linewidth=line_width)


def _add_labels(data: ScatterData, ax: Axes) -> None:
    """Add the component indices, any noise legend and the axis labels of `data` to `ax`."""
    components = data.components
    for j in components.visible_indices:
        x, y = _convert_coordinates(data, components.means[j])
        annotate_cluster(ax, j, (float(x), float(y)), len(components.weights))
    if (data.points.clusters == NOISE_CLUSTER).any():
        ax.scatter([], [], s=20, c=NOISE_COLOR, marker=NOISE_MARKER, linewidths=0, label="noise")
        ax.legend(loc="upper right")
    label_axes(ax, data.x_label, data.y_label)


def plot_ellipses(data: ScatterData, ax: Axes | None) -> Axes:
    """Plot the points of `data` with a 95% probability ellipse for each component."""
    ax = _prepare_axes(data, ax)
    draw_points(data, ax, get_marker_area(data.points))
    draw_ellipses(data, ax, line_width=1.5)
    _add_labels(data, ax)
    return ax


def plot_contours(data: ScatterData, grid: DensityGrid, ax: Axes | None) -> Axes:
    """Plot the points of `data` with the density contours of `grid`."""
    ax = _prepare_axes(data, ax)
    draw_points(data, ax, 0.6 * get_marker_area(data.points))
    log_density = grid.log_density.clip(min=grid.levels[0] - CONTOUR_FLOOR_NATS)
    x, y = _convert_coordinates(data, (grid.x, grid.y))
    ax.contour(x, y, log_density, grid.levels, colors="black", linewidths=0.7, linestyles="solid")
    _add_labels(data, ax)
    return ax


def plot_uncertainty_scatter(data: ScatterData, ax: Axes | None) -> Axes:
    """Plot the points of `data` with marker areas that increase with their uncertainty."""
    ax = _prepare_axes(data, ax)
    points = data.points
    area_scale = min(1, 500 / len(points.clusters)) ** 0.5
    draw_points(data, ax, 3 + MAX_UNCERTAINTY_AREA * points.uncertainty * area_scale)
    draw_ellipses(data, ax, line_width=0.6)
    _add_labels(data, ax)
    return ax
