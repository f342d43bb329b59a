"""Frequency weights equal repeated rows; sampling weights count as the effective sample size."""

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import mixtura
from mixtura._utils.messages import DiagnosticKind, RowIndex
from tests.support import (
    assert_all_close,
    assert_fits_identical,
    find_note,
    get_parameters,
    make_clusters,
)

X, _ = make_clusters(200, 2, 3, separation=8)
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(X))


def compute_effective_size(weights):
    """Return Kish's effective sample size, (Σw)²/Σw²."""
    return weights.sum() ** 2 / np.square(weights).sum()


def count_distinct_rows(rows):
    """Return the distinct `rows` and their frequencies."""
    return np.unique(rows, axis=0, return_counts=True)


def make_quantized_clusters(n, d):
    """Return (n, d) rows of three clusters, rounded to multiples of 0.5."""
    return np.round(make_clusters(n, d, 3, separation=7)[0] * 2) / 2


def make_frequency_table(n, d):
    return count_distinct_rows(make_quantized_clusters(n, d))


def make_histogram(values, bins):
    """Return the bin centers and counts of `values`."""
    counts, edges = np.histogram(values, bins)
    return (edges[1:] + edges[:-1]) / 2, counts


def make_stratified_table(rng):
    """Return a frequency table in which each value appears once for each of three strata."""
    values = rng.normal(40, 12, 20_000).round()
    strata = rng.integers(3, size=20_000)
    rows, counts = count_distinct_rows(np.c_[values, strata])
    return rows[:, 0], counts


