"""`Mixture.tail_probability` for any input type, with or without a calibration."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from mixtura._utils.devices import to_numpy
from mixtura._utils.records import cached_property
from mixtura.data.adapters import get_block_thread_count, has_input_adapter
from mixtura.distribution.calibrated_tail import CalibratedTailEstimator
from mixtura.distribution.calibration import TailCalibration
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.inputs import (
    check_error_order,
    map_query_with_errors,
    split_error_columns,
)
from mixtura.distribution.model_tail import ModelTailEstimator
from mixtura.distribution.observations import check_measurement_errors
from mixtura.distribution.parameters import MixtureParameters


class TailEstimator:
    """An estimator of tail probabilities under `mixture`, which caches its tables."""

    def __init__(self, mixture: MixtureParameters) -> None:
        self._mixture = mixture
        self._model_estimator = ModelTailEstimator(mixture)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the tables from the pickle that Dask sends to its workers."""
        return TailEstimator, (self._mixture,)

    @cached_property
    def _calibrated_estimator(self) -> CalibratedTailEstimator:
        mixture = self._mixture
        calibration = mixture.tail_calibration or TailCalibration.for_draws(mixture.gaussians)
        return CalibratedTailEstimator(mixture, calibration)

    def evaluate_data(self, data: Any, threads: int | None, errors: Any = None) -> Any:
        """Return the (n,) tail probabilities of `data`, whose `measurement_errors` are `errors`.

        Each row with errors has its own distribution, so a fixed sample cannot serve such rows.
        """
        mixture = self._mixture
        if has_input_adapter(data):
            evaluate_block = partial(
                self.evaluate_data, threads=get_block_thread_count(data, threads)
            )
            return map_query_with_errors(evaluate_block, data, mixture.names, errors)
        if isinstance(errors, Mapping):
            data, errors = (
                split_error_columns(data, mixture.names, errors) if errors else (data, None)
            )
        elif errors is not None:
            check_error_order(data, mixture.names, errors)
        table = Evaluator(mixture).validate_table(data)
        if errors is not None:
            errors = check_measurement_errors(mixture, to_numpy(errors), table)
        elif mixture.tail_calibration is None:
            return self._model_estimator.estimate_probabilities(table, threads)
        return self._calibrated_estimator.estimate_probabilities(table, threads, errors)
