"""The figures of the report, rendered as inline SVG with a title and a caption."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from mixtura.distribution.visualization import MAX_PAIRS_COLUMNS, MAX_POINTS, MixtureView, plot_view
from mixtura.fitting.result import Fit
from mixtura.selection.result import Selection

# Overrides of matplotlib's default style. The user's style is ignored, because it could write
# raster images to separate files.
RC_PARAMS: Any = {
    "svg.fonttype": "none",  # Emit text elements, so the browser selects a font for any script.
    "svg.hashsalt": "mixtura",  # A fixed salt makes the output reproducible.
    "font.size": 11,
}
# In inches. The figures are small, so that their text is legible on a phone.
FIGURE_WIDTH = 5.2
FIGURE_HEIGHT = 4.0
MIN_HISTORY_RANGE = 0.01  # In nats. A converged history with a smaller range is not plotted.


class ReportFigure(NamedTuple):
    title: str
    caption: str
    data_uri: str


def _render_figure(
    title: str, caption: str, plot: Callable[..., Any], height: float = FIGURE_HEIGHT
) -> ReportFigure:
    """Return the figure that `plot(ax=...)` draws, with a `height` in inches."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((FIGURE_WIDTH, height), layout="constrained")
        plot(ax=figure.add_subplot())
        empty_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(buffer, format="svg", dpi=200, metadata=empty_metadata)
    encoded_svg = base64.b64encode(buffer.getvalue()).decode()
    return ReportFigure(title, caption, f"data:image/svg+xml;base64,{encoded_svg}")


def _describe_cluster_plot(view: MixtureView) -> str:
    d = len(view.labels)
    has_multiple_clusters = len(view.visible_components) > 1
    if d == 1:
        caption = "The histogram shows the rows, and each curve is the density of a cluster."
        if has_multiple_clusters:
            caption += " The dotted line is their sum."
        return caption
    is_subsampled = len(view.rows) > MAX_POINTS
    caption = "The points are a sample of the rows." if is_subsampled else "Each point is a row."
    caption += " An ellipse contains 95% of its cluster."
    if d > 2 and has_multiple_clusters:
        caption += " This projection separates the clusters best."
    elif d > 2:
        caption += " This projection has the largest variance."
    return caption


def _describe_pairs_plot(view: MixtureView) -> str:
    if len(view.labels) <= MAX_PAIRS_COLUMNS:
        columns = "All columns"
    elif len(view.visible_components) > 1:
        columns = "The columns that separate the clusters best"
    else:
        columns = "A subset of the columns"
    return f"{columns}, in their original units."


def render_data_figures(view: MixtureView) -> Iterator[ReportFigure]:
    """Yield the cluster, density, pairs and uncertainty figures that apply to `view`."""
    d = len(view.labels)
    yield _render_figure(
        "Clusters", _describe_cluster_plot(view), partial(plot_view, view, "clusters")
    )
    if d == 2:
        caption = "The contours contain 20, 50, 80, 95 and 99% of the probability."
        yield _render_figure("Density", caption, partial(plot_view, view, "density"))
    if d > 2:
        plot = partial(plot_view, view, "pairs")
        yield _render_figure("Pairs of columns", _describe_pairs_plot(view), plot, FIGURE_WIDTH)
    if len(view.visible_components) > 1:
        comparison_word = "higher" if d == 1 else "larger"
        caption = (
            f"The {comparison_word} a point, the more likely its row belongs to another cluster."
        )
        yield _render_figure("Uncertainty", caption, partial(plot_view, view, "uncertainty"))


def render_score_figures(result: Fit | Selection, fit: Fit) -> Iterator[ReportFigure]:
    """Yield the criterion and elbow figures of `result`, and the convergence figure of `fit`.

    `fit` is the best model of `result`. A figure that does not apply is omitted.
    """
    if isinstance(result, Selection):
        caption = "Each line is a covariance structure. Poor fits may be above the plotted range."
        yield _render_figure("Model comparison", caption, result.plot)
        if len(set(result.table["k"])) > 2:
            caption = f"After k = {result.elbow}, each additional cluster improves the fit less."
            yield _render_figure("Elbow plot", caption, partial(result.plot, kind="elbow"))
    if fit.n_iter > 1 and (np.ptp(fit.history) > MIN_HISTORY_RANGE or not fit.converged):
        caption = "The fit converged." if fit.converged else "The fit stopped before it converged."
        yield _render_figure("Convergence", caption, partial(fit.plot, kind="history"))
