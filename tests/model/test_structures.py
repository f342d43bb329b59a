"""The 14 covariance structures agree with mclust, SciPy and their definitions."""

import numpy as np
import pytest
from scipy.linalg import expm
from sklearn.datasets import load_iris, load_wine

import mixtura
from mixtura.model.structures import STRUCTURE_ALIASES, STRUCTURES
from tests.mclust import FITS_FROM_TRUE_LABELS
from tests.support import (
    ALL_COVARIANCES,
    SCALE_EQUIVARIANT_COVARIANCES,
    assert_all_close,
    assert_fits_identical,
    assert_has_structure,
    compute_log_joint,
    get_parameters,
    make_clusters,
)

DATASETS = {"iris": load_iris(return_X_y=True), "wine": load_wine(return_X_y=True)}
ITERATIVE_STRUCTURES = ["VEI", "VEE", "EVE", "VVE", "VEV"]
every_structure = pytest.mark.parametrize("name", ALL_COVARIANCES)


def compute_complete_log_likelihood(mixture, X, labels):
    return compute_log_joint(mixture, X)[np.arange(len(X)), labels].sum()


def run_m_step(X, labels, name, **options):
    return mixtura.fit(X, labels.max() + 1, covariance=name, init=labels, max_iter=0, **options)


def perturb_covariances(covariances, name, rng, scale):
    """Return random covariances of the structure `name`, within about `scale` of `covariances`."""
    k, d, _ = covariances.shape
    volume, shape, orientation = name
    if orientation == "V":
        variances, axes = np.linalg.eigh(covariances)
    else:
        _, shared_axes = np.linalg.eigh(np.tensordot(rng.random(k), covariances, 1))
        axes = np.eye(d) if orientation == "I" else shared_axes
        variances = np.einsum("ba,kbc,ca->ka", axes, covariances, axes)

    def draw_perturbation(constraint, *dimensions):
        values = scale * rng.normal(size=(k if constraint == "V" else 1, *dimensions))
        return np.zeros_like(values) if constraint == "I" else values

    log_volumes = draw_perturbation(volume, 1)
    log_shapes = draw_perturbation(shape, d)
    angles = draw_perturbation(orientation, d, d)
    variances = variances * np.exp(log_volumes + log_shapes - log_shapes.mean(1, keepdims=True))
    axes = axes @ expm(angles - angles.mT)
    return axes * variances[:, None] @ axes.mT


@pytest.mark.parametrize(("dataset", "name"), FITS_FROM_TRUE_LABELS)
def test_m_step_and_em_from_true_labels_match_mclust(dataset, name):
    X, labels = DATASETS[dataset]
    expected = FITS_FROM_TRUE_LABELS[dataset, name]
    initial = run_m_step(X, labels, name)
    converged = mixtura.fit(X, 3, covariance=name, init=labels, shrinkage=0)
    complete_log_likelihood = compute_complete_log_likelihood(initial.mixture, X, labels)
    assert initial.n_parameters == expected.n_parameters
    assert complete_log_likelihood > expected.complete_log_likelihood - 1e-7
    assert converged.log_likelihood > expected.converged_log_likelihood - 1e-6
    if name not in ITERATIVE_STRUCTURES:
        assert initial.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-7)
    if name != "VVE":  # mclust does not reach the maximum.
        assert converged.log_likelihood == pytest.approx(
            expected.converged_log_likelihood, abs=1e-4
        )


@every_structure
def test_has_iterative_m_step_identifies_five_structures(name):
    assert STRUCTURES[name].has_iterative_m_step == (name in ITERATIVE_STRUCTURES)


@every_structure
def test_m_step_is_local_maximum_within_structure(name):
    X, labels = make_clusters(300, 4, 3, seed=5)
    mixture = run_m_step(X, labels, name).mixture
    assert_has_structure(mixture.covariances, name)
    maximum = compute_complete_log_likelihood(mixture, X, labels)
    rng = np.random.default_rng(0)
    for _ in range(10):
        covariances = perturb_covariances(mixture.covariances, name, rng, 1e-4)
        assert_has_structure(covariances, name)
        perturbed = mixtura.Mixture(mixture.weights, mixture.means, covariances)
        assert compute_complete_log_likelihood(perturbed, X, labels) < maximum


def test_nested_structure_has_lower_likelihood_and_fewer_parameters():
    X, labels = make_clusters(300, 4, 3, seed=2)
    fits = {name: run_m_step(X, labels, name) for name in STRUCTURES}
    log_likelihoods = {
        name: compute_complete_log_likelihood(fit.mixture, X, labels) for name, fit in fits.items()
    }
    nested_pairs = [
        (inner, outer)
        for inner in STRUCTURES
        for outer in STRUCTURES
        if inner != outer and STRUCTURES[inner].is_nested_in(STRUCTURES[outer])
    ]
    assert ("EVE", "EVV") in nested_pairs
    assert ("EVE", "VEV") not in nested_pairs
    for inner, outer in nested_pairs:
        assert log_likelihoods[inner] < log_likelihoods[outer]
        assert fits[inner].n_parameters < fits[outer].n_parameters


