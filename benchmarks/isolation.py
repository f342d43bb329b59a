"""Worker processes, so that no library shares thread pools or memory with another."""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

REPOSITORY_ROOT = Path(__file__).parent.parent
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "PJRT_NPROC",  # JAX
)
# These would stop OpenBLAS from selecting its fastest kernels for the peers.
BLAS_OVERRIDE_VARIABLES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
MESSAGE_FILE = "message.pickle"
STDERR_FILE = "stderr.txt"


class WorkerError(Exception):
    """A worker process exited without a result."""


class WorkerTimeoutError(WorkerError):
    """A worker process returned no result within the timeout."""


class Worker:
    """A Python process that is limited to `threads` cores.

    The process starts on the first call, and restarts after an error. Calls and results are
    pickled to a file, and a byte on stdin or stdout signals that the file is ready.
    """

    def __init__(self, threads: int, variables: Mapping[str, str] | None = None) -> None:
        self._threads = threads
        self._variables = dict(variables or {})
        self._process: subprocess.Popen | None = None

    def call_function(self, function: Callable[[], T], timeout: float) -> T:
        """Return the result of the picklable `function`, waiting at most `timeout` seconds."""
        if self._process is None:
            self._process = self._start_process()
        message_path = Path(self._directory.name, MESSAGE_FILE)
        try:
            message_path.write_bytes(pickle.dumps(function))
            self._process.stdin.write(b"\n")
            self._wait_for_result(timeout)
        except BaseException:
            self.close()
            raise
        return pickle.loads(message_path.read_bytes())

    def close(self) -> None:
        """Kill the process and its children, and delete its temporary files."""
        if self._process is None:
            return
        with self._process, contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._directory.cleanup()
        self._process = None

    def _start_process(self) -> subprocess.Popen:
        self._directory = tempfile.TemporaryDirectory()
        environment = {
            name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDE_VARIABLES
        }
        environment |= dict.fromkeys(THREAD_COUNT_VARIABLES, str(self._threads))
        environment |= {"JAX_PLATFORMS": "cpu", "TMPDIR": self._directory.name}
        with Path(self._directory.name, STDERR_FILE).open("w") as stderr:
            return subprocess.Popen(
                [sys.executable, "-m", __name__, self._directory.name, str(self._threads)],
                cwd=REPOSITORY_ROOT,
                env=environment | self._variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                bufsize=0,
                start_new_session=True,  # In a new process group, so `close` kills its children.
            )

    def _wait_for_result(self, timeout: float) -> None:
        readable, _, _ = select.select([self._process.stdout], [], [], timeout)
        if not readable:
            raise WorkerTimeoutError(f"No result within the timeout of {timeout:g} s.")
        if not self._process.stdout.read(1):
            exit_status = self._process.wait()
            stderr = Path(self._directory.name, STDERR_FILE).read_text()
            last_line = stderr.strip().rpartition("\n")[2]
            raise WorkerError(f"Exit status {exit_status}: {last_line}")


def call_isolated(function: Callable[[], T], threads: int, timeout: float) -> T:
    """Return the result of the picklable `function`, called in a new `Worker`."""
    with contextlib.closing(Worker(threads)) as worker:
        return worker.call_function(function, timeout)


def _serve_calls(message_path: Path, threads: int) -> None:
    if hasattr(os, "sched_setaffinity"):  # Some thread pools ignore the environment variables.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    # Reserve the pipe for the ready signal, and discard the libraries' standard output.
    signal_descriptor = os.dup(sys.stdout.fileno())
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    while os.read(sys.stdin.fileno(), 1):
        function = pickle.loads(message_path.read_bytes())
        message_path.write_bytes(pickle.dumps(function()))
        os.write(signal_descriptor, b"\n")


if __name__ == "__main__":
    _serve_calls(Path(sys.argv[1], MESSAGE_FILE), int(sys.argv[2]))
