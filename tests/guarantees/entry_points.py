"""One signature for the three entry points: `mixtura.fit`, the estimators and the CLI."""

import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import mixtura
from mixtura.io.tables import convert_to_table
from tests.cli.support import run_cli


class FitOutput(NamedTuple):
    mixture: mixtura.Mixture
    notes: tuple  # Plain strings from the CLI, and diagnostics with a `kind` otherwise.
    log_likelihood: float | None  # As the entry point reports it, or None if it reports none.


def fit_with_function(X, k, covariance="full", **options):
    fit = mixtura.fit(X, k, covariance=covariance, **options)
    return FitOutput(fit.mixture, fit.notes, fit.log_likelihood)


def fit_with_estimator(X, k, covariance="full", method="soft", threads=None):
    parameters = {"covariance_type": covariance, "random_state": 0, "threads": threads}
    if method == "variational":
        # As in scikit-learn, its score uses expected log-weights, so it is not a log-density.
        model = mixtura.BayesianGaussianMixture(k, **parameters).fit(X)
        return FitOutput(model.mixture_, model.notes_, None)
    model = mixtura.GaussianMixture(k, **parameters).fit(X)
    is_empty_row = np.isnan(convert_to_table(X).values).all(axis=1)
    log_likelihood = model.score(X) * np.count_nonzero(~is_empty_row)
    return FitOutput(model.mixture_, model.notes_, log_likelihood)


def fit_with_cli(X, k, covariance="full", **options):
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += ["-k", k, "--covariance", covariance, "--json"]
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "data.npy")
        model_path = Path(directory, "model.json")
        np.save(data_path, X)
        result = run_cli("fit", data_path, "--model", model_path, *flags)
        mixture = mixtura.Mixture.load(model_path)
    summary = json.loads(result.stdout)
    return FitOutput(mixture, tuple(summary["notes"]), summary["log_likelihood"])


parametrize_entry_points = pytest.mark.parametrize(
    "entry_point", [fit_with_function, fit_with_estimator, fit_with_cli]
)
