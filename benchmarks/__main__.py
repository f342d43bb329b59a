"""The command line: run suites, list them, or render saved results."""

import argparse
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from benchmarks.environment import count_usable_cores, describe_machine, find_python_version
from benchmarks.isolation import call_isolated
from benchmarks.libraries import MIXTURA, SCIKIT_LEARN
from benchmarks.problems import STRUCTURES, Shape
from benchmarks.rendering import format_header, format_progress, format_table, save_chart
from benchmarks.results import Report, Status, SuiteResults, load_report, save_report
from benchmarks.runner import Options, Runner, Suite
from benchmarks.suites import GROUPS, SUITES, list_peer_names, select_suites

DEFAULT_OUTPUT_DIRECTORY = Path("build", "benchmarks")
DEPENDENCIES = ("numpy", "scipy", "numba", "pandas", "polars", "pyarrow", "dask", "torch", "jax")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with the arguments `argv`, and return its exit status."""
    parser = create_parser()
    args = parser.parse_args(argv)
    if args.list:
        print(format_suite_list())
        return 0
    if args.render:
        if args.suites:
            parser.error("--render takes no SUITE: it prints every table in the file.")
        try:
            report = load_report(args.render)
        except (OSError, ValueError) as error:
            parser.error(f"--render cannot load {args.render}: {error}")
        print(format_header(report), *map(format_table, report.suites), sep="\n")
    else:
        if not args.suites:
            parser.error("Name at least one SUITE, or all. --list shows the names.")
        if args.data and not args.data.is_dir():
            parser.error(f"--data must be a directory, but {args.data} is not one.")
        try:
            suites = select_suites(args.suites)
        except ValueError as error:
            parser.error(str(error))
        default_path = DEFAULT_OUTPUT_DIRECTORY / f"{datetime.now(UTC):%Y%m%dT%H%M%SZ}.json"
        report = run_suites(suites, create_options(args), args.peers, args.output or default_path)
    if args.chart:
        save_chart(report, args.chart)
    return 1 if has_errors(report) else 0


def run_suites(
    suites: Sequence[Suite], options: Options, peer_names: Sequence[str], output_path: Path
) -> Report:
    """Run `suites` with the installed peers in `peer_names`, print tables and return the report.

    `output_path` is rewritten after each result, so an interrupted run keeps its results.
    """
    report = create_report(suites, options, peer_names)
    save_report(report, output_path)
    print(format_header(report), flush=True)
    for suite in suites:
        if reason := find_skip_reason(suite, options):
            print(f"Skipped the suite {suite.name}: {reason}", file=sys.stderr)
            continue
        suite_results = SuiteResults(suite.name, suite.title, suite.method)
        report.suites.append(suite_results)
        libraries = [library for library in suite.libraries if report.versions.get(library.name)]
        with closing(Runner(suite.name, libraries, options)) as runner:
            for result in suite.run(runner):
                suite_results.results.append(result)
                save_report(report, output_path)
                print(f"{suite.name}: {format_progress(result)}", file=sys.stderr)
        print(format_table(suite_results), flush=True)
    print(f"The raw results are in {output_path}.", file=sys.stderr)
    return report


def create_report(suites: Sequence[Suite], options: Options, peer_names: Sequence[str]) -> Report:
    """Return a report without results, with the versions of the libraries that `suites` use."""
    libraries = {library.name: library for suite in suites for library in suite.libraries}
    versions = {
        name: library.find_version(name)
        for name, library in libraries.items()
        if name == MIXTURA.name or name in peer_names
    }
    for name in DEPENDENCIES:
        version = find_python_version(name)
        if version and name not in libraries:
            versions[name] = version
    machine = call_isolated(describe_machine, options.threads, timeout=60)
    machine["Date"] = f"{datetime.now(UTC):%Y-%m-%d}"
    saved_options = asdict(options) | {
        "shapes": "; ".join(map(str, options.shapes)) or None,
        "data_directory": str(options.data_directory) if options.data_directory else None,
    }
    return Report(machine, versions, saved_options)


def find_skip_reason(suite: Suite, options: Options) -> str | None:
    """Return why `suite` cannot run, or None if it can."""
    for package in suite.required_packages:
        if find_python_version(package) is None:
            return f"the package {package} is not installed."
    if suite.data_files and not options.find_data_files(suite.data_files):
        return f"--data must be a directory with one of {', '.join(suite.data_files)}."
    return None


def has_errors(report: Report) -> bool:
    """Return whether `report` has a failed Mixtura result or a scikit-learn output mismatch."""
    for suite in report.suites:
        for result in suite.results:
            if result.library == MIXTURA.name and result.status != Status.OK:
                return True
            if result.library == SCIKIT_LEARN.name and result.status == Status.MISMATCH:
                return True
    return False


def format_suite_list() -> str:
    """Return the groups, with a line for each suite: its name, title, peers and conditions."""
    name_width = max(map(len, SUITES))
    lines = []
    for group_name, suites in GROUPS.items():
        lines.append(group_name)
        for suite in suites:
            line = f"  {suite.name:{name_width}}  {suite.title}"
            if peer_names := list_peer_names([suite]):
                line += f"; peers: {', '.join(peer_names)}"
            if suite.data_files:
                line += "; needs --data"
            if suite.is_opt_in:
                line += "; runs only if named"
            lines.append(line)
    return "\n".join(lines)


def create_options(args: argparse.Namespace) -> Options:
    """Return the measurement options from the parsed `args`."""
    return Options(
        threads=args.threads,
        seed=args.seed,
        quick=args.quick,
        budget_seconds=args.seconds or (0.1 if args.quick else 1.0),
        timeout=args.timeout,
        seed_count=args.seeds,
        shapes=tuple(args.shape or ()),
        data_directory=args.data.resolve() if args.data else None,
    )


def create_parser() -> argparse.ArgumentParser:
    """Return the parser of the command line."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description="Benchmark Mixtura and each installed peer, and print Markdown tables.",
        epilog="The exit status is 1 if Mixtura has no result or scikit-learn's output differs.",
    )
    positive_int = create_positive_parser(int)
    positive_float = create_positive_parser(float)
    add_argument = parser.add_argument
    add_argument("suites", nargs="*", metavar="SUITE", help="a suite, a group of suites, or all")
    add_argument("--list", action="store_true", help="list the groups and suites")
    add_argument("--render", type=Path, metavar="FILE", help="print the tables of saved results")
    add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help=f"the JSON file for raw results; default: {DEFAULT_OUTPUT_DIRECTORY}/TIMESTAMP.json",
    )
    add_argument("--chart", type=Path, metavar="FILE", help="save a chart of the speedups")
    add_argument("--quick", action="store_true", help="use fewer and smaller cases")
    add_argument("--data", type=Path, metavar="DIRECTORY", help="public datasets, as CSV files")
    add_argument(
        "--peers",
        type=parse_peer_names,
        default=list_peer_names(SUITES.values()),
        metavar="A,B",
        help="the peers to measure; default: all that are installed",
    )
    add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        metavar="n,d,k[,covariance]",
        help="replaces the cases of a suite with random cases; may be repeated",
    )
    add_argument("--seed", type=int, default=0, help="the seed of the data and of the first fit")
    add_argument("--seeds", type=positive_int, help="the number of seeds for a success rate")
    add_argument(
        "--threads", type=positive_int, default=count_usable_cores(), help="default: every core"
    )
    add_argument(
        "--seconds",
        type=positive_float,
        help="the time budget for repeats; default: 1, or 0.1 with --quick",
    )
    add_argument(
        "--timeout",
        type=positive_float,
        help="seconds per measurement; default: 180 if interleaved, and otherwise 1800",
    )
    return parser


