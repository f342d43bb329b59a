"""The number of components and the covariance structure that `select` chooses."""

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.datasets import load_wine

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.fitting.result import Scores
from mixtura.selection.table import find_elbow
from tests.selection.support import make_blobs, make_spurious_cluster_data, make_zero_inflated_data
from tests.support import (
    SCALE_EQUIVARIANT_COVARIANCES,
    compute_log_joint,
    find_note,
    get_kinds,
    make_clusters,
)


@pytest.mark.parametrize("k", [2, 3, 5, 9, 14, 20])
def test_best_k_and_elbow_equal_number_of_separated_blobs(k):
    rng = np.random.default_rng(k)
    flat_indices = rng.choice(64, k, replace=False)
    grid_points = np.column_stack(np.unravel_index(flat_indices, (4, 4, 4)))
    centers = 10 * grid_points + rng.uniform(-1, 1, grid_points.shape)
    selection = mixtura.select(make_blobs(centers, rows_per_blob=40, seed=k))
    assert (selection.best.k, selection.elbow) == (k, k)


def test_select_finds_lattice_beyond_local_minimum_of_bic():
    centers = 6 * np.mgrid[:6, :6].reshape(2, -1).T
    X = make_blobs(centers, rows_per_blob=12)
    assert mixtura.select(X, range(1, 15), covariance="EII").best.k < 10
    assert mixtura.select(X, covariance="EII").best.k == 36


@pytest.mark.parametrize("covariance", ["EII", "VII", "EEE", "EEV", "VVV"])
def test_select_recovers_true_covariance_structure(covariance):
    X, labels = make_clusters(1500, 4, 3, seed=4, separation=12)
    X *= np.array([0.5, 1, 2])[labels, None]
    true_mixture = mixtura.fit(X, 3, covariance=covariance, init=labels, max_iter=0).mixture
    best = mixtura.select(true_mixture.sample(3000, seed=0), range(2, 5)).best
    assert (best.covariance, best.k) == (covariance, 3)


@pytest.mark.parametrize(("d", "std"), [(1, 0.7), (1, 1), (1, 3), (2, 1), (3, 2)])
def test_select_fits_one_component_to_rounded_gaussian(d, std):
    X = np.round(std * np.random.default_rng(d).normal(size=(1000, d)))
    selection = mixtura.select(X)
    assert (selection.best.k, selection.elbow) == (1, 1)


@pytest.mark.parametrize("seed", range(5))
def test_select_adds_no_component_for_duplicates_of_one_row(seed):
    X = make_blobs(seed=seed)
    radii = np.hypot(X[:80, 0], X[:80, 1])
    peripheral_row = X[np.argsort(radii)[-5]]
    selection = mixtura.select(np.r_[X, np.tile(peripheral_row, (15, 1))])
    assert selection.best.k == 3
    assert "15 " in find_note(selection.best.notes, DiagnosticKind.EXCESS_DUPLICATES)
    for bic, status in zip(selection.table["bic"], selection.table["status"], strict=True):
        assert status.endswith("passed over as degenerate") == (bic < selection.best.bic)


def test_select_adds_component_for_point_mass():
    best = mixtura.select(make_zero_inflated_data()).best
    assert best.mixture.weights == pytest.approx([0.7, 0.3])


@pytest.mark.parametrize("covariance", ["all", "diag"])
@pytest.mark.parametrize("slopes", [[0, 0], [1, 0], [2, -3]])
def test_constant_or_collinear_column_shifts_all_criteria_equally(slopes, covariance):
    X = make_blobs(rows_per_blob=60)
    X_extended = np.c_[X, 5 + X @ slopes]
    expected = mixtura.select(X, covariance=covariance)
    actual = mixtura.select(X_extended, covariance=covariance)
    assert (actual.best.covariance, actual.best.k) == (expected.best.covariance, 3)
    assert np.ptp(np.subtract(actual.table["bic"], expected.table["bic"])) < 1e-3
    log_densities = logsumexp(compute_log_joint(actual.best.mixture, X_extended), axis=1)
    assert actual.best.log_likelihood == pytest.approx(log_densities.sum(), rel=1e-6)


