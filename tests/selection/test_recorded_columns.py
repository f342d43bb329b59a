"""Levels and clipped values earn no component, while real clusters in such columns do."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import find_note, get_kinds

N = 1000
K_VALUES = range(1, 6)
COVARIANCES = ["EII", "VVI", "EEE", "VVV"]


def make_latent_values(rng, d, correlation=0.6):
    common = np.sqrt(correlation) * rng.normal(size=(N, 1))
    return common + np.sqrt(1 - correlation) * rng.normal(size=(N, d))


def make_ratings(rng):
    return np.round(3.6 + 1.2 * make_latent_values(rng, 3)).clip(1, 5)


def make_scale_means(rng):
    item_counts = np.where(rng.random((N, 2)) < 0.05, 4, 5)
    return (np.round((3 + 0.7 * make_latent_values(rng, 2)) * item_counts) / item_counts).clip(1, 4)


def impute_means(values, rng):
    return np.where(rng.random(values.shape) < 0.1, values.mean(0), values)


UNCLUSTERED_COLUMNS = {
    "floor": lambda rng: make_latent_values(rng, 2).clip(0.2),
    "floor_and_ceiling": lambda rng: 7 + make_latent_values(rng, 2).clip(-1, 1.5),
    "ratings": make_ratings,
    "imputed_ratings": lambda rng: impute_means(make_ratings(rng), rng),
    "scale_means": make_scale_means,
    "poisson": lambda rng: rng.poisson([0.5, 3], (N, 2)),
    "overdispersed": lambda rng: rng.negative_binomial(1, 0.15, (N, 2)),
    "zero_inflated": lambda rng: rng.poisson(3, (N, 2)) * (rng.random((N, 2)) < 0.4),
    "flags": lambda rng: rng.random((N, 3)) < [0.02, 0.1, 0.5],
}
CLUSTERED_DATA = {
    "counts": lambda rng, z: rng.poisson(2 + 18 * z),
    "flags": lambda rng, z: rng.random((N, 8)) < 0.1 + 0.8 * z[:, None],
    "flag_and_measurement": lambda rng, z: np.c_[z, 4 * z + rng.normal(size=N)],
    "ratings": lambda rng, z: np.round(rng.normal(2 + 2 * z[:, None], 0.7, (N, 5))).clip(1, 5),
    "point_mass": lambda rng, z: np.c_[z * rng.normal(50, 10, N), rng.normal(size=N)],
    "floor": lambda rng, z: rng.normal(6 * z[:, None], 1, (N, 2)).clip(0),
    "cluster_below_floor": lambda rng, z: rng.normal(np.outer(z, [5, 6]) - [4, 0]).clip([0, -9]),
}


def make_clusters_with_columns(name):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=N)
    measurements = 8 * np.eye(3)[labels] + rng.normal(size=(N, 3))
    return np.c_[measurements, UNCLUSTERED_COLUMNS[name](rng)], labels


@pytest.mark.parametrize("name", UNCLUSTERED_COLUMNS)
def test_select_fits_one_component_to_one_population(name):
    X = UNCLUSTERED_COLUMNS[name](np.random.default_rng(1))
    assert mixtura.select(X, K_VALUES, covariance=COVARIANCES).best.k == 1


@pytest.mark.parametrize("name", UNCLUSTERED_COLUMNS)
def test_unrelated_columns_do_not_change_clusters(name):
    X, labels = make_clusters_with_columns(name)
    for fit in mixtura.fit(X, 3), mixtura.select(X, K_VALUES, covariance=COVARIANCES).best:
        assert fit.k == 3
        assert adjusted_rand_score(labels, fit.mixture.predict(X)) > 0.99
        assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(X).sum())


@pytest.mark.parametrize("name", ["floor", "overdispersed"])
@pytest.mark.parametrize("variant", ["weights", "missing", "cv"])
def test_unrelated_columns_do_not_change_k_under_other_options(name, variant):
    X, _ = make_clusters_with_columns(name)
    rng = np.random.default_rng(2)
    options = {"weights": {"weights": rng.uniform(0.5, 2, N)}, "cv": {"criterion": "cv"}}
    if variant == "missing":
        X[rng.random(X.shape) < 0.05] = np.nan
    selection = mixtura.select(X, K_VALUES, covariance=["EEE", "VVV"], **options.get(variant, {}))
    assert selection.best.k == 3


@pytest.mark.parametrize("name", CLUSTERED_DATA)
def test_select_finds_clusters_in_discrete_or_clipped_columns(name):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=N)
    X = CLUSTERED_DATA[name](rng, labels).astype(np.float64)

    best = mixtura.select(X, K_VALUES, covariance=COVARIANCES).best

    assert best.k == 2
    assert adjusted_rand_score(labels, best.mixture.predict(X)) > 0.9


def test_fit_does_not_collapse_onto_clipping_limit():
    values = np.random.default_rng(0).normal(size=N).clip(0)

    fit = mixtura.fit(values, 2)

    assert fit.mixture.variances.min() > values.var() / 5
    assert "censoring='auto'" in find_note(fit.notes, DiagnosticKind.CLIPPED_COLUMN)
    assert DiagnosticKind.SINGLE_LEVEL_COMPONENT in get_kinds(fit.notes)
    assert DiagnosticKind.POINT_MASS not in get_kinds(fit.notes)


def test_adjustment_reason_names_clipping():
    X = UNCLUSTERED_COLUMNS["floor"](np.random.default_rng(0))
    reasons = mixtura.select(X, [3], covariance="EEE").table["adjustment_reason"]
    assert "clipping" in reasons[0]


@pytest.mark.parametrize("name", ["flags", "poisson", "floor"])
def test_unrelated_columns_do_not_change_variational_clusters(name):
    X, labels = make_clusters_with_columns(name)
    mixture = mixtura.fit(X, 8, method="variational").mixture
    assert adjusted_rand_score(labels, mixture.predict(X)) > 0.99
