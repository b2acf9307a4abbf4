"""The commands that work on saved results: report, plot and compare."""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from hvdbench._config import values
from hvdbench._config.runs import COLLECTIVES
from hvdbench._errors import UsageError
from hvdbench._report.compare import Verdict, compare
from hvdbench._report.outputs import add_output_flags, read_output_flags, writable, write_file
from hvdbench._report.plots import Metric, as_svg, plottable, require_matplotlib
from hvdbench._report.results import Report, sections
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
    parser.add_argument("--metric", type=metric, default="bandwidth", help="or latency")
    parser.add_argument("--run", metavar="NAME", help="of the matrix file")
    operation = _checked(lambda text: values.parse_name(text, COLLECTIVES))
    parser.add_argument("--collective", type=operation, dest="operation", metavar="NAME")
    parser.add_argument("-np", "--ranks", type=_checked(values.parse_count), metavar="N")
    parser.add_argument("--dtype", type=_checked(lambda text: values.parse_dtypes(text)[0]))
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["*"],
        metavar="NAME",
        help="implementations; * matches any text",
    )
    given = parser.parse_args(argv)
    require_matplotlib("a plot")
    path, rows = writable(given.svg, "svg", [given.results]), _read(given.results).rows
    for key in ("run", "operation", "ranks", "dtype"):
        wanted = getattr(given, key)
        present = dict.fromkeys(getattr(row, key) for row in rows)
        if wanted is not None and wanted not in present:
            others = ", ".join(map(repr, present)) or "none"
            raise UsageError(f"{given.results} has no rows with {key} {wanted!r}; it has {others}")
        rows = [row for row in rows if wanted in (None, getattr(row, key))]
    patterns = [pattern.lower() for pattern in given.rows]
    rows = [
        row for row in rows if any(fnmatchcase(row.implementation.lower(), p) for p in patterns)
    ]
    for section in sections(rows):
        if groups := plottable(section):
            write_file(path, as_svg(groups[0], given.metric))
            return 0
    raise UsageError(
        f"{given.results} has no such rows at two or more sizes; see `hvdbench report`"
    )


def _percentage(text: str) -> float:
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(%?)\s*", text)
    if match is None or (0 < float(match[1]) < 1 and not match[2]):  # 0.1 may mean 10%.
        raise ValueError(f"expected a percentage, such as 10 or 0.5%, got {text!r}")
    return float(match[1]) / 100


def _compare(argv: Sequence[str]) -> int:
    about = "Flag hvdlib's rows that lost ground to a peer, or now fail. Exits with 1 if any did."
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
    lines = [["case", "implementation", "against", "before", "after", "verdict"]]
    for each in changes:
        ratios = ["-" if ratio is None else f"{ratio:.2f}x" for ratio in (each.before, each.after)]
        lines.append([each.case, each.implementation, each.reference, *ratios, each.verdict])
    print(aligned(lines))
    counts = Counter(each.verdict for each in changes)
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    if any(before.machine.get(x) != after.machine.get(x) for x in ("processor", "usable CPUs")):
        print("The reports come from different hardware, which may change ratios too.")
    if any(each.is_regression for each in changes):
        return 1
    if not counts.keys() & {Verdict.SAME, Verdict.FASTER, Verdict.WITHIN_NOISE}:
        raise UsageError("no row has a peer or baseline and 3 samples in both reports")
    return 0


COMMANDS = {"report": _report, "plot": _plot, "compare": _compare}
