"""MkDocs hooks that add the README, the changelog and the license to the site.

Links in the Markdown sources are relative to the repository, so that they also work without MkDocs.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
# Maps each file in the repository root to its path in the site.
SITE_PATHS = {"README.md": "index.md", "CHANGELOG.md": "changelog.md", "LICENSE": "LICENSE.txt"}
LINK_PATH = re.compile(r"(?<=\]\()[^)#\s]+")


def convert_link_path(match: re.Match[str]) -> str:
    """Return the site path for the repository-relative link path in `match`."""
    path = match[0]
    return SITE_PATHS.get(path.removeprefix("../"), path.removeprefix("docs/"))


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Return `files` with the files of `SITE_PATHS` appended."""
    for source_name, site_path in SITE_PATHS.items():
        source_path = REPOSITORY_ROOT / source_name
        files.append(File.generated(config, site_path, abs_src_path=str(source_path)))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """Return `markdown` with its link paths converted to site paths."""
    return LINK_PATH.sub(convert_link_path, markdown)
