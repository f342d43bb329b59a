"""Run the mixture tests of the installed scikit-learn against Mixtura's estimators.

The exit status is 0 only if the failing tests are exactly those listed in docs/migration.md.
"""

import re
import sys
from pathlib import Path

import pytest
import sklearn.mixture

import mixtura

MIGRATION_PAGE = Path(__file__).resolve().parent.parent / "docs" / "migration.md"


class FailureCollector:
    """A pytest plugin that records the names of failed test functions, without parameter IDs."""

    def __init__(self) -> None:
        self.test_names: set[str] = set()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            _, _, parametrized_name = report.nodeid.rpartition("::")
            test_name, _, _ = parametrized_name.partition("[")
            self.test_names.add(test_name)


def main() -> int:
    sklearn.mixture.GaussianMixture = mixtura.GaussianMixture
    sklearn.mixture.BayesianGaussianMixture = mixtura.BayesianGaussianMixture
    package_directory = Path(sklearn.mixture.__file__).parent
    arguments = [
        "-q",
        "--tb=no",
        "-p",
        "no:cacheprovider",
        "--config-file=/dev/null",
        f"--rootdir={package_directory.parent}",
        str(package_directory / "tests"),
        *sys.argv[1:],
    ]
    collector = FailureCollector()
    exit_code = pytest.main(arguments, plugins=[collector])
    if exit_code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return int(exit_code)

    expected_failures = set(re.findall(r"`(test_\w+)`", MIGRATION_PAGE.read_text("utf-8")))
    for test_name in sorted(collector.test_names - expected_failures):
        print(f"{test_name} failed, but {MIGRATION_PAGE.name} does not list it.")
    for test_name in sorted(expected_failures - collector.test_names):
        print(f"{test_name} did not fail, but {MIGRATION_PAGE.name} lists it.")
    return 0 if collector.test_names == expected_failures else 1


if __name__ == "__main__":
    sys.exit(main())
