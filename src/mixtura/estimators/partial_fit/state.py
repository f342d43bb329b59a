"""The state that an estimator keeps between calls to `partial_fit`."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from mixtura.estimators.fitted_attributes import compute_covariance_checksums
from mixtura.estimators.initialization import InitialParameters
from mixtura.fitting.changepoint import ChangeDetector
from mixtura.fitting.online import OnlineEM
from mixtura.fitting.stream_history import StreamHistory, WeightedRows

MIN_WINDOW_ROWS = 10_000  # The minimum size of the window, which stores recent rows for a search.
MAX_OUTLIER_FRACTION = 0.01  # Above this fraction of a window, all outliers are fitted.


@dataclass(frozen=True)
class PartialFitState:
    """The model and the history of a stream. A pickle or a deep copy of it contains no rows.

    Attributes:
        online_em: The current model, or None before the first batch has initialized it.
        uses_search: Whether a global search initializes the stream, rather than `means_init` or
            the fitted attributes.
        pending_initialization: Initial values whose covariances are estimated from the window.
        history: The window, and the statistics of all earlier rows.
        next_checkpoint: The row count of the first window at which to repeat the initial search
            or update the column statistics; infinite after the last checkpoint.
        detector: The test for a change in the distribution.
        outlier_weights: The weights of the rows in the window that `online_em` has not fitted.
        earlier_outlier_count: The number of excluded outliers that are not in `outlier_weights`.
        weight_type: "frequency" or "sampling", or None while all weights have been 1.
        weight_unit: The divisor of the weights.
        call_count: The number of processed batches.
        attribute_fingerprint: The result of `compute_attribute_fingerprint` after the last batch. A
            different value means that the user modified the estimator, and this state is then
            discarded.
    """

    online_em: OnlineEM | None = None
    uses_search: bool = True
    pending_initialization: InitialParameters | None = None
    history: StreamHistory = field(default_factory=StreamHistory)
    next_checkpoint: float = 0.0
    detector: ChangeDetector | None = None
    outlier_weights: tuple[float, ...] = ()
    earlier_outlier_count: int = 0
    weight_type: str | None = None
    weight_unit: float = 1.0
    call_count: int = 0
    attribute_fingerprint: Any = None

    def __getstate__(self) -> dict[str, Any]:
        """Return the fields, with the rows of the window replaced by sufficient statistics."""
        online_em = self.online_em
        if not online_em or not self.history.batches:
            return vars(self)
        state = self.exclude_isolated_outliers(MAX_OUTLIER_FRACTION * MIN_WINDOW_ROWS, threads=1)
        history = state.history.compress_rows(
            online_em.online_problem.problem,
            online_em.compute_mixture(),
            online_em.state.half_life,
            online_em.observation_weight,
        )
        return vars(state) | {"history": history}

    @property
    def is_in_first_window_after_init(self) -> bool:
        """Whether the stream started from given initial values and `history` has no summary yet."""
        return not self.uses_search and self.history.summary is None

    @property
    def outlier_count(self) -> int:
        """The number of rows of the whole stream that `online_em` has not fitted."""
        return self.earlier_outlier_count + len(self.outlier_weights)

    def exclude_isolated_outliers(self, max_count: float, threads: int | None) -> Self:
        """Return the state with the isolated outliers removed from the window.

        The state is unchanged if there are more than `max_count` of them. A search that included
        these rows would fit a component to them or inflate a covariance, which degrades the fit of
        the clusters.
        """
        if not (self.outlier_weights and self.online_em and self.detector):
            return self
        window = self.history.concatenate_batches()
        masked_rows = self.history.mask_constant_columns(window.rows)
        indices = self.online_em.find_isolated_outliers(masked_rows, self.detector, threads)
        if not 0 < len(indices) <= min(max_count, len(window.rows) - 1):
            return self
        inliers = WeightedRows(
            rows=np.delete(window.rows, indices, axis=0), weights=np.delete(window.weights, indices)
        )
        remaining_weights = self.outlier_weights[len(indices) :]
        excluded_count = len(self.outlier_weights) - len(remaining_weights)
        return replace(
            self,
            history=replace(self.history, batches=(inliers,)),
            outlier_weights=remaining_weights,
            earlier_outlier_count=self.earlier_outlier_count + excluded_count,
        )


def compute_attribute_fingerprint(estimator: Any) -> tuple[Any, ...]:
    """Return a tuple that changes with the model settings or fitted parameters of `estimator`."""
    return (
        estimator.n_components,
        estimator.covariance_type,
        estimator.reg_covar,
        *compute_covariance_checksums(estimator),
        np.asarray(getattr(estimator, "weights_", 0)).tobytes(),
        np.asarray(getattr(estimator, "means_", 0)).tobytes(),
    )
