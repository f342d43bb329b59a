"""Construction, densities, responsibilities and sampling of `Mixture`."""

import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import logsumexp, softmax
from scipy.stats import kstest, norm

from mixtura import Mixture
from tests.support import (
    assert_all_close,
    compute_log_joint,
    get_parameters,
    make_clusters,
    make_random_mixture,
)

parametrize_layouts = pytest.mark.parametrize("diagonal", [False, True])
IDENTITY_COVARIANCES = np.tile(np.eye(2), (2, 1, 1))


@parametrize_layouts
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
@pytest.mark.parametrize(("n", "d", "k"), [(1, 1, 1), (333, 1, 3), (70_001, 7, 12)])
def test_queries_match_scipy(n, d, k, dtype, tolerance, diagonal):
    mixture = make_random_mixture(d, k, diagonal=diagonal)
    X = make_clusters(n, d, k)[0].astype(dtype)
    log_joint = compute_log_joint(mixture, X)
    actual = mixture.logpdf(X), np.log(mixture.pdf(X)), mixture.responsibilities(X)
    log_density = logsumexp(log_joint, axis=1)
    assert_all_close(actual, (log_density, log_density, softmax(log_joint, axis=1)), tolerance)
    assert_all_close([log_joint[np.arange(n), mixture.predict(X)]], [log_joint.max(1)], tolerance)
    assert actual[0].dtype == actual[2].dtype == dtype


def test_pdf_integrates_to_one():
    mixture = Mixture([0.3, 0.7], [-2, 3], [0.5, 4])
    assert quad(lambda x: mixture.pdf([x])[0], -30, 30)[0] == pytest.approx(1)


def test_zero_weight_component_has_zero_responsibility():
    mixture = Mixture([0, 1], [0, 50], [1, 1])
    assert mixture.responsibilities([0]).tolist() == [[0, 1]]
    assert mixture.logpdf([0]) == pytest.approx(norm(50).logpdf(0))


@pytest.mark.parametrize("distance", [np.float32(1e30), 1e200])
def test_distant_row_is_assigned_to_widest_component(distance):
    mixture = Mixture([0.5, 0.5], np.zeros((2, 2)), [[1, 1], [4, 4]])
    X = np.array([[0, 0], [distance, -distance]], type(distance))
    assert_all_close([mixture.responsibilities(X)], [[[0.8, 0.2], [0, 1]]], 1e-6)
    assert mixture.predict(X).tolist() == [0, 1]


def test_empty_input_gives_empty_output():
    assert make_random_mixture(2, 3).responsibilities(np.empty((0, 2))).shape == (0, 3)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (np.ones((4, 3)), "has 2 columns, but the data has 3"),
        ([1, 2], r"pass \[row\]"),
        ([[1, 2], [3, np.inf]], "Column 1 has an infinite value in row 1"),
        (np.r_[np.ones((2_000_000, 2)), [[-np.inf, np.nan]]], "Column 0 .* row 2000000"),
    ],
)
@pytest.mark.parametrize("method", ["logpdf", "responsibilities", "predict"])
def test_invalid_rows_raise_descriptive_error(X, message, method):
    with pytest.raises(ValueError, match=message):
        getattr(make_random_mixture(2, 3), method)(X)


@parametrize_layouts
def test_sample_has_mixture_moments(diagonal):
    mixture = make_random_mixture(3, 4, diagonal=diagonal)
    X, labels = mixture.sample(400_000, seed=0, return_labels=True)
    groups = [X[labels == j] for j in range(4)]
    actual = (
        np.bincount(labels) / len(X),
        [rows.mean(0) for rows in groups],
        [np.cov(rows.T) for rows in groups],
    )
    assert_all_close(actual, get_parameters(mixture), 0.02)


def test_sample_prefix_follows_mixture():
    x = Mixture([0.3, 0.7], [-2, 3], [0.25, 4]).sample(100_000, seed=0)[:2000, 0]
    assert kstest(x, lambda x: 0.3 * norm(-2, 0.5).cdf(x) + 0.7 * norm(3, 2).cdf(x)).pvalue > 0.01


def test_sample_is_reproducible_only_with_seed():
    sample = make_random_mixture(2, 3).sample
    assert (sample(5, seed=1) == sample(5, seed=1)).all()
    assert (sample(5) != sample(5)).all()


@parametrize_layouts
def test_mixture_is_immutable(diagonal):
    means = np.zeros((2, 2))
    mixture = Mixture([0.5, 0.5], means, np.ones((2, 2)) if diagonal else IDENTITY_COVARIANCES)
    means += 1
    assert not mixture.means.any()
    for name in "weights", "means", "covariances", "variances":
        with pytest.raises(ValueError, match="read-only"):
            getattr(mixture, name)[0] = 0
        with pytest.raises(AttributeError):
            setattr(mixture, name, 0)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"weights": [0.5, 0.6]}, "weights must sum to 1, not 1.1"),
        ({"weights": [1.5, -0.5]}, "weights must not be negative"),
        ({"weights": []}, "weights must have the shape"),
        ({"means": np.zeros((3, 2))}, "means must have one row for each weight"),
        ({"means": [[0, 0], [0, np.nan]]}, "means must be finite"),
        ({"means": [["a", "b"], ["c", "d"]]}, "means holds text"),
        ({"covariances": np.ones((2, 3))}, "covariances must have the shape"),
        ({"covariances": [np.eye(2), [[1, 2], [2, 1]]]}, "component 1 is not positive definite"),
        ({"covariances": [np.ones((2, 2)), np.eye(2)]}, "component 0 is not positive definite"),
        ({"covariances": [[1, 1], [1, 0]]}, "component 1 is not positive definite"),
        ({"covariances": [np.eye(2), [[1, 0.5], [0, 1]]]}, "component 1 is not symmetric"),
        ({"names": ["x", "x"]}, "names must be 2 different names"),
    ],
)
def test_invalid_parameter_raises_descriptive_error(override, message):
    valid_arguments = {
        "weights": [0.5, 0.5],
        "means": np.zeros((2, 2)),
        "covariances": IDENTITY_COVARIANCES,
    }
    with pytest.raises((ValueError, TypeError), match=message):
        Mixture(**valid_arguments | override)


