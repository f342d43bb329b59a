"""The registry of file formats. To add one, add an entry to `FORMATS` and a reader module."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from types import ModuleType
from typing import NamedTuple

from mixtura._utils.messages import FileOption, InputError
from mixtura._utils.validation import check_choice, check_integer
from mixtura.io.file import STANDARD_INPUT, File, RawTable


class FileFormat(NamedTuple):
    """A file format and its reader.

    Attributes:
        name: The name of the format in messages.
        module_name: The module of this package that defines `open_raw_table(file)`.
        suffixes: The lowercase file name suffixes of the format.
        options: The format-specific attributes of `File` that this format accepts.
        is_typed: Whether the format stores column types. Its module then also defines
            `read_batches(path, column_spec)`, which selects columns as for in-memory data.
    """

    name: str
    module_name: str
    suffixes: tuple[str, ...] = ()
    options: Sequence[str] = ()
    is_typed: bool = False

    @property
    def reader_module(self) -> ModuleType:
        """The reader module, imported on demand because its dependencies are slow to import."""
        return import_module(f"mixtura.io.{self.module_name}")


CSV = FileFormat("CSV", "csv", options=["separator", "quote", "pad_rows", "skip"])
EXCEL = FileFormat("xlsx", "excel", (".xlsx", ".xlsm"), options=["skip", "sheet"])
PARQUET = FileFormat(
    "Parquet", "parquet", (".parquet", ".parq", ".pq", ".parquet.gzip"), is_typed=True
)
NPY = FileFormat(".npy", "npy", (".npy",), is_typed=True)
FORMATS = (CSV, EXCEL, PARQUET, NPY)

_UNSUPPORTED_SUFFIX = re.compile(
    r"\.(npz|feather|arrow|pkl|pickle|h5|hdf5|mat|rds|sav|dta|json|zip|xz|xls|ods|pdf)"
)


def _format_supported_names() -> str:
    names = [file_format.name for file_format in FORMATS]
    return f"{', '.join(names[:-1])} or {names[-1]}"


def detect_format(path: str | os.PathLike[str]) -> FileFormat:
    """Return the format of `path`. A directory or a pattern is Parquet; the default is CSV."""
    path = os.fspath(path)
    if path == STANDARD_INPUT:
        return CSV
    if os.path.isdir(path):
        return PARQUET
    if not os.path.exists(path):
        if re.search(r"[*?[]", path):
            return PARQUET
        raise ValueError(
            f"There is no file {path[:200]!r}. Pass the path of a {_format_supported_names()} file."
        )
    for file_format in FORMATS:
        if path.lower().endswith(file_format.suffixes):
            return file_format
    suffix = os.path.splitext(path)[1].lower()
    if _UNSUPPORTED_SUFFIX.fullmatch(suffix):
        raise ValueError(f"{suffix} files cannot be read. Save it as {_format_supported_names()}.")
    return CSV


def _convert_to_strings(option: object) -> list[str]:
    """Return the items of `option` as strings. A single string or number is one item."""
    if isinstance(option, str) or not isinstance(option, Iterable):
        return [str(option)]
    return [str(item) for item in option]


def _check_options(file: File, file_format: FileFormat) -> None:
    if file.decimal is not None:
        check_choice("decimal mark", file.decimal, [".", ","])
    if file.skip is not None:
        check_integer("skip", file.skip, 0)
    for other_format in FORMATS:
        for option in other_format.options:
            if getattr(file, option) and option not in file_format.options:
                raise InputError(
                    f"{file.label} is read as {file_format.name}, which has no ",
                    FileOption(option, ...),
                    ". Remove that option.",
                )


def open_raw_table(file: File) -> RawTable:
    """Validate the options of `file`, and return its unparsed table from its format's reader."""
    file = replace(
        file,
        path=os.path.expanduser(file.path),
        na=_convert_to_strings(file.na),
        keep=_convert_to_strings(file.keep),
        exclude=_convert_to_strings(file.exclude),
    )
    file_format = detect_format(file.path)
    _check_options(file, file_format)
    raw_table: RawTable = file_format.reader_module.open_raw_table(file)
    return raw_table
