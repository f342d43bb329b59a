"""Fits with the t family, transforms, censoring and measurement errors."""

import pickle
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.metrics import adjusted_rand_score

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.support import (
    ALL_COVARIANCES,
    add_missing_values,
    assert_all_close,
    assert_fits_identical,
    assert_has_structure,
    assert_nondecreasing,
    find_note,
    get_parameters,
    is_regularized,
    make_clusters,
)

N = 200
ROWS, TRUE_LABELS = make_clusters(N, 3, 3, separation=7)
ROWS[-6:] = np.random.default_rng(0).uniform(-12, 12, (6, 3))
STDS = np.random.default_rng(1).uniform(0.05, 0.5, ROWS.shape)
LIMIT = float(np.quantile(ROWS[:, 0], 0.15))
FREQUENCIES = np.random.default_rng(2).choice(4, N, p=[0.1, 0.5, 0.3, 0.1])
PARTIAL_LABELS = np.where((np.arange(N) < 30) & (TRUE_LABELS < 2), TRUE_LABELS, -1)


class Model(NamedTuple):
    """One combination of the options under test."""

    is_student: bool = False
    is_logarithmic: bool = False
    is_censored: bool = False
    has_errors: bool = False

    def build_arguments(self, rows, indices=slice(None)):
        """Return the arguments of a fit to `rows[indices]`, which are in transformed units."""
        data = rows[indices].copy()
        limit = LIMIT
        if self.is_logarithmic:
            data[:, 0] = np.exp(data[:, 0])
            limit = np.exp(LIMIT)
        return {
            "data": data,
            "family": "t" if self.is_student else "gaussian",
            "transform": {0: "log"} if self.is_logarithmic else None,
            "censoring": {0: (limit, None)} if self.is_censored else None,
            "measurement_errors": STDS[indices] if self.has_errors else None,
        }

    def compute_log_likelihood(self, mixture, rows, weights):
        """Return the log-likelihood of `mixture` on `rows` in original units, from SciPy."""
        total = 0.0
        for row, stds, weight in zip(rows, STDS * self.has_errors, weights, strict=True):
            is_censored = self.is_censored and row[0] <= LIMIT
            exact = ~np.isnan(row) & ((np.arange(3) > 0) | (not is_censored))
            log_joint = np.log(mixture.weights)
            for j, mean in enumerate(mixture.means):
                covariance = mixture.covariances[j] + np.diag(stds**2)
                marginal = mean[exact], covariance[np.ix_(exact, exact)]
                if self.is_student:
                    component = stats.multivariate_t(*marginal, mixture.degrees_of_freedom[j])
                    log_joint[j] += component.logpdf(row[exact])
                elif exact.any():
                    log_joint[j] += stats.multivariate_normal(*marginal).logpdf(row[exact])
                if is_censored:
                    slopes = np.linalg.solve(marginal[1], covariance[exact, 0])
                    center = mean[0] + slopes @ (row - mean)[exact]
                    variance = covariance[0, 0] - slopes @ covariance[exact, 0]
                    log_joint[j] += special.log_ndtr((LIMIT - center) / variance**0.5)
            if mixture.noise_box is not None:
                widths = np.ptp(mixture.noise_box, axis=0)
                density = mixture.noise_weight / widths[exact].prod()
                if is_censored:
                    density *= (LIMIT - mixture.noise_box[0, 0]) / widths[0]
                log_joint = np.append(log_joint, np.log(density))
            log_jacobian = -row[0] if self.is_logarithmic and exact[0] else 0.0
            total += weight * (special.logsumexp(log_joint) + log_jacobian)
        return total


MODELS = {
    "t": Model(is_student=True),
    "log": Model(is_logarithmic=True),
    "censoring": Model(is_censored=True),
    "errors": Model(has_errors=True),
    "t-log": Model(is_student=True, is_logarithmic=True),
    "censoring-log": Model(is_censored=True, is_logarithmic=True),
    "censoring-errors": Model(is_censored=True, has_errors=True),
}
BASIC_MODELS = ["t", "log", "censoring", "errors"]


