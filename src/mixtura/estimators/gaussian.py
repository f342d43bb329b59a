"""A drop-in replacement for `sklearn.mixture.GaussianMixture`."""

from typing import Any, ClassVar

import numpy as np
from sklearn.mixture import GaussianMixture as SklearnGaussianMixture

from mixtura._utils.dtypes import FLOAT64, FloatArray
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.validation import PARAMETER_TOLERANCE
from mixtura.em.problem import DEFAULT_MAX_ITER
from mixtura.em.spec import Family, ModelSpec
from mixtura.estimators.covariance_format import CovarianceFormat, check_parameter_array
from mixtura.estimators.initialization import InitialParameters
from mixtura.estimators.online import OnlineMixtureEstimator
from mixtura.fitting.result import Fit, Scores
from mixtura.model.factors import count_loading_parameters
from mixtura.model.layouts import compute_gram_matrices
from mixtura.model.structures import FACTOR_COVARIANCE, STRUCTURE_ALIASES


class GaussianMixture(OnlineMixtureEstimator, SklearnGaussianMixture):  # type: ignore[misc]
    """A Gaussian mixture fitted by maximum likelihood, with scikit-learn's interface.

    An explicitly set parameter has the same meaning as in `sklearn.mixture.GaussianMixture`. The
    defaults of `tol`, `reg_covar`, `max_iter` and `init_params` differ.

    Args:
        n_components: The number of components, or "auto" to select it by BIC.
        covariance_type: "full", "tied", "diag", "spherical", one of the 14 covariance
            structures, such as "VVE", or "factor" for low-rank plus diagonal covariances.
        tol: EM stops when the mean log-likelihood per row changes by less than this. None runs
            accelerated EM to the optimum.
        reg_covar: A constant added to every variance. None regularizes only degenerate covariances,
            by an amount that scales with the data.
        max_iter: The maximum number of iterations of a run. A value below 40 disables acceleration
            and the global search.
        n_init: The number of initializations. For the global search, it is the minimum number.
        init_params: "search" for the global search, or scikit-learn's "kmeans", "k-means++",
            "random" or "random_from_data".
        weights_init: The (k,) initial weights, which must sum to 1. None estimates them.
        means_init: The (k, d) initial means. None estimates them.
        precisions_init: The initial inverse covariances, with the shape of `covariances_`. None
            estimates them.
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
        family: The distribution of the components: "gaussian", or "t" for heavy tails.
        column_transform: The `transform` of `mixtura.fit`: "auto", a name such as "log", or
            {column: name}. Means and covariances are then in transformed units, and the methods
            use original units.
        censoring: The detector limits: "auto", or {column: (lower, upper)} with None for no limit.
        n_factors: The number of factors of each component, for `covariance_type="factor"`. None
            chooses it.
        shrinkage: The weight, from 0 to 1, of a diagonal target in each covariance. None estimates
            it if `reg_covar` is None.

    Attributes:
        weights_: The (k,) weights of the components.
        means_: The (k, d) means.
        covariances_: The covariances, with shape (k,) if spherical, (k, d) if otherwise diagonal,
            (d, d) if tied, and otherwise (k, d, d).
        precisions_: The inverses of `covariances_`, with the same shape.
        precisions_cholesky_: The upper triangular U with UUᵀ = `precisions_`, with the same shape.
        loadings_: The (k, d, q) matrices L of a factor model, Σ = LLᵀ + Ψ; otherwise None. The
            three attributes above are then read-only, and are computed on each access.
        specific_variances_: The (k, d) diagonals of Ψ in a factor model; otherwise None.
        n_factors_: The number of factors, q, of a factor model; otherwise None.
        degrees_of_freedom_: The (k,) degrees of freedom of the t family, whose `covariances_` are
            scale matrices. None for Gaussians.
        transforms_: The transform or None of each column; None if no column is transformed.
        censoring_: The (2, d) lower and upper detector limits, or None.
        converged_: Whether the best run converged. It is False after `partial_fit`.
        n_iter_: The number of iterations of the best run, or of calls to `partial_fit`.
        lower_bound_: The last entry of `lower_bounds_`.
        lower_bounds_: The mean log-likelihood per row at each iteration of the best run.
        n_components_: The number of components, k.
        n_features_in_: The number of columns, d.
        feature_names_in_: The column names. It is set only if `X` had string column names.
        notes_: The diagnostics of the fit: strings that also have a `kind` attribute.
    """

    _EXTENSION_ATTRIBUTES: ClassVar[dict[str, str]] = {
        **OnlineMixtureEstimator._EXTENSION_ATTRIBUTES,
        "degrees_of_freedom": "degrees_of_freedom_",
    }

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
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        half_life: float | None = None,
        threads: int | None = None,
        weight_type: str | None = None,
        family: str = "gaussian",
        column_transform: Any = None,
        censoring: Any = None,
        n_factors: int | None = None,
        shrinkage: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.half_life = half_life
        self.threads = threads
        self.weight_type = weight_type
        self.family = family
        self.column_transform = column_transform
        self.censoring = censoring
        self.n_factors = n_factors
        self.shrinkage = shrinkage

    def bic(self, X: Any, sample_weight: Any = None, *, measurement_errors: Any = None) -> float:
        """Return the Bayesian information criterion of the model on `X`. Lower is better.

        Args:
            X: The (n, d) data, of any type that `fit` accepts.
            sample_weight: The (n,) weights of the rows, as for `fit`.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            p ln n − 2 ln L, for p free parameters and the likelihood L of `X`.
        """
        return self._compute_scores(X, sample_weight, measurement_errors).bic

    def aic(self, X: Any, sample_weight: Any = None, *, measurement_errors: Any = None) -> float:
        """Return the Akaike information criterion of the model on `X`. Lower is better.

        Args:
            X: The (n, d) data, of any type that `fit` accepts.
            sample_weight: The (n,) weights of the rows, as for `fit`.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            2 p − 2 ln L, for p free parameters and the likelihood L of `X`.
        """
        return self._compute_scores(X, sample_weight, measurement_errors).aic

    def _compute_scores(self, X: Any, sample_weight: Any, errors: Any) -> Scores:
        log_likelihood, n = self._compute_total_log_likelihood(
            X, sample_weight, self.weight_type, errors
        )
        parameter_count = self._count_effective_parameters()
        return Scores(
            n_rows=n, n_parameters=parameter_count, log_likelihood=log_likelihood, entropy=0.0
        )

    def _count_effective_parameters(self) -> int:
        """Return the parameter count that the criteria charge.

        It is that of the fit, unless the parameters have changed since, or `reg_covar` selects a
        model that scikit-learn has.
        """
        has_factors = self.covariance_type == FACTOR_COVARIANCE
        is_sklearn_model = self.reg_covar is not None and self.shrinkage is None and not has_factors
        if not is_sklearn_model and (record := self._get_valid_fit_record()):
            return record.parameter_count
        return self._n_parameters()

    def _n_parameters(self) -> int:
        """Return the number of free parameters. This overrides a method of scikit-learn."""
        k, d = np.shape(self.means_)
        is_student = getattr(self, "degrees_of_freedom_", None) is not None
        family = Family.STUDENT if is_student else Family.GAUSSIAN
        spec = ModelSpec(CovarianceFormat(self.covariance_type, k, d).structure, family=family)
        count = spec.count_parameters(k, d) + self._transform_parameter_count
        if self.covariance_type == FACTOR_COVARIANCE:
            count += k * count_loading_parameters(np.shape(self.loadings_)[2], d)
        return count

    def _get_initial_parameters(self, covariance_format: CovarianceFormat) -> InitialParameters:
        k = covariance_format.k
        d = covariance_format.d
        weights = means = covariances = None
        if covariance_format.has_factors and self.precisions_init is not None:
            raise ValueError(
                "precisions_init cannot be combined with covariance_type='factor', because d by d "
                "precisions do not determine the loadings. Use means_init, or warm_start."
            )
        try:
            if self.weights_init is not None:
                weights = _check_initial_weights(self.weights_init, k)
            if self.means_init is not None:
                means = check_parameter_array(self.means_init, "means_init", (k, d))
            if self.precisions_init is not None:
                _, covariance_cholesky = covariance_format.check_and_factorize(
                    self.precisions_init, "precisions_init"
                )
                covariances = compute_gram_matrices(covariance_cholesky)
        except ValueError:
            if self.covariance_type in STRUCTURE_ALIASES:
                self._validate_with_sklearn(k, d)
            raise
        return InitialParameters(weights=weights, means=means, covariances=covariances)

    def _validate_with_sklearn(self, k: int, d: int) -> None:
        """Validate the `*_init` parameters for `k` components and `d` columns with scikit-learn.

        This raises scikit-learn's own error message, which client code matches.
        """
        reference = SklearnGaussianMixture(
            k,
            covariance_type=self.covariance_type,
            max_iter=0,
            weights_init=self.weights_init,
            means_init=self.means_init,
            precisions_init=self.precisions_init,
        )
        reference.fit(np.eye(k + 1, d))

    def _set_factor_attributes(self, mixture: Mixture, dtype: np.dtype[Any]) -> None:
        self.loadings_, self.specific_variances_ = (
            None if values is None else np.array(values, dtype, order="C")
            for values in (mixture.loadings, mixture.specific_variances)
        )
        self.n_factors_ = None if self.loadings_ is None else self.loadings_.shape[2]

    def _set_fitted_attributes(
        self, fit: Fit, covariance_format: CovarianceFormat, dtype: np.dtype[Any]
    ) -> None:
        # As in scikit-learn, float64 initial values promote a fit of float32 data.
        is_float32 = dtype == np.float32 and all(
            values is None or np.asarray(values).dtype == dtype
            for values in (self.weights_init, self.precisions_init)
        )
        super()._set_fitted_attributes(fit, covariance_format, dtype if is_float32 else FLOAT64)


def _check_initial_weights(weights_init: Any, k: int) -> FloatArray:
    weights = check_parameter_array(weights_init, "weights_init", (k,))
    values = weights.tolist()
    if min(values) < 0 or abs(sum(values) - 1) > PARAMETER_TOLERANCE * k:
        raise ValueError(f"weights_init must be non-negative and sum to 1, but is {values}.")
    return weights
