"""The commands that work on saved results: report, plot and compare."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from hvdbench._config import values
from hvdbench._config.runs import SIZED
from hvdbench._errors import UsageError
from hvdbench._report.compare import Change, Verdict, compare
from hvdbench._report.outputs import add_output_flags, read_output_flags, writable, write_file
from hvdbench._report.plots import Metric, as_svg, plottable, require_matplotlib, speeds_as_svg
from hvdbench._report.results import Report, Role, Row, State, sections
from hvdbench._report.saved import read_report
from hvdbench._report.table import Table, aligned


def _parser(name: str, description: str, *files: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"hvdbench {name}", description=description, allow_abbrev=False
    )
    for file in files:
        parser.add_argument(file, help="a file that `hvdbench --json` wrote")
    return parser


def _read(typed: str) -> Report:
    return read_report(Path(typed).expanduser())


def _checked(parse: Callable[[str], object]) -> Callable[[str], object]:
    """argparse would replace a ValueError's message with its own."""

    def checked(text: str) -> object:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _report(argv: Sequence[str]) -> int:
    parser = _parser("report", "Print saved results, or write them in other formats.", "results")
    add_output_flags(parser)
    given = parser.parse_args(argv)
    outputs, report = read_output_flags(given, given.results), _read(given.results)
    outputs.write(report)
    if not outputs.paths:
        table = Table(sys.stdout)
        table.begin(report)
        for rows in sections(report.rows):
            table.section(rows)
            table.rows(rows)
        table.targets(report.targets)
    return 0


def _plot(argv: Sequence[str]) -> int:
    parser = _parser("plot", "Write one plot, by default the report's first, as SVG.", "results")
    parser.add_argument("svg", help="the file to write")
    metric = _checked(lambda text: Metric(values.parse_name(text, [each.value for each in Metric])))
    parser.add_argument(
        "--metric",
        type=metric,
        default="bandwidth",
        help="bandwidth or latency, of one collective; or speed over the fastest peer, of several",
    )
    parser.add_argument("--run", nargs="+", metavar="NAME", help="of the matrix file")
    operations = _checked(lambda text: values.parse_name(text, SIZED))
    parser.add_argument(
        "--collective", nargs="+", type=operations, dest="operation", metavar="NAME"
    )
    offset = _checked(values.parse_offset)
    parser.add_argument("--offset", type=offset, metavar="BYTES")
    state = _checked(lambda text: State(values.parse_name(text, [each.value for each in State])))
    parser.add_argument("--state", type=state, help="only the samples that were near, or far")
    parser.add_argument("-np", "--ranks", type=_checked(values.parse_count), metavar="N")
    parser.add_argument("--dtype", type=_checked(lambda text: values.parse_dtypes(text)[0]))
    parser.add_argument(
        "--rows",
        nargs="+",
        metavar="NAME",
        help="implementations; * matches any text (default: all, and for speed hvdlib's)",
    )
    given = parser.parse_args(argv)
    require_matplotlib("a plot")
    path, rows = writable(given.svg, "svg", [given.results]), _read(given.results).rows
    for key in ("run", "operation", "ranks", "dtype", "offset"):
        if (wanted := getattr(given, key)) is not None:
            rows = _narrow(
                rows, key, wanted if isinstance(wanted, list) else [wanted], given.results
            )

    def is_shown(row: Row) -> bool:
        if given.rows is None:
            return given.metric != Metric.SPEED or row.role == Role.HVDLIB
        return any(fnmatchcase(row.implementation.lower(), each.lower()) for each in given.rows)

    if given.metric == Metric.SPEED:
        svg = speeds_as_svg(rows, is_shown, given.state)
    else:
        shown = sections(filter(is_shown, rows))
        first = next((each for section in shown for each in plottable(section, given.state)), None)
        svg = as_svg(first, given.metric, given.state) if first else None
    if svg is None:
        which = " beside a peer" * (given.metric == Metric.SPEED)
        which += f" in the {given.state} state" if given.state else ""
        raise UsageError(
            f"{given.results} has no such rows{which} at two or more sizes; see `hvdbench report`"
        )
    write_file(path, svg)
    return 0


def _narrow(rows: list[Row], key: str, wanted: list[object], source: str) -> list[Row]:
    present = dict.fromkeys(getattr(row, key) for row in rows)
    if absent := [each for each in wanted if each not in present]:
        others = ", ".join(repr(each) for each in present if each is not None) or "none"
        raise UsageError(f"{source} has no rows with {key} {absent[0]!r}; it has {others}")
    return [row for row in rows if getattr(row, key) in wanted]


def _percentage(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if match is None or (0 < float(match[1]) < 1 and not match[2]):  # 0.1 may mean 10%.
        raise ValueError(f"expected a percentage, such as 10 or 0.5%, got {text!r}")
    return float(match[1]) / 100


def _compare(argv: Sequence[str]) -> int:
    about = (
        "Flag hvdlib's rows that lost ground to a peer. Exits with 1 if any did, if a run was cut "
        "short, or if rows are lost or have failed."
    )
    parser = _parser("compare", about, "before", "after")
    parser.add_argument(
        "--threshold",
        type=_checked(_percentage),
        default="10",
        metavar="PERCENT",
        help="the loss that is tolerated on top of the noise (default: 10)",
    )
    given = parser.parse_args(argv)
    before, after = _read(given.before), _read(given.after)
    changes = list(compare(before, after, given.threshold))
    _print_changes(changes, before, after)
    reports = (given.before, before), (given.after, after)
    problems = [f"{name} is from a run that was cut short" for name, x in reports if not x.complete]
    for cause, count in Counter(each.cause for each in changes if each.cause).items():
        first = next(each for each in changes if each.cause == cause)
        more = f", and {count - 1} more" if count > 1 else ""
        problems.append(f"{cause}: {first.implementation} ({first.case}){more}")
    for problem in problems:
        print(f"hvdbench: {problem}", file=sys.stderr)
    if problems:
        return 1
    if not {x.verdict for x in changes} & {Verdict.SAME, Verdict.FASTER, Verdict.WITHIN_NOISE}:
        raise UsageError("no row has a peer or baseline and 3 samples of one state in both reports")
    return 0


def _print_changes(changes: Sequence[Change], before: Report, after: Report) -> None:
    lines = [["case", "implementation", "against", "state", "before", "after", "verdict"]]
    for each in changes:
        ratios = ["-" if ratio is None else f"{ratio:.2f}x" for ratio in (each.before, each.after)]
        names = [each.case, each.implementation, each.reference, each.state or "-"]
        lines.append([*names, *ratios, each.verdict])
    print(aligned(lines))
    counts = Counter(each.verdict for each in changes)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    if any(before.machine.get(x) != after.machine.get(x) for x in ("processor", "usable CPUs")):
        print("The reports come from different hardware, which may change ratios too.")
    if len({any(row.thread_level for row in each.rows) for each in (before, after)}) > 1:
        print("Only one of the reports chose each MPI's thread level, which may change ratios too.")


COMMANDS = {"report": _report, "plot": _plot, "compare": _compare}
