"""Factor analyzers from a partition or from random variances, and the short runs that rank them."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.records import replace
from mixtura.backends.packing import pack_parameters
from mixtura.data.dataset import Dataset
from mixtura.em.e_step import assign_rows
from mixtura.em.factor_run import (
    SPARE_DIRECTION_COUNT,
    FactorState,
    adapt_model,
    create_diagonal_parameters,
    get_max_factor_count,
    run_adaptive_step,
    run_factor_em,
)
from mixtura.em.factor_step import (
    MAX_SHRINKAGE,
    Expectation,
    VariancePrior,
    compute_spectrum,
    get_variance_floors,
    run_factor_e_step,
    run_factor_m_step,
)
from mixtura.em.m_step import EMPTY_COUNT
from mixtura.em.problem import Problem
from mixtura.em.spec import Inference
from mixtura.model.parameters import Parameters
from mixtura.model.structures import STRUCTURES
from mixtura.search.initialization import compute_partition_statistics
from mixtura.search.tuning import INITIAL_NOISE_FRACTION, MIN_SUBSAMPLING_RATIO

MIN_SAMPLE_SIZE = 1500
MAX_SAMPLE_SIZE = 12_000  # unless that leaves a component under MIN_ROWS_PER_COMPONENT
SAMPLE_ROWS_PER_COMPONENT = 300
MIN_ROWS_PER_COMPONENT = 20
SEARCH_FACTOR_COUNT = 8  # at most, and one for every ROWS_PER_SEARCH_FACTOR rows of a component
ROWS_PER_SEARCH_FACTOR = 6
PARTITION_ITERATIONS = 2  # of the subspace iteration on a fixed partition
MAX_SHORT_RUN_ITERATIONS = 8
SHORT_RUN_TOLERANCE = 0.02  # per parameter
SINGLE_COMPONENT_START_COUNT = 6
SINGLE_COMPONENT_TOLERANCE = 1e-5  # per row
MAX_LOG_VARIANCE_RATIO = 4.0  # of a column's variance to a random specific variance


class ShortRun(NamedTuple):
    """The state after a short run, and the last E-step before it."""

    state: FactorState
    expectation: Expectation
    parameter_count: int

    @property
    def score(self) -> float:
        """The log-likelihood with AIC's penalty."""
        return self.expectation.statistics.log_likelihood - self.parameter_count


def create_factor_problem(problem: Problem) -> Problem:
    """Return `problem` with factor covariances under their default regularization."""
    spec = replace(
        problem.spec,
        structure=STRUCTURES["VVI"],
        has_factors=True,
        shrinkage=None,
        ridge=0.0,
        auto_regularize=True,
    )
    return problem.with_model(spec)


