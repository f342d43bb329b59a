"""A scikit-learn classifier with one or more Gaussian components per class."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d

from mixtura._utils.dtypes import FloatArray, IntArray
from mixtura._utils.messages import Diagnostic, DiagnosticKind
from mixtura._utils.validation import check_choice, check_integer
from mixtura.data.files import is_path
from mixtura.data.labels import UNKNOWN_LABEL, FactorizedLabels, factorize_labels, to_label_array
from mixtura.data.row_filter import filter_rows, to_weight_array
from mixtura.data.validated_data import ValidatedData
from mixtura.data.validation import validate_table
from mixtura.data.weights import FREQUENCY, MAX_TOTAL_FREQUENCY
from mixtura.distribution.mixture import Mixture
from mixtura.distribution.validation import PARAMETER_TOLERANCE
from mixtura.estimators.discriminant import DiscriminantFitter
from mixtura.estimators.validation import (
    attach_feature_names,
    get_feature_names,
    get_simple_input,
    names_error_columns,
    omit_unset_arguments,
    rename_transform_option,
    resolve_seed,
    update_atomically,
    validate_frame,
    validate_rows,
)
from mixtura.fitting.diagnostics import COMPONENT_DIAGNOSTIC_KINDS
from mixtura.io.tables import Table, convert_to_numeric
from mixtura.model.structures import COVARIANCE_NAMES, STRUCTURES_BY_NAME

NO_LABELS_MESSAGE = (
    "y has no labels: every row is unlabeled, has zero weight or has only missing values."
)


class MixtureClassifier(ClassifierMixin, BaseEstimator):  # type: ignore[misc]
    """A Bayes classifier that models each class with a Gaussian mixture.

    With one component per class, it is QDA ("full"), LDA ("tied") or Gaussian naive Bayes ("diag").
    With more, it is mixture discriminant analysis. `X` may have missing values. Rows whose `y` is
    None or NaN are unlabeled, and contribute to the fit (semi-supervised learning).

    Args:
        n_components: The number of components per class: an integer, "auto" to select it by BIC, or
            a dict that maps each class to such a value. A class with too few rows has fewer
            components.
        covariance_type: The covariance structure, as `covariance` in `mixtura.fit`. Parameters
            that are equal across components are also equal across classes.
        priors: The prior probability of each class, in the order of `classes_`. None uses the
            class proportions of the training data.
        unlabelled: An additional value of `y` that marks unlabeled rows, such as -1.
        weight_type: The interpretation of `sample_weight`: "frequency", "sampling", or None to
            infer it. As in scikit-learn, None treats integer weights as frequencies, unless
            `n_components` is or contains "auto".
        random_state: The seed for the initialization: an integer, a `Generator` or a
            `RandomState`. None uses NumPy's global random state.
        threads: The number of threads. None means the cores available to the process.
        family: The distribution of the components: "gaussian", or "t" for heavy tails.
        column_transform: The `transform` of `mixtura.fit`: "auto", a name such as "log", or
            {column: name}. Means and covariances are then in transformed units, and the methods
            use original units. An automatic choice assumes one component per class.
        censoring: The detector limits: "auto", or {column: (lower, upper)} with None for no limit.
        n_factors: The number of factors of `covariance_type="factor"`. None chooses it.
        shrinkage: The weight, from 0 to 1, of the pooled within-component variances in each
            covariance. None regularizes full and tied covariances with few rows, by shrinkage or a
            ridge, if that significantly improves leave-one-out classification.

    Attributes:
        classes_: The sorted class labels. A class whose rows all have zero weight or only missing
            values has no component, and probability 0.
        priors_: The prior probability of each class.
        mixture_: The `Mixture` over all classes. Its weights include the class priors.
        component_classes_: For each component of `mixture_`, the index of its class in `classes_`.
        n_components_: The number of components of each class.
        n_features_in_: The number of columns, d.
        feature_names_in_: The column names. It is set only if `X` had string column names.
        notes_: The diagnostics of the fit: strings that also have a `kind` attribute.
    """

    # These defaults are for pickles that predate a parameter.
    weight_type: str | None = None
    family: str = "gaussian"
    column_transform: Any = None
    censoring: Any = None
    n_factors: int | None = None
    shrinkage: float | None = None

    def __init__(
        self,
        n_components: int | str | Mapping[Any, int | str] = 1,
        *,
        covariance_type: str = "full",
        priors: Any = None,
        unlabelled: Any = None,
        weight_type: str | None = None,
        random_state: Any = 0,
        threads: int | None = None,
        family: str = "gaussian",
        column_transform: Any = None,
        censoring: Any = None,
        n_factors: int | None = None,
        shrinkage: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.priors = priors
        self.unlabelled = unlabelled
        self.weight_type = weight_type
        self.random_state = random_state
        self.threads = threads
        self.family = family
        self.column_transform = column_transform
        self.censoring = censoring
        self.n_factors = n_factors
        self.shrinkage = shrinkage

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, measurement_errors: Any = None
    ) -> Self:
        """Fit a mixture to each class of `y`. An exception preserves the previous fit.

        Args:
            X: The (n, d) data, in memory. NaN marks a missing value.
            y: The (n,) class labels. None, NaN or `unlabelled` marks an unlabeled row.
            sample_weight: The (n,) non-negative weights of the rows, which are interpreted
                according to `weight_type`. None means equal weights.
            measurement_errors: The errors of `X`: (n, d) standard deviations, or (n, d, d)
                covariances.

        Returns:
            The fitted classifier.

        Raises:
            ValueError: `y` is continuous or has no labels, or `X`, `sample_weight` or a parameter
                of the classifier has an invalid value.
            TypeError: `X` is a path, or a parameter has an invalid type.
        """
        with update_atomically(self) as working_copy, rename_transform_option():
            working_copy._fit_input(X, y, sample_weight, measurement_errors)
        return self

    def predict(self, X: Any, *, measurement_errors: Any = None) -> NDArray[Any]:
        """Return the most probable class of each row of `X`.

        Args:
            X: The (n, d) data. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The labels from `classes_`, with shape (n,).
        """
        check_is_fitted(self)
        if self.n_components_.max() > 1:
            arguments = omit_unset_arguments(measurement_errors=measurement_errors)
            labels: NDArray[Any] = self.classes_[self.predict_proba(X, **arguments).argmax(1)]
        else:
            components = self.mixture_.predict(
                self._validate_test_rows(X),
                measurement_errors=measurement_errors,
                threads=self.threads,
            )
            labels = self.classes_[self.component_classes_][components]
        return labels

    def predict_proba(self, X: Any, *, measurement_errors: Any = None) -> FloatArray:
        """Return the posterior probability of each class, given each row's observed values.

        Args:
            X: The (n, d) data. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The probabilities in the order of `classes_`, with shape (n, n_classes).
        """
        rows = self._validate_test_rows(X)
        responsibilities = self.mixture_.responsibilities(
            rows, measurement_errors=measurement_errors, threads=self.threads
        )
        return self._reduce_by_class(np.add, responsibilities, identity=0.0)

    def predict_log_proba(self, X: Any, *, measurement_errors: Any = None) -> FloatArray:
        """Return the logarithm of `predict_proba`, computed in log space to avoid underflow.

        Args:
            X: The (n, d) data. NaN marks a missing value.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The log-probabilities in the order of `classes_`, with shape (n, n_classes).
        """
        rows = self._validate_test_rows(X)
        log_responsibilities = self.mixture_.log_responsibilities(
            rows, measurement_errors=measurement_errors, threads=self.threads
        )
        return self._reduce_by_class(np.logaddexp, log_responsibilities, identity=-np.inf)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, measurement_errors: Any = None
    ) -> float:
        """Return the classification accuracy on `X`.

        Args:
            X: The (n, d) data. NaN marks a missing value.
            y: The (n,) true class labels. None, NaN or `unlabelled` marks an unlabeled row.
            sample_weight: The (n,) non-negative weights of the rows. None means equal weights.
            measurement_errors: The errors of `X`, as for `fit`.

        Returns:
            The weighted accuracy over the rows that have a label and an observed value.

        Raises:
            ValueError: No such row has a positive weight.
        """
        predictions = self.predict(X, **omit_unset_arguments(measurement_errors=measurement_errors))
        n = len(predictions)
        labels = factorize_labels(_check_target(y, n), "y", self.unlabelled)
        weights = None
        if sample_weight is not None:
            weights = to_weight_array(sample_weight, n, "sample_weight")
        filtered = filter_rows(self._validate_test_rows(X), weights, "sample_weight")
        predictions = filtered.select_kept_rows(predictions)
        codes = filtered.select_kept_rows(labels.codes)
        is_labeled = codes != UNKNOWN_LABEL
        if not is_labeled.any():
            raise ValueError(f"{NO_LABELS_MESSAGE} Pass at least one labeled row.")
        is_correct = predictions[is_labeled] == labels.uniques[codes[is_labeled]]
        weights = None if filtered.weights is None else filtered.weights[is_labeled]
        return float(np.average(is_correct, weights=weights))

    def _reduce_by_class(self, ufunc: np.ufunc, values: FloatArray, identity: float) -> FloatArray:
        """Return the (n, k) `values` reduced with `ufunc` over the components of each class.

        The result has shape (n, n_classes), with `identity` for a class without components.
        """
        counts = self.n_components_
        if (counts == 1).all():
            return values
        has_components = counts > 0
        first_indices = (counts.cumsum() - counts)[has_components]
        reduced = np.full((len(values), len(counts)), identity)
        reduced[:, has_components] = ufunc.reduceat(values, first_indices, axis=1)
        return reduced

    # The steps of `fit`

    def _fit_input(self, X: Any, y: Any, sample_weight: Any, errors: Any) -> None:
        if names_error_columns(errors):
            raise TypeError(
                "MixtureClassifier does not accept column names as measurement_errors. Remove the "
                "error columns from X, and pass them as an array or a frame."
            )
        table = self._validate_rows(X, reset=True)
        weight_type = self._choose_weight_type(sample_weight, len(table.values))
        data = validate_table(
            table,
            sample_weight,
            weights_name="sample_weight",
            weight_type=weight_type,
            measurement_errors=errors,
        )
        data.row_counts.check_text_columns(table.text_columns, table.names)
        labels = self._encode_labels(y, data)
        self.classes_ = labels.uniques
        class_count = len(self.classes_)

        # Only the classes that have rows are fitted, so they are renumbered consecutively.
        codes = labels.codes
        is_labeled = codes != UNKNOWN_LABEL
        fitted_classes = np.flatnonzero(np.bincount(codes[is_labeled], minlength=class_count))
        if len(fitted_classes) < class_count:
            codes = np.where(is_labeled, fitted_classes.searchsorted(codes), UNKNOWN_LABEL)
        covariance_type = check_choice("covariance_type", self.covariance_type, COVARIANCE_NAMES)
        priors = self._check_priors(fitted_classes)
        fitter = DiscriminantFitter(
            component_counts=self._check_component_counts(fitted_classes),
            covariance=covariance_type,
            seed=resolve_seed(self.random_state),
            threads=self.threads,
            family=self.family,
            factor_count=self.n_factors,
            shrinkage=self.shrinkage,
        )
        result, component_classes = fitter.fit_classes(
            data, codes, self.column_transform, self.censoring
        )

        mixture = result.mixture
        class_weights = np.bincount(component_classes, mixture.weights)
        if priors is not None:
            mixture = self._rescale_weights(mixture, (priors / class_weights)[component_classes])
        self.mixture_ = mixture
        self.priors_ = np.zeros(class_count)
        self.priors_[fitted_classes] = class_weights if priors is None else priors
        self.component_classes_: IntArray = fitted_classes[component_classes]
        self.n_components_ = np.bincount(self.component_classes_, minlength=class_count)
        self.notes_ = result.notes
        kinds = {note.kind for note in result.notes if isinstance(note, Diagnostic)}
        if kinds & COMPONENT_DIAGNOSTIC_KINDS:
            self.notes_ += (self._describe_component_classes(),)

    def _choose_weight_type(self, sample_weight: Any, row_count: int) -> str | None:
        """Return the type of the `row_count` weights in `sample_weight`, or None to infer it.

        scikit-learn requires an integer weight to be equivalent to repeating the row. Integer
        weights are therefore frequency weights by default, unless `n_components` contains "auto".
        """
        requested = self.n_components
        counts = requested.values() if isinstance(requested, Mapping) else [requested]
        if self.weight_type is not None or sample_weight is None or "auto" in counts:
            return self.weight_type
        weights = to_weight_array(sample_weight, row_count, "sample_weight")
        is_integral = (weights == np.rint(weights)).all()
        if is_integral and weights.max() < MAX_TOTAL_FREQUENCY / row_count:
            return FREQUENCY
        return None

    def _rescale_weights(self, mixture: Mixture, factors: FloatArray) -> Mixture:
        """Return `mixture` with its weights multiplied by the (k,) `factors`."""
        covariance_arguments: dict[str, Any]
        if mixture.loadings is not None:
            covariance_arguments = {
                "loadings": mixture.loadings,
                "specific_variances": mixture.specific_variances,
            }
        elif STRUCTURES_BY_NAME[self.covariance_type].is_diagonal:
            covariance_arguments = {"covariances": mixture.variances}
        else:
            covariance_arguments = {"covariances": mixture.covariances}
        return Mixture(
            mixture.weights * factors,
            mixture.means,
            **covariance_arguments,
            names=get_feature_names(self),
            placeholders=mixture.placeholders,
            degrees_of_freedom=mixture.degrees_of_freedom,
            transforms=mixture.transforms,
            censoring=mixture.censoring,
        )

    def _describe_component_classes(self) -> Diagnostic:
        """Return the diagnostic that maps each component index to its class label."""
        labels = self.classes_[self.component_classes_].tolist()
        pairs = ", ".join(f"{j}: {label!r}" for j, label in enumerate(labels))
        return Diagnostic(
            DiagnosticKind.COMPONENT_CLASSES,
            "In these notes, k is the total of n_components over the classes. "
            f"The class of each component is {pairs}.",
        )

    # Validation

    def _validate_rows(self, X: Any, reset: bool) -> Table:
        if is_path(X):
            raise TypeError(
                "MixtureClassifier does not accept a path as X. Read the file into a data frame."
            )
        if not hasattr(X, "columns"):
            return validate_rows(self, X, reset)
        rows = get_simple_input(self, X, reset)
        if rows is not None:
            return attach_feature_names(self, rows)
        return validate_frame(self, X, reset)  # scikit-learn's conversion fails on pandas' NA.

    def _validate_test_rows(self, X: Any) -> Table:
        """Return `X` in float64, because class probabilities are often very near 0 or 1."""
        check_is_fitted(self)
        table = self._validate_rows(X, reset=False)
        return table._replace(values=np.asarray(table.values, np.float64))

    def _encode_labels(self, y: Any, data: ValidatedData) -> FactorizedLabels:
        """Return the classes in all of `y`, and the class index of each kept row of `data`."""
        labels = factorize_labels(_check_target(y, data.input_row_count), "y", self.unlabelled)
        codes = data.select_kept_rows(labels.codes)
        if (codes == UNKNOWN_LABEL).all():
            raise ValueError(f"{NO_LABELS_MESSAGE} Label at least one row of each class.")
        classes = labels.uniques
        if classes.dtype.kind == "f" and not all(map(float.is_integer, classes.tolist())):
            raise ValueError(  # Client code matches scikit-learn's message prefix.
                "Unknown label type: y has continuous or infinite values. Pass integers or "
                "strings, with None or NaN for unlabeled rows."
            )
        return FactorizedLabels(uniques=classes, codes=codes)

    def _check_component_counts(self, class_indices: IntArray) -> list[int | None]:
        """Return `n_components` for each of `class_indices`, with None for "auto"."""
        requested = self.n_components
        if not isinstance(requested, Mapping):
            return [_check_component_count(requested)] * len(class_indices)
        all_labels = self.classes_.tolist()
        required_labels = self.classes_[class_indices].tolist()
        if not set(required_labels) <= set(requested) <= set(all_labels):
            raise ValueError(
                f"n_components must have one key for each of the classes {all_labels}, "
                f"but has the keys {list(requested)}."
            )
        return [_check_component_count(requested[label]) for label in required_labels]

    def _check_priors(self, class_indices: IntArray) -> FloatArray | None:
        """Return `priors` at `class_indices`, normalized to sum to 1; None if it is not set."""
        if self.priors is None:
            return None
        priors = np.array(convert_to_numeric(self.priors, "priors"), np.float64)
        is_valid = (
            priors.shape == self.classes_.shape
            and (priors >= 0).all()
            and abs(priors.sum() - 1) <= PARAMETER_TOLERANCE * len(priors)
        )
        if not is_valid:
            raise ValueError(
                f"priors must be {len(self.classes_)} probabilities that sum to 1, one for each of "
                f"the classes {self.classes_.tolist()}, not {self.priors!r}."
            )
        priors = priors[class_indices]
        if not priors.any():
            raise ValueError(
                "priors is zero for all the classes that have training rows, "
                f"{self.classes_[class_indices].tolist()}. Set a positive prior for at least one."
            )
        priors /= priors.sum()
        return priors


def _check_component_count(count: int | str) -> int | None:
    if isinstance(count, str):
        check_choice("n_components", count, ["auto"])
        return None
    return check_integer("n_components", count, 1)


def _check_target(y: Any, row_count: int) -> NDArray[Any]:
    """Return `y` as an array of shape (`row_count`,)."""
    if y is None:  # Client code matches scikit-learn's wording.
        raise ValueError("This classifier requires y to be passed, but the target y is None.")
    labels: NDArray[Any] = to_label_array(y)
    if labels.ndim != 1 or labels.dtype.kind == "c":
        labels = column_or_1d(labels, warn=True)
    if len(labels) != row_count:
        raise ValueError(
            f"X has {row_count} rows, but y has {len(labels)} labels. Pass one label per row."
        )
    return labels
