"""EM runs for a mixture of factor analyzers: initialization, choice of the rank, convergence."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mixtura._jit.decorators import jit
from mixtura._utils.dtypes import FloatArray
from mixtura._utils.records import replace
from mixtura.em.convergence import (
    ConvergenceState,
    EMStatus,
    StoppingCriteria,
    check_convergence,
    create_convergence_state,
)
from mixtura.em.factor_step import (
    UNUSED_FACTOR_VARIANCE,
    Expectation,
    Spectrum,
    VariancePrior,
    compute_spectrum,
    get_variance_floors,
    run_factor_e_step,
    run_factor_m_step,
)
from mixtura.em.final_run import create_final_criteria
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem
from mixtura.model.factors import join_factors, split_factors
from mixtura.model.parameters import NO_DEGREES_OF_FREEDOM, Parameters
from mixtura.model.student import (
    INITIAL_DEGREES_OF_FREEDOM,
    MAX_DEGREES_OF_FREEDOM,
    MIN_DEGREES_OF_FREEDOM,
)

MIN_WIDE_COLUMNS = 100
MAX_AUTOMATIC_FACTOR_COUNT = 64
SPARE_DIRECTION_COUNT = 8  # at least, beyond the factors, while their number is chosen
# Added factors change the specific variances, so at most one is added for this many columns.
COLUMNS_PER_ADDED_FACTOR = 16
MIN_FREE_ROW_FRACTION = 0.5  # of a component that takes part in the choice of the rank
MAX_REMOVED_FACTORS = 3  # to release misassigned rows
RANK_REVISION_INTERVAL = 8  # iterations, after which the rank may grow in any case
MAX_RANK_ITERATIONS = 60
RANK_TOLERANCE = 0.05  # The rank is revised once an iteration gains under this × a factor's cost.
MIN_RATE_TO_EXTRAPOLATE = 0.3  # of the gains of consecutive iterations
MAX_EXTRAPOLATION_GROWTH = 4.0  # of the bound on the step length, after a step that reached it


@dataclass(frozen=True)
class LowRankResult(EMResult):
    """An EM result whose `model` is in the factor layout, and whose scatter is diagonal."""

    parameter_count: int  # less those that shrinkage determines
    max_squared_distance: float = math.inf  # an upper bound, for each row from its component

    def count_parameters(self, problem: Problem, k: int) -> int:
        return self.parameter_count


class FactorState(NamedTuple):
    """The parameters of a run. Factors after the first `factor_count` are unused."""

    parameters: Parameters
    factor_count: int


def _draw_unused_factors(variances: FloatArray, count: int, rng: np.random.Generator) -> FloatArray:
    """Return (k, `count`, d) negligible factors in random directions, for (k, d) `variances`."""
    d = variances.shape[1]
    lengths = np.sqrt(UNUSED_FACTOR_VARIANCE / d * variances)
    factors: FloatArray = rng.standard_normal((count, d)) * lengths[:, None]
    return factors


def resize_factors(parameters: Parameters, count: int, rng: np.random.Generator) -> Parameters:
    """Return `parameters` with `count` factors: the first ones, then unused ones from `rng`."""
    variances, factors = split_factors(parameters.covariances)
    previous_count = factors.shape[1]
    if count > previous_count:
        unused = _draw_unused_factors(variances, count - previous_count, rng)
        factors = np.concatenate([factors, unused], axis=1)
    return parameters._replace(covariances=join_factors(variances, factors[:, :count]))


def get_max_factor_count(d: int) -> int:
    """Return the largest rank that is chosen automatically, at least 1.

    With more factors than Ledermann's bound, `d` columns would not identify them.
    """
    ledermann_bound = int((2 * d + 1 - math.sqrt(8 * d + 1)) / 2)
    return max(min(ledermann_bound, MAX_AUTOMATIC_FACTOR_COUNT), 1)


def create_diagonal_parameters(
    problem: Problem,
    weights: FloatArray,
    means: FloatArray,
    variances: FloatArray,
    factor_count: int,
    rng: np.random.Generator,
) -> Parameters:
    """Return parameters in the family of `problem`, with `factor_count` unused factors."""
    k, d = means.shape
    variances = np.broadcast_to(np.maximum(variances, get_variance_floors(problem, k)), (k, d))
    degrees_of_freedom = NO_DEGREES_OF_FREEDOM
    if problem.spec.is_student:
        degrees_of_freedom = np.full(k, INITIAL_DEGREES_OF_FREEDOM)
    covariances = join_factors(variances, _draw_unused_factors(variances, factor_count, rng))
    return Parameters(weights, means, covariances, degrees_of_freedom)


def run_adaptive_step(problem: Problem, state: FactorState) -> tuple[FactorState, Expectation]:
    """Return the state after one iteration with a newly estimated prior, and its E-step."""
    expectation = run_factor_e_step(problem, state.parameters)
    spectrum = compute_spectrum(problem, expectation)
    parameters, _ = run_factor_m_step(problem, expectation, spectrum, state.factor_count)
    return state._replace(parameters=parameters), expectation


# The number of factors


def _choose_factor_counts(problem: Problem, spectrum: Spectrum) -> tuple[int, int]:
    """Return the best rank within `spectrum`: for all components, and for the median row's own.

    A rank is judged by its penalized gain, with specific variances in their current proportions. In
    many columns, noise gains almost one nat for each parameter, so AIC's penalty is consistent
    (Bai, Choi and Fujikoshi 2018). Like that of AICc, it grows as the factors use up a component's
    rows. Each factor also costs ln n, which makes the choice consistent in few columns.
    """
    d = problem.dataset.shape[1]
    if d == 1:
        return 1, 1
    row_counts = (
        spectrum.counts[:, None]
        * problem.limits.observed_fraction
        / problem.limits.duplication_factor
    )
    traces = np.maximum(spectrum.variances.sum(1, keepdims=True), 1e-100)
    eigenvalues = np.maximum(spectrum.eigenvalues[:, : d - 1], 1e-12 * traces)
    ranks = np.arange(1, eigenvalues.shape[1] + 1)
    residuals = np.maximum(traces - eigenvalues.cumsum(1), 1e-12 * traces) / (d - ranks)
    log_dets = np.log(eigenvalues).cumsum(1) + (d - ranks) * np.log(residuals)
    gains = -np.diff(log_dets, prepend=d * np.log(traces / d)) * row_counts / 2
    free_fractions = 1 - (ranks + 1) / np.maximum(row_counts, 1)
    # A component with few rows would gain without bound, so the others decide the rank.
    has_rows = free_fractions > MIN_FREE_ROW_FRACTION
    noise_levels = np.square(np.where(has_rows, free_fractions, 1))
    # Where floors hold Ψ above the residuals, a factor gains only by exceeding Ψ.
    ratios = np.maximum(eigenvalues / noise_levels, 1)
    gains = np.minimum(gains, (ratios - 1 - np.log(ratios)) * row_counts / 2)
    costs = (d - ranks + 1) / noise_levels
    net_gains = np.where(has_rows, gains - costs, 0).cumsum(1)
    rank = int((net_gains.sum(0) - ranks * math.log1p(row_counts.sum())).argmax()) + 1
    component_ranks = net_gains.argmax(1) + 1
    weights = spectrum.counts + 1e-300
    median = np.quantile(component_ranks, 0.5, method="inverted_cdf", weights=weights)
    return rank, int(median)


def adapt_model(problem: Problem, state: FactorState, rng: np.random.Generator) -> FactorState:
    """Return `state` after EM has settled its prior and, unless `problem` fixes it, its rank.

    The rank is revised whenever the likelihood has nearly converged, until it stays the same. The
    result has no unused directions.
    """
    k, d = state.parameters.means.shape
    is_rank_fixed = problem.spec.factor_count is not None
    max_count = problem.spec.factor_count or get_max_factor_count(d)
    max_increment = max(d // COLUMNS_PER_ADDED_FACTOR, 1)
    parameters, factor_count = state
    visited_counts = {factor_count}
    may_have_misassigned_rows = k > 1 and not problem.dataset.has_labels
    previous = -math.inf
    for iteration in range(1, 1 + min(MAX_RANK_ITERATIONS, problem.max_iter)):
        if previous == -math.inf:
            spare_count = max(SPARE_DIRECTION_COUNT, factor_count // 2)
            direction_count = min(factor_count + spare_count, max_count + SPARE_DIRECTION_COUNT, d)
            parameters = resize_factors(parameters, direction_count, rng)
        expectation = run_factor_e_step(problem, parameters)
        spectrum = compute_spectrum(problem, expectation)
        log_likelihood = expectation.statistics.log_likelihood
        is_settled = log_likelihood - previous < RANK_TOLERANCE * k * d
        previous = log_likelihood
        if (is_settled or iteration % RANK_REVISION_INTERVAL == 0) and not is_rank_fixed:
            count, median_count = _choose_factor_counts(problem, spectrum)
            count = min(count, factor_count + max_increment, max_count)
            if not is_settled:  # With too few factors, the specific variances converge slowly.
                count = max(count, factor_count)
            elif may_have_misassigned_rows and count in visited_counts and median_count < count:
                # A misassigned row holds on to a factor of its own, unless that is removed once.
                may_have_misassigned_rows = False
                count = max(median_count, count - MAX_REMOVED_FACTORS)
                visited_counts.clear()
            if count not in visited_counts:
                is_settled = False
                previous = -math.inf
            visited_counts.add(count)
            factor_count = count
        parameters, _ = run_factor_m_step(problem, expectation, spectrum, factor_count)
        if is_settled:
            break
    return FactorState(resize_factors(parameters, factor_count, rng), factor_count)


# Convergence


@jit
def check_run_convergence(
    convergence: ConvergenceState,
    objective: float,
    predicted_gain: float,
    criteria: StoppingCriteria,
) -> int:
    """Return the result of `check_convergence` for a soft run, to a caller in Python."""
    return check_convergence(convergence, objective, predicted_gain, False, criteria)


def _flatten_parameters(parameters: Parameters, reference: Parameters) -> list[FloatArray]:
    """Return free coordinates of `parameters`, in the units and rotation of `reference`."""
    variances, factors = split_factors(parameters.covariances)
    reference_variances, reference_factors = split_factors(reference.covariances)
    units = np.sqrt(reference_variances + np.square(reference_factors).sum(1))[:, None]
    left, _, right = np.linalg.svd((reference_factors / units) @ (factors / units).mT)
    return [
        np.log(np.maximum(parameters.weights, 1e-300)),
        (parameters.means - reference.means)[:, None] / units,
        np.log(variances) / 2,
        left @ right @ factors / units,
        np.log(parameters.degrees_of_freedom),
    ]


def _extrapolate_parameters(
    problem: Problem, iterates: list[Parameters], floors: FloatArray, max_length: float
) -> tuple[Parameters, float]:
    """Return the SQUAREM step from three consecutive `iterates`, and its length.

    The method is that of Varadhan and Roland (2008). The length is at most `max_length`.
    """
    last = iterates[-1]
    first, second, third = (_flatten_parameters(iterate, last) for iterate in iterates)
    steps = [b - a for a, b in zip(first, second, strict=True)]
    bends = [c - b - step for b, c, step in zip(second, third, steps, strict=True)]
    step_norm, bend_norm = (math.hypot(*map(np.linalg.norm, parts)) for parts in (steps, bends))
    length = min(max(step_norm / max(bend_norm, 1e-300), 1.0), max_length)
    log_weights, offsets, log_stds, factors, log_freedoms = (
        start + 2 * length * step + length * length * bend
        for start, step, bend in zip(first, steps, bends, strict=True)
    )
    last_variances, last_factors = split_factors(last.covariances)
    units = np.sqrt(last_variances + np.square(last_factors).sum(1))
    weights = np.exp(log_weights - log_weights.max())
    variances = np.maximum(np.exp(2 * np.minimum(log_stds, np.log(10 * units))), floors)
    limits = math.log(MIN_DEGREES_OF_FREEDOM), math.log(MAX_DEGREES_OF_FREEDOM)
    parameters = Parameters(
        weights * (last.weights.sum() / weights.sum()),
        last.means + offsets[:, 0] * units,
        join_factors(variances, factors * units[:, None]),
        np.exp(log_freedoms.clip(*limits)),
    )
    return parameters, length


def _count_factor_parameters(problem: Problem, counts: FloatArray, prior: VariancePrior) -> int:
    """Return the parameter count, in which a shrunk variance counts by its rows' weight."""
    k, d = len(counts), prior.targets.shape[1]
    amounts = prior.pseudo_counts / np.maximum(counts + prior.pseudo_counts, 1e-300)
    pooled_count = (d - 1) * float(amounts.sum() - amounts.max())
    return problem.count_parameters(k) - round(float(pooled_count))


