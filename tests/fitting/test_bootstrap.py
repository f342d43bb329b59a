"""Bootstrap standard errors and confidence intervals."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mixtura
from mixtura import Mixture
from mixtura._utils.messages import DiagnosticKind
from mixtura.em.convergence import StoppingCriteria
from mixtura.em.matching import align_components
from mixtura.fitting.bootstrap.replicates import ReplicateFitter
from mixtura.model.parameters import FactorizedParameters
from tests.support import (
    ALL_COVARIANCES,
    LIKELIHOOD_METHODS,
    add_missing_values,
    assert_all_close,
    assert_has_structure,
    get_parameters,
    ignore_convergence_warning,
    make_clusters,
    make_random_mixture,
    parse_indices,
)

X, LABELS = make_clusters(600, 3, 3, separation=12)
OVERLAPPING_MIXTURE = Mixture(
    [0.6, 0.4], [[0, 0], [2.5, 1.5]], [[[1, 0.3], [0.3, 1]], [[0.7, -0.2], [-0.2, 1.5]]]
)


def compute_coverage(intervals, true_values):
    """Return the fraction of `true_values` inside `intervals`, a pair of lower and upper bounds."""
    lower, upper = intervals
    return np.mean((lower <= true_values) & (true_values <= upper))


def make_option_cases():
    """Return a parameter set, of rows and options, for each option that a replicate inherits."""
    rows = OVERLAPPING_MIXTURE.sample(500, seed=0)
    outliers = np.random.default_rng(0).uniform(-9, 9, (80, 2))
    partial_labels = np.where(np.arange(len(rows)) % 9, -1, rows[:, 0] > 1)
    fixed = {"means": [[0, 0], np.nan], "weights": [0.5, 0.5]}
    return [
        pytest.param(rows, {}, id="default"),
        pytest.param(rows, {"method": "hard"}, id="hard"),
        pytest.param(rows, {"ridge": 0.2}, id="ridge"),
        pytest.param(np.r_[rows, outliers], {"noise": True}, id="noise"),
        pytest.param(rows, {"labels": partial_labels}, id="labels"),
        pytest.param(rows, {"fixed": fixed}, id="fixed"),
        pytest.param(add_missing_values(rows, 0.2), {}, id="missing"),
        pytest.param(rows.astype(np.float32), {}, id="float32"),
        pytest.param(add_missing_values(rows, 0.2).astype(np.float32), {}, id="float32_missing"),
        pytest.param(rows, {"covariance": "tied"}, id="tied"),
        pytest.param(np.c_[rows, rows.sum(1), np.ones(len(rows))], {}, id="collinear"),
    ]


def test_intervals_have_nominal_coverage():
    coverages = []
    for seed in range(150):
        rows = OVERLAPPING_MIXTURE.sample(800, seed)
        fit = mixtura.fit(rows, 2, init=OVERLAPPING_MIXTURE)
        intervals = fit.bootstrap(rows, seed=seed).intervals()
        coverages.append(
            [
                compute_coverage(intervals.weights, OVERLAPPING_MIXTURE.weights),
                compute_coverage(intervals.means, OVERLAPPING_MIXTURE.means),
                compute_coverage(intervals.covariances, OVERLAPPING_MIXTURE.covariances),
            ]
        )

    assert np.mean(coverages, 0) == pytest.approx([0.94] * 3, abs=0.04)


@pytest.mark.parametrize("covariance", ["full", "tied", "spherical"])
@pytest.mark.parametrize("cluster_size", [15, 30])
def test_intervals_of_small_clusters_have_nominal_coverage(cluster_size, covariance):
    true_mixture = Mixture([0.5, 0.5], [[0, 0], [12, 12]], np.ones((2, 2)))
    labels = np.repeat([0, 1], cluster_size)
    rng = np.random.default_rng(0)
    mean_coverages = []
    variance_coverages = []
    for seed in range(300):
        rows = true_mixture.means[labels] + rng.normal(size=(len(labels), 2))
        fit = mixtura.fit(rows, 2, covariance=covariance, init=labels)
        intervals = fit.bootstrap(rows, seed=seed).intervals()
        mean_coverages.append(compute_coverage(intervals.means, true_mixture.means))
        variance_coverages.append(compute_coverage(intervals.variances, true_mixture.variances))

    assert np.mean(mean_coverages) == pytest.approx(0.95, abs=0.03)
    assert np.mean(variance_coverages) == pytest.approx(0.95, abs=0.03)


@pytest.mark.parametrize("method", LIKELIHOOD_METHODS)
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_errors_of_separated_clusters_match_asymptotic_formulas(covariance, method):
    fit = mixtura.fit(X, 3, covariance=covariance, method=method)

    bootstrap = fit.bootstrap(X, 1000)

    errors = bootstrap.errors
    weights = fit.mixture.weights
    variances = fit.mixture.variances
    counts = len(X) * weights[:, None]
    assert errors.means == pytest.approx(np.sqrt(variances / counts), rel=0.1)
    assert errors.weights == pytest.approx(np.sqrt(weights * (1 - weights) / len(X)), rel=0.1)
    assert errors.variances == pytest.approx(variances * np.sqrt(2 / counts), rel=0.25)
    assert errors.covariances.shape == (3, 3, 3)
    assert errors.covariances[:, 0, 1].any() == (covariance == "full")
    assert bootstrap.intervals().covariances.shape == (2, 3, 3, 3)
    assert bootstrap.notes == ()


@pytest.mark.parametrize(("rows", "options"), make_option_cases())
def test_replicate_equals_weighted_fit_with_same_options(rows, options, monkeypatch):
    replicate_weights = np.random.default_rng(0).exponential(size=(8, len(rows)))
    replicate_weights /= replicate_weights.mean(1, keepdims=True)
    monkeypatch.setattr(ReplicateFitter, "_draw_weights", lambda *_: replicate_weights)
    fit = mixtura.fit(rows, 2, **options)

    bootstrap = fit.bootstrap(rows, 8)

    expected_mixtures = [
        mixtura.fit(rows, 2, init=fit.mixture, weights=weights, **options).mixture
        for weights in replicate_weights
    ]
    for name in "weights", "means", "covariances":
        actual = getattr(bootstrap.replicates, name)
        expected = [getattr(mixture, name) for mixture in expected_mixtures]
        tolerance = 0.1 * getattr(bootstrap.errors, name) + 1e-6
        assert (np.abs(actual - expected).mean(0) <= tolerance).all()
    expected_noise_weights = [mixture.noise_weight for mixture in expected_mixtures]
    assert bootstrap.replicates.noise_weight == pytest.approx(expected_noise_weights, abs=0.003)


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_replicates_preserve_covariance_structure(covariance):
    bootstrap = mixtura.fit(X, 3, covariance=covariance, init=LABELS).bootstrap(X, 3)

    for covariances in bootstrap.replicates.covariances:
        assert_has_structure(covariances, covariance)
    assert bootstrap.errors.variances.all()


@pytest.mark.parametrize("extreme_value", [1e6, 1e300])
def test_extreme_noise_row_does_not_change_errors(extreme_value):
    rows = np.r_[X, np.random.default_rng(0).uniform(-20, 20, (60, 3))]
    extended_rows = np.r_[rows, [[extreme_value, 0, 0]]]

    actual = mixtura.fit(extended_rows, 3, noise=True).bootstrap(extended_rows, 50).errors

    expected = mixtura.fit(rows, 3, noise=True).bootstrap(rows, 50).errors
    assert actual.means == pytest.approx(expected.means, rel=0.01)


def test_fixed_mean_has_zero_error():
    fit = mixtura.fit(X, 3, fixed={"means": [X[0], np.nan, np.nan]})

    errors = fit.bootstrap(X, 20).errors

    assert (errors.means == 0).all(1).tolist() == [True, False, False]


def test_fixed_covariance_has_zero_width_interval():
    fit = mixtura.fit(X, 3, fixed={"covariances": [1.7, np.nan, np.nan]})

    assert (fit.bootstrap(X, 20).intervals().covariances[:, 0] == 1.7 * np.eye(3)).all()


def compute_mean_errors(rows, **options):
    return mixtura.fit(rows, 3, **options).bootstrap(rows, 1000).errors.means


def test_errors_with_frequency_weights_match_repeated_rows():
    frequencies = np.random.default_rng(0).integers(0, 6, len(X))

    actual = compute_mean_errors(X, weights=frequencies, weight_type="frequency")

    assert actual == pytest.approx(compute_mean_errors(np.repeat(X, frequencies, 0)), rel=0.12)


@pytest.mark.parametrize("weight", [1000, 1000.5])
def test_errors_with_constant_sampling_weights_match_unweighted_rows(weight):
    actual = compute_mean_errors(X, weights=np.full(len(X), weight))

    assert actual == pytest.approx(compute_mean_errors(X), rel=0.12)


def test_errors_with_integer_survey_weights_match_sandwich_estimator():
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(400, 2)).round(1)
    weights = rng.integers(20, 400, 400)

    actual = mixtura.fit(rows, 1, weights=weights).bootstrap(rows, 1000).errors.means[0]

    residuals = rows - np.average(rows, 0, weights)
    expected = np.sqrt(np.square(weights) @ np.square(residuals)) / weights.sum()
    assert actual == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize("options", [{"tol": 1e-2}, {"max_iter": 0}])
def test_errors_are_independent_of_early_stopping(options):
    rows = OVERLAPPING_MIXTURE.sample(2000, seed=0)
    init = (rows[:, 0] > 0).astype(int)

    actual = mixtura.fit(rows, 2, init=init, **options).bootstrap(rows)

    expected = mixtura.fit(rows, 2, init=OVERLAPPING_MIXTURE).bootstrap(rows)
    assert actual.errors.means == pytest.approx(expected.errors.means, rel=0.02)
    assert actual.notes[0].kind == DiagnosticKind.NOT_AT_OPTIMUM


def test_errors_are_not_underestimated_on_flat_likelihood(monkeypatch):
    true_mixture = Mixture([0.5, 0.3, 0.2], [[0], [1.5], [3]], [[1], [1], [1]])
    datasets = [true_mixture.sample(2000, seed) for seed in range(6)]
    fits = [mixtura.fit(rows, 3, init=true_mixture) for rows in datasets]

    def compute_errors():
        pairs = zip(fits, datasets, strict=True)
        return np.array([fit.bootstrap(rows, 50).errors.means for fit, rows in pairs])

    actual = compute_errors()

    strict_criteria = StoppingCriteria(max_iter=10_000, initial_tol=1e-8)
    monkeypatch.setattr(ReplicateFitter, "_criteria", strict_criteria)
    assert np.median(actual / compute_errors()) > 0.95


def test_align_components_undoes_label_switching_except_for_pinned_components():
    weights, means, covariances = get_parameters(make_random_mixture(3, 5))
    precision_cholesky = np.tril(np.linalg.inv(np.linalg.cholesky(covariances)))
    reference = FactorizedParameters(weights, means, covariances, precision_cholesky)
    permutations = np.array([[0, 1, 2, 3, 4], [0, 3, 1, 2, 4], [4, 1, 2, 3, 0]])
    models = reference.select_components(permutations)
    is_pinned = np.arange(5) == 0

    reordered_count = align_components(models, reference, is_pinned)

    expected_permutations = permutations[[0, 0, 2]]
    assert reordered_count == 1
    assert_all_close(models, reference.select_components(expected_permutations), 0)


def test_replicates_depend_on_seed_but_not_thread_count():
    fit = mixtura.fit(X, 3)

    bootstrap = fit.bootstrap(X, 60)

    serial_replicates = fit.bootstrap(X, 60, threads=1).replicates
    assert_all_close(get_parameters(bootstrap.replicates), get_parameters(serial_replicates), 0)
    assert (fit.bootstrap(X, 60, seed=1).errors.means != bootstrap.errors.means).all()


def test_resumed_replicates_equal_uninterrupted_replicates(monkeypatch):
    rows = OVERLAPPING_MIXTURE.sample(300, seed=0)
    fit = mixtura.fit(rows, 2)
    monkeypatch.setattr(ReplicateFitter, "split_into_batches", lambda _, n: [range(n)])
    expected = fit.bootstrap(rows, 9).replicates
    # A high cost per iteration makes the compiled loop return to Python every few iterations.
    monkeypatch.setattr(ReplicateFitter, "_step_flops", 1e9)

    actual = fit.bootstrap(rows, 9).replicates

    assert_all_close(get_parameters(actual), get_parameters(expected), 0)


def test_errors_are_scale_equivariant():
    scales = np.array([1e-100, 1, 1e100])

    scaled_errors = mixtura.fit(X * scales, 3, init=LABELS).bootstrap(X * scales, 20).errors

    expected = mixtura.fit(X, 3, init=LABELS).bootstrap(X, 20).errors
    assert_all_close([scaled_errors.variances / scales**2], [expected.variances], 1e-6)


@pytest.mark.parametrize("level", [0.5, 0.95, 0.9999])
def test_interval_width_matches_t_quantile(level):
    """A `level` of 0.9999 requires extrapolation beyond the 100 replicates."""
    bootstrap = mixtura.fit(X, 3).bootstrap(X, 100)

    lower, upper = bootstrap.intervals(level).means

    degrees_of_freedom = len(X) * bootstrap.mixture.weights[:, None] - 1
    expected = 2 * stats.t.ppf((1 + level) / 2, degrees_of_freedom) * bootstrap.errors.means
    assert np.mean((upper - lower) / expected) == pytest.approx(1, rel=0.1)


@ignore_convergence_warning
def test_bootstrap_regularizes_and_reports_small_components():
    rows = np.r_[X, X[:5] / 50 + 40, [[-40, 0, 0]]]

    bootstrap = mixtura.fit(rows, 5, shrinkage=0).bootstrap(rows, 50)

    assert np.isfinite(bootstrap.errors.covariances).all()
    assert bootstrap.notes[0].kind == DiagnosticKind.SMALL_COMPONENT
    assert parse_indices(bootstrap.notes[0], "component") == [3, 4]
    assert "15 rows" in bootstrap.notes[0]
    assert bootstrap.notes[1].kind == DiagnosticKind.DEGENERATE_REPLICATES
    assert bootstrap.intervals(0.99999).weights.min() == 0


@pytest.mark.parametrize(
    ("options", "expected_kind"),
    [
        ({"method": "hard"}, DiagnosticKind.HARD_EM_BIAS),
        ({"noise": True}, DiagnosticKind.SMALL_NOISE_COMPONENT),
    ],
)
def test_bootstrap_reports_cause_of_undercoverage(options, expected_kind):
    rows = OVERLAPPING_MIXTURE.sample(1000, seed=0)

    bootstrap = mixtura.fit(rows, 2, **options).bootstrap(rows, 5)

    assert bootstrap.notes[0].kind == expected_kind


def test_bootstrap_of_screened_out_model_accepts_only_training_data():
    rows = OVERLAPPING_MIXTURE.sample(60_000, seed=0)
    fit = mixtura.select(rows, [1, 2], covariance=["EII", "VVV"])["EII", 1]
    assert fit.notes[-1].kind == DiagnosticKind.SCREENED_OUT

    expected = rows.std(0, keepdims=True) / np.sqrt(len(rows))
    assert fit.bootstrap(rows, 50).errors.means == pytest.approx(expected, rel=0.3)
    with pytest.raises(ValueError, match="log-likelihood"):
        fit.bootstrap(2 * rows, 5)


def test_bootstrap_of_selected_fit_matches_columns_by_name():
    frame = pd.DataFrame(X, columns=["a", "b", "c"]).assign(total=X.sum(1))
    reordered_frame = frame.assign(note="x").iloc[:, ::-1]
    selection = mixtura.select(frame, [3], covariance=["VVI", "VVV"])

    for fit in selection["VVI", 3], selection.best:
        bootstrap = fit.bootstrap(reordered_frame)

        counts = len(X) * fit.mixture.weights[:, None]
        expected = np.sqrt(fit.mixture.variances / counts)
        assert bootstrap.errors.means[:, :3] == pytest.approx(expected[:, :3], rel=0.2)
        assert bootstrap.notes == ()
        assert "total" in repr(bootstrap)


@pytest.mark.parametrize(
    "clone",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "pickle"],
)
def test_bootstrap_of_cloned_fit_requires_weights_and_labels(clone):
    rows, true_labels = make_clusters(20_000, 2, 2, separation=9)
    weights = np.arange(len(rows)) % 3
    labels = np.where(np.arange(len(rows)) < 9, true_labels, -1)
    selection = mixtura.select(rows, [2], covariance=["EII", "VVV"], weights=weights, labels=labels)

    cloned_selection = clone(selection)

    assert len(pickle.dumps(selection)) < 10_000
    assert repr(cloned_selection) == repr(selection)
    assert cloned_selection.table == selection.table
    with pytest.raises(ValueError, match="weights="):
        cloned_selection.best.bootstrap(rows, labels=labels)
    with pytest.raises(ValueError, match="labels="):
        cloned_selection.best.bootstrap(rows, weights=weights)
    actual = clone(cloned_selection.best.bootstrap(rows, 5, weights=weights, labels=labels))
    expected = selection.best.bootstrap(rows, 5)
    assert_all_close(get_parameters(actual.errors), get_parameters(expected.errors), 0)


def test_bootstrap_accepts_reordered_rows():
    assert mixtura.fit(X, 3).bootstrap(X[::-1], 5).notes == ()


@pytest.mark.parametrize("options", [{"labels": LABELS}, {"weights": np.where(X[:, 0] > 0, 2, 1)}])
def test_bootstrap_rejects_reordered_rows_with_labels_or_weights(options):
    fit = mixtura.fit(X, 3, **options)

    with pytest.raises(ValueError, match="order"):
        fit.bootstrap(X[::-1], 5)


@pytest.mark.parametrize(
    ("call_bootstrap", "pattern"),
    [
        (lambda fit: fit.bootstrap(X[:, :2]), "3 columns.* 2"),
        (lambda fit: fit.bootstrap(X[:99]), "600 rows.* 99"),
        (lambda fit: fit.bootstrap(X + 0.5), "log-likelihood.*Pass"),
        (lambda fit: fit.bootstrap(X, 1), r"\bn\b.*at least 2"),
        (lambda fit: fit.bootstrap(X, 10**9), "1,000,000,000.*limit"),
        (lambda fit: fit.bootstrap(X, labels=LABELS), "labels differ"),
        (lambda fit: fit.bootstrap(X, 5).intervals(95), r"level.*0\.95"),
    ],
)
def test_bootstrap_rejects_invalid_argument(call_bootstrap, pattern):
    fit = mixtura.fit(X, 3, init=LABELS)

    with pytest.raises(ValueError, match=pattern):
        call_bootstrap(fit)
