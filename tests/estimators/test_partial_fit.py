"""`partial_fit` approximates a fit to all rows, for any batch size and any order of the rows."""

import copy
import io
import pickle

import joblib
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from sklearn.metrics import adjusted_rand_score

from mixtura import BayesianGaussianMixture, GaussianMixture
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    SKLEARN_COVARIANCES,
    add_missing_values,
    find_note,
    get_kinds,
    make_clusters,
    make_random_mixture,
)

X, _ = make_clusters(60_000, 3, 4, separation=6)
TRUE_MEANS = make_random_mixture(3, 4, separation=6).means

parametrize_estimators = pytest.mark.parametrize(
    "estimator_class", [GaussianMixture, BayesianGaussianMixture]
)


def fit_in_batches(model, rows, batch_size, weights=None):
    """Call `model.partial_fit` on consecutive batches of `rows`, and return `model`."""
    for start in range(0, len(rows), batch_size):
        batch = slice(start, start + batch_size)
        model.partial_fit(rows[batch], sample_weight=None if weights is None else weights[batch])
    return model


def compute_score_deficit(model, rows=X):
    """Return the score of a four-component batch fit to `rows`, minus the score of `model`."""
    reference = GaussianMixture(4, random_state=0).fit(rows)
    return reference.score(rows) - model.score(rows)


@parametrize_estimators
@pytest.mark.parametrize("batch_size", [500, 25_000])
def test_partial_fit_approximates_batch_fit(estimator_class, batch_size):
    model = fit_in_batches(estimator_class(4, random_state=0), X, batch_size)
    assert compute_score_deficit(model) < 0.003


@pytest.mark.parametrize(
    "options",
    [{}, {"weights_init": np.full(4, 0.25), "precisions_init": np.tile(np.eye(3) / 3, (4, 1, 1))}],
    ids=["means only", "all parameters"],
)
def test_partial_fit_starts_from_initial_parameters(options):
    model = fit_in_batches(GaussianMixture(4, means_init=TRUE_MEANS + 0.6, **options), X, 1000)
    assert compute_score_deficit(model) < 0.003
    np.testing.assert_allclose(model.means_, TRUE_MEANS, atol=0.15)


def test_means_init_is_scale_equivariant_when_first_batches_have_one_row():
    def fit_scaled_stream(scales):
        model = GaussianMixture(4, means_init=TRUE_MEANS * scales)
        fit_in_batches(model, X[:50] * scales, 1)
        return fit_in_batches(model, X[50:5000] * scales, 100)

    scales = np.array([1e-8, 1, 100])
    expected = fit_scaled_stream(1)
    actual = fit_scaled_stream(scales)
    np.testing.assert_allclose(actual.means_ / scales, expected.means_, atol=1e-6)
    assert compute_score_deficit(expected) < 0.02


@parametrize_estimators
@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_partial_fit_predicts_after_one_row_and_converges_later(estimator_class, covariance):
    model = estimator_class(4, covariance_type=covariance, random_state=0)
    rows = add_missing_values(X[:3000], 0.1)
    rows[0, 1] = np.nan
    for row in rows[:8]:
        assert np.isfinite(model.partial_fit([row]).predict_proba(X[:5])).all()
        assert model.means_.shape == (4, 3)
    fit_in_batches(model, rows[8:], 300)
    reference = estimator_class(4, covariance_type=covariance, random_state=0).fit(rows)
    assert model.score(X) > reference.score(X) - 0.02


@parametrize_estimators
def test_partial_fit_continues_from_fitted_or_edited_attributes(estimator_class):
    model = estimator_class(4, random_state=0).fit(X)
    expected_score = model.score(X)
    fit_in_batches(model, X[:40].round(), 2)
    assert model.score(X) == pytest.approx(expected_score, abs=1e-4)
    model.means_ = model.means_ + 1
    model.partial_fit(X[:3] + 1)
    assert model.score(X + 1) == pytest.approx(expected_score, abs=1e-3)