@pytest.mark.parametrize("true_fraction", [0.02, 0.3])
def test_select_adds_no_component_for_independent_binary_column(true_fraction):
    binary_column = np.random.default_rng(1).random(450) < true_fraction
    selection = mixtura.select(np.c_[make_blobs(rows_per_blob=150), binary_column])
    assert (selection.best.k, selection.elbow) == (3, 3)


def test_far_outlier_adds_one_component_and_leaves_others_unchanged():
    X, _ = make_clusters(400, 3, 3, seed=1, separation=12)
    expected = mixtura.select(X).best
    actual = mixtura.select(np.r_[X, [[1e4, 0, 0]]]).best
    assert (actual.covariance, actual.k) == (expected.covariance, 4)
    np.testing.assert_allclose(actual.mixture.means[:3], expected.mixture.means, atol=1e-3)


def test_select_rejects_spurious_component_with_lower_bic():
    X = make_spurious_cluster_data()
    spurious_fit = mixtura.fit(X, 2, init=np.repeat([0, 1], [100, 3]))
    best = mixtura.select(X, starts=30).best
    assert spurious_fit.bic < best.bic
    assert best.k == 1


@pytest.mark.parametrize(
    ("gains", "expected_elbow"),
    [
        ([900, 500, 400, 3, 2], 4),
        ([9000, 300, 300, 300, 1], 5),  # The largest gain does not determine the elbow.
        ([2, 500, 1, 2], 3),
        ([3, 2, 4], 1),
        ([400, 380, 350], 4),  # The curve never flattens.
        ([], 1),
    ],
)
def test_find_elbow_returns_last_k_with_large_gain(gains, expected_elbow):
    log_likelihoods = np.cumsum([0, *gains])
    scores_by_k = {
        k: Scores(n_rows=1000, n_parameters=3 * k, log_likelihood=log_likelihood, entropy=0)
        for k, log_likelihood in enumerate(log_likelihoods, start=1)
    }
    assert find_elbow(scores_by_k) == expected_elbow


@pytest.mark.parametrize(("n", "d"), [(30, 20), (60, 40), (12, 5), (9, 3)])
def test_select_fits_one_component_to_small_high_dimensional_sample(n, d):
    datasets = [np.random.default_rng(seed).normal(size=(n, d)) for seed in range(5)]
    selected_k_values = [mixtura.select(X).best.k for X in datasets]
    assert np.median(selected_k_values) == 1
    assert max(selected_k_values) <= n / 3


@pytest.mark.parametrize(
    "points", [[[0], [100]], [[0, 0], [10, 0], [0, 10]], np.random.default_rng(0).random((4, 6))]
)
def test_select_fits_one_point_mass_per_repeated_point(points):
    best = mixtura.select(np.repeat(points, 50, axis=0)).best
    actual = np.sort(best.mixture.means, axis=0)
    np.testing.assert_allclose(actual, np.sort(points, axis=0), atol=1e-9)


def test_select_adds_no_component_when_all_rows_are_duplicated():
    best = mixtura.select(np.tile(make_blobs(rows_per_blob=100), (10, 1))).best
    assert (best.covariance, best.k) == ("EII", 3)
    assert DiagnosticKind.DUPLICATE_ROWS in get_kinds(best.notes)


def test_bic_of_equivariant_structures_is_invariant_to_column_scales():
    X = load_wine().data
    scales = 10.0 ** np.arange(-6, 7)  # The product is 1, so the log-Jacobian is 0.
    expected = mixtura.select(X, range(1, 5), covariance=SCALE_EQUIVARIANT_COVARIANCES)
    actual = mixtura.select(X * scales, range(1, 5), covariance=SCALE_EQUIVARIANT_COVARIANCES)
    assert actual.table["bic"] == pytest.approx(expected.table["bic"], abs=0.1)
