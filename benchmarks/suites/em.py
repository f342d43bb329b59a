"""The cost of one EM iteration."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np

from benchmarks.datasets import PATCH_SIDES, Parameters
from benchmarks.libraries import (
    ARMADILLO,
    GMMX,
    MCLUST,
    MIXTURA,
    POMEGRANATE,
    SCIKIT_LEARN,
    TGMM,
    TORCHGMM,
    Library,
)
from benchmarks.likelihood import compute_mean_log_likelihood
from benchmarks.problems import MCLUST_STRUCTURES, Case, Problem, Shape, is_diagonal
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite, compare_cases
from benchmarks.timing import Timing, time_fixed_iterations, time_interleaved, time_iteration

# Comparisons with the peers

VALIDATION_ITERATIONS = 3
# Most peers sum in the data's dtype. Over a million float32 rows, their rounding error equals the
# gain of an iteration, so validation uses a subset.
VALIDATION_ROWS = 30_000
TOLERANCES = {"float64": 1e-9, "float32": 5e-5}  # In nats per row.
ITERATIVE_M_STEP_TOLERANCE = 1e-3  # mclust stops its iterative M-steps early.

GENERAL_SPACE = CaseSpace(10, includes_bounds=True)
IMAGE_SPACE = CaseSpace(2, n=(10_000, 500_000), k=(4, 64), clusters=list(PATCH_SIDES))
WIDE_SHAPES = (
    Shape(30_000, 128, 8),
    Shape(20_000, 384, 20),
    Shape(100_000, 39, 256, "diag"),
    Shape(200_000, 32, 64, "tied"),
)
MEDIUM_RANGES = {"n": (200, 300_000), "d": (2, 64), "k": (2, 32), "clusters": ["overlapping"]}
STRUCTURE_SPACE = CaseSpace(
    len(MCLUST_STRUCTURES),
    max_flops=1e8,
    structures=MCLUST_STRUCTURES,
    dtypes=["float64"],
    **MEDIUM_RANGES,
)
OPTION_NAMES = ("hard", "variational", "sgd", "weights", "labels", "noise", "fixed", "missing")
OPTION_SPACE = CaseSpace(len(OPTION_NAMES), options=OPTION_NAMES, **MEDIUM_RANGES)
PLAIN_EM = MIXTURA.create_variant("plain EM")


def perturb_parameters(parameters: Parameters) -> Parameters:
    """Return `parameters` perturbed so that each EM iteration measurably raises the likelihood."""
    weights = np.linspace(1, 3, len(parameters.weights), dtype=parameters.weights.dtype)
    return Parameters(weights / weights.sum(), parameters.means / 2, parameters.covariances / 4)


def measure_iteration(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration of one EM iteration of `library` on `case`.

    The result's `output` is the mean log-likelihood after `VALIDATION_ITERATIONS` iterations on a
    subset of the rows.
    """
    run_em = library.load_adapter().run_em
    problem = case.build_problem(options.threads)
    d = case.shape.d
    k = case.shape.k
    row_count = int(max(VALIDATION_ROWS * min(k / 10, 1), 60 * k, 20 * d))
    if not problem.is_diagonal:
        row_count = max(row_count, 4 * k * d)
    subset = replace(problem, X=problem.X[:row_count], initial=perturb_parameters(problem.initial))
    score = compute_mean_log_likelihood(subset.X, run_em(subset, VALIDATION_ITERATIONS).output)
    timing = time_iteration(partial(run_em, problem), options.budget_seconds)
    return [Result(timing.seconds, output=score)]


def compare_scores(tolerance: float, expected: float, actual: float) -> str | None:
    """Return a message if the scores `expected` and `actual` differ by more than `tolerance`.

    The scores are mean log-likelihoods. Return None if they agree.
    """
    if abs(expected - actual) <= tolerance:
        return None
    return f"The mean log-likelihood is {actual:.10f}, and Mixtura's is {expected:.10f}."


def validate_iteration(case: Case, expected: float, actual: float) -> str | None:
    """Return a message if the scores `expected` and `actual` differ, and otherwise None.

    The tolerance depends on the dtype and the covariance structure of `case`.
    """
    if case.shape.covariance in MCLUST_STRUCTURES:
        tolerance = ITERATIVE_M_STEP_TOLERANCE
    else:
        tolerance = TOLERANCES[case.dtype]
    return compare_scores(tolerance * max(abs(expected) / 10, 1), expected, actual)


def measure_option(case: Case, library: Library, options: Options) -> list[Result]:
    """Return the duration of an iteration with `case.option`, which `PLAIN_EM` ignores."""
    problem = case.build_problem(options.threads)
    if library == PLAIN_EM:
        problem = replace(problem, option="")
    run_em = partial(library.load_adapter().run_em, problem)
    return [Result(time_iteration(run_em, options.budget_seconds).seconds)]