@pytest.mark.parametrize(("alias", "name"), STRUCTURE_ALIASES.items())
def test_sklearn_alias_gives_identical_fit(alias, name):
    X, _ = make_clusters(200, 3, 2, separation=6)
    assert_fits_identical(mixtura.fit(X, 2, covariance=alias), mixtura.fit(X, 2, covariance=name))


@pytest.mark.parametrize("name", SCALE_EQUIVARIANT_COVARIANCES)
def test_fit_is_equivariant_to_column_scales(name):
    X, labels = make_clusters(300, 3, 3, separation=5)
    scales = np.array([1e-9, 1, 1e12])
    expected = mixtura.fit(X, 3, covariance=name, init=labels).mixture.covariances
    scaled = mixtura.fit(X * scales, 3, covariance=name, init=labels).mixture.covariances
    assert_all_close([scaled / np.outer(scales, scales)], [expected], 1e-4)


@pytest.mark.parametrize("name", ["EVE", "VVE", "EEV", "VEV"])
def test_orientation_is_accurate_for_extreme_column_scales(name):
    """With one component, each of these structures gives the sample covariance."""
    X = make_clusters(300, 5, 1)[0] * [1e3, 1e-12, 1, 1e12, 1e-5]
    covariance = mixtura.fit(X, 1, covariance=name).mixture.covariances[0]
    stds = X.std(0)
    assert_all_close([covariance / np.outer(stds, stds)], [np.corrcoef(X.T)], 1e-9)


@pytest.mark.parametrize("name", ["EVE", "VVE"])
def test_shared_orientation_is_found_if_pooled_covariance_is_spherical(name):
    jitter = np.repeat([[0.0], [0.01]], 4, 0)
    cluster = np.array([[3.0, 3.0], [-3, -3], [1, -1], [-1, 1]] * 2) + jitter
    X = np.r_[cluster, cluster * [1, -1] + 50]
    labels = np.arange(16) // 8
    actual = run_m_step(X, labels, name, ridge=0).mixture.covariances
    expected = run_m_step(X, labels, "VVV", ridge=0).mixture.covariances
    assert_all_close([actual], [expected], 1e-6)


@every_structure
def test_initial_mixture_is_projected_onto_structure(name):
    X, labels = make_clusters(300, 4, 3)
    constrained = run_m_step(X, labels, name).mixture
    unconstrained = run_m_step(X, labels, "VVV").mixture
    unchanged = mixtura.fit(X, 3, covariance=name, init=constrained, max_iter=0).mixture
    projected = mixtura.fit(X, 3, covariance=name, init=unconstrained, max_iter=0).mixture
    assert_all_close(get_parameters(unchanged), get_parameters(constrained), 1e-7)
    assert_has_structure(projected.covariances, name)


@every_structure
def test_regularization_preserves_structure(name):
    X, labels = make_clusters(200, 3, 2, separation=8)
    ridge_fit = mixtura.fit(X, 2, covariance=name, init=labels, ridge=0.5)
    outlier_fit = mixtura.fit(np.r_[X, [[900, 0, 0]]], 3, covariance=name)
    assert_has_structure(ridge_fit.mixture.covariances, name)
    assert_has_structure(outlier_fit.mixture.covariances, name)
    assert outlier_fit.mixture.weights[-1] == pytest.approx(1 / 201)


@every_structure
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_search_reaches_optimum_of_true_labels(name, dtype):
    X, labels = make_clusters(600, 3, 5, seed=3, separation=14)
    actual = mixtura.fit(X.astype(dtype), 5, covariance=name, init="search")
    expected = mixtura.fit(X.astype(dtype), 5, covariance=name, init=labels)
    assert actual.log_likelihood > expected.log_likelihood - 0.1


@every_structure
def test_univariate_fit_depends_only_on_volume_constraint(name):
    X, labels = make_clusters(200, 1, 3, separation=6)
    actual = mixtura.fit(X, 3, covariance=name, init=labels)
    expected = mixtura.fit(X, 3, covariance=name[0] + "II", init=labels)
    assert actual.n_parameters == expected.n_parameters
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=1e-6)


@every_structure
def test_fit_with_more_columns_than_rows_generalizes(name):
    X_train, X_test = np.random.default_rng(0).normal(size=(2, 20, 30))
    mixture = mixtura.fit(X_train, 2, covariance=name).mixture
    assert mixture.logpdf(X_test).mean() > -60  # The true distribution gives −42.6.
