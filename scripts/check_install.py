"""Verify the installed Mixtura distribution: its files, its machine code, and an end-to-end fit.

The fit runs in an empty temporary directory, so that it cannot depend on the checkout. Its home
directory is empty and Numba is blocked, so that it can use only the code that was installed.
"""

import csv
import json
import os
import pkgutil
import random
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import chdir
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

import mixtura
from mixtura._jit import build, cache
from mixtura._jit.targets import get_target

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
SOURCE_DIRECTORY = REPOSITORY_ROOT / "src"
NUMBA_BLOCKER_DIRECTORY = REPOSITORY_ROOT / "tests/without_numba"
EXECUTABLE_PATH = Path(sysconfig.get_path("scripts"), "mixtura")
CLUSTER_DISTANCE = 20  # in standard deviations, along each column


def read_package_files(root: Path) -> dict[Path, bytes]:
    """Return the contents of the files under `root`/mixtura, keyed by path relative to `root`."""
    return {
        path.relative_to(root): path.read_bytes()
        for path in root.glob("mixtura/**/*")
        if path.is_file() and not {"__pycache__", cache.SHIPPED_ROOT.name} & set(path.parts)
    }


def check_installed_files() -> None:
    """Assert that the distribution has only the source, the license and machine code."""
    site_packages = Path(mixtura.__file__).parent.parent
    expected_directory = Path(sysconfig.get_path("platlib"))
    assert site_packages == expected_directory, f"mixtura was imported from {site_packages}."

    installed_files = read_package_files(site_packages)
    source_files = read_package_files(SOURCE_DIRECTORY)
    mismatched_paths = {path for path, _ in installed_files.items() ^ source_files.items()}
    assert not mismatched_paths, f"Installed files differ from the checkout: {mismatched_paths}"

    metadata = distribution("mixtura")
    assert metadata.read_text("licenses/LICENSE"), "The distribution has no licenses/LICENSE."
    recorded_paths = {
        path
        for path in metadata.files or []
        if path.suffix != ".pyc"
        and cache.SHIPPED_ROOT.name not in path.parts
        and path.parts[0] != ".."  # The executable is outside site-packages.
        and not path.parts[0].endswith(".dist-info")
    }
    unexpected_paths = recorded_paths - set(installed_files)
    assert not unexpected_paths, f"The distribution has unexpected files: {unexpected_paths}"


def check_machine_code() -> None:
    """Assert that each target of the distribution has valid code for exactly all kernels."""
    for module in pkgutil.walk_packages(mixtura.__path__, "mixtura."):
        if not module.name.startswith("mixtura._jit."):  # Its compiler needs Numba.
            import_module(module.name)
    expected_symbols = set(build.list_symbols())
    directories = {cache.get_shipped_directory(get_target().name), *cache.SHIPPED_ROOT.iterdir()}
    for directory in directories:
        actual_symbols = {path.name for path in directory.iterdir() if cache.read_code_file(path)}
        mismatched_symbols = actual_symbols ^ expected_symbols
        assert not mismatched_symbols, f"{directory} lacks or adds {mismatched_symbols}."


def run_cli(command_line: str) -> bytes:
    """Run the installed executable with the arguments in `command_line`, and return its stdout."""
    return subprocess.check_output([EXECUTABLE_PATH, *command_line.split()])


def read_cluster_column(path: str) -> list[str]:
    with open(path, newline="") as stream:
        return [row["cluster"] for row in csv.DictReader(stream)]


def check_end_to_end_fit() -> None:
    """Assert that the command line, `fit` and `GaussianMixture` fit two separated clusters."""
    rng = random.Random(0)
    expected_labels = [0] * 120 + [1] * 80
    means = [label * CLUSTER_DISTANCE for label in expected_labels]
    rows = [(rng.gauss(mean), rng.gauss(mean)) for mean in means]
    Path("rows.csv").write_text("x,y\n" + "".join(f"{x},{y}\n" for x, y in rows))

    stdout = run_cli(
        "fit rows.csv --json --report report.html --output fitted.csv --model model.json"
    )
    run_cli("predict model.json rows.csv --output predicted.csv")
    assert json.loads(stdout)["k"] == 2
    assert "<img" in Path("report.html").read_text("utf-8")
    assert read_cluster_column("fitted.csv") == read_cluster_column("predicted.csv")

    assert mixtura.fit(rows, 2).mixture.predict(rows).tolist() == expected_labels
    assert mixtura.Mixture.load("model.json").predict("rows.csv").tolist() == expected_labels
    assert mixtura.GaussianMixture(2).fit(rows).converged_


def main() -> None:
    check_installed_files()
    with tempfile.TemporaryDirectory() as working_directory, chdir(working_directory):
        for name in "HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR":
            os.environ[name] = working_directory
        os.environ["PYTHONPATH"] = str(NUMBA_BLOCKER_DIRECTORY)
        sys.path.insert(0, str(NUMBA_BLOCKER_DIRECTORY))
        assert "numba" not in sys.modules
        check_machine_code()
        check_end_to_end_fit()
    print(f"The installation of Mixtura {mixtura.__version__} passed all checks.")


if __name__ == "__main__":
    main()