def run_factor_em(problem: Problem, state: FactorState, tol: float | None) -> LowRankResult:
    """Run EM from `state` until it converges to `tol`, under the prior of the first iteration."""
    parameters, factor_count = state
    k, d = parameters.means.shape
    is_rank_estimated = problem.spec.factor_count is None
    factor_problem = replace(problem, spec=replace(problem.spec, factor_count=factor_count))
    criteria = create_final_criteria(factor_problem, k, tol)
    if is_rank_estimated and d >= MIN_WIDE_COLUMNS:
        # What converges slowly is a factor at the level of the noise, which predicts nothing.
        criteria = criteria._replace(relaxation_iterations=1.0)
    convergence = create_convergence_state()
    prior = None
    objectives: list[float] = []
    iterates = [parameters]  # consecutive plain iterates, the last of which is not evaluated
    max_length = MAX_EXTRAPOLATION_GROWTH
    rate = 0.0
    while True:
        trial = None
        if problem.accelerate and prior and len(iterates) >= 3 and rate > MIN_RATE_TO_EXTRAPOLATE:
            proposal, length = _extrapolate_parameters(
                problem, iterates[-3:], prior.floors, max_length
            )
            trial = run_factor_e_step(problem, proposal)
            objective = trial.statistics.log_likelihood - prior.compute_penalty(
                proposal.covariances
            )
            if objective >= objectives[-1]:
                iterates = []
                max_length = max(max_length, MAX_EXTRAPOLATION_GROWTH * length)
            else:
                trial = None
                iterates = iterates[-1:]
                max_length = max(length / MAX_EXTRAPOLATION_GROWTH, 2.0)
        expectation = trial or run_factor_e_step(problem, iterates[-1])
        spectrum = compute_spectrum(problem, expectation)
        parameters, prior = run_factor_m_step(problem, expectation, spectrum, factor_count, prior)
        iterates = [*iterates[-2:], parameters]
        penalty = prior.compute_penalty(expectation.model.covariances)
        objectives.append(expectation.statistics.log_likelihood - penalty)

        predicted_gain = math.nan
        if len(objectives) >= 3 and len(iterates) >= 3:
            earlier_gain, gain = np.diff(objectives[-3:]).tolist()
            rate = max(gain / earlier_gain if earlier_gain > 0 else 0.0, 1 - 4 / max_length)
            predicted_gain = gain * rate / (1 - rate) if 0 <= rate < 1 else math.nan
        status = check_run_convergence(convergence, objectives[-1], predicted_gain, criteria)
        if status != EMStatus.RUNNING:
            break
    statistics = expectation.statistics
    return LowRankResult(
        model=expectation.model,
        regularizer=problem.limits.create_regularizer(k),
        reinitialization_count=0,
        statistics=statistics,
        history=objectives[1:],
        converged=status == EMStatus.CONVERGED,
        parameter_count=_count_factor_parameters(factor_problem, statistics.counts, prior),
    )
