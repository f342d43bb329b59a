"""Semi-supervised EM, with the `labels` argument."""

from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.special import softmax

import mixtura
from tests.support import (
    PLAIN_EM_OPTIONS,
    SKLEARN_COVARIANCES,
    assert_all_close,
    assert_fits_identical,
    compute_log_joint,
    estimate_from_labels,
    get_parameters,
    make_clusters,
    make_random_mixture,
)

X, TRUE_LABELS = make_clusters(300, 2, 3, separation=12)
IS_UNLABELED = np.arange(len(X)) >= 20
PARTIAL_LABELS = np.where(IS_UNLABELED, -1, TRUE_LABELS)
STRING_LABELS = np.where(IS_UNLABELED, None, np.array(["ant", "bee", "cat"])[TRUE_LABELS])


def test_e_step_assigns_labeled_rows_to_their_component():
    init = make_random_mixture(2, 3)

    fit = mixtura.fit(X, 3, labels=PARTIAL_LABELS, init=init, max_iter=1, **PLAIN_EM_OPTIONS)

    responsibilities = np.where(
        IS_UNLABELED[:, None], softmax(compute_log_joint(init, X), 1), np.eye(3)[TRUE_LABELS]
    )
    weights = responsibilities.mean(0)
    means = responsibilities.T @ X / responsibilities.sum(0)[:, None]
    assert_all_close([fit.mixture.weights, fit.mixture.means], [weights, means], 1e-10)


@pytest.mark.parametrize("covariance", SKLEARN_COVARIANCES)
def test_fully_labeled_fit_equals_class_estimates(covariance):
    labels = np.arange(len(X)) % 3

    fit = mixtura.fit(X, 3, labels=labels, covariance=covariance)

    expected = estimate_from_labels(X, labels, covariance)
    assert_all_close(get_parameters(fit.mixture), expected, 1e-10)


@pytest.mark.parametrize("init", ["search", "kmeans"])
@pytest.mark.parametrize("n", [300, 100_000])
def test_one_label_per_class_determines_component_order(n, init):
    rows, true_labels = make_clusters(n, 4, 3, separation=16)
    labeled_indices = [np.flatnonzero(true_labels == j)[-1] for j in range(3)]
    for order in permutations(range(3)):
        labels = np.full(n, -1)
        labels[labeled_indices] = order

        mixture = mixtura.fit(rows, 3, labels=labels, init=init).mixture

        assert np.mean(mixture.predict(rows) == np.take(order, true_labels)) > 0.99


def test_unlabeled_components_are_sorted_by_descending_weight():
    rows, true_labels = make_clusters(900, 4, 4, separation=16)
    is_in_labeled_class = true_labels == 0
    labels = np.where(is_in_labeled_class & (np.arange(900) < 40), 1, -1)

    mixture = mixtura.fit(rows, 4, labels=labels).mixture
    selected_fit = mixtura.select(rows, labels=labels).best

    assert (mixture.predict(rows)[is_in_labeled_class] == 1).all()
    assert (np.diff(mixture.weights[[0, 2, 3]]) < 0).all()
    assert selected_fit.k == 4
    assert (selected_fit.mixture.predict(rows)[is_in_labeled_class] == 1).all()


def test_labels_override_maximum_likelihood_partition():
    rng = np.random.default_rng(0)
    vertices = rng.integers(0, 2, (600, 2))
    rows = vertices * [5, 4] + rng.normal(size=(600, 2))
    classes = vertices[:, 1]  # Column 0 has the larger separation.
    labels = np.where(np.arange(600) < 200, classes, -1)

    mixture = mixtura.fit(rows, 2, labels=labels).mixture

    assert np.mean(mixture.predict(rows) == classes) > 0.95


@pytest.mark.parametrize(
    "labels",
    [
        PARTIAL_LABELS.astype(np.int8),
        np.where(IS_UNLABELED, None, TRUE_LABELS).tolist(),
        np.where(IS_UNLABELED, np.nan, TRUE_LABELS),
        np.ma.masked_less(PARTIAL_LABELS, 0),
        pd.Series(PARTIAL_LABELS, dtype="Int64").mask(IS_UNLABELED),
        STRING_LABELS,
        [label or np.nan for label in STRING_LABELS],
        [label or -1 for label in STRING_LABELS],
        pd.Series(STRING_LABELS, dtype="string"),
        pd.Series(STRING_LABELS, dtype="category"),
        pl.Series(STRING_LABELS.tolist()),
        pa.chunked_array([pa.array(STRING_LABELS).dictionary_encode()]),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_fit_is_independent_of_label_encoding(labels):
    expected = mixtura.fit(X, 3, labels=PARTIAL_LABELS)

    assert_fits_identical(mixtura.fit(X, 3, labels=labels), expected)


def test_fit_with_all_labels_missing_equals_unsupervised_fit():
    assert_fits_identical(mixtura.fit(X, 3, labels=[None] * len(X)), mixtura.fit(X, 3))


@pytest.mark.parametrize(
    ("labels", "pattern"),
    [
        (PARTIAL_LABELS[1:], "labels.*300 rows"),
        (TRUE_LABELS + 1, "labels.* 3.*0 to 2"),
        (PARTIAL_LABELS - 1, "labels.* -2"),
        (TRUE_LABELS / 2, r"labels.* 0\.5"),
        (list("abcd" * 75), r"labels.* 4 .*\bk\b.*3"),
        ([1, "a"] * 150, "mixed types"),
    ],
)
def test_fit_rejects_invalid_labels(labels, pattern):
    with pytest.raises(ValueError, match=pattern):
        mixtura.fit(X, 3, labels=labels)


@pytest.mark.parametrize("seed", range(4))
def test_select_keeps_a_component_for_every_label(seed):
    rng = np.random.default_rng(seed)
    labels = np.where(np.arange(60) < 20, np.arange(60) % 4, -1)
    selection = mixtura.select(rng.normal(size=(60, 3)), [4, 5], labels=labels, seed=seed)
    assert selection.best.k >= 4
