"""`mixtura.fit`, and the steps that it shares with the other entry points."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mixtura._utils.limits import has_long_kernel_calls
from mixtura._utils.messages import InputError, Option
from mixtura._utils.progress import ProgressBar
from mixtura._utils.threads import ThreadPool
from mixtura._utils.validation import Seed, make_rng
from mixtura.data.adapters import load_data
from mixtura.data.validated_data import ValidatedData
from mixtura.em.initialization import EMResult
from mixtura.em.problem import Problem, ignore_progress
from mixtura.fitting.config import FitConfig, check_fit_config
from mixtura.fitting.constraints import add_constraints, find_constraint_conflict
from mixtura.fitting.driver import find_best_fit, retry_in_float64
from mixtura.fitting.observation_search import resolve_observation_model
from mixtura.fitting.postprocessing import build_fit
from mixtura.fitting.preprocessing import PreparedFit
from mixtura.fitting.prior import Prior
from mixtura.fitting.result import ConvergenceWarning, Fit
from mixtura.io.columns import ColumnSpec

# The second argument is `PreparedFit.problem`, or its float64 version in a retry.
Solver = Callable[[PreparedFit, Problem], EMResult]


def fit(
    data: Any,
    k: int,
    *,
    columns: Any = None,
    covariance: str = "full",
    method: str = "soft",
    init: Any = "search",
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
    prior: Prior | None = None,
    family: str = "gaussian",
    transform: Any = None,
    censoring: Any = None,
    measurement_errors: Any = None,
    n_factors: int | None = None,
    shrinkage: float | None = None,
    threads: int | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit a mixture of `k` components to `data` by expectation-maximization (EM).

    Args:
        data: A table of n rows and d columns: an array; a pandas, polars or Arrow frame; a `File`,
            or the path of a .npy, Parquet or CSV file; a Dask array or frame; or a PyTorch or CuPy
            array. A 1-D array is one column. NaN, None, nulls and masked entries are missing
            values. The input is never modified.
        k: The number of components.
        columns: The names or indices of the columns to fit. None selects all columns except those
            that `weights` and `labels` name.
        covariance: The covariance structure: "full", "tied" (one matrix for all components),
            "diag", "spherical", or one of the 14 three-letter names such as "VVE". The letters
            specify whether the volume, the shape and the orientation are equal (E), varying (V)
            or the identity (I). "factor" is low rank plus diagonal, for data with many columns.
        method: The inference method. "soft" is standard EM. "hard" assigns each row to its most
            probable component. "variational" is variational Bayes, which leaves unneeded
            components empty. "sgd" is stochastic EM, which updates after each minibatch.
        init: The initialization. "search" runs a global search for the best optimum. EM can
            instead start from "kmeans", "random", a `Mixture`, or an array of one label per row.
            The components keep the order of a `Mixture` or of the sorted labels; otherwise they
            are sorted by descending weight.
        starts: The number of initializations for "search", "kmeans" or "random". None chooses it
            automatically.
        seed: An int or a NumPy `Generator`. The same arguments give bit-identical results.
        tol: The convergence threshold on the change of the mean objective per row. 0 runs all
            `max_iter` iterations. None iterates until the optimum is reached.
        max_iter: The maximum number of iterations of a run, or of epochs for "sgd". None means
            1,000, and 0 returns the initialization.
        accelerate: Whether to take quasi-Newton steps. False runs plain EM.
        ridge: A constant added to every variance in every M-step. None regularizes only degenerate
            covariances, by an amount estimated from the data.
        weights: The (n,) sample weights, or the name of their column. A weight of 0 excludes the
            row.
        weight_type: "frequency" if a weight of 2 means that the row occurs twice. "sampling" if
            each row is one observation; the weights are then rescaled to sum to Kish's effective
            sample size. None infers the type, and reports it in `Fit.notes`.
        labels: The (n,) known component of each row, or the name of that column. Numeric labels
            range from 0 to k − 1, with −1 or None for unknown. Other labels denote the first
            components, in sorted order.
        noise: Whether to add a uniform component, which absorbs outliers. Its support is the
            bounding box of the data without extreme rows.
        fixed: Parameters to hold constant, by key: "weights" (k,), "means" (k, d) or
            "covariances" (in a shape that `Mixture` accepts, or one variance per component, or one
            for all). NaN marks a free component.
        prior: The `Prior` for `method="variational"`.
        family: The distribution of a component: "gaussian", or "t" for Student's t, which has
            heavier tails. Its degrees of freedom are estimated for each component, from 1 to 1,000.
        transform: The scale on which the components are fitted: a name for all columns, or
            {column: name}. The names are "log", "logit", "arcsinh" and "power", whose exponent is
            fitted. "arcsinh:150" sets a cofactor and "power:0.5" an exponent. "auto" chooses by
            BIC. Means and covariances, also in `init`, `fixed` and `prior`, are in transformed
            units. The log-likelihood and all queries are in original units.
        censoring: The detector limits, as {column: (lower, upper)} with None for no limit, or as
            one pair for all columns. Of a value at or beyond a limit, the fit uses only that fact.
            "auto" finds the limits at which values pile up.
        measurement_errors: The known Gaussian errors of the rows: (n, d) standard deviations,
            (n, d, d) covariances, or {column: name of its error column}. The mixture is then the
            distribution of the true values (extreme deconvolution).
        n_factors: The number of factors of each component, for `covariance="factor"`. None chooses
            it from the data.
        shrinkage: The weight, from 0 to 1, of a diagonal target in each covariance: the pooled
            within-component variances. For "factor", it applies to the specific variances. None
            estimates it, and uses none if the rows are ample or `ridge` is set.
        threads: The number of threads. None uses all cores available to the process.
        progress: Whether to show a progress bar. None shows it after one second, in a terminal or a
            notebook.

    Returns:
        The fitted mixture with its scores, objective history and diagnostics.

    Raises:
        ValueError: If an argument or the data is invalid. The message names the argument, column
            or row.
        TypeError: If an argument has an unsupported type.

    Warns:
        ConvergenceWarning: If EM did not converge within `max_iter` iterations.
    """
    with ThreadPool(threads) as pool, ProgressBar(progress, "Fitting", " steps") as progress_bar:
        validated_data, config = check_fit_arguments(
            data,
            k,
            pool,
            columns=columns,
            weights=weights,
            weight_type=weight_type,
            labels=labels,
            fixed=fixed,
            covariance=covariance,
            method=method,
            init=init,
            starts=starts,
            tol=tol,
            max_iter=max_iter,
            accelerate=accelerate,
            ridge=ridge,
            noise=noise,
            prior=prior,
            family=family,
            transform=transform,
            censoring=censoring,
            measurement_errors=measurement_errors,
            n_factors=n_factors,
            shrinkage=shrinkage,
        )
        solver = create_default_solver(seed)
        result = fit_dataset(validated_data, config, solver, pool, progress_bar.add_count)
    warn_if_not_converged(config, result)
    return result


