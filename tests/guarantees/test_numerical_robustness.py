"""Guarantees 1, 2, 3 and 9: equivariance, degenerate data, extreme queries and reported scores."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given

import mixtura
from mixtura._utils.messages import DiagnosticKind
from tests.cli.support import run_cli
from tests.guarantees.edge_cases import (
    make_column_collinear,
    make_edge_case,
    scale_max_examples,
    seeds,
)
from tests.guarantees.entry_points import fit_with_cli, fit_with_function, parametrize_entry_points
from tests.support import (
    ALL_COVARIANCES,
    SCALE_EQUIVARIANT_COVARIANCES,
    get_kinds,
    ignore_convergence_warning,
    make_clusters,
)

# The CLI rejects a file that appears to have a missing-value code or a total row. About 1 in 500
# edge cases does by chance.
FILE_CHECK_ERROR_PATTERN = r"Error: .*(--keep|\btotal\b)"
# Which of these reports a constant column that is the only column depends on k, n and the method.
ZERO_VARIANCE_KINDS = {
    DiagnosticKind.POINT_MASS,
    DiagnosticKind.COVARIANCE_SHRINKAGE,
    DiagnosticKind.DOMINANT_PRIOR,
}


def infer_cli_note_kinds(cli_notes, X, k, **options):
    """Return the kinds of `cli_notes`, which the CLI printed for `X`, `k` and `options`.

    The CLI prints no kinds, so match its notes to those of the same fit through the Python API.
    Only literal text is compared, because the CLI formats options and row indices differently.
    """
    column_names = [f"column {index + 1}" for index in range(X.shape[1])]
    reference = fit_with_function(pd.DataFrame(X, columns=column_names), k, **options)
    kinds = []
    for diagnostic in reference.notes:
        literals = [part for part in diagnostic.parts if isinstance(part, str)]
        if any(all(literal in note for literal in literals) for note in cli_notes):
            kinds.append(diagnostic.kind)
    return kinds


@parametrize_entry_points
@scale_max_examples(0.2)
@given(seeds)
def test_fit_is_equivariant_to_scaling_and_translation(entry_point, seed):
    rng = np.random.default_rng(seed)
    d = rng.integers(1, 6)
    k = rng.integers(1, 4)
    covariance = rng.choice(ALL_COVARIANCES)
    X, labels = make_clusters(200, d, k, seed)
    X += 8 * labels[:, None]
    is_float32 = rng.random() < 0.4
    method = rng.choice(["soft", "hard", "variational"])
    max_exponent = 30 if is_float32 else 100
    max_offset = 1e3 if is_float32 else 1e9
    scale_count = d if covariance in SCALE_EQUIVARIANT_COVARIANCES else 1
    scales = 10 ** rng.uniform(-max_exponent, max_exponent, scale_count)
    offsets = max_offset * rng.uniform(-1, 1, d)
    X_transformed = ((X + offsets) * scales).astype(np.float32 if is_float32 else np.float64)

    expected = entry_point(X, k, covariance, method=method).mixture
    actual = entry_point(X_transformed, k, covariance, method=method).mixture

    expected_order = np.argsort(expected.means[:, 0])
    actual_order = np.argsort(actual.means[:, 0])
    tolerances = {"atol": 5e-3, "rtol": 5e-3}
    means = actual.means[actual_order] / scales - offsets
    np.testing.assert_allclose(means, expected.means[expected_order], **tolerances)
    covariances = actual.covariances[actual_order] / scales / scales[:, None]
    np.testing.assert_allclose(covariances, expected.covariances[expected_order], **tolerances)
    np.testing.assert_allclose(
        actual.responsibilities(X_transformed)[:, actual_order],
        expected.responsibilities(X)[:, expected_order],
        **tolerances,
    )


def assert_reports_constant_column(entry_point, case, notes):
    """Assert that `notes`, from fitting `case` with `entry_point`, report its constant column."""
    if entry_point is fit_with_cli:
        options = {"covariance": case.covariance, "method": case.method}
        kinds = infer_cli_note_kinds(notes, case.X, case.k, **options)
    else:
        kinds = get_kinds(notes)
    if case.X.shape[1] > 1:
        assert DiagnosticKind.CONSTANT_COLUMN in kinds
    else:
        assert ZERO_VARIANCE_KINDS.intersection(kinds)


@ignore_convergence_warning
@parametrize_entry_points
@scale_max_examples(0.6)
@given(seeds)
def test_fit_of_finite_data_reports_log_likelihood_of_returned_mixture(entry_point, seed):
    case = make_edge_case(seed)
    try:
        output = entry_point(case.X, case.k, case.covariance, method=case.method)
    except AssertionError as cli_failure:
        assume(not re.search(FILE_CHECK_ERROR_PATTERN, str(cli_failure)))
        raise
    log_densities = output.mixture.logpdf(case.X.astype(np.float64))
    assert np.isfinite(log_densities).all()
    tolerance = 1e-3 if case.dtype == "float32" else 1e-4
    if output.log_likelihood is not None:
        assert output.log_likelihood == pytest.approx(
            log_densities.sum(), abs=tolerance * case.X.size, rel=tolerance / 100
        )
    is_constant = np.nanmin(case.X, axis=0) == np.nanmax(case.X, axis=0)
    if is_constant.any():
        assert_reports_constant_column(entry_point, case, output.notes)


def append_constant_column(X):
    return np.c_[X, np.full(len(X), 4.2)]


def append_sum_column(X):
    return np.c_[X, X.sum(axis=1)]


def append_zero_rows(X):
    return np.r_[X, np.zeros((100, 3))]


def append_outlier(X):
    return np.r_[X, [[1e4, 0, 0]]]


def keep_five_rows(X):
    return X[:5]


def repeat_two_rows(X):
    return X[:2].repeat(20, axis=0)


@parametrize_entry_points
@pytest.mark.parametrize(
    ("corrupt", "expected_kind"),
    [
        (append_constant_column, DiagnosticKind.CONSTANT_COLUMN),
        (append_sum_column, DiagnosticKind.COLLINEAR_COLUMN),
        (append_zero_rows, DiagnosticKind.POINT_MASS),
        (append_outlier, DiagnosticKind.COVARIANCE_SHRINKAGE),
        (keep_five_rows, DiagnosticKind.COVARIANCE_SHRINKAGE),
        (repeat_two_rows, DiagnosticKind.TOO_FEW_DISTINCT_ROWS),
    ],
)
def test_fit_reports_degenerate_data(entry_point, corrupt, expected_kind):
    X, _ = make_clusters(300, 3, 3, separation=10)
    assert not entry_point(X, 3).notes
    X_degenerate = corrupt(X)
    notes = entry_point(X_degenerate, 3).notes
    if entry_point is fit_with_cli:
        assert expected_kind in infer_cli_note_kinds(notes, X_degenerate, 3)
    else:
        assert expected_kind in get_kinds(notes)


@pytest.mark.parametrize("covariance", ALL_COVARIANCES)
@pytest.mark.parametrize("corrupt", [np.asarray, append_constant_column, append_sum_column])
def test_estimator_score_equals_lower_bound(covariance, corrupt):
    X, _ = make_clusters(300, 3, 3, separation=10)
    X = corrupt(X)[:, ::-1]
    model = mixtura.GaussianMixture(3, covariance_type=covariance, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(model.lower_bound_)
    if corrupt is append_constant_column:
        assert model.notes_[0].kind == DiagnosticKind.CONSTANT_COLUMN


@pytest.mark.parametrize("covariance", ["VEI", "VEE"])
def test_shared_shape_fit_is_invariant_to_extreme_column_scales(covariance):
    X, _ = make_clusters(300, 3, 2, separation=10)
    scales = np.array([1e-100, 1, 1e100])
    expected = mixtura.fit(X, 2, covariance=covariance)
    actual = mixtura.fit(X * scales, 2, covariance=covariance)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


def make_extreme_rows(X, rng):
    """Return 45 finite rows with the columns and dtype of `X`, spanning that dtype's range."""
    d = X.shape[1]
    max_value = np.finfo(X.dtype).max
    exponents = rng.uniform(-1, 1, (40, rng.choice([1, d]))) * (np.log10(max_value) - 1)
    random_rows = 10**exponents * rng.uniform(-1, 1, (40, d))
    max_rows = max_value * rng.choice([-1, 1], (4, d))
    return np.r_[random_rows, np.zeros_like(X[:1]), max_rows].astype(X.dtype)


