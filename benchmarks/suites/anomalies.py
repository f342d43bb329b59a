"""The calibration of `tail_probability` on held-out rows, and its share of the time of a fit."""

import time
from collections.abc import Iterator
from functools import partial
from statistics import mean
from unittest.mock import patch

import numpy as np

from benchmarks.libraries import Library
from benchmarks.results import Result
from benchmarks.runner import Options, Runner, Suite

ODDS_FILES = tuple(f"odds_{name}.csv" for name in ("cardio", "ionosphere", "letter", "vowels"))
GAUSSIAN_SHAPES = {"Gaussian, 30 columns": (400, 30), "Gaussian, 384 columns": (600, 384)}
MODELS = [(covariance, k) for covariance in ("diag", "full", "factor") for k in (1, 5)]
LEVEL = 0.01
MISSING_FRACTION = 0.2


def load_rows(name: str, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """Return the ordinary rows and the anomalies of the dataset `name`."""
    if name in GAUSSIAN_SHAPES:
        rows = np.random.default_rng(options.seed).standard_normal(GAUSSIAN_SHAPES[name])
        return rows, 1.1 * np.random.default_rng(options.seed + 1).standard_normal(rows.shape)
    if name == "digits":
        from sklearn.datasets import load_digits

        rows, digits = load_digits(return_X_y=True)
        return rows[digits < 7], rows[digits >= 7]
    table = np.loadtxt(options.find_data_files([name])[0], delimiter=",", skiprows=1)
    return table[table[:, -1] == 0, :-1], table[table[:, -1] == 1, :-1]


def measure_calibration(
    name: str, covariance: str, k: int, _: Library, options: Options
) -> list[Result]:
    """Return the time of a fit to half of the ordinary rows of `name`, with rates on the rest."""
    from sklearn.metrics import roc_auc_score

    import mixtura
    from mixtura.fitting import postprocessing

    estimate_calibration = postprocessing.estimate_tail_calibration
    calibration_times = []

    def time_calibration(*arguments):
        start = time.perf_counter()
        calibration = estimate_calibration(*arguments)
        calibration_times.append(time.perf_counter() - start)
        return calibration

    ordinary_rows, anomalies = load_rows(name, options)
    mixtura.fit(ordinary_rows[::2], k, covariance=covariance)  # Loads the kernels.
    fit_times = []
    trials = []
    for seed in options.list_seeds(1 if options.quick else 10):
        rng = np.random.default_rng(seed)
        training_rows, test_rows = np.array_split(rng.permutation(ordinary_rows), 2)
        with patch.object(postprocessing, "estimate_tail_calibration", time_calibration):
            start = time.perf_counter()
            mixture = mixtura.fit(training_rows, k, covariance=covariance, seed=seed).mixture
            fit_times.append(time.perf_counter() - start)
        uncalibrated = mixtura.Mixture(**mixture.__getstate__() | {"tail_calibration": None})
        rows = np.r_[test_rows, anomalies]
        is_anomaly = np.arange(len(rows)) >= len(test_rows)
        after, before = mixture.tail_probability(rows), uncalibrated.tail_probability(rows)
        is_missing = rng.random(test_rows.shape) < MISSING_FRACTION
        incomplete = mixture.tail_probability(np.where(is_missing, np.nan, test_rows))
        auc = roc_auc_score(is_anomaly, -after)
        trials.append(
            {
                "Flagged %": 100 * np.mean(after[~is_anomaly] < LEVEL),
                "With missing values %": 100 * np.mean(incomplete < LEVEL),
                "Uncalibrated %": 100 * np.mean(before[~is_anomaly] < LEVEL),
                "AUC": auc,
                "AUC gain": auc - roc_auc_score(is_anomaly, -before),
            }
        )
    metrics = {key: float(mean(trial[key] for trial in trials)) for key in trials[0]}
    metrics["Share of time %"] = 100 * sum(calibration_times) / sum(fit_times)
    return [Result(mean(fit_times), metrics=metrics)]


def run_calibration(runner: Runner) -> Iterator[Result]:
    options = runner.options
    names = [path.name for path in options.find_data_files(ODDS_FILES)]
    names += [*GAUSSIAN_SHAPES, "digits"]
    for name in names[:1] if options.quick else names:
        for covariance, k in MODELS[:1] if options.quick else MODELS:
            labels = {"Data": name, "Covariance": covariance, "k": str(k)}
            measure = partial(measure_calibration, name, covariance, k)
            yield from runner.compare_isolated(labels, measure)


SUITES = (
    Suite(
        "calibration",
        "Calibration of tail probabilities",
        "A mixture is fitted to half of the ordinary rows. The rates are the shares of the other "
        f"half below {LEVEL}, also with {MISSING_FRACTION:.0%} of the values removed, averaged "
        "over splits. The anomalies of digits are 7, 8 and 9. The ODDS sets need --data.",
        run_calibration,
        required_packages=("scikit-learn",),
    ),
)
