"""Invariants of the table that `select` returns, and validation of its options."""

import pickle
import re

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import entr, logsumexp, softmax
from sklearn.datasets import load_iris, load_wine

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.model.structures import STRUCTURES
from tests.mclust import BEST_BIC, IRIS_LOG_LIKELIHOODS
from tests.support import (
    LIKELIHOOD_METHODS,
    assert_has_structure,
    compute_log_joint,
    get_kinds,
    ignore_convergence_warning,
    is_regularized,
    make_clusters,
)

X_BLOBS, _ = make_clusters(300, 3, 3, seed=1, separation=12)
DATASETS = {
    "regular": X_BLOBS,
    "few rows": X_BLOBS[:25],
    "rounded": np.round(X_BLOBS[:, :2] / 3),
    "outlier": np.r_[X_BLOBS, [[1e4, 0, 0]]],
}


def get_table_rows(selection):
    """Return the rows of `selection.table` as named tuples."""
    return list(pd.DataFrame(selection.table).itertuples())


def compute_expected_scores(mixture, X, parameter_count):
    """Return the score columns of the table for `mixture` on `X`, computed with SciPy."""
    log_joint = compute_log_joint(mixture, X)
    log_likelihood = logsumexp(log_joint, axis=1).sum()
    entropy = entr(softmax(log_joint, axis=1)).sum()
    bic = parameter_count * np.log(len(X)) - 2 * log_likelihood
    return {
        "log_likelihood": log_likelihood,
        "n_parameters": parameter_count,
        "bic": bic,
        "aic": 2 * parameter_count - 2 * log_likelihood,
        "icl": bic + 2 * entropy,
    }


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize("dataset_name", DATASETS)
def test_table_scores_match_fits_and_respect_nesting(dataset_name, method):
    X = DATASETS[dataset_name]
    k_values = [1, 2, 3, 4, 7]
    selection = mixtura.select(X, k_values, method=method)
    rows = get_table_rows(selection)
    expected_keys = [(covariance, k) for covariance in STRUCTURES for k in k_values]
    assert [(row.covariance, row.k) for row in rows] == expected_keys

    fitted_rows = [row for row in rows if not row.status.startswith("skipped")]
    assert len(fitted_rows) > len(rows) / 2
    for row in fitted_rows:
        fit = selection[row.covariance, row.k]
        structure = STRUCTURES[row.covariance]
        parameter_count = structure.count_parameters(row.k, X.shape[1])
        if is_regularized(fit):  # Shrinkage saves covariance parameters, and no others.
            assert STRUCTURES["EII"].count_parameters(row.k, X.shape[1]) <= fit.n_parameters
            assert fit.n_parameters <= parameter_count
            parameter_count = fit.n_parameters
        for name, expected in compute_expected_scores(fit.mixture, X, parameter_count).items():
            assert getattr(row, name) == pytest.approx(expected, rel=1e-8)
            assert getattr(fit, name) == pytest.approx(expected, rel=1e-8)
        assert (fit.covariance, fit.k) == (row.covariance, row.k)
        assert_has_structure(fit.mixture.covariances, row.covariance, 1e-6)
        for other in fitted_rows:
            if other.k <= row.k and STRUCTURES[other.covariance].is_nested_in(structure):
                assert other.log_likelihood <= row.log_likelihood + 1e-8


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl"])
def test_best_model_minimizes_criterion(criterion):
    X, _ = make_clusters(400, 2, 4)
    selection = mixtura.select(X, range(1, 5), criterion=criterion)
    assert getattr(selection.best, criterion) == min(selection.table[criterion])
    assert selection.best is selection[selection.best.covariance, selection.best.k]


def test_cv_score_matches_separate_fits_to_documented_folds():
    selection = mixtura.select(X_BLOBS, [1, 3], covariance=["EEI", "VVV"], criterion="cv", seed=4)
    fold_indices = np.random.default_rng(4).permutation(len(X_BLOBS)) % 5
    for row in get_table_rows(selection):
        log_likelihood = 0.0
        for fold_index in range(5):
            is_held_out = fold_indices == fold_index
            fit = mixtura.fit(X_BLOBS[~is_held_out], row.k, covariance=row.covariance)
            log_joint = compute_log_joint(fit.mixture, X_BLOBS[is_held_out])
            log_likelihood += logsumexp(log_joint, axis=1).sum()
        assert row.cv == pytest.approx(-2 * log_likelihood, abs=0.05)
    assert (selection.best.covariance, selection.best.k) == ("VVV", 3)