def make_clusters_with_high_weights(seed, n, d):
    """Return three separated clusters, their labels, and weights: 200 for three rows, else 1."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n)
    rows = rng.normal(size=(n, d))
    rows[:, 0] += 8 * labels
    weights = np.ones(n)
    weights[:3] = 200
    return rows, labels, weights


FREQUENCY_TABLE_FACTORIES = {
    "rounded": lambda rng: count_distinct_rows(rng.normal(0, 3, 300).round(1)),
    "sparse": lambda rng: count_distinct_rows(rng.normal(0, 3, (1000, 2)).round(1)),
    "larger_than_subsample": lambda rng: count_distinct_rows(
        rng.normal(0, 1, (60_000, 2)).round(2)
    ),
    "float32": lambda rng: count_distinct_rows(
        rng.normal(170, 8, 5000).round(1).astype(np.float32)
    ),
    "likert_scale": lambda rng: count_distinct_rows(rng.integers(1, 6, 1000)),
    "zero_inflated": lambda rng: count_distinct_rows(
        np.r_[np.zeros(3000), rng.normal(50, 9, 2000).round()]
    ),
    "wide_bins": lambda rng: make_histogram(rng.normal(size=100_000), 8),
    "log_bins": lambda rng: make_histogram(rng.lognormal(size=9000), np.geomspace(0.01, 100, 30)),
    "stratified": make_stratified_table,
}


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda data, **options: mixtura.fit(data, 3, **options),
        lambda data, **options: mixtura.select(data, **options).best,
    ],
    ids=["fit", "select"],
)
@pytest.mark.parametrize(("n", "d"), [(300, 1), (3000, 2), (200_000, 1), (200_000, 2)])
def test_frequency_table_matches_raw_data(n, d, fit_model):
    rows = make_quantized_clusters(n, d)
    distinct_rows, counts = count_distinct_rows(rows)

    actual = fit_model(distinct_rows, weights=counts)

    expected = fit_model(rows)
    assert actual.k == expected.k
    assert actual.covariance == expected.covariance
    assert actual.n_rows == n
    assert actual.bic == pytest.approx(expected.bic, abs=0.5)


def test_frequency_weights_are_not_expanded_in_memory():
    rows, counts = make_frequency_table(20_000, 1)

    actual = mixtura.fit(rows, 3, weights=counts * 1e10)

    expected = mixtura.fit(rows, 3, weights=counts)
    assert actual.n_rows == 2e14
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 1e-2)


def test_shrinkage_with_frequency_weights_matches_repeated_rows():
    rows, _ = make_clusters(12, 20, 1)
    counts = np.arange(12) % 3 + 1

    actual = mixtura.fit(rows, 1, weights=counts, weight_type="frequency")

    expected = mixtura.fit(rows.repeat(counts, 0), 1)
    assert actual.notes[0].kind == DiagnosticKind.COVARIANCE_SHRINKAGE
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 1e-9)


def test_fractional_weights_yield_weighted_moments():
    fit = mixtura.fit(X, 1, weights=WEIGHTS)

    mean = np.average(X, 0, WEIGHTS)
    covariance = np.cov(X.T, aweights=WEIGHTS, bias=True)
    assert_all_close(get_parameters(fit.mixture), [[1], [mean], [covariance]], 1e-12)
    n = compute_effective_size(WEIGHTS)
    assert fit.n_rows == pytest.approx(n)
    assert fit.log_likelihood == pytest.approx(n * np.average(fit.mixture.logpdf(X), 0, WEIGHTS))
    assert fit.bic == pytest.approx(5 * np.log(n) - 2 * fit.log_likelihood)


@pytest.mark.parametrize("noise", [False, True])
def test_zero_weight_drops_row_with_any_values(noise):
    excluded_rows = [[np.inf, 0], [1e200, np.nan], [500, 500]]

    actual = mixtura.fit(np.r_[excluded_rows, X], 3, weights=np.r_[0, 0, 0, WEIGHTS], noise=noise)

    assert_fits_identical(actual, mixtura.fit(X, 3, weights=WEIGHTS, noise=noise))


def test_outlier_note_uses_input_row_index():
    rows = np.r_[X, [[300, 300]]]
    weights = np.r_[0, np.full(len(X) - 1, 3), 2]

    for fit in mixtura.fit(rows, 1, weights=weights), mixtura.select(rows, 1, weights=weights).best:
        assert RowIndex(200) in find_note(fit.notes, DiagnosticKind.FAR_OUTLIER).parts


@pytest.mark.parametrize("method", ["soft", "variational"])
@pytest.mark.parametrize("total_weight", [1, 1e-300, 150, 1e6, 1e300])
def test_fit_is_invariant_to_scale_of_sampling_weights(total_weight, method):
    actual = mixtura.fit(X, 3, weights=WEIGHTS / WEIGHTS.sum() * total_weight, method=method)

    expected = mixtura.fit(X, 3, weights=WEIGHTS, method=method)
    assert actual.n_rows == pytest.approx(compute_effective_size(WEIGHTS))
    assert actual.notes[0].kind == DiagnosticKind.SAMPLING_WEIGHTS
    assert actual.bic == pytest.approx(expected.bic)
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 1e-6)


@pytest.mark.parametrize("table_name", FREQUENCY_TABLE_FACTORIES)
def test_frequency_table_counts_are_inferred_as_frequency_weights(table_name):
    rows, counts = FREQUENCY_TABLE_FACTORIES[table_name](np.random.default_rng(0))

    fit = mixtura.fit(rows, 1, weights=counts)

    assert fit.n_rows == counts.sum()
    assert fit.notes[0].kind == DiagnosticKind.FREQUENCY_WEIGHTS
    overridden_fit = mixtura.fit(rows, 1, weights=counts, weight_type="sampling")
    assert overridden_fit.n_rows == pytest.approx(compute_effective_size(counts))


def test_frequency_weights_are_inferred_with_derived_column():
    ages, counts = count_distinct_rows(np.random.default_rng(0).normal(40, 9, 5000).round())

    fit = mixtura.fit(np.c_[ages, ages**2], 1, weights=counts)

    assert fit.weight_type == "frequency"
    assert fit.n_rows == 5000


@pytest.mark.parametrize("decimals", [-1, 0, 1, 9])
@pytest.mark.parametrize(("n", "d"), [(60, 1), (500, 1), (500, 2), (500, 4), (20_000, 1)])
def test_integer_survey_weights_are_inferred_as_sampling_weights(n, d, decimals):
    rng = np.random.default_rng(0)
    rows = rng.normal(170, 20, (n, d)).round(decimals)
    weights = rng.integers(50, 150, n)

    best_fit = mixtura.select(rows, range(1, 4), covariance="full", weights=weights).best

    assert best_fit.k == 1
    assert best_fit.n_rows == pytest.approx(compute_effective_size(weights))
    assert mixtura.fit(rows, 1, weights=weights, weight_type="frequency").n_rows == weights.sum()


@pytest.mark.parametrize("weight_type", [None, "frequency", "sampling"])
@pytest.mark.parametrize(
    ("rows", "weights"),
    [(X, np.rint(100 * WEIGHTS)), make_frequency_table(3000, 2)],
    ids=["survey", "frequency_table"],
)
def test_estimator_criteria_match_fit(rows, weights, weight_type):
    rows = np.r_[rows, [[np.nan, np.nan]]]
    weights = np.r_[weights, 500]

    model = mixtura.GaussianMixture(weight_type=weight_type).fit(rows, sample_weight=weights)

    expected = mixtura.fit(rows, 1, weights=weights, weight_type=weight_type)
    assert model.bic(rows, weights) == pytest.approx(expected.bic)
    assert model.aic(rows, weights) == pytest.approx(expected.aic)


@pytest.mark.parametrize("class_name", ["GaussianMixture", "BayesianGaussianMixture"])
def test_estimator_score_omits_empty_rows(class_name):
    model = getattr(mixtura, class_name)(3, random_state=0).fit(X)

    assert model.score(np.r_[X, np.full((50, 2), np.nan)]) == pytest.approx(model.score(X))
    X_incomplete = X * [1, np.nan]
    assert model.score(X_incomplete) == pytest.approx(model.score_samples(X_incomplete).mean())


@pytest.mark.parametrize(
    ("rows", "weights"),
    [(X, WEIGHTS), make_frequency_table(3000, 2)],
    ids=["survey", "frequency_table"],
)
def test_negligible_weights_equal_zero_weights(rows, weights):
    outliers = np.random.default_rng(0).uniform(-1e6, 1e6, (5000, 2))
    perturbed_weights = np.r_[weights, np.zeros(len(outliers))] + 1e-12

    actual = mixtura.fit(np.r_[rows, outliers], 3, weights=perturbed_weights)

    expected = mixtura.fit(rows, 3, weights=weights)
    assert actual.bic == pytest.approx(expected.bic)
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), 1e-5)


def test_subsample_includes_all_high_weight_rows():
    low_weight_rows = np.random.default_rng(0).normal(X.mean(0), X.std(0), (40_000, 2))
    rows = np.r_[X, low_weight_rows]
    weights = np.r_[WEIGHTS, np.full(len(low_weight_rows), 1e-7)]

    actual = mixtura.select(rows, range(1, 6), covariance="full", weights=weights).best

    assert actual.bic == pytest.approx(mixtura.fit(X, 3, weights=WEIGHTS).bic, rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_large_weights_create_no_spurious_component(seed):
    rows, labels = make_clusters(400, 8, 4, seed, separation=14)
    weights = np.random.default_rng(seed).exponential(500, len(rows))

    fits = [
        mixtura.fit(rows, 4, weights=weights),
        mixtura.select(rows, covariance="VVV", weights=weights).best,
    ]

    for fit in fits:
        assert adjusted_rand_score(labels, fit.mixture.predict(rows)) > 0.95


@pytest.mark.parametrize("init", ["search", "kmeans"])
@pytest.mark.parametrize("seed", range(4))
def test_high_weight_rows_do_not_displace_cluster(seed, init):
    rows, labels, weights = make_clusters_with_high_weights(seed, 1000, 5)

    fit = mixtura.fit(rows, 3, weights=weights, init=init)

    assert adjusted_rand_score(labels, fit.mixture.predict(rows)) > 0.95
    # The estimates must use `weights`, not the trimmed weights of the search.
    expected = np.sort(np.bincount(labels, weights)) / weights.sum()
    assert np.sort(fit.mixture.weights) == pytest.approx(expected, abs=0.01)


def test_component_of_one_high_weight_row_is_regularized():
    rows, labels, weights = make_clusters_with_high_weights(0, 2000, 2)
    rows[0] = [60, 0]
    labels[0] = 3

    fit = mixtura.fit(rows, 4, weights=weights, init=labels)

    assert fit.mixture.variances[3] == pytest.approx([1, 1], abs=0.5)


def test_oversampled_stratum_is_not_regularized():
    rng = np.random.default_rng(0)
    rows = np.r_[rng.normal(0, 1, (100, 2)), rng.normal(20, 0.2, (100, 2))]

    fit = mixtura.fit(rows, 2, weights=np.repeat([50.5, 1], 100))

    assert fit.mixture.covariances[1] == pytest.approx(np.cov(rows[100:].T, bias=True))


@pytest.mark.parametrize("n", [400, 3000])
@pytest.mark.parametrize("seed", range(3))
def test_uninformative_weights_do_not_increase_selected_k(n, seed):
    rows, _ = make_clusters(n, 2, 3, seed=1, separation=14)
    weights = np.random.default_rng(seed).lognormal(0, 1, n)

    assert mixtura.select(rows, covariance="full", weights=weights / weights.sum()).best.k == 3


def test_large_counts_match_repeated_rows_with_excess_components():
    counts = np.random.default_rng(0).integers(1, 50, len(X))
    X_repeated = X.repeat(counts, 0)

    actual = mixtura.fit(X, 6, weights=counts, weight_type="frequency")

    assert actual.bic == pytest.approx(mixtura.fit(X_repeated, 6).bic)
    assert mixtura.select(X, covariance="full", weights=counts).best.k == 3
    assert mixtura.select(X_repeated, covariance="full").best.k == 3


def test_kmeans_init_ignores_rows_with_negligible_weight():
    outliers = np.random.default_rng(0).uniform(-200, 200, (200, 2))

    fit = mixtura.fit(np.r_[X, outliers], 3, weights=np.repeat([2.5, 1e-12], 200), init="kmeans")

    assert_all_close([fit.mixture.means], [mixtura.fit(X, 3).mixture.means], 1e-3)


@pytest.mark.parametrize(
    ("weights", "pattern"),
    [
        (np.r_[1, -1, WEIGHTS[2:]], "negative.*row 1 .*-1"),
        (np.r_[WEIGHTS[1:], np.nan], "row 199 .*nan"),
        (np.r_[np.inf, WEIGHTS[1:]], "row 0 .*inf"),
        (WEIGHTS[1:], "weights.*200 rows"),
        (np.zeros(200), "weights.*zero"),
        (["1"] * 200, "weights.*text"),
    ],
)
def test_fit_rejects_invalid_weights(weights, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(X, 2, weights=weights)


@pytest.mark.parametrize(
    ("scale", "weight_type", "pattern"),
    [
        (1e307, "frequency", "weight_type='sampling'"),
        (1e-5, "frequency", "weight_type='sampling'"),
        (1, "survey", "weight_type.*'frequency'"),
    ],
)
def test_fit_rejects_invalid_weight_type(scale, weight_type, pattern):
    with pytest.raises(ValueError, match=pattern):
        mixtura.fit(X, 2, weights=scale * WEIGHTS, weight_type=weight_type)
