"""A mixture with loadings and specific variances, against the same one with full covariances."""

import json
import pickle
import tracemalloc

import dask.array
import numpy as np
import pytest
from scipy.special import logsumexp

from mixtura import Mixture
from mixtura.distribution import factor_algebra
from mixtura.distribution.serialization import compute_checksum
from tests.distribution.support import (
    assert_sample_moments,
    expand_factors,
    make_factor_mixture,
    replace_arguments,
)
from tests.support import add_missing_values, assert_all_close, compute_log_joint

VARIANTS = {
    "plain": {},
    "noise": {"noise_weight": 0.2, "noise_box": np.outer([-6, 6], np.ones(6))},
    "t": {"degrees_of_freedom": [9, 14, 30]},
    "transforms": {"transforms": {1: "log", 4: "arcsinh"}},
    "t+transforms": {"degrees_of_freedom": 12, "transforms": {1: "logit"}},
    "censoring": {"censoring": {0: (-1, None), 3: (None, 1)}},
    "q=d-1": {"q": 5},
    "q>d": {"q": 8},
}
parametrize_variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


def assert_same_distribution(actual, expected):
    for name in ["weights", "means", "covariances", "variances", "noise_weight"]:
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-11)
    np.testing.assert_equal(actual.degrees_of_freedom, expected.degrees_of_freedom)


def test_logpdf_matches_scipy():
    mixture = make_factor_mixture()
    rows = add_missing_values(mixture.sample(40, seed=0), 0.2)
    expected = logsumexp(compute_log_joint(expand_factors(mixture), rows), axis=1)
    np.testing.assert_allclose(mixture.logpdf(rows), expected, rtol=1e-12)


@parametrize_variants
@pytest.mark.parametrize("missing_fraction", [0, 0.3])
def test_row_queries_match_full_covariances(options, missing_fraction):
    mixture = make_factor_mixture(**options)
    full = expand_factors(mixture)
    rows = add_missing_values(full.sample(25, seed=0), missing_fraction)
    rows[0] = np.nan if missing_fraction else rows[0]
    for name in ["logpdf", "pdf", "responsibilities", "log_responsibilities", "predict", "impute"]:
        assert_all_close([getattr(mixture, name)(rows)], [getattr(full, name)(rows)], 1e-9)
    inputs = rows[:, [0, 2, 3, 5]]
    assert_all_close(mixture.regress(inputs, [4, 1]), full.regress(inputs, [4, 1]), 1e-9)


@parametrize_variants
def test_derived_distributions_match_full_covariances(options):
    mixture = make_factor_mixture(**options)
    full = expand_factors(mixture)
    assert_same_distribution(mixture, full)
    assert_all_close([mixture.mean(), mixture.covariance()], [full.mean(), full.covariance()], 1e-9)
    assert str(mixture) == str(full)
    for derive in [
        lambda source: source.marginal([4, 1, 0]),
        lambda source: source.marginal(1),
        lambda source: source.condition({1: 0.4, 3: -2}),
        lambda source: source.condition(dict.fromkeys(range(5), 0.5)),
    ]:
        assert derive(mixture).loadings.shape[2] == mixture.loadings.shape[2]
        assert_same_distribution(derive(mixture), derive(full))
    actual, expected = (source.marginal(1).quantile([0.01, 0.6]) for source in (mixture, full))
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize("variant", ["plain", "noise", "t", "censoring", "q>d"])
def test_draws_have_moments_of_full_covariances(variant):
    mixture = make_factor_mixture(**VARIANTS[variant])
    full = expand_factors(mixture)
    assert_sample_moments(mixture.sample(30_000, seed=0), full.mean(), full.covariance())
    n = 300 if variant == "censoring" else 10_000
    inputs = [[-2.0, 0.5, 0.3]]
    rows = np.tile(np.c_[inputs, np.full((1, 3), np.nan)], (n, 1))
    means, covariances = full.regress(inputs, [3, 4, 5])
    assert_sample_moments(mixture.impute(rows, draw=True, seed=0)[:, 3:], means[0], covariances[0])


