"""Structured messages: errors and diagnostics that each interface formats separately.

A `Message` is a `str` with the wording of the Python API. It also stores its parts, so that the CLI
can format an option as a flag, and a row index as a row number of the file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, Self


@dataclass(frozen=True)
class Option:
    """A keyword argument in a message, formatted as `name=value`.

    If `value` is None, only `name` is shown. The value `...` stands for any value.
    """

    name: str
    value: Any = None

    def __str__(self) -> str:
        if self.value is None:
            return self.name
        return f"{self.name}={'...' if self.value is ... else repr(self.value)}"


class FileOption(Option):
    """A keyword argument of `mixtura.File`."""

    def __str__(self) -> str:
        return f"File({super().__str__()})"


@dataclass(frozen=True)
class RowIndex:
    """The zero-based index of a row of the input data."""

    index: int

    def __str__(self) -> str:
        return str(self.index)


MessagePart = str | Option | RowIndex


class Message(str):
    """The concatenation of `parts`. A part that is a `Message` contributes its own parts."""

    parts: tuple[MessagePart, ...]

    def __new__(cls, *parts: MessagePart) -> Self:
        message = super().__new__(cls, "".join(map(str, parts)))
        message.parts = tuple(leaf for part in parts for leaf in _get_parts(part))
        return message

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.parts


def _get_parts(part: MessagePart) -> tuple[MessagePart, ...]:
    return part.parts if isinstance(part, Message) else (part,)


def format_message(message: str, format_part: Callable[[Option | RowIndex], str]) -> str:
    """Return `message` with each option and row index formatted by `format_part`."""
    parts = _get_parts(message)
    return "".join(part if isinstance(part, str) else format_part(part) for part in parts)


class InputError(ValueError):
    """Invalid input, described by a `Message` that names an option or a row."""

    def __init__(self, *parts: MessagePart) -> None:
        self.message = Message(*parts)
        super().__init__(self.message)


class DiagnosticKind(StrEnum):
    """The category of a diagnostic. Each value has an entry in docs/troubleshooting.md."""

    # Reading a file
    SHEET_SELECTED = auto()
    UNCOMPUTED_FORMULAS = auto()
    MISSING_HEADER = auto()
    SKIPPED_LINES = auto()
    PADDED_ROWS = auto()
    NUMBER_FORMAT = auto()
    EXCLUDED_COLUMNS = auto()
    ERROR_COLUMNS = auto()
    # Rows and weights
    EMPTY_ROWS = auto()
    MISSING_VALUES = auto()
    CENSORED_VALUES = auto()
    FREQUENCY_WEIGHTS = auto()
    SAMPLING_WEIGHTS = auto()
    DUPLICATE_ROWS = auto()
    EXCESS_DUPLICATES = auto()
    TOO_FEW_DISTINCT_ROWS = auto()
    EXTREME_ROWS = auto()
    FAR_OUTLIER = auto()
    STREAM_OUTLIERS = auto()
    # Columns
    CONSTANT_COLUMN = auto()
    COLLINEAR_COLUMN = auto()
    QUANTIZED_COLUMN = auto()
    CLIPPED_COLUMN = auto()
    UNOBSERVED_COLUMN = auto()
    DETECTOR_LIMITS = auto()
    CHOSEN_TRANSFORMS = auto()
    # Components
    ESTIMATED_SHRINKAGE = auto()
    COVARIANCE_SHRINKAGE = auto()
    VARIANCE_INFLATION = auto()
    POINT_MASS = auto()
    COLLAPSED_COMPONENT = auto()
    SINGLE_LEVEL_COMPONENT = auto()
    SINGULAR_COMPONENT = auto()
    VARIANCE_FLOOR = auto()
    SMALL_COMPONENT = auto()
    EMPTY_COMPONENT = auto()
    REINITIALIZED_COMPONENT = auto()
    UNUSED_COMPONENTS = auto()
    DOMINANT_PRIOR = auto()
    ALL_NOISE = auto()
    COMPONENT_CLASSES = auto()
    NOT_CONVERGED = auto()
    # Model selection
    K_AT_LIMIT = auto()
    ADJUSTED_RANKING = auto()
    NO_IMPROVEMENT = auto()
    SCREENED_OUT = auto()
    # The bootstrap
    NOT_AT_OPTIMUM = auto()
    SMALL_NOISE_COMPONENT = auto()
    HARD_EM_BIAS = auto()
    LABEL_SWITCHING = auto()
    DEGENERATE_REPLICATES = auto()


class Diagnostic(Message):
    """An entry of `notes`: a message with a machine-readable `kind`."""

    kind: DiagnosticKind

    def __new__(cls, kind: DiagnosticKind, *parts: MessagePart) -> Self:
        diagnostic = super().__new__(cls, *parts)
        diagnostic.kind = kind
        return diagnostic

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.kind, *self.parts)
