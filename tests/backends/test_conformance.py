"""Every backend implements the `Backend` protocol with the results of the reference.

To test a new backend, add to `CONVERTERS` a function that moves a block to its array library.
"""

from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtura._utils.blocks import DataBlock
from mixtura._utils.devices import to_numpy
from mixtura.backends import reference
from mixtura.backends.array_api import ArrayApiBackend
from mixtura.backends.dispatch import select_backend
from mixtura.backends.protocol import Output
from mixtura.backends.simd.backend import SimdBackend
from mixtura.model.statistics import merge_statistics
from tests.backends.problems import (
    TOLERANCES,
    assert_statistics_close,
    make_problem,
    to_float64,
    to_strict_device,
)
from tests.support import assert_all_close

CONVERTERS = {SimdBackend: lambda block: block, ArrayApiBackend: to_strict_device}
DTYPES_AND_MISSING_FRACTIONS = st.sampled_from(
    [
        (np.float64, 0),
        (np.float32, 0),
        (np.float32, 0.2),
        (np.float64, 0.01),
        (np.float64, 0.1),
        (np.float64, 0.6),
    ]
)
ROW_COUNTS = st.integers(1, 1100) | st.just(9000)  # 9,000 spans several matrix product batches.
MAX_INCOMPLETE_ROWS = 300  # The reference inverts one matrix per row and component.

pytestmark = pytest.mark.parametrize("backend_class", CONVERTERS)


def accumulate_backend_statistics(backend_class, block, model, hard):
    block = CONVERTERS[backend_class](block)
    return select_backend(block, model).accumulate_statistics(block, model, hard)


def evaluate_with_backend(backend_class, block, model, output):
    block = CONVERTERS[backend_class](block)
    result = select_backend(block, model).evaluate_rows(block, model, output)
    assert type(result) is type(block.rows)
    assert result.device == block.rows.device
    return to_numpy(result)


def test_select_backend_follows_array_library(backend_class):
    block = CONVERTERS[backend_class](DataBlock(np.zeros((1, 1))))
    model = make_problem(1, 1, 1, diagonal=True).model
    assert isinstance(select_backend(block, model), backend_class)