def test_measurement_errors_use_full_covariances_up_to_limit():
    mixture = make_factor_mixture()
    rows = mixture.sample(10, seed=0)
    actual, expected = (
        source.logpdf(rows, measurement_errors=np.abs(rows))
        for source in (mixture, expand_factors(mixture))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-12)
    rows = np.ones((1, 2000))
    with pytest.raises(ValueError, match=r"12,000,000 entries.*Use marginal"):
        make_factor_mixture(d=2000).logpdf(rows, measurement_errors=rows)


@pytest.mark.parametrize("values_per_chunk", [8, 2**19])
def test_conditioning_keeps_variance_floors(monkeypatch, values_per_chunk):
    monkeypatch.setattr(factor_algebra, "VALUES_PER_CHUNK", values_per_chunk)
    loadings = [[[1, 2], [0, 0], [1, -1], [2, 4], [0.5, 0.3]]]  # Column 3 is twice column 0.
    mixture = Mixture(
        [1],
        np.zeros((1, 5)),
        loadings=loadings,
        specific_variances=[[1e-9, 1e-6, 0.5, 1e-6, 1]],
        placeholders=[0, 1e-6, 0, 1e-6, 0],
    )
    for given in [{0: 1}, {3: 1}, {2: 1}]:
        expected = expand_factors(mixture).condition(given).placeholders
        assert np.count_nonzero(expected) == 2
        np.testing.assert_allclose(mixture.condition(given).placeholders, expected, rtol=1e-5)


@parametrize_variants
def test_distant_rows_are_handled_as_with_full_covariances(options):
    mixture = make_factor_mixture(**options)
    full = expand_factors(mixture)
    rows = np.full((2, 6), 0.5)
    rows[:, 2] = 1e9, 1e200
    for name in ["logpdf", "responsibilities", "predict"]:
        assert_all_close([getattr(mixture, name)(rows)], [getattr(full, name)(rows)], 1e-9)
    with pytest.raises(ValueError, match="Column 2"):
        mixture.logpdf(rows * [1, 1, np.inf, 1, 1, 1])


def test_regress_reports_row_that_overflows():
    with pytest.raises(ValueError, match="Row 1 is so far"):
        make_factor_mixture().regress([[0] * 5, [1e200] * 5], 0)


def test_float32_dask_and_file_input_match_array(tmp_path):
    mixture = make_factor_mixture()
    rows = add_missing_values(mixture.sample(50, seed=0), 0.1)
    expected = mixture.logpdf(rows)
    single = mixture.logpdf(rows.astype(np.float32))
    assert single.dtype == np.float32
    np.testing.assert_allclose(single, expected, rtol=1e-5)
    lazy_rows = dask.array.from_array(rows, (20, 6))
    np.testing.assert_allclose(mixture.logpdf(lazy_rows).compute(), expected)
    np.testing.assert_allclose(mixture.impute(lazy_rows).compute(), mixture.impute(rows))
    np.save(tmp_path / "rows.npy", rows)
    np.testing.assert_allclose(mixture.logpdf(tmp_path / "rows.npy"), expected)


def test_tensor_input_gives_tensors():
    torch = pytest.importorskip("torch")
    mixture = make_factor_mixture(**VARIANTS["noise"])
    rows = add_missing_values(mixture.sample(50, seed=0), 0.1)
    for query in [mixture.logpdf, mixture.predict, mixture.impute]:
        np.testing.assert_allclose(query(torch.from_numpy(rows)).numpy(), query(rows))


