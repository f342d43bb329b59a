"""The arguments of `select`, validated once at the entry point."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from typing import Any

from mixtura._utils.limits import MAX_COVARIANCE_ENTRIES, check_model_size
from mixtura._utils.messages import InputError, Option
from mixtura._utils.methods import METHODS
from mixtura._utils.validation import check_choice, check_integer
from mixtura.fitting.config import INIT_METHODS, FitConfig
from mixtura.model.structures import (
    COVARIANCE_NAMES,
    FACTOR_COVARIANCE,
    STRUCTURES,
    STRUCTURES_BY_NAME,
    CovarianceStructure,
)
from mixtura.selection.tuning import MAX_IMPLICIT_MODEL_ENTRIES, MAX_OPEN_ENDED_K_COUNT

CRITERIA = ("bic", "aic", "icl", "cv")
MAX_ITERABLE_LENGTH = 1000  # items read from `k` or `covariance`, which may be infinite iterators
PILOT_ROWS_PER_PARAMETER = 3  # of two components


@dataclass(frozen=True)
class SelectionConfig:
    """The validated arguments of `select`.

    Attributes:
        k_values: The numbers of components, ascending.
        is_open_ended: Whether to stop before the end of `k_values` once the criterion stops
            improving.
        structures: The covariance structures, by the names that the user passed.
        has_all_structures: Whether `covariance` is "all".
        has_factors: Whether factor models are among the candidates.
        criterion: One of `CRITERIA`.
        fit_config: The arguments that apply to every model.
    """

    k_values: list[int]
    is_open_ended: bool
    structures: dict[str, CovarianceStructure]
    has_all_structures: bool
    criterion: str
    fit_config: FitConfig
    has_factors: bool = False

    @property
    def max_k(self) -> int:
        return self.k_values[-1]

    @property
    def search_criterion(self) -> str:
        """The criterion that ranks runs during the search: `criterion`, or "bic" if it is "cv"."""
        return "bic" if self.criterion == "cv" else self.criterion

    @property
    def uses_independent_starts(self) -> bool:
        """Whether `starts` or `init` requires every model to be initialized as in `fit`."""
        return self.fit_config.starts is not None or self.fit_config.init != "search"

    @property
    def max_covariance_entries(self) -> int:
        """The size of the covariance array above which a model is skipped."""
        return MAX_IMPLICIT_MODEL_ENTRIES if self.has_all_structures else MAX_COVARIANCE_ENTRIES

    def get_pilot_covariance(self, shape: tuple[int, int]) -> str:
        """Return the structure under which transforms are chosen, for data of `shape`.

        It is the most flexible of `structures` that has enough rows, and requires no rotation.
        """
        n, d = shape
        if not self.structures:
            return FACTOR_COVARIANCE
        max_count = n / PILOT_ROWS_PER_PARAMETER

        def rank_structure(name: str) -> tuple[bool, bool, int]:
            structure = self.structures[name]
            is_estimable = structure.count_parameters(2, d) <= max_count or structure.is_diagonal
            return is_estimable, not structure.requires_rotation, structure.count_parameters(2, d)

        return max(self.structures, key=rank_structure)


def check_selection_config(
    k: Any, covariance: Any, criterion: str, fit_config: FitConfig
) -> SelectionConfig:
    """Return the validated `k`, `covariance` and `criterion` of `select`, with `fit_config`."""
    names = _check_covariance_names(covariance)
    has_all_structures = names == ["all"]
    structures = {name: STRUCTURES_BY_NAME[name] for name in names if name in STRUCTURES_BY_NAME}
    if fit_config.n_factors and not (has_all_structures or FACTOR_COVARIANCE in names):
        raise InputError(
            Option("n_factors"),
            " requires ",
            Option("covariance", FACTOR_COVARIANCE),
            ", alone or in a list.",
        )
    criterion = check_choice("criterion", criterion, CRITERIA)
    return SelectionConfig(
        k_values=_check_k_values(k, fit_config.min_k),
        is_open_ended=k is None,
        structures=STRUCTURES if has_all_structures else structures,
        has_all_structures=has_all_structures,
        has_factors=FACTOR_COVARIANCE in names or bool(fit_config.n_factors),
        criterion=criterion,
        fit_config=fit_config,
    )


def _check_k_values(k: Any, min_k: int) -> list[int]:
    """Return the sorted distinct values of `k`, or a range starting at `min_k` if `k` is None."""
    if k is None:
        return list(range(min_k, min_k + MAX_OPEN_ENDED_K_COUNT))
    if isinstance(k, Integral):
        return [check_integer("k", k, 1)]
    if isinstance(k, str | bytes) or not isinstance(k, Iterable):
        raise TypeError(
            f"k must be an integer, an iterable such as range(1, 10), or None, not {k!r}."
        )
    k_values = [check_integer("Each k", value, 1) for value in islice(k, MAX_ITERABLE_LENGTH + 1)]
    if not 0 < len(k_values) <= MAX_ITERABLE_LENGTH:
        raise ValueError(
            f"k must have from 1 to {MAX_ITERABLE_LENGTH:,} values. Omit k to increase it until "
            "the criterion stops improving."
        )
    return sorted(set(k_values))


def _check_covariance_names(covariance: Any) -> list[str]:
    """Return the names in `covariance`, which is a name, a list of names, or "all"."""
    if isinstance(covariance, str) or not isinstance(covariance, Iterable):
        return [check_choice("covariance", covariance, ["all", *COVARIANCE_NAMES])]
    names = [
        str(check_choice("covariance", name, COVARIANCE_NAMES))
        for name in islice(covariance, MAX_ITERABLE_LENGTH + 1)
    ]
    if len(names) > MAX_ITERABLE_LENGTH:
        raise ValueError(
            f"covariance has more than {MAX_ITERABLE_LENGTH:,} names. List each structure once."
        )
    if not names:
        raise ValueError("covariance is empty. Pass a name, a list of names, or 'all'.")
    return names


def check_method(method: Any) -> None:
    """Raise `ValueError` if `method` is unknown or variational."""
    if METHODS[check_choice("method", method, METHODS)].is_variational:
        raise InputError(
            Option("method", method),
            " infers the number of components itself. Use fit with one covariance, and with k as "
            "the maximum number of components.",
        )


def check_init(init: Any) -> str:
    """Return `init` if it is a string, and otherwise raise `TypeError`.

    A mixture or an array of labels can initialize only one model.
    """
    if not isinstance(init, str):
        raise TypeError(
            f"In select, init must be one of {', '.join(map(repr, INIT_METHODS))}, not "
            f"{type(init).__name__}. A mixture or labels initialize only one model: pass them to "
            "fit."
        )
    return init


def check_smallest_model_size(config: SelectionConfig, d: int) -> None:
    """Raise `ValueError` if the smallest model in `config` is too large for `d` columns.

    Larger models that exceed the size limit are skipped by the grid instead.
    """
    if config.has_factors:
        return
    shape, name = min(
        (structure.get_covariance_shape(config.k_values[0], d), name)
        for name, structure in config.structures.items()
    )
    check_model_size(shape, name)
