"""The reference implementation, which is the oracle for the backends, agrees with SciPy."""

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from mixtura._utils.blocks import DataBlock
from mixtura.backends import reference
from mixtura.model.statistics import Statistics
from tests.backends.problems import make_problem, to_strict_device
from tests.support import assert_all_close, compute_conditional_moments, compute_log_joint


@pytest.mark.parametrize("diagonal", [False, True])
def test_reference_statistics_equal_weighted_moments(diagonal):
    X, _, mixture, model = make_problem(200, 3, 4, diagonal)
    log_joint = compute_log_joint(mixture, X)
    responsibilities = softmax(log_joint, axis=1)
    scatter = np.array([w.sum() * np.cov(X.T, aweights=w, bias=True) for w in responsibilities.T])
    expected = Statistics(
        counts=responsibilities.sum(0),
        means=[np.average(X, 0, w) for w in responsibilities.T],
        scatter=np.einsum("kaa->ka", scatter)[:, None] if diagonal else scatter,
        log_likelihood=logsumexp(log_joint, axis=1).sum(),
        entropy=-(responsibilities * np.log(responsibilities)).sum(),
    )
    assert_all_close(reference.accumulate_statistics(DataBlock(X), model), expected, 1e-11)


@pytest.mark.parametrize("diagonal", [False, True])
def test_reference_statistics_with_missing_values_equal_conditional_moments(diagonal):
    X, _, mixture, model = make_problem(60, 3, 2, diagonal, missing_fraction=0.4, noise=True)
    log_joint = compute_log_joint(mixture, X)
    responsibilities = softmax(log_joint, axis=1)
    actual = reference.accumulate_statistics(DataBlock(X, missing_per_row=1), model)
    assert_all_close(
        [actual.log_likelihood, actual.noise_count],
        [logsumexp(log_joint, 1).sum(), responsibilities[:, 2].sum()],
        1e-11,
    )
    for j, (mean, covariance) in enumerate(zip(mixture.means, mixture.covariances, strict=True)):
        moments = [compute_conditional_moments(mean, covariance, row) for row in X]
        imputed_rows, conditional_covariances = zip(*moments, strict=True)
        weights = responsibilities[:, j]
        scatter = weights.sum() * np.cov(np.transpose(imputed_rows), aweights=weights, bias=True)
        scatter += np.tensordot(weights, conditional_covariances, 1)
        expected_mean = np.average(imputed_rows, 0, weights)
        expected_scatter = np.diag(scatter)[None] if diagonal else scatter
        assert_all_close(
            [actual.means[j], actual.scatter[j]], [expected_mean, expected_scatter], 1e-11
        )


@pytest.mark.parametrize("hard", [False, True])
@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_reference_uses_only_array_api_standard(diagonal, hard, missing_fraction):
    X, labels, _, model = make_problem(
        50, 3, 2, diagonal, missing_fraction=missing_fraction, noise=missing_fraction > 0
    )
    for block in DataBlock(X), DataBlock(X, labels, weights=1.0 + labels):
        actual = reference.accumulate_statistics(to_strict_device(block), model, hard)
        assert_all_close(actual, reference.accumulate_statistics(block, model, hard), 1e-12)
