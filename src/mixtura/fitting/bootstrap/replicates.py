"""Bootstrap replicates: EM runs from one optimum, on the same rows with random weights.

On small data, a run takes less time than the Python overhead of starting it. A batch of runs
therefore shares one compiled loop and one L-BFGS curvature estimate.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura.backends.packing import allocate_packed_mixture
from mixtura.backends.simd.tiles import to_strided_block
from mixtura.em.convergence import EMStatus, StoppingCriteria
from mixtura.em.final_run import estimate_rounding_error
from mixtura.em.initialization import EMResult
from mixtura.em.loop import create_em_state, flatten_parameters, run_em, unflatten_parameters
from mixtura.em.matching import align_components
from mixtura.em.problem import Problem
from mixtura.em.regularization import InsufficientPrecisionError
from mixtura.em.steps import MAX_FLOPS_PER_CALL, run_replicate_batch
from mixtura.model.parameters import FactorizedParameters
from mixtura.model.statistics import create_empty_statistics

# The initial and final tolerances, in nats. Where the objective is quadratic, an estimate that is e
# standard errors from the optimum is e²/2 nats below the maximum. Overlap reduces the curvature, so
# a small gain can correspond to a large parameter change.
SEPARATED_INITIAL_TOL = 1e-2
SEPARATED_FINAL_TOL = 0.1
OVERLAPPING_INITIAL_TOL = 1e-4
OVERLAPPING_FINAL_TOL = 1e-2
RELAXATION_ITERATIONS = 100.0
# Components overlap if the total entropy exceeds this fraction of the smallest component's count.
OVERLAP_THRESHOLD = 0.2
# The limits per batch on the replicate count, the random weight count and the flops per iteration.
MAX_BATCH_SIZE = 25
MAX_BATCH_WEIGHTS = 2**18
MAX_BATCH_STEP_FLOPS = MAX_FLOPS_PER_CALL / 10


class ReplicateBatch(NamedTuple):
    """Replicates whose components are in the order of the optimum."""

    flat_parameters: FloatArray  # One row for each replicate, as from `flatten_parameters`.
    statuses: IntArray  # The `EMStatus` of each replicate.
    switched_count: int  # The number of replicates whose components were permuted.


@dataclass(frozen=True)
class ReplicateFitter:
    """Fits bootstrap replicates of `problem` by EM, initialized at `optimum`.

    A replicate uses the regularization of `optimum`, and more only if it becomes degenerate.
    """

    problem: Problem
    optimum: EMResult

    @property
    def stored_optimum(self) -> FactorizedParameters:
        """The parameters of `optimum`, in the layout in which replicates are stored."""
        return self.optimum.model

    @cached_property
    def _block(self) -> DataBlock:
        return self.problem.dataset.read_block()

    @cached_property
    def _step_flops(self) -> float:
        return self.problem.estimate_step_flops(len(self.optimum.model.weights))

    @cached_property
    def _criteria(self) -> StoppingCriteria:
        statistics = self.optimum.statistics
        is_overlapping = statistics.entropy > OVERLAP_THRESHOLD * statistics.counts.min()
        initial_tol = OVERLAPPING_INITIAL_TOL if is_overlapping else SEPARATED_INITIAL_TOL
        final_tol = OVERLAPPING_FINAL_TOL if is_overlapping else SEPARATED_FINAL_TOL
        initial_tol = self.problem.get_tolerance(
            initial_tol + estimate_rounding_error(self.problem)
        )
        return StoppingCriteria(
            max_iter=self.problem.max_iter,
            initial_tol=initial_tol,
            final_tol=max(initial_tol, final_tol),
            relaxation_iterations=RELAXATION_ITERATIONS,
        )

    def split_into_batches(self, replicate_count: int) -> list[range]:
        """Return consecutive ranges that cover `replicate_count`, each within the batch limits."""
        max_size = min(
            MAX_BATCH_SIZE,
            MAX_BATCH_WEIGHTS // self.problem.dataset.shape[0],
            int(MAX_BATCH_STEP_FLOPS / self._step_flops),
        )
        batch_size = max(max_size, 1)
        return [
            range(start, min(start + batch_size, replicate_count))
            for start in range(0, replicate_count, batch_size)
        ]

    def fit_replicates(self, count: int, rng: np.random.Generator) -> ReplicateBatch:
        """Return `count` replicates, whose row weights `rng` draws."""
        flat_parameters, statuses = self._run_batch(self._draw_weights(count, rng))
        reference = self.optimum.model
        models = unflatten_parameters(flat_parameters, reference.covariances.shape)
        pinned_mask = self.problem.constraints.get_pinned_mask(len(reference.weights))
        switched_count = align_components(models, reference, pinned_mask)
        return ReplicateBatch(flat_parameters, statuses, switched_count)

    def _run_batch(self, weights: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the flat parameters and `EMStatus` for each row of the (count, n) `weights`."""
        if not self.problem.dataset.has_inexact_values:
            return self._run_compiled_batch(weights)
        results = [self._run_replicate(row_weights) for row_weights in weights]
        flat_parameters = np.array([flatten_parameters(result.model)[0] for result in results])
        return flat_parameters, np.array([self._get_status(result) for result in results])

    def _get_status(self, result: EMResult) -> int:
        if result.regularizer.is_active and not self.optimum.regularizer.is_active:
            return EMStatus.DEGENERATE.value
        return (EMStatus.CONVERGED if result.converged else EMStatus.MAX_ITER_REACHED).value

    def _run_compiled_batch(self, weights: FloatArray) -> tuple[FloatArray, IntArray]:
        """Return the results of `_run_batch` for exact rows, with the (count, n) `weights`."""
        problem = self.problem
        model = self.optimum.model
        shape = model.covariances.shape
        count = len(weights)
        regularizer = self.optimum.regularizer
        regularizer = regularizer._replace(  # Each thread needs its own writable arrays.
            degenerate_mask=regularizer.degenerate_mask.copy(),
            workspace=regularizer.workspace.copy(),
        )
        state = create_em_state(problem, model, regularizer, self._criteria)
        constraints = problem.constraints
        packed_model = allocate_packed_mixture(
            shape,
            problem.dataset.dtype,
            constraints.noise_box,
            constraints.component_classes,
            state.model.degrees_of_freedom,
        )
        statistics = create_empty_statistics(shape, problem.spec.is_student)
        block = to_strided_block(self._block)
        initial_parameters = state.flat_parameters[0].copy()
        objectives = np.empty(1 + int(MAX_FLOPS_PER_CALL / self._step_flops))
        flat_parameters = np.empty((count, state.flat_parameters.shape[1]))
        statuses = np.full(count, EMStatus.RUNNING.value, np.intp)
        while not run_replicate_batch(
            state,
            packed_model,
            statistics,
            block,
            weights,
            initial_parameters,
            objectives,
            flat_parameters,
            statuses,
        ):
            problem.report_progress(0)
        # NumPy suppresses a KeyboardInterrupt while it inspects an enum member, so use `.value`.
        for i in np.flatnonzero(statuses == EMStatus.DEGENERATE.value).tolist():
            result = self._run_replicate(weights[i])
            flat_parameters[i] = flatten_parameters(result.model)[0]
        return flat_parameters, statuses

    def _draw_weights(self, count: int, rng: np.random.Generator) -> FloatArray:
        """Return (`count`, n) positive row weights for the Bayesian bootstrap (Rubin 1981).

        Each observation has an exponential weight. A row with frequency weight w has the sum of w
        such weights, which is Gamma(w).
        """
        sample_weights = self._block.weights
        shape = (count, self.problem.dataset.shape[0])
        if sample_weights is None:
            return rng.standard_exponential(shape)
        if self.problem.dataset.has_sampling_weights:
            return rng.standard_exponential(shape) * sample_weights
        return rng.standard_gamma(sample_weights, shape)

    def _reweight_problem(self, weights: FloatArray) -> Problem:
        dataset = self.problem.dataset.load_into_memory().replace_arrays(weights=weights)
        return self.problem.with_dataset(dataset)

    def _run_replicate(self, weights: FloatArray) -> EMResult:
        """Return the result of `run_em`, which can add regularization, for the (n,) `weights`."""
        problem = self._reweight_problem(weights)
        try:
            return run_em(problem, self.optimum, self._criteria)
        except InsufficientPrecisionError:
            return run_em(problem.to_float64(), self.optimum, self._criteria)