def test_select_matches_or_exceeds_mclust_on_iris_and_wine():
    iris = mixtura.select(load_iris().data, range(1, 10))
    wine = mixtura.select(load_wine().data, range(1, 10))
    assert iris.best.bic < BEST_BIC["iris"] + 0.1
    assert wine.best.bic < BEST_BIC["wine"] + 0.1
    for best in iris.best, wine.best:
        min_component_rows = best.mixture.weights.min() * best.n_rows
        assert min_component_rows > best.mixture.means.shape[1] + 1.5
    matches_mclust = [
        iris[covariance, k].log_likelihood > mclust_value - 0.1
        for covariance, mclust_values in IRIS_LOG_LIKELIHOODS.items()
        for k, mclust_value in enumerate(mclust_values, start=1)
        if mclust_value is not None
    ]
    assert np.mean(matches_mclust) >= 0.9


def test_table_is_independent_of_thread_count():
    assert mixtura.select(X_BLOBS, threads=3).table == mixtura.select(X_BLOBS, threads=1).table


def test_univariate_selection_maps_all_names_to_two_structures():
    X, _ = make_clusters(200, 1, 2, separation=8)
    selection = mixtura.select(X, range(1, 4))
    assert selection.table["covariance"] == ["EII"] * 3 + ["VII"] * 3
    assert selection["tied", 2] is selection["EVV", 2] is selection["EII", 2]
    assert selection["full", 2] is selection["VII", 2]


def test_table_keeps_requested_names_and_lookup_rejects_missing_models():
    selection = mixtura.select(X_BLOBS[:30], iter([9, 2, 2]), covariance=("diag", "VVV"))
    assert pl.DataFrame(selection.table)["covariance"].to_list() == ["diag", "diag", "VVV", "VVV"]
    assert selection["VVI", 2].covariance == "diag"
    assert selection.table["status"][-1] == "skipped: too few rows for its covariances"
    assert np.isnan(selection.table["bic"][-1])
    with pytest.raises(KeyError, match="too few rows"):
        selection["full", 9]
    with pytest.raises(KeyError, match=r"EII.*2.*not"):
        selection["EII", 2]
    with pytest.raises(KeyError, match=r"covariance.*\bk\b"):
        selection[2]


def test_model_without_improvement_returns_nested_mixture():
    X = np.repeat([1.0, 2, 3, 4, 5], [60, 240, 400, 240, 60])
    selection = mixtura.select(X, range(1, 7))
    statuses = {(row.covariance, row.k): row.status for row in get_table_rows(selection)}
    match = re.fullmatch(r"no sound improvement on (\w+) with k = (\d+)", statuses["VII", 5])
    assert match
    nested_fit = selection[match[1], int(match[2])]
    fit = selection["VII", 5]
    assert nested_fit.k < fit.k == 5
    assert fit.mixture.logpdf(X) == pytest.approx(nested_fit.mixture.logpdf(X))
    assert DiagnosticKind.NO_IMPROVEMENT in get_kinds(fit.notes)
    assert statuses["VII", 6] == "skipped: more components than distinct rows"


def test_models_are_regularized_instead_of_skipped_if_all_lack_rows():
    X = np.random.default_rng(0).normal(size=(20, 40))
    assert set(mixtura.select(X, [1, 2], covariance="full").table["status"]) == {"regularised"}
    assert mixtura.select(X, [1, 2]).table["status"][-1].startswith("skipped")


@pytest.mark.parametrize(("max_k", "is_at_limit"), [(2, True), (6, False)])
def test_select_reports_best_k_at_upper_limit(max_k, is_at_limit):
    best = mixtura.select(X_BLOBS, range(1, max_k + 1)).best
    assert (DiagnosticKind.K_AT_LIMIT in get_kinds(best.notes)) == is_at_limit