def assert_valid_probabilities(probabilities):
    assert ((probabilities >= 0) & (probabilities <= 1 + 1e-6)).all()
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)


@ignore_convergence_warning
@scale_max_examples(0.6)
@given(seeds)
def test_mixture_returns_finite_probabilities_for_extreme_rows(seed):
    case = make_edge_case(seed)
    rng = np.random.default_rng(seed)
    is_collinear = make_column_collinear.__name__ in case.corruption_names
    has_noise = rng.random() < 0.3 and not is_collinear and len(case.X) > 20
    fit = mixtura.fit(case.X, case.k, covariance=case.covariance, starts=1, noise=has_noise)
    mixture = fit.mixture
    rows = make_extreme_rows(case.X, rng)

    responsibilities = mixture.responsibilities(rows)
    assert_valid_probabilities(responsibilities)
    assert_valid_probabilities(np.exp(mixture.log_responsibilities(rows)))
    predicted_responsibilities = responsibilities[np.arange(len(rows)), mixture.predict(rows)]
    np.testing.assert_allclose(predicted_responsibilities, responsibilities.max(axis=1), rtol=1e-5)
    assert (mixture.logpdf(rows) < np.inf).all()
    tail_probabilities = mixture.tail_probability(rows)
    assert ((tail_probabilities >= 0) & (tail_probabilities <= 1)).all()


