"""Sample data, and helpers that run the CLI in the test process."""

import csv
import io
import json

import numpy as np
from typer.testing import CliRunner

from mixtura.cli.commands import app

# Two separated clusters, of 40 and 20 rows.
DATA = np.random.default_rng(0).normal(size=(60, 2)) + np.repeat([[0, 0], [9, 20]], [40, 20], 0)
CSV_ROWS = "".join(f"{i},{x!r},{y!r},bird\n" for i, (x, y) in enumerate(DATA.tolist()))
CSV = f"id,x,y,kind\n{CSV_ROWS}60,NA,,bird\n"


def run_cli(*args, exit_code=0, stdin=None):
    """Run the CLI with `args`, assert that it returns `exit_code`, and return Typer's result."""
    result = CliRunner().invoke(app, [str(arg) for arg in args], stdin, catch_exceptions=False)
    assert result.exit_code == exit_code, result.stderr
    return result


def run_cli_json(*args, stdin=None):
    """Run the CLI with `args` and `--json`, and return the parsed output."""
    return json.loads(run_cli(*args, "--json", stdin=stdin).stdout)


def get_cli_error(*args):
    """Assert that the CLI rejects `args` with an anticipated error, and return that line."""
    result = run_cli(*args, exit_code=1)
    assert not result.stdout
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("Error: ")
    assert "Unexpected" not in last_line
    return last_line


def parse_csv(text, separator=","):
    """Return the CSV `text` as a list of rows of strings."""
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))
