"""The tail probability of a fitted mixture is calibrated for new rows."""

import json
import pickle

import numpy as np
import pytest
from scipy import stats

from mixtura import Mixture, fit, fit_many, select
from mixtura.backends.tails import compute_log_f_tail
from mixtura.fitting import tail_calibration
from mixtura.model.structures import STRUCTURES
from tests.support import add_missing_values


def make_sampler(d, k, seed, factor_count=2, degrees_of_freedom=None):
    """Return a function that draws n rows from `k` separate clusters with correlated columns."""
    rng = np.random.default_rng(seed)
    means = 4 * rng.standard_normal((k, d))
    loadings = rng.standard_normal((k, factor_count, d))

    def draw_rows(n):
        labels = np.arange(n) % k
        rows = rng.standard_normal((n, d))
        rows += np.einsum("iq,iqa->ia", rng.standard_normal((n, factor_count)), loadings[labels])
        if degrees_of_freedom:
            rows *= np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, (n, 1)))
        return rows + means[labels]

    return draw_rows


def assert_calibrated(probabilities):
    """Assert that about 1% and 10% of the pooled `probabilities` are below 0.01 and 0.1."""
    assert 0.003 < np.mean(np.less(probabilities, 0.01)) < 0.03
    assert 0.06 < np.mean(np.less(probabilities, 0.1)) < 0.16


def score_new_rows(n, d, k, convert=np.asarray, missing_fraction=0.0, sampler=(), **options):
    """Return the tail probabilities of new rows under fits to `n` rows, for several seeds."""
    probabilities = []
    for seed in range(4):
        draw_rows = make_sampler(d, k, seed, **dict(sampler))
        mixture = fit(convert(draw_rows(n)), k, **options).mixture
        rows = add_missing_values(convert(draw_rows(1000)), missing_fraction)
        probabilities.append(mixture.tail_probability(rows))
    return probabilities


@pytest.fixture
def new_distances(monkeypatch):
    """Return a list that receives the (n, k) leave-one-out distances of each fit."""
    results = []
    score_new_distances = tail_calibration.score_new_distances

    def record_distances(distances, new_distances, *arguments):
        results.append(new_distances.copy())
        score_new_distances(distances, new_distances, *arguments)

    monkeypatch.setattr(tail_calibration, "score_new_distances", record_distances)
    return results


def compute_refit_distances(rows, indices, **options):
    """Return the squared distance of each row at `indices` from a fit to the other rows."""
    distances = []
    for i in indices:
        mixture = fit(np.delete(rows, i, 0), 1, **options).mixture
        peak, log_density = mixture.logpdf([mixture.means[0], rows[i]])
        distances.append(2 * (peak - log_density))
    return np.array(distances)


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical"])
def test_leave_one_out_distances_equal_those_of_refits(covariance, new_distances):
    rows = make_sampler(5, 1, seed=0)(20)
    fit(rows, 1, covariance=covariance, ridge=0)
    expected = compute_refit_distances(rows, range(20), covariance=covariance, ridge=0)
    np.testing.assert_allclose(new_distances[0][:, 0], expected, rtol=1e-9)


@pytest.mark.parametrize(
    "options", [{"covariance": "factor", "n_factors": 3}, {"shrinkage": 0.3}], ids=str
)
def test_wide_leave_one_out_distances_approximate_those_of_refits(options, new_distances):
    rows = make_sampler(150, 1, seed=0, factor_count=3)(60)
    fit(rows, 1, **options)
    expected = compute_refit_distances(rows, range(12), **options)
    np.testing.assert_allclose(new_distances[0][:12, 0], expected, rtol=0.04)


@pytest.mark.parametrize(("m", "nu"), [(1, 9), (2, 4), (30, 170), (400, 1e9)])
def test_saddlepoint_approximation_matches_f_distribution(m, nu):
    probabilities = np.r_[np.geomspace(1e-12, 0.9, 40), stats.f.sf(1, m, nu)]
    ratios = stats.f.isf(probabilities, m, nu)
    actual = [compute_log_f_tail(np.log(ratio), float(m), float(nu)) for ratio in ratios]
    np.testing.assert_allclose(actual, np.log(probabilities), rtol=0.02, atol=0.01)


