"""The content of the HTML report, and its rendering in a browser."""

import copy
import html
import re
import shlex
import shutil
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

from mixtura import Mixture, fit
from mixtura.data.validation import RawData
from mixtura.io.tables import Table
from mixtura.report.page import render_report
from mixtura.report.text import format_percent
from tests.cli.support import run_cli
from tests.distribution.support import make_factor_mixture
from tests.support import make_clusters

COLUMN_NAMES = ["<script>alert(1)</script>", r"$\x$ <img src=//a.invalid/b>", "质量" * 30]


@pytest.fixture
def report_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(make_clusters(300, 3, 3, separation=14)[0], columns=COLUMN_NAMES)
    frame.assign(**{"<b>": "text"}).to_csv("it's <i>.csv", index=False)
    flags = "-k", "1:4", "--covariance", "full,diag", "--na", "-9", "--no-accelerate"
    run_cli("fit", "it's <i>.csv", "--report", "r.html", *flags)
    return tmp_path / "r.html"


def test_report_has_headline_and_reproducing_command(report_path):
    page = report_path.read_text("utf-8")
    assert "<h1>The 300 rows form 3 clusters</h1>" in page
    assert "They are distinct" in page
    command = shlex.split(html.unescape(re.search("<code>(.*)</code>", page)[1]))
    report_path.unlink()
    with matplotlib.rc_context({"svg.image_inline": False, "text.color": "white"}):
        run_cli(*command[1:])
    assert Path("r.html").read_text("utf-8") == page


def test_report_of_a_transformed_t_mixture_is_in_original_units():
    mixture = Mixture(
        [0.5, 0.5],
        np.log([20, 3000]),
        [0.1, 0.1],
        names=["mass"],
        transforms="log",
        degrees_of_freedom=[3.5, 8],
    )
    table = Table(mixture.sample(200, seed=0), mixture.names)
    result = copy.copy(fit(table, 2, init="kmeans"))
    object.__setattr__(result, "mixture", mixture)
    page = render_report(result, RawData(table), "data.csv", [], [], "")
    for expected in "<td>3000 (", "<td>3.5</td>", "log for mass", "high mass", "t mixture":
        assert expected in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="Requires Chromium on the PATH.")
def test_browser_renders_report_without_errors_or_requests(report_path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for width in 1280, 360:
            page = browser.new_page(viewport={"width": width, "height": 800})
            events = []
            for event_name in "console", "pageerror", "dialog", "request":
                page.on(event_name, lambda event, events=events: events.append(event))
            page.goto(report_path.as_uri())
            assert [getattr(event, "url", event) for event in events] == [report_path.as_uri()]
            assert page.locator(".name").all_text_contents() == COLUMN_NAMES
            image_widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
            assert len(image_widths) >= 5
            assert all(image_widths)
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        browser.close()


def test_format_percent_reserves_0_and_100_for_exact_values():
    fractions = 0, 1e-5, 0.034, 0.5, 0.9999, 1
    actual = [format_percent(fraction) for fraction in fractions]
    assert actual == ["0%", "0.001%", "3.4%", "50%", "over 99%", "100%"]


def test_report_of_a_factor_model_names_its_factors():
    mixture = make_factor_mixture(2, 400, separation=3, names=range(400))
    table = Table(mixture.sample(120, seed=0), mixture.names)
    result = fit(table, 2, covariance="factor", n_factors=2)
    page = render_report(result, RawData(table), "data.csv", [], [], "")
    assert "described by 2 factors" in page
    assert "Pairs of columns" in page
