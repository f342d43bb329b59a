"""Suites, and the runner that measures a case with each library and validates the outputs."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from benchmarks.isolation import Worker, WorkerError, WorkerTimeoutError, call_isolated
from benchmarks.libraries import MIXTURA, Library
from benchmarks.problems import Case, Shape
from benchmarks.random_cases import CaseSpace
from benchmarks.results import Result, Status
from benchmarks.timing import time_call

T = TypeVar("T")

# A measurement function, called in a worker process. It returns one result per operation.
Measure = Callable[[Library, "Options"], list[Result]]
# Compares the baseline's output with a peer's. Returns a mismatch message, or None if they agree.
Validator = Callable[[Any, Any], str | None]

DEFAULT_TIMEOUT = 1800
DEFAULT_INTERLEAVED_TIMEOUT = 180
# After one peer has a valid result, the timeout of later peers is twice its duration plus this.
PEER_STARTUP_SECONDS = 12
EXTRA_ROUND_COUNT = 2
MAX_ROUND_BUDGETS = 15  # Extra rounds are skipped if one takes this multiple of `budget_seconds`.


@dataclass(frozen=True)
class Options:
    """The command-line options that affect measurements."""

    threads: int
    seed: int = 0
    quick: bool = False
    budget_seconds: float = 1.0
    timeout: float | None = None
    seed_count: int | None = None
    shapes: tuple[Shape, ...] = ()
    data_directory: Path | None = None

    def list_seeds(self, default_count: int) -> range:
        """Return consecutive seeds from `seed`: `seed_count` if set, otherwise `default_count`."""
        return range(self.seed, self.seed + (self.seed_count or default_count))

    def find_data_files(self, file_names: Iterable[str]) -> list[Path]:
        """Return the paths of the `file_names` that exist in `data_directory`."""
        if self.data_directory is None:
            return []
        paths = (self.data_directory / name for name in file_names)
        return [path for path in paths if path.is_file()]


@dataclass(frozen=True)
class Suite:
    """A named benchmark, which produces one table."""

    name: str
    title: str
    method: str  # Printed above the table.
    run: Callable[["Runner"], Iterable[Result]]
    libraries: tuple[Library, ...] = (MIXTURA,)  # The first is the baseline.
    required_packages: tuple[str, ...] = ()
    data_files: tuple[str, ...] = ()  # The data directory must contain at least one of them.
    is_opt_in: bool = False  # If True, the suite is excluded from its group and from "all".


class Runner:
    """A runner for the cases of one suite, with a process per library and one active at a time."""

    def __init__(self, suite_name: str, libraries: Sequence[Library], options: Options) -> None:
        self.suite_name = suite_name
        self.libraries = libraries
        self.options = options
        self._workers: dict[Library, Worker] = {}

    def close(self) -> None:
        """Stop the persistent workers of `compare_interleaved`."""
        for worker in self._workers.values():
            worker.close()

    def call_function(self, function: Callable[[], T], threads: int | None = None) -> T:
        """Return `function()` from a new process with `threads`, by default `options.threads`."""
        timeout = self.options.timeout or DEFAULT_TIMEOUT
        return call_isolated(function, threads or self.options.threads, timeout)

    def list_cases(self, spaces: Iterable[CaseSpace], fixed: Iterable[Case] = ()) -> Iterator[Case]:
        """Yield random cases from `spaces`, followed by the cases in `fixed`.

        If `options.shapes` is not empty, yield one case per shape instead. The generator is seeded
        with the suite's name, so other suites do not affect the cases.
        """
        options = self.options
        if options.shapes:
            yield from (Case(shape, seed=options.seed) for shape in options.shapes)
            return
        rng = np.random.default_rng([options.seed, zlib.crc32(self.suite_name.encode())])
        for space in spaces:
            active_space = space.reduce_size() if options.quick else space
            yield from active_space.draw_cases(rng)
        yield from (replace(case, seed=options.seed) for case in fixed)

    def select_libraries(self, case: Case) -> list[Library]:
        """Return the libraries that support `case`."""
        return [library for library in self.libraries if library.supports_case(case)]

    def compare_isolated(
        self,
        labels: dict[str, str],
        measure: Measure,
        libraries: Sequence[Library] | None = None,
        *,
        validate: Validator | None = None,
        tune_peer_threads: bool = False,
        peer_timeout: float | None = None,
        variables: Mapping[str, str] | None = None,
    ) -> list[Result]:
        """Return the results of `measure` for each library, each from a new process.

        Args:
            labels: The labels of the case.
            measure: The picklable measurement function.
            libraries: The libraries to measure, baseline first. None means `self.libraries`.
            validate: A function that compares each output with the baseline's output.
            tune_peer_threads: Whether to also run each peer on one thread, and keep the faster run.
            peer_timeout: The default timeout of a peer, in seconds.
            variables: Additional environment variables for the processes.
        """

        def measure_once(library: Library, threads: int, default_timeout: float) -> list[Result]:
            options = replace(self.options, threads=threads)
            with closing(Worker(threads, variables)) as worker:
                timeout = options.timeout or default_timeout
                return _call_measure(worker, measure, library, options, timeout)

        results = {}
        libraries = libraries or self.libraries
        for library in libraries:
            is_peer = library.name != MIXTURA.name
            timeout = peer_timeout if is_peer and peer_timeout else DEFAULT_TIMEOUT
            results[library] = measure_once(library, self.options.threads, timeout)
            can_tune = is_peer and self.options.threads > 1 and _is_valid(results[library])
            if tune_peer_threads and can_tune:
                results[library] = _keep_fastest(
                    results[library], measure_once(library, 1, timeout)
                )
        return _combine_results(labels, results, validate)

    def compare_interleaved(
        self, case: Case, measure: Measure, validate: Validator | None = None
    ) -> list[Result]:
        """Return the results of `measure` for each library that supports `case`.

        Use this method for short measurements. Worker processes persist between cases, and each
        valid peer result reduces the timeout of later peers. To cancel drift in the machine's
        speed, the baseline and the fastest peers then alternate for `EXTRA_ROUND_COUNT` rounds.
        """
        labels = case.format_labels()
        full_timeout = self.options.timeout or DEFAULT_INTERLEAVED_TIMEOUT

        def measure_once(library: Library, timeout: float) -> list[Result]:
            worker = self._workers.setdefault(library, Worker(self.options.threads))
            return _call_measure(worker, measure, library, self.options, timeout)

        libraries = self.select_libraries(case)
        baseline = libraries[0]
        results: dict[Library, list[Result]] = {}
        durations = {}
        valid_results = {}
        timeout = full_timeout
        for library in libraries:
            timing = time_call(partial(measure_once, library, timeout))
            results[library] = timing.output
            durations[library] = timing.seconds
            pair = {baseline: results[baseline], library: results[library]}
            if library != baseline and _is_valid(_combine_results(labels, pair, validate)):
                valid_results[library] = results[library]
                timeout = min(timeout, PEER_STARTUP_SECONDS + 2 * timing.seconds)

        fastest_libraries = [baseline, *_find_fastest_libraries(valid_results)]
        round_seconds = sum(durations[library] for library in fastest_libraries)
        if valid_results and round_seconds < MAX_ROUND_BUDGETS * self.options.budget_seconds:
            for _ in range(EXTRA_ROUND_COUNT):
                for library in fastest_libraries:
                    repeated = measure_once(library, full_timeout)
                    results[library] = _keep_fastest(results[library], repeated)
        return _combine_results(labels, results, validate)


def compare_cases(
    measure: Callable[[Case, Library, Options], list[Result]],
    spaces: Sequence[CaseSpace],
    runner: Runner,
    *,
    fixed_cases: Sequence[Case] = (),
    quick_cases: Sequence[Case] = (),
    validate: Callable[[Case, Any, Any], str | None] | None = None,
    interleave: bool = True,
    tune_peer_threads: bool = False,
) -> Iterator[Result]:
    """Yield the results of `measure` on random cases from `spaces`, and on `fixed_cases`.

    A quick run uses `quick_cases` instead of `fixed_cases`. `measure` and `validate` take the case
    as their first argument. Cases run with `Runner.compare_interleaved` if `interleave` is true,
    and otherwise with `Runner.compare_isolated`.
    """
    extra_cases = quick_cases if runner.options.quick else fixed_cases
    for case in runner.list_cases(spaces, extra_cases):
        measure_case = partial(measure, case)
        validate_case = partial(validate, case) if validate else None
        if interleave:
            yield from runner.compare_interleaved(case, measure_case, validate_case)
        else:
            yield from runner.compare_isolated(
                case.format_labels(),
                measure_case,
                runner.select_libraries(case),
                validate=validate_case,
                tune_peer_threads=tune_peer_threads,
            )


def _call_measure(
    worker: Worker, measure: Measure, library: Library, options: Options, timeout: float
) -> list[Result]:
    try:
        return worker.call_function(partial(measure, library, options), timeout)
    except WorkerError as error:
        status = Status.TIMEOUT if isinstance(error, WorkerTimeoutError) else Status.FAILED
        return [Result(status=status, message=str(error))]


def _is_valid(results: list[Result]) -> bool:
    return all(result.status == Status.OK for result in results)


def _keep_fastest(results: list[Result], repeated: list[Result]) -> list[Result]:
    """Return the elementwise faster of `results` and `repeated`, unless `repeated` is invalid."""
    if not _is_valid(repeated):
        return results
    pairs = zip(results, repeated, strict=True)
    return [min(pair, key=lambda result: result.value) for pair in pairs]


def _find_fastest_libraries(results: dict[Library, list[Result]]) -> list[Library]:
    """Return the libraries in `results` that have the lowest value for at least one operation."""
    values = np.array([[result.value for result in row] for row in results.values()])
    fastest_indices = set(values.argmin(axis=0)) if results else set()
    return [library for index, library in enumerate(results) if index in fastest_indices]


def _combine_results(
    labels: dict[str, str], results: dict[Library, list[Result]], validate: Validator | None
) -> list[Result]:
    """Return `results` as one list, with their libraries, `labels` and validation status set."""
    # A process that fails returns one unlabeled result, which is copied for each operation.
    operations = next(
        ([result.labels for result in row] for row in results.values() if _is_valid(row)), [{}]
    )
    combined = []
    baselines: dict[tuple[str, ...], Result] = {}
    for library, library_results in results.items():
        if not _is_valid(library_results):
            distinct_operations = {tuple(item.values()): item for item in operations}.values()
            library_results = [replace(library_results[0], labels=o) for o in distinct_operations]
        for result in library_results:
            baseline = baselines.setdefault(tuple(result.labels.values()), result)
            if validate and result is not baseline and _is_valid([baseline, result]):
                difference = validate(baseline.output, result.output)
                if difference:
                    result = replace(result, status=Status.MISMATCH, message=difference)
            identity = {"library": library.name, "variant": result.variant or library.variant}
            combined.append(replace(result, labels=labels | result.labels, **identity))
    return combined
