"""Matplotlib plots of plain data: arrays, tables and the records of `mixtura.plotting.data`.

Each `plot_*` function draws on `ax`, or on a new figure if `ax` is None, and returns the axes. No
function changes a global setting of matplotlib. This package is slow to import, so import it inside
`plot` methods.
"""

from collections.abc import Collection
from typing import Any

from mixtura._utils.validation import check_choice
from mixtura.plotting.bivariate import plot_contours, plot_ellipses, plot_uncertainty_scatter
from mixtura.plotting.pairs import plot_pairs
from mixtura.plotting.scores import plot_criterion, plot_elbow, plot_history
from mixtura.plotting.univariate import plot_histogram, plot_uncertainty_curve

__all__ = [
    "FIT_PLOT_KINDS",
    "MIXTURE_PLOT_KINDS",
    "check_plot_kind",
    "plot_contours",
    "plot_criterion",
    "plot_elbow",
    "plot_ellipses",
    "plot_histogram",
    "plot_history",
    "plot_pairs",
    "plot_uncertainty_curve",
    "plot_uncertainty_scatter",
]

MIXTURE_PLOT_KINDS = ("clusters", "density", "uncertainty", "pairs")
FIT_PLOT_KINDS = (*MIXTURE_PLOT_KINDS, "history")


def check_plot_kind(data: Any, kind: str, kinds: Collection[str]) -> str:
    """Return `kind`. Raise ValueError if `kind` is not in `kinds`, or if `data` is a plot kind."""
    if isinstance(data, str) and data in kinds:
        raise ValueError(f"The first argument is the data. Pass kind={data!r}.")
    return check_choice("kind", kind, kinds)
