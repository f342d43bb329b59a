"""Seeded generation of degenerate data sets with random shapes, scales and models."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from tests.support import ALL_COVARIANCES, make_clusters

seeds = st.integers(0, 2**32)


def scale_max_examples(factor):
    """Return Hypothesis settings with `factor` times the active profile's `max_examples`."""
    example_count = round(factor * settings.default.max_examples)
    return settings(max_examples=max(example_count, 1))


def make_column_constant(X, rng):
    X[:, rng.integers(X.shape[1])] = rng.choice([0, 7.3])


def make_column_collinear(X, rng):
    X[:, -1] = X[:, :-1] @ rng.integers(-2, 3, X.shape[1] - 1)


def duplicate_rows(X, rng):
    distinct_count = min(rng.integers(1, 9), len(X))
    X[:] = X[rng.integers(distinct_count, size=len(X))]


def add_point_mass(X, rng):
    is_zeroed = rng.random(len(X)) < rng.random()
    column_count = rng.integers(X.shape[1]) + 1
    X[is_zeroed, :column_count] = 0


def quantize_values(X, rng):
    X[:] = np.round(X * rng.choice([0.3, 1, 10]))


def make_column_binary(X, rng):
    X[:, 0] = rng.random(len(X)) < rng.choice([0.02, 0.5])


def add_outlier(X, rng):
    X[rng.integers(len(X)), rng.integers(X.shape[1])] = 10.0 ** rng.integers(2, 13)


def skew_values(X, rng):
    X[:] = np.exp(rng.choice([1, 3]) * X.clip(-8, 8))


def add_narrow_cluster(X, rng):
    X[: len(X) // 3] *= 10.0 ** -rng.integers(3, 13)


def mask_values(X, rng):
    # The first row stays complete, so that every column has an observed value.
    is_missing = rng.random(X[1:].shape) < rng.choice([0.05, 0.5])
    X[1:][is_missing] = np.nan


# Each function modifies X in place. They are applied in this order.
CORRUPTIONS = [
    skew_values,
    add_narrow_cluster,
    quantize_values,
    make_column_binary,
    add_point_mass,
    add_outlier,
    make_column_collinear,
    make_column_constant,
    duplicate_rows,
    mask_values,
]
CORRUPTION_PROBABILITY = 0.17

# Repeated entries are drawn more often.
WEIGHTED_COVARIANCES = ALL_COVARIANCES + 3 * ["VVV", "VVI"]
WEIGHTED_METHODS = ["soft", "soft", "soft", "hard", "variational", "sgd"]


@dataclass(frozen=True)
class EdgeCase:
    """A data set `X`, and the model to fit to it. The repr summarizes `X` for failure reports."""

    shape: tuple
    dtype: str
    corruption_names: list
    k: int
    covariance: str
    method: str
    X: np.ndarray = field(repr=False)


def make_edge_case(seed):
    """Return the `EdgeCase` that `seed` determines."""
    rng = np.random.default_rng(seed)
    n = rng.choice([2, 3, 5, 12, 40, 150])
    d = rng.choice([1, 2, 3, 5, 9])
    X, _ = make_clusters(n, d, rng.integers(1, 4), seed, separation=rng.choice([1, 10]))
    corruptions = [corrupt for corrupt in CORRUPTIONS if rng.random() < CORRUPTION_PROBABILITY]
    for corrupt in corruptions:
        corrupt(X, rng)

    dtype = str(rng.choice(["float64", "float32"], p=[0.7, 0.3]))
    max_exponent = 100 if dtype == "float64" else 20
    X += rng.choice([0, 0, 1e3, 1e8])
    exponents = rng.uniform(-max_exponent, max_exponent, rng.choice([1, d]))
    X *= 10.0 ** (exponents * rng.choice([0, 0.1, 1]))

    nonempty_row_count = np.count_nonzero(~np.isnan(X).all(axis=1))
    return EdgeCase(
        shape=X.shape,
        dtype=dtype,
        corruption_names=[corrupt.__name__ for corrupt in corruptions],
        k=int(min(rng.choice([1, 2, 3, 6]), nonempty_row_count)),
        covariance=str(rng.choice(WEIGHTED_COVARIANCES)),
        method=str(rng.choice(WEIGHTED_METHODS)),
        X=X.astype(dtype),
    )
