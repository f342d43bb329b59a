"""Prediction, scoring and sampling from the current attributes of a mixture estimator."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple
from weakref import finalize

import numpy as np

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import to_numpy
from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import check_integer, make_rng
from mixtura.backends.packing import (
    PackedMixture,
    allocate_packed_mixture,
    fill_component_densities,
)
from mixtura.backends.protocol import Output
from mixtura.data.adapters import has_input_adapter, is_out_of_core, load_data
from mixtura.data.validated_data import create_unchecked_dataset
from mixtura.data.weights import SAMPLING
from mixtura.distribution.evaluation import Evaluator
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.parameters import MixtureParameters
from mixtura.distribution.sampling import sample_rows
from mixtura.distribution.validation import check_mixture_arguments
from mixtura.estimators.fitted_attributes import (
    COVARIANCE_ATTRIBUTES,
    compute_covariance_checksums,
    get_covariance_attributes,
    read_fitted_parameters,
)
from mixtura.estimators.validation import (
    get_feature_names,
    names_error_columns,
    omit_unset_arguments,
    resolve_seed,
    validate_rows,
)
from mixtura.io.columns import ColumnSpec, select_model_columns
from mixtura.model.layouts import get_diagonals, to_covariance_arguments
from mixtura.model.parameters import NO_BOX, FactorizedParameters, NoiseComponent

# A covariance includes its variance floors. If a floor exceeds this multiple of a variance, the
# covariances were reassigned since the fit, and the floors no longer apply.
MAX_FLOOR_TO_VARIANCE_RATIO = 2


class EstimatorEvaluator(Evaluator):
    """An evaluator that uses an estimator's log-weights, which need not be normalized."""

    def __init__(self, mixture: MixtureParameters, log_weights: FloatArray) -> None:
        super().__init__(mixture)
        self._log_weights = log_weights

    def _pack_parameters(self, dtype: np.dtype[Any]) -> PackedMixture:
        mixture = self.mixture
        if mixture.degrees_of_freedom is not None or mixture.has_factors:
            return super()._pack_parameters(dtype)
        packed_model = allocate_packed_mixture(mixture.precision_cholesky.shape, dtype)
        packed_model.log_normalizers[:] = self._log_weights
        fill_component_densities(mixture.gaussians.means, mixture.precision_cholesky, packed_model)
        return packed_model


class _CacheEntry(NamedTuple):
    attribute_keys: list[Any]  # The comparison keys of the attributes that define `evaluator`.
    evaluator: EstimatorEvaluator


# Keyed by the `id` of an estimator, because scikit-learn forbids `predict` to modify the estimator.
_EVALUATOR_CACHE: dict[int, _CacheEntry] = {}


def _create_comparison_key(value: Any, buffer_type: Callable[[Any], Any]) -> Any:
    """Return a key for a fast and exact `==` comparison of the attribute `value`.

    `buffer_type` is `bytearray` to copy a float array, or `memoryview` to compare it in place.
    """
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, tuple | list) and any(isinstance(item, str) for item in value):
        return tuple(value)  # An array would omit the parameter of a `Transform`.
    array = np.asarray(value, order="C")
    contents = buffer_type(array.data) if array.dtype.kind == "f" else array.tolist()
    return array.shape, array.dtype, contents


def _get_block_weights(block: DataBlock, _: slice) -> list[FloatArray]:
    return [np.ones(len(block.rows)) if block.weights is None else block.weights]


class FitRecord(NamedTuple):
    """The results of a fit that hold only while the estimator has the fitted parameters."""

    parameter_keys: list[Any]  # The comparison keys of those parameters.
    parameter_count: int  # `Fit.n_parameters`
    tail_calibration: dict[str, Any] | None


