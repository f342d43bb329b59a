"""The result record, and the JSON file that stores the results of a run."""

import json
from dataclasses import dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1


class Status(StrEnum):
    OK = "ok"
    FAILED = "failed"
    TIMEOUT = "timeout"
    MISMATCH = "mismatch"  # The output differs from the baseline's, so no ratio is reported.


@dataclass(frozen=True)
class Result:
    """One library's measurement of one case.

    A measurement function sets `value`, and optionally `metrics`, `output` and further `labels`.
    The runner sets the other fields. The first result of a case is the baseline of its ratios.
    """

    value: float | None = None  # In `unit`; lower is better. None if there is no measurement.
    unit: str = "s"
    metrics: dict[str, float | str] = field(default_factory=dict)  # Such as a log-likelihood.
    labels: dict[str, str] = field(default_factory=dict)  # The identifiers of the case.
    library: str = ""
    variant: str = ""  # Distinguishes several configurations of one library.
    status: Status = Status.OK
    message: str = ""
    output: Any = field(default=None, compare=False)  # For validation only; it is not saved.

    def compute_ratio(self, baseline: "Result") -> float | None:
        """Return `value / baseline.value`, or None unless both results are valid."""
        if self.status == baseline.status == Status.OK and self.value and baseline.value:
            return self.value / baseline.value
        return None


@dataclass
class SuiteResults:
    """The results of a suite, with the title and the method description of its table."""

    name: str
    title: str
    method: str
    results: list[Result] = field(default_factory=list)

    def group_by_case(self) -> list[list[Result]]:
        """Return one list of results for each distinct `labels`, in order of measurement."""
        groups: dict[tuple[tuple[str, str], ...], list[Result]] = {}
        for result in self.results:
            groups.setdefault(tuple(result.labels.items()), []).append(result)
        return list(groups.values())


@dataclass
class Report:
    """All results of a run, and the conditions under which they were measured."""

    machine: dict[str, str]
    versions: dict[str, str | None]  # None marks a package that is not installed.
    options: dict[str, Any]
    suites: list[SuiteResults] = field(default_factory=list)


def save_report(report: Report, path: Path) -> None:
    """Write `report` to `path` as JSON, atomically, without the `output` of its results."""
    saved_names = [item.name for item in fields(Result) if item.name != "output"]
    suites = [
        vars(suite)
        | {"results": [{name: getattr(r, name) for name in saved_names} for r in suite.results]}
        for suite in report.suites
    ]
    document = {"format_version": FORMAT_VERSION} | vars(report) | {"suites": suites}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.tmp")
    temporary_path.write_text(json.dumps(document, indent=1), encoding="utf-8")
    temporary_path.replace(path)


def load_report(path: Path) -> Report:
    """Return the report that `save_report` wrote to `path`."""
    document = json.loads(path.read_text(encoding="utf-8"))
    if not isinstance(document, dict) or document.pop("format_version", None) != FORMAT_VERSION:
        raise ValueError(f"It is not a results file with format_version {FORMAT_VERSION}.")
    suites = []
    for suite in document.pop("suites"):
        results = [
            Result(**record | {"status": Status(record["status"])})
            for record in suite.pop("results")
        ]
        suites.append(SuiteResults(**suite, results=results))
    return Report(**document, suites=suites)
