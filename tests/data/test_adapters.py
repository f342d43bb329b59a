"""Fits and queries give the same results for every kind of input."""

import dask.array
import numpy as np
import pytest

import mixtura
from tests.data.inputs import (
    INPUT_FACTORIES,
    REPRESENTATIVE_INPUTS,
    make_frame,
    reduce_size_limits,
    to_numpy,
)
from tests.support import (
    ALL_COVARIANCES,
    PLAIN_EM_OPTIONS,
    add_missing_values,
    assert_all_close,
    get_parameters,
    make_clusters,
    make_random_mixture,
)

parametrize_all_inputs = pytest.mark.parametrize("input_kind", INPUT_FACTORIES)
parametrize_representative_inputs = pytest.mark.parametrize("input_kind", REPRESENTATIVE_INPUTS)
INITIAL_MIXTURE = make_random_mixture(3, 3, seed=5, separation=6)
QUERY_METHODS = [
    "logpdf",
    "pdf",
    "predict",
    "responsibilities",
    "log_responsibilities",
    "tail_probability",
]


@pytest.fixture(autouse=True)
def _use_small_blocks(monkeypatch):
    reduce_size_limits(monkeypatch)


def make_contaminated_data(n, seed=0):
    """Return rows with missing values, empty rows and outliers, and their weights and labels.

    The weights include zeros, fractions and counts. Most labels are unknown.
    """
    X, labels = make_clusters(n, 3, 3, seed, separation=12)
    rng = np.random.default_rng(seed)
    X[::50] = rng.uniform(-30, 30, X[::50].shape)
    X = add_missing_values(X, 0.05)
    X[7::400] = np.nan
    weights = rng.choice([0, 0.5, 1, 3], n)
    weights[: n // 7 + 1] = 0
    return X, {"weights": weights, "labels": np.where(np.arange(n) % 50 == 3, labels, -1)}


def get_scores(fit):
    return [fit.log_likelihood, fit.entropy, fit.n_rows, fit.bic]


def assert_fits_close(actual, expected, tolerance=1e-9):
    assert_all_close(get_parameters(actual.mixture), get_parameters(expected.mixture), tolerance)
    np.testing.assert_allclose(
        get_scores(actual), get_scores(expected), rtol=tolerance, atol=tolerance * expected.n_rows
    )


@parametrize_all_inputs
@pytest.mark.parametrize("covariance", ["full", "diag"])
def test_em_iterations_match_in_memory(input_kind, covariance, tmp_path):
    X, _ = make_clusters(6000, 3, 3)
    data, _ = INPUT_FACTORIES[input_kind](X, tmp_path)
    options = {"covariance": covariance, "init": INITIAL_MIXTURE, "max_iter": 4, **PLAIN_EM_OPTIONS}
    actual = mixtura.fit(data, 3, **options)
    expected = mixtura.fit(X, 3, **options)
    assert_fits_close(actual, expected)
    np.testing.assert_allclose(actual.history, expected.history, rtol=1e-12)


@parametrize_all_inputs
def test_fit_with_missing_values_weights_labels_and_noise_matches_in_memory(input_kind, tmp_path):
    X, row_arrays = make_contaminated_data(3000)
    data, arguments = INPUT_FACTORIES[input_kind](X, tmp_path, **row_arrays)
    options = {"init": INITIAL_MIXTURE, "max_iter": 3, "noise": True, **PLAIN_EM_OPTIONS}
    actual = mixtura.fit(data, 3, **options, **arguments)
    expected = mixtura.fit(make_frame(X) if actual.mixture.names else X, 3, **options, **row_arrays)
    assert_fits_close(actual, expected)
    assert actual.notes == expected.notes
    assert actual.mixture.noise_box.tolist() == expected.mixture.noise_box.tolist()


@parametrize_representative_inputs
def test_every_structure_and_method_matches_in_memory(input_kind, tmp_path):
    X, _ = make_clusters(500, 3, 3, separation=6)
    data, _ = INPUT_FACTORIES[input_kind](X, tmp_path)
    covariances = ALL_COVARIANCES[::4] if "dask" in input_kind else ALL_COVARIANCES  # Dask is slow.
    models = [{"covariance": covariance} for covariance in covariances]
    for model in [*models, {"method": "hard"}, {"method": "variational"}]:
        options = {"init": INITIAL_MIXTURE, "max_iter": 2, **PLAIN_EM_OPTIONS, **model}
        assert_fits_close(mixtura.fit(data, 3, **options), mixtura.fit(X, 3, **options))


@parametrize_representative_inputs
@pytest.mark.parametrize("case", ["sorted", "contaminated", "collinear", "univariate", "rounded"])
def test_default_fit_matches_in_memory(input_kind, case, tmp_path):
    X, labels = make_clusters(30_000, 3, 3, separation=12)
    X = X[np.argsort(labels)]
    X[12_345] = 300
    row_arrays = {}
    if case == "contaminated":
        X, row_arrays = make_contaminated_data(30_000)
    elif case == "collinear":
        X = np.c_[X, X[:, 0] - X[:, 1]]
    elif case == "univariate":
        X = X[:, :1]
    elif case == "rounded":
        X = X[:, :1].round()
    data, arguments = INPUT_FACTORIES[input_kind](X, tmp_path, **row_arrays)
    actual = mixtura.fit(data, 3, **arguments)
    expected = mixtura.fit(make_frame(X) if actual.mixture.names else X, 3, **row_arrays)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.1)
    assert actual.notes == expected.notes


