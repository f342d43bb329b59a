"""The process entry point of `mixtura` and `python -m mixtura`."""

import gc
import signal
import sys

from mixtura import cli

GC_THRESHOLD = 200_000  # Imports allocate many objects and create no garbage.


class _PandasImportBlocker:
    """A meta path finder that blocks pandas. PyArrow imports it, but the CLI never uses it."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name, name=name)


def main() -> None:
    """Run the CLI, with process-wide settings that reduce the run time of a small fit by 1/3."""
    sys.meta_path.insert(0, _PandasImportBlocker())
    # SIGTERM raises KeyboardInterrupt, so that stack unwinding removes any temporary output file.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(GC_THRESHOLD)
    try:
        cli.main()
    finally:
        gc.freeze()  # Otherwise the interpreter traverses all objects again at exit.


if __name__ == "__main__":
    main()