def draw_t_clusters(n, means, degrees_of_freedom, seed, weights=None):
    rng = np.random.default_rng(seed)
    labels = rng.choice(len(means), n, p=weights)
    nu = np.broadcast_to(degrees_of_freedom, len(means))[labels, None]
    residuals = rng.normal(size=(n, len(means[0]))) / np.sqrt(rng.chisquare(nu) / nu)
    return np.array(means)[labels] + residuals, labels


# Invariants


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
def test_fit_with_all_features_has_scipy_likelihood_and_rising_objective(name, covariance):
    model = MODELS[name]
    rows = add_missing_values(ROWS, 0.1)
    options = {"k": 3, "covariance": covariance, "noise": True, "init": TRUE_LABELS}
    weights = {"weights": FREQUENCIES, "weight_type": "frequency"}

    fit = mixtura.fit(**model.build_arguments(rows), **options, **weights, labels=PARTIAL_LABELS)

    is_kept = FREQUENCIES > 0
    expected = model.compute_log_likelihood(fit.mixture, rows, FREQUENCIES * is_kept)
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-9)
    assert fit.converged
    assert_nondecreasing(fit.history, 1e-8)
    assert_has_structure(fit.mixture.covariances, covariance, 1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("method", ["soft", "hard", "variational", "sgd"])
def test_plain_em_rises_and_weights_equal_repeated_rows(name, method):
    model = MODELS[name]
    if model.is_student and method == "variational":
        pytest.skip("The combination is refused.")
    options = {"k": 3, "method": method, "tol": 0, "accelerate": False, "max_iter": 6}
    indices = np.arange(N).repeat(FREQUENCIES)
    weights = {"weights": FREQUENCIES, "weight_type": "frequency"}

    fit = mixtura.fit(**model.build_arguments(ROWS), **options, **weights, init=TRUE_LABELS)
    repeated = mixtura.fit(
        **model.build_arguments(ROWS, indices), **options, init=TRUE_LABELS[indices]
    )

    assert_nondecreasing(fit.history, 1e-8)
    assert_all_close(get_parameters(fit.mixture), get_parameters(repeated.mixture), 1e-6)
    expected = model.compute_log_likelihood(fit.mixture, ROWS, FREQUENCIES)
    assert fit.log_likelihood == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", BASIC_MODELS)
def test_select_reports_likelihood_of_each_mixture(name):
    arguments = MODELS[name].build_arguments(ROWS[:-6], slice(N - 6))
    selection = mixtura.select(**arguments, k=range(1, 5))
    assert selection.best.k == 3
    table = selection.table
    for covariance, k in zip(table["covariance"], table["k"], strict=True):
        fit = selection[covariance, k]
        log_densities = fit.mixture.logpdf(
            arguments["data"], measurement_errors=arguments["measurement_errors"]
        )
        assert fit.log_likelihood == pytest.approx(log_densities.sum(), rel=1e-8)
        assert (np.diff(fit.history) > -1e-8).all()


@pytest.mark.parametrize("name", BASIC_MODELS)
def test_large_fit_is_identical_for_any_thread_count(name):
    indices = np.arange(N).repeat(150)
    arguments = MODELS[name].build_arguments(ROWS, indices)
    arguments["data"] *= np.random.default_rng(0).normal(1, 0.02, (len(indices), 3))
    assert_fits_identical(*(mixtura.fit(**arguments, k=3, threads=count) for count in (1, 2)))


@pytest.mark.parametrize("name", BASIC_MODELS)
def test_bootstrap_errors_match_spread_over_samples(name):
    model = MODELS[name]

    def fit_sample(seed):
        rng = np.random.default_rng(seed)
        rows = rng.normal(LIMIT + 0.5, 1, (N, 3)) + model.has_errors * STDS * rng.normal(
            size=(N, 3)
        )
        arguments = model.build_arguments(rows)
        return mixtura.fit(**arguments, k=1), arguments["data"]

    expected = np.std([fit_sample(seed)[0].mixture.means[0] for seed in range(100)], axis=0)
    fit, data = fit_sample(100)
    bootstrap = fit.bootstrap(data, 100)
    np.testing.assert_allclose(bootstrap.errors.means[0], expected, rtol=0.35)
    assert (bootstrap.intervals().degrees_of_freedom is not None) == model.is_student


def test_pickled_fit_holds_no_errors_and_bootstrap_requests_them():
    fit = mixtura.fit(ROWS, 3, measurement_errors=STDS)
    restored = pickle.loads(pickle.dumps(fit))
    with pytest.raises(ValueError, match="measurement_errors"):
        restored.bootstrap(ROWS, 3)
    actual = restored.bootstrap(ROWS, 3, measurement_errors=STDS).errors.means
    np.testing.assert_allclose(actual, fit.bootstrap(ROWS, 3).errors.means)


def test_fit_many_takes_errors_by_dataset_or_by_column():
    frame = pd.DataFrame({"x": ROWS[:, 0], "x_err": STDS[:, 0], "group": np.arange(N) % 2})
    by_column = mixtura.fit_many(frame.groupby("group"), 2, measurement_errors={"x": "x_err"})
    datasets = [ROWS[::2, 0], ROWS[1::2, 0]]
    by_dataset = mixtura.fit_many(datasets, 2, measurement_errors=[STDS[::2, 0], STDS[1::2, 0]])
    for actual, expected in zip(by_column, by_dataset, strict=True):
        assert_fits_identical(actual, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "t", "measurement_errors": STDS}, "no closed-form density"),
        ({"family": "t", "censoring": "auto"}, "censored values"),
        ({"family": "t", "method": "variational"}, "no conjugate prior"),
        ({"family": "laplace"}, "family"),
        ({"transform": "arcsinh", "measurement_errors": STDS}, "would not be Gaussian"),
        ({"transform": {1: "log"}}, "Column 1 has the value -.*above 0"),
        ({"transform": "sqrt"}, "Unknown transform"),
        ({"transform": "auto", "fixed": {"means": np.zeros((2, 3))}}, "transformed units"),
        ({"transform": "arcsinh", "init": mixtura.Mixture([0.5, 0.5], ROWS[:2], STDS[:2])}, "init"),
    ],
)
def test_unsupported_combination_is_refused_with_reason(options, message):
    with pytest.raises(ValueError, match=message):
        mixtura.fit(ROWS, 2, **options)


