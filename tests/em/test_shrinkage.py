"""Routine shrinkage: its estimate and fade, a fixed amount, and the effective parameters."""

from itertools import pairwise

import numpy as np
import pytest
from scipy.special import softmax

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.em.shrinkage import (
    choose_shrinkage_count,
    compute_fade,
    count_ample_rows,
    count_effective_parameters,
)
from mixtura.model.structures import STRUCTURES_BY_NAME
from tests.support import (
    ALL_COVARIANCES,
    assert_fits_identical,
    assert_has_structure,
    assert_nondecreasing,
    compute_log_joint,
    find_note,
    get_kinds,
    make_clusters,
    parse_indices,
)

OVERLAPPING_ROWS, _ = make_clusters(300, 4, 3, separation=3)


def make_correlation_matrix(d, correlation):
    return correlation ** np.abs(np.subtract.outer(range(d), range(d)))


def make_separated_clusters(cluster_size, d, k, correlation=0.0, seed=0):
    """Return rows that cycle through `k` distant clusters, and the `Mixture` that they are from."""
    rng = np.random.default_rng(seed)
    means = rng.normal(0, 7, (k, d))
    covariance = make_correlation_matrix(d, correlation)
    offsets = rng.normal(size=(cluster_size * k, d)) @ np.linalg.cholesky(covariance).T
    truth = mixtura.Mixture(np.full(k, 1 / k), means, np.tile(covariance, (k, 1, 1)))
    return np.tile(means, (cluster_size, 1)) + offsets, truth


def compute_moments(mixture, rows):
    """Return the weights and covariances of `rows` under the responsibilities of `mixture`."""
    responsibilities = softmax(compute_log_joint(mixture, rows), axis=1).T
    covariances = [np.cov(rows.T, aweights=weights, bias=True) for weights in responsibilities]
    return responsibilities.mean(1), np.array(covariances)


def compute_expected_covariances(mixture, rows, shrinkage, covariance="full"):
    weights, covariances = compute_moments(mixture, rows)
    identity = np.eye(rows.shape[1])
    target = identity * np.average(covariances, 0, weights)
    shrunk = (1 - shrinkage) * covariances + shrinkage * target
    if covariance == "tied":
        return np.broadcast_to(np.average(shrunk, 0, weights), shrunk.shape)
    if covariance == "spherical":
        return identity * np.einsum("kaa->k", shrunk)[:, None, None] / len(identity)
    return identity * shrunk if covariance == "diag" else shrunk


# The functions of eigenvalues


@pytest.mark.parametrize("d", [2, 5, 30, 384])
def test_fade_is_continuous_convex_and_zero_from_ample_rows(d):
    row_counts = np.linspace(0, count_ample_rows(d), 20_001)

    fades = np.array([compute_fade(row_count, d) for row_count in row_counts])

    assert (fades[0], fades[-1], compute_fade(1e9, d)) == (1, 0, 0)
    assert -1e-3 < np.diff(fades).min() <= np.diff(fades).max() < 0
    assert np.diff(fades, 2).min() > -1e-12


def test_zero_eigenvalues_may_be_omitted():
    rows = make_separated_clusters(10, 40, 1, 0.9)[0]
    eigenvalues = np.linalg.svd(rows - rows.mean(0), compute_uv=False) ** 2
    padded = np.r_[eigenvalues, np.zeros(30)]

    count = choose_shrinkage_count(eigenvalues, 10, 40)

    assert count == pytest.approx(choose_shrinkage_count(padded, 10, 40))
    expected = count_effective_parameters(padded, 10, count, 40)
    assert count_effective_parameters(eigenvalues, 10, count, 40) == pytest.approx(expected)


def test_effective_parameters_fall_from_all_to_none():
    eigenvalues = np.geomspace(1, 100, 6)

    counts = [count_effective_parameters(eigenvalues, 50, nu, 6) for nu in (0, 1e-9, 1, 50, 1e12)]

    assert counts == sorted(counts, reverse=True)
    assert counts[:2] + counts[-1:] == pytest.approx([21, 21, 0], abs=1e-6)


# The estimated amount


