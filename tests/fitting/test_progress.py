"""The progress bar of `fit` and `select`."""

import sys

import pytest

import mixtura
from mixtura._utils import progress
from tests.support import make_clusters


@pytest.mark.parametrize(
    ("progress_option", "is_terminal", "delay_seconds", "expects_bar"),
    [
        (True, False, 1000, True),
        (False, True, 0, False),
        (None, True, 0, True),
        (None, True, 1000, False),
        (None, False, 0, False),
    ],
)
@pytest.mark.parametrize(
    ("entry_point", "title"), [(mixtura.fit, "Fitting"), (mixtura.select, "Selecting")]
)
def test_progress_bar_is_shown_on_request_or_after_delay_on_terminal(
    entry_point,
    title,
    progress_option,
    is_terminal,
    delay_seconds,
    expects_bar,
    capsys,
    monkeypatch,
):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay_seconds)
    X, _ = make_clusters(100, 2, 2, separation=20)

    entry_point(X, 2, progress=progress_option)

    captured = capsys.readouterr()
    assert captured.out == ""
    assert (title in captured.err) == expects_bar
