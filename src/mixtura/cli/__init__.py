"""The `mixtura` command-line interface."""

import io
import sys
from collections.abc import Sequence

import typer

from mixtura.cli.commands import app
from mixtura.cli.messages import print_messages

__all__ = ["app", "main"]


def main(args: Sequence[str] | None = None) -> None:
    """Run the CLI with `args`, which default to `sys.argv[1:]`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The encoding of standard output may not be able to represent every column name.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    try:
        exit_code = typer.main.get_command(app).main(args, "mixtura", standalone_mode=False)
    except typer.TyperException as error:
        print_messages(f"Error: {error.format_message()} See --help.")
        exit_code = error.exit_code
    sys.exit(exit_code)