def test_fit_to_few_rows_gives_predictive_f_distribution():
    n, d = 7, 2
    rows = make_sampler(d, 1, seed=0)(n)
    mixture = fit(rows, 1, ridge=0).mixture
    expected = np.array([0.5, 0.1, 0.01, 1e-4])
    distances = (n + 1) * d / (n - d) * stats.f.isf(expected, d, n - d)
    direction = np.linalg.cholesky(np.cov(rows.T, bias=True))[:, 0]
    actual = mixture.tail_probability(rows.mean(0) + np.sqrt(distances)[:, None] * direction)
    np.testing.assert_allclose(actual, expected, rtol=0.15)


@pytest.mark.parametrize("covariance", STRUCTURES)
def test_new_rows_are_calibrated_for_every_structure(covariance):
    assert_calibrated(score_new_rows(160, 12, 2, covariance=covariance))


@pytest.mark.parametrize(
    "options",
    [
        {"method": "hard"},
        {"method": "variational"},
        {"method": "sgd"},
        {"noise": True},
        {"shrinkage": 0.5},
        {"ridge": 1.0},
        {"labels": np.where(np.arange(300) < 100, np.arange(300) % 2, -1), "noise": True},
        {"weights": np.linspace(0.1, 3, 300), "weight_type": "sampling"},
        {"weights": 1 + np.arange(300) % 5, "weight_type": "frequency"},
        {"family": "t", "sampler": {"degrees_of_freedom": 4}},
        {"sampler": {"degrees_of_freedom": 5}},
        {"convert": np.exp, "transform": "log"},
        {"convert": np.float32},
        {"convert": lambda rows: add_missing_values(rows, 0.1)},
        {"convert": lambda rows: np.c_[rows, rows[:, :2].sum(1), np.ones(len(rows))]},
    ],
    ids=lambda options: "-".join(options),
)
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_new_rows_are_calibrated_for_every_option(options, missing_fraction):
    assert_calibrated(score_new_rows(300, 12, 2, missing_fraction=missing_fraction, **options))


def test_censored_rows_are_calibrated():
    assert_calibrated(score_new_rows(300, 3, 1, censoring={0: (0, None)}))


@pytest.mark.parametrize("covariance", ["full", "diag", "factor"])
@pytest.mark.parametrize("missing_fraction", [0, 0.2])
def test_wide_rows_are_calibrated(covariance, missing_fraction):
    assert_calibrated(
        score_new_rows(100, 150, 1, missing_fraction=missing_fraction, covariance=covariance)
    )


def test_rows_with_measurement_errors_are_calibrated():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0, 3, (5000, 3))
    rows = make_sampler(3, 2, seed=0)(5000) + errors * rng.standard_normal(errors.shape)
    mixture = fit(rows[:1000], 2, measurement_errors=errors[:1000]).mixture
    for model in mixture, Mixture(mixture.weights, mixture.means, mixture.covariances):
        assert_calibrated(model.tail_probability(rows[1000:], measurement_errors=errors[1000:]))


