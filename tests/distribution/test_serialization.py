"""Saving, loading and pickling a mixture."""

import hashlib
import json
import os
import pickle
import stat
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mixtura import Mixture
from tests.distribution.support import make_test_mixture, parametrize_mixtures
from tests.support import make_random_mixture

VERSION_1_PATH = Path(__file__).parent / "version-1.json"  # Never to be changed.
posix = pytest.mark.skipif(os.name != "posix", reason="It needs Unix's kinds of file.")


def get_exact_state(mixture):
    arrays = mixture.weights, mixture.means, mixture.covariances, mixture.noise_box
    arrays += (mixture.placeholders,)
    return [np.array(one, float).tobytes() for one in arrays], mixture.names, mixture.noise_weight


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@parametrize_mixtures
def test_a_mixture_comes_back_bit_for_bit(mixture, path):
    rows = mixture.sample(50, seed=0)
    mixture.save(path)
    for again in Mixture.load(str(path)), pickle.loads(pickle.dumps(mixture)):
        assert get_exact_state(again) == get_exact_state(mixture)
        assert (again.logpdf(rows) == mixture.logpdf(rows)).all()
        assert not again.means.flags.writeable


@given(
    st.lists(st.floats(1e-200, 1), min_size=2, max_size=2),
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(0, 1, exclude_max=True),
    st.text(st.characters(exclude_categories=["Cs"])),
)
def test_so_does_any_number_and_any_name(tmp_path_factory, weights, mean, noise, name):
    mixture = Mixture(
        np.divide(weights, sum(weights)),
        [mean, -0.0],
        weights,
        names=[name],
        noise_weight=noise,
        noise_box=[-1, 1],
    )
    mixture.save(path := tmp_path_factory.getbasetemp() / "any.json")
    assert get_exact_state(Mixture.load(path)) == get_exact_state(mixture)


def test_version_1_still_loads():
    expected = Mixture(
        [0.6, 0.3],
        [[1.5, -2], [0.1, 1e6]],
        [[[2, 0.5], [0.5, 1]], [[1 / 3, 0], [0, 1e-3]]],
        names=["größe", "mass (g)"],
        noise_weight=0.1,
        noise_box=[[-10, -20], [10, 2e6]],
        placeholders=[0, 1e-3],
    )
    assert get_exact_state(Mixture.load(VERSION_1_PATH)) == get_exact_state(expected)


def test_the_checksum_is_as_documented(path):
    Mixture([1], [[2, 3]], [[4, 5]], names=["a", "é"]).save(path)
    parts = [("weights:1;", [1]), ("means:1,2;", [2, 3]), ("variances:1,2;", [4, 5])]
    message = b"".join(
        head.encode() + struct.pack(f"<{len(values)}d", *values)
        for head, values in [*parts, ("noise_weight:;", [0]), ("name:1;aname:2;é", [])]
    )
    assert (
        json.loads(path.read_text())["checksum"] == f"sha256:{hashlib.sha256(message).hexdigest()}"
    )


def test_a_diagonal_model_stores_only_its_variances(path):
    make_random_mixture(1000, 1, diagonal=True).save(path)
    assert "covariances" not in json.loads(path.read_text())
    Mixture.load(path).save(path)
    assert max(path.stat().st_size, len(pickle.dumps(Mixture.load(path)))) < 50_000


def test_a_pickle_leaves_out_what_queries_have_worked_out():
    mixture = make_test_mixture()
    before = pickle.dumps(mixture)
    mixture.tail_probability(mixture.sample(9))
    assert pickle.dumps(mixture) == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_that_was_only_reformatted_loads(path, encoding):
    text = json.dumps(
        json.loads(VERSION_1_PATH.read_text()), indent=4, sort_keys=True, ensure_ascii=False
    )
    path.write_text(text.replace(".0,", ","), encoding, newline="\r\n")
    assert get_exact_state(Mixture.load(path)) == get_exact_state(Mixture.load(VERSION_1_PATH))


def test_a_file_cut_anywhere_is_called_truncated(path):
    content = VERSION_1_PATH.read_bytes().rstrip()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match="is truncated"):
            Mixture.load(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("1.5", "1.6", "altered.*checksum"),
        ("mass", "mess", "altered.*checksum"),
        ("1.5", '"1.5x"', "altered.*wrong kind"),
        ("1.5, ", "", "altered.*wrong kind"),
        ("1.5", "1.5.", "altered.*not valid JSON"),
        ('"covariances"', '"variances"', "altered.*checksum"),
        ('"checksum"', '"sum"', "altered.*lost or gained a field"),
        ("\n}", "\n}x", "altered.*not valid JSON"),
        ('"version": 1', '"version": 0', "altered.*no format version 0"),
        ('"version": 1', '"version": 2, "more": 0', "version 2, newer.*Upgrade"),
        ("mixtura.Mixture", "other", "not a saved mixture"),
    ],
)
def test_a_changed_file_says_how(path, old, new, message):
    path.write_text(VERSION_1_PATH.read_text().replace(old, new))
    with pytest.raises(ValueError, match=message):
        Mixture.load(path)


@pytest.mark.parametrize("content", [b"a,b\n1,2\n", b"[{}]", pickle.dumps(print)])
def test_another_kind_of_file_is_refused(path, content):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a saved mixture"):
        Mixture.load(path)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        make_test_mixture().save(path)
    assert [one.read_text() for one in path.parent.iterdir()] == ["old"]
    with pytest.raises(FileNotFoundError, match=r"directory does not exist.*model\.json"):
        make_test_mixture().save(path.parent / "absent" / "model.json")
    with pytest.raises(ValueError, match="has no file name"):
        make_test_mixture().save(f"{path.parent}/absent/")


@posix
def test_saving_keeps_links_and_permissions(path):
    path.touch(0o600)
    (link := path.with_name("link")).symlink_to(path)
    make_test_mixture().save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert get_exact_state(Mixture.load(path)) == get_exact_state(make_test_mixture())


@posix
def test_a_pipe_is_written_to_and_not_replaced(path):
    os.mkfifo(path)
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        make_test_mixture().save(path)
        assert json.load(reader)["version"] == 1
    assert path.is_fifo()
