"""Stepwise EM (Cappé and Moulines 2009), which is SGD along the natural gradient.

A step interpolates between the running statistics and those of a minibatch, and then runs the
standard M-step. The running statistics have a short window, and their model scores the next
minibatch. The averaged statistics have a long window, which reduces the sampling noise (Polyak and
Juditsky 1992), and their model is the result.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import get_namespace
from mixtura._utils.dtypes import FloatArray
from mixtura.data.dataset import Dataset
from mixtura.em.initialization import (
    EMResult,
    Initialization,
    allocate_model,
    run_m_step_with_recovery,
    shrink_model,
)
from mixtura.em.loop import evaluate_initialization, run_single_e_step
from mixtura.em.problem import Problem
from mixtura.model.statistics import (
    Statistics,
    compute_total_count,
    merge_statistics,
    scale_statistics,
)

# The window size is the effective number of rows in the running statistics. The step size is about
# the minibatch size divided by the window size.
WINDOW_ROWS_PER_PARAMETER = 8
MIN_WINDOW_SIZE = 256
WINDOW_GROWTH_RATE = 0.1  # The window grows to this times √(rows so far × parameters).
COMPONENT_WINDOW_FACTOR = 10  # A component's window covers this multiple of its minimum row count.
AVERAGING_EXPONENT = 4  # In the averaged statistics, minibatch t has a weight proportional to t³.
MAX_BATCHES_PER_EPOCH = 256  # Smaller minibatches gain little, and leave threads idle.
DEFAULT_EPOCH_TOLERANCE = 1e-4  # nats per row


def compute_min_window_size(problem: Problem, k: int) -> float:
    """Return the minimum window size for `problem` with `k` components, as a total row weight."""
    row_count = max(WINDOW_ROWS_PER_PARAMETER * problem.count_parameters(k), MIN_WINDOW_SIZE)
    return row_count * problem.limits.weight_per_complete_row


def count_batches(problem: Problem, k: int, row_count: float) -> int:
    """Return the number of minibatches per epoch for `k` components and `row_count` rows."""
    return int(min(row_count / compute_min_window_size(problem, k), MAX_BATCHES_PER_EPOCH))


def _sum_squared_weights(block: DataBlock, _: slice) -> float:
    assert block.weights is not None
    return float(get_namespace(block.weights).sum(block.weights**2))


def compute_weight_per_effective_sample(dataset: Dataset) -> float:
    """Return Σw²/Σw (Kish 1965) over the row weights w of `dataset`, or 1 without weights."""
    if not dataset.has_weights:
        return 1.0
    squared_total = dataset.map_reduce(_sum_squared_weights, float.__add__, 10, on_device=True)
    return squared_total / dataset.total_weight


def _scale_components(statistics: Statistics, factors: FloatArray) -> Statistics:
    """Return a copy of `statistics` scaled by the (k + 1,) `factors`; the last is for noise."""
    component_factors = factors[:-1]
    return scale_statistics(statistics, 1.0)._replace(
        counts=component_factors * statistics.counts,
        scatter=component_factors[:, None, None] * statistics.scatter,
        log_likelihood=0.0,
        entropy=0.0,
        noise_count=float(factors[-1] * statistics.noise_count),
    )


def _interpolate_statistics(
    current: Statistics, batch: Statistics, batch_weight: float, step_sizes: FloatArray
) -> Statistics:
    """Return (1 − `step_sizes`) `current` + `step_sizes` `batch` / `batch_weight`."""
    return merge_statistics(
        _scale_components(current, 1 - step_sizes),
        _scale_components(batch, step_sizes / batch_weight),
    )


@dataclass(frozen=True)
class StochasticEMState:
    """The state of a stepwise EM run. Its statistics are normalized to a total count of about 1."""

    current: Initialization  # the M-step for `running_statistics`
    running_statistics: Statistics
    averaged_statistics: Statistics
    total_weight: float  # Σw over all minibatches so far
    total_squared_weight: float  # Σw²
    half_life: float = math.inf  # the total row weight over which a minibatch's weight halves
    objective: float = math.nan  # per row of the last minibatch, before its step

    @classmethod
    def from_initialization(
        cls, initialization: Initialization, total_weight: float = 0.0
    ) -> "StochasticEMState":
        """Return the state at `initialization`, which was estimated from rows of `total_weight`."""
        model = initialization.model
        statistics = Statistics(
            counts=model.weights,
            means=model.means,
            scatter=model.weights[:, None, None] * model.covariances,
            log_likelihood=0.0,
            entropy=0.0,
            noise_count=max(1 - float(model.weights.sum()), 0.0),
        ).with_degrees_of_freedom(model.degrees_of_freedom)
        return cls(initialization, statistics, statistics, total_weight, total_weight)

    @property
    def effective_weight(self) -> float:
        """`total_weight` after exponential decay by `half_life`."""
        time_constant = self.half_life / math.log(2)
        if math.isinf(time_constant):
            return self.total_weight
        return -time_constant * math.expm1(-self.total_weight / time_constant)

    def _compute_window_sizes(self, problem: Problem) -> FloatArray:
        """Return the (k + 1,) window sizes for `problem`: one per component, then the noise's."""
        statistics = self.running_statistics
        limits = problem.limits
        k = len(statistics.counts)
        sample_weight = self.total_squared_weight / self.total_weight
        growth = math.sqrt(self.total_weight / sample_weight * problem.count_parameters(k))
        grown_size = min(sample_weight * WINDOW_GROWTH_RATE * growth, self.half_life)
        common_size = max(sample_weight * compute_min_window_size(problem, k), grown_size)
        component_weight = (
            sample_weight
            * COMPONENT_WINDOW_FACTOR
            * limits.min_covariance_rows
            * limits.weight_per_complete_row
        )
        fractions = np.append(statistics.counts, statistics.noise_count)
        fractions = np.maximum(fractions, component_weight / problem.dataset.total_weight)
        window_sizes: FloatArray = np.maximum(component_weight / fractions, common_size)
        return window_sizes

    def _run_m_step(
        self, problem: Problem, statistics: Statistics
    ) -> tuple[Initialization, Statistics]:
        """Return the M-step for `statistics`, scaled to the total weight of `problem.dataset`.

        The second result is `statistics`, or an updated copy if a component was reinitialized.
        """
        total_weight = problem.dataset.total_weight
        scaled = scale_statistics(statistics, total_weight / compute_total_count(statistics))
        model = allocate_model(statistics)
        regularizer = problem.limits.create_regularizer(len(statistics.counts))
        previous_count = self.current.reinitialization_count
        count = run_m_step_with_recovery(
            problem, scaled, regularizer, self.current.model.covariances, model, previous_count
        )
        if count > previous_count:
            statistics = scale_statistics(scaled, 1 / total_weight)
        return Initialization(model, regularizer, count), statistics

    def score_batch(
        self, problem: Problem, batch: Dataset, weight_per_effective_sample: float
    ) -> tuple["StochasticEMState", Statistics]:
        """Run the E-step on `batch`, and return the updated state and the batch's statistics.

        The updated state has the objective of `batch`, and includes its weight in the totals.
        """
        unpooled = replace(problem, pool_scatter=False)  # Each component has its own step size.
        statistics, penalty, _ = run_single_e_step(unpooled, self.current, batch)
        weight = compute_total_count(statistics)
        if not weight:
            return self, statistics
        state = replace(
            self,
            total_weight=self.total_weight + weight,
            total_squared_weight=self.total_squared_weight + weight * weight_per_effective_sample,
            objective=statistics.log_likelihood / weight - penalty / problem.dataset.total_weight,
        )
        return state, statistics

    def update_running_statistics(
        self, problem: Problem, statistics: Statistics
    ) -> "StochasticEMState":
        """Return the state after a step toward the `statistics` from `score_batch`.

        The dataset of `problem` must have the total weight of all the rows.
        """
        weight = compute_total_count(statistics)
        if not weight:
            return self
        step_sizes = -np.expm1(-weight / self._compute_window_sizes(problem))
        polynomial_decay = (1 - weight / self.total_weight) ** AVERAGING_EXPONENT
        exponential_decay = 0.5 ** (weight / self.half_life)
        averaging_sizes = np.minimum(1 - min(polynomial_decay, exponential_decay), step_sizes)
        return self.replace_statistics(
            problem,
            _interpolate_statistics(self.running_statistics, statistics, weight, step_sizes),
            _interpolate_statistics(self.averaged_statistics, statistics, weight, averaging_sizes),
        )

    def replace_statistics(
        self, problem: Problem, running: Statistics, averaged: Statistics
    ) -> "StochasticEMState":
        """Return a copy with `running` and `averaged` statistics, and the M-step for `running`."""
        current, updated = self._run_m_step(problem, running)
        if updated is not running:  # A component was reinitialized.
            running = averaged = updated
        return replace(
            self, current=current, running_statistics=running, averaged_statistics=averaged
        )

    def compute_averaged_model(self, problem: Problem) -> Initialization:
        """Return the M-step for `averaged_statistics`, with any routine shrinkage."""
        averaged, statistics = self._run_m_step(problem, self.averaged_statistics)
        scale = problem.dataset.total_weight / compute_total_count(statistics)
        return shrink_model(problem, averaged, scale_statistics(statistics, scale))


