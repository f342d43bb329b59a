"""Guarantee 10: a model file either loads with exactly the stored values, or is rejected."""

import json
import re
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtura import Mixture
from mixtura.distribution import serialization
from tests.cli.support import get_cli_error
from tests.distribution.test_serialization import VERSION_1_PATH, get_exact_state
from tests.guarantees.edge_cases import scale_max_examples

VALID_CONTENT = VERSION_1_PATH.read_bytes()

json_scalars = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(max_size=3), st.just(10**400)
)
json_values = st.recursive(
    json_scalars,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(max_size=2), children, max_size=2)
    ),
    max_leaves=6,
)
# An edit is an offset, the number of bytes to remove there, and the bytes to insert.
byte_edits = st.tuples(st.integers(0, len(VALID_CONTENT)), st.integers(0, 4), st.binary(max_size=3))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return tmp_path_factory.mktemp("models") / "model.json"


def try_load_mixture(path):
    """Return the mixture at `path`, or None if it is rejected by a ValueError that names `path`."""
    try:
        return Mixture.load(path)
    except ValueError as error:
        message = str(error)
    assert str(path) in message
    return None


def assert_equals_original(mixture):
    assert get_exact_state(mixture) == get_exact_state(Mixture.load(VERSION_1_PATH))


@scale_max_examples(3)
@given(st.lists(byte_edits, min_size=1, max_size=3))
def test_file_with_random_byte_edits_is_rejected_or_loads_unchanged(model_path, edits):
    content = bytearray(VALID_CONTENT)
    for offset, length, replacement in edits:
        content[offset : offset + length] = replacement
    model_path.write_bytes(content)
    mixture = try_load_mixture(model_path)
    if mixture is not None:
        assert_equals_original(mixture)


def test_file_with_one_overwritten_byte_loads_only_if_that_byte_was_whitespace(model_path):
    """Overwrite each byte in turn. Unlike with random edits, a known subset of files must load."""
    loadable_offsets = []
    for offset in range(len(VALID_CONTENT)):
        model_path.write_bytes(VALID_CONTENT[:offset] + b"\t" + VALID_CONTENT[offset + 1 :])
        mixture = try_load_mixture(model_path)
        if mixture is not None:
            assert_equals_original(mixture)
            loadable_offsets.append(offset)

    # String literals are matched as tokens, so that whitespace inside them is skipped.
    tokens = re.finditer(rb'"[^"]*"|\s', VALID_CONTENT)
    whitespace_offsets = [token.start() for token in tokens if token.group().isspace()]
    assert len(whitespace_offsets) > 0.1 * len(VALID_CONTENT)
    assert loadable_offsets == whitespace_offsets


def write_with_checksum(path, fields):
    """Write `fields` to `path` as JSON, with an updated checksum if their types allow one."""
    with suppress(ValueError, TypeError, AttributeError, OverflowError):
        fields["checksum"] = serialization.compute_checksum(fields)
    path.write_text(json.dumps(fields))


def assert_valid_and_matches_fields(mixture, fields):
    for key in "means", "noise_box":
        np.testing.assert_array_equal(getattr(mixture, key), np.array(fields[key], float))
    for key in "weights", "covariances", "noise_weight":
        np.testing.assert_allclose(getattr(mixture, key), np.array(fields[key], float), atol=1e-4)
    assert list(mixture.names or ()) == (fields["names"] or [])
    np.testing.assert_allclose(mixture.responsibilities(np.zeros((1, 2))).sum(), 1)


def replace_random_value(fields, data):
    """Replace one of `fields`, or an element at any depth, with a JSON value drawn from `data`."""
    container = fields
    key = data.draw(st.sampled_from(sorted(fields)))
    while isinstance(container[key], list) and data.draw(st.booleans()):
        container = container[key]
        key = data.draw(st.integers(0, len(container) - 1))
    container[key] = data.draw(json_values)


@scale_max_examples(3)
@given(st.data())
def test_file_with_random_value_and_matching_checksum_is_rejected_or_valid(model_path, data):
    fields = json.loads(VALID_CONTENT)
    replace_random_value(fields, data)
    write_with_checksum(model_path, fields)
    mixture = try_load_mixture(model_path)
    if mixture is not None:
        assert_valid_and_matches_fields(mixture, fields)


@pytest.mark.parametrize(
    ("key", "expected_is_loadable"),
    [
        ("weights", [False, False]),  # The weights no longer sum to 1.
        ("noise_weight", False),
        ("means", [[True, True], [True, True]]),
        ("covariances", 2 * [[[True, False], [False, True]]]),  # Off-diagonal: not symmetric.
        ("noise_box", [[True, True], [True, True]]),
    ],
)
def test_file_with_shifted_value_and_matching_checksum_loads_only_if_valid(
    model_path, key, expected_is_loadable
):
    is_loadable = np.zeros(np.shape(expected_is_loadable), bool)
    for index in np.ndindex(is_loadable.shape):
        fields = json.loads(VALID_CONTENT)
        values = np.array(fields[key])
        values[index] += 0.25
        fields[key] = values.tolist()
        write_with_checksum(model_path, fields)
        mixture = try_load_mixture(model_path)
        if mixture is not None:
            assert_valid_and_matches_fields(mixture, fields)
            is_loadable[index] = True
    assert is_loadable.tolist() == expected_is_loadable


@pytest.mark.parametrize(
    "content",
    [
        VALID_CONTENT[:-9],
        VALID_CONTENT.replace(b'"version"', b'"k": 1000000000000, "version"'),
        VALID_CONTENT.replace(b"0.6", b"1" * 10_000),
        b'{"weights": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
    ],
    ids=["truncated", "extra size field", "long number", "deep nesting"],
)
def test_cli_rejects_corrupt_model_file(model_path, content):
    model_path.write_bytes(content)
    assert model_path.name in get_cli_error("sample", model_path, "-n", 1)
