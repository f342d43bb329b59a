"""Library adapters: one module per library, which defines the members that its suites use.

| Member | Returns |
| --- | --- |
| `run_em(problem, iteration_count)` | Plain, unregularized EM from `problem.initial` |
| `fit_from_initial(problem, tol, max_iter)` | A fit from `problem.initial` |
| `fit_from_kmeans(problem, tol, max_iter)` | A fit from the library's own k-means |
| `fit_with_defaults(problem, start_count=None)` | A default fit |
| `prepare_logpdf(problem)`, and likewise for other queries | The function to time |
| `create_estimator(class_name, threads, **parameters)` | An estimator with scikit-learn's API |
| `create_classifiers(problem)` | A classifier for each solver |
| `select_model(problem, budget_seconds)` | A `Timing` of a `ModelGrid` for 1 to `problem.k` |
| `run_bootstrap(problem, replicate_count, budget_seconds)` | A `Timing` of standard errors |
| `build_command(input_path, k, output_path)` | The command that clusters a CSV file |
| `STARTUP_SCRIPTS` | By operation, source code that imports the library and uses `X` |

`run_em` and the `fit_*` functions return a `Timing` whose output is the fitted `Parameters`. The
duration excludes conversion to and from the library's types. A query evaluates `problem.X` under
the mixture `problem.initial`.
"""

from dataclasses import dataclass

ModelKey = tuple[str, int]  # A covariance structure and k.


@dataclass(frozen=True)
class ModelGrid:
    """The result of a model selection: the best model, its BIC, and all log-likelihoods."""

    best_model: ModelKey
    best_bic: float
    log_likelihoods: dict[ModelKey, float]
