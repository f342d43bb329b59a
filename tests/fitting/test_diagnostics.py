"""Each note of a fit is accurate: its kind, its components and its columns match the data."""

from unittest.mock import Mock

import numpy as np
import pytest

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.fitting import diagnostics
from tests.support import find_note, get_kinds, parse_indices

# Notes on a collapsed variance have the same kind whether or not the values are all equal. These
# terms distinguish the two cases.
EQUAL_VALUES_TERM = "repeated"
NEARLY_EQUAL_VALUES_TERM = "concentrated"


def make_two_clusters():
    """Return clusters of 300 and 200 rows, which are separated in column 0."""
    X = np.random.default_rng(0).normal(50, 10, (500, 3))
    X[300:, 0] += 200
    return X


@pytest.mark.parametrize(
    ("value", "kind"),
    [(0.0, DiagnosticKind.POINT_MASS), (np.nan, DiagnosticKind.UNOBSERVED_COLUMN)],
)
def test_notes_pair_each_component_with_its_columns(value, kind):
    X = make_two_clusters()
    X[:300, 1] = value
    X[300:, 2] = value

    fit = mixtura.fit(X, 2, covariance="diag")

    notes = [note for note in fit.notes if note.kind == kind]
    assert [parse_indices(note, "component") for note in notes] == [[0], [1]]
    assert [parse_indices(note, "column") for note in notes] == [[1], [2]]


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical", "tied", "VVE"])
@pytest.mark.parametrize("row_count", [12, 30, 600])
@pytest.mark.parametrize("seed", range(4))
def test_zero_inflated_continuous_column_is_not_reported_as_quantized(covariance, row_count, seed):
    values = np.random.default_rng(seed).normal(50, 10, row_count)
    values[: row_count // 2] = 0

    fit = mixtura.fit(values, 2, covariance=covariance)

    assert DiagnosticKind.QUANTIZED_COLUMN not in get_kinds(fit.notes)


@pytest.mark.parametrize("step", [1, 0.1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_quantization_note_lists_only_quantized_column(step, dtype):
    X = make_two_clusters()
    X[:, 1] = step * np.round(X[:, 1])
    X[:300, 1:] = 0

    notes = mixtura.fit(X.astype(dtype), 2).notes

    assert parse_indices(find_note(notes, DiagnosticKind.QUANTIZED_COLUMN), "column") == [1]
    assert parse_indices(find_note(notes, DiagnosticKind.VARIANCE_FLOOR), "column") == [2]


def test_equal_values_are_reported_as_repeated():
    X = make_two_clusters()
    X[:300, 1] = 0

    notes = mixtura.fit(X, 2, covariance="diag").notes

    assert EQUAL_VALUES_TERM in find_note(notes, DiagnosticKind.POINT_MASS)


def test_single_row_component_is_not_reported_as_repeated_value():
    notes = mixtura.fit(np.r_[make_two_clusters(), [[1e6, 1e6, 1e6]]], 3).notes

    assert any(parse_indices(note, "component") == [2] for note in notes)
    assert not any(EQUAL_VALUES_TERM in note for note in notes)


def test_nearly_equal_values_are_not_reported_as_repeated():
    values = np.repeat([0.0, 1, 20, 21, 22, 23], [285, 15, 50, 50, 50, 50])

    note = mixtura.fit(values, 2).notes[0]

    assert note.kind == DiagnosticKind.POINT_MASS
    assert parse_indices(note, "component") == [0]
    assert NEARLY_EQUAL_VALUES_TERM in note
    assert EQUAL_VALUES_TERM not in note


def test_far_outlier_is_not_reported_for_fixed_covariance():
    X = np.r_[np.random.default_rng(0).normal(size=(100, 2)), [[40, 40]]]

    assert DiagnosticKind.FAR_OUTLIER in get_kinds(mixtura.fit(X, 1).notes)
    assert mixtura.fit(X, 1, fixed={"covariances": [np.eye(2)]}).notes == ()


@pytest.mark.parametrize("covariance", ["full", "diag", "spherical", "tied"])
@pytest.mark.parametrize("outlier_weight", [None, 20])
@pytest.mark.parametrize("has_constant_column", [False, True])
def test_bounding_box_check_preserves_far_outlier_notes(
    covariance, outlier_weight, has_constant_column, monkeypatch
):
    rows = np.random.default_rng(0).normal(size=(2000, 2)) @ [[1, 0.9], [0, 0.4]]
    options = {"covariance": covariance}
    if outlier_weight:
        options |= {"weights": np.r_[np.ones(2000), outlier_weight], "weight_type": "frequency"}
    datasets = [np.r_[rows, [[-offset, offset]]] for offset in np.geomspace(0.5, 200, 20)]
    if has_constant_column:
        datasets = [np.c_[np.full(len(X), 1e6), X] for X in datasets]

    actual = [mixtura.fit(X, 1, **options).notes for X in datasets]
    monkeypatch.setattr(diagnostics, "_may_have_far_outlier", lambda _: True)
    expected = [mixtura.fit(X, 1, **options).notes for X in datasets]

    assert actual == expected
    assert DiagnosticKind.FAR_OUTLIER not in get_kinds(actual[0])
    assert DiagnosticKind.FAR_OUTLIER in get_kinds(actual[-1])


def test_large_fit_within_narrow_bounds_skips_outlier_pass(monkeypatch):
    find_row_spy = Mock(wraps=diagnostics.find_lowest_density_row)
    monkeypatch.setattr(diagnostics, "find_lowest_density_row", find_row_spy)

    mixtura.fit(np.tile(make_two_clusters(), (20, 1)), 2, init="kmeans")

    find_row_spy.assert_not_called()
