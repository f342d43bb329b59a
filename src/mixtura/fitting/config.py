"""The arguments of a fit, validated once at the entry point."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from mixtura._utils.dtypes import IntArray
from mixtura._utils.formatting import format_column
from mixtura._utils.limits import check_model_size
from mixtura._utils.messages import InputError, MessagePart, Option
from mixtura._utils.methods import METHODS
from mixtura._utils.records import replace
from mixtura._utils.validation import check_boolean, check_choice, check_integer, check_non_negative
from mixtura.data.labels import UNKNOWN_LABEL, factorize_labels, to_label_array
from mixtura.data.validated_data import ValidatedData
from mixtura.distribution.mixture import Mixture
from mixtura.em.constraints import FixedParameters
from mixtura.em.problem import DEFAULT_MAX_ITER
from mixtura.em.spec import Family
from mixtura.fitting.observation import (
    DIRECT_OBSERVATION,
    ObservationModel,
    check_observation_model,
)
from mixtura.fitting.prior import Prior, check_prior
from mixtura.io.tables import Table
from mixtura.model.factors import count_factor_rows
from mixtura.model.parameters import NO_CLASSES
from mixtura.model.structures import (
    COVARIANCE_NAMES,
    FACTOR_COVARIANCE,
    STRUCTURES_BY_NAME,
    CovarianceStructure,
)
from mixtura.search.random_starts import RANDOM_INITIALIZERS

INIT_METHODS = ("search", *RANDOM_INITIALIZERS)
FAMILIES = tuple(family.value for family in Family)
MAX_ITER_LIMIT = 2**53  # Compiled code counts iterations in a float64.


@dataclass(frozen=True, eq=False)
class FitConfig:
    """The validated arguments of a fit. `mixtura.fit` documents the fields not listed here.

    Attributes:
        init: The name of an initialization method, a mixture, or the (n,) initial component indices
            of the rows.
        label_components: The component index for each entry of `ValidatedData.label_values`, with
            −1 for unknown; None if no label is known.
        component_classes: The (k,) class label of each component, if a class has several
            components; otherwise empty. If it is not empty, `init` must specify the initialization.
        preserve_order: Whether the components keep the order of the initialization.
        keep_all_columns: Whether constant and collinear columns are fitted too.
        keep_collinear_columns: Whether collinear columns are, which a factor model cannot restore.
        min_starts: The minimum number of restarts of the global search.
        for_selection: Whether the configuration is shared by all candidate models of `select`.
        observation: The `transform` and the `censoring`.
    """

    k: int
    covariance: str
    method: str = "soft"
    init: str | Mixture | IntArray = "search"
    starts: int | None = None
    tol: float | None = None
    max_iter: int = DEFAULT_MAX_ITER
    accelerate: bool = True
    ridge: float | None = None
    noise: bool = False
    prior: Prior | None = None
    fixed: FixedParameters | None = None
    label_components: IntArray | None = None
    component_classes: IntArray = field(default_factory=lambda: NO_CLASSES)
    preserve_order: bool = False
    keep_all_columns: bool = False
    min_starts: int = 0
    for_selection: bool = False
    family: str = Family.GAUSSIAN.value
    observation: ObservationModel = DIRECT_OBSERVATION
    n_factors: int | None = None
    shrinkage: float | None = None
    keep_collinear_columns: bool = False

    @property
    def has_factors(self) -> bool:
        return self.covariance == FACTOR_COVARIANCE

    def get_factor_count(self, d: int) -> int | None:
        """Return the given rank of a factor model, at most the number `d` of fitted columns."""
        return min(self.n_factors, d) if self.has_factors and self.n_factors else None

    @property
    def structure(self) -> CovarianceStructure:
        """The covariance structure; for a factor model, that of the specific variances."""
        return STRUCTURES_BY_NAME["diag" if self.has_factors else self.covariance]

    @property
    def is_fully_labeled(self) -> bool:
        """Whether every row has a label."""
        labels = self.label_components
        return labels is not None and bool(labels.min() > UNKNOWN_LABEL)

    @property
    def min_k(self) -> int:
        """The number of components that the labels and the fixed parameters require."""
        label_count = 0 if self.label_components is None else int(self.label_components.max()) + 1
        fixed_count = len(self.fixed.weights) if self.fixed else 0
        return max(1, label_count, fixed_count)

    def has_reached_max_iter(self, converged: bool) -> bool:
        """Return whether a run with the flag `converged` stopped at `max_iter` before converging.

        It is False if `tol` or `max_iter` is 0, which requests a fixed number of iterations.
        """
        return not converged and self.tol != 0 and self.max_iter > 0

    def without_rows(self) -> Self:
        """Return a copy without the per-row arrays in `init` and `label_components`."""
        init = np.empty(0, np.intp) if isinstance(self.init, np.ndarray) else self.init
        return replace(self, init=init, label_components=None)


def check_fit_config(
    data: ValidatedData,
    k: int,
    covariance: str,
    method: str = "soft",
    init: Any = "search",
    starts: int | None = None,
    tol: float | None = None,
    max_iter: int | None = None,
    accelerate: bool = True,
    ridge: float | None = None,
    noise: bool = False,
    prior: Prior | None = None,
    preserve_order: bool = False,
    family: str = Family.GAUSSIAN.value,
    transform: Any = None,
    censoring: Any = None,
    n_factors: int | None = None,
    shrinkage: float | None = None,
) -> FitConfig:
    """Return the arguments of `fit` as a `FitConfig`, validated against `data`.

    `add_constraints` adds the labels and the fixed parameters.
    """
    n, d = data.shape
    if isinstance(k, range | list):
        raise TypeError(f"k must be an integer, not {k!r}. To try several, use mixtura.select.")
    k = check_integer("k", k, 1)
    if k > n and k > data.expanded_row_count:
        raise ValueError(
            f"k is {k}, more than the number of rows, {data.expanded_row_count}. Use a smaller k."
        )
    n_factors = check_factor_count(n_factors, d)
    if check_choice("covariance", covariance, COVARIANCE_NAMES) == FACTOR_COVARIANCE:
        shape = k, count_factor_rows(n_factors or 1, d), d
    elif n_factors is None:
        shape = STRUCTURES_BY_NAME[covariance].get_covariance_shape(k, d)
    else:
        raise InputError(
            Option("n_factors"),
            " requires ",
            Option("covariance", FACTOR_COVARIANCE),
            ", not ",
            Option("covariance", covariance),
            ".",
        )
    check_model_size(shape, covariance)
    is_variational = METHODS[check_choice("method", method, METHODS)].is_variational
    if prior is not None and not is_variational:
        raise InputError(
            Option("method", method), " takes no prior. Pass ", Option("method", "variational"), "."
        )
    ridge = None if ridge is None else check_non_negative("ridge", ridge)
    noise = check_boolean("noise", noise)

    observation = check_observation_model(data.schema, transform, censoring)
    if Family(check_choice("family", family, FAMILIES)) is Family.STUDENT:
        _check_student_options(data, observation, method)
    if isinstance(init, str):
        init = check_choice("init", init, INIT_METHODS)
    elif isinstance(init, Mixture):
        init = _check_init_mixture(init, data.schema, k)
        observation = _match_transforms(observation, init, data.schema)
    else:
        init = _check_init_labels(init, data, k, noise)
    starts = None if starts is None else check_integer("starts", starts, 1)
    tol = None if tol is None else check_non_negative("tol", tol)
    max_iter = DEFAULT_MAX_ITER if max_iter is None else check_integer("max_iter", max_iter, 0)
    config = FitConfig(
        k=k,
        covariance=covariance,
        method=method,
        init=init,
        starts=starts,
        tol=tol,
        max_iter=min(max_iter, MAX_ITER_LIMIT),
        accelerate=check_boolean("accelerate", accelerate),
        ridge=ridge,
        noise=noise,
        prior=check_prior(prior, k, d) if is_variational else None,
        preserve_order=preserve_order or not isinstance(init, str),
        family=family,
        observation=observation,
        n_factors=n_factors,
        shrinkage=check_shrinkage(shrinkage, is_variational),
    )
    if config.has_factors:
        check_factor_options(data, config)
    return config


def check_factor_count(n_factors: Any, d: int) -> int | None:
    """Return `n_factors`, which must be None or an integer from 1 to the column count `d`."""
    if n_factors is None:
        return None
    factor_count = check_integer("n_factors", n_factors, 1)
    if factor_count > d:
        raise InputError(
            Option("n_factors", factor_count),
            f" exceeds the number of columns, {d}. Use a smaller number, or omit it.",
        )
    return factor_count


def check_shrinkage(shrinkage: Any, is_variational: bool) -> float | None:
    """Return `shrinkage`, which must be None or a number from 0 to 1, and None under a prior."""
    if shrinkage is None:
        return None
    amount = check_non_negative("shrinkage", shrinkage)
    if amount > 1:
        raise InputError(Option("shrinkage", amount), " is above 1. Use a number from 0 to 1.")
    if is_variational:
        raise InputError(
            Option("method", "variational"),
            " takes no ",
            Option("shrinkage"),
            ", because its prior shrinks the covariances. Set the prior instead.",
        )
    return amount


def _has_censoring(data: ValidatedData, observation: ObservationModel) -> bool:
    has_limits = observation.limits is not None or observation.has_automatic_limits
    return data.dataset.has_censoring or has_limits


def find_factor_conflict(data: ValidatedData, config: FitConfig) -> tuple[MessagePart, ...]:
    """Return the option that excludes a factor model, and the reason; empty if there is none."""
    method = METHODS[config.method]
    if data.dataset.has_errors:
        return Option("measurement_errors"), ", which give each row a covariance of its own"
    if _has_censoring(data, config.observation):
        return ("censored values, whose likelihood requires the covariance matrices",)
    if config.fixed:
        return Option("fixed"), ", which is implemented only for the other covariances"
    if method.is_variational:
        return Option("method", config.method), ", because loadings have no conjugate prior"
    if method.is_stochastic:
        return Option("method", config.method), ", because the statistics depend on the loadings"
    return ()


def check_factor_options(data: ValidatedData, config: FitConfig) -> None:
    """Raise `InputError` if `data` or `config` excludes a factor model."""
    if conflict := find_factor_conflict(data, config):
        raise InputError(
            Option("covariance", FACTOR_COVARIANCE),
            " cannot be combined with ",
            *conflict,
            ". Use ",
            Option("covariance", "full"),
            " or ",
            Option("covariance", "diag"),
            ".",
        )


def _check_student_options(data: ValidatedData, observation: ObservationModel, method: str) -> None:
    """Raise `InputError` if `data`, `observation` or `method` requires Gaussian components."""
    conflict: tuple[MessagePart, ...] = ()
    if data.dataset.has_errors:
        reason = ", because the sum of a t variable and a Gaussian error has no closed-form density"
        conflict = Option("measurement_errors"), reason
    elif _has_censoring(data, observation):
        conflict = ("censored values, because their likelihood is derived only for Gaussians",)
    elif METHODS[method].is_variational:
        conflict = Option("method", method), ", because degrees of freedom have no conjugate prior"
    if conflict:
        raise InputError(
            Option("family", "t"),
            " cannot be combined with ",
            *conflict,
            ". Use Gaussian components, with ",
            Option("noise", True),
            " if there are outliers.",
        )


def _match_transforms(
    observation: ObservationModel, init: Mixture, table: Table
) -> ObservationModel:
    """Return `observation` with the transforms of `init`, in whose units its parameters are.

    Raise `InputError` if `observation` requests another transform for a column of `table`.
    """
    no_transforms = (None,) * init.means.shape[1]
    pairs = zip(
        observation.transforms or no_transforms, init.transforms or no_transforms, strict=True
    )
    parameter_count = 0
    for a, (requested, actual) in enumerate(pairs):
        is_fitted_power = requested is not None and requested.needs_fitting and actual == "power"
        if is_fitted_power or a in observation.automatic_columns:
            parameter_count += actual is not None and actual.parameter is not None
        elif requested != actual:
            raise InputError(
                f"In column {format_column(table.names, a)}, init has the transform {actual!r}, ",
                "but ",
                Option("transform"),
                f" gives it {requested!r}. Pass the transforms of init, or 'auto' to keep them.",
            )
    return replace(
        observation,
        transforms=init.transforms,
        automatic_columns=(),
        parameter_count=parameter_count,
    )


def _check_init_mixture(init: Mixture, table: Table, k: int) -> Mixture:
    """Return `init` with its columns in the order of `table`.

    Raise ValueError unless `init` has `k` components and the columns of `table`.
    """
    init_k, init_d = init.means.shape
    d = table.values.shape[1]
    if init_k != k:
        raise ValueError(f"init has {init_k} components, but k is {k}. They must be equal.")
    if init_d != d:
        raise ValueError(f"init has {init_d} columns, but the data has {d}. They must be equal.")
    if not (init.names and table.names) or init.names == table.names:
        return init
    if set(init.names) != set(table.names):
        raise ValueError(
            f"init has the columns {list(init.names)}, but the data has {list(table.names)}. "
            "Rename them, or pass an array to match columns by position."
        )
    return init.marginal(list(table.names))


def _check_init_labels(init: Any, data: ValidatedData, k: int, has_noise: bool) -> IntArray:
    """Return the (n,) initial component of each row of `data`, from the labels `init`.

    Integers from 0 to `k` − 1 are component indices; other labels are replaced by their sorted
    rank. If `has_noise`, the label −1 denotes the noise, as in `predict`, and becomes index `k`.
    """
    labels = to_label_array(init)
    if labels.shape != (data.input_row_count,):
        description = f"an array of shape {labels.shape}" if labels.ndim else repr(init)
        raise ValueError(
            f"init must be {', '.join(map(repr, INIT_METHODS))}, a Mixture, "
            f"or one label for each of the {data.input_row_count} rows, not {description}."
        )
    labels = data.select_kept_rows(labels)
    min_label = -1 if has_noise else 0
    if labels.dtype.kind in "iu" and labels.min() >= min_label and 0 <= labels.max() < k:
        return np.where(labels < 0, k, labels.astype(np.intp))
    distinct_labels, ranks = factorize_labels(labels, "init")
    if (ranks == UNKNOWN_LABEL).any():
        raise ValueError("init has missing labels. Label every row, or pass them as `labels`.")
    if len(distinct_labels) != k:
        raise ValueError(
            f"init has {len(distinct_labels)} different labels, but k is {k}. They must be equal."
        )
    return ranks
