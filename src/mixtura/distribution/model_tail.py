"""The tail probability of a row x: P(p(X) < p(x)) for X drawn from the mixture.

For one Gaussian, this is the chi-squared survival function of the squared Mahalanobis distance. For
a mixture, a fixed stratified sample maps each density to the chi-squared statistic with the same
tail probability. The map is nearly linear in the log-density, so it can be interpolated, and
extrapolated far beyond the sample. That also holds for t components, whose tail probability is
asymptotically a power of the density.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import is_outside_box
from mixtura._utils.dtypes import FLOAT64, FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.backends.packing import estimate_row_flops
from mixtura.backends.protocol import Output
from mixtura.data.dataset import InMemoryDataset
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.observations import read_observations
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.sampling import sample_box, transform_standard_rows
from mixtura.distribution.transforms import iterate_transforms
from mixtura.io.tables import Table, check_no_infinities, group_by_missing_pattern
from mixtura.model.parameters import NO_BOX, NoiseComponent

# The sample size is `SAMPLE_FLOP_BUDGET` divided by the cost of a row, clipped to these limits.
MIN_SAMPLE_SIZE = 2**12
MAX_SAMPLE_SIZE = 2**17
SAMPLE_FLOP_BUDGET = 2e10
MIN_COMPONENT_SAMPLE_SIZE = 32
# The cost of sampling and ranking a row, in multiply-adds, excluding the density evaluation.
OVERHEAD_FLOPS_PER_COLUMN = 300
OVERHEAD_FLOPS_PER_ROW = 3000
VALUES_PER_CHUNK = 2**20  # Limits the memory of the sample.

# The total sample size, in default-size samples, of all missing-value patterns that have the same
# number of observed columns.
FULL_SAMPLES_PER_PATTERN_SIZE = 64
MAX_CACHED_CURVES = 64

MAX_KNOTS = 2048  # The resolution of the map from densities to chi-squared statistics.
CHI_SQUARED_TABLE_SIZE = 512
MIN_TAIL_PROBABILITY = 1e-300  # Smaller results decay polynomially, to avoid underflow.
# Dependent columns affect the result only if they reduce it by more than this factor.
DEPENDENT_COLUMN_FACTOR = 1e6
MAX_SAMPLED_DISTANCE_RATIO = 1e200  # Of δ / ν for a t component, which would overflow otherwise.
MODE_SEARCH_ITERATIONS = 30  # To find the most probable values beyond several censoring limits.


def _to_scaled_surprisal(tail_probabilities: FloatArray) -> FloatArray:
    """Return s / (s + 2), in [0, 1), for the surprisals s = −ln `tail_probabilities`.

    A uniform grid on this scale resolves both the center and the extreme tail of a distribution.
    """
    surprisals: FloatArray = -np.log(tail_probabilities)
    return surprisals / (surprisals + 2)


def _from_scaled_surprisal(scaled_surprisals: FloatArray) -> FloatArray:
    """Return the tail probabilities for `scaled_surprisals`, inverting `_to_scaled_surprisal`."""
    return np.exp(-2 * scaled_surprisals / (1 - scaled_surprisals))


@cache
def _tabulate_chi_squared(d: int) -> tuple[FloatArray, FloatArray]:
    """Return a grid of scaled surprisals, and their χ² quantiles with `d` degrees of freedom."""
    from scipy.special import chdtri  # SciPy is slow to import.

    max_scaled_surprisal = _to_scaled_surprisal(np.array(MIN_TAIL_PROBABILITY))
    scaled_surprisals = (
        max_scaled_surprisal * np.sin(np.linspace(0, np.pi / 2, CHI_SQUARED_TABLE_SIZE)) ** 2
    )
    return scaled_surprisals, chdtri(d, _from_scaled_surprisal(scaled_surprisals))


def _convert_to_t_distances(statistics: FloatArray, d: int, nu: float) -> FloatArray:
    """Return the squared distances of a t component with the tail probabilities of χ² `statistics`.

    The component has `d` columns and `nu` degrees of freedom. ln(1 + δ / ν) is nearly linear in the
    statistic, so it is interpolated.
    """
    from scipy.special import betainccinv, betaincinv

    scaled_surprisals, table_statistics = _tabulate_chi_squared(d)
    tail_probabilities = _from_scaled_surprisal(scaled_surprisals)
    # ν / (ν + δ) has a beta distribution. Its complement avoids cancellation for a large ν.
    fractions = np.fmax(
        betaincinv(nu / 2, d / 2, tail_probabilities), 1 / MAX_SAMPLED_DISTANCE_RATIO
    )
    complements = np.fmin(betainccinv(d / 2, nu / 2, tail_probabilities), 1)
    log_ratios = np.maximum.accumulate(np.log1p(complements / fractions))
    return np.asarray(nu * np.expm1(np.interp(statistics, table_statistics, log_ratios)))


class TailCurve:
    """A monotone map from the density of a complete row under `mixture` to its tail probability.

    The map is estimated from `sample_fraction` of the default sample size. Rows are in transformed
    units, and densities are in original units.
    """

    def __init__(self, mixture: MixtureParameters, sample_fraction: float) -> None:
        d = mixture.column_count
        self.mixture = mixture
        self.row_flops = estimate_row_flops(mixture.gaussians.covariances.shape)
        self.row_flops += OVERHEAD_FLOPS_PER_COLUMN * d + OVERHEAD_FLOPS_PER_ROW
        self._gaussian_evaluator = Evaluator(
            replace(mixture.in_transformed_units, noise=NoiseComponent(0, NO_BOX))
        )
        self._nonlinear_transforms = [
            (column, transform)
            for column, transform in iterate_transforms(mixture.transforms)
            if not transform.is_linear
        ]
        # The change of the χ² statistic per nat of log-density, far from all components.
        self._tail_slope = 2.0
        if mixture.degrees_of_freedom is not None:
            nu = mixture.degrees_of_freedom[mixture.gaussians.weights > 0].min()
            self._tail_slope *= nu / (nu + d)
        self._table_surprisals, self._table_statistics = _tabulate_chi_squared(d)
        default_size = min(MAX_SAMPLE_SIZE, SAMPLE_FLOP_BUDGET / self.row_flops)
        sample_size = round(max(MIN_SAMPLE_SIZE, default_size * sample_fraction))
        self._knot_scores, self._knot_statistics = self._estimate_knots(sample_size)

    def _invert_chi_squared(self, tail_probabilities: FloatArray) -> FloatArray:
        """Return the chi-squared statistics with these `tail_probabilities`, by interpolation."""
        scaled_surprisals = _to_scaled_surprisal(
            np.clip(tail_probabilities, MIN_TAIL_PROBABILITY, 1)
        )
        return np.asarray(
            np.interp(scaled_surprisals, self._table_surprisals, self._table_statistics)
        )

    def _compute_scores(self, rows: FloatArray) -> FloatArray:
        """Return (n,) scores of the (n, d) `rows` that increase with the mixture density.

        The scores are the log-densities, unless there is noise with a constant density c. Adding c
        to a much smaller Gaussian density g would lose g to rounding. So the score is ln(g / c) for
        a row outside the box with g ≤ c. For all other rows it is
        exp(arcsinh(ln(density / c − 1))), which is positive and cannot underflow.
        """
        result = self._gaussian_evaluator.evaluate_on_host(rows, Output.LOG_DENSITY, 1)
        log_densities: FloatArray = result.astype(np.float64, copy=False)
        noise = self.mixture.noise
        if self._nonlinear_transforms:
            if noise.weight:
                is_inside = ~is_outside_box(rows, noise.box)
                log_densities[is_inside] = np.logaddexp(log_densities[is_inside], noise.log_density)
            for column, transform in self._nonlinear_transforms:
                log_derivatives = transform.compute_inverse_log_derivative(rows[:, column])
                log_densities -= np.nan_to_num(log_derivatives, neginf=0)
            return log_densities
        if not noise.weight:
            return log_densities
        log_ratios = log_densities - noise.log_density
        is_outside = is_outside_box(rows, noise.box)
        is_dense_outside = is_outside & (log_ratios > 0)
        log_ratios[is_dense_outside] += np.log(-np.expm1(-log_ratios[is_dense_outside]))
        is_below_noise = is_outside & ~is_dense_outside
        return np.where(is_below_noise, log_ratios, np.exp(np.arcsinh(log_ratios)))

    def _generate_sample(self, sample_size: int) -> Iterator[tuple[FloatArray, FloatArray]]:
        """Yield (rows, stratum probabilities) in chunks, with about `sample_size` rows in total.

        Each Gaussian is stratified into radial shells of equal width in scaled surprisal, with one
        row per shell. Consecutive rows have antithetic directions.
        """
        mixture = self.mixture
        means = mixture.gaussians.means
        k, d = means.shape
        weights = mixture.weights_with_noise
        rng = np.random.default_rng(0)

        # Half of the sample is allocated in proportion to the weights, and half equally.
        pair_counts = (sample_size / 4 * (weights + 1 / len(weights))).astype(np.intp)
        counts = np.where(weights > 0, MIN_COMPONENT_SAMPLE_SIZE + 2 * pair_counts, 0)
        components = np.repeat(np.arange(k), counts[:k])
        first_indices = counts.cumsum() - counts
        shell_indices = np.arange(len(components)) - first_indices[components]
        shell_widths = self._table_surprisals[-1] / counts[components]
        inner_tails = _from_scaled_surprisal(shell_indices * shell_widths)
        outer_tails = _from_scaled_surprisal((shell_indices + 1) * shell_widths)
        distances = self._invert_chi_squared((inner_tails + outer_tails) / 2)
        for j, nu in enumerate(mixture.gaussians.degrees_of_freedom):
            shells = slice(first_indices[j], first_indices[j] + counts[j])
            distances[shells] = _convert_to_t_distances(distances[shells], d, nu)
        radii = np.sqrt(distances)
        probabilities = weights[components] * (inner_tails - outer_tails)

        chunk_size = 2 * (VALUES_PER_CHUNK // d // 2 + 1)
        for start in range(0, len(radii), chunk_size):
            chunk = slice(start, start + chunk_size)
            directions = rng.standard_normal((len(radii[chunk]) // 2, d))
            directions /= np.sqrt(np.einsum("ia,ia->i", directions, directions))[:, None]
            antithetic_directions = np.hstack([directions, -directions]).reshape(-1, d)
            rows: FloatArray = antithetic_directions * radii[chunk, None]
            transform_standard_rows(mixture, rows, components[chunk], means)
            yield rows, probabilities[chunk]
        if mixture.has_noise:
            noise_count = counts[-1]
            for start in range(0, noise_count, chunk_size):
                row_count = min(chunk_size, noise_count - start)
                rows = sample_box(mixture.noise.box, row_count, rng)
                yield rows, np.full(row_count, weights[-1] / noise_count)

    def _estimate_knots(self, sample_size: int) -> tuple[FloatArray, FloatArray]:
        """Return ascending knot scores and their χ² statistics, from about `sample_size` draws."""
        score_chunks = []
        probability_chunks = []
        for rows, probabilities in self._generate_sample(sample_size):
            score_chunks.append(self._compute_scores(rows))
            probability_chunks.append(probabilities)
        if self.mixture.noise.weight and not self._nonlinear_transforms:
            # A knot at 0 prevents interpolation between the two branches of `_compute_scores`.
            score_chunks.append(np.zeros(1))
            probability_chunks.append(np.zeros(1))
        scores = np.concatenate(score_chunks)
        order = np.argsort(scores)
        scores = scores[order]
        probabilities = np.concatenate(probability_chunks)[order]
        tail_probabilities = MIN_TAIL_PROBABILITY + probabilities.cumsum() - probabilities / 2

        # One knot per bin makes the curve strictly monotone, so different scores do not tie.
        bins = np.floor(MAX_KNOTS * _to_scaled_surprisal(np.minimum(tail_probabilities, 1)))
        is_knot = (np.diff(bins, prepend=bins[0]) < 0) | (scores == 0)
        return scores[is_knot], self._invert_chi_squared(tail_probabilities[is_knot])

    def estimate_probabilities(self, rows: FloatArray) -> FloatArray:
        """Return the (n,) tail probabilities of the complete (n, d) `rows`."""
        from scipy.special import chdtrc

        scores = self._compute_scores(rows)
        statistics = np.interp(scores, self._knot_scores, self._knot_statistics)
        # Outside the knots, extrapolate with the slope of one component.
        extrapolation_offsets = (
            np.clip(scores, self._knot_scores[0], self._knot_scores[-1]) - scores
        )
        statistics = np.maximum(statistics + self._tail_slope * extrapolation_offsets, 0)
        max_statistic = self._table_statistics[-1]
        probabilities = chdtrc(self.mixture.column_count, np.minimum(statistics, max_statistic))
        return np.asarray(probabilities * (max_statistic / np.maximum(statistics, max_statistic)))


def _find_independent_columns(mixture: MixtureParameters) -> IntArray:
    """Return the indices of the columns that are neither constant nor collinear in `mixture`."""
    return np.flatnonzero(mixture.variance_floor_residuals == 0)


def _iterate_constrained_modes(
    mixture: MixtureParameters, rows: FloatArray, flags: Any
) -> Iterator[FloatArray]:
    """Yield `rows` for each component, with the censored values moved to its highest density.

    `rows` are complete and in transformed units, and `flags` are their (n, d) censoring flags.
    """
    lower = np.where(flags < 0, -np.inf, rows)
    upper = np.where(flags > 0, np.inf, rows)
    has_correlations = not mixture.gaussians.layout.is_diagonal
    for mean, covariance in zip(
        mixture.gaussians.means, mixture.gaussians.covariances, strict=True
    ):
        modes = mean.clip(lower, upper)
        if has_correlations:
            precision = np.linalg.inv(covariance)
            for a in np.tile(np.flatnonzero(flags.any(0)), MODE_SEARCH_ITERATIONS):
                steps = (modes - mean) @ precision[a] / precision[a, a]
                modes[:, a] = np.clip(modes[:, a] - steps, lower[:, a], upper[:, a])
        yield modes


class ModelTailEstimator:
    """An estimator of tail probabilities under `mixture`, marginalized over missing values."""

    def __init__(self, mixture: MixtureParameters) -> None:
        self._mixture = mixture
        self._curves: dict[tuple[int, ...], TailCurve] = {}

    def _get_curve(self, columns: list[int]) -> TailCurve:
        """Return the `TailCurve` of the marginal distribution of `columns`, cached if possible."""
        key = tuple(columns)
        if key in self._curves:
            return self._curves[key]
        is_complete = set(columns) >= set(_find_independent_columns(self._mixture))
        sample_fraction = 1.0
        if not is_complete:
            pattern_count = math.comb(self._mixture.column_count, len(columns))
            sample_fraction = min(1.0, FULL_SAMPLES_PER_PATTERN_SIZE / pattern_count)
        curve = TailCurve(self._mixture.select_columns(columns), sample_fraction)
        if is_complete or len(self._curves) < MAX_CACHED_CURVES:
            self._curves[key] = curve
        return curve

    def _estimate_marginal(
        self, columns: list[int], rows: FloatArray, pool: ThreadPool
    ) -> FloatArray:
        """Return the tail probabilities of the complete `rows` under the marginal of `columns`.

        The data has no residual variance in a constant or collinear column, so including that
        column would inflate the tail probability of every row. Such columns affect the result only
        if they reduce it by more than `DEPENDENT_COLUMN_FACTOR`.
        """
        curve = self._get_curve(columns)
        dataset = InMemoryDataset(DataBlock(rows), dtype=FLOAT64, pool=pool)
        (probabilities,) = dataset.map_concatenate(
            lambda block, _: [curve.estimate_probabilities(block.rows)], curve.row_flops
        )
        independent_indices = _find_independent_columns(curve.mixture)
        if len(independent_indices) == len(columns):
            return probabilities
        independent_probabilities: FloatArray | float = 1.0
        if len(independent_indices):
            independent_probabilities = self._estimate_marginal(
                [columns[index] for index in independent_indices],
                rows[:, independent_indices],
                pool,
            )
        return np.asarray(
            np.minimum(independent_probabilities, DEPENDENT_COLUMN_FACTOR * probabilities)
        )

    def _estimate_censored(
        self, columns: list[int], rows: FloatArray, flags: Any, pool: ThreadPool
    ) -> FloatArray:
        """Return `_estimate_marginal`, maximized over the true values that `flags` allow."""
        probabilities = self._estimate_marginal(columns, rows, pool)
        indices = np.flatnonzero(flags.any(1))
        if len(indices):
            marginal = self._get_curve(columns).mixture
            for modes in _iterate_constrained_modes(marginal, rows[indices], flags[indices]):
                mode_probabilities = self._estimate_marginal(columns, modes, pool)
                probabilities[indices] = np.maximum(probabilities[indices], mode_probabilities)
        return probabilities

    def estimate_probabilities(self, table: Table, threads: int | None) -> FloatArray:
        """Return the (n,) tail probabilities of `table`.

        They are 1 for an all-missing row, and 0 for a row outside the domain of a transform.
        """
        is_outside_domain = None
        if self._mixture.needs_conversion(table):
            observations = read_observations(self._mixture, table, slice(None))
            table = Table(observations.block.rows, table.names, observations.block.censoring)
            is_outside_domain = observations.is_outside_domain
        else:
            check_no_infinities(table, range(len(table.values)))
        probabilities = np.ones(len(table.values))

        def estimate_group(group: tuple[list[int], slice | IntArray]) -> None:
            columns, row_indices = group
            rows = table.values[row_indices]
            if len(columns) < self._mixture.column_count:
                rows = rows[:, columns]
            if table.censoring is None:
                probabilities[row_indices] = self._estimate_marginal(columns, rows, pool)
            else:
                flags = table.censoring[row_indices][:, columns]
                probabilities[row_indices] = self._estimate_censored(columns, rows, flags, pool)

        groups = [
            (columns, row_indices)
            for columns, row_indices in group_by_missing_pattern(table.values)
            if columns
        ]
        with ThreadPool(threads) as pool:
            pool.map_items(estimate_group, groups)
        if is_outside_domain is not None:
            probabilities[is_outside_domain.any(1)] = 0
        return probabilities
