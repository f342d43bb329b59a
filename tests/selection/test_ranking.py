"""The adjusted criterion that ranks the models, and the lookahead beyond the best k."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import mixtura
from mixtura._utils.messages import DiagnosticKind
from mixtura.selection.screening import Screening
from tests.selection.support import make_blobs, make_spurious_cluster_data, make_zero_inflated_data
from tests.support import find_note, make_clusters


def make_rounded_data():
    return np.round(0.5 * np.random.default_rng(1).normal(size=(1000, 2)))


def make_spurious_tail_data():
    """Return data whose best second component is spurious, so that any search finds it."""
    return make_spurious_cluster_data(location=3.5)


def make_duplicated_data():
    return np.tile(make_blobs(), (10, 1))


def make_clipped_data():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 23_000, p=[0.75, 0.2, 0.05])
    means = np.array([[10, 40, 60], [580, 60, 620], [30, 690, 620]])[labels]
    return np.maximum(np.round(rng.normal(means, [50, 70, 60])), 0)


def make_small_sample():
    return np.random.default_rng(0).normal(size=(12, 5))


def make_purchase_data(seed):
    """Return the recency, order count and total spending of 600 simulated customers."""
    rng = np.random.default_rng(seed)
    order_counts = 1 + rng.poisson(rng.gamma(0.4, 4, 600))
    recency = np.where(order_counts == 1, rng.integers(537, 546, 600), rng.integers(0, 530, 600))
    spending = order_counts * rng.lognormal(3.3, 0.6, 600)
    return np.c_[recency, order_counts, spending.round(2)]


def assert_ranking_is_consistent(selection):
    """Assert that `best` minimizes the adjusted criterion, and that the table explains why."""
    table = pd.DataFrame(selection.table).dropna(subset=selection.criterion)
    raw_values = table[selection.criterion]
    adjusted_values = table.adjusted_criterion
    is_best = (table.covariance == selection.best.covariance) & (table.k == selection.best.k)
    assert adjusted_values[is_best].item() == pytest.approx(adjusted_values.min(), abs=1e-6)
    is_adjusted = (adjusted_values - raw_values).abs() > 0.01
    assert is_adjusted.any()
    assert (table.adjustment_reason[is_adjusted] != "").all()
    is_passed_over = table.status.str.endswith("passed over as degenerate")
    assert (is_passed_over == (raw_values < raw_values[is_best].item())).all()


@pytest.mark.parametrize(
    ("make_data", "options", "expected_reason"),
    [
        (make_spurious_tail_data, {}, "spurious component"),
        (make_duplicated_data, {}, "duplicates"),
        (make_clipped_data, {"covariance": "diag"}, "collapsed component"),
        (make_small_sample, {}, "small-sample term"),
    ],
)
def test_adjustment_appears_in_table_summary_notes_and_plot(make_data, options, expected_reason):
    selection = mixtura.select(make_data(), **options)
    assert_ranking_is_consistent(selection)
    table = pd.DataFrame(selection.table)
    min_bic_row = table.loc[table.bic.idxmin()]
    assert min_bic_row.bic < selection.best.bic
    assert expected_reason in min_bic_row.adjustment_reason

    note = find_note(selection.best.notes, DiagnosticKind.ADJUSTED_RANKING)
    for text in selection.summary(), selection._repr_html_(), note:
        assert f"{min_bic_row.adjusted_criterion:.2f}" in text
        assert expected_reason in text

    ax = selection.plot(ax=Figure().add_subplot())
    plotted_values = np.concatenate([line.get_ydata() for line in ax.lines])
    assert np.nanmin(plotted_values) == table.adjusted_criterion.min()
    assert "adjusted for" in ax.get_ylabel()


@pytest.mark.parametrize("criterion", ["aic", "icl", "cv"])
def test_best_model_minimizes_adjusted_criterion(criterion):
    X = make_rounded_data()[:300]
    selection = mixtura.select(X, range(1, 5), covariance=["EII", "VVV"], criterion=criterion)
    assert_ranking_is_consistent(selection)


@pytest.mark.parametrize(
    ("make_data", "k", "expected_reason"),
    [(make_rounded_data, 1, "rounding"), (make_zero_inflated_data, 2, "point mass")],
)
def test_adjustment_reason_distinguishes_rounding_from_point_mass(make_data, k, expected_reason):
    selection = mixtura.select(make_data(), k, covariance="VVI")
    assert selection.table["adjustment_reason"] == [expected_reason]


def test_adjusted_bic_of_duplicated_rows_equals_bic_of_distinct_rows():
    expected = mixtura.select(make_blobs(), range(1, 4), covariance="EII")
    actual = mixtura.select(make_duplicated_data(), range(1, 4), covariance="EII")
    assert actual.table["adjusted_criterion"] == pytest.approx(expected.table["bic"], abs=0.05)


def test_non_degenerate_data_has_no_adjustment():
    selection = mixtura.select(make_blobs(), range(1, 4))
    assert selection.table["adjusted_criterion"] == pytest.approx(selection.table["bic"], abs=1e-9)
    assert set(selection.table["adjustment_reason"]) == {""}
    assert "adjusted" not in repr(selection)


def test_excess_duplicates_note_uses_singular_for_one_row():
    X = make_blobs()
    best = mixtura.select(np.r_[X, np.tile(X[0], (15, 1))], range(1, 5)).best
    assert "a single row" in find_note(best.notes, DiagnosticKind.EXCESS_DUPLICATES)


def test_screened_model_that_ranks_first_is_fitted_to_all_rows_and_selected(monkeypatch):
    X, _ = make_clusters(100_000, 2, 3, seed=1, separation=14)
    promote_best_sample_model = Screening.promote_best_sample_model

    def promote_two_components(screening, model_key):
        promote_best_sample_model(screening, model_key._replace(k=2))

    monkeypatch.setattr(Screening, "promote_best_sample_model", promote_two_components)
    monkeypatch.setattr(Screening, "run_local_search", lambda _: None)
    best = mixtura.select(X, range(1, 5), covariance="VVV").best
    assert best.k == 3
    assert best.converged
    assert best.log_likelihood == pytest.approx(mixtura.fit(X, 3).log_likelihood, abs=1)


@pytest.mark.parametrize("seed", [5, 12])
def test_lookahead_extends_four_beyond_final_best_k(seed):
    selection = mixtura.select(make_purchase_data(seed), covariance="VVE")
    assert max(selection.table["k"]) >= selection.best.k + 4


def test_lookahead_extends_four_beyond_best_k_found_after_screening():
    X = np.random.default_rng(0).normal(size=(100_000, 3))
    X[:40] += 15
    selection = mixtura.select(X, covariance="EII")
    assert selection.best.k == 2
    assert max(selection.table["k"]) >= 6
