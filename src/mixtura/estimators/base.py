"""The fitting methods that `GaussianMixture` and `BayesianGaussianMixture` share."""

import math
import warnings
from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from mixtura._utils.dtypes import FLOAT32, FLOAT64, FloatArray
from mixtura._utils.limits import has_long_kernel_calls
from mixtura._utils.messages import InputError
from mixtura._utils.progress import ProgressBar
from mixtura._utils.records import replace
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import check_boolean, check_choice, check_integer, check_non_negative
from mixtura.data.adapters import is_out_of_core, load_data
from mixtura.data.validated_data import ValidatedData
from mixtura.distribution.evaluation import get_output_dtype
from mixtura.distribution.mixture import Mixture
from mixtura.estimators.covariance_format import CovarianceFormat, is_accurate_in_float32
from mixtura.estimators.derived_attributes import MATRIX_ATTRIBUTES
from mixtura.estimators.fitted_attributes import (
    compute_covariance_checksums,
    has_large_matrices,
    read_fitted_parameters,
)
from mixtura.estimators.initialization import SKLEARN_INIT_METHODS, InitialParameters
from mixtura.estimators.prediction import FitRecord, PredictionMixin
from mixtura.estimators.solver import EstimatorSolver, VerboseLogger, convert_to_lower_bounds
from mixtura.estimators.validation import (
    names_error_columns,
    omit_unset_arguments,
    record_feature_names,
    rename_transform_option,
    resolve_seed,
    update_atomically,
    validate_rows,
)
from mixtura.fitting.api import fit_dataset
from mixtura.fitting.config import FitConfig, check_fit_config
from mixtura.fitting.prior import Prior
from mixtura.fitting.result import Fit
from mixtura.io.columns import ColumnSpec
from mixtura.model.factors import split_factors
from mixtura.model.layouts import DIAGONAL, compute_precision_cholesky, get_matrix_layout
from mixtura.model.structures import COVARIANCE_NAMES
from mixtura.selection.api import select
from mixtura.selection.strategy import choose_covariance_for_k

# Private methods of scikit-learn's `fit` that subclasses often override. Mixtura never calls them.
SKLEARN_PRIVATE_HOOKS = (
    "_initialize_parameters",
    "_initialize",
    "_e_step",
    "_m_step",
    "_estimate_log_prob",
    "_estimate_log_prob_resp",
    "_estimate_log_weights",
    "_estimate_weighted_log_prob",
)


def _convert_to_format(
    mixture: Mixture, covariance_format: CovarianceFormat
) -> tuple[FloatArray, FloatArray]:
    """Return the covariances and precision Cholesky factors of `mixture`, in the format's layout.

    For a factor model, they are those of the specific variances.
    """
    parameters = mixture._parameters
    covariances = parameters.gaussians.covariances
    if covariances.shape == covariance_format.internal_shape:
        return covariances, parameters.precision_cholesky
    if covariance_format.has_factors:
        covariances = np.array(DIAGONAL.from_diagonals(split_factors(covariances)[0]))
    else:
        layout = covariance_format.structure.get_layout(covariance_format.d)
        covariances = np.array(layout.convert_matrices(covariances))
    return covariances, compute_precision_cholesky(covariances)


