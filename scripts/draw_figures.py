"""Regenerate each PNG figure of the manual by running the example that precedes it."""

import io
from contextlib import chdir, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory

import matplotlib.pyplot as plt
from PIL import Image

from scripts.manual import ALL_PAGES, REPOSITORY_ROOT, PythonExample, extract_examples

DEFAULT_FIGURE_SIZE = (5.6, 3.4)  # inches
DOTS_PER_INCH = 120
PALETTE_SIZE = 256  # An indexed PNG is about a third of the size of an RGB one.


def save_current_figure(path: Path) -> None:
    """Write the current matplotlib figure to `path` as an indexed PNG."""
    buffer = io.BytesIO()
    plt.savefig(buffer, dpi=DOTS_PER_INCH)
    image = Image.open(buffer).convert("RGB")
    image.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def draw_page_figures(page: Path) -> None:
    """Run the Python examples of `page` in one namespace, and save their figures."""
    examples = [example for example in extract_examples(page) if isinstance(example, PythonExample)]
    if not any(example.figure_path for example in examples):
        return
    namespace: dict[str, object] = {}
    for example in examples:
        with redirect_stdout(io.StringIO()):
            exec(example.code, namespace)
        if example.figure_path:
            save_current_figure(example.figure_path)
            print(example.figure_path.relative_to(REPOSITORY_ROOT))
        plt.close("all")


def main() -> None:
    plt.switch_backend("agg")
    plt.rcParams["figure.figsize"] = DEFAULT_FIGURE_SIZE
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        for page in ALL_PAGES:
            draw_page_figures(page)


if __name__ == "__main__":
    main()