def draw_search_sample(problem: Problem, k: int, rng: np.random.Generator) -> Problem:
    """Return `problem` on the rows, in memory, among which to search for `k` components."""
    size = min(max(SAMPLE_ROWS_PER_COMPONENT * k, MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)
    size = max(size, MIN_ROWS_PER_COMPONENT * k)
    n = problem.dataset.expanded_row_count
    sample = problem.dataset.sample_rows(size if n > MIN_SUBSAMPLING_RATIO * size else n, rng)
    return problem.with_subsample(sample)


def choose_search_rank(problem: Problem, k: int) -> int:
    """Return the number of factors with which to search for `k` components."""
    n, d = problem.dataset.shape
    rank = min(n // (ROWS_PER_SEARCH_FACTOR * k), SEARCH_FACTOR_COUNT, get_max_factor_count(d))
    return problem.spec.factor_count or max(rank, 1)


def fix_partition(problem: Problem, labels: IntArray | int | None) -> Problem:
    """Return `problem` with each row in the component of its entry of `labels`; k is the noise.

    None keeps the labels of the dataset.
    """
    unconstrained = problem.without_constraints(keep_noise=problem.spec.has_noise)
    dataset = problem.dataset if labels is None else problem.dataset.replace_labels(labels)
    return unconstrained.with_dataset(dataset)


def initialize_factors(
    problem: Problem,
    labels: IntArray | int | None,
    k: int,
    factor_count: int,
    rng: np.random.Generator,
) -> FactorState:
    """Return factor analyzers for the `k` groups of `labels`, which is as for `fix_partition`."""
    partitioned = fix_partition(problem, labels)
    statistics = compute_partition_statistics(partitioned, None, k)
    is_empty = statistics.counts < EMPTY_COUNT
    statistics.means[is_empty] = problem.column_statistics.medians
    variances = statistics.scatter[:, 0].sum(0) / max(statistics.counts.sum(), EMPTY_COUNT)
    weights = np.full(k, 1 / (k + 1))
    parameters = create_diagonal_parameters(
        problem, weights, statistics.means, variances, factor_count, rng
    )
    state = FactorState(parameters, factor_count)
    for _ in range(PARTITION_ITERATIONS):
        state, _ = run_adaptive_step(partitioned, state)
    return state._replace(parameters=release_weights(problem, state.parameters))


def release_weights(problem: Problem, parameters: Parameters) -> Parameters:
    """Return `parameters` in which every component, and any noise, has weight enough to grow."""
    weights = np.maximum(parameters.weights, 0.5 / problem.dataset.total_weight)
    noise_weight = max(1 - weights.sum(), INITIAL_NOISE_FRACTION) * problem.spec.has_noise
    return parameters._replace(weights=weights * ((1 - noise_weight) / weights.sum()))


def run_short_factor_em(problem: Problem, state: FactorState) -> ShortRun:
    """Return the result of a few soft iterations from `state`, which suffice to rank it."""
    k, d = state.parameters.means.shape
    parameter_count = replace(problem.spec, factor_count=state.factor_count).count_parameters(k, d)
    problem = replace(problem, spec=replace(problem.spec, inference=Inference.SOFT))
    tolerance = SHORT_RUN_TOLERANCE * parameter_count
    run = ShortRun(*run_adaptive_step(problem, state), parameter_count)
    for _ in range(MAX_SHORT_RUN_ITERATIONS - 1):
        previous, run = run, ShortRun(*run_adaptive_step(problem, run.state), parameter_count)
        if run.score - previous.score < tolerance:
            break
    return run


def _generate_initial_variances(
    variances: FloatArray, rng: np.random.Generator
) -> Iterator[FloatArray]:
    """Yield (d,) specific variances for columns with `variances`: proportional, equal, random."""
    yield variances / 2
    yield np.full(len(variances), np.exp(np.log(variances).mean()) / 10)
    while True:
        yield variances * np.exp(-MAX_LOG_VARIANCE_RATIO * rng.random(len(variances)))


def search_single_component(
    problem: Problem, start_count: int | None, rng: np.random.Generator
) -> FactorState:
    """Return the best of `start_count` runs of one factor analyzer, with the rank of `problem`.

    With too few or too many factors, the likelihood has several maxima. The initial specific
    variances decide which columns the factors explain.
    """
    q = choose_search_rank(problem, 1)
    statistics = compute_partition_statistics(problem, 0, 1)
    direction_count = min(q + SPARE_DIRECTION_COUNT, problem.dataset.shape[1])
    floors = get_variance_floors(problem, 1)
    results = []
    initial_variances = _generate_initial_variances(problem.column_statistics.variances, rng)
    for variances in islice(initial_variances, start_count or SINGLE_COMPONENT_START_COUNT):
        parameters = create_diagonal_parameters(
            problem, np.ones(1), statistics.means, variances, direction_count, rng
        )
        # This prior holds the variances while the directions converge.
        prior = VariancePrior(
            statistics.counts / (1 - MAX_SHRINKAGE), np.zeros(1), variances[None], floors
        )
        for _ in range(PARTITION_ITERATIONS + 1):
            expectation = run_factor_e_step(problem, parameters)
            spectrum = compute_spectrum(problem, expectation)
            parameters, _ = run_factor_m_step(problem, expectation, spectrum, q, prior)
        state = adapt_model(problem, FactorState(parameters, q), rng)
        results.append(run_factor_em(problem, state, SINGLE_COMPONENT_TOLERANCE))
    best = max(results, key=lambda result: result.statistics.log_likelihood)
    return FactorState(best.model.parameters, q)


def assign_to_components(problem: Problem, parameters: Parameters) -> IntArray:
    """Return the (n,) label of each row of `problem`, or else its component under `parameters`."""
    packed_model = pack_parameters(parameters, problem.dataset.dtype, problem.constraints.noise_box)
    labels = assign_rows(problem.dataset, packed_model)
    if problem.dataset.has_labels:
        known = read_labels(problem.dataset)
        labels = np.where(known < 0, labels, known)
    return labels


def _get_block_labels(block: DataBlock, _: slice) -> list[IntArray]:
    assert block.labels is not None
    return [block.labels]


def read_labels(dataset: Dataset) -> IntArray:
    """Return the (n,) labels of `dataset`."""
    (labels,) = dataset.map_concatenate(_get_block_labels, flops_per_row=1)
    return labels
