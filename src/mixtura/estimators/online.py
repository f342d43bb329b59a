"""The base class of the mixture estimators that support `partial_fit`."""

from typing import TYPE_CHECKING, Any, Self

from sklearn.utils.metaestimators import available_if

from mixtura.estimators.base import MixtureEstimator
from mixtura.estimators.derived_attributes import derive_matrix_attribute
from mixtura.estimators.migrations import migrate_estimator_state
from mixtura.estimators.partial_fit.api import run_partial_fit
from mixtura.estimators.validation import update_atomically
from mixtura.model.structures import FACTOR_COVARIANCE


class UnavailableMethodError(ValueError, AttributeError):
    """A method that the estimator's parameters exclude. `hasattr` is False for it."""


class OnlineMixtureEstimator(MixtureEstimator):
    """A mixture estimator with `partial_fit`, derived attributes and migration of old pickles."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(migrate_estimator_state(state))  # type: ignore[misc]

    if not TYPE_CHECKING:  # Type checkers would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name == "partial_fit":  # The error of `available_if` would not name the cause.
                raise UnavailableMethodError(
                    "partial_fit does not support covariance_type='factor', whose statistics "
                    "depend on the current loadings. Use fit, which also accepts a file or Dask "
                    "data that is larger than memory."
                )
            # Properties would be evaluated by scikit-learn's `__dir__`.
            matrices = derive_matrix_attribute(self, name)
            return object.__getattribute__(self, name) if matrices is None else matrices

    @available_if(lambda self: self.covariance_type != FACTOR_COVARIANCE)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Update the mixture with one batch of a stream, by stepwise EM.

        The model is initialized from the fitted attributes, or otherwise from `means_init`. If
        neither is set, a global search runs on the first rows. The search is repeated when the
        distribution changes, so clusters may arrive in any order. `half_life` discounts older rows.
        The method does not exist for `covariance_type="factor"`.

        Args:
            X: The (n, d) batch, in memory, with any number of rows. NaN marks a missing value.
            y: Ignored.
            sample_weight: The (n,) non-negative weights of the rows, which are interpreted
                according to `weight_type`. None means equal weights.

        Returns:
            The updated estimator. If an exception is raised, the estimator is unchanged.

        Raises:
            ValueError: `X`, `sample_weight` or a parameter of the estimator has an invalid value.
            TypeError: `X` is a path or a Dask collection.
        """
        self._check_no_overridden_hooks()
        with update_atomically(self) as working_copy:
            run_partial_fit(working_copy, X, sample_weight)
        return self