@given(
    n=ROW_COUNTS,
    d=st.integers(1, 30),
    k=st.integers(1, 9),
    diagonal=st.booleans(),
    hard=st.booleans(),
    labeling=st.sampled_from(["none", "partial", "sorted"]),
    weighted=st.booleans(),
    noise=st.booleans(),
    student=st.booleans(),
    dtype_and_missing=DTYPES_AND_MISSING_FRACTIONS,
)
def test_accumulate_statistics_matches_reference(
    backend_class, n, d, k, diagonal, hard, labeling, weighted, noise, student, dtype_and_missing
):
    dtype, missing_fraction = dtype_and_missing
    if missing_fraction:
        n = min(n, MAX_INCOMPLETE_ROWS)
    X, components, _, model = make_problem(
        n, d, k, diagonal, dtype, missing_fraction, noise, student
    )
    model = model._replace(component_classes=np.arange(k) // 2)
    labels = {
        "none": None,
        "partial": np.where(np.arange(n) % 3, components // 2, -1),
        "sorted": np.sort(components // 2),
    }[labeling]
    weights = np.random.default_rng(0).random(n) if weighted else None
    block = DataBlock(X, labels, weights, missing_per_row=missing_fraction * d)
    actual = accumulate_backend_statistics(backend_class, block, model, hard)
    expected = reference.accumulate_statistics(to_float64(block), model, hard)
    assert_statistics_close(actual, expected, n, TOLERANCES[dtype])


@given(
    n=ROW_COUNTS,
    d=st.integers(1, 30),
    k=st.integers(1, 9),
    diagonal=st.booleans(),
    noise=st.booleans(),
    student=st.booleans(),
    dtype_and_missing=DTYPES_AND_MISSING_FRACTIONS,
)
def test_evaluate_rows_matches_reference(
    backend_class, n, d, k, diagonal, noise, student, dtype_and_missing
):
    dtype, missing_fraction = dtype_and_missing
    if missing_fraction:
        n = min(n, MAX_INCOMPLETE_ROWS)
    X, _, _, model = make_problem(n, d, k, diagonal, dtype, missing_fraction, noise, student)
    block = DataBlock(X, missing_per_row=missing_fraction * d)
    log_joint = reference.compute_log_joint(X.astype(np.float64), model)
    responsibilities, log_density = reference.compute_responsibilities(log_joint, hard=False)
    for output, expected in [
        (Output.LOG_JOINT, log_joint),
        (Output.LOG_DENSITY, log_density),
        (Output.RESPONSIBILITIES, responsibilities),
        (Output.ASSIGNMENTS, log_joint.argmax(1)),
    ]:
        actual = evaluate_with_backend(backend_class, block, model, output)
        assert actual.shape == expected.shape
        assert actual.dtype == (np.intp if output == Output.ASSIGNMENTS else dtype)
        assert_all_close([actual], [expected], TOLERANCES[dtype])


def test_evaluate_rows_bounds_noise_only_for_density_outputs(backend_class):
    model = make_problem(1, 2, 2, diagonal=False, noise=True).model
    block = DataBlock(np.array([[25.0, 0.0]]))  # Outside the box, and far from both Gaussians.
    log_joint = reference.compute_log_joint(block.rows, model.without_noise)
    responsibilities, log_density = reference.compute_responsibilities(log_joint, hard=False)
    for output, expected in [
        (Output.ASSIGNMENTS, [2]),
        (Output.RESPONSIBILITIES, [[0, 0, 1]]),
        (Output.BOUNDED_RESPONSIBILITIES, np.c_[responsibilities, 0]),
        (Output.LOG_DENSITY, log_density),
    ]:
        assert_all_close(
            [evaluate_with_backend(backend_class, block, model, output)], [expected], 1e-10
        )


def test_evaluate_rows_scales_only_responsibilities_by_weights(backend_class):
    X, _, _, model = make_problem(50, 3, 2, diagonal=False)
    weights = np.random.default_rng(0).random(50)
    for output, scale in (Output.RESPONSIBILITIES, weights[:, None]), (Output.LOG_DENSITY, 1):
        actual = evaluate_with_backend(backend_class, DataBlock(X, weights=weights), model, output)
        expected = scale * evaluate_with_backend(backend_class, DataBlock(X), model, output)
        assert_all_close([actual], [expected], 1e-12)


@pytest.mark.parametrize("hard", [False, True])
def test_accumulate_statistics_with_weight_two_equals_duplicated_row(backend_class, hard):
    X, _, _, model = make_problem(300, 3, 2, diagonal=False)
    counts = np.arange(300) % 3
    actual = accumulate_backend_statistics(
        backend_class, DataBlock(X, weights=counts.astype(float)), model, hard
    )
    expected = accumulate_backend_statistics(
        backend_class, DataBlock(X.repeat(counts, 0)), model, hard
    )
    assert_all_close(actual, expected, 1e-11)


@given(
    split_points=st.lists(st.integers(0, 700), max_size=12),
    diagonal=st.booleans(),
    hard=st.booleans(),
)
def test_merged_statistics_of_blocks_equal_single_block(
    backend_class, split_points, diagonal, hard
):
    X, _, _, model = make_problem(700, 5, 3, diagonal)
    # Repeated boundaries produce empty blocks.
    boundaries = sorted([0, 0, *split_points, *split_points[:2], 700, 700])
    block_statistics = [
        accumulate_backend_statistics(backend_class, DataBlock(X[start:stop]), model, hard)
        for start, stop in pairwise(boundaries)
    ]
    expected = accumulate_backend_statistics(backend_class, DataBlock(X), model, hard)
    assert_all_close(reduce(merge_statistics, block_statistics), expected, 1e-11)
