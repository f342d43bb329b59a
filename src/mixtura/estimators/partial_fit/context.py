"""The inputs of one call to `partial_fit`, and the values that are derived from them."""

from dataclasses import dataclass

import numpy as np

from mixtura._utils.dtypes import FloatArray
from mixtura._utils.limits import check_model_size
from mixtura._utils.validation import check_choice, check_integer, check_non_negative
from mixtura.data.dataset import InMemoryDataset
from mixtura.data.ranges import get_machine_epsilon
from mixtura.data.weights import SAMPLING
from mixtura.em.spec import ModelSpec
from mixtura.estimators.base import MixtureEstimator
from mixtura.estimators.covariance_format import CovarianceFormat
from mixtura.estimators.partial_fit.state import MIN_WINDOW_ROWS, PartialFitState
from mixtura.fitting.online import OnlineEM, OnlineProblem
from mixtura.fitting.prior import check_prior
from mixtura.fitting.stream_history import ReplayedRows, create_dataset
from mixtura.io.tables import Table
from mixtura.model.structures import STRUCTURES_BY_NAME

# For each component, a search requires this many rows, or this many per column if that is more.
MIN_SEARCH_ROWS_PER_COMPONENT = 50
MIN_SEARCH_ROWS_PER_COLUMN = 10
MIN_COLUMN_STATISTICS_ROWS = 256  # Fewer rows would overestimate the quantization steps.


def _fill_unobserved_columns(rows: FloatArray, fill_values: FloatArray | float) -> FloatArray:
    """Return `rows` with `fill_values` in the columns in which every value is missing."""
    return np.where(np.isnan(rows).all(0), fill_values, rows)


@dataclass(frozen=True)
class BatchContext:
    """The validated inputs of one call to `partial_fit`.

    Attributes:
        estimator: The estimator to update.
        batch: The rows that have a positive weight and an observed value, read as float64.
        table: All the rows, in the dtype of the input.
        half_life: The half-life, in the units of the weights of `batch`; infinite if there is no
            decay.
        weight_type: The weight type of the stream, including this batch.
    """

    estimator: MixtureEstimator
    batch: InMemoryDataset
    table: Table
    half_life: float
    weight_type: str | None

    @property
    def has_sampling_weights(self) -> bool:
        return self.weight_type == SAMPLING

    @property
    def covariance_format(self) -> CovarianceFormat:
        """The validated covariance format.

        It is not cached, because a search can change k if `n_components` is "auto".
        """
        estimator = self.estimator
        k = estimator.n_components
        if isinstance(k, str):
            check_choice("n_components", k, ["auto"])
            k = len(estimator.weights_) if hasattr(estimator, "weights_") else 1
        covariance_type = check_choice(
            "covariance_type", estimator.covariance_type, STRUCTURES_BY_NAME
        )
        k = check_integer("n_components", k, 1)
        covariance_format = CovarianceFormat(covariance_type, k, self.batch.shape[1])
        check_model_size(covariance_format.internal_shape, covariance_type)
        return covariance_format

    @property
    def min_search_rows(self) -> int:
        """The number of rows below which a search or a test for outliers is unreliable."""
        covariance_format = self.covariance_format
        rows_per_component = max(
            MIN_SEARCH_ROWS_PER_COMPONENT, MIN_SEARCH_ROWS_PER_COLUMN * covariance_format.d
        )
        return covariance_format.k * rows_per_component

    @property
    def window_size(self) -> int:
        """The number of rows at which the window is full, and is replaced by statistics."""
        return max(MIN_WINDOW_ROWS, self.min_search_rows)

    def create_online_problem(self, rows: FloatArray) -> OnlineProblem:
        """Return the estimator's problem, with column statistics and prior defaults from `rows`."""
        estimator = self.estimator
        covariance_format = self.covariance_format
        k = covariance_format.k
        d = covariance_format.d
        reg_covar = estimator.reg_covar
        spec = ModelSpec(
            covariance_format.structure,
            ridge=0.0 if reg_covar is None else check_non_negative("reg_covar", reg_covar),
            auto_regularize=reg_covar is None,
        )
        prior = estimator._fitted_prior or estimator._build_prior(d)
        if prior:
            prior = check_prior(prior, k, d)
        dataset = create_dataset(rows, None, self.batch.pool)
        return OnlineProblem.from_dataset(dataset, get_machine_epsilon(self.table), spec, prior, k)

    def create_replay_problem(
        self, replay: ReplayedRows, online_em: OnlineEM | None
    ) -> OnlineProblem:
        """Return the problem for the rows of `replay`.

        Synthetic rows are not quantized, so the quantization steps are estimated from the real
        rows. With fewer than `MIN_COLUMN_STATISTICS_ROWS` of those, the steps of `online_em` apply.
        """
        online_problem = self.create_online_problem(replay.rows)
        if not (online_em and replay.synthetic_count):
            return online_problem
        real_rows = replay.rows[replay.synthetic_count :]
        if len(real_rows) < MIN_COLUMN_STATISTICS_ROWS:
            return online_problem.copy_quantization_from(online_em.online_problem)
        real_problem = self.create_online_problem(_fill_unobserved_columns(real_rows, 0.0))
        return online_problem.copy_quantization_from(real_problem)

    def replay_history(
        self, state: PartialFitState, seed: int, fill_columns: bool = True
    ) -> ReplayedRows:
        """Return rows that represent the stream of `state`, with synthetic ones drawn from `seed`.

        If `fill_columns`, a column without observed values is set to the first component's mean.
        """
        online_em = state.online_em
        rng = np.random.default_rng([state.call_count, seed])
        observation_weight = online_em.observation_weight if online_em else 1.0
        replay = state.history.replay_rows(
            self.half_life, observation_weight, self.window_size, rng
        )
        if not fill_columns:
            return replay
        if state.pending_initialization and state.pending_initialization.means is not None:
            fill_values = state.pending_initialization.means[0]
        elif online_em:
            fill_values = online_em.state.averaged_statistics.means[0]
        else:
            fill_values = 0.0
        return replay._replace(rows=_fill_unobserved_columns(replay.rows, fill_values))