@ignore_convergence_warning
@scale_max_examples(0.3)
@given(seeds)
def test_estimators_return_finite_probabilities_for_extreme_rows(seed):
    case = make_edge_case(seed)
    rows = make_extreme_rows(case.X, np.random.default_rng(seed))
    y = np.arange(len(case.X)) % 2
    for estimator_class in (
        mixtura.GaussianMixture,
        mixtura.BayesianGaussianMixture,
        mixtura.MixtureClassifier,
    ):
        model = estimator_class(min(case.k, 2), covariance_type=case.covariance, random_state=0)
        assert_valid_probabilities(model.fit(case.X, y).predict_proba(rows))


def test_cli_predict_returns_finite_probabilities_for_extreme_rows(tmp_path):
    X, _ = make_clusters(100, 3, 2, separation=9)
    rows = make_extreme_rows(X, np.random.default_rng(0))
    data_path = tmp_path / "extreme.npy"
    model_path = tmp_path / "model.json"
    np.save(data_path, rows)
    mixtura.fit(X, 2).mixture.save(model_path)
    max_value = np.finfo(np.float64).max
    flags = [f"--keep={max_value}", f"--keep={-max_value}"]
    result = run_cli("predict", model_path, data_path, *flags)
    probabilities = pd.read_csv(io.StringIO(result.stdout)).probability
    assert len(probabilities) == len(rows)
    assert probabilities.between(0.5, 1).all()


@ignore_convergence_warning
@scale_max_examples(1)
@given(seeds)
def test_objective_is_non_decreasing(seed):
    case = make_edge_case(seed)
    rng = np.random.default_rng(seed)
    n, d = case.shape
    options = {
        "covariance": case.covariance,
        "method": "soft" if case.method == "sgd" else case.method,
        "init": "random",
        "starts": 1,
        "accelerate": rng.random() < 0.7,
        "weights": rng.integers(1, 4, n) if rng.random() < 0.2 else None,
        "labels": rng.integers(-9, case.k, n).clip(-1) if rng.random() < 0.2 else None,
    }
    default_fit = mixtura.fit(case.X, case.k, max_iter=60, **options)
    # The default stopping rule often leaves a history of one entry, which is trivially monotonic.
    fixed_length_fit = mixtura.fit(case.X, case.k, max_iter=10, tol=0, **options)
    assert len(fixed_length_fit.history) == 10
    tolerance = (1e-4 if case.dtype == "float32" else 1e-6) * default_fit.n_rows * d
    for fit in default_fit, fixed_length_fit:
        assert (np.diff(fit.history) >= -tolerance).all()
