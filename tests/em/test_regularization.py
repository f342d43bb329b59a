"""Finite data always has a fit: exact if non-degenerate, otherwise regularized with a note."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.datasets import load_iris, load_wine
from sklearn.metrics import adjusted_rand_score

import mixtura
from mixtura._utils.messages import DiagnosticKind, RowIndex
from tests.support import (
    ALL_METHODS,
    LIKELIHOOD_METHODS,
    PLAIN_EM_OPTIONS,
    SKLEARN_COVARIANCES,
    assert_all_close,
    assert_nondecreasing,
    find_note,
    get_kinds,
    is_regularized,
    make_clusters,
    parse_indices,
)

X, LABELS = make_clusters(400, 2, 3, separation=30)
UNIT_STEP_QUANTIZATION_VARIANCE = 1 / 12

DEGENERATE_TRANSFORMS = {
    "constant_column": lambda X: np.c_[X, np.full(len(X), 7.0)],
    "duplicate_column": lambda X: np.c_[X, X[:, 0]],
    "sum_of_columns": lambda X: np.c_[X, X.sum(1)],
    "two_distinct_rows": lambda X: X[np.arange(len(X)) % 2],
    "one_distinct_row": np.zeros_like,
    "rounded": np.round,
    "outlier": lambda X: np.r_[X, X[:1] * 1e6],
    "zero_inflated": lambda X: np.where(np.arange(len(X))[:, None] % 3 > 0, X, 0.0),
    "high_dimensional": lambda X: np.sin(X[:, :1] * np.arange(1, 80)),
    "five_rows": lambda X: X[:5],
}


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
def test_empty_component_is_reinitialized(covariance, method):
    init = mixtura.Mixture(np.full(3, 1 / 3), [X[0], X[1], [1e4, 1e4]], np.ones((3, 2)))

    fit = mixtura.fit(X, 3, covariance=covariance, method=method, init=init)

    assert adjusted_rand_score(LABELS, fit.mixture.predict(X)) == 1
    assert fit.notes[0].kind == DiagnosticKind.REINITIALIZED_COMPONENT


@settings(max_examples=300)
@given(
    transform_name=st.sampled_from(list(DEGENERATE_TRANSFORMS)),
    d=st.integers(1, 6),
    k=st.integers(1, 5),
    covariance=st.sampled_from(SKLEARN_COVARIANCES),
    method=st.sampled_from(ALL_METHODS),
    init=st.sampled_from(["search", "kmeans", "random"]),
    dtype=st.sampled_from([np.float64, np.float32]),
    scale=st.sampled_from([1e-20, 1, 1e20]),
)
def test_fit_on_degenerate_data_has_finite_log_likelihood(
    transform_name, d, k, covariance, method, init, dtype, scale
):
    transform = DEGENERATE_TRANSFORMS[transform_name]
    rows = (transform(make_clusters(60, d, 2)[0]) * scale).astype(dtype)

    fit = mixtura.fit(rows, k, covariance=covariance, method=method, init=init, starts=1)

    expected = fit.mixture.logpdf(rows.astype(np.float64)).sum()
    assert np.isfinite(expected)
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-4, abs=0.01)


@pytest.mark.parametrize("n", [30, 1000])
def test_covariance_of_smooth_spectra_is_numerically_invertible(n):
    peak_positions = np.random.default_rng(0).random((n, 1))
    spectra = np.exp(-10 * (np.linspace(0, 1, 100) - peak_positions) ** 2)

    mixture = mixtura.fit(spectra, 2, starts=1).mixture

    stds = np.sqrt(mixture.variances)
    correlations = mixture.covariances / stds[:, None] / stds[:, :, None]
    assert np.linalg.eigvalsh(correlations).min() > 1e-12


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("k", [2, 3, 4, 5])
@pytest.mark.parametrize("load_dataset", [load_iris, load_wine])
def test_nondegenerate_fit_is_fixed_point_of_plain_em(load_dataset, k, covariance):
    rows = load_dataset().data

    fit = mixtura.fit(rows, k, covariance=covariance, shrinkage=0)

    refit = mixtura.fit(
        rows, k, covariance=covariance, init=fit.mixture, max_iter=1, **PLAIN_EM_OPTIONS
    )
    assert not is_regularized(fit)
    assert refit.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-5)


def test_near_collinear_quantized_columns_are_not_regularized():
    rng = np.random.default_rng(0)
    dose = 50.0 * rng.integers(3, size=300)
    rows = np.c_[dose, 2 * dose + rng.normal(size=300), rng.random(300) < 0.03]

    fit = mixtura.fit(rows, 1)

    assert fit.notes == ()
    assert_all_close([fit.mixture.covariances[0]], [np.cov(rows.T, bias=True)], 1e-10)


@pytest.mark.parametrize("covariance", ["full", "tied"])
@pytest.mark.parametrize("repeat_count", [1, 3])
@pytest.mark.parametrize("k", [1, 2])
def test_shrinkage_generalizes_with_more_columns_than_rows(k, repeat_count, covariance):
    X_train, X_test = np.split(np.random.default_rng(0).normal(size=(540, 100)), [40])

    fit = mixtura.fit(X_train.repeat(repeat_count, 0), k, covariance=covariance)

    assert fit.mixture.logpdf(X_test).mean() > -150  # The true distribution scores −142.
    assert DiagnosticKind.COVARIANCE_SHRINKAGE in get_kinds(fit.notes)


def test_shrinkage_preserves_strong_correlations():
    rng = np.random.default_rng(0)
    low_rank = rng.normal(size=(540, 3)) @ rng.normal(size=(3, 100))
    X_train, X_test = np.split(low_rank + rng.normal(size=(540, 100)) / 10, [40])

    full_mixture = mixtura.fit(X_train, 1, covariance="full").mixture
    diagonal_mixture = mixtura.fit(X_train, 1, covariance="diag").mixture

    assert full_mixture.logpdf(X_test).mean() > diagonal_mixture.logpdf(X_test).mean() + 150


@pytest.mark.parametrize("cluster_size", [20, 100, 130])
def test_fit_recovers_clusters_with_size_near_dimension(cluster_size):
    labels = np.arange(3).repeat(cluster_size)
    rows = np.random.default_rng(0).normal(size=(len(labels), 100)) + 8 * np.eye(100)[labels]

    assert adjusted_rand_score(labels, mixtura.fit(rows, 3).mixture.predict(rows)) == 1


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("k", [2, 3, 5])
def test_components_do_not_collapse_on_rounded_gaussian(d, k):
    rows = np.round(np.random.default_rng(0).normal(size=(2000, d)))

    fit = mixtura.fit(rows, k)

    assert np.linalg.eigvalsh(fit.mixture.covariances).min() > UNIT_STEP_QUANTIZATION_VARIANCE / 2
    assert fit.log_likelihood < mixtura.fit(rows, 1).log_likelihood + 30


@pytest.mark.parametrize(
    ("distribution", "min_variance"), [("normal", 0), ("poisson", UNIT_STEP_QUANTIZATION_VARIANCE)]
)
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_frequent_zeros_form_point_mass(distribution, min_variance, dtype):
    nonzero_values = getattr(np.random.default_rng(0), distribution)(12, size=700)

    fit = mixtura.fit(np.r_[np.zeros(300), nonzero_values].astype(dtype), 2)

    assert_all_close([fit.mixture.weights], [[0.7, 0.3]], 0.01)
    assert_all_close([fit.mixture.means], [[[nonzero_values.mean()], [0]]], 0.01)
    assert fit.mixture.variances[1, 0] >= min_variance
    assert parse_indices(find_note(fit.notes, DiagnosticKind.POINT_MASS), "component") == [1]


@pytest.mark.parametrize("off_grid_count", [1, 200])
def test_quantization_is_detected_despite_off_grid_value(off_grid_count):
    integers = np.round(2 * np.random.default_rng(1).normal(size=5000))
    values = np.r_[integers, np.full(off_grid_count, 0.137)]

    assert mixtura.fit(values, 5).mixture.variances.min() >= UNIT_STEP_QUANTIZATION_VARIANCE


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_few_duplicates_of_one_row_do_not_form_component(covariance):
    fit = mixtura.fit(np.r_[X, X[:1].repeat(15, 0)], 4, covariance=covariance)

    assert fit.mixture.variances.min() > 0.01


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_fit_separates_distinct_rows_when_k_exceeds_their_count(covariance):
    labels = np.arange(60) % 3
    rows = np.array([[0.0, 1], [2, 7], [5, 3]])[labels]

    fit = mixtura.fit(rows, 5, covariance=covariance)

    assert adjusted_rand_score(labels, fit.mixture.predict(rows)) == 1
    assert DiagnosticKind.TOO_FEW_DISTINCT_ROWS in get_kinds(fit.notes)


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("outlier_scale", [1e3, 1e12])
@pytest.mark.parametrize("n", [400, 100_000])
def test_far_outlier_is_isolated_in_extra_component(n, outlier_scale, covariance):
    rows, labels = make_clusters(n, 2, 3, separation=30)
    outlier = np.full((1, 2), outlier_scale * n)

    fit = mixtura.fit(np.r_[rows, outlier], 4, covariance=covariance)

    expected = mixtura.fit(rows, 3, covariance=covariance).mixture
    assert_all_close([fit.mixture.means[:3]], [expected.means], 1e-4)
    assert adjusted_rand_score(labels, fit.mixture.predict(rows)) == 1
    # A tied covariance is estimated from all rows, so it needs no shrinkage.
    is_tied = covariance == "tied"
    kind = DiagnosticKind.SMALL_COMPONENT if is_tied else DiagnosticKind.COVARIANCE_SHRINKAGE
    assert parse_indices(find_note(fit.notes, kind), "component") == [3]


def test_far_outlier_note_has_row_index():
    fit = mixtura.fit(np.r_[X[:77], [[1e4, -1e4]], X[77:]], 1)

    assert RowIndex(77) in find_note(fit.notes, DiagnosticKind.FAR_OUTLIER).parts


def test_moderate_outlier_of_spherical_component_is_not_reported():
    assert mixtura.fit(load_wine().data, 3, covariance="spherical").notes == ()


@pytest.mark.parametrize(
    "transform_name", ["rounded", "zero_inflated", "high_dimensional", "five_rows"]
)
@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
@pytest.mark.parametrize("seed", range(3))
def test_penalized_objective_is_monotonic(transform_name, covariance, seed):
    rows = DEGENERATE_TRANSFORMS[transform_name](make_clusters(60, 2, 2, seed)[0])

    fit = mixtura.fit(rows, 4, covariance=covariance, init="random", tol=0, max_iter=40, starts=1)

    assert_nondecreasing(fit.history, 1e-8)


@pytest.mark.parametrize(
    "options",
    [{"ridge": 1e100}, {"init": mixtura.Mixture([1], [[0, 0]], [[1e100, 1e100]]), "max_iter": 0}],
)
def test_float32_variance_overflow_falls_back_to_float64(options):
    fit = mixtura.fit(X.astype(np.float32), 1, **options)

    assert fit.log_likelihood == pytest.approx(-len(X) * np.log(2e100 * np.pi))