# The t family


@pytest.mark.parametrize("nu", [1.5, 4, 30])
def test_single_t_component_equals_scipy_maximum_likelihood(nu):
    x = stats.t(nu, 3, 2).rvs(3000, random_state=1)
    expected = optimize.minimize(
        lambda p: -stats.t(np.exp(p[0]), *p[1:]).logpdf(x).sum(), [np.log(nu), 3, 2]
    )
    fit = mixtura.fit(x, 1, family="t")
    assert fit.log_likelihood == pytest.approx(-expected.fun, abs=1e-4)
    assert fit.mixture.degrees_of_freedom[0] == pytest.approx(np.exp(expected.x[0]), rel=0.01)
    assert (fit.family, fit.n_parameters) == ("t", 3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_degrees_of_freedom_are_recovered_for_each_component(dtype):
    X, _ = draw_t_clusters(30_000, [[0, 0], [15, 0], [0, 15]], [2, 6, 1e6], 0, [0.5, 0.3, 0.2])
    fit = mixtura.fit(X.astype(dtype), 3, family="t")
    np.testing.assert_allclose(1 / fit.mixture.degrees_of_freedom, [1 / 2, 1 / 6, 0], atol=0.025)
    np.testing.assert_allclose(fit.mixture.variances, 1, atol=0.08)


@pytest.mark.parametrize("seed", range(5))
def test_heavy_tailed_clusters_reach_best_possible_assignment(seed):
    means = 7 * np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
    X, labels = draw_t_clusters(1500, means, 2, seed)
    best = adjusted_rand_score(labels, np.square(X[:, None] - means).sum(2).argmin(1))
    fit = mixtura.fit(X, 3, family="t")
    assert adjusted_rand_score(labels, fit.mixture.predict(X)) > best - 0.03
    assert not fit.notes


def test_rare_population_beside_heavy_tails_is_found():
    X, labels = draw_t_clusters(8000, 12 * np.eye(3), [3, 3, 50], 0, [0.6, 0.39, 0.01])
    is_found = mixtura.fit(X, 3, family="t").mixture.predict(X) == 2
    assert 2 * (is_found & (labels == 2)).sum() / (is_found.sum() + (labels == 2).sum()) > 0.9


@pytest.mark.parametrize(("nu", "expected"), [(3, "t"), (1e6, "gaussian")])
def test_select_compares_families(nu, expected):
    X, _ = draw_t_clusters(800, [[0, 0], [8, 0]], nu, 0)
    selection = mixtura.select(X, range(1, 4), covariance=["EII", "VVV"], family=["gaussian", "t"])
    assert (selection.best.family, selection.best.k) == (expected, 2)
    assert selection.table["family"] == ["gaussian"] * 6 + ["t"] * 6
    assert selection["VVV", 2].family == expected
    assert selection["VVV", 2, "t"].n_parameters == selection["VVV", 2, "gaussian"].n_parameters + 2


# Measurement errors and censoring


def test_deconvolution_recovers_parameters_where_plain_fit_is_biased():
    rng = np.random.default_rng(0)
    n = 8000
    truth = np.where(rng.random(n) < 0.3, rng.normal(-1.5, 0.3, n), rng.normal(-0.5, 0.15, n))
    stds = rng.uniform(0.05, 0.5, n)
    x = truth + stds * rng.normal(size=n)
    mixture = mixtura.fit(x, 2, measurement_errors=stds).mixture
    np.testing.assert_allclose(mixture.means[:, 0], [-0.5, -1.5], atol=0.03)
    np.testing.assert_allclose(mixture.variances[:, 0] ** 0.5, [0.15, 0.3], atol=0.03)
    assert mixtura.fit(x, 2).mixture.variances.min() ** 0.5 > 0.19


def test_zero_errors_give_plain_fit():
    fit = mixtura.fit(ROWS, 3, init=TRUE_LABELS, measurement_errors=0 * STDS)
    expected = mixtura.fit(ROWS, 3, init=TRUE_LABELS)
    assert_all_close(get_parameters(fit.mixture), get_parameters(expected.mixture), 1e-6)


def test_errors_that_explain_all_variance_give_converged_fit():
    rng = np.random.default_rng(0)
    stds = rng.uniform(0.5, 1, (1000, 2))
    fit = mixtura.fit(0.9 * stds * rng.normal(size=stds.shape), 1, measurement_errors=stds)
    assert fit.converged
    assert fit.mixture.variances.max() < 0.01


def test_single_censored_gaussian_equals_scipy_maximum_likelihood():
    x = np.random.default_rng(0).normal(1, 2, 500).clip(0, 3)
    data = stats.CensoredData(x[(x > 0) & (x < 3)], left=x[x == 0], right=x[x == 3])
    mixture = mixtura.fit(x, 1, censoring={0: (0, 3)}).mixture
    actual = mixture.means[0, 0], mixture.variances[0, 0] ** 0.5
    np.testing.assert_allclose(actual, stats.norm.fit(data), atol=1e-3)


@pytest.mark.parametrize("censoring", ["auto", (0, None)])
def test_censored_fit_recovers_correlated_population_beyond_limit(censoring):
    covariance = np.array([[1, 0.7], [0.7, 1]])
    truth = mixtura.Mixture([0.7, 0.3], [[0.2, -0.3], [6, 5]], [covariance, covariance])
    X = np.maximum(truth.sample(12_000, 0), 0)
    fit = mixtura.fit(X, 2, censoring=censoring)
    assert fit.mixture.censoring.tolist() == [[0, 0], [np.inf, np.inf]]
    assert_all_close(get_parameters(fit.mixture), get_parameters(truth), 0.05)
    assert (np.diff(fit.history) > -1e-8).all()
    assert not is_regularized(fit)
    assert mixtura.fit(X, 2).mixture.means[0, 1] > 0


@pytest.mark.parametrize("seed", range(6))
def test_objective_rises_where_censored_likelihood_is_approximate(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(200, 1)) + 0.003 * rng.normal(size=(200, 3))
    fit = mixtura.fit(X, 2, censoring=(0.3, None), init=rng.integers(2, size=200))
    assert_nondecreasing(fit.history, 1e-8)
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(X).sum(), rel=1e-6)