@parametrize_representative_inputs
def test_select_matches_in_memory(input_kind, tmp_path):
    X, row_arrays = make_contaminated_data(16_000)
    data, arguments = INPUT_FACTORIES[input_kind](X, tmp_path, **row_arrays)
    options = {"k": [3, 4], "covariance": ["EII", "VVV"], "noise": True}
    actual = mixtura.select(data, **options, **arguments)
    expected = mixtura.select(X, **options, **row_arrays)
    assert (actual.best.k, actual.best.covariance) == (3, "VVV")
    assert actual.best.bic == pytest.approx(expected.best.bic, abs=0.2)


@parametrize_representative_inputs
@pytest.mark.parametrize("initialization", ["labels", "init", "single component"])
def test_initialization_from_all_rows_matches_in_memory(input_kind, initialization, tmp_path):
    X, labels = make_clusters(900, 3, 3, separation=6)
    row_arrays = {"weights": np.arange(900) % 3 / 10}
    options = {"k": 3, "max_iter": 0}
    if initialization == "labels":
        row_arrays["labels"] = labels
    elif initialization == "init":
        options["init"] = labels
    else:
        options["k"] = 1
    data, arguments = INPUT_FACTORIES[input_kind](X, tmp_path, **row_arrays)
    actual = mixtura.fit(data, **options, **arguments)
    assert_fits_close(actual, mixtura.fit(X, **options, **row_arrays))


@parametrize_all_inputs
def test_validation_error_reports_input_row_index(input_kind, tmp_path):
    X, _ = make_clusters(4000, 3, 2)
    weights = np.ones(4000)
    weights[3210] = -1
    data, arguments = INPUT_FACTORIES[input_kind](X, tmp_path, weights=weights)
    with pytest.raises(ValueError, match="not negative, but row 3210 has -1"):
        mixtura.fit(data, 2, **arguments)

    X[3456, 1] = np.inf
    data, _ = INPUT_FACTORIES[input_kind](X, tmp_path)
    pattern = "'inf' in row 3458" if input_kind == "csv" else "infinite value in row 3456"
    with pytest.raises(ValueError, match=pattern):
        mixtura.fit(data, 2)


@parametrize_all_inputs
def test_queries_match_in_memory_and_preserve_container(input_kind, tmp_path):
    make_input = INPUT_FACTORIES[input_kind]
    X, _ = make_contaminated_data(1500)
    mixture = mixtura.fit(make_frame(X), 3, init=INITIAL_MIXTURE, noise=True).mixture
    complete_rows = X[~np.isnan(X).any(axis=1)]
    for rows in X, 3 * complete_rows:
        data, _ = make_input(rows, tmp_path)
        for method in QUERY_METHODS:
            actual = getattr(mixture, method)(data)
            if hasattr(data, "device"):
                assert type(actual) is type(data)
                assert actual.device == data.device
            else:
                assert dask.is_dask_collection(actual) == ("dask" in input_kind)
            assert_all_close([to_numpy(actual)], [getattr(mixture, method)(rows)], 1e-9)
    data, _ = make_input(X, tmp_path)
    assert_all_close([to_numpy(mixture.impute(data))], [mixture.impute(X)], 1e-9)
    data, _ = make_input(X[:, :2], tmp_path)
    assert_all_close(map(to_numpy, mixture.regress(data, 2)), mixture.regress(X[:, :2], 2), 1e-9)


@parametrize_representative_inputs
def test_estimator_and_bootstrap_match_in_memory(input_kind, tmp_path):
    X, _ = make_clusters(800, 3, 2, separation=8)
    data, _ = INPUT_FACTORIES[input_kind](X, tmp_path)
    actual = mixtura.GaussianMixture(2, random_state=0).fit(data)
    expected = mixtura.GaussianMixture(2, random_state=0).fit(X)
    assert_all_close(
        [actual.means_, actual.score(data)], [expected.means_, expected.score(X)], 1e-9
    )
    assert to_numpy(actual.predict(data)).tolist() == expected.predict(X).tolist()
    actual_errors = mixtura.fit(data, 2).bootstrap(data, 10).errors.means
    expected_errors = mixtura.fit(X, 2).bootstrap(X, 10).errors.means
    np.testing.assert_allclose(actual_errors, expected_errors, rtol=1e-6)