def test_half_life_tracks_drift():
    drift = np.linspace(0, 4, 30_000)[:, None]
    rows = np.r_[X[:30_000], X[30_000:] + drift, X[:10_000] + 4]
    baseline = fit_in_batches(GaussianMixture(4, random_state=0), rows, 500)
    model = fit_in_batches(GaussianMixture(4, half_life=1000, random_state=0), rows, 500)
    assert compute_score_deficit(model, X + 4) < 0.03 < compute_score_deficit(baseline, X + 4)


@pytest.mark.parametrize("scale", [1, 1e-9])
def test_weighted_partial_fit_approximates_weighted_batch_fit(scale):
    weights = np.where(X[:, 0] > 0, 3, 1)
    weights[X[:, 1] <= -3] = 0
    model = fit_in_batches(GaussianMixture(4, random_state=0), X, 1000, scale * weights)
    reference = GaussianMixture(4, random_state=0).fit(X, sample_weight=weights)
    assert model.score(X, sample_weight=weights) > reference.score(X, sample_weight=weights) - 0.01


def test_partial_fit_handles_initially_constant_column():
    column = np.r_[np.zeros(12_000), np.random.default_rng(0).normal(size=48_000)]
    rows = np.c_[X, column]
    model = fit_in_batches(GaussianMixture(4, random_state=0), rows, 1000)
    assert compute_score_deficit(model, rows[12_000:]) < 0.05


def test_pickle_after_full_window_is_small_and_continues_identically():
    model = fit_in_batches(GaussianMixture(4, random_state=0), X[:20_000], 5000)
    pickled = pickle.dumps(model)
    assert len(pickled) < 10_000
    restored = pickle.loads(pickled)
    assert restored.partial_fit(X[:99]).means_.tolist() == model.partial_fit(X[:99]).means_.tolist()


def test_invalid_batch_is_rejected_and_leaves_estimator_unchanged():
    frame = pd.DataFrame(X[:500], columns=["a", "b", "c"])
    model = GaussianMixture(4, random_state=0).partial_fit(frame)
    expected_state = pickle.dumps(model)
    with pytest.raises(ValueError, match=r"'b'.*infinite.*row 0"):
        model.partial_fit(frame.assign(b=np.inf))
    with pytest.raises(ValueError, match="feature names"):
        model.partial_fit(frame[["a", "b"]])
    assert pickle.dumps(model) == expected_state


def test_partial_fit_rejects_zero_half_life():
    with pytest.raises(ValueError, match=r"half_life must be.*0"):
        GaussianMixture(half_life=0).partial_fit(X)


def make_sorted_clusters(sizes, d=2, distance=12.0):
    """Return the rows and labels of unit Gaussians at least `distance` apart, sorted by label."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(len(sizes), d))
    centers *= distance / pdist(centers).min()
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return centers[labels] + rng.normal(size=(len(labels), d)), labels


def assert_recovers_clusters(model, rows, labels):
    """Assert that `model` recovers `labels`, and each cluster's weight, mean and unit variances."""
    predicted_labels = model.predict(rows)
    assert adjusted_rand_score(labels, predicted_labels) > 0.99
    for label in np.unique(labels):
        cluster_rows = rows[labels == label]
        component = np.bincount(predicted_labels[labels == label]).argmax()
        expected_mean = np.nanmean(cluster_rows, axis=0)
        assert model.weights_[component] == pytest.approx(len(cluster_rows) / len(rows), abs=0.02)
        np.testing.assert_allclose(model.means_[component], expected_mean, atol=0.1)
        np.testing.assert_allclose(model.mixture_.variances[component], 1, atol=0.4)


