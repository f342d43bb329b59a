"""Objects that version 0.1.0 pickled load completely, and still work."""

import json
import pickle
from pathlib import Path

import joblib
import numpy as np
import pytest

import mixtura

DIRECTORY = Path(__file__).parent
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())


@pytest.fixture
def stored():
    return pickle.loads((DIRECTORY / "objects.pickle").read_bytes())


@pytest.fixture
def streams():
    return pickle.loads((DIRECTORY / "streams.pickle").read_bytes())


@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"rows"}))
def test_stored_model_gives_stored_probabilities(name):
    model = joblib.load(DIRECTORY / f"{name}.joblib")
    predict = model.responsibilities if name == "Mixture" else model.predict_proba
    assert predict(np.array(EXPECTED["rows"])) == pytest.approx(np.array(EXPECTED[name]), abs=1e-9)


@pytest.mark.parametrize("name", ["GaussianMixture", "BayesianGaussianMixture"])
def test_stored_stream_continues_and_drops_its_rows(stored, name):
    model = stored[name]
    rows = stored["rows"]
    assert model.predict_proba(rows[:8] / 2) == pytest.approx(stored[f"{name} probabilities"])
    pickled = pickle.dumps(model)
    assert not any(row.tobytes() in pickled for row in rows)
    model.partial_fit(rows + np.array([0, 1]))
    assert np.sort(model.means_[:, 0]) == pytest.approx([0, 9], abs=0.3)
    assert model.means_[:, 1] == pytest.approx([0.5, 0.5], abs=0.2)


def test_stored_weighted_fit_can_be_bootstrapped(stored):
    fit = stored["weighted_fit"]
    assert (fit.n_rows, fit.key) == (stored["weights"].sum(), None)
    errors = fit.bootstrap(stored["rows"], weights=stored["weights"]).errors
    assert errors.means == pytest.approx(np.full((2, 2), 52**-0.5), rel=0.3)


def test_stored_variational_fit_keeps_its_prior_in_the_bootstrap(stored):
    result = stored["variational_fit"].bootstrap(stored["rows"], 50)
    assert result.errors.variances == pytest.approx(stored["variational_errors"], rel=1e-3)


def test_stored_results_are_complete(stored):
    assert stored["bootstrap"].intervals(0.8).variances == pytest.approx(stored["intervals"])
    selection = stored["selection"]
    assert min(selection.table["bic"]) == selection.best.bic
    assert f"{selection.best.bic:.2f}" in selection.summary()
    fit = stored["noise_fit"]
    assert fit.mixture.logpdf(stored["rows"]).sum() == pytest.approx(fit.log_likelihood)


@pytest.mark.parametrize("name", ["means_init", "small_weights", "long", "after_fit"])
def test_stored_stream_continues_from_each_stage(streams, name):
    model = streams[name]
    rows = streams["rows"]
    assert model.predict_proba(rows[:8] / 2) == pytest.approx(streams[f"{name} probabilities"])
    model.partial_fit(rows)
    assert np.sort(model.means_[:, 0]) == pytest.approx([0, 9], abs=0.3)
    assert model.weights_ == pytest.approx([0.5, 0.5], abs=0.1)


def test_stored_fit_keeps_its_fixed_values_and_ridge_in_the_bootstrap(streams):
    errors = streams["fixed_fit"].bootstrap(streams["rows"], 50).errors
    assert not errors.means[0].any()
    assert errors.means == pytest.approx(streams["fixed_errors"], rel=1e-3)


def test_stored_file_equals_new_file(streams):
    assert streams["file"] == mixtura.File("rows.csv", separator=";", skip=2)


@pytest.mark.parametrize("fixture_name", ["stored", "streams"])
def test_migrated_objects_contain_no_placeholder_class(request, fixture_name):
    """A placeholder cannot be pickled, because it is no attribute of the module that it names."""
    objects = request.getfixturevalue(fixture_name)
    assert pickle.loads(pickle.dumps(objects)).keys() == objects.keys()


def test_stored_reference_to_fit_many_resolves():
    assert pickle.loads(b"cmixtura.fitting.many.api\nfit_many\n.") is mixtura.fit_many
