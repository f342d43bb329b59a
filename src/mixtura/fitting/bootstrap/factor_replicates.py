"""Bootstrap replicates of a factor model, which keep the variances but not the loadings.

Loadings are determined only up to a rotation, so they have no standard errors.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mixtura._utils.dtypes import IntArray
from mixtura.em.e_step import assign_rows
from mixtura.em.initialization import EMResult
from mixtura.em.loop import flatten_parameters
from mixtura.fitting.bootstrap.replicates import ReplicateBatch, ReplicateFitter
from mixtura.fitting.config import FitConfig
from mixtura.fitting.driver import find_best_fit
from mixtura.model.layouts import DIAGONAL
from mixtura.model.parameters import FactorizedParameters

# A run stops once an iteration gains less than this fraction of the tolerance for the total gain.
GAIN_TO_TOLERANCE_RATIO = 0.1


def _to_diagonal_model(model: FactorizedParameters) -> FactorizedParameters:
    variances = DIAGONAL.convert_matrices(model.covariances)
    return model._replace(covariances=variances, precision_cholesky=variances**-0.5)


@dataclass(frozen=True)
class FactorReplicateFitter(ReplicateFitter):
    """Fits replicates of the factor `problem` under `config`, whose `init` is the estimate."""

    config: FitConfig

    @property
    def stored_optimum(self) -> FactorizedParameters:
        return _to_diagonal_model(self.optimum.model)

    @cached_property
    def _optimum_assignments(self) -> IntArray:
        return assign_rows(self.problem.dataset, self.optimum.pack_model(self.problem))

    def split_into_batches(self, replicate_count: int) -> list[range]:
        return [range(index, index + 1) for index in range(replicate_count)]

    def fit_replicates(self, count: int, rng: np.random.Generator) -> ReplicateBatch:
        min_gain = GAIN_TO_TOLERANCE_RATIO * self._criteria.initial_tol
        config = replace(self.config, tol=min_gain / self.problem.dataset.total_weight)
        flat_parameters = []
        statuses = []
        switched_count = 0
        for weights in self._draw_weights(count, rng):
            result = find_best_fit(self._reweight_problem(weights), config, rng)
            order = self._find_order(result)
            model = _to_diagonal_model(result.model).select_components(order)
            flat_parameters.append(flatten_parameters(model)[0])
            statuses.append(self._get_status(result))
            switched_count += bool((order != np.arange(len(order))).any())
        return ReplicateBatch(np.array(flat_parameters), np.array(statuses), switched_count)

    def _find_order(self, result: EMResult) -> IntArray:
        """Return the order in which the components of `result` share most rows with the optimum's.

        Components that differ only in their loadings could not be matched by their variances.
        """
        from scipy.optimize import linear_sum_assignment  # SciPy is slow to import.

        k = self.config.k
        assignments = assign_rows(self.problem.dataset, result.pack_model(self.problem))
        shared_counts = np.eye(k + 1) / (k + 1)  # A tie keeps the order.
        np.add.at(shared_counts, (self._optimum_assignments, assignments), 1)
        free_indices = np.flatnonzero(~self.problem.constraints.get_pinned_mask(k))
        _, matches = linear_sum_assignment(
            shared_counts[np.ix_(free_indices, free_indices)], maximize=True
        )
        order = np.arange(k)
        order[free_indices] = free_indices[matches]
        return order
