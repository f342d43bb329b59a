"""A drop-in replacement for `sklearn.mixture.BayesianGaussianMixture`."""

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.mixture import BayesianGaussianMixture as SklearnBayesianGaussianMixture

from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura._utils.validation import check_choice, check_positive
from mixtura.em.problem import DEFAULT_MAX_ITER
from mixtura.em.variational import POSTERIOR_DTYPE, fill_log_weights
from mixtura.estimators.covariance_format import (
    CovarianceFormat,
    check_parameter_array,
    is_in_float32_range,
)
from mixtura.estimators.initialization import InitialParameters
from mixtura.estimators.online import OnlineMixtureEstimator
from mixtura.fitting.prior import Prior
from mixtura.fitting.result import Fit
from mixtura.model.layouts import get_diagonals
from mixtura.model.structures import FACTOR_COVARIANCE

# `Prior.weights` for each `weight_concentration_prior_type`
WEIGHT_PRIORS = {"dirichlet_process": "process", "dirichlet_distribution": "dirichlet"}
POSTERIOR_ATTRIBUTES = ("weight_concentration_", "mean_precision_", "degrees_of_freedom_")
MIN_WARM_START_COUNT = 1e-20  # Keeps the initial weight of an empty component positive.


class BayesianGaussianMixture(OnlineMixtureEstimator, SklearnBayesianGaussianMixture):  # type: ignore[misc]
    """A Gaussian mixture fitted by variational Bayes, with scikit-learn's interface.

    It keeps all `n_components` components, and gives the unused ones a weight near zero. An
    explicitly set parameter has the same meaning as in `sklearn.mixture.BayesianGaussianMixture`.
    With the global search and several components, the default prior is that of `mixtura.Prior`.
    Otherwise it is scikit-learn's default prior.

    Args:
        n_components: The maximum number of components, or "auto" to select it by BIC.
        covariance_type: "full", "tied", "diag", "spherical", or one of the 14 covariance
            structures, such as "VVE".
        tol: The iteration stops when the evidence lower bound, a total over the rows, changes by
            less than this. None runs to the optimum.
        reg_covar: A constant added to every variance. None regularizes only degenerate covariances,
            by an amount that scales with the data.
        max_iter: The maximum number of iterations of a run. A value below 40 disables acceleration
            and the global search.
        n_init: The number of initializations. For the global search, it is the minimum number.
        init_params: "search" for the global search, or scikit-learn's "kmeans", "k-means++",
            "random" or "random_from_data".
        weight_concentration_prior_type: The prior on the weights: "dirichlet_process" or
            "dirichlet_distribution".
        weight_concentration_prior: The concentration of that prior. A larger value favors more
            components. None means 1 / `n_components`.
        mean_precision_prior: The pseudo-count β₀ of `mean_prior`, in rows. None uses the value of
            the default prior.
        mean_prior: The (d,) prior mean of the component means. None estimates it from the data.
        degrees_of_freedom_prior: The Wishart degrees of freedom ν₀, which must exceed d − 1. None
            means d.
        covariance_prior: The inverse of the Wishart scale: a (d, d) matrix, (d,) variances, or one
            variance. None estimates it from the data.
        random_state: The seed for the initialization and for `sample`: an integer, a `Generator` or
            a `RandomState`. None uses NumPy's global random state.
        warm_start: Whether `fit` initializes from the previous fit.
        verbose: 1 prints the initializations, the iterations and the diagnostics. 2 also prints
            the elapsed time and the change in the lower bound.
        verbose_interval: The number of iterations between printed lines.
        half_life: For `partial_fit`, the number of later rows after which the weight of a row is
            halved. None disables the decay.
        threads: The number of threads. None means the cores available to the process.
        weight_type: The interpretation of `sample_weight`: "frequency", "sampling", or None to
            infer it from the values.
        column_transform: The `transform` of `mixtura.fit`: "auto", a name such as "log", or
            {column: name}. Means and covariances are then in transformed units, and the methods
            use original units.
        censoring: The detector limits: "auto", or {column: (lower, upper)} with None for no limit.

    Attributes:
        weights_: The (k,) posterior means of the weights.
        means_: The (k, d) posterior means of the component means.
        covariances_: The covariances, with shape (k,) if spherical, (k, d) if otherwise diagonal,
            (d, d) if tied, and otherwise (k, d, d).
        precisions_: The inverses of `covariances_`, with the same shape.
        precisions_cholesky_: The upper triangular U with UUᵀ = `precisions_`, with the same shape.
        weight_concentration_: The (k,) Dirichlet parameters of the weights or, for a Dirichlet
            process, a pair of (k,) Beta parameters of the stick-breaking fractions.
        mean_precision_: The (k,) posterior pseudo-counts β of the means.
        degrees_of_freedom_: The (k,) posterior Wishart degrees of freedom ν; a scalar if tied.
        weight_concentration_prior_: The value of `weight_concentration_prior` that was used.
        mean_precision_prior_: The value of `mean_precision_prior` that was used.
        mean_prior_: The value of `mean_prior` that was used.
        degrees_of_freedom_prior_: The value of `degrees_of_freedom_prior` that was used.
        covariance_prior_: The value of `covariance_prior` that was used.
        transforms_: The transform or None of each column; None if no column is transformed.
        censoring_: The (2, d) lower and upper detector limits, or None.
        converged_: Whether the best run converged. It is False after `partial_fit`.
        n_iter_: The number of iterations of the best run, or of calls to `partial_fit`.
        lower_bound_: The last entry of `lower_bounds_`.
        lower_bounds_: The evidence lower bound at each iteration of the best run, without the
            constant terms that scikit-learn omits.
        n_components_: The number of components, k.
        n_features_in_: The number of columns, d.
        feature_names_in_: The column names. It is set only if `X` had string column names.
        notes_: The diagnostics of the fit: strings that also have a `kind` attribute.
    """

    _EVALUATOR_ATTRIBUTES = (
        *OnlineMixtureEstimator._EVALUATOR_ATTRIBUTES,
        *POSTERIOR_ATTRIBUTES,
        "weight_concentration_prior_type",
    )

    def __init__(
        self,
        n_components: int | str = 1,
        *,
        covariance_type: str = "full",
        tol: float | None = None,
        reg_covar: float | None = None,
        max_iter: int = DEFAULT_MAX_ITER,
        n_init: int = 1,
        init_params: str = "search",
        weight_concentration_prior_type: str = "dirichlet_process",
        weight_concentration_prior: float | None = None,
        mean_precision_prior: float | None = None,
        mean_prior: Any = None,
        degrees_of_freedom_prior: float | None = None,
        covariance_prior: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        half_life: float | None = None,
        threads: int | None = None,
        weight_type: str | None = None,
        column_transform: Any = None,
        censoring: Any = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weight_concentration_prior_type = weight_concentration_prior_type
        self.weight_concentration_prior = weight_concentration_prior
        self.mean_precision_prior = mean_precision_prior
        self.mean_prior = mean_prior
        self.degrees_of_freedom_prior = degrees_of_freedom_prior
        self.covariance_prior = covariance_prior
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.half_life = half_life
        self.threads = threads
        self.weight_type = weight_type
        self.column_transform = column_transform
        self.censoring = censoring

    @property
    def _is_dirichlet_process(self) -> bool:
        return self.weight_concentration_prior_type == "dirichlet_process"

    def _build_prior(self, d: int) -> Prior:
        if self.covariance_type == FACTOR_COVARIANCE:
            raise ValueError(
                f"{type(self).__name__} does not support covariance_type='factor', because it has "
                "no prior for the loadings. Use GaussianMixture, with n_components='auto'."
            )
        degrees_of_freedom = self.degrees_of_freedom_prior
        if (
            degrees_of_freedom is not None
            and check_positive("degrees_of_freedom_prior", degrees_of_freedom) <= d - 1
        ):
            raise ValueError(  # The wording is scikit-learn's, because programs match it.
                f"The parameter 'degrees_of_freedom_prior' should be greater than {d - 1}, "
                f"but got {degrees_of_freedom:.3f}."
            )
        if self.weight_concentration_prior is not None:
            check_positive("weight_concentration_prior", self.weight_concentration_prior)
        if self.mean_precision_prior is not None:
            check_positive("mean_precision_prior", self.mean_precision_prior)
        prior_type = check_choice(
            "weight_concentration_prior_type", self.weight_concentration_prior_type, WEIGHT_PRIORS
        )
        return Prior(
            weights=WEIGHT_PRIORS[prior_type],
            concentration=self.weight_concentration_prior,
            mean=self.mean_prior,
            mean_precision=self.mean_precision_prior,
            covariance=self.covariance_prior,
            degrees_of_freedom=degrees_of_freedom,
        )

    def _set_fitted_attributes(
        self, fit: Fit, covariance_format: CovarianceFormat, dtype: np.dtype[Any]
    ) -> None:
        super()._set_fitted_attributes(fit, covariance_format, FLOAT64)
        posterior = fit.posterior
        assert posterior
        self._set_prior_attributes(posterior.prior, covariance_format, dtype)
        alpha, beta = posterior.concentration
        self.weight_concentration_ = (alpha, beta) if self._is_dirichlet_process else alpha
        self.mean_precision_ = posterior.mean_precision
        if covariance_format.is_tied:
            self.degrees_of_freedom_ = posterior.degrees_of_freedom[0]
        else:
            self.degrees_of_freedom_ = posterior.degrees_of_freedom

    def _set_prior_attributes(
        self, prior: Prior, covariance_format: CovarianceFormat, dtype: np.dtype[Any]
    ) -> None:
        """Set the `*_prior_` attributes from `prior`.

        As in scikit-learn, an estimated mean and estimated variances have the data's `dtype`. All
        other arrays are float64.
        """
        self.weight_concentration_prior_ = prior.concentration
        self.mean_precision_prior_ = prior.mean_precision
        self.degrees_of_freedom_prior_ = prior.degrees_of_freedom
        covariances = prior.covariance.reshape(1, -1, covariance_format.d)  # (1, stored_rows, d)
        if not is_in_float32_range(get_diagonals(covariances)):
            dtype = FLOAT64
        self.mean_prior_ = prior.mean.astype(dtype if self.mean_prior is None else FLOAT64)
        if covariance_format.has_matrices:
            self.covariance_prior_ = covariances[0]
        else:
            if self.covariance_prior is None:
                covariances = covariances.astype(dtype)
            self.covariance_prior_ = covariance_format.to_sklearn(covariances)[0]

    def _get_warm_start_parameters(
        self, covariance_format: CovarianceFormat, total_weight: float
    ) -> InitialParameters:
        parameters = super()._get_warm_start_parameters(covariance_format, total_weight)
        # Reuse a prior that a search estimated. Recompute a default prior, as scikit-learn does.
        if self._search_checksums:
            return replace(parameters, prior=self._fitted_prior)
        return parameters

    def _get_warm_start_weights(self, weights: FloatArray, total_weight: float) -> FloatArray:
        """Return the (k,) initial weights Nₖ / `total_weight`, with the counts Nₖ = βₖ − β₀."""
        prior_precision = getattr(self, "mean_precision_prior_", self.mean_precision_prior or 1)
        precisions = check_parameter_array(self.mean_precision_, "mean_precision_", weights.shape)
        return np.maximum(precisions - prior_precision, MIN_WARM_START_COUNT) / total_weight

    def _compute_log_weights(self, weights: FloatArray, d: int) -> FloatArray:
        """Return the (k,) log-weights of the variational E-step for `d` columns.

        If a posterior attribute is not set, return the logarithms of `weights`.
        """
        if not all(hasattr(self, name) for name in POSTERIOR_ATTRIBUTES):
            return super()._compute_log_weights(weights, d)
        k = len(weights)
        shape = (2, k) if self._is_dirichlet_process else (k,)
        concentration = check_parameter_array(
            self.weight_concentration_, "weight_concentration_", shape
        )
        posterior = np.empty(k, POSTERIOR_DTYPE)
        if self._is_dirichlet_process:
            posterior["alpha"], posterior["beta"] = concentration
        else:
            posterior["alpha"] = concentration
            posterior["beta"] = concentration.sum() - concentration
        posterior["mean_precision"] = self.mean_precision_
        posterior["degrees_of_freedom"] = self.degrees_of_freedom_
        log_weights = np.empty(k)
        fill_log_weights(posterior, self._is_dirichlet_process, d, log_weights)
        return log_weights
