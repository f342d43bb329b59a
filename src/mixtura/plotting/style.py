"""Axes, colors, markers and labels that all plots use."""

import textwrap
from typing import Any

from matplotlib.axes import Axes
from matplotlib.patheffects import withStroke

from mixtura._utils.formatting import escape_unprintable
from mixtura.plotting.data import NOISE_CLUSTER

# The Okabe-Ito colorblind-safe palette without yellow and black, then two colors by Paul Tol.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#332288", "#882255")
MARKERS = ("o", "^", "s", "D", "v", "P", "<")
NOISE_COLOR = "#888888"
NOISE_MARKER = "X"
HISTOGRAM_COLOR = "#D5D5D5"
MAX_FULL_SIZE_COMPONENTS = 12  # With more components, lines are thinner and annotations smaller.


def get_or_create_axes(ax: Axes | None, figure_size: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or the axes of a new figure of `figure_size` inches if `ax` is None."""
    if ax is not None:
        return ax
    from matplotlib import pyplot  # This selects a backend, which is unnecessary if `ax` is set.

    _, ax = pyplot.subplots(layout="constrained", figsize=figure_size)
    return ax


def get_color(cluster: int) -> str:
    """Return the hexadecimal color of `cluster`. The colors repeat cyclically."""
    return NOISE_COLOR if cluster == NOISE_CLUSTER else COLORS[cluster % len(COLORS)]


def get_marker(cluster: int) -> str:
    """Return the marker symbol of `cluster`. The symbol changes with each cycle of `COLORS`."""
    if cluster == NOISE_CLUSTER:
        return NOISE_MARKER
    return MARKERS[cluster // len(COLORS) % len(MARKERS)]


def truncate_label(label: str, width: int) -> str:
    """Return `label`, escaped and truncated with an ellipsis to `width` characters."""
    label = escape_unprintable(label)
    return label if len(label) <= width else f"{label[: width - 1]}…"


def label_axes(ax: Axes, x_label: str, y_label: str, width: int = 40, **text_style: Any) -> None:
    """Set `x_label` and `y_label` on `ax`, and hide the top and right spines.

    The labels are literal text, without math parsing, wrapped at `width` characters.
    """
    for axis, label in [(ax.xaxis, x_label), (ax.yaxis, y_label)]:
        wrapped = textwrap.fill(escape_unprintable(label), width, max_lines=3, placeholder="…")
        axis.set_label_text(wrapped, parse_math=False, usetex=False, **text_style)
    ax.spines[["top", "right"]].set_visible(False)


def annotate_cluster(
    ax: Axes, cluster: int, position: tuple[float, float], k: int, alignment: str = "center"
) -> None:
    """Write the index of `cluster` at `position`, so that color is not its only identifier.

    The font size depends on the component count `k`. `alignment` is the vertical alignment.
    """
    ax.annotate(
        str(cluster),
        position,
        color="black",
        size=11 if k <= MAX_FULL_SIZE_COMPONENTS else 7,
        weight="bold",
        ha="center",
        va=alignment,
        path_effects=[withStroke(linewidth=2.5, foreground="white")],
        zorder=5,
    )