# Scaling with threads and sizes

THREAD_SHAPES = (
    Shape(1_000_000, 2, 8),
    Shape(300_000, 8, 16),
    Shape(100_000, 32, 16),
    Shape(30_000, 128, 8),
    Shape(100_000, 39, 256, "diag"),
)
GROWTH_SHAPES = (Shape(100_000, 8, 8), Shape(100_000, 8, 8, "diag"))
GROWTH_FACTOR = 10
SCALING_ROUND_COUNT = 5
QUICK_ROW_DIVISOR = 20


def reduce_rows(shape: Shape, options: Options) -> Shape:
    """Return `shape`, with `QUICK_ROW_DIVISOR` times fewer rows in a quick run."""
    return shape._replace(n=shape.n // QUICK_ROW_DIVISOR) if options.quick else shape


def run_concurrent_fits(problem: Problem, iteration_count: int) -> Timing:
    """Run `problem.threads` single-threaded fits concurrently, and return the slowest timing."""
    run_em = partial(MIXTURA.load_adapter().run_em, replace(problem, threads=1))
    with ThreadPoolExecutor(problem.threads) as pool:
        timings = pool.map(run_em, [iteration_count] * problem.threads)
        return max(timings, key=lambda timing: timing.seconds)


def time_median_iterations(em_functions: list[partial], options: Options) -> list[float]:
    """Return the median seconds of an iteration for each of `em_functions`, interleaved."""
    measures = [partial(time_iteration, run_em, options.budget_seconds) for run_em in em_functions]
    return [median(seconds) for seconds in time_interleaved(measures, SCALING_ROUND_COUNT)]


def measure_peak_throughput(options: Options) -> float:
    from benchmarks.adapters import mixtura_internals

    return mixtura_internals.measure_peak_throughput(options.budget_seconds)


def measure_thread_scaling(
    shape: Shape, peak_throughput: float, library: Library, options: Options
) -> list[Result]:
    """Return the single-threaded duration of an iteration on data of `shape`.

    The metrics are the speedup with `options.threads` threads, and the fraction of
    `peak_throughput` (multiply-adds per second per core) that those threads achieve.
    """
    run_em = library.load_adapter().run_em
    problem = Case(shape, seed=options.seed).build_problem(options.threads)
    em_functions = [
        partial(run_em, replace(problem, threads=1)),
        partial(run_em, problem),
        partial(run_concurrent_fits, problem),
    ]
    serial, parallel, concurrent = time_median_iterations(em_functions, options)
    flops_per_column = 4 if is_diagonal(shape.covariance) else shape.d + 1
    flops = shape.n * shape.k * shape.d * flops_per_column
    metrics = {
        "Speedup": serial / parallel,
        "Speedup limit": options.threads * serial / concurrent,
        "Fraction of peak": flops / parallel / options.threads / peak_throughput,
        "Peak (10⁹/s per core)": peak_throughput / 1e9,
    }
    return [Result(serial, metrics=metrics, variant="one thread")]


def run_threads(runner: Runner) -> Iterator[Result]:
    options = runner.options
    peak_throughput = runner.call_function(partial(measure_peak_throughput, options), threads=1)
    shapes = [Shape(20_000, 8, 8)] if options.quick else THREAD_SHAPES
    for shape in shapes:
        measure = partial(measure_thread_scaling, shape, peak_throughput)
        yield from runner.compare_isolated(shape.format_labels(), measure)


def measure_growth(base_shape: Shape, library: Library, options: Options) -> list[Result]:
    """Return iteration durations for `base_shape`, and with n, d or k times `GROWTH_FACTOR`."""
    shapes = {"": base_shape}
    for size_name in ("n", "d", "k"):
        size = GROWTH_FACTOR * getattr(base_shape, size_name)
        shapes[f"{GROWTH_FACTOR} × {size_name}"] = base_shape._replace(**{size_name: size})
    run_em = library.load_adapter().run_em
    em_functions = [
        partial(run_em, Case(shape, seed=options.seed).build_problem(options.threads))
        for shape in shapes.values()
    ]
    durations = zip(shapes, time_median_iterations(em_functions, options), strict=True)
    return [Result(seconds, variant=variant) for variant, seconds in durations]


def run_growth(runner: Runner) -> Iterator[Result]:
    for full_shape in GROWTH_SHAPES:
        shape = reduce_rows(full_shape, runner.options)
        yield from runner.compare_isolated(shape.format_labels(), partial(measure_growth, shape))


# GPUs

GPU_DEVICE = "cuda"
GPU_SHAPES = (
    Shape(20_000_000, 2, 8),
    Shape(10_000_000, 8, 16),
    Shape(2_000_000, 32, 64),
    Shape(1_000_000, 128, 8),
    Shape(2_000_000, 39, 256, "diag"),
)
GPU_VALIDATION_ROWS = 20_000
GPU_TOLERANCE = 1e-3  # In nats per row.


def measure_device_iteration(
    case: Case, device: str, library: Library, options: Options
) -> list[Result]:
    """Return the duration of an iteration of `library` on `case`, with tensors on `device`.

    The result's `output` is the mean log-likelihood after the longer of the two timed runs.
    """
    import torch

    problem = case.build_problem(options.threads)
    problem = replace(problem, initial=perturb_parameters(problem.initial), device=device)
    run_em = partial(library.load_adapter().run_em, problem)
    timing = time_fixed_iterations(run_em, short_count=2, long_count=10, repeat_count=3)
    score = compute_mean_log_likelihood(problem.X[:GPU_VALIDATION_ROWS], timing.output)
    device_name = torch.cuda.get_device_name() if device == "cuda" else device
    return [Result(timing.seconds, labels={"Device": device_name}, output=score)]


def run_gpu(runner: Runner) -> Iterator[Result]:
    for shape in GPU_SHAPES:
        for dtype in ("float32", "float64"):
            case = Case(reduce_rows(shape, runner.options), dtype=dtype, seed=runner.options.seed)
            yield from runner.compare_isolated(
                case.format_labels(),
                partial(measure_device_iteration, case, GPU_DEVICE),
                validate=partial(compare_scores, GPU_TOLERANCE),
                variables={"SCIPY_ARRAY_API": "1"},  # scikit-learn requires it for tensors.
            )


ITERATION_LIBRARIES = (MIXTURA, SCIKIT_LEARN, ARMADILLO, TORCHGMM, POMEGRANATE, TGMM, GMMX, MCLUST)
ITERATION_METHOD = (
    "The time of a long run of plain, unregularized EM minus that of a short run, per extra "
    "iteration. A peer has a ratio only if it reaches Mixtura's log-likelihood after "
    f"{VALIDATION_ITERATIONS} iterations from the same initial parameters."
)
compare_iterations = partial(compare_cases, measure_iteration, validate=validate_iteration)

SUITES = (
    Suite(
        "step",
        "An EM iteration",
        ITERATION_METHOD,
        partial(compare_iterations, [GENERAL_SPACE, IMAGE_SPACE]),
        ITERATION_LIBRARIES,
    ),
    Suite(
        "wide",
        "An EM iteration with many columns or components",
        ITERATION_METHOD,
        partial(
            compare_iterations,
            [],
            fixed_cases=[Case(shape, "separated") for shape in WIDE_SHAPES],
            quick_cases=[Case(Shape(2000, 64, 2), "separated")],
        ),
        ITERATION_LIBRARIES,
    ),
    Suite(
        "structures",
        "An EM iteration with mclust's covariance structures",
        ITERATION_METHOD,
        partial(compare_iterations, [STRUCTURE_SPACE]),
        (MIXTURA, MCLUST),
    ),
    Suite(
        "options",
        "The cost of methods and options",
        "No peer supports the options, so the baseline is Mixtura's iteration without the option.",
        partial(
            compare_cases,
            measure_option,
            [OPTION_SPACE, replace(OPTION_SPACE, n=(100_000, 1_000_000))],
        ),
        (PLAIN_EM, MIXTURA.create_variant("with the option")),
    ),
    Suite(
        "threads",
        "Thread scaling and peak throughput",
        "A float64 iteration on overlapping clusters, where no work can be pruned. The speedup is "
        "that of all threads over one. Its limit is the machine's gain from as many independent "
        "fits at once. The peak is in multiply-adds on registers. A row and a component need "
        "d (d + 1) of them, or 4d for a diagonal structure.",
        run_threads,
    ),
    Suite(
        "growth",
        "Scaling with rows, columns and components",
        f"A float64 iteration on overlapping clusters, with {GROWTH_FACTOR} times n, d or k.",
        run_growth,
    ),
    Suite(
        "gpu",
        "An EM iteration on a GPU",
        "The time of 10 iterations minus that of 2, per extra iteration, on CUDA tensors. A peer "
        "has a ratio only if it reaches Mixtura's log-likelihood.",
        run_gpu,
        (MIXTURA, TORCHGMM, TGMM, SCIKIT_LEARN),
        required_packages=("torch",),
        is_opt_in=True,
    ),
)
