"""Moments, marginals, conditionals and regression."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.integrate import quad
from scipy.special import logsumexp

from mixtura import Mixture
from tests.distribution.support import (
    assert_sample_moments,
    compute_reference_moments,
    make_test_mixture,
    parametrize_mixtures,
)
from tests.support import (
    add_missing_values,
    assert_all_close,
    compute_log_joint,
    get_parameters,
    make_random_mixture,
)

NAMED_MIXTURE = make_test_mixture(names=["w", "x", "y", "z"])
ROWS = np.random.default_rng(0).normal(size=(300, 4)) * 6  # Some are outside the noise box.


@parametrize_mixtures
def test_moments_match_reference_and_sample(mixture):
    actual = [mixture.mean(), mixture.covariance()]
    samples = mixture.sample(400_000, seed=0)
    assert_all_close(actual, compute_reference_moments(mixture, np.full(4, np.nan)), 1e-13)
    assert_sample_moments(samples, *actual)
    assert (actual[1] == actual[1].T).all()


def test_covariance_is_accurate_far_from_origin():
    mixture = Mixture([0.5, 0.5], [1e9 - 1, 1e9 + 1], [1, 1])
    assert mixture.covariance() == pytest.approx(2, rel=1e-12)


@parametrize_mixtures
def test_marginal_equals_integral_of_joint(mixture):
    def compute_joint_density(x):
        return mixture.pdf([[0.5, x, -1, 2]])[0]

    integral = quad(compute_joint_density, -30, 30, points=[-9, 0, 11], epsabs=0)[0]
    assert mixture.marginal([3, 0, 2]).pdf([[2, 0.5, -1]]) == pytest.approx(integral, rel=1e-8)


@parametrize_mixtures
def test_conditional_times_marginal_equals_joint(mixture):
    marginal = mixture.marginal([3, 1])
    for row in ROWS[:40] * [0.3, 1, 0.3, 1]:
        conditional = mixture.condition({3: row[3], 1: row[1]})
        actual = conditional.logpdf([row[[0, 2]]]) + marginal.logpdf([row[[3, 1]]])
        assert actual == pytest.approx(mixture.logpdf([row]), abs=1e-10)


@parametrize_mixtures
def test_sequential_conditioning_equals_joint_conditioning(mixture):
    joint = mixture.condition({0: 1, 2: -2})
    sequential = mixture.condition({2: -2}).condition({0: 1})
    assert_all_close(get_parameters(joint), get_parameters(sequential), 1e-12)
    assert joint.noise_weight == pytest.approx(sequential.noise_weight)
    assert mixture.condition({}) is mixture


@parametrize_mixtures
def test_conditional_samples_have_reference_moments(mixture):
    samples = mixture.condition({1: 2.5}).sample(200_000, seed=0)
    mean, covariance = compute_reference_moments(mixture, np.array([np.nan, 2.5, np.nan, np.nan]))
    targets = [0, 2, 3]
    assert_sample_moments(samples, mean[targets], covariance[targets][:, targets])


def test_wide_diagonal_model_allocates_no_full_matrix():
    d = 100_000
    mixture = Mixture([0.5, 0.5], [np.zeros(d), np.ones(d)], np.ones((2, d)))
    assert mixture.condition({0: 0.5}).marginal(range(d - 2)).variances.shape == (2, d - 2)
    means, covariances = mixture.regress(np.full((1, d - 1), 0.5), 0)
    assert_all_close([means, covariances], [[[0.5]], [[[1.25]]]], 1e-9)


def test_conditional_can_be_entirely_noise():
    mixture = Mixture([1], [[0, 0]], [[1, 1]], noise_weight=0.1, noise_box=[[-999, 0], [999, 4]])
    conditional = mixture.condition({0: 500})
    assert conditional.pdf([1, 3]) == pytest.approx(0.25)
    assert conditional.quantile(0.75) == pytest.approx(3)
    assert mixture.condition({0: 1000}).noise_weight == 0


@pytest.mark.parametrize("missing_fraction", [0, 0.4])
@pytest.mark.parametrize("targets", [[2], [3, 0], [1, 2, 0]], ids=str)
@pytest.mark.parametrize(
    "mixture",
    [
        make_test_mixture(k=11, noise=True),
        make_test_mixture(),
        make_test_mixture(diagonal=True, noise=True),
    ],
    ids=["full+noise", "full", "diag+noise"],
)
def test_regress_matches_reference_moments(mixture, targets, missing_fraction):
    rows = add_missing_values(ROWS, missing_fraction)
    actual = mixture.regress(np.delete(rows, targets, 1), targets)
    rows[:, targets] = np.nan
    row_moments = [compute_reference_moments(mixture, row) for row in rows[::7]]
    means, covariances = map(np.array, zip(*row_moments, strict=True))
    expected = means[:, targets], covariances[:, targets][..., targets]
    assert_all_close([values[::7] for values in actual], expected, 1e-9)
    assert_all_close([actual[0]], [mixture.impute(rows)[:, targets]], 1e-10)
    assert (actual[1] == actual[1].mT).all()


@parametrize_mixtures
def test_regress_matches_condition_for_any_thread_count(mixture):
    rows = mixture.sample(100_000, seed=0)[:, :2]
    means, covariances = mixture.regress(rows, [2, 3])
    conditional = mixture.condition(dict(enumerate(rows[-1])))
    assert_all_close(
        [means[-1], covariances[-1]], [conditional.mean(), conditional.covariance()], 1e-11
    )
    assert_all_close(mixture.regress(rows, [2, 3], threads=1), [means, covariances], 0)


def test_regress_is_scale_equivariant():
    scales = np.array([1e-90, 1e90, 1e-3, 1])
    offsets = np.array([0, 0, 0, 1e6])
    scaled = Mixture(
        NAMED_MIXTURE.weights,
        NAMED_MIXTURE.means * scales + offsets,
        NAMED_MIXTURE.covariances * np.outer(scales, scales),
    )
    means, covariances = scaled.regress((ROWS * scales + offsets)[:, 1:3], [0, 3])
    actual = (means - offsets[::3]) / scales[::3], covariances / np.outer(scales[::3], scales[::3])
    assert_all_close(actual, NAMED_MIXTURE.regress(ROWS[:, 1:3], [0, 3]), 1e-8)


def test_regress_is_accurate_with_distant_component():
    mixture = Mixture([0.5, 0.5], [[30, 1e15], [0, 0.1]], [[1, 1], [1, 1]])
    assert_all_close(mixture.regress([0.0], 1), [[[0.1]], [[[1]]]], 1e-14)


@pytest.mark.parametrize("make_frame", [pd.DataFrame, pl.DataFrame])
def test_columns_resolve_by_name_or_position(make_frame):
    table = make_frame({"note": ["a", "b"], "z": [1.0, 2], "x": [9.0, 9], "w": [0.0, 3]})
    assert_all_close(
        NAMED_MIXTURE.regress(table, ["y", "x"]),
        NAMED_MIXTURE.regress([[0, 1], [3, 2]], [2, -3]),
        0,
    )
    assert NAMED_MIXTURE.marginal(["z", 0]).names == ("z", "w")
    assert NAMED_MIXTURE.marginal("y").names == NAMED_MIXTURE.marginal(np.int64(2)).names == ("y",)
    assert NAMED_MIXTURE.condition(pd.Series({"y": 1.0, "w": 2.0})).names == ("x", "z")
    expected = logsumexp(
        compute_log_joint(NAMED_MIXTURE, [[0, np.nan, np.nan, 1], [3, np.nan, np.nan, 2]]), 1
    )
    assert NAMED_MIXTURE.marginal(["z", "w"]).logpdf(table) == pytest.approx(expected)


def test_ambiguous_integer_column_is_rejected():
    mixture = Mixture(*get_parameters(make_random_mixture(3, 2)), names=[2020, 2021, 1])
    assert mixture.marginal([2021, "1", 0]).names == ("2021", "1", "2020")
    with pytest.raises(ValueError, match="name of one column and the position of another"):
        mixture.marginal(1)


def test_regress_shapes_and_dtype_follow_input():
    means, covariances = NAMED_MIXTURE.regress(np.ones((5, 3), np.float32), "x")
    assert (means.shape, covariances.shape, covariances.dtype) == ((5, 1), (5, 1, 1), np.float32)
    assert NAMED_MIXTURE.regress(np.empty((0, 2)), [0, 1])[1].shape == (0, 2, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: NAMED_MIXTURE.marginal("v"), r"'v' is not a column.*\['w', 'x'"),
        (lambda: NAMED_MIXTURE.marginal(4), "position from 0 to 3"),
        (lambda: NAMED_MIXTURE.marginal([True, False, True, True]), "True is not a column"),
        (lambda: NAMED_MIXTURE.marginal([]), "columns is empty"),
        (lambda: NAMED_MIXTURE.marginal({"x", "y"}), "has no order"),
        (lambda: NAMED_MIXTURE.marginal(["x", 1]), "same column twice"),
        (lambda: NAMED_MIXTURE.condition([1, 2]), "takes a dict"),
        (lambda: NAMED_MIXTURE.condition({"x": np.nan}), "column 'x' is missing or infinite"),
        (lambda: NAMED_MIXTURE.condition({"x": "1"}), "column 'x' holds text"),
        (lambda: NAMED_MIXTURE.condition({"x": [1, 2]}), "use regress"),
        (lambda: NAMED_MIXTURE.condition(dict.fromkeys("wxyz", 0)), "every column"),
        (
            lambda: NAMED_MIXTURE.regress(ROWS, "x"),
            "Without the targets, the mixture has 3 columns",
        ),
        (lambda: NAMED_MIXTURE.regress(ROWS, range(4)), "every column"),
        (
            lambda: NAMED_MIXTURE.regress([[0, 0, np.inf]], "x"),
            "Column 2 has an infinite value in row 0",
        ),
        (lambda: NAMED_MIXTURE.regress([[0, 0, 0], [0, 0, 1e200]], "x"), "Row 1 is so far"),
    ],
)
def test_invalid_query_raises_descriptive_error(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
