"""The data of the mixture plots: row sampling, column selection, projection and density grids.

This module evaluates the mixture, and passes arrays to `mixtura.plotting`. It imports matplotlib,
which is slow, so `Mixture.plot` imports this module lazily.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from mixtura import plotting
from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.backends.protocol import Output
from mixtura.data.adapters import load_data
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.imputation import impute_table
from mixtura.distribution.observations import read_observations
from mixtura.distribution.parameters import NOISE_LABEL, MixtureParameters
from mixtura.distribution.sampling import sample_rows
from mixtura.distribution.validation import check_mixture_arguments
from mixtura.io.columns import ColumnSpec, select_model_columns
from mixtura.io.tables import Table
from mixtura.plotting.data import (
    AxisScale,
    Components,
    DensityGrid,
    HistogramData,
    PairsData,
    Points,
    ScatterData,
    UncertaintyCurveData,
)
from mixtura.plotting.style import truncate_label

# Limits on the sample that is read from the data.
MAX_SAMPLE_ROWS = 200_000
MAX_SAMPLE_VALUES = 2**23

# Approximate limits on the rows that are drawn as points.
MAX_POINTS = 10_000
MAX_PAIRS_POINTS = 3000
MAX_UNCERTAINTY_POINTS = 2000
MIN_POINTS_PER_CLUSTER = 100
POINTS_PER_OUTLIER = 1000  # One point in this many is reserved for the rows of lowest density.

MAX_PAIRS_COLUMNS = 6
REDUCED_PAIRS_COLUMNS = 4  # The column count of a pairs plot if d exceeds `MAX_PAIRS_COLUMNS`.
MAX_PROJECTED_COLUMNS = 300
MAX_DIRECTION_NAME_LENGTH = 24
HEAVY_TAIL_FRACTION = 0.005  # of the rows of a t mixture, which lie beyond each axis limit
AXIS_RANGE_STDS = 3.5  # The axis range around each mean, in standard deviations, without data.

ELLIPSE_PROBABILITY = 0.95
MAX_LOG_SQUARED_RADIUS = 200  # Of an ellipse, which would overflow for almost 0 degrees of freedom.
CONTOUR_PROBABILITIES = (0.99, 0.95, 0.8, 0.5, 0.2)  # The probability inside each contour.
CONTOUR_GRID_SIZE = 200
CONTOUR_SAMPLE_SIZE = 20_000  # The number of draws that estimate the contour levels.


def _read_sample(mixture: MixtureParameters, data: Any, weights: Any) -> DataBlock:
    """Return at most `MAX_SAMPLE_ROWS` rows of `data` in transformed units, with their weights."""
    k, d = mixture.gaussians.means.shape
    if data is None:
        return DataBlock(np.empty((0, d)))
    column_spec = ColumnSpec(select_model_columns(mixture.names), weights)
    max_rows = min(MAX_SAMPLE_ROWS, MAX_SAMPLE_VALUES // max(d, k))
    with ThreadPool(None) as pool:
        dataset = load_data(data, column_spec, pool).create_dataset(pool)
        if dataset.shape[0] > max_rows:
            dataset = dataset.sample_rows(max_rows, np.random.default_rng(0))
        block = dataset.read_block()
    table = Table(np.asarray(block.rows), mixture.names, block.censoring)
    table = Evaluator(mixture).validate_table(table)
    observations = read_observations(mixture, table, slice(None), block.error_covariances)
    return observations.get_valid_block()._replace(weights=block.weights)


def _evaluate_rows(mixture: MixtureParameters, rows: FloatArray, output: Output) -> FloatArray:
    """Return `output` for the exact `rows`. They and any density are in transformed units."""
    return Evaluator(mixture.in_transformed_units).evaluate_on_host(rows, output, threads=None)


def _find_dependent_columns(mixture: MixtureParameters) -> Any:
    """Return a (d,) mask of the constant or collinear columns of `mixture`."""
    if mixture.placeholders is None:
        return np.zeros(mixture.column_count, bool)
    return mixture.placeholders > 0


def _compute_discriminants(mixture: MixtureParameters) -> tuple[FloatArray, FloatArray]:
    """Return the two leading Fisher discriminants of the standardized columns of `mixture`.

    If the means span fewer than two dimensions, principal directions replace missing discriminants.

    Returns:
        The directions, with shape (d, 2), and the (d,) standard deviations of the columns.
    """
    gaussians = mixture.gaussians
    weights = gaussians.weights / gaussians.weights.sum()
    centered_means = gaussians.means - weights @ gaussians.means
    within_covariance = np.tensordot(weights, mixture.full_covariances, 1)
    between_covariance = (weights * centered_means.T) @ centered_means
    stds = np.sqrt(np.diag(within_covariance + between_covariance))
    within_covariance = within_covariance / np.outer(stds, stds)
    between_covariance = between_covariance / np.outer(stds, stds)

    whitening = np.linalg.inv(np.linalg.cholesky(within_covariance + 1e-6 * np.eye(len(stds))))
    # The second term adds the principal directions.
    scatter = between_covariance + 1e-6 * within_covariance @ within_covariance
    eigenvectors = np.linalg.eigh(whitening @ scatter @ whitening.T).eigenvectors
    directions = whitening.T @ eigenvectors[:, :-3:-1]
    largest_loadings = directions[np.abs(directions).argmax(axis=0), [0, 1]]
    return directions * np.sign(largest_loadings), stds


def _format_direction(loadings: FloatArray, labels: list[str]) -> str:
    """Return an axis label that names the one or two columns with the largest `loadings`."""
    first, second = np.argsort(-np.abs(loadings))[:2]
    text = f"Mostly {truncate_label(labels[first], MAX_DIRECTION_NAME_LENGTH)}"
    if abs(loadings[second]) > loadings[first] / 3:
        sign = "+" if loadings[second] > 0 else "−"
        text += f" {sign} {truncate_label(labels[second], MAX_DIRECTION_NAME_LENGTH)}"
    return text


@dataclass(frozen=True)
class MixtureView:
    """A mixture and a sample of n rows, in the d coordinates that are to be plotted."""

    mixture: MixtureParameters
    labels: list[str]  # One per coordinate.
    rows: FloatArray  # (n, d) In transformed units, with each censored value at its limit.
    row_weights: FloatArray  # (n,)
    # `clusters` and `uncertainty` are computed from all model columns, whether plotted or not.
    clusters: IntArray  # (n,)
    uncertainty: FloatArray  # (n,) 1 − the largest responsibility.

    @classmethod
    def from_data(cls, mixture: MixtureParameters, data: Any, weights: Any = None) -> Self:
        """Return a view of all columns of `mixture`, with sampled rows of the optional `data`."""
        k, d = mixture.gaussians.means.shape
        block = _read_sample(mixture, data, weights)
        rows = block.rows
        row_weights = np.ones(len(rows)) if block.weights is None else block.weights
        if block.has_inexact_values:
            responsibilities: FloatArray = np.empty((len(rows), len(mixture.weights_with_noise)))
            Evaluator(mixture).evaluate_block_in_float64(
                block._replace(weights=None), Output.RESPONSIBILITIES, responsibilities
            )
        else:
            responsibilities = _evaluate_rows(mixture, rows, Output.RESPONSIBILITIES)
        assignments = responsibilities.argmax(axis=1)
        return cls(
            mixture,
            list(mixture.names or [f"column {index}" for index in range(d)]),
            rows,
            row_weights,
            clusters=np.where(assignments < k, assignments, NOISE_LABEL),
            uncertainty=1 - responsibilities.max(axis=1),
        )

    @cached_property
    def visible_components(self) -> list[int]:
        """The indices of the components that have an assigned row or a non-negligible weight."""
        weights = self.mixture.gaussians.weights
        min_weight = min(0.5 / max(self.row_weights.sum(), 1000), weights.max())
        has_rows = np.isin(np.arange(len(weights)), self.clusters)
        return list(np.flatnonzero(has_rows | (weights >= min_weight)).tolist())

    def select_columns(self, columns: list[int]) -> Self:
        """Return the marginal view of the coordinates with the indices `columns`."""
        return replace(
            self,
            mixture=self.mixture.select_columns(columns),
            labels=[self.labels[index] for index in columns],
            rows=self.rows[:, columns],
        )

    def subsample_rows(self, max_rows: int) -> Self:
        """Return a view with about `max_rows` rows, including outliers and every cluster."""
        n = len(self.rows)
        if n <= max_rows:
            return self
        cluster_indices = self.clusters - NOISE_LABEL
        cluster_sizes = np.bincount(cluster_indices)[cluster_indices]
        probabilities = np.maximum(max_rows / n, MIN_POINTS_PER_CLUSTER / cluster_sizes)
        is_selected = np.random.default_rng(0).random(n) < probabilities
        log_densities = _evaluate_rows(self.mixture, self.rows, Output.LOG_DENSITY)
        is_selected[np.argsort(log_densities)[: max_rows // POINTS_PER_OUTLIER]] = True
        return replace(
            self,
            rows=self.rows[is_selected],
            row_weights=self.row_weights[is_selected],
            clusters=self.clusters[is_selected],
            uncertainty=self.uncertainty[is_selected],
        )

    def get_scale(self, column: int) -> AxisScale | None:
        """Return the axis scale of the coordinate index `column`, or None for a linear axis."""
        transform = self.mixture.get_transform(column)
        if transform is None:
            return None
        name = "log" if transform.is_log else str(transform)
        return AxisScale(name, transform.transform_values, transform.invert_values)

    def compute_limits(self, column: int) -> tuple[float, float]:
        """Return (low, high) axis limits for the coordinate index `column`.

        The limits enclose the rows and the means. If the rows are absent or constant, they extend
        `AXIS_RANGE_STDS` standard deviations from each mean.
        """
        means = self.mixture.gaussians.means[self.visible_components, column]
        values = self.rows[:, column]
        values = values[np.isfinite(values)]
        if len(values) and self.mixture.degrees_of_freedom is not None:
            values = np.quantile(values, [HEAVY_TAIL_FRACTION, 1 - HEAVY_TAIL_FRACTION])
        if not len(values) or not np.ptp(values):
            stds = np.sqrt(self.mixture.variances[self.visible_components, column])
            values = np.r_[means - AXIS_RANGE_STDS * stds, means + AXIS_RANGE_STDS * stds]
        low = min(values.min(), means.min())
        high = max(values.max(), means.max())
        margin = max(0.05 * (high - low), 1e-9 * abs(high))
        return float(low - margin), float(high + margin)

    def find_discriminative_columns(self, count: int) -> list[int]:
        """Return the sorted indices of the `count` columns with the largest Fisher ratio.

        The Fisher ratio is the between-component variance divided by the within-component variance.
        """
        weights = self.mixture.gaussians.weights
        means = self.mixture.gaussians.means
        between_variances = weights @ np.square(means - weights @ means / weights.sum())
        ratios = between_variances / (weights @ self.mixture.variances)
        ratios[_find_dependent_columns(self.mixture)] = -1
        return sorted(np.argsort(-ratios.round(9), kind="stable")[:count].tolist())

    def reduce_to_plane(self) -> Self:
        """Return a view with two coordinates: two columns, or two Fisher discriminants."""
        if len(self.labels) == 2:
            return self
        independent_count = int(np.count_nonzero(~_find_dependent_columns(self.mixture)))
        column_count = min(max(independent_count, 2), MAX_PROJECTED_COLUMNS)
        view = self.select_columns(self.find_discriminative_columns(column_count))
        return view if column_count == 2 else view._project_onto_discriminants()

    def _project_onto_discriminants(self) -> Self:
        gaussians = self.mixture.gaussians
        center = self.mixture.compute_mean()
        directions, stds = _compute_discriminants(self.mixture)
        projection = directions / stds[:, None]
        # A row that is missing in every projected column may have no conditional mean under t.
        rows = np.where(np.isnan(self.rows).all(1, keepdims=True), center, self.rows)
        evaluator = Evaluator(self.mixture.in_transformed_units)
        complete_rows = impute_table(evaluator, Table(rows, None), None, None)
        projected_mixture = check_mixture_arguments(
            gaussians.weights / gaussians.weights.sum(),
            (gaussians.means - center) @ projection,
            projection.T @ self.mixture.full_covariances @ projection + 1e-12 * np.eye(2),
            degrees_of_freedom=self.mixture.degrees_of_freedom,
        )
        return replace(
            self,
            mixture=projected_mixture,
            labels=[_format_direction(loadings, self.labels) for loadings in directions.T],
            rows=(complete_rows - center) @ projection,
        )


def _build_components(view: MixtureView) -> Components:
    gaussians = view.mixture.gaussians
    covariances = view.mixture.full_covariances
    squared_radii = np.full(len(covariances), -2 * np.log1p(-ELLIPSE_PROBABILITY))
    if (nu := view.mixture.degrees_of_freedom) is not None:
        squared_radii = nu * np.expm1(np.minimum(squared_radii / nu, MAX_LOG_SQUARED_RADIUS))
    return Components(
        gaussians.weights,
        gaussians.means,
        covariances,
        np.sqrt(squared_radii),
        view.visible_components,
    )


def _build_points(view: MixtureView) -> Points:
    return Points(view.rows, view.clusters, view.uncertainty)


def _build_grid(view: MixtureView) -> FloatArray:
    """Return a sorted grid for a univariate `view`: uniform, plus 41 points near each mean."""
    low, high = view.compute_limits(0)
    stds = np.sqrt(view.mixture.variances)
    component_grids = view.mixture.gaussians.means + stds * np.linspace(-4, 4, 41)
    return np.unique(np.r_[np.linspace(low, high, 400), component_grids.clip(low, high).ravel()])


def _build_histogram(view: MixtureView) -> HistogramData:
    grid = _build_grid(view)
    k = len(view.mixture.gaussians.weights)
    return HistogramData(
        label=view.labels[0],
        limits=view.compute_limits(0),
        components=_build_components(view),
        has_noise=view.mixture.noise.weight > 0,
        grid=grid,
        density=np.exp(_evaluate_rows(view.mixture, grid, Output.LOG_DENSITY)),
        component_densities=np.exp(_evaluate_rows(view.mixture, grid, Output.LOG_JOINT)[:, :k]),
        values=view.rows[:, 0],
        row_weights=view.row_weights,
        scale=view.get_scale(0),
    )


def _build_linear_histogram(view: MixtureView) -> HistogramData:
    """Return the histogram of a univariate `view` on a linear axis, with densities as in `pdf`."""
    histogram = _build_histogram(view)
    transform = view.mixture.get_transform(0)
    if transform is None:
        return histogram
    grid = transform.invert_values(histogram.grid)
    derivatives = np.exp(transform.compute_log_derivative(grid))
    return histogram._replace(
        limits=(grid[0], grid[-1]),
        grid=grid,
        density=histogram.density * derivatives,
        component_densities=histogram.component_densities * derivatives[:, None],
        values=transform.invert_values(histogram.values),
        scale=None,
    )


def _build_uncertainty_curve(view: MixtureView) -> UncertaintyCurveData:
    grid = _build_grid(view)
    responsibilities = _evaluate_rows(view.mixture, grid, Output.RESPONSIBILITIES)
    points = _build_points(view.subsample_rows(MAX_POINTS))
    uncertainty = 1 - responsibilities.max(axis=1)
    return UncertaintyCurveData(view.labels[0], grid, uncertainty, points, view.get_scale(0))


def _build_scatter(view: MixtureView) -> ScatterData:
    x_label, y_label = view.labels
    return ScatterData(
        x_label,
        y_label,
        _build_components(view),
        _build_points(view),
        view.get_scale(0),
        view.get_scale(1),
    )


def _build_density_grid(view: MixtureView) -> DensityGrid:
    """Return the log-density of a bivariate `view` on a grid, with its contour levels.

    Any noise component is omitted, because its contour would be the boundary of its box.
    """
    gaussians = view.mixture.gaussians
    mixture = check_mixture_arguments(
        gaussians.weights / gaussians.weights.sum(),
        gaussians.means,
        view.mixture.full_covariances,
        degrees_of_freedom=view.mixture.degrees_of_freedom,
    )
    x, y = np.meshgrid(
        np.linspace(*view.compute_limits(0), CONTOUR_GRID_SIZE),
        np.linspace(*view.compute_limits(1), CONTOUR_GRID_SIZE),
    )
    log_density = _evaluate_rows(mixture, np.c_[x.ravel(), y.ravel()], Output.LOG_DENSITY)
    with ThreadPool(None) as pool:
        samples, _ = sample_rows(mixture, CONTOUR_SAMPLE_SIZE, np.random.default_rng(0), pool)
    sample_log_densities = _evaluate_rows(mixture, samples, Output.LOG_DENSITY)
    levels = np.quantile(sample_log_densities, 1 - np.array(CONTOUR_PROBABILITIES))
    return DensityGrid(x, y, log_density.reshape(x.shape), np.unique(levels))


def _build_pairs(view: MixtureView) -> PairsData:
    if len(view.labels) > MAX_PAIRS_COLUMNS:
        view = view.select_columns(view.find_discriminative_columns(REDUCED_PAIRS_COLUMNS))
    subsample = view.subsample_rows(MAX_PAIRS_POINTS)
    columns = range(len(view.labels))
    histograms = [_build_histogram(view.select_columns([column])) for column in columns]
    scatters = {
        pair: _build_scatter(subsample.select_columns(list(pair)))
        for pair in combinations(columns, 2)
    }
    return PairsData(histograms, scatters)


def plot_view(view: MixtureView, kind: str, ax: Axes | None) -> Axes:
    """Draw `view` on `ax` and return the axes. `kind` is in `plotting.MIXTURE_PLOT_KINDS`."""
    if len(view.labels) == 1:
        if kind == "uncertainty":
            return plotting.plot_uncertainty_curve(_build_uncertainty_curve(view), ax)
        histogram = _build_linear_histogram(view) if kind == "density" else _build_histogram(view)
        return plotting.plot_histogram(histogram, ax)
    if kind == "pairs":
        return plotting.plot_pairs(_build_pairs(view), ax)
    if kind == "uncertainty":
        view = view.subsample_rows(MAX_UNCERTAINTY_POINTS).reduce_to_plane()
        return plotting.plot_uncertainty_scatter(_build_scatter(view), ax)
    view = view.subsample_rows(MAX_POINTS).reduce_to_plane()
    if kind == "density":
        return plotting.plot_contours(_build_scatter(view), _build_density_grid(view), ax)
    return plotting.plot_ellipses(_build_scatter(view), ax)


def plot_mixture(
    mixture: MixtureParameters, data: Any, kind: str, columns: Any, weights: Any, ax: Axes | None
) -> Axes:
    """Validate the arguments of `Mixture.plot`, draw the plot and return its axes."""
    plotting.check_plot_kind(data, kind, plotting.MIXTURE_PLOT_KINDS)
    view = MixtureView.from_data(mixture, data, weights)
    if kind == "uncertainty" and data is None and mixture.column_count > 1:
        raise ValueError("kind='uncertainty' plots rows, but data is None. Pass the data.")
    if columns is not None:
        view = view.select_columns(mixture.resolve_columns(columns, "columns"))
    return plot_view(view, kind, ax)
