"""Nonlinear axes, which space values as a column's transform does and label them in its units."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import Locator, NullLocator, StrMethodFormatter

from mixtura._utils.dtypes import FloatArray
from mixtura.plotting.data import AxisScale

TICK_TOLERANCE = 0.2  # A tick moves by at most this fraction of the spacing, to a round number.


def _find_round_number(low: float, high: float) -> float:
    """Return a number from `low` to `high` with a minimal count of significant digits."""
    if low <= 0 <= high:
        return 0.0
    if high < 0:
        return -_find_round_number(-high, -low)
    max_exponent = math.floor(math.log10(high))
    for exponent in range(max_exponent, max_exponent - 16, -1):
        for multiplier in (1, 0.5, 0.2):
            unit = multiplier * 10.0**exponent
            if unit and (number := math.ceil(low / unit) * unit) <= high:
                return number
    return low


class RoundNumberLocator(Locator):
    """At most `tick_count` ticks at round numbers, about evenly spaced on `scale`."""

    def __init__(self, scale: AxisScale, tick_count: int) -> None:
        self._scale = scale
        self._tick_count = tick_count

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = self._scale.forward(np.sort(self.axis.get_view_interval()))
        edges = np.linspace(low, high, self._tick_count + 1)
        centers = (edges[:-1] + edges[1:]) / 2
        tolerance = TICK_TOLERANCE * (edges[1] - edges[0])
        intervals = self._scale.inverse(centers[:, None] + [-tolerance, tolerance])
        return sorted({_find_round_number(*pair) for pair in intervals if np.isfinite(pair).all()})


def to_axis_units(scale: AxisScale | None, coordinates: Any) -> FloatArray:
    """Return the `coordinates` of one axis with `scale` in the original units of its column."""
    return np.asarray(coordinates) if scale is None else scale.inverse(coordinates)


def set_axis_scale(ax: Axes, axis_name: str, scale: AxisScale | None, tick_count: int = 5) -> None:
    """Apply any `scale` to the axis "x" or "y" of `ax`."""
    if scale is None:
        return
    set_scale = ax.set_xscale if axis_name == "x" else ax.set_yscale
    if scale.name in ("log", "logit"):  # These keep the axis limits inside the domain.
        set_scale(scale.name)
    else:
        set_scale("function", functions=(scale.forward, scale.inverse))
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    axis.set_major_locator(RoundNumberLocator(scale, tick_count))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(StrMethodFormatter("{x:.7g}"))
