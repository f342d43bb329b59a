"""Local problems: the gain of a split, estimated by EM on the rows of one component only.

Each estimate compares the score of two components with that of one. The noise component has its
own split and merge, because it is not a Gaussian.
"""

from typing import NamedTuple

import numpy as np

from mixtura._utils.devices import is_outside_box
from mixtura._utils.dtypes import IntArray
from mixtura.backends.packing import compute_outside_penalty
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.initialization import EMResult
from mixtura.em.loop import evaluate_initialization, run_em
from mixtura.em.problem import Problem
from mixtura.model.parameters import FactorizedParameters
from mixtura.search.initialization import (
    fit_single_gaussian,
    initialize_from_partition,
)
from mixtura.search.random_starts import argsort_by_distance_to_mode
from mixtura.search.redundancy import ComponentSample
from mixtura.search.scoring import compute_penalized_score
from mixtura.search.tuning import (
    BISECTION_MAX_ITER,
    BISECTION_TOLERANCE_PER_PARAMETER,
    MIN_SCORE_GAIN,
    NOISE_CORE_FRACTION,
)


class Bisection(NamedTuple):
    """A two-component fit to the rows of one component."""

    gain: float  # the score of the two components minus that of one, in nats
    halves: FactorizedParameters  # one Gaussian only, if the noise component was split


def _create_local_problem(
    problem: Problem, samples: list[ComponentSample], keep_noise: bool = False
) -> Problem:
    """Return `problem` without its constraints, on only the rows of `samples`."""
    unconstrained = problem.without_constraints(keep_noise)
    row_indices = np.concatenate([sample.row_indices for sample in samples])
    dataset = unconstrained.dataset.select_rows(row_indices)
    if dataset.has_weights:
        weights = np.concatenate([sample.weights for sample in samples])
        dataset = dataset.replace_arrays(weights=weights)
    return unconstrained.with_dataset(dataset)


def _compute_noise_log_likelihood(problem: Problem) -> float:
    """Return the log-likelihood of all rows of `problem` under the noise component alone."""
    block = problem.dataset.read_block()
    box = problem.constraints.noise_box
    log_volumes = ~np.isnan(block.rows) @ np.log(box[1] - box[0])
    outside_penalty = compute_outside_penalty(box)
    if outside_penalty:
        log_volumes[is_outside_box(block.rows, box)] += outside_penalty
    return -float(np.average(log_volumes, weights=block.weights)) * problem.dataset.total_weight


# Merges


def estimate_noise_merge_loss(
    problem: Problem, result: EMResult, j: int, samples: list[ComponentSample]
) -> float:
    """Return the loss in score from merging component `j` of `result` into the noise component.

    The loss is evaluated on the rows of both components in `samples`.
    """
    sample = samples[j]
    if not len(sample.row_indices):
        return 0.0
    noise_sample = samples[-1]
    local_problem = _create_local_problem(problem, [sample, noise_sample], keep_noise=True)
    gaussian = result.extract_submixture([j])
    gaussian.model.weights[:] = sample.weights.sum() / (local_problem.dataset.total_weight + 1)
    score = compute_penalized_score(local_problem, evaluate_initialization(local_problem, gaussian))
    return score - _compute_noise_log_likelihood(local_problem)


# Splits


def _fit_partition(local_problem: Problem, labels: IntArray, k: int, baseline: float) -> Bisection:
    """Return a short run on `local_problem` from `k` groups in `labels`, scored over `baseline`."""
    if local_problem.structure.requires_rotation:
        local_problem = local_problem.configure_short_run(k)
    tolerance = BISECTION_TOLERANCE_PER_PARAMETER * local_problem.count_parameters(1)
    criteria = StoppingCriteria(
        BISECTION_MAX_ITER, local_problem.get_tolerance(MIN_SCORE_GAIN + tolerance)
    )
    initialization = initialize_from_partition(local_problem, labels, k)
    result = run_em(local_problem, initialization, local_problem.cap_iterations(criteria))
    return Bisection(compute_penalized_score(local_problem, result) - baseline, result.model)


def fit_bisection(problem: Problem, sample: ComponentSample, labels: IntArray) -> Bisection:
    """Return a two-component fit to the rows in `sample`, from their `labels` 0 and 1."""
    local_problem = _create_local_problem(problem, [sample])
    baseline = compute_penalized_score(local_problem, fit_single_gaussian(local_problem))
    return _fit_partition(local_problem, labels, 2, baseline)


def bisect_noise(problem: Problem, sample: ComponentSample, rng: np.random.Generator) -> Bisection:
    """Return a split of the noise rows in `sample` into one Gaussian and the remaining noise.

    The Gaussian is initialized on the densest region.
    """
    n = len(sample.row_indices)
    local_problem = _create_local_problem(problem, [sample], keep_noise=True)
    core_size = int(max(problem.limits.min_pooled_rows + 1, NOISE_CORE_FRACTION * n))
    labels = np.ones(n, np.intp)
    labels[argsort_by_distance_to_mode(local_problem, rng)[:core_size]] = 0
    return _fit_partition(local_problem, labels, 1, _compute_noise_log_likelihood(local_problem))