def parse_shape(text: str) -> Shape:
    """Return the `Shape` parsed from `text`, which is "n,d,k" or "n,d,k,covariance"."""
    fields = text.split(",")
    sizes = fields[:3]
    if len(fields) in (3, 4) and all(size.isdecimal() and int(size) > 0 for size in sizes):
        shape = Shape(*map(int, sizes), *fields[3:])
        if shape.covariance in STRUCTURES:
            return shape
    raise argparse.ArgumentTypeError(
        f"{text!r} is not n,d,k or n,d,k,covariance with one of {', '.join(STRUCTURES)}"
    )


def parse_peer_names(text: str) -> list[str]:
    """Return the comma-separated peer names in `text`."""
    valid_names = list_peer_names(SUITES.values())
    names = text.split(",")
    for name in names:
        if name not in valid_names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(valid_names)}")
    return names


def create_positive_parser(number_type: Callable[[str], float]) -> Callable[[str], float]:
    """Return an argparse type that accepts the positive values of `number_type`."""

    def parse_number(text: str) -> float:
        try:
            value = number_type(text)
        except ValueError:
            value = 0
        if not value > 0:
            raise argparse.ArgumentTypeError(f"{text!r} is not a positive {number_type.__name__}")
        return value

    return parse_number


if __name__ == "__main__":
    sys.exit(main())
