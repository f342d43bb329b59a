"""Large files, stochastic EM, Dask clusters and many small fits."""

import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.datasets import Parameters, draw_unbalanced_mixture, sample_mixture
from benchmarks.environment import read_memory_mib
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN, SPARK, Library
from benchmarks.likelihood import compute_mean_log_likelihood
from benchmarks.problems import Shape
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite
from benchmarks.timing import Timing, time_call, time_fixed_iterations

# Files

FILE_COLUMN_COUNT = 8
FILE_COMPONENT_COUNT = 8
FILE_ROW_COUNTS = {".npy": 62_500_000, ".parquet": 62_500_000, ".csv": 25_000_000}  # 4 GB each.
QUICK_FILE_ROW_COUNT = 30_000
CHUNK_ROWS = 1_250_000
HELD_OUT_ROWS = 100_000
HELD_OUT_SEED = 2**40  # Distinct from the seed of every chunk.


def write_data_file(path: Path, parameters: Parameters, n: int, seed: int) -> None:
    """Write `n` draws from `parameters` to `path` in chunks, with the writer's default options."""
    import pyarrow as pa
    import pyarrow.csv
    import pyarrow.parquet

    d = parameters.means.shape[1]
    starts = range(0, n, CHUNK_ROWS)
    chunks = (sample_mixture(parameters, min(CHUNK_ROWS, n - i), seed + i) for i in starts)
    if path.suffix == ".npy":
        array = np.lib.format.open_memmap(path, "w+", np.float64, (n, d))
        for start, chunk in zip(starts, chunks, strict=True):
            array[start : start + CHUNK_ROWS] = chunk
        array.flush()
        return
    names = [f"x{index}" for index in range(d)]
    writer_class = pyarrow.csv.CSVWriter if path.suffix == ".csv" else pyarrow.parquet.ParquetWriter
    with writer_class(path, pa.schema(dict.fromkeys(names, pa.float64()))) as writer:
        for chunk in chunks:
            writer.write_table(pa.table(list(chunk.T), names))


def measure_file_fit(
    path: Path, true_parameters: Parameters, library: Library, options: Options
) -> list[Result]:
    """Return the duration of a default fit of the file `path`.

    The metrics are the peak memory of the process, and the mean held-out log-likelihood minus that
    of `true_parameters`.
    """
    import mixtura

    true_mixture = mixtura.Mixture(*true_parameters)
    held_out = true_mixture.sample(HELD_OUT_ROWS, HELD_OUT_SEED)
    mixtura.fit(held_out, FILE_COMPONENT_COUNT)  # Loads the compiled code.
    timing = time_call(partial(mixtura.fit, path, FILE_COMPONENT_COUNT, threads=options.threads))
    peak_mib = round(read_memory_mib("VmHWM"))
    log_ratios = timing.output.mixture.logpdf(held_out) - true_mixture.logpdf(held_out)
    metrics = {"Peak MiB": peak_mib, "Score": float(log_ratios.mean())}
    return [Result(timing.seconds, metrics=metrics)]


def run_files(runner: Runner) -> Iterator[Result]:
    options = runner.options
    parameters = draw_unbalanced_mixture(FILE_COLUMN_COUNT, FILE_COMPONENT_COUNT, 6.0, options.seed)
    for suffix, max_rows in FILE_ROW_COUNTS.items():
        row_counts = [QUICK_FILE_ROW_COUNT] if options.quick else [max_rows // 10, max_rows]
        for n in row_counts:
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, f"data{suffix}")
                write_data_file(path, parameters, n, options.seed)
                labels = {"Format": suffix, "Rows": f"{n:,}"}
                measure = partial(measure_file_fit, path, parameters)
                yield from runner.compare_isolated(labels, measure)


# Stochastic EM

SGD_ROWS = 10_000_000
QUICK_SGD_ROWS = 40_000
BATCH_ROWS = 1000
SGD_MODELS = ((2, 8, 6.0), (2, 8, 3.0), (8, 16, 6.0), (8, 16, 2.0), (32, 8, 4.0))  # d, k, scale


