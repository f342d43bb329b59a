"""Queries of rows with censored values or measurement errors, for each type of input."""

import dask.array
import dask.dataframe
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

from mixtura import Mixture
from tests.distribution.support import assert_sample_moments, make_test_mixture, replace_arguments

NAMES = ["a", "b", "c", "d"]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_censored_lognormal_equals_scipy(dtype):
    mixture = Mixture([1], [0], [1], transforms="log", censoring={0: (0.1, 7.3)})
    true = stats.lognorm(1)
    expected = [true.logcdf(0.1)] * 2 + [true.logpdf(2)] + [true.logsf(7.3)] * 2
    actual = mixture.logpdf(np.array([-1, 0.1, 2, 7.3, 50], dtype))
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, rtol=1e-6)
    assert mixture.cdf(0.05) == pytest.approx(true.cdf(0.05))
    assert mixture.sample(1000, seed=0).max() > 7.3


def test_censored_fields_of_a_file_are_intervals(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("x\n1.5\n<0.5\n>3\n>0\n<0\n2.5\n")
    true = stats.lognorm(1)
    expected = [true.pdf(1.5), true.cdf(0.5), true.sf(3), 1, 0, true.pdf(2.5)]
    mixture = Mixture([1], [0], [1], names=["x"], transforms="log")
    np.testing.assert_allclose(mixture.pdf(path), expected)
    with pytest.raises(ValueError, match="cannot be combined with degrees_of_freedom"):
        replace_arguments(mixture, degrees_of_freedom=3).pdf(path)


@pytest.mark.parametrize("censored_count", [1, 2, 3])
@pytest.mark.parametrize("transform", [None, "log"])
def test_conditional_queries_equal_rejection_sampling(censored_count, transform):
    d = censored_count + 1
    signs = np.array([-1, 1, -1])[:censored_count]
    limits = np.array([0.0, -0.2, 0.3])[:censored_count]
    mixture = Mixture(
        [0.5, 0.5],
        [np.zeros(d), np.full(d, 0.4)],
        [0.15 * (np.eye(d) + 1), 0.2 * (np.eye(d) - 0.2)],
        transforms={-1: transform},
        censoring={
            a: (None, limit) if signs[a] > 0 else (limit, None) for a, limit in enumerate(limits)
        },
    )
    samples = mixture.sample(400_000, seed=0)
    accepted = samples[(signs * (samples[:, :-1] - limits) > 0).all(1), -1:]
    row = np.r_[limits + signs, np.nan]
    (mean,), (covariance,) = mixture.regress([row[:-1]], -1)
    assert_sample_moments(accepted, mean, covariance)
    np.testing.assert_allclose(mixture.impute([row])[0], np.r_[row[:-1], mean], atol=5e-3)
    draws = mixture.impute(np.tile(row, (5000, 1)), draw=True, seed=0)
    assert_sample_moments(draws[:, -1:], mean, covariance)


def test_regression_on_a_censored_value_equals_the_truncated_normal():
    mixture = Mixture([1], [[0, 0]], [[[1, 0.9], [0.9, 1]]], censoring={0: (-6, None)})
    true = stats.truncnorm(-np.inf, -6)
    means, covariances = mixture.regress([-6], 1)
    assert means.item() == pytest.approx(0.9 * true.mean(), rel=1e-9)
    assert covariances.item() == pytest.approx(0.19 + 0.81 * true.var(), rel=1e-9)


def test_tail_probability_of_a_censored_value_is_the_maximum_over_its_interval():
    exact = Mixture([1], [[0, 0]], [[[1, 0.9], [0.9, 1]]])
    mixture = replace_arguments(exact, censoring={0: (-1, 4)})
    expected = exact.tail_probability([[-2.7, -3], [-1, 1], [4, 0], [0, 0]])
    actual = mixture.tail_probability([[-1, -3], [-5, 1], [9, 0], [0, 0]])
    np.testing.assert_allclose(actual, expected)


@pytest.mark.parametrize(
    "options",
    [
        {"censoring": [[0, 0], [1, 1]]},
        {"censoring": [1, 0]},
        {"censoring": [np.nan, 0]},
        {"censoring": {0: 1}},
    ],
)
def test_invalid_limits_are_rejected(options):
    with pytest.raises(ValueError, match="censoring"):
        Mixture([1], [0], [1], **options)


def test_censoring_with_t_is_refused():
    with pytest.raises(ValueError, match="only for Gaussian"):
        Mixture([1], [0], [1], censoring=[0, 1], degrees_of_freedom=3)


def test_density_with_measurement_errors_equals_scipy():
    mixture = make_test_mixture()
    rows = mixture.sample(5, seed=0)
    factors = np.random.default_rng(0).normal(size=(5, 4, 4))
    errors = factors @ factors.mT
    log_joint = np.log(mixture.weights) + [
        [
            stats.multivariate_normal(mean, covariance + error).logpdf(row)
            for mean, covariance in zip(mixture.means, mixture.covariances, strict=True)
        ]
        for row, error in zip(rows, errors, strict=True)
    ]
    log_densities = logsumexp(log_joint, 1)
    expected_outputs = {
        "logpdf": log_densities,
        "pdf": np.exp(log_densities),
        "log_responsibilities": log_joint - log_densities[:, None],
        "responsibilities": np.exp(log_joint - log_densities[:, None]),
        "predict": log_joint.argmax(1),
    }
    for method, expected in expected_outputs.items():
        actual = getattr(mixture, method)(rows, measurement_errors=errors)
        np.testing.assert_allclose(actual, expected, atol=1e-10)


@pytest.mark.parametrize("names", [None, NAMES])
def test_every_input_type_gives_the_same_result(names, tmp_path):
    mixture = replace_arguments(make_test_mixture(names=names), transforms={0: "arcsinh"})
    rows = mixture.sample(30, seed=0)
    errors = np.zeros(rows.shape)
    errors[:, 1] = np.linspace(0, 2, 30)
    expected = mixture.logpdf(rows, measurement_errors=errors)
    frame = pd.DataFrame(rows, columns=NAMES)
    frame.insert(0, "sigma", errors[:, 1])
    frame.to_csv(tmp_path / "data.csv", index=False)
    frame.to_parquet(tmp_path / "data.parquet")
    np.save(tmp_path / "data.npy", rows)
    for data, data_errors in [
        (frame, {"b": "sigma"}),
        (tmp_path / "data.csv", {"b": "sigma"}),
        (tmp_path / "data.parquet", {1: "sigma"}),
        (dask.dataframe.from_pandas(frame, 3), {"b": "sigma"}),
        (tmp_path / "data.npy", errors),
        (dask.array.from_array(rows, (7, 4)), dask.array.from_array(errors)),
        (dask.array.from_array(rows, (7, 2)), np.square(errors)[:, None] * np.eye(4)),
    ]:
        actual = np.asarray(mixture.logpdf(data, measurement_errors=data_errors))
        np.testing.assert_allclose(actual, expected)
    for row_count in 29, 31:
        with pytest.raises(ValueError, match=f"has {row_count} rows"):
            mixture.logpdf(tmp_path / "data.npy", measurement_errors=np.zeros((row_count, 4)))


@pytest.mark.parametrize(
    ("options", "errors", "message"),
    [
        ({"degrees_of_freedom": 3}, [1, 1], "cannot be combined with t"),
        ({"transforms": "log"}, [0, 1], "has the transform 'log'"),
        ({}, [1, -1], "is -1 in row 1"),
        ({}, [1, 1, 1], "has shape"),
        ({}, {0: "sigma"}, "have no names"),
    ],
)
def test_invalid_measurement_errors_are_refused(options, errors, message):
    with pytest.raises(ValueError, match=message):
        Mixture([1], [0], [1], **options).predict([1, 2], measurement_errors=errors)