def test_entirely_censored_component_is_reported_by_fit_and_bootstrap():
    X = np.maximum(draw_two_clusters(300)[:, :2] * [2, 2] - [6, -20], 0)
    X[X[:, 1] < 26, 0] = 0
    fit = mixtura.fit(X, 2, censoring={0: (0, None)})
    for notes in fit.notes, fit.bootstrap(X, 5).notes:
        assert "no uncensored value in column 0" in find_note(
            notes, DiagnosticKind.UNOBSERVED_COLUMN
        )


def test_automatic_limit_of_float32_data_applies_to_float64_data():
    x = np.maximum(np.random.default_rng(0).normal(1, 1, 500), 0.7)
    fit = mixtura.fit(x.astype(np.float32), 1, censoring="auto")
    assert fit.mixture.logpdf(x).sum() == pytest.approx(fit.log_likelihood, rel=1e-5)


def test_errors_are_matched_to_reordered_columns_or_refused():
    frame = pd.DataFrame(np.c_[ROWS[:, :2], STDS[:, :2]], columns=["a", "b", "a_err", "b_err"])
    errors = frame[["a_err", "b_err"]]
    fit = mixtura.fit(frame, 2, columns=["b", "a"], measurement_errors=errors)
    assert_fits_identical(fit, mixtura.fit(ROWS[:, 1::-1], 2, measurement_errors=STDS[:, 1::-1]))
    assert fit.mixture.logpdf(frame, measurement_errors=errors).sum() == pytest.approx(
        fit.log_likelihood
    )
    with pytest.raises(ValueError, match="another order"):
        fit.mixture.logpdf(frame, measurement_errors=errors.to_numpy())