def check_fit_arguments(
    data: Any,
    k: int,
    pool: ThreadPool,
    *,
    columns: Any,
    weights: Any,
    weight_type: str | None,
    labels: Any,
    fixed: Any,
    measurement_errors: Any,
    **options: Any,
) -> tuple[ValidatedData, FitConfig]:
    """Return the validated `data` and the `FitConfig` for the arguments of `fit`.

    `options` are passed to `check_fit_config`.
    """
    column_spec = ColumnSpec(
        columns=columns,
        weights=weights,
        labels=labels,
        weight_type=weight_type,
        measurement_errors=measurement_errors,
    )
    validated_data = load_data(data, column_spec, pool)
    config = check_fit_config(validated_data, k, **options)
    return validated_data, add_constraints(config, validated_data, fixed, config.k)


def create_default_solver(seed: Seed) -> Solver:
    """Return the solver that calls `find_best_fit` with a generator created from `seed`."""
    rng = make_rng(seed)
    return lambda prepared_fit, problem: find_best_fit(
        problem, prepared_fit.config, rng, is_final=True
    )


@np.errstate(under="ignore")  # Underflow is expected, even if the caller has made it an error.
def fit_dataset(
    data: ValidatedData,
    config: FitConfig,
    solver: Solver,
    pool: ThreadPool,
    report_progress: Callable[[int], None] = ignore_progress,
    compute_scores: bool = True,
) -> Fit:
    """Return the fit of `config` to `data`: preprocess, run `solver`, and postprocess.

    If `compute_scores` is False, the passes for the unpenalized log-likelihood and for the outlier
    diagnostic are skipped, and the scores are those of the last E-step.
    """

    def run_fit() -> Fit:
        # A variational fit uses at most k components.
        k_values = range(1, config.k + 1) if config.prior else [config.k]
        resolved_data, resolved_config = resolve_observation_model(data, config, k_values, pool)
        prepared_fit = PreparedFit.from_dataset(
            resolved_data, resolved_config, pool, report_progress
        )
        if conflict := find_constraint_conflict(prepared_fit.problem, config.k):
            raise InputError(
                "With ",
                Option("covariance", config.covariance),
                f" and k = {config.k}, {conflict}. Change the constraints or the model.",
            )
        problem, result = retry_in_float64(prepared_fit.problem, partial(solver, prepared_fit))
        needs_scoring_pass = compute_scores or prepared_fit.column_reduction is not None
        statistics = None if needs_scoring_pass else result.statistics
        return build_fit(
            prepared_fit, problem, result, config.covariance, statistics, compute_scores
        )

    d = data.shape[1]
    has_long_calls = has_long_kernel_calls(config.k, config.structure.count_stored_rows(d), d)
    return pool.run_interruptibly(run_fit, has_long_calls and not data.is_remote)


def warn_if_not_converged(config: FitConfig, result: Fit) -> None:
    """Issue the last note of `result` as a `ConvergenceWarning`, if EM reached `max_iter`."""
    if config.has_reached_max_iter(result.converged):
        warnings.warn(result.notes[-1], ConvergenceWarning, stacklevel=3)