@pytest.mark.parametrize(
    ("estimator_class", "covariance", "sizes", "d", "batch_size"),
    [
        (GaussianMixture, "full", [10_000, 11_000, 200], 2, 100),
        (GaussianMixture, "tied", [10_000, 3000, 3000, 3000], 10, 2500),
        (GaussianMixture, "diag", [10_000, 12_000, 3000], 1, 2500),
        (GaussianMixture, "spherical", [150, 150, 100], 3, 1),
        (BayesianGaussianMixture, "full", [12_000, 6000, 6000], 3, 1000),
    ],
)
def test_partial_fit_finds_late_clusters(estimator_class, covariance, sizes, d, batch_size):
    rows, labels = make_sorted_clusters(sizes, d)
    model = estimator_class(len(sizes), covariance_type=covariance, random_state=0)
    first_batch_size = batch_size if sizes[0] < 10_000 else 10_000
    model.partial_fit(rows[:first_batch_size])
    fit_in_batches(model, rows[first_batch_size:], batch_size)
    assert_recovers_clusters(model, rows, labels)


def test_partial_fit_recovers_clusters_from_rows_sorted_by_column():
    rows, labels = make_sorted_clusters([8000] * 3)
    order = np.argsort(rows[:, 0])
    model = fit_in_batches(GaussianMixture(3, random_state=0), rows[order], 4000)
    assert_recovers_clusters(model, rows, labels)


def test_sorted_stream_preserves_order_of_means_init():
    rows, labels = make_sorted_clusters([11_000] * 3)
    model = GaussianMixture(3, means_init=rows[::11_000], random_state=0)
    fit_in_batches(model, rows, 1000)
    assert_recovers_clusters(model, rows, labels)
    np.testing.assert_array_equal(model.predict(rows), labels)


def test_half_life_reassigns_component_from_expired_to_new_cluster():
    rows, labels = make_sorted_clusters([3000] * 3)
    rng = np.random.default_rng(0)
    is_early = labels < 2
    is_late = labels > 0
    stream = np.r_[rng.permutation(rows[is_early]), rng.permutation(rows[is_late])]
    model = fit_in_batches(GaussianMixture(2, half_life=500, random_state=0), stream, 250)
    assert adjusted_rand_score(labels[is_late], model.predict(rows[is_late])) > 0.99


@pytest.mark.parametrize("distance", [100, 1e6])
def test_isolated_outliers_are_excluded_and_reported(distance):
    rows = X[:30_000].copy()
    rows[12_345::3000] = distance * np.random.default_rng(0).normal(size=(6, 3))
    expected = fit_in_batches(GaussianMixture(4, random_state=0), X[:30_000], 1000)
    actual = fit_in_batches(GaussianMixture(4, random_state=0), rows, 1000)
    np.testing.assert_allclose(actual.means_, expected.means_, atol=0.03)
    np.testing.assert_allclose(actual.covariances_, expected.covariances_, atol=0.05)
    assert "6 rows" in find_note(actual.notes_, DiagnosticKind.STREAM_OUTLIERS)


@pytest.mark.parametrize("is_pickled", [False, True])
def test_outliers_do_not_take_component_of_late_cluster(is_pickled):
    rows, labels = make_sorted_clusters([700] * 3, distance=20)
    stream = rows.copy()
    stream[[400, 820, 1500]] = [[1e4, 0], [0, -1e130], [500, 500]]
    model = GaussianMixture(3, random_state=0)
    for batch in np.split(stream, 21):
        model.partial_fit(batch)
        if is_pickled:
            model = pickle.loads(pickle.dumps(model))
    assert_recovers_clusters(model, rows, labels)
    assert "3 rows" in find_note(model.notes_, DiagnosticKind.STREAM_OUTLIERS)


@pytest.mark.parametrize("batch_size", [100, 1000])
def test_tail_of_skewed_stream_is_not_excluded(batch_size):
    rows = np.random.default_rng(0).lognormal(0, 1.5, (30_000, 1))
    model = fit_in_batches(GaussianMixture(1), rows, batch_size)
    assert DiagnosticKind.STREAM_OUTLIERS not in get_kinds(model.notes_)
    assert model.score(rows) > GaussianMixture(1).fit(rows).score(rows) - 0.02