def test_model_file_records_deconvolved_columns(tmp_path):
    mixtura.fit(ROWS, 1, measurement_errors=STDS * [1, 0, 1]).mixture.save(tmp_path / "model.json")
    mixture = mixtura.Mixture.load(tmp_path / "model.json")
    assert mixture.deconvolved.tolist() == [True, False, True]
    assert mixture.marginal(1).deconvolved is None


# Transforms


def draw_two_clusters(n, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(n, 4)) + 6.0 * (rng.random((n, 1)) < 0.4)


@pytest.mark.parametrize("exponent", [0.0, 0.4, 1.6])
def test_power_is_estimated_within_components(exponent):
    y = draw_two_clusters(4000)[:, 0] / 2 + 2
    x = special.inv_boxcox(y, exponent)
    fit = mixtura.fit(x, 2, covariance="tied", transform="power")
    assert fit.mixture.transforms[0].parameter == pytest.approx(exponent, abs=0.08)
    assert fit.n_parameters == 5
    assert fit.log_likelihood == pytest.approx(fit.mixture.logpdf(x).sum(), rel=1e-9)


@pytest.mark.parametrize("shift", [0, -2])
def test_power_of_single_component_equals_scipy(shift):
    x = np.random.default_rng(0).gamma(3, size=1000) + shift
    expected = (stats.yeojohnson if shift else stats.boxcox)(x)[1]
    actual = mixtura.fit(x, 1, transform="power").mixture.transforms[0].parameter
    assert actual == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_automatic_transform_is_chosen_for_each_column(seed):
    y = draw_two_clusters(2000, seed)
    flags = np.random.default_rng(9).random(len(y)) < 0.5
    X = np.c_[np.exp(y[:, 0]), y[:, 1] + 50, special.expit(y[:, 2] - 3), np.sinh(y[:, 3]), flags]
    for fit in mixtura.fit(X, 2, transform="auto"), mixtura.select(X, transform="auto").best:
        assert fit.mixture.transforms == ("log", None, "logit", "arcsinh", None)
        assert fit.k == 2
        assert "log for column 0" in find_note(fit.notes, DiagnosticKind.CHOSEN_TRANSFORMS)