@pytest.mark.parametrize("missing_columns", [[], [2], [0, 3]])
def test_flag_columns_add_no_degrees_of_freedom(missing_columns):
    labels = np.arange(24_000) % 4
    flags = np.c_[labels % 2, labels // 2]
    rows = np.c_[np.random.default_rng(0).standard_normal(flags.shape) + 8 * flags, flags]
    mixture = fit(rows[:4000], 4).mixture
    rows[:, missing_columns] = np.nan
    assert np.mean(mixture.tail_probability(rows[4000:]) < 0.01) == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize("options", [{}, {"family": "t"}, {"covariance": "factor"}], ids=str)
@pytest.mark.parametrize("has_missing_value", [False, True])
def test_tail_probability_preserves_density_ranking(options, has_missing_value):
    draw_rows = make_sampler(6, 2, seed=0)
    mixture = fit(draw_rows(200), 3, **options).mixture
    rows = np.r_[draw_rows(500), np.geomspace(10, 1e100, 300)[:, None] * np.ones(6)]
    if has_missing_value:
        rows[:, 1] = np.nan
    actual = mixture.tail_probability(rows)[np.argsort(mixture.logpdf(rows))]
    assert actual[0] > 0
    assert (np.diff(actual) > 0).all()


def test_marginal_scores_rows_like_missing_values():
    draw_rows = make_sampler(5, 2, seed=0)
    mixture = fit(draw_rows(100), 2).mixture
    rows = draw_rows(100)
    expected = mixture.tail_probability(rows * [1, np.nan, 1, np.nan, 1])
    actual = mixture.marginal([4, 0, 2]).tail_probability(rows[:, [4, 0, 2]])
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
    assert mixture.tail_probability([[np.nan] * 5]) == 1


def test_frequency_weights_and_files_give_the_calibration_of_expanded_rows(tmp_path):
    rows = make_sampler(3, 1, seed=0)(1500)
    weights = 1 + np.arange(1500) % 3
    expanded_rows = rows.repeat(weights, 0)
    np.save(tmp_path / "rows.npy", expanded_rows)
    expected = fit(expanded_rows, 1).mixture.tail_probability(rows)
    for result in (
        fit(rows, 1, weights=weights, weight_type="frequency"),
        fit(tmp_path / "rows.npy", 1),
    ):
        np.testing.assert_allclose(result.mixture.tail_probability(rows), expected, rtol=1e-6)


def test_every_fit_of_select_and_fit_many_is_calibrated():
    draw_rows = make_sampler(20, 2, seed=0)
    selection = select(draw_rows(400), [1, 2], covariance=["VVI", "VVV"])
    fits = [selection[name, k] for name in ["VVI", "VVV"] for k in [1, 2]]
    for result in *fits, *fit_many([draw_rows(400)], 2):
        assert np.mean(result.mixture.tail_probability(draw_rows(2000)) < 0.1) == pytest.approx(
            0.1, abs=0.06
        )


def test_stored_calibration_is_small_and_reproduces_probabilities(tmp_path):
    rows = make_sampler(3, 2, seed=0)(5000)
    mixture = fit(rows, 2).mixture
    mixture.save(tmp_path / "model.json")
    fields = json.loads((tmp_path / "model.json").read_text())["tail_calibration"]
    assert sum(np.size(value) for value in fields.values()) < 40
    for restored in Mixture.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(mixture)):
        assert (restored.tail_probability(rows) == mixture.tail_probability(rows)).all()


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("row_count", 0),
        ("row_count", 99.5),
        ("row_count", 10**400),
        ("intercepts", [1, 1]),
        ("slopes", "a"),
        ("row_counts", [0]),
        ("tail_weights", [None]),
        ("variance_shares", [[1, 1, 1]]),
        ("quantiles", []),
    ],
)
def test_invalid_calibration_raises_error_that_names_field(key, value):
    mixture = fit(make_sampler(2, 1, seed=0)(100), 1).mixture
    fields = mixture.tail_calibration.to_dict() | {key: value}
    with pytest.raises(ValueError, match=f"tail_calibration\\['{key}'\\] must be"):
        Mixture([1], mixture.means, mixture.covariances, tail_calibration=fields)


def test_unfitted_factor_mixture_has_exact_tail_probability():
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((1, 40, 3))
    mixture = Mixture(
        [1], np.zeros((1, 40)), loadings=loadings, specific_variances=np.ones((1, 40))
    )
    rows = 1.2 * mixture.sample(50, seed=0)
    distances = np.vecdot(rows, np.linalg.solve(np.eye(40) + loadings[0] @ loadings[0].T, rows.T).T)
    np.testing.assert_allclose(mixture.tail_probability(rows), stats.chi2.sf(distances, 40), 1e-6)
