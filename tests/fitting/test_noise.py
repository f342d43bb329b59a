"""The uniform noise component, which models outliers."""

import pickle

import dask.array as da
import numpy as np
import pytest
from scipy.special import softmax

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    LIKELIHOOD_METHODS,
    PLAIN_EM_OPTIONS,
    add_missing_values,
    assert_all_close,
    compute_log_joint,
    find_note,
    get_kinds,
    make_clusters,
)

CENTERS = np.array([[0, 0], [9, 1], [3, 9]])
EXTREME_VALUE_SETS = [[1e3], [-1e300], [999999] * 6, [1e3, -1e5, -1e20, 1e140, 1.7e308, -1.7e308]]


def make_noisy_clusters(inlier_count=900, noise_fraction=0.1, seed=0):
    """Return standard normal clusters at `CENTERS` and uniform noise, with −1 as its label."""
    rng = np.random.default_rng(seed)
    noise_count = round(inlier_count * noise_fraction / (1 - noise_fraction))
    noise_rows = rng.uniform(-15, 25, (noise_count, 2))
    labels = np.arange(inlier_count) % 3
    inliers = CENTERS[labels] + rng.normal(size=(inlier_count, 2))
    return np.r_[inliers, noise_rows], np.r_[labels, np.full(noise_count, -1)]


def prepend_extreme_rows(X, values):
    """Return `X` after one new row for each of `values`, with the value in column i mod d."""
    extreme_rows = np.nan_to_num(X[: len(values)])
    row_indices = np.arange(len(values))
    extreme_rows[row_indices, row_indices % X.shape[1]] = values
    return np.r_[extreme_rows, X]


def assert_only_noise_weight_changed(fit, expected, X, extreme_count, weights=None):
    """Assert that `fit` is the mixture `expected`, with the extreme rows added to its noise.

    The first `extreme_count` rows of `X` are extreme, and `expected` was fitted without them.
    """
    if weights is None:
        weights = np.ones(len(X))
    mixture = fit.mixture
    retained_fraction = weights[extreme_count:].sum() / weights.sum()
    assert_all_close([mixture.weights], [expected.weights * retained_fraction], 1e-3)
    assert_all_close(
        [mixture.means, mixture.covariances, mixture.noise_box],
        [expected.means, expected.covariances, expected.noise_box],
        1e-3,
    )
    assert (mixture.predict(X[:extreme_count]) == -1).all()
    assert (mixture.responsibilities(X[:extreme_count])[:, -1] == 1).all()
    assert np.isfinite([fit.log_likelihood, fit.bic, fit.icl]).all()
    assert fit.n_rows == pytest.approx(weights.sum())
    assert fit.log_likelihood == pytest.approx(weights @ mixture.logpdf(X), rel=1e-6)


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize(("n", "noise_fraction"), [(900, 0.1), (900, 0.7), (90_000, 0.1)])
def test_fit_recovers_clusters_and_labels_outliers(n, noise_fraction, method):
    X, labels = make_noisy_clusters(n, noise_fraction)

    fit = mixtura.fit(X, 3, noise=True, method=method)

    mixture = fit.mixture
    predicted = mixture.predict(X)
    center_distances = np.linalg.norm(X[:, None] - CENTERS, axis=2).min(1)
    mean_errors = np.linalg.norm(mixture.means[:, None] - CENTERS, axis=2).min(0)
    assert mean_errors.max() < 0.25
    assert np.abs(mixture.variances - 1).max() < 0.35
    assert mixture.noise_weight == pytest.approx(noise_fraction, abs=0.04)
    assert (predicted[(labels < 0) & (center_distances > 4.5)] == -1).all()
    assert (predicted[center_distances < 2] >= 0).all()
    assert (mixture.noise_box == [X.min(0), X.max(0)]).all()
    assert fit.n_parameters == 18
    assert fit.notes == ()


def test_select_with_noise_adds_no_component_for_outliers():
    X, _ = make_noisy_clusters()

    assert mixtura.select(X, noise=True).best.k == 3
    assert mixtura.select(X).best.k > 3


def test_m_step_sets_noise_weight_to_mean_responsibility():
    X = add_missing_values(make_noisy_clusters()[0], 0.2)
    noise_box = [np.nanmin(X, 0), np.nanmax(X, 0)]
    init = mixtura.Mixture(
        [0.2] * 3, CENTERS + 1, np.ones((3, 2)), noise_weight=0.4, noise_box=noise_box
    )

    mixture = mixtura.fit(X, 3, noise=True, init=init, max_iter=1, **PLAIN_EM_OPTIONS).mixture

    expected = softmax(compute_log_joint(init, X), 1).mean(0)
    assert_all_close([np.r_[mixture.weights, mixture.noise_weight]], [expected], 1e-12)


