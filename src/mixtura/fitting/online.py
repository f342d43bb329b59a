"""Online EM: fitting a stream whose rows arrive in batches and are read only once."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura.data.dataset import Dataset, InMemoryDataset
from mixtura.distribution.mixture import Mixture
from mixtura.em.column_statistics import (
    ColumnStatistics,
    compute_column_statistics,
    sample_statistics_rows,
)
from mixtura.em.e_step import assign_rows
from mixtura.em.initialization import EMResult, Initialization
from mixtura.em.problem import Problem
from mixtura.em.spec import ModelSpec
from mixtura.em.stochastic import (
    StochasticEMState,
    compute_min_window_size,
    compute_weight_per_effective_sample,
    count_batches,
)
from mixtura.fitting.changepoint import ChangeDetector, has_shifted
from mixtura.fitting.config import FitConfig
from mixtura.fitting.extreme_rows import MAX_SPACING
from mixtura.fitting.prior import (
    Prior,
    build_posterior,
    compute_expected_weights,
    resolve_prior_defaults,
)
from mixtura.fitting.result import Fit
from mixtura.fitting.retained_data import RetainedData
from mixtura.fitting.stream_history import MIN_GROUP_ROWS
from mixtura.model.layouts import get_diagonals, to_public_shape
from mixtura.model.statistics import (
    Statistics,
    compute_total_count,
    create_empty_statistics,
    merge_statistics,
    scale_statistics,
)

# The stationarity test compares the recent rows, up to this multiple of the minimum window size,
# with all earlier rows.
STATIONARITY_WINDOW_COUNT = 8
DETECTOR_SAMPLE_SIZE = 2048  # The rows drawn to estimate the distribution of the log-likelihood.
RANGE_STANDARD_DEVIATIONS = 2  # The half-width of the range that replaces a column's sorted values.

# The loss of a row is the expected log-likelihood minus the row's log-likelihood. A row whose loss
# exceeds the next three limits is an outlier: fitting it would significantly inflate a covariance.
OUTLIER_STANDARD_DEVIATIONS = 50.0  # In standard deviations of a row's log-likelihood.
OUTLIER_LOSS_PER_ROW = 0.005  # In nats per effective row of the model.
MIN_OUTLIER_LOSS_RATIO = MAX_SPACING**2  # Relative to an inlier's loss, a squared distance.
MAX_NEIGHBOR_CANDIDATES = 1000  # The maximum number of outliers in the nearest-neighbor index.


def create_weight_only_dataset(
    column_count: int, dtype: np.dtype[Any], total_weight: float = 1.0
) -> InMemoryDataset:
    """Return a dataset of one row of `column_count` zeros, with the weight `total_weight`.

    A `Problem` requires a dataset, but a stream does not retain its rows. The M-step, the prior and
    the degeneracy limits read only the column count, the `dtype` and the total weight, which this
    dataset supplies. It is not valid for an E-step, which must receive the batch separately.
    """
    block = DataBlock(np.zeros((1, column_count)), weights=np.array([total_weight]))
    return InMemoryDataset(block, dtype=dtype, pool=ThreadPool(1))


def _remove_row_values(column_statistics: ColumnStatistics) -> ColumnStatistics:
    """Return `column_statistics` with moments in place of the order statistics.

    Medians and sorted values are values of actual rows, which a pickle must not contain.
    """
    columns = column_statistics.sorted_columns
    means = np.array([column[0] + (column - column[0]).mean() for column in columns])
    std = np.where(
        _find_varying_columns(column_statistics), np.sqrt(column_statistics.variances), 0
    )
    half_widths = RANGE_STANDARD_DEVIATIONS * std
    ranges = np.c_[means - half_widths, means + half_widths]
    return replace(column_statistics, medians=means, sorted_columns=ranges, recordings={})


def _find_varying_columns(column_statistics: ColumnStatistics) -> NDArray[np.bool_]:
    """Return the (d,) mask of the columns that are not constant."""
    return np.array([column[0] < column[-1] for column in column_statistics.sorted_columns])


@dataclass(frozen=True)
class OnlineProblem:
    """The estimation problem that all steps of a stream share. It contains no rows."""

    problem: Problem  # Its dataset is from `create_weight_only_dataset`.
    prior: Prior | None  # A filled prior; None for maximum likelihood.

    @classmethod
    def from_dataset(
        cls, dataset: InMemoryDataset, epsilon: float, spec: ModelSpec, prior: Prior | None, k: int
    ) -> Self:
        """Return the problem for a stream of which `dataset` is a sample.

        Constant and collinear columns are not dropped, because they may vary in later batches.

        Args:
            dataset: The source of the column statistics, and of the defaults of `prior`.
            epsilon: The machine epsilon of the input's dtype.
            spec: The model, without a prior.
            prior: The prior of a variational fit, or None.
            k: The number of components.
        """
        sample = sample_statistics_rows(dataset)
        problem = Problem(dataset, spec, compute_column_statistics(sample, epsilon, dataset.pool))
        if prior:
            prior, prior_params = resolve_prior_defaults(prior, problem, k, None)
            problem = problem.with_prior(prior_params)
        problem = replace(
            problem,
            dataset=create_weight_only_dataset(dataset.shape[1], dataset.dtype),
            column_statistics=_remove_row_values(problem.column_statistics),
        )
        return cls(problem, prior)

    def copy_quantization_from(self, source: "OnlineProblem") -> Self:
        """Return the problem with the quantization variances and variance limits of `source`."""
        source_statistics = source.problem.column_statistics
        column_statistics = replace(
            self.problem.column_statistics,
            quantization_variances=source_statistics.quantization_variances,
            min_variances=source_statistics.min_variances,
        )
        return replace(self, problem=replace(self.problem, column_statistics=column_statistics))

    def create_problem(self, total_weight: float, k: int) -> Problem:
        """Return the M-step problem for `k` components and a stream of `total_weight`."""
        if not self.prior:  # The initial statistics count as one window of rows.
            total_weight = max(total_weight, compute_min_window_size(self.problem, k))
        template = self.problem.dataset
        dataset = create_weight_only_dataset(template.shape[1], template.dtype, total_weight)
        return self.problem.with_dataset(dataset)


@dataclass(frozen=True)
class OnlineEM:
    """Stepwise EM while the stream is stationary, and incremental EM while it is not.

    Stepwise EM discounts early rows, which is valid only if later rows have the same distribution.
    Incremental EM (Neal and Hinton 1998) adds the statistics, so every row keeps its weight.

    Attributes:
        online_problem: The model and the column statistics.
        state: The statistics and the current parameters.
        row_count: The number of processed rows, regardless of their weights.
        has_sampling_weights: Whether the weights are sampling weights, whose scale is arbitrary.
        baseline_statistics: The statistics of the rows that precede `recent_statistics`.
        recent_statistics: The summed statistics of the most recent steps, which the stationarity
            test compares with `baseline_statistics`.
        log_likelihood: The total log-likelihood of the last batch, evaluated before its update.
    """

    online_problem: OnlineProblem
    state: StochasticEMState
    row_count: float
    has_sampling_weights: bool = False
    baseline_statistics: Statistics | None = None
    recent_statistics: Statistics | None = None
    log_likelihood: float = 0.0

    @classmethod
    def from_initialization(
        cls, online_problem: OnlineProblem, initialization: Initialization, row_count: float
    ) -> Self:
        """Return an `OnlineEM` that starts at `initialization`, weighted as `row_count` rows."""
        state = StochasticEMState.from_initialization(initialization, row_count)
        return cls(online_problem, state, row_count)

    @property
    def k(self) -> int:
        return len(self.state.running_statistics.counts)

    @property
    def observation_weight(self) -> float:
        """Kish's Σw²/Σw over the stream: the weight of one effective observation."""
        state = self.state
        return state.total_squared_weight / state.total_weight if state.total_weight else 1.0

    @property
    def effective_count(self) -> float:
        """The effective sample size of the model, after decay."""
        return self.state.effective_weight / self.observation_weight

    @property
    def weight_scale(self) -> float:
        """The factor that converts row weights to counts, as in `mixtura.fit`."""
        return 1 / self.observation_weight if self.has_sampling_weights else 1.0

    @property
    def problem(self) -> Problem:
        """The M-step problem for the total weight of the stream, after decay."""
        total_count = max(self.state.effective_weight * self.weight_scale, 1.0)
        return self.online_problem.create_problem(total_count, self.k)

    # Updates

    def process_batch(self, batch: InMemoryDataset, half_life: float) -> Self:
        """Return the model updated with `batch`, which is split into minibatches if it is large.

        `half_life` is the total weight of later rows after which a row's weight is halved.
        """
        weight_per_effective_sample = compute_weight_per_effective_sample(batch)
        effective_count = batch.total_weight / weight_per_effective_sample
        step_count = count_batches(self.online_problem.problem, self.k, effective_count)
        online_em = replace(
            self, state=replace(self.state, half_life=half_life), log_likelihood=0.0
        )
        if step_count <= 1:
            return online_em._run_step(batch, weight_per_effective_sample)
        for minibatch in batch.iter_batches(step_count, np.random.default_rng(0)):
            online_em = online_em._run_step(minibatch, weight_per_effective_sample)
        return online_em

    def _run_step(self, minibatch: Dataset, weight_per_effective_sample: float) -> Self:
        """Return the model after one E-step on `minibatch` and one M-step."""
        problem = self.problem
        state, statistics = self.state.score_batch(problem, minibatch, weight_per_effective_sample)

        baseline = self.baseline_statistics
        recent = self.recent_statistics
        max_recent_rows = STATIONARITY_WINDOW_COUNT * compute_min_window_size(problem, self.k)
        max_recent_weight = max_recent_rows * weight_per_effective_sample
        if baseline is None or recent is None or compute_total_count(recent) > max_recent_weight:
            baseline = self.get_statistics()
            recent = create_empty_statistics(statistics.scatter.shape)
        decay = 0.5 ** (minibatch.total_weight / state.half_life)
        baseline = scale_statistics(baseline, decay)
        recent = merge_statistics(scale_statistics(recent, decay), _copy_statistics(statistics))

        variances = get_diagonals(state.current.model.covariances)
        observation_weight = state.total_squared_weight / state.total_weight
        if has_shifted(baseline, recent, variances, observation_weight):
            total = merge_statistics(_copy_statistics(baseline), _copy_statistics(recent))
            normalized = scale_statistics(total, 1 / compute_total_count(total))
            state = state.replace_statistics(problem, normalized, normalized)
        else:
            state = state.update_running_statistics(problem, statistics)
        if state.current.reinitialization_count != self.state.current.reinitialization_count:
            baseline = None  # The baseline describes the components before reinitialization.
        return replace(
            self,
            state=state,
            row_count=self.row_count + minibatch.shape[0],
            baseline_statistics=baseline,
            recent_statistics=recent,
            log_likelihood=self.log_likelihood + statistics.log_likelihood,
        )

    def add_row_weights(self, weights: FloatArray) -> Self:
        """Return a copy whose row count and weight totals include rows with the (n,) `weights`.

        The statistics and the parameters are unchanged.
        """
        state = replace(
            self.state,
            total_weight=self.state.total_weight + float(weights.sum()),
            total_squared_weight=self.state.total_squared_weight + float(np.square(weights).sum()),
        )
        return replace(self, state=state, row_count=self.row_count + len(weights))

    def restart_from_result(self, online_problem: OnlineProblem, result: EMResult) -> Self:
        """Return a copy for `online_problem` that starts at `result`, a fit of the whole stream.

        A component with few rows keeps its regularized covariance, except in constant columns. In
        those columns, variance floors would decay at different rates, and the component with the
        largest floor would be assigned every row once the column varies.
        """
        problem = online_problem.problem
        counts = result.statistics.counts
        varying_mask = _find_varying_columns(problem.column_statistics).astype(float)
        entry_mask = result.statistics.layout.compute_outer_products(varying_mask[None])
        regularized_scatter = counts[:, None, None] * (result.model.covariances * entry_mask)
        is_small = counts < problem.limits.min_reliable_rows
        statistics = Statistics(
            counts=counts,
            means=result.statistics.means,
            scatter=np.where(
                is_small[:, None, None], regularized_scatter, result.statistics.scatter
            ),
            log_likelihood=0.0,
            entropy=0.0,
        )
        normalized = scale_statistics(statistics, 1 / counts.sum())
        state = replace(
            self.state,
            current=Initialization(result.model, result.regularizer, reinitialization_count=0),
            running_statistics=normalized,
            averaged_statistics=normalized,
        )
        return replace(
            self,
            online_problem=online_problem,
            state=state,
            baseline_statistics=None,
            recent_statistics=None,
        )

    # Results

    def get_statistics(self) -> Statistics:
        """Return the averaged statistics, scaled to the total weight of the stream after decay."""
        statistics = self.state.averaged_statistics
        scale = self.state.effective_weight / compute_total_count(statistics)
        return scale_statistics(statistics, scale)

    def build_fit(self, covariance: str) -> Fit:
        """Return the averaged model as a `Fit` whose structure has the name `covariance`.

        Its `history` is the objective of the last minibatch, extrapolated to the whole stream.
        """
        problem = self.problem
        model = self.state.compute_averaged_model(problem).model
        total_weight = problem.dataset.total_weight
        prior = self.online_problem.prior
        weights = model.weights
        posterior = None
        if prior:
            weights = compute_expected_weights(problem.spec.prior, model, False)
            posterior = build_posterior(prior, problem.spec.prior, model)
        return Fit(
            n_rows=total_weight,
            n_parameters=problem.count_parameters(self.k),
            log_likelihood=math.nan,
            entropy=math.nan,
            mixture=Mixture(weights, model.means, to_public_shape(model.covariances)),
            covariance=covariance,
            method="sgd",
            posterior=posterior,
            history=np.array([self.state.objective * total_weight]),
            converged=False,
            notes=(),
            _config=FitConfig(self.k, covariance, "sgd"),
            _retained_data=RetainedData({}),
        )

    def compute_mixture(self) -> Mixture:
        """Return the `Mixture` of the averaged statistics."""
        return self.build_fit(covariance="").mixture

    # Detection of changes and outliers

    def create_detector(self) -> ChangeDetector:
        """Return a change detector whose null hypothesis is the averaged model."""
        mixture = self.compute_mixture()
        rows = mixture.sample(DETECTOR_SAMPLE_SIZE, 0, threads=1)
        log_densities = mixture.logpdf(rows, threads=1)
        return ChangeDetector(
            expected_log_likelihood=float(log_densities.mean()),
            log_likelihood_std=float(log_densities.std()),
        )

    def compute_missing_entropy(self, rows: FloatArray) -> FloatArray:
        """Return the approximate entropy of the missing values in each of `rows`, with shape (n,).

        Subtracting it makes log-likelihoods comparable across patterns of missing values.
        """
        column_entropies = np.log(2 * math.pi * math.e * self._compute_pooled_variances()) / 2
        row_entropies: FloatArray = np.isnan(rows) @ column_entropies
        return row_entropies

    def _compute_pooled_variances(self) -> FloatArray:
        """Return the weighted geometric mean of the components' variances, with shape (d,)."""
        model = self.state.current.model
        log_variances = np.log(get_diagonals(model.covariances))
        variances: FloatArray = np.exp(np.average(log_variances, axis=0, weights=model.weights))
        return variances

    def compute_outlier_loss(self, detector: ChangeDetector) -> float:
        """Return the minimum loss, in nats, of an outlier under the null model of `detector`."""
        return max(
            OUTLIER_STANDARD_DEVIATIONS * detector.log_likelihood_std,
            OUTLIER_LOSS_PER_ROW * self.effective_count,
        )

    def find_outliers(
        self, rows: FloatArray, detector: ChangeDetector, threads: int | None
    ) -> NDArray[np.bool_]:
        """Return the (n,) mask of the `rows` that are outliers under the null model of `detector`.

        An outlier's loss exceeds `compute_outlier_loss`, and exceeds the losses of all inliers by
        the factor `MIN_OUTLIER_LOSS_RATIO`. The tail of a skewed or heavy-tailed distribution also
        has large losses, but no such separation.
        """
        log_densities: FloatArray = self.compute_mixture().logpdf(rows, threads=threads)
        missing_entropies = self.compute_missing_entropy(rows)
        losses = detector.expected_log_likelihood - log_densities + missing_entropies
        sorted_losses = np.sort(losses)
        is_separated = sorted_losses / MIN_OUTLIER_LOSS_RATIO > np.r_[0.0, sorted_losses[:-1]]
        is_large = sorted_losses > self.compute_outlier_loss(detector)
        min_loss: float = sorted_losses[is_separated & is_large].min(initial=np.inf)
        return losses >= min_loss

    def find_isolated_outliers(
        self, rows: FloatArray, detector: ChangeDetector, threads: int | None
    ) -> IntArray:
        """Return the indices of the outliers in `rows` that do not form a cluster.

        An outlier is isolated if its neighborhood contains fewer than `MIN_GROUP_ROWS` outliers.
        """
        indices = np.flatnonzero(self.find_outliers(rows, detector, threads))
        if len(indices) < MIN_GROUP_ROWS:
            return indices
        outliers = rows[indices]
        points = np.where(np.isnan(outliers), self.state.averaged_statistics.means[0], outliers)
        points /= np.sqrt(self._compute_pooled_variances())
        stride = len(points) // MAX_NEIGHBOR_CANDIDATES + 1
        distances, _ = KDTree(points[::stride]).query(points, [MIN_GROUP_ROWS])
        # Beyond this distance, a row is an outlier for a component centered on its neighbor.
        max_distance = math.sqrt(2 * (self.compute_outlier_loss(detector) + rows.shape[1]))
        isolated_indices: IntArray = indices[distances[:, 0] > max_distance]
        return isolated_indices


def _copy_statistics(statistics: Statistics) -> Statistics:
    """Return a copy of `statistics`, for `merge_statistics`, which overwrites its arguments."""
    return scale_statistics(statistics, 1.0)


def match_components(
    problem: Problem, initialization: Initialization, reference: Initialization
) -> Initialization:
    """Return `initialization` with its components permuted to match those of `reference`.

    The permutation maximizes the weight of the rows of `problem` that keep their component index.
    """
    k = len(initialization.model.weights)
    if k != len(reference.model.weights):
        return initialization
    reference_labels = assign_rows(problem.dataset, reference.pack_model(problem))
    labels = assign_rows(problem.dataset, initialization.pack_model(problem))
    weights = problem.dataset.load_into_memory().weights
    confusion_matrix = np.bincount(reference_labels * k + labels, weights, k * k).reshape(k, k)
    _, permutation = linear_sum_assignment(confusion_matrix, maximize=True)
    return initialization.select_components(permutation)