@pytest.mark.parametrize("collinearity", [0, 1000])
def test_numerically_singular_covariance_is_rejected(collinearity):
    for a, b in np.random.default_rng(0).normal(size=(100, 2, 50)):
        covariance = np.cov([a, collinearity * a + b, b if collinearity else a + b])
        with pytest.raises(ValueError, match="not positive definite"):
            Mixture([1], np.zeros((1, 3)), [covariance])


def test_rounded_weights_are_normalized():
    assert Mixture([0.333333] * 3, [0, 1, 2], [1, 1, 1]).weights.sum() == pytest.approx(1, 1e-15)


@pytest.mark.parametrize("scale", [1e-130, 1, 1e130])
@parametrize_layouts
def test_responsibilities_sum_to_one_for_any_finite_row(scale, diagonal):
    base = make_random_mixture(3, 4, diagonal=diagonal)
    covariances = base.variances if diagonal else base.covariances
    mixture = Mixture(base.weights, base.means * scale, covariances * scale**2)
    rng = np.random.default_rng(0)
    for dtype, max_exponent in (np.float64, 308), (np.float32, 38):
        mantissas = rng.uniform(-1.7, 1.7, (999, 3))
        exponents = rng.integers(-9, max_exponent + 1, (999, 3))
        X = (mantissas * 10.0**exponents).astype(dtype)
        assert_all_close([mixture.responsibilities(X).sum(1)], [1], 1e-6)
        assert not np.isnan(mixture.logpdf(X)).any()


NOISE_MIXTURE = Mixture(
    [0.6, 0.2], [[0, 0], [3, 1]], np.ones((2, 2)), noise_weight=0.2, noise_box=[[-5, -4], [5, 6]]
)


def test_noise_density_is_bounded_but_assignment_is_not():
    rows = np.array([[0, 0], [-5, 6], [-5.1, 6], [0, 40], [1e200, 0]])
    log_joint = compute_log_joint(NOISE_MIXTURE, rows[:4])
    expected_inside_log_density = np.logaddexp.reduce(log_joint[:2], 1)
    expected_outside_log_density = np.logaddexp.reduce(log_joint[2:, :2], 1)
    np.testing.assert_allclose(
        NOISE_MIXTURE.logpdf(rows),
        [*expected_inside_log_density, *expected_outside_log_density, -np.inf],
    )
    assert NOISE_MIXTURE.predict(rows).tolist() == [0, -1, -1, -1, -1]
    assert NOISE_MIXTURE.responsibilities(rows)[-1].tolist() == [0, 0, 1]
    with pytest.raises(ValueError, match="Column 1 has an infinite value in row 50"):
        NOISE_MIXTURE.predict(np.r_[np.zeros((50, 2)), [[0, np.inf]]])


def test_noise_samples_are_uniform_in_box():
    rows, labels = NOISE_MIXTURE.sample(200_000, 0, return_labels=True)
    np.testing.assert_allclose(np.bincount(labels + 1) / len(rows), [0.2, 0.6, 0.2], atol=0.005)
    quartiles = np.quantile(rows[labels == -1], [0, 0.25, 1], axis=0)
    np.testing.assert_allclose(quartiles, [[-5, -4], [-2.5, -1.5], [5, 6]], atol=0.1)
    assert "noise   0.200  " in repr(NOISE_MIXTURE)


def test_normalized_weights_are_rescaled_for_noise():
    mixture = Mixture([0.75, 0.25], [0, 1], [1, 1], noise_weight=0.2, noise_box=[0, 1])
    assert mixture.weights == pytest.approx([0.6, 0.2])


@pytest.mark.parametrize(
    ("noise_options", "message"),
    [
        ({"noise_weight": 0.1}, "needs a noise_box"),
        ({"noise_weight": 1, "noise_box": [0, 1]}, "below 1"),
        ({"noise_weight": -0.1, "noise_box": [0, 1]}, "noise_weight must be finite and at least 0"),
        ({"noise_weight": 0.1, "noise_box": [0, 1, 2]}, r"shape \(2, 1\)"),
        ({"noise_weight": 0.1, "noise_box": [1, 1]}, "from 1 to 1 in column 0"),
    ],
)
def test_invalid_noise_raises_descriptive_error(noise_options, message):
    with pytest.raises(ValueError, match=message):
        Mixture([1], [0], [1], **noise_options)
