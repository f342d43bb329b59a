"""The entry point `mixtura.select`, which validates its arguments and runs model selection."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mixtura._utils.limits import has_long_kernel_calls
from mixtura._utils.progress import ProgressBar
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed, make_rng
from mixtura.data.adapters import load_data
from mixtura.data.validated_data import ValidatedData
from mixtura.em.factor_run import MIN_WIDE_COLUMNS
from mixtura.fitting.config import (
    check_factor_count,
    check_factor_options,
    check_fit_config,
    find_factor_conflict,
)
from mixtura.fitting.constraints import add_constraints
from mixtura.fitting.observation_search import resolve_observation_model
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.fitting.result import ConvergenceWarning
from mixtura.io.columns import ColumnSpec
from mixtura.selection.config import (
    SelectionConfig,
    check_init,
    check_method,
    check_selection_config,
    check_smallest_model_size,
)
from mixtura.selection.families import check_families, join_selections
from mixtura.selection.grid import ModelGrid
from mixtura.selection.result import Selection
from mixtura.selection.scoring import find_excess_duplicates
from mixtura.selection.strategy import run_selection


def select(
    data: Any,
    k: Iterable[int] | int | None = None,
    *,
    columns: Any = None,
    covariance: str | Iterable[str] = "all",
    criterion: str = "bic",
    method: str = "soft",
    init: str = "search",
    starts: int | None = None,
    seed: Seed = 0,
    tol: float | None = None,
    max_iter: int | None = None,
    accelerate: bool = True,
    ridge: float | None = None,
    weights: Any = None,
    weight_type: str | None = None,
    labels: Any = None,
    noise: bool = False,
    fixed: Mapping[str, Any] | None = None,
    family: str | Sequence[str] = "gaussian",
    transform: Any = None,
    censoring: Any = None,
    measurement_errors: Any = None,
    n_factors: int | None = None,
    shrinkage: float | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Selection:
    """Fit a mixture for each number of components and covariance structure, and select the best.

    Args:
        data: A table of n rows and d columns, of any type that `mixtura.fit` accepts.
        k: The numbers of components to compare: an int, or an iterable of at most 1,000. None
            increases k until the criterion stops improving, tries at most 100 values, and skips
            structures that are far behind.
        columns: The names or indices of the columns to fit. None selects all columns except those
            that `weights` and `labels` name.
        covariance: The covariance structures to compare: a name that `mixtura.fit` accepts, a list
            of such names, or "all" for the 14 structures. From 100 columns, "all" adds "factor",
            and skips structures with an orientation unless the rows are ample.
        criterion: The score to minimize: "bic", "aic", "icl", or "cv" for −2 times the held-out
            log-likelihood of five-fold cross-validation. The score is adjusted to exclude gains
            from degeneracies.
        method: The inference method: "soft", "hard" or "sgd", as for `mixtura.fit`.
        init: The initialization. Models are always warm-started from one another. With "kmeans" or
            "random", each model is also initialized as in `mixtura.fit`.
        starts: The number of initializations of each model, as for `mixtura.fit`, in addition to
            its warm starts. None chooses it automatically.
        seed: An int or a NumPy `Generator`. The same arguments give bit-identical results.
        tol: The convergence threshold on the change of the mean objective per row, as for
            `mixtura.fit`.
        max_iter: The maximum number of iterations of a run, or of epochs for "sgd". None means
            1,000.
        accelerate: Whether to take quasi-Newton steps. False runs plain EM.
        ridge: A constant added to every variance in every M-step. None regularizes only degenerate
            covariances.
        weights: The (n,) sample weights, or the name of their column.
        weight_type: "frequency", "sampling", or None to infer the type, as for `mixtura.fit`.
        labels: The (n,) known component of each row, or the name of that column, as for
            `mixtura.fit`.
        noise: Whether to add a uniform component, which absorbs outliers, to every model.
        fixed: Parameters of the first components to hold constant, as for `mixtura.fit`. Any
            further components are free. Models that are incompatible with them are skipped.
        family: "gaussian", "t", or a list of both to compare them.
        transform: As for `mixtura.fit`. All models of a family share the transforms.
        censoring: As for `mixtura.fit`.
        measurement_errors: As for `mixtura.fit`.
        n_factors: As for `mixtura.fit`. None chooses it for each k.
        shrinkage: As for `mixtura.fit`.
        threads: The number of threads. None uses all cores available to the process.
        progress: Whether to show a progress bar. None shows one after a second, in a terminal or a
            notebook.

    Returns:
        A `Selection` with the best fit, and the fit and scores of every model.

    Raises:
        ValueError: If an argument or the data is invalid, or if no model can be fitted. The message
            names the argument, column or row.
        TypeError: If an argument has an unsupported type.

    Warns:
        ConvergenceWarning: If the best model did not converge within `max_iter` iterations.
    """
    check_method(method)
    with ThreadPool(threads) as pool:
        column_spec = ColumnSpec(
            columns=columns,
            weights=weights,
            labels=labels,
            weight_type=weight_type,
            measurement_errors=measurement_errors,
        )
        validated_data = load_data(data, column_spec, pool)
        rng = make_rng(seed)
        # The grid sets k and the structure of each model, so validate with the smallest model.
        check_arguments = partial(
            check_fit_config,
            validated_data,
            k=1,
            covariance="EII",
            method=method,
            init=check_init(init),
            starts=starts,
            tol=tol,
            max_iter=max_iter,
            accelerate=accelerate,
            ridge=ridge,
            noise=noise,
            transform=transform,
            censoring=censoring,
            shrinkage=shrinkage,
        )
        families = check_families(family)
        fit_configs = [check_arguments(family=name) for name in families]
        fit_config = add_constraints(fit_configs[0], validated_data, fixed, None)
        d = validated_data.shape[1]
        fit_config = replace(
            fit_config, for_selection=True, n_factors=check_factor_count(n_factors, d)
        )
        config = check_selection_config(k, covariance, criterion, fit_config)
        if config.has_factors:
            check_factor_options(validated_data, fit_config)
        elif config.has_all_structures and d >= MIN_WIDE_COLUMNS:
            config = replace(
                config, has_factors=not find_factor_conflict(validated_data, fit_config)
            )
        check_smallest_model_size(config, d)

        k_count = None if config.is_open_ended else len(config.k_values) * len(families)
        has_long_calls = has_long_kernel_calls(config.max_k, d, d) and not validated_data.is_remote
        with ProgressBar(progress, "Selecting", " k", k_count) as progress_bar:
            select_family = partial(_select_family, validated_data, config, rng, pool, progress_bar)
            selection = pool.run_interruptibly(
                lambda: join_selections(list(map(select_family, families))), has_long_calls
            )
    if fit_config.has_reached_max_iter(selection.best.converged):
        message = (
            f"The best model had not converged at max_iter={fit_config.max_iter}. "
            "Increase max_iter."
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return selection


@np.errstate(under="ignore")  # Underflow is expected, even if the caller has made it an error.
def _select_family(
    data: ValidatedData,
    config: SelectionConfig,
    rng: np.random.Generator,
    pool: ThreadPool,
    progress_bar: ProgressBar,
    family: str,
) -> Selection:
    pilot_config = replace(
        config.fit_config, family=family, covariance=config.get_pilot_covariance(data.shape)
    )
    data, resolved_config = resolve_observation_model(data, pilot_config, config.k_values, pool)
    fit_config = replace(
        resolved_config,
        covariance=config.fit_config.covariance,
        keep_collinear_columns=config.has_factors,
    )
    config = replace(config, fit_config=fit_config)
    prepared_fit = PreparedFit.from_dataset(data, fit_config, pool, progress_bar.refresh_display)
    problem = prepared_fit.problem
    grid = ModelGrid(
        problem=problem.with_sgd_seed(rng),
        config=config,
        excess_duplicates=find_excess_duplicates(problem),
        rng=rng,
    )
    return run_selection(prepared_fit, grid, on_k_fitted=partial(progress_bar.add_count, 1))
