"""The scatterplot matrix: a panel for each pair of columns, and histograms on the diagonal."""

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from mixtura.plotting.bivariate import draw_ellipses, draw_points, get_marker_area
from mixtura.plotting.data import NOISE_CLUSTER, HistogramData, PairsData
from mixtura.plotting.scales import set_axis_scale, to_axis_units
from mixtura.plotting.style import (
    get_color,
    get_marker,
    get_or_create_axes,
    label_axes,
    truncate_label,
)
from mixtura.plotting.univariate import draw_density_curves

FIGURE_SIZE = (7, 7)  # Inches.
PANEL_MARGIN = 0.015  # A fraction of the enclosing axes.
MAX_LABEL_LENGTH = 36
LABEL_CHARACTERS_PER_FIGURE = 64  # The wrap width of a label is this value divided by d.
MAX_LEGEND_ENTRIES = 16
TICK_COUNT = 3


def _draw_panel(data: PairsData, x_index: int, y_index: int, ax: Axes) -> None:
    """Draw column `y_index` against column `x_index`, or a histogram if they are equal."""
    x_column = data.histograms[x_index]
    y_column = data.histograms[y_index]
    ax.xaxis.set_major_locator(MaxNLocator(TICK_COUNT, prune="both"))
    set_axis_scale(ax, "x", x_column.scale, TICK_COUNT)
    if x_index == y_index:
        draw_density_curves(x_column, ax, annotate=False)
        ax.set_yticks([])
    else:
        scatter = data.scatters[x_index, y_index]
        ax.yaxis.set_major_locator(MaxNLocator(TICK_COUNT, prune="both"))
        set_axis_scale(ax, "y", y_column.scale, TICK_COUNT)
        draw_points(scatter, ax, 0.35 * get_marker_area(scatter.points))
        draw_ellipses(scatter, ax, line_width=0.9)
        ax.set(
            xlim=to_axis_units(x_column.scale, x_column.limits),
            ylim=to_axis_units(y_column.scale, y_column.limits),
        )

    d = len(data.histograms)
    has_x_label = y_index == d - 1
    has_y_label = x_index == 0 and y_index > 0
    ax.tick_params("x", labelrotation=90 if d > 3 else 0)
    ax.tick_params(labelbottom=has_x_label, labelleft=has_y_label, labelsize="x-small")
    ax.xaxis.get_offset_text().set(visible=has_x_label, size="x-small")
    ax.yaxis.get_offset_text().set(visible=has_y_label, size="x-small")
    x_label = truncate_label(x_column.label, MAX_LABEL_LENGTH) if has_x_label else ""
    y_label = truncate_label(y_column.label, MAX_LABEL_LENGTH) if has_y_label else ""
    label_axes(ax, x_label, y_label, LABEL_CHARACTERS_PER_FIGURE // d, size="small")


def _add_legend(histogram: HistogramData, ax: Axes) -> None:
    clusters = list(histogram.components.visible_indices)
    if histogram.has_noise:
        clusters.append(NOISE_CLUSTER)
    if not 1 < len(clusters) <= MAX_LEGEND_ENTRIES:
        return
    handles = [Line2D([], [], color=get_color(j), marker=get_marker(j), ls="") for j in clusters]
    labels = ["noise" if j == NOISE_CLUSTER else str(j) for j in clusters]
    ax.legend(handles, labels, title="Cluster", loc="upper right", ncols=1 + len(clusters) // 7)


def plot_pairs(data: PairsData, ax: Axes | None) -> Axes:
    """Plot the lower triangle of the scatterplot matrix of `data`, as insets of `ax`."""
    ax = get_or_create_axes(ax, FIGURE_SIZE)
    ax.set_axis_off()
    d = len(data.histograms)
    panel_size = 1 / d - 2 * PANEL_MARGIN
    for y_index in range(d):
        for x_index in range(y_index + 1):
            left = x_index / d + PANEL_MARGIN
            bottom = 1 - (y_index + 1) / d + PANEL_MARGIN
            panel = ax.inset_axes((left, bottom, panel_size, panel_size))
            _draw_panel(data, x_index, y_index, panel)
    _add_legend(data.histograms[0], ax)
    return ax
