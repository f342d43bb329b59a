"""The bootstrap of factor models, and of fits with a fixed shrinkage."""

import pickle

import numpy as np
import pytest

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.distribution.support import make_factor_mixture
from tests.support import add_missing_values, get_kinds

ROWS = make_factor_mixture(2, 12, separation=3).sample(400, seed=0)


def test_errors_of_separated_clusters_match_asymptotic_formulas():
    fit = mixtura.fit(ROWS, 2, covariance="factor")
    bootstrap = pickle.loads(pickle.dumps(fit.bootstrap(ROWS, 40)))
    weights, variances = fit.mixture.weights, fit.mixture.variances
    counts = len(ROWS) * weights[:, None]
    for actual, expected in [
        (bootstrap.errors.weights, np.sqrt(weights * (1 - weights) / len(ROWS))),
        (bootstrap.errors.means, np.sqrt(variances / counts)),
        (bootstrap.errors.variances, variances * np.sqrt(2 / counts)),
    ]:
        assert np.mean(actual / expected) == pytest.approx(1, abs=0.2)
    lower, upper = bootstrap.intervals().variances
    assert ((lower < variances) & (variances < upper)).all()
    assert not bootstrap.notes
    with pytest.raises(ValueError, match="Use variances"):
        _ = bootstrap.errors.covariances


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (add_missing_values(ROWS, 0.1), {}),
        (np.c_[ROWS, np.ones(len(ROWS))], {}),
        (ROWS.astype(np.float32), {"family": "t"}),
        (ROWS, {"noise": True}),
        (ROWS, {"weights": np.arange(len(ROWS)) % 3 + 1}),
    ],
)
def test_replicates_surround_fit_for_any_thread_count(rows, options):
    fit = mixtura.fit(rows, 2, covariance="factor", n_factors=2, **options)
    bootstrap = fit.bootstrap(rows, 4, threads=1)
    assert np.abs(bootstrap.replicates.means - fit.mixture.means).max() < 0.6
    assert bootstrap.replicates.variances.shape == (4, *fit.mixture.means.shape)
    np.testing.assert_array_equal(
        fit.bootstrap(rows, 4, threads=2).replicates.means, bootstrap.replicates.means
    )


def test_components_that_differ_only_in_loadings_keep_their_labels():
    loadings = np.array([np.ones(10), np.resize([1, -1], 10)])[..., None]
    truth = mixtura.Mixture(
        [0.5, 0.5], np.zeros((2, 10)), loadings=loadings, specific_variances=np.full((2, 10), 0.1)
    )
    rows = truth.sample(300, seed=0)
    bootstrap = mixtura.fit(rows, 2, covariance="factor", init=truth).bootstrap(rows, 10)
    assert DiagnosticKind.LABEL_SWITCHING not in get_kinds(bootstrap.notes)


@pytest.mark.parametrize("covariance", ["full", "diag", "factor"])
def test_replicates_use_shrinkage_of_fit(covariance):
    rows = np.r_[ROWS[:200], ROWS[200:] * 3 + 100]
    fit = mixtura.fit(rows, 2, covariance=covariance, shrinkage=0.5)
    variances = fit.bootstrap(rows, 10).replicates.variances
    assert np.median(variances, 0) == pytest.approx(fit.mixture.variances, rel=0.15)
