"""Validation of the arguments of `fit`."""

import numpy as np
import pandas as pd
import pytest

import mixtura
from tests.support import make_clusters, make_random_mixture

X, LABELS = make_clusters(20, 2, 2)
OVERFLOWING_MIXTURE = mixtura.Mixture([0.5, 0.5], np.full((2, 2), 1e200), np.ones((2, 2)))


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"k": 0}, r"\bk\b.*at least 1"),
        ({"k": 21}, r"\bk\b.*21.*number of rows.*20"),
        ({"k": 2.5}, r"\bk\b.*(integer|whole number).*2\.5"),
        ({"k": True}, r"\bk\b.*(integer|whole number).*True"),
        ({"covariance": "round"}, "covariance.*'round'.*'spherical'"),
        ({"method": "firm"}, "method.*'firm'.*'hard'"),
        ({"init": "guess"}, "init.*'guess'.*'kmeans'"),
        ({"init": None}, "init must be"),
        ({"init": LABELS[1:]}, "init.*label.*20 rows"),
        ({"init": np.arange(20)}, r"init.* 20 .*labels.*\bk\b.*2"),
        ({"init": [None, *"ab" * 9, "a"]}, "init.*missing labels"),
        ({"init": [np.nan, *"a" * 19]}, "init.*missing labels"),
        ({"init": np.r_[np.nan, LABELS[1:]]}, "init.*missing labels"),
        ({"init": np.ma.masked_equal(LABELS, 0)}, "init.*missing labels"),
        ({"init": make_random_mixture(2, 3)}, r"init.*3 components.*\bk\b.*2"),
        ({"init": make_random_mixture(3, 2)}, "init.*3 columns.*data.* 2"),
        ({"init": OVERFLOWING_MIXTURE}, "init.*overflow"),
        ({"starts": 0}, "starts.*at least 1"),
        ({"seed": -1}, "seed.*at least 0"),
        ({"seed": "a"}, "seed must be"),
        ({"tol": -1}, "tol.*at least 0"),
        ({"ridge": np.nan}, "ridge.*finite"),
        ({"max_iter": -1}, "max_iter.*at least 0"),
        ({"threads": 0}, "threads.*at least 1"),
        ({"accelerate": "no"}, "accelerate.*True or False"),
        ({"progress": "no"}, "progress.*True or False"),
        ({"n_init": 3}, "n_init"),
    ],
)
def test_fit_rejects_invalid_option(options, pattern):
    with pytest.raises((ValueError, TypeError), match=pattern):
        mixtura.fit(X, **{"k": 2, **options})


@pytest.mark.parametrize("data", [[], np.empty((0, 3)), np.empty((3, 0)), pd.DataFrame()])
def test_fit_rejects_empty_data(data):
    with pytest.raises(ValueError, match="empty"):
        mixtura.fit(data, 1)


def test_fit_with_too_many_columns_suggests_diagonal_covariance():
    with pytest.raises(ValueError, match=r"20,000 columns.*covariance='diag'"):
        mixtura.fit(np.ones((3, 20_000)), 1)
