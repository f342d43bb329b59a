"""Model selection on data that is large enough to be screened on a sample."""

import numpy as np
import pandas as pd
import pytest

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import get_kinds, make_clusters

ROW_COUNT = 100_000
SAMPLE_ROW_COUNT = 4000  # The size of the screening sample for these data sets.


def test_screening_fits_top_models_and_estimates_scores_of_others():
    X, _ = make_clusters(ROW_COUNT, 3, 4, separation=12)
    X = np.c_[X, np.ones(ROW_COUNT)].astype(np.float32)
    selection = mixtura.select(X)
    best = selection.best
    table = pd.DataFrame(selection.table)
    assert (best.covariance, best.k, selection.elbow) == ("VVV", 4, 4)
    assert best.bic == table.bic.min()
    assert best.log_likelihood == pytest.approx(mixtura.fit(X, 4).log_likelihood, abs=1)
    assert (table.status == "screened out").mean() > 0.8
    for row in table[table.covariance.isin(["EII", "VVE", "VVV"])].itertuples():
        fit = selection[row.covariance, row.k]
        is_screened_out = row.status == "screened out"
        expected = fit.mixture.logpdf(X.astype(np.float64)).sum()
        tolerance = 0.03 * ROW_COUNT if is_screened_out else 1e-3
        assert row.log_likelihood == pytest.approx(expected, abs=tolerance)
        assert fit.n_rows == ROW_COUNT
        assert (DiagnosticKind.SCREENED_OUT in get_kinds(fit.notes)) == is_screened_out


def test_screening_finds_cluster_too_rare_for_sample():
    X, _ = make_clusters(4 * ROW_COUNT, 4, 3, separation=12)
    X[:60] = 15 + np.random.default_rng(0).normal(size=(60, 4))
    best = mixtura.select(X).best
    assert best.mixture.weights[3:] * len(X) == pytest.approx([60], abs=0.5)


def test_screening_finds_volume_difference_undetectable_in_sample():
    true_mixture = mixtura.Mixture([0.5, 0.5], [[0, 0], [9, 0]], [[1, 1], [1.05, 1.05]])
    X = true_mixture.sample(4 * ROW_COUNT, seed=0)
    assert mixtura.select(X[:SAMPLE_ROW_COUNT]).best.covariance == "EII"
    assert mixtura.select(X).best.covariance == "VII"


def test_screening_finds_overlapping_components_undetectable_in_sample():
    X = mixtura.Mixture([0.7, 0.3], [0, 1.1], [1, 1]).sample(10 * ROW_COUNT, seed=1)
    assert mixtura.select(X[:SAMPLE_ROW_COUNT]).best.k == 1
    assert mixtura.select(X).best.k == 2


@pytest.mark.parametrize("options", [{"criterion": "cv"}, {"criterion": "icl"}, {"method": "hard"}])
def test_screening_supports_other_criteria_and_hard_em(options):
    X, _ = make_clusters(ROW_COUNT, 2, 3, seed=1, separation=14)
    selection = mixtura.select(X, range(1, 4), covariance=["EII", "VVV"], **options)
    best = selection.best
    assert (best.covariance, best.k, best.n_rows) == ("VVV", 3, ROW_COUNT)
    assert "screened out" in selection.table["status"]


@pytest.mark.parametrize(("outlier_count", "distance"), [(1, 1e4), (1, 100), (40, 60)])
def test_unsampled_outliers_add_one_component_and_leave_others_unchanged(outlier_count, distance):
    centers = 9.0 * np.r_[np.eye(3), -np.eye(3)[:2]]
    rows_per_cluster = ROW_COUNT // len(centers)
    means = np.r_[centers.repeat(rows_per_cluster, axis=0), np.full((outlier_count, 3), distance)]
    X = means + np.random.default_rng(0).normal(size=means.shape)
    best = mixtura.select(X).best
    assert best.covariance == "EII"
    expected_counts = [rows_per_cluster] * len(centers) + [outlier_count]
    assert best.mixture.weights * len(X) == pytest.approx(expected_counts, abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_screening_finds_rare_cluster_beside_single_gaussian(seed):
    X = np.random.default_rng(seed).normal(size=(ROW_COUNT, 3))
    X[:40] += 15
    best = mixtura.select(X, seed=seed).best
    assert best.mixture.weights[1:] * ROW_COUNT == pytest.approx([40])


def test_screening_prefers_overlapping_spherical_components_to_fewer_general_ones():
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(10, 8)) * 2 / np.sqrt(8)
    labels = rng.integers(10, size=10 * ROW_COUNT)
    X = centers[labels] + rng.normal(size=(len(labels), 8))
    best = mixtura.select(X).best
    assert (best.covariance, best.k) == ("EII", 10)
