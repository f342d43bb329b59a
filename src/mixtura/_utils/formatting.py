"""Formatting of numbers, column names and tables, as plain text and as HTML."""

import html
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

MAX_SUMMARY_COLUMNS = 8
MAX_LISTED_NAMES = 50

TextTable = list[list[str]]  # The first row is the header.


def is_stderr_terminal() -> bool:
    """Return whether standard error is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty()


def escape_unprintable(text: str) -> str:
    """Return `text` with unprintable characters escaped, which disables terminal control codes."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def format_column(names: Sequence[str] | None, index: int) -> str:
    """Return the quoted name of column `index` for a message, or the index if `names` is None."""
    return repr(names[index]) if names else str(index)


def format_count(count: int, noun: str) -> str:
    """Return `count` and the singular or plural of `noun`, such as "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Sequence[str]) -> str:
    """Return a comma-separated list of the quoted `names`, truncated to `MAX_LISTED_NAMES`."""
    text = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    if len(names) > MAX_LISTED_NAMES:
        text += f" and {len(names) - MAX_LISTED_NAMES:,} more"
    return text


def format_mean_and_std(mean: float, std: float) -> str:
    """Return "mean ± std", with both rounded to the third significant digit of `std`."""
    if not std:
        return f"{mean:.6g} ± 0"
    last_digit_exponent = math.floor(math.log10(std)) - 2
    magnitude = max(abs(mean), std)
    if last_digit_exponent >= -6 and magnitude < 1e12:
        decimals = max(-last_digit_exponent, 0)
        return f"{mean:.{decimals}f} ± {std:.{decimals}f}"
    significant_digits = math.floor(math.log10(magnitude)) - last_digit_exponent + 1
    return f"{mean:.{min(significant_digits, 17)}g} ± {std:.3g}"


def format_median_and_range(median: float, low: float, high: float) -> str:
    """Return "median (low to high)", with enough significant digits to distinguish the three."""
    digits = 3
    while digits < 17 and len({f"{value:.{digits - 1}g}" for value in (median, low, high)}) < 3:
        digits += 1
    rounded = [float(f"{value:.{digits}g}") for value in (median, low, high)]
    texts = [f"{value:.{max(digits, 6)}g}" for value in rounded]
    return f"{texts[0]} ({texts[1]} to {texts[2]})"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Return `rows` as plain text with right-aligned columns."""
    escaped_rows = [[escape_unprintable(field) for field in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*escaped_rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in escaped_rows)


def build_component_table(
    names: Sequence[str] | None,
    weights: Sequence[str],
    means: Any,
    stds: Any,
    noise_fields: Sequence[str] | None,
    format_field: Callable[[int, int], str] | None = None,
    degrees_of_freedom: Any = None,
) -> list[str | TextTable]:
    """Return summary blocks: a table with a row per component, and a count of omitted columns.

    Args:
        names: The d column names, or None.
        weights: The k formatted weights.
        means: The means, with shape (k, d).
        stds: The values to print after "±", with shape (k, d).
        noise_fields: The formatted weight and columns of the noise component, or None.
        format_field: Returns the text for (component, column). None gives "mean ± std".
        degrees_of_freedom: The (k,) values of an additional column, or None.
    """
    d = means.shape[1]
    shown_count = min(d, MAX_SUMMARY_COLUMNS)
    labels = names or [f"column {index}" for index in range(shown_count)]
    header = ["component", "weight", *labels[:shown_count]]
    table = [header]
    for j, weight in enumerate(weights):
        fields = [
            format_field(j, a) if format_field else format_mean_and_std(means[j, a], stds[j, a])
            for a in range(shown_count)
        ]
        table.append([str(j), weight, *fields])
    if noise_fields:
        padding = [""] * shown_count
        table.append(["noise", *noise_fields, *padding][: len(header)])
    if degrees_of_freedom is not None:
        fields = ["df", *(f"{value:.3g}" for value in degrees_of_freedom), ""]
        for row, field in zip(table, fields, strict=False):
            row.insert(2, field)
    if d > shown_count:
        return [table, f"... and {format_count(d - shown_count, 'more column')}"]
    return [table]


def _escape_html(text: str) -> str:
    return html.escape(escape_unprintable(text))


def _format_html_row(row: Sequence[str], tag: str) -> str:
    elements = "".join(f"<{tag}>{_escape_html(field)}</{tag}>" for field in row)
    return f"<tr>{elements}</tr>"


def _format_html_block(block: str | TextTable) -> str:
    if isinstance(block, str):
        lines = map(_escape_html, block.split("\n"))
        return f"<p>{'<br>'.join(lines)}</p>"
    header, *rows = block
    body = "".join(_format_html_row(row, "td") for row in rows)
    return f"<table><thead>{_format_html_row(header, 'th')}</thead><tbody>{body}</tbody></table>"


class SummaryMixin:
    """A mixin that implements `summary`, `repr` and notebook HTML from paragraphs and tables."""

    def _build_summary_blocks(self) -> list[str | TextTable]:
        """Return the paragraphs and tables of the summary."""
        raise NotImplementedError

    def _get_notes(self) -> Sequence[str]:
        return getattr(self, "notes", ())

    def _format_notes(self) -> list[str]:
        return [f"Note: {note}" for note in self._get_notes()]

    def summary(self) -> str:
        """Format the object as plain text.

        Returns:
            The text of `repr`, without the notes.
        """
        blocks = self._build_summary_blocks()
        texts = [block if isinstance(block, str) else format_table(block) for block in blocks]
        return "\n\n".join(texts)

    def __repr__(self) -> str:
        return "\n\n".join([self.summary(), *self._format_notes()])

    def _repr_html_(self) -> str:
        blocks = [*self._build_summary_blocks(), *self._format_notes()]
        content = "".join(map(_format_html_block, blocks))
        # These CSS classes stop MathJax from parsing a $ in a column name as a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'
