"""Plots of scores: the objective per iteration, and the criteria of a model selection."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.methods import METHODS
from mixtura.model.structures import FACTOR_COVARIANCE, STRUCTURES, STRUCTURES_BY_NAME
from mixtura.plotting.style import COLORS, MARKERS, get_or_create_axes, label_axes

ScoreTable = Mapping[str, Sequence[Any]]  # The columns of `Selection.table`.

MAX_MARKED_ITERATIONS = 60  # A longer history is drawn without markers.
COMPONENT_COUNT_LABEL = "Number of clusters, k"


def _label_integer_axes(ax: Axes, x_label: str, y_label: str) -> None:
    """Set `x_label` and `y_label` on `ax`, with integer x ticks and no y-axis offset."""
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    label_axes(ax, x_label, y_label)


def _highlight_point(ax: Axes, k: int, score: float, label: str) -> None:
    ax.scatter(k, score, 170, "none", edgecolors="black", linewidths=1.5, zorder=5, label=label)


def _get_series(table: ScoreTable, covariance: str, column: str) -> tuple[list[int], list[float]]:
    """Return the k values and the `column` values of the rows of `table` for `covariance`.

    The `column` value of a skipped model is NaN.
    """
    indices = [i for i, name in enumerate(table["covariance"]) if name == covariance]
    return [table["k"][i] for i in indices], [table[column][i] for i in indices]


def _find_model_index(table: ScoreTable, model: tuple[str, int]) -> int:
    return list(zip(table["covariance"], table["k"], strict=True)).index(model)


def plot_history(history: FloatArray, log_likelihood: float, method: str, ax: Axes | None) -> Axes:
    """Plot the objective of `method` after each iteration, from `history`.

    If `history` is empty, plot `log_likelihood` at iteration 0.
    """
    ax = get_or_create_axes(ax)
    if len(history):
        iterations = np.arange(1, len(history) + 1)
    else:
        iterations = np.array([0])
        history = np.array([log_likelihood])
    marker = "o" if len(history) < MAX_MARKED_ITERATIONS else ""
    ax.plot(iterations, history, color="black", marker=marker, markersize=4)
    x_label = f"{METHODS[method].iteration_unit.title()} of the final run"
    _label_integer_axes(ax, x_label, METHODS[method].objective_name)
    return ax


def _zoom_to_best_curve(ax: Axes, curves: list[list[float]]) -> None:
    """Limit the y axis of `ax` to the range of the curve in `curves` with the lowest minimum.

    The limits change only if that range is less than a third of the range of all curves.
    """
    curves = [curve for curve in curves if np.isfinite(curve).any()]
    best_curve = min(curves, key=np.nanmin)
    minimum = np.nanmin(best_curve)
    best_range = np.nanmax(best_curve) - minimum
    total_range = max(map(np.nanmax, curves)) - minimum
    if 0 < 3 * best_range < total_range:
        ax.set_ylim(minimum - 0.1 * best_range, minimum + 1.5 * best_range)


def _find_adjustment_reason(table: ScoreTable, criterion: str, best_index: int) -> str | None:
    """Return the `adjustment_reason` that ranked row `best_index` of `table` first, or None.

    The result is None if that row already has the lowest unadjusted `criterion`.
    """
    lowest_index = int(np.nanargmin(table[criterion]))
    if not table[criterion][lowest_index] < table[criterion][best_index]:
        return None
    reasons = table["adjustment_reason"]
    return reasons[lowest_index] or reasons[best_index] or None


def _get_line_style(covariance: str) -> dict[str, Any]:
    """Return the matplotlib line properties that identify the structure `covariance`."""
    if covariance == FACTOR_COVARIANCE:
        return {"color": "black", "marker": "*", "markersize": 6}
    index = list(STRUCTURES.values()).index(STRUCTURES_BY_NAME[covariance])
    style_index = index % len(MARKERS)
    style = {"color": COLORS[style_index], "marker": MARKERS[style_index], "markersize": 4}
    if index < len(MARKERS):
        style |= {"linestyle": "--", "markerfacecolor": "white"}
    return style


def plot_criterion(
    table: ScoreTable,
    criterion: str,
    selection_criterion: str,
    best_model: tuple[str, int],
    ax: Axes | None,
) -> Axes:
    """Plot `criterion` against k, with a line per covariance structure, and return the axes.

    Args:
        table: The columns of `Selection.table`.
        criterion: The column to plot.
        selection_criterion: The criterion that selected the best model. Its adjusted values are
            plotted if the unadjusted values would rank another model first.
        best_model: The covariance structure and the k of the model to highlight.
        ax: The axes to draw on, or None for a new figure.
    """
    if criterion not in table:
        raise ValueError(f"There are no {criterion} scores. Select with criterion={criterion!r}.")
    ax = get_or_create_axes(ax)
    best_covariance, best_k = best_model
    best_index = _find_model_index(table, best_model)
    column = criterion
    label = criterion.upper()
    reason = _find_adjustment_reason(table, criterion, best_index)
    if reason and criterion == selection_criterion:
        column = "adjusted_criterion"
        label += f" adjusted for {reason}"

    curves = []
    for covariance in dict.fromkeys(table["covariance"]):
        k_values, scores = _get_series(table, covariance, column)
        line_width = 2.2 if covariance == best_covariance else 0.9
        style = _get_line_style(covariance)
        ax.plot(k_values, scores, linewidth=line_width, label=covariance, **style)
        curves.append(scores)
    _highlight_point(ax, best_k, table[column][best_index], "selected")
    _zoom_to_best_curve(ax, curves)
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small", frameon=False)
    _label_integer_axes(ax, COMPONENT_COUNT_LABEL, f"{label} (lower is better)")
    return ax


def plot_elbow(table: ScoreTable, covariance: str, elbow: int, ax: Axes | None) -> Axes:
    """Plot the log-likelihood of the structure `covariance` against k, and highlight `elbow`."""
    ax = get_or_create_axes(ax)
    k_values, log_likelihoods = _get_series(table, covariance, "log_likelihood")
    ax.plot(k_values, log_likelihoods, color="black", marker="o", markersize=4)
    _highlight_point(ax, elbow, log_likelihoods[k_values.index(elbow)], "elbow")
    ax.legend(loc="lower right", frameon=False)
    _label_integer_axes(ax, COMPONENT_COUNT_LABEL, f"Log-likelihood with {covariance} covariance")
    return ax
