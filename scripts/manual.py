"""Parse the Markdown pages of the manual into examples, links and heading anchors."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import NamedTuple

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
MANUAL_PAGES = sorted(REPOSITORY_ROOT.glob("docs/*.md"))
ALL_PAGES = [*sorted(REPOSITORY_ROOT.glob("*.md")), *MANUAL_PAGES]

CODE_BLOCK = re.compile(r"^ *```(?P<language>\w*)\n(?P<code>.*?)^ *```", re.DOTALL | re.MULTILINE)
CLI_COMMAND = re.compile(r"^ *mixtura (.*)", re.MULTILINE)
FIGURE = re.compile(r"\s*!\[[^]]*\]\((?P<path>[^)]*\.png)\)")
HEADING = re.compile(r"^#+ (.*)", re.MULTILINE)
RELATIVE_LINK = re.compile(r"\]\((?!\w+:)([^)\s]+)\)")


class PythonExample(NamedTuple):
    code: CodeType
    figure_path: Path | None  # The PNG image that directly follows the code block.


class CommandExample(NamedTuple):
    arguments: list[str]  # Excludes the program name.


class Link(NamedTuple):
    path: Path
    anchor: str  # Empty for a link to the whole file.


def extract_examples(page: Path) -> Iterator[PythonExample | CommandExample]:
    """Yield the Python blocks and the `mixtura` commands of `page`, in document order."""
    text = page.read_text("utf-8")
    for block in CODE_BLOCK.finditer(text):
        if block["language"] == "python":
            # Leading newlines make tracebacks report the line number in the page.
            line_offset = text.count("\n", 0, block.start("code"))
            code = compile("\n" * line_offset + block["code"], page, "exec")
            figure = FIGURE.match(text, block.end())
            yield PythonExample(code, page.parent / figure["path"] if figure else None)
        elif block["language"] == "sh":
            for command_line in CLI_COMMAND.findall(block["code"].replace("\\\n", "")):
                first_command, _, _ = command_line.partition(" | ")
                yield CommandExample(shlex.split(first_command, comments=True))


def read_prose(page: Path) -> str:
    """Return the text of `page` without its code blocks."""
    return CODE_BLOCK.sub("", page.read_text("utf-8"))


def extract_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = HEADING.findall(read_prose(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def extract_links(page: Path) -> Iterator[Link]:
    """Yield the relative links of `page`, with absolute paths."""
    for target in RELATIVE_LINK.findall(read_prose(page)):
        relative_path, _, anchor = target.partition("#")
        path = (page.parent / relative_path).resolve() if relative_path else page
        yield Link(path, anchor)