@pytest.mark.parametrize(
    "options",
    [{"starts": 2}, {"init": "kmeans"}, {"accelerate": False}, {"tol": 1e-4}, {"ridge": 1e-6}],
)
def test_select_accepts_fit_options(options):
    expected = mixtura.fit(X_BLOBS, 3, covariance="VVE")
    actual = mixtura.select(X_BLOBS, range(2, 5), covariance=["EII", "VVE"], **options).best
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.01)


def test_non_convergence_warns_once_and_sets_status():
    X, _ = make_clusters(2000, 2, 3, separation=3)
    with pytest.warns(mixtura.ConvergenceWarning) as caught_warnings:
        selection = mixtura.select(X, [3, 4], max_iter=1)
    assert len(caught_warnings) == 1
    assert "fitted, not converged" in selection.table["status"]


@ignore_convergence_warning
def test_selection_has_short_repr_and_pickles_without_data():
    X, _ = make_clusters(5000, 2, 2, separation=9)
    selection = mixtura.select(pd.DataFrame(X, columns=["a", "b"]), [1, 2], covariance="EII")
    pickled = pickle.dumps(selection)
    assert len(pickled) < X.nbytes / 10
    assert repr(pickle.loads(pickled)) == repr(selection)
    assert selection.best.mixture.names == ("a", "b")
    assert len(repr(mixtura.select(X_BLOBS)).splitlines()) < 20


@pytest.mark.parametrize(
    ("options", "error_type", "pattern"),
    [
        ({"k": []}, ValueError, r"\bk must"),
        ({"k": range(10**12)}, ValueError, r"\bk\b.*at least 1"),
        ({"k": range(1, 10**12)}, ValueError, r"\bk\b.*1,000"),
        ({"k": [2.5]}, TypeError, r"\bk\b.*integer"),
        ({"k": "1:5"}, TypeError, r"\bk\b.*range"),
        ({"k": [400]}, ValueError, "more components than distinct rows"),
        ({"covariance": []}, ValueError, "covariance.*empty"),
        ({"covariance": ["full"] * 1000 + ["diag"]}, ValueError, "covariance.*1,000"),
        ({"covariance": ["VVV", "VIV"]}, ValueError, "'VIV'"),
        ({"criterion": "BIC"}, ValueError, "'bic'"),
        ({"init": np.zeros(300)}, TypeError, r"init.*\bfit\b"),
        ({"method": "firm"}, ValueError, "'firm'"),
    ],
)
def test_select_rejects_invalid_option(options, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        mixtura.select(X_BLOBS, **options)


def test_open_ended_search_skips_trailing_structures_except_at_best_k():
    rng = np.random.default_rng(1)
    centers = 12 * np.mgrid[:4, :4].reshape(2, -1).T
    stds = rng.choice([0.2, 1.0], (16, 1)).repeat(40, axis=0)
    X = centers.repeat(40, axis=0) + stds * rng.normal(size=(640, 2))
    selection = mixtura.select(X)
    best = selection.best
    assert (best.covariance, best.k) == ("VII", 16)

    skipped_rows = [row for row in get_table_rows(selection) if "far behind" in row.status]
    assert skipped_rows
    for row in skipped_rows:
        assert row.k > 9
        assert row.k != best.k
        assert row.covariance != best.covariance or row.k > best.k
        assert np.isnan(row.bic)
        with pytest.raises(KeyError, match="skipped: its structure was far behind"):
            selection[row.covariance, row.k]

    complete = mixtura.select(X, range(1, 19))
    assert not any(status.startswith("skipped") for status in complete.table["status"])
    assert best.bic == pytest.approx(complete.best.bic, abs=0.01)


def test_expensive_model_is_converged_only_if_competitive():
    X, _ = make_clusters(1500, 40, 3, separation=20)
    selection = mixtura.select(X, range(1, 4), covariance=["EEE", "VVV", "EEV"], threads=3)
    assert selection.best.k == 3
    assert selection.best.converged
    screened_rows = [row for row in get_table_rows(selection) if row.status == "screened out"]
    assert screened_rows
    for row in screened_rows:
        mixture = selection[row.covariance, row.k].mixture
        assert row.log_likelihood == pytest.approx(mixture.logpdf(X).sum(), rel=1e-8)
        assert row.bic > selection.best.bic + 20
    single_threaded = mixtura.select(X, range(1, 4), covariance=["EEE", "VVV", "EEV"], threads=1)
    assert selection.table == single_threaded.table
