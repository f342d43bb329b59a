"""Markdown tables and a chart of saved results."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from benchmarks.libraries import MIXTURA, SCIKIT_LEARN
from benchmarks.results import Report, Result, Status, SuiteResults

TARGET_SPEEDUP = 2
SPEEDUP_COLUMN = "Speedup over the fastest peer"
MAX_MESSAGE_LENGTH = 200


def format_header(report: Report) -> str:
    """Return a Markdown header that lists the machine, versions and options of `report`."""
    versions = [
        f"{name} {version or 'skipped (not installed)'}"
        for name, version in report.versions.items()
    ]
    options = [f"{name}={value}" for name, value in report.options.items() if value is not None]
    lines = [
        "# Benchmarks",
        "",
        *(f"- {name}: {value}" for name, value in report.machine.items()),
        f"- Versions: {', '.join(versions)}",
        f"- Options: {', '.join(options)}",
        "",
        "A ratio in parentheses is the measurement divided by the first one in its row. A peer's "
        f"ratio under {TARGET_SPEEDUP} is in bold.",
    ]
    return "\n".join(lines)


def format_table(suite: SuiteResults) -> str:
    """Return a Markdown section for `suite`, with a row for each case.

    The columns are the labels, each library's measurement, and each library's metrics.
    """
    cases = suite.group_by_case()
    peers = {result.library for result in suite.results} - {MIXTURA.name}
    has_several_columns = len({format_library(result) for result in suite.results}) > 1
    label_rows = [results[0].labels for results in cases]
    value_rows = [_format_values(results, show_speedup=len(peers) > 1) for results in cases]
    metric_rows = [_format_metrics(results, has_several_columns) for results in cases]

    # Each section keeps its columns together, even if the first case lacks some of them.
    sections = [label_rows, value_rows, metric_rows]
    columns = list(dict.fromkeys(name for rows in sections for row in rows for name in row))
    lines = ["", f"## {suite.title}", "", suite.method, ""]
    lines += [_format_row(columns), _format_row(["---"] * len(columns))]
    for labels, values, metrics in zip(*sections, strict=True):
        row = labels | values | metrics
        lines.append(_format_row(row.get(column, "") for column in columns))
    if messages := [f"- {format_progress(result)}" for result in suite.results if result.message]:
        lines += ["", *messages]
    return "\n".join(lines)


def format_progress(result: Result) -> str:
    """Return one line with the labels, library, measurement and message of `result`."""
    labels = "; ".join(filter(None, result.labels.values()))
    line = f"{labels}: {format_library(result)} {_format_measurement(result)}"
    if result.message and result.status != Status.OK:
        return f"{line}. {result.message[:MAX_MESSAGE_LENGTH]}"
    return f"{line}. {result.message}" if result.message else line


def format_library(result: Result) -> str:
    """Return the column name of `result`: its library and any variant."""
    return f"{result.library}, {result.variant}" if result.variant else result.library


def compute_min_speedup(results: list[Result]) -> float | None:
    """Return Mixtura's speedup over the fastest peer in the `results` of one case.

    Return None if no peer has a valid ratio.
    """
    peers = [result for result in results if result.library != MIXTURA.name]
    ratios = [result.compute_ratio(results[0]) for result in peers]
    return min(filter(None, ratios), default=None)


def _format_values(results: list[Result], show_speedup: bool) -> dict[str, str]:
    baseline, *others = results
    row = {format_library(baseline): _format_measurement(baseline)}
    if show_speedup:
        speedup = compute_min_speedup(results)
        row[SPEEDUP_COLUMN] = _format_ratio(speedup, is_peer=True) if speedup else ""
    for result in others:
        text = _format_measurement(result)
        if ratio := result.compute_ratio(baseline):
            text += f" ({_format_ratio(ratio, is_peer=result.library != MIXTURA.name)})"
        row[format_library(result)] = text
    return row


def _format_metrics(results: list[Result], show_library: bool) -> dict[str, str]:
    row = {}
    for result in results:
        for name, value in result.metrics.items():
            column = f"{name} ({format_library(result)})" if show_library else name
            row[column] = _format_metric(value)
    return row


def _format_measurement(result: Result) -> str:
    if result.status != Status.OK:
        return result.status
    if result.unit == "s" and result.value < 1:
        return f"{_format_number(1e3 * result.value)} ms"
    return f"{_format_number(result.value)} {result.unit}"


def _format_ratio(ratio: float, is_peer: bool) -> str:
    text = f"{_format_number(ratio)}×"
    return f"**{text}**" if is_peer and ratio < TARGET_SPEEDUP else text


def _format_metric(value: float | str) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.1f}" if abs(value) >= 100 else f"{value:z.4f}"


def _format_number(value: float) -> str:
    return np.format_float_positional(value, precision=3, fractional=False, trim="-")


def _format_row(fields: Iterable[str]) -> str:
    return f"| {' | '.join(fields)} |"


def save_chart(report: Report, path: Path) -> None:
    """Plot the speedups in `report` over the fastest peer and scikit-learn, and save to `path`."""
    import matplotlib
    from matplotlib.figure import Figure

    positions: dict[str, int] = {}
    fastest_peer_points = []
    reference_points = []
    for suite in report.suites:
        for results in suite.group_by_case():
            baseline = results[0]
            speedup = compute_min_speedup(results)
            if speedup is None or baseline.unit != "s":
                continue
            name = baseline.labels.get("Operation", suite.name)
            position = positions.setdefault(name, len(positions))
            fastest_peer_points.append((speedup, position))
            for result in results:
                if format_library(result) == SCIKIT_LEARN.name:
                    reference_points.append((result.compute_ratio(baseline), position))

    row_count = max(len(positions), 1)
    figure = Figure((8, 1.3 + 0.3 * row_count), layout="constrained")
    ax = figure.add_subplot()
    reference_style = {"marker": "o", "color": "#E69F00", "fillstyle": "none"}
    for label, points, style in [
        (SCIKIT_LEARN.name, reference_points, reference_style),
        ("fastest peer", fastest_peer_points, {"marker": ".", "color": "#0072B2"}),
    ]:
        x, y = np.array(points, dtype=float).reshape(-1, 2).T
        ax.plot(x, y, linestyle="none", label=label, **style)
    ax.axvline(TARGET_SPEEDUP, color="black", linestyle=":", linewidth=1, label="target")
    ax.set(xscale="log", xlabel="Speedup of Mixtura", ylim=(row_count - 0.5, -0.5))
    ax.set_yticks(range(len(positions)), list(positions))
    ax.xaxis.set_major_formatter("{x:g}×")
    ax.grid(alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=110)