def test_noise_does_not_reduce_likelihood_without_outliers():
    X, _ = make_clusters(500, 6, 3, separation=9)

    fit = mixtura.fit(X, 3, noise=True)

    assert fit.converged
    assert fit.mixture.noise_weight < 0.01
    assert fit.log_likelihood > mixtura.fit(X, 3).log_likelihood - 1e-4


@pytest.mark.parametrize("seed", range(3))
def test_small_diffuse_cluster_is_separated_from_noise(seed):
    X, _ = make_noisy_clusters(3000, 0.3, seed)
    center = [-8, 18]
    small_cluster = np.random.default_rng(seed).normal(center, 1.2, (70, 2))

    mixture = mixtura.fit(np.r_[X, small_cluster], 4, noise=True).mixture

    assert np.abs(mixture.means[3] - center).max() < 0.7


@pytest.mark.parametrize("options", [{}, {"ridge": 1e-6}])
def test_constant_column_does_not_change_responsibilities(options):
    X, _ = make_noisy_clusters()
    X_extended = np.c_[X, np.full(len(X), 1e6)]

    fit = mixtura.fit(X_extended, 3, noise=True, **options)

    expected = mixtura.fit(X, 3, noise=True, **options).mixture.responsibilities(X)
    assert_all_close([fit.mixture.responsibilities(X_extended)], [expected], 1e-3)
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(X_extended).sum())


@pytest.mark.parametrize("missing_fraction", [0, 0.05])
def test_fit_with_noise_rejects_collinear_column(missing_fraction):
    X, _ = make_noisy_clusters()
    X_collinear = add_missing_values(np.c_[X, X.sum(1)], missing_fraction)

    with pytest.raises(ValueError, match=r"Column 2 .*other columns.*noise"):
        mixtura.fit(X_collinear, 3, noise=True)


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
def test_fit_can_assign_all_rows_to_noise(method):
    X = np.random.default_rng(0).random((200, 2))

    fit = mixtura.fit(X, 2, noise=True, method=method, fixed={"covariances": 100})

    assert (fit.mixture.predict(X) == -1).all()
    assert DiagnosticKind.ALL_NOISE in get_kinds(fit.notes)


@pytest.mark.parametrize("values", EXTREME_VALUE_SETS)
@pytest.mark.parametrize(
    ("n", "d", "missing_fraction", "method"),
    [
        pytest.param(900, 2, 0, "soft", id="default"),
        pytest.param(900, 1, 0, "soft", id="univariate"),
        pytest.param(900, 2, 0.1, "soft", id="missing"),
        pytest.param(900, 2, 0, "variational", id="variational"),
        pytest.param(900, 2, 0, "hard", id="hard"),
        pytest.param(30_000, 2, 0, "soft", id="large"),
    ],
)
def test_extreme_rows_change_only_noise_weight(values, n, d, missing_fraction, method):
    X = add_missing_values(make_noisy_clusters(n)[0][:, :d], missing_fraction)
    X_extended = prepend_extreme_rows(X, values)

    fit = mixtura.fit(X_extended, 3, noise=True, method=method)

    expected = mixtura.fit(X, 3, noise=True, method=method).mixture
    assert_only_noise_weight_changed(fit, expected, X_extended, len(values))
    assert f"{len(values)} row" in find_note(fit.notes, DiagnosticKind.EXTREME_ROWS)


@pytest.mark.parametrize("weight_type", [None, "frequency", "sampling"])
@pytest.mark.parametrize("storage", ["memory", "file", "dask"])
def test_extreme_rows_are_detected_in_any_storage(storage, weight_type, tmp_path):
    X = prepend_extreme_rows(make_noisy_clusters()[0], [3e300, -1e4, 1e9])
    weights = np.arange(len(X)) % 3 + 1.0 if weight_type else np.ones(len(X))
    if weight_type == "sampling":
        weights *= weights.sum() / (weights @ weights)  # They sum to Kish's effective sample size.
    path = tmp_path / "rows.npy"
    np.save(path, X)
    data_by_storage = {"memory": X, "file": path, "dask": da.from_array(X, (250, 2))}
    options = {"noise": True, "weight_type": weight_type}

    fit = mixtura.fit(data_by_storage[storage], 3, weights=weights, **options)

    expected = mixtura.fit(X[3:], 3, weights=weights[3:], **options).mixture
    assert_only_noise_weight_changed(fit, expected, X, 3, weights)


@pytest.mark.parametrize(
    ("d", "values"), [(10, [60]), (5, [150, -150]), (3, [100, 500, 1e3, 5e3, 1e4])]
)
def test_rows_that_multiply_box_volume_are_extreme(d, values):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1000, d))
    X[:400, :2] += [6, 3]
    X[-100:] = rng.uniform(-15, 20, (100, d))
    X_extended = np.r_[np.outer(values, np.ones(d)), X]

    fit = mixtura.fit(X_extended, 2, noise=True)

    expected = mixtura.fit(X, 2, noise=True).mixture
    assert_only_noise_weight_changed(fit, expected, X_extended, len(values))


