"""Complete fits, including initialization: their time, memory and success rate."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import mean, median

import numpy as np

from benchmarks.datasets import MixtureFamily, Parameters, read_csv
from benchmarks.environment import read_memory_mib, reset_peak_memory
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN, Library
from benchmarks.likelihood import compute_log_likelihood, compute_mean_log_likelihood
from benchmarks.problems import DISTINCT_SEPARATION, Case, Problem, Shape
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result, Status
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.timing import repeat_timing, time_call

# Time and memory

KMEANS_FIT_TOL = 1e-3
MAX_ITER = 1000
MEMORY_ITERATIONS = 2
WARM_UP_ROW_DIVISOR = 50
FIT_SPACES = (
    CaseSpace(4, max_flops=2e8),
    CaseSpace(2, n=(200_000, 2_000_000), d=(1, 32), k=(2, 16), max_flops=1e9),
)
MEMORY_SPACE = CaseSpace(
    1, n=(500_000, 2_000_000), d=(4, 16), k=(4, 16), dtypes=["float64"], layouts=["C"]
)
LARGE_SHAPES = (Shape(1_000_000, 2, 8), Shape(300_000, 8, 16), Shape(100_000, 32, 16))
QUICK_SHAPE = Shape(2000, 2, 3)


def measure_fits(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the durations of `library`'s k-means-initialized fit and default fit of `case`.

    Each result has the mean log-likelihood as a metric.
    """
    adapter = library.load_adapter()
    problem = case.build_problem(options.threads)
    fits = {
        "fit from k-means": partial(adapter.fit_from_kmeans, problem, KMEANS_FIT_TOL, MAX_ITER),
        "default fit": partial(adapter.fit_with_defaults, problem),
    }
    results = []
    for operation, fit in fits.items():
        timing = repeat_timing(fit, options.budget_seconds / len(fits))
        metrics = {"Score": compute_mean_log_likelihood(problem.X, timing.output)}
        results.append(Result(timing.seconds, metrics=metrics, labels={"Operation": operation}))
    return results