@pytest.mark.parametrize("options", [{}, {"degrees_of_freedom": 5, "transforms": {0: "logit"}}])
def test_queries_allocate_no_square_matrix(options):
    d = 6000
    mixture = make_factor_mixture(d=d, **options)
    rows = mixture.sample(4, seed=0)
    rows[:2, :-3] = np.nan
    rows[2, :5] = np.nan

    def run_queries():
        mixture.logpdf(rows)
        mixture.impute(rows)
        mixture.impute(rows, draw=True, seed=0)
        mixture.regress(rows[:, 2:], [0, 1])
        str(mixture.condition({3: 0.0}))
        pickle.loads(pickle.dumps(mixture)).sample(2, seed=0)

    tracemalloc.start()
    try:
        run_queries()
        assert tracemalloc.get_traced_memory()[1] < d * d * 8 / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"loadings": None}, TypeError, "both loadings"),
        ({"specific_variances": None}, TypeError, "both loadings"),
        ({"covariances": np.ones((3, 6))}, TypeError, "only one of the two"),
        ({"loadings": np.ones((3, 2, 6))}, ValueError, r"shape \(3, 6, q\)"),
        ({"loadings": np.ones((3, 6, 0))}, ValueError, "q ≥ 1"),
        ({"loadings": np.full((3, 6, 1), np.nan)}, ValueError, "loadings must be finite"),
        ({"loadings": np.full((3, 6, 1), 1e200)}, ValueError, "component 0 in column 0"),
        ({"specific_variances": np.ones(6)}, ValueError, r"shape \(3, 6\)"),
        ({"specific_variances": 1 - np.eye(3, 6, 2)}, ValueError, "component 0 in column 2 is 0"),
    ],
)
def test_constructor_rejects_invalid_factors(changes, error, message):
    with pytest.raises(error, match=message):
        replace_arguments(make_factor_mixture(), **changes)


def test_factor_properties_are_read_only_or_none():
    mixture = make_factor_mixture()
    assert not mixture.loadings.flags.writeable
    assert not mixture.specific_variances.flags.writeable
    full = expand_factors(mixture)
    assert full.loadings is None
    assert full.specific_variances is None


@parametrize_variants
def test_save_and_pickle_keep_factors_exactly(options, tmp_path):
    mixture = make_factor_mixture(**options)
    mixture.save(tmp_path / "model.json")
    for restored in Mixture.load(tmp_path / "model.json"), pickle.loads(pickle.dumps(mixture)):
        np.testing.assert_equal(restored.__getstate__(), mixture.__getstate__())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"variances": [[1] * 6] * 3}, "unexpected key"),
        ({"version": 1}, "unexpected key"),
        ({"specific_variances": None}, "no valid mixture"),
        ({"loadings": [[1] * 6] * 3}, "no valid mixture"),
        ({"tail_calibration": [1, "a", None]}, "no valid mixture"),
        ({"tail_calibration": {"a": {"b": 1}}}, "no valid mixture"),
    ],
)
def test_load_rejects_invalid_fields_with_valid_checksum(changes, message, tmp_path):
    path = tmp_path / "model.json"
    make_factor_mixture().save(path)
    fields = json.loads(path.read_text()) | changes
    path.write_text(json.dumps(fields | {"checksum": compute_checksum(fields)}))
    with pytest.raises(ValueError, match=message):
        Mixture.load(path)


@pytest.mark.parametrize("key", ["loadings", "specific_variances", "tail_calibration"])
def test_checksum_covers_optional_fields(key):
    checksums = [compute_checksum({key: value}) for value in (None, [1, 2], [1, 3], [1.0, 2.0])]
    assert len(set(checksums)) == 3
    assert checksums[1] == checksums[3]


@pytest.mark.parametrize(("d", "q"), [(1, 1), (513, 1), (460, 70), (30, 30)])
@pytest.mark.parametrize("loading_scale", [1, 5, 1e4])
def test_expansion_equals_construction_from_full_covariances(d, q, loading_scale):
    mixture = make_factor_mixture(d=d, q=q)
    mixture = replace_arguments(mixture, loadings=mixture.loadings * loading_scale)
    expanded = mixture._expand_factors()
    assert expanded.loadings is None
    constructed = replace_arguments(expanded)
    np.testing.assert_array_equal(expanded.covariances, constructed.covariances)
    rows = mixture.sample(10, seed=0)
    np.testing.assert_allclose(expanded.logpdf(rows), constructed.logpdf(rows), rtol=1e-8)