class MixtureEstimator(PredictionMixin):
    """A base class that overrides scikit-learn's public methods, so it must be first in the MRO."""

    n_components: int | str
    covariance_type: str
    tol: float | None
    reg_covar: float | None
    max_iter: int
    n_init: int
    init_params: str
    warm_start: bool
    verbose: int
    verbose_interval: int
    half_life: float | None
    loadings_: Any
    # These defaults are for pickles that predate a parameter, and for subclasses that lack it.
    weight_type: str | None = None
    family: str = "gaussian"
    column_transform: Any = None
    censoring: Any = None
    n_factors: int | None = None
    shrinkage: float | None = None

    # The first of `SKLEARN_PRIVATE_HOOKS` that a subclass overrides.
    _overridden_hook: str | None = None
    # `_covariance_checksums` if the fit is a search result or was warm-started from one; else None.
    _search_checksums: list[int | None] | None = None
    _total_weight = 0.0  # The total weight of the fitted rows.
    _transform_parameter_count = 0  # The number of estimated parameters in `transforms_`.
    _fitted_prior: Prior | None = None
    _partial_fit_state: Any = None  # A `PartialFitState`, which `fit` discards.

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        overridden_hooks = [name for name in SKLEARN_PRIVATE_HOOKS if name in vars(cls)]
        if overridden_hooks:
            cls._overridden_hook = overridden_hooks[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()  # type: ignore[misc]
        tags.input_tags.allow_nan = True
        tags.array_api_support = False
        return tags

    def fit(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_errors: Any = None
    ) -> Self:
        """Fit the mixture to `X`. An exception or an interrupt preserves the previous fit.

        Args:
            X: The (n, d) data: an array, a data frame, a tensor, a Dask collection, a path or a
                `File`. NaN marks a missing value.
            y: Ignored.
            sample_weight: The (n,) non-negative weights of the rows, which are interpreted
                according to `weight_type`. None means equal weights.
            measurement_errors: The errors of `X`: (n, d) standard deviations, (n, d, d)
                covariances, or {column: name of its error column}. The mixture then describes the
                values without their errors.

        Returns:
            The fitted estimator.

        Raises:
            ValueError: `X`, `sample_weight` or a parameter of the estimator has an invalid value.
            TypeError: A parameter has an invalid type, or a subclass overrides a private step of
                scikit-learn's `fit`, such as `_m_step`.

        Warns:
            ConvergenceWarning: The best run reached `max_iter` without converging.
        """
        self._check_no_overridden_hooks()
        with update_atomically(self) as working_copy:
            working_copy._fit_input(X, sample_weight, measurement_errors)
        if not self.converged_ and self.max_iter > 0:
            warnings.warn(  # Client code matches scikit-learn's wording.
                "Best performing initialization did not converge. Try different init parameters, "
                "or increase max_iter, tol, or check for degenerate data.",
                ConvergenceWarning,
                stacklevel=2,
            )
        return self

    def fit_predict(
        self, X: Any, y: Any = None, sample_weight: Any = None, *, measurement_errors: Any = None
    ) -> Any:
        """Fit the mixture to `X`, and return the most probable component of each row.

        Args:
            X: The (n, d) data, as for `fit`.
            y: Ignored.
            sample_weight: The (n,) weights of the rows, as for `fit`.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The component indices, with shape (n,).
        """
        error_arguments = omit_unset_arguments(measurement_errors=measurement_errors)
        self.fit(X, y, **omit_unset_arguments(sample_weight=sample_weight), **error_arguments)
        return self.predict(X, **error_arguments)

    def _check_no_overridden_hooks(self) -> None:
        if self._overridden_hook:
            raise TypeError(
                f"{type(self).__name__} overrides {self._overridden_hook}, which Mixtura never "
                "calls. Subclass scikit-learn's estimator instead, or use mixtura.fit with fixed "
                "parameters."
            )

    # The steps of `fit`

    def _fit_input(self, X: Any, sample_weight: Any, errors: Any) -> None:
        is_warm_start = check_boolean("warm_start", self.warm_start) and hasattr(self, "converged_")
        if not (is_out_of_core(X) or names_error_columns(errors)):
            X = validate_rows(self, X, reset=True, min_rows=2)
        with rename_transform_option():
            self._fit_table(X, sample_weight, self.weight_type, is_warm_start, errors)
        self._partial_fit_state = None

    def _fit_table(
        self,
        X: Any,
        sample_weight: Any,
        weight_type: str | None,
        is_warm_start: bool,
        errors: Any = None,
    ) -> None:
        """Fit to `X`, which needs no validation by scikit-learn, and set the fitted attributes."""
        with ThreadPool(self.threads) as pool:
            column_spec = ColumnSpec(
                weights=sample_weight, weight_type=weight_type, measurement_errors=errors
            )
            data = load_data(X, column_spec, pool, "sample_weight")
            record_feature_names(self, data.schema)
            self._fit_validated_data(data, is_warm_start, pool)

    def _fit_validated_data(
        self, data: ValidatedData, is_warm_start: bool, pool: ThreadPool
    ) -> None:
        d = data.shape[1]
        covariance_type = check_choice("covariance_type", self.covariance_type, COVARIANCE_NAMES)
        ridge = None if self.reg_covar is None else check_non_negative("reg_covar", self.reg_covar)
        prior = self._build_prior(d)
        k = self._resolve_component_count(data, ridge, is_warm_start)
        covariance_format = CovarianceFormat(covariance_type, k, d)
        solver = self._create_solver(data, covariance_format, prior, is_warm_start, pool)
        uses_search = solver.uses_search
        check_config = partial(
            check_fit_config,
            data,
            k,
            covariance_type,
            "variational" if prior else "soft",
            max_iter=solver.max_iter,
            ridge=ridge,
            prior=prior,
            preserve_order=not uses_search,
            family=self.family,
            transform=self.column_transform,
            censoring=self.censoring,
            n_factors=self.n_factors,
            shrinkage=self.shrinkage,
        )
        config = check_config()
        if is_warm_start and covariance_format.has_factors and self.n_factors is None:
            config = replace(config, n_factors=np.shape(self.loadings_)[2])
        if is_warm_start:
            config = self._keep_fitted_transforms(config, check_config)
        elif config.observation.unresolved_columns and solver.initial_parameters.has_units:
            raise ValueError(
                "means_init and precisions_init are in transformed units, so column_transform "
                "must be fixed. Use a name such as 'log', or 'power:0.5' for a power."
            )
        # A single spherical variance cannot represent the variance floor of a constant column.
        config = replace(config, keep_all_columns=config.structure.is_spherical)
        with ProgressBar(None if self.verbose else False, "Fitting", " steps") as progress_bar:
            fit = fit_dataset(
                data, config, solver, pool, progress_bar.add_count, compute_scores=uses_search
            )
        dtype = get_output_dtype(data.schema.values)
        pool.run_interruptibly(
            lambda: self._set_fitted_attributes(fit, covariance_format, dtype),
            has_long_kernel_calls(*covariance_format.internal_shape),
        )
        calibration = fit.mixture.tail_calibration
        self._fit_record = FitRecord(
            parameter_keys=self._create_parameter_keys(self._covariance_checksums),
            parameter_count=fit.n_parameters,
            tail_calibration=None if calibration is None else calibration.to_dict(),
        )
        derives_from_search = uses_search or solver.restarts_empty_components
        self._search_checksums = self._covariance_checksums if derives_from_search else None
        if self.verbose:
            for note in fit.notes:
                print(f"Note: {note}")

    def _keep_fitted_transforms(
        self, config: FitConfig, check_config: Callable[..., FitConfig]
    ) -> FitConfig:
        """Return `config` with `transforms_`, in whose units a warm start begins.

        `config` is the result of `check_config()`, which also accepts `init`.
        """
        transforms = getattr(self, "transforms_", None)
        if transforms is None and self.column_transform is None:
            return config
        try:
            return replace(config, observation=check_config(init=self.mixture_).observation)
        except InputError:
            raise ValueError(
                f"warm_start requires the transforms of the previous fit, {transforms!r}, but "
                f"column_transform is {self.column_transform!r}. Call fit with warm_start=False."
            ) from None

    def _resolve_component_count(
        self, data: ValidatedData, ridge: float | None, is_warm_start: bool
    ) -> int:
        """Return the validated `n_components` or, for "auto", the k that BIC selects for `data`.

        With "auto" and `is_warm_start`, return the k of the previous fit.
        """
        if isinstance(self.n_components, str):
            check_choice("n_components", self.n_components, ["auto"])
            if is_warm_start:
                return len(self.weights_)
            selection = select(
                data,
                covariance=choose_covariance_for_k(self.covariance_type, data.shape),
                seed=resolve_seed(self.random_state),
                ridge=ridge,
                family=self.family,
                transform=self.column_transform,
                censoring=self.censoring,
                threads=self.threads,
                progress=False,
                shrinkage=self.shrinkage,
                **omit_unset_arguments(n_factors=self.n_factors),
            )
            return selection.best.k
        k = check_integer("n_components", self.n_components, 1)
        if k > data.expanded_row_count:
            raise ValueError(  # Client code matches scikit-learn's message prefix.
                f"Expected n_samples >= n_components, but X has {data.expanded_row_count} rows "
                f"and n_components is {k}. Lower n_components."
            )
        return k

    def _create_solver(
        self,
        data: ValidatedData,
        covariance_format: CovarianceFormat,
        prior: Prior | None,
        is_warm_start: bool,
        pool: ThreadPool,
    ) -> EstimatorSolver:
        """Return the solver for `data`, after validating the parameters of the EM runs."""
        init_methods = ["search", *SKLEARN_INIT_METHODS]
        init_params = check_choice("init_params", self.init_params, init_methods)
        n_init = check_integer("n_init", self.n_init, 1)
        max_iter = check_integer("max_iter", self.max_iter, 0)
        tol = None if self.tol is None else check_non_negative("tol", self.tol)
        if is_warm_start:
            total_weight = data.create_dataset(pool).total_weight
            initial_parameters = self._get_warm_start_parameters(covariance_format, total_weight)
            previous_lower_bound = float(np.sum(self.lower_bound_))
            restarts_empty_components = (
                prior is not None and self._search_checksums == compute_covariance_checksums(self)
            )
        else:
            initial_parameters = self._get_initial_parameters(covariance_format)
            previous_lower_bound = -math.inf
            restarts_empty_components = False
        verbose = 1 if self.verbose is True else self.verbose or 0
        logger = VerboseLogger(
            level=check_integer("verbose", verbose, 0),
            interval=check_integer("verbose_interval", self.verbose_interval, 1),
        )
        return EstimatorSolver(
            init_params=init_params,
            n_init=n_init,
            max_iter=max_iter,
            tol=tol,
            initial_parameters=initial_parameters,
            previous_lower_bound=previous_lower_bound,
            restarts_empty_components=restarts_empty_components,
            random_state=self.random_state,
            logger=logger,
        )

    # Hooks that the subclasses override, and that both `fit` and `partial_fit` call

    def _build_prior(self, d: int) -> Prior | None:
        """Return the prior for `d` columns, or None for maximum likelihood."""
        return None

    def _get_initial_parameters(self, covariance_format: CovarianceFormat) -> InitialParameters:
        """Return the validated `*_init` parameters, whose shapes must match `covariance_format`."""
        return InitialParameters()

    def _set_factor_attributes(self, mixture: Mixture, dtype: np.dtype[Any]) -> None:
        """Set any attributes that describe the factors of `mixture`, as arrays of `dtype`."""

    def _get_warm_start_weights(self, weights: FloatArray, total_weight: float) -> FloatArray:
        """Return the (k,) warm-start weights, from the fitted `weights` and the `total_weight`."""
        return weights

    def _get_warm_start_parameters(
        self, covariance_format: CovarianceFormat, total_weight: float
    ) -> InitialParameters:
        """Return the fitted attributes as the initial parameters of a warm start.

        `total_weight` is the total weight of the rows to fit. Raise ValueError if the fitted k or d
        differs from `covariance_format`.
        """
        expected_shape = (covariance_format.k, covariance_format.d)
        if np.shape(self.means_) != expected_shape:
            raise ValueError(
                "warm_start and partial_fit require the (n_components, n_features) of the previous "
                f"fit, {np.shape(self.means_)}, not {expected_shape}. Call fit with "
                "warm_start=False, or use a new estimator."
            )
        model = read_fitted_parameters(self)
        return InitialParameters(
            weights=self._get_warm_start_weights(model.weights, total_weight),
            means=model.means,
            covariances=model.covariances,
            degrees_of_freedom=self._build_mixture_parameters(model).degrees_of_freedom,
        )

    def _set_fitted_attributes(
        self, fit: Fit, covariance_format: CovarianceFormat, dtype: np.dtype[Any]
    ) -> None:
        """Set the fitted attributes from `fit`, in the shapes of `covariance_format`.

        The arrays are float32 if `dtype` is float32 and `is_accurate_in_float32` holds. Otherwise
        they are float64.
        """
        mixture = fit.mixture
        covariances, precision_cholesky = _convert_to_format(mixture, covariance_format)
        is_float32 = dtype == FLOAT32 and is_accurate_in_float32(mixture, precision_cholesky)
        dtype = FLOAT32 if is_float32 else FLOAT64
        self.weights_ = mixture.weights.astype(dtype)
        self.means_ = mixture.means.astype(dtype)
        for name in MATRIX_ATTRIBUTES:
            vars(self).pop(name, None)
        self._set_factor_attributes(mixture, dtype)
        if not covariance_format.has_factors:
            layout = get_matrix_layout(covariances)

            def convert_matrices(matrices: FloatArray) -> FloatArray:
                return np.array(covariance_format.to_sklearn(matrices), dtype, order="C")

            self.covariances_ = convert_matrices(covariances)
            self.precisions_cholesky_ = convert_matrices(
                layout.transpose_matrices(precision_cholesky)
            )
            if not has_large_matrices(self):  # Otherwise it is computed on first access.
                self.precisions_ = convert_matrices(
                    layout.compute_gram_matrices(precision_cholesky)
                )
        constant = fit.posterior.constant if fit.posterior else None
        lower_bounds = convert_to_lower_bounds(fit.history, fit.n_rows, constant)
        self.lower_bounds_ = list(lower_bounds.astype(dtype))
        self.lower_bound_ = self.lower_bounds_[-1] if fit.n_iter else -math.inf
        self.converged_ = fit.converged and self.max_iter > 0
        self.n_iter_ = fit.n_iter
        self.n_components_ = fit.k
        for argument, name in self._EXTENSION_ATTRIBUTES.items():
            setattr(self, name, copy(getattr(mixture, argument)))
        self._transform_parameter_count = fit._config.observation.parameter_count
        self._placeholders = mixture.placeholders
        self._total_weight = fit.n_rows
        self._fitted_prior = fit.posterior.prior if fit.posterior else None
        self.notes_ = fit.notes
        self._covariance_checksums = compute_covariance_checksums(self)
