"""Test data with a matching mixture, and assertions shared by the backend tests."""

from typing import NamedTuple

import array_api_strict
import numpy as np

from mixtura import Mixture
from mixtura.backends.packing import PackedMixture, pack_parameters
from mixtura.model.parameters import NO_BOX, Parameters
from tests.support import assert_all_close, make_clusters, make_random_mixture

TOLERANCES = {np.float64: 1e-10, np.float32: 5e-4}


class BackendProblem(NamedTuple):
    X: np.ndarray
    labels: np.ndarray
    mixture: Mixture
    model: PackedMixture  # `mixture`, packed for the dtype of `X`.


def make_problem(
    n, d, k, diagonal, dtype=np.float64, missing_fraction=0.0, noise=False, student=False
):
    """Return `n` rows over `d` columns from `k` clusters, and a mixture close to them."""
    mixture = make_random_mixture(d, k, diagonal=diagonal)
    noise_box = NO_BOX
    if noise:
        noise_box = np.outer([-1, 1], 20.0 + np.arange(d))
        covariances = mixture.variances if diagonal else mixture.covariances
        mixture = Mixture(
            mixture.weights, mixture.means, covariances, noise_weight=0.3, noise_box=noise_box
        )
    covariances = mixture.variances[:, None] if diagonal else mixture.covariances
    parameters = Parameters(
        np.array(mixture.weights), np.array(mixture.means), np.array(covariances)
    )
    if student:
        parameters = parameters._replace(degrees_of_freedom=np.geomspace(1.5, 900, k))
    X, labels = make_clusters(n, d, k)
    X[np.random.default_rng(2).random(X.shape) < missing_fraction] = np.nan
    model = pack_parameters(parameters, np.dtype(dtype), noise_box)
    return BackendProblem(X.astype(dtype), labels, mixture, model)


def to_strict_device(block):
    """Return `block` on a simulated device that implements only the array API standard."""
    device = array_api_strict.Device("device1")
    return block.map_arrays(lambda array: array_api_strict.asarray(array, device=device))


def to_float64(block):
    return block._replace(rows=block.rows.astype(np.float64))


def assert_statistics_close(actual, expected, n, tolerance):
    """Assert that two `Statistics` of `n` rows agree, as averages per row."""

    def compute_averages(statistics):
        # Means are weighted by the counts, because that of an empty component is arbitrary.
        weighted = statistics._replace(means=statistics.counts[:, None] * statistics.means)
        if statistics.scale_means.size:
            weighted = weighted._replace(
                scale_means=statistics.counts * statistics.scale_means,
                log_scale_means=statistics.counts * statistics.log_scale_means,
            )
        return [field / n for field in weighted if np.size(field)]

    assert_all_close(compute_averages(actual), compute_averages(expected), tolerance)
