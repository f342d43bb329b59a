"""Conversion of flag values to the library's arguments, and of arguments to a command line."""

import csv
import io
import json
import shlex
from dataclasses import fields
from types import SimpleNamespace
from typing import Any

import typer

from mixtura.io.file import STANDARD_INPUT, File

CommandArguments = SimpleNamespace  # The parameters of a function in `commands`, as attributes.

AUTO = "auto"
NONE = "none"


def make_file(args: CommandArguments) -> File:
    """Return the `File` that the input path and the reading flags in `args` describe."""
    options = {field.name: getattr(args, field.name) for field in fields(File) if field.kw_only}
    options["na"] = args.na or ()
    options["keep"] = args.keep or ()
    options["exclude"] = []
    if args.exclude:
        for text in args.exclude:
            options["exclude"] += parse_names(text) or []
    return File(args.file, **options)


def parse_names(text: str | None) -> list[str] | None:
    """Return the distinct names in the comma-separated `text`, or None if there are none.

    `text` is parsed as CSV, so a quoted name may contain a comma or a line break.
    """
    rows = csv.reader(io.StringIO(text or "", newline=""), skipinitialspace=True)
    return list(dict.fromkeys(name.strip() for row in rows for name in row)) or None


def parse_component_counts(text: str | None) -> range | int | None:
    """Parse `text`, the value of `-k`: an int, an inclusive range for "first:last", or None."""
    if text is None:
        return None
    message = f"{text!r} is not an integer such as 3, or an ascending range such as 1:20."
    first, colon, last = text.partition(":")
    try:
        counts = range(int(first), int(last) + 1) if colon else int(text)
    except ValueError:
        raise typer.BadParameter(message, param_hint="-k") from None
    if isinstance(counts, range) and not counts:
        raise typer.BadParameter(message, param_hint="-k")
    return counts


def _parse_pairs(text: str, flag: str, value_name: str) -> dict[str, str]:
    """Return the comma-separated COLUMN=VALUE pairs in `text`, the value of `flag`."""
    pairs = {}
    for item in parse_names(text) or [""]:
        column, _, value = map(str.strip, item.rpartition("="))
        if not (column and value):
            raise typer.BadParameter(f"{item!r} is not COLUMN={value_name}.", param_hint=flag)
        if column in pairs:
            raise typer.BadParameter(f"Column {column!r} is listed twice.", param_hint=flag)
        pairs[column] = value
    return pairs


def parse_transform(text: str | None) -> dict[str, str] | str | None:
    """Return the `transform` argument for `text`, the value of `--transform`."""
    if text is None or text == NONE:
        return None
    return _parse_pairs(text, "--transform", "NAME") if "=" in text else text


def _parse_limits(text: str) -> tuple[float | None, float | None]:
    try:
        lower, upper = (float(side) if side.strip() else None for side in text.split(":"))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not LOWER:UPPER, such as 0:100, or 0.5: for only a lower limit.",
            param_hint="--censoring",
        ) from None
    return lower, upper


def parse_censoring(text: str | None) -> Any:
    """Return the `censoring` argument for `text`, the value of `--censoring`."""
    if text is None or text == NONE:
        return None
    if "=" not in text:
        return AUTO if text == AUTO else _parse_limits(text)
    pairs = _parse_pairs(text, "--censoring", "LOWER:UPPER")
    return {column: _parse_limits(limits) for column, limits in pairs.items()}


def parse_error_columns(text: str) -> dict[str, str]:
    """Return each feature's error column from `text`, a value of `--measurement-errors`."""
    return {} if text == NONE else _parse_pairs(text, "--measurement-errors", "ERROR_COLUMN")


def parse_json_object(text: str | None, flag: str) -> dict[str, Any] | None:
    """Return the JSON object in `text`, the value of `flag`, or None if `text` is None."""
    if text is None:
        return None
    message = f'{text!r} is not a JSON object such as {{"name": 0.5}}. Put it in single quotes.'
    try:
        value = json.loads(text)
    except ValueError:
        raise typer.BadParameter(message, param_hint=flag) from None
    if not isinstance(value, dict | None):
        raise typer.BadParameter(message, param_hint=flag)
    return value


def format_command_line(args: CommandArguments) -> str:
    """Return a POSIX shell command that reproduces `args`. Default values are omitted."""
    tokens = ["mixtura", args.context.info_name]
    for parameter in args.context.command.params:
        value = getattr(args, parameter.name)
        flag = parameter.opts[0]
        if value == parameter.default:
            continue
        if isinstance(value, bool):
            tokens.append(flag if value else parameter.secondary_opts[0])
        elif not flag.startswith("-"):  # A positional path, which must not be parsed as a flag.
            has_flag_prefix = value.startswith("-") and value != STANDARD_INPUT
            tokens.append(f"./{value}" if has_flag_prefix else value)
        else:
            items = value if isinstance(value, list) else [value]
            for item in items:
                tokens += [flag, str(item)]
    return shlex.join(tokens)