def measure_epoch(
    shape: Shape, mean_scale: float, library: Library, options: Options
) -> list[Result]:
    """Return the durations of full EM, one SGD epoch and one `partial_fit` pass.

    All start from the same initial mixture, on data of `shape` with mean norms of about
    `mean_scale`. Each deficit is the mean log-likelihood of full EM minus that of the variant.
    """
    import mixtura

    d = shape.d
    k = shape.k
    true_mixture = mixtura.Mixture(*draw_unbalanced_mixture(d, k, mean_scale, options.seed))
    rng = np.random.default_rng(options.seed)
    X, components = true_mixture.sample(shape.n, rng, return_labels=True)
    X_sorted = X[np.argsort(components, kind="stable")]
    means = true_mixture.means + rng.normal(size=(k, d)) / np.sqrt(d)
    initial = mixtura.Mixture(np.full(k, 1 / k), means, np.tile(3 * np.eye(d), (k, 1, 1)))

    def fit_mixture(rows: np.ndarray, **fit_options: Any) -> mixtura.Mixture:
        return mixtura.fit(rows, k, init=initial, threads=options.threads, **fit_options).mixture

    def fit_batches() -> mixtura.Mixture:
        model = mixtura.GaussianMixture(
            k,
            weights_init=initial.weights,
            means_init=initial.means,
            precisions_init=np.linalg.inv(initial.covariances),
            threads=options.threads,
        )
        for start in range(0, len(X), BATCH_ROWS):
            model.partial_fit(X[start : start + BATCH_ROWS])
        return model.mixture_

    run_epoch = partial(fit_mixture, method="sgd", max_iter=1)
    with warnings.catch_warnings(action="ignore", category=mixtura.ConvergenceWarning):
        run_epoch(X[: shape.n // 100])  # Loads the compiled code.
        full_em = time_call(partial(fit_mixture, X))
        timings = {
            "SGD, shuffled": time_call(partial(run_epoch, X)),
            "SGD, sorted": time_call(partial(run_epoch, X_sorted)),
            "`partial_fit`": time_call(fit_batches),
        }
    optimum = full_em.output.logpdf(X).mean()
    initial_metrics = {"Initial deficit": float(optimum - initial.logpdf(X).mean())}
    results = [Result(full_em.seconds, metrics=initial_metrics, variant="full EM")]
    for variant, timing in timings.items():
        metrics = {"Deficit": float(optimum - timing.output.logpdf(X).mean())}
        results.append(Result(timing.seconds, metrics=metrics, variant=variant))
    return results


def run_sgd(runner: Runner) -> Iterator[Result]:
    quick = runner.options.quick
    models = SGD_MODELS[:1] if quick else SGD_MODELS
    for d, k, mean_scale in models:
        shape = Shape(QUICK_SGD_ROWS if quick else SGD_ROWS, d, k)
        labels = shape.format_labels() | {"Scale of means": f"{mean_scale:g}"}
        yield from runner.compare_isolated(labels, partial(measure_epoch, shape, mean_scale))


# Clusters

CLUSTER_SHAPE = Shape(20_000_000, 8, 16)
QUICK_CLUSTER_SHAPE = Shape(200_000, 8, 16)
IN_MEMORY = MIXTURA.create_variant("in memory")
PARTITION_COUNTS = {MIXTURA.create_variant(f"{n} Dask partitions"): n for n in (4, 20, 100)}
MAX_QUICK_PARTITIONS = 4


def time_data_iteration(data: Any, parameters: Parameters, threads: int) -> Timing:
    """Return the duration of a plain EM iteration on `data`, from `parameters`."""
    import mixtura

    fit = partial(
        mixtura.fit,
        data,
        len(parameters.weights),
        init=mixtura.Mixture(*parameters),
        threads=threads,
        **MIXTURA.load_adapter().PLAIN_EM_OPTIONS,
    )

    def run_em(iteration_count: int) -> Timing:
        timing = time_call(partial(fit, max_iter=iteration_count))
        return Timing(timing.seconds, iteration_count=timing.output.n_iter)

    return time_fixed_iterations(run_em, short_count=2, long_count=12, repeat_count=3)


def time_dask_iteration(
    shape: Shape, parameters: Parameters, partition_count: int, threads: int
) -> Timing:
    """Return the duration of an iteration on a local cluster of `threads` worker processes."""
    import dask.array
    from distributed import Client, wait

    partition_rows = shape.n // partition_count
    sample_partition = dask.delayed(partial(sample_mixture, parameters, partition_rows))
    partitions = [
        dask.array.from_delayed(sample_partition(seed), (partition_rows, shape.d), float)
        for seed in range(partition_count)
    ]
    with Client(n_workers=threads, threads_per_worker=1, host="127.0.0.1", dashboard_address=None):
        data = dask.array.concatenate(partitions).persist()
        wait(data)
        return time_data_iteration(data, parameters, threads)


def measure_cluster_iteration(shape: Shape, library: Library, options: Options) -> list[Result]:
    parameters = draw_unbalanced_mixture(shape.d, shape.k, 3.0, options.seed)
    if library == SPARK:
        timing = library.load_adapter().time_cached_iteration(shape, options.threads)
    elif library == IN_MEMORY:
        X = sample_mixture(parameters, shape.n, options.seed)
        timing = time_data_iteration(X, parameters, options.threads)
    else:
        timing = time_dask_iteration(shape, parameters, PARTITION_COUNTS[library], options.threads)
    return [Result(timing.seconds)]


def run_cluster(runner: Runner) -> Iterator[Result]:
    shape = CLUSTER_SHAPE
    libraries = runner.libraries
    if runner.options.quick:
        shape = QUICK_CLUSTER_SHAPE
        libraries = [
            library
            for library in libraries
            if PARTITION_COUNTS.get(library, 0) <= MAX_QUICK_PARTITIONS
        ]
    measure = partial(measure_cluster_iteration, shape)
    yield from runner.compare_isolated(shape.format_labels(), measure, libraries)


# Many small fits

DATASET_COUNT = 1000
QUICK_DATASET_COUNT = 10
DATASET_SHAPE = Shape(200, 2, 3)


@dataclass(frozen=True)
class ManyFitsCase:
    """The arguments of each library, and the decimals to which the data is rounded."""

    mixtura_options: dict[str, Any] = field(default_factory=dict)
    sklearn_parameters: dict[str, Any] = field(default_factory=dict)
    decimals: int | None = None


KMEANS_OPTIONS = {"init": "kmeans", "tol": 1e-3}
MANY_FITS_CASES = {
    "one k-means start": ManyFitsCase(KMEANS_OPTIONS | {"starts": 1}),
    "defaults": ManyFitsCase(),
    "defaults, rounded to 0.1": ManyFitsCase(decimals=1),
    "defaults, against `n_init=10`": ManyFitsCase(sklearn_parameters={"n_init": 10}),
}


def time_fit_many(datasets: list[np.ndarray], case: ManyFitsCase, threads: int) -> Timing:
    """Return the timing of `fit_many` on `datasets`, with a list of `Parameters` as its output."""
    import mixtura

    fit_many = partial(mixtura.fit_many, k=DATASET_SHAPE.k, threads=threads, **case.mixtura_options)
    fit_many(datasets[:10])  # Loads the compiled code.
    timing = time_call(partial(fit_many, datasets))
    mixtures = [fit.mixture for fit in timing.output]
    return Timing(timing.seconds, [Parameters(m.weights, m.means, m.covariances) for m in mixtures])


def time_sklearn_loop(datasets: list[np.ndarray], case: ManyFitsCase) -> Timing:
    """Return the timing of a single-threaded scikit-learn fit of all `datasets`.

    The timing's `output` is a list with the `Parameters` of each dataset.
    """
    from sklearn.mixture import GaussianMixture

    def fit_dataset(X: np.ndarray) -> Parameters:
        model = GaussianMixture(DATASET_SHAPE.k, random_state=0, **case.sklearn_parameters).fit(X)
        return Parameters(model.weights_, model.means_, model.covariances_)

    fit_dataset(datasets[0])  # Loads the thread pools, so that the limit applies to them.
    with threadpool_limits(1):
        return time_call(lambda: [fit_dataset(X) for X in datasets])


def measure_many_fits(
    case: ManyFitsCase, dataset_count: int, library: Library, options: Options
) -> list[Result]:
    """Return the duration of `dataset_count` fits, with their mean held-out log-likelihood."""
    shape = DATASET_SHAPE
    datasets = []
    held_out_sets = []
    for index in range(dataset_count):
        seed = options.seed * dataset_count + index
        parameters = draw_unbalanced_mixture(shape.d, shape.k, 4.0, seed)
        X = sample_mixture(parameters, shape.n, 2 * index)
        datasets.append(X if case.decimals is None else X.round(case.decimals))
        held_out_sets.append(sample_mixture(parameters, shape.n, 2 * index + 1))
    with warnings.catch_warnings(action="ignore"):
        if library == MIXTURA:
            timing = time_fit_many(datasets, case, options.threads)
        else:
            timing = time_sklearn_loop(datasets, case)
    score = mean(map(compute_mean_log_likelihood, held_out_sets, timing.output))
    return [Result(timing.seconds, metrics={"Score": score})]


def run_many_fits(runner: Runner) -> Iterator[Result]:
    dataset_count = QUICK_DATASET_COUNT if runner.options.quick else DATASET_COUNT
    for name, case in MANY_FITS_CASES.items():
        labels = {"Case": name, "Datasets": f"{dataset_count:,}"}
        yield from runner.compare_isolated(labels, partial(measure_many_fits, case, dataset_count))


SUITES = (
    Suite(
        "files",
        "Large files",
        f"`fit(path, {FILE_COMPONENT_COUNT})` on {FILE_COLUMN_COUNT} columns, with the file in the "
        "page cache. Peak memory is that of the whole process. The score is the mean held-out "
        "log-likelihood minus that of the true mixture.",
        run_files,
        required_packages=("pyarrow",),
    ),
    Suite(
        "sgd",
        "One epoch of stochastic EM",
        "A deficit is in nats per row below full EM from the same initial mixture. `partial_fit` "
        f"receives shuffled batches of {BATCH_ROWS:,} rows. A smaller scale means more overlap.",
        run_sgd,
        required_packages=("scikit-learn",),
    ),
    Suite(
        "cluster",
        "An EM iteration on a cluster",
        "Dask has one local worker process per thread. Spark MLlib runs in local mode, on cached "
        "rows that it generates itself.",
        run_cluster,
        (IN_MEMORY, *PARTITION_COUNTS, SPARK),
        required_packages=("distributed",),
    ),
    Suite(
        "many",
        "Many small fits",
        f"`fit_many` and a loop over scikit-learn, with (n, d, k) = ({DATASET_SHAPE}). From "
        "k-means, both stop at `tol=1e-3`. scikit-learn has one thread, with which such fits are "
        "fastest. The score is the mean held-out log-likelihood.",
        run_many_fits,
        (MIXTURA, SCIKIT_LEARN),
    ),
)
