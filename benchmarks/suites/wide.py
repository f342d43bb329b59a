"""Data with many columns: default fits, and the iteration of a factor model."""

import tracemalloc
import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.libraries import MIXTURA, SCIKIT_LEARN, Library
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite
from benchmarks.timing import time_call, time_repeated_calls

FULL = MIXTURA.create_variant("full")
FACTOR = MIXTURA.create_variant("factor")
# Rows, columns, components, and factors in each cluster
FIT_SHAPES = (
    (100, 384, 2, 0),
    (300, 384, 6, 4),
    (1000, 384, 3, 0),
    (4000, 384, 10, 8),
    (5000, 384, 2, 5),
    (200, 768, 4, 0),
    (2000, 768, 8, 6),
    (120, 1536, 4, 0),
    (100, 2000, 2, 3),
    (2500, 2000, 3, 10),
)
STEP_SHAPES = ((100_000, 384, 100, 16), (100_000, 768, 100, 16))
QUICK_SHAPES = ((120, 100, 2, 2),)
MEAN_SCALE = 0.4
LOADING_SCALE = 0.35
EXTRA_STEP_COUNT = 2


def make_factor_mixture(d: int, k: int, q: int, seed: int):
    """Return a mixture of `k` components with `q` factors each, and unit specific variances."""
    import mixtura

    rng = np.random.default_rng(seed)
    return mixtura.Mixture(
        np.full(k, 1 / k),
        MEAN_SCALE * rng.normal(size=(k, d)),
        loadings=LOADING_SCALE * rng.normal(size=(k, d, q)) if q else np.zeros((k, d, 1)),
        specific_variances=np.ones((k, d)),
    )


def measure_fit(shape: tuple[int, ...], library: Library, options: Options) -> list[Result]:
    from sklearn.metrics import adjusted_rand_score
    from sklearn.mixture import GaussianMixture

    import mixtura

    n, d, k, q = shape
    X, labels = make_factor_mixture(d, k, q, options.seed).sample(
        n, options.seed, return_labels=True
    )
    if library == SCIKIT_LEARN:
        timing = time_repeated_calls(
            lambda: GaussianMixture(k, random_state=0).fit(X), options.budget_seconds
        )
        model = timing.output
    else:
        covariance = "factor" if library == FACTOR else "full"
        fit = partial(mixtura.fit, X, k, covariance=covariance, threads=options.threads)
        timing = time_repeated_calls(fit, options.budget_seconds)
        model = timing.output.mixture
    score = adjusted_rand_score(labels, model.predict(X))
    return [Result(timing.seconds, metrics={"ARI": round(score, 2)})]


def measure_step(shape: tuple[int, ...], library: Library, options: Options) -> list[Result]:
    """Return the marginal duration of a plain iteration from the true mixture, and the memory."""
    import mixtura

    n, d, k, q = shape
    mixture = make_factor_mixture(d, k, q, options.seed)
    X, _ = mixture.sample(n, options.seed, return_labels=True)
    arguments = {"covariance": "factor"} if library == FACTOR else {"ridge": 1e-3}
    fit = partial(
        mixtura.fit,
        X,
        k,
        init=mixture,
        tol=0,
        accelerate=False,
        threads=options.threads,
        **arguments,
    )
    warnings.simplefilter("ignore")
    metrics = {}
    if library == FACTOR:
        tracemalloc.start()
        fit(max_iter=1)
        metrics["Peak MiB"] = tracemalloc.get_traced_memory()[1] >> 20
        tracemalloc.stop()
    step_count = EXTRA_STEP_COUNT if library == FACTOR else 1  # A full step takes a minute.
    short, long = (time_call(partial(fit, max_iter=count)) for count in (1, 1 + step_count))
    return [Result((long.seconds - short.seconds) / step_count, metrics=metrics)]


def _compare_shapes(measure, shapes: tuple, runner: Runner) -> Iterator[Result]:
    for shape in QUICK_SHAPES if runner.options.quick else shapes:
        labels = dict(zip(("n", "d", "k", "q"), map("{:,}".format, shape), strict=True))
        yield from runner.compare_isolated(labels, partial(measure, shape), tune_peer_threads=True)


SUITES = (
    Suite(
        "wide-fits",
        "Default fits of wide data",
        "Each cluster has q factors. scikit-learn fits full covariances, with the better of one "
        "thread and all threads.",
        partial(_compare_shapes, measure_fit, FIT_SHAPES),
        (FULL, FACTOR, SCIKIT_LEARN),
    ),
    Suite(
        "factor-step",
        "An iteration of a factor model",
        "Plain EM from the true mixture. The memory is what NumPy allocates above the data.",
        partial(_compare_shapes, measure_step, STEP_SHAPES),
        (FACTOR, FULL),
    ),
)