def test_many_distant_rows_are_fitted_without_unused_component():
    rows, _ = make_sorted_clusters([12_000, 150], distance=100)
    model = fit_in_batches(GaussianMixture(1), rows, 50)
    np.testing.assert_allclose(model.means_[0], rows.mean(axis=0), atol=0.05)
    np.testing.assert_allclose(model.covariances_[0], np.cov(rows.T), rtol=0.02)


def test_stationary_stream_triggers_no_further_search(monkeypatch):
    model = GaussianMixture(4, random_state=0).partial_fit(X[:10_000])
    monkeypatch.setattr(
        "mixtura.estimators.base.MixtureEstimator._fit_table",
        lambda *_args, **_kwargs: pytest.fail("partial_fit started another search."),
    )
    fit_in_batches(model, X[10_000:], 500)


def test_caller_may_reuse_batch_buffer():
    model = GaussianMixture(4, random_state=0)
    buffer = np.empty((500, 3))
    for batch in np.split(X[:2000], 4):
        buffer[:] = batch
        model.partial_fit(buffer)
    expected = fit_in_batches(GaussianMixture(4, random_state=0), X[:2000], 500)
    np.testing.assert_array_equal(model.means_, expected.means_)


@parametrize_estimators
@pytest.mark.parametrize("row_count", [300, 4500, 10_003, 13_000])
def test_serialized_estimator_contains_no_training_value(estimator_class, row_count):
    rows = X[:row_count]
    model = fit_in_batches(estimator_class(4, random_state=0), rows, 2000)
    joblib_file = io.BytesIO()
    joblib.dump(model, joblib_file)
    for content in pickle.dumps(model), joblib_file.getvalue():
        assert len(content) < 17_000
        for offset in range(8):  # A float64 can start at any byte alignment.
            words = np.frombuffer(content, np.uint64, (len(content) - offset) // 8, offset)
            assert not np.isin(words, rows.view(np.uint64)).any()
    assert not copy.deepcopy(model)._partial_fit_state.history.batches


@pytest.mark.parametrize("is_sorted", [False, True])
def test_partial_fit_recovers_clusters_when_pickled_after_each_batch(is_sorted):
    rows, labels = make_sorted_clusters([500] * 3)
    rows = add_missing_values(rows, 0.002)
    order = np.argsort(labels) if is_sorted else np.random.default_rng(0).permutation(len(rows))
    model = GaussianMixture(3, random_state=0)
    for batch in np.split(rows[order], 75):
        model = pickle.loads(pickle.dumps(model.partial_fit(batch)))
    assert_recovers_clusters(model, rows, labels)


@parametrize_estimators
@pytest.mark.parametrize("half_life", [None, 3000])
def test_partial_fit_is_invariant_to_scale_of_sampling_weights(estimator_class, half_life):
    def fit_weighted_stream(weights):
        model = estimator_class(4, half_life=half_life, random_state=0)
        return fit_in_batches(model, X[:14_000], 2000, weights)

    weights = np.random.default_rng(0).integers(1, 9, 14_000)
    expected = fit_weighted_stream(weights)
    for scale in 1e-200, 1e20:
        actual = fit_weighted_stream(scale * weights)
        np.testing.assert_allclose(actual.means_, expected.means_, atol=1e-6)
        np.testing.assert_allclose(actual.covariances_, expected.covariances_, atol=1e-6)


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_posterior_counts_rows_by_weight_type(weight_type):
    weights = np.random.default_rng(0).integers(1, 9, 14_000)
    model = BayesianGaussianMixture(4, weight_type=weight_type, random_state=0)
    fit_in_batches(model, X[:14_000], 2000, weights)
    effective_sample_size = weights.sum() ** 2 / np.square(weights).sum()
    expected = weights.sum() if weight_type == "frequency" else effective_sample_size
    assert (model.mean_precision_ - model.mean_precision_prior_).sum() == pytest.approx(expected)