def test_automatic_transform_of_censored_column_uses_censored_likelihood():
    x = np.maximum(np.random.default_rng(0).lognormal(size=3000), 0.8)
    mixture = mixtura.fit(x, 1, transform="auto", censoring=(0.8, None)).mixture
    assert mixture.transforms == ("log",)
    np.testing.assert_allclose([mixture.means[0, 0], mixture.variances[0, 0]], [0, 1], atol=0.08)


def test_small_lognormal_values_get_log_rather_than_logit():
    for seed in range(5):
        x = np.random.default_rng(seed).lognormal(-7, 1, 500)
        assert mixtura.fit(x, 1, transform="auto").mixture.transforms == ("log",)


def test_select_leaves_bimodal_column_beside_skewed_one_untransformed():
    rng = np.random.default_rng(0)
    X = np.c_[draw_two_clusters(1500)[:, 0], rng.beta(2, 5, 1500)]
    best = mixtura.select(X, transform="auto", covariance="VVV").best
    assert best.mixture.transforms[0] is None
    assert best.bic < mixtura.fit(X, 2, transform="auto").bic + 1


@pytest.mark.parametrize("family", ["gaussian", "t"])
def test_clipped_values_earn_no_transform(family):
    rng = np.random.default_rng(0)
    X = np.c_[draw_two_clusters(1500)[:, 0], np.maximum(rng.normal(size=1500), 0)]
    assert mixtura.fit(X, 2, transform="auto", family=family).mixture.transforms is None


def test_fit_from_transformed_mixture_keeps_its_transform():
    x = np.random.default_rng(0).gamma(3, size=500)
    fit = mixtura.fit(x, 1, transform="power")
    refit = mixtura.fit(x, 1, transform="power", init=fit.mixture)
    assert refit.mixture.transforms == fit.mixture.transforms
    assert refit.bic == pytest.approx(fit.bic)


def test_cross_validation_score_includes_jacobian():
    x = np.exp(ROWS[:, 0])
    options = {"k": [1, 2], "criterion": "cv", "covariance": "VII"}
    actual = mixtura.select(x, transform="log", **options).table["cv"]
    expected = np.add(mixtura.select(np.log(x), **options).table["cv"], 2 * np.log(x).sum())
    np.testing.assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("ridge", [None, 0])
def test_t_component_that_collapses_onto_zero_stays_finite(ridge):
    x = np.r_[0.0, np.random.default_rng(0).normal(50, 5, 60)]
    init = mixtura.Mixture([0.9, 0.1], [50, 0], [25, 1])
    weights = {"weights": np.r_[5.0, np.ones(60)], "weight_type": "sampling"}
    fit = mixtura.fit(x, 2, family="t", init=init, ridge=ridge, **weights)
    assert np.isfinite(fit.log_likelihood)
    assert fit.mixture.variances.min() > 1e-10


@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.parametrize("transform", ["log", "auto", None])
def test_levels_of_transformed_grid_earn_no_component(k, transform):
    rng = np.random.default_rng(0)
    days = np.ceil(np.exp(rng.normal(1.2 + 2.5 * rng.integers(k, size=1000), 1 / k)))
    assert mixtura.select(days if transform else np.log(days), transform=transform).best.k == k
