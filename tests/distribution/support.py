"""Test mixtures with each layout and with noise, and reference conditional moments."""

import numpy as np
import pytest
from scipy.special import softmax

from mixtura import Mixture
from tests.support import compute_conditional_moments, compute_log_joint, make_random_mixture

NOISE_BOX = np.outer([-1, 1], [9, 10, 11, 12]) + 1


def make_test_mixture(diagonal=False, noise=False, names=None, k=3):
    """Return a mixture of `k` components in four columns, with noise of weight 0.3 if `noise`."""
    base = make_random_mixture(4, k, diagonal=diagonal)
    covariances = base.variances if diagonal else base.covariances
    noise_options = {"noise_weight": 0.3, "noise_box": NOISE_BOX} if noise else {}
    return Mixture(base.weights, base.means, covariances, names=names, **noise_options)


def replace_arguments(mixture, **changes):
    """Return a mixture with the constructor arguments of `mixture`, updated by `changes`."""
    return Mixture(**mixture.__getstate__() | changes)


def make_factor_mixture(k=3, d=6, q=2, separation=1.0, **options):
    """Return a mixture of `k` components with `q` factors, and the `Mixture` `options`."""
    rng = np.random.default_rng(0)
    return Mixture(
        rng.dirichlet(np.full(k, 5)),
        rng.normal(size=(k, d)) * separation,
        loadings=rng.normal(size=(k, d, q)) / 2,
        specific_variances=rng.uniform(0.1, 0.6, (k, d)),
        **options,
    )


def expand_factors(mixture):
    """Return `mixture` with the full covariances LLᵀ + Ψ."""
    identity = np.eye(mixture.means.shape[1])
    covariances = mixture.loadings @ mixture.loadings.mT
    covariances += mixture.specific_variances[:, None] * identity
    return replace_arguments(
        mixture, covariances=covariances, loadings=None, specific_variances=None
    )


parametrize_mixtures = pytest.mark.parametrize(
    "mixture",
    [make_test_mixture(diagonal, noise) for diagonal in (False, True) for noise in (False, True)],
    ids=["full", "full+noise", "diag", "diag+noise"],
)


def compute_reference_moments(mixture, row):
    """Return the (d,) mean and (d, d) covariance of `row`, given its observed values."""
    component_moments = [
        compute_conditional_moments(mean, covariance, row)
        for mean, covariance in zip(mixture.means, mixture.covariances, strict=True)
    ]
    log_joint = compute_log_joint(mixture, row[None])[0]
    box = mixture.noise_box
    if box is not None:
        noise_covariance = np.diag(np.ptp(box, 0) ** 2 / 12)
        component_moments.append(compute_conditional_moments(box.mean(0), noise_covariance, row))
        if ((row < box[0]) | (row > box[1])).any():
            log_joint[-1] = -np.inf
    responsibilities = softmax(log_joint)
    means, covariances = map(np.array, zip(*component_moments, strict=True))
    within = np.tensordot(responsibilities, covariances, 1)
    between = np.cov(means.T, aweights=responsibilities, bias=True)
    return responsibilities @ means, within + between


def assert_sample_moments(samples, mean, covariance):
    """Assert that `samples` have this `mean` and `covariance`, within four standard errors."""
    deviations = samples - mean
    outer_products = deviations[:, None] * deviations[:, :, None]
    for values, expected in [(deviations, 0), (outer_products, covariance)]:
        standard_errors = values.std(0) / len(values) ** 0.5
        assert (np.abs(values.mean(0) - expected) < 4 * standard_errors).all()
