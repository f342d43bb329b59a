"""Validation of output paths before any input is read, and atomic opening of outputs."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from pathlib import Path
from typing import BinaryIO

from mixtura._utils.files import check_writable, open_atomic
from mixtura.io.file import STANDARD_INPUT
from mixtura.io.formats import PARQUET

STANDARD_OUTPUT = "-"
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", "")


def _expand_path(name: str) -> Path:
    return Path(os.path.expanduser(name))


def is_parquet(name: str) -> bool:
    """Return whether the path `name` has a Parquet suffix."""
    return name.lower().endswith(PARQUET.suffixes)


def _is_same_file(first_name: str, second_name: str) -> bool:
    """Return whether `first_name` and `second_name` are the same regular file or new path."""
    first = _expand_path(first_name)
    second = _expand_path(second_name)
    if first.is_file() and second.is_file():
        return first.samefile(second)
    return not first.exists() and first.resolve() == second.resolve()


def _is_part_of_input(output_name: str, input_name: str) -> bool:
    """Return whether `output_name` is in the file, directory or glob pattern `input_name`."""
    if input_name == STANDARD_INPUT:
        return os.path.isfile("/dev/stdin") and _is_same_file(output_name, "/dev/stdin")
    input_path = _expand_path(input_name)
    if input_path.exists() and not input_path.is_dir():
        return _is_same_file(output_name, input_name)
    from mixtura.io.parquet_files import ParquetLocation  # This module is slow to import.

    location = ParquetLocation(input_path)
    if any(_is_same_file(output_name, str(file)) for file in location.list_files()):
        return True
    output_path = _expand_path(output_name)
    return location.covers_path(output_path) or location.covers_path(output_path.resolve())


def _check_output_path(flag: str, name: str, input_names: list[str]) -> None:
    is_table = flag == "output"
    if not os.path.basename(name) or (name == STANDARD_OUTPUT and not is_table):
        raise ValueError(f"--{flag} requires a file name, not {name!r}.")
    if is_table and not (is_parquet(name) or Path(name).suffix.lower() in TEXT_SUFFIXES):
        raise ValueError(f"--output cannot write {name!r}. Use the suffix .csv, .tsv or .parquet.")
    if name == STANDARD_OUTPUT:
        return
    check_writable(_expand_path(name))
    if any(_is_part_of_input(name, input_name) for input_name in input_names):
        raise ValueError(
            f"--{flag} {name!r} would overwrite the input, or become part of its "
            "directory or pattern. Use another path."
        )


def check_output_paths(input_names: list[str], **outputs: str | None) -> None:
    """Raise if an output is not writable, or coincides with `input_names` or another output.

    The keys of `outputs` are the flag names without dashes. A value of None is ignored.
    """
    requested = {flag: name for flag, name in outputs.items() if name is not None}
    for flag, name in requested.items():
        _check_output_path(flag, name, input_names)
    for (flag, name), (other_flag, other_name) in combinations(requested.items(), 2):
        if _is_same_file(name, other_name):
            raise ValueError(f"--{flag} and --{other_flag} are both {name!r}. Use different paths.")


@contextmanager
def open_output(name: str) -> Iterator[BinaryIO]:
    """Yield a binary stream that atomically replaces the file `name`, or stdout if it is "-"."""
    if name == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    else:
        with open_atomic(_expand_path(name)) as stream:
            yield stream