class PredictionMixin:
    """Prediction, scoring and sampling methods that read the current fitted attributes."""

    means_: FloatArray
    random_state: Any
    threads: int | None
    weight_type: str | None

    # What the last `fit` determined that its public attributes do not imply. Older pickles lack it.
    _fit_record: FitRecord | None = None

    # A change to any of these, or to the covariances, invalidates the cached evaluator.
    _EVALUATOR_ATTRIBUTES: tuple[str, ...] = (
        "covariance_type",
        "feature_names_in_",
        "weights_",
        "means_",
        "degrees_of_freedom_",
        "transforms_",
        "censoring_",
    )
    # The attribute for each argument of `Mixture` that is None for a plain Gaussian mixture.
    _EXTENSION_ATTRIBUTES: ClassVar[dict[str, str]] = {
        "transforms": "transforms_",
        "censoring": "censoring_",
    }

    @property
    def mixture_(self) -> Mixture:
        """The `Mixture` that the current attributes define, even if they were assigned directly."""
        model = read_fitted_parameters(self)
        variance_floors: Any = getattr(self, "_placeholders", None)
        min_variances = get_diagonals(model.covariances).min(0)
        if (
            np.shape(variance_floors) != min_variances.shape
            or (variance_floors > MAX_FLOOR_TO_VARIANCE_RATIO * min_variances).any()
        ):
            variance_floors = None
        record = self._get_valid_fit_record()
        return Mixture(
            model.weights / model.weights.sum(),
            model.means,
            **to_covariance_arguments(model.covariances),
            tail_calibration=record.tail_calibration if record else None,
            names=get_feature_names(self),
            placeholders=variance_floors,
            **self._get_extension_arguments(),
        )

    def predict(self, X: Any, *, measurement_errors: Any = None) -> Any:
        """Return the most probable component of each row of `X`.

        Args:
            X: The (n, d) data, of any type that `fit` accepts. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The component indices, with shape (n,).
        """
        return self._evaluate_rows(X, Output.ASSIGNMENTS, measurement_errors)

    def predict_proba(self, X: Any, *, measurement_errors: Any = None) -> Any:
        """Return the posterior probability of each component for each row of `X`.

        Args:
            X: The (n, d) data, of any type that `fit` accepts. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The responsibilities, with shape (n, k). Each row sums to 1.
        """
        return self._evaluate_rows(X, Output.RESPONSIBILITIES, measurement_errors)

    def score_samples(self, X: Any, *, measurement_errors: Any = None) -> Any:
        """Return the log-density of each row of `X`.

        Args:
            X: The (n, d) data, of any type that `fit` accepts. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The marginal log-density of each row's observed values, with shape (n,).
        """
        return self._evaluate_rows(X, Output.LOG_DENSITY, measurement_errors)

    def score(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_errors: Any = None
    ) -> float:
        """Return the mean log-density of the rows of `X`.

        Args:
            X: The (n, d) data, of any type that `fit` accepts. NaN marks a missing value.
            y: Ignored.
            sample_weight: The (n,) non-negative weights of the rows. None means equal weights.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The weighted mean of `score_samples` over the rows that have an observed value.
        """
        # A mean depends only on the ratios of the weights, whatever their type.
        log_likelihood, n = self._compute_total_log_likelihood(
            X, sample_weight, SAMPLING, measurement_errors
        )
        return log_likelihood / n

    def sample(self, n_samples: int = 1) -> tuple[FloatArray, IntArray]:
        """Draw random rows from the mixture, with `random_state` as the seed.

        Args:
            n_samples: The number of rows, at least 1.

        Returns:
            X: The rows, sorted by component, with shape (n_samples, d).
            y: The component of each row, with shape (n_samples,).
        """
        mixture = self._build_mixture_parameters(read_fitted_parameters(self, for_sampling=True))
        # Client code matches scikit-learn's message prefix.
        n = check_integer("Invalid value for 'n_samples': it", n_samples, 1)
        with ThreadPool(self.threads) as pool:
            rng = make_rng(resolve_seed(self.random_state))
            return sample_rows(mixture, n, rng, pool, sort_by_component=True)

    def _create_parameter_keys(self, covariance_checksums: list[int | None]) -> list[Any]:
        """Return comparison keys of the parameters, given their `covariance_checksums`."""
        names = "covariance_type", "weights_", "means_", *self._EXTENSION_ATTRIBUTES.values()
        keys = [_create_comparison_key(getattr(self, name, None), bytes) for name in names]
        return [*keys, *covariance_checksums]

    def _get_valid_fit_record(self) -> FitRecord | None:
        """Return the record of the last `fit`, or None if a parameter has changed since."""
        record = self._fit_record
        keys = self._create_parameter_keys(compute_covariance_checksums(self))
        return record if record and record.parameter_keys == keys else None

    def _get_extension_arguments(self) -> dict[str, Any]:
        """Return those `_EXTENSION_ATTRIBUTES` that are set, as arguments of `Mixture`."""
        return {
            argument: value
            for argument, name in self._EXTENSION_ATTRIBUTES.items()
            if (value := getattr(self, name, None)) is not None
        }

    def _build_mixture_parameters(self, model: FactorizedParameters) -> MixtureParameters:
        """Return the noise-free mixture with the validated `model` and `_EXTENSION_ATTRIBUTES`."""
        names = get_feature_names(self)
        if arguments := self._get_extension_arguments():
            weights = model.weights / model.weights.sum()
            arguments |= to_covariance_arguments(model.covariances)
            return check_mixture_arguments(weights, model.means, names=names, **arguments)
        noise = NoiseComponent(weight=0.0, box=NO_BOX)
        mixture = MixtureParameters(model.parameters, noise, names, placeholders=None)
        mixture.cache_factorization(model.precision_cholesky)
        return mixture

    def _compute_log_weights(self, weights: FloatArray, d: int) -> FloatArray:
        """Return the (k,) logarithms of `weights`. `d` is used only by the variational override."""
        with np.errstate(divide="ignore"):
            return np.log(weights)

    def _get_evaluator(self) -> EstimatorEvaluator:
        """Return the cached evaluator, which is rebuilt if `_EVALUATOR_ATTRIBUTES` have changed."""
        names = *self._EVALUATOR_ATTRIBUTES, *get_covariance_attributes(self)
        values = [getattr(self, name, None) for name in names]
        values.append(len(vars(self).keys() & COVARIANCE_ATTRIBUTES))  # A factor model has neither.
        entry = _EVALUATOR_CACHE.get(id(self))
        if entry:
            current_keys = [_create_comparison_key(value, memoryview) for value in values]
            if entry.attribute_keys == current_keys:
                return entry.evaluator
        model = read_fitted_parameters(self)
        log_weights = self._compute_log_weights(model.weights, model.means.shape[1])
        evaluator = EstimatorEvaluator(self._build_mixture_parameters(model), log_weights)
        if not entry:
            finalize(self, _EVALUATOR_CACHE.pop, id(self), None)
        attribute_keys = [_create_comparison_key(value, bytearray) for value in values]
        _EVALUATOR_CACHE[id(self)] = _CacheEntry(attribute_keys, evaluator)
        return evaluator

    def _evaluate_rows(self, X: Any, output: Output, errors: Any) -> Any:
        """Return `output` for each row of `X`, whose measurement errors are `errors`.

        The computation uses float32 only if both `X` and `means_` are float32.
        """
        evaluator = self._get_evaluator()
        if not (has_input_adapter(X) or names_error_columns(errors)):
            X = validate_rows(self, X, reset=False)
        force_float64 = np.asarray(self.means_).dtype != np.float32
        return evaluator.evaluate_data(X, output, self.threads, force_float64, errors=errors)

    def _compute_total_log_likelihood(
        self, X: Any, sample_weight: Any, weight_type: str | None, errors: Any
    ) -> tuple[float, float]:
        """Return the log-likelihood of `X` and its sample size, as `fit` would compute them."""
        log_densities = self.score_samples(X, **omit_unset_arguments(measurement_errors=errors))
        log_densities = np.asarray(to_numpy(log_densities))
        column_spec = ColumnSpec(weights=sample_weight, weight_type=weight_type)
        if names_error_columns(errors):
            column_spec = column_spec._replace(measurement_errors=errors)
        if is_out_of_core(X) or names_error_columns(errors):
            columns = select_model_columns(get_feature_names(self))
            column_spec = column_spec._replace(columns=columns)
        else:
            X = validate_rows(self, X, reset=False)
            if sample_weight is None and np.isfinite(X.values).all():  # No row is dropped.
                return float(log_densities.sum(dtype=np.float64)), len(log_densities)
        with ThreadPool(self.threads) as pool:
            data = load_data(X, column_spec, pool, "sample_weight")
            log_densities = data.select_kept_rows(log_densities)
            if not data.has_weights:
                return float(log_densities.sum(dtype=np.float64)), len(log_densities)
            dataset = create_unchecked_dataset(data, pool)
            (weights,) = dataset.map_concatenate(_get_block_weights, flops_per_row=1)
        return float(weights @ log_densities), float(weights.sum())
