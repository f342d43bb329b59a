"""The inputs of the mixture plots: records of arrays, in the coordinates of the plot.

On an axis with an `AxisScale`, the coordinates are in transformed units. They are converted to
original units when they are drawn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from mixtura._utils.dtypes import FloatArray, IntArray

NOISE_CLUSTER = -1


class AxisScale(NamedTuple):
    """The increasing map from the original units of an axis to its coordinates."""

    name: str
    forward: Callable[[Any], FloatArray]
    inverse: Callable[[Any], FloatArray]


class Components(NamedTuple):
    """The k components of a mixture, in d = 1 or 2 dimensions."""

    weights: FloatArray  # (k,)
    means: FloatArray  # (k, d)
    covariances: FloatArray  # (k, d, d) For t components, the scale matrices.
    ellipse_radii: FloatArray  # (k,) The Mahalanobis radii that contain 95% in two dimensions.
    visible_indices: list[int]  # The indices of the components to draw.


class Points(NamedTuple):
    """The n data rows to draw, in d = 1 or 2 dimensions."""

    coordinates: FloatArray  # (n, d), with NaN for a missing value.
    clusters: IntArray  # (n,) The most probable component, or `NOISE_CLUSTER`.
    uncertainty: FloatArray  # (n,) 1 − the largest responsibility.


class HistogramData(NamedTuple):
    """The input of a histogram: the n values of one column, and the density on m grid points."""

    label: str
    limits: tuple[float, float]
    components: Components
    has_noise: bool
    grid: FloatArray  # (m,)
    density: FloatArray  # (m,) Per unit of the coordinates.
    component_densities: FloatArray  # (m, k) Multiplied by the weights.
    values: FloatArray  # (n,), with NaN for a missing value.
    row_weights: FloatArray  # (n,)
    scale: AxisScale | None


class UncertaintyCurveData(NamedTuple):
    """The uncertainty (1 − the largest responsibility) of one column, on a grid and per row."""

    label: str
    grid: FloatArray  # (m,)
    uncertainty: FloatArray  # (m,)
    points: Points
    scale: AxisScale | None


class ScatterData(NamedTuple):
    """The input of a scatter plot of two columns, or of a projection onto two directions."""

    x_label: str
    y_label: str
    components: Components
    points: Points
    x_scale: AxisScale | None
    y_scale: AxisScale | None


class DensityGrid(NamedTuple):
    """A log-density on an (m, m) mesh, and the ascending levels of its contours."""

    x: FloatArray
    y: FloatArray
    log_density: FloatArray
    levels: FloatArray


class PairsData(NamedTuple):
    """The panels of a scatterplot matrix."""

    histograms: list[HistogramData]  # One per column.
    scatters: dict[tuple[int, int], ScatterData]  # Keyed by the indices (x, y), with x < y.