@pytest.mark.parametrize("correlation", [0, 0.9])
@pytest.mark.parametrize(("k", "covariance"), [(1, "full"), (3, "full"), (3, "tied")])
def test_more_rows_do_not_predict_worse(k, covariance, correlation):
    d = 20
    ample_rows = count_ample_rows(d)
    sizes = np.array([d // 2, d, d + 3, 2 * d, 4 * d, ample_rows - 1, ample_rows + 3])
    sizes = sizes // k + 1 if covariance == "tied" else sizes
    log_densities = np.zeros((5, len(sizes)))
    for seed in range(len(log_densities)):
        rows, truth = make_separated_clusters(sizes[-1], d, k, correlation, seed)
        held_out_rows = truth.sample(2000, seed=100 + seed)
        for i, size in enumerate(sizes):
            fit = mixtura.fit(rows[: size * k], k, covariance=covariance)
            log_densities[seed, i] = fit.mixture.logpdf(held_out_rows).mean()

    means = log_densities.mean(0)
    assert (means > np.maximum.accumulate(means) - 0.25).all()


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_ample_rows_give_maximum_likelihood(covariance):
    rows, _ = make_separated_clusters(count_ample_rows(6) + 1, 6, 2)

    fit = mixtura.fit(rows, 2, covariance=covariance)

    assert_fits_identical(fit, mixtura.fit(rows, 2, covariance=covariance, shrinkage=0))
    assert fit.n_parameters == STRUCTURES_BY_NAME[covariance].count_parameters(2, 6)
    assert not fit.notes


@pytest.mark.parametrize("options", [{"ridge": 0}, {"ridge": 0.5}, {"shrinkage": 0}], ids=str)
def test_explicit_regularization_disables_estimate(options):
    rows, _ = make_separated_clusters(24, 20, 1)

    fit = mixtura.fit(rows, 1, **options)

    expected = np.cov(rows.T, bias=True) + options.get("ridge", 0) * np.eye(20)
    assert fit.mixture.covariances[0] == pytest.approx(expected, abs=1e-12)
    assert fit.n_parameters == 230


def test_estimate_is_reported_but_is_no_degeneracy():
    rows, _ = make_separated_clusters(300, 10, 2)
    rows = np.r_[rows[::2], rows[1:60:2]]

    fit = mixtura.fit(rows, 2)

    assert len(fit.notes) == 1
    note = find_note(fit.notes, DiagnosticKind.ESTIMATED_SHRINKAGE)
    assert parse_indices(note, "component") == [1]
    assert fit.mixture.covariances[0] == pytest.approx(np.cov(rows[:300].T, bias=True))


@pytest.mark.parametrize(("scale", "correlation"), [(0.01, 0), (1, 0.999)])
def test_narrow_or_correlated_component_is_barely_shrunk(scale, correlation):
    broad_rows, _ = make_separated_clusters(300, 10, 1)
    narrow_rows = scale * make_separated_clusters(50, 10, 1, correlation, seed=1)[0] + 100

    fit = mixtura.fit(np.r_[broad_rows, narrow_rows], 2)

    sample_covariance = np.cov(narrow_rows.T, bias=True)
    ratios = np.linalg.eigvals(np.linalg.solve(sample_covariance, fit.mixture.covariances[1]))
    assert ratios.real.min() > 0.99
    assert np.median(ratios.real) < 1.2


def test_estimate_is_equivariant_to_column_scales():
    rows, _ = make_separated_clusters(25, 8, 2, 0.6)
    scales = np.geomspace(1e-3, 1e3, 8)
    init = np.arange(50) % 2

    scaled = mixtura.fit(rows * scales, 2, init=init).mixture.covariances

    expected = mixtura.fit(rows, 2, init=init).mixture.covariances
    assert scaled / np.outer(scales, scales) == pytest.approx(expected)


def test_small_component_does_not_distort_shared_shape():
    rows, _ = make_separated_clusters(300, 8, 1, 0.9999)
    rows = np.r_[rows, rows[:1] + 1000]

    fit = mixtura.fit(rows, 2, covariance="VEE", init=np.arange(301) // 300)

    assert DiagnosticKind.COVARIANCE_SHRINKAGE in get_kinds(fit.notes)
    expected = np.linalg.eigvalsh(np.cov(rows[:300].T, bias=True))
    assert np.linalg.eigvalsh(fit.mixture.covariances[0]) == pytest.approx(expected, rel=0.25)


def test_degenerate_component_does_not_exempt_others_from_estimate():
    rows, _ = make_separated_clusters(30, 12, 2, 0.3)
    labels = np.r_[np.arange(60) % 2, 2]

    fit = mixtura.fit(np.r_[rows, rows[:1] + 50], 3, covariance="VVE", init=labels)

    note = find_note(fit.notes, DiagnosticKind.ESTIMATED_SHRINKAGE)
    assert parse_indices(note, "component") == [0, 1]


# A fixed amount


@pytest.mark.parametrize("shrinkage", [0.01, 0.4, 1])
@pytest.mark.parametrize("covariance", ["full", "tied", "diag", "spherical"])
def test_fixed_shrinkage_holds_at_returned_solution(covariance, shrinkage):
    fit = mixtura.fit(OVERLAPPING_ROWS, 3, covariance=covariance, shrinkage=shrinkage)

    expected = compute_expected_covariances(fit.mixture, OVERLAPPING_ROWS, shrinkage, covariance)
    assert fit.mixture.covariances == pytest.approx(expected, abs=1e-4)
    assert fit.converged
    assert not fit.notes


@pytest.mark.parametrize("shrinkage", [None, 0.4, 1])
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_history_is_nondecreasing(covariance, shrinkage):
    rows, _ = make_clusters(70, 6, 2, separation=1)
    options = {"covariance": covariance, "shrinkage": shrinkage, "init": np.arange(70) // 35}

    converged_fit = mixtura.fit(rows, 2, **options)
    truncated_fit = mixtura.fit(rows, 2, tol=0, max_iter=10, **options)

    assert (np.diff(converged_fit.history) > -1e-7).all()
    assert_nondecreasing(truncated_fit.history, 1e-7)


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_shrinkage_of_one_gives_tied_diagonal_model(covariance):
    tied_covariance = "EII" if STRUCTURES_BY_NAME[covariance].is_spherical else "EEI"
    expected = mixtura.fit(OVERLAPPING_ROWS, 3, covariance=tied_covariance)

    fit = mixtura.fit(OVERLAPPING_ROWS, 3, covariance=covariance, shrinkage=1)

    assert_has_structure(fit.mixture.covariances, tied_covariance)
    assert fit.n_parameters == expected.n_parameters
    assert fit.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-5)


SOLVERS = {
    "select": lambda rows: mixtura.select(rows, [3], covariance="full", shrinkage=0.4).best.mixture,
    "fit_many": lambda rows: mixtura.fit_many([rows], 3, shrinkage=0.4)[0].mixture,
    "sgd": lambda rows: mixtura.fit(rows, 3, method="sgd", shrinkage=0.4).mixture,
    "plain EM": lambda rows: (
        mixtura.GaussianMixture(3, shrinkage=0.4, tol=1e-7, init_params="kmeans", random_state=0)
        .fit(rows)
        .mixture_
    ),
}


@pytest.mark.parametrize("solver", SOLVERS)
def test_every_solver_applies_fixed_shrinkage(solver):
    rows, _ = make_clusters(20_000, 3, 3, separation=5)

    mixture = SOLVERS[solver](rows)

    expected = compute_expected_covariances(mixture, rows, 0.4)
    assert mixture.covariances == pytest.approx(expected, abs=0.05 if solver == "sgd" else 1e-3)


def test_fixed_shrinkage_adds_to_ridge_and_spares_fixed_covariance():
    rows, _ = make_separated_clusters(40, 3, 2, 0.8)
    fixed = {"covariances": [np.nan, 2.0]}

    mixture = mixtura.fit(rows, 2, shrinkage=0.4, ridge=0.1, fixed=fixed).mixture

    expected = compute_expected_covariances(mixture, rows, 0.4)[0] + 0.1 * np.eye(3)
    assert mixture.covariances == pytest.approx(np.array([expected, 2 * np.eye(3)]))


# Criteria


def test_parameter_count_falls_with_shrinkage():
    counts = [mixtura.fit(OVERLAPPING_ROWS, 3, shrinkage=s).n_parameters for s in (0, 0.3, 0.7, 1)]

    assert all(type(count) is int for count in counts)
    assert all(first > second for first, second in pairwise(counts))


@pytest.mark.parametrize(("d", "cluster_size", "k"), [(10, 10, 3), (30, 30, 6), (60, 20, 3)])
def test_criteria_find_clear_clusters_with_few_rows(d, cluster_size, k):
    rows, _ = make_separated_clusters(cluster_size, d, k)

    selection = mixtura.select(rows, covariance="full")

    assert selection.best.k == k
    assert min(range(1, k + 3), key=lambda count: mixtura.fit(rows, count).bic) == k


@pytest.mark.parametrize("correlation", [0, 0.7])
@pytest.mark.parametrize(("d", "row_count"), [(10, 30), (30, 30), (30, 64), (30, 200)])
def test_one_gaussian_with_few_rows_is_one_cluster(d, row_count, correlation):
    rows, _ = make_separated_clusters(row_count, d, 1, correlation)

    assert mixtura.select(rows, covariance="full").best.k == 1
