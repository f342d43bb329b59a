"""The default search: its success on hard families, and its speed on data of ordinary size."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import geometric_mean, mean

import numpy as np

from benchmarks.hard_families import HARD_FAMILIES, LabeledData
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN, Library
from benchmarks.likelihood import compute_log_likelihood
from benchmarks.problems import Case, Problem, Shape
from benchmarks.results import Result, Status
from benchmarks.runner import Options, Runner, Suite
from benchmarks.suites.fitting import FAILURE_RULE, Trial, describe_failures, measure_trials
from benchmarks.timing import repeat_timing

HARD_SEED_COUNT = 10
HARD_PEER_TIMEOUT = 60
SMALL_SHAPES = (
    Shape(100, 2, 2),
    Shape(215, 5, 3),
    Shape(300, 1, 3),
    Shape(500, 20, 3),
    Shape(1000, 4, 4),
    Shape(1000, 300, 2),
    Shape(2000, 50, 4),
    Shape(3000, 10, 8),
    Shape(5000, 1, 4),
    Shape(5000, 100, 3),
    Shape(10_000, 20, 5),
    Shape(20_000, 3, 12),
)
SMALL_FIT_SEED_COUNT = 3  # Both libraries' times depend on the seed.


def create_hard_trials(
    draw_data: Callable[[np.random.Generator], LabeledData], options: Options
) -> list[Trial]:
    """Return a trial for each seed on a new draw, which is sorted by label for an odd seed."""
    import mixtura

    trials = []
    for seed in options.list_seeds(1 if options.quick else HARD_SEED_COUNT):
        rows, labels = draw_data(np.random.default_rng(seed))
        if seed % 2:
            rows, labels = rows[np.argsort(labels, kind="stable")], np.sort(labels)
        k = int(labels.max()) + 1
        target = mixtura.fit(rows, k, init=labels).log_likelihood - max(1, len(rows) / 10_000)
        trials.append(Trial(Problem(rows, k, threads=options.threads, seed=seed), target))
    return trials


def run_hard_families(runner: Runner) -> Iterator[Result]:
    families = list(HARD_FAMILIES.items())
    for name, draw_data in families[:1] if runner.options.quick else families:
        trials = runner.call_function(partial(create_hard_trials, draw_data, runner.options))
        baseline, *peers = runner.compare_isolated(
            {"Family": name}, partial(measure_trials, trials, mean), peer_timeout=HARD_PEER_TIMEOUT
        )
        if baseline.status == Status.OK:
            baseline = replace(baseline, message=describe_failures(trials, baseline.output))
        yield from (baseline, *peers)


def measure_small_fit(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration and the log-likelihood of a default fit of `case`, averaged by seed."""
    fit = library.load_adapter().fit_with_defaults
    problem = case.build_problem(options.threads)
    budget_seconds = options.budget_seconds / SMALL_FIT_SEED_COUNT
    timings = [
        repeat_timing(partial(fit, replace(problem, seed=seed)), budget_seconds)
        for seed in options.list_seeds(SMALL_FIT_SEED_COUNT)
    ]
    log_likelihood = mean(compute_log_likelihood(problem.X, timing.output) for timing in timings)
    seconds = mean(timing.seconds for timing in timings)
    return [Result(seconds, metrics={"Log-likelihood": log_likelihood})]


def run_small_data(runner: Runner) -> Iterator[Result]:
    durations = {library: [] for library in runner.libraries}
    for clusters in ("separated", "overlapping"):
        for shape in SMALL_SHAPES[:1] if runner.options.quick else SMALL_SHAPES:
            case = Case(shape, clusters, seed=runner.options.seed)
            results = runner.compare_isolated(
                case.format_labels(), partial(measure_small_fit, case), tune_peer_threads=True
            )
            if all(result.status == Status.OK for result in results):
                for library, result in zip(runner.libraries, results, strict=True):
                    durations[library].append(result.value)
            yield from results
    for library, seconds in durations.items():
        total = Result(geometric_mean(seconds)) if seconds else Result(status=Status.FAILED)
        yield replace(total, labels={"Data": "geometric mean"}, library=library.name)


SUITES = (
    Suite(
        "hard-data",
        "Default fits of hard families",
        "The mean time of a fit, and the draws whose fit ends at most max(1, n / 10,000) nats "
        "below Mixtura's EM from the true labels. Odd draws are sorted by label. " + FAILURE_RULE,
        run_hard_families,
        (MIXTURA, SCIKIT_LEARN),
    ),
    Suite(
        "small-data",
        "Default fits of 100 to 20,000 rows",
        f"Means over {SMALL_FIT_SEED_COUNT} seeds. scikit-learn has the better of one thread and "
        "all threads.",
        run_small_data,
        (MIXTURA, SCIKIT_LEARN),
    ),
)
