"""Diagnostics and errors on standard error, with options formatted as flags."""

import shlex
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import typer

from mixtura._utils.formatting import escape_unprintable, format_count, format_names
from mixtura._utils.messages import FileOption, InputError, Option, RowIndex, format_message


def format_flag(option: Option) -> str:
    """Return the flag that corresponds to `option`, such as `--method soft` or `--na '-999'`."""
    name = option.name.replace("_", "-")
    flag = "-k" if name == "k" else f"--{name}"
    if option.value is None or option.value is ... or option.value is True:
        return flag
    if option.value is False:
        return f"--no-{name}"
    if isinstance(
        option, FileOption
    ):  # Always quoted, because it can be whitespace or punctuation.
        return f"{flag} {option.value!r}"
    return f"{flag} {shlex.quote(str(option.value))}"


def format_with_flags(message: str, get_row_number: Callable[[int], int] | None = None) -> str:
    """Return `message` with each option formatted as a flag.

    If `get_row_number` is not None, it converts each row index to a row number of the input file.
    """

    def format_part(part: Option | RowIndex) -> str:
        if isinstance(part, Option):
            return format_flag(part)
        return str(get_row_number(part.index) if get_row_number else part.index)

    return format_message(message, format_part)


def print_messages(*messages: str) -> None:
    """Print each of `messages` on one line of standard error, with options as flags."""
    for message in messages:
        typer.echo(escape_unprintable(format_with_flags(message)), err=True)


def describe_columns(names: Sequence[str]) -> str:
    """Return a diagnostic that lists `names`, the columns that the model uses."""
    return f"Using {format_count(len(names), 'column')}: {format_names(names)}."


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        prefix = f"{str(error.filename)!r}: " if error.filename else ""
        return f"{prefix}{error.strerror.rstrip('.')}."
    if isinstance(error, MemoryError):
        return "There is not enough memory. Use fewer columns or components."
    if isinstance(error, InputError):
        return format_with_flags(error.message)
    if isinstance(error, ValueError | TypeError):
        return str(error)
    return f"Unexpected {type(error).__name__}: {error}. This is a bug in Mixtura."


@contextmanager
def handle_errors() -> Iterator[None]:
    """Print any exception from the `with` block on one line, and exit with status 1.

    Warnings are suppressed, because the diagnostics contain the same information.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (BrokenPipeError, typer.TyperException):
        raise  # Typer exits silently on a closed pipe, and reports usage errors itself.
    except Exception as error:
        print_messages(f"Error: {' '.join(_describe_error(error).splitlines())}")
        raise typer.Exit(1) from error
