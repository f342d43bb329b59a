"""Data sets shared by the model selection tests."""

import numpy as np

THREE_CENTERS = [[0, 0], [8, 0], [0, 8]]


def make_blobs(centers=THREE_CENTERS, rows_per_blob=80, seed=0):
    """Return `rows_per_blob` unit-variance Gaussian rows around each of `centers`, in order."""
    means = np.repeat(np.array(centers, float), rows_per_blob, axis=0)
    return means + np.random.default_rng(seed).normal(size=means.shape)


def make_spurious_cluster_data(location=1.5):
    """Return 100 standard normal values, followed by three nearly equal ones at `location`."""
    return np.r_[np.random.default_rng(0).normal(size=100), location + np.array([0, 1e-4, 3e-4])]


def make_zero_inflated_data():
    """Return 300 zeros, followed by 700 Gaussian values around 50."""
    return np.r_[np.zeros(300), np.random.default_rng(0).normal(50, 10, 700)]