def measure_memory(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the increase in peak resident memory during a fit of `case`, in MiB (at least 1)."""
    fit = partial(library.load_adapter().fit_from_kmeans, tol=0, max_iter=MEMORY_ITERATIONS)
    problem = case.build_problem(options.threads)
    warm_up_rows = max(len(problem.X) // WARM_UP_ROW_DIVISOR, 10 * problem.k)
    fit(replace(problem, X=problem.X[:warm_up_rows]))
    reset_peak_memory()
    initial_mib = read_memory_mib("VmRSS")
    fit(problem)
    return [Result(max(read_memory_mib("VmHWM") - initial_mib, 1), unit="MiB")]


def measure_large_fit(
    case: Case, check_optimum: bool, library: Library, options: Options
) -> list[Result]:
    """Return the duration and the log-likelihood of `library`'s default fit of `case`.

    If `check_optimum` is true, Mixtura's metrics include the log-likelihood gain of runs with
    `MAX_ITER` iterations.
    """
    adapter = library.load_adapter()
    problem = case.build_problem(options.threads)
    timing = repeat_timing(partial(adapter.fit_with_defaults, problem), options.budget_seconds)
    log_likelihood = compute_log_likelihood(problem.X, timing.output)
    metrics = {"Log-likelihood": log_likelihood}
    if check_optimum and library == MIXTURA:
        long_runs = [
            adapter.fit_from_initial(replace(problem, initial=initial), tol=0, max_iter=MAX_ITER)
            for initial in (timing.output, problem.initial)
        ]
        optimum = max(compute_log_likelihood(problem.X, run.output) for run in long_runs)
        metrics["Remaining gain"] = optimum - log_likelihood
    return [Result(timing.seconds, metrics=metrics)]


def run_large_data(runner: Runner) -> Iterator[Result]:
    shapes = [QUICK_SHAPE] if runner.options.quick else LARGE_SHAPES
    for clusters in ("distinct", "overlapping"):
        for shape in shapes:
            case = Case(shape, clusters, seed=runner.options.seed)
            check_optimum = clusters == "overlapping" and shape == shapes[0]
            measure = partial(measure_large_fit, case, check_optimum)
            yield from runner.compare_isolated(case.format_labels(), measure)


# Success rates

DEFAULT_SEED_COUNT = 20
QUICK_SEED_COUNT = 2
MIXTURA_5_STARTS = MIXTURA.create_variant("starts=5")
SCIKIT_LEARN_10_STARTS = SCIKIT_LEARN.create_variant("n_init=10")
START_COUNTS = {MIXTURA_5_STARTS: 5, SCIKIT_LEARN_10_STARTS: 10}
FAILURE_RULE = "A fit fails if it raises an error, or has a component with under d + 2 rows."


@dataclass(frozen=True)
class Trial:
    """A problem, and the minimum total log-likelihood `target` of a successful fit."""

    problem: Problem
    target: float


@dataclass(frozen=True)
class TrialOutcome:
    seconds: float
    deficit: float  # Nats below the target. It is infinite for an error or a spurious component.

    @property
    def is_success(self) -> bool:
        return self.deficit <= 0


def compute_nondegenerate_log_likelihood(X: np.ndarray, parameters: Parameters) -> float:
    """Return the log-likelihood of `parameters` on `X`, or −∞ if a component is spurious.

    A spurious component has fewer than d + 2 rows, and can make the likelihood arbitrarily high.
    """
    n, d = X.shape
    if n * min(parameters.weights) < d + 2:
        return -math.inf
    return compute_log_likelihood(X, parameters)


def run_trial(trial: Trial, library: Library, start_count: int | None) -> TrialOutcome:
    """Return the duration of a default fit of `trial`, and its deficit from the target."""

    def fit_parameters() -> Parameters | None:
        try:
            return library.load_adapter().fit_with_defaults(trial.problem, start_count).output
        except ValueError:  # Both libraries raise ValueError for a collapsed component.
            return None

    timing = time_call(fit_parameters)
    if timing.output is None:
        return TrialOutcome(timing.seconds, math.inf)
    log_likelihood = compute_nondegenerate_log_likelihood(trial.problem.X, timing.output)
    return TrialOutcome(timing.seconds, trial.target - log_likelihood)


def summarize_outcomes(
    outcomes: list[TrialOutcome], aggregate: Callable[[list[float]], float]
) -> Result:
    """Return the `aggregate` duration and the success count, with `outcomes` as the output."""
    metrics = {"Successes": f"{sum(outcome.is_success for outcome in outcomes)}/{len(outcomes)}"}
    seconds = aggregate([outcome.seconds for outcome in outcomes])
    return Result(seconds, metrics=metrics, output=outcomes)


def measure_trials(
    trials: Sequence[Trial],
    aggregate: Callable[[list[float]], float],
    library: Library,
    options: Options,
) -> list[Result]:
    """Run `trials` after an untimed warm-up, and summarize their durations with `aggregate`."""
    warm_up_trials = trials[:1]
    if library.name == MIXTURA.name:  # The shape determines which kernels it compiles or loads.
        warm_up_trials = {(t.problem.X.shape, t.problem.k): t for t in trials}.values()
    for trial in warm_up_trials:
        run_trial(trial, library, start_count=None)
    outcomes = [run_trial(trial, library, START_COUNTS.get(library)) for trial in trials]
    return [summarize_outcomes(outcomes, aggregate)]


def list_trial_seeds(options: Options) -> range:
    return options.list_seeds(QUICK_SEED_COUNT if options.quick else DEFAULT_SEED_COUNT)


# By file: k, and a total log-likelihood just below that of a good non-degenerate optimum.
PUBLIC_TARGETS = {
    "a1.csv": (20, -60964),
    "a3.csv": (50, -158958),
    "d31.csv": (31, -17450),
    "r15.csv": (15, -1862),
    "unbalance.csv": (8, -133308),
    "iris.csv": (3, -180.3),
    "crabs.csv": (4, -1224),
    "wine.csv": (3, -2803),
    "penguins.csv": (3, -5151),
}


def run_public_data(runner: Runner) -> Iterator[Result]:
    options = runner.options
    for path in options.find_data_files(PUBLIC_TARGETS):
        X = read_csv(path)
        k, target = PUBLIC_TARGETS[path.name]
        trials = [
            Trial(Problem(X, k, threads=options.threads, seed=seed), target)
            for seed in list_trial_seeds(options)
        ]
        labels = {"Data": path.stem, **Shape(*X.shape, k).format_labels(), "Target": f"{target:g}"}
        yield from runner.compare_isolated(labels, partial(measure_trials, trials, median))


FAMILIES = {
    "distinct": MixtureFamily(separation=6),
    "overlapping": MixtureFamily(separation=2.5),
    "elongated": MixtureFamily(max_axis_ratio=20),
    "unequal volumes": MixtureFamily(max_radius_ratio=10),
    "unequal units": MixtureFamily(max_unit_ratio=1e4),
    "unbalanced": MixtureFamily(max_weight_ratio=50),
    "one rare cluster": MixtureFamily(
        separation=7, has_rare_component=True, row_range=(10_000, 50_000)
    ),
    "combined": MixtureFamily(
        separation=4, max_axis_ratio=8, max_radius_ratio=4, max_unit_ratio=100, max_weight_ratio=10
    ),
}
QUICK_ROW_RANGE = (200, 400)
REFERENCE_TOL = 1e-7
REFERENCE_MAX_ITER = 300


def create_synthetic_trials(
    family: MixtureFamily, family_index: int, options: Options
) -> list[Trial]:
    """Return a trial for each seed, on a new mixture from `family`."""
    if options.quick:
        family = replace(family, row_range=QUICK_ROW_RANGE)
    trials = []
    for trial_index in range(len(list_trial_seeds(options))):
        rng = np.random.default_rng((options.seed, family_index, trial_index))
        n, d, k = family.draw_sizes(rng)
        X, true_parameters = family.draw_dataset(n, d, k, rng)
        problem = Problem(X, k, true_parameters, threads=options.threads, seed=trial_index)
        tolerance = max(1, n / 10_000)
        trials.append(Trial(problem, compute_reference_log_likelihood(problem) - tolerance))
    return trials


def compute_reference_log_likelihood(problem: Problem) -> float:
    """Return the log-likelihood after scikit-learn's EM from the true parameters of `problem`.

    If EM fails or is degenerate, return the log-likelihood of the true parameters.
    """
    true_log_likelihood = compute_log_likelihood(problem.X, problem.initial)
    adapter = SCIKIT_LEARN.load_adapter()
    try:
        fitted = adapter.fit_from_initial(problem, REFERENCE_TOL, REFERENCE_MAX_ITER).output
    except ValueError:
        return true_log_likelihood
    return max(true_log_likelihood, compute_nondegenerate_log_likelihood(problem.X, fitted))


def describe_failures(trials: list[Trial], outcomes: list[TrialOutcome]) -> str:
    """Return a sentence for each of `trials` that failed, with its seed, shape and deficit."""
    sentences = []
    for trial, outcome in zip(trials, outcomes, strict=True):
        if outcome.is_success:
            continue
        subject = f"Seed {trial.problem.seed} ({Shape(*trial.problem.X.shape, trial.problem.k)})"
        if math.isfinite(outcome.deficit):
            sentences.append(f"{subject} ends {outcome.deficit:.1f} nats below the target.")
        else:
            sentences.append(f"{subject} has no non-degenerate fit.")
    return " ".join(sentences)


def run_synthetic_data(runner: Runner) -> Iterator[Result]:
    all_outcomes = {library: [] for library in runner.libraries}
    for index, (name, family) in enumerate(FAMILIES.items()):
        create_trials = partial(create_synthetic_trials, family, index, runner.options)
        trials = runner.call_function(create_trials)
        results = runner.compare_isolated({"Family": name}, partial(measure_trials, trials, mean))
        for library, result in zip(runner.libraries, results, strict=True):
            if result.status == Status.OK:
                all_outcomes[library] += result.output
                if library == MIXTURA:
                    result = replace(result, message=describe_failures(trials, result.output))
            yield result
    for library, outcomes in all_outcomes.items():
        total = summarize_outcomes(outcomes, mean) if outcomes else Result(status=Status.FAILED)
        labels = {"Family": "total"}
        yield replace(total, labels=labels, library=library.name, variant=library.variant)


SUITES = (
    Suite(
        "fit",
        "Complete fits",
        f"From k-means, both libraries stop at tol={KMEANS_FIT_TOL:g}. Their initializations "
        "differ, so each time is reported with its score, the mean log-likelihood.",
        partial(compare_cases, measure_fits, FIT_SPACES),
        (MIXTURA, SCIKIT_LEARN),
    ),
    Suite(
        "memory",
        "Peak memory of a fit",
        f"The increase in resident memory, on Linux, during k-means and {MEMORY_ITERATIONS} "
        "iterations. Less than 1 MiB counts as 1 MiB.",
        partial(compare_cases, measure_memory, [MEMORY_SPACE], interleave=False),
        (MIXTURA, SCIKIT_LEARN),
    ),
    Suite(
        "public-data",
        "Default fits of public data",
        "The median time of a fit, and the seeds that reach the target, a total log-likelihood. "
        + FAILURE_RULE,
        run_public_data,
        (MIXTURA, SCIKIT_LEARN, SCIKIT_LEARN_10_STARTS),
        data_files=tuple(PUBLIC_TARGETS),
    ),
    Suite(
        "synthetic-data",
        "Default fits of random mixtures",
        "The mean time of a fit, and the mixtures whose fit ends at most max(1, n / 10,000) nats "
        "below a reference. The reference is scikit-learn's unregularized EM from the true "
        f"parameters, with tol={REFERENCE_TOL:g} and max_iter={REFERENCE_MAX_ITER}. {FAILURE_RULE}",
        run_synthetic_data,
        (MIXTURA, MIXTURA_5_STARTS, SCIKIT_LEARN, SCIKIT_LEARN_10_STARTS),
        required_packages=("scikit-learn",),
    ),
    Suite(
        "large-data",
        "Default fits of large data",
        f"Distinct clusters are at least {DISTINCT_SEPARATION} standard deviations apart, and "
        "overlapping ones typically under 3. The remaining gain, in nats, is the better of "
        f"{MAX_ITER} more iterations from Mixtura's fit and as many from the true parameters.",
        run_large_data,
        (MIXTURA, SCIKIT_LEARN),
    ),
)
