"""`mixtura.fit_many`: an independent fit for each of many datasets, and their scheduling.

Every dataset runs the code of `fit`. Large datasets are fitted concurrently on threads. Small ones
are fitted sequentially, because their fits hold the GIL for most of their run time.
"""

import inspect
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixtura._utils.progress import ProgressBar
from mixtura._utils.records import replace
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed, check_integer, make_rng
from mixtura.data.adapters import is_out_of_core
from mixtura.data.validated_data import ValidatedData
from mixtura.fitting.api import check_fit_arguments, create_default_solver, fit, fit_dataset
from mixtura.fitting.config import FitConfig
from mixtura.fitting.many.groups import is_grouped_frame, split_groups
from mixtura.fitting.result import ConvergenceWarning, Fit
from mixtura.io.columns import ColumnSpec

MIN_THREADED_SIZE = 20_000  # Below this n * d * k, a fit holds the GIL for most of its run time.
FIT_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(fit).parameters.items()
    if name not in ("data", "k", "seed", "threads", "progress")
}


def fit_many(
    datasets: Iterable[Any] | Mapping[Any, Any],
    k: int,
    *,
    seed: Seed = 0,
    threads: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> list[Fit]:
    """Fit a mixture to each of `datasets`. Each result equals that of `fit` on that dataset.

    Args:
        datasets: A list or a dict of datasets, or a grouped pandas or polars frame. The datasets
            may differ in length, and may have any type that `fit` accepts. The key columns of a
            grouped frame are fitted only if `columns` names them.
        k: The number of components of each mixture.
        seed: An int, which is used for every dataset, or a NumPy `Generator`, from which a
            separate seed is drawn for each dataset.
        threads: The number of threads. None uses all cores available to the process.
        progress: Whether to show a progress bar. None shows it after one second, in a terminal or a
            notebook.
        **options: Further arguments of `fit`. `weights`, `labels` and `measurement_errors` name
            columns, or are a list or a dict with an entry for each dataset.

    Returns:
        One fit for each dataset, in order. `Fit.key` is its dict key or group key.

    Raises:
        ValueError: If an argument or a dataset is invalid. The message names the dataset.
        TypeError: If an option is unknown, or an argument has an unsupported type.

    Warns:
        ConvergenceWarning: Once, if any fit did not converge within `max_iter` iterations.
    """
    if unknown_options := options.keys() - FIT_DEFAULTS.keys():
        raise TypeError(
            f"fit_many has no option {min(unknown_options)!r}. It takes those of mixtura.fit."
        )
    options = FIT_DEFAULTS | options
    keyed_datasets = _list_datasets(datasets, options)
    requests = _create_requests(keyed_datasets, check_integer("k", k, 1), seed, options)
    with (
        ThreadPool(threads) as pool,
        ProgressBar(progress, "Fitting", " sets", len(requests)) as progress_bar,
    ):
        fits = _run_requests(requests, pool, progress_bar)

    pairs = list(zip(requests, fits, strict=True))
    unconverged_keys = [
        request.key
        for request, result in pairs
        if result._config.has_reached_max_iter(result.converged)
    ]
    if unconverged_keys:
        warnings.warn(
            f"{len(unconverged_keys):,} of the fits had not converged. The first is for dataset "
            f"{unconverged_keys[0]!r}. Increase max_iter.",
            ConvergenceWarning,
            stacklevel=2,
        )
    if isinstance(datasets, Mapping) or is_grouped_frame(datasets):
        return [replace(result, key=request.key) for request, result in pairs]
    return fits


@dataclass(frozen=True)
class FitRequest:
    """The unvalidated arguments for the fit of one dataset."""

    key: Any  # The dict key, group key or index that identifies the dataset.
    data: Any
    k: int
    options: dict[str, Any]  # The keyword arguments of `check_fit_arguments`.
    seed: Seed

    @contextmanager
    def prefix_errors_with_key(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError) as error:
            error_type = ValueError if isinstance(error, ValueError) else TypeError
            raise error_type(f"Dataset {self.key!r}: {error}") from error

    def check_arguments(self, pool: ThreadPool) -> tuple[ValidatedData, FitConfig]:
        with self.prefix_errors_with_key():
            return check_fit_arguments(self.data, self.k, pool, **self.options)


# Conversion of the arguments to requests


def _create_requests(
    keyed_datasets: list[tuple[Any, Any]], k: int, seed: Seed, options: dict[str, Any]
) -> list[FitRequest]:
    """Return a request for each of `keyed_datasets`, with its own seed and per-row arrays."""
    rng = make_rng(seed)
    keys = [key for key, _ in keyed_datasets]
    if isinstance(seed, np.random.Generator):
        seeds: list[Seed] = rng.integers(2**63, size=len(keys)).tolist()
    else:
        seeds = [seed] * len(keys)
    weights = _split_by_dataset("weights", options["weights"], keys)
    labels = _split_by_dataset("labels", options["labels"], keys)
    errors = [options["measurement_errors"]] * len(keys)
    if not _names_error_columns(options["measurement_errors"]):
        errors = _split_by_dataset("measurement_errors", options["measurement_errors"], keys)
    return [
        FitRequest(
            key,
            data,
            k,
            options | {"weights": weights[i], "labels": labels[i], "measurement_errors": errors[i]},
            seeds[i],
        )
        for i, (key, data) in enumerate(keyed_datasets)
    ]


def _names_error_columns(argument: Any) -> bool:
    """Return whether `argument` is {column: name of its error column}, not a dict by dataset."""
    return isinstance(argument, Mapping) and all(
        isinstance(item, str) for item in argument.values()
    )


def _split_by_dataset(name: str, argument: Any, keys: list[Any]) -> list[Any]:
    """Return the entry of `argument` for each of `keys`. `name` is its parameter."""
    if argument is None or isinstance(argument, str):
        return [argument] * len(keys)
    if not isinstance(argument, Iterable):
        raise TypeError(f"{name} must be a list with an entry for each dataset, or a column name.")
    if isinstance(argument, Mapping):
        if unknown_keys := argument.keys() - keys:
            raise ValueError(
                f"{name} has the key {unknown_keys.pop()!r}, but no dataset does. Correct the key."
            )
        return [argument.get(key) for key in keys]
    entries = list(argument)
    if len(entries) != len(keys):
        raise ValueError(
            f"{name} must have an entry for each of the {len(keys)} datasets, not "
            f"{len(entries)}. Use None for a dataset without {name}."
        )
    return entries


def _list_datasets(datasets: Any, options: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return a (key, data) pair for each of `datasets`. The key of a list item is its index."""
    if is_grouped_frame(datasets):
        errors = options["measurement_errors"]
        column_spec = ColumnSpec(
            weights=options["weights"],
            labels=options["labels"],
            measurement_errors=errors if _names_error_columns(errors) else None,
        )
        return split_groups(datasets, options["columns"], column_spec.auxiliary_columns)
    is_single_dataset = (
        isinstance(datasets, str | os.PathLike)
        or (hasattr(datasets, "ndim") and datasets.ndim < 3)
        or hasattr(datasets, "columns")
    )
    if is_single_dataset or not isinstance(datasets, Iterable):
        raise TypeError(
            "datasets must be a list of datasets. For a single one, use mixtura.fit. To fit each "
            "row of an array as a dataset, pass list(array)."
        )
    return list(datasets.items() if isinstance(datasets, Mapping) else enumerate(datasets))


# Scheduling


def _run_requests(
    requests: Sequence[FitRequest], pool: ThreadPool, progress_bar: ProgressBar
) -> list[Fit]:
    """Return the fit for each of `requests`, in order.

    All datasets in memory are validated first, so that an invalid one fails before any is fitted.
    """
    checked_arguments = {
        index: request.check_arguments(pool)
        for index, request in enumerate(requests)
        if not is_out_of_core(request.data)
    }
    small_indices = {
        index
        for index, (data, config) in checked_arguments.items()
        if math.prod(data.shape) * config.k < MIN_THREADED_SIZE
    }
    fits: dict[int, Fit] = {}

    def run_request(index: int) -> None:
        request = requests[index]
        data, config = checked_arguments.get(index) or request.check_arguments(pool)
        with request.prefix_errors_with_key():
            solver = create_default_solver(request.seed)
            fits[index] = fit_dataset(data, config, solver, pool, progress_bar.refresh_display)
        progress_bar.add_count(1)

    indices = range(len(requests))
    pool.map_items(run_request, [index for index in indices if index not in small_indices])
    for index in sorted(small_indices):
        run_request(index)
    return [fits[index] for index in indices]