@pytest.mark.parametrize("is_cluster", [False, True])
def test_wide_uniform_noise_and_small_cluster_are_not_extreme(is_cluster):
    rng = np.random.default_rng(0)
    distant_rows = 25 + rng.normal(size=(5, 10)) if is_cluster else rng.uniform(-30, 30, (50, 10))
    X = np.r_[rng.normal(size=(1000, 10)), distant_rows]

    fit = mixtura.fit(X, 2, noise=True, covariance="spherical")

    assert DiagnosticKind.EXTREME_ROWS not in get_kinds(fit.notes)


def test_select_ignores_extreme_rows():
    X, _ = make_noisy_clusters()
    X_extended = prepend_extreme_rows(X, [1e300, -999999, -999999])
    options = {"k": range(1, 6), "covariance": "full", "noise": True}

    fit = mixtura.select(X_extended, **options).best

    expected = mixtura.select(X, **options).best.mixture
    assert_only_noise_weight_changed(fit, expected, X_extended, 3)


@pytest.mark.parametrize("parameter", ["init", "labels"])
def test_labels_stay_aligned_when_extreme_rows_are_excluded(parameter):
    X, labels = make_noisy_clusters()
    X_extended = prepend_extreme_rows(X, [1e9, 1e4])

    fit = mixtura.fit(X_extended, 3, noise=True, **{parameter: np.r_[-1, -1, labels]})

    assert np.abs(fit.mixture.means - CENTERS).max() < 0.2


def test_labeled_extreme_row_is_not_excluded():
    X, labels = make_noisy_clusters()
    X_extended = prepend_extreme_rows(X, [1e9, 1e4])

    fit = mixtura.fit(X_extended, 3, noise=True, labels=np.r_[-1, 0, labels])

    assert fit.mixture.variances[0, 1] > 1e4


@pytest.mark.parametrize("method", ["soft", "variational"])
@pytest.mark.parametrize("noise_fraction", [0, 0.1])
@pytest.mark.parametrize(("cluster_size", "std"), [(10, 1), (30, 4)])
def test_small_distant_cluster_gets_component(cluster_size, std, noise_fraction, method):
    central_rows, _ = make_noisy_clusters(noise_fraction=noise_fraction)
    distant_cluster = np.random.default_rng(0).normal(1e4, std, (cluster_size, 2))
    X = np.r_[central_rows, distant_cluster, [[-1e300, 0]]]

    fit = mixtura.fit(X, 4, noise=True, method=method)

    assert_all_close([fit.mixture.means[3]], [distant_cluster.mean(0)], 1e-6)
    assert np.abs(fit.mixture.variances[:3] - 1).max() < 0.35
    assert fit.mixture.predict(X)[len(central_rows) :].tolist() == [3] * cluster_size + [-1]
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(X).sum())


def test_small_distant_cluster_is_noise_without_extra_component():
    distant_cluster = np.random.default_rng(0).normal(1e6, 1, (6, 2))
    X = np.r_[make_noisy_clusters()[0], distant_cluster]

    mixture = mixtura.fit(X, 3, noise=True).mixture

    assert np.abs(mixture.variances - 1).max() < 0.35
    assert (mixture.predict(distant_cluster) == -1).all()


def test_binary_sparse_and_skewed_columns_are_not_extreme():
    rng = np.random.default_rng(0)
    exponential_values = rng.exponential(size=1000)
    sparse_column = np.where(rng.random(1000) < 0.04, exponential_values, 0.0)
    binary_column = rng.random(1000) < 0.01
    skewed_column = rng.lognormal(size=1000)
    X = np.c_[make_noisy_clusters()[0], binary_column, sparse_column, skewed_column]

    mixture = mixtura.fit(X, 3, noise=True, covariance="diag").mixture

    assert (mixture.noise_box == [X.min(0), X.max(0)]).all()


def test_noise_tail_keeps_logpdf_finite_after_serialization(tmp_path):
    path = tmp_path / "model.json"
    noise_options = {"noise_weight": 0.1, "noise_box": [[-5], [5]], "noise_tail": True}
    mixtura.Mixture([0.9], [[0]], [[1]], **noise_options).save(path)

    mixture = pickle.loads(pickle.dumps(mixtura.Mixture.load(path)))

    box_distances = np.array([1e3, 1e100, 1e300])
    expected = np.log(0.1 / 10) - 700 - 2 * np.log1p(box_distances / 10)
    assert mixture.logpdf(5 + box_distances) == pytest.approx(expected, rel=1e-12)
    assert mixture.logpdf([20.0])[0] == pytest.approx(np.log(0.9 / np.sqrt(2 * np.pi)) - 200)