def run_stochastic_em(
    problem: Problem,
    initialization: Initialization,
    tol: float | None,
    batch_count: int,
    weight_per_effective_sample: float,
) -> EMResult:
    """Run stepwise EM on `problem` from `initialization`, and return the averaged model's result.

    An epoch has `batch_count` minibatches. The run stops when an epoch changes the log-likelihood
    by less than `tol` nats per row, or after `problem.sgd.max_epochs` epochs.
    """
    assert problem.sgd
    rng = np.random.default_rng(problem.sgd.seed)
    min_gain = (DEFAULT_EPOCH_TOLERANCE if tol is None else tol) * problem.dataset.total_weight
    state = StochasticEMState.from_initialization(initialization)
    history: list[float] = []
    result = None
    converged = False
    while len(history) < problem.sgd.max_epochs and not converged:
        for batch in problem.dataset.iter_batches(batch_count, rng):
            state, statistics = state.score_batch(problem, batch, weight_per_effective_sample)
            state = state.update_running_statistics(problem, statistics)
            problem.report_progress(1)
        result = evaluate_initialization(problem, state.compute_averaged_model(problem))
        history.append(result.statistics.log_likelihood)
        converged = len(history) > 1 and abs(history[-1] - history[-2]) < min_gain
    if result is None:
        result = evaluate_initialization(problem, initialization)
    return replace(result, history=history, converged=converged)
